"""Crash-safe storage on a disk or at a `gs://` address, and a size-limited reader of array files.

Output is written to a staging path and renamed on success, so it appears complete or not at all. An object store cannot
rename a directory. There a directory counts only once it holds its `marker`, a file that is written last and removed
first.
"""

import math
import os
import re
import shutil
import tokenize
import uuid
import zipfile
import zlib
from collections.abc import Generator, Iterable
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

import numpy as np

from hyperframes_jax.core.errors import InputError

MAX_NPZ_BYTES = 2**30
"""The total size of an npz file's arrays after decompression."""


def require_new_directory(path: Path) -> None:
    """Raise `InputError` unless `path` is absent or an empty directory."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path}: already exists; delete it or choose another output directory")


@contextmanager
def stage_new_directory(path: str | Path) -> Generator[Path]:
    """Yield a staging directory that becomes `path` on success. `path` must be absent or empty."""
    path = Path(path).resolve()
    require_new_directory(path)
    staging = _make_staging_path(path)
    staging.mkdir(parents=True)
    try:
        yield staging
        staging.replace(path)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def stage_new_file(path: str | Path) -> Generator[Path]:
    """Yield a staging path that becomes the file `path` on success. `path` must not exist."""
    path = Path(path).resolve()
    if path.exists():
        raise InputError(f"{path}: already exists; delete it or choose another output file")
    with stage_file(path) as staging:
        yield staging


@contextmanager
def stage_file(path: str | Path) -> Generator[Path]:
    """Yield a temporary path that is renamed to `path` on success. An existing file is intact until then.

    The temporary name ends in `.partial`, so a writer that infers the format from the suffix must be given it.
    """
    path = Path(path).resolve()
    staging = _make_staging_path(path)
    staging.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield staging
        if path.is_file():
            sync_to_disk(staging)
            shutil.copymode(path, staging)
        staging.replace(path)
    finally:
        staging.unlink(missing_ok=True)


def sync_to_disk(path: Path) -> None:
    """Block until a local file, or a directory's entries, are written to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _make_staging_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def parse_location(location: str | Path) -> Path:
    """Return a `Path`, or for a `gs://` address an `epath.Path`, which has the same methods."""
    address = re.fullmatch(r"gs:/+(.+)", str(location))  # `Path` drops one of the slashes
    if not address:
        return Path(location)
    import fsspec.config
    from etils import epath
    from gcsfs.retry import HttpError

    fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)  # other hosts write there too
    path = epath.Path(f"gs://{address[1]}")
    try:
        path.exists()
    except HttpError as error:
        raise InputError(f"{path}: {error}; to sign in, run `gcloud auth application-default login`") from error
    return cast(Path, path)


def is_remote(path: Path) -> bool:
    """Return whether `path` is a `gs://` address."""
    return str(path).startswith("gs://")


def list_files(directory: Path) -> list[str]:
    """Return the relative names of the files under a local directory."""
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())


def copy_files(source: Path, target: Path, names: Iterable[str]) -> None:
    """Copy the files `names` from one directory to another, in order. Either may be remote."""
    for name in names:
        if not is_remote(target):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
        with (source / name).open("rb") as source_file, (target / name).open("wb") as target_file:
            shutil.copyfileobj(source_file, target_file)


@contextmanager
def stage_durable_directory(path: Path, marker: str) -> Generator[Path]:
    """Yield a local staging directory that is synced and becomes `path` on success. `path` must be absent or empty."""
    if is_remote(path):
        require_new_directory(path)
        with TemporaryDirectory() as staging:
            yield Path(staging)
            copy_files(Path(staging), path, sorted(list_files(Path(staging)), key=lambda name: name == marker))
        return
    with stage_new_directory(path) as staging:
        yield staging
        for entry in (*staging.rglob("*"), staging):
            sync_to_disk(entry)
    sync_to_disk(path.parent)


@contextmanager
def stage_durable_file(path: Path) -> Generator[Path]:
    """Yield a local staging path that replaces the file `path` on success, and is synced to the disk first."""
    if is_remote(path):
        with TemporaryDirectory() as directory:
            yield Path(directory, path.name)
            copy_files(Path(directory), path.parent, [path.name])
        return
    path.parent.mkdir(exist_ok=True)
    staging = path.with_name(f".partial{path.suffix}")
    try:
        yield staging
        sync_to_disk(staging)
        staging.replace(path)
    finally:
        staging.unlink(missing_ok=True)


def remove_directory(path: Path, marker: str) -> None:
    """Remove `path` so that, if this is interrupted, the remainder is never taken for a complete directory."""
    if is_remote(path):
        (path / marker).unlink()
        _remove_tree(path)
    else:
        _remove_tree(path.rename(path.with_name(f".{path.name}.removed")))


def remove_incomplete_directories(parent: Path, marker: str, name_pattern: str) -> None:
    """Remove the incomplete directories of killed processes, among those whose names match `name_pattern`."""
    for path in list(parent.iterdir()) if parent.is_dir() else ():
        if is_remote(parent):
            is_incomplete = re.fullmatch(name_pattern, path.name) and not (path / marker).exists()
        else:
            is_incomplete = re.fullmatch(rf"\.({name_pattern}\.\w+\.partial|.*\.removed)", path.name)
        if is_incomplete:
            _remove_tree(path)


def _remove_tree(path: Path) -> None:
    if is_remote(path):
        path.rmtree()  # ty: ignore[missing-attribute]
    else:
        shutil.rmtree(path, ignore_errors=True)  # another process may be clearing it too


def read_npz(path: str | Path, max_bytes: int = MAX_NPZ_BYTES) -> dict[str, np.ndarray]:
    """Return every array by name. Raises `OSError` if `path` cannot be opened, and `ValueError` for invalid content."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            byte_count = sum(_read_declared_bytes(archive, member) for member in members)
            if byte_count > max_bytes:
                raise ValueError(f"its arrays declare {byte_count:,} bytes, and the limit is {max_bytes:,}")
            return {member.filename.removesuffix(".npy"): _read_array(archive, member) for member in members}
    # `zipfile` raises RuntimeError for encryption and for an unknown compression method.
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, tokenize.TokenError) as error:
        raise ValueError(f"invalid npz file: {error}") from error


def _read_declared_bytes(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> int:
    with archive.open(member) as file:
        major_version, _ = np.lib.format.read_magic(file)
        read_header = np.lib.format.read_array_header_1_0 if major_version == 1 else np.lib.format.read_array_header_2_0
        shape, _, dtype = read_header(file)
    return math.prod(max(abs(length), 1) for length in shape) * max(dtype.itemsize, 1)


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(member) as file:
        return np.lib.format.read_array(file, allow_pickle=False)
