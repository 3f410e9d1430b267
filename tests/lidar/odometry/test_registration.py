"""Downsampling, deskewing, the plane map, and scan registration, on synthetic point clouds."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from hyperframes_jax.geometry.poses import invert_pose, make_planar_pose, transform_points
from hyperframes_jax.lidar.odometry.planes import PlaneMap
from hyperframes_jax.lidar.odometry.primitives import (
    TIME,
    compute_relative_twist,
    deskew_and_transform,
    downsample_points,
    exponentiate_twist,
    to_timed_points,
)
from hyperframes_jax.lidar.odometry.registration import register_scan

SEEDS = st.integers(0, 2**32 - 1)
HYPOTHESIS_SETTINGS = settings(max_examples=8, deadline=None, derandomize=True, database=None)


def sample_room_points(rng, point_count=6000):
    """Sample noisy points on the six faces of a box around the origin."""
    points = rng.uniform(-1, 1, (point_count, 3))
    face_axes = rng.integers(3, size=point_count)
    points[np.arange(point_count), face_axes] = rng.choice([-1, 1], point_count)
    return to_timed_points(points * (5.1, 3.6, 1.4) + rng.normal(0, 0.01, (point_count, 3)))


def build_plane_map(points, map_from_points):
    planes = PlaneMap(voxel_m=0.4, noise_m=0.02)
    planes.add_points(points, map_from_points)
    planes.fit_planes()
    return planes


@HYPOTHESIS_SETTINGS
@given(SEEDS)
def test_downsample_points_returns_voxel_centroids(seed):
    points = to_timed_points(np.random.default_rng(seed).normal(0, 2, (500, 4)))
    _, voxel_indices, counts = np.unique(np.floor(points[:, :3] / 2), axis=0, return_inverse=True, return_counts=True)
    expected = np.stack([np.bincount(voxel_indices, column) / counts for column in points.T], 1)
    assert np.allclose(np.sort(downsample_points(points, 2.0), 0), np.sort(expected, 0), atol=1e-5)


@HYPOTHESIS_SETTINGS
@given(SEEDS)
def test_deskew_and_transform_matches_exponential_map(seed):
    rng = np.random.default_rng(seed)
    points = sample_room_points(rng, 20)
    velocity = rng.normal(0, np.repeat([0.5, 10], 3))
    points[:, TIME] = rng.uniform(-0.05, 0.05, 20)
    expected = [transform_points(exponentiate_twist(velocity * point[TIME]), point[:3]) for point in points]
    assert np.allclose(deskew_and_transform(points, np.eye(4), velocity)[:, :3], expected, atol=2e-3)


@HYPOTHESIS_SETTINGS
@given(SEEDS)
def test_remove_points_undoes_add_points(seed):
    rng = np.random.default_rng(seed)
    room_points = sample_room_points(rng)
    room_pose = make_planar_pose(1e5, -2e4, 1)
    clutter_points = to_timed_points(rng.uniform(-9, 9, (20_000, 3)))  # Enough to resize the hash table.
    clutter_pose = make_planar_pose(1e5, -2e4, 2)
    expected = build_plane_map(room_points, room_pose).match_points(room_points, room_pose, np.zeros(6))

    planes = build_plane_map(clutter_points, clutter_pose)
    planes.add_points(room_points, room_pose)
    planes.fit_planes()
    planes.remove_points(clutter_points, clutter_pose)
    planes.fit_planes()
    actual = planes.match_points(room_points, room_pose, np.zeros(6))

    assert np.array_equal(expected.point_indices, actual.point_indices)
    assert len(expected.point_indices) > 0.9 * len(room_points)
    assert np.allclose(np.abs(expected.distances_m), np.abs(actual.distances_m), atol=1e-7)


@HYPOTHESIS_SETTINGS
@given(SEEDS)
def test_register_scan_recovers_small_motion_with_outliers(seed):
    rng = np.random.default_rng(seed)
    expected_pose = exponentiate_twist(rng.normal(0, np.repeat([0.015, 0.05], 3)))
    inliers = deskew_and_transform(sample_room_points(rng), invert_pose(expected_pose))
    outliers = to_timed_points(rng.uniform(-4, 4, (1500, 3)))
    planes = build_plane_map(sample_room_points(rng), np.eye(4))
    registration = register_scan(planes, np.r_[inliers, outliers], np.eye(4))
    assert np.abs(compute_relative_twist(expected_pose, registration.map_from_scan)).max() < 0.01
    assert not registration.is_degenerate


def test_register_scan_reports_rotation_about_cylinder_axis_as_degenerate():
    rng = np.random.default_rng(0)
    bearings = np.exp(1j * rng.uniform(0, 7, 9000))
    heights_m = rng.uniform(-3, 2, 9000).clip(-1.1)
    radii_m = np.where(heights_m > -1.1, 6, rng.uniform(0, 6, 9000))
    xy_m = bearings * radii_m + 2j
    cylinder = to_timed_points(np.c_[xy_m.real, xy_m.imag, heights_m])
    (direction,) = register_scan(build_plane_map(cylinder, np.eye(4)), cylinder, np.eye(4)).degenerate_directions.T
    assert np.allclose(direction / direction[2], (0, 0, 1, 2, 0, 0), atol=0.1)
