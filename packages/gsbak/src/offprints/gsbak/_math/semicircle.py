"""The paper's search path: a semicircle, on which every point is nearer to the source image."""

import math
from dataclasses import dataclass

from torch import Tensor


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
        """The arc on the gradient's side, or None if the gradient is parallel to the diameter."""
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
