"""Apply the scaling rules to one tuned learning rate, for several γ and a budget of steps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, get_args

import scipy

from offprints.shared.validate import check_float

from .._math.rules import Layer, plateau_steps, scale_lr

HIGHEST_GAMMA = 1e12


@dataclass(frozen=True)
class ScaledRate:
    """The predictions for one γ.

    Attributes:
        gamma: γ.
        lr: The learning rate for it.
        layers: The learning rate of each kind of layer, if the width changes.
        plateau: The steps before the loss drops, if those of the tuned run were given.
    """

    gamma: float
    lr: float
    layers: dict[str, float] | None
    plateau: float | None


@dataclass(frozen=True)
class Advice:
    """The result of `gammascale lr`.

    Attributes:
        tuned_lr: The learning rate that the user tuned.
        rule: The `depth`, `optimizer` and `base_gamma` for `scale_lr`.
        steps: The budget of training steps, if one was given.
        moves: The predictions for each new γ.
        largest_gamma: The largest γ whose plateau takes under half of `steps`. None without a
            budget, or if the tuned run's plateau is already longer.
    """

    tuned_lr: float
    rule: dict[str, Any]
    steps: int | None
    moves: list[ScaledRate]
    largest_gamma: float | None


def advise(
    lr: float,
    gammas: Sequence[float],
    rule: dict[str, Any],
    *,
    widen: float | None,
    plateau: float | None,
    steps: int | None,
) -> Advice:
    """Scale `lr` to each γ. `rule` holds `scale_lr`'s `depth`, `optimizer` and `base_gamma`."""
    if plateau is not None:
        plateau = check_float("plateau", plateau, above=0)
    moves = []
    for gamma in gammas:
        layers = None
        if widen is not None:
            layers = {
                layer: scale_lr(lr, gamma=gamma, widen=widen, layer=layer, **rule)
                for layer in get_args(Layer)
            }
        expected = plateau and plateau_steps(plateau, gamma=gamma, **rule)
        moves.append(ScaledRate(gamma, scale_lr(lr, gamma=gamma, **rule), layers, expected))
    largest = _largest_gamma(plateau, steps / 2, rule) if plateau and steps else None
    return Advice(lr, rule, steps, moves, largest)


def _largest_gamma(plateau: float, max_steps: float, rule: dict[str, Any]) -> float | None:
    """The γ at which the predicted plateau takes `max_steps`."""

    def excess(log_gamma: float) -> float:
        return plateau_steps(plateau, gamma=math.exp(log_gamma), **rule) - max_steps

    if plateau >= max_steps:
        return None
    if excess(highest := math.log(HIGHEST_GAMMA)) <= 0:
        return HIGHEST_GAMMA
    return math.exp(scipy.optimize.brentq(excess, math.log(rule["base_gamma"]), highest))
