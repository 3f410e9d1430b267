"""Frustum grids: the LiDAR returns behind a 2D box, binned into 16 range layers of 64 x 64 cells.

The grids are sparse: only occupied cells are stored. Positions are relative to the camera, along the axes of the base
frame. This module does not import JAX.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy import float32

from hyperframes_jax.geometry.camera import MIN_VISIBLE_DEPTH_M, Camera
from hyperframes_jax.kernels.intrinsics import compiled

LAYER_COUNT = 16
SIDE_CELLS = 64
CELL_COUNT = LAYER_COUNT * SIDE_CELLS * SIDE_CELLS
MAX_RANGE_M = 120.0
RANGE_OFFSET_M = 5.0
"""Layers are uniform in `log(range + RANGE_OFFSET_M)`, so the first is 1.1 m deep and the last 23 m."""
LAYERS_PER_LOG_RANGE = LAYER_COUNT / math.log1p(MAX_RANGE_M / RANGE_OFFSET_M)
ENLARGEMENT = 0.075
"""The fraction by which a 2D box's width and height are enlarged."""

MOMENT_COUNT = 7
COUNT, X, Y, Z, RANGE_VARIANCE, INTENSITY, INTENSITY_VARIANCE = range(MOMENT_COUNT)
CHANNEL_COUNT = MOMENT_COUNT + 3
"""The moments are followed by the mean offset of the returns from the cell's centre, in layers, rows and columns."""
EMPTY = -1

_FEATURE_COUNT = 6
_INTENSITY_FEATURE, _LAYER_FEATURE, _DEPTH_FEATURE = range(3, _FEATURE_COUNT)
"""A projected return has x, y, z, its intensity, its fractional layer index, and its depth within that layer."""
_DEPTH_SUM = CHANNEL_COUNT
_SUM_COUNT = CHANNEL_COUNT + 1
"""A cell accumulates one sum per channel, and the sum of its returns' depths."""
_BLOCK_CELLS = 16
"""Occupancy is also tracked per block of this many cells, so that empty blocks are skipped."""
_INDEX_EPSILON = 1e-4


class Frustums(NamedTuple):
    """The input of the frustum network."""

    cells: Float[Any, "*boxes cells 10"]
    index: Int[Any, "*boxes cells"]
    """Each cell's index in the flattened `[layer, row, column]` grid, or `EMPTY` for padding."""
    corners: Float[Any, "*boxes 4"]
    """The left, top, right and bottom of the 2D box, before enlargement."""
    projection: Float[Any, "*boxes 3 3"]
    """The matrix of `compute_projection`."""
    image_size: Float[Any, "*boxes 2"]


@dataclass(frozen=True, eq=False)
class FrustumGrids:
    """The occupied cells of several boxes' grids, concatenated."""

    cells: Float[np.ndarray, "cells 10"]
    index: Int[np.ndarray, " cells"]
    """Each cell's index in the flattened `[layer, row, column]` grid of its box."""
    starts: Int[np.ndarray, " boxes+1"]
    """The rows of box `i` are `starts[i]` to `starts[i + 1]`."""

    @property
    def empty_fractions(self) -> Float[np.ndarray, " boxes"]:
        """The fraction of each grid's cells that have no return."""
        return 1 - np.diff(self.starts) / CELL_COUNT

    def dense(self, box_index: int) -> tuple[Float[np.ndarray, "16 64 64 10"], Bool[np.ndarray, "16 64 64"]]:
        """Return the dense grid of one box, and the mask of its occupied cells."""
        rows = slice(*self.starts[box_index : box_index + 2])
        grid = np.zeros((CELL_COUNT, CHANNEL_COUNT), float32)
        grid[self.index[rows]] = self.cells[rows]
        grid = grid.reshape(LAYER_COUNT, SIDE_CELLS, SIDE_CELLS, CHANNEL_COUNT)
        return grid, grid[..., COUNT] > 0

    def subsample_cells(
        self, max_count: int
    ) -> tuple[Float[np.ndarray, "boxes max_count 10"], Int[np.ndarray, "boxes max_count"]]:
        """Return up to `max_count` evenly spaced cells of each box and their indices, padded with `EMPTY`."""
        counts = np.diff(self.starts)[:, None]
        ranks = (np.arange(1, max_count + 1) * np.maximum(counts, max_count) - 1) // max_count
        is_valid = ranks < counts
        rows = (self.starts[:-1, None] + ranks)[is_valid]
        cells = np.zeros((*is_valid.shape, CHANNEL_COUNT), float32)
        cells[is_valid] = self.cells[rows]
        index = np.full(is_valid.shape, EMPTY, np.int32)
        index[is_valid] = self.index[rows]
        return cells, index


def enlarge_boxes(corners: Any, fraction: Any = ENLARGEMENT) -> Any:
    """Enlarge 2D boxes about their centres by `fraction` of their size. `corners` is a NumPy or JAX array."""
    return corners + (corners - corners[..., [2, 3, 0, 1]]) * fraction / 2


def compute_projection(camera: Camera) -> Float[np.ndarray, "3 3"]:
    """Return the matrix from positions relative to `camera`, in the base's axes, to homogeneous undistorted pixels."""
    return (camera.to_pinhole().intrinsics @ camera.base_from_camera[:3, :3].T).astype(float32)


def build_frustum_grids(
    scan: Float[np.ndarray, "points 4"],
    camera: Camera,
    corners: Float[np.ndarray, "boxes 4"],
    enlargement: float = ENLARGEMENT,
) -> FrustumGrids:
    """Bin `scan`, which is in the base frame, into a grid per box of `corners`, which are in undistorted pixels.

    Intensities are clipped to the range 0 to 1.
    """
    boxes = enlarge_boxes(np.asarray(corners, float32).reshape(-1, 4), enlargement).astype(float32, order="C")
    bounds = np.r_[boxes[:, :2].min(0, initial=np.inf), boxes[:, 2:].max(0, initial=-np.inf)].astype(float32)
    camera_position = camera.base_from_camera[:3, 3].astype(float32)
    points = np.ascontiguousarray(scan, float32)
    pixels_u, pixels_v, features = _project_returns(points, camera_position, compute_projection(camera), bounds)
    return FrustumGrids(*_bin_returns(pixels_u, pixels_v, features, boxes))


@compiled
def _project_returns(
    scan: np.ndarray, camera_position: np.ndarray, projection: np.ndarray, bounds: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return the pixel coordinates and the features of the returns that project into the 2D box `bounds`."""
    pixels_u = np.empty(len(scan), float32)
    pixels_v = np.empty(len(scan), float32)
    features = np.empty((len(scan), _FEATURE_COUNT), float32)
    count = 0
    p00, p01, p02 = projection[0]
    p10, p11, p12 = projection[1]
    p20, p21, p22 = projection[2]
    layer_starts_m = (RANGE_OFFSET_M * (np.exp(np.arange(LAYER_COUNT + 1) / LAYERS_PER_LOG_RANGE) - 1)).astype(float32)
    for point in range(len(scan)):
        x = scan[point, 0] - camera_position[0]
        y = scan[point, 1] - camera_position[1]
        z = scan[point, 2] - camera_position[2]
        depth_m = p20 * x + p21 * y + p22 * z
        u = (p00 * x + p01 * y + p02 * z) / depth_m
        v = (p10 * x + p11 * y + p12 * z) / depth_m
        range_m = np.sqrt(x * x + y * y + z * z)
        is_in_bounds = (u >= bounds[0]) & (u < bounds[2]) & (v >= bounds[1]) & (v < bounds[3])
        if (depth_m > MIN_VISIBLE_DEPTH_M) & is_in_bounds & (range_m < MAX_RANGE_M):
            log_range = np.log(float32(1) + range_m / float32(RANGE_OFFSET_M))
            layer = min(log_range * float32(LAYERS_PER_LOG_RANGE), float32(LAYER_COUNT - _INDEX_EPSILON))
            intensity = min(scan[point, 3], float32(1)) if scan[point, 3] > 0 else float32(0)
            values = x, y, z, intensity, layer, range_m - layer_starts_m[int(layer)]
            for feature in range(_FEATURE_COUNT):
                features[count, feature] = values[feature]
            pixels_u[count] = u
            pixels_v[count] = v
            count += 1
    return pixels_u[:count], pixels_v[:count], features[:count]


@compiled
def _bin_returns(
    pixels_u: np.ndarray, pixels_v: np.ndarray, features: np.ndarray, boxes: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return the fields of `FrustumGrids` for the projected returns."""
    capacity = 0
    for left, top, right, bottom in boxes:
        inside_count = 0
        for point in range(len(pixels_u)):
            u = pixels_u[point]
            v = pixels_v[point]
            inside_count += (u >= left) & (u < right) & (v >= top) & (v < bottom)
        capacity += min(inside_count, CELL_COUNT)
    cells = np.empty((capacity, CHANNEL_COUNT), float32)
    index = np.empty(capacity, np.int32)
    starts = np.zeros(len(boxes) + 1, np.int64)

    sums = np.empty((min(capacity, CELL_COUNT), _SUM_COUNT), float32)
    slots = np.full(CELL_COUNT, EMPTY, np.int32)
    occupied_blocks = np.zeros(CELL_COUNT // _BLOCK_CELLS, np.bool_)
    for box in range(len(boxes)):
        _accumulate_cells(pixels_u, pixels_v, features, boxes[box], sums, slots, occupied_blocks)
        starts[box + 1] = _flush_cells(sums, slots, occupied_blocks, cells, index, starts[box])
    return cells[: starts[-1]], index[: starts[-1]], starts


@compiled
def _accumulate_cells(
    pixels_u: np.ndarray,
    pixels_v: np.ndarray,
    features: np.ndarray,
    box: np.ndarray,
    sums: np.ndarray,
    slots: np.ndarray,
    occupied_blocks: np.ndarray,
) -> None:
    """Add each return within `box` to `sums[slots[cell]]`, and assign a slot to a cell at its first return."""
    left, top, right, bottom = box
    slot_count = 0
    columns_per_pixel = float32(SIDE_CELLS) / (right - left)
    rows_per_pixel = float32(SIDE_CELLS) / (bottom - top)
    for point in range(len(pixels_u)):
        u = pixels_u[point]
        v = pixels_v[point]
        if (u >= left) & (u < right) & (v >= top) & (v < bottom):
            layer = features[point, _LAYER_FEATURE]
            intensity = features[point, _INTENSITY_FEATURE]
            depth = features[point, _DEPTH_FEATURE]
            row = min((v - top) * rows_per_pixel, float32(SIDE_CELLS - _INDEX_EPSILON))
            column = min((u - left) * columns_per_pixel, float32(SIDE_CELLS - _INDEX_EPSILON))
            cell = (int(layer) * SIDE_CELLS + int(row)) * SIDE_CELLS + int(column)
            if slots[cell] == EMPTY:
                slots[cell] = slot_count
                sums[slot_count] = 0
                occupied_blocks[cell // _BLOCK_CELLS] = True
                slot_count += 1
            x, y, z = features[point, 0], features[point, 1], features[point, 2]
            offsets = layer - np.floor(layer), row - np.floor(row), column - np.floor(column)
            terms = (float32(1), x, y, z, depth**2, intensity, intensity**2, *offsets, depth)
            for term in range(_SUM_COUNT):
                sums[slots[cell], term] += terms[term]


@compiled
def _flush_cells(
    sums: np.ndarray, slots: np.ndarray, occupied_blocks: np.ndarray, cells: np.ndarray, index: np.ndarray, row: int
) -> int:
    """Write the moments of the occupied cells in index order, from `row` on, and return the next free row.

    `slots` and `occupied_blocks` are cleared for the next box.
    """
    for block in np.flatnonzero(occupied_blocks):
        occupied_blocks[block] = False
        for cell in range(_BLOCK_CELLS * block, _BLOCK_CELLS * block + _BLOCK_CELLS):
            slot = slots[cell]
            if slot != EMPTY:
                inverse_count = float32(1) / sums[slot, COUNT]
                for channel in range(1, CHANNEL_COUNT):
                    centre = float32(0.5 if channel >= MOMENT_COUNT else 0)
                    cells[row, channel] = sums[slot, channel] * inverse_count - centre
                cells[row, COUNT] = sums[slot, COUNT]
                index[row] = cell
                slots[cell] = EMPTY
                mean_depth = sums[slot, _DEPTH_SUM] * inverse_count
                cells[row, RANGE_VARIANCE] = max(cells[row, RANGE_VARIANCE] - mean_depth**2, 0)
                cells[row, INTENSITY_VARIANCE] = max(cells[row, INTENSITY_VARIANCE] - cells[row, INTENSITY] ** 2, 0)
                row += 1
    return row
