"""The figures."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from matplotlib.ticker import LogFormatter

from offprints.shared.io.plot import CONTROL, OTHER, OURS, figure

from ._measures import Smoothness

if TYPE_CHECKING:
    from ._compare import Comparison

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


def draw_curves(curves: Mapping[str, Sequence[Smoothness]], path: Path) -> None:
    """The four measures by layer, with a line for each name."""
    with figure(path, panels=len(_TITLES)) as panels:
        for axes, (measure, title) in zip(panels, _TITLES.items(), strict=True):
            is_positive = False
            for name, curve in curves.items():
                values = [getattr(own, measure) for own in curve]
                is_positive |= any(value > 0 for value in values)
                marker = "." if len(curve) <= 32 else ""
                axes.plot(range(1, len(curve) + 1), values, marker=marker, **_style(name))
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


def draw_accuracies(comparisons: Mapping[str, "Comparison"], path: Path) -> None:
    """Test accuracy by depth, with 95% intervals, in a panel for each data set."""
    with figure(path, panels=len(comparisons)) as panels:
        for axes, (title, comparison) in zip(panels, comparisons.items(), strict=True):
            norms, depths = comparison.norms, comparison.depths
            for number, norm in enumerate(norms):
                found = [comparison.accuracy(norm, depth) for depth in depths]
                aside = 0.25 * (number - (len(norms) - 1) / 2) / len(norms)
                axes.errorbar(
                    [place + aside for place in range(len(depths))],
                    [each.mean for each in found],
                    [each.margin or 0 for each in found],
                    marker=".",
                    elinewidth=0.8,
                    **_style(norm),
                )
            axes.set_xticks(range(len(depths)), [str(depth) for depth in depths])
            axes.set(title=title, xlabel="layers", ylabel="test accuracy")
        panels[0].figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")


def _style(name: str) -> dict[str, Any]:
    norm = name.removesuffix("+residual")
    dashes = "--" if norm != name else ":" if norm == "batch" else "-"
    above = 2 if dashes == "-" else 3  # Or a line that coincides with another would be hidden.
    return {"label": name, "color": _COLOURS.get(norm, OURS), "linestyle": dashes, "zorder": above}
