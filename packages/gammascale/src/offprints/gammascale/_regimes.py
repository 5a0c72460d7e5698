"""What became of each run, and where a column of runs at one γ starts and stops training."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

Regime = Literal["untrained", "converged", "catapult", "collapsed", "diverged"]
TRAINED = "converged", "catapult"
_SPIKE = 2.0  # A training loss of this many times the start's.
_HARM = 1.05  # A held-out loss of this many times the start's.
_QUIET_SPAN = 1e6  # How far below the first plain failure a window is looked for.
_NARROWEST = 0.6  # Decades. An exponent is not fitted to narrower windows.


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
        """A finite loss is not enough: far above the last useful rate, the units just die."""
        if loss is None or peak is None:
            return "diverged"
        is_low = self.max_loss is None or loss <= self.max_loss
        is_accurate = self.min_accuracy is None or (accuracy or 0) >= self.min_accuracy
        if peak > _SPIKE:
            return "catapult" if is_low and is_accurate else "collapsed"
        if loss <= self.low_loss and is_accurate:
            return "converged"
        return "collapsed" if loss > _HARM * self.start_loss else "untrained"


@dataclass(frozen=True)
class Cell:
    """One run. Its measures are None if it diverged.

    Attributes:
        seed: Of its start and its batches.
        gamma: γ.
        lr: η.
        regime: What became of it.
        loss: On the held-out examples, at the end.
        accuracy: There too, if the targets are classes.
        peak: Its highest training loss, over that of the start.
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
        seed: Of its runs.
        gamma: γ.
        lr_min: The middle of the last bracket around its lower edge. None if nothing trained, or
            if the lowest rate tried still did.
        lr_max: The same for its upper edge.
        best: The trained run with the lowest held-out loss.
        bracketed: Whether the lowest rate tried was too low, and the highest too high.
        resolution: The wider of those two brackets, in decades.
    """

    seed: int
    gamma: float
    lr_min: float | None
    lr_max: float | None
    best: Cell | None
    bracketed: bool
    resolution: float = 0.0


def in_order(column: Sequence[Cell]) -> list[Cell]:
    """By rate. A run that failed above the best rate has collapsed, even if it did so quietly."""
    best = _best(column)
    return [
        replace(cell, regime="collapsed")
        if best and cell.lr > best.lr and cell.regime == "untrained"
        else cell
        for cell in sorted(column, key=lambda cell: cell.lr)
    ]


def window_of(column: Sequence[Cell]) -> Window:
    """The window of an ordered column."""
    best, (lower, upper) = _best(column), _brackets(column)
    low, high = (_middle(own) if own and best else None for own in (lower, upper))
    widest = max((math.log10(own[1] / own[0]) for own in (lower, upper) if own), default=0.0)
    return Window(column[0].seed, column[0].gamma, low, high, best, bool(lower and upper), widest)


def rates_to_try(column: Sequence[Cell], resolution: float) -> list[float]:
    """The middles of an ordered column's brackets that are wider than `resolution` decades."""
    brackets = filter(None, dict.fromkeys(_brackets(column)))
    return [_middle(own) for own in brackets if math.log10(own[1] / own[0]) > resolution]


def rates_to_scan(column: Sequence[Cell], resolution: float) -> list[float]:
    """Where nothing trained, the middles of the gaps below the first failure that fit a window.

    A run above the window can die so quietly that it looks untrained, and misleads a bisection.
    """
    first = next((cell.lr for cell in column if cell.regime != "untrained"), None)
    if first is None or _best(column):
        return []
    return [
        _middle((low.lr, high.lr))
        for low, high in pairwise(column)
        if first / _QUIET_SPAN < high.lr <= first
        and math.log10(high.lr / low.lr) > max(resolution, _NARROWEST)
    ]


def _brackets(column: Sequence[Cell]) -> list[tuple[float, float] | None]:
    """Around the two edges. If nothing trained, both are where a narrow window could hide."""
    if best := _best(column):
        low = high = column.index(best)
        while low > 0 and column[low - 1].regime in TRAINED:
            low -= 1
        while high + 1 < len(column) and column[high + 1].regime in TRAINED:
            high += 1
        above = low, high + 1
    else:
        failed = [n for n, cell in enumerate(column) if cell.regime != "untrained"]
        above = (min(failed, default=0),) * 2
    return [(column[n - 1].lr, column[n].lr) if 0 < n < len(column) else None for n in above]


def _best(column: Sequence[Cell]) -> Cell | None:
    trained = (cell for cell in column if cell.regime in TRAINED)
    return min(trained, key=lambda cell: cell.loss or 0, default=None)


def _middle(bracket: tuple[float, float]) -> float:
    return math.sqrt(bracket[0]) * math.sqrt(bracket[1])
