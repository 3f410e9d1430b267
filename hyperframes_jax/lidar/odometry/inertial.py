"""Pose prediction from an IMU, by GTSAM's preintegration (Forster et al., 2017).

Gravity and the biases are estimated from the registered poses. Those also give the rotation, so the remainder is
linear: a Kalman filter of the IMU's position, velocity, gravity and accelerometer bias.
"""

from collections import deque
from typing import NamedTuple

import gtsam
import numpy as np
from jaxtyping import Float

from hyperframes_jax.core.timestamps import SECOND_NS
from hyperframes_jax.geometry.poses import Pose, make_pose
from hyperframes_jax.lidar.odometry.primitives import TwistCovariance

MAX_SAMPLE_COUNT = 20_000
MAX_SAMPLE_GAP_NS = 200_000_000
"""Nothing is predicted across a longer interval without a sample."""
ACCELERATION_NOISE_DENSITY = 0.02
"""In m/s² per root hertz, including vibration."""
BIAS_RANDOM_WALK = 0.002
"""In m/s² per root second. It applies to gravity too."""
MIN_POSITION_SIGMA_M = 0.005
INITIAL_SIGMAS = (0.01, 30.0, 3.0, 0.1)
"""Of the position (m), the velocity (m/s), gravity (m/s²) and the accelerometer bias (m/s²)."""
GYRO_BIAS_PRIOR_S = 2.0
GYRO_BIAS_WINDOW_S = 20.0
"""The gyroscope bias is a running mean over this duration, which starts with `GYRO_BIAS_PRIOR_S` of zero bias."""

_STATE_SIZE = 12
_POSITION = slice(0, 3)
_VELOCITY = slice(3, 6)
_GRAVITY_AND_BIAS = slice(6, 12)


class ImuSample(NamedTuple):
    """One measurement, in the IMU's frame."""

    timestamp_ns: int
    angular_velocity: Float[np.ndarray, "3"]
    acceleration: Float[np.ndarray, "3"]
    """The specific force, which includes gravity."""


class InertialFilter:
    """Predicts the IMU's pose from `samples`, which the caller appends in time order, and from registered poses."""

    def __init__(self) -> None:
        self.samples: deque[ImuSample] = deque(maxlen=MAX_SAMPLE_COUNT)
        self._time_ns = 0
        self._rotation: np.ndarray | None = None
        self._state = np.zeros(_STATE_SIZE)
        self._covariance = np.eye(_STATE_SIZE)
        self._gyro_bias = np.zeros(3)
        self._gyro_window_s = GYRO_BIAS_PRIOR_S

    def reset_state(self) -> None:
        """Make the next `correct_state` reinitialise the Kalman filter. The gyroscope bias is retained."""
        self._rotation = None

    def predict_pose(self, time_ns: int) -> Pose | None:
        """Return `odom_from_imu` at `time_ns`, or None unless samples cover the time since the last correction."""
        motion = self._preintegrate_since_correction(time_ns)
        if motion is None or self._rotation is None:
            return None
        state, _ = self._propagate_state(motion)
        return make_pose(self._rotation @ motion.deltaRij().matrix(), state[_POSITION])

    def compute_angular_velocity(self, start_ns: int, end_ns: int) -> Float[np.ndarray, "3"] | None:
        """Return the mean angular velocity in the IMU's frame, or None unless samples cover the interval."""
        motion = self._preintegrate_samples(start_ns, end_ns)
        return None if motion is None else gtsam.Rot3.Logmap(motion.deltaRij()) / motion.deltaTij()

    def correct_state(self, time_ns: int, odom_from_imu: Pose, pose_covariance: TwistCovariance) -> None:
        """Update the filter with a registered pose, whose `pose_covariance` is in the IMU's frame."""
        rotation = odom_from_imu[:3, :3]
        position = odom_from_imu[:3, 3]
        motion = self._preintegrate_since_correction(time_ns)
        if motion is None:
            gravity = -rotation @ self.samples[-1].acceleration
            self._state = np.r_[position, np.zeros(3), gravity, np.zeros(3)]
            self._covariance = np.diag(np.repeat(INITIAL_SIGMAS, 3) ** 2)
        else:
            noise = rotation @ pose_covariance[3:, 3:] @ rotation.T + MIN_POSITION_SIGMA_M**2 * np.eye(3)
            self._apply_position_measurement(motion, position, noise)
            self._update_gyro_bias(motion, rotation)
        self._time_ns = time_ns
        self._rotation = rotation
        while len(self.samples) > 1 and self.samples[1].timestamp_ns <= time_ns - MAX_SAMPLE_GAP_NS:
            self.samples.popleft()

    def _apply_position_measurement(
        self, motion: gtsam.PreintegratedImuMeasurements, position: np.ndarray, noise: np.ndarray
    ) -> None:
        """Run one Kalman step: propagate by `motion`, and measure `position` with the covariance `noise`."""
        state, covariance = self._propagate_state(motion)
        gain = np.linalg.solve(covariance[_POSITION, _POSITION] + noise, covariance[_POSITION]).T
        self._state = state + gain @ (position - state[_POSITION])
        covariance = covariance - gain @ covariance[_POSITION]
        self._covariance = (covariance + covariance.T) / 2

    def _update_gyro_bias(self, motion: gtsam.PreintegratedImuMeasurements, measured_rotation: np.ndarray) -> None:
        """Attribute the difference between the rotation after `motion` and `measured_rotation` to the bias."""
        error = gtsam.Rot3.Logmap(gtsam.Rot3(measured_rotation.T @ self._rotation @ motion.deltaRij().matrix()))
        self._gyro_window_s = min(self._gyro_window_s + motion.deltaTij(), GYRO_BIAS_WINDOW_S)
        self._gyro_bias = self._gyro_bias + error / self._gyro_window_s

    def _propagate_state(self, motion: gtsam.PreintegratedImuMeasurements) -> tuple[np.ndarray, np.ndarray]:
        """Return the state and its covariance after `motion`, without storing them."""
        assert self._rotation is not None
        duration_s = motion.deltaTij()
        acceleration_jacobian = np.c_[np.eye(3), -self._rotation]
        transition = np.eye(_STATE_SIZE)
        transition[_POSITION, _VELOCITY] = duration_s * np.eye(3)
        transition[_POSITION, _GRAVITY_AND_BIAS] = duration_s**2 / 2 * acceleration_jacobian
        transition[_VELOCITY, _GRAVITY_AND_BIAS] = duration_s * acceleration_jacobian
        increment = np.r_[self._rotation @ motion.deltaPij(), self._rotation @ motion.deltaVij(), np.zeros(6)]
        densities = [
            ACCELERATION_NOISE_DENSITY * duration_s,
            ACCELERATION_NOISE_DENSITY,
            BIAS_RANDOM_WALK,
            BIAS_RANDOM_WALK,
        ]
        process_noise = np.diag(np.repeat(densities, 3) ** 2 * duration_s)
        return transition @ self._state + increment, transition @ self._covariance @ transition.T + process_noise

    def _preintegrate_since_correction(self, end_ns: int) -> gtsam.PreintegratedImuMeasurements | None:
        return None if self._rotation is None else self._preintegrate_samples(self._time_ns, end_ns)

    def _preintegrate_samples(self, start_ns: int, end_ns: int) -> gtsam.PreintegratedImuMeasurements | None:
        """Integrate the nearest sample at each time from `start_ns` to `end_ns`, or return None if there is a gap."""
        if not self.samples or end_ns <= start_ns:
            return None
        interval_ns = end_ns - start_ns
        times_ns = np.array([sample.timestamp_ns for sample in self.samples]) - start_ns
        midpoints_ns = np.clip((times_ns[1:] + times_ns[:-1]) // 2, 0, interval_ns)
        durations_ns = np.diff(np.r_[0, midpoints_ns, interval_ns])
        indices = np.flatnonzero(durations_ns)
        if np.abs(np.diff(np.r_[0, times_ns[indices], interval_ns])).max() > MAX_SAMPLE_GAP_NS:
            return None
        bias = gtsam.imuBias.ConstantBias(np.zeros(3), self._gyro_bias)
        motion = gtsam.PreintegratedImuMeasurements(gtsam.PreintegrationParams.MakeSharedU(), bias)
        for index in indices.tolist():
            sample = self.samples[index]
            motion.integrateMeasurement(sample.acceleration, sample.angular_velocity, durations_ns[index] / SECOND_NS)
        return motion
