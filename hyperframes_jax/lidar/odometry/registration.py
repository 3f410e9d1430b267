"""Point cloud registration, from a good initial pose and from a poor one.

`register_scan` is point-to-plane ICP (Chen and Medioni, 1992) with a Geman-McClure kernel. It updates the pose only
along directions that the geometry constrains, as in the solution remapping of Zhang, Kaess and Singh (2016).
`search_pose` correlates top views over yaw and translation, and `refine_with_gicp` refines that by Generalized-ICP
(Segal et al., 2009).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np
import scipy.linalg
import small_gicp  # ty: ignore[import-not-found]
from jaxtyping import Complex, Float
from scipy import fft

from hyperframes_jax.geometry.poses import Pose, make_planar_pose, transform_points
from hyperframes_jax.lidar.odometry.planes import PlaneMap, PlaneMatches
from hyperframes_jax.lidar.odometry.primitives import (
    INTENSITY,
    TimedPoints,
    Twist,
    TwistCovariance,
    deskew_and_transform,
    downsample_points,
    exponentiate_twist,
)

# ICP.
MAX_ICP_POINTS = 2500
MAX_ITERATIONS = 20
CONVERGENCE_M = 2e-3
INITIAL_KERNEL_VOXELS = 0.3
"""The expected error of the initial pose. The robust kernel starts this wide, and narrows with each iteration."""
ROUGHNESS_VOXELS = 0.05
"""The standard deviation of a real surface from its plane."""
PLANE_VARIANCE_WEIGHT = 0.1
"""Thick planes lose little weight. Otherwise the road would dominate, and a miscalibrated beam would tilt the map."""
MIN_INLIER_WEIGHT = 0.1
COVARIANCE_INFLATION = 10.0
"""Neighbouring points have correlated errors, so the pose's covariance is larger than their count implies."""

# Degeneracy.
MIN_SUPPORT = 8.0
"""A direction is degenerate if fewer inliers than this constrain it."""
MIN_CONSTRAINT_COSINE = 0.4
"""A point constrains a direction if it moves at this cosine to its normal. Noise on a flat wall stays below it."""
MAX_INTENSITY_DIRECTIONS = 3
MIN_INTENSITY_CONTRAST = 0.15
"""The minimum standard deviation of intensity that a plane's gradient explains, as a fraction of its mean."""
MIN_INTENSITY_SUPPORT = 30

# Global search.
TOP_VIEW_CELLS = 128
"""The side of a top view, whose cells are two voxels wide."""
TOP_VIEW_RADIUS_VOXELS = 88
"""Points are cropped to this radius, which leaves a margin so that the circular correlation does not wrap around."""
MAX_SHIFT_VOXELS = 60
YAW_STEP_RAD = math.radians(4)
PEAK_RADIUS_STEPS = 3.5
"""Poses within this many yaw steps and cells of the best one belong to the same peak."""
DESCRIPTOR_RING_EDGES_M = np.r_[0, np.geomspace(2, 60, 12)]
GICP_NEIGHBOUR_COUNT = 10
GICP_DISTANCES_VOXELS = (8, 2)
"""The maximum correspondence distance of each GICP pass."""
GICP_CONVERGENCE_M = 0.02
MAX_OVERLAP_POINTS = 1000
OVERLAP_DISTANCE_VOXELS = 1.5

_SE3_GENERATORS = np.array([np.c_[np.cross(np.eye(3), twist[:3]), twist[3:]] for twist in np.eye(6)])
"""For each of the six unit twists, the 3x4 matrix from a homogeneous point to its displacement."""

Directions = Float[np.ndarray, "6 directions"]
"""Twists as columns, each scaled to move the scan's points by about a metre."""
type VelocityModel = Callable[[Pose], Twist]
"""Maps a candidate pose of the sensor to the velocity that it implies."""


@dataclass(frozen=True)
class Registration:
    """The result of `register_scan`."""

    map_from_scan: Pose
    covariance: TwistCovariance
    """In the scan's frame. It is zero along `degenerate_directions`."""
    degenerate_directions: Directions
    """The motions that the scene's geometry does not constrain."""
    used_intensity: bool
    """Whether intensity constrained `degenerate_directions`. Otherwise they keep the initial pose."""
    residual_m: float
    """The median distance of the inliers from their planes."""
    inlier_fraction: float
    min_support: float
    """The number of inliers that constrain the weakest direction."""

    @property
    def is_degenerate(self) -> bool:
        """Whether there is a degenerate direction."""
        return bool(self.degenerate_directions.size)

    def reset_pose(self, initial_pose: Pose) -> "Registration":
        """Return a copy for a rejected registration: it has `initial_pose`, and all six directions are degenerate."""
        return replace(
            self,
            map_from_scan=initial_pose,
            covariance=np.zeros((6, 6)),
            degenerate_directions=np.diag(np.repeat([0.1, 1], 3)),
            used_intensity=False,
        )


def get_zero_velocity(_: Pose) -> Twist:
    """The `VelocityModel` that disables deskewing."""
    return np.zeros(6)


def register_scan(
    planes: PlaneMap,
    points: TimedPoints,
    initial_pose: Pose,
    compute_velocity: VelocityModel = get_zero_velocity,
    use_intensity: bool = False,
) -> Registration:
    """Align `points` with `planes` by robust point-to-plane ICP.

    Each iteration deskews the points with `compute_velocity` of the current pose. With `use_intensity`, intensity edges
    constrain up to `MAX_INTENSITY_DIRECTIONS` degenerate directions.
    """
    sample = np.ascontiguousarray(points[:: len(points) // MAX_ICP_POINTS + 1])
    noise_variance = planes.noise_m**2 + (ROUGHNESS_VOXELS * planes.voxel_m) ** 2
    kernel_width_m = INITIAL_KERNEL_VOXELS * planes.voxel_m
    pose = initial_pose
    used_intensity = False
    for iteration in range(MAX_ITERATIONS):
        velocity = compute_velocity(pose)
        matches = planes.match_points(sample, pose, velocity)
        variance = noise_variance + kernel_width_m**2
        robust_weights = _compute_robust_weights(matches, variance)
        if iteration == 0:
            directions, support = _analyse_degeneracy(sample, matches, robust_weights)
            constrained = directions[:, support >= MIN_SUPPORT]
            degenerate = directions[:, support < MIN_SUPPORT]

        weights = robust_weights / (variance + PLANE_VARIANCE_WEIGHT * matches.plane_variances)
        update, covariance = _solve_gauss_newton(matches.jacobian, matches.distances_m, weights, constrained)
        if use_intensity and 0 < degenerate.shape[1] <= MAX_INTENSITY_DIRECTIONS and (iteration == 0 or used_intensity):
            deskewed = deskew_and_transform(points, np.eye(4), velocity)
            intensity_update = _compute_intensity_update(planes, deskewed, pose, degenerate)
            if intensity_update is not None:
                update = update + intensity_update
                used_intensity = True
        pose = pose @ exponentiate_twist(update)

        update_m = float(np.linalg.norm(np.linalg.solve(directions, update)))
        if update_m < CONVERGENCE_M and kernel_width_m**2 < noise_variance:
            break
        kernel_width_m = min(kernel_width_m, max(kernel_width_m / 3, 2 * update_m))

    robust_weights = _compute_robust_weights(matches, noise_variance)
    inlier_distances_m = matches.distances_m[robust_weights > MIN_INLIER_WEIGHT]
    _, support = _analyse_degeneracy(sample, matches, robust_weights)
    return Registration(
        map_from_scan=pose,
        covariance=COVARIANCE_INFLATION * covariance,
        degenerate_directions=degenerate,
        used_intensity=used_intensity,
        residual_m=float(np.median(np.abs(inlier_distances_m))) if len(inlier_distances_m) else np.nan,
        inlier_fraction=len(inlier_distances_m) / max(len(sample), 1),
        min_support=float(support.min()),
    )


def _compute_robust_weights(matches: PlaneMatches, variance: float) -> Float[np.ndarray, " matches"]:
    """Return the Geman-McClure weight of each match, from 0 to 1, with a scale of two standard deviations."""
    return 1 / (1 + matches.distances_m**2 / (4 * (variance + matches.plane_variances))) ** 2


def _analyse_degeneracy(
    points: TimedPoints, matches: PlaneMatches, robust_weights: np.ndarray
) -> tuple[Directions, Float[np.ndarray, "6"]]:
    """Return the six principal directions of the registration, and the weighted count of points that constrain each.

    The directions solve a generalised eigenproblem: squared point-to-plane distance over squared point displacement.
    That makes rotations and translations comparable in a scene of any size.
    """
    jacobian_rows = matches.jacobian.T
    homogeneous = np.vstack([points[matches.point_indices, :3].T, np.ones(len(robust_weights))])
    moments = (homogeneous * robust_weights) @ homogeneous.T + 1e-3 * np.eye(4)
    displacement_metric = np.einsum("aij,jk,bik->ab", _SE3_GENERATORS, moments / moments[3, 3], _SE3_GENERATORS)
    information = (jacobian_rows * robust_weights) @ jacobian_rows.T
    _, directions = scipy.linalg.eigh(information, displacement_metric, check_finite=False)

    displacements = (np.tensordot(directions.T, _SE3_GENERATORS, 1).reshape(18, 4) @ homogeneous).reshape(6, 3, -1)
    squared_displacements = np.einsum("dan,dan->dn", displacements, displacements)
    is_constraining = (directions.T @ jacobian_rows) ** 2 > MIN_CONSTRAINT_COSINE**2 * squared_displacements
    return directions, is_constraining @ robust_weights


def _solve_gauss_newton(
    jacobian: np.ndarray, residuals: np.ndarray, weights: np.ndarray, directions: Directions
) -> tuple[Twist, TwistCovariance]:
    """Return one damped Gauss-Newton update in the span of `directions`, and its covariance."""
    weighted_jacobian = jacobian.T * weights
    information = directions.T @ (weighted_jacobian @ jacobian) @ directions + np.eye(directions.shape[1])
    covariance = directions @ np.linalg.solve(information, directions.T)
    return -covariance @ (weighted_jacobian @ residuals), covariance


def _compute_intensity_update(
    planes: PlaneMap, points: TimedPoints, pose: Pose, directions: Directions
) -> Twist | None:
    """Return the update along `directions` that aligns intensity edges, or None if too few points constrain it."""
    matches = planes.match_points(points, pose, np.zeros(6), min_level=1)  # Edges are clearer in larger voxels.
    voxel_rows, model_indices = np.unique(matches.voxel_rows, return_inverse=True)
    means, gradients, explained, residual = planes.fit_intensity_models(voxel_rows)
    has_edge = (explained > residual) & (explained > (MIN_INTENSITY_CONTRAST * means[:, INTENSITY]) ** 2 + 1e-12)
    is_on_edge = has_edge[model_indices]
    edge_points = points[matches.point_indices[is_on_edge]].astype(float)
    model_indices = model_indices[is_on_edge]

    offsets_m = transform_points(pose, edge_points[:, :3]) - means[model_indices, :3]
    predicted = means[model_indices, INTENSITY] + (gradients[model_indices] * offsets_m).sum(1)
    scan_gradients = gradients[model_indices] @ pose[:3, :3]
    jacobian = np.c_[np.cross(edge_points[:, :3], scan_gradients), scan_gradients]
    gradient_norms = np.linalg.norm(scan_gradients, axis=1, keepdims=True)
    is_constraining = np.abs(jacobian @ directions) > MIN_CONSTRAINT_COSINE * gradient_norms
    if is_constraining.sum(0).min() < MIN_INTENSITY_SUPPORT:
        return None
    weights = 1 / (residual + explained)[model_indices]
    update, _ = _solve_gauss_newton(jacobian, predicted - edge_points[:, INTENSITY], weights, directions)
    return update


@dataclass(frozen=True, eq=False)
class VoxelCloud:
    """Voxel centroids around the origin of a roughly level frame, with the derived data for global registration."""

    points: TimedPoints
    voxel_m: float

    @cached_property
    def vertical_points(self) -> Float[np.ndarray, "points 3"]:
        """The points that have another point two voxels above or below. Unlike the ground, they are distinctive."""
        is_in_range = np.hypot(self.points[:, 0], self.points[:, 1]) < TOP_VIEW_RADIUS_VOXELS * self.voxel_m
        points = self.points[is_in_range, :3]
        keys = np.floor(points / self.voxel_m).astype(np.int64) @ (1 << 40, 1 << 20, 1)
        shifted_keys = np.sort(np.r_[keys + 2, keys - 2])
        return points[shifted_keys.take(shifted_keys.searchsorted(keys), mode="clip") == keys].astype(float)

    @cached_property
    def descriptor(self) -> Float[np.ndarray, " rings"]:
        """The square root of the distribution of `vertical_points` over range, which is invariant to yaw."""
        counts, _ = np.histogram(np.hypot(*self.vertical_points[:, :2].T), DESCRIPTOR_RING_EDGES_M)
        return np.sqrt(counts / max(counts.sum(), 1))

    @cached_property
    def gicp_input(self) -> tuple[small_gicp.PointCloud, small_gicp.KdTree]:
        """The points at half resolution with their covariances, and their k-d tree."""
        cloud = small_gicp.PointCloud(downsample_points(self.points, 2 * self.voxel_m)[:, :3].astype(float))
        tree = small_gicp.KdTree(cloud)
        small_gicp.estimate_covariances(cloud, tree, num_neighbors=GICP_NEIGHBOUR_COUNT)
        return cloud, tree


class CorrelationPeak(NamedTuple):
    """The result of `search_pose`."""

    target_from_source: Pose
    correlation: float
    runner_up_correlation: float
    """The highest correlation outside this peak."""


def search_pose(
    target: VoxelCloud, source: VoxelCloud, initial_pose: Pose, max_shift_m: float, max_yaw_rad: float
) -> CorrelationPeak:
    """Find the pose at which the top views correlate best, within `max_shift_m` and `max_yaw_rad` of `initial_pose`."""
    cell_m = 2 * target.voxel_m
    yaw_step_count = int(min(max_yaw_rad, math.pi) / YAW_STEP_RAD)
    yaws = np.arange(-yaw_step_count, yaw_step_count + 1) * YAW_STEP_RAD
    source_xy = (source.vertical_points @ initial_pose[:2, :3].T) @ (1, 1j)
    source_views = np.stack([_render_top_view(source_xy * np.exp(1j * yaw), cell_m) for yaw in yaws])
    target_view = _render_top_view((target.vertical_points[:, :2] - initial_pose[:2, 3]) @ (1, 1j), cell_m)

    correlations = fft.irfft2(fft.rfft2(target_view) * fft.rfft2(source_views).conj())
    shifts_m = fft.fftfreq(TOP_VIEW_CELLS, 1 / TOP_VIEW_CELLS) * cell_m
    search_radius_m = min(max_shift_m + cell_m, MAX_SHIFT_VOXELS * target.voxel_m)
    correlations *= np.hypot(shifts_m[:, None], shifts_m) <= search_radius_m
    yaw_index, x_index, y_index = np.unravel_index(correlations.argmax(), correlations.shape)
    target_from_source = make_planar_pose(0, 0, yaws[yaw_index]) @ initial_pose
    target_from_source[:3, 3] = initial_pose[:3, 3] + (shifts_m[x_index], shifts_m[y_index], 0)

    is_other_yaw = np.cos(yaws - yaws[yaw_index]) < math.cos(PEAK_RADIUS_STEPS * YAW_STEP_RAD)
    peak_distances_m = np.hypot(shifts_m[:, None] - shifts_m[x_index], shifts_m - shifts_m[y_index])
    is_other_shift = peak_distances_m > PEAK_RADIUS_STEPS * cell_m
    runner_up = max(correlations[is_other_yaw].max(initial=0), correlations.max(0)[is_other_shift].max())
    return CorrelationPeak(target_from_source, float(correlations[yaw_index, x_index, y_index]), float(runner_up))


def refine_with_gicp(target: VoxelCloud, source: VoxelCloud, target_from_source: Pose) -> Pose:
    """Refine `target_from_source`, which may be wrong by a few voxels."""
    target_cloud, target_tree = target.gicp_input
    source_cloud, _ = source.gicp_input
    for distance_voxels in GICP_DISTANCES_VOXELS:
        result = small_gicp.align(
            target_cloud,
            source_cloud,
            target_tree,
            target_from_source,
            max_correspondence_distance=distance_voxels * target.voxel_m,
            translation_epsilon=GICP_CONVERGENCE_M,
        )
        target_from_source = np.array(result.T_target_source)
    return target_from_source


def compute_overlap(target: VoxelCloud, source: VoxelCloud, target_from_source: Pose) -> float:
    """Return the fraction of the vertical points of `source` within `OVERLAP_DISTANCE_VOXELS` of `target`."""
    sample = source.vertical_points[:: len(source.vertical_points) // MAX_OVERLAP_POINTS + 1]
    _, target_tree = target.gicp_input
    _, squared_distances = target_tree.batch_nearest_neighbor_search(transform_points(target_from_source, sample))
    return float(np.mean(np.array(squared_distances) < (OVERLAP_DISTANCE_VOXELS * target.voxel_m) ** 2))


def _render_top_view(xy_m: Complex[np.ndarray, " points"], cell_m: float) -> Float[np.ndarray, "cells cells"]:
    """Return a band-pass filtered occupancy image of the positions `x + iy`, with zero mean and unit norm."""
    rows = (np.floor(xy_m.real / cell_m).astype(int) + TOP_VIEW_CELLS // 2) % TOP_VIEW_CELLS
    columns = (np.floor(xy_m.imag / cell_m).astype(int) + TOP_VIEW_CELLS // 2) % TOP_VIEW_CELLS
    occupancy = np.zeros((TOP_VIEW_CELLS, TOP_VIEW_CELLS), np.float32)
    occupancy[rows, columns] = 1
    filtered = cv2.GaussianBlur(occupancy, (5, 5), 0.8) - cv2.blur(occupancy, (9, 9))
    return filtered / (np.linalg.norm(filtered) + 1e-9)
