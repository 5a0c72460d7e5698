"""Gradients over a whole set of examples, and their products."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from offprints.shared.errors import InputError

from ._layers import Layout
from ._losses import Loss
from ._reading import Weights, read, trainable
from ._tokens import Example, batches

_CHUNK = 2**18  # Elements that are widened to float64 at once, which then stay in a CPU's cache.


def gradient(
    model: Any, loss: Loss, examples: Sequence[Example], batch_size: int
) -> tuple[float, Weights]:
    """A loss over all the examples, and its gradient in float32 or more. `.grad` is not used."""
    weights, count = trainable(model), loss.count(examples)
    value, total = 0.0, {}
    for _, batch in batches(examples, batch_size):
        # Each batch is divided by the whole set's count: a mean of means depends on the batches.
        share = loss.terms(read(model, batch, layers=loss.layers)).sum() / count
        value += share.item()
        for name, part in gradient_of(share, weights).items():
            wide = part.to(torch.promote_types(part.dtype, torch.float32))
            total[name] = total[name] + wide if name in total else wide
    return finite(value), total


def gradient_of(value: Tensor, weights: Weights, *, keep_graph: bool = False) -> Weights:
    """The gradient of a scalar, for the weights that it depends on."""
    if not value.requires_grad:
        return {}
    parts = torch.autograd.grad(
        value, list(weights.values()), allow_unused=True, retain_graph=keep_graph
    )
    return {name: part for name, part in zip(weights, parts, strict=True) if part is not None}


@torch.no_grad()
def risk(
    model: Any, examples: Sequence[Example], batch_size: int, weights: Weights | None = None
) -> float:
    """The mean negative log-likelihood of the answer tokens."""
    readings = (read(model, batch, weights=weights) for _, batch in batches(examples, batch_size))
    total = math.fsum(value for reading in readings for value in reading.logps.tolist())
    return finite(-total / sum(len(example.answer) for example in examples))


def products(first: Weights, second: Weights, layout: Layout) -> list[float]:
    """The dot product within each layer."""
    sums = [0.0] * len(layout.names)
    for name in first:
        if name in second:
            sums[layout.index[name]] += dot(first[name], second[name])
    return sums


def dot(first: Tensor, second: Tensor) -> float:
    """The dot product of two tensors of one shape, summed in float64."""
    if first.is_mps:  # It has no float64.
        first, second = first.cpu(), second.cpu()
    pairs = zip(first.reshape(-1).split(_CHUNK), second.reshape(-1).split(_CHUNK), strict=True)
    return finite(float(sum(one.double() @ other.double() for one, other in pairs)))


def norm(parts: Iterable[Tensor]) -> float:
    """The length of a gradient."""
    return math.sqrt(sum(dot(part, part) for part in parts))


def finite(value: float) -> float:
    """The value, unless it is NaN or infinite."""
    if not math.isfinite(value):
        raise InputError(
            f"The model gives {value}. Check its weights, or load it in float32. If it was being "
            "unlearned, lower the learning rate."
        )
    return value
