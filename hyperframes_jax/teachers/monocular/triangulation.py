"""Sparse metric depth from pixels that move like static points over several frames, and the ground plane it gives."""

import cv2
import numpy as np
from jaxtyping import Float

from hyperframes_jax.geometry.poses import transform_points
from hyperframes_jax.geometry.rasters import Mask
from hyperframes_jax.kernels.intrinsics import compiled
from hyperframes_jax.teachers.monocular.flow import Field, FlowChain, FlowSequence, advance_tracks, project_at_infinity

Plane = Float[np.ndarray, "3"]
"""`z = plane @ (x, y, 1)` in the base frame."""

TRIANGULATION_STEPS = 3
"""The number of frames, in each direction, through which a pixel is tracked."""
MIN_VIEW_COUNT = 2
MAX_ROUND_TRIP_PX = 0.5
MIN_PARALLAX_PX = 1.0
RESIDUAL_TOLERANCE_PX = 0.3
RESIDUAL_TOLERANCE_PER_PARALLAX = 0.04
MIN_TEXTURE = 1.5
"""In grey levels per pixel. The flow of a textureless surface is only interpolated from its surroundings."""
MAX_DEPTH_M = 80.0
MIN_INVERSE_DEPTH = -0.2 / MAX_DEPTH_M
"""In 1/m. Noise gives distant points a slightly negative inverse depth."""

PLANE_PRIOR = np.array([0.01, 0.01, 0.015])
"""The standard deviations of the plane around z = 0: two slopes, and an offset in camera heights."""
MAX_PLANE_RANGE = 20
"""In camera heights, as are the other lengths in `fit_ground_plane`."""
LANE_HALF_WIDTH = 2.5
POINTS_PER_INDEPENDENT_SAMPLE = 20
"""The errors of neighbouring points are correlated."""
PLANE_KERNEL_SCALES = (3, 2, 1, 1, 1)
"""The scale of the Geman-McClure weights at each iteration, in standard deviations."""

LATERAL_GROUND_SLOPE = 0.015
FORWARD_GROUND_SLOPE = 0.003
"""How much real ground may deviate from the plane, per metre along y and along x."""
MIN_RELATIVE_HEIGHT = -0.15
"""In camera heights."""
TERRAIN_PRIOR_WEIGHT = 0.15
"""The weight of the plane, relative to a neighbourhood in which every pixel is triangulated ground."""


def triangulate_frame(sequence: FlowSequence, frame: int) -> Field:
    """Compute inverse depth by least squares along each pixel's track; 0 where it is unreliable."""
    sums = np.zeros((4, sequence.camera.height, sequence.camera.width), np.float32)
    for direction in (1, -1):
        _accumulate_normal_equations(sequence.build_chain(frame, direction, TRIANGULATION_STEPS), sums)
    slope_squares, slope_offset_products, offset_squares, view_counts = sums
    inverse_depth = slope_offset_products / np.maximum(slope_squares, 1e-9)
    residual_px = np.sqrt(np.maximum(offset_squares - inverse_depth * slope_offset_products, 0))
    parallax_px = np.maximum(inverse_depth, 1 / MAX_DEPTH_M) * np.sqrt(slope_squares)
    is_valid = (view_counts >= MIN_VIEW_COUNT) & (parallax_px > MIN_PARALLAX_PX)
    is_valid &= residual_px < RESIDUAL_TOLERANCE_PX + RESIDUAL_TOLERANCE_PER_PARALLAX * parallax_px
    is_valid &= (_measure_texture(sequence, frame) > MIN_TEXTURE) & (inverse_depth > MIN_INVERSE_DEPTH)
    return np.where(is_valid, np.maximum(inverse_depth, 1 / MAX_DEPTH_M), 0).astype(np.float32)


@compiled
def _accumulate_normal_equations(chain: FlowChain, sums: np.ndarray) -> None:
    """Add each view's equations `slope * inverse_depth = offset` to the four `sums` of `triangulate_frame`.

    A static pixel projects to `(far + inverse_depth * t) / (far_z + inverse_depth * t_z)`, where `t` is the
    projection's last column. Multiplying by the denominator makes this linear in the inverse depth.
    """
    tracks = np.empty_like(sums[:3])
    for step in range(len(chain.frames)):
        advance_tracks(chain, step, tracks)
        projection = chain.projections[step].copy()
        for row in range(sums.shape[1]):
            for column in range(sums.shape[2]):
                far_x, far_y, far_z = project_at_infinity(projection, row, column)
                x, y = tracks[0, row, column], tracks[1, row, column]
                is_tracked = np.float32(tracks[2, row, column] < MAX_ROUND_TRIP_PX)
                slope_x = projection[0, 3] - x * projection[2, 3]
                slope_y = projection[1, 3] - y * projection[2, 3]
                offset_x = x * far_z - far_x
                offset_y = y * far_z - far_y
                weight = is_tracked / np.float32(step + 1)
                sums[0, row, column] += weight * (slope_x**2 + slope_y**2)
                sums[1, row, column] += weight * (slope_x * offset_x + slope_y * offset_y)
                sums[2, row, column] += weight * (offset_x**2 + offset_y**2)
                sums[3, row, column] += is_tracked


def _measure_texture(sequence: FlowSequence, frame: int) -> Field:
    """Measure the local mean of the gradient's magnitude, in grey levels per pixel."""
    image = sequence.high_pass_images[frame].astype(np.float32)
    gradient = cv2.magnitude(cv2.Sobel(image, cv2.CV_32F, 1, 0), cv2.Sobel(image, cv2.CV_32F, 0, 1)) / 8
    size = (sequence.camera.width, sequence.camera.height)
    return cv2.blur(cv2.resize(gradient, size, interpolation=cv2.INTER_AREA), (3, 3))


def unproject_to_base(sequence: FlowSequence, inverse_depth: Field) -> Float[np.ndarray, "rows columns 3"]:
    """Return each pixel's point in the base frame."""
    points = sequence.rays / np.maximum(inverse_depth, 1e-3)[..., None]
    return transform_points(sequence.camera.base_from_camera.astype(np.float32), points)


def fit_ground_plane(sequence: FlowSequence, inverse_depth: Field) -> Plane:
    """Fit a plane robustly to the triangulated points near z = 0. With few points, the prior keeps it at z = 0."""
    points = unproject_to_base(sequence, inverse_depth)[::2, ::2].reshape(-1, 3) / sequence.camera_height_m
    ranges = np.hypot(points[:, 0], points[:, 1])
    is_near_ground = np.abs(points[:, 2]) < 0.1 + 0.04 * ranges
    is_candidate = (inverse_depth[::2, ::2].ravel() > 0) & (ranges < MAX_PLANE_RANGE) & is_near_ground
    points, ranges = points[is_candidate], ranges[is_candidate]
    lane_weights = 1 / (1 + (points[:, 1] / LANE_HALF_WIDTH) ** 4)
    design_matrix = np.column_stack([points[:, :2], np.ones(len(points))])
    height_noise = 0.03 + 0.002 * ranges
    plane = np.zeros(3)
    for scale in PLANE_KERNEL_SCALES:
        residuals = (points[:, 2] - design_matrix @ plane) / (scale * height_noise)
        weights = lane_weights / (1 + residuals**2) ** 2 / height_noise**2 / POINTS_PER_INDEPENDENT_SAMPLE
        normal_matrix = (design_matrix.T * weights) @ design_matrix + np.diag(PLANE_PRIOR**-2)
        plane = np.linalg.solve(normal_matrix, design_matrix.T @ (weights * points[:, 2]))
    return plane * [1, 1, sequence.camera_height_m]


def compute_height_above_plane(plane: Plane, points: Float[np.ndarray, "*n 3"]) -> Float[np.ndarray, "*n"]:
    """Compute the height of base-frame `points` above `plane`, along z."""
    return points @ np.array([-plane[0], -plane[1], 1], np.float32) - np.float32(plane[2])


def compute_relative_height(sequence: FlowSequence, inverse_depth: Field, plane: Plane) -> tuple[Field, Field]:
    """Compute each pixel's height above `plane`, and the tolerance for ground at its position; in camera heights."""
    points = unproject_to_base(sequence, inverse_depth)
    camera_height_m = float(sequence.camera_height_m)
    tolerance_m = LATERAL_GROUND_SLOPE * np.abs(points[..., 1]) + FORWARD_GROUND_SLOPE * np.abs(points[..., 0])
    return compute_height_above_plane(plane, points) / camera_height_m, tolerance_m / camera_height_m


def drop_underground_points(sequence: FlowSequence, inverse_depth: Field, plane: Plane) -> Field:
    """Zero the inverse depth of points far below `plane`: reflections, and vehicles ahead at the robot's speed."""
    height, tolerance = compute_relative_height(sequence, inverse_depth, plane)
    return inverse_depth * (height > MIN_RELATIVE_HEIGHT - 2 * tolerance)


def compute_plane_inverse_depth(sequence: FlowSequence, plane: Plane) -> Field:
    """Compute the inverse depth at which each pixel's ray intersects `plane`; negative above the horizon."""
    base_from_camera = sequence.camera.base_from_camera
    normal = np.array([plane[0], plane[1], -1]) @ base_from_camera[:3, :3]
    return sequence.rays @ (normal / compute_height_above_plane(plane, base_from_camera[:3, 3])).astype(np.float32)


def compute_terrain_inverse_depth(plane_inverse_depth: Field, triangulated: Field, is_ground: Mask) -> Field:
    """Add the locally averaged residual of triangulated ground to the plane, to follow a camber, a verge or a hill."""
    residuals = triangulated - plane_inverse_depth
    is_inlier = np.abs(residuals) < 0.015 + 0.25 * plane_inverse_depth
    weights = (is_ground & (triangulated > 0) & is_inlier).astype(np.float32)
    height, width = residuals.shape
    window = (width // 8 | 1, height // 16 | 1)
    residual_sums, weight_sums = (cv2.blur(cv2.blur(field, window), window) for field in (residuals * weights, weights))
    return plane_inverse_depth + residual_sums / (weight_sums + TERRAIN_PRIOR_WEIGHT)
