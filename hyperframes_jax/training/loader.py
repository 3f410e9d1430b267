"""The Grain loader of camera examples. A step's batch depends only on the datasets, the config and the step number.

For datasets that store images, each frame is decoded once per batch, and `BatchEncoder` computes its features.
"""

import copy
import math
import multiprocessing
import os
import signal
import threading
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import grain
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int, UInt8

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.geometry.camera import Image
from hyperframes_jax.geometry.grid import Grid
from hyperframes_jax.geometry.poses import Pose
from hyperframes_jax.models.config import ModelConfig
from hyperframes_jax.models.encoder import Encoder, EncoderIdentity, quantise_features
from hyperframes_jax.models.flow import compute_image_detail
from hyperframes_jax.training.config import TrainConfig
from hyperframes_jax.training.dataset import FieldReader, PreparedClip, unpack_images, unpack_record
from hyperframes_jax.training.examples import Example, FrameRecord, make_example

MAX_IMAGES_PER_CALL = 36
"""The most images that one device encodes in one call, which bounds the encoder's memory."""
MAX_LOADER_THREADS = 8

Dataset = Sequence[PreparedClip]
type ExampleRequest = tuple[PreparedClip, int, np.random.Generator]
"""A clip, a frame index, and the generator for that example's augmentation."""


def check_datasets(
    datasets: Sequence[Dataset], config: TrainConfig, validation_datasets: Sequence[Dataset] = ()
) -> None:
    """Raise `InputError` if the datasets are incompatible with each other or with `config`."""
    if not datasets:
        raise InputError("give at least one dataset")
    if config.weights and len(config.weights) != len(datasets):
        raise InputError(f"there are {len(config.weights)} weights for {len(datasets)} datasets")
    training_clips = [clip for dataset in datasets for clip in dataset]
    validation_clips = [clip for dataset in validation_datasets for clip in dataset]
    by_recording = {clip.manifest.recording: clip for clip in training_clips}
    for clip in validation_clips:
        if clip.manifest.recording in by_recording:
            duplicate = by_recording[clip.manifest.recording]
            raise InputError(f"{clip.path}: cannot be held out, since {duplicate.path} holds the same recording")
    for dataset in (*datasets, *validation_datasets):
        _check_single_version(dataset)
    first_clip = training_clips[0]
    for clip in training_clips + validation_clips:
        if clip.manifest.encoder != first_clip.manifest.encoder:
            raise InputError(
                f"{clip.path}: was encoded with {clip.manifest.encoder}, but {first_clip.path} with "
                f"{first_clip.manifest.encoder}; a model has one encoder"
            )
        _check_coverage(clip, config.model)


def _check_single_version(dataset: Dataset) -> None:
    """Refuse two versions of a clip, which remain if `prepare` is killed before it removes the old records."""
    by_source: dict[str, PreparedClip] = {}
    for clip in dataset:
        other = by_source.setdefault(clip.manifest.source, clip)
        # The fingerprint of an augmented view is that of its clip, with the suffix "-VIEW".
        if clip.manifest.fingerprint.partition("-")[0] != other.manifest.fingerprint.partition("-")[0]:
            raise InputError(f"{other.path} and {clip.path}: are two versions of one clip; run prepare on it again")


def _check_coverage(clip: PreparedClip, model: ModelConfig) -> None:
    """Refuse a clip whose targets do not cover the horizon and the grid of `model`."""
    advice = "change the config, or prepare the clip with a TeacherConfig that covers it"
    if model.horizon.length_s > clip.manifest.horizon.length_s + 1e-6:
        raise InputError(
            f"{clip.path}: its horizon is {clip.manifest.horizon.length_s} s, shorter than the model's "
            f"{model.horizon.length_s} s; {advice}"
        )
    clip_corners_m = _compute_grid_corners(clip.manifest.grid)
    model_corners_m = _compute_grid_corners(model.grid)
    if (model_corners_m[0] < clip_corners_m[0]).any() or (model_corners_m[1] > clip_corners_m[1]).any():
        raise InputError(
            f"{clip.path}: its grid has the corners {clip_corners_m.tolist()} m, and does not hold the model's "
            f"{model_corners_m.tolist()} m; {advice}"
        )


def _compute_grid_corners(grid: Grid) -> Float[np.ndarray, "2 2"]:
    return np.add(grid.origin_m, [(0, 0), np.multiply(grid.shape, grid.cell_m)]).round(6)


def make_batches(
    datasets: Sequence[Dataset], config: TrainConfig, process_index: int = 0, process_count: int = 1
) -> grain.MapDataset[Example]:
    """Make an infinite sequence of batches, indexed by step. With several processes, each reads only its own shard.

    A dataset's weight is divided equally among its frames, which are reshuffled each epoch. A batch holds one input
    signature (storage mode, camera count and image size), and signatures alternate in proportion to their weights.
    """
    seeds = iter(np.random.SeedSequence(config.seed).generate_state(2 * sum(map(len, datasets))).tolist())
    sources_by_signature: dict[tuple, list[tuple[grain.MapDataset, float]]] = defaultdict(list)
    for dataset, weight in zip(datasets, config.weights or [1.0] * len(datasets), strict=True):
        if not weight:
            continue
        for signature in dict.fromkeys(map(_get_input_signature, dataset)):
            frames = _FrameIndex([clip for clip in dataset if _get_input_signature(clip) == signature])
            epochs = grain.MapDataset.source(frames).shuffle(next(seeds)).repeat()
            sources_by_signature[signature].append((epochs, weight * len(frames) / sum(map(len, dataset))))

    read_batch = partial(_read_batch, model=config.model, augment=config.augment)
    streams = []
    for sources in sources_by_signature.values():
        # Grain reuses its generators, so each request gets a copy.
        requests = _mix_streams(sources).random_map(lambda frame, rng: (*frame, copy.deepcopy(rng)), seed=next(seeds))
        # Without drop_remainder, Grain rounds the infinite length up, which overflows at a batch size of 1.
        shards = requests.batch(config.batch_size // process_count, drop_remainder=True, batch_fn=read_batch)
        streams.append((shards[process_index::process_count], sum(weight for _, weight in sources)))
    return _mix_streams(streams)


def _get_input_signature(clip: PreparedClip) -> tuple:
    cameras = clip.manifest.cameras
    return clip.manifest.keeps, len(cameras), cameras[0].height, cameras[0].width


def _mix_streams(weighted_streams: Sequence[tuple[grain.MapDataset, float]]) -> grain.MapDataset:
    streams, weights = zip(*weighted_streams, strict=True)
    return grain.MapDataset.mix(streams, weights) if len(streams) > 1 else streams[0]


class _FrameIndex:
    """A Grain source of every frame of `clips`, as a clip and a frame index."""

    def __init__(self, clips: Dataset) -> None:
        self._clips = clips
        self._offsets = np.cumsum([0, *map(len, clips)])

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def __getitem__(self, index: int) -> tuple[PreparedClip, int]:
        clip_index = int(np.searchsorted(self._offsets, index, "right")) - 1
        return self._clips[clip_index], int(index - self._offsets[clip_index])


def prefetch_batches[T](batches: grain.MapDataset[T], workers: int = 0) -> grain.DatasetIterator[T]:
    """Iterate over `batches` in order, computing them in advance in threads or in `workers` processes."""
    if workers:
        options = grain.MultiprocessingOptions(workers, per_worker_buffer_size=1)
        return iter(batches.to_iter_dataset(grain.ReadOptions(0, 0)).mp_prefetch(options, _initialise_worker))
    thread_count = min(max((os.cpu_count() or 2) // 2, 1), MAX_LOADER_THREADS)
    read_options = grain.ReadOptions(num_threads=thread_count, prefetch_buffer_size=thread_count + 1)
    return iter(batches.to_iter_dataset(read_options))


def generate_batches[T](make_batch: Callable[[int], T], start_step: int, stop_step: int) -> Generator[T]:
    """Yield `make_batch(step)` for each step in the range, computed in advance in threads."""
    with closing(prefetch_batches(grain.MapDataset.range(start_step, stop_step).map(make_batch))) as batches:
        yield from batches


def _initialise_worker(*_: int) -> None:
    """Leave accelerators and signals to the parent process, and exit when it does, even after SIGKILL."""
    jax.config.update("jax_platforms", "cpu")
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)

    def exit_with_parent() -> None:
        multiprocessing.parent_process().join()  # ty: ignore[missing-union-attribute]
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


class ImageBatch(NamedTuple):
    """The value of a batch's `features` until `BatchEncoder` has encoded it."""

    images: UInt8[np.ndarray, "images height width 3"]
    patch_indices: Int[np.ndarray, "batch frames cameras rows columns"]
    """The index of each feature vector among the flattened patches of all `images`."""


class ImageCollector:
    """A reader that collects the distinct images of a batch.

    Its records hold patch indices as `features` and images as `detail`, so that augmentation mirrors both.
    """

    def __init__(self) -> None:
        self.images: list[np.ndarray] = []
        self._frames: dict[tuple[PreparedClip, int], tuple[FieldReader, np.ndarray, list[Image]]] = {}

    def read_record(self, clip: PreparedClip, index: int) -> FrameRecord:
        """Like `PreparedClip.read_record`, with placeholders for `features` and `detail`."""
        read_field, patch_indices, images = self._load_frame(clip, index)
        record = unpack_record(read_field, clip.manifest.grid, clip.manifest.horizon)
        return replace(record, features=patch_indices, detail=np.stack(images))

    def read_pose_and_patches(self, clip: PreparedClip, index: int) -> tuple[Pose, np.ndarray]:
        """Like `PreparedClip.read_pose_and_features`, with patch indices for the features."""
        read_field, patch_indices, _ = self._load_frame(clip, index)
        return read_field("world_from_base"), patch_indices

    def _load_frame(self, clip: PreparedClip, index: int) -> tuple[FieldReader, np.ndarray, list[Image]]:
        if (clip, index) not in self._frames:
            read_field = clip.read_fields(index)
            camera_count, flow_rows, flow_columns, _ = clip.shapes["flow"]
            rows, columns = flow_rows // 2, flow_columns // 2
            first_patch = len(self.images) * rows * columns
            patch_indices = np.arange(camera_count * rows * columns, dtype=np.int32) + first_patch
            images = unpack_images(read_field, camera_count)
            self._frames[clip, index] = (read_field, patch_indices.reshape(camera_count, rows, columns), images)
            self.images += images
        return self._frames[clip, index]


def read_example(
    clip: PreparedClip,
    index: int,
    model: ModelConfig,
    rng: np.random.Generator,
    augment: bool,
    collector: ImageCollector | None = None,
) -> Example:
    """Read the example that ends at record `index` of `clip`. A clip that stores images needs a `collector`."""
    read_record = partial(collector.read_record, clip) if collector else clip.read_record
    read_history = partial(collector.read_pose_and_patches, clip) if collector else clip.read_pose_and_features
    manifest = clip.manifest
    return make_example(manifest.timestamps_ns, read_record, index, manifest.cameras, model, rng, augment, read_history)


def _read_batch(requests: Sequence[ExampleRequest], model: ModelConfig, augment: bool) -> Example:
    first_clip = requests[0][0]
    collector = ImageCollector() if first_clip.manifest.keeps == "images" else None
    examples = [read_example(clip, index, model, rng, augment, collector) for clip, index, rng in requests]
    batch = jax.tree.map(lambda *leaves: np.stack(leaves), *examples)
    return batch._replace(features=ImageBatch(np.stack(collector.images), batch.features)) if collector else batch


class BatchEncoder:
    """Computes the features and the detail of this process's shard of a batch, on its local devices."""

    def __init__(self, identity: EncoderIdentity, mesh: Mesh, encoder: Encoder | None = None) -> None:
        """Without `encoder`, load the one that `identity` names."""
        self._device_count = mesh.local_mesh.size
        self._sharding = NamedSharding(mesh.local_mesh, PartitionSpec("batch"))
        self._gather_patches = jax.jit(_gather_patches, out_shardings=self._sharding)
        self._encoder = encoder or Encoder.load(identity.name, identity.patch_budget)
        if self._encoder.identity != identity:
            raise InputError(f"the datasets were prepared for {identity}, but it is now {self._encoder.identity}")
        self._encoder.shard_weights(NamedSharding(mesh.local_mesh, PartitionSpec()))

    def __call__(self, batch: Example) -> Example:
        """Encode `batch` if it holds images, and otherwise return it unchanged."""
        if not isinstance(batch.features, ImageBatch):
            return batch
        images, patch_indices = batch.features
        # The chunk size follows from the largest possible image count, so that the encoder is compiled only once.
        max_images_per_device = math.ceil(math.prod(patch_indices.shape[:3]) / self._device_count)
        max_chunk_count = math.ceil(max_images_per_device / MAX_IMAGES_PER_CALL)
        chunk_size = self._device_count * math.ceil(max_images_per_device / max_chunk_count)
        chunks = [images[start : start + chunk_size] for start in range(0, len(images), chunk_size)]
        chunks[-1] = np.pad(chunks[-1], [(0, chunk_size - len(chunks[-1])), (0, 0), (0, 0), (0, 0)])
        encoded = [quantise_features(self._encoder(jax.device_put(chunk, self._sharding))) for chunk in chunks]
        detail = _compute_details(jax.device_put(batch.detail, self._sharding), batch.flow.shape[-3:-1])
        return batch._replace(
            features=self._gather_patches(encoded, patch_indices), detail=jax.device_put(detail, self._sharding)
        )

    def encode_record(self, record: FrameRecord, images: np.ndarray) -> FrameRecord:
        """Return `record` with the features and the detail of its `images`."""
        features = quantise_features(self._encoder(images))
        detail = _compute_details(images, record.flow.shape[-3:-1])
        return replace(record, features=jax.device_get(features), detail=jax.device_get(detail))


def _gather_patches(encoded_chunks: list[Array], patch_indices: Array) -> Array:
    return jnp.concatenate(encoded_chunks).reshape(-1, encoded_chunks[0].shape[-1])[patch_indices]


@partial(jax.jit, static_argnums=1)
def _compute_details(images: UInt8[Any, "*n height width 3"], flow_shape: tuple[int, int]) -> Array:
    return jnp.vectorize(partial(compute_image_detail, output_shape=flow_shape), signature="(h,w,c)->(y,x)")(images)
