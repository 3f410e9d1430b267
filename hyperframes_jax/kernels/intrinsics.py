"""Numba decorators, and LLVM intrinsics for raw addresses, atomic counters and SIMD vectors of 16 floats.

The vectors use LLVM's generic vector types, so they compile for any CPU. A function decorated with `define_intrinsic`
emits LLVM IR, and Numba code calls it without the `builder` argument.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, overload, register_model

LANES = 16
"""The number of 32-bit elements in a vector."""
BFLOAT16_SHIFT = 16
"""A bfloat16 is the upper 16 bits of a float32."""
BFLOAT16_ROUNDING_BIAS = 0x8000
"""Adding this to the bits of a float32 makes the shift round to nearest."""

I32 = ir.IntType(32)
I64 = ir.IntType(64)
F32 = ir.FloatType()
FLOAT_VECTOR = ir.VectorType(F32, LANES)
WORD_VECTOR = ir.VectorType(I32, LANES)

FASTMATH_FLAGS = {"contract", "reassoc", "arcp", "nsz"}
"""These flags let reductions vectorise, but preserve NaN semantics, on which the bounds checks rely."""

compiled: Any = numba.njit(cache=True, nogil=True, fastmath=FASTMATH_FLAGS, error_model="numpy")
"""Decorator for a kernel that is cached on disk and releases the GIL."""
inlined: Any = numba.njit(forceinline=True, fastmath=FASTMATH_FLAGS, error_model="numpy")
"""Decorator for a helper that is inlined into the kernels that call it."""


class _VectorType(types.Type):
    """The Numba type of a vector of `LANES` float32 values."""


VECTOR = _VectorType("float32x16")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    """Maps `VECTOR` to the LLVM type `FLOAT_VECTOR`."""

    def __init__(self, manager: Any, numba_type: _VectorType) -> None:
        super().__init__(manager, numba_type, FLOAT_VECTOR)


def define_intrinsic(return_type: Any, *parameter_types: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that turns `emit(builder, *arguments)` into a function that Numba code can call.

    Each argument is cast to its entry in `parameter_types`, unless that is None. An array is passed as a pointer.
    """

    def decorate_emitter(emit: Callable[..., Any]) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: list[Any]) -> Any:
            values = cgutils.unpack_tuple(builder, arguments[0])
            operands = []
            for actual_type, expected_type, value in zip(signature.args[0], parameter_types, values, strict=True):
                if isinstance(actual_type, types.Array):
                    operands.append(context.make_array(actual_type)(context, builder, value).data)
                else:
                    operands.append(context.cast(builder, value, actual_type, expected_type or actual_type))
            return emit(builder, *operands) or context.get_dummy_value()

        def resolve_signature(context: Any, *argument_types: Any) -> Any:
            return return_type(types.StarArgTuple.from_types(argument_types)), generate_code

        resolve_signature.__name__ = emit.__name__  # ty: ignore[missing-attribute]
        return intrinsic(resolve_signature)

    return decorate_emitter


def emit_intrinsic_call(builder: Any, name: str, return_type: Any, *arguments: Any) -> Any:
    """Emit a call to the LLVM intrinsic `name`, and declare it in the module if necessary."""
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


def emit_broadcast(builder: Any, value: Any) -> Any:
    """Emit a vector that has the scalar `value` in every lane."""
    vector_type = ir.VectorType(value.type, LANES)
    first_lane = builder.insert_element(vector_type(None), value, I32(0))
    return builder.shuffle_vector(first_lane, vector_type(None), WORD_VECTOR(None))


def emit_element_pointer(builder: Any, array: Any, index: Any, pointee_type: Any) -> Any:
    """Emit the address of `array[index]` as a pointer to `pointee_type`."""
    return builder.bitcast(builder.gep(array, [index]), pointee_type.as_pointer())


def _emit_masked(builder: Any, lane_count: Any, emit: Callable[[Any], Any]) -> None:
    """Call `emit` with a mask of the first `lane_count` lanes.

    A full vector gets its own branch with a constant mask, because masked access is slow without AVX-512.
    """
    is_full = builder.icmp_signed(">=", lane_count, I32(LANES))
    with builder.if_else(is_full, likely=True) as (full_branch, partial_branch):
        with full_branch:
            emit(ir.VectorType(ir.IntType(1), LANES)([1] * LANES))
        with partial_branch:
            emit(builder.icmp_signed("<", WORD_VECTOR(list(range(LANES))), emit_broadcast(builder, lane_count)))


def _emit_bfloat16_bits(builder: Any, vector: Any) -> Any:
    """Emit 32-bit words whose lower halves hold the lanes of `vector`, rounded to bfloat16."""
    rounded = builder.add(builder.bitcast(vector, WORD_VECTOR), WORD_VECTOR([BFLOAT16_ROUNDING_BIAS] * LANES))
    return builder.lshr(rounded, WORD_VECTOR([BFLOAT16_SHIFT] * LANES))


@define_intrinsic(types.voidptr, types.int64)
def to_pointer(builder: Any, address: Any) -> Any:
    """Convert an integer `address` to a void pointer."""
    return builder.inttoptr(address, cgutils.voidptr_t)


@define_intrinsic(types.int64, None)
def get_address(builder: Any, array: Any) -> Any:
    """Return the address of the first element of `array`."""
    return builder.ptrtoint(array, I64)


def define_symbol_lookup(name: str) -> Any:
    """Return a Numba function that gives the address of the symbol `name`.

    The linker resolves the symbol in each process, so code that uses the address can be cached on disk.
    """

    @define_intrinsic(types.int64)
    def get_symbol_address(builder: Any) -> Any:
        variable = builder.module.globals.get(name) or ir.GlobalVariable(builder.module, I64, name)
        return builder.ptrtoint(variable, I64)

    return get_symbol_address


@define_intrinsic(types.int64, types.int64, types.int64, types.int64)
def call_address(builder: Any, address: Any, first_argument: Any, second_argument: Any) -> Any:
    """Call the C function at `address`, which takes up to two 64-bit arguments."""
    function = builder.inttoptr(address, ir.FunctionType(I64, [I64, I64]).as_pointer())
    return builder.call(function, [first_argument, second_argument])


@define_intrinsic(types.int64, None, types.int64, types.int64)
def fetch_and_add(builder: Any, counters: Any, index: Any, increment: Any) -> Any:
    """Atomically add `increment` to `counters[index]`, and return the previous value."""
    return builder.atomic_rmw("add", builder.gep(counters, [index]), increment, "seq_cst")


@define_intrinsic(types.int32, types.float32)
def to_bits(builder: Any, value: Any) -> Any:
    """Reinterpret the float32 `value` as an int32."""
    return builder.bitcast(value, I32)


@define_intrinsic(types.float32, types.int32)
def from_bits(builder: Any, bits: Any) -> Any:
    """Reinterpret the int32 `bits` as a float32."""
    return builder.bitcast(bits, F32)


@define_intrinsic(VECTOR, types.float32)
def broadcast_scalar(builder: Any, value: Any) -> Any:
    """Return a vector that has `value` in every lane."""
    return emit_broadcast(builder, value)


@define_intrinsic(VECTOR, None, types.int64, types.int32)
def load_vector(builder: Any, array: Any, index: Any, lane_count: Any) -> Any:
    """Load up to `lane_count` elements of a float32 or int8 `array`, starting at the flat `index`.

    The remaining lanes are 0, and their memory is not accessed.
    """
    vector_type = ir.VectorType(array.type.pointee, LANES)
    name = f"llvm.masked.load.v16{vector_type.element.intrinsic_name}.p0"
    source = emit_element_pointer(builder, array, index, vector_type)
    result = cgutils.alloca_once(builder, vector_type)

    def emit_load(mask: Any) -> None:
        builder.store(emit_intrinsic_call(builder, name, vector_type, source, I32(1), mask, vector_type(None)), result)

    _emit_masked(builder, lane_count, emit_load)
    vector = builder.load(result)
    return vector if vector_type == FLOAT_VECTOR else builder.sitofp(vector, FLOAT_VECTOR)


@define_intrinsic(types.none, None, types.int64, types.int32, None)
def store_vector(builder: Any, array: Any, index: Any, lane_count: Any, vector: Any) -> None:
    """Store up to `lane_count` lanes of `vector` at the flat `index`. A 16-bit `array` receives them as bfloat16."""
    vector_type = ir.VectorType(array.type.pointee, LANES)
    if vector_type.element == ir.IntType(16):
        vector = builder.trunc(_emit_bfloat16_bits(builder, vector), vector_type)
    name = f"llvm.masked.store.v16{vector_type.element.intrinsic_name}.p0"
    target = emit_element_pointer(builder, array, index, vector_type)
    values = builder.bitcast(vector, vector_type)

    def emit_store(mask: Any) -> None:
        emit_intrinsic_call(builder, name, ir.VoidType(), values, target, I32(1), mask)

    _emit_masked(builder, lane_count, emit_store)


@define_intrinsic(VECTOR, None, None)
def pack_bfloat16_pairs(builder: Any, low: Any, high: Any) -> Any:
    """Round the vectors `low` and `high` to bfloat16, and pack them into the two halves of each lane."""
    high_bits = builder.shl(_emit_bfloat16_bits(builder, high), WORD_VECTOR([BFLOAT16_SHIFT] * LANES))
    return builder.bitcast(builder.or_(_emit_bfloat16_bits(builder, low), high_bits), FLOAT_VECTOR)


@define_intrinsic(types.float32, None)
def sum_lanes(builder: Any, vector: Any) -> Any:
    """Return the sum of the lanes of `vector`, added in any order."""
    call = emit_intrinsic_call(builder, "llvm.vector.reduce.fadd.v16f32", F32, F32(-0.0), vector)
    call.fastmath.add("reassoc")
    return call


@define_intrinsic(types.float32, types.float32, types.float32)
def select_max(builder: Any, first: Any, second: Any) -> Any:
    """Return the maximum of two scalars, in a form that vectorises. The result is undefined for NaN."""
    call = emit_intrinsic_call(builder, "llvm.maxnum.f32", F32, first, second)
    call.fastmath.add("fast")
    return call


@define_intrinsic(VECTOR, None)
def _compute_absolute_values(builder: Any, vector: Any) -> Any:
    return emit_intrinsic_call(builder, "llvm.fabs.v16f32", FLOAT_VECTOR, vector)


def _overload_operator(python_operator: Callable[..., Any], instruction: str) -> None:
    """Implement the binary `python_operator` for two vectors with the LLVM `instruction`."""

    @define_intrinsic(VECTOR, None, None)
    def apply_instruction(builder: Any, left: Any, right: Any) -> Any:
        return getattr(builder, instruction)(left, right, flags=["contract"])

    # Numba requires both lambdas to have the same signature. The outer one receives types, and the inner one values.
    overload(python_operator)(lambda a, b: (lambda a, b: apply_instruction(a, b)) if a == b == VECTOR else None)


_overload_operator(operator.add, "fadd")
_overload_operator(operator.sub, "fsub")
_overload_operator(operator.mul, "fmul")
overload(abs)(lambda a: (lambda a: _compute_absolute_values(a)) if a == VECTOR else None)
