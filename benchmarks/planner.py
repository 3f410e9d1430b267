"""Plans a second at 1,000 rollouts of 56 steps, beside a leaner MPPI under `jax.jit`, and the time of a cost map."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Workload, print_table, time_candidates
from hyperframes_jax.datatypes.hyperframe import Hyperframe
from hyperframes_jax.geometry.grid import Grid, Horizon
from hyperframes_jax.planning.costs import cost_map
from hyperframes_jax.planning.robot import ROBOTS

ROLLOUTS, STEPS, STEP_S = 1000, 56, 0.05


def _make_street_hyperframe() -> Hyperframe:
    """The truth of a cut-in, on 240x200 cells."""
    from hyperframes_jax.experiments.closed_loop.episode import WorldTruth
    from hyperframes_jax.sim.scenarios import make_scenario

    world = make_scenario(3000, "cut-in").world
    return WorldTruth(world).make_hyperframe(world.ego.at(1.0)[:3], 1.0, Grid(), Horizon().times_s)


def _make_cost_map_workload(hyperframe: Hyperframe, robot: str) -> Workload:
    return lambda: cost_map(hyperframe, ROBOTS.get(robot)).cost.size


def _make_planner_workload(hyperframe: Hyperframe, robot: str) -> Workload:
    from hyperframes_jax.planning.planner import Planner

    costs, planner = cost_map(hyperframe, ROBOTS[robot]), Planner(ROBOTS[robot])
    return lambda: planner.plan(costs, ROBOTS[robot].max_speed_mps / 2).path


def _make_jax_mppi_workload(hyperframe: Hyperframe) -> Workload:
    """A car's sampling, motion, map lookups and mean, with no reference line, guides or safety check."""
    import jax
    import jax.numpy as jnp

    car = ROBOTS["car"]
    costs = cost_map(hyperframe, car)
    grid, layers = costs.grid, costs.get_layer_indices(np.arange(STEPS) * STEP_S)

    def advance_state(state: Any, control: Any) -> Any:
        x, y, yaw, speed, steering = state
        speed += jnp.clip(control[0] - speed, -car.max_braking_mps2 * STEP_S, car.max_acceleration_mps2 * STEP_S)
        steering += jnp.clip(control[1] - steering, -car.max_steering_radps * STEP_S, car.max_steering_radps * STEP_S)
        yaw += STEP_S * speed * jnp.tan(steering) / car.wheelbase_m
        cos, sin = jnp.cos(yaw), jnp.sin(yaw)
        x, y = x + STEP_S * speed * cos, y + STEP_S * speed * sin
        return (x, y, yaw, speed, steering), (x, y, cos, sin)

    @jax.jit
    def compute_plan(cost: Any, key: Any) -> Any:
        noise = jax.image.resize(jax.random.normal(key, (6, 2, ROLLOUTS)), (STEPS, 2, ROLLOUTS), "linear")
        controls, zeros = noise * np.array([[2], [0.05]]) + np.array([[7], [0]]), jnp.zeros(ROLLOUTS)
        _, (x, y, cos, sin) = jax.lax.scan(advance_state, (zeros, zeros, zeros, zeros + 7, zeros), controls)
        max_cost = 0.0
        for disc_offset_m in car.discs_m.tolist():
            u, v = (
                (p - o) / grid.cell_m - 0.5
                for p, o in zip((x + disc_offset_m * cos, y + disc_offset_m * sin), grid.origin_m, strict=True)
            )
            coordinates = [np.broadcast_to(layers[:, None], u.shape), u, v]
            max_cost = jnp.maximum(max_cost, jax.scipy.ndimage.map_coordinates(cost, coordinates, 1, "nearest"))
        return controls @ jax.nn.softmax(x[-1] - jnp.sum(max_cost, 0))

    cost, key = jnp.asarray(costs.cost), jax.random.key(0)
    return lambda: compute_plan(cost, key).block_until_ready()


def run_benchmark(clip: Path) -> None:
    """The clip is not used."""
    street = _make_street_hyperframe()
    planners = {f"Ours, {robot.drive}": partial(_make_planner_workload, street, name) for name, robot in ROBOTS.items()}
    results = time_candidates(
        planners | {"A leaner one under jax.jit, bicycle": partial(_make_jax_mppi_workload, street)},
        rounds=5,
        burst_length=40,
    )
    rows = [[name, result.median_ms, 1e3 / result.median_ms] for name, result in results.items()]
    print_table("Planner", ["", "ms", "Plans a second"], rows)
    results = time_candidates(
        {name: partial(_make_cost_map_workload, street, name) for name in ("point", "rover", "car")},
        rounds=5,
        burst_length=10,
    )
    print_table("Cost map, 9x240x200 cells", ["", "ms"], [[name, result.median_ms] for name, result in results.items()])


if __name__ == "__main__":
    run_benchmark(Path())
