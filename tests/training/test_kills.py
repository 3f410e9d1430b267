"""SIGKILL at random times. `KILLS=20 pytest tests/training/test_kills.py -s` is the full trial, and logs each kill."""

import multiprocessing
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import jax
import numpy as np
import pytest

from hyperframes_jax.models.checkpoints import list_checkpoints
from hyperframes_jax.models.encoder import Encoder
from hyperframes_jax.models.loading import SavedModel
from hyperframes_jax.teachers import teaching
from hyperframes_jax.teachers.config import TeacherConfig
from hyperframes_jax.training.dataset import list_prepared_clips, open_dataset
from hyperframes_jax.training.preparation import prepare
from hyperframes_jax.training.pretraining import pretrain
from tests.support import synthetic
from tests.support.synthetic import read_metrics

pytestmark = pytest.mark.slow

KILL_COUNT = int(os.environ.get("KILLS", "2"))
KILLS_PER_TRIAL = 4
PROCESS_CONTEXT = multiprocessing.get_context("forkserver")  # Imports the package once for all processes.
PROCESS_CONTEXT.set_forkserver_preload([prepare.__module__, pretrain.__module__])


def run_and_kill(function, arguments, is_ready, delay_s):
    """Run `function` in a process, and kill it `delay_s` after `is_ready()`. Tell whether it was still running."""
    process = PROCESS_CONTEXT.Process(target=function, args=arguments)
    process.start()
    try:
        while process.is_alive() and not is_ready():
            time.sleep(0.02)
        time.sleep(delay_s)
    finally:
        process.kill()
        process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


def list_staging_directories(directory):
    return set(directory.glob(".*.partial"))


def count_files(directory):
    return sum(len(names) for *_, names in os.walk(directory))


def run_trials(run_trial):
    """Divide the kills among concurrent calls of `run_trial(seed, kill_count)`."""
    seeds = range(0, KILL_COUNT, KILLS_PER_TRIAL)
    with ThreadPoolExecutor(KILL_COUNT) as pool:
        list(pool.map(run_trial, seeds, (min(KILLS_PER_TRIAL, KILL_COUNT - seed) for seed in seeds)))


def resume_run(dataset, run, config):
    pretrain(dataset, run, config, resume=True)


def kill_pretraining(dataset, run, config, rng, during_save):
    """Kill it when a save has written a random number of files, or else at a random time after a new checkpoint."""
    previous_staging = list_staging_directories(run / "checkpoints")
    previous_checkpoints = list_checkpoints(run)
    min_file_count = rng.randrange(12)
    delay_s = rng.uniform(0, 0.3)

    def is_ready():
        if list_checkpoints(run) != previous_checkpoints:
            return True
        staging = list_staging_directories(run / "checkpoints") - previous_staging
        return during_save and any(count_files(directory) >= min_file_count for directory in staging)

    return run_and_kill(resume_run, (dataset, run, config), is_ready, 0 if during_save else delay_s)


def test_repeatedly_killed_run_matches_an_uninterrupted_run(tiny, tiny_run, tmp_path):
    config = replace(tiny.config, checkpoint_every=2, preview_frames=0)

    def run_trial(seed, kill_count):
        run = tmp_path / f"run{seed}"
        rng = random.Random(seed)
        for index in range(kill_count):
            was_killed = kill_pretraining(tiny.dataset, run, config, rng, during_save=index % 2 == 0)
            was_saving = bool(list_staging_directories(run / "checkpoints"))
            checkpoints = list_checkpoints(run)
            print(f"kill {seed + index}: mid-save {was_saving}, left {[path.name for path in checkpoints]}")
            assert was_killed
            assert all(SavedModel.load(path) for path in checkpoints)

    run_trials(run_trial)
    for run in tmp_path.iterdir():
        resume_run(tiny.dataset, run, tiny.config)
        assert read_metrics(run) == read_metrics(tiny_run)
        assert sorted((run / "checkpoints").iterdir()) == list_checkpoints(run)
        jax.tree.map(np.testing.assert_array_equal, SavedModel.load(run).weights, SavedModel.load(tiny_run).weights)


def prepare_clips(clips, dataset, encoder_directory, depth_model):
    teacher = TeacherConfig(synthetic.GRID, depth_model=depth_model)
    with mock.patch.object(teaching, "teach", synthetic.generate_targets):
        prepare(clips, dataset, Encoder.load(encoder_directory, 32), teacher, check=False)


def test_repeatedly_killed_prepare_matches_an_uninterrupted_one(tiny, tiny_dinov2, tmp_path):
    clip_count = 3 * min(KILL_COUNT, KILLS_PER_TRIAL)
    clips = [synthetic.write_clip(tmp_path / f"clip{seed}", seed=seed).path for seed in range(clip_count)]
    models = (tiny_dinov2, str(tiny.dataset.parent / "depth"))

    def kill_preparation(dataset, delay_s):
        previous_count = len(list_prepared_clips(dataset))
        arguments = (clips, dataset, *models)
        return run_and_kill(
            prepare_clips, arguments, lambda: len(list_prepared_clips(dataset)) > previous_count, delay_s
        )

    def run_trial(seed, kill_count):
        dataset = tmp_path / f"data{seed}"
        rng = random.Random(seed)
        for index in range(kill_count):
            was_killed = kill_preparation(dataset, rng.random() / 20)
            was_writing = bool(list_staging_directories(dataset))
            print(f"kill {seed + index}: mid-write {was_writing}, left {len(list_prepared_clips(dataset))} clips")
            assert was_killed
            assert all(clip.read_record(len(clip) - 1) for clip in open_dataset(dataset))

    def complete_and_read_dataset(dataset):
        prepare_clips(clips, dataset, *models)
        return {path.relative_to(dataset): path.is_dir() or path.read_bytes() for path in dataset.rglob("*")}

    run_trials(run_trial)
    expected = complete_and_read_dataset(tmp_path / "uninterrupted")
    assert all(complete_and_read_dataset(dataset) == expected for dataset in tmp_path.glob("data*"))
