"""The submap: a sliding window of keyframes, fused into the `PlaneMap` against which scans are registered.

Movers are removed by a visibility test: a point is dynamic if another keyframe observed free space at its position.
"""

import math
from collections import deque
from dataclasses import dataclass

import cv2
import numpy as np
from jaxtyping import Bool, Float

from hyperframes_jax.geometry.poses import Pose, invert_pose
from hyperframes_jax.kernels.intrinsics import compiled
from hyperframes_jax.lidar.config import OdometrySettings
from hyperframes_jax.lidar.odometry.planes import PlaneMap
from hyperframes_jax.lidar.odometry.primitives import (
    TimedPoints,
    Twist,
    deskew_and_transform,
    deskew_point,
    downsample_points,
    transform_point,
)

REFERENCE_AGES = (1, 5)
"""A new keyframe and the keyframes at these offsets before it test each other's points for movers."""

IMAGE_ROWS = 128
IMAGE_COLUMNS = 384
NO_RETURN_M = 1e6
MIN_RANGE_M = 0.01
RANGE_MARGIN_FACTOR = 1.01
MIN_BEAM_FILL_FRACTION = 0.05
"""An image row contains a beam if more than this fraction of its pixels have a return."""
DENSE_POINTS_PER_PIXEL = 1.5
DENSE_SCAN_STRIDE = 3
"""The range image uses only every third return of a scan that has more than `DENSE_POINTS_PER_PIXEL`."""

FreeRangeImage = Float[np.ndarray, "rows columns"]
"""The range up to which a scan observed free space in each direction, or 0 where that is unknown."""


@dataclass(frozen=True)
class OdometryScan:
    """One scan in the LiDAR's frame, before deskewing."""

    returns: TimedPoints
    centroids: TimedPoints
    """`returns`, cropped by range and downsampled."""
    middle_ns: int
    """The time at the middle of the sweep."""


@dataclass
class Keyframe:
    """A registered scan of the submap."""

    odom_from_lidar: Pose
    points: TimedPoints
    """The deskewed centroids, without the movers that have been detected so far."""
    free_ranges_m: FreeRangeImage | None = None
    """Stored only while the keyframe is recent enough to be a reference."""


class Submap:
    """The most recent keyframes and their planes, in the odometry frame."""

    def __init__(self, settings: OdometrySettings) -> None:
        self._settings = settings
        self.keyframes: deque[Keyframe] = deque()
        self.planes = PlaneMap(1.0, settings.noise_m)
        self.added_point_count = 0
        self.mover_point_count = 0

    def add_keyframe(
        self, scan: OdometryScan, odom_from_lidar: Pose, velocity: Twist, voxel_m: float, max_keyframe_count: int
    ) -> PlaneMap:
        """Insert `scan`, evict the keyframes beyond `max_keyframe_count`, and return a snapshot of the planes.

        Only the affected voxels are refitted, unless `voxel_m` has changed.
        """
        if voxel_m != self.planes.voxel_m:
            self._rebuild_planes(voxel_m)
        keyframe = Keyframe(odom_from_lidar, deskew_and_transform(scan.centroids, np.eye(4), velocity))
        self.added_point_count += len(keyframe.points)
        if self._settings.filter_movers:
            keyframe.free_ranges_m = _build_free_range_image(scan.returns, velocity)
            self._remove_movers(keyframe)
        self.planes.add_points(keyframe.points, odom_from_lidar)
        self.keyframes.append(keyframe)

        if len(self.keyframes) > max(REFERENCE_AGES):
            self.keyframes[-max(REFERENCE_AGES) - 1].free_ranges_m = None
        while len(self.keyframes) > max_keyframe_count:
            oldest = self.keyframes.popleft()
            self.planes.remove_points(oldest.points, oldest.odom_from_lidar)
        self.planes.fit_planes()
        return self.planes.take_snapshot()

    def merge_keyframes(self, target_from_odom: Pose, selection: slice) -> TimedPoints:
        """Return the voxel centroids of the keyframes in `selection`, or of all keyframes if it is empty."""
        keyframes = list(self.keyframes)[selection] or self.keyframes
        clouds = [
            deskew_and_transform(keyframe.points, target_from_odom @ keyframe.odom_from_lidar) for keyframe in keyframes
        ]
        return downsample_points(np.concatenate(clouds), self.planes.voxel_m)

    def _rebuild_planes(self, voxel_m: float) -> None:
        self.planes = PlaneMap(voxel_m, self._settings.noise_m)
        for keyframe in self.keyframes:
            self.planes.add_points(keyframe.points, keyframe.odom_from_lidar)

    def _remove_movers(self, new_keyframe: Keyframe) -> None:
        """Remove the movers from `new_keyframe`, which is not yet inserted, and from its reference keyframes."""
        for age in REFERENCE_AGES:
            if age <= len(self.keyframes):
                reference = self.keyframes[-age]
                self._extract_movers(new_keyframe, reference)
                self.planes.remove_points(self._extract_movers(reference, new_keyframe), reference.odom_from_lidar)

    def _extract_movers(self, keyframe: Keyframe, observer: Keyframe) -> TimedPoints:
        """Remove the points of `keyframe` at which `observer` measured free space, and return them."""
        assert observer.free_ranges_m is not None
        observer_from_keyframe = invert_pose(observer.odom_from_lidar) @ keyframe.odom_from_lidar
        margin_m = self.planes.voxel_m / 3
        is_mover = _is_free_space(keyframe.points, observer_from_keyframe, observer.free_ranges_m, margin_m)
        movers = keyframe.points.compress(is_mover, 0)
        keyframe.points = keyframe.points.compress(~is_mover, 0)
        self.mover_point_count += len(movers)
        return movers


def _build_free_range_image(returns: TimedPoints, velocity: Twist) -> FreeRangeImage:
    """Return the minimum range of the deskewed `returns` within one beam spacing of each pixel."""
    nearest_m = np.full((IMAGE_ROWS, IMAGE_COLUMNS), NO_RETURN_M, np.float32)
    stride = DENSE_SCAN_STRIDE if len(returns) > DENSE_POINTS_PER_PIXEL * nearest_m.size else 1
    _rasterise_nearest_ranges(returns, stride, velocity, nearest_m)
    beam_rows = np.flatnonzero((nearest_m < NO_RETURN_M).mean(1) > MIN_BEAM_FILL_FRACTION)
    beam_spacing = math.ceil(np.diff(beam_rows).mean() - 0.1) if len(beam_rows) > 1 else 1
    free_ranges_m = cv2.erode(nearest_m, np.ones((2 * beam_spacing + 1, 3), np.uint8))
    # A pixel needs a beam below it. Otherwise the beam above it would report the ground as free space.
    lower_half = np.repeat(np.arange(-beam_spacing, beam_spacing + 1)[:, None] < 0, 3, 1).astype(np.uint8)
    return free_ranges_m * (cv2.erode(nearest_m, lower_half) < NO_RETURN_M)


def _is_free_space(
    points: TimedPoints, observer_from_points: Pose, free_ranges_m: FreeRangeImage, margin_m: float
) -> Bool[np.ndarray, " points"]:
    """Whether the observer's rays passed each of `points` by more than `margin_m` plus 1% of its range."""
    is_free = np.zeros(len(points), bool)
    _mark_free_points(points, np.ascontiguousarray(observer_from_points), free_ranges_m, margin_m, is_free)
    return is_free


@compiled
def _project_to_pixel(x: float, y: float, z: float, range_m: float) -> tuple[int, int]:
    """Return a point's row, from the sine of its elevation, and its column, from a pseudo-angle without `arctan`."""
    ratio = y / (abs(x) + abs(y) + 1e-9)
    pseudo_angle = ratio + 1 if x >= 0 else 3 - ratio  # From 0 to 4 in a full rotation.
    row = min(int((z / range_m + 1) * (IMAGE_ROWS / 2)), IMAGE_ROWS - 1)
    column = min(int(pseudo_angle * (IMAGE_COLUMNS / 4)), IMAGE_COLUMNS - 1)
    return row, column


@compiled
def _rasterise_nearest_ranges(returns: TimedPoints, stride: int, velocity: Twist, nearest_m: np.ndarray) -> None:
    for index in range(0, len(returns), stride):
        x, y, z = deskew_point(returns, index, velocity)
        range_m = math.sqrt(x * x + y * y + z * z)
        if MIN_RANGE_M < range_m < NO_RETURN_M:
            row, column = _project_to_pixel(x, y, z, range_m)
            nearest_m[row, column] = min(nearest_m[row, column], range_m)


@compiled
def _mark_free_points(
    points: TimedPoints, pose: Pose, free_ranges_m: FreeRangeImage, margin_m: float, is_free: np.ndarray
) -> None:
    for index in range(len(points)):
        x, y, z = transform_point(pose, float(points[index, 0]), float(points[index, 1]), float(points[index, 2]))
        range_m = math.sqrt(x * x + y * y + z * z)
        if range_m > MIN_RANGE_M:
            row, column = _project_to_pixel(x, y, z, range_m)
            is_free[index] = RANGE_MARGIN_FACTOR * range_m + margin_m < free_ranges_m[row, column]
