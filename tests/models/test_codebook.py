import jax
import numpy as np
import pytest
from flax import nnx

from hyperframes_jax.models.codebook import MAX_IDLE_TRAJECTORIES_PER_CODE, Codebook
from hyperframes_jax.models.config import PRESETS
from tests.support.model_world import TINY_CONFIG

TIMES_S = TINY_CONFIG.horizon.trajectory_times_s[:, None]
FULL_MASK = np.ones((1, len(TIMES_S)), bool)
KEY = jax.random.key(0)

update_codebook = nnx.jit(Codebook.update)


def test_initial_codes_cover_straight_motion_in_any_direction():
    rng = np.random.default_rng(0)
    speeds_mps = rng.uniform(1, 20, 300)
    headings = rng.uniform(-np.pi, np.pi, 300)
    trajectories_m = (speeds_mps * np.stack([np.cos(headings), np.sin(headings)])).T[:, None] * TIMES_S
    codebook = Codebook(PRESETS["lite"])
    tokens = np.argmin(nnx.jit(Codebook.compute_distances)(codebook, trajectories_m), -1)
    codes_m = np.asarray(codebook.trajectories)[tokens]
    one_second_index = TINY_CONFIG.horizon.present_index * 2
    assert np.mean(np.linalg.norm(codes_m - trajectories_m, axis=-1)[:, one_second_index] / speeds_mps) < 0.1
    assert not codes_m[:, TINY_CONFIG.horizon.present_index].any()


@pytest.mark.slow
def test_update_resets_an_idle_code_and_its_mirror_to_an_unmatched_trajectory():
    outlier_m = (np.array([3.0, -9.0]) * np.abs(TIMES_S))[None].astype(np.float32)
    codebook = Codebook(TINY_CONFIG)
    update_codebook(codebook, outlier_m, FULL_MASK, np.ones(1), KEY)
    assert codebook.compute_distances(outlier_m).min() > 1
    codebook.idle[...] += MAX_IDLE_TRAJECTORIES_PER_CODE * TINY_CONFIG.codes
    update_codebook(codebook, outlier_m, FULL_MASK, np.ones(1), KEY)
    assert codebook.compute_distances(outlier_m).min() < 0.02
    assert codebook.compute_distances(outlier_m * np.float32([1, -1])).min() < 0.02
    assert codebook.compute_statistics()["codebook_usage"] > 0


def test_update_ignores_padding_and_masked_steps():
    codebook = Codebook(TINY_CONFIG)
    initial_codes_m = np.array(codebook.trajectories)
    update_codebook(codebook, initial_codes_m[9:10] + 0.1, FULL_MASK, np.zeros(1), KEY)
    np.testing.assert_array_equal(codebook.trajectories, initial_codes_m)
    past_mask = TIMES_S[None, :, 0] <= 0
    trajectory_m = np.where(past_mask[..., None], initial_codes_m[9:10] * 1.02, 99).astype(np.float32)
    update_codebook(codebook, trajectory_m, past_mask, np.ones(1), KEY)
    changed_steps = np.abs(codebook.trajectories - initial_codes_m).sum((0, 2)) > 0
    np.testing.assert_array_equal(changed_steps, TIMES_S[:, 0] < 0)
