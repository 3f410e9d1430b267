"""Estimate a camera's motion from corners tracked through two or three frames.

Corners (Shi and Tomasi, 1994) are tracked with pyramidal Lucas-Kanade. Two frames give a rotation and a direction, by
the epipolar error. The reprojection error of three frames also constrains the ratio of the two steps' lengths, because
each corner has one depth. Throughout, `noise` is the tracking error in radians.
"""

import cv2
import numpy as np
from jaxtyping import Float, UInt8
from scipy.spatial.transform import Rotation

from hyperframes_jax.geometry.poses import make_pose

GreyImage = UInt8[np.ndarray, "height width"]
Pixels = Float[np.ndarray, "tracks 2"]
Rays = Float[np.ndarray, "tracks 3"]
RotationMatrix = Float[np.ndarray, "3 3"]
Vector = Float[np.ndarray, "3"]
PerTrack = Float[np.ndarray, " tracks"]
StepFit = tuple[RotationMatrix, Vector, PerTrack]
"""`first_from_second`, the direction of travel, and the step's length over each point's depth (0 for outliers)."""
TripletRays = Float[np.ndarray, "3 tracks 3"]
"""Rays with z = 1 in the first, middle and last frame."""
TripletMotion = Float[np.ndarray, "2 4 4"]
"""`first_from_middle` and `last_from_middle`."""
Residuals = Float[np.ndarray, "tracks 4"]
"""x and y in the first frame, and in the last."""

CORNER_CELL_COUNT = 260
MIN_CORNER_RESPONSE = 3e-5
MAX_ROUND_TRIP_PX = 0.5
MIN_TRACKS = 30
NOISE_PX = 0.3
MIN_PARALLAX_PX = 0.5
"""With less parallax, a step's direction is unobservable."""
MIN_INLIER_FRACTION = 0.5
INLIER_SIGMAS = 3

MIN_MOVING_TRACKS = 16
MIN_TRAVEL_FRACTION = 0.45
"""Of all tracks, or of their upper half. Traffic around a stationary camera has parallax in fewer."""
MIN_SIDE_TRACKS = 4
MIN_SIDE_SLOPE = 0.15
"""A track counts for the left or the right side if its x/z is this far from the epipole's."""
MIN_FORWARD_COSINE = 0.7

MIN_MATCHES = 20
MATCH_TOLERANCE_PX = 4.0

MAX_INVERSE_DEPTH = 5.0
"""In 1/m."""
MIN_DEPTH_RATIO = 0.2
"""The lower bound on a point's depth in another frame, over its depth in the middle one."""
ROTATION_ITERATION_COUNT = 6
STEP_ITERATION_COUNT = 8

_NEXT_AXES, _PREVIOUS_AXES = np.array([[1, 2, 0], [2, 0, 1]])


def track_corners(first: GreyImage, second: GreyImage) -> tuple[Pixels, Pixels]:
    """Return corners of `first` and their positions in `second`, for tracks that pass a forward-backward check."""
    corners = _detect_corners(first)
    if not len(corners):
        return corners, corners
    tracked, forward_status, _ = cv2.calcOpticalFlowPyrLK(
        first, second, corners, corners.copy(), winSize=(13, 13), maxLevel=4
    )
    returned, backward_status, _ = cv2.calcOpticalFlowPyrLK(
        second, first, tracked, tracked.copy(), winSize=(13, 13), maxLevel=4
    )
    is_valid = np.logical_and(forward_status, backward_status).ravel()
    is_valid &= np.linalg.norm(returned - corners, axis=1) < MAX_ROUND_TRIP_PX
    return corners[is_valid], tracked[is_valid]


def _detect_corners(image: GreyImage) -> Pixels:
    """Detect the strongest corner in each cell of a grid, so that low-contrast ground has corners too."""
    cell_px = max(min(round(np.sqrt(image.size / CORNER_CELL_COUNT)), *image.shape), 1)
    row_count, column_count = image.shape[0] // cell_px, image.shape[1] // cell_px
    responses = cv2.cornerMinEigenVal(image, 5)[-row_count * cell_px :, : column_count * cell_px]
    cells = responses.reshape(row_count, cell_px, column_count, cell_px).swapaxes(1, 2)
    cells = cells.reshape(row_count * column_count, -1)
    cell_rows, cell_columns = np.divmod(np.arange(len(cells)), column_count)
    y, x = np.divmod(cells.argmax(1), cell_px)
    corners = np.c_[cell_columns * cell_px + x, cell_rows * cell_px + y + len(image) % cell_px]
    return corners[cells.max(1) > MIN_CORNER_RESPONSE].astype(np.float32)


def match_features(first: GreyImage, second: GreyImage) -> tuple[Pixels, Pixels] | None:
    """Match ORB features that fit one homography, for rotations too large to track. None if there are too few."""
    detector = cv2.ORB.create(1000, edgeThreshold=15, patchSize=21, fastThreshold=7)
    first_points, first_descriptors = detector.detectAndCompute(first, None)
    second_points, second_descriptors = detector.detectAndCompute(second, None)
    if min(len(first_points), len(second_points)) < MIN_MATCHES:
        return None
    matches = cv2.BFMatcher(cv2.NORM_HAMMING, crossCheck=True).match(first_descriptors, second_descriptors)
    if len(matches) < MIN_MATCHES:
        return None
    first_pixels = np.array([first_points[match.queryIdx].pt for match in matches])
    second_pixels = np.array([second_points[match.trainIdx].pt for match in matches])
    homography, mask = cv2.findHomography(first_pixels, second_pixels, cv2.RANSAC, MATCH_TOLERANCE_PX)
    if homography is None or mask.sum() < MIN_MATCHES:
        return None
    is_inlier = mask.ravel() > 0
    return first_pixels[is_inlier], second_pixels[is_inlier]


def fit_rotation(first_rays: Rays, second_rays: Rays, noise: float) -> tuple[RotationMatrix, PerTrack]:
    """Fit `first_from_second` of a pure rotation by the reweighted Kabsch algorithm. Also return the angular errors."""
    first_rays = first_rays / np.linalg.norm(first_rays, axis=1, keepdims=True)
    second_rays = second_rays / np.linalg.norm(second_rays, axis=1, keepdims=True)
    weights = np.ones(len(first_rays))
    for _ in range(ROTATION_ITERATION_COUNT):
        left, _, right = np.linalg.svd((first_rays.T * weights) @ second_rays)
        rotation = (left * (1, 1, np.linalg.det(left @ right))) @ right
        errors = np.linalg.norm(second_rays @ rotation.T - first_rays, axis=1)
        weights = 1 / (errors**2 + max(noise, np.median(errors) / 2) ** 2)
    return rotation, errors


def fit_step(first_rays: Rays, second_rays: Rays, noise: float) -> StepFit | None:
    """Fit a step from the essential matrix. None if no single motion explains `MIN_INLIER_FRACTION` of the tracks."""
    essential, _ = cv2.findEssentialMat(
        second_rays[:, :2], first_rays[:, :2], np.eye(3), cv2.USAC_FAST, 0.99, 2 * noise, 200
    )
    if essential is None:
        return None
    *rotations, direction = cv2.decomposeEssentialMat(essential[:3])
    smaller_rotation = max(rotations, key=np.trace)
    rotation, direction, inverse_depths = refine_step(
        first_rays, second_rays, noise, smaller_rotation, direction.ravel()
    )
    is_inlier = inverse_depths != 0
    if is_inlier.mean() < MIN_INLIER_FRACTION:
        return None
    sign = 1 if np.median(inverse_depths[is_inlier]) > 0 else -1
    return rotation, sign * direction, sign * inverse_depths


def refine_step(
    first_rays: Rays, second_rays: Rays, noise: float, rotation: RotationMatrix, direction: Vector
) -> StepFit:
    """Refine `rotation` and `direction` by Gauss-Newton on the distances to the epipolar lines, with Cauchy weights."""
    for _ in range(STEP_ITERATION_COUNT):
        rotated_rays = second_rays @ rotation.T
        lines = _compute_cross_product(direction, rotated_rays)
        normals = _compute_cross_product(first_rays, direction)
        line_norms = np.linalg.norm(lines[:, :2], axis=1) + 0.01
        errors = (lines * first_rays).sum(1) / line_norms
        rotation_jacobian = _compute_cross_product(rotated_rays, normals)
        direction_jacobian = _compute_cross_product(rotated_rays, first_rays)
        jacobian = np.c_[rotation_jacobian, direction_jacobian] / line_norms[:, None]
        jacobian[:, 3:] -= np.outer(jacobian[:, 3:] @ direction, direction)
        weighted_jacobian = jacobian.T / (1 + (errors / noise) ** 2)
        update = np.linalg.solve(weighted_jacobian @ jacobian + 1e-9 * np.eye(6), -weighted_jacobian @ errors)
        rotation = cv2.Rodrigues(update[:3])[0] @ rotation
        direction = direction + update[3:]
        direction /= np.linalg.norm(direction)
    inverse_depths = (_compute_cross_product(first_rays, rotated_rays) * lines).sum(1) / ((lines**2).sum(1) + 1e-9)
    return rotation, direction, inverse_depths * (np.abs(errors) < INLIER_SIGMAS * noise)


def _compute_cross_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Compute `np.cross(a, b)` without its argument checks, which dominate the time for a few hundred rows."""
    return a.take(_NEXT_AXES, -1) * b.take(_PREVIOUS_AXES, -1) - a.take(_PREVIOUS_AXES, -1) * b.take(_NEXT_AXES, -1)


def measure_expansion(first_rays: Rays, second_rays: Rays, noise: float) -> float:
    """Measure the step's length over the depth of the nearer tracks; negative for a step backwards.

    Tracks that are fixed in the image, as on a bonnet, are ignored. The result is 0 unless tracks on both sides of the
    epipole show the travel, which those on a passing vehicle do not.
    """
    min_flow = noise * MIN_PARALLAX_PX / NOISE_PX
    is_moving = np.linalg.norm(second_rays - first_rays, axis=1) > min_flow
    if is_moving.sum() < MIN_MOVING_TRACKS:
        return 0.0
    step = fit_step(first_rays[is_moving], second_rays[is_moving], noise)
    if step is None:
        return 0.0
    _, direction, inverse_depths = step
    if abs(direction[2]) < MIN_FORWARD_COSINE:
        return 0.0

    epipole_offsets = first_rays[is_moving, :2] - direction[:2] / direction[2]
    shows_travel = np.zeros(len(first_rays), bool)
    shows_travel[is_moving] = inverse_depths * np.linalg.norm(epipole_offsets, axis=1) > min_flow
    is_upper = first_rays[:, 1] <= np.median(first_rays[:, 1])
    if max(shows_travel.mean(), shows_travel[is_upper].mean()) < MIN_TRAVEL_FRACTION:
        return 0.0

    slopes = epipole_offsets[:, 0]
    has_parallax = inverse_depths * np.abs(slopes) > INLIER_SIGMAS * noise
    sides = [np.sort(inverse_depths[has_parallax & (sign * slopes > MIN_SIDE_SLOPE)]) for sign in (-1, 1)]
    if min(map(len, sides)) < MIN_SIDE_TRACKS:
        return 0.0
    return float(np.sign(direction[2]) * min(side[-MIN_SIDE_TRACKS] for side in sides))


def compute_reprojection_cost(
    rays: TripletRays, motion: TripletMotion, noise: float, min_inverse_depth: float
) -> float:
    """Compute the mean Cauchy loss of the tracks' reprojection errors, each at its optimal depth."""
    residuals, _ = _compute_residuals(rays, motion, min_inverse_depth)
    return float(np.log1p((residuals**2).sum(axis=1) / noise**2).mean())


def refine_rotations(rays: TripletRays, motion: TripletMotion, noise: float, min_inverse_depth: float) -> TripletMotion:
    """Fit both rotations of `motion` to the tracks by Gauss-Newton, and keep its translations."""
    jacobians = np.zeros((rays.shape[1], 4, 6))
    for index, (x, y, _) in enumerate(rays[::2].mT):
        rotational_flow = np.array([[-x * y, 1 + x**2, -y], [-1 - y**2, x * y, x]])
        jacobians[:, 2 * index : 2 * index + 2, 3 * index : 3 * index + 3] = rotational_flow.transpose(2, 0, 1)
    for _ in range(ROTATION_ITERATION_COUNT):
        residuals, depth_axes = _compute_residuals(rays, motion, min_inverse_depth)
        reduced_jacobians = jacobians - depth_axes[:, :, None] * (depth_axes[:, None] @ jacobians)
        squared_errors = (residuals**2).sum(axis=1)
        inverse_weights = 1 + squared_errors / max(noise**2, np.median(squared_errors))
        weighted_jacobian = (reduced_jacobians / inverse_weights[:, None, None]).reshape(-1, 6)
        hessian = weighted_jacobian.T @ reduced_jacobians.reshape(-1, 6) + 1e-9 * np.eye(6)
        update = np.linalg.solve(hessian, -weighted_jacobian.T @ residuals.ravel())
        motion = make_pose(Rotation.from_rotvec(update.reshape(2, 3)).as_matrix() @ motion[:, :3, :3], motion[:, :3, 3])
    return motion


def _compute_residuals(
    rays: TripletRays, motion: TripletMotion, min_inverse_depth: float
) -> tuple[Residuals, Residuals]:
    """Return the residuals, and the unit vectors along which depth changes them (zero where depth is at a bound)."""
    rotated = (rays[1] @ motion[:, :3, :3].mT).swapaxes(0, 1)
    observed = rays[::2, :, :2].swapaxes(0, 1)
    translations = motion[:, :3, 3]
    offsets = (rotated[..., :2] - observed * rotated[..., 2:]).reshape(-1, 4)
    slopes = (translations[:, :2] - observed * translations[:, 2:]).reshape(-1, 4)
    slope_squares = (slopes**2).sum(axis=1) + 1e-18
    unbounded = -(offsets * slopes).sum(axis=1) / slope_squares
    inverse_depths = unbounded.clip(min_inverse_depth, MAX_INVERSE_DEPTH)[:, None]
    depth_ratios = np.maximum(rotated[..., 2] + inverse_depths * translations[:, 2], MIN_DEPTH_RATIO)
    residuals = (offsets + inverse_depths * slopes) / depth_ratios.repeat(2, axis=1)
    is_unconstrained = unbounded == inverse_depths[:, 0]
    return residuals, slopes * (is_unconstrained / np.sqrt(slope_squares))[:, None]
