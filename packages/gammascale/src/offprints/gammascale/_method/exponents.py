"""Power laws through the edges of the trainable region."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Literal

from offprints.shared.exports import public
from offprints.shared.stats import Estimate

from .regimes import Window

Status = Literal[
    "fitted", "budget too short", "edge outside the grid", "too few gammas", "out of time"
]
Edge = Literal["lr_min", "lr_max"]
# The upper edge of a narrower window is set by runs that would diverge, given more steps.
_MIN_WINDOW_RATIO = 4.0
_MIN_GAMMAS, _MIN_GAMMA_RATIO = 3, 10.0


@public
@dataclass(frozen=True)
class Exponent:
    """The slope of an edge's log η against log γ, or why there is none.

    Attributes:
        status: `"fitted"`, or the reason.
        value: The mean of the seeds' least-squares slopes.
        margin: Half its 95% interval, for the seeds and the edges' resolution. One seed has none.
        slopes: The slope of each seed.
        gammas: The γ in the fit.
        left_out: The γ whose window was, for some seed, empty, too narrow or cut by the grid.
    """

    status: Status
    value: float | None = None
    margin: float | None = None
    slopes: tuple[float, ...] = field(default=(), repr=False)
    gammas: tuple[float, ...] = field(default=(), repr=False)
    left_out: tuple[float, ...] = field(default=(), repr=False)

    def __str__(self) -> str:
        return self.status if self.value is None else f"{Estimate(self.value, self.margin):.2f}"


def is_narrow(window: Window) -> bool:
    """Whether the range of learning rates that train is empty, or too narrow to be fitted."""
    if window.lr_min and window.lr_max:
        return window.lr_max < _MIN_WINDOW_RATIO * window.lr_min
    return window.bracketed  # The grid covers both edges, and yet nothing trained.


def fit_edge(windows: Sequence[Window], edge: Edge, *, is_cut_short: bool = False) -> Exponent:
    """Fit log η against log γ along the lower or the upper edge of the windows.

    Each seed gets its own fit: its runs share their initial weights and batches, so they are not
    independent samples.
    """
    gammas = sorted({window.gamma for window in windows})
    if not _are_enough(gammas):
        return Exponent("out of time" if is_cut_short else "too few gammas")
    narrow = {window.gamma for window in windows if is_narrow(window)}
    cut = {window.gamma for window in windows if not window.bracketed}
    left_out = tuple(sorted(narrow | cut))
    kept = [gamma for gamma in gammas if gamma not in left_out]
    if not _are_enough(kept):
        is_cut = not _are_enough([gamma for gamma in gammas if gamma not in cut])
        status = "edge outside the grid" if is_cut else "budget too short"
        return Exponent(status, left_out=left_out)
    slopes = []
    for seed in dict.fromkeys(window.seed for window in windows):
        fitted = [window for window in windows if window.seed == seed and window.gamma in kept]
        log_gammas = [math.log(window.gamma) for window in fitted]
        log_rates = [math.log(getattr(window, edge)) for window in fitted]
        slopes.append(statistics.linear_regression(log_gammas, log_rates).slope)
    slope = Estimate.of(slopes)
    margin = (
        None
        if slope.margin is None
        else math.hypot(slope.margin, _bisection_margin(windows, kept, edge))
    )
    return Exponent("fitted", slope.mean, margin, tuple(slopes), tuple(kept), left_out)


def _bisection_margin(windows: Sequence[Window], gammas: Sequence[float], edge: Edge) -> float:
    """The part of the slope's 95% margin that is due to the bisection's finite resolution.

    An edge may lie anywhere in its last bracket. Seeds often end in the same brackets, so their
    spread does not show this error, and averaging over them does not reduce it.
    """
    centre = statistics.fmean(map(math.log10, gammas))
    levers = [math.log10(gamma) - centre for gamma in gammas]
    width_of = attrgetter("resolution" if edge == "lr_max" else "floor_resolution")
    widths = [
        max(width_of(window) for window in windows if window.gamma == gamma) for gamma in gammas
    ]
    spread = math.hypot(*(lever * width for lever, width in zip(levers, widths, strict=True)))
    return 1.96 * spread / math.sqrt(12) / sum(lever**2 for lever in levers)


def _are_enough(gammas: Sequence[float]) -> bool:
    return len(gammas) >= _MIN_GAMMAS and gammas[-1] >= _MIN_GAMMA_RATIO * gammas[0] * (1 - 1e-9)
