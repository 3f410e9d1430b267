"""The LiDAR forecaster and teacher on obstacles close to the sensor, on the robot's own body and on blocked scans."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

import hyperframes_jax as hf
from hyperframes_jax.geometry.poses import make_planar_pose, make_pose
from hyperframes_jax.lidar.preprocessing import segment_sweep
from hyperframes_jax.models.lidar_network import LidarForecastConfig
from hyperframes_jax.runtime.obstacle_layer import ObstacleLayer
from hyperframes_jax.runtime.streaming import make_unknown_hyperframe
from hyperframes_jax.teachers.lidar.teacher import STATIC, LidarRasteriser
from tests.support import ROOT

MODEL_DIRECTORY = ROOT / "checkpoints" / "lidar-street"
CONFIG = LidarForecastConfig(grid=hf.Grid((-6.4, -6.4), 0.4, (32, 32)))
ROVER = hf.Robot("differential", 0.8, 0.6, 1.5)
PERIOD_NS = 200_000_000
OBSTACLE_SHAPES = {
    "person": (0.4, 0, 1.75),
    "post": (0.04, 0, 1.9),
    "low box": (0.4, 0, 0.2),
    "overhang": (0.6, 0.5, 0.7),
}
"""The side, bottom and top, in metres."""


def make_box(x_m, y_m, side_m, bottom_m, top_m):
    return np.array([[x_m - side_m / 2, y_m - side_m / 2, bottom_m], [x_m + side_m / 2, y_m + side_m / 2, top_m]])


def simulate_scan(lidar_height_m, boxes=(), x_m=0.0, seed=0):
    """Cast 32 beams from -28 to 12 degrees at level ground and at `boxes`, from a base at `x_m` on the x axis."""
    azimuth, elevation = np.meshgrid(np.radians(np.arange(0.1, 360, 0.6)), np.radians(np.linspace(-28, 12, 32)))
    rays = np.stack([np.cos(azimuth), np.sin(azimuth), np.tan(elevation)], -1).reshape(-1, 3)
    ranges_m = np.where(rays[:, 2] < 0, -lidar_height_m / rays[:, 2], np.inf)
    for box in boxes:
        low, high = (box - (x_m, 0, lidar_height_m))[:, None] / rays
        entry_m = np.minimum(low, high).max(1)
        exit_m = np.maximum(low, high).min(1)
        ranges_m = np.where((entry_m > 0) & (entry_m < exit_m), np.minimum(ranges_m, entry_m), ranges_m)
    ranges_m += np.random.default_rng(seed).normal(0, 0.005, len(rays))
    points = rays[ranges_m < 30] * ranges_m[ranges_m < 30, None] + (0, 0, lidar_height_m)
    return np.pad(points, ((0, 0), (0, 1))).astype(np.float32)


def constrain_free_map(lidar_height_m, scans, robot=None, positions_m=None):
    """Return the last hyperframe of an `ObstacleLayer` whose network reports every cell as known and free."""
    lidar_position = np.array([0, 0, lidar_height_m], np.float32)
    ones = np.ones(CONFIG.grid.shape, np.float32)
    layer = ObstacleLayer(CONFIG.grid, lidar_position, robot)
    for index, scan in enumerate(scans):
        pose = make_planar_pose(0 if positions_m is None else positions_m[index], 0, 0)
        free = replace(make_unknown_hyperframe(CONFIG, (), pose, index * PERIOD_NS), known=ones, drivable=ones)
        measurement = layer.measure_scan(scan, segment_sweep(scan, lidar_position, 0, pose))
        hyperframe = layer.constrain_hyperframe(free, measurement)
    return hyperframe


def get_cell_values(hyperframe, name, points):
    return getattr(hyperframe, name)[*hyperframe.grid.cells_of(np.reshape(points, (-1, 2)))[0].T]


@pytest.mark.parametrize("lidar_height_m", [0.2, 0.5, 1.0, 2.0])
def test_obstacle_layer_blocks_every_measured_obstacle(lidar_height_m):
    rng = np.random.default_rng(0)
    measured_count = 0
    for (name, shape), range_m in product(OBSTACLE_SHAPES.items(), (0.75, 1.3, 4.0)):
        bearing = rng.uniform(0, 2 * np.pi)
        scan = simulate_scan(lidar_height_m, [make_box(range_m * np.cos(bearing), range_m * np.sin(bearing), *shape)])
        hyperframe = constrain_free_map(lidar_height_m, [scan])
        hits = scan[(scan[:, 2] > 0.17) & (scan[:, 2] < 1.95), :2]
        assert (get_cell_values(hyperframe, "obstacle", hits) > 0.5).all(), (name, range_m)
        assert (hyperframe.obstacle > 0.5).sum() <= 9, (name, range_m)
        measured_count += len(hits) > 0
    assert measured_count >= 5


def test_obstacle_layer_reports_blind_zone_as_unknown_until_observed():
    scan = simulate_scan(2.0)
    assert get_cell_values(constrain_free_map(2.0, [scan]), "known", [(2, 0), (5, 0)]).tolist() == [0, 1]
    assert get_cell_values(constrain_free_map(2.0, [scan] * 2, None, [0, 2]), "known", (2, 0)) == 1


def test_clear_observed_ground_keeps_obstacles_and_drops_free_cells():
    lidar_position = np.array([0, 0, 2.0], np.float32)
    ones = np.ones(CONFIG.grid.shape, np.float32)
    layer = ObstacleLayer(CONFIG.grid, lidar_position, None)
    for index, x_m in enumerate((0, 2)):
        pose = make_planar_pose(x_m, 0, 0)
        scan = simulate_scan(2.0, [make_box(3.8, 1.0, 0.3, 0, 0.4)], x_m)
        free = replace(make_unknown_hyperframe(CONFIG, (), pose, index * PERIOD_NS), known=ones, drivable=ones)
        layer.clear_observed_ground()
        measurement = layer.measure_scan(scan, segment_sweep(scan, lidar_position, 0, pose))
        hyperframe = layer.constrain_hyperframe(free, measurement)
    assert get_cell_values(hyperframe, "known", (2, -1)) == 0
    assert get_cell_values(hyperframe, "obstacle", (1.66, 1.0)) > 0.5


def test_obstacle_layer_retains_box_that_passes_below_lowest_beam():
    positions_m = [*np.arange(0, 4.1, 0.5), *[4] * 8]
    scans = [simulate_scan(1.0, [make_box(4.8, 0.2, 0.3, 0, 0.25)], x_m) for x_m in positions_m]
    assert scans[-1][:, 2].max() < 0.05
    hyperframe = constrain_free_map(1.0, scans, None, positions_m)
    assert get_cell_values(hyperframe, "obstacle", (0.66, 0.2)) > 0.5


@pytest.mark.parametrize("lidar_height_m", [0.2, 1.0])
def test_obstacle_layer_clears_cells_after_person_leaves(lidar_height_m):
    scans = [
        simulate_scan(lidar_height_m, [make_box(1.0, 0.3, *OBSTACLE_SHAPES["person"])]),
        simulate_scan(lidar_height_m),
    ]
    assert not constrain_free_map(lidar_height_m, scans).obstacle.any()


def test_obstacle_layer_ignores_robot_body():
    deck = np.array([[-0.4, -0.3, 0], [0.4, 0.3, 0.4]])
    mast = make_box(-0.15, 0.1, 0.03, 0.4, 1.0)
    assert not constrain_free_map(0.55, [simulate_scan(0.55, [deck])]).obstacle.any()
    assert not constrain_free_map(0.55, [simulate_scan(0.55, [mast])]).obstacle.any()
    assert constrain_free_map(0.55, [simulate_scan(0.55, [make_box(0.48, 0, 0.12, 0, 0.33)])]).obstacle.any()
    cargo = make_box(-0.3, 0, 0.2, 0.4, 0.9)
    post = make_box(0.5, 0.1, *OBSTACLE_SHAPES["post"])
    hyperframe = constrain_free_map(0.55, [simulate_scan(0.55, [deck, cargo, post])], ROVER)
    assert (hyperframe.obstacle > 0.5).sum() == 1
    assert get_cell_values(hyperframe, "obstacle", (0.5, 0.1)) > 0.5


def test_obstacle_layer_distinguishes_roof_rack_returns_from_child():
    stray = np.array([[-1.1, 1.2, 1.1, 0], [-1.12, 1.2, 1.15, 0], [2.5, 0.4, 0.78, 0]], np.float32)
    assert not constrain_free_map(1.73, [np.r_[simulate_scan(1.73), stray]]).obstacle.any()
    assert constrain_free_map(1.73, [simulate_scan(1.73, [make_box(-1.1, 1.2, 0.3, 0, 1.15)])]).obstacle.any()


def test_obstacle_layer_reports_covered_sector_as_unknown():
    scan = simulate_scan(1.0)
    covered = scan[scan[:, 0] < np.abs(scan[:, 1])]
    for scans in ([covered], [scan, covered]):
        assert get_cell_values(constrain_free_map(1.0, scans), "known", [(2, 0), (5, 1), (-3, 0)]).tolist() == [0, 0, 1]


def test_teacher_does_not_label_excluded_returns_as_drivable():
    lidar_position = np.array([0, 0, 0.6], np.float32)
    person = make_box(0.7, 0.2, 0.15, 0, 1.75)
    scans = [simulate_scan(0.6), simulate_scan(0.6), simulate_scan(0.6, [person])]
    sweeps = [segment_sweep(scan, lidar_position, index / 5, np.eye(4)) for index, scan in enumerate(scans)]
    states = [np.full(len(sweep.non_ground_points), STATIC) for sweep in sweeps]
    rasteriser = LidarRasteriser(sweeps, states, [], (), hf.TeacherConfig(CONFIG.grid), (1, 1))
    (row, column), _ = CONFIG.grid.cells_of(np.array([0.7, 0.2]))
    assert rasteriser.compute_static_targets(0, np.eye(4)).drivable[row, column]
    assert not rasteriser.compute_static_targets(0.4, np.eye(4)).drivable[row, column]


@pytest.mark.slow
def test_forecaster_blocks_near_person_and_rejects_blocked_scan_and_microseconds():
    forecaster = hf.LidarForecaster.load(MODEL_DIRECTORY, make_pose(np.eye(3), (0, 0, 1.0)))
    person = make_box(3.0, 0, *OBSTACLE_SHAPES["person"])
    for index, x_m in enumerate(np.minimum(np.arange(9) * 0.3, 2.0)):
        scan = simulate_scan(1.0, [person], x_m, index)
        hyperframe = forecaster.step(scan, make_planar_pose(x_m, 0, 0), index * PERIOD_NS)
        (row, column), _ = hyperframe.grid.cells_of(np.array([2.85 - x_m, 0.05]))
        assert not hf.cost_map(hyperframe).enterable[:, row, column].any()
    assert hf.cost_map(hyperframe, ROVER).enterable[0, row, column + 8]

    hyperframe = forecaster.step(scan[scan[:, 0] < -np.abs(scan[:, 1])], make_planar_pose(2, 0, 0), 9 * PERIOD_NS)
    assert forecaster.fault == hf.Fault.BLANK
    assert not hf.cost_map(hyperframe).enterable.any()
    forecaster.reset()
    with pytest.raises(hf.InputError, match="microseconds"):
        for index in range(2):
            forecaster.step(scan, np.eye(4), 1_800_000_000_000_000 + index * 200_000)
