"""The bettor that needs no training."""

from bisect import bisect_left

import numpy as np
from numpy.typing import NDArray

from .._math.bets import Wealth
from .._math.horizon import block_sums, horizons
from .._math.witnesses import BINS, MEANINGS, bets_made, fill_gaps, streams_of
from .growing_array import GrowingArray
from .validate import Direction

_STEPS = 10_000  # The lower bound is a multiple of one over this.
_STRIDE = 4096  # Pairs to bet on between two checks of the threshold.


class Witnesses:
    r"""The gaps $\Delta = \phi(\text{audited}) - \phi(\text{baseline})$ of all pairs so far.

    Attributes:
        bets: Which witnesses and signs are bet on, as booleans.
        is_mirrored: They see one minus each score, so that a fall is found as well as a rise.
    """

    def __init__(self, dimensions: int, direction: Direction) -> None:
        streams = dimensions + (dimensions > 1)
        self.bets = bets_made(streams * len(MEANINGS), one_sided=direction != "both")
        self.is_mirrored = direction == "down"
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
        streams = streams_of(1 - pairs if self.is_mirrored else pairs)
        fill_gaps(streams, self._pools.array, self._counts, new)
        return new.reshape(len(pairs), -1)


class MixtureBettor:
    """Bets on each pair as it comes. It stores no state, as all of it follows from the pairs."""

    def __init__(self, dimensions: int, epsilon: float, direction: Direction) -> None:
        self.witnesses = Witnesses(dimensions, direction)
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
        ends = np.full(len(self.witnesses.bets), len(self.witnesses.gaps))
        if self._reaches(self._next_step, threshold, ends):
            self._search(threshold)
        return self._rejected_step / _STEPS

    @property
    def by_bet(self) -> NDArray:
        """As for `Wealth`."""
        return self._wealth.by_bet

    def state(self) -> dict[str, NDArray]:
        return {}

    def restore(self, pairs: NDArray, state: dict[str, NDArray]) -> NDArray:
        """Return the log wealth after each pair."""
        return self.bet(pairs)

    def _new_wealth(self, epsilon: float) -> Wealth:
        return Wealth(self.witnesses.bets, epsilon)

    def _search(self, threshold: float) -> None:
        """Find the last step that is rejected, downwards from the first that surely is not."""
        sums = block_sums(self.witnesses.gaps)

        def ends(step: int) -> NDArray:
            return horizons(sums, self.witnesses.bets, step / _STEPS, threshold)

        low, jump = self._rejected_step + 1, 1
        high = bisect_left(range(_STEPS), True, low + 1, key=lambda step: not ends(step).any())
        while high - low > 1:
            step, jump = max(high - jump, (low + high) // 2), 2 * jump
            if self._reaches(self._new_wealth(step / _STEPS), threshold, ends(step)):
                low = step
            else:
                high = step
        self._rejected_step, self._next_step = low, None

    def _reaches(self, wealth: Wealth, threshold: float, ends: NDArray) -> bool:
        """Bet on, with each witness until it has passed its end."""
        while len(witnesses := np.flatnonzero(ends.clip(max=self._wealth.pairs) > wealth.pairs)):
            gaps = self.witnesses.gaps[wealth.pairs : min(wealth.pairs + _STRIDE, ends.max())]
            if np.max(wealth.bet(gaps, witnesses)) >= threshold:
                return True
        return False
