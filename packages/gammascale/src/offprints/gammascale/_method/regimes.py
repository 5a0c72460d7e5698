"""Classify runs, and find the range of learning rates that train at each γ.

A column is all the runs of one γ and seed. A bracket is a pair of neighbouring learning rates
between which an edge of that range lies.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

Regime = Literal["untrained", "converged", "catapult", "collapsed", "diverged"]
TRAINED = "converged", "catapult"
_SPIKE_RATIO = 2.0  # A training loss above this multiple of the initial loss is a spike.
_COLLAPSE_RATIO = 1.05  # A final loss above this multiple of the initial loss is a collapse.
_SCAN_RATIO = 1e6  # A hidden window is sought down to this factor below the first failure.
_MIN_WINDOW_DECADES = 0.6  # An exponent is not fitted to narrower windows.


@dataclass(frozen=True)
class Goal:
    """What counts as trained, on one seed's held-out examples.

    Attributes:
        start_loss: The loss of an output of 0.
        low_loss: A run that never spiked must end below this.
        max_loss: Any run must end below this, if it is set.
        min_accuracy: Any run must reach this, if it is set.
    """

    start_loss: float
    low_loss: float
    max_loss: float | None
    min_accuracy: float | None

    def regime(self, loss: float | None, accuracy: float | None, peak: float | None) -> Regime:
        """Classify a run. A finite loss is not enough: at very high rates the units just die."""
        if loss is None or peak is None:
            return "diverged"
        is_low = self.max_loss is None or loss <= self.max_loss
        is_accurate = self.min_accuracy is None or (accuracy or 0) >= self.min_accuracy
        if peak > _SPIKE_RATIO:
            return "catapult" if is_low and is_accurate else "collapsed"
        if loss <= self.low_loss and is_accurate:
            return "converged"
        return "collapsed" if loss > _COLLAPSE_RATIO * self.start_loss else "untrained"


@dataclass(frozen=True)
class Cell:
    """One run. Its measures are None if it diverged.

    Attributes:
        seed: The seed of its initial weights and its batches.
        gamma: γ.
        lr: η.
        regime: What became of it.
        loss: The final held-out loss.
        accuracy: The final held-out accuracy, if the targets are classes.
        peak: Its highest batch loss, divided by the highest that an output of 0 has.
    """

    seed: int
    gamma: float
    lr: float
    regime: Regime
    loss: float | None
    accuracy: float | None
    peak: float | None


@dataclass(frozen=True)
class Window:
    """The unbroken range of rates that train, around the best one, at one γ and seed.

    Attributes:
        seed: The seed of its runs.
        gamma: γ.
        lr_min: The middle of the last bracket around its lower edge. None if nothing trained, or
            if the lowest rate tried still did.
        lr_max: The same for its upper edge.
        best: The trained run with the lowest held-out loss.
        bracketed: Whether the lowest rate tried was too low, and the highest too high.
        resolution: The width of the upper edge's bracket, in decades.
        floor_resolution: That of the lower edge's.
    """

    seed: int
    gamma: float
    lr_min: float | None
    lr_max: float | None
    best: Cell | None
    bracketed: bool
    resolution: float = 0.0
    floor_resolution: float = 0.0


def sort_column(column: Sequence[Cell]) -> list[Cell]:
    """Sort by learning rate. A run that looks untrained above the best rate has collapsed."""
    best = _best(column)
    return [
        replace(cell, regime="collapsed")
        if best and cell.lr > best.lr and cell.regime == "untrained"
        else cell
        for cell in sorted(column, key=lambda cell: cell.lr)
    ]


def window_of(column: Sequence[Cell]) -> Window:
    """The range of learning rates that train, in a sorted column."""
    best, (lower, upper) = _best(column), _brackets(column)
    low, high = (_middle(bracket) if bracket and best else None for bracket in (lower, upper))
    widths = (math.log10(bracket[1] / bracket[0]) if bracket else 0.0 for bracket in (upper, lower))
    return Window(column[0].seed, column[0].gamma, low, high, best, bool(lower and upper), *widths)


def rates_to_try(column: Sequence[Cell], resolution: float) -> list[float]:
    """The next rates of a bisection: the middles of brackets wider than `resolution` decades."""
    brackets = filter(None, dict.fromkeys(_brackets(column)))
    return [
        _middle(bracket) for bracket in brackets if math.log10(bracket[1] / bracket[0]) > resolution
    ]


def rates_to_scan(column: Sequence[Cell], resolution: float) -> list[float]:
    """If nothing trained, rates that probe the gaps below the first failure for a missed window.

    Above the window, units can die without any spike in the loss. Such a run looks untrained, and
    would lead a bisection away from the window.
    """
    first = next((cell.lr for cell in column if cell.regime != "untrained"), None)
    if first is None or _best(column):
        return []
    return [
        _middle((low.lr, high.lr))
        for low, high in pairwise(column)
        if first / _SCAN_RATIO < high.lr <= first
        and math.log10(high.lr / low.lr) > max(resolution, _MIN_WINDOW_DECADES)
    ]


def trained_span(column: Sequence[Cell]) -> tuple[int, int]:
    """The first and the last index of the window, in a sorted column in which something trained."""
    low = high = column.index(_best(column))
    while low > 0 and column[low - 1].regime in TRAINED:
        low -= 1
    while high + 1 < len(column) and column[high + 1].regime in TRAINED:
        high += 1
    return low, high


def _brackets(column: Sequence[Cell]) -> list[tuple[float, float] | None]:
    """The brackets of the two edges. If nothing trained, both precede the first failure."""
    if _best(column):
        low, high = trained_span(column)
        above = low, high + 1
    else:
        failed = [n for n, cell in enumerate(column) if cell.regime != "untrained"]
        above = (min(failed, default=0),) * 2
    return [(column[n - 1].lr, column[n].lr) if 0 < n < len(column) else None for n in above]


def _best(column: Sequence[Cell]) -> Cell | None:
    trained = (cell for cell in column if cell.regime in TRAINED)
    return min(trained, key=lambda cell: cell.loss or 0, default=None)


def _middle(bracket: tuple[float, float]) -> float:
    """The geometric mean."""
    return math.sqrt(bracket[0]) * math.sqrt(bracket[1])
