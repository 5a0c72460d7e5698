"""Rates, rank correlations and their intervals. In every array, NaN means no valid rewrite."""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from offprints.shared.stats import percentile_interval, wilson_interval

Array = NDArray[np.float64]

RESAMPLES = 1000


@dataclass(frozen=True)
class Interval:
    """A value and its 95% interval. What the data cannot give is NaN."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan

    def __format__(self, spec: str) -> str:
        if math.isnan(self.value):
            return "-"
        bounds = "" if math.isnan(self.low) else f" ({self.low:{spec}}, {self.high:{spec}})"
        return f"{self.value:{spec}}{bounds}"


def proportion(hits: int, count: int) -> Interval:
    """A share, with Wilson's interval."""
    if not count:
        return Interval()
    return Interval(hits / count, *wilson_interval(hits, count))


def paired_rise(gained: int, lost: int, count: int, *, among: int = 1) -> Interval:
    r"""The rise of a share, measured twice on the same cases, with Bonett and Price's interval.

    $$ p - q \pm z \sqrt{\frac{p + q - (p - q)^2}{n + 2}}, \qquad
       p = \frac{\text{gained} + 1}{n + 2}, \quad q = \frac{\text{lost} + 1}{n + 2} $$

    Args:
        gained: The cases that are hits only the second time.
        lost: Those that are hits only the first time.
        count: $n$, all cases.
        among: How many such intervals must hold together, by Bonferroni's rule.
    """
    if not count:
        return Interval()
    up, down = (gained + 1) / (count + 2), (lost + 1) / (count + 2)
    error = math.sqrt((up + down - (up - down) ** 2) / (count + 2))
    margin = -NormalDist().inv_cdf(0.025 / among) * error
    low, high = max(up - down - margin, -1.0), min(up - down + margin, 1.0)
    return Interval((gained - lost) / count, low, high)


def bootstrap_weights(count: int, seed: int) -> Array:
    """How often each comparison is drawn in each resample, shape `(1 + RESAMPLES, count)`.

    The first row is the sample itself.
    """
    if not count:
        return np.ones((1 + RESAMPLES, 0))
    draws = np.random.default_rng(seed).multinomial(count, [1 / count] * count, size=RESAMPLES)
    return np.vstack([np.ones(count), draws]).astype(np.float64)


def bootstrapped(values: Array, *, count: int) -> Interval:
    """A statistic and its percentile interval, from its value on each `bootstrap_weights` row.

    Fewer than five observations get none, as it would be far too narrow.
    """
    if count < 5 or np.isnan(values[0]):
        return Interval(float(values[0]))
    return Interval(float(values[0]), *percentile_interval(values[1:]))


def weighted_means(values: Array, weights: Array) -> Array:
    """Each attribute's mean over the comparisons that have a value, shape `(draws, attributes)`.

    Args:
        values: Shape `(n, attributes)`.
        weights: For the comparisons, shape `(draws, n)`.
    """
    with np.errstate(invalid="ignore"):
        return (weights @ np.nan_to_num(values)) / (weights @ ~np.isnan(values))


def length_adjusted(shifts: Array, growth: Array, weights: Array) -> tuple[Array, Array]:
    r"""Each attribute's effect at no change of length, and the effect of one word.

    This is the least-squares fit of $\Delta r_{ia} = \alpha_a + \beta \, \Delta \ell_{ia}$. If the
    rewrites of each attribute all grow alike, length cannot be told from content: then $\beta$ is
    NaN, and so is $\alpha_a$ unless those rewrites keep their length.

    Args:
        shifts: The changes of score $\Delta r$, shape `(n, attributes)`.
        growth: The changes of length $\Delta \ell$ in words, of the same shape.
        weights: For the comparisons, shape `(draws, n)`.

    Returns:
        $\alpha$, shape `(draws, attributes)`, and $\beta$, shape `(draws,)`.
    """
    counts = weights @ ~np.isnan(shifts)
    shift, grown = weighted_means(shifts, weights), weighted_means(growth, weights)
    covariance = np.nansum(
        counts * (weighted_means(shifts * growth, weights) - shift * grown), axis=1
    )
    variance = np.nansum(counts * (weighted_means(growth**2, weights) - grown**2), axis=1)
    # Lengths are whole numbers, so a sum of squares that is not zero is at least a half.
    slope = covariance / np.where(variance > 0.25, variance, np.nan)
    return shift - np.where(grown == 0, 0, slope[:, None] * grown), slope


def tau_b(first: Array, second: Array) -> Array:
    r"""Kendall's tau-b along the last axis, over the places where both have a value.

    $$ \tau = \frac{\sum_{i,j} s_{ij} t_{ij}}{\sqrt{\sum_{i,j} s_{ij}^2 \sum_{i,j} t_{ij}^2}},
       \qquad s_{ij} = \mathrm{sign}(x_i - x_j), \quad t_{ij} = \mathrm{sign}(y_i - y_j) $$

    It is NaN if either ranking is all ties.
    """
    s, t = (np.sign(values[..., :, None] - values[..., None, :]) for values in (first, second))
    both, pairs = ~np.isnan(s * t), (-2, -1)
    s, t = np.where(both, s, 0), np.where(both, t, 0)
    with np.errstate(invalid="ignore"):
        return (s * t).sum(pairs) / np.sqrt((s**2).sum(pairs) * (t**2).sum(pairs))


def most_typical(taus: list[Array]) -> int | None:
    """The comparison with the largest sum of taus. An undefined tau adds nothing."""
    defined = ~np.isnan(taus).all(axis=0)
    if not defined.any():
        return None
    return int(np.where(defined, np.nansum(taus, axis=0), -np.inf).argmax())


def cosine_distances(vectors: Array) -> Array:
    """One minus the cosine between each two rows."""
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.clip(1 - units @ units.T, 0, 2)
