"""Forecast each kept row's damage, from one long step that forgets as much as a whole run.

A memorised row has almost no gradient, so a first-order prediction says little about it. Adam moves
all weights by about the same amount, which a step along the sign of the gradient imitates.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from scipy.optimize import brentq

from offprints.shared.errors import InputError

from .answers import score_answers
from .bound_loss import BoundLoss
from .encoding import Example
from .gradients import gradient, risk
from .teacher_forcing import Weights, trainable

TARGET = 2.0  # The default rise in the forget risk, in nats a token.
_FIRST_STEP, _LONGEST_STEP = 1e-5, 100.0  # How far each weight moves.


class UnreachableTargetError(InputError):
    """No step along the objective's gradient forgets as much as was asked."""


def forecast_damage(
    model: Any,
    loss: BoundLoss,
    trained_on: Sequence[Example],
    forget: Sequence[Example],
    retain: Sequence[Example],
    *,
    target: float,
    batch_size: int,
) -> list[float]:
    """The rise in each kept example's NLL, where the forget risk has risen by `target`.

    The step is taken on a copy of the trainable weights, so the model's own are never written to.

    Args:
        trained_on: The examples on which `loss` is computed.
    """
    signs = _signs(gradient(model, loss, trained_on, batch_size)[1])
    if not any(sign.any() for sign in signs.values()):
        return [0.0] * len(retain)  # As for KL at the original weights: nothing would move.
    weights, goal = trainable(model), risk(model, forget, batch_size) + target

    def moved(step: float) -> Weights:
        return {name: weights[name].detach().sub(sign, alpha=step) for name, sign in signs.items()}

    step = _shortest_step(lambda step: risk(model, forget, batch_size, moved(step)) - goal)
    if step is None:
        raise UnreachableTargetError(
            f"No step on {loss.objective} raises the NLL of the rows to forget by {target:g}. "
            "Lower `target`, or make more weights trainable."
        )
    before = score_answers(model, retain, batch_size)
    after = score_answers(model, retain, batch_size, moved(step))
    return [new.nll - old.nll for old, new in zip(before, after, strict=True)]


def _signs(loss_gradient: Weights) -> Weights:
    return {name: part.sign().to(torch.int8) for name, part in loss_gradient.items()}


def _shortest_step(excess: Callable[[float], float]) -> float | None:
    """Where `excess`, which is negative at zero, first crosses zero: to within 1%."""
    excess, low, high = cache(excess), 0.0, _FIRST_STEP
    while excess(high) < 0:
        if high > _LONGEST_STEP:
            return None
        low, high = high, 4 * high
    return brentq(excess, low, high, xtol=math.ulp(0), rtol=0.01)
