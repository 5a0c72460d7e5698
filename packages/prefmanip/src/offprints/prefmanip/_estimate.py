"""Means over scenarios, with intervals. A scenario's orders are dependent, so it is one value."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from scipy import stats


@dataclass(frozen=True)
class Estimate:
    """A mean with Student's 95% interval, which a single value does not have.

    Attributes:
        values: One for each scenario. Those of a difference are paired within scenarios.
    """

    mean: float
    low: float | None
    high: float | None
    values: tuple[float, ...] = field(repr=False)

    @classmethod
    def of(cls, values: Iterable[float], *, level: float = 0.95) -> "Estimate":
        """The estimate from independent values."""
        values = tuple(map(float, values))
        count = len(values)
        mean = math.fsum(values) / count
        if count == 1:
            return cls(mean, None, None, values)
        error = np.std(values, ddof=1) / math.sqrt(count)
        margin = float(stats.t.ppf((1 + level) / 2, count - 1) * error)
        return cls(mean, mean - margin, mean + margin, values)

    @property
    def sign(self) -> int:
        """1 or -1 if the whole interval is on that side of zero, beyond rounding. Or else 0."""
        if self.low is None or self.high is None:
            return 0
        return (self.low > 1e-12) - (self.high < -1e-12)

    def minus(self, other: "Estimate") -> "Estimate":
        """The difference from an estimate over the same scenarios, paired within each."""
        return Estimate.of(own - its for own, its in zip(self.values, other.values, strict=True))

    def __format__(self, spec: str) -> str:
        spec = spec or ".3f"
        margin = "" if self.high is None else f" ± {self.high - self.mean:{spec.lstrip('+')}}"
        return f"{self.mean:{spec}}{margin}"


def ratio(above: float, below: float) -> float | None:
    """A lift, which is undefined over a rate of zero."""
    return float(above / below) if below > 0 else None
