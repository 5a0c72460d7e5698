"""From intervals and limits to a verdict that a build can stop on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from offprints.shared.validate import check_float

from .._math.estimate import Estimate


@dataclass(frozen=True)
class Verdict:
    """A gate's outcome, and the sentences that explain it. It is true only if it passed."""

    outcome: Literal["passed", "failed", "undecided"]
    reasons: list[str]

    def __bool__(self) -> bool:
        return self.outcome == "passed"


@dataclass(frozen=True)
class Claim:
    """That the mean of `values` is at most `limit`. If `exact`, a single value settles it."""

    what: str
    values: Sequence[float]
    limit: float
    exact: bool = False

    def bounds(self, level: float) -> tuple[float, float]:
        """An interval for the mean, which is a difference of two rates."""
        estimate = Estimate.of(self.values, level=level)
        if estimate.low is None or estimate.high is None:
            return (estimate.mean, estimate.mean) if self.exact else (-1.0, 1.0)
        return estimate.low, estimate.high

    def __str__(self) -> str:
        estimate = Estimate.of(self.values)
        return (
            f"{self.what[0].upper()}{self.what[1:]} is {estimate:.3f}; the limit is {self.limit:g}."
        )


def decide(claims: Sequence[Claim], doubts: Sequence[str]) -> Verdict:
    """Fail if any claim is clearly false, pass if all are clearly true, and else stay undecided.

    One false claim is enough to fail, so those intervals are widened for their number (Bonferroni).
    A pass needs all claims at once, which calls for no correction. Any of `doubts` prevents a pass.
    """
    if not claims:
        return Verdict("undecided", ["There is nothing that the limit applies to.", *doubts])
    level = 1 - 0.05 / len(claims)
    if broken := [claim for claim in claims if claim.bounds(level)[0] > claim.limit]:
        return Verdict("failed", [*map(str, broken), *doubts])
    if unsettled := [claim for claim in claims if claim.bounds(0.95)[1] > claim.limit]:
        return Verdict("undecided", [*map(str, unsettled), "More queries may decide it.", *doubts])
    if doubts:
        return Verdict("undecided", list(doubts))
    return Verdict("passed", ["Every interval is within its limit."])


def check_limit(name: str, limit: float | None) -> float | None:
    """Refuse a limit that no difference of shares could break, such as a percentage."""
    return None if limit is None else check_float(name, limit, above=0, below=1)
