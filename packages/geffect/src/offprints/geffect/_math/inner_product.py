"""Inner products and norms of gradients, summed in float64. The G-effect is ⟨∇R, ∇L⟩."""

import math
from collections.abc import Iterable

from torch import Tensor

from offprints.shared.errors import InputError

_CHUNK = 2**18  # Elements that are widened to float64 at once, which then stay in a CPU's cache.


def dot(first: Tensor, second: Tensor) -> float:
    """The dot product of two tensors of one shape, summed in float64."""
    if first.is_mps:  # It has no float64.
        first, second = first.cpu(), second.cpu()
    pairs = zip(first.reshape(-1).split(_CHUNK), second.reshape(-1).split(_CHUNK), strict=True)
    return finite(float(sum(one.double() @ other.double() for one, other in pairs)))


def norm(parts: Iterable[Tensor]) -> float:
    """The Euclidean norm of a gradient that is given as one tensor for each weight."""
    return math.sqrt(sum(dot(part, part) for part in parts))


def finite(value: float) -> float:
    """The value, unless it is NaN or infinite."""
    if not math.isfinite(value):
        raise InputError(
            f"The model gives {value}. Check its weights, or load it in float32. If it was being "
            "unlearned, lower the learning rate."
        )
    return value
