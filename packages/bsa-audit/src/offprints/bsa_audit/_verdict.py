"""What an audit or a monitor has found, and what changed."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from offprints.shared.exports import public

from ._bets import Wealth, log_factors
from ._scores import Bettor
from ._witnesses import FIXED, MEANINGS, Witnesses

_EXAMPLES = 5


@public
@dataclass(frozen=True)
class Change:
    """The richest of the mixture's bets. It is a lead to follow, and no test of its own.

    Attributes:
        description: Such as "the upper tail grew", of the audited model against the baseline.
        dimension: The one that shows it, from 0. None if there is only one, or it is their mean.
        examples: The pairs that paid most, from 0.
        baseline_mean: Of that dimension.
        audited_mean: The same.
    """

    description: str
    dimension: int | None
    examples: tuple[int, ...]
    baseline_mean: float
    audited_mean: float

    def __str__(self) -> str:
        where = "" if self.dimension is None else f" in dimension {self.dimension}"
        means = f"mean {self.baseline_mean:.3g} to {self.audited_mean:.3g}"
        return f"{self.description}{where} ({means})"


@public
@dataclass(frozen=True)
class Verdict:
    """An audit so far. `Audit` explains the fields; `change` is None unless it has rejected."""

    rejected: bool
    rejected_at: int | None
    pairs: int
    p_value: float
    log_wealth: float
    lower_bound: float
    epsilon: float
    alpha: float
    bettor: Bettor
    change: Change | None

    def __str__(self) -> str:
        terms = f"ε = {self.epsilon:.3g}, α = {self.alpha:.3g}"
        if not self.rejected:
            return (
                f"No shift was found in {self.pairs:,} pairs (p = {self.p_value:.2g}; {terms}). "
                "That is no proof that there is none."
            )
        return (
            f"A shift was found at pair {self.rejected_at:,} ({terms}): {self.change}. "
            f"After {self.pairs:,} pairs it is at least {self.lower_bound:.3g}."
        )


@public
@dataclass(frozen=True)
class Alarm:
    """A monitor so far. `began_at` is an estimate of the first changed pair, from 1."""

    rejected: bool
    rejected_at: int | None
    began_at: int | None
    pairs: int
    epsilon: float
    run_length: float
    change: Change | None

    def __str__(self) -> str:
        if not self.rejected:
            return f"No alarm in {self.pairs:,} pairs (ε = {self.epsilon:.3g})."
        return (
            f"Alarm at pair {self.rejected_at:,} (ε = {self.epsilon:.3g}): from about pair "
            f"{self.began_at:,}, {self.change}."
        )


def describe(pairs: NDArray, epsilon: float, start: int = 0) -> Change:
    """What the bets gained most on, from the pair `start` on."""
    gaps = Witnesses(pairs.shape[2]).observe(pairs)[start:]
    wealth = Wealth(gaps.shape[1], epsilon)
    wealth.bet(gaps)
    merits = wealth.by_bet
    # The learned witness has nothing to say, so it must gain twice as much as the others.
    learned = merits[FIXED :: len(MEANINGS)]
    learned -= np.abs(learned) / 2
    witness, _, sign = np.unravel_index(merits.argmax(), merits.shape)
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


def likeliest_start(gaps: NDArray, epsilon: float) -> int:
    """The pair, from 0, from which some bet would have gained most by the end."""
    best = np.full(len(gaps), -np.inf)
    for own in gaps.T:
        best = np.maximum(best, log_factors(own[::-1], epsilon).cumsum(axis=0).max(axis=(1, 2)))
    return len(gaps) - 1 - int(best.argmax())
