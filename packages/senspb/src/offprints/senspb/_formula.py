"""Clauses and linear constraints over Booleans. A literal is a number from 1, or its negative."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ._forest import Array

TRUE = 1


class Linear(NamedTuple):
    """The sum of the weights of the true literals is at least the bound."""

    literals: list[int]
    weights: list[int]
    bound: int


@dataclass
class Formula:
    """A pseudo-Boolean formula.

    Attributes:
        size: The number of Booleans.
        clauses: Of each, at least one literal is true.
        choices: Of each, exactly one is.
        linear: The constraints.
        guide: One of them, whose sum a solver may maximise on its way.
    """

    size: int = 1
    clauses: list[list[int]] = field(default_factory=lambda: [[TRUE]])
    choices: list[list[int]] = field(default_factory=list)
    linear: list[Linear] = field(default_factory=list)
    guide: Linear | None = None

    def new(self, count: int) -> Array:
        """Fresh Booleans."""
        self.size += count
        return np.arange(self.size - count + 1, self.size + 1)

    def add_clauses(self, *columns: Array) -> None:
        """A clause for each row."""
        self.clauses += np.stack(columns, axis=1).tolist()

    def require(self, literals: Array, weights: Array, bound: int) -> Linear:
        """Add a constraint over positive literals, each once, without those that do not count."""
        distinct, places = np.unique(literals, return_inverse=True)
        sums = np.zeros(len(distinct), dtype=np.int64)
        np.add.at(sums, places, weights)
        bound -= sums[distinct == TRUE].sum()
        kept = (sums != 0) & (distinct != TRUE)
        self.linear.append(Linear(distinct[kept].tolist(), sums[kept].tolist(), int(bound)))
        return self.linear[-1]

    def opb(self, comments: Sequence[str] = ()) -> Iterator[str]:
        """The lines of a file in the format of the pseudo-Boolean competitions."""
        count = len(self.clauses) + len(self.choices) + len(self.linear)
        yield f"* #variable= {self.size} #constraint= {count}"
        yield from (f"* {' '.join(comment.split())}" for comment in comments)
        for sign, groups in ((">=", self.clauses), ("=", self.choices)):
            yield from (_line(Linear(own, [1] * len(own), 1), sign) for own in groups)
        yield from (_line(own, ">=") for own in self.linear)


def _line(constraint: Linear, sign: str) -> str:
    """Without negated literals, which not every solver reads: ¬x is 1 - x."""
    weights, bound = {}, constraint.bound
    for literal, weight in zip(constraint.literals, constraint.weights, strict=True):
        weights[abs(literal)] = weights.get(abs(literal), 0) + (weight if literal > 0 else -weight)
        bound -= weight * (literal < 0)
    terms = " ".join(f"{weight:+d} x{name}" for name, weight in weights.items() if weight)
    if not terms:  # An empty sum may not be written.
        terms, bound = f"+1 x{TRUE}", bound + 1
    return f"{terms} {sign} {bound} ;"
