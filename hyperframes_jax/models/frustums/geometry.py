"""The geometry of a frustum in JAX: its grid of cells, its bounding planes, and 3D boxes within it.

Training and export bin the cells here. `lidar.frustum_grids` gives the same cells faster on a CPU.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from hyperframes_jax.geometry.camera import MIN_VISIBLE_DEPTH_M
from hyperframes_jax.geometry.projection import apply_matrix
from hyperframes_jax.lidar.frustum_grids import (
    CELL_COUNT,
    EMPTY,
    LAYER_COUNT,
    LAYERS_PER_LOG_RANGE,
    RANGE_OFFSET_M,
    SIDE_CELLS,
    Frustums,
)

BORDER_FRACTION = 0.002
"""A box edge within this fraction of the image's width from its border counts as truncated."""
GROUND_CLEARANCE_M = 0.07
"""Points within this height of a box's bottom count as ground."""

Boxes = Float[Array, "*boxes 7"]
"""The centre, length, width, height and yaw."""


def assign_downsampled_slots(rank: Int[Array, " n"], mask: Bool[Array, " n"], slot_count: int) -> Int[Array, " n"]:
    """Map evenly spaced values of `rank`, which rises from 1, to slots below `slot_count`.

    All other elements, and those outside `mask`, get `slot_count` itself.
    """
    rank_count = jnp.maximum(rank[-1], slot_count)
    slot = jax.lax.div((rank - 1) * slot_count, rank_count)
    return jnp.where(mask & (jax.lax.div(rank * slot_count, rank_count) > slot), slot, slot_count)


def bin_cells(
    rows: Float[Array, "rows 7"], projection: Float[Array, "3 3"], window: Float[Array, "4"], max_cells: int
) -> tuple[Float[Array, "max_cells 10"], Int[Array, " max_cells"]]:
    """Return the occupied cells behind a `window` of the image, evenly downsampled to `max_cells`, and their indices.

    Each of `rows` is a single return, or a cell of another grid. Rows with a count of 0 are padding.
    """
    count = rows[:, 0]
    position_m = rows[:, 1:4]
    range_variance, intensity, intensity_variance = rows[:, 4:].T
    projected = apply_matrix(projection, position_m)
    range_m = jnp.sqrt((position_m**2).sum(1))
    pixels = projected[:, :2] / jnp.maximum(projected[:, 2:], MIN_VISIBLE_DEPTH_M)
    window_cells = (pixels - window[:2]) * SIDE_CELLS / (window[2:] - window[:2])
    layer = jnp.log1p(range_m / RANGE_OFFSET_M) * LAYERS_PER_LOG_RANGE
    coordinates = jnp.stack([layer, window_cells[:, 1], window_cells[:, 0]], 1)
    is_inside = (count > 0) & (projected[:, 2] > MIN_VISIBLE_DEPTH_M)
    is_inside &= ((coordinates >= 0) & (coordinates < jnp.array([LAYER_COUNT, SIDE_CELLS, SIDE_CELLS]))).all(1)
    indices = jnp.floor(coordinates)
    flat_index = (indices * jnp.array([SIDE_CELLS * SIDE_CELLS, SIDE_CELLS, 1])).sum(1)
    flat_index = jnp.where(is_inside, flat_index, CELL_COUNT).astype(jnp.int32)
    slot = _assign_cell_slots(flat_index, max_cells)

    # The depth is measured from the start of its layer, so that its square stays small in float32.
    depth_m = range_m - RANGE_OFFSET_M * (jnp.exp(indices[:, 0] / LAYERS_PER_LOG_RANGE) - 1)
    moments = depth_m**2 + range_variance, intensity, intensity**2 + intensity_variance
    terms = jnp.column_stack([jnp.ones_like(count), position_m, coordinates - indices - 0.5, depth_m, *moments])
    terms *= count[:, None]
    sums = jnp.zeros((max_cells + 1, terms.shape[1])).at[slot].add(terms, mode="clip")[:max_cells]
    cells = _convert_sums_to_cells(sums)
    return cells, jnp.full(max_cells + 1, EMPTY, jnp.int32).at[slot].set(flat_index, mode="clip")[:max_cells]


def _assign_cell_slots(flat_index: Int[Array, " rows"], max_cells: int) -> Int[Array, " rows"]:
    """Give all rows of one cell the same output slot, or `max_cells` if the cell is dropped."""
    order = jnp.argsort(flat_index)
    sorted_index = flat_index.take(order, mode="clip")
    rank = jnp.cumsum((sorted_index != jnp.append(EMPTY, sorted_index[:-1])) & (sorted_index < CELL_COUNT))
    sorted_slots = assign_downsampled_slots(rank, sorted_index < CELL_COUNT, max_cells)
    return jnp.zeros_like(flat_index).at[order].set(sorted_slots, mode="clip")


def _convert_sums_to_cells(sums: Float[Array, "cells 11"]) -> Float[Array, "cells 10"]:
    """Convert sums of count, position (3), offset (3), depth, its square, intensity and its square to cell channels."""
    means = sums / jnp.maximum(sums[:, :1], 1e-9)
    range_variance = jnp.maximum(means[:, 8] - means[:, 7] ** 2, 0)
    intensity_variance = jnp.maximum(means[:, 10] - means[:, 9] ** 2, 0)
    return jnp.column_stack([sums[:, 0], means[:, 1:4], range_variance, means[:, 9], intensity_variance, means[:, 4:7]])


class FrustumPlanes(NamedTuple):
    """The four planes through the camera and a 2D box's left, top, right and bottom edges."""

    normals: Float[Array, "boxes 4 3"]
    """Unit vectors that point inwards."""
    truncated: Float[Array, "boxes 4"]
    """1 where the object may continue past the image's border."""
    azimuth: Float[Array, " boxes"]
    """Of the ray through the box's centre."""

    @classmethod
    def from_frustums(cls, frustums: Frustums) -> "FrustumPlanes":
        """Compute the planes of each frustum's 2D box."""
        projection = frustums.projection
        pixel_rows = jnp.concatenate([projection[:, :2], projection[:, :2]], 1)
        planes = pixel_rows - frustums.corners[..., None] * projection[:, 2:]
        centre_ray = jnp.cross(planes[:, 0] + planes[:, 2], planes[:, 1] + planes[:, 3])
        normals = planes * jnp.array([[1.0], [1], [-1], [-1]]) / jnp.sqrt((planes**2).sum(-1, keepdims=True))
        truncated = is_truncated(frustums.corners, frustums.image_size).astype(jnp.float32)
        return cls(normals, truncated, jnp.arctan2(centre_ray[:, 1], centre_ray[:, 0]))

    def compute_distances(self, points_m: Float[Array, "boxes n 3"]) -> Float[Array, "boxes n 4"]:
        """Return the signed distance from each plane, which is positive inside the frustum."""
        return (points_m[:, :, None] * self.normals[:, None]).sum(-1)

    def compute_box_gaps(self, boxes: Boxes) -> Float[Array, "boxes 4"]:
        """Return the distance from each plane to the box's nearest corner: zero if the 2D box bounds it exactly."""
        half_extent_m = (jnp.abs(rotate_by_yaw(self.normals, -boxes[:, 6:])) * boxes[:, None, 3:6] / 2).sum(-1)
        return self.compute_distances(boxes[:, None, :3])[:, 0] - half_extent_m


def is_truncated(corners: Float[Array, "*boxes 4"], image_size: Float[Array, "*boxes 2"]) -> Bool[Array, "*boxes 4"]:
    """Return whether each of a 2D box's left, top, right and bottom edges lies on the image's border."""
    margins = jnp.concatenate([corners[..., :2], image_size - 1 - corners[..., 2:]], -1)
    return margins < BORDER_FRACTION * image_size[..., :1]


def rotate_by_yaw(vectors: Float[Array, "*n 3"], yaw: Float[Array, "*#n"]) -> Float[Array, "*n 3"]:
    """Rotate `vectors` about the z axis."""
    cos, sin = jnp.cos(yaw), jnp.sin(yaw)
    x, y = vectors[..., 0], vectors[..., 1]
    return jnp.stack([cos * x - sin * y, sin * x + cos * y, vectors[..., 2]], -1)


def to_box_frame(boxes: Boxes, points_m: Float[Array, "*boxes n 3"]) -> Float[Array, "*boxes n 3"]:
    """Transform points into the frame of their box, whose origin is its centre."""
    return rotate_by_yaw(points_m - boxes[..., None, :3], -boxes[..., 6:])


def is_on_object(boxes: Boxes, points_m: Float[Array, "*boxes n 3"], margin_m: float = 0.12) -> Array:
    """Return which points lie within `margin_m` of their box, excluding the ground under it."""
    local_m = to_box_frame(boxes, points_m)
    half_size_m = boxes[..., None, 3:6] / 2
    is_in_box = (jnp.abs(local_m) < half_size_m + margin_m).all(-1)
    return is_in_box & (local_m[..., 2] > GROUND_CLEARANCE_M - half_size_m[..., 2])
