"""Simple sensor models: a camera's blur and noise, a LiDAR with evenly spaced beams, and drifting odometry."""

from dataclasses import dataclass

import cv2
import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from hyperframes_jax.geometry.camera import Image
from hyperframes_jax.geometry.poses import BASE_FROM_OPTICAL, Pose, invert_pose, make_planar_pose, make_pose
from hyperframes_jax.sim.motion import STATE_SPEED, STEP_S, Trajectory
from hyperframes_jax.sim.ray_casting import RayGrid
from hyperframes_jax.sim.solids import Solids
from hyperframes_jax.sim.world import World

FLICKER_RADPS = 0.8

LIDAR_RANGE_M = 80.0
LIDAR_DEPRESSION_RANGE_DEG = (-4, 24)
GROUND_INTENSITY = 0.25
MAX_SOLID_RADIUS_M = 20
"""Solids whose centres are this far beyond a LiDAR's range are culled."""
_SECTOR_COUNT = 4
_COLUMNS_PER_SECTOR = 256

# The standard deviations of the odometry's errors.
YAW_BIAS_RAD_PER_M = 3e-4
YAW_NOISE_RAD_PER_SQRT_M = 4e-4
SCALE_BIAS = 0.012
SCALE_NOISE = 0.005
TILT_NOISE_RAD = 5e-4


@dataclass(frozen=True)
class Imager:
    """Converts rendered brightness to an 8-bit image. With the defaults, it only quantises."""

    gains: tuple[float, float, float] = (1.0, 1.0, 1.0)
    """The factors on red, green and blue."""
    gamma: float = 1.0
    blur_px: float = 0.0
    """The standard deviation of the Gaussian blur."""
    vignette: float = 0.0
    """Roughly the fraction of brightness that is lost in the corners."""
    noise: float = 0.0
    """The standard deviation of the pixel noise, where 1 is white."""
    flicker: float = 0.0
    """The relative amplitude of the exposure's variation over time."""

    @classmethod
    def random(cls, rng: np.random.Generator) -> "Imager":
        """Return an imager with random, realistic parameters."""
        red, green, blue = (rng.uniform(0.95, 1.4) * rng.uniform(0.97, 1.03, 3)).tolist()
        return cls(
            gains=(red, green, blue),
            gamma=rng.uniform(0.9, 1.35),
            blur_px=rng.uniform(0.2, 0.6),
            vignette=rng.uniform(0, 0.3),
            noise=rng.uniform(0.002, 0.012),
            flicker=rng.uniform(0, 0.06),
        )

    def expose(self, brightness: Float[np.ndarray, "height width 3"], time_s: float, rng: np.random.Generator) -> Image:
        """Return the image that the sensor records of `brightness` at `time_s`, with noise from `rng`."""
        row_gains, column_gains = (
            1 - self.vignette / 2 * np.linspace(-1, 1, size, dtype=np.float32) ** 2 for size in brightness.shape[:2]
        )
        exposure = np.float32(1 + self.flicker * np.sin(FLICKER_RADPS * time_s))
        gains = np.outer(column_gains, self.gains).astype(np.float32) * exposure
        image = cv2.GaussianBlur(brightness, (3, 3), self.blur_px) if self.blur_px else brightness
        image = (image * gains * row_gains[:, None, None]) ** np.float32(self.gamma)
        image += self.noise * rng.standard_normal(image.shape, np.float32)
        return np.clip(image * 255 + 0.5, 0, 255).astype(np.uint8)


def select_solids_in_range(world: World, time_s: float, position: np.ndarray, range_m: float) -> Solids:
    """Return the solids of `world` at `time_s` that may be within `range_m` of `position`."""
    solids = world.compute_all_solids(time_s)
    return solids.compress(np.linalg.norm(solids["centre"] - position, axis=1) < range_m + MAX_SOLID_RADIUS_M)


class PlainLidar:
    """A spinning LiDAR with evenly spaced beams, which captures a whole revolution at one instant."""

    def __init__(
        self, base_from_lidar: Pose, beam_count: int = 64, noise_m: float = 0.015, dropout: float = 0.03
    ) -> None:
        self.base_from_lidar = base_from_lidar
        self.noise_m = noise_m
        self.dropout = dropout
        azimuths = ((np.arange(_COLUMNS_PER_SECTOR) + 0.5) / _COLUMNS_PER_SECTOR - 0.5) * 2 * np.pi / _SECTOR_COUNT
        azimuths, depressions = np.meshgrid(azimuths, np.radians(np.linspace(*LIDAR_DEPRESSION_RANGE_DEG, beam_count)))
        self._rays = RayGrid(np.stack([np.tan(azimuths), np.tan(depressions) / np.cos(azimuths)], -1))
        sector_yaws = np.arange(_SECTOR_COUNT) * 2 * np.pi / _SECTOR_COUNT
        self._lidar_from_sectors = make_planar_pose(0, 0, sector_yaws) @ BASE_FROM_OPTICAL

    def capture_scan(
        self, world: World, world_from_base: Pose, time_s: float, rng: np.random.Generator
    ) -> Float[np.ndarray, "points 4"]:
        """Return x, y and z in the LiDAR's frame, and intensity."""
        world_from_lidar = world_from_base @ self.base_from_lidar
        solids = select_solids_in_range(world, time_s, world_from_lidar[:3, 3], LIDAR_RANGE_M)
        slope_x, slope_y = map(self._rays.to_image, self._rays.slopes)
        directions = np.stack([slope_x, slope_y, np.ones(slope_x.shape)], -1)
        ray_lengths = np.linalg.norm(directions, axis=-1)
        sector_points = []
        for lidar_from_sector in self._lidar_from_sectors:
            hits = self._rays.cast(solids, world_from_lidar @ lidar_from_sector, world.holes)
            range_m = self._rays.to_image(hits.depth) * ray_lengths + rng.normal(0, self.noise_m, ray_lengths.shape)
            # The indices `SKY` and `GROUND` are -2 and -1.
            intensity = np.r_[hits.solids["colour"].mean(1), 0, GROUND_INTENSITY][self._rays.to_image(hits.index)]
            has_return = (range_m < LIDAR_RANGE_M) & (rng.random(ray_lengths.shape) >= self.dropout)
            points = (directions * (range_m / ray_lengths)[..., None])[has_return] @ lidar_from_sector[:3, :3].T
            sector_points.append(np.c_[points, intensity[has_return].clip(0, 1)])
        return np.concatenate(sector_points).astype(np.float32)


class DriftingOdometry:
    """Odometry along the trajectory `ego`. Its errors grow with the distance travelled, so it is constant at rest."""

    def __init__(self, ego: Trajectory, rng: np.random.Generator) -> None:
        self._true_trajectory = ego
        steps = np.diff(ego.xy_yaw[:, 0] + 1j * ego.xy_yaw[:, 1])
        step_lengths_m = np.abs(steps)
        yaw_bias = rng.normal(0, YAW_BIAS_RAD_PER_M) * step_lengths_m
        yaw_noise = rng.normal(0, YAW_NOISE_RAD_PER_SQRT_M * np.sqrt(step_lengths_m))
        yaw_error = np.r_[0, np.cumsum(yaw_bias + yaw_noise)]
        scale = rng.normal(1, SCALE_BIAS) + rng.normal(0, SCALE_NOISE, len(steps))
        displacement = np.r_[0, np.cumsum(steps * scale * np.exp(1j * yaw_error[1:]))]
        positions = ego.xy_yaw[0, :2] + np.c_[displacement.real, displacement.imag]
        self._estimated_trajectory = Trajectory(np.c_[positions, ego.xy_yaw[:, 2] + yaw_error])
        self._tilt_errors = rng.normal(0, TILT_NOISE_RAD, (len(ego.xy_yaw), 2))

    def measure_pose(self, world_from_base: Pose, time_s: float) -> Pose:
        """Return the estimated pose at `time_s`, given the true `world_from_base`."""
        true_state = self._true_trajectory.at(time_s)
        estimated_state = self._estimated_trajectory.at(time_s)
        step = min(round(time_s / STEP_S), len(self._tilt_errors) - 1)
        tilt = self._tilt_errors[step] * min(true_state[STATE_SPEED], 1)
        base_from_tilted = make_pose(Rotation.from_rotvec([*tilt, 0]).as_matrix(), np.zeros(3))
        odometry_from_world = make_planar_pose(*estimated_state[:3]) @ invert_pose(make_planar_pose(*true_state[:3]))
        return odometry_from_world @ world_from_base @ base_from_tilted
