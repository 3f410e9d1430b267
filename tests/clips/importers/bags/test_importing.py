"""Imports of generated bags, in which a robot drives on a circle in UTM-sized coordinates."""

import json
from functools import partial
from operator import itemgetter

import cv2
import numpy as np
import pytest
from rosbags import rosbag1
from scipy.spatial.transform import Rotation

from hyperframes_jax import add_labels
from hyperframes_jax.cli.main import main
from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.clips.importers.bags import import_rosbag, transforms
from hyperframes_jax.clips.importers.bags.odometry import select_pose_rows
from hyperframes_jax.clips.importers.bags.reader import get_stamp_ns, open_bag
from hyperframes_jax.clips.importers.options import BagOptions
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.geometry import trajectories
from hyperframes_jax.geometry.poses import (
    BASE_FROM_OPTICAL,
    invert_pose,
    make_camera_mounting,
    make_planar_pose,
    make_pose,
    transform_points,
)
from tests.support.bag_writing import (
    make_camera_info,
    make_compressed_image,
    make_image,
    make_imu,
    make_odometry,
    make_point_cloud,
    make_pose_stamped,
    make_tf,
    write_bag,
)

assert_close = partial(np.testing.assert_allclose, atol=1e-4)

START_NS = 1_700_000_000_123_456_789
FRAME_TIMES_NS = START_NS + np.arange(12) * 100_000_000
POSE_TIMES_NS = START_NS - 27_000_000 + np.arange(60) * 20_000_000
SCAN_DELAY_NS = 30_000_000
IMAGE_SIZE = (32, 24)
INTRINSICS = np.array([[30.0, 0, 15.5], [0, 30, 11.5], [0, 0, 1]])
BASE_FROM_LINK = make_pose(np.eye(3), [0, 0, 0.2])
BASE_FROM_FRONT = make_planar_pose(0.4, 0.1, 0.05) @ make_camera_mounting(0.7, 0.2)
BASE_FROM_REAR = make_planar_pose(-0.3, 0, np.pi) @ make_camera_mounting(0.6)
BASE_FROM_LIDAR = make_planar_pose(0.1, 0, 1) @ make_pose(np.eye(3), [0, 0, 0.9])
LEVEL_FROM_SLOPE = make_pose(Rotation.from_euler("y", -0.1).as_matrix(), np.zeros(3))
LANDMARK = np.array([[500_004.0, 4_000_003, 1]])
"""The world position of the only point in each scan."""


def compute_true_pose(time_ns):
    yaw = 0.2 * (np.asarray(time_ns) - START_NS) / 1e9
    return make_planar_pose(500_000 + 5 * np.sin(yaw), 4_000_000 + 5 - 5 * np.cos(yaw), yaw)


def compute_link_pose(time_ns):
    return compute_true_pose(time_ns) @ BASE_FROM_LINK


def make_pixels(index, seed=0):
    return np.random.default_rng([seed, index]).integers(0, 256, (24, 32, 3), np.uint8)


def make_stream(topic, times_ns, make_message):
    return [(topic, time_ns, make_message(time_ns)) for time_ns in times_ns]


def make_camera_stream(name="front", frame=None, seed=0, has_info=True):
    frame = frame or f"{name}_optical"
    for index, time_ns in enumerate(FRAME_TIMES_NS + seed * 3_000_000):
        bgr_pixels = make_pixels(index, seed)[..., ::-1]
        yield f"/{name}/image_raw", time_ns, make_image(time_ns, frame, bgr_pixels, "bgr8", padding=4)
        if has_info:
            yield f"/{name}/camera_info", time_ns, make_camera_info(time_ns, frame, IMAGE_SIZE, INTRINSICS)


def make_static_tf_stream(has_footprint=True):
    base_from_sensors = {
        "front_link": BASE_FROM_FRONT @ invert_pose(BASE_FROM_OPTICAL),
        "rear_optical": BASE_FROM_REAR,
        "lidar": BASE_FROM_LIDAR,
    }
    link_from_base = invert_pose(BASE_FROM_LINK)
    edges = [("/base_link", name, link_from_base @ pose) for name, pose in base_from_sensors.items()]
    edges += [("front_link", "front_optical", BASE_FROM_OPTICAL), ("base_link", "imu", BASE_FROM_OPTICAL)]
    if has_footprint:
        edges.append(("base_link", "base_footprint", link_from_base))
    return [("/tf_static", START_NS, make_tf(0, *edges))]


def make_odometry_stream(topic="/odom", times_ns=POSE_TIMES_NS):
    return make_stream(topic, times_ns, lambda time_ns: make_odometry(time_ns, compute_link_pose(time_ns)))


def make_tf_odometry_stream(times_ns=POSE_TIMES_NS):
    return make_stream(
        "/tf", times_ns, lambda time_ns: make_tf(time_ns, ("odom", "base_link", compute_link_pose(time_ns)))
    )


def make_scan_stream():
    for time_ns in FRAME_TIMES_NS + SCAN_DELAY_NS:
        points = transform_points(invert_pose(compute_true_pose(time_ns) @ BASE_FROM_LIDAR), LANDMARK)
        yield "/points", time_ns, make_point_cloud(time_ns, "lidar", np.c_[points, 7])


def make_sloped_imu_stream(angular_velocity=(0, 0, 0)):
    for time_ns in POSE_TIMES_NS:
        world_from_imu = compute_true_pose(time_ns) @ LEVEL_FROM_SLOPE @ BASE_FROM_OPTICAL
        yield "/imu", time_ns, make_imu(time_ns, "imu", world_from_imu, angular_velocity)


def merge_streams(*streams):
    return sorted((message for stream in streams for message in stream), key=itemgetter(1))


def write_delayed_bag(path, *streams):
    """Write a bag in which each message is recorded 1 to 1.3 s after its header's time."""
    rng = np.random.default_rng(0)
    delayed_messages = [
        (topic, time_ns + rng.integers(10**9, 1.3e9), message_spec)
        for stream in streams
        for topic, time_ns, message_spec in stream
    ]
    return write_bag(path, merge_streams(delayed_messages))


def write_robot_bag(path, *streams):
    """Write a bag with the front camera, the static transforms and `streams`."""
    return write_delayed_bag(path, make_camera_stream(), make_static_tf_stream(), *streams)


def find_storage_file(source):
    return source if source.is_file() else next(path for path in source.iterdir() if path.suffix != ".yaml")


def run_import(source, clip_name="clip", **options):
    """Import `source` into its sibling directory `clip_name`."""
    return import_rosbag(source, source.with_name(clip_name), BagOptions(**options))


def assert_matches_ground_truth(clip):
    np.testing.assert_array_equal(clip.timestamps_ns, FRAME_TIMES_NS)
    assert_close(clip.cameras[0].base_from_camera, BASE_FROM_FRONT)
    assert_close(clip.world_from_base, compute_true_pose(FRAME_TIMES_NS), rtol=0)


@pytest.mark.parametrize("name", ["机器人 1.bag", "机器人 sqlite", "a mcap", "bare sqlite", "bare mcap"])
def test_import_command_reads_every_container(tmp_path, capsys, name):
    source = write_robot_bag(tmp_path / name, make_odometry_stream(), make_scan_stream())
    if name.startswith("bare"):
        source = find_storage_file(source)
    assert main(["import", "rosbag", str(source), "--out", str(tmp_path / "clip")]) == 0
    assert "12 frames" in capsys.readouterr().out
    clip = Clip.open(tmp_path / "clip")
    assert_matches_ground_truth(clip)
    assert_close(clip.cameras[0].intrinsics, INTRINSICS)
    for index in range(12):
        np.testing.assert_array_equal(clip.image(index), make_pixels(index))
        world_points = transform_points(clip.world_from_base[index], clip.scan(index)[:, :3].astype(float))
        assert_close(world_points, LANDMARK, rtol=0, atol=1e-3)


def test_import_rosbag_reads_split_compressed_ros1_bag(tmp_path, monkeypatch):
    directory = tmp_path / "parts"
    directory.mkdir()
    writer_class = rosbag1.Writer

    def create_compressing_writer(path):
        formats = writer_class.CompressionFormat
        writer = writer_class(path)
        writer.set_compression(formats.LZ4 if "10" in path.name else formats.BZ2)
        writer.chunk_threshold = 5000
        return writer

    monkeypatch.setattr(rosbag1, "Writer", create_compressing_writer)
    messages = merge_streams(make_camera_stream(), make_static_tf_stream(), make_odometry_stream())
    write_delayed_bag(directory / "drive_9.bag", messages[:40])
    write_delayed_bag(directory / "drive_10.bag", messages[40:])
    assert_matches_ground_truth(run_import(directory).clips[0])
    with open_bag(directory) as bag:
        assert get_stamp_ns(bag.read_first_message("/odom")) < POSE_TIMES_NS[15]
    (directory / "drive_9.bag").rename(directory / "yard_9.bag")
    with pytest.raises(InputError, match="holds several bags"):
        run_import(directory, "mixed")


def test_import_rosbag_gives_the_same_poses_from_every_source(tmp_path):
    def make_visual_odometry(time_ns):
        return make_odometry(time_ns, compute_true_pose(time_ns) @ BASE_FROM_FRONT, "front_optical")

    def make_map_correction(time_ns):
        return make_tf(time_ns, ("map", "odom", make_planar_pose(time_ns % 7, 0, 0)))

    link_poses = make_stream(
        "/pose", POSE_TIMES_NS, lambda time_ns: make_pose_stamped(time_ns, compute_link_pose(time_ns))
    )
    goals = make_stream("/goal_pose", [START_NS], partial(make_pose_stamped, pose=np.eye(4)))
    wrong_poses = make_stream("/amcl_pose", POSE_TIMES_NS, partial(make_pose_stamped, pose=np.eye(4)))
    pose_streams = [
        link_poses + goals,
        make_stream("/vo", POSE_TIMES_NS, make_visual_odometry),
        make_stream("/tf", POSE_TIMES_NS[::9], make_map_correction) + make_tf_odometry_stream() + wrong_poses,
    ]
    for index, stream in enumerate(pose_streams):
        source = write_robot_bag(tmp_path / f"{index}.bag", stream)
        assert_matches_ground_truth(run_import(source, str(index)).clips[0])

    camera_poses = compute_true_pose(POSE_TIMES_NS) @ BASE_FROM_FRONT
    rows = [
        (time_ns, *pose[:3, 3], *Rotation.from_matrix(pose[:3, :3]).as_quat())
        for time_ns, pose in zip(POSE_TIMES_NS, camera_poses, strict=True)
    ]
    (tmp_path / "poses.tum").write_text("".join(" ".join(map(str, row)) + "\n" for row in rows))
    source = write_robot_bag(tmp_path / "drive.bag", wrong_poses)
    assert_matches_ground_truth(run_import(source, poses=tmp_path / "poses.tum").clips[0])


def test_import_rosbag_accepts_a_camera_frame_with_link_axes(tmp_path):
    streams = make_camera_stream(frame="front_link"), make_static_tf_stream(), make_odometry_stream()
    imported = run_import(write_delayed_bag(tmp_path / "drive.bag", *streams))
    assert_matches_ground_truth(imported.clips[0])
    assert any("along its x axis" in note for note in imported.notes)


def test_import_rosbag_uses_camera_height_without_base_footprint(tmp_path):
    streams = make_camera_stream(), make_static_tf_stream(has_footprint=False), make_odometry_stream()
    source = write_delayed_bag(tmp_path / "drive.bag", *streams)
    assert_matches_ground_truth(run_import(source, camera_height=0.7).clips[0])


def test_import_rosbag_uses_mounting_options_and_drops_scans_without_tf(tmp_path):
    source = write_delayed_bag(tmp_path / "drive.bag", make_camera_stream(), make_odometry_stream(), make_scan_stream())
    imported = run_import(source, camera_height=0.7, camera_pitch=0.2)
    clip = imported.clips[0]
    assert_close(clip.cameras[0].base_from_camera, make_camera_mounting(0.7, 0.2))
    assert_close(clip.world_from_base[:, :2], compute_true_pose(FRAME_TIMES_NS)[:, :2], rtol=0)
    assert clip.scan(0) is None
    assert any("no scans" in note for note in imported.notes)


def test_import_rosbag_downsamples_fast_odometry(tmp_path):
    times_ns = START_NS - 400_000_000 + np.arange(800) * 2_500_000
    is_selected = select_pose_rows(times_ns, FRAME_TIMES_NS)
    assert is_selected.sum() < 90
    assert is_selected[np.isin(times_ns, FRAME_TIMES_NS)].all()
    source = write_robot_bag(tmp_path / "drive.bag", make_odometry_stream(times_ns=times_ns))
    assert_matches_ground_truth(run_import(source).clips[0])


def test_import_rosbag_preserves_the_poses_of_a_panning_camera(tmp_path):
    def compute_link_from_camera(time_ns):
        return make_planar_pose(0, 0, (time_ns - START_NS) / 2e9) @ make_camera_mounting(0.5)

    def make_transforms(time_ns):
        camera_edge = ("base_link", "front_optical", compute_link_from_camera(time_ns))
        return make_tf(time_ns, camera_edge, ("base_footprint", "base_link", BASE_FROM_LINK))

    streams = make_camera_stream(), make_stream("/tf", POSE_TIMES_NS, make_transforms), make_odometry_stream()
    (clip,) = run_import(write_delayed_bag(tmp_path / "drive.bag", *streams)).clips
    expected = compute_link_pose(FRAME_TIMES_NS) @ compute_link_from_camera(FRAME_TIMES_NS)
    assert_close(clip.world_from_base @ clip.cameras[0].base_from_camera, expected, rtol=0)


def test_import_rosbag_lists_ambiguous_topics_and_imports_several_cameras(tmp_path):
    depth_image = make_image(START_NS, "front_optical", np.ones((24, 32), "u2"), "16UC1")
    source = write_robot_bag(
        tmp_path / "drive.bag",
        make_camera_stream("rear", seed=1),
        [("/depth/image_raw", START_NS, depth_image)],
        make_odometry_stream(),
        make_odometry_stream("/odometry/filtered"),
    )
    with pytest.raises(InputError, match=r"--image-topic.*\n  /front/image_raw \(Image, 12\)\n  /rear/image_raw.*$"):
        run_import(source)
    image_topics = ("/front/image_raw", "rear/image_raw")
    with pytest.raises(InputError, match=r"--pose-topic:\n  /odom .*\n  /odometry/filtered"):
        run_import(source, image_topic=image_topics)

    clip = run_import(source, image_topic=image_topics, pose_topic="/odom").clips[0]
    assert_matches_ground_truth(clip)
    assert [camera.name for camera in clip.cameras] == ["front", "rear"]
    assert_close(clip.cameras[1].base_from_camera, BASE_FROM_REAR)
    np.testing.assert_array_equal(clip.image(5, 1), make_pixels(5, 1))

    streams = make_camera_stream(), make_camera_stream("rear"), make_odometry_stream()
    with pytest.raises(InputError, match="no fixed tf transform links rear"):
        run_import(write_delayed_bag(tmp_path / "no_tf.bag", *streams), "no_tf", image_topic=image_topics)


def test_import_rosbag_copies_and_downsamples_compressed_images(tmp_path):
    jpegs = [cv2.imencode(".jpg", make_pixels(index))[1].tobytes() for index in range(12)]
    image_format = "rgb8; jpeg compressed bgr8"
    images = [
        ("/front/image_raw/compressed", time_ns, make_compressed_image(time_ns, "front_optical", jpeg, image_format))
        for time_ns, jpeg in zip(FRAME_TIMES_NS, jpegs, strict=True)
    ]
    source = write_bag(tmp_path / "drive.bag", merge_streams(images, make_static_tf_stream(), make_odometry_stream()))
    with pytest.raises(InputError, match=r"no CameraInfo.*--calibration"):
        run_import(source)
    np.savetxt(tmp_path / "k.txt", INTRINSICS)
    (clip,) = run_import(source, calibration=tmp_path / "k.txt", fps=5).clips
    np.testing.assert_array_equal(clip.timestamps_ns, FRAME_TIMES_NS[::2])
    assert clip.get_image_path(1).read_bytes() == jpegs[2]
    assert_close(clip.cameras[0].base_from_camera, BASE_FROM_FRONT)
    assert run_import(source, "fov", fov=90).clips[0].cameras[0].intrinsics[0, 0] == pytest.approx(16)


def test_import_rosbag_reads_fisheye_and_applies_clock_offset(tmp_path):
    info = make_camera_info(
        START_NS, "front_optical", IMAGE_SIZE, INTRINSICS, distortion_model="equidistant", d=[0.1, 0, 0, 0]
    )
    source = write_delayed_bag(
        tmp_path / "drive.bag",
        make_camera_stream(has_info=False),
        [("/front/camera_info", START_NS, info)],
        make_static_tf_stream(),
        make_odometry_stream(),
    )
    (clip,) = run_import(source, clock_offset=0.03).clips
    assert (clip.cameras[0].distortion_model, clip.cameras[0].distortion) == ("equidistant", (0.1, 0, 0, 0))
    assert_close(clip.world_from_base, compute_true_pose(FRAME_TIMES_NS + 30_000_000), rtol=0)


def test_import_rosbag_stores_imu_and_tilts_odometry(tmp_path):
    source = write_robot_bag(tmp_path / "drive.bag", make_odometry_stream(), make_sloped_imu_stream((1, 2, 3)))
    (clip,) = run_import(source).clips
    assert_close(clip.world_from_base[:, 2, 0], np.sin(0.1))
    assert np.ptp(clip.world_from_base[:, 2, 3]) == pytest.approx(1.1 * np.sin(0.1), abs=1e-3)
    assert len(clip.imu) == len(POSE_TIMES_NS)
    assert (clip.imu["turn_rate"] == [1, 2, 3]).all()
    assert_close(clip.base_from_imu, BASE_FROM_LINK @ BASE_FROM_OPTICAL)


def test_import_rosbag_drops_frames_inside_a_pose_gap(tmp_path):
    odometry = make_odometry_stream(times_ns=np.delete(POSE_TIMES_NS, range(10, 35)))
    imported = run_import(write_robot_bag(tmp_path / "drive.bag", odometry))
    times_ns = np.concatenate([clip.timestamps_ns for clip in imported.clips])
    assert len(times_ns)
    assert not np.isin(FRAME_TIMES_NS[2:7], times_ns).any()
    assert any("gap" in note for note in imported.notes)


@pytest.mark.parametrize("topic", ["/odom", "/tf"])
def test_import_rosbag_drops_poses_with_zero_quaternions(tmp_path, topic):
    make_pose_stream = make_odometry_stream if topic == "/odom" else make_tf_odometry_stream
    uninitialised_stream = make_pose_stream(times_ns=POSE_TIMES_NS[:3] - 60_000_000)
    for _, _, (_, values) in uninitialised_stream:
        if topic == "/odom":
            values["pose"]["pose"]["orientation"] = dict.fromkeys("xyzw", 0.0)
        else:
            values["transforms"][0]["transform"]["rotation"] = dict.fromkeys("xyzw", 0.0)
    imported = run_import(write_robot_bag(tmp_path / "drive.bag", uninitialised_stream, make_pose_stream()))
    assert_matches_ground_truth(imported.clips[0])
    assert any(note.startswith("Dropped 3 poses") for note in imported.notes)
    if topic == "/odom":
        with pytest.raises(InputError, match="every pose on /odom has a zero quaternion"):
            run_import(write_robot_bag(tmp_path / "uninitialised.bag", uninitialised_stream), "uninitialised")


def test_import_rosbag_rejects_invalid_messages_without_output(tmp_path):
    odometry = make_odometry_stream()
    nan_odometry = make_odometry(POSE_TIMES_NS[9], make_pose(np.eye(3), [np.nan, 0, 0]))
    unstamped_image = make_image(0, "front_optical", make_pixels(0))
    truncated_jpeg = cv2.imencode(".jpg", make_pixels(0))[1].tobytes()[:-300]
    truncated_image = make_compressed_image(START_NS, "front_optical", truncated_jpeg)
    streams_by_cause = {
        "is NaN": [make_camera_stream(), [*odometry[:9], ("/odom", POSE_TIMES_NS[9], nan_odometry)]],
        "one clock": [make_camera_stream(), make_odometry_stream(times_ns=POSE_TIMES_NS - 10**12)],
        "all zero": [make_stream("/front/image_raw", FRAME_TIMES_NS, lambda _: unstamped_image), odometry],
        "unreadable": [[("/front/compressed", START_NS, truncated_image)], odometry],
        "no camera images or scans. It holds:\n  /odom": [odometry],
    }
    for index, (cause, streams) in enumerate(streams_by_cause.items()):
        source = write_delayed_bag(tmp_path / f"{index}.bag", make_static_tf_stream(), *streams)
        with pytest.raises(InputError, match=cause):
            run_import(source, fov=60)
    assert {path.suffix for path in tmp_path.iterdir()} == {".bag"}


@pytest.mark.parametrize("name", ["drive.bag", "sqlite", "mcap"])
def test_import_rosbag_rejects_truncated_and_empty_bags(tmp_path, name):
    with pytest.raises(InputError, match="the bag is empty"):
        run_import(write_bag(tmp_path / f"empty_{name}", []))
    source = write_robot_bag(tmp_path / name, make_odometry_stream())
    file = find_storage_file(source)
    data = file.read_bytes()
    for fraction in (0.99, 0.6, 0.001, 0):
        file.write_bytes(data[: int(fraction * len(data))])
        for path in {source, file}:
            with pytest.raises(InputError, match=r"truncated|the bag is empty"):
                import_rosbag(path, tmp_path / "clip")
    assert not (tmp_path / "clip").exists()


@pytest.mark.parametrize("make_pose_stream", [make_odometry_stream, make_tf_odometry_stream])
def test_import_rosbag_is_independent_of_block_and_buffer_sizes(tmp_path, monkeypatch, make_pose_stream):
    source = write_robot_bag(tmp_path / "drive.bag", make_pose_stream(), make_sloped_imu_stream(), make_scan_stream())
    (expected,) = run_import(source, "expected").clips
    monkeypatch.setattr(trajectories, "BLOCK_ROWS", 7)
    monkeypatch.setattr(transforms, "_BUFFER_BYTES", 300)
    (actual,) = run_import(source).clips
    assert_close(actual.world_from_base, expected.world_from_base, rtol=0, atol=1e-6)
    assert_close(actual.scan(9), expected.scan(9))


@pytest.fixture
def lidar_bag(tmp_path):
    """A bag with a camera, odometry and scans, recorded without delay."""
    messages = merge_streams(make_camera_stream(), make_static_tf_stream(), make_odometry_stream(), make_scan_stream())
    return write_bag(tmp_path / "drive.bag", messages)


def test_label_frame_numbers_include_dropped_images(lidar_bag, tmp_path):
    (tmp_path / "labels.csv").write_text("frame,class,x,y,z,length,width,height,yaw\n4,post,3,2,1,1,1,1,0")
    coco = {
        "images": [{"id": 1, "file_name": "frame_000004.png"}],
        "categories": [{"id": 1, "name": "post"}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [2, 2, 9, 9]}],
    }
    (tmp_path / "boxes.json").write_text(json.dumps(coco))
    (clip,) = run_import(lidar_bag, labels=tmp_path / "labels.csv", boxes=tmp_path / "boxes.json", fps=5).clips
    assert [[box.centre_m for box in boxes] for boxes in clip.labels] == [[], [], [(3, 2, 1)], [], [], []]
    assert [boxes is not None for boxes in clip.boxes_2d] == [index == 2 for index in range(6)]


def test_labels_in_the_lidar_frame_move_with_their_scans(lidar_bag, tmp_path):
    world_from_lidar = compute_true_pose(FRAME_TIMES_NS[4] + SCAN_DELAY_NS) @ BASE_FROM_LIDAR
    centre = transform_points(invert_pose(world_from_lidar), LANDMARK)[0].tolist()
    vectors = {"position": centre, "scale": [1, 1, 1], "rotation": [0, 0, 0]}
    box = {name: dict(zip("xyz", vector, strict=True)) for name, vector in vectors.items()}
    directory = tmp_path / "label"
    directory.mkdir()
    (directory / "000004.json").write_text(json.dumps([{"obj_type": "post", "obj_id": 1, "psr": box}]))
    (labelled_on_import,) = run_import(lidar_bag, "on import", labels=directory).clips
    (directory / "000004.json").rename(directory / f"{FRAME_TIMES_NS[4]}.json")
    labelled_later = add_labels(run_import(lidar_bag, "later").clips[0], directory)
    for clip in (labelled_on_import, labelled_later):
        assert_close(clip.labels[4][0].centre_m, clip.scan(4)[0, :3], atol=1e-3)


def test_import_rosbag_does_not_undistort_rectified_images(tmp_path):
    images = [("/front/image_rect", time_ns, image) for _, time_ns, image in make_camera_stream(has_info=False)]
    calibration_path = tmp_path / "raw.yaml"
    calibration_path.write_text(f"K: {INTRINSICS.tolist()}\nD: [-0.2, 0, 0, 0, 0]")
    source = write_delayed_bag(tmp_path / "drive.bag", images, make_static_tf_stream(), make_odometry_stream())
    with pytest.raises(InputError, match="rectified already"):
        run_import(source, calibration=calibration_path)
    assert run_import(source, calibration=calibration_path, rectified=False).clips[0].cameras[0].is_distorted
