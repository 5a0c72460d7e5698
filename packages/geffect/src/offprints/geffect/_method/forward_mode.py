"""Every token's product with a direction, from one forward-mode pass."""

import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

from .bound_loss import BoundLoss
from .encoding import Example
from .teacher_forcing import Weights, run_batch, trainable


def tangent_tokens(
    model: Any, losses: Sequence[BoundLoss], batch: Sequence[Example], direction: Weights
) -> Tensor:
    """The product of `direction` with the gradient of each term, shape `(losses, tokens)`.

    All the losses share the pass.

    Raises:
        NotImplementedError: Some operation of the model has no forward mode.
    """
    layers = {layer for loss in losses for layer in loss.layers}
    # Fused attention has no forward mode, but the plain form does.
    with torch.no_grad(), forward_ad.dual_level(), sdpa_kernel(SDPBackend.MATH):
        with ExitStack() as stack:
            for module in model.modules():
                if isinstance(module, nn.Embedding):
                    stack.enter_context(module.register_forward_hook(detach_padding_row))
            batch_output = run_batch(
                model, batch, layers=layers, weights=duals(trainable(model), direction)
            )
        rows = [tangent_of(loss.terms(batch_output)).cpu() for loss in losses]
    return torch.stack(rows).double()


def duals(weights: Weights, direction: Weights) -> dict[str, Tensor]:
    """The weights, each with its part of a direction as its tangent."""
    with warnings.catch_warnings():  # Torch's first dual makes it warn of its own use of scripts.
        warnings.filterwarnings("ignore", "`torch.jit.script` is deprecated")
        return {
            name: forward_ad.make_dual(weight.detach(), direction[name].to(weight))
            for name, weight in weights.items()
            if name in direction
        }


def tangent_of(values: Tensor) -> Tensor:
    """The derivative of forward-mode values along the direction. Zero if they are constant."""
    tangent = forward_ad.unpack_dual(values).tangent
    return torch.zeros_like(values) if tangent is None else tangent


def detach_padding_row(module: nn.Module, arguments: Any, output: Tensor) -> Tensor:
    """Give an embedding's `padding_idx` row no tangent, as it gets no gradient in backward mode.

    It matters where that token is in the text, as the end of a turn is in some chat models.
    """
    if (padding := getattr(module, "padding_idx", None)) is None or not arguments:
        return output
    is_padding = (arguments[0] == padding).to(output.device)
    return torch.where(is_padding[..., None], output.detach(), output)
