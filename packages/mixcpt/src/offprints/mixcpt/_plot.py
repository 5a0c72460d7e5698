"""Figures of learning against forgetting."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offprints.shared.io import plot

from ._frontier import MIXCPT, PLAIN, UNSWAPPED, Course

if TYPE_CHECKING:
    from ._adapt import Manifest

STYLES = {PLAIN: ("s-", plot.CONTROL), UNSWAPPED: ("^-", plot.OTHER), MIXCPT: ("o-", plot.OURS)}
_STAGE_STYLES = {"cpt": ("o-", plot.OURS), "sft": ("s:", plot.OTHER), "dpo": ("^:", plot.CONTROL)}


def plot_courses(courses: Mapping[str, Course], path: Path) -> None:
    """Save each arm's path."""
    with plot.figure(path) as (axes,):
        for name, course in courses.items():
            _draw(axes, course, name, *STYLES[name])
        _finish(axes, "domain loss", "general loss")


def plot_run(manifest: "Manifest", names: Mapping[str, str], path: Path) -> None:
    """Save a run's path through its stages, and the terms of the loss in stage 1."""
    with plot.figure(path, panels=2) as (frontier, terms):
        before: list[Any] = []
        for stage, result in manifest.stages.items():
            course = before + result["readings"]
            _draw(frontier, course, names[stage], *_STAGE_STYLES[stage], skip=len(before))
            before = course[-1:]
        _finish(frontier, *(f"{name} loss, on {on}" for name, on in manifest.measured_on.items()))

        history = manifest.stages["cpt"]["history"]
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


def _draw(axes: Any, course: Course, label: str, style: str, colour: str, skip: int = 0) -> None:
    domain, general = ([reading[name] for reading in course] for name in ("domain", "general"))
    marked = slice(skip, None)
    axes.plot(domain, general, style, color=colour, label=label, markersize=4, markevery=marked)


def _finish(axes: Any, across: str, up: str) -> None:
    axes.set(title="Learning (to the right) against forgetting (up)", xlabel=across, ylabel=up)
    axes.invert_xaxis()
    axes.legend()
