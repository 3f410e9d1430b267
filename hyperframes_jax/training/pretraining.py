"""Self-supervised pretraining of the camera model, with its validation against the teacher and its preview GIFs."""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.progress import log_info
from hyperframes_jax.core.serialization import apply_overrides
from hyperframes_jax.core.storage import parse_location, stage_durable_file
from hyperframes_jax.models.checkpoints import list_checkpoints
from hyperframes_jax.models.compilation import COMPILER_OPTIONS
from hyperframes_jax.models.encoder import Encoder
from hyperframes_jax.models.extensions import (
    CustomHead,
    CustomLoss,
    Extension,
    require_recorded_extensions,
    select_extensions,
)
from hyperframes_jax.models.loading import CameraNetworkConfig, SavedModel
from hyperframes_jax.models.weights import Weights, merge_network
from hyperframes_jax.runtime.feature_stream import FeatureStream, FlowMeasurement
from hyperframes_jax.training.config import ADAPTATION_LEARNING_RATE, LossWeights, TrainConfig, load_config
from hyperframes_jax.training.dataset import PreparedClip, open_dataset
from hyperframes_jax.training.distributed import make_global_batch
from hyperframes_jax.training.examples import Example
from hyperframes_jax.training.loader import BatchEncoder, Dataset, check_datasets, make_batches, prefetch_batches
from hyperframes_jax.training.loop import TrainingSetup, run_training
from hyperframes_jax.training.losses import HEAD_PROGRESS_FORMAT, compute_losses, update_codebook
from hyperframes_jax.training.run_directory import DataSources, TrainingRun, average_metrics
from hyperframes_jax.training.step import Metrics, Task, make_mesh
from hyperframes_jax.viz.painter import Painter
from hyperframes_jax.viz.video import VideoWriter

PREVIEW_FPS = 10
PRETRAINING = Task(
    compute_loss=compute_losses,
    post_update=update_codebook,
    progress_format=HEAD_PROGRESS_FORMAT,
)

Locations = str | Path | Sequence[str | Path]


def pretrain(
    datasets: Locations,
    out: str | Path,
    config: TrainConfig | str | Path | None = None,
    *,
    held_out: Locations = (),
    init: str | Path | None = None,
    resume: bool = False,
    encoder: Encoder | None = None,
    changes: Mapping[str, Any] | None = None,
    **overrides: Any,
) -> Path:
    """Train on prepared datasets, and return the run's model: the best checkpoint, or without `held_out` the newest.

    After `jax.distributed.initialize`, every process makes this same call.

    Args:
        datasets: Directories that `prepare` wrote, or `gs://` addresses.
        out: The run's directory, or a `gs://` address.
        config: A config, a preset's name or a config file. By default it is the resumed run's config, or else `lite`,
            with the architecture of `init` and a learning rate of 2e-4 if `init` is given.
        held_out: Datasets of other clips, on which each checkpoint is scored against the teacher's targets.
        init: A model to take the initial weights from.
        resume: Continue the run in `out`, if there is one.
        encoder: The datasets' encoder. It is needed only if it is a `CustomEncoder` and a dataset keeps images.
        changes: Fields of the config to replace, by their dotted names, such as `model.codes`.
        overrides: Top-level fields of the config to replace, such as `steps` or `extensions`.
    """
    validation_datasets = [open_dataset(path) for path in _to_sequence(held_out)]
    run = TrainingRun.open(parse_location(out), TrainConfig, init, resume)
    paths = _to_sequence(datasets)
    training_datasets = [open_dataset(path) for path in paths]
    if isinstance(config, str | Path):
        config = load_config(config)
    config, initial_model = _resolve_config(
        config or run.previous_config, run.initial_model, {**(changes or {}), **overrides}
    )

    check_datasets(training_datasets, config, validation_datasets)
    _check_extensions(run, config)
    identity = training_datasets[0][0].manifest.encoder
    if encoder and encoder.identity != identity:
        raise InputError(f"the datasets were prepared for {identity}, not for {encoder.identity}")
    if initial_model and initial_model.settings.encoder.fingerprint != identity.fingerprint:
        raise InputError(
            f"{run.init}: was trained on {initial_model.settings.encoder}, but the datasets hold {identity}"
        )

    initial_weights = initial_model.weights if initial_model else None
    setup = _make_setup(run.directory, config, training_datasets, validation_datasets, initial_weights, encoder)
    sources = DataSources(
        paths=tuple(map(str, paths)),
        fingerprints=tuple(map(_list_fingerprints, training_datasets)),
        validation_fingerprints=sum(map(_list_fingerprints, validation_datasets), ()),
    )
    task = _make_task(select_extensions(config.extensions, CustomLoss))
    stored_config = replace(config, extensions=tuple(extension.to_record() for extension in config.extensions))
    return run_training(task, run, stored_config, sources, lambda: setup)


@lru_cache(4)
def _make_task(custom_losses: tuple[CustomLoss, ...]) -> Task:
    """Add `custom_losses` to `PRETRAINING`. Equal losses give the same task, and so reuse its compiled step."""
    if not custom_losses:
        return PRETRAINING
    return PRETRAINING._replace(compute_loss=partial(compute_losses, custom_losses=custom_losses))


def _check_extensions(run: TrainingRun[TrainConfig], config: TrainConfig) -> None:
    """Raise `InputError` unless `config` has the code of exactly the extensions that a resumed run has recorded."""
    records = (
        run.previous_config.extensions if run.previous_config else [item.to_record() for item in config.extensions]
    )
    extensions = select_extensions(config.extensions, Extension)
    require_recorded_extensions(extensions, records, run.directory)
    supplied_records = [extension.to_record() for extension in extensions]
    if missing := [str(record) for record in records if record not in supplied_records]:
        raise InputError(
            f"{run.directory}: needs the code of the {' and the '.join(missing)}; "
            "pass the same `extensions`, or the --config file that defines them"
        )
    heads = select_extensions(extensions, CustomHead)
    if heads and list_checkpoints(run.directory):
        SavedModel.load(run.directory, heads=heads)  # Refuses a head whose code now has weights of other shapes.


def _to_sequence(locations: Locations) -> Sequence[str | Path]:
    return [locations] if isinstance(locations, str | Path) else locations


def _list_fingerprints(dataset: Dataset) -> tuple[str, ...]:
    return tuple(clip.manifest.fingerprint for clip in dataset)


def _resolve_config(
    config: TrainConfig | None, init: str | Path | None, changes: Mapping[str, Any]
) -> tuple[TrainConfig, SavedModel | None]:
    """Return `config` or its default with `changes` applied, and the model `init` loaded for that config."""
    model = SavedModel.load(init) if init else None
    if model and model.settings.model.classes:
        log_info(
            f"{init}: its classes are left out, since they would not fit the new weights; fine-tune again afterwards"
        )
        model = model.remove_classes()
    if config is None:
        config = TrainConfig(model.settings.model, learning_rate=ADAPTATION_LEARNING_RATE) if model else TrainConfig()
    config = apply_overrides(config, changes)
    if config.model.classes:
        raise InputError("pretraining has no labels, so its config takes no classes; `finetune` adds them")
    if not (init and model):
        return config, None
    heads = [
        head for head in select_extensions(config.extensions, CustomHead) if head.to_record() in model.omitted_heads
    ]
    if heads or model.settings.model != config.model:
        model = SavedModel.load(init, config.model, heads)
    for record in model.omitted_heads:
        log_info(f"{init}: its {record} is left out, since the config's extensions do not have it")
    return config, model


def _make_setup(
    run_directory: Path,
    config: TrainConfig,
    datasets: Sequence[Dataset],
    validation_datasets: Sequence[Dataset],
    initial_weights: Weights | None,
    loaded_encoder: Encoder | None,
) -> TrainingSetup:
    mesh = make_mesh(config.microbatch_size)
    heads = select_extensions(config.extensions, CustomHead)
    custom_losses = select_extensions(config.extensions, CustomLoss)
    network_config = CameraNetworkConfig(config.model, datasets[0][0].manifest.encoder, heads)
    has_images = any(
        clip.manifest.keeps == "images" for dataset in (*datasets, *validation_datasets) for clip in dataset
    )
    encoder = BatchEncoder(network_config.encoder, mesh, loaded_encoder) if has_images else None

    def load_batches(start_step: int) -> Generator[Example]:
        log_info(f"{sum(len(clip) for dataset in datasets for clip in dataset)} frames")
        return _load_local_batches(datasets, config, start_step, config.loader_workers, encoder)

    def validate_weights(weights: Weights) -> Mapping[str, float]:
        compute_metrics = _make_validation_step(network_config, config.losses, custom_losses, mesh)
        batches = _load_local_batches(validation_datasets, _make_validation_config(config), 0, 0, encoder)
        rows = [jax.device_get(compute_metrics(weights, make_global_batch(batch, mesh))) for batch in batches]
        return average_metrics(rows)

    preview_clip = (validation_datasets or datasets)[0][0]
    write_preview = partial(_write_preview, run_directory / "previews", preview_clip, encoder, config.preview_frames)
    return TrainingSetup(
        network_config,
        load_batches,
        initial_weights,
        validate=validate_weights if validation_datasets else None,
        on_checkpoint=write_preview if config.preview_frames else None,
    )


def _load_local_batches(
    datasets: Sequence[Dataset], config: TrainConfig, start_step: int, workers: int, encoder: BatchEncoder | None
) -> Generator[Example]:
    """Yield this process's shard of each batch after `start_step`."""
    batches = make_batches(datasets, config, jax.process_index(), jax.process_count())[start_step : config.steps]
    with closing(prefetch_batches(batches, workers)) as prefetched:
        yield from map(encoder, prefetched) if encoder else prefetched


def _make_validation_config(config: TrainConfig) -> TrainConfig:
    """Make a loader config that yields the same `config.held_out_examples` every time, without augmentation."""
    steps = -(-config.held_out_examples // config.microbatch_size)
    return replace(config, batch_size=config.microbatch_size, accumulate=1, steps=steps, weights=(), augment=False)


@lru_cache(4)
def _make_validation_step(
    network_config: CameraNetworkConfig, loss_weights: LossWeights, custom_losses: tuple[CustomLoss, ...], mesh: Mesh
) -> Callable[[Weights, Example], Metrics]:
    """Jit a function that returns the training loss and metrics of a batch, without dropout."""
    network_config = replace(network_config, model=replace(network_config.model, feature_dropout=0.0))

    def compute_metrics(weights: Weights, batch: Example) -> Metrics:
        network = merge_network(network_config, weights)
        loss, output = compute_losses(network, batch, jax.random.key(0), loss_weights, custom_losses)
        return output.metrics | {"loss": loss}

    replicated = NamedSharding(mesh, PartitionSpec())
    return jax.jit(
        compute_metrics,
        in_shardings=(replicated, NamedSharding(mesh, PartitionSpec("batch"))),
        out_shardings=replicated,
        compiler_options=COMPILER_OPTIONS,
    )


def _write_preview(
    output_directory: Path, clip: PreparedClip, encoder: BatchEncoder | None, frame_count: int, checkpoint: Path
) -> None:
    """Write a GIF of the forecasts of `checkpoint` for the middle `frame_count` frames of `clip`."""
    cameras = clip.manifest.cameras
    stream = FeatureStream(SavedModel.load(checkpoint), cameras)
    painter = Painter(cameras[0], f"step {int(checkpoint.name)}")
    first_index = max(len(clip) - frame_count, 0) // 2
    path = output_directory / f"{checkpoint.name}.gif"
    with stage_durable_file(path) as staging, VideoWriter(staging, PREVIEW_FPS) as video:
        for index in range(first_index, min(first_index + frame_count, len(clip))):
            record = clip.read_record(index)
            images = clip.read_images(index)
            if encoder and clip.manifest.keeps == "images":
                record = encoder.encode_record(record, np.stack(images))
            flow = FlowMeasurement(record.flow, record.detail, record.flow_dt_s, record.flow_earlier_from_base)
            hyperframe = stream.step(record.features, flow, record.world_from_base, record.timestamp_ns)
            video.write(painter.paint(images[0], hyperframe))
