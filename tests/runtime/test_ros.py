"""The node, through the ROS 2 transport and a mock rclpy, and the recordings that `predict` writes."""

import sys
from collections import Counter, defaultdict
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import cv2
import numpy as np
import pytest
from rosbags.highlevel import AnyReader

import hyperframes_jax as hf
from hyperframes_jax.cli.main import main
from hyperframes_jax.clips.importers.bags.reader import get_stamp_ns
from hyperframes_jax.datatypes.hyperframe import get_frame_path
from hyperframes_jax.geometry.poses import (
    BASE_FROM_OPTICAL,
    invert_pose,
    make_camera_mounting,
    make_planar_pose,
    make_pose,
)
from hyperframes_jax.models.loading import SavedModel
from hyperframes_jax.planning.maps import occupancy_grid
from hyperframes_jax.planning.robot import ROBOTS
from hyperframes_jax.runtime.ros.messages import (
    CODEBOOK_TOPIC,
    COST_MAP_TOPIC,
    GOAL_TOPIC,
    PATH_TOPIC,
    STATUS_TOPIC,
    TOKENS_TOPIC,
    MessageCodec,
    OutgoingMessage,
    make_tokens_message,
)
from hyperframes_jax.runtime.ros.node import ForecasterNode, parse_pose_message
from hyperframes_jax.runtime.ros.options import NodeOptions
from hyperframes_jax.runtime.ros.processing import FrameProcessor
from hyperframes_jax.runtime.ros.transports import Ros2Transport
from tests.support import bag_writing, synthetic
from tests.support.streaming import step_frames

pytestmark = pytest.mark.slow

CODEC = MessageCodec(2)
CAMERA = synthetic.make_camera()
FRAMES = list(synthetic.make_frames(14, CAMERA))
LETHAL_COST = 100


def make_vertical_offset(height_m):
    return make_pose(np.eye(3), (0, 0, height_m))


class MockRobot:
    """A mock of rclpy's node, which also publishes the robot's messages and records those of the node under test."""

    rclpy: mock.Mock
    frame_processor: FrameProcessor
    node: ForecasterNode

    def __init__(self):
        self.subscriptions = {}
        self.received = defaultdict(list)
        self.time_s = 0.0

    def create_subscription(self, message_type, topic, callback, qos_profile, *, raw):
        assert raw
        self.subscriptions[topic] = message_type, callback

    def create_publisher(self, message_type, topic, qos_profile):
        def record_message(data):
            self.received[topic].append(CODEC.decode_message(data, message_type))

        return SimpleNamespace(publish=record_message)

    def send_message(self, topic, message):
        message_type, callback = self.subscriptions[topic]
        assert message_type == message[0]
        callback(CODEC.encode_message(OutgoingMessage(*message)))

    def send_image(self, frame):
        self.send_message("/camera/image_raw", bag_writing.make_image(frame.timestamp_ns, "optical", frame.images[0]))

    def send_odometry(self, frame, child_frame="base_footprint", base_from_child=None):
        pose = frame.world_from_base if base_from_child is None else frame.world_from_base @ base_from_child
        self.send_message("/odom", bag_writing.make_odometry(frame.timestamp_ns, pose, child_frame))

    def process_frames(self, frames):
        for frame in frames:
            self.send_odometry(frame)
            self.send_image(frame)
            assert self.node.process_image()

    def get_last_message(self, topic=COST_MAP_TOPIC):
        return self.received[topic][-1]

    def is_map_blocked(self, topic=COST_MAP_TOPIC):
        return (self.get_last_message(topic).data == LETHAL_COST).all()

    @property
    def status(self):
        return self.get_last_message(STATUS_TOPIC).data

    @property
    def forecaster(self):
        return self.frame_processor._forecaster


@pytest.fixture
def start_robot(tiny, tiny_run, monkeypatch):
    def create_robot(transforms=(("base_footprint", "optical", CAMERA.base_from_camera),), **node_options):
        options = NodeOptions(**node_options)
        robot = MockRobot()
        robot.rclpy = mock.Mock(create_node=lambda name: robot)
        for name in ("rclpy", "rclpy.qos", "rclpy.signals"):
            monkeypatch.setitem(sys.modules, name, robot.rclpy)
        monkeypatch.setitem(sys.modules, "rosidl_runtime_py.utilities", SimpleNamespace(get_message=str))
        robot.frame_processor = FrameProcessor(options, SavedModel.load(tiny_run), tiny.encoder)
        robot.node = ForecasterNode(Ros2Transport("hyperframes"), robot.frame_processor, options, lambda: robot.time_s)
        robot.send_message("/tf_static", bag_writing.make_tf(0, *transforms))
        if not options.calibration:
            camera_info = bag_writing.make_camera_info(0, "optical", (96, 48), CAMERA.intrinsics, d=CAMERA.distortion)
            robot.send_message("/camera/camera_info", camera_info)
        return robot

    return create_robot


def test_node_publishes_same_results_as_library(start_robot, tiny, tiny_run):
    robot = start_robot()
    robot.process_frames(FRAMES[:11])
    forecaster = hf.Forecaster.load(tiny_run, CAMERA, encoder=tiny.encoder)
    costs = hf.cost_map(step_frames(forecaster, FRAMES[:11])[-1], ROBOTS["rover"])
    for topic, time_s in ((COST_MAP_TOPIC, 0), ("/hyperframes/future/ms_250", 0.25)):
        actual = robot.get_last_message(topic)
        expected = occupancy_grid(costs, time_s)
        assert (get_stamp_ns(actual), actual.header.frame_id) == (FRAMES[10].timestamp_ns, "odom")
        assert actual.info.width == expected.width
        assert actual.info.origin.position.y == pytest.approx(expected.position[1])
        np.testing.assert_array_equal(actual.data, expected.data)
    assert robot.status.startswith("ready")
    assert len(robot.get_last_message(PATH_TOPIC).poses) == 57
    np.testing.assert_array_equal(robot.get_last_message(CODEBOOK_TOPIC).data, forecaster.codebook_m.ravel())


def test_node_processes_newest_image_with_pose_and_drops_late_images(start_robot):
    robot = start_robot()
    for frame in FRAMES[:5]:
        robot.send_image(frame)
    assert not robot.node.process_image()
    for frame in (FRAMES[0], FRAMES[1], replace(FRAMES[3], timestamp_ns=FRAMES[3].timestamp_ns + 50_000_000)):
        robot.send_odometry(frame)
    assert robot.node.process_image()
    assert not robot.node.process_image()
    robot.send_image(FRAMES[1])
    robot.node.process_image()
    robot.send_odometry(FRAMES[4])
    robot.node.process_image()
    timestamps_ns = [get_stamp_ns(grid) for grid in robot.received[COST_MAP_TOPIC]]
    assert timestamps_ns == [frame.timestamp_ns for frame in FRAMES[3:5]]


def test_watchdog_blocks_every_layer_until_frames_resume(start_robot):
    robot = start_robot(caution=0.2)  # The untrained model gives every cell a risk of about 0.5.
    assert robot.node.check_watchdog()
    assert robot.status == "blocked: no new image on /camera/image_raw"
    robot.process_frames(FRAMES[:2])
    robot.time_s = 0.49
    assert not robot.node.check_watchdog()

    robot.send_image(FRAMES[2])
    robot.time_s = 0.5
    assert robot.node.check_watchdog()
    assert not robot.node.check_watchdog()
    assert robot.status == "blocked: /odom does not cover the images' times"
    layer_topics = [topic for topic in robot.received if "future" in topic or topic == COST_MAP_TOPIC]
    assert len(layer_topics) == 9
    assert all(robot.is_map_blocked(topic) for topic in layer_topics)
    assert not robot.get_last_message(PATH_TOPIC).poses
    assert not robot.get_last_message(TOKENS_TOPIC).width

    robot.time_s = 0.6
    robot.send_odometry(FRAMES[2])
    robot.time_s = 1.1
    assert robot.node.process_image()
    assert robot.status == "blocked: the forecast is stale"
    robot.process_frames(FRAMES[3:4])
    assert robot.status.startswith("warming up")
    assert (robot.get_last_message().data < LETHAL_COST).any()


def test_node_reports_faults_and_invalid_messages_and_recovers(start_robot):
    robot = start_robot()

    def assert_watchdog_reports(expected_text):
        robot.time_s += 1
        assert robot.node.check_watchdog()
        assert expected_text in robot.status

    robot.process_frames([FRAMES[0], replace(FRAMES[1], images=FRAMES[0].images)])
    assert robot.status.startswith("blocked: the image stays the same")
    assert robot.is_map_blocked()

    message_type, odometry_fields = bag_writing.make_odometry(FRAMES[2].timestamp_ns, np.eye(4))
    odometry_fields["pose"]["pose"]["position"]["x"] = np.nan
    robot.send_message("/odom", (message_type, odometry_fields))
    assert_watchdog_reports("a pose is NaN")

    _, receive_odometry = robot.subscriptions["/odom"]
    receive_odometry(b"\0\1\0\0cut")
    assert_watchdog_reports("is not a nav_msgs/msg/Odometry")

    robot.process_frames([replace(FRAMES[2], images=[FRAMES[2].images[0][:40]])])
    assert_watchdog_reports("calibrates 96x48")

    robot.process_frames(FRAMES[3:4])
    assert robot.status.startswith("warming up")


def test_node_resets_after_clock_restart(start_robot):
    robot = start_robot()
    robot.process_frames([FRAMES[13], FRAMES[0]])
    assert get_stamp_ns(robot.get_last_message()) == FRAMES[0].timestamp_ns
    assert robot.status.startswith("warming up")


@pytest.mark.parametrize(
    ("transforms", "node_options", "child_height_m"),
    [
        (
            # A driver that publishes the camera's link, whose x axis points forward.
            [
                ("base_footprint", "base_link", make_vertical_offset(0.3)),
                ("base_link", "link", make_vertical_offset(0.9)),
                ("link", "optical", BASE_FROM_OPTICAL),
            ],
            {},
            0.3,
        ),
        ([("base_link", "optical", make_camera_mounting(0.9))], {"camera_height": 1.2}, 0.3),
        ([("base_link", "optical", make_camera_mounting(1.2))], {"base_frame": "base_link"}, 0),
        ([], {"camera_height": 1.2}, 0),
        ([], {"calibration": "clip.json"}, 0),
    ],
)
def test_node_mounts_camera_from_tf_file_or_height(start_robot, tiny, transforms, node_options, child_height_m):
    if "calibration" in node_options:
        node_options = {"calibration": tiny.clip.path / "clip.json"}
    robot = start_robot(transforms, **node_options)
    robot.send_odometry(FRAMES[0], "base_link", make_vertical_offset(child_height_m))
    robot.send_image(FRAMES[0])
    robot.node.process_image()
    hyperframe = robot.forecaster._latest_hyperframe
    np.testing.assert_allclose(hyperframe.base_from_camera[0], CAMERA.base_from_camera, atol=1e-9)
    np.testing.assert_allclose(hyperframe.world_from_base, FRAMES[0].world_from_base, rtol=0, atol=1e-6)


def test_node_rejects_camera_of_unknown_height(start_robot):
    robot = start_robot([("base_link", "optical", make_camera_mounting(0.9))])
    robot.process_frames(FRAMES[:1])
    assert robot.node.check_watchdog()
    assert "--camera-height" in robot.status


def test_node_applies_late_camera_transform_and_ignores_unrelated_transform(start_robot):
    robot = start_robot([], camera_height=1.2)
    robot.process_frames(FRAMES[:1])
    pitched_mounting = make_camera_mounting(1.2, 0.2)
    robot.send_message("/tf", bag_writing.make_tf(0, ("base_footprint", "optical", pitched_mounting)))
    robot.process_frames(FRAMES[1:2])
    forecaster = robot.forecaster
    np.testing.assert_allclose(forecaster.cameras[0].base_from_camera, pitched_mounting, atol=1e-9)
    robot.send_message("/tf", bag_writing.make_tf(0, ("optical", "marker", make_vertical_offset(3))))
    robot.process_frames(FRAMES[2:3])
    assert robot.forecaster is forecaster


def test_node_accepts_grey_compressed_image_and_only_goals_in_odometry_frame(start_robot):
    image_topic = "/camera/image_raw/compressed"
    robot = start_robot(image=image_topic)
    robot.send_odometry(FRAMES[0])
    png = cv2.imencode(".png", FRAMES[0].images[0][..., 0])[1].tobytes()
    robot.send_message(image_topic, bag_writing.make_compressed_image(FRAMES[0].timestamp_ns, "optical", png, "png"))
    robot.send_message(GOAL_TOPIC, bag_writing.make_pose_stamped(0, FRAMES[0].world_from_base))
    robot.send_message(GOAL_TOPIC, bag_writing.make_pose_stamped(0, np.eye(4), "map"))
    assert robot.node.process_image()
    assert robot.status == "warming up: the goal is reached"


def test_node_applies_kalibr_time_shift(start_robot, tmp_path):
    (fx, _, cx), (_, fy, cy), _ = CAMERA.intrinsics
    (tmp_path / "camchain.yaml").write_text(
        f"cam0:\n  camera_model: pinhole\n  intrinsics: [{fx}, {fy}, {cx}, {cy}]\n  resolution: [96, 48]\n"
        "  distortion_model: radtan\n  distortion_coeffs: [0, 0, 0, 0]\n  timeshift_cam_imu: -0.04\n"
    )
    robot = start_robot(calibration=tmp_path / "camchain.yaml")
    robot.send_odometry(FRAMES[0])
    robot.send_odometry(FRAMES[1])
    robot.send_image(replace(FRAMES[1], timestamp_ns=FRAMES[1].timestamp_ns + 40_000_000))
    assert robot.node.process_image()
    assert get_stamp_ns(robot.get_last_message()) == FRAMES[1].timestamp_ns
    pose = robot.forecaster._latest_hyperframe.world_from_base
    np.testing.assert_allclose(pose, FRAMES[1].world_from_base, rtol=0, atol=1e-6)


def test_node_publishes_path_in_z_down_world_with_configured_caution(start_robot):
    robot = start_robot(caution=2.5)
    pose = np.diag([1.0, -1, -1, 1]) @ make_planar_pose(3, 4, 0.5)
    with mock.patch("hyperframes_jax.runtime.ros.processing.cost_map", wraps=hf.cost_map) as cost_map:
        robot.process_frames([replace(FRAMES[0], world_from_base=pose)])
    assert cost_map.call_args.kwargs["caution"] == 2.5
    np.testing.assert_allclose(parse_pose_message(robot.get_last_message(PATH_TOPIC).poses[0].pose), pose, atol=1e-6)


@pytest.mark.parametrize(
    ("pose", "child_frame", "message"),
    [
        (invert_pose(BASE_FROM_OPTICAL), "base_footprint", "in a z-up frame"),
        (np.eye(4), "base_link_frd", "does not have z up"),
    ],
)
def test_node_blocks_map_if_odometry_axes_are_unusable(start_robot, pose, child_frame, message):
    robot = start_robot()
    robot.send_odometry(replace(FRAMES[0], world_from_base=pose), child_frame)
    robot.send_image(FRAMES[0])
    robot.node.process_image()
    assert robot.node.check_watchdog()
    assert message in robot.status
    assert robot.is_map_blocked()


def test_make_tokens_message_transforms_position_and_displacement(start_robot):
    robot = start_robot()
    robot.process_frames(FRAMES[:1])
    hyperframe = robot.forecaster._latest_hyperframe
    token = np.full(hyperframe.token.shape, -1)
    token[6, 3] = 7
    displacement_m = np.zeros_like(hyperframe.displacement_m)
    displacement_m[4, 6, 3] = (2, 0)
    hyperframe = replace(hyperframe, token=token, displacement_m=displacement_m, height_m=0 * hyperframe.height_m)
    cloud = make_tokens_message(hyperframe, "rotated", make_planar_pose(0, 0, np.pi / 2)).values
    point_dtype = [(field["name"], "i4" if field["datatype"] == 5 else "f4") for field in cloud["fields"]]
    (point,) = cloud["data"].view(point_dtype)
    np.testing.assert_allclose(point[["x", "y", "token", "dx", "dy"]].tolist(), (2.25, 1.25, 7, 0, 2), atol=1e-6)


def test_failed_task_stops_node_with_blocked_map(start_robot):
    robot = start_robot()
    robot.send_odometry(FRAMES[0])
    robot.send_image(FRAMES[0])
    with mock.patch.object(FrameProcessor, "forecast_image", side_effect=MemoryError), pytest.raises(MemoryError):
        robot.node.run()
    assert robot.status == "blocked: the node has stopped"
    assert robot.rclpy.try_shutdown.called


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--timeout", "9"], "--timeout"),
        (["--caution", "0"], "--caution"),
        (["--robot", "absent.yaml"], "absent.yaml"),
        (["--ros", "2"], "needs rclpy"),
    ],
)
def test_ros_command_rejects_invalid_options(options, message, tiny_run, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setitem(sys.modules, "rclpy", None)
    assert main(["ros", "--model", str(tiny_run), "--ros", "2", *options]) == 2
    assert message in capsys.readouterr().err


def test_predict_writes_importable_bag_and_rerun_recording(tiny, tiny_run, tmp_path):
    rerun = pytest.importorskip("rerun")
    output_directory = tmp_path / "out"
    options = ["--model", str(tiny_run), "--out", str(output_directory), "--mcap", "--rerun"]
    assert main(["predict", str(tiny.clip.path), *options]) == 0
    with AnyReader([output_directory / "forecast"]) as bag:
        connections = [connection for connection in bag.connections if connection.topic == COST_MAP_TOPIC]
        grids = [bag.deserialize(data, connection.msgtype) for connection, _, data in bag.messages(connections)]
    first_hyperframe = replace(hf.Hyperframe.load(get_frame_path(output_directory, 0)), world_from_base=np.eye(4))
    np.testing.assert_array_equal(grids[0].data, occupancy_grid(hf.cost_map(first_hyperframe)).data)
    assert len(grids) == len(tiny.clip)

    hf.import_rosbag(
        output_directory / "forecast" / "forecast.mcap", tmp_path / "imported", hf.BagOptions(smooth=False)
    )
    imported_clip = hf.Clip.open(tmp_path / "imported")
    poses = tiny.clip.world_from_base
    np.testing.assert_array_equal(imported_clip.timestamps_ns, tiny.clip.timestamps_ns)
    np.testing.assert_allclose(imported_clip.world_from_base, invert_pose(poses[0]) @ poses, atol=1e-5)
    np.testing.assert_allclose(imported_clip.cameras[0].base_from_camera, CAMERA.base_from_camera, atol=1e-6)

    row_counts = Counter()
    for chunk in rerun.chunk.RrdReader(output_directory / "forecast.rrd").stream():
        row_counts[str(chunk.entity_path)] += chunk.num_rows
    for entity_path in ("/world/base", "/world/base/obstacle", "/world/base/trajectories"):
        assert row_counts[entity_path] == len(tiny.clip)
