"""The commands' figures."""

from pathlib import Path
from typing import Any

import numpy as np

from offprints.shared.io import plot

from .._math.types import Score, label
from .._method.knockout import Knockout
from .._method.overlap import Overlap
from .._method.plot import draw_heat_map
from .._method.result import Scan, score_grid


def plot_heads(scan: Scan, score: Score, knockout: Knockout, path: Path) -> None:
    """The heat map, and beside it what ablating the heads does."""
    with plot.figure(path, panels=2) as axes:
        draw_heat_map(axes[0], score_grid(scan, score), scan.top(3, score), score)
        draw_knockout(axes[1], knockout)


def draw_knockout(axes: Any, knockout: Knockout) -> None:
    """The rate, or without one the divergence, as heads are ablated."""
    found, sizes = knockout.found, range(len(knockout.found))
    field = "kl" if found[0].rate is None else "rate"
    for index, draw in enumerate(knockout.random):
        values, name = (
            [getattr(outcome, field) for outcome in draw],
            None if index else "random heads",
        )
        axes.plot(sizes, values, color=plot.CONTROL, alpha=0.4, label=name)
    values = [getattr(outcome, field) for outcome in found]
    axes.plot(sizes, values, "o-", color=plot.OURS, label="heads found")
    if field == "rate":
        bounds = np.array([outcome.interval for outcome in found]).T
        axes.fill_between(sizes, *bounds, color=plot.OURS, alpha=0.12, lw=0)
    if found[0].control_kl is not None:
        values = [getattr(outcome, f"control_{field}") for outcome in found]
        axes.plot(sizes, values, "s--", color=plot.OTHER, label="heads found, on the controls")
    axes.set_xticks(sizes, ["none", *(f"+{label(outcome.heads[-1:])}" for outcome in found[1:])])
    title = "The behaviour's rate" if field == "rate" else "Ships, in nats"
    axes.set(title=title, xlabel="heads ablated")
    axes.legend()


def plot_overlap(first: Scan, second: Scan, score: Score, found: Overlap, path: Path) -> None:
    """Each head's score in one scan against that in the other."""
    across, up = first.scores(score), second.scores(score)
    with plot.figure(path) as (axes,):
        axes.scatter(across.values(), up.values(), s=12, color=plot.NEUTRAL)
        for head in found.shared:
            axes.scatter(across[head], up[head], s=24, color=plot.OURS)
            axes.annotate(f" {label([head])}", (across[head], up[head]), fontsize=8)
        title = f"{len(found.shared)} of the top {found.top} are shared"
        axes.set(title=title, xlabel=f"{score}, first scan", ylabel=f"{score}, second scan")
