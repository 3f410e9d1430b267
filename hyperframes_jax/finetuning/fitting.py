"""Run fine-tuning: train a new class head, and the last decoder layer, on the frames around the labelled objects."""

from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from hyperframes_jax.clips.clip import Clip, require_distinct_names
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.progress import log_info
from hyperframes_jax.core.serialization import write_dataclass
from hyperframes_jax.core.storage import require_new_directory
from hyperframes_jax.finetuning.config import FinetuneConfig
from hyperframes_jax.finetuning.objects import LabelledObject, find_objects, lift_objects, select_objects, split_objects
from hyperframes_jax.finetuning.samples import (
    FrameSample,
    FrozenFeatures,
    make_frame_samples,
    make_frozen_feature_extractor,
    select_frames,
)
from hyperframes_jax.finetuning.targets import (
    FinetuningExample,
    SemanticTargets,
    compute_class_losses,
    compute_class_sizes,
    fit_class_prototypes,
    make_semantic_targets,
)
from hyperframes_jax.finetuning.tracking import track_object
from hyperframes_jax.models.compilation import COMPILER_OPTIONS
from hyperframes_jax.models.config import ModelConfig
from hyperframes_jax.models.encoder import Encoder
from hyperframes_jax.models.loading import CameraNetworkConfig, SavedModel
from hyperframes_jax.models.weights import Weights, merge_network
from hyperframes_jax.training.config import TrainConfig
from hyperframes_jax.training.loop import TrainingSetup, run_training
from hyperframes_jax.training.run_directory import DataSources, TrainingRun
from hyperframes_jax.training.step import Task

FORMAT_VERSION = 1
BATCH_SIZE = 4
WARMUP_STEPS = 30
EMA_DECAY = 0.98
CLASS_HEAD_LEARNING_RATE_SCALE = 30.0
"""The new head is randomly initialised, so its learning rate is this many times the pretrained layer's."""
VALIDATION_INTERVAL_STEPS = 50
VALIDATION_BATCH_COUNT = 12
EARLY_STOPPING_CHECKS = 3
FRAMES_PER_VALIDATION_FRAME = 5
"""Applies only if no object can be held out."""

LabelledSamples = list[tuple[FrameSample, SemanticTargets]]
FeatureExtractor = Callable[[FrameSample], FrozenFeatures]


class InitialModel(NamedTuple):
    """The model that fine-tuning starts from. With only `settings`, all weights train from scratch."""

    settings: CameraNetworkConfig
    name: str | None = None
    weights: Weights | None = None
    compute_frozen_features: FeatureExtractor | None = None

    @classmethod
    def load(cls, model: str | Path) -> "InitialModel":
        """Load a pretrained model, without the classes that it has."""
        saved = SavedModel.load(model).remove_classes()
        return cls(saved.settings, str(model), saved.weights, make_frozen_feature_extractor(saved))

    def load_encoder(self) -> Encoder:
        """Load the model's encoder, and check its identity."""
        encoder = SavedModel(self.settings, {}).load_encoder()
        self.settings.require_encoder(encoder.identity)
        return encoder


@dataclass(frozen=True)
class LabelBudget:
    """The content of a run's `objects.json`. Each object is listed as its clip's name, its track and its class."""

    config: FinetuneConfig
    trained_on: tuple[str, ...]
    held_out: tuple[str, ...]
    model_labelled: tuple[str, ...]
    """The objects of either list whose 3D boxes a LiDAR network predicted."""


def finetune(
    model: str | Path,
    clips: Clip | str | Path | Sequence[Clip | str | Path],
    out: str | Path,
    objects: int | None = None,
    **settings: Any,
) -> Path:
    """Fine-tune a model on the classes of the clips' labels, and return the best checkpoint.

    Args:
        model: A run or checkpoint directory, a Hugging Face Hub id, or `sim`. Classes that it has are replaced.
        clips: Clips with 3D boxes, or with at least one 2D box for each object.
        out: The new run's directory.
        objects: The number of labelled objects to use; by default all.
        settings: Other fields of `FinetuneConfig`.
    """
    config = FinetuneConfig(objects, **settings)
    require_new_directory(Path(out))
    clip_sources = [clips] if isinstance(clips, Clip | str | Path) else clips
    opened_clips = [clip if isinstance(clip, Clip) else Clip.open(clip) for clip in clip_sources]
    require_distinct_names(opened_clips)
    initial_model = InitialModel.load(model)
    architecture = initial_model.settings.model

    selected = select_objects(find_objects(opened_clips, architecture.grid, config.boxes), objects, config.seed)
    if not selected:
        raise InputError(
            f"{opened_clips[0].path}: no labelled object is in view on the model's grid; check the boxes' frame"
        )
    if objects and len(selected) < objects:
        log_info(f"Only {len(selected)} labelled objects are in view, so all of them are used")
    if config.lifter:
        selected = lift_objects(selected, config.lifter)
    samples = make_frame_samples(architecture, initial_model.load_encoder(), select_frames(selected, config.frames))
    return fit_classes(initial_model, samples, selected, Path(out), config)


def fit_classes(
    initial_model: InitialModel,
    samples: Sequence[FrameSample],
    objects: Sequence[LabelledObject],
    run_directory: Path,
    config: FinetuneConfig,
) -> Path:
    """Train on the `samples` that show `objects`, and return the best checkpoint."""
    objects = _track_objects(objects, samples)
    classes = sorted({labelled.class_name for labelled in objects})
    training_objects, validation_objects = split_objects(objects)
    training_set = _label_samples(samples, training_objects, objects, classes, config.complete)
    validation_set = _label_samples(samples, validation_objects, objects, classes, config.complete)
    if not training_set:
        raise InputError("no labelled box lies on anything that the images show; check the boxes and the calibration")
    if not validation_set:
        log_info("No class has a second object, so the last frames are held out in place of objects")
        split_index = -len(training_set) // FRAMES_PER_VALIDATION_FRAME
        validation_set = training_set[split_index:]
        training_set = training_set[:split_index] or training_set
    log_info(f"{_format_counts(objects)}; {len(validation_objects)} held out; {len(training_set)} frames to train on")

    architecture = replace(initial_model.settings.model, classes=tuple(classes))
    network_config = replace(initial_model.settings, model=architecture)
    prototypes = fit_class_prototypes(samples, training_set, len(classes))
    prototypes["sizes_m"] = compute_class_sizes(training_objects, classes)
    weights = initial_model.weights or {"statistics": {}}
    weights = weights | {"statistics": weights["statistics"] | {"class_head": prototypes}}

    extractor = initial_model.compute_frozen_features
    generate_batches = partial(_generate_batches, extractor=extractor, class_count=len(classes), seed=config.seed)
    validation_batches = list(islice(generate_batches(validation_set, 0), VALIDATION_BATCH_COUNT))

    def make_setup() -> TrainingSetup:
        _write_label_budget(run_directory, config, objects, training_objects, validation_objects)
        return TrainingSetup(
            network_config,
            partial(generate_batches, training_set),
            weights,
            validate=partial(_compute_validation_loss, network_config, validation_batches),
            early_stopping_checks=EARLY_STOPPING_CHECKS,
        )

    train_config, task = _make_training_task(architecture, config, is_pretrained=extractor is not None)
    sources = DataSources(tuple(dict.fromkeys(str(labelled.clip.path) for labelled in objects)))
    return run_training(task, TrainingRun(run_directory, init=initial_model.name), train_config, sources, make_setup)


def _make_training_task(
    architecture: ModelConfig, config: FinetuneConfig, is_pretrained: bool
) -> tuple[TrainConfig, Task]:
    """Return the schedule and the objective. From scratch, every weight trains at pretraining's learning rate."""
    train_config = TrainConfig(
        architecture,
        batch_size=BATCH_SIZE,
        steps=config.steps,
        learning_rate=config.learning_rate if is_pretrained else TrainConfig.learning_rate,
        warmup_steps=WARMUP_STEPS,
        average_decay=EMA_DECAY,
        checkpoint_every=VALIDATION_INTERVAL_STEPS,
        keep_checkpoints=1,
        preview_frames=0,
    )
    if not is_pretrained:
        return train_config, Task(compute_class_losses)
    scales = (("class_head.", CLASS_HEAD_LEARNING_RATE_SCALE), (f"decoder.layers.{architecture.layers - 1}.", 1.0))
    return train_config, Task(compute_class_losses, learning_rate_scales=scales)


def _track_objects(objects: Sequence[LabelledObject], samples: Sequence[FrameSample]) -> list[LabelledObject]:
    """Track each object, and return those that then have a 3D box in some sample."""
    samples_by_clip = defaultdict(list)
    for sample in samples:
        samples_by_clip[sample.clip].append(sample)
    tracked = [track_object(labelled, samples_by_clip[labelled.clip]) for labelled in objects]
    return [
        labelled
        for labelled in tracked
        if any(sample.frame in labelled.boxes for sample in samples_by_clip[labelled.clip])
    ]


def _label_samples(
    samples: Sequence[FrameSample],
    supervised_objects: Sequence[LabelledObject],
    all_objects: Sequence[LabelledObject],
    classes: list[str],
    is_complete: bool,
) -> LabelledSamples:
    """Return the samples that show some of `supervised_objects`, with targets in which other objects are unknown."""
    max_height_m = max(box.size_m[2] for labelled in all_objects for box in labelled.boxes.values())
    labelled_samples = []
    for sample in samples:
        present = [
            labelled
            for labelled in supervised_objects
            if labelled.clip is sample.clip and sample.frame in labelled.boxes
        ]
        if not present:
            continue
        ignored = None
        if is_complete:
            ignored = [labelled for labelled in all_objects if labelled.clip is sample.clip and labelled not in present]
        targets = make_semantic_targets(sample, present, classes, max_height_m, ignored)
        if targets.weights.any():
            labelled_samples.append((sample, targets))
    return labelled_samples


def _format_counts(objects: Sequence[LabelledObject]) -> str:
    class_counts = Counter(labelled.class_name for labelled in objects)
    text = ", ".join(f"{object_count} {class_name}" for class_name, object_count in class_counts.items())
    model_labelled_count = sum(bool(labelled.labelled_by) for labelled in objects)
    return f"{text}; {model_labelled_count} model-labelled" if model_labelled_count else text


def _write_label_budget(
    run_directory: Path,
    config: FinetuneConfig,
    objects: Sequence[LabelledObject],
    training_objects: Sequence[LabelledObject],
    validation_objects: Sequence[LabelledObject],
) -> None:
    def format_names(group: Sequence[LabelledObject]) -> tuple[str, ...]:
        return tuple(f"{labelled.clip.name}, {labelled.track}, {labelled.class_name}" for labelled in group)

    budget = LabelBudget(
        config,
        trained_on=format_names(training_objects),
        held_out=format_names(validation_objects),
        model_labelled=format_names([labelled for labelled in objects if labelled.labelled_by]),
    )
    write_dataclass(run_directory / "objects.json", budget, FORMAT_VERSION)


def _generate_batches(
    labelled_samples: LabelledSamples, first_step: int, extractor: FeatureExtractor | None, class_count: int, seed: int
) -> Generator[FinetuningExample]:
    """Yield class-balanced batches, so frames with a rare class come more often. A batch has one image shape."""
    class_maps = [targets.sample_classes for _, targets in labelled_samples]
    has_class = np.array([np.isin(np.arange(class_count), class_map) for class_map in class_maps])
    weights = (has_class / np.maximum(has_class.sum(0), 1)).sum(1)
    shape_ids = np.unique([class_map.shape for class_map in class_maps], axis=0, return_inverse=True)[1].ravel()
    for step in count(first_step):
        rng = np.random.default_rng([seed, step])
        shape_weights = weights * (shape_ids == rng.choice(shape_ids, p=weights / weights.sum()))
        examples = []
        for index in rng.choice(len(labelled_samples), BATCH_SIZE, p=shape_weights / shape_weights.sum()):
            sample, targets = labelled_samples[index]
            inputs, queries = extractor(sample) if extractor else (sample.observation, None)
            examples.append(FinetuningExample(inputs, queries, targets))
        yield jax.tree.map(lambda *leaves: np.stack(leaves), *examples)


def _compute_validation_loss(
    network_config: CameraNetworkConfig, batches: Sequence[FinetuningExample], weights: Weights
) -> float:
    compute_iou_loss = _compile_iou_loss(network_config)
    return float(np.mean([compute_iou_loss(weights, batch) for batch in batches]))


@cache
def _compile_iou_loss(network_config: CameraNetworkConfig) -> Callable[[Weights, FinetuningExample], Any]:
    """Compile one minus the footprints' soft IoU, which is the closest loss term to the evaluation metric."""

    def compute_iou_loss(weights: Weights, batch: FinetuningExample) -> Array:
        _, output = compute_class_losses(merge_network(network_config, weights), batch, None, None)
        return output.metrics["overlap"]

    return jax.jit(compute_iou_loss, compiler_options=COMPILER_OPTIONS)
