"""Scan preprocessing that the LiDAR teacher and the LiDAR forecaster share.

`remove_outliers` drops isolated returns. `segment_sweep` splits a scan into ground and non-ground points, and builds
its range image. `count_free_space_observations` finds mover candidates by comparing sweeps, and `compute_static_votes`
casts a sweep's rays into a BEV grid.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from jaxtyping import Bool, Float, Int, UInt16

from hyperframes_jax.geometry.camera import Camera
from hyperframes_jax.geometry.grid import Grid
from hyperframes_jax.geometry.poses import Pose, invert_pose, transform_points
from hyperframes_jax.geometry.rasters import CellMask, Votes, sum_values_by_cell
from hyperframes_jax.kernels.intrinsics import compiled
from hyperframes_jax.lidar.ground import compute_height_above_ground

Returns = Float[np.ndarray, "points 4"]
"""x, y and z in the base frame, and the height above the ground."""

# Range image: 45 degrees up and down, and a full rotation.
PIXEL_RAD = np.radians(0.4)
IMAGE_ROWS = 226
IMAGE_COLUMNS = 900
MAX_BEAM_GAP_ROWS = 7
"""Empty pixels are filled between beams that are up to this many rows away."""
MAX_VALID_RANGE_M = 1e4
FREE_SPACE_MARGIN_M = 0.3
FREE_SPACE_MARGIN_FRACTION = 0.01
"""The absolute and relative margins cover the errors of the ranges and the poses."""

# Outlier removal.
OUTLIER_VOXEL_M = 0.25
OUTLIER_RANGE_M = 20.0
"""Farther returns are never removed, because there a post may give a single return."""
OUTLIER_HEIGHT_M = 4.0

# Segmentation.
SWEEP_RANGE_M = 55.0
SWEEP_GRID = Grid((-SWEEP_RANGE_M, -SWEEP_RANGE_M), 0.2, (550, 550))
MIN_NON_GROUND_HEIGHT_M = 0.25
MAX_NON_GROUND_HEIGHT_M = 2.5
EXCLUSION_RADIUS_HEIGHTS = 1.5
"""Within this many LiDAR heights, returns may be on the robot, so they count as neither ground nor non-ground."""
MAX_EXCLUSION_RADIUS_M = 2.7
NON_GROUND_VOXEL_M = 0.12
GROUND_VOXEL_M = 0.2
HEIGHT_LAYER_M = 0.3
CAMERA_HALF_WIDTH = 0.6
"""Half the width of the region that `camera_points` covers, in image widths. It includes a margin of 0.1."""
REFERENCE_OFFSETS_S = np.array([-1.8, -1.2, -0.7, -0.4, -0.2, 0.2, 0.4, 0.7, 1.2, 1.8])
"""A sweep is compared with the sweeps nearest to these time offsets."""

# Static map.
MIN_OBSTACLE_LIDAR_FRACTION = 0.22
MIN_OBSTACLE_HEIGHT_M = 0.4
"""A return is an obstacle above this height, or above `MIN_OBSTACLE_LIDAR_FRACTION` of the LiDAR's height."""
MIN_OBSTACLE_CAMERA_FRACTION = 0.27
"""The camera teacher's lower limit for obstacles, as a fraction of the camera's height (of at most 1.65 m)."""
MAX_OBSTACLE_HEIGHT_M = 2.0
MAX_CLEARING_HEIGHT_M = 0.6
"""A ray marks the cells that it crosses below this height as free."""
HALF_WEIGHT_RANGE_M = 15.0
"""Votes at this range have half the weight of those at the LiDAR."""
TERRAIN_SIGMA_CELLS = 0.7
WIDE_TERRAIN_SIGMA_M = 2.5
WIDE_TERRAIN_WEIGHT = 0.05


@dataclass(frozen=True)
class RangeImage:
    """The distance up to which a scan observed free space, by elevation and azimuth."""

    free_range_m: Float[np.ndarray, "rows columns"]
    """The minimum range of the returns at and around each pixel, or 0 where there are none."""

    @classmethod
    def from_points(cls, points_lidar: Float[np.ndarray, "points 3"]) -> "RangeImage":
        """Build the range image of points that are relative to the LiDAR."""
        pixels, ranges_m = _project_to_range_image(points_lidar)
        nearest_m = np.full(IMAGE_ROWS * IMAGE_COLUMNS, np.inf, np.float32)
        np.minimum.at(nearest_m, pixels, ranges_m)
        nearest_m = nearest_m.reshape(IMAGE_ROWS, IMAGE_COLUMNS)
        nearest_m = np.minimum(nearest_m, np.minimum(np.roll(nearest_m, 1, 1), np.roll(nearest_m, -1, 1)))
        lower_beam_m = _fill_forward(nearest_m)
        upper_beam_m = _fill_forward(nearest_m[::-1])[::-1]
        filled_m = np.where(np.isfinite(lower_beam_m + upper_beam_m), np.minimum(lower_beam_m, upper_beam_m), np.inf)
        free_range_m = cv2.erode(filled_m, np.ones((3, 1), np.uint8))
        return cls(np.where(free_range_m < MAX_VALID_RANGE_M, free_range_m, 0).astype(np.float16))

    def is_free_space(
        self, points_lidar: Float[np.ndarray, "points 3"], margin_m: float = FREE_SPACE_MARGIN_M
    ) -> Bool[np.ndarray, " points"]:
        """Whether the scan's rays passed each of `points_lidar` by more than `margin_m` plus 1% of its range."""
        pixels, ranges_m = _project_to_range_image(points_lidar)
        return self.free_range_m.ravel()[pixels] > ranges_m * (1 + FREE_SPACE_MARGIN_FRACTION) + margin_m


def _project_to_range_image(points: Float[np.ndarray, "points 3"]) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat pixel index and the range of each point."""
    x, y, z = np.ascontiguousarray(points.T, np.float32)
    horizontal_m = np.sqrt(x * x + y * y)
    pixels_per_rad = np.float32(1 / PIXEL_RAD)
    rows = (np.arctan2(z, horizontal_m) * pixels_per_rad + IMAGE_ROWS / 2).clip(0, IMAGE_ROWS - 1).astype(np.int32)
    columns = (np.arctan2(y, x) * pixels_per_rad + IMAGE_COLUMNS / 2).clip(0, IMAGE_COLUMNS - 1).astype(np.int32)
    return rows * IMAGE_COLUMNS + columns, np.sqrt(horizontal_m * horizontal_m + z * z)


def _fill_forward(ranges_m: Float[np.ndarray, "rows columns"]) -> Float[np.ndarray, "rows columns"]:
    """Fill each infinite pixel with the last finite range in its column, if that is within `MAX_BEAM_GAP_ROWS`."""
    rows = np.arange(IMAGE_ROWS, dtype=np.int16)[:, None]
    source_rows = np.maximum.accumulate(np.where(np.isfinite(ranges_m), rows, 0), 0)
    return np.where(rows - source_rows <= MAX_BEAM_GAP_ROWS, np.take_along_axis(ranges_m, source_rows, 0), np.inf)


def remove_outliers(scan: Float[np.ndarray, "points columns"]) -> Float[np.ndarray, "inliers columns"]:
    """Remove returns that have no other return in their voxel or its 26 neighbours, such as those of dust and rain."""
    side_voxels = round(2 * OUTLIER_RANGE_M / OUTLIER_VOXEL_M) + 2
    height_voxels = round(2 * OUTLIER_HEIGHT_M / OUTLIER_VOXEL_M) + 2
    counts = np.zeros((side_voxels, side_voxels, height_voxels), np.uint8)
    return scan.compress(_find_inliers(scan, counts), 0)


@compiled
def _find_inliers(scan: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the mask of non-isolated returns. `counts` is a zeroed voxel grid with one voxel of padding."""
    is_inlier = np.ones(len(scan), np.bool_)
    for is_counting_pass in (True, False):
        for row in range(len(scan)):
            x, y, z = scan[row, 0], scan[row, 1], scan[row, 2]
            if x * x + y * y < OUTLIER_RANGE_M**2 and abs(z) < OUTLIER_HEIGHT_M:
                i = int((x + OUTLIER_RANGE_M) / OUTLIER_VOXEL_M)
                j = int((y + OUTLIER_RANGE_M) / OUTLIER_VOXEL_M)
                k = int((z + OUTLIER_HEIGHT_M) / OUTLIER_VOXEL_M)
                if is_counting_pass:
                    counts[i + 1, j + 1, k + 1] = min(counts[i + 1, j + 1, k + 1] + 1, 2)
                elif counts[i + 1, j + 1, k + 1] == 1:
                    is_inlier[row] = counts[i : i + 3, j : j + 3, k : k + 3].sum() > 1
    return is_inlier


@dataclass(frozen=True)
class SegmentedSweep:
    """One scan in the base frame, split into ground and non-ground points."""

    time_s: float
    world_from_base: Pose
    lidar_position: Float[np.ndarray, "3"]
    """In the base frame."""
    range_image: RangeImage
    """Centred on `lidar_position`, with the axes of the base frame."""
    height_layers: UInt16[np.ndarray, "x y"]
    """For each cell of `SWEEP_GRID`, a bit mask of the height layers that contain or adjoin a non-ground point."""
    non_ground_points: Returns
    """Downsampled to `NON_GROUND_VOXEL_M`."""
    ground_points: Returns
    """Downsampled to `GROUND_VOXEL_M`."""
    camera_points: Returns
    """All returns that may be in a camera's field of view."""
    excluded_points: Returns
    """The non-ground returns within the exclusion radius, downsampled. Their cells are not observed to be free."""


def segment_sweep(
    scan: Float[np.ndarray, "points 4"],
    lidar_position: Float[np.ndarray, "3"],
    time_s: float,
    world_from_base: Pose,
    cameras: Sequence[Camera] = (),
) -> SegmentedSweep:
    """Split `scan`, which is deskewed and in the base frame, by the height of its points above the local ground."""
    distances_m = np.hypot(scan[:, 0] - lidar_position[0], scan[:, 1] - lidar_position[1])
    is_outside_robot = distances_m > compute_exclusion_radius(lidar_position)
    # Within the exclusion radius, z serves as the height above the ground.
    excluded = scan[~is_outside_robot & _is_non_ground(scan[:, 2])][:, [0, 1, 2, 2]]

    returns = scan[is_outside_robot & (distances_m < SWEEP_RANGE_M) & (np.abs(scan[:, 2]) < SWEEP_RANGE_M)]
    heights_m = compute_height_above_ground(returns[:, :3])
    returns[:, 3] = heights_m
    non_ground = downsample_returns(returns[_is_non_ground(heights_m)], NON_GROUND_VOXEL_M)
    return SegmentedSweep(
        time_s=time_s,
        world_from_base=world_from_base,
        lidar_position=lidar_position,
        range_image=RangeImage.from_points(scan[:, :3] - lidar_position),
        height_layers=_rasterise_height_layers(non_ground),
        non_ground_points=non_ground,
        ground_points=downsample_returns(returns[np.abs(heights_m) <= MIN_NON_GROUND_HEIGHT_M], GROUND_VOXEL_M),
        camera_points=returns[_is_in_camera_view(returns, cameras)],
        excluded_points=downsample_returns(excluded, NON_GROUND_VOXEL_M),
    )


def compute_exclusion_radius(lidar_position: Float[np.ndarray, "3"]) -> float:
    """Return the horizontal distance from the LiDAR within which returns may be on the robot."""
    return min(EXCLUSION_RADIUS_HEIGHTS * lidar_position[2], MAX_EXCLUSION_RADIUS_M)


def downsample_returns(returns: Returns, voxel_m: float) -> Returns:
    """Keep the first of `returns` in each voxel of side `voxel_m`."""
    i, j, k = ((returns[:, :3] + 2 * SWEEP_RANGE_M) / voxel_m).astype(np.int64).T
    _, first_indices = np.unique(i << 40 | j << 20 | k, return_index=True)
    return returns[first_indices]


def _is_non_ground(heights_m: Float[np.ndarray, " points"]) -> Bool[np.ndarray, " points"]:
    return (heights_m > MIN_NON_GROUND_HEIGHT_M) & (heights_m < MAX_NON_GROUND_HEIGHT_M)


def _is_in_camera_view(returns: Returns, cameras: Sequence[Camera]) -> Bool[np.ndarray, " points"]:
    """Whether each return is within the padded horizontal field of view of any of `cameras`."""
    is_in_view = np.zeros(len(returns), bool)
    for camera in cameras:
        camera_from_base = invert_pose(camera.base_from_camera).astype(np.float32)
        x, _, z = transform_points(camera_from_base, returns[:, :3]).T
        is_in_view |= np.abs(x) < CAMERA_HALF_WIDTH * z * camera.width / camera.intrinsics[0, 0]
    return is_in_view


def _compute_layer_bits(returns: Returns) -> UInt16[np.ndarray, " points"]:
    """Return the bit of each return's height layer. Bit 0 is padding below the lowest layer."""
    return 2 << (returns[:, 3] / HEIGHT_LAYER_M).astype(np.uint16)


def _rasterise_height_layers(non_ground: Returns) -> UInt16[np.ndarray, "x y"]:
    """Return `SegmentedSweep.height_layers`: the occupied voxels, dilated by one voxel along each axis."""
    layers = np.zeros(SWEEP_GRID.shape, np.uint16)
    bits = _compute_layer_bits(non_ground)
    cells, _ = SWEEP_GRID.cells_of(non_ground[:, :2])
    np.bitwise_or.at(layers, tuple(cells.T), bits | bits << 1 | bits >> 1)
    for axis in (0, 1):
        layers |= np.roll(layers, 1, axis) | np.roll(layers, -1, axis)
    return layers


def count_free_space_observations(sweeps: Sequence[SegmentedSweep], index: int) -> Int[np.ndarray, " points"]:
    """For each non-ground point of `sweeps[index]`, count the other sweeps that observed free space at its position.

    A sweep with a return nearby does not count, because rays pass through glass and foliage, and miss dark surfaces.
    """
    sweep = sweeps[index]
    times_s = np.array([other.time_s for other in sweeps])
    reference_indices = np.unique(np.abs(times_s[:, None] - sweep.time_s - REFERENCE_OFFSETS_S).argmin(0))
    layer_bits = _compute_layer_bits(sweep.non_ground_points)
    counts = np.zeros(len(sweep.non_ground_points), np.int8)
    for reference_index in reference_indices[reference_indices != index]:
        reference = sweeps[reference_index]
        reference_from_base = (invert_pose(reference.world_from_base) @ sweep.world_from_base).astype(np.float32)
        points = transform_points(reference_from_base, sweep.non_ground_points[:, :3])
        cells, _ = SWEEP_GRID.cells_of(points[:, :2])
        is_unmatched = (reference.height_layers[*cells.T] & layer_bits) == 0
        counts[is_unmatched] += reference.range_image.is_free_space(points[is_unmatched] - reference.lidar_position)
    return counts


def compute_static_votes(sweep: SegmentedSweep, is_static: Bool[np.ndarray, " points"], grid: Grid) -> Votes:
    """Return the votes of `sweep` for free ground, obstacles and terrain height in `grid`, weighted by range.

    Only the non-ground points selected by `is_static` vote for obstacles. The others merely prevent free votes.
    """
    non_ground = sweep.non_ground_points
    is_obstacle = is_obstacle_height(non_ground, sweep)
    is_hit = mark_occupied_cells(grid, non_ground[is_static & is_obstacle])
    is_free = _find_traversed_cells(sweep, grid) & ~mark_occupied_cells(grid, non_ground[is_obstacle])

    lidar_x, lidar_y, _ = sweep.lidar_position
    ranges_m = np.hypot(grid.evaluate_linear(1, 0, -lidar_x), grid.evaluate_linear(0, 1, -lidar_y))
    weights = 1 / (1 + (ranges_m / HALF_WEIGHT_RANGE_M) ** 2)
    votes = [
        is_free * weights,
        is_hit * weights,
        _estimate_terrain_height(sweep, grid) * is_free * weights,
        is_free + np.float32(2) * is_hit,
    ]
    return np.dstack(votes).astype(np.float32, copy=False)


def is_obstacle_height(returns: Returns, sweep: SegmentedSweep) -> Bool[np.ndarray, " points"]:
    """Whether each of `returns` is at the height of an obstacle, given the height of the LiDAR of `sweep`."""
    min_height_m = min(MIN_OBSTACLE_LIDAR_FRACTION * sweep.lidar_position[2], MIN_OBSTACLE_HEIGHT_M)
    return (returns[:, 3] > min_height_m) & (returns[:, 3] < MAX_OBSTACLE_HEIGHT_M)


def mark_occupied_cells(grid: Grid, points: np.ndarray) -> CellMask:
    """Return the mask of the cells of `grid` that contain one of `points`."""
    cells, is_inside = grid.cells_of(points[:, :2])
    is_occupied = np.zeros(grid.shape, bool)
    is_occupied[*cells[is_inside].T] = True
    return is_occupied


def _estimate_terrain_height(sweep: SegmentedSweep, grid: Grid) -> Float[np.ndarray, "x y"]:
    """Interpolate the z of the ground points by normalised convolution, with a wider kernel where they are sparse."""
    coarse_grid = Grid(grid.origin_m, 2 * grid.cell_m, (-(-grid.shape[0] // 2), -(-grid.shape[1] // 2)))

    def sum_smoothly(values: np.ndarray | float) -> np.ndarray:
        sums = sum_values_by_cell(coarse_grid, sweep.ground_points, values, TERRAIN_SIGMA_CELLS)
        return sums + WIDE_TERRAIN_WEIGHT * cv2.GaussianBlur(sums, (0, 0), WIDE_TERRAIN_SIGMA_M / coarse_grid.cell_m)

    heights_m = sum_smoothly(sweep.ground_points[:, 2]) / (sum_smoothly(1.0) + 1e-9)
    return cv2.resize(heights_m, None, fx=2, fy=2)[: grid.shape[0], : grid.shape[1]]


def _find_traversed_cells(sweep: SegmentedSweep, grid: Grid) -> CellMask:
    """Return the mask of the cells that a ray of `sweep` crosses below `MAX_CLEARING_HEIGHT_M`."""
    low_points = sweep.non_ground_points[sweep.non_ground_points[:, 3] < MAX_CLEARING_HEIGHT_M]
    endpoints = np.concatenate([sweep.ground_points, low_points])
    origin_m = np.array(grid.origin_m, np.float32)
    lidar_xy = (sweep.lidar_position[:2] - origin_m) / grid.cell_m
    endpoints_xy = (endpoints[:, :2] - origin_m) / grid.cell_m
    is_traversed = np.zeros(grid.shape, bool)
    _cast_rays(lidar_xy, max(sweep.lidar_position[2], 1e-3), endpoints_xy, endpoints[:, 3].copy(), is_traversed)
    return is_traversed


@compiled
def _cast_rays(
    lidar_xy: np.ndarray,
    lidar_height_m: float,
    endpoints_xy: np.ndarray,
    endpoint_heights_m: np.ndarray,
    is_traversed: CellMask,
) -> None:
    """Mark cells from each endpoint towards the LiDAR, until the ray is too high. Positions are in cells."""
    for ray in range(len(endpoints_xy)):
        dx = lidar_xy[0] - endpoints_xy[ray, 0]
        dy = lidar_xy[1] - endpoints_xy[ray, 1]
        if lidar_height_m <= MAX_CLEARING_HEIGHT_M:
            low_fraction = 1.0
        else:
            endpoint_height_m = endpoint_heights_m[ray]
            low_fraction = (MAX_CLEARING_HEIGHT_M - endpoint_height_m) / (lidar_height_m - endpoint_height_m)
        length = max(abs(dx), abs(dy), 1.0)
        for step in range(int(low_fraction * length) + 1):
            x = endpoints_xy[ray, 0] + step * dx / length
            y = endpoints_xy[ray, 1] + step * dy / length
            if 0 <= x < is_traversed.shape[0] and 0 <= y < is_traversed.shape[1]:
                is_traversed[np.uint32(x), np.uint32(y)] = True
