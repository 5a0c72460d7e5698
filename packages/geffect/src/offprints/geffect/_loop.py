"""One backward pass for each example or token: slow, and right for any model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._gradients import gradient_of, products
from ._layers import Layout
from ._losses import Loss
from ._reading import Weights, read, trainable
from ._tokens import Example


def loop_table(
    model: Any, loss: Loss, batch: Sequence[Example], along: Sequence[Weights], layout: Layout
) -> Tensor:
    """What `ghost_table` gives."""
    weights, rows = trainable(model), []
    for example in batch:
        own = gradient_of(loss.terms(read(model, [example], layers=loss.layers)).sum(), weights)
        rows.append([products(own, direction, layout) for direction in along])
    return torch.tensor(rows, dtype=torch.float64).transpose(1, 2)


def loop_tokens(
    model: Any, losses: Sequence[Loss], batch: Sequence[Example], along: Weights, layout: Layout
) -> Tensor:
    """What `tangent_tokens` gives."""
    weights, rows = trainable(model), []
    for loss in losses:
        row = []
        for example in batch:
            for term in loss.terms(read(model, [example], layers=loss.layers)):
                own = gradient_of(term, weights, keep_graph=True)
                row.append(sum(products(own, along, layout)))
        rows.append(row)
    return torch.tensor(rows, dtype=torch.float64)
