"""Find poisoned training images: those whose spectrum alone predicts their label."""

from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor

from offprints.shared.exports import public

from .._math.alarm import ALARM_GAP, SMALLEST_CLASS, find_group
from .classifier import map_batches
from .config import MOST_CLASSES
from .indicators import ZeroIndicator
from .matched_filter import MatchedFilter
from .model import MCCI
from .validate import as_bytes, as_images, as_labels, check_two_classes


@public
@dataclass(frozen=True, eq=False)
class Suspects:
    """The training images, scored. Without an alarm, the ranking and the target mean nothing.

    Attributes:
        alarm: Whether `gap` is at least 6.
        gap: How far a group of one class's images stands out, in standard deviations.
        target: The class of that group.
        gaps: Each class's gap.
        scores: How far each image stands out towards its own label, shape `(n,)`.
        flagged: A mask of the images in a group that raised the alarm. Retrain on `~flagged`.
        unchecked: The classes that could not have raised the alarm, as they have under 7 images,
            or all of their images are the same or get the same response.
    """

    alarm: bool
    gap: float
    target: int
    gaps: tuple[float, ...] = field(repr=False)
    scores: Tensor = field(repr=False)
    flagged: Tensor = field(repr=False)
    unchecked: tuple[int, ...] = ()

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


def find_suspects(images: Any, labels: Any, *, model: MCCI | None = None) -> Suspects:
    """Rank training images by how much their spectrum alone speaks for their label.

    Args:
        images: Raw pixels, shape `(n, channels, height, width)`: uint8, or floats from 0 to 1.
        labels: The labels that they are trained on, shape `(n,)`.
        model: A trained model, whose indicator is asked. Without one, matched filters are, which
            need no training.
    """
    pixels = model._checked_pixels(images) if model else as_bytes(as_images(images))
    labels = as_labels(
        labels, count=len(pixels), classes=model.num_classes if model else MOST_CLASSES
    )
    check_two_classes(labels)
    if model is None or isinstance(model.indicator, MatchedFilter | ZeroIndicator):
        classes = model.num_classes if model else int(labels.max()) + 1
        device = model.training_median.device if model else pixels.device
        matched = MatchedFilter(pixels.shape[1:], classes).to(device)
        responses = matched.class_responses(pixels, labels)
        groups = [members for _, members, _ in matched.groups(responses, pixels, labels)]
    else:
        groups = []
        indications = map_batches(model, pixels, model.indication).float()
        responses = indications - indications.mean(dim=1, keepdim=True)  # Softmax ignores the mean.
    scores, flagged, gaps = torch.zeros(len(labels)), torch.zeros_like(labels).bool(), []
    for label, column in enumerate(responses.T):
        group = find_group(column, in_class := labels == label)
        scores[in_class] = group.score(column[in_class]).to(scores)
        if group.gap >= ALARM_GAP:
            flagged |= in_class & (scores > group.cut)
        gaps.append(group.gap)
    for members in groups:  # A class may hold further, weaker triggers. Flag those images too.
        scores[members & ~flagged] = scores[members & ~flagged].clamp(min=ALARM_GAP)
        flagged |= members
    unchecked = tuple(
        label
        for label in labels.unique().tolist()
        if not _can_alarm(pixels, responses[:, label], labels == label)
    )
    gap = max(gaps)
    return Suspects(gap >= ALARM_GAP, gap, gaps.index(gap), tuple(gaps), scores, flagged, unchecked)


def _can_alarm(pixels: Tensor, responses: Tensor, in_class: Tensor) -> bool:
    """Whether a class has the images, and the variety, for a group to stand out within it."""
    rows = in_class.nonzero()[:, 0].tolist()
    return (
        len(rows) >= SMALLEST_CLASS
        and len(responses[in_class].unique()) > 1
        and any(not pixels[row].equal(pixels[rows[0]]) for row in rows)
    )
