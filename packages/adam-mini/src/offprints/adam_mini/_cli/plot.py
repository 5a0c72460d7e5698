"""Figures: the state that a plan saves, and the demo's loss curves."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from offprints.shared.io import plot

from .._method.savings import Savings

if TYPE_CHECKING:  # That module imports Transformers' Llama, which `adam-mini plan` does not need.
    from .demo import Run


def plot_savings(savings: Savings, path: Path) -> None:
    """Save both optimisers' state, role by role."""
    adamw, mini = Counter[str](), Counter[str]()
    for row in savings.parameters:
        adamw[row.role] += row.adamw_bytes
        mini[row.role] += row.adam_mini_bytes
    roles = [role for role, _ in reversed(adamw.most_common())]
    with plot.figure(path) as (axes,):
        for name, sizes, colour, shift in (
            ("AdamW", adamw, plot.CONTROL, 0.2),
            ("Adam-mini", mini, plot.OURS, -0.2),
        ):
            places = [index + shift for index in range(len(roles))]
            axes.barh(places, [sizes[role] / 1e6 for role in roles], 0.4, color=colour, label=name)
        axes.set_yticks(range(len(roles)), roles)
        axes.set(
            title=f"Optimiser state of {savings.architecture}", xlabel=f"MB, in {savings.dtype}"
        )
        axes.set_axisbelow(True)
        axes.legend(loc="lower right")


def plot_runs(runs: Sequence["Run"], path: Path) -> None:
    """Save the held-out loss of AdamW and Adam-mini, and their state."""
    with plot.figure(path, panels=2) as (loss, memory):
        for run, colour in zip(runs, (plot.CONTROL, plot.OURS), strict=True):
            loss.plot(*zip(*run.curve, strict=True), ".-", color=colour, label=run.optimizer)
            memory.bar(run.optimizer, run.state_bytes / 1e6, 0.6, color=colour)
        loss.set(title="Held-out loss", xlabel="step", ylabel="nats a character")
        loss.legend()
        memory.set(title="Optimiser state", ylabel="MB")
        memory.set_axisbelow(True)
