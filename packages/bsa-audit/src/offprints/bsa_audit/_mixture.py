"""The bettor that needs no training."""

import numpy as np
from numpy.typing import NDArray

from ._bets import Wealth
from ._witnesses import Witnesses

_STEPS = 10_000  # The lower bound is a multiple of one over this.
_STRIDE = 4096


class MixtureBettor:
    """It bets on each pair as it comes. Its whole state follows from the pairs."""

    def __init__(self, dimensions: int, epsilon: float) -> None:
        self._witnesses = Witnesses(dimensions)
        self._wealth = self._opened(epsilon)
        self._rejected_step = 0
        self._next_step: Wealth | None = None

    def bet(self, pairs: NDArray) -> NDArray:
        """Given all pairs so far, return the log wealth after each of the new ones."""
        return self._wealth.bet(self._witnesses.observe(pairs[self._wealth.pairs :]))

    def lower_bound(self, threshold: float) -> float:
        """The largest ε whose log wealth has reached the threshold. Wealth falls as ε grows."""
        # Keeping the next ε's wealth up to date makes it cheap to ask after every pair.
        self._next_step = self._next_step or self._opened((self._rejected_step + 1) / _STEPS)
        if self._reaches(self._next_step, threshold):
            low, high, self._next_step = self._rejected_step + 1, _STEPS, None
            while high - low > 1:
                middle = (low + high) // 2
                if self._reaches(wealth := self._opened(middle / _STEPS), threshold):
                    low = middle
                else:
                    high, self._next_step = middle, wealth
            self._rejected_step = low
        return self._rejected_step / _STEPS

    def state(self) -> dict[str, NDArray]:
        return {}

    def restore(self, pairs: NDArray, state: dict[str, NDArray]) -> NDArray:
        """Return the log wealth after each pair."""
        return self.bet(pairs)

    def _opened(self, epsilon: float) -> Wealth:
        return Wealth(self._witnesses.gaps.shape[1], epsilon)

    def _reaches(self, wealth: Wealth, threshold: float) -> bool:
        while len(gaps := self._witnesses.gaps[wealth.pairs : wealth.pairs + _STRIDE]):
            if np.max(wealth.bet(gaps)) >= threshold:
                return True
        return False
