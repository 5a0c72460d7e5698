"""The γ-η plane: a grid of runs, then bisection of each γ's edges."""

import logging
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from offprints.shared.devices import free_memory
from offprints.shared.errors import InputError
from offprints.shared.io.cache import Cache
from offprints.shared.io.formats import parsing
from offprints.shared.torch_utils import full_precision
from offprints.shared.validate import check_float, check_int, check_limit

from .._adapters.precision import dtype_for, in_float64
from .._math.limits import MOST_CELLS, MOST_SEEDS
from .._math.losses import TRAINED_LOSS_RATIO, constant_loss, loss_and_gradient
from .batches import Data, load_examples
from .config import Recipe, check_recipe, decades
from .exponents import fit_edge
from .problem import Model, Problem, initial_model, working_dtype
from .regimes import Cell, Goal, rates_to_scan, rates_to_try, sort_column, window_of
from .result import Portrait
from .training import Point, train_stack

logger = logging.getLogger(__name__)

GAMMAS, RATES = decades(1e-5, 1e5, 2), decades(1e-14, 1e12, 1)
_RECIPE = Recipe()
_MAX_HOURS = 4


@full_precision()  # Its rounding would be divided by γ.
def sweep(
    model: Model,
    data: Data,
    *,
    recipe: Recipe = _RECIPE,
    gammas: Iterable[float] = GAMMAS,
    learning_rates: Iterable[float] = RATES,
    seeds: Iterable[int] = range(3),
    resolution: float | None = 0.05,
    max_loss: float | None = None,
    min_accuracy: float | None = None,
    lazy_below: float = 0.01,
    rich_above: float = 100.0,
    cache: str | PathLike[str] | None = None,
    progress: Callable[[int, int], None] | None = None,
    ignore_size: bool = False,
) -> Portrait:
    """Train at every γ and η, find the edges of the region that trains, and fit their exponents.

    Each run is that of `GammaScaled` with its `param_groups`. The runs of a seed share their start
    and batches, and are trained side by side.

    Args:
        model: A function that builds the module, called once under each seed; or a module, which
            is copied.
        data: `(inputs, targets)`, where integer targets are classes, or a `Dataset` of such pairs.
            Or, for endless data, a function of `(size, generator)` that draws a batch.
        recipe: The loss, the optimiser, the steps and so on.
        gammas: The grid's γ.
        learning_rates: The grid's η. The two ends alone will do, and leave the rest to bisection.
        seeds: Each has its own start, held-out examples and batches.
        resolution: Edges are bisected to this many decades. None runs only the grid.
        max_loss: The held-out loss that counts as trained. For mse, the default is 0.9 of the best
            constant output's.
        min_accuracy: The accuracy that counts as trained. For cross-entropy, the default is a
            third of the way from the commonest class's share to 1.
        lazy_below: The lazy exponents are fitted up to this γ.
        rich_above: The rich ones are fitted from this γ.
        cache: A folder for finished runs, from which the same call resumes.
        progress: Called with the runs done, and an estimate of their total.
        ignore_size: Start even if the work seems to need more than four hours, or too much memory.
    """
    gammas, rates = _grid("gammas", gammas), _grid("learning_rates", learning_rates)
    check_limit("The number of seeds", operator.length_hint(seeds), MOST_SEEDS)
    seeds = [check_int("seeds", seed, least=0, below=2**32) for seed in _as_list("seeds", seeds)]
    check_limit("The grid's number of runs", len(seeds) * len(gammas) * len(rates), MOST_CELLS)
    if resolution is not None:
        check_float("resolution", resolution, least=1e-6)
    if check_float("lazy_below", lazy_below, above=0) > check_float(
        "rich_above", rich_above, above=0
    ):
        raise InputError("`lazy_below` is above `rich_above`, but no γ is both lazy and rich.")
    check_recipe(recipe)
    data, runner = load_examples(data), _Runner(Path(cache) if cache else None, progress)
    runner.total = (
        len(seeds) * len(gammas) * (len(rates) + _count_bisection_runs(rates, resolution))
    )
    goals, columns = {}, []
    for seed in dict.fromkeys(seeds):
        start = initial_model(model, recipe, seed)
        by_dtype = defaultdict(list)
        for gamma in gammas:
            by_dtype[dtype_for(gamma, working_dtype(start))].append(gamma)
        for dtype, dtype_gammas in by_dtype.items():
            problem = Problem(start, data, recipe, seed, dtype, eval_steps=[recipe.steps])
            if not goals:
                _check_work(problem, runner.total, ignore_size=ignore_size)
            goal = goals.setdefault(seed, _make_goal(problem, max_loss, min_accuracy))
            columns += runner.explore(problem, goal, dtype_gammas, rates, resolution)
    windows = [window_of(column) for column in columns]
    lazy = [window for window in windows if window.gamma <= lazy_below * (1 + 1e-9)]
    rich = [window for window in windows if window.gamma >= rich_above * (1 - 1e-9)]
    return Portrait(
        *(fit_edge(side, edge) for edge in ("lr_max", "lr_min") for side in (lazy, rich)),
        recipe=recipe,
        passes=problem.passes,
        engine=problem.engine,
        goals=goals,
        windows=tuple(windows),
        cells=tuple(cell for column in columns for cell in column),
    )


class _Runner:
    """Trains cells a stack at a time, caches each stack's scores and reports progress."""

    def __init__(self, folder: Path | None, progress: Callable[[int, int], None] | None) -> None:
        self._folder, self._cache = folder, Cache(folder)
        self._progress, self._done, self.total = progress, 0, 0

    def explore(
        self,
        problem: Problem,
        goal: Goal,
        gammas: Sequence[float],
        rates: Sequence[float],
        resolution: float | None,
    ) -> list[list[Cell]]:
        """Run the grid, and then bisect the edges of all γ together. Return each γ's runs."""
        columns: dict[float, list[Cell]] = {gamma: [] for gamma in gammas}

        def next_points(rates_of: Callable[[list[Cell], float], list[float]]) -> list[Point]:
            return [
                (gamma, lr)
                for gamma, column in columns.items()
                for lr in rates_of(sort_column(column), resolution or math.inf)
            ]

        # Ordered by learning rate, so that the cells of a stack tend to diverge together.
        points = [(gamma, lr) for lr in rates for gamma in gammas]
        while points:
            size = math.ceil(len(points) / math.ceil(len(points) / problem.stack_size))
            for first in range(0, len(points), size):
                stack = points[first : first + size]
                for point, score in zip(stack, self._scores(problem, stack), strict=True):
                    columns[point[0]].append(
                        Cell(problem.seed, *point, goal.regime(*score), *score)
                    )
            points = next_points(rates_to_try) or next_points(rates_to_scan)
        return [sort_column(column) for column in columns.values()]

    def _scores(self, problem: Problem, points: list[Point]) -> list[Any]:
        """Each point's (loss, accuracy, peak), which are None if it diverged."""
        key = "gammascale/cells", 1, problem.initial.key, astuple(problem.recipe), points
        if (scores := self._cache.get(key)) is None:
            found = {}
            for snapshot in train_stack(problem, points):
                found |= snapshot.scores
            scores = [astuple(found[k]) if k in found else (None,) * 3 for k in range(len(points))]
            self._cache.put(key, scores)
        else:
            with parsing(str(self._folder), "Delete the folder, and start again."):
                scores = [_parse_score(*score) for _, score in zip(points, scores, strict=True)]
        self._done += len(points)
        if self._progress:
            self._progress(self._done, max(self._done, self.total))
        return scores


def _parse_score(loss: Any, accuracy: Any, peak: Any) -> tuple[float | None, ...]:
    """Check the types of a (loss, accuracy, peak) from the cache."""
    if loss is None:
        return None, None, None
    return float(loss), None if accuracy is None else float(accuracy), float(peak)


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
    if min_accuracy is not None:
        if problem.labels.is_floating_point():
            raise InputError("`min_accuracy` needs classes, and the targets are numbers.")
        min_accuracy = check_float("min_accuracy", min_accuracy, above=0, most=1)
    elif loss != "mse":
        chance = float(targets.mean(-1).max())
        min_accuracy = chance + (1 - chance) / 3
    # Lazy cross-entropy classifies well at rates far above those that keep its loss low.
    return Goal(start, low, None if loss != "mse" and max_loss is None else low, min_accuracy)


def _check_work(problem: Problem, runs: int, *, ignore_size: bool) -> None:
    """Refuse a sweep that would take too long or too much memory."""
    if not ignore_size and (hours := problem.seconds_per_cell() * runs / 3600) > _MAX_HOURS:
        raise InputError(
            f"{runs:,} runs of {problem.recipe.steps:,} steps may take {hours:,.0f} hours. Give "
            "fewer γ, rates, seeds or steps, or pass --ignore-size (`ignore_size=True`)."
        )
    if not ignore_size and (needed := problem.initial_bytes) > free_memory(problem.device):
        raise InputError(
            f"The twin's outputs at all steps take {needed / 2**30:,.0f} GiB. "
            "Give fewer steps or a smaller batch, or pass --ignore-size (`ignore_size=True`)."
        )
    if problem.engine == "loop":
        logger.warning("vmap cannot run this model, so the runs are trained one at a time.")


def _count_bisection_runs(rates: Sequence[float], resolution: float | None) -> int:
    """About how many runs the two edges of a column take."""
    if resolution is None or len(rates) < 2:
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
