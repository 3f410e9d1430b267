"""Segment a frustum's cells into object and background, and vote for the object's centre.

This is the instance segmentation stage of Frustum PointNets (Qi et al., 2018). In place of a PointNet, a 2D
convolutional network reads each depth layer of the frustum grid as an image.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from hyperframes_jax.lidar import frustum_grids
from hyperframes_jax.lidar.frustum_grids import EMPTY, LAYER_COUNT, SIDE_CELLS, Frustums
from hyperframes_jax.models.frustums.geometry import FrustumPlanes, rotate_by_yaw
from hyperframes_jax.models.layers import SMALL_INIT, normalise_rms, space_to_depth

SELECTOR_FEATURE_COUNT = 24
RASTER_WIDTH = 15
"""The number of learned channels that each cell writes into the layer images."""
EMBEDDING_WIDTH = 16
MAX_FEATURE_MAGNITUDE = 4
TYPICAL_LOG_RANGE = 3
"""About 20 m. Features subtract it from a log range to centre it."""
MEAN_SHIFT_BANDWIDTHS_M = (1.5, 1.0, 1.0)
"""Of each iteration."""
MEMBERSHIP_SIGMA_M = 3.0

LayerImages = Float[Array, "boxes layers side side width"]


class Float32Linear(nnx.Linear):
    """A linear layer in plain JAX. `ops.Linear` is slow on many small images, and rounds its operands."""

    def __call__(  # ty: ignore[incompatible-method-override]
        self, inputs: Float[Array, "*n inputs"]
    ) -> Float[Array, "*n outputs"]:
        # XLA's gradient is faster with a single batch axis.
        return super().__call__(inputs.reshape(-1, inputs.shape[-1])).reshape(*inputs.shape[:-1], -1)


class CellSelection(NamedTuple):
    """The output of `CellSelector`."""

    logits: Float[Array, "boxes cells"]
    """That each cell belongs to the object."""
    votes: Float[Array, "boxes cells 3"]
    """Each cell's estimate of the object's centre."""
    embeddings: Float[Array, "boxes cells embedding"]
    centre: Float[Array, "boxes 3"]
    """The mode of the votes."""
    memberships: Float[Array, "boxes cells"]
    """From 0 to 1, the confidence that a cell belongs to the object at that mode."""


class CellSelector(nnx.Module):
    """Embeds each cell, convolves the embeddings as layer images, and classifies each cell from both.

    `draw` projects a cell's embedding to the channels that it writes into those images.
    """

    def __init__(self, width: int, image_side: int, block_count: int, rngs: nnx.Rngs) -> None:
        self.image_side = image_side
        self.embed = Float32Linear(SELECTOR_FEATURE_COUNT, width, rngs=rngs)
        self.draw = Float32Linear(width, RASTER_WIDTH, rngs=rngs)
        self.stem = Float32Linear((RASTER_WIDTH + 1) * 4, width, rngs=rngs)
        self.blocks = nnx.List([_DepthLayerBlock(width, rngs) for _ in range(block_count)])
        self.joins = nnx.List([Float32Linear(2 * width, 2 * width, rngs=rngs) for _ in range(2)])
        self.out = Float32Linear(2 * width, 4 + EMBEDDING_WIDTH, kernel_init=SMALL_INIT, rngs=rngs)

    def __call__(self, frustums: Frustums, planes: FrustumPlanes) -> CellSelection:
        is_occupied = frustums.index != EMPTY
        cell_index = jnp.maximum(frustums.index, 0)
        embeddings = nnx.relu(self.embed(_compute_cell_features(frustums, planes)))
        images = _rasterise_cells(self.draw(embeddings), cell_index, is_occupied, 2 * self.image_side)
        images = self.stem(space_to_depth(images, 2))
        for block in self.blocks:
            images = block(images)
        pixels = normalise_rms(images).reshape(len(cell_index), -1, images.shape[-1])
        context = _take_rows(pixels, _downsample_index(cell_index, self.image_side))

        hidden = jnp.concatenate([embeddings, context], -1)
        for layer in self.joins:
            hidden = nnx.relu(layer(hidden))
        outputs = self.out(hidden)
        votes = frustums.cells[..., 1:4] + rotate_by_yaw(outputs[..., 1:4], planes.azimuth[:, None])
        probabilities = nnx.sigmoid(outputs[..., 0]) * is_occupied + 1e-6 * is_occupied
        centre, memberships = jax.lax.stop_gradient(_find_vote_mode(probabilities, votes))
        return CellSelection(outputs[..., 0], votes, outputs[..., 4:], centre, memberships)


class _DepthLayerBlock(nnx.Module):
    """One convolution for all layers. Then `along` mixes each ray's samples, and `frames` adds layer statistics."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(width, width, (3, 3), rngs=rngs)
        self.along = Float32Linear(4 * width, width, rngs=rngs)
        self.frames = Float32Linear(3 * width, width, rngs=rngs)
        self.out = Float32Linear(width, width, rngs=rngs)

    def __call__(self, images: LayerImages) -> LayerImages:
        images = images + nnx.relu(self.conv(normalise_rms(images)))
        hidden = normalise_rms(images)
        padded = jnp.pad(hidden, ((0, 0), (1, 1), (0, 0), (0, 0), (0, 0)))
        nearer, farther = padded[:, :-2], padded[:, 2:]
        ray_maximum = jnp.broadcast_to(hidden.max(1)[:, None], hidden.shape)
        ray_features = jnp.concatenate([hidden, nearer, farther, ray_maximum], -1)
        layer_means = hidden.mean((2, 3))
        layer_maxima = hidden.max((2, 3))
        global_maximum = jnp.broadcast_to(layer_means.max(1)[:, None], layer_means.shape)
        layer_features = jnp.concatenate([layer_means, layer_maxima, global_maximum], -1)
        return images + self.out(nnx.relu(self.along(ray_features) + self.frames(layer_features)[:, :, None, None]))


def _compute_cell_features(frustums: Frustums, planes: FrustumPlanes) -> Float[Array, "boxes cells 24"]:
    """Return features of about unit size that do not depend on the base frame's origin or yaw."""
    cells = frustums.cells
    positions_m = cells[..., 1:4]
    range_m = jnp.sqrt((positions_m**2).sum(-1) + 1e-2)
    plane_distances_m = planes.compute_distances(positions_m)
    frustum_size_m = jnp.maximum(plane_distances_m[..., :2] + plane_distances_m[..., 2:], 0.05)
    scalars = [
        jnp.log1p(cells[..., frustum_grids.COUNT]) / 2,
        jnp.tanh(jnp.sqrt(cells[..., frustum_grids.RANGE_VARIANCE] + 0.01)),
        2 * cells[..., frustum_grids.INTENSITY],
        2 * jnp.sqrt(cells[..., frustum_grids.INTENSITY_VARIANCE] + 0.01),
        jnp.log(range_m) - TYPICAL_LOG_RANGE,
        jnp.sin(range_m),
        jnp.cos(range_m),
    ]
    features = [
        jnp.stack(scalars, -1),
        cells[..., frustum_grids.MOMENT_COUNT :] * jnp.array([4, 0.5, 0.5]),
        2 * jnp.tanh(plane_distances_m / 2),
        jnp.log(frustum_size_m) * 2 - 1,
        (plane_distances_m[..., :2] - plane_distances_m[..., 2:]) / frustum_size_m,
        jnp.tanh(4 * plane_distances_m[..., 1::2]),
        jnp.broadcast_to(planes.truncated[:, None], plane_distances_m.shape),
    ]
    return jnp.concatenate(features, -1).clip(-MAX_FEATURE_MAGNITUDE, MAX_FEATURE_MAGNITUDE)


def _take_rows(tables: Array, indices: Array) -> Array:
    """Index each box's table with that box's indices."""
    return jax.vmap(lambda table, index: table.take(index, 0, mode="clip"))(tables, indices)


def _downsample_index(cell_index: Array, image_side: int) -> Array:
    """Convert a flat cell index to the flat index in layer images of `image_side` by `image_side` pixels."""
    cells_per_pixel = SIDE_CELLS // image_side
    row = jax.lax.div(jax.lax.rem(jax.lax.div(cell_index, SIDE_CELLS), SIDE_CELLS), cells_per_pixel)
    column = jax.lax.div(jax.lax.rem(cell_index, SIDE_CELLS), cells_per_pixel)
    layer = jax.lax.div(cell_index, SIDE_CELLS * SIDE_CELLS)
    return (layer * image_side + row) * image_side + column


def _rasterise_cells(values: Array, cell_index: Array, is_occupied: Array, image_side: int) -> LayerImages:
    """Return the mean of the occupied cells' `values` in each pixel, and a last channel that masks empty pixels."""
    values = jnp.concatenate([values, jnp.ones_like(values[..., :1])], -1) * is_occupied[..., None]
    zeros = jnp.zeros((LAYER_COUNT * image_side**2, values.shape[-1]))
    pixel_index = _downsample_index(cell_index, image_side)
    sums = jax.vmap(lambda index, rows: zeros.at[index].add(rows, mode="clip"))(pixel_index, values)
    return (sums / jnp.maximum(sums[..., -1:], 1)).reshape(-1, LAYER_COUNT, image_side, image_side, values.shape[-1])


def _find_vote_mode(
    probabilities: Float[Array, "boxes cells"], votes: Float[Array, "boxes cells 3"]
) -> tuple[Array, Array]:
    """Run mean shift from the most likely cell's vote, and return the mode and each cell's membership.

    A plain mean would fall between two objects.
    """

    def compute_gaussian(centre: Array, sigma_m: float) -> Array:
        return jnp.exp(-((votes - centre[:, None]) ** 2).sum(-1) / (2 * sigma_m**2))

    probabilities = probabilities / (probabilities.max(1, keepdims=True) + 1e-12)
    centre = _take_rows(votes, probabilities.argmax(1))
    for bandwidth_m in MEAN_SHIFT_BANDWIDTHS_M:
        weights = probabilities**2 * compute_gaussian(centre, bandwidth_m)
        centre = (weights[..., None] * votes).sum(1) / (weights.sum(1, keepdims=True) + 1e-12)
    return centre, probabilities * compute_gaussian(centre, MEMBERSHIP_SIGMA_M)
