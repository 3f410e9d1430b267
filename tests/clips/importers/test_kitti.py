"""Imports of one synthetic drive in each of KITTI's layouts, and of the object set."""

import numpy as np
import pytest
from PIL import Image

from hyperframes_jax import Clip
from hyperframes_jax.cli.main import main
from hyperframes_jax.clips.importers.kitti import import_kitti
from hyperframes_jax.geometry.poses import invert_pose, make_planar_pose, transform_points
from tests.support import ROOT

SAMPLE_DRIVE = ROOT.parent / "shared/data/sample/kitti_raw/2011_09_26/2011_09_26_drive_0005_sync"
FRAME_COUNT = 12
PROJECTION_0 = "40 0 24 0 0 40 16 0 0 0 1 0"
PROJECTION_2 = "40 0 24 2.4 0 40 16 0 0 0 1 0"
IDENTITY = "1 0 0 0 1 0 0 0 1"
CAMERA_FROM_LIDAR = "0 -1 0 0 0 0 -1 -0.08 1 0 0 -0.27"
LIDAR_FROM_IMU = "1 0 0 -0.8 0 1 0 0.3 0 0 1 -0.8"
PACKET_DELAYS_MS = [1, 4, 7] * 4


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def format_frame_rows(format_row):
    return "".join(f"{format_row(index)}\n" for index in range(FRAME_COUNT))


def format_oxts_packet(index):
    """Format a packet of a northward drive at 10 m/s, sampled shortly after the image `index`."""
    north_m = index + PACKET_DELAYS_MS[index] / 100
    return f"{49 + np.degrees(north_m / 6378137):.14f} 8 100 0 0 {np.pi / 2}" + " 0" * 24


def write_frames(image_directory, scan_directory, digit_count):
    """Write images whose red value is their index, and a scan of one point for frame 2."""
    image_directory.mkdir(parents=True)
    for index in range(FRAME_COUNT):
        Image.new("RGB", (48, 32), (index, 0, 0)).save(image_directory / f"{index:0{digit_count}}.png")
    write_file(scan_directory / f"{2:0{digit_count}}.bin", np.array([10, 0, -1.73, 0.5], "<f4").tobytes())


def write_raw_drive(root):
    write_file(root / "calib_cam_to_cam.txt", f"R_rect_00: {IDENTITY}\nS_rect_02: 48 32\nP_rect_02: {PROJECTION_2}\n")
    write_file(root / "calib_velo_to_cam.txt", "R: 0 -1 0 0 0 -1 1 0 0\nT: 0 -0.08 -0.27\n")
    write_file(root / "calib_imu_to_velo.txt", f"R: {IDENTITY}\nT: -0.8 0.3 -0.8\n")
    drive = root / "drive"
    write_frames(drive / "image_02/data", drive / "velodyne_points/data", 10)
    write_file(
        drive / "image_02/timestamps.txt", format_frame_rows(lambda index: f"2011-09-26 13:00:{index / 10:06.3f}000001")
    )
    write_file(
        drive / "oxts/timestamps.txt",
        format_frame_rows(lambda index: f"2011-09-26 13:00:{index / 10 + PACKET_DELAYS_MS[index] / 1e3:06.3f}"),
    )
    for index in range(FRAME_COUNT):
        write_file(drive / f"oxts/data/{index:010}.txt", format_oxts_packet(index))
    pose = "<item><tx>10.27</tx><ty>2</ty><tz>-1.73</tz><rz>0.5</rz><occlusion>{}</occlusion></item>"
    write_file(
        drive / "tracklet_labels.xml",
        "<boost_serialization><tracklets><item><objectType>Car</objectType><h>1.5</h><w>2</w><l>4</l>"
        f"<first_frame>3</first_frame><poses>{pose.format(2)}{pose.format(-1)}</poses></item></tracklets>"
        "</boost_serialization>",
    )
    return drive


def write_tracking_drive(root, keys=("R_rect", "Tr_velo_cam", "Tr_imu_velo")):
    directory = root / "training"
    entries = zip(keys, (IDENTITY, CAMERA_FROM_LIDAR, LIDAR_FROM_IMU), strict=True)
    extrinsics = "".join(f"{key} {values}\n" for key, values in entries)
    write_file(directory / "calib/0007.txt", f"P0: {PROJECTION_0}\nP2: {PROJECTION_2}\n{extrinsics}")
    write_frames(directory / "image_02/0007", directory / "velodyne/0007", 6)
    write_file(directory / "oxts/0007.txt", format_frame_rows(format_oxts_packet))
    car = f"0 0 0 9 9 1.5 2 4 -2 1.65 10 {-0.5 - np.pi / 2}"
    write_file(directory / "label_02/0007.txt", f"0 -1 DontCare{' -1' * 14}\n3 0 Car 0 2 {car}\n4 0 Car 0 3 {car}\n")
    return root


def write_tracking_drive_with_object_keys(root):
    return write_tracking_drive(root, ("R0_rect:", "Tr_velo_to_cam:", "Tr_imu_to_velo:"))


def write_odometry_drive(root):
    """Write a sequence whose time and pose tables have one more row than it has images."""
    directory = root / "sequences/07"
    write_file(directory / "calib.txt", f"P0: {PROJECTION_0}\nP2: {PROJECTION_2}\nTr: {CAMERA_FROM_LIDAR}\n")
    write_frames(directory / "image_2", directory / "velodyne", 6)
    write_file(directory / "times.txt", format_frame_rows(lambda index: f"{index / 10:e}") + "9.9\n")
    pose_rows = format_frame_rows(lambda index: f"1 0 0 0 0 1 0 0 0 0 1 {index}")
    write_file(root / "poses/07.txt", pose_rows + "1 0 0 0 0 1 0 0 0 0 1 99\n")
    return root


@pytest.mark.parametrize(
    "write_drive", [write_raw_drive, write_tracking_drive, write_tracking_drive_with_object_keys, write_odometry_drive]
)
def test_import_kitti_gives_the_same_clip_for_every_layout(tmp_path, write_drive):
    clip = import_kitti(write_drive(tmp_path / "kitti"), tmp_path / "clip").clips[0]
    assert [frame.images[0][0, 0, 0] for frame in clip.frames()] == list(range(FRAME_COUNT))
    assert set(np.diff(clip.timestamps_ns)) == {10**8}
    np.testing.assert_allclose(clip.cameras[0].base_from_camera[:3, 3], [0, 0, 1.65], atol=1e-9)
    np.testing.assert_allclose(clip.world_from_base[0, :3, 2:], [[0, 0], [0, 0], [1, 0]], atol=1e-9)

    # The steps between packets have errors of up to 0.06 m. Without packet times, smoothing removes most of that.
    steps = invert_pose(clip.world_from_base[:-1]) @ clip.world_from_base[1:]
    tolerance_m = 1e-5 if write_drive in (write_raw_drive, write_odometry_drive) else 0.02
    assert np.abs(steps - make_planar_pose(1, 0, 0)).max() < tolerance_m

    np.testing.assert_allclose(clip.scan(2), [[9.73, -0.06, 0, 0.5]], atol=1e-5)
    assert clip.scan(3) is None
    if write_drive is write_odometry_drive:
        assert clip.labels is None
    else:
        assert [[box.occlusion for box in boxes] for boxes in clip.labels[:6]] == [[], [], [], [2], [3], []]
        (box,) = clip.labels[3]
        np.testing.assert_allclose([*box.centre_m, *box.size_m, box.yaw], [10, 1.94, 0.75, 4, 2, 1.5, 0.5], atol=1e-9)


@pytest.mark.parametrize(
    ("write_drive", "name", "remaining_bytes", "cause"),
    [
        (write_raw_drive, "calib_velo_to_cam.txt", None, "No such file"),
        (write_raw_drive, "drive/oxts/data/0000000004.txt", None, "No such file"),
        (write_raw_drive, "drive/oxts/data/0000000004.txt", 0, "has 0 values"),
        (write_raw_drive, "drive/image_02/data/0000000004.png", None, "no such image"),
        (write_raw_drive, "drive/image_02/data/0000000004.png", 60, "unreadable image"),
        (write_raw_drive, "drive/image_02/timestamps.txt", 60, "has 2 rows, but the images need 12"),
        (write_raw_drive, "drive/velodyne_points/data/0000000002.bin", 10, "unreadable scan"),
        (write_raw_drive, "drive/tracklet_labels.xml", 100, "not valid XML"),
        (write_tracking_drive, "training/oxts/0007.txt", 200, "but the images need 12"),
        (write_tracking_drive, "training/calib/0007.txt", 66, "R0_rect"),
        (write_odometry_drive, "poses/07.txt", 48, "has 2 rows"),
    ],
)
def test_import_command_reports_a_missing_or_truncated_file(
    tmp_path, capsys, write_drive, name, remaining_bytes, cause
):
    drive = write_drive(tmp_path)
    path = tmp_path / name
    if remaining_bytes is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:remaining_bytes])
    assert main(["import", "kitti", str(drive), "--out", str(tmp_path / "clip")]) == 2
    message = capsys.readouterr().err
    assert str(path) in message
    assert cause in message
    assert not list(tmp_path.glob("*clip*"))


def test_import_command_requires_sequence_if_there_are_several(tmp_path, capsys):
    (write_tracking_drive(tmp_path) / "training/image_02/0008").mkdir()
    command = ["import", "kitti", str(tmp_path), "--out", str(tmp_path / "clip")]
    assert main(command) == 2
    assert "pass --sequence; it holds 7, 8" in capsys.readouterr().err
    assert main([*command, "--sequence", "0007"]) == 0
    assert len(Clip.open(tmp_path / "clip")) == FRAME_COUNT


@pytest.mark.skipif(not SAMPLE_DRIVE.exists(), reason="the sample recordings are absent")
def test_real_drive_has_ground_at_zero_and_lidar_points_in_boxes(tmp_path):
    clip = import_kitti(SAMPLE_DRIVE, tmp_path / "clip").clips[0]
    assert [index for index in range(len(clip)) if clip.scan(index) is not None] == list(range(40, 48))
    assert clip.get_image_path(0).read_bytes() == (SAMPLE_DRIVE / "image_02/data/0000000000.jpg").read_bytes()
    points = clip.scan(44)[:, :3]
    is_road = (np.abs(points[:, 0] - 6) < 2) & (np.abs(points[:, 1]) < 1)
    assert abs(np.median(points[is_road, 2])) < 0.1
    van = next(box for box in clip.labels[44] if box.track == 0)
    van_from_base = invert_pose(make_planar_pose(*van.centre_m[:2], van.yaw))
    van_points = transform_points(van_from_base, points) - [0, 0, van.centre_m[2]]
    assert (np.abs(van_points) < np.divide(van.size_m, 2)).all(-1).sum() > 100


def write_object_set(directory):
    """Write frames with one car each. Frame 1 has no object, and frame 5 has another calibration."""
    write_frames(directory / "image_2", directory / "velodyne", 6)
    write_file(directory / "velodyne/000005.bin", (directory / "velodyne/000002.bin").read_bytes())
    labels = "DontCare -1 -1 -10 1 1 5 5 -1 -1 -1 -1000 -1000 -1000 -10\nCar 0 1 0 20 14 28 22 1.5 1.8 4 0 1.65 10 0\n"
    for index in range(FRAME_COUNT):
        projection = PROJECTION_0 if index == 5 else PROJECTION_2
        calibration = f"P2: {projection}\nR0_rect: {IDENTITY}\nTr_velo_to_cam: {CAMERA_FROM_LIDAR}"
        write_file(directory / f"calib/{index:06}.txt", calibration)
        write_file(directory / f"label_2/{index:06}.txt", "" if index == 1 else labels)


def test_object_set_becomes_one_clip_without_poses_per_calibration(tmp_path, capsys):
    directory = tmp_path / "set/training"
    write_object_set(directory)
    split_path = tmp_path / "train.txt"
    write_file(split_path, "000001\r\n000002\r\n000005\r\n000007\r\n")
    clip, second_clip = import_kitti(tmp_path / "set", tmp_path / "clip", frames=split_path).clips
    assert (clip.timestamps_ns // 10**10).tolist() == [1, 2, 7]
    assert len(second_clip) == 1
    assert not clip.has_poses
    assert clip.labelled.all()
    assert [len(boxes) for boxes in clip.labels] == [0, 1, 1]
    (box,) = clip.labels[2]
    (box_2d,) = clip.boxes_2d[2]
    assert box.track == box_2d.track != clip.labels[1][0].track
    assert box_2d.corners == (20, 14, 28, 22)
    np.testing.assert_allclose([box.centre_m, clip.scan(1)[0, :3]], [(10, -0.06, 0.75), (9.73, -0.06, 0)], atol=1e-6)

    write_file(split_path, "000099\n")
    assert main(["import", "kitti", str(directory), "--frames", str(split_path), "--out", str(tmp_path / "x")]) == 2
    assert "has no frame 99" in capsys.readouterr().err
