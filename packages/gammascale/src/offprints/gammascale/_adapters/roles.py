"""Find a model's readout and the role of each parameter, and draw the paper's initial weights."""

import math
from collections.abc import Generator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from offprints.shared.errors import InputError

from .._math.choices import FanIn
from .._math.widths import Role

_Layer = nn.Linear | nn.modules.conv._ConvNd


def find_readout(module: nn.Module, name: str | None) -> nn.Module:
    """The layer of that name, or the last linear or convolutional one that was registered."""
    layers = {path: part for path, part in module.named_modules() if isinstance(part, _Layer)}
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
    """Watch one forward pass, and refuse it if the guessed readout is not the last layer to run."""
    names, ran = {part: name for name, part in module.named_modules()}, []
    with ExitStack() as hooks:
        for part in names:
            if isinstance(part, _Layer):
                hooks.enter_context(part.register_forward_hook(lambda layer, *_: ran.append(layer)))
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
                    "keep the model's weights and give them a single rate: `model.parameters()`, "
                    "or in a sweep `single_rate=True` (--single-rate)."
                )
    return {name: roles[weight] for name, weight in module.named_parameters()}


def _role(layer: nn.Module, name: str, fan_in: FanIn, *, in_readout: bool) -> Role:
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        return Role("table")
    matrix = getattr(layer, name.replace("bias", "weight"), None)
    is_matrix = isinstance(matrix, torch.Tensor) and matrix.ndim > 1
    is_norm = "norm" in type(layer).__name__.lower() and not isinstance(layer, _Layer)
    if not is_matrix or is_norm or not _is_weight_or_bias(name):
        return Role("other")
    if isinstance(layer, nn.modules.conv._ConvNd):
        area = math.prod(layer.kernel_size) if fan_in == "kernel" else 1
        inputs = layer.in_channels // layer.groups * area
    else:  # Transformers' Conv1D is a linear layer that is stored transposed.
        inputs = matrix.shape[0 if type(layer).__name__ == "Conv1D" else -1]
    return Role("bias" if "bias" in name else "matrix", inputs, in_readout)


def _is_weight_or_bias(name: str) -> bool:
    """Whether the name holds the word weight or bias, as `in_proj_weight` and `bias_ih_l0` do."""
    return bool({"weight", "bias"} & set(name.split("_")))


@torch.no_grad()
def init_like_paper(module: nn.Module, roles: dict[str, Role], seed: int) -> None:
    """Initialise the trainable layers as the paper does: weights a × N(0, 1), and biases 0."""
    generator = torch.Generator().manual_seed(seed)
    for name, weight in module.named_parameters():
        if not weight.requires_grad or (role := roles[name]).kind == "other":
            continue
        if role.kind == "bias":
            weight.zero_()
        else:
            unit = torch.randn(weight.shape, generator=generator, dtype=torch.float64, device="cpu")
            weight.copy_((unit * role.multiplier).to(weight.dtype))
    for layer in module.modules():
        is_padded = isinstance(layer, nn.Embedding) and layer.padding_idx is not None
        if is_padded and layer.weight.requires_grad:
            layer.weight[layer.padding_idx] = 0
