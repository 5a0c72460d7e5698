"""Where a model is sensitive, guessed from the probes so far."""

import numpy as np

from ._goal import Array

_PRIOR = 2  # Each factor is drawn towards 1, as by this many more measurements.


def expected_energy(groups: np.ndarray, energy: Array, seen: np.ndarray) -> Array:
    """Fit each basis vector's squared slope as a product of one factor for each of its groups.

    Args:
        groups: Each vector's colour, patch and frequency, shape `(3, size)`.
        energy: The squared slopes, shape `(size,)`, with a mean of about 1.
        seen: Which of them have been measured.
    """
    members, measured = groups[:, seen], energy[seen]
    factors = [np.ones(group.max() + 1) for group in groups]
    fitted = np.ones_like(measured)
    for _ in range(2):
        for factor, member in zip(factors, members, strict=True):
            fitted /= factor[member]
            ratios = np.bincount(member, measured / fitted, len(factor))
            factor[:] = (ratios + _PRIOR) / (np.bincount(member, minlength=len(factor)) + _PRIOR)
            fitted *= factor[member]
    return np.prod([each[group] for each, group in zip(factors, groups, strict=True)], axis=0)
