"""The odometry's front end: predict each scan's pose, register it against the submap, and select keyframes.

`ScanTracker.track_scan` is the per-scan step.
"""

import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from hyperframes_jax.core.timestamps import SECOND_NS
from hyperframes_jax.geometry.poses import Pose, invert_pose
from hyperframes_jax.lidar.config import OdometrySettings
from hyperframes_jax.lidar.odometry.inertial import InertialFilter
from hyperframes_jax.lidar.odometry.planes import PlaneMap
from hyperframes_jax.lidar.odometry.primitives import (
    TimedPoints,
    Twist,
    TwistCovariance,
    compute_relative_twist,
    deskew_and_transform,
    downsample_points,
    exponentiate_twist,
    orthonormalise_pose,
    transform_covariance,
)
from hyperframes_jax.lidar.odometry.registration import (
    MIN_SUPPORT,
    Registration,
    VelocityModel,
    VoxelCloud,
    get_zero_velocity,
    refine_with_gicp,
    register_scan,
    search_pose,
)
from hyperframes_jax.lidar.odometry.submap import OdometryScan, Submap

ConstraintSource = Literal["shape", "wheels", "intensity", "imu", "momentum"]
"""What determined a pose's degenerate directions, or `shape` if there were none. These are stored as `held_by`."""

RELATIVE_ERROR_BY_SOURCE: dict[ConstraintSource, float] = {
    "shape": 0,
    "wheels": 0.05,
    "intensity": 0.1,
    "imu": 0.3,
    "momentum": 1.0,
}
"""The standard deviation along a degenerate direction, as a fraction of the step's length."""
UNOBSERVED_VARIANCE = 1e4

# Adaptive scale.
VOXEL_LIMITS_M = (0.25, 1.0)
WINDOW_LIMITS = (10, 100)
NODE_SPACING_LIMITS_M = (2, 20)
RANGE_SAMPLE_COUNT = 499
MIN_RANGE_SAMPLE_COUNT = 20
SCENE_RANGE_QUANTILE = 0.9
SCENE_RANGE_SMOOTHING = 0.1
VOXELS_PER_SCENE_RANGE = 40
VOXEL_DOUBLING_SPEED_MPS = 60
VOXEL_HYSTERESIS = (0.75, 1.33)
"""The voxel size changes only by a factor outside this interval, because a change rebuilds the submap."""

# Tracking.
DOWNSAMPLING_VOXELS = 0.65
MIN_CENTROID_COUNT = 100
MIN_ELAPSED_S = 1e-3
MAX_PERIOD_S = 1.0
MAX_EXTRAPOLATION_S = 3.0
GYRO_WINDOW_S = 0.1
STRONG_SUPPORT = 2 * MIN_SUPPORT
MIN_INLIER_FRACTION = 0.02
MIN_INLIER_RATIO = 0.3
"""A registration is rejected below this multiple of the last accepted inlier fraction, as in spray or occlusion."""
REJECTION_TIMEOUT_NS = 1_000_000_000
"""After this time without an accepted registration, rejected scans become keyframes at their predicted poses."""

# Recovery by global search.
MAX_SPEED_MPS = 50.0
MAX_YAW_RATE_RAD_S = 3.0
SEARCH_KEYFRAME_COUNT = 3
MIN_SEARCH_SUPPORT_RATIO = 1.2


class AdaptiveScale:
    """Adapts the submap's voxel size and keyframe count to the scene and the speed, unless `settings` fix them."""

    def __init__(self, settings: OdometrySettings) -> None:
        self._settings = settings
        self.scene_range_m = 0.0
        """The range that contains 90% of the returns, smoothed over the recent scans."""
        self.voxel_m = settings.voxel_m or VOXEL_LIMITS_M[0]
        self.keyframe_count = settings.window or WINDOW_LIMITS[1]

    @property
    def node_spacing_m(self) -> float:
        """The distance between consecutive nodes of the pose graph."""
        return float(np.clip(self.scene_range_m / 2, *NODE_SPACING_LIMITS_M))

    def update_sizes(self, returns: TimedPoints, speed_mps: float, period_s: float) -> None:
        """Adapt to one more scan. A scan with too few `returns` in range changes nothing."""
        settings = self._settings
        sample = returns[:: len(returns) // RANGE_SAMPLE_COUNT + 1, :3]
        ranges_m = np.sort(np.sqrt(np.einsum("ij,ij->i", sample, sample, dtype=float)))
        ranges_m = ranges_m[(ranges_m > settings.min_range_m) & (ranges_m < settings.max_range_m)]
        if len(ranges_m) < MIN_RANGE_SAMPLE_COUNT:
            return
        is_first_scan = not self.scene_range_m
        scan_range_m = float(ranges_m[int(SCENE_RANGE_QUANTILE * len(ranges_m))])
        self.scene_range_m += (1 if is_first_scan else SCENE_RANGE_SMOOTHING) * (scan_range_m - self.scene_range_m)

        if settings.voxel_m is None:
            speed_factor = 1 + speed_mps / VOXEL_DOUBLING_SPEED_MPS
            target_m = float(np.clip(self.scene_range_m / VOXELS_PER_SCENE_RANGE * speed_factor, *VOXEL_LIMITS_M))
            if is_first_scan or not VOXEL_HYSTERESIS[0] < target_m / self.voxel_m < VOXEL_HYSTERESIS[1]:
                self.voxel_m = round(target_m, 2)
        if settings.window is None:
            # The window covers the scene's range and one second of travel.
            keyframe_spacing_m = max(speed_mps * period_s, settings.keyframe_m)
            self.keyframe_count = int(np.clip((self.scene_range_m + speed_mps) / keyframe_spacing_m, *WINDOW_LIMITS))


@dataclass(frozen=True)
class TrackingResult:
    """The front end's output for one scan."""

    odom_from_lidar: Pose
    """At the middle of the sweep."""
    velocity: Twist
    covariance: TwistCovariance
    """Of the step from the previous scan."""
    registration: Registration | None
    """None until there is a submap to register against."""
    constraint_source: ConstraintSource
    is_keyframe: bool


class _PosePrediction(NamedTuple):
    """The initial pose for a scan's registration."""

    odom_from_lidar: Pose
    source: ConstraintSource
    elapsed_s: float
    """Since the previous scan."""


class ScanTracker:
    """Estimates the LiDAR's pose in the odometry frame for each scan of a stream.

    A worker thread inserts each keyframe while the next scan is registered against a snapshot of the previous submap.
    That delay is always one scan, so the results do not depend on timing.
    """

    def __init__(self, settings: OdometrySettings, base_from_lidar: Pose, base_from_imu: Pose) -> None:
        self.settings = settings
        self.scale = AdaptiveScale(settings)
        self.inertial_filter = InertialFilter()
        self.lidar_from_imu = invert_pose(base_from_lidar) @ base_from_imu
        self.odom_from_keyframe = base_from_lidar

        self._submap = Submap(settings)
        self._executor = ThreadPoolExecutor(1, "submap")
        self._latest_update: Future[PlaneMap] | None = None
        self._delayed_update: Future[PlaneMap] | None = None

        # The state at the previous scan.
        self._odom_from_lidar = base_from_lidar
        self._velocity = np.zeros(6)
        self._time_ns = 0
        # The last accepted registration.
        self._accepted_inlier_fraction = 0.0
        self._accepted_support = math.inf
        self._accepted_ns = 0
        # The first keyframe and the time from its timestamp to its middle, until it is deskewed.
        self._first_scan: tuple[OdometryScan, float] | None = None

    def track_scan(
        self, returns: TimedPoints, timestamp_ns: int, middle_ns: int, wheel_velocity: Twist | None
    ) -> TrackingResult:
        """Estimate the pose at `middle_ns`, the middle of the sweep of `returns`, and update the submap."""
        elapsed_s = max((middle_ns - self._time_ns) / SECOND_NS, MIN_ELAPSED_S)
        scan = self._downsample_scan(returns, middle_ns, elapsed_s)
        if self._latest_update is None:
            return self._initialise_submap(scan, timestamp_ns)

        prediction = self._predict_pose(middle_ns, elapsed_s, wheel_velocity)
        if self._first_scan is not None and _has_enough_points(scan):
            prediction = self._initialise_velocity(scan, prediction)

        compute_velocity = self._make_velocity_model(middle_ns, elapsed_s)
        registration = self._register_to_submap(scan, prediction, compute_velocity)
        registration, is_keyframe = self._validate_registration(scan, prediction, registration)

        result = self._make_result(registration, prediction, compute_velocity, is_keyframe)
        self._update_state(scan, result, elapsed_s)
        return result

    def wait_for_submap(self) -> Submap:
        """Return the submap, once the worker has inserted all keyframes."""
        if self._latest_update is not None:
            self._latest_update.result()
        return self._submap

    def submit_submap_query[T](self, query: Callable[[Submap], T]) -> Future[T]:
        """Run `query` on the worker, after the pending keyframes are inserted and before any later ones."""
        return self._executor.submit(query, self._submap)

    def close(self) -> None:
        """Stop the worker thread."""
        self._executor.shutdown()

    def _downsample_scan(self, returns: TimedPoints, middle_ns: int, elapsed_s: float) -> OdometryScan:
        """Adapt the voxel size to `returns`, and reduce them to the voxel centroids within range."""
        speed_mps = float(np.linalg.norm(self._velocity[3:]))
        self.scale.update_sizes(returns, speed_mps, min(elapsed_s, MAX_PERIOD_S))
        voxel_m = DOWNSAMPLING_VOXELS * self.scale.voxel_m
        centroids = downsample_points(returns, voxel_m, self.settings.min_range_m, self.settings.max_range_m)
        return OdometryScan(returns, centroids, middle_ns)

    def _initialise_submap(self, scan: OdometryScan, timestamp_ns: int) -> TrackingResult:
        """Make `scan` the first keyframe, at the initial pose, if it has enough points."""
        is_keyframe = _has_enough_points(scan)
        if is_keyframe:
            self._first_scan = scan, (scan.middle_ns - timestamp_ns) / SECOND_NS
        result = TrackingResult(self._odom_from_lidar, self._velocity, np.zeros((6, 6)), None, "shape", is_keyframe)
        self._update_state(scan, result, elapsed_s=1.0)
        return result

    def _predict_pose(self, time_ns: int, elapsed_s: float, wheel_velocity: Twist | None) -> _PosePrediction:
        """Predict the pose from the wheels and the IMU where they are available, or else at constant velocity."""
        if wheel_velocity is None:
            step = min(elapsed_s, MAX_EXTRAPOLATION_S) * self._velocity
        else:
            step = elapsed_s * wheel_velocity
        extrapolated_pose = self._odom_from_lidar @ exponentiate_twist(step)
        odom_from_imu = self.inertial_filter.predict_pose(time_ns)
        if odom_from_imu is None:
            return _PosePrediction(extrapolated_pose, "momentum" if wheel_velocity is None else "wheels", elapsed_s)
        inertial_pose = odom_from_imu @ invert_pose(self.lidar_from_imu)
        if wheel_velocity is None:
            return _PosePrediction(inertial_pose, "imu", elapsed_s)
        inertial_pose[:3, 3] = extrapolated_pose[:3, 3]
        return _PosePrediction(inertial_pose, "wheels", elapsed_s)

    def _initialise_velocity(self, scan: OdometryScan, prediction: _PosePrediction) -> _PosePrediction:
        """Rebuild the submap with the first keyframe deskewed, and return a new prediction for `scan`.

        The first two scans have the same skew, so registering them without deskewing gives the initial velocity.
        """
        assert self._first_scan is not None
        first_scan, middle_offset_s = self._first_scan
        self._first_scan = None
        registration = self._register_to_submap(scan, prediction, get_zero_velocity)
        since_first_s = prediction.elapsed_s + (self._time_ns - first_scan.middle_ns) / SECOND_NS
        velocity = compute_relative_twist(self.odom_from_keyframe, registration.map_from_scan) / since_first_s

        odom_from_first = self.odom_from_keyframe @ exponentiate_twist(middle_offset_s * velocity)
        self._submap = Submap(self.settings)
        self._insert_keyframe(first_scan, odom_from_first, velocity)
        self._accepted_support = registration.min_support
        self._odom_from_lidar = odom_from_first @ exponentiate_twist((since_first_s - prediction.elapsed_s) * velocity)
        self.inertial_filter.reset_state()
        predicted_pose = self._odom_from_lidar @ exponentiate_twist(prediction.elapsed_s * velocity)
        return prediction._replace(odom_from_lidar=predicted_pose)

    def _make_velocity_model(self, middle_ns: int, elapsed_s: float) -> VelocityModel:
        """Model the velocity as constant since the previous scan, with the gyroscope's rotation where available."""
        previous_pose = self._odom_from_lidar
        half_window_ns = int(min(elapsed_s, GYRO_WINDOW_S) * (SECOND_NS / 2))
        gyro_rate = self.inertial_filter.compute_angular_velocity(
            middle_ns - half_window_ns, middle_ns + half_window_ns
        )

        def compute_velocity(pose: Pose) -> Twist:
            velocity = compute_relative_twist(previous_pose, pose) / elapsed_s
            return velocity if gyro_rate is None else np.r_[self.lidar_from_imu[:3, :3] @ gyro_rate, velocity[3:]]

        return compute_velocity

    def _register_to_submap(
        self, scan: OdometryScan, prediction: _PosePrediction, compute_velocity: VelocityModel
    ) -> Registration:
        """Register `scan` against the delayed snapshot, and fall back to slower methods while its support is weak."""
        initial_pose = prediction.odom_from_lidar
        had_strong_support = self._accepted_support > STRONG_SUPPORT
        expected_support = self._accepted_support / 2
        if self._delayed_update is not None and had_strong_support:
            registration = register_scan(self._delayed_update.result(), scan.centroids, initial_pose, compute_velocity)
            if not registration.is_degenerate and registration.min_support >= expected_support:
                return registration

        # First fallback: wait for the newest keyframe, and use intensity.
        planes = self.wait_for_submap().planes
        use_intensity = self.settings.intensity and prediction.source != "wheels"
        registration = register_scan(planes, scan.centroids, initial_pose, compute_velocity, use_intensity)

        # Second fallback: search globally around the prediction.
        if registration.min_support < expected_support and had_strong_support and _has_enough_points(scan):
            deskewed = deskew_and_transform(scan.centroids, np.eye(4), compute_velocity(initial_pose))
            retry = register_scan(planes, scan.centroids, self._search_submap(deskewed, prediction), compute_velocity)
            has_more_support = retry.min_support > MIN_SEARCH_SUPPORT_RATIO * registration.min_support
            if not retry.is_degenerate and has_more_support and retry.inlier_fraction > registration.inlier_fraction:
                return retry
        return registration

    def _search_submap(self, points: TimedPoints, prediction: _PosePrediction) -> Pose:
        """Return the pose at which `points` best match the newest keyframes, within the speed and yaw limits."""
        submap = self.wait_for_submap()
        voxel_m = submap.planes.voxel_m
        # The search frame has the odometry frame's axes, and its origin at the predicted position.
        search_from_lidar = prediction.odom_from_lidar.copy()
        search_from_lidar[:3, 3] = 0
        search_from_odom = search_from_lidar @ invert_pose(prediction.odom_from_lidar)
        target = VoxelCloud(submap.merge_keyframes(search_from_odom, np.s_[-SEARCH_KEYFRAME_COUNT:]), voxel_m)
        source = VoxelCloud(downsample_points(deskew_and_transform(points, search_from_lidar), voxel_m), voxel_m)
        elapsed_s = prediction.elapsed_s
        peak = search_pose(target, source, np.eye(4), MAX_SPEED_MPS * elapsed_s, MAX_YAW_RATE_RAD_S * elapsed_s)
        correction = refine_with_gicp(target, source, peak.target_from_source)
        return invert_pose(search_from_odom) @ correction @ search_from_lidar

    def _validate_registration(
        self, scan: OdometryScan, prediction: _PosePrediction, registration: Registration
    ) -> tuple[Registration, bool]:
        """Return `registration`, reset to `prediction` if it has too few inliers, and whether `scan` is a keyframe."""
        if not _has_enough_points(scan):
            return registration.reset_pose(prediction.odom_from_lidar), False
        if registration.inlier_fraction >= max(MIN_INLIER_RATIO * self._accepted_inlier_fraction, MIN_INLIER_FRACTION):
            self._accepted_inlier_fraction = registration.inlier_fraction
            self._accepted_support = registration.min_support
            self._accepted_ns = scan.middle_ns
            return registration, self._has_moved_since_keyframe(registration.map_from_scan)
        if scan.middle_ns - self._accepted_ns > REJECTION_TIMEOUT_NS:
            self._accepted_inlier_fraction = 0.0
        return registration.reset_pose(prediction.odom_from_lidar), self._accepted_inlier_fraction == 0

    def _has_moved_since_keyframe(self, odom_from_lidar: Pose) -> bool:
        step = compute_relative_twist(self.odom_from_keyframe, odom_from_lidar)
        has_rotated = math.degrees(np.linalg.norm(step[:3])) >= self.settings.keyframe_deg
        return has_rotated or bool(np.linalg.norm(step[3:]) >= self.settings.keyframe_m)

    def _make_result(
        self,
        registration: Registration,
        prediction: _PosePrediction,
        compute_velocity: VelocityModel,
        is_keyframe: bool,
    ) -> TrackingResult:
        """Complete `registration` with the source and the uncertainty of its degenerate directions."""
        source: ConstraintSource = "shape"
        if registration.is_degenerate:
            source = "intensity" if registration.used_intensity else prediction.source
        pose = orthonormalise_pose(registration.map_from_scan)
        step_m = np.linalg.norm(pose[:3, 3] - self._odom_from_lidar[:3, 3]) + self.settings.keyframe_m
        degenerate = registration.degenerate_directions
        degenerate_covariance = (RELATIVE_ERROR_BY_SOURCE[source] * step_m) ** 2 * degenerate @ degenerate.T
        covariance = registration.covariance + degenerate_covariance
        return TrackingResult(pose, compute_velocity(pose), covariance, registration, source, is_keyframe)

    def _update_state(self, scan: OdometryScan, result: TrackingResult, elapsed_s: float) -> None:
        """Advance the motion model and the inertial filter to `result`, and insert `scan` if it is a keyframe."""
        self._velocity = compute_relative_twist(self._odom_from_lidar, result.odom_from_lidar) / elapsed_s
        self._odom_from_lidar = result.odom_from_lidar
        self._time_ns = scan.middle_ns
        if self.inertial_filter.samples:
            self._correct_inertial_filter(result, scan.middle_ns)
        self._delayed_update = self._latest_update
        if result.is_keyframe:
            self._insert_keyframe(scan, result.odom_from_lidar, result.velocity)

    def _correct_inertial_filter(self, result: TrackingResult, time_ns: int) -> None:
        covariance = result.covariance
        if result.registration is not None and result.constraint_source in ("imu", "momentum"):
            # Along the degenerate directions the pose is a prediction, which the filter must not treat as measured.
            degenerate = result.registration.degenerate_directions
            covariance = covariance + UNOBSERVED_VARIANCE * degenerate @ degenerate.T
        imu_covariance = transform_covariance(invert_pose(self.lidar_from_imu), covariance)
        self.inertial_filter.correct_state(time_ns, result.odom_from_lidar @ self.lidar_from_imu, imu_covariance)

    def _insert_keyframe(self, scan: OdometryScan, odom_from_lidar: Pose, velocity: Twist) -> None:
        """Submit `scan` to the worker, which adds it to the submap."""
        self.odom_from_keyframe = odom_from_lidar
        self._latest_update = self._executor.submit(
            self._submap.add_keyframe, scan, odom_from_lidar, velocity, self.scale.voxel_m, self.scale.keyframe_count
        )


def _has_enough_points(scan: OdometryScan) -> bool:
    return len(scan.centroids) >= MIN_CENTROID_COUNT
