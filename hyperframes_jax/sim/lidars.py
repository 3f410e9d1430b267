"""LiDARs with realistic beam layouts, whose returns depend on range, material and incidence, and include dust."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from hyperframes_jax.geometry.poses import BASE_FROM_OPTICAL, Pose, invert_pose, make_planar_pose, transform_points
from hyperframes_jax.sim.motion import STATE_SPEED
from hyperframes_jax.sim.ray_casting import FAR_M, GROUND, RayGrid, RayHits, jit_kernel
from hyperframes_jax.sim.sensors import select_solids_in_range
from hyperframes_jax.sim.shading import (
    COLOUR_COLUMN,
    GLOSS_COLUMN,
    compute_surface_points,
    gather_values,
    make_solid_table,
    materialise_arrays,
)
from hyperframes_jax.sim.solids import TEXTURE_SIZE, compute_reflectivity, paint_materials
from hyperframes_jax.sim.world import World

MAX_SECTOR_DEG = 90
"""The rays are cast in sectors of at most this width, each as a pinhole camera."""
GRAZING_RETURN_FRACTION = 0.08
"""The signal at a grazing angle, as a fraction of the signal at normal incidence."""
GROUND_ROUGHNESS_M = 0.01
INTENSITY_NOISE = 0.04
_RAY_CHUNK_SIZE = 8192

# Dust. The counts are Poisson means at a dust level of 1.
DUST_REFLECTIVITY = 0.03
DUST_TICK_S = 0.1
MAX_CLOUD_LIFETIME_TICKS = 5
CLOUDS_PER_TICK = 24
STRAY_POINT_COUNT = 200
DUST_RANGE_M = 220.0
DUST_LATERAL_RANGE_M = 30.0
MAX_CLOUD_OPACITY = 0.12
"""The fraction of the rays through the densest cloud that return from it."""
MIN_SPRAY_SPEED_MPS = 7
MIN_SPRAY_LENGTH_M = 3
"""Vehicles that are faster and longer than these trail a cloud of spray."""

type RayIndices = tuple[np.ndarray, np.ndarray]
"""Beam and column indices."""


@dataclass(frozen=True, eq=False)
class LidarModel:
    """The specification of a spinning LiDAR."""

    elevations_deg: Float[np.ndarray, " beams"]
    """In descending order."""
    column_count: int
    """The number of columns in a full revolution."""
    range_m: float
    dark_range_m: float
    """The range at which a surface of 10% reflectivity, at normal incidence, returns half of the rays."""
    noise_m: float


LIDARS = {
    "kitti64": LidarModel(
        elevations_deg=np.r_[np.linspace(2, -8.33, 32), np.linspace(-8.83, -24.33, 32)],
        column_count=2048,
        range_m=80,
        dark_range_m=100,
        noise_m=0.02,
    ),
    "long128": LidarModel(
        elevations_deg=np.r_[np.geomspace(15, 2.2, 12), 2 - 0.11 * np.arange(72), -np.geomspace(6, 25, 44)],
        column_count=1792,
        range_m=250,
        dark_range_m=160,
        noise_m=0.03,
    ),
}


class SimulatedScan(NamedTuple):
    """The result of `RealisticLidar.capture_scan`."""

    points: Float[np.ndarray, "points 4"]
    """x, y and z in the LiDAR's frame, and intensity."""
    visible_fraction: Float[np.ndarray, " agents"]
    """The unoccluded fraction of each agent, whether or not it gave a return; NaN for agents outside the sector."""


class RealisticLidar:
    """A LiDAR of `model` in `world`. `rng` draws its gains and dropout, the ground's reflectivity and the dust."""

    def __init__(
        self, model: LidarModel, world: World, base_from_lidar: Pose, rng: np.random.Generator, sector_deg: float = 360
    ) -> None:
        self.model = model
        self.world = world
        self.base_from_lidar = base_from_lidar
        self._column_angle = 2 * np.pi / model.column_count
        self._elevations = np.radians(model.elevations_deg)

        sector_count = int(np.ceil(sector_deg / MAX_SECTOR_DEG))
        sector_columns = round(model.column_count * sector_deg / 360 / sector_count)
        clockwise_angles = (np.arange(sector_columns) - (sector_columns - 1) / 2) * self._column_angle
        clockwise_angles, elevations = np.meshgrid(clockwise_angles, self._elevations)
        slopes = np.stack([np.tan(clockwise_angles), -np.tan(elevations) / np.cos(clockwise_angles)], -1)
        self._rays = RayGrid(slopes, min_angle_rad=2e-4)
        self._ray_lengths = np.sqrt(1 + np.square(self._rays.slopes).sum(0))
        self._sector_yaws = ((sector_count - 1) / 2 - np.arange(sector_count)) * sector_columns * self._column_angle
        column_count = sector_count * sector_columns
        self._azimuths = ((column_count - 1) / 2 - np.arange(column_count)) * self._column_angle

        self._texel_reflectivity = compute_reflectivity(paint_materials(np.random.default_rng([world.texture_seed, 2])))
        self._beam_gains = (rng.uniform(0.7, 1.2) * rng.normal(1, 0.08, (len(self._elevations), 1))).astype(np.float32)
        self._ground_reflectivity = rng.uniform(0.15, 0.35)
        self._dust_level = rng.uniform(0, 1)
        self._dropout = rng.uniform(0.01, 0.05)
        self._dust_seed = int(rng.integers(2**32))

    def capture_scan(self, world_from_base: Pose, time_s: float, rng: np.random.Generator) -> SimulatedScan:
        """Capture a whole revolution at `time_s`. Each revolution starts at a random fraction of a column."""
        world = self.world
        phase = rng.uniform(-0.5, 0.5) * self._column_angle
        world_from_lidar = world_from_base @ self.base_from_lidar @ make_planar_pose(0, 0, phase)
        lidar_from_world = invert_pose(world_from_lidar)
        position = world_from_lidar[:3, 3]
        solids = select_solids_in_range(world, time_s, position, self.model.range_m)
        world_from_sectors = world_from_lidar @ make_planar_pose(0, 0, self._sector_yaws) @ BASE_FROM_OPTICAL
        sector_hits = [self._rays.cast(solids, pose, world.holes) for pose in world_from_sectors]
        layers = zip(*map(self._measure_surfaces, sector_hits, world_from_sectors), strict=True)
        range_m, reflectivity, cosine, index = (np.hstack([*map(self._rays.to_image, layer)]) for layer in layers)
        solid_range_m = np.where(index >= 0, range_m, np.inf)
        visible_fraction = self._compute_visible_fraction(sector_hits, lidar_from_world, time_s, solid_range_m)

        # The signal is 1 where half of the rays return.
        incidence_factor = GRAZING_RETURN_FRACTION + (1 - GRAZING_RETURN_FRACTION) * cosine
        signal = reflectivity * incidence_factor * 10 * (self.model.dark_range_m / range_m) ** 2
        return_probability = (1 - self._dropout) * signal**2 / (1 + signal**2)
        noise_m = self.model.noise_m + (index == GROUND) * range_m * np.float32(GROUND_ROUGHNESS_M / position[2])

        dust = sample_dust_points(world, time_s, self._dust_level, self._dust_seed, position, self._column_angle, rng)
        (beams, columns), dust_range_m, is_in_sector = self._find_nearest_rays(transform_points(lidar_from_world, dust))
        is_unoccluded = is_in_sector & (dust_range_m < range_m[beams, columns])
        dust_rays = beams[is_unoccluded], columns[is_unoccluded]
        range_m[dust_rays] = dust_range_m[is_unoccluded]
        reflectivity[dust_rays] = DUST_REFLECTIVITY
        noise_m[dust_rays] = 0
        return_probability[dust_rays] = 1

        has_return = (rng.random(range_m.shape, np.float32) < return_probability) & (range_m < self.model.range_m)
        intensity_noise, range_noise = rng.standard_normal((2, has_return.sum()), np.float32)
        intensity = (reflectivity * self._beam_gains * (0.75 + 0.25 * cosine))[has_return]
        intensity = (intensity + INTENSITY_NOISE * intensity_noise).clip(0, 0.99).round(2)
        measured_range_m = range_m[has_return] + noise_m[has_return] * range_noise
        xyz = [component[has_return] * measured_range_m for component in self._compute_directions(phase)]
        return SimulatedScan(np.stack([*xyz, intensity], 1), visible_fraction)

    def _compute_directions(self, phase: float) -> list[Float[np.ndarray, "beams columns"]]:
        """Return the x, y and z components of the unit rays, in a revolution that starts at `phase`."""
        azimuth = (self._azimuths + phase).astype(np.float32)
        elevation = self._elevations[:, None].astype(np.float32)
        horizontal = np.cos(elevation)
        return [*np.broadcast_arrays(horizontal * np.cos(azimuth), horizontal * np.sin(azimuth), np.sin(elevation))]

    def _measure_surfaces(self, hits: RayHits, world_from_sector: Pose) -> tuple[np.ndarray, ...]:
        """Return each ray's range, the reflectivity at its hit, the cosine of its incidence angle, and `hits.index`."""
        range_m = hits.depth * self._ray_lengths
        cosine = np.float32(world_from_sector[2, 3]) / range_m
        reflectivity = np.where(hits.depth < FAR_M, np.float32(self._ground_reflectivity), np.float32(0))
        solid_rays = np.flatnonzero(hits.index >= 0)
        if len(solid_rays):
            chunks = np.pad(solid_rays, (0, -len(solid_rays) % _RAY_CHUNK_SIZE), "edge").reshape(-1, _RAY_CHUNK_SIZE)
            table = make_solid_table(hits)
            inputs = (*self._rays.slopes, hits.depth, hits.index)
            outputs = [_sample_solid_surfaces(*(values.take(chunk) for values in inputs), table) for chunk in chunks]
            texel_index, brightness, gloss, solid_cosine = (
                np.concatenate(values)[: len(solid_rays)] for values in zip(*outputs, strict=True)
            )
            constant, tint_factor = self._texel_reflectivity.take(texel_index, 0).T
            # Glossy paint reflects most light away from the sensor, except at normal incidence.
            paint_reflectivity = brightness * (1 - 0.6 * gloss) + 0.5 * gloss * (solid_cosine > 0.99)
            reflectivity.put(solid_rays, constant + tint_factor * paint_reflectivity)
            cosine.put(solid_rays, solid_cosine)
        return range_m, reflectivity, cosine, hits.index

    def _find_nearest_rays(self, points: np.ndarray) -> tuple[RayIndices, np.ndarray, Bool[np.ndarray, " points"]]:
        """Return the nearest ray and the range of `points` in the LiDAR's frame, and which are in the sector."""
        x, y, z = points.T
        beams = np.interp(-np.arctan2(z, np.hypot(x, y)), -self._elevations, np.arange(len(self._elevations)))
        columns = np.round((self._azimuths[0] - np.arctan2(y, x)) / self._column_angle)
        clipped_columns = columns.clip(0, len(self._azimuths) - 1)
        rays = beams.round().astype(int), clipped_columns.astype(int)
        return rays, np.linalg.norm(points, axis=1), columns == clipped_columns

    def _compute_visible_fraction(
        self, sector_hits: list[RayHits], lidar_from_world: Pose, time_s: float, solid_range_m: np.ndarray
    ) -> Float[np.ndarray, " agents"]:
        """Return `SimulatedScan.visible_fraction`. An agent between rays is tested by the ray nearest its centre."""
        agents = self.world.agents
        visible_counts, silhouette_counts = np.sum([hits.count_owner_rays(len(agents)) for hits in sector_hits], 0)
        centres = np.c_[self.world.compute_agent_states(time_s)[:, :2], [agent.body.size_m[2] / 2 for agent in agents]]
        rays, range_m, is_in_sector = self._find_nearest_rays(
            transform_points(lidar_from_world, np.nan_to_num(centres))
        )
        centre_visibility = np.where(is_in_sector, solid_range_m[rays] > range_m, np.nan)
        return np.where(silhouette_counts > 0, visible_counts / np.maximum(silhouette_counts, 1), centre_visibility)


@jit_kernel
def _sample_solid_surfaces(
    slope_x: Array, slope_y: Array, depth: Array, index: Int[Array, " rays"], table: Float[Array, "columns solids"]
) -> tuple[Array, Array, Array, Array]:
    """Return the index of the texel that each ray hit, its solid's brightness and gloss, and the incidence cosine."""
    solid = materialise_arrays([gather_values(column, index) for column in table])
    surface = compute_surface_points([slope_x, slope_y, 0 * slope_x + 1], depth, solid, np.eye(3), 0.0)
    u, v = ((coordinate * TEXTURE_SIZE).astype(np.int32) & (TEXTURE_SIZE - 1) for coordinate in surface.uv)
    normal_x, normal_y, normal_z = surface.normal
    cosine = (
        abs(slope_x * normal_x + slope_y * normal_y + normal_z) / (slope_x * slope_x + slope_y * slope_y + 1) ** 0.5
    )
    texel_index = (surface.texture_index * TEXTURE_SIZE + v) * TEXTURE_SIZE + u
    red, green, blue = solid[COLOUR_COLUMN : COLOUR_COLUMN + 3]
    return texel_index, (red + green + blue) / 3, solid[GLOSS_COLUMN], cosine


def sample_dust_points(
    world: World,
    time_s: float,
    dust_level: float,
    seed: int,
    sensor_position: Float[np.ndarray, "3"],
    ray_angle: float,
    rng: np.random.Generator,
) -> Float[np.ndarray, "points 3"]:
    """Return the world positions of returns from dust clouds, vehicles' spray and stray particles.

    `dust_level` is from 0 to 1. `seed` fixes the clouds over time, and `ray_angle` is the angle between rays.
    """
    clouds = np.concatenate([*_sample_dust_clouds(world, time_s, dust_level, seed), _sample_spray(world, time_s, rng)])
    range_m = np.maximum(np.linalg.norm(clouds[:, :3] - sensor_position, axis=1), 12)
    ray_counts = np.pi * (clouds[:, 3] / range_m / ray_angle) ** 2
    point_counts = rng.poisson(ray_counts * MAX_CLOUD_OPACITY * dust_level * rng.random(len(clouds)))
    point_clouds = clouds.repeat(point_counts, 0)
    cloud_points = point_clouds[:, :3] + rng.normal(0, 0.5, (len(point_clouds), 3)) * point_clouds[:, 3:]

    stray_count = rng.poisson(STRAY_POINT_COUNT * dust_level)
    log_ranges = rng.uniform(np.log(2), np.log(DUST_RANGE_M), stray_count)
    offsets = np.exp(log_ranges + 2j * np.pi * rng.random(stray_count))
    heights_m = rng.uniform(0, 3, stray_count)
    return np.r_[cloud_points, np.c_[sensor_position[0] + offsets.real, sensor_position[1] + offsets.imag, heights_m]]


def _sample_dust_clouds(
    world: World, time_s: float, dust_level: float, seed: int
) -> list[Float[np.ndarray, "clouds 4"]]:
    """Return the centres and radii of the drifting clouds at `time_s`, in one array per tick of creation."""
    current_tick = time_s / DUST_TICK_S + MAX_CLOUD_LIFETIME_TICKS  # Offset, since a seed cannot be negative.
    last_tick = int(current_tick + 1e-6)
    min_values = (-DUST_RANGE_M, -DUST_LATERAL_RANGE_M, 0.2, 0.3, 0)
    max_values = (DUST_RANGE_M, DUST_LATERAL_RANGE_M, 1.6, 1.2, MAX_CLOUD_LIFETIME_TICKS)
    clouds = []
    for tick in range(last_tick - MAX_CLOUD_LIFETIME_TICKS + 1, last_tick + 1):
        rng = np.random.default_rng([seed, tick])
        age_ticks = current_tick - tick
        count = rng.poisson(CLOUDS_PER_TICK * dust_level)
        forward_m, left_m, height_m, radius_m, lifetime_ticks = rng.uniform(min_values, max_values, (count, 5)).T
        x, y, yaw = world.ego.at((tick - MAX_CLOUD_LIFETIME_TICKS) * DUST_TICK_S)[:3]
        drift = rng.normal(0, 2, (count, 2)) @ (1, 1j) * age_ticks * DUST_TICK_S
        position = x + 1j * y + (forward_m + 1j * left_m) * np.exp(1j * yaw) + drift
        clouds.append(np.c_[position.real, position.imag, height_m, radius_m][lifetime_ticks > age_ticks])
    return clouds


def _sample_spray(world: World, time_s: float, rng: np.random.Generator) -> Float[np.ndarray, "clouds 4"]:
    """Return the centre and radius of a cloud behind each fast vehicle."""
    states = world.compute_agent_states(time_s)
    lengths_m = np.array([agent.body.size_m[0] for agent in world.agents])
    is_fast = states[:, STATE_SPEED] > MIN_SPRAY_SPEED_MPS
    has_spray = is_fast & (lengths_m > MIN_SPRAY_LENGTH_M) & np.isfinite(states[:, 0])
    x, y, yaw, _, speed_mps = states[has_spray].T
    behind_m = lengths_m[has_spray] / 2 + 1 + speed_mps * rng.uniform(0, 0.3, len(x))
    heights_and_radii_m = rng.uniform((0.3, 0.4), 1, (len(x), 2))
    return np.c_[x - behind_m * np.cos(yaw), y - behind_m * np.sin(yaw), heights_and_radii_m]
