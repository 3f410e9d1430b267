"""The fault state machine, through the camera forecaster."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.datatypes.hyperframe import Status
from hyperframes_jax.geometry.poses import make_planar_pose
from hyperframes_jax.planning.costs import cost_map
from hyperframes_jax.runtime.faults import Fault
from hyperframes_jax.runtime.forecaster import Forecaster
from hyperframes_jax.runtime.live_odometry import LiveOdometry
from tests.support import synthetic
from tests.support.streaming import assert_hyperframes_equal, step_frames

pytestmark = pytest.mark.slow


@pytest.fixture
def forecaster(tiny, tiny_run):
    return Forecaster.load(tiny_run, tiny.clip.cameras, encoder=tiny.encoder)


@pytest.fixture(scope="module")
def frames():
    return list(synthetic.make_frames(16, synthetic.make_camera()))


def assert_blocked(hyperframe):
    assert hyperframe.status == Status.STALE
    assert not hyperframe.known.any()
    assert not cost_map(hyperframe).enterable.any()
    assert np.isfinite(hyperframe.world_from_base).all()


def forecast_after_reset(forecaster, frames):
    forecaster.reset()
    return step_frames(forecaster, frames)[-1]


def make_uniform_frame(frame, grey_level):
    return replace(frame, images=[np.full_like(frame.images[0], grey_level)])


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("previous_count", [0, 3])
def test_non_finite_pose_blocks_and_clears_history(forecaster, frames, value, previous_count):
    step_frames(forecaster, frames[:previous_count])
    pose = frames[3].world_from_base.copy()
    pose[0, 3] = value
    assert_blocked(*step_frames(forecaster, [replace(frames[3], world_from_base=pose)]))
    assert forecaster.fault == Fault.NOT_FINITE
    assert step_frames(forecaster, frames[2:3])[0].status == Status.STALE
    actual = step_frames(forecaster, frames[4:6])[-1]
    assert_hyperframes_equal(actual, forecast_after_reset(forecaster, frames[4:6]))


def test_nan_in_network_state_affects_only_one_frame(forecaster, frames):
    step_frames(forecaster, frames[:3])
    stream = forecaster._stream
    stream._mover_state = np.full(stream._mover_state.shape, np.nan, np.float32)
    assert_blocked(*step_frames(forecaster, frames[3:4]))
    assert forecaster.fault == Fault.NOT_FINITE
    actual = step_frames(forecaster, frames[4:6])[-1]
    assert_hyperframes_equal(actual, forecast_after_reset(forecaster, frames[4:6]))


@pytest.mark.parametrize("jump", [(2, 0, 0), (0, -1.5, 0), (0, 0, 0.6), (1e6, 0, 0)])
def test_pose_jump_clears_history(forecaster, frames, jump):
    jumped_frame = replace(frames[3], world_from_base=frames[3].world_from_base @ make_planar_pose(*jump))
    actual = step_frames(forecaster, [*frames[:3], jumped_frame])[-1]
    assert forecaster.fault == Fault.JUMP
    assert_hyperframes_equal(actual, forecast_after_reset(forecaster, [jumped_frame]))


def test_dropped_frames_of_60_hz_camera_keep_history_until_gap(forecaster):
    frames = list(synthetic.make_frames(130, forecaster.cameras[0], fps=60))
    for index in (0, 1, 30, 31, 33, 60, 61, 91, 92):
        (hyperframe,) = step_frames(forecaster, [frames[index]])
        assert forecaster.fault == Fault.NONE
        assert (hyperframe.status == Status.READY) == (index >= 60)
    assert step_frames(forecaster, [frames[123]])[0].status == Status.WARMING_UP
    assert forecaster.fault == Fault.GAP


@pytest.mark.parametrize("grey_level", [0, 128, 255])
def test_blank_image_blocks_and_does_not_enter_history(forecaster, frames, grey_level):
    assert step_frames(forecaster, frames[:3])[-1].known.any()
    assert_blocked(*step_frames(forecaster, [make_uniform_frame(frames[3], grey_level)]))
    assert forecaster.fault == Fault.BLANK
    (actual,) = step_frames(forecaster, frames[4:5])
    assert_hyperframes_equal(actual, forecast_after_reset(forecaster, frames[:3] + frames[4:5]))


def test_blank_baseline_runs_network_with_no_known_cell(forecaster, frames):
    forecaster.skips_blank_images = False
    (hyperframe,) = step_frames(forecaster, [make_uniform_frame(frames[0], 128)])
    assert hyperframe.drivable.any()
    assert not hyperframe.known.any()


def test_frozen_image_blocks_after_robot_stops_until_image_changes(forecaster, frames):
    step_frames(forecaster, frames[:3])
    for index in range(3, 15):
        image = frames[2].images[0].copy()
        image[:2, :8] = index  # A timestamp overlay of the camera driver.
        pose = frames[min(index, 5)].world_from_base
        assert_blocked(forecaster.step([image], pose, frames[index].timestamp_ns))
        assert forecaster.fault == Fault.FROZEN
    assert step_frames(forecaster, frames[15:])[0].known.any()


def test_repeated_image_is_frozen_for_slow_robot_but_not_for_stationary_robot(forecaster, frames):
    for speed_mps, expected in ((0.0, [Fault.NONE] * 8), (0.12, [Fault.NONE] * 5 + [Fault.FROZEN] * 3)):
        forecaster.reset()
        faults = []
        for index, frame in enumerate(frames[:8]):
            pose = frames[0].world_from_base @ make_planar_pose(speed_mps * index / 10, 0.003 * (index % 2), 0)
            forecaster.step(frames[0].images, pose, frame.timestamp_ns)
            faults.append(forecaster.fault)
        assert faults == expected


def test_frozen_image_is_detected_without_odometry(forecaster, frames, monkeypatch):
    poses = (frame.world_from_base for frame in frames)
    monkeypatch.setattr(LiveOdometry, "estimate_pose", lambda *_: next(poses))
    for frame in frames[:3]:
        forecaster.step(frame.images, None, frame.timestamp_ns)
    assert_blocked(forecaster.step(frames[2].images, None, frames[3].timestamp_ns))


def test_unreliable_odometry_blocks_until_recovery(forecaster, frames, monkeypatch):
    unreliable_indices = (2, 3)
    instances = []

    def estimate_pose(odometry, image, timestamp_ns):
        frame_index = len(instances)
        instances.append(odometry)
        odometry.confidence = 0.0 if frame_index in unreliable_indices else 1.0
        return frames[frame_index].world_from_base

    monkeypatch.setattr(LiveOdometry, "estimate_pose", estimate_pose)
    for index, frame in enumerate(frames[:5]):
        hyperframe = forecaster.step(frame.images, None, frame.timestamp_ns)
        assert forecaster.fault == (Fault.ODOMETRY if index in unreliable_indices else Fault.NONE)
        if forecaster.fault:
            assert_blocked(hyperframe)
    assert len(set(instances)) == 1
    assert_hyperframes_equal(hyperframe, forecast_after_reset(forecaster, frames[4:5]))


def test_noisy_image_of_covered_lens_blocks(forecaster, frames):
    noise = np.random.default_rng(0).normal(30, 15, frames[0].images[0].shape)
    assert_blocked(forecaster.step([noise.clip(0, 255).astype(np.uint8)], np.eye(4), 0))
    assert forecaster.fault == Fault.BLANK


def test_microsecond_timestamps_are_rejected_until_reset(forecaster, frames):
    with pytest.raises(InputError, match="microseconds"):
        step_frames(forecaster, [replace(frame, timestamp_ns=frame.timestamp_ns // 1000) for frame in frames[:2]])
    assert forecast_after_reset(forecaster, frames[:2]).known.any()


def test_forecast_is_unchanged_with_x64_enabled(forecaster, frames, tiny, tiny_run):
    with jax.enable_x64():
        actual = step_frames(Forecaster.load(tiny_run, tiny.clip.cameras), frames[:2])[-1]
    assert_hyperframes_equal(actual, forecast_after_reset(forecaster, frames[:2]))
