"""Populate streets with agents by rejection sampling.

Each agent is proposed with its whole trajectory, timed to meet the robot, and is accepted only if it never overlaps the
robot or an earlier agent. Agents do not react to each other.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from hyperframes_jax.sim.bodies import Body, make_body
from hyperframes_jax.sim.motion import (
    STEP_S,
    Trajectory,
    compute_driven_distances,
    integrate_speed,
    sample_speed_profile,
)
from hyperframes_jax.sim.roads import Polyline, Road, Streets, sample_smooth_noise

type Proposal = Callable[[int], bool]
"""Proposes an agent that meets the robot at the given step, and returns whether it was accepted."""

CLEARANCE_M = (0.35, 0.1)
"""Added to an agent's half length and half width in the overlap test."""
EGO_HALF_SIZE_M = (2.6, 0.95)
DENSITY_RANGE = (0.6, 1.4)
"""A random factor on all of a world's traffic rates."""
VEHICLE_PROBABILITIES = {"car": 0.76, "van": 0.16, "truck": 0.04, "bus": 0.025, "tram": 0.015}
FAR_VEHICLE_PROBABILITIES = {"car": 0.66, "van": 0.17, "truck": 0.17}
PEDESTRIAN_DENSITY = {"town": 1.0, "suburb": 0.6, "open": 0.25}
SPEED_RANGES_MPS = {"pedestrian": (1.05, 1.9), "cyclist": (3, 7)}
VEHICLE_SPEED_RANGE_MPS = (4, 13)
STOP_AND_GO_PROBABILITY = 0.2
MIN_PARKING_WIDTH_M = 2

# The area that `FarTraffic` fills: along the road from the robot, and beyond the outer lanes.
FAR_AHEAD_M = 250.0
FAR_BEHIND_M = 100.0
FAR_LATERAL_M = 14.0


@dataclass(frozen=True, eq=False)
class Agent:
    """A labelled object and its motion."""

    body: Body
    trajectory: Trajectory
    role: str = "placed"
    """The behaviour that it was generated with: leader, oncoming, parked and so on."""


def has_overlap(poses_a: np.ndarray, half_size_a: np.ndarray, poses_b: np.ndarray, half_size_b: np.ndarray) -> bool:
    """Return whether any corresponding rectangles overlap, by the separating axis test. Poses are x, y and yaw."""
    is_separated = np.zeros(len(poses_a), bool)
    relative_yaw = poses_a[:, 2] - poses_b[:, 2]
    cos, sin = np.abs(np.cos(relative_yaw)), np.abs(np.sin(relative_yaw))
    world_offset = (poses_a[:, 0] - poses_b[:, 0]) + 1j * (poses_a[:, 1] - poses_b[:, 1])
    for poses, half_size, other_size in ((poses_a, half_size_a, half_size_b), (poses_b, half_size_b, half_size_a)):
        offset = world_offset * np.exp(-1j * poses[:, 2])
        is_separated |= np.abs(offset.real) > half_size[..., 0] + other_size[..., 0] * cos + other_size[..., 1] * sin
        is_separated |= np.abs(offset.imag) > half_size[..., 1] + other_size[..., 0] * sin + other_size[..., 1] * cos
    return not is_separated.all()


def _retry_proposal(propose: Callable[[], bool], attempt_count: int) -> None:
    """Call `propose` until it succeeds, at most `attempt_count` times."""
    for _ in range(attempt_count):
        if propose():
            return


class Traffic:
    """Generates agents around a robot whose distance along `route` at each step is `progress_m`."""

    collision_range_m = 70.0
    """Agents may overlap while they are farther than this from the robot."""
    vehicle_probabilities = VEHICLE_PROBABILITIES

    def __init__(
        self, rng: np.random.Generator, streets: Streets, route: Polyline, progress_m: Float[np.ndarray, " steps"]
    ) -> None:
        self.rng = rng
        self.streets = streets
        self.route = route
        self.progress_m = progress_m
        self.main_road = streets.roads[0]
        self.step_count = len(progress_m)
        self.ego_poses = route.interpolate_pose(progress_m)
        self.ego_speeds_mps = np.gradient(progress_m) / STEP_S
        self.agents: list[Agent] = []
        # Row 0 is the robot, and the following rows are the agents. The arrays double in size when they are full.
        self._poses = np.empty((64, self.step_count, 3), np.float32)
        self._half_sizes_m = np.empty((64, 2))
        self._poses[0] = self.ego_poses
        self._half_sizes_m[0] = EGO_HALF_SIZE_M

    def generate_agents(self, has_extra_manoeuvres: bool = False) -> list[Agent]:
        """Add all types of traffic. With `has_extra_manoeuvres`, crossing, turning and braking vehicles come first."""
        rng = self.rng
        duration_s = self.step_count * STEP_S
        if has_extra_manoeuvres:
            for _ in range(round(0.3 * duration_s + 0.5)):
                for propose in (self._propose_junction, self._propose_braking, self._propose_junction):
                    self._propose_at_random_steps(propose, 6)
        density = rng.uniform(*DENSITY_RANGE)
        if self.ego_speeds_mps.max() > 2.5:
            for _ in range(rng.choice([0, 1, 2, 3], p=[0.12, 0.4, 0.36, 0.12])):
                _retry_proposal(self._propose_leader, 4)
        pedestrian_density = PEDESTRIAN_DENSITY[self.streets.layout]
        for propose, rate_per_s in (
            (self._propose_junction, 0.35),
            (self._propose_same_direction, 0.17),
            (self._propose_oncoming, 0.5),
            (self._propose_crossing_pedestrian, 0.18 * pedestrian_density),
            (self._propose_roadside_cyclist, 0.14),
            (self._propose_walker, 0.5 * pedestrian_density),
            (self._propose_waiting_vehicle, 0.2),
            (self._propose_bystander, 0.4 * pedestrian_density),
        ):
            for _ in range(rng.poisson(density * rate_per_s * (duration_s + 2))):
                step = self._sample_step()
                if not propose(step):
                    propose(step)
        self._add_parked_vehicles()
        return self.agents

    def generate_background_agents(self) -> list[Agent]:
        """Add only agents that stay out of the robot's lane: oncoming traffic, people on pavements and parked cars."""
        mean_counts = ((self._propose_oncoming, 1), (self._propose_walker, 2), (self._propose_bystander, 1.5))
        for propose, mean_count in mean_counts:
            for _ in range(self.rng.poisson(mean_count)):
                propose(self._sample_step())
        self._add_parked_vehicles()
        return self.agents

    def add_agent(self, agent: Agent) -> None:
        """Add `agent` without an overlap test. Agents that are proposed later avoid it."""
        row = len(self.agents) + 1
        if row == len(self._poses):
            self._poses = np.r_[self._poses, self._poses]
            self._half_sizes_m = np.r_[self._half_sizes_m, self._half_sizes_m]
        self._poses[row] = agent.trajectory.xy_yaw
        self._half_sizes_m[row] = agent.body.size_m[:2] / 2 + CLEARANCE_M
        self.agents.append(agent)

    def _propose_agent(self, class_name: str, trajectory: Trajectory, role: str) -> bool:
        """Add an agent if it comes within `collision_range_m` of the robot, and overlaps nothing while it does."""
        poses = np.broadcast_to(trajectory.xy_yaw, self.ego_poses.shape)
        ego_distances_m = np.linalg.norm(poses[:, :2] - self.ego_poses[:, :2], axis=1)
        steps = np.flatnonzero(ego_distances_m < self.collision_range_m)[::2]
        if not len(steps):
            return False
        body = make_body(class_name, self.rng)
        half_size_m = body.size_m[:2] / 2 + CLEARANCE_M
        row_count = len(self.agents) + 1
        other_poses = self._poses[:row_count, steps]
        # The broad phase compares x alone.
        max_distances_m = half_size_m.sum() + self._half_sizes_m[:row_count].sum(1)[:, None]
        rows, columns = np.nonzero(np.abs(other_poses[..., 0] - poses[steps, 0]) < max_distances_m)
        if has_overlap(poses[steps[columns]], half_size_m, other_poses[rows, columns], self._half_sizes_m[rows]):
            return False
        self.add_agent(Agent(body, trajectory, role))
        return True

    def _propose_moving_agent(
        self, class_name: str, path: Polyline, point: np.ndarray, step: int, role: str, cruise_mps: float = 0
    ) -> bool:
        """Propose an agent that follows `path` and is nearest to `point` at `step`. A `cruise_mps` of 0 is random."""
        cruise_mps = cruise_mps or self.rng.uniform(*SPEED_RANGES_MPS.get(class_name, VEHICLE_SPEED_RANGE_MPS))
        has_stops = self.rng.random() < STOP_AND_GO_PROBABILITY
        speeds_mps = sample_speed_profile(self.rng, self.step_count, cruise_mps, has_stops)
        start_m = path.project_point(point)
        if class_name == "pedestrian":
            distances_m = integrate_speed(speeds_mps, start_m, step)
        else:
            distances_m = compute_driven_distances(path, start_m, speeds_mps, step)
        return self._propose_agent(class_name, Trajectory.from_polyline(path, distances_m), role)

    def _propose_stationary_agent(
        self, class_name: str, path: Polyline, step: int, yaw_offset: float, role: str
    ) -> bool:
        """Propose an agent that stands on `path`, ahead of the robot at `step`."""
        x, y, yaw = path.interpolate_pose(path.project_point(self._sample_point_ahead(step, 7, 40)))
        return self._propose_agent(class_name, Trajectory.standing(x, y, yaw + yaw_offset), role)

    def _propose_at_random_steps(self, propose: Proposal, attempt_count: int) -> None:
        _retry_proposal(lambda: propose(self._sample_step()), attempt_count)

    def _sample_step(self) -> int:
        return int(self.rng.integers(self.step_count))

    def _sample_vehicle_class(self, cyclist_probability: float = 0.0) -> str:
        if self.rng.random() < cyclist_probability:
            return "cyclist"
        return str(self.rng.choice(list(self.vehicle_probabilities), p=list(self.vehicle_probabilities.values())))

    def _sample_point_ahead(self, step: int, min_distance_m: float, max_distance_m: float) -> np.ndarray:
        return self.route.interpolate_pose(self.progress_m[step] + self.rng.uniform(min_distance_m, max_distance_m))

    def _sample_lane(self, road: Road, direction: int) -> Polyline:
        offset_in_lanes = self.rng.integers(road.lane_count) + self.rng.uniform(0.42, 0.58)
        return self.streets.make_lane(road, direction, road.lane_width_m * offset_in_lanes)

    def _sample_pavement_path(self) -> Polyline:
        road = self.main_road
        offset_m = road.border_m - self.rng.uniform(0.45, road.pavement_m - 0.35)
        return self._randomise_direction(road.make_parallel(self.rng.choice([-1, 1]), offset_m))

    def _randomise_direction(self, path: Polyline) -> Polyline:
        return path if self.rng.random() < 0.5 else path.reverse_direction()

    def _propose_leader(self) -> bool:
        """Propose a vehicle ahead of the robot that follows the robot's speed profile, up to 1 s earlier."""
        rng = self.rng
        cyclist_probability = 0.45 if self.ego_speeds_mps.max() < 9 else 0.1
        class_name = "van" if rng.random() < 0.15 else self._sample_vehicle_class(cyclist_probability)
        max_lead_steps = round(1 / STEP_S)
        padded_speeds_mps = np.pad(self.ego_speeds_mps, (0, max_lead_steps), "edge")
        speeds_mps = padded_speeds_mps[rng.integers(max_lead_steps) :][: self.step_count]
        speeds_mps = speeds_mps * (1 + rng.uniform(0, 0.3) * sample_smooth_noise(rng, self.step_count, 9 / STEP_S))
        middle_step = self.step_count // 2
        distances_m = integrate_speed(speeds_mps, self.progress_m[middle_step] + rng.uniform(7, 25), middle_step)
        min_gap_m = rng.uniform(6.5, 9)
        distances_m += max(min_gap_m - (distances_m - self.progress_m).min(), 0)
        left_m = (
            self.streets.driving_side * rng.uniform(-0.6, 1.5) if class_name == "cyclist" else rng.uniform(-0.3, 0.3)
        )
        return self._propose_agent(class_name, Trajectory.from_polyline(self.route, distances_m, left_m), "leader")

    def _propose_same_direction(self, step: int) -> bool:
        """Propose a vehicle that drives ahead of the robot, or overtakes it in the adjacent lane and merges back."""
        rng = self.rng
        road = self.main_road
        if self.ego_speeds_mps[step] > 11 or rng.random() < 0.4:
            class_name = self._sample_vehicle_class()
            path = self._sample_lane(road, 1)
            return self._propose_moving_agent(class_name, path, self._sample_point_ahead(step, 8, 35), step, "same way")
        ego_distance_m = road.centre.project_point(self.ego_poses[step])
        ramp = np.clip((rng.uniform(35, 60) - np.abs(road.centre.distances - ego_distance_m)) / 22, 0, 1)
        lane_change = ramp**2 * (3 - 2 * ramp)  # Smoothstep.
        path = self.streets.make_lane(road, 1, road.lane_width_m * (road.lane_count - 0.5 - lane_change))
        cruise_mps = self.ego_speeds_mps[step] + rng.uniform(2.5, 6)
        class_name = self._sample_vehicle_class(0.4 if cruise_mps < 7 else 0.0)
        point = self._sample_point_ahead(step, 0, 8)
        return self._propose_moving_agent(class_name, path, point, step, "overtaker", cruise_mps)

    def _propose_oncoming(self, step: int) -> bool:
        class_name = self._sample_vehicle_class()
        path = self._sample_lane(self.main_road, -1)
        return self._propose_moving_agent(class_name, path, self._sample_point_ahead(step, 5, 35), step, "oncoming")

    def _propose_braking(self, step: int) -> bool:
        """Propose a vehicle ahead, in either direction, that brakes to a stop and has half its speed at `step`."""
        rng = self.rng
        path = self._sample_lane(self.main_road, rng.choice([-1, 1]))
        cruise_mps = rng.uniform(6, 13)
        braking_mps2 = rng.uniform(1.5, 4)
        speeds_mps = np.clip(
            cruise_mps / 2 - braking_mps2 * (np.arange(self.step_count) - step) * STEP_S, 0, cruise_mps
        )
        start_m = path.project_point(self._sample_point_ahead(step, 10, 28))
        trajectory = Trajectory.from_polyline(path, compute_driven_distances(path, start_m, speeds_mps, step))
        return self._propose_agent(self._sample_vehicle_class(), trajectory, "braking")

    def _propose_roadside_cyclist(self, step: int) -> bool:
        """Propose a cyclist at the edge of the lanes, clear of parked cars, or on the pavement."""
        road = self.main_road
        direction = 1 if self.rng.random() < 0.7 else -1
        if self.rng.random() < 0.25:
            offset_m = road.border_m - road.pavement_m + 0.4
        else:
            parking_offset_m = road.parking_m - 2.55 if road.parking_m >= MIN_PARKING_WIDTH_M else 0
            offset_m = road.lane_count * road.lane_width_m + parking_offset_m
        path = self.streets.make_lane(road, direction, offset_m)
        return self._propose_moving_agent("cyclist", path, self._sample_point_ahead(step, 6, 25), step, "roadside")

    def _propose_junction(self, step: int) -> bool:
        """Propose a vehicle that crosses the next junction, or turns into or out of its side road."""
        rng = self.rng
        centre = self.main_road.centre
        distances_m = np.array(self.streets.junctions_m) - centre.project_point(self.ego_poses[step])
        junction_indices = np.flatnonzero((distances_m > 4) & (distances_m < 50))
        if not len(junction_indices):
            return False
        junction = centre.interpolate_pose(self.streets.junctions_m[junction_indices[0]])
        side_lane = self._sample_lane(self.streets.roads[junction_indices[0] + 1], rng.choice([-1, 1]))
        main_lane = self._sample_lane(self.main_road, rng.choice([-1, 1]))
        if rng.random() < 0.45:
            return self._propose_moving_agent(self._sample_vehicle_class(0.2), side_lane, junction, step, "crossing")
        path = (
            side_lane.make_turn(main_lane, junction) if rng.random() < 0.5 else main_lane.make_turn(side_lane, junction)
        )
        class_name = self._sample_vehicle_class(0.2)
        return self._propose_moving_agent(class_name, path, junction, step, "turning", rng.uniform(3, 6))

    def _propose_crossing_pedestrian(self, step: int) -> bool:
        """Propose a pedestrian who walks along one pavement, crosses the road, and continues along the other."""
        road = self.main_road
        side = self.rng.choice([-1, 1])
        offset_m = road.border_m - road.pavement_m / 2
        first_pavement = self._randomise_direction(road.make_parallel(side, offset_m))
        second_pavement = self._randomise_direction(road.make_parallel(-side, offset_m))
        point = self._sample_point_ahead(step, 6, 25)
        path = first_pavement.make_turn(second_pavement, point, self.rng.uniform(1.5, 4))
        return self._propose_moving_agent("pedestrian", path, point, step, "crossing")

    def _propose_walker(self, step: int) -> bool:
        path = self._sample_pavement_path()
        return self._propose_moving_agent("pedestrian", path, self._sample_point_ahead(step, 5, 30), step, "walker")

    def _propose_waiting_vehicle(self, step: int) -> bool:
        class_name = self._sample_vehicle_class(0.15)
        path = self._sample_lane(self.main_road, self.rng.choice([-1, 1]))
        return self._propose_stationary_agent(class_name, path, step, 0, "waiting")

    def _propose_bystander(self, step: int) -> bool:
        class_name = "cyclist" if self.rng.random() < 0.12 else "pedestrian"
        path = self._sample_pavement_path()
        return self._propose_stationary_agent(class_name, path, step, self.rng.normal(0, 1), "bystander")

    def _add_parked_vehicles(self) -> None:
        for road in self.streets.roads:
            if road.parking_m >= MIN_PARKING_WIDTH_M:
                for direction in (1, -1):
                    self._fill_parking_strip(road, direction)

    def _fill_parking_strip(self, road: Road, direction: int) -> None:
        rng = self.rng
        line = self.streets.make_lane(road, direction, road.kerb_m - 0.85)
        poses = line.interpolate_pose(np.arange(0, line.length_m, rng.uniform(5.6, 6.8)))
        occupancy_rate = rng.uniform(0.3, 1.05) + 0.4 * sample_smooth_noise(rng, len(poses), 12)
        is_occupied = rng.random(len(poses)) < occupancy_rate
        for pose in poses[self.streets.is_off_road(poses[:, :2], ignored_road=road) & is_occupied]:
            pose_error = rng.normal(0, (0.1, 0.1, 0.025))
            is_reversed = rng.random() < 0.12
            pose += pose_error + np.array([0, 0, np.pi * is_reversed])
            self._propose_agent("van" if rng.random() < 0.15 else "car", Trajectory.standing(*pose), "parked")


class FarTraffic(Traffic):
    """Generates agents uniformly along the road, as far as a long-range LiDAR measures."""

    collision_range_m = FAR_AHEAD_M + 30
    vehicle_probabilities = FAR_VEHICLE_PROBABILITIES

    def generate_far_agents(self) -> list[Agent]:
        """Add road users and cones from `FAR_BEHIND_M` behind the robot to `FAR_AHEAD_M` ahead of it."""
        road_length_m = FAR_AHEAD_M + FAR_BEHIND_M + self.progress_m[-1] - self.progress_m[0]
        rate_scale = self.rng.uniform(*DENSITY_RANGE) * road_length_m / 100
        for propose, rate_per_100_m in (
            (self._propose_oncoming, 1.1),
            (self._propose_fast_vehicle, 0.7),
            (self._propose_off_road_vehicle, 0.7),
            (self._propose_roadside_cyclist, 1.0),
            (self._propose_cones, 2.0),
            (self._propose_walker, 1.3),
            (self._propose_bystander, 1.4),
            (self._propose_crossing_pedestrian, 0.4),
            (self._propose_off_road_pedestrian, 1.5),
            (self._propose_junction, 0.3),
        ):
            for _ in range(self.rng.poisson(rate_scale * rate_per_100_m)):
                self._propose_at_random_steps(propose, 2)
        return self.agents

    def _sample_point_ahead(self, step: int, min_distance_m: float, max_distance_m: float) -> np.ndarray:
        """Ignore the requested range, so that the inherited proposals also spread over the whole road."""
        return self._sample_route_point(step)

    def _sample_route_point(self, step: int) -> np.ndarray:
        return self.route.interpolate_pose(self.progress_m[step] + self.rng.uniform(-FAR_BEHIND_M, FAR_AHEAD_M))

    def _sample_roadside_line(self, min_offset_m: float, max_offset_m: float) -> Polyline:
        """Return a line on either side of the road, at a random offset outside the lanes."""
        road = self.main_road
        offset_m = road.lane_count * road.lane_width_m + self.rng.uniform(min_offset_m, max_offset_m)
        return self.streets.make_lane(road, self.rng.choice([-1, 1]), offset_m)

    def _propose_fast_vehicle(self, step: int) -> bool:
        path = self._sample_lane(self.main_road, 1)
        cruise_mps = self.rng.uniform(5, 20)
        class_name = self._sample_vehicle_class()
        return self._propose_moving_agent(
            class_name, path, self._sample_route_point(step), step, "same way", cruise_mps
        )

    def _propose_off_road_vehicle(self, step: int) -> bool:
        yaw_offset = self.rng.normal(0, 0.05) if self.rng.random() < 0.6 else self.rng.uniform(-np.pi, np.pi)
        class_name = self._sample_vehicle_class()
        line = self._sample_roadside_line(1.3, FAR_LATERAL_M)
        return self._propose_stationary_agent(class_name, line, step, yaw_offset, "parked")

    def _propose_cones(self, step: int) -> bool:
        """Propose a row of one to five cones, and return whether any was accepted."""
        rng = self.rng
        line = self._sample_roadside_line(-2.5, 4)
        start_m = line.project_point(self._sample_route_point(step))
        indices = np.arange(rng.integers(1, 6))
        poses = line.interpolate_pose(start_m + indices * rng.uniform(3, 12), rng.normal(0, 0.15) * indices)
        return sum(self._propose_agent("cone", Trajectory.standing(*pose), "cone") for pose in poses) > 0

    def _propose_off_road_pedestrian(self, step: int) -> bool:
        """Propose a pedestrian beside the road, who stands or walks in a random direction."""
        rng = self.rng
        line = self._sample_roadside_line(0, FAR_LATERAL_M)
        x, y, _ = line.interpolate_pose(line.project_point(self._sample_route_point(step)))
        speed_mps = rng.uniform(*SPEED_RANGES_MPS["pedestrian"]) * (rng.random() < 0.5)
        poses = Trajectory.straight(x, y, rng.uniform(-np.pi, np.pi), speed_mps, self.step_count * STEP_S).xy_yaw
        role = "walker" if speed_mps else "bystander"
        return self._propose_agent("pedestrian", Trajectory(poses[: self.step_count]), role)
