"""Detect movers in each frame, as the pixels whose optical flow no plausible static depth explains.

A static pixel must move to a short segment of its epipolar line. If the tracked position is off that segment, a
photometric comparison decides between the two. Moving pixels are grouped into detections, whose depth comes from their
contact with the ground.

`terrain` is the inverse depth of the ground along each pixel's ray. Inside the Numba kernels, image positions are
complex numbers x + iy.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cv2
import numpy as np
from jaxtyping import Float, Int
from scipy import ndimage

from hyperframes_jax.geometry.rasters import Mask
from hyperframes_jax.kernels.intrinsics import broadcast_scalar, compiled, inlined, load_vector, sum_lanes
from hyperframes_jax.teachers.monocular.depth import DepthPrediction
from hyperframes_jax.teachers.monocular.flow import (
    OUT_OF_IMAGE_ERROR_PX,
    Field,
    FlowChain,
    FlowSequence,
    advance_tracks,
    project_at_infinity,
    sample_field,
)

MIN_INVERSE_DEPTH_RATIO = 0.7
MAX_INVERSE_DEPTH_RATIO = 1.45
"""A static point's inverse depth lies within these multiples of the estimate."""
EVIDENCE_STEPS = 2
"""The number of frames, in each direction, through which a pixel is tracked."""
PATCH_SIZE_PX = 6
"""At the resolution of `FlowSequence.high_pass_images`."""
MIN_EGO_MOTION_M = 0.1
"""Over a chain. With less translation, the camera counts as stationary."""
FLOW_TOLERANCE_PX = 0.3
FLOW_TOLERANCE_PER_SEGMENT_LENGTH = 0.05
MAX_STATIC_ROUND_TRIP_PX = 0.7
MIN_STATIC_PARALLAX_PX = 0.7
MIN_LOST_ROUND_TRIP_PX = 1
"""With a larger forward-backward error, the flow has lost the pixel."""
MAX_SEARCH_LENGTH_PX = 4
EVIDENCE_DECAY = 0.75
"""The fraction of a pixel's evidence that is propagated to the next frame."""


def compute_motion_evidence(sequence: FlowSequence, frame: int, inverse_depth: Field, is_movable: Mask) -> Field:
    """Compute the evidence that each pixel moves: 1 for clearly moving, -1 for clearly static, 0 for undecidable.

    `inverse_depth` is the estimate for each pixel under the hypothesis that it is static.
    """
    chains = [sequence.build_chain(frame, direction, EVIDENCE_STEPS) for direction in (1, -1)]
    min_ego_motion_px = MIN_EGO_MOTION_M * sequence.camera.intrinsics[0, 0]
    evidence = [
        _compute_chain_evidence(chain, sequence.high_pass_images, frame, inverse_depth, is_movable, min_ego_motion_px)
        for chain in chains
        if len(chain.frames)
    ]
    if not evidence:
        return np.zeros_like(inverse_depth)
    # Background that a mover occludes or reveals is inconsistent in one direction only.
    min_evidence = np.min(evidence, 0)
    return np.where(min_evidence < 0, np.minimum(np.mean(evidence, 0), 0), min_evidence)


def smooth_along_flow(sequence: FlowSequence, fields: Sequence[Field]) -> list[Field]:
    """Average the forward and backward exponential moving averages of `fields` along each pixel's track."""
    smoothed_fields = [np.zeros_like(field) for field in fields]
    frames = range(len(fields))
    forward_pass = (frames, [None, *sequence.backward_flows])
    backward_pass = (frames[::-1], [*sequence.forward_flows, None])
    for frame_order, flows in (forward_pass, backward_pass):
        average = fields[frame_order[0]]
        for frame in frame_order:
            flow = flows[frame]
            if flow is not None:
                warped_average = sample_field(average, sequence.pixels + flow)
                average = EVIDENCE_DECAY * warped_average + (1 - EVIDENCE_DECAY) * fields[frame]
            smoothed_fields[frame] += average / 2
    return smoothed_fields


@compiled
def _compute_chain_evidence(
    chain: FlowChain, images: np.ndarray, frame: int, inverse_depths: Field, is_movable: Mask, min_ego_motion_px: float
) -> Field:
    """Compute the motion evidence of `frame` from one direction in time."""
    height, width = inverse_depths.shape
    tracks = np.empty((3, height, width), np.float32)
    evidence = np.zeros((height, width), np.float32)
    for step in range(len(chain.frames)):
        advance_tracks(chain, step, tracks)
    image = images[frame]
    last_image, projection = images[chain.frames[-1]], chain.projections[-1]
    adjacent_image, adjacent_projection = images[chain.frames[0]], chain.projections[0]
    is_camera_moving = np.sqrt((projection[:, 3] ** 2).sum()) > min_ego_motion_px
    for row in range(height):
        for column in range(width):
            tracked = complex(tracks[0, row, column], tracks[1, row, column])
            round_trip_px = tracks[2, row, column]
            inverse_depth = inverse_depths[row, column]
            far_end = _project_static_pixel(projection, row, column, inverse_depth * MIN_INVERSE_DEPTH_RATIO)
            segment = _project_static_pixel(projection, row, column, inverse_depth * MAX_INVERSE_DEPTH_RATIO) - far_end
            fraction = ((tracked - far_end) * segment.conjugate()).real / (_compute_length(segment) ** 2 + 1e-6)
            closest = far_end + _clip_to_unit(fraction) * segment
            tolerance_px = FLOW_TOLERANCE_PX + FLOW_TOLERANCE_PER_SEGMENT_LENGTH * _compute_length(segment)
            flow_error = _compute_length(tracked - closest) / (tolerance_px + round_trip_px)
            if flow_error > 1:
                moving_cost = _compare_patches(image, last_image, row, column, tracked)
                predicted = _project_static_pixel(projection, row, column, inverse_depth)
                static_cost = min(
                    _compare_patches(image, last_image, row, column, closest),
                    _compare_patches(image, last_image, row, column, predicted),
                )
                # The tracked position must match the image better than the static ones, by a relative margin.
                cost_margin = (static_cost - 1.15 * moving_cost - 0.3) / (0.4 * moving_cost + 1)
                evidence[row, column] = _clip_to_unit(flow_error - 1) * _clip_to_unit(cost_margin)
            elif round_trip_px < MAX_STATIC_ROUND_TRIP_PX:
                # Near the epipole, a static object is indistinguishable from one that moves with the camera.
                parallax_px = _compute_length(closest - _project_static_pixel(projection, row, column, 0.0))
                confidence = _clip_to_unit(parallax_px - MIN_STATIC_PARALLAX_PX) if is_camera_moving else 1
                evidence[row, column] = (flow_error - 1) * confidence
            if is_movable[row, column] and MIN_LOST_ROUND_TRIP_PX < round_trip_px < OUT_OF_IMAGE_ERROR_PX:
                absence = _score_absence(image, adjacent_image, adjacent_projection, row, column, inverse_depth)
                evidence[row, column] = max(evidence[row, column], absence)
    return evidence


@inlined
def _score_absence(
    image: np.ndarray, other_image: np.ndarray, projection: np.ndarray, row: int, column: int, inverse_depth: float
) -> float:
    """Score from 0 to 1 that no static position in `other_image` matches the pixel: flow loses small, fast movers."""
    far_end = _project_static_pixel(projection, row, column, inverse_depth * MIN_INVERSE_DEPTH_RATIO)
    segment = _project_static_pixel(projection, row, column, inverse_depth * MAX_INVERSE_DEPTH_RATIO) - far_end
    if _compute_length(segment) > MAX_SEARCH_LENGTH_PX:
        return 0.0
    min_cost = np.inf
    sample_count = 2 + int(2 * _compute_length(segment))
    for index in range(sample_count):
        position = far_end + segment * index / (sample_count - 1)
        min_cost = min(min_cost, _compare_patches(image, other_image, row, column, position))
    patch = image[max(2 * row - 2, 0) : 2 * row + 4, max(2 * column - 2, 0) : 2 * column + 4]
    contrast = np.abs(patch.astype(np.float32)).mean()
    return _clip_to_unit(2.5 * (min_cost / (contrast + 3) - 0.55))  # a ramp over relative costs of 0.55 to 0.95


@inlined
def _project_static_pixel(projection: np.ndarray, row: int, column: int, inverse_depth: float) -> complex:
    """Return the position, in the frame of `projection`, of a static pixel at `inverse_depth`."""
    x, y, z = project_at_infinity(projection, row, column)
    scale = 1 / max(z + inverse_depth * projection[2, 3], 0.05)
    return complex((x + inverse_depth * projection[0, 3]) * scale, (y + inverse_depth * projection[1, 3]) * scale)


@inlined
def _compute_length(offset: complex) -> float:
    return np.sqrt(offset.real**2 + offset.imag**2)


@inlined
def _clip_to_unit(value: float) -> float:
    return min(max(value, 0.0), 1.0)


@inlined
def _compare_patches(image: np.ndarray, other_image: np.ndarray, row: int, column: int, position: complex) -> float:
    """Return the mean absolute difference between a pixel's patch and the patch at `position` in `other_image`.

    The images have twice the resolution of `row`, `column` and `position`.
    """
    height, width = image.shape
    top = min(max(2 * row - 2, 0), height - PATCH_SIZE_PX)
    left = min(max(2 * column - 2, 0), width - PATCH_SIZE_PX)
    y = top + 2 * (position.imag - row)
    x = left + 2 * (position.real - column)
    y = min(y, height - PATCH_SIZE_PX - 0.01) if y > 0 else 0.0
    x = min(x, width - PATCH_SIZE_PX - 0.01) if x > 0 else 0.0
    y_fraction, x_fraction = broadcast_scalar(y % 1), broadcast_scalar(x % 1)
    other_offset = int(y) * width + int(x)
    offset = top * width + left
    upper_row = _interpolate_row(other_image, other_offset, x_fraction)
    sums = broadcast_scalar(0)
    for patch_row in range(PATCH_SIZE_PX):
        lower_row = _interpolate_row(other_image, other_offset + (patch_row + 1) * width, x_fraction)
        interpolated_row = upper_row + y_fraction * (lower_row - upper_row)
        sums = sums + abs(interpolated_row - load_vector(image, offset + patch_row * width, PATCH_SIZE_PX))
        upper_row = lower_row
    return sum_lanes(sums) / PATCH_SIZE_PX**2


@inlined
def _interpolate_row(image: np.ndarray, offset: int, x_fraction: Any) -> Any:
    """Load one row of a patch as a SIMD vector, from the flat index `offset + x_fraction`."""
    left = load_vector(image, offset, PATCH_SIZE_PX)
    return left + x_fraction * (load_vector(image, offset + 1, PATCH_SIZE_PX) - left)


PixelIndices = Int[np.ndarray, " pixels"]

MAX_MOVER_HEIGHT_M = 4.5
MIN_DETECTION_PIXELS = 12
CONFIDENT_GROUND_PROBABILITY = 0.7
MIN_CONTACT_GROUND_PROBABILITY = 0.4
MIN_TERRAIN_INVERSE_DEPTH = 0.02
MIN_CONTACT_INVERSE_DEPTH = 0.01
"""In 1/m. Ground that is further away gives no usable depth."""
MAX_CONTACT_RATIO = 1.1
"""A static object's inverse depth is at most this multiple of its contact point's."""
ONCOMING_BIAS_FACTOR = 0.84
"""An oncoming object triangulates only slightly too near, so an object's static hypothesis is shifted further away."""

STRONG_EVIDENCE = 0.45
"""A pixel with this much motion evidence is on a mover, whatever its appearance."""
STATIC_EVIDENCE_WEIGHT = 0.25
"""Consistency with a static depth is weak evidence, because the textureless parts of a mover have it too."""
EVIDENCE_BLUR_PX = 3
MAX_UNDECIDED_EVIDENCE = 0.25
MAX_UNDECIDED_IMAGE_FRACTION = 0.03

EDGE_WINDOW_COLUMNS = 4
MIN_LOG_DEPTH_STEP = 0.2
"""A region is split where the log depth of its lower edge changes by more than this."""

THIN_FOOT_FRACTION = 0.07
"""The fraction of a pedestrian's or cyclist's height that is classed as ground: shoes and tyres are below a patch."""
HEAD_DEPTH_ERROR = 0.2
"""The typical relative error of the head's depth on a mover."""
MIN_CONTACT_DEPTH_ERROR = 0.04
TRUNCATED_DEPTH_ERROR = 0.25
"""The relative error of a detection whose contact point is below the image, which bounds its depth from above."""
NO_CONTACT_DEPTH_ERROR = 0.5


@dataclass(frozen=True)
class MoverDetection:
    """The mask and the depth of one possible mover in one frame."""

    frame: int
    rows: PixelIndices
    columns: PixelIndices
    depth_m: float
    """The optical depth of its near side."""
    depth_error: float
    """The expected relative error of `depth_m`."""
    moving_evidence: float
    """The mean of the positive part of its pixels' motion evidence."""
    static_evidence: float
    """The mean of the negative part, as a positive number."""
    movable: float
    """The mean of `DepthPrediction.movable`."""
    is_complete: bool
    """False if the image's left or right border truncates it."""

    @property
    def has_contact(self) -> bool:
        """Whether its contact with the ground constrains `depth_m`."""
        return self.depth_error < NO_CONTACT_DEPTH_ERROR

    @cached_property
    def pixels(self) -> Float[np.ndarray, "pixels 2"]:
        """The x and y of its pixels."""
        return np.column_stack([self.columns, self.rows]).astype(float)

    @cached_property
    def box(self) -> Float[np.ndarray, "2 2"]:
        """The minimum x and y, then the maximum, with a margin of one pixel."""
        return np.array([self.pixels.min(0) - 1, self.pixels.max(0) + 1])


def compute_height_mask(sequence: FlowSequence, prediction: DepthPrediction, terrain: Field) -> Mask:
    """Compute the pixels below `MAX_MOVER_HEIGHT_M`. This excludes treetops, where the flow fails against the sky."""
    height_m = sequence.camera_height_m * (1 - terrain / prediction.inverse_depth)
    return height_m < MAX_MOVER_HEIGHT_M


def compute_contact_inverse_depth(prediction: DepthPrediction, terrain: Field) -> Field:
    """Compute, for each movable pixel, the inverse depth of the ground below its column; 0 if that is not visible."""
    height, width = terrain.shape
    columns = np.arange(width)
    is_movable = prediction.movable > 0.5
    background_rows = np.where(is_movable, height - 1, np.arange(height)[:, None])
    contact_rows = np.minimum.accumulate(background_rows[::-1], 0)[::-1]
    ground_below = prediction.ground[np.minimum(contact_rows + 1, height - 1), columns]
    has_contact = (ground_below > MIN_CONTACT_GROUND_PROBABILITY) & (contact_rows < height - 1)
    return np.maximum(terrain[contact_rows, columns], 0) * (is_movable & has_contact)


def compute_static_inverse_depth(prediction: DepthPrediction, terrain: Field) -> Field:
    """Compute each pixel's inverse depth under the hypothesis that it is static.

    The contact point bounds an object's inverse depth, because the head can learn a wrong one for oncoming cars.
    """
    contact = compute_contact_inverse_depth(prediction, terrain)
    is_ground = (prediction.ground > CONFIDENT_GROUND_PROBABILITY) & (terrain > MIN_TERRAIN_INVERSE_DEPTH)
    inverse_depth = np.where(is_ground, terrain, prediction.inverse_depth)
    object_inverse_depth = ONCOMING_BIAS_FACTOR * np.minimum(inverse_depth, MAX_CONTACT_RATIO * contact)
    return np.where(contact > MIN_CONTACT_INVERSE_DEPTH, object_inverse_depth, inverse_depth)


def find_detections(frame: int, prediction: DepthPrediction, evidence: Field, terrain: Field) -> list[MoverDetection]:
    """Find the possible movers of one frame, given its motion `evidence`."""
    labels = _label_candidates(prediction, evidence)
    detections = []
    for label, window in enumerate(ndimage.find_objects(labels), 1):
        window_rows, window_columns = np.nonzero(labels[window] == label)
        for rows, columns in _split_by_depth(window_rows + window[0].start, window_columns + window[1].start, terrain):
            if len(rows) >= MIN_DETECTION_PIXELS:
                detections.append(_make_detection(frame, rows, columns, prediction, evidence, terrain))
    return detections


def _label_candidates(prediction: DepthPrediction, evidence: Field) -> Int[np.ndarray, "rows columns"]:
    """Label the connected regions that may be movers. Motion selects a region, and appearance gives its extent."""
    movable = (prediction.movable > 0.5).astype(np.float32)
    votes = movable * np.where(evidence > 0, evidence, STATIC_EVIDENCE_WEIGHT * evidence)
    vote_sums, weight_sums = (cv2.GaussianBlur(field, (0, 0), EVIDENCE_BLUR_PX) for field in (votes, movable))
    mean_votes = vote_sums / (weight_sums + 0.05)
    is_moving = ((movable > 0) & (mean_votes > 0)) | ((evidence > STRONG_EVIDENCE) & (prediction.ground < 0.5))
    is_moving = ndimage.binary_opening(is_moving, np.ones((2, 2)))

    # A small movable object with little evidence either way is included entirely, and its track decides.
    object_labels, object_count = ndimage.label(movable)
    areas, moving_areas, static_evidence = (
        np.bincount(object_labels.ravel(), weights.ravel(), object_count + 1)
        for weights in (movable, is_moving, -evidence)
    )
    is_undecided = (moving_areas < 0.5 * areas) & (np.abs(static_evidence) < MAX_UNDECIDED_EVIDENCE * areas)
    is_undecided &= (areas > 0) & (areas < MAX_UNDECIDED_IMAGE_FRACTION * movable.size)
    return ndimage.label(is_moving | is_undecided[object_labels])[0]


def _find_lower_edge(rows: PixelIndices, columns: PixelIndices) -> tuple[PixelIndices, PixelIndices]:
    """Return the row and the column of the lowest pixel in each column of a connected mask."""
    edge_rows = np.zeros(np.ptp(columns) + 1, int)
    np.maximum.at(edge_rows, columns - columns.min(), rows)
    return edge_rows, np.arange(columns.min(), columns.max() + 1)


def _split_by_depth(
    rows: PixelIndices, columns: PixelIndices, terrain: Field
) -> Iterator[tuple[PixelIndices, PixelIndices]]:
    """Split a mask recursively at depth discontinuities of its lower edge, to separate overlapping movers."""
    edge_rows, edge_columns = _find_lower_edge(rows, columns)
    log_inverse_depth = np.log(np.maximum(terrain[edge_rows, edge_columns], MIN_TERRAIN_INVERSE_DEPTH))
    window = EDGE_WINDOW_COLUMNS
    if len(log_inverse_depth) > 2 * window:
        minima, second, third, maxima = np.sort(np.lib.stride_tricks.sliding_window_view(log_inverse_depth, window)).T
        medians = (second + third) / 2
        half_ranges = (maxima - minima) / 2
        steps = np.abs(medians[:-window] - medians[window:]) - half_ranges[:-window] - half_ranges[window:]
        if steps.max() > MIN_LOG_DEPTH_STEP:
            is_left = columns < edge_columns[window + steps.argmax()]
            yield from _split_by_depth(rows[is_left], columns[is_left], terrain)
            yield from _split_by_depth(rows[~is_left], columns[~is_left], terrain)
            return
    yield rows, columns


def _make_detection(
    frame: int, rows: PixelIndices, columns: PixelIndices, prediction: DepthPrediction, evidence: Field, terrain: Field
) -> MoverDetection:
    inverse_depth, depth_error = _estimate_inverse_depth(rows, columns, prediction, terrain)
    return MoverDetection(
        frame,
        rows,
        columns,
        depth_m=float(1 / inverse_depth),
        depth_error=float(depth_error),
        moving_evidence=float(np.maximum(evidence[rows, columns], 0).mean()),
        static_evidence=float(np.maximum(-evidence[rows, columns], 0).mean()),
        movable=float(prediction.movable[rows, columns].mean()),
        is_complete=bool(columns.min() > 1 and columns.max() < terrain.shape[1] - 2),
    )


def _estimate_inverse_depth(
    rows: PixelIndices, columns: PixelIndices, prediction: DepthPrediction, terrain: Field
) -> tuple[float, float]:
    """Estimate a mask's inverse depth and its relative error, from its ground contact and the head's prediction."""
    last_row = len(terrain) - 1
    edge_rows, edge_columns = _find_lower_edge(rows, columns)
    is_lowest = edge_rows >= np.sort(edge_rows)[int(0.6 * len(edge_rows))]
    edge_rows, edge_columns = edge_rows[is_lowest], edge_columns[is_lowest]

    # Thin legs and wheels are missing from the mask, so search the rows below it for the ground.
    row_offsets = np.arange(1, 4 + np.ptp(rows) // 3)[:, None]
    ground_below = prediction.ground[np.minimum(edge_rows + row_offsets, last_row), edge_columns].mean(1)
    is_ground = ground_below > MIN_CONTACT_GROUND_PROBABILITY
    gap_rows = int(is_ground.argmax())
    is_slender = np.ptp(columns) < 0.8 * np.ptp(rows)
    contact_offset_rows = gap_rows + 0.5 + THIN_FOOT_FRACTION * np.ptp(rows) * is_slender
    inverse_depth_per_row = abs(terrain[1, 0] - terrain[0, 0])
    contact = terrain[edge_rows, edge_columns].mean() + inverse_depth_per_row * contact_offset_rows
    predicted = np.sort(prediction.inverse_depth[rows, columns])[int(0.7 * len(rows))]  # a quantile on the near side

    if edge_rows.max() + (0 if is_ground.any() else len(row_offsets)) >= last_row:
        return max(predicted, contact), TRUNCATED_DEPTH_ERROR
    if contact > MIN_CONTACT_INVERSE_DEPTH and is_ground.any():
        # Fuse the two estimates in log depth, weighted by their inverse variances.
        contact_error = MIN_CONTACT_DEPTH_ERROR + (1 + gap_rows / 3) * inverse_depth_per_row / contact
        contact_weight = HEAD_DEPTH_ERROR**2 / (HEAD_DEPTH_ERROR**2 + contact_error**2)
        return contact**contact_weight * predicted ** (1 - contact_weight), contact_error * contact_weight**0.5
    return max(predicted, contact), NO_CONTACT_DEPTH_ERROR
