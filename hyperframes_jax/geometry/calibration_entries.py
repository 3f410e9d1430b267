"""Parse one camera's calibration entry: a mapping with the keys of clip.json, ROS, Kalibr, EuRoC or OpenCV.

Keys that look like distortion or extrinsics but are not read are rejected. All errors are `ValueError`s.
"""

import math
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
from jaxtyping import Float

from hyperframes_jax.geometry.camera import Camera, DistortionModel, check_intrinsics
from hyperframes_jax.geometry.poses import Pose, is_rigid, make_camera_mounting
from hyperframes_jax.geometry.text_files import (
    MAX_COMPARED_VALUES,
    are_values_equal,
    get_entry_value,
    is_number,
    iterate_values,
    merge_pairs,
    parse_array_value,
    parse_number_value,
    parse_text_value,
)

RADIAL_TANGENTIAL_MODELS = {"none", "plumb_bob", "rational_polynomial", "radtan", "radial_tangential"}
RADIAL_TANGENTIAL_MODELS |= {"brown_conrady", "modified_brown_conrady", "pinhole_full", "opencv", "full_opencv"}
FISHEYE_MODELS = {"equidistant", "equi", "fisheye", "kannala_brandt"}
FISHEYE_MODELS |= {"kannala_brandt4", "kannalabrandt8", "kb4", "opencv_fisheye"}
COEFFICIENT_KEYS = ("k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6")
"""In OpenCV's order."""
EXTRINSIC_KEYS = ("base_from_camera", "t_cam_imu", "t_imu_cam", "t_bs", "t_cn_cnm1")

MAX_IMAGE_SIDE = 8192
MIN_FISHEYE_K1 = -1 / 6
"""That of the orthographic projection, which compresses the periphery more than any real fisheye."""
MAX_TANGENTIAL_COEFFICIENT = 0.01
FOV_LIMITS_DEGREES = (4, 170)
ROUNDING_TOLERANCE = 0.01
"""The relative difference allowed between two statements of one parameter."""

_FOV_KEYS = ("fov", "fov_deg", "hfov", "hfov_deg", "horizontal_fov")
_AMBIGUOUS_MODEL_MESSAGE = "its four coefficients may be a fisheye's; add distortion_model: equidistant, or radtan"

# These patterns match a key in lower case, without separators.
_MATRIX_KEY = re.compile(r"cameramatrix|intrinsics?(matrix)?|mtx|k")
_DISTORTION_KEY = re.compile(
    r"(lens|camera)?dist(ortions?)?(coeff?s?|coefficients?|params?|parameters?|vector|matrix)?|coeff?s|coefficients|kc|d"
)
_GROUP_KEY = re.compile(r"projectionparameters|camera|lens")
_MODEL_KEY = re.compile(r"(camera|lens|projection|dist|distortion)model|(model|distortion)type")
_AMBIGUOUS_MODEL_KEY = re.compile(r"model|type|lens|projection|(camera|lens|projection)type")
"""These may hold a product's name instead of a lens model."""
_FISHEYE_FLAG_KEY = re.compile(r"(is|use|b)?fisheye(model|lens)?")
_DISTORTION_LIKE_KEY = re.compile(
    r"distort|^dist(?!ance)|coef|radial|tangential|prism|fisheye|^([kpsd]\d|xi|tau[xy]|skew)$"
)
_EXTRINSIC_LIKE_KEY = re.compile(
    r"extrinsic|rotation|translation|transform|quaternion|orientation|position|mount|pose$|^[rt]vec$|^rpy$|^t$"
    r"|^(cam(era)?)?(roll|pitch|yaw|tilt)(deg|rad)?$|^t(cam|imu|body|base|lidar|[bcw]{2})|from(cam|base)|cam(era)?(to|2)[a-z]"
)
_METADATA_KEY = re.compile(r"std|sigma|err|undistort|estimate|^fix|flag|assume|vectors$|board")
_LENS_NAME = re.compile(r"fisheye|equi|kannala|brown|omni|theta|sphere|scaramuzza|division|^(mei|ds|e?ucm|fov|kb\d)$")
_REALSENSE_MODELS = ("none", "modified_brown_conrady", "inverse_brown_conrady", "ftheta", "brown_conrady", "kb4")
"""In the order of `rs2_distortion`."""
_KEY_ALIASES = {"ppx": "cx", "ppy": "cy", "u0": "cx", "v0": "cy", "mu": "fx", "mv": "fy"}


def normalize_entry(entry: Any) -> dict[str, Any]:
    """Return `entry` with lower-case keys and nested parameter groups flattened. Raises `ValueError`.

    The camera matrix is under `intrinsics` or `camera_matrix`, a list of coefficients under `distortion`, and
    `distortion_model` is `radtan`, `equidistant` or absent.
    """
    pairs = list(_flatten_groups(entry))
    parameters: dict[str, Any] = {}
    unread_pairs: list[tuple[str, Any]] = []
    source_keys: dict[str, str] = {}
    for key, value in pairs:
        if name := _get_parameter_name(key):
            if not are_values_equal(parameters.setdefault(name, value), value):
                raise ValueError(
                    f"the keys {source_keys[name]!r} and {key!r} give different values for {name}; delete one"
                )
            source_keys[name] = key
        elif not _is_model_key(key, value):
            unread_pairs.append((key, value))
    normalized = merge_pairs([(key.strip().lower(), value) for key, value in unread_pairs]) | parameters
    if model := _read_lens_model(pairs, normalized):
        normalized["distortion_model"] = model
    has_extrinsic = any(key in normalized for key in EXTRINSIC_KEYS)
    if get_entry_value(entry, "intrinsic") and "extrinsic" in normalized:  # SUSTechPOINTS
        has_extrinsic = True
    reject_unread_keys(unread_pairs, check_extrinsics=not has_extrinsic)
    return normalized


def reject_unread_keys(pairs: list[tuple[str, Any]], check_extrinsics: bool) -> None:
    """Raise `ValueError` for a key at any depth that looks like non-zero distortion, a lens model or an extrinsic."""
    pending = list(pairs)
    visited_ids = set()
    while pending:
        key, value = pending.pop()
        name = _strip_separators(key)
        if _METADATA_KEY.search(name) or (name == "extrinsicparameters" and get_entry_value(value, "cols") in ("6", 6)):
            continue  # OpenCV's sample program stores the board's pose in each view as `extrinsic_parameters`
        is_lens = _is_model_key(key, value) and isinstance(value, str) and _LENS_NAME.search(value.lower())
        if is_lens or (_DISTORTION_LIKE_KEY.search(name) and has_nonzero_number(value)):
            raise ValueError(
                f"the key {key[:60]!r} looks like lens distortion, but is not read. Give distortion_model and "
                "distortion_coefficients (in OpenCV's order) beside the camera matrix, or delete the key"
            )
        if check_extrinsics and _is_extrinsic(name, value):
            raise ValueError(
                f"the key {key[:60]!r} looks like an extrinsic, but its frames are unknown. Give a 4x4 "
                "base_from_camera or T_cam_imu, or delete the key and pass --camera-height and --camera-pitch"
            )
        if isinstance(value, dict | list) and id(value) not in visited_ids:
            visited_ids.add(id(value))
            if isinstance(value, dict):
                pending.extend(value.items())
            else:
                pending.extend(("", item) for item in value if isinstance(item, dict))


def has_nonzero_number(value: Any) -> bool:
    """Return whether `value` contains a non-zero number at any depth."""
    return any(_collect_numbers(value))


def _collect_numbers(value: Any) -> list[float]:
    leaves = islice(iterate_values(value), MAX_COMPARED_VALUES)
    words = (word for leaf in leaves for word in re.split(r"[\s,]+", str(leaf)))
    return [float(word) for word in words if is_number(word)]


def _is_extrinsic(name: str, value: Any) -> bool:
    numbers = _collect_numbers(value)
    is_identity = any(numbers == np.eye(size).ravel().tolist() for size in (3, 4))
    is_homogeneous = len(numbers) == 16 and numbers[12:] == [0, 0, 0, 1]
    return any(numbers) and not is_identity and (is_homogeneous or bool(_EXTRINSIC_LIKE_KEY.search(name)))


def _strip_separators(key: str) -> str:
    return re.sub(r"[\W_]", "", key.lower())


def _flatten_groups(entry: Any) -> Iterator[tuple[str, Any]]:
    """Yield the keys of `entry`, replacing a group such as `distortion_parameters` with its own keys."""
    if not isinstance(entry, dict):
        return
    for key, value in entry.items():
        name = _strip_separators(key)
        is_group = any(pattern.fullmatch(name) for pattern in (_MATRIX_KEY, _DISTORTION_KEY, _GROUP_KEY))
        if is_group and isinstance(value, dict) and get_entry_value(value, "data") is None:
            yield from value.items()
        elif is_group and isinstance(value, dict):
            yield key, value
            yield from (pair for pair in value.items() if _is_model_key(*pair))
        elif value is not None and value != "":
            yield key, value


def _get_parameter_name(key: str) -> str | None:
    name = _strip_separators(key)
    if _MATRIX_KEY.fullmatch(name):
        return "intrinsics" if name == "intrinsics" else "camera_matrix"
    if _DISTORTION_KEY.fullmatch(name):
        return "distortion"
    name = _KEY_ALIASES.get(name, name)
    return name if name in ("fx", "fy", "cx", "cy", *COEFFICIENT_KEYS) else None


def _is_model_key(key: str, value: Any) -> bool:
    name = _strip_separators(key)
    if _AMBIGUOUS_MODEL_KEY.fullmatch(name):
        return not isinstance(value, list | dict)
    return bool(_MODEL_KEY.fullmatch(name) or _FISHEYE_FLAG_KEY.fullmatch(name))


def _read_lens_model(pairs: list[tuple[str, Any]], parameters: dict[str, Any]) -> str | None:
    """Return the one lens model that the keys state, or None if they state none."""
    is_realsense = any(key.lower() == "ppx" for key, _ in pairs)
    keys_by_model: dict[str, str] = {}
    for key, value in pairs:
        if not _is_model_key(key, value):
            continue
        name = _strip_separators(key)
        model = re.sub(r"[- ]", "_", parse_text_value(value, key).lower())
        model = re.sub(r"^(rs2?[._])?distortion[._]", "", model)
        if is_realsense and model.isdecimal():
            model = dict(enumerate(_REALSENSE_MODELS)).get(int(model), model)
        if _FISHEYE_FLAG_KEY.fullmatch(name):
            model = "fisheye" if model in ("1", "true", "yes") else "radtan"
        if model == "inverse_brown_conrady":
            if has_nonzero_number([parameters.get(key) for key in ("distortion", *COEFFICIENT_KEYS)]):
                raise ValueError(
                    f"{key} is inverse_brown_conrady, whose coefficients distort in some librealsense versions and "
                    "undistort in others. If they distort, as in its rs2_project_point_to_pixel, write brown_conrady"
                )
        elif model in RADIAL_TANGENTIAL_MODELS | FISHEYE_MODELS:
            keys_by_model["equidistant" if model in FISHEYE_MODELS else "radtan"] = key
        elif model not in ("pinhole", "rectified") and (_MODEL_KEY.fullmatch(name) or _LENS_NAME.search(model)):
            raise ValueError(
                f"the {model[:40]} lens model ({key}) is not supported; calibrate as radial-tangential or equidistant"
            )
    if len(keys_by_model) > 1:
        raise ValueError(f"{' and '.join(keys_by_model.values())} state different lens models; delete one")
    return next(iter(keys_by_model), None)


def parse_camera_entry(
    entry: Any, size: tuple[int, int] | None = None, height_m: float | None = None, pitch: float | None = None
) -> Camera:
    """Build the camera of `entry`. `size` is a default; `height_m` and `pitch` override the entry's mounting."""
    entry = normalize_entry(entry)
    model, distortion = _parse_distortion(entry)
    size = parse_image_size(entry) or size
    intrinsics = _parse_intrinsics(entry, size)
    if not size:
        raise ValueError("gives no image width and height")
    check_intrinsics(intrinsics, size)
    mounting = entry.get("base_from_camera")
    if mounting is not None and pitch is None:
        base_from_camera = parse_pose_entry(mounting, "base_from_camera")
        base_from_camera[2, 3] = height_m or base_from_camera[2, 3]
    elif height_m is None:
        raise ValueError("gives no camera height above the ground; pass --camera-height (height_m)")
    else:
        base_from_camera = make_camera_mounting(height_m, pitch or 0.0)
    name = parse_text_value(entry["name"], "name") if mounting is not None and "name" in entry else "camera"
    return Camera(name, *size, intrinsics, base_from_camera, distortion, model)


def parse_pose_entry(value: Any, name: str) -> Pose:
    """Parse the 4x4 rigid transform that the key `name` holds."""
    pose = parse_array_value(value, name)
    if pose.size != 16 or not is_rigid(pose.reshape(4, 4)):
        raise ValueError(f"{name} is not a 4x4 rigid transform")
    return pose.reshape(4, 4)


def check_camera(camera: Camera) -> None:
    """Raise `ValueError` if no real camera could have the size, intrinsics or distortion of `camera`."""
    if not (0 < camera.width <= MAX_IMAGE_SIDE and 0 < camera.height <= MAX_IMAGE_SIDE):
        raise ValueError(f"the image size {camera.width}x{camera.height} is outside 1 to {MAX_IMAGE_SIDE} a side")
    check_intrinsics(camera.intrinsics, (camera.width, camera.height))
    coefficient_count = len(camera.distortion)
    if camera.distortion_model == "equidistant" and coefficient_count not in (0, 4):
        raise ValueError(f"has {coefficient_count} distortion coefficients, but a fisheye takes 4")
    if coefficient_count not in (0, 4, 5, 8, 12, 14):
        raise ValueError(f"has {coefficient_count} distortion coefficients, but OpenCV takes 4, 5, 8, 12 or 14")
    camera.to_pinhole()  # raises if the distortion cannot be inverted


def parse_image_size(entry: Any) -> tuple[int, int] | None:
    """Return the image width and height that `entry` states, or None."""
    sides = [get_entry_value(entry, "image_width", "width"), get_entry_value(entry, "image_height", "height")]
    if None in sides:
        sides = get_entry_value(entry, "resolution", "image_size")
    if sides is None:
        return None
    size = parse_array_value(sides, "the image size")
    if size.size != 2 or (size % 1).any():
        raise ValueError("the image width and height must be integers")
    return int(size[0]), int(size[1])


def is_field_of_view(entry: Any) -> bool:
    """Return whether the intrinsics of a normalised `entry` come from a field of view."""
    return get_entry_value(entry, "camera_matrix", "intrinsics", "fx") is None


def _parse_camera_matrix(entry: dict[str, Any], key: str) -> Float[np.ndarray, "3 3"]:
    values = parse_array_value(entry[key], "the camera matrix")
    if values.size == 9:
        return values.reshape(3, 3)
    if values.size != 4 or key != "intrinsics":
        raise ValueError(f"the camera matrix has {values.size} numbers, not 3x3 (decimals take a point)")
    fx, fy, cx, cy = values
    return np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])


def _check_agreement(entry: dict[str, Any], expected: dict[str, float], source: str) -> None:
    """Raise `ValueError` if a scalar key of `entry` contradicts its `expected` value, which came from `source`."""
    for key, expected_value in expected.items():
        if key not in entry:
            continue
        value = parse_number_value(entry[key], key)
        if not math.isclose(value, expected_value, rel_tol=ROUNDING_TOLERANCE, abs_tol=1e-3):
            raise ValueError(f"{key} is {entry[key]}, but {source} has {expected_value:g} for it; delete one")


def _parse_intrinsics(entry: dict[str, Any], size: tuple[int, int] | None) -> Float[np.ndarray, "3 3"]:
    """Parse the camera matrix from a matrix, from scalar keys or from a field of view, in that order of priority."""
    matrices = [_parse_camera_matrix(entry, key) for key in ("camera_matrix", "intrinsics") if key in entry]
    if matrices:
        matrix = matrices[0]
        if not np.allclose(matrix, matrices[-1], ROUNDING_TOLERANCE):
            raise ValueError("the keys 'camera_matrix' and 'intrinsics' give different values; delete one")
        expected = {"fx": matrix[0, 0], "fy": matrix[1, 1], "cx": matrix[0, 2], "cy": matrix[1, 2]}
        _check_agreement(entry, expected, "the camera matrix")
        return matrix
    if "fx" in entry:
        fx, fy, cx, cy = (parse_number_value(entry.get(key), key) for key in ("fx", "fy", "cx", "cy"))
    elif (fov := get_entry_value(entry, *_FOV_KEYS)) is not None:
        degrees = parse_number_value(fov, "the field of view")
        min_degrees, max_degrees = FOV_LIMITS_DEGREES
        if not min_degrees <= degrees <= max_degrees:
            raise ValueError(f"the field of view is in degrees, from {min_degrees} to {max_degrees}, not {degrees:g}")
        width, height = size or (1, 1)
        fx = fy = width / 2 / math.tan(math.radians(degrees) / 2)
        cx, cy = (width - 1) / 2, (height - 1) / 2
    else:
        raise ValueError("holds no camera matrix (intrinsics, camera_matrix, K, KITTI's P rows, nine numbers, or fov)")
    return np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])


def _parse_distortion(entry: dict[str, Any]) -> tuple[DistortionModel, tuple[float, ...]]:
    """Parse the lens model, and its coefficients from a list or from scalar keys."""
    is_fisheye = entry.get("distortion_model") == "equidistant"
    is_model_unknown = "distortion_model" not in entry and "base_from_camera" not in entry
    keys = ("k1", "k2", "k3", "k4") if is_fisheye else COEFFICIENT_KEYS
    values = entry.get("distortion")
    if values is None and any(key in entry for key in keys):
        if is_model_unknown and "k4" in entry and get_entry_value(entry, "p1", "k5") is None:
            raise ValueError(_AMBIGUOUS_MODEL_MESSAGE)
        values = [parse_number_value(entry.get(key, 0), key) for key in keys]
    coefficients = tuple(parse_array_value(values or [], "the distortion").tolist())
    expected = dict.fromkeys(COEFFICIENT_KEYS, 0.0) | dict(zip(keys, coefficients, strict=False))
    _check_agreement(entry, expected, "the fisheye model" if is_fisheye else "the list of distortion coefficients")
    if is_fisheye:
        return "equidistant", coefficients if any(coefficients[4:]) else coefficients[:4]
    # cv2.fisheye returns four coefficients, and cv2.calibrateCamera five or more.
    if is_model_unknown and len(coefficients) == 4 and any(coefficients):
        is_radtan = coefficients[0] < MIN_FISHEYE_K1 and np.abs(coefficients[2:]).max() < MAX_TANGENTIAL_COEFFICIENT
        if not is_radtan:
            raise ValueError(_AMBIGUOUS_MODEL_MESSAGE)
    return "radtan", coefficients
