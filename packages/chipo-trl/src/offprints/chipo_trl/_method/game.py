"""Iterative χPO: preferences that no reward explains, solved as a finite zero-sum game."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.validate import check_positive

from .._math.optimum import Floats, as_distribution, as_finite, optimal_logratios


@public
@dataclass(frozen=True, eq=False)
class GameSolution:
    """The outcome of iterative χPO.

    Attributes:
        policy: The uniform mixture of the iterates, shape `(actions,)`.
        duality_gap: Twice what the best single action gains against it. Zero at an equilibrium.
        iterates: The policy of each round, the reference first, shape `(rounds, actions)`.
    """

    policy: Floats
    duality_gap: float
    iterates: Floats = field(repr=False)


def iterative_chipo(
    reference: ArrayLike,
    wins: ArrayLike,
    *,
    beta: float,
    eta: float,
    rounds: int,
    opponent: Literal["expected", "sampled"] = "expected",
    seed: int | np.random.Generator | None = None,
) -> GameSolution:
    r"""Approach the policy that no other beats, by self-play under χPO's regulariser.

    The payoff is $\ell(a, b) = 2 P(a \succ b) - 1$. Each round rewards an action by its payoff
    against the current policy, and takes the mirror-descent step

    $$ \beta\,(1 + 1/\eta)\,\phi(z^{t+1}) = r^t + (\beta / \eta)\,\phi(z^t) - Z,
    \qquad \phi(z) = z + \log z $$

    Args:
        reference: $\pi_{ref}$, shape `(actions,)`.
        wins: How often, or how probably, the row's action beat the column's, shape
            `(actions, actions)`. The payoff is their least-squares fit: 0 for a pair never seen.
        beta: $\beta$, the strength of the regulariser.
        eta: $\eta$. The step size is $\eta / \beta$.
        rounds: The number of iterates.
        opponent: Play against the whole current policy, or against one action drawn from it.
        seed: For the draws of `"sampled"`.
    """
    check_positive(beta=beta, eta=eta, rounds=rounds)
    if opponent not in ("expected", "sampled"):
        raise InputError(f'`opponent` is {opponent!r}. Use "expected" or "sampled".')
    prior = as_distribution(reference)
    payoff = _fit_payoff(as_finite(wins, "wins"), prior.shape)
    generator = np.random.default_rng(seed)

    support = prior > 0
    logratios = np.zeros(support.sum())
    iterates = np.zeros((rounds, len(prior)))
    for policy in iterates:
        policy[support] = prior[support] * np.exp(logratios)
        rival = (
            policy if opponent == "expected" else generator.multinomial(1, policy / policy.sum())
        )
        rewards = (payoff @ rival)[support] + beta / eta * (np.exp(logratios) + logratios)
        logratios = optimal_logratios(prior[support], rewards, beta * (1 + 1 / eta), 1, 1)

    mixture = iterates.mean(axis=0)
    return GameSolution(mixture, float(2 * (payoff @ mixture).max()), iterates)


def _fit_payoff(wins: Floats, shape: tuple[int, ...]) -> Floats:
    if len(shape) != 1 or wins.shape != shape * 2:
        raise InputError(
            f"`reference` has shape {shape} and `wins` has {wins.shape}, but they must be "
            "(actions,) and (actions, actions)."
        )
    if wins.min() < 0:
        raise InputError(
            "`wins` has a negative entry, but it holds counts or probabilities. "
            "For a payoff matrix in [-1, 1], pass (1 + payoff) / 2."
        )
    games = wins + wins.T
    return np.divide(wins - wins.T, games, out=np.zeros_like(wins), where=games > 0)
