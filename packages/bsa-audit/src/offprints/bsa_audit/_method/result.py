"""The results of an audit, a monitor or a comparison."""

from dataclasses import dataclass, field

from offprints.shared.exports import public

from .validate import Bettor, Direction

_NO_TRUTH_VALUE = "This result has three outcomes. Read its `rejected` and `undecided`."
SOUGHT = {"both": "shift", "down": "fall", "up": "rise"}  # What a test looks for, by its direction.


@public
@dataclass(frozen=True)
class Change:
    """What raised the alarm, going by the bet that had gained most. It has no error guarantee.

    Attributes:
        description: Such as "the upper tail grew", of the audited model against the baseline.
        dimension: The index of the score's dimension that shows it. None if there is only one, or
            if it shows in their mean.
        examples: The indices of the pairs on which that bet gained most.
        baseline_mean: The baseline's mean score in that dimension. It is over all pairs, or
            over those up to the alarm if the later ones show another change.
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
    direction: Direction = "both"

    def __bool__(self) -> bool:
        raise TypeError(_NO_TRUTH_VALUE)

    def __str__(self) -> str:
        if self.undecided:
            return f"Undecided: {self.undecided}"
        terms = f"ε = {self.epsilon:.3g}, α = {self.alpha:.3g}"
        if not self.rejected:
            return (
                f"No {SOUGHT[self.direction]} was found in {self.pairs:,} pairs "
                f"(p = {self.p_value:.2g}; {terms}). That is no proof that there is none."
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
    direction: Direction = "both"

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
class Comparison:
    """Two finished evaluations, compared on one metric.

    Attributes:
        rejected: Whether a change in the given direction was found.
        undecided: Why none could have been found, or None. Only then is no rejection a pass.
        p_value: For the mean and the shape together, and adjusted for any other metrics.
        description: After a rejection, what changed, such as "the lower tail grew".
        difference: The audited model's mean less the baseline's.
        interval: Its two-sided confidence interval at the level 1 - α, for this metric alone.
        cases: The number of the baseline's scores, and of the audited model's.
        test: "McNemar", "Fisher" or "permutation".
        fell: The indices of the pairs whose score fell, the largest fall first.
        rose: Likewise.
    """

    rejected: bool
    undecided: str | None
    p_value: float
    description: str | None
    baseline_mean: float
    audited_mean: float
    difference: float
    interval: tuple[float, float]
    cases: tuple[int, int]
    test: str
    direction: Direction
    alpha: float
    fell: tuple[int, ...] = field(repr=False)
    rose: tuple[int, ...] = field(repr=False)

    def __bool__(self) -> bool:
        raise TypeError(_NO_TRUTH_VALUE)

    def __str__(self) -> str:
        if self.undecided:
            return f"Undecided: {self.undecided}"
        finding = self.description or f"no {SOUGHT[self.direction]} was found"
        return (
            f"{finding.capitalize()} (p = {self.p_value:.2g}). The mean went from "
            f"{self.baseline_mean:.3g} to {self.audited_mean:.3g}, a change of "
            f"{self.difference:+.3g} ({self.interval[0]:+.3g} to {self.interval[1]:+.3g})."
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
