"""The LiDAR teacher's targets, on ray-cast scans of a walled yard."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from hyperframes_jax.cli.main import main
from hyperframes_jax.clips.clip import Clip, Frame, Recorded
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.datatypes.hyperframe import Hyperframe
from hyperframes_jax.datatypes.targets import FIRST_MOVER, GROUND, STRUCTURE
from hyperframes_jax.geometry.grid import Grid
from hyperframes_jax.geometry.poses import make_planar_pose, make_pose
from hyperframes_jax.teachers.config import TeacherConfig
from hyperframes_jax.teachers.lidar.teacher import adapt_targets_to_camera, teach
from hyperframes_jax.training.dataset import PreparedClip
from hyperframes_jax.training.preparation import prepare
from tests.support.synthetic import make_camera

CAMERA = make_camera().to_pinhole()
BASE_FROM_LIDAR = make_pose(np.eye(3), (0, 0, 1.7))
CONFIG = TeacherConfig(Grid((-4.0, -10.0), 0.25, (112, 80)), sensor="lidar")
EGO_SPEED_MPS = 3.0
FRAME_COUNT = 24
TARGET_FRAME = 10
TARGET_TIME_S = TARGET_FRAME / 10
STATIC_BOXES = [
    (10, 8, 60, 0.4, 4),
    (10, -8, 60, 0.4, 4),
    (28, 0, 0.4, 16, 4),
    (-9, 0, 0.4, 16, 4),
    (13, -4, 4, 1.8, 1.5),
]
"""Four walls and a parked car: x, y, length, width and height."""


def compute_boxes(time_s):
    """Return `STATIC_BOXES`, a car ahead, a crossing pedestrian, and a car behind, which is never in view."""
    moving_boxes = [
        (9 + 5 * time_s, 0, 4.2, 1.8, 1.5),
        (12, 3 + 1.4 * time_s, 0.5, 0.5, 1.8),
        (-6 + 3 * time_s, 3, 4, 2, 1.5),
    ]
    return np.array(STATIC_BOXES + moving_boxes)


def simulate_scan(time_s):
    azimuth, depression = np.radians(np.mgrid[0.1:360:0.8, -3:22:0.8].reshape(2, -1))
    rays = np.c_[np.cos(azimuth) * np.cos(depression), np.sin(azimuth) * np.cos(depression), -np.sin(depression)]
    boxes = compute_boxes(time_s)
    centres_m = np.c_[boxes[:, :2], boxes[:, 4] / 2] - (EGO_SPEED_MPS * time_s, 0, 1.7)
    half_sizes_m = boxes[:, 2:] / 2
    slab_ranges_m = np.stack([centres_m - half_sizes_m, centres_m + half_sizes_m])[:, :, None] / rays
    entry_m = slab_ranges_m.min(0).max(-1)
    exit_m = slab_ranges_m.max(0).min(-1)
    ranges_m = np.where((entry_m > 0) & (entry_m < exit_m), entry_m, np.inf).min(0)
    ranges_m = np.minimum(ranges_m, np.where(depression > 0, 1.7 / np.sin(depression), np.inf))
    return np.c_[rays * ranges_m[:, None], 0 * ranges_m]


def write_clip(path, frame_count=FRAME_COUNT, cameras=(CAMERA,)):
    """Write a clip at 10 Hz whose odometry drifts sideways by 0.4 m/s."""
    images = [np.zeros((CAMERA.height, CAMERA.width, 3), np.uint8)] * len(cameras)
    frames = (
        Frame(images, make_planar_pose(5e5 + EGO_SPEED_MPS * index / 10, 0.04 * index, 0), index * 10**8)
        for index in range(frame_count)
    )
    recording = (Recorded(frame, simulate_scan(frame.timestamp_ns / 1e9)) for frame in frames)
    return Clip.write(path, cameras, recording, BASE_FROM_LIDAR)


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    clip = write_clip(tmp_path_factory.mktemp("lidar") / "clip")
    (clip.path / "labels.csv").write_text("never read")
    return next(teach(clip, CONFIG, [TARGET_FRAME], (24, 48)))[1]


def test_targets_have_past_and_future_of_movers_in_view(targets):
    order = np.argsort(targets.movers.size_m[:, 0])[::-1]
    assert len(order) == 2
    for step in (0, 4, 8):
        expected = compute_boxes(TARGET_TIME_S + targets.horizon.trajectory_times_s[step])[5:7, :2] - (
            EGO_SPEED_MPS * TARGET_TIME_S,
            0,
        )
        np.testing.assert_allclose(targets.movers.xy_yaw[order, step, :2], expected, atol=0.35)
    assert targets.movers.valid[:, :9].all() and not targets.movers.valid[:, -1].any()


def test_static_objects_are_obstacles_and_unobserved_cells_are_unknown(targets):
    def get_cell(mask, x, y):
        return mask[*targets.grid.cells_of(np.array([x - EGO_SPEED_MPS * TARGET_TIME_S, y]))[0]]

    assert get_cell(targets.obstacle, 11.05, -4) and get_cell(targets.obstacle, 18, 7.85)
    assert get_cell(targets.drivable, 9, 0) and get_cell(targets.drivable, 17, 0)  # where the car was, and will be
    assert not get_cell(targets.obstacle | targets.drivable, 18, 9.5)
    assert not get_cell(targets.known, 1, 5) and not get_cell(targets.occupancy_mask[0], 1, 5)
    assert np.abs(targets.height_m[targets.drivable]).mean() < 0.05


def test_image_targets_come_from_projected_scan(targets):
    def get_segment_and_depth(*point):
        pixel = CAMERA.project((np.linalg.inv(CAMERA.base_from_camera) @ (*point, 1))[:3])
        column, row = ((pixel + 0.5) / 2).astype(int)
        return targets.segments[0, row, column], targets.depth_m[0, row, column]

    car_segment = FIRST_MOVER + targets.movers.size_m[:, 0].argmax()
    assert get_segment_and_depth(8.9, 0, 0.8) == (car_segment, pytest.approx(8.9, abs=0.1))
    assert get_segment_and_depth(8, -4, 0.8) == (STRUCTURE, pytest.approx(8, abs=0.1))
    assert get_segment_and_depth(5, 1, 0) == (GROUND, pytest.approx(5, abs=0.5))


def test_adapt_targets_to_camera_dilates_obstacles_and_drops_occluded_movers(targets):
    occluded = replace(targets, segments=np.where(targets.segments == FIRST_MOVER, STRUCTURE, targets.segments))
    adapted = adapt_targets_to_camera(occluded)
    present_index = targets.horizon.present_index
    np.testing.assert_array_equal(adapted.movers.xy_yaw, targets.movers.xy_yaw[1:])
    np.testing.assert_array_equal(adapted.segments == FIRST_MOVER, targets.segments == FIRST_MOVER + 1)
    assert not adapted.occupancy_mask[0][targets.movers.rasterise(targets.grid, present_index) == 0].any()
    assert adapted.obstacle.sum() > 2 * targets.obstacle.sum() and not (adapted.obstacle & adapted.drivable).any()


def test_teach_command_accepts_clip_without_camera_and_with_missing_scans(tmp_path, capsys):
    clip = write_clip(tmp_path / "clip", 4, ())
    (clip.path / "scans/0.npy").unlink()
    np.save(clip.path / "scans/200000000.npy", np.zeros((0, 4)))
    assert main(["teach", str(clip.path), "--teacher", "lidar", "--out", str(tmp_path / "out")]) == 0
    hyperframes = [Hyperframe.load(path) for path in sorted(tmp_path.glob("out/frames/*.npz"))]
    assert len(hyperframes) == 4 and all(
        hyperframe.obstacle[:35].any() and hyperframe.drivable.any() for hyperframe in hyperframes
    )
    shutil.rmtree(clip.path / "scans")
    assert main(["teach", str(clip.path), "--teacher", "lidar", "--out", str(tmp_path / "none")]) == 2
    assert "no LiDAR scans" in capsys.readouterr().err


@pytest.mark.slow
def test_prepare_regenerates_dataset_when_scan_changes(tiny, tmp_path):
    clip = write_clip(tmp_path / "clip", 3)
    dataset_directory = tmp_path / "dataset"
    (prepared_path,) = prepare([clip], dataset_directory, tiny.encoder, CONFIG, check=False)
    record = PreparedClip(prepared_path).read_record(1)
    assert record.targets.depth_m.shape == (1, *np.multiply(record.features.shape[1:3], 2))
    assert record.targets.depth_m.any() and prepare([clip], dataset_directory, tiny.encoder, CONFIG, check=False) == [
        prepared_path
    ]
    np.save(clip.path / "scans/0.npy", simulate_scan(0.01))
    assert (
        prepare([clip], dataset_directory, tiny.encoder, CONFIG, check=False) != [prepared_path]
        and not prepared_path.exists()
    )
    with pytest.raises(InputError, match="no LiDAR scans"):
        prepare([tiny.clip], dataset_directory, tiny.encoder, CONFIG)
    with pytest.raises(InputError, match="no --depth-model"):
        replace(CONFIG, depth_model="head")
