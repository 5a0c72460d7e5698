"""Vectors of 16 floats for the numba kernels, which read and write each dtype.

Numba's own loops fall well short of the memory's speed here: it has no 16-bit floats, widens
integers to 64 bits, and cannot prefetch. So these operations are written in LLVM's instructions,
which it compiles for whichever processor is there. A pointer to uint16 stands for bfloat16, and
one to int16 for float16. The rounding is that of `_math/rounding.py`.

Numba's cache does not notice a change here: touch `cpu_kernels.py` after one.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from .._math.rounding import LARGEST_CODE, MIX, SMALLEST_NORMAL_FLOAT16, SPREAD

LANES = 16

_BFLOAT16, _FLOAT16 = types.uint16, types.int16
_I1, _I8, _I16, _I32 = map(ir.IntType, (1, 8, 16, 32))
_BYTES, _SHORTS, _INTEGERS, _HALVES, _FLOATS = (
    ir.VectorType(element, LANES) for element in (_I8, _I16, _I32, ir.HalfType(), ir.FloatType())
)
_LANE_NUMBERS = _INTEGERS(list(range(LANES)))

Builder = Value = Any
_intrinsic: Any = intrinsic  # A kernel calls each without its first argument.


class Vector(types.Type):
    """Numba's type for `LANES` numbers. `+`, `-`, `*` and `/` take two, or one and a number."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, LANES))


def _emit(result: Any, generate: Callable[..., Value], *arguments: Any) -> Any:
    """What an intrinsic returns: its signature, and a function that emits its instructions."""
    return result(*arguments), lambda _, builder, __, values: generate(builder, *values)


def _define_arithmetic(operation: Callable[..., Any], instruction: str) -> None:
    @type_callable(operation)
    def result_type(_: Any) -> Callable[[Any, Any], Any]:
        return lambda left, right: next((x for x in (left, right) if isinstance(x, Vector)), None)

    @lower_builtin(operation, Vector, Vector)
    @lower_builtin(operation, Vector, types.Number)
    @lower_builtin(operation, types.Number, Vector)
    def generate(context: Any, builder: Builder, signature: Any, values: Any) -> Value:
        dtype = signature.return_type.dtype
        operands = [
            x
            if isinstance(kind, Vector)
            else _repeat(builder, context.cast(builder, x, kind, dtype))
            for x, kind in zip(values, signature.args, strict=True)
        ]
        return getattr(builder, instruction)(*operands)


_define_arithmetic(operator.add, "fadd")
_define_arithmetic(operator.sub, "fsub")
_define_arithmetic(operator.mul, "fmul")
_define_arithmetic(operator.truediv, "fdiv")


@_intrinsic
def pointer(_: Any, address: Any, like: Any) -> Any:
    """An address as a pointer to the type of the number `like`."""

    def generate(context: Any, builder: Builder, signature: Any, values: Any) -> Value:
        return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

    return types.CPointer(like)(address, like), generate


@_intrinsic
def has_scale(_: Any, momentum: Any) -> Any:
    """Whether this pointer is to int8. It is a constant, so other kernels lose that branch."""
    return _emit(types.boolean, lambda *_: _I1(momentum.dtype == types.int8), momentum)


@_intrinsic
def repeat(_: Any, number: Any) -> Any:
    """A vector with this number in each lane."""
    return _emit(Vector(number), _repeat, number)


@_intrinsic
def total(_: Any, vector: Any) -> Any:
    """The sum of the lanes."""
    return _emit(vector.dtype, lambda b, lanes: _reduce(b, lanes, b.fadd), vector)


@_intrinsic
def largest(_: Any, vector: Any) -> Any:
    """The largest lane."""
    return _emit(vector.dtype, lambda b, x: _reduce(b, x, lambda *xy: _pick(b, ">", *xy)), vector)


@_intrinsic
def larger_size(_: Any, sizes: Any, values: Any) -> Any:
    """The maximum of `sizes` and `abs(values)`, lane by lane."""
    return _emit(sizes, lambda b, x, y: _pick(b, ">", _call(b, "fabs", y), x), sizes, values)


@_intrinsic
def prefetch(_: Any, source: Any, index: Any) -> Any:
    """Start to bring `source[index]` into the cache. It need not exist."""

    def generate(builder: Builder, source: Value, index: Value) -> None:
        address = builder.bitcast(builder.gep(source, [index]), cgutils.voidptr_t)
        arguments = [address, _I32(0), _I32(3), _I32(1)]
        _call_intrinsic(builder, "prefetch.p0", ir.VoidType(), arguments)

    return _emit(types.void, generate, source, types.int64)


@_intrinsic
def load(_: Any, source: Any, index: Any, count: Any) -> Any:
    """`source[index : index + count]` as floats. Further lanes are 0."""
    dtype = source.dtype

    def generate(builder: Builder, source: Value, index: Value, count: Value) -> Value:
        stored, address, mask = _locate(builder, source, index, count)
        name, arguments = (
            f"masked.load.{_suffix(stored)}.p0",
            [address, _I32(1), mask, stored(None)],
        )
        values = _call_intrinsic(builder, name, stored, arguments)
        if dtype == _BFLOAT16:
            bits = builder.shl(builder.zext(values, _INTEGERS), _INTEGERS(16))
            return builder.bitcast(bits, _FLOATS)
        if dtype == _FLOAT16:
            return builder.fpext(builder.bitcast(values, _HALVES), _FLOATS)
        return builder.sitofp(values, _FLOATS) if dtype == types.int8 else values

    result = Vector(dtype if dtype == types.float64 else types.float32)
    return _emit(result, generate, source, types.int64, types.int32)


@_intrinsic
def store(_: Any, target: Any, index: Any, count: Any, values: Any, noise: Any) -> Any:
    """Round `count` lanes into `target[index:]`. For int8, they have been divided by the scale."""
    roundings = {_BFLOAT16: _to_bfloat16, _FLOAT16: _to_float16, types.int8: _to_int8}
    rounding = roundings.get(target.dtype)

    def generate(builder: Builder, *arguments: Value) -> None:
        *place, values, noise = arguments
        stored, address, mask = _locate(builder, *place)
        values = rounding(builder, values, noise) if rounding else values
        # A load waits for a masked store that overlaps it, as in each row of a LoRA of rank 8.
        with builder.if_else(builder.icmp_signed("==", place[2], _I32(8))) as (half, other):
            with half:
                lower = builder.shuffle_vector(values, values, ir.VectorType(_I32, 8)([*range(8)]))
                builder.store(lower, builder.bitcast(address, lower.type.as_pointer()), align=1)
            with other:
                name = f"masked.store.{_suffix(stored)}.p0"
                _call_intrinsic(builder, name, ir.VoidType(), (values, address, _I32(1), mask))

    return _emit(types.void, generate, target, types.int64, types.int32, values, noise)


@_intrinsic
def noise(_: Any, index: Any, mask: Any) -> Any:
    """The 16 random bits of the weights from `index` on, and those of their momenta.

    With a `mask` of 0 the weights' are a half, which rounds to the nearest.
    """

    def generate(builder: Builder, index: Value, mask: Value) -> Value:
        def fold(bits: Value) -> Value:
            return builder.xor(bits, builder.lshr(bits, _INTEGERS(16)))

        first = _repeat(builder, builder.mul(index, _I32(SPREAD)))
        bits = builder.add(first, builder.mul(_LANE_NUMBERS, _INTEGERS(SPREAD)))
        bits = builder.mul(fold(bits), _INTEGERS(MIX))
        upper = builder.and_(builder.lshr(bits, _INTEGERS(16)), _repeat(builder, mask))
        half = _repeat(builder, builder.and_(builder.not_(mask), _I32(0x8000)))
        halves = [builder.or_(upper, half), builder.and_(fold(bits), _INTEGERS(0xFFFF))]
        return cgutils.pack_array(builder, halves)

    return _emit(types.UniTuple(Vector(types.uint32), 2), generate, types.uint32, types.uint32)


def _add_noise(builder: Builder, values: Value, noise: Value) -> Value:
    """Float32's bits, plus noise. NaN is left alone, as the noise could overflow it."""
    bits = builder.bitcast(values, _INTEGERS)
    is_number = builder.fcmp_ordered("==", values, values)
    return builder.select(is_number, builder.add(bits, noise), bits)


def _to_bfloat16(builder: Builder, values: Value, noise: Value) -> Value:
    return builder.trunc(builder.lshr(_add_noise(builder, values, noise), _INTEGERS(16)), _SHORTS)


def _to_float16(builder: Builder, values: Value, noise: Value) -> Value:
    smallest = _FLOATS(SMALLEST_NORMAL_FLOAT16)
    is_subnormal = builder.fcmp_ordered("<", _call(builder, "fabs", values), smallest)
    shift = builder.select(is_subnormal, _call(builder, "copysign", smallest, values), _FLOATS(0))
    bits = _add_noise(builder, builder.fadd(values, shift), builder.lshr(noise, _INTEGERS(3)))
    rounded = builder.bitcast(builder.and_(bits, _INTEGERS(-1 << 13)), _FLOATS)
    return builder.bitcast(builder.fptrunc(builder.fsub(rounded, shift), _HALVES), _SHORTS)


def _to_int8(builder: Builder, values: Value, noise: Value) -> Value:
    # In fixed point, with the noise's 16 bits after the point. The clamp also takes care of NaN.
    fixed = _pick(builder, "<", builder.fmul(values, _FLOATS(2**16)), _FLOATS(LARGEST_CODE << 16))
    fixed = _pick(builder, ">", fixed, _FLOATS(-LARGEST_CODE << 16))
    noisy = builder.add(builder.fptosi(fixed, _INTEGERS), noise)
    return builder.trunc(builder.ashr(noisy, _INTEGERS(16)), _BYTES)


def _locate(builder: Builder, start: Value, index: Value, count: Value) -> tuple[Value, ...]:
    """The type of the vector at `start[index]`, its address, and a mask of `count` lanes."""
    stored = ir.VectorType(start.type.pointee, LANES)
    address = builder.bitcast(builder.gep(start, [index]), stored.as_pointer())
    return stored, address, builder.icmp_signed("<", _LANE_NUMBERS, _repeat(builder, count))


def _repeat(builder: Builder, value: Value) -> Value:
    vector = builder.insert_element(ir.VectorType(value.type, LANES)(None), value, _I32(0))
    return builder.shuffle_vector(vector, vector, _INTEGERS(0))


def _reduce(builder: Builder, lanes: Value, combine: Callable[..., Value]) -> Value:
    for distance in (8, 4, 2, 1):
        partners = _INTEGERS([lane ^ distance for lane in range(LANES)])
        lanes = combine(lanes, builder.shuffle_vector(lanes, lanes, partners))
    return builder.extract_element(lanes, _I32(0))


def _pick(builder: Builder, comparison: str, left: Value, right: Value) -> Value:
    return builder.select(builder.fcmp_ordered(comparison, left, right), left, right)


def _suffix(vector: Any) -> str:
    return f"v{LANES}{vector.element.intrinsic_name}"


def _call(builder: Builder, name: str, *values: Value) -> Value:
    return _call_intrinsic(builder, f"{name}.{_suffix(values[0].type)}", values[0].type, values)


def _call_intrinsic(builder: Builder, name: str, result: Any, arguments: Any) -> Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}")
    return builder.call(function, arguments)
