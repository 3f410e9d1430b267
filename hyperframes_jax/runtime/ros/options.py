"""The options of the ROS node. This module has only light imports, because the command's help is generated from it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.planning.inputs import check_caution

MIN_TIMEOUT_S = 0.05
MAX_TIMEOUT_S = 1.4
"""Half the duration of a plan."""
MAX_GOAL_COORDINATE_M = 1e9


@dataclass(frozen=True)
class NodeOptions:
    """The topics that the node subscribes to, and the geometry of the robot."""

    model: str = "sim"
    """A run directory, a checkpoint directory, a Hugging Face Hub id, or `sim`."""
    robot: str = "rover"
    """A robot file, or `car`, `rover` or `quadruped`. Costs are inflated by its footprint."""
    image: str = "/camera/image_raw"
    """An Image topic, or a CompressedImage topic if it ends in `compressed`."""
    camera_info: str | None = None
    """A CameraInfo topic. By default `camera_info` in the image topic's namespace."""
    odometry: str = "/odom"
    """An Odometry topic. Maps and the path are published in its frame."""
    calibration: Path | None = None
    """A calibration file, which replaces CameraInfo."""
    base_frame: str | None = None
    """A tf frame on the ground under the robot, with x forward. By default base_footprint."""
    camera_height: float | None = None
    """The camera's height above the ground, in metres. By default from the calibration file, or from tf."""
    camera_pitch: float | None = None
    """The camera's downward pitch from level, in radians."""
    goal: tuple[float, float] | None = None
    """The goal in the odometry's frame, until another arrives on /hyperframes/goal. By default straight ahead."""
    timeout: float = 0.5
    """The watchdog blocks the map after this many seconds without a forecast. An older forecast is also stale."""
    cloud: str | None = None
    """A PointCloud2 topic, whose most recent scans are fused and published."""
    fusion: Literal["default", "highway"] = "default"
    """The preset for fusing those scans."""
    caution: float = 4.0
    """Multiplies the odds of an obstacle or a mover. A probability of 1 / (1 + caution) blocks a cell."""

    def __post_init__(self) -> None:
        check_caution(self.caution, "--caution")
        if not MIN_TIMEOUT_S <= self.timeout <= MAX_TIMEOUT_S:
            raise InputError(f"--timeout must be from {MIN_TIMEOUT_S} to {MAX_TIMEOUT_S} seconds, not {self.timeout}")
        if self.goal is not None and not all(abs(coordinate) < MAX_GOAL_COORDINATE_M for coordinate in self.goal):
            raise InputError(f"--goal must be a finite x and y, not {self.goal}")

    @property
    def compressed(self) -> bool:
        """Whether `image` is a CompressedImage topic."""
        return self.image.endswith("compressed")

    @property
    def info_topic(self) -> str:
        """`camera_info`, or its default."""
        namespace, separator, _ = self.image.removesuffix("/compressed").rpartition("/")
        return self.camera_info or f"{namespace}{separator}camera_info"
