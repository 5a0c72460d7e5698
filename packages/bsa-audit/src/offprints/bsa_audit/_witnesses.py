r"""Nine witnesses that need no training. Each is a function $\phi$ of a score, within ±1/2.

They use a score's mid-rank $u$ among the scores of *earlier* pairs only. Looking at the current
pair or a later one would void the guarantee.
"""

import math

import numpy as np
from numba import njit
from numpy.typing import NDArray

from ._ranks import insert, mid_rank
from ._rows import Rows

# What it means if a witness is higher on the audited model, and if it is lower.
MEANINGS = (
    ("the scores rose", "the scores fell"),
    ("the mean rose", "the mean fell"),
    ("the spread widened", "the spread narrowed"),
    ("the shape changed", "the shape changed"),
    ("the median rose", "the median fell"),
    ("the upper tail grew", "the upper tail shrank"),
    ("the far upper tail grew", "the far upper tail shrank"),
    ("the lower tail grew", "the lower tail shrank"),
    ("the shape changed", "the shape changed"),
)
FIXED, BINS = 8, 8


@njit(cache=True)
def fixed_witnesses(score: float, rank: float) -> tuple[float, ...]:
    return (
        rank - 0.5,
        score - 0.5,
        math.cos(2 * math.pi * rank) / 2,
        math.cos(3 * math.pi * rank) / 2,
        (rank > 0.5) - 0.5,
        (rank > 0.9) - 0.5,
        (rank > 0.98) - 0.5,
        (rank < 0.1) - 0.5,
    )


@njit(cache=True, inline="always")
def _excess(counts: NDArray, bin_: int) -> float:
    """How much more often the audited model fell into a bin of ranks, shrunk towards 0."""
    return (counts[1, bin_] - counts[0, bin_]) / (counts[1, bin_] + counts[0, bin_] + 10)


@njit(cache=True)
def _observe(pairs: NDArray, pools: NDArray, counts: NDArray, gaps: NDArray) -> None:
    done = len(pools) // 2 - len(pairs)
    for stream in range(pairs.shape[2]):
        pool, seen = pools[:, stream], counts[stream]
        for index in range(len(pairs)):
            x, y, earlier = pairs[index, 0, stream], pairs[index, 1, stream], 2 * (done + index)
            x_rank, y_rank = mid_rank(pool, earlier, x), mid_rank(pool, earlier, y)
            on_x, on_y = fixed_witnesses(x, x_rank), fixed_witnesses(y, y_rank)
            for witness in range(FIXED):
                gaps[index, stream, witness] = on_y[witness] - on_x[witness]

            x_bin, y_bin, largest = int(BINS * x_rank), int(BINS * y_rank), 0.0
            for bin_ in range(BINS):
                largest = max(largest, abs(_excess(seen, bin_)))
            learned = _excess(seen, y_bin) - _excess(seen, x_bin)
            gaps[index, stream, FIXED] = learned / (2 * largest) if largest else 0.0

            seen[0, x_bin] += 1
            seen[1, y_bin] += 1
            insert(pool, earlier, x)
            insert(pool, earlier + 1, y)


def streams_of(pairs: NDArray) -> NDArray:
    """Each dimension of the scores and, if there are several, their mean.

    The mean shows a small change in all of them, and a change in how they go together.
    """
    dimensions = pairs.shape[2]
    if dimensions == 1:
        return pairs
    return np.dstack([pairs, sum(pairs[:, :, own] for own in range(dimensions)) / dimensions])


class Witnesses:
    r"""The gaps $\Delta = \phi(\text{audited}) - \phi(\text{baseline})$ of all pairs so far."""

    def __init__(self, dimensions: int) -> None:
        streams = dimensions + (dimensions > 1)
        self._pools, self._gaps = Rows(streams), Rows(streams, len(MEANINGS))
        self._counts = np.zeros((streams, 2, BINS))

    @property
    def gaps(self) -> NDArray:
        """Shape `(pairs, witnesses)`: those of the first stream, then of the second, and so on."""
        return self._gaps.array.reshape(-1, len(self._counts) * len(MEANINGS))

    def observe(self, pairs: NDArray) -> NDArray:
        """Take pairs of shape `(n, 2, dimensions)`, and return their gaps."""
        self._pools.extend(2 * len(pairs))
        new = self._gaps.extend(len(pairs))
        _observe(streams_of(pairs), self._pools.array, self._counts, new)
        return new.reshape(len(pairs), -1)
