from dataclasses import replace
from unittest import mock

import numpy as np
from flax import nnx
from scipy.ndimage import map_coordinates

from hyperframes_jax.geometry.poses import invert_pose, make_planar_pose, transform_points
from hyperframes_jax.models import ops
from hyperframes_jax.models.decoder import TIME_KNOT_COUNT, DeformableAttention
from tests.support.model_world import TINY_CONFIG, AnalyticWorld, get_first, make_rngs, randomise_weights

CONFIG = replace(TINY_CONFIG, reference_heights_m=(0.0, 1.0))


def compute_reference_attention(params, query, centre_m, values, cameras, geometry):
    """Compute one query's attention in a loop over 2 heads, 2 valid frames, 2 heights and 2 cameras."""

    def apply_linear(name, inputs):
        return inputs @ params[name]["kernel"] + params[name].get("bias", 0)

    offsets_m = apply_linear("offsets", query).reshape(2, 3, 2, 3) * CONFIG.query_grid.cell_m * [1, 1, 0.25]
    logits = apply_linear("weights", query).reshape(2, 3, 2)
    weight_sums = np.zeros((2, 1))
    value_sums = np.zeros((2, 4))
    viewpoint_sums = np.zeros((2, 4))
    for head, frame, level, camera_index in np.ndindex(2, 2, 2, 2):
        camera = cameras[camera_index]
        past_from_base = geometry.past_from_base[frame]
        reference_m = [*centre_m, CONFIG.reference_heights_m[level]]
        point_m = transform_points(past_from_base, reference_m + offsets_m[head, frame, level])
        camera_point_m = transform_points(invert_pose(camera.base_from_camera), point_m)
        depth_m = camera_point_m[2]
        x, y = camera.resize(16, 8).project(camera_point_m)
        if not (depth_m > 0.1 and -0.5 <= x <= 15.5 and -0.5 <= y <= 7.5):
            continue
        channels = range(4 * head, 4 * head + 4)
        weight = np.exp(logits[head, frame, level])
        sample = [
            map_coordinates(values[frame, camera_index, ..., channel], [[y], [x]], order=1, mode="nearest")[0]
            for channel in channels
        ]
        gain, shift = params["time_embedding"][:, round(geometry.ages_s[frame] * (TIME_KNOT_COUNT - 1)), channels]
        ray = (point_m - camera.base_from_camera[:3, 3]) @ past_from_base[:3, :3] / depth_m
        value_sums[head] += weight * (sample * (1 + gain) + shift)
        viewpoint_sums[head] += weight * np.append(ray, np.log(depth_m) - 2.5)
        weight_sums[head] += weight
    weight_sums = np.maximum(weight_sums, 1e-9)
    viewpoint_embedding = apply_linear("viewpoint", (viewpoint_sums / weight_sums).T.ravel())
    return apply_linear("out", (value_sums / weight_sums).ravel() + viewpoint_embedding)


def test_deformable_attention_matches_a_loop_over_two_cameras():
    rng = np.random.default_rng(0)
    world = AnalyticWorld()
    rotated_camera = replace(world.camera, base_from_camera=make_planar_pose(0, 0, 0.7) @ world.camera.base_from_camera)
    cameras = [world.camera, rotated_camera]
    geometry = get_first(world.make_example().geometry)._replace(
        intrinsics=np.stack([camera.intrinsics for camera in cameras]),
        image_size=np.array([[world.camera.width, world.camera.height]] * 2, np.float32),
        base_from_camera=np.stack([camera.base_from_camera for camera in cameras]),
        valid=np.array([True, True, False]),
    )
    layer = nnx.eval_shape(lambda: DeformableAttention(CONFIG, make_rngs()))
    randomise_weights(layer, rng)
    params = nnx.to_pure_dict(nnx.state(layer))
    queries = rng.normal(size=(10, 8, 16))
    values = rng.normal(size=(3, 2, 8, 16, 8))
    with mock.patch.object(ops, "get_integer_dtype", lambda: None):  # Selects float32 products.
        actual = np.asarray(nnx.jit(DeformableAttention.__call__)(layer, queries, values, geometry))

    centres_m = CONFIG.query_grid.centres()
    for index in np.ndindex(10, 8):
        expected = compute_reference_attention(params, queries[index], centres_m[index], values, cameras, geometry)
        np.testing.assert_allclose(actual[index], expected, atol=1e-3)
