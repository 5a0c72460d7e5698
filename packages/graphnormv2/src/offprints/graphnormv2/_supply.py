"""Bring the basis to layers whose model calls them with the features alone."""

import inspect
from collections.abc import Generator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch_geometric.data import Data

from offprints.shared.errors import InputError

from ._layer import GraphNormV2, Supplied

_SEVERAL = (
    "One basis cannot serve several graphs. In `forward`, run each within `supply_basis(self, "
    "data.basis, data.batch)`."
)


@contextmanager
def supply_basis(
    model: nn.Module, basis: Tensor, batch: Tensor | None = None, batch_size: int | None = None
) -> Generator[None]:
    """Within this block, the model's `GraphNormV2` layers use these where a call leaves them out.

    With gradient checkpointing, keep `backward()` inside the block too.
    """
    if not layers_of(model):
        raise InputError("The model has no GraphNormV2 layer. Call `swap_norms(model)` first.")
    before = _lend(model, Supplied(basis, batch, batch_size))
    try:
        yield
    finally:
        _restore(before)


def layers_of(model: nn.Module) -> list[GraphNormV2]:
    """Its `GraphNormV2` layers."""
    return [module for module in model.modules() if isinstance(module, GraphNormV2)]


def accept_basis(model: Any) -> None:
    """Let a model be called with `basis=`, or with a `Data` that has one."""
    if not hasattr(model, "_before_lending"):
        model._before_lending = []
        model.register_forward_pre_hook(_Lender(model), with_kwargs=True)
        model.register_forward_hook(_take_back, always_call=True)


class _Lender:
    """A hook that holds no module, so that copies and pickles of the model work."""

    def __init__(self, model: nn.Module) -> None:
        parameters = inspect.signature(model.forward).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        self.names = list(parameters)
        self.ours = {"basis"} if takes_any else set(Supplied._fields)
        self.ours -= set(parameters)

    def __call__(
        self, model: Any, args: tuple, kwargs: dict[str, Any]
    ) -> tuple[tuple, dict[str, Any]]:
        given = dict(zip(self.names, args, strict=False)) | kwargs
        basis, batch = given.get("basis"), given.get("batch")
        graphs = {id(own): own for own in (*args, *kwargs.values()) if isinstance(own, Data)}
        if len(graphs) > 1:  # Which of them a layer is called on cannot be known here.
            if basis is not None:
                raise InputError(_SEVERAL)
            graphs = {}
        for data in graphs.values():
            basis = getattr(data, "basis", None) if basis is None else basis
            batch = batch if isinstance(batch, Tensor) else data.batch
        if basis is not None:
            model._before_lending = _lend(model, Supplied(basis, batch, given.get("batch_size")))
        return args, {name: value for name, value in kwargs.items() if name not in self.ours}


def _take_back(model: Any, _args: tuple, _output: object) -> None:
    _restore(model._before_lending)
    model._before_lending = []


def _lend(model: nn.Module, supplied: Supplied) -> list[tuple[GraphNormV2, Supplied]]:
    before = [(layer, layer._supplied) for layer in layers_of(model)]
    for layer, _ in before:
        layer._supplied = supplied
    return before


def _restore(before: list[tuple[GraphNormV2, Supplied]]) -> None:
    for layer, supplied in before:
        layer._supplied = supplied
