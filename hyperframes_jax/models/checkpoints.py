"""Find a run's checkpoints, rank them by validation loss, and verify their checksums."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.progress import log_info
from hyperframes_jax.core.serialization import read_dataclass, write_dataclass
from hyperframes_jax.core.storage import is_remote, list_files
from hyperframes_jax.models.weights import FORMAT_VERSION

CHECKPOINT_MANIFEST_FILE = "checkpoint.json"


@dataclass(frozen=True)
class CheckpointManifest:
    """The content of `checkpoint.json`, whose keys are these fields' names."""

    held_out_loss: float | None
    """The validation loss, if the run has validation data."""
    sha256: dict[str, str]
    """The checksum of every other file in the checkpoint, by its relative path."""


def write_checkpoint_manifest(checkpoint: Path, validation_loss: float | None) -> None:
    """Record `validation_loss`, and the checksums of the files that are in the `checkpoint` directory now."""
    checksums = {name: _compute_sha256(checkpoint / name) for name in list_files(checkpoint)}
    write_dataclass(
        checkpoint / CHECKPOINT_MANIFEST_FILE, CheckpointManifest(validation_loss, checksums), FORMAT_VERSION
    )


def read_checkpoint_manifest(checkpoint: Path) -> CheckpointManifest:
    """Read a checkpoint's manifest, or raise `InputError`."""
    return read_dataclass(checkpoint / CHECKPOINT_MANIFEST_FILE, CheckpointManifest, FORMAT_VERSION)


def list_checkpoints(run_directory: Path) -> list[Path]:
    """Return a run's complete checkpoints, oldest first. Each directory is named by its step.

    An object store has no atomic rename, so a remote checkpoint is complete only once it has its manifest.
    """
    numbered = (path for path in run_directory.glob("checkpoints/*") if path.name.isdecimal())
    complete = (path for path in numbered if not is_remote(path) or (path / CHECKPOINT_MANIFEST_FILE).exists())
    return sorted(complete, key=lambda path: int(path.name))


def read_validation_losses(run_directory: Path) -> dict[Path, float]:
    """Return the validation loss of each checkpoint that has one, lowest first."""
    losses = {}
    for checkpoint in list_checkpoints(run_directory):
        try:
            loss = read_checkpoint_manifest(checkpoint).held_out_loss
        except InputError as error:
            log_info(f"{error}; its held-out loss is unknown")
            continue
        if loss is not None:
            losses[checkpoint] = loss
    return dict(sorted(losses.items(), key=lambda item: item[1]))


def find_best_checkpoint(run_directory: Path) -> Path:
    """Return the checkpoint with the lowest validation loss, or else the newest, among those with intact weights."""
    losses = read_validation_losses(run_directory)
    ranked = sorted(reversed(list_checkpoints(run_directory)), key=lambda path: losses.get(path, math.inf))
    return find_intact_checkpoint(ranked, "model/")


def find_intact_checkpoint(candidates: Sequence[Path], prefix: str = "") -> Path:
    """Return the first candidate whose files under `prefix` match their checksums, and log those that are skipped."""
    messages = []
    for checkpoint in candidates:
        corruption = _find_corruption(checkpoint, prefix)
        if not corruption:
            if messages:
                log_info(f"{'; '.join(messages)}; using {checkpoint} instead")
            return checkpoint
        messages.append(f"{checkpoint}: is damaged ({corruption})")
    raise InputError(f"{'; '.join(messages)}; the run has no other checkpoint")


def _find_corruption(checkpoint: Path, prefix: str) -> str | None:
    """Describe the first missing or changed file under `prefix`, if there is one."""
    try:
        checksums = read_checkpoint_manifest(checkpoint).sha256
    except InputError as error:
        return str(error)
    for name, checksum in checksums.items():
        path = checkpoint / name
        if name.startswith(prefix) and (not path.exists() or _compute_sha256(path) != checksum):
            return f"{name} is missing or does not match its checksum"
    return None


def _compute_sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
