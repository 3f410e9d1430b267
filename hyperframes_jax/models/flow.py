"""Dense optical flow with no weights: coarse-to-fine Lucas-Kanade (1981), initialised from odometry."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int8, UInt8

from hyperframes_jax.geometry.projection import (
    Matrix,
    apply_matrix,
    compute_camera_motion,
    compute_ground_inverse_depth,
    compute_sample_pixels,
    project_points,
    unproject_pixels,
)
from hyperframes_jax.models.layers import apply_separable_filter
from hyperframes_jax.models.observation import DETAIL_PIXELS, DETAIL_SCALE
from hyperframes_jax.models.ops import sample_map


class PyramidLevel(NamedTuple):
    """One level of the image pyramid. It estimates one flow vector for each cell."""

    samples_per_cell: int
    """The number of output samples along a cell's side."""
    pixels_per_cell: int
    """The number of this level's pixels along a cell's side."""
    iteration_count: int


PYRAMID_LEVELS = (
    PyramidLevel(8, 4, 3),
    PyramidLevel(4, 4, 3),
    PyramidLevel(2, 4, 3),
    PyramidLevel(1, 4, 2),
    PyramidLevel(1, DETAIL_PIXELS, 1),
)
"""From coarse to fine."""
WALL_DISTANCES_CAMERA_HEIGHTS = (2.0, 5.0)
"""The lateral distances of the walls whose flow is tried as a candidate."""
GREY_OFFSET = 24
"""Added before the logarithm, so that noise in dark pixels is not amplified."""
CONTRAST_NOISE = 0.02
"""The contrast, in log brightness, below which an image counts as blank."""
WINDOW_RADIUS_CELLS = 1.5
SMOOTHNESS_WEIGHT = 0.02
MAX_NEIGHBOUR_DIFFERENCE_PIXELS = 2
MAX_UPDATE_PIXELS = 1.5
SWITCHING_MARGIN = 0.1
"""A candidate replaces the current flow only if its matching cost is lower by this much."""

GreyImage = Float[Array, "height width"]
CellMap = Float[Array, "rows columns"]
FlowField = Float[Array, "2 rows columns"]
"""x, then y, as fractions of the image's width and height."""


def estimate_flow(
    image: UInt8[Array, "height width 3"],
    previous_image: UInt8[Array, "height width 3"],
    intrinsics: Matrix,
    base_from_camera: Matrix,
    previous_from_base: Matrix,
    output_shape: tuple[int, int],
) -> tuple[Float[Array, "rows columns 4"], Int8[Array, "fine_rows fine_columns"]]:
    """Return the flow at `output_shape` samples, and the detail of `image` that the finest level matched.

    The flow's channels are the x and y offset in pixels to the position in `previous_image`, the texture, and the
    mismatch. Texture is the gradient strength in the weaker direction. Mismatch is near 0 for a match, and 1 for none.
    """
    image_size = jnp.array(image.shape[1::-1], jnp.float32)
    flow = jnp.zeros((2, 0, 0))
    for shape, iteration_count, current, previous in _build_pyramid(image, previous_image, output_shape):
        priors = _predict_prior_flows(intrinsics, base_from_camera, previous_from_base, image_size, shape)
        if not flow.size:
            flow = _select_best_flow(current, previous, priors)
        elif flow.shape[1:] != shape:
            flow = _resize_images(flow, shape)
            candidates = [flow, *_get_neighbours(flow, 2)[:3]]
            if shape != tuple(output_shape):
                candidates += priors
            flow = _select_best_flow(current, previous, candidates)
        flow, texture, mismatch = _refine_flow(current, previous, flow, iteration_count)
    channels = [flow[0] * image_size[0], flow[1] * image_size[1], texture, mismatch]
    return jnp.stack(channels, -1), _quantise_detail(current)


def compute_image_detail(
    image: UInt8[Array, "height width 3"], output_shape: tuple[int, int]
) -> Int8[Array, "rows columns"]:
    """Return the second result of `estimate_flow`, without computing the flow."""
    pixel_shape = (output_shape[0] * DETAIL_PIXELS, output_shape[1] * DETAIL_PIXELS)
    return _quantise_detail(_normalise_contrast(_resize_images(_to_log_grey(image), pixel_shape), output_shape))


def _build_pyramid(
    image: Array, previous_image: Array, output_shape: tuple[int, int]
) -> list[tuple[tuple[int, int], int, GreyImage, GreyImage]]:
    """Return each level's shape in cells, its iteration count and both normalised images, from coarse to fine."""
    grey_images = [_to_log_grey(image), _to_log_grey(previous_image)]
    pyramid = []
    for level in reversed(PYRAMID_LEVELS):
        shape = (-(-output_shape[0] // level.samples_per_cell), -(-output_shape[1] // level.samples_per_cell))
        pixel_shape = (shape[0] * level.pixels_per_cell, shape[1] * level.pixels_per_cell)
        grey_images = [_resize_images(grey, pixel_shape) for grey in grey_images]
        current, previous = (_normalise_contrast(grey, shape) for grey in grey_images)
        pyramid.append((shape, level.iteration_count, current, previous))
    return pyramid[::-1]


def _quantise_detail(normalised: GreyImage) -> Int8[Array, "height width"]:
    return (normalised * DETAIL_SCALE).round().clip(-127, 127).astype(jnp.int8)


def _to_log_grey(image: UInt8[Array, "height width 3"]) -> GreyImage:
    red, green, blue = (image[..., channel].astype(jnp.float32) for channel in range(3))
    return jnp.log(0.3 * red + 0.59 * green + 0.11 * blue + GREY_OFFSET)


def _apply_triangle_filter(
    images: Float[Array, "*n h w"], shape: tuple[int, ...], radius: float
) -> Float[Array, "*n rows columns"]:
    """Resample to `shape` with a triangular filter whose `radius` is in samples of the coarser side."""

    def make_matrix(input_size: int, output_size: int) -> np.ndarray:
        offsets = (np.arange(output_size)[:, None] + 0.5) / output_size - (np.arange(input_size) + 0.5) / input_size
        weights = np.maximum(radius - np.abs(offsets) * min(input_size, output_size), 0)
        return (weights / weights.sum(1, keepdims=True)).astype(np.float32)

    return apply_separable_filter(images, *map(make_matrix, images.shape[-2:], shape))


def _resize_images(images: Float[Array, "*n h w"], shape: tuple[int, ...]) -> Float[Array, "*n rows columns"]:
    return images if images.shape[-2:] == tuple(shape) else _apply_triangle_filter(images, shape, 1)


def _compute_window_mean(images: Float[Array, "*n h w"], shape: tuple[int, ...]) -> Float[Array, "*n rows columns"]:
    """Return the weighted mean around each cell of a grid of `shape`."""
    return _apply_triangle_filter(images, shape, WINDOW_RADIUS_CELLS)


def _get_neighbours(images: Float[Array, "*n h w"], distance: int = 1) -> list[Float[Array, "*n h w"]]:
    """Return the values `distance` samples to the left, to the right, above and below."""
    padded = jnp.pad(images, [(0, 0)] * (images.ndim - 2) + [(distance, distance)] * 2, "edge")
    unshifted = slice(distance, -distance)
    return [
        padded[..., unshifted, : -2 * distance],
        padded[..., unshifted, 2 * distance :],
        padded[..., : -2 * distance, unshifted],
        padded[..., 2 * distance :, unshifted],
    ]


def _normalise_contrast(image: GreyImage, shape: tuple[int, int]) -> GreyImage:
    """Remove the local mean and most of the local contrast, and with them any change of exposure."""
    detail = image - _resize_images(_compute_window_mean(image, shape), image.shape)
    inverse_contrast = jax.lax.rsqrt(_compute_window_mean(detail**2, shape) + CONTRAST_NOISE**2)
    return detail * _resize_images(inverse_contrast, image.shape)


def _predict_prior_flows(
    intrinsics: Matrix, base_from_camera: Matrix, previous_from_base: Matrix, image_size: Array, shape: tuple[int, int]
) -> list[FlowField]:
    """Return the flow of flat ground, of objects that move with the camera, of points at infinity, and of walls."""
    pixels = compute_sample_pixels(image_size, shape)
    rays = unproject_pixels(intrinsics, pixels)
    rotated_rays, translation_m = compute_camera_motion(base_from_camera, previous_from_base, rays)
    ground = jnp.maximum(compute_ground_inverse_depth(base_from_camera, rays), 0)
    lateral = jnp.abs(apply_matrix(base_from_camera, rays)[..., 1]) / jnp.maximum(base_from_camera[2, 3], 0.1)
    inverse_depths = [ground, 0 * ground]
    inverse_depths += [jnp.maximum(ground, lateral / distance) for distance in WALL_DISTANCES_CAMERA_HEIGHTS]
    ground_flow, *other_flows = [
        (project_points(intrinsics, rotated_rays + inverse_depth[..., None] * translation_m) - pixels) / image_size
        for inverse_depth in inverse_depths
    ]
    return [jnp.moveaxis(flow, -1, 0) for flow in (ground_flow, 0 * ground_flow, *other_flows)]


def _warp_image(previous: GreyImage, flow: FlowField) -> GreyImage:
    height, width = previous.shape
    flow_x, flow_y = _resize_images(flow, previous.shape)
    feature_map = previous[..., None]
    rows = jnp.arange(height)[:, None] + flow_y * height
    columns = jnp.arange(width) + flow_x * width
    return sample_map(feature_map, rows, columns)[..., 0]


def _select_best_flow(current: GreyImage, previous: GreyImage, candidates: list[FlowField]) -> FlowField:
    """Pick each cell's candidate with the least matching cost. The first is favoured by `SWITCHING_MARGIN`."""

    def compute_cost(flow: FlowField) -> CellMap:
        return _compute_window_mean(jnp.abs(_warp_image(previous, flow) - current), flow.shape[1:])

    stacked = jnp.stack(candidates)
    costs = jax.lax.map(compute_cost, stacked).at[0].add(-SWITCHING_MARGIN)
    return jnp.take_along_axis(stacked, costs.argmin(0)[None, None], 0)[0]


def _refine_flow(
    current: GreyImage, previous: GreyImage, flow: FlowField, iteration_count: int
) -> tuple[FlowField, CellMap, CellMap]:
    """Run Gauss-Newton iterations on each cell's flow, and return it with the texture and the mismatch.

    A smoothness term pulls the flow towards its neighbours' mean where the image has little texture.
    """
    shape = flow.shape[1:]
    image_size = jnp.array(current.shape[::-1], jnp.float32)[:, None, None]
    left, right, above, below = _get_neighbours(current)
    gradient_x = (right - left) / 2
    gradient_y = (below - above) / 2
    gradient_products = (gradient_x * gradient_x, gradient_x * gradient_y, gradient_y * gradient_y)
    # The structure tensor is [[xx, xy], [xy, yy]].
    xx, xy, yy = (_compute_window_mean(product, shape) for product in gradient_products)
    damped_xx = xx + SMOOTHNESS_WEIGHT
    damped_yy = yy + SMOOTHNESS_WEIGHT

    def update_flow(flow: FlowField, _: None) -> tuple[FlowField, CellMap]:
        error = current - _warp_image(previous, flow)
        difference_pixels = (sum(_get_neighbours(flow)) / 4 - flow) * image_size
        smoothness = SMOOTHNESS_WEIGHT * jnp.clip(
            difference_pixels, -MAX_NEIGHBOUR_DIFFERENCE_PIXELS, MAX_NEIGHBOUR_DIFFERENCE_PIXELS
        )
        residual_x = _compute_window_mean(gradient_x * error, shape) + smoothness[0]
        residual_y = _compute_window_mean(gradient_y * error, shape) + smoothness[1]
        numerators = jnp.stack([damped_yy * residual_x - xy * residual_y, damped_xx * residual_y - xy * residual_x])
        update_pixels = jnp.clip(numerators / (damped_xx * damped_yy - xy**2), -MAX_UPDATE_PIXELS, MAX_UPDATE_PIXELS)
        return flow + update_pixels / image_size, _compute_window_mean(jnp.abs(error), shape)

    flow, mismatches = jax.lax.scan(update_flow, flow, length=iteration_count)
    min_eigenvalue = (xx + yy) / 2 - jnp.sqrt((xx - yy) ** 2 / 4 + xy**2)
    return flow, jnp.sqrt(jnp.maximum(min_eigenvalue, 0)), mismatches[-1]
