"""Planar trajectories and speed profiles, as functions of time that do not depend on the frame rate."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy.ndimage import gaussian_filter1d, minimum_filter1d

from hyperframes_jax.sim.roads import Polyline, sample_smooth_noise

STEP_S = 0.05
"""The interval between a trajectory's samples, which start at time 0."""
STATE_DISTANCE, STATE_SPEED = 3, 4
"""Columns of the result of `Trajectory.at`, after x, y and yaw."""

SPEED_VARIATION = 0.18
SPEED_VARIATION_PERIOD_S = 12
"""A cruising speed varies by up to the fraction `SPEED_VARIATION`, with about this period."""
MAX_LATERAL_MPS2 = 2.5
MAX_SPEED_MPS = 20


@dataclass(frozen=True, eq=False)
class Trajectory:
    """An object's planar pose every `STEP_S`."""

    xy_yaw: Float[np.ndarray, "steps 3"]
    """In the world frame, with yaw unwrapped. NaN while the object is absent. The last sample holds indefinitely."""

    @classmethod
    def standing(cls, x: float, y: float, yaw: float = 0.0) -> "Trajectory":
        """Return the trajectory of a stationary object."""
        return cls(np.array([[x, y, yaw]], float))

    @classmethod
    def straight(cls, x: float, y: float, yaw: float, speed: float, seconds: float) -> "Trajectory":
        """Return a trajectory that starts at `x`, `y`, and moves along `yaw` at `speed` m/s for `seconds`."""
        distances_m = speed * np.arange(0, seconds + 2 * STEP_S, STEP_S)
        return cls((x, y, yaw) + distances_m[:, None] * np.array([np.cos(yaw), np.sin(yaw), 0]))

    @classmethod
    def from_polyline(
        cls, path: Polyline, distances_m: Float[np.ndarray, " steps"], left_m: float = 0.0
    ) -> "Trajectory":
        """Return the poses at `distances_m` along `path`, `left_m` beside it. The object is absent beyond its ends."""
        is_on_path = (distances_m >= 0) & (distances_m <= path.length_m)
        return cls(np.where(is_on_path[:, None], path.interpolate_pose(distances_m, left_m), np.nan))

    @cached_property
    def _states(self) -> Float[np.ndarray, "steps 5"]:
        step_lengths_m = np.nan_to_num(np.linalg.norm(np.diff(self.xy_yaw[:, :2], axis=0), axis=1))
        speeds_mps = np.r_[step_lengths_m, step_lengths_m[-1:]] / STEP_S if len(step_lengths_m) else np.zeros(1)
        return np.c_[self.xy_yaw, np.r_[0, step_lengths_m.cumsum()], speeds_mps]

    def at(self, time_s: float) -> Float[np.ndarray, "5"]:
        """Return x, y, yaw, the distance travelled and the speed, interpolated at `time_s`."""
        index, fraction = divmod(max(time_s, 0) / STEP_S, 1)
        last_index = len(self.xy_yaw) - 1
        previous_state = self._states[min(int(index), last_index)]
        next_state = self._states[min(int(index) + 1, last_index)]
        return (1 - fraction) * previous_state + fraction * next_state


def sample_speed_profile(
    rng: np.random.Generator, step_count: int, cruise_mps: float, has_stops: bool
) -> Float[np.ndarray, " steps"]:
    """Return speeds that vary smoothly about `cruise_mps` and, if `has_stops`, periodically fall to 0."""
    noise = sample_smooth_noise(rng, step_count, SPEED_VARIATION_PERIOD_S / STEP_S)
    speeds_mps = cruise_mps * (1 + SPEED_VARIATION * noise)
    if has_stops:
        times_s = np.arange(step_count) * STEP_S
        acceleration_mps2 = rng.uniform(1.8, 3.5)
        ramp_s = max(cruise_mps / acceleration_mps2, 0.6)
        first_stop_s = rng.uniform(0.2, 0.7) * min(times_s[-1], 10)
        stop_interval_s = 2 * ramp_s + rng.uniform(6, 12)
        half_stop_duration_s = rng.uniform(0.7, 1.8)
        stop_times_s = first_stop_s + np.arange(0, times_s[-1] + 1, stop_interval_s)
        speed_fraction = (np.abs(times_s[:, None] - stop_times_s).min(1) - half_stop_duration_s) / ramp_s
        speeds_mps *= gaussian_filter1d(np.clip(speed_fraction, 0, 1), 3)
    return speeds_mps


def compute_driven_distances(
    path: Polyline, start_m: float, speeds_mps: Float[np.ndarray, " steps"], start_step: int = 0
) -> Float[np.ndarray, " steps"]:
    """Return distances along `path` like `integrate_speed`, but slow down for bends after `start_step`."""
    curvature = np.abs(np.gradient(path.headings, path.distances))
    speed_limits_mps = np.sqrt(MAX_LATERAL_MPS2 / (curvature + MAX_LATERAL_MPS2 / MAX_SPEED_MPS**2))
    speed_limits_mps = gaussian_filter1d(minimum_filter1d(speed_limits_mps, 40), 12)
    distances_m = integrate_speed(speeds_mps, start_m, start_step)
    if speed_limits_mps.min() < speeds_mps.max():
        for step in range(start_step + 1, len(speeds_mps)):
            speed_limit_mps = np.interp(distances_m[step - 1], path.distances, speed_limits_mps)
            distances_m[step] = distances_m[step - 1] + STEP_S * min(speeds_mps[step], speed_limit_mps)
    return distances_m


def integrate_speed(speeds_mps: ArrayLike, start_m: float, start_step: int) -> Float[np.ndarray, " steps"]:
    """Return the distance at each step, offset so that it is `start_m` at `start_step`."""
    distances_m = np.cumsum(speeds_mps) * STEP_S
    return start_m + distances_m - distances_m[start_step]
