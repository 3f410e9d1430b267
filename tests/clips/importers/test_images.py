"""Image imports: timestamps, alignment with pose tables, axis conventions, orientation and undistortion."""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from scipy.spatial.transform import Rotation

from hyperframes_jax import Camera, Clip, FootageOptions, InputError, import_images
from hyperframes_jax.cli.main import main
from hyperframes_jax.clips.importers.timing import parse_file_name_times
from hyperframes_jax.clips.pose_tables import read_pose_table
from hyperframes_jax.geometry.poses import make_planar_pose, make_pose

FRAME_COUNT = 11
FRAME_NAMES = tuple(f"frame{index}" for index in range(FRAME_COUNT))
EPOCH_S = 1_700_000_000
EPOCH_NS = EPOCH_S * 10**9


@pytest.fixture
def options(tmp_path):
    """Options with a calibration file, and the path of a pose table that the test writes."""
    (tmp_path / "K.txt").write_text("60 0 32\n0 60 24\n0 0 1\n")
    return FootageOptions(tmp_path / "K.txt", tmp_path / "poses.txt", pose_frame="base", camera_height=0.5)


def write_images(parent_directory, names=FRAME_NAMES):
    """Write uniform images whose grey value is their index, and return their directory."""
    directory = parent_directory / "images"
    directory.mkdir()
    for index, name in enumerate(names):
        Image.new("L", (64, 48), index).save(directory / f"{name}.png")
    return directory


def write_asymmetric_images(parent_directory, count, suffix="png", **save_options):
    """Write images that differ from all of their rotations and reflections, and return their directory."""
    directory = parent_directory / "images"
    directory.mkdir()
    pixels = np.zeros((48, 64, 3), np.uint8)
    pixels[:16, :32] = 255
    for index in range(count):
        Image.fromarray(pixels).save(directory / f"{index}.{suffix}", **save_options)
    return directory


def write_tum_poses(path, times_s, start_s=0, x_offset_m=0):
    """Write the poses of a robot with x = 2t and yaw = t."""
    rows = (
        f"{start_s + time_s:.4f} {x_offset_m + 2 * time_s:.6f} 0 0 0 0 {np.sin(time_s / 2)} {np.cos(time_s / 2)}\n"
        for time_s in times_s
    )
    path.write_text("# time x y z qx qy qz qw\n" + "".join(rows))


def assert_poses_match(clip, times_s, x_offset_m=0):
    """Check `clip` against the trajectory of `write_tum_poses`."""
    expected = make_planar_pose(x_offset_m + 2 * np.asarray(times_s), 0, times_s)
    np.testing.assert_allclose(clip.world_from_base, expected, rtol=0, atol=1e-6)


def read_source_indices(clip):
    return [frame.images[0][0, 0, 0] for frame in clip.frames()]


def run_import_command(*arguments):
    return main(["import", "images", *map(str, arguments)])


def test_import_images_preserves_nanosecond_times_and_utm_positions(tmp_path, options):
    times_ns = [EPOCH_NS + index * 100_000_001 for index in range(FRAME_COUNT)]
    write_tum_poses(options.poses, np.arange(-3, 40) * 0.03, EPOCH_S, 5e6)
    clip = import_images(write_images(tmp_path, times_ns), tmp_path / "clip", options).clips[0]
    assert clip.timestamps_ns.tolist() == times_ns
    assert_poses_match(clip, np.arange(FRAME_COUNT) / 10, 5e6)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["1305031102.175304", "1305031102.2"], [1305031102175304000, 1305031102200000000]),
        (["t_1700000000000", "t_1700000000033"], [EPOCH_NS, EPOCH_NS + 33 * 10**6]),
        (["1700000000000000", "1700000000033000"], [EPOCH_NS, EPOCH_NS + 33 * 10**6]),
        (["0", "100000000"], [0, 10**8]),
        (["0000000000", "0000000005"], None),
        (["frame-000000.color", "frame-000001.color"], None),
        (["20240101_120000", "20240101_120001"], None),
    ],
)
def test_parse_file_name_times_distinguishes_times_from_counters(names, expected):
    assert parse_file_name_times([Path(f"{name}.png") for name in names]) == expected


@pytest.mark.parametrize("fps", [None, 10])
def test_frames_in_natural_order_take_the_times_of_one_row_each(tmp_path, options, fps):
    times_s = np.arange(FRAME_COUNT) * 0.104
    write_tum_poses(options.poses, times_s, EPOCH_S)
    clip = import_images(write_images(tmp_path), tmp_path / "clip", replace(options, fps=fps)).clips[0]
    assert read_source_indices(clip) == list(range(FRAME_COUNT))
    assert clip.timestamps_ns[1] == EPOCH_NS + 104_000_000
    assert_poses_match(clip, times_s)


@pytest.mark.parametrize(
    ("start_s", "row_centiseconds", "overrides", "expected_indices"),
    [
        (0, range(-50, 300), {}, range(11)),
        (EPOCH_S, range(102), {}, range(11)),
        (EPOCH_S, range(-50, 300), {"start_time": str(EPOCH_S)}, range(11)),
        (0, range(25, 75), {"trim": True}, range(3, 8)),
    ],
)
def test_numbered_frames_are_aligned_with_the_pose_clock(
    tmp_path, options, start_s, row_centiseconds, overrides, expected_indices
):
    write_tum_poses(options.poses, np.array(row_centiseconds) / 100, start_s)
    clip = import_images(write_images(tmp_path), tmp_path / "clip", replace(options, fps=10, **overrides)).clips[0]
    assert read_source_indices(clip) == list(expected_indices)
    assert_poses_match(clip, np.array(expected_indices) / 10)


def test_camera_poses_in_an_optical_world_become_upright_base_poses(tmp_path, options):
    options.poses.write_text("".join(f"1 0 0 0 0 1 0 0 0 0 1 {index}\n" for index in range(FRAME_COUNT)))
    options = replace(options, pose_frame="camera", fps=5)
    clip = import_images(write_images(tmp_path), tmp_path / "clip", options).clips[0]
    np.testing.assert_allclose(clip.world_from_base, make_planar_pose(np.arange(FRAME_COUNT), 0, 0), atol=1e-12)
    assert clip.timestamps_ns[-1] == 2 * 10**9


@pytest.mark.parametrize(
    ("times_or_text", "flags", "cause"),
    [
        (np.arange(9) / 10, [], "has 9 poses for the 11 frames"),
        (np.arange(9) / 10, ["--fps", "10"], "2 of 11 have no pose"),
        (np.arange(300) / 100 + 500, ["--fps", "10"], "--start-time"),
        (np.r_[0:20, 80:120] / 100, ["--fps", "10"], "gap from 0.190 to 0.800 s"),
        ([0, 0.2, 0.1], [], "line 4: its time is not later"),
        ("1 0 0 0 0 1 0 0 0 0 1 0\n" * 12, ["--fps", "10"], "has 12 poses for the 11 frames"),
        ("1 0 0 0 0 1 0 0 0 0 -1 0\n" * 11, ["--fps", "10"], "rigid"),
        ("0 0 0 0 0 0 0 0\n", [], "unit quaternion"),
        ("", [], "holds no poses"),
    ],
)
def test_import_command_reports_an_unusable_pose_table(tmp_path, options, capsys, times_or_text, flags, cause):
    if isinstance(times_or_text, str):
        options.poses.write_text(times_or_text)
    else:
        write_tum_poses(options.poses, times_or_text)
    path_flags = ["--calibration", options.calibration, "--poses", options.poses, "--out", tmp_path / "clip"]
    assert run_import_command(write_images(tmp_path), *path_flags, "--camera-height", 1, *flags) == 2
    message = capsys.readouterr().err
    assert str(options.poses) in message
    assert cause in message
    assert not list(tmp_path.glob("*clip*"))


@pytest.mark.parametrize(
    "text",
    [
        "# time x y z qx qy qz qw: camera, optical axes\n1700000000.000000001 1 2 0 0 0 0.6 0.8",
        "# columns are timestamp tx ty tz qw qx qy qz\n1700000000.000000001 1 2 0 0.8 0 0 0.6",
        "#timestamp [ns], p_RS_R_x [m], p_RS_R_y [m], p_RS_R_z [m], q_RS_w [], q_RS_x [], q_RS_y [], q_RS_z [], v_x\n"
        "1700000000000000001,1,2,0,0.8,0,0,0.6,9",
        "note;Time;X;Y;Z;qx;qy;qz;qw\r\nstart;1.700000000000000001e9;1;2;0;0;0;0.6;0.8\r\n",
    ],
)
def test_read_pose_table_identifies_columns_by_header(options, text):
    options.poses.write_text(text)
    table = read_pose_table(options.poses)
    assert table.times_ns.tolist() == [EPOCH_NS + 1]
    np.testing.assert_allclose(table.poses[0], make_planar_pose(1, 2, 2 * np.arcsin(0.6)), atol=1e-12)


def test_trim_splits_the_clip_at_a_pose_gap(tmp_path, options):
    write_tum_poses(options.poses, np.r_[0:41, 60:101] / 10)
    clip = import_images(write_images(tmp_path), tmp_path / "clip", replace(options, fps=1, trim=True)).clips[0]
    assert_poses_match(clip, range(5))
    assert_poses_match(Clip.open(tmp_path / "clip-2"), range(6, 11))


def test_import_images_rejects_an_empty_directory(tmp_path, options):
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match="empty: holds no images"):
        import_images(tmp_path / "empty", tmp_path / "clip", options)


def test_import_command_warns_if_base_poses_are_declared_as_camera_poses(tmp_path, options, capsys):
    options.poses.write_text("".join(f"{index / 10} {index} 0 0 0 0 0 1\n" for index in range(FRAME_COUNT)))
    arguments = [write_images(tmp_path), "--calibration", options.calibration, "--poses", options.poses]
    for frame in ("camera", "base"):
        assert (
            run_import_command(*arguments, "--camera-height", 1, "--pose-frame", frame, "--out", tmp_path / frame) == 0
        )
        assert ("check --pose-frame" in capsys.readouterr().out) == (frame == "camera")


def test_import_command_requires_stationary_and_fps_for_a_fixed_camera(tmp_path, options, capsys):
    arguments = [write_images(tmp_path), "--calibration", options.calibration, "--out", tmp_path / "clip"]
    arguments += ["--camera-height", 1]
    for flags, expected_hint in [(["--fps", "30"], "--stationary"), (["--stationary"], "pass --fps")]:
        assert run_import_command(*arguments, *flags) == 2
        assert expected_hint in capsys.readouterr().err
    assert run_import_command(*arguments, "--stationary", "--fps", "30") == 0
    assert (Clip.open(tmp_path / "clip").world_from_base == np.eye(4)).all()


def test_import_images_rejects_an_image_of_another_size(tmp_path, options):
    write_tum_poses(options.poses, np.arange(FRAME_COUNT))
    directory = write_images(tmp_path)
    Image.new("L", (32, 24)).save(directory / "frame5.png")
    with pytest.raises(InputError, match=r"frame5\.png: is 32x24"):
        import_images(directory, tmp_path / "clip", options)


def test_undistorted_image_matches_the_projection_of_the_clip_camera(tmp_path):
    calibration_path = tmp_path / "camera.yaml"
    calibration_path.write_text("K: [200, 0, 160, 0, 200, 120, 0, 0, 1]\nD: [-0.3, 0.1, 0, 0]")
    camera = Camera.from_file(calibration_path, (320, 240), 1.0)
    point = np.array([[0.6, 0.4, 1.0]])
    pixel = cv2.projectPoints(point, np.zeros(3), np.zeros(3), camera.intrinsics, np.array(camera.distortion))[0]
    gaussian = np.exp(-((np.dstack(np.meshgrid(range(320), range(240))) - pixel) ** 2).sum(-1) / 8)
    Image.fromarray((255 * gaussian).astype(np.uint8)).save(tmp_path / "0.png")

    options = FootageOptions(calibration_path, stationary=True, fps=10, camera_height=1)
    clip = import_images(tmp_path, tmp_path / "clip", options).clips[0]
    image_moments = cv2.moments(clip.image(0)[..., 0])
    centroid = np.divide([image_moments["m10"], image_moments["m01"]], image_moments["m00"])
    assert clip.cameras[0].distortion == ()
    np.testing.assert_allclose(centroid, clip.cameras[0].project(point)[0], atol=0.2)


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_import_images_applies_exif_orientation(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    directory = write_asymmetric_images(tmp_path, 2, suffix, exif=exif)
    options = FootageOptions(fov=90, fps=10, stationary=True, camera_height=1.0)
    clip = import_images(directory, tmp_path / "clip", options).clips[0]
    with Image.open(directory / f"1.{suffix}") as image:
        np.testing.assert_array_equal(clip.image(1), ImageOps.exif_transpose(image))


@pytest.mark.parametrize(
    "text",
    [
        "time,x,y,yaw,note\ns,m,m,deg,\n0,1,2,90,start\n1,1,2,90,",
        "time,x,y,yaw,note\ns,m,m,deg,\n0,1,2,90,\n1,1,2,90,end",
        "time,speed,x,y,yaw_deg,note\n0,5,1,2,90,\n1,5,1,2,90,end",
        "time;x;y;z;qx;qy;qz;qw\ns;cm;cm;cm;;;;\n0;100;200;0;0;0;0.7071068;0.7071068",
    ],
)
def test_read_pose_table_accepts_an_empty_last_cell(tmp_path, text):
    (tmp_path / "poses.csv").write_text(text)
    table = read_pose_table(tmp_path / "poses.csv")
    np.testing.assert_allclose(table.poses[-1], make_planar_pose(1, 2, np.pi / 2), atol=1e-6)


@pytest.mark.parametrize(
    "header",
    [
        "timestamp,timestamp_sample,position[0],position[1],position[2],q[0],q[1],q[2],q[3],position_variance[0]",
        "timestamp,timestamp_sample,x,y,z,q[0],q[1],q[2],q[3],q_offset[0]",
        "time_us,id,pos_ned_x,pos_ned_y,pos_ned_z,qw,qx,qy,qz,vx",
    ],
)
def test_read_pose_table_converts_ned_to_enu(tmp_path, header):
    """The vehicle is 3 m north, 4 m east and 5 m up, with a compass heading of 30 degrees, nose 10 degrees up."""
    quaternion = ",".join(map(str, Rotation.from_euler("ZY", [30, 10], degrees=True).as_quat(scalar_first=True)))
    path = tmp_path / "poses.csv"
    path.write_text(f"{header}\n12000000,1,3,4,-5,{quaternion},nan\n12008000,2,3,4,-5,{quaternion},0")
    table = read_pose_table(path)
    assert (table.frame, table.times_ns.tolist()) == ("base", [12_000_000_000, 12_008_000_000])
    expected = make_pose(Rotation.from_euler("ZY", [60, -10], degrees=True).as_matrix(), [4, 3, 5])
    np.testing.assert_allclose(table.poses[0], expected, atol=1e-12)


def test_read_pose_table_rejects_indexed_quaternion_outside_px4(tmp_path):
    (tmp_path / "poses.csv").write_text("timestamp,x,y,z,q[0],q[1],q[2],q[3]\n0.5,0,0,0,0,0,0,1")
    with pytest.raises(InputError, match="only in a PX4 log"):
        read_pose_table(tmp_path / "poses.csv")


@pytest.mark.parametrize("world_roll_deg", [180, -90])
def test_z_down_or_y_up_world_gives_z_up_clip(tmp_path, world_roll_deg):
    expected = make_planar_pose(np.arange(4) / 10, np.arange(4) / 50, np.arange(4) / 20)
    world_from_z_up = make_pose(Rotation.from_euler("x", world_roll_deg, degrees=True).as_matrix(), [1, 2, 3])
    np.save(tmp_path / "poses.npy", world_from_z_up @ expected)
    options = FootageOptions(poses=tmp_path / "poses.npy", pose_frame="base", fov=90, fps=10, camera_height=1.0)
    clip = import_images(write_asymmetric_images(tmp_path, 4), tmp_path / "clip", options).clips[0]
    np.testing.assert_allclose(clip.world_from_base, expected, atol=1e-9)


def test_import_images_rejects_poses_that_rotate_opposite_to_the_images(tmp_path):
    intrinsics = Camera.from_fov(70, (160, 120), 1.0).intrinsics
    yaws = np.arange(8) * 0.03
    texture = cv2.GaussianBlur(np.random.default_rng(0).integers(0, 256, (120, 160), np.uint8), (0, 0), 1)
    (tmp_path / "images").mkdir()
    for index, yaw in enumerate(yaws):
        homography = intrinsics @ Rotation.from_euler("y", yaw).as_matrix() @ np.linalg.inv(intrinsics)
        cv2.imwrite(str(tmp_path / f"images/{index}.png"), cv2.warpPerspective(texture, homography, (160, 120)))
    options = FootageOptions(poses=tmp_path / "poses.npy", pose_frame="base", fov=70, fps=5, camera_height=1.0)
    np.save(options.poses, make_planar_pose(0, 0, yaws))
    assert len(import_images(tmp_path / "images", tmp_path / "clip", options).clips[0]) == 8
    np.save(options.poses, make_planar_pose(0, 0, -yaws))
    with pytest.raises(InputError, match="rotate opposite to the images"):
        import_images(tmp_path / "images", tmp_path / "mirrored", options)
