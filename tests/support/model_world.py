"""An analytic scene for the model's tests: flat ground, a wall on the right, and one moving box."""

from dataclasses import replace

import jax
import numpy as np
from flax import nnx

from hyperframes_jax.datatypes.targets import FIRST_MOVER, GROUND, STRUCTURE, Movers, Targets
from hyperframes_jax.geometry.camera import Camera
from hyperframes_jax.geometry.grid import Grid, Horizon
from hyperframes_jax.geometry.poses import BASE_FROM_OPTICAL, invert_pose, make_planar_pose, make_pose, transform_points
from hyperframes_jax.models.config import PRESETS
from hyperframes_jax.models.forecasting import MoverMemory
from hyperframes_jax.models.observation import Observation
from hyperframes_jax.training.examples import FrameRecord, make_example

TINY_CONFIG = replace(
    PRESETS["lite"],
    grid=Grid((-2.0, -8.0), 0.5, (40, 32)),
    frames=3,
    image_width=24,
    image_dilations=(1,),
    query_width=16,
    mlp_width=16,
    layers=1,
    heads=2,
    value_width=8,
    cell_width=8,
    codes=128,
    mover_cells=256,
)
TIMES_NS = 1_700_000_000_000_000_000 + np.arange(20) * 100_000_000
BOX_CENTRE_M = np.array([10.0, 2.0])
BOX_VELOCITY_MPS = np.array([3.0, 1.0])
WALL_Y_M = -5.0
SKY_DEPTH_M = 90


class AnalyticWorld:
    """Exact flow, features and targets of the same scene in every frame, from a robot that drives a gentle curve."""

    def __init__(self, patches=(8, 16), feature_dim=12, speed_mps=5.0, movers=1):
        width, height = 14 * patches[1], 14 * patches[0]
        intrinsics = np.array([[0.6 * width, 0, 0.47 * width], [0, 0.6 * width, 0.4 * height], [0, 0, 1]])
        base_from_camera = make_pose(np.eye(3), [0.5, 0.2, 1.6]) @ BASE_FROM_OPTICAL
        self.camera = Camera("front", width, height, intrinsics, base_from_camera)
        self.previous_from_base = make_planar_pose(0.1 * speed_mps, 0, 0.004 * speed_mps)

        rays = self.camera.resize(2 * patches[1], 2 * patches[0]).compute_rays() @ base_from_camera[:3, :3].T
        origin_m = base_from_camera[:3, 3]
        depth_m, segments = cast_rays(origin_m, rays, has_box=movers > 0)
        self.flow = self._compute_flow(origin_m + rays * depth_m[..., None], segments == FIRST_MOVER)
        self.detail = (20 * segments).astype(np.int8).repeat(7, 0).repeat(7, 1)[None]
        segment_features = np.random.default_rng(0).integers(-24, 24, (4, feature_dim))
        self.features = segment_features[segments[None, ::2, ::2]].astype(np.int8)
        self.targets = make_targets(depth_m, segments, movers)

    def _compute_flow(self, points_m, is_mover):
        camera_from_base = invert_pose(self.camera.base_from_camera)
        previous_points_m = points_m - is_mover[..., None] * np.append(BOX_VELOCITY_MPS, 0) * 0.1
        previous_points_m = transform_points(self.previous_from_base, previous_points_m)
        pixels = self.camera.project(transform_points(camera_from_base, points_m))
        previous_pixels = self.camera.project(transform_points(camera_from_base, previous_points_m))
        return np.dstack([previous_pixels - pixels, np.full_like(pixels, 0.2)])[None].astype(np.float32)

    def read_record(self, index):
        world_from_base = make_planar_pose(4e5, 5e6, 1.0) @ np.linalg.matrix_power(self.previous_from_base, index)
        flow_timing = (0.1, self.previous_from_base) if index else (0.0, np.eye(4))
        images = self.features, self.flow, self.detail
        return FrameRecord(int(TIMES_NS[index]), world_from_base, *images, *flow_timing, self.targets)

    def make_example(self, index=15, config=TINY_CONFIG, seed=None):
        """Return a training example, which is augmented if there is a `seed`."""
        rng = np.random.default_rng(seed or 0)
        return make_example(TIMES_NS, self.read_record, index, [self.camera], config, rng, augment=seed is not None)


def cast_rays(origin_m, rays, has_box):
    """Return the depth and the segment of each ray's first hit: the ground, the wall or the box's near face."""
    planes = ((2, 0), (1, WALL_Y_M), (0, BOX_CENTRE_M[0] - 1))
    with np.errstate(divide="ignore"):
        depths_m = np.stack([(offset_m - origin_m[axis]) / rays[..., axis] for axis, offset_m in planes])
    face_points_m = origin_m + rays * depths_m[2, ..., None]
    misses_box = (np.abs(face_points_m[..., 1] - BOX_CENTRE_M[1]) > 1) | (face_points_m[..., 2] > 1.5) | (not has_box)
    depths_m[2][misses_box] = -1
    depths_m = np.where(depths_m > 0, np.minimum(depths_m, SKY_DEPTH_M), SKY_DEPTH_M)
    depth_m = depths_m.min(0)
    plane_segments = np.array([GROUND, STRUCTURE, FIRST_MOVER])
    return depth_m, np.where(depth_m < SKY_DEPTH_M, plane_segments[depths_m.argmin(0)], STRUCTURE)


def make_targets(depth_m, segments, mover_count):
    grid = Grid()
    horizon = Horizon()
    y_m = grid.centres()[..., 1]
    trajectory_m = BOX_CENTRE_M + horizon.trajectory_times_s[:, None] * BOX_VELOCITY_MPS
    xy_yaw = np.pad(trajectory_m, ((0, 0), (0, 1)))[None][:mover_count]
    movers = Movers(xy_yaw, np.ones((mover_count, len(trajectory_m)), bool), np.full((mover_count, 2), 2.0))
    obstacle = np.abs(y_m - WALL_Y_M) < 0.4
    drivable = (y_m > WALL_Y_M + 0.4) & (movers.rasterise(grid, horizon.present_index) < 0)
    known = y_m > WALL_Y_M
    occupancy_mask = np.ones((len(horizon.times_s), *grid.shape), bool)
    return Targets(
        grid, horizon, obstacle, drivable, 0 * y_m, known, movers, occupancy_mask, depth_m[None], segments[None]
    )


def get_first(tree):
    """Index the first axis of every array. Of an example's pair of frames, that gives the newer one."""
    return jax.tree.map(lambda leaf: leaf[0], tree)


def make_rngs():
    return nnx.Rngs(jax.random.key(0, impl="rbg"))  # It compiles much faster than the default generator.


def randomise_weights(module, rng):
    """Fill an abstract module with normally distributed weights."""
    state = jax.tree.map(lambda leaf: 0.2 * rng.normal(size=leaf.shape).astype(np.float32), nnx.state(module))
    nnx.update(module, state)


def forecast_newer_frame(network, example):
    """Return the forecast arrays of the example's newer frame, with an empty mover memory."""
    flow, detail, geometry = get_first((example.flow, example.detail, example.geometry))
    values = network.project_values(example.features[:-1])
    observation = Observation(example.features[0], flow, detail, values, geometry)
    memory = MoverMemory(np.zeros((*network.config.grid.shape, 5), np.float32), np.eye(4), 0.1)
    arrays, _ = network.compute_forecast(observation, memory)
    return arrays


def stack_examples(examples):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *examples)
