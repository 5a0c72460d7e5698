"""The error to expect, before any data is read."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from offprints.shared.exports import public
from offprints.shared.validate import check_float

from .._math.ball import noise_in_simplex, squared_noise
from .._math.baselines import cube_error
from .._math.order import components
from .sampler import ExactSampler, exact_sampler, simulated_depths

_WORK = 300_000  # Elements to place in all simulated simplices.
_COORDINATES = 4_000_000  # Of the noise from which quantiles are taken.


@public
@dataclass(frozen=True)
class Plan:
    """The error of a release, estimated from simulated simplices.

    Attributes:
        level: The chance that a count is within its margin.
        margins: For each element.
        total_margin: The same for the number of records.
        squared_errors: The mean squared error, summed over the elements, before rounding: for
            "poset" (this mechanism), "laplace", "linf" (K-norm noise on a cube) and, if the poset
            has unrelated parts, "split" (the best division of ε among them).
        standard_error: Of the estimate for "poset".
    """

    level: float
    margins: dict[Hashable, int]
    total_margin: int
    squared_errors: dict[str, float]
    standard_error: float


class NoiseForecast:
    """Simulates the noise at ε = 1, with a fixed seed, so its figures follow from the poset."""

    def __init__(self, sampler: ExactSampler) -> None:
        self._sampler = sampler
        self._quantiles: dict[float, NDArray] = {}

    @cached_property
    def _depths(self) -> NDArray:
        draws = min(max(int(_WORK / self._sampler.cost), 300), 10_000)
        if len(self._sampler.order) == 1:
            draws = 1  # Either simplex gives the same sizes.
        return np.concatenate(list(simulated_depths(self._sampler, draws, seed=0)), axis=1)

    def squared_error(self) -> tuple[float, float]:
        """The mean squared error, summed over the elements, and its standard error."""
        sums = squared_noise(self._depths)[:, :-1].sum(axis=1)
        return float(sums.mean()), float(sums.std() / math.sqrt(len(sums)))

    def margins(self, level: float, scale: float) -> list[int]:
        """The `level` quantile of the rounded noise's size, for each element and then the root."""
        check_float("level", level, least=0.5, most=0.999)
        if level not in self._quantiles:
            rng, (_, draws, width) = np.random.default_rng(0), self._depths.shape
            repeats = max(1, min(_COORDINATES // width, 200_000) // draws)
            depth = np.repeat(self._depths, repeats, axis=1)
            noise = noise_in_simplex(depth, rng.standard_exponential((draws * repeats, width + 1)))
            self._quantiles[level] = np.quantile(np.abs(noise), level, axis=0)
        return [math.ceil(scale * quantile - 0.5) for quantile in self._quantiles[level]]


def split_error(sampler: ExactSampler, norm: int) -> float | None:
    """The squared error if ε is split among the poset's unrelated parts, or None if it has one.

    Each part gets the better of its own ball and its cube, and the best share of ε.

    Args:
        sampler: For the whole poset.
        norm: That of one record's change in a poset ball. In a cube it is always 1.
    """
    order = sampler.order
    parts = [order.component(group) for group in components(order.everything, order.comparable)]
    if len(parts) == 1:
        return None
    errors = {part: NoiseForecast(exact_sampler(part)).squared_error()[0] for part in set(parts)}
    # The least of Σ error / share² has shares in proportion to the errors' cube roots.
    return sum(min(norm**2 * errors[part], cube_error(len(part))) ** (1 / 3) for part in parts) ** 3
