"""Refuse a basis that was computed for other edges than those that a model is given."""

from collections.abc import Iterable
from typing import Any, get_args

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from offprints.shared.errors import InputError

from .._math.fused import can_fuse
from .._math.operator import OperatorName, eigenvector_misfit
from .validate import operator_from_tensors

_TOLERANCE = 1e-3
# For each basis, copies of the edges and weights that it last fitted. Training on one graph then
# pays only for comparing those.
_fitted = WeakTensorKeyDictionary()


def check_basis_of_edges(
    basis: Tensor, edge_index: Any, batch: Tensor | None, other_inputs: Iterable[Any]
) -> None:
    """Refuse a basis whose leading columns are eigenvectors of no operator on these edges.

    A basis does not record how it was made, so each operator is tried: without weights, and with
    each of `other_inputs` that has a number for each edge.
    """
    is_dense = isinstance(edge_index, Tensor) and edge_index.layout == torch.strided
    if not (is_dense and basis.ndim == 2 and basis.is_floating_point() and can_fuse(basis)):
        return
    edges = edge_index.shape[-1]
    candidates = [None, *(value for value in other_inputs if _could_be_weights(value, edges))]
    known_edges, known_weights = _fitted.get(basis, (None, None))
    if _is_same(known_edges, edge_index) and any(_is_same(known_weights, w) for w in candidates):
        return
    columns = basis[:, :-1].detach().cpu().double().numpy()
    tolerance, was_tried = max(_TOLERANCE, 8 * torch.finfo(basis.dtype).eps), False
    for weights in candidates:
        for name in get_args(OperatorName):
            try:
                operator, graph_ids = operator_from_tensors(
                    edge_index, len(basis), weights, batch, name, symmetrize=True
                )
            except InputError:  # Such as negative weights. The layer refuses a wrong shape itself.
                continue
            was_tried = True
            if eigenvector_misfit(operator, columns, graph_ids) <= tolerance:
                copy = None if weights is None else weights.detach().clone()
                _fitted[basis] = edge_index.clone(), copy
                return
    if was_tried:
        raise InputError(
            "The basis is not that of these edges. Run AddSpectralBasis again after edges are "
            "dropped, added or renumbered, with `weight=None` if the model gets no edge weights. "
            "To use another graph's basis on purpose, as for DropEdge, drop the edges inside "
            "`forward`, or set each layer's `check` to False."
        )


@torch.library.custom_op("graphnormv2::checked_basis", mutates_args=())
def checked_basis(
    basis: Tensor, edge_index: Tensor, batch: Tensor | None, other_inputs: list[Tensor]
) -> Tensor:
    """`check_basis_of_edges` as an operator, which a compiled model runs at each call too.

    It returns a copy of the basis, since the compiler drops an operator whose output is not used.
    """
    check_basis_of_edges(basis, edge_index, batch, other_inputs)
    return basis.clone()


checked_basis.register_fake(lambda basis, *_: torch.empty_like(basis))


def _could_be_weights(value: Any, edges: int) -> bool:
    return isinstance(value, Tensor) and value.shape in ((edges,), (edges, 1))


def _is_same(known: Tensor | None, given: Tensor | None) -> bool:
    if known is None or given is None:
        return known is given
    return known.device == given.device and torch.equal(known, given)
