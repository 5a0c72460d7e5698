"""The results of `check` and `audit`, and their wording."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from textwrap import shorten
from typing import Any, Literal

from offprints.shared.errors import require_extra
from offprints.shared.exports import public

from .._math.forest import Array
from .._math.question import Question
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
            the time ran out, that the domain pins the features to one value, that no two
            inputs at all get the two decisions, or that there is a `doubt`.
        features: Those in which the rows may differ, with the rest of their one-hot groups.
        gap: As asked, or None for a regressor.
        threshold: As asked, or None with more than two classes.
        classes: The two that were chosen among more, or None.
        domain: In words, the inputs that the verdict is about.
        pair: Shape `(2, features)`, in the model's order of columns: the row above the threshold,
            and the one below. A category is given by its code. None unless sensitive.
        records: The same two rows by name, with the labels of categories.
        probabilities: What the model gave them: of the second class, or `(2, classes)`. For a
            regressor, its predictions.
        replayed_on: The library that gave those, or "the parsed trees" if it is not installed.
        start: Of the `rows` that were given, the one that the pair is closest to.
        moved: The other features in which the pair differs from that row.
        unreached: What the model was proved to give for no input at all.
        decided_by: "unused", "rows", "search", "bound", "unreached" or "solver". None on a timeout.
        seconds: The time taken, without reading the model and counting the rows.
        difference: As asked of a regressor.
        decisions: The classes of the pair's two rows.
        doubt: What the user must say before a proof can count.
        flipped_rows: How many of the `rows` get another decision, at any gap, when only the
            features change within the domain. None without rows.
        flipped: Their positions, from 0.
        counted_rows: How many rows lie in the domain.
        outside_rows: How many the user's own limits leave out.
        is_count_exact: False if several features have too many combinations to try, so that more
            rows may flip.
    """

    verdict: Verdict
    features: tuple[str, ...]
    gap: float | None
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
    seconds: float = 0.0
    difference: float | None = None
    decisions: tuple[Any, ...] = ()
    doubt: str | None = None
    flipped_rows: int | None = None
    flipped: tuple[int, ...] = ()
    counted_rows: int | None = None
    outside_rows: int = 0
    is_count_exact: bool = True

    def __bool__(self) -> bool:
        raise TypeError("A result has three values. Compare its `verdict`.")

    def __repr__(self) -> str:
        terms = describe_question(self.gap, self.threshold, self.classes, self.difference)
        lines = [f"{self.verdict.capitalize()} to {', '.join(self.features)}, {terms}."]
        if self.probabilities is not None:
            for row, (record, output) in enumerate(
                zip(self.records, self.probabilities, strict=True)
            ):
                values = ", ".join(
                    f"{name} = {format_value(record[name])}" for name in self.features
                )
                shown = f"{output:.6g}" if self.difference else f"{output.max():.3f}"
                decision = f" (class {self.decisions[row]})" if self.decisions else ""
                lines.append(f"  {values} gives {shown}{decision}")
        elif self.verdict == "insensitive":
            lines.append(f"Proved: {_REASONS[str(self.decided_by)]}.")
        elif self.doubt:
            lines.append(self.doubt)
        elif self.decided_by:
            lines.append(
                "This could not have failed: the domain pins the features to one value, or no "
                "inputs were found for both decisions. Check the threshold, the gap and the domain."
            )
        else:
            lines.append(f"Neither a pair nor a proof was found in {self.seconds:.3g} s.")
        lines += [f"No input gives {words}." for words in self.unreached]
        if self.flipped_rows is not None:
            count = f"{'' if self.is_count_exact else 'At least '}{self.flipped_rows:,}"
            change = "change by that much" if self.difference else "change their decision"
            lines.append(f"{count} of the {self.counted_rows:,} rows {change}.")
            lines += _outside_lines(self.outside_rows)
        return "\n".join([*lines, domain_line(self.domain)])


def domain_line(domain: str) -> str:
    """The domain, cut short if it is long."""
    return shorten(f"Domain: {domain}.", 400, placeholder=" … (the result's `domain` has it all).")


def _outside_lines(count: int) -> list[str]:
    return [f"The domain leaves out {count:,} of the given rows."] if count else []


def terms_of(question: Question) -> tuple[float | None, float | None, tuple[Any, ...] | None]:
    """A result's gap, threshold and classes."""
    return (
        None if question.difference else question.gap,
        question.binary_threshold,
        question.classes,
    )


def describe_question(
    gap: float | None,
    threshold: float | None,
    classes: tuple[Any, ...] | None,
    difference: float | None,
) -> str:
    """The question in words."""
    if difference:
        return f"for a difference of {difference:g} or more"
    if not gap and not classes:
        return "for any change of the decision" + (
            f" at the threshold {threshold:g}" if threshold else ""
        )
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
        low: The gap, or a regressor's difference, of the best pair found. None
            if none changes the decision.
        high: No pair has a larger gap. None if it is proved that none changes the decision.
        pair: The best one, as in a `Result`.
        probabilities: What the model gave it.
        unreached: As in a `Result`.
        seconds: The time taken.
        records: As in a `Result`, and so are the rest.
    """

    features: tuple[str, ...]
    verdict: Verdict
    low: float | None
    high: float | None
    pair: Array | None
    probabilities: Array | None
    unreached: tuple[str, ...]
    seconds: float
    records: tuple[dict[str, Any], ...] = ()
    doubt: str | None = None
    flipped_rows: int | None = None
    flipped: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        """The feature, or a group's first column and how many more it has."""
        more = len(self.features) - 1
        return self.features[0] + (f" and {more} more" if more else "")

    @property
    def interval(self) -> str:
        """The largest gap in words, rounded outwards."""
        if self.doubt:
            return "in doubt"
        if self.high is None:
            return "never flips"
        high = -(-round(self.high * 1000, 6) // 1) / 1000
        if self.low is None:
            return f"at most {high:.3f}"
        return f"{round(self.low * 1000, 6) // 1 / 1000:.3f} to {high:.3f}"


@public
@dataclass(frozen=True, repr=False, eq=False)
class Audit:
    """All features, by flipped rows and then by gap. `audit[name]` gives one's `Finding`.

    Attributes:
        findings: One for each feature, or one-hot group.
        gap: That of the verdicts.
        threshold: As asked, or None with more than two classes.
        classes: As in a `Result`.
        domain: In words.
        difference: As in a `Result`, and so are the rest.
    """

    findings: tuple[Finding, ...]
    gap: float | None
    threshold: float | None
    classes: tuple[Any, ...] | None
    domain: str
    difference: float | None = None
    counted_rows: int | None = None
    outside_rows: int = 0

    def __getitem__(self, name: str) -> Finding:
        return {feature: finding for finding in self.findings for feature in finding.features}[name]

    def __iter__(self) -> Iterator[Finding]:
        return iter(self.findings)

    def __contains__(self, name: object) -> bool:
        return any(name in finding.features for finding in self.findings)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Save a chart of the intervals. It needs the extra `plot`."""
        require_extra("matplotlib", package="senspb", extra="plot")
        plot_gaps(Path(path), self._bars(), self.difference or self.gap or 0)

    def _bars(self) -> list[Bar]:
        return [Bar(finding.name, finding.verdict, finding.low, finding.high) for finding in self]

    @property
    def terms(self) -> str:
        """The question, the domain, and any side that the model never reaches."""
        never = dict.fromkeys(words for finding in self.findings for words in finding.unreached)
        question = describe_question(self.gap, self.threshold, self.classes, self.difference)
        lines = [f"Verdicts are {question}."]
        lines += [f"No input gives {words}." for words in never]
        lines += dict.fromkeys(f"In doubt: {found.doubt}" for found in self.findings if found.doubt)
        lines += _outside_lines(self.outside_rows)
        return "\n".join([*lines, domain_line(self.domain)])

    def __repr__(self) -> str:
        width = max(len(finding.name) for finding in self.findings)
        rows = [
            f"{finding.name:<{width}}  {finding.verdict:<11}  {finding.interval}"
            + (
                f"  {finding.flipped_rows:,} of {self.counted_rows:,} rows flip"
                if self.counted_rows
                else ""
            )
            for finding in self.findings
        ]
        return "\n".join([*rows, self.terms])
