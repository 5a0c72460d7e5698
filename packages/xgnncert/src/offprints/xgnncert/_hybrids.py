"""Hybrid subgraphs as one batch for a model."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ._graph import Graph
from ._partition import Flags, Numbers, Partition, count_pairs, pair_ends


@dataclass(frozen=True, eq=False)
class Hybrids:
    """Some hybrids of one graph, side by side. Each has all nodes, and its edges in sorted order.

    Attributes:
        numbers: Which hybrids these are.
        adjacency: Shape `(hybrids, nodes, nodes)`.
        x: The node features, repeated.
        edge_index: The true entries of `adjacency`, in their order.
        batch: The place of each node's hybrid in `numbers`.
        inputs: The model's further inputs.
    """

    numbers: Numbers
    adjacency: Tensor
    x: Tensor
    edge_index: Tensor
    batch: Tensor
    inputs: dict[str, Tensor]

    @classmethod
    def of(cls, graph: Graph, partition: Partition, numbers: Numbers) -> "Hybrids":
        """Build the hybrids with these numbers."""
        nodes, device = graph.num_nodes, graph.x.device
        adjacency = squares(partition.held(nodes, graph.edges, numbers), nodes)
        edge_index = edge_list(adjacency)
        inputs = {name: _repeated(value, len(numbers)) for name, value in graph.node_inputs.items()}
        if graph.edge_inputs:
            pairs = _rank_square(nodes)[tuple(edge_index % nodes)]
            # A padded pair gets the constant even if it is an edge, or a flip would reach it.
            own = partition.group(nodes)[pairs] == numbers[edge_index[0] // nodes]
            rows = np.where(own, graph.rows_of(pairs), -1)
            inputs |= {name: value[rows] for name, value in graph.edge_inputs.items()}
        return cls(
            numbers,
            torch.as_tensor(adjacency, device=device),
            _repeated(graph.x, len(numbers)),
            torch.as_tensor(edge_index, device=device),
            torch.as_tensor(np.arange(len(numbers)).repeat(nodes), device=device),
            inputs,
        )

    def scattered(self, values: Tensor) -> Tensor:
        """A value for each column of `edge_index`, in the shape of `adjacency`."""
        return values.new_zeros(self.adjacency.shape).masked_scatter(self.adjacency, values)


def squares(flags: Flags, num_nodes: int) -> Flags:
    """Flags of pairs as symmetric matrices with a false diagonal."""
    and_false = np.hstack([flags, np.zeros((len(flags), 1), dtype=bool)])
    return and_false.take(_rank_square(num_nodes), axis=1)


def edge_list(adjacency: Flags) -> Numbers:
    """The `edge_index` of the matrices' disjoint union."""
    nodes, entries = adjacency.shape[-1], np.flatnonzero(adjacency)
    source = entries // nodes
    return np.stack([source, entries - (source - source // nodes) * nodes])


def pair_means(scores: Tensor) -> NDArray[np.floating]:
    """Matrices of scores as one score a pair: the mean of its two directions."""
    wide = scores.detach().to(torch.promote_types(scores.dtype, torch.float32))
    nodes, both = scores.size(-1), ((wide + wide.mT) / 2).flatten(1).cpu().numpy()
    u, v = pair_ends(nodes)
    return both.take(u * nodes + v, axis=1)


@lru_cache(maxsize=32)
def _rank_square(num_nodes: int) -> Numbers:
    """The rank of the pair (u, v) at [u, v] and [v, u], and one past the last on the diagonal."""
    (u, v), pairs = pair_ends(num_nodes), count_pairs(num_nodes)
    ranks = np.full((num_nodes, num_nodes), pairs)
    ranks[u, v] = ranks[v, u] = np.arange(pairs)
    return ranks


def _repeated(rows: Tensor, times: int) -> Tensor:
    return rows.repeat(times, *[1] * (rows.ndim - 1))
