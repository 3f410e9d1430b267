"""The one training loop. Each network supplies a `Task` and a `TrainingSetup`, and calls `run_training`."""

import math
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from hyperframes_jax.core.progress import log_info, track_progress
from hyperframes_jax.models.checkpoints import find_best_checkpoint, list_checkpoints, read_validation_losses
from hyperframes_jax.models.weights import NetworkConfig, Weights
from hyperframes_jax.training.config import TrainerConfig
from hyperframes_jax.training.distributed import defer_sigterm, make_global_batch, run_on_leader
from hyperframes_jax.training.run_directory import (
    DataSources,
    MetricsLogger,
    TrainingRun,
    clean_checkpoints,
    report_write_errors,
    restore_checkpoint,
    save_checkpoint,
)
from hyperframes_jax.training.step import Task, TrainState, create_train_state, make_mesh, make_train_step

VALIDATION_PREFIX = "held_out_"
"""Validation metrics are logged under their names with this prefix."""


@dataclass(frozen=True)
class TrainingSetup:
    """The network, the data and the callbacks of one run."""

    network_config: NetworkConfig
    load_batches: Callable[[int], Generator[Any]]
    """Yields this process's shard of each batch that follows the given number of completed steps."""
    initial_weights: Weights | None = None
    """Used only if the run has no checkpoint. Modules that are absent are initialised randomly."""
    validate: Callable[[Weights], float | Mapping[str, float]] | None = None
    """Returns the validation loss, or metrics that include "loss". Called every `config.checkpoint_every` steps."""
    early_stopping_checks: int | None = None
    """With `validate`: save only the best checkpoint so far, and stop after this many checks without improvement."""
    calibrate: Callable[[Weights], NetworkConfig] | None = None
    """Returns the network config to save with a checkpoint's weights, such as one with score thresholds."""
    on_checkpoint: Callable[[Path], None] | None = None
    """Called in the leader process with each new checkpoint."""


def run_training(
    task: Task, run: TrainingRun, config: TrainerConfig, sources: DataSources, make_setup: Callable[[], TrainingSetup]
) -> Path:
    """Start or resume `run`, and return the checkpoint with the lowest validation loss, or else the newest.

    `make_setup` is called once the run's directory exists and `config` and `sources` are known to match those of a
    resumed run, so it may write caches into that directory.
    """
    run_on_leader(run.write_record, config, sources)
    run_loop(task, run.directory, config, make_setup())
    return find_best_checkpoint(run.directory)


def run_loop(task: Task, run_directory: Path, config: TrainerConfig, setup: TrainingSetup) -> None:
    """Train from the newest intact checkpoint, or else from `setup.initial_weights`, up to `config.steps`.

    On SIGTERM the current step is completed and saved, and then the process exits.
    """
    mesh = make_mesh(config.microbatch_size)
    with report_write_errors(run_directory):
        state = _restore_or_create_state(task, run_directory, config, setup, mesh)
    start_step = int(state.step)
    if start_step >= config.steps:
        log_info(f"{run_directory}: already trained to step {start_step}")
        return
    log_info(f"{mesh.size} of {jax.device_count()} {jax.default_backend()} devices; from step {start_step}")

    train_step = make_train_step(config, setup.network_config, mesh, task)
    early_stopping_checks = setup.early_stopping_checks if setup.validate else None
    best_loss, best_step = _read_best_validation(run_directory, start_step)
    pending_metrics = []
    with (
        report_write_errors(run_directory),
        defer_sigterm() as is_stop_requested,
        closing(setup.load_batches(start_step)) as batches,
        closing(MetricsLogger(run_directory, start_step)) as logger,
        track_progress("Training", config.steps, start_step) as update_progress,
    ):
        for step, batch in zip(range(start_step + 1, config.steps + 1), batches, strict=False):
            state, metrics = train_step(state, make_global_batch(batch, mesh))
            pending_metrics.append(metrics)

            is_checkpoint_step = step % config.checkpoint_every == 0 or step == config.steps
            is_stopping = is_stop_requested()
            # Validation and calibration could exceed the grace period that a scheduler grants after SIGTERM.
            is_interrupted = is_stopping and step < config.steps

            validation = _validate_state(setup, state) if is_checkpoint_step and not is_interrupted else {}
            if is_checkpoint_step or is_stopping or step % config.log_every == 0:
                means = logger.write(step, pending_metrics, validation)
                pending_metrics = []
                update_progress(step, task.progress_format.format(**means))
            validation_loss = validation.get(f"{VALIDATION_PREFIX}loss", math.inf)
            if validation_loss < best_loss:
                best_loss, best_step = validation_loss, step

            if is_stopping or (is_checkpoint_step and (not early_stopping_checks or step == best_step)):
                run_on_leader(logger.flush)
                network_config = setup.network_config if is_interrupted else _calibrate_network(setup, state)
                path = save_checkpoint(run_directory, state, network_config, config.keep_checkpoints, validation_loss)
                if is_stopping:
                    log_info(f"Stopped by SIGTERM at step {step}, which is saved in {path}")
                    return
                if setup.on_checkpoint:
                    run_on_leader(setup.on_checkpoint, path)
            elif early_stopping_checks and step - best_step >= early_stopping_checks * config.checkpoint_every:
                run_on_leader(logger.flush)
                log_info(f"Stopped at step {step}: the held-out loss was lowest at step {best_step}")
                return


def _validate_state(setup: TrainingSetup, state: TrainState) -> dict[str, float]:
    if setup.validate is None:
        return {}
    result = setup.validate(state.inference_weights)
    metrics = result if isinstance(result, Mapping) else {"loss": result}
    return {f"{VALIDATION_PREFIX}{name}": float(value) for name, value in metrics.items()}


def _calibrate_network(setup: TrainingSetup, state: TrainState) -> NetworkConfig:
    return setup.calibrate(jax.device_get(state.inference_weights)) if setup.calibrate else setup.network_config


def _read_best_validation(run_directory: Path, default_step: int) -> tuple[float, int]:
    """Return the lowest validation loss of any checkpoint and its step, or else infinity and `default_step`."""
    ranking = ((loss, int(path.name)) for path, loss in read_validation_losses(run_directory).items())
    return next(ranking, (math.inf, default_step))


def _restore_or_create_state(
    task: Task, run_directory: Path, config: TrainerConfig, setup: TrainingSetup, mesh: Mesh
) -> TrainState:
    create_state = _make_state_initialiser(task, config, setup.network_config, mesh)
    run_on_leader(clean_checkpoints, run_directory)
    checkpoints = list_checkpoints(run_directory)
    if not checkpoints:
        return create_state(setup.initial_weights)
    state = restore_checkpoint(checkpoints[-1], create_state.eval_shape(None))
    return jax.device_put(state, NamedSharding(mesh, PartitionSpec()))


@lru_cache(4)
def _make_state_initialiser(task: Task, config: TrainerConfig, network_config: NetworkConfig, mesh: Mesh) -> Any:
    return jax.jit(
        lambda weights: create_train_state(config, network_config, weights, task.learning_rate_scales),
        out_shardings=NamedSharding(mesh, PartitionSpec()),
        compiler_options={"xla_backend_optimization_level": 0},  # It runs once, so compile time dominates.
    )
