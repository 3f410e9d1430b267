"""Select the frames around the labelled objects, run the encoder and the camera teacher on them, and cache the trunk.

The trunk is the part of the network that fine-tuning freezes: everything before the last decoder layer.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int8
from scipy.ndimage import binary_closing

from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.core.progress import track_progress
from hyperframes_jax.datatypes.targets import Targets
from hyperframes_jax.finetuning.objects import LabelledObject
from hyperframes_jax.geometry.camera import Camera
from hyperframes_jax.geometry.poses import Pose
from hyperframes_jax.models.compilation import COMPILER_OPTIONS
from hyperframes_jax.models.config import ModelConfig
from hyperframes_jax.models.encoder import Encoder
from hyperframes_jax.models.geometric_features import FlowGeometry
from hyperframes_jax.models.image_branch import ImagePredictions
from hyperframes_jax.models.loading import CameraNetworkConfig, SavedModel
from hyperframes_jax.models.network import CameraNetwork
from hyperframes_jax.models.observation import (
    EncoderFeatures,
    Observation,
    ObservationGeometry,
    make_geometry,
    select_history_frames,
)
from hyperframes_jax.models.weights import Weights, merge_network
from hyperframes_jax.runtime.feature_stream import measure_clip_flow
from hyperframes_jax.teachers.camera import teach
from hyperframes_jax.teachers.config import TeacherConfig
from hyperframes_jax.teachers.encoded_clip import EncodedClip, FrameIndices, select_keyframes
from hyperframes_jax.training.examples import MIRROR_BASE, mirror_flow, reframe_geometry, sample_base_jitter

WINDOW_RADII_KEYFRAMES = (40, 30, 22, 16, 12, 9, 7, 5, 4, 3)
"""The radii to try for the window around an object's anchor frame. A smaller one would allow no triangulation."""
MIN_GAP_KEYFRAMES = 6
"""A shorter gap between windows is filled, because the teacher would not split the clip there."""


@dataclass(frozen=True, eq=False)
class FrameSample:
    """One frame, with everything that can be computed for it without labels.

    Its `observation` is augmented: the base frame is rotated and shifted slightly, and every other frame is mirrored.
    """

    clip: Clip
    frame: int
    cameras: tuple[Camera, ...]
    """With one pixel for each image sample of `targets`."""
    features: EncoderFeatures
    targets: Targets
    mirrored: bool
    augmented_from_base: Pose
    observation: Observation
    """Its `values` field holds a list of the past frames' encoder features, which are not yet projected."""


class TrunkOutput(NamedTuple):
    """The inputs of the last decoder layer and of the class head."""

    features: Int8[Any, "cameras rows columns feature"]
    values: Float[Array, "frames cameras rows columns value"]
    geometry: ObservationGeometry
    flow_geometry: FlowGeometry
    image: ImagePredictions
    early_queries: Float[Array, "i j width"]


class FrozenFeatures(NamedTuple):
    """A network's results for a `FrameSample`."""

    trunk: TrunkOutput
    queries: Float[Any, "i j width"]
    """The output of the last decoder layer."""


def select_frames(objects: Sequence[LabelledObject], max_frame_count: int) -> dict[Clip, FrameIndices]:
    """Return equal windows of keyframes around the objects, as long as `max_frame_count` allows.

    If even the shortest windows exceed it, only the first objects get one.
    """
    keyframes = {clip: select_keyframes(clip.timestamps_ns) for clip in {labelled.clip for labelled in objects}}
    object_count = min(len(objects), max_frame_count)
    radii = list(WINDOW_RADII_KEYFRAMES)
    while True:
        anchors_by_clip: dict[Clip, list[int]] = {}
        for labelled in objects[:object_count]:
            anchors_by_clip.setdefault(labelled.clip, []).append(labelled.anchor_frame)
        frames = {
            clip: _select_windows(keyframes[clip], anchors, radii[0]) for clip, anchors in anchors_by_clip.items()
        }
        if sum(map(len, frames.values())) <= max_frame_count or object_count * len(radii) <= 1:
            return frames
        if len(radii) > 1:
            radii.pop(0)
        else:
            object_count = object_count * 9 // 10


def _select_windows(keyframes: FrameIndices, anchor_frames: Sequence[int], radius: int) -> FrameIndices:
    """Return the keyframes within `radius` of an anchor frame. Each anchor frame replaces its nearest keyframe."""
    nearest = np.rint(np.interp(anchor_frames, keyframes, np.arange(len(keyframes)))).astype(int)
    is_selected = np.zeros(len(keyframes), bool)
    is_selected[(nearest[:, None] + np.arange(-radius, radius + 1)).clip(0, len(keyframes) - 1)] = True
    is_selected |= binary_closing(is_selected, np.ones(MIN_GAP_KEYFRAMES))
    is_selected[nearest] = False
    return np.union1d(keyframes[is_selected], anchor_frames)


def make_frame_samples(config: ModelConfig, encoder: Encoder, frames: dict[Clip, FrameIndices]) -> list[FrameSample]:
    """Run the encoder and the camera teacher on `frames`. No label is read."""
    samples = []
    rng = np.random.default_rng(0)
    with track_progress("Encoding and teaching", sum(map(len, frames.values()))) as update_progress:
        for clip, clip_frames in frames.items():
            encoded = EncodedClip(clip, encoder)
            encoded.keyframes = clip_frames
            for sample in _generate_clip_samples(config, encoded, rng):
                samples.append(sample)
                update_progress(len(samples), "")
            encoded.get_images.cache_clear()
    return samples


def _generate_clip_samples(
    config: ModelConfig, encoded: EncodedClip, rng: np.random.Generator
) -> Iterator[FrameSample]:
    frames = encoded.keyframes
    cameras = tuple(camera.resize(*encoded.sample_shape[::-1]) for camera in encoded.cameras)
    for index, (frame, targets) in enumerate(teach(encoded, TeacherConfig(config.grid, config.horizon), frames)):
        mirrored = index % 2 == 1
        augmented_from_base = sample_base_jitter(config, rng) @ (MIRROR_BASE if mirrored else np.eye(4))
        observation = _make_observation(config, encoded, frame, frames[: index + 1], augmented_from_base, mirrored)
        features = encoded.get_features(frame)
        yield FrameSample(encoded.clip, frame, cameras, features, targets, mirrored, augmented_from_base, observation)


def _make_observation(
    config: ModelConfig,
    encoded: EncodedClip,
    frame: int,
    available_frames: FrameIndices,
    augmented_from_base: Pose,
    mirrored: bool,
) -> Observation:
    """Build the augmented observation of `frame`, with a history that is selected from `available_frames`."""
    clip = encoded.clip
    flow, detail, flow_dt_s, previous_from_base = measure_clip_flow(
        clip, frame, encoded.cameras, encoded.encoder.patch, encoded.get_images
    )
    history_indices, valid = select_history_frames(clip.timestamps_ns[available_frames], config.frames)
    history = available_frames[history_indices]
    geometry = make_geometry(
        encoded.cameras,
        clip.world_from_base[history],
        clip.timestamps_ns[history],
        valid,
        flow_dt_s,
        previous_from_base,
    )
    columns = slice(None, None, -1 if mirrored else 1)
    history_features = [encoded.get_features(past_frame)[:, :, columns] for past_frame in history.tolist()]
    return Observation(
        features=history_features[0],
        flow=mirror_flow(flow) if mirrored else flow,
        detail=detail[:, :, columns],
        values=history_features,
        geometry=reframe_geometry(geometry, augmented_from_base, mirrored),
    )


def run_trunk(network: CameraNetwork, observation: Observation, dropout_scale: Array | float = 1.0) -> FrozenFeatures:
    """Run the network on a `FrameSample.observation`, and keep what fine-tuning reads."""
    values = network.project_values(jnp.stack(observation.values), dropout_scale)
    output = network(observation._replace(values=values), dropout_scale)
    geometry = network.mask_odometry(observation.geometry)
    trunk = TrunkOutput(
        observation.features, values, geometry, output.flow_geometry, output.image, output.early_queries
    )
    return FrozenFeatures(trunk, output.queries)


def make_frozen_feature_extractor(model: SavedModel) -> Callable[[FrameSample], FrozenFeatures]:
    """Return a function that calls `run_trunk` with `model` on a sample, and caches the result in host memory."""
    run_compiled_trunk = _compile_trunk(model.settings)
    weights = jax.device_put(model.weights)

    @cache
    def compute_frozen_features(sample: FrameSample) -> FrozenFeatures:
        trunk, queries = jax.device_get(run_compiled_trunk(weights, sample.observation))
        return FrozenFeatures(trunk._replace(features=sample.observation.features), queries)

    return compute_frozen_features


@cache
def _compile_trunk(config: CameraNetworkConfig) -> Callable[[Weights, Observation], FrozenFeatures]:
    def run_with_weights(weights: Weights, observation: Observation) -> FrozenFeatures:
        trunk, queries = run_trunk(merge_network(config, weights), observation)
        # The caller has the encoder's features already, so they are not copied.
        return FrozenFeatures(trunk._replace(features=None), queries)

    return jax.jit(run_with_weights, compiler_options=COMPILER_OPTIONS)
