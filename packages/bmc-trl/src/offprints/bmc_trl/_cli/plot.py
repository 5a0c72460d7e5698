"""Figures: the course of one run, and the arms of an ablation."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offprints.shared.io import plot

if TYPE_CHECKING:
    from offprints.shared.stats import Estimate


def plot_training(history: Sequence[dict[str, Any]], path: Path) -> None:
    """Save a run's loss and implicit rewards."""
    logs = [entry for entry in history if "rewards/chosen" in entry]
    with plot.figure(path, panels=2) as (loss, rewards):
        plot.draw_loss(loss, history)
        for side, colour in (("chosen", plot.OURS), ("rejected", plot.CONTROL)):
            curve = [entry["step"] for entry in logs], [entry[f"rewards/{side}"] for entry in logs]
            rewards.plot(*curve, ".-", color=colour, label=side)
        rewards.set(title="Implicit reward, from weighted tokens", xlabel="step")
        rewards.xaxis.get_major_locator().set_params(integer=True)
        rewards.legend()


def plot_arms(panels: Mapping[str, Mapping[str, "Estimate"]], path: Path) -> None:
    """Save a panel for each measure, with each arm's mean and interval."""
    with plot.figure(path, panels=len(panels)) as all_axes:
        for axes, (title, arms) in zip(all_axes, panels.items(), strict=True):
            for height, (name, value) in enumerate(arms.items()):
                colour = {"both": plot.OURS, "DPO": plot.CONTROL}.get(name, plot.NEUTRAL)
                axes.errorbar(value.mean, height, xerr=value.margin, fmt="o", color=colour)
            axes.set_yticks(
                range(len(arms)), list(arms) if axes is all_axes[0] else [""] * len(arms)
            )
            axes.set(title=title, ylim=(len(arms) - 0.5, -0.5))
