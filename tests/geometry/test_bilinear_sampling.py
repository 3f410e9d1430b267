import jax
import numpy as np
from scipy.ndimage import map_coordinates

from hyperframes_jax.geometry.projection import sample_bilinear, splat_bilinear

RNG = np.random.default_rng(0)
FEATURE_MAP = RNG.normal(size=(5, 7, 2)).astype(np.float32)
POINTS = np.vstack([RNG.uniform(-2, 8, (200, 2)), [[0, 0], [4, 6], [1e12, 1], [1, -1e12]]]).astype(np.float32)


def test_sample_bilinear_matches_scipy_inside_and_outside_the_map():
    expected = map_coordinates(FEATURE_MAP[..., 1], POINTS.T.clip(-9, 99), order=1, mode="grid-constant")
    np.testing.assert_allclose(jax.jit(sample_bilinear)(FEATURE_MAP, POINTS)[:, 1], expected, atol=1e-5)


def test_sample_bilinear_gradients_match_the_splat_and_finite_differences():
    weights = np.random.default_rng(1).normal(size=(len(POINTS), 2)).astype(np.float32)

    @jax.jit
    def sample_weighted(feature_map, points):
        return (sample_bilinear(feature_map, points) * weights).sum(-1)

    compute_gradients = jax.jit(jax.grad(lambda *arguments: sample_weighted(*arguments).sum(), (0, 1)))
    map_gradient, point_gradients = compute_gradients(FEATURE_MAP, POINTS)
    expected_map_gradient = jax.jit(splat_bilinear, static_argnums=2)(weights, POINTS, (5, 7))
    np.testing.assert_allclose(map_gradient, expected_map_gradient, atol=1e-5)
    offset = np.float32([0, 0.01])
    is_differentiable = np.abs(POINTS[:, 1] % 1 - 0.5) < 0.48
    slopes = (sample_weighted(FEATURE_MAP, POINTS + offset) - sample_weighted(FEATURE_MAP, POINTS - offset)) / 0.02
    np.testing.assert_allclose(point_gradients[is_differentiable, 1], slopes[is_differentiable], atol=2e-3)
