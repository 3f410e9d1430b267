"""Score the frustum network on the 2D boxes of labelled objects, and calibrate its score threshold."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.evaluation.detection import Matches
from hyperframes_jax.evaluation.sightings import Sightings
from hyperframes_jax.evaluation.thresholds import find_threshold, select_calibration_frames
from hyperframes_jax.geometry.boxes import Box, Box2D, compute_bev_iou, compute_iou_3d, to_box_array
from hyperframes_jax.models.loading import DEFAULT_MIN_SCORE, FrustumNetworkConfig
from hyperframes_jax.runtime.lifter import (
    FrustumSample,
    Lifter,
    detect_boxes_2d,
    lift_frame,
    project_visible_boxes,
    suppress_duplicates,
)

MAX_JITTER_FRACTION = 0.4
LIFTING_SCORE_DTYPE = np.dtype(
    [
        ("name", "U32"),
        ("track", int),
        ("occlusion", int),
        ("range_m", float),
        ("bev_iou", float),
        ("iou_3d", float),
        ("right_class", bool),
        ("right_way", bool),  # the yaw is within 90 degrees of the label's
        ("score", float),
    ]
)


def score_lifting(lifter: Lifter, samples: Iterable[FrustumSample], jitter: float = 0.0) -> np.ndarray:
    """Lift the projection of every label in view, and return one `LIFTING_SCORE_DTYPE` record for each.

    `jitter` is the standard deviation of the noise on the 2D boxes' edges, as a fraction of their size.
    """
    rng = np.random.default_rng(0)
    records = []
    for sample in samples:
        pairs = project_visible_boxes(sample.boxes, sample.camera)
        boxes_2d = [_perturb_box(box_2d, jitter, rng) for _, box_2d in pairs]
        lifted_boxes = lifter.lift(sample.scan, sample.camera, boxes_2d)
        for (label, _), lifted_box in zip(pairs, lifted_boxes, strict=True):
            attributes = label.class_name.casefold(), label.track, label.occlusion, np.hypot(*label.centre_m[:2])
            records.append((*attributes, *_compare_boxes(lifted_box, label)))
    return np.array(records, LIFTING_SCORE_DTYPE)


def _perturb_box(box: Box2D, jitter: float, rng: np.random.Generator) -> Box2D:
    """Add noise to the edges of `box`, and remove its class name."""
    corners = np.reshape(box.corners, (2, 2))
    noise = rng.normal(0, jitter, (2, 2)).clip(-MAX_JITTER_FRACTION, MAX_JITTER_FRACTION)
    corners = corners + (corners[1] - corners[0]) * noise
    return replace(box, class_name="", corners=tuple(corners.ravel().tolist()))


def _compare_boxes(lifted_box: Box | None, label: Box) -> tuple[float, float, bool, bool, float]:
    """Return the last five fields of `LIFTING_SCORE_DTYPE`. They are 0 if the frustum was empty."""
    if lifted_box is None:
        return 0, 0, False, False, 0
    box_arrays = to_box_array([lifted_box]), to_box_array([label])
    return (
        compute_bev_iou(*box_arrays).item(),
        compute_iou_3d(*box_arrays).item(),
        lifted_box.class_name == label.class_name.casefold(),
        np.cos(lifted_box.yaw - label.yaw) > 0,
        lifted_box.score,
    )


def calibrate_lifter(lifter: Lifter, clips: Sequence[Clip]) -> FrustumNetworkConfig:
    """Return the lifter's settings with `min_score` chosen on the 2D head's lifted boxes in the labelled `clips`."""
    detections: list[list[list[Box] | None]] = [[None] * len(clip) for clip in clips]
    for clip, frames, clip_detections in zip(clips, select_calibration_frames(clips), detections, strict=True):
        for frame in frames.tolist():
            boxes_2d, head_scores = detect_boxes_2d(lifter, clip, frame)
            lifted_boxes = lift_frame(lifter, clip, frame, boxes_2d)[0]
            clip_detections[frame] = suppress_duplicates(lifted_boxes, head_scores, DEFAULT_MIN_SCORE)
    _, scores, is_true = Matches(Sightings.gather(clips, detections)).classify_detections()
    return replace(lifter.settings, min_score=find_threshold(scores, is_true, DEFAULT_MIN_SCORE))
