"""The bettor that needs no training."""

import numpy as np
from numpy.typing import NDArray

from .._math.bets import Wealth
from .._math.witnesses import BINS, MEANINGS, fill_gaps, streams_of
from .growing_array import GrowingArray

_STEPS = 10_000  # The lower bound is a multiple of one over this.
_STRIDE = 4096  # Pairs to bet on between two checks of the threshold.


class Witnesses:
    r"""The gaps $\Delta = \phi(\text{audited}) - \phi(\text{baseline})$ of all pairs so far."""

    def __init__(self, dimensions: int) -> None:
        streams = dimensions + (dimensions > 1)
        self._pools, self._gaps = GrowingArray(streams), GrowingArray(streams, len(MEANINGS))
        self._counts = np.zeros((streams, 2, BINS))

    @property
    def gaps(self) -> NDArray:
        """Shape `(pairs, witnesses)`: those of the first stream, then of the second, and so on."""
        return self._gaps.array.reshape(-1, len(self._counts) * len(MEANINGS))

    def observe(self, pairs: NDArray) -> NDArray:
        """Take pairs of shape `(n, 2, dimensions)`, and return their gaps."""
        self._pools.extend(2 * len(pairs))
        new = self._gaps.extend(len(pairs))
        fill_gaps(streams_of(pairs), self._pools.array, self._counts, new)
        return new.reshape(len(pairs), -1)


class MixtureBettor:
    """Bets on each pair as it comes. It stores no state, as all of it follows from the pairs."""

    def __init__(self, dimensions: int, epsilon: float) -> None:
        self.witnesses = Witnesses(dimensions)
        self._wealth = self._new_wealth(epsilon)
        self._rejected_step = 0
        self._next_step: Wealth | None = None

    def bet(self, pairs: NDArray) -> NDArray:
        """Given all pairs so far, return the log wealth after each of the new ones."""
        return self._wealth.bet(self.witnesses.observe(pairs[self._wealth.pairs :]))

    def lower_bound(self, threshold: float) -> float:
        """The largest ε whose log wealth has reached the threshold. Wealth falls as ε grows."""
        # Keeping the next ε's wealth up to date makes it cheap to ask after every pair.
        self._next_step = self._next_step or self._new_wealth((self._rejected_step + 1) / _STEPS)
        if self._reaches(self._next_step, threshold):
            low, high, self._next_step = self._rejected_step + 1, _STEPS, None
            while high - low > 1:
                middle = (low + high) // 2
                if self._reaches(wealth := self._new_wealth(middle / _STEPS), threshold):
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

    def _new_wealth(self, epsilon: float) -> Wealth:
        return Wealth(self.witnesses.gaps.shape[1], epsilon)

    def _reaches(self, wealth: Wealth, threshold: float) -> bool:
        while len(gaps := self.witnesses.gaps[wealth.pairs : wealth.pairs + _STRIDE]):
            if np.max(wealth.bet(gaps)) >= threshold:
                return True
        return False
