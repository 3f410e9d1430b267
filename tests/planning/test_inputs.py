"""World frames and malformed arguments in the cost map and the planner."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from hyperframes_jax import Grid, InputError, Planner, cost_map
from hyperframes_jax.geometry.poses import make_planar_pose, make_pose, transform_points
from hyperframes_jax.planning.maps import occupancy_grid, write_nav2_map
from hyperframes_jax.planning.robot import ROBOTS
from tests.support.scenes import START_NS, make_forecast

GRID = Grid((-4.0, -6.0), 0.2, (80, 60))
X, Y = np.moveaxis(GRID.centres(), -1, 0)
EMPTY_FORECAST = replace(make_forecast(0, (), GRID, wall_y=99), world_from_base=np.eye(4))
ROVER = ROBOTS["rover"]
parametrize_vertical_worlds = pytest.mark.parametrize(
    "angles_deg", [(0, 0, 180), (70, 5, 175), (-120, 40, 30), (30, 0, 58), (150, 0, 0)]
)


def make_world_pose(yaw_pitch_roll_deg):
    return make_pose(Rotation.from_euler("ZYX", yaw_pitch_roll_deg, degrees=True).as_matrix(), (5e5, -4e6, 30))


@parametrize_vertical_worlds
def test_plan_is_the_same_in_any_world_with_vertical_z(angles_deg):
    pose = make_world_pose(angles_deg)
    goal_xyz = transform_points(pose, np.array([4.0, 3, 0]))
    costs = cost_map(replace(EMPTY_FORECAST, world_from_base=pose), ROVER)
    expected_plan = Planner(ROVER).plan(cost_map(EMPTY_FORECAST, ROVER), 0, (4, 3))
    for goal in (goal_xyz, goal_xyz[:2]):
        plan = Planner(ROVER).plan(costs, 0, goal)
        np.testing.assert_allclose(plan.path, expected_plan.path, atol=0.02)
    dx, dy = plan.world_path[-1, :2] - plan.world_path[-2, :2]
    assert np.exp(1j * plan.world_path[-1, 3]) == pytest.approx(np.exp(1j * np.arctan2(dy, dx)), abs=1e-3)
    np.testing.assert_allclose(plan.world_poses[:, :3, 3], plan.world_path[:, :3], rtol=0, atol=1e-6)


@parametrize_vertical_worlds
def test_occupancy_grid_keeps_obstacles_in_any_world_with_vertical_z(angles_deg):
    pose = make_world_pose(angles_deg)
    post_mask = np.zeros(GRID.shape, bool)
    post_mask[10:70:7, 35:55:6] = True
    grid = occupancy_grid(cost_map(replace(EMPTY_FORECAST, world_from_base=pose, obstacle=1.0 * post_mask), margin_m=0))
    values = grid.data.reshape(grid.height, grid.width)
    for side, is_blocked in ((1, True), (-1, False)):
        points = transform_points(pose, np.c_[X[post_mask], side * Y[post_mask], 0 * X[post_mask]])[:, :2]
        for x, y in ((points - grid.position[:2]) / grid.resolution).astype(int):
            assert (values[y - 1 : y + 2, x - 1 : x + 2] == 100).any() == is_blocked


@pytest.mark.parametrize("angles_deg", [(0, 0, -90), (90, -90, 0), (20, 70, 0)], ids=["y_up", "optical", "steep"])
def test_world_without_vertical_z_needs_3d_goal_and_base_frame_map(angles_deg, tmp_path):
    pose = make_world_pose(angles_deg)
    goal = transform_points(pose, np.array([4.0, 3, 0]))
    costs = cost_map(replace(EMPTY_FORECAST, world_from_base=pose), ROVER)
    plan = Planner(ROVER).plan(costs, 0, goal)
    assert np.linalg.norm(plan.world_path[-1, :3] - goal) < 2
    assert abs(plan.world_path[-1, 3] - plan.world_path[0, 3]) > 0.4
    with pytest.raises(InputError, match="give the goal as x, y and z"):
        Planner(ROVER).plan(costs, 0, goal[:2])
    with pytest.raises(InputError, match='frame="base"'):
        write_nav2_map(costs, tmp_path / "map")
    assert write_nav2_map(costs, tmp_path / "map", frame="base").exists()


def test_robot_argument_accepts_name_or_file(tmp_path):
    path = tmp_path / "robot.yaml"
    path.write_text("drive: differential\nlength_m: 1\nwidth_m: 1\nmax_speed_mps: 1")
    np.testing.assert_array_equal(cost_map(EMPTY_FORECAST, "rover").cost, cost_map(EMPTY_FORECAST, ROVER).cost)
    assert Planner(path).plan(cost_map(EMPTY_FORECAST, str(path)), 0).reason is None
    for robot in ("rovr", {"drive": "differential"}, 0.5):
        with pytest.raises(InputError, match="car, rover, quadruped"):
            cost_map(EMPTY_FORECAST, robot)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"costs": EMPTY_FORECAST}, "not a Hyperframe"),
        ({"world_from_base": np.eye(4)[:3]}, "append the row"),
        ({"world_from_base": (1, 2, 0.5)}, "4x4"),
        ({"world_from_base": make_planar_pose(1, 2, 0).T}, "transposed"),
        ({"world_from_base": np.diag([1.0, -1, 1, 1])}, "left-handed"),
        ({"world_from_base": np.diag([1.0, -1, -1, 1])}, "tilted"),
        *(({"velocity": velocity}, "velocity must be") for velocity in ("fast", None, (), np.zeros(6), np.eye(2))),
        *(({"goal": goal}, "goal") for goal in ("north", [(1, 2), (3,)], np.eye(4))),
        ({"speed_mps": "1"}, "speed_mps"),
    ],
)
def test_plan_refuses_malformed_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        Planner(ROVER).plan(**{"costs": cost_map(EMPTY_FORECAST, ROVER), "velocity": 0} | arguments)


@pytest.mark.parametrize(
    ("now_ns", "message"),
    [
        (np.nan, "integer"),
        (np.inf, "integer"),
        (12.5, "seconds"),
        (START_NS / 1e9, "is in seconds"),
        (START_NS // 10**6, "is in milliseconds"),
        (START_NS // 10**3, "is in microseconds"),
    ],
)
def test_now_ns_must_be_nanoseconds(now_ns, message):
    with pytest.raises(InputError, match=message):
        cost_map(EMPTY_FORECAST, now_ns=now_ns)
    with pytest.raises(InputError, match=message):
        Planner(ROVER).plan(cost_map(EMPTY_FORECAST, ROVER), 0, now_ns=now_ns)


def test_age_check_accepts_inexact_floats_and_cannot_be_disabled_by_nan_or_microseconds():
    assert cost_map(replace(EMPTY_FORECAST, timestamp_ns=0), now_ns=1e9 / 30).fault is None
    with pytest.raises(InputError, match="max_age_s"):
        cost_map(EMPTY_FORECAST, now_ns=0, max_age_s=np.nan)
    planner = Planner(ROVER)
    costs = cost_map(EMPTY_FORECAST, ROVER)
    planner.plan(replace(costs, timestamp_ns=START_NS // 1000), 0)
    with pytest.raises(InputError, match="microseconds"):
        planner.plan(replace(costs, timestamp_ns=START_NS // 1000 + 200_000), 0)
