r"""The paper's width parameterisation, for ordinary layers.

The paper trains unit-variance weights at the rate Nη, and multiplies a layer's output by
a = 1/√fan_in, or the readout's by 1/fan_in. An ordinary layer whose weights are a times those
follows the same path at the rate a²Nη, so no module has to be rewritten.
"""

import math
from dataclasses import dataclass
from typing import Literal

from .choices import Init, Optimizer


@dataclass(frozen=True)
class Role:
    """A parameter's kind and fan-in. Embedding tables and others, such as gains, have 1."""

    kind: Literal["matrix", "bias", "table", "other"]
    fan_in: int = 1
    in_readout: bool = False

    @property
    def multiplier(self) -> float:
        """The paper's factor a on the layer's output."""
        return 1 / self.fan_in if self.in_readout else self.fan_in**-0.5


def layer_rates(roles: dict[str, Role], optimizer: Optimizer, init: Init) -> dict[str, float]:
    """Each parameter's learning rate for η = 1. The width N is the readout's fan-in.

    PyTorch initialises a readout √N times as large as the paper does. So with `init="keep"` the
    model is the paper's network at γ/√N, and gets its rates for η/N, or for η/√N with Adam or sign
    descent. That keeps a lazy run's η of the order of γ², or γ, at any width.
    """
    width = next(role.fan_in for role in roles.values() if role.in_readout)
    excess = math.sqrt(width) if init == "keep" else 1.0

    def rate(role: Role) -> float:
        shrink = 1.0 if role.in_readout else 1 / excess
        if optimizer == "sgd":
            return width * (role.multiplier * shrink) ** 2
        return shrink / role.fan_in  # All weights of a unit take steps of one size, which add up.

    return {name: rate(role) for name, role in roles.items()}
