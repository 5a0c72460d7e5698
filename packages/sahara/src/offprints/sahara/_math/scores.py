"""How far an ablation moves a model's output. All of it is computed in float64."""

import logging
from collections.abc import Sequence
from statistics import fmean
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from offprints.shared.errors import InputError
from offprints.shared.stats import Estimate, t_margin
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
    logits, ablated_logits = to_float64(logits), to_float64(ablated_logits)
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


def token_log_odds(logits: Tensor, tokens: Tensor) -> Tensor:
    r"""Some tokens' log-odds against all others, $\log p_v - \log (1 - p_v)$, in float64.

    Args:
        logits: Shape `(..., sequences, vocabulary)`.
        tokens: One for each sequence.
    """
    logits = to_float64(logits)
    places = tokens.to(logits.device).expand(logits.shape[:-1])[..., None]
    return logits.gather(-1, places)[..., 0] - logits.scatter(-1, places, -torch.inf).logsumexp(-1)


def margin(target: Tensor, foil: Tensor | None) -> Tensor:
    r"""The log-odds of the target's openings against the foil's, or else against all other replies.

    $$ \log \sum_{t \in T} p(t) - \log \sum_{f \in F} p(f) $$

    Args:
        target: The log-probability of each whole opening, shape `(..., openings)`.
        foil: Likewise.
    """
    chosen = target.logsumexp(dim=-1)
    if foil is not None:
        return chosen - foil.logsumexp(dim=-1)
    return chosen - chosen.expm1().neg().clamp(min=torch.finfo(chosen.dtype).eps).log()


def ratio_of_means(after: Sequence[float], before: Sequence[float]) -> Estimate:
    r"""The ratio $r = \bar a / \bar b$ of paired values, with a 95% interval by the delta method.

    Its half-width is that of Student's interval for the mean of $(a_i - r b_i) / \bar b$.
    """
    scale = fmean(before)
    ratio = fmean(after) / scale
    residuals = [(a - ratio * b) / scale for a, b in zip(after, before, strict=True)]
    return Estimate(ratio, t_margin(residuals))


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
    hidden, ablated_hidden = to_float64(hidden), to_float64(ablated_hidden)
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
    is_wide = hidden.shape[0] <= hidden.shape[1]
    matrix = to_float64(hidden if is_wide else hidden.mT)
    # From the smaller Gram matrix. A scan needs this for every head while a GPU waits, and an SVD
    # takes nine times as long.
    gram = matrix @ matrix.mT
    if not gram.isfinite().all():
        raise InputError("The hidden states are not finite. Run the model in float32 or bfloat16.")
    squares, vectors = torch.linalg.eigh(gram)
    values, short = squares.flip(0).clamp(min=0).sqrt(), vectors[:, -rank:].flip(1)
    long = torch.linalg.qr(matrix.mT @ short).Q
    last, following = torch.cat([values, values.new_zeros(1)])[rank - 1 : rank + 1]
    tied = bool(last - following <= 0.01 * last + 1e-6 * values[0])
    return LeadingSubspaces(short, long, tied) if is_wide else LeadingSubspaces(long, short, tied)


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


def to_float64(values: Tensor) -> Tensor:
    """Values in double precision, on their device if it has that."""
    values = values if isinstance(values, Tensor) else torch.tensor(values, dtype=torch.float64)
    return (values.cpu() if values.is_mps else values).double()  # Apple's GPUs have no float64.
