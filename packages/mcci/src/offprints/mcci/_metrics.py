"""What becomes of images that carry a trigger."""

from dataclasses import dataclass
from typing import Any

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.validate import check_int

from ._arguments import as_labels


@public
@dataclass(frozen=True)
class BackdoorMetrics:
    """Shares of the triggered images whose true class is not the target.

    Attributes:
        asr: The attack success rate: the share that is given the target class.
        arr: The attack recovery rate: the share that is given its true class.
        count: The number of those images.
    """

    asr: float
    arr: float
    count: int


def backdoor_metrics(labels: Any, triggered_predictions: Any, *, target: int) -> BackdoorMetrics:
    """Measure an attack. Images of the target class are left out of both rates.

    Args:
        labels: The true classes, shape `(n,)`.
        triggered_predictions: The classes predicted for the same images with the trigger.
        target: The class that the attacker wants.
    """
    target = check_int("target", target, least=0)
    truth = as_labels(labels)
    predicted = as_labels(triggered_predictions, name="triggered_predictions", count=len(truth))
    others = truth != target
    if not (count := int(others.sum())):
        raise InputError(f"No label differs from the target, {target}. Add other classes' images.")
    return BackdoorMetrics(
        asr=int((predicted == target)[others].sum()) / count,
        arr=int((predicted == truth)[others].sum()) / count,
        count=count,
    )
