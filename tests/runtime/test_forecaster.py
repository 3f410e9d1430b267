"""The camera forecaster: agreement with training, warm-up, input validation, loading, and the `predict` command."""

import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest

from hyperframes_jax.cli.main import main
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.datatypes.hyperframe import Hyperframe, Status, get_frame_path
from hyperframes_jax.models.encoder import Encoder
from hyperframes_jax.models.loading import CameraNetworkConfig, SavedModel, list_checkpoints
from hyperframes_jax.models.weights import merge_network
from hyperframes_jax.runtime.faults import Fault
from hyperframes_jax.runtime.forecaster import Forecaster
from hyperframes_jax.runtime.live_odometry import LiveOdometry
from hyperframes_jax.training.dataset import open_dataset
from hyperframes_jax.training.loader import read_example
from tests.support import synthetic
from tests.support.model_world import forecast_newer_frame
from tests.support.streaming import assert_hyperframes_equal, step_frames

pytestmark = pytest.mark.slow


@pytest.fixture
def forecaster(tiny, tiny_run):
    return Forecaster.load(tiny_run, tiny.clip.cameras, encoder=tiny.encoder)


def test_streaming_matches_training_forward_pass(tiny, tiny_run, forecaster):
    hyperframes = []
    for frame in tiny.clip.frames():
        forecaster._stream._mover_state = forecaster._stream._empty_mover_state
        hyperframes += step_frames(forecaster, [frame])
    network_config = CameraNetworkConfig(tiny.config.model, tiny.encoder.identity)

    @jax.jit
    def forecast_example(weights, example):
        return forecast_newer_frame(merge_network(network_config, weights), example)

    model = SavedModel.load(tiny_run)
    (prepared_clip,) = open_dataset(tiny.dataset)
    for index in (0, 2, 13):
        example = read_example(prepared_clip, index, tiny.config.model, np.random.default_rng(0), False)
        expected = forecast_example(model.weights, example)
        np.testing.assert_allclose(hyperframes[index].occupancy[0], expected["occupancy"][0], rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("fps", [5, 60])
def test_step_warms_up_in_one_second_with_bounded_history_and_no_recompilation(forecaster, fps, caplog):
    frames = list(synthetic.make_frames(2 * fps, forecaster.cameras[0], fps))
    hyperframes = step_frames(forecaster, frames[:1])
    with jax.log_compiles():
        hyperframes += step_frames(forecaster, frames[1:])
    assert [hyperframe.status for hyperframe in hyperframes] == [Status.WARMING_UP] * fps + [Status.READY] * fps
    assert "Compiling" not in caplog.text
    assert len(forecaster._stream._history) <= 1.1 * fps + 1
    assert len(forecaster._recent_frames) <= 0.1 * fps + 2


def test_late_repeated_and_invalid_frames_do_not_change_state(tiny, forecaster):
    frames = list(tiny.clip.frames())[:6]
    expected = step_frames(forecaster, frames)
    forecaster.reset()
    step_frames(forecaster, frames[:5])
    for stale_hyperframe in step_frames(forecaster, [frames[4], frames[1]]):
        assert_hyperframes_equal(stale_hyperframe, replace(expected[4], status=Status.STALE))
        assert stale_hyperframe.timestamp_ns == frames[4].timestamp_ns
    (image,) = frames[5].images
    pose = frames[5].world_from_base
    for invalid_fields, message in [
        ({"images": [image[1:]]}, "shape"),
        ({"images": [image / 255]}, "float64"),
        ({"images": image}, "list of 1"),
        ({"world_from_base": pose.T}, "last row"),
        ({"world_from_base": pose[:3]}, "4x4"),
        ({"timestamp_ns": 12.5}, "nanoseconds"),
    ]:
        with pytest.raises(InputError, match=message):
            step_frames(forecaster, [replace(frames[5], **invalid_fields)])
    assert_hyperframes_equal(step_frames(forecaster, frames[5:])[0], expected[5])


def test_gap_clears_history(tiny, forecaster):
    frames = list(tiny.clip.frames())
    actual = step_frames(forecaster, frames[:4] + frames[12:])[-1]
    forecaster.reset()
    assert_hyperframes_equal(actual, step_frames(forecaster, frames[12:])[-1])


def test_load_rejects_wrong_encoder_and_invalid_model_files(tiny, tiny_run, tiny_dinov2, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model_directory = shutil.copytree(list_checkpoints(tiny_run)[-1] / "model", tmp_path / "runs" / "yard")
    with pytest.raises(InputError, match="was trained on"):
        Forecaster.load(model_directory, tiny.clip.cameras, encoder=Encoder.load(tiny_dinov2, 99))
    with pytest.raises(InputError, match="runs/yrad: no such directory"):
        SavedModel.load("runs/yrad")
    (model_directory / "model.safetensors").write_bytes(b"truncated")
    with pytest.raises(InputError, match=r"model\.safetensors: damaged"):
        SavedModel.load(model_directory)
    (model_directory / "config.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="format version 99"):
        SavedModel.load(model_directory)


def test_predict_writes_frames_video_and_codebook(tiny, tiny_run, forecaster, tmp_path):
    output_directory = tmp_path / "out"
    command = ["predict", str(tiny.clip.path), "--model", str(tiny_run), "--out", str(output_directory)]
    assert main(command) == 0
    for index, expected in enumerate(step_frames(forecaster, tiny.clip.frames())):
        assert_hyperframes_equal(Hyperframe.load(get_frame_path(output_directory, index)), expected)
    with np.load(output_directory / "codebook.npz") as codebook:
        assert codebook["trajectories_m"].shape == (tiny.config.model.codes, len(codebook["times_s"]), 2)
    assert (output_directory / "video.mp4").stat().st_size > 1000
    assert main(command) == 2


def test_step_without_pose_is_stale_if_motion_cannot_be_estimated(tiny, forecaster):
    """The odometry estimates no motion from this clip's images, although the robot drives at 2 m/s."""
    hyperframes = [forecaster.step(frame.images, None, frame.timestamp_ns) for frame in tiny.clip.frames()]
    assert hyperframes[-1].status == Status.STALE
    assert forecaster.fault == Fault.ODOMETRY


def test_step_estimates_poses_and_clears_history_when_poses_are_supplied(tiny, forecaster, monkeypatch):
    monkeypatch.setattr(LiveOdometry, "is_reliable", True)
    *previous_frames, last_frame = tiny.clip.frames()
    hyperframes = [forecaster.step(frame.images, None, frame.timestamp_ns) for frame in previous_frames]
    np.testing.assert_allclose(hyperframes[0].world_from_base, np.eye(4), atol=1e-9)
    assert hyperframes[-1].status == Status.READY
    assert np.isfinite(hyperframes[-1].occupancy).all()
    assert step_frames(forecaster, [last_frame])[0].status == Status.WARMING_UP
