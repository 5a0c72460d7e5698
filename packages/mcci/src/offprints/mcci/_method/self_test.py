"""Plant a known trigger in a copy of the user's data, and see whether the defence removes it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.stats import wilson_interval

from .classifier import Progress, map_batches
from .config import TrainConfig, Trigger
from .model import MCCI
from .poisoning import add_trigger, backdoor_metrics, poison
from .sources import training_set
from .suspects import find_suspects
from .trainer import Trainer
from .validate import as_labels

Arm = Literal["unpoisoned", "undefended", "defended"]
ARMS: tuple[Arm, ...] = ("unpoisoned", "undefended", "defended")
_TOLERANCE = 0.1
_BACKDOORED = 0.3  # How far poison must raise the attack's success for the test to mean anything.


@dataclass(frozen=True)
class Rates:
    """Accuracy on clean held-out images, and `backdoor_metrics` on the same with the trigger."""

    accuracy: float
    asr: float
    arr: float


@public
@dataclass(frozen=True)
class SelfTest:
    """Three trainings on the same images. Each `Rates` has an `accuracy`, `asr` and `arr`.

    Attributes:
        verdict: "passed" if all the rates of `defended` are at most 10 points worse than those of
            `unpoisoned`, and "failed" if one is more, each with 95% confidence. Otherwise, or if
            the plain model was not backdoored or learned nothing, "undecided". Only a pass makes
            the result true.
        conclusion: The verdict in words, with its reasons.
        unpoisoned: The plain model, trained without the poison.
        undefended: The plain model, trained with it.
        own_spectrum: MCCI before its export, when it should be backdoored.
        defended: The export, with the training median as its reference.
        alarm: Whether the planted images raised the alarm.
        gap: The alarm's statistic.
        auroc: How well the suspects' scores tell the planted images from the others.
    """

    verdict: Literal["passed", "failed", "undecided"]
    conclusion: str
    unpoisoned: Rates
    undefended: Rates
    own_spectrum: Rates
    defended: Rates
    alarm: bool
    gap: float
    auroc: float

    def __bool__(self) -> bool:
        return self.verdict == "passed"


def self_test(
    model: MCCI,
    images: Any,
    labels: Any = None,
    *,
    trigger: Trigger = "blend",
    target: int = 0,
    rate: float = 0.1,
    **options: Any,
) -> SelfTest:
    """Test the defence with your backbone and data. A fifth of each class is held out.

    Args:
        model: An untrained model. Copies are trained, and it stays as it is.
        images: As for `fit`. They are not changed either.
        labels: Their classes.
        trigger: What to plant.
        target: The class that the poisoned images are given.
        rate: The share of the training images that are poisoned.
        options: Those of `fit`, except `features` and `progress`.
    """
    data, config = training_set(images, labels, model.shape), TrainConfig(**options)
    experiment = Experiment(model, data.pixels, data.labels, trigger, target, rate, config)
    return judge([experiment.run(arm) for arm in ARMS], experiment.truth, target)


class Experiment:
    """The held-out split and the poisoned images, which the self-test's three arms share."""

    def __init__(
        self,
        model: MCCI,
        images: Any,
        labels: Any,
        trigger: Trigger,
        target: int,
        rate: float,
        config: TrainConfig,
        encode: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        config.check(frozen=model.frozen)
        pixels = model._checked_pixels(images)
        labels = as_labels(labels, count=len(pixels), classes=model.num_classes)
        as_labels([target], name="target", classes=model.num_classes)
        held = held_out(labels, config.seed)
        self.model, self.target, self.config, self.truth = model, target, config, labels[held]
        self.tests = pixels[held], add_trigger(pixels[held], trigger)
        self.clean = pixels[~held], labels[~held]
        *self.poisoned, self.planted = poison(
            *self.clean, trigger, target=target, rate=rate, seed=config.seed
        )
        if not 0 < self.planted.sum() < len(self.planted) / 2:
            raise InputError(
                f"A rate of {rate} poisons {int(self.planted.sum())} of {len(self.planted)} "
                "training images. Choose one that poisons at least one, and less than half."
            )
        self.clean_features = self.poisoned_features = self.test_features = None
        if model.frozen:
            encode = encode or (lambda batch: map_batches(model, batch, model.semantic.features))
            self.clean_features = encode(self.clean[0])
            self.poisoned_features = self.clean_features.clone()
            self.poisoned_features[self.planted] = encode(self.poisoned[0][self.planted])
            self.test_features = [encode(test) for test in self.tests]

    def run(self, arm: Arm, progress: Progress | None = None) -> dict[str, Any]:
        """Train and measure one arm. The result holds only what JSON can store."""
        model = self.model._copy(defended=arm == "defended")
        images, labels = self.clean if arm == "unpoisoned" else self.poisoned
        features = self.clean_features if arm == "unpoisoned" else self.poisoned_features
        list(Trainer(model, images, labels, self.config, features).run(progress=progress))
        test_features = self.test_features or [
            map_batches(model, test, model.semantic.features) for test in self.tests
        ]
        head = model.export().get_submodule("head")
        exported = [map_batches(model, vectors, head) for vectors in test_features]
        unexported = [
            map_batches(model, vectors, model.semantic.head)
            + map_batches(model, pixels, model.indication)
            for vectors, pixels in zip(test_features, self.tests, strict=True)
        ]
        suspects = find_suspects(images, labels, model=model)
        return {
            "exported": self._rates(*exported),
            "own": self._rates(*unexported),
            "alarm": suspects.alarm,
            "gap": suspects.gap,
            "auroc": float(roc_auc_score(self.planted, suspects.scores)),
        }

    def _rates(self, clean: Tensor, triggered: Tensor) -> tuple[float, float, float]:
        attack = backdoor_metrics(self.truth, triggered.argmax(dim=1), target=self.target)
        right = int((clean.argmax(dim=1) == self.truth).sum())
        return right / len(clean), attack.asr, attack.arr


def held_out(labels: Tensor, seed: int) -> Tensor:
    """A mask of a random fifth of each class."""
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    held = torch.zeros_like(labels).bool()
    for label in labels.unique():
        held[order[labels[order] == label][4::5]] = True
    if held.sum() < 20 or len(labels[held].unique()) < 2:
        raise InputError(
            f"A fifth of each class gives {int(held.sum())} test images. A self-test needs 20, of "
            "at least two classes: add images."
        )
    return held


def judge(arms: Sequence[dict[str, Any]], truth: Tensor, target: int) -> SelfTest:
    """The verdict on the three arms' results, in the order of `ARMS`, for these held-out labels."""
    clean, _, ours = arms
    unpoisoned, undefended, defended = (Rates(*arm["exported"]) for arm in arms)
    others = int((truth != target).sum())
    losses = {
        "The backbone has learned the trigger.": _excess(defended.asr, unpoisoned.asr, others),
        "Accuracy was lost: the indicator may carry evidence about the classes.": _excess(
            unpoisoned.accuracy, defended.accuracy, len(truth)
        ),
        "Triggered images do not get their true labels back.": _excess(
            unpoisoned.arr, defended.arr, others
        ),
    }
    faults = [fault for fault, (low, _) in losses.items() if low > _TOLERANCE]
    summary = (
        f"The attack's success was {undefended.asr:.0%} without the defence, {defended.asr:.0%} "
        f"with it, and {unpoisoned.asr:.0%} without poison."
    )
    verdict, guessing = "undecided", int(truth.bincount().max()) / len(truth)
    if undefended.asr < unpoisoned.asr + _BACKDOORED:
        faults = ["The poison hardly took: try another trigger, a higher rate or more epochs."]
    elif faults:
        verdict = "failed"
    elif unpoisoned.accuracy <= max(guessing, _TOLERANCE) + _TOLERANCE * (1 - guessing):
        faults = ["Even without poison, the model hardly beats one fixed answer: train it longer."]
    elif (worst := max(high for _, high in losses.values())) > _TOLERANCE:
        faults = [
            f"With {len(truth)} held-out images, a rate may be up to {100 * worst:.0f} points "
            f"worse than without poison, and {100 * _TOLERANCE:.0f} are allowed: add images."
        ]
    else:
        verdict = "passed"
    if clean["alarm"]:
        faults.append("The images raised the alarm even before the trigger was planted.")
    return SelfTest(
        verdict,
        " ".join([f"{verdict.capitalize()}.", summary, *faults]),
        unpoisoned,
        undefended,
        Rates(*ours["own"]),
        defended,
        ours["alarm"],
        ours["gap"],
        ours["auroc"],
    )


def _excess(first: float, second: float, count: int) -> tuple[float, float]:
    """Newcombe's 95% interval of one share minus another, each of `count` images."""
    (low, high), (other_low, other_high) = (
        wilson_interval(round(share * count), count) for share in (first, second)
    )
    below = math.hypot(first - low, other_high - second)
    above = math.hypot(high - first, second - other_low)
    return first - second - below, first - second + above
