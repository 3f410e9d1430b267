"""Send and receive serialised messages through ROS 1 or ROS 2.

The ROS 1 transport needs rospy, but no message package. The ROS 2 transport has been tested only with a mock rclpy.
"""

import sys
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any, Protocol

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.runtime.ros.messages import MessageCodec

DEBIAN_PACKAGES_DIRECTORY = "/usr/lib/python3/dist-packages"
"""Where apt installs rospy, which is pure Python. A virtual environment does not search it."""
RECEIVE_BUFFER_BYTES = 2**26
"""rospy drops old messages only among those of one socket read, so the buffer must hold several images."""
SUBSCRIBER_QUEUE_SIZE = 100
PUBLISHER_QUEUE_SIZE = 2
SHUTDOWN_DELAY_S = 0.2
"""rospy sends from other threads and cannot flush them, so the last messages need this time."""


class Transport(Protocol):
    """A connection to ROS. Callbacks may run on any thread. A latched topic retains messages for later subscribers."""

    codec: MessageCodec

    def create_subscription(
        self, topic: str, message_type: str, callback: Callable[[bytes], None], latched: bool
    ) -> None:
        """Call `callback` with each serialised message on `topic`."""

    def create_publisher(self, topic: str, message_type: str, latched: bool) -> Callable[[bytes], None]:
        """Return a function that publishes a serialised message on `topic`."""

    def wait_for_messages(self, timeout_s: float) -> bool:
        """Receive messages for up to `timeout_s`, and return whether ROS is still running."""

    def close(self) -> None:
        """Disconnect from ROS."""


class Ros1Transport:
    """A `Transport` that uses rospy."""

    def __init__(self, node_name: str) -> None:
        sys.path.append(DEBIAN_PACKAGES_DIRECTORY)
        try:
            self._rospy = import_module("rospy")
            rosgraph = import_module("rosgraph")
        except ImportError as error:
            raise InputError(f"ROS 1 needs rospy ({error}); source ROS's setup.bash, or pass --ros 2") from error
        if not rosgraph.is_master_online():
            raise InputError(f"no ROS master responds at {rosgraph.get_master_uri()}; start one, or set ROS_MASTER_URI")
        self.codec = MessageCodec(1)
        self._rospy.init_node(node_name, argv=[], disable_signals=True)

    def create_subscription(
        self, topic: str, message_type: str, callback: Callable[[bytes], None], latched: bool
    ) -> None:
        self._rospy.Subscriber(
            topic,
            self._make_raw_message_class(message_type),
            lambda message: callback(message._buff),
            queue_size=None if latched else SUBSCRIBER_QUEUE_SIZE,
            buff_size=RECEIVE_BUFFER_BYTES,
            tcp_nodelay=True,
        )

    def create_publisher(self, topic: str, message_type: str, latched: bool) -> Callable[[bytes], None]:
        message_class = self._make_raw_message_class(message_type)
        publisher = self._rospy.Publisher(topic, message_class, queue_size=PUBLISHER_QUEUE_SIZE, latch=latched)

        def publish_message(data: bytes) -> None:
            publisher.publish(message_class().deserialize(data))

        return publish_message

    def wait_for_messages(self, timeout_s: float) -> bool:
        time.sleep(timeout_s)
        return not self._rospy.is_shutdown()

    def close(self) -> None:
        time.sleep(SHUTDOWN_DELAY_S)
        self._rospy.signal_shutdown("stopped")

    def _make_raw_message_class(self, message_type: str) -> Any:
        """Return a message class that holds serialised bytes, and declares `message_type` to its peers."""
        definition, checksum = self.codec.store.generate_msgdef(message_type)
        attributes = {"_type": message_type.replace("/msg/", "/"), "_md5sum": checksum, "_full_text": definition}
        return type("RawMessage", (self._rospy.AnyMsg,), attributes)


class Ros2Transport:
    """A `Transport` that uses rclpy."""

    def __init__(self, node_name: str) -> None:
        try:
            self._rclpy = import_module("rclpy")
            self._qos = import_module("rclpy.qos")
            signals = import_module("rclpy.signals")
            self._get_message_class = import_module("rosidl_runtime_py.utilities").get_message
        except ImportError as error:
            raise InputError(f"ROS 2 needs rclpy ({error}); source ROS's setup.bash, or pass --ros 1") from error
        self.codec = MessageCodec(2)
        self._rclpy.init(args=[], signal_handler_options=signals.SignalHandlerOptions.NO)
        self._node = self._rclpy.create_node(node_name)
        self._executor = self._rclpy.get_global_executor()
        self._executor.add_node(self._node)

    def create_subscription(
        self, topic: str, message_type: str, callback: Callable[[bytes], None], latched: bool
    ) -> None:
        # The sensor data profile is compatible with every publisher.
        profile = self._make_latched_profile(SUBSCRIBER_QUEUE_SIZE) if latched else self._qos.qos_profile_sensor_data
        self._node.create_subscription(self._get_message_class(message_type), topic, callback, profile, raw=True)

    def create_publisher(self, topic: str, message_type: str, latched: bool) -> Callable[[bytes], None]:
        # Every topic is latched: Nav2's static layer requires it, and it is compatible with every subscriber.
        profile = self._make_latched_profile(1)
        return self._node.create_publisher(self._get_message_class(message_type), topic, profile).publish

    def wait_for_messages(self, timeout_s: float) -> bool:
        self._executor.spin_once(timeout_sec=timeout_s)
        return self._rclpy.ok()

    def close(self) -> None:
        self._rclpy.try_shutdown()

    def _make_latched_profile(self, depth: int) -> Any:
        return self._qos.QoSProfile(depth=depth, durability=self._qos.DurabilityPolicy.TRANSIENT_LOCAL)
