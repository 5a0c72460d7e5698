"""Follow a few runs through training: their loss, alignment and weight movement over time."""

import copy
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.validate import check_int

from ._batches import Data, loaded
from ._descent import Point, descend
from ._losses import constant_loss
from ._measures import alignment, sharpness, weight_movement
from ._options import Optimizer, Recipe, check_recipe, positive
from ._precision import dtype_for
from ._problem import Model, Problem, start_of, working_dtype
from ._wrapper import GammaScaled

_RECIPE = Recipe()
_PROBE = 512  # Held-out examples for the alignment and the sharpness.


@public
@dataclass(frozen=True)
class Run:
    """One run's curves, on held-out examples. They stop early if it diverged.

    Attributes:
        gamma: γ.
        lr: η.
        optimizer: What trained it.
        diverged: Whether its loss overflowed.
        plateau: The steps until its loss first beat the best constant output's by 10%, if it did.
        sharpness: At the end, in η's units, for SGD. A stable run has `lr * sharpness / 2` below 1.
        steps: After how many steps the curves were measured.
        loss: The loss.
        accuracy: The accuracy, if the targets are classes.
        alignment: That of the last hidden layer's features with the targets.
        movement: The mean of `weight_movement` over the parameters.
    """

    gamma: float
    lr: float
    optimizer: Optimizer
    diverged: bool
    plateau: float | None
    sharpness: float | None
    steps: tuple[int, ...] = field(repr=False)
    loss: tuple[float, ...] = field(repr=False)
    accuracy: tuple[float | None, ...] = field(repr=False)
    alignment: tuple[float, ...] = field(repr=False)
    movement: tuple[float, ...] = field(repr=False)

    @property
    def clock(self) -> float:
        """The rescaled time of one step.

        For SGD that is η/γ above γ = 1 and η/γ² below; for sign-like optimisers, η and η/γ.
        """
        return self.lr / min(self.gamma, 1) / (self.gamma if self.optimizer == "sgd" else 1)

    @property
    def time(self) -> tuple[float, ...]:
        """`steps` in rescaled time τ, in which the early curves of different γ agree."""
        return tuple(step * self.clock for step in self.steps)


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
        points = [(positive("gamma", gamma), positive("lr", lr)) for gamma, lr in points]
    except (TypeError, ValueError) as error:
        raise InputError(f"`points` must be pairs of γ and η. {error}") from error
    check_recipe(recipe)
    seed, data = check_int("seed", seed, least=0, below=2**32), loaded(data)
    steps = sorted({round(own) for own in np.geomspace(recipe.steps, 1, check_int("marks", marks))})
    start, by_dtype, runs = start_of(model, recipe, seed), defaultdict(list), {}
    for point in dict.fromkeys(points):
        by_dtype[dtype_for(point[0], working_dtype(start))].append(point)
    for dtype, own in by_dtype.items():
        problem = Problem(start, data, recipe, seed, dtype, steps)
        for first in range(0, len(own), problem.stack_size):
            stack = own[first : first + problem.stack_size]
            runs |= zip(stack, _follow(problem, stack), strict=True)
    return [runs[point] for point in points]


def _follow(problem: Problem, points: Sequence[Point]) -> list[Run]:
    recipe, probe = problem.recipe, (problem.inputs[:_PROBE], problem.labels[:_PROBE])
    # One wrapper takes each cell's weights in turn.
    model = GammaScaled(
        copy.deepcopy(problem.module), gamma=1, readout=recipe.readout, fan_in=recipe.fan_in
    )
    model.init = recipe.init
    rows, final = defaultdict(list), {}
    for mark in descend(problem, points):
        _load(model.twin, problem.twin.buffers[mark.step])
        for place, score in mark.scores.items():
            _load(model.module, mark.stack.cell(mark.rows[place]))
            model.gamma = points[place][0]
            moved = statistics.fmean(weight_movement(model).values() or [math.nan])
            aligned = alignment(model, *probe)
            rows[place].append((mark.step, score.loss, score.accuracy, aligned, moved))
            if mark.step == recipe.steps and recipe.optimizer == "sgd":
                units = {"single_rate": recipe.single_rate, "seed": problem.seed}
                final[place] = sharpness(model, *probe, loss=recipe.loss, **units)
    level, runs = 0.9 * constant_loss(problem.targets, recipe.loss), []
    for place, point in enumerate(points):
        steps, loss, *more = tuple(zip(*rows[place], strict=True)) or ((),) * 5
        outcome = recipe.steps not in steps, crossing(steps, loss, level), final.get(place)
        runs.append(Run(*point, recipe.optimizer, *outcome, steps, loss, *more))
    return runs


def crossing(steps: Sequence[int], losses: Sequence[float], level: float) -> float | None:
    """The step at which a curve first falls to a level, interpolated between two marks."""
    below = next((index for index, loss in enumerate(losses) if loss <= level), None)
    if not below:
        return None if below is None else float(steps[0])
    around = [below, below - 1]
    return float(np.interp(level, [losses[n] for n in around], [steps[n] for n in around]))


@torch.no_grad()
def _load(module: torch.nn.Module, tensors: dict[str, torch.Tensor]) -> None:
    for name, own in (*module.named_parameters(), *module.named_buffers()):
        if name in tensors:
            own.copy_(tensors[name])
