from dataclasses import replace

import numpy as np
import pytest
from flax import nnx

from hyperframes_jax.geometry.grid import Grid
from hyperframes_jax.geometry.poses import invert_pose, make_planar_pose, transform_points
from hyperframes_jax.models.forecasting import BevFeatures, MoverMemory, compute_mover_velocity, filter_temporally
from hyperframes_jax.models.lifting import LiftedFeatures
from hyperframes_jax.models.network import CameraNetwork
from tests.support.model_world import TINY_CONFIG, make_rngs, randomise_weights

GRID = Grid((-8.0, -8.0), 0.25, (80, 64))


def make_mover_state(centre_m, velocity_mps, probability=0.9):
    is_inside = np.linalg.norm(GRID.centres() - centre_m, axis=-1) < 1
    return np.dstack(np.broadcast_arrays(1, probability * is_inside, 1, *velocity_mps)).astype(np.float32)


def test_filter_temporally_keeps_an_uncertain_mover_at_its_new_position_and_averages_its_velocity():
    previous_from_base = make_planar_pose(1.0, 0.2, 0.3)
    previous_velocity_mps = np.array([10.0, 0, 0])
    centre_m = transform_points(invert_pose(previous_from_base), np.array([4.0, 1, 0]) + 0.1 * previous_velocity_mps)[
        :2
    ]
    velocity_mps = (previous_velocity_mps @ previous_from_base[:3, :3])[:2]
    memory = MoverMemory(make_mover_state([4, 1], previous_velocity_mps[:2]), previous_from_base, 0.1)
    state = np.asarray(filter_temporally(make_mover_state(centre_m, 1.1 * velocity_mps, 0.4), memory, GRID))
    is_occupied = state[..., 1] > 0.5
    assert np.linalg.norm(GRID.centres()[is_occupied].mean(0) - centre_m) < 0.15
    np.testing.assert_allclose(compute_mover_velocity(state)[is_occupied].mean(0), 1.055 * velocity_mps, rtol=0.02)


@pytest.mark.parametrize("age_s", [0.0, 0.1])
def test_filter_temporally_is_the_identity_with_an_empty_memory(age_s):
    state = make_mover_state([3, 0], [2, 1])
    np.testing.assert_allclose(filter_temporally(state, MoverMemory(0 * state, np.eye(4), age_s), GRID), state)


@pytest.mark.slow
def test_blocks_of_four_cells_share_a_trajectory_on_a_fine_grid():
    config = replace(TINY_CONFIG, cells_per_query=8, mover_cells=8)
    rng = np.random.default_rng(0)
    network = nnx.eval_shape(lambda: CameraNetwork(config, 12, make_rngs()))
    randomise_weights(network, rng)
    present = np.zeros(config.grid.shape, np.float32)
    present[5, 7] = 0.9
    present[20, 2] = 0.6
    lifted = LiftedFeatures(None, rng.normal(size=(*config.grid.shape, 2)).astype(np.float32), None, None)
    features = BevFeatures(lifted, rng.normal(size=(5, 4, 16)).astype(np.float32), None)
    cells, actual = nnx.jit(CameraNetwork._decode_mover_trajectories)(network, features, present)
    assert cells.tolist() == [[4, 6], [4, 7], [5, 6], [5, 7], [20, 2], [20, 3], [21, 2], [21, 3]]
    expected = nnx.jit(CameraNetwork.decode_trajectories)(network, features, np.array([[5, 7], [20, 2]]), np.array(2))
    np.testing.assert_allclose(actual.trajectories_m, expected.trajectories_m.repeat(4, 0), atol=1e-5)
