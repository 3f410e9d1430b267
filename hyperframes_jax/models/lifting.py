"""Lift the image branch's predictions onto the BEV grid, after Lift-Splat (Philion and Fidler, 2020). No weights.

Each sample has one depth, in place of Lift-Splat's distribution. Samples are splatted into a polar grid around each
camera, by azimuth and log range. A blur in that grid grows with range as the depth error does, and the cells behind a
surface lie along one array axis.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float

from hyperframes_jax.geometry.camera import MIN_VISIBLE_DEPTH_M, compute_visibility_mask
from hyperframes_jax.geometry.grid import Grid
from hyperframes_jax.geometry.projection import Matrix, apply_inverse_pose, apply_matrix, splat_bilinear
from hyperframes_jax.models.config import ModelConfig
from hyperframes_jax.models.geometric_features import FlowGeometry, apply_symlog
from hyperframes_jax.models.image_branch import ImagePredictions
from hyperframes_jax.models.layers import apply_gaussian_blur
from hyperframes_jax.models.observation import ObservationGeometry
from hyperframes_jax.models.ops import OUT_OF_BOUNDS_INDEX, sample_map

LIFTED_CHANNEL_COUNT = 22
"""Of `LiftedFeatures.cells`: 10 splatted surfaces, 8 sampled from the image, 2 of viewpoint and 2 of velocity."""
OBSTACLE_SURFACE_CHANNEL = 2
MOVER_SURFACE_CHANNEL = 6
MOVER_BODY_CHANNEL = 8
GROUND_CHANNEL = 10
IN_VIEW_CHANNEL = 18

RANGE_BIN_COUNT = 72
MIN_RANGE_DIVISOR = 40
MAX_RANGE_FACTOR = 1.2
"""The polar grid spans from the farthest cell's range over `MIN_RANGE_DIVISOR` to that range times this."""
SHARP_SIGMA_LOG_RANGE = 0.04
SOFT_SIGMA_LOG_RANGE = 0.12
SHADOW_START_LOG_RANGE = 0.08
RELATIVE_RANGE_ERROR = 0.05
SURFACE_TOLERANCE_LOG_DEPTH = 0.1
MOTION_BLUR_BINS = 1.5
CONTEXT_BLUR_BINS = 2.0
CONTEXT_GAIN = 8
VELOCITY_MASS_GAIN = 10
"""The velocity channels fade to zero where the mover mass times this is under 1."""


class LiftedFeatures(NamedTuple):
    """A sensor's measurements on the BEV grid."""

    cells: Float[Array, "x y channels"]
    velocity_mps: Float[Array, "x y 2"]
    """Of the movers observed near each cell."""
    mover_mass: Float[Array, "x y"]
    """The amount of moving surface that the velocity is estimated from."""
    context: Float[Array, "queries_x queries_y context"]
    """Learned features. Only they pass gradients back to the image branch."""


def lift_to_bev(
    image: ImagePredictions, flow_geometry: FlowGeometry, geometry: ObservationGeometry, config: ModelConfig
) -> LiftedFeatures:
    """Splat each camera's samples onto the grid, sample its predictions at each cell, and combine the cameras."""
    image = stop_gradient(image)._replace(context=image.context)
    surfaces, motion, context, viewpoint = jax.vmap(partial(_splat_camera, config=config))(image, flow_geometry)
    sampled = jax.vmap(partial(_sample_image_at_cells, config=config))(image, compute_image_from_base(geometry)[0])
    motion = motion.sum(0)
    coverage = viewpoint[..., :1] + 1e-6
    velocity_mps = motion[..., 1:] / (motion[..., :1] + 1e-6)
    channels = [
        apply_symlog(surfaces.sum(0), scale=0.05),
        (jnp.concatenate([sampled, viewpoint], -1) * coverage).sum(0) / coverage.sum(0),
        apply_symlog(velocity_mps, scale=2.0) * jnp.minimum(motion[..., :1] * VELOCITY_MASS_GAIN, 1),
    ]
    return LiftedFeatures(jnp.concatenate(channels, -1), velocity_mps, motion[..., 0], context.sum(0))


def compute_image_from_base(geometry: ObservationGeometry) -> Float[Array, "frames cameras 3 4"]:
    """Return matrices from the present base frame to homogeneous image coordinates, which span 0 to 1 each way."""

    def compute_matrix(past_from_base: Matrix, intrinsics: Matrix, size: Array, base_from_camera: Matrix) -> Array:
        axes = apply_matrix(base_from_camera.T, past_from_base[:3, :3].T)
        origin = apply_inverse_pose(base_from_camera, past_from_base[:3, 3])
        pixel_from_base = apply_matrix(intrinsics, jnp.vstack([axes, origin])).T
        return jnp.vstack([(pixel_from_base[:2] + pixel_from_base[2] / 2) / size[:, None], pixel_from_base[2]])

    cameras = (geometry.intrinsics, geometry.image_size, geometry.base_from_camera)
    return jax.vmap(lambda pose: jax.vmap(partial(compute_matrix, pose))(*cameras))(geometry.past_from_base)


def project_to_feature_map(
    image_from_base: Float[Array, "*n 3 4"], point_m: Sequence[ArrayLike], shape: Sequence[int]
) -> tuple[Float[Array, "*n"], Float[Array, "*n"], Float[Array, "*n"], Bool[Array, "*n"]]:
    """Return the row, column, depth and visibility of points in a feature map of `shape` that spans the image.

    `point_m` holds the x, y and z coordinates as three arrays.
    """

    def apply_row(row: int) -> Array:
        products = (image_from_base[..., row, axis] * coordinate for axis, coordinate in enumerate(point_m))
        return sum(products, image_from_base[..., row, 3])

    scaled_x, scaled_y, depth_m = map(apply_row, range(3))
    is_in_front = depth_m > MIN_VISIBLE_DEPTH_M
    visible = is_in_front & compute_visibility_mask((scaled_x, scaled_y), depth_m, (1, 1), include_border=True)
    depth_m = jnp.maximum(depth_m, MIN_VISIBLE_DEPTH_M)
    rows = jnp.clip(scaled_y / depth_m * shape[0] - 0.5, 0, shape[0] - 1)
    columns = jnp.clip(scaled_x / depth_m * shape[1] - 0.5, 0, shape[1] - 1)
    return rows, columns, depth_m, visible


def compute_cell_centres(grid: Grid) -> tuple[Float[Array, "x 1"], Float[Array, " y"]]:
    """Return the x and y coordinates of the cell centres, in shapes that broadcast to the grid."""
    x_m = (jnp.arange(grid.shape[0]) + 0.5) * grid.cell_m + grid.origin_m[0]
    y_m = (jnp.arange(grid.shape[1]) + 0.5) * grid.cell_m + grid.origin_m[1]
    return x_m[:, None], y_m


def compute_ground_visibility(geometry: ObservationGeometry, grid: Grid) -> Bool[Array, "x y"]:
    """Return the cells whose ground lies within some camera's image, now or in a valid past frame."""
    image_from_base = compute_image_from_base(geometry)[:, :, None, None]
    *_, visible = project_to_feature_map(image_from_base, (*compute_cell_centres(grid), 0), (1, 1))
    return (visible & geometry.valid[:, None, None, None]).any((0, 1))


def _make_range_kernels(config: ModelConfig) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return the log range of each bin, and matrices `[to, from]` that spread mass along a line of sight."""
    max_range_m = np.linalg.norm(config.grid.centres(), axis=-1).max()
    log_range = np.linspace(
        np.log(max_range_m / MIN_RANGE_DIVISOR), np.log(max_range_m * MAX_RANGE_FACTOR), RANGE_BIN_COUNT
    )
    log_ratio = log_range[:, None] - log_range
    behind_m = np.exp(log_range)[:, None] - np.exp(log_range)
    max_object_length_m = 2 * config.obstacle_heights_m[1]
    kernels = {
        "sharp": np.exp(-0.5 * (log_ratio / SHARP_SIGMA_LOG_RANGE) ** 2),
        "soft": np.exp(-0.5 * (log_ratio / SOFT_SIGMA_LOG_RANGE) ** 2),
        "body": (log_ratio >= 0) * np.exp(-((behind_m / max_object_length_m) ** 2)),
        "shadow": log_ratio > SHADOW_START_LOG_RANGE,
        "around": np.exp(-np.abs(behind_m) / (max_object_length_m / 2 + RELATIVE_RANGE_ERROR * np.exp(log_range))),
    }
    return log_range, {name: kernel.astype(np.float32) for name, kernel in kernels.items()}


class PolarGrid:
    """One camera's grid of azimuth by log range, and the position in it of each image sample at `log_depth`."""

    def __init__(self, camera: FlowGeometry, log_depth: Float[Array, "rows columns"], config: ModelConfig) -> None:
        self.log_range, self.kernels = _make_range_kernels(config)
        self.shape = (log_depth.shape[1], RANGE_BIN_COUNT)
        self._camera_position_m = camera.position_m
        self._forward = camera.rays[..., :2].mean((0, 1)) + jnp.array([1e-6, 0])
        azimuths = self._compute_azimuth(camera.rays[..., 0], camera.rays[..., 1])
        self._min_azimuth = azimuths.min()
        self._azimuth_step = (azimuths.max() - azimuths.min()) / (self.shape[0] - 1)
        depth_m = jnp.exp(log_depth)
        self.offset_m = camera.rays * depth_m[..., None]
        self._sample_height_m = (
            depth_m * camera.spacing[1] * camera.spacing[0] / self._azimuth_step / (camera.rays**2).sum(-1)
        )
        self._sample_indices = jnp.stack(self._compute_indices(self.offset_m[..., 0], self.offset_m[..., 1]), -1)

    def splat_samples(self, values: Float[Array, "rows columns n"]) -> Float[Array, "azimuths ranges n"]:
        """Sum `values` into the bins, each weighted by the metres of upright surface that its sample covers."""
        return splat_bilinear(values * self._sample_height_m[..., None], self._sample_indices, self.shape)

    def project_cells(self, grid: Grid) -> tuple[Float[Array, "x y"], Float[Array, "x y"]]:
        """Return the fractional azimuth and range index of each cell of `grid`."""
        x_m, y_m = compute_cell_centres(grid)
        return self._compute_indices(x_m - self._camera_position_m[0], y_m - self._camera_position_m[1])

    def _compute_azimuth(self, x: Array, y: Array) -> Array:
        forward = self._forward
        return jnp.arctan2(forward[0] * y - forward[1] * x, forward[0] * x + forward[1] * y)

    def _compute_indices(self, x_m: Array, y_m: Array) -> tuple[Array, Array]:
        log_range_step = self.log_range[1] - self.log_range[0]
        range_index = jnp.maximum(0.5 * jnp.log(x_m**2 + y_m**2 + 1e-6) - self.log_range[0], 0) / log_range_step
        return (self._compute_azimuth(x_m, y_m) - self._min_azimuth) / self._azimuth_step, range_index


def _splat_camera(
    image: ImagePredictions, camera: FlowGeometry, config: ModelConfig
) -> tuple[Array, Array, Array, Array]:
    """Return one camera's surfaces, mover mass and momentum, context and viewpoint.

    The context is sampled at the queries, and the others at the cells.
    """
    polar = PolarGrid(camera, image.log_depth, config)
    height_m = polar.offset_m[..., 2] + camera.position_m[2]
    masses = polar.splat_samples(_compute_surface_weights(image, height_m, config))
    ground, obstacle, overhead, movers = jnp.unstack(masses[..., :4], axis=-1)
    mass_kernel_pairs = [(ground, "soft"), (overhead, "soft")]
    mass_kernel_pairs += [(mass, name) for mass in (obstacle, movers) for name in ("sharp", "soft", "body", "shadow")]
    surfaces = jnp.stack([mass @ polar.kernels[name].T for mass, name in mass_kernel_pairs], -1)
    motion = apply_gaussian_blur(jnp.moveaxis(masses[..., 3:], -1, 0), MOTION_BLUR_BINS)
    motion = jnp.moveaxis(motion @ polar.kernels["around"].T, 0, -1)
    context = jnp.moveaxis(polar.splat_samples(image.context), -1, 0)
    context = jnp.moveaxis(apply_gaussian_blur(context, CONTEXT_BLUR_BINS), 0, -1)

    azimuth_index, range_index = polar.project_cells(config.grid)
    query_indices = polar.project_cells(config.query_grid)
    at_cells = sample_map(jnp.concatenate([surfaces, motion], -1), azimuth_index, range_index)
    in_view = jnp.clip(jnp.minimum(azimuth_index + 1, polar.shape[0] - azimuth_index), 0, 1)
    viewpoint = jnp.stack([in_view, in_view * (range_index / RANGE_BIN_COUNT * 3 - 2)], -1)
    return at_cells[..., :-3], at_cells[..., -3:], CONTEXT_GAIN * sample_map(context, *query_indices), viewpoint


def _compute_surface_weights(
    image: ImagePredictions, height_m: Float[Array, "rows columns"], config: ModelConfig
) -> Float[Array, "rows columns 6"]:
    """Return each sample's weight as ground, obstacle, overhead structure and mover, and its x and y momentum."""
    min_height_m, max_height_m = config.obstacle_heights_m
    margins_m = (height_m - min_height_m, max_height_m - height_m)
    above_min, below_max = (jax.nn.sigmoid(4 * margin_m / min_height_m) for margin_m in margins_m)
    ground, structure, mover = jnp.unstack(jax.nn.softmax(image.segment_logits), axis=-1)
    velocity_x, velocity_y = jnp.unstack(image.velocity_mps, axis=-1)
    obstacle = structure * above_min * below_max
    overhead = structure * (1 - below_max)
    return jnp.stack([ground, obstacle, overhead, mover**2, mover**2 * velocity_x, mover**2 * velocity_y], -1)


def _sample_image_at_cells(
    image: ImagePredictions, image_from_base: Float[Array, "3 4"], config: ModelConfig
) -> Float[Array, "x y 8"]:
    """Sample the segments and depth where each cell projects, at ground level and at one height above it.

    Each height gives four channels: ground, a mover's surface, a structure's surface, and the signed depth difference.
    """
    probabilities = jax.nn.softmax(image.segment_logits)
    feature_map = jnp.stack([probabilities[..., 0], probabilities[..., 2], image.log_depth], -1)
    channels = []
    for height_m in (0.0, 2 * config.obstacle_heights_m[0]):
        point_m = (*compute_cell_centres(config.grid), height_m)
        rows, columns, depth_m, visible = project_to_feature_map(image_from_base, point_m, feature_map.shape)
        sampled = sample_map(feature_map, jnp.where(visible, rows, OUT_OF_BOUNDS_INDEX), columns)
        ground, mover, log_depth = jnp.unstack(sampled, axis=-1)
        log_ratio = log_depth - jnp.log(depth_m)
        on_surface = 1 / (1 + (log_ratio / SURFACE_TOLERANCE_LOG_DEPTH) ** 2)
        features = [
            2 * ground - 1,
            3 * mover * on_surface,
            2 * (1 - ground - mover) * on_surface,
            jnp.tanh(3 * log_ratio),
        ]
        channels += [feature * visible for feature in features]
    return jnp.stack(channels, -1)
