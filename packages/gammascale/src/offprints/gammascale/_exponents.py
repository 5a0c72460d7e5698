"""Power laws through the edges of the trainable region."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from offprints.shared.exports import public
from offprints.shared.stats import Estimate

from ._regimes import Window

Status = Literal["fitted", "budget too short", "edge outside the grid", "too few gammas"]
# As a window closes, its top is set by runs that would blow up if they had the time.
NARROWEST = 4.0
_FEWEST, _LEAST_SPAN = 3, 10.0


@public
@dataclass(frozen=True)
class Exponent:
    """The slope of an edge's log η against log γ, or why there is none.

    Attributes:
        status: `"fitted"`, or the reason.
        value: The mean of the seeds' least-squares slopes.
        margin: Half its 95% interval, for the seeds and the edges' resolution. One seed has none.
        slopes: Each seed's.
        gammas: Those in the fit.
        left_out: Those whose window was, for some seed, shut, too narrow or cut by the grid.
    """

    status: Status
    value: float | None = None
    margin: float | None = None
    slopes: tuple[float, ...] = field(default=(), repr=False)
    gammas: tuple[float, ...] = field(default=(), repr=False)
    left_out: tuple[float, ...] = field(default=(), repr=False)

    def __str__(self) -> str:
        return self.status if self.value is None else f"{Estimate(self.value, self.margin):.2f}"


def is_short(window: Window) -> bool:
    """Whether the rates that are too low meet, or nearly meet, those that are too high."""
    if window.lr_min and window.lr_max:
        return window.lr_max < NARROWEST * window.lr_min
    return window.bracketed  # And yet nothing trained.


def fit_edge(windows: Sequence[Window], edge: Literal["lr_min", "lr_max"]) -> Exponent:
    """Fit each seed apart: its γ share a start and batches, so they are no independent draws."""
    gammas = sorted({window.gamma for window in windows})
    if not _are_enough(gammas):
        return Exponent("too few gammas")
    short = {window.gamma for window in windows if is_short(window)}
    cut = {window.gamma for window in windows if not window.bracketed}
    kept, left_out = [own for own in gammas if own not in short | cut], tuple(sorted(short | cut))
    if not _are_enough(kept):
        is_cut = not _are_enough([own for own in gammas if own not in cut])
        status = "edge outside the grid" if is_cut else "budget too short"
        return Exponent(status, left_out=left_out)
    slopes = []
    for seed in dict.fromkeys(window.seed for window in windows):
        own = [window for window in windows if window.seed == seed and window.gamma in kept]
        logs = [math.log(w.gamma) for w in own], [math.log(getattr(w, edge)) for w in own]
        slopes.append(statistics.linear_regression(*logs).slope)
    slope = Estimate.of(slopes)
    margin = None if slope.margin is None else math.hypot(slope.margin, _blur(windows, kept))
    return Exponent("fitted", slope.mean, margin, tuple(slopes), tuple(kept), left_out)


def _blur(windows: Sequence[Window], gammas: Sequence[float]) -> float:
    """The slope's 95% margin if each edge lies anywhere in its last bracket.

    Seeds often end in the same brackets, so their spread hides this, and their mean keeps it.
    """
    centre = statistics.fmean(map(math.log10, gammas))
    levers = [math.log10(gamma) - centre for gamma in gammas]
    widths = [max(own.resolution for own in windows if own.gamma == gamma) for gamma in gammas]
    spread = math.hypot(*(lever * width for lever, width in zip(levers, widths, strict=True)))
    return 1.96 * spread / math.sqrt(12) / sum(lever**2 for lever in levers)


def _are_enough(gammas: Sequence[float]) -> bool:
    return len(gammas) >= _FEWEST and gammas[-1] >= _LEAST_SPAN * gammas[0] * (1 - 1e-9)
