"""A user's tensors as the undirected simple graph that a certificate is about."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offprints.shared.errors import InputError

from .._math.partition import IntArray, merge_columns, pair_rank, rank_ends
from .._math.statistics import Featured


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes, and a set of pairs. Direction, repeats and self-loops are forgotten.

    Attributes:
        x: The node features.
        edges: The ranks of its pairs, sorted.
        rows: For each edge, its row in the `edge_inputs`.
        edge_inputs: The model's further inputs with a row for each edge. Row -1 is the constant
            that any other pair gets.
        node_inputs: The further inputs with a row for each node.
    """

    x: Tensor
    edges: IntArray
    rows: IntArray
    edge_inputs: dict[str, Tensor]
    node_inputs: dict[str, Tensor]

    @classmethod
    def of(cls, x: Tensor, edge_index: Tensor, inputs: dict[str, Any]) -> "Graph":
        """Check a graph in PyG's form, with the model's further `inputs`."""
        edge_inputs, node_inputs = _split_inputs(x, edge_index, inputs)
        edges, rows, same_edge = merge_columns(edge_index.cpu().long().numpy(), len(x))
        for name, value in edge_inputs.items():
            if not torch.equal(value[same_edge[0]], value[same_edge[1]]):
                raise InputError(
                    f"`{name}` is NaN, or differs between the directions or copies of an edge. "
                    "Merge them, as with torch_geometric.utils.to_undirected."
                )
            constant = value.new_full((1, *value.shape[1:]), int(name == "edge_weight"))
            edge_inputs[name] = torch.cat([value, constant])
        return cls(x.detach(), edges, rows, edge_inputs, node_inputs)

    @property
    def num_nodes(self) -> int:
        """$n$."""
        return len(self.x)

    def rows_of(self, pairs: IntArray) -> IntArray:
        """The rows of any pairs in the `edge_inputs`."""
        place = np.searchsorted(self.edges, pairs)
        found = np.append(self.edges, -1)[place] == pairs
        return np.where(found, np.append(self.rows, -1)[place], -1)

    def flipped(self, pairs: IntArray) -> "Graph":
        """The graph with these pairs deleted if they are edges, and added if not."""
        edges = np.setxor1d(self.edges, pairs)
        return replace(self, edges=edges, rows=self.rows_of(edges))

    def tensors(self) -> tuple[Tensor, dict[str, Tensor]]:
        """An `edge_index` with all u → v and then all v → u, and the further inputs to match."""
        ends = rank_ends(self.edges, self.num_nodes)
        edge_index = torch.as_tensor(np.hstack([ends, ends[::-1]]), device=self.x.device)
        inputs = {name: value[np.tile(self.rows, 2)] for name, value in self.edge_inputs.items()}
        return edge_index, inputs | self.node_inputs

    def arrays(self) -> Featured:
        """The graph in NumPy, with all inputs of the nodes side by side, and all of the edges."""
        x, inputs = _side_by_side((self.x, *self.node_inputs.values())), self.edge_inputs.values()
        edge_x = _side_by_side(inputs)[self.rows] if inputs else np.zeros((len(self.edges), 0))
        return Featured(x, rank_ends(self.edges, len(x)), edge_x)


def is_edge_input(name: str) -> bool:
    """Whether a model's input of this name has a row for each edge, and not for each node."""
    return name.startswith("edge_")


def column_ranks(edge_index: Tensor, num_nodes: int) -> IntArray:
    """The rank of the node pair in each column of `edge_index`, or -1 for a self-loop."""
    u, v = edge_index.cpu().long().numpy()
    return np.where(u == v, -1, pair_rank(u, v, num_nodes))


def split_batch(
    x: Tensor, edge_index: Tensor, batch: Tensor | None, inputs: dict[str, Any]
) -> Iterator[Graph]:
    """The graphs of a batch, each with its nodes numbered from 0 in their order."""
    if batch is None:
        yield Graph.of(x, edge_index, inputs)
        return
    edge_inputs, node_inputs = _split_inputs(x, edge_index, inputs)
    if not isinstance(batch, Tensor) or batch.shape != (len(x),) or batch.is_floating_point():
        raise InputError(
            f"`batch` is {_describe(batch)}. Give the graph's number for each of the {len(x)} "
            "nodes, and any other input by its name, such as `edge_attr=...`."
        )
    graph_of_edge = batch[edge_index[0]]
    if not torch.equal(graph_of_edge, batch[edge_index[1]]):
        raise InputError("An edge joins two graphs of `batch`. Check how the batch was made.")
    for number in range(int(batch.max()) + 1):
        nodes, columns = batch == number, graph_of_edge == number
        graph_inputs = {name: value[nodes] for name, value in node_inputs.items()}
        graph_inputs |= {name: value[columns] for name, value in edge_inputs.items()}
        yield Graph.of(x[nodes], (nodes.cumsum(0) - 1)[edge_index[:, columns]], graph_inputs)


def one_graph(x: Tensor, edge_index: Tensor, inputs: dict[str, Any]) -> Graph:
    """The graph of a call to an explainer, whose `inputs` may hold a batch of one."""
    rest = {name: value for name, value in inputs.items() if name != "batch"}
    graph, *others = split_batch(x, edge_index, inputs.get("batch"), rest)
    if others:
        raise InputError(
            f"`batch` holds {len(others) + 1} graphs, and a certificate is about one. Explain them "
            "in turn, as with `Batch.to_data_list()`."
        )
    return graph


def _split_inputs(
    x: Tensor, edge_index: Tensor, inputs: dict[str, Any]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Check all shapes, and tell the inputs of edges from those of nodes."""
    _check_tensors(x, edge_index)
    of_edges, of_nodes = {}, {}
    for name, value in inputs.items():
        if value is None:
            continue
        kind, rows = (of_edges, edge_index.size(1)) if is_edge_input(name) else (of_nodes, len(x))
        if not isinstance(value, Tensor) or value.shape[:1] != (rows,):
            raise InputError(
                f"`{name}` is {_describe(value)}, where a tensor of {rows} rows belongs. An input "
                "named edge_... has a row for each edge, and any other has one for each node."
            )
        kind[name] = value.detach()
    return of_edges, of_nodes


def _check_tensors(x: Tensor, edge_index: Tensor) -> None:
    if not isinstance(x, Tensor) or x.ndim == 0 or len(x) == 0:
        raise InputError(
            f"`x` is {_describe(x)}. Give a homogeneous graph with a row of features for each of "
            "at least one node. If there are no features, give ones, not degrees."
        )
    plain = isinstance(edge_index, Tensor) and edge_index.dtype in (torch.int32, torch.int64)
    if not plain or edge_index.is_sparse or edge_index.ndim != 2 or len(edge_index) != 2:
        raise InputError(
            f"`edge_index` is {_describe(edge_index)}. Give integers of shape (2, edges)."
        )
    if edge_index.numel():
        low, high = map(int, edge_index.aminmax())
        if low < 0 or high >= len(x):
            raise InputError(
                f"`edge_index` names node {low if low < 0 else high}, but `x` has the nodes 0 to "
                f"{len(x) - 1}. Number them from 0."
            )


def _side_by_side(inputs: Iterable[Tensor]) -> np.ndarray:
    """The columns of tensors that have the same rows. Floats become float64."""
    tensors = (rows.cpu().double() if rows.is_floating_point() else rows.cpu() for rows in inputs)
    return np.concatenate([rows.numpy().reshape(len(rows), -1) for rows in tensors], axis=1)


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"
