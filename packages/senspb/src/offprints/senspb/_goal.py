r"""The question, as linear constraints on each row's leaves.

A model is sensitive if two rows that differ only in the given features have

$$ p(x_1) \ge t + g, \qquad p(x_2) \le t - g $$

for a threshold $t$ and a gap $g$. At $g = 0$ the first is strict, as a tie goes to the first class.
With more classes, $x_1$ must favour one class over each other by the odds $(1/2 + g) / (1/2 - g)$,
and $x_2$ another. For two classes and $t = 1/2$ that is the same.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from offprints.shared.errors import InputError

from ._forest import Array, Forest

_GRAIN = 2**20  # The leaves of a forest with pure leaves are whole multiples of one over this.


class Side(NamedTuple):
    """What one row must do: `matrix @ leaves >= bounds`, where `leaves` is the sum over the trees.

    Attributes:
        matrix: Shape `(constraints, outputs)`.
        bounds: In exact arithmetic.
        loose: Lower, so that every row that passes in the library's own arithmetic passes these.
        words: What such a row shows.
    """

    matrix: Array
    bounds: Array
    loose: Array
    words: str


class Goal(NamedTuple):
    """Both rows' sides, and what follows from them: `direction @ (first - second) >= distance`."""

    sides: tuple[Side, Side]
    direction: Array
    distance: float


@dataclass(frozen=True)
class Question:
    """A gap, a threshold, and the pairs of classes between which a decision may flip."""

    forest: Forest
    gap: float
    threshold: float
    pairs: tuple[tuple[int, int], ...]

    @classmethod
    def of(
        cls, forest: Forest, gap: float, threshold: float, classes: Sequence[Any] | None
    ) -> "Question":
        """Check a user's arguments."""
        labels = forest.classes
        if not 0 < threshold < 1:
            raise InputError(f"`threshold` is {threshold}. Give a probability between 0 and 1.")
        if len(labels) > 2 and threshold != 0.5:
            raise InputError(
                f"With {len(labels)} classes the likeliest wins. Leave out `threshold`."
            )
        most = round(min(threshold, 1 - threshold), 12)
        if not 0 <= gap < most:
            raise InputError(
                f"`gap` is {gap}, and a probability must fit on both sides of the threshold "
                f"{threshold:g}. Give a gap from 0 to under {most:g}."
            )
        indices = list(range(len(labels)))
        if classes is not None:
            indices = [at for at in indices if labels[at] in classes or str(labels[at]) in classes]
            if len(classes) != 2 or len(indices) != 2:
                raise InputError(f"`classes` is {classes!r}. Give two of {labels!r:.100}.")
        return cls(forest, float(gap), float(threshold), tuple(itertools.combinations(indices, 2)))

    @property
    def widest(self) -> float:
        """No gap can be larger."""
        return min(self.threshold, 1 - self.threshold)

    def goals(self) -> list[Goal]:
        """The model is sensitive if any of them can be met."""
        if len(self.forest.classes) == 2:
            above, below = self._limits()
            sides = self._limit(1, above), self._limit(-1, below)
            return [Goal(sides, sides[0].matrix[0], float(sides[0].loose[0] + sides[1].loose[0]))]
        sides = {own: self._favouring(own) for own in set(itertools.chain(*self.pairs))}
        return [self._between(*pair, (sides[pair[0]], sides[pair[1]])) for pair in self.pairs]

    def is_met(self, probabilities: Array) -> bool:
        """Whether a pair's replayed probabilities show it."""
        if probabilities.ndim == 1:
            (first, second), (above, below) = probabilities, self._limits()
            return bool(first >= above and first > self.threshold and second <= below)
        winners = tuple(sorted(probabilities.argmax(axis=1).tolist()))
        return winners in self.pairs and round(self.gap_of(probabilities), 12) >= self.gap

    def gap_of(self, probabilities: Array) -> float:
        """The largest gap that a pair which flips the decision shows."""
        if probabilities.ndim == 1:
            return float(min(probabilities[0] - self.threshold, self.threshold - probabilities[1]))
        second, best = np.sort(probabilities, axis=1)[:, -2:].T
        return float((best / (best + second)).min() - 0.5)

    def _limits(self) -> tuple[float, float]:
        above, below = self.threshold + self.gap, self.threshold - self.gap
        if self.gap == 0:
            return above, below
        # Or a forest that gives 0.1 would miss 0.5 - 0.4, which is 0.0999….
        return min(above, round(above, 12)), max(below, round(below, 12))

    def _limit(self, sign: int, probability: float) -> Side:
        forest, is_strict = self.forest, sign > 0 and self.gap == 0
        row = sign * (np.array([-1.0, 1.0]) if len(forest.base) == 2 else np.ones(1))
        eased = probability - sign * 4 * float(np.finfo(forest.sum_type).eps) * probability
        margins = (self._margin(probability), self._margin(eased))
        bound, loose = (sign * margin - row @ forest.base for margin in margins)
        loose -= len(row) * forest.rounding + 1e-9
        if self._is_exact:
            loose = (math.floor(round(float(bound) * _GRAIN, 3)) + is_strict) / _GRAIN
        words = f"above {probability:g}" if is_strict else f"of {probability:g} or "
        words += "" if is_strict else "more" if sign > 0 else "less"
        bounds = np.array([bound + (1e-9 if is_strict else -1e-9)])
        return Side(row[None], bounds, np.array([loose]), f"a probability {words}")

    def _margin(self, probability: float) -> float:
        if self.forest.link == "mean":
            return probability * len(self.forest.roots)
        return math.log(probability / (1 - probability)) if probability < 1 else 800.0

    def _between(self, first: int, second: int, sides: tuple[Side, Side]) -> Goal:
        units = np.eye(len(self.forest.base))
        if self.forest.link == "mean":
            # The winner has at least odds / (odds + classes - 1) of the trees.
            lead = (self._odds - 1) / (self._odds + len(units) - 1) * len(self.forest.roots)
            distance = 2 * lead - 1e-6
        else:
            distance = sides[0].loose[second - 1] + sides[1].loose[first]  # As first < second.
        return Goal(sides, units[first] - units[second], float(distance))

    def _favouring(self, winner: int) -> Side:
        forest, units = self.forest, np.eye(len(self.forest.base))
        others, is_mean = np.delete(units, winner, axis=0), forest.link == "mean"
        matrix = units[winner] - others * (self._odds if is_mean else 1)
        bounds = (0 if is_mean else math.log(self._odds)) - matrix @ forest.base
        slack = np.abs(matrix).sum(axis=1) * (forest.rounding + 8 * np.finfo(forest.sum_type).eps)
        words = f"class {forest.classes[winner]} the best odds, by {self._odds:.3g} to 1 or more"
        is_strict = (np.arange(len(others)) < winner) & (self.gap == 0)
        loose = is_strict / _GRAIN if self._is_exact and self.gap == 0 else bounds - slack - 1e-8
        return Side(matrix, bounds + np.where(is_strict, 1e-9, -1e-9), loose, words)

    @cached_property
    def _is_exact(self) -> bool:
        """Whether sums are exact, and so ties so common that a strict bound must exclude them."""
        return self.forest.link == "mean" and not (self.forest.nodes.value * _GRAIN % 1).any()

    @property
    def classes(self) -> tuple[Any, ...] | None:
        """The two that were chosen, if there are more."""
        is_chosen = len(self.pairs) == 1 < len(self.forest.classes) - 1
        return tuple(self.forest.classes[own] for own in self.pairs[0]) if is_chosen else None

    @property
    def _odds(self) -> float:
        return (0.5 + self.gap) / (0.5 - self.gap)
