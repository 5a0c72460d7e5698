"""How much a token counts: more if it differs, and more still if the policy finds it unlikely."""

from collections.abc import Sequence

import torch
from torch import Tensor

from offprints.shared.errors import InputError
from offprints.shared.validate import check_float


def token_weights(logps: Tensor, mask: Tensor | Sequence[bool], *, delta: float) -> Tensor:
    r"""The weight of each token, with no gradient.

    $$ \lambda_t = 1 + m_t \min\big(\mathrm{sg}(1 / \pi(y_t \mid x, y_{<t})), \delta\big) $$

    Args:
        logps: The $\log \pi(y_t \mid x, y_{<t})$, of any shape.
        mask: The $m_t$, true at the tokens that differ, of the same shape.
        delta: The cap $\delta$. Zero makes every weight 1, which is DPO.

    Returns:
        The $\lambda_t$, shaped like `logps` and detached.
    """
    check_float("delta", delta, least=0)
    marked = torch.as_tensor(mask, device=logps.device).bool()
    if marked.shape != logps.shape:
        raise InputError(
            f"`mask` has shape {tuple(marked.shape)}, and `logps` {tuple(logps.shape)}. They must "
            "be alike: entry t of each is about token t."
        )
    # 1/π may overflow. The cap brings infinity back, and `where` never multiplies it by zero.
    return torch.where(marked, 1 + logps.detach().neg().exp().clamp(max=delta), 1)


def weight_sums(weights: Tensor, marked: Tensor, scored: Tensor, *, delta: float) -> Tensor:
    """Four sums for each sequence: scored tokens, marked ones, those at the cap, and weights."""
    at_cap = marked & (weights >= 1 + delta - 1e-6 * (1 + delta))
    parts = (scored, marked, at_cap, weights * scored)
    return torch.stack([part.sum(dim=-1).float() for part in parts], dim=-1)


def weight_statistics(sums: Tensor) -> dict[str, float]:
    """The logged shares and mean weight, from the `weight_sums` of any number of sequences."""
    tokens, marked, at_cap, weight = sums.reshape(-1, 4).double().sum(dim=0).tolist()
    return {
        "marked_share": marked / max(tokens, 1),
        "capped_share": at_cap / max(marked, 1),
        "mean_weight": weight / max(tokens, 1),
    }
