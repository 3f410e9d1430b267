from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
import optax
import pytest
from flax import nnx

from hyperframes_jax.models.compilation import COMPILER_OPTIONS
from hyperframes_jax.models.config import PRESETS
from hyperframes_jax.models.network import CameraNetwork
from hyperframes_jax.training.config import LossWeights
from hyperframes_jax.training.losses import compute_losses, update_codebook
from tests.support.model_world import (
    TINY_CONFIG,
    AnalyticWorld,
    forecast_newer_frame,
    get_first,
    make_rngs,
    stack_examples,
)

run_forecast = nnx.jit(forecast_newer_frame)


class TrainedNetwork(NamedTuple):
    network: CameraNetwork
    run_extra_step: Callable
    """Returns the state and the metrics after one more step on an example."""
    metrics_log: list[dict]


@pytest.fixture(scope="module")
def trained_network():
    """A tiny network, fitted to the analytic world."""
    network = nnx.jit(lambda: CameraNetwork(TINY_CONFIG, 12, make_rngs()))()
    graph, params, statistics = nnx.split(network, nnx.Param, ...)
    optimiser = optax.flatten(optax.chain(optax.clip_by_global_norm(1.0), optax.adam(4e-3)))

    @partial(jax.jit, compiler_options=COMPILER_OPTIONS)
    def run_step(params, statistics, opt_state, batch, key):
        def compute_loss(params):
            return compute_losses(nnx.merge(graph, params, statistics, copy=True), batch, key, LossWeights())

        (loss, output), gradients = jax.value_and_grad(compute_loss, has_aux=True)(params)
        updates, opt_state = optimiser.update(gradients, opt_state)
        network = nnx.merge(graph, optax.apply_updates(params, updates), statistics, copy=True)
        update_codebook(network, output, key)
        _, params, statistics = nnx.split(network, nnx.Param, ...)
        return (params, statistics, opt_state), output.metrics | {"loss": loss, "gradient": optax.tree.norm(gradients)}

    state = (params, statistics, jax.jit(optimiser.init)(params))
    world = AnalyticWorld()
    metrics_log = []
    for seed in range(200):
        state, metrics = run_step(*state, stack_examples([world.make_example(seed=seed)]), jax.random.key(seed))
        metrics_log.append(metrics)

    def run_extra_step(example):
        return run_step(*state, stack_examples([example]), jax.random.key(0))

    return TrainedNetwork(nnx.merge(graph, *state[:2]), run_extra_step, metrics_log)


@pytest.mark.parametrize(("preset", "minimum", "maximum"), [("lite", 0.3e6, 2.5e6), ("base", 8.2e6, 8.6e6)])
def test_preset_parameter_count_is_within_its_budget(preset, minimum, maximum):
    network = nnx.eval_shape(lambda: CameraNetwork(PRESETS[preset], 768, nnx.Rngs(0)))
    assert minimum < sum(leaf.size for leaf in jax.tree.leaves(nnx.state(network, nnx.Param))) < maximum


@pytest.mark.slow
def test_network_learns_to_forecast_one_scene(trained_network):
    network, _, metrics_log = trained_network
    assert metrics_log[-1]["loss"] < 0.3 * metrics_log[0]["loss"]
    example = AnalyticWorld().make_example()
    truth = get_first(example.supervision)
    arrays = jax.device_get(run_forecast(network, example))
    centres_m = TINY_CONFIG.grid.centres()
    occupied = arrays["occupancy"] >= 0.5
    for step in (0, 4):
        assert np.linalg.norm(centres_m[occupied[step]].mean(0) - centres_m[truth.occupancy[step]].mean(0)) < 1
    np.testing.assert_array_equal(arrays["token"] >= 0, occupied[0])
    np.testing.assert_allclose(arrays["displacement_m"][4][occupied[0]].mean(0), [3, 1], atol=0.5)
    np.testing.assert_allclose(arrays["past_displacement_m"][occupied[0]].mean(0), [-3, -1], atol=0.5)
    assert not arrays["displacement_m"][:, ~occupied[0]].any()
    assert arrays["obstacle"][truth.obstacle].mean() > 0.5 > 0.1 > arrays["obstacle"][truth.drivable].mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world_options", "frame"), [({}, 0), ({"movers": 0}, 15), ({"speed_mps": 0, "movers": 0}, 15)]
)
def test_outputs_are_finite_on_a_cold_start_without_movers_and_when_stationary(trained_network, world_options, frame):
    network, run_extra_step, _ = trained_network
    example = AnalyticWorld(**world_options).make_example(frame)
    outputs = run_extra_step(example), run_forecast(network, example)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(outputs))
