"""The reference line that a planner follows, and a plan's progress along it."""

import math

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from hyperframes_jax.geometry.poses import Pose, invert_pose, transform_points
from hyperframes_jax.planning.costs import BLOCKED_THRESHOLD, CostMap
from hyperframes_jax.planning.inputs import check_goal, project_to_base, require_vertical_z
from hyperframes_jax.planning.rollouts import (
    DIRECTION_X,
    DIRECTION_Y,
    DISTANCE_TO_END,
    FORWARD,
    LEFT,
    SEGMENT_LENGTH,
    START_X,
    START_Y,
    YAW,
    MotionLimits,
    PlanningProblem,
)

ReferenceLine = Float[np.ndarray, "segments 6"]
"""The format of `PlanningProblem.line`."""
_START = slice(START_X, START_Y + 1)
_DIRECTION = slice(DIRECTION_X, DIRECTION_Y + 1)

LOOKAHEAD_M = 1.0
LOOKAHEAD_PER_OFFSET = 3.0
"""The target point is `LOOKAHEAD_M` along the line, plus this multiple of the robot's distance from the line."""
MIN_PROGRESS_M = 0.5
MIN_PROGRESS_RAD = 0.2
MIN_PROGRESS_FRACTION = 0.25
"""A plan makes progress if it gains that distance or heading, or this fraction of what open ground would allow."""
RECEDING_SPEED_MPS = 0.3
"""A robot that moves away from its target faster than this may need a whole plan to turn back."""
U_TURN_BEARING_RAD = 1.0
"""A bicycle that cannot reverse follows an arc to a point goal beyond this bearing, if the arc is enterable."""
U_TURN_RADIUS_FACTOR = 1.25
"""A U-turn's radius as a multiple of the minimum turning radius, which leaves steering range for corrections."""
U_TURN_POINT_COUNT = 16


def convert_goal_to_base(
    goal: ArrayLike | None, world_from_base: Pose, start: np.ndarray, default_distance_m: float
) -> Float[np.ndarray, "n 2"]:
    """Return the points of `goal` in the base frame.

    Without a `goal` or a finite pose, the result is the point `default_distance_m` straight ahead of `start`.
    """
    points = None if goal is None else check_goal(goal)
    if points is None or not np.isfinite(world_from_base).all():
        return start[None, :2] + default_distance_m * np.array([math.cos(start[YAW]), math.sin(start[YAW])])
    if points.shape[1] == 3:
        return transform_points(invert_pose(world_from_base), points)[:, :2]
    require_vertical_z(world_from_base, "a goal without z", "give the goal as x, y and z")
    return project_to_base(world_from_base, points)


def make_reference_line(
    points: Float[np.ndarray, "n 2"], start: np.ndarray, limits: MotionLimits, costs: CostMap, goal_tolerance_m: float
) -> tuple[ReferenceLine, bool]:
    """Return the line to follow from `start`, and whether it is a straight line to a point goal."""
    if len(points) > 1:
        line = compute_remaining_segments(points, start[:2])
        if line[0, DISTANCE_TO_END] >= goal_tolerance_m:
            return line, False
    line = compute_remaining_segments(points[-1:], start[:2])
    is_forward_only_bicycle = limits.wheelbase_m and not limits.reverse_mps
    if is_forward_only_bicycle and abs(compute_target_bearing(line, start)) > U_TURN_BEARING_RAD:
        u_turn = make_u_turn(limits, start, points[-1])
        if u_turn is not None:
            arc_cells, _ = costs.grid.cells_of(u_turn[:-1])
            if (costs.cost[-1, *arc_cells.T] < BLOCKED_THRESHOLD).all():
                return compute_remaining_segments(u_turn, start[:2]), False
    return line, True


def compute_remaining_segments(points: Float[np.ndarray, "n 2"], position: Float[np.ndarray, "2"]) -> ReferenceLine:
    """Return the polyline `points` from its nearest point to `position` on. One point gives a straight line to it."""
    points = points[np.r_[True, np.diff(points, axis=0).any(1)]]
    if len(points) == 1:
        line_start = position if (position != points[0]).any() else position - (1e-6, 0)
        points = np.array([line_start, points[0]])
    vectors = np.diff(points, axis=0)
    lengths_m = np.hypot(*vectors.T)
    directions = vectors / lengths_m[:, None]
    distances_to_end_m = lengths_m[::-1].cumsum()[::-1]
    line = np.column_stack([points[:-1], directions, lengths_m, distances_to_end_m])

    nearest, along_m, _ = _find_nearest_segment(line, position)
    line = line[nearest:]
    line[0, _START] += along_m * directions[nearest]
    line[0, [SEGMENT_LENGTH, DISTANCE_TO_END]] -= along_m
    return line


def _find_nearest_segment(line: ReferenceLine, position: Float[np.ndarray, "2"]) -> tuple[int, float, float]:
    """Return the index of the segment nearest to `position`, the distance along it, and the distance from it."""
    offsets = position - line[:, _START]
    along_m = (offsets * line[:, _DIRECTION]).sum(1).clip(0, line[:, SEGMENT_LENGTH])
    distances_m = np.hypot(*(offsets - along_m[:, None] * line[:, _DIRECTION]).T)
    nearest = int(distances_m.argmin())
    return nearest, along_m[nearest], distances_m[nearest]


def compute_target_bearing(line: ReferenceLine, start: np.ndarray) -> float:
    """Return the angle, from -pi to pi, from the robot's heading to a point ahead on `line`."""
    lookahead_m = LOOKAHEAD_M + LOOKAHEAD_PER_OFFSET * math.dist(start[:2], line[0, _START])
    remaining_m = max(line[0, DISTANCE_TO_END] - lookahead_m, 0.0)
    segment = line[max(np.count_nonzero(line[:, DISTANCE_TO_END] > remaining_m) - 1, 0)]
    dx, dy = segment[_START] + (segment[DISTANCE_TO_END] - remaining_m) * segment[_DIRECTION] - start[:2]
    return math.remainder(math.atan2(dy, dx) - start[YAW], math.tau)


def compute_goal_distance(line: ReferenceLine, position: Float[np.ndarray, "2"]) -> float:
    """Return the distance to the nearest point of `line`, combined with the length of `line` beyond that point."""
    nearest, along_m, offset_m = _find_nearest_segment(line, position)
    return math.hypot(offset_m, line[nearest, DISTANCE_TO_END] - along_m)


def is_stalled(
    limits: MotionLimits, problem: PlanningProblem, path: Float[np.ndarray, "steps 3"], progress_m: float
) -> bool:
    """Return whether `path` neither approaches the goal nor rotates towards it, relative to the robot's `limits`."""
    bearing = problem.target_bearing
    approach_mps = problem.start[FORWARD] * math.cos(bearing) + problem.start[LEFT] * math.sin(bearing)
    if progress_m >= MIN_PROGRESS_M or approach_mps < -RECEDING_SPEED_MPS:
        return False
    times_s = np.arange(1, len(path)) * limits.step_s
    if not limits.wheelbase_m and abs(bearing) > problem.heading_tolerance:
        progress_rad = abs(bearing) - abs(math.remainder(path[-1, YAW] - path[0, YAW] - bearing, math.tau))
        attainable_rad = np.minimum(limits.rotation_change * times_s, limits.rotation).sum() * limits.step_s
        if progress_rad >= min(MIN_PROGRESS_RAD, abs(bearing) / 2, MIN_PROGRESS_FRACTION * attainable_rad):
            return False
    is_reversing = limits.wheelbase_m and limits.reverse_mps and abs(bearing) > math.pi / 2
    max_speed_mps = limits.reverse_mps if is_reversing else limits.forward_mps
    speeds_mps = np.minimum(max(approach_mps, 0) + limits.acceleration_mps2 * times_s, max_speed_mps)
    attainable_m = min(speeds_mps.sum() * limits.step_s, compute_goal_distance(problem.line, path[0, :2]))
    return progress_m < min(MIN_PROGRESS_M, MIN_PROGRESS_FRACTION * attainable_m)


def make_u_turn(
    limits: MotionLimits, start: np.ndarray, goal: Float[np.ndarray, "2"]
) -> Float[np.ndarray, "n 2"] | None:
    """Return a bicycle's forward arc and its tangent to `goal` (a Dubins path), or None if `goal` is inside the arc."""
    origin = complex(*start[:2])
    heading = np.exp(1j * start[YAW])
    offset = (complex(*goal) - origin) / heading
    radius_m = U_TURN_RADIUS_FACTOR * limits.wheelbase_m / math.tan(limits.rotation)
    offset_from_centre = complex(offset.real, abs(offset.imag) - radius_m)  # Mirrored, so that the arc bends left.
    if abs(offset_from_centre) <= radius_m:
        return None
    arc_rad = (np.angle(offset_from_centre) + math.asin(radius_m / abs(offset_from_centre))) % math.tau
    arc = 1j * radius_m * (1 - np.exp(1j * np.linspace(0, arc_rad, U_TURN_POINT_COUNT)))
    points = origin + heading * (arc if offset.imag >= 0 else arc.conj())
    return np.vstack([np.c_[points.real, points.imag], goal])
