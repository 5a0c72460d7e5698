"""Gradients over a whole set of examples, and their products."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._math.inner_product import dot, finite
from .bound_loss import BoundLoss
from .encoding import Example, batches
from .layers import Layout
from .teacher_forcing import Weights, run_batch, trainable


def gradient(
    model: Any, loss: BoundLoss, examples: Sequence[Example], batch_size: int
) -> tuple[float, Weights]:
    """A loss over all the examples, and its gradient in float32 or more. `.grad` is not used."""
    weights, count = trainable(model), loss.count(examples)
    value, total = 0.0, {}

    def accumulate(name: str, part: Tensor) -> Tensor:
        if name in total:
            total[name] += part
        else:
            total[name] = part.to(torch.promote_types(part.dtype, torch.float32), copy=True)
        # Autograd keeps what a hook returns. This takes no memory, so no second gradient is held.
        return part.new_zeros(()).expand(part.shape)

    with ExitStack() as hooks:
        for name, weight in weights.items():
            hooks.enter_context(weight.register_hook(partial(accumulate, name)))
        for _, batch in batches(examples, batch_size):
            # Divided by the whole set's count, as a mean of means would depend on the batches.
            share = loss.terms(run_batch(model, batch, layers=loss.layers)).sum() / count
            value += share.item()
            gradient_of(share, weights)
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
    outputs = (
        run_batch(model, batch, weights=weights) for _, batch in batches(examples, batch_size)
    )
    total = math.fsum(value for batch_output in outputs for value in batch_output.logps.tolist())
    return finite(-total / sum(len(example.answer) for example in examples))


def dot_by_layer(first: Weights, second: Weights, layout: Layout) -> list[float]:
    """The dot product within each layer."""
    pairs: list[list[tuple[Tensor, Tensor]]] = [[] for _ in layout.names]
    for name in first:
        if name in second:
            pairs[layout.index[name]].append((first[name], second[name]))
    return list(map(dot, pairs))
