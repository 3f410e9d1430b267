"""Validate the arguments of `cost_map` and `Planner.plan`, in world frames whose z axis need not point up."""

import math
from numbers import Real
from typing import Any

import numpy as np
from jaxtyping import Float

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.timestamps import UNIX_TIME_RANGE_S, check_timestamp
from hyperframes_jax.geometry.poses import Pose, is_rigid

MIN_VERTICAL_COSINE = 0.5
"""World x and y identify a ground point if the world's z axis is within 60 degrees of the base's z or -z."""
MAX_MAGNITUDE = 1e9
"""A coordinate or a velocity of this magnitude or more is treated as not finite."""
MIN_FRACTIONAL_NS = 1e6
"""A fractional `now_ns` below this is a time in seconds. A larger one is the inexact product `seconds * 1e9`."""
UNIT_MATCH_TOLERANCE_NS = 86_400 * 10**9
"""`now_ns` is in another unit if converting it from that unit brings it this near to the forecast's time."""


def check_now_ns(now_ns: Any, timestamp_ns: int) -> int:
    """Return `now_ns` as an int. Refuses NaN, and a time that is in a coarser unit than `timestamp_ns`."""
    if isinstance(now_ns, float | np.floating) and MIN_FRACTIONAL_NS <= abs(now_ns) < math.inf:
        now_ns = round(now_ns)
    now_ns = check_timestamp(now_ns[()] if isinstance(now_ns, np.ndarray) else now_ns, "now_ns")
    if timestamp_ns >= UNIX_TIME_RANGE_S[0] * 1e9:
        for unit, ns_per_unit in (("seconds", 10**9), ("milliseconds", 10**6), ("microseconds", 10**3)):
            if abs(now_ns * ns_per_unit - int(timestamp_ns)) < UNIT_MATCH_TOLERANCE_NS:
                raise InputError(
                    f"now_ns must be in nanoseconds, like timestamp_ns {timestamp_ns}, but {now_ns} is in {unit}; "
                    f"multiply it by {ns_per_unit:_}"
                )
    return now_ns


def check_caution(caution: Any, name: str = "caution") -> None:
    """Raise an `InputError` that quotes `name` unless `caution` is a finite, positive number."""
    if not isinstance(caution, Real) or not 0 < caution < math.inf:
        raise InputError(f"{name} must be finite and positive, not {caution!r}")


def to_float_array(value: Any, name: str, expected: str) -> np.ndarray:
    """Convert `value` to float64, or raise an `InputError` saying that `name` must be `expected`."""
    try:
        return np.asarray(value, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be {expected} ({error})") from error


def check_pose(value: Any, name: str) -> Pose:
    """Return `value` as a rigid 4x4 matrix. A non-finite matrix passes, since the caller reports it as a fault."""
    pose = to_float_array(value, name, "a 4x4 matrix")
    if pose.shape != (4, 4):
        remedy = "; append the row [0, 0, 0, 1]" if pose.shape == (3, 4) else ""
        raise InputError(f"{name} must be a 4x4 matrix, not of shape {pose.shape}{remedy}")
    if np.isfinite(pose).all() and not is_rigid(pose):
        raise InputError(
            f"{name} must be a rotation and a translation, with the last row [0, 0, 0, 1]; "
            "this one is transposed, scaled or left-handed"
        )
    return pose


def check_goal(goal: Any) -> Float[np.ndarray, "points xy_or_xyz"]:
    """Return `goal`, a point or a list of points, as a matrix with 2 or 3 columns."""
    expected = "a finite x and y, with or without z, or a list of those"
    points = np.atleast_2d(to_float_array(goal, "goal", expected))
    has_valid_shape = points.ndim == 2 and points.shape[1] in (2, 3) and len(points) > 0
    if not has_valid_shape or not (abs(points) < MAX_MAGNITUDE).all():
        raise InputError(f"a goal is {expected}")
    return points


def has_vertical_z(world_from_base: Pose) -> bool:
    """Return whether the world's z axis points roughly up (ENU) or down (NED) from the robot's ground plane."""
    return bool(abs(world_from_base[2, 2]) >= MIN_VERTICAL_COSINE)


def require_vertical_z(world_from_base: Pose, subject: str, remedy: str) -> None:
    """Refuse a world, such as a y-up or optical one, in which `subject` cannot be expressed by x and y alone."""
    if not has_vertical_z(world_from_base):
        tilt_deg = np.degrees(np.arccos(abs(world_from_base[2, 2])))
        raise InputError(
            f"{subject} needs a world frame whose z axis points up or down, but this one's is {tilt_deg:.0f} degrees "
            f"from the robot's vertical, as in a y-up or optical frame; {remedy}"
        )


def project_to_base(world_from_base: Pose, world_xy: Float[np.ndarray, "n 2"]) -> Float[np.ndarray, "n 2"]:
    """Return the points of the base's ground plane that have these world x and y. Requires `has_vertical_z`."""
    return np.linalg.solve(world_from_base[:2, :2], (world_xy - world_from_base[:2, 3]).T).T


def compute_world_yaw(world_from_base: Pose, base_yaw: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
    """Convert a continuous sequence of headings to right-handed angles about the world's vertical axis.

    That axis is z if `has_vertical_z`, with yaw 0 along x. Otherwise it is y (0 along z) or x (0 along y).
    """
    axis = 2 if has_vertical_z(world_from_base) else int(np.abs(world_from_base[:2, 2]).argmax())
    forward, left = world_from_base[(axis + 1) % 3, :2] + 1j * world_from_base[(axis + 2) % 3, :2]
    headings = forward * np.cos(base_yaw) + left * np.sin(base_yaw)
    return np.unwrap(np.angle(np.r_[forward, headings]))[1:]
