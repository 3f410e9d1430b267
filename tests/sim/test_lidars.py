"""The returns and occlusion of the realistic LiDARs."""

import numpy as np
import pytest

from hyperframes_jax.cli.main import main
from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.geometry.boxes import compute_footprint_distance
from hyperframes_jax.geometry.poses import make_pose
from hyperframes_jax.sim.bodies import make_body
from hyperframes_jax.sim.lidars import LIDARS, RealisticLidar
from hyperframes_jax.sim.motion import Trajectory
from hyperframes_jax.sim.solids import concatenate_solids, make_solid, transform_solids
from hyperframes_jax.sim.traffic import Agent
from hyperframes_jax.sim.world import World

BASE_FROM_LIDAR = make_pose(np.eye(3), (0, 0, 1.8))
SCAN_COUNT = 8


def make_stationary_agent(class_name, x, y):
    return Agent(make_body(class_name, np.random.default_rng(1)), Trajectory.standing(x, y))


def capture_scans(world):
    rng = np.random.default_rng(0)
    lidar = RealisticLidar(LIDARS["long128"], world, BASE_FROM_LIDAR, rng, sector_deg=30)
    return [lidar.capture_scan(np.eye(4), index / 10, rng) for index in range(SCAN_COUNT)]


def select_non_ground_points(points, x, y, radius_m):
    return points[(np.hypot(points[:, 0] - x, points[:, 1] - y) < radius_m) & (points[:, 2] > -1.72)]


def make_plate(range_m, bearing, brightness, incidence=0.0, material="plain"):
    """Return a vertical plate whose angular size does not depend on `range_m` or `incidence`."""
    size = (0.01, 0.03 * range_m / np.cos(incidence), 0.012 * range_m)
    plate = make_solid((0, 0, 1.8), size, [brightness] * 3, material)
    return transform_solids(plate, (range_m * np.cos(bearing), range_m * np.sin(bearing), bearing + incidence))


def test_distant_agents_give_few_returns_and_exact_visibility():
    agents = [("pedestrian", 30, -6), ("pedestrian", 150, -10), ("cone", 230, -5), ("cone", 230, 23), ("car", -40, 0)]
    wall = make_solid((50, 5, 2), (0.3, 3, 4), (0.5, 0.5, 0.5))
    scans = capture_scans(World(tuple(make_stationary_agent(*agent) for agent in agents), wall))
    near_counts, far_counts, cone_counts = (
        np.array([len(select_non_ground_points(scan.points, x, y, 0.6)) for scan in scans]) for _, x, y in agents[:3]
    )
    assert near_counts.min() > 30
    assert 0.5 < far_counts.mean() < 8
    assert cone_counts.min() == 0
    for scan in scans:
        np.testing.assert_array_equal(scan.visible_fraction, [1, 1, 1, 0, np.nan])
    wall_x_m = select_non_ground_points(scans[0].points, 49.85, 5, 1)[:, 0]
    assert wall_x_m.mean() == pytest.approx(49.85, abs=0.01)
    assert 0.02 < wall_x_m.std() < 0.04


def test_return_count_depends_on_range_reflectivity_incidence_and_glass():
    plates = {
        "near": make_plate(60, -0.2, 0.1),
        "far": make_plate(220, -0.1, 0.1),
        "bright": make_plate(220, 0, 0.6),
        "oblique": make_plate(220, 0.1, 0.6, incidence=1.4),
        "glass": make_plate(60, 0.2, 0.1, material="cabin"),
    }
    scans = capture_scans(World(scenery=concatenate_solids(list(plates.values()))))
    points = np.concatenate([scan.points for scan in scans])
    counts = {
        name: len(select_non_ground_points(points, *plate["centre"][0, :2], 20 if name == "oblique" else 3.5))
        for name, plate in plates.items()
    }
    assert counts["far"] < 0.4 * counts["near"]
    assert counts["bright"] > 2.5 * counts["far"]
    assert counts["oblique"] < 0.6 * counts["bright"]
    assert counts["glass"] < 0.5 * counts["near"]


def test_empty_world_gives_ground_and_sparse_dust_within_sector():
    points = np.concatenate([scan.points for scan in capture_scans(World())])
    assert 1e-4 < np.mean(points[:, 2] > -1.6) < 0.02
    assert np.abs(np.degrees(np.arctan2(points[:, 1], points[:, 0]))).max() == pytest.approx(15, abs=0.3)


def test_far_clip_without_camera_has_returns_on_unoccluded_labels(tmp_path, capsys):
    arguments = ["simulate", "--layout", "far", "--no-camera", "--seconds", "0.2", "--out"]
    assert main([*arguments, str(tmp_path / "a")]) == main([*arguments, str(tmp_path / "b")]) == 0
    clip = Clip.open(tmp_path / "a")
    scan = clip.scan(1)
    np.testing.assert_array_equal(scan, Clip.open(tmp_path / "b").scan(1))
    boxes = clip.labels[1]
    assert not clip.cameras
    assert {"car", "pedestrian", "cone"} <= {box.class_name for box in boxes}
    assert max(box.centre_m[0] for box in boxes) > 200
    visible_boxes = [box for box in boxes if box.occlusion == 0 and np.hypot(*box.centre_m[:2]) < 70]
    assert len(visible_boxes) > 3
    for box in visible_boxes:
        distances_m = compute_footprint_distance(
            scan[:, :2], np.r_[box.centre_m[:2], box.yaw], np.array(box.size_m[:2])
        )
        assert (scan[distances_m < 0.1, 2] > box.centre_m[2] - box.size_m[2] / 2 + 0.1).any()
    assert main([*arguments, str(tmp_path / "c"), "--sensor", "plain"]) == 2
    assert "needs the sensor kitti64 or long128" in capsys.readouterr().err
