"""The heat map of a scan's scores."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._math.types import Head, Score


def draw_heat_map(axes: Any, grid: np.ndarray, top: Sequence[Head], score: Score) -> None:
    """Draw `(layers, heads)` scores with the layers across, and number the `top`. NaN is grey."""
    limit, is_signed = np.nanmax(np.abs(grid)) or 1.0, score in ("margin", "specificity")
    colours = {"cmap": "RdBu", "vmin": -limit} if is_signed else {"cmap": "Blues", "vmin": 0}
    image = axes.imshow(grid.T, origin="lower", aspect="auto", vmax=limit, **colours)
    axes.figure.colorbar(image, ax=axes, label=score)
    for place, head in enumerate(top, 1):
        colour = "white" if abs(grid[head]) > 0.6 * limit else "black"
        axes.text(*head, place, ha="center", va="center", color=colour, fontsize=8)
    axes.set(title="Each head ablated alone", xlabel="layer", ylabel="head", facecolor="#DDDDDD")
    axes.grid(False)
    for axis in (axes.xaxis, axes.yaxis):
        axis.get_major_locator().set_params(integer=True)
