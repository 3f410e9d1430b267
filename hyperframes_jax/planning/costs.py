"""Convert a hyperframe to a cost for each cell and future time. This module needs only NumPy."""

import math
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt8
from numpy.typing import ArrayLike

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.datatypes.hyperframe import Hyperframe, Status
from hyperframes_jax.geometry.grid import Grid
from hyperframes_jax.planning.cost_layers import (
    MoverTrajectories,
    compute_squared_distances,
    compute_steepness,
    dilate_diamond,
    dilate_square,
    find_presumed_free_cells,
)
from hyperframes_jax.planning.inputs import check_caution, check_now_ns, check_pose
from hyperframes_jax.planning.robot import Robot, load_robot

DEFAULT_CAUTION = 4.0
MAX_MARGIN_M = 10.0
MAX_STRAY_MPS = 3.0
BLOCKED_THRESHOLD = 0.5
"""A planner may enter a cell only if its cost is below this."""

# The limits of a cost map that is made without a robot.
POINT_MARGIN_M = 0.4
POINT_MAX_SLOPE_RAD = 0.6
POINT_MAX_STEP_M = 0.4

MIN_GROUND_PROBABILITY = 0.85
"""A cell's height is used only if it is known, drivable and free of movers, each with at least this probability."""
ONCOMING_COST_FRACTION = 0.8
"""An oncoming mover raises nearby costs by this fraction of the way to the top of their band (free or blocked)."""


class Reason(StrEnum):
    """The reason why a robot brakes."""

    STALE = "the forecast is stale"
    NOT_FINITE = "the forecast is not finite"
    LOST = "the robot's pose or velocity is not finite"
    NO_SAFE_PATH = "no safe path exists"
    BLOCKED = "the way ahead is blocked or unseen"
    ARRIVED = "the goal is reached"
    CANNOT_TURN = "the goal is inside the turning circle, or there is no known free space to turn in"


@dataclass(frozen=True, eq=False)
class CostMap:
    """Costs from 0 (certainly free) to 1, in the base frame at `timestamp_ns`. Cells outside the grid are blocked."""

    cost: Float[np.ndarray, "t x y"]
    grid: Grid
    times_s: Float[np.ndarray, " t"]
    """The time of each layer, relative to `timestamp_ns`."""
    world_from_base: Float[np.ndarray, "4 4"]
    timestamp_ns: int
    radius_m: float = 0.0
    """If above 0, costs are for a disc of this radius, and each layer is valid until the next, or indefinitely."""
    fault: Reason | None = None
    """The defect of the forecast, if it has one."""
    starting: bool = False
    """Whether the robot's blind zone is presumed free. It should then move only forwards, into the camera's view."""

    @property
    def enterable(self) -> Bool[np.ndarray, "t x y"]:
        """The cells that a planner may enter at each time."""
        return self.cost < BLOCKED_THRESHOLD

    def get_layer_indices(self, times_s: ArrayLike) -> Int[np.ndarray, "*n"]:
        """Return the index of the last layer that is no later than each of `times_s`."""
        return np.maximum(np.searchsorted(self.times_s, np.add(times_s, 1e-6)) - 1, 0)

    def at(self, time_s: float) -> Float[np.ndarray, "x y"]:
        """Return the costs at `time_s` after `timestamp_ns`.

        If `radius_m` is 0, this is the maximum of the two adjacent layers, or of all layers after the last one.
        """
        if math.isnan(time_s):
            raise InputError("time_s must be a number of seconds, not nan")
        index = int(self.get_layer_indices(time_s))
        if self.radius_m or time_s <= self.times_s[index] + 1e-6:
            return self.cost[index]
        if index + 1 < len(self.cost):
            return self.cost[index : index + 2].max(0)
        return self.cost.max(0)


class _RiskLayers(NamedTuple):
    """The probabilities of a hyperframe that costs depend on, with non-finite values replaced."""

    static: Float[np.ndarray, "x y"]
    """The probability that a cell is an obstacle or is not drivable."""
    occupancy: Float[np.ndarray, "t x y"]
    objects: Float[np.ndarray, "x y"]
    """The probability of the likeliest semantic class."""
    is_known: Bool[np.ndarray, "x y"]
    is_static_finite: Bool[np.ndarray, "x y"]
    is_finite: Bool[np.ndarray, "t x y"]


def cost_map(
    hyperframe: Hyperframe,
    robot: Robot | str | Path | None = None,
    *,
    now_ns: int | None = None,
    max_age_s: float = 0.5,
    caution: float = DEFAULT_CAUTION,
    margin_m: float | None = None,
    stray_mps: float = 1.0,
) -> CostMap:
    """Compute each cell's cost from its likeliest hazard: unobserved, steep, not drivable, an obstacle or a mover.

    A collision is worse than a detour, so the odds of an obstacle, of ground that is not drivable and of a mover are
    multiplied by `caution`: at 4, a probability of 0.2 blocks a cell. A single camera locates edges only roughly, so
    these hazards are also dilated by `margin_m`, which defaults to the robot's margin, or to 0.4 without a robot.

    An object in `hyperframe.semantics` is treated as an obstacle, or moves with the mover in its cell.

    With a `robot` (a `Robot`, a robot file, or `car`, `rover` or `quadruped`), costs are inflated by its footprint, and
    each layer covers all times until the next. A mover at walking speed may then also deviate to either side of its
    trajectory, at `stray_mps`.

    A cell with a non-finite value costs 1. So does the whole map if the hyperframe is stale, has no finite pose, or is
    more than `max_age_s` away from `now_ns`, the current time on the clock that stamps the images.
    """
    if not isinstance(hyperframe, Hyperframe):
        raise InputError(f"hyperframe must be a Hyperframe, not a {type(hyperframe).__name__}; see Hyperframe.load")
    world_from_base = check_pose(hyperframe.world_from_base, "hyperframe.world_from_base")
    robot = None if robot is None else load_robot(robot)
    age_ns = 0 if now_ns is None else check_now_ns(now_ns, hyperframe.timestamp_ns) - hyperframe.timestamp_ns
    if margin_m is None:
        margin_m = robot.margin_m if robot else POINT_MARGIN_M
    _check_options(max_age_s, caution, margin_m, stray_mps)

    blocked_map = CostMap(
        cost=np.ones(hyperframe.occupancy.shape, np.float32),
        grid=hyperframe.grid,
        times_s=hyperframe.horizons_s,
        world_from_base=world_from_base,
        timestamp_ns=hyperframe.timestamp_ns,
        radius_m=robot.radius_m if robot else 0.0,
    )
    if hyperframe.status == Status.STALE or abs(age_ns) > max_age_s * 1e9:
        return replace(blocked_map, fault=Reason.STALE)
    if not np.isfinite(world_from_base).all():
        return replace(blocked_map, fault=Reason.NOT_FINITE)
    cost, fault, is_starting = _compute_costs(hyperframe, robot, caution, margin_m, stray_mps)
    return replace(blocked_map, cost=cost, fault=fault, starting=is_starting)


def _compute_costs(
    hyperframe: Hyperframe, robot: Robot | None, caution: float, margin_m: float, stray_mps: float
) -> tuple[Float[np.ndarray, "t x y"], Reason | None, bool]:
    """Return the `cost`, `fault` and `starting` fields of the cost map."""
    layers = _read_risk_layers(hyperframe)
    movers = MoverTrajectories(hyperframe, min_probability=1 / (1 + caution))
    ground_cost = _compute_ground_cost(hyperframe, layers, robot, caution)
    occupancy = layers.occupancy
    if layers.objects.any():
        occupancy = movers.add_objects(occupancy, np.where(layers.is_static_finite, layers.objects.clip(0, 1), 0))

    if robot:
        clearance_m = robot.radius_m + margin_m + hyperframe.cell_m / 2
        blind_zone = find_presumed_free_cells(layers.is_known, hyperframe.grid, robot, clearance_m)
        blind_zone &= layers.is_static_finite
        is_starting = bool(blind_zone.any())
        if is_starting:
            ground_cost[blind_zone] = _compute_blind_zone_cost(hyperframe, layers.static, caution)[blind_zone]
        risk = movers.compute_swept_occupancy(occupancy, stray_mps)
    else:
        clearance_m = margin_m
        is_starting = False
        margin_cells = int(margin_m / hyperframe.cell_m + 1e-6)
        risk = dilate_diamond(np.maximum(occupancy, layers.static * layers.is_known), margin_cells)

    cost = np.maximum(_scale_odds(risk.clip(0, 1), caution), ground_cost, dtype=np.float32)
    fault = None if layers.is_finite.all() else Reason.NOT_FINITE
    if fault:
        cost[~layers.is_finite] = 1
    if robot:
        cost = _inflate_costs(cost, clearance_m / hyperframe.cell_m)
    _add_oncoming_cost(cost, movers.compute_oncoming_weight(clearance_m))
    return cost, fault, is_starting


def _check_options(max_age_s: float, caution: float, margin_m: float, stray_mps: float) -> None:
    check_caution(caution)
    if not max_age_s >= 0:
        raise InputError(f"max_age_s must be 0 or more, not {max_age_s}")
    if not 0 <= margin_m <= MAX_MARGIN_M:
        raise InputError(f"margin_m must be from 0 to {MAX_MARGIN_M}, not {margin_m}")
    if not 0 <= stray_mps <= MAX_STRAY_MPS:
        raise InputError(f"stray_mps must be from 0 to {MAX_STRAY_MPS}, not {stray_mps}")


def _read_risk_layers(hyperframe: Hyperframe) -> _RiskLayers:
    objects = _compute_object_probability(hyperframe)
    is_static_finite = np.isfinite(objects)
    for layer in (hyperframe.obstacle, hyperframe.known, hyperframe.drivable, hyperframe.height_m):
        is_static_finite &= np.isfinite(layer)
    is_finite = is_static_finite & np.isfinite(hyperframe.occupancy)
    occupancy = hyperframe.occupancy if is_finite.all() else np.where(is_finite, hyperframe.occupancy, 0)
    static = np.where(is_static_finite, np.maximum(hyperframe.obstacle, 1 - hyperframe.drivable), 1)
    return _RiskLayers(
        static=static.astype(np.float32).clip(0, 1),
        occupancy=occupancy.astype(np.float32, copy=False),
        objects=objects,
        is_known=is_static_finite & (hyperframe.known >= 0.5),
        is_static_finite=is_static_finite,
        is_finite=is_finite,
    )


def _compute_object_probability(hyperframe: Hyperframe) -> Float[np.ndarray, "x y"]:
    """Return the probability of each cell's likeliest class, or 0 if the model has no classes."""
    probability = np.zeros(hyperframe.obstacle.shape, np.float32)
    if hyperframe.semantics is not None:
        for layer in np.moveaxis(hyperframe.semantics, -1, 0):
            np.maximum(probability, layer, out=probability)
    return probability


def _compute_ground_cost(
    hyperframe: Hyperframe, layers: _RiskLayers, robot: Robot | None, caution: float
) -> Float[np.ndarray, "x y"]:
    """Return the maximum of the time-independent costs: static risk, steepness and lack of observation."""
    present_occupancy = layers.occupancy[0]
    is_confident = np.minimum(hyperframe.known, hyperframe.drivable) >= MIN_GROUND_PROBABILITY
    ground_mask = layers.is_static_finite & is_confident & (present_occupancy < 1 - MIN_GROUND_PROBABILITY)
    max_slope_rad = robot.max_slope_rad if robot else POINT_MAX_SLOPE_RAD
    max_step_m = robot.max_step_m if robot else POINT_MAX_STEP_M
    steepness = compute_steepness(hyperframe.height_m, ground_mask, hyperframe.cell_m, max_slope_rad, max_step_m)
    steepness_cost = np.minimum(BLOCKED_THRESHOLD * steepness, 1)

    unobserved_cost = np.where(layers.is_static_finite, 1 - hyperframe.known.clip(0, 1), 1)
    if robot:
        # Halve the cost of known cells, so that it does not mask the other costs. A cell under a mover is ground.
        unobserved_cost = np.where(layers.is_known, unobserved_cost / 2, unobserved_cost * (present_occupancy < 0.5))
    return np.maximum.reduce([_scale_odds(layers.static, caution), steepness_cost, unobserved_cost])


def _compute_blind_zone_cost(
    hyperframe: Hyperframe, static_risk: Float[np.ndarray, "x y"], caution: float
) -> Float[np.ndarray, "x y"]:
    """Return the cost of `static_risk` alone, since the blind zone waives only the lack of observation.

    Where `known` is exactly 0 the cell is out of view and the model outputs its prior, which `caution` must not
    amplify. A teacher encodes "no data" as `drivable` = 0 in all such cells, which is no evidence of a hazard.
    """
    is_unobserved = hyperframe.known == 0
    has_drivable_prior = hyperframe.drivable[is_unobserved].any()
    prior = static_risk if has_drivable_prior else np.nan_to_num(hyperframe.obstacle).clip(0, 1)
    return np.where(is_unobserved, _scale_odds(prior, min(caution, 1)), _scale_odds(static_risk, caution))


def _scale_odds(probability: np.ndarray, factor: float) -> np.ndarray:
    """Return the probability whose odds are `factor` times those of `probability`."""
    return factor * probability / ((factor - 1) * probability + 1)


def _inflate_costs(cost: Float[np.ndarray, "t x y"], radius_cells: float) -> Float[np.ndarray, "t x y"]:
    """Inflate `cost` by a disc: 1 on a blocked cell, 0.5 at `radius_cells` from it, and 0 at twice that distance.

    Costs below `BLOCKED_THRESHOLD` are dilated by `radius_cells`.
    """
    is_blocked = cost >= BLOCKED_THRESHOLD
    max_distance = math.ceil(2 * radius_cells)
    distances = np.sqrt(np.arange(max_distance**2 + 1, dtype=np.float32))
    cost_by_squared_distance = np.maximum(1 - distances / np.float32(2 * radius_cells), 0)
    proximity_cost = cost_by_squared_distance.take(compute_squared_distances(is_blocked, max_distance))
    free_cost = dilate_square((cost * 255).astype(np.uint8) * ~is_blocked, int(radius_cells))
    return np.maximum(proximity_cost, free_cost * np.float32(1 / 255))


def _add_oncoming_cost(cost: Float[np.ndarray, "t x y"], oncoming_weight: UInt8[np.ndarray, "t x y"]) -> None:
    """Raise `cost` in place in proportion to `oncoming_weight`, without blocking any enterable cell."""
    indices = np.flatnonzero(oncoming_weight > 0)
    previous_cost = cost.take(indices)
    max_cost = np.where(previous_cost < BLOCKED_THRESHOLD, np.maximum(previous_cost, BLOCKED_THRESHOLD - 0.01), 1)
    increase = (max_cost - previous_cost) * (ONCOMING_COST_FRACTION / 255) * oncoming_weight.take(indices)
    cost.put(indices, previous_cost + increase)
