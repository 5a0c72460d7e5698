"""The unlearning losses and regularizers. Each gives one term for each answer token."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from offprints.shared.errors import InputError

from .objective import DEFAULTS, WEIGHTED, Objective


def token_weights(
    objective: str,
    logps: Tensor | Sequence[float],
    reference_logps: Tensor | Sequence[float] | None = None,
    *,
    alpha: float | None = None,
    beta: float | None = None,
) -> Tensor:
    r"""How hard an objective pushes on each token of one answer.

    Five objectives have the gradient $\frac{1}{Z} \sum_i w_i \nabla \ell_i$, with $w_i$ constant:

    | Objective | $w_i$ |
    | --- | --- |
    | ga | $1$ |
    | wga | $e^{\alpha \ell_i}$ |
    | npo | $2 \sigma(\beta \sum_j (\ell_j - \ell^0_j))$, the same for all tokens |
    | tnpo | $2 \sigma(\beta (\ell_i - \ell^0_i))$ |
    | wtnpo | wga's times tnpo's |

    Each uses only the arguments in its formula, so one call can serve all five.

    Args:
        objective: One of these names.
        logps: The $\ell_i$, the log-probabilities of the answer's tokens, shape `(n,)`.
        reference_logps: The $\ell^0_i$, the same under the original model.
        alpha: $\alpha$. None is 5 for wga and 1.5 for wtnpo.
        beta: $\beta$. None is 0.5 for npo, and 4 for tnpo and wtnpo.

    Returns:
        The $w_i$, detached and not yet divided by $Z$, shape `(n,)`.
    """
    if objective not in WEIGHTED:
        raise InputError(f"{objective!r} has no token weights. Use {', '.join(WEIGHTED)}.")
    defaults = DEFAULTS[objective]
    chosen = Objective(
        objective, alpha if "alpha" in defaults else None, beta if "beta" in defaults else None
    )
    logps = _floats(logps)
    if logps.ndim != 1:
        raise InputError(f"`logps` has shape {tuple(logps.shape)}. Give one answer's, shape (n,).")

    weights = torch.ones_like(logps) if not chosen.alpha else (chosen.alpha * logps).exp()
    if chosen.beta is None:
        return weights
    if reference_logps is None or (original := _floats(reference_logps)).shape != logps.shape:
        raise InputError(f"{objective} needs `reference_logps`, one for each of the `logps`.")
    ratios = logps - original.to(logps)
    # In log space: as a ratio of powers of probabilities, both sides can underflow.
    return (
        weights * 2 * torch.sigmoid(chosen.beta * (ratios.sum() if objective == "npo" else ratios))
    )


def npo_terms(logps: Tensor, reference_logps: Tensor, beta: float) -> Tensor:
    r"""One answer's $\frac{2}{\beta} \mathrm{softplus}(\beta (\ell - \ell^0))$, split by token.

    The terms sum to that loss, and each has the gradient of its own token alone.
    """
    loss = 2 / beta * functional.softplus(beta * (logps.detach() - reference_logps).sum())
    weights = token_weights("npo", logps, reference_logps, beta=beta)
    return loss / len(logps) + weights * (logps - logps.detach())


def simnpo_terms(logps: Tensor, beta: float) -> Tensor:
    r"""One answer's $\frac{2}{\beta} \mathrm{softplus}(\beta \bar\ell)$, split as NPO's is.

    SimNPO (Fan et al., 2024) is NPO on the mean log-probability, with no original model.
    """
    mean = logps.detach().mean()
    loss, weight = 2 / beta * functional.softplus(beta * mean), 2 * torch.sigmoid(beta * mean)
    return (loss + weight * (logps - logps.detach())) / len(logps)


def kl_terms(distribution: Tensor, original: Tensor) -> Tensor:
    """KL(original ‖ current) at each position, from log-probabilities of shape `(n, tokens)`."""
    probabilities = original.exp()
    return (probabilities * torch.where(probabilities > 0, original - distribution, 0)).sum(dim=-1)


def distance_terms(hidden: Tensor, target: Tensor) -> Tensor:
    """The mean squared difference at each position, from hidden states of shape `(n, width)`."""
    return (hidden - target).square().mean(dim=-1)


def rmu_direction(width: int, *, unit: bool, seed: int) -> Tensor:
    """RMU's $u$, with entries uniform on [0, 1)."""
    direction = torch.rand(width, generator=torch.Generator().manual_seed(seed))
    return direction / direction.norm() if unit else direction


def _floats(values: Tensor | Sequence[float]) -> Tensor:
    if isinstance(values, Tensor) and values.is_floating_point():
        return values.detach()
    return torch.as_tensor(values, dtype=torch.float64)
