"""The losses and the training of the pillar detector, on labelled scans.

Object centres are learned as a heatmap with the focal loss of CenterNet (Zhou et al., 2019). Boxes and velocities are
regressed at the centres, as in CenterPoint (Yin et al., 2021).
"""

from collections.abc import Generator, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, Bool, Float

from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.core.progress import log_info, track_progress
from hyperframes_jax.core.storage import require_new_directory
from hyperframes_jax.evaluation.thresholds import calibrate_pillars
from hyperframes_jax.models.loading import PillarModel
from hyperframes_jax.models.pillars.backbone import Features, PastScan
from hyperframes_jax.models.pillars.config import STRIDE, PillarConfig
from hyperframes_jax.models.pillars.network import (
    Cells,
    PillarNetwork,
    Voxels,
    encode_boxes,
    is_inside_footprint,
    pack_voxels,
)
from hyperframes_jax.models.weights import Weights
from hyperframes_jax.training.lidar_config import PillarLossWeights, PillarTraining
from hyperframes_jax.training.loader import generate_batches
from hyperframes_jax.training.loop import TrainingSetup, run_training
from hyperframes_jax.training.run_directory import DataSources, TrainingRun
from hyperframes_jax.training.step import LossMetrics, Metrics, Task
from hyperframes_jax.training.tasks.pillar_dataset import IGNORED, ScanDataset
from hyperframes_jax.training.tasks.pillar_sampling import CropSampler, PillarBatch

HEATMAP_SIGMA_FRACTION = 0.2
"""The standard deviation of an object's heatmap peak, as a fraction of the square root of its footprint's area."""
MIN_HEATMAP_SIGMA_CELLS = 0.8
CENTRE_CELL_WEIGHT = 0.7
NEIGHBOUR_CELL_WEIGHT = 0.3
"""A predicted peak may be off by one cell, so boxes are also regressed at one random neighbour of the centre cell."""
VELOCITY_HUBER_DELTA = 0.4
"""Most objects are stationary. Under an L1 loss, their small errors would dominate those of the movers."""
MIN_HEADING_LENGTH_M = 0.7
SHORT_OBJECT_HEADING_WEIGHT = 0.2
"""The heading of an object shorter than `MIN_HEADING_LENGTH_M` is barely observable, and has this weight."""
PROPOSAL_MATCH_DISTANCE_M = 0.8
"""A proposal within this distance of a label's centre is assigned that label's class."""

_BOX_CODE_WEIGHTS = np.array([1, 1, 1, 2, 2, 2, 0.75, 0.75, 0.15, 0.15], np.float32)
"""The weights of the centre, size and heading channels of `encode_boxes`. Two velocity channels follow them."""
_IS_HEADING_CHANNEL = np.isin(np.arange(12), (6, 7, 8, 9))


def compute_pillar_losses(
    network: PillarNetwork, batch: PillarBatch, key: Array, weights: PillarLossWeights
) -> tuple[Array, LossMetrics]:
    """Compute the weighted sum of the centre, refinement, class, box and velocity terms, per supervised box."""
    features, voxels, past_scans = _encode_scans(network, batch)
    cells = network.compute_box_cells(jnp.asarray(batch.boxes), jnp.asarray(batch.origin_m[:, 0]))
    is_supervised = (batch.classes != IGNORED) & ((cells >= 0) & (cells < features.shape[1])).all(-1)

    centre_loss, centre_score = _compute_centre_loss(network, features, batch, cells, is_supervised)
    box_terms = _compute_box_terms(network, features, batch, cells, is_supervised, key)
    refinement_loss = _compute_refinement_loss(network, features, voxels, past_scans, batch)
    terms = {"centres": centre_loss, "close_up": refinement_loss, **box_terms}

    box_count = jnp.maximum(is_supervised.sum(), 1)
    loss = sum(term * getattr(weights, name, 1) for name, term in terms.items()) / box_count
    totals = terms | {"centre_score": centre_score}
    return loss, LossMetrics({name: total / box_count for name, total in totals.items()})


PILLAR_TASK = Task(compute_pillar_losses, progress_format="loss {loss:.3f}: centres {centres:.3f}, boxes {boxes:.3f}")


def _encode_scans(network: PillarNetwork, batch: PillarBatch) -> tuple[Features, Voxels, list[PastScan]]:
    """Return the fused features, the present voxels and the past scans, which inference caches and get no gradient."""
    points, origin_m, past_from_base, valid = map(jnp.asarray, batch[:4])
    batch_size, frame_count = valid.shape
    shape = (batch.labelled.shape[1] * STRIDE,) * 2
    voxels = [
        pack_voxels(points[:, age], origin_m[:, age], shape, network.config.pillar_m) for age in range(frame_count)
    ]
    past_scans = []
    if frame_count > 1:
        past_points = jax.lax.collapse(points[:, 1:], 0, 2)
        past_origins_m = jax.lax.collapse(origin_m[:, 1:], 0, 2)
        memory = jax.lax.stop_gradient(network.encode_memory(past_points, past_origins_m, shape))
        memory = memory.reshape(batch_size, frame_count - 1, *memory.shape[1:])
        past_scans = [
            PastScan(memory[:, age - 1], origin_m[:, age], past_from_base[:, age], valid[:, age], voxels[age])
            for age in range(1, frame_count)
        ]
    features = network(points[:, 0], origin_m[:, 0], shape, past_scans)[0]
    return features, voxels[0], past_scans


def _compute_centre_loss(
    network: PillarNetwork,
    features: Features,
    batch: PillarBatch,
    cells: Cells,
    is_supervised: Bool[Array, "batch boxes"],
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """Return the summed focal loss of the centre heatmap, and the summed score at the true centres."""
    batch_size, side, _, _ = features.shape
    cell_m = network.config.cell_m
    boxes = jnp.asarray(batch.boxes)
    all_cells = np.indices((side, side)).reshape(1, 2, -1).swapaxes(1, 2)
    centres_m = network.compute_cell_centres(jnp.asarray(all_cells), jnp.asarray(batch.origin_m[:, 0]))
    x, y = jnp.unstack(centres_m[:, None], axis=-1)
    mean_side_m = jnp.sqrt(boxes[..., 3:4] * boxes[..., 4:5])
    sigma_m = jnp.maximum(HEATMAP_SIGMA_FRACTION * mean_side_m, MIN_HEATMAP_SIGMA_CELLS * cell_m)
    heatmap = jnp.exp(-((x - boxes[..., :1]) ** 2 + (y - boxes[..., 1:2]) ** 2) / (2 * sigma_m**2)).max(1)
    flat_cells = cells[..., :1] * side + cells[..., 1:]
    is_centre = (is_supervised[..., None] & (flat_cells == np.arange(side * side))).any(1)
    is_ignored = (~is_supervised[..., None] & is_inside_footprint(boxes, x, y, cell_m)).any(1)
    is_background = batch.labelled.reshape(batch_size, -1) & ~is_ignored

    logits = network.predict_centre_logits(features).reshape(batch_size, -1)
    scores = nnx.sigmoid(logits)
    positive_loss = (1 - scores) ** 2 * nnx.softplus(-logits)
    negative_loss = is_background * (1 - heatmap) ** 4 * scores**2 * nnx.softplus(logits)
    return jnp.where(is_centre, positive_loss, negative_loss).sum(), (is_centre * scores).sum()


def _compute_box_terms(
    network: PillarNetwork,
    features: Features,
    batch: PillarBatch,
    centre_cells: Cells,
    is_supervised: Bool[Array, "batch boxes"],
    key: Array,
) -> Metrics:
    """Return the summed class, box and velocity losses at each centre cell and one random neighbour."""
    neighbour_cells = centre_cells + jax.random.randint(key, centre_cells.shape, -1, 2)
    cells = jnp.concatenate([centre_cells, neighbour_cells], 1).clip(0, features.shape[1] - 1)
    boxes = jnp.tile(batch.boxes, (1, 2, 1))
    classes = jnp.tile(batch.classes, (1, 2))
    weights = jnp.concatenate([CENTRE_CELL_WEIGHT * is_supervised, NEIGHBOUR_CELL_WEIGHT * is_supervised], 1)

    logits, codes = network.predict_at_cells(features, cells)
    centres_m = network.compute_cell_centres(cells, jnp.asarray(batch.origin_m[:, 0]))
    errors = jnp.abs(codes - encode_boxes(jnp.nan_to_num(boxes), centres_m))
    is_short = boxes[..., 3:4] < MIN_HEADING_LENGTH_M
    errors *= jnp.where(is_short & _IS_HEADING_CHANNEL, SHORT_OBJECT_HEADING_WEIGHT, 1)
    has_velocity = jnp.isfinite(boxes[..., 7]) & batch.valid[:, 1:].any(1, keepdims=True)

    class_losses = optax.softmax_cross_entropy_with_integer_labels(logits, classes.clip(0))
    box_losses = (errors[..., :10] * _BOX_CODE_WEIGHTS).sum(-1)
    velocity_losses = optax.huber_loss(errors[..., 10:], delta=VELOCITY_HUBER_DELTA).sum(-1)
    return {
        "classes": (weights * class_losses).sum(),
        "boxes": (weights * box_losses).sum(),
        "velocity": (weights * has_velocity * velocity_losses).sum() / VELOCITY_HUBER_DELTA,
    }


def _compute_refinement_loss(
    network: PillarNetwork, features: Features, voxels: Voxels, past_scans: list[PastScan], batch: PillarBatch
) -> Float[Array, ""]:
    """Return the refinement head's summed cross-entropy on the network's own proposals, which are hard negatives."""
    origin_m = jnp.asarray(batch.origin_m[:, 0])
    true_boxes = jnp.asarray(batch.boxes)
    proposals = jax.lax.stop_gradient(network.propose_boxes(features, origin_m, 2 * true_boxes.shape[1])[0])
    logits, is_small = network.classify_proposals(proposals, voxels, origin_m, past_scans)

    x, y = proposals[:, None, :, 0], proposals[:, None, :, 1]
    distances_m = jnp.hypot(x - true_boxes[..., :1], y - true_boxes[..., 1:2])
    nearest_classes = jnp.take_along_axis(batch.classes, distances_m.argmin(1), 1)
    is_matched = distances_m.min(1) < PROPOSAL_MATCH_DISTANCE_M
    cells = network.compute_box_cells(proposals, origin_m).clip(0, features.shape[1] - 1)
    is_labelled = jax.vmap(lambda mask, cell: mask[cell[:, 0], cell[:, 1]])(jnp.asarray(batch.labelled), cells)
    is_background = is_labelled & ~is_inside_footprint(true_boxes, x, y, PROPOSAL_MATCH_DISTANCE_M).any(1)
    is_supervised = is_small & jnp.where(is_matched, nearest_classes != IGNORED, is_background)
    background_class = logits.shape[-1] - 1
    labels = jnp.where(is_matched, nearest_classes.clip(0), background_class)
    return (is_supervised * optax.softmax_cross_entropy_with_integer_labels(logits, labels)).sum()


def train_pillars(
    clips: Sequence[Clip] | ScanDataset,
    out: str | Path,
    config: PillarTraining,
    *,
    init: str | Path | None = None,
    resume: bool = False,
    calibration_clips: Sequence[Clip] = (),
) -> Path:
    """Train the pillar detector, and return the newest checkpoint.

    Args:
        clips: Clips with scans and 3D boxes, or a `ScanDataset` of them, which several runs may share.
        out: The run's directory.
        config: The training config.
        init: A model to take the initial weights from, for the modules that fit `config.model`.
        resume: Continue the run in `out`, if there is one.
        calibration_clips: The clips on which each checkpoint's score thresholds are calibrated. By default they are
            `clips`, or none if that is a `ScanDataset`.
    """
    run = TrainingRun.open(Path(out), PillarTraining, init, resume)
    if run.previous_record is None:
        require_new_directory(run.directory)  # Fail before the clips are read, which is slow.
    initial_weights = _load_compatible_weights(run.initial_model, config.model) if run.initial_model else None
    if isinstance(clips, ScanDataset):
        dataset = clips
    else:
        dataset = _read_clips(clips)
        calibration_clips = calibration_clips or clips
    sampler = CropSampler(dataset, config)

    def load_batches(start_step: int) -> Generator[PillarBatch]:
        log_info(f"{len(dataset.times_s)} scans, {len(dataset.boxes)} boxes")
        yield from generate_batches(sampler.sample_batch, start_step, config.steps)

    def calibrate_thresholds(weights: Weights) -> PillarConfig:
        return calibrate_pillars(PillarModel(config.model, weights), calibration_clips)

    calibrate = calibrate_thresholds if calibration_clips else None
    setup = TrainingSetup(config.model, load_batches, initial_weights, calibrate=calibrate)
    return run_training(PILLAR_TASK, run, config, DataSources(dataset.names, (dataset.fingerprints,)), lambda: setup)


def _load_compatible_weights(init: str | Path, model: PillarConfig) -> Weights:
    weights, incompatible_modules = PillarModel.load(init).select_compatible_weights(model)
    if incompatible_modules:
        names = ", ".join(incompatible_modules)
        log_info(f"{init}: has no {names} that would fit this config; training that from scratch")
    return weights


def _read_clips(clips: Sequence[Clip]) -> ScanDataset:
    datasets = []
    with track_progress("Reading clips", len(clips)) as update_progress:
        for clip in clips:
            datasets.append(ScanDataset.from_clip(clip))
            update_progress(len(datasets), clip.name)
    return ScanDataset.concatenate(datasets)
