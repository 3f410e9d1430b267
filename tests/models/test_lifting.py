import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hyperframes_jax.datatypes.targets import FIRST_MOVER, GROUND
from hyperframes_jax.models.geometric_features import compute_flow_geometry, fit_velocity
from hyperframes_jax.models.image_branch import ImagePredictions
from hyperframes_jax.models.lifting import MOVER_SURFACE_CHANNEL, OBSTACLE_SURFACE_CHANNEL, lift_to_bev
from tests.support.model_world import TINY_CONFIG, AnalyticWorld, get_first

AUGMENTATION_SEEDS = range(4)


@jax.jit
def lift_true_predictions(flow, geometry, truth):
    """Return the triangulated inverse depth, the fitted velocity, and the lifted true depth and segments."""
    cameras = compute_flow_geometry(flow, geometry)
    velocity_mps = fit_velocity(get_first(cameras), truth.depth_m[0], truth.segments[0] == FIRST_MOVER, 1.5)
    log_depth = jnp.log(truth.depth_m)
    logits = 20 * jax.nn.one_hot(truth.segments - GROUND, 3)
    image = ImagePredictions(log_depth, logits, velocity_mps[None], logits, log_depth, logits)
    return cameras.triangulated_inverse_depth, velocity_mps, lift_to_bev(image, cameras, geometry, TINY_CONFIG)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [None, *AUGMENTATION_SEEDS])
def test_flow_depth_and_lifted_features_match_the_targets_under_augmentation(seed):
    example = AnalyticWorld(patches=(16, 32)).make_example(seed=seed)
    flow, geometry, truth = get_first((example.flow, example.geometry, example.supervision))
    inverse_depth, velocity_mps, lifted = jax.device_get(lift_true_predictions(flow, geometry, truth))
    is_mover = truth.segments == FIRST_MOVER
    is_near_static = ~is_mover & (truth.depth_m < 8)
    assert np.median(np.abs(inverse_depth * truth.depth_m - 1)[is_near_static]) < 0.01
    np.testing.assert_allclose(velocity_mps[is_mover[0]], truth.velocity_mps[is_mover], atol=0.15)

    centres_m = TINY_CONFIG.grid.centres()
    for channel, true_mask in ((OBSTACLE_SURFACE_CHANNEL, truth.obstacle), (MOVER_SURFACE_CHANNEL, truth.occupancy[0])):
        mass = lifted.cells[..., channel]
        peaks_m = centres_m[mass > 0.8 * mass.max()]
        distances_m = np.linalg.norm(peaks_m[:, None] - centres_m[true_mask], axis=-1).min(1)
        assert np.median(distances_m) <= TINY_CONFIG.grid.cell_m
    row, column = truth.mover_cells[0]
    one_second_displacement_m = truth.trajectories_m[0, 2 * TINY_CONFIG.horizon.present_index]
    np.testing.assert_allclose(lifted.velocity_mps[row, column], one_second_displacement_m, atol=0.15)


def test_augmentation_seeds_include_a_mirrored_example():
    examples = [AnalyticWorld().make_example(seed=seed) for seed in AUGMENTATION_SEEDS]
    assert len({example.geometry.intrinsics[0, 0, 0, 2] for example in examples}) == 2
