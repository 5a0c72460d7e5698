"""Whether a sampler is uniform on the simplices, as the privacy proof needs."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import islice
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

from offprints.shared.errors import InputError, UndecidedError
from offprints.shared.exports import public
from offprints.shared.validate import check_int, check_limit, check_positive

from .._math.ball import norm, simplices_of
from .._math.order import repair_records
from .insertion import BiasedInsertion, all_simplices
from .limits import MOST_DRAWS
from .poset import Poset
from .sampler import exact_sampler, simulated_noise

Name = Literal["auto", "counting", "rejection", "insertion"]
_SIGNIFICANCE = 0.001
_PER_SIMPLEX = 5  # The fewest draws for which the chi-square law is to be trusted.


@public
@dataclass(frozen=True)
class Audit:
    """A sampler's draws, compared with the uniform distribution on the simplices.

    Attributes:
        sampler: Its name.
        simplices: How many the poset ball has.
        draws: How many draws were tested.
        p_value: Of the chi-square test over all simplices.
        biased: Whether that is under 0.001, or the exact chances differ.
        total_variation: The distance from the uniform distribution. This and the next two are None
            unless the sampler is "insertion".
        ratio: Of the largest chance to the smallest.
        privacy_loss: A lower and an upper bound on what is spent in place of ε. The lower one was
            found at a pair of outputs.
    """

    sampler: str
    simplices: int
    draws: int
    p_value: float
    biased: bool
    total_variation: float | None = None
    ratio: float | None = None
    privacy_loss: tuple[float, float] | None = None


def audit(
    poset: Poset,
    sampler: Name | ArrayLike = "auto",
    *,
    draws: int = 100_000,
    epsilon: float = 1.0,
    seed: int = 0,
) -> Audit:
    """Test a sampler on a small poset. It needs five draws for each simplex.

    Args:
        poset: Up to about seven elements, or more if they are closely related.
        sampler: One of `Mechanism`'s; or "insertion", the paper's, which is not private; or any
            program's unrounded noise, shape `(size, n)`, of which only the directions matter.
        draws: How many to make, for a sampler with a name.
        epsilon: For insertion's privacy loss.
        seed: For the draws.
    """
    order = poset._order
    check_positive(epsilon=epsilon)
    check_limit("draws", check_int("draws", draws, least=0), MOST_DRAWS)
    given = None if isinstance(sampler, str) else _checked_noise(sampler, len(poset))
    draws = draws if given is None else len(given)
    most = draws // _PER_SIMPLEX
    # A poset has 2^n simplices or more.
    count = most + 1 if len(order) > most.bit_length() else _count_simplices(poset, most + 1)
    if count > most:
        raise UndecidedError(
            f"This poset has over {most:,} simplices, too many for {draws:,} draws. Audit a part "
            "of it, or give more draws."
        )
    if stats.chi2.sf(draws * (count - 1), count - 1) >= _SIGNIFICANCE:
        raise UndecidedError(
            f"{draws} draws would show no bias even if all fell into one simplex. Give more."
        )
    if given is not None:
        return _chi_square_audit("given noise", poset, given, count)
    if sampler != "insertion":
        exact = exact_sampler(order, sampler)  # ty: ignore[invalid-argument-type]
        return _chi_square_audit(exact.name, poset, simulated_noise(exact, draws, seed), count)

    insertion = BiasedInsertion(order)
    odds = Counter(map(insertion.odds, all_simplices(order)))
    distance = (
        sum(
            n * abs(Fraction(1, simplex_odds) - Fraction(1, count))
            for simplex_odds, n in odds.items()
        )
        / 2
    )
    ratio = max(odds) / min(odds)
    most_lost = epsilon + math.log(ratio)
    return replace(
        _chi_square_audit("insertion", poset, simulated_noise(insertion, draws, seed), count),
        biased=len(odds) > 1,
        total_variation=float(distance),
        ratio=ratio,
        privacy_loss=(min(worst_loss_found(insertion, epsilon, seed), most_lost), most_lost),
    )


def worst_loss_found(insertion: BiasedInsertion, epsilon: float, seed: int) -> float:
    r"""The largest $|\ln p(y) / p(y + x)|$ over random noise $y$ and records $x$.

    Insertion's density $p$ is the chance of the point's simplex, times $\exp(-\varepsilon \|y\|)$.
    """
    order, rng, size = insertion.order, np.random.default_rng(seed), 10_000
    # Any point is possible at any ε, and a shift by one record changes the simplex at these scales.
    noise = simulated_noise(insertion, size, seed) * 2 ** rng.uniform(-4, 1, (size, 1))
    records = repair_records(order, rng.random((len(order), size)) < rng.random(size), "close").T

    def log_density(points: NDArray) -> NDArray:
        odds = [math.log(insertion.odds(simplex)) for simplex in simplices_of(order, points)]
        return -np.array(odds) - epsilon * norm(order, points)

    return float(np.abs(log_density(noise) - log_density(noise + records)).max())


def _count_simplices(poset: Poset, most: int) -> int:
    return sum(1 for _ in islice(all_simplices(poset._order), most))


def _chi_square_audit(name: str, poset: Poset, noise: NDArray, count: int) -> Audit:
    seen = Counter((tuple(a), tuple(b)) for a, b in simplices_of(poset._order, noise))
    p_value = float(stats.chisquare([*seen.values(), *[0] * (count - len(seen))]).pvalue)
    return Audit(name, count, len(noise), p_value, biased=p_value < _SIGNIFICANCE)


def _checked_noise(given: ArrayLike, width: int) -> NDArray:
    noise = np.asarray(given, dtype=float)
    if noise.ndim != 2 or noise.shape[1] != width or not np.isfinite(noise).all():
        raise InputError(
            f"The noise needs the shape (size, {width}), without the root, and finite numbers. "
            f"Its shape is {noise.shape}."
        )
    if noise.size and (noise == noise.round()).all():
        raise InputError("The noise is rounded, so it lies between simplices. Give it unrounded.")
    return noise
