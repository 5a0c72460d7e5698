"""Bring the basis to layers whose model calls them with the features alone."""

import inspect
from collections.abc import Generator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Data

from offprints.shared.errors import InputError

from .._method.layer import GraphNormV2, SuppliedInputs
from .._method.staleness import check_basis_of_edges, checked_basis
from .signature import declare_keywords

_SEVERAL = (
    "One basis cannot serve several graphs. In `forward`, run each within `supply_basis(self, "
    "data.basis, data.batch)`."
)


@contextmanager
def supply_basis(
    model: nn.Module, basis: Tensor, batch: Tensor | None = None, batch_size: int | None = None
) -> Generator[None]:
    """Within this block, the model's `GraphNormV2` layers use these where a call leaves them out.

    A call of the model with other edges than the basis was made for is refused. With gradient
    checkpointing, keep `backward()` inside the block too.
    """
    if not graphnormv2_layers(model):
        raise InputError("The model has no GraphNormV2 layer. Call `swap_norms(model)` first.")
    before = _supply(model, SuppliedInputs(basis, batch, batch_size))
    try:
        if torch.compiler.is_compiling():  # Inside a `forward`, which is not called again.
            yield
        else:
            with model.register_forward_pre_hook(_check_supplied, with_kwargs=True):
                yield
    finally:
        _restore(before)


def _check_supplied(model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
    given = dict(zip(inspect.signature(model.forward).parameters, args, strict=False)) | kwargs
    graphs = [value for value in given.values() if isinstance(value, Data)]
    basis, batch, _ = graphnormv2_layers(model)[0]._supplied
    if basis is not None and len(graphs) < 2 and given.get("basis") is None:
        check_edges_given(model, basis, batch, (graphs[0].to_dict() if graphs else {}) | given)


def graphnormv2_layers(model: nn.Module) -> list[GraphNormV2]:
    """A model's `GraphNormV2` layers."""
    return [module for module in model.modules() if isinstance(module, GraphNormV2)]


def check_edges_given(
    model: nn.Module, basis: Tensor, batch: Tensor | None, inputs: Mapping[str, Any]
) -> Tensor:
    """Refuse a stale basis, unless no layer checks, and return the one to use.

    `inputs` are a graph's, or a call's.
    """
    edge_index = inputs.get("edge_index")
    if not isinstance(edge_index, Tensor) or not any(n.check for n in graphnormv2_layers(model)):
        return basis
    if not torch.compiler.is_compiling():
        check_basis_of_edges(basis, edge_index, batch, inputs.values())
    elif not basis.requires_grad:  # A basis that is learned is no graph's eigenvectors.
        others = [value for value in inputs.values() if isinstance(value, Tensor)]
        weights = [value.detach() for value in others if value.is_floating_point()]
        return checked_basis(basis, edge_index, batch, weights)
    return basis


def accept_basis(model: Any) -> None:
    """Let a model be called with `basis=`, or with a `Data` that has one."""
    if not hasattr(model, "_previously_supplied"):
        model._previously_supplied = []
        model.register_forward_pre_hook(hook := _SupplyHook(model), with_kwargs=True)
        declare_keywords(model, tuple(sorted(hook.extra_keywords)))
        model.register_forward_hook(_restore_hook, always_call=True)


class _SupplyHook:
    """A forward pre-hook that hands a call's basis and batch to the model's layers.

    It removes the keywords that `forward` does not take. It holds no module, so that copies and
    pickles of the model work.
    """

    def __init__(self, model: nn.Module) -> None:
        parameters = inspect.signature(model.forward).parameters
        takes_any = any(
            parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()
        )
        self.names = list(parameters)
        self.extra_keywords = {"basis"} if takes_any else set(SuppliedInputs._fields)
        self.extra_keywords -= set(parameters)

    def __call__(
        self, model: Any, args: tuple, kwargs: dict[str, Any]
    ) -> tuple[tuple, dict[str, Any]]:
        given = dict(zip(self.names, args, strict=False)) | kwargs
        basis, batch = given.get("basis"), given.get("batch")
        graphs = {
            id(value): value for value in (*args, *kwargs.values()) if isinstance(value, Data)
        }
        if len(graphs) > 1:  # Which of them a layer is called on cannot be known here.
            if basis is not None:
                raise InputError(_SEVERAL)
            graphs = {}
        for data in graphs.values():
            basis = getattr(data, "basis", None) if basis is None else basis
            batch = batch if isinstance(batch, Tensor) else data.batch
        if basis is not None:
            stored = {name: value for data in graphs.values() for name, value in data.items()}
            basis = check_edges_given(model, basis, batch, stored | given)
            model._previously_supplied = _supply(
                model, SuppliedInputs(basis, batch, given.get("batch_size"))
            )
        return args, {
            name: value for name, value in kwargs.items() if name not in self.extra_keywords
        }


def _restore_hook(model: Any, _args: tuple, _output: object) -> None:
    _restore(model._previously_supplied)
    model._previously_supplied = []


def _supply(model: nn.Module, supplied: SuppliedInputs) -> list[tuple[GraphNormV2, SuppliedInputs]]:
    """Set each layer's fallback inputs, and return the earlier ones for `_restore`."""
    before = [(layer, layer._supplied) for layer in graphnormv2_layers(model)]
    for layer, _ in before:
        layer._supplied = supplied
    return before


def _restore(before: list[tuple[GraphNormV2, SuppliedInputs]]) -> None:
    for layer, supplied in before:
        layer._supplied = supplied
