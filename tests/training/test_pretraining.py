"""`pretrain` on a small camera model: its outputs, resuming, several processes, validation and errors."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import PIL.Image
import pytest

from hyperframes_jax.cli.main import main
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.models.checkpoints import list_checkpoints
from hyperframes_jax.models.loading import CameraNetworkConfig, SavedModel
from hyperframes_jax.training import pretraining, run_directory
from hyperframes_jax.training.config import PRESETS, TrainConfig
from hyperframes_jax.training.dataset import open_dataset
from hyperframes_jax.training.loader import make_batches
from hyperframes_jax.training.pretraining import PRETRAINING, pretrain
from hyperframes_jax.training.step import create_train_state, make_mesh, make_train_step
from tests.support.synthetic import read_metrics, write_clip

CONFIG_IMPORTS = """\
from hyperframes_jax.geometry.grid import Grid, Horizon
from hyperframes_jax.training.config import LossWeights, ModelConfig, TrainConfig
"""


def read_losses(run):
    return [row["loss"] for row in read_metrics(run)]


@pytest.mark.slow
def test_pretrain_learns_and_writes_logs_checkpoints_and_previews(tiny, tiny_run):
    rows = read_metrics(tiny_run)
    assert [row["step"] for row in rows] == list(range(1, 13))
    assert np.mean([row["depth"] for row in rows[-3:]]) < np.mean([row["depth"] for row in rows[:3]])
    assert {"token", "consistency", "codebook_usage", "codebook_error_m"} <= rows[0].keys()
    assert [path.name for path in list_checkpoints(tiny_run)] == ["000008", "000012"]
    assert b"codebook_usage" in next(tiny_run.glob("tensorboard/events*")).read_bytes()
    with PIL.Image.open(tiny_run / "previews" / "000004.gif") as gif:
        assert gif.n_frames == 2
    assert json.loads((tiny_run / "run.json").read_text())["versions"]["jax"] == jax.__version__
    for path in (tiny_run, tiny_run / "checkpoints/000012", tiny_run / "checkpoints/000012/model"):
        assert SavedModel.load(path).settings.model == tiny.config.model


@pytest.fixture
def interrupted_run(tiny_run, tmp_path):
    """A copy of `tiny_run`, as if it had been killed while it wrote its last checkpoint."""
    run = shutil.copytree(tiny_run, tmp_path / "run")
    list_checkpoints(run)[-1].rename(run / "checkpoints" / ".000012.0a1b2c3d.partial")
    return run


@pytest.mark.slow
def test_pretrain_resumes_to_the_result_of_an_uninterrupted_run(tiny, tiny_run, interrupted_run):
    with pytest.raises(InputError, match="--resume"):
        pretrain([tiny.dataset], interrupted_run, tiny.config)
    with pytest.raises(InputError, match="other seed"):
        pretrain([tiny.dataset], interrupted_run, resume=True, seed=5)
    with pytest.raises(InputError, match="other datasets"):
        pretrain([tiny.dataset] * 2, interrupted_run, resume=True)
    pretrain([tiny.dataset], interrupted_run, resume=True)
    assert read_metrics(interrupted_run) == read_metrics(tiny_run)
    weights = SavedModel.load(interrupted_run).weights
    jax.tree.map(np.testing.assert_array_equal, weights, SavedModel.load(tiny_run).weights)


@pytest.mark.slow
def test_two_processes_match_one_and_both_stop_on_one_sigterm(tiny, tiny_run, tmp_path):
    run = tmp_path / "run"
    config_path = tmp_path / "config.py"
    config_path.write_text(f"{CONFIG_IMPORTS}config = {tiny.config!r}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    program = "import sys; from hyperframes_jax.cli.main import main; sys.exit(main())"
    command = [sys.executable, "-c", program, "pretrain", tiny.dataset, "--out", run, "--config", config_path]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_COORDINATOR_BIND_ADDRESS": address}
    with ExitStack() as stack:
        processes = []
        for index in "01":
            arguments = [*command, "--coordinator", address, "--process", index, "2"]
            processes.append(subprocess.Popen(arguments, env=environment, stderr=subprocess.PIPE, text=True))
            stack.callback(processes[-1].kill)
        while not list_checkpoints(run) and all(process.poll() is None for process in processes):
            time.sleep(0.05)
        processes[1].terminate()  # Process 0 is writing its first preview.
        logs = [process.communicate(timeout=300)[1] for process in processes]
    assert [process.returncode for process in processes] == [143, 143], logs
    last_step = int(list_checkpoints(run)[-1].name)
    assert 4 < last_step < 12
    assert all("2 of 2 cpu devices" in log and f"SIGTERM at step {last_step}," in log for log in logs)

    pretrain([tiny.dataset], run, resume=True)  # On one device.
    actual = read_losses(run)
    expected = read_losses(tiny_run)
    np.testing.assert_allclose(actual[:8], expected[:8], rtol=1e-2)
    np.testing.assert_allclose(actual, expected, rtol=5e-2)  # Rounding errors grow, and change the selected cells.


@pytest.mark.slow
def test_pretrain_starts_from_init_and_never_saves_after_a_non_finite_loss(tiny, tiny_run, tmp_path, monkeypatch):
    run = tmp_path / "run"
    with pytest.raises(InputError, match="does not fit"):
        pretrain([tiny.dataset], run, replace(tiny.config, model=PRESETS["lite"].model), init=tiny_run)

    def inject_nan(index, batch):
        return batch._replace(flow=batch.flow * np.nan) if index == 5 else batch

    monkeypatch.setattr(pretraining, "make_batches", lambda *args: make_batches(*args).map_with_index(inject_nan))
    with pytest.raises(InputError, match=r"diverged.* step 6"):
        pretrain([tiny.dataset], run, tiny.config, init=tiny_run, resume=True)
    assert [path.name for path in list_checkpoints(run)] == ["000004"]
    assert read_losses(run)[0] < read_losses(tiny_run)[0]


@pytest.mark.parametrize(
    ("arguments", "expected_rate"),
    [
        ({}, 2e-3),
        ({"init": "model"}, 2e-4),
        ({"init": "model", "learning_rate": 5e-3}, 5e-3),
        ({"init": "model", "config": TrainConfig(learning_rate=1e-3)}, 1e-3),
        ({"init": "model", "resume": True}, 2e-3),
    ],
)
def test_pretrain_lowers_the_default_learning_rate_with_init(tmp_path, monkeypatch, arguments, expected_rate):
    model = SimpleNamespace(settings=SimpleNamespace(model=PRESETS["lite"].model), omitted_heads=())
    record = SimpleNamespace(config=TrainConfig(), init="model")
    check_datasets = mock.Mock(side_effect=InputError("stop before training"))
    monkeypatch.setattr(SavedModel, "load", lambda *_: model)
    monkeypatch.setattr(run_directory, "read_run_record", lambda _, resume, __: record if resume else None)
    monkeypatch.setattr(pretraining, "check_datasets", check_datasets)
    with pytest.raises(InputError, match="stop before training"):
        pretrain([], tmp_path / "run", **arguments)
    assert check_datasets.call_args.args[1].learning_rate == expected_rate


@pytest.mark.slow
def test_pretrain_on_images_matches_features_and_validates_on_held_out_clips(tiny, tiny_run, tmp_path):
    image_dataset = tmp_path / "images"
    validation_dataset = tmp_path / "validation"
    run = tmp_path / "run"
    tiny.prepare([tiny.clip], image_dataset, keep="images")
    tiny.prepare([write_clip(tmp_path / "other", 6, seed=1)], validation_dataset, keep="images")
    with pytest.raises(InputError, match="cannot be held out"):
        pretrain(image_dataset, run, tiny.config, held_out=tiny.dataset)
    best_checkpoint = pretrain(image_dataset, run, tiny.config, held_out=validation_dataset, held_out_examples=4)
    np.testing.assert_allclose(read_losses(run), read_losses(tiny_run), rtol=0.03)
    losses = {row["step"]: row["held_out_loss"] for row in read_metrics(run) if "held_out_obstacle_iou" in row}
    assert list(losses) == [4, 8, 12]
    assert int(best_checkpoint.name) == min(losses, key=losses.get)
    assert (run / "previews" / "000012.gif").exists()
    with pytest.raises(InputError, match="other held-out datasets"):
        pretrain(image_dataset, run, resume=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--steps", "0"], "steps must"),
        (["--config", "large"], "large: no such config"),
        (["--init", "x"], "x: no such"),
    ],
)
def test_pretrain_command_exits_with_2_and_creates_no_run_for_bad_arguments(tiny, tmp_path, capsys, arguments, message):
    assert main(["pretrain", str(tiny.dataset), *arguments, "--out", str(tmp_path / "run")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.fixture(scope="module")
def traced_step(tiny):
    network_config = CameraNetworkConfig(tiny.config.model, tiny.encoder.identity)
    batch = make_batches([open_dataset(tiny.dataset)], tiny.config)[0]
    abstract_state = jax.eval_shape(lambda: create_train_state(tiny.config, network_config))
    return make_train_step(tiny.config, network_config, make_mesh(1), PRETRAINING).trace(abstract_state, batch)


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_train_step_lowers_for_accelerators_in_bfloat16_without_cpu_kernels(traced_step, platform):
    text = traced_step.lower(lowering_platforms=(platform,)).as_text()
    assert "bf16" in text
    assert "hyperframes_kernel" not in text
