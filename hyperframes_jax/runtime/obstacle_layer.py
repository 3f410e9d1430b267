"""Constrain the LiDAR network's map by geometry: measured obstacles block, and unmeasured ground is not known.

The network's input omits the returns nearest to the LiDAR and everything lower than 0.25 m. This layer has no weights
and reads all returns, except those on the robot itself. As in a Nav2 obstacle layer, returns mark obstacles and only
later rays clear them.
"""

from collections import deque
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Bool, Float, Int

from hyperframes_jax.datatypes.hyperframe import Hyperframe
from hyperframes_jax.geometry.grid import Grid
from hyperframes_jax.geometry.poses import Pose, compute_yaw, invert_pose, transform_points
from hyperframes_jax.geometry.rasters import dilate_mask
from hyperframes_jax.lidar.ground import compute_height_above_ground
from hyperframes_jax.lidar.preprocessing import (
    MAX_OBSTACLE_HEIGHT_M,
    MIN_NON_GROUND_HEIGHT_M,
    Returns,
    SegmentedSweep,
    compute_exclusion_radius,
    is_obstacle_height,
    mark_occupied_cells,
)
from hyperframes_jax.planning.robot import Robot

FOOTPRINT_TOLERANCE_M = 0.02
"""Range noise, by which a return on the robot may lie outside its footprint."""
CLUSTER_CELL_M = 0.1
MAST_RADIUS_M = 0.28
"""A cluster that lies entirely within this radius of the LiDAR is its mast or housing."""
DECK_RADIUS_M = 0.6
MAX_DECK_THICKNESS_M = 0.05
"""A level cluster within `DECK_RADIUS_M`, below the LiDAR and above half its height, is the robot's deck."""
MAX_DECK_RESULTANT = 0.85
"""A deck lies around the LiDAR, unlike a box beside it: the mean of its unit bearings is shorter (a 110-degree arc)."""
MIN_ROOF_MOUNT_HEIGHT_M = 1.5
ROOF_RADIUS_M = 2.7
MIN_BONNET_HEIGHT_M = 0.7
MIN_DEPTH_BELOW_LIDAR_M = 0.35
MAX_STRAY_FRACTION = 4e-4
"""Around a LiDAR on a car's roof, a cluster with at most this fraction of the scan is a stray return from the car.

KITTI's roof rack and bonnet give clusters of up to 27 returns in 120,000, some of them 0.7 m outside the footprint.
"""

NEAR_RANGE_M = 10.0
"""Within this range, low obstacles are detected and obstacle points are stored."""
MIN_RANGE_M = 0.05
"""Drivers report a ray with no return as a point at the LiDAR's origin."""
MIN_OBSTACLE_HEIGHT_M = 0.15
MIN_OBSTACLE_HEIGHT_LOW_MOUNT_M = 0.1
"""The threshold is half the LiDAR's height, within these bounds."""
LIDAR_CLEARANCE_M = 0.2
"""An overhang blocks if it is lower than `MAX_OBSTACLE_HEIGHT_M`, or than this distance above the LiDAR."""
MAX_OBSERVING_RAY_HEIGHT_M = 0.3
"""Ground is observed from the range at which a ray first descends below this height."""
SECTOR_COUNT = 120
MIN_SECTOR_RETURNS = 5
"""A sector that has once had this many ground returns is in the field of view, and is blocked if it has no return."""
MAX_BLOCKED_FRACTION = 0.6
RANGE_TOLERANCE_M = 1.0
"""A cell up to this far beyond its sector's farthest return may be observed."""
POINT_CELL_M = 0.1
STORED_ELEVATION_RAD = np.radians(-5)
"""Each cell stores the return nearest to this elevation: it stays in view, and has ground behind it to clear it."""
CLEARING_MARGIN_M = 0.1
HORIZON_ELEVATION_RAD = np.radians(-2)
MIN_RELIABLE_RANGE_M = 1.0
POINT_TIMEOUT_S = 1.0
"""Rays above `HORIZON_ELEVATION_RAD` may have no return, so a point there expires if in view and not measured."""
MAX_KEYFRAMES = 64
KEYFRAME_DISTANCE_M = 0.25
KEYFRAME_ROTATION_RAD = 0.2
"""A scan's observed ranges are stored each time the robot has moved or rotated this far."""
OBSTACLE_PROBABILITY = 0.95

CellMask = Bool[np.ndarray, "x y"]
TimedPoints = Float[np.ndarray, "n 4"]
"""x, y and z in the base frame, and the age in seconds."""


def find_self_returns(
    points: Float[np.ndarray, "n 3"], lidar_position: Float[np.ndarray, "3"], scan_size: int, robot: Robot | None
) -> Bool[np.ndarray, " n"]:
    """Return which of the non-ground `points`, in the base frame, are on the robot.

    With `robot`, these are the points in its footprint. Without it, only clusters that fit a mast or a deck are.
    Stray returns around a roof mount are filtered in both cases. `scan_size` is the point count of the whole scan.
    """
    offsets = points - lidar_position
    range_m = np.hypot(offsets[:, 0], offsets[:, 1])
    lidar_height_m = lidar_position[2]
    is_self = np.zeros(len(points), bool) if robot is None else is_in_footprint(points, robot)
    # The margin includes enough of a larger cluster to show that it extends past ROOF_RADIUS_M.
    radius_m = ROOF_RADIUS_M + 3 * CLUSTER_CELL_M
    indices = np.flatnonzero(~is_self & (range_m < radius_m))
    labels = _label_clusters(offsets[indices, :2], radius_m)
    max_range_m = _compute_cluster_maximum(range_m[indices], labels)
    top_m = _compute_cluster_maximum(points[indices, 2], labels)
    bottom_m = -_compute_cluster_maximum(-points[indices, 2], labels)

    is_stray = (np.bincount(labels)[labels] <= MAX_STRAY_FRACTION * scan_size) & (max_range_m < ROOF_RADIUS_M)
    is_stray &= (bottom_m > MIN_BONNET_HEIGHT_M) & (top_m < lidar_height_m - MIN_DEPTH_BELOW_LIDAR_M)
    is_self[indices] = is_stray & (lidar_height_m > MIN_ROOF_MOUNT_HEIGHT_M)
    if robot is None:
        is_deck = (max_range_m < DECK_RADIUS_M) & (top_m - bottom_m < MAX_DECK_THICKNESS_M)
        is_deck &= (top_m < lidar_height_m) & (bottom_m > lidar_height_m / 2)
        bearings = offsets[indices[is_deck], :2] / range_m[indices[is_deck], None]
        is_deck &= np.linalg.norm(bearings.sum(0)) < MAX_DECK_RESULTANT * len(bearings)
        is_self[indices] |= is_deck | (max_range_m < MAST_RADIUS_M)
    return is_self


def is_in_footprint(points: Float[np.ndarray, "n columns"], robot: Robot) -> Bool[np.ndarray, " n"]:
    """Return which `points` lie in the footprint of `robot`, enlarged by `FOOTPRINT_TOLERANCE_M`."""
    within_length = np.abs(points[:, 0] - robot.centre_m) < robot.length_m / 2 + FOOTPRINT_TOLERANCE_M
    return within_length & (np.abs(points[:, 1]) < robot.width_m / 2 + FOOTPRINT_TOLERANCE_M)


def _label_clusters(offsets_xy: Float[np.ndarray, "n 2"], radius_m: float) -> Int[np.ndarray, " n"]:
    """Label the 8-connected components of the cells that hold a point. All offsets are within `radius_m`."""
    cells = ((offsets_xy + radius_m) / CLUSTER_CELL_M).astype(int)
    image = np.zeros((int(2 * radius_m / CLUSTER_CELL_M) + 2,) * 2, np.uint8)
    image[*cells.T] = 1
    return cv2.connectedComponents(image)[1][*cells.T]


def _compute_cluster_maximum(values: Float[np.ndarray, " n"], labels: Int[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
    """Return, for each point, the maximum of `values` over its cluster."""
    maxima = np.full(labels.max(initial=0) + 1, -np.inf, values.dtype)
    np.maximum.at(maxima, labels, values)
    return maxima[labels]


class ScanMeasurement(NamedTuple):
    """The obstacles and the observed ground of one scan. The sectors divide the bearings around the LiDAR evenly."""

    sweep: SegmentedSweep
    obstacle_points: Float[np.ndarray, "n 3"]
    """Within `NEAR_RANGE_M`."""
    observed_ranges_m: Float[np.ndarray, "2 sectors"]
    """The nearest and the farthest range at which ground is observed."""
    blocked_sectors: Bool[np.ndarray, " sectors"]
    is_mostly_blocked: bool


class ObstacleLayer:
    """Stores measured obstacles and observed ground. Call `measure_scan`, then `constrain_hyperframe`, on each scan."""

    def __init__(self, grid: Grid, lidar_position: Float[np.ndarray, "3"], robot: Robot | None) -> None:
        self._grid = grid
        self._lidar_position = lidar_position
        self._robot = robot
        self._cell_ranges_m, self._cell_sectors = self._compute_cell_sectors(grid.centres())
        self._sectors_in_view = np.zeros(SECTOR_COUNT, bool)
        self._max_elevation_rad = -np.inf
        self.clear_history()

    def clear_history(self) -> None:
        """Drop the stored obstacles and observed ranges, as is needed when the odometry is discontinuous."""
        self._points: TimedPoints = np.zeros((0, 4))
        self._previous_frame: tuple[int, Pose] | None = None
        self.clear_observed_ground()

    def clear_observed_ground(self) -> None:
        """Drop the evidence of free ground and keep the obstacles, for when the odometry may be discontinuous."""
        self._keyframes = deque[tuple[Pose, np.ndarray]](maxlen=MAX_KEYFRAMES)

    def measure_scan(self, scan: Float[np.ndarray, "n 4"], sweep: SegmentedSweep) -> ScanMeasurement:
        """Measure the obstacles and the observed ground. `sweep`, made from `scan`, supplies the distant returns."""
        near_returns = self._select_near_returns(scan)
        is_self, is_obstacle = self._classify_near_returns(near_returns, len(scan))
        sweep_returns = np.concatenate([sweep.ground_points, sweep.non_ground_points])
        returns = np.concatenate([near_returns[~is_self], self._select_far_returns(sweep_returns)])
        observed_ranges_m, ground_return_counts = self._measure_sectors(returns)

        self._sectors_in_view |= ground_return_counts >= MIN_SECTOR_RETURNS
        blocked_sectors = self._sectors_in_view & np.isinf(observed_ranges_m[1])
        is_mostly_blocked = bool(blocked_sectors.sum() > MAX_BLOCKED_FRACTION * self._sectors_in_view.sum())
        obstacle_points = near_returns[is_obstacle, :3]
        return ScanMeasurement(sweep, obstacle_points, observed_ranges_m, blocked_sectors, is_mostly_blocked)

    def constrain_hyperframe(self, forecast: Hyperframe, measurement: ScanMeasurement) -> Hyperframe:
        """Add the measured obstacles to `forecast`, and clear `known` where no ray has observed the ground."""
        sweep, grid = measurement.sweep, self._grid
        # The network accounts for the returns on and beside a mover, except where it receives no returns.
        is_mover = forecast.occupancy[0] >= 0.5
        near_mover = dilate_mask(is_mover, 1) & (self._cell_ranges_m > compute_exclusion_radius(sweep.lidar_position))
        self._update_points(forecast, measurement, near_mover)

        is_unobserved = (forecast.known >= 0.5) & (forecast.obstacle < 0.5) & ~is_mover
        is_unobserved[is_unobserved] = ~self._find_observed_cells(grid.centres()[is_unobserved], measurement)
        is_unobserved |= measurement.blocked_sectors[self._cell_sectors].all(0)
        self._add_keyframe(measurement)

        far_points = self._select_far_returns(
            sweep.non_ground_points[is_obstacle_height(sweep.non_ground_points, sweep)]
        )
        is_measured = (mark_occupied_cells(grid, self._points) | mark_occupied_cells(grid, far_points)) & ~near_mover
        is_missed = is_measured & (forecast.obstacle < 0.5)
        known = np.where(is_unobserved & (forecast.known >= 0.5), 0, forecast.known)
        return replace(
            forecast,
            obstacle=np.where(is_missed, OBSTACLE_PROBABILITY, forecast.obstacle),
            drivable=np.where(is_missed & (forecast.drivable >= 0.5), 1 - OBSTACLE_PROBABILITY, forecast.drivable),
            known=np.where(is_measured & (known < 0.5), OBSTACLE_PROBABILITY, known),
        )

    def _classify_near_returns(
        self, returns: Returns, scan_size: int
    ) -> tuple[Bool[np.ndarray, " n"], Bool[np.ndarray, " n"]]:
        """Return which `returns` are on the robot, and which are on an obstacle."""
        lidar_height_m = float(self._lidar_position[2])
        min_height_m = np.clip(lidar_height_m / 2, MIN_OBSTACLE_HEIGHT_LOW_MOUNT_M, MIN_OBSTACLE_HEIGHT_M)
        max_height_m = max(MAX_OBSTACLE_HEIGHT_M, lidar_height_m + LIDAR_CLEARANCE_M)
        is_non_ground = returns[:, 3] > min_height_m
        is_self = is_in_footprint(returns, self._robot) if self._robot else np.zeros(len(returns), bool)
        non_ground_points = returns[is_non_ground, :3]
        is_self[is_non_ground] = find_self_returns(non_ground_points, self._lidar_position, scan_size, self._robot)
        return is_self, is_non_ground & ~is_self & (returns[:, 3] < max_height_m)

    def _measure_sectors(self, returns: Returns) -> tuple[Float[np.ndarray, "2 sectors"], Int[np.ndarray, " sectors"]]:
        """Return each sector's nearest and farthest range of observed ground, and its number of ground returns."""
        lidar_height_m = float(self._lidar_position[2])
        range_m, sectors = self._to_polar(returns)
        is_low = returns[:, 3] < min(MAX_OBSERVING_RAY_HEIGHT_M, lidar_height_m - MIN_RANGE_M / 2)
        descent_fraction = max(lidar_height_m - MAX_OBSERVING_RAY_HEIGHT_M, 0) / (lidar_height_m - returns[is_low, 3])
        nearest_m = np.full(SECTOR_COUNT, np.inf, range_m.dtype)
        np.minimum.at(nearest_m, sectors[is_low], range_m[is_low] * descent_fraction)
        farthest_m = np.full(SECTOR_COUNT, -np.inf, range_m.dtype)
        np.maximum.at(farthest_m, sectors, range_m + RANGE_TOLERANCE_M)
        return np.stack([nearest_m, farthest_m]), np.bincount(sectors[is_low], minlength=SECTOR_COUNT)

    def _find_observed_cells(
        self, cells_xy: Float[np.ndarray, "n 2"], measurement: ScanMeasurement
    ) -> Bool[np.ndarray, " n"]:
        """Return which cells lie within the observed ranges of the present scan or of a keyframe."""
        world_from_base = measurement.sweep.world_from_base
        centres = np.pad(cells_xy, ((0, 0), (0, 1)))
        is_observed = np.zeros(len(cells_xy), bool)
        for world_from_keyframe, ranges_m in [(world_from_base, measurement.observed_ranges_m), *self._keyframes]:
            keyframe_from_base = invert_pose(world_from_keyframe) @ world_from_base
            range_m, sectors = self._compute_cell_sectors(transform_points(keyframe_from_base, centres[~is_observed]))
            nearest_m, farthest_m = ranges_m[:, sectors]
            is_observed[~is_observed] = ((range_m >= nearest_m) & (range_m <= farthest_m)).any(0)
        return is_observed

    def _add_keyframe(self, measurement: ScanMeasurement) -> None:
        pose = measurement.sweep.world_from_base
        if self._keyframes:
            motion = invert_pose(self._keyframes[0][0]) @ pose
            if np.linalg.norm(motion[:3, 3]) < KEYFRAME_DISTANCE_M and abs(compute_yaw(motion)) < KEYFRAME_ROTATION_RAD:
                return
        self._keyframes.appendleft((pose, measurement.observed_ranges_m))

    def _select_near_returns(self, scan: Float[np.ndarray, "n 4"]) -> Returns:
        """Return the points within `NEAR_RANGE_M`, with their height above the ground as the last column."""
        offsets = scan[:, :3] - self._lidar_position
        range_m = np.hypot(offsets[:, 0], offsets[:, 1])
        is_near = (range_m > MIN_RANGE_M) & (range_m < NEAR_RANGE_M) & (np.abs(offsets[:, 2]) < NEAR_RANGE_M)
        returns = scan[is_near]
        range_m = range_m[is_near]
        elevations_rad = np.arctan2(offsets[is_near, 2], range_m)
        self._max_elevation_rad = elevations_rad.max(initial=self._max_elevation_rad)
        # Where the lowest beam has not reached the ground, an object's lowest return must not raise the ground fit.
        is_ground_like = returns[:, 2] < MIN_OBSTACLE_HEIGHT_LOW_MOUNT_M
        blind_radius_m = range_m[is_ground_like].min(initial=NEAR_RANGE_M)
        fit_mask = is_ground_like | (range_m > blind_radius_m) | (returns[:, 2] < -MIN_NON_GROUND_HEIGHT_M)
        returns[:, 3] = compute_height_above_ground(returns[:, :3], fit_mask)
        return returns

    def _select_far_returns(self, returns: Returns) -> Returns:
        return returns[self._to_polar(returns)[0] >= NEAR_RANGE_M]

    def _update_points(self, forecast: Hyperframe, measurement: ScanMeasurement, near_mover: CellMask) -> None:
        """Add the measured obstacle points that are not `near_mover` to the stored ones, and keep one per cell."""
        stored_points = self._propagate_points(forecast, measurement.sweep)
        cells, is_in_grid = self._grid.cells_of(measurement.obstacle_points[:, :2])
        new_points = measurement.obstacle_points[~(near_mover[*cells.T] & is_in_grid)]
        new_points = new_points[np.argsort(np.abs(self._compute_elevations(new_points) - STORED_ELEVATION_RAD))]
        points = np.r_[np.c_[new_points, np.zeros(len(new_points))], stored_points]
        rows, columns = np.floor(points[:, :2] / POINT_CELL_M).astype(np.int64).T
        _, first_indices = np.unique((rows << 32) + columns, return_index=True)
        self._points = points[first_indices]

    def _propagate_points(self, forecast: Hyperframe, sweep: SegmentedSweep) -> TimedPoints:
        """Return the stored points in the present base frame, without those that a ray cleared or that expired."""
        previous_ns, previous_pose = self._previous_frame or (forecast.timestamp_ns, forecast.world_from_base)
        self._previous_frame = forecast.timestamp_ns, forecast.world_from_base
        base_from_previous = invert_pose(forecast.world_from_base) @ previous_pose
        elapsed_s = (forecast.timestamp_ns - previous_ns) / 1e9
        points = np.c_[transform_points(base_from_previous, self._points[:, :3]), self._points[:, 3] + elapsed_s]

        range_m, _ = self._to_polar(points)
        elevation_rad = self._compute_elevations(points)
        is_cleared = sweep.range_image.is_free_space(points[:, :3] - self._lidar_position, CLEARING_MARGIN_M)
        is_above_horizon = (elevation_rad > HORIZON_ELEVATION_RAD) & (elevation_rad <= self._max_elevation_rad)
        is_expired = is_above_horizon & (range_m > MIN_RELIABLE_RANGE_M) & (points[:, 3] > POINT_TIMEOUT_S)
        return points[~is_cleared & ~is_expired & (range_m < NEAR_RANGE_M)]

    def _to_polar(
        self, points: Float[np.ndarray, "*n columns"]
    ) -> tuple[Float[np.ndarray, "*n"], Int[np.ndarray, "*n"]]:
        """Return the horizontal range from the LiDAR and the sector index."""
        x, y = points[..., 0] - self._lidar_position[0], points[..., 1] - self._lidar_position[1]
        return np.hypot(x, y), np.floor(np.arctan2(y, x) * (SECTOR_COUNT / (2 * np.pi))).astype(int) % SECTOR_COUNT

    def _compute_cell_sectors(
        self, centres: Float[np.ndarray, "*n columns"]
    ) -> tuple[Float[np.ndarray, "*n"], Int[np.ndarray, "3 *n"]]:
        """Return each cell's range, and the sectors of its centre and of its two sides."""
        range_m, sectors = self._to_polar(centres)
        half_width = np.ceil(np.arctan2(self._grid.cell_m / 2, range_m) * (SECTOR_COUNT / (2 * np.pi))).astype(int)
        return range_m, np.stack([sectors, sectors - half_width, sectors + half_width]) % SECTOR_COUNT

    def _compute_elevations(self, points: Float[np.ndarray, "n columns"]) -> Float[np.ndarray, " n"]:
        offsets = points[:, :3] - self._lidar_position
        return np.arctan2(offsets[:, 2], np.hypot(offsets[:, 0], offsets[:, 1]))
