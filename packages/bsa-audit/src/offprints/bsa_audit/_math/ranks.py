"""A score's rank among all earlier ones, without a pass over them.

The earlier scores lie in sorted runs, longest first: one for each binary digit of their number from
`_MIN_RUN` up, and one for the rest.
"""

from numba import njit
from numpy.typing import NDArray

TIE = 1e-6  # Scores this close may differ only by rounding, as to float32 or to six decimals.
_MIN_RUN = 64


@njit(cache=True)
def mid_rank(pool: NDArray, count: int, score: float) -> float:
    """A score's rank from 0 to 1 among the pool's first `count`, with ties counted as half.

    It is (scores below + scores at or below + 1) / (2 count + 2). A score within `TIE` is equal.
    """
    places, end = 1, count
    while end:
        start = end - end % _MIN_RUN if end % _MIN_RUN else end & (end - 1)
        below = _bisect(pool, start, end, score - TIE, False)
        is_tied = below < end and pool[below] <= score + TIE
        at_or_below = _bisect(pool, below, end, score + TIE, True) if is_tied else below
        places += below + at_or_below - 2 * start
        end = start
    return places / (2 * count + 2)


@njit(cache=True)
def insert(pool: NDArray, count: int, score: float) -> None:
    """Add a score to the first `count`. Runs of equal length merge, as in a binary carry."""
    place = count
    while place % _MIN_RUN and pool[place - 1] > score:
        pool[place] = pool[place - 1]
        place -= 1
    pool[place] = score
    end, length = count + 1, _MIN_RUN
    while end % (2 * length) == 0:
        _merge(pool[end - 2 * length : end])
        length *= 2


@njit(cache=True)
def _merge(runs: NDArray) -> None:
    """Sort an array whose halves are sorted."""
    first = runs[: len(runs) // 2].copy()
    left, right = 0, len(first)
    while left < len(first):
        write = left + right - len(first)
        if right < len(runs) and runs[right] < first[left]:
            runs[write], right = runs[right], right + 1
        else:
            runs[write], left = first[left], left + 1


@njit(cache=True)
def _bisect(pool: NDArray, low: int, high: int, score: float, right: bool) -> int:
    while low < high:
        middle = (low + high) // 2
        if pool[middle] < score or (right and pool[middle] == score):
            low = middle + 1
        else:
            high = middle
    return low
