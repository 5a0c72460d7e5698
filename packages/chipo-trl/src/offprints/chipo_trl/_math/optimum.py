"""The policy that χPO's objective prefers, in closed form."""

import math
import sys
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import brentq
from scipy.special import wrightomega

from offprints.shared.errors import InputError

from .parameters import check_link

Floats = NDArray[np.float64]


def optimal_policy(
    reference: ArrayLike, rewards: ArrayLike, *, beta: float, alpha: float = 1, gamma: float = 1
) -> Any:
    r"""The policy that maximises expected reward less χPO's regulariser.

    $$ \pi^\star(a) = \pi_{ref}(a)\, z_a, \qquad \beta\,(z_a^\alpha + \gamma \log z_a) = r(a) - Z $$

    $Z$ makes it sum to one. For the paper's link, $z_a = W_0(e^{(r(a) - Z) / \beta})$ with
    Lambert's $W_0$. It never exceeds $1 + R / \beta$ for rewards of range $R$, where DPO's can
    reach $e^{R / \beta}$.

    Args:
        reference: $\pi_{ref}$, probabilities over the last axis, shape `(..., actions)`.
        rewards: $r$, of a shape that broadcasts with it.
        beta: $\beta$, the strength of the regulariser.
        alpha: $\alpha$. One is the paper's link, and zero is DPO.
        gamma: $\gamma$, the weight of the KL term.

    Returns:
        Probabilities, shape `(..., actions)`. Given a tensor, it is a tensor on the same device and
            of the same floating dtype, without a gradient. Otherwise it is a float64 array.
    """
    check_link(beta=beta, alpha=alpha, gamma=gamma)
    prior, values = as_distribution(reference), as_finite(rewards, "rewards")
    if prior.shape[-1] != values.shape[-1]:
        raise InputError(
            f"`reference` has {prior.shape[-1]} actions and `rewards` has {values.shape[-1]}. "
            "Give one reward an action, along the last axis."
        )
    prior, values = np.broadcast_arrays(prior, values)
    policy = np.zeros(prior.shape)
    for context in np.ndindex(prior.shape[:-1]):
        support = prior[context] > 0
        weights = prior[context][support]
        logratios = optimal_logratios(weights, values[context][support], beta, alpha, gamma)
        policy[context][support] = np.exp(np.log(weights) + logratios)

    for given in (reference, rewards):
        if _is_tensor(given):
            like: Any = given
            return (like if like.is_floating_point() else like.float()).new_tensor(policy)
    return policy


def optimal_logratios(
    reference: Floats, rewards: Floats, beta: float, alpha: float, gamma: float
) -> Floats:
    """log z of the optimum, for one context whose reference has no zeros."""
    # Measured from the best action, large rewards cost no precision where the mass is.
    gaps = (rewards - rewards.max()) / beta
    log_reference = np.log(reference)

    def logratios(best: float) -> Floats:
        """Every log z, given that of the best action."""
        return _invert_link(math.exp(alpha * best) + gamma * best + gaps, alpha, gamma)

    def log_mass(best: float) -> float:
        return np.logaddexp.reduce(log_reference + logratios(best))

    best = 0.0
    if alpha > 0:
        # The best action's z is at least 1, and at most both 1 / π_ref and (1 + R/β)^(1/α).
        limit = min(-log_reference[gaps.argmax()], math.log1p(-gaps.min()) / alpha)
        if log_mass(0) < 0:
            best = limit if log_mass(limit) <= 0 else brentq(log_mass, 0, limit, xtol=1e-15)
    return logratios(best) - log_mass(best)


def _invert_link(values: Floats, alpha: float, gamma: float) -> Floats:
    """Solve e^(αu) + γu = values for u."""
    if alpha == 0:
        return (values - 1) / gamma
    with np.errstate(divide="ignore"):
        if gamma == 0:
            return np.log(np.maximum(values, 0)) / alpha
        # Wright's ω(x) is W₀(e^x) without the overflow. It equals (α/γ) e^(αu).
        omega = wrightomega(alpha * values / gamma + math.log(alpha / gamma))
        # Two forms of one number: the first survives ω's underflow, the second does not cancel.
        return np.where(
            omega < 1, values / gamma - omega / alpha, np.log(omega * gamma / alpha) / alpha
        )


def as_finite(values: Any, name: str) -> Floats:
    """A float64 array with at least one entry, all finite."""
    array = np.asarray(values.detach().cpu().double() if _is_tensor(values) else values, float)
    if array.ndim == 0 or array.size == 0:
        raise InputError(f"`{name}` has shape {array.shape}, but it needs one entry an action.")
    if not np.isfinite(array).all():
        index = np.argwhere(~np.isfinite(array))[0].tolist()
        raise InputError(f"`{name}{index}` is {array[*index]}, but all entries must be finite.")
    return array


def as_distribution(reference: Any) -> Floats:
    """Probabilities over the last axis, with their rounding error normalised away."""
    array = as_finite(reference, "reference")
    totals = array.sum(axis=-1, keepdims=True)
    if array.min() < 0 or not np.allclose(totals, 1, atol=0.01):
        raise InputError(
            f"`reference` must hold probabilities, but its least entry is {array.min():.4g} and a "
            f"sum is {totals.flat[np.abs(totals - 1).argmax()]:.4g}. Apply softmax to logits, or "
            "divide counts by their sum."
        )
    return array / totals


def _is_tensor(value: object) -> bool:
    torch = sys.modules.get(
        "torch"
    )  # Whoever holds a tensor has imported it; others need not wait.
    return torch is not None and isinstance(value, torch.Tensor)
