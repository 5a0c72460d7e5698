"""The work behind `gammascale sweep`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

from offprints.shared.cli.user_code import names_function
from offprints.shared.devices import choose_device
from offprints.shared.errors import InputError
from offprints.shared.progress import stages
from offprints.shared.validate import check_float, check_limit

from .._math.limits import MOST_CELLS
from .._method.config import Recipe, decades
from .inputs import read_arrays, read_table
from .options import GridOptions, TableOptions

if TYPE_CHECKING:
    from .._method.batches import Data


def run_sweep(
    data: str,
    model: str | None,
    depth: int,
    width: int,
    *,
    table: TableOptions,
    recipe: Recipe,
    grid: GridOptions,
    seeds: int,
    max_minutes: float | None,
    device: str | None,
    dtype: str | None,
    ignore_size: bool,
    out: Path | None,
    as_json: bool,
) -> int:
    """Sweep the user's model, or else an MLP of this depth and width. Return the exit code."""
    gammas = _log_grid("--gammas", grid.gammas, grid.gammas_per_decade)
    rates = None
    if grid.learning_rates or grid.rates_per_decade is not None:
        density = 1 if grid.rates_per_decade is None else grid.rates_per_decade
        rates = _log_grid("--learning-rates", grid.learning_rates or (1e-14, 1e12), density)
    check_limit("The grid's number of runs", seeds * len(gammas) * len(rates or [1]), MOST_CELLS)
    with redirect_stdout(sys.stderr):  # What the user's code prints is no result.
        examples = _load_data(data, table, in_order=bool(model))

        # Torch is imported only now, so that a bad file is refused at once.
        from .._method.sweep import sweep
        from .load import default_model, on_device, sizes_of, user_model

        torch_device = choose_device(device, dtype=dtype)
        sizes = sizes_of(examples, data, regression=table.regression)
        if model:
            build = user_model(model, sizes)
        else:
            build = default_model(sizes, depth, width, torch_device, ignore_size=ignore_size)
        with stages(resumes=out is not None) as progress:
            portrait = sweep(
                on_device(build, torch_device, dtype),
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
                max_minutes=max_minutes,
                cache=out / "cache" if out else None,
                progress=lambda done, total: progress("Training", done, total),
                ignore_size=ignore_size,
            )

    from .report import report_sweep

    name = model or f"an MLP of depth {depth} and width {width}"
    report_sweep(portrait, name, data, out, as_json=as_json)
    statuses = {portrait.lazy.status, portrait.rich.status}
    return 0 if "fitted" in statuses and statuses <= {"fitted", "too few gammas"} else 3


def _load_data(data: str, table: TableOptions, *, in_order: bool) -> "Data":
    path, is_function = Path(data), names_function(data)
    if not (is_function or path.is_file()):
        raise InputError(f"{data}: there is no such file. Give a table, an .npz or FILE.py:NAME.")
    if (is_function or path.suffix.lower() == ".npz") and (table.label or table.ignore):
        raise InputError(f"--label and --ignore go with a table, not with {data}.")
    if is_function:
        from .load import data_from_function

        return data_from_function(data)
    if path.suffix.lower() == ".npz":
        return read_arrays(path)
    label = table.label or "label"
    return read_table(path, label, table.ignore, regression=table.regression, in_order=in_order)


def _log_grid(flag: str, ends: tuple[float, float], per_decade: int) -> tuple[float, ...]:
    low, high = sorted(check_float(flag, end, above=0) for end in ends)
    return decades(low, high, per_decade)
