"""The fast preset's step: the nearest point that meets the goal if the logits are linear."""

from dataclasses import dataclass

import numpy as np
from scipy import optimize

from .goal import Array, Goal

_SPARE_RIVALS = 8  # Lower classes are too far away for a linear model to say much about them.


@dataclass(frozen=True)
class NearestPoint:
    """The solution for the linearised model, and the classes whose constraints are active there.

    Attributes:
        point: In the coordinates of the measured directions.
        class_weights: Each class's weight in the Lagrangian. The weighted sum of the logits is 0
            at the point.
    """

    point: Array
    class_weights: Array


def nearest_rivals(goal: Goal, origin: Array, slopes: Array, rivals: np.ndarray) -> np.ndarray:
    """The k of the rivals that would each pass all labels with the smallest change."""
    labels = np.array(goal.labels)
    steepness = np.linalg.norm(slopes[:, rivals, None] - slopes[:, None, labels], axis=0)
    distances = (origin[labels] - origin[rivals, None]) / np.maximum(steepness, 1e-30)
    return rivals[np.argsort(distances.max(1), kind="stable")[: goal.k]]


def nearest_point(goal: Goal, logits: Array, slopes: Array, here: Array) -> NearestPoint:
    """Find the point of least norm at which the linearised logits meet the goal.

    Args:
        goal: Without targets, the k nearest rivals must pass every label.
        logits: Those at `here`, shape `(classes,)`.
        slopes: Their derivatives along orthonormal directions, shape `(directions, classes)`.
        here: Shape `(directions,)`.
    """
    origin, rivals = logits - here @ slopes, np.array(goal.top_rivals(logits, _SPARE_RIVALS))
    if goal.targets:
        above, below = np.array(goal.targets), rivals
    else:
        above, below = nearest_rivals(goal, origin, slopes, rivals), np.array(goal.labels)
    above, below = np.repeat(above, len(below)), np.tile(below, len(above))
    normals = (slopes[:, above] - slopes[:, below]).T
    point, multipliers = least_norm(normals, origin[below] - origin[above])
    raised = np.bincount(above, multipliers, len(logits))
    lowered = np.bincount(below, multipliers, len(logits))
    return NearestPoint(point, np.subtract(raised, lowered, dtype=float))


def least_norm(normals: Array, bounds: Array) -> tuple[Array, Array]:
    r"""Minimise $\|y\|$ subject to $A y \ge b$, by non-negative least squares.

    The constraints give way a little, so that contradictory ones still have an answer.

    Args:
        normals: $A$, shape `(constraints, dimensions)`.
        bounds: $b$, shape `(constraints,)`.

    Returns:
        $y$, and the multipliers $\lambda \ge 0$ with $y = A^T \lambda$.
    """
    steepest, furthest = np.linalg.norm(normals, axis=1).max(), bounds.max()
    if steepest == 0 or furthest <= 0:
        return np.zeros(normals.shape[1]), np.zeros(len(bounds))
    system = np.vstack([normals.T / steepest, 1e-4 * np.eye(len(bounds)), bounds / furthest])
    wanted = np.zeros(len(system))
    wanted[-1] = 1
    solution, residual = optimize.nnls(system, wanted, maxiter=50 * len(system))
    multipliers = solution / residual**2 * furthest / steepest**2
    return multipliers @ normals, multipliers
