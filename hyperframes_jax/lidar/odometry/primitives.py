"""The geometric primitives of odometry: SE(3) twists, timed point clouds, and voxel hashing.

A twist has GTSAM's order, a rotation vector followed by a translation, and is expressed in the moving frame.
"""

import math

import numpy as np
from gtsam import Pose3
from jaxtyping import Float

from hyperframes_jax.geometry.poses import Pose, make_pose
from hyperframes_jax.kernels.intrinsics import compiled

Twist = Float[np.ndarray, "6"]
TwistCovariance = Float[np.ndarray, "6 6"]
TimedPoints = Float[np.ndarray, "points 5"]
"""Contiguous float32 rows of x, y, z, intensity, and the time in seconds from the middle of the sweep."""
Coordinates = tuple[float, float, float]

INTENSITY = 3
TIME = 4
POINT_COLUMN_COUNT = 5

KEY_TAG_SHIFT = 60
"""A voxel key has three 20-bit indices, and a tag from this bit on."""
_KEY_INDEX_MASK = 0xFFFFF
_HASH_MULTIPLIER = 0x9E3779B97F4A7C15
"""2^64 divided by the golden ratio, for Fibonacci hashing."""
_HASH_BITS = 28


def exponentiate_twist(twist: Twist) -> Pose:
    """Return the pose that the exponential map gives for `twist`."""
    return Pose3.Expmap(twist).matrix()


def compute_relative_twist(world_from_a: Pose, world_from_b: Pose) -> Twist:
    """Return the twist, in frame `a`, that moves `a` to `b`."""
    return Pose3.Logmap(Pose3(world_from_a).between(Pose3(world_from_b)))


def compute_adjoint(a_from_b: Pose) -> Float[np.ndarray, "6 6"]:
    """Return the matrix that converts a twist in frame `b` to the same motion in frame `a`."""
    return Pose3(a_from_b).AdjointMap()


def transform_covariance(a_from_b: Pose, covariance_b: TwistCovariance) -> TwistCovariance:
    """Convert the covariance of a twist from frame `b` to frame `a`."""
    adjoint = compute_adjoint(a_from_b)
    return adjoint @ covariance_b @ adjoint.T


def make_covariance(sigma_rad: float, sigma_m: float) -> TwistCovariance:
    """Return a diagonal covariance with these standard deviations of rotation and translation."""
    return np.diag(np.repeat([sigma_rad**2, sigma_m**2], 3))


def orthonormalise_pose(pose: Pose) -> Pose:
    """Return the rigid pose nearest to `pose`. This prevents rounding errors from accumulating in products."""
    left, _, right = np.linalg.svd(pose[:3, :3])
    return make_pose(left @ right, pose[:3, 3])


def to_timed_points(points: Float[np.ndarray, "points columns"]) -> TimedPoints:
    """Copy rows of x, y, z and optionally intensity to `TimedPoints`. Missing columns are zero."""
    timed_points = np.empty((len(points), POINT_COLUMN_COUNT), np.float32)
    _copy_with_padding(np.require(points, np.float32, "CW"), timed_points)
    return timed_points


def deskew_and_transform(points: TimedPoints, target_from_points: Pose, velocity: Twist | None = None) -> TimedPoints:
    """Deskew `points` for a sensor that moved at `velocity`, and transform them. The result's times are zero."""
    result = np.zeros_like(points)
    velocity = np.zeros(6) if velocity is None else velocity
    _write_transformed_points(points, np.ascontiguousarray(target_from_points), velocity, result)
    return result


def downsample_points(
    points: TimedPoints, voxel_m: float, min_range_m: float = 0.0, max_range_m: float = 1e5
) -> TimedPoints:
    """Return the centroid of each voxel, in order of first occurrence. Invalid and out-of-range points are dropped."""
    slots = allocate_slots(len(points))
    keys = np.empty(len(points), np.int64)
    sums = np.empty((len(points), POINT_COLUMN_COUNT + 1), np.float32)
    voxel_count = _sum_voxels(points, 1 / voxel_m, float(min_range_m), float(max_range_m), slots, keys, sums)
    return sums[:voxel_count, :POINT_COLUMN_COUNT] / sums[:voxel_count, POINT_COLUMN_COUNT:]


def allocate_slots(row_count: int) -> np.ndarray:
    """Return an empty open-addressing hash table for `row_count` rows, with a load factor of at most 2/3."""
    return np.full(1 << (row_count * 3 // 2).bit_length(), -1, np.int32)


@compiled
def pack_voxel_key(i: int, j: int, k: int, tag: int) -> int:
    """Pack a voxel's indices and a small `tag` into one integer. Indices wrap at 2^20, far beyond any submap."""
    return tag << KEY_TAG_SHIFT | (i & _KEY_INDEX_MASK) << 40 | (j & _KEY_INDEX_MASK) << 20 | (k & _KEY_INDEX_MASK)


@compiled
def find_slot(slots: np.ndarray, keys: np.ndarray, key: int) -> int:
    """Find the slot of `key` by linear probing. `slots[slot]` is its row in `keys`, or -1 if it is absent."""
    hashed = np.uint64(key) * np.uint64(_HASH_MULTIPLIER)  # Unsigned, because signed overflow is undefined.
    slot = int(np.int64(hashed >> np.uint64(64 - _HASH_BITS))) & (len(slots) - 1)
    while slots[slot] >= 0 and keys[slots[slot]] != key:
        slot = (slot + 1) & (len(slots) - 1)
    return slot


@compiled
def transform_point(pose: Pose, x: float, y: float, z: float) -> Coordinates:
    """Apply `pose` to one point."""
    return (
        pose[0, 0] * x + pose[0, 1] * y + pose[0, 2] * z + pose[0, 3],
        pose[1, 0] * x + pose[1, 1] * y + pose[1, 2] * z + pose[1, 3],
        pose[2, 0] * x + pose[2, 1] * y + pose[2, 2] * z + pose[2, 3],
    )


@compiled
def deskew_point(points: TimedPoints, index: int, velocity: Twist) -> Coordinates:
    """Return `points[index]` in the sensor's frame at the middle of the sweep, to second order in the rotation."""
    x, y, z = points[index, 0], points[index, 1], points[index, 2]
    time_s = points[index, TIME]
    rx, ry, rz = velocity[0] * time_s, velocity[1] * time_s, velocity[2] * time_s
    # The first-order displacement is `d = r x point + translation`, and the second-order term is `r x d / 2`.
    dx = ry * z - rz * y + velocity[3] * time_s
    dy = rz * x - rx * z + velocity[4] * time_s
    dz = rx * y - ry * x + velocity[5] * time_s
    return x + dx + (ry * dz - rz * dy) / 2, y + dy + (rz * dx - rx * dz) / 2, z + dz + (rx * dy - ry * dx) / 2


@compiled
def _copy_with_padding(source: np.ndarray, target: TimedPoints) -> None:
    for index in range(len(target)):
        for column in range(POINT_COLUMN_COUNT):
            target[index, column] = source[index, column] if column < source.shape[1] else np.float32(0)


@compiled
def _write_transformed_points(points: TimedPoints, pose: Pose, velocity: Twist, result: TimedPoints) -> None:
    for index in range(len(points)):
        x, y, z = deskew_point(points, index, velocity)
        result[index, 0], result[index, 1], result[index, 2] = transform_point(pose, x, y, z)
        result[index, INTENSITY] = points[index, INTENSITY]


@compiled
def _sum_voxels(
    points: TimedPoints,
    voxels_per_m: float,
    min_range_m: float,
    max_range_m: float,
    slots: np.ndarray,
    keys: np.ndarray,
    sums: np.ndarray,
) -> int:
    """Write each voxel's column sums and point count to a row of `sums`, and return the number of voxels."""
    voxel_count = 0
    row = 0
    previous_key = -1
    for index in range(len(points)):
        x, y, z = points[index, 0], points[index, 1], points[index, 2]
        time_s = points[index, TIME]
        squared_range = x * x + y * y + z * z
        if not (min_range_m * min_range_m < squared_range < max_range_m * max_range_m and math.isfinite(time_s)):
            continue
        i, j, k = math.floor(x * voxels_per_m), math.floor(y * voxels_per_m), math.floor(z * voxels_per_m)
        # The start and the end of a sweep overlap in space, but their times must not be averaged.
        key = pack_voxel_key(i, j, k, 1 if time_s > 0 else 0)
        if key != previous_key:
            slot = find_slot(slots, keys, key)
            previous_key = key
            if slots[slot] < 0:
                slots[slot] = voxel_count
                keys[voxel_count] = key
                for column in range(POINT_COLUMN_COUNT + 1):
                    sums[voxel_count, column] = 0
                voxel_count += 1
            row = slots[slot]
        sums[row, 0] += x
        sums[row, 1] += y
        sums[row, 2] += z
        sums[row, INTENSITY] += points[index, INTENSITY] if math.isfinite(points[index, INTENSITY]) else np.float32(0)
        sums[row, TIME] += time_s
        sums[row, POINT_COLUMN_COUNT] += np.float32(1)
    return voxel_count
