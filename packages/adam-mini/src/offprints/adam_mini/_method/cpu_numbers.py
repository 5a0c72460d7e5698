"""How the numba kernels read and write each dtype, as `_math/rounding.py` does in torch.

Numba has no 16-bit floats, so a pointer to uint16 stands for bfloat16, and one to int16 for
float16. It also widens integers to 64 bits, and each `uint32(...)` keeps a vector's lanes narrow.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic, overload, register_jitable
from numpy import float32, uint32

from .._math.rounding import LARGEST_CODE, MIX, SMALLEST_NORMAL_FLOAT16, SPREAD

Pointer = Any

_BFLOAT16, _FLOAT16 = types.uint16, types.int16
_REBIAS = (127 - 15) << 10  # From float16's exponent to float32's, in the place of the former.
_SMALLEST_NORMAL = float32(SMALLEST_NORMAL_FLOAT16)


def _by_type(choose: Callable[..., Any]) -> Any:
    """Make a kernel's helper from a function that takes types and returns the code for them."""

    def helper(*_: Any) -> Any: ...

    overload(helper, strict=False, jit_options={"fastmath": {"contract"}})(choose)
    return helper


@intrinsic
def pointer(_: Any, address: Any, like: Any) -> Any:
    """An address as a pointer to the type of the number `like`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(like)(address, like), generate


def _bits(value: Any) -> Any:
    return float32(value).view(uint32)


def _float(bits: Any) -> Any:
    return uint32(bits).view(float32)


_bits, _float = register_jitable(_bits), register_jitable(_float)


@register_jitable
def noise(index: int) -> tuple[Any, Any]:
    """The 16 random bits of a weight, and those of its momentum."""
    bits = uint32(uint32(index) * uint32(SPREAD))
    bits = uint32(uint32(bits ^ (bits >> 16)) * uint32(MIX))
    return uint32(bits >> 16), uint32((bits ^ (bits >> 16)) & 0xFFFF)


@_by_type
def load(source: Any, i: Any) -> Any:
    """`source[i]` as a float."""

    def from_float16(source: Pointer, i: int) -> Any:
        size = uint32(source[i] & 0x7FFF)
        if size < 0x400:
            value = _float((size + _REBIAS + 0x400) << 13) - _SMALLEST_NORMAL
        else:
            value = _float((size + (_REBIAS if size < 0x7C00 else 2 * _REBIAS)) << 13)
        return -value if source[i] < 0 else value

    return {
        _BFLOAT16: lambda source, i: _float(source[i] << 16),
        _FLOAT16: from_float16,
        types.int8: lambda source, i: float32(source[i]),
    }.get(source.dtype, lambda source, i: source[i])


@_by_type
def store(target: Any, i: Any, value: Any, noise: Any, inverse_scale: Any) -> Any:
    """Round `value` into `target[i]`. Only int8 has a scale."""

    def as_it_is(target: Pointer, i: int, value: Any, noise: Any, inverse_scale: Any) -> None:
        target[i] = value

    def to_bfloat16(target: Pointer, i: int, value: Any, noise: Any, inverse_scale: Any) -> None:
        target[i] = uint32(_bits(value) + noise) >> 16 if value == value else 0x7FC0

    def to_float16(target: Pointer, i: int, value: Any, noise: Any, inverse_scale: Any) -> None:
        size, bias = abs(float32(value)), uint32(_REBIAS)
        if size < _SMALLEST_NORMAL:
            size, bias = size + _SMALLEST_NORMAL, uint32(_REBIAS + 0x400)
        bits = min(uint32((uint32(_bits(size) + (noise >> 3)) >> 13) - bias), uint32(0x7C00))
        target[i] = bits | (_bits(value) >> 16 & 0x8000) if value == value else 0x7E00

    def to_int8(target: Pointer, i: int, value: Any, noise: Any, inverse_scale: Any) -> None:
        code = np.floor(value * inverse_scale + float32(np.int32(noise)) * float32(2**-16))
        code = code if code < float32(LARGEST_CODE) else float32(LARGEST_CODE)
        target[i] = np.int32(code if code > float32(-LARGEST_CODE) else float32(-LARGEST_CODE))

    stores = {_BFLOAT16: to_bfloat16, _FLOAT16: to_float16, types.int8: to_int8}
    return stores.get(target.dtype, as_it_is)


@_by_type
def has_scale(momentum: Any) -> Any:
    """Whether this pointer is to int8. It is a constant, so other kernels lose that branch."""
    answer = momentum.dtype == types.int8
    return lambda momentum: answer


@register_jitable
def larger_size(size: Any, value: Any) -> Any:
    """The larger of two magnitudes, found on float32's bits: a maximum of floats is not vectorised."""
    return max(size, uint32(_bits(value) & 0x7FFFFFFF))


@register_jitable
def size_as_float(size: Any) -> Any:
    return _float(size)
