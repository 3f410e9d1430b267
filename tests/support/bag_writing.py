"""Write small ROS bags in each container format. A `make_` function returns a message's type and its field values."""

import numpy as np
from rosbags import rosbag1, rosbag2
from scipy.spatial.transform import Rotation

from hyperframes_jax.runtime.ros.messages import MessageCodec, build_message, make_header

ROS1_TYPESTORE = MessageCodec(1).store
ROS2_TYPESTORE = MessageCodec(2).store

_POINT_FIELD_TYPES = ("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8")


def write_bag(path, messages):
    """Write `messages` of the form (topic, recording time, (type, field values or message)), and return `path`.

    The bag is ROS 1 if `path` ends in .bag, MCAP if its name contains `mcap`, and SQLite otherwise.
    """
    if path.suffix == ".bag":
        typestore = ROS1_TYPESTORE
        serialize = typestore.serialize_ros1
        writer = rosbag1.Writer(path)
    else:
        typestore = ROS2_TYPESTORE
        serialize = typestore.serialize_cdr
        plugin = rosbag2.StoragePlugin.MCAP if "mcap" in path.name else rosbag2.StoragePlugin.SQLITE3
        writer = rosbag2.Writer(path, version=9, storage_plugin=plugin)
    connections = {}
    with writer:
        for topic, time_ns, (message_type, values) in messages:
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, message_type, typestore=typestore)
            message = build_message(typestore, message_type, values) if isinstance(values, dict) else values
            writer.write(connections[topic], int(time_ns), serialize(message, message_type))
    return path


def _to_vector_fields(values):
    return dict(zip("xyzw", map(float, values), strict=False))


def _to_position_fields(pose):
    return _to_vector_fields(pose[:3, 3])


def _to_quaternion_fields(pose):
    return _to_vector_fields(Rotation.from_matrix(pose[:3, :3]).as_quat())


def make_image(time_ns, frame, pixels, encoding="rgb8", padding=0):
    """Make an Image whose rows end in `padding` extra bytes."""
    rows = np.ascontiguousarray(pixels).reshape(len(pixels), -1).view(np.uint8)
    rows = np.pad(rows, ((0, 0), (0, padding)), constant_values=255)
    return "sensor_msgs/msg/Image", {
        "header": make_header(time_ns, frame),
        "height": pixels.shape[0],
        "width": pixels.shape[1],
        "step": rows.shape[1],
        "encoding": encoding,
        "is_bigendian": int(pixels.dtype.byteorder == ">"),
        "data": rows,
    }


def make_compressed_image(time_ns, frame, data, image_format="jpeg"):
    values = {"header": make_header(time_ns, frame), "format": image_format, "data": np.frombuffer(data, np.uint8)}
    return "sensor_msgs/msg/CompressedImage", values


def make_camera_info(time_ns, frame, size, intrinsics, **overrides):
    return "sensor_msgs/msg/CameraInfo", {
        "header": make_header(time_ns, frame),
        "width": size[0],
        "height": size[1],
        "k": intrinsics,
        "r": np.eye(3),
        "p": np.c_[intrinsics, np.zeros(3)],
        "distortion_model": "plumb_bob",
        **overrides,
    }


def make_pose_stamped(time_ns, pose, frame="odom"):
    values = {"position": _to_position_fields(pose), "orientation": _to_quaternion_fields(pose)}
    return "geometry_msgs/msg/PoseStamped", {"header": make_header(time_ns, frame), "pose": values}


def make_odometry(time_ns, pose, child="base_link"):
    _, values = make_pose_stamped(time_ns, pose)
    return "nav_msgs/msg/Odometry", {"header": values["header"], "child_frame_id": child, "pose": values}


def make_tf(time_ns, *edges):
    """Make a TFMessage from `edges` of the form (parent, child, parent_from_child)."""
    transforms = [
        {
            "header": make_header(time_ns, parent),
            "child_frame_id": child,
            "transform": {"translation": _to_position_fields(pose), "rotation": _to_quaternion_fields(pose)},
        }
        for parent, child, pose in edges
    ]
    return "tf2_msgs/msg/TFMessage", {"transforms": transforms}


def make_imu(time_ns, frame, pose=None, angular_velocity=(0, 0, 0), acceleration=(0, 0, 9.81)):
    """Make an Imu message. Without `pose`, its covariance declares that it has no orientation."""
    values = {
        "header": make_header(time_ns, frame),
        "angular_velocity": _to_vector_fields(angular_velocity),
        "linear_acceleration": _to_vector_fields(acceleration),
    }
    if pose is None:
        values["orientation_covariance"] = [-1, *[0] * 8]
    else:
        values["orientation"] = _to_quaternion_fields(pose)
    return "sensor_msgs/msg/Imu", values


def make_point_cloud(time_ns, frame, points, padding=0):
    """Make a PointCloud2 from a 2D structured array, or from rows of x, y, z and intensity."""
    if points.dtype.names is None:
        points = points.astype("<f4").view([(name, "<f4") for name in ("x", "y", "z", "intensity")]).T
    fields = [
        {"name": name, "offset": offset, "datatype": _POINT_FIELD_TYPES.index(dtype.str[1:]) + 1, "count": 1}
        for name, (dtype, offset) in points.dtype.fields.items()
    ]
    rows = np.pad(np.ascontiguousarray(points).view(np.uint8), ((0, 0), (0, padding)))
    return "sensor_msgs/msg/PointCloud2", {
        "header": make_header(time_ns, frame),
        "height": len(points),
        "width": points.shape[1],
        "point_step": points.itemsize,
        "row_step": rows.shape[1],
        "fields": fields,
        "is_bigendian": points.dtype[0].byteorder == ">",
        "data": rows,
    }
