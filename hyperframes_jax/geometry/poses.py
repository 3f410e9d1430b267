"""Rigid transforms as 4x4 matrices, named `a_from_b`."""

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

Pose = Float[np.ndarray, "*batch 4 4"]

BASE_FROM_OPTICAL = np.array([[0.0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1]])
"""A level, forward camera at the base origin: optical z is base x, and optical y points down."""


def make_pose(rotation: ArrayLike, translation: ArrayLike) -> Pose:
    """Build poses from 3x3 rotation matrices and translations, whose batch axes broadcast."""
    rotation = np.asarray(rotation)
    translation = np.asarray(translation)
    pose = np.zeros((*np.broadcast_shapes(rotation.shape[:-2], translation.shape[:-1]), 4, 4))
    pose[..., :3, :3] = rotation
    pose[..., :3, 3] = translation
    pose[..., 3, 3] = 1
    return pose


def make_planar_pose(x: ArrayLike, y: ArrayLike, yaw: ArrayLike) -> Pose:
    """Build poses at z = 0 that rotate about z only."""
    x, y, yaw = np.broadcast_arrays(x, y, yaw)
    cos, sin = np.cos(yaw), np.sin(yaw)
    zero = np.zeros(yaw.shape)
    rotation = np.stack([cos, -sin, zero, sin, cos, zero, zero, zero, zero + 1], -1).reshape(*yaw.shape, 3, 3)
    return make_pose(rotation, np.stack([x, y, zero], -1))


def make_camera_mounting(height_m: float, pitch: float = 0.0) -> Pose:
    """Build `base_from_camera` of a forward camera with no roll, above the base origin. Positive `pitch` looks down."""
    cos, sin = np.cos(pitch), np.sin(pitch)
    return make_pose([[cos, 0, sin], [0, 1, 0], [-sin, 0, cos]], [0, 0, height_m]) @ BASE_FROM_OPTICAL


def invert_pose(a_from_b: Pose) -> Pose:
    """Return `b_from_a`."""
    rotation = np.swapaxes(a_from_b[..., :3, :3], -1, -2)
    return make_pose(rotation, -(rotation @ a_from_b[..., :3, 3:])[..., 0])


def transform_points(a_from_b: Pose, points_b: Float[np.ndarray, "*points 3"]) -> Float[np.ndarray, "*points 3"]:
    """Apply a single pose to an array of points."""
    return points_b @ a_from_b[:3, :3].T + a_from_b[:3, 3]


def compute_yaw(a_from_b: Pose) -> Float[np.ndarray, "*batch"]:
    """Compute the angle of frame b's x axis about frame a's z axis, in radians."""
    return np.arctan2(a_from_b[..., 1, 0], a_from_b[..., 0, 0])


def is_rigid(poses: Pose, tolerance: float = 0.01) -> Bool[np.ndarray, "*batch"]:
    """Return whether each matrix is a rotation and a translation. `tolerance` allows for rounding in text files."""
    with np.errstate(all="ignore"):
        rotation = poses[..., :3, :3]
        is_finite = np.isfinite(poses).all((-1, -2))
        is_orthonormal = np.abs(rotation @ np.swapaxes(rotation, -1, -2) - np.eye(3)).max((-1, -2)) < tolerance
        is_right_handed = np.linalg.det(rotation) > 0
        is_affine = np.abs(poses[..., 3, :] - (0, 0, 0, 1)).max(-1) < 1e-9
        return is_finite & is_orthonormal & is_right_handed & is_affine
