"""Reading bags with unusual indexes or message definitions, and unpacking numeric messages."""

import sqlite3
import struct
from contextlib import closing

import numpy as np
import pytest
from rosbags import rosbag1
from scipy.spatial.transform import Rotation

from hyperframes_jax.clips.importers.bags.reader import get_stamp_ns, open_bag, unpack_numeric_message
from hyperframes_jax.geometry.poses import make_planar_pose
from hyperframes_jax.runtime.ros.messages import build_message
from tests.support.bag_writing import (
    ROS1_TYPESTORE,
    ROS2_TYPESTORE,
    make_imu,
    make_odometry,
    make_pose_stamped,
    write_bag,
)

MCAP_SUMMARY_START = slice(-28, -20)
"""The footer's field for the offset of the summary section."""
MCAP_CHUNK_INDEX_OPCODE = 0x08


def write_odometry_bag(path, times_ns):
    return write_bag(path, [("/odom", time_ns, make_odometry(time_ns, np.eye(4))) for time_ns in times_ns])


def read_odometry_times(path):
    with open_bag(path) as bag:
        return [get_stamp_ns(message) for _, message in bag.read_messages(["/odom"])]


def remove_mcap_summary(data):
    data[MCAP_SUMMARY_START] = bytes(8)


def remove_mcap_message_indexes(data):
    """Empty the list of message indexes in the only chunk index record."""
    offset = int.from_bytes(data[MCAP_SUMMARY_START], "little")
    while True:
        opcode, record_bytes = struct.unpack_from("<BQ", data, offset)
        if opcode == MCAP_CHUNK_INDEX_OPCODE:
            break
        offset += 9 + record_bytes
    list_offset = offset + 9 + 32
    (list_bytes,) = struct.unpack_from("<I", data, list_offset)
    data[list_offset : list_offset + 4 + list_bytes + 8] = bytes(4 + 8)
    struct.pack_into("<Q", data, offset + 1, record_bytes - list_bytes)


@pytest.mark.parametrize("remove_index", [remove_mcap_summary, remove_mcap_message_indexes])
def test_open_bag_reads_mcap_without_indexes(tmp_path, remove_index):
    times_ns = [10, 30, 20, 40]
    directory = write_odometry_bag(tmp_path / "mcap", times_ns)
    (file,) = directory.glob("*.mcap")
    data = bytearray(file.read_bytes())
    remove_index(data)
    file.write_bytes(data)
    for path in (directory, file):
        assert sorted(read_odometry_times(path)) == sorted(times_ns)


def test_open_bag_reads_sqlite_without_message_definitions(tmp_path):
    directory = write_odometry_bag(tmp_path / "sqlite", [10, 20])
    (file,) = directory.glob("*.db3")
    with closing(sqlite3.connect(file)) as database, database:
        database.execute("DELETE FROM message_definitions")
    for path in (directory, file):
        assert read_odometry_times(path) == [10, 20]


def test_open_bag_ignores_malformed_message_definitions(tmp_path):
    message_type, values = make_odometry(10, np.eye(4))
    data = ROS1_TYPESTORE.serialize_ros1(build_message(ROS1_TYPESTORE, message_type, values), message_type)
    with rosbag1.Writer(tmp_path / "drive.bag") as writer:
        connection = writer.add_connection("/odom", message_type, msgdef="not a [definition", md5sum="0" * 32)
        writer.write(connection, 10, data)
    assert read_odometry_times(tmp_path / "drive.bag") == [10]


@pytest.mark.parametrize("encoding", ["ros1", "little", "big"])
def test_unpack_numeric_message_matches_the_library(encoding):
    time_ns = 1_700_000_000_123_456_789
    pose = make_planar_pose(1, 2, 0.3)
    quaternion = Rotation.from_matrix(pose[:3, :3]).as_quat().tolist()
    pose_row = (1, 2, 0, *quaternion)
    is_ros1 = encoding == "ros1"
    typestore = ROS1_TYPESTORE if is_ros1 else ROS2_TYPESTORE
    for frame_length in range(9):
        frame = "a" * frame_length
        _, stamped_values = make_pose_stamped(time_ns, pose, frame)
        cases = [
            (*make_odometry(time_ns, pose, frame), pose_row),
            (*make_pose_stamped(time_ns, pose, frame), pose_row),
            ("geometry_msgs/msg/PoseWithCovarianceStamped", {**stamped_values, "pose": stamped_values}, pose_row),
            (*make_imu(time_ns, frame, pose, (1, 2, 3), (4, 5, 6)), (*quaternion, 0, 1, 2, 3, 4, 5, 6)),
        ]
        for message_type, values, expected in cases:
            message = build_message(typestore, message_type, values)
            if is_ros1:
                data = typestore.serialize_ros1(message, message_type)
            else:
                data = typestore.serialize_cdr(message, message_type, little_endian=encoding == "little")
            assert unpack_numeric_message(data, message_type, is_ros1) == (time_ns, expected)
            with pytest.raises(ValueError, match="not as long"):
                unpack_numeric_message(data[:-8], message_type, is_ros1)
