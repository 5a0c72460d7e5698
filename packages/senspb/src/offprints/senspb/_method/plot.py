"""The chart of an audit: an interval for each feature's largest gap."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from offprints.shared.io import plot

_MOST_ROWS = 40
_COLOURS = {"sensitive": plot.CONTROL, "insensitive": plot.OURS, "unknown": plot.NEUTRAL}


class Bar(NamedTuple):
    """One feature. `low` is None if no flip was found, and `high` if none is possible."""

    name: str
    verdict: str
    low: float | None
    high: float | None


def plot_gaps(path: Path, bars: Sequence[Bar], gap: float) -> None:
    """Save the chart, with a line at the gap that the verdicts are about."""
    with plot.figure(path) as (axes,):
        axes.figure.set_figheight(max(3, 1.2 + 0.22 * min(len(bars), _MOST_ROWS)))
        draw_gaps(axes, bars, gap)


def draw_gaps(axes: Any, bars: Sequence[Bar], gap: float) -> None:
    """A bar up to each feature's best pair, and a pale one over what is not ruled out."""
    shown = bars[:_MOST_ROWS]
    for verdict, colour in _COLOURS.items():
        if places := [place for place, bar in enumerate(shown) if bar.verdict == verdict]:
            axes.barh(places, [shown[at].high or 0 for at in places], color=colour, alpha=0.3)
            axes.barh(places, [shown[at].low or 0 for at in places], color=colour, label=verdict)
    for place, bar in enumerate(shown):
        if bar.high is None:
            axes.text(0, place, " never flips", va="center", fontsize=7, color=plot.NEUTRAL)
    axes.axvline(gap, color="black", linestyle="--", linewidth=1)
    axes.set_yticks(range(len(shown)), [bar.name[:32] for bar in shown], fontsize=8)
    part = f", the first {len(shown)} of {len(bars)}" if len(shown) < len(bars) else ""
    axes.set(title=f"Largest gap{part}", xlabel="shown by a pair (dark), and not ruled out (pale)")
    axes.set(ylim=(len(shown) - 0.5, -0.5), axisbelow=True)
    axes.grid(False, axis="y")
    axes.legend(loc="lower right")
