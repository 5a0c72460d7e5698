"""The size of a poset ball's noise, from simulated simplices."""

import math
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from .._math.ball import noise_in_simplex, squared_noise
from .._math.order import Order
from .sampler import ExactSampler, SamplerName, exact_sampler, simulated_depths

_WORK = 300_000  # Elements to place in all simulated simplices.
_ROUGH_WORK = 2000


def quantile_draws(width: int) -> int:
    """How often to simulate this many coordinates, to take their quantiles."""
    return max(300, min(4_000_000 // width, 200_000))


class Ball:
    """A poset ball and its noise at ε = 1. The seeds are fixed, so all follows from the poset."""

    def __init__(self, order: Order, sampler: SamplerName = "auto") -> None:
        self.order, self._sampler_name = order, sampler
        self._quantiles: dict[float, NDArray] = {}

    @cached_property
    def sampler(self) -> ExactSampler:
        """It is built when first needed, since that takes seconds on a large poset."""
        return exact_sampler(self.order, self._sampler_name)

    @property
    def least_error(self) -> float:
        """A lower bound: each element's mean square is at least its position in its list."""
        return len(self.order) * (len(self.order) + 2) / 4

    @cached_property
    def rough(self) -> tuple[NDArray, float]:
        """As `estimate`, from a few simplices."""
        return self._exact or _summary(self._simulated(max(_ROUGH_WORK // len(self.order), 40)))

    @cached_property
    def estimate(self) -> tuple[NDArray, float]:
        """The mean squares, with the root's last, and the standard error of the elements' sum."""
        return self._exact or _summary(self._depths)

    def quantiles(self, level: float) -> NDArray:
        """The `level` quantile of the noise's size, for each element and then the root."""
        if level not in self._quantiles:
            rng, (_, draws, width) = np.random.default_rng(0), self._depths.shape
            repeats = max(1, quantile_draws(width) // draws)
            depth = np.repeat(self._depths, repeats, axis=1)
            noise = noise_in_simplex(depth, rng.standard_exponential((draws * repeats, width + 1)))
            self._quantiles[level] = np.quantile(np.abs(noise), level, axis=0)
        return self._quantiles[level]

    @cached_property
    def _exact(self) -> tuple[NDArray, float] | None:
        """On a chain, the noise is a running sum of Laplace noise."""
        heights = [below.bit_count() + 1 for below in self.order.below]
        is_chain = len(set(heights)) == len(heights)
        return (2.0 * np.array([*heights, len(heights) + 1]), 0.0) if is_chain else None

    @cached_property
    def _depths(self) -> NDArray:
        draws = min(max(int(_WORK / self.sampler.cost), 300), 10_000)
        return self._simulated(draws if len(self.order) > 1 else 1)  # One element's two are alike.

    def _simulated(self, draws: int) -> NDArray:
        return np.concatenate(list(simulated_depths(self.sampler, draws, seed=0)), axis=1)


def _summary(depth: NDArray) -> tuple[NDArray, float]:
    squares = squared_noise(depth)
    return squares.mean(axis=0), float(squares[:, :-1].sum(axis=1).std() / math.sqrt(len(squares)))
