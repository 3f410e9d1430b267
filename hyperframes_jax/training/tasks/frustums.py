"""The losses and the training of the frustum network and its 2D head, on labelled scans.

As in Frustum PointNets (Qi et al., 2018), the network segments the object inside a 2D box's frustum, and then
regresses its 3D box. The 2D head learns a heatmap of box centres, and the edges at each sample position.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float

from hyperframes_jax.clips.clip import Clip, require_distinct_names
from hyperframes_jax.clips.summary import compute_labelled_clip_digest
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.progress import log_info, track_progress
from hyperframes_jax.evaluation.lifting import calibrate_lifter
from hyperframes_jax.lidar.frustum_grids import EMPTY, Frustums
from hyperframes_jax.models.checkpoints import list_checkpoints
from hyperframes_jax.models.encoder import Encoder
from hyperframes_jax.models.frustums.geometry import Boxes, is_on_object, rotate_by_yaw
from hyperframes_jax.models.frustums.network import BoxEstimate, FrustumNetwork, compute_sample_positions
from hyperframes_jax.models.frustums.selection import CellSelection
from hyperframes_jax.models.loading import FrustumNetworkConfig, load_model
from hyperframes_jax.models.weights import Weights
from hyperframes_jax.runtime.lifter import Lifter, read_frustum_samples
from hyperframes_jax.training.lidar_config import FrustumAugmentationConfig, FrustumTraining
from hyperframes_jax.training.loop import TrainingSetup, run_training
from hyperframes_jax.training.run_directory import DataSources, TrainingRun
from hyperframes_jax.training.step import LossMetrics, Metrics, Task
from hyperframes_jax.training.tasks.frustum_augmentation import augment_frustum
from hyperframes_jax.training.tasks.frustum_dataset import (
    FrustumBatch,
    FrustumCache,
    FrustumDataset,
    cache_grids,
    get_cached_cell_count,
)

MAX_CLASSES = 64
FEATURE_DROPOUT = 0.25
HEATMAP_SIGMA_FRACTION = 0.15
"""The standard deviation of a peak of the 2D head's target, as a fraction of the box's size."""
EDGE_HUBER_DELTA = 0.02

ALL_CELLS_WEIGHT = 2
OBJECT_CELLS_WEIGHT = 0.5
"""The weights of the segmentation loss averaged over all cells, and over the object's cells only."""
VOTE_HUBER_DELTA_M = 0.2

CENTRE_HUBER_DELTA_M = 0.05
LOG_SIZE_HUBER_DELTA = 0.02
HEADING_HUBER_DELTA = 0.05
SIZE_WEIGHT = 2
DIRECTION_WEIGHT = 0.3
CLASS_WEIGHT = 0.5
IOU_WEIGHT = 2
HALF_WEIGHT_DISTANCE_M = 2
"""A box this far from its label has half the weight, since only the segmentation can correct such an error."""
IOU_YAW_PENALTY = 0.4
"""The fraction of the intersection that the approximate IoU subtracts at a yaw error of a right angle."""


def compute_frustum_losses(
    network: FrustumNetwork, batch: FrustumBatch, key: Array, augmentation: FrustumAugmentationConfig
) -> tuple[Array, LossMetrics]:
    """Compute the sum of the 2D head's, the segmentation's and the box regression's terms."""
    dropout_key, augmentation_key = jax.random.split(key)
    keep_probability = 1 - FEATURE_DROPOUT
    dropout_scale = jax.random.bernoulli(dropout_key, keep_probability, batch.features.shape[-1:]) / keep_probability
    logits, predicted_corners = network.finder(batch.features, dropout_scale)
    terms = _compute_head_terms(logits, predicted_corners, batch.image_boxes, batch.features.shape[1:3])

    per_object = (batch.objects, _compute_head_errors(predicted_corners, batch), batch.uses_head_box)
    objects, head_errors, uses_head_box = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), per_object)
    augment_frustums = jax.vmap(partial(augment_frustum, config=augmentation, max_cells=network.cells))
    keys = jax.random.split(augmentation_key, len(uses_head_box))
    frustums, true_boxes = augment_frustums(objects, head_errors, uses_head_box, keys)

    on_object = is_on_object(true_boxes, frustums.cells[..., 1:4]) & (frustums.index != EMPTY)
    selection, estimates = network(frustums)
    terms |= _compute_selection_terms(selection, frustums, on_object, true_boxes)
    compute_stage_terms = jax.vmap(_compute_box_terms, (0, None, None, None))
    terms |= jax.tree.map(jnp.mean, compute_stage_terms(estimates, true_boxes, objects.class_id, on_object.any(1)))

    metrics = {
        "iou": _approximate_iou(estimates.box[-1], true_boxes).mean(),
        "accuracy": (estimates.classes[-1].argmax(1) == objects.class_id).mean(),
    }
    return jnp.stack([*terms.values()]).sum(), LossMetrics(terms | metrics)


FRUSTUM_TASK = Task(
    compute_frustum_losses,
    learning_rate_scales=(("finder.", 1.0), ("", 1.0)),  # The 2D head's gradient is clipped separately.
    progress_format="loss {loss:.3f}, IoU about {iou:.2f}, class {accuracy:.2f}",
)


def _compute_smooth_l1(errors: Array, delta: float) -> Array:
    return optax.huber_loss(errors, delta=delta).sum(-1) / delta


def _compute_head_terms(
    logits: Float[Array, "images samples"],
    predicted_corners: Float[Array, "images samples 4"],
    true_corners: Float[Array, "images boxes 4"],
    patch_shape: tuple,
) -> Metrics:
    """Compute the 2D head's terms. Each sample regresses the box whose centre is nearest, relative to its size."""
    positions, spacing = compute_sample_positions(patch_shape)
    sizes = true_corners[..., 2:] - true_corners[..., :2]
    is_box = true_corners[..., 2] > true_corners[..., 0]
    centres = true_corners[..., :2] + sizes / 2
    sigmas = HEATMAP_SIGMA_FRACTION * sizes + 0.5 * spacing
    offsets = (positions - centres[:, :, None]) / sigmas[:, :, None]
    heatmaps = jnp.exp(-(offsets**2).sum(-1) / 2)
    heatmaps = heatmaps / (heatmaps.max(2, keepdims=True) + 1e-9) * is_box[..., None]
    target = heatmaps.max(1)
    box_count = jnp.maximum(is_box.sum(), 1)

    sample_weights = heatmaps**2 * (heatmaps == target[:, None])
    sample_weights = (sample_weights / (sample_weights.sum(2, keepdims=True) + 1e-3)).sum(1)
    nearest = jnp.take_along_axis(true_corners, heatmaps.argmax(1)[..., None], 1)
    edge_errors = (predicted_corners - nearest) / jnp.tile(nearest[..., 2:] - nearest[..., :2] + spacing / 2, 2)
    focal_losses = optax.sigmoid_binary_cross_entropy(logits, target) * (jax.nn.sigmoid(logits) - target) ** 2
    return {
        "peaks": focal_losses.sum() / box_count,
        "edges": (jnp.log1p(_compute_smooth_l1(edge_errors, EDGE_HUBER_DELTA)) * sample_weights).sum() / box_count,
    }


def _compute_head_errors(
    predicted_corners: Float[Array, "images samples 4"], batch: FrustumBatch
) -> Float[Array, "images frustums 4"]:
    """Return the error of the 2D head's box at each object's centre, as a fraction of the object's size."""
    true_corners = (batch.objects.corners + 0.5) / jnp.tile(batch.objects.image_size, 2)
    positions, _ = compute_sample_positions(batch.features.shape[1:3])
    offsets = positions - (true_corners[..., None, :2] + true_corners[..., None, 2:]) / 2
    nearest_samples = (offsets**2).sum(-1).argmin(-1)
    corners = jnp.take_along_axis(predicted_corners, nearest_samples[..., None], 1)
    return (corners - true_corners) / jnp.tile(true_corners[..., 2:] - true_corners[..., :2], 2)


def _compute_selection_terms(
    selection: CellSelection, frustums: Frustums, on_object: Bool[Array, "boxes cells"], true_boxes: Boxes
) -> Metrics:
    """Compute the terms of the cell segmentation, and of the cells' votes for the object's centre."""
    cross_entropy = optax.sigmoid_binary_cross_entropy(selection.logits, on_object)
    cell_loss = ALL_CELLS_WEIGHT * _average_cells(cross_entropy, frustums.index != EMPTY)
    cell_loss += OBJECT_CELLS_WEIGHT * _average_cells(cross_entropy, on_object)
    vote_losses = jnp.log1p(_compute_smooth_l1(selection.votes - true_boxes[:, None, :3], VOTE_HUBER_DELTA_M))
    return {"cells": cell_loss, "votes": _average_cells(vote_losses, on_object)}


def _average_cells(values: Float[Array, "boxes cells"], mask: Bool[Array, "boxes cells"]) -> Float[Array, ""]:
    """Average `values` over each frustum's cells in `mask`, and then over the frustums."""
    return ((values * mask).sum(1) / jnp.maximum(mask.sum(1), 1)).mean()


def _compute_box_terms(
    estimate: BoxEstimate, true_boxes: Boxes, class_ids: Array, has_returns: Bool[Array, " boxes"]
) -> Metrics:
    """Compute the regression, class and quality terms of one refinement stage."""
    boxes = estimate.box
    true_yaws = true_boxes[:, 6]
    yaw_change = true_yaws - estimate.previous_yaw
    centre_errors_m = rotate_by_yaw(boxes[:, :3] - true_boxes[:, :3], -true_yaws)
    squared_distances = jax.lax.stop_gradient((centre_errors_m**2).sum(1))
    weights = has_returns / (1 + squared_distances / HALF_WEIGHT_DISTANCE_M**2)
    true_residuals = jnp.stack([jnp.cos(2 * yaw_change), jnp.sin(2 * yaw_change)], 1)
    iou = _approximate_iou(boxes, true_boxes)
    is_forward = jnp.cos(true_yaws - boxes[:, 6]) > 0
    losses = {
        "centre": _compute_smooth_l1(centre_errors_m, CENTRE_HUBER_DELTA_M),
        "size": SIZE_WEIGHT * _compute_smooth_l1(jnp.log(boxes[:, 3:6] / true_boxes[:, 3:6]), LOG_SIZE_HUBER_DELTA),
        "heading": _compute_smooth_l1(estimate.yaw_residual - true_residuals, HEADING_HUBER_DELTA),
        "direction": DIRECTION_WEIGHT * optax.sigmoid_binary_cross_entropy(estimate.direction_logit, is_forward),
        "class": CLASS_WEIGHT * optax.softmax_cross_entropy_with_integer_labels(estimate.classes, class_ids),
        "overlap": IOU_WEIGHT * (1 - iou),
    }
    quality_losses = optax.sigmoid_binary_cross_entropy(estimate.quality, jax.lax.stop_gradient(iou))
    return {name: (values * weights).mean() for name, values in losses.items()} | {"quality": quality_losses.mean()}


def _approximate_iou(boxes: Boxes, true_boxes: Boxes) -> Float[Array, " boxes"]:
    """Return the 3D IoU of each box once it is aligned with the true yaw, reduced for the yaw error."""
    offsets_m = jnp.abs(rotate_by_yaw(boxes[:, :3] - true_boxes[:, :3], -true_boxes[:, 6]))
    sizes_m = (boxes[:, 3:6], true_boxes[:, 3:6])
    sides_m = jnp.minimum((sizes_m[0] + sizes_m[1]) / 2 - offsets_m, jnp.minimum(*sizes_m)).clip(0)
    intersection = _compute_volume(sides_m)
    intersection *= 1 - IOU_YAW_PENALTY * jnp.abs(jnp.sin(boxes[:, 6] - true_boxes[:, 6]))
    return intersection / (sum(map(_compute_volume, sizes_m)) - intersection)


def _compute_volume(sizes_m: Float[Array, "boxes 3"]) -> Float[Array, " boxes"]:
    return sizes_m[:, 0] * sizes_m[:, 1] * sizes_m[:, 2]


def train_frustums(
    clips: Sequence[Clip | FrustumCache | str | Path],
    out: str | Path,
    config: FrustumTraining | None = None,
    *,
    init: str | Path | None = None,
    resume: bool = False,
) -> Path:
    """Train the frustum network and its 2D head, and return the newest checkpoint.

    Args:
        clips: Clips with a camera, scans and 3D labels, or caches of their grids. New caches go in the run's directory.
        out: The run's directory.
        config: By default the resumed run's config, or else the `frustums` preset.
        init: A model to start from. The run takes its sizes, its encoder and its classes, and adds new classes.
        resume: Continue the run in `out`, if there is one.
    """
    sources = [source if isinstance(source, Clip | FrustumCache) else Clip.open(source) for source in clips]
    labelled_clips = [
        source.require(poses=False, scans=True, labels=True) for source in sources if isinstance(source, Clip)
    ]
    if labelled_clips:
        require_distinct_names(labelled_clips)
    run = TrainingRun.open(Path(out), FrustumTraining, init, resume)
    training_config = config or run.previous_config or FrustumTraining()
    # A resumed run reads its classes and its encoder from its own checkpoint.
    model_source = run.directory if list_checkpoints(run.directory) else run.init
    base_config, base_weights = load_model(model_source, FrustumNetworkConfig) if model_source else (None, None)
    if base_config and run.init:
        patch_budget = base_config.encoder.patch_budget
        training_config = replace(training_config, model=base_config.frustums, patch_budget=patch_budget)
    if base_config:
        encoder = base_config.load_encoder()
    else:
        encoder = Encoder.load(training_config.encoder, training_config.patch_budget)

    def make_setup() -> TrainingSetup:
        caches = _cache_sources(sources, run.directory / "grids", training_config, encoder)
        dataset = FrustumDataset(caches, base_config.kinds if base_config else ())
        _check_dataset(dataset)
        _log_dataset(dataset)
        network_config = FrustumNetworkConfig(training_config.model, dataset.classes, encoder.identity)
        return TrainingSetup(
            network_config,
            partial(dataset.generate_batches, training_config),
            _pad_classifier(base_weights, len(dataset.classes)) if base_weights else None,
            calibrate=partial(_calibrate_thresholds, network_config, labelled_clips) if labelled_clips else None,
        )

    paths = tuple(str(source.path) for source in sources)
    fingerprints = tuple((_compute_fingerprint(source),) for source in sources)
    return run_training(FRUSTUM_TASK, run, training_config, DataSources(paths, fingerprints), make_setup)


def _compute_fingerprint(source: Clip | FrustumCache) -> str:
    return compute_labelled_clip_digest(source) if isinstance(source, Clip) else source.path.resolve().name


def _calibrate_thresholds(
    network_config: FrustumNetworkConfig, clips: Sequence[Clip], weights: Weights
) -> FrustumNetworkConfig:
    return calibrate_lifter(Lifter(network_config, weights), clips)


def _cache_sources(
    sources: Sequence[Clip | FrustumCache], cache_directory: Path, config: FrustumTraining, encoder: Encoder
) -> list[FrustumCache]:
    max_cells = get_cached_cell_count(config.model)
    caches = []
    with track_progress("Gridding", len(sources)) as update_progress:
        for source in sources:
            if isinstance(source, Clip):
                source = cache_grids(cache_directory / source.name, read_frustum_samples(source), max_cells, encoder)
            caches.append(source)
            update_progress(len(caches), "")
    return caches


def _check_dataset(dataset: FrustumDataset) -> None:
    if not len(dataset.usable_objects) or not dataset.images:
        raise InputError("no labelled object in a camera's view has a return on it; check the labels and calibration")
    if len(dataset.classes) > MAX_CLASSES:
        raise InputError(f"the labels have {len(dataset.classes)} class names, over the limit of {MAX_CLASSES}")


def _log_dataset(dataset: FrustumDataset) -> None:
    counts = np.bincount(dataset.objects["kind"][dataset.usable_objects], minlength=len(dataset.classes))
    names = [object_class.name for object_class in dataset.classes]
    log_info(", ".join(f"{count} {name}" for count, name in zip(counts, names, strict=True) if count))
    empty_fractions = np.array([cache.manifest.empty_share for cache in dataset.caches])
    empty_fraction = empty_fractions[dataset.cache_indices[dataset.usable_objects]].mean()
    log_info(f"{len(dataset.images)} images; {empty_fraction:.2%} of the grids' cells are empty")


def _pad_classifier(weights: Weights, class_count: int) -> Weights:
    """Extend the classifier's outputs to `class_count` with zeros."""
    classifier = {
        name: np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, class_count - array.shape[-1])])
        for name, array in weights["params"]["classifier"].items()
    }
    return weights | {"params": weights["params"] | {"classifier": classifier}}
