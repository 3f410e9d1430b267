"""Read 3D labels into the base frame: KITTI's tracklet, tracking and object formats, SUSTechPOINTS, and CSV.

KITTI's text formats also contain 2D boxes, which are read here too.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from scipy.spatial.transform import Rotation

from hyperframes_jax.clips.frame_names import FrameMatchConfig, match_names, match_numbers
from hyperframes_jax.clips.labels import assign_track_ids, read_labels
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.geometry.boxes import Box, Box2D, make_base_frame_box
from hyperframes_jax.geometry.poses import Pose
from hyperframes_jax.geometry.text_files import (
    Row,
    get_entry_value,
    is_number,
    parse_list_value,
    parse_number_value,
    parse_text_value,
    read_json,
    read_rows,
    read_xml,
    wrap_parse_errors,
)

UNKNOWN_OCCLUSION = 3
OBJECT_FIELD_COUNT = 15
TRACKING_FIELD_COUNT = 17
"""A tracking label is a frame number and a track id, followed by an object label."""
MAX_PROBE_ROW_COUNT = 1000
MAX_KITTI_FRAME_NUMBER = 10**6

_LIDAR_FORMATS = {".xml": "tracklets", ".json": "SUSTechPOINTS labels"}
"""The formats whose boxes are in the LiDAR's frame, by suffix."""
_NON_LABEL_STEMS = {"classes", "labels", "readme"}

type _NamedBoxes = list[tuple[str, Box]]
"""Boxes with the names of their tracks. A box without a track has an empty name."""


def read_label_file(
    path: Path,
    frame_names: Sequence[str],
    base_from_rectified: Pose | None = None,
    base_from_lidar: Pose | None = None,
    options: FrameMatchConfig | None = None,
) -> list[list[Box] | None]:
    """Read the boxes of each frame in its base frame; None for a frame that is not labelled.

    Args:
        path: A file, or a directory of one file per frame.
        frame_names: The images' file names in order; for a video, the frames' numbers.
        base_from_rectified: From a KITTI calibration, for KITTI's object and tracking labels.
        base_from_lidar: For tracklets and SUSTechPOINTS.
        options: How the file's names and numbers are matched to `frame_names`.
    """
    options = options or FrameMatchConfig()
    files = list_label_files(path) if path.is_dir() else [path]
    label_format = detect_label_format(files[0], path.is_dir())
    if label_format == "csv":
        first_frame = options.first_frame or 0
        return drop_leading_frames(path, read_labels(path, len(frame_names) + first_frame), first_frame)
    base_from_sensor = base_from_lidar if label_format in _LIDAR_FORMATS.values() else base_from_rectified
    if base_from_sensor is None and label_format in ("tracking", "object"):
        raise InputError(f"{path}: KITTI labels need a KITTI calibration")
    if base_from_sensor is None:
        raise InputError(f"{path}: {label_format} are in the LiDAR's frame, which the calibration does not give")
    if label_format in ("tracking", "tracklets"):
        read_sequence = read_tracklets if label_format == "tracklets" else read_tracking_labels
        numbered_boxes = read_sequence(path, base_from_sensor)
        frame_boxes = match_numbers(path, numbered_boxes, frame_names, infer_first_kitti_number(frame_names), options)
        return [boxes or [] for boxes in frame_boxes]
    read_frame = _read_untracked_objects if label_format == "object" else _read_sustech_labels
    frame_files = match_names(path, ((file.name, file) for file in files), frame_names, options)
    return _assign_tracks([None if file is None else read_frame(file, base_from_sensor) for file in frame_files])


def _assign_tracks(frames: Sequence[_NamedBoxes | None]) -> list[list[Box] | None]:
    track_ids = iter(assign_track_ids([name for boxes in frames for name, _ in boxes or []]))
    return [None if boxes is None else [replace(box, track=next(track_ids)) for _, box in boxes] for boxes in frames]


def drop_leading_frames[T](path: Path, frames: list[list[T] | None], first_frame: int) -> list[list[T] | None]:
    """Return the frames of a CSV from `first_frame` on. The frames before it must be empty."""
    if any(frames[:first_frame]):
        raise InputError(f"{path}: has boxes before frame {first_frame}, which --first-frame gives as the first")
    return frames[first_frame:]


def is_in_lidar_frame(path: Path) -> bool:
    """Whether the labels at `path` were made on scans, and are therefore valid at the scans' timestamps."""
    file = list_label_files(path)[0] if path.is_dir() else path
    return file.suffix.lower() in _LIDAR_FORMATS


def list_label_files(directory: Path) -> list[Path]:
    """List the per-frame .json or .txt files in `directory`, or in its subdirectory `label` or `label_2`."""
    directory = next((directory / name for name in ("label", "label_2") if (directory / name).is_dir()), directory)
    paths = sorted(path for path in directory.iterdir() if not path.name.startswith("."))
    paths = [path for path in paths if path.name.lower().partition(".")[0] not in _NON_LABEL_STEMS] or paths
    for suffix in (".json", ".txt"):
        if label_paths := [path for path in paths if path.suffix.lower() == suffix]:
            return label_paths
    raise InputError(f"{directory}: holds no labels: one .txt (KITTI) or .json (SUSTechPOINTS) file a frame")


def detect_label_format(path: Path, is_per_frame: bool) -> str:
    """Return `tracklets`, `SUSTechPOINTS labels`, `tracking`, `object` or `csv`.

    `is_per_frame` means that `path` is one file of a directory with one file per frame.
    """
    suffix = path.suffix.lower()
    if suffix in _LIDAR_FORMATS:
        return _LIDAR_FORMATS[suffix]
    if is_per_frame:
        return "object"
    for row in islice(read_rows(path), MAX_PROBE_ROW_COUNT):
        has_tracking_width = len(row.fields) in (TRACKING_FIELD_COUNT, TRACKING_FIELD_COUNT + 1)
        if row.is_data() and (suffix != ".csv" or has_tracking_width):
            return "tracking" if is_number(row.fields[0]) else "object"
        if {"yaw", "length"} & {field.lower().partition("_")[0] for field in row.fields}:
            return "csv"
    return "csv"


def infer_first_kitti_number(frame_names: Sequence[str]) -> int:
    """Return KITTI's number for the first frame of a shortened drive, or 0. Names from 1 are taken as a video's."""
    first_stem = Path(frame_names[0]).stem
    last_stem = Path(frame_names[-1]).stem
    if not (first_stem.isdecimal() and last_stem.isdecimal()):
        return 0
    first_number = int(first_stem)
    is_consecutive = int(last_stem) - first_number == len(frame_names) - 1
    return first_number if is_consecutive and 1 < first_number < MAX_KITTI_FRAME_NUMBER else 0


def read_tracklets(path: Path, base_from_lidar: Pose) -> dict[int, list[Box]]:
    """Read the XML of KITTI's raw set, by frame number. A pose is a box's bottom centre in the LiDAR's frame."""
    tracklets = read_xml(path).find("tracklets")
    if tracklets is None:
        raise InputError(f"{path}: has no <tracklets>")
    frame_boxes = defaultdict(list)
    for track_id, tracklet in enumerate(tracklets.iterfind("item")):
        location = f"{path}, tracklet {track_id}"
        length, width, height, first_frame = _parse_xml_numbers(tracklet, location, "l", "w", "h", "first_frame")
        size = (length, width, height)
        if min(size) <= 0 or first_frame < 0:
            raise InputError(f"{location}: its size must be positive, and its first frame 0 or later")
        class_name = parse_text_value(tracklet.findtext("objectType"), "objectType")
        if class_name == "DontCare":
            continue
        for frame, pose in enumerate(tracklet.iterfind("poses/item"), int(first_frame)):
            x, y, z, yaw, occlusion = _parse_xml_numbers(pose, location, "tx", "ty", "tz", "rz", "occlusion")
            centre = (x, y, z + height / 2)
            heading = (np.cos(yaw), np.sin(yaw), 0)
            occlusion = _normalise_occlusion(occlusion)
            box = make_base_frame_box(track_id, class_name, base_from_lidar, centre, heading, size, occlusion)
            frame_boxes[frame].append(box)
    return dict(frame_boxes)


def _parse_xml_numbers(element: ElementTree.Element, location: str, *tags: str) -> list[float]:
    for tag in tags:
        if not is_number(element.findtext(tag, "")):
            raise InputError(f"{location}: <{tag}> is missing or not a number")
    return [float(element.findtext(tag, "")) for tag in tags]


def read_tracking_labels(path: Path, base_from_rectified: Pose) -> dict[int, list[Box]]:
    """Read the 3D boxes in a file of KITTI's tracking set, by frame number."""
    rows = _read_kitti_rows(path, TRACKING_FIELD_COUNT, "a KITTI tracking label")
    if not rows:
        raise InputError(f"{path}: holds no labels")
    frame_boxes = defaultdict(list)
    frame_track_pairs = set()
    for row in rows:
        frame = row.parse_integer(0)
        track_id = row.parse_integer(1)
        if box := _parse_kitti_box(Row(path, row.line, row.fields[2:]), track_id, base_from_rectified):
            if frame < 0:
                raise row.make_error("its frame must be 0 or later")
            if (frame, track_id) in frame_track_pairs:
                raise row.make_error(f"track {track_id} appears twice in frame {frame}")
            frame_track_pairs.add((frame, track_id))
            frame_boxes[frame].append(box)
    return dict(frame_boxes)


def read_tracking_boxes_2d(path: Path) -> dict[int, list[Box2D]]:
    """Read the 2D boxes in a file of KITTI's tracking set, by frame number."""
    frame_boxes = defaultdict(list)
    for row in _read_kitti_rows(path, TRACKING_FIELD_COUNT, "a KITTI tracking label"):
        if box := _parse_kitti_box_2d(Row(path, row.line, row.fields[2:]), row.parse_integer(1)):
            frame_boxes[row.parse_integer(0)].append(box)
    return dict(frame_boxes)


def read_object_labels(path: Path, base_from_rectified: Pose) -> list[Box]:
    """Read the 3D boxes of one frame of KITTI's object set. It has no tracks, so a box's id is its row index."""
    rows = _read_kitti_rows(path, OBJECT_FIELD_COUNT, "a KITTI object label")
    boxes = (_parse_kitti_box(row, index, base_from_rectified) for index, row in enumerate(rows))
    return [box for box in boxes if box]


def read_object_boxes_2d(path: Path) -> list[Box2D]:
    """Read the 2D boxes of one frame of KITTI's object set, with the ids of `read_object_labels`."""
    rows = _read_kitti_rows(path, OBJECT_FIELD_COUNT, "a KITTI object label")
    boxes = (_parse_kitti_box_2d(row, index) for index, row in enumerate(rows))
    return [box for box in boxes if box]


def _read_untracked_objects(path: Path, base_from_rectified: Pose) -> _NamedBoxes:
    return [("", box) for box in read_object_labels(path, base_from_rectified)]


def _read_kitti_rows(path: Path, field_count: int, description: str) -> list[Row]:
    """Read the rows below any title. Each has `field_count` fields, or one more for a detector's score."""
    rows = dropwhile(lambda row: not row.is_data(), read_rows(path))
    return [
        row if len(row.fields) == field_count + 1 else row.require_field_count(field_count, description) for row in rows
    ]


def _parse_kitti_box(row: Row, track_id: int, base_from_rectified: Pose) -> Box | None:
    """Parse an object label, which gives the box's bottom centre in camera 0's rectified frame. None for DontCare."""
    class_name = row.fields[0]
    if class_name.lower() == "dontcare":
        return None
    height, width, length, x, y, z, rotation_y = row.parse_numbers(8, 15)
    size = (length, width, height)
    if min(size) <= 0:
        raise row.make_error("the box's size must be positive")
    centre = (x, y - height / 2, z)
    heading = (np.cos(rotation_y), 0, -np.sin(rotation_y))
    occlusion = _normalise_occlusion(row.parse_integer(2))
    return make_base_frame_box(track_id, class_name, base_from_rectified, centre, heading, size, occlusion)


def _parse_kitti_box_2d(row: Row, track_id: int) -> Box2D | None:
    left, top, right, bottom = row.parse_numbers(4, 8)
    if row.fields[0].lower() == "dontcare" or left >= right or top >= bottom:
        return None
    return Box2D(track_id, row.fields[0], (left, top, right, bottom), _normalise_occlusion(row.parse_integer(2)))


def _normalise_occlusion(occlusion: float) -> int:
    """Return 0 (visible) to 2 (mostly occluded), or `UNKNOWN_OCCLUSION`, for which tracklets write -1."""
    return int(occlusion) if 0 <= occlusion <= 2 else UNKNOWN_OCCLUSION


def _read_sustech_labels(path: Path, base_from_lidar: Pose) -> _NamedBoxes:
    """Read one frame of SUSTechPOINTS, which gives each box's centre, size and Euler angles in the LiDAR's frame."""
    document = read_json(path)
    with wrap_parse_errors(path):
        content = get_entry_value(document, "objs") if isinstance(document, dict) else document
        entries = parse_list_value(content, "SUSTechPOINTS objects")
    boxes = []
    track_names = set()
    for index, entry in enumerate(entries):
        with wrap_parse_errors(f"{path}, object {index}"):
            centre = _parse_sustech_vector(entry, "position")
            size = _parse_sustech_vector(entry, "scale")
            angles_rad = _parse_sustech_vector(entry, "rotation")
            class_name = parse_text_value(get_entry_value(entry, "obj_type"), "obj_type")
            track_name = parse_text_value(get_entry_value(entry, "obj_id"), "obj_id")
            if min(size) <= 0 or not class_name:
                raise ValueError("its scale must be positive, and its obj_type not empty")
            if track_name and track_name in track_names:
                raise ValueError(f"obj_id {track_name[:40]} appears twice")
        track_names.add(track_name)
        heading = Rotation.from_euler("XYZ", angles_rad).apply(np.array([1.0, 0, 0]))
        boxes.append((track_name, make_base_frame_box(0, class_name, base_from_lidar, centre, heading, size)))
    return boxes


def _parse_sustech_vector(entry: Any, key: str) -> tuple[float, float, float]:
    vector = get_entry_value(get_entry_value(entry, "psr"), key)
    x, y, z = (parse_number_value(get_entry_value(vector, axis), f"psr.{key}.{axis}") for axis in "xyz")
    return x, y, z
