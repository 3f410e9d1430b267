"""Weighted sums of bilinear samples and their gradients: the core of deformable attention (Zhu et al., 2021).

All arrays are float32, and may share leading batch axes. `maps` is `[maps, height, width, channels]`. `rows`, `columns`
and `weights` are `[maps, points, queries]`. The sums are `[queries, channels]`. Samples outside a map are zero.
`models.ops` has the differentiable wrapper and the reference implementation in plain JAX.
"""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array
from numpy import float32, uint64

from hyperframes_jax.kernels.ffi import call_kernel, get_chunk_bounds, get_flat_array, get_shape
from hyperframes_jax.kernels.intrinsics import LANES, broadcast_scalar, inlined, load_vector, store_vector, sum_lanes


def sum_bilinear_samples(maps: Array, rows: Array, columns: Array, weights: Array) -> Array:
    """Sample `maps` at `rows` and `columns`, and return each query's sum over maps and points with `weights`."""
    result_shape = jax.ShapeDtypeStruct((*maps.shape[:-4], rows.shape[-1], maps.shape[-1]), float32)
    return call_kernel(_sum_samples_chunk, result_shape, maps, rows, columns, weights, broadcast=True)


def compute_sampling_gradients(
    maps: Array, rows: Array, columns: Array, weights: Array, output_gradient: Array
) -> list[Array]:
    """Return the gradient of each argument of `sum_bilinear_samples`, given the gradient of its output."""
    arrays = (maps, rows, columns, weights)
    result_shapes = [jax.ShapeDtypeStruct(array.shape, float32) for array in arrays]
    return call_kernel(_compute_sample_gradients_chunk, result_shapes, *arrays, output_gradient, broadcast=True)


@inlined
def _interpolate_axis(position: float, size: int) -> tuple[Any, ...]:
    """Return the two indices around `position`, their weights, and the derivatives of those weights.

    `position` is from -1 to `size`. An index outside the axis is clamped, and has zero weight.
    """
    floor = np.floor(position)
    low = np.int64(floor)
    fraction = position - floor
    has_low = float32(low >= 0)
    has_high = float32(low + 1 < size)
    low_weight = (float32(1) - fraction) * has_low
    high_weight = fraction * has_high
    return max(low, 0), min(low + 1, size - 1), low_weight, high_weight, -has_low, has_high


@inlined
def _is_in_range(row: float, column: float, height: int, width: int) -> np.bool_:
    """Whether a sample at `row` and `column` touches the map. False for NaN."""
    return (row >= float32(-1)) & (row < float32(height)) & (column >= float32(-1)) & (column < float32(width))


def _sum_samples_chunk(frame: int, chunk: int) -> None:
    """Compute the sums of a range of queries. A layer is one combination of batch element, map and point."""
    map_count, height, width, channel_count = get_shape(frame, 0)[-4:]
    point_count, query_count = get_shape(frame, 1)[-2:]
    maps = get_flat_array(frame, 0, float32)
    rows = get_flat_array(frame, 1, float32)
    columns = get_flat_array(frame, 2, float32)
    weights = get_flat_array(frame, 3, float32)
    sums = get_flat_array(frame, 4, float32)

    chunk_start, chunk_stop = get_chunk_bounds(chunk, len(sums) // channel_count)
    sums[chunk_start * channel_count : chunk_stop * channel_count] = 0
    for batch in range(chunk_start // query_count, -(-chunk_stop // query_count)):
        query_start = max(chunk_start - batch * query_count, 0)
        query_stop = min(chunk_stop - batch * query_count, query_count)
        for layer in range(batch * map_count * point_count, (batch + 1) * map_count * point_count):
            first_row = layer // point_count * height
            accumulate = layer > batch * map_count * point_count
            for query in range(query_start, query_stop):
                sample = uint64(layer * query_count + query)
                if not _is_in_range(rows[sample], columns[sample], height, width):
                    continue
                top, bottom, top_weight, bottom_weight, _, _ = _interpolate_axis(rows[sample], height)
                left, right, left_weight, right_weight, _, _ = _interpolate_axis(columns[sample], width)
                # Convert the four indices to flat offsets in `maps`.
                top = (first_row + top) * width * channel_count
                bottom = (first_row + bottom) * width * channel_count
                left *= channel_count
                right *= channel_count
                top_weight *= weights[sample]
                bottom_weight *= weights[sample]
                target = (batch * query_count + query) * channel_count
                if channel_count == 1:
                    top_value = left_weight * maps[uint64(top + left)] + right_weight * maps[uint64(top + right)]
                    bottom_value = (
                        left_weight * maps[uint64(bottom + left)] + right_weight * maps[uint64(bottom + right)]
                    )
                    sums[uint64(target)] += top_weight * top_value + bottom_weight * bottom_value
                    continue
                top_left = broadcast_scalar(top_weight * left_weight)
                top_right = broadcast_scalar(top_weight * right_weight)
                bottom_left = broadcast_scalar(bottom_weight * left_weight)
                bottom_right = broadcast_scalar(bottom_weight * right_weight)
                for channel in range(0, channel_count, LANES):
                    lane_count = channel_count - channel
                    upper = top_left * load_vector(maps, top + left + channel, lane_count)
                    upper = upper + top_right * load_vector(maps, top + right + channel, lane_count)
                    lower = bottom_left * load_vector(maps, bottom + left + channel, lane_count)
                    lower = lower + bottom_right * load_vector(maps, bottom + right + channel, lane_count)
                    # The first layer skips the load, which would stall on the preceding store.
                    previous = load_vector(sums, target + channel, lane_count) if accumulate else broadcast_scalar(0)
                    store_vector(sums, target + channel, lane_count, previous + upper + lower)


def _compute_sample_gradients_chunk(frame: int, chunk: int) -> None:
    """Compute the gradients of a range of maps. Each map belongs to one chunk, so threads never write to the same one.

    The prefix `d_` denotes the gradient of the loss with respect to an array.
    """
    map_count, height, width, channel_count = get_shape(frame, 0)[-4:]
    point_count, query_count = get_shape(frame, 1)[-2:]
    maps = get_flat_array(frame, 0, float32)
    rows = get_flat_array(frame, 1, float32)
    columns = get_flat_array(frame, 2, float32)
    weights = get_flat_array(frame, 3, float32)
    d_sums = get_flat_array(frame, 4, float32)
    d_maps = get_flat_array(frame, 5, float32)
    d_rows = get_flat_array(frame, 6, float32)
    d_columns = get_flat_array(frame, 7, float32)
    d_weights = get_flat_array(frame, 8, float32)

    map_size = height * width * channel_count
    map_start, map_stop = get_chunk_bounds(chunk, len(maps) // map_size)
    d_maps[map_start * map_size : map_stop * map_size] = 0
    for layer in range(map_start * point_count, map_stop * point_count):
        first_row = layer // point_count * height
        batch = layer // (point_count * map_count)
        for query in range(query_count):
            sample = uint64(layer * query_count + query)
            if not _is_in_range(rows[sample], columns[sample], height, width):
                d_rows[sample] = d_columns[sample] = d_weights[sample] = 0
                continue
            top, bottom, top_weight, bottom_weight, top_slope, bottom_slope = _interpolate_axis(rows[sample], height)
            left, right, left_weight, right_weight, left_slope, right_slope = _interpolate_axis(columns[sample], width)
            # Convert the four indices to flat offsets in `maps`.
            top = (first_row + top) * width * channel_count
            bottom = (first_row + bottom) * width * channel_count
            left *= channel_count
            right *= channel_count
            weight = weights[sample]
            source = (batch * query_count + query) * channel_count

            # For each corner, the product of its values and `d_sums`, which still has to be summed over the lanes.
            top_left = top_right = bottom_left = bottom_right = broadcast_scalar(0)
            for channel in range(0, channel_count, LANES):
                lane_count = channel_count - channel
                d_sum = load_vector(d_sums, source + channel, lane_count)
                top_left = top_left + _backpropagate_corner(
                    maps, d_maps, top + left + channel, lane_count, d_sum, weight * top_weight * left_weight
                )
                top_right = top_right + _backpropagate_corner(
                    maps, d_maps, top + right + channel, lane_count, d_sum, weight * top_weight * right_weight
                )
                bottom_left = bottom_left + _backpropagate_corner(
                    maps, d_maps, bottom + left + channel, lane_count, d_sum, weight * bottom_weight * left_weight
                )
                bottom_right = bottom_right + _backpropagate_corner(
                    maps, d_maps, bottom + right + channel, lane_count, d_sum, weight * bottom_weight * right_weight
                )

            top_edge = top_left * broadcast_scalar(left_weight) + top_right * broadcast_scalar(right_weight)
            bottom_edge = bottom_left * broadcast_scalar(left_weight) + bottom_right * broadcast_scalar(right_weight)
            left_edge = top_left * broadcast_scalar(top_weight) + bottom_left * broadcast_scalar(bottom_weight)
            right_edge = top_right * broadcast_scalar(top_weight) + bottom_right * broadcast_scalar(bottom_weight)
            d_weights[sample] = sum_lanes(
                top_edge * broadcast_scalar(top_weight) + bottom_edge * broadcast_scalar(bottom_weight)
            )
            d_rows[sample] = weight * sum_lanes(
                top_edge * broadcast_scalar(top_slope) + bottom_edge * broadcast_scalar(bottom_slope)
            )
            d_columns[sample] = weight * sum_lanes(
                left_edge * broadcast_scalar(left_slope) + right_edge * broadcast_scalar(right_slope)
            )


@inlined
def _backpropagate_corner(
    maps: np.ndarray, d_maps: np.ndarray, index: int, lane_count: int, d_sum: Any, weight: float
) -> Any:
    """Add `weight * d_sum` to `d_maps` at `index`, and return `d_sum` times the values of `maps` at `index`."""
    store_vector(d_maps, index, lane_count, load_vector(d_maps, index, lane_count) + d_sum * broadcast_scalar(weight))
    return d_sum * load_vector(maps, index, lane_count)


FORWARD_KERNELS = (_sum_samples_chunk,)
"""The kernels that must be registered before a cached inference program runs."""
