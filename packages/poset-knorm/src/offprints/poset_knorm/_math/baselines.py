"""The squared errors of other mechanisms at ε = 1, summed over all counts."""


def laplace_error(count: int) -> float:
    """Laplace noise. One record can change all the counts, so each gets the scale `count`."""
    return 2.0 * count**3


def cube_error(count: int) -> float:
    """K-norm noise whose ball is the ℓ∞ cube."""
    return count * (count + 1) * (count + 2) / 3
