"""The step as numba kernels, which pass over memory once where torch's operations pass four times.

They take addresses, not arrays: one call then serves many tensors, without holding the GIL. The
dtype, size and layout behind each address have been checked. The loops index bare pointers,
because slicing arrays for each row costs a third of the step.

The kernels share these arguments:
    table: Shape `(8, tensors)`. The addresses of p, g, m, v, the scales and both statistics, and
        the noise offsets.
    like: A number of the type of each of p, g, m and v.
    scalars: The `StepScalars` in the type of v, and then the mask on the weights' noise.
    layout: A tensor's neurons, their width, and the distance between a neuron's weights.
    start, stop: The neurons to take, counted through all tensors.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numpy import float32, uint32

from .._math.rounding import LARGEST_CODE, SMALLEST_SCALE
from .cpu_numbers import has_scale, larger_size, load, noise, pointer, size_as_float, store

# Sums are made in float32 over this many entries, and in float64 beyond.
_TILE = 4096


def _kernel(function: Callable[..., Any]) -> Any:
    # Of the fast-math flags, only those that let a sum be vectorised: NaN must stay NaN.
    options: Any = {"nogil": True, "fastmath": {"reassoc", "contract"}, "error_model": "numpy"}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # No folder for the cache is writable.
        return numba.njit(**options)(function)


_helper: Any = numba.njit(fastmath={"reassoc", "contract"}, error_model="numpy", forceinline=True)


@_helper
def _unpack(table: Any, tensor: int, like: Any) -> Any:
    """One tensor's (p, g, m, noise offset), and its pointers to v, scales and both statistics."""
    at, real = table[:, tensor], like[3]
    tensors = pointer(at[0], like[0]), pointer(at[1], like[1]), pointer(at[2], like[2]), at[7]
    return (
        tensors,
        pointer(at[3], real),
        pointer(at[4], real),
        pointer(at[5], real),
        pointer(at[6], real),
    )


@_helper
def _keep(tensors: Any, scales: Any, neuron: int, scalars: Any) -> Any:
    """A neuron's factor on its stored momentum: β₁, times the scale if it has one."""
    beta = float32(1) - scalars[1]
    return beta * scales[neuron] if has_scale(tensors[2]) else beta


@_helper
def _scale(peak: Any) -> Any:
    return max(size_as_float(peak) / float32(LARGEST_CODE), float32(SMALLEST_SCALE))


@_helper
def _measure_weight(tensors: Any, i: int, keep: Any, scalars: Any, total: Any, peak: Any) -> Any:
    """Add one weight to a sum of g², and to the peak of the new momentum."""
    _, g, m, _ = tensors
    gradient = load(g, i)
    if has_scale(m):
        peak = larger_size(peak, keep * load(m, i) + scalars[1] * gradient)
    return total + gradient * gradient, peak


@_helper
def _update_weight(
    tensors: Any, i: int, keep: Any, factor: Any, inverse_scale: Any, scalars: Any
) -> None:
    p, g, m, noise_offset = tensors
    decay_factor, gain, _, _, _, _, lookahead, noise_mask = scalars
    gradient = load(g, i)
    momentum = keep * load(m, i) + gain * gradient
    weight = decay_factor * load(p, i) - factor * (momentum + lookahead * (gradient - momentum))
    weight_noise, momentum_noise = noise(i + noise_offset)
    store(p, i, weight, uint32(((weight_noise ^ 0x8000) & noise_mask) ^ 0x8000), inverse_scale)
    store(m, i, momentum, momentum_noise, inverse_scale)


@_helper
def _measure_row(tensors: Any, first: int, width: int, keep: Any, scalars: Any) -> Any:
    total, peak = 0.0, uint32(0)
    for tile in range(first, first + width, _TILE):
        part = keep - keep
        for i in range(tile, min(tile + _TILE, first + width)):
            part, peak = _measure_weight(tensors, i, keep, scalars, part, peak)
        total += part
    return total, peak


@_kernel
def step_rows(table: Any, like: Any, scalars: Any, layout: Any, start: int, stop: int) -> None:
    """The whole step, where each block is a row.

    The next row is measured while this one moves. All three arrays then stream from memory at
    once, and the second reading comes from the cache.
    """
    neurons, width, _ = layout
    _, _, variance_gain, step_size, bias_correction, eps, _, _ = scalars
    for tensor in range(start // neurons, (stop - 1) // neurons + 1):
        tensors, v, scales, _, _ = _unpack(table, tensor, like)
        first, end = max(start - tensor * neurons, 0), min(stop - tensor * neurons, neurons)
        next_keep = _keep(tensors, scales, first, scalars)
        total, peak = _measure_row(tensors, first * width, width, next_keep, scalars)
        for row in range(first, end):
            v[row] += variance_gain * (total / width - v[row])
            factor = step_size / (np.sqrt(v[row]) * bias_correction + eps)
            following = min(row + 1, end - 1)
            keep, next_keep = next_keep, _keep(tensors, scales, following, scalars)
            inverse_scale = float32(1) / _scale(peak)
            if has_scale(tensors[2]):
                scales[row] = _scale(peak)
            total, peak, ahead = 0.0, uint32(0), (following - row) * width
            for tile in range(row * width, (row + 1) * width, _TILE):
                part = keep - keep
                for i in range(tile, min(tile + _TILE, (row + 1) * width)):
                    part, peak = _measure_weight(tensors, i + ahead, next_keep, scalars, part, peak)
                    _update_weight(tensors, i, keep, factor, inverse_scale, scalars)
                total += part


@_kernel
def measure_rows(table: Any, like: Any, scalars: Any, layout: Any, start: int, stop: int) -> None:
    """`measure`, where a neuron's weights are consecutive."""
    neurons, width, _ = layout
    for neuron in range(start, stop):
        tensor, row = divmod(neuron, neurons)
        tensors, _, scales, sums, new_scales = _unpack(table, tensor, like)
        keep = _keep(tensors, scales, row, scalars)
        sums[row], peak = _measure_row(tensors, row * width, width, keep, scalars)
        new_scales[row] = _scale(peak)


@_kernel
def apply_rows(table: Any, like: Any, scalars: Any, layout: Any, start: int, stop: int) -> None:
    """`apply`, where a neuron's weights are consecutive."""
    neurons, width, _ = layout
    for neuron in range(start, stop):
        tensor, row = divmod(neuron, neurons)
        tensors, _, scales, factors, new_scales = _unpack(table, tensor, like)
        keep, factor = _keep(tensors, scales, row, scalars), factors[row]
        inverse_scale = float32(1) / new_scales[row]
        for i in range(row * width, (row + 1) * width):
            _update_weight(tensors, i, keep, factor, inverse_scale, scalars)
        if has_scale(tensors[2]):
            scales[row] = new_scales[row]


@_helper
def _strip(layout: Any, start: int, stop: int) -> tuple[int, int, int, int]:
    """The columns side by side from `start` on: tensor, first neuron, first weight, and count."""
    neurons, width, stride = layout
    tensor, neuron = divmod(start, neurons)
    slab, column = divmod(neuron, stride)
    return tensor, neuron, slab * width * stride + column, min(stride - column, stop - start)


@_kernel
def measure_columns(
    table: Any, like: Any, scalars: Any, layout: Any, start: int, stop: int
) -> None:
    """`measure`, where a tensor is (slabs, width, stride) and a neuron is a column of a slab."""
    _, width, stride = layout
    while start < stop:
        tensor, neuron, first, count = _strip(layout, start, stop)
        tensors, _, scales, sums, new_scales = _unpack(table, tensor, like)
        totals, peaks = np.zeros(count), np.zeros(count, uint32)
        for row in range(first, first + width * stride, stride):
            for j in range(count):
                keep = _keep(tensors, scales, neuron + j, scalars)
                totals[j], peaks[j] = _measure_weight(
                    tensors, row + j, keep, scalars, totals[j], peaks[j]
                )
        for j in range(count):
            sums[neuron + j], new_scales[neuron + j] = totals[j], _scale(peaks[j])
        start += count


@_kernel
def apply_columns(table: Any, like: Any, scalars: Any, layout: Any, start: int, stop: int) -> None:
    """`apply`, for the same layout."""
    _, width, stride = layout
    while start < stop:
        tensor, neuron, first, count = _strip(layout, start, stop)
        tensors, _, scales, factors, new_scales = _unpack(table, tensor, like)
        for row in range(first, first + width * stride, stride):
            for j in range(count):
                keep = _keep(tensors, scales, neuron + j, scalars)
                inverse_scale = float32(1) / new_scales[neuron + j]
                _update_weight(tensors, row + j, keep, factors[neuron + j], inverse_scale, scalars)
        if has_scale(tensors[2]):
            for j in range(neuron, neuron + count):
                scales[j] = new_scales[j]
        start += count
