"""What an audit finds: a verdict and an interval for each feature."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offprints.shared.errors import require_extra
from offprints.shared.exports import public

from ._forest import Array
from ._result import Verdict, domain_line, terms_of


@public
@dataclass(frozen=True, eq=False)
class Finding:
    """One feature, or one-hot group.

    Attributes:
        features: Its columns.
        verdict: At the audit's gap.
        low: The gap of the best pair found. None if none changes the decision.
        high: No pair has a larger gap. None if it is proved that none changes the decision.
        pair: The best one, as in a `Result`.
        probabilities: What the model gave it.
        unreached: As in a `Result`.
        seconds: The time taken.
    """

    features: tuple[str, ...]
    verdict: Verdict
    low: float | None
    high: float | None
    pair: Array | None
    probabilities: Array | None
    unreached: tuple[str, ...]
    seconds: float

    @property
    def name(self) -> str:
        """The feature, or a group's first column and how many more it has."""
        more = len(self.features) - 1
        return self.features[0] + (f" and {more} more" if more else "")

    @property
    def interval(self) -> str:
        """The largest gap in words, rounded outwards."""
        if self.high is None:
            return "never flips"
        high = -(-round(self.high * 1000, 6) // 1) / 1000
        if self.low is None:
            return f"at most {high:.3f}"
        return f"{round(self.low * 1000, 6) // 1 / 1000:.3f} to {high:.3f}"


@public
@dataclass(frozen=True, repr=False, eq=False)
class Audit:
    """All features, those with the largest gap first. `audit[name]` gives one's `Finding`.

    Attributes:
        findings: One for each feature, or one-hot group.
        gap: That of the verdicts.
        threshold: As asked, or None with more than two classes.
        classes: As in a `Result`.
        domain: In words.
    """

    findings: tuple[Finding, ...]
    gap: float
    threshold: float | None
    classes: tuple[Any, ...] | None
    domain: str

    def __getitem__(self, name: str) -> Finding:
        return {feature: own for own in self.findings for feature in own.features}[name]

    def __iter__(self) -> Iterator[Finding]:
        return iter(self.findings)

    def __contains__(self, name: object) -> bool:
        return any(name in own.features for own in self.findings)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Save a chart of the intervals. It needs the extra `plot`."""
        require_extra("matplotlib", package="senspb", extra="plot")
        from ._plot import plot_audit

        plot_audit(Path(path), self)

    @property
    def terms(self) -> str:
        """The question, the domain, and any side that the model never reaches."""
        never = dict.fromkeys(words for own in self.findings for words in own.unreached)
        lines = [f"Verdicts are {terms_of(self.gap, self.threshold, self.classes)}."]
        lines += [f"No input gives {words}." for words in never]
        return "\n".join([*lines, domain_line(self.domain)])

    def __repr__(self) -> str:
        width = max(len(own.name) for own in self.findings)
        rows = [f"{own.name:<{width}}  {own.verdict:<11}  {own.interval}" for own in self.findings]
        return "\n".join([*rows, self.terms])
