"""A tolerance, from a variation of the baseline that the user accepts."""

import itertools
import math
import os
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.io.formats import Format, parsing

from ._scores import Bettor, check_bettor, number_in, paired, whole_number
from ._witnesses import BINS, fixed_witnesses, streams_of

TOLERANCE = Format("bsa-audit/tolerance", 1, ["offprints-bsa-audit"])
_CONFIDENCE = 0.95


@public
@dataclass(frozen=True)
class Tolerance:
    """An ε with its scale. The two bettors' scales differ, so each takes only its own.

    Attributes:
        epsilon: For the mixture, an upper bound on the distance. For the network, the estimate.
        bettor: The one that it is for.
        estimate: The distance between the baseline and the accepted variation.
        spread: Its standard error, or for the network its standard deviation over the repeats.
        pairs: How many it comes from.
        dimensions: Of their scores.
    """

    epsilon: float
    bettor: Bettor
    estimate: float
    spread: float
    pairs: int
    dimensions: int

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as JSON."""
        TOLERANCE.write(Path(path), self)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Tolerance":
        """Read what `save` or the command `calibrate` wrote."""
        data = TOLERANCE.read(Path(path))
        with parsing(path, "Calibrate again."):
            return cls(**data)


def epsilon_for(bettor: Bettor, epsilon: float | Tolerance) -> tuple[float, int | None]:
    """The number, and the dimensions that it was calibrated for, if it was."""
    if not isinstance(epsilon, Tolerance):
        return number_in("epsilon", epsilon, 0, 1, with_low=True), None
    if epsilon.bettor != bettor:
        raise InputError(
            f"This tolerance is on the scale of the {epsilon.bettor} bettor, which is not that of "
            f"the {bettor}. Calibrate for the bettor that you audit with."
        )
    return epsilon_for(bettor, epsilon.epsilon)[0], epsilon.dimensions


def calibrate(
    baseline_scores: Any,
    accepted_scores: Any,
    *,
    bettor: Bettor = "mixture",
    budget: int = 2000,
    repeats: int = 20,
    seed: int = 0,
) -> Tolerance:
    """The ε that lets an accepted variation pass. Use pairs that the audit will not use.

    Args:
        baseline_scores: Shape `(n,)` or `(n, dimensions)`, from 0 to 1.
        accepted_scores: The variation's, on the same prompts.
        bettor: For "mixture", a 95% upper bound on the largest mean gap of its witnesses. For
            "network", the paper's estimate, to which alone the other arguments matter.
        budget: The pairs that the audit will have. Networks are fitted on 100 pairs and on 100
            fewer than this, or as many as there are.
        repeats: Fresh networks and splits, of each size.
        seed: For those.
    """
    check_bettor(bettor)
    pairs = paired(baseline_scores, accepted_scores)
    if len(pairs) < (least := {"mixture": 100, "network": 200}[bettor]):
        raise InputError(f"There are {len(pairs)} pairs. Calibration needs {least} or more.")
    if bettor == "mixture":
        epsilon, estimate, spread = _upper_bound(pairs)
    else:
        budget, repeats = whole_number("budget", budget, 200), whole_number("repeats", repeats, 2)
        estimates = _paper_estimates(pairs, budget, repeats, whole_number("seed", seed, 0))
        epsilon = estimate = float(estimates.mean())
        spread = float(estimates.std(ddof=1))
    if epsilon >= 1:
        raise InputError("The variation's scores share nothing with the baseline's. No ε fits.")
    return Tolerance(epsilon, bettor, estimate, spread, len(pairs), pairs.shape[2])


def _upper_bound(pairs: NDArray) -> tuple[float, float, float]:
    """The largest of the witnesses' own bounds. Only the best one's has to hold."""
    count, streams = len(pairs), streams_of(pairs)
    # The learned witness is a mean of those that are ±1/2 on each bin.
    signs = np.array(list(itertools.product((-0.5, 0.5), repeat=BINS))).T
    means, variances = [], []
    for scores in np.moveaxis(streams, 2, 0):
        pool = np.sort(scores, axis=None)
        places = pool.searchsorted(scores) + pool.searchsorted(scores, side="right")
        ranks = (places + 1) / (2 * len(pool) + 2)
        fixed = np.array(list(map(fixed_witnesses, scores.flat, ranks.flat))).reshape(count, 2, -1)
        for values, mixes in ((fixed, np.eye(fixed.shape[2])), (_bins(ranks), signs)):
            gaps = values[:, 1] - values[:, 0]
            means += [np.abs(gaps.mean(axis=0) @ mixes)]
            variances += [((np.cov(gaps.T) @ mixes) * mixes).sum(axis=0)]
    mean, error = np.concatenate(means), np.sqrt(np.concatenate(variances).clip(0) / count)
    # The last term is for a gap so rare that these pairs happen to hold none.
    bounds = mean + NormalDist().inv_cdf(_CONFIDENCE) * error - math.log(1 - _CONFIDENCE) / count
    return float(bounds.max()), float(mean.max()), float(error[mean.argmax()])


def _bins(ranks: NDArray) -> NDArray:
    return np.eye(BINS)[(BINS * ranks).astype(int)]


def _paper_estimates(pairs: NDArray, budget: int, repeats: int, seed: int) -> NDArray:
    from ._network import BATCH, estimate_distance

    held_out, rng = min(1000, len(pairs) // 2), np.random.default_rng(seed)
    sizes = BATCH, min(budget - BATCH, len(pairs) - held_out)
    estimates = [
        [estimate_distance(pairs, n, held_out, rng) for n in sizes] for _ in range(repeats)
    ]
    return np.mean(estimates, axis=1)
