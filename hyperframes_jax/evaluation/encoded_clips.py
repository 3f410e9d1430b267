"""Score many models that share an encoder, on clips whose features and flow are computed once."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hyperframes_jax.clips.clip import Clip, require_distinct_names
from hyperframes_jax.datatypes.hyperframe import Hyperframe
from hyperframes_jax.evaluation.metrics import MetricAccumulator
from hyperframes_jax.evaluation.scoring import score_clip
from hyperframes_jax.geometry.camera import Camera
from hyperframes_jax.models.encoder import Encoder
from hyperframes_jax.models.loading import SavedModel
from hyperframes_jax.runtime.feature_stream import FeatureStream, FlowMeasurement, measure_clip_flow
from hyperframes_jax.teachers.encoded_clip import EncodedClip


class _ClipInputs(NamedTuple):
    """A clip, its encoder's cameras, and each frame's features and flow."""

    clip: Clip
    cameras: Sequence[Camera]
    frames: list[tuple[np.ndarray, FlowMeasurement]]


class EncodedClipScorer:
    """Caches about 0.5 MB a frame. Its scores equal `evaluate`'s on clips with no blank, frozen or missing frames."""

    def __init__(self, clips: Sequence[Clip], encoder: Encoder) -> None:
        require_distinct_names(clips)
        self._encoder_identity = encoder.identity
        self._clip_inputs = [_compute_clip_inputs(clip, encoder) for clip in clips]

    def score_model(self, model: str | Path) -> dict[str, Any]:
        """Return the metrics of `model`, pooled over the clips. It must use the same encoder."""
        saved_model = SavedModel.load(model)
        saved_model.settings.require_encoder(self._encoder_identity)
        accumulator = MetricAccumulator()
        for inputs in self._clip_inputs:
            accumulator += score_clip(inputs.clip, _forecast_clip(saved_model, inputs))
        return accumulator.metrics()


def _compute_clip_inputs(clip: Clip, encoder: Encoder) -> _ClipInputs:
    encoded = EncodedClip(clip, encoder)
    frames = []
    for index in range(len(clip)):
        features = encoded.get_features(index)
        flow = measure_clip_flow(clip, index, encoded.cameras, encoder.patch, encoded.get_images)
        frames.append((features, FlowMeasurement(*flow)))
    return _ClipInputs(clip, encoded.cameras, frames)


def _forecast_clip(model: SavedModel, inputs: _ClipInputs) -> Iterator[Hyperframe]:
    stream = FeatureStream(model, inputs.cameras)
    for index, (features, flow) in enumerate(inputs.frames):
        yield stream.step(features, flow, inputs.clip.world_from_base[index], int(inputs.clip.timestamps_ns[index]))
