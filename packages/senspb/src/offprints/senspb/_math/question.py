r"""The question, as linear constraints on each row's leaves.

A model is sensitive if two rows that differ only in the given features have

$$ p(x_1) \ge t + g, \qquad p(x_2) \le t - g $$

for a threshold $t$ and a gap $g$. At $g = 0$ the first is strict, as a tie goes to the first class.
With more classes, $x_1$ must favour one class over each other by the odds $(1/2 + g) / (1/2 - g)$,
and $x_2$ another. For two classes and $t = 1/2$ that is the same.

A regressor is sensitive if $f(x_1) - f(x_2) \ge d$, for a difference $d$.
"""

import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .forest import Array, Forest

_LEAF_DENOMINATOR = 2**20  # A random forest's pure leaves are multiples of 1 over this.


class Side(NamedTuple):
    """What one row must do: `matrix @ leaves >= bounds`, where `leaves` is the sum over the trees.

    Attributes:
        matrix: Shape `(constraints, outputs)`.
        bounds: In exact arithmetic.
        relaxed: Lower, so that every row that passes in the library's own arithmetic passes these.
        words: The condition in words, for messages.
    """

    matrix: Array
    bounds: Array
    relaxed: Array
    words: str


class Goal(NamedTuple):
    """What both rows must do, and what that implies: `direction @ (first - second) >= distance`.

    If it `is_joint`, one row may make up for what the other lacks, so only the distance binds.
    """

    sides: tuple[Side, Side]
    direction: Array
    distance: float
    is_joint: bool = False


@dataclass(frozen=True)
class Question:
    """A gap, a threshold, and the pairs of classes between which a decision may flip."""

    forest: Forest
    gap: float
    threshold: float
    pairs: tuple[tuple[int, int], ...]

    @property
    def binary_threshold(self) -> float | None:
        """The threshold, or None with more than two classes, where it has no meaning."""
        return self.threshold if len(self.forest.classes) == 2 else None

    @property
    def widest(self) -> float:
        """The largest gap that is possible at this threshold."""
        return min(self.threshold, 1 - self.threshold)

    @property
    def difference(self) -> float | None:
        """What a regressor's predictions must differ by. None for a classifier."""
        return None

    def decisions(self, probabilities: Array) -> Array:
        """Each row's class, as an index."""
        if probabilities.ndim == 1:
            return (probabilities > self.threshold).astype(int)
        return probabilities.argmax(axis=1)

    def flips(self, before: Array, after: Array) -> Array:
        """For each row, whether its decision changes, by however little."""
        counts = np.zeros((len(self.forest.classes),) * 2, dtype=bool)
        counts[tuple(np.transpose(self.pairs))] = True
        return (counts | counts.T)[self.decisions(before), self.decisions(after)]

    def extremes(self) -> list[Side]:
        """The ways to push one row: up and down or, with more classes, towards each."""
        if len(self.forest.classes) > 2:
            plain = replace(self, gap=0.0)
            return [plain._favouring(winner) for winner in range(len(self.forest.classes))]
        return list(self.goals()[0].sides)

    def leads(self, probabilities: Array) -> Array:
        """How far each row is towards each of the `extremes`: `(extremes, rows)`."""
        if probabilities.ndim == 1:
            return np.stack([probabilities, -probabilities])
        second, best = np.sort(probabilities, axis=1)[:, -2:].T
        is_winner = np.arange(probabilities.shape[1])[:, None] == probabilities.argmax(axis=1)
        return np.where(is_winner, 1 + best / (best + second), probabilities.T / best)

    def merits(self, leads: Array) -> Array:
        """How good a pair each row makes, from its leads towards the two sides of a goal."""
        if len(self.forest.classes) > 2:
            return leads.min(axis=0)
        above, below = leads[0] - self.threshold, self.threshold + leads[1]
        return np.where(above > 0, np.minimum(above, below), -np.inf)

    def goals(self) -> list[Goal]:
        """One goal for each pair of classes. The model is sensitive if any can be met."""
        if len(self.forest.classes) == 2:
            above, below = self._limits()
            sides = self._limit(1, above), self._limit(-1, below)
            return [
                Goal(sides, sides[0].matrix[0], float(sides[0].relaxed[0] + sides[1].relaxed[0]))
            ]
        sides = {winner: self._favouring(winner) for winner in set(itertools.chain(*self.pairs))}
        return [self._between(*pair, (sides[pair[0]], sides[pair[1]])) for pair in self.pairs]

    def is_met(self, probabilities: Array) -> bool:
        """Whether the library's probabilities for a pair show the flip, with the gap."""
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
        """The probabilities $t + g$ and $t - g$."""
        above, below = self.threshold + self.gap, self.threshold - self.gap
        if self.gap == 0:
            return above, below
        # Rounded, because a forest that gives 0.1 would miss 0.5 - 0.4, which is 0.0999….
        return min(above, round(above, 12)), max(below, round(below, 12))

    def _limit(self, sign: int, probability: float) -> Side:
        """With two classes: a row's probability is at least (sign 1) or at most (-1) this one."""
        forest, is_strict = self.forest, sign > 0 and self.gap == 0
        row = sign * (np.array([-1.0, 1.0]) if len(forest.base) == 2 else np.ones(1))
        eased = probability - sign * 4 * float(np.finfo(forest.sum_type).eps) * probability
        margins = (self._margin(probability), self._margin(eased))
        if forest.calibration:
            edge = self._calibrated_margin(probability, is_reached=sign > 0 and not is_strict)
            margins = (edge, edge - sign * float(forest.margin_error(np.array(edge))))
        bound, relaxed = (sign * margin - row @ forest.base for margin in margins)
        relaxed -= len(row) * forest.rounding + 1e-9
        if self._is_exact:
            steps = math.floor(round(float(bound) * _LEAF_DENOMINATOR, 3))
            if is_strict and forest.calibration:
                tie = forest.probabilities(np.array([[steps / _LEAF_DENOMINATOR]]))
                steps += tie.item() <= probability
            else:
                steps += is_strict
            relaxed = steps / _LEAF_DENOMINATOR
        direction = "more" if sign > 0 else "less"
        words = f"above {probability:g}" if is_strict else f"of {probability:g} or {direction}"
        bounds = np.array([bound + (1e-9 if is_strict else -1e-9)])
        return Side(row[None], bounds, np.array([relaxed]), f"a probability {words}")

    def _margin(self, probability: float) -> float:
        """The inverse of the link function."""
        if self.forest.link == "mean":
            return probability * len(self.forest.roots)
        return math.log(probability / (1 - probability)) if probability < 1 else 800.0

    def _calibrated_margin(self, probability: float, *, is_reached: bool) -> float:
        """The margin at which the calibration reaches a probability, or else exceeds it."""
        forest = self.forest
        reach = float(np.abs(forest.base).sum() + self._largest_leaves.sum() + 1)
        low, high = -reach, reach
        for _ in range(8):  # Each round narrows it 256 times.
            margins = np.linspace(low, high, 257)
            found = forest.probabilities(margins[1:-1, None])[:, 0]
            below = int((found < probability if is_reached else found <= probability).sum())
            low, high = margins[below : below + 2]
        return float(high if is_reached else low)

    @property
    def _largest_leaves(self) -> Array:
        return np.maximum.reduceat(np.abs(self.forest.nodes.value), self.forest.roots)

    def _between(self, first: int, second: int, sides: tuple[Side, Side]) -> Goal:
        """With more classes: the goal that one row favours `first`, and the other `second`."""
        units = np.eye(len(self.forest.base))
        if self.forest.link == "mean":
            # The winner has at least odds / (odds + classes - 1) of the trees.
            lead = (self._odds - 1) / (self._odds + len(units) - 1) * len(self.forest.roots)
            distance = 2 * lead - 1e-6
        else:
            distance = sides[0].relaxed[second - 1] + sides[1].relaxed[first]  # As first < second.
        return Goal(sides, units[first] - units[second], float(distance))

    def _favouring(self, winner: int) -> Side:
        """With more classes: a row favours `winner` over every other class by the odds."""
        forest, units = self.forest, np.eye(len(self.forest.base))
        others, is_mean = np.delete(units, winner, axis=0), forest.link == "mean"
        matrix = units[winner] - others * (self._odds if is_mean else 1)
        bounds = (0 if is_mean else math.log(self._odds)) - matrix @ forest.base
        slack = np.abs(matrix).sum(axis=1) * (forest.rounding + 8 * np.finfo(forest.sum_type).eps)
        words = f"class {forest.classes[winner]} the best odds, by {self._odds:.3g} to 1 or more"
        is_strict = (np.arange(len(others)) < winner) & (self.gap == 0)
        if self._is_exact and self.gap == 0:
            relaxed = is_strict / _LEAF_DENOMINATOR
        else:
            relaxed = bounds - slack - 1e-8
        return Side(matrix, bounds + np.where(is_strict, 1e-9, -1e-9), relaxed, words)

    @cached_property
    def _is_exact(self) -> bool:
        """Whether leaf sums are exact. Ties are then common, and a strict bound excludes them."""
        return (
            self.forest.link == "mean"
            and not (self.forest.nodes.value * _LEAF_DENOMINATOR % 1).any()
        )

    @property
    def classes(self) -> tuple[Any, ...] | None:
        """The two classes that the user chose among more, or None."""
        is_chosen = len(self.pairs) == 1 < len(self.forest.classes) - 1
        return tuple(self.forest.classes[index] for index in self.pairs[0]) if is_chosen else None

    @property
    def _odds(self) -> float:
        return (0.5 + self.gap) / (0.5 - self.gap)


@dataclass(frozen=True)
class DifferenceQuestion(Question):
    """Whether a regressor's predictions can differ by `gap`. It has no threshold and no classes."""

    @property
    def difference(self) -> float:
        """The least difference that counts."""
        return self.gap

    @property
    def widest(self) -> float:
        """A difference that no pair exceeds."""
        return 2 * float(self._largest_leaves.sum() + self.forest.rounding) / self._divisor

    def flips(self, before: Array, after: Array) -> Array:
        """For each row, whether its prediction changes by the difference."""
        return np.abs(after - before) >= self.gap

    def merits(self, leads: Array) -> Array:
        """How far apart each row's two extremes are."""
        return leads.sum(axis=0)

    def goals(self) -> list[Goal]:
        """One goal, in units of the largest leaf, so that the precision suits any prices."""
        unit = float(self._largest_leaves.max()) or 1.0
        half = np.array([self.gap * self._divisor / unit / 2])
        relaxed = half * (1 - 1e-9) - self.forest.rounding / unit
        up, down = (
            Side(np.array([[sign / unit]]), half * (1 - 1e-12), relaxed, "") for sign in (1, -1)
        )
        return [Goal((up, down), up.matrix[0], 2 * relaxed.item(), is_joint=True)]

    def is_met(self, probabilities: Array) -> bool:
        """Whether the library's predictions for a pair differ by enough."""
        return self.gap_of(probabilities) >= self.gap

    def gap_of(self, probabilities: Array) -> float:
        """The difference of a pair's predictions."""
        return float(probabilities[0] - probabilities[1])

    @property
    def _divisor(self) -> int:
        return len(self.forest.roots) if self.forest.link == "mean" else 1
