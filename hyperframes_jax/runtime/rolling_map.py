"""A rolling static map, which retains the cells that leave the field of view.

The map is a square buffer of cells around the robot, fixed to the world. It shifts only by an integer number of cells,
so a value is interpolated twice, when it is written and when it is read, however long it is stored. Its axes are those
of the first base frame, the anchor, so the world's z axis need not point up.

The buffer has five planes: obstacle, drivable, known and height, each multiplied by the fifth, the cell's weight.

The update rule is written once, for NumPy and JAX arrays. `RollingMap` resamples with OpenCV, which is about four
times as fast on a CPU, and `update_rolling_map` is the pure JAX function of the exported step.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import cv2
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from hyperframes_jax.datatypes.hyperframe import Hyperframe
from hyperframes_jax.geometry.camera import Camera, compute_visibility_mask
from hyperframes_jax.geometry.grid import Grid
from hyperframes_jax.geometry.poses import Pose, invert_pose
from hyperframes_jax.geometry.projection import apply_inverse_pose, apply_matrix, sample_bilinear
from hyperframes_jax.geometry.rasters import Affine, dilate_mask, warp_affine
from hyperframes_jax.models.observation import ObservationGeometry

MIN_MOVER_PROBABILITY = 0.3
MOVER_MARGIN_CELLS = 1
"""Nothing is stored within this margin of a possible mover, so that a mover leaves no trail of obstacles."""
MIN_TILT_COSINE = 0.5
"""The map is reset if the base frame tilts further than this from the anchor."""
BUFFER_MARGIN_CELLS = 2
PLANE_COUNT = 5
MIN_WEIGHT = 1e-6
PROBABILITY_MAP_NAMES = ("obstacle", "drivable", "known")

Plane = Float[Any, "x y"]
CellMask = Bool[Any, "x y"]


def _fuse_maps(
    maps: Mapping[str, Any],
    stored_planes: Sequence[Plane],
    cell_centres_m: Float[np.ndarray, "x y 2"],
    anchor_z_row: Sequence[Any],
    is_near_mover: CellMask,
    is_in_view: CellMask,
    decay: Any,
) -> tuple[dict[str, Plane], list[Plane]]:
    """Blend the static `maps` of a hyperframe with the stored values, and fill in the cells that are not observed.

    Args:
        maps: The hyperframe's arrays, by field name.
        stored_planes: The buffer's planes, resampled to the grid.
        cell_centres_m: The grid's cell centres in the base frame.
        anchor_z_row: The third row of `anchor_from_base`. Heights are stored in the anchor frame.
        is_near_mover: The cells that must not be stored.
        is_in_view: The cells whose ground is in an image.
        decay: The weight that a stored value keeps against a new observation.

    Returns:
        The fused maps, and the update for the buffer: the four values where they are written, the mask of the written
        cells, and the mask of the cleared cells.
    """
    *weighted_values, weight = stored_planes
    array_module = weight.__array_namespace__()
    slope_x, slope_y, tilt_cosine, offset_m = anchor_z_row
    base_plane_m = cell_centres_m[..., 0] * slope_x + cell_centres_m[..., 1] * slope_y + offset_m
    values = [maps[name] for name in PROBABILITY_MAP_NAMES] + [base_plane_m + tilt_cosine * maps["height_m"]]

    # The network still reports ground that has just left the image as known, but misses low obstacles on it. So a
    # stored obstacle changes only in view: by a new observation, or by becoming a mover. Its neighbours are protected
    # too, because resampling spreads each write by one cell, and free ground would erode it.
    is_stored_obstacle = (weight > 0.5) & (weighted_values[0] > 0.5 * weight)
    is_protected = is_stored_obstacle
    for axis in (0, 1):
        is_protected = (
            is_protected | array_module.roll(is_protected, 1, axis) | array_module.roll(is_protected, -1, axis)
        )
    is_observed = (maps["known"] > 0.5) & (is_in_view | ~is_protected)
    is_cleared = is_near_mover & is_in_view & is_stored_obstacle

    stored_fraction = array_module.where(is_observed, decay * weight, weight > 0.5) * ~is_cleared
    divisor = array_module.maximum(weight, MIN_WEIGHT)
    *probabilities, anchor_height_m = (
        value + stored_fraction * (weighted_value / divisor - value)
        for value, weighted_value in zip(values, weighted_values, strict=True)
    )
    fused_maps = {name: plane.clip(0, 1) for name, plane in zip(PROBABILITY_MAP_NAMES, probabilities, strict=True)}
    fused_height_m = (anchor_height_m - base_plane_m) / tilt_cosine
    fused_maps["height_m"] = array_module.where(stored_fraction > 0, fused_height_m, maps["height_m"])

    is_written = is_observed & ~is_near_mover
    return fused_maps, [*(value * is_written for value in values), is_written, is_cleared]


def _compute_blend_factors(weight: Plane, written: Plane, cleared: Plane, decay: Any) -> tuple[Plane, Plane]:
    """Return the factors of the stored planes and of the update, whose masks are `written` and `cleared`."""
    update_gain = 1 - decay * weight
    retained_fraction = weight.__array_namespace__().maximum(1 - update_gain * written - cleared, 0)
    return retained_fraction, update_gain


def _compute_buffer_radius(grid: Grid) -> int:
    """Return half the side of the buffer in cells, which contains `grid` at any yaw."""
    max_range_m = np.linalg.norm(grid.centres().astype(np.float32), axis=-1).max()
    return math.ceil(max_range_m / grid.cell_m) + BUFFER_MARGIN_CELLS


class RollingMap:
    """The rolling map of a streaming forecaster, in NumPy. Without `cameras`, every cell counts as in view."""

    def __init__(self, grid: Grid, blend_s: float, cameras: Sequence[Camera] = ()) -> None:
        self.grid = grid
        self.blend_s = blend_s
        self._is_in_view = _find_visible_cells(grid, cameras) if cameras else np.ones(grid.shape, bool)
        self._cell_centres_m = grid.centres().astype(np.float32)
        self._radius_cells = _compute_buffer_radius(grid)
        self.reset()

    def reset(self) -> None:
        """Discard all stored cells, and the anchor."""
        self._planes = np.zeros((PLANE_COUNT, 2 * self._radius_cells, 2 * self._radius_cells), np.float32)
        self._corner_cell = np.zeros(2, np.int64)
        self._anchor_from_world: Pose | None = None
        self._timestamp_ns = 0

    def fuse_hyperframe(self, hyperframe: Hyperframe) -> Hyperframe:
        """Store the known cells of `hyperframe`, and return it with its static maps blended with the stored ones."""
        anchor_from_base = self._update_anchor(hyperframe.world_from_base)
        buffer_from_grid = self._recentre_buffer(anchor_from_base)
        elapsed_s = abs(hyperframe.timestamp_ns - self._timestamp_ns) / 1e9
        decay = math.exp(-elapsed_s / self.blend_s) if self.blend_s else 0.0
        self._timestamp_ns = hyperframe.timestamp_ns

        fused_maps, update = _fuse_maps(
            vars(hyperframe),
            stored_planes=[warp_affine(plane, buffer_from_grid, self.grid.shape) for plane in self._planes],
            cell_centres_m=self._cell_centres_m,
            anchor_z_row=anchor_from_base[2].tolist(),
            is_near_mover=dilate_mask(hyperframe.occupancy[0] > MIN_MOVER_PROBABILITY, MOVER_MARGIN_CELLS),
            is_in_view=self._is_in_view,
            decay=decay,
        )
        self._write_update(update, buffer_from_grid, decay)
        return replace(hyperframe, **fused_maps)

    def _update_anchor(self, world_from_base: Pose) -> Pose:
        """Return `anchor_from_base`, after resetting the map if the robot has tilted too far."""
        if self._anchor_from_world is not None and (self._anchor_from_world @ world_from_base)[2, 2] < MIN_TILT_COSINE:
            self.reset()
        if self._anchor_from_world is None:
            self._anchor_from_world = invert_pose(world_from_base)
        return self._anchor_from_world @ world_from_base

    def _recentre_buffer(self, anchor_from_base: Pose) -> Affine:
        """Centre the buffer on the robot, and return the affine map from grid indices to buffer indices."""
        position_cells = anchor_from_base[:2, 3] / self.grid.cell_m
        corner_cell = np.round(position_cells).astype(np.int64) - self._radius_cells
        shift_cells = corner_cell - self._corner_cell
        if shift_cells.any():
            self._planes = _shift_planes(self._planes, shift_cells)
            self._corner_cell = corner_cell
        rotation = anchor_from_base[:2, :2]
        translation = rotation @ self._cell_centres_m[0, 0] / self.grid.cell_m + position_cells - corner_cell
        return np.column_stack([rotation, translation])

    def _write_update(self, update: Sequence[Plane], buffer_from_grid: Affine, decay: float) -> None:
        """Blend `update` into the window of the buffer that bounds the grid."""
        row_count, column_count = self.grid.shape
        grid_corners = [[-1, -1, row_count, row_count], [-1, column_count, -1, column_count], [1, 1, 1, 1]]
        buffer_corners = buffer_from_grid @ grid_corners
        start = np.maximum(buffer_corners.min(1), 0).astype(int)
        end = np.ceil(buffer_corners.max(1)).astype(int)
        window = self._planes[:, start[0] : end[0], start[1] : end[1]]
        grid_from_window = cv2.invertAffineTransform(buffer_from_grid - np.column_stack([np.zeros((2, 2)), start]))

        planes = np.stack([warp_affine(plane, grid_from_window, window.shape[1:]) for plane in update])
        retained_fraction, update_gain = _compute_blend_factors(window[-1], planes[-2], planes[-1], decay)
        window *= retained_fraction
        window += update_gain * planes[:-1]


def _shift_planes(planes: Float[np.ndarray, "planes side side"], shift_cells: np.ndarray) -> np.ndarray:
    """Return `planes` with the cell `shift_cells` moved to the origin, and zeros in the vacated cells."""
    side = planes.shape[1]
    shifted = np.zeros_like(planes)
    if np.abs(shift_cells).max() < side:
        source = [slice(max(shift, 0), side + min(shift, 0)) for shift in shift_cells]
        target = [slice(max(shift, 0), side + min(shift, 0)) for shift in -shift_cells]
        shifted[:, *target] = planes[:, *source]
    return shifted


def _find_visible_cells(grid: Grid, cameras: Sequence[Camera]) -> Bool[np.ndarray, "x y"]:
    """Return the cells whose level ground projects into the image of one of the undistorted `cameras`."""
    is_visible = np.zeros(grid.shape, bool)
    for camera in cameras:
        image_from_ground = camera.intrinsics @ invert_pose(camera.base_from_camera)[:3, [0, 1, 3]]
        column, row, depth = (grid.evaluate_linear(*coefficients) for coefficients in image_from_ground)
        is_visible |= compute_visibility_mask((column, row), depth, (camera.width, camera.height))
    return is_visible


class RollingMapState(NamedTuple):
    """The state of `update_rolling_map`. The field names are part of an exported step's `state_*` names."""

    planes: Float[Array, "side side planes"]
    centre: Float[Array, "2"]
    """The robot's cell in the anchor frame."""
    world_from_anchor: Float[Array, "4 4"]
    """All zeros if the map is empty."""


def make_rolling_map_state(grid: Grid) -> RollingMapState:
    """Return the state of an empty map, which is all zeros."""
    side = 2 * _compute_buffer_radius(grid)
    return RollingMapState(jnp.zeros((side, side, PLANE_COUNT), jnp.float32), jnp.zeros(2), jnp.zeros((4, 4)))


def update_rolling_map(
    state: RollingMapState,
    maps: dict[str, Array],
    world_from_base: Float[Array, "4 4"],
    decay: Array,
    geometry: ObservationGeometry,
    grid: Grid,
) -> tuple[RollingMapState, dict[str, Array]]:
    """Return the next state and the fused `maps`, as `RollingMap.fuse_hyperframe` does, in JAX with 64-bit poses."""
    state, anchor_from_base = _recentre_state(state, world_from_base, grid)
    side = len(state.planes)
    cell_centres_m = grid.centres().astype(np.float32)
    rotation = anchor_from_base[:2, :2]
    position_cells = anchor_from_base[:2, 3] / grid.cell_m
    translation = apply_matrix(rotation, cell_centres_m[0, 0] / grid.cell_m) + position_cells - state.centre + side // 2

    fused_maps, update = _fuse_maps(
        maps,
        stored_planes=jnp.unstack(_warp_planes(state.planes, rotation, translation, grid.shape), axis=-1),
        cell_centres_m=cell_centres_m,
        anchor_z_row=jnp.unstack(anchor_from_base[2].astype(jnp.float32)),
        is_near_mover=_dilate_traced_mask(maps["occupancy"][0] > MIN_MOVER_PROBABILITY, MOVER_MARGIN_CELLS),
        is_in_view=_find_traced_visible_cells(grid, geometry),
        decay=decay,
    )

    (a, b), (c, d) = rotation
    inverse_rotation = jnp.array([[d, -b], [-c, a]]) / (a * d - b * c)
    inverse_translation = -apply_matrix(inverse_rotation, translation)
    planes = _warp_planes(jnp.stack(update, -1), inverse_rotation, inverse_translation, (side, side))
    retained_fraction, update_gain = _compute_blend_factors(
        state.planes[..., -1:], planes[..., -2:-1], planes[..., -1:], decay
    )
    return state._replace(planes=state.planes * retained_fraction + update_gain * planes[..., :-1]), maps | fused_maps


def compute_traced_relative_pose(
    world_from_a: Float[Array, "*n 4 4"], world_from_b: Float[Array, "4 4"]
) -> Float[Array, "*n 4 4"]:
    """Return `a_from_b`. The large world positions are subtracted before the rotation, to preserve precision."""
    centred_b = world_from_b[:3] - world_from_a[..., :3, :] * np.array([0, 0, 0, 1.0])
    upper_rows = (world_from_a[..., :3, :3, None] * centred_b[..., None, :]).sum(-3)
    return jnp.concatenate([upper_rows, world_from_a[..., 3:, :]], -2)


def _recentre_state(state: RollingMapState, world_from_base: Array, grid: Grid) -> tuple[RollingMapState, Array]:
    """Centre the buffer on the robot, or reset it if the anchor is invalid. Also return `anchor_from_base`."""
    is_anchor_valid = compute_traced_relative_pose(state.world_from_anchor, world_from_base)[2, 2] >= MIN_TILT_COSINE
    world_from_anchor = jnp.where(is_anchor_valid, state.world_from_anchor, world_from_base)
    anchor_from_base = compute_traced_relative_pose(world_from_anchor, world_from_base)
    centre = jnp.round(anchor_from_base[:2, 3] / grid.cell_m)

    side = len(state.planes)
    source_indices = np.arange(side) + (centre - state.centre)[:, None]
    rows, columns = source_indices.clip(0, side - 1).astype(jnp.int32)
    is_retained = (source_indices >= 0) & (source_indices < side) & is_anchor_valid
    planes = state.planes[rows][:, columns] * (is_retained[0, :, None] & is_retained[1])[..., None]
    return RollingMapState(planes, centre, world_from_anchor), anchor_from_base


def _warp_planes(planes: Array, rotation: Array, translation: Array, shape: tuple[int, int]) -> Array:
    """Resample `planes` to `shape`, reading the target cell `index` at `rotation @ index + translation`."""
    rows, columns = (jnp.arange(size, dtype=jnp.float32) for size in shape)
    rotation = rotation.astype(jnp.float32)
    positions = rows[:, None, None] * rotation[:, 0] + columns[:, None] * rotation[:, 1]
    return sample_bilinear(planes, positions + translation.astype(jnp.float32))


def _dilate_traced_mask(mask: Array, radius_cells: int) -> Array:
    row_count, column_count = mask.shape
    padded = jnp.pad(mask, radius_cells)
    offsets = range(2 * radius_cells + 1)
    shifted = [padded[row : row + row_count, column : column + column_count] for row in offsets for column in offsets]
    return jnp.stack(shifted).any(0)


def _find_traced_visible_cells(grid: Grid, geometry: ObservationGeometry) -> Bool[Array, "x y"]:
    """Return `_find_visible_cells` for a calibration that may be an input of the exported step."""
    ground_points = jnp.pad(grid.centres().astype(np.float32), ((0, 0), (0, 0), (0, 1)))
    is_visible = jnp.bool(False)
    cameras = zip(geometry.intrinsics, geometry.image_size, geometry.base_from_camera, strict=True)
    for intrinsics, (width, height), base_from_camera in cameras:
        projected = apply_matrix(intrinsics, apply_inverse_pose(base_from_camera, ground_points))
        column, row, depth = jnp.unstack(projected, axis=-1)
        is_visible |= compute_visibility_mask((column, row), depth, (width, height))
    return is_visible
