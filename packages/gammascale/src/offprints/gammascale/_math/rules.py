"""Move a tuned learning rate, and the plateau that goes with it, to another γ or width."""

import math
from typing import Literal

from offprints.shared.errors import InputError
from offprints.shared.validate import check_choice, check_float

from .choices import Optimizer
from .toy import toy_plateau

Layer = Literal["input", "hidden", "readout"]

# A layer's learning rate scales as the width to this power.
_SGD_WIDTH = {"input": 1, "hidden": 0, "readout": -1}
_SIGN_WIDTH = {"input": 0, "hidden": -1, "readout": -1}


def lazy_exponent(optimizer: Optimizer) -> int:
    """The p in η ∝ γ^p at small γ. At large γ, the exponent is p / depth."""
    check_choice("optimizer", optimizer, Optimizer)
    return 2 if optimizer == "sgd" else 1


def scale_lr(
    lr: float,
    *,
    gamma: float,
    depth: float,
    optimizer: Optimizer = "sgd",
    base_gamma: float = 1.0,
    widen: float = 1.0,
    layer: Layer | None = None,
) -> float:
    r"""The rate for `gamma`, from one that was tuned at γ = 1.

    $$ \eta(\gamma) = \eta(1) \min(\gamma^p, \gamma^{p/L}) $$

    Args:
        lr: The tuned rate.
        gamma: The new $\gamma$.
        depth: $L$, the weight layers from input to output: 2 for one hidden layer. With residual
            paths or normalisation, take the effective depth that `sweep` measures.
        optimizer: $p$ is 2 for `"sgd"`, and 1 for `"adam"` and `"sign"`.
        base_gamma: The γ at which `lr` was tuned, if not 1.
        widen: The new width over the old, for the rate of one ordinary layer of a network with
            `init="paper"`. The rate given to `GammaScaled.param_groups` needs no such change.
        layer: With `widen`, which layer's rate `lr` is.
    """
    lr, widen = check_float("lr", lr, above=0), check_float("widen", widen, above=0)
    depth, power = _check_depth(depth), lazy_exponent(optimizer)
    new = check_float("gamma", gamma, above=0)
    old = check_float("base_gamma", base_gamma, above=0)
    if layer is not None:
        check_choice("layer", layer, Layer)
        lr *= widen ** (_SGD_WIDTH if optimizer == "sgd" else _SIGN_WIDTH)[layer]
    elif widen != 1:
        raise InputError(
            "No one rate suits all layers of a wider network. With `widen`, give `layer`: input, "
            "hidden or readout."
        )
    ratio = min(new, new ** (1 / depth)) / min(old, old ** (1 / depth))
    scaled = lr * math.prod([ratio] * power)  # Unlike a power, a product overflows quietly.
    if not 0 < scaled < math.inf:
        raise InputError(f"The rate for γ = {new:g} is no float64 number. Give a γ nearer to 1.")
    return scaled


def plateau_steps(
    steps: float,
    *,
    gamma: float,
    depth: float,
    optimizer: Optimizer = "sgd",
    base_gamma: float = 1.0,
) -> float:
    r"""The steps to expect before the loss drops at `gamma`, at the rate that `scale_lr` gives.

    The toy model gives the ratio between two γ, and your own run gives the scale. For SGD the
    plateau grows as $\gamma^{1 - 2/L}$, and for sign-like optimisers it levels off.

    Args:
        steps: How many the loss took to drop at `base_gamma`.
        gamma: The new $\gamma$.
        depth: $L$.
        optimizer: As for `scale_lr`.
        base_gamma: The γ of the run that took `steps`.
    """
    steps, depth = check_float("steps", steps, above=0), _check_depth(depth)

    def toy_steps(gamma: float) -> float:
        lr = scale_lr(1, gamma=gamma, depth=depth, optimizer=optimizer)
        if optimizer == "sgd":
            return toy_plateau(gamma, depth) * gamma / lr
        return math.expm1(math.log1p(gamma / 2) / depth) / lr  # The weight moves by lr a step.

    return steps * toy_steps(gamma) / toy_steps(check_float("base_gamma", base_gamma, above=0))


def _check_depth(depth: float) -> float:
    if check_float("depth", depth, above=0) < 1:
        raise InputError(f"`depth` is {depth:g}. It counts weight layers: give 1 or more.")
    return float(depth)
