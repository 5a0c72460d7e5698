"""Confidence intervals for means, shares and bootstrap draws."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy
from numpy.typing import ArrayLike


def t_margin(values: Sequence[float], *, level: float = 0.95) -> float | None:
    """Half the width of Student's interval for the mean of independent values. One has none."""
    mean, count = statistics.fmean(values), len(values)
    if count == 1:
        return None
    error = math.sqrt(sum((value - mean) ** 2 for value in values) / (count - 1) / count)
    return float(scipy.special.stdtrit(count - 1, (1 + level) / 2)) * error


def wilson_interval(hits: int, count: int) -> tuple[float, float]:
    """The 95% interval of a share. It stays within 0 to 1, so it is not symmetric."""
    # By its formula, as importing `scipy.stats` takes longer than a small command's work.
    z = statistics.NormalDist().inv_cdf(0.975)

    def low_end(hits: int) -> float:
        spread = z * math.sqrt(z**2 + 4 * hits * (count - hits) / count)
        return (2 * hits + z**2 - spread) / (2 * (count + z**2)) if hits else 0.0

    return low_end(hits), 1 - low_end(count - hits)


def percentile_interval(draws: ArrayLike) -> tuple[float, float]:
    """The middle 95% of the bootstrap draws that are not NaN, or NaNs if there are none."""
    draws = np.asarray(draws, dtype=np.float64)
    known = draws[~np.isnan(draws)]
    low, high = np.quantile(known, [0.025, 0.975]) if known.size else (math.nan, math.nan)
    return float(low), float(high)


@dataclass(frozen=True)
class Estimate:
    """A mean, and half the width of its 95% interval, which one value does not have."""

    mean: float
    margin: float | None

    @classmethod
    def of(cls, values: Sequence[float]) -> "Estimate":
        """Student's interval for independent values."""
        return cls(statistics.fmean(values), t_margin(values))

    @property
    def low(self) -> float:
        return self.mean - (self.margin or 0)

    @property
    def high(self) -> float:
        return self.mean + (self.margin or 0)

    def __format__(self, spec: str) -> str:
        return f"{self.mean:{spec}}" + ("" if self.margin is None else f" ± {self.margin:{spec}}")


@dataclass(frozen=True)
class Proportion:
    """A share of hits, and the ends of its 95% interval."""

    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, hits: int, count: int) -> "Proportion":
        """With Wilson's interval."""
        return cls(hits / count, *wilson_interval(hits, count))

    def __format__(self, spec: str) -> str:
        return f"{self.mean:{spec}} ({self.low:{spec}} to {self.high:{spec}})"
