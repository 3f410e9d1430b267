"""Import one log of the Argoverse 2 sensor dataset (Wilson et al., 2021)."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from hyperframes_jax.clips.assembly import Imported
from hyperframes_jax.clips.importers.driving_logs import DrivingLog, LogAnnotation, select_cameras, write_log
from hyperframes_jax.clips.pose_tables import PoseTable
from hyperframes_jax.clips.rig import Rig
from hyperframes_jax.core.errors import InputError, require_extra
from hyperframes_jax.geometry.camera import Camera
from hyperframes_jax.geometry.poses import Pose, invert_pose, make_pose, transform_points
from hyperframes_jax.geometry.text_files import wrap_parse_errors
from hyperframes_jax.geometry.trajectories import interpolate_poses

type _Columns = dict[str, np.ndarray]

FRONT_CAMERA = "ring_front_center"
LIDAR_NAME = "up_lidar"
BASE_FROM_EGO = make_pose(np.eye(3), [0, 0, 0.33])
"""The ego frame is at the centre of the rear axle, about 0.33 m above the ground."""
NOMINAL_EGO_FROM_LIDAR = make_pose(np.eye(3), [1.35, 0, 1.64])
"""The fleet's LiDAR mounting, for a calibration table that a converter has reduced to its cameras."""
MAX_INTENSITY = 255

_POSES_FILE_NAME = "city_SE3_egovehicle.feather"
_QUATERNION_COLUMNS = ("qx", "qy", "qz", "qw")
_TRANSLATION_COLUMNS = ("tx_m", "ty_m", "tz_m")
_SIZE_COLUMNS = ("length_m", "width_m", "height_m")
_INTRINSICS_COLUMNS = ("fx_px", "fy_px", "cx_px", "cy_px", "width_px", "height_px")
_POINT_COLUMNS = ("x", "y", "z", "intensity")
_MAX_CAUSE_CHARACTERS = 300


def import_av2(source: str | Path, out: str | Path, cameras: Sequence[str] = (), fps: float | None = None) -> Imported:
    """Import an Argoverse 2 sensor log as a clip in the new directory `out`, with at most `fps` frames per second.

    `source` is the log's directory, or a directory that contains only one log. `cameras` is a list of names or
    `["all"]`; the default is the front camera.
    """
    require_extra("pyarrow", "av2")
    return write_log(_read_log(_find_log_directory(Path(source)), cameras), out, fps)


def _find_log_directory(source: Path) -> Path:
    if not source.is_dir():
        raise InputError(f"{source}: no such directory")
    patterns = (_POSES_FILE_NAME, f"*/{_POSES_FILE_NAME}")
    directories = [path.parent for pattern in patterns for path in sorted(source.glob(pattern))]
    if not directories:
        raise InputError(f"{source}: not an Argoverse 2 log: it has no {_POSES_FILE_NAME}")
    if len(directories) > 1:
        raise InputError(f"{source}: holds {len(directories)} logs; give one, such as {directories[0]}")
    return directories[0]


def _read_log(directory: Path, requested_cameras: Sequence[str]) -> DrivingLog:
    image_paths = {}
    for camera_directory in directory.glob("sensors/cameras/*"):
        if paths := _list_timestamped_files(camera_directory, ".jpg"):
            image_paths[camera_directory.name] = paths
    if not image_paths:
        raise InputError(f"{directory}: has no images in sensors/cameras, and a clip needs a camera")
    camera_names = select_cameras(requested_cameras, list(image_paths), FRONT_CAMERA, directory)
    poses = _read_base_poses(directory / _POSES_FILE_NAME)
    scan_paths = _list_timestamped_files(directory / "sensors" / "lidar", ".feather")
    annotations = _read_annotations(directory / "annotations.feather", poses)

    calibration_directory = directory / "calibration"
    sensors, ego_from_sensor = _read_pose_columns(
        calibration_directory / "egovehicle_SE3_sensor.feather", "sensor_name"
    )
    base_from_sensor = dict(zip(sensors["sensor_name"], BASE_FROM_EGO @ ego_from_sensor, strict=True))
    base_from_lidar = base_from_sensor.get(LIDAR_NAME, BASE_FROM_EGO @ NOMINAL_EGO_FROM_LIDAR)
    notes = []
    if scan_paths and LIDAR_NAME not in base_from_sensor:
        notes.append(f"The calibration lacks {LIDAR_NAME}, so it has the fleet's mounting.")
    return DrivingLog(
        source=directory,
        rig=Rig(_read_cameras(calibration_directory, camera_names, base_from_sensor), base_from_lidar=base_from_lidar),
        poses=poses,
        image_paths=[image_paths[name] for name in camera_names],
        scan_paths=scan_paths,
        read_scan=partial(_read_scan, lidar_from_ego=invert_pose(base_from_lidar) @ BASE_FROM_EGO),
        annotations=annotations,
        labelled_times_ns=[annotation.time_ns for annotation in annotations],
        notes=notes,
    )


def _list_timestamped_files(directory: Path, suffix: str) -> dict[int, Path]:
    return {int(path.stem): path for path in directory.glob(f"*{suffix}") if path.stem.isdecimal()}


def _read_base_poses(path: Path) -> PoseTable:
    columns, city_from_ego = _read_pose_columns(path, "timestamp_ns")
    times_ns, indices = np.unique(columns["timestamp_ns"], return_index=True)
    if not len(times_ns):
        raise InputError(f"{path}: holds no poses")
    return PoseTable(path, city_from_ego[indices] @ invert_pose(BASE_FROM_EGO), times_ns)


def _read_cameras(directory: Path, names: Sequence[str], base_from_sensor: dict[str, Pose]) -> tuple[Camera, ...]:
    """Read pinhole cameras. The published images are already undistorted, so the table's k1 to k3 are ignored."""
    columns = _read_columns(directory / "intrinsics.feather", "sensor_name", *_INTRINSICS_COLUMNS)
    parameters = dict(zip(columns["sensor_name"], _stack_columns(columns, _INTRINSICS_COLUMNS), strict=True))
    cameras = []
    for name in names:
        if name not in parameters or name not in base_from_sensor:
            raise InputError(f"{directory}: does not calibrate {name}")
        fx, fy, cx, cy, width, height = parameters[name]
        intrinsics = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])
        cameras.append(Camera(name, int(width), int(height), intrinsics, base_from_sensor[name]))
    return tuple(cameras)


def _read_annotations(path: Path, poses: PoseTable) -> list[LogAnnotation]:
    """Read the boxes, and convert them from the ego frame. A box without a LiDAR point counts as largely occluded."""
    if not path.exists():
        return []
    names = ("timestamp_ns", "track_uuid", "category", "num_interior_pts", *_SIZE_COLUMNS)
    columns, ego_from_box = _read_pose_columns(path, *names)
    if not len(ego_from_box):
        return []
    assert poses.times_ns is not None
    world_from_base = interpolate_poses(poses.times_ns, poses.poses, columns["timestamp_ns"])
    world_from_box = world_from_base @ BASE_FROM_EGO @ ego_from_box
    sizes_m = [(length, width, height) for length, width, height in _stack_columns(columns, _SIZE_COLUMNS).tolist()]
    occlusions = np.where(columns["num_interior_pts"] > 0, 0, 2).tolist()
    times_ns = columns["timestamp_ns"].tolist()
    rows = zip(times_ns, columns["track_uuid"], columns["category"], world_from_box, sizes_m, occlusions, strict=True)
    return [LogAnnotation(*row) for row in rows]


def _read_scan(path: Path, lidar_from_ego: Pose) -> Float[np.ndarray, "points columns"]:
    """Read a scan in the LiDAR's frame, with each point's time unless a converter has removed that column."""
    columns = _read_columns(path, *_POINT_COLUMNS, optional_name="offset_ns")
    points = _stack_columns(columns, _POINT_COLUMNS) / np.array([1, 1, 1, MAX_INTENSITY], np.float32)
    points[:, :3] = transform_points(lidar_from_ego, points[:, :3])
    return np.c_[points, columns["offset_ns"] / 1e9] if "offset_ns" in columns else points


def _read_pose_columns(path: Path, *other_names: str) -> tuple[_Columns, Pose]:
    """Read a table with a pose in each row. Return its columns, including `other_names`, and the poses."""
    columns = _read_columns(path, *_QUATERNION_COLUMNS, *_TRANSLATION_COLUMNS, *other_names)
    with wrap_parse_errors(path):
        rotations = Rotation.from_quat(_stack_columns(columns, _QUATERNION_COLUMNS)).as_matrix()
        return columns, make_pose(rotations, _stack_columns(columns, _TRANSLATION_COLUMNS))


def _read_columns(path: Path, *names: str, optional_name: str = "") -> _Columns:
    """Read the columns `names` of a Feather file, and `optional_name` if the file has it."""
    from pyarrow import ArrowException, feather

    if not path.is_file():
        raise InputError(f"{path}: no such file")
    try:
        table = feather.read_table(path)
        optional_names = [optional_name] if optional_name in table.column_names else []
        table = table.select([*names, *optional_names])
    except (ArrowException, KeyError, OSError) as error:
        cause = " ".join(str(error).split())[:_MAX_CAUSE_CHARACTERS]
        raise InputError(f"{path}: unreadable table: {cause}") from error
    return {name: table[name].to_numpy() for name in table.column_names}


def _stack_columns(columns: _Columns, names: Sequence[str]) -> np.ndarray:
    return np.stack([columns[name] for name in names], -1)
