"""A recording as a plain directory: images named by time, a pose table, a calibration, optional scans and labels."""

import re
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import numpy as np
from jaxtyping import Bool, Float, Int

from hyperframes_jax.clips.images import (
    COMPRESSED_SUFFIXES,
    STORED_SUFFIXES,
    check_image,
    create_duplicate_frame_error,
    list_image_names,
    read_image,
    write_image,
)
from hyperframes_jax.clips.labels import (
    BOXES_2D_FILE_NAME,
    DetectionProvenance,
    read_boxes_2d,
    read_labels,
    write_labels,
)
from hyperframes_jax.clips.manifest import (
    ClipSource,
    PoseSource,
    SourceFrames,
    format_manifest,
    parse_manifest,
    read_manifest,
    read_provenance,
)
from hyperframes_jax.clips.pose_tables import parse_time_ns, read_pose_table, write_poses
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.storage import stage_new_directory
from hyperframes_jax.datatypes.scan import Scan, check_scan
from hyperframes_jax.geometry.boxes import Box, Box2D
from hyperframes_jax.geometry.camera import Camera, Image
from hyperframes_jax.geometry.poses import Pose, invert_pose, is_rigid, transform_points
from hyperframes_jax.geometry.text_files import read_rows
from hyperframes_jax.geometry.trajectories import Times, interpolate_poses

MAX_FRAME_COUNT = 1_000_000
SCAN_MOTION_FILE = "scans/motion.csv"
"""For each frame with a scan, the transform to its base frame from the base frame at the time of the scan."""
SCAN_TIMES_FILE = "scans/times.csv"
"""For each frame with a scan, the timestamps of the frame and of the scan."""
IMU_SAMPLE_DTYPE = np.dtype([("timestamp_ns", "<i8"), ("turn_rate", "<f8", 3), ("acceleration", "<f8", 3)])
"""A record of imu.npy. `turn_rate` is the stored name of the angular velocity, in radians per second."""

ImageFormat = Literal["png", "jpg", "ppm"]


@dataclass(frozen=True)
class Frame:
    """One raw RGB image per camera, and the robot's pose, at `timestamp_ns`."""

    images: Sequence[Image]
    world_from_base: Pose
    timestamp_ns: int


@dataclass(frozen=True)
class Recorded:
    """The input of `Clip.write` for one frame."""

    frame: Frame
    scan: Float[np.ndarray, "points columns"] | None = None
    """x, y, z in the LiDAR's frame, intensity, and optionally each point's time in seconds after the frame's."""
    boxes: Sequence[Box] | None = None
    """None if the frame is not labelled; empty if it is labelled and contains no object."""
    image_files: Sequence[Path] | None = None
    """The files that `frame.images` were decoded from. PNG and JPEG files are copied instead of encoded again."""


@dataclass(frozen=True, eq=False)
class Clip:
    """A recording in a directory. Calibration, times and poses are in memory; images, scans and labels load lazily."""

    path: Path
    cameras: tuple[Camera, ...]
    timestamps_ns: Int[np.ndarray, " frames"]
    world_from_base: Float[np.ndarray, "frames 4 4"]
    """NaN unless the clip `has_poses`."""
    base_from_lidar: Pose
    pose_source: PoseSource = "recorded"
    """`video` or `lidar` if the poses were estimated, `stationary` if the robot did not move, or `none`."""
    base_from_imu: Pose | None = None
    scans_deskewed: bool = False

    @classmethod
    def open(cls, path: str | Path) -> "Clip":
        """Open the clip directory `path`, and check that its images correspond to its poses."""
        path = Path(path)
        if not path.is_dir():
            raise InputError(f"{path}: no such clip directory")
        if not (path / "clip.json").exists():
            raise InputError(f"{path}: has no clip.json, so it is not a clip; make one with `hyperframes import`")
        cameras, base_from_lidar = read_manifest(path / "clip.json")
        pose_source, base_from_imu, scans_deskewed = read_provenance(path / "clip.json")
        timestamps_path = path / "poses.csv"
        if timestamps_path.exists() or (cameras and not (path / "scans").is_dir()):
            times_ns, poses = _read_poses(timestamps_path)
            if pose_source == "none":
                pose_source = "recorded"
        else:
            timestamps_path = path / "images" / cameras[0].name if cameras else path / "scans"
            suffixes = STORED_SUFFIXES if cameras else (".npy",)
            times_ns = np.array(sorted(_index_files_by_time(timestamps_path, suffixes)))
            poses = np.broadcast_to(np.nan, (len(times_ns), 4, 4))
            pose_source = "none"
        check_frame_count(len(times_ns), timestamps_path)
        clip = cls(path, cameras, times_ns, poses, base_from_lidar, pose_source, base_from_imu, scans_deskewed)
        for camera, file_names in zip(cameras, clip._image_files, strict=True):
            _check_image_times(path / "images" / camera.name, file_names, timestamps_path, times_ns)
        return clip

    @classmethod
    def write(
        cls,
        path: str | Path,
        cameras: Sequence[Camera],
        recording: Iterable[Recorded],
        base_from_lidar: Pose | None = None,
        image_format: ImageFormat = "png",
        source: ClipSource | None = None,
    ) -> "Clip":
        """Stream `recording` into the new directory `path`, which is created atomically.

        `source` names the frames for labels that are added later. By default they are numbered from 0.
        """
        manifest = format_manifest(cameras, base_from_lidar)
        parse_manifest(manifest, Path(path) / "clip.json")
        with stage_new_directory(path) as directory:
            (directory / "clip.json").write_text(manifest, encoding="utf-8")
            for camera in cameras:
                (directory / "images" / camera.name).mkdir(parents=True)
            records = _validate_recording(recording, cameras, path)
            times_ns = _write_recording(directory, cameras, records, image_format)
            (source or ClipSource((SourceFrames(times_ns),), first_frame=0)).write(directory)
        return cls.open(path)

    @property
    def name(self) -> str:
        """The name of the clip's directory."""
        return self.path.resolve().name

    def __len__(self) -> int:
        return len(self.timestamps_ns)

    @property
    def has_poses(self) -> bool:
        """Whether `world_from_base` is valid. A clip with scans may be imported without poses."""
        return self.pose_source != "none"

    def require(self, camera: bool = True, poses: bool = True, scans: bool = False, labels: bool = False) -> "Clip":
        """Return the clip, or raise `InputError` if it lacks a component whose argument is true."""
        if camera and not self.cameras:
            raise InputError(
                f"{self.path}: has scans but no camera, which this needs. To add one, import the scans again with "
                "--images and --calibration"
            )
        if scans and not len(self.scanned):
            raise InputError(f"{self.path}: has no LiDAR scans")
        if labels and self.labels is None:
            raise InputError(f"{self.path}: has no labels.csv; add 3D boxes with `hyperframes import labels`")
        if poses and not self.has_poses:
            raise InputError(
                f"{self.path}: has no poses.csv; find its poses with `hyperframes lidar odometry {self.path} --out DIR`"
            )
        return self

    def add_poses(self, times_ns: Times, world_from_base: Pose) -> "Clip":
        """Store LiDAR odometry, interpolated to the frames, in a clip without poses, and return the reopened clip."""
        if self.has_poses:
            raise InputError(f"{self.path / 'poses.csv'}: already exists; delete it to replace it")
        times_ns = np.asarray(times_ns)
        poses = np.asarray(world_from_base, float)
        if not len(times_ns) or poses.shape != (len(times_ns), 4, 4) or (np.diff(times_ns) <= 0).any():
            raise InputError(f"{self.path}: needs increasing times_ns, and one 4x4 pose for each")
        if not is_rigid(poses).all():
            raise InputError(f"{self.path}: a pose is NaN or not a rigid transform")
        frame_poses = interpolate_poses(times_ns, poses, self.timestamps_ns)
        manifest = format_manifest(self.cameras, self.base_from_lidar, self.base_from_imu, "lidar", self.scans_deskewed)
        with TemporaryDirectory(".partial", ".", self.path) as directory_name:
            staging_directory = Path(directory_name)
            write_poses(staging_directory / "poses.csv", self.timestamps_ns, frame_poses)
            (staging_directory / "clip.json").write_text(manifest, encoding="utf-8")
            if (self.scan_times_ns != self.timestamps_ns).any():
                motions = invert_pose(frame_poses) @ interpolate_poses(times_ns, poses, self.scan_times_ns)
                write_poses(staging_directory / "motion.csv", self.timestamps_ns, motions)
                (staging_directory / "motion.csv").replace(self.path / SCAN_MOTION_FILE)
            # poses.csv is moved last, because its existence marks the clip as having poses.
            for file_name in ("clip.json", "poses.csv"):
                (staging_directory / file_name).replace(self.path / file_name)
        return Clip.open(self.path)

    def get_image_path(self, index: int, camera: int = 0) -> Path:
        """Return the image file of frame `index` and camera index `camera`."""
        file_name = self._image_files[camera][int(self.timestamps_ns[index])]
        return self.path / "images" / self.cameras[camera].name / file_name

    def image(self, index: int, camera: int = 0) -> Image:
        """Read the raw RGB image of frame `index` and camera index `camera`."""
        return read_image(self.get_image_path(index, camera), self.cameras[camera])

    def frame(self, index: int) -> Frame:
        """Read the images, pose and timestamp of frame `index`."""
        self.require(camera=False)
        images = [self.image(index, camera) for camera in range(len(self.cameras))]
        return Frame(images, self.world_from_base[index], int(self.timestamps_ns[index]))

    def frames(self) -> Iterator[Frame]:
        """Read all frames lazily, in order of time."""
        return map(self.frame, range(len(self)))

    def raw_scan(self, index: int) -> Scan | None:
        """Read the scan of frame `index` as it was measured, without non-finite points; None if it has no scan."""
        path = self._get_scan_path(index)
        if not path.exists():
            return None
        rows = _open_memory_map(path, "scan")
        check_scan(rows, path)
        return Scan.from_rows(rows, int(self.scan_times_ns[index]), self.scans_deskewed)

    def scan(self, index: int) -> Float[np.ndarray, "points 4"] | None:
        """Read x, y, z in the base frame of frame `index`, and intensity; None if the frame has no scan.

        Points that have their own times are deskewed with the poses and the IMU.
        """
        scan = self.raw_scan(index)
        if scan is None:
            return None
        if scan.offsets_s is None:
            points = scan.points
            base_from_points = self.base_from_lidar
        else:
            points = self._deskew_scan(scan)
            base_from_points = np.eye(4)
        points[:, :3] = transform_points(self.get_scan_motion(index) @ base_from_points, points[:, :3])
        return points

    def get_scan_motion(self, index: int) -> Pose:
        """Return the transform to the base frame of frame `index` from the base frame at the time of its scan."""
        return self._scan_motions.get(int(self.timestamps_ns[index]), np.eye(4))

    @cached_property
    def scanned(self) -> Int[np.ndarray, " scans"]:
        """The indices of the frames that have a scan."""
        return np.flatnonzero([self._get_scan_path(index).exists() for index in range(len(self))])

    @cached_property
    def scan_times_ns(self) -> Int[np.ndarray, " frames"]:
        """The timestamp of each frame's scan, which may differ slightly from that of its images."""
        path = self.path / SCAN_TIMES_FILE
        scan_times_ns = {}
        for row in read_rows(path) if path.exists() else ():
            if row.is_data():
                row.require_field_count(2, "a frame's time and its scan's")
                frame_ns = parse_time_ns(row, column=0, unit_ns=1)
                scan_times_ns[frame_ns] = parse_time_ns(row, column=1, unit_ns=1)
        return np.array([scan_times_ns.get(frame_ns, frame_ns) for frame_ns in self.timestamps_ns.tolist()])

    @cached_property
    def imu(self) -> np.ndarray | None:
        """Records of `timestamp_ns`, `turn_rate` and `acceleration` in the IMU's frame; None without an IMU."""
        path = self.path / "imu.npy"
        if not path.exists():
            return None
        samples = _open_memory_map(path, "IMU table")
        if samples.dtype != IMU_SAMPLE_DTYPE or samples.ndim != 1:
            raise InputError(f"{path}: an IMU table is a list of {IMU_SAMPLE_DTYPE}")
        return samples

    @cached_property
    def labels(self) -> list[list[Box]] | None:
        """The 3D boxes of each frame, in that frame's base frame; None if the clip is not labelled."""
        return None if self._labels is None else [boxes or [] for boxes in self._labels]

    @cached_property
    def labelled(self) -> Bool[np.ndarray, " frames"]:
        """A mask of the labelled frames. Only in these does an empty list of boxes mean that there are no objects."""
        return np.array([boxes is not None for boxes in self._labels or [None] * len(self)])

    @cached_property
    def labelled_by(self) -> str | None:
        """The model that produced the labels; None unless they are model-labelled."""
        provenance = None if self.labels is None else DetectionProvenance.read(self.path / "labels.csv")
        return provenance.model if provenance else None

    @cached_property
    def boxes_2d(self) -> list[list[Box2D] | None] | None:
        """The 2D boxes of each frame, in undistorted pixels; None for a frame, or a clip, that is not labelled."""
        path = self.path / BOXES_2D_FILE_NAME
        return read_boxes_2d(path, len(self)) if path.exists() else None

    @cached_property
    def _labels(self) -> list[list[Box] | None] | None:
        path = self.path / "labels.csv"
        return read_labels(path, len(self)) if path.exists() else None

    @cached_property
    def _scan_motions(self) -> dict[int, Pose]:
        path = self.path / SCAN_MOTION_FILE
        if not path.exists():
            return {}
        times_ns, motions = _read_poses(path)
        return dict(zip(times_ns.tolist(), motions, strict=True))

    @cached_property
    def _image_files(self) -> list[dict[int, str]]:
        return [_index_files_by_time(self.path / "images" / camera.name) for camera in self.cameras]

    def _get_scan_path(self, index: int) -> Path:
        return self.path / "scans" / f"{self.timestamps_ns[index]}.npy"

    def _deskew_scan(self, scan: Scan) -> Float[np.ndarray, "points 4"]:
        """Return the points in the base frame at the time of `scan`."""
        from hyperframes_jax.lidar import deskewing  # Imported here because Numba is slow to load.

        motion = None
        if self.has_poses:
            motion = deskewing.interpolate_motion(self.timestamps_ns, self.world_from_base, scan.timestamp_ns)
        motion = deskewing.apply_gyro_rotation(motion, self.imu, self.base_from_imu, scan.timestamp_ns)
        return deskewing.deskew_scan(scan, motion, self.base_from_lidar)


def add_poses(clip: Clip, times_ns: Times, world_from_base: Pose) -> Clip:
    """Store LiDAR odometry in `clip`, and return the reopened clip. Existing poses are never replaced.

    `world_from_base` has one pose for each of the increasing `times_ns`, and is interpolated to the clip's frames.
    """
    return clip.add_poses(times_ns, world_from_base)


def check_frame_count(frame_count: int, source: str | Path) -> None:
    """Raise `InputError` if `frame_count` exceeds `MAX_FRAME_COUNT`."""
    if frame_count > MAX_FRAME_COUNT:
        raise InputError(f"{source}: has more than the limit of {MAX_FRAME_COUNT:,} frames; split the recording")


def require_distinct_names(clips: Sequence[Clip]) -> None:
    """Raise `InputError` if `clips` is empty or repeats a name, because outputs and scores are keyed by name."""
    if not clips:
        raise InputError("give at least one clip")
    name, count = Counter(clip.name for clip in clips).most_common(1)[0]
    if count > 1:
        raise InputError(f"{count} clips are named {name}; results are keyed by name, so rename their directories")


def _read_poses(path: Path) -> tuple[Times, Pose]:
    table = read_pose_table(path, nanoseconds=True)
    assert table.times_ns is not None
    return table.times_ns, table.poses


def _open_memory_map(path: Path, description: str) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, "r")
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: unreadable {description}: {error}") from error


def _index_files_by_time(directory: Path, suffixes: tuple[str, ...] = STORED_SUFFIXES) -> dict[int, str]:
    """Map each timestamp in nanoseconds to the name of its file in `directory`."""
    file_names: dict[int, str] = {}
    for stem, name in list_image_names(directory, suffixes):
        if not re.fullmatch(r"-?\d{1,19}", stem) or abs(int(stem)) >= 2**63:
            raise InputError(f"{directory / name}: a clip's images and scans are named by their time in nanoseconds")
        indexed_name = file_names.setdefault(int(stem), name)
        if indexed_name != name:
            raise create_duplicate_frame_error(directory, indexed_name, name)
    return file_names


def _check_image_times(directory: Path, file_names: dict[int, str], table_path: Path, times_ns: Times) -> None:
    """Raise `InputError` unless the images in `directory` have exactly the timestamps `times_ns`."""
    for time_ns in map(int, times_ns):
        if time_ns not in file_names:
            raise InputError(
                f"{directory / str(time_ns)}.png (or .jpg): no such image, but {table_path} has a row for it"
            )
    if len(file_names) > len(times_ns):
        extra_ns = np.setdiff1d(list(file_names), times_ns)
        raise InputError(
            f"{table_path}: has no row for {len(extra_ns)} of the images in {directory}, the first at {extra_ns[0]}"
        )


def _validate_recording(
    recording: Iterable[Recorded], cameras: Sequence[Camera], path: str | Path
) -> Iterator[Recorded]:
    """Yield the records of `recording`, and raise `InputError` at the first invalid one."""
    previous_ns = None
    for index, record in enumerate(recording):
        frame = record.frame
        location = f"{path}, frame {index}"
        check_frame_count(index + 1, path)
        if previous_ns is not None and frame.timestamp_ns <= previous_ns:
            raise InputError(f"{location}: its time is not later than the frame before")
        if np.shape(frame.world_from_base) != (4, 4) or not is_rigid(np.asarray(frame.world_from_base)):
            raise InputError(f"{location}: world_from_base is not a 4x4 rigid transform")
        if len(frame.images) != len(cameras):
            raise InputError(f"{location}: has {len(frame.images)} images for {len(cameras)} cameras")
        for image, camera in zip(frame.images, cameras, strict=True):
            check_image(image, camera, location)
        if record.scan is not None:
            check_scan(record.scan, location)
        previous_ns = frame.timestamp_ns
        yield record
    if previous_ns is None:
        raise InputError(f"{path}: the recording has no frames")


def _write_recording(
    directory: Path, cameras: Sequence[Camera], recording: Iterable[Recorded], image_format: ImageFormat
) -> Times:
    """Write the images, scans, poses and labels of `recording`, and return its timestamps."""
    times_ns = []
    poses = []
    frame_boxes = []
    for record in recording:
        time_ns = int(record.frame.timestamp_ns)
        times_ns.append(time_ns)
        poses.append(np.array(record.frame.world_from_base, float))
        frame_boxes.append(None if record.boxes is None else list(record.boxes))
        image_files = record.image_files or [None] * len(cameras)
        for camera, image, image_file in zip(cameras, record.frame.images, image_files, strict=True):
            image_directory = directory / "images" / camera.name
            if image_file and image_file.suffix.lower() in COMPRESSED_SUFFIXES:
                shutil.copyfile(image_file, image_directory / f"{time_ns}{image_file.suffix.lower()}")
            else:
                write_image(image_directory / f"{time_ns}.{image_format}", np.asarray(image))
        if record.scan is not None:
            (directory / "scans").mkdir(exist_ok=True)
            np.save(directory / "scans" / f"{time_ns}.npy", np.asarray(record.scan, np.float32))
    write_poses(directory / "poses.csv", np.array(times_ns), np.array(poses))
    write_labels(directory / "labels.csv", frame_boxes)
    return np.array(times_ns)
