"""Calibrate the score thresholds at which a detector reaches a target precision on labelled clips."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Bool, Float, Int

from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.evaluation.detection import Matches
from hyperframes_jax.evaluation.sightings import Detections, Sightings
from hyperframes_jax.geometry.boxes import Box
from hyperframes_jax.models.loading import PillarModel
from hyperframes_jax.models.pillars.config import MIN_SCORE, Extent, PillarConfig
from hyperframes_jax.runtime.pillar_detector import PillarDetector

TARGET_PRECISION = 0.98
"""On the calibration scans. The model has usually trained on them, so this leaves a margin above 0.8 on new scans."""
MIN_TRUE_POSITIVES = 20
RARE_CLASS_MARGIN = 0.05
FALLBACK_MARGIN = 0.1
"""A class with fewer true positives exceeds its own threshold, and that of the commonest class, by these margins."""
MAX_CALIBRATION_SCANS = 64
MARGIN_PILLARS = 16
MAX_RANGE_PILLARS = 768
"""The limit on the calibration extent, from the base along each axis."""


def select_calibration_frames(clips: Sequence[Clip]) -> list[Int[np.ndarray, " frames"]]:
    """Return each clip's part of an even sample of at most `MAX_CALIBRATION_SCANS` labelled scans."""
    labelled_frames = [clip.scanned[clip.labelled[clip.scanned]] for clip in clips]
    starts = np.cumsum([0, *map(len, labelled_frames)])
    selected = np.linspace(0, starts[-1] - 1, MAX_CALIBRATION_SCANS).round()
    return [
        frames[np.isin(start + np.arange(len(frames)), selected)]
        for start, frames in zip(starts[:-1], labelled_frames, strict=True)
    ]


def compute_min_scores(
    clips: Sequence[Clip], detections: Sequence[Detections], classes: Sequence[str], lower_bound: float
) -> dict[str, float]:
    """Return each class's threshold. `detections` holds each clip's boxes that score at least `lower_bound`."""
    names, scores, is_true = Matches(Sightings.gather(clips, detections)).classify_detections()
    masks = {name: names == name.casefold() for name in classes}
    thresholds = {name: find_threshold(scores[mask], is_true[mask], lower_bound) for name, mask in masks.items()}
    true_counts = {name: is_true[mask].sum() for name, mask in masks.items()}
    fallback = thresholds[max(classes, key=true_counts.__getitem__)] + FALLBACK_MARGIN
    for name in classes:
        if true_counts[name] < MIN_TRUE_POSITIVES:
            thresholds[name] = round(min(max(thresholds[name] + RARE_CLASS_MARGIN, fallback), 1.0), 2)
    return thresholds


def find_threshold(
    scores: Float[np.ndarray, " n"],
    is_true: Bool[np.ndarray, " n"],
    lower_bound: float,
    precision: float = TARGET_PRECISION,
) -> float:
    """Return the lowest multiple of 0.01, from `lower_bound`, whose boxes have `precision` or that selects none."""
    for threshold in np.arange(round(100 * lower_bound), 100) / 100:
        selected = scores >= threshold
        if is_true[selected].sum() >= precision * selected.sum():
            return float(threshold)
    return 1.0


def calibrate_pillars(model: PillarModel, clips: Sequence[Clip]) -> PillarConfig:
    """Return the model's config with `min_scores` chosen on `clips`, in the extent that holds their labels."""
    detector = PillarDetector(model, _compute_label_extent(clips, model.config), MIN_SCORE)
    selections = zip(clips, select_calibration_frames(clips), strict=True)
    detections = [_detect_frames(detector, clip, frames) for clip, frames in selections]
    return replace(model.config, min_scores=compute_min_scores(clips, detections, model.config.classes, MIN_SCORE))


def _compute_label_extent(clips: Sequence[Clip], config: PillarConfig) -> Extent:
    centres_m = np.array([box.centre_m[:2] for clip in clips for boxes in clip.labels or () for box in boxes])
    max_side_pillars = int(config.max_pillar_count**0.5)
    max_range_m = (min(MAX_RANGE_PILLARS, max_side_pillars // 2) - MARGIN_PILLARS) * config.pillar_m
    centres_m = centres_m.clip(-max_range_m, max_range_m)
    margin_m = MARGIN_PILLARS * config.pillar_m
    back, right = (centres_m.min(0) - margin_m).tolist()
    front, left = (centres_m.max(0) + margin_m).tolist()
    return back, front, right, left


def _detect_frames(detector: PillarDetector, clip: Clip, frames: np.ndarray) -> Detections:
    """Detect in `frames`, each fused with the scans before it."""
    detections: list[list[Box] | None] = [None] * len(clip)
    history_ns = (detector.config.frames - 0.5) * detector.config.period_s * 1e9
    detector.reset()
    for frame in clip.scanned.tolist():
        lead_ns = clip.timestamps_ns[frames] - clip.timestamps_ns[frame]
        if ((lead_ns >= 0) & (lead_ns < history_ns)).any():
            points = clip.scan(frame)
            assert points is not None
            if frame in frames:
                detections[frame] = detector.step(points, clip.world_from_base[frame], clip.timestamps_ns[frame])
            else:
                detector.skip(points, clip.world_from_base[frame], clip.timestamps_ns[frame])
    return detections
