r"""The last pair at which any bet could reach a threshold, found without betting on each pair.

A bet with the stake $c$ multiplies its wealth by $1 + z$, where $z \le c$. So

$$ \log(1 + z) \le z - z^2 / 2 + z^3 / 3 \le z - (1/2 - c/3) z^2 $$

and the sums of the gaps and of their squares bound its log wealth from above, for every ε.
"""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from .bets import STAKES

_BLOCK = 128
_NEGLIGIBLE = 40  # A log wealth this far below the threshold is lost in float64's rounding.


@njit(cache=True)
def block_sums(gaps: NDArray) -> NDArray:
    """For each block of pairs and each witness, four numbers about its gaps.

    They are the highest running sum, the lowest, the whole sum, and the sum of squares.
    """
    sums = np.zeros((-(-len(gaps) // _BLOCK), gaps.shape[1], 4))
    for index in range(len(gaps)):
        for witness in range(gaps.shape[1]):
            gap, block = gaps[index, witness], index // _BLOCK
            total = sums[block, witness, 2] + gap
            sums[block, witness, 0] = max(sums[block, witness, 0], total)
            sums[block, witness, 1] = min(sums[block, witness, 1], total)
            sums[block, witness, 2] = total
            sums[block, witness, 3] += gap * gap
    return sums


@njit(cache=True)
def horizons(sums: NDArray, bets: NDArray, epsilon: float, threshold: float) -> NDArray:
    """For each witness, the pairs after which it cannot help the log wealth to the threshold."""
    ends, highest = np.zeros(len(bets), np.int64), np.empty(len(bets))
    log_wealth = np.zeros((len(bets), 2, len(STAKES)))
    stakes, curvatures = STAKES / (1 + epsilon), 1 / 2 - STAKES / 3
    for block in range(len(sums)):
        highest[:] = -np.inf
        for witness in range(len(bets)):
            for side in range(2):
                if not bets[witness, side]:
                    continue
                sign = 1 - 2 * side
                peak, total = sign * sums[block, witness, side], sign * sums[block, witness, 2]
                gain = total - _BLOCK * epsilon
                squares = sums[block, witness, 3] - 2 * epsilon * total + _BLOCK * epsilon**2
                for index in range(len(STAKES)):
                    stake = stakes[index]
                    before = log_wealth[witness, side, index]
                    highest[witness] = max(highest[witness], before + stake * peak)
                    growth = stake * gain - curvatures[index] * stake**2 * squares
                    log_wealth[witness, side, index] = before + growth
        if highest.max() >= threshold:
            ends[highest >= threshold - _NEGLIGIBLE] = (block + 1) * _BLOCK
    return ends
