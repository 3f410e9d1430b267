"""The last stage of the camera and LiDAR forecasters: from BEV features to the arrays of a hyperframe.

At inference, a recursive filter first smooths each mover's probability and velocity over time, because one frame's
motion estimate is noisy. Trajectories are then decoded at the most likely mover cells only.
"""

from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from hyperframes_jax.geometry.grid import Grid
from hyperframes_jax.geometry.projection import apply_matrix
from hyperframes_jax.models.codebook import Codebook
from hyperframes_jax.models.config import HeadConfig
from hyperframes_jax.models.heads import OUT_OF_VIEW_LOGIT, FutureHead, MapHead, MapLogits, MotionHead, MotionPrediction
from hyperframes_jax.models.layers import space_to_depth
from hyperframes_jax.models.lifting import LiftedFeatures, compute_cell_centres
from hyperframes_jax.models.ops import sample_map

MOVER_THRESHOLD = 0.5
"""A cell with at least this mover probability is reported with a token and a displacement."""
OVERFLOW_PROBABILITY = MOVER_THRESHOLD - 0.01
"""Reported at every horizon for a mover cell that has no trajectory, because `mover_cells` others are more likely."""
MIN_TRAJECTORY_PROBABILITY = 0.1
"""A less likely cell would hardly add to future occupancy, so it gets no trajectory."""
MOVER_LOGIT_SCALE = 2.5
"""A focal loss gives underconfident logits. Forecasts multiply them by this before the sigmoid."""
CELL_CHUNK_SIZE = 128
"""The number of cells whose trajectories are decoded in one loop iteration."""
PROBABILITY_TIME_CONSTANT_S = 0.12
VELOCITY_TIME_CONSTANT_S = 0.3

MoverState = Float[Array, "x y 5"]
"""The temporal filter's channels: in view, mover probability, mass of moving surface, and its x and y momentum."""


class MoverMemory(NamedTuple):
    """The previous forecast's mover state, with its pose and age."""

    state: MoverState
    """Zeros on a cold start."""
    previous_from_base: Float[Any, "4 4"]
    age_s: Float[Any, ""]


class BevFeatures(NamedTuple):
    """What the motion and future heads read of the present instant."""

    lifted: LiftedFeatures
    queries: Float[Array, "i j width"]
    maps: MapLogits


class BevFeaturesLike(Protocol):
    """`BevFeatures`, or any other type with its fields."""

    @property
    def lifted(self) -> LiftedFeatures: ...
    @property
    def queries(self) -> Array: ...
    @property
    def maps(self) -> MapLogits: ...


class DecodedTrajectories(NamedTuple):
    """The `top_codes` most likely tokens of some cells."""

    tokens: Int[Array, "cells k"]
    probabilities: Float[Array, "cells k"]
    trajectories_m: Float[Array, "cells steps 2"]
    """The probability-weighted mean of those tokens' codes."""


class ForecastHeads(nnx.Module):
    """The base class of the forecasting networks: the map, motion and future heads, and the codebook."""

    def __init__(
        self, config: HeadConfig, initial_map_kernel: np.ndarray, in_view_channel: int, rngs: nnx.Rngs
    ) -> None:
        """`initial_map_kernel` and `in_view_channel` are passed to `MapHead`."""
        self.config = config
        self.map_head = MapHead(config, initial_map_kernel, in_view_channel, rngs)
        self.motion_head = MotionHead(config, rngs)
        self.future_head = FutureHead(config)
        self.codebook = Codebook(config)

    def decode_forecast(
        self, features: BevFeaturesLike, memory: MoverMemory, visible_ground: Bool[Array, "x y"]
    ) -> tuple[dict[str, Array], MoverState]:
        """Return the arrays of a `Hyperframe`, and the mover state for the next call's `memory`."""
        state = filter_temporally(_make_mover_state(features), memory, self.config.grid)
        present = state[..., 1]
        lifted = features.lifted._replace(velocity_mps=compute_mover_velocity(state))
        features = BevFeatures(lifted, features.queries, features.maps)
        cells, decoded = self._decode_mover_trajectories(features, present)
        future = nnx.sigmoid(self.predict_future(present, cells, decoded.trajectories_m))
        return self._assemble_arrays(features.maps, visible_ground, present, future, cells, decoded), state

    def predict_motion(self, features: BevFeaturesLike, cells: Int[Array, "cells 2"]) -> MotionPrediction:
        """Run the motion head at `cells`."""
        return self.motion_head(features.queries, features.lifted, cells, self.codebook)

    def predict_future(
        self, present: Float[Array, "x y"], cells: Int[Array, "cells 2"], trajectories_m: Float[Array, "cells steps 2"]
    ) -> Float[Array, "t x y"]:
        """Return future occupancy logits: the mover probability `present` at `cells`, moved along their trajectories.

        Training and inference share this method. Gradients reach only the future head's own weights.
        """
        probabilities = present[cells[:, 0], cells[:, 1]]
        probabilities *= probabilities >= MIN_TRAJECTORY_PROBABILITY
        future_m = trajectories_m[:, self.config.horizon.present_index + 1 :]
        row_count, column_count = present.shape
        return self.future_head(cells, *jax.lax.stop_gradient((probabilities, future_m)), (row_count, column_count))

    def decode_trajectories(
        self, features: BevFeaturesLike, cells: Int[Array, "cells 2"], required_count: Int[Array, ""]
    ) -> DecodedTrajectories:
        """Decode at least the first `required_count` cells. The rest are zeros, so time grows with the mover count."""
        chunk_size = min(CELL_CHUNK_SIZE, len(cells))

        def decode_chunk(chunk_index: Array) -> DecodedTrajectories:
            chunk_cells = jax.lax.dynamic_slice_in_dim(cells, chunk_index * chunk_size, chunk_size)
            latent_m, logits = self.predict_motion(features, chunk_cells)
            top_logits, tokens = jax.lax.top_k(logits, self.config.top_codes)
            mean_code_m = (nnx.softmax(top_logits)[..., None, None] * self.codebook.trajectories[tokens]).sum(1)
            probabilities = jnp.exp(top_logits - nnx.logsumexp(logits, 1, keepdims=True))
            return DecodedTrajectories(tokens, probabilities, mean_code_m if self.config.tokens else latent_m)

        def store_chunk(chunk_index: Array, decoded: DecodedTrajectories) -> DecodedTrajectories:
            update_rows = partial(jax.lax.dynamic_update_slice_in_dim, start_index=chunk_index * chunk_size, axis=0)
            return jax.tree.map(update_rows, decoded, decode_chunk(chunk_index))

        chunk_shapes = jax.eval_shape(decode_chunk, required_count)
        zeros = jax.tree.map(lambda leaf: jnp.zeros((len(cells), *leaf.shape[1:]), leaf.dtype), chunk_shapes)
        chunk_count = -(-required_count // chunk_size)
        return jax.lax.fori_loop(0, chunk_count, store_chunk, zeros)

    def _decode_mover_trajectories(
        self, features: BevFeaturesLike, present: Float[Array, "x y"]
    ) -> tuple[Int[Array, "cells 2"], DecodedTrajectories]:
        """Return the most likely mover cells and their trajectories.

        On a fine grid, each block of 2 by 2 cells shares the trajectory of its most likely cell.
        """
        block_side = 2 if self.config.cells_per_query % 8 == 0 else 1
        block_probabilities = space_to_depth(present[..., None], block_side)
        cell_offsets = jnp.indices((block_side, block_side)).reshape(2, -1).T
        max_block_count = -(-self.config.mover_cells // block_side**2)
        blocks, probabilities = select_mover_cells(block_probabilities.max(-1), max_block_count)
        peak_cells = block_side * blocks + cell_offsets[block_probabilities[blocks[:, 0], blocks[:, 1]].argmax(-1)]
        decoded = self.decode_trajectories(features, peak_cells, (probabilities > 0).sum())
        cells = (block_side * blocks[:, None] + cell_offsets).reshape(-1, 2)
        return cells, jax.tree.map(lambda leaf: leaf.repeat(block_side**2, 0), decoded)

    def _assemble_arrays(
        self,
        maps: MapLogits,
        visible_ground: Bool[Array, "x y"],
        present: Float[Array, "x y"],
        future: Float[Array, "t x y"],
        cells: Int[Array, "cells 2"],
        decoded: DecodedTrajectories,
    ) -> dict[str, Array]:
        """Scatter the trajectories of `cells` onto the grid, and name every array as `Hyperframe` does."""
        rows, columns = cells.T
        trajectory_index = jnp.full(present.shape, -1).at[rows, columns].set(jnp.arange(len(cells)))
        is_moving = (trajectory_index >= 0) & (present >= MOVER_THRESHOLD)
        overflow = jnp.where((trajectory_index < 0) & (present >= MOVER_THRESHOLD), OVERFLOW_PROBABILITY, 0)

        def scatter_to_grid(values: Array, fill_value: int) -> Array:
            mask = jnp.expand_dims(is_moving, range(2, values.ndim + 1))
            return jnp.where(mask, values[trajectory_index], fill_value)

        trajectories_m = scatter_to_grid(decoded.trajectories_m, 0)
        tokens = scatter_to_grid(decoded.tokens, -1)
        future = jnp.maximum(future, overflow)
        # Ground outside the field of view is unknown, however often such ground was free in training.
        is_observable = visible_ground | (maps.obstacle > 0) | is_moving
        return {
            "obstacle": nnx.sigmoid(maps.obstacle),
            "drivable": nnx.sigmoid(maps.drivable),
            "known": nnx.sigmoid(maps.known) * is_observable,
            "height_m": maps.height_m,
            "occupancy": jnp.concatenate([jnp.where(overflow > 0, overflow, present)[None], future]),
            "displacement_m": jnp.moveaxis(trajectories_m[:, :, self.config.horizon.present_index :], 2, 0),
            "past_displacement_m": trajectories_m[:, :, 0],
            "token": tokens[..., 0],
            "top_tokens": tokens,
            "top_probabilities": scatter_to_grid(decoded.probabilities, 0),
        }


def select_mover_cells(
    present: Float[Array, "x y"], count: int
) -> tuple[Int[Array, "cells 2"], Float[Array, " cells"]]:
    """Return the `count` cells with the highest mover probability `present`, in descending order.

    The second result is their probability, or 0 where it is under `MIN_TRAJECTORY_PROBABILITY`.
    """
    probabilities, flat_indices = jax.lax.top_k(present.ravel(), min(count, present.size))
    cells = jnp.stack(jnp.divmod(flat_indices, present.shape[1]), -1)
    return cells, probabilities * (probabilities >= MIN_TRAJECTORY_PROBABILITY)


def _make_mover_state(features: BevFeaturesLike) -> MoverState:
    mass = features.lifted.mover_mass
    momentum = jnp.unstack(features.lifted.velocity_mps * mass[..., None], axis=-1)
    logits = features.maps.present
    return jnp.stack([logits != OUT_OF_VIEW_LOGIT, nnx.sigmoid(MOVER_LOGIT_SCALE * logits), mass, *momentum], -1)


def filter_temporally(state: MoverState, memory: MoverMemory, grid: Grid) -> MoverState:
    """Blend each cell of `state` with the cell of `memory` that its mover came from. It has no weights."""
    previous_from_base = memory.previous_from_base
    x_m, y_m = compute_cell_centres(grid)
    velocity_mps = compute_mover_velocity(state)
    x_m = x_m - velocity_mps[..., 0] * memory.age_s
    y_m = y_m - velocity_mps[..., 1] * memory.age_s

    def compute_previous_index(axis: int) -> Array:
        position_m = previous_from_base[axis, 0] * x_m + previous_from_base[axis, 1] * y_m + previous_from_base[axis, 3]
        return (position_m - grid.origin_m[axis]) / grid.cell_m - 0.5

    previous = sample_map(memory.state, compute_previous_index(0), compute_previous_index(1))
    previous_in_view, previous_probability, previous_mass = jnp.unstack(previous[..., :3], axis=-1)
    previous_momentum = apply_matrix(previous_from_base.T, previous[..., 3:])
    probability_decay = jnp.exp(-memory.age_s / PROBABILITY_TIME_CONSTANT_S)
    velocity_decay = jnp.exp(-memory.age_s / VELOCITY_TIME_CONSTANT_S)
    probability = state[..., 0] * (
        state[..., 1] + probability_decay * (previous_probability - previous_in_view * state[..., 1])
    )
    motion = state[..., 2:] + velocity_decay * jnp.concatenate([previous_mass[..., None], previous_momentum], -1)
    return jnp.concatenate([state[..., :1], probability[..., None], motion], -1)


def compute_mover_velocity(state: MoverState) -> Float[Array, "x y 2"]:
    """Return each cell's momentum divided by its mass, in m/s."""
    return state[..., 3:] / (state[..., 2:3] + 1e-6)
