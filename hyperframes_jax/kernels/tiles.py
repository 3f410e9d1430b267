"""Tiled matrix multiplication with 8-bit and 16-bit operands, for CPUs with AVX2 or AVX-512.

A word is 32 bits: four 8-bit or two 16-bit values that are adjacent along the contracted axis. The left operand is
processed in strips of `STRIP_ROWS` rows. The right operand is packed into panels of `TILE_COLUMNS` columns, each stored
as `[words, TILE_COLUMNS]`. These kernels are available only where `get_integer_dtype` returns a type.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import llvmlite.binding
import numpy as np
from llvmlite import ir
from numba.core import cgutils, config, types

from hyperframes_jax.kernels.intrinsics import (
    BFLOAT16_ROUNDING_BIAS,
    BFLOAT16_SHIFT,
    FLOAT_VECTOR,
    I32,
    I64,
    LANES,
    WORD_VECTOR,
    define_intrinsic,
    emit_broadcast,
    emit_element_pointer,
    emit_intrinsic_call,
    get_address,
    inlined,
    load_vector,
    pack_bfloat16_pairs,
    store_vector,
    to_bits,
)


def _has_cpu_features(*required_features: str) -> bool:
    """Whether the CPU that Numba compiles for has all of `required_features`."""
    host_features = llvmlite.binding.get_host_cpu_features().flatten()
    features = host_features if config.CPU_FEATURES is None else config.CPU_FEATURES  # ty: ignore[missing-attribute]
    return set(required_features) <= set(features.split(","))


_HAS_AVX512 = _has_cpu_features("+avx512vnni", "+avx512bf16")
_HAS_AVX2 = _has_cpu_features("+avx2", "+fma")

TILE_ROWS = 6
TILE_COLUMNS = (4 if _HAS_AVX512 else 1) * LANES
"""A tile's accumulators, one panel row and one broadcast word fit the registers: 32 with AVX-512, 16 with AVX2."""
STRIP_ROWS = 4 * TILE_ROWS
"""The number of rows that are multiplied in one pass over a panel."""

_CACHE_LINE_BYTES = 64
_WORD_BYTES = 4
_AVX2_WORD_VECTOR = ir.VectorType(I32, LANES // 2)

type MultiplyAdd = Callable[[Any, Any, Any, Any], Any]
"""Takes `(builder, sums, left, right)`, and emits `sums` plus the lane-wise dot products of two vectors of words."""


def get_integer_dtype() -> type | None:
    """Return the integer type that this CPU multiplies faster than floats, or None if there is none."""
    if _HAS_AVX512:
        return np.int8
    return np.int16 if _HAS_AVX2 else None


class _Bfloat16Type(ir.Type):
    """LLVM's `bfloat` type, which llvmlite does not provide."""

    def _to_string(self) -> str:
        return "bfloat"


def _make_native_multiply_add(intrinsic_name: str, operand_type: Any) -> MultiplyAdd:
    """Return an emitter of the AVX-512 dot-product intrinsic `intrinsic_name`, whose operands are `operand_type`."""

    def emit_multiply_add(builder: Any, sums: Any, left: Any, right: Any) -> Any:
        operands = [builder.bitcast(words, operand_type) for words in (left, right)]
        return emit_intrinsic_call(builder, intrinsic_name, sums.type, sums, *operands)

    return emit_multiply_add


def _emit_int16_multiply_add(builder: Any, sums: Any, left: Any, right: Any) -> Any:
    """Emit the dot products of int16 pairs with AVX2, half a vector at a time."""
    int16_vector = ir.VectorType(ir.IntType(16), LANES)
    products = []
    for lanes in np.arange(LANES).reshape(2, -1).tolist():
        operands = [
            builder.bitcast(builder.shuffle_vector(words, words, _AVX2_WORD_VECTOR(lanes)), int16_vector)
            for words in (left, right)
        ]
        products.append(emit_intrinsic_call(builder, "llvm.x86.avx2.pmadd.wd", _AVX2_WORD_VECTOR, *operands))
    return builder.add(sums, builder.shuffle_vector(*products, WORD_VECTOR(list(range(LANES)))))


def _make_widening_multiply_add(instruction: str, immediate: int) -> MultiplyAdd:
    """Return an AVX2 emitter for one bfloat16 of each word, which `instruction` with `immediate` widens to float32."""

    def emit_multiply_add(builder: Any, sums: Any, left: Any, right: Any) -> Any:
        # The empty inline assembly prevents LLVM from widening a word before its broadcast, which takes twice as long.
        barrier_type = ir.FunctionType(_AVX2_WORD_VECTOR, [_AVX2_WORD_VECTOR])
        half_vector = builder.shuffle_vector(left, left, _AVX2_WORD_VECTOR(None))
        opaque_half = builder.asm(barrier_type, "", "=x,0", [half_vector], side_effect=False)
        opaque_left = builder.shuffle_vector(opaque_half, opaque_half, WORD_VECTOR(list(range(LANES))))
        operands = [
            builder.bitcast(getattr(builder, instruction)(words, WORD_VECTOR([immediate] * LANES)), FLOAT_VECTOR)
            for words in (opaque_left, right)
        ]
        return emit_intrinsic_call(builder, "llvm.fma.v16f32", FLOAT_VECTOR, *operands, sums)

    return emit_multiply_add


def _prevent_inlining(emit: Callable[..., None]) -> Callable[..., None]:
    """Make `emit` write to a separate LLVM function, in which the caller's values occupy no registers."""

    @wraps(emit)
    def emit_call(builder: Any, *arguments: Any) -> None:
        function_type = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        function = ir.Function(builder.module, function_type, builder.module.get_unique_name("tile"))
        function.linkage = "internal"
        function.attributes.add("noinline")
        body_builder = ir.IRBuilder(function.append_basic_block())
        emit(body_builder, *function.args)
        body_builder.ret_void()
        builder.call(function, arguments)

    return emit_call


def _define_tile_kernel(sum_type: Any, *multiply_adds: MultiplyAdd) -> Any:
    """Define a micro-kernel that accumulates in `sum_type`, with one pass over the panel per `multiply_adds` entry."""

    @define_intrinsic(
        types.none, None, types.int64, types.int64, None, types.int64, types.int64, None, types.int64, None
    )
    @_prevent_inlining
    def multiply_tile(
        builder: Any,
        left: Any,
        left_row_stride: Any,
        left_word_stride: Any,
        panel: Any,
        word_count: Any,
        column_count: Any,
        output: Any,
        output_stride: Any,
        accumulate: Any,
    ) -> None:
        """Multiply `TILE_ROWS` rows of `left` by `panel`, and write the product to `output`, or add it if `accumulate`.

        Strides are in words. Only the vectors that cover the first `column_count` columns are computed.
        """
        left = builder.bitcast(left, I32.as_pointer())
        panel = builder.bitcast(panel, I32.as_pointer())

        def emit_offset(index: Any, stride: Any, start: Any) -> Any:
            return builder.add(builder.mul(index, stride), start)

        def emit_operands(row: Any, column: Any, word: Any) -> tuple[Any, Any]:
            left_offset = emit_offset(row, left_row_stride, builder.mul(word, left_word_stride))
            left_word = builder.load(builder.gep(left, [left_offset]))
            right = emit_element_pointer(builder, panel, emit_offset(word, I64(TILE_COLUMNS), column), WORD_VECTOR)
            return emit_broadcast(builder, left_word), builder.load(right, align=_WORD_BYTES)

        def emit_product(width: int) -> None:
            positions = [(I64(row), I64(column)) for row in range(TILE_ROWS) for column in range(0, width, LANES)]
            targets = [
                emit_element_pointer(builder, output, emit_offset(row, output_stride, column), sum_type)
                for row, column in positions
            ]
            accumulators = [cgutils.alloca_once_value(builder, sum_type(None)) for _ in positions]
            with builder.if_then(accumulate):
                for accumulator, target in zip(accumulators, targets, strict=True):
                    builder.store(builder.load(target, align=_WORD_BYTES), accumulator)
            for emit_multiply_add in multiply_adds:
                with cgutils.for_range(builder, word_count) as loop:
                    for accumulator, (row, column) in zip(accumulators, positions, strict=True):
                        operands = emit_operands(row, column, loop.index)
                        builder.store(emit_multiply_add(builder, builder.load(accumulator), *operands), accumulator)
            for accumulator, target in zip(accumulators, targets, strict=True):
                builder.store(builder.load(accumulator), target, align=_WORD_BYTES)

        # One specialisation per tile width. The widest has no upper limit on `column_count`.
        for width in range(LANES, TILE_COLUMNS + 1, LANES):
            is_wide_enough = builder.icmp_signed("<=", column_count, I64(width if width < TILE_COLUMNS else 2**62))
            needs_last_vector = builder.icmp_signed(">", column_count, I64(width - LANES))
            with builder.if_then(builder.and_(needs_last_vector, is_wide_enough)):
                emit_product(width)

    return multiply_tile


if _HAS_AVX512:
    _multiply_integer_tile = _define_tile_kernel(
        WORD_VECTOR,
        _make_native_multiply_add("llvm.x86.avx512.vpdpbusd.512", ir.VectorType(ir.IntType(8), 4 * LANES)),
    )
    multiply_bfloat16_tile = _define_tile_kernel(
        FLOAT_VECTOR,
        _make_native_multiply_add("llvm.x86.avx512bf16.dpbf16ps.512", ir.VectorType(_Bfloat16Type(), 2 * LANES)),
    )
else:
    _multiply_integer_tile = _define_tile_kernel(WORD_VECTOR, _emit_int16_multiply_add)
    multiply_bfloat16_tile = _define_tile_kernel(
        FLOAT_VECTOR,
        _make_widening_multiply_add("shl", BFLOAT16_SHIFT),
        _make_widening_multiply_add("and_", -(2**BFLOAT16_SHIFT)),
    )


@inlined
def multiply_strip(
    strip: np.ndarray, row_count: int, panels: np.ndarray, column_count: int, sums: np.ndarray, is_integer: bool
) -> None:
    """Compute `sums = strip @ panels` for the first `row_count` rows and `column_count` columns.

    If `is_integer`, `panels` holds `get_integer_dtype()`, `strip` holds its unsigned type, and `sums` receives int32.
    Otherwise both operands hold bfloat16.
    """
    word_count = strip.shape[1]
    stride = sums.shape[1]
    for panel in range(len(panels)):
        first_column = panel * TILE_COLUMNS
        for row in range(0, row_count, TILE_ROWS):
            left = strip[row]
            remaining = column_count - first_column
            output = sums[row, first_column:]
            if is_integer:
                _multiply_integer_tile(left, word_count, 1, panels[panel], word_count, remaining, output, stride, False)
            else:
                multiply_bfloat16_tile(left, word_count, 1, panels[panel], word_count, remaining, output, stride, False)


@inlined
def allocate_scratch(row_count: int, column_count: int) -> np.ndarray:
    """Allocate an uninitialised float32 matrix.

    Rows are padded to an odd number of cache lines, so that they map to different cache sets.
    """
    width = (-(-column_count // LANES) | 1) * LANES
    return _allocate_aligned(row_count * width).reshape(row_count, width)


@inlined
def _allocate_aligned(size: int) -> np.ndarray:
    """Allocate `size` uninitialised float32 values that start on a cache line."""
    memory = np.empty(size + LANES, np.float32)
    start = -get_address(memory) % _CACHE_LINE_BYTES // _WORD_BYTES
    return memory[start : start + size]


@inlined
def allocate_panels(word_count: int, column_count: int) -> np.ndarray:
    """Allocate zeroed panels for a right operand of `word_count` words by `column_count` columns."""
    panel_count = -(-column_count // TILE_COLUMNS)
    panels = _allocate_aligned(panel_count * word_count * TILE_COLUMNS).view(np.int32)
    panels[:] = 0
    return panels.reshape(panel_count, word_count, TILE_COLUMNS)


@inlined
def to_bfloat16(value: float) -> np.uint16:
    """Return the bits of the bfloat16 that is nearest to `value`."""
    return np.uint16((to_bits(value) + BFLOAT16_ROUNDING_BIAS) >> BFLOAT16_SHIFT)


@inlined
def pack_row_pair(
    matrix: np.ndarray, first_start: int, second_start: int, column_count: int, panels: np.ndarray, word: int
) -> None:
    """Pack two rows of a right operand as bfloat16 pairs into row `word` of `panels`.

    The rows begin at the flat indices `first_start` and `second_start` of `matrix`. A `second_start` of -1 gives zeros.
    """
    for column in range(0, column_count, LANES):
        first_row = load_vector(matrix, first_start + column, column_count - column)
        second_row = load_vector(matrix, second_start + column, (column_count - column) * (second_start >= 0))
        target = (column // TILE_COLUMNS * panels.shape[1] + word) * TILE_COLUMNS + column % TILE_COLUMNS
        store_vector(panels, target, LANES, pack_bfloat16_pairs(first_row, second_row))
