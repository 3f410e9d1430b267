"""The planner's inner loop in Numba: integrate each rollout within the robot's limits, and accumulate its cost.

Each kernel loops over all rollouts for one time step, so that it vectorises. The third control, the *rotation*, is a
yaw rate, or a steering angle for a bicycle drive.
"""

import math
from typing import NamedTuple

import numpy as np

from hyperframes_jax.kernels.intrinsics import compiled, inlined
from hyperframes_jax.planning.costs import BLOCKED_THRESHOLD

UNSAFE_COST = 1e4
"""The minimum cost of an unsafe rollout."""
MAX_ESCAPE_COST = 0.85
"""A robot that starts in a blocked cell of at most this cost may leave it, through cells that cost no more."""
STEEP_COST_THRESHOLD = 0.42
STEEP_COST_SLOPE = 30
"""Map costs above the threshold are penalised steeply, so that a plan stays safe if the next map differs a little."""
TERMINAL_COST_S = 0.75
"""The final offset from the line and the final heading are weighted as if they lasted this long."""
HEADING_TOLERANCE_RAD = 0.6
STARTING_HEADING_TOLERANCE_RAD = 0.1
"""The heading tolerance in the blind zone, which can only be crossed straight ahead."""
SMOOTHING_TIME_S = 0.2
"""The time constant of the smoothed guide rollouts."""
PURSUIT_LOOKAHEAD_S = 0.8
PURSUIT_LOOKAHEAD_M = 0.4
"""A guide rollout pursues the point that is this time plus this distance plus the wheelbase ahead on the line."""
PURSUIT_YAW_GAIN = 2.5
"""The yaw rate of a guide rollout per radian of bearing, in 1/s."""

# The rows of the array `state[row, rollout]`. The first eight are those of `PlanningProblem.start`.
X, Y, YAW, FORWARD, LEFT, ROTATION = range(6)  # The pose, the forward and leftward speeds, and the rotation control.
FORWARD_EFFORT, LATERAL_EFFORT = range(6, 8)  # Accelerations, as fractions of their limits.
COS_YAW, SIN_YAW, YAW_RATE, SPEED, NEXT_FORWARD, NEXT_LEFT = range(8, 14)
CELL_INDEX, CELL_U, CELL_V = range(14, 17)  # Scratch rows for bilinear sampling.
MAP_COST, MAX_ALLOWED_COST, COLLISION_SEVERITY = range(17, 20)
REMAINING_M, OFFSET_M, PATH_LENGTH_M, STOPPING_DISTANCE_M, TOTAL_COST = range(20, 25)
STATE_ROW_COUNT = 25

# The columns of the array `line[segment, column]`. `DISTANCE_TO_END` is measured from the segment's start.
START_X, START_Y, DIRECTION_X, DIRECTION_Y, SEGMENT_LENGTH, DISTANCE_TO_END = range(6)

# The columns of the array `guides[rollout, column]`.
GUIDE_SPEED, GUIDE_OFFSET, GUIDE_IS_SMOOTHED = range(3)


class MotionLimits(NamedTuple):
    """The time step and a robot's limits. `wheelbase_m` is 0 unless the drive is a bicycle."""

    step_s: float
    wheelbase_m: float
    forward_mps: float
    reverse_mps: float
    sideways_mps: float
    acceleration_mps2: float
    braking_mps2: float
    lateral_mps2: float
    yaw_rate_radps: float
    rotation: float
    """The limit of the rotation control."""
    rotation_change: float
    """The limit of the rotation control's change per second."""


class CostWeights(NamedTuple):
    """The weights of a rollout's costs per second."""

    occupancy: float = 6.0
    """Multiplies (2 * map cost)**4, plus a steep linear term above `STEEP_COST_THRESHOLD`."""
    reference: float = 2.0
    """Multiplies the distance from the reference line in metres."""
    progress: float = 6.0
    """Multiplies the remaining distance to the goal, in seconds at cruising speed."""
    acceleration: float = 1.0
    """Multiplies the squared acceleration, as a fraction of its limit."""
    jerk: float = 0.06
    """Multiplies the squared change of that fraction per second."""
    unseen: float = 1.0
    """Multiplies the speed backwards or sideways, out of the camera's view, as a fraction of cruising speed."""
    heading: float = 4.0
    """Multiplies the seconds of rotation in place that remain until the robot faces its target. Not for a bicycle."""


class PlanningProblem(NamedTuple):
    """The cost map, reference line and initial state of one plan, in the cost map's base frame."""

    cost: np.ndarray
    layer_indices: np.ndarray
    """The layer of `cost` at each step."""
    origin_x: float
    origin_y: float
    cell_m: float
    discs_m: np.ndarray
    line: np.ndarray
    """The reference line, with one row per segment and the columns `START_X` to `DISTANCE_TO_END`."""
    start: np.ndarray
    """The initial values of the state rows `X` to `LATERAL_EFFORT`."""
    cruise_mps: float
    reaction_steps: int
    """A safe rollout is long enough for the robot to follow it for this many steps, and then brake to a stop on it."""
    target_bearing: float = 0.0
    """The angle from the robot's initial heading to a point ahead on the line."""
    offset_weight: float = 0.0
    """1 for a point goal, whose distance includes the offset from the line. 0 for a reference line."""
    heading_tolerance: float = HEADING_TOLERANCE_RAD
    """A robot that can rotate in place is rewarded for rotating towards its target down to this bearing."""


@compiled
def simulate_rollouts(
    limits: MotionLimits,
    weights: CostWeights,
    problem: PlanningProblem,
    guides: np.ndarray,
    controls: np.ndarray,
    path: np.ndarray,
) -> np.ndarray:
    """Return each rollout's cost: `UNSAFE_COST` or more if it enters a blocked cell or leaves no distance to stop.

    `controls[step, :, rollout]` holds the requested forward speed, leftward speed and rotation, and is overwritten with
    the attained ones. The first `len(guides)` rollouts ignore their requests, and follow the line by pure pursuit. If
    `path` is not empty, `path[step, :, rollout]` receives x, y, yaw and the yaw rate.
    """
    step_count, _, rollout_count = controls.shape
    state = np.zeros((STATE_ROW_COUNT, rollout_count))
    segments = np.zeros(rollout_count, np.int64)
    for row, value in enumerate(problem.start):
        state[row] = value
    state[COS_YAW] = math.cos(problem.start[YAW])
    state[SIN_YAW] = math.sin(problem.start[YAW])
    _sample_cost_map(problem, 0, state)
    state[MAX_ALLOWED_COST] = _clip_value(state[MAP_COST, 0] + 1e-4, BLOCKED_THRESHOLD, MAX_ESCAPE_COST)
    _project_onto_line(problem.line, state, segments)

    for step in range(step_count):
        _set_guide_controls(limits, problem.line, guides, state, segments, controls[step])
        _limit_controls(limits, state, controls[step])
        _integrate_motion(limits, weights, state)
        _sample_cost_map(problem, step + 1, state)
        _project_onto_line(problem.line, state, segments)
        _add_running_cost(limits, weights, problem, state)
        if not limits.wheelbase_m and abs(problem.target_bearing) > problem.heading_tolerance:
            _add_heading_reward(limits, weights, problem, state)
        if step == problem.reaction_steps:
            state[STOPPING_DISTANCE_M] = (
                state[PATH_LENGTH_M]
                + state[SPEED] ** 2 / (2 * limits.braking_mps2)
                - state[SPEED] * limits.step_s
                - 1e-3
            )
        if len(path):
            path[step, :3] = state[:3]
            path[step, 3] = state[YAW_RATE]

    total_costs = np.empty(rollout_count)
    for n in range(rollout_count):
        # The terminal cost is the offset from the line of a point ahead of the robot, so it includes the heading.
        direction_x = problem.line[segments[n], DIRECTION_X]
        direction_y = problem.line[segments[n], DIRECTION_Y]
        sin_heading_error = state[SIN_YAW, n] * direction_x - state[COS_YAW, n] * direction_y
        heading_offset_m = math.copysign(2 * limits.wheelbase_m + 0.5, state[FORWARD, n]) * sin_heading_error
        total = state[TOTAL_COST, n] + TERMINAL_COST_S * weights.reference * abs(state[OFFSET_M, n] + heading_offset_m)
        if state[COLLISION_SEVERITY, n] > 0 or state[STOPPING_DISTANCE_M, n] > state[PATH_LENGTH_M, n]:
            total_costs[n] = UNSAFE_COST * (1 + state[COLLISION_SEVERITY, n]) + abs(total)
        else:
            total_costs[n] = min(total, UNSAFE_COST - 1)
    return total_costs


@compiled
def _set_guide_controls(
    limits: MotionLimits,
    line: np.ndarray,
    guides: np.ndarray,
    state: np.ndarray,
    segments: np.ndarray,
    controls: np.ndarray,
) -> None:
    """Set the `controls` of the first rollouts to pursue a point ahead on `line`, at their guide's lateral offset."""
    for n in range(len(guides)):
        segment = segments[n]
        forward = state[FORWARD, n]
        offset_m = guides[n, GUIDE_OFFSET]
        along_m = line[segment, DISTANCE_TO_END] - state[REMAINING_M, n]
        along_m = along_m + PURSUIT_LOOKAHEAD_S * abs(forward) + PURSUIT_LOOKAHEAD_M + limits.wheelbase_m
        while along_m > line[segment, SEGMENT_LENGTH] and segment + 1 < len(line):
            along_m -= line[segment, SEGMENT_LENGTH]
            segment += 1
        dx = line[segment, START_X] + along_m * line[segment, DIRECTION_X] - offset_m * line[segment, DIRECTION_Y]
        dx -= state[X, n]
        dy = line[segment, START_Y] + along_m * line[segment, DIRECTION_Y] + offset_m * line[segment, DIRECTION_X]
        dy -= state[Y, n]
        ahead_m = state[COS_YAW, n] * dx + state[SIN_YAW, n] * dy
        left_m = state[COS_YAW, n] * dy - state[SIN_YAW, n] * dx

        stoppable_speed = math.sqrt(limits.braking_mps2 * max(state[REMAINING_M, n], 0.0))
        speed = math.copysign(min(abs(guides[n, GUIDE_SPEED]), stoppable_speed), guides[n, GUIDE_SPEED])
        speed, left, rotation = _compute_pursuit_controls(limits, ahead_m, left_m, forward, speed)
        if guides[n, GUIDE_IS_SMOOTHED]:
            smoothing = min(limits.step_s / SMOOTHING_TIME_S, 1.0)
            acceleration = state[FORWARD_EFFORT, n] * limits.braking_mps2
            target_acceleration = _clip_value(
                (speed - forward) / (3 * SMOOTHING_TIME_S), -limits.braking_mps2, limits.braking_mps2
            )
            speed = forward + limits.step_s * (acceleration + smoothing * (target_acceleration - acceleration))
            rotation = state[ROTATION, n] + smoothing * (rotation - state[ROTATION, n])
        controls[0, n], controls[1, n], controls[2, n] = speed, left, rotation


@inlined
def _compute_pursuit_controls(
    limits: MotionLimits, ahead_m: float, left_m: float, forward: float, speed: float
) -> tuple[float, float, float]:
    """Return the controls that lead at `speed` to the point (`ahead_m`, `left_m`), by pure pursuit (Coulter, 1992)."""
    squared_distance = ahead_m * ahead_m + left_m * left_m + 1e-9
    if limits.wheelbase_m:
        return speed, 0.0, math.atan(2 * left_m / squared_distance * limits.wheelbase_m)
    if speed == 0:
        return 0.0, 0.0, 2 * left_m / squared_distance * forward
    sign = math.copysign(1.0, speed)
    distance_m = math.sqrt(squared_distance)
    bearing = math.atan2(sign * left_m, sign * ahead_m)
    return speed * max(sign * ahead_m / distance_m, 0.0), abs(speed) * left_m / distance_m, PURSUIT_YAW_GAIN * bearing


@compiled
def _limit_controls(limits: MotionLimits, state: np.ndarray, controls: np.ndarray) -> None:
    """Replace the requested `controls` with those that are attainable in one step, and copy them to `state`."""
    for n in range(state.shape[1]):
        requested = (controls[0, n] + 0.0, controls[1, n] + 0.0, controls[2, n] + 0.0)  # Promoted to float64.
        attained = _compute_attainable_controls(
            limits, state[FORWARD, n], state[LEFT, n], state[ROTATION, n], requested
        )
        controls[0, n], controls[1, n], controls[2, n] = attained
        state[NEXT_FORWARD, n], state[NEXT_LEFT, n], state[ROTATION, n] = attained


@inlined
def _compute_attainable_controls(
    limits: MotionLimits, forward: float, left: float, rotation: float, requested: tuple
) -> tuple[float, float, float]:
    """Return the controls after one step from `forward`, `left` and `rotation` towards `requested`, within `limits`."""
    dt = limits.step_s
    speed = abs(forward)
    forward_change = _clip_value(requested[0], -limits.reverse_mps, limits.forward_mps) - forward
    left_change = _clip_value(requested[1], -limits.sideways_mps, limits.sideways_mps) - left
    # The braking limit applies only as far as a stop. Speed in the opposite direction is gained by acceleration.
    change = math.sqrt(forward_change * forward_change + left_change * left_change) + 1e-12
    opposing_speed = -(forward_change * forward + left_change * left) / change
    if opposing_speed > 0:
        max_change = _clip_value(opposing_speed, limits.acceleration_mps2 * dt, limits.braking_mps2 * dt)
    else:
        max_change = limits.acceleration_mps2 * dt
    fraction = _select_minimum(max_change / change, 1.0)
    next_forward = forward + fraction * forward_change
    next_left = left + fraction * left_change

    is_bicycle = limits.wheelbase_m > 0
    next_speed = abs(next_forward) + 1e-9
    max_yaw_rate = _select_minimum(limits.lateral_mps2 / next_speed, limits.yaw_rate_radps)
    tangent = limits.wheelbase_m * max_yaw_rate / next_speed
    # For a bicycle, this is a close lower bound of atan(tangent).
    max_rotation = 3 * tangent / (1 + 2 * math.sqrt(1 + tangent * tangent)) if is_bicycle else max_yaw_rate
    max_rotation = _select_minimum(max_rotation, limits.rotation)
    rotation_change = _clip_value(requested[2], -max_rotation, max_rotation) - rotation
    next_rotation = rotation + _clip_value(rotation_change, -limits.rotation_change * dt, limits.rotation_change * dt)
    # The robot may not accelerate while its rotation exceeds the limit at the new speed.
    must_hold_speed = (next_speed > speed + 1e-6) & (abs(next_rotation) > max_rotation + 1e-9)
    return forward if must_hold_speed else next_forward, next_left, next_rotation


@compiled
def _integrate_motion(limits: MotionLimits, weights: CostWeights, state: np.ndarray) -> None:
    """Advance `state` by one step, and add the costs of acceleration and jerk."""
    dt = limits.step_s
    for n in range(state.shape[1]):
        forward = state[NEXT_FORWARD, n]
        left = state[NEXT_LEFT, n]
        rotation = state[ROTATION, n]
        yaw_rate = forward * _approximate_tangent(rotation) / limits.wheelbase_m if limits.wheelbase_m else rotation
        angle = yaw_rate * dt
        cos_angle = 1 - angle * angle * (0.5 - angle * angle / 24)  # Taylor series.
        sin_angle = angle * (1 - angle * angle / 6)
        cos_yaw = cos_angle * state[COS_YAW, n] - sin_angle * state[SIN_YAW, n]
        sin_yaw = sin_angle * state[COS_YAW, n] + cos_angle * state[SIN_YAW, n]
        state[X, n] += dt * (cos_yaw * forward - sin_yaw * left)
        state[Y, n] += dt * (sin_yaw * forward + cos_yaw * left)
        state[YAW, n] += angle

        forward_effort = (forward - state[FORWARD, n]) / (dt * limits.braking_mps2)
        lateral_effort = (forward * yaw_rate + (left - state[LEFT, n]) / dt) / limits.lateral_mps2
        squared_effort = forward_effort**2 + lateral_effort**2 + 0.1 * (rotation / limits.rotation) ** 2
        jerk = (forward_effort - state[FORWARD_EFFORT, n]) ** 2 + (lateral_effort - state[LATERAL_EFFORT, n]) ** 2
        state[TOTAL_COST, n] += dt * weights.acceleration * squared_effort + weights.jerk / dt * jerk

        state[FORWARD, n] = forward
        state[LEFT, n] = left
        state[FORWARD_EFFORT, n] = forward_effort
        state[LATERAL_EFFORT, n] = lateral_effort
        state[COS_YAW, n] = cos_yaw
        state[SIN_YAW, n] = sin_yaw
        state[YAW_RATE, n] = yaw_rate


@compiled
def _sample_cost_map(problem: PlanningProblem, step: int, state: np.ndarray) -> None:
    """Set `MAP_COST` to the maximum bilinear cost at the centres of the robot's discs.

    A disc outside the grid reads the grid's edge, which inflation has blocked.
    """
    layer = problem.cost[problem.layer_indices[step]]
    cells_per_m = 1 / problem.cell_m
    row_count, column_count = layer.shape
    cost = layer.reshape(-1)
    origin_u = problem.origin_x * cells_per_m + 0.5
    origin_v = problem.origin_y * cells_per_m + 0.5
    # Unsigned indices spare Numba's check for negative ones.
    row_stride = np.uint64(column_count)
    column_stride = np.uint64(1)
    state[MAP_COST] = 0
    for disc_m in problem.discs_m:
        for n in range(state.shape[1]):
            u = (state[X, n] + disc_m * state[COS_YAW, n]) * cells_per_m - origin_u
            u = _clip_value(u, 0.0, row_count - 1.001)
            v = (state[Y, n] + disc_m * state[SIN_YAW, n]) * cells_per_m - origin_v
            v = _clip_value(v, 0.0, column_count - 1.001)
            i, j = np.floor(u), np.floor(v)
            state[CELL_INDEX, n] = i * column_count + j
            state[CELL_U, n] = u - i
            state[CELL_V, n] = v - j
        for n in range(state.shape[1]):
            cell = np.uint64(np.int64(state[CELL_INDEX, n]))
            u, v = np.float32(state[CELL_U, n]), np.float32(state[CELL_V, n])
            lower = cost[cell] + v * (cost[cell + column_stride] - cost[cell])
            upper = cost[cell + row_stride] + v * (cost[cell + row_stride + column_stride] - cost[cell + row_stride])
            state[MAP_COST, n] = _clip_value(lower + u * (upper - lower), state[MAP_COST, n], 1.0)


@compiled
def _project_onto_line(line: np.ndarray, state: np.ndarray, segments: np.ndarray) -> None:
    """Advance each rollout's index in `segments`, and set its `REMAINING_M` along `line` and its `OFFSET_M` from it."""
    for n in range(state.shape[1]):
        segment = np.uint64(segments[n])
        while True:
            dx, dy = state[X, n] - line[segment, START_X], state[Y, n] - line[segment, START_Y]
            along_m = dx * line[segment, DIRECTION_X] + dy * line[segment, DIRECTION_Y]
            if not along_m > line[segment, SEGMENT_LENGTH] or segment + np.uint64(1) == np.uint64(len(line)):
                break
            segment += np.uint64(1)
        remaining_m = line[segment, DISTANCE_TO_END] - along_m
        offset_m = dy * line[segment, DIRECTION_X] - dx * line[segment, DIRECTION_Y]
        segments[n] = segment
        state[REMAINING_M, n] = remaining_m
        state[OFFSET_M, n] = offset_m


@compiled
def _add_running_cost(limits: MotionLimits, weights: CostWeights, problem: PlanningProblem, state: np.ndarray) -> None:
    """Add one step's map, reference, progress and blind-motion costs, and record collisions."""
    dt = limits.step_s
    cruise_mps = problem.cruise_mps
    initial_remaining_m = problem.line[0, DISTANCE_TO_END]
    for n in range(state.shape[1]):
        map_cost = state[MAP_COST, n]
        forward = state[FORWARD, n]
        left = state[LEFT, n]
        speed = math.sqrt(forward * forward + left * left)
        state[SPEED, n] = speed
        state[PATH_LENGTH_M, n] += dt * speed
        state[COLLISION_SEVERITY, n] += map_cost * (0.1 + speed) if map_cost >= state[MAX_ALLOWED_COST, n] else 0.0
        # Once a robot has left a blocked start cell, it may not enter another blocked cell.
        state[MAX_ALLOWED_COST, n] = BLOCKED_THRESHOLD if map_cost < BLOCKED_THRESHOLD else state[MAX_ALLOWED_COST, n]
        remaining_m = math.sqrt(state[REMAINING_M, n] ** 2 + problem.offset_weight * state[OFFSET_M, n] ** 2)
        quartic_cost = 16 * (map_cost * map_cost) * (map_cost * map_cost)
        steep_cost = STEEP_COST_SLOPE * _clip_value(map_cost - STEEP_COST_THRESHOLD, 0.0, 1.0)
        state[TOTAL_COST, n] += dt * (
            weights.occupancy * (quartic_cost + steep_cost)
            + weights.reference * abs(state[OFFSET_M, n])
            + weights.progress * (remaining_m - initial_remaining_m) / cruise_mps
            + weights.unseen * (abs(left) + (abs(forward) - forward) / 2) / cruise_mps
        )


@compiled
def _add_heading_reward(
    limits: MotionLimits, weights: CostWeights, problem: PlanningProblem, state: np.ndarray
) -> None:
    """Credit the heading error that has been removed, since a rotation in place may outlast the horizon.

    A larger error than at the start costs nothing, so that a detour around an obstacle is not penalised.
    """
    target_yaw = problem.start[YAW] + problem.target_bearing
    initial_error = abs(problem.target_bearing)
    scale = limits.step_s * weights.heading / limits.rotation
    for n in range(state.shape[1]):
        error = state[YAW, n] - target_yaw
        error = abs(error - math.tau * np.floor(error / math.tau + 0.5))
        state[TOTAL_COST, n] += scale * (_clip_value(error, problem.heading_tolerance, initial_error) - initial_error)


@inlined
def _select_minimum(a: float, b: float) -> float:
    """Return the smaller value. Unlike `min`, this compiles to one instruction."""
    return a if a < b else b


@inlined
def _clip_value(value: float, low: float, high: float) -> float:
    return _select_minimum(value if value > low else low, high)


@inlined
def _approximate_tangent(angle: float) -> float:
    """Return a Padé approximant of tan(`angle`), which is within 0.2% up to 1.5 radians."""
    squared = angle * angle
    return angle * (945 - squared * (105 - squared)) / (945 - squared * (420 - 15 * squared))
