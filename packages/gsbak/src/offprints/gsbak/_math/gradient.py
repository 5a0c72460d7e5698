"""The paper's weights $w_i$ in the gradient estimate $g = \\sum_i w_i z_i$, and its ablations."""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np
from torch import Tensor

from .goal import Array, Goal

Weights = Literal["paper", "decision", "total", "minimum", "margin", "logit-margin", "count", "sum"]
UNTARGETED_WEIGHTS = ("paper", "decision", "margin", "logit-margin")


def probe_weights(
    goal: Goal,
    centre: Array,
    probes: Array,
    *,
    on_boundary: bool,
    rule: Weights,
    probabilities: Callable[[Array], Array],
) -> Array:
    r"""Weigh each random probe $z_i$ by how far it moved the scores towards the goal.

    Without targets, $w_i = F(x + \sigma z_i) - F(x)$, where $F(x)$ is taken as 0 on the boundary.
    With targets, let $d_{ic}$ be the change in $P_c$. The sign $e_i$ says if the probe meets the
    goal (on the boundary) or raises the lowest target (before it), and

    $$ C_i = \{c \in T : e_i d_{ic} > 0\}, \qquad w_i = |C_i| \sum_{c \in C_i} d_{ic} $$

    Args:
        goal: It gives $F$ and $T$.
        centre: The logits at $x$, shape `(classes,)`.
        probes: Those at each $x + \sigma z_i$, shape `(n, classes)`.
        on_boundary: Whether $x$ is a boundary point.
        rule: "paper", or an ablation.
        probabilities: Turns logits into $P$.
    """
    if rule == "logit-margin":
        return goal.gap(probes) - goal.gap(centre)
    before, after = probabilities(centre), probabilities(probes)
    if rule == "margin" or (rule == "paper" and not goal.targets):
        return goal.gap(after) - (0 if on_boundary and rule == "paper" else goal.gap(before))
    before, after = before[goal.named], after[:, goal.named]
    changes, lowest = after - before, after.min(1) - before.min()
    signs = np.where(goal.gap(probes) > 0 if on_boundary else lowest > 0, 1.0, -1.0)
    agreeing = signs[:, None] * changes > 0
    count, agreed = agreeing.sum(1), (changes * agreeing).sum(1)
    return {
        "paper": count * agreed,
        "decision": signs,
        "total": changes.sum(1),
        "minimum": lowest,
        "count": signs * count,
        "sum": agreed,
    }[rule]


def default_step(image: Tensor) -> float:
    """The length of a gradient step: the paper's 1.36 at 3 × 224 × 224, scaled to this image."""
    return 1.36 * math.sqrt(image.numel() / (3 * 224 * 224))
