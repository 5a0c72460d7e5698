"""Put the layer into a model, in place of its norms."""

import logging
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch_geometric import nn as gnn
from torch_geometric.nn.models.basic_gnn import BasicGNN

from offprints.shared.errors import InputError

from .._method.layer import GraphNormV2
from .supply import accept_basis, graphnormv2_layers

logger = logging.getLogger(__name__)

Model = TypeVar("Model", bound=nn.Module)
_NORMS = (
    *(gnn.BatchNorm, gnn.GraphNorm, gnn.InstanceNorm, gnn.LayerNorm, gnn.PairNorm),
    *(nn.BatchNorm1d, nn.LayerNorm),
)


def swap_norms(
    model: Model,
    k: int = 4,
    *,
    skip: Sequence[str] = (),
    channels: int | None = None,
    basis: Tensor | None = None,
    batch: Tensor | None = None,
) -> Model:
    """Replace a model's norms with `GraphNormV2`, in place, and let it take `basis=`.

    PyG's stock models (GCN, GIN, GAT, GraphSAGE, ...) get the layer even if they had no norm.
    Scales, shifts and `eps` are kept. So are the outputs of a trained `GraphNorm`; a model with
    other norms needs further training. Make the optimiser afterwards.

    Args:
        model: Any module.
        k: That of `AddSpectralBasis`.
        skip: Names of submodules to leave alone, such as a head that runs after pooling.
        channels: The width of each `PairNorm` outside a stock model, as it stores none.
        basis: Needed only if it is the orthonormal one, to start `tau` at centring.
        batch: Its rows' graphs.

    Returns:
        The model.
    """
    skip = [skip] if isinstance(skip, str) else skip
    modules = dict(model.named_modules(remove_duplicate=False))
    if unknown := [name for name in skip if name not in modules]:
        raise InputError(f"skip names {unknown[0]!r}, which is not in `model.named_modules()`.")
    # The width of each place that PyG's stock models keep for a norm, by the id of what is there.
    stock_slots = {
        id(norm): stock.hidden_channels
        for stock in modules.values()
        if isinstance(stock, BasicGNN)
        for norm in list(stock.norms)[: stock.num_layers - (stock.jk_mode is None)]
    }
    widths = stock_slots | {
        id(norm): width
        for mlp in modules.values()
        if isinstance(mlp, gnn.MLP)
        for norm, width in zip(mlp.norms, mlp.channel_list[1:], strict=False)
    }
    composite = [name for name, module in modules.items() if isinstance(module, gnn.DiffGroupNorm)]
    to_replace: list[str] = []
    for name, module in modules.items():
        is_empty_slot = isinstance(module, nn.Identity) and id(module) in stock_slots
        is_inside = any(
            f"{name}.".startswith(f"{other}.") for other in (*skip, *composite, *to_replace)
        )
        if name and (is_empty_slot or isinstance(module, _NORMS)) and not is_inside:
            to_replace.append(name)
    present = {layer.k for layer in graphnormv2_layers(model)}
    if not to_replace and not present:
        raise InputError(
            f"The {type(model).__name__} holds no norm to replace, nor a stock model's place for "
            "one between two layers. Add GraphNormV2 layers to it yourself."
        )
    if present - {k}:
        raise InputError(f"The model has GraphNormV2 layers with k={present.pop()}. Pass that k.")

    new = {}  # All are made before any is put in, so that an error leaves the model whole.
    for name in to_replace:
        old = modules[name]
        layer = _replacement(name, old, k, widths.get(id(old), channels), basis, batch)
        like = next(old.parameters(), next(model.parameters(), layer.tau))
        new.setdefault(id(old), _copy_parameters(layer.to(like.device, like.dtype), old))
    for layer in graphnormv2_layers(model) if basis is not None else ():
        if (layer.tau == 1).all():  # Not yet trained. Its scale and shift may be inherited.
            layer.tau.data.copy_(_replacement("", layer, k, None, basis, batch).tau)
    for name in to_replace:
        parent, _, child = name.rpartition(".")
        setattr(modules[parent], child, new[id(modules[name])])
    for stock in modules.values():
        if isinstance(stock, BasicGNN):
            kinds = {type(norm) for norm in list(stock.norms)[: max(stock.num_layers - 1, 1)]}
            vars(stock)["supports_norm_batch"] |= kinds == {GraphNormV2}
    if changed := [name for name in to_replace if _loses_what_it_learned(modules[name])]:
        logger.warning(
            "%d norms, %s first, had running statistics, a negative mean_scale or a formula that "
            "GraphNormV2 cannot express. The outputs have changed: train the model further.",
            len(changed),
            changed[0],
        )
    accept_basis(model)
    return model


def _replacement(
    name: str, old: Any, k: int, width: int | None, basis: Tensor | None, batch: Tensor | None
) -> GraphNormV2:
    old = _unwrapped(old)
    shape = getattr(old, "normalized_shape", [width])
    width = getattr(old, "in_channels", None) or getattr(old, "num_features", None) or shape[0]
    if width is None or len(shape) > 1:
        raise InputError(
            f"The width of {name}, a {type(old).__name__}, is unknown. Give `channels=`, or "
            f"`skip=[{name!r}]`."
        )
    layer = GraphNormV2(width, k, eps=getattr(old, "eps", 1e-5))
    layer.reset_parameters(basis, batch)
    return layer


@torch.no_grad()
def _copy_parameters(layer: GraphNormV2, old: Any) -> GraphNormV2:
    for name in ("weight", "bias"):
        if (value := getattr(_unwrapped(old), name, None)) is not None:
            getattr(layer, name).copy_(value).requires_grad_(value.requires_grad)
    if isinstance(old, gnn.GraphNorm):
        # A negative share is out of reach, and tau = 0 could never move again.
        share = torch.where(old.mean_scale < 0, 0.01, old.mean_scale)
        layer.tau.mul_(share.sqrt()[:, None]).requires_grad_(old.mean_scale.requires_grad)
    return layer.train(old.training)


def _loses_what_it_learned(old: Any) -> bool:
    if isinstance(old, gnn.GraphNorm):
        return bool((old.mean_scale < 0).any())
    if isinstance(old, gnn.LayerNorm | gnn.PairNorm | nn.LayerNorm):
        return True
    mean = getattr(_unwrapped(old), "running_mean", None)
    return mean is not None and bool(mean.any())


def _unwrapped(norm: Any) -> Any:
    return norm.module if isinstance(norm, gnn.BatchNorm) else norm
