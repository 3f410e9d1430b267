"""The `evaluate` command, on saved hyperframes and on a model."""

import json
import shutil

import pytest

from hyperframes_jax import Grid
from hyperframes_jax.cli.main import main
from hyperframes_jax.datatypes.hyperframe import get_frame_path
from hyperframes_jax.evaluation.runs import evaluate_model
from hyperframes_jax.runtime.forecaster import Forecaster
from tests.support.scenes import LEADER, START_NS, generate_forecasts, make_forecast, make_street_scan, write_street

SMALL_GRID = Grid((0, -8), 0.4, (60, 40))


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    data_directory = tmp_path_factory.mktemp("evaluate")
    for name, cars in (("detected", [LEADER]), ("[red]missed", [])):
        write_street(data_directory / name, scan=make_street_scan()[::7])
        (data_directory / "out" / name / "frames").mkdir(parents=True)
        for index, hyperframe in enumerate(generate_forecasts(cars, SMALL_GRID)):
            hyperframe.save(get_frame_path(data_directory / "out" / name, index))
    return data_directory


def run_evaluate(*arguments):
    return main(["evaluate", *map(str, arguments)])


def test_evaluate_json_pools_clips_and_lists_baselines(data_directory, capsys):
    assert (
        run_evaluate(
            data_directory / "detected",
            data_directory / "[red]missed",
            "--predictions",
            data_directory / "out",
            "--json",
        )
        == 0
    )
    scores = json.loads(capsys.readouterr().out)
    assert list(scores) == ["model", "frozen_present", "own_velocity", "all_obstacle"]
    assert scores["model"]["mover_f1"] == pytest.approx(2 / 3)
    assert scores["model"]["clips"]["detected"]["mover_f1"] == 1
    assert scores["model"]["semantic_miou"] is None


def test_evaluate_tables_fit_terminal_and_escape_markup(data_directory, capsys):
    assert run_evaluate(data_directory / "[red]missed", "--predictions", data_directory / "out" / "[red]missed") == 0
    tables = capsys.readouterr().out
    assert tables.count("[red]missed") == 2
    assert all(word in tables for word in ("oncoming", "jitter", "Ghosts"))
    assert "…" not in tables
    assert max(map(len, tables.splitlines())) <= 100


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (lambda path: path.unlink(), "holds 16 hyperframes"),
        (lambda path: path.write_text("junk"), "000005.npz: not a readable"),
        (lambda path: make_forecast(9, grid=SMALL_GRID).save(path), "000005 is at"),
        (lambda path: shutil.rmtree(path.parent), "no such directory"),
    ],
)
def test_evaluate_rejects_predictions_that_do_not_match_clip(data_directory, tmp_path, capsys, corrupt_file, message):
    corrupt_file(get_frame_path(shutil.copytree(data_directory / "out" / "detected", tmp_path / "out"), 5))
    assert run_evaluate(data_directory / "detected", "--predictions", tmp_path / "out") == 2
    assert message in capsys.readouterr().err


def test_evaluate_rejects_clip_without_ground_truth(data_directory, tmp_path, capsys):
    clip = shutil.copytree(data_directory / "detected", tmp_path / "detected")
    for scan_path in sorted((clip / "scans").iterdir())[1:]:
        scan_path.unlink()
    (clip / "labels.csv").unlink()
    assert run_evaluate(clip, "--predictions", data_directory / "out") == 2
    assert "nothing to score: no frame after" in capsys.readouterr().err
    shutil.rmtree(clip / "scans")
    assert run_evaluate(clip, "--predictions", data_directory / "out") == 2
    assert "no 3D labels and no LiDAR scans" in capsys.readouterr().err


def test_evaluate_requires_one_source_and_distinct_clips(data_directory):
    assert run_evaluate(data_directory / "detected") == 2
    assert run_evaluate(data_directory / "detected", "--model", "sim", "--predictions", data_directory / "out") == 2
    assert (
        run_evaluate(data_directory / "detected", data_directory / "detected", "--predictions", data_directory / "out")
        == 2
    )


def test_evaluate_model_runs_blank_image_baseline(tmp_path, monkeypatch, capsys):
    class FakeForecaster(Forecaster):
        """Detects `LEADER` in the dark images of the street, and nothing in blank ones."""

        def __init__(self):
            self.latest_ns = 0
            self.encoder = None

        def reset(self):
            self.latest_ns = 0

        def step(self, images, world_from_base, timestamp_ns):
            assert timestamp_ns > self.latest_ns
            self.latest_ns = timestamp_ns
            return make_forecast((timestamp_ns - START_NS) / 1e9, [LEADER] if images[0].max() < 100 else [], SMALL_GRID)

    monkeypatch.setattr("hyperframes_jax.runtime.forecaster.Forecaster.load", lambda *_, **__: FakeForecaster())
    clip = write_street(tmp_path / "street")
    scores = evaluate_model([clip], "sim")
    assert (scores["model"]["mover_f1"], scores["blank_images"]["mover_f1"]) == (1, 0)
    del scores["blank_images"]
    assert run_evaluate(clip.path, "--model", "sim", "--no-blank-images", "--json") == 0
    assert json.loads(capsys.readouterr().out) == scores
