"""Our indicator: a matched filter for each class, which fires only on a trigger that it found.

Dividing each frequency by its spread nearly whitens natural images. A pattern that many images of a
class share then survives in their sum, and the rest of them cancels.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from offprints.shared.torch_utils import full_precision

from .._math.alarm import ALARM_GAP, SD_PER_MAD, find_group
from .._math.spectrum import spectrum

_WHITENING_SAMPLE = 512  # Images from which each frequency's median and spread are taken.
_NARROW_BAND = 16  # The frequencies of a narrow-band filter, which finds periodic triggers.
_ROUNDING = 12**-0.5  # The spread that rounding to 8 bits gives any frequency.
_SPARE_TEMPLATES = 8  # Beyond one for each class, for classes that hold several triggers.


class MatchedFilter(nn.Module):
    """For each class, 1 if a spectrum holds that class's planted pattern, and otherwise 0.

    Attributes:
        median: Each frequency's median, which whitening subtracts.
        spread: Its robust standard deviation, by which whitening divides.
        templates: The whitened pattern of each group that raised the alarm.
        thresholds: The response above which each template matches.
        owners: The class of each template.
        calibrated: Whether `calibrate` has seen the training set.
    """

    median: Tensor
    spread: Tensor
    templates: Tensor
    thresholds: Tensor
    owners: Tensor
    calibrated: Tensor

    def __init__(self, shape: Sequence[int], classes: int) -> None:
        super().__init__()
        size = torch.Size(shape).numel()
        self.register_buffer("median", torch.zeros(size))
        self.register_buffer("spread", torch.ones(size))
        self.classes = classes
        self.register_buffer("templates", torch.zeros(classes + _SPARE_TEMPLATES, size))
        self.register_buffer("thresholds", torch.zeros(classes + _SPARE_TEMPLATES))
        self.register_buffer("owners", torch.zeros(classes + _SPARE_TEMPLATES, dtype=torch.long))
        self.register_buffer("calibrated", torch.tensor(False))

    def forward(self, spectra: Tensor) -> Tensor:
        responses = self._whiten(spectra).to(self.templates) @ self.templates.T
        matches = (responses > self.thresholds).to(spectra.dtype)
        by_class = matches.new_zeros(len(matches), self.classes).index_add(1, self.owners, matches)
        return by_class.clamp(max=1)

    @torch.no_grad()
    def calibrate(self, pixels: Tensor, labels: Tensor) -> None:
        """Find the groups that raise the alarm, and store each one's mean as a template."""
        self.to(torch.promote_types(self.median.dtype, torch.float32))  # Sums need float32.
        responses, slot = self.class_responses(pixels, labels), 0
        self.templates.zero_()
        self.thresholds.zero_()
        for label, members, rest in self.groups(responses, pixels, labels):
            if slot < len(self.templates):
                self._store_template(slot, pixels, members, rest, labels == label)
                self.owners[slot], slot = label, slot + 1
        self.calibrated.fill_(True)

    def groups(
        self, responses: Tensor, pixels: Tensor, labels: Tensor
    ) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Each alarming group's class, its images, and the images that it was found among.

        A strong pattern hides a weaker one in its class, so the search is repeated without it.
        """
        rest, alarmed = torch.ones_like(labels, dtype=torch.bool), range(self.classes)
        for _ in range(_SPARE_TEMPLATES):
            found = {}
            for label in alarmed:
                column, in_class = responses[:, label], labels[rest] == label
                if (group := find_group(column, in_class)).gap >= ALARM_GAP:
                    is_member = in_class & (group.score(column) > group.cut)
                    found[label] = rest.masked_scatter(rest, is_member)
                    yield label, found[label], rest
            if not (alarmed := list(found)):
                return
            rest = rest & ~torch.stack(list(found.values())).any(dim=0)
            responses = self._leave_one_out(pixels[rest], labels[rest])

    @torch.no_grad()
    def class_responses(self, pixels: Tensor, labels: Tensor) -> Tensor:
        r"""How each image responds to each class's filter, shape `(n, classes)`.

        $$ r_{ic} = z_i \cdot \sum_{j \ne i,\ y_j = c} z_j $$

        where $z$ is the whitened spectrum, of length 1. Leaving out $j = i$ keeps a filter from
        memorising. The product runs over all frequencies, or over the sum's strongest few,
        whichever gives the class the wider gap. This also sets the whitening.
        """
        order = torch.randperm(len(pixels), generator=torch.Generator().manual_seed(0))
        sample = self._spectra(pixels[order[:_WHITENING_SAMPLE]]).flatten(1)
        self.median.copy_(sample.median(dim=0).values)
        deviation = sample.sub_(self.median).abs_().median(dim=0).values
        self.spread.copy_(SD_PER_MAD * deviation + _ROUNDING)
        return self._leave_one_out(pixels, labels)

    @full_precision()
    def _leave_one_out(self, pixels: Tensor, labels: Tensor) -> Tensor:
        members = F.one_hot(labels, self.classes).to(self.templates)
        sums = torch.zeros_like(self.templates[: self.classes])
        for rows, whitened in self._whitened_batches(pixels):
            sums.addmm_(members[rows].T, whitened)
        strongest = sums.abs().topk(min(_NARROW_BAND, sums.shape[1])).indices
        broad, narrow = torch.empty_like(members), torch.empty_like(members)
        for rows, whitened in self._whitened_batches(pixels):
            broad[rows] = whitened @ sums.T - members[rows] * whitened.square().sum(1, keepdim=True)
            few = whitened[:, strongest]
            narrow[rows] = (few * (sums.gather(1, strongest) - members[rows, :, None] * few)).sum(2)
        pairs = torch.stack([broad, narrow]).cpu().unbind(2)
        return torch.stack(
            [
                max(pair, key=lambda column: find_group(column, labels == label).gap)
                for label, pair in enumerate(pairs)
            ],
            dim=1,
        )

    @full_precision()
    def _store_template(
        self, slot: int, pixels: Tensor, members: Tensor, rest: Tensor, in_class: Tensor
    ) -> None:
        """Store a template and threshold from the group alone: clean images in it would match."""
        total = torch.zeros_like(self.median)
        for _, whitened in self._whitened_batches(pixels[members]):
            total += whitened.sum(dim=0)
        narrow = torch.zeros_like(self.median)
        strongest = total.abs().topk(min(_NARROW_BAND, len(narrow))).indices
        narrow[strongest] = total[strongest]
        templates = F.normalize(torch.stack([total, narrow]))
        responses = torch.cat(
            [whitened @ templates.T for _, whitened in self._whitened_batches(pixels)]
        ).cpu()
        groups = [find_group(column[rest], in_class[rest]) for column in responses.T]
        best = int(groups[1].gap > groups[0].gap)
        self.templates[slot] = templates[best]
        self.thresholds[slot] = groups[best].centre + groups[best].cut * groups[best].spread

    def _whitened_batches(self, pixels: Tensor) -> Iterator[tuple[slice, Tensor]]:
        step = max(16, 2**20 // len(self.median))
        for start in range(0, len(pixels), step):
            rows = slice(start, start + step)
            yield rows, self._whiten(self._spectra(pixels[rows]))

    def _spectra(self, pixels: Tensor) -> Tensor:
        return spectrum(pixels.to(self.median.device).to(self.median.dtype))

    def _whiten(self, spectra: Tensor) -> Tensor:
        return F.normalize((spectra.flatten(1) - self.median) / self.spread)
