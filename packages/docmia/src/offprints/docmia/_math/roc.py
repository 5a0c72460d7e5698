"""ROC metrics with confidence intervals. Only these functions see the membership labels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, stats

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Interval:
    """An estimate, between the ends of its confidence interval."""

    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        spec = spec or ".2f"
        return f"{self.value:{spec}} ({self.low:{spec}} to {self.high:{spec}})"

    def __str__(self) -> str:
        return format(self)


@dataclass(frozen=True)
class OperatingPoint:
    """The most members found with a false-positive rate strictly under `limit`, in this pool.

    The non-members set the threshold. Both intervals are for new documents at that threshold.
    """

    limit: float
    tpr: Interval
    fpr: Interval


def auroc(members: Floats, others: Floats, *, alpha: float = 0.05) -> Interval:
    r"""The chance that a member outscores a non-member, with ties as a half.

    The interval holds each $\theta$ with $(A - \theta)^2 \le z^2 V(\theta)$, as Wilson's does for a
    share, so it is not empty at $A = 1$. $V$ is Hanley and McNeil's variance with Newcombe's
    symmetric sizes, scaled up where DeLong's estimate at $A$ is larger.
    """
    m, n = len(members), len(others)
    beaten, beating = _share_below(members, others), 1 - _share_below(others, members)
    area = float(beaten.mean())

    def variance(t: float) -> float:
        return t * (1 - t) * (1 + ((m + n) / 2 - 1) * ((1 - t) / (2 - t) + t / (1 + t))) / (m * n)

    scale = float(stats.norm.isf(alpha / 2)) ** 2
    if min(m, n) > 1 and 0 < area < 1:
        scale *= max(1, (beaten.var(ddof=1) / m + beating.var(ddof=1) / n) / variance(area))

    def end(towards: float) -> float:
        if area == towards:
            return area
        near = area + math.copysign(1e-12, towards - area)
        return float(
            optimize.brentq(lambda t: (area - t) ** 2 - scale * variance(t), near, towards)
        )

    return Interval(area, end(0.0), end(1.0))


def operating_point(members: Floats, others: Floats, limit: float) -> OperatingPoint:
    """The last point of the ROC curve under `limit`. Tied scores are never split."""
    count = len(others)
    allowed = int((np.arange(1, count) / count < limit).sum())
    threshold = np.sort(others)[::-1][allowed]
    found = int((members > threshold).sum())
    exact = stats.binomtest(found, len(members)).proportion_ci()
    # The share of new non-members above an order statistic is Beta-distributed; ties lower it.
    high = float(stats.beta.ppf(0.95, allowed + 1, count - allowed))
    return OperatingPoint(
        limit,
        tpr=Interval(found / len(members), float(exact.low), float(exact.high)),
        fpr=Interval(float((others > threshold).mean()), 0.0, high),
    )


def shuffled_aurocs(
    scores: Sequence[Floats], labels: NDArray[np.bool_], *, seed: int, rounds: int = 9999
) -> Floats:
    """The best AUROC of all scores, for each of many shuffles of the labels."""
    ranks, generator = stats.rankdata(scores, axis=1), np.random.default_rng(seed)
    ranks = ranks[:, np.lexsort(ranks)]  # The order of the pool must not matter.
    m, n = int(labels.sum()), int((~labels).sum())
    sums = [ranks[:, generator.permutation(m + n)[:m]].sum(axis=1).max() for _ in range(rounds)]
    return (np.array(sums) - m * (m + 1) / 2) / (m * n)


def p_value(score: float, null: Floats) -> float:
    """The p-value of a score against draws from the null, with the usual 1 added to both counts."""
    return float(1 + (null >= score).sum()) / (1 + len(null))


def _share_below(scores: Floats, pool: Floats) -> Floats:
    pool = np.sort(pool)
    return (pool.searchsorted(scores, "left") + pool.searchsorted(scores, "right")) / 2 / len(pool)
