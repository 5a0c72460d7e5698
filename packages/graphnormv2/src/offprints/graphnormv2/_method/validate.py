"""A caller's graph as tensors: checked, and turned into an operator."""

import numpy as np
import torch
from torch import Tensor

from offprints.shared.errors import InputError

from .._math.operator import Ints, Operator, OperatorName, make_operator


def operator_from_tensors(
    edge_index: Tensor,
    nodes: int,
    edge_weight: Tensor | None,
    batch: Tensor | None,
    operator: OperatorName,
    *,
    symmetrize: bool,
) -> tuple[Operator, Ints]:
    """The operator, and each node's graph."""
    check_edges(edge_index, nodes)
    edges = edge_index.cpu().numpy().astype(np.int64, copy=False)
    weights = np.ones(edges.shape[1])
    if edge_weight is not None:
        if edge_weight.shape not in (weights.shape, (*weights.shape, 1)):
            raise InputError(
                f"The edge weights have the shape {tuple(edge_weight.shape)}. Give one number for "
                f"each of the {len(weights)} edges."
            )
        weights = edge_weight.detach().cpu().double().numpy().ravel()
    graph_ids = np.zeros(nodes, np.int64) if batch is None else batch.cpu().numpy().astype(np.int64)
    if graph_ids.shape != (nodes,) or (graph_ids < 0).any():
        raise InputError(f"batch needs a graph's number, from 0, for each of the {nodes} nodes.")
    if (across := graph_ids[edges[0]] != graph_ids[edges[1]]).any():
        u, v = edges[:, across.argmax()]
        raise InputError(f"The edge {u} -> {v} joins two graphs. Check the batch vector.")
    return make_operator(edges, weights, nodes, operator, symmetrize=symmetrize), graph_ids


def check_edges(edge_index: Tensor, nodes: int) -> None:
    """Refuse anything but pairs of the graph's nodes."""
    is_dense = isinstance(edge_index, Tensor) and edge_index.layout == torch.strided
    if not is_dense or edge_index.ndim != 2 or len(edge_index) != 2:
        raise InputError(
            "edge_index must be a dense tensor of shape (2, edges). Compute the basis before "
            "ToSparseTensor, and transpose a list of pairs."
        )
    if not edge_index.numel():
        return
    if edge_index.is_floating_point():
        raise InputError(f"edge_index is {edge_index.dtype}. Give whole numbers.")
    low, high = map(int, torch.aminmax(edge_index))
    if low < 0 or high >= nodes:
        raise InputError(
            f"edge_index names the node {low if low < 0 else high}, but the graph has {nodes} "
            "nodes, counted from 0. Check the edges and num_nodes."
        )
