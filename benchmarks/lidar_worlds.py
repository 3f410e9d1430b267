"""Quick simulated LiDAR drives with exact poses: a loop of streets, and a corridor.

The sensor moves during each sweep, and has noisy ranges, beams that are slightly miscalibrated, dropouts and dust.
The ground is uneven, foliage scatters, cars drive by, and the body sways.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numba
import numpy as np
from scipy.spatial.transform import Rotation

from hyperframes_jax.geometry.poses import Pose, invert_pose, make_planar_pose, make_pose

PERIOD_S = 0.1
RANGE_M = 90.0
Route = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""From metres along it to complex positions and headings."""


class Sensor(NamedTuple):
    beams: int
    columns: int
    elevations_deg: tuple[float, float]


BEAMS_64, BEAMS_16 = Sensor(64, 1800, (-24.8, 2.0)), Sensor(16, 900, (-15.0, 15.0))


class Scan(NamedTuple):
    points: np.ndarray
    timestamp_ns: int
    """The start of the sweep."""
    point_times_s: np.ndarray | None


def make_box(
    position: complex,
    yaw: float,
    size: tuple[float, float, float],
    z: float,
    reflectivity: float,
    penetration_m: float = 0,
) -> list:
    """`z` is its underside, and `penetration_m` the mean depth that a ray goes into it."""
    return [position.real, position.imag, z + size[2] / 2, *np.divide(size, 2), yaw, reflectivity, penetration_m]


@dataclass
class World:
    boxes: np.ndarray
    route: Route
    travelled: Callable[[np.ndarray], np.ndarray]
    """From seconds to metres."""
    height_m: float
    bumps_m: float
    sway: float
    traffic: np.ndarray = field(default_factory=lambda: np.zeros((0, 6)))
    """For each mover: its start along the route, speed, offset to the left, and size."""

    @property
    def base_from_lidar(self) -> Pose:
        return make_pose(np.eye(3), [0.3, 0, self.height_m])

    def compute_pose(self, seconds: np.ndarray) -> Pose:
        metres = self.travelled(np.asarray(seconds, float))
        position, yaw = self.route(metres)
        pitch, roll = (self.sway * (np.sin(metres * a) + np.sin(metres * b) / 2) for a, b in ((0.6, 1.3), (0.45, 1.1)))
        rotation = Rotation.from_euler("ZYX", np.stack([yaw, pitch, roll], -1)).as_matrix()
        return make_pose(rotation, np.stack([position.real, position.imag, self.sway * np.sin(0.8 * metres)], -1))

    def compute_true_poses(self, count: int, into_sweep_s: float = 0.0) -> Pose:
        poses = self.compute_pose(np.arange(count) * PERIOD_S + into_sweep_s)
        return invert_pose(poses[0]) @ poses

    def generate_scans(self, sensor: Sensor, count: int, seed: int = 0) -> Iterator[Scan]:
        rng = np.random.default_rng(seed)
        elevations = np.radians(np.linspace(*sensor.elevations_deg, sensor.beams))
        beams = np.c_[elevations, rng.normal(0, (3e-4, 0.01), (sensor.beams, 2))]
        noise = rng.normal(0, 0.02, 4 * sensor.beams * sensor.columns)
        random_values = rng.random(len(noise))
        for index in range(count):
            start_s, rays = index * PERIOD_S, sensor.beams * sensor.columns
            poses = self.compute_pose(start_s + np.linspace(0, PERIOD_S, 5)) @ self.base_from_lidar
            boxes = np.r_[self.boxes, self._compute_mover_boxes(start_s)]
            boxes = boxes[np.hypot(*(boxes[:, :2] - poses[0, :2, 3]).T) < RANGE_M + boxes[:, 3]]
            out, (first, second) = np.empty((rays, 5), np.float32), rng.integers(3 * rays, size=2)
            hits = _cast_rays(
                boxes, poses, beams, sensor.columns, self.bumps_m, noise[first:], random_values[second:], out
            )
            yield Scan(out[:hits, :4].copy(), round(start_s * 1e9), out[:hits, 4].copy())

    def simulate_wheel_odometry(self, count: int, seed: int = 0) -> Pose:
        """Planar odometry that reads 1% long, is noisy, and veers."""
        rng, truth = np.random.default_rng(seed), self.compute_true_poses(count)
        steps, poses = invert_pose(truth[:-1]) @ truth[1:], [np.eye(4)]
        for step in steps:
            yaw_step = math.atan2(step[1, 0], step[0, 0]) + step[0, 3] * rng.normal(1e-3, 2e-3)
            poses.append(poses[-1] @ make_planar_pose(step[0, 3] * rng.normal(1.01, 0.02), step[1, 3], yaw_step))
        return np.array(poses)

    def simulate_imu(self, count: int, seed: int = 0) -> Iterator[list[tuple[int, np.ndarray, np.ndarray]]]:
        """For each sweep, the ten samples of a noisy, biased IMU at the base's origin."""
        rng, step = np.random.default_rng(seed), 0.01
        bias = rng.normal(0, [[0.002], [0.03]], (2, 3))
        for index in range(count):
            seconds = (10 * index + np.arange(12)) * step
            poses = self.compute_pose(seconds)
            angular_velocities = Rotation.from_matrix((invert_pose(poses[:-2]) @ poses[2:])[:, :3, :3]).as_rotvec() / (
                2 * step
            )
            force = np.diff(poses[:, :3, 3], 2, 0) / step**2 + (0, 0, 9.81)
            measurements = np.stack([angular_velocities, np.einsum("nji,nj->ni", poses[1:-1, :3, :3], force)], 1)
            measurements += bias + rng.normal(0, [[0.002], [0.05]], measurements.shape)
            yield [(round(time * 1e9), *sample) for time, sample in zip(seconds[1:-1], measurements, strict=True)]

    def _compute_mover_boxes(self, time_s: float) -> np.ndarray:
        start, speed, left, *size = self.traffic.T
        position, yaw = self.route(start + speed * time_s)
        position = position + 1j * left * np.exp(1j * yaw)
        return np.c_[position.real, position.imag, size[2] / 2, np.transpose(size) / 2, yaw, 0.3 + 0 * yaw, 0 * yaw]


def make_ring_route(length_m: float) -> Route:
    """A closed route with four straights, and bends that tighten and ease."""
    along = np.linspace(0, length_m, 20_001)
    bends = (np.arange(4) + np.array([0.7, 0.3, 0.7, 0.3])) * length_m / 4
    yaw = (np.pi / 4 * (1 + np.tanh((along[:, None] - bends) / 7))).sum(1)
    position = np.r_[0, np.cumsum(np.exp(0.5j * (yaw[1:] + yaw[:-1])))] * along[1]
    position -= position[-1] * along / length_m
    return lambda metres: (np.interp(metres % length_m, along, position), np.interp(metres % length_m, along, yaw))


def make_speed_profile(speed: float, wait_s: float = 0.0, start_m: float = 0.0) -> Callable[[np.ndarray], np.ndarray]:
    """Stand, pull away over a few seconds, then vary the speed by a third."""

    def compute_distance(seconds: np.ndarray) -> np.ndarray:
        moving = np.maximum(seconds - wait_s, 0)
        moving = moving - 3 * np.tanh(moving / 3)
        return start_m + speed * (moving + np.sin(moving / 3))

    return compute_distance


def make_street_world(
    length_m: float = 600.0, seed: int = 0, travelled: Callable | None = None, visit: int = 0
) -> World:
    """Houses, trees, poles and parked cars along a ring. Another `visit` has other cars, and keeps another lane."""
    rng, cars, route, boxes = (
        np.random.default_rng(seed),
        np.random.default_rng([seed, visit]),
        make_ring_route(length_m),
        [],
    )
    road = route(np.arange(0, length_m, 1.0))[0]

    def sample_roadside(
        gaps: tuple[float, float], offsets: tuple[float, float], rng: np.random.Generator
    ) -> Iterator[tuple]:
        for side in (-1, 1):
            metres = np.cumsum(rng.uniform(*gaps, int(length_m / gaps[0])))
            position, yaw = route(metres[metres < length_m])
            yield from zip(
                position + 1j * side * rng.uniform(*offsets, len(position)) * np.exp(1j * yaw), yaw, strict=True
            )

    for position, yaw in sample_roadside((12, 35), (16, 28), rng):
        size = rng.uniform((7, 6, 3), (20, 12, 12))
        if np.abs(road - position).min() > np.hypot(*size[:2]) / 2 + 5:
            boxes.append(make_box(position, yaw + rng.normal(0, 0.15), size, -1, rng.uniform(0.2, 0.7)))
    for position, _ in sample_roadside((6, 30), (8, 14), rng):
        boxes.append(make_box(position, rng.uniform(0, 2), (0.35, 0.35, 3.5), -0.5, 0.2))
        boxes.append(
            make_box(
                position, rng.uniform(0, 2), rng.uniform(2, 5, 3), rng.choice([0, 2.2, 2.6]), 0.3, penetration_m=0.9
            )
        )
    boxes += [
        make_box(position, yaw, (0.15, 0.15, 6), -0.5, 0.6)
        for position, yaw in sample_roadside((20, 50), (6.5, 7), rng)
    ]
    for position, yaw in sample_roadside((6, 45), (5.2, 5.8), cars):
        boxes += [
            make_box(position, yaw, (4.3, 1.8, 0.7), 0.25, 0.4),
            make_box(position, yaw, (2.2, 1.6, 0.55), 0.95, 0.1),
        ]
    count = int(length_m / 40)
    left = cars.choice([-2.8, 2.8], count)
    sizes = np.where(cars.random((count, 1)) < 0.25, (9, 2.4, 3.2), (4.4, 1.8, 1.5))
    traffic = np.c_[cars.uniform(0, length_m, count), -np.sign(left) * cars.uniform(6, 13, count), left, sizes]

    def compute_lane_pose(metres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        position, yaw = route(metres)
        return position + 0.4j * (visit % 2) * np.exp(1j * yaw), yaw

    return World(np.array(boxes), compute_lane_pose, travelled or make_speed_profile(10.0), 1.75, 0.04, 0.005, traffic)


def make_corridor_world(length_m: float = 500.0, posters: bool = False, seed: int = 0, speed: float = 1.5) -> World:
    """Bare, flat walls 3 m apart, with no end in sight, and shelves in the first 8 m. Posters add no shape."""
    rng, middle = np.random.default_rng(seed), length_m / 2 - RANGE_M
    boxes = [make_box(middle + 1.6j * side, 0, (length_m, 0.2, 4), -0.5, 0.5) for side in (-1, 1)]
    boxes.append(make_box(middle + 0j, 0, (length_m, 4, 0.2), 2.7, 0.6))
    boxes += [make_box(x + 1.3j * (-1) ** x, 0, (0.8, 0.7, 2), 0, 0.3) for x in range(-2, 8)]
    for x in np.cumsum(rng.uniform(0.8, 3, int(length_m / 2))) if posters else ():
        size = rng.uniform((0.5, 0.002, 0.8), (1.2, 0.002, 1.6))
        boxes.append(make_box(x + 1.5j * rng.choice([-1, 1]), 0, size, rng.uniform(0, 1), rng.choice([0.1, 0.25, 0.9])))

    def compute_weaving_pose(metres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return metres + 0.3j * np.sin(metres / 4), np.arctan(0.075 * np.cos(metres / 4))

    return World(np.array(boxes), compute_weaving_pose, make_speed_profile(speed), 0.6, 0.0, 0.003)


@numba.njit(cache=True, error_model="numpy")
def _cast_rays(
    boxes: np.ndarray,
    poses: np.ndarray,
    beams: np.ndarray,
    columns: int,
    bumps_m: float,
    noise: np.ndarray,
    random_values: np.ndarray,
    out: np.ndarray,
) -> int:
    """A beam is its nominal elevation, and its errors of elevation and range. Returns the number of points."""
    hits, pose, rays = 0, np.empty((3, 4)), np.empty((len(beams), 5))
    for column in range(columns):
        sweep_fraction = column / columns
        knot = int(4 * sweep_fraction)
        for i in range(3):
            for j in range(4):
                pose[i, j] = poses[knot, i, j] + (4 * sweep_fraction - knot) * (
                    poses[knot + 1, i, j] - poses[knot, i, j]
                )
        cos, sin, first = (
            -math.cos(2 * math.pi * sweep_fraction),
            math.sin(2 * math.pi * sweep_fraction),
            column * len(beams),
        )
        for beam in range(len(beams)):
            flat, rise = math.cos(beams[beam, 0] + beams[beam, 1]), math.sin(beams[beam, 0] + beams[beam, 1])
            for i in range(3):
                rays[beam, i] = flat * (pose[i, 0] * cos + pose[i, 1] * sin) + rise * pose[i, 2]
            range_m = min(pose[2, 3] / max(-rays[beam, 2], 1e-9), 2 * RANGE_M)
            x, y = pose[0, 3] + range_m * rays[beam, 0], pose[1, 3] + range_m * rays[beam, 1]
            ground = bumps_m * (math.sin(0.31 * x + 0.12 * y) + math.sin(0.9 * y - 0.5 * x) / 3)
            rays[beam, 3], rays[beam, 4] = range_m * (1 - ground / pose[2, 3]), 0.2
        ahead_x, ahead_y = pose[0, 0] * cos + pose[0, 1] * sin, pose[1, 0] * cos + pose[1, 1] * sin
        for solid in range(len(boxes)):
            x, y = boxes[solid, 0] - pose[0, 3], boxes[solid, 1] - pose[1, 3]
            radius = boxes[solid, 3] + boxes[solid, 4] + 0.2
            if abs(x * ahead_y - y * ahead_x) < radius and x * ahead_x + y * ahead_y > -radius:
                _intersect_box(boxes[solid], -x, -y, pose[2, 3] - boxes[solid, 2], rays, random_values[first + solid :])
        for beam in range(len(beams)):
            random_value, range_m = random_values[first + beam], rays[beam, 3] + beams[beam, 2] + noise[first + beam]
            if range_m < RANGE_M and random_value < 0.97:
                range_m *= random_value / 0.001 if random_value < 0.001 else 1.0
                flat = range_m * math.cos(beams[beam, 0])
                out[hits, 0], out[hits, 1], out[hits, 2] = flat * cos, flat * sin, range_m * math.sin(beams[beam, 0])
                out[hits, 3] = rays[beam, 4] / (1 + range_m / 40) * (1 + 5 * noise[first + beam + 1])
                out[hits, 4] = sweep_fraction * PERIOD_S
                hits += 1
    return hits


@numba.njit(cache=True, error_model="numpy")
def _intersect_box(
    solid: np.ndarray, x: float, y: float, z: float, rays: np.ndarray, random_values: np.ndarray
) -> None:
    """Shorten the rays from x, y, z (from the box's centre) that meet it."""
    cos, sin = math.cos(solid[6]), math.sin(solid[6])
    start = (cos * x + sin * y, cos * y - sin * x, z)
    for beam in range(len(rays)):
        direction = (
            cos * rays[beam, 0] + sin * rays[beam, 1],
            cos * rays[beam, 1] - sin * rays[beam, 0],
            rays[beam, 2],
        )
        enter, leave = 0.0, rays[beam, 3]
        for axis in range(3):
            per_m = 1 / direction[axis]
            middle, half = -start[axis] * per_m, solid[3 + axis] * abs(per_m)
            enter, leave = max(enter, middle - half), min(leave, middle + half)
        if 0 < enter < leave:
            enter -= solid[8] * math.log(random_values[beam + 64]) if solid[8] else 0.0
            if enter < leave:
                rays[beam, 3], rays[beam, 4] = enter, solid[7]
