"""Vectors of float32 and raw pointers for Numba, built on LLVM's portable vector types.

Each primitive is one function that emits IR. No instruction has fast-math flags, so the compiler
neither reassociates nor contracts them, and a lane's result depends only on that lane's inputs.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model
from numpy.typing import NDArray

from counterpoint.backends.cpu.target import LANES, kernel

type Array = NDArray[Any]
type Vector = Any  # in a kernel: LANES float32 values
type Address = Any  # in a kernel: a typed pointer
type Builder = Any  # in a primitive: llvmlite's IRBuilder
type Value = Any  # in a primitive: an LLVM value

# Numba has no 16-bit floats, so arrays of them are viewed as the two 16-bit integer dtypes.
BFLOAT16, FLOAT16 = np.dtype(np.uint16), np.dtype(np.int16)

SCRATCH_SIZE = 16384  # float32 values

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32_VECTOR = ir.VectorType(ir.FloatType(), LANES)
I32_VECTOR = ir.VectorType(I32, LANES)
_F16_VECTOR = ir.VectorType(ir.HalfType(), LANES)

_VectorType = type("VectorType", (types.Type,), {})
_vector_type = _VectorType(name="vector")
register_model(_VectorType)(
    lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, F32_VECTOR)
)


def emit_intrinsic(builder: Builder, name: str, return_type: Any, *operands: Value) -> Value:
    """Emit a call to the LLVM intrinsic `name`."""
    signature = ir.FunctionType(return_type, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), operands)


def emit_shuffle(builder: Builder, value: Value, lanes: list[int]) -> Value:
    return builder.shuffle_vector(value, value, ir.VectorType(I32, len(lanes))(lanes))


def emit_broadcast(builder: Builder, value: Value, num_lanes: int = LANES) -> Value:
    """Repeat a scalar in each lane. Return a vector unchanged."""
    if isinstance(value.type, ir.VectorType):
        return value
    single_lane = builder.insert_element(ir.VectorType(value.type, 1)(None), value, I32(0))
    return emit_shuffle(builder, single_lane, [0] * num_lanes)


def emit_fma(builder: Builder, *operands: Value) -> Value:
    vectors = [emit_broadcast(builder, operand) for operand in operands]
    return emit_intrinsic(builder, f"llvm.fma.v{LANES}f32", F32_VECTOR, *vectors)


def _emit_lane_mask(builder: Builder, count: Value) -> Value:
    """Return a mask that is true in the first `count` lanes."""
    limit = emit_broadcast(builder, builder.trunc(count, I32))
    return builder.icmp_signed("<", I32_VECTOR(list(range(LANES))), limit)


@dataclass(frozen=True)
class Pointer:
    """An `Address` argument of a primitive. Its methods emit IR."""

    builder: Builder
    value: Value
    dtype: np.dtype[Any]

    def __add__(self, offset: Value | int) -> "Pointer":
        offset = I64(offset) if isinstance(offset, int) else offset
        return Pointer(self.builder, self.builder.gep(self.value, [offset]), self.dtype)

    def cast(self, pointee_type: Any) -> Value:
        return self.builder.bitcast(self.value, pointee_type.as_pointer())

    def load(self, value_type: Any) -> Value:
        return self.builder.load(self.cast(value_type), align=1)

    def store(self, value: Value) -> None:
        self.builder.store(value, self.cast(value.type), align=1)

    def load_as_float32(self) -> Value:
        """Load one vector of `dtype`, and convert it to float32."""
        if self.dtype == FLOAT16:
            return self.builder.fpext(self.load(_F16_VECTOR), F32_VECTOR)
        if self.dtype == BFLOAT16:
            bits = self.builder.zext(self.load(ir.VectorType(I16, LANES)), I32_VECTOR)
            return self.builder.bitcast(self.builder.shl(bits, I32_VECTOR(16)), F32_VECTOR)
        return self.load(F32_VECTOR)


def primitive(return_type: Any) -> Callable[[Callable[..., Value]], Callable[..., Any]]:
    """Make `emit(builder, *arguments)` callable from kernels, which omit `builder`.

    `emit` receives numbers as int64 or float32, addresses as `Pointer`s, and arrays as Numba's
    array struct. `return_type` is a Numba type, or a function from the first argument's type to it.
    """

    def convert_argument(context: Any, builder: Builder, numba_type: Any, value: Value) -> Any:
        if isinstance(numba_type, types.CPointer):
            return Pointer(builder, value, np.dtype(numba_type.dtype.name))
        if isinstance(numba_type, types.Array):
            return context.make_array(numba_type)(context, builder, value)
        if isinstance(numba_type, types.Number):
            target_type = types.int64 if isinstance(numba_type, types.Integer) else types.float32
            return context.cast(builder, value, numba_type, target_type)
        return value

    def decorate(emit: Callable[..., Value]) -> Callable[..., Any]:
        def resolve_signature(_: Any, *arg_types: Any) -> Any:
            def generate_ir(context: Any, builder: Builder, _: Any, packed: list[Value]) -> Value:
                values = cgutils.unpack_tuple(builder, packed[0])
                arguments = [
                    convert_argument(context, builder, arg_type, value)
                    for arg_type, value in zip(arg_types, values, strict=True)
                ]
                result = emit(builder, *arguments)
                return context.get_dummy_value() if result is None else result

            arg_types = tuple(map(types.unliteral, arg_types))
            is_fixed_type = isinstance(return_type, types.Type)
            result_type = return_type if is_fixed_type else return_type(arg_types[0])
            return result_type(types.StarArgTuple.from_types(arg_types)), generate_ir

        wrapped: Callable[..., Any] = intrinsic(resolve_signature)
        return wrapped

    return decorate


@primitive(lambda array: types.CPointer(array.dtype))
def get_address(builder: Builder, array: Any, *indices: Value) -> Value:
    """Return the address of `array[indices]`, without bounds checks. Omitted indices are 0."""
    address = builder.bitcast(array.data, I8.as_pointer())
    for index, stride in zip(indices, cgutils.unpack_tuple(builder, array.strides), strict=False):
        address = builder.gep(address, [builder.mul(index, stride)])
    return builder.bitcast(address, array.data.type)


@primitive(lambda address: address)
def add_offset(builder: Builder, address: Pointer, offset: Value) -> Value:
    """Return the address of `address[offset]`."""
    return (address + offset).value


@primitive(types.CPointer(types.float32))
def allocate_scratch(builder: Builder) -> Value:
    """Allocate SCRATCH_SIZE float32 values, aligned to 64 bytes, on the calling thread's stack."""
    with builder.goto_entry_block():
        buffer = builder.alloca(ir.FloatType(), SCRATCH_SIZE)
    buffer.align = 64
    return buffer


@primitive(_vector_type)
def splat(builder: Builder, value: Value) -> Value:
    return emit_broadcast(builder, value)


@primitive(_vector_type)
def load(builder: Builder, address: Pointer, offset: Value, count: Value = None) -> Value:
    """Load a vector from `address[offset:]`. With `count`, later lanes are 0 and are not read."""
    if count is None:
        return (address + offset).load_as_float32()
    source = (address + offset).cast(F32_VECTOR)
    operands = source, I32(1), _emit_lane_mask(builder, count), F32_VECTOR(0.0)
    return emit_intrinsic(builder, f"llvm.masked.load.v{LANES}f32.p0", F32_VECTOR, *operands)


@primitive(types.none)
def store(
    builder: Builder, address: Pointer, offset: Value, value: Value, count: Value = None
) -> None:
    """Store a vector to `address[offset:]`. With `count`, store only the first `count` lanes."""
    if count is None:
        (address + offset).store(value)
    else:
        destination = (address + offset).cast(F32_VECTOR)
        operands = value, destination, I32(1), _emit_lane_mask(builder, count)
        emit_intrinsic(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), *operands)


@primitive(types.none)
def store_scalar(builder: Builder, address: Pointer, offset: Value, value: Value) -> None:
    """Store one float32 to `address[offset]`, rounded to fp16 if that is the address's dtype."""
    is_fp16 = address.dtype == FLOAT16
    (address + offset).store(builder.fptrunc(value, ir.HalfType()) if is_fp16 else value)


@primitive(_vector_type)
def mask_lanes(builder: Builder, value: Value, count: Value) -> Value:
    """Set all but the first `count` lanes to 0."""
    return builder.select(_emit_lane_mask(builder, count), value, F32_VECTOR(0.0))


fma = primitive(_vector_type)(emit_fma)


@primitive(_vector_type)
def select_if_less(builder: Builder, *operands: Value) -> Value:
    """For the operands `a, b, if_true, if_false`, return `if_true if a < b else if_false`."""
    a, b, if_true, if_false = (emit_broadcast(builder, operand) for operand in operands)
    return builder.select(builder.fcmp_ordered("<", a, b), if_true, if_false)


@primitive(types.float32)
def reduce_sum(builder: Builder, value: Value) -> Value:
    """Sum the lanes with a butterfly reduction, whose order is fixed."""
    for stage in range(LANES.bit_length() - 1):
        partner_lanes = [lane ^ (1 << stage) for lane in range(LANES)]
        value = builder.fadd(value, emit_shuffle(builder, value, partner_lanes))
    return builder.extract_element(value, I32(0))


@primitive(types.float32)
def reduce_max(builder: Builder, value: Value) -> Value:
    return emit_intrinsic(builder, f"llvm.vector.reduce.fmax.v{LANES}f32", ir.FloatType(), value)


@primitive(_vector_type)
def _compute_power_of_two(builder: Builder, exponent: Value) -> Value:
    biased_exponent = builder.add(builder.fptosi(exponent, I32_VECTOR), I32_VECTOR(127))
    return builder.bitcast(builder.shl(biased_exponent, I32_VECTOR(23)), F32_VECTOR)


def _overload_operator(operation: Callable[[Any, Any], Any], instruction: str) -> None:
    """Implement `operation` as the LLVM `instruction` when either operand is a vector."""

    @primitive(_vector_type)
    def apply_instruction(builder: Builder, a: Value, b: Value) -> Value:
        return getattr(builder, instruction)(emit_broadcast(builder, a), emit_broadcast(builder, b))

    overload(operation)(
        lambda a, b: (lambda a, b: apply_instruction(a, b)) if _vector_type in (a, b) else None
    )


_overload_operator(operator.add, "fadd")
_overload_operator(operator.sub, "fsub")
_overload_operator(operator.mul, "fmul")
_overload_operator(operator.truediv, "fdiv")


@kernel
def exp(x: Vector) -> Vector:
    """Return e**x within 2 ULP. The result is exactly 0 for x <= -88, and finite for x > 88."""
    x = select_if_less(x, -88.0, -88.0, select_if_less(88.0, x, 88.0, x))
    # round(x * log2(e)). Adding and subtracting 1.5 * 2**23 rounds to an integer.
    exponent = fma(x, 1.4426950408889634, 12582912.0) - 12582912.0
    # x - exponent * ln(2), with ln(2) split into a high and a low part.
    remainder = fma(exponent, 2.12194440e-4, fma(exponent, -0.693359375, x))
    series = splat(1 / 5040)
    for coefficient in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = fma(series, remainder, coefficient)
    return series * _compute_power_of_two(exponent)
