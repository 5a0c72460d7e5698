"""Means over scenarios, with intervals. A scenario's orders are dependent, so it is one value."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from offprints.shared.stats import t_margin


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
        mean, margin = math.fsum(values) / len(values), t_margin(values, level=level)
        if margin is None:
            return cls(mean, None, None, values)
        return cls(mean, mean - margin, mean + margin, values)

    @property
    def sign(self) -> int:
        """1 or -1 if the whole interval is on that side of zero, beyond rounding. Or else 0."""
        if self.low is None or self.high is None:
            return 0
        return (self.low > 1e-12) - (self.high < -1e-12)

    def minus(self, other: "Estimate") -> "Estimate":
        """The difference from an estimate over the same scenarios, paired within each."""
        return Estimate.of(
            value - other_value
            for value, other_value in zip(self.values, other.values, strict=True)
        )

    def __format__(self, spec: str) -> str:
        spec = spec or ".3f"
        margin = "" if self.high is None else f" ± {self.high - self.mean:{spec.lstrip('+')}}"
        return f"{self.mean:{spec}}{margin}"


def ratio(numerator: float, denominator: float) -> float | None:
    """A ratio of two rates, or None if the denominator is zero."""
    return float(numerator / denominator) if denominator > 0 else None
