"""The heads on the BEV queries: the static map and present movers, their trajectories, and future occupancy."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from hyperframes_jax.geometry.projection import splat_bilinear
from hyperframes_jax.models.codebook import Codebook
from hyperframes_jax.models.config import HeadConfig
from hyperframes_jax.models.geometric_features import apply_symlog
from hyperframes_jax.models.layers import SMALL_INIT, Mlp, apply_gaussian_blur, depth_to_space
from hyperframes_jax.models.lifting import LiftedFeatures
from hyperframes_jax.models.ops import Linear, sample_map

OUT_OF_VIEW_LOGIT = -30.0
"""The mover logit of a cell outside the sensor's field of view. No teacher labels such a cell, so none is predicted."""
UPSAMPLING_GAIN = 0.5
SEAM_BLUR_QUERIES = 0.2
"""The sigma, in queries, of the blur that hides the seams between them. A seam would split a mover into blobs."""
MAP_LOGIT_GAIN = 3
OBSTACLE_LOGIT_BIAS = -2
MOVER_LOGIT_BIAS = -3.5
"""These biases are priors: most cells hold neither an obstacle nor a mover."""
HEIGHT_UNIT_M = 0.3

CODE_EMBEDDING_WIDTH = 16
VELOCITY_CORRECTION_GAIN = 0.3
MIN_TEMPERATURE = 0.5
"""The least softmax temperature over the distances to the codes, in units of the codebook's tolerance."""
TEMPERATURE_GAIN = 3

INITIAL_BLUR_WEIGHTS = (0.5, 0.35, 0.15)
"""Of the advected occupancy itself, and of its narrow and wide blurs."""
NARROW_BLUR_CELLS = 1.0
WIDE_BLUR_CELLS = 3.0
FUTURE_LOGIT_GAIN = 4
FUTURE_FLOOR = 0.2
"""It is not learned, so that missed movers cannot raise the occupancy of every cell."""
FUTURE_SLOPE = 1.6
"""With `FUTURE_FLOOR`, it maps an advected occupancy of 0.5 to a logit of 0."""


class MapLogits(NamedTuple):
    """The map head's output for each cell. All fields but `height_m` are logits."""

    obstacle: Float[Array, "x y"]
    drivable: Float[Array, "x y"]
    known: Float[Array, "x y"]
    height_m: Float[Array, "x y"]
    present: Float[Array, "x y"]
    """Whether a mover covers the cell now."""


class MotionPrediction(NamedTuple):
    """The motion head's output for some cells."""

    latent_m: Float[Array, "cells steps 2"]
    """The trajectory before quantisation."""
    logits: Float[Array, "cells codes"]


class MapHead(nnx.Module):
    """Upsamples the queries to cells, as a learned residual on a linear map of the lifted features."""

    def __init__(
        self,
        config: HeadConfig,
        initial_kernel: Float[np.ndarray, "channels maps"],
        in_view_channel: int,
        rngs: nnx.Rngs,
    ) -> None:
        """`initial_kernel` initialises that linear map. `in_view_channel` marks the sensor's field of view."""
        self.cells_per_query = config.cells_per_query
        self.in_view_channel = in_view_channel
        self.upsample = Linear(config.query_width, config.cell_width * self.cells_per_query**2, rngs=rngs)
        self.skip = Linear(len(initial_kernel), config.cell_width, rngs=rngs)
        self.out = Linear(config.cell_width, len(MapLogits._fields), kernel_init=SMALL_INIT, rngs=rngs)
        self.direct = Linear(
            *initial_kernel.shape, use_bias=False, kernel_init=lambda *_: jnp.asarray(initial_kernel), rngs=rngs
        )

    def __call__(self, queries: Float[Array, "i j width"], lifted: LiftedFeatures) -> MapLogits:
        upsampled = depth_to_space(self.upsample(queries), self.cells_per_query)
        hidden = nnx.relu(UPSAMPLING_GAIN * upsampled + self.skip(lifted.cells))
        outputs = jnp.moveaxis(self.out(hidden) + self.direct(lifted.cells), -1, 0)
        outputs = apply_gaussian_blur(outputs, SEAM_BLUR_QUERIES * self.cells_per_query)
        obstacle, drivable, known, height, present = outputs
        in_view = lifted.cells[..., self.in_view_channel] > 0.5
        present = jnp.where(in_view, MAP_LOGIT_GAIN * present + MOVER_LOGIT_BIAS, OUT_OF_VIEW_LOGIT)
        return MapLogits(
            obstacle=MAP_LOGIT_GAIN * obstacle + OBSTACLE_LOGIT_BIAS,
            drivable=MAP_LOGIT_GAIN * drivable,
            known=MAP_LOGIT_GAIN * known,
            height_m=HEIGHT_UNIT_M * height,
            present=present,
        )


class MotionHead(nnx.Module):
    """Corrects the lifted velocity into a trajectory, and scores each code by its distance and a learned embedding."""

    def __init__(self, config: HeadConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        step_count = len(config.horizon.trajectory_times_s)
        output_width = 4 + 2 * step_count + CODE_EMBEDDING_WIDTH
        self.mlp = Mlp(config.query_width + 3, 2 * config.query_width, output_width, rngs)
        self.embed_code = Mlp(2 * step_count, 2 * CODE_EMBEDDING_WIDTH, CODE_EMBEDDING_WIDTH, rngs)

    def __call__(
        self,
        queries: Float[Array, "i j width"],
        lifted: LiftedFeatures,
        cells: Int[Array, "cells 2"],
        codebook: Codebook,
    ) -> MotionPrediction:
        times_s = self.config.horizon.trajectory_times_s.astype(np.float32)[:, None]
        velocity_mps = lifted.velocity_mps[cells[:, 0], cells[:, 1]]
        query_indices = (cells + 0.5) / self.config.cells_per_query - 0.5
        query_indices = jnp.clip(query_indices, 0, jnp.array(queries.shape[:2]) - 1)
        speed_mps = jnp.linalg.norm(velocity_mps, axis=-1, keepdims=True)
        motion_features = apply_symlog(jnp.concatenate([velocity_mps, speed_mps], -1), scale=1.0)
        outputs = self.mlp(jnp.concatenate([sample_map(queries, *query_indices.T), motion_features], -1))
        gain, uncertainty, offset_mps, step_offsets, embedding = jnp.split(outputs, [1, 2, 4, 4 + 2 * len(times_s)], -1)

        mean_velocity_mps = (velocity_mps * (1 + VELOCITY_CORRECTION_GAIN * gain) + offset_mps)[:, None]
        latent_m = (mean_velocity_mps + VELOCITY_CORRECTION_GAIN * step_offsets.reshape(len(cells), -1, 2)) * times_s

        tolerance_m = codebook.compute_tolerance(jax.lax.stop_gradient(latent_m))
        temperature_m = tolerance_m * (MIN_TEMPERATURE + TEMPERATURE_GAIN * nnx.softplus(uncertainty))
        codes_m = codebook.trajectories
        code_embeddings = self.embed_code(apply_symlog(codes_m.reshape(len(codes_m), -1), scale=2.0))
        logits = embedding @ code_embeddings.T - codebook.compute_distances(latent_m) / temperature_m
        return MotionPrediction(latent_m, logits)


class FutureHead(nnx.Module):
    """Advects present occupancy along the trajectories, then learns how to blur and scale it at each horizon."""

    def __init__(self, config: HeadConfig) -> None:
        self.cell_m = config.grid.cell_m
        step_count = len(config.horizon.times_s) - 1
        log_weights = jnp.log(jnp.array(INITIAL_BLUR_WEIGHTS))[:, None, None, None]
        # The log weight of each blur at each horizon.
        self.log_shares = nnx.Param(jnp.tile(log_weights, (step_count, 1, 1)))

    def __call__(
        self,
        cells: Int[Array, "cells 2"],
        probabilities: Float[Array, " cells"],
        future_m: Float[Array, "cells t 2"],
        grid_shape: tuple[int, int],
    ) -> Float[Array, "t x y"]:
        """Return the occupancy logits at each time after the present."""
        future_cells = jnp.moveaxis(cells[:, None] + future_m / self.cell_m, 1, 0)
        advected = jax.vmap(lambda points: splat_bilinear(probabilities[:, None], points, grid_shape)[..., 0])(
            future_cells
        )
        weights = jnp.exp(self.log_shares[...])
        occupancy = (
            weights[0] * advected
            + weights[1] * apply_gaussian_blur(advected, NARROW_BLUR_CELLS)
            + weights[2] * apply_gaussian_blur(advected, WIDE_BLUR_CELLS)
        )
        return FUTURE_LOGIT_GAIN * jnp.log(FUTURE_FLOOR + FUTURE_SLOPE * occupancy)
