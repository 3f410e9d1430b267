"""The BEV decoder: a grid of learned queries that read the last second of images.

The queries and their 3D reference points follow BEVFormer (Li et al., 2022), and the attention follows Deformable DETR
(Zhu et al., 2021). Here the sampling offsets are in metres, not pixels, so no weight depends on the camera.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from flax import nnx
from jaxtyping import Array, Float

from hyperframes_jax.geometry.grid import PAST_S
from hyperframes_jax.geometry.projection import apply_inverse_pose
from hyperframes_jax.models.config import ModelConfig
from hyperframes_jax.models.geometric_features import TYPICAL_LOG_DEPTH
from hyperframes_jax.models.layers import SMALL_INIT, ConvBlock, Mlp, normalise_rms, space_to_depth
from hyperframes_jax.models.lifting import (
    LIFTED_CHANNEL_COUNT,
    LiftedFeatures,
    compute_cell_centres,
    compute_image_from_base,
    project_to_feature_map,
)
from hyperframes_jax.models.observation import ObservationGeometry
from hyperframes_jax.models.ops import OUT_OF_BOUNDS_INDEX, Linear, gather_samples

TIME_KNOT_COUNT = 9
"""The time embedding is learned at this many ages over the last second, and interpolated linearly between them."""
VERTICAL_OFFSET_DIVISOR = 4
"""Horizontal sampling offsets are in units of the query spacing, and vertical ones in that spacing over this."""
MASKED_LOGIT = -1e9

Queries = Float[Array, "i j width"]
Values = Float[Array, "frames cameras rows columns value"]


def _compute_reference_points(config: ModelConfig) -> tuple[Array, Array, Any]:
    """Return the x, y and z of the reference points, in shapes that broadcast to `[point, query]`."""
    x_m, y_m = (axis.ravel() for axis in jnp.broadcast_arrays(*compute_cell_centres(config.query_grid)))
    return x_m, y_m, np.array(config.reference_heights_m, np.float32)[:, None]


class DeformableAttention(nnx.Module):
    """Each head moves its reference points by learned 3D offsets, projects them into each frame, and samples there.

    Samples are indexed `[head, frame, camera, point, query]`, and each coordinate is a separate array.
    """

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        sample_count = config.heads * config.frames * len(config.reference_heights_m)
        offset_init = nnx.initializers.normal(0.2)
        self.offsets = Linear(
            config.query_width, 3 * sample_count, kernel_init=SMALL_INIT, bias_init=offset_init, rngs=rngs
        )
        self.weights = Linear(config.query_width, sample_count, kernel_init=SMALL_INIT, rngs=rngs)
        embedding_shape = (2, TIME_KNOT_COUNT, config.value_width)
        self.time_embedding = nnx.Param(0.1 * jax.random.normal(rngs.params(), embedding_shape))
        self.viewpoint = Linear(4 * config.heads, config.value_width, use_bias=False, rngs=rngs)
        self.out = Linear(config.value_width, config.query_width, kernel_init=SMALL_INIT, rngs=rngs)

    def __call__(self, queries: Queries, values: Values, geometry: ObservationGeometry) -> Queries:
        head_count = self.config.heads
        frame_count = self.config.frames
        points_m = self._predict_sampling_points(queries)
        image_from_base = compute_image_from_base(geometry)[:, :, None, None]
        rows, columns, depth_m, visible = project_to_feature_map(image_from_base, points_m, values.shape[2:])
        valid = visible & geometry.valid[:, None, None, None]
        logits = rearrange(self.weights(queries), "x y (head f p) -> head f 1 p (x y)", head=head_count, f=frame_count)
        weights = jax.nn.softmax(jnp.where(valid, logits, MASKED_LOGIT), axis=(1, 2, 3)) * valid

        maps = self._apply_time_embedding(values, geometry.ages_s)
        maps = rearrange(maps, "f c h w (head v) -> head (f c) h w v", head=head_count)
        sampling_arrays = (jnp.where(valid, rows, OUT_OF_BOUNDS_INDEX), columns, weights)
        sampling_arrays = [array.reshape(*maps.shape[:2], *array.shape[3:]) for array in sampling_arrays]
        attended = jax.vmap(gather_samples)(maps, *sampling_arrays)

        viewpoint = _compute_mean_viewpoint(points_m, depth_m, weights, geometry)
        attended = rearrange(attended, "head q v -> q (head v)") + self.viewpoint(viewpoint)
        return self.out(attended).reshape(queries.shape)

    def _predict_sampling_points(self, queries: Queries) -> tuple[Array, Array, Array]:
        """Return the x, y and z of each sample, in the present base frame."""
        config = self.config
        x_offset, y_offset, z_offset = rearrange(
            self.offsets(queries), "x y (head f p k) -> k head f 1 p (x y)", k=3, head=config.heads, f=config.frames
        )
        x_m, y_m, z_m = _compute_reference_points(config)
        spacing_m = config.query_grid.cell_m
        return (
            x_m + x_offset * spacing_m,
            y_m + y_offset * spacing_m,
            z_m + z_offset * spacing_m / VERTICAL_OFFSET_DIVISOR,
        )

    def _apply_time_embedding(self, values: Values, ages_s: Float[Array, " frames"]) -> Values:
        """Scale and shift each frame's values by the embedding of its age."""
        knot_index = jnp.clip(ages_s / PAST_S, 0, 1) * (TIME_KNOT_COUNT - 1)
        knot_weights = nnx.relu(1 - jnp.abs(knot_index[:, None] - jnp.arange(TIME_KNOT_COUNT)))
        gain, shift = (knot_weights @ self.time_embedding[...])[:, :, None, None, None]
        return values * (1 + gain) + shift


def _compute_mean_viewpoint(
    points_m: Sequence[Array], depth_m: Array, weights: Array, geometry: ObservationGeometry
) -> Float[Array, "queries 4*heads"]:
    """Return each head's attention-weighted mean of its samples' viewing ray and log depth."""
    origins_m = jax.vmap(apply_inverse_pose, (0, None))(geometry.past_from_base, geometry.base_from_camera[:, :3, 3])
    origins_m = rearrange(origins_m, "f c k -> k f c 1 1")
    rays = [(point_m - origin_m) / depth_m for point_m, origin_m in zip(points_m, origins_m, strict=True)]
    channels = jax.lax.stop_gradient([*rays, jnp.log(depth_m) - TYPICAL_LOG_DEPTH])
    return jnp.concatenate([(channel * weights).sum((1, 2, 3)) for channel in channels]).T


class BilinearLift(nnx.Module):
    """The ablation of `DeformableAttention`: the mean of the values at the reference points.

    It has no offsets, attention weights or embeddings, like the lifting of Simple-BEV (Harley et al., 2023).
    """

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        self.out = Linear(config.value_width, config.query_width, kernel_init=SMALL_INIT, rngs=rngs)

    def __call__(self, queries: Queries, values: Values, geometry: ObservationGeometry) -> Queries:
        points_m = _compute_reference_points(self.config)
        image_from_base = compute_image_from_base(geometry)[:, :, None, None]
        rows, columns, _, visible = project_to_feature_map(image_from_base, points_m, values.shape[2:])
        valid = visible & geometry.valid[:, None, None, None]
        weights = valid / jnp.maximum(valid.sum((0, 1, 2)), 1)
        mean = gather_samples(*(array.reshape(-1, *array.shape[2:]) for array in (values, rows, columns, weights)))
        return self.out(mean).reshape(queries.shape)


class DecoderLayer(nnx.Module):
    """A 3x3 convolution in place of self-attention, then cross-attention to the images, then an MLP."""

    def __init__(self, config: ModelConfig, dilation: int, rngs: nnx.Rngs) -> None:
        attention_type = DeformableAttention if config.deformable else BilinearLift
        self.mix = ConvBlock(config.query_width, rngs, dilation)
        self.attention = attention_type(config, rngs)
        self.mlp = Mlp(config.query_width, config.mlp_width, config.query_width, rngs)

    def __call__(self, queries: Queries, values: Values, geometry: ObservationGeometry) -> Queries:
        queries = self.mix(queries)
        queries += self.attention(normalise_rms(queries), values, geometry)
        return queries + self.mlp(normalise_rms(queries))


class BevDecoder(nnx.Module):
    """The stack of decoder layers. It runs in two parts, because fine-tuning trains only the last layer."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        # The lifted features are smooth, so every other cell is enough.
        self.cell_stride = 2 - config.cells_per_query % 2
        self.block_side = config.cells_per_query // self.cell_stride
        query_shape = (*config.query_grid.shape, config.query_width)
        self.queries = nnx.Param(0.02 * jax.random.normal(rngs.params(), query_shape))
        self.from_cells = Linear(LIFTED_CHANNEL_COUNT * self.block_side**2, config.query_width, rngs=rngs)
        self.from_context = Linear(config.context_width, config.query_width, kernel_init=SMALL_INIT, rngs=rngs)
        self.layers = nnx.List([DecoderLayer(config, 1 + index % 2, rngs) for index in range(config.layers)])

    def run_early_layers(self, lifted: LiftedFeatures, values: Values, geometry: ObservationGeometry) -> Queries:
        """Add the lifted features to the learned queries, and run all layers but the last."""
        cells = space_to_depth(lifted.cells[:: self.cell_stride, :: self.cell_stride], self.block_side)
        queries = self.queries[...] + self.from_cells(cells) + self.from_context(lifted.context)
        for layer in self.layers[:-1]:
            queries = layer(queries, values, geometry)
        return queries

    def run_last_layer(self, queries: Queries, values: Values, geometry: ObservationGeometry) -> Queries:
        """Run the last layer on the result of `run_early_layers`, and normalise it."""
        return normalise_rms(self.layers[-1](queries, values, geometry))
