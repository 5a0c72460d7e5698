"""A tolerance, from a variation of the baseline that the user accepts."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.io.formats import Format, parsing
from offprints.shared.validate import check_float, check_int, check_limit

from .._math.gap_bound import gap_upper_bound
from .limits import MOST_PAIRS, MOST_REPEATS
from .validate import Bettor, check_bettor, paired

TOLERANCE = Format("bsa-audit/tolerance", 1, ["offprints-bsa-audit"])


@public
@dataclass(frozen=True)
class Tolerance:
    """A calibrated ε. The two bettors measure ε on different scales, so it serves only one.

    Attributes:
        epsilon: For the mixture, an upper bound on the distance. For the network, the estimate.
        bettor: The bettor that it is for.
        estimate: The distance between the baseline and the accepted variation.
        spread: Its standard error, or for the network its standard deviation over the repeats.
        pairs: The number of pairs it was calibrated on.
        dimensions: The number of dimensions of each score.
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
    """ε as a number and, for a `Tolerance`, the number of dimensions it was calibrated on."""
    if not isinstance(epsilon, Tolerance):
        return check_float("epsilon", epsilon, least=0, below=1), None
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
        seed: For the networks and splits.
    """
    check_bettor(bettor)
    pairs = paired(baseline_scores, accepted_scores)
    if len(pairs) < (least := {"mixture": 100, "network": 200}[bettor]):
        raise InputError(f"There are {len(pairs)} pairs. Calibration needs {least} or more.")
    if bettor == "mixture":
        epsilon, estimate, spread = gap_upper_bound(pairs)
    else:
        budget = check_int("budget", budget, least=200)
        repeats = check_int("repeats", repeats, least=2)
        check_limit("budget", budget, MOST_PAIRS)
        check_limit("repeats", repeats, MOST_REPEATS)
        estimates = _paper_estimates(pairs, budget, repeats, check_int("seed", seed, least=0))
        epsilon = estimate = float(estimates.mean())
        spread = float(estimates.std(ddof=1))
    if epsilon >= 1:
        raise InputError("The variation's scores share nothing with the baseline's. No ε fits.")
    return Tolerance(epsilon, bettor, estimate, spread, len(pairs), pairs.shape[2])


def _paper_estimates(pairs: NDArray, budget: int, repeats: int, seed: int) -> NDArray:
    """For each repeat, the mean of the distances found by networks of two training sizes."""
    from .network import BATCH, estimate_distance

    held_out, rng = min(1000, len(pairs) // 2), np.random.default_rng(seed)
    sizes = BATCH, min(budget - BATCH, len(pairs) - held_out)
    estimates = [
        [estimate_distance(pairs, n, held_out, rng) for n in sizes] for _ in range(repeats)
    ]
    return np.mean(estimates, axis=1)
