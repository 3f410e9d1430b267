"""Read the topics and messages of a ROS 1 or ROS 2 bag with the `rosbags` library.

This module uses `rosbag1.Reader` and `rosbag2.Reader` directly. `rosbags.highlevel.AnyReader` wraps the same readers,
but rejects a bag if any message definition in it is malformed or has the wrong hash, even on a topic that is not read.
"""

import re
import struct
from collections import Counter
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.timestamps import SECOND_NS

Message = Any
"""An instance of a message class that `rosbags` generates."""
type _Reader = rosbag1.Reader | rosbag2.Reader

IMAGE_TYPES = ("sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage")
CAMERA_INFO_TYPES = ("sensor_msgs/msg/CameraInfo",)
ODOMETRY_TYPES = ("nav_msgs/msg/Odometry",)
POSE_TYPES = ("geometry_msgs/msg/PoseStamped", "geometry_msgs/msg/PoseWithCovarianceStamped")
TF_TYPES = ("tf2_msgs/msg/TFMessage", "tf/msg/tfMessage")
IMU_TYPES = ("sensor_msgs/msg/Imu",)
POINT_CLOUD_TYPES = ("sensor_msgs/msg/PointCloud2",)

_BAG_SUFFIXES = (".bag", ".db3", ".mcap")
_PART_NAME_PATTERN = re.compile(r"(?P<prefix>.*?)(?:\d{4}(?:-\d\d){5})?_(?P<index>\d+)(?P<suffix>\.\w+)")
"""A recorder names the parts of a split bag NAME_0, NAME_1 and so on, optionally with a date after NAME."""
_REPAIR_COMMANDS = {".bag": "rosbag reindex", ".mcap": "mcap recover"}
_MAX_CAUSE_CHARACTERS = 300
_SQLITE_MIN_PAGE_BYTES = 512

_NUMERIC_LAYOUTS = {
    "nav_msgs/msg/Odometry": (2, "7d624x"),
    "geometry_msgs/msg/PoseStamped": (1, "7d"),
    "geometry_msgs/msg/PoseWithCovarianceStamped": (1, "7d288x"),
    "sensor_msgs/msg/Imu": (1, "5d64x3d72x3d72x"),
}
"""For each message type, the number of strings after the stamp, and the `struct` format of the remaining fields."""
_MAX_PADDING_BYTES = 7


class Bag:
    """An open bag. Messages are decoded with the standard definitions, since the bag's may be absent or malformed."""

    def __init__(self, path: Path, readers: Sequence[_Reader]) -> None:
        self.path = path
        self._readers = readers
        self.message_types: dict[str, str] = {}
        self.message_counts: Counter[str] = Counter()
        for reader in readers:
            for connection in reader.connections:
                if connection.msgcount:
                    self.message_types[connection.topic] = connection.msgtype
                    self.message_counts[connection.topic] += connection.msgcount
        if not self.message_types:
            raise InputError(f"{path}: the bag is empty: it holds no messages")

        self._is_ros1 = isinstance(readers[0], rosbag1.Reader)
        if self._is_ros1:
            typestore = get_typestore(Stores.ROS1_NOETIC)
            for message_type in set(TF_TYPES) - set(typestore.types):
                typestore.register(get_types_from_msg("geometry_msgs/TransformStamped[] transforms", message_type))
            self._deserialize = typestore.deserialize_ros1
        else:
            self._deserialize = get_typestore(Stores.LATEST).deserialize_cdr

    def list_topics(self, message_types: Collection[str]) -> list[str]:
        """Return the sorted names of the non-empty topics that have one of `message_types`."""
        return sorted(topic for topic, message_type in self.message_types.items() if message_type in message_types)

    def read_messages(
        self, topics: Collection[str], numeric_topics: Collection[str | None] = ()
    ) -> Iterator[tuple[str, Message]]:
        """Yield the topic and the content of each message on `topics`, in order of recording.

        On `numeric_topics`, the content is the result of `unpack_numeric_message`.
        """
        for reader in self._readers:
            connections = [connection for connection in reader.connections if connection.topic in topics]
            if not connections:
                continue
            with _wrap_read_errors(self.path):
                for connection, _, data in reader.messages(connections):
                    if connection.topic in numeric_topics:
                        yield connection.topic, unpack_numeric_message(data, connection.msgtype, self._is_ros1)
                    else:
                        yield connection.topic, self._deserialize(data, connection.msgtype)

    def read_first_message(self, topic: str) -> Message:
        """Return the first message that was recorded on `topic`."""
        for _, message in self.read_messages([topic]):
            return message
        raise InputError(
            f"{self.path}: is truncated: it lists {self.message_counts[topic]} messages on {topic}, but has none"
        )


@contextmanager
def open_bag(path: Path) -> Generator[Bag]:
    """Open a .bag, .db3 or .mcap file, a ROS 2 bag directory, or a directory of the parts of a split bag."""
    with ExitStack() as stack:
        readers: list[_Reader] = []
        for part in _list_bag_parts(path):
            with _wrap_read_errors(part):
                if part.suffix.lower() == ".bag":
                    readers.append(stack.enter_context(rosbag1.Reader(part)))
                else:
                    reader = stack.enter_context(rosbag2.Reader(part))
                    _check_sqlite_pages(part)
                    _enable_unindexed_mcap(reader)
                    readers.append(reader)
        yield Bag(path, readers)


def get_stamp_ns(message: Message) -> int:
    """Return the header's timestamp. It is the time of measurement, which precedes the time of recording."""
    stamp = message.header.stamp
    return stamp.sec * SECOND_NS + stamp.nanosec


def get_frame_id(message: Message) -> str:
    """Return the header's tf frame, without ROS 1's leading slash."""
    return message.header.frame_id.lstrip("/")


def unpack_numeric_message(data: bytes | memoryview, message_type: str, is_ros1: bool) -> tuple[int, tuple[float, ...]]:
    """Unpack the timestamp and the floats of a serialised pose or IMU message. Raises `ValueError`.

    These are most of a bag's messages, and deserialising them into objects is slow. A pose gives its position and
    quaternion. An IMU sample gives its quaternion, the first entry of that quaternion's covariance, its angular
    velocity and its linear acceleration.

    ROS 1 packs the fields after a 4-byte sequence number. CDR, which ROS 2 uses, starts with 4 bytes that give the byte
    order, and from there aligns each number to its size.
    """
    string_count, float_format = _NUMERIC_LAYOUTS[message_type]
    byte_order = "<" if is_ros1 or data[1] else ">"
    seconds, nanoseconds = struct.unpack_from(byte_order + "iI", data, 4)
    offset = 12
    for _ in range(string_count):
        if not is_ros1:
            offset += -offset % 4
        offset += 4 + struct.unpack_from(byte_order + "I", data, offset)[0]
    if not is_ros1:
        offset += (4 - offset) % 8
    float_format = byte_order + float_format
    if not 0 <= len(data) - offset - struct.calcsize(float_format) <= _MAX_PADDING_BYTES:
        raise ValueError(f"a message of {len(data)} bytes is not as long as a {message_type}")
    return seconds * SECOND_NS + nanoseconds, struct.unpack_from(float_format, data, offset)


def _list_bag_parts(path: Path) -> list[Path]:
    """Return the files or the ROS 2 bag directory that make up the recording at `path`, in order."""
    if not path.exists():
        raise InputError(f"{path}: no such file or directory")
    if path.name == "metadata.yaml":
        return [path.parent]
    if (path / "metadata.yaml").exists():
        return [path]
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    parts = [file for file in files if file.suffix.lower() in _BAG_SUFFIXES and not file.name.startswith(".")]
    if not parts:
        raise InputError(f"{path}: not a bag: give a .bag, .db3 or .mcap file, or a ROS 2 bag's directory")
    if len(parts) == 1:
        return parts

    parts_by_index = {}
    recording_names = set()
    for part in parts:
        if match := _PART_NAME_PATTERN.fullmatch(part.name):
            parts_by_index[int(match["index"])] = part
            recording_names.add(match.group("prefix", "suffix"))
    if len(parts_by_index) < len(parts) or len(recording_names) > 1:
        raise InputError(f"{path}: holds several bags; give one of {', '.join(part.name for part in parts)}")
    return [parts_by_index[index] for index in sorted(parts_by_index)]


def _check_sqlite_pages(part: Path) -> None:
    """Raise `ValueError` if a .db3 file of `part` ends inside a page. SQLite would read the missing bytes as zeros."""
    files = part.glob("*.db3") if part.is_dir() else [part]
    for database in files:
        if database.suffix != ".db3":
            continue
        with database.open("rb") as file:
            page_bytes = max(int.from_bytes(file.read(18)[16:]), _SQLITE_MIN_PAGE_BYTES)
        if database.stat().st_size % page_bytes:
            raise ValueError(f"{database.name} ends inside a page")


def _enable_unindexed_mcap(reader: rosbag2.Reader) -> None:
    """Make `reader` scan sequentially any MCAP file that lacks message indexes, which the format allows.

    Otherwise `rosbags` skips chunks that have no message index, and rejects unchunked files whose recording times
    decrease. It has no option for this, so the attributes below are undocumented, and are used only if they exist.
    """
    top_level_storage = getattr(reader, "storage", None)
    storage: Any
    for storage in getattr(top_level_storage, "storages", [top_level_storage]):
        chunks = getattr(storage, "chunks", [])
        is_indexed = bool(chunks) and all(getattr(chunk, "channel_count", True) for chunk in chunks)
        if not is_indexed and hasattr(storage, "messages_scan"):
            storage.messages = storage.messages_scan


@contextmanager
def _wrap_read_errors(path: Path) -> Generator[None]:
    """Convert any exception to `InputError`. Corrupt bytes raise many types in `rosbags`, SQLite and decompressors."""
    try:
        yield
    except Exception as error:
        if path.is_file() and not path.stat().st_size:
            raise InputError(f"{path}: the bag is empty: the file has no bytes") from error
        cause = " ".join(str(error).split())[:_MAX_CAUSE_CHARACTERS].rstrip(".") or type(error).__name__
        command = _REPAIR_COMMANDS.get(path.suffix.lower(), "ros2 bag reindex")
        raise InputError(
            f"{path}: unreadable bag, perhaps truncated ({cause}). If recording was interrupted, try `{command}`"
        ) from error
