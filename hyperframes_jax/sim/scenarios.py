"""Scripted tasks for closed-loop driving. Movers never yield, and are timed to hit a robot that keeps its speed."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.sim.bodies import make_body
from hyperframes_jax.sim.motion import STEP_S, Trajectory, integrate_speed
from hyperframes_jax.sim.roads import LAYOUTS, START_M, Polyline, make_streets
from hyperframes_jax.sim.scenery import make_scenery
from hyperframes_jax.sim.solids import ReliefPatch, Solids, concatenate_solids, make_solid, transform_solids
from hyperframes_jax.sim.traffic import Agent, Traffic
from hyperframes_jax.sim.weather import Light
from hyperframes_jax.sim.world import World, check_choice

_TIMES_S = np.arange(300) * STEP_S
_BUMPER_OFFSET_M = 3.3
"""The distance from the car's base origin to its front bumper."""
_VEHICLE_HALF_LENGTH_M = 2.2
_BARRIER_SIZE_M = (0.4, 3.0, 1.2)


@dataclass(frozen=True, eq=False)
class Scenario:
    """A world, a robot and its task."""

    scenario_type: str
    """A key of `SCRIPTS`."""
    seed: int
    platform: str
    world: World
    """The robot follows `world.ego` until `takeover_s`, when the planner takes control."""
    takeover_s: float
    cruise_mps: float
    reference_line: Float[np.ndarray, "points 2"]
    """The line to follow, which ignores obstacles."""
    goal: Float[np.ndarray, "2"]
    """The robot has arrived when its projection onto the reference line reaches this point."""


class _ScenarioBuilder:
    """A random street and the robot's lane, which a script modifies. Distances are along that lane from the start."""

    def __init__(self, seed: int, platform: str, has_junction: bool) -> None:
        rng = np.random.default_rng([seed, 6])
        self.rng = rng
        self.cruise_mps = rng.uniform(5, 8) if platform == "car" else rng.uniform(1.4, 1.6)
        # When and where the robot's front would hit a mover.
        self.collision_s = rng.uniform(3.0, 3.6)
        self.collision_m = self.cruise_mps * self.collision_s + _BUMPER_OFFSET_M
        junction_range_m = (self.collision_m + 1, self.collision_m + 1) if has_junction else (20, 100)
        self.streets = make_streets(rng, str(rng.choice(LAYOUTS)), 60, None, junction_range_m)
        self.road = self.streets.roads[0]
        self.route = self.streets.make_lane(self.road, 1, self.road.lane_width_m * (self.road.lane_count - 0.5))
        self.start_m = self.route.project_point(self.road.centre.interpolate_pose(START_M))
        self.ego_speeds_mps = np.full(len(_TIMES_S), self.cruise_mps)
        self.takeover_s = 1.0
        self.reference_line = self.compute_pose(np.arange(0.0, 120, 2))[:, :2]
        self.goal = self.compute_pose(self.collision_m + 2)[:2]
        self.agents: list[Agent] = []
        self.obstacles: list[Solids] = []
        self.relief: list[ReliefPatch] = []

    def compute_pose(
        self, distance_m: np.ndarray | float, inwards_m: np.ndarray | float = 0.0
    ) -> Float[np.ndarray, "*n 3"]:
        """Return x, y and yaw at `distance_m` along the lane, offset by `inwards_m` towards the road's centre."""
        return self.route.interpolate_pose(self.start_m + distance_m, -self.streets.driving_side * inwards_m)

    def sample_vehicle_class(self) -> str:
        return "van" if self.rng.random() < 0.2 else "car"

    def add_agent(self, class_name: str, path: Polyline, distances_m: np.ndarray, role: str) -> None:
        self.agents.append(Agent(make_body(class_name, self.rng), Trajectory.from_polyline(path, distances_m), role))

    def add_crate(self, pose: np.ndarray, size_m: tuple[float, float, float]) -> None:
        colour = self.rng.uniform(0.3, 0.8) * np.array([1, 0.8, 0.55])
        self.obstacles.append(transform_solids(make_solid((0, 0, size_m[2] / 2), size_m, colour, "slats"), pose))

    def add_relief(self, height_m: float) -> None:
        """Add an island or a pit that overlaps the reference line, and put the goal behind it."""
        pose = self.compute_pose(self.rng.uniform(4.8, 5.3), self.rng.uniform(-0.9, -0.5))
        self.relief.append(ReliefPatch(pose, self.rng.uniform((1, 1.6), (1.4, 2)), height_m))
        self.goal = self.compute_pose(7.0)[:2]

    def stop_robot(self, start_s: float, duration_s: float, takeover_s: float) -> float:
        """Brake the robot from `start_s` for `duration_s`, and return the distance at which it stops."""
        self.ego_speeds_mps = self.cruise_mps * np.clip(1 - (_TIMES_S - start_s) / duration_s, 0, 1)
        self.takeover_s = takeover_s
        return integrate_speed(self.ego_speeds_mps, 0, 0)[-1]


def _build_crossing(builder: _ScenarioBuilder) -> None:
    """Add one or two pedestrians who cross the road."""
    rng = builder.rng
    side = rng.choice([-1, 1])
    speed_mps = rng.uniform(1.2, 1.9)
    for index in range(rng.integers(1, 3)):
        end_distances_m = builder.collision_m + index + rng.uniform(-1, 1) * np.array([1, -1])
        path = Polyline(builder.compute_pose(end_distances_m, side * np.array([-25, 25]))[:, :2])
        crossing_m = path.length_m / 2 + rng.uniform(-0.5, 0.5)
        builder.add_agent("pedestrian", path, crossing_m + speed_mps * (_TIMES_S - builder.collision_s), "crossing")


def _build_cut_in(builder: _ScenarioBuilder) -> None:
    """Add a slower vehicle that merges from the adjacent lane."""
    rng = builder.rng
    speed_mps = builder.cruise_mps * rng.uniform(0.5, 0.7)
    centre_at_collision_m = builder.collision_m + _VEHICLE_HALF_LENGTH_M
    merge_end_m = centre_at_collision_m + speed_mps * rng.uniform(0.3, 0.8)
    lane_distances_m = np.arange(-30.0, 120, 0.5)
    ramp = np.clip((merge_end_m - lane_distances_m) / max(2.2 * speed_mps, 8), 0, 1)
    offsets_m = float(builder.road.lane_width_m.mean()) * ramp**2 * (3 - 2 * ramp)  # Smoothstep.
    path = Polyline(builder.compute_pose(lane_distances_m, offsets_m)[:, :2])
    path_collision_m = path.project_point(builder.compute_pose(centre_at_collision_m))
    distances_m = path_collision_m + speed_mps * (_TIMES_S - builder.collision_s)
    builder.add_agent(builder.sample_vehicle_class(), path, distances_m, "cut-in")


def _build_braking(builder: _ScenarioBuilder) -> None:
    """Add a leader that brakes to a stop, and accelerates again after 0.5 s."""
    rng = builder.rng
    cruise_mps = builder.cruise_mps
    braking_mps2 = rng.uniform(3, 5)
    gap_m = cruise_mps * rng.uniform(1.0, 1.4)
    stop_s = rng.uniform(1.4, 2.0) + cruise_mps / braking_mps2
    speeds_mps = np.clip(np.maximum(braking_mps2 * (stop_s - _TIMES_S), 2.5 * (_TIMES_S - stop_s - 0.5)), 0, cruise_mps)
    distances_m = integrate_speed(speeds_mps, _BUMPER_OFFSET_M + gap_m + _VEHICLE_HALF_LENGTH_M, 0)
    builder.add_agent(builder.sample_vehicle_class(), builder.route, builder.start_m + distances_m, "leader")
    builder.goal = builder.compute_pose(distances_m[round(stop_s / STEP_S)] - 1)[:2]


def _build_oncoming(builder: _ScenarioBuilder) -> None:
    """Add an oncoming vehicle that turns across the robot's lane into the side road."""
    streets = builder.streets
    junction = builder.road.centre.interpolate_pose(START_M + builder.collision_m + 1)
    side_road = streets.roads[1 + np.abs(np.subtract(streets.junctions_m, START_M + builder.collision_m)).argmin()]
    side_lanes = [streets.make_lane(side_road, direction, side_road.lane_width_m / 2) for direction in (1, -1)]
    outer_point = builder.compute_pose(builder.collision_m, -50.0)[:2]
    exit_lane = min(side_lanes, key=lambda lane: np.hypot(*(lane.points[-1] - outer_point)))
    path = streets.make_lane(builder.road, -1, builder.road.lane_width_m / 2).make_turn(exit_lane, junction)

    # Time the vehicle to reach the intersection of the two paths together with the robot's front.
    ego_distances_m = np.arange(0, 60, 0.25)
    gaps_m = np.linalg.norm(path.points[:, None] - builder.compute_pose(ego_distances_m)[:, :2], axis=-1)
    path_index, ego_index = np.unravel_index(gaps_m.argmin(), gaps_m.shape)
    collision_s = (ego_distances_m[ego_index] - _BUMPER_OFFSET_M) / builder.cruise_mps
    class_name = builder.sample_vehicle_class()
    distances_m = path.distances[path_index] + builder.rng.uniform(4, 6.5) * (_TIMES_S - collision_s)
    builder.add_agent(class_name, path, distances_m, "turning")
    builder.goal = builder.compute_pose(ego_distances_m[ego_index] + 2)[:2]


def _build_kerb(builder: _ScenarioBuilder) -> None:
    """Add a kerbed island on the reference line."""
    builder.add_relief(builder.rng.uniform(0.12, 0.2))


def _build_drop_off(builder: _ScenarioBuilder) -> None:
    """Add a pit on the reference line."""
    builder.add_relief(-builder.rng.uniform(0.5, 1.2))


def _build_stop_then_turn(builder: _ScenarioBuilder) -> None:
    """Stop the robot before a wall, with its goal to one side and out of view."""
    rng = builder.rng
    stop_m = builder.stop_robot(start_s=2.0, duration_s=0.8, takeover_s=3.6)
    builder.add_crate(builder.compute_pose(stop_m + rng.uniform(2.6, 3.2)), _BARRIER_SIZE_M)
    builder.goal = builder.compute_pose(stop_m + rng.uniform(-0.5, 1), rng.uniform(3, 4))[:2]
    builder.reference_line = builder.goal + np.outer([1, -0.2], builder.compute_pose(stop_m)[:2] - builder.goal)


def _build_reversing(builder: _ScenarioBuilder) -> None:
    """Stop the car at a barrier. It must reverse along a line that grazes a low crate, which is then out of view."""
    rng = builder.rng
    builder.cruise_mps = 6.0
    stop_m = builder.stop_robot(start_s=2.6, duration_s=1.4, takeover_s=4.0)
    builder.add_crate(builder.compute_pose(stop_m + rng.uniform(8, 10)), _BARRIER_SIZE_M)
    builder.add_crate(builder.compute_pose(stop_m - rng.uniform(5, 6), 2.3), (0.8, 0.8, rng.uniform(0.5, 0.7)))
    builder.reference_line = builder.compute_pose(stop_m - np.array([0, 4, 12]), np.array([0, 1.3, 1.3]))[:, :2]
    builder.goal = builder.compute_pose(stop_m - 7.5, 1.3)[:2]
    builder.cruise_mps = 3.0


SCRIPTS: dict[str, tuple[str, Callable[[_ScenarioBuilder], None]]] = {
    "crossing": ("car", _build_crossing),
    "cut-in": ("car", _build_cut_in),
    "braking": ("car", _build_braking),
    "oncoming": ("car", _build_oncoming),
    "kerb": ("rover", _build_kerb),
    "drop-off": ("quadruped", _build_drop_off),
    "stop-then-turn": ("rover", _build_stop_then_turn),
    "reversing": ("car", _build_reversing),
}
"""The platform and script of each scenario type."""
_MOVER_SCENARIOS = list(SCRIPTS)[:4]
_STATIC_SCENARIOS = list(SCRIPTS)[4:]


def get_scenario_type(seed: int) -> str:
    """Return the default scenario type of `seed`. Four of every five seeds have a mover in the robot's path."""
    return [*_MOVER_SCENARIOS, _STATIC_SCENARIOS[seed // 5 % 4]][seed % 5]


def make_scenario(seed: int, kind: str | None = None) -> Scenario:
    """Return a random scenario of the type `kind`, a key of `SCRIPTS`, which `seed` chooses if it is None.

    The streets are independent of those that `make_world` generates from any seed.
    """
    if seed < 0:
        raise InputError(f"seed must be 0 or more, not {seed}")
    scenario_type = kind or get_scenario_type(seed)
    check_choice("scenario", scenario_type, tuple(SCRIPTS))
    platform, run_script = SCRIPTS[scenario_type]
    builder = _ScenarioBuilder(seed, platform, has_junction=scenario_type == "oncoming")
    run_script(builder)

    progress_m = integrate_speed(builder.ego_speeds_mps, builder.start_m, 0)
    traffic = Traffic(builder.rng, builder.streets, builder.route, progress_m)
    for agent in builder.agents:
        traffic.add_agent(agent)
    agents = traffic.generate_background_agents()
    if scenario_type in _STATIC_SCENARIOS:
        agents = [agent for agent in agents if agent.role != "oncoming"]
    world = World(
        agents=tuple(agents),
        scenery=concatenate_solids([make_scenery(builder.rng, builder.streets), *builder.obstacles]),
        ego=Trajectory.from_polyline(builder.route, progress_m),
        streets=builder.streets,
        light=Light.sample_daylight(builder.rng),
        texture_seed=seed,
        relief=tuple(builder.relief),
    )
    return Scenario(
        scenario_type,
        seed,
        platform,
        world,
        builder.takeover_s,
        builder.cruise_mps,
        builder.reference_line,
        builder.goal,
    )
