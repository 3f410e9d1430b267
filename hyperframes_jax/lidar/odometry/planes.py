"""A hash map of voxel planes at three resolutions: the target of point-to-plane registration.

Each voxel stores the first and second moments of its points, so points can be added and removed without a rebuild.
"""

import copy
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from hyperframes_jax.geometry.poses import Pose
from hyperframes_jax.kernels.intrinsics import compiled
from hyperframes_jax.lidar.odometry.primitives import (
    INTENSITY,
    KEY_TAG_SHIFT,
    Coordinates,
    TimedPoints,
    Twist,
    allocate_slots,
    deskew_point,
    find_slot,
    pack_voxel_key,
    transform_point,
)

LEVEL_COUNT = 3
"""The voxel size doubles with each level. A point is matched with the plane of the finest voxel that has one."""
MIN_PLANE_POINTS = 6
MIN_WIDTH_VOXELS = 0.14
"""The minimum in-plane standard deviation. One ring of a scan is a line, which does not determine a normal."""
MIN_WIDTH_SIGMAS = 2.5
"""The same limit, in multiples of the range noise."""
MAX_VARIANCE_RATIO = 0.35
"""The maximum ratio of the variance along the normal to the smaller in-plane variance. It admits a hedge's face."""
MIN_INCIDENCE_COSINE = 0.02
"""This rejects a ring that bends around a corner: it is planar, but its plane contains the sensor."""
MAX_WALL_COSINE = 0.2
"""The maximum cosine between a wall's normal and the vertical."""
NORMAL_GRADIENT_PENALTY = 100
"""This suppresses the component of an intensity gradient along the plane's normal."""
SMALL_SAMPLE_POINTS = 30
"""The residual variance of intensity is doubled in a voxel with about this many points, to offset overfitting."""
NEWTON_ITERATIONS = 4
MIN_FREE_ROWS = 16384

# The columns of the moments: the voxel's first point as an origin, the point count, the sums of x, y, z (relative to
# that origin) and intensity, and the upper triangle of their products.
_COUNT = 3
_SUMS = 4
_PRODUCTS = 8
_XX, _XY, _XZ, _XI, _YY, _YZ, _YI, _ZZ = range(_PRODUCTS, _PRODUCTS + 8)
_MOMENT_COLUMN_COUNT = 18

# The columns of the fits: the centroid, the normal, and the variance along the normal, which is -1 without a plane.
_NORMAL_X, _NORMAL_Y, _NORMAL_Z, _VARIANCE = range(3, 7)
_NORMAL = slice(_NORMAL_X, _VARIANCE)
_FIT_COLUMN_COUNT = 7


class PlaneMatches(NamedTuple):
    """The point-to-plane correspondences of a scan, with one row per matched point."""

    jacobian: Float[np.ndarray, "matches 6"]
    """The derivative of `distances_m` with respect to a twist in the scan's frame."""
    distances_m: Float[np.ndarray, " matches"]
    plane_variances: Float[np.ndarray, " matches"]
    """The variance of the plane's own points along its normal."""
    point_indices: Int[np.ndarray, " matches"]
    voxel_rows: Int[np.ndarray, " matches"]


class IntensityModels(NamedTuple):
    """A linear model of intensity on each of several planes."""

    means: Float[np.ndarray, "voxels 4"]
    """The centroid and the mean intensity."""
    gradients: Float[np.ndarray, "voxels 3"]
    explained_variances: Float[np.ndarray, " voxels"]
    residual_variances: Float[np.ndarray, " voxels"]


class PlaneMap:
    """Planes in voxels of side `voxel_m`, and of twice and four times that, for ranges with the noise `noise_m`."""

    def __init__(self, voxel_m: float, noise_m: float) -> None:
        self.voxel_m = voxel_m
        self.noise_m = noise_m
        self._slots = allocate_slots(0)
        self._row_count = 0
        self._keys = np.empty(0, np.int64)
        self._moments = np.empty((0, _MOMENT_COLUMN_COUNT))
        self._fits = np.empty((0, _FIT_COLUMN_COUNT))
        self._is_dirty = np.zeros(0, bool)

    def add_points(self, points: TimedPoints, map_from_points: Pose) -> None:
        """Add deskewed `points`. They affect the planes after the next `fit_planes`."""
        self._update_moments(points, map_from_points, 1.0)

    def remove_points(self, points: TimedPoints, map_from_points: Pose) -> None:
        """Remove `points` that were added with the same `map_from_points`. `fit_planes` must follow."""
        self._update_moments(points, map_from_points, -1.0)

    def fit_planes(self) -> None:
        """Refit the voxels whose points have changed."""
        rows = np.flatnonzero(self._is_dirty)
        _fit_voxel_planes(rows, self._keys, self._moments, self._fits, self.voxel_m, self.noise_m)
        self._is_dirty[rows] = False

    def take_snapshot(self) -> "PlaneMap":
        """Return a copy that supports only `match_points`, and is unaffected by later changes to this map."""
        snapshot = copy.copy(self)
        snapshot._slots = self._slots.copy()
        snapshot._keys = self._keys[: self._row_count].copy()
        snapshot._fits = self._fits[: self._row_count].copy()
        snapshot._moments = np.empty((0, _MOMENT_COLUMN_COUNT))
        return snapshot

    def match_points(
        self, points: TimedPoints, map_from_points: Pose, velocity: Twist, min_level: int = 0
    ) -> PlaneMatches:
        """Deskew `points` with `velocity`, and match each with the finest plane around it, from `min_level` up."""
        values = np.empty((8, len(points)))
        indices = np.empty((2, len(points)), np.int64)
        pose = np.ascontiguousarray(map_from_points)
        match_count = _match_planes(
            points, pose, velocity, 1 / self.voxel_m, min_level, self._slots, self._keys, self._fits, values, indices
        )
        return PlaneMatches(values[:6, :match_count].T, *values[6:, :match_count], *indices[:, :match_count])

    def get_centroids(self) -> tuple[Float[np.ndarray, "voxels 3"], Float[np.ndarray, "voxels 3"]]:
        """Return the centroids and normals of the finest voxels with two or more points. Non-planar normals are 0."""
        fits = self._fits[self._find_rows(level=0, min_point_count=2)]
        return fits[:, :3], fits[:, _NORMAL] * (fits[:, _VARIANCE, None] >= 0)

    def measure_wall_thickness(self, up_direction: Float[np.ndarray, "3"]) -> float:
        """Return the standard deviation in metres across the vertical planes of level 1, or NaN if there are none.

        It is the lower quartile over those planes, because hedges are thick even with exact poses.
        """
        fits = self._fits[self._find_rows(level=1, min_point_count=MIN_PLANE_POINTS + 2)]
        is_wall = (fits[:, _VARIANCE] >= 0) & (np.abs(fits[:, _NORMAL] @ up_direction) < MAX_WALL_COSINE)
        return math.sqrt(np.quantile(fits[is_wall, _VARIANCE], 0.25)) if is_wall.any() else math.nan

    def fit_intensity_models(self, voxel_rows: np.ndarray) -> IntensityModels:
        """Regress intensity on position within the planes of `voxel_rows`."""
        moments = self._moments[voxel_rows]
        normals = self._fits[voxel_rows, _NORMAL]
        counts = moments[:, _COUNT]
        means = moments[:, _SUMS:_PRODUCTS] / counts[:, None]
        rows, columns = np.triu_indices(4)
        upper_triangle = moments[:, _PRODUCTS:] / counts[:, None] - means[:, rows] * means[:, columns]
        covariances = np.empty((len(voxel_rows), 4, 4))
        covariances[:, rows, columns] = covariances[:, columns, rows] = upper_triangle

        regularised = covariances[:, :3, :3] + NORMAL_GRADIENT_PENALTY * normals[:, :, None] * normals[:, None]
        gradients = np.linalg.solve(regularised, covariances[:, :3, INTENSITY:])[..., 0]
        explained = (gradients * covariances[:, :3, INTENSITY]).sum(1)
        residual = (covariances[:, INTENSITY, INTENSITY] - explained) * (1 + SMALL_SAMPLE_POINTS / (counts - 3))
        means[:, :3] += moments[:, :3]
        return IntensityModels(means, gradients, explained, residual)

    def _find_rows(self, level: int, min_point_count: int) -> np.ndarray:
        is_at_level = self._keys[: self._row_count] >> KEY_TAG_SHIFT == level
        return np.flatnonzero(is_at_level & (self._moments[: self._row_count, _COUNT] >= min_point_count))

    def _update_moments(self, points: TimedPoints, map_from_points: Pose, sign: float) -> None:
        """Add `sign` times the moments of `points`, and resize the table whenever it is full."""
        pose = np.ascontiguousarray(map_from_points)
        while len(points):
            table = self._slots, self._keys, self._moments, self._is_dirty, self._row_count
            processed_count, self._row_count = _accumulate_moments(points, pose, 1 / self.voxel_m, sign, *table)
            points = points[processed_count:]
            if len(points):
                self._resize_table()

    def _resize_table(self) -> None:
        """Drop the empty voxels, and rehash the others into a table of more than twice their number."""
        occupied_rows = np.flatnonzero(self._moments[: self._row_count, _COUNT])
        self._row_count = len(occupied_rows)
        capacity = 2 * self._row_count + MIN_FREE_ROWS
        self._keys = _copy_rows(self._keys, occupied_rows, capacity)
        self._moments = _copy_rows(self._moments, occupied_rows, capacity)
        self._fits = _copy_rows(self._fits, occupied_rows, capacity)
        self._is_dirty = _copy_rows(self._is_dirty, occupied_rows, capacity)
        self._slots = allocate_slots(capacity)
        _insert_keys(self._slots, self._keys, self._row_count)


def _copy_rows(array: np.ndarray, rows: np.ndarray, capacity: int) -> np.ndarray:
    """Return `array[rows]`, padded with zeros to `capacity` rows."""
    result = np.zeros((capacity, *array.shape[1:]), array.dtype)
    result[: len(rows)] = array[rows]
    return result


@compiled
def _pack_level_key(i: int, j: int, k: int, level: int) -> int:
    """Return the key of the voxel at `level` that contains the finest voxel `[i, j, k]`.

    The levels are offset, so that a surface on a voxel boundary of one level is inside a voxel of the next.
    """
    return pack_voxel_key((i + level) >> level, (j + level) >> level, (k + level) >> level, level)


@compiled
def _insert_keys(slots: np.ndarray, keys: np.ndarray, row_count: int) -> None:
    for row in range(row_count):
        slots[find_slot(slots, keys, keys[row])] = row


@compiled
def _accumulate_moments(
    points: TimedPoints,
    pose: Pose,
    voxels_per_m: float,
    sign: float,
    slots: np.ndarray,
    keys: np.ndarray,
    moments: np.ndarray,
    is_dirty: np.ndarray,
    row_count: int,
) -> tuple[int, int]:
    """Accumulate `points` until the table is full. Return the number of processed points and the new `row_count`."""
    for index in range(len(points)):
        if row_count + LEVEL_COUNT > len(keys):
            return index, row_count
        x, y, z = transform_point(pose, float(points[index, 0]), float(points[index, 1]), float(points[index, 2]))
        i, j, k = math.floor(x * voxels_per_m), math.floor(y * voxels_per_m), math.floor(z * voxels_per_m)
        for level in range(LEVEL_COUNT):
            key = _pack_level_key(i, j, k, level)
            slot = find_slot(slots, keys, key)
            if slots[slot] < 0:
                slots[slot] = row_count
                keys[row_count] = key
                row_count += 1
            row = slots[slot]
            if moments[row, _COUNT] == 0:
                for column in range(_SUMS, _MOMENT_COLUMN_COUNT):
                    moments[row, column] = 0
                moments[row, 0], moments[row, 1], moments[row, 2] = x, y, z
            values = x - moments[row, 0], y - moments[row, 1], z - moments[row, 2], np.float64(points[index, INTENSITY])
            moments[row, _COUNT] += sign
            column = _PRODUCTS
            for first in range(4):
                moments[row, _SUMS + first] += sign * values[first]
                for second in range(first, 4):
                    moments[row, column] += sign * values[first] * values[second]
                    column += 1
            is_dirty[row] = True
    return len(points), row_count


@compiled
def _fit_voxel_planes(
    rows: np.ndarray, keys: np.ndarray, moments: np.ndarray, fits: np.ndarray, voxel_m: float, noise_m: float
) -> None:
    """Write the centroid of each voxel in `rows` to `fits`, and its plane if its points are planar."""
    for row in rows:
        count = moments[row, _COUNT]
        inverse_count = 1 / max(count, 1.0)
        x = moments[row, _SUMS] * inverse_count
        y = moments[row, _SUMS + 1] * inverse_count
        z = moments[row, _SUMS + 2] * inverse_count
        fits[row, 0], fits[row, 1], fits[row, 2] = moments[row, 0] + x, moments[row, 1] + y, moments[row, 2] + z
        fits[row, _VARIANCE] = -1
        if count < MIN_PLANE_POINTS:
            continue
        xx = moments[row, _XX] * inverse_count - x * x
        xy = moments[row, _XY] * inverse_count - x * y
        xz = moments[row, _XZ] * inverse_count - x * z
        yy = moments[row, _YY] * inverse_count - y * y
        yz = moments[row, _YZ] * inverse_count - y * z
        zz = moments[row, _ZZ] * inverse_count - z * z
        normal_variance, tangent_variance = _compute_smallest_eigenvalues(xx, xy, xz, yy, yz, zz)
        min_width_m = max(MIN_WIDTH_VOXELS * voxel_m * (1 << (keys[row] >> KEY_TAG_SHIFT)), MIN_WIDTH_SIGMAS * noise_m)
        if tangent_variance > min_width_m**2 and normal_variance < MAX_VARIANCE_RATIO * tangent_variance:
            normal = _compute_null_vector(xx - normal_variance, xy, xz, yy - normal_variance, yz, zz - normal_variance)
            fits[row, _NORMAL_X], fits[row, _NORMAL_Y], fits[row, _NORMAL_Z] = normal
            fits[row, _VARIANCE] = max(normal_variance, 0.0) * count / (count - 3)


@compiled
def _compute_smallest_eigenvalues(
    xx: float, xy: float, xz: float, yy: float, yz: float, zz: float
) -> tuple[float, float]:
    """Return the two smallest eigenvalues of a 3x3 covariance matrix.

    Newton's method from 0 finds the smallest root of the characteristic polynomial, and a quadratic gives the next.
    """
    trace = xx + yy + zz
    minor_sum = xx * yy + xx * zz + yy * zz - xy * xy - xz * xz - yz * yz
    determinant = xx * (yy * zz - yz * yz) - xy * (xy * zz - yz * xz) + xz * (xy * yz - yy * xz)
    smallest = 0.0
    for _ in range(NEWTON_ITERATIONS):
        residual = determinant - smallest * (minor_sum - smallest * (trace - smallest))
        smallest += residual / (minor_sum - smallest * (2 * trace - 3 * smallest))
    midpoint = (trace - smallest) / 2
    return smallest, midpoint - math.sqrt(max(midpoint * midpoint - minor_sum + 2 * smallest * midpoint, 0.0))


@compiled
def _compute_null_vector(xx: float, xy: float, xz: float, yy: float, yz: float, zz: float) -> Coordinates:
    """Return the unit null vector of a symmetric 3x3 matrix of rank two: the largest column of its adjugate."""
    cofactor_xx = yy * zz - yz * yz
    cofactor_yy = xx * zz - xz * xz
    cofactor_zz = xx * yy - xy * xy
    cofactor_xy = xz * yz - xy * zz
    cofactor_xz = xy * yz - xz * yy
    cofactor_yz = xy * xz - xx * yz
    if cofactor_xx >= cofactor_yy and cofactor_xx >= cofactor_zz:
        x, y, z = cofactor_xx, cofactor_xy, cofactor_xz
    elif cofactor_yy >= cofactor_zz:
        x, y, z = cofactor_xy, cofactor_yy, cofactor_yz
    else:
        x, y, z = cofactor_xz, cofactor_yz, cofactor_zz
    inverse_norm = 1 / math.sqrt(x * x + y * y + z * z)
    return x * inverse_norm, y * inverse_norm, z * inverse_norm


@compiled
def _match_planes(
    points: TimedPoints,
    pose: Pose,
    velocity: Twist,
    voxels_per_m: float,
    min_level: int,
    slots: np.ndarray,
    keys: np.ndarray,
    fits: np.ndarray,
    values: np.ndarray,
    indices: np.ndarray,
) -> int:
    """Write the fields of `PlaneMatches` to the rows of `values` and `indices`, and return the number of matches."""
    count = 0
    for index in range(len(points)):
        px, py, pz = deskew_point(points, index, velocity)
        x, y, z = transform_point(pose, px, py, pz)
        i, j, k = math.floor(x * voxels_per_m), math.floor(y * voxels_per_m), math.floor(z * voxels_per_m)
        for level in range(min_level, LEVEL_COUNT):
            row = slots[find_slot(slots, keys, _pack_level_key(i, j, k, level))]
            if row < 0 or fits[row, _VARIANCE] < 0:
                continue
            # The normal is (mx, my, mz) in the map's frame, and (nx, ny, nz) in the scan's frame.
            mx, my, mz = fits[row, _NORMAL_X], fits[row, _NORMAL_Y], fits[row, _NORMAL_Z]
            nx = pose[0, 0] * mx + pose[1, 0] * my + pose[2, 0] * mz
            ny = pose[0, 1] * mx + pose[1, 1] * my + pose[2, 1] * mz
            nz = pose[0, 2] * mx + pose[1, 2] * my + pose[2, 2] * mz
            if (nx * px + ny * py + nz * pz) ** 2 < MIN_INCIDENCE_COSINE**2 * (px * px + py * py + pz * pz):
                continue
            values[0, count] = py * nz - pz * ny
            values[1, count] = pz * nx - px * nz
            values[2, count] = px * ny - py * nx
            values[3, count], values[4, count], values[5, count] = nx, ny, nz
            values[6, count] = mx * (x - fits[row, 0]) + my * (y - fits[row, 1]) + mz * (z - fits[row, 2])
            values[7, count] = fits[row, _VARIANCE]
            indices[0, count] = index
            indices[1, count] = row
            count += 1
            break
    return count
