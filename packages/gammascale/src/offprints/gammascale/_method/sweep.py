"""The γ-η plane: the range of learning rates that train at each γ, by a search or on a grid."""

import logging
import math
import operator
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from offprints.shared.devices import free_memory
from offprints.shared.errors import InputError
from offprints.shared.torch_utils import full_precision
from offprints.shared.validate import check_float, check_int, check_limit

from .._adapters.precision import dtype_for, in_float64
from .._math.limits import MOST_CELLS, MOST_SEEDS
from .._math.losses import TRAINED_LOSS_RATIO, constant_loss, loss_and_gradient
from .batches import Data, load_examples
from .config import Recipe, check_recipe, decades
from .exponents import fit_edge
from .problem import Model, Problem, initial_model, working_dtype
from .regimes import Goal, rates_to_scan, rates_to_try, window_of
from .result import Portrait
from .runner import Columns, Runner
from .search import Search
from .training import OutOfTime, Point

logger = logging.getLogger(__name__)

GAMMAS, RATES = decades(1e-5, 1e5, 2), decades(1e-14, 1e12, 1)
_RECIPE = Recipe()
_MAX_HOURS = 4
_SEARCH_RUNS = 8  # About so many for each γ and seed.


@full_precision()  # Its rounding would be divided by γ.
def sweep(
    model: Model,
    data: Data,
    *,
    recipe: Recipe = _RECIPE,
    gammas: Iterable[float] = GAMMAS,
    learning_rates: Iterable[float] | None = None,
    seeds: Iterable[int] = range(3),
    resolution: float | None = 0.05,
    max_loss: float | None = None,
    min_accuracy: float | None = None,
    lazy_below: float = 0.01,
    rich_above: float = 100.0,
    max_minutes: float | None = None,
    cache: str | PathLike[str] | None = None,
    progress: Callable[[int, int], None] | None = None,
    ignore_size: bool = False,
) -> Portrait:
    """Find the range of learning rates that train at each γ, and fit its edges' exponents.

    Each run is that of `GammaScaled` with its `param_groups`. The runs of a seed share their start
    and batches, and are trained side by side.

    Args:
        model: A function that builds the module, called once under each seed; or a module, which
            is copied.
        data: `(inputs, targets)`, where integer targets are classes, or a `Dataset` of such pairs.
            Or, for endless data, a function of `(size, generator)` that draws a batch. A language
            model has a class for each token, and -100 where there is none to predict.
        recipe: The loss, the optimiser, the steps and so on.
        gammas: The γ to try.
        learning_rates: A grid of η to run at every γ, before its edges are bisected. By default
            the edges are searched for instead, in far fewer runs.
        seeds: Each has its own start, held-out examples and batches.
        resolution: Edges are found to this many decades. The search spends it on the upper edges
            that are fitted, and allows the others four times as much. None runs only a grid, by
            default of one rate a decade from 1e-14 to 1e12.
        max_loss: The held-out loss that counts as trained. For mse and for language models, the
            default is 0.9 of the best constant output's.
        min_accuracy: The accuracy that counts as trained. For a classifier's cross-entropy, the
            default is a third of the way from the commonest class's share to 1.
        lazy_below: The lazy exponents are fitted up to this γ.
        rich_above: The rich ones are fitted from this γ.
        max_minutes: Stop after this long, and return the seeds that are finished, or else the γ.
        cache: A folder for finished runs, from which the same call resumes.
        progress: Called with the runs done, and an estimate of their total.
        ignore_size: Start even if the work seems to need more than four hours, or too much memory.
    """
    minutes = math.inf if max_minutes is None else check_float("max_minutes", max_minutes, above=0)
    runner = Runner(Path(cache) if cache else None, progress, time.monotonic() + 60 * minutes)
    gammas = _grid("gammas", gammas)
    if learning_rates is None and resolution is None:
        learning_rates = RATES
    rates = None if learning_rates is None else _grid("learning_rates", learning_rates)
    check_limit("The number of seeds", operator.length_hint(seeds), MOST_SEEDS)
    seeds = [check_int("seeds", seed, least=0, below=2**32) for seed in _as_list("seeds", seeds)]
    runs = len(rates) if rates else _SEARCH_RUNS
    check_limit("The grid's number of runs", len(seeds) * len(gammas) * runs, MOST_CELLS)
    if resolution is not None:
        check_float("resolution", resolution, least=1e-6)
    if check_float("lazy_below", lazy_below, above=0) > check_float(
        "rich_above", rich_above, above=0
    ):
        raise InputError("`lazy_below` is above `rich_above`, but no γ is both lazy and rich.")
    check_recipe(recipe)
    data, resolution = load_examples(data), resolution or math.inf
    runner.total = len(seeds) * len(gammas) * (runs + _count_bisection_runs(rates, resolution))
    search = Search(recipe.optimizer, resolution, lazy_below, rich_above)
    goals, columns, is_finished = {}, [], True
    for seed in dict.fromkeys(seeds):
        start, problems = initial_model(model, recipe, seed), {}
        waves = [gammas] if rates else search.waves(gammas, is_first_seed=not goals)
        try:
            for dtype, wave in _by_dtype(waves, working_dtype(start)):
                if dtype not in problems:
                    problems[dtype] = Problem(start, data, recipe, seed, dtype, [recipe.steps])
                problem = problems[dtype]
                if not goals:
                    _check_work(problem, runner.total, minutes, ignore_size=ignore_size)
                goal = goals.setdefault(seed, _make_goal(problem, max_loss, min_accuracy))
                if rates:
                    next_points = partial(_grid_points, rates, resolution)
                else:
                    next_points = search.plan(wave, seed, [window_of(c) for c in columns])
                columns += runner.explore(problem, goal, wave, next_points)
        except OutOfTime:
            is_finished = False
            if len(goals) > 1:  # A fit needs the same γ from every seed.
                del goals[seed]
            break
    columns = [
        column
        for seed in goals
        for column in sorted(columns, key=lambda column: column[0].gamma)
        if column[0].seed == seed
    ]
    if not columns:
        raise InputError(
            f"No γ was finished in {minutes:g} minutes. Give more time, or fewer steps. With the "
            "same `cache` (--out), the runs so far are kept."
        )
    windows, is_cut_short = [window_of(column) for column in columns], len(columns) < len(gammas)
    lazy = [window for window in windows if window.gamma <= lazy_below * (1 + 1e-9)]
    rich = [window for window in windows if window.gamma >= rich_above * (1 - 1e-9)]
    return Portrait(
        *(
            fit_edge(side, edge, is_cut_short=is_cut_short)
            for edge in ("lr_max", "lr_min")
            for side in (lazy, rich)
        ),
        recipe=recipe,
        passes=problem.passes,
        engine=problem.engine,
        goals=goals,
        windows=tuple(windows),
        cells=tuple(cell for column in columns for cell in column),
        finished=is_finished,
    )


def _by_dtype(
    waves: Iterable[Sequence[float]], working: torch.dtype
) -> Iterator[tuple[torch.dtype, list[float]]]:
    """Split each group of γ by the type that its runs need."""
    for wave in waves:
        for dtype in dict.fromkeys(dtype_for(gamma, working) for gamma in wave):
            yield dtype, [gamma for gamma in wave if dtype_for(gamma, working) == dtype]


def _grid_points(rates: Sequence[float], resolution: float, columns: Columns) -> list[Point]:
    """The whole grid first, and then the next bisection of each edge."""
    if not any(columns.values()):
        # Ordered by learning rate, so that the cells of a stack tend to diverge together.
        return [(gamma, lr) for lr in rates for gamma in columns]
    for rates_of in (rates_to_try, rates_to_scan):
        points = [(g, lr) for g, column in columns.items() for lr in rates_of(column, resolution)]
        if points:
            return points
    return []


def _make_goal(problem: Problem, max_loss: float | None, min_accuracy: float | None) -> Goal:
    """The thresholds at which a run counts as trained."""
    targets, loss = in_float64(problem.targets), problem.recipe.loss
    if (constant := constant_loss(targets, loss)) < 1e-30:
        raise InputError("All held-out targets are the same, so there is nothing to learn.")
    start = float(loss_and_gradient(torch.zeros_like(targets), targets, loss)[0])
    low = (
        TRAINED_LOSS_RATIO * constant
        if max_loss is None
        else check_float("max_loss", max_loss, above=0)
    )
    if low >= start:
        raise InputError(f"`max_loss` is {low:g}, but the loss starts at {start:.4g}. Give less.")
    by_accuracy = loss != "mse" and not problem.per_token  # No accuracy suits every language.
    if min_accuracy is not None:
        if problem.labels.is_floating_point():
            raise InputError("`min_accuracy` needs classes, and the targets are numbers.")
        min_accuracy = check_float("min_accuracy", min_accuracy, above=0, most=1)
    elif by_accuracy:
        chance = float(targets.mean(-1).max())
        min_accuracy = chance + (1 - chance) / 3
    # Lazy cross-entropy classifies well at rates far above those that keep its loss low.
    return Goal(start, low, None if by_accuracy and max_loss is None else low, min_accuracy)


def _check_work(problem: Problem, runs: int, minutes: float, *, ignore_size: bool) -> None:
    """Refuse a sweep that would take too long or too much memory."""
    is_open_ended = minutes == math.inf and not ignore_size
    if is_open_ended and (hours := problem.seconds_per_cell() * runs / 3600) > _MAX_HOURS:
        raise InputError(
            f"{runs:,} runs of {problem.recipe.steps:,} steps may take {hours:,.0f} hours. Give "
            "fewer γ, rates, seeds or steps, a budget with --max-minutes (`max_minutes`), or pass "
            "--ignore-size (`ignore_size=True`)."
        )
    if not ignore_size and (needed := problem.initial_bytes) > free_memory(problem.device):
        raise InputError(
            f"The twin's outputs at all steps take {needed / 2**30:,.0f} GiB. "
            "Give fewer steps or a smaller batch, or pass --ignore-size (`ignore_size=True`)."
        )
    if problem.engine == "loop":
        logger.warning("vmap cannot run this model, so the runs are trained one at a time.")


def _count_bisection_runs(rates: Sequence[float] | None, resolution: float) -> int:
    """About how many runs the two edges of a column take."""
    if resolution == math.inf or not rates or len(rates) < 2:
        return 0
    gap = (math.log10(rates[-1]) - math.log10(rates[0])) / (len(rates) - 1)
    return 2 * max(0, math.ceil(math.log2(gap / resolution)))


def _grid(name: str, values: Iterable[float]) -> list[float]:
    return sorted({check_float(name, value, above=0) for value in _as_list(name, values)})


def _as_list(name: str, values: Any) -> list[Any]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, Iterable) or not (listed := list(values)):
        raise InputError(f"`{name}` is {values!r:.40}. Give a list with at least one number.")
    return listed
