"""The streaming LiDAR forecaster, which computes a hyperframe from each scan and its odometry."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.datatypes.hyperframe import Hyperframe, Status
from hyperframes_jax.datatypes.scan import MAX_SCAN_POINTS
from hyperframes_jax.geometry.grid import PAST_S
from hyperframes_jax.geometry.poses import Pose
from hyperframes_jax.lidar.motion_features import MotionFeatureExtractor
from hyperframes_jax.lidar.preprocessing import SegmentedSweep, remove_outliers, segment_sweep
from hyperframes_jax.models.compilation import jit_with_trace_cache
from hyperframes_jax.models.lidar_network import LidarForecastConfig, LidarInputs
from hyperframes_jax.models.loading import load_model
from hyperframes_jax.models.pillars.history import ScanHistory
from hyperframes_jax.models.weights import Weights, merge_network
from hyperframes_jax.planning.robot import Robot, load_robot
from hyperframes_jax.runtime.faults import Fault
from hyperframes_jax.runtime.obstacle_layer import ObstacleLayer
from hyperframes_jax.runtime.rolling_map import RollingMap
from hyperframes_jax.runtime.streaming import (
    DEFAULT_BLEND_S,
    StreamingForecaster,
    TimedPose,
    check_blend_time,
    make_empty_mover_state,
    make_hyperframe,
    make_mover_memory,
    validate_pose,
)

MIN_RETURN_COUNT = 50
"""A scan with fewer returns on and near the ground, after downsampling, is blank."""
FREEZE_SAMPLE_COUNT = 256
"""The number of points that frozen-frame detection compares."""


@lru_cache(4)
def _compile_network(config: LidarForecastConfig) -> Callable[..., Any]:
    def compute_lidar_forecast(weights: Weights, *inputs: Any) -> Any:
        return merge_network(config, weights).compute_forecast(*inputs)

    return jit_with_trace_cache(compute_lidar_forecast, config)


class LidarForecaster(StreamingForecaster):
    """A streaming LiDAR model. Call `step` with each new scan, and then read `fault`. Only the first calls compile."""

    def __init__(
        self,
        config: LidarForecastConfig,
        weights: Weights,
        base_from_lidar: ArrayLike,
        blend_s: float = DEFAULT_BLEND_S,
        robot: Robot | str | Path | None = None,
    ) -> None:
        self._robot = None if robot is None else load_robot(robot)
        check_blend_time(blend_s)
        mounting = np.asarray(base_from_lidar, np.float32)
        if mounting.shape != (4, 4) or not 0 < mounting[2, 3] < np.inf:
            raise InputError("base_from_lidar must be a 4x4 transform that puts the LiDAR above the ground")
        super().__init__(config, cameras=())
        self.config = config
        self.codebook_m = np.asarray(merge_network(config, weights).codebook.trajectories)
        """The displacements of each token, at `config.horizon.trajectory_times_s`."""
        self._lidar_position = mounting[:3, 3]
        self._rolling_map = RollingMap(config.grid, blend_s)
        self._empty_mover_state = make_empty_mover_state(config.grid)
        self._weights = jax.device_put(weights, self._empty_mover_state.device)
        self.reset()

    @classmethod
    def load(
        cls,
        model: str | Path,
        base_from_lidar: ArrayLike,
        *,
        blend_s: float = DEFAULT_BLEND_S,
        robot: Robot | str | Path | None = None,
    ) -> "LidarForecaster":
        """Load a LiDAR forecaster.

        Args:
            model: A run directory, a checkpoint directory or a Hugging Face Hub id.
            base_from_lidar: The LiDAR's mounting.
            blend_s: The time constant over which the static map is smoothed; 0 for no smoothing.
            robot: Returns in its footprint are ignored. Without it, only those that fit a mast or a deck are.
        """
        return cls(*load_model(model, LidarForecastConfig), base_from_lidar, blend_s, robot)

    def reset(self) -> None:
        """Discard all state, including the last scan's timestamp."""
        super().reset()
        self._obstacle_layer = ObstacleLayer(self.config.grid, self._lidar_position, self._robot)

    def step(
        self, points: Float[np.ndarray, "points columns"], world_from_base: ArrayLike, timestamp_ns: int
    ) -> Hyperframe:
        """Return the hyperframe of a new scan, and set `fault`. `points` begin with x, y and z in the base frame.

        Faults are handled as in `Forecaster.step`. An empty or mostly blocked scan is blank.
        """
        scan = _validate_scan(points)
        pose = validate_pose(world_from_base)
        return self._process_frame(scan, pose, self._timestamp_checker.check(timestamp_ns))

    def _compute_forecast(self, sensor_data: np.ndarray, pose: Pose | None, timestamp_ns: int) -> Hyperframe:
        assert pose is not None
        if self.fault == Fault.JUMP:
            self._obstacle_layer.clear_history()
        if not self._recent_frames:
            self._start_ns = timestamp_ns
            self._obstacle_layer.clear_observed_ground()  # A gap in time may hide a jump. Stored obstacles still block.
        scan = remove_outliers(sensor_data)
        sweep = segment_sweep(scan, self._lidar_position, (timestamp_ns - self._start_ns) / 1e9, pose)
        measurement = self._obstacle_layer.measure_scan(scan, sweep)
        return_count = len(sweep.ground_points) + len(sweep.non_ground_points)
        if return_count < MIN_RETURN_COUNT or measurement.is_mostly_blocked:
            self.fault = Fault.BLANK
            return self._make_stale_hyperframe(pose, timestamp_ns)

        hyperframe = self._rolling_map.fuse_hyperframe(self._run_network(sweep, timestamp_ns))
        return self._obstacle_layer.constrain_hyperframe(hyperframe, measurement)

    def _run_network(self, sweep: SegmentedSweep, timestamp_ns: int) -> Hyperframe:
        """Return the network's forecast for `sweep`, and add the sweep to the history."""
        pose = sweep.world_from_base
        frame = TimedPose(pose, timestamp_ns)
        previous_frame = self._recent_frames[-1] if self._recent_frames else frame
        memory = make_mover_memory(self._mover_state, previous_frame, frame)
        observation = self._feature_extractor.extract_features(sweep)
        inputs = LidarInputs.from_observation(observation, self.config.grid.origin_m, self.config.points)
        past_scans, _ = self._scan_history.get_past_scans(timestamp_ns, pose)
        maps, mover_state, features = _compile_network(self.config)(self._weights, inputs, past_scans, memory)

        # A first scan cannot detect movers, and its state would suppress those of the next scan.
        self._mover_state = mover_state if self._recent_frames else self._empty_mover_state
        self._scan_history.add_scan(timestamp_ns, pose, features)
        self._recent_frames.append(frame)
        status = Status.READY if sweep.time_s >= PAST_S else Status.WARMING_UP
        return make_hyperframe(self.config, (), pose, timestamp_ns, status, jax.device_get(maps))

    def _subsample_frame(self, sensor_data: np.ndarray) -> np.ndarray | None:
        if not len(sensor_data):
            return None
        stride = len(sensor_data) // FREEZE_SAMPLE_COUNT + 1
        return np.resize(sensor_data[::stride, :3], (1, FREEZE_SAMPLE_COUNT, 3))  # Repeats points to fill the shape.

    def _get_recent_frames(self) -> Sequence[TimedPose]:
        return self._recent_frames

    def _clear_history(self) -> None:
        grid = self.config.grid
        self._feature_extractor = MotionFeatureExtractor(grid)
        self._scan_history = ScanHistory(self.config.pillars, grid.origin_m, grid.shape)
        self._recent_frames = deque[TimedPose](maxlen=2)
        self._mover_state = self._empty_mover_state
        self._start_ns = 0
        self._rolling_map.reset()


def _validate_scan(points: np.ndarray) -> Float[np.ndarray, "points 4"]:
    """Return a copy of the finite rows of `points`, with x, y, z and a scratch column."""
    points = np.asarray(points, np.float32)
    if points.ndim != 2 or points.shape[1] < 3 or len(points) > MAX_SCAN_POINTS:
        raise InputError(f"a scan is up to {MAX_SCAN_POINTS:,} rows that begin with x, y and z, not {points.shape}")
    is_finite = np.isfinite(points[:, 0] + points[:, 1] + points[:, 2])
    return points.compress(is_finite, 0).take([0, 1, 2, 2], 1)
