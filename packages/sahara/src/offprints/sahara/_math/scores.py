"""How far an ablation moves a model's output. All of it is computed in float64."""

import logging
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from offprints.shared.errors import InputError
from offprints.shared.validate import check_choice, check_int

logger = logging.getLogger(__name__)

Space = Literal["prompts", "features"]


def ships(logits: Tensor, ablated_logits: Tensor) -> Tensor:
    r"""The paper's score for one prompt: how far the next token's distribution moves, in nats.

    $$ \mathrm{KL}(p \,\|\, p') = \sum_v p_v \log \frac{p_v}{p'_v} $$

    Args:
        logits: The intact model's at the last position, which give $p$. Shape `(..., vocabulary)`.
        ablated_logits: The ablated model's, which give $p'$. Leading axes broadcast.

    Returns:
        The divergence in float64, shape `(...)`.
    """
    logits, ablated_logits = _to_float64(logits), _to_float64(ablated_logits)
    sizes = zip(logits.shape[-2::-1], ablated_logits.shape[-2::-1], strict=False)
    do_broadcast = all(one == other or 1 in (one, other) for one, other in sizes)
    if logits.ndim == 0 or logits.shape[-1:] != ablated_logits.shape[-1:] or not do_broadcast:
        raise InputError(
            f"The logits have shapes {tuple(logits.shape)} and {tuple(ablated_logits.shape)}. Both "
            "must agree, and end in the vocabulary: take `logits[:, -1]` of a model's output."
        )
    intact = logits.log_softmax(dim=-1)
    # A token that the intact model rules out adds nothing, though -inf minus -inf is NaN.
    gaps = (intact - ablated_logits.log_softmax(dim=-1)).masked_fill_(intact.isneginf(), 0)
    # The floor keeps a token that only the ablated model rules out infinite, however rare it was.
    weights = intact.exp().clamp(min=torch.finfo(torch.float64).tiny)
    return torch.linalg.vecdot(weights, gaps).clamp(min=0)


def margin(logits: Tensor, target: Sequence[int], foil: Sequence[int]) -> Tensor:
    r"""The log-odds of the target tokens against the foil's, or without one their log-probability.

    $$ \log \sum_{v \in T} p_v - \log \sum_{v \in F} p_v $$
    """
    rest = logits[..., list(foil)] if foil else logits
    return _to_float64(logits[..., list(target)]).logsumexp(dim=-1) - _to_float64(rest).logsumexp(
        dim=-1
    )


def subspace_angle(
    hidden: Tensor, ablated_hidden: Tensor, *, rank: int = 1, space: Space = "prompts"
) -> float:
    r"""The paper's score for a set of prompts: how far their leading subspace turns, in degrees.

    With the thin SVD $M = U S V^\top$, and $U_r$ the first $r$ columns of $U$, it is the sum of the
    principal angles:

    $$ \sum_{j=1}^{r} \arccos \sigma_j(U_r^\top U'_r) $$

    Args:
        hidden: $M$, each prompt's final hidden state at its last position: `(prompts, width)`.
        ablated_hidden: The same from the ablated model.
        rank: $r$.
        space: "prompts" is the paper's $U$. "features" takes $V$ instead, and so sees a change
            that all prompts have in common.
    """
    check_choice("space", space, Space)
    hidden, ablated_hidden = _to_float64(hidden), _to_float64(ablated_hidden)
    if hidden.ndim != 2 or hidden.shape != ablated_hidden.shape:
        raise InputError(
            f"The hidden states have shapes {tuple(hidden.shape)} and "
            f"{tuple(ablated_hidden.shape)}. Both must be (prompts, width), at the last position."
        )
    intact, ablated = leading_subspaces(hidden, rank), leading_subspaces(ablated_hidden, rank)
    warn_of_ties(intact, ablated)
    return principal_angles(getattr(intact, space), getattr(ablated, space))


class LeadingSubspaces(NamedTuple):
    """Orthonormal bases of a matrix's leading subspaces, and whether they are well defined."""

    prompts: Tensor
    features: Tensor
    tied: bool


def leading_subspaces(hidden: Tensor, rank: int) -> LeadingSubspaces:
    """The first `rank` columns of U and of V in the SVD of `hidden`, `(prompts, width)`."""
    check_int("rank", rank, below=min(hidden.shape) + 1)
    if not hidden.isfinite().all():
        raise InputError("The hidden states are not finite. Run the model in float32 or bfloat16.")
    left, values, right = torch.linalg.svd(_to_float64(hidden), full_matrices=False)
    last, following = torch.cat([values, values.new_zeros(1)])[rank - 1 : rank + 1]
    tied = last - following <= 0.01 * last + 1e-7 * values[0]
    return LeadingSubspaces(left[:, :rank], right[:rank].mT, bool(tied))


def principal_angles(basis: Tensor, other: Tensor) -> float:
    """The sum of the angles between two subspaces, in degrees."""
    if basis.shape[0] == basis.shape[1]:
        return 0.0  # Both are the whole space.
    inside = basis.mT @ other
    # With the sines too, as the arccosine alone loses half the digits of a small angle.
    cosines, sines = torch.linalg.svdvals(inside), torch.linalg.svdvals(other - basis @ inside)
    return sines.flip(0).atan2(cosines).sum().rad2deg().item()


def warn_of_ties(*subspaces: LeadingSubspaces) -> bool:
    """Warn if singular values tie at the rank's cut, so that rounding picks the subspace.

    Returns whether it warned.
    """
    if is_tied := any(subspace.tied for subspace in subspaces):
        logger.warning(
            "the singular values on both sides of rank %d are within 1%% of each other, so the "
            "angles can jump. Choose another rank.",
            subspaces[0].prompts.shape[1],
        )
    return is_tied


def _to_float64(values: Tensor) -> Tensor:
    values = values if isinstance(values, Tensor) else torch.tensor(values, dtype=torch.float64)
    return (values.cpu() if values.is_mps else values).double()  # Apple's GPUs have no float64.
