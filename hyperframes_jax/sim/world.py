"""A simulated world, which is the ground truth at every time, and the generator of random street worlds."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.geometry.boxes import Box, compute_bev_iou
from hyperframes_jax.geometry.poses import Pose, compute_yaw, invert_pose, transform_points
from hyperframes_jax.sim.bodies import Body, make_body
from hyperframes_jax.sim.motion import (
    STATE_DISTANCE,
    STATE_SPEED,
    STEP_S,
    Trajectory,
    compute_driven_distances,
    sample_speed_profile,
)
from hyperframes_jax.sim.roads import LAYOUTS, START_M, Streets, make_streets, sample_smooth_noise
from hyperframes_jax.sim.scenery import make_far_scenery, make_scenery
from hyperframes_jax.sim.solids import ReliefPatch, Solids, animate_limbs, concatenate_solids, transform_solids
from hyperframes_jax.sim.traffic import Agent, FarTraffic, Traffic
from hyperframes_jax.sim.weather import Light, Weather, make_weather

BEHAVIOURS = ("drive", "turn", "stop-and-go", "standing")
BEHAVIOUR_PROBABILITIES = (0.42, 0.3, 0.2, 0.08)
LAYOUT_PROBABILITIES = (0.38, 0.42, 0.2)
TRAFFIC_TYPES = ("usual", "junction")
LABEL_RANGE_M = 80.0
OCCLUSION_THRESHOLDS = (0.9, 0.5)
"""A label's occlusion level is the number of these that its visible fraction is below."""
UNKNOWN_OCCLUSION = 3


@dataclass(frozen=True, eq=False)
class World:
    """The ground at z = 0, its relief, and the objects on it. The default is an empty plain."""

    agents: tuple[Agent, ...] = ()
    """An agent's index is the track of its labels."""
    scenery: Solids = field(default_factory=lambda: concatenate_solids([]))
    ego: Trajectory = field(default_factory=lambda: Trajectory.standing(0, 0))
    """The robot's trajectory."""
    streets: Streets | None = None
    light: Light = field(default_factory=Light)
    texture_seed: int = 0
    weather: Weather = field(default_factory=Weather)
    relief: tuple[ReliefPatch, ...] = ()

    @property
    def holes(self) -> list[ReliefPatch]:
        """The pits of the relief."""
        return [patch for patch in self.relief if patch.height_m < 0]

    @cached_property
    def standing(self) -> Solids:
        """The static solids: the scenery and the relief."""
        return concatenate_solids([self.scenery, *(patch.solids for patch in self.relief)])

    def in_weather(self, name: str) -> "World":
        """Return the same streets and traffic in the weather `name`: day, dusk, rain or fog."""
        weather, light = make_weather(name, self.light, np.random.default_rng([self.texture_seed, 5]))
        return replace(self, weather=weather, light=light)

    def compute_agent_states(self, time_s: float) -> Float[np.ndarray, "agents 5"]:
        """Return `Trajectory.at(time_s)` of every agent."""
        return np.array([agent.trajectory.at(time_s) for agent in self.agents]).reshape(-1, 5)

    def compute_agent_solids(self, time_s: float) -> Solids:
        """Return the solids, in the world frame, of the agents that are present at `time_s`."""
        body_solids = self._body_solids
        states = self.compute_agent_states(time_s)[body_solids["owner"]]
        limbs = np.flatnonzero(body_solids["swing"])
        limb_owners = body_solids["owner"][limbs]
        strides_m = np.array([agent.body.stride_m for agent in self.agents])[limb_owners]
        gait_phase = 2 * np.pi * states[limbs, STATE_DISTANCE] / strides_m + limb_owners
        solids = concatenate_solids([body_solids])
        solids[limbs] = animate_limbs(body_solids[limbs], gait_phase, np.minimum(states[limbs, STATE_SPEED], 1))
        is_present = np.isfinite(states[:, 0])
        return transform_solids(solids.compress(is_present), states[is_present, :3])

    def compute_all_solids(self, time_s: float) -> Solids:
        """Return the agents' solids at `time_s`, followed by the static ones."""
        return concatenate_solids([self.compute_agent_solids(time_s), self.standing])

    def boxes(
        self,
        time_s: float,
        world_from_base: Pose,
        visible_share: Float[np.ndarray, " agents"],
        range_m: float = LABEL_RANGE_M,
    ) -> list[Box]:
        """Return the labels, in the base frame, of the agents within `range_m` at `time_s`.

        `visible_share` is each agent's visible fraction. It is NaN outside the image, where occlusion is unknown.
        """
        base_from_world = invert_pose(world_from_base)
        base_yaw = compute_yaw(world_from_base)
        boxes = []
        for track, (agent, state) in enumerate(zip(self.agents, self.compute_agent_states(time_s), strict=True)):
            x, y, world_yaw = state[:3]
            length, width, height = agent.body.size_m.tolist()
            forward, left, up = transform_points(base_from_world, np.array([x, y, height / 2])).tolist()
            if np.hypot(forward, left) < range_m:
                yaw = float((world_yaw - base_yaw + np.pi) % (2 * np.pi) - np.pi)
                occlusion = _get_occlusion_level(visible_share[track])
                boxes.append(
                    Box(track, agent.body.class_name, (forward, left, up), (length, width, height), yaw, occlusion)
                )
        return boxes

    @cached_property
    def _body_solids(self) -> Solids:
        """All agents' solids in their own frames, with `owner` set."""
        bodies = [agent.body.solids for agent in self.agents]
        solids = concatenate_solids(bodies)
        solids["owner"] = np.repeat(np.arange(len(bodies)), np.array([len(body) for body in bodies], int))
        return solids


def _get_occlusion_level(visible_fraction: float) -> int:
    if np.isnan(visible_fraction):
        return UNKNOWN_OCCLUSION
    return sum(int(visible_fraction < threshold) for threshold in OCCLUSION_THRESHOLDS)


def check_choice(name: str, value: str | None, choices: tuple[str, ...]) -> None:
    """Raise an `InputError` that quotes `name` unless `value` is None or one of `choices`."""
    if value is not None and value not in choices:
        raise InputError(f"no {name} {value!r}; choose from {', '.join(choices)}")


def make_world(
    seed: int,
    seconds: float = 10.0,
    speeds: tuple[float, float] = (3.0, 13.0),
    behaviour: str | None = None,
    layout: str | None = None,
    traffic: str = "usual",
) -> World:
    """Return a random street world that lasts `seconds`, around a robot whose cruising speed is within `speeds` m/s.

    `seed` chooses `behaviour` and `layout` if they are None.
    """
    check_choice("behaviour", behaviour, BEHAVIOURS)
    check_choice("layout", layout, (*LAYOUTS, "far"))
    check_choice("traffic", traffic, TRAFFIC_TYPES)
    rng, street_rng, scenery_rng, traffic_rng = np.random.default_rng(seed).spawn(4)
    # Both are always drawn, so that passing one does not change the later random numbers.
    random_behaviour = str(rng.choice(BEHAVIOURS, p=BEHAVIOUR_PROBABILITIES))
    random_layout = str(rng.choice(LAYOUTS, p=LAYOUT_PROBABILITIES))
    is_far = layout == "far"
    if is_far and random_behaviour == "turn":
        random_behaviour = "drive"
    behaviour = behaviour or random_behaviour
    layout = layout or random_layout
    light = Light.sample_daylight(rng)

    speed_fraction = rng.random() * (1 if behaviour == "drive" else 0.6)
    cruise_mps = np.interp(speed_fraction, (0, 1), speeds) * (behaviour != "standing")
    corner_m = min(cruise_mps, 6) * min(seconds, 10) * rng.uniform(0, 0.35) if behaviour == "turn" else None
    travel_m = 1.2 * cruise_mps * seconds
    if is_far:
        streets = make_streets(street_rng, "open", travel_m + 120, corner_m, (10, 250), (0.02, 0.08, 0.2))
    elif traffic == "junction":
        approach_m = cruise_mps * min(seconds, 10) * 0.6
        streets = make_streets(street_rng, layout, travel_m, corner_m, (approach_m + 12, approach_m + 20))
    else:
        streets = make_streets(street_rng, layout, travel_m, corner_m)

    road = streets.roads[0]
    lateral_noise_m = 0.25 * sample_smooth_noise(rng, len(road.lane_width_m), 120)
    route = streets.make_lane(road, 1, road.lane_width_m * (rng.integers(road.lane_count) + 0.5) + lateral_noise_m)
    speeds_mps = sample_speed_profile(rng, int(seconds / STEP_S) + 3, cruise_mps, behaviour == "stop-and-go")
    progress_m = compute_driven_distances(route, route.project_point(road.centre.interpolate_pose(START_M)), speeds_mps)
    if is_far:
        agents = FarTraffic(traffic_rng, streets, route, progress_m).generate_far_agents()
        scenery = make_far_scenery(scenery_rng, streets)
    else:
        agents = Traffic(traffic_rng, streets, route, progress_m).generate_agents(traffic == "junction")
        scenery = make_scenery(scenery_rng, streets)
    return World(tuple(agents), scenery, Trajectory.from_polyline(route, progress_m), streets, light, texture_seed=seed)


class _GroupType(NamedTuple):
    """A type of row of stationary agents."""

    probability: float
    class_names: tuple[str, ...]
    """Sampled uniformly, so a repeated name is likelier."""
    max_count: int
    spacing_range_m: tuple[float, float]
    yaw_deviation_rad: float


_GROUP_TYPES = (
    _GroupType(0.45, ("car",) * 8 + ("van",), 6, (2.3, 3.2), 0.05),
    _GroupType(0.2, ("car", "car", "car", "van", "van", "truck", "bus", "tram"), 1, (0, 0), 0),
    _GroupType(0.2, ("pedestrian",), 4, (0.6, 1.6), 1.0),
    _GroupType(0.15, ("cyclist", "cyclist", "cyclist", "cone"), 2, (1, 3), 0.3),
)
_EGO_CLEARANCE_SIZE_M = (6.0, 2.6, 1.0)


def add_stationary_groups(world: World, group_count: int, rng: np.random.Generator) -> World:
    """Return `world` with more varied training objects: car parks, groups of people, and reshaped cars and vans.

    The groups overlap neither the robot's route nor other stationary agents. Moving agents may pass through them.
    """
    agents = list(world.agents)
    route = world.ego.xy_yaw[::8]
    occupied_boxes = [[x, y, 0, *_EGO_CLEARANCE_SIZE_M, yaw] for x, y, yaw in route]
    for agent in agents:
        if len(agent.trajectory.xy_yaw) == 1:
            occupied_boxes.append(_to_box_row(agent.body, *agent.trajectory.xy_yaw[0]))

    for type_index in rng.choice(len(_GROUP_TYPES), group_count, p=[group.probability for group in _GROUP_TYPES]):
        group = _GROUP_TYPES[type_index]
        x, y, heading = rng.choice(route)
        offset = rng.uniform(0, 40) + 1j * rng.choice([-1, 1]) * rng.uniform(3, 15)
        position = x + 1j * y + offset * np.exp(1j * heading)
        is_perpendicular = rng.random() < 0.4
        group_yaw = heading + (np.pi / 2 + rng.normal(0, 0.1) if is_perpendicular else rng.uniform(0, np.pi))
        for _ in range(rng.integers(group.max_count) + 1):
            position += (1j * rng.uniform(*group.spacing_range_m) + rng.normal(0, 0.2)) * np.exp(1j * group_yaw)
            body = make_body(str(rng.choice(group.class_names)), rng)
            yaw = group_yaw + rng.normal(0, group.yaw_deviation_rad) + np.pi * rng.integers(2)
            box = _to_box_row(body, position.real, position.imag, yaw)
            if not compute_bev_iou(np.array([box]), np.array(occupied_boxes)).any():
                agents.append(Agent(body, Trajectory.standing(position.real, position.imag, yaw)))
                occupied_boxes.append(box)
    return replace(world, agents=tuple(replace(agent, body=_reshape_vehicle(agent.body, rng)) for agent in agents))


def _to_box_row(body: Body, x: float, y: float, yaw: float) -> list[float]:
    return [x, y, 0, *body.size_m, yaw]


def _reshape_vehicle(body: Body, rng: np.random.Generator) -> Body:
    """Give a car or van random proportions, rounder corners and a sloping bonnet. Other bodies are unchanged."""
    if body.class_name not in ("car", "van"):
        return body
    solids = concatenate_solids([body.solids])
    scale = rng.uniform((0.88, 0.9, 0.95), (1.03, 1.02, 1.06))
    solids["centre"] *= scale
    solids["axes"] *= scale[:, None]
    solids["rounding"][:2] *= rng.uniform(1, (1.4, 1.7, 1.6), (2, 3))
    # Shorten the top of the lower shell at its front only.
    extra_taper = rng.uniform(0, 0.12)
    shift_m = extra_taper * solids["axes"][0, 0, 0] / 2
    solids["taper"][0, 0] += extra_taper
    solids["axes"][0, 0, 2] -= shift_m
    solids["centre"][0, 0] -= shift_m
    return replace(body, solids=solids)
