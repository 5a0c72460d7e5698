"""The phase portrait, and loss curves in rescaled time."""

import math
import statistics
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

from matplotlib import colormaps
from matplotlib.patches import Patch

from offprints.shared.io.plot import CONTROL, OTHER, OURS, figure

from ._portrait import Portrait
from ._trace import Run

if TYPE_CHECKING:
    from ._demo import Demo

_COLOURS = {
    "diverged": "#BBBBBB",
    "collapsed": "#E69F00",
    "catapult": OTHER,
    "converged": "#56B4E9",
    "untrained": "#F3F3F3",
}


def save_portrait(portrait: Portrait, path: Path) -> None:
    with figure(path, panels=2) as (plane, losses):
        draw_plane(plane, portrait)
        for seed in portrait.goals:
            own = [window for window in portrait.windows if window.seed == seed]
            best = [window.best.loss if window.best else math.nan for window in own]
            losses.plot([window.gamma for window in own], best, ".-", color=OURS, alpha=0.7)
        losses.set(title="Held-out loss at the best rate, by seed", xlabel="γ")
        losses.set_xscale("log")
        losses.set_xlim(plane.get_xlim())


def save_demo(demo: "Demo", path: Path) -> None:
    with figure(path, panels=3) as (plane, curves, losses):
        draw_plane(plane, demo.portrait)
        draw_curves(curves, [run for run in demo.scaled if run.gamma > 1])
        arms = ("scaled rate", demo.scaled, OURS), ("unscaled rate", demo.unscaled, CONTROL)
        for label, runs, colour in arms:
            final = [math.nan if run.diverged else run.loss[-1] for run in runs]
            losses.plot([run.gamma for run in runs], final, "o-", color=colour, label=label)
        losses.set(title="Held-out loss (diverged runs are left out)", xlabel="γ")
        losses.set_xscale("log")
        losses.set_ylim(0, 0.55)
        losses.legend()


def draw_plane(axes: Any, portrait: Portrait) -> None:
    """The first seed's regimes, and the power laws that were fitted over all seeds."""
    seed = next(iter(portrait.goals))
    gammas = sorted({window.gamma for window in portrait.windows})
    for gamma, (left, right) in zip(gammas, _spans(gammas), strict=True):
        column = [cell for cell in portrait.cells if (cell.seed, cell.gamma) == (seed, gamma)]
        bottoms, tops = zip(*_spans([cell.lr for cell in column]), strict=True)
        heights = [top - bottom for bottom, top in zip(bottoms, tops, strict=True)]
        colours = [_COLOURS[cell.regime] for cell in column]
        axes.bar(left, heights, right - left, bottoms, align="edge", color=colours, linewidth=0)
    lines = []
    for side, exponent, style in (("rich", portrait.rich, "-"), ("lazy", portrait.lazy, "--")):
        if exponent.value is not None:
            level = statistics.fmean(
                math.log(own.lr_max) - exponent.value * math.log(own.gamma)
                for own in portrait.windows
                if own.gamma in exponent.gammas and own.lr_max
            )
            rates = [math.exp(level + exponent.value * math.log(own)) for own in exponent.gammas]
            lines += axes.plot(exponent.gammas, rates, style, c="k", label=f"{side}: {exponent}")
    axes.set(xlabel="γ", ylabel="learning rate η")
    axes.set(xscale="log", yscale="log")
    axes.set_title(f"Phase portrait: {portrait.recipe.optimizer}, {portrait.recipe.loss}")
    axes.set_xlim(_spans(gammas)[0][0], _spans(gammas)[-1][1])
    rates = [cell.lr for cell in portrait.cells]
    edges = [rate for own in portrait.windows for rate in (own.lr_min, own.lr_max) if rate] or rates
    axes.set_ylim(max(min(edges) / 1e3, min(rates) / 2), min(max(edges) * 1e3, max(rates) * 2))
    axes.grid(visible=False)
    patches = [Patch(fc=colour, ec="#999999", label=name) for name, colour in _COLOURS.items()]
    axes.legend(handles=[*patches, *lines], loc="lower right", fontsize=8, frameon=True)


def draw_curves(axes: Any, runs: Sequence[Run]) -> None:
    """Each run's held-out loss against its rescaled time."""
    for index, run in enumerate(runs):
        colour = colormaps["viridis"](0.85 * index / max(1, len(runs) - 1))
        axes.plot(run.time, run.loss, color=colour, label=f"γ = {run.gamma:,.0f}")
    axes.set(title="Held-out loss in rescaled time", xlabel="τ = ηt/γ")
    axes.set_xscale("log")
    axes.set_xlim(left=1)
    axes.legend(fontsize=8)


def _spans(values: Sequence[float]) -> list[tuple[float, float]]:
    """The stretch of a logarithmic axis that is nearest to each of some ordered values."""
    middles = [math.sqrt(low) * math.sqrt(high) for low, high in pairwise(values)]
    return list(pairwise([values[0] / 2, *middles, values[-1] * 2]))
