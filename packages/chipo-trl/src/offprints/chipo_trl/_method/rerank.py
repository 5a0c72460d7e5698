"""Best-of-N with a χ² regulariser: χPO's optimum over sampled candidates, with no training."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from offprints.shared.errors import InputError
from offprints.shared.exports import public

from .._math.optimum import Floats, as_finite, optimal_policy


@public
@dataclass(frozen=True, eq=False)
class Reranking:
    """A choice among N candidates.

    Attributes:
        choice: The index of the candidate drawn from `probabilities`.
        probabilities: How likely each candidate was to be chosen, shape `(N,)`.
        expected_reward: The mean score under them.
        coverage: How hard the choice leans on the scores: 1 for a uniform one, N for best-of-N.
    """

    choice: int
    probabilities: Floats
    expected_reward: float
    coverage: float


def rerank(
    rewards: ArrayLike,
    *,
    beta: float,
    alpha: float = 1,
    gamma: float = 1,
    seed: int | np.random.Generator | None = None,
) -> Reranking:
    r"""Choose among candidates without staking everything on the highest score.

    The candidates must be independent samples from one model, duplicates kept, so that their
    reference is uniform. Under the paper's link none gets more than $(1 + R / \beta) / N$ for
    scores of range $R$, which bounds the harm of one that fools the reward model.

    Args:
        rewards: A reward model's score of each candidate, shape `(N,)`.
        beta: Small values approach best-of-N, and large ones a uniform choice.
        alpha: As in `optimal_policy`.
        gamma: As in `optimal_policy`.
        seed: For the draw.
    """
    scores = as_finite(rewards, "rewards")
    if scores.ndim != 1:
        raise InputError(f"`rewards` has shape {scores.shape}. Rerank one prompt's (N,) at a time.")
    count = len(scores)
    policy = optimal_policy(np.full(count, 1 / count), scores, beta=beta, alpha=alpha, gamma=gamma)
    return Reranking(
        choice=int(np.random.default_rng(seed).choice(count, p=policy)),
        probabilities=policy,
        expected_reward=float(policy @ scores),
        coverage=float(count * policy @ policy),
    )
