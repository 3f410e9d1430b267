"""An import corrects the odometry only where the images support the correction."""

from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from hyperframes_jax.clips.assembly import assemble
from hyperframes_jax.clips.pose_filtering import remove_jitter
from hyperframes_jax.clips.pose_tables import PoseTable
from hyperframes_jax.clips.rig import Options, Rig
from hyperframes_jax.clips.spool import spooling
from hyperframes_jax.geometry.poses import make_planar_pose, make_pose
from tests.support.corridor import CAMERA, render_corridor

FRAME_COUNT = 24
TIMES_NS = np.arange(FRAME_COUNT) * 10**8
STRAIGHT_POSES = make_planar_pose(0.1 * np.arange(FRAME_COUNT), 0, 0)
ROTATION = np.s_[:, :3, :3]
POSITION = np.s_[:, :3, 3]


def add_noise(poses, position_m, rotation_rad, seed=0):
    rotations, positions = np.random.default_rng(seed).normal(size=(2, len(poses), 3))
    return poses @ make_pose(Rotation.from_rotvec(rotation_rad * rotations).as_matrix(), position_m * positions)


def render_images(world_from_base):
    return [np.dstack([render_corridor(pose @ CAMERA.base_from_camera)[0]] * 3) for pose in world_from_base]


def import_clips(output_directory, images, poses):
    with spooling("log", output_directory) as spool:
        for time_ns, image in zip(TIMES_NS.tolist(), images, strict=True):
            spool.add_image(0, time_ns, image)
        return assemble(spool, Rig((CAMERA,)), PoseTable(Path("odometry"), poses, TIMES_NS), Options()).clips


def compute_error_ratio(clip, noisy_poses, expected, component):
    return np.abs(clip.world_from_base - expected)[component].mean() / np.abs(noisy_poses - expected)[component].mean()


def test_import_keeps_exact_poses_of_a_vibrating_camera(tmp_path):
    vibrating_poses = add_noise(STRAIGHT_POSES, 0.01, 0.01)
    assert all(remove_jitter(TIMES_NS, vibrating_poses)[1:])
    (clip,) = import_clips(tmp_path / "clip", render_images(vibrating_poses), vibrating_poses)
    np.testing.assert_allclose(clip.world_from_base, vibrating_poses, atol=1e-9)


@pytest.mark.parametrize("expected", [STRAIGHT_POSES, STRAIGHT_POSES[[0] * FRAME_COUNT]], ids=["driving", "stationary"])
def test_import_smooths_noisy_odometry(tmp_path, expected):
    noisy_poses = add_noise(expected, 0.03, 0.01)
    (clip,) = import_clips(tmp_path / "clip", render_images(expected), noisy_poses)
    assert compute_error_ratio(clip, noisy_poses, expected, ROTATION) < 0.6
    assert compute_error_ratio(clip, noisy_poses, expected, POSITION) < 0.6


def test_import_smooths_noisy_positions_and_keeps_real_rotations(tmp_path):
    vibrating_poses = add_noise(STRAIGHT_POSES, 0, 0.01)
    noisy_poses = add_noise(vibrating_poses, 0.03, 0, seed=1)
    (clip,) = import_clips(tmp_path / "clip", render_images(vibrating_poses), noisy_poses)
    np.testing.assert_allclose(clip.world_from_base[ROTATION], vibrating_poses[ROTATION], atol=1e-9)
    assert compute_error_ratio(clip, noisy_poses, vibrating_poses, POSITION) < 0.6


def test_import_smooths_only_the_noisy_segment(tmp_path):
    noisy_poses = add_noise(STRAIGHT_POSES, 0.01, 0.01)
    true_poses = np.concatenate([noisy_poses[:12], STRAIGHT_POSES[12:]])
    (clip,) = import_clips(tmp_path / "clip", render_images(true_poses), noisy_poses)
    np.testing.assert_allclose(clip.world_from_base[:10], noisy_poses[:10], atol=1e-9)
    assert compute_error_ratio(clip, noisy_poses, true_poses, np.s_[14:, :3, :3]) < 0.6


def test_import_keeps_poses_without_usable_images(tmp_path):
    noisy_poses = add_noise(STRAIGHT_POSES, 0.03, 0.01)
    (clip,) = import_clips(tmp_path / "clip", [np.full((160, 256, 3), 90, np.uint8)] * FRAME_COUNT, noisy_poses)
    np.testing.assert_allclose(clip.world_from_base, noisy_poses, atol=1e-9)


def test_import_splits_at_an_abrupt_rotation_only_if_the_images_do_not_show_it(tmp_path):
    rotated_poses = STRAIGHT_POSES @ make_planar_pose(0, 0, 0.35 * (np.arange(FRAME_COUNT) >= 12))
    (clip,) = import_clips(tmp_path / "real rotation", render_images(rotated_poses), rotated_poses)
    np.testing.assert_allclose(clip.world_from_base, rotated_poses, atol=1e-9)
    assert [len(clip) for clip in import_clips(tmp_path / "reset", render_images(STRAIGHT_POSES), rotated_poses)] == [
        12,
        12,
    ]
