"""Import KITTI (Geiger et al., 2012 and 2013): a drive in the raw, tracking or odometry layout, or the object set."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy.signal import savgol_filter
from scipy.spatial.transform import Rotation

from hyperframes_jax.clips.assembly import Imported
from hyperframes_jax.clips.clip import Clip, Frame, Recorded
from hyperframes_jax.clips.frame_names import FrameMatchConfig
from hyperframes_jax.clips.images import get_image_size, list_images, read_image
from hyperframes_jax.clips.importers.bin_layout import read_kitti_scan
from hyperframes_jax.clips.label_files import read_label_file, read_object_boxes_2d, read_object_labels
from hyperframes_jax.clips.labels import BOXES_2D_FILE_NAME, write_boxes_2d
from hyperframes_jax.clips.manifest import OBJECT_FRAME_SPACING_NS, ClipSource, SourceFrames, format_manifest
from hyperframes_jax.clips.pose_tables import (
    create_regular_times,
    read_pose_table,
    read_times,
    require_increasing_times,
)
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.storage import stage_new_directory
from hyperframes_jax.core.timestamps import SECOND_NS
from hyperframes_jax.geometry.calibration import read_calibration
from hyperframes_jax.geometry.calibration_formats import KITTI_FPS, KittiCalibration
from hyperframes_jax.geometry.poses import Pose, invert_pose, make_pose
from hyperframes_jax.geometry.text_files import Row, read_rows
from hyperframes_jax.geometry.trajectories import Times, interpolate_poses

type _NumberedImages = dict[int, Path]
"""Image files by frame number, in ascending order."""

EARTH_RADIUS_M = 6_378_137.0
OXTS_FIELD_COUNT = 30
MAX_JITTER_FRAMES = 0.1
"""OXTS packets come at 100 Hz and frames at 10 Hz, so a frame's packet is offset by up to a tenth of a frame."""
SMOOTHING_WINDOW_FRAMES = 9
LEFT_COLOUR_CAMERA = 2
LEFT_GREY_CAMERA = 0
MAX_OBJECT_FRAME_NUMBER = 10**8

# The image directories of each layout in order of preference, with their camera's index.
_RAW_IMAGE_DIRECTORIES = {"image_02/data": LEFT_COLOUR_CAMERA, "image_00/data": LEFT_GREY_CAMERA}
_TRACKING_IMAGE_DIRECTORIES = dict.fromkeys(("image_02", "training/image_02", "testing/image_02"), LEFT_COLOUR_CAMERA)
_ODOMETRY_IMAGE_DIRECTORIES = {"image_2": LEFT_COLOUR_CAMERA, "image_0": LEFT_GREY_CAMERA, "image_l": LEFT_GREY_CAMERA}


@dataclass(frozen=True)
class _KittiDrive:
    """A drive in any of the three layouts. Arrays have one row for each image."""

    calibration: KittiCalibration
    camera_index: int
    images: _NumberedImages
    times_ns: Times
    world_from_base: Pose
    base_from_lidar: Pose | None
    scan_directory: Path
    labels_path: Path | None = None
    """The layout's label file, which need not exist."""


def import_kitti(
    drive: str | Path,
    out: str | Path,
    labels: str | Path | None = None,
    sequence: int | None = None,
    frames: str | Path | None = None,
) -> Imported:
    """Import the left camera of a KITTI `drive`, with its scans and labels, as a clip in the new directory `out`.

    `labels` replaces the drive's own labels, and `sequence` selects one of several tracking or odometry sequences. For
    the object set, `frames` is a file that lists the frame numbers to import; by default all are imported.
    """
    labels_path = Path(labels) if labels else None
    if object_directory := _find_object_set(Path(drive)):
        if sequence is not None:
            raise InputError(f"{drive}: the object set has no sequences; choose its frames with --frames")
        return _import_object_set(object_directory, Path(out), labels_path, Path(frames) if frames else None)
    if frames is not None:
        raise InputError(f"{drive}: --frames is for the object set, which has the directories image_2 and calib")
    return _write_drive(_read_drive(Path(drive), sequence), out, labels_path)


def _write_drive(drive: _KittiDrive, out: str | Path, labels_path: Path | None) -> Imported:
    size = get_image_size(read_image(next(iter(drive.images.values()))))
    camera = read_calibration(drive.calibration.path, size, camera=drive.camera_index).camera
    base_from_rectified = drive.calibration.compute_base_from_rectified()
    frame_numbers = range(max(drive.images) + 1)

    if labels_path is None and drive.labels_path and drive.labels_path.exists():
        labels_path = drive.labels_path
    match_config = FrameMatchConfig(first_frame=0, skip_unmatched=True)
    labels = None
    if labels_path:
        label_names = [str(number) for number in frame_numbers]
        labels = read_label_file(labels_path, label_names, base_from_rectified, drive.base_from_lidar, match_config)

    def read_frames() -> Iterator[Recorded]:
        for index, (number, path) in enumerate(drive.images.items()):
            image = camera.undistort(read_image(path, camera))
            frame = Frame([image], drive.world_from_base[index], int(drive.times_ns[index]))
            scan = None if drive.base_from_lidar is None else read_kitti_scan(drive.scan_directory / f"{path.stem}.bin")
            boxes = None if labels is None else labels[number]
            yield Recorded(frame, scan, boxes, None if camera.is_distorted else [path])

    frame_times_ns = dict(zip(drive.images, drive.times_ns.tolist(), strict=True))
    source_frames = SourceFrames.from_names([f"{number:06}.png" for number in frame_numbers], frame_times_ns)
    source = ClipSource((source_frames,), (camera,), base_from_rectified, is_excerpt=True)
    clip = Clip.write(out, [camera.to_pinhole()], read_frames(), drive.base_from_lidar, source=source)
    return Imported((clip.path,), tuple(match_config.notes))


def _read_drive(directory: Path, sequence: int | None) -> _KittiDrive:
    """Detect the layout of `directory`, and read the drive's calibration, times and poses."""
    if not directory.is_dir():
        raise InputError(f"{directory}: no such directory")
    if (directory / "sequences").is_dir():
        directory = _select_sequence(directory / "sequences", sequence)
    if match := _find_image_directory(directory, _RAW_IMAGE_DIRECTORIES):
        return _read_raw_drive(directory, *match)
    if match := _find_image_directory(directory, _ODOMETRY_IMAGE_DIRECTORIES):
        return _read_odometry_drive(directory, *match)
    if match := _find_image_directory(directory, _TRACKING_IMAGE_DIRECTORIES):
        return _read_tracking_drive(_select_sequence(match[0], sequence))
    resolved_directory = directory.resolve()
    if resolved_directory.parent.name == "image_02" and resolved_directory.name.isdecimal():
        return _read_tracking_drive(resolved_directory)
    raise InputError(
        f"{directory}: not a KITTI drive: it has no image_02/data (raw), image_02/NNNN (tracking), "
        "image_2, image_0 or sequences (odometry), or image_2 and calib (object)"
    )


def _read_raw_drive(directory: Path, image_directory: Path, camera_index: int) -> _KittiDrive:
    calibration_directory = directory if (directory / "calib_cam_to_cam.txt").exists() else directory.resolve().parent
    calibration = KittiCalibration.read(calibration_directory / "calib_cam_to_cam.txt")
    images = _list_drive_images(image_directory)
    camera_from_lidar = KittiCalibration.read(calibration_directory / "calib_velo_to_cam.txt").parse_pose("R", "T")
    base_from_lidar = _compute_base_from_reference_camera(calibration) @ camera_from_lidar
    lidar_from_imu = KittiCalibration.read(calibration_directory / "calib_imu_to_velo.txt").parse_pose("R", "T")

    packet_paths = [directory / "oxts" / "data" / f"{path.stem}.txt" for path in images.values()]
    packets = [next(read_rows(path), Row(path, 1, [])) for path in packet_paths]
    times_ns = parse_date_times(_read_frame_rows(image_directory.parent / "timestamps.txt", images))
    packet_poses = _compute_world_from_imu(packets)
    world_from_imu = _interpolate_to_frames(packet_poses, directory / "oxts" / "timestamps.txt", images, times_ns)
    poses = _compute_world_from_base(world_from_imu, base_from_lidar @ lidar_from_imu)

    scan_directory = directory / "velodyne_points" / "data"
    labels_path = directory / "tracklet_labels.xml"
    return _KittiDrive(calibration, camera_index, images, times_ns, poses, base_from_lidar, scan_directory, labels_path)


def _read_tracking_drive(image_directory: Path) -> _KittiDrive:
    root = image_directory.parents[1]
    name = image_directory.name
    calibration = KittiCalibration.read(root / "calib" / f"{name}.txt")
    images = _list_drive_images(image_directory)
    base_from_lidar = _compute_base_from_reference_camera(calibration) @ calibration.parse_pose("Tr_velo_to_cam")

    packets = _read_frame_rows(root / "oxts" / f"{name}.txt", images)
    world_from_imu = _remove_timing_jitter(_compute_world_from_imu(packets))
    poses = _compute_world_from_base(world_from_imu, base_from_lidar @ calibration.parse_pose("Tr_imu_to_velo"))
    times_ns = _create_nominal_times(images)

    scan_directory = root / "velodyne" / name
    labels_path = root / "label_02" / f"{name}.txt"
    return _KittiDrive(
        calibration, LEFT_COLOUR_CAMERA, images, times_ns, poses, base_from_lidar, scan_directory, labels_path
    )


def _read_odometry_drive(directory: Path, image_directory: Path, camera_index: int) -> _KittiDrive:
    calibration = KittiCalibration.read(directory / "calib.txt")
    images = _list_drive_images(image_directory)
    base_from_rectified = calibration.compute_base_from_rectified()

    poses_path = directory / "poses.txt"
    resolved_directory = directory.resolve()
    if not poses_path.exists() and resolved_directory.parent.name == "sequences":
        poses_path = resolved_directory.parents[1] / "poses" / f"{resolved_directory.name}.txt"
    table = read_pose_table(poses_path)
    _check_row_count(poses_path, len(table), images)
    poses = base_from_rectified @ table.poses[list(images)] @ invert_pose(base_from_rectified)

    times_path = directory / "times.txt"
    if times_path.exists():
        times_ns = read_times([row.require_field_count(1, "a time") for row in _read_frame_rows(times_path, images)])
    else:
        times_ns = _create_nominal_times(images)

    scan_directory = directory / "velodyne"
    has_lidar = "Tr" in calibration.rows or scan_directory.is_dir()
    base_from_lidar = base_from_rectified @ calibration.parse_pose("Tr") if has_lidar else None
    return _KittiDrive(calibration, camera_index, images, times_ns, poses, base_from_lidar, scan_directory)


def _find_image_directory(directory: Path, camera_indices: dict[str, int]) -> tuple[Path, int] | None:
    """Return the first subdirectory of `directory` that `camera_indices` names, and its camera's index."""
    for name, camera_index in camera_indices.items():
        if (directory / name).is_dir():
            return directory / name, camera_index
    return None


def _select_sequence(directory: Path, sequence: int | None) -> Path:
    """Return the numbered subdirectory for `sequence`, which may be None if there is only one."""
    sequences = {int(path.name): path for path in directory.iterdir() if path.name.isdecimal() and path.is_dir()}
    if sequence is None and len(sequences) == 1:
        (sequence,) = sequences
    if sequence is None or sequence not in sequences:
        cause = "pass --sequence" if sequence is None else f"has no sequence {sequence}"
        raise InputError(f"{directory}: {cause}; it holds {', '.join(map(str, sorted(sequences))) or 'none'}")
    return sequences[sequence]


def _list_drive_images(directory: Path) -> _NumberedImages:
    """List a drive's images. Their numbers may start anywhere, but must be consecutive."""
    images: _NumberedImages = {}
    for path in list_images(directory):
        if not path.stem.isdecimal():
            raise InputError(f"{path}: KITTI's images are named by their frame number")
        number = int(path.stem)
        expected_number = next(reversed(images)) + 1 if images else number
        if number != expected_number:
            missing_path = path.with_stem(f"{expected_number:0{len(path.stem)}}")
            raise InputError(f"{missing_path}: no such image, but the drive continues with {path.name}")
        images[number] = path
    return images


def _read_frame_rows(path: Path, images: _NumberedImages) -> list[Row]:
    """Read the row of each of `images` from a file that has one row for each frame number."""
    rows = list(read_rows(path))
    _check_row_count(path, len(rows), images)
    return [rows[number] for number in images]


def _check_row_count(path: Path, row_count: int, images: _NumberedImages) -> None:
    if row_count <= max(images):
        raise InputError(f"{path}: has {row_count} rows, but the images need {max(images) + 1}")


def _create_nominal_times(images: _NumberedImages) -> Times:
    return create_regular_times(max(images) + 1, KITTI_FPS)[list(images)]


def parse_date_times(rows: Sequence[Row]) -> Times:
    """Parse the `rows` of a timestamps.txt file as Unix times in nanoseconds, which must increase."""
    times_ns = []
    for row in rows:
        try:
            date, time = row.fields
            times_ns.append(int(np.datetime64(f"{date}T{time}", "ns").astype(np.int64)))
        except (ValueError, OverflowError) as error:
            raise row.make_error("is not a time such as 2011-09-26 13:04:32.345808896") from error
    return require_increasing_times(rows, times_ns)


def _compute_base_from_reference_camera(calibration: KittiCalibration) -> Pose:
    """Return the pose of camera 0 before rectification, which is the frame that the LiDAR is calibrated against."""
    return calibration.compute_base_from_rectified() @ calibration.parse_pose("R_rect_00")


def _compute_world_from_imu(packets: Sequence[Row]) -> Pose:
    """Convert OXTS `packets` to east-north-up poses, by a Mercator projection with origin and scale at the first."""
    values = np.array(
        [packet.require_field_count(OXTS_FIELD_COUNT, "an OXTS packet").parse_numbers(0, 6) for packet in packets]
    )
    for packet, (latitude_deg, longitude_deg, *_) in zip(packets, values, strict=True):
        if abs(latitude_deg) >= 90 or abs(longitude_deg) > 180:
            raise packet.make_error("the latitude or longitude is out of range")
    latitudes, longitudes = np.radians(values[:, :2].T)
    scale_m = EARTH_RADIUS_M * np.cos(latitudes[0])
    positions = np.stack([scale_m * np.unwrap(longitudes), scale_m * np.arcsinh(np.tan(latitudes)), values[:, 2]], -1)
    return make_pose(Rotation.from_euler("xyz", values[:, 3:]).as_matrix(), positions - positions[0])


def _remove_timing_jitter(poses: Pose) -> Pose:
    """Shift the `poses` of untimed packets along the path, towards a Savitzky-Golay fit for evenly spaced frames."""
    if len(poses) < SMOOTHING_WINDOW_FRAMES:
        return poses
    positions = poses[:, :3, 3]
    steps = savgol_filter(positions, SMOOTHING_WINDOW_FRAMES, 2, deriv=1, axis=0)
    residuals = savgol_filter(positions, SMOOTHING_WINDOW_FRAMES, 2, axis=0) - positions
    squared_step_lengths = np.maximum((steps * steps).sum(-1, keepdims=True), 1e-12)
    shifts_frames = (residuals * steps).sum(-1, keepdims=True) / squared_step_lengths
    shifts_frames = np.clip(shifts_frames, -MAX_JITTER_FRAMES, MAX_JITTER_FRAMES)
    return make_pose(poses[:, :3, :3], positions + steps * shifts_frames)


def _interpolate_to_frames(poses: Pose, times_path: Path, images: _NumberedImages, frame_times_ns: Times) -> Pose:
    """Interpolate packet `poses` to `frame_times_ns`. The offset of a few milliseconds changes a step by up to 10%."""
    if not times_path.exists():
        return _remove_timing_jitter(poses)
    rows = _read_frame_rows(times_path, images)
    packet_times_ns = parse_date_times(rows)
    for row, offset_ns in zip(rows, np.abs(packet_times_ns - frame_times_ns), strict=True):
        if offset_ns > SECOND_NS / KITTI_FPS:
            raise row.make_error(f"is {offset_ns / SECOND_NS:.3f} s from its image; import a synced (_sync) drive")
    return interpolate_poses(packet_times_ns, poses, frame_times_ns)


def _compute_world_from_base(world_from_imu: Pose, base_from_imu: Pose) -> Pose:
    """Convert IMU poses to base poses, with the world's origin at the first one."""
    world_from_base = world_from_imu @ invert_pose(base_from_imu)
    world_from_base[:, :3, 3] -= world_from_base[0, :3, 3].copy()
    return world_from_base


def _find_object_set(directory: Path) -> Path | None:
    """Return `directory` or its `training` subdirectory, if that is a split of the object set."""
    for candidate in (directory, directory / "training"):
        if (candidate / "image_2").is_dir() and (candidate / "calib").is_dir():
            return candidate
    return None


def _import_object_set(directory: Path, out: Path, label_directory: Path | None, split_path: Path | None) -> Imported:
    """Write one clip without poses for each distinct calibration, the largest first."""
    if label_directory is not None and not label_directory.is_dir():
        raise InputError(f"{label_directory}: the object set's labels are a directory of one .txt file a frame")
    images_by_calibration = defaultdict(list)
    for image_path in _list_object_images(directory / "image_2", split_path):
        rows = KittiCalibration.read(directory / "calib" / f"{image_path.stem}.txt").rows
        calibration_key = tuple((name, *row.parse_numbers()) for name, row in sorted(rows.items()))
        images_by_calibration[calibration_key].append(image_path)
    image_groups = sorted(images_by_calibration.values(), key=len, reverse=True)

    clip_paths = [out.with_name(f"{out.name}-{index + 1}") if index else out for index in range(len(image_groups))]
    with ExitStack() as stack:
        staging_directories = [stack.enter_context(stage_new_directory(path)) for path in clip_paths]
        for staging_directory, image_paths in zip(staging_directories, image_groups, strict=True):
            _write_object_clip(staging_directory, directory, image_paths, label_directory or directory / "label_2")
    note = "The object set's frames are unrelated, so each calibration's make a clip with no poses."
    return Imported(tuple(clip_paths), (note,))


def _list_object_images(directory: Path, split_path: Path | None) -> list[Path]:
    """List the images whose frame numbers are in the file `split_path`, or all of them."""
    images = {}
    for path in list_images(directory):
        if not path.stem.isdecimal() or int(path.stem) > MAX_OBJECT_FRAME_NUMBER:
            raise InputError(f"{path}: KITTI's images are named by their frame number")
        images[int(path.stem)] = path
    if split_path is None:
        return list(images.values())
    numbers = set()
    for row in read_rows(split_path):
        if row.is_data():
            number = row.require_field_count(1, "a frame's number").parse_integer(0)
            if number not in images:
                raise row.make_error(f"{directory} has no frame {number}")
            numbers.add(number)
    if not numbers:
        raise InputError(f"{split_path}: lists no frame numbers")
    return [images[number] for number in sorted(numbers)]


def _write_object_clip(
    output_directory: Path, directory: Path, image_paths: Sequence[Path], label_directory: Path
) -> None:
    """Write object-set frames that share a calibration. Every box gets a track number of its own."""
    calibration = KittiCalibration.read(directory / "calib" / f"{image_paths[0].stem}.txt")
    size = get_image_size(read_image(image_paths[0]))
    camera = read_calibration(calibration.path, size, camera=LEFT_COLOUR_CAMERA).camera
    base_from_rectified = calibration.compute_base_from_rectified()
    base_from_lidar = _compute_base_from_reference_camera(calibration) @ calibration.parse_pose("Tr_velo_to_cam")
    boxes_2d_by_frame = []

    def read_frames() -> Iterator[Recorded]:
        first_track = 0
        for image_path in image_paths:
            boxes = None
            boxes_2d = None
            label_path = label_directory / f"{image_path.stem}.txt"
            if label_path.exists():
                boxes = read_object_labels(label_path, base_from_rectified)
                boxes = [replace(box, track=first_track + box.track) for box in boxes]
                boxes_2d = [replace(box, track=first_track + box.track) for box in read_object_boxes_2d(label_path)]
                if boxes:
                    first_track = boxes[-1].track + 1
            boxes_2d_by_frame.append(boxes_2d)
            frame = Frame([read_image(image_path, camera)], np.eye(4), int(image_path.stem) * OBJECT_FRAME_SPACING_NS)
            scan = read_kitti_scan(directory / "velodyne" / f"{image_path.stem}.bin")
            yield Recorded(frame, scan, boxes, [image_path])

    all_image_paths = _list_object_images(directory / "image_2", None)
    all_times_ns = np.array([int(path.stem) * OBJECT_FRAME_SPACING_NS for path in all_image_paths])
    source_frames = SourceFrames(all_times_ns, tuple(path.name for path in all_image_paths))
    source = ClipSource((source_frames,), base_from_rectified=base_from_rectified)
    Clip.write(output_directory, [camera], read_frames(), base_from_lidar, source=source)
    write_boxes_2d(output_directory / BOXES_2D_FILE_NAME, boxes_2d_by_frame)

    # `Clip.write` requires poses, so the placeholder poses are removed afterwards.
    manifest = format_manifest([camera], base_from_lidar, pose_source="none")
    (output_directory / "clip.json").write_text(manifest, encoding="utf-8")
    if not (output_directory / "scans").is_dir():
        raise InputError(f"{directory / 'velodyne'}: holds no scans of frames such as {image_paths[0].stem}")
    (output_directory / "poses.csv").unlink()
