"""The command `gammascale`. Torch is imported inside the commands, so that --help is quick."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter
from cyclopts.types import PositiveFloat

from offprints.shared.cli.app import make_app, run
from offprints.shared.cli.options import Device, IgnoreSize, Json, Seed, up_to
from offprints.shared.cli.output import saves
from offprints.shared.errors import InputError, require_extra
from offprints.shared.progress import tracker

from .._math.choices import Optimizer
from .._math.limits import MOST_DEPTH, MOST_SEEDS, MOST_WIDTH
from .._method.config import Recipe
from .options import GridOptions, TableOptions

app = make_app("gammascale", "Set a network's feature-learning strength γ, and its learning rate.")


_TABLE, _GRID, _RECIPE = TableOptions(), GridOptions(), Recipe()


@app.command
@saves(
    "sweep.json",
    "sweep.png",
    ignore=["max_minutes"],
    untrusted_cache=lambda options: options["model"] and "the gradients of your model",
)
def sweep(
    data: str,
    *,
    model: str | None = None,
    depth: Annotated[int | None, up_to(MOST_DEPTH, least=2)] = None,
    width: Annotated[int | None, up_to(MOST_WIDTH)] = None,
    table: TableOptions = _TABLE,
    recipe: Annotated[Recipe, Parameter(name="*")] = _RECIPE,
    grid: GridOptions = _GRID,
    seeds: Annotated[int, up_to(MOST_SEEDS)] = 3,
    max_minutes: PositiveFloat | None = None,
    device: Device = None,
    dtype: Literal["float32", "float64"] | None = None,
    ignore_size: IgnoreSize = False,
    out: Path | None = None,
    json: Json = False,
) -> int:
    """Train across the γ-η plane, draw its phase portrait, and measure the effective depth.

    The exit code is 3 if an exponent cannot be fitted, as when the steps are too few.

    Args:
        data: A table of numeric features and a label, an .npz file with the arrays x and y, or
            FILE.py:NAME, a function that returns inputs and targets, or a Dataset.
        model: FILE.py:NAME, a function that builds your module, and takes nothing or the numbers
            of inputs and outputs. The file is run. Without it, a ReLU MLP is swept.
        depth: That MLP's weight layers: 3 by default.
        width: That MLP's width: 32 by default.
        seeds: How often to repeat it all, for intervals.
        max_minutes: Stop after this long, and report what is finished. With --out, the same
            command goes on from there.
        dtype: Of the runs from γ = 0.01 on: by default the model's own, and at least float32. Those
            below are always in float64.
        out: A folder for the result and a figure. The same command resumes in it.
    """
    if model and (depth or width):
        raise InputError("--depth and --width have no effect with --model. Leave them out.")

    from .commands import run_sweep

    return run_sweep(
        data,
        model,
        depth or 3,
        width or 32,
        table=table,
        recipe=recipe,
        grid=grid,
        seeds=seeds,
        max_minutes=max_minutes,
        device=device,
        dtype=dtype,
        ignore_size=ignore_size,
        out=out,
        as_json=json,
    )


@app.command
def lr(
    learning_rate: float,
    *,
    gamma: Annotated[tuple[float, ...], Parameter(consume_multiple=True)],
    depth: float,
    optimizer: Optimizer = "sgd",
    base_gamma: float = 1.0,
    widen: float | None = None,
    plateau: float | None = None,
    steps: Annotated[int | None, up_to(10**9)] = None,
    json: Json = False,
) -> None:
    """Move a tuned learning rate to another γ or width, and predict the plateau.

    Args:
        learning_rate: The learning rate that you tuned.
        gamma: One or more new γ.
        depth: Weight layers from input to output, or the effective depth that sweep measured.
        optimizer: The optimiser that the learning rate is for.
        base_gamma: The γ at which you tuned it.
        widen: The new width over the old, for each kind of layer's own rate. The readout's
            starting weights must shrink as 1/width, as with init="paper".
        plateau: The steps that the tuned run took until its loss dropped.
        steps: Your budget. With --plateau, it gives the largest γ that leaves half of it for
            training after the plateau.
    """
    if steps and plateau is None:
        raise InputError("--steps needs --plateau: the steps until the tuned run's loss dropped.")

    from .._method.advice import advise
    from .report import report_advice

    rule = {"depth": depth, "optimizer": optimizer, "base_gamma": base_gamma}
    advice = advise(learning_rate, gamma, rule, widen=widen, plateau=plateau, steps=steps)
    report_advice(advice, as_json=json)


@app.command
@saves("demo.json", "demo.png")
def demo(*, seed: Seed = 0, out: Path | None = None, json: Json = False) -> None:
    """Sweep a small MLP on handwritten digits, and train it with the rule and without.

    Args:
        seed: The seed of the weights and the batches.
        out: A folder for the result and a figure.
    """
    require_extra("sklearn", package="gammascale", extra="demo")

    from .demo import run_demo
    from .report import report_demo

    with tracker("Sweeping") as progress:
        found = run_demo(seed, progress)
    report_demo(found, out, as_json=json)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    run(app, arguments)
