"""Confidence intervals for a change in the mean.

Both are Student's, after two made-up observations at the extremes. On scores of 0 and 1 they are
those of Bonett and Price (2012) and of Agresti and Caffo (2000), which hold for rare changes too.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import stats


def paired_interval(differences: NDArray, spread: float, alpha: float) -> tuple[float, float]:
    """For the mean of the differences. `spread` is the range of all the scores."""
    largest = np.abs(differences).max() or spread
    padded = np.append(differences, [-largest, largest])
    return _interval(padded.mean(), padded.var() / len(padded), len(padded) - 1, spread, alpha)


def unpaired_interval(
    baseline: NDArray, audited: NDArray, low: float, high: float, alpha: float
) -> tuple[float, float]:
    """For the audited model's mean less the baseline's. Scores lie from `low` to `high`."""
    old, new = (np.append(scores, [low, high]) for scores in (baseline, audited))
    variance = old.var() / len(old) + new.var() / len(new)
    freedom = min(len(old), len(new)) - 1
    return _interval(new.mean() - old.mean(), variance, freedom, high - low, alpha)


def _interval(
    centre: float, variance: float, freedom: int, spread: float, alpha: float
) -> tuple[float, float]:
    margin = stats.t.isf(alpha / 2, freedom) * np.sqrt(variance)
    return float(max(centre - margin, -spread)), float(min(centre + margin, spread))
