import jax
import numpy as np

from hyperframes_jax.models.class_head import pool_log_depth


def test_pool_log_depth_gives_a_boundary_its_objects_depth_and_leaves_an_adjacent_class_unchanged():
    probabilities = np.full((1, 20, 24, 2), 1e-4, np.float32)
    depth_m = np.full((1, 20, 24), 20, np.float32)
    first_object = np.s_[0, 4:14, 4:11]
    first_interior = np.s_[0, 5:13, 5:10]
    second_object = np.s_[0, 4:14, 11:16]
    probabilities[*first_object, 0] = 0.5
    probabilities[*first_interior, 0] = 1
    probabilities[*second_object, 1] = 1
    depth_m[first_interior] = 5
    depth_m[second_object] = 9
    pooled_m = np.exp(jax.jit(pool_log_depth)(np.log(depth_m), probabilities))
    np.testing.assert_allclose(pooled_m[first_object], 5, rtol=0.03)
    np.testing.assert_allclose(pooled_m[second_object], 9, rtol=0.03)
