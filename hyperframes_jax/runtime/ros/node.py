"""The ROS node: its subscriptions, its message buffer, and its threads for the camera, the LiDAR and the watchdog."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from hyperframes_jax.clips.importers.bags.reader import (
    CAMERA_INFO_TYPES,
    IMAGE_TYPES,
    ODOMETRY_TYPES,
    POINT_CLOUD_TYPES,
    POSE_TYPES,
    TF_TYPES,
    Message,
    get_frame_id,
    get_stamp_ns,
)
from hyperframes_jax.core.progress import log_info
from hyperframes_jax.geometry.poses import Pose, make_pose
from hyperframes_jax.lidar.config import FUSION_PRESETS
from hyperframes_jax.lidar.deskewing import PoseBuffer
from hyperframes_jax.runtime.ros.messages import (
    CODEBOOK_TOPIC,
    GOAL_TOPIC,
    LIDAR_WINDOW_TOPIC,
    STATUS_TOPIC,
    TopicMessages,
    make_codebook_message,
)
from hyperframes_jax.runtime.ros.options import MAX_GOAL_COORDINATE_M, NodeOptions
from hyperframes_jax.runtime.ros.processing import FrameProcessor, OdometryState, ScanProcessor
from hyperframes_jax.runtime.ros.transports import Transport

POLL_INTERVAL_S = 0.02
SENSOR_QUEUE_SIZE = 8
"""The number of messages that are buffered for each sensor, because their odometry may arrive after them."""
CLOCK_RESTART_NS = 10**9
"""If the odometry's timestamp decreases by more, the clock has restarted, as when a bag loops."""
QUATERNION_NORM_TOLERANCE = 0.02
_CAMERA_SOURCE = "the camera"
_LIDAR_SOURCE = "the LiDAR"


class ReceivedMessage(NamedTuple):
    """A sensor message, and the time of its arrival on the node's clock."""

    message: Message
    arrival_s: float


class MessageBuffer:
    """The most recent sensor and odometry messages. The transport's threads fill it, so no method may take long."""

    def __init__(self, read_clock: Callable[[], float]) -> None:
        self._read_clock = read_clock
        self.condition = threading.Condition()
        """Guards the queues and the poses, and is notified of each new message."""
        self.images: deque[ReceivedMessage] = deque(maxlen=SENSOR_QUEUE_SIZE)
        self.clouds: deque[ReceivedMessage] = deque(maxlen=SENSOR_QUEUE_SIZE)
        self.poses = PoseBuffer()
        self.odometry = OdometryState()
        self.restart_count = 0
        self._clock_reference = time.time_ns(), read_clock()
        """A timestamp of the sensors' clock, and its arrival time. One tuple, so that it is replaced atomically."""

    def estimate_now_ns(self) -> int:
        """Return the present time on the sensors' clock, extrapolated from the last odometry message."""
        timestamp_ns, arrival_s = self._clock_reference
        return timestamp_ns + self.compute_elapsed_ns(arrival_s)

    def compute_elapsed_ns(self, start_s: float) -> int:
        """Return the time since `start_s` on the node's clock."""
        return round((self._read_clock() - start_s) * 1e9)

    def add_sensor_message(self, queue: deque[ReceivedMessage], message: Message) -> None:
        """Append `message` to `queue`, which is `images` or `clouds`."""
        with self.condition:
            queue.append(ReceivedMessage(message, self._read_clock()))
            self.condition.notify_all()

    def add_odometry(self, message: Message) -> None:
        """Store an Odometry `message`, or raise `ValueError` if its pose is invalid."""
        timestamp_ns = get_stamp_ns(message)
        pose = parse_pose_message(message.pose.pose)
        velocities = message.twist.twist.linear, message.twist.twist.angular
        twist = np.array([(velocity.x, velocity.y, velocity.z) for velocity in velocities])
        with self.condition:
            if timestamp_ns < self.odometry.timestamp_ns - CLOCK_RESTART_NS:
                self._discard_messages()
            self.poses.add_pose(timestamp_ns, pose)
            if timestamp_ns > self.odometry.timestamp_ns:
                child_frame = message.child_frame_id.lstrip("/") or OdometryState().child_frame
                self.odometry = OdometryState(timestamp_ns, get_frame_id(message), child_frame, pose, twist)
                self._clock_reference = timestamp_ns, self._read_clock()
            self.condition.notify_all()

    def pop_newest(self, queue: deque[ReceivedMessage], offset_ns: int = 0) -> tuple[ReceivedMessage, Pose] | None:
        """Remove and return the newest message in `queue` that has a pose, with that pose. Older ones are dropped.

        `offset_ns` is added to a message's stamp to get its time on the odometry's clock.
        """
        with self.condition:
            for received in sorted(queue, key=lambda entry: -get_stamp_ns(entry.message)):
                timestamp_ns = get_stamp_ns(received.message)
                pose = self.poses.at(timestamp_ns + offset_ns)
                if pose is not None:
                    newer_entries = [entry for entry in queue if get_stamp_ns(entry.message) > timestamp_ns]
                    queue.clear()
                    queue.extend(newer_entries)
                    return received, pose
        return None

    def _discard_messages(self) -> None:
        """Discard everything that was stamped before a restart of the clock."""
        self.poses = PoseBuffer()
        self.odometry = OdometryState()
        self.restart_count += 1
        self.images.clear()
        self.clouds.clear()


def parse_pose_message(message: Message) -> Pose:
    """Convert a `geometry_msgs/Pose` to a matrix, or raise `ValueError` if it is invalid."""
    position = np.array([message.position.x, message.position.y, message.position.z])
    quaternion = np.array([message.orientation.x, message.orientation.y, message.orientation.z, message.orientation.w])
    if not (np.isfinite(position).all() and abs(np.linalg.norm(quaternion) - 1) < QUATERNION_NORM_TOLERANCE):
        raise ValueError("a pose is NaN, or its quaternion is not of unit length")
    return make_pose(Rotation.from_quat(quaternion).as_matrix(), position)


class ForecasterNode:
    """Connects a transport to the processors.

    `run` repeats each of the tasks `process_image`, `process_scan` and `check_watchdog` on its own thread. A task can
    also be called directly, and returns whether it did any work. The watchdog uses `read_clock`, not ROS's time, which
    may stop when the frames do.
    """

    def __init__(
        self,
        transport: Transport,
        frame_processor: FrameProcessor,
        options: NodeOptions,
        read_clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._transport = transport
        self._frame_processor = frame_processor
        self._scan_processor = ScanProcessor(FUSION_PRESETS[options.fusion], frame_processor.tf_buffer)
        self._options = options
        self._read_clock = read_clock
        self._buffer = MessageBuffer(read_clock)
        self._publishers: dict[str, Callable[[bytes], None]] = {}
        self._publish_lock = threading.RLock()
        self._is_stopped = False
        self._is_forecasting = False
        self._watchdog_deadline_s = read_clock()
        self._handled_restart_counts: dict[object, int] = {}
        self._last_logs: dict[str, str] = {}
        """The last status, and the current error of each topic or sensor that has one."""
        self._publish_messages({CODEBOOK_TOPIC: make_codebook_message(frame_processor.codebook_m)})
        self._create_subscriptions()

    def run(self) -> None:
        """Run until ROS shuts down or a task fails. The last map that is published is blocked."""
        tasks = [self.check_watchdog, self.process_image]
        if self._options.cloud:
            tasks.append(self.process_scan)
        with closing(self._transport), ThreadPoolExecutor(len(tasks)) as executor:
            futures = [executor.submit(self._repeat_task, task) for task in tasks]
            try:
                while self._transport.wait_for_messages(POLL_INTERVAL_S):
                    if any(future.done() for future in futures):
                        break
            finally:
                with self._publish_lock:
                    self._publish_blocked_map("the node has stopped")
                    self._is_stopped = True
        for future in futures:
            future.result()

    def process_image(self) -> bool:
        """Forecast and plan from the newest image that has a pose."""
        offset_ns = self._read_time_offset()
        if offset_ns is None:
            return False
        entry = self._buffer.pop_newest(self._buffer.images, offset_ns)
        if entry is None:
            return False
        (message, arrival_s), pose = entry
        self._reset_after_restart(self._frame_processor)
        self._is_forecasting = True
        with self._report_errors(_CAMERA_SOURCE):
            if hyperframe := self._frame_processor.forecast_image(message, pose, self._buffer.odometry.child_frame):
                image_clock_ns = hyperframe.timestamp_ns + self._buffer.compute_elapsed_ns(arrival_s)
                now_ns = max(self._buffer.estimate_now_ns(), image_clock_ns)
                messages = self._frame_processor.make_plan_messages(hyperframe, self._buffer.odometry, now_ns)
                self._publish_messages(messages, self._options.timeout)
        self._is_forecasting = False
        return True

    def process_scan(self) -> bool:
        """Fuse the newest scan that has a pose."""
        entry = self._buffer.pop_newest(self._buffer.clouds)
        if entry is None:
            return False
        (message, _), pose = entry
        self._reset_after_restart(self._scan_processor)
        with self._buffer.condition:
            motion = self._buffer.poses.get_motion(get_stamp_ns(message))
        with self._report_errors(_LIDAR_SOURCE):
            if cloud := self._scan_processor.fuse_scan(message, pose, motion, self._buffer.odometry.child_frame):
                self._publish_messages({LIDAR_WINDOW_TOPIC: cloud})
        return True

    def check_watchdog(self) -> bool:
        """Block the map if no forecast was published within the timeout, and then again every half timeout."""
        with self._publish_lock:
            is_overdue = self._read_clock() >= self._watchdog_deadline_s
            if is_overdue:
                self._publish_blocked_map(self._describe_timeout())
        return is_overdue

    def _create_subscriptions(self) -> None:
        options, buffer, processor = self._options, self._buffer, self._frame_processor
        image_type = IMAGE_TYPES[options.compressed]
        self._subscribe_topic(options.image, image_type, partial(buffer.add_sensor_message, buffer.images))
        self._subscribe_topic(options.odometry, ODOMETRY_TYPES[0], buffer.add_odometry)
        self._subscribe_topic("/tf", TF_TYPES[0], processor.tf_buffer.add_message)
        self._subscribe_topic("/tf_static", TF_TYPES[0], processor.tf_buffer.add_message, latched=True)
        self._subscribe_topic(GOAL_TOPIC, POSE_TYPES[0], self._set_goal)
        if not options.calibration:
            self._subscribe_topic(options.info_topic, CAMERA_INFO_TYPES[0], processor.set_camera_info)
        if options.cloud:
            self._subscribe_topic(
                options.cloud, POINT_CLOUD_TYPES[0], partial(buffer.add_sensor_message, buffer.clouds)
            )

    def _subscribe_topic(
        self, topic: str, message_type: str, handle_message: Callable[[Message], None], latched: bool = False
    ) -> None:
        def receive_message(data: bytes) -> None:
            with self._report_errors(topic):
                handle_message(self._transport.codec.decode_message(data, message_type))

        self._transport.create_subscription(topic, message_type, receive_message, latched)

    def _set_goal(self, message: Message) -> None:
        x, y = message.pose.position.x, message.pose.position.y
        frame_id = get_frame_id(message)
        world_frame = self._buffer.odometry.world_frame
        if frame_id not in ("", world_frame) or not abs(x) + abs(y) < MAX_GOAL_COORDINATE_M:
            raise ValueError(f"a goal must be finite and in {world_frame}, not ({x}, {y}) in {frame_id}")
        self._frame_processor.goal = x, y

    def _read_time_offset(self) -> int | None:
        """Return the camera's clock offset in ns, or None until an image gives the size to read the calibration for."""
        processor = self._frame_processor
        if processor.time_offset_ns is not None:
            return processor.time_offset_ns
        with self._buffer.condition:
            images = list(self._buffer.images)
        if images:
            with self._report_errors(_CAMERA_SOURCE):
                processor.read_time_offset(images[-1].message)
            if processor.time_offset_ns is None:
                with self._buffer.condition:
                    self._buffer.images.clear()  # The file is read again only for a new image.
        return processor.time_offset_ns

    def _reset_after_restart(self, processor: FrameProcessor | ScanProcessor) -> None:
        """Reset `processor` if the clock has restarted since its last message."""
        restart_count = self._buffer.restart_count
        if self._handled_restart_counts.get(processor, 0) != restart_count:
            self._handled_restart_counts[processor] = restart_count
            processor.reset()

    def _publish_messages(self, messages: TopicMessages, watchdog_delay_s: float | None = None) -> None:
        """Publish `messages`. With `watchdog_delay_s`, also log their status, and set the watchdog's deadline."""
        with self._publish_lock:
            if not self._is_stopped:
                for topic, message in messages.items():
                    self._get_publisher(topic, message.message_type)(self._transport.codec.encode_message(message))
            if watchdog_delay_s:
                self._watchdog_deadline_s = self._read_clock() + watchdog_delay_s
                self._log_if_changed("status", messages[STATUS_TOPIC].values["data"])

    def _get_publisher(self, topic: str, message_type: str) -> Callable[[bytes], None]:
        if topic not in self._publishers:
            is_latched = topic == CODEBOOK_TOPIC
            self._publishers[topic] = self._transport.create_publisher(topic, message_type, is_latched)
        return self._publishers[topic]

    def _publish_blocked_map(self, reason: str) -> None:
        now_ns = self._buffer.estimate_now_ns()
        messages = self._frame_processor.make_blocked_messages(self._buffer.odometry, now_ns, reason)
        self._publish_messages(messages, self._options.timeout / 2)

    def _describe_timeout(self) -> str:
        """Return the most likely reason why no forecast was published in time."""
        if error := self._last_logs.get(self._options.odometry) or self._last_logs.get(_CAMERA_SOURCE):
            return error
        if self._is_forecasting:
            return "the forecast is taking too long, as the first one does"
        if self._buffer.images:
            return f"{self._options.odometry} does not cover the images' times"
        return f"no new image on {self._options.image}"

    @contextmanager
    def _report_errors(self, source: str) -> Generator[None]:
        """Log a `ValueError` from an unusable message of `source`, and suppress it, so that the node continues."""
        try:
            yield
            self._last_logs.pop(source, None)
        except ValueError as error:
            self._log_if_changed(source, f"{source}: {error}")

    def _log_if_changed(self, source: str, text: str) -> None:
        if self._last_logs.get(source) != text:
            self._last_logs[source] = text
            log_info(text)

    def _repeat_task(self, task: Callable[[], bool]) -> None:
        while not self._is_stopped:
            if not task():
                with self._buffer.condition:
                    self._buffer.condition.wait(POLL_INTERVAL_S)
