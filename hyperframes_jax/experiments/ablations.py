"""Ablations: pretraining once per config file, on the same clips for the same steps, with a table of the scores."""

import hashlib
import runpy
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from hyperframes_jax.clips.clip import Clip, require_distinct_names
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.serialization import apply_overrides
from hyperframes_jax.evaluation.encoded_clips import EncodedClipScorer
from hyperframes_jax.experiments.runner import ExperimentResults, run_jobs, split_into_shards
from hyperframes_jax.models.encoder import DEFAULT_ENCODER, Encoder
from hyperframes_jax.training.config import load_config
from hyperframes_jax.training.preparation import prepare
from hyperframes_jax.training.pretraining import pretrain
from hyperframes_jax.viz.tables import METRICS


def run_ablations(
    configs: Sequence[str | Path],
    train: Sequence[Clip],
    test: Sequence[Clip],
    out: str | Path,
    changes: Mapping[str, Any] | None = None,
    workers: int = 1,
) -> str:
    """Write `table.md` into `out`, and return its text. A second call resumes an interrupted experiment.

    Each file of `configs` defines `config`, and may name an `encoder`. Its row and its run take the file's stem.
    `changes` replaces fields of every config, by their dotted names.
    """
    require_distinct_names([*train, *test])
    config_paths = {Path(path).stem: Path(path) for path in configs}
    if not (train and test and config_paths) or len(config_paths) < len(configs):
        raise InputError("give training clips, test clips, and config files with distinct names")
    changes = dict(changes or {})
    step_counts = {apply_overrides(load_config(path), changes).steps for path in config_paths.values()}
    if len(step_counts) > 1:
        raise InputError("the configs train for different numbers of steps; give --steps to make them comparable")
    train_paths = [clip.path.resolve() for clip in train]
    test_paths = [clip.path.resolve() for clip in test]
    results = ExperimentResults(out, clips=[train_paths, test_paths], changes=changes)
    pending_paths = [path for name, path in config_paths.items() if not results.has_scores(name)]

    preparation_jobs = [
        (shard, _get_dataset_directory(results, encoder_name), encoder_name)
        for encoder_name in dict.fromkeys(map(_read_encoder_name, pending_paths))
        for shard in split_into_shards(train_paths, workers)
    ]
    run_jobs(prepare, preparation_jobs, workers)
    training_jobs = [(results, shard, test_paths, changes) for shard in split_into_shards(pending_paths, workers)]
    run_jobs(_train_and_score, training_jobs, workers)

    rows = {name: [results.read_scores(name)] for name in config_paths}
    return results.write_table(rows, {metric.key: metric.label for metric in METRICS})


def _train_and_score(
    results: ExperimentResults, config_paths: Sequence[Path], test_paths: Sequence[Path], changes: Mapping[str, Any]
) -> None:
    @cache
    def get_scorer(encoder_name: str) -> EncodedClipScorer:
        return EncodedClipScorer([Clip.open(path) for path in test_paths], Encoder.load(encoder_name))

    for config_path in config_paths:
        encoder_name = _read_encoder_name(config_path)
        dataset = _get_dataset_directory(results, encoder_name)
        run_directory = results.start_run(config_path.stem)
        model = pretrain(dataset, run_directory, config_path, resume=True, changes=changes, preview_frames=0)
        results.write_scores(config_path.stem, get_scorer(encoder_name).score_model(model))


def _read_encoder_name(config_path: Path) -> str:
    return str(runpy.run_path(str(config_path)).get("encoder", DEFAULT_ENCODER))


def _get_dataset_directory(results: ExperimentResults, encoder_name: str) -> Path:
    return results.directory / "datasets" / hashlib.sha256(encoder_name.encode()).hexdigest()[:12]
