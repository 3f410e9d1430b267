"""Run the camera network over a stream of encoded frames, with their optical flow, history and rolling map.

Dataset preparation and the forecaster both measure flow with this module, so training and inference inputs agree.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int8, UInt8

from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.datatypes.hyperframe import Hyperframe, Status
from hyperframes_jax.geometry.camera import Camera
from hyperframes_jax.geometry.grid import PAST_S
from hyperframes_jax.geometry.poses import Pose, invert_pose
from hyperframes_jax.models.compilation import COMPILER_OPTIONS, disable_x64, jit_with_trace_cache
from hyperframes_jax.models.flow import estimate_flow
from hyperframes_jax.models.forecasting import MoverMemory, MoverState
from hyperframes_jax.models.loading import CameraNetworkConfig, SavedModel
from hyperframes_jax.models.network import CameraNetwork
from hyperframes_jax.models.observation import (
    MAX_FRAME_AGE_S,
    EncoderFeatures,
    Observation,
    ObservationGeometry,
    make_geometry,
    select_flow_frame,
    select_history_frames,
)
from hyperframes_jax.models.weights import Weights, merge_network
from hyperframes_jax.runtime.rolling_map import RollingMap
from hyperframes_jax.runtime.streaming import (
    DEFAULT_BLEND_S,
    TimedPose,
    make_empty_mover_state,
    make_hyperframe,
    make_mover_memory,
)

FLOW_SAMPLES_PER_PATCH = 2
"""Along each image axis."""
MAX_HISTORY_FRAMES = 256
"""An upper bound on the buffered frames, whatever their timestamps. It covers one second at 200 frames a second."""


@dataclass(frozen=True)
class RectifiedFrame(TimedPose):
    """A frame whose images are rectified to the encoder's resolution."""

    images: UInt8[np.ndarray, "cameras height width 3"]


@dataclass(frozen=True)
class _ProjectedFrame(TimedPose):
    values: Array
    """The attention values of the frame, from `project_values`."""


class FlowMeasurement(NamedTuple):
    """The optical flow from a frame into a previous one."""

    flow: Float[np.ndarray | Array, "cameras 2*rows 2*columns 4"]
    detail: Int8[np.ndarray | Array, "cameras 14*rows 14*columns"]
    """The local contrast on which the flow was matched."""
    dt_s: float
    """The age of the previous frame; 0 on a cold start."""
    previous_from_base: Pose


def estimate_rig_flow(
    images: Array,
    previous_images: Array,
    intrinsics: Array,
    base_from_camera: Array,
    previous_from_base: Array,
    flow_shape: tuple[int, int],
) -> list[Array]:
    """Apply `estimate_flow` to each camera, and return the stacked flow and the stacked detail."""
    camera_inputs = zip(images, previous_images, intrinsics, base_from_camera, strict=True)
    camera_outputs = [estimate_flow(*inputs, previous_from_base, flow_shape) for inputs in camera_inputs]
    return [jnp.stack(arrays) for arrays in zip(*camera_outputs, strict=True)]


_estimate_rig_flow_compiled = jit_with_trace_cache(estimate_rig_flow, static_argnums=(5,))


def measure_flow(
    cameras: Sequence[Camera], patch: int, frame: RectifiedFrame, previous_frame: RectifiedFrame
) -> FlowMeasurement:
    """Measure the flow for an encoder with patches of `patch` pixels. On a cold start `previous_frame` is `frame`."""
    previous_from_base = invert_pose(previous_frame.world_from_base) @ frame.world_from_base
    flow, detail = _estimate_rig_flow_compiled(
        frame.images,
        previous_frame.images,
        np.array([camera.intrinsics for camera in cameras], np.float32),
        np.array([camera.base_from_camera for camera in cameras], np.float32),
        previous_from_base.astype(np.float32),
        compute_flow_shape(cameras[0], patch),
    )
    return FlowMeasurement(flow, detail, (frame.timestamp_ns - previous_frame.timestamp_ns) / 1e9, previous_from_base)


def measure_clip_flow(
    clip: Clip, index: int, cameras: Sequence[Camera], patch: int, read_images: Callable[[int], np.ndarray]
) -> tuple[np.ndarray, np.ndarray, float, Pose]:
    """Return `measure_flow` of frame `index`, in NumPy arrays. `read_images` returns a frame's rectified images."""

    def read_frame(frame_index: int) -> RectifiedFrame:
        timestamp_ns = int(clip.timestamps_ns[frame_index])
        return RectifiedFrame(clip.world_from_base[frame_index], timestamp_ns, read_images(frame_index))

    previous_index = select_flow_frame(clip.timestamps_ns[: index + 1])
    return jax.device_get(measure_flow(cameras, patch, read_frame(index), read_frame(previous_index)))


def compute_flow_shape(camera: Camera, patch: int) -> tuple[int, int]:
    """Return the rows and columns of the flow field of `camera`, which is at the encoder's resolution."""
    return FLOW_SAMPLES_PER_PATCH * camera.height // patch, FLOW_SAMPLES_PER_PATCH * camera.width // patch


@cache
def _compile_network(
    config: CameraNetworkConfig, with_bev_features: bool
) -> tuple[Callable[..., Array], Callable[..., tuple[dict[str, Any], MoverState]]]:
    """Return `project_values` and `compute_forecast`. The weights are arguments, so new ones compile nothing."""

    def project_values(weights: Weights, features: Array) -> Array:
        return merge_network(config, weights).project_values(features)

    def compute_forecast(
        weights: Weights,
        features: Array,
        flow: Array,
        detail: Array,
        values: list[Array],
        geometry: ObservationGeometry,
        memory: MoverMemory,
    ) -> tuple[dict[str, Any], MoverState]:
        observation = Observation(features, flow, detail, jnp.stack(values), geometry)
        return merge_network(config, weights).compute_forecast(observation, memory, with_bev_features)

    if config.heads:  # The trace cache's key cannot cover the user's code.
        return jax.jit(project_values), disable_x64(jax.jit(compute_forecast, compiler_options=COMPILER_OPTIONS))
    cache_key = (config.model, config.encoder.feature_dim, with_bev_features)
    return jax.jit(project_values), jit_with_trace_cache(compute_forecast, cache_key)


class FeatureStream:
    """Computes hyperframes from encoder features and flow. It detects no faults, and frames must arrive in order.

    `cameras` are rectified, at the encoder's resolution.
    """

    def __init__(
        self,
        model: SavedModel,
        cameras: Sequence[Camera],
        blend_s: float = DEFAULT_BLEND_S,
        with_bev_features: bool = False,
    ) -> None:
        self.config = model.settings.model
        self.cameras = cameras
        self._network_config = model.settings
        self._weights = jax.device_put(model.weights)
        self._project_values, self._compute_forecast = _compile_network(model.settings, with_bev_features)
        self._rolling_map = RollingMap(self.config.grid, blend_s, cameras)
        self._history: deque[_ProjectedFrame] = deque(maxlen=MAX_HISTORY_FRAMES)
        self._start_ns = 0
        self._empty_mover_state = make_empty_mover_state(self.config.grid)
        self._mover_state = self._empty_mover_state
        self.latest_observation: Observation | None = None
        """The network's input in the last `step`. Its `values` are a list, which is not yet stacked."""

    def build_network(self) -> CameraNetwork:
        """Return the network that `step` runs."""
        return merge_network(self._network_config, self._weights)

    def reset(self) -> None:
        """Discard all previous frames."""
        self._history.clear()
        self._mover_state = self._empty_mover_state
        self._rolling_map.reset()

    def step(
        self,
        features: EncoderFeatures,
        flow: FlowMeasurement,
        world_from_base: Pose,
        timestamp_ns: int,
        is_blank: bool = False,
    ) -> Hyperframe:
        """Return the hyperframe of a new frame. If `is_blank`, no cell is known, and the rolling map is not used."""
        frame = _ProjectedFrame(world_from_base, timestamp_ns, self._project_values(self._weights, features))
        self._append_frame(frame)
        values, geometry = self._select_history(flow)
        self.latest_observation = Observation(features, flow.flow, flow.detail, values, geometry)
        previous_frame = self._history[-2] if len(self._history) > 1 else frame
        memory = make_mover_memory(self._mover_state, previous_frame, frame)
        maps, mover_state = self._compute_forecast(self._weights, *self.latest_observation, memory)
        # A frame without flow cannot detect movers, and its state would suppress those of the next frame.
        self._mover_state = mover_state if flow.dt_s and not is_blank else self._empty_mover_state

        status = Status.READY if timestamp_ns - self._start_ns >= PAST_S * 1e9 else Status.WARMING_UP
        maps = jax.device_get(maps)
        hyperframe = make_hyperframe(self.config, self.cameras, world_from_base, timestamp_ns, status, maps)
        if is_blank:
            return replace(hyperframe, known=np.zeros_like(hyperframe.known))
        return self._rolling_map.fuse_hyperframe(hyperframe)

    def _append_frame(self, frame: _ProjectedFrame) -> None:
        """Append `frame` to the history, and drop the frames that are too old for the network."""
        if not self._history:
            self._start_ns = frame.timestamp_ns
        self._history.append(frame)
        while frame.timestamp_ns - self._history[0].timestamp_ns > MAX_FRAME_AGE_S * 1e9:
            self._history.popleft()

    def _select_history(self, flow: FlowMeasurement) -> tuple[list[Array], ObservationGeometry]:
        """Return the attention values and the geometry of the frames that the network reads, newest first."""
        indices, valid = select_history_frames([frame.timestamp_ns for frame in self._history], self.config.frames)
        frames = [self._history[index] for index in indices]
        poses = np.stack([frame.world_from_base for frame in frames])
        timestamps_ns = np.array([frame.timestamp_ns for frame in frames])
        geometry = make_geometry(self.cameras, poses, timestamps_ns, valid, flow.dt_s, flow.previous_from_base)
        return [frame.values for frame in frames], geometry
