"""The network that the commands probe and train: one design, into which any norm fits."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.data import Data
from torch_geometric.nn import GATConv, GraphNorm, PairNorm, global_add_pool

from .._math.operator import Ints, OperatorName
from .._method.basis import Kind, spectral_basis
from .._method.config import Arm, Recipe
from .._method.layer import GraphNormV2
from .._method.validate import operator_from_tensors
from .sparse import SparseMatrix
from .transform import unpack_graph

# Attention has no fixed operator. It takes GCN's basis, and collapses as a mean does.
BASIS_OPERATOR: dict[str, OperatorName] = {"gcn": "gcn", "gin": "adjacency", "gat": "gcn"}
MEASURED_OPERATOR: dict[str, OperatorName] = {"gcn": "gcn", "gin": "adjacency", "gat": "mean"}
_KINDS: dict[str, Kind] = {"graphnormv2": "anchored", "orthonormal": "orthonormal"}


@dataclass(frozen=True, eq=False)
class Inputs:
    """Some graphs, as the network takes them."""

    x: Tensor | SparseMatrix
    operator: SparseMatrix
    edge_index: Tensor
    batch: Tensor | None
    graphs: int
    basis: Tensor | None


class GraphSource:
    """Makes the network's `Inputs` from a graph or a batch, and computes each basis only once."""

    def __init__(self, data: Data, recipe: Recipe) -> None:
        self.data, self._recipe, self._bases = data, recipe, {}
        self.operator, self.graph_ids = operator_from_tensors(
            *unpack_graph(data), data.batch, BASIS_OPERATOR[recipe.layer], symmetrize=False
        )

    def basis(self, arm: Arm) -> Tensor | None:
        """The spectral basis that this arm's norm needs, if any."""
        if (kind := _KINDS.get(arm.norm)) and kind not in self._bases:
            edge_index, nodes, weights = unpack_graph(self.data)
            self._bases[kind] = spectral_basis(
                edge_index,
                nodes,
                self._recipe.k,
                operator=self.operator.name,
                kind=kind,
                edge_weight=weights,
                batch=self.data.batch,
            ).basis.to(self.data["x"])
        return self._bases.get(kind)

    def inputs(self, arm: Arm, graphs: Ints | None = None) -> Inputs:
        """The inputs for the graphs with these sorted indices, or by default for all."""
        x, matrix, graph_ids, basis = (
            self.data["x"],
            self.operator.symmetric,
            self.graph_ids,
            self.basis(arm),
        )
        if graphs is not None:
            nodes = np.flatnonzero(np.isin(graph_ids, graphs))
            x, matrix, graph_ids = (
                x[nodes],
                matrix[nodes][:, nodes],
                graphs.searchsorted(graph_ids[nodes]),
            )
            basis = None if basis is None else basis[nodes]
        is_sparse = x.count_nonzero() < 0.05 * x.numel()
        return Inputs(
            SparseMatrix.of(sparse.csr_array(x.cpu().numpy()), x) if is_sparse else x,
            SparseMatrix.of(matrix, x),
            torch.from_numpy(np.array(matrix.tocoo().coords)).to(x.device, torch.long),
            None if self.data.batch is None else torch.from_numpy(graph_ids).to(x.device),
            int(graph_ids.max()) + 1,
            basis,
        )


class Block(nn.Module):
    r"""Message passing, any initial residual, the norm and the activation.

    The residual is the paper's: $(1 - \alpha) A X W_1 + \alpha X_0 W_2$.
    """

    def __init__(self, arm: Arm, recipe: Recipe, activation: Literal["relu", "none"]) -> None:
        super().__init__()
        width, self.layer = recipe.width, recipe.layer
        self.alpha = recipe.alpha if arm.residual else 0.0
        # All arms draw the same weights, used or not, so that a seed gives them the same start.
        self.first, self.second, self.skip = (_orthogonal(width, width) for _ in range(3))
        self.bias = nn.Parameter(torch.zeros(width))
        if self.layer == "gat":
            self.attention = GATConv(width, width, bias=False)  # ty: ignore[abstract-class-instantiation]
        self.activation = nn.ReLU() if activation == "relu" else nn.Identity()
        self.norm = _norm(arm.norm, width, recipe.k)

    def forward(self, h: Tensor, initial: Tensor, inputs: Inputs) -> Tensor:
        if self.layer == "gcn":
            h = torch.addmm(self.bias, inputs.operator @ h, self.first)
        elif self.layer == "gin":
            h = self.activation(torch.addmm(self.bias, h + inputs.operator @ h, self.first))
            h = h @ self.second
        else:
            h = self.attention(h, inputs.edge_index) + self.bias
        if self.alpha:
            h = torch.addmm(h, initial, self.skip, beta=1 - self.alpha, alpha=self.alpha)
        if isinstance(self.norm, GraphNormV2):
            h = self.norm(h, inputs.batch, inputs.graphs, basis=inputs.basis)
        elif isinstance(self.norm, GraphNorm | PairNorm):
            h = self.norm(h, inputs.batch, inputs.graphs)
        else:
            h = self.norm(h)
        return self.activation(h)


class Network(nn.Module):
    """A linear layer, the blocks, and a linear head on each node or on each graph's sum."""

    def __init__(
        self,
        source: GraphSource,
        arm: Arm,
        depth: int,
        recipe: Recipe,
        *,
        classes: int = 1,
        activation: Literal["relu", "none"] = "relu",
    ) -> None:
        super().__init__()
        self.dropout = recipe.dropout
        self.embedding = _orthogonal(source.data["x"].shape[1], recipe.width)
        self.head = nn.Linear(recipe.width, classes)
        self.blocks = nn.ModuleList(Block(arm, recipe, activation) for _ in range(depth))
        self.to(source.data["x"])
        for module in self.modules():
            if isinstance(module, GraphNormV2) and arm.norm == "orthonormal":
                module.reset_parameters(source.basis(arm), source.data.batch)

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """The logits, and the last block's features."""
        x, rate = inputs.x, self.dropout if inputs.batch is None else 0.0
        if isinstance(x, SparseMatrix):
            h = initial = x.dropout(rate, training=self.training) @ self.embedding
        else:
            h = initial = functional.dropout(x, rate, self.training) @ self.embedding
        for block in self.blocks:
            h = block(h, initial, inputs)
        pooled = h if inputs.batch is None else global_add_pool(h, inputs.batch, inputs.graphs)
        return self.head(functional.dropout(pooled, self.dropout, self.training)), h


def _orthogonal(rows: int, columns: int) -> nn.Parameter:
    return nn.Parameter(nn.init.orthogonal_(torch.empty(rows, columns)))


def _norm(name: str, width: int, k: int) -> nn.Module:
    if name in _KINDS:
        return GraphNormV2(width, k)
    if name == "pair":
        return PairNorm()  # PyG's `norm="PairNorm"` would pass the width as its scale.
    return {"none": nn.Identity, "batch": nn.BatchNorm1d, "graph": GraphNorm}[name](width)
