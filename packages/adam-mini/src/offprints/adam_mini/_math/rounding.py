"""Stochastic rounding: up or down at random, so that the result is right on average.

The random bits are a hash of each number's index, and need no generator. So a run repeats, resumes
exactly, and is the same on every replica. The kernels compute the same bits as this module.
"""

import hashlib
import math

import torch
from torch import Tensor

# The hash's two odd multipliers.
SPREAD, MIX = 0x21F0AAAD, 0x735A2D97
SMALLEST_NORMAL_FLOAT16 = 2.0**-14
LARGEST_CODE = 127
# The momentum of a row without gradients decays for ever, and its scale must stay invertible.
SMALLEST_SCALE = 1e-30


def noise_offset(*key: int) -> int:
    """A place in the stream of noise that is as good as random, such as for a step."""
    return int.from_bytes(hashlib.blake2s(str(key).encode(), digest_size=4).digest())


def noise_like(tensor: Tensor, offset: int) -> tuple[Tensor, Tensor]:
    """Two times 16 random bits for each entry, from `offset` on in a stream of length 2³²."""
    bits = torch.arange(tensor.numel(), dtype=torch.int32, device=tensor.device).view(tensor.shape)
    bits.add_((offset + 2**31) % 2**32 - 2**31).mul_(SPREAD)
    bits.bitwise_xor_(_upper_half(bits)).mul_(MIX)
    upper = _upper_half(bits)
    return upper, bits.bitwise_xor_(upper).bitwise_and_(0xFFFF)


def round_float(values: Tensor, dtype: torch.dtype, noise: Tensor) -> Tensor:
    """Round to a 16-bit dtype: add noise to the bits of float32 that it lacks, and drop those."""
    values = values.float()
    if dtype == torch.bfloat16:
        return _drop_bits(values, noise, 16).to(dtype)
    # Subnormal numbers have the spacing of the smallest normal ones, and are rounded there.
    smallest = SMALLEST_NORMAL_FLOAT16
    shift = values.abs().lt_(smallest).mul_(smallest).copysign_(values)
    return _drop_bits(values + shift, noise >> 3, 13).sub_(shift).to(dtype)


def scale_of(peak: Tensor) -> Tensor:
    """The scale at which int8 reaches this largest magnitude."""
    return (peak / LARGEST_CODE).clamp_(min=SMALLEST_SCALE)


def round_int8(values: Tensor, scale: Tensor, noise: Tensor) -> Tensor:
    """The codes that, times `scale`, are `values` on average."""
    codes = (values * scale.reciprocal()).add_(noise, alpha=2**-16).floor_()
    return codes.clamp_(-LARGEST_CODE, LARGEST_CODE).to(torch.int8)


def _upper_half(bits: Tensor) -> Tensor:
    return (bits >> 16).bitwise_and_(0xFFFF)


def _drop_bits(values: Tensor, noise: Tensor, count: int) -> Tensor:
    # The noise would overflow some of NaN's bit patterns, but not the usual one.
    values = values.nan_to_num(math.nan, math.inf, -math.inf)
    return values.view(torch.int32).add_(noise).bitwise_and_(-1 << count).view(torch.float32)
