"""The pillar backbone: from a scan and the cached features of past scans to features on the BEV grid.

Points are encoded as in PointPillars (Lang et al., 2019), with pillars of two sizes. Past features are warped into the
present frame by odometry and fused, and a feature pyramid follows.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float

from hyperframes_jax.models.layers import SMALL_INIT, ConvBlock, depth_to_space, normalise_rms, space_to_depth
from hyperframes_jax.models.ops import OUT_OF_BOUNDS_INDEX, Linear, sample_map
from hyperframes_jax.models.pillars.config import GROUP_NORM_SIZE, STRIDE, PillarConfig

Points = Float[Array, "batch points 4"]
"""x, y and z in the base frame, and intensity. A row that is not finite, or is off the grid, is padding."""
Origins = Float[Array, "batch 2"]
"""The minimum x and y of each grid, in metres."""
Features = Float[Array, "batch x y width"]
CellMask = Bool[Array, "batch x y"]
PointAges = Float[np.ndarray, " points"] | float
"""In scan periods."""

PILLAR_SCALES = (1, 4)
"""The sides of the pillars, in fine pillars."""
HEIGHT_KNOTS_M = np.arange(6, dtype=np.float32) / 2
"""The centres of the triangular basis functions that encode a point's height."""
MAX_HEIGHT_M = 8
TYPICAL_RANGE_M = 40
MASKED_LOGIT = -1e4
OFF_GRID_M = 1e6
"""The coordinate of a padding point in a window."""
_POINT_FEATURE_COUNT = 10 + len(HEIGHT_KNOTS_M)


class PastScan(NamedTuple):
    """What is cached of one past scan, in its own base frame."""

    memory: Array
    """The result of `PillarBackbone.encode_memory`."""
    origin_m: Float[Array | np.ndarray, "batch 2"]
    past_from_base: Float[Array | np.ndarray, "batch 4 4"]
    valid: Bool[Array | np.ndarray, " batch"]
    """False where there was no such scan. The other fields must still be finite."""
    voxels: Array | None = None
    """Its packed returns, for a detector's refinement head."""


class PillarBackbone(nnx.Module):
    """A fully convolutional network: `shape`, the grid's size in pillars, may be any multiple of 8 on each side."""

    def __init__(self, config: PillarConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        self.encoder = PillarEncoder(config.widths[0], config.pillar_m, rngs)
        if config.frames > 1 and config.fusion != "window":
            self.fusion = FeatureFusion(config, rngs)
        self.mixer = TemporalMixer(config.widths[0], rngs)
        self.pyramid = FeaturePyramid(config, rngs)

    def __call__(
        self, points: Points, origin_m: Origins, shape: tuple[int, int], past: Sequence[PastScan]
    ) -> tuple[Features, Array]:
        """Return features on cells of 2 by 2 pillars, and this scan's memory. `past` is newest first."""
        memory = self.encode_memory(points, origin_m, shape)
        if self.config.fusion == "window":
            scans = [points, *map(_transform_past_points, past)]
            ages = np.repeat(np.arange(len(scans), dtype=np.float32), [scan.shape[1] for scan in scans])
            window_features = self.encoder(jnp.concatenate(scans, 1), origin_m, shape, ages)
            return self.pyramid(self.mixer(window_features, 0)), memory
        warped = [warp_past_features(scan, origin_m, self.config.cell_m) for scan in past]
        past_features = self.fusion(memory, warped) if past else 0
        return self.pyramid(self.mixer(memory, past_features)), memory

    def encode_memory(self, points: Points, origin_m: Origins, shape: tuple[int, int]) -> Array:
        """Return what later scans need of this one: its pillar features or, for a window, its farthest points."""
        if self.config.fusion != "window":
            return self.encoder(points, origin_m, shape)
        valid = is_on_grid(points, origin_m, shape, self.config.pillar_m)
        points = jnp.where(valid[..., None], jnp.where(jnp.isfinite(points), points, 0), OFF_GRID_M)
        if points.shape[1] <= self.config.window_points:
            return points
        _, farthest = jax.lax.top_k(valid * (points[..., 0] ** 2 + points[..., 1] ** 2), self.config.window_points)
        return jax.vmap(lambda rows, indices: rows.at[indices].get(mode="clip"))(points, farthest)


def get_intensity_scale(max_intensity: Any) -> Any:
    """Return the full scale of a sensor's intensities, which is 1, 255 or 65535, from a scan's maximum."""
    return 1 + 254 * (max_intensity > 2) + 65280 * (max_intensity > 256)


def is_on_grid(
    points: Points, origin_m: Origins, shape: tuple[int, int], pillar_m: float
) -> Bool[Array, "batch points"]:
    """Return which points have finite coordinates within a grid of `shape` pillars."""
    row, column = ((points[..., axis] - origin_m[:, axis, None]) / pillar_m for axis in (0, 1))
    return (row >= 0) & (row < shape[0]) & (column >= 0) & (column < shape[1]) & jnp.isfinite(points[..., 2])


def locate_points(
    points: Points, origin_m: Origins, shape: tuple[int, int], pillar_m: float
) -> tuple[Bool[Array, "batch points"], tuple[Array, ...], Array, Array]:
    """Return the points' validity; their finite x, y, z and intensity (0 to 1); and their fractional row and column."""
    valid = is_on_grid(points, origin_m, shape, pillar_m)
    x, y, z, intensity = jnp.unstack(jnp.where(valid[..., None] & jnp.isfinite(points), points, 0), axis=-1)
    intensity = jnp.clip(intensity / get_intensity_scale(intensity.max(1, keepdims=True)), 0, 1)
    row = (x - origin_m[:, :1]) / pillar_m
    column = (y - origin_m[:, 1:]) / pillar_m
    return valid, (x, y, z, intensity), row, column


class PillarEncoder(nnx.Module):
    """Applies an MLP to each point, and max-pools each channel over each pillar."""

    def __init__(self, width: int, pillar_m: float, rngs: nnx.Rngs) -> None:
        pillar_width = width // 2
        self.pillar_m = pillar_m
        self.first = Linear(_POINT_FEATURE_COUNT, width, rngs=rngs)
        self.second = nnx.List(Linear(width, pillar_width, rngs=rngs) for _ in PILLAR_SCALES)
        self.empty = nnx.Param(0.1 * jax.random.normal(rngs.params(), (len(PILLAR_SCALES), pillar_width)))
        self.fine = Linear(pillar_width * STRIDE**2, width, rngs=rngs)
        self.coarse = Linear(pillar_width, width * (PILLAR_SCALES[1] // STRIDE) ** 2, rngs=rngs)

    def __call__(self, points: Points, origin_m: Origins, shape: tuple[int, int], ages: PointAges = 0) -> Features:
        """`shape` counts fine pillars, and the result has half as many cells on each side."""
        fine_pillars, coarse_pillars = self.pool_pillars(points, origin_m, shape, ages)
        fine_features = self.fine(space_to_depth(fine_pillars, STRIDE))
        return normalise_rms(fine_features + depth_to_space(self.coarse(coarse_pillars), PILLAR_SCALES[1] // STRIDE))

    def pool_pillars(
        self, points: Points, origin_m: Origins, shape: tuple[int, int], ages: PointAges = 0
    ) -> list[Features]:
        """Return an image for each size of pillar. An empty pillar holds a learned embedding."""
        valid, (x, y, z, intensity), row, column = locate_points(points, origin_m, shape, self.pillar_m)
        range_m = jnp.sqrt(x * x + y * y + 1)
        point_features = [
            *(2 * (index / scale - jnp.floor(index / scale)) - 1 for scale in PILLAR_SCALES for index in (row, column)),
            jnp.clip(z, -MAX_HEIGHT_M, MAX_HEIGHT_M) / 2,
            *(nnx.relu(2 - 4 * jnp.abs(z - knot_m)) for knot_m in HEIGHT_KNOTS_M),
            2 * intensity,
            jnp.broadcast_to(jnp.float32(0.5) * ages, x.shape),
            jnp.log(range_m / TYPICAL_RANGE_M),
            x / range_m,
            y / range_m,
        ]
        hidden = nnx.relu(self.first(jnp.stack(point_features, -1)))
        images = []
        for scale, layer, empty_embedding in zip(PILLAR_SCALES, self.second, jnp.unstack(self.empty[...]), strict=True):
            pillar_row, pillar_column = (jnp.floor(index / scale).astype(jnp.int32) for index in (row, column))
            image_shape = (shape[0] // scale, shape[1] // scale)
            pooled = scatter_max(nnx.relu(layer(hidden)), pillar_row, pillar_column, valid, image_shape)
            images.append(jnp.where(pooled < 0, empty_embedding, pooled))
        return images


def scatter_max(values: Array, rows: Array, columns: Array, valid: Array, shape: tuple[int, int]) -> Features:
    """Return the maximum of the non-negative `values` in each cell of a grid of `shape`, or -1 where there are none."""
    batch_size, point_count, channel_count = values.shape
    cell_count = shape[0] * shape[1]
    # Padding is spread over the cells, because a GPU serialises the updates of one index.
    indices = jnp.where(valid, rows * shape[1] + columns, np.arange(point_count, dtype=np.int32) % cell_count)
    indices += cell_count * np.arange(batch_size, dtype=np.int32)[:, None]
    updates = jnp.where(valid[..., None], values, -2).reshape(-1, channel_count)
    maxima = jnp.full((batch_size * cell_count, channel_count), -1.0, values.dtype)
    return maxima.at[indices.ravel()].max(updates, mode="clip").reshape(batch_size, *shape, channel_count)


def warp_past_features(scan: PastScan, origin_m: Origins, cell_m: float) -> tuple[Features, CellMask]:
    """Sample a past scan's features at the present cells' centres, and return them with their validity.

    Cells that are not valid hold zeros.
    """
    shape = scan.memory.shape[1:3]
    x_m = (np.arange(shape[0], dtype=np.float32)[:, None] + 0.5) * cell_m + origin_m[:, 0, None, None]
    y_m = (np.arange(shape[1], dtype=np.float32) + 0.5) * cell_m + origin_m[:, 1, None, None]
    past_from_base = scan.past_from_base[..., None, None]
    past_origin_m = scan.origin_m[..., None, None]

    def compute_past_index(axis: int) -> Array:
        position_m = past_from_base[:, axis, 0] * x_m + past_from_base[:, axis, 1] * y_m + past_from_base[:, axis, 3]
        return (position_m - past_origin_m[:, axis]) / cell_m - 0.5

    rows, columns = compute_past_index(0), compute_past_index(1)
    is_inside = (rows > -0.5) & (rows < shape[0] - 0.5) & (columns > -0.5) & (columns < shape[1] - 0.5)
    valid = is_inside & scan.valid[:, None, None]
    rows = jnp.where(valid, rows, OUT_OF_BOUNDS_INDEX)
    columns = jnp.where(valid, columns, OUT_OF_BOUNDS_INDEX)
    return jax.vmap(sample_map)(scan.memory, rows, columns), valid


def _transform_past_points(scan: PastScan) -> Points:
    """Move a window's points into the present base frame.

    It sums elementwise products, because an accelerator's matrix product is too imprecise for metres.
    """
    shifted = scan.memory[..., :3] - scan.past_from_base[:, None, :3, 3]
    positions = sum(shifted[..., axis, None] * scan.past_from_base[:, None, axis, :3] for axis in range(3))
    return jnp.where(scan.valid[:, None, None], jnp.concatenate([positions, scan.memory[..., 3:]], -1), OFF_GRID_M)


class GroupNorm(nnx.Module):
    """Group normalisation within each cell. Image-wide statistics would make a result depend on the extent."""

    def __init__(self, width: int) -> None:
        self.scale = nnx.Param(jnp.ones(width))
        self.bias = nnx.Param(jnp.zeros(width))

    def __call__(self, features: Features) -> Features:
        groups = features.reshape(*features.shape[:-1], -1, GROUP_NORM_SIZE)
        normalised = normalise_rms(groups - groups.mean(-1, keepdims=True)).reshape(features.shape)
        return normalised * self.scale[...] + self.bias[...]


class FeatureFusion(nnx.Module):
    """Combines the past scans' features into one image. A missing scan adds nothing, so the oldest can be dropped."""

    def __init__(self, config: PillarConfig, rngs: nnx.Rngs) -> None:
        width = config.widths[0]
        past_count = config.frames - 1
        self.mode = config.fusion
        if self.mode != "concatenation":
            # A gain for each age preserves the order of the scans, without which motion has no direction.
            self.gains = nnx.Param(1 + 0.5 * jax.random.normal(rngs.params(), (past_count, width)))
        if self.mode == "attention":
            self.query = Linear(width, width, kernel_init=SMALL_INIT, rngs=rngs)
        input_width = width * past_count if self.mode == "concatenation" else width
        self.out = Linear(input_width, 2 * width, use_bias=False, kernel_init=SMALL_INIT, rngs=rngs)

    def __call__(self, present: Features, warped: Sequence[tuple[Features, CellMask]]) -> Features:
        past_features, masks = zip(*warped, strict=True)
        if self.mode == "concatenation":
            return self.out(jnp.concatenate(past_features, -1))
        values = jnp.stack(past_features) * self.gains[...][:, None, None, None]
        if self.mode == "attention":
            logits = (self.query(present) * values).sum(-1) / present.shape[-1] ** 0.5
            values *= nnx.softmax(jnp.where(jnp.stack(masks), logits, MASKED_LOGIT), 0)[..., None]
        return self.out(values.sum(0))


class TemporalMixer(nnx.Module):
    """A residual MLP on the present features, to whose hidden layer the fused past features are added."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.first = Linear(width, 2 * width, rngs=rngs)
        self.norm = GroupNorm(2 * width)
        self.last = Linear(2 * width, width, rngs=rngs)

    def __call__(self, present: Features, past: Features | float) -> Features:
        return present + self.last(nnx.relu(self.norm(self.first(present) + past)))


class FeaturePyramid(nnx.Module):
    """A U-Net over three scales. `before` holds the blocks of the downward path, and `after` those of the upward."""

    def __init__(self, config: PillarConfig, rngs: nnx.Rngs) -> None:
        width_pairs = list(pairwise(config.widths))
        self.down = nnx.List(Linear(4 * fine, coarse, rngs=rngs) for fine, coarse in width_pairs)
        self.up = nnx.List(Linear(coarse, 4 * fine, rngs=rngs) for fine, coarse in width_pairs)
        self.before = nnx.List(
            nnx.Sequential(*(ConvBlock(width, rngs) for _ in range(block_count)))
            for width, block_count in zip(config.widths[1:], config.blocks, strict=True)
        )
        self.after = nnx.List(ConvBlock(width, rngs) for width in config.widths[:-1])

    def __call__(self, features: Features, level: int = 0) -> Features:
        if level < len(self.down):
            downsampled = self.before[level](self.down[level](space_to_depth(features, 2)))
            upsampled = depth_to_space(self.up[level](self(downsampled, level + 1)), 2)
            features = self.after[level](features + upsampled)
        return normalise_rms(features)
