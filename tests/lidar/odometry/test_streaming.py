"""`LidarOdometry` and `hyperframes lidar odometry`, on simulated drives with a 16-beam sensor."""

import json
import shutil
import time
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from benchmarks.lidar_worlds import Sensor, make_corridor_world, make_speed_profile, make_street_world
from hyperframes_jax.cli.main import main
from hyperframes_jax.clips.clip import IMU_SAMPLE_DTYPE, Clip
from hyperframes_jax.clips.manifest import format_manifest
from hyperframes_jax.clips.pose_tables import read_pose_table, write_poses
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.geometry.poses import invert_pose, make_planar_pose, transform_points
from hyperframes_jax.lidar.config import OdometrySettings
from hyperframes_jax.lidar.odometry.mapping import GlobalMapper
from hyperframes_jax.lidar.odometry.results import OdometryResult
from hyperframes_jax.lidar.odometry.streaming import LidarOdometry, OdometryEstimate
from hyperframes_jax.lidar.odometry.submap import Submap
from hyperframes_jax.lidar.odometry.tracking import AdaptiveScale

SENSOR = Sensor(16, 450, (-15.0, 15.0))
TOWN = make_street_world(200, seed=1, travelled=make_speed_profile(14.0))
BASE_FROM_LIDAR = TOWN.base_from_lidar
LAP_SCAN_COUNT = 200


class OdometryRun(NamedTuple):
    result: OdometryResult
    estimates: list[OdometryEstimate]
    output_directory: Path | None


def run_odometry(
    scans,
    base_from_lidar=BASE_FROM_LIDAR,
    wheel_poses=None,
    imu_batches=(),
    output_directory=None,
    prior_map=None,
    start=None,
    **settings,
):
    """Run odometry over `scans`, with one of `imu_batches` before each, and save it to any `output_directory`."""
    imu_batches = iter(imu_batches)
    estimates = []
    with LidarOdometry(base_from_lidar, OdometrySettings(**settings), prior_map=prior_map, start=start) as odometry:
        for index, scan in enumerate(scans):
            for sample in next(imu_batches, ()):
                odometry.add_imu(*sample)
            estimates.append(odometry.step(*scan, wheels=None if wheel_poses is None else wheel_poses[index]))
        result = odometry.drive()
        if output_directory:
            result.save(output_directory)
    return OdometryRun(result, estimates, output_directory)


def compute_horizontal_errors(poses, true_poses):
    return np.linalg.norm((poses - true_poses)[..., :2, 3], axis=-1)


@pytest.fixture(scope="module")
def scans():
    return list(TOWN.generate_scans(SENSOR, LAP_SCAN_COUNT))


@pytest.fixture(scope="module")
def lap_run(scans, tmp_path_factory):
    return run_odometry(scans, output_directory=tmp_path_factory.mktemp("lap") / "out")


def test_odometry_closes_loop_and_prunes_duplicate_nodes(lap_run):
    result, estimates, _ = lap_run
    errors_m = compute_horizontal_errors(result.world_from_base, TOWN.compute_true_poses(LAP_SCAN_COUNT))
    assert errors_m.max() < 0.3
    assert errors_m[-1] < 0.1
    report = result.build_report()
    assert report["loops"] >= 2
    assert report["pruned_places"] >= 2
    assert report["held_by"] == {"shape": LAP_SCAN_COUNT}
    assert report["wall_thickness_m"]["median"] < 0.03
    assert np.array_equal([estimate.odom_from_base for estimate in estimates], result.scans["odom_from_base"])


def test_loop_closure_corrects_drift_from_miscalibrated_beams(scans):
    biased_scans = [
        scan._replace(points=scan.points + np.outer(np.hypot(*scan.points.T[:2]), (0, 0, 0.006, 0))) for scan in scans
    ]
    result = run_odometry(biased_scans).result
    true_position = TOWN.compute_true_poses(LAP_SCAN_COUNT)[170, :3, 3]
    uncorrected_error_m = np.linalg.norm(result.scans["odom_from_base"][170, :3, 3] - true_position)
    corrected_error_m = np.linalg.norm(result.world_from_base[170, :3, 3] - true_position)
    assert corrected_error_m < 0.5 * uncorrected_error_m


def test_keyframes_require_20_cm_of_translation(lap_run):
    positions = np.array([estimate.odom_from_base[:3, 3] for estimate in lap_run.estimates if estimate.keyframe])
    assert np.linalg.norm(np.diff(positions, axis=0), axis=1).min() > 0.15
    assert not any(estimate.keyframe for estimate in lap_run.estimates[1:4])


def test_keyframes_follow_5_degrees_of_pure_rotation():
    rotating_world = replace(
        TOWN,
        route=lambda yaw: (0j * yaw, yaw),
        travelled=lambda seconds: np.radians(20) * seconds,
        traffic=np.zeros((0, 6)),
    )
    estimates = run_odometry(rotating_world.generate_scans(SENSOR, 13)).estimates
    assert [index for index, estimate in enumerate(estimates) if estimate.keyframe] == [0, 3, 6, 9, 12]


def test_save_writes_readable_poses_map_and_report(lap_run):
    result, _, directory = lap_run
    tum_table = read_pose_table(directory / "poses.tum")
    kitti_table = read_pose_table(directory / "poses.kitti")
    assert np.array_equal(tum_table.times_ns, result.timestamps_ns)
    assert np.allclose([tum_table.poses, kitti_table.poses], result.world_from_base, atol=1e-8)
    header, body = (directory / "map.ply").read_bytes().split(b"end_header\n", 1)
    points = np.frombuffer(body, "<f4").reshape(-1, 4)
    assert int(header.split(b"vertex")[1].split()[0]) == len(points) > 5000
    assert abs(np.median(points[:, 2])) < 0.5
    assert json.loads((directory / "report.json").read_text())["scans"] == LAP_SCAN_COUNT
    assert len((directory / "scans.csv").read_text().splitlines()) == LAP_SCAN_COUNT + 1


def test_poses_do_not_depend_on_worker_timing(scans, lap_run, monkeypatch):
    def add_delay(method):
        def call_after_delay(*arguments):
            time.sleep(0.015)
            return method(*arguments)

        return call_after_delay

    monkeypatch.setattr(Submap, "add_keyframe", add_delay(Submap.add_keyframe))
    monkeypatch.setattr(GlobalMapper, "add_node", add_delay(GlobalMapper.add_node))
    for actual, expected in zip(run_odometry(scans[:40]).estimates, lap_run.estimates, strict=False):
        assert np.array_equal(actual.world_from_base, expected.world_from_base)


def test_deskewing_reduces_wall_thickness_in_curve(scans):
    deskewed_m = run_odometry(scans[40:70], deskew=True).result.ghosting[-1].submap_m
    skewed_m = run_odometry(scans[40:70], deskew=False).result.ghosting[-1].submap_m
    assert deskewed_m < 0.7 * skewed_m


def test_odometry_adds_no_keyframes_when_stationary_and_tracks_sudden_start():
    world = replace(TOWN, travelled=lambda seconds: 15 * np.maximum(seconds - 6, 0))
    result, estimates, _ = run_odometry(world.generate_scans(SENSOR, 70))
    errors_m = compute_horizontal_errors(result.world_from_base, world.compute_true_poses(70))
    assert sum(estimate.keyframe for estimate in estimates[:60]) == 1
    assert errors_m[:60].max() < 0.05
    assert errors_m[-1] < 0.15


def test_odometry_initialises_at_highway_speed():
    world = make_street_world(1500, seed=2, travelled=lambda seconds: 33 * seconds)
    result = run_odometry(world.generate_scans(SENSOR, 10)).result
    assert compute_horizontal_errors(result.world_from_base, world.compute_true_poses(10)).max() < 0.3


def test_odometry_recovers_from_empty_scans_invalid_points_and_gap(scans):
    corrupted_scans = []
    for scan in scans[:50]:
        is_valid = np.arange(len(scan.points))[:, None] % 7 > 0
        corrupted_scans.append(scan._replace(points=np.where(is_valid, scan.points, [np.nan, np.inf, 0, np.nan])))
    for index in (0, 2, 20, 21):
        corrupted_scans[index] = scans[index]._replace(points=np.zeros((0, 4)), point_times_s=np.zeros(0))
    for index in (25, 26, 27):
        spray_points = np.random.default_rng(index).normal(2, 0.6, (3000, 4))
        corrupted_scans[index] = scans[index]._replace(points=spray_points, point_times_s=None)
    scan_indices = np.r_[0:35, 42:50]
    result, estimates, _ = run_odometry(corrupted_scans[index] for index in scan_indices)
    assert [len(estimates[index].degenerate) for index in (20, 22, 25, 28)] == [6, 0, 6, 0]
    assert compute_horizontal_errors(result.world_from_base, TOWN.compute_true_poses(50)[scan_indices])[-1] < 0.3


@pytest.mark.parametrize(
    ("source", "max_error_m"), [("wheels", 0.3), ("imu", 0.6), ("intensity", 0.3), ("momentum", 10)]
)
def test_corridor_axis_is_degenerate_and_constrained_by_available_source(source, max_error_m):
    world = make_corridor_world(posters=source == "intensity", speed=4.0)
    scan_count = 130
    result, estimates, _ = run_odometry(
        world.generate_scans(SENSOR, scan_count),
        world.base_from_lidar,
        wheel_poses=world.simulate_wheel_odometry(scan_count) if source == "wheels" else None,
        imu_batches=world.simulate_imu(scan_count) if source == "imu" else (),
    )
    assert [estimate.held_by for estimate in estimates[-20:]].count(source) >= 15
    assert all(abs(direction[3]) > 0.95 for estimate in estimates[-20:] for direction in estimate.degenerate)
    assert compute_horizontal_errors(result.world_from_base, world.compute_true_poses(scan_count))[-1] < max_error_m


def test_biased_wheel_odometry_is_ignored_without_degeneracy(scans):
    wheel_poses = TOWN.compute_true_poses(30)
    wheel_poses[:, :3, 3] *= 1.1
    result = run_odometry(scans[:30], wheel_poses=wheel_poses).result
    assert compute_horizontal_errors(result.world_from_base, TOWN.compute_true_poses(30))[-1] < 0.06


def test_submap_is_consistent_in_all_three_frames(scans):
    with LidarOdometry(BASE_FROM_LIDAR, OdometrySettings(window=8)) as odometry:
        imu_batches = TOWN.simulate_imu(31)
        for scan in scans[:30]:
            for sample in next(imu_batches):
                odometry.add_imu(*sample)
            odometry.step(*scan)
        for sample in next(imu_batches):
            odometry.add_imu(*sample)
        views = [odometry.submap(frame) for frame in ("newest", "first", "imu")]
    expected_points = transform_points(views[0].odom_from_frame, views[0].points)
    for view, time_s in zip(views, (2.95, 2.25, 3.1), strict=True):
        assert view.keyframes == 8
        assert compute_horizontal_errors(view.odom_from_frame, TOWN.compute_pose(time_s)) < 0.08
        assert np.allclose(transform_points(view.odom_from_frame, view.points), expected_points)
    assert (np.abs(views[0].normals[:, 2]) > 0.99).sum() > 100


def test_filter_movers_removes_points_of_leading_car():
    world = replace(TOWN, travelled=lambda seconds: 6 * seconds, traffic=np.array([[9, 7, 0, 4, 2.4, 3.2]]))

    def count_points_in_lane(filter_movers):
        with LidarOdometry(BASE_FROM_LIDAR, OdometrySettings(filter_movers=filter_movers)) as odometry:
            for scan in world.generate_scans(SENSOR, 15):
                odometry.step(*scan)
            x, y, z = odometry.submap("first").points.T
        return ((x > 6) & (x < 14) & (np.abs(y) < 1.3) & (z > 0.6)).sum()

    assert count_points_in_lane(filter_movers=True) < 0.25 * count_points_in_lane(filter_movers=False)


def test_adaptive_scale_follows_scene_range_and_speed():
    def adapt_scale(range_m, speed_mps):
        scale = AdaptiveScale(OdometrySettings())
        scale.update_sizes(np.full((100, 5), range_m / 3**0.5), speed_mps, period_s=0.1)
        return scale

    room = adapt_scale(range_m=5, speed_mps=1)
    street = adapt_scale(range_m=25, speed_mps=5)
    highway = adapt_scale(range_m=25, speed_mps=30)
    assert room.voxel_m < street.voxel_m < highway.voxel_m
    assert room.keyframe_count < street.keyframe_count > highway.keyframe_count


@pytest.mark.parametrize("start", [None, make_planar_pose(38, 28, 1.4)])
def test_second_drive_is_localised_in_prior_map(lap_run, start):
    world = make_street_world(200, seed=1, travelled=make_speed_profile(8.0, start_m=62), visit=1)
    second_scans = world.generate_scans(SENSOR, 25, seed=1)
    result, estimates, _ = run_odometry(second_scans, prior_map=lap_run.output_directory, start=start)
    true_poses = world.compute_pose(np.arange(25) / 10)
    assert compute_horizontal_errors(result.world_from_base, true_poses).max() < 0.3
    assert not estimates[0].localised
    assert estimates[-1].localised
    assert compute_horizontal_errors(estimates[-1].world_from_base, true_poses[-1]) < 0.3


def test_save_rejects_planar_scanner(scans, tmp_path):
    planar_scans = [scan._replace(points=scan.points * (1, 1, 0, 1)) for scan in scans[:3]]
    with pytest.raises(InputError, match="needs a 3D LiDAR"):
        run_odometry(planar_scans, output_directory=tmp_path / "out")


def test_save_rejects_drive_outside_prior_map(lap_run, tmp_path):
    other_scans = make_street_world(200, seed=7).generate_scans(SENSOR, 3)
    with pytest.raises(InputError, match="no part of the drive was found"):
        run_odometry(other_scans, prior_map=lap_run.output_directory, output_directory=tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("file_name", "corrupt_bytes", "message"),
    [
        ("map.json", lambda data: data[:50], "not a readable"),
        ("map.json", lambda data: data.replace(b'version": 1', b'version": 2'), "format version 2"),
        ("map.json", lambda data: data.replace(b"1.0\n", b"NaN\n"), "rigid"),
        ("000001.npy", lambda data: data[:200], "unreadable"),
    ],
)
def test_corrupt_prior_map_raises_input_error(lap_run, tmp_path, file_name, corrupt_bytes, message):
    shutil.copytree(lap_run.output_directory / "map", tmp_path / "map")
    path = tmp_path / "map" / file_name
    path.write_bytes(corrupt_bytes(path.read_bytes()))
    with pytest.raises(InputError, match=message):
        LidarOdometry(prior_map=tmp_path)


def test_invalid_calls_raise_and_preserve_state(scans, lap_run):
    points, timestamp_ns, point_times_s = scans[2]
    arguments_by_message = {
        "not later": scans[1],
        "rows of x, y, z": (points.T, timestamp_ns),
        "times of shape": (points, timestamp_ns, point_times_s[1:]),
        "seconds from": (points, timestamp_ns, point_times_s * 1e9),
        "wheels is not": (points, timestamp_ns, point_times_s, np.zeros((4, 4))),
    }
    with LidarOdometry(BASE_FROM_LIDAR) as odometry:
        with pytest.raises(InputError, match="no scan has enough points"):
            odometry.drive()
        odometry.step(*scans[0])
        odometry.step(*scans[1])
        for message, arguments in arguments_by_message.items():
            with pytest.raises(InputError, match=message):
                odometry.step(*arguments)
        with pytest.raises(InputError, match="add_imu"):
            odometry.submap("imu")
        with pytest.raises(InputError, match="voxel_m must be"):
            OdometrySettings(voxel_m=np.nan)
        assert np.array_equal(odometry.step(*scans[2]).world_from_base, lap_run.estimates[2].world_from_base)


def test_odometry_command_stores_missing_poses_and_ignores_existing_poses(scans, tmp_path, capsys):
    clip_directory = tmp_path / "clip"
    (clip_directory / "scans").mkdir(parents=True)
    (clip_directory / "clip.json").write_text(format_manifest((), BASE_FROM_LIDAR, np.eye(4)))
    np.save(clip_directory / "imu.npy", np.array(list(chain(*TOWN.simulate_imu(20))), IMU_SAMPLE_DTYPE))
    for points, timestamp_ns, point_times_s in scans[:20]:
        np.save(clip_directory / "scans" / f"{timestamp_ns}.npy", np.c_[points, point_times_s])

    def run_command(output_name, *options):
        return main(["lidar", "odometry", str(clip_directory), "--out", str(tmp_path / output_name), *options])

    for option, message in {"--wheels": "no poses.csv", "--map=.": "no map"}.items():
        assert run_command("first", option) == 2
        assert message in capsys.readouterr().err
    assert run_command("first") == 0
    clip = Clip.open(clip_directory)
    assert clip.pose_source == "lidar"
    assert compute_horizontal_errors(clip.world_from_base, TOWN.compute_true_poses(20)).max() < 0.05
    assert run_command("first") == 2

    write_poses(clip_directory / "poses.csv", clip.timestamps_ns, invert_pose(clip.world_from_base))
    existing_poses = (clip_directory / "poses.csv").read_bytes()
    assert run_command("second") == 0
    assert (clip_directory / "poses.csv").read_bytes() == existing_poses
    assert (tmp_path / "second" / "poses.tum").read_bytes() == (tmp_path / "first" / "poses.tum").read_bytes()
