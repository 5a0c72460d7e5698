"""A verdict, with all that it depends on."""

import math
from dataclasses import dataclass, field
from textwrap import shorten
from typing import Any, Literal

from offprints.shared.exports import public

from ._forest import Array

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
        verdict: "sensitive" comes with a pair, "insensitive" is proved, and "unknown" means that
            the time ran out.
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
        decided_by: "unused", "rows", "search", "bound", "unreached" or "solver". None if unknown.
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
        terms = terms_of(self.gap, self.threshold, self.classes)
        lines = [f"{self.verdict.capitalize()} to {', '.join(self.features)}, {terms}."]
        if self.probabilities is not None:
            for record, own in zip(self.records, self.probabilities, strict=True):
                values = ", ".join(f"{name} = {shown(record[name])}" for name in self.features)
                odds = (
                    f"{own:.3f}"
                    if own.ndim == 0
                    else f"{own.max():.3f} for class index {own.argmax()}"
                )
                lines.append(f"  {values} gives {odds}")
        elif self.decided_by:
            lines.append(f"Proved: {_REASONS[self.decided_by]}.")
        else:
            lines.append(f"Neither a pair nor a proof was found in {self.seconds:.3g} s.")
        lines += [f"No input gives {words}." for words in self.unreached]
        return "\n".join([*lines, domain_line(self.domain)])


def domain_line(domain: str) -> str:
    """The domain, cut short if it is long."""
    return shorten(f"Domain: {domain}.", 400, placeholder=" … (the result's `domain` has it all).")


def terms_of(gap: float, threshold: float | None, classes: tuple[Any, ...] | None) -> str:
    """The question in words."""
    if classes:
        return f"with a gap of {gap:g}, for flips between {classes[0]} and {classes[1]} alone"
    if threshold is None:
        return f"with a gap of {gap:g} between the two likeliest classes"
    return f"with a gap of {gap:g} on each side of the threshold {threshold:g}"


def shown(value: Any) -> str:
    """A value with all its digits, and no more."""
    if isinstance(value, float):
        return "NaN" if math.isnan(value) else repr(value).removesuffix(".0")
    return str(value)
