"""Read cameras from calibration files: ROS, Kalibr, EuRoC, OpenCV, ORB-SLAM, VINS, KITTI, a clip.json and others."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.geometry.calibration_entries import (
    check_camera,
    is_field_of_view,
    normalize_entry,
    parse_camera_entry,
    parse_image_size,
    parse_pose_entry,
    reject_unread_keys,
)
from hyperframes_jax.geometry.calibration_formats import KITTI_CAMERA_HEIGHT_M, KittiCalibration, convert_slam_settings
from hyperframes_jax.geometry.camera import MAX_CENTRE_OFFSET, Camera, check_calibrated_intrinsics
from hyperframes_jax.geometry.poses import Pose, invert_pose
from hyperframes_jax.geometry.text_files import (
    Row,
    convert_opencv_xml,
    get_entry_value,
    merge_pairs,
    parse_number_value,
    parse_text_value,
    parse_yaml,
    read_text,
    read_xml,
    split_rows,
    wrap_parse_errors,
)

MAX_CALIBRATION_BYTES = 2**20
MAX_SENSOR_OFFSET_M = 30.0
"""A larger camera height or distance between sensors is assumed to be in centimetres or millimetres."""
MAX_CAMCHAIN_LENGTH = 64
PLACEHOLDER_HEIGHT_M = 1.0


@dataclass(frozen=True)
class Calibration:
    """A camera, and the extrinsics of other sensors that its calibration file states."""

    camera: Camera
    base_from_rectified: Pose | None = None
    """For KITTI's files only: the frame of its tracking labels."""
    body_from_camera: Pose | None = None
    """The body frame is EuRoC's body or Kalibr's IMU, whose axes may have any orientation."""
    time_shift_s: float = 0.0
    """The offset to add to an image's time to get the time on the body's clock."""
    has_mounting: bool = True
    """False if the camera's height is unknown, so that `base_from_camera` is a placeholder."""
    base_from_lidar: Pose | None = None


def read_calibration(
    path: Path,
    size: tuple[int, int] | None = None,
    height_m: float | None = None,
    pitch: float | None = None,
    camera: int | None = None,
    need_mounting: bool = True,
) -> Calibration:
    """Read a calibration file; see `Camera.from_file` for the arguments.

    Without `need_mounting`, an unknown camera height is no error, and the result's `has_mounting` is false.
    """
    check_height_and_pitch(height_m, pitch)
    with wrap_parse_errors(path):
        document = convert_slam_settings(_read_document(path), lambda name: _read_document(path.parent / name))
        if isinstance(document, KittiCalibration):
            return _parse_kitti_document(document, size, height_m, pitch, camera)
        return _parse_mapping_document(document, size, height_m, pitch, camera or 0, need_mounting)


def make_fov_calibration(
    degrees: float, size: tuple[int, int], height_m: float | None = None, pitch: float | None = None
) -> Calibration:
    """Build a pinhole camera with square pixels and a horizontal field of view of `degrees`."""
    check_height_and_pitch(height_m, pitch)
    with wrap_parse_errors("the camera"):
        camera = parse_camera_entry({"fov": degrees}, size, height_m or PLACEHOLDER_HEIGHT_M, pitch)
        check_camera(camera)
    return Calibration(camera, has_mounting=height_m is not None)


def check_height_and_pitch(height_m: float | None, pitch: float | None) -> None:
    """Raise `InputError` if `height_m` is not plausible in metres, or `pitch` in radians."""
    if height_m is not None and not 0 < height_m <= MAX_SENSOR_OFFSET_M:
        raise InputError(
            f"the camera height must be a positive number of metres, at most {MAX_SENSOR_OFFSET_M:g}, not {height_m}"
        )
    if pitch is not None and not abs(pitch) <= math.pi / 2:
        raise InputError(f"the camera pitch is in radians, from -1.57 to 1.57, not {pitch}")


def _read_document(path: Path) -> Any:
    """Parse `path` as JSON, OpenCV XML, KITTI rows, a bare matrix or YAML, in that order of priority."""
    text = read_text(path, MAX_CALIBRATION_BYTES)
    if path.suffix.lower() == ".json":
        with wrap_parse_errors(f"{path}: not valid JSON"):
            document = json.loads(text, object_pairs_hook=merge_pairs)
        if isinstance(document, dict):
            return document
    if path.suffix.lower() == ".xml":
        return convert_opencv_xml(read_xml(path))
    rows = list(split_rows(path, text))
    kitti = KittiCalibration.parse(path, rows)
    if any(len(kitti.rows[f"P_rect_0{index}"].fields) == 12 for index in kitti.camera_indices):
        return kitti
    matrix_rows = list(dropwhile(lambda row: not row.is_data(), rows))
    if matrix_rows and not any(map(Row.is_keyed, rows)):
        return {"camera_matrix": [value for row in matrix_rows for value in row.parse_numbers()]}
    return parse_yaml(text)


def _parse_kitti_document(
    document: KittiCalibration,
    size: tuple[int, int] | None,
    height_m: float | None,
    pitch: float | None,
    camera_index: int | None,
) -> Calibration:
    unread_pairs = [(key, row.fields) for key, row in document.rows.items() if not re.fullmatch(r"D_0\d", key)]
    reject_unread_keys(unread_pairs, check_extrinsics=False)
    base_from_rectified = document.compute_base_from_rectified(height_m or KITTI_CAMERA_HEIGHT_M, pitch or 0.0)
    if camera_index is None:
        camera_index = document.camera_indices[0]
    camera = document.build_camera(camera_index, size, base_from_rectified)
    rectified_from_lidar = document.read_rectified_from_lidar()
    base_from_lidar = None if rectified_from_lidar is None else base_from_rectified @ rectified_from_lidar

    check_camera(camera)
    if size:
        _check_resolution(camera, size, has_stated_size=f"S_rect_0{camera_index}" in document.rows)
    check_calibrated_intrinsics(camera.intrinsics, (camera.width, camera.height))
    return Calibration(camera, base_from_rectified, base_from_lidar=base_from_lidar)


def _parse_mapping_document(
    document: Any,
    size: tuple[int, int] | None,
    height_m: float | None,
    pitch: float | None,
    camera_index: int,
    need_mounting: bool,
) -> Calibration:
    entries = _list_camera_entries(document)
    if not 0 <= camera_index < len(entries):
        raise ValueError(f"has no camera {camera_index}; it holds {len(entries)}, counted from 0")
    entry = normalize_entry(entries[camera_index])
    if entries[camera_index] is not document:
        top_level_pairs = [pair for pair in document.items() if not re.fullmatch(r"(?i)cameras|(cam|imu)\d+", pair[0])]
        reject_unread_keys(top_level_pairs, check_extrinsics=False)
    uses_stated_mounting = get_entry_value(entry, "base_from_camera") is not None and pitch is None
    has_mounting = need_mounting or uses_stated_mounting or height_m is not None
    has_stated_size = parse_image_size(entry) is not None
    camera = parse_camera_entry(entries[camera_index], size, height_m if has_mounting else PLACEHOLDER_HEIGHT_M, pitch)
    calibration = replace(_add_extrinsics(camera, document, camera_index), has_mounting=has_mounting)

    check_camera(calibration.camera)
    if size:
        _check_resolution(camera, size, has_stated_size)
    if not is_field_of_view(entry):
        is_cropped = parse_text_value(get_entry_value(entry, "cropped"), "cropped").lower() in ("true", "1", "yes")
        is_manifest = get_entry_value(document, "format_version") is not None
        check_calibrated_intrinsics(camera.intrinsics, (camera.width, camera.height), is_cropped or is_manifest)
    return calibration


def _list_camera_entries(document: Any) -> list[Any]:
    entries = get_entry_value(document, "cameras")
    return entries if isinstance(entries, list) else _list_camchain_entries(document) or [document]


def _list_camchain_entries(document: Any) -> list[Any]:
    """List the entries `cam0`, `cam1` and so on of a Kalibr camchain."""
    return list(takewhile(bool, (get_entry_value(document, f"cam{index}") for index in range(MAX_CAMCHAIN_LENGTH))))


def _add_extrinsics(camera: Camera, document: Any, camera_index: int) -> Calibration:
    """Combine `camera` with the poses that `document` states relative to other cameras, the IMU and the LiDAR."""
    entry = _list_camera_entries(document)[camera_index]
    if camchain := _list_camchain_entries(document):
        base_from_camera = camera.base_from_camera @ _compute_first_from_last(camchain[: camera_index + 1])
        camera = replace(camera, name=f"cam{camera_index}", base_from_camera=base_from_camera)
    is_sustech_points = get_entry_value(entry, "intrinsic")
    camera_from_lidar = _parse_extrinsic(entry, "extrinsic") if is_sustech_points else None
    stated_base_from_camera = _parse_extrinsic(entry, "base_from_camera")
    stated_base_from_lidar = _parse_extrinsic(document, "base_from_lidar")
    if stated_base_from_camera is not None and stated_base_from_lidar is not None:
        camera_from_lidar = invert_pose(stated_base_from_camera) @ stated_base_from_lidar
    return Calibration(
        camera,
        body_from_camera=_parse_body_from_camera(entry),
        time_shift_s=parse_number_value(get_entry_value(entry, "timeshift_cam_imu") or 0, "timeshift_cam_imu"),
        base_from_lidar=None if camera_from_lidar is None else camera.base_from_camera @ camera_from_lidar,
    )


def _compute_first_from_last(camchain: Sequence[Any]) -> Pose:
    """Compute the pose of the last camera of `camchain` in the frame of its first."""
    if len(camchain) == 1:
        return np.eye(4)
    last_from_previous = _parse_extrinsic(camchain[-1], "T_cn_cnm1")
    if last_from_previous is not None:
        return _compute_first_from_last(camchain[:-1]) @ invert_pose(last_from_previous)
    body_from_first = _parse_body_from_camera(camchain[0])
    body_from_last = _parse_body_from_camera(camchain[-1])
    if body_from_first is None or body_from_last is None:
        raise ValueError(f"cam{len(camchain) - 1} has neither T_cn_cnm1 nor T_cam_imu, so its pose is unknown")
    return invert_pose(body_from_first) @ body_from_last


def _parse_body_from_camera(entry: Any) -> Pose | None:
    camera_from_body = _parse_extrinsic(entry, "T_cam_imu")
    if camera_from_body is not None:
        return invert_pose(camera_from_body)
    return _parse_extrinsic(entry, "T_BS" if get_entry_value(entry, "t_bs") else "T_imu_cam")


def _parse_extrinsic(entry: Any, key: str) -> Pose | None:
    value = get_entry_value(entry, key.lower())
    if value is None:
        return None
    pose = parse_pose_entry(value, key)
    distance = np.linalg.norm(pose[:3, 3])
    if distance > MAX_SENSOR_OFFSET_M:
        raise ValueError(
            f"the translation of {key} is {distance:g} long, over {MAX_SENSOR_OFFSET_M:g}; give it in metres"
        )
    return pose


def _check_resolution(camera: Camera, size: tuple[int, int], has_stated_size: bool) -> None:
    """Raise `ValueError` unless `camera` was calibrated for images of `size`."""
    if size != (camera.width, camera.height):
        raise ValueError(f"calibrates {camera.width}x{camera.height} images, but these are {size[0]}x{size[1]}")
    centre = camera.intrinsics[:2, 2]
    if not has_stated_size and np.abs(centre / size - 0.5).max() > MAX_CENTRE_OFFSET:
        raise ValueError(
            f"seems to be for another resolution: its principal point ({centre[0]:.0f}, {centre[1]:.0f}) is far from "
            f"the centre of {size[0]}x{size[1]} images. If they are cropped, state the size in a YAML calibration"
        )
