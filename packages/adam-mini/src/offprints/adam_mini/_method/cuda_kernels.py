"""The step as Triton kernels. They compute in float32, whatever the tensors hold."""

from typing import Any

import triton
import triton.language as tl

_kernel: Any = triton.jit  # A launch takes torch's tensors and numbers, not the annotated types.


@_kernel
def _update_tile(
    p: tl.tensor,
    g: tl.tensor,
    m: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    decay_factor: tl.tensor,
    gain: tl.tensor,
    factor: tl.tensor,
) -> None:
    momentum = tl.load(m + offsets, mask, 0).to(tl.float32)
    momentum += gain * (tl.load(g + offsets, mask, 0).to(tl.float32) - momentum)
    weight = decay_factor * tl.load(p + offsets, mask, 0).to(tl.float32) - factor * momentum
    tl.store(m + offsets, momentum.to(m.dtype.element_ty), mask)
    tl.store(p + offsets, weight.to(p.dtype.element_ty), mask)


@_kernel
def step_blocks(
    p: tl.tensor,
    g: tl.tensor,
    m: tl.tensor,
    v: tl.tensor,
    decay_factor: tl.tensor,
    momentum_gain: tl.tensor,
    variance_gain: tl.tensor,
    step_size: tl.tensor,
    bias_correction: tl.tensor,
    eps: tl.tensor,
    size: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """A program steps one block of `size` consecutive weights, whose gradient stays in cache."""
    block = tl.program_id(0).to(tl.int64)
    squares = tl.full([tile], 0, tl.float32)
    for start in range(0, size, tile):
        within = start + tl.arange(0, tile)
        gradient = tl.load(g + block * size + within, within < size, 0).to(tl.float32)
        squares += gradient * gradient

    variance = tl.load(v + block)
    variance += variance_gain * (tl.sum(squares) / size - variance)
    tl.debug_barrier()  # Every warp reads v before one of them writes it.
    tl.store(v + block, variance)

    factor = step_size / (tl.sqrt_rn(variance) * bias_correction + eps)
    for start in range(0, size, tile):
        within = start + tl.arange(0, tile)
        _update_tile(
            p, g, m, block * size + within, within < size, decay_factor, momentum_gain, factor
        )


@_kernel
def move_weights(
    p: tl.tensor,
    g: tl.tensor,
    m: tl.tensor,
    factors: tl.tensor,
    decay_factor: tl.tensor,
    momentum_gain: tl.tensor,
    count: tl.tensor,
    slab: tl.constexpr,
    stride: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """A program moves one tile. Each `slab` of weights interleaves `stride` neurons."""
    offsets = tl.program_id(0).to(tl.int64) * tile + tl.arange(0, tile)
    factor = tl.load(factors + offsets // slab * stride + offsets % stride, offsets < count, 0)
    _update_tile(p, g, m, offsets, offsets < count, decay_factor, momentum_gain, factor)
