"""Follow a few runs through training: their loss, alignment and weight movement over time."""

import copy
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from offprints.shared.errors import InputError
from offprints.shared.torch_utils import full_precision
from offprints.shared.validate import check_float, check_int, check_limit

from .._adapters.precision import dtype_for
from .._adapters.wrapper import GammaScaled
from .._math.limits import MOST_STEPS
from .._math.losses import TRAINED_LOSS_RATIO, constant_loss
from .._math.metrics import crossing
from .batches import Data, load_examples
from .config import Recipe, check_recipe
from .measures import alignment, sharpness, weight_movement
from .problem import Model, Problem, initial_model, working_dtype
from .result import Run
from .training import Point, train_stack

_RECIPE = Recipe()
_PROBE_SIZE = 512  # The number of held-out examples for the alignment and the sharpness.


@full_precision()  # Its rounding would be divided by γ.
def trace(
    model: Model,
    data: Data,
    points: Iterable[Point],
    *,
    recipe: Recipe = _RECIPE,
    seed: int = 0,
    marks: int = 50,
) -> list[Run]:
    """Train one run for each (γ, η), as `sweep` does, and measure them on the way.

    Args:
        model: As for `sweep`.
        data: As for `sweep`.
        points: Pairs of γ and η.
        recipe: The loss, the optimiser, the steps and so on.
        seed: For the start, the held-out examples and the batches, which all runs share.
        marks: At most how often to measure, at steps that grow in equal ratios.
    """
    try:
        points = [
            (check_float("gamma", gamma, above=0), check_float("lr", lr, above=0))
            for gamma, lr in points
        ]
    except (TypeError, ValueError) as error:
        raise InputError(f"`points` must be pairs of γ and η. {error}") from error
    check_recipe(recipe)
    seed, data = check_int("seed", seed, least=0, below=2**32), load_examples(data)
    marks = check_int("marks", marks)
    check_limit("marks", marks, MOST_STEPS)
    steps = sorted({round(step) for step in np.geomspace(recipe.steps, 1, marks)})
    start, by_dtype, runs = initial_model(model, recipe, seed), defaultdict(list), {}
    for point in dict.fromkeys(points):
        by_dtype[dtype_for(point[0], working_dtype(start))].append(point)
    for dtype, dtype_points in by_dtype.items():
        problem = Problem(start, data, recipe, seed, dtype, steps)
        if problem.per_token:
            raise InputError("`trace` needs one target an example. For a language model, `sweep`.")
        for first in range(0, len(dtype_points), problem.stack_size):
            stack = dtype_points[first : first + problem.stack_size]
            runs |= zip(stack, _trace_stack(problem, stack), strict=True)
    return [runs[point] for point in points]


def _trace_stack(problem: Problem, points: Sequence[Point]) -> list[Run]:
    """Train one stack of runs, and measure each at every evaluation step."""
    recipe, probe = problem.recipe, (problem.inputs[:_PROBE_SIZE], problem.labels[:_PROBE_SIZE])
    # One wrapper takes each cell's weights in turn.
    model = GammaScaled(
        copy.deepcopy(problem.module), gamma=1, readout=recipe.readout, fan_in=recipe.fan_in
    )
    model.init = recipe.init
    rows, final_sharpness = defaultdict(list), {}
    for snapshot in train_stack(problem, points):
        _copy_into(model.twin, problem.initial.buffers[snapshot.step])
        for index, score in snapshot.scores.items():
            _copy_into(model.module, snapshot.stack.cell(snapshot.rows[index]))
            model.gamma = points[index][0]
            moved = statistics.fmean(weight_movement(model).values() or [math.nan])
            aligned = alignment(model, *probe)
            rows[index].append((snapshot.step, score.loss, score.accuracy, aligned, moved))
            if snapshot.step == recipe.steps and recipe.optimizer == "sgd":
                options = {"single_rate": recipe.single_rate, "seed": problem.seed}
                final_sharpness[index] = sharpness(model, *probe, loss=recipe.loss, **options)
    level, runs = TRAINED_LOSS_RATIO * constant_loss(problem.targets, recipe.loss), []
    for index, point in enumerate(points):
        curves = tuple(zip(*rows[index], strict=True)) if rows[index] else ((),) * 5
        steps, losses = curves[:2]
        diverged, plateau = recipe.steps not in steps, crossing(steps, losses, level)
        runs.append(
            Run(*point, recipe.optimizer, diverged, plateau, final_sharpness.get(index), *curves)
        )
    return runs


@torch.no_grad()
def _copy_into(module: torch.nn.Module, tensors: dict[str, torch.Tensor]) -> None:
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if name in tensors:
            tensor.copy_(tensors[name])
