"""Clauses and linear constraints over Booleans. A literal is a number from 1, or its negative."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .forest import Array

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
        clauses: Groups of literals, of which at least one is true.
        exactly_one: Groups of literals, of which exactly one is true.
        linear: The linear constraints.
        objective: One of those, whose sum a solver may maximise to guide its search.
    """

    size: int = 1
    clauses: list[list[int]] = field(default_factory=lambda: [[TRUE]])
    exactly_one: list[list[int]] = field(default_factory=list)
    linear: list[Linear] = field(default_factory=list)
    objective: Linear | None = None

    def new(self, count: int) -> Array:
        """Add `count` Boolean variables, and return their numbers."""
        self.size += count
        return np.arange(self.size - count + 1, self.size + 1)

    def add_clauses(self, *columns: Array) -> None:
        """Add one clause for each row of these columns of literals."""
        self.clauses += np.stack(columns, axis=1).tolist()

    def require(self, literals: Array, weights: Array, bound: int) -> Linear:
        """Add a linear constraint on positive literals. Repeats are summed, and zeros dropped."""
        distinct, places = np.unique(literals, return_inverse=True)
        sums = np.zeros(len(distinct), dtype=np.int64)
        np.add.at(sums, places, weights)
        bound -= sums[distinct == TRUE].sum()
        kept = (sums != 0) & (distinct != TRUE)
        self.linear.append(Linear(distinct[kept].tolist(), sums[kept].tolist(), int(bound)))
        return self.linear[-1]

    def opb(self, comments: Sequence[str] = ()) -> Iterator[str]:
        """The lines of a file in the format of the pseudo-Boolean competitions."""
        count = len(self.clauses) + len(self.exactly_one) + len(self.linear)
        yield f"* #variable= {self.size} #constraint= {count}"
        yield from (f"* {' '.join(comment.split())}" for comment in comments)
        for sign, groups in ((">=", self.clauses), ("=", self.exactly_one)):
            yield from (_line(Linear(group, [1] * len(group), 1), sign) for group in groups)
        yield from (_line(constraint, ">=") for constraint in self.linear)


def _line(constraint: Linear, sign: str) -> str:
    """A constraint in OPB. Not every solver reads negated literals, so ¬x is written as 1 - x."""
    weights, bound = {}, constraint.bound
    for literal, weight in zip(constraint.literals, constraint.weights, strict=True):
        weights[abs(literal)] = weights.get(abs(literal), 0) + (weight if literal > 0 else -weight)
        bound -= weight * (literal < 0)
    terms = " ".join(f"{weight:+d} x{name}" for name, weight in weights.items() if weight)
    if not terms:  # An empty sum may not be written.
        terms, bound = f"+1 x{TRUE}", bound + 1
    return f"{terms} {sign} {bound} ;"
