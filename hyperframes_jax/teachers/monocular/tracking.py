"""Link detections into tracklets, fit one size and one smooth path to each, and reject those that do not travel.

A path is constrained by the detections' depths, their flow and their change of apparent size. Flow also fails on
poles, reflections and leaves, but their paths are stationary.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from jaxtyping import Float
from scipy import sparse
from scipy.optimize import linear_sum_assignment
from scipy.sparse.linalg import spsolve
from scipy.stats import siegelslopes

from hyperframes_jax.geometry.poses import transform_points
from hyperframes_jax.teachers.monocular.detection import MoverDetection
from hyperframes_jax.teachers.monocular.flow import FlowSequence
from hyperframes_jax.teachers.rasterization import MoverTrack, build_acceleration_matrix

Tracklet = Sequence[MoverDetection]
"""The detections of one object, in order of time."""
Shift = Float[np.ndarray, "2"]
"""The displacement of a mask from its frame to the next, in pixels."""

# Image motion.
SEARCH_RADIUS = (0.1, 0.06)
"""Of template matching, as fractions of the image's width and height."""
MIN_SEARCH_EVIDENCE = 0.03
MIN_TEMPLATE_CORRELATION = 0.55
MAX_SHIFT_DISAGREEMENT_PX = 2
FLOW_NOISE_PX = 0.3
GROWTH_AXIS_WEIGHTS = (0.3, 1)
"""A mover's apparent width also changes as its side comes into view; its height does not."""
GROWTH_LIMITS = (-0.4, 0.6)
UNMEASURED_GROWTH_ERROR = 0.2
MIN_RELIABLE_FLOW_EVIDENCE = 0.1
"""With less motion evidence, the flow inside a mask may be the background's."""

# Linking.
MAX_GAP_FRAMES = 6
MIN_AFFINITY = 0.15
LOG_DEPTH_TOLERANCE = 0.25
AFFINITY_DECAY_PER_FRAME = 0.95

# Fitting.
ACCELERATION_PRIOR_MPS2 = 2.0
"""The standard deviation of a mover's acceleration from one frame to the next."""
PATH_ITERATION_COUNT = 5
CENTROID_NOISE_PX = 2
MAX_PEDESTRIAN_SPEED_MPS = 2.5
PEDESTRIAN_ASPECT_RATIO = 1.2
VEHICLE_ASPECT_RATIO = 2.3
"""Length over width."""
WIDTH_LIMITS_M = (0.3, 2.4)

# Selection.
MIN_DETECTION_COUNT = 4
MIN_MEAN_EVIDENCE = 0.06
MIN_TOTAL_EVIDENCE = 0.8
MIN_PRECISE_DETECTION_COUNT = 12
MAX_PRECISE_DEPTH_ERROR = 0.13
MIN_HEIGHT_CAMERA_FRACTION = 0.3
MAX_REFERENCE_HEIGHT_M = 1.65
"""Thresholds that scale with the camera's height stop growing at this height."""
MAX_SPEED_MPS = 45.0
MAX_FRAGMENT_AREA_RATIO = 0.4
MAX_FRAGMENT_FRAME_FRACTION = 0.7


@dataclass(frozen=True)
class CameraTrack(MoverTrack):
    """A track, with the detections to which it was fitted."""

    detections: Tracklet

    @cached_property
    def contact_fraction(self) -> float:
        """The fraction of its detections that have ground contact."""
        return float(np.mean([detection.has_contact for detection in self.detections]))


def _estimate_shift(sequence: FlowSequence, detection: MoverDetection) -> tuple[Shift, bool]:
    """Estimate the shift of a mask to the next frame. Also return whether the optical flow agrees with it."""
    flow = sequence.forward_flows[detection.frame][detection.rows, detection.columns]
    last_pixel = np.subtract(sequence.forward_flows.shape[2:0:-1], 1)
    columns, rows = np.rint(detection.pixels + flow).clip(0, last_pixel).astype(int).T
    is_consistent = np.abs(flow + sequence.backward_flows[detection.frame][rows, columns]).max(1) < 1
    flow_shift = np.median(flow[is_consistent] if is_consistent.any() else flow, 0)
    # Flow can lock onto the background behind a small, fast mover, and still pass the forward-backward check.
    if detection.moving_evidence > MIN_SEARCH_EVIDENCE:
        template_shift = _match_template(sequence, detection)
        if template_shift is not None and np.abs(template_shift - flow_shift).max() > MAX_SHIFT_DISAGREEMENT_PX:
            return template_shift, False
    return flow_shift, True


def _match_template(sequence: FlowSequence, detection: MoverDetection) -> Shift | None:
    """Search the next frame for the detection's box, by normalised cross-correlation. None without a good match."""
    image, next_image = sequence.high_pass_images[detection.frame : detection.frame + 2]
    (left, top), (right, bottom) = (2 * detection.box + [[2], [0]]).astype(int)
    x_radius, y_radius = np.multiply(SEARCH_RADIUS, image.shape[::-1]).astype(int)
    if not detection.is_complete or right - left > 3 * x_radius:
        return None
    region_left, region_top = max(left - x_radius, 0), max(top - y_radius, 0)
    crops = next_image[region_top : bottom + y_radius, region_left : right + x_radius], image[top:bottom, left:right]
    region, template = (cv2.GaussianBlur(crop.astype(np.float32), (0, 0), 1) for crop in crops)
    _, correlation, _, position = cv2.minMaxLoc(cv2.matchTemplate(region, template, cv2.TM_CCOEFF_NORMED))
    if correlation > MIN_TEMPLATE_CORRELATION:
        return np.add(position, (region_left - left, region_top - top)) / 2
    return None


def _estimate_image_motion(sequence: FlowSequence, detection: MoverDetection) -> tuple[Shift, float, float]:
    """Fit a shift and a relative growth to the flow inside a mask. Also return the standard error of the growth."""
    shift, is_flow_valid = _estimate_shift(sequence, detection)
    growth = 0.0
    if not is_flow_valid:
        return shift, growth, UNMEASURED_GROWTH_ERROR
    flow = sequence.forward_flows[detection.frame][detection.rows, detection.columns]
    offsets = detection.pixels - detection.pixels.mean(0)
    weighted_offsets = offsets * GROWTH_AXIS_WEIGHTS
    for _ in range(4):
        squared_errors = ((flow - shift - growth * offsets) ** 2).sum(1)
        weights = 1 / (1 + squared_errors / FLOW_NOISE_PX**2)[:, None] ** 2
        second_moment = (weights * weighted_offsets * offsets).sum()
        growth = (weights * weighted_offsets * (flow - shift)).sum() / (second_moment + 1e-3)
        shift = (weights * (flow - growth * offsets)).sum(0) / weights.sum()
    radius_px = np.sqrt(second_moment / len(flow))
    error_factor = 1 if detection.moving_evidence > MIN_RELIABLE_FLOW_EVIDENCE else 3
    growth_error = (0.004 + 0.05 / (radius_px + 0.1)) * error_factor
    return shift, float(np.clip(growth, *GROWTH_LIMITS)), growth_error


def link_detections(sequence: FlowSequence, detections_by_frame: Sequence[Sequence[MoverDetection]]) -> list[Tracklet]:
    """Link detections into tracklets, by Hungarian matching to each tracklet's box at constant image velocity."""
    tracklets: list[list[MoverDetection]] = []
    active_shifts: dict[int, Shift] = {}  # by tracklet index
    for frame, detections in enumerate(detections_by_frame):
        active_shifts = {
            index: shift
            for index, shift in active_shifts.items()
            if frame - tracklets[index][-1].frame <= MAX_GAP_FRAMES
        }
        active_indices = list(active_shifts)
        previous_detections = [tracklets[index][-1] for index in active_indices]
        affinities = _compute_affinities(previous_detections, list(active_shifts.values()), detections, frame)
        pairs = zip(*linear_sum_assignment(affinities, maximize=True), strict=True)
        matches = {column: active_indices[row] for row, column in pairs if affinities[row, column] > MIN_AFFINITY}
        for column, detection in enumerate(detections):
            if column not in matches:
                matches[column] = len(tracklets)
                tracklets.append([])
            tracklets[matches[column]].append(detection)
            if frame + 1 < len(sequence):
                active_shifts[matches[column]], _ = _estimate_shift(sequence, detection)
    return list(tracklets)


def _compute_affinities(
    previous: Sequence[MoverDetection], shifts: Sequence[Shift], current: Sequence[MoverDetection], frame: int
) -> Float[np.ndarray, "previous current"]:
    """Compute the IoU of each shifted `previous` box with each `current` one, discounted by depth change and age."""
    if not previous or not current:
        return np.zeros((len(previous), len(current)))
    ages = np.array([frame - detection.frame for detection in previous])[:, None]
    predicted_boxes = np.array([detection.box for detection in previous])[:, None] + (ages * shifts)[:, None, None]
    boxes = np.array([detection.box for detection in current])
    overlaps = np.minimum(predicted_boxes[:, :, 1], boxes[:, 1]) - np.maximum(predicted_boxes[:, :, 0], boxes[:, 0])
    intersections = np.maximum(overlaps, 0).prod(-1)
    area_sums = np.diff(predicted_boxes, axis=2).prod((2, 3)) + np.diff(boxes, axis=1).prod((1, 2))
    ious = intersections / (area_sums - intersections)

    (previous_log_depths, previous_errors), (log_depths, errors) = (
        np.array([(np.log(detection.depth_m), detection.depth_error) for detection in detections]).T
        for detections in (previous, current)
    )
    tolerances = LOG_DEPTH_TOLERANCE + previous_errors[:, None] + errors
    depth_changes = (log_depths - previous_log_depths[:, None]) / tolerances
    return ious * np.exp(-(depth_changes**2)) * AFFINITY_DECAY_PER_FRAME ** (ages - 1)


def fit_mover_tracks(sequence: FlowSequence, tracklets: Sequence[Tracklet], moving_m_s: float) -> list[CameraTrack]:
    """Fit a track to each tracklet that shows motion, and keep those with a plausible height and speed."""
    min_height_m = MIN_HEIGHT_CAMERA_FRACTION * min(sequence.camera_height_m, MAX_REFERENCE_HEIGHT_M)
    tracks = []
    for tracklet in tracklets:
        if len(tracklet) < MIN_DETECTION_COUNT:
            continue
        if not (_has_motion_evidence(tracklet) or _has_moving_contact(sequence, tracklet)):
            continue
        track = _infer_footprint(sequence, tracklet, *_fit_path(sequence, tracklet))
        speed_mps = np.percentile(np.linalg.norm(track.velocities_mps, axis=1), 75)
        if track.size_m[2] > min_height_m and moving_m_s < speed_mps < MAX_SPEED_MPS:
            tracks.append(track)
    return tracks


def _has_motion_evidence(tracklet: Tracklet) -> bool:
    """Return whether the flow shows enough motion, on an object that touches the ground or is clearly movable."""
    evidence, movable, contact_fraction = np.mean(
        [(detection.moving_evidence, detection.movable, detection.has_contact) for detection in tracklet], 0
    )
    total_evidence = len(tracklet) * evidence * (0.2 + movable)
    is_moving = total_evidence > MIN_TOTAL_EVIDENCE and evidence > MIN_MEAN_EVIDENCE
    min_contact_fraction = 0.25 if movable > 0.3 else 0.7
    is_clear_mover = min(evidence, movable) > 0.4
    return bool(is_moving and (contact_fraction > min_contact_fraction or is_clear_mover))


def _has_moving_contact(sequence: FlowSequence, tracklet: Tracklet) -> bool:
    """Return whether the contact point travels in the world. A thin mover straight ahead has almost no flow."""
    detections = [
        detection for detection in tracklet if detection.depth_error < MAX_PRECISE_DEPTH_ERROR and detection.is_complete
    ]
    if len(detections) < max(MIN_PRECISE_DETECTION_COUNT, len(tracklet) / 2):
        return False
    if np.mean([detection.movable - 2 * detection.static_evidence for detection in detections]) < 0.5:
        return False
    frames = [detection.frame for detection in detections]
    poses, times_s = sequence.world_from_camera[frames], sequence.times_s[frames]
    camera_points = [
        sequence.camera.unproject(detection.pixels.mean(0)) * detection.depth_m for detection in detections
    ]
    positions_m = np.array([transform_points(pose, point) for pose, point in zip(poses, camera_points, strict=True)])
    speed_mps = np.hypot(*(siegelslopes(positions_m[:, axis], times_s).slope for axis in (0, 1)))
    ego_travel_m = np.linalg.norm(poses[-1, :3, 3] - poses[0, :3, 3])
    min_travel_m = 0.5 * ego_travel_m + 0.2 * np.median([detection.depth_m for detection in detections])
    return bool(speed_mps * np.ptp(times_s) > min_travel_m)


def _fit_path(
    sequence: FlowSequence, tracklet: Tracklet
) -> tuple[Float[np.ndarray, "frames 3"], Float[np.ndarray, "detections 2"]]:
    """Fit the world path of the centre of the mover's near side, by iteratively reweighted least squares.

    Each detection measures a position, and each but the last a displacement to the next frame. Their errors differ
    along and across the line of sight. Also returns each detection's apparent width and height in metres.
    """
    frames = np.array([detection.frame for detection in tracklet])
    span = slice(frames[0], frames[-1] + 1)
    times_s, poses = sequence.times_s[span], sequence.world_from_camera[span]
    indices = frames - frames[0]
    origins_m = poses[:, :3, 3]
    depths_m, depth_errors = np.array([(detection.depth_m, detection.depth_error) for detection in tracklet]).T
    focal_px = sequence.camera.intrinsics[0, 0]
    angular_sizes = np.array([np.ptp(detection.pixels, axis=0) + 1 for detection in tracklet]) / focal_px
    is_complete = np.array([detection.is_complete for detection in tracklet])
    bearing_errors = CENTROID_NOISE_PX / focal_px + angular_sizes[:, 0] * np.where(is_complete, 0.2, 1)

    def compute_world_rays(pose_indices: np.ndarray, pixels: np.ndarray) -> np.ndarray:
        return np.einsum("nij,nj->ni", poses[pose_indices, :3, :3], sequence.camera.unproject(pixels))

    centroids = np.array([detection.pixels.mean(0) for detection in tracklet])
    rays = compute_world_rays(indices, centroids)
    image_motions = [_estimate_image_motion(sequence, detection) for detection in tracklet[:-1]]
    shifts, growths, growth_errors = map(np.array, zip(*image_motions, strict=True))
    starts, ends = indices[:-1], indices[:-1] + 1
    next_rays = compute_world_rays(ends, centroids[:-1] + shifts) / (1 + growths[:, None])

    identity = sparse.eye_array(len(times_s), format="csr")
    smoothness = sparse.kron(build_acceleration_matrix(times_s) / ACCELERATION_PRIOR_MPS2, np.eye(3))
    design_matrix = sparse.kron(sparse.vstack([identity[indices], identity[ends] - identity[starts]]), np.eye(3))
    measurement_rays = np.concatenate([rays, rays[:-1]])

    fitted_depths_m = depths_m
    weights = np.ones(len(measurement_rays))
    for _ in range(PATH_ITERATION_COUNT):
        steps_m = origins_m[ends] - origins_m[starts] + (next_rays - rays[:-1]) * fitted_depths_m[:-1, None]
        measurements_m = np.concatenate([origins_m[indices] + rays * depths_m[:, None], steps_m]).ravel()
        whitening = _build_whitening_matrix(
            measurement_rays,
            np.concatenate([fitted_depths_m * depth_errors, fitted_depths_m[:-1] * growth_errors]),
            np.concatenate([fitted_depths_m * bearing_errors, fitted_depths_m[:-1] * FLOW_NOISE_PX / focal_px]),
        )
        weighted_whitening = sparse.diags_array(np.repeat(weights, 3)) @ whitening
        system = weighted_whitening @ design_matrix
        normal_matrix = (system.T @ system + smoothness.T @ smoothness).tocsc()
        solution = spsolve(normal_matrix, system.T @ (weighted_whitening @ measurements_m))
        residuals = (whitening @ (design_matrix @ solution - measurements_m)).reshape(-1, 3)
        weights = 1 / np.sqrt(1 + (residuals**2).sum(1) / 3)
        path_m = solution.reshape(-1, 3)
        path_depths_m = ((path_m - origins_m)[indices] * rays).sum(1) / (rays**2).sum(1)
        fitted_depths_m = np.clip(path_depths_m, depths_m / 2, depths_m * 2)
    return path_m, angular_sizes * fitted_depths_m[:, None]


def _build_whitening_matrix(
    rays: Float[np.ndarray, "n 3"], radial_errors_m: np.ndarray, lateral_errors_m: np.ndarray
) -> sparse.sparray:
    """Build the block-diagonal matrix that divides each 3D residual by its errors along and across its ray."""
    radial_projections = np.einsum("ni,nj->nij", rays, rays) / (rays**2).sum(1)[:, None, None]
    lateral_projections = np.eye(3) - radial_projections
    return sparse.block_diag(
        radial_projections / radial_errors_m[:, None, None] + lateral_projections / lateral_errors_m[:, None, None]
    )


def _infer_footprint(
    sequence: FlowSequence, tracklet: Tracklet, near_side_m: np.ndarray, apparent_sizes_m: np.ndarray
) -> CameraTrack:
    """Infer length and width from the apparent width and the heading, and the centre behind the near side."""
    indices = np.array([detection.frame - tracklet[0].frame for detection in tracklet])
    span = slice(tracklet[0].frame, tracklet[-1].frame + 1)
    times_s = sequence.times_s[span]
    velocities_mps = np.gradient(near_side_m, times_s, axis=0)
    lines_of_sight = near_side_m - sequence.world_from_camera[span, :3, 3]
    bearings = np.arctan2(lines_of_sight[:, 1], lines_of_sight[:, 0])
    relative_headings = np.arctan2(velocities_mps[:, 1], velocities_mps[:, 0]) - bearings
    sines, cosines = np.abs(np.sin(relative_headings)), np.abs(np.cos(relative_headings))

    apparent_width_m, height_m = np.median(apparent_sizes_m, 0)
    is_slow = np.median(np.linalg.norm(velocities_mps, axis=1)) < MAX_PEDESTRIAN_SPEED_MPS
    aspect_ratio = PEDESTRIAN_ASPECT_RATIO if is_slow and apparent_width_m < height_m else VEHICLE_ASPECT_RATIO
    # Off the optical axis, a pixel's width across the line of sight shrinks by the cosine of the angle.
    optical_axes = sequence.world_from_camera[span, :3, 2]
    off_axis_cosines = (lines_of_sight * optical_axes).sum(1) / np.linalg.norm(lines_of_sight, axis=1)
    widths_m = apparent_sizes_m[:, 0] * (off_axis_cosines / (aspect_ratio * sines + cosines))[indices]
    width_m = np.clip(np.percentile(widths_m, 60), *WIDTH_LIMITS_M)

    centre_offset_m = np.median(width_m * (aspect_ratio * cosines + sines) / 2)
    directions = np.column_stack([np.cos(bearings), np.sin(bearings), np.zeros(len(times_s))])
    size_m = np.array([aspect_ratio * width_m, width_m, height_m])
    return CameraTrack(times_s, near_side_m + centre_offset_m * directions, velocities_mps, size_m, tracklet)


def remove_fragments(tracks: Sequence[CameraTrack]) -> list[CameraTrack]:
    """Remove tracks that mostly touch a much larger detection. A detached arm or roof would be a distant mover."""
    detections_by_frame: dict[int, list[MoverDetection]] = defaultdict(list)
    for track in tracks:
        for detection in track.detections:
            detections_by_frame[detection.frame].append(detection)

    def is_fragment(detection: MoverDetection) -> bool:
        return any(
            len(detection.rows) < MAX_FRAGMENT_AREA_RATIO * len(other.rows)
            and (detection.box[0] <= other.box[1]).all()
            and (detection.box[1] >= other.box[0]).all()
            for other in detections_by_frame[detection.frame]
        )

    return [
        track for track in tracks if np.mean(list(map(is_fragment, track.detections))) < MAX_FRAGMENT_FRAME_FRACTION
    ]
