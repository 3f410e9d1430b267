"""The streaming camera forecaster, which computes a hyperframe from each frame's raw images and odometry."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import UInt8
from numpy.typing import ArrayLike

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.datatypes.hyperframe import Hyperframe
from hyperframes_jax.geometry.camera import Camera, Image
from hyperframes_jax.geometry.poses import Pose
from hyperframes_jax.models.compilation import disable_x64
from hyperframes_jax.models.encoder import Encoder, quantise_features
from hyperframes_jax.models.extensions import CustomHead
from hyperframes_jax.models.loading import SavedModel
from hyperframes_jax.models.network import CameraNetwork, collect_optional_outputs
from hyperframes_jax.models.observation import Observation, select_flow_frame
from hyperframes_jax.models.weights import merge_network
from hyperframes_jax.runtime.faults import Fault, detect_blank_image, subsample_images
from hyperframes_jax.runtime.feature_stream import MAX_HISTORY_FRAMES, FeatureStream, RectifiedFrame, measure_flow
from hyperframes_jax.runtime.streaming import (
    DEFAULT_BLEND_S,
    StreamingForecaster,
    TimedPose,
    check_blend_time,
    validate_pose,
)

if TYPE_CHECKING:
    from hyperframes_jax.runtime.live_odometry import LiveOdometry


class Forecaster(StreamingForecaster):
    """A streaming camera model. Call `step` with each new frame, and then read `fault`.

    Each frame is encoded once, and only the first call compiles.
    """

    def __init__(
        self,
        model: SavedModel,
        encoder: Encoder,
        cameras: Sequence[Camera],
        blend_s: float = DEFAULT_BLEND_S,
        bev_features: bool = False,
    ) -> None:
        check_forecaster_arguments(model, encoder, cameras, blend_s)
        super().__init__(model.settings.model, cameras)
        self.config = model.settings.model
        self.encoder = encoder
        self.codebook_m = model.codebook_m
        """The displacements of each token, at `config.horizon.trajectory_times_s`."""
        self.skips_blank_images = True
        """If False, the network also runs on blank images, as a baseline. No cell is `known` in either case."""
        self._stream = FeatureStream(model, encoder.compute_input_cameras(cameras), blend_s, bev_features)
        self._optional_output_shapes = _compute_optional_output_shapes(model, bev_features)
        self._recent_frames: deque[RectifiedFrame] = deque(maxlen=MAX_HISTORY_FRAMES)
        """From the frame that the optical flow points into, to the newest."""
        self._odometry: LiveOdometry | None = None

    @classmethod
    def load(
        cls,
        model: str | Path,
        cameras: Camera | Sequence[Camera],
        *,
        encoder: Encoder | str | Path | None = None,
        blend_s: float = DEFAULT_BLEND_S,
        heads: Sequence[CustomHead] = (),
        bev_features: bool = False,
    ) -> "Forecaster":
        """Load a camera model and its encoder.

        Args:
            model: A run directory, a checkpoint directory, a Hugging Face Hub id, or `sim`.
            cameras: The raw cameras, in the order of the images that `step` receives.
            encoder: The encoder that the model was trained with, if it is custom, already loaded, or at another path.
            blend_s: The time constant over which the static map is smoothed; 0 for no smoothing.
            heads: Custom heads that the model was trained with, whose outputs go into `Hyperframe.heads`. The model's
                other custom heads are left out.
            bev_features: Whether to fill `Hyperframe.bev_features`. These and the outputs of `heads` are not smoothed,
                and are zero for a frame that the network skips.
        """
        saved_model = SavedModel.load(model, heads=heads)
        if not isinstance(encoder, Encoder):
            encoder = saved_model.load_encoder(encoder)
        return cls(saved_model, encoder, [cameras] if isinstance(cameras, Camera) else cameras, blend_s, bev_features)

    @disable_x64
    def step(self, images: Sequence[Image], world_from_base: ArrayLike | None, timestamp_ns: int) -> Hyperframe:
        """Return the hyperframe of a new frame, and set `fault`.

        A frame that is no newer than the last is dropped, and the last hyperframe is returned, marked stale. A blank or
        frozen image is skipped, and gives a stale hyperframe in which nothing is known. So does a pose that is not
        finite. Such a pose, a gap in time and a jump in the pose clear the history.

        Args:
            images: One raw RGB image for each camera.
            world_from_base: The robot's pose, or None to estimate it from the first camera's images. While that
                estimate is unreliable, the hyperframe is stale and the history is cleared.
            timestamp_ns: The time of the images. If the intervals imply another unit, `InputError` is raised.
        """
        rectified_images = self._rectify_images(images)
        timestamp_ns = self._timestamp_checker.check(timestamp_ns)
        pose = None if world_from_base is None else validate_pose(world_from_base)
        return self._process_frame(rectified_images, pose, timestamp_ns)

    def build_network(self) -> CameraNetwork:
        """Return the model as an `nnx.Module`, which maps `get_observation()` to a `NetworkOutput`."""
        return self._stream.build_network()

    def get_observation(self) -> Observation:
        """Return the network's input for the last frame that it ran on."""
        observation = self._stream.latest_observation
        if observation is None:
            raise InputError("the network has not run yet; call step with a valid frame first")
        return observation._replace(values=jnp.stack(observation.values))

    def _rectify_images(self, images: Sequence[Image]) -> UInt8[np.ndarray, "cameras height width 3"]:
        if len(images) != len(self.cameras):
            raise InputError(f"step takes a list of {len(self.cameras)} image(s), one per camera, not {len(images)}")
        input_camera = self._stream.cameras[0]
        rectified_images = []
        for camera, image in zip(self.cameras, map(np.asarray, images), strict=True):
            expected_shape = (camera.height, camera.width, 3)
            if image.dtype != np.uint8 or image.shape != expected_shape:
                raise InputError(
                    f"camera {camera.name}: its calibration is for uint8 RGB images of shape {expected_shape}, "
                    f"not {image.dtype} {image.shape}"
                )
            rectified_images.append(camera.rectify_upright(image, input_camera.width, input_camera.height))
        return np.stack(rectified_images)

    def _compute_forecast(self, sensor_data: np.ndarray, pose: Pose | None, timestamp_ns: int) -> Hyperframe:
        if pose is None:
            pose, is_reliable = self._estimate_pose(sensor_data[0], timestamp_ns)
            if not is_reliable:
                # The odometry keeps its state, from which it detects the recovery.
                self._stream.reset()
                self._recent_frames.clear()
                self.fault = Fault.ODOMETRY
                return self._make_stale_hyperframe(pose, timestamp_ns)

        frame = RectifiedFrame(pose, timestamp_ns, sensor_data)
        self._append_frame(frame)
        features = self.encoder.encode_frame(frame.images, timestamp_ns)
        flow = measure_flow(self._stream.cameras, self.encoder.patch, frame, self._recent_frames[0])
        is_blank = self.fault == Fault.BLANK
        hyperframe = self._stream.step(quantise_features(features), flow, pose, timestamp_ns, is_blank)
        # The stream's cameras are rolled upright; the hyperframe reports the calibrated ones.
        return replace(hyperframe, base_from_camera=np.array([camera.base_from_camera for camera in self.cameras]))

    def _estimate_pose(self, image: Image, timestamp_ns: int) -> tuple[Pose, bool]:
        """Return `world_from_base` by visual odometry, and whether it is reliable."""
        from hyperframes_jax.runtime.live_odometry import LiveOdometry  # Imports much of SciPy.

        self._odometry = self._odometry or LiveOdometry(self._stream.cameras[0])
        pose = self._odometry.estimate_pose(image, timestamp_ns)
        return pose, self._odometry.is_reliable

    def _append_frame(self, frame: RectifiedFrame) -> None:
        """Append `frame`, and drop the frames before its flow reference, which no later frame can select."""
        self._recent_frames.append(frame)
        reference_index = select_flow_frame([recent.timestamp_ns for recent in self._recent_frames])
        for _ in range(reference_index):
            self._recent_frames.popleft()

    def _make_stale_hyperframe(self, pose: Pose | None, timestamp_ns: int) -> Hyperframe:
        zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), self._optional_output_shapes)
        return replace(super()._make_stale_hyperframe(pose, timestamp_ns), **zeros)

    def _should_skip_frame(self) -> bool:
        return self.skips_blank_images if self.fault == Fault.BLANK else super()._should_skip_frame()

    def _has_world_frame_changed(self, pose: Pose | None) -> bool:
        # Supplied poses and estimated poses are in different world frames.
        return (pose is None) != (self._odometry is not None)

    def _is_frame_blank(self, sensor_data: np.ndarray) -> bool:
        return bool(detect_blank_image(sensor_data))

    def _subsample_frame(self, sensor_data: np.ndarray) -> np.ndarray:
        return subsample_images(sensor_data)

    def _get_recent_frames(self) -> Sequence[TimedPose]:
        return self._recent_frames

    def _clear_history(self) -> None:
        self._stream.reset()
        self._recent_frames.clear()
        self._odometry = None


@disable_x64
def _compute_optional_output_shapes(model: SavedModel, with_bev_features: bool) -> dict[str, Any]:
    """Return the shapes and dtypes of the hyperframe's `heads` and `bev_features`, if they are used."""
    config = model.settings.model
    queries = jax.ShapeDtypeStruct((*config.query_grid.shape, config.query_width), np.float32)
    head_outputs = {}
    if model.settings.heads:
        head_outputs = jax.eval_shape(
            lambda weights, queries: merge_network(model.settings, weights).run_custom_heads(queries),
            model.weights,
            queries,
        )
    return collect_optional_outputs(head_outputs, queries, with_bev_features)


def check_forecaster_arguments(model: SavedModel, encoder: Encoder, cameras: Sequence[Camera], blend_s: float) -> None:
    """Raise `InputError` if `encoder` is not that of `model`, `cameras` is empty, or `blend_s` is invalid."""
    model.settings.require_encoder(encoder.identity)
    if not cameras:
        raise InputError("a forecaster needs at least one camera")
    check_blend_time(blend_s)
