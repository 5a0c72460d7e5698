"""The figure of a comparison."""

from collections.abc import Mapping
from pathlib import Path

from offprints.shared.io.plot import figure

from .._method.plot import line_style
from .._method.result import Comparison


def draw_accuracies(comparisons: Mapping[str, Comparison], path: Path) -> None:
    """Test accuracy by depth, with 95% intervals, in a panel for each data set."""
    with figure(path, panels=len(comparisons)) as panels:
        for axes, (title, comparison) in zip(panels, comparisons.items(), strict=True):
            norms, depths = comparison.norms, comparison.depths
            for number, norm in enumerate(norms):
                found = [comparison.accuracy(norm, depth) for depth in depths]
                offset = 0.25 * (number - (len(norms) - 1) / 2) / len(norms)
                axes.errorbar(
                    [place + offset for place in range(len(depths))],
                    [estimate.mean for estimate in found],
                    [estimate.margin or 0 for estimate in found],
                    marker=".",
                    elinewidth=0.8,
                    **line_style(norm),
                )
            axes.set_xticks(range(len(depths)), [str(depth) for depth in depths])
            axes.set(title=title, xlabel="layers", ylabel="test accuracy")
        panels[0].figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
