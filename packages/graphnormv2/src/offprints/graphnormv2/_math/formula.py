r"""The layer's formula. For each channel $j$ of each graph, with the basis $Q$:

$$ u = Q \tau_j, \quad z = x_j - u u^\top x_j, \quad y_j = \gamma_j z / \sigma + \beta_j, \quad
\sigma^2 = \lVert z \rVert^2 / n + \epsilon $$
"""

from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from offprints.shared.errors import InputError


class GraphSegments(NamedTuple):
    """Which graph each node is in, for sums over graphs and their broadcast back to the nodes.

    Attributes:
        batch: Each node's graph, in any order. None for one graph.
        sizes: Each graph's number of nodes, at least 1, shape `(graphs, 1)`.
    """

    batch: Tensor | None
    sizes: Tensor

    @classmethod
    def of(cls, x: Tensor, batch: Tensor | None, count: int | None = None) -> "GraphSegments":
        """From PyG's batch vector and number of graphs. The sizes take the dtype of `x`."""
        if batch is not None and count is None:
            if torch.compiler.is_exporting():
                raise InputError("An exported model cannot count graphs. Pass `batch_size` too.")
            count = int(batch.max()) + 1 if len(batch) else 1
        if batch is None or count is None or count == 1:
            return cls(None, x.new_full((1, 1), x.shape[0]).clamp_(min=1))
        try:
            sizes = x.new_zeros(count).index_add_(0, batch, x.new_ones(x.shape[0]))
        except IndexError as error:
            raise InputError(f"`batch` must number the graphs from 0 to {count - 1}.") from error
        return cls(batch, sizes.clamp_(min=1)[:, None])

    def total(self, rows: Tensor) -> Tensor:
        """Sum over each graph's nodes."""
        if self.batch is None:
            return rows.sum(0, keepdim=True)
        return rows.new_zeros(len(self.sizes), rows.shape[1]).index_add_(0, self.batch, rows)

    def spread(self, totals: Tensor, out: Tensor | None = None) -> Tensor:
        """Give each node its graph's row. One graph's row is left to broadcast."""
        return totals if self.batch is None else torch.index_select(totals, 0, self.batch, out=out)


def normalise(
    x: Tensor,
    basis: Tensor,
    tau: Tensor,
    weight: Tensor,
    bias: Tensor,
    graphs: GraphSegments,
    divisor: Tensor | float,
    eps: float,
) -> Tensor:
    r"""The formula, with $\gamma$ as `weight`, $\beta$ as `bias`, and $n$ as `divisor`."""
    u = basis @ tau.T
    z = x - u * graphs.spread(graphs.total(u * x))
    scale = weight * torch.rsqrt(graphs.total(z * z) / divisor + eps)
    return z * graphs.spread(scale) + bias


def without_autocast(x: Tensor) -> AbstractContextManager:
    """Keep the products in the tensors' own dtype. It costs nothing where autocast is off."""
    device = x.device.type
    return (
        torch.autocast(device, enabled=False)
        if torch.is_autocast_enabled(device)
        else nullcontext()
    )
