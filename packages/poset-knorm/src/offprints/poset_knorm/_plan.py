"""The error to expect, before any data is read."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from offprints.shared.errors import InputError
from offprints.shared.exports import public

from ._ball import noise_from, squared_noise
from ._order import components
from ._sampler import ExactSampler, exact_sampler, simulated_depths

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


class Forecast:
    """The noise at ε = 1. Its seed is fixed, so all that it gives follows from the poset."""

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
        """Its mean, summed over the elements, and the standard error of that."""
        sums = squared_noise(self._depths)[:, :-1].sum(axis=1)
        return float(sums.mean()), float(sums.std() / math.sqrt(len(sums)))

    def margins(self, level: float, scale: float) -> list[int]:
        """What the rounded noise of each element, and then the root, stays within."""
        if not 0.5 <= level <= 0.999:
            raise InputError(f"level is {level!r}. Give a chance from 0.5 to 0.999.")
        if level not in self._quantiles:
            rng, (_, draws, width) = np.random.default_rng(0), self._depths.shape
            repeats = max(1, min(_COORDINATES // width, 200_000) // draws)
            depth = np.repeat(self._depths, repeats, axis=1)
            noise = noise_from(depth, rng.standard_exponential((draws * repeats, width + 1)))
            self._quantiles[level] = np.quantile(np.abs(noise), level, axis=0)
        return [math.ceil(scale * quantile - 0.5) for quantile in self._quantiles[level]]


def laplace_error(count: int) -> float:
    """One record can change all the counts, so each gets the scale `count`."""
    return 2.0 * count**3


def cube_error(count: int) -> float:
    return count * (count + 1) * (count + 2) / 3


def split_error(sampler: ExactSampler, norm: int) -> float | None:
    """Each unrelated part gets the better of its own ball and its cube, and the best share of ε.

    Args:
        sampler: For the whole poset.
        norm: That of one record's change in a poset ball. In a cube it is always 1.
    """
    order = sampler.order
    parts = [order.component(group) for group in components(order.everything, order.comparable)]
    if len(parts) == 1:
        return None
    own = {part: Forecast(exact_sampler(part)).squared_error()[0] for part in set(parts)}
    # The least of Σ error / share² has shares in proportion to the errors' cube roots.
    return sum(min(norm**2 * own[part], cube_error(len(part))) ** (1 / 3) for part in parts) ** 3
