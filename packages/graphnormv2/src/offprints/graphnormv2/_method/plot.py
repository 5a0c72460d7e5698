"""The figure of oversmoothing by layer."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from offprints.shared.io.plot import CONTROL, OTHER, OURS, figure

_COLOURS = {
    "none": CONTROL,
    "residual": OTHER,
    "batch": "black",
    "pair": "#CC79A7",
    "graph": "#E69F00",
    "orthonormal": "#56B4E9",
}
_TITLES = {
    "mu": "Distance from the dominant eigenvector, μ",
    "share": "μ as a share of the features' size",
    "rank": "Numerical rank",
    "energy": "Dirichlet energy",
}


def draw_curves(curves: Mapping[str, Sequence[Mapping[str, float]]], path: Path) -> None:
    """The four measures by layer, with a line for each name. A layer maps measures to values."""
    from matplotlib.ticker import LogFormatter

    with figure(path, panels=len(_TITLES)) as panels:
        for axes, (measure, title) in zip(panels, _TITLES.items(), strict=True):
            is_positive = False
            for name, curve in curves.items():
                values = [layer[measure] for layer in curve]
                is_positive |= any(value > 0 for value in values)
                marker = "." if len(curve) <= 32 else ""
                axes.plot(range(1, len(curve) + 1), values, marker=marker, **line_style(name))
            axes.set(title=title, xlabel="layer")
            axes.xaxis.get_major_locator().set_params(integer=True)
            if measure == "rank":
                axes.set_ylim(bottom=0)
            elif is_positive:
                axes.set_yscale("log")
                axes.yaxis.set_major_formatter("{x:g}")
                axes.yaxis.set_minor_formatter(LogFormatter())
        if any(curves):
            panels[0].legend()


def line_style(name: str) -> dict[str, Any]:
    """Each norm has one colour in all figures, and a residual makes its line dashed."""
    norm = name.removesuffix("+residual")
    dashes = "--" if norm != name else ":" if norm == "batch" else "-"
    above = 2 if dashes == "-" else 3  # Or a line that coincides with another would be hidden.
    return {"label": name, "color": _COLOURS.get(norm, OURS), "linestyle": dashes, "zorder": above}
