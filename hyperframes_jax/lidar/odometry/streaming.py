"""`LidarOdometry`: the streaming interface, which connects the front end (`tracking`) to the back end (`mapping`)."""

import math
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, Self, get_args

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.timestamps import SECOND_NS, TimestampChecker, check_timestamp
from hyperframes_jax.datatypes.scan import MAX_SCAN_POINTS
from hyperframes_jax.geometry.poses import Pose, invert_pose, is_rigid, transform_points
from hyperframes_jax.geometry.trajectories import interpolate_poses
from hyperframes_jax.lidar.config import OdometrySettings
from hyperframes_jax.lidar.odometry.inertial import ImuSample
from hyperframes_jax.lidar.odometry.mapping import GlobalMapper, MapNode
from hyperframes_jax.lidar.odometry.planes import PlaneMap
from hyperframes_jax.lidar.odometry.primitives import (
    TIME,
    TimedPoints,
    Twist,
    compute_adjoint,
    compute_relative_twist,
    exponentiate_twist,
    orthonormalise_pose,
    to_timed_points,
    transform_covariance,
)
from hyperframes_jax.lidar.odometry.registration import VoxelCloud
from hyperframes_jax.lidar.odometry.results import SCAN_RECORD_DTYPE, GhostingSample, OdometryResult
from hyperframes_jax.lidar.odometry.submap import Submap
from hyperframes_jax.lidar.odometry.tracking import ConstraintSource, ScanTracker, TrackingResult

SubmapFrame = Literal["newest", "first", "imu"]

MAPPING_DELAY_SCANS = 5
"""A new node's loop closure affects the poses after this many scans. A fixed delay makes the results deterministic."""
MIN_NODE_KEYFRAMES = 5
MAX_POINT_TIME_S = 1.0


@dataclass(frozen=True)
class OdometryEstimate:
    """The pose of one scan, and the quality of its registration."""

    timestamp_ns: int
    world_from_base: Pose
    """Corrected by the loop closures so far. It jumps when a loop is closed."""
    odom_from_base: Pose
    """Without loop closures: continuous, but drifting. Pass this pose to a forecaster."""
    localised: bool
    """False until the robot has been localised in `prior_map`, if there is one."""
    keyframe: bool
    """Whether the scan was added to the submap."""
    residual_m: float
    """The median distance of the inliers from the submap's planes."""
    inliers: float
    """The fraction of the scan that lies on the submap's planes."""
    degenerate: Float[np.ndarray, "directions 6"]
    """Unit twists of the base (rotation, then translation) that the scene's geometry does not constrain."""
    held_by: ConstraintSource
    """What determined the pose along `degenerate`, or `shape` if there is no such direction."""


@dataclass(frozen=True)
class SubmapView:
    """The submap's voxel centroids and normals, in the frame that `odom_from_frame` gives."""

    points: Float[np.ndarray, "voxels 3"]
    normals: Float[np.ndarray, "voxels 3"]
    """Zero where a voxel is not planar."""
    odom_from_frame: Pose
    voxel_m: float
    keyframes: int
    """The number of keyframes in the submap."""


class LidarOdometry:
    """Estimates poses and a map from a stream of scans. Use it in a `with` block, or call `close`.

    Args:
        base_from_lidar: The LiDAR's mounting. The default is the identity.
        settings: Keyframe thresholds, range limits and optional stages.
        base_from_imu: The mounting of the IMU of `add_imu`. The default is the identity.
        prior_map: The output directory of an earlier drive, which then defines the world. Otherwise the world is the
            base frame at the first scan.
        start: The approximate pose of the first scan in `prior_map`.
    """

    def __init__(
        self,
        base_from_lidar: ArrayLike | None = None,
        settings: OdometrySettings | None = None,
        base_from_imu: ArrayLike | None = None,
        prior_map: str | Path | None = None,
        start: ArrayLike | None = None,
    ) -> None:
        self.settings = settings or OdometrySettings()
        self._base_from_lidar = _validate_pose(base_from_lidar, "base_from_lidar")
        self._lidar_from_base = invert_pose(self._base_from_lidar)
        self._tracker = ScanTracker(
            self.settings, self._base_from_lidar, _validate_pose(base_from_imu, "base_from_imu")
        )
        self._timestamp_checker = TimestampChecker()
        self._scan_count = 0
        self._keyframe_count = 0
        self._latest_ns = 0
        self._latest_wheel_pose: Pose | None = None

        self._scratch_directory = tempfile.TemporaryDirectory(prefix="hyperframes-map-")
        scratch_path = Path(self._scratch_directory.name)
        start = None if start is None else _validate_pose(start, "start")
        self._mapper = GlobalMapper(self.settings, scratch_path, Path(prior_map) if prior_map else None, start)
        self._record_file = (scratch_path / "records").open("w+b")
        self._mapping_executor = ThreadPoolExecutor(1, "mapping")
        self._pending_mapping: Future[None] | None = None
        self._mapping_due_scan = 0
        # Copies of the mapper's state, which the mapping thread may be changing.
        self._world_from_odom = self._mapper.world_from_odom
        self._is_localised = self._mapper.is_localised

        self._node_keyframe_counts: list[int] = []
        self._ghosting: list[GhostingSample] = []
        self._distance_since_node_m = 0.0
        self._covariance_since_node = np.zeros((6, 6))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the worker threads, and delete the temporary map. A saved copy is not affected."""
        self._mapping_executor.shutdown()
        self._tracker.close()
        self._record_file.close()
        self._scratch_directory.cleanup()

    def add_imu(self, timestamp_ns: int, turn_rate: ArrayLike, acceleration: ArrayLike) -> None:
        """Add a sample in the IMU's frame: `turn_rate` in rad/s, and `acceleration` in m/s², including gravity.

        A sample that is out of order or not finite is dropped.
        """
        timestamp_ns = check_timestamp(timestamp_ns)
        turn_rate = np.array(turn_rate)
        acceleration = np.array(acceleration)
        if turn_rate.shape != (3,) or acceleration.shape != (3,):
            raise InputError("an IMU sample is three turn rates and three accelerations")
        samples = self._tracker.inertial_filter.samples
        is_in_order = not samples or timestamp_ns > samples[-1].timestamp_ns
        if math.isfinite(turn_rate.sum() + acceleration.sum()) and is_in_order:
            samples.append(ImuSample(timestamp_ns, turn_rate.astype(float), acceleration.astype(float)))

    def step(
        self,
        points: ArrayLike,
        timestamp_ns: int,
        point_times_s: ArrayLike | None = None,
        wheels: ArrayLike | None = None,
    ) -> OdometryEstimate:
        """Register one scan, and return the base's pose at `timestamp_ns`.

        Args:
            points: Raw rows of x, y and z in the LiDAR's frame, and optionally intensity.
            timestamp_ns: The scan's time, which must be later than the previous scan's.
            point_times_s: Each point's time relative to `timestamp_ns`.
            wheels: The base's pose from other odometry, in any fixed frame. It constrains only degenerate directions.
        """
        timestamp_ns = self._timestamp_checker.check(timestamp_ns)
        wheel_pose = None if wheels is None else _validate_pose(wheels, "wheels")
        if self._scan_count and timestamp_ns <= self._latest_ns:
            raise InputError(f"the scan at {timestamp_ns} ns is not later than the one before")
        returns, middle_offset_s = _prepare_returns(points, point_times_s if self.settings.deskew else None)

        odom_from_previous_keyframe = self._tracker.odom_from_keyframe
        middle_ns = timestamp_ns + round(middle_offset_s * SECOND_NS)
        wheel_velocity = self._compute_wheel_velocity(wheel_pose, timestamp_ns)
        result = self._tracker.track_scan(returns, timestamp_ns, middle_ns, wheel_velocity)
        self._scan_count += 1
        self._latest_ns = timestamp_ns
        self._latest_wheel_pose = wheel_pose

        self._update_map(result, odom_from_previous_keyframe)

        odom_from_lidar = result.odom_from_lidar @ exponentiate_twist(-middle_offset_s * result.velocity)
        estimate = self._make_estimate(result, odom_from_lidar @ self._lidar_from_base)
        self._write_record(estimate)
        return estimate

    def submap(self, frame: SubmapFrame = "newest") -> SubmapView:
        """Return the submap in the base frame of its newest keyframe, its first keyframe, or the latest IMU sample."""
        submap = self._tracker.wait_for_submap()
        if frame not in get_args(SubmapFrame):
            raise InputError(f"a submap's frame is one of {', '.join(get_args(SubmapFrame))}, not {frame!r}")
        if not submap.keyframes:
            raise InputError("there is no submap yet: no scan has had enough points")
        if frame == "imu":
            odom_from_lidar = self._predict_latest_imu_pose() @ invert_pose(self._tracker.lidar_from_imu)
        else:
            odom_from_lidar = submap.keyframes[0 if frame == "first" else -1].odom_from_lidar
        odom_from_frame = odom_from_lidar @ self._lidar_from_base
        centroids, normals = submap.planes.get_centroids()
        return SubmapView(
            points=transform_points(invert_pose(odom_from_frame), centroids),
            normals=normals @ odom_from_frame[:3, :3],
            odom_from_frame=odom_from_frame,
            voxel_m=submap.planes.voxel_m,
            keyframes=len(submap.keyframes),
        )

    def drive(self) -> OdometryResult:
        """Return all poses so far, corrected by all loop closures, and the map.

        The result refers to the temporary map, so save it before the next `step` or `close`.
        """
        if not self._keyframe_count:
            raise InputError("no scan has enough points within range to find a pose from")
        if self._node_keyframe_counts[-1:] != [self._keyframe_count]:
            self._submit_node()
        self._wait_for_mapping()
        node_corrections = self._mapper.finalise_corrections()
        self._world_from_odom = self._mapper.world_from_odom

        # The corrections are interpolated between nodes, with the keyframe count as the time axis.
        self._record_file.seek(0)
        records: np.ndarray = np.fromfile(self._record_file, SCAN_RECORD_DTYPE)
        node_counts = np.array(self._node_keyframe_counts)
        scan_counts = records["keyframes"].clip(node_counts[0], node_counts[-1])
        world_from_base = interpolate_poses(node_counts, node_corrections, scan_counts) @ records["odom_from_base"]
        submap = self._tracker.wait_for_submap()
        mover_fraction = submap.mover_point_count / submap.added_point_count
        return OdometryResult(records, world_from_base, tuple(self._ghosting), mover_fraction, self._mapper)

    def _predict_latest_imu_pose(self) -> Pose:
        """Return `odom_from_imu` at the latest IMU sample, or raise `InputError` if the samples do not determine it."""
        inertial_filter = self._tracker.inertial_filter
        samples = inertial_filter.samples
        odom_from_imu = inertial_filter.predict_pose(samples[-1].timestamp_ns) if samples else None
        if odom_from_imu is None:
            raise InputError("the IMU's frame needs samples from before the last scan to after it; see add_imu")
        return odom_from_imu

    def _compute_wheel_velocity(self, wheel_pose: Pose | None, timestamp_ns: int) -> Twist | None:
        """Return the LiDAR's velocity since the previous scan by wheel odometry, or None unless both have a pose."""
        if wheel_pose is None or self._latest_wheel_pose is None:
            return None
        step = compute_relative_twist(
            self._latest_wheel_pose @ self._base_from_lidar, wheel_pose @ self._base_from_lidar
        )
        return step / ((timestamp_ns - self._latest_ns) / SECOND_NS)

    def _update_map(self, result: TrackingResult, odom_from_previous_keyframe: Pose) -> None:
        """Apply the back end's result when it is due, accumulate the motion, and submit a node when one is due."""
        if self._scan_count >= self._mapping_due_scan:
            self._wait_for_mapping()
        if result.is_keyframe:
            current_from_previous = invert_pose(result.odom_from_lidar) @ odom_from_previous_keyframe
            self._keyframe_count += 1
            self._distance_since_node_m += float(np.linalg.norm(current_from_previous[:3, 3]))
            previous_covariance = transform_covariance(current_from_previous, self._covariance_since_node)
            self._covariance_since_node = previous_covariance + result.covariance
        if self._is_node_due(result):
            self._submit_node()

    def _is_node_due(self, result: TrackingResult) -> bool:
        """Whether to add a node: at the first registration, after the node spacing, or after a window of keyframes.

        The last condition applies to a robot that rotates without translating.
        """
        if not self._node_keyframe_counts:
            return result.registration is not None
        scale = self._tracker.scale
        new_keyframe_count = self._keyframe_count - self._node_keyframe_counts[-1]
        return self._distance_since_node_m >= scale.node_spacing_m or new_keyframe_count >= scale.keyframe_count

    def _submit_node(self) -> None:
        """Add a node at the newest keyframe, on the mapping thread."""
        self._wait_for_mapping()
        odom_from_base = self._tracker.odom_from_keyframe @ self._lidar_from_base
        previous_count = self._node_keyframe_counts[-1] if self._node_keyframe_counts else 0
        extraction = self._tracker.submit_submap_query(
            partial(_extract_node_data, odom_from_base, self._keyframe_count - previous_count, self._latest_ns)
        )
        covariance = transform_covariance(self._base_from_lidar, self._covariance_since_node)
        spacing_m = self._tracker.scale.node_spacing_m

        def add_node() -> None:
            cloud, ghosting_sample = extraction.result()
            self._ghosting.append(ghosting_sample)
            self._mapper.add_node(MapNode(cloud, odom_from_base, covariance, spacing_m))

        self._pending_mapping = self._mapping_executor.submit(add_node)
        self._mapping_due_scan = self._scan_count + MAPPING_DELAY_SCANS
        self._node_keyframe_counts.append(self._keyframe_count)
        self._distance_since_node_m = 0.0
        self._covariance_since_node = np.zeros((6, 6))

    def _wait_for_mapping(self) -> None:
        """Wait for the pending node, if there is one, and adopt the mapper's new correction."""
        if self._pending_mapping is not None:
            self._pending_mapping.result()
            self._pending_mapping = None
            self._world_from_odom = self._mapper.world_from_odom
            self._is_localised = self._mapper.is_localised

    def _make_estimate(self, result: TrackingResult, odom_from_base: Pose) -> OdometryEstimate:
        registration = result.registration
        degenerate = np.zeros((0, 6))
        if registration is not None:
            degenerate = (compute_adjoint(self._base_from_lidar) @ registration.degenerate_directions).T
            degenerate /= np.linalg.norm(degenerate, axis=1, keepdims=True)
        return OdometryEstimate(
            timestamp_ns=self._latest_ns,
            world_from_base=self._world_from_odom @ odom_from_base,
            odom_from_base=odom_from_base,
            localised=self._is_localised,
            keyframe=result.is_keyframe,
            residual_m=math.nan if registration is None else registration.residual_m,
            inliers=math.nan if registration is None else registration.inlier_fraction,
            degenerate=degenerate,
            held_by=result.constraint_source,
        )

    def _write_record(self, estimate: OdometryEstimate) -> None:
        """Append `estimate` to the record file, so that memory does not grow with the length of the drive."""
        record = (
            estimate.timestamp_ns,
            estimate.odom_from_base,
            self._keyframe_count,
            estimate.residual_m,
            estimate.inliers,
            len(estimate.degenerate),
            estimate.held_by,
            self._tracker.scale.voxel_m,
            self._tracker.scale.keyframe_count,
        )
        self._record_file.write(np.array(record, SCAN_RECORD_DTYPE).tobytes())


def _extract_node_data(
    odom_from_base: Pose, keyframe_count: int, timestamp_ns: int, submap: Submap
) -> tuple[VoxelCloud, GhostingSample]:
    """Return a node's cloud, merged from `keyframe_count` recent keyframes, and the current wall thickness.

    The cloud omits the newest keyframe, whose movers no later keyframe has been able to remove yet.
    """
    voxel_m = submap.planes.voxel_m
    selection = np.s_[-max(keyframe_count, MIN_NODE_KEYFRAMES) - 1 : -1]
    cloud = VoxelCloud(submap.merge_keyframes(invert_pose(odom_from_base), selection), voxel_m)

    newest_keyframe = submap.keyframes[-1]
    scan_planes = PlaneMap(voxel_m, submap.planes.noise_m)
    scan_planes.add_points(newest_keyframe.points, newest_keyframe.odom_from_lidar)
    scan_planes.fit_planes()
    up_direction = odom_from_base[:3, 2]
    submap_thickness_m = submap.planes.measure_wall_thickness(up_direction)
    return cloud, GhostingSample(timestamp_ns, submap_thickness_m, scan_planes.measure_wall_thickness(up_direction))


def _validate_pose(pose: ArrayLike | None, name: str) -> Pose:
    """Return the parameter `name` as an orthonormal pose, or the identity for None. Raise if it is not rigid."""
    pose = np.eye(4) if pose is None else np.array(pose, float)
    if pose.shape != (4, 4) or not is_rigid(pose):
        raise InputError(f"{name} is not a 4x4 rigid transform")
    return orthonormalise_pose(pose)


def _prepare_returns(points: ArrayLike, point_times_s: ArrayLike | None) -> tuple[TimedPoints, float]:
    """Validate a scan, and return it as `TimedPoints` with the time from its timestamp to the middle of its sweep."""
    points = np.asarray(points)
    if points.ndim != 2 or points.shape[1] not in (3, 4) or len(points) > MAX_SCAN_POINTS:
        raise InputError(f"a scan is up to {MAX_SCAN_POINTS:,} rows of x, y, z and optional intensity: {points.shape}")
    returns = to_timed_points(points)
    if point_times_s is None:
        return returns, 0.0
    times_s = np.asarray(point_times_s)
    if times_s.shape != (len(points),):
        raise InputError(f"a scan of {len(points)} points has times of shape {times_s.shape}")
    if not np.isfinite(times_s).any():
        return returns, 0.0
    start_s = float(np.fmin.reduce(times_s))
    end_s = float(np.fmax.reduce(times_s))
    if max(-start_s, end_s) > MAX_POINT_TIME_S:
        raise InputError(f"point times are seconds from the scan's timestamp, but these span {start_s:g} to {end_s:g}")
    middle_offset_s = (start_s + end_s) / 2
    returns[:, TIME] = times_s - middle_offset_s
    return returns, middle_offset_s
