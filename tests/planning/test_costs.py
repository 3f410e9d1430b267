"""The cost map and its layers."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import distance_transform_edt, maximum_filter

from hyperframes_jax import Grid, cost_map
from hyperframes_jax.datatypes.hyperframe import Status
from hyperframes_jax.geometry.boxes import compute_footprint_distance
from hyperframes_jax.planning.cost_layers import compute_squared_distances, dilate_square
from hyperframes_jax.planning.costs import Reason
from hyperframes_jax.planning.robot import ROBOTS
from tests.support.scenes import Car, make_forecast

FREE_CELL = (60, 60)
GRID = Grid((-4.0, -8.0), 0.2, (120, 80))
X, Y = np.moveaxis(GRID.centres(), -1, 0)
EMPTY_FORECAST = make_forecast(0, (), GRID, wall_y=99)
ROVER = ROBOTS["rover"]
POST_MASK = np.hypot(X - 2, Y) < 0.3


def get_cost(costs, x, y, time_s=0.0):
    cell, _ = costs.grid.cells_of(np.array([x, y]))
    return costs.at(time_s)[*cell]


def is_enterable(costs, x, y, time_s=0.0):
    return get_cost(costs, x, y, time_s) < 0.5


def make_mover_forecast(position, velocity, half_size=(0.3, 0.3)):
    return make_forecast(0, [Car(position, velocity)], GRID, half_size=half_size, wall_y=99)


def test_cost_map_blocks_cell_only_while_mover_covers_it():
    costs = cost_map(make_forecast(0), margin_m=0)
    (i, j), _ = costs.grid.cells_of(np.array([14.1, 0]))
    assert costs.times_s[~costs.enterable[:, i, j]].tolist() == [0.75, 1, 1.25, 1.5]
    assert costs.cost.shape == (9, 240, 200)


@pytest.mark.parametrize(
    ("layer_name", "value", "expected_cost"),
    [("known", 0.2, 0.8), ("drivable", 0.5, 0.8), ("obstacle", 0.25, 4 / 7), ("obstacle", 3, 1)]
    + [
        (layer_name, value, 1)
        for layer_name in ("known", "drivable", "obstacle", "occupancy", "height_m")
        for value in (np.nan, np.inf, -np.inf)
    ],
)
def test_cost_map_blocks_cell_for_any_single_layer(layer_name, value, expected_cost):
    hyperframe = make_forecast(0)
    original_costs = cost_map(hyperframe, margin_m=0)
    layer = getattr(hyperframe, layer_name).copy()
    layer[..., *FREE_CELL] = value
    modified_costs = cost_map(replace(hyperframe, **{layer_name: layer}), margin_m=0)
    assert modified_costs.cost[:, *FREE_CELL] == pytest.approx(expected_cost)
    assert np.argwhere((original_costs.enterable != modified_costs.enterable).any(0)).tolist() == [list(FREE_CELL)]


@pytest.mark.parametrize(("layer_name", "expected_count"), [("obstacle", 13), ("occupancy", 13), ("known", 1)])
def test_cost_map_adds_margin_to_hazards_but_not_to_unknown_cells(layer_name, expected_count):
    hyperframe = make_forecast(0)
    layer = getattr(hyperframe, layer_name).copy()
    layer[..., *FREE_CELL] = 0.25
    is_changed = cost_map(hyperframe).enterable[0] != cost_map(replace(hyperframe, **{layer_name: layer})).enterable[0]
    assert is_changed.sum() == expected_count
    assert np.abs(np.argwhere(is_changed) - FREE_CELL).sum(1).max() <= 2


def test_cost_map_blocks_all_cells_if_forecast_is_stale_or_pose_is_not_finite():
    hyperframe = make_forecast(0)
    assert cost_map(hyperframe, now_ns=hyperframe.timestamp_ns + 400_000_000).enterable.any()
    for costs in (
        cost_map(hyperframe, now_ns=hyperframe.timestamp_ns + 600_000_000),
        cost_map(replace(hyperframe, status=Status.STALE)),
        cost_map(replace(hyperframe, world_from_base=np.full((4, 4), np.nan))),
    ):
        assert (costs.cost == 1).all()


def test_cost_map_imports_only_numpy(tmp_path):
    make_forecast(0).save(tmp_path / "frame.npz")
    script = (
        "import sys, hyperframes_jax as hf;"
        "assert hf.cost_map(hf.Hyperframe.load(sys.argv[1])).enterable.any();"
        "from hyperframes_jax.planning import maps, robot;"
        "maps.occupancy_grid(hf.cost_map(hf.Hyperframe.load(sys.argv[1]), robot.ROBOTS['car']));"
        "assert not {'jax', 'cv2', 'scipy', 'numba', 'yaml'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "frame.npz"], check=True)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.integers(1, 30), st.integers(1, 30), st.integers(1, 20))
def test_dilation_and_distance_transform_match_scipy(seed, row_count, column_count, radius):
    values = np.random.default_rng(seed).random((2, row_count, column_count))
    np.testing.assert_array_equal(dilate_square(values, radius), maximum_filter(values, 2 * radius + 1, axes=(1, 2)))
    expected = [distance_transform_edt(np.pad(layer >= 0.02, 1))[1:-1, 1:-1] ** 2 for layer in values]
    np.testing.assert_allclose(compute_squared_distances(values < 0.02, radius), np.minimum(expected, radius**2))


@pytest.mark.parametrize("robot", ROBOTS.values(), ids=ROBOTS)
def test_inflation_keeps_footprint_clear_if_all_discs_are_enterable(robot):
    rng = np.random.default_rng(0)
    obstacle_mask = rng.random(GRID.shape) < 0.001
    costs = cost_map(replace(EMPTY_FORECAST, obstacle=obstacle_mask * 1.0), robot)
    size_m = np.array([robot.length_m, robot.width_m])
    free_pose_count = 0
    for pose in rng.uniform((0, -5, -3), (16, 5, 3), (300, 3)):
        heading = np.array([np.cos(pose[2]), np.sin(pose[2])])
        if all(is_enterable(costs, *pose[:2] + disc_m * heading) for disc_m in robot.discs_m):
            free_pose_count += 1
            centre = np.r_[pose[:2] + robot.centre_m * heading, pose[2]]
            clearance_m = compute_footprint_distance(GRID.centres()[obstacle_mask], centre, size_m).min()
            assert clearance_m > robot.margin_m - 0.05
    assert 50 < free_pose_count < 300


@pytest.mark.parametrize(
    ("height_m", "rover_passes", "quadruped_passes", "point_passes"),
    [
        (0.2 * X, True, True, True),
        (0.4 * Y, False, True, True),
        (1.0 * X, False, False, False),
        (0.15 * (X > 8), False, True, True),
        (-1.0 * (X > 8), False, False, False),
    ],
)
def test_cost_map_blocks_slopes_and_steps_beyond_robot_limits(height_m, rover_passes, quadruped_passes, point_passes):
    for robot, expected in ((ROVER, rover_passes), (ROBOTS["quadruped"], quadruped_passes), (None, point_passes)):
        cost = get_cost(cost_map(replace(EMPTY_FORECAST, height_m=height_m), robot), 7.9, 0)
        assert cost > 0
        assert (cost < 0.5) == expected


def test_swept_occupancy_covers_times_between_horizons():
    hyperframe = make_mover_forecast((8, -6), (0, 16))
    costs = cost_map(hyperframe, ROVER)
    assert get_cost(cost_map(hyperframe), 8, 0, 0.375) == 0
    assert all(get_cost(costs, 8, -6 + 16 * time_s, time_s) == 1 for time_s in np.linspace(0, 0.8, 33))


def test_swept_occupancy_extends_beyond_last_horizon():
    hyperframe = make_mover_forecast((2, 0), (5, 0), half_size=(0.5, 0.5))
    costs = cost_map(hyperframe, ROVER)
    assert get_cost(costs, 2, 0, 1) == 0
    assert all(get_cost(costs, x, 0, 60) == 1 for x in (12, 14, 17))
    assert get_cost(cost_map(hyperframe), 7, 0, 60) == 1


def test_lateral_deviation_applies_only_at_walking_speed():
    for speed_mps, may_deviate in ((1.5, True), (5, False)):
        hyperframe = make_mover_forecast((4, 0), (speed_mps, 0))
        assert (get_cost(cost_map(hyperframe, ROVER), 4 + 2 * speed_mps, 2, 2) >= 0.5) == may_deviate
        assert is_enterable(cost_map(hyperframe, ROVER, stray_mps=0), 4 + 2 * speed_mps, 2, 2)


@pytest.mark.parametrize("robot", [None, ROVER])
def test_oncoming_mover_costs_more_than_receding_mover(robot):
    def compute_costs(speed_mps):
        hyperframe = make_mover_forecast((9, 0), (speed_mps, 0), half_size=(2, 1))
        return cost_map(replace(hyperframe, occupancy=0.6 * hyperframe.occupancy), robot)

    receding_costs = compute_costs(4)
    oncoming_costs = compute_costs(-4)
    for y in (0, 2):
        assert get_cost(oncoming_costs, 9, y) >= get_cost(receding_costs, 9, y)
    assert get_cost(receding_costs, 9, 2) + 0.1 < get_cost(oncoming_costs, 9, 2) < 0.5
    assert receding_costs.enterable[0].sum() == oncoming_costs.enterable[0].sum()


def test_mover_near_camera_also_blocks_nearer_cells():
    near_forecast = make_mover_forecast((8, 0), (0, 0))
    far_forecast = make_mover_forecast((16, 0), (0, 0))
    assert get_cost(cost_map(near_forecast, ROVER), 4, 0) == 1
    assert get_cost(cost_map(near_forecast), 4, 0) == 0
    assert get_cost(cost_map(far_forecast, ROVER), 12, 0) == 0


def test_blind_zone_is_presumed_free_only_at_start_and_without_observed_obstacles():
    def compute_costs(known, obstacle=0 * X):
        return cost_map(replace(EMPTY_FORECAST, known=known * 1.0, obstacle=obstacle * 1.0), ROVER)

    starting_costs = compute_costs(X > 3)
    assert starting_costs.starting
    assert all(is_enterable(starting_costs, x, 0) for x in (0, 1, 2, 3))
    assert get_cost(starting_costs, 1, 2) == 1
    assert get_cost(compute_costs((X > 3) | POST_MASK, POST_MASK), 2, 0) == 1
    for known in (X > 6, X > 99, (X < 1) | (X > 3)):
        costs = compute_costs(known)
        assert not costs.starting
        assert get_cost(costs, 2, 0) == 1


@pytest.mark.parametrize("known", [0.0, 0.05, 0.45])
@pytest.mark.parametrize("layer_name", ["obstacle", "drivable", "occupancy", "semantics"])
def test_blind_zone_keeps_hazard_evidence(layer_name, known):
    hyperframe = replace(EMPTY_FORECAST, known=np.where(POST_MASK, known, X > 3))
    hazard_layers = {
        "obstacle": 0.95 * POST_MASK,
        "drivable": 1.0 - POST_MASK,
        "occupancy": EMPTY_FORECAST.occupancy + 0.95 * POST_MASK,
        "semantics": 0.95 * POST_MASK[..., None],
    }
    assert is_enterable(cost_map(hyperframe, ROVER), 2, 0)
    costs = cost_map(replace(hyperframe, **{layer_name: hazard_layers[layer_name]}), ROVER)
    assert costs.starting
    assert is_enterable(costs, 0, 0)
    assert not is_enterable(costs, 2, 0)


def test_blind_zone_applies_caution_to_observations_but_not_to_priors():
    for known, expected in ((0.0, True), (0.1, False)):
        hyperframe = replace(EMPTY_FORECAST, known=np.where(POST_MASK, known, X > 3), obstacle=0.3 * POST_MASK)
        assert is_enterable(cost_map(hyperframe, ROVER), 2, 0) == expected
    teacher_output = replace(EMPTY_FORECAST, known=1.0 * (X > 3), drivable=1.0 * (X > 3))
    assert is_enterable(cost_map(teacher_output, ROVER), 2, 0)


@pytest.mark.parametrize("robot", [None, ROVER])
def test_semantic_objects_block_in_place_or_along_their_trajectory(robot):
    hyperframe = make_mover_forecast((10, -4), (0, 4), half_size=(0.4, 0.4))
    semantics = 0.5 * np.dstack([POST_MASK, hyperframe.occupancy[0]])
    occupancy = np.zeros_like(hyperframe.occupancy)
    occupancy[0] = 0.3 * hyperframe.occupancy[0]
    costs = cost_map(replace(hyperframe, occupancy=occupancy, semantics=semantics), robot)
    assert not costs.enterable[:, POST_MASK].any()
    assert is_enterable(costs, 2, 3)
    assert not is_enterable(costs, 10, -4)
    assert is_enterable(costs, 10, -4, 1)
    assert not is_enterable(costs, 10, 0, 1)
    assert cost_map(replace(hyperframe, semantics=semantics * np.nan), robot).fault == Reason.NOT_FINITE
