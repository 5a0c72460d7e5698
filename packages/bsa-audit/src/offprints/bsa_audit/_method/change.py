"""Describe a shift in words, by the bet that gained most from it."""

import numpy as np
from numpy.typing import NDArray

from .._math.bets import Wealth
from .._math.witnesses import FIXED, MEANINGS, MIRRORED
from .mixture import Witnesses
from .result import Change

_EXAMPLES = 5
_CLEAR_GAIN = 1.0  # In log wealth.


def describe_change(
    pairs: NDArray,
    witnesses: Witnesses,
    epsilon: float,
    start: int,
    alarm: int,
    final: NDArray | None = None,
) -> Change:
    """The change that raised the alarm.

    Later pairs sharpen the description, but only if the bet that they favour had clearly gained by
    the alarm too. Otherwise they show another change, and are left out.

    Args:
        start: The index of the first pair to describe.
        alarm: The number of pairs at the alarm.
        final: `Wealth.by_bet` after all pairs.
    """
    wealth = Wealth(witnesses.bets, epsilon)
    wealth.bet(witnesses.gaps[start:alarm])
    (witness, sign), end = _richest(wealth.by_bet), alarm
    if final is not None:
        later, later_sign = _richest(final)
        if wealth.by_bet[later, :, later_sign].max() >= _CLEAR_GAIN:
            witness, sign, end = later, later_sign, len(pairs)

    stream, kind = divmod(witness, len(MEANINGS))
    is_mean = stream == pairs.shape[2]
    scores = pairs[start:end].mean(axis=2) if is_mean else pairs[start:end, :, stream]
    meaning = MEANINGS[kind][sign]
    if witnesses.is_mirrored:
        meaning = MIRRORED[meaning]
    if len(np.unique(scores.round(5))) == 2:  # Two values have no shape, only a rate.
        rises = scores[:, 1] - scores[:, 0]
        if (rose := rises[: alarm - start].sum() > 0) != (rises.sum() > 0):
            return describe_change(pairs, witnesses, epsilon, start, alarm)
        meaning = "the rate rose" if rose else "the rate fell"
    examples = _best_paying((1 - 2 * sign) * witnesses.gaps[start:end, witness], scores)
    return Change(
        meaning,
        None if is_mean or pairs.shape[2] == 1 else stream,
        tuple((start + examples).tolist()),
        float(scores[:, 0].mean()),
        float(scores[:, 1].mean()),
    )


def _richest(log_wealth: NDArray) -> tuple[int, int]:
    """The witness and sign of the richest bet."""
    # The learned witness gives only a vague description, so it must gain twice as much to win.
    log_wealth = log_wealth.copy()
    learned = log_wealth[FIXED :: len(MEANINGS)]
    learned -= np.abs(learned) / 2
    witness, _, sign = np.unravel_index(log_wealth.argmax(), log_wealth.shape)
    return int(witness), int(sign)


def _best_paying(gains: NDArray, scores: NDArray) -> NDArray:
    """The pairs with the largest gains and, among equals, the largest differences."""
    least = np.sort(gains)[-_EXAMPLES:][0]
    rows = np.flatnonzero((gains >= least) & (gains > 0))
    sizes = np.abs(scores[rows, 1] - scores[rows, 0])
    return rows[np.lexsort((-sizes, -gains[rows]))[:_EXAMPLES]]
