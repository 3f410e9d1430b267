"""Augmentation of one cached frustum, in JAX on the training device.

The object is transformed, its cells are perturbed as another sensor would measure them, its 2D box is perturbed as an
annotator or the 2D head would draw it, and the cells are binned again for that box.
"""

from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from hyperframes_jax.geometry.camera import MIN_VISIBLE_DEPTH_M
from hyperframes_jax.geometry.projection import apply_matrix
from hyperframes_jax.lidar.frustum_grids import (
    COUNT,
    ENLARGEMENT,
    INTENSITY,
    INTENSITY_VARIANCE,
    RANGE_VARIANCE,
    Frustums,
    enlarge_boxes,
)
from hyperframes_jax.models.frustums.geometry import (
    Boxes,
    bin_cells,
    is_on_object,
    is_truncated,
    rotate_by_yaw,
    to_box_frame,
)
from hyperframes_jax.training.lidar_config import FrustumAugmentationConfig
from hyperframes_jax.training.tasks.frustum_dataset import LabelledFrustums

ENLARGEMENT_JITTER = 0.025
"""The largest deviation from the `ENLARGEMENT` that inference applies to a 2D box."""
WINDOW_BOTTOM = 0.62
WINDOW_TOP = 0.93
"""The fractions of an object's height between which it may have glass, which returns nothing."""
MAX_INTENSITY_GAIN = 1.5
NO_INTENSITY_PROBABILITY = 0.2
TIGHT_BOX_PROBABILITY = 0.15
"""The probability that a 2D box shrinks towards the object's returns, as if drawn around only its visible part."""
MAX_SHRINKAGE = 0.3
MAX_HEAD_ERROR = 0.25
"""The largest shift of an edge by that shrinkage and by the 2D head's error, as fractions of the box's size."""

_UNIT_CUBE_CORNERS = np.array(list(product((-0.5, 0.5), repeat=3)), np.float32)
_POSITION = slice(1, 4)
_RANDOM_POOL_SIZE = 32


class _RandomPool:
    """Uniform numbers in [-1, 1] that are drawn at once, which compiles faster than many small draws."""

    def __init__(self, key: Array) -> None:
        self._numbers = jax.random.uniform(key, (_RANDOM_POOL_SIZE,), minval=-1)
        self._offset = 0

    def draw_signed(self, count: int) -> Float[Array, " count"]:
        self._offset += count
        return self._numbers[self._offset - count : self._offset]

    def draw_fractions(self, count: int) -> Float[Array, " count"]:
        return (self.draw_signed(count) + 1) / 2


def augment_frustum(
    frustum: LabelledFrustums,
    head_error: Float[Array, "4"],
    uses_head_box: Bool[Array, ""],
    key: Array,
    config: FrustumAugmentationConfig,
    max_cells: int,
) -> tuple[Frustums, Boxes]:
    """Return the network's input and the true 3D box for one cached `frustum`.

    If `uses_head_box`, the 2D box's edges are shifted by `head_error` times its size, and not at random.
    """
    cell_key, object_key = jax.random.split(key)
    pool = _RandomPool(object_key)
    cell_noise = jax.random.uniform(cell_key, (len(frustum.cells), 5), minval=-1)

    on_object = is_on_object(frustum.box, frustum.cells[:, _POSITION]) & (frustum.cells[:, COUNT] > 0)
    positions, box, projection = _transform_object(frustum, on_object, config, pool)
    cells = _perturb_cells(frustum.cells, positions, on_object, box, config, pool, cell_noise)

    image_limits = jnp.tile(frustum.image_size, 2) - 0.5
    box_vertices = box[:3] + rotate_by_yaw(box[3:6] * _UNIT_CUBE_CORNERS, box[6])
    exact_corners = _project_bounds(projection, box_vertices, jnp.ones(8, bool)).clip(-0.5, image_limits)
    tight_corners = _project_bounds(projection, positions, on_object)
    shift = _sample_edge_shift(exact_corners, tight_corners, head_error, uses_head_box, config, pool)
    # An edge that the image's border truncates stays at that border.
    corners = jnp.where(is_truncated(exact_corners, frustum.image_size), exact_corners, exact_corners + shift)
    corners = corners.clip(-0.5, image_limits)
    corners = jnp.r_[corners[:2], jnp.maximum(corners[2:], corners[:2] + 1)]

    is_mirrored = pool.draw_signed(1)[0] > 0
    cells, box, corners, projection = jax.tree.map(
        partial(jnp.where, is_mirrored),
        _mirror_frustum(cells, box, corners, projection, frustum.image_size[0]),
        (cells, box, corners, projection),
    )
    window = enlarge_boxes(jax.lax.stop_gradient(corners), ENLARGEMENT + ENLARGEMENT_JITTER * pool.draw_signed(1))
    return Frustums(*bin_cells(cells, projection, window, max_cells), corners, projection, frustum.image_size), box


def _transform_object(
    frustum: LabelledFrustums, on_object: Array, config: FrustumAugmentationConfig, pool: _RandomPool
) -> tuple[Float[Array, "cells 3"], Boxes, Float[Array, "3 3"]]:
    """Rotate and scale the object about its base, then tilt the scene and the camera. The box stays upright."""
    scale = jnp.exp(config.scale * pool.draw_signed(3))
    yaw = frustum.box[6] + config.rotation * pool.draw_signed(1)[0]
    size = frustum.box[3:6] * scale
    centre = frustum.box[:3] + jnp.array([0, 0, 0.5]) * (size - frustum.box[3:6])
    positions = frustum.cells[:, _POSITION]
    object_positions = centre + rotate_by_yaw(to_box_frame(frustum.box, positions) * scale, yaw)
    positions = jnp.where(on_object[:, None], object_positions, positions)

    roll, pitch = config.tilt * pool.draw_signed(2)
    tilt = jnp.array([[1, 0, pitch], [0, 1, -roll], [-pitch, roll, 1]])
    box = jnp.r_[apply_matrix(tilt, centre), size, yaw]
    return apply_matrix(tilt, positions), box, apply_matrix(tilt, frustum.projection)


def _perturb_cells(
    cells: Float[Array, "cells 7"],
    positions: Float[Array, "cells 3"],
    on_object: Array,
    box: Boxes,
    config: FrustumAugmentationConfig,
    pool: _RandomPool,
    noise: Float[Array, "cells 5"],
) -> Float[Array, "cells 7"]:
    """Simulate another sensor and surface: position noise, dropped cells, windows and an arbitrary intensity scale."""
    position_noise, sparsity, absorption, transparency = pool.draw_fractions(4)
    object_gain, background_gain, intensity_noise, intensity_draw = pool.draw_fractions(4)

    relative_height = (positions[:, 2] - box[2]) / box[5] + 0.5
    window_dropout = transparency * (relative_height > WINDOW_BOTTOM) * (relative_height < WINDOW_TOP)
    dropout = jnp.maximum(sparsity**3, on_object * jnp.maximum(absorption**2, window_dropout))
    counts = cells[:, COUNT] * ((noise[:, 3] + 1) / 2 >= config.dropout * dropout)

    has_intensity = intensity_draw > NO_INTENSITY_PROBABILITY
    gains = jnp.where(on_object, object_gain, background_gain) * MAX_INTENSITY_GAIN * has_intensity
    intensity = (cells[:, INTENSITY] * gains * (1 + intensity_noise * noise[:, 4])).clip(0, 1)
    # Uniform noise in [-1, 1] has a variance of 1/3.
    positions = positions + noise[:, :3] * config.noise_m * position_noise * 3**0.5
    intensity_variance = cells[:, INTENSITY_VARIANCE] * gains**2
    return jnp.column_stack([counts, positions, cells[:, RANGE_VARIANCE], intensity, intensity_variance])


def _sample_edge_shift(
    exact_corners: Float[Array, "4"],
    tight_corners: Float[Array, "4"],
    head_error: Float[Array, "4"],
    uses_head_box: Bool[Array, ""],
    config: FrustumAugmentationConfig,
    pool: _RandomPool,
) -> Float[Array, "4"]:
    """Return the error of each edge of the 2D box, in pixels: an annotator's, or else the 2D head's."""
    size = jnp.tile(exact_corners[2:] - exact_corners[:2], 2)
    inward = jnp.array([1, 1, -1, -1])
    jitter_strength, tightness_draw, shrinkage = pool.draw_fractions(3)
    margins = ((tight_corners - exact_corners) * inward).clip(0, MAX_SHRINKAGE * size)
    triangular_noise = pool.draw_signed(4) + pool.draw_signed(4)  # Its variance is 1 / 1.5.
    shift = size * config.jitter * jitter_strength**2 * triangular_noise * 1.5**0.5
    shift += (tightness_draw < TIGHT_BOX_PROBABILITY) * shrinkage * margins * inward
    head_error = jnp.where(uses_head_box, head_error, 0)  # Unused errors may be NaN, which would reach the gradient.
    return jnp.where(uses_head_box, head_error.clip(-MAX_HEAD_ERROR, MAX_HEAD_ERROR) * size, shift)


def _project_bounds(projection: Array, positions: Float[Array, "n 3"], mask: Bool[Array, " n"]) -> Float[Array, "4"]:
    """Return the 2D bounding box of the projected `positions` in `mask`."""
    homogeneous = apply_matrix(projection, positions)
    pixels = homogeneous[:, :2] / jnp.maximum(homogeneous[:, 2:], MIN_VISIBLE_DEPTH_M)
    return jnp.r_[pixels.min(0, where=mask[:, None], initial=1e6), pixels.max(0, where=mask[:, None], initial=-1e6)]


def _mirror_frustum(cells: Array, box: Boxes, corners: Array, projection: Array, width: Array) -> tuple[Array, ...]:
    """Negate y, and flip the image of `width` pixels horizontally."""
    projection = projection.at[0].set((width - 1) * projection[2] - projection[0]) * jnp.array([1, -1, 1])
    corners = jnp.stack([width - 1 - corners[2], corners[1], width - 1 - corners[0], corners[3]])
    return cells * jnp.array([1, 1, -1, 1, 1, 1, 1]), box * jnp.array([1, -1, 1, 1, 1, 1, -1]), corners, projection
