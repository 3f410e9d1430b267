"""The planner's limits, obstacle avoidance and braking."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hyperframes_jax import Grid, InputError, cost_map
from hyperframes_jax.datatypes.hyperframe import Status
from hyperframes_jax.geometry.boxes import compute_footprint_distance
from hyperframes_jax.geometry.poses import make_planar_pose, transform_points
from hyperframes_jax.planning.costs import Reason
from hyperframes_jax.planning.planner import Planner, PlannerSettings, Twist
from hyperframes_jax.planning.robot import ROBOTS
from tests.support.scenes import Car, make_forecast

GRID = Grid((-8.0, -12.0), 0.4, (100, 60))
EMPTY_FORECAST = replace(make_forecast(0, (), GRID, wall_y=99), world_from_base=np.eye(4), timestamp_ns=0)
CAR = ROBOTS["car"]
ROVER = ROBOTS["rover"]
STEP_S = 0.05
parametrize_robots = pytest.mark.parametrize("robot", ROBOTS.values(), ids=ROBOTS)


def run_closed_loop(robot, duration_s, goal=None, initial_mps=0.0, cruise_mps=None, stale_from_s=99, **layer_functions):
    """Replan at 5 Hz, and return the poses and the last plan. `layer_functions` map world x and y to layers."""
    planner = Planner(robot)
    twist = Twist(initial_mps)
    poses = [np.zeros(3)]
    for step in range(round(duration_s * 5)):
        pose = make_planar_pose(*poses[-1])
        x, y = np.moveaxis(GRID.centres() @ pose[:2, :2].T + pose[:2, 3], -1, 0)
        layers = {name: function(x, y).astype(np.float32) for name, function in layer_functions.items()}
        status = Status.STALE if step / 5 >= stale_from_s else Status.READY
        hyperframe = replace(
            EMPTY_FORECAST, world_from_base=pose, timestamp_ns=step * 200_000_000, status=status, **layers
        )
        plan = planner.plan(cost_map(hyperframe, robot), twist, goal, speed_mps=cruise_mps)
        poses += list(plan.world_path[1:5, [0, 1, 3]])
        twist = Twist(*plan.twists[4])
    return np.array(poses), plan


@parametrize_robots
@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.floats(-1, 1), st.floats(-np.pi, np.pi), st.floats(0, 30), st.booleans())
def test_plan_respects_limits_and_path_matches_twists(robot, speed_fraction, bearing, goal_distance_m, is_stale):
    speed_mps = speed_fraction * (robot.max_speed_mps if speed_fraction > 0 else robot.max_reverse_mps)
    costs = cost_map(replace(EMPTY_FORECAST, status=Status.STALE if is_stale else Status.READY), robot)
    plan = Planner(robot).plan(costs, speed_mps, goal_distance_m * np.array([np.cos(bearing), np.sin(bearing)]))
    forward, left, yaw_rate, steering = plan.twists.T
    derivatives = np.diff(plan.twists, axis=0) / STEP_S
    tolerance = 1 + 1e-3
    assert forward.min() >= -robot.max_reverse_mps * tolerance
    assert forward.max() <= robot.max_speed_mps * tolerance
    assert np.abs(left).max() <= robot.max_sideways_mps * tolerance * (robot.drive == "holonomic")
    assert np.hypot(*derivatives[:, :2].T).max() <= robot.max_braking_mps2 * tolerance
    assert np.diff(np.hypot(forward, left)).max() / STEP_S <= robot.max_acceleration_mps2 * tolerance
    assert np.abs(yaw_rate).max() <= robot.max_turn_radps * tolerance
    assert np.abs(yaw_rate * forward).max() <= robot.max_lateral_mps2 * tolerance
    if robot.drive == "bicycle":
        assert np.abs(steering).max() <= robot.max_steering_rad * tolerance
        assert np.abs(derivatives[:, 3]).max() <= robot.max_steering_radps * tolerance
        np.testing.assert_allclose(yaw_rate, forward * np.tan(steering) / robot.wheelbase_m, atol=1e-4)
    else:
        assert np.abs(derivatives[:, 2]).max() <= robot.max_turn_radps2 * tolerance
    yaw = np.cumsum(yaw_rate[1:]) * STEP_S
    position = np.cumsum((forward + 1j * left)[1:] * np.exp(1j * yaw)) * STEP_S
    np.testing.assert_allclose(plan.path[1:], np.c_[position.real, position.imag, yaw], atol=1e-3)


@parametrize_robots
def test_planner_avoids_obstacle_and_stops_at_goal(robot):
    goal_x_m = 26 if robot is CAR else 6
    size_m = np.full(2, 1.6 if robot is CAR else 0.8)
    centre = np.array([goal_x_m / 2, 0.1, 0])

    def is_obstacle(x, y):
        return compute_footprint_distance(np.stack([x, y], -1), centre, size_m) == 0

    poses, plan = run_closed_loop(robot, 10, (goal_x_m, 0), cruise_mps=5, obstacle=is_obstacle)
    assert min(compute_footprint_distance(robot.compute_outline(pose), centre, size_m).min() for pose in poses) > 0
    assert compute_footprint_distance(poses[:, :2], centre, size_m).min() > robot.width_m / 2
    assert plan.reason == Reason.ARRIVED
    assert np.hypot(*(poses[-1, :2] - (goal_x_m, 0))) < 0.5


def test_car_reverses_to_goal_behind_it():
    poses, _ = run_closed_loop(CAR, 5, (-6, 0))
    assert abs(poses[-1, 0] + 6) < 0.5
    assert np.abs(poses[:, 2]).max() < 0.2


def test_rover_rotates_in_place_to_goal_beside_it():
    poses, _ = run_closed_loop(ROVER, 5, (0, 3))
    assert np.hypot(*(poses[-1, :2] - (0, 3))) < 0.5
    assert np.abs(poses[:, 0]).max() < 1


@parametrize_robots
def test_planner_crosses_blind_zone_and_then_stays_on_known_ground(robot):
    known_start_m, known_end_m = (7, 20) if robot is CAR else (2.5, 7)
    poses, plan = run_closed_loop(robot, 8, (50, 0), known=lambda x, y: (x > known_start_m) & (x < known_end_m))
    front_m = max(robot.compute_outline(pose)[:, 0].max() for pose in poses)
    assert known_end_m - 3 < front_m < known_end_m
    assert abs(plan.command.forward_mps) < 0.3
    poses, _ = run_closed_loop(robot, 1, (50, 0), known=lambda x, y: x > 14)
    assert np.abs(poses[:, :2]).max() < 0.5


@pytest.mark.parametrize("braking_mps2", [1.0, 5.0])
@pytest.mark.parametrize("stale_from_s", [1, 3, 5])
def test_planner_stops_on_known_ground_when_forecast_becomes_stale(braking_mps2, stale_from_s):
    robot = replace(CAR, max_braking_mps2=braking_mps2)
    poses, plan = run_closed_loop(robot, 12, initial_mps=5, stale_from_s=stale_from_s, known=lambda x, y: x < 30)
    assert plan.reason == Reason.STALE
    assert plan.command.forward_mps == 0
    assert 5 < robot.compute_outline(poses[-1])[:, 0].max() < 30


def test_planner_yields_to_mover_that_crosses_between_horizons():
    """At 24 m/s, the mover is 3 m to either side of the line at 1.5 s and 1.75 s."""
    mover = Car((3.2, -39), (0, 24))
    hyperframe = make_forecast(0, [mover], Grid((-4.0, -42.0), 0.4, (40, 210)), half_size=(0.4, 0.4), wall_y=99)
    plan = Planner(ROVER).plan(cost_map(hyperframe, ROVER), 2.0)
    assert plan.reason is None
    assert abs(np.interp(1.625, plan.times_s, plan.path[:, 0]) - 3.2) > 0.8


def test_planner_drives_through_cells_that_mover_will_have_left():
    hyperframe = make_forecast(0, [Car((12, 0), (8, 0))], GRID, wall_y=99)
    plan = Planner(CAR).plan(cost_map(hyperframe, CAR), 6.0, speed_mps=6)
    assert plan.path[-1, 0] > 14
    assert np.abs(plan.path[:, 1]).max() < 0.5


def test_plan_starts_at_current_pose_with_large_world_coordinates():
    map_pose = make_planar_pose(5e5, 4e6, 2.0)
    current_pose = map_pose @ make_planar_pose(1, 0, 0)
    costs = cost_map(replace(EMPTY_FORECAST, world_from_base=map_pose), CAR)
    line = transform_points(map_pose, np.array([[0, 2, 0], [60, 2, 0]]))
    for goal in (line, line[:, :2]):
        plan = Planner(CAR).plan(costs, 5, goal, world_from_base=current_pose, now_ns=2e8, speed_mps=5)
        np.testing.assert_allclose(plan.path[0], (1, 0, 0), atol=1e-6)
        assert abs(plan.path[-1, 1] - 2) < 0.5


@pytest.mark.parametrize(
    ("forecast_changes", "arguments", "expected_reason"),
    [
        ({"status": Status.STALE}, {}, Reason.STALE),
        ({}, {"now_ns": 600_000_000}, Reason.STALE),
        ({"occupancy": EMPTY_FORECAST.occupancy + np.nan}, {}, Reason.NOT_FINITE),
        ({"world_from_base": np.full((4, 4), np.nan)}, {}, Reason.NOT_FINITE),
        ({}, {"world_from_base": np.full((4, 4), np.nan)}, Reason.LOST),
        ({}, {"velocity": np.nan}, Reason.LOST),
        ({"obstacle": (GRID.centres()[..., 0] > 6).astype(np.float32)}, {}, Reason.NO_SAFE_PATH),
        ({"known": 0 * EMPTY_FORECAST.known}, {}, Reason.NO_SAFE_PATH),
    ],
)
def test_planner_brakes_at_its_limit_and_reports_reason(forecast_changes, arguments, expected_reason):
    planner = Planner(CAR)
    planner.plan(cost_map(EMPTY_FORECAST, CAR), 8.0, (50, 0), speed_mps=8)
    costs = cost_map(replace(EMPTY_FORECAST, **forecast_changes), CAR)
    plan = planner.plan(costs, **{"velocity": 8.0, "goal": (50, 0)} | arguments)
    assert plan.reason == expected_reason
    assert np.isfinite(plan.path).all()
    assert np.isfinite(plan.twists).all()
    assert plan.command.forward_mps == pytest.approx(7.75, abs=0.02)
    assert plan.twists[-1, 0] == 0


def test_planner_leaves_margin_that_robot_starts_in():
    poses, _ = run_closed_loop(ROVER, 2, (9, 0), obstacle=lambda x, y: (np.abs(x) < 0.5) & (y > 0.4) & (y < 1))
    assert poses[-1, 0] > 1.5
    assert poses[poses[:, 0] < 0.5, 1].max() < 0.05


def test_planner_refuses_invalid_cost_map_goal_and_settings():
    with pytest.raises(InputError, match="not inflated"):
        Planner(CAR).plan(cost_map(EMPTY_FORECAST), 0)
    for goal in ((np.nan, 0), (1, 2, 3, 4), []):
        with pytest.raises(InputError, match="goal"):
            Planner(CAR).plan(cost_map(EMPTY_FORECAST, CAR), 0, goal)
    with pytest.raises(InputError, match="rollouts"):
        PlannerSettings(rollouts=10**9)
    with pytest.raises(InputError, match="set step_s below"):
        Planner(replace(ROVER, max_speed_mps=50))
