"""A base explainer's scores for the edges of hybrids, each as if it were explained alone.

Three explainers have a batched twin here. Run on a batch as they are, they would share a random
stream and an averaged loss, so that one flip would reach every hybrid.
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

from ._dense import Pass
from ._gradient import EdgeGradient, margin, mask_dtype, mask_gradient
from ._hybrids import edge_list, squares
from ._model import borrowed
from ._partition import Flags
from ._seeds import derived_seed, seeded

_EDGES_AT_ONCE = 1024  # So that PGExplainer's activations stay in the CPU's cache.


def has_twin(base: ExplainerAlgorithm) -> bool:
    """Whether a batched twin does just what `base` does. A subclass may do anything else."""
    if type(base) is GNNExplainer:
        return base.coeffs["edge_reduction"] in ("sum", "mean") and base.epochs > 0
    return type(base) in (EdgeGradient, PGExplainer)


def scores_together(
    base: Any, run: Pass, target: int, could_hold: Flags, seed: int
) -> tuple[Tensor, Tensor]:
    """The hybrids' logits, and the twin's scores in the shape of their adjacency."""
    if isinstance(base, PGExplainer):
        return _predicted_masks(base, run, could_hold)
    mask = torch.ones_like(run.hybrids.adjacency, dtype=mask_dtype(run.model), requires_grad=True)
    logits = run(mask)
    check_int("target", target, least=0, below=logits.size(1))
    targets = torch.full((len(logits),), target, device=logits.device)
    if isinstance(base, GNNExplainer):
        return logits.detach(), _learned_masks(base, run, targets, seed)
    return logits.detach(), mask_gradient(margin(logits, targets).sum(), mask)


def scores_alone(base: ExplainerAlgorithm, run: Pass, target: int, seed: int) -> Tensor:
    """Any algorithm's scores for a pass of one hybrid, from a random stream of that hybrid's."""
    hybrid, device = run.hybrids, run.hybrids.x.device
    with borrowed(run.model), seeded(derived_seed(seed, int(hybrid.numbers[0])), device):
        explanation = base(
            run.model,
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
    return hybrid.scattered(mask.detach().to(device))


def _learned_masks(base: Any, run: Pass, targets: Tensor, seed: int) -> Tensor:
    """GNNExplainer. Adam treats each entry by itself, so a sum of losses keeps hybrids apart."""
    weights = _initial_masks(run, seed).requires_grad_()
    optimizer = torch.optim.Adam([weights], lr=base.lr)

    def fit(mask: Tensor) -> Tensor:
        return functional.cross_entropy(run(mask), targets, reduction="sum")

    # As in PyG, the first step has no penalty, and shows which edges matter at all.
    weights.grad = mask_gradient(fit(weights.sigmoid()), weights)
    optimizer.step()
    used = (weights.grad != 0).to(weights.dtype)
    mean = used / used.sum(dim=(1, 2), keepdim=True).clamp(min=1)
    size = base.coeffs["edge_size"] * (mean if base.coeffs["edge_reduction"] == "mean" else used)
    entropy = base.coeffs["edge_ent"] * mean
    for _ in range(base.epochs - 1):
        mask = weights.detach().sigmoid().requires_grad_()
        slope = mask_gradient(fit(mask), mask)
        mask = mask.detach()
        slope += size + entropy * _entropy_slope(mask, base.coeffs["EPS"])
        weights.grad = slope * mask * (1 - mask)
        optimizer.step()
    return weights.detach().sigmoid() * used


def _entropy_slope(mask: Tensor, eps: float) -> Tensor:
    """The derivative of -m log(m + ε) - (1 - m) log(1 - m + ε)."""
    rest = 1 - mask
    return ((rest + eps) / (mask + eps)).log() + rest / (rest + eps) - mask / (mask + eps)


def _initial_masks(run: Pass, seed: int) -> Tensor:
    """What PyG's GNNExplainer would draw for each hybrid in `scores_alone`."""
    hybrids = run.hybrids
    stream, sizes = torch.Generator(hybrids.x.device), hybrids.adjacency.sum(dim=(1, 2))
    draws = [
        torch.randn(
            size, generator=stream.manual_seed(derived_seed(seed, number)), device=stream.device
        )
        for number, size in zip(hybrids.numbers.tolist(), sizes.tolist(), strict=True)
    ]
    spread = sqrt(2 / hybrids.adjacency.size(1))
    return hybrids.scattered(spread * torch.cat(draws)).to(mask_dtype(run.model))


@torch.no_grad()
def _predicted_masks(base: PGExplainer, run: Pass, could_hold: Flags) -> tuple[Tensor, Tensor]:
    """PGExplainer. It scores all that a hybrid could hold, so that no flip changes a shape."""
    logits, embeddings = _logits_and_embeddings(run)
    slots = squares(could_hold, run.hybrids.adjacency.size(1))
    ends = torch.as_tensor(edge_list(slots), device=embeddings.device)
    blocks = (embeddings.index_select(0, block.flatten()) for block in ends.T.split(_EDGES_AT_ONCE))
    inputs = (block.view(-1, 2 * embeddings.size(1)) for block in blocks)
    scores = torch.cat([base.mlp(block) for block in inputs]).view(-1).sigmoid()
    where = torch.as_tensor(slots, device=scores.device)
    return logits, scores.new_zeros(slots.shape).masked_scatter(where, scores)


def _logits_and_embeddings(run: Pass) -> tuple[Tensor, Tensor]:
    outputs: list[Tensor] = []

    def keep(_layer: Any, _inputs: Any, output: Any) -> None:
        outputs[:] = [(output[0] if isinstance(output, tuple) else output).clone()]

    layers = [module for module in run.model.modules() if isinstance(module, MessagePassing)]
    hooks = [layer.register_forward_hook(keep) for layer in layers]
    try:
        logits = run()
    finally:
        for hook in hooks:
            hook.remove()
    if not outputs or len(outputs[0]) != len(run.hybrids.x):
        raise InputError(
            "PGExplainer needs an embedding of every node from the model's last MessagePassing "
            "layer, and there is none. Use another base explainer."
        )
    return logits, outputs[0]
