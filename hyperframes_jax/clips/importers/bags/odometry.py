"""The robot's poses in a bag: read from a pose topic or tf, converted to the body frame, and tilted by an IMU.

Wheel odometry is planar. If the bag has an IMU, its orientation, or else its gyroscope and accelerometer, supplies the
roll and pitch. Poses are processed in blocks and in place, to bound the memory that a long bag needs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float
from scipy.integrate import cumulative_trapezoid
from scipy.ndimage import gaussian_filter1d
from scipy.spatial.transform import Rotation

from hyperframes_jax.clips.importers.bags.sensors import BODY_FRAMES, GROUND_FRAMES, SensorExtrinsics
from hyperframes_jax.clips.importers.bags.transforms import (
    QUATERNION_NORM_TOLERANCE,
    TfTree,
    TimeSeries,
    parse_pose_rows,
    strip_namespace,
)
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.timestamps import SECOND_NS
from hyperframes_jax.geometry.poses import Pose, compute_yaw, invert_pose, make_planar_pose, make_pose
from hyperframes_jax.geometry.trajectories import Times, split_row_blocks

type _Vectors = Float[np.ndarray, "samples 3"]

RIG_BASE_FRAME = "the base"
RIG_CAMERA_FRAME = "the camera"
"""These two names refer to the rig's frames. They contain a space, so no tf frame has either name."""
ODOMETRY_FRAMES = ("odom", "odom_combined", "odometry")
WORLD_FRAMES = ("map", "world")
MIN_POSE_PERIOD_NS = 20_000_000
MARGIN_ROW_COUNT = 10
"""The number of poses that are retained before the first frame and after the last, for the scans of those frames."""

IMU_COLUMN_COUNT = 11
IMU_QUATERNION_COLUMNS = slice(0, 4)
IMU_VARIANCE_COLUMN = 4
"""The first entry of the orientation's covariance. It is -1 if the IMU estimates no orientation."""
IMU_ANGULAR_VELOCITY_COLUMNS = slice(5, 8)
IMU_ACCELERATION_COLUMNS = slice(8, 11)

PLANAR_TOLERANCE = 1e-6
GRAVITY_M_S2 = 9.81
GRAVITY_RELATIVE_TOLERANCE = 0.2
GRAVITY_FILTER_SIGMA_S = 2.0
"""Long enough that gravity dominates the acceleration that odometry misses, and short enough for little gyro drift."""
GRAVITY_FILTER_MARGIN_NS = int(4 * GRAVITY_FILTER_SIGMA_S * SECOND_NS)
RESAMPLING_PERIOD_S = 0.04
MAX_IMU_GAP_S = 0.5
MAX_MEAN_TILT_RAD = np.radians(30)


@dataclass(frozen=True)
class BagOdometry:
    """The world poses of one frame over time."""

    source: Path
    times_ns: Times
    poses: Pose
    frame: str
    """A tf frame, `RIG_BASE_FRAME` or `RIG_CAMERA_FRAME`."""


def select_pose_rows(times_ns: Times, frame_times_ns: Times) -> Bool[np.ndarray, " rows"]:
    """Select the rows on either side of each frame, and at most one per `MIN_POSE_PERIOD_NS` between those.

    If no row lies among the frames, select all rows.
    """
    next_indices = np.searchsorted(times_ns, frame_times_ns)
    if next_indices.min() == next_indices.max():
        return np.ones(len(times_ns), bool)
    is_selected = np.diff(times_ns // MIN_POSE_PERIOD_NS, prepend=-1) != 0
    is_selected[np.clip(np.r_[next_indices - 1, next_indices], 0, len(is_selected) - 1)] = True
    is_selected[: max(next_indices.min() - MARGIN_ROW_COUNT, 0)] = False
    is_selected[next_indices.max() + MARGIN_ROW_COUNT :] = False
    return is_selected


def read_topic_odometry(source: Path, series: TimeSeries, frame: str, frame_times_ns: Times) -> BagOdometry:
    """Read the poses of `frame` around `frame_times_ns` from the `series` of a pose topic."""
    times_ns = series.read_times()
    times_ns = times_ns[select_pose_rows(times_ns, frame_times_ns)]
    poses = np.empty((len(times_ns), 4, 4))
    for block in split_row_blocks(len(times_ns)):
        poses[block] = parse_pose_rows(times_ns[block], series.read_rows(times_ns[block]), str(source))
    return BagOdometry(source, times_ns, poses, frame)


def read_tf_odometry(source: Path, tree: TfTree, sensor_frame: str, frame_times_ns: Times) -> BagOdometry | None:
    """Read the robot's poses in `odom`, which is continuous, or else in the root of `tree`. None if there are none.

    The robot's frame need not be connected to `sensor_frame`.
    """
    for start_frame in (sensor_frame, *GROUND_FRAMES, *BODY_FRAMES):
        robot_frame = tree.find_frame(GROUND_FRAMES + BODY_FRAMES, start_frame) or start_frame
        world_frame = tree.find_frame(ODOMETRY_FRAMES, start_frame) or tree.find_root(start_frame)
        has_world_name = strip_namespace(world_frame) in ODOMETRY_FRAMES + WORLD_FRAMES
        times_ns = tree.get_sample_times(world_frame, robot_frame)
        if len(times_ns) and (has_world_name or tree.has_relative_motion(world_frame, robot_frame)):
            times_ns = times_ns[select_pose_rows(times_ns, frame_times_ns)]
            odometry = BagOdometry(source, times_ns, np.empty((len(times_ns), 4, 4)), robot_frame)
            return _combine_with_tf(odometry, tree, world_frame, robot_frame, lambda _, transforms: transforms)
    return None


def resolve_pose_frame(tree: TfTree, extrinsics: SensorExtrinsics, frame: str) -> str:
    """Resolve `frame` to a tf frame that is connected to the sensors, or else to one of the rig's two frames."""
    if frame == RIG_BASE_FRAME:
        frame = tree.find_frame(BODY_FRAMES + GROUND_FRAMES, extrinsics.frame) or RIG_BASE_FRAME
    is_sensor_in_body_frame = frame == extrinsics.frame and strip_namespace(frame) in GROUND_FRAMES + BODY_FRAMES
    if frame in tree.find_connected_frames(extrinsics.frame) and not is_sensor_in_body_frame:
        return frame
    return RIG_CAMERA_FRAME if frame == RIG_CAMERA_FRAME or "optical" in frame else RIG_BASE_FRAME


def to_body_odometry(odometry: BagOdometry, tree: TfTree, extrinsics: SensorExtrinsics) -> BagOdometry:
    """Convert `odometry` to the poses of the rig's body frame. This overwrites `odometry.poses`."""
    if odometry.frame == RIG_BASE_FRAME:
        return odometry
    if odometry.frame == RIG_CAMERA_FRAME:
        cameras = extrinsics.rig.cameras  # Without a camera, the poses are the LiDAR's.
        sensor_from_body = invert_pose(cameras[0].base_from_camera) if cameras else extrinsics.frame_from_body
        for block in split_row_blocks(len(odometry.poses)):
            odometry.poses[block] @= sensor_from_body
        return odometry

    def compose_transforms(world_from_robot: Pose, robot_from_sensor: Pose) -> Pose:
        return world_from_robot @ (robot_from_sensor @ extrinsics.frame_from_body)

    return _combine_with_tf(odometry, tree, odometry.frame, extrinsics.frame, compose_transforms)


def _combine_with_tf(
    odometry: BagOdometry, tree: TfTree, target: str, source: str, combine: Callable[[Pose, Pose], Pose]
) -> BagOdometry:
    """Overwrite each pose with `combine(pose, target_from_source)`, and drop the times at which tf has no transform."""
    times_ns = odometry.times_ns
    poses = odometry.poses
    is_valid = np.empty(len(times_ns), bool)
    valid_count = 0
    for block in split_row_blocks(len(times_ns)):
        target_from_source, is_valid[block] = tree.interpolate_transforms(target, source, times_ns[block])
        combined_poses = combine(poses[block], target_from_source)[is_valid[block]]
        poses[valid_count : valid_count + len(combined_poses)] = combined_poses
        valid_count += len(combined_poses)
    if not valid_count:
        raise InputError(f"{odometry.source}: tf from {target} to {source} never covers the poses' times")
    return BagOdometry(odometry.source, times_ns[is_valid], poses[:valid_count], odometry.frame)


def is_planar(poses: Pose) -> bool:
    """Whether all `poses` have no roll, no pitch and the same height."""
    z_row_range = np.array([poses[:, 2].min(0), poses[:, 2].max(0)])
    return bool(np.abs(z_row_range[:, :2]).max() < PLANAR_TOLERANCE and np.ptp(z_row_range[:, 3]) < PLANAR_TOLERANCE)


def apply_imu_tilt(times_ns: Times, poses: Pose, imu_series: TimeSeries, body_from_imu: Pose) -> None:
    """Add roll and pitch to planar `poses` in place. Each step keeps its heading and length, and follows the slope.

    If the IMU is unusable, raise `ValueError` and leave `poses` unchanged.
    """
    pitch_and_roll = _estimate_pitch_and_roll(times_ns, poses, imu_series, body_from_imu)
    block_start_position = poses[0, :3, 3].copy()
    previous_planar_position = poses[0, :3, 3].copy()
    for block in split_row_blocks(len(poses)):
        yaw = compute_yaw(poses[block])
        next_planar_position = poses[min(block.stop, len(poses) - 1), :3, 3]
        planar_positions = np.vstack([previous_planar_position, poses[block, :3, 3], next_planar_position])
        half_steps = np.diff(planar_positions, axis=0)[..., None] / 2
        previous_planar_position = poses[block.stop - 1, :3, 3].copy()

        # Each pose tilts the half steps before and after it.
        rotations = Rotation.from_euler("ZYX", np.c_[yaw, pitch_and_roll[block]]).as_matrix()
        tilted_from_planar = rotations @ make_planar_pose(0, 0, -yaw)[:, :3, :3]
        incoming_steps = (tilted_from_planar @ half_steps[:-1])[..., 0]
        outgoing_steps = (tilted_from_planar @ half_steps[1:])[..., 0]
        midpoints = block_start_position + np.cumsum(incoming_steps + outgoing_steps, 0)
        poses[block] = make_pose(rotations, midpoints - outgoing_steps)
        block_start_position = midpoints[-1]


def _estimate_pitch_and_roll(
    times_ns: Times, planar_poses: Pose, imu_series: TimeSeries, body_from_imu: Pose
) -> Float[np.ndarray, "poses 2"]:
    angles = np.empty((len(planar_poses), 2), np.float32)
    imu_times_ns = imu_series.read_times()
    for block in split_row_blocks(len(planar_poses)):
        window_ns = times_ns[[block.start, block.stop - 1]] + [-GRAVITY_FILTER_MARGIN_NS, GRAVITY_FILTER_MARGIN_NS]
        window = slice(*np.searchsorted(times_ns, window_ns))
        sample_times_ns = imu_times_ns[slice(*np.searchsorted(imu_times_ns, window_ns))]
        samples = imu_series.read_rows(sample_times_ns)
        up = _estimate_up_vectors(times_ns[window], planar_poses[window], sample_times_ns, samples, body_from_imu)
        x, y, z = up[block.start - window.start : block.stop - window.start].T
        angles[block] = np.c_[np.arctan2(-x, np.hypot(y, z)), np.arctan2(y, z)]
    return angles


def _estimate_up_vectors(
    times_ns: Times, planar_poses: Pose, imu_times_ns: Times, imu_samples: np.ndarray, body_from_imu: Pose
) -> _Vectors:
    """Return the world's up direction in the body frame at `times_ns`, not normalised."""
    times_s = (times_ns - times_ns[0]) / SECOND_NS
    imu_times_s = (imu_times_ns - times_ns[0]) / SECOND_NS
    overlapping_times_s = imu_times_s[(imu_times_s > 0) & (imu_times_s < times_s[-1])]
    max_gap_s = np.diff(np.r_[0, overlapping_times_s, times_s[-1]]).max()
    if max_gap_s > MAX_IMU_GAP_S or len(overlapping_times_s) < 2 or len(times_s) < 3:
        raise ValueError("it does not cover the frames")

    rotation = body_from_imu[:3, :3]
    quaternions = imu_samples[:, IMU_QUATERNION_COLUMNS] * (imu_samples[:, [IMU_VARIANCE_COLUMN]] != -1)
    has_unit_quaternions = (np.abs(np.linalg.norm(quaternions, axis=-1) - 1) < QUATERNION_NORM_TOLERANCE).all()
    if has_unit_quaternions and np.ptp(quaternions, axis=0).any():
        sample_up = Rotation.from_quat(quaternions).apply([0, 0, 1], inverse=True) @ rotation.T
        up = _interpolate_vectors(times_s, imu_times_s, sample_up)
    else:
        grid_times_s = np.linspace(0, times_s[-1], 3 + int(times_s[-1] / RESAMPLING_PERIOD_S))
        xy_yaw = np.c_[planar_poses[:, :2, 3], np.unwrap(compute_yaw(planar_poses))]
        grid_poses = make_planar_pose(*_interpolate_vectors(grid_times_s, times_s, xy_yaw).T)
        angular_velocities = imu_samples[:, IMU_ANGULAR_VELOCITY_COLUMNS] @ rotation.T
        accelerations = imu_samples[:, IMU_ACCELERATION_COLUMNS] @ rotation.T
        grid_up = _estimate_gravity(grid_times_s, grid_poses, imu_times_s, angular_velocities, accelerations)
        up = _interpolate_vectors(times_s, grid_times_s, grid_up)
    if not np.mean(up[:, 2] / np.linalg.norm(up, axis=-1)) > np.cos(MAX_MEAN_TILT_RAD):
        raise ValueError("it measures that the robot is not upright, so its axes differ from those in tf")
    return up


def _estimate_gravity(
    times_s: np.ndarray,
    planar_poses: Pose,
    imu_times_s: np.ndarray,
    angular_velocities: _Vectors,
    accelerations: _Vectors,
) -> _Vectors:
    """Return the accelerometer's response to gravity in the body frame at `times_s`.

    The odometry's acceleration is subtracted, and the rest is low-pass filtered in a gyro-stabilised frame. The filter
    is symmetric in time, so a gyro bias cancels.
    """
    gravity_ratio = np.median(np.linalg.norm(accelerations, axis=-1)) / GRAVITY_M_S2
    if not abs(gravity_ratio - 1) < GRAVITY_RELATIVE_TOLERANCE or not np.isfinite(angular_velocities).all():
        raise ValueError("it has no orientation, and its acceleration is not gravity in m/s^2")

    angles = _integrate_samples(times_s, imu_times_s, angular_velocities)
    stabilised_from_body = np.tile(np.eye(3), (len(times_s), 1, 1))
    for index, increment in enumerate(Rotation.from_rotvec(np.diff(angles, axis=0)).as_matrix()):
        stabilised_from_body[index + 1] = stabilised_from_body[index] @ increment

    # Integrating before resampling, and differentiating after it, averages the samples of each interval.
    measured_accelerations = np.gradient(_integrate_samples(times_s, imu_times_s, accelerations), times_s, axis=0)
    world_velocities = np.gradient(planar_poses[:, :3, 3], times_s, axis=0, edge_order=2)
    world_accelerations = np.gradient(world_velocities, times_s, axis=0)
    gravity = measured_accelerations - np.einsum("nji,nj->ni", planar_poses[:, :3, :3], world_accelerations)

    stabilised_gravity = np.einsum("nij,nj->ni", stabilised_from_body, gravity)
    sigma_samples = GRAVITY_FILTER_SIGMA_S / RESAMPLING_PERIOD_S
    filtered_gravity = gaussian_filter1d(stabilised_gravity, sigma_samples, axis=0, mode="constant")
    return np.einsum("nji,nj->ni", stabilised_from_body, filtered_gravity)


def _integrate_samples(times_s: np.ndarray, sample_times_s: np.ndarray, samples: _Vectors) -> _Vectors:
    """Return the integral of `samples` from their start to each of `times_s`."""
    integrals = cumulative_trapezoid(samples, sample_times_s, axis=0, initial=0)
    return _interpolate_vectors(times_s, sample_times_s, integrals)


def _interpolate_vectors(times_s: np.ndarray, sample_times_s: np.ndarray, samples: _Vectors) -> _Vectors:
    return np.stack([np.interp(times_s, sample_times_s, column) for column in samples.T], -1)
