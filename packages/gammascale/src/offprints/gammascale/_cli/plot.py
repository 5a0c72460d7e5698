"""The demo's figure."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from offprints.shared.io.plot import CONTROL, OURS, figure

from .._method.plot import draw_plane
from .._method.result import Portrait, Run, phase_plane


def plot_demo(
    portrait: Portrait, scaled: Sequence[Run], unscaled: Sequence[Run], path: Path
) -> None:
    """Save the phase portrait, the loss curves, and the final losses with and without the rule."""
    with figure(path, panels=3) as (plane, curves, losses):
        draw_plane(plane, phase_plane(portrait))
        draw_curves(curves, [run for run in scaled if run.gamma > 1])
        arms = ("scaled rate", scaled, OURS), ("unscaled rate", unscaled, CONTROL)
        for label, runs, colour in arms:
            final = [math.nan if run.diverged else run.loss[-1] for run in runs]
            losses.plot([run.gamma for run in runs], final, "o-", color=colour, label=label)
        losses.set(title="Held-out loss (diverged runs are left out)", xlabel="γ")
        losses.set_xscale("log")
        losses.set_ylim(0, 0.55)
        losses.legend()


def draw_curves(axes: Any, runs: Sequence[Run]) -> None:
    """Each run's held-out loss against its rescaled time."""
    from matplotlib import colormaps

    for index, run in enumerate(runs):
        colour = colormaps["viridis"](0.85 * index / max(1, len(runs) - 1))
        axes.plot(run.time, run.loss, color=colour, label=f"γ = {run.gamma:,.0f}")
    axes.set(title="Held-out loss in rescaled time", xlabel="τ = ηt/γ")
    axes.set_xscale("log")
    axes.set_xlim(left=1)
    axes.legend(fontsize=8)
