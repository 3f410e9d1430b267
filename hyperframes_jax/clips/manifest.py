"""A clip's metadata files.

clip.json contains the format version, the cameras and the sensor mountings. source.json lists the frames of the
recording that the clip was imported from, so that labels can be matched to them later.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
from jaxtyping import Int

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.serialization import read_dataclass, write_dataclass
from hyperframes_jax.core.timestamps import SECOND_NS
from hyperframes_jax.geometry.calibration import MAX_CALIBRATION_BYTES
from hyperframes_jax.geometry.calibration_entries import check_camera, parse_camera_entry, parse_pose_entry
from hyperframes_jax.geometry.camera import Camera
from hyperframes_jax.geometry.poses import Pose
from hyperframes_jax.geometry.text_files import merge_pairs, read_text, wrap_parse_errors

FORMAT_VERSION = 1
MAX_CAMERA_COUNT = 16
SOURCE_FILE_NAME = "source.json"
NO_TIMESTAMP = -(2**63)
OBJECT_FRAME_SPACING_NS = 10 * SECOND_NS
"""The interval between independent frames, as of KITTI's object set. It exceeds the history of any model."""

PoseSource = Literal["recorded", "stationary", "video", "lidar", "none"]

_REQUIRED_CAMERA_KEYS = ("name", "width", "height", "intrinsics", "base_from_camera")
_CAMERA_NAME_PATTERN = re.compile(r"\w[\w. -]{0,63}")
_INNERMOST_LIST_PATTERN = re.compile(r"\[\n([^][{}]*)\]")


def read_manifest(path: Path) -> tuple[tuple[Camera, ...], Pose]:
    """Read the cameras and `base_from_lidar` from a clip.json."""
    return parse_manifest(read_text(path, MAX_CALIBRATION_BYTES), path)


def parse_manifest(text: str, path: Path) -> tuple[tuple[Camera, ...], Pose]:
    """Parse and validate the cameras and `base_from_lidar` in `text`. Error messages name `path`."""
    with wrap_parse_errors(path):
        manifest = json.loads(text, object_pairs_hook=merge_pairs)
        version = manifest.get("format_version") if isinstance(manifest, dict) else None
        if version != FORMAT_VERSION:
            raise ValueError(f"has format_version {version!r}, but this release reads {FORMAT_VERSION}")
        cameras = _parse_cameras(manifest.get("cameras"))
        base_from_lidar = parse_pose_entry(manifest.get("base_from_lidar", np.eye(4).tolist()), "base_from_lidar")
        return cameras, base_from_lidar


def _parse_cameras(entries: Any) -> tuple[Camera, ...]:
    if not isinstance(entries, list) or len(entries) > MAX_CAMERA_COUNT:
        raise ValueError(f"cameras must list up to {MAX_CAMERA_COUNT} cameras")
    for entry in entries:
        missing_keys = [key for key in _REQUIRED_CAMERA_KEYS if not isinstance(entry, dict) or entry.get(key) is None]
        if missing_keys:
            raise ValueError(f"a camera lacks {', '.join(missing_keys)}")
    cameras = tuple(map(parse_camera_entry, entries))
    for camera in cameras:
        check_camera(camera)
        if not _CAMERA_NAME_PATTERN.fullmatch(camera.name):
            raise ValueError(f"the camera name {camera.name!r} is not a plain directory name")
    if len({camera.name.casefold() for camera in cameras}) < len(cameras):
        raise ValueError("two cameras have the same name")
    return cameras


def read_provenance(path: Path) -> tuple[PoseSource, Pose | None, bool]:
    """Read `pose_source`, `base_from_imu` and `scans_deskewed` from a clip.json."""
    with wrap_parse_errors(path):
        manifest = json.loads(read_text(path, MAX_CALIBRATION_BYTES))
        pose_source = manifest.get("pose_source", "recorded")
        if pose_source not in get_args(PoseSource):
            raise ValueError(f"pose_source is one of {', '.join(get_args(PoseSource))}, not {pose_source!r}")
        scans_deskewed = manifest.get("scans_deskewed", False)
        if not isinstance(scans_deskewed, bool):
            raise ValueError(f"scans_deskewed is true or false, not {scans_deskewed!r}")
        imu_entry = manifest.get("base_from_imu")
        base_from_imu = None if imu_entry is None else parse_pose_entry(imu_entry, "base_from_imu")
        return pose_source, base_from_imu, scans_deskewed


def format_manifest(
    cameras: Sequence[Camera],
    base_from_lidar: Pose | None,
    base_from_imu: Pose | None = None,
    pose_source: PoseSource = "recorded",
    scans_deskewed: bool = False,
) -> str:
    """Return the text of a clip.json, with one matrix row per line. Default values are omitted."""
    manifest: dict[str, object] = {"format_version": FORMAT_VERSION, "cameras": list(map(_to_camera_entry, cameras))}
    if base_from_lidar is not None:
        manifest["base_from_lidar"] = np.asarray(base_from_lidar).tolist()
    if base_from_imu is not None:
        manifest["base_from_imu"] = np.asarray(base_from_imu).tolist()
    if pose_source != "recorded":
        manifest["pose_source"] = pose_source
    if scans_deskewed:
        manifest["scans_deskewed"] = True
    text = json.dumps(manifest, indent=2)
    return _INNERMOST_LIST_PATTERN.sub(lambda match: f"[{' '.join(match[1].split())}]", text) + "\n"


def _to_camera_entry(camera: Camera) -> dict[str, object]:
    keys = [*_REQUIRED_CAMERA_KEYS, "distortion"]
    if camera.distortion_model != "radtan":
        keys.append("distortion_model")
    return {key: np.asarray(getattr(camera, key)).tolist() for key in keys}


@dataclass(frozen=True)
class SourceFrames:
    """All images or all scans of a recording in order, including those that the import dropped."""

    timestamps_ns: Int[np.ndarray, " frames"]
    """On the clip's clock; `NO_TIMESTAMP` where the import assigned none."""
    names: tuple[str, ...] = ()
    """File names; empty if the frames only have numbers, as in a video."""
    are_scans: bool = False

    def __post_init__(self) -> None:
        if np.ndim(self.timestamps_ns) != 1 or np.asarray(self.timestamps_ns).dtype.kind != "i":
            raise InputError("timestamps_ns must be a list of integers")
        if len(self.names) not in (0, len(self.timestamps_ns)) or not all(isinstance(name, str) for name in self.names):
            raise InputError("names must be empty, or hold one string for each timestamp")

    @classmethod
    def from_names(cls, names: Sequence[str], times_ns: Mapping[int, int], are_scans: bool = False) -> "SourceFrames":
        """Create the frames from `names`. `times_ns` maps an index into `names` to that frame's timestamp."""
        timestamps_ns = np.array([times_ns.get(index, NO_TIMESTAMP) for index in range(len(names))], np.int64)
        return cls(timestamps_ns, tuple(names), are_scans)

    def get_names(self) -> Sequence[str]:
        """Return the file names, or the frame numbers as text if there are none."""
        return self.names or [str(index) for index in range(len(self.timestamps_ns))]

    def find_indices(self, timestamps_ns: Sequence[int]) -> list[int | None]:
        """Return the index of the first source frame at each timestamp, or None where there is none."""
        indices = {time_ns: index for index, time_ns in reversed(list(enumerate(self.timestamps_ns.tolist())))}
        return [indices.get(time_ns) for time_ns in timestamps_ns]


@dataclass(frozen=True)
class ClipSource:
    """The content of source.json. The field names here and in `SourceFrames` are its keys."""

    sequences: tuple[SourceFrames, ...]
    """The first camera's images, the scans, or both."""
    raw_cameras: tuple[Camera, ...] = ()
    """The first camera with its distortion, if the import may have undistorted its images."""
    base_from_rectified: Pose | None = None
    """The transform for KITTI's 3D labels, from a KITTI calibration."""
    first_frame: int | None = None
    """The number that label files give to the first of unnamed frames. None for a video, where tools differ."""
    is_excerpt: bool = False
    """Whether label tables may cover more frames than the recording has, as those of a shortened KITTI drive do."""

    def write(self, clip_directory: Path) -> None:
        """Write source.json into `clip_directory`."""
        write_dataclass(clip_directory / SOURCE_FILE_NAME, self, FORMAT_VERSION)

    @classmethod
    def read(cls, clip_directory: Path) -> "ClipSource | None":
        """Read source.json, or return None for a clip without it, such as one of release 0.1.0."""
        path = clip_directory / SOURCE_FILE_NAME
        return read_dataclass(path, cls, FORMAT_VERSION) if path.exists() else None
