"""The training loop: many cells at once, where a cell is a run with its own γ and η."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._adapters.stack import ModelStack
from .._adapters.wrapper import ADAM_EPS
from .._math.losses import loss_and_gradient, over_predicted
from .problem import Problem

Point = tuple[float, float]  # γ and η.
_BETAS = 0.9, 0.999


class OutOfTime(Exception):
    """The deadline has passed."""


@dataclass(frozen=True)
class Score:
    """One cell's metrics after some step.

    Attributes:
        loss: The held-out loss.
        accuracy: The held-out accuracy, or None for regression.
        peak: The highest batch loss so far, divided by the highest that an output of 0 has.
    """

    loss: float
    accuracy: float | None
    peak: float


@dataclass(frozen=True)
class Snapshot:
    """The cells that have not diverged, after a step at which they are evaluated.

    Attributes:
        step: The steps taken.
        scores: The metrics of each cell, by the index of its (γ, η) among the points.
        stack: The cells' weights. They change when training goes on.
        rows: Each cell's position in `stack`, by the same index.
    """

    step: int
    scores: dict[int, Score]
    stack: ModelStack
    rows: dict[int, int]


def train_stack(
    problem: Problem, points: Sequence[Point], deadline: float = math.inf
) -> Iterator[Snapshot]:
    """Train a cell for each point, yielding at `problem.eval_steps`. Diverged cells are dropped.

    Raises:
        OutOfTime: Once `time.monotonic()` has passed `deadline`.
    """
    recipe, initial, stack = problem.recipe, problem.initial, problem.stack(len(points))
    gamma, lr = torch.tensor(points, dtype=torch.float64).T[..., None, None]
    # Sign descent and Adam take the gradient of γ × loss, so that `eps` means the same at any γ.
    grad_scale = lr / gamma if recipe.optimizer == "sgd" else torch.ones_like(lr)
    grad_scale = grad_scale / recipe.batch_size
    gamma, lr, grad_scale = (
        tensor.to(problem.device, problem.dtype) for tensor in (gamma, lr, grad_scale)
    )
    indices, peak = torch.arange(len(points), device=problem.device), gamma.new_zeros(len(points))
    moments: dict[str, Tensor] = {}
    for step, (inputs, initial_outputs, targets) in enumerate(problem.steps(), 1):
        if time.monotonic() > deadline:
            raise OutOfTime
        outputs = (stack.forward(inputs, problem.mask_seed(step)) - initial_outputs).div_(gamma)
        losses, output_grad = loss_and_gradient(outputs, targets, recipe.loss)
        if problem.per_token:
            losses, output_grad = over_predicted(losses, output_grad, targets, recipe.batch_size)
        peak = torch.maximum(peak, losses)
        if recipe.optimizer == "sgd":
            stack.sgd_step(output_grad.mul_(grad_scale), problem.rates)
        else:
            for name, gradient in stack.gradients(output_grad.mul_(grad_scale)).items():
                is_adam = recipe.optimizer == "adam"
                update = _adam_update(gradient, moments, name, step) if is_adam else gradient.sign()
                cell_lr = lr.view(-1, *[1] * (update.ndim - 1))
                stack.weights[name].addcmul_(update, cell_lr, value=-problem.rates[name])
        if (step % 8 == 0 or step in initial.held_out) and not (alive := peak.isfinite()).all():
            if not alive.any():
                return
            stack.keep(alive)
            gamma, lr, grad_scale = gamma[alive], lr[alive], grad_scale[alive]
            indices, peak = indices[alive], peak[alive]
            moments = {name: moment[:, alive] for name, moment in moments.items()}
        if step in initial.held_out:
            outputs = (problem.held_out(stack) - initial.held_out[step]) / gamma
            rows = {index: row for row, index in enumerate(indices.tolist())}
            scores = zip(rows, _scores(problem, outputs, peak), strict=True)
            finite = {index: score for index, score in scores if math.isfinite(score.loss)}
            yield Snapshot(step, finite, stack, rows)


def _adam_update(gradient: Tensor, moments: dict[str, Tensor], name: str, step: int) -> Tensor:
    """Update Adam's moments in place, and return its step for a learning rate of 1."""
    if name not in moments:
        moments[name] = gradient.new_zeros(2, *gradient.shape)
    mean, square = moments[name]
    mean.lerp_(gradient, 1 - _BETAS[0])
    square.mul_(_BETAS[1]).addcmul_(gradient, gradient, value=1 - _BETAS[1])
    correction1, correction2 = 1 - _BETAS[0] ** step, math.sqrt(1 - _BETAS[1] ** step)
    denominator = square.sqrt().add_(ADAM_EPS * correction2).mul_(correction1 / correction2)
    return torch.div(mean, denominator, out=denominator)


def _scores(problem: Problem, outputs: Tensor, peak: Tensor) -> list[Score]:
    losses, _ = loss_and_gradient(outputs, problem.targets, problem.recipe.loss)
    accuracies = [None] * len(losses)
    if not problem.labels.is_floating_point():
        hits = (outputs.argmax(1) == problem.labels).sum(-1).tolist()
        accuracies = [count / len(problem.labels) for count in hits]
    peaks = (loss / (problem.initial.worst_loss or 1) for loss in peak.tolist())
    return [Score(*values) for values in zip(losses.tolist(), accuracies, peaks, strict=True)]
