"""The losses of the camera model and of the forecast heads, which the LiDAR forecaster shares.

Occupancy uses the focal loss (Lin et al., 2017). Motion is classified over a codebook of trajectories, which is updated
by moving averages as in VQ-VAE (van den Oord et al., 2017). Each term is logged, and weighted, under its key.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float

from hyperframes_jax.datatypes.targets import FIRST_MOVER, GROUND, UNKNOWN
from hyperframes_jax.geometry.grid import Grid
from hyperframes_jax.geometry.projection import apply_pose
from hyperframes_jax.models.extensions import CustomLoss
from hyperframes_jax.models.forecasting import BevFeaturesLike, ForecastHeads, select_mover_cells
from hyperframes_jax.models.heads import OUT_OF_VIEW_LOGIT, MapLogits, MotionPrediction
from hyperframes_jax.models.image_branch import ImagePredictions
from hyperframes_jax.models.network import CameraNetwork, NetworkOutput
from hyperframes_jax.models.observation import Observation
from hyperframes_jax.models.ops import sample_map
from hyperframes_jax.training.config import HeadLossWeights, LossWeights
from hyperframes_jax.training.examples import Example, Supervision

Scalar = Float[Array, ""]
LossTerms = dict[str, Scalar]

HEAD_PROGRESS_FORMAT = "loss {loss:.3f}, IoU: obstacles {obstacle_iou:.2f}, movers {mover_iou:.2f}"
FUTURE_FRAME_STRIDE = 8
"""The future head has so few parameters that it is trained on only one frame in this many."""
FINAL_STAGE_WEIGHT = 0.7
INITIAL_STAGE_WEIGHT = 0.3
"""The weights of the image branch's final and initial predictions in the depth and segment terms."""
SMALL_MOVER_SAMPLES = 30
MAX_SMALL_MOVER_BOOST = 2
"""The image samples of a mover with `n` of them get an extra weight of `min(SMALL_MOVER_SAMPLES / n, this)`."""
MOVER_DEPTH_WEIGHT = 3
"""The extra weight of a mover's sample in the depth term, before that boost."""
MIN_DEPTH_M = 1e-3
FOCAL_PRIOR_FRACTION = 0.002
"""The focal loss is normalised as if this fraction of cells were additional positives, since a batch may have none."""
PER_MOVER_WEIGHT = 0.25
"""The weight of the part of the `present` term in which every mover counts equally, whatever its size."""
MIN_KNOWN_FRACTION = 0.99
"""The consistency term uses a cell only if its interpolated `known` target exceeds this in both frames."""


class HeadLossOutput(NamedTuple):
    """The metrics to log, and the batch's target trajectories for `update_codebook`."""

    metrics: LossTerms
    trajectories_m: Float[Array, "n steps 2"]
    trajectory_mask: Bool[Array, "n steps"]
    mover_weights: Float[Array, " n"]


def compute_losses(
    network: CameraNetwork, batch: Example, key: Array, weights: LossWeights, custom_losses: Sequence[CustomLoss] = ()
) -> tuple[Scalar, HeadLossOutput]:
    """Compute the camera model's weighted loss. `batch` is examples stacked on a first axis; `key` seeds dropout."""
    batch = jax.tree.map(jnp.asarray, batch)
    outputs = _run_network(network, batch, key)
    targets = jax.tree.map(_merge_leading_axes, batch.supervision)
    consistency = _compute_consistency_term(outputs.maps, targets, batch.older_from_newer, network.config.grid)
    camera_terms = _compute_image_terms(outputs.image, targets, weights) | {"consistency": consistency}
    loss, output = compute_head_losses(network, outputs, targets, weights, camera_terms)
    for custom_loss in custom_losses:
        term = custom_loss.compute_term(outputs, targets)
        output.metrics[custom_loss.name] = term
        loss += custom_loss.weight * term
    return loss, output


def compute_head_losses(
    network: ForecastHeads,
    bev_features: BevFeaturesLike,
    targets: Supervision,
    weights: HeadLossWeights,
    extra_terms: LossTerms,
) -> tuple[Scalar, HeadLossOutput]:
    """Compute the weighted sum of the forecast heads' terms on a batch of frames, and of `extra_terms`."""
    maps = bev_features.maps

    def predict_future(frame: BevFeaturesLike) -> Array:
        present = jax.nn.sigmoid(frame.maps.present)
        cells, _ = select_mover_cells(present, network.config.mover_cells // 2)
        return network.predict_future(present, cells, network.predict_motion(frame, cells).latent_m)

    future_logits = jax.vmap(predict_future)(jax.tree.map(lambda x: x[::FUTURE_FRAME_STRIDE], bev_features))
    motion = jax.tree.map(_merge_leading_axes, jax.vmap(network.predict_motion)(bev_features, targets.mover_cells))
    motion_targets = jax.tree.map(
        _merge_leading_axes, (targets.trajectories_m, targets.trajectory_mask, targets.mover_weights)
    )
    motion_terms, motion_metrics = _compute_motion_terms(network, motion, *motion_targets)
    terms = {**extra_terms, **_compute_map_terms(maps, future_logits, targets, weights), **motion_terms}
    loss = jnp.stack([getattr(weights, name) * term for name, term in terms.items()]).sum()
    metrics = {
        **terms,
        **motion_metrics,
        **network.codebook.compute_statistics(),
        "obstacle_iou": _compute_iou(maps.obstacle > 0, targets.obstacle, targets.obstacle | targets.drivable),
        "mover_iou": _compute_iou(maps.present > 0, targets.occupancy[:, 0], targets.occupancy_mask[:, 0]),
    }
    return loss, HeadLossOutput(metrics, *motion_targets)


def update_codebook(network: ForecastHeads, output: HeadLossOutput, key: Array) -> None:
    """Update the codebook with a batch's target trajectories. Call this after each optimiser step."""
    network.codebook.update(output.trajectories_m, output.trajectory_mask, output.mover_weights, key)


def compute_weighted_mean(values: Array, weights: Array) -> Scalar:
    """Divide the weighted sum of `values` by the sum of `weights`, or by 1 if that is smaller."""
    return (values * weights).sum() / jnp.maximum(weights.sum(), 1)


def _merge_leading_axes(array: Array) -> Array:
    return array.reshape(-1, *array.shape[2:])


def _run_network(network: CameraNetwork, batch: Example, key: Array) -> NetworkOutput:
    """Run both frames of each example. The outputs' first axis alternates between newer and older frames."""
    keep_probability = 1 - network.config.feature_dropout
    dropout_scale = jax.random.bernoulli(key, keep_probability, batch.features.shape[-1:]) / keep_probability
    values = network.project_values(batch.features, dropout_scale)
    histories = jnp.stack([values[:, :-1], values[:, 1:]], 1)
    observations = Observation(batch.features[:, :2], batch.flow, batch.detail, histories, batch.geometry)
    observations = jax.tree.map(_merge_leading_axes, observations)
    return jax.vmap(lambda observation: network(observation, dropout_scale))(observations)


def _compute_iou(predicted: Array, target: Array, mask: Array) -> Scalar:
    return compute_weighted_mean(predicted & target, (predicted | target) & mask)


def _compute_smooth_norm(vectors: Float[Array, "*n 2"]) -> Float[Array, "*n"]:
    """Return the Euclidean norm, smoothed so that its gradient is finite at 0."""
    return jnp.sqrt((vectors**2).sum(-1) + 1e-4)


def _compute_relative_error(predicted: Float[Array, "*n 2"], target: Float[Array, "*n 2"]) -> Float[Array, "*n"]:
    """Return the distance, scaled down for long `target` vectors so that fast movers do not dominate the loss."""
    return _compute_smooth_norm(predicted - target) / jnp.sqrt(1 + _compute_smooth_norm(target))


def _compute_cross_entropy(logits: Array, labels: Array) -> Array:
    return jax.nn.softplus(jnp.where(labels, -logits, logits))


def _compute_focal_loss(logits: Array, labels: Array, mask: Array, weights: HeadLossWeights) -> Scalar:
    """Return the focal loss summed over the cells in `mask`, per positive cell."""
    error_probability = jax.nn.sigmoid(jnp.where(labels, -logits, logits))
    cell_weights = mask * jnp.where(labels, weights.mover_emphasis, 1)
    total = (cell_weights * error_probability**weights.focal_gamma * _compute_cross_entropy(logits, labels)).sum()
    return total / ((labels & mask).sum() + FOCAL_PRIOR_FRACTION * labels.size)


def _compute_image_terms(image: ImagePredictions, targets: Supervision, weights: LossWeights) -> LossTerms:
    """Compute the depth, segment and velocity terms. The samples of small movers get larger weights."""
    is_mover = targets.segments == FIRST_MOVER
    boost = jnp.minimum(SMALL_MOVER_SAMPLES * targets.mover_pixel_weights, MAX_SMALL_MOVER_BOOST)
    target_log_depth = jnp.log(jnp.maximum(targets.depth_m, MIN_DEPTH_M))
    depth_weights = (targets.depth_m > 0) * (1 + is_mover * (MOVER_DEPTH_WEIGHT + MOVER_DEPTH_WEIGHT * boost))
    segment_weights = (targets.segments != UNKNOWN) * jnp.where(is_mover, weights.mover_emphasis * (1 + boost), 1)
    segment_labels = jax.nn.one_hot(targets.segments - GROUND, 3)

    def compute_depth_loss(log_depth: Array) -> Scalar:
        robust_error = 0.5 * jnp.log1p(2 * jnp.abs(log_depth - target_log_depth))
        return compute_weighted_mean(robust_error, depth_weights)

    def compute_segment_loss(logits: Array) -> Scalar:
        return compute_weighted_mean(optax.softmax_cross_entropy(logits, segment_labels), segment_weights)

    depth = FINAL_STAGE_WEIGHT * compute_depth_loss(image.log_depth)
    depth += INITIAL_STAGE_WEIGHT * compute_depth_loss(image.initial_log_depth)
    segments = FINAL_STAGE_WEIGHT * compute_segment_loss(image.segment_logits)
    segments += INITIAL_STAGE_WEIGHT * compute_segment_loss(image.initial_segment_logits)
    velocity_error = _compute_relative_error(image.velocity_mps, targets.velocity_mps)
    velocity = compute_weighted_mean(velocity_error, targets.mover_pixel_weights)
    return {"depth": depth, "segments": segments, "velocity": velocity}


def _compute_map_terms(
    maps: MapLogits, future_logits: Float[Array, "n t x y"], targets: Supervision, weights: HeadLossWeights
) -> LossTerms:
    """Compute the terms of the static map, and of the present and future occupancy."""
    is_mover = targets.occupancy[:, 0]
    present_mask = targets.occupancy_mask[:, 0] & (maps.present != OUT_OF_VIEW_LOGIT)
    is_mapped = targets.obstacle | targets.drivable
    emphasis = jnp.where(targets.obstacle, weights.obstacle_emphasis, 1)
    mover_logits = jax.vmap(lambda logits, cells: logits[cells[:, 0], cells[:, 1]])(maps.present, targets.mover_cells)
    per_mover_loss = compute_weighted_mean(
        jax.nn.sigmoid(-mover_logits) ** weights.focal_gamma * jax.nn.softplus(-mover_logits),
        targets.mover_weights * (mover_logits != OUT_OF_VIEW_LOGIT),
    )

    terms = {}
    obstacle_error = _compute_cross_entropy(maps.obstacle, targets.obstacle)
    terms["obstacle"] = compute_weighted_mean(obstacle_error, (is_mapped | is_mover) * emphasis)
    drivable_error = _compute_cross_entropy(maps.drivable, targets.drivable)
    terms["drivable"] = compute_weighted_mean(drivable_error, is_mapped * emphasis)
    terms["known"] = _compute_cross_entropy(maps.known, targets.known).mean()
    terms["height"] = compute_weighted_mean(jnp.abs(maps.height_m - targets.height_m), targets.drivable)
    terms["present"] = _compute_focal_loss(maps.present, is_mover, present_mask, weights)
    terms["present"] += PER_MOVER_WEIGHT * weights.mover_emphasis * per_mover_loss
    future = np.s_[::FUTURE_FRAME_STRIDE, 1:]
    terms["future"] = _compute_focal_loss(
        future_logits, targets.occupancy[future], targets.occupancy_mask[future], weights
    )
    return terms


def _compute_motion_terms(
    network: ForecastHeads, motion: MotionPrediction, trajectories_m: Array, mask: Array, mover_weights: Array
) -> tuple[LossTerms, LossTerms]:
    """Return the token, alignment and past terms, and the trajectory errors to log."""
    present_index = network.config.horizon.present_index
    uses_tokens = network.config.tokens
    labels = network.codebook.compute_soft_labels(trajectories_m, mask)
    nearest_codes_m = network.codebook.trajectories[labels.argmax(-1)]
    step_weights = mask * mover_weights[:, None] * (np.arange(mask.shape[1]) != present_index)

    terms = {}
    token_error = optax.softmax_cross_entropy(motion.logits, labels)
    terms["token"] = uses_tokens * compute_weighted_mean(token_error, mover_weights * (mask.sum(-1) > 1))
    alignment_error = _compute_relative_error(motion.latent_m, nearest_codes_m if uses_tokens else trajectories_m)
    terms["alignment"] = compute_weighted_mean(alignment_error, step_weights)
    past_error = _compute_relative_error(motion.latent_m, trajectories_m)[:, :present_index]
    terms["past"] = compute_weighted_mean(past_error, step_weights[:, :present_index])

    metrics = {
        name: compute_weighted_mean(_compute_smooth_norm(estimate_m - trajectories_m), step_weights)
        for name, estimate_m in (("codebook_error_m", nearest_codes_m), ("trajectory_error_m", motion.latent_m))
    }
    return terms, metrics


def _compute_consistency_term(
    maps: MapLogits, targets: Supervision, older_from_newer: Float[Array, "pairs 4 4"], grid: Grid
) -> Scalar:
    """Return the squared difference of a pair's static maps, on every second cell that is known in both frames."""
    layers = jnp.stack([jax.nn.sigmoid(maps.obstacle), jax.nn.sigmoid(maps.drivable), targets.known], -1)
    centres_m = jnp.asarray(np.insert(grid.centres()[::2, ::2], 2, 0, axis=-1), jnp.float32)

    def warp_to_newer(older_layers: Array, pose: Array) -> Array:
        indices = (apply_pose(pose, centres_m)[..., :2] - jnp.array(grid.origin_m)) / grid.cell_m - 0.5
        return sample_map(older_layers, *jnp.unstack(indices, axis=-1))

    newer = layers[0::2, ::2, ::2]
    older = jax.vmap(warp_to_newer)(layers[1::2], older_from_newer)
    squared_difference = ((newer - older)[..., :2] ** 2).sum(-1)
    is_known = (newer[..., 2] > MIN_KNOWN_FRACTION) & (older[..., 2] > MIN_KNOWN_FRACTION)
    return compute_weighted_mean(squared_difference, is_known)
