"""Read KITTI's calibration files, and convert the settings files of ORB-SLAM and VINS to a Kalibr camchain.

KITTI's raw, tracking, object and odometry sets are supported, as are ORB-SLAM 2 and 3, VINS-Mono and VINS-Fusion.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.geometry.calibration_entries import has_nonzero_number, parse_pose_entry
from hyperframes_jax.geometry.camera import Camera, check_intrinsics
from hyperframes_jax.geometry.poses import Pose, invert_pose, is_rigid, make_camera_mounting, make_pose
from hyperframes_jax.geometry.text_files import (
    Row,
    are_values_equal,
    get_entry_value,
    parse_array_value,
    parse_text_value,
    read_rows,
)

KITTI_CAMERA_HEIGHT_M = 1.65
KITTI_FPS = 10.0

_KITTI_KEY_ALIASES = {
    "R0_rect": "R_rect_00",
    "R_rect": "R_rect_00",
    "Tr_velo_cam": "Tr_velo_to_cam",
    "Tr_imu_velo": "Tr_imu_to_velo",
    **{f"P{index}": f"P_rect_0{index}" for index in range(4)},
}
_CAMODOCAL_FISHEYE_KEYS = {"k2": "k1", "k3": "k2", "k4": "k3", "k5": "k4"}
"""camodocal numbers its Kannala-Brandt coefficients from 2."""
_VINS_UNKNOWN_EXTRINSIC = "2"
"""With this `estimate_extrinsic`, the matrices in the file are placeholders."""


@dataclass(frozen=True)
class KittiCalibration:
    """The rows of a KITTI calibration file, by key.

    The frame `rectified` is the rectified frame of camera 0, in which KITTI gives tracking labels and odometry poses.
    """

    path: Path
    rows: dict[str, Row]
    conflicts: dict[str, Row] = field(default_factory=dict)
    """The rows that repeat a key with other values. Reading such a key is an error."""

    @classmethod
    def parse(cls, path: Path, rows: Iterable[Row]) -> "KittiCalibration":
        """Index `rows` by key. Rows of twelve numbers with no key are the projections of cameras 0, 1 and so on."""
        rows_by_key: dict[str, Row] = {}
        conflicts: dict[str, Row] = {}
        unkeyed_rows = []
        for row in rows:
            key, _, first_value = row.fields[0].capitalize().partition(":")
            if key[:1].isalpha():
                values = [value for value in (first_value, *row.fields[1:]) if value not in ("", ":")]
                key = _KITTI_KEY_ALIASES.get(key, key)
                if key in rows_by_key and not are_values_equal(rows_by_key[key].fields, values):
                    conflicts[key] = row
                rows_by_key[key] = Row(path, row.line, values)
            elif len(row.fields) == 12:
                unkeyed_rows.append(row)
        if "Data" not in rows_by_key:  # the `data` of a YAML matrix may wrap onto a line of twelve numbers
            rows_by_key = {f"P_rect_0{index}": row for index, row in enumerate(unkeyed_rows)} | rows_by_key
        return cls(path, rows_by_key, conflicts)

    @classmethod
    def read(cls, path: Path) -> "KittiCalibration":
        """Read and parse the file at `path`."""
        return cls.parse(path, read_rows(path))

    @property
    def camera_indices(self) -> list[int]:
        """The cameras in the file, in order of preference: left before right, and colour before grey."""
        return [index for index in (2, 0, 3, 1) if f"P_rect_0{index}" in self.rows]

    def parse_matrix(self, key: str, *shape: int) -> np.ndarray:
        """Parse the row `key` as an array of `shape`."""
        if key not in self.rows:
            aliases = [alias for alias, canonical_key in _KITTI_KEY_ALIASES.items() if canonical_key == key]
            raise InputError(f"{self.path}: has no {' or '.join([key, *aliases])} row")
        row = self._get_row(key).require_field_count(int(np.prod(shape)), key)
        return np.reshape(row.parse_numbers(), shape)

    def parse_pose(self, key: str, translation_key: str | None = None) -> Pose:
        """Parse a transform from one 3x4 row, from a rotation row and a translation row, or from a rotation alone."""
        if key.startswith("Tr"):
            pose = np.vstack([self.parse_matrix(key, 3, 4), (0, 0, 0, 1)])
        else:
            rotation = self.parse_matrix(key, 3, 3)
            pose = make_pose(rotation, self.parse_matrix(translation_key, 3) if translation_key else [0, 0, 0])
        if not is_rigid(pose):
            raise self.rows[key].make_error(f"{key} is not a rotation")
        return pose

    def compute_base_from_rectified(self, height_m: float = KITTI_CAMERA_HEIGHT_M, pitch: float = 0.0) -> Pose:
        """Compute the transform to a base frame on the ground, `height_m` below the first of `camera_indices`."""
        if not self.camera_indices:
            raise InputError(f"{self.path}: has no projection row such as P2 or P_rect_02")
        return make_camera_mounting(height_m, pitch) @ self._compute_camera_from_rectified(self.camera_indices[0])

    def read_rectified_from_lidar(self) -> Pose | None:
        """Read the LiDAR's extrinsic from this file or, in the raw set, from the sibling calib_velo_to_cam.txt."""
        if "Tr" in self.rows:
            return self.parse_pose("Tr")
        if "R_rect_00" not in self.rows:
            return None
        if "Tr_velo_to_cam" in self.rows:
            return self.parse_pose("R_rect_00") @ self.parse_pose("Tr_velo_to_cam")
        sibling_path = self.path.with_name("calib_velo_to_cam.txt")
        if not sibling_path.exists():
            return None
        return self.parse_pose("R_rect_00") @ self.read(sibling_path).parse_pose("R", "T")

    def build_camera(self, index: int, size: tuple[int, int] | None, base_from_rectified: Pose) -> Camera:
        """Build the raw camera `index` if `size` is its sensor's, and the rectified camera otherwise."""
        name = f"camera_{index}"
        base_from_camera = base_from_rectified @ invert_pose(self._compute_camera_from_rectified(index))
        if size and size == self._parse_size(f"S_0{index}") != self._parse_size(f"S_rect_0{index}"):
            distortion = tuple(self.parse_matrix(f"D_0{index}", 5).tolist())
            base_from_raw = base_from_camera @ self.parse_pose(f"R_rect_0{index}")
            intrinsics = self.parse_matrix(f"K_0{index}", 3, 3)
            check_intrinsics(intrinsics, size)
            return Camera(name, *size, intrinsics, base_from_raw, distortion)
        size = self._parse_size(f"S_rect_0{index}") or size
        if not size:
            raise InputError(f"{self.path}: gives no image size; pass size=(width, height)")
        intrinsics = self._parse_projection(index)[:, :3]
        check_intrinsics(intrinsics, size)
        return Camera(name, *size, intrinsics, base_from_camera)

    def _get_row(self, key: str) -> Row:
        if row := self.conflicts.get(key):
            raise row.make_error(
                f"the key {row.fields[0].partition(':')[0]!r} is repeated with different values; delete one"
            )
        return self.rows[key]

    def _parse_size(self, key: str) -> tuple[int, int] | None:
        if key not in self.rows:
            return None
        row = self._get_row(key).require_field_count(2, key)
        return row.parse_integer(0), row.parse_integer(1)

    def _parse_projection(self, index: int) -> Float[np.ndarray, "3 4"]:
        key = f"P_rect_0{index}"
        projection = self.parse_matrix(key, 3, 4)
        if np.linalg.det(projection[:, :3]) <= 0:
            raise self.rows[key].make_error("is not a camera's projection matrix")
        return projection

    def _compute_camera_from_rectified(self, index: int) -> Pose:
        projection = self._parse_projection(index)
        return make_pose(np.eye(3), np.linalg.solve(projection[:, :3], projection[:, 3]))


def convert_slam_settings(document: Any, read_sibling: Callable[[str], Any]) -> Any:
    """Convert ORB-SLAM or VINS settings to Kalibr's keys, and return any other `document` unchanged.

    `read_sibling` parses a file by its path relative to the document.
    """
    if get_entry_value(document, "camera.fx", "camera1.fx") is not None:
        return _convert_orb_slam(document)
    if get_entry_value(document, "cam0_calib") is not None:
        return _convert_vins_fusion(document, read_sibling)
    if get_entry_value(document, "projection_parameters") is not None:
        return _convert_vins_mono(document)
    return document


def _select_prefix(document: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Select the keys that start with `prefix` in any letter case, and remove the prefix."""
    return {
        key.lower().removeprefix(prefix): value for key, value in document.items() if key.lower().startswith(prefix)
    }


def _convert_orb_slam(document: dict[str, Any]) -> dict[str, Any]:
    if has_nonzero_number(get_entry_value(document, "left.d")):
        raise ValueError(
            "describes both raw images (LEFT.K, LEFT.D) and rectified ones (Camera.fx). For rectified images, delete "
            "LEFT.D; for raw ones, give LEFT.K and LEFT.D as camera_matrix and distortion_coefficients in another file"
        )
    common_entry = _select_prefix(document, "camera.")
    first_entry = common_entry | _select_prefix(document, "camera1.")
    first_entry["T_imu_cam"] = get_entry_value(document, "imu.t_b_c1", "tbc")
    camchain = {"cam0": first_entry}
    second_entry = _select_prefix(document, "camera2.")
    if "fx" in second_entry:
        camchain["cam1"] = {key: common_entry.get(key) for key in ("type", "width", "height")} | second_entry
        stereo_matrix = get_entry_value(document, "stereo.t_c1_c2", "tlr")
        if stereo_matrix is not None:
            values = parse_array_value(stereo_matrix, "Stereo.T_c1_c2").tolist()
            first_from_second = parse_pose_entry([*values[:12], 0, 0, 0, 1], "Stereo.T_c1_c2")  # Tlr is 3x4
            camchain["cam1"]["T_cn_cnm1"] = invert_pose(first_from_second).tolist()
    return camchain


def _convert_vins_fusion(document: dict[str, Any], read_sibling: Callable[[str], Any]) -> dict[str, Any]:
    camchain = {}
    for name in ("cam0", "cam1"):
        if filename := parse_text_value(get_entry_value(document, f"{name}_calib"), f"{name}_calib"):
            camchain[name] = _convert_camodocal(read_sibling(filename))
            camchain[name]["timeshift_cam_imu"] = get_entry_value(document, "td")
            if get_entry_value(document, "estimate_extrinsic") != _VINS_UNKNOWN_EXTRINSIC:
                camchain[name]["T_imu_cam"] = get_entry_value(document, f"body_t_{name}")
    return camchain


def _convert_vins_mono(document: dict[str, Any]) -> dict[str, Any]:
    converted_keys = ("extrinsicRotation", "extrinsicTranslation", "td", "fisheye")  # `fisheye` only enables a mask
    entry = _convert_camodocal({key: value for key, value in document.items() if key not in converted_keys})
    if "td" in document:
        entry["timeshift_cam_imu"] = document["td"]
    if "extrinsicRotation" in document and get_entry_value(document, "estimate_extrinsic") != _VINS_UNKNOWN_EXTRINSIC:
        rotation, translation = (parse_array_value(document.get(key), key) for key in converted_keys[:2])
        if (rotation.size, translation.size) != (9, 3):
            raise ValueError("extrinsicRotation takes 9 numbers and extrinsicTranslation takes 3")
        entry["T_imu_cam"] = make_pose(np.reshape(rotation, (3, 3)), translation).tolist()
    return entry


def _convert_camodocal(document: Any) -> dict[str, Any]:
    parameters = get_entry_value(document, "projection_parameters")
    if not isinstance(parameters, dict):
        raise ValueError("a VINS camera needs a mapping named projection_parameters")
    if "mu" in parameters and "k1" not in parameters:
        parameters = {_CAMODOCAL_FISHEYE_KEYS.get(key, key): value for key, value in parameters.items()}
    return document | {"projection_parameters": parameters}
