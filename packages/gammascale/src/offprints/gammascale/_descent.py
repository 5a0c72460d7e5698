"""Online training of a stack of cells, each with its own γ and η."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ._losses import loss_and_slope
from ._problem import Problem
from ._stack import Stack
from ._wrapper import ADAM_EPS

Point = tuple[float, float]  # γ and η.
_BETAS = 0.9, 0.999


@dataclass(frozen=True)
class Score:
    """A cell after some step.

    Attributes:
        loss: On the held-out examples.
        accuracy: There too, or None if the targets are no classes.
        peak: The highest training loss so far, over the highest of a network that stays at 0.
    """

    loss: float
    accuracy: float | None
    peak: float


@dataclass(frozen=True)
class Mark:
    """The cells that are still finite after a step, by their places among the points."""

    step: int
    scores: dict[int, Score]
    stack: Stack
    rows: dict[int, int]


def descend(problem: Problem, points: Sequence[Point]) -> Iterator[Mark]:
    """Train a cell for each point, and pause at the problem's marks. Diverged cells leave."""
    recipe, twin, stack = problem.recipe, problem.twin, problem.stack(len(points))
    gamma, lr = torch.tensor(points, dtype=torch.float64).T[..., None, None]
    # Sign descent and Adam take the gradient of γ × loss, so that `eps` means the same at any γ.
    gain = (lr / gamma if recipe.optimizer == "sgd" else torch.ones_like(lr)) / recipe.batch_size
    gamma, lr, gain = (own.to(problem.device, problem.dtype) for own in (gamma, lr, gain))
    places, peak = torch.arange(len(points), device=problem.device), gamma.new_zeros(len(points))
    moments: dict[str, Tensor] = {}
    batches = zip(problem.batches(), twin.outputs, twin.targets, strict=True)
    for step, (inputs, start, targets) in enumerate(batches, 1):
        outputs = (stack.forward(inputs, problem.mask_seed(step)) - start).div_(gamma)
        losses, slope = loss_and_slope(outputs, targets, recipe.loss)
        peak = torch.maximum(peak, losses)
        if recipe.optimizer == "sgd":
            stack.descend(slope.mul_(gain), problem.rates)
        else:
            for name, gradient in stack.gradients(slope.mul_(gain)).items():
                is_adam = recipe.optimizer == "adam"
                move = _adam(gradient, moments, name, step) if is_adam else gradient.sign()
                own_lr = lr.view(-1, *[1] * (move.ndim - 1))
                stack.weights[name].addcmul_(move, own_lr, value=-problem.rates[name])
        if (step % 8 == 0 or step in twin.held_out) and not (alive := peak.isfinite()).all():
            if not alive.any():
                return
            stack.keep(alive)
            gamma, lr, gain, places, peak = (x[alive] for x in (gamma, lr, gain, places, peak))
            moments = {name: own[:, alive] for name, own in moments.items()}
        if step in twin.held_out:
            outputs = (problem.held_out(stack) - twin.held_out[step]) / gamma
            rows = {place: row for row, place in enumerate(places.tolist())}
            scores = zip(rows, _scores(problem, outputs, peak), strict=True)
            yield Mark(step, {k: own for k, own in scores if math.isfinite(own.loss)}, stack, rows)


def _adam(gradient: Tensor, moments: dict[str, Tensor], name: str, step: int) -> Tensor:
    if name not in moments:
        moments[name] = gradient.new_zeros(2, *gradient.shape)
    mean, square = moments[name]
    mean.lerp_(gradient, 1 - _BETAS[0])
    square.mul_(_BETAS[1]).addcmul_(gradient, gradient, value=1 - _BETAS[1])
    first, second = 1 - _BETAS[0] ** step, math.sqrt(1 - _BETAS[1] ** step)
    size = square.sqrt().add_(ADAM_EPS * second).mul_(first / second)
    return torch.div(mean, size, out=size)


def _scores(problem: Problem, outputs: Tensor, peak: Tensor) -> list[Score]:
    losses, _ = loss_and_slope(outputs, problem.targets, problem.recipe.loss)
    accuracies = [None] * len(losses)
    if not problem.labels.is_floating_point():
        hits = (outputs.argmax(1) == problem.labels).sum(-1).tolist()
        accuracies = [count / len(problem.labels) for count in hits]
    peaks = (own / (problem.twin.worst_loss or 1) for own in peak.tolist())
    return [Score(*own) for own in zip(losses.tolist(), accuracies, peaks, strict=True)]
