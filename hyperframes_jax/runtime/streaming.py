"""The state machine that the camera and LiDAR forecasters share: classify each frame's fault, and respond to it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.timestamps import TimestampChecker
from hyperframes_jax.datatypes.hyperframe import Hyperframe, Status
from hyperframes_jax.geometry.camera import Camera
from hyperframes_jax.geometry.grid import Grid
from hyperframes_jax.geometry.poses import Pose, invert_pose
from hyperframes_jax.models.config import HeadConfig
from hyperframes_jax.models.forecasting import MoverMemory, MoverState
from hyperframes_jax.runtime.faults import (
    MAX_GAP_NS,
    Fault,
    FreezeState,
    are_maps_finite,
    classify_fault,
    is_pose_jump,
    update_freeze_state,
)

DEFAULT_BLEND_S = 0.08
"""The default time constant over which the static map is smoothed."""
MOVER_STATE_CHANNELS = 5
ORTHOGONALITY_TOLERANCE = 1e-2


@dataclass(frozen=True)
class TimedPose:
    """The pose and the timestamp of a frame."""

    world_from_base: Pose
    timestamp_ns: int


class StreamingForecaster(ABC):
    """The base class of `Forecaster` and `LidarForecaster`.

    A subclass validates its sensor data and passes it to `_process_frame`, which responds to the frame's fault:

    - `LATE`: return the previous hyperframe, marked stale, and change no state.
    - `NOT_FINITE`: clear the history, and return a hyperframe in which nothing is known.
    - `BLANK` and `FROZEN`: keep the history, and return a hyperframe in which nothing is known.
    - `GAP` and `JUMP`: clear the history, and forecast from this frame alone.
    """

    def __init__(self, config: HeadConfig, cameras: Sequence[Camera]) -> None:
        self._head_config = config
        self.cameras = tuple(cameras)
        self._reset_fault_state()

    def reset(self) -> None:
        """Discard all state, including the last frame's timestamp."""
        self._clear_history()
        self._reset_fault_state()

    def _reset_fault_state(self) -> None:
        self._timestamp_checker = TimestampChecker()
        self._freeze_state: FreezeState | None = None
        self._latest_hyperframe: Hyperframe | None = None
        self.fault = Fault.NONE
        """The fault of the last frame."""

    def _process_frame(self, sensor_data: np.ndarray, pose: Pose | None, timestamp_ns: int) -> Hyperframe:
        """Set `fault`, and return the frame's hyperframe. A `pose` of None is estimated by `_compute_forecast`."""
        self.fault = self._detect_fault(sensor_data, pose, timestamp_ns)
        if self.fault == Fault.LATE:
            assert self._latest_hyperframe is not None
            return replace(self._latest_hyperframe, status=Status.STALE)

        if self.fault in (Fault.NOT_FINITE, Fault.GAP, Fault.JUMP) or self._has_world_frame_changed(pose):
            self._clear_history()
        if self._should_skip_frame():
            hyperframe = self._make_stale_hyperframe(None if self.fault == Fault.NOT_FINITE else pose, timestamp_ns)
        else:
            hyperframe = self._compute_forecast(sensor_data, pose, timestamp_ns)
            if not are_maps_finite(vars(hyperframe)):
                self._clear_history()
                self.fault = Fault.NOT_FINITE
                hyperframe = self._make_stale_hyperframe(hyperframe.world_from_base, timestamp_ns)
        self._latest_hyperframe = hyperframe
        return hyperframe

    def _detect_fault(self, sensor_data: np.ndarray, pose: Pose | None, timestamp_ns: int) -> Fault:
        latest = self._latest_hyperframe
        conditions: dict[Fault, Any] = {
            Fault.LATE: latest is not None and timestamp_ns <= latest.timestamp_ns,
            Fault.NOT_FINITE: pose is not None and not np.isfinite(pose).all(),
        }
        if not any(conditions.values()):  # Such a frame must not update the freeze state.
            conditions[Fault.BLANK] = self._is_frame_blank(sensor_data)
            conditions[Fault.FROZEN] = self._detect_frozen_frame(sensor_data, pose)
            conditions |= self._detect_discontinuities(pose, timestamp_ns)
        return Fault(int(classify_fault(conditions)))

    def _detect_frozen_frame(self, sensor_data: np.ndarray, pose: Pose | None) -> bool:
        """Update the freeze state, and return whether the sensor repeats a frame while the robot moves."""
        samples = self._subsample_frame(sensor_data)
        if samples is None:
            return False
        if pose is None:  # A pose that is estimated from frozen images would show no motion.
            pose = self._extrapolate_pose()
        state = self._freeze_state or FreezeState(np.zeros_like(samples), pose, np.False_)
        self._freeze_state = update_freeze_state(state, samples, pose)
        return bool(self._freeze_state.frozen)

    def _extrapolate_pose(self) -> Pose:
        """Return the last pose, moved once more by the motion over the recent frames."""
        frames = self._get_recent_frames()
        if not frames:
            return np.eye(4)
        previous_pose = frames[-1].world_from_base
        return previous_pose @ invert_pose(frames[0].world_from_base) @ previous_pose

    def _detect_discontinuities(self, pose: Pose | None, timestamp_ns: int) -> dict[Fault, Any]:
        """Return the conditions of `GAP` and `JUMP` between the recent frames and this one."""
        frames = self._get_recent_frames()
        if not frames:
            return {}
        reference, previous = frames[0], frames[-1]
        elapsed_ns = timestamp_ns - previous.timestamp_ns
        conditions: dict[Fault, Any] = {Fault.GAP: elapsed_ns > MAX_GAP_NS}
        if pose is not None and not self._has_world_frame_changed(pose):
            conditions[Fault.JUMP] = is_pose_jump(
                reference.world_from_base,
                previous.world_from_base,
                pose,
                reference_interval_s=(previous.timestamp_ns - reference.timestamp_ns) / 1e9,
                elapsed_s=elapsed_ns / 1e9,
                cell_m=self._head_config.grid.cell_m,
            )
        return conditions

    def _make_stale_hyperframe(self, pose: Pose | None, timestamp_ns: int) -> Hyperframe:
        """Return a hyperframe in which nothing is known, at the last pose if `pose` is None."""
        if pose is None:
            pose = self._latest_hyperframe.world_from_base if self._latest_hyperframe else np.eye(4)
        return make_unknown_hyperframe(self._head_config, self.cameras, pose, timestamp_ns)

    def _should_skip_frame(self) -> bool:
        """Return whether `fault` prevents a forecast."""
        return self.fault in (Fault.NOT_FINITE, Fault.BLANK, Fault.FROZEN)

    def _has_world_frame_changed(self, pose: Pose | None) -> bool:
        """Return whether `pose` is in another world frame than the history."""
        return False

    def _is_frame_blank(self, sensor_data: np.ndarray) -> bool:
        """Return whether `sensor_data` shows no scene, if that can be decided before `_compute_forecast`."""
        return False

    @abstractmethod
    def _subsample_frame(self, sensor_data: np.ndarray) -> np.ndarray | None:
        """Return samples of a fixed shape `[sensors, ...]` for frozen-frame detection, or None to skip that test."""

    @abstractmethod
    def _get_recent_frames(self) -> Sequence[TimedPose]:
        """Return the last frames that were forecast, oldest first. The first and the last give the velocity."""

    @abstractmethod
    def _compute_forecast(self, sensor_data: np.ndarray, pose: Pose | None, timestamp_ns: int) -> Hyperframe:
        """Add a frame to the history and run the network, or set `fault` and return a stale hyperframe."""

    @abstractmethod
    def _clear_history(self) -> None:
        """Discard everything that was computed from previous frames and their poses."""


def check_blend_time(blend_s: float) -> None:
    """Raise `InputError` unless `blend_s` is a valid time constant."""
    if not 0 <= blend_s < math.inf:
        raise InputError(f"blend_s must be finite and not negative, not {blend_s}")


def validate_pose(world_from_base: ArrayLike) -> Pose:
    """Return a float64 copy of a rigid pose. One that is not finite is returned too, because it is a fault."""
    pose = np.array(world_from_base, np.float64)
    if pose.shape != (4, 4):
        raise InputError(f"world_from_base must be a 4x4 matrix, not one of shape {pose.shape}")
    if not np.isfinite(pose).all():
        return pose
    rotation = pose[:3, :3]
    is_orthogonal = np.allclose(rotation @ rotation.T, np.eye(3), atol=ORTHOGONALITY_TOLERANCE)
    if not (is_orthogonal and np.linalg.det(rotation) > 0 and np.allclose(pose[3], [0, 0, 0, 1])):
        raise InputError("world_from_base must be a rotation and a translation, with a last row of 0 0 0 1")
    return pose


def make_empty_mover_state(grid: Grid) -> MoverState:
    """Return the mover state of a stream without previous frames.

    It is committed to its device, as the network's outputs are, so the second step does not compile again.
    """
    state = jax.device_put(np.zeros((*grid.shape, MOVER_STATE_CHANNELS), np.float32))
    return jax.device_put(state, state.device)


def make_mover_memory(mover_state: MoverState, previous: TimedPose, current: TimedPose) -> MoverMemory:
    """Combine the `mover_state` of the frame `previous` with the motion and the time since that frame."""
    previous_from_base = invert_pose(previous.world_from_base) @ current.world_from_base
    age_s = (current.timestamp_ns - previous.timestamp_ns) / 1e9
    return MoverMemory(mover_state, previous_from_base.astype(np.float32), np.array(age_s, np.float32))


def make_hyperframe(
    config: HeadConfig,
    cameras: Sequence[Camera],
    world_from_base: Pose,
    timestamp_ns: int,
    status: Status,
    maps: dict[str, Any],
) -> Hyperframe:
    """Combine the network's `maps`, by field name, with the metadata of their frame."""
    return Hyperframe(
        origin_m=np.array(config.grid.origin_m, float),
        cell_m=config.grid.cell_m,
        timestamp_ns=timestamp_ns,
        world_from_base=world_from_base.copy(),
        base_from_camera=np.reshape([camera.base_from_camera for camera in cameras], (-1, 4, 4)),
        horizons_s=config.horizon.times_s,
        status=status,
        classes=np.array(config.classes) if config.classes else None,
        **maps,
    )


def make_unknown_hyperframe(
    config: HeadConfig, cameras: Sequence[Camera], world_from_base: Pose, timestamp_ns: int
) -> Hyperframe:
    """Return a stale hyperframe in which nothing is known."""
    return make_hyperframe(config, cameras, world_from_base, timestamp_ns, Status.STALE, make_unknown_maps(config))


def make_unknown_maps(config: HeadConfig) -> dict[str, np.ndarray]:
    """Return the maps of a hyperframe in which nothing is known, by field name."""
    grid_shape = config.grid.shape
    time_count = len(config.horizon.times_s)
    shapes = dict.fromkeys(("obstacle", "drivable", "known", "height_m"), grid_shape) | {
        "occupancy": (time_count, *grid_shape),
        "displacement_m": (time_count, *grid_shape, 2),
        "past_displacement_m": (*grid_shape, 2),
        "top_probabilities": (*grid_shape, config.top_codes),
    }
    if config.classes:
        shapes["semantics"] = (*grid_shape, len(config.classes))
    maps = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    return maps | {
        "token": np.full(grid_shape, -1, np.int32),
        "top_tokens": np.full((*grid_shape, config.top_codes), -1, np.int32),
    }
