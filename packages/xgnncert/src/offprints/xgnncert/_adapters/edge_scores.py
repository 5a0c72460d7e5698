"""A base explainer's scores for the edges of hybrids, each as if it were explained alone.

`EdgeGradient`, `GNNExplainer` and `PGExplainer` have batched versions here. PyG's own code, run on
a batch, would share one random stream and one averaged loss among the hybrids, so that a single
flip would change them all.
"""

from math import sqrt
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch_geometric.explain import ExplainerAlgorithm, GNNExplainer, PGExplainer
from torch_geometric.nn import MessagePassing

from offprints.shared.errors import InputError
from offprints.shared.validate import check_int

from .._math.partition import BoolArray
from .dense import ForwardPass
from .gradient import EdgeGradient, margin, mask_dtype, mask_gradient
from .hybrids import edge_list, to_adjacency
from .model import frozen_eval
from .seeds import derived_seed, seeded

_EDGES_AT_ONCE = 1024  # So that PGExplainer's activations stay in the CPU's cache.


def has_batched_version(base: ExplainerAlgorithm) -> bool:
    """Whether the batched version gives the same scores as `base`. A subclass may differ."""
    if type(base) is GNNExplainer:
        return base.coeffs["edge_reduction"] in ("sum", "mean") and base.epochs > 0
    return type(base) in (EdgeGradient, PGExplainer)


def batched_scores(
    base: Any, forward_pass: ForwardPass, target: int, could_hold: BoolArray, seed: int
) -> tuple[Tensor, Tensor]:
    """The hybrids' logits and edge scores, the latter shaped like their adjacency matrices."""
    if isinstance(base, PGExplainer):
        return _pgexplainer_masks(base, forward_pass, could_hold)
    mask = torch.ones_like(
        forward_pass.hybrids.adjacency, dtype=mask_dtype(forward_pass.model), requires_grad=True
    )
    logits = forward_pass(mask)
    check_int("target", target, least=0, below=logits.size(1))
    targets = torch.full((len(logits),), target, device=logits.device)
    if isinstance(base, GNNExplainer):
        return logits.detach(), _gnnexplainer_masks(base, forward_pass, targets, seed)
    return logits.detach(), mask_gradient(margin(logits, targets).sum(), mask)


def single_hybrid_scores(
    base: ExplainerAlgorithm, forward_pass: ForwardPass, target: int, seed: int
) -> Tensor:
    """Run any explainer on a single hybrid, with a seed that belongs to that hybrid."""
    hybrid, device = forward_pass.hybrids, forward_pass.hybrids.x.device
    with (
        frozen_eval(forward_pass.model),
        seeded(derived_seed(seed, int(hybrid.numbers[0])), device),
    ):
        explanation = base(
            forward_pass.model,
            hybrid.x,
            hybrid.edge_index,
            target=torch.tensor([target], device=device),
            index=None,
            batch=hybrid.batch,
            **hybrid.inputs,
        )
    mask = explanation.get("edge_mask")
    if mask is None or mask.shape != hybrid.edge_index.shape[1:]:
        found = "no `edge_mask`" if mask is None else f"a mask of shape {tuple(mask.shape)}"
        raise InputError(
            f"{type(base).__name__} gave {found} for {hybrid.edge_index.size(1)} edges. Use a base "
            "explainer that scores every edge."
        )
    return hybrid.scatter(mask.detach().to(device))


def _gnnexplainer_masks(base: Any, forward_pass: ForwardPass, targets: Tensor, seed: int) -> Tensor:
    """Batched GNNExplainer. Adam is elementwise, so summing the losses keeps hybrids apart."""
    weights = _initial_masks(forward_pass, seed).requires_grad_()
    optimizer = torch.optim.Adam([weights], lr=base.lr)

    def fit(mask: Tensor) -> Tensor:
        return functional.cross_entropy(forward_pass(mask), targets, reduction="sum")

    # As in PyG, the first step has no penalty, and shows which edges matter at all.
    weights.grad = mask_gradient(fit(weights.sigmoid()), weights)
    optimizer.step()
    used = (weights.grad != 0).to(weights.dtype)
    mean = used / used.sum(dim=(1, 2), keepdim=True).clamp(min=1)
    size = base.coeffs["edge_size"] * (mean if base.coeffs["edge_reduction"] == "mean" else used)
    entropy = base.coeffs["edge_ent"] * mean
    for _ in range(base.epochs - 1):
        mask = weights.detach().sigmoid().requires_grad_()
        gradient = mask_gradient(fit(mask), mask)
        mask = mask.detach()
        gradient += size + entropy * _entropy_gradient(mask, base.coeffs["EPS"])
        weights.grad = gradient * mask * (1 - mask)
        optimizer.step()
    return weights.detach().sigmoid() * used


def _entropy_gradient(mask: Tensor, eps: float) -> Tensor:
    """The derivative of -m log(m + ε) - (1 - m) log(1 - m + ε)."""
    rest = 1 - mask
    return ((rest + eps) / (mask + eps)).log() + rest / (rest + eps) - mask / (mask + eps)


def _initial_masks(forward_pass: ForwardPass, seed: int) -> Tensor:
    """What PyG's GNNExplainer would draw for each hybrid in `single_hybrid_scores`."""
    hybrids = forward_pass.hybrids
    stream, sizes = torch.Generator(hybrids.x.device), hybrids.adjacency.sum(dim=(1, 2))
    draws = [
        torch.randn(
            size, generator=stream.manual_seed(derived_seed(seed, number)), device=stream.device
        )
        for number, size in zip(hybrids.numbers.tolist(), sizes.tolist(), strict=True)
    ]
    std = sqrt(2 / hybrids.adjacency.size(1))
    return hybrids.scatter(std * torch.cat(draws)).to(mask_dtype(forward_pass.model))


@torch.no_grad()
def _pgexplainer_masks(
    base: PGExplainer, forward_pass: ForwardPass, could_hold: BoolArray
) -> tuple[Tensor, Tensor]:
    """Batched PGExplainer. It scores all pairs that a hybrid could hold, to keep shapes fixed."""
    logits, embeddings = _logits_and_embeddings(forward_pass)
    slots = to_adjacency(could_hold, forward_pass.hybrids.adjacency.size(1))
    ends = torch.as_tensor(edge_list(slots), device=embeddings.device)
    blocks = (embeddings.index_select(0, block.flatten()) for block in ends.T.split(_EDGES_AT_ONCE))
    inputs = (block.view(-1, 2 * embeddings.size(1)) for block in blocks)
    scores = torch.cat([base.mlp(block) for block in inputs]).view(-1).sigmoid()
    where = torch.as_tensor(slots, device=scores.device)
    return logits, scores.new_zeros(slots.shape).masked_scatter(where, scores)


def _logits_and_embeddings(forward_pass: ForwardPass) -> tuple[Tensor, Tensor]:
    outputs: list[Tensor] = []

    def keep(_layer: Any, _inputs: Any, output: Any) -> None:
        outputs[:] = [(output[0] if isinstance(output, tuple) else output).clone()]

    layers = [
        module for module in forward_pass.model.modules() if isinstance(module, MessagePassing)
    ]
    hooks = [layer.register_forward_hook(keep) for layer in layers]
    try:
        logits = forward_pass()
    finally:
        for hook in hooks:
            hook.remove()
    if not outputs or len(outputs[0]) != len(forward_pass.hybrids.x):
        raise InputError(
            "PGExplainer needs an embedding of every node from the model's last MessagePassing "
            "layer, and there is none. Use another base explainer."
        )
    return logits, outputs[0]
