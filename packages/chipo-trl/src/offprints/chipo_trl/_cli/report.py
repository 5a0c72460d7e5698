"""What the commands print and store."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from offprints.shared.cli.report import Table, finish
from offprints.shared.io.formats import Format

from .._method.frontier import Point, conclude, over_seeds
from .plot import plot_frontier

_STACK = ("offprints-chipo-trl", "offprints-shared", "torch", "transformers", "trl")
TRAINING = Format("chipo-trl/train", 1, _STACK)
SWEEP = Format("chipo-trl/sweep", 2, _STACK)

TRAINING_METRICS = {
    "drift/chosen_p50": "median log-ratio, chosen",
    "drift/rejected_p50": "median log-ratio, rejected",
    "drift/max_logratio": "largest log-ratio",
    "drift/past_knee": "share past the knee",
}


def report_sweep(
    runs: dict[int, list[Point]],
    title: str,
    reward_name: str,
    folder: Path | None,
    *,
    as_json: bool,
    chat: Mapping[str, object] | None = None,
) -> None:
    """Show reward against drift, from each seed's points."""
    points = over_seeds(point for seed in runs.values() for point in seed)
    conclusion = conclude(points)
    data = {
        "title": title,
        "reward": reward_name,
        "conclusion": conclusion,
        "points": points,
        "seeds": runs,
        "chat": chat,
    }
    over = f"{len(runs)} seeds or, if wider, over samples" if len(runs) > 1 else "one run's samples"
    header = ["method", "β", "step", reward_name, "KL, nats"]
    footer = f"{conclusion}\nIntervals are 95%, over {over}."
    if unanswered := sum(point.unanswered for point in points):
        footer += f" Samples that ended inside a thought, and are not scored: {unanswered:,}."
    table = Table(header, point_rows(points), title, footer)
    figures = {"sweep.png": partial(plot_frontier, points, reward_name)}
    finish(SWEEP, data, [table], out=folder, as_json=as_json, figures=figures)


def point_rows(points: Sequence[Point]) -> list[list[object]]:
    """A table's row for each point."""
    return [
        [
            p.method,
            "" if p.beta is None else f"{p.beta:g}",
            p.step,
            f"{p.reward:.3f}",
            f"{p.kl:.2f}",
        ]
        for p in points
    ]
