"""Hybrid subgraphs as one batch for a model."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from offprints.shared.torch_utils import at_least_float32

from .._math.partition import BoolArray, IntArray, Partition, count_pairs, pair_ends
from .graph import Graph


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

    numbers: IntArray
    adjacency: Tensor
    x: Tensor
    edge_index: Tensor
    batch: Tensor
    inputs: dict[str, Tensor]

    @classmethod
    def of(cls, graph: Graph, partition: Partition, numbers: IntArray) -> "Hybrids":
        """Build the hybrids with these numbers."""
        nodes, device = graph.num_nodes, graph.x.device
        adjacency = to_adjacency(partition.held(nodes, graph.edges, numbers), nodes)
        edge_index = edge_list(adjacency)
        inputs = {name: _repeated(value, len(numbers)) for name, value in graph.node_inputs.items()}
        if graph.edge_inputs:
            pairs = _rank_matrix(nodes)[tuple(edge_index % nodes)]
            # A padded pair gets the constant inputs even if it is an edge. Otherwise, flipping it
            # would change every hybrid that it pads.
            in_group = partition.group(nodes)[pairs] == numbers[edge_index[0] // nodes]
            rows = np.where(in_group, graph.rows_of(pairs), -1)
            inputs |= {name: value[rows] for name, value in graph.edge_inputs.items()}
        return cls(
            numbers,
            torch.as_tensor(adjacency, device=device),
            _repeated(graph.x, len(numbers)),
            torch.as_tensor(edge_index, device=device),
            torch.as_tensor(np.arange(len(numbers)).repeat(nodes), device=device),
            inputs,
        )

    def scatter(self, values: Tensor) -> Tensor:
        """Scatter one value for each column of `edge_index` into the shape of `adjacency`."""
        return values.new_zeros(self.adjacency.shape).masked_scatter(self.adjacency, values)


def to_adjacency(flags: BoolArray, num_nodes: int) -> BoolArray:
    """Rows of flags for the node pairs as symmetric adjacency matrices, without self-loops."""
    with_diagonal = np.hstack([flags, np.zeros((len(flags), 1), dtype=bool)])
    return with_diagonal.take(_rank_matrix(num_nodes), axis=1)


def edge_list(adjacency: BoolArray) -> IntArray:
    """The `edge_index` of the matrices' disjoint union."""
    nodes, entries = adjacency.shape[-1], np.flatnonzero(adjacency)
    source = entries // nodes
    return np.stack([source, entries - (source - source // nodes) * nodes])


def pair_means(scores: Tensor) -> NDArray[np.floating]:
    """Matrices of scores as one score a pair: the mean of its two directions."""
    wide = at_least_float32(scores.detach())
    nodes, both = scores.size(-1), ((wide + wide.mT) / 2).flatten(1).cpu().numpy()
    u, v = pair_ends(nodes)
    return both.take(u * nodes + v, axis=1)


@lru_cache(maxsize=32)
def _rank_matrix(num_nodes: int) -> IntArray:
    """The rank of the pair (u, v) at [u, v] and [v, u], and one past the last on the diagonal."""
    (u, v), pairs = pair_ends(num_nodes), count_pairs(num_nodes)
    ranks = np.full((num_nodes, num_nodes), pairs)
    ranks[u, v] = ranks[v, u] = np.arange(pairs)
    return ranks


def _repeated(rows: Tensor, times: int) -> Tensor:
    return rows.repeat(times, *[1] * (rows.ndim - 1))
