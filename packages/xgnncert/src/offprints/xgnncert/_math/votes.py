"""From each hybrid's scores to its votes, and from all votes to the explanation."""

import numpy as np
from numpy.typing import NDArray

from .partition import BoolArray, IntArray, floor_share


def votes_per_hybrid(held: BoolArray, share: float) -> IntArray:
    r"""How many votes each hybrid casts, ties apart: $\max(1, \lfloor \gamma |E_i| \rfloor)$."""
    sizes = held.sum(axis=1)
    return np.minimum(sizes, np.maximum(1, floor_share(share, sizes)))


def cast_votes(scores: NDArray[np.floating], held: BoolArray, share: float) -> BoolArray:
    r"""Each hybrid votes for its best-scored pairs, and for any that tie with the last of them.

    Args:
        scores: Shape `(hybrids, pairs)`. Only those of held pairs are read.
        held: The pairs in each hybrid, of the same shape.
        share: $\gamma$.

    Returns:
        $B$, of the same shape.
    """
    if held.size == 0:
        return held
    ascending = np.sort(np.where(held, scores, -np.inf), axis=1)
    threshold = ascending[np.arange(len(held)), -votes_per_hybrid(held, share)]
    return held & (scores >= threshold[:, None])


def top_edges(totals: NDArray[np.number], edges: IntArray, k: int) -> IntArray:
    """The `k` best of the sorted `edges`, best first. A tie goes to the smaller pair."""
    return edges[np.argsort(-totals[edges], kind="stable")[:k]]
