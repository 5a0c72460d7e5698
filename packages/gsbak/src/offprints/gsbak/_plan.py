"""The nearest point that would meet a goal, if the logits were linear."""

from dataclasses import dataclass

import numpy as np

from ._geometry import least_norm
from ._goal import Array, Goal

_SPARE = 8  # Lower classes are too far away for a linear model to say much about them.


@dataclass(frozen=True)
class Plan:
    """A point, and what holds it there.

    Attributes:
        point: In the coordinates of the measured directions.
        blend: Each class's weight in the Lagrangian. The blend of the logits is 0 at the point.
    """

    point: Array
    blend: Array


def nearest_rivals(goal: Goal, origin: Array, slopes: Array, rivals: np.ndarray) -> np.ndarray:
    """The k of the rivals that would each pass all labels with the smallest change."""
    labels = np.array(goal.labels)
    steepness = np.linalg.norm(slopes[:, rivals, None] - slopes[:, None, labels], axis=0)
    distances = (origin[labels] - origin[rivals, None]) / np.maximum(steepness, 1e-30)
    return rivals[np.argsort(distances.max(1), kind="stable")[: goal.k]]


def plan(goal: Goal, logits: Array, slopes: Array, here: Array) -> Plan:
    """Find the point of least norm.

    Args:
        goal: Without targets, the k nearest rivals must pass every label.
        logits: Those at `here`, shape `(classes,)`.
        slopes: Their derivatives along orthonormal directions, shape `(directions, classes)`.
        here: Shape `(directions,)`.
    """
    origin, rivals = logits - here @ slopes, np.array(goal.contenders(logits, _SPARE))
    if goal.targets:
        above, below = np.array(goal.targets), rivals
    else:
        above, below = nearest_rivals(goal, origin, slopes, rivals), np.array(goal.labels)
    above, below = np.repeat(above, len(below)), np.tile(below, len(above))
    normals = (slopes[:, above] - slopes[:, below]).T
    point, multipliers = least_norm(normals, origin[below] - origin[above])
    raised, lowered = (np.bincount(each, multipliers, len(logits)) for each in (above, below))
    return Plan(point, np.subtract(raised, lowered, dtype=float))
