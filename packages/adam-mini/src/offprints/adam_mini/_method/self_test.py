"""Compare a GPU kernel with the plain step, once, before it is trusted with a user's weights.

Triton compiles on the user's machine, for whichever card is there.
"""

import warnings
from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from offprints.shared.errors import first_line

from .._math import update
from .._math.partition import Partition
from .._math.update import Batch, StepScalars, update_variances

_SCALARS = StepScalars.at(3, lr=0.5, betas=(0.8, 0.9), eps=0.1, weight_decay=0.5)


def passes_self_test(kernels: ModuleType, batch: Batch) -> bool:
    """Whether the kernels that this batch needs compile, and agree with torch on made-up data."""
    dtypes = (batch.weights[0].dtype, batch.gradients[0].dtype, batch.momenta[0].dtype)
    shape, axes = batch.partition.shape, batch.partition.axes
    in_one_pass = bool(batch.variances) and kernels.takes_one_pass(batch.partition)
    return _passes(kernels, shape, axes, dtypes, batch.weights[0].device, in_one_pass)


@cache
def _passes(
    kernels: ModuleType,
    shape: tuple[int, ...],
    axes: tuple[int, ...],
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
    in_one_pass: bool,
) -> bool:
    # Fewer neurons, but with the same remainder: Triton then compiles just what the step will use.
    small = [min(size, 16 + size % 16) if axis in axes else size for axis, size in enumerate(shape)]
    partition = Partition(tuple(small), axes)
    found, expected = (_example(partition, dtypes, device) for _ in range(2))
    _measure_and_apply(update, expected)
    try:
        kernels.step(found) if in_one_pass else _measure_and_apply(kernels, found)
        for name in ("weights", "momenta", "variances", "scales"):
            for ours, theirs in zip(getattr(found, name), getattr(expected, name), strict=True):
                _assert_close(name, ours, theirs)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's own errors, or a missing C compiler's.
        warnings.warn(
            f"Adam-mini steps on {device} without its kernel, which failed a test there: "
            f"{first_line(error)}",
            stacklevel=2,
        )
        return False
    return True


def _example(partition: Partition, dtypes: tuple[torch.dtype, ...], device: torch.device) -> Batch:
    generator = torch.Generator(device).manual_seed(0)

    def uniform(shape: tuple[int, ...], low: float, high: float) -> list[Tensor]:
        values = torch.empty(2, *shape, dtype=torch.float32, device=device)
        return [row.clone() for row in values.uniform_(low, high, generator=generator)]

    limits = [100 if dtype == torch.int8 else 1 for dtype in dtypes]
    weights, gradients, momenta = (
        [tensor.to(dtype) for tensor in uniform(partition.shape, -limit, limit)]
        for dtype, limit in zip(dtypes, limits, strict=True)
    )
    variances = uniform((partition.neurons,), 0.5, 1)
    scales = uniform((partition.neurons,), 0.005, 0.01) if torch.int8 in dtypes else []
    return Batch(weights, gradients, momenta, variances, scales, [1, 2], partition, _SCALARS, True)


def _measure_and_apply(kernels: ModuleType, batch: Batch) -> None:
    statistics = kernels.measure(batch)
    statistics[0] = update_variances(batch, statistics[0])
    kernels.apply(batch, statistics)


def _assert_close(name: str, found: Tensor, expected: Tensor) -> None:
    """A difference in float32's last bit may tip a rounding, but only a few, and by one place."""
    is_int8, is_rounded = found.dtype == torch.int8, found.element_size() < 4
    error = (found.float() - expected.float()).abs()
    tipped = (error > 1e-5).sum().item()
    allowed = 2 + found.numel() // 50 if is_rounded else 0
    if tipped > allowed or not error.max().item() <= (1 if is_int8 else 2**-6):
        raise ArithmeticError(f"its {name} differ from torch's by {error.max().item():.2g}.")
