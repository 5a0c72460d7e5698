"""Plant a textbook trigger to test a defence, and measure how well that attack works."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.validate import check_choice, check_float, check_int

from .._math.triggers import badnets, blend, sig, wanet
from .config import Trigger
from .validate import as_bytes, as_images, as_labels


def add_trigger(images: Any, trigger: Trigger) -> Tensor:
    """A copy of the images with a trigger, which depends only on its name and their size.

    Args:
        images: Shape `(n, channels, height, width)`: uint8, or floats from 0 to 1.
        trigger: "badnets" is a patch in the bottom right corner, "blend" mixes in a fifth of a
            noise picture, "wanet" is a slight warp, and "sig" adds six faint stripes.

    Returns:
        Images of the same dtype, rounded to 8 bits.
    """
    check_choice("trigger", trigger, Trigger)
    images = as_images(images)
    if min(images.shape[-2:]) < 8:
        raise InputError(f"The images are {tuple(images.shape[-2:])}. A trigger needs 8 by 8.")
    stamp = {"badnets": badnets, "blend": blend, "wanet": wanet, "sig": sig}[trigger]
    parts = as_bytes(images).split(256)
    result = torch.cat([stamp(part.float()).round().clamp(0, 255).byte() for part in parts])
    return result if images.dtype == torch.uint8 else result.to(images.dtype) / 255


def poison(
    images: Any, labels: Any, trigger: Trigger, *, target: int, rate: float = 0.1, seed: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """Give ⌊`rate` · n⌋ images, drawn from all classes, a trigger and the label `target`.

    Returns:
        Copies of the images and labels, and a mask of those that were poisoned.
    """
    images = as_images(images).clone()
    labels = as_labels(labels, count=len(images)).clone()
    check_float("rate", rate, least=0, most=1)
    count = math.floor(Fraction(str(rate)) * len(images))  # As a float, 0.29 * 100 is below 29.
    poisoned = torch.randperm(len(images), generator=torch.Generator().manual_seed(seed)) < count
    labels[poisoned] = check_int("target", target, least=0)
    if count:
        images[poisoned] = add_trigger(images[poisoned], trigger)
    return images, labels, poisoned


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
