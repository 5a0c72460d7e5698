"""Figures. This is the only module that needs Matplotlib."""

from pathlib import Path
from typing import Any

import numpy as np

from offprints.shared.io import plot

from ._board import Scan
from ._knockout import Knockout
from ._names import Score, label
from ._overlap import Overlap


def plot_heads(path: Path, scan: Scan, score: Score, knockout: Knockout | None = None) -> None:
    """The heat map, and beside it what ablating the heads does."""
    with plot.figure(path, panels=2 if knockout else 1) as axes:
        draw_heads(axes[0], scan, score)
        if knockout:
            draw_knockout(axes[1], knockout)


def draw_heads(axes: Any, scan: Scan, score: Score) -> None:
    """Layers across, and heads up. One that was not scanned is grey."""
    grid = np.full(scan.shape, np.nan)
    for head, value in scan.scores(score).items():
        grid[head] = value
    limit, is_signed = np.nanmax(np.abs(grid)) or 1.0, score in ("margin", "specificity")
    colours = {"cmap": "RdBu", "vmin": -limit} if is_signed else {"cmap": "Blues", "vmin": 0}
    image = axes.imshow(grid.T, origin="lower", aspect="auto", vmax=limit, **colours)
    axes.figure.colorbar(image, ax=axes, label=score)
    for place, head in enumerate(scan.top(3, score), 1):
        colour = "white" if abs(grid[head]) > 0.6 * limit else "black"
        axes.text(*head, place, ha="center", va="center", color=colour, fontsize=8)
    axes.set(title="Each head ablated alone", xlabel="layer", ylabel="head", facecolor="#DDDDDD")
    axes.grid(False)
    for axis in (axes.xaxis, axes.yaxis):
        axis.get_major_locator().set_params(integer=True)


def draw_knockout(axes: Any, knockout: Knockout) -> None:
    """The rate, or without one the divergence, as heads are ablated."""
    found, sizes = knockout.found, range(len(knockout.found))
    field = "kl" if found[0].rate is None else "rate"
    for index, draw in enumerate(knockout.random):
        values, name = [getattr(own, field) for own in draw], None if index else "random heads"
        axes.plot(sizes, values, color=plot.CONTROL, alpha=0.4, label=name)
    values = [getattr(own, field) for own in found]
    axes.plot(sizes, values, "o-", color=plot.OURS, label="heads found")
    if field == "rate":
        bounds = np.array([own.interval for own in found]).T
        axes.fill_between(sizes, *bounds, color=plot.OURS, alpha=0.12, lw=0)
    if found[0].control_kl is not None:
        values = [getattr(own, f"control_{field}") for own in found]
        axes.plot(sizes, values, "s--", color=plot.OTHER, label="heads found, on the controls")
    axes.set_xticks(sizes, ["none", *(f"+{label(own.heads[-1:])}" for own in found[1:])])
    title = "The behaviour's rate" if field == "rate" else "Ships, in nats"
    axes.set(title=title, xlabel="heads ablated")
    axes.legend()


def plot_overlap(path: Path, first: Scan, second: Scan, score: Score, found: Overlap) -> None:
    """Each head's score in one scan against that in the other."""
    across, up = first.scores(score), second.scores(score)
    with plot.figure(path) as (axes,):
        axes.scatter(across.values(), up.values(), s=12, color=plot.NEUTRAL)
        for head in found.shared:
            axes.scatter(across[head], up[head], s=24, color=plot.OURS)
            axes.annotate(f" {label([head])}", (across[head], up[head]), fontsize=8)
        title = f"{len(found.shared)} of the top {found.top} are shared"
        axes.set(title=title, xlabel=f"{score}, first scan", ylabel=f"{score}, second scan")
