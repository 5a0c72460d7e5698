"""The paper's schedules for the block's size, and its rules for checking and giving up."""

import math
from bisect import bisect_left
from collections.abc import Sequence

from .search import Gain

PATIENCE = 25  # The iterations after which a search that sees no score at all gives up.


def block_by_probability(score: float, *, largest: int, remote: bool) -> int:
    """Halve the block when the best log-probability passes each of two cuts."""
    cuts = (0.1, 0.5) if remote else (0.01, 0.1)
    return max(1, largest >> sum(score > math.log(cut) for cut in cuts))


def block_by_iteration(step: int, *, largest: int) -> int:
    """Halve the block after the iterations 10, 25, 50, 100 and 500."""
    return max(1, largest >> bisect_left((10, 25, 50, 100, 500), step))


def is_worth_checking(trace: Sequence[Gain], steps: int, *, remote: bool) -> bool:
    """Whether the probability is high, or, on a local model, is fair and has stopped rising."""
    probability = math.exp(trace[-1].score)
    if remote or probability > 0.1:
        return probability > (0.4 if remote else 0.1)
    earlier = [gain.score for gain in trace if gain.step <= steps - 750]
    return probability > 0.02 and bool(earlier) and probability - math.exp(earlier[-1]) < 0.01
