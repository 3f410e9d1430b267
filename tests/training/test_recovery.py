"""The checkpoints that the training loop retains, and its recovery from signals, full disks and damaged files."""

import json
import os
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.models.checkpoints import list_checkpoints
from hyperframes_jax.models.loading import find_model_directory
from hyperframes_jax.models.weights import read_weights
from hyperframes_jax.teachers import teaching
from hyperframes_jax.training import preparation
from hyperframes_jax.training.dataset import open_dataset
from hyperframes_jax.training.loader import check_datasets
from tests.support import ROOT
from tests.support.synthetic import read_metrics, write_clip
from tests.support.toy import TASK, ToyNetworkConfig, run_toy


def list_checkpoint_steps(run):
    return [int(path.name) for path in list_checkpoints(run)]


def list_checkpoint_entries(run):
    """Include incomplete and damaged checkpoints."""
    return sorted(path.name for path in (run / "checkpoints").iterdir())


def get_best_checkpoint_name(run):
    return find_model_directory(run).parent.name


def read_toy_weights(run):
    return read_weights(find_model_directory(run), ToyNetworkConfig())


def send_sigterm():
    os.kill(os.getpid(), signal.SIGTERM)


def make_sigterm_callback(stop_step):
    return lambda step: send_sigterm() if step == stop_step else None


@contextmanager
def limit_file_size(max_bytes):
    """Python ignores SIGXFSZ, so a larger write fails with an error, as on a full disk."""
    previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, previous_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)


@pytest.fixture(scope="module")
def complete_run(tmp_path_factory):
    run = tmp_path_factory.mktemp("complete")
    run_toy(run)
    return run


@pytest.fixture
def stopped_run(tmp_path):
    with pytest.raises(SystemExit, match="143"):
        run_toy(tmp_path / "run", make_sigterm_callback(5))
    return tmp_path / "run"


def test_gradient_accumulation_matches_the_full_batch(complete_run, tmp_path):
    run_toy(tmp_path, accumulate=4)
    for row, expected in zip(read_metrics(tmp_path), read_metrics(complete_run), strict=True):
        assert row == pytest.approx(expected, rel=1e-4)
    actual_weights = read_toy_weights(tmp_path)
    expected_weights = read_toy_weights(complete_run)
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=2e-3), actual_weights, expected_weights)


def test_save_checkpoint_uses_the_released_orbax_keys(complete_run):
    metadata = json.loads((list_checkpoints(complete_run)[-1] / "state" / "_METADATA").read_text())
    top_level_keys = {leaf["key_metadata"][0]["key"] for leaf in metadata["tree_metadata"].values()}
    assert top_level_keys == {"step", "weights", "average", "optimiser"}


def test_sigterm_saves_the_current_step(stopped_run, complete_run):
    assert list_checkpoint_steps(stopped_run) == [4, 5]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    (stopped_run / "checkpoints" / ".000006.0a1b2c3d.partial").mkdir()
    with (stopped_run / "metrics.jsonl").open("ab") as log:
        log.write(b'{"step": 6, "lo\0\0\xff')
    assert run_toy(stopped_run) == [6, 8, 10, 12]
    assert read_metrics(stopped_run) == read_metrics(complete_run)
    assert list_checkpoint_entries(stopped_run) == ["000010", "000012"]


@pytest.mark.slow
def test_run_resumes_on_more_devices(stopped_run, complete_run):
    program = "import pathlib, sys; from tests.support import toy; toy.run_toy(pathlib.Path(sys.argv[1]), accumulate=2)"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "3"}
    command = [sys.executable, "-c", program, stopped_run]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True)
    assert b"2 of 3 cpu devices; from step 5" in result.stderr, result.stderr
    actual, expected = ([row["loss"] for row in read_metrics(run)] for run in (stopped_run, complete_run))
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


def test_best_checkpoint_is_retained_across_a_resume_and_is_the_model(tmp_path):
    losses = iter([3.0, 1.0, 2.0, 1.5, np.nan, 4.0])
    with pytest.raises(SystemExit):
        run_toy(tmp_path, make_sigterm_callback(7), validate=lambda _: next(losses))
    run_toy(tmp_path, validate=lambda _: next(losses))
    assert list_checkpoint_steps(tmp_path) == [4, 10, 12]
    assert get_best_checkpoint_name(tmp_path) == "000004"


def test_sigterm_skips_validation(tmp_path):
    with pytest.raises(SystemExit):
        run_toy(tmp_path, make_sigterm_callback(2), validate=lambda _: pytest.fail("validate was called"))
    assert list_checkpoint_steps(tmp_path) == [2]


def test_early_stopping_counts_checks_across_a_resume(tmp_path):
    losses = iter([3.0, 1.0, 2.0, 1.5])
    with pytest.raises(SystemExit):
        run_toy(tmp_path, make_sigterm_callback(7), validate=lambda _: next(losses), early_stopping_checks=2)
    assert run_toy(tmp_path, validate=lambda _: next(losses), early_stopping_checks=2) == []
    assert read_metrics(tmp_path)[-1]["step"] == 8
    assert get_best_checkpoint_name(tmp_path) == "000004"


@pytest.mark.parametrize("damaged_file", ["state", "model/model.safetensors", "checkpoint.json"])
def test_resume_reports_and_skips_a_damaged_newest_checkpoint(stopped_run, complete_run, capsys, damaged_file):
    newest = list_checkpoints(stopped_run)[-1]
    if damaged_file == "state":
        largest_file = max(newest.glob("state/**/d/*"), key=lambda path: path.stat().st_size)
        data = bytearray(largest_file.read_bytes())
        data[len(data) // 2] ^= 1
        largest_file.write_bytes(data)
    else:
        os.truncate(newest / damaged_file, 0)
        assert get_best_checkpoint_name(stopped_run) == "000004"
    run_toy(stopped_run)
    stderr = capsys.readouterr().err
    assert "000005: is damaged" in stderr
    assert "from step 4" in stderr
    assert read_metrics(stopped_run) == read_metrics(complete_run)
    assert len(list(stopped_run.glob("checkpoints/damaged-000005-*"))) == 1


def test_resume_changes_nothing_if_no_checkpoint_is_intact(stopped_run):
    for path in stopped_run.glob("checkpoints/*/model/config.json"):
        path.unlink()
    with pytest.raises(InputError, match=r"000005: is damaged.*000004: is damaged.*no other checkpoint"):
        run_toy(stopped_run)
    assert list_checkpoint_steps(stopped_run) == [4, 5]


@pytest.mark.parametrize("max_bytes", [100, 2000, 6000])  # Too small for the log, the model and the state.
def test_full_disk_preserves_the_last_checkpoint(stopped_run, complete_run, max_bytes):
    with pytest.raises(InputError, match=r"too large.*000005 is the last checkpoint"), limit_file_size(max_bytes):
        run_toy(stopped_run)
    assert list_checkpoint_entries(stopped_run) == ["000004", "000005"]
    run_toy(stopped_run)
    assert read_metrics(stopped_run) == read_metrics(complete_run)


def test_save_checkpoint_checks_free_space_before_orbax_writes(stopped_run, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=5000))
    with pytest.raises(InputError, match=r"No space left.*000005 is the last checkpoint"):
        run_toy(stopped_run)
    assert list_checkpoint_entries(stopped_run) == ["000004", "000005"]


def test_save_checkpoint_rejects_non_finite_statistics(tmp_path):
    def overflow_statistic(network, output, key):
        network.input_sum[...] = network.input_sum[...] * 1e12 + 1

    with pytest.raises(InputError, match=r"diverged.*step 6"):
        run_toy(tmp_path, task=TASK._replace(post_update=overflow_statistic))
    assert list_checkpoint_steps(tmp_path) == [2, 4]


@pytest.mark.slow
def test_prepare_completes_its_clip_on_sigterm_and_recovers_from_a_full_disk(tiny, tmp_path, monkeypatch):
    clips = [write_clip(tmp_path / name, 3, seed) for seed, name in enumerate("ab")]
    dataset = tmp_path / "data"

    def generate_after_sigterm(*arguments):
        send_sigterm()
        return teaching.generate_targets(*arguments)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(preparation, "generate_targets", generate_after_sigterm)
        tiny.prepare(clips, dataset)
    (first_directory,) = dataset.iterdir()
    with pytest.raises(OSError, match=r"too large.*intact"), limit_file_size(10_000):
        tiny.prepare(clips, dataset)
    assert list(dataset.iterdir()) == [first_directory]
    assert len(open_dataset(dataset)[0].read_record(2).features) == 1
    assert tiny.prepare(clips, dataset)[0] == first_directory
    assert len(open_dataset(dataset)) == 2


@pytest.mark.slow
def test_check_datasets_rejects_stale_records_beside_their_replacement(tiny, tmp_path, monkeypatch):
    clip = write_clip(tmp_path / "clip", 3)
    dataset = tmp_path / "data"
    tiny.prepare([clip], dataset)
    with monkeypatch.context() as patch:
        patch.setattr(preparation, "remove_directory", lambda *_: None)  # As if killed before the removal.
        tiny.prepare([clip], dataset, moving_m_s=0.3)
    with pytest.raises(InputError, match="two versions of one clip"):
        check_datasets([open_dataset(dataset)], tiny.config)
    assert tiny.prepare([clip], dataset, moving_m_s=0.3) == list(dataset.iterdir())
