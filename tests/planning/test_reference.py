"""Arrival at goals of any bearing, and the progress that plans report."""

from dataclasses import replace

import numpy as np
import pytest

from hyperframes_jax import Grid, Planner, Robot, Twist, cost_map
from hyperframes_jax.geometry.poses import make_planar_pose
from hyperframes_jax.planning.costs import Reason
from hyperframes_jax.planning.robot import ROBOTS
from tests.support.scenes import make_forecast

GRID = Grid((-4.0, -4.0), 0.2, (60, 40))
X, Y = np.moveaxis(GRID.centres(), -1, 0)
EMPTY_FORECAST = replace(make_forecast(0, (), GRID, wall_y=99), world_from_base=np.eye(4), timestamp_ns=0)
DIFFERENTIAL = Robot("differential", 0.8, 0.6, 1.5)
HOLONOMIC = replace(DIFFERENTIAL, drive="holonomic")
SLOW_ROBOT = Robot("differential", 0.5, 0.4, 0.15, max_turn_radps=0.3, max_acceleration_mps2=0.2)
FAST_ROBOT = replace(DIFFERENTIAL, max_speed_mps=8.0)
BICYCLE = Robot("bicycle", 0.8, 0.5, 1.5, centre_m=0.25, wheelbase_m=0.5)
CAMERA_VIEW_MASK = (X > 1.2) & (np.abs(Y) < 0.9 * X)


def drive_to_goal(robot, goal, known=EMPTY_FORECAST.known):
    """Replan at 5 Hz for up to 15 s, with `known` fixed in the base frame, and return the plans."""
    costs = cost_map(replace(EMPTY_FORECAST, known=1.0 * known), robot)
    planner = Planner(robot)
    pose = np.eye(4)
    twist = Twist()
    plans = []
    for step in range(75):
        plan = planner.plan(replace(costs, world_from_base=pose, timestamp_ns=step * 200_000_000), twist, goal)
        plans.append(plan)
        if plan.reason == Reason.ARRIVED:
            break
        pose = make_planar_pose(*plan.world_path[4, [0, 1, 3]])
        twist = Twist(*plan.twists[4])
    return plans


def plan_from_rest(robot, goal, **layers):
    return Planner(robot).plan(cost_map(replace(EMPTY_FORECAST, **layers), robot), 0, goal)


@pytest.mark.parametrize(
    "robot", [DIFFERENTIAL, HOLONOMIC, SLOW_ROBOT, FAST_ROBOT], ids=["differential", "holonomic", "slow", "fast"]
)
@pytest.mark.parametrize("goal", [(-1.2, 0), (0, -0.45), (-0.5, 0.9)])
def test_planner_rotates_to_goal_without_reporting_blocked(robot, goal):
    reasons = [plan.reason for plan in drive_to_goal(robot, goal)]
    assert reasons == [None] * (len(reasons) - 1) + [Reason.ARRIVED]


@pytest.mark.parametrize("robot", [DIFFERENTIAL, ROBOTS["quadruped"]], ids=["differential", "holonomic"])
@pytest.mark.parametrize("goal", [(-3, 0), (1.3, 0.75), (0, -2)])
def test_planner_faces_goal_before_crossing_blind_zone(robot, goal):
    plans = drive_to_goal(robot, goal, CAMERA_VIEW_MASK)
    positions = np.array([plan.world_path[0, :2] for plan in plans])
    offsets_m = positions @ (goal[1], -goal[0]) / np.hypot(*goal)
    assert plans[-1].reason == Reason.ARRIVED
    assert np.abs(offsets_m).max() < 0.3
    for plan in plans:
        assert (plan.twists[:, 0] >= 0).all()
        assert not plan.twists[:, 1].any()


def test_planner_follows_line_that_starts_behind_robot_or_ends_beside_it():
    for line in ([(0, 0), (-2, 0), (-2, 2)], [(-5, 2), (-1, 2)]):
        assert drive_to_goal(DIFFERENTIAL, line)[-1].reason == Reason.ARRIVED


def test_planner_does_not_rotate_footprint_into_walls():
    robot = replace(DIFFERENTIAL, length_m=2.0, margin_m=0.05)
    plan = plan_from_rest(robot, (-3, 0), obstacle=1.0 * (np.abs(Y) > 0.6))
    assert plan.reason == Reason.BLOCKED
    assert max(np.abs(robot.compute_outline(pose)[:, 1]).max() for pose in plan.path) < 0.6


def test_bicycle_makes_u_turn_or_reports_cannot_turn():
    assert drive_to_goal(BICYCLE, (-3, -0.5))[-1].reason == Reason.ARRIVED
    for goal, known in (((-3, 0), CAMERA_VIEW_MASK), ((-0.1, 0.5), EMPTY_FORECAST.known)):
        assert plan_from_rest(BICYCLE, goal, known=1.0 * known).reason == Reason.CANNOT_TURN


@pytest.mark.parametrize("robot", [*ROBOTS.values(), FAST_ROBOT])
def test_plan_reports_progress_and_is_blocked_without_it(robot):
    free_plan = plan_from_rest(robot, (50, 0))
    assert free_plan.reason is None
    assert free_plan.progress_m == pytest.approx(free_plan.path[-1, 0], abs=0.05)
    wall_x_m = robot.discs_m[-1] + robot.radius_m + robot.margin_m + 0.5
    blocked_plan = plan_from_rest(robot, (50, 0), obstacle=1.0 * (wall_x_m < X))
    assert blocked_plan.reason == Reason.BLOCKED
    assert blocked_plan.progress_m < 0.5 < free_plan.progress_m


def test_blocked_robot_stays_at_rest():
    plan = plan_from_rest(ROBOTS["rover"], (50, 0), obstacle=1.0 * (X > 1.1))
    assert plan.reason == Reason.BLOCKED
    assert not plan.twists.any()
