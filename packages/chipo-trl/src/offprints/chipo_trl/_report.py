"""What the commands print and store."""

from collections.abc import Sequence
from pathlib import Path

from offprints.shared.cli import note, print_json, print_table
from offprints.shared.errors import missing_extra
from offprints.shared.results import Format
from offprints.shared.trl import Training

from ._frontier import Point, conclude, over_seeds

_STACK = ("offprints-chipo-trl", "offprints-shared", "torch", "transformers", "trl")
TRAINING = Format("chipo-trl/train", 1, _STACK)
SWEEP = Format("chipo-trl/sweep", 1, _STACK)

_METRICS = {
    "loss": "loss",
    "rewards/accuracies": "pairs ranked rightly",
    "drift/chosen_p50": "median log-ratio, chosen",
    "drift/rejected_p50": "median log-ratio, rejected",
    "drift/max_logratio": "largest log-ratio",
    "drift/past_knee": "share past the knee",
}


def report_training(training: Training, folder: Path, *, as_json: bool) -> None:
    """Show how a run began and ended, and draw its course."""
    if _can_plot():
        from ._plot import plot_training

        plot_training(training.history, folder / "training.png")
    if as_json:
        return print_json(TRAINING.document(training))

    logs = [entry for entry in training.history if "loss" in entry]
    columns = {f"step {entry['step']}": entry for entry in logs[:1] + logs[-1:]}
    if training.held_out:
        columns["held out"] = {k.removeprefix("eval_"): v for k, v in training.held_out.items()}
    rows = [
        [label, *(_number(column.get(key)) for column in columns.values())]
        for key, label in _METRICS.items()
    ]
    title = f"{training.model}, trained for {training.steps} steps"
    print_table(["", *columns], rows, title=title, footer=f"The model is in {folder}.")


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
        if _can_plot():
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


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.3f}"


def _can_plot() -> bool:
    if advice := missing_extra("matplotlib", package="chipo-trl", extra="plot"):
        note(f"There is no figure, as {advice}")
    return advice is None
