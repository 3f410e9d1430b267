"""Warping and connected components of BEV maps."""

import numpy as np
import pytest

from hyperframes_jax.geometry.grid import Grid
from hyperframes_jax.geometry.poses import make_planar_pose, transform_points
from hyperframes_jax.geometry.rasters import Blobs, compute_index_transform, warp_affine


@pytest.mark.parametrize("seed", range(10))
def test_warp_affine_with_index_transform_matches_pose(seed):
    rng = np.random.default_rng(seed)
    grid = Grid()
    source_from_target = make_planar_pose(*rng.uniform(-3, 3, 2), rng.uniform(-0.5, 0.5))
    warped = warp_affine(grid.centres(), compute_index_transform(grid, grid, source_from_target), grid.shape)
    expected = transform_points(source_from_target, np.append(grid.centres()[100, 100], 0))
    np.testing.assert_allclose(warped[100, 100], expected[:2], atol=0.01)


def test_blobs_have_metric_areas_and_centroids():
    grid = Grid((-1, 2), 0.5, (6, 6))
    mask = np.zeros(grid.shape, bool)
    mask[[0, 1, 5], [0, 1, 4]] = True
    blobs = Blobs(mask, grid)
    assert blobs.areas_m2.tolist() == [0.5, 0.25]
    assert blobs.centroids_m.tolist() == [[-0.5, 2.5], [1.75, 4.25]]
    assert blobs.get_cells(0).tolist() == [[0, 0], [1, 1]]
    np.testing.assert_allclose(blobs.compute_mean(grid.centres()), blobs.centroids_m)
