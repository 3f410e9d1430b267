"""Deskewing: compensate a scan for the LiDAR's motion during its sweep.

The motion comes from poses or from a constant velocity, and a gyroscope may refine its rotation:

    motion = interpolate_motion(times_ns, world_from_base, scan.timestamp_ns)  # or extrapolate_motion(step, period_s)
    motion = apply_gyro_rotation(motion, clip.imu, clip.base_from_imu, scan.timestamp_ns)  # optional
    points = deskew_scan(scan, motion, clip.base_from_lidar)

For live data, `PoseBuffer` stores the recent poses and provides each scan's pose and motion.
"""

from bisect import bisect_left
from collections.abc import Callable
from itertools import accumulate

import numpy as np
from jaxtyping import Float
from scipy.integrate import cumulative_trapezoid
from scipy.spatial.transform import Rotation

from hyperframes_jax.core.timestamps import SECOND_NS
from hyperframes_jax.datatypes.scan import Scan
from hyperframes_jax.geometry.poses import Pose, invert_pose, is_rigid, make_pose
from hyperframes_jax.geometry.trajectories import Times, interpolate_poses
from hyperframes_jax.kernels.intrinsics import compiled

TimeOffsets = Float[np.ndarray, " times"]
SweepMotion = Callable[[TimeOffsets], Pose]
"""Maps offsets in seconds from a scan's timestamp to transforms from the base then to the base at the timestamp."""

KNOT_COUNT = 33
"""The motion is evaluated at this many times in a sweep, and interpolated linearly between them."""
MAX_IMU_GAP_S = 0.05

POSE_BUFFER_CAPACITY = 4096
MAX_INTERPOLATION_GAP_NS = 500_000_000
"""Buffered poses that are farther apart than this are not interpolated."""
NEAREST_POSE_TOLERANCE_NS = 5_000_000
MOTION_WINDOW_NS = 300_000_000
"""A scan's motion is computed from the buffered poses within this time of its timestamp."""


def deskew_scan(
    scan: Scan, motion: SweepMotion | None, base_from_lidar: Pose | None = None
) -> Float[np.ndarray, "points 4"]:
    """Return the points of `scan` in the base frame at its timestamp.

    Without `motion` or point times, or if the scan is already deskewed, only `base_from_lidar` is applied.
    """
    if base_from_lidar is None:
        base_from_lidar = np.eye(4)
    points = np.ascontiguousarray(scan.points, np.float32)
    if motion is None or scan.offsets_s is None or scan.deskewed or not len(points):
        knot_positions = np.zeros(len(points), np.float32)
        knot_poses = np.stack([base_from_lidar, base_from_lidar])
    else:
        start_s = float(scan.offsets_s.min())
        end_s = float(scan.offsets_s.max())
        knot_positions = (scan.offsets_s - start_s) * ((KNOT_COUNT - 1) / max(end_s - start_s, 1e-9))
        knot_poses = motion(np.linspace(start_s, end_s, KNOT_COUNT)) @ base_from_lidar
    return _transform_by_knots(points, knot_positions.astype(np.float32, copy=False), knot_poses.astype(np.float32))


def extrapolate_motion(before_from_after: Pose, duration_s: float) -> SweepMotion:
    """Return the motion at the constant linear and angular velocity of a step that took `duration_s`."""
    angular_velocity = Rotation.from_matrix(before_from_after[:3, :3]).as_rotvec() / duration_s
    midpoint_from_before = Rotation.from_rotvec(-angular_velocity * duration_s / 2)
    linear_velocity = midpoint_from_before.apply(before_from_after[:3, 3]) / duration_s

    def compute_poses(offsets_s: TimeOffsets) -> Pose:
        rotation_vectors = np.outer(offsets_s, angular_velocity)
        translations = Rotation.from_rotvec(rotation_vectors / 2).apply(np.outer(offsets_s, linear_velocity))
        return make_pose(Rotation.from_rotvec(rotation_vectors).as_matrix(), translations)

    return compute_poses


def interpolate_motion(times_ns: Times, world_from_base: Pose, scan_ns: int) -> SweepMotion:
    """Return the motion around `scan_ns` along a trajectory, which is extrapolated at constant velocity."""

    def compute_poses(offsets_s: TimeOffsets) -> Pose:
        offsets_ns = np.round(np.r_[0, offsets_s] * SECOND_NS).astype(np.int64)
        poses = interpolate_poses(times_ns, world_from_base, scan_ns + offsets_ns)
        return invert_pose(poses[0]) @ poses[1:]

    return compute_poses


def apply_gyro_rotation(
    motion: SweepMotion | None, imu: np.ndarray | None, base_from_imu: Pose | None, scan_ns: int
) -> SweepMotion:
    """Replace the rotation of `motion` with the integrated gyroscope, if the samples in `imu` cover the sweep.

    Unlike interpolated poses, a gyroscope captures vibration. A `motion` of None means no translation.
    """

    def compute_poses(offsets_s: TimeOffsets) -> Pose:
        poses = np.tile(np.eye(4), (len(offsets_s), 1, 1)) if motion is None else motion(offsets_s)
        if imu is None or base_from_imu is None:
            return poses
        rotations = _integrate_gyro(imu, base_from_imu, scan_ns, offsets_s)
        return poses if rotations is None else make_pose(rotations, poses[:, :3, 3])

    return compute_poses


def _integrate_gyro(
    imu: np.ndarray, base_from_imu: Pose, scan_ns: int, offsets_s: TimeOffsets
) -> Float[np.ndarray, "times 3 3"] | None:
    """Return the base's rotations at `offsets_s` relative to `scan_ns`, or None without valid samples."""
    span_s = np.array([min(offsets_s.min(), 0), max(offsets_s.max(), 0)])
    padded_span_ns = ((span_s + np.array([-1, 1]) * MAX_IMU_GAP_S) * SECOND_NS).astype(np.int64)
    start, stop = (bisect_left(imu["timestamp_ns"], scan_ns + offset_ns) for offset_ns in padded_span_ns)
    samples = imu[start:stop]
    sample_times_s = (samples["timestamp_ns"] - scan_ns) / SECOND_NS
    sample_rates = samples["turn_rate"] @ base_from_imu[:3, :3].T
    clipped_times_s = sample_times_s.clip(*span_s)
    gaps_s = np.diff(np.r_[span_s[0], clipped_times_s, span_s[1]])
    if not len(samples) or gaps_s.max() > MAX_IMU_GAP_S or not np.isfinite(sample_rates).all():
        return None

    times_s = np.unique(np.r_[0, offsets_s, clipped_times_s])
    rates = np.stack([np.interp(times_s, sample_times_s, axis_rates) for axis_rates in sample_rates.T], -1)
    increments = Rotation.from_rotvec(np.diff(cumulative_trapezoid(rates, times_s, axis=0, initial=0), axis=0))
    rotations = np.array([np.eye(3), *accumulate(increments.as_matrix(), np.matmul)])
    return rotations[np.searchsorted(times_s, 0)].T @ rotations[np.searchsorted(times_s, offsets_s)]


@compiled
def _transform_by_knots(points: np.ndarray, knot_positions: np.ndarray, knot_poses: np.ndarray) -> np.ndarray:
    """Transform each point by `knot_poses`, interpolated linearly at its fractional index in `knot_positions`."""
    result = np.empty_like(points)
    for index in range(len(points)):
        knot = max(min(int(knot_positions[index]), len(knot_poses) - 2), 0)
        fraction = knot_positions[index] - np.float32(knot)
        x, y, z = points[index, 0], points[index, 1], points[index, 2]
        result[index, 3] = points[index, 3]
        for axis in range(3):
            start_row = knot_poses[knot, axis]
            end_row = knot_poses[knot + 1, axis]
            start = start_row[0] * x + start_row[1] * y + start_row[2] * z + start_row[3]
            end = end_row[0] * x + end_row[1] * y + end_row[2] * z + end_row[3]
            result[index, axis] = start + fraction * (end - start)
    return result


class PoseBuffer:
    """The latest `POSE_BUFFER_CAPACITY` poses of a stream, sorted by time."""

    def __init__(self) -> None:
        self._times_ns: list[int] = []
        self._poses: list[Pose] = []

    def add_pose(self, timestamp_ns: int, world_from_base: Pose) -> None:
        """Insert a pose, in any order. It is ignored if it is not rigid, or if `timestamp_ns` already has one."""
        pose = np.array(world_from_base, float)
        index = bisect_left(self._times_ns, timestamp_ns)
        is_duplicate = self._times_ns[index : index + 1] == [timestamp_ns]
        if pose.shape == (4, 4) and is_rigid(pose) and not is_duplicate:
            self._times_ns.insert(index, int(timestamp_ns))
            self._poses.insert(index, pose)
            del self._times_ns[:-POSE_BUFFER_CAPACITY]
            del self._poses[:-POSE_BUFFER_CAPACITY]

    def at(self, timestamp_ns: int) -> Pose | None:
        """Return the pose interpolated at `timestamp_ns`, or else the nearest pose within 5 ms, or else None."""
        next_index = bisect_left(self._times_ns, timestamp_ns)
        neighbours = slice(max(next_index - 1, 0), next_index + 1)
        times_ns = self._times_ns[neighbours]
        poses = self._poses[neighbours]
        if len(times_ns) == 2 and timestamp_ns < times_ns[1] <= times_ns[0] + MAX_INTERPOLATION_GAP_NS:
            return interpolate_poses(np.array(times_ns), np.array(poses), np.array([timestamp_ns]))[0]
        pose_by_gap_ns = {abs(time_ns - timestamp_ns): pose for time_ns, pose in zip(times_ns, poses, strict=True)}
        if pose_by_gap_ns and min(pose_by_gap_ns) <= NEAREST_POSE_TOLERANCE_NS:
            return pose_by_gap_ns[min(pose_by_gap_ns)]
        return None

    def get_motion(self, timestamp_ns: int) -> SweepMotion | None:
        """Return the motion around `timestamp_ns`, or None if fewer than two poses are within `MOTION_WINDOW_NS`."""
        start = bisect_left(self._times_ns, timestamp_ns - MOTION_WINDOW_NS)
        stop = bisect_left(self._times_ns, timestamp_ns + MOTION_WINDOW_NS)
        if stop - start < 2:
            return None
        return interpolate_motion(np.array(self._times_ns[start:stop]), np.array(self._poses[start:stop]), timestamp_ns)
