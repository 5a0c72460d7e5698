"""The basis of a graph, or of a batch of graphs."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from offprints.shared.exports import public
from offprints.shared.validate import check_choice, check_int, check_limit

from .._math.anchored import anchored_basis
from .._math.operator import OperatorName
from .._math.orthonormal import orthonormal_basis
from .config import MOST_K
from .validate import operator_from_tensors

Kind = Literal["anchored", "orthonormal"]


@public
@dataclass(frozen=True, eq=False)
class SpectralBasis:
    """A basis and its spectrum, in float64 on the CPU.

    Attributes:
        basis: Shape `(nodes, k + 1)`.
        eigenvalues: Those of the first k columns, shape `(graphs, k)`. NaN marks a column of zeros.
        gap: Each graph's least distance from one of those to a neighbouring eigenvalue. A change
            of the operator by δ can turn a column by about δ / gap.
    """

    basis: Tensor
    eigenvalues: Tensor
    gap: Tensor

    def __repr__(self) -> str:
        graphs, k = self.eigenvalues.shape
        return (
            f"SpectralBasis(nodes={len(self.basis)}, graphs={graphs}, k={k}, "
            f"least gap={float(self.gap.min()):.2g})"
        )


def spectral_basis(
    edge_index: Tensor,
    num_nodes: int,
    k: int = 4,
    *,
    operator: OperatorName = "gcn",
    kind: Kind = "anchored",
    edge_weight: Tensor | None = None,
    batch: Tensor | None = None,
    symmetrize: bool = False,
) -> SpectralBasis:
    """What `AddSpectralBasis` computes, from tensors, with the eigenvalues and their gap."""
    check_settings(k, operator, kind)
    matrix, graph_ids = operator_from_tensors(
        edge_index, num_nodes, edge_weight, batch, operator, symmetrize=symmetrize
    )
    # Weights that were rounded to float32 split a repeated eigenvalue by more than 1e-8.
    rounded = edge_weight is not None and edge_weight.dtype != torch.float64
    tolerance = 1e-6 if rounded and edge_weight.cpu().double().frac().any() else 1e-8
    solve = anchored_basis if kind == "anchored" else orthonormal_basis
    found = solve(matrix, graph_ids, int(graph_ids.max(initial=0)) + 1, k, tolerance)
    return SpectralBasis(*map(torch.from_numpy, found))


def check_settings(k: int, operator: str, kind: str) -> None:
    """Refuse an invalid `k`, operator or kind of basis."""
    check_limit("k", check_int("k", k, least=0), MOST_K)
    check_choice("operator", operator, OperatorName)
    check_choice("kind", kind, Kind)
