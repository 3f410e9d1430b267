"""The stored form of a prepared dataset: per clip, one TFDS directory with an ArrayRecord file and a manifest.

Records are written directly to ArrayRecord, and the TFDS metadata afterwards. TFDS's own writer would buffer a
gigabyte and compress the features, and its decoder would parse every field of frames that are read only for features.
"""

import itertools
import math
import re
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Literal

import cv2
import numpy as np
import tensorflow_datasets as tfds
from array_record.python.array_record_data_source import ArrayRecordDataSource
from array_record.python.array_record_module import ArrayRecordWriter  # ty: ignore[import-not-found]
from jaxtyping import Int
from tensorflow_datasets.proto import tf_example_pb2

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.serialization import read_dataclass, write_dataclass
from hyperframes_jax.core.storage import parse_location, remove_incomplete_directories, stage_durable_directory
from hyperframes_jax.datatypes.targets import Movers, Targets
from hyperframes_jax.geometry.camera import Camera, Image
from hyperframes_jax.geometry.grid import Grid, Horizon
from hyperframes_jax.geometry.poses import Pose
from hyperframes_jax.models.encoder import EncoderIdentity
from hyperframes_jax.models.observation import EncoderFeatures
from hyperframes_jax.training.examples import FrameRecord

FORMAT_VERSION = 1
MANIFEST_FILE = "manifest.json"
FIELD_DTYPES = {
    "timestamp_ns": np.int64,
    "world_from_base": np.float64,
    "features": np.int8,
    "flow": np.float32,
    "detail": np.int8,
    "flow_dt_s": np.float64,
    "flow_earlier_from_base": np.float64,
    "masks": np.uint8,
    "drivable_height_m": np.float16,
    "mover_xy_yaw": np.float32,
    "mover_seen": np.uint8,
    "mover_size_m": np.float32,
    "depth_m": np.float16,
    "segments": np.int16,
    "jpeg": np.uint8,
}
"""The stored fields of a record. `masks` packs the bits of obstacle, drivable, known and the occupancy mask."""
RAGGED_FIELDS = ("drivable_height_m", "mover_xy_yaw", "mover_seen", "mover_size_m", "jpeg")
"""The fields whose first axis differs from frame to frame."""
OMITTED = np.zeros(0, np.int8)
"""The `features` and `detail` of a record in a dataset that stores images instead."""

_SHARD_FILE = "hyperframes-train.array_record-00000-of-00001"
_MAX_OPEN_FILES = 128
_MANIFEST_READER_THREADS = 16
_COMPRESSION = {"features": "uncompressed", "images": "zstd:3"}
_PREVIEW_JPEG_OPTIONS = (cv2.IMWRITE_JPEG_QUALITY, 85)
_TRAINING_JPEG_OPTIONS = (
    *(cv2.IMWRITE_JPEG_QUALITY, 97),
    *(cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444),
)
_ExampleProto = tf_example_pb2.Example  # ty: ignore[missing-attribute]

StorageMode = Literal["features", "images"]
type PackedRecord = dict[str, np.ndarray]
type FieldReader = Callable[[str], np.ndarray]
"""Decodes one field of a stored record, by name."""


@dataclass(frozen=True, eq=False)
class DatasetManifest:
    """The provenance of one clip's records. The field names are the keys of `manifest.json`."""

    source: str
    """The clip's directory."""
    recording: str
    """A hash of the clip's images, poses and calibration."""
    fingerprint: str
    """A hash of `recording`, the encoder and the teacher's config."""
    encoder: EncoderIdentity
    grid: Grid
    horizon: Horizon
    cameras: tuple[Camera, ...]
    """The rectified cameras, at the encoder's resolution."""
    timestamps_ns: Int[np.ndarray, " records"]
    keeps: StorageMode = "features"
    """What the records store. Images take less space, and are encoded during training."""


def pack_record(record: FrameRecord, images: Sequence[Image] | np.ndarray) -> PackedRecord:
    """Convert `record` to its stored fields. The rectified `images` are stacked vertically in one JPEG."""
    targets = record.targets
    jpeg_options = _PREVIEW_JPEG_OPTIONS if record.features.size else _TRAINING_JPEG_OPTIONS
    fields = vars(record) | {
        "masks": np.packbits([targets.obstacle, targets.drivable, targets.known, *targets.occupancy_mask]),
        "drivable_height_m": targets.height_m[targets.drivable],
        "mover_xy_yaw": targets.movers.xy_yaw,
        "mover_seen": targets.movers.valid,
        "mover_size_m": targets.movers.size_m,
        "depth_m": targets.depth_m,
        "segments": targets.segments,
        "jpeg": cv2.imencode(".jpg", np.concatenate(images)[..., ::-1], jpeg_options)[1].ravel(),
    }
    return {name: np.asarray(fields[name], dtype) for name, dtype in FIELD_DTYPES.items()}


def unpack_record(read_field: FieldReader, grid: Grid, horizon: Horizon) -> FrameRecord:
    """Invert `pack_record`, except for the images."""
    masks_shape = (3 + len(horizon.times_s), *grid.shape)
    masks = np.unpackbits(read_field("masks"), count=math.prod(masks_shape)).view(bool).reshape(masks_shape)
    obstacle, drivable, known = masks[:3]
    height_m = np.zeros(grid.shape, np.float32)
    height_m[drivable] = read_field("drivable_height_m")
    targets = Targets(
        grid=grid,
        horizon=horizon,
        obstacle=obstacle,
        drivable=drivable,
        height_m=height_m,
        known=known,
        movers=Movers(read_field("mover_xy_yaw"), read_field("mover_seen").view(bool), read_field("mover_size_m")),
        occupancy_mask=masks[3:],
        depth_m=read_field("depth_m").astype(np.float32),
        segments=read_field("segments"),
    )
    return FrameRecord(
        timestamp_ns=int(read_field("timestamp_ns")),
        world_from_base=read_field("world_from_base"),
        features=read_field("features"),
        flow=read_field("flow"),
        detail=read_field("detail"),
        flow_dt_s=float(read_field("flow_dt_s")),
        flow_earlier_from_base=read_field("flow_earlier_from_base"),
        targets=targets,
    )


def unpack_images(read_field: FieldReader, camera_count: int) -> list[Image]:
    """Decode a record's JPEG into one image per camera."""
    return np.split(np.asarray(cv2.imdecode(read_field("jpeg"), cv2.IMREAD_COLOR_RGB)), camera_count)


def write_prepared_clip(path: Path, manifest: DatasetManifest, records: Iterable[PackedRecord]) -> None:
    """Stream `records` into the new directory `path`, which appears only when it is complete."""
    remove_incomplete_directories(path.parent, MANIFEST_FILE, re.escape(path.name))
    with stage_durable_directory(path, MANIFEST_FILE) as staging:
        records = iter(records)
        first_record = next(records)
        writer = ArrayRecordWriter(str(staging / _SHARD_FILE), f"group_size:1,{_COMPRESSION[manifest.keeps]}")
        try:
            for record in itertools.chain([first_record], records):
                serialised = _serialise_record(record)
                with _convert_writer_errors(path):
                    writer.write(serialised)
        finally:
            with _convert_writer_errors(path):
                writer.close()
        _write_tfds_metadata(staging, first_record, len(manifest.timestamps_ns))
        write_dataclass(staging / MANIFEST_FILE, manifest, FORMAT_VERSION)


@contextmanager
def _convert_writer_errors(path: Path) -> Generator[None]:
    """Convert the `RuntimeError` by which ArrayRecord reports a full disk to an `OSError`."""
    try:
        yield
    except RuntimeError as error:
        raise OSError(f"{path}: could not be written ({error}); the dataset's other clips are intact") from error


def _serialise_record(record: PackedRecord) -> bytes:
    """Serialise a `tf.train.Example` in which every feature is a TFDS tensor with the `bytes` encoding."""
    example = _ExampleProto()
    for name, array in record.items():
        example.features.feature[name].bytes_list.value.append(array.tobytes())
    return example.SerializeToString(deterministic=True)


def _write_tfds_metadata(directory: Path, record: PackedRecord, record_count: int) -> None:
    features = {}
    for name, array in record.items():
        shape = (None, *array.shape[1:]) if name in RAGGED_FIELDS else array.shape
        features[name] = tfds.features.Tensor(shape=shape, dtype=FIELD_DTYPES[name], encoding="bytes")
    tfds.folder_dataset.write_metadata(
        data_dir=directory,
        features=tfds.features.FeaturesDict(features),
        split_infos=[tfds.core.SplitInfo("train", [record_count], (directory / _SHARD_FILE).stat().st_size)],
        version=f"{FORMAT_VERSION}.0.0",
        check_data=False,
        disable_shuffling=True,
    )


class PreparedClip:
    """Random access to one clip's records. It is thread-safe, and can be pickled for the loader's processes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = read_dataclass(path / MANIFEST_FILE, DatasetManifest, FORMAT_VERSION)
        self._read_lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self.path, "manifest": self.manifest}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _read_lock=threading.Lock())

    def __len__(self) -> int:
        return len(self.manifest.timestamps_ns)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each field, with -1 for an axis that varies."""
        try:
            shapes = tfds.features.FeatureConnector.from_config(str(self.path)).shape
            return {name: tuple(-1 if size is None else size for size in shapes[name]) for name in FIELD_DTYPES}
        except (OSError, ValueError, KeyError) as error:
            raise self._make_read_error(error) from error

    def read_record(self, index: int) -> FrameRecord:
        """Read all of record `index` but its images."""
        return unpack_record(self.read_fields(index), self.manifest.grid, self.manifest.horizon)

    def read_pose_and_features(self, index: int) -> tuple[Pose, EncoderFeatures]:
        """Read only the fields that a history frame needs."""
        read_field = self.read_fields(index)
        return read_field("world_from_base"), read_field("features")

    def read_images(self, index: int) -> list[Image]:
        """Read the rectified images of record `index`, one per camera."""
        return unpack_images(self.read_fields(index), len(self.manifest.cameras))

    def read_fields(self, index: int) -> FieldReader:
        """Read record `index`, and return a function that decodes its fields on demand."""
        try:
            with self._read_lock:
                serialised = _open_records(self)[int(index)]
            features = _ExampleProto.FromString(serialised).features.feature
        except (RuntimeError, ValueError, IndexError) as error:
            raise self._make_read_error(error) from error

        def read_field(name: str) -> np.ndarray:
            return np.frombuffer(features[name].bytes_list.value[0], FIELD_DTYPES[name]).reshape(self.shapes[name])

        return read_field

    def _make_read_error(self, cause: Exception) -> InputError:
        return InputError(f"{self.path}: cannot be read ({cause}); if it is damaged, delete it and run prepare again")


@lru_cache(_MAX_OPEN_FILES)
def _open_records(clip: PreparedClip) -> ArrayRecordDataSource:
    return ArrayRecordDataSource(str(clip.path / _SHARD_FILE))


def open_dataset(path: str | Path) -> list[PreparedClip]:
    """Open the clips of the dataset at `path`, which may also be the directory of one prepared clip."""
    path = parse_location(path)
    if not path.is_dir():
        raise InputError(f"{path}: no such dataset directory")
    clips = [PreparedClip(path)] if (path / MANIFEST_FILE).exists() else list_prepared_clips(path)
    if not clips:
        raise InputError(
            f"{path}: holds no prepared clips; make a dataset with `hyperframes prepare CLIP --out DATASET`"
        )
    return clips


def list_prepared_clips(dataset_directory: Path) -> list[PreparedClip]:
    """Open the complete clips in `dataset_directory`, sorted by path."""
    directories = [manifest.parent for manifest in sorted(dataset_directory.glob(f"*/{MANIFEST_FILE}"))]
    complete_directories = [directory for directory in directories if not directory.name.startswith(".")]
    with ThreadPoolExecutor(_MANIFEST_READER_THREADS) as pool:  # In an object store, each clip takes one request.
        return [clip for clip in pool.map(_try_open_clip, complete_directories) if clip is not None]


def _try_open_clip(directory: Path) -> PreparedClip | None:
    """Return None if a concurrent `prepare` has just removed the clip."""
    try:
        return PreparedClip(directory)
    except InputError:
        if (directory / MANIFEST_FILE).exists():
            raise
        return None
