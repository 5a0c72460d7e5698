"""The step as numba kernels, which pass over memory once where torch's operations pass four times.

They take addresses, not arrays: one call then serves many tensors, without holding the GIL. The
dtype, size and layout behind each address have been checked. The kernels' arguments are:

    table: Shape `(8, tensors)`. The addresses of p, g, m, v, the scales and both statistics, and
        the noise offsets.
    like: A number of the type of each of p, g, m and v.
    scalars: The `StepScalars` in the type of v, and then the mask on the weights' noise.
    layout: A tensor's neurons, their width, the distance between a neuron's weights, and the
        neurons in a block.
    start, stop: The neurons to take, counted through all tensors.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numpy import float32

from .._math.rounding import LARGEST_CODE, SMALLEST_SCALE
from .cpu_vectors import (
    LANES,
    has_scale,
    larger_size,
    largest,
    load,
    noise,
    pointer,
    prefetch,
    repeat,
    store,
    total,
)

_PREFETCHED = 1024  # How many weights ahead.
_OPTIONS: Any = {"nogil": True, "fastmath": {"contract"}, "error_model": "numpy"}
_helper: Any = numba.njit(forceinline=True, **_OPTIONS)


def _kernel(function: Callable[..., Any]) -> Any:
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # No folder for the cache is writable.
        return numba.njit(**_OPTIONS)(function)


@_helper
def _unpack(table: Any, tensor: int, like: Any) -> Any:
    """One tensor's (p, g, m, noise offset), and its pointers to v, scales and both statistics."""
    at, real = table[:, tensor], like[3]
    tensors = pointer(at[0], like[0]), pointer(at[1], like[1]), pointer(at[2], like[2]), at[7]
    v, scales = pointer(at[3], real), pointer(at[4], real)
    return tensors, v, scales, pointer(at[5], real), pointer(at[6], real)


@_helper
def _keep(tensors: Any, scales: Any, neuron: int, scalars: Any) -> Any:
    """A neuron's factor on its stored momentum: β₁, times the scale if it has one."""
    beta = float32(1) - scalars[1]
    return beta * scales[neuron] if has_scale(tensors[2]) else beta


@_helper
def _scale(peak: Any) -> Any:
    return max(peak * float32(1 / LARGEST_CODE), float32(SMALLEST_SCALE))


@_helper
def _measure(tensors: Any, i: int, count: int, keep: Any, scalars: Any, so_far: Any) -> Any:
    """Add `count` weights to each lane's sum of g², and to its peak of the new momentum."""
    (_, g, m, _), (squares, peaks) = tensors, so_far
    prefetch(g, i + _PREFETCHED)
    gradient = load(g, i, count)
    if has_scale(m):
        prefetch(m, i + _PREFETCHED)
        peaks = larger_size(peaks, keep * load(m, i, count) + scalars[1] * gradient)
    return squares + gradient * gradient, peaks


@_helper
def _update(tensors: Any, i: int, count: int, factors: Any, scalars: Any) -> None:
    """Update `count` weights. `factors` multiply the old momentum, the step and the new codes."""
    (p, g, m, noise_offset), (keep, factor, inverse_scale) = tensors, factors
    decay_factor, gain, _, _, _, _, lookahead, noise_mask = scalars
    prefetch(p, i + _PREFETCHED)
    prefetch(m, i + _PREFETCHED)
    gradient = load(g, i, count)
    momentum = keep * load(m, i, count) + gain * gradient
    direction = momentum + lookahead * (gradient - momentum)
    weight_noise, momentum_noise = noise(i + noise_offset, noise_mask)
    store(p, i, count, decay_factor * load(p, i, count) - factor * direction, weight_noise)
    store(m, i, count, momentum * inverse_scale if has_scale(m) else momentum, momentum_noise)


@_helper
def _measure_row(tensors: Any, first: int, width: int, keep: Any, scalars: Any) -> Any:
    so_far, rest = (repeat(keep - keep), repeat(keep - keep)), width % LANES
    for i in range(first, first + width - rest, LANES):
        so_far = _measure(tensors, i, LANES, keep, scalars, so_far)
    if rest:
        so_far = _measure(tensors, first + width - rest, rest, keep, scalars, so_far)
    return total(so_far[0]), _scale(largest(so_far[1]))


@_kernel
def step_rows(table: Any, like: Any, scalars: Any, layout: Any, start: int, stop: int) -> None:
    """The whole step, where each block is `span` rows.

    The next block is measured while this one moves. All three arrays then stream from memory at
    once, and the second reading comes from the cache.
    """
    neurons, width, _, span = layout
    _, _, variance_gain, step_size, bias_correction, eps, _, _ = scalars
    zeros, rest, size = repeat(like[3]), width % LANES, like[3] + float32(span * width)
    new_scales = np.full(span, like[3])
    for tensor in range(start // neurons, (stop - 1) // neurons + 1):
        tensors, v, scales, _, _ = _unpack(table, tensor, like)
        first, end = max(start - tensor * neurons, 0), min(stop - tensor * neurons, neurons)
        squares = 0.0
        for row in range(first, first + span):
            keep = _keep(tensors, scales, row, scalars)
            part, new_scales[row - first] = _measure_row(tensors, row * width, width, keep, scalars)
            squares += part
        for block in range(first // span, end // span):
            v[block] += variance_gain * (squares / size - v[block])
            factor, squares = step_size / (np.sqrt(v[block]) * bias_correction + eps), 0.0
            ahead = span if (block + 1) * span < end else 0  # The last is measured again, in vain.
            for within in range(span):
                row, scale = block * span + within, new_scales[within]
                factors = _keep(tensors, scales, row, scalars), factor, float32(1) / scale
                keep = _keep(tensors, scales, row + ahead, scalars)
                so_far, last = (zeros, zeros), (row + 1) * width - rest
                for i in range(row * width, last, LANES):
                    so_far = _measure(tensors, i + ahead * width, LANES, keep, scalars, so_far)
                    _update(tensors, i, LANES, factors, scalars)
                if rest:
                    so_far = _measure(tensors, last + ahead * width, rest, keep, scalars, so_far)
                    _update(tensors, last, rest, factors, scalars)
                squares += total(so_far[0])
                if has_scale(tensors[2]):
                    scales[row], new_scales[within] = scale, _scale(largest(so_far[1]))


@_kernel
def measure_rows(table: Any, like: Any, scalars: Any, layout: Any, start: int, stop: int) -> None:
    """`measure`, where a neuron's weights are consecutive."""
    neurons, width, _, _ = layout
    for neuron in range(start, stop):
        tensor, row = divmod(neuron, neurons)
        tensors, _, scales, sums, new_scales = _unpack(table, tensor, like)
        keep = _keep(tensors, scales, row, scalars)
        sums[row], new_scales[row] = _measure_row(tensors, row * width, width, keep, scalars)


@_kernel
def apply_rows(table: Any, like: Any, scalars: Any, layout: Any, start: int, stop: int) -> None:
    """`apply`, where a neuron's weights are consecutive."""
    neurons, width, _, _ = layout
    for neuron in range(start, stop):
        tensor, row = divmod(neuron, neurons)
        tensors, _, scales, steps, new_scales = _unpack(table, tensor, like)
        factors = _keep(tensors, scales, row, scalars), steps[row], float32(1) / new_scales[row]
        last = (row + 1) * width - width % LANES
        for i in range(row * width, last, LANES):
            prefetch(tensors[1], i + _PREFETCHED)
            _update(tensors, i, LANES, factors, scalars)
        if width % LANES:
            _update(tensors, last, width % LANES, factors, scalars)
        if has_scale(tensors[2]):
            scales[row] = new_scales[row]


@_helper
def _strip(layout: Any, start: int, stop: int) -> tuple[int, int, int, int]:
    """The columns side by side from `start` on: tensor, first neuron, first weight, and count."""
    neurons, width, stride, _ = layout
    tensor, neuron = divmod(start, neurons)
    slab, column = divmod(neuron, stride)
    return tensor, neuron, slab * width * stride + column, min(stride - column, stop - start)


@_helper
def _keep_columns(tensors: Any, scales: Any, neuron: int, count: int, scalars: Any) -> Any:
    beta = float32(1) - scalars[1]
    return beta * load(scales, neuron, count) if has_scale(tensors[2]) else repeat(beta)


@_helper
def _measure_columns(pointers: Any, i: int, neuron: int, count: int, scalars: Any) -> None:
    tensors, _, scales, sums, peaks = pointers
    so_far = load(sums, neuron, count), load(peaks, neuron, count)
    keep = _keep_columns(tensors, scales, neuron, count, scalars)
    so_far = _measure(tensors, i, count, keep, scalars, so_far)
    store(sums, neuron, count, so_far[0], None)
    store(peaks, neuron, count, so_far[1], None)


@_helper
def _update_columns(pointers: Any, i: int, neuron: int, count: int, scalars: Any) -> None:
    tensors, _, scales, steps, new_scales = pointers
    keep = _keep_columns(tensors, scales, neuron, count, scalars)
    factors = keep, load(steps, neuron, count), 1 / load(new_scales, neuron, count)
    _update(tensors, i, count, factors, scalars)


@_kernel
def measure_columns(
    table: Any, like: Any, scalars: Any, layout: Any, start: int, stop: int
) -> None:
    """`measure`, where a tensor is (slabs, width, stride) and a neuron is a column of a slab."""
    _, width, stride, _ = layout
    while start < stop:
        tensor, neuron, first, count = _strip(layout, start, stop)
        pointers, last = _unpack(table, tensor, like), count - count % LANES
        _, _, _, sums, peaks = pointers
        for j in range(neuron, neuron + count):
            sums[j] = peaks[j] = 0
        for row in range(first, first + width * stride, stride):
            for j in range(0, last, LANES):
                _measure_columns(pointers, row + j, neuron + j, LANES, scalars)
            if last < count:
                _measure_columns(pointers, row + last, neuron + last, count - last, scalars)
        for j in range(neuron, neuron + count):
            peaks[j] = _scale(peaks[j])
        start += count


@_kernel
def apply_columns(table: Any, like: Any, scalars: Any, layout: Any, start: int, stop: int) -> None:
    """`apply`, for the same layout."""
    _, width, stride, _ = layout
    while start < stop:
        tensor, neuron, first, count = _strip(layout, start, stop)
        pointers, last = _unpack(table, tensor, like), count - count % LANES
        tensors, _, scales, _, new_scales = pointers
        for row in range(first, first + width * stride, stride):
            for j in range(0, last, LANES):
                _update_columns(pointers, row + j, neuron + j, LANES, scalars)
            if last < count:
                _update_columns(pointers, row + last, neuron + last, count - last, scalars)
        if has_scale(tensors[2]):
            for j in range(neuron, neuron + count):
                scales[j] = new_scales[j]
        start += count
