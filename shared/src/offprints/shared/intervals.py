"""Means with 95% intervals."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from scipy import stats


@dataclass(frozen=True)
class Estimate:
    """A mean, and half the width of its 95% interval, which one value does not have."""

    mean: float
    margin: float | None

    @classmethod
    def of(cls, values: Sequence[float]) -> "Estimate":
        """Student's interval for independent values."""
        mean, count = statistics.fmean(values), len(values)
        if count == 1:
            return cls(mean, None)
        error = math.sqrt(sum((value - mean) ** 2 for value in values) / (count - 1) / count)
        return cls(mean, float(stats.t.ppf(0.975, count - 1)) * error)

    @classmethod
    def of_share(cls, hits: int, count: int) -> "Estimate":
        """The wider side of Wilson's interval, which is not empty even if all or none are hits."""
        interval = stats.binomtest(hits, count).proportion_ci(method="wilson")
        share = hits / count
        return cls(share, float(max(share - interval.low, interval.high - share)))

    def __format__(self, spec: str) -> str:
        return f"{self.mean:{spec}}" + ("" if self.margin is None else f" ± {self.margin:{spec}}")
