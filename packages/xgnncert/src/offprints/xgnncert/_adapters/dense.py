"""Run a model on a batch of hybrids, with PyG's common layers as dense matrix products.

A hybrid holds about a third of all pairs, so a dense product is far cheaper than a message for each
edge. Its shapes do not depend on the edges either, so a flip in one hybrid cannot change the
rounding in another.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import GCNConv, GINConv, GraphConv, MessagePassing, SAGEConv

from .hybrids import Hybrids
from .model import LogitsModel, mask_messages, unmask

Aggregate = Callable[[Tensor, str], Tensor]


def _gcn(layer: Any, x: Tensor, aggregate: Aggregate) -> Tensor:
    out = aggregate(layer.lin(x), "gcn")
    return out if layer.bias is None else out + layer.bias


def _gin(layer: Any, x: Tensor, aggregate: Aggregate) -> Tensor:
    return layer.nn(aggregate(x, layer.aggr) + (1 + layer.eps) * x)


def _graph_conv(layer: Any, x: Tensor, aggregate: Aggregate) -> Tensor:
    return layer.lin_rel(aggregate(x, layer.aggr)) + layer.lin_root(x)


def _sage(layer: Any, x: Tensor, aggregate: Aggregate) -> Tensor:
    out = layer.lin_l(aggregate(x, layer.aggr))
    out = out + layer.lin_r(x) if layer.root_weight else out
    return torch.nn.functional.normalize(out, dim=-1) if layer.normalize else out


_DENSE_LAYERS = {GCNConv: _gcn, GINConv: _gin, GraphConv: _graph_conv, SAGEConv: _sage}
_INNER_HOOKS = [  # Hooks on the steps that a dense layer skips.
    f"_{step}_forward_{kind}"
    for step in ("propagate", "message", "aggregate")
    for kind in ("pre_hooks", "hooks")
]


def _has_dense_version(layer: Any) -> bool:
    """Whether this is an unaltered PyG layer, with options that its dense version supports."""
    if type(layer) not in _DENSE_LAYERS or "forward" in vars(layer) or layer.explain is False:
        return False
    if layer.flow != "source_to_target" or layer.aggr not in ("add", "sum", "mean"):
        return False
    if any(getattr(layer, hooks) for hooks in _INNER_HOOKS):
        return False
    if type(layer) is GCNConv:
        usual = layer.normalize and layer.add_self_loops and not layer.improved
        return usual and layer.aggr != "mean"
    return not getattr(layer, "project", False)


class ForwardPass:
    """Runs a model on a batch of hybrids, with or without an edge mask. Use it in `frozen_eval`.

    Args:
        model: The classifier.
        hybrids: Its input.
        dense: Whether to use the dense layers. Otherwise all layers run as PyG wrote them.
    """

    def __init__(self, model: LogitsModel, hybrids: Hybrids, *, dense: bool) -> None:
        self.model, self.hybrids = model, hybrids
        layers = [module for module in model.modules() if isinstance(module, MessagePassing)]
        self._dense = [layer for layer in layers if dense and _has_dense_version(layer)]
        self._sparse = [layer for layer in layers if layer not in self._dense]
        self._weights: dict[tuple[str, torch.dtype], tuple[Tensor, Tensor | None]] = {}

    def __call__(self, mask: Tensor | None = None) -> Tensor:
        """The logits, with the message from u to v in hybrid i scaled by `mask[i, u, v]`."""
        hybrids, call = self.hybrids, _MaskedCall(self, mask)
        try:
            for layer in self._sparse:
                call.mask(layer)
            for layer in self._dense:
                vars(layer)["forward"] = partial(call.forward, layer)
            return self.model(hybrids.x, hybrids.edge_index, hybrids.batch, **hybrids.inputs)
        finally:
            for layer in self._dense:
                vars(layer).pop("forward", None)
            for layer in self._sparse + self._dense:
                unmask(layer)

    def weights(self, kind: str, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        """The weights of the messages from u to v, and those of a GCN's own self-loops."""
        if (kind, dtype) not in self._weights:
            weights, loops = self.hybrids.adjacency.view(torch.uint8).to(dtype), None
            degree = weights.sum(dim=2)
            if kind == "mean":
                weights = weights / degree.clamp(min=1)[:, None]
            elif kind == "gcn":
                scale = (degree + 1).rsqrt()
                weights, loops = weights * scale[:, None] * scale[..., None], scale.square()
            self._weights[kind, dtype] = weights, None if loops is None else loops.diag_embed()
        return self._weights[kind, dtype]


class _MaskedCall:
    """The state of one forward pass, whose layers share the masked adjacency matrices."""

    def __init__(self, forward_pass: ForwardPass, mask: Tensor | None) -> None:
        self._forward_pass, self._mask = forward_pass, mask
        self._matrices: dict[tuple[str, torch.dtype], Tensor] = {}

    def forward(self, layer: Any, x: Any, edge_index: Any, *args: Any, **kwargs: Any) -> Tensor:
        hybrids = self._forward_pass.hybrids
        whole = isinstance(x, Tensor) and x.ndim == 2 and len(x) == len(hybrids.x)
        unweighted = all(value is None for value in (*args, *kwargs.values()))
        if whole and unweighted and edge_index is hybrids.edge_index:
            return _DENSE_LAYERS[type(layer)](layer, x, self._aggregate)
        self.mask(layer)
        return type(layer).forward(layer, x, edge_index, *args, **kwargs)

    def mask(self, layer: MessagePassing) -> None:
        if self._edge_mask is not None:
            mask_messages(layer, self._edge_mask, self._forward_pass.hybrids.edge_index)

    @cached_property
    def _edge_mask(self) -> Tensor | None:
        return None if self._mask is None else self._mask[self._forward_pass.hybrids.adjacency]

    def _aggregate(self, x: Tensor, kind: str) -> Tensor:
        if (key := (kind, x.dtype)) not in self._matrices:
            weights, loops = self._forward_pass.weights(*key)
            weights = weights if self._mask is None else weights * self._mask.to(x.dtype)
            self._matrices[key] = (weights if loops is None else weights + loops).mT
        matrices = self._matrices[key]
        return torch.bmm(matrices, x.reshape(*matrices.shape[:2], -1)).view_as(x)
