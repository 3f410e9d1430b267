"""Import directories of images, or videos, with one source for each camera.

The calibration options resolve to cameras in one frame, and the poses to a known frame. Directories in the layout of
EuRoC or 7-Scenes supply their own calibration, poses and other sensor data.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import Literal

import numpy as np

from hyperframes_jax.clips.assembly import Imported, assemble
from hyperframes_jax.clips.box_files import read_box_file
from hyperframes_jax.clips.clip import check_frame_count
from hyperframes_jax.clips.frame_names import FrameMatchConfig
from hyperframes_jax.clips.ground_plane import estimate_ground_from_orientation
from hyperframes_jax.clips.images import check_image, get_image_size, is_compressed_image, list_images, read_image
from hyperframes_jax.clips.importers.imu_tables import read_imu_table
from hyperframes_jax.clips.importers.options import FootageOptions, PoseFrame
from hyperframes_jax.clips.importers.timing import (
    FrameClock,
    FrameTimeline,
    align_frames_to_poses,
    align_secondary_camera,
    has_similar_duration,
    parse_file_name_times,
)
from hyperframes_jax.clips.importers.video import read_display_transform, read_video_images, read_video_times
from hyperframes_jax.clips.label_files import is_in_lidar_frame, read_label_file
from hyperframes_jax.clips.manifest import ClipSource, SourceFrames
from hyperframes_jax.clips.pose_tables import PoseTable, create_regular_times, parse_seconds, read_pose_table
from hyperframes_jax.clips.rig import Options, Rig
from hyperframes_jax.clips.spool import Spool, spooling
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.timestamps import SECOND_NS
from hyperframes_jax.geometry.calibration import Calibration, make_fov_calibration, read_calibration
from hyperframes_jax.geometry.calibration_formats import KITTI_FPS
from hyperframes_jax.geometry.camera import Camera
from hyperframes_jax.geometry.poses import invert_pose

type _Size = tuple[int, int]

KITTI_FIRST_COLOUR_CAMERA = 2


def read_source_calibrations(
    options: FootageOptions,
    sizes: Sequence[_Size],
    stored_sizes: Sequence[_Size | None],
    default_files: Sequence[Path | None],
) -> tuple[list[Calibration], Options]:
    """Return each source's calibration, all in one frame, and the options that remain to be applied by `assemble`.

    `sizes` are the sources' image sizes, and `stored_sizes` those of videos before their pixels are made square. A
    calibration may be for either size. `default_files` are used if `options.calibration` is unset.
    """
    assembly_options = Options(
        "camera", options.stationary, options.camera_height, options.camera_pitch, options.smooth, options.split
    )
    source_count = len(sizes)
    if options.fov is not None:
        if source_count > 1:
            raise InputError("--fov does not give the relative poses of several cameras; pass a --calibration")
        return [make_fov_calibration(options.fov, sizes[0])], assembly_options

    requested_files = [options.calibration] if isinstance(options.calibration, str | Path) else options.calibration
    files = [Path(file) for file in requested_files or default_files if file]
    if not files:
        raise InputError("no calibration: pass --calibration FILE, or the horizontal field of view as --fov DEGREES")
    camera_indices = [options.camera] if isinstance(options.camera, int) else list(options.camera or ())
    if len(files) not in (1, source_count) or len(camera_indices) not in (0, source_count):
        raise InputError(f"{source_count} source(s) take one --calibration for all or one each, and one --camera each")

    calibrations = _read_calibrations(files, camera_indices, sizes, stored_sizes)
    first = calibrations[0]
    overrides_file_height = source_count == 1 and first.has_mounting and options.camera_height
    if overrides_file_height or first.base_from_rectified is not None:
        # Apply the mounting while reading, so that the file's LiDAR and label frames move with the camera.
        calibrations = _read_calibrations(
            files, camera_indices, sizes, stored_sizes, options.camera_height, options.camera_pitch
        )
        assembly_options = replace(assembly_options, camera_height=None, camera_pitch=None)
    return _unify_base_frames(calibrations, files), assembly_options


def _read_calibrations(
    files: Sequence[Path],
    camera_indices: Sequence[int],
    sizes: Sequence[_Size],
    stored_sizes: Sequence[_Size | None],
    height_m: float | None = None,
    pitch_rad: float | None = None,
) -> list[Calibration]:
    """Read one calibration for each source. Without `camera_indices`, a shared file's cameras are taken in order."""
    calibrations: list[Calibration] = []
    for source_index, (size, stored_size) in enumerate(zip(sizes, stored_sizes, strict=True)):
        path = files[source_index % len(files)]
        if camera_indices:
            camera_index = camera_indices[source_index]
        elif source_index == 0 or len(files) > 1:
            camera_index = None
        elif calibrations[0].base_from_rectified is None:
            camera_index = source_index
        else:
            camera_index = KITTI_FIRST_COLOUR_CAMERA + source_index
        calibrated_size = size
        if stored_size and stored_size != size:
            calibrated_size = _select_calibrated_size(path, camera_index, size, stored_size)
        calibrations.append(
            read_calibration(path, calibrated_size, height_m, pitch_rad, camera_index, need_mounting=False)
        )
    return calibrations


def _select_calibrated_size(path: Path, camera_index: int | None, display_size: _Size, stored_size: _Size) -> _Size:
    """Return the size that the calibration fits. If it fits both, the one that makes the displayed pixels square."""
    aspect_errors = {}
    for size in (display_size, stored_size):
        with suppress(InputError):
            camera = read_calibration(path, size, camera=camera_index, need_mounting=False).camera
            fx, fy, _ = np.diag(camera.resize(*display_size).intrinsics)
            aspect_errors[size] = abs(np.log(fx / fy))
    return min(aspect_errors, key=aspect_errors.__getitem__, default=display_size)


def _unify_base_frames(calibrations: Sequence[Calibration], files: Sequence[Path]) -> list[Calibration]:
    """Give the cameras distinct names, and poses in one base frame. Separate files are related through their IMU."""
    cameras = [calibration.camera for calibration in calibrations]
    if len(files) > 1 and not all(calibration.has_mounting for calibration in calibrations):
        optional_poses = (calibration.body_from_camera for calibration in calibrations)
        body_from_cameras = [pose for pose in optional_poses if pose is not None]
        if len(body_from_cameras) < len(calibrations):
            raise _make_extrinsics_error(files)
        base_from_body = cameras[0].base_from_camera @ invert_pose(body_from_cameras[0])
        cameras = [
            replace(camera, base_from_camera=base_from_body @ body_from_camera)
            for camera, body_from_camera in zip(cameras, body_from_cameras, strict=True)
        ]
    if any(np.allclose(first.base_from_camera, second.base_from_camera) for first, second in combinations(cameras, 2)):
        raise _make_extrinsics_error(files)
    if len({camera.name.casefold() for camera in cameras}) < len(cameras):
        cameras = [replace(camera, name=f"cam{index}") for index, camera in enumerate(cameras)]
    return [replace(calibration, camera=camera) for calibration, camera in zip(calibrations, cameras, strict=True)]


def _make_extrinsics_error(files: Sequence[Path]) -> InputError:
    return InputError(
        f"{', '.join(map(str, files))}: does not give the relative poses of the cameras; use a Kalibr chain, EuRoC's "
        "sensor.yaml files, KITTI's, or a clip.json with each camera's base_from_camera"
    )


def build_camera_rig(calibrations: Sequence[Calibration]) -> Rig:
    """Build the rig of the undistorted cameras, with the first calibration's IMU if it has one."""
    first = calibrations[0]
    base_from_imu = None
    if first.body_from_camera is not None:
        base_from_imu = first.camera.base_from_camera @ invert_pose(first.body_from_camera)
    cameras = tuple(calibration.camera.to_pinhole() for calibration in calibrations)
    return Rig(cameras, "known" if first.has_mounting else "unknown", base_from_imu=base_from_imu)


def resolve_table_frame(
    table: PoseTable, pose_frame: PoseFrame | None, calibration: Calibration, notes: list[str]
) -> tuple[PoseTable, Literal["camera", "base"]]:
    """Return `table` and the frame that it describes. The poses of an IMU (`body`) are converted to the camera's."""
    pose_frame = pose_frame or table.frame
    body_from_camera = calibration.body_from_camera
    if pose_frame is None and body_from_camera is not None:
        is_upright_as_camera = estimate_ground_from_orientation(table.poses) is not None
        is_upright_as_body = estimate_ground_from_orientation(table.poses @ body_from_camera) is not None
        if is_upright_as_camera == is_upright_as_body:
            raise InputError(
                f"{table.path}: may hold the camera's poses or the IMU's; pass --pose-frame camera or body"
            )
        pose_frame = "body" if is_upright_as_body else "camera"
        notes.append(f"Took the poses for the {pose_frame}'s, because only then is the camera upright (--pose-frame).")
    if pose_frame != "body":
        return table, pose_frame or "camera"
    if body_from_camera is None:
        raise InputError(
            f"{table.path}: its poses are an IMU's, but the calibration has no camera-IMU extrinsic (T_BS or "
            "T_cam_imu); pass one that does, or --pose-frame camera or base"
        )
    # Shift the poses to the images' clock, so that the frames keep the timestamps in their file names.
    times_ns = None if table.times_ns is None else table.times_ns - round(calibration.time_shift_s * 1e9)
    return replace(table, poses=table.poses @ body_from_camera, times_ns=times_ns), "camera"


SourcePaths = str | Path | Sequence[str | Path]


@dataclass(frozen=True)
class ImageDirectory:
    """The images of a directory, and the related files that its layout provides."""

    image_paths: list[Path]
    calibration_path: Path | None
    poses_path: Path | None
    imu_path: Path | None


@dataclass(frozen=True)
class ImageSource:
    """One camera's frames, from a directory of images or from a video."""

    clock: FrameClock
    size: tuple[int, int]
    directory: ImageDirectory | None = None
    """None for a video."""
    stored_size: tuple[int, int] | None = None
    """A video's size before its pixels are made square."""

    @classmethod
    def from_directory(cls, path: Path) -> "ImageSource":
        """List the images in `path`, sorted by the timestamps in their names, or else in natural order."""
        directory = _read_image_directory(path)
        image_paths = directory.image_paths
        check_frame_count(len(image_paths), path)
        clock = FrameClock(path, len(image_paths), None)
        if times_ns := parse_file_name_times(image_paths):
            image_paths = [image_paths[index] for index in np.argsort(times_ns)]
            clock = FrameClock(path, len(image_paths), np.sort(times_ns), is_absolute=True)
        return cls(clock, get_image_size(read_image(image_paths[0])), replace(directory, image_paths=image_paths))

    @classmethod
    def from_video(cls, path: Path) -> "ImageSource":
        """Read the size and the frame times of the video `path`."""
        transform = read_display_transform(path)
        return cls(FrameClock(path, *read_video_times(path)), transform.display_size, None, transform.stored_size)

    def list_frame_names(self) -> list[str]:
        """Return the names by which labels refer to the frames: file names, or the indices of a video."""
        if self.directory:
            return [path.name for path in self.directory.image_paths]
        return [str(index) for index in range(self.clock.frame_count)]


def import_images(source: SourcePaths, out: str | Path, setup: FootageOptions | None = None) -> Imported:
    """Import directories of images as a clip in the new directory `out`, or as several clips if the poses jump.

    `source` has one directory for each camera.
    """
    return _import_sources(source, out, setup or FootageOptions(), ImageSource.from_directory)


def import_video(source: SourcePaths, out: str | Path, setup: FootageOptions | None = None) -> Imported:
    """Import videos as a clip in the new directory `out`, or as several clips if the poses jump.

    `source` has one video for each camera. The frames are stored as JPEG.
    """
    return _import_sources(source, out, setup or FootageOptions(), ImageSource.from_video)


def _import_sources(
    source_paths: SourcePaths, out: str | Path, options: FootageOptions, open_source: Callable[[Path], ImageSource]
) -> Imported:
    paths = [Path(source_paths)] if isinstance(source_paths, str | Path) else [Path(path) for path in source_paths]
    if not paths:
        raise InputError("give a directory of images or a video")
    with spooling(paths[0], out) as spool:
        sources = [open_source(path) for path in paths]
        calibrations, assembly_options = read_source_calibrations(
            options,
            sizes=[source.size for source in sources],
            stored_sizes=[source.stored_size for source in sources],
            default_files=[source.directory.calibration_path if source.directory else None for source in sources],
        )
        primary_source = sources[0]
        primary_calibration = calibrations[0]

        table = _read_source_poses(primary_source, options, spool.notes)
        if table is not None:
            table, pose_frame = resolve_table_frame(table, options.pose_frame, primary_calibration, spool.notes)
            assembly_options = replace(assembly_options, pose_frame=pose_frame)
        elif not (options.stationary or options.camera_height or primary_calibration.has_mounting):
            raise InputError(
                f"{paths[0]}: has no poses. Pass --camera-height to estimate them from the images, the odometry with "
                "--poses FILE, or --stationary if the camera did not move"
            )
        timeline = _build_timeline(primary_source.clock, table, primary_calibration, options, spool.notes)
        frame_times_ns = timeline.to_frame_times()

        _spool_labels(spool, primary_source, frame_times_ns, primary_calibration, options)
        if primary_source.directory:
            _spool_depth_and_imu(spool, primary_source.directory, frame_times_ns, primary_calibration.camera)
        spool_images(spool, 0, primary_source, primary_calibration.camera, frame_times_ns)
        for index in range(1, len(sources)):
            secondary_times_ns = align_secondary_camera(sources[index].clock, primary_source.clock, timeline)
            spool_images(spool, index, sources[index], calibrations[index].camera, secondary_times_ns)
        poses = table and PoseTable(table.path, timeline.poses, timeline.pose_times_ns)
        return assemble(spool, build_camera_rig(calibrations), poses, assembly_options)


def _read_image_directory(source: Path) -> ImageDirectory:
    """List a directory of images, or that of an EuRoC recording, its `mav0`, or one of its cameras."""
    euroc_candidates = (source / "mav0/cam0", source / "cam0", source)
    directory = next((candidate / "data" for candidate in euroc_candidates if _is_euroc_camera(candidate)), source)
    image_paths = list_images(directory)
    image_paths = [path for path in image_paths if not _has_depth_name(path)] or image_paths

    camera_directory = directory.resolve().parent
    if directory.resolve().name == "data" and _is_euroc_camera(camera_directory):
        poses_path = _find_path(camera_directory.parent / "state_groundtruth_estimate0" / "data.csv")
        imu_path = _find_path(camera_directory.parent / "imu0" / "data.csv")
        return ImageDirectory(image_paths, camera_directory / "sensor.yaml", poses_path, imu_path)
    poses_path = directory if any(directory.glob("*.pose.txt")) else None
    return ImageDirectory(image_paths, _find_path(directory / "camera-intrinsics.txt"), poses_path, None)


def _is_euroc_camera(directory: Path) -> bool:
    return (directory / "sensor.yaml").is_file() and (directory / "data").is_dir()


def _has_depth_name(path: Path) -> bool:
    return "depth" in re.split(r"[^a-z]+", path.stem.lower())


def _find_path(path: Path) -> Path | None:
    """Return `path` if it exists."""
    return path if path.exists() else None


def _find_depth_image(image_path: Path) -> Path | None:
    """Return 7-Scenes' `frame-000000.depth.png` for `frame-000000.color.jpg`, if it exists."""
    if not image_path.stem.endswith(".color"):
        return None
    return _find_path(image_path.with_name(f"{image_path.stem.removesuffix('.color')}.depth.png"))


def _read_source_poses(source: ImageSource, options: FootageOptions, notes: list[str]) -> PoseTable | None:
    """Read `options.poses`, or else the poses that the layout of `source` provides."""
    path = options.poses
    if path is None and not options.stationary and source.directory and source.directory.poses_path:
        path = source.directory.poses_path
        notes.append(f"Read the poses in {path}.")
    if path is None:
        return None
    table = read_pose_table(Path(path))
    if table and source.directory:
        _check_pose_file_numbers(source.directory.image_paths, table)
    return table


def _check_pose_file_numbers(image_paths: Sequence[Path], table: PoseTable) -> None:
    """Check that pose files in the images' directory have the images' numbers. A missing file would shift the rest."""
    if table.names and table.path.resolve() == image_paths[0].parent.resolve():
        for image_path, pose_name in zip(image_paths, table.names, strict=False):
            if re.findall(r"\d+", image_path.stem) != re.findall(r"\d+", pose_name):
                raise InputError(
                    f"{table.path}: {image_path.name} would get the pose in {pose_name}; a file is missing"
                )


def _build_timeline(
    clock: FrameClock, table: PoseTable | None, calibration: Calibration, options: FootageOptions, notes: list[str]
) -> FrameTimeline:
    """Apply `options.fps` and `options.start_time` to `clock`, and align the result with the pose `table`."""
    fps = options.fps
    has_times = clock.times_ns is not None or (table is not None and table.times_ns is not None)
    is_kitti = calibration.base_from_rectified is not None
    if fps is None and not has_times and is_kitti:
        fps = KITTI_FPS
    if fps is not None:
        clock = _retime_frames(clock, fps, notes)
    if options.start_time is not None:
        times_ns = clock.require_times()
        start_ns = parse_seconds(str(options.start_time))
        clock = replace(clock, times_ns=times_ns - times_ns[0] + start_ns, is_absolute=True)
    if table is None:
        times_ns = clock.require_times()
        return FrameTimeline(0, times_ns, np.empty((0, 4, 4)), times_ns[:0])
    return align_frames_to_poses(clock, table, options.trim)


def _retime_frames(clock: FrameClock, fps: float, notes: list[str]) -> FrameClock:
    """Space the frames of `clock` evenly at `fps`, and add a note if that changes their rate."""
    start_ns = clock.require_times()[0] if clock.is_absolute else 0
    times_ns = start_ns + create_regular_times(clock.frame_count, fps)
    if clock.times_ns is not None and not has_similar_duration(clock.times_ns, times_ns):
        original_fps = (clock.frame_count - 1) * SECOND_NS / np.ptp(clock.times_ns)
        notes.append(f"Retimed the frames from their own {original_fps:.3g} a second to {fps:g}; --fps drops none.")
    return replace(clock, times_ns=times_ns)


def _spool_labels(
    spool: Spool, source: ImageSource, frame_times_ns: dict[int, int], calibration: Calibration, options: FootageOptions
) -> None:
    """Record the first camera's frame names for later labelling, and add the 3D labels and 2D boxes of `options`."""
    frame_names = source.list_frame_names()
    source_frames = SourceFrames.from_names(frame_names, frame_times_ns)
    spool.clip_source = ClipSource((source_frames,), (calibration.camera,), calibration.base_from_rectified)
    match_config = FrameMatchConfig(options.first_frame, options.skip_unmatched, notes=spool.notes)
    if options.labels is not None:
        path = Path(options.labels)
        labels = read_label_file(
            path, frame_names, calibration.base_from_rectified, calibration.base_from_lidar, match_config
        )
        spool.count_boxes(labels)
        spool.boxes.update(_index_by_time(labels, frame_times_ns))
        spool.boxes_in_base = not is_in_lidar_frame(path)
    if options.boxes is not None:
        boxes_2d = read_box_file(Path(options.boxes), frame_names, calibration.camera, match_config)
        spool.count_boxes(boxes_2d)
        spool.boxes_2d.update(_index_by_time(boxes_2d, frame_times_ns))


def _index_by_time[T](values: Sequence[T | None], frame_times_ns: dict[int, int]) -> dict[int, T]:
    """Map each imported frame's time to its entry in `values`, unless that is None."""
    return {time_ns: value for index, time_ns in frame_times_ns.items() if (value := values[index]) is not None}


def _spool_depth_and_imu(
    spool: Spool, directory: ImageDirectory, frame_times_ns: dict[int, int], camera: Camera
) -> None:
    if not camera.is_distorted:
        depth_paths = [_find_depth_image(path) for path in directory.image_paths]
        spool.depth_paths.update(_index_by_time(depth_paths, frame_times_ns))
    if directory.imu_path:
        for sample in read_imu_table(directory.imu_path):
            spool.add_imu(*sample)


def spool_images(
    spool: Spool, camera_index: int, source: ImageSource, camera: Camera, frame_times_ns: dict[int, int]
) -> None:
    """Undistort and spool the frames whose indices are in `frame_times_ns`. Undistorted PNG and JPEG are copied."""
    if source.directory is None:
        _spool_video(spool, camera_index, source.clock.source, camera, frame_times_ns)
        return
    paths = source.directory.image_paths
    image_format = "jpg" if paths[0].suffix.lower() in (".jpg", ".jpeg") else "png"
    for index, time_ns in frame_times_ns.items():
        image = read_image(paths[index], camera)
        data = None if camera.is_distorted else paths[index].read_bytes()
        if data is not None and is_compressed_image(data):
            spool.add_image(camera_index, time_ns, data, image_format)
        else:
            spool.add_image(camera_index, time_ns, camera.undistort(image), image_format)


def _spool_video(spool: Spool, camera_index: int, path: Path, camera: Camera, frame_times_ns: dict[int, int]) -> None:
    indices = range(max(frame_times_ns, default=-1) + 1)
    for index, image in zip(indices, read_video_images(path, (camera.width, camera.height)), strict=False):
        if index in frame_times_ns:
            check_image(image, camera, f"{path}, frame {index}")
            spool.add_image(camera_index, frame_times_ns[index], camera.undistort(image), "jpg")
