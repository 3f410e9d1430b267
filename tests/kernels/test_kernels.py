"""Each CPU kernel against its reference in plain JAX, with shapes that are not multiples of the vector or tile size."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hyperframes_jax.kernels.tiles import get_integer_dtype
from hyperframes_jax.models.ops import (
    apply_convolution,
    apply_convolution_reference,
    gather_samples,
    gather_samples_reference,
)
from hyperframes_jax.models.vit import FrozenDense, TransformerBlock


def evaluate_with_gradients(function, *arguments):
    """Return the output of `function`, followed by the gradient of each argument for a fixed random cotangent."""

    def compute_output_and_gradients(*arguments):
        output, compute_vjp = jax.vjp(function, *arguments)
        return output, *compute_vjp(jnp.asarray(np.random.default_rng(0).normal(size=output.shape)))

    return jax.jit(compute_output_and_gradients)(*arguments)


def assert_arrays_close(actual_arrays, expected_arrays, tolerance):
    """Compare each pair of arrays to within `tolerance` times the expected array's largest magnitude."""
    for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
        np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize(
    ("map_count", "point_count", "query_count", "channel_count"), [(1, 1, 70, 1), (3, 2, 41, 13), (2, 3, 5, 37)]
)
def test_gather_samples_matches_reference_with_out_of_range_points(map_count, point_count, query_count, channel_count):
    rng = np.random.default_rng(channel_count)
    maps = rng.normal(size=(3, map_count, 5, 7, channel_count)).astype(np.float32)
    rows, columns, weights = rng.uniform(-2, 8, (3, 3, map_count, point_count, query_count)).astype(np.float32)
    rows.flat[:9] = 0, 4, -1, 5, 1e12, -1e12, np.inf, 2, 2
    columns.flat[:9] = 0, 6, 3, 3, 1, 1, 1, -1, 7
    finite_rows = rows.clip(-1e12, 1e12)
    expected = evaluate_with_gradients(jax.vmap(gather_samples_reference), maps, finite_rows, columns, weights)
    actual = evaluate_with_gradients(jax.vmap(gather_samples), maps, rows, columns, weights)
    assert_arrays_close(actual, expected, 1e-5)


def test_gather_samples_ignores_nan_and_broadcasts_maps_under_vmap():
    maps = np.ones((1, 2, 2, 3), np.float32)
    positions = np.array([[[[np.nan, 1.0]]], [[[0.5, np.nan]]]], np.float32)
    weights = np.full((1, 1, 2), 2, np.float32)
    sums = jax.vmap(gather_samples, (None, 0, 0, None))(maps, positions, positions, weights)
    np.testing.assert_array_equal(sums[..., 0], [[0, 2], [2, 0]])


@pytest.mark.parametrize(
    ("image_shape", "kernel_size", "output_count", "dilation"),
    [
        ((2, 3, 5, 7, 5), 3, 67, 2),
        ((1, 1, 11, 19, 33), 3, 16, 1),
        ((3, 1, 1, 1, 1), 1, 1, 1),
        ((2, 2, 9, 23, 70), 1, 130, 1),
    ],
)
def test_apply_convolution_matches_reference_for_float_and_int8(image_shape, kernel_size, output_count, dilation):
    rng = np.random.default_rng(output_count)
    images = rng.normal(size=image_shape).astype(np.float32)
    kernel = rng.normal(size=(kernel_size, kernel_size, image_shape[-1], output_count)).astype(np.float32)
    bias = rng.normal(size=output_count).astype(np.float32)

    def map_over_images(convolution):
        return jax.vmap(lambda *arrays: convolution(*arrays, dilation), (0, None, None))

    convolve_actual = map_over_images(apply_convolution)
    convolve_expected = map_over_images(apply_convolution_reference)
    actual = evaluate_with_gradients(convolve_actual, images, kernel, bias)
    expected = evaluate_with_gradients(convolve_expected, images, kernel, bias)
    assert_arrays_close(actual, expected, 0.02)

    int8_images = jnp.asarray(30 * images, jnp.int8)
    actual = evaluate_with_gradients(partial(convolve_actual, int8_images), kernel, bias)
    expected = evaluate_with_gradients(partial(convolve_expected, int8_images), kernel, bias)
    assert_arrays_close(actual, expected, 0.02)


def build_transformer_block(dtype, width, head_count, gelu):
    """Return a compiled block whose random weights are the same for every `dtype`."""
    rng = np.random.default_rng(0)

    def build_dense(input_count, output_count, **options):
        kernel = rng.normal(0, input_count**-0.5, (input_count, output_count)).astype(np.float32)
        return FrozenDense(kernel, kernel[0], dtype, **options)

    qkv_layer = build_dense(width, 3 * width, epsilon=1e-6)
    up_layer = build_dense(width, 50, epsilon=1e-6, gelu=gelu)
    output_layer = build_dense(width, width)
    down_layer = build_dense(50, width)
    return jax.jit(partial(TransformerBlock(qkv_layer, output_layer, up_layer, down_layer, head_count)))


@pytest.mark.skipif(not get_integer_dtype(), reason="needs AVX2")
@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.bfloat16, 0.01), (get_integer_dtype(), 0.04)])
@pytest.mark.parametrize(("token_count", "width", "head_count", "gelu"), [(1, 6, 2, "tanh"), (77, 144, 2, "exact")])
def test_transformer_block_matches_float32(dtype, tolerance, token_count, width, head_count, gelu):
    tokens = np.random.default_rng(1).normal(1, 1, (2, token_count, width)).astype(np.float32)
    actual = build_transformer_block(dtype, width, head_count, gelu)(tokens)
    expected = build_transformer_block(jnp.float32, width, head_count, gelu)(tokens)
    assert_arrays_close([actual - tokens], [expected - tokens], tolerance)


def test_concurrent_kernel_calls_are_bitwise_identical():
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape).astype(np.float32) for shape in ((4, 9, 9, 8), (3, 3, 8, 8), 8)]
    compute_gradient = jax.jit(jax.grad(lambda *inputs: jnp.square(apply_convolution(*inputs, 1)).sum(), 1))
    with ThreadPoolExecutor(4) as executor:
        distinct_results = set(executor.map(lambda _: np.asarray(compute_gradient(*arrays)).tobytes(), range(200)))
    assert len(distinct_results) == 1
