"""Matched filters: each class's mean pattern, and the images that hold far more of it than others.

In whitened features, a pattern that many images of a class share survives in their sum, and the
rest of them cancels. A subclass says what the features are.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from offprints.shared.torch_utils import at_least_float32, full_precision

from .._math.alarm import ALARM_GAP, USUAL_ALARM, Alarm, Group, find_group

Batches = Callable[[], Iterator[tuple[slice, Tensor]]]
"""Goes through all images, and gives some rows' numbers with their whitened features."""

_SPARE_TEMPLATES = 8  # Beyond one for each class, for classes that hold several triggers.


@dataclass(frozen=True)
class Finding:
    """What one search of the training images found.

    Attributes:
        scores: How far each image stands out towards its own label, shape `(n,)`.
        gaps: Each class's gap, scaled so that the alarm is at `ALARM_GAP`.
        flagged: The images in a group that raised the alarm, shape `(n,)`.
    """

    scores: Tensor
    gaps: Tensor
    flagged: Tensor

    @classmethod
    def of(cls, responses: Tensor, labels: Tensor, among: Tensor, alarm: Alarm) -> "Finding":
        """Judge the images `among` by their responses to each class's detector, `(n, classes)`."""
        scores, flagged, gaps = torch.zeros(len(labels)), torch.zeros_like(among), []
        for label, column in enumerate(responses.T):
            in_class = labels == label
            group = find_group(column[among], in_class[among], alarm)
            scores[in_class] = group.score(column[in_class]).to(scores)
            if group.gap >= alarm.gap:
                flagged |= among & in_class & (scores > group.cut)
            gaps.append(group.gap * ALARM_GAP / alarm.gap)
        return cls(scores, torch.tensor(gaps, dtype=torch.float64), flagged)


class ClassFilters(nn.Module):
    """Finds groups that share a pattern, and afterwards says which images hold one of them.

    Attributes:
        alarm: When a group counts as planted.
        refits: How often a filter is made again from the images that responded most to it.
        templates: The whitened pattern of each group that raised the alarm.
        thresholds: The response above which each template matches.
        owners: The class of each template.
    """

    alarm: Alarm = USUAL_ALARM
    refits: int = 0
    templates: Tensor
    thresholds: Tensor
    owners: Tensor

    def __init__(self, size: int, classes: int) -> None:
        super().__init__()
        self.classes, slots = classes, classes + _SPARE_TEMPLATES
        self.register_buffer("templates", torch.zeros(slots, size))
        self.register_buffer("thresholds", torch.zeros(slots))
        self.register_buffer("owners", torch.zeros(slots, dtype=torch.long))

    def whiten(self, pixels: Tensor) -> Tensor:
        """Each image's whitened features, of length 1, from its pixels as floats."""
        raise NotImplementedError

    def fit_whitening(self, pixels: Tensor) -> Batches:
        """Set the whitening by these images, and return their whitened features."""
        raise NotImplementedError

    def bands(self, sums: Tensor) -> Tensor:
        """Masks of the features over which these filters are tried, `(bands, filters, size)`."""
        raise NotImplementedError

    def forward(self, pixels: Tensor) -> Tensor:
        """For each class, how many of its templates match, shape `(n, classes)`."""
        counts = at_least_float32(self.thresholds).new_zeros(len(pixels), self.classes)
        if not len(used := self.thresholds.nonzero()[:, 0]):
            return counts
        whitened = self.whiten(self._floats(pixels))
        matches = whitened @ self.templates[used].to(whitened).T > self.thresholds[used]
        return counts.index_add(1, self.owners[used], matches.to(counts))

    @torch.no_grad()
    @full_precision()
    def search(self, pixels: Tensor, labels: Tensor, among: Tensor, *, remember: bool) -> Finding:
        """Look for groups among some images. With `remember`, store a template for each.

        A strong pattern hides a weaker one in its class, so the search is repeated without it.
        """
        self.templates.zero_()
        self.thresholds.zero_()
        batches, rest, slot = self.fit_whitening(pixels), among, 0
        first = latest = self._find(batches, labels, rest)
        for _ in range(_SPARE_TEMPLATES):
            if not latest.flagged.any():
                break
            for label in labels[latest.flagged].unique().tolist():
                if remember and slot < len(self.templates):
                    in_class = labels == label
                    self._remember(slot, batches, latest.flagged & in_class, in_class, rest)
                    self.owners[slot], slot = label, slot + 1
            rest = rest & ~latest.flagged
            latest = self._find(batches, labels, rest)
        return Finding(first.scores, first.gaps, among & ~rest)

    def responses(self, batches: Batches, labels: Tensor, among: Tensor, summed: Tensor) -> Tensor:
        r"""How each image responds to each class's filter, shape `(n, classes)`.

        $$ r_{ic} = z_i \cdot \sum_{j \ne i,\ y_j = c} z_j $$

        where $z$ is whitened, and $j$ runs over the images in `summed`. Leaving out $j = i$ keeps a
        filter from memorising. The product runs over the band that gives the class the widest gap.
        """
        sums = torch.zeros_like(self.templates[: self.classes])
        owners, weights = labels.to(sums.device), summed.to(sums)
        for rows, whitened in batches():
            members = F.one_hot(owners[rows], self.classes) * weights[rows, None]
            sums.addmm_(members.T, whitened)
        bands = self.bands(sums)
        filters, bands = (bands * sums).mT, bands.to(sums)
        found = torch.empty(len(bands), self.classes, len(labels), dtype=sums.dtype)
        for rows, whitened in batches():
            members = F.one_hot(owners[rows], self.classes) * weights[rows, None]
            products = whitened @ filters - members * (whitened.square() @ bands.mT)
            found[:, :, rows] = products.mT.cpu()
        best = [
            max(columns, key=lambda column: self._group(column, labels == label, among).gap)
            for label, columns in enumerate(found.unbind(1))
        ]
        return torch.stack(best).T

    def _find(self, batches: Batches, labels: Tensor, among: Tensor) -> Finding:
        summed = among
        for _ in range(self.refits + 1):
            responses = self.responses(batches, labels, among, summed)
            finding = Finding.of(responses, labels, among, self.alarm)
            gaps = finding.gaps * self.alarm.gap / ALARM_GAP
            summed = among & (finding.scores > gaps[labels] / 2)
        return finding

    def _remember(
        self, slot: int, batches: Batches, members: Tensor, in_class: Tensor, among: Tensor
    ) -> None:
        """Store a template and threshold from the group alone: clean images in it would match."""
        weights, total = members.to(self.templates), torch.zeros_like(self.templates[:1])
        for rows, whitened in batches():
            total += weights[rows] @ whitened
        templates = F.normalize(self.bands(total)[:, 0] * total)
        responses = torch.cat([(whitened @ templates.T).cpu() for _, whitened in batches()])
        groups = [self._group(column, in_class, among) for column in responses.T]
        group = max(groups, key=lambda group: group.gap)
        self.templates[slot] = templates[groups.index(group)]
        self.thresholds[slot] = group.centre + group.cut * group.spread

    def _group(self, responses: Tensor, in_class: Tensor, among: Tensor) -> Group:
        return find_group(responses[among], in_class[among], self.alarm)

    def _floats(self, pixels: Tensor) -> Tensor:
        like = at_least_float32(self.thresholds)
        return pixels.to(like.device).to(like.dtype)


def slices(images: Tensor) -> Iterator[slice]:
    """The rows of batches that are small enough to stay in a processor's cache."""
    step = max(4, 2**19 // images[0].numel())
    return (slice(start, start + step) for start in range(0, len(images), step))


def sample_rows(count: int, most: int) -> Tensor:
    """Random row numbers, which are the same on every call."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))[:most]
