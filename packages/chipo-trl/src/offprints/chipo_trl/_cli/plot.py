"""Figures: reward against drift, and the course of one run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from offprints.shared.io import plot

from .._method.frontier import CHIPO, DPO, REFERENCE, Point

_COLOURS = {CHIPO: plot.OURS, DPO: plot.CONTROL, REFERENCE: plot.NEUTRAL}
_MARKERS = {CHIPO: "o", DPO: "s", REFERENCE: "D"}


def plot_frontier(points: Sequence[Point], reward_name: str, path: Path) -> None:
    """Save reward against drift."""
    with plot.figure(path) as (axes,):
        draw_frontier(axes, points, reward_name)


def draw_frontier(axes: Any, points: Sequence[Point], reward_name: str) -> None:
    """Mark each run's end with its intervals and β, and trail its earlier steps behind it."""
    for method, beta in dict.fromkeys((point.method, point.beta) for point in points):
        run = [point for point in points if (point.method, point.beta) == (method, beta)]
        colour, end = _COLOURS.get(method, plot.OTHER), run[-1]
        trail = [point.kl.mean for point in run], [point.reward.mean for point in run]
        axes.plot(*trail, ".-", color=colour, alpha=0.35, linewidth=1)
        gaps = end.reward.mean - end.reward.low, end.reward.high - end.reward.mean
        axes.errorbar(
            end.kl.mean,
            end.reward.mean,
            yerr=[[max(gap, 0)] for gap in gaps],
            fmt=_MARKERS.get(method, "^"),
            color=colour,
            elinewidth=0.6,
            label=None if method in axes.get_legend_handles_labels()[1] else method,
        )
        if beta is not None:
            spot, offset = (end.kl.mean, end.reward.mean), {"textcoords": "offset points"}
            axes.annotate(f"{beta:g}", spot, (5, 4), color=colour, fontsize=8, **offset)
    axes.set(xlabel="KL from the reference, nats an answer (labels: β)", ylabel=reward_name)
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, borderpad=0, columnspacing=0.5)


def plot_courses(points: Sequence[Point], path: Path) -> None:
    """Save reward and drift against the step."""
    with plot.figure(path, panels=2) as (rewards, drifts):
        draw_courses(rewards, points, "reward")
        draw_courses(drifts, points, "kl")


def draw_courses(axes: Any, points: Sequence[Point], measure: Literal["reward", "kl"]) -> None:
    """A line for each method, from the reference, which is the first point."""
    for method in dict.fromkeys(point.method for point in points[1:]):
        course = [point for point in points if point.method == method]
        course = [points[0], *course] if len(course) > 1 else course
        values = [getattr(point, measure) for point in course]
        axes.errorbar(
            [point.step for point in course],
            [value.mean for value in values],
            yerr=[value.high - value.mean for value in values],
            marker=_MARKERS.get(method, "^"),
            color=_COLOURS.get(method, plot.OTHER),
            elinewidth=0.6,
            label=method,
        )
    axes.set(xlabel="step", ylabel="true reward" if measure == "reward" else "KL, nats an answer")
    axes.legend()


def plot_training(history: Sequence[dict[str, Any]], path: Path) -> None:
    """Save a run's loss, and the spread of its log-ratios."""
    logs = [entry for entry in history if "drift/chosen_p50" in entry]
    with plot.figure(path, panels=2) as (loss, drift):
        plot.draw_loss(loss, history)

        steps = [entry["step"] for entry in logs]
        for side, colour in (("chosen", plot.OURS), ("rejected", plot.CONTROL)):
            low, median, high = (
                [entry[f"drift/{side}_{name}"] for entry in logs] for name in ("p05", "p50", "p95")
            )
            drift.plot(steps, median, ".-", color=colour, label=side)
            drift.fill_between(steps, low, high, color=colour, alpha=0.15, linewidth=0)
        drift.set(title="Log-ratio to the reference: median, 5% to 95%", xlabel="step")
        drift.legend()
        drift.xaxis.get_major_locator().set_params(integer=True)
