"""The demo and the notebooks. They use the same robot and step count, so that they share compiled programs."""

import re
import shlex
from unittest import mock

import numpy as np
import pytest
from packaging.requirements import Requirement

import hyperframes_jax as hf
from hyperframes_jax.cli.main import main
from hyperframes_jax.datatypes.hyperframe import get_frame_path
from hyperframes_jax.evaluation.runs import evaluate_predictions
from hyperframes_jax.models.loading import PACKAGED_MODELS_DIRECTORY, SavedModel
from hyperframes_jax.viz.recording import VIDEO_NAME, open_clip_video
from tests.support.notebooks import COLABS, read_code_cells, run_cell, run_notebook

pytestmark = pytest.mark.usefixtures("encode_once")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def list_html_tags(html_outputs):
    return [re.search(r"<(img|video|table|iframe)", html)[1] for html in html_outputs]


def read_map_head_kernel(model):
    return SavedModel.load(model).weights["params"]["map_head"]["direct"]["kernel"]


def test_packaged_weights_are_under_five_megabytes():
    assert sum(file.stat().st_size for file in (PACKAGED_MODELS_DIRECTORY / "sim").iterdir()) < 5_000_000


@pytest.mark.slow
def test_demo_trains_and_outperforms_the_baselines_on_an_unseen_world(tmp_path):
    output_directory = tmp_path / "演示 demo"
    options = ["--seconds", "2.8", "--steps", "2", "--drive-seconds", "0.5", "--objects", "0"]
    assert main(["demo", "--out", str(output_directory), *options]) == 0
    report = (output_directory / "report.html").read_text("utf-8")
    assert report.count("data:video/mp4;base64,") == 2
    assert "The true future: timed out" in report
    assert "Mover F1" in report
    assert not np.array_equal(read_map_head_kernel(output_directory / "run"), read_map_head_kernel("sim"))

    forecast_directory = output_directory / "forecast"
    scores = evaluate_predictions([hf.Clip.open(output_directory / "clips" / "unseen")], forecast_directory)
    assert scores["model"]["obstacle_f1"] > scores["all_obstacle"]["obstacle_f1"]
    assert scores["model"]["motion_error"] < scores["frozen_present"]["motion_error"]

    first_frame = hf.Hyperframe.load(get_frame_path(forecast_directory, 0))
    last_frame = hf.Hyperframe.load(get_frame_path(forecast_directory, 27))
    is_behind = last_frame.grid.centres()[..., 0] < -1
    assert last_frame.occupancy[0, is_behind].max() < 0.01
    is_unobserved = first_frame.grid.centres()[..., 0] < 2
    assert not hf.cost_map(first_frame).enterable[:, is_unobserved].any()
    assert hf.cost_map(last_frame).enterable[0].any()


@pytest.mark.parametrize("name", [path.stem for path in sorted(COLABS.glob("*.ipynb"))])
def test_notebook_has_no_outputs_or_definitions_and_installs_from_its_checkout(name, tmp_path, monkeypatch):
    cells = read_code_cells(name)
    sources = ["".join(cell["source"]) for cell in cells]
    assert not any(cell["outputs"] or cell["execution_count"] for cell in cells)
    assert not re.search(r"^\s*(def|class|from hyperframes_jax) ", "\n".join(sources), re.M)

    (tmp_path / "my colabs").mkdir()
    monkeypatch.chdir(tmp_path / "my colabs")
    pip_commands = []
    with mock.patch("importlib.util.find_spec", return_value=None):
        run_cell(sources[0], {"pip": pip_commands.append})
    requirement = Requirement(shlex.split(pip_commands[0])[-1])
    assert (requirement.name, requirement.url) == ("hyperframes-jax", tmp_path.as_uri())
    assert "cuda" not in requirement.extras
    with mock.patch("importlib.util.find_spec", lambda module: module == "jax_cuda12_plugin"):
        run_cell(sources[0], {"pip": pip_commands.append})
    assert Requirement(shlex.split(pip_commands[1])[-1]).extras == {*requirement.extras, "cuda"}


@pytest.mark.slow
def test_forecast_notebook_shows_forecasts_and_scores():
    variables, outputs = run_notebook("forecast", SECONDS=1.2)
    assert list_html_tags(outputs) == ["img", "img", "video", "table"]
    assert variables["hyperframe"].known.max() > 0.5
    assert "Obstacle F1" in outputs[-1]


@pytest.mark.slow
def test_pretrain_notebook_trains_on_a_video():
    clip = hf.simulate("clip", "car", 2000, 1.2, lidar=False)
    with open_clip_video(clip, ".") as video:
        for frame in clip.frames():
            video.write(frame.images[0])
    camera = clip.cameras[0]
    fov_deg = np.degrees(2 * np.arctan(camera.width / 2 / camera.intrinsics[0, 0]))
    parameters = {"VIDEOS": [VIDEO_NAME], "FOV_DEGREES": fov_deg, "CAMERA_HEIGHT_M": camera.base_from_camera[2, 3]}
    variables, outputs = run_notebook("pretrain", STEPS=2, **parameters)
    assert list_html_tags(outputs) == ["iframe", "video"]
    assert variables["last"].pose_source == "video"
    assert (variables["work"] / "run" / "checkpoints" / "000002").is_dir()


@pytest.mark.slow
def test_finetune_notebook_learns_classes():
    parameters = {"PLATFORM": "car", "SECONDS": 1.2, "ADAPT_STEPS": 2, "OBJECTS": 4, "FRAMES": 10, "STEPS": 2}
    variables, outputs = run_notebook("finetune", **parameters)
    assert list_html_tags(outputs) == ["img", "video", "table"]
    assert "Semantic mIoU" in outputs[-1]
    assert "car" in SavedModel.load(variables["work"] / "named").settings.model.classes


@pytest.mark.slow
def test_plan_notebook_plans_every_frame():
    variables, outputs = run_notebook("plan", SECONDS=0.4)
    assert list_html_tags(outputs) == ["img", "video"]
    assert len(variables["plans"]) == 4
    assert variables["costs"].enterable.any()
    assert np.isfinite(variables["plan"].path).all()


@pytest.mark.slow
def test_lidar_notebook_detects_and_lifts_in_every_scan():
    variables, outputs = run_notebook("lidar", SECONDS=0.3)
    assert list_html_tags(outputs) == ["video", "img", "video", "video"]
    assert variables["report"]["scans"] == 3
    assert None not in variables["detected"] + variables["lifted"]


def test_show_escapes_html_pages_and_rejects_unsupported_input(tmp_path):
    (tmp_path / "page.html").write_text('"><script>')
    assert "<script>" not in hf.show(tmp_path / "page.html").html
    (tmp_path / "notes.txt").write_text("words")
    invalid_inputs = [(tmp_path, "video.mp4: no such"), (tmp_path / "notes.txt", "notes.txt"), (np.eye(3), "uint8")]
    for value, message in invalid_inputs:
        with pytest.raises(hf.InputError, match=message):
            hf.show(value)
