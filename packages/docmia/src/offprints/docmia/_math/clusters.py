"""Call documents members or non-members from their features alone, without labels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from sklearn.cluster import KMeans
from sklearn.mixture import GaussianMixture

from .parameters import Clustering

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Verdicts:
    """For each document, a score that is higher for a likelier member, and a yes or no."""

    scores: Floats
    members: NDArray[np.bool_]


def aggregate(documents: Sequence[Sequence[Sequence[float]]]) -> Floats:
    """The mean, minimum, maximum and median over questions: shape `(documents, 4, features)`."""
    statistics = (np.mean, np.min, np.max, np.median)
    return np.array(
        [[statistic(questions, axis=0) for statistic in statistics] for questions in documents],
        float,
    )


def above_mean(scores: Floats) -> Verdicts:
    """The paper's threshold attack: a member is at or above the pool's mean."""
    return Verdicts(scores, scores >= scores.mean())


def two_clusters(
    features: Floats, membership_hint: Floats, *, clustering: Clustering, seed: int
) -> tuple[Verdicts, Verdicts]:
    """The paper's unsupervised attack, on features that are min-max scaled over the pool.

    Args:
        features: Shape `(documents, ...)`.
        membership_hint: Shape `(documents,)`. The cluster in which its mean is higher is called
            the members.
        clustering: How the pool is cut in two.
        seed: For the random starts.

    Returns:
        The same verdicts with two scores. The paper's is minus the distance to the members' centre.
        The signed one is the projection onto the line from the non-members' centre (-1) to the
        members' (+1), so a document beyond the members' centre is not marked down for it.
    """
    points = features.reshape(len(features), -1)
    spread = np.ptp(points, axis=0)
    points = (points - points.min(axis=0)) / np.where(spread > 0, spread, 1)
    members = _split(points, clustering, seed)
    if members.all() or not members.any():
        nothing = Verdicts(np.zeros(len(points)), np.zeros(len(points), bool))
        return nothing, nothing
    if membership_hint[members].mean() < membership_hint[~members].mean():
        members = ~members
    member_centre, other_centre = points[members].mean(axis=0), points[~members].mean(axis=0)
    half = (member_centre - other_centre) / 2
    signed = ((points - (member_centre + other_centre) / 2) * half).sum(axis=1) / (half @ half)
    return Verdicts(-np.linalg.norm(points - member_centre, axis=1), members), Verdicts(
        signed, members
    )


def _split(points: Floats, clustering: Clustering, seed: int) -> NDArray[np.bool_]:
    if not points.any():
        return np.zeros(len(points), bool)
    model = (
        KMeans(2, init="random", n_init=10, max_iter=300, random_state=seed)
        if clustering == "k-means"
        else GaussianMixture(2, n_init=10, random_state=seed)
    )
    # Sorted, so that the random starts do not depend on the order of the pool.
    return model.fit(points[np.lexsort(points.T)]).predict(points) == 1
