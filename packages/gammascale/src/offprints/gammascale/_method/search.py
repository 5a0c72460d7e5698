"""Search for each γ's range of learning rates, starting from where its neighbours' ranges lie.

A guess decides only where the search starts: every edge that is reported lies between a run that
trained and one that did not. Rates are handled as their logarithms to the base 10.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from .._math.choices import Optimizer
from .._math.rules import lazy_exponent
from .exponents import is_narrow
from .regimes import TRAINED, Cell, Window, rates_to_scan, trained_span, window_of
from .runner import Columns
from .training import Point

_LIMIT = 30  # No rate beyond 1e-30 to 1e30 is tried.
_COARSE = 4  # Edges that give no effective depth are found this many times less exactly.
_NARROWEST = 0.6  # A narrower window, in decades, may be missed. No exponent is fitted to one.
_FIRST_GUESS = np.array([-2.5, -1.0, -0.5])  # The lowest, the best and the highest η at γ = 1.
_FIRST_DEPTH = 3


@dataclass(frozen=True)
class Search:
    """The order of the γ, and the next rates to try at each. `sweep` has the attributes."""

    optimizer: Optimizer
    resolution: float
    lazy_below: float
    rich_above: float

    def waves(self, gammas: Sequence[float], *, is_first_seed: bool) -> list[list[float]]:
        """Groups of γ that are searched together. Those that the exponents need come first."""
        lazy = [gamma for gamma in reversed(gammas) if gamma <= self.lazy_below * (1 + 1e-9)]
        rich = [gamma for gamma in gammas if self._is_fitted(gamma) and gamma not in lazy]
        between = [gamma for gamma in gammas if not self._is_fitted(gamma)]
        if is_first_seed:
            cuts = [0, *range(1, max(len(lazy), len(rich)) + 2, 2)]
            waves = [[min(gammas, key=lambda gamma: abs(math.log(gamma)))]]
            waves += [lazy[start:stop] + rich[start:stop] for start, stop in pairwise(cuts)]
            waves.append(between)
            waves[1:] = [[gamma for gamma in wave if gamma not in waves[0]] for wave in waves[1:]]
        else:
            waves = [lazy[:1] + rich[:1], lazy[1:] + rich[1:] + between]
        return [wave for wave in waves if wave]

    def plan(
        self, gammas: Sequence[float], seed: int, finished: Sequence[Window]
    ) -> Callable[[Columns], list[Point]]:
        """A function from the runs so far at these γ to the points that are to be tried next."""
        guesses = {gamma: self._guess(gamma, seed, finished) for gamma in gammas}
        return lambda columns: [
            (gamma, lr)
            for gamma, column in columns.items()
            for lr in self._next_rates(column, gamma, guesses[gamma])
        ]

    def _next_rates(self, column: Sequence[Cell], gamma: float, guess: "Guess") -> list[float]:
        """The rates to try next in a sorted column, or none if it is finished."""
        if not column:
            return [10 ** _snapped(guess.best, self.resolution)]
        if not any(cell.regime in TRAINED for cell in column):
            return _seek_window(column, guess, self.resolution)
        logs, (low, high) = [math.log10(cell.lr) for cell in column], trained_span(column)
        coarse, padded = _COARSE * self.resolution, [-math.inf, *logs, math.inf]
        fine = self.resolution if self._is_fitted(gamma) else coarse
        probes = [
            _edge_probe(padded[low], logs[low], guess.low, coarse),
            _edge_probe(logs[high], padded[high + 2], guess.high, fine),
        ]
        if probes == [None, None]:  # The best rate gets neighbours within a decade.
            best = column.index(window_of(column).best)
            probes = [
                _snapped(logs[best] + math.copysign(min(1, abs(gap) / 2), gap), self.resolution)
                for gap in (logs[n] - logs[best] for n in (best - 1, best + 1) if low <= n <= high)
                if abs(gap) > 1 + self.resolution
            ]
        return [10**probe for probe in probes if probe is not None]

    def _guess(self, gamma: float, seed: int, finished: Sequence[Window]) -> "Guess":
        """What earlier seeds found, or else the theory, corrected by this seed's other γ."""
        known = [window for window in finished if window.best and window.bracketed]
        earlier = [window for window in known if window.seed != seed]
        own = sorted((w for w in known if w.seed == seed), key=lambda window: window.gamma)

        def prior(gamma: float) -> np.ndarray:
            same = [_logs(window) for window in earlier if window.gamma == gamma]
            if same:
                return np.mean(same, axis=0)
            return self._theory(gamma) + self._correction(gamma, earlier, self._theory)

        if not earlier:
            logs = self._theory(gamma) + self._correction(gamma, own, self._theory)
        else:
            logs = prior(gamma) + self._correction(gamma, own, prior)
        near = (w for w in finished if abs(math.log10(w.gamma / gamma)) < 1.1)
        return Guess(*logs.tolist(), is_closing=any(map(is_narrow, near)))

    def _is_fitted(self, gamma: float) -> bool:
        return not self.lazy_below * (1 + 1e-9) < gamma < self.rich_above * (1 - 1e-9)

    def _theory(self, gamma: float) -> np.ndarray:
        power, x = lazy_exponent(self.optimizer), math.log10(gamma)
        return _FIRST_GUESS + power * np.minimum(x, x / np.array([2, _FIRST_DEPTH, _FIRST_DEPTH]))

    @staticmethod
    def _correction(
        gamma: float, windows: Sequence[Window], model: Callable[[float], np.ndarray]
    ) -> np.ndarray:
        """The model's error at `gamma`: a line through its errors at the nearest windows."""
        if not windows:
            return np.zeros(3)
        x = np.log10([window.gamma / gamma for window in windows])
        errors = np.array([_logs(window) - model(window.gamma) for window in windows])
        if x.min() < 0 < x.max():
            order = x.argsort()
            return np.array([np.interp(0, x[order], error[order]) for error in errors.T])
        near = np.abs(x) <= np.abs(x).min() + 1.6
        if np.ptp(x[near]) < 0.9:
            return errors[near].mean(axis=0)
        return np.polyfit(x[near], errors[near], 1)[1]


@dataclass(frozen=True)
class Guess:
    """Where the lowest, the best and the highest rate may lie.

    `is_closing` says that a window nearby is narrow or empty, so that there may well be none here.
    """

    low: float
    best: float
    high: float
    is_closing: bool


def _logs(window: Window) -> np.ndarray:
    assert window.best and window.lr_min and window.lr_max
    return np.log10([window.lr_min, window.best.lr, window.lr_max])


def _snapped(log_rate: float, step: float) -> float:
    """Rates lie on one lattice, so that a guess cannot tilt a fitted line."""
    return round(min(max(log_rate, -_LIMIT), _LIMIT) / step) * step


def _edge_probe(below: float, above: float, guess: float, step: float) -> float | None:
    """A rate between two that enclose an edge: in growing steps from the guess, then by halves."""
    if above - below < step * (1 + 1e-6):
        return None
    anchor = min(max(guess, below), above)
    anchor = guess if abs(anchor - guess) < 0.5 else (below + above) / 2
    if not math.isfinite(anchor):
        anchor = guess
    offsets = [0, *(sign * 2**power for power in range(30) for sign in (1, -1))]
    probes = [_snapped(anchor + offset * step, step) for offset in offsets]
    probes += [_snapped((below + above) / 2, step)]
    return next((probe for probe in probes if below + 1e-9 < probe < above - 1e-9), None)


def _seek_window(column: Sequence[Cell], guess: Guess, resolution: float) -> list[float]:
    """While nothing has trained: enclose the first failure, and then look below it."""
    logs = [math.log10(cell.lr) for cell in column]
    first = next((n for n, cell in enumerate(column) if cell.regime != "untrained"), len(column))
    if first in (0, len(column)):
        end, sign = (logs[0], -1) if first == 0 else (logs[-1], 1)
        probe = _snapped(end + sign * max(_NARROWEST, resolution, logs[-1] - logs[0]), resolution)
        return [10**probe] if abs(probe - end) > 1e-9 else []
    if logs[first] - logs[first - 1] > max(_NARROWEST, resolution) * (1 + 1e-6):
        return [10 ** ((logs[first] + logs[first - 1]) / 2)]
    # Units can die so quietly that a run looks untrained, and the window may lie below such runs.
    floor = min(guess.low, guess.best) if guess.is_closing else logs[first] - 6
    if logs[0] > max(floor, -_LIMIT) + _NARROWEST:
        return [10**floor]
    return rates_to_scan(column, resolution)
