"""The PyG transform."""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform

from offprints.shared.errors import InputError
from offprints.shared.exports import public

from .._math.operator import OperatorName
from .._method.basis import Kind, check_settings, spectral_basis
from .._method.validate import check_edges


@public
class AddSpectralBasis(BaseTransform):
    r"""Set `data.basis`, of shape `(nodes, k + 1)`, for `GraphNormV2`.

    It is a node attribute, so PyG's loaders batch it. Compute it once, as a `pre_transform` or
    with `apply_all`. It is float64 if `data.x` is, and otherwise has torch's default dtype.

    Args:
        k: The number of leading eigenvalues, by absolute value.
        operator: "gcn" is $D^{-1/2} (A + I) D^{-1/2}$, "adjacency" is $A$ as weighted, for GIN or
            an operator of your own, and "mean" is $D^{-1} A$.
        kind: "anchored" takes the constant vector's part in each eigenspace, which does not depend
            on the order of the nodes. "orthonormal" takes unit eigenvectors, as the paper does.
        weight: The attribute with the edge weights, or None for none. Only "edge_weight" may be
            absent.
        symmetrize: Use a directed graph's undirected form, instead of refusing it.
    """

    def __init__(
        self,
        k: int = 4,
        *,
        operator: OperatorName = "gcn",
        kind: Kind = "anchored",
        weight: str | None = "edge_weight",
        symmetrize: bool = False,
    ) -> None:
        check_settings(k, operator, kind)
        self.k, self.operator, self.kind = k, operator, kind
        self.weight, self.symmetrize = weight, symmetrize

    def forward(self, data: Data) -> Data:
        """One graph, or each graph of a `Batch`."""
        edge_index, nodes, weights = unpack_graph(data, self.weight)
        data.basis = _like(data, self._basis(edge_index, nodes, weights, data.batch))
        return data

    def apply_all(self, graphs: Iterable[Data]) -> list[Data]:
        """Shallow copies with a basis. Graphs of one size are solved together, which is faster."""
        graphs = [copy.copy(graph) for graph in graphs]
        edges, weights, sizes, offset = [], [], [], 0
        for number, graph in enumerate(graphs):
            try:
                edge_index, nodes, weight = unpack_graph(graph, self.weight)
                check_edges(edge_index, nodes)
            except InputError as error:
                raise InputError(f"Graph {number}: {error}") from None
            edges.append(edge_index.cpu().long() + offset)
            weights.append(torch.ones(edge_index.shape[1]) if weight is None else weight.cpu())
            sizes.append(nodes)
            offset += nodes
        if not graphs or any(graph.batch is not None for graph in graphs):
            return [self(graph) for graph in graphs]
        batch = torch.repeat_interleave(torch.tensor(sizes))
        joined = torch.cat([weight.flatten() for weight in weights])
        try:
            basis = self._basis(torch.cat(edges, dim=1), offset, joined, batch)
        except InputError:
            for number, graph in enumerate(graphs):  # Find whose fault it is, in its own numbers.
                try:
                    self(graph)
                except InputError as error:
                    raise InputError(f"Graph {number}: {error}") from None
            raise
        for graph, rows in zip(graphs, basis.split(sizes), strict=True):
            graph.basis = _like(graph, rows)
        return graphs

    def _basis(
        self, edge_index: Tensor, nodes: int, weights: Tensor | None, batch: Tensor | None
    ) -> Tensor:
        return spectral_basis(
            edge_index,
            nodes,
            self.k,
            operator=self.operator,
            kind=self.kind,
            edge_weight=weights,
            batch=batch,
            symmetrize=self.symmetrize,
        ).basis

    def __repr__(self) -> str:
        # PyG compares this text to tell whether a data set was processed with other settings.
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({settings})"


def unpack_graph(
    data: Data, weight: str | None = "edge_weight"
) -> tuple[Tensor, int, Tensor | None]:
    """A graph's edges, its number of nodes and its edge weights."""
    if not isinstance(data, Data):
        raise InputError(
            f"Found a {type(data).__name__}, where one Data or Batch belongs. Join graphs with "
            "`Batch.from_data_list`, or give a data set its bases with "
            "`AddSpectralBasis.apply_all`. A heterogeneous graph goes through `to_homogeneous`."
        )
    if data.edge_index is None:
        raise InputError(
            "The graph has no edge_index. Compute the basis before ToSparseTensor, and give a "
            "graph without edges an empty one, of shape (2, 0)."
        )
    if weight not in (None, "edge_weight") and weight not in data:
        raise InputError(f"The graph has no attribute {weight!r}, only {', '.join(data.keys())}.")
    return data.edge_index, data.num_nodes or 0, getattr(data, weight, None) if weight else None


def _like(data: Data, basis: Tensor) -> Tensor:
    is_double = data.x is not None and data.x.dtype == torch.float64
    dtype = torch.float64 if is_double else torch.get_default_dtype()
    return basis.to(data["edge_index"].device, dtype, copy=True)
