"""Imports of LiDAR scans: poses, deskewing, images, units, levelling and IMU tables."""

import shutil

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from hyperframes_jax.cli.main import main
from hyperframes_jax.clips.clip import IMU_SAMPLE_DTYPE, Clip, add_poses
from hyperframes_jax.clips.images import write_image
from hyperframes_jax.clips.importers.bags import import_rosbag
from hyperframes_jax.clips.importers.imu_tables import read_imu_table
from hyperframes_jax.clips.importers.options import BagOptions, ScanOptions
from hyperframes_jax.clips.importers.scans import import_scans
from hyperframes_jax.clips.manifest import format_manifest
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.datatypes.scan import Scan
from hyperframes_jax.geometry.poses import invert_pose, make_planar_pose, make_pose, transform_points
from hyperframes_jax.lidar.deskewing import apply_gyro_rotation, deskew_scan, extrapolate_motion, interpolate_motion
from tests.support.bag_writing import make_odometry, make_point_cloud, make_tf, write_bag
from tests.support.scan_writing import (
    ELAPSED_S,
    FIELD_BOUNDS,
    FIELD_NAMES,
    HEIGHT_M,
    LIDAR_POINTS,
    RAY_COUNT,
    ROOM_BOUNDS,
    START_NS,
    WORLD_POINTS,
    YARD_BOUNDS,
    cast_rays,
    make_rotation,
    write_bin_scan,
    write_pcd,
)
from tests.support.synthetic import make_camera

BASE_FROM_LIDAR = make_pose(np.eye(3), (0, 0, 1.5))


def compute_true_pose(time_s):
    """Return the base's pose on a circle with a radius of 10 m, at 5 m/s."""
    return make_planar_pose(10 * np.sin(time_s / 2), 10 - 10 * np.cos(time_s / 2), time_s / 2)


def simulate_sweep(start_s, compute_pose=compute_true_pose):
    """Return each world point in the LiDAR's frame at that point's time, with its intensity."""
    lidar_from_world = invert_pose(compute_pose(start_s + ELAPSED_S) @ BASE_FROM_LIDAR)
    homogeneous_points = np.c_[WORLD_POINTS, np.ones(len(WORLD_POINTS))]
    return np.c_[np.einsum("nij,nj->ni", lidar_from_world[:, :3], homogeneous_points), LIDAR_POINTS[:, 3]]


def assert_scans_match_world(clip):
    for index in range(len(clip)):
        world_points = transform_points(clip.world_from_base[index], clip.scan(index)[:, :3])
        np.testing.assert_allclose(world_points, WORLD_POINTS, atol=0.03)


def assert_is_levelled(clip, roll_deg, pitch_deg):
    np.testing.assert_allclose(clip.base_from_lidar[:3, :3], make_rotation(roll_deg, pitch_deg), atol=0.02)
    assert clip.base_from_lidar[2, 3] == pytest.approx(HEIGHT_M, abs=0.02)


@pytest.fixture
def scan_directory(tmp_path):
    directory = tmp_path / "scans"
    directory.mkdir()
    for index in range(6):
        write_pcd(directory / f"{index}.pcd", simulate_sweep(index / 10), START_NS / 1e9 + index / 10 + ELAPSED_S)
    return directory


def test_deskew_scan_accepts_odometry_or_constant_velocity():
    scan = Scan(simulate_sweep(1.0), 10**9, ELAPSED_S)
    expected = transform_points(invert_pose(compute_true_pose(1.0)), WORLD_POINTS)
    times_s = np.arange(0, 2, 0.05)
    odometry = interpolate_motion((times_s * 1e9).round().astype(int), compute_true_pose(times_s), scan.timestamp_ns)
    constant_velocity = extrapolate_motion(invert_pose(compute_true_pose(0.9)) @ compute_true_pose(1.0), 0.1)
    for motion in (odometry, constant_velocity):
        np.testing.assert_allclose(deskew_scan(scan, motion, BASE_FROM_LIDAR)[:, :3], expected, atol=2e-3)

    marked_as_deskewed = Scan(scan.points, 10**9, ELAPSED_S, True)
    for skewed_scan, motion in ((scan, None), (marked_as_deskewed, odometry)):
        assert np.abs(deskew_scan(skewed_scan, motion, BASE_FROM_LIDAR)[:, :3] - expected).max() > 0.4


def test_deskew_scan_removes_vibration_with_a_gyro():
    points = simulate_sweep(0, lambda time_s: make_planar_pose(0, 0, 0.05 * np.sin(20 * np.pi * time_s)))
    scan = Scan(points, 0, ELAPSED_S)
    base_from_imu = make_pose(Rotation.from_euler("x", np.pi / 2).as_matrix(), np.zeros(3))
    imu = np.zeros(400, IMU_SAMPLE_DTYPE)
    imu["timestamp_ns"] = np.arange(-200, 200) * 2_000_000
    imu["turn_rate"][:, 1] = np.pi * np.cos(20 * np.pi * imu["timestamp_ns"] / 1e9)
    motion = apply_gyro_rotation(None, imu, base_from_imu, 0)
    np.testing.assert_allclose(deskew_scan(scan, motion, BASE_FROM_LIDAR)[:, :3], WORLD_POINTS, atol=0.01)
    uncovered_motion = apply_gyro_rotation(None, imu[:190], base_from_imu, 0)
    np.testing.assert_array_equal(
        deskew_scan(scan, uncovered_motion, BASE_FROM_LIDAR), deskew_scan(scan, None, BASE_FROM_LIDAR)
    )


def test_import_scans_without_poses_accepts_poses_later(scan_directory, tmp_path, capsys):
    clip_directory = tmp_path / "clip"
    assert main(["import", "scans", str(scan_directory), "--out", str(clip_directory)]) == 0
    clip = Clip.open(clip_directory)
    assert (len(clip), clip.cameras, clip.has_poses) == (6, (), False)
    np.testing.assert_allclose(clip.base_from_lidar, BASE_FROM_LIDAR, atol=0.01)
    assert main(["lidar", "fuse", str(clip_directory), "--out", str(tmp_path / "fused")]) == 2
    assert "hyperframes lidar odometry" in capsys.readouterr().err
    for command in (["check"], ["plan", "--model", "sim", "--out", str(tmp_path / "plans")]):
        assert main([*command, str(clip_directory)]) == 2
        assert "no camera" in capsys.readouterr().err

    posed_clip = add_poses(clip, clip.timestamps_ns, compute_true_pose((clip.timestamps_ns - START_NS) / 1e9))
    assert posed_clip.pose_source == "lidar"
    assert_scans_match_world(posed_clip)
    with pytest.raises(InputError, match="already exists"):
        add_poses(posed_clip, posed_clip.timestamps_ns, posed_clip.world_from_base)


def test_import_scans_converts_lidar_poses_to_base_poses(scan_directory, tmp_path):
    times_s = np.arange(0, 0.7, 0.02)
    poses = compute_true_pose(times_s) @ BASE_FROM_LIDAR
    rows = np.c_[START_NS / 1e9 + times_s, poses[:, :3, 3], Rotation.from_matrix(poses[:, :3, :3]).as_quat()]
    np.savetxt(tmp_path / "poses.tum", rows, "%.6f")
    (clip,) = import_scans(scan_directory, tmp_path / "clip", ScanOptions(poses=tmp_path / "poses.tum", fps=5)).clips
    assert len(clip) == 3
    assert abs(clip.world_from_base[:, 2, 3]).max() < 0.01
    assert_scans_match_world(clip)


def test_import_scans_keeps_image_times_and_aligns_scans_once_posed(scan_directory, tmp_path):
    camera = make_camera().to_pinhole()
    times_ns = START_NS + 70_000_000 + np.arange(6) * 100_000_000
    (tmp_path / "images").mkdir()
    for time_ns in times_ns:
        write_image(tmp_path / "images" / f"{time_ns}.png", np.zeros((camera.height, camera.width, 3), np.uint8))
    (tmp_path / "rig.json").write_text(format_manifest([camera], BASE_FROM_LIDAR))
    options = ScanOptions(images=tmp_path / "images", calibration=tmp_path / "rig.json")
    (clip,) = import_scans(scan_directory, tmp_path / "clip", options).clips
    np.testing.assert_array_equal(clip.timestamps_ns, times_ns)
    with pytest.raises(InputError, match="lidar odometry"):
        clip.frame(0)
    poses = compute_true_pose((clip.scan_times_ns - START_NS) / 1e9)
    assert_scans_match_world(add_poses(clip, clip.scan_times_ns, poses))


def test_import_scans_keeps_empty_scans_and_rejects_a_corrupt_one_without_output(tmp_path):
    directory = tmp_path / "velodyne"
    directory.mkdir()
    for index, points in enumerate((LIDAR_POINTS, LIDAR_POINTS[:0], LIDAR_POINTS * np.nan, LIDAR_POINTS)):
        points.tofile(directory / f"{index:06d}.bin")
    imported = import_scans(tmp_path, tmp_path / "clip", ScanOptions(fps=20, stationary=True))
    (clip,) = imported.clips
    assert [len(clip.scan(index)) for index in range(4)] == [400, 0, 0, 400]
    assert clip.timestamps_ns[1] == 50_000_000
    assert "2 of 4 scans are empty." in imported.notes

    shutil.rmtree(clip.path)
    (directory / "000004.bin").write_bytes(bytes(17))
    with pytest.raises(InputError, match=r"000004\.bin: unreadable"):
        import_scans(tmp_path, tmp_path / "clip")
    assert [path.name for path in tmp_path.iterdir()] == ["velodyne"]


@pytest.mark.parametrize("has_poses", [True, False])
def test_import_rosbag_accepts_point_clouds_without_a_camera(tmp_path, has_poses):
    messages = []
    if has_poses:
        link_from_lidar = make_pose(np.eye(3), (0, 0, 1.2))
        messages.append(("/tf_static", START_NS, make_tf(START_NS, ("base_link", "lidar", link_from_lidar))))
    for index in range(8):
        time_ns = START_NS + index * 100_000_000
        columns = [*simulate_sweep(index / 10).T.astype("f4"), (ELAPSED_S * 1e9).astype("u4")]
        records = np.asarray(np.rec.fromarrays(columns, names=FIELD_NAMES))
        messages.append(("/points", time_ns, make_point_cloud(time_ns, "lidar", records[None])))
        if has_poses:
            world_from_link = compute_true_pose(index / 10) @ make_pose(np.eye(3), (0, 0, 0.3))
            messages.append(("/odom", time_ns, make_odometry(time_ns, world_from_link)))
    (clip,) = import_rosbag(write_bag(tmp_path / "drive.bag", messages), tmp_path / "clip").clips
    assert (len(clip), clip.has_poses) == (8, has_poses)
    if not has_poses:
        clip = add_poses(clip, clip.timestamps_ns, compute_true_pose(np.arange(8) / 10))
    assert_scans_match_world(clip)


def test_bin_fields_and_length_unit_read_packed_records(tmp_path):
    points = cast_rays(ROOM_BOUNDS)
    times_s = np.linspace(0, 0.1, RAY_COUNT)
    records = np.rec.fromarrays([*points.T * 1000, np.ones(RAY_COUNT), times_s], formats="f4,f4,f4,u2,f8")
    path = write_bin_scan(tmp_path / "scans", records, records.dtype)
    command = ["import", "scans", str(path), "--out", str(tmp_path / "clip")]
    assert main(command) == 2
    command += ["--bin-fields", "x", "y", "z", "_:uint16", "time:float64"]
    assert main(command) == 2
    assert main([*command, "--length-unit", "mm"]) == 0
    scan = Clip.open(tmp_path / "clip").raw_scan(0)
    np.testing.assert_allclose(scan.points[:, :3], points, atol=1e-5)
    np.testing.assert_allclose(scan.offsets_s, times_s, atol=1e-6)
    for bin_fields in ("x y", "x y z z", "x y z t:object"):
        with pytest.raises(InputError, match="--bin-fields"):
            import_scans(path, tmp_path / "other", ScanOptions(bin_fields=bin_fields))


@pytest.mark.parametrize(
    ("bounds", "roll_deg", "pitch_deg"),
    [
        *(
            (bounds, *angles_deg)
            for bounds in (FIELD_BOUNDS, YARD_BOUNDS)
            for angles_deg in ((0, 0), (180, 0), (0, 45), (90, 0), (0, 90))
        ),
        (ROOM_BOUNDS, 0, 0),
        (ROOM_BOUNDS, 0, 45),
    ],
)
def test_import_scans_levels_a_lidar_of_known_height(tmp_path, bounds, roll_deg, pitch_deg):
    path = write_bin_scan(tmp_path / "scans", cast_rays(bounds, roll_deg, pitch_deg))
    (clip,) = import_scans(path, tmp_path / "clip", ScanOptions(lidar_height=HEIGHT_M)).clips
    assert_is_levelled(clip, roll_deg, pitch_deg)


@pytest.mark.parametrize(("bounds", "height_m"), [(ROOM_BOUNDS, HEIGHT_M), (FIELD_BOUNDS, None), (FIELD_BOUNDS, 2.0)])
def test_import_scans_rejects_an_ambiguous_tilt_unless_specified(tmp_path, bounds, height_m):
    path = write_bin_scan(tmp_path / "scans", cast_rays(bounds, 180))
    with pytest.raises(InputError, match=r"--lidar-roll -?3\.1"):
        import_scans(path, tmp_path / "clip", ScanOptions(lidar_height=height_m))
    (clip,) = import_scans(path, tmp_path / "clip", ScanOptions(lidar_roll=np.pi)).clips
    assert_is_levelled(clip, 180, 0)


def test_import_scans_accepts_an_upright_lidar_without_floor_points(tmp_path):
    points = cast_rays(ROOM_BOUNDS)
    path = write_bin_scan(tmp_path / "scans", points[points[:, 2] > -0.3])
    assert_is_levelled(import_scans(path, tmp_path / "clip", ScanOptions(lidar_height=HEIGHT_M)).clips[0], 0, 0)


@pytest.mark.parametrize("options", [BagOptions(lidar_height=HEIGHT_M), BagOptions(lidar_roll=np.pi)])
def test_import_rosbag_levels_an_inverted_lidar_without_tf(tmp_path, options):
    rows = np.pad(cast_rays(YARD_BOUNDS, 180), ((0, 0), (0, 1)))
    messages = [("/points", time_ns, make_point_cloud(time_ns, "lidar", rows)) for time_ns in (10**9, 11 * 10**8)]
    (clip,) = import_rosbag(write_bag(tmp_path / "drive.bag", messages), tmp_path / "clip", options).clips
    assert_is_levelled(clip, 180, 0)


@pytest.mark.parametrize(
    "text",
    [
        "1000000000,0.5,0,0,0,0,9.80665\n1005000000,0.5,0,0,0,0,9.80665",
        "1.000 0.5 0 0 0 0 9.80665\n1.005 0.5 0 0 0 0 9.80665",
        "time,acc_x,acc_y,acc_z,gyro_x,gyro_y,gyro_z\n1000,0,0,9.80665,0.5,0,0\n1005,0,0,9.80665,0.5,0,0",
        "t [s];gx [deg/s];gy;gz;ax;ay;az [g]\n1;28.64789;0;0;0;0;1\n1.005;28.64789;0;0;0;0;1",
    ],
)
def test_read_imu_table_converts_columns_and_units(tmp_path, text):
    (tmp_path / "imu.csv").write_text(text)
    times_ns, angular_velocities, accelerations = zip(*read_imu_table(tmp_path / "imu.csv"), strict=True)
    assert times_ns == (1_000_000_000, 1_005_000_000)
    np.testing.assert_allclose(np.c_[angular_velocities, accelerations], [[0.5, 0, 0, 0, 0, 9.80665]] * 2, atol=1e-6)


@pytest.mark.parametrize(("row", "cause"), [("0,0,0,9.8,0,0,0", "hold gravity"), ("9e9,0,0,0,0,0,9.8", "one clock")])
def test_import_scans_rejects_an_unusable_imu_table(tmp_path, row, cause):
    (tmp_path / "imu.csv").write_text(row)
    path = write_bin_scan(tmp_path / "scans", cast_rays(ROOM_BOUNDS))
    with pytest.raises(InputError, match=cause):
        import_scans(path, tmp_path / "clip", ScanOptions(imu=tmp_path / "imu.csv"))
