"""Find poisoned training images: those whose label goes with a pattern that they share."""

from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor

from offprints.shared.exports import public

from .._math.alarm import ALARM_GAP, SMALLEST_CLASS, USUAL_ALARM
from .class_filters import Finding
from .classifier import map_batches
from .indicators import ZeroIndicator
from .matched_filter import MatchedFilter
from .model import MCCI
from .sources import training_set
from .validate import as_labels, check_two_classes


@public
@dataclass(frozen=True, eq=False)
class Suspects:
    """The training images, scored. Without an alarm, the ranking and the target mean nothing.

    Attributes:
        alarm: Whether `gap` is at least 6.
        gap: How far a group of one class's images stands out, in standard deviations. A gap in
            the sharpness counts 4/3 times.
        target: The class of that group.
        gaps: Each class's gap.
        scores: How far each image stands out towards its own label, shape `(n,)`.
        flagged: A mask of the images in a group that raised the alarm. Retrain on `~flagged`.
        unchecked: The classes that could not have raised the alarm, as they have under 7 images,
            or all of their images are the same or get the same response.
        classes: The names of the classes, which `target`, `gaps` and `unchecked` count through.
    """

    alarm: bool
    gap: float
    target: int
    gaps: tuple[float, ...] = field(repr=False)
    scores: Tensor = field(repr=False)
    flagged: Tensor = field(repr=False)
    unchecked: tuple[int, ...] = ()
    classes: tuple[str, ...] = field(default=(), repr=False)

    @property
    def verdict(self) -> Literal["passed", "failed", "undecided"]:
        """The gate: "failed" on an alarm, and otherwise "undecided" if a class is unchecked."""
        return "failed" if self.alarm else "undecided" if self.unchecked else "passed"

    def __bool__(self) -> NoReturn:
        raise TypeError('`Suspects` is neither true nor false. Test `verdict == "passed"`.')

    @property
    def ranking(self) -> Tensor:
        """The images' numbers, the most suspect first."""
        return self.scores.argsort(descending=True, stable=True)


def find_suspects(images: Any, labels: Any = None, *, model: MCCI | None = None) -> Suspects:
    """Rank training images by how much a pattern that they share speaks for their label.

    Args:
        images: Raw pixels of shape `(n, channels, height, width)`, as uint8 or floats from 0 to 1;
            or whatever `read_images` takes or returns, such as a folder or a `Dataset`.
        labels: The class numbers or names that they are trained on. By default their source's.
        model: A trained model, whose indicator is asked. Without one, matched filters are, which
            need no training.
    """
    data = training_set(images, labels, model.shape if model else None)
    pixels = model._checked_pixels(data.pixels) if model else data.pixels
    classes = model.num_classes if model else len(data.classes)
    labels = as_labels(data.labels, classes=classes)
    check_two_classes(labels)
    if model is None or isinstance(model.indicator, MatchedFilter | ZeroIndicator):
        device = model.training_median.device if model else pixels.device
        matched = MatchedFilter(pixels.shape[1:], classes).to(device)
        findings = matched.search(pixels, labels, data.corners, remember=False)
    else:
        logits = map_batches(model, pixels, model.indication).float()
        logits -= logits.mean(dim=1, keepdim=True)  # Softmax ignores the mean.
        findings = [
            Finding.of(logits, labels, torch.ones_like(labels, dtype=torch.bool), USUAL_ALARM)
        ]
    # Each class is ranked by the first search that raised its alarm, or else by its widest gap.
    gaps = torch.stack([finding.gaps for finding in findings])
    chosen = gaps.clamp(max=ALARM_GAP).argmax(dim=0)
    rows = torch.arange(len(labels))
    scores = torch.stack([finding.scores for finding in findings])[chosen[labels], rows]
    flagged = torch.stack([finding.flagged for finding in findings]).any(dim=0)
    # An image of a further, weaker group would otherwise rank as a clean one.
    scores[flagged & (scores < ALARM_GAP / 2)] = ALARM_GAP
    unchecked = tuple(
        label
        for label in labels.unique().tolist()
        if not _can_alarm(pixels, findings[0].scores, labels == label)
    )
    widest = gaps.amax(dim=0).tolist()
    gap, names = max(widest), (*data.classes, *map(str, range(len(data.classes), classes)))
    return Suspects(
        gap >= ALARM_GAP, gap, widest.index(gap), tuple(widest), scores, flagged, unchecked, names
    )


def _can_alarm(pixels: Tensor, scores: Tensor, in_class: Tensor) -> bool:
    """Whether a class has the images, and the variety, for a group to stand out within it."""
    rows = in_class.nonzero()[:, 0].tolist()
    return (
        len(rows) >= SMALLEST_CLASS
        and len(scores[in_class].unique()) > 1
        and any(not pixels[row].equal(pixels[rows[0]]) for row in rows)
    )
