"""The options of the importers. The command line builds its help from this module, so it imports nothing heavy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hyperframes_jax.core.errors import InputError

PoseFrame = Literal["camera", "base", "body"]

MAX_CLOCK_OFFSET_S = 4e9


@dataclass(frozen=True)
class FootageOptions:
    """The options of `import_images` and `import_video`, and of `hyperframes import images` and `video`."""

    calibration: str | Path | Sequence[str | Path] | None = None
    """One calibration file for all cameras, or one for each."""
    poses: str | Path | None = None
    """A pose table. Without one, the poses are estimated from the images and the camera's height."""
    stationary: bool = False
    """The camera does not move, so there are no poses."""
    pose_frame: PoseFrame | None = None
    """The frame that the poses describe: the camera (optical axes), the base, or the calibration's IMU (`body`)."""
    fps: float | None = None
    """Frames per second. It replaces the timestamps in the file names or the video, and drops no frame."""
    start_time: str | float | None = None
    """The first frame's time on the pose table's clock, in seconds."""
    trim: bool = False
    """Keep only the frames that have poses, and split the clip at gaps in the poses."""
    camera_height: float | None = None
    """The first camera's height above the ground, in metres. By default the calibration's, or else estimated."""
    camera_pitch: float | None = None
    """The first camera's pitch in radians, positive downwards. By default the calibration's, or else estimated."""
    camera: int | Sequence[int] | None = None
    """Each source's camera index in the calibration. By default they are in order (from 2 for KITTI)."""
    labels: str | Path | None = None
    """3D labels in KITTI's, SUSTechPOINTS' or CSV format."""
    boxes: str | Path | None = None
    """2D boxes on the first camera's images, in KITTI, COCO, CVAT or CSV format."""
    fov: float | None = None
    """The horizontal field of view in degrees, for a camera that has no calibration."""
    smooth: bool = True
    """Whether to smooth poses that jitter."""
    split: bool = True
    """Whether to start another clip where the poses jump."""
    first_frame: int | None = None
    """The number of the first frame in the label files. By default it is inferred."""
    skip_unmatched: bool = False
    """Skip labels that match no frame. By default they are an error."""

    def __post_init__(self) -> None:
        if self.poses is not None and self.stationary:
            raise InputError(f"{self.poses}: a --stationary camera has no poses; pass only one of the two")
        if self.pose_frame not in (None, "camera", "base", "body"):
            raise InputError(f"--pose-frame is camera, base or body, not {self.pose_frame!r}")
        if self.calibration and self.fov is not None:
            raise InputError("pass only one of --calibration and --fov")


@dataclass(frozen=True, kw_only=True)
class BagOptions:
    """The options of `hyperframes import rosbag`. A topic must be named only if the bag has several candidates."""

    image_topic: tuple[str, ...] = ()
    """One Image or CompressedImage topic for each camera; the first gives the frame times. `none` for LiDAR only."""
    info_topic: tuple[str, ...] = ()
    """One CameraInfo topic for each camera. By default those in the images' namespaces."""
    pose_topic: str | None = None
    """An Odometry, PoseStamped or tf topic, or `none` to estimate the motion from the images."""
    imu_topic: str | None = None
    """An Imu topic, or `none`."""
    lidar_topic: str | None = None
    """A PointCloud2 topic, or `none`."""
    fps: float | None = None
    """Keep at most this many frames per second."""
    calibration: tuple[Path, ...] = ()
    """Calibration files that replace CameraInfo: one for each camera, or one for all."""
    camera: tuple[int, ...] = ()
    """Each image topic's camera index in the calibration. By default they are in order."""
    fov: float | None = None
    """The horizontal field of view in degrees, for a camera that has no calibration."""
    rectified: bool | None = None
    """Whether the images are already rectified. By default true if the topic's name contains the word `rect`."""
    poses: Path | None = None
    """A pose table on the clock of the message headers. It replaces the bag's odometry."""
    pose_frame: str | None = None
    """The frame that the poses describe: `base`, `camera` (optical axes) or a tf frame. A file defaults to `camera`."""
    stationary: bool = False
    """The robot does not move."""
    clock_offset: float = 0.0
    """Seconds to add to the images' timestamps."""
    base_frame: str | None = None
    """The tf frame that lies on the ground with x forward and z up. By default base_footprint."""
    camera_height: float | None = None
    """The first camera's height above the ground, in metres. It overrides tf and the estimate."""
    camera_pitch: float | None = None
    """The first camera's pitch in radians, positive downwards. It overrides tf and the estimate."""
    lidar_height: float | None = None
    """The LiDAR's height above the ground in metres, for a LiDAR-only clip. It overrides tf and the estimate."""
    deskewed: bool = False
    """The point clouds are already corrected for the LiDAR's motion, so they must not be deskewed again."""
    labels: Path | None = None
    """3D labels: a CSV, KITTI tracklets or SUSTechPOINTS'. Frame numbers count the first camera's images from 0."""
    boxes: Path | None = None
    """2D boxes in KITTI, COCO or CVAT format. Frame numbers count the first camera's images from 0."""
    image_format: Literal["ppm", "png", "jpg"] = "ppm"
    """The format for raw images: ppm is the fastest and largest, and jpg is lossy. Compressed images are copied."""
    smooth: bool = True
    """Whether to smooth poses that jitter."""
    split: bool = True
    """Whether to start another clip where the poses jump."""
    lidar_roll: float | None = None
    """The LiDAR's roll about its x axis in radians; 3.1416 is upside down. By default roll and pitch are estimated."""
    lidar_pitch: float | None = None
    """The LiDAR's pitch in radians, positive downwards. If only one of roll and pitch is set, the other is 0."""

    def __post_init__(self) -> None:
        for name in ("image_topic", "info_topic", "calibration", "camera"):
            value = getattr(self, name)
            if isinstance(value, str | Path | int):
                object.__setattr__(self, name, (value,))
        if sum(map(bool, (self.pose_topic, self.poses, self.stationary))) > 1:
            raise InputError("pass only one of --pose-topic, --poses and --stationary")
        if sum(map(bool, (self.info_topic, self.calibration, self.fov is not None))) > 1:
            raise InputError("pass only one of --info-topic, --calibration and --fov")
        for path in filter(None, (self.labels, self.boxes)):  # Fail early: these files are read after the bag.
            if not Path(path).exists():
                raise InputError(f"{path}: no such file or directory")
        _check_lidar_angles(roll=self.lidar_roll, pitch=self.lidar_pitch)
        if not abs(self.clock_offset) < MAX_CLOCK_OFFSET_S:
            raise InputError(f"--clock-offset is in seconds, not {self.clock_offset}")


@dataclass(frozen=True, kw_only=True)
class ScanOptions:
    """The options of `hyperframes import scans`."""

    fps: float | None = None
    """The rate of scans without timestamps, by default 10. Scans with timestamps are downsampled to this rate."""
    poses: Path | None = None
    """A pose table on the scans' clock, or with one row per scan. Without it, `lidar odometry` can estimate poses."""
    pose_frame: Literal["lidar", "base", "camera"] | None = None
    """The frame that the poses describe. By default the LiDAR, unless the table is planar."""
    stationary: bool = False
    """The LiDAR does not move."""
    calibration: Path | None = None
    """A file with the extrinsics of a camera and the LiDAR: KITTI's, SUSTechPOINTS' or a clip.json."""
    images: Path | None = None
    """The directory of that camera's images. By default KITTI's image directory next to the scans."""
    imu: Path | None = None
    """An IMU table, with a header or in EuRoC's column order, on the scans' clock and in the LiDAR's axes."""
    lidar_height: float | None = None
    """The LiDAR's height above the ground, in metres. By default the calibration's, or else estimated."""
    lidar_yaw: float = 0.0
    """The yaw of the LiDAR's x axis in radians, positive to the left. By default a camera is assumed to face ahead."""
    deskewed: bool = False
    """The scans are already corrected for the LiDAR's motion, so they must not be deskewed again."""
    smooth: bool = True
    """Whether to smooth poses that jitter."""
    split: bool = True
    """Whether to start another clip where the poses jump."""
    lidar_roll: float | None = None
    """The LiDAR's roll about its x axis in radians; 3.1416 is upside down. By default roll and pitch are estimated."""
    lidar_pitch: float | None = None
    """The LiDAR's pitch in radians, positive downwards. If only one of roll and pitch is set, the other is 0."""
    bin_fields: tuple[str, ...] = ()
    """The fields of a point in .bin files, as NAME or NAME:TYPE, such as `x y z intensity ring:uint16 time:float64`.
    The default type is float32, and `_` skips a field. By default the number and size of the floats are detected."""
    length_unit: Literal["m", "cm", "mm"] | None = None
    """The unit of the points' coordinates. By default metres."""

    def __post_init__(self) -> None:
        if self.poses and self.stationary:
            raise InputError("pass only one of --poses and --stationary")
        if (self.images or self.pose_frame == "camera") and not self.calibration:
            raise InputError("--images and --pose-frame camera need a --calibration with a camera-LiDAR extrinsic")
        if isinstance(self.bin_fields, str):
            object.__setattr__(self, "bin_fields", (self.bin_fields,))
        if self.length_unit not in (None, "m", "cm", "mm"):
            raise InputError(f"--length-unit is m, cm or mm, not {self.length_unit!r}")
        _check_lidar_angles(roll=self.lidar_roll, pitch=self.lidar_pitch, yaw=self.lidar_yaw)


def _check_lidar_angles(**angles_rad: float | None) -> None:
    for name, angle_rad in angles_rad.items():
        if angle_rad is not None and not abs(angle_rad) <= 2 * math.pi:
            raise InputError(f"--lidar-{name} is in radians, from -6.28 to 6.28, not {angle_rad}")
