"""The camera teacher's stages over a window: `reconstruct_geometry`, `detect_movers` and `solve_tracks`.

`make_pseudo_labels` converts the depth, ground and movers that they establish into examples for the depth head. Heights
are in camera heights. Labels of `ground` and `movable` are signed weights, as in `DepthExample`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import cv2
import numpy as np
from jaxtyping import Bool
from scipy.stats import siegelslopes

from hyperframes_jax.geometry.rasters import Mask, dilate_mask
from hyperframes_jax.teachers.encoded_clip import EncodedClip, FrameIndices, map_in_threads
from hyperframes_jax.teachers.monocular.depth import (
    DepthExample,
    DepthHead,
    DepthHeadInput,
    DepthPrediction,
    make_head_input,
    predict_frames,
    resize_to_head_output,
)
from hyperframes_jax.teachers.monocular.detection import (
    CONFIDENT_GROUND_PROBABILITY,
    MoverDetection,
    compute_contact_inverse_depth,
    compute_height_mask,
    compute_motion_evidence,
    compute_static_inverse_depth,
    find_detections,
    smooth_along_flow,
)
from hyperframes_jax.teachers.monocular.flow import Field, FlowSequence, compute_flow_sequence
from hyperframes_jax.teachers.monocular.tracking import CameraTrack, fit_mover_tracks, link_detections, remove_fragments
from hyperframes_jax.teachers.monocular.triangulation import (
    Plane,
    compute_plane_inverse_depth,
    compute_relative_height,
    compute_terrain_inverse_depth,
    drop_underground_points,
    fit_ground_plane,
    triangulate_frame,
)

MAX_TERRAIN_MOVABLE_PROBABILITY = 0.3
TERRAIN_CLEARANCE_PX = 4
"""Ground this close to a movable pixel does not contribute to the terrain."""
MIN_UNTRACKED_MOVABLE_PROBABILITY = 0.6
MIN_UNTRACKED_EVIDENCE = 0.1
PLAUSIBLE_TRIANGULATION_RATIOS = (0.6, 1.7)
"""The limits of triangulated inverse depth over the head's."""

MAX_STATIONARY_TRAVEL_M = 1.0
GROUND_SLOPE_LIMITS = (0.025, 0.12)
"""The masks are too blurred to resolve a smaller slope, and a larger one is an estimation error."""
MIN_SLOPE_WEIGHT = 60.0
"""About nine seconds of movers that double in apparent size."""
MIN_SLOPE_DETECTION_COUNT = 8
MAX_SLOPE_DEPTH_ERROR = 0.2
MIN_SLOPE_SIZE_RATIO = 1.3
MAX_SLOPE_LOG_SIZE_RATIO = 0.7


@dataclass(frozen=True)
class Reconstruction:
    """The geometry of a window, under the assumption that everything is static. The sequences have one item a frame."""

    sequence: FlowSequence
    triangulated: Sequence[Field]
    """Inverse depth; 0 where unknown, and wrong on movers."""
    planes: Sequence[Plane]
    head_inputs: Sequence[DepthHeadInput]


@dataclass(frozen=True)
class MotionSegmentation:
    """Each frame's depth prediction, motion evidence and detections."""

    reconstruction: Reconstruction
    predictions: Sequence[DepthPrediction]
    evidence: Sequence[Field]
    detections: Sequence[Sequence[MoverDetection]]


@dataclass(frozen=True)
class TrackedScene:
    """A window's geometry, depth predictions and motion evidence, with the tracks of its movers."""

    reconstruction: Reconstruction
    predictions: Sequence[DepthPrediction]
    evidence: Sequence[Field]
    tracks: Sequence[CameraTrack]
    mover_masks: Bool[np.ndarray, "frames rows columns"]
    """The pixels of `tracks`, and of their fragments."""

    def compute_possible_mover_mask(self, frame: int) -> Mask:
        """Compute the pixels that may move, tracked or not. Labelled static, they would teach the teacher's misses."""
        is_movable = self.predictions[frame].movable > MIN_UNTRACKED_MOVABLE_PROBABILITY
        return self.mover_masks[frame] | (is_movable & (self.evidence[frame] > MIN_UNTRACKED_EVIDENCE))

    def compute_inverse_depth(self, frame: int) -> Field:
        """Return the triangulated inverse depth where it is near the head's, and the head's elsewhere."""
        triangulated = self.reconstruction.triangulated[frame]
        predicted = self.predictions[frame].inverse_depth
        min_ratio, max_ratio = PLAUSIBLE_TRIANGULATION_RATIOS
        is_plausible = (triangulated > min_ratio * predicted) & (triangulated < max_ratio * predicted)
        return np.where(is_plausible, triangulated, predicted)


def reconstruct_geometry(encoded: EncodedClip, keyframes: FrameIndices, camera_index: int) -> Reconstruction:
    """Compute the flow, refine the odometry, triangulate static points, and fit each frame's ground plane."""
    clip = encoded.clip
    images = map_in_threads(lambda frame: encoded.get_images(frame)[camera_index], keyframes.tolist())
    features = map_in_threads(lambda frame: encoded.get_features(frame)[camera_index], keyframes.tolist())
    times_s = (clip.timestamps_ns[keyframes] - clip.timestamps_ns[keyframes[0]]) / 1e9
    sequence = compute_flow_sequence(encoded.cameras[camera_index], images, clip.world_from_base[keyframes], times_s)
    triangulated = map_in_threads(partial(triangulate_frame, sequence), range(len(sequence)))
    planes = [fit_ground_plane(sequence, inverse_depth) for inverse_depth in triangulated]
    triangulated = list(map(partial(drop_underground_points, sequence), triangulated, planes))
    head_inputs = list(map(partial(make_head_input, sequence), features, planes))
    return Reconstruction(sequence, triangulated, planes, head_inputs)


def detect_movers(reconstruction: Reconstruction, head: DepthHead) -> MotionSegmentation:
    """Find the pixels whose flow no plausible static depth explains, and group them into detections."""
    sequence = reconstruction.sequence
    frames = range(len(sequence))
    predictions = predict_frames(head, sequence, reconstruction.head_inputs)
    terrains = _compute_terrains(reconstruction, predictions)
    height_masks = map_in_threads(partial(compute_height_mask, sequence), predictions, terrains)
    predictions = [
        replace(prediction, movable=prediction.movable * mask)
        for prediction, mask in zip(predictions, height_masks, strict=True)
    ]

    static_inverse_depths = map_in_threads(compute_static_inverse_depth, predictions, terrains)
    movable_masks = [prediction.movable > 0.5 for prediction in predictions]
    evidence = map_in_threads(partial(compute_motion_evidence, sequence), frames, static_inverse_depths, movable_masks)
    evidence = smooth_along_flow(sequence, evidence)
    evidence = [field * mask for field, mask in zip(evidence, height_masks, strict=True)]
    detections = map_in_threads(find_detections, frames, predictions, evidence, terrains)
    return MotionSegmentation(reconstruction, predictions, evidence, detections)


def _compute_terrains(reconstruction: Reconstruction, predictions: Sequence[DepthPrediction]) -> list[Field]:
    """Compute the inverse depth of each frame's ground, from its plane and the triangulated ground clear of objects."""
    plane_inverse_depths = [
        compute_plane_inverse_depth(reconstruction.sequence, plane) for plane in reconstruction.planes
    ]
    ground_masks = [
        (prediction.ground > CONFIDENT_GROUND_PROBABILITY)
        & ~dilate_mask(prediction.movable > MAX_TERRAIN_MOVABLE_PROBABILITY, TERRAIN_CLEARANCE_PX)
        for prediction in predictions
    ]
    return map_in_threads(
        compute_terrain_inverse_depth, plane_inverse_depths, reconstruction.triangulated, ground_masks
    )


def solve_tracks(segmentation: MotionSegmentation, moving_m_s: float) -> TrackedScene:
    """Link the detections, and fit a size and a path to each object that moves faster than `moving_m_s`."""
    sequence = segmentation.reconstruction.sequence
    tracks = fit_mover_tracks(sequence, link_detections(sequence, segmentation.detections), moving_m_s)
    mover_masks = np.zeros((len(sequence), *segmentation.evidence[0].shape), bool)
    for track in tracks:
        for detection in track.detections:
            mover_masks[detection.frame, detection.rows, detection.columns] = True
    return TrackedScene(
        segmentation.reconstruction,
        segmentation.predictions,
        segmentation.evidence,
        remove_fragments(tracks),
        mover_masks,
    )


def fit_ground_slope(scene: TrackedScene) -> Reconstruction | None:
    """Return the reconstruction with the ground slope that its movers imply, for a stationary camera.

    A stationary camera triangulates nothing. But a mover's apparent height is linear in the row of its contact point,
    and reaches 0 at the ground's horizon. None if the camera moves, or the movers do not agree on a slope.
    """
    sequence = scene.reconstruction.sequence
    if np.ptp(sequence.world_from_base[:, :3, 3], axis=0).max() > MAX_STATIONARY_TRAVEL_M:
        return None
    level_inverse_depth = compute_plane_inverse_depth(sequence, np.zeros(3))
    estimates = [_estimate_track_slope(track, level_inverse_depth, sequence.camera_height_m) for track in scene.tracks]
    if not any(estimates):
        return None
    slopes, weights = np.array([estimate for estimate in estimates if estimate]).T.copy()
    slope = np.quantile(slopes, 0.5, weights=weights, method="inverted_cdf")
    inlier_weight = np.dot(weights, np.abs(slopes - slope) < abs(slope) / 2)
    min_slope, max_slope = GROUND_SLOPE_LIMITS
    if inlier_weight < MIN_SLOPE_WEIGHT or not min_slope < abs(slope) < max_slope:
        return None
    plane = np.array([slope, 0, -slope * sequence.camera.base_from_camera[0, 3]])
    head_inputs = [make_head_input(sequence, inputs.features, plane) for inputs in scene.reconstruction.head_inputs]
    return replace(scene.reconstruction, planes=[plane] * len(sequence), head_inputs=head_inputs)


def _estimate_track_slope(
    track: CameraTrack, level_inverse_depth: Field, camera_height_m: float
) -> tuple[float, float] | None:
    """Return the ground slope that `track` implies, and its weight. None if its apparent size changes too little."""
    detections = [
        detection
        for detection in track.detections
        if detection.is_complete and detection.depth_error < MAX_SLOPE_DEPTH_ERROR
    ]
    if len(detections) < MIN_SLOPE_DETECTION_COUNT:
        return None
    heights_px = np.array([np.ptp(detection.rows) + 1 for detection in detections])
    size_ratio = np.percentile(heights_px, 90) / np.percentile(heights_px, 10)
    if size_ratio <= MIN_SLOPE_SIZE_RATIO:
        return None
    contacts = [level_inverse_depth[detection.rows.max(), int(detection.columns.mean())] for detection in detections]
    slope = -siegelslopes(contacts, heights_px).intercept * camera_height_m
    return slope, len(detections) * min(np.log(size_ratio), MAX_SLOPE_LOG_SIZE_RATIO)


# Depth.
MIN_DEPTH_FRACTION = 0.02
"""If fewer pixels are triangulated, the head's own depth is the label."""
CONTACT_RATIO_LIMITS = (0.6, 1.15)
"""Of a static object's triangulated inverse depth over that of its contact point."""
MAX_PREDICTION_RATIO = 1.2
"""Of a static object's triangulated inverse depth over the head's."""
MAX_STATIC_EVIDENCE = 0.3
UNRELIABLE_MARGIN_PX = 2

# Ground.
MAX_GROUND_HEIGHT = 0.04
MAX_LEVEL_GROUND_HEIGHT = 0.07
MAX_GROUND_DEPTH = 30
MIN_OBSTACLE_HEIGHT = 0.18
MIN_UPRIGHT_OBSTACLE_HEIGHT = 0.09
MAX_FOOT_SOURCE_HEIGHT = 0.45
GRADIENT_RATIO_TOLERANCE = 0.4
MIN_SKY_ELEVATION = 0.02
"""The slope of a ray above the plane's horizon beyond which it cannot hit the ground."""
CONFIDENT_NON_GROUND_PROBABILITY = 0.3
SELF_LABEL_WEIGHT = 0.1

# Movers.
MOVER_WEIGHT = 4.0
REFERENCE_MOVER_PIXELS = 400
SIZE_WEIGHT_LIMITS = (0.5, 3)
MIN_CONTACT_FRACTION = 0.3
"""A track that touches the ground in a smaller fraction of its frames may be a false positive."""
MIN_MOVER_EVIDENCE = 0.25
CONFIDENT_MOVABLE_PROBABILITY = 0.8
MIN_PARKED_MOVABLE_PROBABILITY = 0.6
MAX_BACKGROUND_MOVABLE_PROBABILITY = 0.2
MAX_BACKGROUND_EVIDENCE = 0.05
MIN_CLEAR_MOVER_EVIDENCE = 0.5
MAX_OUTLINE_EVIDENCE = -0.15
OUTLINE_WIDTH_PX = 5


def make_pseudo_labels(scene: TrackedScene, mover_weight: float = MOVER_WEIGHT) -> list[DepthExample]:
    """Make a training example of each frame. `mover_weight` is the loss weight of a mover's pixel and its outline."""
    return [_make_example(scene, frame, mover_weight) for frame in range(len(scene.predictions))]


def _make_example(scene: TrackedScene, frame: int, mover_weight: float) -> DepthExample:
    reconstruction = scene.reconstruction
    prediction = scene.predictions[frame]
    evidence = scene.evidence[frame]
    is_unreliable = _compute_unreliable_depth_mask(scene, frame)
    static_inverse_depth = np.where(is_unreliable, 0, reconstruction.triangulated[frame])
    inverse_depth, ground = _label_static_pixels(
        reconstruction.sequence, static_inverse_depth, reconstruction.planes[frame]
    )

    size_weights = _compute_size_weights(scene, frame)
    is_clearly_movable = prediction.movable > CONFIDENT_MOVABLE_PROBABILITY
    is_mover = (size_weights > 0) & (evidence > MIN_MOVER_EVIDENCE) & ((prediction.ground < 0.5) | is_clearly_movable)
    is_near_mover = dilate_mask(scene.mover_masks[frame] & (evidence > MIN_CLEAR_MOVER_EVIDENCE), OUTLINE_WIDTH_PX)
    is_outline = is_near_mover & (evidence < MAX_OUTLINE_EVIDENCE)
    # A parked car is static but has a mover's appearance, so it is a positive example and not background.
    is_inert = (prediction.movable < MAX_BACKGROUND_MOVABLE_PROBABILITY) & (evidence < MAX_BACKGROUND_EVIDENCE)
    is_background = (ground > 0) | (~is_unreliable & is_inert)
    is_parked = (prediction.movable > MIN_PARKED_MOVABLE_PROBABILITY) & (ground < 0) & (inverse_depth > 0)
    movable = np.select(
        [is_mover, is_outline, is_background, is_parked], [mover_weight * size_weights, -mover_weight, -1, 1], 0
    )

    ground = np.where(is_mover & is_clearly_movable, -1, ground)
    # Pixels without a geometric label use the head's own prediction as a pseudo-label.
    # Without this, a stationary camera provides no positive ground labels.
    positive_self_labels = SELF_LABEL_WEIGHT * (prediction.ground > CONFIDENT_GROUND_PROBABILITY)
    negative_self_labels = SELF_LABEL_WEIGHT * (prediction.ground < CONFIDENT_NON_GROUND_PROBABILITY)
    ground = np.where(ground == 0, positive_self_labels - negative_self_labels, ground)
    if (inverse_depth > 0).mean() < MIN_DEPTH_FRACTION:
        is_trained = np.ptp(prediction.inverse_depth) > 1e-3  # an untrained head predicts a constant
        inverse_depth = prediction.inverse_depth * is_trained

    inputs = reconstruction.head_inputs[frame]
    labels = (resize_to_head_output(field, inputs.features) for field in (inverse_depth, ground, movable))
    return DepthExample(inputs, *labels)


def _compute_unreliable_depth_mask(scene: TrackedScene, frame: int) -> Mask:
    """Compute the pixels that may be on a mover, where triangulation is wrong."""
    reconstruction = scene.reconstruction
    prediction = scene.predictions[frame]
    triangulated = reconstruction.triangulated[frame]
    plane_inverse_depth = compute_plane_inverse_depth(reconstruction.sequence, reconstruction.planes[frame])
    contact = compute_contact_inverse_depth(prediction, plane_inverse_depth)
    min_ratio, max_ratio = CONTACT_RATIO_LIMITS
    contradicts_contact = (contact > 0) & ((triangulated > max_ratio * contact) | (triangulated < min_ratio * contact))
    contradicts_head = (prediction.movable > 0.5) & (triangulated > MAX_PREDICTION_RATIO * prediction.inverse_depth)
    is_implausible = (contradicts_contact | contradicts_head) & (triangulated > 0)
    is_moving = scene.mover_masks[frame] | (scene.evidence[frame] > MAX_STATIC_EVIDENCE)
    return dilate_mask(is_moving | is_implausible, UNRELIABLE_MARGIN_PX)


def _compute_size_weights(scene: TrackedScene, frame: int) -> Field:
    """Compute a weight for each tracked pixel that is larger on smaller movers; 0 elsewhere."""
    weights = np.zeros_like(scene.evidence[frame])
    for track in scene.tracks:
        if track.contact_fraction <= MIN_CONTACT_FRACTION:
            continue
        for detection in track.detections:
            if detection.frame == frame:
                weight = (REFERENCE_MOVER_PIXELS / len(detection.rows)) ** 0.5
                weights[detection.rows, detection.columns] = np.clip(weight, *SIZE_WEIGHT_LIMITS)
    return weights


def _label_static_pixels(sequence: FlowSequence, triangulated: Field, plane: Plane) -> tuple[Field, Field]:
    """Return each pixel's inverse depth, and its ground label: 1 for ground, -1 for non-ground and 0 for unknown."""
    plane_inverse_depth = compute_plane_inverse_depth(sequence, plane)
    is_valid = triangulated > 0
    height, tolerance = compute_relative_height(sequence, triangulated, plane)

    # The vertical gradient of inverse depth equals the plane's on level ground, and is 0 on an upright surface.
    plane_gradient = cv2.Sobel(plane_inverse_depth, cv2.CV_32F, 0, 1)
    gradient_ratio = cv2.Sobel(triangulated, cv2.CV_32F, 0, 1) / (plane_gradient + 1e-9)
    has_gradient = ~dilate_mask(~is_valid, 1)
    is_level = has_gradient & (np.abs(gradient_ratio - 1) < GRADIENT_RATIO_TOLERANCE)
    is_upright = has_gradient & (gradient_ratio < GRADIENT_RATIO_TOLERANCE)

    is_low = (height < MAX_GROUND_HEIGHT) | (is_level & (height < MAX_LEVEL_GROUND_HEIGHT + tolerance))
    is_ground = is_valid & is_low & (triangulated * sequence.camera_height_m > 1 / MAX_GROUND_DEPTH)
    is_high = height > MIN_OBSTACLE_HEIGHT + 2 * tolerance
    is_obstacle = is_valid & (is_high | (is_upright & (height > MIN_UPRIGHT_OBSTACLE_HEIGHT + tolerance)))

    # Flow blurs an object's foot into the ground, so a low upright surface is extended straight down to the plane.
    is_foot_source = is_obstacle & is_upright & (height < MAX_FOOT_SOURCE_HEIGHT)
    source_rows = np.maximum.accumulate(np.where(is_foot_source, np.arange(len(height))[:, None], 0), 0)
    source_inverse_depth = np.take_along_axis(triangulated * is_foot_source, source_rows, 0)
    source_tolerance = np.take_along_axis(tolerance, source_rows, 0)
    is_foot = (source_inverse_depth > 0) & (plane_inverse_depth < source_inverse_depth * (0.98 - source_tolerance / 2))

    is_above_horizon = plane_inverse_depth * sequence.camera_height_m < -MIN_SKY_ELEVATION
    inverse_depth = np.where(is_foot & ~is_obstacle, source_inverse_depth, triangulated)
    return inverse_depth, np.where(is_obstacle | is_foot | is_above_horizon, -1.0, is_ground)
