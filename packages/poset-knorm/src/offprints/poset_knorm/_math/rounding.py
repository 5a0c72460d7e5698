"""Noise that is rounded exactly, with no floating-point number on the way.

Each exponential is known to some binary places, and gets more until every coordinate's nearest
integer is certain. So the result is the ideal mechanism's, rounded. The Bernoulli draws are those
of Canonne, Kamath and Steinke, "The Discrete Gaussian for Differential Privacy" (2020).
"""

import math
from fractions import Fraction
from random import Random

import numpy as np
from numpy.typing import NDArray

from .ball import noise_in_simplex


def rounded_noise(
    depth: NDArray, scale: Fraction, rng: Random, places: int | None = None
) -> list[int]:
    """The nearest integers to `scale` times the noise in one simplex, with the root last.

    Args:
        depth: From `depths`, for that simplex.
        scale: The sensitivity over ε.
        rng: Only its integers are used.
        places: The binary places to start with. They change the work, and not the law.
    """
    places = 40 + math.ceil(scale).bit_length() if places is None else places
    added, subtracted = depth[:, 0].astype(object)
    known = [_exponential(1 << places, rng) for _ in range(len(added) + 1)]
    while True:
        centre = noise_in_simplex(depth, np.array([known], dtype=object))[0]
        unit = scale.denominator << places
        # Each exponential lies less than one last place above what is known of it.
        low, high = (
            ((2 * scale.numerator * end + unit) // (2 * unit)).tolist()
            for end in (centre - subtracted, centre + added)
        )
        if low == high:
            return low
        places += 1  # Drawing afresh instead would favour noise far from the boundaries.
        known = [2 * value + _binary_place(places, rng) for value in known]


def discrete_laplace(scale: Fraction, rng: Random) -> int:
    """A whole number k, with a chance in proportion to exp(-|k| / scale)."""
    while True:
        size = _exponential(scale.numerator, rng) // scale.denominator
        if rng.getrandbits(1):
            return size
        if size:  # Zero has one sign only.
            return -size


def _exponential(steps: int, rng: Random) -> int:
    """⌊steps × E⌋, for E exponential with mean 1."""
    fraction = _below(steps, rng)
    while not _bernoulli_exp(fraction, steps, rng):
        fraction = _below(steps, rng)
    whole = 0
    while _bernoulli_exp(1, 1, rng):
        whole += 1
    return whole * steps + fraction


def _binary_place(place: int, rng: Random) -> int:
    """An exponential's bit at this place. It is 1 with the chance 1 / (1 + exp(2^-place))."""
    while rng.getrandbits(1):
        if _bernoulli_exp(1, 1 << place, rng):
            return 1
    return 0


def _bernoulli_exp(numerator: int, denominator: int, rng: Random) -> bool:
    """True with the chance exp(-numerator / denominator), for a ratio of at most 1."""
    term = 1
    while numerator and _below(denominator * term, rng) < numerator:
        term += 1
    return term % 2 == 1


def _below(bound: int, rng: Random) -> int:
    """As `randrange`, which wastes half its draws if the bound is a power of two."""
    if bound == 1:
        return 0
    bits = (bound - 1).bit_length()
    while (value := rng.getrandbits(bits)) >= bound:
        pass
    return value
