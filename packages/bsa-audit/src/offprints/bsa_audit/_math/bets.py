r"""The mixture's bets: one for every witness, sign and stake. Each pair multiplies its wealth by

$$ 1 + \lambda (\pm\Delta - \varepsilon), \qquad \lambda = c / (1 + \varepsilon), \quad 0 < c < 1 $$

where $\Delta$ is the witness's gap between the two scores, and $c$ the stake. This factor's mean is
at most 1 if $|E \Delta| \le \varepsilon$, so each wealth is a supermartingale, and so is their
average. If $|E \Delta|$ is larger, the wealth of a small enough stake grows.
"""

import math

import numpy as np
from numba import njit
from numpy.typing import NDArray

STAKES = np.array([0.05, 0.1, 0.2, 0.4, 0.7, 0.95])
_BLOCK = 128  # Factors that are multiplied before a logarithm is taken. They cannot underflow.


def log_factors(gaps: NDArray, epsilon: float) -> NDArray:
    """The log of each bet's factor, shape `(n, stakes, signs)`, from one witness's `(n,)` gaps."""
    gains = np.stack([gaps, -gaps], axis=-1) - epsilon
    return np.log1p(STAKES[:, None] / (1 + epsilon) * gains[:, None])


class Wealth:
    """The mean wealth of the `bets`, booleans of shape `(witnesses, signs)`. Each starts at 1."""

    def __init__(self, bets: NDArray, epsilon: float) -> None:
        self.epsilon, self.pairs = epsilon, 0
        self._witnesses = np.flatnonzero(bets.any(axis=1))
        self._count = int(bets.sum()) * len(STAKES)
        # Three numbers for each bet: its log wealth at the start of the current block of pairs,
        # its wealth then as a share of the richest bet's, and the product of its factors since.
        self._accounts = np.ones((3, 2, len(bets), len(STAKES)))
        self._accounts[0] = np.where(bets, 0, -np.inf).T[:, :, None]
        self._accounts[1] = bets.T[:, :, None]

    @property
    def by_bet(self) -> NDArray:
        """Each bet's log wealth, shape `(witnesses, stakes, signs)`. It is -inf if not made."""
        return np.moveaxis(self._accounts[0] + np.log(self._accounts[2]), 0, -1)

    def bet(self, gaps: NDArray, witnesses: NDArray | None = None) -> NDArray:
        """The log wealth after each of the next pairs. Only these `witnesses` move, if given."""
        witnesses = self._witnesses if witnesses is None else witnesses
        path = _bet(gaps, witnesses, self.epsilon, self.pairs, self._accounts, self._count)
        self.pairs += len(gaps)
        return path


@njit(cache=True)
def _bet(
    gaps: NDArray, witnesses: NDArray, epsilon: float, done: int, accounts: NDArray, count: int
) -> NDArray:
    log_wealth, shares, products = accounts[0], accounts[1], accounts[2]
    path, richest, stakes = np.empty(len(gaps)), log_wealth.max(), STAKES / (1 + epsilon)
    for index in range(len(gaps)):
        total = 0.0
        for witness in witnesses:
            gap, subtotal = gaps[index, witness], 0.0
            for stake in range(len(STAKES)):
                up = products[0, witness, stake] * (1 + stakes[stake] * (gap - epsilon))
                down = products[1, witness, stake] * (1 + stakes[stake] * (-gap - epsilon))
                products[0, witness, stake], products[1, witness, stake] = up, down
                subtotal += shares[0, witness, stake] * up + shares[1, witness, stake] * down
            total += subtotal
        path[index] = richest + math.log(total / count)
        if (done + index + 1) % _BLOCK == 0:
            richest = _end_block(log_wealth.reshape(-1), shares.reshape(-1), products.reshape(-1))
    return path


@njit(cache=True)
def _end_block(log_wealth: NDArray, shares: NDArray, products: NDArray) -> float:
    """End a block: move the products into the log wealths, and return the largest of those."""
    for bet in range(len(log_wealth)):
        log_wealth[bet] += math.log(products[bet])
        products[bet] = 1.0
    richest = log_wealth.max()
    for bet in range(len(log_wealth)):
        # A bet this far behind cannot catch up within a block, and subnormal numbers are slow.
        shares[bet] = (
            math.exp(log_wealth[bet] - richest) if log_wealth[bet] > richest - 520 else 0.0
        )
    return richest


@njit(cache=True)
def shiryaev_roberts(gaps: NDArray, bets: NDArray, epsilon: float, sums: NDArray) -> NDArray:
    r"""The log of the mean of $R_t = (R_{t-1} + 1) \times \text{factor}$ after each pair.

    $R_t$ is the Shiryaev-Roberts statistic: the total wealth of bets that start at every pair so
    far. `sums` holds the $R$, in the shape `(witnesses, stakes, signs)`, and is updated in place.
    """
    path, stakes, count = np.empty(len(gaps)), STAKES / (1 + epsilon), bets.sum() * len(STAKES)
    for index in range(len(gaps)):
        total = 0.0
        for witness in range(gaps.shape[1]):
            for stake in range(len(STAKES)):
                for sign in range(2):
                    factor = 1 + stakes[stake] * ((1 - 2 * sign) * gaps[index, witness] - epsilon)
                    wealth = min((sums[witness, stake, sign] + 1) * factor, 1e300)
                    sums[witness, stake, sign] = wealth
                    total += wealth * bets[witness, sign]
        path[index] = math.log(total / count)
    return path


def likeliest_start(gaps: NDArray, bets: NDArray, epsilon: float) -> int:
    """The pair, from 0, from which some bet would have gained most by the end."""
    best = np.full(len(gaps), -np.inf)
    for witness_gaps, signs in zip(gaps.T, bets, strict=True):
        gains = log_factors(witness_gaps[::-1], epsilon).cumsum(axis=0)
        best = np.maximum(best, gains.max(axis=(1, 2), where=signs, initial=-np.inf))
    return len(gaps) - 1 - int(best.argmax())
