"""A mock robot for the live ROS 1 test. It prints a JSON summary of the messages that it received from the node.

It runs on Debian's Python 3.11, with ROS 1's own message classes. Each frame is sent after the response to the
previous one, so the result does not depend on the speed of the machine.
"""

import json
import random
import struct
import threading

import rospy
from geometry_msgs.msg import TransformStamped
from nav_msgs.msg import OccupancyGrid, Odometry, Path
from sensor_msgs.msg import CameraInfo, Image, PointCloud2, PointField
from std_msgs.msg import Float32MultiArray, Header, String
from tf2_msgs.msg import TFMessage

WIDTH = 96
HEIGHT = 48
INTRINSICS = [60, 0, 48, 0, 60, 24, 0, 0, 1]
START_NS = 1_700_000_000_000_000_001
PERIOD_NS = 100_000_000
START_EAST_M = 500_000.0
STEP_M = 0.1
MAX_FRAME_COUNT = 200
RESPONSE_TIMEOUT_S = 5
MESSAGE_CLASSES = {
    "cost_map": OccupancyGrid,
    "future/ms_2000": OccupancyGrid,
    "tokens": PointCloud2,
    "lidar_window": PointCloud2,
    "path": Path,
    "codebook": Float32MultiArray,
    "status": String,
}

received = {topic: [] for topic in MESSAGE_CLASSES}
received_condition = threading.Condition()
publishers = {}


def record_message(message, topic):
    with received_condition:
        received[topic].append(message)
        received_condition.notify_all()


def wait_until(predicate, timeout_s=300):
    with received_condition:
        return received_condition.wait_for(predicate, timeout_s)


def find_message(topic, timestamp_ns):
    return next((message for message in received[topic] if message.header.stamp.to_nsec() == timestamp_ns), None)


def wait_for_response(topics, timestamp_ns):
    return wait_until(lambda: all(find_message(topic, timestamp_ns) for topic in topics), RESPONSE_TIMEOUT_S)


def publish_message(topic, message):
    if topic not in publishers:
        publishers[topic] = rospy.Publisher(topic, type(message), queue_size=10, latch=True)
    publishers[topic].publish(message)


def make_transform(child_frame, height_m, quaternion):
    message = TransformStamped(header=Header(frame_id="base_footprint"), child_frame_id=child_frame)
    message.transform.translation.z = height_m
    rotation = message.transform.rotation
    rotation.x, rotation.y, rotation.z, rotation.w = quaternion
    return message


def publish_frame(index):
    """Publish the odometry, image and scan of frame `index`, and return its timestamp."""
    timestamp_ns = START_NS + index * PERIOD_NS
    stamp = rospy.Time(*divmod(timestamp_ns, 10**9))
    odometry = Odometry(header=Header(0, stamp, "odom"), child_frame_id="base_footprint")
    odometry.pose.pose.position.x = START_EAST_M + STEP_M * index
    odometry.pose.pose.orientation.w = 1
    odometry.twist.twist.linear.x = 1
    publish_message("/odom", odometry)

    header = Header(0, stamp, "camera_optical")
    publish_message("/camera/camera_info", CameraInfo(header=header, height=HEIGHT, width=WIDTH, K=INTRINSICS))
    pixels = random.Random(index).randbytes(3 * WIDTH * HEIGHT)
    publish_message("/camera/image_raw", Image(header, HEIGHT, WIDTH, "bgr8", 0, 3 * WIDTH, pixels))

    fields = [PointField(name, 4 * axis, PointField.FLOAT32, 1) for axis, name in enumerate("xyz")]
    static_point = struct.pack("<3f", 20 - STEP_M * index, 1, -1)
    publish_message("/points", PointCloud2(Header(0, stamp, "lidar"), 1, 1, fields, False, 12, 12, static_point, True))
    return timestamp_ns


def publish_until_ready():
    """Publish frames until the node is ready and has responded to one. Return that frame's index and timestamp."""
    for index in range(MAX_FRAME_COUNT):
        timestamp_ns = publish_frame(index)
        status_count = len(received["status"])
        has_response = wait_for_response(("cost_map", "future/ms_2000", "tokens"), timestamp_ns)
        is_ready = any(status.data.startswith("ready") for status in received["status"][status_count - 1 :])
        if has_response and is_ready and wait_for_response(("lidar_window",), timestamp_ns):
            return index, timestamp_ns
    raise SystemExit(f"the node was not ready after {MAX_FRAME_COUNT} frames: {received['status'][-1].data}")


def summarize_grid(grid):
    return {
        "frame": grid.header.frame_id,
        "size": [grid.info.width, grid.info.height],
        "east_m": grid.info.origin.position.x - START_EAST_M,
        "data": grid.data,
    }


def summarize_response(index, timestamp_ns):
    last_path = next(path for path in reversed(received["path"]) if path.poses)
    return {
        "cost_map": summarize_grid(find_message("cost_map", timestamp_ns)),
        "future/ms_2000": summarize_grid(find_message("future/ms_2000", timestamp_ns)),
        "driven_m": STEP_M * index,
        "token_fields": [field.name for field in received["tokens"][-1].fields],
        "voxels": list(struct.iter_unpack("<5f", find_message("lidar_window", timestamp_ns).data)),
        "path_east_m": [pose.pose.position.x - START_EAST_M for pose in last_path.poses],
        "codebook": [axis.size for axis in received["codebook"][0].layout.dim],
    }


def wait_for_watchdog(last_frame_ns):
    status_count = len(received["status"])

    def has_watchdog_published():
        is_map_newer = received["cost_map"][-1].header.stamp.to_nsec() > last_frame_ns
        return len(received["status"]) > status_count + 2 and is_map_newer

    assert wait_until(has_watchdog_published)


def main():
    rospy.init_node("robot", disable_signals=True)
    for topic, message_class in MESSAGE_CLASSES.items():
        rospy.Subscriber(f"/hyperframes/{topic}", message_class, record_message, topic)
    camera_transform = make_transform("camera_optical", 1.2, (-0.5, 0.5, -0.5, 0.5))
    publish_message("/tf_static", TFMessage([camera_transform, make_transform("lidar", 1.5, (0, 0, 0, 1))]))
    assert wait_until(lambda: all(received[topic] for topic in MESSAGE_CLASSES if topic != "lidar_window"))
    report = {"initial_status": received["status"][0].data}

    index, timestamp_ns = publish_until_ready()
    report |= summarize_response(index, timestamp_ns)

    wait_for_watchdog(timestamp_ns)
    report["timeout_status"] = received["status"][-1].data
    report["blocked"] = summarize_grid(received["cost_map"][-1])
    print(json.dumps(report))


if __name__ == "__main__":
    main()
