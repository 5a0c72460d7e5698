"""The kinds of noise that a release can have. Each covers its elements and then the total.

A `scale` is the sensitivity, in that noise's own norm, over ε.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from random import Random
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from .._math.ball import depths
from .._math.rounding import discrete_laplace, rounded_noise
from .forecast import Ball, quantile_draws
from .sampler import simulated_noise


class Noise(Protocol):
    @property
    def method(self) -> str:
        """The exact sampler's name."""

    @property
    def dropped(self) -> list[tuple[int, int]]:
        """The implications that its sampler had to drop."""

    def draw(self, rng: Random) -> list[int]:
        """The noise of one release, in exact integer arithmetic."""

    def simulate(self, size: int, seed: int) -> NDArray:
        """Seeded noise without the total, shape `(size, n)`. It must never be added to counts."""

    def mean_squares(self, *, rough: bool = False) -> tuple[NDArray, float]:
        """Each coordinate's, and the standard error of their sum without the total's."""

    def margins(self, level: float) -> list[int]:
        """The `level` quantile of each coordinate's size."""


@dataclass(frozen=True)
class BallNoise:
    """The paper's: K-norm noise on the poset ball, rounded."""

    ball: Ball
    scale: Fraction

    @property
    def method(self) -> str:
        return self.ball.sampler.name

    @property
    def dropped(self) -> list[tuple[int, int]]:
        kept = self.ball.sampler.order.below
        return [(u, v) for u, v in self.ball.order.covers if not kept[v] >> u & 1]

    def draw(self, rng: Random) -> list[int]:
        sampler = self.ball.sampler
        return rounded_noise(depths(sampler.order, [sampler.draw(rng)]), self.scale, rng)

    def simulate(self, size: int, seed: int) -> NDArray:
        return float(self.scale) * simulated_noise(self.ball.sampler, size, seed)

    def mean_squares(self, *, rough: bool = False) -> tuple[NDArray, float]:
        squares, standard_error = self.ball.rough if rough else self.ball.estimate
        return float(self.scale) ** 2 * squares, float(self.scale) ** 2 * standard_error

    def margins(self, level: float) -> list[int]:
        return [math.ceil(float(self.scale) * size - 0.5) for size in self.ball.quantiles(level)]


@dataclass(frozen=True)
class CubeNoise:
    r"""K-norm noise on the $\ell_\infty$ cube, rounded.

    In a random order and with random signs, its coordinates are the running sums of exponentials.
    """

    count: int
    scale: Fraction
    method = "running sums"

    @property
    def dropped(self) -> list[tuple[int, int]]:
        return []

    def draw(self, rng: Random) -> list[int]:
        ranks = list(range(1, self.count + 2))
        rng.shuffle(ranks)
        sizes = rounded_noise(np.array([[ranks], [[0] * len(ranks)]]), self.scale, rng)
        return [size if rng.getrandbits(1) else -size for size in sizes]

    def simulate(self, size: int, seed: int) -> NDArray:
        return self._simulated((size, self.count), seed)

    def mean_squares(self, *, rough: bool = False) -> tuple[NDArray, float]:
        square = float(self.scale) ** 2 * (self.count + 2) * (self.count + 3) / 3
        return np.full(self.count + 1, square), 0.0

    def margins(self, level: float) -> list[int]:
        sizes = np.abs(self._simulated((quantile_draws(1), 1), seed=0))
        return [math.ceil(np.quantile(sizes, level) - 0.5)] * (self.count + 1)

    def _simulated(self, shape: tuple[int, int], seed: int) -> NDArray:
        rng = np.random.default_rng(seed)
        radius = rng.gamma(self.count + 2, float(self.scale), (shape[0], 1))
        return radius * rng.uniform(-1, 1, shape)


class Histogram:
    """A cell for each valid record. A count is the sum of the cells whose record says yes to it."""

    def __init__(self, records: Sequence[int], count: int) -> None:
        self._records, self._count = records, count

    def __len__(self) -> int:
        return len(self._records)

    @cached_property
    def entries(self) -> tuple[NDArray, NDArray]:
        """Pairs of a cell and a count that it adds to. The last count is the total."""
        width = self._count // 8 + 1
        data = b"".join((r | 1 << self._count).to_bytes(width, "little") for r in self._records)
        octets = np.frombuffer(data, np.uint8)
        filled = np.flatnonzero(octets)
        at, bits = np.unpackbits(octets[filled, None], axis=1, bitorder="little").nonzero()
        return np.divmod(8 * filled[at] + bits, 8 * width)

    @cached_property
    def terms(self) -> NDArray:
        """The number of cells in each count."""
        return np.bincount(self.entries[1])


@dataclass(frozen=True)
class HistogramNoise:
    """Discrete Laplace noise on each cell of a histogram, summed as the counts are."""

    histogram: Histogram
    scale: Fraction
    method = "discrete Laplace"

    @property
    def dropped(self) -> list[tuple[int, int]]:
        return []

    def draw(self, rng: Random) -> list[int]:
        noise = np.array([discrete_laplace(self.scale, rng) for _ in range(len(self.histogram))])
        (cells, counts), sums = self.histogram.entries, np.zeros_like(self.histogram.terms)
        np.add.at(sums, counts, noise[cells])
        return sums.tolist()

    def simulate(self, size: int, seed: int) -> NDArray:
        from scipy import sparse  # It is slow to import.

        rng, entries = np.random.default_rng(seed), self.histogram.entries
        matrix = sparse.csr_array((np.ones(len(entries[0])), entries))[:, :-1]
        step = max(1, 1_000_000 // len(self.histogram))
        shapes = [(min(step, size - start), len(self.histogram)) for start in range(0, size, step)]
        batches = [self._sums(1, shape, rng) @ matrix for shape in shapes]
        return np.concatenate([np.empty((0, matrix.shape[1])), *batches])

    def mean_squares(self, *, rough: bool = False) -> tuple[NDArray, float]:
        rate = float(1 / self.scale)
        return self.histogram.terms * (2 * math.exp(-rate) / math.expm1(-rate) ** 2), 0.0

    def margins(self, level: float) -> list[int]:
        terms, places = np.unique(self.histogram.terms, return_inverse=True)
        shape = quantile_draws(len(terms)), len(terms)
        sums = self._sums(np.maximum(terms, 1), shape, np.random.default_rng(0)) * (terms > 0)
        return np.quantile(np.abs(sums), level, axis=0, method="higher")[places].tolist()

    def _sums(self, terms: Any, shape: tuple[int, int], rng: np.random.Generator) -> NDArray:
        """Sums of that many cells' noise, each the difference of two negative binomials."""
        rise, fall = rng.negative_binomial(terms, -math.expm1(-1 / self.scale), (2, *shape))
        return rise - fall


@dataclass(frozen=True)
class SplitNoise:
    """Independent noise on parts of the poset, whose shares of ε add up to 1.

    Attributes:
        parts: Each part's elements, and its noise. The total is that of the first part.
    """

    parts: Sequence[tuple[Sequence[int], Noise]]

    @property
    def method(self) -> str:
        return " and ".join(sorted({noise.method for _, noise in self.parts}))

    @property
    def dropped(self) -> list[tuple[int, int]]:
        return [(own[u], own[v]) for own, noise in self.parts for u, v in noise.dropped]

    def draw(self, rng: Random) -> list[int]:
        return self._joined([noise.draw(rng) for _, noise in self.parts])

    def simulate(self, size: int, seed: int) -> NDArray:
        seeds = np.random.default_rng(seed).integers(2**63, size=len(self.parts)).tolist()
        columns = [n.simulate(size, own) for (_, n), own in zip(self.parts, seeds, strict=True)]
        return np.hstack(columns)[:, self._places]

    def mean_squares(self, *, rough: bool = False) -> tuple[NDArray, float]:
        squares, errors = zip(*[n.mean_squares(rough=rough) for _, n in self.parts], strict=True)
        return np.array(self._joined(squares)), sum(errors)  # Equal parts share their estimate.

    def margins(self, level: float) -> list[int]:
        found = {noise: noise.margins(level) for noise in {noise for _, noise in self.parts}}
        return self._joined([found[noise] for _, noise in self.parts])

    @cached_property
    def _places(self) -> list[int]:
        return np.argsort([element for own, _ in self.parts for element in own]).tolist()

    def _joined(self, values: Sequence[Sequence[Any]]) -> list[Any]:
        flat = [value for own in values for value in own[:-1]]
        return [*(flat[place] for place in self._places), values[0][-1]]
