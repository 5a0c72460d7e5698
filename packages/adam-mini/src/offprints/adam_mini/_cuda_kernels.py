"""The step as Triton kernels. They compute in float32, whatever the tensors hold."""

from typing import Any

import triton
import triton.language as tl

_kernel: Any = triton.jit  # A launch takes torch's tensors and numbers, not the annotated types.


@_kernel
def _move(
    p: tl.tensor,
    g: tl.tensor,
    m: tl.tensor,
    at: tl.tensor,
    mask: tl.tensor,
    keep: tl.tensor,
    gain: tl.tensor,
    factor: tl.tensor,
) -> None:
    momentum = tl.load(m + at, mask, 0).to(tl.float32)
    momentum += gain * (tl.load(g + at, mask, 0).to(tl.float32) - momentum)
    weight = keep * tl.load(p + at, mask, 0).to(tl.float32) - factor * momentum
    tl.store(m + at, momentum.to(m.dtype.element_ty), mask)
    tl.store(p + at, weight.to(p.dtype.element_ty), mask)


@_kernel
def step_blocks(
    p: tl.tensor,
    g: tl.tensor,
    m: tl.tensor,
    v: tl.tensor,
    keep: tl.tensor,
    momentum_gain: tl.tensor,
    variance_gain: tl.tensor,
    step_size: tl.tensor,
    unbias: tl.tensor,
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

    factor = step_size / (tl.sqrt_rn(variance) * unbias + eps)
    for start in range(0, size, tile):
        within = start + tl.arange(0, tile)
        _move(p, g, m, block * size + within, within < size, keep, momentum_gain, factor)


@_kernel
def move_weights(
    p: tl.tensor,
    g: tl.tensor,
    m: tl.tensor,
    factors: tl.tensor,
    keep: tl.tensor,
    momentum_gain: tl.tensor,
    count: tl.tensor,
    slab: tl.constexpr,
    stride: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """A program moves one tile. Each `slab` of weights interleaves `stride` neurons."""
    at = tl.program_id(0).to(tl.int64) * tile + tl.arange(0, tile)
    factor = tl.load(factors + at // slab * stride + at % stride, at < count, 0)
    _move(p, g, m, at, at < count, keep, momentum_gain, factor)
