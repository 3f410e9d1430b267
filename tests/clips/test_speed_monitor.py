"""A collapsed speed of visual odometry is detected by the import, by `check` and by `LiveOdometry`."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from hyperframes_jax import Clip, InputError
from hyperframes_jax.clips.assembly import assemble
from hyperframes_jax.clips.checks import check_clip
from hyperframes_jax.clips.clip import Frame, Recorded
from hyperframes_jax.clips.ground_plane import CameraStep
from hyperframes_jax.clips.rig import Options, Rig
from hyperframes_jax.clips.speed_monitor import MIN_CONFIDENCE, SpeedMonitor
from hyperframes_jax.clips.spool import spooling
from hyperframes_jax.geometry.poses import make_planar_pose
from hyperframes_jax.runtime.live_odometry import LiveOdometry
from tests.support.corridor import CAMERA, CAMERA_HEIGHT_M, TEXTURE, render_corridor

INTERVAL_S = 0.1
INTERVAL_NS = 10**8
SPEED_MPS = 3.0
CRUISE_MPS = np.full(32, SPEED_MPS)
STOP_AND_GO_MPS = np.r_[[SPEED_MPS] * 10, 2, 1, [0] * 10, np.linspace(0.3, SPEED_MPS, 10)]


def integrate_speeds(speeds_mps):
    return make_planar_pose(np.cumsum(speeds_mps) * INTERVAL_S - 4, 0, 0)


def render_images(speeds_mps, wet_frames=()):
    """In `wet_frames` the floor shows only a reflection that is fixed in the image."""
    images = []
    for index, pose in enumerate(integrate_speeds(speeds_mps)):
        world_from_camera = pose @ CAMERA.base_from_camera
        image, depth_m = render_corridor(world_from_camera)
        if index in wet_frames:
            is_floor = CAMERA_HEIGHT_M + depth_m * (CAMERA.compute_rays() @ world_from_camera[2, :3]) < 0.3
            image = np.where(is_floor, 100 + 0.1 * TEXTURE[:160, :256], image).astype(np.uint8)
        images.append(cv2.cvtColor(image, cv2.COLOR_GRAY2RGB))
    return images


def import_clips(output_directory, images):
    with spooling("video", output_directory) as spool:
        for index, image in enumerate(images):
            spool.add_image(0, index * INTERVAL_NS, image)
        return assemble(spool, Rig((CAMERA,)), None, Options()).clips


def compute_speeds(poses):
    return np.linalg.norm(np.diff(poses[:, :3, 3], axis=0), axis=1) / INTERVAL_S


def run_live_odometry(images):
    odometry = LiveOdometry(CAMERA)
    poses = []
    is_reliable = []
    for index, image in enumerate(images):
        poses.append(odometry.estimate_pose(image, index * INTERVAL_NS))
        is_reliable.append(odometry.is_reliable)
    return compute_speeds(np.array(poses)), np.array(is_reliable[1:])


def run_monitor(estimated_mps, actual_mps, depth_m=8.0, ground_score=0.6, accepts_standstill=True):
    monitor = SpeedMonitor(1.5, accepts_standstill=accepts_standstill)
    confidences = []
    for estimate, actual in zip(estimated_mps, actual_mps, strict=True):
        step = CameraStep(0, 1, np.zeros(3), np.zeros(3), np.empty((0, 3)), flow_px=actual, parallax_px=actual)
        step = replace(step, expansion=actual * INTERVAL_S / depth_m, moving_fraction=float(actual > 0))
        confidences.append(monitor.update(step, INTERVAL_S, estimate, ground_score))
    return np.array(confidences) >= MIN_CONFIDENCE


@pytest.mark.parametrize("depth_m", [8.0, np.inf], ids=["with parallax", "without parallax"])
def test_speed_monitor_rejects_a_collapse_until_the_speed_recovers(depth_m):
    is_reliable = run_monitor(np.r_[[8] * 10, 5.5, 3, [0.9] * 80, [8] * 5], [8] * 97, depth_m)
    assert is_reliable[:10].all()
    assert not is_reliable[12:92].any()
    assert is_reliable[-3:].all()


def test_speed_monitor_rejects_a_gradual_collapse_and_recovers_at_a_standstill():
    is_reliable = run_monitor(np.r_[[8] * 10, np.linspace(8, 0.2, 20), [0.2] * 10, [0] * 5], [8] * 40 + [0] * 5)
    assert not is_reliable[30:40].any()
    assert is_reliable[-3:].all()


def test_speed_monitor_of_an_import_rejects_static_images_after_a_collapse():
    speeds_mps = [8] * 10 + [0] * 70
    assert not run_monitor(speeds_mps, speeds_mps, accepts_standstill=False)[10:].any()


def test_speed_monitor_accepts_emergency_braking_and_a_fast_start():
    speeds_mps = np.r_[[20] * 5, np.arange(20, 0, -1), [0] * 10, np.arange(0, 20, 0.6)]
    assert run_monitor(speeds_mps, speeds_mps).all()


def test_speed_monitor_rejects_a_speed_that_the_ground_does_not_show():
    assert not run_monitor([8] * 20, [8] * 20, ground_score=0.05)[10:].any()


@pytest.mark.slow
def test_import_splits_at_a_wet_segment_and_rejects_a_wet_recording(tmp_path):
    clips = import_clips(tmp_path / "clip", render_images(np.full(44, SPEED_MPS), range(18, 27)))
    assert len(clips) == 2
    for clip in clips:
        np.testing.assert_allclose(compute_speeds(clip.world_from_base), SPEED_MPS, rtol=0.15)
    with pytest.raises(InputError, match="--poses"):
        import_clips(tmp_path / "wet", render_images(CRUISE_MPS[:20], range(4, 20)))


def test_live_odometry_is_unreliable_on_a_wet_segment():
    speeds_mps, is_reliable = run_live_odometry(render_images(CRUISE_MPS[:26], range(10, 19)))
    assert speeds_mps.min() < 1
    assert speeds_mps[is_reliable].min() > 0.9 * SPEED_MPS
    assert is_reliable[:9].all()
    assert is_reliable[-3:].all()
    assert not is_reliable[12:17].any()


def test_live_odometry_measures_the_speed_past_a_bonnet():
    images = render_images(CRUISE_MPS[:10])
    for image in images:
        image[120:] = TEXTURE[:40, :256, None].clip(0, 255)
    speeds_mps, is_reliable = run_live_odometry(images)
    assert is_reliable[3:].all()
    np.testing.assert_allclose(speeds_mps[3:], SPEED_MPS, rtol=0.15)


@pytest.mark.slow
def test_real_braking_stopping_and_starting_are_no_collapse(tmp_path):
    images = render_images(STOP_AND_GO_MPS)
    assert run_live_odometry(images)[1].all()
    (clip,) = import_clips(tmp_path / "clip", images)
    assert len(clip) == len(images)
    assert check_clip(clip).faults == []


@pytest.mark.slow
def test_check_finds_a_collapse_in_recorded_odometry(tmp_path):
    frames = zip(render_images(CRUISE_MPS), integrate_speeds(CRUISE_MPS), strict=True)
    recording = (Recorded(Frame([image], pose, index * INTERVAL_NS)) for index, (image, pose) in enumerate(frames))
    clip = Clip.write(tmp_path / "clip", [CAMERA], recording)
    report = check_clip(clip)
    assert report.faults == []
    for collapsed_mps in (0, 0.35):
        poses = integrate_speeds(np.r_[CRUISE_MPS[:12], [collapsed_mps] * 8, CRUISE_MPS[20:]])
        for pose_source in ("recorded", "video"):
            collapsed_clip = replace(clip, world_from_base=poses, pose_source=pose_source)
            assert [fault.kind for fault in check_clip(collapsed_clip, tracks=report.tracks).faults] == [
                "collapsed speed"
            ]
    # The position is updated at a third of the frame rate.
    repeated_pose_clip = replace(clip, world_from_base=clip.world_from_base[np.arange(len(clip)) // 3 * 3])
    assert "collapsed speed" not in [
        finding.kind for finding in check_clip(repeated_pose_clip, tracks=report.tracks).findings
    ]
