"""The `indoors` layout: a warehouse with racks, pallets, barrels, people and forklifts around a differential drive.

Lengths are in metres, and colours are RGB from 0 to 1.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from hyperframes_jax.sim.bodies import Body, make_body
from hyperframes_jax.sim.motion import STEP_S, Trajectory, integrate_speed, sample_speed_profile
from hyperframes_jax.sim.solids import (
    CYLINDER_Y,
    CYLINDER_Z,
    ROUNDED_BOX,
    SIDES,
    Solids,
    concatenate_solids,
    make_rod,
    make_solid,
    transform_solids,
)
from hyperframes_jax.sim.traffic import Agent, has_overlap
from hyperframes_jax.sim.weather import Light
from hyperframes_jax.sim.world import BEHAVIOUR_PROBABILITIES, BEHAVIOURS, World, check_choice

BAY_LENGTH_M = 3.0
"""The walls, ceiling and racks repeat at this interval."""
RACK_DEPTH_M = 1.1
MAX_YAW_RATE_RADPS = 0.9
YAW_GAIN = 2.5
"""The robot's yaw rate per radian of heading error, in 1/s."""
MAX_DRIVING_ERROR_RAD = 0.7
"""The robot rotates in place while its heading error exceeds this."""
PROPOSALS_PER_AGENT = 1.3
"""Compensates for the proposals that are rejected."""
CLEARANCE_M = 0.2
_ROBOT_HALF_SIZE_M = np.array([0.8, 0.7])

_DARK_COLOUR = (0.07, 0.07, 0.08)
_WOOD_COLOUR = (0.68, 0.55, 0.36)
_CARDBOARD_COLOUR = (0.7, 0.54, 0.36)
_LAMP_COLOUR = (2, 2, 1.9)
_ORANGE = (0.85, 0.4, 0.1)
_YELLOW = (0.85, 0.7, 0.15)
_PAINT_COLOURS = [(0.12, 0.25, 0.6), _ORANGE, (0.15, 0.42, 0.28), (0.7, 0.14, 0.12), _YELLOW]


class _Population(NamedTuple):
    class_name: str
    count_per_100_m2: float
    speed_range_mps: tuple[float, float] | None = None
    """None for stationary agents."""


_POPULATIONS = (
    _Population("forklift", 0.35, (1.3, 2.6)),
    _Population("pedestrian", 0.9, (1.1, 1.7)),
    _Population("forklift", 0.35),
    _Population("pedestrian", 0.4),
    _Population("pallet", 1.6),
    _Population("barrel", 1.2),
)


def make_warehouse(
    seed: int, seconds: float, speed_range_mps: tuple[float, float], behaviour: str | None = None
) -> World:
    """Return a random warehouse along the x axis, for a drive of `seconds`. `seed` chooses `behaviour` if None."""
    check_choice("behaviour", behaviour, BEHAVIOURS)
    rng, scenery_rng, agent_rng = np.random.default_rng([seed, 7]).spawn(3)
    random_behaviour = str(rng.choice(BEHAVIOURS, p=BEHAVIOUR_PROBABILITIES))
    behaviour = behaviour or random_behaviour
    half_width_m = rng.uniform(4, 7)
    cruise_mps = rng.uniform(*speed_range_mps) * (behaviour != "standing")
    speeds_mps = sample_speed_profile(rng, int(seconds / STEP_S) + 3, cruise_mps, behaviour == "stop-and-go")
    ego = _sample_ego_trajectory(rng, speeds_mps, half_width_m - 2, 1.0 if behaviour == "turn" else 0.25)
    bays = np.arange(-2, (ego.xy_yaw[:, 0].max() + rng.uniform(10, 18)) // BAY_LENGTH_M + 1)
    floor_bounds = np.array([[bays[0] * BAY_LENGTH_M, -half_width_m], [(bays[-1] + 1) * BAY_LENGTH_M, half_width_m]])
    light = Light(elevation=1.4, sun=rng.uniform(0.1, 0.3), ambient=rng.uniform(0.8, 1.05), cloud=0.5)
    agents = _generate_agents(agent_rng, floor_bounds, ego)
    return World(agents, _make_hall(scenery_rng, floor_bounds), ego, light=light, texture_seed=seed)


def _sample_ego_trajectory(
    rng: np.random.Generator, speeds_mps: np.ndarray, max_lateral_m: float, lateral_fraction: float
) -> Trajectory:
    """Drive a unicycle to waypoints on alternating sides, up to `lateral_fraction` of `max_lateral_m` from y = 0."""
    position = 1j * rng.uniform(-0.5, 0.5) * max_lateral_m
    yaw = rng.normal(0, 0.1)
    waypoint = position + 2
    poses = []
    for speed_mps in speeds_mps:
        poses.append((position.real, position.imag, yaw))
        if waypoint.real - position.real < 0.4:
            lateral_m = -np.sign(position.imag) * lateral_fraction * rng.uniform(0.4, 1) * max_lateral_m
            waypoint = position.real + rng.uniform(2, 4) / lateral_fraction**0.5 + 1j * lateral_m
        heading_error = np.angle((waypoint - position) * np.exp(-1j * yaw))
        yaw_rate = np.clip(YAW_GAIN * heading_error, -MAX_YAW_RATE_RADPS, MAX_YAW_RATE_RADPS)
        yaw += STEP_S * yaw_rate * min(speed_mps / 0.3, 1)
        speed_fraction = np.clip(1 - (heading_error / MAX_DRIVING_ERROR_RAD) ** 2, 0, 1)
        position += STEP_S * speed_mps * speed_fraction * np.exp(1j * yaw)
    return Trajectory(np.array(poses))


def _generate_agents(
    rng: np.random.Generator, floor_bounds: Float[np.ndarray, "2 2"], ego: Trajectory
) -> tuple[Agent, ...]:
    """Propose agents with their whole trajectories, and accept those that overlap nothing."""
    floor_area_m2 = np.ptp(floor_bounds, axis=0).prod()
    agents = []
    footprints = [(ego.xy_yaw, _ROBOT_HALF_SIZE_M)]
    for class_name, count_per_100_m2, speed_range_mps in _POPULATIONS:
        for _ in range(rng.poisson(PROPOSALS_PER_AGENT * count_per_100_m2 * floor_area_m2 / 100)):
            body = _make_warehouse_body(class_name, rng)
            poses = _sample_straight_poses(rng, body, floor_bounds, speed_range_mps, len(ego.xy_yaw))
            half_size_m = body.size_m[:2] / 2 + CLEARANCE_M
            if not any(has_overlap(poses, half_size_m, *footprint) for footprint in footprints):
                footprints.append((poses, half_size_m))
                agents.append(Agent(body, Trajectory(poses), "moving" if speed_range_mps else "parked"))
    return tuple(agents)


def _sample_straight_poses(
    rng: np.random.Generator,
    body: Body,
    floor_bounds: Float[np.ndarray, "2 2"],
    speed_range_mps: tuple[float, float] | None,
    step_count: int,
) -> Float[np.ndarray, "steps 3"]:
    """Return poses along a straight line, roughly parallel to a wall, on which `body` stops before the walls."""
    min_xy, max_xy = floor_bounds + np.hypot(*body.size_m[:2]) / 2 * np.array([[1], [-1]])
    start = rng.uniform(min_xy, max_xy)
    yaw = rng.choice(4, p=[0.38, 0.12, 0.38, 0.12]) * np.pi / 2 + rng.normal(0, 0.2)
    direction = np.array([np.cos(yaw), np.sin(yaw)])
    walls_behind_m, walls_ahead_m = np.sort((np.array([min_xy, max_xy]) - start) / direction, 0)
    speed_mps = rng.uniform(*speed_range_mps) if speed_range_mps else 0
    distances_m = integrate_speed(np.full(step_count, speed_mps), 0, int(rng.integers(step_count)))
    distances_m = distances_m.clip(walls_behind_m.max(), walls_ahead_m.min())
    return np.c_[start + distances_m[:, None] * direction, np.full(step_count, yaw)]


def _make_hall(rng: np.random.Generator, floor_bounds: Float[np.ndarray, "2 2"]) -> Solids:
    """Return the walls, doors, ceiling, lamps, floor markings, racks and pillars around `floor_bounds`."""
    (min_x, _), (max_x, aisle_half_width) = floor_bounds
    height = rng.uniform(4, 6.5)
    wall_colour = rng.uniform(0.6, 0.9) * rng.uniform(0.92, 1, 3)
    rack_colour = rng.choice(_PAINT_COLOURS)
    material = str(rng.choice(["bricks", "slats"]))
    width = 2 * (aisle_half_width + RACK_DEPTH_M)
    parts = []
    for x, side in ((min_x, -1), (max_x, 1)):
        centre = (x + side * 0.15, 0, height / 2)
        repeat = (1, round(width / 2), round(height / 2))
        end_wall = make_solid(centre, (0.3, width + 0.6, height), wall_colour, material, repeat=repeat, grain=0.5)
        door = make_solid((x, rng.uniform(-2, 2), 1.5), (0.1, 3, 3), rng.choice(_PAINT_COLOURS), "slats", repeat=2)
        parts += [end_wall, door]

    for x in np.arange(min_x, max_x - 1, BAY_LENGTH_M) + BAY_LENGTH_M / 2:
        ceiling_size = (BAY_LENGTH_M, width, 0.2)
        ceiling = make_solid((x, 0, height + 0.1), ceiling_size, wall_colour * 0.9, "slats", repeat=(1, 5, 1))
        beam = make_solid((x, 0, height - 0.15), (0.25, width, 0.3), wall_colour * 0.5)
        parts += [ceiling, beam]
        for side in SIDES:
            centre = (x, side * (width / 2 + 0.15), height / 2)
            wall = make_solid(centre, (BAY_LENGTH_M, 0.3, height), wall_colour, material, repeat=(2, 1, 3), grain=0.5)
            lamp_centre = (x + 1.5, side * aisle_half_width / 2, height - 0.2)
            lamp = make_solid(lamp_centre, (1.4, 0.3, 0.08), _LAMP_COLOUR, grain=0)
            marking = make_solid((x, side * (aisle_half_width - 0.3), 0), (BAY_LENGTH_M, 0.12, 0.004), _YELLOW)
            if rng.random() < 0.7:
                rack_or_pillar = concatenate_solids(_make_rack(rng, rack_colour))
            else:
                rack_or_pillar = make_solid((0, 0, height / 2), (0.5, 0.5, height), wall_colour)
            rack_pose = (x, side * (aisle_half_width + RACK_DEPTH_M / 2), 0)
            parts += [wall, lamp, marking, transform_solids(rack_or_pillar, rack_pose)]
    return concatenate_solids(parts)


def _make_rack(rng: np.random.Generator, upright_colour: np.ndarray) -> list[Solids]:
    """Return four uprights, and three shelves with up to four boxes each."""
    length = BAY_LENGTH_M - 0.1
    parts = [
        make_solid((x * length / 2, y * 0.5, 1.7), (0.09, 0.09, 3.4), upright_colour) for x in SIDES for y in SIDES
    ]
    for shelf_z in (0.2, 1.3, 2.4):
        parts.append(make_solid((0, 0, shelf_z), (length, RACK_DEPTH_M, 0.1), _ORANGE))
        for x in np.linspace(-1.05, 1.05, 4)[rng.random(4) < 0.75]:
            size = rng.uniform((0.4, 0.5, 0.3), (0.65, 1, 0.85))
            hue = _CARDBOARD_COLOUR if rng.random() < 0.6 else rng.choice(_PAINT_COLOURS)
            colour = np.multiply(hue, rng.uniform(0.7, 1.15))
            parts.append(make_solid((x, 0, shelf_z + 0.05 + size[2] / 2), size, colour, "cargo"))
    return parts


def _make_warehouse_body(class_name: str, rng: np.random.Generator) -> Body:
    builders = {"pallet": _make_pallet, "barrel": _make_barrel, "forklift": _make_forklift}
    if class_name in builders:
        return Body(class_name, concatenate_solids(builders[class_name](rng)))
    return make_body(class_name, rng)


def _make_pallet(rng: np.random.Generator) -> list[Solids]:
    width = rng.choice([0.8, 1.0, 1.2])
    load_height = rng.uniform(0.5, 1.4)
    layer_count = rng.integers(1, 4)
    hue = _CARDBOARD_COLOUR if rng.random() < 0.7 else (0.8, 0.82, 0.85)
    colour = np.multiply(hue, rng.uniform(0.75, 1.15))
    runners = [make_solid((0, y * (width / 2 - 0.05), 0.05), (1.2, 0.1, 0.1), _WOOD_COLOUR) for y in (-1, 0, 1)]
    deck = make_solid((0, 0, 0.125), (1.2, width, 0.05), _WOOD_COLOUR, "slats")
    load_size = (1.15, width - 0.05, load_height)
    load = make_solid((0, 0, 0.15 + load_height / 2), load_size, colour, "cargo", repeat=(2, 2, layer_count))
    return [*runners, deck, load]


def _make_barrel(rng: np.random.Generator) -> list[Solids]:
    colour = rng.choice(_PAINT_COLOURS) * rng.uniform(0.6, 1.1)
    diameter = rng.uniform(0.55, 0.65)
    height = rng.uniform(0.85, 1)
    drum = make_solid((0, 0, height / 2), (diameter, diameter, height), colour, rounding=CYLINDER_Z, gloss=0.6)
    hoop_size = (diameter + 0.03, diameter + 0.03, 0.04)
    hoops = [make_solid((0, 0, z * height), hoop_size, colour * 0.6, rounding=CYLINDER_Z) for z in (0.33, 0.66, 0.98)]
    return [drum, *hoops]


def _make_forklift(rng: np.random.Generator) -> list[Solids]:
    colour = rng.choice(_PAINT_COLOURS[1:]) * rng.uniform(0.8, 1.1)
    width = rng.uniform(1.05, 1.25)
    chassis = make_solid((-0.4, 0, 0.6), (1.8, width, 0.9), colour, rounding=ROUNDED_BOX, gloss=1, grain=0.2)
    seat = make_solid((-0.5, 0, 1.25), (0.45, 0.5, 0.5), _DARK_COLOUR, rounding=ROUNDED_BOX)
    roof = make_solid((-0.3, 0, 2.08), (1.2, width - 0.1, 0.06), _DARK_COLOUR, "slats")
    carriage = make_solid((0.62, 0, 0.5), (0.06, width - 0.2, 0.6), _DARK_COLOUR, "slats")
    parts = [chassis, seat, roof, carriage]
    for side in SIDES:
        y = side * (width / 2 - 0.1)
        wheel_size = (0.56, 0.22, 0.56)
        wheels = [make_solid((x, y, 0.28), wheel_size, (0.5,) * 3, "wheel", rounding=CYLINDER_Y) for x in (-0.9, 0.2)]
        roof_posts = [make_rod((x, y, 1), (x, y, 2.08), 0.07, _DARK_COLOUR) for x in (-0.85, 0.25)]
        mast = make_solid((0.55, side * 0.3, 1.2), (0.12, 0.1, 2.3), _DARK_COLOUR)
        fork = make_solid((0.95, side * 0.3, 0.15), (0.7, 0.12, 0.05), _DARK_COLOUR)
        parts += [*wheels, *roof_posts, mast, fork]
    return parts
