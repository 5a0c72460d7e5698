r"""Nine witnesses that need no training. Each is a function $\phi$ of a score, within ±1/2.

They use a score's mid-rank $u$ among the scores of *earlier* pairs only. Looking at the current
pair or a later one would void the guarantee.
"""

import math

import numpy as np
from numba import njit
from numpy.typing import NDArray

from .ranks import insert, mid_rank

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
# A one-sided test's bets, and what each means if the scores are turned upside down.
MIRRORED = {
    "the scores rose": "the scores fell",
    "the mean rose": "the mean fell",
    "the median rose": "the median fell",
    "the upper tail grew": "the lower tail grew",
    "the far upper tail grew": "the far lower tail grew",
}
FIXED = 8  # The number of fixed witnesses. The ninth is learned.
BINS = 8  # The bins of ranks in which the learned witness counts.


@njit(cache=True)
def fixed_witnesses(score: float, rank: float) -> tuple[float, ...]:
    """The eight witnesses that learn nothing, in the order of `MEANINGS`."""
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
def fill_gaps(pairs: NDArray, pools: NDArray, counts: NDArray, gaps: NDArray) -> None:
    """Compute each witness's gap on new pairs, and add the pairs to the running state in place.

    Args:
        pairs: The new ones, shape `(n, 2, streams)`.
        pools: Each stream's earlier scores, as `insert` keeps them, and then room for the new ones.
        counts: How often each model fell into each bin of ranks, shape `(streams, 2, BINS)`.
        gaps: The output, shape `(n, streams, witnesses)`.
    """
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


def bets_made(witnesses: int, *, one_sided: bool) -> NDArray:
    """Which bets a test makes, as booleans of shape `(witnesses, signs)`.

    A one-sided test bets only on a rise, of the scores as a whole or of their upper end. Those
    witnesses rise with the score, so no bet gains on average while all quantiles fall.
    """
    bets = [[not one_sided or meaning in MIRRORED for meaning in pair] for pair in MEANINGS]
    return np.resize(bets, (witnesses, 2))


def streams_of(pairs: NDArray) -> NDArray:
    """Each dimension of the scores and, if there are several, their mean.

    The mean shows a small change in all of them, and a change in how they go together.
    """
    dimensions = pairs.shape[2]
    if dimensions == 1:
        return pairs
    total = sum(pairs[:, :, dimension] for dimension in range(dimensions))
    return np.dstack([pairs, total / dimensions])
