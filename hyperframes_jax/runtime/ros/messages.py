"""Convert hyperframes, cost maps and plans to ROS messages, serialise them, and record them in a ROS 2 bag."""

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from jaxtyping import Float
from rosbags.interfaces import Nodetype
from rosbags.rosbag2 import StoragePlugin, Writer
from rosbags.serde import SerdeError
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from rosbags.typesys.store import Typestore
from scipy.spatial.transform import Rotation

from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.clips.importers.bags.reader import (
    CAMERA_INFO_TYPES,
    IMAGE_TYPES,
    ODOMETRY_TYPES,
    POINT_CLOUD_TYPES,
    TF_TYPES,
    Message,
)
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.datatypes.hyperframe import Hyperframe, Status
from hyperframes_jax.geometry.camera import Camera, Image
from hyperframes_jax.geometry.poses import Pose, make_pose, transform_points
from hyperframes_jax.planning.costs import CostMap, cost_map
from hyperframes_jax.planning.inputs import has_vertical_z
from hyperframes_jax.planning.maps import occupancy_grid

COST_MAP_TOPIC = "/hyperframes/cost_map"
TOKENS_TOPIC = "/hyperframes/tokens"
CODEBOOK_TOPIC = "/hyperframes/codebook"
PATH_TOPIC = "/hyperframes/path"
STATUS_TOPIC = "/hyperframes/status"
GOAL_TOPIC = "/hyperframes/goal"
LIDAR_WINDOW_TOPIC = "/hyperframes/lidar_window"

BAG_WORLD_FRAME = "odom"
BAG_BASE_FRAME = "base_footprint"
BAG_VERSION = 8
"""The latest version that ROS 2 releases before Jazzy can read."""
MAX_TIMESTAMP_NS = 2**31 * 10**9

_STATUS_NAMES = {Status.WARMING_UP: "warming up", Status.READY: "ready", Status.STALE: "blocked"}
_POINT_FIELD_INT32 = 5
_POINT_FIELD_FLOAT32 = 7
_POINT_FIELD_BYTES = 4
_DISTORTION_COEFFICIENT_COUNTS = {"equidistant": 4, "plumb_bob": 5, "rational_polynomial": 8}
_NO_POSES = np.empty((0, 4, 4))

FieldValues = dict[str, Any]
"""The fields of a message, by their ROS 2 names. A nested message is a nested dictionary. Omitted fields are zero."""


class OutgoingMessage(NamedTuple):
    """A message to publish, for either version of ROS."""

    message_type: str
    values: FieldValues


TopicMessages = dict[str, OutgoingMessage]


class MessageCodec:
    """Serialises and deserialises the messages of ROS `version` 1 or 2."""

    def __init__(self, version: int) -> None:
        self.version = version
        self.store = get_typestore(Stores.ROS1_NOETIC if version == 1 else Stores.ROS2_HUMBLE)
        if TF_TYPES[0] not in self.store.types:
            self.store.register(get_types_from_msg("geometry_msgs/TransformStamped[] transforms", TF_TYPES[0]))

    def encode_message(self, message: OutgoingMessage) -> bytes:
        """Serialise `message`."""
        serialize = self.store.serialize_ros1 if self.version == 1 else self.store.serialize_cdr
        return bytes(serialize(build_message(self.store, *message), message.message_type))

    def decode_message(self, data: bytes, message_type: str) -> Message:
        """Deserialise `data`, or raise `ValueError` if it is not of `message_type`."""
        deserialize = self.store.deserialize_ros1 if self.version == 1 else self.store.deserialize_cdr
        try:
            return deserialize(data, message_type)
        except SerdeError as error:
            raise ValueError(f"a message is not a {message_type}") from error


def build_message(store: Typestore, message_type: str, values: FieldValues) -> Message:
    """Instantiate the class of `message_type` in `store` from `values`."""
    _constants, field_definitions = store.fielddefs[message_type]
    # ROS 1 has some upper-case field names, such as `K`, which are lower-case in ROS 2.
    fields = {
        name: _build_field(store, *definition, values.get(name.lower())) for name, definition in field_definitions
    }
    return store.types[message_type](**fields)


def _build_field(store: Typestore, node_type: Nodetype, type_info: Any, value: Any) -> Any:
    """Convert `value` to a nested message, a primitive or an array. None gives the zero value."""
    if node_type == Nodetype.NAME:
        return build_message(store, type_info, value or {})
    if node_type == Nodetype.BASE:
        zero_value = "" if type_info[0] == "string" else 0
        return zero_value if value is None else value
    (element_node_type, element_info), length = type_info
    if element_node_type == Nodetype.NAME:
        return [build_message(store, element_info, element) for element in value or ()]
    return np.ravel(np.zeros(length) if value is None else value).astype(element_info[0], copy=False)


def make_header(timestamp_ns: int, frame_id: str) -> FieldValues:
    """Return the fields of a `std_msgs/Header`."""
    seconds, nanoseconds = divmod(int(timestamp_ns), 10**9)
    return {"stamp": {"sec": seconds, "nanosec": nanoseconds}, "frame_id": frame_id}


def _to_vector_fields(components: Iterable[float]) -> FieldValues:
    """Return the fields of a point, a vector or a quaternion."""
    return dict(zip("xyzw", map(float, components), strict=False))


def _to_pose_fields(position: Iterable[float], quaternion: Iterable[float]) -> FieldValues:
    return {"position": _to_vector_fields(position), "orientation": _to_vector_fields(quaternion)}


def _to_quaternion(pose: Pose) -> np.ndarray:
    return Rotation.from_matrix(pose[..., :3, :3]).as_quat()


def make_cost_map_messages(costs: CostMap, world_frame: str) -> TopicMessages:
    """Return an `OccupancyGrid` for the present, and for each future layer on a topic named by its horizon.

    All have the image's timestamp. If the world's z axis is not vertical, no grid along its x and y axes is valid, so
    every cell is blocked.
    """
    if not has_vertical_z(costs.world_from_base):
        level_pose = make_pose(np.eye(3), costs.world_from_base[:3, 3])
        costs = replace(costs, cost=np.ones_like(costs.cost), world_from_base=level_pose)
    messages = {}
    for time_s in costs.times_s:
        grid = occupancy_grid(costs, time_s)
        header = make_header(grid.timestamp_ns, world_frame)
        info = {
            "map_load_time": header["stamp"],
            "resolution": grid.resolution,
            "width": grid.width,
            "height": grid.height,
            "origin": _to_pose_fields(grid.position, grid.orientation),
        }
        topic = f"/hyperframes/future/ms_{round(1000 * time_s)}" if time_s else COST_MAP_TOPIC
        messages[topic] = OutgoingMessage(
            "nav_msgs/msg/OccupancyGrid", {"header": header, "info": info, "data": grid.data}
        )
    return messages


def make_tokens_message(hyperframe: Hyperframe, frame_id: str, frame_from_base: Pose) -> OutgoingMessage:
    """Return a point for each moving cell, with its most likely token and its displacement over the next second."""
    assert hyperframe.token is not None
    assert hyperframe.top_probabilities is not None
    is_moving = hyperframe.token >= 0
    positions_m = np.c_[hyperframe.grid.centres()[is_moving], hyperframe.height_m[is_moving]]
    x, y, z = transform_points(frame_from_base, positions_m).T
    one_second_index = np.abs(hyperframe.horizons_s - 1).argmin()
    dx, dy, _ = frame_from_base[:3, :2] @ hyperframe.displacement_m[one_second_index][is_moving].T
    columns = {
        "x": x,
        "y": y,
        "z": z,
        "token": hyperframe.token[is_moving],
        "probability": hyperframe.top_probabilities[is_moving][:, 0],
        "occupancy": hyperframe.occupancy[0][is_moving],
        "dx": dx,
        "dy": dy,
    }
    return make_cloud_message(hyperframe.timestamp_ns, frame_id, columns)


def make_cloud_message(timestamp_ns: int, frame_id: str, columns: Mapping[str, np.ndarray]) -> OutgoingMessage:
    """Return a `PointCloud2` with an int32 field for each of the integer `columns`, and a float32 for each other."""
    record_dtype = []
    fields = []
    for index, (name, column) in enumerate(columns.items()):
        is_integer = column.dtype.kind == "i"
        record_dtype.append((name, "<i4" if is_integer else "<f4"))
        datatype = _POINT_FIELD_INT32 if is_integer else _POINT_FIELD_FLOAT32
        fields.append({"name": name, "offset": _POINT_FIELD_BYTES * index, "datatype": datatype, "count": 1})
    points = np.rec.fromarrays(list(columns.values()), record_dtype)
    values = {
        "header": make_header(timestamp_ns, frame_id),
        "height": 1,
        "width": len(points),
        "point_step": points.itemsize,
        "row_step": points.nbytes,
        "fields": fields,
        "data": np.frombuffer(points.tobytes(), np.uint8),
        "is_dense": True,
    }
    return OutgoingMessage(POINT_CLOUD_TYPES[0], values)


def make_path_message(
    timestamp_ns: int, world_frame: str, times_s: Iterable[float] = (), world_from_base: Pose = _NO_POSES
) -> OutgoingMessage:
    """Return a `Path` with a pose for each of `times_s`, stamped with the time at which the robot should reach it."""
    waypoints = zip(times_s, world_from_base[:, :3, 3], _to_quaternion(world_from_base), strict=True)
    poses = [
        {
            "header": make_header(timestamp_ns + round(time_s * 1e9), world_frame),
            "pose": _to_pose_fields(position, quaternion),
        }
        for time_s, position, quaternion in waypoints
    ]
    return OutgoingMessage("nav_msgs/msg/Path", {"header": make_header(timestamp_ns, world_frame), "poses": poses})


def make_codebook_message(trajectories_m: Float[np.ndarray, "codes steps 2"]) -> OutgoingMessage:
    """Return the trajectory of each token as a `Float32MultiArray`."""
    dimensions = [
        {"label": label, "size": trajectories_m.shape[axis], "stride": int(np.prod(trajectories_m.shape[axis:]))}
        for axis, label in enumerate(("token", "step", "xy"))
    ]
    return OutgoingMessage("std_msgs/msg/Float32MultiArray", {"layout": {"dim": dimensions}, "data": trajectories_m})


def make_status_message(status: Status, *reasons: object) -> OutgoingMessage:
    """Return the string `warming up`, `ready` or `blocked`, followed after a colon by the `reasons` that are truthy."""
    details = "; ".join(str(reason) for reason in reasons if reason)
    text = f"{_STATUS_NAMES[status]}: {details}" if details else _STATUS_NAMES[status]
    return OutgoingMessage("std_msgs/msg/String", {"data": text})


@contextmanager
def record_bag(
    bag_directory: Path, clip: Clip, codebook_m: Float[np.ndarray, "codes steps 2"]
) -> Generator[Callable[[Sequence[Image], Hyperframe], None]]:
    """Create an MCAP bag, and yield a function that records a frame's images and its hyperframe.

    The bag has the node's topics, and the images, odometry and tf from which they were computed.
    """
    if not 0 <= clip.timestamps_ns[0] <= clip.timestamps_ns[-1] < MAX_TIMESTAMP_NS:
        raise InputError(f"{clip.path}: ROS 2 has times from 1970 to 2038, and this clip's lie outside them")
    codec = MessageCodec(2)
    connections = {}
    with Writer(bag_directory, version=BAG_VERSION, storage_plugin=StoragePlugin.MCAP) as writer:

        def write_messages(timestamp_ns: int, messages: TopicMessages) -> None:
            for topic, message in messages.items():
                if topic not in connections:
                    connections[topic] = writer.add_connection(topic, message.message_type, typestore=codec.store)
                writer.write(connections[topic], timestamp_ns, codec.encode_message(message))

        def record_frame(images: Sequence[Image], hyperframe: Hyperframe) -> None:
            messages = {
                **_make_sensor_messages(clip.cameras, images, hyperframe.world_from_base, hyperframe.timestamp_ns),
                **make_cost_map_messages(cost_map(hyperframe), BAG_WORLD_FRAME),
                TOKENS_TOPIC: make_tokens_message(hyperframe, BAG_BASE_FRAME, np.eye(4)),
                STATUS_TOPIC: make_status_message(hyperframe.status),
            }
            write_messages(hyperframe.timestamp_ns, messages)

        write_messages(int(clip.timestamps_ns[0]), {CODEBOOK_TOPIC: make_codebook_message(codebook_m)})
        yield record_frame


def _make_sensor_messages(
    cameras: Sequence[Camera], images: Sequence[Image], world_from_base: Pose, timestamp_ns: int
) -> TopicMessages:
    """Return the tf, odometry, calibration and image messages of one frame."""
    # The static transforms are repeated on /tf with each frame, so that playback can start anywhere.
    transforms = [_to_transform_fields(timestamp_ns, BAG_WORLD_FRAME, BAG_BASE_FRAME, world_from_base)]
    camera_messages = {}
    for index, (camera, image) in enumerate(zip(cameras, images, strict=True)):
        name = f"camera_{index}" if index else "camera"
        frame_id = f"{name}_optical"
        transforms.append(_to_transform_fields(timestamp_ns, BAG_BASE_FRAME, frame_id, camera.base_from_camera))
        header = make_header(timestamp_ns, frame_id)
        jpeg = cv2.imencode(".jpg", image[..., ::-1])[1]
        image_fields = {"header": header, "format": "bgr8; jpeg compressed bgr8", "data": jpeg}
        camera_messages[f"/{name}/camera_info"] = _make_camera_info_message(header, camera)
        camera_messages[f"/{name}/image_raw/compressed"] = OutgoingMessage(IMAGE_TYPES[1], image_fields)
    odometry_fields = {
        "header": make_header(timestamp_ns, BAG_WORLD_FRAME),
        "child_frame_id": BAG_BASE_FRAME,
        "pose": {"pose": _to_pose_fields(world_from_base[:3, 3], _to_quaternion(world_from_base))},
    }
    return {
        "/tf": OutgoingMessage(TF_TYPES[0], {"transforms": transforms}),
        "/odom": OutgoingMessage(ODOMETRY_TYPES[0], odometry_fields),
        **camera_messages,
    }


def _to_transform_fields(
    timestamp_ns: int, parent_frame: str, child_frame: str, parent_from_child: Pose
) -> FieldValues:
    transform = {
        "translation": _to_vector_fields(parent_from_child[:3, 3]),
        "rotation": _to_vector_fields(_to_quaternion(parent_from_child)),
    }
    return {"header": make_header(timestamp_ns, parent_frame), "child_frame_id": child_frame, "transform": transform}


def _make_camera_info_message(header: FieldValues, camera: Camera) -> OutgoingMessage:
    if camera.distortion_model == "equidistant":
        distortion_model = "equidistant"
    elif len(camera.distortion) > _DISTORTION_COEFFICIENT_COUNTS["plumb_bob"]:
        distortion_model = "rational_polynomial"
    else:
        distortion_model = "plumb_bob"
    padding = [0] * (_DISTORTION_COEFFICIENT_COUNTS[distortion_model] - len(camera.distortion))
    values = {
        "header": header,
        "width": camera.width,
        "height": camera.height,
        "distortion_model": distortion_model,
        "d": (*camera.distortion, *padding),
        "k": camera.intrinsics,
        "r": np.eye(3),
        "p": np.c_[camera.to_pinhole().intrinsics, np.zeros(3)],
    }
    return OutgoingMessage(CAMERA_INFO_TYPES[0], values)
