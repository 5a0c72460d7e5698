"""The results of an audit or a monitor."""

from dataclasses import dataclass

from offprints.shared.exports import public

from .validate import Bettor

_NO_TRUTH_VALUE = "This result has three outcomes. Read its `rejected` and `undecided`."


@public
@dataclass(frozen=True)
class Change:
    """What changed, going by the bet that gained most. It is a hint, with no error guarantee.

    Attributes:
        description: Such as "the upper tail grew", of the audited model against the baseline.
        dimension: The index of the score's dimension that shows it. None if there is only one, or
            if it shows in their mean.
        examples: The indices of the pairs on which that bet gained most.
        baseline_mean: The baseline's mean score in that dimension.
        audited_mean: The audited model's.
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
    undecided: str | None = None

    def __bool__(self) -> bool:
        raise TypeError(_NO_TRUTH_VALUE)

    def __str__(self) -> str:
        if self.undecided:
            return f"Undecided: {self.undecided}"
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
    undecided: str | None = None

    def __bool__(self) -> bool:
        raise TypeError(_NO_TRUTH_VALUE)

    def __str__(self) -> str:
        if self.undecided:
            return f"Undecided: {self.undecided}"
        if not self.rejected:
            return f"No alarm in {self.pairs:,} pairs (ε = {self.epsilon:.3g})."
        return (
            f"Alarm at pair {self.rejected_at:,} (ε = {self.epsilon:.3g}): from about pair "
            f"{self.began_at:,}, {self.change}."
        )


@public
@dataclass(frozen=True)
class Pair:
    """One prompt, with both models' answers and their scores."""

    prompt: str
    baseline_answer: str
    audited_answer: str
    baseline: float | list[float]
    audited: float | list[float]
