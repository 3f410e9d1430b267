"""The files of a training run: its record `run.json`, its checkpoints, and its metrics log."""

import errno
import json
import math
import os
import platform
import shutil
import tempfile
import time
import uuid
from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto import event_pb2
from tensorboardX.summary import scalar

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.progress import log_info
from hyperframes_jax.core.serialization import read_dataclass, write_dataclass
from hyperframes_jax.core.storage import (
    copy_files,
    is_remote,
    list_files,
    remove_directory,
    remove_incomplete_directories,
    stage_durable_directory,
    stage_durable_file,
    sync_to_disk,
)
from hyperframes_jax.models.checkpoints import (
    CHECKPOINT_MANIFEST_FILE,
    find_intact_checkpoint,
    list_checkpoints,
    read_checkpoint_manifest,
    read_validation_losses,
    write_checkpoint_manifest,
)
from hyperframes_jax.models.weights import NetworkConfig, Weights, write_model
from hyperframes_jax.training.config import TrainerConfig
from hyperframes_jax.training.distributed import run_on_leader
from hyperframes_jax.training.step import Metrics, TrainState

FORMAT_VERSION = 1
RECORD_FILE = "run.json"
METRICS_FILE = "metrics.jsonl"
MUTABLE_FIELDS = (
    "steps",
    "accumulate",
    "loader_workers",
    "checkpoint_every",
    "keep_checkpoints",
    "log_every",
    "preview_frames",
)
"""The config fields that may change when a run is resumed."""

_RECORDED_PACKAGES = ("hyperframes-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy")
_CHECKPOINT_OVERHEAD_BYTES = 2**20
_MAX_CAUSE_CHARACTERS = 300
_Event = event_pb2.Event  # ty: ignore[missing-attribute]
_SessionLog = event_pb2.SessionLog  # ty: ignore[missing-attribute]


class DataSources(NamedTuple):
    """The identity of a run's data. A run can be resumed only with the same fingerprints."""

    paths: tuple[str, ...]
    fingerprints: tuple[tuple[str, ...], ...] = ()
    """The fingerprints of the training clips, grouped by dataset."""
    validation_fingerprints: tuple[str, ...] = ()


@dataclass(frozen=True)
class RunRecord[Config: TrainerConfig]:
    """The contents of `run.json`. The field names are its keys."""

    config: Config
    datasets: tuple[str, ...]
    clips: tuple[tuple[str, ...], ...]
    """The fingerprints of each dataset's clips."""
    init: str | None
    versions: dict[str, str]
    held_out: tuple[str, ...] = ()
    """The fingerprints of the validation clips."""


@dataclass(frozen=True)
class TrainingRun[Config: TrainerConfig]:
    """A run that is about to start, or with a `previous_record` to resume."""

    directory: Path
    init: str | Path | None = None
    """The model that the run starts or started from."""
    previous_record: RunRecord[Config] | None = None

    @staticmethod
    def open[C: TrainerConfig](
        directory: Path, config_type: type[C], init: str | Path | None = None, resume: bool = False
    ) -> "TrainingRun[C]":
        """Read the record in `directory`, if any, which requires `resume`. A resumed run retains its own `init`."""
        record = read_run_record(directory, resume, config_type)
        return TrainingRun(directory, record.init if record else init, record)

    @property
    def previous_config(self) -> Config | None:
        """The config of a resumed run."""
        return self.previous_record.config if self.previous_record else None

    @property
    def initial_model(self) -> str | Path | None:
        """The model to load the initial weights from: `init`, unless the run already has a checkpoint."""
        return self.init if self.init and not list_checkpoints(self.directory) else None

    def write_record(self, config: Config, sources: DataSources) -> None:
        """Create the run's directory, or check that `config` and `sources` continue the same run."""
        record = RunRecord(
            config=config,
            datasets=sources.paths,
            clips=sources.fingerprints,
            init=str(self.init) if self.init else None,
            versions=get_installed_versions(),
            held_out=sources.validation_fingerprints,
        )
        if self.previous_record is None:
            with stage_durable_directory(self.directory, RECORD_FILE) as staging:
                write_dataclass(staging / RECORD_FILE, record, FORMAT_VERSION)
            return
        if changes := _list_forbidden_changes(self.previous_record, record):
            raise InputError(
                f"{self.directory}: was started with other {', '.join(changes)} (see {RECORD_FILE}); "
                f"to change them, start a new run with --init {self.directory}"
            )
        if record != self.previous_record:
            with stage_durable_file(self.directory / RECORD_FILE) as staging:
                write_dataclass(staging, record, FORMAT_VERSION)


def get_installed_versions() -> dict[str, str]:
    """Return the versions of Python and of the packages that affect training."""
    return {"python": platform.python_version()} | {name: version(name) for name in _RECORDED_PACKAGES}


def read_run_record[Config: TrainerConfig](
    run_directory: Path, resume: bool, config_type: type[Config]
) -> RunRecord[Config] | None:
    """Return the record of the run to resume, or None if `run_directory` holds no run."""
    if not (run_directory / RECORD_FILE).exists():
        return None
    if not resume:
        raise InputError(
            f"{run_directory}: already holds a run; pass --resume to continue it, or choose another directory"
        )
    return read_dataclass(run_directory / RECORD_FILE, RunRecord, FORMAT_VERSION, config=config_type)


def _list_forbidden_changes(previous: RunRecord, current: RunRecord) -> list[str]:
    fixed_names = (field.name for field in fields(current.config) if field.name not in MUTABLE_FIELDS)
    changes = [name for name in fixed_names if getattr(current.config, name) != getattr(previous.config, name)]
    if current.clips != previous.clips:
        changes.append("datasets")
    if current.held_out != previous.held_out:
        changes.append("held-out datasets")
    return changes


class _StoredState(NamedTuple):
    """`TrainState`, field by field, under the keys of the Orbax checkpoint format."""

    step: Any
    weights: Weights
    average: Any
    optimiser: Any


def clean_checkpoints(run_directory: Path) -> None:
    """Remove incomplete checkpoints, and rename the damaged ones that are newer than the newest intact one."""
    remove_incomplete_directories(run_directory / "checkpoints", CHECKPOINT_MANIFEST_FILE, r"\d+")
    checkpoints = list_checkpoints(run_directory)
    if not checkpoints:
        return
    newest_intact = find_intact_checkpoint(checkpoints[::-1])
    for damaged in checkpoints[checkpoints.index(newest_intact) + 1 :]:
        new_path = damaged.with_name(f"damaged-{damaged.name}-{uuid.uuid4().hex[:4]}")
        damaged.rename(new_path)
        log_info(f"{new_path}: is no longer used, and may be deleted")


def save_checkpoint(
    run_directory: Path,
    state: TrainState,
    network_config: NetworkConfig,
    keep_count: int,
    validation_loss: float = math.inf,
) -> Path:
    """Write a checkpoint atomically. Delete all but the newest `keep_count` and the one with the lowest loss."""
    state = jax.device_get(state)
    if not _is_storable(state):
        raise _make_divergence_error(run_directory, int(state.step), "the weights")
    path = run_directory / "checkpoints" / f"{int(state.step):06d}"

    def write_and_prune() -> None:
        _write_checkpoint(path, state, network_config, validation_loss)
        best_checkpoints = islice(read_validation_losses(run_directory), 1)
        for obsolete in set(list_checkpoints(run_directory)[:-keep_count]).difference(best_checkpoints):
            remove_directory(obsolete, CHECKPOINT_MANIFEST_FILE)

    run_on_leader(write_and_prune)
    return path


def _is_storable(state: TrainState) -> bool:
    """Tell whether `state` is finite, and its EMA parameters fit the float16 of a model file."""
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state)):
        return False
    return all(np.abs(leaf).max(initial=0) < np.finfo(np.float16).max for leaf in jax.tree.leaves(state.ema_params))


def _write_checkpoint(path: Path, state: TrainState, network_config: NetworkConfig, validation_loss: float) -> None:
    with stage_durable_directory(path, CHECKPOINT_MANIFEST_FILE) as staging:
        write_model(staging / "model", network_config, state.inference_weights)
        required_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(state)) + _CHECKPOINT_OVERHEAD_BYTES
        if shutil.disk_usage(staging).free < required_bytes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))  # Orbax would print many long tracebacks.
        with _open_checkpointer(OSError, "the state could not be written") as checkpointer:
            checkpointer.save(staging / "state", _StoredState(*state))
        write_checkpoint_manifest(staging, validation_loss if math.isfinite(validation_loss) else None)


def restore_checkpoint(path: Path, abstract_state: TrainState) -> TrainState:
    """Read a state with the shapes of `abstract_state` into NumPy arrays, so that any devices can continue from it."""
    with tempfile.TemporaryDirectory() as download_directory:
        local_path = path
        if is_remote(path):
            local_path = Path(download_directory)
            copy_files(path, local_path, read_checkpoint_manifest(path).sha256)
        with _open_checkpointer(InputError, f"{path}: cannot be restored") as checkpointer:
            template = jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), _StoredState(*abstract_state))
            return TrainState(*checkpointer.restore(local_path.resolve() / "state", template))


@contextmanager
def _open_checkpointer(error_type: type[Exception], message: str) -> Generator[ocp.Checkpointer]:
    """Yield a checkpointer for this process alone, since the state is replicated. Failures raise `error_type`."""
    process_index = jax.process_index()
    options = ocp.options.MultiprocessingOptions(
        primary_host=process_index, active_processes={process_index}, barrier_sync_key_prefix=str(process_index)
    )
    handler = ocp.StandardCheckpointHandler(multiprocessing_options=options)
    try:
        with ocp.Checkpointer(handler, multiprocessing_options=options) as checkpointer:
            yield checkpointer
    except Exception as error:  # Orbax raises TensorStore's errors as plain exceptions.
        cause = str(error).partition("\n")[0].partition(" [")[0]
        raise error_type(f"{message} ({cause[-_MAX_CAUSE_CHARACTERS:]})") from error


@contextmanager
def report_write_errors(run_directory: Path) -> Generator[None]:
    """Convert an `OSError`, such as a full disk, to an `InputError` that names the last checkpoint."""
    try:
        yield
    except OSError as error:
        checkpoints = list_checkpoints(run_directory)
        status = "there is no checkpoint yet"
        if checkpoints:
            status = f"{checkpoints[-1]} is the last checkpoint, and is intact"
        raise InputError(
            f"{run_directory}: training stopped: {error}; {status}. Fix the cause and pass --resume"
        ) from error


def _make_divergence_error(run_directory: Path, step: int, quantity: str) -> InputError:
    return InputError(
        f"{run_directory}: training diverged: {quantity} went out of range at step {step}, and nothing from then on "
        "was saved; try a lower learning_rate"
    )


class MetricsLogger:
    """A writer of TensorBoard events and `metrics.jsonl`. It drops the existing entries after `start_step`."""

    def __init__(self, run_directory: Path, start_step: int) -> None:
        self._run_directory = run_directory
        self._local_directory = Path(tempfile.mkdtemp()) if is_remote(run_directory) else run_directory.resolve()
        run_on_leader(self._open_files, start_step)

    def _open_files(self, start_step: int) -> None:
        previous_log = self._run_directory / METRICS_FILE
        lines = previous_log.read_bytes().splitlines() if previous_log.exists() else []
        with stage_durable_file(self._local_directory / METRICS_FILE) as staging:
            staging.write_bytes(b"".join(line + b"\n" for line in lines if _parse_step(line) <= start_step))
        events_directory = self._local_directory / "tensorboard"
        events_directory.mkdir(exist_ok=True)
        # SummaryWriter writes from a thread. If that failed on a full disk, the run would block indefinitely.
        self._events = EventsWriter(str(events_directory / "events"), f".{start_step}")
        self._events.write_event(_Event(step=start_step + 1, session_log=_SessionLog(status=_SessionLog.START)))

    def write(self, step: int, step_metrics: Sequence[Metrics], validation: Mapping[str, float]) -> dict[str, float]:
        """Log and return `validation` and the means of `step_metrics`, which end at `step`. Blocks on the devices."""
        rows = jax.device_get(step_metrics)
        for row_step, row in enumerate(rows, step - len(rows) + 1):
            if not np.isfinite([row["loss"], row["gradient_norm"]]).all():
                raise _make_divergence_error(self._run_directory, row_step, "the loss or its gradient")
        means = average_metrics(rows) | dict(validation)
        run_on_leader(self._append_entry, step, means)
        return means

    def _append_entry(self, step: int, means: dict[str, float]) -> None:
        for name, value in means.items():
            self._events.write_event(_Event(wall_time=time.time(), step=step, summary=scalar(name, value)))
        self._events.flush()
        with (self._local_directory / METRICS_FILE).open("a") as file:
            print(json.dumps({"step": step} | means), file=file)

    def flush(self) -> None:
        """Sync the log to the disk before a checkpoint, or upload it if the run is at a `gs://` address."""
        if is_remote(self._run_directory):
            copy_files(self._local_directory, self._run_directory, list_files(self._local_directory))
        else:
            sync_to_disk(self._local_directory / METRICS_FILE)

    def close(self) -> None:
        """Close the events file, and remove the local copy of a remote log."""
        if jax.process_index() == 0:
            self._events.close()
        if is_remote(self._run_directory):
            shutil.rmtree(self._local_directory)


def average_metrics(rows: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """Return the mean of each metric over `rows`."""
    return {name: float(np.mean([row[name] for row in rows])) for name in rows[0]}


def _parse_step(line: bytes) -> float:
    """Return the step of a line of `metrics.jsonl`, or infinity if a crash has truncated the line."""
    with suppress(ValueError):
        return json.loads(line)["step"]
    return math.inf
