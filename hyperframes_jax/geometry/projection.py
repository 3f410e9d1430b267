"""Pinhole projection for one camera, and bilinear sampling and splatting, in JAX."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from hyperframes_jax.geometry.camera import MIN_VISIBLE_DEPTH_M

Matrix = Float[Array, "n n"]


def apply_matrix(matrix: Matrix, vectors: Float[Array, "*n k"]) -> Float[Array, "*n k"]:
    """Multiply each vector by the top left `k` by `k` block of `matrix`.

    This is an elementwise sum, because accelerators run matrix products at too low a precision for geometry.
    """
    size = vectors.shape[-1]
    products = vectors[..., :1] * matrix[:size, 0]
    for column in range(1, size):
        products = products + vectors[..., column, None] * matrix[:size, column]
    return products


def apply_pose(a_from_b: Matrix, points_b: Float[Array, "*n 3"]) -> Float[Array, "*n 3"]:
    """Transform points from frame b to frame a."""
    return apply_matrix(a_from_b, points_b) + a_from_b[:3, 3]


def apply_inverse_pose(a_from_b: Matrix, points_a: Float[Array, "*n 3"]) -> Float[Array, "*n 3"]:
    """Transform points from frame a to frame b."""
    return apply_matrix(a_from_b.T, points_a - a_from_b[:3, 3])


def compute_sample_pixels(image_size: Float[Array, "2"], shape: tuple[int, ...]) -> Float[Array, "rows columns 2"]:
    """Compute the pixel, x then y, at the centre of each cell when an image is divided into `shape` cells."""
    fractions = np.meshgrid((np.arange(shape[1]) + 0.5) / shape[1], (np.arange(shape[0]) + 0.5) / shape[0])
    return image_size * np.stack(fractions, -1).astype(np.float32) - 0.5


def unproject_pixels(intrinsics: Matrix, pixels: Float[Array, "*n 2"]) -> Float[Array, "*n 3"]:
    """Return the rays through `pixels`, with z = 1."""
    y = (pixels[..., 1] - intrinsics[1, 2]) / intrinsics[1, 1]
    x = (pixels[..., 0] - intrinsics[0, 2] - intrinsics[0, 1] * y) / intrinsics[0, 0]
    return jnp.stack([x, y, jnp.ones_like(x)], -1)


def project_points(intrinsics: Matrix, points_camera: Float[Array, "*n 3"]) -> Float[Array, "*n 2"]:
    """Return the pixels of points. They are finite but invalid for points nearer than `MIN_VISIBLE_DEPTH_M`."""
    slopes = points_camera[..., :2] / jnp.maximum(points_camera[..., 2:], MIN_VISIBLE_DEPTH_M)
    return apply_matrix(intrinsics, slopes) + intrinsics[:2, 2]


def compute_ground_inverse_depth(base_from_camera: Matrix, rays: Float[Array, "*n 3"]) -> Float[Array, "*n"]:
    """Compute the inverse depth at which each ray intersects z = 0; negative above the horizon."""
    return -apply_matrix(base_from_camera, rays)[..., 2] / jnp.maximum(base_from_camera[2, 3], MIN_VISIBLE_DEPTH_M)


def compute_camera_motion(
    base_from_camera: Matrix, previous_from_base: Matrix, rays: Float[Array, "*n 3"]
) -> tuple[Float[Array, "*n 3"], Float[Array, "3"]]:
    """Return `rays`, and the camera's present position, in the camera's previous frame.

    In that frame, a static point at inverse depth `d` lies along `rotated_rays + d * translation`.
    """
    rotated_rays = apply_matrix(
        base_from_camera.T, apply_matrix(previous_from_base, apply_matrix(base_from_camera, rays))
    )
    translation = apply_inverse_pose(base_from_camera, apply_pose(previous_from_base, base_from_camera[:3, 3]))
    return rotated_rays, translation


def sample_bilinear(array: Float[Array, "i j channels"], points: Float[Array, "*n 2"]) -> Float[Array, "*n channels"]:
    """Interpolate `array` at fractional `[i, j]` indices, with zero padding."""
    flat_array = array.reshape(-1, array.shape[-1])
    top_left, top_right, bottom_left, bottom_right = (
        flat_array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False) * weight[..., None]
        for index, weight in _compute_bilinear_taps(points, array.shape)
    )
    return top_left + top_right + bottom_left + bottom_right


def splat_bilinear(
    values: Float[Array, "*n channels"], points: Float[Array, "*n 2"], shape: tuple[int, int]
) -> Float[Array, "i j channels"]:
    """Add each value to the four entries around its point, weighted bilinearly: the transpose of `sample_bilinear`."""
    indices, weights = map(jnp.stack, zip(*_compute_bilinear_taps(points, shape), strict=True))
    flat_sums = jnp.zeros((shape[0] * shape[1], values.shape[-1]), values.dtype)
    return flat_sums.at[indices].add(values * weights[..., None], mode="clip").reshape(*shape, -1)


def _compute_bilinear_taps(
    points: Float[Array, "*n 2"], shape: tuple[int, ...]
) -> list[tuple[Int[Array, "*n"], Float[Array, "*n"]]]:
    """Compute the flat index and the weight of the four entries around each point."""
    row_taps = _compute_linear_taps(points[..., 0], shape[0])
    column_taps = _compute_linear_taps(points[..., 1], shape[1])
    return [
        (row * shape[1] + column, row_weight * column_weight)
        for row, row_weight in row_taps
        for column, column_weight in column_taps
    ]


def _compute_linear_taps(position: Array, size: int) -> list[tuple[Array, Array]]:
    """Compute the index, clipped to `size`, and the weight, 0 out of bounds, of the two entries around `position`."""
    lower = jnp.floor(position)
    return [
        (jnp.clip(index, 0, size - 1).astype(jnp.int32), jnp.where((index >= 0) & (index < size), weight, 0))
        for index, weight in ((lower, 1 - (position - lower)), (lower + 1, position - lower))
    ]
