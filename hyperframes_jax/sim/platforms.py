"""The simulated robots: their speeds, camera mountings and body motion."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from hyperframes_jax.geometry.camera import Camera
from hyperframes_jax.geometry.poses import BASE_FROM_OPTICAL, Pose, make_planar_pose, make_pose
from hyperframes_jax.sim.motion import STATE_SPEED, Trajectory

type Range = tuple[float, float]

DISTORTION_PROBABILITY = 0.3
PITCH_RAD_PER_MPS2 = 0.003
"""The body pitches down by this much per unit of deceleration."""
ACCELERATION_WINDOW_S = 0.6


@dataclass(frozen=True)
class Platform:
    """A type of robot. Each `Range` is sampled uniformly for each clip."""

    image_size: tuple[int, int]
    speed_range_mps: Range
    """The cruising speed."""
    field_of_view_deg: Range
    height_m: Range
    """The camera's height."""
    pitch_deg: Range
    """The camera's downward pitch."""
    forward_m: Range
    """The camera's offset ahead of the base origin."""
    sway_amplitudes: tuple[float, float, float]
    """The amplitudes of roll and pitch in radians, and of heave in metres."""
    sway_period_m: float
    """The distance covered in one cycle of the sway."""
    beam_count: int
    """The number of beams of the `plain` LiDAR."""

    def make_camera(self, rng: np.random.Generator, image_size: tuple[int, int] | None = None) -> Camera:
        """Return a camera with random intrinsics and mounting. `image_size` is its width and height."""
        width, height = image_size or self.image_size
        focal_px = width / 2 / np.tan(np.radians(rng.uniform(*self.field_of_view_deg)) / 2)
        centre_x, centre_y = (np.array([width, height]) * (1 + rng.uniform(-0.03, 0.03, 2)) - 1) / 2
        intrinsics = np.array([[focal_px, 0, centre_x], [0, focal_px, centre_y], [0, 0, 1]])
        roll_pitch_yaw_deg = rng.normal(0, 0.6), rng.uniform(*self.pitch_deg), rng.normal(0, 1)
        rotation = Rotation.from_euler("xyz", roll_pitch_yaw_deg, degrees=True).as_matrix()
        position = (
            rng.uniform(*self.forward_m),
            rng.uniform(-0.15, 0.15) * self.forward_m[1],
            rng.uniform(*self.height_m),
        )
        has_distortion = rng.random() < DISTORTION_PROBABILITY
        distortion = (rng.uniform(-0.08, 0.02), rng.uniform(0.005, 0.015), 0.0, 0.0) if has_distortion else ()
        return Camera("front", width, height, intrinsics, make_pose(rotation, position) @ BASE_FROM_OPTICAL, distortion)

    def compute_pose(self, ego: Trajectory, time_s: float) -> Pose:
        """Return the true `world_from_base` at `time_s`. The body sways as it moves, and pitches as it brakes."""
        x, y, yaw, distance_m, speed_mps = ego.at(time_s)
        phases = 2 * np.pi * distance_m / self.sway_period_m * np.array([0.5, 1, 1]) + (0, 1, 2.5)
        waveform = 0.7 * np.sin(phases) + 0.3 * np.sin(2.37 * phases)
        roll, pitch, heave = waveform * self.sway_amplitudes * min(speed_mps / self.speed_range_mps[0], 1)
        next_speed_mps = ego.at(time_s + ACCELERATION_WINDOW_S / 2)[STATE_SPEED]
        previous_speed_mps = ego.at(time_s - ACCELERATION_WINDOW_S / 2)[STATE_SPEED]
        pitch -= PITCH_RAD_PER_MPS2 * (next_speed_mps - previous_speed_mps) / ACCELERATION_WINDOW_S
        level_from_base = make_pose(Rotation.from_euler("xy", [roll, pitch]).as_matrix(), (0, 0, heave))
        return make_planar_pose(x, y, yaw) @ level_from_base


PLATFORMS = {
    "car": Platform(
        image_size=(672, 204),
        speed_range_mps=(3, 13),
        field_of_view_deg=(70, 95),
        height_m=(1.3, 1.9),
        pitch_deg=(-1.5, 2.5),
        forward_m=(0, 1.2),
        sway_amplitudes=(0.004, 0.003, 0.008),
        sway_period_m=9,
        beam_count=64,
    ),
    "rover": Platform(
        image_size=(416, 312),
        speed_range_mps=(0.8, 2.5),
        field_of_view_deg=(70, 100),
        height_m=(0.4, 0.9),
        pitch_deg=(-2, 8),
        forward_m=(0, 0.3),
        sway_amplitudes=(0.006, 0.006, 0.003),
        sway_period_m=1.7,
        beam_count=32,
    ),
    "quadruped": Platform(
        image_size=(480, 270),
        speed_range_mps=(0.6, 1.8),
        field_of_view_deg=(75, 100),
        height_m=(0.4, 0.7),
        pitch_deg=(0, 10),
        forward_m=(0.2, 0.4),
        sway_amplitudes=(0.03, 0.02, 0.015),
        sway_period_m=0.6,
        beam_count=32,
    ),
    "drone": Platform(
        image_size=(480, 270),
        speed_range_mps=(1.5, 6),
        field_of_view_deg=(75, 100),
        height_m=(2, 5),
        pitch_deg=(12, 28),
        forward_m=(0, 0.1),
        sway_amplitudes=(0.015, 0.012, 0.04),
        sway_period_m=8,
        beam_count=32,
    ),
}
