"""What the commands print and save."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from rich.filesize import decimal

from offprints.shared.cli.report import Table, finish
from offprints.shared.io.formats import Format
from offprints.shared.progress import note

from .._method.savings import Savings
from .plot import plot_runs, plot_savings

if TYPE_CHECKING:
    from .demo import Run

_VERSIONS = ("offprints-adam-mini", "torch", "transformers")
PLAN, DEMO = Format("adam-mini/plan", 1, _VERSIONS), Format("adam-mini/demo", 1, _VERSIONS)


def report_plan(savings: Savings, int8_bytes: int, out: Path | None, *, as_json: bool) -> None:
    """Show each kind of parameter with its blocks, and the state of the whole."""
    if guessed := sum(row.tensors for row in savings.parameters if row.guessed):
        note(f"warning: the blocks of {guessed} parameters are guessed. --override changes them.")
    rows = [
        (
            row.name,
            row.tensors,
            row.role,
            row.rule.replace("one for ", "") + (" (guessed)" if row.guessed else ""),
            f"{row.blocks:,}",
            decimal(max(0, row.adamw_bytes - row.adam_mini_bytes)),
        )
        for row in savings.parameters
    ]
    adamw, mini = savings.adamw_bytes, savings.adam_mini_bytes
    table = Table(
        ("parameter", "count", "role", "a block for", "blocks", "saved"),
        rows,
        title=f"{savings.model}: {savings.architecture}, {savings.weights:,} weights in "
        f"{savings.blocks:,} blocks",
        footer=f"In {savings.dtype}, AdamW's state is {decimal(adamw, precision=2)} and "
        f"Adam-mini's is {decimal(mini, precision=2)}: {mini / adamw:.2%}.\n"
        f'With momentum="int8", it is {decimal(int8_bytes, precision=2)}: '
        f"{int8_bytes / adamw:.2%}.",
    )
    figures = {"plan.png": partial(plot_savings, savings)}
    finish(PLAN, savings, [table], out=out, as_json=as_json, figures=figures)


def report_demo(runs: Sequence["Run"], out: Path | None, *, as_json: bool) -> None:
    """Show both loss curves and both states."""
    adamw, mini = runs
    gap = mini.loss - adamw.loss
    conclusion = (
        f"Adam-mini kept {mini.state_bytes / adamw.state_bytes:.1%} of AdamW's state, and its loss "
        f"ended {abs(gap):.3f} nats {'higher' if gap > 0 else 'lower'}. This is one seed of a tiny "
        "model, at one untuned rate."
    )
    result = {"conclusion": conclusion, "runs": runs}
    rows: list[tuple[str, ...]] = [
        (f"loss at step {step}", f"{theirs:.3f}", f"{ours:.3f}")
        for (step, theirs), (_, ours) in list(zip(adamw.curve, mini.curve, strict=True))[1:-1:2]
    ]
    rows.append(("loss at the end", *(f"{run.loss:.3f}" for run in runs)))
    rows.append(("optimiser state", *(decimal(run.state_bytes, precision=2) for run in runs)))
    title = (
        f"A Llama of {adamw.weights:,} weights learns the characters of Python's manual.\n"
        "The loss is in nats a character, on held-out text."
    )
    table = Table(("", adamw.optimizer, mini.optimizer), rows, title, conclusion)
    figures = {"demo.png": partial(plot_runs, runs)}
    finish(DEMO, result, [table], out=out, as_json=as_json, figures=figures)
