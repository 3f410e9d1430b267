"""The supervision of fine-tuning: semantic targets from a few labelled objects, class prototypes, and the losses.

Most objects have no label, so whatever is in no box is unknown, unless no object of these classes could be there.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from hyperframes_jax.datatypes.targets import GROUND
from hyperframes_jax.finetuning.objects import MOSTLY_OCCLUDED, LabelledObject
from hyperframes_jax.finetuning.samples import FrameSample, TrunkOutput, run_trunk
from hyperframes_jax.geometry.boxes import Box, find_footprint_cells
from hyperframes_jax.geometry.grid import Grid
from hyperframes_jax.geometry.poses import invert_pose
from hyperframes_jax.geometry.rasters import compute_index_transform, dilate_mask, warp_affine
from hyperframes_jax.models.class_head import SampleClassification
from hyperframes_jax.models.network import CameraNetwork
from hyperframes_jax.models.observation import Observation
from hyperframes_jax.teachers.labels import compute_silhouette
from hyperframes_jax.training.config import LossWeights
from hyperframes_jax.training.losses import LossTerms, Scalar, compute_weighted_mean
from hyperframes_jax.training.step import LossMetrics

UNKNOWN = -1
BACKGROUND_MARGIN_CELLS = 3
"""A box also marks where its object ends, so the cells within this distance of it are background."""
MAX_HEIGHT_FACTOR = 1.5
"""Whatever is higher than this many times the tallest object is background."""
MIN_DRIVABLE_FRACTION = 0.9

COVARIANCE_SHRINKAGE = 1.0
"""The fraction of the mean variance that is added to each variance, so that a few objects are not overfitted."""
COVARIANCE_PATCH_COUNT = 24_000

LOSS_WEIGHTS = {"names": 1.0, "range": 2.0, "footprints": 0.1, "overlap": 1.0, "drift": 100.0}
"""By logged name: the samples' class and depth losses, the cells' cross-entropy and IoU losses, and distillation."""
FEATURE_DROPOUT = 0.3
FOREGROUND_SAMPLE_WEIGHT = 0.3
FOREGROUND_CELL_WEIGHT = 3
LOG_DEPTH_ERROR_SCALE = 0.1
CELL_COUNT_PRIOR = 10
"""Added to each class's cell count, so that a class with very few cells does not dominate the loss."""


class SemanticTargets(NamedTuple):
    """The labels of one augmented frame. A class is its index, background is the class count, and -1 is unknown."""

    sample_classes: Int[Any, "cameras rows columns"]
    weights: Float[Any, "cameras rows columns"]
    """They sum to 1 over each object's samples."""
    log_depth: Float[Any, "cameras rows columns"]
    lift_mask: Bool[Any, "cameras rows columns"]
    """The samples that are lifted onto the grid. An unlabelled object is left out, so that no cell penalises it."""
    cell_classes: Int[Any, "x y"]


class FinetuningExample(NamedTuple):
    """The inputs and targets of one frame."""

    inputs: TrunkOutput | Observation
    """The frozen trunk's output, or a `FrameSample.observation` if the whole network trains."""
    queries: Float[Any, "i j width"] | None
    """The pretrained decoder's output. The frozen heads read it, so staying near it preserves their forecasts."""
    targets: SemanticTargets


def make_semantic_targets(
    sample: FrameSample,
    objects: Sequence[LabelledObject],
    classes: Sequence[str],
    max_height_m: float,
    ignored_objects: Sequence[LabelledObject] | None,
) -> SemanticTargets:
    """Rasterise the boxes of `objects` into the image samples and the grid.

    If `ignored_objects` is not None, the labels are complete: those objects are unknown, and the rest is background.
    """
    grid = sample.targets.grid
    background = len(classes)
    is_ground = sample.targets.segments == GROUND
    is_complete = ignored_objects is not None and bool(sample.clip.labelled[sample.frame])
    is_overhead = _compute_sample_heights(sample) > MAX_HEIGHT_FACTOR * max_height_m
    lift_mask = is_ground | is_overhead | is_complete
    sample_classes = np.where(lift_mask, background, UNKNOWN)
    cell_classes = np.where(_compute_free_cells(sample) | is_complete, background, UNKNOWN)
    weights = np.zeros_like(sample.targets.depth_m)
    depth_m = np.ones_like(sample.targets.depth_m)

    present_objects = [labelled for labelled in (*objects, *(ignored_objects or ())) if sample.frame in labelled.boxes]
    farthest_first = sorted(present_objects, key=lambda labelled: -np.hypot(*labelled.boxes[sample.frame].centre_m[:2]))
    footprints = []
    for labelled in farthest_first:
        box = labelled.boxes[sample.frame]
        in_box, on_surface, entry_depth_m = compute_silhouette(box, sample.cameras, sample.targets)
        near_box = np.stack([dilate_mask(camera_mask, 1) for camera_mask in in_box])
        is_supervised = labelled in objects and box.occlusion != MOSTLY_OCCLUDED and on_surface.any()
        class_index = classes.index(labelled.class_name) if is_supervised else UNKNOWN

        uncertain_mask = near_box if is_supervised else in_box
        sample_classes[uncertain_mask & (sample_classes == background) & ~is_ground] = UNKNOWN
        sample_classes[in_box] = UNKNOWN
        weights[in_box] = 0
        lift_mask[near_box] = is_supervised
        if is_supervised:
            sample_classes[on_surface] = class_index
            depth_m[on_surface] = entry_depth_m[on_surface]
            weights[on_surface] = 1 / on_surface.sum()

        augmented_box = box.to_frame(sample.augmented_from_base)
        cell_classes[_find_box_cells(grid, augmented_box, BACKGROUND_MARGIN_CELLS if is_supervised else 0)] = background
        footprints.append((_find_box_cells(grid, augmented_box), class_index))
    # Footprints come last, so that no object's margin overwrites another object.
    for footprint, class_index in footprints:
        cell_classes[footprint] = class_index

    columns = slice(None, None, -1 if sample.mirrored else 1)
    return SemanticTargets(
        sample_classes=sample_classes.astype(np.int8)[..., columns],
        weights=weights[..., columns],
        log_depth=np.log(depth_m)[..., columns],
        lift_mask=lift_mask[..., columns],
        cell_classes=cell_classes.astype(np.int8),
    )


def _compute_free_cells(sample: FrameSample) -> Bool[np.ndarray, "x y"]:
    """Return the teacher's drivable cells, in the augmented base frame."""
    grid = sample.targets.grid
    index_transform = compute_index_transform(grid, grid, invert_pose(sample.augmented_from_base))
    return warp_affine(sample.targets.drivable, index_transform, grid.shape) > MIN_DRIVABLE_FRACTION


def _find_box_cells(grid: Grid, box: Box, margin_cells: int = 0) -> tuple[np.ndarray, np.ndarray]:
    xy_yaw = np.array([*box.centre_m[:2], box.yaw])
    return find_footprint_cells(grid, xy_yaw, np.array(box.size_m[:2]), margin_cells * grid.cell_m)


def _compute_sample_heights(sample: FrameSample) -> Float[np.ndarray, "cameras rows columns"]:
    """Return each image sample's height in metres, at the teacher's depth."""
    heights_m = []
    for camera, depth_m in zip(sample.cameras, sample.targets.depth_m, strict=True):
        ray_z = camera.compute_rays() @ camera.base_from_camera[2, :3]
        heights_m.append(ray_z * depth_m + camera.base_from_camera[2, 3])
    return np.stack(heights_m)


def fit_class_prototypes(
    samples: Sequence[FrameSample], labelled_samples: Sequence[tuple[FrameSample, SemanticTargets]], class_count: int
) -> dict[str, np.ndarray]:
    """Fit a linear discriminant, whose directions and offsets score the mean patch 0 and each class's mean patch 1.

    It contrasts each class with all patches of `samples`, so it needs no negative example.
    """
    mean_features, covariance = _estimate_feature_statistics(samples)
    sums = np.zeros((class_count, len(mean_features)))
    weight_sums = np.zeros((class_count, 1))
    for sample, targets in labelled_samples:
        indices = np.nonzero(targets.weights)
        cameras, rows, columns = indices
        is_of_class = targets.sample_classes[indices] == np.arange(class_count)[:, None]
        # The square root gives a small object less total weight, because its patches include much background.
        weights = is_of_class * np.sqrt(targets.weights[indices])
        sums += weights @ (sample.observation.features[cameras, rows // 2, columns // 2] - mean_features)
        weight_sums += weights.sum(1, keepdims=True)
    class_means = (sums / np.maximum(weight_sums, 1e-9)).T
    directions = np.linalg.solve(covariance, class_means)
    directions /= np.maximum((directions * class_means).sum(0), 1e-9)
    return {"directions": directions.astype(np.float32), "offsets": -(mean_features @ directions).astype(np.float32)}


def _estimate_feature_statistics(samples: Sequence[FrameSample]) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the shrunk covariance of the encoder's features, from random patches."""
    rng = np.random.default_rng(0)
    feature_dim = samples[0].features.shape[-1]
    patches_per_sample = -(-COVARIANCE_PATCH_COUNT // len(samples))
    patches = [rng.choice(sample.features.reshape(-1, feature_dim), patches_per_sample) for sample in samples]
    patches = np.concatenate(patches).astype(np.float32)
    mean = patches.mean(0)
    patches -= mean
    covariance = patches.T @ patches / len(patches)
    covariance += (COVARIANCE_SHRINKAGE * np.trace(covariance) / feature_dim + 1e-6) * np.eye(feature_dim)
    return mean, covariance


def compute_class_sizes(objects: Sequence[LabelledObject], classes: Sequence[str]) -> Float[np.ndarray, "classes 3"]:
    """Return each class's median length, width and height, in metres."""
    sizes_m = np.array([next(iter(labelled.boxes.values())).size_m for labelled in objects], np.float32)
    class_masks = [[labelled.class_name == name for labelled in objects] for name in classes]
    return np.array([np.median(sizes_m[class_mask], 0) for class_mask in class_masks])


def compute_class_losses(
    network: CameraNetwork, batch: FinetuningExample, key: Array | None, _: LossWeights | None
) -> tuple[Scalar, LossMetrics]:
    """Return the weighted sum of the loss terms, and the terms. `key` drives feature dropout; None disables it."""
    batch = jax.tree.map(jnp.asarray, batch)
    dropout_scale = 1.0
    if key is not None:
        keep_probability = 1 - FEATURE_DROPOUT
        dropout_scale = jax.random.bernoulli(key, keep_probability, batch.inputs.features.shape[-1:]) / keep_probability
    classification, semantics, queries = jax.vmap(lambda example: _predict_classes(network, example, dropout_scale))(
        batch
    )
    terms = _compute_sample_losses(classification, batch.targets) | _compute_cell_losses(semantics, batch.targets)
    if batch.queries is not None:
        terms["drift"] = ((queries - batch.queries) ** 2).mean()
    return jnp.stack([LOSS_WEIGHTS[name] * term for name, term in terms.items()]).sum(), LossMetrics(terms)


def _predict_classes(
    network: CameraNetwork, example: FinetuningExample, dropout_scale: Array | float
) -> tuple[SampleClassification, Array, Array]:
    """Return the samples' classification, the cells' class probabilities, and the decoder's output."""
    head = network.class_head
    assert head is not None
    if isinstance(example.inputs, Observation):
        trunk, queries = run_trunk(network, example.inputs, dropout_scale)
    else:
        trunk = example.inputs
        queries = network.decoder.run_last_layer(trunk.early_queries, trunk.values, trunk.geometry)
    classification = head.classify_samples(trunk.features, trunk.image, trunk.flow_geometry, dropout_scale)
    probabilities = classification.probabilities * example.targets.lift_mask[..., None]
    semantics = head.predict_footprints(probabilities, classification.log_depth, trunk.flow_geometry, queries)
    return classification, semantics, queries


def _compute_sample_losses(classification: SampleClassification, targets: SemanticTargets) -> LossTerms:
    background = classification.logits.shape[-1] - 1
    weights = jnp.sqrt(targets.weights)
    labels = jax.nn.one_hot(targets.sample_classes, background + 1)
    cross_entropy = optax.softmax_cross_entropy(classification.logits, labels)
    log_depth_error = jnp.abs(classification.log_depth - targets.log_depth)
    depth_loss = jnp.log1p(log_depth_error / LOG_DEPTH_ERROR_SCALE) * LOG_DEPTH_ERROR_SCALE
    foreground_loss = FOREGROUND_SAMPLE_WEIGHT * compute_weighted_mean(cross_entropy, weights)
    return {
        "names": foreground_loss + compute_weighted_mean(cross_entropy, targets.sample_classes == background),
        "range": compute_weighted_mean(depth_loss, weights),
    }


def _compute_cell_losses(semantics: Float[Array, "n x y classes"], targets: SemanticTargets) -> LossTerms:
    """Return a cross-entropy and a soft IoU loss, each averaged over the classes that the batch holds."""
    labels = jax.nn.one_hot(targets.cell_classes, semantics.shape[-1])
    predicted = semantics * (targets.cell_classes != UNKNOWN)[..., None]
    cell_counts = labels.sum((0, 1, 2))
    intersection = (predicted * labels).sum((0, 1, 2))
    cross_entropy = -FOREGROUND_CELL_WEIGHT * labels * jnp.log(predicted + 1e-2) - (1 - labels) * jnp.log(
        1.001 - predicted
    )
    footprint_loss = compute_weighted_mean(
        cross_entropy.sum((0, 1, 2)) / (cell_counts + CELL_COUNT_PRIOR), cell_counts > 0
    )
    union = predicted.sum((0, 1, 2)) + cell_counts - intersection
    return {
        "footprints": footprint_loss,
        "overlap": 1 - compute_weighted_mean(intersection / (union + 1e-3), cell_counts > 0),
    }
