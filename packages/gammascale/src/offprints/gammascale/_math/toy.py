"""The paper's toy models: a linear network of width one, trained on one example."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import scipy  # Its submodules load on first use, and `lr` mostly needs none.
from numpy.typing import NDArray

from offprints.shared.exports import public
from offprints.shared.validate import check_choice, check_float, check_int, check_limit

from .choices import Loss
from .limits import MOST_STEPS

_SOFT_LABEL = 1 / (1 + math.exp(-1))  # The soft label that cross-entropy fits with an output of 1.
Vector = NDArray[np.float64]


@public
@dataclass(frozen=True)
class ToyRun:
    """Gradient descent on a toy model. Entry t is after t steps, and an overflow ends the run.

    Attributes:
        weights: Shape `(steps + 1, weights)`.
        outputs: $F$, whose target is 1.
        losses: The loss at each of them.
        diverged: Whether it overflowed.
    """

    weights: Vector = field(repr=False)
    outputs: Vector = field(repr=False)
    losses: Vector = field(repr=False)
    diverged: bool


def toy_critical_lr(*, gamma: float, depth: int, loss: Loss = "mse") -> float:
    r"""The largest rate at which the one-weight model settles: 2 over its final sharpness.

    $$ \lambda = L^2 (1 + \gamma)^{2 - 2/L} / \gamma^2 $$

    This gives both exponents: $2/\lambda$ grows as $\gamma^2$, and then as $\gamma^{2/L}$.
    Cross-entropy multiplies $\lambda$ by the product of its two soft labels.
    """
    gamma, depth = check_float("gamma", gamma, above=0), check_int("depth", depth)
    check_choice("loss", loss, Loss)
    curvature = 1 if loss == "mse" else _SOFT_LABEL * (1 - _SOFT_LABEL)
    return 2 * (gamma / depth / (1 + gamma) ** (1 - 1 / depth)) ** 2 / curvature


def toy_descent(lr: float, *, gamma: float, depth: int, steps: int, loss: Loss = "mse") -> ToyRun:
    r"""Train $F = (w^L - 1) / \gamma$ from $w = 1$."""
    depth = check_int("depth", depth)
    check_choice("loss", loss, Loss)
    return _descend(
        lambda w: (w[0] ** depth - 1, depth * w ** (depth - 1)), [1.0], lr, gamma, steps, loss
    )


def toy_catapult(lr: float, *, gamma: float, steps: int) -> ToyRun:
    r"""Train $F = uv / \gamma$ from $u = 1$, $v = 0$, on the squared error.

    One weight cannot catapult. These two do for $2\gamma^2 < \eta < 4\gamma^2$, if γ is small.
    """
    return _descend(lambda w: (w[0] * w[1], w[::-1]), [1.0, 0.0], lr, gamma, steps, "mse")


def toy_plateau(gamma: float, depth: float) -> float:
    r"""The time $\tau = \eta t / \gamma$ at which gradient flow takes the output to 1/2.

    $$ \tau = \int_0^{1/2} \frac{\gamma \, dF}{L^2 (1 + \gamma F)^{2 - 2/L} (1 - F)} $$

    It tends to $1 / (L (L - 2))$ for $L > 2$, and grows as $\log\gamma$ for $L = 2$.
    """

    def integrand(log_size: float) -> float:  # In log(1 + γF), which has no spike at F = 0.
        return math.exp(log_size * (2 / depth - 1)) / (1 - math.expm1(log_size) / gamma)

    return scipy.integrate.quad(integrand, 0, math.log1p(gamma / 2))[0] / depth**2


def _descend(
    network: Callable[[Vector], tuple[float, Vector]],
    start: list[float],
    lr: float,
    gamma: float,
    steps: int,
    loss: Loss,
) -> ToyRun:
    """Gradient descent. `network` returns f(w) − f(w₀), not yet divided by γ, and its gradient."""
    lr, gamma = check_float("lr", lr, above=0), check_float("gamma", gamma, above=0)
    steps = check_int("steps", steps)
    check_limit("steps", steps, MOST_STEPS)
    weights, rows = np.array(start), []
    with np.errstate(all="ignore"):
        for _ in range(steps + 1):
            centred, gradient = network(weights)
            output = centred / gamma
            if loss == "mse":
                value, output_grad = (output - 1) ** 2 / 2, output - 1
            else:
                value, output_grad = (
                    np.logaddexp(0, output) - _SOFT_LABEL * output,
                    scipy.special.expit(output) - _SOFT_LABEL,
                )
            if not np.isfinite(value):
                break
            rows.append((weights, output, value))
            weights = weights - lr * output_grad * gradient / gamma
    path, outputs, losses = map(np.array, zip(*rows, strict=True))
    return ToyRun(path, outputs, losses, diverged=len(rows) <= steps)
