r"""The paper's width parameterisation, for ordinary layers.

The paper trains unit-variance weights at the rate Nη, and multiplies a layer's output by
a = 1/√fan_in, or the readout's by 1/fan_in. An ordinary layer whose weights are a times those
follows the same path at the rate a²Nη, so no module has to be rewritten.
"""

import math
from collections.abc import Generator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from offprints.shared.errors import InputError

from ._options import FanIn, Init, Optimizer

_Layer = nn.Linear | nn.modules.conv._ConvNd


@dataclass(frozen=True)
class Role:
    """What a parameter does. Tables have a fan-in of 1, as do others: gains and tokens."""

    kind: Literal["matrix", "bias", "table", "other"]
    fan_in: int = 1
    in_readout: bool = False

    @property
    def multiplier(self) -> float:
        return 1 / self.fan_in if self.in_readout else self.fan_in**-0.5


def find_readout(module: nn.Module, name: str | None) -> nn.Module:
    """The layer of that name, or the last linear or convolutional one that was registered."""
    layers = {own: part for own, part in module.named_modules() if isinstance(part, _Layer)}
    if not layers:
        raise InputError(
            "The model has no linear or convolutional layer to be its readout. Keep its weights, "
            "and give them a single rate."
        )
    if name is not None and name not in layers:
        raise InputError(
            f"`readout` is {name!r:.40}, which is no linear or convolutional layer of the model. "
            f"Its last ones are {', '.join(map(repr, list(layers)[-3:]))}."
        )
    return layers[list(layers)[-1] if name is None else name]


@contextmanager
def confirming_readout(module: nn.Module) -> Generator[None]:
    """Around one pass: refuse a model whose last registered layer is not the last to run."""
    names, ran = {part: name for name, part in module.named_modules()}, []
    with ExitStack() as hooks:
        for part in names:
            if isinstance(part, _Layer):
                hooks.enter_context(part.register_forward_hook(lambda own, *_: ran.append(own)))
        yield
    if ran and ran[-1] is not (guess := find_readout(module, None)):
        raise InputError(
            f"The readout was taken to be {names[guess]!r}, but {names[ran[-1]]!r} runs last. Name "
            "the layer that gives the output with `readout`."
        )


def find_roles(module: nn.Module, readout: str | None, fan_in: FanIn) -> dict[str, Role]:
    """The role of each of `module.named_parameters()`."""
    last, roles = find_readout(module, readout), {}
    for prefix, layer in module.named_modules():
        if is_parametrized(layer) or hasattr(layer, "weight_v") or hasattr(layer, "weight_orig"):
            raise InputError(
                f"The layer {prefix!r} computes its weight from others, so it has no rate of its "
                "own. Keep the model's weights, and give them a single rate."
            )
        for name, weight in layer.named_parameters(recurse=False):
            role = _role(layer, name, fan_in, in_readout=layer is last)
            if roles.setdefault(weight, role) != role:
                raise InputError(
                    f"{prefix}.{name} is tied to a weight that needs another rate. Untie them, or "
                    "keep the model's weights and give them a single rate."
                )
    return {name: roles[weight] for name, weight in module.named_parameters()}


def _role(layer: nn.Module, name: str, fan_in: FanIn, *, in_readout: bool) -> Role:
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        return Role("table")
    matrix = getattr(layer, name.replace("bias", "weight"), None)
    is_matrix = isinstance(matrix, torch.Tensor) and matrix.ndim > 1
    is_norm = "norm" in type(layer).__name__.lower() and not isinstance(layer, _Layer)
    if not is_matrix or is_norm or not _named_as_layer(name):
        return Role("other")
    if isinstance(layer, nn.modules.conv._ConvNd):
        area = math.prod(layer.kernel_size) if fan_in == "kernel" else 1
        inputs = layer.in_channels // layer.groups * area
    else:  # Transformers' Conv1D is a linear layer that is stored transposed.
        inputs = matrix.shape[0 if type(layer).__name__ == "Conv1D" else -1]
    return Role("bias" if "bias" in name else "matrix", inputs, in_readout)


def _named_as_layer(name: str) -> bool:
    """Attention has `in_proj_weight`, and recurrent layers `bias_ih_l0`."""
    return bool({"weight", "bias"} & set(name.split("_")))


@torch.no_grad()
def redraw(module: nn.Module, roles: dict[str, Role], seed: int) -> None:
    """Give the trainable layers the paper's start: weights a × N(0, 1), and biases of 0."""
    generator = torch.Generator().manual_seed(seed)
    for name, weight in module.named_parameters():
        if not weight.requires_grad or (role := roles[name]).kind == "other":
            continue
        if role.kind == "bias":
            weight.zero_()
        else:
            unit = torch.randn(weight.shape, generator=generator, dtype=torch.float64, device="cpu")
            weight.copy_(unit * role.multiplier)
    for layer in module.modules():
        is_padded = isinstance(layer, nn.Embedding) and layer.padding_idx is not None
        if is_padded and layer.weight.requires_grad:
            layer.weight[layer.padding_idx] = 0


def layer_rates(roles: dict[str, Role], optimizer: Optimizer, init: Init) -> dict[str, float]:
    """Each parameter's rate for η = 1. The width N is the readout's fan-in.

    A stock readout is √N times the paper's. So kept weights are the paper's network at γ/√N, and
    get its rates for η/N, or for η/√N with a sign-like optimiser. That keeps a lazy run's η of
    the order of γ², or γ, at any width.
    """
    width = next(role.fan_in for role in roles.values() if role.in_readout)
    excess = math.sqrt(width) if init == "keep" else 1.0

    def rate(role: Role) -> float:
        shrink = 1.0 if role.in_readout else 1 / excess
        if optimizer == "sgd":
            return width * (role.multiplier * shrink) ** 2
        return shrink / role.fan_in  # Each of a unit's weights moves by this much, in concert.

    return {name: rate(role) for name, role in roles.items()}
