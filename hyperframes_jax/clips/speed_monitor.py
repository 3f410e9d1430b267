"""Test the plausibility of the speeds that visual odometry estimates.

Reflections, spray, drops on the lens and a bonnet do not move in the image. On a road with little texture they dominate
the correlation, and the estimated speed falls to near zero, which is called a collapse here. Two tests detect it: the
speed changes faster than a vehicle can brake, or the corners keep a parallax that implies an implausibly near scene.
A CUSUM test (Page, 1954) detects a persistent lack of ground texture.
"""

from collections import deque
from typing import NamedTuple

import numpy as np

from hyperframes_jax.clips.ground_plane import MIN_GROUND_SCORE, MIN_TYPICAL_DEPTH_HEIGHTS, CameraStep

MIN_CONFIDENCE = 0.5
"""A step with a lower confidence is unreliable."""
MAX_ACCELERATION_MPS2 = 11.0
SPEED_TOLERANCE_MPS = 2.0
LENGTH_TOLERANCE_HEIGHTS = 0.004
"""The resolution of a step's length, in camera heights."""
MIN_DEPTH_HEIGHTS = 0.25
MIN_DEPTH_M = 0.5
"""The smaller of these two limits is the minimum plausible depth of the scene on both sides of the camera."""
INITIAL_DEPTH_FACTOR = 2.0
"""Multiplies that minimum until there is a reliable step to compare with."""
COLLAPSE_RATIO = 3.0
"""A speed has collapsed if it and the scene depth that it implies both fall by this factor."""
RECOVERY_RATIO = 2.0
"""A collapse ends when the implied depth is back within this factor of its previous value."""
RECOVERY_TOLERANCE = 0.2
"""It also ends when the speed is back within this fraction of its previous value."""
RECOVERY_STEP_COUNT = 2
REFERENCE_TIMEOUT_S = 5.0
"""For this long after a collapse, a speed that differs from the previous one needs `STRONG_SCORE`."""
MAX_STATIONARY_FRACTION = 0.1
"""The camera is confirmed to be stationary if a smaller fraction of the corners moves."""
STATIONARY_SPEED_MPS = 0.05
WEAK_SCORE = 0.16
"""The ground correlation that noise can reach."""
STRONG_SCORE = 0.45
"""The ground correlation that an object which occludes the ground can reach."""
MAX_DEFICIT_S = 0.6
"""How long the speed may be extrapolated while the ground's texture does not correlate at all."""
DEFICIT_SATURATION_S = 1.5 * MAX_DEFICIT_S
HISTORY_S = 1.0
MEDIAN_STEP_COUNT = 3


class SpeedSample(NamedTuple):
    """A reliable step in the history of a `SpeedMonitor`."""

    time_s: float
    speed_mps: float
    depth_m: float
    """The depth of the near corners that the speed implies; NaN without parallax."""


def compute_implied_depth(length_m: float, expansion: float, height_m: float) -> float:
    """Compute the depth in metres at which a step of `length_m` causes `expansion`; NaN unless that is positive."""
    return (abs(length_m) + LENGTH_TOLERANCE_HEIGHTS * height_m) / expansion if expansion > 0 else np.nan


def compute_min_depth(height_m: float) -> float:
    """Compute the minimum plausible scene depth in metres for a camera at `height_m`."""
    return min(MIN_DEPTH_HEIGHTS * height_m, MIN_DEPTH_M)


def compute_max_speed_change(interval_s: float) -> float:
    """Compute the largest plausible change of speed within `interval_s`, in metres per second."""
    return SPEED_TOLERANCE_MPS + MAX_ACCELERATION_MPS2 * interval_s


class SpeedMonitor:
    """Assigns each step a confidence, from that step and the previous ones. `height_m` is the camera's.

    With `accepts_standstill`, static images end a collapse, so that a robot that stopped for it can start again. An
    import does not accept them, because images in which only an overlay is tracked are static too.
    """

    def __init__(self, height_m: float, deficit_s: float = 0.0, accepts_standstill: bool = True) -> None:
        self._accepts_standstill = accepts_standstill
        self._height_m = height_m
        self._time_s = 0.0
        self.deficit_s = deficit_s
        """The integral of the ground's correlation below `WEAK_SCORE`, relative to that score (a CUSUM test)."""
        self._history: deque[SpeedSample] = deque()
        """The latest reliable steps. It does not advance during a collapse."""
        self._pending_step_count = 0
        """How many consecutive plausible steps are still required to end a collapse."""

    @property
    def has_collapsed(self) -> bool:
        """Whether the speed estimate has collapsed, and has not recovered yet."""
        return self._pending_step_count > 0

    def update(self, step: CameraStep | None, interval_s: float, speed_mps: float, ground_score: float) -> float:
        """Return the confidence of the next step, from 0 to 1.

        Args:
            step: The corners' motion, or None if too few were tracked.
            interval_s: The step's duration.
            speed_mps: Its estimated speed, positive in the direction that the camera faces.
            ground_score: The correlation of the ground's texture at that speed.
        """
        self._time_s += interval_s
        if step is not None and step.flow_px == 0:
            ground_score = 1.0
        deficit_s = self.deficit_s + interval_s * (1 - max(ground_score, 0) / WEAK_SCORE)
        self.deficit_s = float(np.clip(deficit_s, 0, DEFICIT_SATURATION_S))
        reference_mps, reference_depth_m = self._compute_reference()
        # Parallax against the direction of travel is ignored, since a vehicle that pulls away causes it too.
        sign = -1 if reference_mps < -STATIONARY_SPEED_MPS else 1
        expansion = 0.0 if step is None else sign * step.expansion
        depth_m = compute_implied_depth(max(sign * speed_mps, 0) * interval_s, expansion, self._height_m)
        speed_ratio = abs(reference_mps) / max(sign * speed_mps, 1e-6)
        min_depth_m = compute_min_depth(self._height_m) * (1 if self._history else INITIAL_DEPTH_FACTOR)

        # Each violation is 1 at its limit, and NaN without evidence.
        acceleration = self._compute_acceleration_violation(speed_mps)
        proximity = min_depth_m / depth_m
        slowdown = np.minimum(speed_ratio, reference_depth_m / depth_m) / COLLAPSE_RATIO
        violation = np.nanmax([acceleration, proximity, slowdown, self.deficit_s / MAX_DEFICIT_S])

        is_measured = ground_score > MIN_GROUND_SCORE
        if proximity > 1 or (speed_ratio > RECOVERY_RATIO and (acceleration > 1 or slowdown > 1)):
            self._pending_step_count = RECOVERY_STEP_COUNT
        elif self.has_collapsed and is_measured:
            has_recovered = self._has_recovered(step, speed_mps, depth_m, ground_score)
            self._pending_step_count = self._pending_step_count - 1 if has_recovered else RECOVERY_STEP_COUNT
        confidence = 0.0 if self.has_collapsed else float(1 / (1 + violation**2))
        if confidence >= MIN_CONFIDENCE and is_measured:
            self._record_sample(SpeedSample(self._time_s, speed_mps, depth_m))
        return confidence

    def _has_recovered(self, step: CameraStep | None, speed_mps: float, depth_m: float, ground_score: float) -> bool:
        """Whether the camera is stationary, has regained its previous speed, or has a speed that fits the parallax."""
        if self._accepts_standstill and step is not None and step.moving_fraction < MAX_STATIONARY_FRACTION:
            return True
        reference_mps, reference_depth_m = self._compute_reference()
        if abs(speed_mps - reference_mps) < RECOVERY_TOLERANCE * abs(reference_mps):
            return True
        is_recent = np.isfinite(reference_depth_m) and self._time_s - self._history[-1].time_s < REFERENCE_TIMEOUT_S
        if is_recent and ground_score < STRONG_SCORE:
            return False
        if np.isnan(reference_depth_m):
            return depth_m > MIN_TYPICAL_DEPTH_HEIGHTS * self._height_m
        return depth_m > reference_depth_m / RECOVERY_RATIO

    def _record_sample(self, sample: SpeedSample) -> None:
        self._history.append(sample)
        while self._history[0].time_s < sample.time_s - HISTORY_S:
            self._history.popleft()

    def _compute_reference(self) -> tuple[float, float]:
        """Compute the median speed and implied depth of the history; 0 and NaN where it is too short."""
        speeds_mps = [sample.speed_mps for sample in self._history]
        depths_m = [sample.depth_m for sample in self._history if np.isfinite(sample.depth_m)]
        speed_mps = float(np.median(speeds_mps)) if len(speeds_mps) >= MEDIAN_STEP_COUNT else 0.0
        depth_m = float(np.median(depths_m)) if len(depths_m) >= MEDIAN_STEP_COUNT else np.nan
        return speed_mps, depth_m

    def _compute_acceleration_violation(self, speed_mps: float) -> float:
        """Divide the change from each previous speed by its limit. One outlier in the history does not count."""
        ratios = sorted(
            abs(speed_mps - sample.speed_mps) / compute_max_speed_change(self._time_s - sample.time_s)
            for sample in self._history
        )
        return ratios[-2] if len(ratios) >= MEDIAN_STEP_COUNT else 0.0
