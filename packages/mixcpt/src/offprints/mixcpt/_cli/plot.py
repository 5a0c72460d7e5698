"""Figures of learning against forgetting."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from offprints.shared.io import plot

from .._method.frontier import BY_SOURCE, PLAIN, SWAP, Curve

STYLES = {PLAIN: ("s-", plot.CONTROL), SWAP: ("^-", plot.OTHER), BY_SOURCE: ("o-", plot.OURS)}
_STAGE_STYLES = {"cpt": ("o-", plot.OURS), "sft": ("s:", plot.OTHER), "dpo": ("^:", plot.CONTROL)}


def plot_curves(curves: Mapping[str, Curve], path: Path) -> None:
    """Save each arm's general loss against its domain loss."""
    with plot.figure(path) as (axes,):
        for name, curve in curves.items():
            _draw(axes, curve, name, *STYLES[name])
        _label(axes, "domain loss", "general loss")


def plot_run(
    stages: Mapping[str, Any], measured_on: Mapping[str, str], names: Mapping[str, str], path: Path
) -> None:
    """Save a run's general against domain loss, and the terms of the loss in stage 1.

    Args:
        stages: As in a manifest.
        measured_on: As in a manifest.
        names: Each stage's label.
        path: The image file.
    """
    with plot.figure(path, panels=2) as (frontier, terms):
        before: list[Any] = []
        for stage, result in stages.items():
            curve = before + result["readings"]
            _draw(frontier, curve, names[stage], *_STAGE_STYLES[stage], skip=len(before))
            before = curve[-1:]
        _label(frontier, *(f"{name} loss, on {on}" for name, on in measured_on.items()))

        history = stages["cpt"]["history"]
        for key, label, colour in (
            ("ntp_loss", "next-token loss", plot.OURS),
            ("lssd_loss", "distillation loss", plot.OTHER),
            ("teacher_kl", "KL to the starting model", plot.CONTROL),
        ):
            if curve := [(entry["step"], entry[key]) for entry in history if key in entry]:
                terms.plot(*zip(*curve, strict=True), color=colour, label=label)
        terms.set(title="Pre-training batches", xlabel="step", ylabel="nats a token")
        terms.xaxis.get_major_locator().set_params(integer=True)
        terms.legend()


def _draw(axes: Any, curve: Curve, label: str, style: str, colour: str, skip: int = 0) -> None:
    domain, general = ([reading[name] for reading in curve] for name in ("domain", "general"))
    marked = slice(skip, None)
    axes.plot(domain, general, style, color=colour, label=label, markersize=4, markevery=marked)


def _label(axes: Any, xlabel: str, ylabel: str) -> None:
    axes.set(title="Learning (to the right) against forgetting (up)", xlabel=xlabel, ylabel=ylabel)
    axes.invert_xaxis()
    axes.legend()
