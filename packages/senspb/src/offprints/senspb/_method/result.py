"""The results of `check` and `audit`, and their wording."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from textwrap import shorten
from typing import Any, Literal

from offprints.shared.errors import require_extra
from offprints.shared.exports import public

from .._math.forest import Array
from .plot import Bar, plot_gaps

Verdict = Literal["sensitive", "insensitive", "unknown"]

_REASONS = {
    "unused": "no split in this domain tests them",
    "unreached": "the model never reaches one side",
    "bound": "by the pair bound",
    "solver": "by the solver",
}


@public
@dataclass(frozen=True, repr=False, eq=False)
class Result:
    """Whether the decision can hinge on some features.

    Attributes:
        verdict: "sensitive" comes with a pair, and "insensitive" is proved. "unknown" means that
            the time ran out, that the domain pins the features to one value, or that no two
            inputs at all get the two decisions.
        features: Those in which the rows may differ, with the rest of their one-hot groups.
        gap: As asked.
        threshold: As asked, or None with more than two classes.
        classes: The two that were chosen among more, or None.
        domain: In words, the inputs that the verdict is about.
        pair: Shape `(2, features)`, in the model's order of columns: the row above the threshold,
            and the one below. A category is given by its code. None unless sensitive.
        records: The same two rows by name, with the labels of categories.
        probabilities: What the model gave them: of the second class, or `(2, classes)`.
        replayed_on: The library that gave those, or "the parsed trees" if it is not installed.
        start: Of the `rows` that were given, the one that the pair is closest to.
        moved: The other features in which the pair differs from that row.
        unreached: What the model was proved to give for no input at all.
        decided_by: "unused", "rows", "search", "bound", "unreached" or "solver". None on a timeout.
        seconds: The time taken, without reading the model.
    """

    verdict: Verdict
    features: tuple[str, ...]
    gap: float
    threshold: float | None
    classes: tuple[Any, ...] | None
    domain: str
    replayed_on: str
    pair: Array | None = None
    records: tuple[dict[str, Any], ...] = ()
    probabilities: Array | None = None
    start: int | None = None
    moved: tuple[str, ...] = ()
    unreached: tuple[str, ...] = ()
    decided_by: str | None = None
    seconds: float = field(default=0.0)

    def __bool__(self) -> bool:
        raise TypeError("A result has three values. Compare its `verdict`.")

    def __repr__(self) -> str:
        terms = describe_question(self.gap, self.threshold, self.classes)
        lines = [f"{self.verdict.capitalize()} to {', '.join(self.features)}, {terms}."]
        if self.probabilities is not None:
            for record, probability in zip(self.records, self.probabilities, strict=True):
                values = ", ".join(
                    f"{name} = {format_value(record[name])}" for name in self.features
                )
                odds = (
                    f"{probability:.3f}"
                    if probability.ndim == 0
                    else f"{probability.max():.3f} for class index {probability.argmax()}"
                )
                lines.append(f"  {values} gives {odds}")
        elif self.verdict == "insensitive":
            lines.append(f"Proved: {_REASONS[str(self.decided_by)]}.")
        elif self.decided_by:
            lines.append(
                "This could not have failed: the domain pins the features to one value, or no "
                "inputs were found for both decisions. Check the threshold, the gap and the domain."
            )
        else:
            lines.append(f"Neither a pair nor a proof was found in {self.seconds:.3g} s.")
        lines += [f"No input gives {words}." for words in self.unreached]
        return "\n".join([*lines, domain_line(self.domain)])


def domain_line(domain: str) -> str:
    """The domain, cut short if it is long."""
    return shorten(f"Domain: {domain}.", 400, placeholder=" … (the result's `domain` has it all).")


def describe_question(gap: float, threshold: float | None, classes: tuple[Any, ...] | None) -> str:
    """The question in words."""
    if classes:
        return f"with a gap of {gap:g}, for flips between {classes[0]} and {classes[1]} alone"
    if threshold is None:
        return f"with a gap of {gap:g} between the two likeliest classes"
    return f"with a gap of {gap:g} on each side of the threshold {threshold:g}"


def format_value(value: Any) -> str:
    """A value with all its digits, and no more."""
    if isinstance(value, float):
        return "NaN" if math.isnan(value) else repr(value).removesuffix(".0")
    return str(value)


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
        return {feature: finding for finding in self.findings for feature in finding.features}[name]

    def __iter__(self) -> Iterator[Finding]:
        return iter(self.findings)

    def __contains__(self, name: object) -> bool:
        return any(name in finding.features for finding in self.findings)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Save a chart of the intervals. It needs the extra `plot`."""
        require_extra("matplotlib", package="senspb", extra="plot")
        plot_gaps(Path(path), self._bars(), self.gap)

    def _bars(self) -> list[Bar]:
        return [Bar(finding.name, finding.verdict, finding.low, finding.high) for finding in self]

    @property
    def terms(self) -> str:
        """The question, the domain, and any side that the model never reaches."""
        never = dict.fromkeys(words for finding in self.findings for words in finding.unreached)
        lines = [f"Verdicts are {describe_question(self.gap, self.threshold, self.classes)}."]
        lines += [f"No input gives {words}." for words in never]
        return "\n".join([*lines, domain_line(self.domain)])

    def __repr__(self) -> str:
        width = max(len(finding.name) for finding in self.findings)
        rows = [
            f"{finding.name:<{width}}  {finding.verdict:<11}  {finding.interval}"
            for finding in self.findings
        ]
        return "\n".join([*rows, self.terms])
