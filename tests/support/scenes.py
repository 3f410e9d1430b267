"""A street with closed-form ground truth, and hyperframes rasterised from it."""

from dataclasses import dataclass

import numpy as np

from hyperframes_jax import Camera, Clip, Grid, Hyperframe
from hyperframes_jax.clips.clip import Frame, Recorded
from hyperframes_jax.datatypes.hyperframe import Status
from hyperframes_jax.geometry.boxes import Box
from hyperframes_jax.geometry.poses import BASE_FROM_OPTICAL, make_planar_pose, make_pose

TIMES_S = np.arange(17) / 4
HORIZONS_S = np.arange(9) / 4
START_NS = 1_700_000_000_123_456_789
EGO_VELOCITY = np.array([2.0, 0])
WALL_Y = 6.1
GRID = Grid()
WORLD_FROM_STREET = make_planar_pose(5e5, 4e6, 2.0)
CAMERA = Camera(
    "front",
    96,
    48,
    np.array([[48, 0, 47.5], [0, 48, 23.5], [0, 0, 1.0]]),
    make_pose(np.eye(3), [0, 0, 1.5]) @ BASE_FROM_OPTICAL,
)
"""Its horizontal field of view is 90 degrees."""


@dataclass(frozen=True)
class Car:
    """A car of 4 m by 2 m, aligned with the street."""

    start: tuple[float, float]
    velocity: tuple[float, float]
    occlusion: int = 0

    def compute_position(self, time_s, horizon_s=0.0):
        """Compute its centre `horizon_s` after `time_s`, in the base frame at `time_s`."""
        return self.start + np.multiply(self.velocity, time_s + horizon_s) - EGO_VELOCITY * time_s


LEADER = Car((10.03, 0.03), (4, 0))


def compute_ego_pose(time_s):
    return WORLD_FROM_STREET @ make_planar_pose(*EGO_VELOCITY * time_s, 0)


def make_street_scan(slope=0.0):
    """Make a scan with a return in every 0.2 m cell up to a wall on the left, and none behind it."""
    ground = GRID.centres().reshape(-1, 2)
    wall = ground[np.isclose(ground[:, 1], WALL_Y)]
    layers = [(ground[ground[:, 1] < WALL_Y], 0), (wall, 0.8), (wall, 1.5)]
    return np.concatenate([np.c_[xy, height + slope * xy[:, 0], np.zeros(len(xy))] for xy, height in layers])


def write_street(path, cars=(LEADER,), scan=None):
    """Write a clip in which `cars` are labelled, and every frame has `scan`."""

    def record_frame(time_s):
        boxes = [
            Box(index, "car", (*car.compute_position(time_s), 0.75), (4, 2, 1.5), 0, car.occlusion)
            for index, car in enumerate(cars)
        ]
        image = np.full((CAMERA.height, CAMERA.width, 3), 90, np.uint8)
        return Recorded(Frame([image], compute_ego_pose(time_s), START_NS + round(time_s * 1e9)), scan, boxes or None)

    return Clip.write(path, [CAMERA], map(record_frame, TIMES_S))


def make_forecast(time_s, cars=(LEADER,), grid=GRID, half_size=(2, 1), wall_y=WALL_Y):
    """Make the exact hyperframe at `time_s` of `cars` and of a wall at `wall_y`."""
    centres = grid.centres()
    occupancy = np.zeros((len(HORIZONS_S), *grid.shape), np.float32)
    displacement = np.zeros((*occupancy.shape, 2), np.float32)
    for car in cars:
        covered = [
            (np.abs(centres - car.compute_position(time_s, horizon_s)) <= half_size).all(-1) for horizon_s in HORIZONS_S
        ]
        occupancy[np.array(covered)] = 1
        displacement[:, covered[0]] = HORIZONS_S[:, None, None] * car.velocity
    wall = np.abs(centres[..., 1] - wall_y) < grid.cell_m / 2
    ones = np.ones(grid.shape, np.float32)
    return Hyperframe(
        origin_m=np.array(grid.origin_m),
        cell_m=grid.cell_m,
        timestamp_ns=START_NS + round(time_s * 1e9),
        world_from_base=compute_ego_pose(time_s),
        base_from_camera=CAMERA.base_from_camera[None],
        horizons_s=HORIZONS_S,
        obstacle=ones * wall,
        drivable=ones * ~wall,
        known=ones,
        height_m=0 * ones,
        occupancy=occupancy,
        displacement_m=displacement,
        past_displacement_m=-displacement[4],
        status=Status.READY,
    )


def generate_forecasts(*args, **kwargs):
    return (make_forecast(time_s, *args, **kwargs) for time_s in TIMES_S)
