"""The dense layers and the attention of a frozen transformer, with 8-bit and 16-bit operands.

Normalisation, activation and residual addition are fused with the matrix products, so that a strip of rows stays in the
cache from input to output. These functions are available only where `tiles.get_integer_dtype` returns a type.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32
from numpy import float32

from hyperframes_jax.kernels.ffi import call_kernel, get_chunk_bounds, get_flat_array, get_options, get_shape
from hyperframes_jax.kernels.intrinsics import from_bits, inlined, select_max, to_bits
from hyperframes_jax.kernels.tiles import (
    STRIP_ROWS,
    TILE_COLUMNS,
    allocate_panels,
    allocate_scratch,
    get_integer_dtype,
    multiply_strip,
    pack_row_pair,
    to_bfloat16,
)

GELU_COEFFICIENTS = {"exact": (1.5950157, 0.0740113, -0.00070303), "tanh": (1.5957691, 0.0713548, 0.0)}
"""`(a, b, c)` such that GELU is `x * sigmoid(a x + b x^3 + c x^5)`. The error of the exact form is under 3e-5."""
_MAX_GELU_INPUT = 8
"""The polynomial's argument is clamped to this magnitude, beyond which the sigmoid is saturated."""
_MIN_SOFTMAX_EXPONENT = -60
_MIN_SCALE = 1e-20
_LOG2_E = math.log2(math.e)

_MANTISSA_BITS = 23
_ROUNDING_OFFSET = 1.5 * 2**_MANTISSA_BITS
"""Adding this to a float32 leaves the nearest integer in the low bits of the sum."""
_ROUNDING_OFFSET_BITS = 0x4B400000

_ACTIVATION_DTYPE = np.uint8 if get_integer_dtype() == np.int8 else np.uint16
_MAX_ACTIVATION = 255 if get_integer_dtype() == np.int8 else 2047
"""For integer weights, each input row is quantised to `_ACTIVATION_DTYPE` values from 0 to this."""
_QUERY, _KEY, _VALUE = range(3)


def pack_weights(
    kernel: Float[np.ndarray, "inputs outputs"], dtype: DTypeLike
) -> tuple[Int32[np.ndarray, "panels words columns"], Float[np.ndarray, "2 outputs"]]:
    """Convert `kernel` to panels of `dtype`, and return them with the scale and the sum of each column."""
    columns = kernel.T
    scales = np.ones(kernel.shape[1], float32)
    if jnp.issubdtype(dtype, jnp.integer):
        max_without_overflow = (2**31 - 1) // (_MAX_ACTIVATION * len(kernel))
        max_weight = min(jnp.iinfo(dtype).max, max_without_overflow)
        scales = np.maximum(np.abs(columns).max(1), _MIN_SCALE) / max_weight
        columns = np.rint(columns / scales[:, None])
    padding = [(0, -len(columns) % TILE_COLUMNS), (0, -len(kernel) % 4)]
    words = np.ascontiguousarray(np.pad(columns.astype(dtype), padding)).view(np.int32)
    panels = words.reshape(-1, TILE_COLUMNS, words.shape[1]).transpose(0, 2, 1)
    return np.ascontiguousarray(panels), np.stack([scales, scales * columns.sum(1)])


def apply_dense(
    inputs: Float[Array, "*batch inputs"],
    panels: Int32[Array, "panels words columns"],
    dtype: DTypeLike,
    column_terms: Float[Array, "3 outputs"],
    residual: Float[Array, "*batch outputs"] | None,
    epsilon: float | None,
    gelu: str | None,
) -> Float[Array, "*batch outputs"]:
    """Compute `layer_norm(inputs) @ kernel + bias`, and then apply GELU or add `residual`.

    With int8 weights each input row is quantised to 256 levels between its own extremes, and with int16 to 2048.

    Args:
        inputs: The activations.
        panels: The kernel, from `pack_weights`.
        dtype: The type that was passed to `pack_weights`.
        column_terms: The column scales and sums from `pack_weights`, followed by the bias.
        residual: Added to the output. It is ignored if `gelu` is set.
        epsilon: The epsilon of the layer normalisation, or None to omit the normalisation.
        gelu: A key of `GELU_COEFFICIENTS`, or None for no activation.
    """
    result_shape = jax.ShapeDtypeStruct((*inputs.shape[:-1], column_terms.shape[1]), jnp.float32)
    gelu_terms = -_LOG2_E * np.array(GELU_COEFFICIENTS[gelu] if gelu else (0, 0, 0))
    options = [jnp.issubdtype(dtype, jnp.integer), residual is not None, epsilon or 0, *gelu_terms]
    arrays = (inputs, panels, column_terms, inputs if residual is None else residual)
    return call_kernel(_apply_dense_chunk, result_shape, *arrays, options=options)


def apply_attention(qkv: Float[Array, "batch tokens 3*width"], head_count: int) -> Float[Array, "batch tokens width"]:
    """Compute softmax attention with bfloat16 operands. The last axis of `qkv` is queries, then keys, then values."""
    result_shape = jax.ShapeDtypeStruct((*qkv.shape[:2], qkv.shape[2] // 3), jnp.float32)
    return call_kernel(_apply_attention_chunk, result_shape, qkv, options=[head_count])


@inlined
def _approximate_exp2(x: float) -> float:
    """Return `2 ** x` with a relative error under 1e-4, for `x` from -120 to 120."""
    rounded_bits = to_bits(x + float32(_ROUNDING_OFFSET))
    fraction = x - float32(np.int32(rounded_bits - _ROUNDING_OFFSET_BITS))
    # A cubic approximation of `2 ** fraction` from -0.5 to 0.5.
    mantissa = float32(0.99992807) + fraction * (
        float32(0.69326099) + fraction * (float32(0.24261112) + fraction * float32(0.05517167))
    )
    return from_bits(to_bits(mantissa) + (rounded_bits << _MANTISSA_BITS))


@inlined
def _compute_norm_statistics(row: np.ndarray, epsilon: float) -> tuple[np.float32, np.float32]:
    """Return the mean and the inverse standard deviation of `row`."""
    mean = variance = float32(0)
    for i in range(len(row)):
        mean += row[i]
    mean /= float32(len(row))
    for i in range(len(row)):
        variance += (row[i] - mean) * (row[i] - mean)
    return mean, float32(1) / np.sqrt(variance / float32(len(row)) + epsilon)


@inlined
def _quantise_row(row: np.ndarray, quantised: np.ndarray) -> tuple[float, float]:
    """Write `row` to `quantised`, and return the offset and scale such that `row = offset + scale * quantised`."""
    negative_min = -row[0]
    maximum = row[0]
    for i in range(len(row)):
        negative_min = select_max(negative_min, -row[i])
        maximum = select_max(maximum, row[i])
    scale = (maximum + negative_min) / float32(_MAX_ACTIVATION) + float32(_MIN_SCALE)
    inverse_scale = float32(1) / scale
    for i in range(len(row)):
        quantised[i] = to_bits((row[i] + negative_min) * inverse_scale + float32(_ROUNDING_OFFSET))
    return -negative_min, scale


def _apply_dense_chunk(frame: int, chunk: int) -> None:
    """Apply the dense layer to a range of strips."""
    row_count = get_shape(frame, 0)[:-1].prod()
    for strip_index in range(*get_chunk_bounds(chunk, -(-row_count // STRIP_ROWS))):
        _apply_dense_strip(frame, strip_index * STRIP_ROWS)


@inlined
def _apply_dense_strip(frame: int, first_row: int) -> None:
    """Apply the dense layer to up to `STRIP_ROWS` rows, starting at `first_row`."""
    input_count = get_shape(frame, 0)[-1]
    word_count = get_shape(frame, 1)[-2]
    output_count = get_shape(frame, 4)[-1]
    inputs = get_flat_array(frame, 0, float32).reshape(-1, input_count)
    panels = get_flat_array(frame, 1, np.int32).reshape(-1, word_count, TILE_COLUMNS)
    column_terms = get_flat_array(frame, 2, float32).reshape(3, -1)
    residual = get_flat_array(frame, 3, float32)
    output = get_flat_array(frame, 4, float32)
    integer_flag, has_residual, epsilon, gelu_a, gelu_b, gelu_c = get_options(frame).astype(float32)
    row_count = min(STRIP_ROWS, len(inputs) - first_row)
    is_integer = integer_flag > 0

    # Quantise each row. Normalisation is folded into the row's offset and scale.
    strip = np.zeros((STRIP_ROWS, word_count), np.int32)
    row_terms = np.empty((STRIP_ROWS, 2), float32)
    for row in range(row_count):
        values = inputs[first_row + row]
        mean, inverse_std = _compute_norm_statistics(values, epsilon) if epsilon else (float32(0), float32(1))
        offset = float32(0)
        scale = float32(1)
        if is_integer:
            offset, scale = _quantise_row(values, strip[row].view(_ACTIVATION_DTYPE))
            offset -= mean
        else:
            row_bfloat16 = strip[row].view(np.uint16)
            for i in range(input_count):
                row_bfloat16[i] = to_bfloat16(values[i] - mean)
        row_terms[row, 0] = offset * inverse_std
        row_terms[row, 1] = scale * inverse_std

    sums = allocate_scratch(STRIP_ROWS, output_count)
    multiply_strip(strip, row_count, panels, output_count, sums, is_integer)

    # Dequantise, add the bias, and apply the activation or the residual.
    column_scales = column_terms[0]
    column_sums = column_terms[1]
    biases = column_terms[2]
    for row in range(row_count):
        start = (first_row + row) * output_count
        values = sums[row]
        offset = row_terms[row, 0]
        scale = row_terms[row, 1]
        for i in range(output_count):
            product = float32(to_bits(values[i])) if is_integer else values[i]
            values[i] = product * scale * column_scales[i] + offset * column_sums[i] + biases[i]
        output_row = output[start : start + output_count]
        if gelu_a:
            for i in range(output_count):
                clamped = -select_max(-select_max(values[i], float32(-_MAX_GELU_INPUT)), float32(-_MAX_GELU_INPUT))
                square = clamped * clamped
                exponent = clamped * (gelu_a + square * (gelu_b + square * gelu_c))
                output_row[i] = values[i] / (float32(1) + _approximate_exp2(exponent))
        elif has_residual:
            residual_row = residual[start : start + output_count]
            for i in range(output_count):
                output_row[i] = values[i] + residual_row[i]
        else:
            for i in range(output_count):
                output_row[i] = values[i]


def _apply_attention_chunk(frame: int, chunk: int) -> None:
    """Compute attention for a range of tasks, each of which is one head of one batch element."""
    head_count = int(get_options(frame)[0])
    token_count, width = get_shape(frame, 1)[-2:]
    qkv = get_flat_array(frame, 0, float32).reshape(-1, token_count, 3, head_count, width // head_count)
    output = get_flat_array(frame, 1, float32).reshape(-1, token_count, head_count, width // head_count)
    for task in range(*get_chunk_bounds(chunk, len(output) * head_count)):
        _apply_attention_head(qkv[task // head_count], task % head_count, output[task // head_count])


@inlined
def _apply_attention_head(qkv: np.ndarray, head: int, output: np.ndarray) -> None:
    """Write the attention of one `head` of `qkv`, which is `[tokens, 3, heads, head_size]`, to `output`."""
    token_count, head_count, head_size = output.shape
    word_count = (head_size + 1) // 2
    pair_count = (token_count + 1) // 2
    query_scale = float32(_LOG2_E / math.sqrt(head_size))

    # Pack the keys and values as right operands. The first row of `queries` is a temporary buffer for a key.
    keys = allocate_panels(word_count, token_count)
    values = allocate_panels(pair_count, head_size)
    queries = np.zeros((STRIP_ROWS, word_count), np.int32)
    queries_bfloat16 = queries.view(np.uint16)
    for token in range(token_count):
        for i in range(head_size):
            queries_bfloat16[0, i] = to_bfloat16(qkv[token, _KEY, head, i])
        for i in range(word_count):
            keys[token // TILE_COLUMNS, i, token % TILE_COLUMNS] = queries[0, i]
    token_stride = 3 * head_count * head_size
    for pair in range(pair_count):
        first_start = 2 * pair * token_stride + (_VALUE * head_count + head) * head_size
        second_start = first_start + token_stride if 2 * pair + 1 < token_count else -1
        pack_row_pair(qkv, first_start, second_start, head_size, values, pair)

    logits = allocate_scratch(STRIP_ROWS, token_count)
    weighted_values = allocate_scratch(STRIP_ROWS, head_size)
    numerators = np.zeros((STRIP_ROWS, pair_count), np.int32)
    numerators_bfloat16 = numerators.view(np.uint16)
    denominators = np.empty(STRIP_ROWS, float32)
    for first_token in range(0, token_count, STRIP_ROWS):
        row_count = min(STRIP_ROWS, token_count - first_token)
        for row in range(row_count):
            for i in range(head_size):
                queries_bfloat16[row, i] = to_bfloat16(qkv[first_token + row, _QUERY, head, i] * query_scale)
        multiply_strip(queries, row_count, keys, token_count, logits, False)
        for row in range(row_count):
            denominators[row] = _exponentiate_logits(logits[row], token_count, numerators_bfloat16[row])
        multiply_strip(numerators, row_count, values, head_size, weighted_values, False)
        for row in range(row_count):
            output_row = output[first_token + row, head]
            weighted_row = weighted_values[row]
            inverse_denominator = float32(1) / denominators[row]
            for i in range(head_size):
                output_row[i] = weighted_row[i] * inverse_denominator


@inlined
def _exponentiate_logits(logits: np.ndarray, token_count: int, numerators: np.ndarray) -> np.float32:
    """Write the softmax numerators of base-2 `logits` to `numerators` as bfloat16, and return their sum."""
    max_logit = logits[0]
    denominator = float32(0)
    for i in range(token_count):
        max_logit = select_max(max_logit, logits[i])
    for i in range(token_count):
        numerator = _approximate_exp2(select_max(logits[i] - max_logit, float32(_MIN_SOFTMAX_EXPONENT)))
        denominator += numerator
        numerators[i] = to_bfloat16(numerator)
    return denominator
