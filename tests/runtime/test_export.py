"""The exported step of a camera model, and the `export` command."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import cv2
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

from hyperframes_jax.cli.main import main
from hyperframes_jax.core.timestamps import MAX_BURST_INTERVALS
from hyperframes_jax.datatypes.hyperframe import Hyperframe, Status
from hyperframes_jax.geometry.poses import make_planar_pose
from hyperframes_jax.models.encoder import Encoder
from hyperframes_jax.models.loading import SavedModel
from hyperframes_jax.runtime.export.step import rectify_image
from hyperframes_jax.runtime.faults import Fault
from hyperframes_jax.runtime.forecaster import Forecaster
from tests.support import ROOT, synthetic

KITTI_IMAGE_DIRECTORY = ROOT.parent / "shared/data/sample/kitti_raw/2011_09_26/2011_09_26_drive_0005_sync/image_02/data"
IMAGE_SIZE = (192, 96)
FAST_COMPILATION_FLAGS = "--xla_backend_optimization_level=0"
STATE_NAMES = {
    *("history_count", "history_times_ns", "history_poses", "history_values", "history_images"),
    *("history_started_ns", "history_movers"),
    *("history_square_planes", "history_square_centre", "history_square_world_from_anchor"),
    *("latest_exists", "latest_time_ns", "latest_pose", "picture_samples", "picture_first_pose", "picture_frozen"),
    *("intervals_short_count", "intervals_plausible_count"),
}


@pytest.fixture(scope="module")
def model_directory(tiny_run, tmp_path_factory):
    """The tiny model, with output biases that give it known ground and movers."""
    model = SavedModel.load(tiny_run)
    model.weights["params"]["map_head"]["out"]["bias"] += np.array([0, 0, 0.5, 0, 1.0], np.float32)
    directory = tmp_path_factory.mktemp("export") / "model"
    model.save(directory)
    return directory


def make_faulty_frames(camera):
    """Return frames at a UTM position and an epoch time, with every fault. The images are real if KITTI is present."""
    frames = list(synthetic.make_frames(34, camera, fps=20))
    if paths := sorted(KITTI_IMAGE_DIRECTORY.glob("*.jpg")):
        images = (cv2.resize(cv2.imread(path)[..., ::-1], IMAGE_SIZE, interpolation=cv2.INTER_AREA) for path in paths)
        frames = [replace(frame, images=[image]) for frame, image in zip(frames, images, strict=False)]
    noise = np.random.default_rng(0).normal(30, 15, frames[22].images[0].shape)
    frames[22] = replace(frames[22], images=[noise.clip(0, 255).astype(np.uint8)])
    frames[23] = replace(frames[23], images=[0 * frames[23].images[0]])
    frames[25] = replace(frames[25], images=frames[24].images)
    frames[27] = replace(frames[27], world_from_base=np.full((4, 4), np.nan))
    jump = make_planar_pose(0, 9, 0)
    frames[30:] = [replace(frame, world_from_base=frame.world_from_base @ jump) for frame in frames[30:]]
    frames[32:] = [replace(frame, timestamp_ns=frame.timestamp_ns + 10**9) for frame in frames[32:]]
    return frames[:5] + frames[3:4] + frames[8:]


def run_standalone_step(step_path, step_inputs, directory):
    """Run the exported file in a process that does not import the package, and return its stacked outputs."""
    np.savez(directory / "in.npz", **{name: [inputs[name] for inputs in step_inputs] for name in step_inputs[0]})
    script = ROOT / "benchmarks" / "standalone.py"
    command = [sys.executable, "-I", script, step_path, directory / "in.npz", directory / "out.npz"]
    subprocess.run(command, env=os.environ | {"XLA_FLAGS": FAST_COMPILATION_FLAGS}, check=True)
    return dict(np.load(directory / "out.npz"))


def assert_hyperframes_close(actual, expected, frame_index):
    for name, expected_value in vars(expected).items():
        if expected_value is None:
            assert getattr(actual, name) is None
        else:
            is_close = np.isclose(getattr(actual, name), expected_value, rtol=0.01, atol=0.01)
            assert is_close.mean() > 0.97, (frame_index, name)


@pytest.mark.slow
@pytest.mark.parametrize("file_format", ["onnx", "stablehlo"])
def test_exported_step_matches_forecaster_without_package(file_format, model_directory, tiny_dinov2, tmp_path):
    """The ONNX file has a clip's distorted camera built in, and the StableHLO file takes a pinhole camera as inputs."""
    camera = synthetic.make_camera(*IMAGE_SIZE)
    step_path = tmp_path / f"step.{file_format}"
    if file_format == "onnx":
        options = ["--clip", str(synthetic.write_clip(tmp_path / "clip", 2, size=IMAGE_SIZE).path)]
        calibration = {}
    else:
        camera = replace(camera, distortion=())
        options = ["--image-size", *map(str, IMAGE_SIZE)]
        calibration = {"intrinsics": [camera.intrinsics], "mounting": [camera.base_from_camera]}
    options += ["--format", file_format, "--out", str(step_path), "--max-fps", "20"]
    assert main(["export", str(model_directory), *options]) == 0

    frames = make_faulty_frames(camera)
    step_inputs = [
        {"images": frame.images, "pose": frame.world_from_base, "time_ns": frame.timestamp_ns} | calibration
        for frame in frames
    ]
    # After the frames, the clock advances as one in microseconds does.
    step_inputs += [
        step_inputs[-1] | {"time_ns": frames[-1].timestamp_ns + 50_000 * index}
        for index in range(1, MAX_BURST_INTERVALS + 3)
    ]
    outputs = run_standalone_step(step_path, step_inputs, tmp_path)
    assert (outputs["fault"][-2:] == Fault.TIME_UNIT).all()
    assert (outputs["status"][-2:] == Status.STALE).all()
    assert not outputs["known"][-2:].any()
    assert (outputs["fault"] == Fault.BLANK).sum() == 2

    outputs = {name: arrays[: len(frames)] for name, arrays in outputs.items()}
    faults = outputs.pop("fault")
    forecaster = Forecaster.load(model_directory, camera, encoder=Encoder.load(tiny_dinov2, 32, jnp.float32))
    np.testing.assert_array_equal(outputs.pop("codebook_m")[0], forecaster.codebook_m)
    mover_cell_count = 0
    for index, (frame, fault) in enumerate(zip(frames, faults, strict=True)):
        expected = forecaster.step(frame.images, frame.world_from_base, frame.timestamp_ns)
        np.savez(tmp_path / "frame.npz", **{name: arrays[index] for name, arrays in outputs.items()})
        actual = Hyperframe.load(tmp_path / "frame.npz")
        assert (fault, actual.status, actual.timestamp_ns) == (forecaster.fault, expected.status, expected.timestamp_ns)
        np.testing.assert_array_equal(actual.world_from_base, expected.world_from_base)
        if fault == Fault.LATE:
            assert not actual.known.any()
        else:
            mover_cell_count += (expected.token >= 0).sum()
            assert_hyperframes_close(actual, expected, index)
    assert set(faults) == {fault for fault in Fault if fault <= Fault.JUMP}
    assert Status.READY in outputs["status"]
    assert mover_cell_count > 50
    assert (outputs["known"] > 0.5).mean() > 0.1

    if file_format == "onnx":
        onnx.checker.check_model(step_path)
        onnx_model = onnx.load(step_path)
        assert onnx_model.model_version == 1
        input_names = {tensor.name for tensor in onnx_model.graph.input}
        assert input_names == {"images", "pose", "time_ns", *(f"state_{name}" for name in STATE_NAMES)}
    else:
        assert jax.export.deserialize(bytearray(step_path.read_bytes())).fun_name == "hyperframes_step_v1"


@pytest.mark.parametrize(
    ("image_size", "distortion_model"), [((301, 170), "radtan"), ((130, 40), "equidistant"), ((64, 70), None)]
)
def test_rectify_image_differs_from_opencv_only_by_rounding(image_size, distortion_model):
    camera = synthetic.make_camera(*image_size)
    camera = replace(camera, distortion_model=distortion_model) if distortion_model else replace(camera, distortion=())
    image = np.random.default_rng(0).integers(0, 256, (*image_size[::-1], 3), np.uint8)
    actual = jax.jit(lambda image: rectify_image(camera, image, 112, 56))(image)
    assert np.abs(np.asarray(actual, int) - camera.rectify(image, 112, 56)).max() <= 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--max-fps", "0"], "max_fps"),
        (["--image-size", "0", "9"], "image size"),
        (["--clip", "a", "--calibration", "b"], "not both"),
        (["--camera-height", "1"], "go with --calibration"),
        (["--calibration", "absent.yaml"], "absent.yaml"),
        (["--out", "existing"], "already exists"),
        ([], "runs/absent"),
    ],
)
def test_export_command_rejects_invalid_input_without_writing(options, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("runs").mkdir()
    Path("existing").write_text("user data")
    model = "sim" if options else "runs/absent"
    assert main(["export", model, "--format", "onnx", "--out", "step.onnx", *options]) == 2
    assert message in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["existing", "runs"]
    assert Path("existing").read_text() == "user data"
