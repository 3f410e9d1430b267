"""The rolling static map, on synthetic hyperframes of one post."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from hyperframes_jax.datatypes.hyperframe import Hyperframe, Status
from hyperframes_jax.geometry.camera import Camera
from hyperframes_jax.geometry.grid import Grid
from hyperframes_jax.geometry.poses import (
    invert_pose,
    make_camera_mounting,
    make_planar_pose,
    make_pose,
    transform_points,
)
from hyperframes_jax.runtime.rolling_map import RollingMap

GRID = Grid((-6.0, -5.0), 0.2, (80, 50))
BLEND_S = 0.08
POST_POSITION_M = np.array([4.0, 1.5, 0])
WORLD_FROM_START = make_pose(Rotation.from_euler("xyz", [1.5, 0.2, 2]).as_matrix(), [500_000, 4_000_000, 30])
"""Far from the world's origin, and tilted."""


def find_post_cells(start_from_base, radius_m=0.45):
    post_xy = transform_points(invert_pose(start_from_base), POST_POSITION_M)[:2]
    return np.linalg.norm(GRID.centres() - post_xy, axis=-1) < radius_m


def make_hyperframe(start_from_base, frame_index, has_post=True, is_moving=False):
    """Return the forecast of a camera that observes the ground beyond 2 m ahead. The ground is 0.3 m high."""
    is_known = GRID.centres()[..., 0] > 2
    is_post = find_post_cells(start_from_base) & has_post
    zero_displacement_m = np.zeros((*GRID.shape, 2), np.float32)
    return Hyperframe(
        origin_m=np.array(GRID.origin_m),
        cell_m=GRID.cell_m,
        timestamp_ns=frame_index * 100_000_000,
        world_from_base=WORLD_FROM_START @ start_from_base,
        base_from_camera=np.eye(4)[None],
        horizons_s=np.zeros(1),
        obstacle=np.where(is_known, is_post, 0.25).astype(np.float32),
        drivable=np.where(is_known, ~is_post, 0.25).astype(np.float32),
        known=is_known.astype(np.float32),
        height_m=np.where(is_known, 0.3 - start_from_base[2, 3], 0).astype(np.float32),
        occupancy=(is_post & is_known & is_moving)[None].astype(np.float32),
        displacement_m=zero_displacement_m[None],
        past_displacement_m=zero_displacement_m,
        status=Status.READY,
    )


@pytest.mark.parametrize("yaw_sign", [1, -1])
def test_rolling_map_retains_position_and_sharpness_of_obstacle_out_of_view(yaw_sign):
    rolling_map = RollingMap(GRID, BLEND_S)
    for index in range(200):
        pose = make_planar_pose(0.037 * index, -0.003 * index, yaw_sign * 0.003 * index)
        pose[2, 3] = 0.001 * index
        fused = rolling_map.fuse_hyperframe(make_hyperframe(pose, index))
    is_post = find_post_cells(pose, 0.25)
    is_nearby_ground = find_post_cells(pose, 1.2) & ~find_post_cells(pose, 0.8)
    assert GRID.centres()[is_post][:, 0].max() < 0
    assert fused.obstacle[is_post].min() > 0.8
    assert fused.known[is_post].min() > 0.9
    assert fused.obstacle[is_nearby_ground].max() < 0.05
    assert fused.drivable[is_nearby_ground].min() > 0.95
    np.testing.assert_allclose(fused.height_m[is_nearby_ground], 0.3 - pose[2, 3], atol=1e-3)


def test_rolling_map_keeps_unobserved_cells_and_favours_new_observation():
    rolling_map = RollingMap(GRID, BLEND_S)
    pose = np.eye(4)
    first = make_hyperframe(pose, 0)
    np.testing.assert_array_equal(rolling_map.fuse_hyperframe(first).obstacle, first.obstacle)
    fused = rolling_map.fuse_hyperframe(make_hyperframe(pose, 1, has_post=False))
    assert 0 < fused.obstacle[find_post_cells(pose)].max() < 0.35
    assert (fused.obstacle[first.known == 0] == 0.25).all()
    assert not fused.known[first.known == 0].any()


def test_rolling_map_clears_obstacle_that_starts_to_move():
    rolling_map = RollingMap(GRID, BLEND_S)
    rolling_map.fuse_hyperframe(make_hyperframe(np.eye(4), 0))
    rolling_map.fuse_hyperframe(make_hyperframe(np.eye(4), 1, is_moving=True))
    pose_beyond_post = make_planar_pose(5, 0, 0)
    fused = rolling_map.fuse_hyperframe(make_hyperframe(pose_beyond_post, 2))
    assert fused.obstacle[find_post_cells(pose_beyond_post)].max() <= 0.25


@pytest.mark.parametrize(("distance_m", "calls_reset"), [(1e4, False), (5, True)])
def test_rolling_map_is_empty_after_large_jump_or_reset(distance_m, calls_reset):
    rolling_map = RollingMap(GRID, BLEND_S)
    rolling_map.fuse_hyperframe(make_hyperframe(np.eye(4), 0))
    if calls_reset:
        rolling_map.reset()
    hyperframe = make_hyperframe(make_planar_pose(distance_m, 0, 0), 1)
    np.testing.assert_array_equal(rolling_map.fuse_hyperframe(hyperframe).known, hyperframe.known)


def test_rolling_map_retains_obstacle_below_image_against_predicted_free_ground():
    intrinsics = np.array([[48, 0, 47.5], [0, 48, 23.5], [0, 0, 1.0]])
    camera = Camera("front", 96, 48, intrinsics, make_camera_mounting(1.5))
    near_pose = make_planar_pose(1.6, 0, 0)  # The image ends 3 m ahead, and the post is now at 2.4 m.
    for cameras, expects_obstacle in (([camera], True), ((), False)):
        rolling_map = RollingMap(GRID, BLEND_S, cameras)
        rolling_map.fuse_hyperframe(make_hyperframe(np.eye(4), 0))
        for index in range(1, 20):
            fused = rolling_map.fuse_hyperframe(make_hyperframe(near_pose, index, has_post=False))
        assert (fused.obstacle[find_post_cells(near_pose, 0.25)].min() > 0.8) == expects_obstacle


def test_rolling_map_keeps_ground_known_after_mover_crosses_it():
    rolling_map = RollingMap(GRID, BLEND_S)
    rolling_map.fuse_hyperframe(make_hyperframe(np.eye(4), 0, has_post=False))
    occupancy = find_post_cells(np.eye(4))[None] * 1.0
    rolling_map.fuse_hyperframe(replace(make_hyperframe(np.eye(4), 1, has_post=False), occupancy=occupancy))
    pose_beyond_post = make_planar_pose(5, 0, 0)
    fused = rolling_map.fuse_hyperframe(make_hyperframe(pose_beyond_post, 2))
    assert fused.known[find_post_cells(pose_beyond_post)].min() > 0.9
