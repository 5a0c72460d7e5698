"""The audit's chart. This is the only module that needs Matplotlib."""

from pathlib import Path
from typing import Any

from offprints.shared.io import plot

from ._findings import Audit

_MOST_ROWS = 40
_COLOURS = {"sensitive": plot.CONTROL, "insensitive": plot.OURS, "unknown": plot.NEUTRAL}


def plot_audit(path: Path, audit: Audit) -> None:
    """Save the chart."""
    with plot.figure(path) as (axes,):
        axes.figure.set_figheight(max(3, 1.2 + 0.22 * min(len(audit.findings), _MOST_ROWS)))
        draw_audit(axes, audit)


def draw_audit(axes: Any, audit: Audit) -> None:
    """A bar up to each feature's best pair, and a pale one over what is not ruled out."""
    shown = audit.findings[:_MOST_ROWS]
    for verdict, colour in _COLOURS.items():
        if rows := [
            (at, own.low or 0, own.high or 0)
            for at, own in enumerate(shown)
            if own.verdict == verdict
        ]:
            places, lows, highs = zip(*rows, strict=True)
            axes.barh(places, highs, color=colour, alpha=0.3)
            axes.barh(places, lows, color=colour, label=verdict)
    for place, own in enumerate(shown):
        if own.high is None:
            axes.text(0, place, " never flips", va="center", fontsize=7, color=plot.NEUTRAL)
    axes.axvline(audit.gap, color="black", linestyle="--", linewidth=1)
    axes.set_yticks(range(len(shown)), [own.name[:32] for own in shown], fontsize=8)
    part = f", the first {len(shown)} of {len(audit.findings)}" * (len(shown) < len(audit.findings))
    axes.set(title=f"Largest gap{part}", xlabel="shown by a pair (dark), and not ruled out (pale)")
    axes.set(ylim=(len(shown) - 0.5, -0.5), axisbelow=True)
    axes.grid(False, axis="y")
    axes.legend(loc="lower right")
