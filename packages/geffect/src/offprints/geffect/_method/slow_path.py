"""One backward pass for each example or token: slow, and right for any model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .bound_loss import BoundLoss
from .encoding import Example
from .gradients import dot_by_layer, gradient_of
from .layers import Layout
from .teacher_forcing import Weights, run_batch, trainable


def loop_table(
    model: Any,
    loss: BoundLoss,
    batch: Sequence[Example],
    directions: Sequence[Weights],
    layout: Layout,
) -> Tensor:
    """The result of `ghost_table`, by one backward pass for each example."""
    weights, rows = trainable(model), []
    for example in batch:
        terms = loss.terms(run_batch(model, [example], layers=loss.layers))
        gradient = gradient_of(terms.sum(), weights)
        rows.append([dot_by_layer(gradient, direction, layout) for direction in directions])
    return torch.tensor(rows, dtype=torch.float64).transpose(1, 2)


def loop_tokens(
    model: Any,
    losses: Sequence[BoundLoss],
    batch: Sequence[Example],
    direction: Weights,
    layout: Layout,
) -> Tensor:
    """The result of `tangent_tokens`, by one backward pass for each token and loss."""
    weights, rows = trainable(model), []
    for loss in losses:
        row = []
        for example in batch:
            for term in loss.terms(run_batch(model, [example], layers=loss.layers)):
                gradient = gradient_of(term, weights, keep_graph=True)
                row.append(sum(dot_by_layer(gradient, direction, layout)))
        rows.append(row)
    return torch.tensor(rows, dtype=torch.float64)
