"""The nearest whole counts that respect the order."""

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, sparse


def nearest_consistent(values: NDArray, pairs: list[tuple[int, int]]) -> NDArray:
    r"""Isotonic regression over the integers.

    $$ \arg\min_x \|x - y\|_2 \quad \text{with} \quad 0 \le x_u \le x_v \text{ for each pair} $$

    The elements with $x \ge t$ are the upward-closed set with the greatest sum of $y - t + 1/2$.
    So all $x$ are found together by bisection, with one linear programme a round.

    Args:
        values: The $y$, whole numbers.
        pairs: The edges $(u, v)$ of the Hasse diagram.
    """
    edges = np.array(pairs, dtype=int).reshape(-1, 2)
    if ((clipped := values.clip(0))[edges[:, 0]] <= clipped[edges[:, 1]]).all():
        return clipped
    low, high = np.zeros_like(values), np.full_like(values, max(values.max(), 0))
    while (is_undecided := low < high).any():
        middle = (low + high + 1) // 2
        # Elements that an earlier round has parted are in order already.
        edges = edges[low[edges[:, 0]] == low[edges[:, 1]]]
        reaches = _heaviest_up_set(np.where(is_undecided, values - middle + 0.5, 0), edges)
        low = np.where(is_undecided & reaches, middle, low)
        high = np.where(is_undecided & ~reaches, middle - 1, high)
    return low


def _heaviest_up_set(weights: NDArray, edges: NDArray) -> NDArray:
    """The mask of the upward-closed set with the largest total weight."""
    rows = np.repeat(np.arange(len(edges)), 2)
    signs = np.tile([1.0, -1.0], len(edges))
    matrix = sparse.csr_array((signs, (rows, edges.ravel())), shape=(len(edges), len(weights)))
    # The matrix is totally unimodular, so the simplex method ends on zeros and ones.
    answer = optimize.linprog(
        -weights, A_ub=matrix, b_ub=np.zeros(len(edges)), bounds=(0, 1), method="highs-ds"
    )
    return answer.x > 0.5
