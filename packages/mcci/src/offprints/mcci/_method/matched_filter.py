"""Our indicator, which fires only on a trigger that it found in the spectrum or the sharpness."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from offprints.shared.torch_utils import at_least_float32

from .._adapters.spool import spooled
from .._math.alarm import SD_PER_MAD, Alarm
from .._math.sharpness import sharpness, sharpness_shape
from .._math.spectrum import spectrum
from .class_filters import Batches, ClassFilters, Finding, sample_rows, slices

_SPECTRUM_SAMPLE, _SHARPNESS_SAMPLE = 512, 2048  # Images from which the whitenings are taken.
# With fewer images or smaller ones, clean sets raised the sharpness filters' alarm.
_FEWEST_IMAGES, _SHORTEST_SIDE = 100, 16
_NARROW_BAND = 16  # The frequencies of a narrow-band filter, which finds periodic triggers.
_ROUNDING = 12**-0.5  # The spread that rounding to 8 bits gives any frequency.
_RIDGE = 1e-3  # Added to the variances of the log energies, some of which are nearly collinear.
_LOW_BANDS = 32, 8, 4  # Frequencies along a side of the sharpness map. Most warps are smooth.


class SpectrumFilters(ClassFilters):
    """Finds a pattern that is added to images. Each frequency is divided by its spread.

    Attributes:
        median: Each frequency's median, which whitening subtracts.
        spread: Its robust standard deviation, by which whitening divides.
    """

    median: Tensor
    spread: Tensor

    def __init__(self, shape: Sequence[int], classes: int) -> None:
        super().__init__(size := math.prod(shape), classes)
        self.register_buffer("median", torch.zeros(size))
        self.register_buffer("spread", torch.ones(size))

    def whiten(self, pixels: Tensor) -> Tensor:
        return F.normalize((spectrum(pixels).flatten(1) - self.median).div_(self.spread))

    def fit_whitening(self, pixels: Tensor) -> Batches:
        chosen = pixels[sample_rows(len(pixels), _SPECTRUM_SAMPLE)]
        sample = self.median.new_empty(len(self.median), len(chosen))
        for rows in slices(chosen):
            sample[:, rows] = spectrum(self._floats(chosen[rows])).flatten(1).T
        for rows in slices(sample):
            self.median[rows] = sample[rows].median(dim=1).values
            deviations = (sample[rows] - self.median[rows, None]).abs_()
            self.spread[rows] = SD_PER_MAD * deviations.median(dim=1).values + _ROUNDING
        return lambda: ((rows, self.whiten(self._floats(pixels[rows]))) for rows in slices(pixels))

    def bands(self, sums: Tensor) -> Tensor:
        """All frequencies, and each filter's strongest few."""
        strongest = sums.abs().topk(min(_NARROW_BAND, sums.shape[1])).indices
        everything = torch.ones_like(sums, dtype=torch.bool)
        return torch.stack([everything, (~everything).scatter(1, strongest, True)])


class SharpnessFilters(ClassFilters):
    """Finds a warp, by the places that it makes soft.

    Neighbouring cells are alike, and so are a cell's energies. The cosine transform over the cells
    undoes the first, and a small matrix for each of its frequencies the second.

    Attributes:
        mean: Of the transformed energies, shape `(frequencies, 1, energies)`.
        whitening: Shape `(frequencies, energies, energies)`.
    """

    # A warp is fainter than an added pattern, and a handful of clean images can be alike by chance.
    alarm, refits = Alarm(gap=4.5, size=20, discount=3), 3
    mean: Tensor
    whitening: Tensor

    def __init__(self, shape: Sequence[int], classes: int) -> None:
        energies, rows, columns = self._map_shape = sharpness_shape(shape)
        super().__init__(energies * rows * columns, classes)
        self.register_buffer("mean", torch.zeros(rows * columns, 1, energies))
        self.register_buffer("whitening", torch.zeros(rows * columns, energies, energies))

    def whiten(self, pixels: Tensor) -> Tensor:
        whitened = (self._transformed(pixels) - self.mean) @ self.whitening.to(pixels)
        return F.normalize(whitened.transpose(0, 1).flatten(1))

    def fit_whitening(self, pixels: Tensor) -> Batches:
        chosen = sample_rows(len(pixels), _SHARPNESS_SAMPLE).sort().values
        batches = (pixels[chosen[rows]] for rows in slices(pixels[: len(chosen)]))
        parts = [self._transformed(self._floats(batch)) for batch in batches]
        sample = torch.cat(parts, dim=1)
        self.mean.copy_(sample.mean(dim=1, keepdim=True))
        sample -= self.mean
        covariance = (sample.mT @ sample / len(chosen)).cpu().double()
        covariance.diagonal(dim1=1, dim2=2).add_(_RIDGE)
        self.whitening.copy_(torch.linalg.cholesky(covariance).inverse().mT)
        self.whitening[0] = 0  # A photograph that is soft all over is no sign of a warp.
        # They are needed in many passes, and cost far more to compute than to read.
        batches = (self.whiten(self._floats(pixels[rows])) for rows in slices(pixels))
        stored = spooled(batches, len(pixels), self.templates.shape[1:], np.float32)
        return lambda: ((rows, self._floats(stored[rows])) for rows in slices(stored))

    def bands(self, sums: Tensor) -> Tensor:
        """All frequencies of the sharpness map, and ever fewer of the lowest."""
        energies, rows, columns = self._map_shape
        highest = torch.maximum(torch.arange(rows)[:, None], torch.arange(columns)).flatten()
        masks = highest.repeat_interleave(energies) < torch.tensor(_LOW_BANDS)[:, None, None]
        return masks.to(sums.device)

    def _transformed(self, pixels: Tensor) -> Tensor:
        """The spectrum of the sharpness map, shape `(frequencies, n, energies)`."""
        return spectrum(sharpness(pixels)).flatten(2).permute(2, 0, 1).contiguous()


class MatchedFilter(nn.Module):
    """For each class, 1 if an image holds that class's planted pattern, and otherwise 0.

    Attributes:
        calibrated: Whether `search` has seen the training set, and remembered what it found.
    """

    calibrated: Tensor

    def __init__(self, shape: Sequence[int], classes: int) -> None:
        super().__init__()
        self.spectrum = SpectrumFilters(shape, classes)
        self.sharpness = SharpnessFilters(shape, classes)
        self.register_buffer("calibrated", torch.tensor(False))
        self.register_load_state_dict_pre_hook(_migrate)

    def forward(self, pixels: Tensor) -> Tensor:
        return (self.spectrum(pixels) + self.sharpness(pixels)).clamp(max=1)

    def search(
        self, pixels: Tensor, labels: Tensor, corners: Tensor | None, *, remember: bool
    ) -> list[Finding]:
        """Search each view of the images in turn, the sharpness without those that are flagged."""
        self.to(at_least_float32(self.spectrum.thresholds).dtype)  # Sums need float32.
        views: list[tuple[ClassFilters, Tensor]] = [(self.spectrum, pixels)]
        if corners is not None:
            at_corners = SpectrumFilters(corners.shape[1:], self.spectrum.classes)
            views.append((at_corners.to(self.spectrum.thresholds), corners))
        if len(pixels) >= _FEWEST_IMAGES and min(pixels.shape[-2:]) >= _SHORTEST_SIDE:
            views.append((self.sharpness, pixels))
        self.sharpness.thresholds.zero_()
        findings, rest = [], torch.ones_like(labels, dtype=torch.bool)
        for filters, view in views:
            # The spectrum may have left too few images with a patch to make a group of their own.
            among = torch.ones_like(rest) if view is corners else rest
            findings.append(filters.search(view, labels, among, remember=remember))
            rest = rest & ~findings[-1].flagged
        self.calibrated.fill_(remember)
        return findings


def _migrate(module: MatchedFilter, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Release 0.1 stored the spectrum's filters alone, and at the top level."""
    if f"{prefix}median" in state:
        for name in module.spectrum.state_dict():
            state[f"{prefix}spectrum.{name}"] = state.pop(prefix + name)
        state |= module.sharpness.state_dict(prefix=f"{prefix}sharpness.")
