"""Ground estimation from LiDAR scans.

`compute_height_above_ground` fits a smooth terrain surface to one scan. `estimate_ground_plane` finds the ground under
an upright LiDAR by RANSAC (Fischler and Bolles, 1981). `estimate_roll_and_pitch` detects a LiDAR that is inverted,
sideways or steeply tilted, when its mounting is not recorded.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float
from scipy.ndimage import gaussian_filter, map_coordinates

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.geometry.grid import Grid
from hyperframes_jax.geometry.multiview import Vector

Positions = Float[np.ndarray, "points 3"]

# Terrain surface.
PLANE_TOLERANCES_M = (2.0, 1.0, 0.5, 0.3, 0.2, 0.2)
"""The scale of the robust weights in each iteration of the initial plane fit."""
REFINEMENT_PASSES_M = ((6.0, 0.5), (4.0, 0.4), (3.0, 0.3), (2.0, 0.25), (1.5, 0.2), (1.0, 0.2), (1.0, 0.2), (1.0, 0.15))
"""The smoothing sigma and the scale of the robust weights in each refinement pass."""
REFINEMENT_DAMPING = 0.01
"""Added to the smoothed weights, so that the surface stays in position where there are no ground returns."""

# RANSAC.
MAX_RANGE_M = 20.0
MAX_UPRIGHT_TILT_RAD = np.radians(35)
INLIER_TOLERANCE_M = 0.06
OUTLIER_DISTANCE_M = 4 * INLIER_TOLERANCE_M
"""A point is clearly off a plane beyond this distance."""
MIN_INLIER_FRACTION = 0.05
MIN_POINT_COUNT = 50
GROUND_SAMPLE_COUNT = 2000
GROUND_TRIAL_COUNT = 300
BOUNDING_SAMPLE_COUNT = 3000
BOUNDING_TRIAL_COUNT = 400
MAX_PLANE_COUNT = 6
MIN_PLANE_DISTANCE_M = 2 * INLIER_TOLERANCE_M
"""A nearer plane is the sweep of one beam, not a surface."""
MAX_BEHIND_RATIO = 0.5
"""The maximum ratio of the points behind a bounding plane to the points on it."""

# Orientation.
HEIGHT_TOLERANCE_M = 0.05
HEIGHT_TOLERANCE_FRACTION = 0.05
APPROXIMATE_HEIGHT_FRACTION = 0.25
"""A plane within this fraction of the stated height may be the ground, if that height was measured roughly."""
DOMINANCE_RATIO = 2.0
"""A dominant plane has this many times the points of any other."""
MIN_GROUND_FRACTION = 0.4
"""A plane with a larger fraction of the points may be the ground, even if it is vertical or overhead."""
MAX_UNDERGROUND_FRACTION = 0.05
"""The fraction of the points that may lie below the ground at the stated height."""
ANGLE_TOLERANCE_RAD = np.radians(15)
SAME_PLANE_RAD = np.radians(5)
GIMBAL_LOCK_PITCH_RAD = np.radians(80)


def compute_height_above_ground(
    points_m: Positions, fit_mask: Bool[np.ndarray, " points"] | None = None
) -> Float[np.ndarray, " points"]:
    """Return the height of each point above a terrain surface that is fitted to `points_m`, or to those in `fit_mask`.

    A plane is fitted to the lowest return of each square metre by iteratively reweighted least squares, and is then
    refined from coarse to fine. Distant returns get no weight, so the surface passes under cars and walls, and over
    reflections in a wet road.
    """
    if not len(points_m):
        return np.zeros(0)
    x, y, z = points_m.T
    grid = Grid((float(x.min()), float(y.min())), 1.0, (int(np.ptp(x)) + 1, int(np.ptp(y)) + 1))
    rows = x - x.min()
    columns = y - y.min()
    lowest_m = np.full(grid.shape[0] * grid.shape[1], np.inf, z.dtype)
    fitted_z = z if fit_mask is None else np.where(fit_mask, z, np.inf)
    np.minimum.at(lowest_m, rows.astype(int) * grid.shape[1] + columns.astype(int), fitted_z)
    is_occupied = np.isfinite(lowest_m).reshape(grid.shape)
    surface_m = _fit_terrain_surface(grid, np.where(is_occupied, lowest_m.reshape(grid.shape), 0), is_occupied)
    return z - map_coordinates(surface_m, [rows - 0.5, columns - 0.5], order=1, mode="nearest")


def _fit_terrain_surface(
    grid: Grid, lowest_m: Float[np.ndarray, "x y"], is_occupied: Bool[np.ndarray, "x y"]
) -> Float[np.ndarray, "x y"]:
    """Fit a smooth height map to `lowest_m` at the cells that are `is_occupied`."""
    design_matrix = np.dstack([grid.centres(), np.ones(grid.shape)])
    surface_m = np.zeros(grid.shape)
    for tolerance_m in PLANE_TOLERANCES_M:
        root_weights = _compute_robust_weights(lowest_m - surface_m, tolerance_m)[is_occupied] ** 0.5
        weighted_design = design_matrix[is_occupied] * root_weights[:, None]
        surface_m = design_matrix @ np.linalg.lstsq(weighted_design, lowest_m[is_occupied] * root_weights)[0]
    for sigma_m, tolerance_m in REFINEMENT_PASSES_M:
        residuals_m = lowest_m - surface_m
        weights = is_occupied * _compute_robust_weights(residuals_m, tolerance_m)
        residual_sums, weight_sums = gaussian_filter(
            [weights * residuals_m, weights], sigma_m, mode="constant", axes=(1, 2)
        )
        surface_m += residual_sums / (weight_sums + REFINEMENT_DAMPING)
    return surface_m


def _compute_robust_weights(residuals_m: Float[np.ndarray, "x y"], tolerance_m: float) -> Float[np.ndarray, "x y"]:
    """Return Gaussian weights whose `tolerance_m` is doubled below the surface, since objects are only above it."""
    return np.exp(-((np.where(residuals_m > 0, residuals_m, residuals_m / 2) / tolerance_m) ** 2))


def estimate_ground_plane(scans: Iterable[Positions]) -> tuple[Vector, float] | None:
    """Return the ground's upward normal and its distance below the origin, or None if no scan shows a level plane."""
    fits = [_fit_ground_plane(points) for points in scans]
    planes = [plane for plane in fits if plane is not None]
    if not planes:
        return None
    *normal, height_m = np.median(planes, 0)
    return np.array(normal) / np.linalg.norm(normal), float(height_m)


def _fit_ground_plane(points: Positions) -> Float[np.ndarray, "4"] | None:
    """Return the normal and distance of the roughly level plane with the most inliers and fewest points below it."""
    points = points[np.linalg.norm(points, axis=-1) < MAX_RANGE_M].astype(float)
    low_points = points[points[:, 2] < 0]
    if len(low_points) < MIN_POINT_COUNT:
        return None
    rng = np.random.default_rng(0)
    sample = rng.choice(points, GROUND_SAMPLE_COUNT)
    a, b, c = rng.choice(low_points, (3, GROUND_TRIAL_COUNT))
    normals = np.cross(b - a, c - a)
    normals *= np.sign(normals[:, 2:]) / np.linalg.norm(normals, axis=-1, keepdims=True).clip(1e-9)
    heights_m = -(normals * a).sum(-1)

    offsets_m = normals @ sample.T + heights_m[:, None]
    is_inlier = np.abs(offsets_m) < INLIER_TOLERANCE_M
    scores = is_inlier.mean(-1) - (offsets_m < -OUTLIER_DISTANCE_M).mean(-1) / 2
    scores *= (normals[:, 2] > np.cos(MAX_UPRIGHT_TILT_RAD)) & (heights_m > 0)
    if scores.max() < MIN_INLIER_FRACTION:
        return None
    centroid, normal = _fit_least_squares_plane(sample[is_inlier[scores.argmax()]])
    return np.r_[normal, -normal @ centroid] * np.sign(normal[2])


def _fit_least_squares_plane(points: Positions) -> tuple[Vector, Vector]:
    """Return the centroid of `points` and the unit normal of their best-fitting plane, with either sign."""
    centroid = points.mean(0)
    return centroid, np.linalg.svd(points - centroid, full_matrices=False)[2][2]


@dataclass(frozen=True)
class BoundingPlane:
    """A plane with few points behind it: the ground, a wall or a ceiling."""

    normal: Vector
    """In the LiDAR's frame, and pointing to the LiDAR."""
    distance_m: float
    point_fraction: float

    def compute_roll_and_pitch(self) -> tuple[float, float]:
        """Return the LiDAR's roll and pitch in radians, if this plane is the ground."""
        x, y, z = self.normal
        pitch = float(np.arctan2(-x, np.hypot(y, z)))
        if abs(pitch) > GIMBAL_LOCK_PITCH_RAD:
            return 0.0, float(np.arctan2(-x, z))
        return float(np.arctan2(y, z)), pitch


def estimate_roll_and_pitch(
    scans: Sequence[Positions],
    upright_ground: tuple[Vector, float] | None,
    height_m: float | None,
    source: Path,
) -> tuple[float, float] | None:
    """Return the roll and pitch of a LiDAR that is tilted by more than `MAX_UPRIGHT_TILT_RAD`, or else None.

    The ground is one of the planes that bound the scans, but so are walls and ceilings. The LiDAR is therefore assumed
    to be upright unless the scans and its stated height contradict that.

    Args:
        scans: Points in the LiDAR's frame.
        upright_ground: The normal, in the LiDAR's frame, and the distance of the ground if the LiDAR is upright.
        height_m: The LiDAR's height above the ground, if the user stated it.
        source: The recording, for error messages.

    Raises:
        InputError: If the LiDAR may not be upright, and no plane is clearly the ground.
    """
    points = np.concatenate([scan[np.linalg.norm(scan, axis=-1) < MAX_RANGE_M] for scan in scans])
    if len(points) < MIN_POINT_COUNT:
        return None
    points = np.random.default_rng(0).choice(points, BOUNDING_SAMPLE_COUNT).astype(float)
    planes = find_bounding_planes(points)
    tilted = [plane for plane in planes if plane.normal[2] < np.cos(MAX_UPRIGHT_TILT_RAD)]
    oblique = [plane for plane in tilted if _is_oblique(plane.normal[2])]
    if upright_ground is not None and _is_spurious(upright_ground[0], planes, oblique):
        upright_ground = None

    if height_m is None:
        if upright_ground is not None:
            return None
        if len(planes) == len(oblique) == 1 and oblique[0].normal[2] > 0:
            return oblique[0].compute_roll_and_pitch()
        candidates = _find_overhead_ground(planes) or oblique
    else:
        tolerance_m = HEIGHT_TOLERANCE_M + HEIGHT_TOLERANCE_FRACTION * height_m
        upright_error_m = np.inf if upright_ground is None else abs(upright_ground[1] - height_m)
        if upright_error_m <= tolerance_m:
            return None
        matches = [plane for plane in tilted if abs(plane.distance_m - height_m) <= tolerance_m]
        has_underground_points = (points[:, 2] < -height_m - 2 * tolerance_m).mean() > MAX_UNDERGROUND_FRACTION
        is_unique = len(matches) == 1 and upright_ground is None
        if is_unique and (has_underground_points or _is_dominant(matches[0], planes)):
            return matches[0].compute_roll_and_pitch()
        candidates = matches or _find_approximate_matches(tilted, height_m, upright_error_m)
        if not candidates and upright_ground is None:
            candidates = tilted if has_underground_points else oblique

    if not candidates and upright_ground is None:
        candidates = [
            plane for plane in tilted if plane.point_fraction > MIN_GROUND_FRACTION and _is_dominant(plane, planes)
        ]
    if candidates:
        raise _make_ambiguity_error(candidates, source)
    return None


def find_bounding_planes(points: Positions) -> list[BoundingPlane]:
    """Find planes with few points behind them, by sequential RANSAC.

    `points` pools several scans in the LiDAR's frame, so only surfaces at a constant distance remain planar.
    """
    rng = np.random.default_rng(0)
    is_unassigned = np.ones(len(points), bool)
    planes: list[BoundingPlane] = []
    while len(planes) < MAX_PLANE_COUNT and is_unassigned.mean() >= MIN_INLIER_FRACTION:
        a, b, c = rng.choice(points[is_unassigned], (3, BOUNDING_TRIAL_COUNT))
        normals = np.cross(b - a, c - a)
        normals /= np.linalg.norm(normals, axis=-1, keepdims=True).clip(1e-9)
        normals *= -np.sign((normals * a).sum(-1, keepdims=True))
        distances_m = -(normals * a).sum(-1)

        offsets_m = normals @ points.T + distances_m[:, None]
        is_inlier = (np.abs(offsets_m) < INLIER_TOLERANCE_M) & is_unassigned
        fractions = is_inlier.mean(-1)
        is_bounding = (offsets_m < -OUTLIER_DISTANCE_M).mean(-1) < MAX_BEHIND_RATIO * fractions
        fractions *= is_bounding & (distances_m > MIN_PLANE_DISTANCE_M)
        best_trial = fractions.argmax()
        if fractions[best_trial] < MIN_INLIER_FRACTION:
            break

        centroid, normal = _fit_least_squares_plane(points[is_inlier[best_trial]])
        normal *= -np.sign(normal @ centroid)
        planes.append(BoundingPlane(normal, float(-normal @ centroid), float(fractions[best_trial])))
        is_unassigned &= np.abs((points - centroid) @ normal) > OUTLIER_DISTANCE_M
    return planes


def _find_overhead_ground(planes: Sequence[BoundingPlane]) -> list[BoundingPlane]:
    """Return the largest of `planes`, as a list, if it is overhead and is not the ceiling of a room."""
    largest = max(planes, key=lambda plane: plane.point_fraction, default=None)
    if largest is not None and largest.normal[2] < -np.cos(ANGLE_TOLERANCE_RAD) and not _is_enclosed(planes):
        return [largest]
    return []


def _find_approximate_matches(
    planes: Sequence[BoundingPlane], height_m: float, upright_error_m: float
) -> list[BoundingPlane]:
    """Return the non-vertical `planes` whose distance fits `height_m` roughly, and better than the upright ground."""
    max_error_m = min(upright_error_m / 2, APPROXIMATE_HEIGHT_FRACTION * height_m)
    return [
        plane
        for plane in planes
        if abs(plane.distance_m - height_m) < max_error_m and abs(plane.normal[2]) > np.sin(ANGLE_TOLERANCE_RAD)
    ]


def _is_dominant(plane: BoundingPlane, planes: Sequence[BoundingPlane]) -> bool:
    """Whether `plane` is by far the largest of `planes`, and they do not enclose the LiDAR."""
    others = [other for other in planes if other is not plane]
    is_largest = all(plane.point_fraction > DOMINANCE_RATIO * other.point_fraction for other in others)
    return is_largest and not _is_enclosed(planes)


def _is_enclosed(planes: Sequence[BoundingPlane]) -> bool:
    """Whether two of `planes` face each other, as in a room."""
    return any(first.normal @ second.normal < -np.cos(ANGLE_TOLERANCE_RAD) for first in planes for second in planes)


def _is_oblique(normal_z: float) -> bool:
    """Whether a plane is neither a wall, a floor nor a ceiling of a level LiDAR."""
    return bool(np.sin(ANGLE_TOLERANCE_RAD) < abs(normal_z) < np.cos(ANGLE_TOLERANCE_RAD))


def _is_spurious(normal: Vector, planes: Sequence[BoundingPlane], oblique: Sequence[BoundingPlane]) -> bool:
    """Whether the upright ground with this `normal` is only a slice of a steeper surface."""
    is_confirmed = any(plane.normal @ normal > np.cos(SAME_PLANE_RAD) for plane in planes)
    is_contradicted = any(abs(plane.normal @ normal) > np.sin(ANGLE_TOLERANCE_RAD) for plane in oblique)
    return bool(is_contradicted and (not is_confirmed or normal[2] < np.cos(MAX_UPRIGHT_TILT_RAD)))


def _make_ambiguity_error(planes: Sequence[BoundingPlane], source: Path) -> InputError:
    """Return an error that lists the flags which would make each of `planes` the ground."""
    choices = ""
    for plane in planes:
        roll, pitch = np.round(plane.compute_roll_and_pitch(), 3) + 0.0  # Adding zero converts -0.0 to 0.0.
        choices += f"\n  --lidar-roll {roll:g} --lidar-pitch {pitch:g}, if the ground is {plane.distance_m:.2f} m away"
    return InputError(
        f"{source}: the LiDAR may not be upright, and its scans do not show which surface is the ground. Pass its "
        f"--lidar-height, and its tilt in radians:{choices}\n  --lidar-roll 0 --lidar-pitch 0, if it is upright"
    )
