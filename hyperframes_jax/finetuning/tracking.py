"""Fit a 3D box on the ground to one 2D box, and track its object through the clip with the camera teacher's output."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
from jaxtyping import Bool, Float
from scipy.optimize import least_squares

from hyperframes_jax.datatypes.targets import FIRST_MOVER, GROUND, Targets
from hyperframes_jax.finetuning.objects import LabelledObject
from hyperframes_jax.finetuning.samples import FrameSample
from hyperframes_jax.geometry.boxes import Box, Box2D
from hyperframes_jax.geometry.camera import rotate_box_upright
from hyperframes_jax.geometry.poses import compute_yaw, invert_pose, transform_points
from hyperframes_jax.teachers.camera import MAX_GAP_NS
from hyperframes_jax.teachers.labels import compute_silhouette, intersect_box, project_box_bounds

MIN_BOX_COUNT = 3
"""An object with fewer 3D boxes in the sampled frames is tracked too."""
MIN_COSINE_SIMILARITY = 0.7
"""Between an object's features in its anchor frame and in another frame."""
MAX_CONSECUTIVE_MISSES = 3
MIN_MOVER_FRACTION = 0.3
"""An object moves with a mover of the teacher that covers more than this fraction of its samples."""
MAX_LOOKAHEAD_FRAMES = 300
INTERIOR_HALF_HEIGHT = 0.4
INTERIOR_HALF_WIDTH = 0.45
"""Of the part of a 2D box whose depth is used, as fractions of the box's size."""

MIN_DEPTH_M = 0.1
EDGE_SIGMA_IMAGE_WIDTHS = 0.004
LOG_DEPTH_SIGMA = 0.1
BOTTOM_SIGMA_CAMERA_HEIGHTS = 0.04
YAW_SIGMA_RAD = 0.2
LOG_ELONGATION_SIGMA = 0.35
MAX_LOG_WIDTH_TO_HEIGHT = 0.15
LOG_WIDTH_TO_HEIGHT_SIGMA = 0.2
INITIAL_ELONGATION = 1.5
MAX_FIT_EVALUATIONS = 40

SampleMask = Bool[np.ndarray, "cameras rows columns"]


def track_object(labelled: LabelledObject, samples: Sequence[FrameSample]) -> LabelledObject:
    """Return the object with a 3D box in each of its clip's `samples` to which it can be tracked."""
    frames = [sample.frame for sample in samples]
    if labelled.anchor_frame not in frames or sum(frame in labelled.boxes for frame in frames) >= MIN_BOX_COUNT:
        return labelled
    anchor_index = frames.index(labelled.anchor_frame)
    if labelled.box_2d:
        anchor_box = fit_ground_box(labelled.box_2d, samples[anchor_index])
    else:
        anchor_box = labelled.boxes[labelled.anchor_frame]
    boxes = dict(_propagate_box(anchor_box, samples[anchor_index:]))
    boxes |= dict(_propagate_box(anchor_box, samples[anchor_index::-1]))
    return replace(labelled, boxes=boxes | {labelled.anchor_frame: anchor_box} | dict(labelled.boxes))


def fit_ground_box(box_2d: Box2D, sample: FrameSample) -> Box:
    """Fit an upright 3D box to the four edges of `box_2d` and to the teacher's depth, by least squares.

    One view does not constrain the far side. So priors favour a compact shape that stands on the ground, and is
    aligned with its own direction of travel or, if it is static, with the robot's.
    """
    raw_camera = sample.clip.cameras[box_2d.camera]
    camera = raw_camera.to_upright()
    box_2d = rotate_box_upright(box_2d, raw_camera)
    corners = np.array(box_2d.corners)
    mask = _compute_interior_mask(box_2d, sample)
    rays = sample.cameras[box_2d.camera].compute_rays()[mask[box_2d.camera]]
    log_depths = np.log(np.maximum(sample.targets.depth_m[mask], MIN_DEPTH_M))
    depth_m = np.exp(np.median(log_depths))
    centre_m = transform_points(camera.base_from_camera, camera.unproject(corners.reshape(2, 2).mean(0)) * depth_m)
    apparent_width_m, apparent_height_m = (corners[2:] - corners[:2]) * depth_m / np.diag(camera.intrinsics)[:2]
    ground_height_m = _estimate_ground_height(sample.targets, centre_m, radius_m=2 * apparent_width_m + 1)
    camera_height_m = camera.base_from_camera[2, 3]
    prior_yaw = _estimate_prior_yaw(sample, mask, centre_m)
    # An object that appears wide, such as a car, is expected to be longer than it is wide; a person is not.
    prior_log_elongation = 0.8 * np.clip((np.log(apparent_width_m / apparent_height_m) + 0.3) / 0.6, 0, 1)
    max_corners = np.tile([camera.width, camera.height], 2) - 0.5
    is_truncated = np.r_[corners[:2] < 1, corners[2:] > max_corners[2:] - 1.5]

    def make_box(parameters: np.ndarray) -> Box:
        x, y, bottom_m, yaw = parameters[:4].tolist()
        length_m, width_m, height_m = np.exp(parameters[4:]).tolist()
        return Box(box_2d.track, box_2d.class_name, (x, y, bottom_m + height_m / 2), (length_m, width_m, height_m), yaw)

    def compute_residuals(parameters: np.ndarray) -> np.ndarray:
        box = make_box(parameters)
        edges = project_box_bounds(box, camera)
        edge_errors = np.where(is_truncated, edges.clip(-0.5, max_corners), edges) - corners.clip(-0.5, max_corners)
        entry_depths_m, _ = intersect_box(box, camera, rays)
        depth_errors = (np.log(np.maximum(entry_depths_m, MIN_DEPTH_M)) - log_depths) / LOG_DEPTH_SIGMA
        _, _, bottom_m, yaw, log_length, log_width, log_height = parameters
        return np.r_[
            edge_errors / (EDGE_SIGMA_IMAGE_WIDTHS * camera.width),
            2 * depth_errors / np.sqrt((1 + depth_errors**2) * len(depth_errors)),
            (bottom_m - ground_height_m) / (BOTTOM_SIGMA_CAMERA_HEIGHTS * camera_height_m),
            (yaw - prior_yaw) / YAW_SIGMA_RAD,
            (log_length - log_width - prior_log_elongation) / LOG_ELONGATION_SIGMA,
            max(log_width - log_height - MAX_LOG_WIDTH_TO_HEIGHT, 0) / LOG_WIDTH_TO_HEIGHT_SIGMA,
        ]

    initial_size_m = [apparent_width_m, apparent_width_m / INITIAL_ELONGATION, apparent_height_m]
    initial = np.r_[centre_m[:2], ground_height_m, prior_yaw, np.log(initial_size_m)]
    max_changes = np.r_[depth_m, depth_m, camera_height_m, 2, 3, 3, 3]
    bounds = (initial - max_changes, initial + max_changes)
    return make_box(least_squares(compute_residuals, initial, bounds=bounds, max_nfev=MAX_FIT_EVALUATIONS).x)


def _compute_interior_mask(box_2d: Box2D, sample: FrameSample) -> SampleMask:
    """Return the non-ground samples well inside an upright 2D box, and always the one at its centre."""
    camera = sample.clip.cameras[box_2d.camera].to_upright()
    _, row_count, column_count = sample.targets.segments.shape
    relative_corners = ((np.reshape(box_2d.corners, (2, 2)) + 0.5) / (camera.width, camera.height)).clip(0, 1)
    top_left, bottom_right = relative_corners * (column_count, row_count)
    centre_column, centre_row = (top_left + bottom_right) / 2
    width, height = bottom_right - top_left
    column_distances = np.abs(np.arange(column_count) + 0.5 - centre_column)
    row_distances = np.abs(np.arange(row_count) + 0.5 - centre_row)
    is_interior_row = row_distances < INTERIOR_HALF_HEIGHT * height
    is_interior_column = column_distances < INTERIOR_HALF_WIDTH * width
    mask = np.zeros(sample.targets.segments.shape, bool)
    mask[box_2d.camera] = is_interior_row[:, None] & is_interior_column
    mask &= sample.targets.segments != GROUND
    mask[box_2d.camera, row_distances.argmin(), column_distances.argmin()] = True
    return mask


def _estimate_ground_height(targets: Targets, position_m: Float[np.ndarray, "3"], radius_m: float) -> float:
    """Return the median height of the drivable cells within `radius_m`, or 0 if there are none."""
    is_nearby = targets.drivable & (np.linalg.norm(targets.grid.centres() - position_m[:2], axis=-1) < radius_m)
    return np.median(targets.height_m[is_nearby]) if is_nearby.any() else 0.0


def _estimate_prior_yaw(sample: FrameSample, mask: SampleMask, position_m: Float[np.ndarray, "3"]) -> float:
    """Return the yaw of the mover under `mask`, or else the robot's own where it passes nearest to `position_m`."""
    mover_index = _find_mover(sample, mask)
    if mover_index is not None:
        return sample.targets.movers.xy_yaw[mover_index, sample.targets.horizon.present_index, 2]
    world_from_future = sample.clip.world_from_base[sample.frame :][:MAX_LOOKAHEAD_FRAMES]
    base_from_future = invert_pose(sample.clip.world_from_base[sample.frame]) @ world_from_future
    nearest_index = np.linalg.norm(base_from_future[:, :3, 3] - position_m, axis=1).argmin()
    return float(compute_yaw(base_from_future[nearest_index]))


def _find_mover(sample: FrameSample, mask: SampleMask) -> int | None:
    """Return the index of the teacher's mover that covers the most of `mask`, if it covers enough."""
    sample_counts = np.bincount(sample.targets.segments[mask], minlength=FIRST_MOVER + 1)[FIRST_MOVER:]
    return int(sample_counts.argmax()) if sample_counts.max() > MIN_MOVER_FRACTION * mask.sum() else None


def _propagate_box(box: Box, samples: Sequence[FrameSample]) -> Iterator[tuple[int, Box]]:
    """Yield the frames after the first of `samples` in which the object's appearance still matches, with its box.

    The box takes the velocity of the teacher's mover under it. Without one it keeps its velocity, at first zero.
    """
    mask = compute_silhouette(box, samples[0].cameras, samples[0].targets).on_surface
    mean_features = samples[0].features.mean((0, 1, 2))
    anchor_descriptor = _compute_descriptor(samples[0], mask, mean_features)
    velocity_mps = np.zeros(3)
    miss_count = 0
    for previous, sample in pairwise(samples):
        clip = previous.clip
        interval_ns = clip.timestamps_ns[sample.frame] - clip.timestamps_ns[previous.frame]
        if abs(interval_ns) > MAX_GAP_NS or miss_count > MAX_CONSECUTIVE_MISSES:
            return
        mover_index = _find_mover(previous, mask)
        if mover_index is not None:
            velocity_mps = _compute_mover_velocity(previous.targets, mover_index)
        base_from_previous = invert_pose(clip.world_from_base[sample.frame]) @ clip.world_from_base[previous.frame]
        box = replace(box, centre_m=tuple(box.centre_m + velocity_mps * interval_ns / 1e9)).to_frame(base_from_previous)
        velocity_mps = base_from_previous[:3, :3] @ velocity_mps
        mask = compute_silhouette(box, sample.cameras, sample.targets).on_surface
        if _compute_descriptor(sample, mask, mean_features) @ anchor_descriptor > MIN_COSINE_SIMILARITY:
            miss_count = 0
            yield sample.frame, box
        else:
            miss_count += 1


def _compute_mover_velocity(targets: Targets, mover_index: int) -> Float[np.ndarray, "3"]:
    """Return a mover's present velocity in m/s, by central differences."""
    positions_m = targets.movers.xy_yaw[mover_index, :, :2]
    present_index = targets.horizon.present_index
    displacement_m = positions_m[present_index + 1] - positions_m[present_index - 1]
    return np.append(displacement_m, 0) / (2 * targets.horizon.step_s)


def _compute_descriptor(
    sample: FrameSample, mask: SampleMask, mean_features: Float[np.ndarray, " feature"]
) -> Float[np.ndarray, " feature"]:
    """Return the mean difference of the features in `mask` from `mean_features` as a unit vector, or zero if empty."""
    cameras, rows, columns = np.nonzero(mask)
    difference = (sample.features[cameras, rows // 2, columns // 2] - mean_features).sum(0)
    return difference / (np.linalg.norm(difference) + 1e-9)
