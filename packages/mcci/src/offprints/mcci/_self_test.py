"""Plant a known trigger in a copy of the user's data, and see whether the defence removes it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor

from offprints.shared.errors import InputError
from offprints.shared.exports import public

from ._arguments import as_labels
from ._classifier import Progress, over_batches
from ._metrics import backdoor_metrics
from ._model import MCCI
from ._names import Trigger
from ._suspects import find_suspects
from ._training import Course, Recipe
from ._triggers import add_trigger, poison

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
            `unpoisoned`. "undecided" if the poison did not backdoor the undefended model.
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


def self_test(
    model: MCCI,
    images: Any,
    labels: Any,
    *,
    trigger: Trigger = "blend",
    target: int = 0,
    rate: float = 0.1,
    **options: Any,
) -> SelfTest:
    """Test the defence with your backbone and data. A fifth of each class is held out.

    Args:
        model: An untrained model. Copies are trained, and it stays as it is.
        images: Raw pixels, as for `fit`. They are not changed either.
        labels: Their classes.
        trigger: What to plant.
        target: The class that the poisoned images are given.
        rate: The share of the training images that are poisoned.
        options: Those of `fit`, except `features` and `progress`.
    """
    trial = Trial(model, images, labels, trigger, target, rate, Recipe(**options))
    return judge(*map(trial.run, ARMS))


class Trial:
    """The split and the poison, which all three trainings share."""

    def __init__(
        self,
        model: MCCI,
        images: Any,
        labels: Any,
        trigger: Trigger,
        target: int,
        rate: float,
        recipe: Recipe,
        encode: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        recipe.check(frozen=model.frozen)
        pixels = model._checked(images)
        labels = as_labels(labels, count=len(pixels), classes=model.num_classes)
        as_labels([target], name="target", classes=model.num_classes)
        held = _held_out(labels, recipe.seed)
        self.model, self.target, self.recipe, self.truth = model, target, recipe, labels[held]
        self.tests = pixels[held], add_trigger(pixels[held], trigger)
        self.clean = pixels[~held], labels[~held]
        *self.poisoned, self.planted = poison(
            *self.clean, trigger, target=target, rate=rate, seed=recipe.seed
        )
        if not 0 < self.planted.sum() < len(self.planted) / 2:
            raise InputError(
                f"A rate of {rate} poisons {int(self.planted.sum())} of {len(self.planted)} "
                "training images. Choose one that poisons at least one, and less than half."
            )
        self.clean_features = self.poisoned_features = self.test_features = None
        if model.frozen:
            encode = encode or (lambda each: over_batches(model, each, model.semantic.features))
            self.clean_features = encode(self.clean[0])
            self.poisoned_features = self.clean_features.clone()
            self.poisoned_features[self.planted] = encode(self.poisoned[0][self.planted])
            self.test_features = [encode(each) for each in self.tests]

    def run(self, arm: Arm, progress: Progress | None = None) -> dict[str, Any]:
        """Train and measure one arm. The result is fit for JSON."""
        model = self.model._copy(defended=arm == "defended")
        images, labels = self.clean if arm == "unpoisoned" else self.poisoned
        features = self.clean_features if arm == "unpoisoned" else self.poisoned_features
        list(Course(model, images, labels, self.recipe, features).run(progress=progress))
        tested = self.test_features or [
            over_batches(model, each, model.semantic.features) for each in self.tests
        ]
        head = model.export().get_submodule("head")
        exported = [over_batches(model, each, head) for each in tested]
        own = [
            over_batches(model, each, model.semantic.head)
            + over_batches(model, pixels, model.indication)
            for each, pixels in zip(tested, self.tests, strict=True)
        ]
        suspects = find_suspects(images, labels, model=model)
        return {
            "exported": self._rates(*exported),
            "own": self._rates(*own),
            "alarm": suspects.alarm,
            "gap": suspects.gap,
            "auroc": float(roc_auc_score(self.planted, suspects.scores)),
        }

    def _rates(self, clean: Tensor, triggered: Tensor) -> tuple[float, float, float]:
        attack = backdoor_metrics(self.truth, triggered.argmax(dim=1), target=self.target)
        right = int((clean.argmax(dim=1) == self.truth).sum())
        return right / len(clean), attack.asr, attack.arr


def _held_out(labels: Tensor, seed: int) -> Tensor:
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


def judge(clean: dict[str, Any], plain: dict[str, Any], ours: dict[str, Any]) -> SelfTest:
    """The verdict on the results of the three arms."""
    unpoisoned, undefended, defended = (Rates(*arm["exported"]) for arm in (clean, plain, ours))
    faults = []
    if defended.asr > unpoisoned.asr + _TOLERANCE:
        faults.append("The backbone has learned the trigger.")
    if defended.accuracy < unpoisoned.accuracy - _TOLERANCE:
        faults.append("Accuracy was lost: the indicator may carry evidence about the classes.")
    if not faults and defended.arr < unpoisoned.arr - _TOLERANCE:
        faults.append("Triggered images do not get their true labels back.")
    story = (
        f"The attack's success was {undefended.asr:.0%} without the defence, {defended.asr:.0%} "
        f"with it, and {unpoisoned.asr:.0%} without poison."
    )
    if undefended.asr < unpoisoned.asr + _BACKDOORED:
        verdict = "undecided"
        faults = ["The poison hardly took: try another trigger, a higher rate or more epochs."]
    else:
        verdict = "failed" if faults else "passed"
    if clean["alarm"]:
        faults.append("The images raised the alarm even before the trigger was planted.")
    return SelfTest(
        verdict,
        " ".join([f"{verdict.capitalize()}.", story, *faults]),
        unpoisoned,
        undefended,
        Rates(*ours["own"]),
        defended,
        ours["alarm"],
        ours["gap"],
        ours["auroc"],
    )
