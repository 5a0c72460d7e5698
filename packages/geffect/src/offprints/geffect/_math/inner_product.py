"""Inner products and norms of gradients, summed in float64. The G-effect is ⟨∇R, ∇L⟩."""

import math
from collections.abc import Iterable

from torch import Tensor

from offprints.shared.errors import InputError

# Elements that are widened to float64 at once: what stays in a CPU's cache, or fills a GPU.
_CPU_CHUNK, _GPU_CHUNK = 2**18, 2**26


def dot(first: Tensor, second: Tensor) -> float:
    """The dot product of two tensors of one shape, summed in float64."""
    if first.is_mps:  # It has no float64.
        first, second = first.cpu(), second.cpu()
    size = _CPU_CHUNK if first.is_cpu else _GPU_CHUNK
    pairs = zip(first.reshape(-1).split(size), second.reshape(-1).split(size), strict=True)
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
