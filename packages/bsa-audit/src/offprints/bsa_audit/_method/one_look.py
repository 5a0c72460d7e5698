"""The evidence in one metric's finished scores: which test fits them, and what it finds."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import special, stats

from .._math.intervals import paired_interval, unpaired_interval
from .._math.permutation import Relabelling, mixed_samples, rank_bins, swapped_pairs
from .._math.rounding import tie_widths
from .limits import MOST_RESAMPLES
from .validate import Direction

_MEAN_SHARE = 0.8  # Of α. The shape has the rest.
_SIGNS = {"down": -1, "up": 1, "both": 0}
_ALTERNATIVES = {"down": "less", "up": "greater", "both": "two-sided"}


@dataclass(frozen=True)
class Evidence:
    """A test's result, before α is shared among metrics.

    Attributes:
        least_p_value: What the worst possible scores of the audited model would have got.
    """

    test: str
    p_value: float
    least_p_value: float
    description: str


class Samples:
    """Both models' scores on one metric.

    Attributes:
        differences: For pairs, the audited score less the baseline's. It is 0 for a tie.
        is_constant: All scores of both models are ties.
    """

    def __init__(self, baseline: NDArray, audited: NDArray, *, paired: bool) -> None:
        self.baseline, self.audited, self.paired = baseline, audited, paired
        widths = tie_widths(baseline, audited)
        self.differences = np.empty(0)
        if paired:
            differences = audited - baseline
            self.differences = np.where(np.abs(differences) > np.maximum(*widths), differences, 0)
        self._scores, self._widths = np.concatenate([baseline, audited]), np.concatenate(widths)
        self._is_high = self._scores.max() - self._scores <= self._widths
        is_low = self._scores - self._scores.min() <= self._widths
        self.is_constant = bool(self._is_high.all())
        # Two values must lie so far apart that no score of the one ties with any of the other.
        are_apart = np.ptp(self._scores) > 3 * self._widths.max()
        self._is_binary = self.is_constant or bool(are_apart and (self._is_high | is_low).all())

    def is_perfect(self, direction: Direction) -> bool:
        """Whether both models pass every case: all scores are 1, or 0 where a rise would fail."""
        return bool((self._scores == (0 if direction == "up" else 1)).all())

    @property
    def difference(self) -> float:
        """The audited model's mean less the baseline's."""
        if self.paired:
            return float(self.differences.mean())
        return float(self.audited.mean() - self.baseline.mean())

    def interval(self, alpha: float) -> tuple[float, float]:
        """A confidence interval for `difference`."""
        low, high = float(self._scores.min()), float(self._scores.max())
        if low == high and low in (0, 1):  # A rate, of which only one end was seen.
            low, high = 0, 1
        if self.paired:
            return paired_interval(self.differences, high - low, alpha)
        return unpaired_interval(self.baseline, self.audited, low, high, alpha)

    def evidence(self, direction: Direction, level: float, seed: int) -> Evidence:
        """Test for a change, with enough resamples to reject at this level."""
        word = "rose" if self.difference > 0 else "fell"
        if self._is_binary:  # Two values have no shape, so the rate gets all of α.
            is_high = self._is_high & bool(self._scores.any())  # Zeros alone are the low end.
            old, new = np.split(is_high, [len(self.baseline)])
            test = _mcnemar if self.paired else _fisher
            worst = {"down": [False], "up": [True], "both": [False, True]}[direction]
            least = min(test(old, np.full_like(new, value), direction) for value in worst)
            name = "McNemar" if self.paired else "Fisher"
            return Evidence(name, test(old, new, direction), least, f"the rate {word}")

        sign = _SIGNS[direction]
        resamples = int(np.clip(100 / level, 9999, MOST_RESAMPLES))
        # Without pairs that differ there is nothing to swap.
        if self.paired and not self.differences.any():
            return Evidence("permutation", 1.0, self._least_p_value(sign, resamples), "")
        relabelling = self._relabelling(np.random.default_rng(seed))
        mean, shape = relabelling.p_value("mean", sign, resamples) / _MEAN_SHARE, 1.0
        if mean > 1 / (resamples + 1) / (1 - _MEAN_SHARE):  # Or the shape's could be no smaller.
            shape = relabelling.p_value("shape", sign, resamples) / (1 - _MEAN_SHARE)
        return Evidence(
            "permutation",
            min(mean, shape, 1.0),
            self._least_p_value(sign, resamples),
            f"the mean {word}" if mean <= max(shape, level) else relabelling.shape_change(sign),
        )

    def _relabelling(self, rng: np.random.Generator) -> Relabelling:
        bins = rank_bins(self._scores, self._widths)
        if not self.paired:
            return mixed_samples(self._scores, bins, len(self.audited), rng)
        changed = np.flatnonzero(self.differences)
        # Sorted by a key that only equal pairs share, so their order does not reach the draws.
        changed = changed[np.argsort(self.baseline[changed] + np.e * self.audited[changed])]
        return swapped_pairs(self.differences[changed], bins.reshape(2, -1)[:, changed], rng)

    def _least_p_value(self, sign: int, resamples: int) -> float:
        count = len(self.audited)
        chance = 0.5**count if self.paired else 1 / special.comb(len(self._scores), count)
        return max(chance * (1 if sign else 2), 1 / (resamples + 1)) / _MEAN_SHARE


def _mcnemar(old: NDArray, new: NDArray, direction: Direction) -> float:
    if not (changed := int((old != new).sum())):
        return 1.0
    rose = int((new & ~old).sum())
    return float(stats.binomtest(rose, changed, alternative=_ALTERNATIVES[direction]).pvalue)


def _fisher(old: NDArray, new: NDArray, direction: Direction) -> float:
    table = [[side.sum(), (~side).sum()] for side in (new, old)]
    return float(stats.fisher_exact(table, alternative=_ALTERNATIVES[direction]).pvalue)
