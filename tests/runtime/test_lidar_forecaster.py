"""The LiDAR forecaster, from its motion features and training batches to its commands and faults."""

import json
from dataclasses import replace

import numpy as np
import pytest

from hyperframes_jax import Clip, Fault, Grid, Hyperframe, InputError, LidarForecaster
from hyperframes_jax.cli.main import main
from hyperframes_jax.clips.clip import Frame, Recorded
from hyperframes_jax.datatypes.hyperframe import Status, get_frame_path
from hyperframes_jax.geometry.boxes import Box
from hyperframes_jax.geometry.poses import invert_pose, make_planar_pose, make_pose, transform_points
from hyperframes_jax.lidar.motion_features import HIT, MOVING, MotionFeatureExtractor
from hyperframes_jax.lidar.preprocessing import remove_outliers
from hyperframes_jax.models.lidar_network import LidarForecastConfig
from hyperframes_jax.teachers.lidar.teacher import make_sweep
from hyperframes_jax.training.lidar_config import LidarForecastTrainConfig
from hyperframes_jax.training.tasks import train_lidar
from hyperframes_jax.training.tasks.lidar_forecaster import compute_fingerprint, make_batch

MODEL_CONFIG = LidarForecastConfig(
    grid=Grid((-3.2, -9.6), 0.4, (48, 48)),
    query_width=16,
    coarse_widths=(16, 16),
    codes=32,
    mover_cells=128,
    points=1024,
)
TRAIN_CONFIG = LidarForecastTrainConfig(model=MODEL_CONFIG, crop=32, batch_size=2, steps=2, around_movers=1)
BASE_FROM_LIDAR = make_pose(np.eye(3), (0, 0, 1.5))
MOVER_VELOCITY_MPS = np.array([1.0, 3.0])
CRATE_POSITIONS_M = [(14, 7), (6, -7), (15, -5), (-4, 5), (3, 6)]
MAX_RANGE_M = 30


def simulate_scan(boxes, world_from_base):
    """Cast rays at the ground and at `boxes`, which are aligned with the world's axes."""
    azimuth, depression = np.meshgrid(np.linspace(-np.pi, np.pi, 720), np.radians(np.linspace(-2.1, 22, 24)))
    lidar_rays = np.stack([np.cos(azimuth), np.sin(azimuth), -np.tan(depression)], -1).reshape(-1, 3)
    rays = lidar_rays @ world_from_base[:3, :3].T + 1e-9
    origin_m = transform_points(world_from_base, BASE_FROM_LIDAR[:3, 3])
    ranges_m = np.where(rays[:, 2] < 0, -origin_m[2] / rays[:, 2], np.inf)
    for box in boxes:
        low, high = ((np.add(box.centre_m, np.multiply(box.size_m, side)) - origin_m) / rays for side in (-0.5, 0.5))
        entry_m = np.minimum(low, high).max(1)
        exit_m = np.maximum(low, high).min(1)
        ranges_m = np.where((entry_m > 0) & (entry_m < exit_m), np.minimum(ranges_m, entry_m), ranges_m)
    return np.pad((lidar_rays * ranges_m[:, None])[ranges_m < MAX_RANGE_M], ((0, 0), (0, 1)))


def simulate_frame(time_s):
    pose = make_planar_pose(time_s, 0, 0.05 * time_s)
    boxes = [Box(0, "cart", (*(10, -4) + MOVER_VELOCITY_MPS * time_s, 0.8), (1.2, 1.8, 1.6), 0)]
    boxes += [Box(track, "crate", (x, y, 1), (2, 1.5, 2), 0) for track, (x, y) in enumerate(CRATE_POSITIONS_M, 1)]
    labels = [box.to_frame(invert_pose(pose)) for box in boxes]
    return Recorded(Frame([], pose, round(time_s * 1e9)), simulate_scan(boxes, pose), labels)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    path = tmp_path_factory.mktemp("lidar") / "clip"
    return Clip.write(path, [], map(simulate_frame, np.arange(12) / 5), BASE_FROM_LIDAR)


@pytest.fixture(scope="module")
def run_directory(clip, tmp_path_factory):
    pytest.importorskip("small_gicp")
    directory = tmp_path_factory.mktemp("lidar") / "run"
    train_lidar([clip], directory, TRAIN_CONFIG)
    return directory


def test_extract_features_finds_mover_and_velocity_from_past_scans(clip):
    extractor = MotionFeatureExtractor(MODEL_CONFIG.grid)
    sweeps = [make_sweep(clip, index, clip.scan(index), clip.world_from_base[index]) for index in range(6)]
    observations = [extractor.extract_features(sweep) for sweep in sweeps]
    assert not observations[0].cells[..., MOVING].any()
    is_moving = observations[5].cells[..., MOVING] > 0.3
    assert is_moving.sum() > 2
    assert np.abs(MODEL_CONFIG.grid.centres()[is_moving] - clip.labels[5][0].centre_m[:2]).max() < 1.3
    expected_velocity_mps = MOVER_VELOCITY_MPS @ clip.world_from_base[5, :2, :2]
    assert np.abs(observations[5].velocity_mps[is_moving] - expected_velocity_mps).max() < 0.4


def test_remove_outliers_removes_only_isolated_near_returns():
    scan = np.array([[5, 0, 1, 0], [8, 0, 1, 0], [8, 0.2, 1.1, 0], [30, 0, 1, 0]], np.float32)
    np.testing.assert_array_equal(remove_outliers(scan), scan[1:])


@pytest.mark.slow
def test_make_batch_keeps_points_features_and_targets_aligned(clip, run_directory):
    paths = sorted(run_directory.glob("lessons/*/*.npz"))[4:8]
    batch = make_batch(paths, replace(TRAIN_CONFIG, batch_size=16), 0)
    inputs, targets = batch.inputs, batch.supervision
    direction_signs = set()
    for index in range(16):
        grid = Grid(tuple(inputs.origin_m[index]), 0.4, (32, 32))
        is_moving = inputs.cells[index, ..., MOVING] > 0.3
        assert is_moving.any()
        assert targets.occupancy[index, 0][is_moving].mean() > 0.5
        displacement_m = targets.trajectories_m[index, 0, 8]
        np.testing.assert_allclose(inputs.velocity_mps[index][is_moving].mean(0), displacement_m, atol=0.6)
        direction_signs.add(tuple(np.sign(displacement_m)))

        non_ground_xy = inputs.points[index][inputs.points[index, :, 2] > 0.5, :2]
        assert inputs.cells[index, *grid.cells_of(non_ground_xy)[0].T, HIT].mean() > 0.9
        past_points = batch.points[index, 1][batch.points[index, 1, :, 2] > 0.5, :3]
        past_xy = transform_points(invert_pose(batch.past_from_base[index, 1]), past_points)[:, :2]
        static_xy = past_xy[np.hypot(*(past_xy - grid.centres()[is_moving].mean(0)).T) > 3]
        if len(static_xy):
            assert np.median(np.linalg.norm(static_xy[:, None] - non_ground_xy, axis=-1).min(1)) < 0.3
    assert len(direction_signs) == 4
    assert (run_directory / "lessons" / compute_fingerprint(clip, MODEL_CONFIG)).is_dir()


@pytest.mark.slow
def test_commands_accept_clip_without_camera(clip, run_directory, tmp_path, capsys):
    arguments = [str(clip.path), "--model", str(run_directory)]
    assert main(["predict", *arguments, "--out", str(tmp_path / "forecasts")]) == 0
    assert main(["plan", *arguments, "--out", str(tmp_path / "plans")]) == 0
    capsys.readouterr()
    assert main(["evaluate", *arguments, "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores["model"]["obstacle_f1"] > 0.8 > scores["all_obstacle"]["obstacle_f1"]
    assert scores["model"]["mover_recall"] > 0.8
    assert scores["model"]["motion_error"] < 0.5
    last_hyperframe = Hyperframe.load(get_frame_path(tmp_path / "forecasts", 11))
    assert last_hyperframe.status == Status.READY
    assert (last_hyperframe.token >= 0).any()
    assert (tmp_path / "plans" / "plans.npz").exists()

    rejected_path = tmp_path / "rejected"
    assert main(["predict", *arguments, "--no-odometry", "--out", str(rejected_path)]) == 2
    assert main(["export", str(run_directory), "--format", "stablehlo", "--out", str(rejected_path)]) == 2
    assert "is a LiDAR forecaster" in capsys.readouterr().err
    assert not rejected_path.exists()


@pytest.mark.slow
def test_step_reports_each_fault_and_rejects_invalid_input(clip, run_directory):
    forecaster = LidarForecaster.load(run_directory, BASE_FROM_LIDAR)
    poses = clip.world_from_base
    steps = [
        (np.r_[clip.scan(0), np.full((1, 4), np.nan)], poses[0], 0.0, Fault.NONE),
        (clip.scan(1), poses[1], 0.0, Fault.LATE),
        (clip.scan(0), poses[1], 0.1, Fault.FROZEN),
        (np.zeros((0, 3)), poses[1], 0.15, Fault.BLANK),
        (clip.scan(1), poses[1], 0.2, Fault.NONE),
        (clip.scan(2), poses[2] @ make_planar_pose(0, 9, 0), 0.4, Fault.JUMP),
        (clip.scan(6), poses[6], 1.2, Fault.GAP),
        (clip.scan(7), poses[7] * np.nan, 1.4, Fault.NOT_FINITE),
    ]
    for scan, pose, time_s, expected_fault in steps:
        hyperframe = forecaster.step(scan, pose, round(time_s * 1e9))
        assert forecaster.fault == expected_fault
        assert hyperframe.known.any() == (expected_fault in (Fault.NONE, Fault.LATE, Fault.JUMP, Fault.GAP))
    with pytest.raises(InputError, match="rows that begin with x, y and z"):
        forecaster.step(np.zeros(9), poses[0], 2 * 10**9)
    with pytest.raises(InputError, match="not a LiDAR forecaster"):
        LidarForecaster.load("sim", BASE_FROM_LIDAR)
