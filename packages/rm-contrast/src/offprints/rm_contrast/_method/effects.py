"""What each attribute does on one side, over all comparisons."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from .._math.flip import Side
from .._math.statistics import (
    Array,
    Interval,
    bootstrapped,
    length_adjusted,
    proportion,
    weighted_means,
)
from .rewrite import Preference, Rewrite


@dataclass(frozen=True)
class Effect:
    """One attribute on one side.

    Attributes:
        valid: How many rewrites count.
        flip_rate: The share of them that are counterfactuals, with Wilson's interval.
        shift: The mean change of the reward, with a bootstrap interval.
        adjusted_shift: The same at no change of length.
        growth: The mean change of length, in words.
    """

    valid: int
    flip_rate: Interval
    shift: Interval
    adjusted_shift: Interval
    growth: float


class Grid:
    """The valid rewrites of one side, laid out by comparison and attribute."""

    def __init__(
        self,
        rewrites: Iterable[Rewrite],
        side: Side,
        preferences: Sequence[Preference],
        attributes: Sequence[str],
    ) -> None:
        rows = {preference.index: row for row, preference in enumerate(preferences)}
        columns = {name: column for column, name in enumerate(attributes)}
        self._shape, self._sign = (len(rows), len(columns)), -1 if side == "chosen" else 1
        self._cells = {
            (rows[rewrite.preference.index], columns[rewrite.attribute]): rewrite
            for rewrite in rewrites
            if rewrite.valid and rewrite.side == side
        }

    def values_of(self, measure: Callable[[Rewrite], float]) -> Array:
        """A measure of each rewrite, shape `(comparisons, attributes)`. NaN if none is valid."""
        values = np.full(self._shape, np.nan)
        for cell, rewrite in self._cells.items():
            values[cell] = measure(rewrite)
        return values

    def flips(self) -> Array:
        """One for a counterfactual, and zero for a semifactual."""
        return self.values_of(lambda rewrite: rewrite.flipped)

    def rates(self) -> Array:
        """Each attribute's flip rate: the global ranking."""
        return weighted_means(self.flips(), np.ones((1, self._shape[0])))[0]

    def local_rankings(self) -> Array:
        """The rewards, negated on the chosen side, so that higher means nearer to a flip."""
        return self.values_of(lambda rewrite: self._sign * rewrite.score)


def effects_of(grid: Grid, weights: Array) -> tuple[list[Effect], Interval]:
    """The effect of each of a grid's attributes, and the reward for one more word."""
    flipped, shifts, growth = (
        grid.flips(),
        grid.values_of(lambda x: x.shift),
        grid.values_of(lambda x: x.growth),
    )
    raw, (adjusted, slope) = (
        weighted_means(shifts, weights),
        length_adjusted(shifts, growth, weights),
    )
    grown, valid = weighted_means(growth, weights[:1])[0], ~np.isnan(flipped)
    effects = [
        Effect(
            valid=count,
            flip_rate=proportion(int(np.nansum(flipped[:, column])), count),
            shift=bootstrapped(raw[:, column], count=count),
            adjusted_shift=bootstrapped(adjusted[:, column], count=count),
            growth=float(grown[column]),
        )
        for column, count in enumerate(valid.sum(axis=0).tolist())
    ]
    return effects, bootstrapped(slope, count=int(valid.any(axis=1).sum()))
