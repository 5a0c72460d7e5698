r"""The consistent tolerance bet, on every witness, with either sign and at six stakes.

$$ 1 + \lambda (\pm\Delta - \varepsilon), \qquad \lambda = c / (1 + \varepsilon), \quad 0 < c < 1 $$

Its mean is at most 1 if $|E \Delta| \le \varepsilon$, and a small stake gains if not. A mean of
such wealths is a wealth too.
"""

import math

import numpy as np
from numba import njit
from numpy.typing import NDArray

STAKES = np.array([0.05, 0.1, 0.2, 0.4, 0.7, 0.95])
_BLOCK = 32  # Factors that are multiplied before a logarithm is taken. They cannot underflow.


def log_factors(gaps: NDArray, epsilon: float) -> NDArray:
    """From one witness's gaps, shape `(n,)`, to `(n, stakes, signs)`."""
    gains = np.stack([gaps, -gaps], axis=-1) - epsilon
    return np.log1p(STAKES[:, None] / (1 + epsilon) * gains[:, None])


class Wealth:
    """The mean wealth of all the bets, each of which starts at 1."""

    def __init__(self, witnesses: int, epsilon: float) -> None:
        self.epsilon, self.pairs = epsilon, 0
        # Each bet's log wealth at the start of the block, its wealth then over the richest's, and
        # its product of factors since.
        self._books = np.ones((3, witnesses, len(STAKES), 2))
        self._books[0] = 0

    @property
    def by_bet(self) -> NDArray:
        """The log wealth of each, shape `(witnesses, stakes, signs)`."""
        return self._books[0] + np.log(self._books[2])

    def bet(self, gaps: NDArray) -> NDArray:
        """The log wealth after each of the next pairs."""
        path = _bet(gaps, self.epsilon, self.pairs, self._books)
        self.pairs += len(gaps)
        return path


@njit(cache=True)
def _bet(gaps: NDArray, epsilon: float, done: int, books: NDArray) -> NDArray:
    banked, shares, products = books[0], books[1], books[2]
    path, richest, stakes = np.empty(len(gaps)), banked.max(), STAKES / (1 + epsilon)
    for index in range(len(gaps)):
        total = 0.0
        for witness in range(gaps.shape[1]):
            gap = gaps[index, witness]
            for stake in range(len(STAKES)):
                up = products[witness, stake, 0] * (1 + stakes[stake] * (gap - epsilon))
                down = products[witness, stake, 1] * (1 + stakes[stake] * (-gap - epsilon))
                products[witness, stake, 0], products[witness, stake, 1] = up, down
                total += shares[witness, stake, 0] * up + shares[witness, stake, 1] * down
        path[index] = richest + math.log(total / banked.size)
        if (done + index + 1) % _BLOCK == 0:
            richest = _bank(banked.reshape(-1), shares.reshape(-1), products.reshape(-1))
    return path


@njit(cache=True)
def _bank(banked: NDArray, shares: NDArray, products: NDArray) -> float:
    for bet in range(len(banked)):
        banked[bet] += math.log(products[bet])
        products[bet] = 1.0
    richest = banked.max()
    for bet in range(len(banked)):
        # Below that it cannot count within a block, and subnormal numbers are slow.
        shares[bet] = math.exp(banked[bet] - richest) if banked[bet] > richest - 400 else 0.0
    return richest


@njit(cache=True)
def detect(gaps: NDArray, epsilon: float, sums: NDArray) -> NDArray:
    r"""The log of the mean of $R_t = (R_{t-1} + 1) \times \text{factor}$ after each pair.

    $R_t$ is the wealth of a bet that is opened anew at every pair. `sums` holds the $R$, in the
    shape `(witnesses, stakes, signs)`, and is updated.
    """
    path, stakes = np.empty(len(gaps)), STAKES / (1 + epsilon)
    for index in range(len(gaps)):
        total = 0.0
        for witness in range(gaps.shape[1]):
            for stake in range(len(STAKES)):
                for sign in range(2):
                    factor = 1 + stakes[stake] * ((1 - 2 * sign) * gaps[index, witness] - epsilon)
                    own = min((sums[witness, stake, sign] + 1) * factor, 1e300)
                    sums[witness, stake, sign] = own
                    total += own
        path[index] = math.log(total / sums.size)
    return path
