"""Where to look next: the paper's semicircle, and the nearest point of a linear model."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import optimize
from torch import Tensor

from ._goal import Array


@dataclass(frozen=True)
class Semicircle:
    r"""The arc over the diameter from the source $x_s$ to a boundary point $x_b$.

    $$ q(a) = x_s + r \cos a \, (\psi \cos a + u \sin a) $$

    Here $r \psi = x_b - x_s$, and $u$ is the unit part of the gradient across $\psi$. If the
    boundary is flat, its nearest point in that plane is $q(\varphi)$.

    Attributes:
        source: $x_s$.
        along: $r \psi$.
        across: $r u$.
        angle: $\varphi$, between the gradient and $\psi$.
    """

    source: Tensor
    along: Tensor
    across: Tensor
    angle: float

    @classmethod
    def towards(cls, source: Tensor, boundary: Tensor, gradient: Tensor) -> "Semicircle | None":
        """None if the gradient has no part across the diameter."""
        along = boundary - source
        radius = float(along.norm())
        if radius == 0:
            return None
        parallel = float((gradient * along).sum()) / radius
        across = gradient - along * (parallel / radius)
        if (width := float(across.norm())) <= 1e-5 * abs(parallel):
            return None
        return cls(source, along, across * (radius / width), math.atan2(width, parallel))

    def __call__(self, angle: float) -> Tensor:
        cos, sin = math.cos(angle), math.sin(angle)
        return self.source + cos * cos * self.along + cos * sin * self.across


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
