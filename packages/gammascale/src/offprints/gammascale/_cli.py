"""The command `gammascale`. Torch is imported inside the commands, so that --help is quick."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter, validators
from cyclopts.types import PositiveInt

from offprints.shared.cli.app import make_app, run
from offprints.shared.cli.options import Seed, Switch
from offprints.shared.cli.report import check_out
from offprints.shared.cli.user_code import names_function
from offprints.shared.errors import InputError, require_extra
from offprints.shared.io.formats import Format
from offprints.shared.progress import stages, tracker

from ._options import Optimizer, Recipe, decades, positive

if TYPE_CHECKING:
    from ._batches import Data

app = make_app("gammascale", "Set a network's feature-learning strength γ, and its learning rate.")
Words = Annotated[tuple[str, ...], Parameter(consume_multiple=True, show_default=False)]
Depth = Annotated[int, Parameter(validator=validators.Number(gte=2))]
Density = Annotated[int, Parameter(validator=validators.Number(gte=0, lte=100))]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Table:
    """How a table is read.

    Args:
        label: A table's column of targets: label by default.
        ignore: A table's columns that are no features.
        regression: A table's targets are quantities, not classes.
    """

    label: str | None = None
    ignore: Words = ()
    regression: Switch = False


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Grid:
    """Where to look, and what counts as trained.

    Args:
        gammas: The lowest and the highest γ.
        learning_rates: The lowest and the highest η.
        gammas_per_decade: 0 takes only the two ends.
        rates_per_decade: 0 takes only the two ends, and leaves the rest to bisection. That is the
            quickest.
        resolution: Edges are bisected to this many decades.
        max_loss: The held-out loss that counts as trained. For mse, 0.9 of the best constant
            output's by default.
        min_accuracy: The accuracy that counts as trained. For cross-entropy, a third of the way
            from chance to 1 by default.
        lazy_below: The lazy exponents are fitted up to this γ.
        rich_above: The rich ones are fitted from this γ.
    """

    gammas: tuple[float, float] = (1e-5, 1e5)
    learning_rates: tuple[float, float] = (1e-14, 1e12)
    gammas_per_decade: Density = 2
    rates_per_decade: Density = 1
    resolution: float = 0.05
    max_loss: float | None = None
    min_accuracy: float | None = None
    lazy_below: float = 0.01
    rich_above: float = 100.0


_TABLE, _GRID, _RECIPE = Table(), Grid(), Recipe()


@app.command
def sweep(
    data: str,
    *,
    model: str | None = None,
    depth: Depth | None = None,
    width: PositiveInt | None = None,
    table: Table = _TABLE,
    recipe: Annotated[Recipe, Parameter(name="*")] = _RECIPE,
    grid: Grid = _GRID,
    seeds: PositiveInt = 3,
    device: str = "cpu",
    ignore_size: Switch = False,
    out: Path | None = None,
    json: Switch = False,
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
        device: Where to train.
        ignore_size: Start even if the work seems too large for this machine.
        out: A folder for the result and a figure. The same command resumes in it.
        json: Print the result as JSON.
    """
    if model and (depth or width):
        raise InputError("--depth and --width have no effect with --model. Leave them out.")
    gammas = _range("--gammas", grid.gammas, grid.gammas_per_decade)
    rates = _range("--learning-rates", grid.learning_rates, grid.rates_per_decade)
    _check_out(out, "sweep")

    with redirect_stdout(sys.stderr):  # What the user's code prints is no result.
        examples = _load(data, table, in_order=bool(model))

        from . import _jobs, _sweep

        sizes, depth, width = _jobs.sizes_of(examples, data), depth or 3, width or 32
        if model:
            build = _jobs.own_model(model, sizes)
        else:
            build = _jobs.new_model(sizes, depth, width, ignore_size=ignore_size)
        with stages(resumes=out is not None) as progress:
            portrait = _sweep.sweep(
                _jobs.on_device(build, device),
                examples,
                recipe=recipe,
                gammas=gammas,
                learning_rates=rates,
                seeds=range(seeds),
                resolution=grid.resolution,
                max_loss=grid.max_loss,
                min_accuracy=grid.min_accuracy,
                lazy_below=grid.lazy_below,
                rich_above=grid.rich_above,
                cache=out / "cache" if out else None,
                progress=lambda done, total: progress("Training", done, total),
                ignore_size=ignore_size,
            )

    from ._report import report_sweep

    name = model or f"an MLP of depth {depth} and width {width}"
    report_sweep(portrait, name, data, out, as_json=json)
    statuses = {portrait.lazy.status, portrait.rich.status}
    return 0 if "fitted" in statuses and statuses <= {"fitted", "too few gammas"} else 3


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
    steps: PositiveInt | None = None,
    json: Switch = False,
) -> None:
    """Move a tuned learning rate to another γ or width, and predict the plateau.

    Args:
        learning_rate: The rate that you tuned.
        gamma: One or more new γ.
        depth: Weight layers from input to output, or the effective depth that sweep measured.
        optimizer: What the rate is for.
        base_gamma: The γ at which you tuned it.
        widen: The new width over the old, for each kind of layer's own rate. The readout's
            starting weights must shrink as 1/width, as with init="paper".
        plateau: The steps that the tuned run took until its loss dropped.
        steps: Your budget. With --plateau, it gives the largest γ that leaves half of it for
            training after the plateau.
        json: Print the result as JSON.
    """
    if steps and plateau is None:
        raise InputError("--steps needs --plateau: the steps until the tuned run's loss dropped.")

    from ._advice import advise
    from ._report import report_advice

    rule = {"depth": depth, "optimizer": optimizer, "base_gamma": base_gamma}
    advice = advise(learning_rate, gamma, rule, widen=widen, plateau=plateau, steps=steps)
    report_advice(advice, as_json=json)


@app.command
def demo(*, seed: Seed = 0, out: Path | None = None, json: Switch = False) -> None:
    """Sweep a small MLP on handwritten digits, and train it with the rule and without.

    Args:
        seed: For the weights and the batches.
        out: A folder for the result and a figure.
        json: Print the result as JSON.
    """
    require_extra("sklearn", package="gammascale", extra="demo")
    _check_out(out, "demo")

    from ._demo import run_demo
    from ._report import report_demo

    with tracker("Sweeping") as progress:
        found = run_demo(seed, progress)
    report_demo(found, out, as_json=json)


def _load(data: str, table: Table, *, in_order: bool) -> "Data":
    path, is_function = Path(data), names_function(data)
    if not (is_function or path.is_file()):
        raise InputError(f"{data}: there is no such file. Give a table, an .npz or FILE.py:NAME.")
    if (is_function or path.suffix.lower() == ".npz") and table != _TABLE:
        raise InputError(f"--label, --ignore and --regression go with a table, not with {data}.")
    if is_function:
        from ._jobs import data_from_function

        return data_from_function(data)

    from ._files import read_arrays, read_table

    if path.suffix.lower() == ".npz":
        return read_arrays(path)
    label = table.label or "label"
    return read_table(path, label, table.ignore, regression=table.regression, in_order=in_order)


def _range(flag: str, ends: tuple[float, float], per_decade: int) -> tuple[float, ...]:
    low, high = sorted(positive(flag, end) for end in ends)
    return decades(low, high, per_decade)


def _check_out(out: Path | None, name: str) -> None:
    """Only this command's own earlier result may be replaced."""
    check_out(out)
    if out is None:
        return
    if (result := out / f"{name}.json").exists():
        Format(f"gammascale/{name}", 1).read(result)
    elif (picture := out / f"{name}.png").exists():
        raise InputError(f"{picture} would be replaced. Move it, or choose another --out.")


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    run(app, arguments)
