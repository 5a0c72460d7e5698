"""What the commands print and store."""

from collections.abc import Sequence
from pathlib import Path

from offprints.shared.cli import can_plot, print_json, print_table
from offprints.shared.results import Format
from offprints.shared.trl import Training, print_training

from ._frontier import Point, conclude, over_seeds

_STACK = ("offprints-chipo-trl", "offprints-shared", "torch", "transformers", "trl")
TRAINING = Format("chipo-trl/train", 1, _STACK)
SWEEP = Format("chipo-trl/sweep", 1, _STACK)

_METRICS = {
    "drift/chosen_p50": "median log-ratio, chosen",
    "drift/rejected_p50": "median log-ratio, rejected",
    "drift/max_logratio": "largest log-ratio",
    "drift/past_knee": "share past the knee",
}


def report_training(training: Training, folder: Path, *, as_json: bool) -> None:
    """Show how a run began and ended, and draw its course."""
    if can_plot("chipo-trl"):
        from ._plot import plot_training

        plot_training(training.history, folder / "training.png")
    if as_json:
        return print_json(TRAINING.document(training))
    print_training(training, _METRICS, folder)


def report_sweep(
    runs: dict[int, list[Point]],
    title: str,
    reward_name: str,
    folder: Path | None,
    *,
    as_json: bool,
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
    }
    if folder is not None:
        SWEEP.write(folder / "sweep.json", data)
        if can_plot("chipo-trl"):
            from ._plot import plot_frontier

            plot_frontier(points, reward_name, folder / "sweep.png")
    if as_json:
        return print_json(SWEEP.document(data))
    over = f"{len(runs)} seeds or, if wider, over samples" if len(runs) > 1 else "one run's samples"
    footer = f"{conclusion}\n± is a 95% interval over {over}."
    print_table(
        ["method", "β", "step", reward_name, "KL, nats"], _rows(points), title=title, footer=footer
    )


def _rows(points: Sequence[Point]) -> list[list[object]]:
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
