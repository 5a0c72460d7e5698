"""What the rules say about one tuned rate: for each new γ, and for a budget of steps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, get_args

from scipy.optimize import brentq

from ._options import positive
from ._rules import Layer, plateau_steps, scale_lr

HIGHEST_GAMMA = 1e12


@dataclass(frozen=True)
class Move:
    """The rate at one γ, each kind of layer's at the new width, and the plateau's steps."""

    gamma: float
    lr: float
    layers: dict[str, float] | None
    plateau: float | None


@dataclass(frozen=True)
class Advice:
    """`largest_gamma` is None if no budget was given, or not even the tuned run's plateau fits."""

    tuned_lr: float
    rule: dict[str, Any]
    steps: int | None
    moves: list[Move]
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
    """`rule` holds the depth, the optimiser and the base γ, as `scale_lr` takes them."""
    plateau, moves = None if plateau is None else positive("plateau", plateau), []
    for gamma in gammas:
        layers = None
        if widen is not None:
            layers = {
                layer: scale_lr(lr, gamma=gamma, widen=widen, layer=layer, **rule)
                for layer in get_args(Layer)
            }
        expected = plateau and plateau_steps(plateau, gamma=gamma, **rule)
        moves.append(Move(gamma, scale_lr(lr, gamma=gamma, **rule), layers, expected))
    largest = _largest_gamma(plateau, steps / 2, rule) if plateau and steps else None
    return Advice(lr, rule, steps, moves, largest)


def _largest_gamma(plateau: float, room: float, rule: dict[str, Any]) -> float | None:
    def excess(log_gamma: float) -> float:
        return plateau_steps(plateau, gamma=math.exp(log_gamma), **rule) - room

    if plateau >= room:
        return None
    if excess(highest := math.log(HIGHEST_GAMMA)) <= 0:
        return HIGHEST_GAMMA
    return math.exp(brentq(excess, math.log(rule["base_gamma"]), highest))
