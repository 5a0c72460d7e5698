"""Describe a shift in words, by the bet that gained most from it."""

import numpy as np
from numpy.typing import NDArray

from .._math.bets import Wealth
from .._math.witnesses import FIXED, MEANINGS
from .result import Change

_EXAMPLES = 5


def describe_change(pairs: NDArray, gaps: NDArray, epsilon: float, start: int = 0) -> Change:
    """What the bets gained most on, from the pair `start` on. `gaps` are `Witnesses.gaps`."""
    gaps = gaps[start:]
    wealth = Wealth(gaps.shape[1], epsilon)
    wealth.bet(gaps)
    log_wealth = wealth.by_bet
    # The learned witness gives only a vague description, so it must gain twice as much to win.
    learned = log_wealth[FIXED :: len(MEANINGS)]
    learned -= np.abs(learned) / 2
    witness, _, sign = np.unravel_index(log_wealth.argmax(), log_wealth.shape)
    stream, kind = divmod(int(witness), len(MEANINGS))
    is_mean = stream == pairs.shape[2]
    scores = pairs[start:].mean(axis=2) if is_mean else pairs[start:, :, stream]
    gains = (1 - 2 * sign) * gaps[:, witness]
    ranked = np.lexsort((-np.abs(scores[:, 1] - scores[:, 0]), -gains))[:_EXAMPLES]
    meaning = MEANINGS[kind][sign]
    if len(np.unique(scores)) == 2:  # Two values have no shape, only a rate.
        meaning = "the rate rose" if np.diff(scores.mean(axis=0)) > 0 else "the rate fell"
    return Change(
        meaning,
        None if is_mean or pairs.shape[2] == 1 else stream,
        tuple(start + int(index) for index in ranked if gains[index] > 0),
        *scores.mean(axis=0).tolist(),
    )
