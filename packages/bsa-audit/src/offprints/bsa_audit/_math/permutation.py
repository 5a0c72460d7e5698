r"""Permutation tests of two finished samples, for their mean and for their shape.

Each statistic is a standardised sum of a witness $\phi$, which for pairs is

$$ z = \frac{\sum_i \Delta_i}{\sqrt{\sum_i \Delta_i^2}}, \qquad \Delta_i = \phi(y_i) - \phi(x_i) $$

The mean's witness is the score. The shape's are functions of the score's rank in both samples
together, and its statistic is their largest $z$. Relabelling the models changes no witness, so the
tests are exact whenever the labels are exchangeable.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy import stats

_BINS = 200  # Of ranks.
_GROUPS = 512  # More pairs than this are swapped in random groups: as exact, and in constant time.
_LOWER, _UPPER = (0.01, 0.02, 0.05, 0.1, 0.25), (0.75, 0.9, 0.95, 0.98, 0.99)
_RANKS = (np.arange(_BINS) + 0.5) / _BINS
# Shape `(bins, witnesses)`.
_SHAPES = np.column_stack(
    [_RANKS, *(cut < _RANKS for cut in (*_LOWER, 0.5, *_UPPER)), np.cos(2 * np.pi * _RANKS)]
)
# What it means if a witness is higher on the audited model, and if it is lower.
_MEANINGS = (
    ("the scores rose", "the scores fell"),
    *[("the lower tail shrank", "the lower tail grew")] * len(_LOWER),
    ("the median rose", "the median fell"),
    *[("the upper tail grew", "the upper tail shrank")] * len(_UPPER),
    ("the spread widened", "the spread narrowed"),
)
# By the sign, the witnesses that count. A test for a fall looks at the rank, the lower tail and
# the median. So a model that is better and steadier does not fail for having fewer peaks.
_MEDIAN = 1 + len(_LOWER)
_LOOKED_AT = {
    0: range(len(_MEANINGS)),
    -1: range(_MEDIAN + 1),
    1: (0, *range(_MEDIAN, _MEDIAN + len(_UPPER) + 1)),
}
_ENOUGH_HITS, _BATCH = 150, 2000  # With so many larger draws, a p-value is known within 8%.


@dataclass(frozen=True)
class Relabelling:
    """The data, and the same with the models' labels drawn at random.

    Attributes:
        observed: A vector that says how the data are labelled.
        draw: Given a `size` of `(draws, length)`, gives such vectors at random.
        mean: Shape `(length, 1)`. A vector times this is the mean's z.
        shape: Shape `(length, witnesses)`, likewise.
    """

    observed: NDArray
    draw: Callable[..., NDArray]
    mean: NDArray
    shape: NDArray

    def p_value(self, of: Literal["mean", "shape"], sign: int, resamples: int) -> float:
        """The chance of a z as large as that observed.

        Args:
            sign: 1 tests for a rise, -1 for a fall, and 0 for both.
            resamples: The most to draw. Fewer do if the p-value is large.
        """
        weights = self.mean if of == "mean" else self._shapes(sign)

        def statistic(labels: NDArray, axis: int) -> NDArray:
            # Rounded, so that equal sums are equal in whichever order they were added.
            return _towards(labels @ weights, sign).max(axis=-1).round(9)

        for count in (*(n for n in (999, 9999, 99_999) if n < resamples), resamples):
            p_value = stats.monte_carlo_test(
                self.observed,
                self.draw,
                statistic,
                n_resamples=count,
                batch=_BATCH,
                alternative="greater",
            ).pvalue
            if p_value * count >= _ENOUGH_HITS:
                break
        return float(p_value)

    def shape_change(self, sign: int) -> str:
        """The meaning of the shape's largest z."""
        z = self.observed @ self._shapes(sign)
        witness = int(_towards(z, sign).argmax())
        return _MEANINGS[_LOOKED_AT[sign][witness]][int(z[witness] < 0)]

    def _shapes(self, sign: int) -> NDArray:
        return self.shape[:, _LOOKED_AT[sign]]


def rank_bins(scores: NDArray, widths: NDArray) -> NDArray:
    """Each score's bin of mid-ranks. Scores within its width of it are ties."""
    order = scores.argsort()
    pool, widths = scores[order], widths[order]
    places = pool.searchsorted(pool - widths) + pool.searchsorted(pool + widths, side="right")
    bins = np.empty(len(pool), dtype=np.int64)
    bins[order] = places * _BINS // (2 * len(pool))
    return bins


def swapped_pairs(differences: NDArray, bins: NDArray, rng: np.random.Generator) -> Relabelling:
    """Swap the two scores of pairs. `bins` has the shape `(2, pairs)`, the baseline's first."""
    count = min(len(differences), _GROUPS)
    groups = rng.permutation(len(differences)) % count
    old, new = (np.bincount(groups * _BINS + side, minlength=count * _BINS) for side in bins)
    shape = (new - old).reshape(count, _BINS) @ _SHAPES
    mean = np.bincount(groups, differences)[:, None]

    def draw(size: tuple[int, int]) -> NDArray:
        return 2.0 * rng.integers(2, size=size, dtype=bool) - 1

    return Relabelling(np.ones(count), draw, _normalised(mean), _normalised(shape))


def mixed_samples(
    scores: NDArray, bins: NDArray, audited: int, rng: np.random.Generator
) -> Relabelling:
    """Deal the pooled scores out anew. The last `audited` of them are the audited model's.

    Only the count in each bin is drawn, and a score stands for its bin's mean.
    """
    used, bins, sizes = np.unique(bins, return_inverse=True, return_counts=True)
    witnesses = np.column_stack([np.bincount(bins, scores) / sizes, _SHAPES[used]])
    witnesses -= witnesses[0]  # So that one which is constant is exactly 0.
    witnesses -= np.average(witnesses, axis=0, weights=sizes)
    witnesses = _normalised(witnesses, sizes[:, None])

    def draw(size: tuple[int, int]) -> NDArray:
        return rng.multivariate_hypergeometric(sizes, audited, size[0]).astype(float)

    observed = np.bincount(bins[-audited:], minlength=len(used)).astype(float)
    return Relabelling(observed, draw, witnesses[:, :1], witnesses[:, 1:])


def _normalised(columns: NDArray, weights: NDArray | float = 1.0) -> NDArray:
    norms = np.sqrt((weights * columns**2).sum(axis=0))
    return columns / np.where(norms > 0, norms, 1)


def _towards(z: NDArray, sign: int) -> NDArray:
    return sign * z if sign else np.abs(z)
