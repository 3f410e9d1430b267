"""Import one scene of nuScenes (Caesar et al., 2020) from its JSON tables."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from hyperframes_jax.clips.assembly import Imported
from hyperframes_jax.clips.importers.bin_layout import read_bin_points
from hyperframes_jax.clips.importers.driving_logs import DrivingLog, LogAnnotation, select_cameras, write_log
from hyperframes_jax.clips.label_files import UNKNOWN_OCCLUSION
from hyperframes_jax.clips.pose_tables import PoseTable
from hyperframes_jax.clips.rig import Rig
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.geometry.camera import Camera
from hyperframes_jax.geometry.poses import Pose, make_pose
from hyperframes_jax.geometry.text_files import wrap_parse_errors

type _Record = dict[str, Any]
type _Table = dict[str, _Record]
"""Records by their token."""

FRONT_CAMERA = "CAM_FRONT"
LIDAR_CHANNEL = "LIDAR_TOP"
MICROSECOND_NS = 1000
MAX_LISTED_SCENE_COUNT = 20

_REQUIRED_TABLES = ("scene", "sample", "sample_data", "ego_pose", "calibrated_sensor", "sensor")
_OCCLUSION_BY_VISIBILITY = {"1": 2, "2": 1, "3": 1, "4": 0}
"""The visibility tokens mean that up to 40, 60, 80 and 100% of the object is visible."""


def import_nuscenes(
    source: str | Path, out: str | Path, scene: str | None = None, cameras: Sequence[str] = (), fps: float | None = None
) -> Imported:
    """Import a nuScenes `scene` as a clip in the new directory `out`, with at most `fps` frames per second.

    `source` is the dataset's directory, or one of its table directories such as v1.0-mini. `cameras` is a list of
    channels or `["all"]`; the default is the front camera.
    """
    table_directory = _find_table_directory(Path(source))
    with wrap_parse_errors(table_directory):
        try:
            log = _read_scene(table_directory, scene, cameras)
        except KeyError as error:
            raise InputError(f"{table_directory}: the tables are inconsistent: no field or record {error}") from error
    return write_log(log, out, fps)


def _find_table_directory(source: Path) -> Path:
    if not source.is_dir():
        raise InputError(f"{source}: no such directory")
    directories = [path.parent for pattern in ("scene.json", "*/scene.json") for path in sorted(source.glob(pattern))]
    if not directories:
        raise InputError(f"{source}: not nuScenes: it has no directory of tables, such as v1.0-mini with scene.json")
    if len(directories) > 1:
        raise InputError(f"{source}: holds several versions; give one of {', '.join(map(str, directories))}")
    (directory,) = directories
    if missing_names := [f"{name}.json" for name in _REQUIRED_TABLES if not (directory / f"{name}.json").exists()]:
        raise InputError(f"{directory}: lacks the tables {', '.join(missing_names)}")
    return directory


def _read_scene(directory: Path, scene_name: str | None, requested_cameras: Sequence[str]) -> DrivingLog:
    scene_token = _select_scene(directory, scene_name)
    samples = _read_table(directory, "sample", lambda record: record["scene_token"] == scene_token)
    sensors = _read_table(directory, "sensor")
    calibrations = _read_table(directory, "calibrated_sensor")
    records_by_channel: defaultdict[str, list[_Record]] = defaultdict(list)
    for record in _read_table(directory, "sample_data", lambda record: record["sample_token"] in samples).values():
        sensor_token = calibrations[record["calibrated_sensor_token"]]["sensor_token"]
        records_by_channel[sensors[sensor_token]["channel"]].append(record)

    camera_channels = [sensor["channel"] for sensor in sensors.values() if sensor["modality"] == "camera"]
    available_cameras = [channel for channel in camera_channels if channel in records_by_channel]
    camera_names = select_cameras(requested_cameras, available_cameras, FRONT_CAMERA, directory)

    root = directory.absolute().parent
    notes: list[str] = []
    image_paths = [_list_channel_files(root, name, records_by_channel[name], notes) for name in camera_names]
    lidar_records = records_by_channel[LIDAR_CHANNEL]
    scan_paths = _list_channel_files(root, LIDAR_CHANNEL, lidar_records, notes)
    if scan_paths and not any(path.exists() for path in scan_paths.values()):
        scan_paths = {}
        notes.append(f"No file of {LIDAR_CHANNEL} is there, so the clip has no scans.")

    channels = (*camera_names, LIDAR_CHANNEL)
    poses = _read_ego_poses(directory, (record for channel in channels for record in records_by_channel[channel]))
    cameras = tuple(_parse_camera(name, records_by_channel[name][0], calibrations) for name in camera_names)
    base_from_lidar = _parse_pose(calibrations[lidar_records[0]["calibrated_sensor_token"]]) if scan_paths else None
    return DrivingLog(
        source=directory,
        rig=Rig(cameras, base_from_lidar=base_from_lidar),
        poses=poses,
        image_paths=image_paths,
        scan_paths=scan_paths,
        read_scan=read_bin_points,
        annotations=_read_annotations(directory, samples),
        labelled_times_ns=[_get_time_ns(sample) for sample in samples.values()],
        notes=notes,
    )


def _select_scene(directory: Path, name: str | None) -> str:
    """Return the token of the scene `name`, such as scene-0061 or 61. It may be None if there is only one scene."""
    tokens = {record["name"]: token for token, record in _read_table(directory, "scene").items()}
    if name is None and len(tokens) == 1:
        (name,) = tokens
    if token := tokens.get(name) or tokens.get(f"scene-{name or '':0>4}"):
        return token
    cause = "pass --scene" if name is None else f"has no scene {name}"
    listing = ", ".join(sorted(tokens)[:MAX_LISTED_SCENE_COUNT]) or "none"
    if len(tokens) > MAX_LISTED_SCENE_COUNT:
        listing += f" and {len(tokens) - MAX_LISTED_SCENE_COUNT} more"
    raise InputError(f"{directory}: {cause}; it holds {listing}")


def _list_channel_files(root: Path, channel: str, records: Sequence[_Record], notes: list[str]) -> dict[int, Path]:
    """Return the files of `records` by time. The keyframe download has complete tables, but only keyframe files."""
    keyframes = [record for record in records if record["is_key_frame"]]
    other_paths = [root / record["filename"] for record in records if not record["is_key_frame"]]
    lacks_other_files = bool(other_paths) and not any(path.exists() for path in other_paths)
    if lacks_other_files and any((root / record["filename"]).exists() for record in keyframes):
        notes.append(f"Only the key frames of {channel} are there, 2 a second.")
        records = keyframes
    return {_get_time_ns(record): root / record["filename"] for record in records}


def _parse_camera(channel: str, record: _Record, calibrations: _Table) -> Camera:
    """Return the camera that captured the sample_data `record`."""
    calibration = calibrations[record["calibrated_sensor_token"]]
    intrinsics = np.array(calibration["camera_intrinsic"], float)
    return Camera(channel, record["width"], record["height"], intrinsics, _parse_pose(calibration))


def _read_ego_poses(directory: Path, records: Iterable[_Record]) -> PoseTable:
    """Read the poses that the sample_data `records` refer to, with one for each distinct time."""
    tokens = {record["ego_pose_token"] for record in records}
    ego_poses = _read_table(directory, "ego_pose", lambda record: record["token"] in tokens)
    records_by_time = {_get_time_ns(ego_poses[token]): ego_poses[token] for token in sorted(tokens)}
    times_ns = sorted(records_by_time)
    poses = np.array([_parse_pose(records_by_time[time_ns]) for time_ns in times_ns])
    return PoseTable(directory / "ego_pose.json", poses, np.array(times_ns))


def _read_annotations(directory: Path, samples: _Table) -> list[LogAnnotation]:
    if not (directory / "sample_annotation.json").exists():
        return []
    instances = _read_table(directory, "instance")
    categories = _read_table(directory, "category")
    records = _read_table(directory, "sample_annotation", lambda record: record["sample_token"] in samples)
    annotations = []
    for record in records.values():
        track = record["instance_token"]
        width, length, height = record["size"]
        class_name = categories[instances[track]["category_token"]]["name"]
        occlusion = _OCCLUSION_BY_VISIBILITY.get(record["visibility_token"], UNKNOWN_OCCLUSION)
        time_ns = _get_time_ns(samples[record["sample_token"]])
        size_m = (length, width, height)
        annotations.append(LogAnnotation(time_ns, track, class_name, _parse_pose(record), size_m, occlusion))
    return annotations


def _read_table(directory: Path, name: str, predicate: Callable[[_Record], bool] = bool) -> _Table:
    """Read the records that satisfy `predicate`. It is applied during parsing, because a table may have millions."""
    path = directory / f"{name}.json"
    if not path.exists():
        raise InputError(f"{directory}: lacks the table {path.name}")

    def filter_record(record: _Record) -> _Record | None:
        return record if "token" not in record or predicate(record) else None

    with wrap_parse_errors(path):
        records = json.loads(path.read_text(encoding="utf-8-sig"), object_hook=filter_record)
        return {record["token"]: record for record in records if record}


def _get_time_ns(record: _Record) -> int:
    return round(record["timestamp"]) * MICROSECOND_NS


def _parse_pose(record: _Record) -> Pose:
    return make_pose(Rotation.from_quat(record["rotation"], scalar_first=True).as_matrix(), record["translation"])
