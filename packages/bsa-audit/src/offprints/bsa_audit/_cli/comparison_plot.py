"""The figure of each metric's change."""

from collections.abc import Mapping
from pathlib import Path

from offprints.shared.io.plot import CONTROL, NEUTRAL, OURS, figure

from .._method.result import Comparison

_MOST_ROWS = 20


def draw_changes(path: Path, comparisons: Mapping[str, Comparison]) -> None:
    """The change in the mean with its interval, for the metrics with the smallest p-values."""
    names = sorted(comparisons, key=lambda name: comparisons[name].p_value)[:_MOST_ROWS]
    with figure(path) as (axes,):
        for row, result in enumerate(map(comparisons.__getitem__, names)):
            colour = CONTROL if result.rejected else OURS
            axes.plot(result.interval, [row, row], color=colour)
            axes.plot(result.difference, row, "X" if result.rejected else "o", color=colour)
        axes.axvline(0, color=NEUTRAL, linestyle=":")
        axes.set_yticks(range(len(names)), [f"{name:.40}" for name in names])
        axes.set(title="Change in the mean (× failed)", ylim=(len(names) - 0.5, -0.5))
