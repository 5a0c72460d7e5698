"""The step as numba kernels, which pass over memory once where torch's operations pass four times.

They take addresses, not arrays: one call then serves many tensors, without holding the GIL.
`cpu.py` has checked the dtype, size and layout behind each address. The loops index bare pointers,
because slicing arrays for each block costs a third of the step.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

Floats = NDArray[np.floating]
Integers = NDArray[np.int64]
Pointer = Any

# Sums are made in the weights' dtype over this many entries, and in float64 beyond.
_TILE = 4096


def _kernel(function: Callable[..., Any]) -> Any:
    # Of the fast-math flags, only those that let a sum be vectorised: NaN must stay NaN.
    options: Any = {"nogil": True, "fastmath": {"reassoc", "contract"}, "error_model": "numpy"}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # No folder for the cache is writable.
        return numba.njit(**options)(function)


def _cast(_: Any, address: Any, like: Any) -> Any:
    """An address as a pointer to the dtype of the array `like`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(like.dtype)(address, like), generate


_pointer: Any = intrinsic(_cast)


@_kernel
def _unpack(addresses: Integers, scalars: Floats) -> tuple[tuple[Pointer, ...], tuple[float, ...]]:
    """The pointers p, g, m and v, and the scalars as a tuple, which can stay in registers."""
    p, g = _pointer(addresses[0], scalars), _pointer(addresses[1], scalars)
    m, v = _pointer(addresses[2], scalars), _pointer(addresses[3], scalars)
    return (p, g, m, v), (scalars[0], scalars[1], scalars[2], scalars[3], scalars[4], scalars[5])


@_kernel
def _sum_squares(g: Pointer, start: int, stop: int) -> float | np.floating:
    total = 0.0
    for tile in range(start, stop, _TILE):
        part = np.float32(0)  # Numba widens it if `g` is float64.
        for i in range(tile, min(tile + _TILE, stop)):
            part += g[i] * g[i]
        total += part
    return total


@_kernel
def _update_variance(v: Pointer, block: int, mean_square: float, scalars: Any) -> float:
    """Update a block's v, and return its factor on m."""
    _, _, gain, step_size, bias_correction, eps = scalars
    v[block] += gain * (mean_square - v[block])
    return step_size / (np.sqrt(v[block]) * bias_correction + eps)


@_kernel
def _update_weight(p: Pointer, g: Pointer, m: Pointer, i: int, factor: float, scalars: Any) -> None:
    decay_factor, gain = scalars[:2]
    momentum = m[i] + gain * (g[i] - m[i])
    m[i] = momentum
    p[i] = decay_factor * p[i] - factor * momentum


@_kernel
def step_runs(addresses: Integers, all_scalars: Floats, runs: Integers) -> None:
    """Step runs of equal blocks that are consecutive in memory.

    The next block's gradient is summed while this block moves. All three arrays then stream from
    memory at once, and the second reading of the gradient comes from the cache.

    Args:
        addresses: Of each tensor's p, g, m and v, shape `(tensors, 4)`.
        all_scalars: Each tensor's `StepScalars` in the weights' dtype, shape `(tensors, 6)`.
        runs: Rows of (tensor, first weight, weights in a block, first block, blocks).
    """
    for tensor, start, size, first, blocks in runs:
        (p, g, m, v), scalars = _unpack(addresses[tensor], all_scalars[tensor])
        total, inverse_size = _sum_squares(g, start, start + size), 1 / size
        for block in range(first, first + blocks):
            factor = _update_variance(v, block, total * inverse_size, scalars)
            ahead, stop, total = size if block + 1 < first + blocks else 0, start + size, 0.0
            while start < stop:
                part, end = np.float32(0), min(start + _TILE, stop)
                for i in range(start, end):
                    _update_weight(p, g, m, i, factor, scalars)
                    part += g[i + ahead] * g[i + ahead]
                total, start = total + part, end


@_kernel
def step_scattered(
    addresses: Integers,
    scalar_array: Floats,
    block_of: Integers,
    sizes: Integers,
    width: int,
    stride: int,
) -> None:
    """Step one tensor whose blocks are not consecutive in memory, in two passes.

    Args:
        addresses: Of its p, g, m and v.
        scalar_array: Its `StepScalars`, in the weights' dtype.
        block_of: Each neuron's block.
        sizes: Each block's number of weights.
        width: The weights of a neuron.
        stride: The distance between them.
    """
    (p, g, m, v), scalars = _unpack(addresses, scalar_array)
    neurons = len(block_of)

    sums = np.zeros(neurons)
    for first in range(0, neurons, stride):
        if stride == 1:
            sums[first] = _sum_squares(g, first * width, (first + 1) * width)
            continue
        columns = sums[first : first + stride]
        for row in range(first * width, (first + stride) * width, stride):
            for j in range(stride):
                columns[j] += g[row + j] * g[row + j]

    totals, factors = np.zeros(len(sizes)), np.empty(neurons, scalar_array.dtype)
    for neuron in range(neurons):
        totals[block_of[neuron]] += sums[neuron]
    for block in range(len(sizes)):
        totals[block] = _update_variance(v, block, totals[block] / sizes[block], scalars)
    for neuron in range(neurons):
        factors[neuron] = totals[block_of[neuron]]

    for first in range(0, neurons, stride):
        if stride == 1:
            for i in range(first * width, (first + 1) * width):
                _update_weight(p, g, m, i, factors[first], scalars)
            continue
        column_factors = factors[first : first + stride]
        for row in range(first * width, (first + stride) * width, stride):
            for j in range(stride):
                _update_weight(p, g, m, row + j, column_factors[j], scalars)
