"""One closed-loop episode: the same planner drives a scenario with three policies, which differ in their forecast.

`WorldTruth` gives the true future and detects collisions, `SimulatedPerception` runs the real forecaster on a simulated
camera and odometry, and a `Driver` is one robot that follows its plans.
"""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from hyperframes_jax.core.errors import require_within
from hyperframes_jax.datatypes.hyperframe import Hyperframe, Status
from hyperframes_jax.evaluation.scoring import apply_constant_velocity
from hyperframes_jax.geometry.boxes import find_footprint_cells
from hyperframes_jax.geometry.camera import Image
from hyperframes_jax.geometry.grid import Grid
from hyperframes_jax.geometry.poses import make_planar_pose
from hyperframes_jax.models.config import ModelConfig
from hyperframes_jax.models.encoder import Encoder
from hyperframes_jax.models.loading import SavedModel
from hyperframes_jax.planning.costs import CostMap, cost_map
from hyperframes_jax.planning.planner import Plan, Planner, PlannerSettings, Twist
from hyperframes_jax.planning.reference import compute_remaining_segments
from hyperframes_jax.planning.robot import ROBOTS, Robot
from hyperframes_jax.runtime.forecaster import Forecaster
from hyperframes_jax.sim.motion import STEP_S, Trajectory
from hyperframes_jax.sim.platforms import PLATFORMS
from hyperframes_jax.sim.render import Renderer
from hyperframes_jax.sim.scenarios import Scenario
from hyperframes_jax.sim.sensors import DriftingOdometry, Imager
from hyperframes_jax.sim.solids import compute_solid_corners
from hyperframes_jax.sim.traffic import has_overlap
from hyperframes_jax.sim.world import World

POLICIES = {"forecast": "Our forecast", "frozen": "Our present, frozen", "truth": "The true future"}
"""The label of each policy."""

CLEARANCE_HEIGHT_M = 2.0
"""Scenery whose lowest point is above this height is no obstacle."""
MAX_TRAVEL_M = 150.0
"""Obstacles farther than this from the robot's start are ignored, since no episode reaches them."""
ODOMETRY_STEP_COUNT = 2000
"""Odometry errors are drawn for this many steps, so that they do not depend on the length of the trajectory so far."""
FINISH_LINE_HALF_WIDTH = 3.0
"""The extent of the finish line to each side of the reference line, in robot widths."""
_TIME_TOLERANCE_S = 1e-6

type Footprints = Float[np.ndarray, "n 5"]
"""Rectangles on the ground, as rows of x, y, yaw, length and width."""


class WorldTruth:
    """The footprints of everything in a simulated world."""

    def __init__(self, world: World) -> None:
        self._movers = [agent for agent in world.agents if len(agent.trajectory.xy_yaw) > 1]
        stationary_agents = [
            np.r_[agent.trajectory.xy_yaw[0], agent.body.size_m[:2]]
            for agent in world.agents
            if agent not in self._movers
        ]
        obstacles = np.vstack([_compute_scenery_footprints(world), *stationary_agents])
        distances_m = np.hypot(*(obstacles[:, :2] - world.ego.xy_yaw[0, :2]).T)
        self._obstacles = obstacles[distances_m < MAX_TRAVEL_M]
        self._relief = np.array([np.r_[patch.xy_yaw, patch.size_m] for patch in world.relief]).reshape(-1, 5)
        self._relief_heights_m = np.array([patch.height_m for patch in world.relief])

    def find_collision(self, robot: Robot, xy_yaw: Float[np.ndarray, "3"], time_s: float) -> str | None:
        """Return what the robot overlaps: "mover", "obstacle", an "edge" higher than it can step, or None."""
        centre_pose = np.r_[robot.compute_outline(xy_yaw).mean(0), xy_yaw[2]]
        half_size_m = np.array([robot.length_m, robot.width_m]) / 2
        hazards = {
            "mover": self._compute_mover_footprints(time_s),
            "obstacle": self._obstacles,
            "edge": self._relief[np.abs(self._relief_heights_m) > robot.max_step_m],
        }
        for hazard_type, footprints in hazards.items():
            nearby = footprints[_is_within_radius(footprints, centre_pose, robot.length_m + robot.width_m)]
            if has_overlap(nearby[:, :3], nearby[:, 3:] / 2, centre_pose[None], half_size_m):
                return hazard_type
        return None

    def make_hyperframe(
        self, xy_yaw: Float[np.ndarray, "3"], time_s: float, grid: Grid, horizons_s: Float[np.ndarray, " t"]
    ) -> Hyperframe:
        """Rasterise the true present and future for a robot at `xy_yaw`. Every cell is known, even if occluded."""
        obstacle, height_m = self._rasterise_static_map(xy_yaw, grid)
        occupancy, displacement_m = self._rasterise_movers(xy_yaw, time_s, grid, horizons_s)
        return Hyperframe(
            origin_m=np.array(grid.origin_m),
            cell_m=grid.cell_m,
            timestamp_ns=round(time_s * 1e9),
            world_from_base=make_planar_pose(*xy_yaw),
            base_from_camera=np.empty((0, 4, 4)),
            horizons_s=horizons_s,
            obstacle=obstacle,
            drivable=1 - obstacle,
            known=np.ones_like(obstacle),
            height_m=height_m,
            occupancy=occupancy,
            displacement_m=displacement_m,
            past_displacement_m=np.zeros_like(displacement_m[0]),
            status=Status.READY,
        )

    def list_hazards(self, time_s: float) -> Footprints:
        """Return the footprints of the movers that exist at `time_s`, and of the kerbs and pits."""
        footprints = np.r_[self._compute_mover_footprints(time_s), self._relief]
        return footprints[np.isfinite(footprints[:, 0])]

    def _compute_mover_footprints(self, time_s: float) -> Footprints:
        footprints = [(*agent.trajectory.at(time_s)[:3], *agent.body.size_m[:2]) for agent in self._movers]
        return np.array(footprints).reshape(-1, 5)

    def _rasterise_static_map(self, xy_yaw: np.ndarray, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
        """Return the obstacle map and the height map."""
        corners_m = [grid.origin_m, np.add(grid.origin_m, np.multiply(grid.shape, grid.cell_m))]
        max_range_m = float(np.hypot(*np.abs(corners_m).max(0)))
        nearby = self._obstacles[_is_within_radius(self._obstacles, xy_yaw, max_range_m)]
        obstacle, height_m = np.zeros((2, *grid.shape), np.float32)
        for footprint in to_base_frame(nearby, xy_yaw):
            obstacle[find_footprint_cells(grid, footprint[:3], footprint[3:])] = 1
        for footprint, patch_height_m in zip(to_base_frame(self._relief, xy_yaw), self._relief_heights_m, strict=True):
            height_m[find_footprint_cells(grid, footprint[:3], footprint[3:])] = patch_height_m
        return obstacle, height_m

    def _rasterise_movers(
        self, xy_yaw: np.ndarray, time_s: float, grid: Grid, horizons_s: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the occupancy and the displacement of the movers that exist throughout the horizon."""
        occupancy = np.zeros((len(horizons_s), *grid.shape), np.float32)
        displacement_m = np.zeros((*occupancy.shape, 2), np.float32)
        trajectories = np.stack(
            [to_base_frame(self._compute_mover_footprints(time_s + horizon_s), xy_yaw) for horizon_s in horizons_s], 1
        )
        for trajectory in trajectories[np.isfinite(trajectories).all((1, 2))]:
            cells_by_step = [find_footprint_cells(grid, footprint[:3], footprint[3:]) for footprint in trajectory]
            for layer, cells in zip(occupancy, cells_by_step, strict=True):
                layer[cells] = 1
            displacement_m[:, *cells_by_step[0]] = (trajectory[:, :2] - trajectory[0, :2])[:, None]
        return occupancy, displacement_m


def _compute_scenery_footprints(world: World) -> Footprints:
    solids = world.scenery.compress(compute_solid_corners(world.scenery)[..., 2].min(1) < CLEARANCE_HEIGHT_M)
    half_axes = solids["axes"][:, :2, :2]
    yaws = np.arctan2(half_axes[:, 1, 0], half_axes[:, 0, 0])
    return np.c_[solids["centre"][:, :2], yaws, 2 * np.linalg.norm(half_axes, axis=1)]


def _is_within_radius(footprints: Footprints, position: np.ndarray, radius_m: float) -> Bool[np.ndarray, " n"]:
    """Tell whether each footprint's circumscribed circle comes within `radius_m` of `position`."""
    return np.hypot(*(footprints[:, :2] - position[:2]).T) < radius_m + np.hypot(*footprints[:, 3:].T) / 2


def to_base_frame(footprints: Footprints, xy_yaw: Float[np.ndarray, "3"]) -> Footprints:
    """Transform `footprints` from the world frame to that of a robot at `xy_yaw`."""
    positions_m = (footprints[:, :2] - xy_yaw[:2]) @ make_planar_pose(*xy_yaw)[:2, :2]
    return np.c_[positions_m, footprints[:, 2] - xy_yaw[2], footprints[:, 3:]]


class SimulatedPerception:
    """The real forecaster on a simulated camera and simulated odometry."""

    def __init__(self, scenario: Scenario, model: SavedModel, encoder: Encoder) -> None:
        self._seed = scenario.seed
        self._platform = PLATFORMS[scenario.platform]
        rng = np.random.default_rng([scenario.seed, 7])
        self.camera = self._platform.make_camera(rng)
        self._imager = Imager.random(rng)
        self._renderer = Renderer(scenario.world, self.camera)
        self._forecaster = Forecaster(model, encoder, [self.camera])

    def fork_state(self) -> "SimulatedPerception":
        """Return a copy with the same history, for a robot whose trajectory diverges from here."""
        fork = copy.copy(self)
        encoder = self._forecaster.encoder
        fork._forecaster = copy.deepcopy(self._forecaster, {id(encoder): encoder})
        return fork

    def render_image(self, trajectory: Float[np.ndarray, "steps 3"], time_s: float) -> Image:
        """Render the camera image at `time_s` of a robot on the true `trajectory`."""
        pose = self._platform.compute_pose(Trajectory(trajectory), time_s)
        brightness = self._renderer.picture(pose, time_s).brightness
        return self._imager.expose(brightness, time_s, np.random.default_rng([self._seed, 4, round(time_s * 1e9)]))

    def forecast_frame(self, trajectory: Float[np.ndarray, "steps 3"], time_s: float) -> tuple[Image, Hyperframe]:
        """Return the image and the forecast at `time_s` of a robot on the true `trajectory`.

        The forecaster receives drifting odometry. Its forecast is then assigned the true pose, as a localiser would.
        """
        image = self.render_image(trajectory, time_s)
        ego = Trajectory(trajectory)
        true_pose = self._platform.compute_pose(ego, time_s)
        padded = Trajectory(np.pad(trajectory, ((0, ODOMETRY_STEP_COUNT - len(trajectory)), (0, 0)), "edge"))
        odometry = DriftingOdometry(padded, np.random.default_rng([self._seed, 8]))
        hyperframe = self._forecaster.step([image], odometry.measure_pose(true_pose, time_s), round(time_s * 1e9))
        return image, replace(hyperframe, world_from_base=make_planar_pose(*ego.at(time_s)[:3]))


@dataclass(frozen=True)
class EpisodeOutcome:
    """The result of one policy in one episode. The field names are keys of the episode's JSON file."""

    policy: str
    end: str
    """One of "arrived", "collided" and "timed out"."""
    hit: str
    """One of "mover", "obstacle" and "edge"; empty without a collision."""
    seconds: float
    """The time since the planner took control."""
    speed_mps: float
    """The final speed."""
    jerk_mps3: float
    """The root mean square of the longitudinal and lateral jerk."""
    braking_share: float
    """The fraction of plans that gave a reason to brake."""


class Driver:
    """One robot. It follows the scenario's trajectory until it has a plan, and then each plan exactly."""

    def __init__(self, policy: str, scenario: Scenario, truth: WorldTruth, iterations: int) -> None:
        self.policy = policy
        self.robot = ROBOTS[scenario.platform]
        self.trajectory = scenario.world.ego.xy_yaw[:1]
        """The x, y and yaw at each simulation step so far."""
        self.plan: Plan | None = None
        self.outcome: EpisodeOutcome | None = None
        self._scenario = scenario
        self._truth = truth
        self._planner = Planner(self.robot, PlannerSettings(step_s=STEP_S, iterations=iterations, seed=scenario.seed))
        self._twists: list[np.ndarray] = []
        self._is_braking_by_plan: list[bool] = []

    @property
    def time_s(self) -> float:
        """The time of the last step of `trajectory`."""
        return (len(self.trajectory) - 1) * STEP_S

    def advance_to(self, time_s: float) -> None:
        """Simulate steps up to `time_s`, or until the robot collides or arrives."""
        while self.outcome is None and self.time_s < time_s - _TIME_TOLERANCE_S:
            if self.plan is None:
                self.trajectory = self._scenario.world.ego.xy_yaw[: len(self.trajectory) + 1]
                continue
            row = round(self.time_s / STEP_S - self.plan.timestamp_ns / 1e9 / STEP_S) + 1
            self.trajectory = np.vstack([self.trajectory, self.plan.world_path[row, [0, 1, 3]]])
            self.trajectory[-2:, 2] = np.unwrap(self.trajectory[-2:, 2])
            self._twists.append(self.plan.twists[row])
            if hazard_type := self._truth.find_collision(self.robot, self.trajectory[-1], self.time_s):
                self.record_outcome("collided", hazard_type)
            elif self._has_arrived():
                self.record_outcome("arrived")

    def _has_arrived(self) -> bool:
        """Compare the remaining lengths of the reference line, at index 5 of a segment, from the robot and the goal."""
        position = self.trajectory[-1, :2]
        robot_segment = compute_remaining_segments(self._scenario.reference_line, position)[0]
        goal_segment = compute_remaining_segments(self._scenario.reference_line, self._scenario.goal)[0]
        has_passed_goal = bool(robot_segment[5] <= goal_segment[5])
        lateral_offset_m = math.dist(position, robot_segment[:2])
        return has_passed_goal and lateral_offset_m < FINISH_LINE_HALF_WIDTH * self.robot.width_m

    def update_plan(self, costs: CostMap) -> None:
        """Plan on `costs` from the current pose and twist."""
        if not self._twists:
            velocity_x, velocity_y, yaw_rate = (self.trajectory[-1] - self.trajectory[-2]) / STEP_S
            self._twists.append(np.array([math.hypot(velocity_x, velocity_y), 0, yaw_rate, 0]))
        twist = Twist(*self._twists[-1][: 4 if self.plan else 3])
        self.plan = self._planner.plan(
            costs,
            twist,
            self._scenario.reference_line,
            world_from_base=make_planar_pose(*self.trajectory[-1]),
            now_ns=round(self.time_s * 1e9),
            speed_mps=self._scenario.cruise_mps,
        )
        self._is_braking_by_plan.append(self.plan.reason is not None)

    def record_outcome(self, end: str, hazard_type: str = "") -> None:
        """End the episode for this robot."""
        forward_mps, left_mps, yaw_rate, _ = np.transpose(self._twists)
        velocity = forward_mps + 1j * left_mps
        acceleration = np.diff(velocity) / STEP_S + 1j * (yaw_rate * velocity)[1:]
        jerk = np.abs(np.diff(acceleration, prepend=acceleration[0])) / STEP_S
        self.outcome = EpisodeOutcome(
            policy=self.policy,
            end=end,
            hit=hazard_type,
            seconds=round(float(len(jerk) * STEP_S), 3),
            speed_mps=round(float(abs(velocity[-1])), 3),
            jerk_mps3=round(float(np.sqrt(np.mean(jerk**2))), 3),
            braking_share=round(float(np.mean(self._is_braking_by_plan)), 3),
        )


@dataclass(frozen=True)
class ClosedLoopConfig:
    """The timing of a closed-loop episode."""

    fps: float = 5.0
    """The rate of images and plans."""
    delay_s: float = 0.15
    """The latency from an image to its plan, rounded up to the simulator's step. The previous plan runs meanwhile."""
    seconds: float = 7.0
    """The timeout, from when the planner takes control."""
    iterations: int = 4
    """The planner's iterations per plan."""

    def __post_init__(self) -> None:
        require_within(vars(self), {"fps": (2.5, 20), "delay_s": (0, 0.5), "seconds": (0.5, 9)})


class PlannerInput(NamedTuple):
    """What a driver's latest plan was based on. The policy with the true future has no image."""

    image: Image | None
    hyperframe: Hyperframe
    costs: CostMap


FrameCallback = Callable[[float, Sequence[Driver], dict[str, PlannerInput]], None]
"""Called at each frame with its time, the drivers, and each policy's latest input."""


def run_episode(
    scenario: Scenario,
    perception: SimulatedPerception | None,
    config: ModelConfig,
    loop: ClosedLoopConfig,
    policies: Sequence[str] = tuple(POLICIES),
    on_frame: FrameCallback | None = None,
) -> list[EpisodeOutcome]:
    """Drive `scenario` with each policy. The true future has the grid and horizons of `config`, and the same delay."""
    truth = WorldTruth(scenario.world)
    drivers = [Driver(policy, scenario, truth, loop.iterations) for policy in policies]
    perceptions = {driver: perception for driver in drivers if driver.policy != "truth" and perception is not None}
    inputs: dict[str, PlannerInput] = {}
    for time_s in np.arange(0, scenario.takeover_s + loop.seconds - _TIME_TOLERANCE_S, 1 / loop.fps).tolist():
        for driver in drivers:
            driver.advance_to(time_s + loop.delay_s)
        active_drivers = [driver for driver in drivers if driver.outcome is None]
        if not active_drivers:
            break
        forecasts = _compute_forecasts(perceptions, active_drivers, time_s)
        if time_s < scenario.takeover_s - _TIME_TOLERANCE_S:
            continue
        for driver in active_drivers:
            if driver.policy == "truth":
                xy_yaw = Trajectory(driver.trajectory).at(time_s)[:3]
                image = None
                hyperframe = truth.make_hyperframe(xy_yaw, time_s, config.grid, config.horizon.times_s)
            else:
                image, hyperframe = forecasts[perceptions[driver]]
            if driver.policy == "frozen":
                hyperframe = apply_constant_velocity(hyperframe, np.zeros(2))
            inputs[driver.policy] = PlannerInput(image, hyperframe, cost_map(hyperframe, driver.robot))
            driver.update_plan(inputs[driver.policy].costs)
        if on_frame:
            on_frame(time_s, drivers, inputs)

    rounded_delay_s = math.ceil(loop.delay_s / STEP_S - 1e-6) * STEP_S
    for driver in drivers:
        driver.advance_to(scenario.takeover_s + rounded_delay_s + loop.seconds)
        if driver.outcome is None:
            driver.record_outcome("timed out")
    if on_frame:
        on_frame(max(driver.time_s for driver in drivers), drivers, inputs)
    return [driver.outcome for driver in drivers if driver.outcome]


def _compute_forecasts(
    perceptions: dict[Driver, SimulatedPerception], drivers: Sequence[Driver], time_s: float
) -> dict[SimulatedPerception, tuple[Image, Hyperframe]]:
    """Run each distinct perception once. Drivers share one until their trajectories differ; then it is forked."""
    trajectories: dict[SimulatedPerception, np.ndarray] = {}
    for driver in drivers:
        if driver not in perceptions:
            continue
        shared_trajectory = trajectories.get(perceptions[driver], driver.trajectory)
        if not np.array_equal(shared_trajectory, driver.trajectory):
            perceptions[driver] = perceptions[driver].fork_state()
        trajectories[perceptions[driver]] = driver.trajectory
    return {
        perception: perception.forecast_frame(trajectory, time_s) for perception, trajectory in trajectories.items()
    }
