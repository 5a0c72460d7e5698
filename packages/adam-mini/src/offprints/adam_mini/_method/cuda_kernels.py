"""The step as one Triton kernel. It computes in float32, whatever the tensors hold.

`_math/update.py` and `_math/rounding.py` are its plain twins, and explain the arithmetic.
"""

from typing import Any

import triton
import triton.language as tl

from .._math import rounding

_kernel: Any = triton.jit  # A launch takes torch's tensors and numbers, not the annotated types.

_SPREAD, _MIX = tl.constexpr(rounding.SPREAD), tl.constexpr(rounding.MIX)
_SMALLEST_NORMAL = tl.constexpr(rounding.SMALLEST_NORMAL_FLOAT16)
_LARGEST_CODE = tl.constexpr(float(rounding.LARGEST_CODE))
_SMALLEST_SCALE = tl.constexpr(rounding.SMALLEST_SCALE)


@_kernel
def _pointer(address: tl.tensor, dtype: tl.constexpr, is_aligned: tl.constexpr) -> tl.tensor:
    pointer = tl.load(address).to(tl.pointer_type(dtype))  # ty: ignore[invalid-argument-type]
    if is_aligned:
        pointer = tl.multiple_of(pointer, 16)  # Only then are 16 bytes loaded at a time.
    return pointer


@_kernel
def _noise(index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    bits = index * _SPREAD
    bits = (bits ^ (bits >> 16)) * _MIX
    return bits >> 16, (bits ^ (bits >> 16)) & 0xFFFF


@_kernel
def _drop_bits(values: tl.tensor, noise: tl.tensor, count: tl.constexpr) -> tl.tensor:
    bits = values.to(tl.uint32, bitcast=True) + noise
    return (bits >> count << count).to(tl.float32, bitcast=True)


@_kernel
def _round(values: tl.tensor, noise: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """For int8, the values have been divided by their scale."""
    if dtype == tl.int8:
        codes = tl.floor(values + noise.to(tl.float32) * 2**-16)
        values = tl.minimum(tl.maximum(codes, -_LARGEST_CODE), _LARGEST_CODE)
    elif dtype == tl.bfloat16:
        values = tl.where(values == values, _drop_bits(values, noise, 16), values)
    elif dtype == tl.float16:
        shift = tl.where(values < 0, -_SMALLEST_NORMAL, _SMALLEST_NORMAL)
        shift = tl.where(tl.abs(values) < _SMALLEST_NORMAL, shift, 0.0)
        rounded = _drop_bits(values + shift, noise >> 3, 13) - shift
        values = tl.where(values == values, rounded, values)
    return values.to(dtype)  # ty: ignore[invalid-argument-type]


@_kernel(do_not_specialize=["count", "programs", "neurons", "noise_mask"])
def step_neurons(
    table: tl.tensor,
    statistics: tl.tensor,
    count: tl.tensor,
    programs: tl.tensor,
    neurons: tl.tensor,
    stride: tl.tensor,
    noise_mask: tl.tensor,
    decay_factor: tl.tensor,
    momentum_gain: tl.tensor,
    variance_gain: tl.tensor,
    step_size: tl.tensor,
    bias_correction: tl.tensor,
    eps: tl.tensor,
    lookahead: tl.tensor,
    width: tl.constexpr,
    weight_type: tl.constexpr,
    gradient_type: tl.constexpr,
    momentum_type: tl.constexpr,
    is_aligned: tl.constexpr,
    by_column: tl.constexpr,
    measures: tl.constexpr,
    applies: tl.constexpr,
    tile_neurons: tl.constexpr,
    tile_width: tl.constexpr,
) -> None:
    """Measure or step `count` tensors of one shape, with `programs` programs for each.

    A program takes `tile_neurons` whole neurons. If it both measures and applies, its second
    reading comes from registers or the cache. `table` has the shape `(6, count)`: the addresses of
    p, g, m, v and the scales, and the noise offsets.
    """
    tensor, program = tl.program_id(0) // programs, (tl.program_id(0) % programs).to(tl.int64)
    p = _pointer(table + tensor, weight_type, is_aligned)
    g = _pointer(table + count + tensor, gradient_type, is_aligned)
    m = _pointer(table + 2 * count + tensor, momentum_type, is_aligned)
    if by_column:  # The tensor is (slabs, width, stride), and a neuron is a column of a slab.
        per_slab = tl.cdiv(stride, tile_neurons)
        slab = program // per_slab
        column = program % per_slab * tile_neurons + tl.arange(0, tile_neurons)
        neuron, exists = slab * stride + column, column < stride
        first = slab * width * stride + column
    else:
        neuron = program * tile_neurons + tl.arange(0, tile_neurons)
        first, exists = neuron * width, neuron < neurons
    sums_at = statistics + tensor.to(tl.int64) * neurons + neuron
    new_scale_at = sums_at + count.to(tl.int64) * neurons

    # Each neuron's factor on its stored momentum: β₁, times the scale if it has one.
    keep = tl.full([tile_neurons], 1, tl.float32) - momentum_gain
    if momentum_type == tl.int8:
        scale_at = _pointer(table + 4 * count + tensor, tl.float32, False) + neuron
        keep *= tl.load(scale_at, exists, 0)
    if measures and applies:
        variance_at = _pointer(table + 3 * count + tensor, tl.float32, False) + neuron
        variance = tl.load(variance_at, exists, 1)

    if measures:
        squares = tl.full([tile_neurons, tile_width], 0, tl.float32)
        peaks = tl.full([tile_neurons, tile_width], 0, tl.float32)
        for start in range(0, width, tile_width):
            within = start + tl.arange(0, tile_width)
            at = first[:, None] + within[None, :].to(tl.int64) * stride
            mask = exists[:, None] & (within < width)[None, :]
            gradient = tl.load(g + at, mask, 0).to(tl.float32)
            squares += gradient * gradient
            if momentum_type == tl.int8:
                momentum = keep[:, None] * tl.load(m + at, mask, 0) + momentum_gain * gradient
                peaks = tl.maximum(peaks, tl.abs(momentum))
        sums = tl.sum(squares, 1)
        if momentum_type == tl.int8:
            new_scale = tl.maximum(tl.max(peaks, 1) / _LARGEST_CODE, _SMALLEST_SCALE)

    if not applies:
        tl.store(sums_at, sums, exists)
        if momentum_type == tl.int8:
            tl.store(new_scale_at, new_scale, exists)
    else:
        if measures:
            variance += variance_gain * (sums / width - variance)
            factor = step_size / (tl.sqrt_rn(variance) * bias_correction + eps)
        else:
            factor = tl.load(sums_at, exists, 0)
            if momentum_type == tl.int8:
                new_scale = tl.load(new_scale_at, exists, 1)
        if momentum_type == tl.int8:
            inverse_scale = 1 / new_scale

        noise_offset = tl.load(table + 5 * count + tensor).to(tl.uint32)
        for start in range(0, width, tile_width):
            within = start + tl.arange(0, tile_width)
            at = first[:, None] + within[None, :].to(tl.int64) * stride
            mask = exists[:, None] & (within < width)[None, :]
            gradient = tl.load(g + at, mask, 0).to(tl.float32)
            momentum = tl.load(m + at, mask, 0).to(tl.float32)
            weight = tl.load(p + at, mask, 0).to(tl.float32)

            momentum = keep[:, None] * momentum + momentum_gain * gradient
            direction = momentum + lookahead * (gradient - momentum)
            weight = decay_factor * weight - factor[:, None] * direction

            weight_noise, momentum_noise = _noise(at.to(tl.uint32) + noise_offset)
            weight_noise = ((weight_noise ^ 0x8000) & noise_mask.to(tl.uint32)) ^ 0x8000
            if momentum_type == tl.int8:
                momentum *= inverse_scale[:, None]
            tl.store(p + at, _round(weight, weight_noise, weight_type), mask)
            tl.store(m + at, _round(momentum, momentum_noise, momentum_type), mask)

        tl.debug_barrier()  # Every warp reads v and the scale before one of them writes these.
        if measures:
            tl.store(variance_at, variance, exists)
        if momentum_type == tl.int8:
            tl.store(scale_at, new_scale, exists)
