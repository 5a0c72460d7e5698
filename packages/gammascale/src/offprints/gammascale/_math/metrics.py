"""The numerical part of sharpness, kernel alignment and the length of a plateau."""

import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace

import numpy as np
from scipy.sparse.linalg import aslinearoperator, eigsh
from torch import Tensor


def top_eigenvalue(
    matvec: Callable[[np.ndarray], np.ndarray], start: np.ndarray, *, tolerance: float
) -> float:
    """The highest eigenvalue of a symmetric matrix, by Lanczos' method.

    Args:
        matvec: Multiplies the matrix by a vector.
        start: A random first vector.
        tolerance: The accuracy, relative to the scale of the matrix.
    """
    product = matvec(start)
    if not (scale := float(np.linalg.norm(product) / np.linalg.norm(start))):
        return 0.0
    if len(start) == 1 or not math.isfinite(scale):
        return float(product[0] / start[0])
    # Shifted, since ARPACK's test of convergence is relative and would never pass at 0.
    shifted = SimpleNamespace(shape=(len(start),) * 2, dtype=start.dtype)
    shifted.matvec = lambda vector: matvec(vector) / scale + vector.ravel()
    operator = aslinearoperator(shifted)
    (top,) = eigsh(operator, 1, which="LA", v0=start, tol=tolerance, return_eigenvectors=False)
    return float(top - 1) * scale


def centred_alignment(first: Tensor, second: Tensor) -> float:
    """The cosine between two Gram matrices, after centring both."""
    first, second = (k - k.mean(0) - k.mean(1, keepdim=True) + k.mean() for k in (first, second))
    return float((first * second).sum() / first.norm() / second.norm())


def crossing(steps: Sequence[int], losses: Sequence[float], level: float) -> float | None:
    """The step at which a curve first falls to a level, interpolated between two measurements."""
    below = next((index for index, loss in enumerate(losses) if loss <= level), None)
    if not below:
        return None if below is None else float(steps[0])
    around = [below, below - 1]
    return float(np.interp(level, [losses[n] for n in around], [steps[n] for n in around]))
