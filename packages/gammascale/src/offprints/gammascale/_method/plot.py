"""The phase portrait, drawn from plain numbers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from offprints.shared.io.plot import OTHER, OURS, figure

_COLOURS = {
    "diverged": "#BBBBBB",
    "collapsed": "#E69F00",
    "catapult": OTHER,
    "converged": "#56B4E9",
    "untrained": "#F3F3F3",
}


@dataclass(frozen=True)
class PhasePlane:
    """The content of a γ-η plot.

    Attributes:
        title: Its title.
        regimes: For each γ, the (η, regime) of its runs. Both γ and η ascend.
        fits: The (label, line style, γ values, η values) of each fitted power law.
        lr_limits: The ends of the η axis.
    """

    title: str
    regimes: Mapping[float, Sequence[tuple[float, str]]]
    fits: Sequence[tuple[str, str, Sequence[float], Sequence[float]]]
    lr_limits: tuple[float, float]


def plot_portrait(
    plane: PhasePlane, best_losses: Sequence[Sequence[tuple[float, float | None]]], path: Path
) -> None:
    """Save the plane, beside a curve of (γ, lowest loss) for each seed."""
    with figure(path, panels=2) as (left, right):
        draw_plane(left, plane)
        for curve in best_losses:
            right.plot(*zip(*curve, strict=True), ".-", color=OURS, alpha=0.7)
        right.set(title="Held-out loss at the best rate, by seed", xlabel="γ")
        right.set_xscale("log")
        right.set_xlim(left.get_xlim())


def draw_plane(axes: Any, plane: PhasePlane) -> None:
    """Colour a rectangle for each run by its regime, and add the fitted lines."""
    from matplotlib.patches import Patch

    gamma_spans = _spans(list(plane.regimes))
    for column, (left, right) in zip(plane.regimes.values(), gamma_spans, strict=True):
        bottoms, tops = zip(*_spans([lr for lr, _ in column]), strict=True)
        heights = [top - bottom for bottom, top in zip(bottoms, tops, strict=True)]
        colours = [_COLOURS[regime] for _, regime in column]
        axes.bar(left, heights, right - left, bottoms, align="edge", color=colours, linewidth=0)
    lines = []
    for label, style, gammas, rates in plane.fits:
        lines += axes.plot(gammas, rates, style, c="k", label=label)
    axes.set(title=plane.title, xlabel="γ", ylabel="learning rate η", xscale="log", yscale="log")
    axes.set_xlim(gamma_spans[0][0], gamma_spans[-1][1])
    axes.set_ylim(*plane.lr_limits)
    axes.grid(visible=False)
    patches = [Patch(fc=colour, ec="#999999", label=name) for name, colour in _COLOURS.items()]
    axes.legend(handles=[*patches, *lines], loc="lower right", fontsize=8, frameon=True)


def _spans(values: Sequence[float]) -> list[tuple[float, float]]:
    """The stretch of a logarithmic axis that is nearest to each of some ordered values."""
    middles = [math.sqrt(low) * math.sqrt(high) for low, high in pairwise(values)]
    return list(pairwise([values[0] / 2, *middles, values[-1] * 2]))
