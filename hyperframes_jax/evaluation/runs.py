"""Evaluate a model, or saved hyperframes, on several clips, together with the baselines."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hyperframes_jax.clips.clip import Clip, require_distinct_names
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.datatypes.hyperframe import Hyperframe, get_frame_path
from hyperframes_jax.evaluation.metrics import MetricAccumulator
from hyperframes_jax.evaluation.scoring import WARMUP_S, score_clip, score_with_baselines

if TYPE_CHECKING:
    from hyperframes_jax.runtime.forecaster import Forecaster

Scores = dict[str, dict[str, Any]]
"""The metrics of "model" and of each baseline."""
ProgressWrapper = Callable[[Iterable[Hyperframe], int, str], Iterable[Hyperframe]]
"""Wraps a stream of hyperframes, given its length and a description; for example in a progress bar."""

BLANK_GREY_LEVEL = 128


def _skip_progress(hyperframes: Iterable[Hyperframe], _count: int, _description: str) -> Iterable[Hyperframe]:
    return hyperframes


def evaluate_model(
    clips: Sequence[Clip],
    model: str | Path,
    scale: float = 1.0,
    watch: ProgressWrapper = _skip_progress,
    blank_images: bool = True,
) -> Scores:
    """Run `model` on `clips`, and return the pooled metrics of "model" and of each baseline.

    Args:
        clips: Clips with 3D labels, LiDAR scans or both.
        model: A run directory, a checkpoint directory, a Hugging Face Hub id, or "sim".
        scale: The factor on every speed and distance in the metrics, for small robots.
        watch: Wraps each stream of hyperframes, given its length and a description, to report progress.
        blank_images: Whether to run a camera model a second time on blank images, as a baseline.
    """
    from hyperframes_jax.runtime.forecaster import Forecaster  # `evaluate_predictions` does not import JAX
    from hyperframes_jax.runtime.prediction import forecast_frames, load_forecaster, require_model_inputs

    for clip in clips:
        require_model_inputs(clip, model)
    encoder = None

    def evaluate_clip(clip: Clip) -> dict[str, MetricAccumulator]:
        nonlocal encoder
        forecaster = load_forecaster(clip, model, encoder)
        hyperframes = (hyperframe for _, hyperframe in forecast_frames(forecaster, clip))
        accumulators = score_with_baselines(clip, watch(hyperframes, len(clip), clip.name), scale)
        if not isinstance(forecaster, Forecaster):
            return accumulators
        encoder = forecaster.encoder
        if blank_images:
            blank_hyperframes = watch(forecast_blank_images(forecaster, clip), len(clip), f"{clip.name}, blank images")
            accumulators["blank_images"] = score_clip(clip, blank_hyperframes, scale)
        return accumulators

    return _pool_scores(clips, evaluate_clip)


def evaluate_predictions(
    clips: Sequence[Clip], folder: str | Path, scale: float = 1.0, watch: ProgressWrapper = _skip_progress
) -> Scores:
    """Score the hyperframes that `predict` or `teach` wrote. See `evaluate_model` for the result and the options.

    They are read from `folder/<clip name>/frames`, or from `folder/frames` for a single clip.
    """

    def evaluate_clip(clip: Clip) -> dict[str, MetricAccumulator]:
        clip.require(camera=False)
        clip_directory = Path(folder) / clip.name
        if len(clips) == 1 and not (clip_directory / "frames").is_dir():
            clip_directory = Path(folder)
        return score_with_baselines(clip, watch(load_forecasts(clip_directory, clip), len(clip), clip.name), scale)

    return _pool_scores(clips, evaluate_clip)


def forecast_blank_images(forecaster: "Forecaster", clip: Clip) -> Iterator[Hyperframe]:
    """Reset `forecaster`, and yield its forecasts for the odometry of `clip` with uniformly grey images."""
    forecaster.reset()
    forecaster.skips_blank_images = False
    images = [np.full((camera.height, camera.width, 3), BLANK_GREY_LEVEL, np.uint8) for camera in clip.cameras]
    for pose, timestamp_ns in zip(clip.world_from_base, clip.timestamps_ns.tolist(), strict=True):
        yield forecaster.step(images, pose, timestamp_ns)


def load_forecasts(directory: Path, clip: Clip) -> Iterator[Hyperframe]:
    """Load the hyperframes in `directory` lazily. Raises `InputError` unless there is one for each frame of `clip`."""
    frames_directory = get_frame_path(directory, 0).parent
    if not frames_directory.is_dir():
        raise InputError(
            f"{frames_directory}: no such directory; `predict` and `teach` write the hyperframes of {clip.name} there"
        )
    file_count = len(list(frames_directory.glob("[0-9]*.npz")))
    if file_count != len(clip):
        raise InputError(f"{frames_directory}: holds {file_count} hyperframes, but {clip.path} has {len(clip)} frames")
    return (Hyperframe.load(get_frame_path(directory, index)) for index in range(len(clip)))


def _pool_scores(clips: Sequence[Clip], evaluate_clip: Callable[[Clip], dict[str, MetricAccumulator]]) -> Scores:
    require_distinct_names(clips)
    if not any(clip.labelled.any() or len(clip.scanned) for clip in clips):
        raise InputError(
            f"nothing to score: {clips[0].path}{' and the other clips have' if clips[1:] else ' has'} no 3D labels and "
            "no LiDAR scans; add 3D boxes with `hyperframes import labels`"
        )
    pooled = defaultdict(MetricAccumulator)
    for clip in clips:
        for name, accumulator in evaluate_clip(clip).items():
            pooled[name] += accumulator
    scores = {name: accumulator.metrics() for name, accumulator in pooled.items()}
    if not any(isinstance(value, float) for value in scores["model"].values()):  # the integers are counts
        raise InputError(
            f"nothing to score: no frame after a clip's first {WARMUP_S:g} s, which the model needs as history, has "
            "3D labels or a scan; use longer clips, or label later frames"
        )
    return scores
