"""Plan a path over a cost map with MPPI (Williams et al., 2017), or brake and give the reason."""

import math
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from hyperframes_jax.core.errors import InputError, require_within
from hyperframes_jax.core.timestamps import TimestampChecker
from hyperframes_jax.geometry.poses import Pose, compute_yaw, invert_pose, make_planar_pose, transform_points
from hyperframes_jax.planning.costs import CostMap, Reason
from hyperframes_jax.planning.inputs import (
    MAX_MAGNITUDE,
    MIN_VERTICAL_COSINE,
    check_now_ns,
    check_pose,
    compute_world_yaw,
    to_float_array,
)
from hyperframes_jax.planning.mppi import (
    GUIDE_OFFSETS,
    NO_GUIDES,
    NO_PATH,
    TEMPERATURE,
    Controls,
    MppiOptimiser,
    make_motion_limits,
)
from hyperframes_jax.planning.reference import (
    MIN_PROGRESS_M,
    MIN_PROGRESS_RAD,
    compute_goal_distance,
    compute_remaining_segments,
    compute_target_bearing,
    convert_goal_to_base,
    is_stalled,
    make_reference_line,
)
from hyperframes_jax.planning.robot import Robot, load_robot
from hyperframes_jax.planning.rollouts import (
    DISTANCE_TO_END,
    FORWARD,
    HEADING_TOLERANCE_RAD,
    LEFT,
    ROTATION,
    STARTING_HEADING_TOLERANCE_RAD,
    CostWeights,
    MotionLimits,
    PlanningProblem,
    simulate_rollouts,
)

POINT_GOAL_REFERENCE_FACTOR = 0.25
"""Without a reference line, the cost of deviating from the straight line to the goal is scaled by this."""
STARTING_HEADING_FACTOR = 5.0
"""The blind zone is crossed along the robot's heading, so facing the target comes before approaching it."""
BICYCLE_ACCELERATION_HORIZONS = 2
"""A bicycle's attainable speed is the one after this many horizons. With 1, a car creeps too fast towards an edge."""
MIN_STEERING_ESTIMATE_MPS = 0.3
"""Above this speed, a steering angle that is not measured is estimated from the yaw rate."""
SWERVE_OFFSET_COUNT = 5
"""Emergency braking tries this many of `GUIDE_OFFSETS`."""


class Twist(NamedTuple):
    """A velocity in the robot's own frame."""

    forward_mps: float = 0.0
    left_mps: float = 0.0
    turn_radps: float = 0.0
    """The yaw rate."""
    steering_rad: float | None = None
    """For a bicycle drive. If None, it is estimated from the yaw rate, or at rest from the previous plan."""


@dataclass(frozen=True, eq=False)
class Plan:
    """A path and its velocities. Row 0 of each array is the robot at `timestamp_ns`."""

    timestamp_ns: int
    times_s: Float[np.ndarray, " steps"]
    path: Float[np.ndarray, "steps 3"]
    """x, y and yaw in the cost map's base frame."""
    twists: Float[np.ndarray, "steps 4"]
    """The fields of `Twist`, each constant over the step that ends at its row."""
    world_from_base: Pose
    """The pose of the cost map."""
    reason: Reason | None
    """Why the robot brakes or makes no progress; None if it drives."""
    progress_m: float = 0.0
    """How much nearer to the goal the path ends than it starts, along the reference line. Negative if farther."""

    @property
    def command(self) -> Twist:
        """The velocity to send to the drive now."""
        return Twist(*self.twists[1].tolist())

    @property
    def world_path(self) -> Float[np.ndarray, "steps 4"]:
        """x, y, z and yaw in the world. Yaw is right-handed about the world's z axis, or its y axis if that is up."""
        points = transform_points(self.world_from_base, self.path * (1, 1, 0))
        return np.c_[points, compute_world_yaw(self.world_from_base, self.path[:, 2])]

    @property
    def world_poses(self) -> Float[np.ndarray, "steps 4 4"]:
        """The robot's `world_from_base` at each row."""
        return self.world_from_base @ make_planar_pose(*self.path.T)


@dataclass(frozen=True)
class PlannerSettings:
    """The sampling budget, horizon and cost weights of a `Planner`."""

    rollouts: int = 1000
    """The number of sampled control sequences per iteration."""
    steps: int = 56
    """The number of steps of `step_s` in a plan."""
    step_s: float = 0.05
    iterations: int = 1
    """The number of MPPI iterations per plan. More help a planner that is called only a few times a second."""
    max_age_s: float = 0.5
    """An older cost map is stale. This is also how long a plan may be followed before braking must begin."""
    goal_tolerance_m: float = 0.3
    weights: CostWeights = CostWeights()  # noqa: RUF009
    seed: int = 0

    def __post_init__(self) -> None:
        ranges = {"rollouts": (200, 20_000), "steps": (8, 400), "step_s": (0.005, 0.2), "iterations": (1, 100)}
        require_within(vars(self), ranges | {"max_age_s": (0, self.steps * self.step_s / 2)})


class Planner:
    """An MPPI planner. Call `plan` with each new cost map, or more often. Each plan starts from the previous one."""

    def __init__(self, robot: Robot | str | Path, settings: PlannerSettings | None = None) -> None:
        """`robot` is a `Robot`, a robot file, or `car`, `rover` or `quadruped`."""
        self.robot = load_robot(robot)
        if not isinstance(settings, PlannerSettings | None):
            raise InputError(f"settings must be a PlannerSettings, not a {type(settings).__name__}")
        self.settings = settings or PlannerSettings()
        max_step_s = 2 * (self.robot.radius_m + self.robot.margin_m) / self.robot.max_speed_mps
        if max_step_s < self.settings.step_s:
            raise InputError(
                f"at max_speed_mps {self.robot.max_speed_mps}, the robot could pass through an obstacle in one step; "
                f"set step_s below {max_step_s:.3f}"
            )
        self._times_s = np.arange(self.settings.steps + 1) * self.settings.step_s
        self.reset()

    def reset(self) -> None:
        """Discard the previous plan and timestamp, and reseed the sampler."""
        settings = self.settings
        self._optimiser = MppiOptimiser(
            self.robot, settings.steps, settings.rollouts, settings.iterations, settings.seed
        )
        self._previous_plan: Plan | None = None
        self._timestamp_checker = TimestampChecker("the cost map's timestamp_ns")

    def plan(
        self,
        costs: CostMap,
        velocity: Twist | ArrayLike,
        goal: ArrayLike | None = None,
        *,
        world_from_base: Pose | None = None,
        now_ns: int | None = None,
        speed_mps: float | None = None,
    ) -> Plan:
        """Return the cheapest safe plan, or else a braking plan with its `reason`.

        Args:
            costs: The result of `cost_map(hyperframe, robot)`.
            velocity: The robot's current velocity: a `Twist`, or its first fields.
            goal: A point, or a reference line of points, as x and y (and z) in the world. None is straight ahead.
                z is required in a world whose z axis is not vertical.
            world_from_base: The robot's current pose, if it has moved since the cost map's image.
            now_ns: The current time, on the clock that stamps the images. By default the cost map's time.
            speed_mps: The cruising speed, if below the robot's limit.
        """
        self._check_inputs(costs, speed_mps)
        now_ns = costs.timestamp_ns if now_ns is None else check_now_ns(now_ns, costs.timestamp_ns)
        age_s = (now_ns - costs.timestamp_ns) / 1e9
        cruise_mps = min(speed_mps or math.inf, self.robot.max_speed_mps)
        limits = make_motion_limits(self.robot, self.settings.step_s, cruise_mps)
        start, is_lost = self._estimate_start_state(costs, velocity, world_from_base, now_ns)
        problem = self._make_problem(costs, goal, start, limits, age_s)
        goal_distance_m = problem.line[0, DISTANCE_TO_END] + math.dist(start[:2], problem.line[0, :2])
        weights = self._adapt_weights(limits, problem, goal_distance_m)
        if costs.starting:
            limits, weights, problem = _restrict_to_blind_zone(limits, weights, problem)

        reason = self._find_stop_reason(costs, age_s, is_lost, goal_distance_m)
        controls = None
        if reason is None:
            initial_controls = self._shift_previous_controls(start, now_ns)
            controls = self._optimiser.optimise_controls(limits, weights, problem, initial_controls)

        if controls is None:
            controls = self._compute_braking_controls(limits, problem, costs, may_swerve=reason is None)
            plan = self._make_plan(limits, problem, controls, costs, now_ns, reason or Reason.NO_SAFE_PATH)
        else:
            plan = self._make_plan(limits, problem, controls, costs, now_ns, None)
            if is_stalled(limits, problem, plan.path, plan.progress_m):
                plan = replace(plan, reason=_get_stall_reason(limits, problem))
                plan = self._replace_stalled_plan(limits, problem, controls, costs, plan)
        self._previous_plan = plan
        return plan

    def _check_inputs(self, costs: CostMap, speed_mps: float | None) -> None:
        if not isinstance(costs, CostMap):
            raise InputError(f"costs must be the result of cost_map(hyperframe, robot), not a {type(costs).__name__}")
        if costs.radius_m < self.robot.radius_m - 1e-6 and not costs.fault:
            raise InputError("the cost map is not inflated for this robot; make it with cost_map(hyperframe, robot)")
        if speed_mps is not None and not (isinstance(speed_mps, Real) and speed_mps > 0):
            raise InputError(f"speed_mps must be above 0, not {speed_mps!r}")
        self._timestamp_checker.check(round(costs.timestamp_ns))

    def _estimate_start_state(
        self, costs: CostMap, velocity: Twist | ArrayLike, world_from_base: Pose | None, now_ns: int
    ) -> tuple[Float[np.ndarray, "8"], bool]:
        """Return `PlanningProblem.start`, and whether a non-finite value was replaced from the previous plan."""
        robot = self.robot
        twist = _to_twist(velocity)
        planned_twist, planned_change = self._get_planned_twist(now_ns)
        planned_forward, planned_left, planned_yaw_rate, planned_steering = planned_twist
        if robot.drive == "bicycle":
            rotation = _estimate_steering(robot, twist, planned_steering)
            planned_rotation = planned_steering
        else:
            rotation = twist.turn_radps
            planned_rotation = planned_yaw_rate
        pose = np.eye(4) if world_from_base is None else _compute_relative_pose(costs, world_from_base)
        measured = np.array([*pose[:2, 3], compute_yaw(pose), twist.forward_mps, twist.left_mps, rotation], float)
        is_valid = np.abs(measured) < MAX_MAGNITUDE
        start = np.where(is_valid, measured, (0, 0, 0, planned_forward, planned_left, planned_rotation))
        start[LEFT] *= robot.drive == "holonomic"
        forward_effort = planned_change[0] / robot.max_braking_mps2
        lateral_effort = (planned_forward * planned_yaw_rate + planned_change[1]) / robot.max_lateral_mps2
        return np.concatenate([start, (forward_effort, lateral_effort)]), not is_valid.all()

    def _get_planned_twist(self, now_ns: int) -> tuple[Float[np.ndarray, "4"], Float[np.ndarray, "4"]]:
        """Return the previous plan's twist at `now_ns` and its change per second, or zeros before the first plan."""
        previous = self._previous_plan
        if previous is None:
            return np.zeros(4), np.zeros(4)
        step_s = self.settings.step_s
        row = min(max(round((now_ns - previous.timestamp_ns) / 1e9 / step_s), 1), self.settings.steps)
        return previous.twists[row], (previous.twists[row] - previous.twists[row - 1]) / step_s

    def _make_problem(
        self, costs: CostMap, goal: ArrayLike | None, start: np.ndarray, limits: MotionLimits, age_s: float
    ) -> PlanningProblem:
        beyond_horizon_m = 10 + 2 * self.robot.max_speed_mps * self._times_s[-1]
        points = convert_goal_to_base(goal, costs.world_from_base, start, beyond_horizon_m)
        line, is_point_goal = make_reference_line(points, start, limits, costs, self.settings.goal_tolerance_m)
        return PlanningProblem(
            cost=np.ascontiguousarray(costs.cost, np.float32),
            layer_indices=costs.get_layer_indices(age_s + self._times_s),
            origin_x=float(costs.grid.origin_m[0]),
            origin_y=float(costs.grid.origin_m[1]),
            cell_m=float(costs.grid.cell_m),
            discs_m=self.robot.discs_m,
            line=line,
            start=start,
            cruise_mps=limits.forward_mps,
            reaction_steps=int(self.settings.max_age_s / self.settings.step_s),
            target_bearing=compute_target_bearing(line, start),
            offset_weight=float(is_point_goal),
        )

    def _adapt_weights(self, limits: MotionLimits, problem: PlanningProblem, goal_distance_m: float) -> CostWeights:
        """Value progress at the attainable speed, or a fast robot would gain too little from starting."""
        weights = self.settings.weights
        acceleration_s = self._times_s[-1] * (BICYCLE_ACCELERATION_HORIZONS if limits.wheelbase_m else 1)
        accelerated_mps = abs(problem.start[FORWARD]) + limits.acceleration_mps2 * acceleration_s
        stoppable_mps = math.sqrt(2 * limits.braking_mps2 * max(goal_distance_m, MIN_PROGRESS_M))
        progress_scale = float(limits.forward_mps / min(limits.forward_mps, accelerated_mps, stoppable_mps))
        reference_scale = POINT_GOAL_REFERENCE_FACTOR if problem.offset_weight else 1.0
        return weights._replace(
            progress=weights.progress * progress_scale, reference=weights.reference * reference_scale
        )

    def _find_stop_reason(self, costs: CostMap, age_s: float, is_lost: bool, goal_distance_m: float) -> Reason | None:
        """Return the first reason to brake without optimising, if there is one."""
        if costs.fault:
            return costs.fault
        if abs(age_s) > self.settings.max_age_s:
            return Reason.STALE
        if not np.isfinite(costs.cost.max()):
            return Reason.NOT_FINITE
        if is_lost:
            return Reason.LOST
        if goal_distance_m < self.settings.goal_tolerance_m:
            return Reason.ARRIVED
        return None

    def _shift_previous_controls(self, start: np.ndarray, now_ns: int) -> Controls:
        """Return the warm start: the previous plan from `now_ns` on, or else the current velocity at every step."""
        previous = self._previous_plan
        if previous is None:
            return np.tile(start[FORWARD : ROTATION + 1], (self.settings.steps, 1))
        times_s = self._times_s[1:] + (now_ns - previous.timestamp_ns) / 1e9
        forward, left, yaw_rate, steering = previous.twists.T
        rotation = steering if self.robot.drive == "bicycle" else yaw_rate
        return np.stack([np.interp(times_s, previous.times_s, values) for values in (forward, left, rotation)], -1)

    def _compute_braking_controls(
        self, limits: MotionLimits, problem: PlanningProblem, costs: CostMap, may_swerve: bool
    ) -> Controls:
        """Brake as hard as possible along the previous path, or with `may_swerve` beside it if that costs less."""
        line = compute_remaining_segments(self._select_braking_path(problem.start, costs), problem.start[:2])
        offsets_m = GUIDE_OFFSETS[: SWERVE_OFFSET_COUNT if may_swerve else 1] * self.robot.radius_m
        guides = np.outer(offsets_m, (0, 1, 0))  # Speed 0, without smoothing.
        controls = np.zeros((self.settings.steps, 3, len(guides)), np.float32)
        totals = simulate_rollouts(
            limits, self.settings.weights, problem._replace(line=line), guides, controls, NO_PATH
        )
        return controls[..., totals.argmin()]

    def _select_braking_path(self, start: np.ndarray, costs: CostMap) -> Float[np.ndarray, "n 2"]:
        """Return the previous path if it has a length and the robot is on it, or else the direction of travel."""
        x, y, yaw, forward = start[:4]
        if self._previous_plan is not None:
            points = transform_points(invert_pose(costs.world_from_base), self._previous_plan.world_path[:, :3])[:, :2]
            if np.ptp(points, axis=0).max() > 0.1 and np.hypot(*(points - (x, y)).T).min() < self.robot.radius_m:
                return points
        return start[:2] + np.outer([0, math.copysign(1, forward)], [math.cos(yaw), math.sin(yaw)])

    def _replace_stalled_plan(
        self, limits: MotionLimits, problem: PlanningProblem, controls: Controls, costs: CostMap, plan: Plan
    ) -> Plan:
        """Brake in place of a `plan` that makes no progress, unless it manoeuvres or braking has a higher map cost."""
        extent_x_m, extent_y_m, extent_rad = np.ptp(plan.path, axis=0)
        if math.hypot(extent_x_m, extent_y_m) >= MIN_PROGRESS_M or extent_rad >= MIN_PROGRESS_RAD:
            return plan
        braking_controls = self._compute_braking_controls(limits, problem, costs, may_swerve=False)
        map_only_weights = CostWeights(self.settings.weights.occupancy, *[0.0] * (len(CostWeights._fields) - 1))
        candidates = np.stack([controls, braking_controls], -1)
        plan_cost, braking_cost = simulate_rollouts(limits, map_only_weights, problem, NO_GUIDES, candidates, NO_PATH)
        if braking_cost > plan_cost + TEMPERATURE:
            return plan
        return self._make_plan(limits, problem, braking_controls, costs, plan.timestamp_ns, plan.reason)

    def _make_plan(
        self,
        limits: MotionLimits,
        problem: PlanningProblem,
        controls: Controls,
        costs: CostMap,
        now_ns: int,
        reason: Reason | None,
    ) -> Plan:
        """Integrate `controls` from `problem.start`, and record the path and the attained velocities."""
        start = problem.start
        attained_controls = controls[..., None].copy()
        poses = np.empty((len(controls), 4, 1))
        simulate_rollouts(limits, self.settings.weights, problem, NO_GUIDES, attained_controls, poses)

        is_bicycle = bool(limits.wheelbase_m)
        yaw_rate = start[FORWARD] * math.tan(start[ROTATION]) / limits.wheelbase_m if is_bicycle else start[ROTATION]
        all_controls = np.vstack([start[FORWARD : ROTATION + 1], attained_controls[..., 0]])
        all_poses = np.vstack([(*start[:3], yaw_rate), poses[..., 0]])
        twists = np.column_stack([all_controls[:, :2], all_poses[:, 3], all_controls[:, 2] * is_bicycle])
        path = all_poses[:, :3]
        progress_m = compute_goal_distance(problem.line, path[0, :2]) - compute_goal_distance(
            problem.line, path[-1, :2]
        )
        return Plan(now_ns, self._times_s, path, twists, costs.world_from_base, reason, progress_m)


def _restrict_to_blind_zone(
    limits: MotionLimits, weights: CostWeights, problem: PlanningProblem
) -> tuple[MotionLimits, CostWeights, PlanningProblem]:
    """Allow only forward motion, and require the robot to face its target more exactly."""
    return (
        limits._replace(reverse_mps=0.0, sideways_mps=0.0),
        weights._replace(heading=weights.heading * STARTING_HEADING_FACTOR),
        problem._replace(heading_tolerance=STARTING_HEADING_TOLERANCE_RAD),
    )


def _get_stall_reason(limits: MotionLimits, problem: PlanningProblem) -> Reason:
    """Return `CANNOT_TURN` for a bicycle that can reach its target only by turning, and otherwise `BLOCKED`."""
    bearing = abs(problem.target_bearing)
    needs_turn = limits.wheelbase_m and bearing > HEADING_TOLERANCE_RAD
    can_reverse_to_goal = limits.reverse_mps and bearing > math.pi - HEADING_TOLERANCE_RAD
    return Reason.CANNOT_TURN if needs_turn and not can_reverse_to_goal else Reason.BLOCKED


def _estimate_steering(robot: Robot, twist: Twist, planned_steering_rad: float) -> float:
    """Return a bicycle's steering angle: as measured, or else from the yaw rate, or at rest as planned."""
    if twist.steering_rad is not None:
        steering_rad = twist.steering_rad
    elif abs(twist.forward_mps) > MIN_STEERING_ESTIMATE_MPS:
        steering_rad = math.atan(twist.turn_radps * robot.wheelbase_m / twist.forward_mps)
    else:
        steering_rad = planned_steering_rad
    return np.clip(steering_rad, -robot.max_steering_rad, robot.max_steering_rad)


def _to_twist(velocity: Twist | ArrayLike) -> Twist:
    """Validate `velocity`. A field that is None becomes NaN, except for `steering_rad`, which is optional."""
    expected = f"a Twist, or 1 to 4 numbers ({', '.join(Twist._fields)})"
    values = np.atleast_1d(to_float_array(velocity, "velocity", expected))
    if velocity is None or values.ndim != 1 or not 1 <= len(values) <= len(Twist._fields):
        raise InputError(f"velocity must be {expected}, not {velocity!r:.80}")
    if len(values) == len(Twist._fields) and np.array(velocity, object)[-1] is None:
        values = values[:-1]
    return Twist(*values.tolist())


def _compute_relative_pose(costs: CostMap, world_from_base: ArrayLike) -> Pose:
    """Return the robot's current pose in the base frame of `costs`."""
    pose = invert_pose(costs.world_from_base) @ check_pose(world_from_base, "world_from_base")
    if pose[2, 2] < MIN_VERTICAL_COSINE and not costs.fault:
        raise InputError(
            "world_from_base is tilted by over 60 degrees from the cost map's pose; "
            "give it in the world and base frames of the forecaster's poses"
        )
    return pose
