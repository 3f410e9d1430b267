"""Import a directory of LiDAR scans, optionally with poses, one camera's images and an IMU table."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from hyperframes_jax.clips.assembly import Imported, assemble_scans
from hyperframes_jax.clips.clip import check_frame_count
from hyperframes_jax.clips.frame_names import match_names
from hyperframes_jax.clips.images import list_images
from hyperframes_jax.clips.importers.bin_layout import detect_layout, parse_bin_fields
from hyperframes_jax.clips.importers.images import ImageSource, spool_images
from hyperframes_jax.clips.importers.imu_tables import read_imu_table
from hyperframes_jax.clips.importers.kitti import parse_date_times
from hyperframes_jax.clips.importers.options import ScanOptions
from hyperframes_jax.clips.importers.point_clouds import DEFAULT_SCAN_PERIOD_S, SCAN_SUFFIXES, DecodedCloud, read_cloud
from hyperframes_jax.clips.importers.timing import parse_file_name_times
from hyperframes_jax.clips.manifest import ClipSource, SourceFrames
from hyperframes_jax.clips.pose_tables import PoseTable, create_regular_times, read_pose_table, read_times
from hyperframes_jax.clips.rig import Options, Rig
from hyperframes_jax.clips.spool import Spool, spooling
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.timestamps import SECOND_NS
from hyperframes_jax.geometry.calibration import read_calibration
from hyperframes_jax.geometry.camera import Camera
from hyperframes_jax.geometry.poses import invert_pose, make_planar_pose
from hyperframes_jax.geometry.text_files import read_rows

type _ScanReader = Callable[..., DecodedCloud]

SCAN_DIRECTORIES = (".", "velodyne_points/data", "velodyne", "data", "lidar")
"""The directories in which scans are searched for, relative to the source."""
IMAGE_DIRECTORIES = ("../../image_02/data", "../image_2")
"""KITTI's image directories, relative to the scans."""
MIN_DETECTION_BYTES = 2**14
"""A smaller .bin file has too few points for layout detection, so it takes the layout of the largest file."""
PROBE_SCAN_COUNT = 10
"""The number of leading scans that are searched for point times that continue from file to file."""


def import_scans(source: str | Path, out: str | Path, options: ScanOptions | None = None) -> Imported:
    """Import the scan files in `source` as a clip in the new directory `out`, or as several clips if the poses jump."""
    options = options or ScanOptions()
    assembly_options = Options(
        pose_frame="base",
        stationary=options.stationary,
        smooth=options.smooth,
        split=options.split,
        lidar_height=options.lidar_height,
    )
    with spooling(source, out, options.fps) as spool:
        paths = _list_scan_files(Path(source))
        table = read_pose_table(Path(options.poses)) if options.poses else None
        image_source = _open_image_source(paths[0].parent, options)
        rig, camera = _build_rig(options, image_source)

        read_scan = _make_scan_reader(paths, options, spool.notes)
        file_times_ns = _find_file_times(paths, table, options, spool.notes, read_scan)
        spool.scans_deskewed = options.deskewed
        scan_times_ns = _spool_scans(spool, paths, file_times_ns, read_scan)
        scan_frames = SourceFrames.from_names([path.name for path in paths], scan_times_ns, are_scans=True)
        spool.clip_source = ClipSource((scan_frames,))

        if image_source and camera:
            image_times_ns = _match_image_times(image_source, paths, scan_times_ns, spool)
            spool_images(spool, 0, image_source, camera, image_times_ns)
            image_frames = SourceFrames.from_names(image_source.list_frame_names(), image_times_ns)
            spool.clip_source = ClipSource((image_frames, scan_frames), (camera,))
        if options.imu:
            _spool_imu(spool, Path(options.imu))
        if table is not None:
            table = _assign_pose_times(table, scan_times_ns, len(paths))
            rig, table = _convert_to_body_poses(rig, camera, table, options)
        return assemble_scans(spool, rig, table, assembly_options, options.lidar_roll, options.lidar_pitch)


def _list_scan_files(source: Path) -> list[Path]:
    if not source.exists():
        raise InputError(f"{source}: no such file or directory")
    if source.is_file() and source.suffix.lower() in SCAN_SUFFIXES:
        return [source]
    for name in SCAN_DIRECTORIES:
        directory = source / name
        if directory.is_dir() and any(path.suffix.lower() in SCAN_SUFFIXES for path in directory.iterdir()):
            paths = list_images(directory, SCAN_SUFFIXES)
            check_frame_count(len(paths), source)
            return paths
    raise InputError(f"{source}: holds no scans ({', '.join(SCAN_SUFFIXES)})")


def _open_image_source(scan_directory: Path, options: ScanOptions) -> ImageSource | None:
    """Open `options.images`, or else KITTI's images next to `scan_directory` if there is a calibration."""
    if options.images:
        return ImageSource.from_directory(Path(options.images))
    if options.calibration:
        for name in IMAGE_DIRECTORIES:
            if (scan_directory / name).is_dir():
                return ImageSource.from_directory(scan_directory / name)
    return None


def _build_rig(options: ScanOptions, image_source: ImageSource | None) -> tuple[Rig, Camera | None]:
    """Return the rig, and the calibration's camera in the rig's frame, with its distortion."""
    base_from_lidar = make_planar_pose(0, 0, options.lidar_yaw)
    camera = None
    has_mounting = False
    if options.calibration:
        size = image_source.size if image_source else None
        calibration = read_calibration(Path(options.calibration), size, need_mounting=False)
        if calibration.base_from_lidar is None:
            raise InputError(
                f"{options.calibration}: has no LiDAR extrinsic. It takes KITTI's Tr or a calib_velo_to_cam.txt "
                "beside it, SUSTechPOINTS' extrinsic, or a clip.json's base_from_lidar"
            )
        lidar_from_camera = invert_pose(calibration.base_from_lidar) @ calibration.camera.base_from_camera
        has_mounting = calibration.has_mounting
        if has_mounting:
            base_from_lidar = calibration.base_from_lidar
        elif not options.lidar_yaw:  # Assume that the camera faces along the base's x axis.
            base_from_lidar = make_planar_pose(0, 0, -np.arctan2(lidar_from_camera[1, 2], lidar_from_camera[0, 2]))
        camera = replace(calibration.camera, base_from_camera=base_from_lidar @ lidar_from_camera)
    cameras = (camera.to_pinhole(),) if image_source and camera else ()
    base_from_imu = base_from_lidar if options.imu else None
    return Rig(cameras, "known" if has_mounting else "relative", base_from_lidar, base_from_imu), camera


def _make_scan_reader(paths: Sequence[Path], options: ScanOptions, notes: list[str]) -> _ScanReader:
    """Return `read_cloud` with the record layout and the length unit of `paths`."""
    layout = parse_bin_fields(options.bin_fields) if options.bin_fields else _detect_shared_layout(paths, notes)

    def read_scan(path: Path, period_s: float = DEFAULT_SCAN_PERIOD_S) -> DecodedCloud:
        is_detectable = not options.bin_fields and path.stat().st_size >= MIN_DETECTION_BYTES
        return read_cloud(path, period_s, None if is_detectable else layout, options.length_unit)

    return read_scan


def _detect_shared_layout(paths: Sequence[Path], notes: list[str]) -> np.dtype | None:
    """Detect the record layout of the largest .bin file in `paths`. None if there is no non-empty one."""
    bin_paths = [path for path in paths if path.suffix.lower() == ".bin" and path.stat().st_size]
    if not bin_paths:
        return None
    largest_path = max(bin_paths, key=lambda path: path.stat().st_size)
    try:
        layout = detect_layout(largest_path)
    except ValueError as error:
        raise InputError(f"{largest_path}: unreadable scan: {error}") from error
    names = layout.names or ()
    if unused_count := sum(name.startswith("unused") for name in names):
        notes.append(
            f"The .bin files have {len(names)} floats a point, of which the last {unused_count} are not read. "
            "If one is the point's time, name it with --bin-fields."
        )
    return layout


def _find_file_times(
    paths: Sequence[Path], table: PoseTable | None, options: ScanOptions, notes: list[str], read_scan: _ScanReader
) -> Sequence[int] | None:
    """Return each file's time in nanoseconds, or None if each scan takes its time from its points."""
    # nuScenes names a scan LOG__LIDAR_TOP__TIME.pcd.bin.
    short_names = [Path(re.sub(r"(?i)^.*__|\.pcd(?=\.bin$)", "", path.name)) for path in paths]
    if times_ns := parse_file_name_times(short_names) or _read_kitti_times(paths):
        return times_ns
    if _has_continuous_point_times(paths, read_scan):
        notes.append("Each scan's time is the middle of its points' times.")
        return None
    if table is not None and table.times_ns is not None and len(table) == len(paths):
        return table.times_ns.tolist()
    default_fps = 1 / DEFAULT_SCAN_PERIOD_S
    if options.fps is None:
        notes.append(f"The scans carry no times, so they are taken to come {default_fps:g} a second (--fps).")
    return create_regular_times(len(paths), options.fps or default_fps).tolist()


def _read_kitti_times(paths: Sequence[Path]) -> list[int] | None:
    """Read the times of numbered scans from KITTI's timestamps.txt or times.txt, if either exists."""
    directory = paths[0].resolve().parent
    if directory.name not in ("data", "velodyne") or not all(path.stem.isdecimal() for path in paths):
        return None
    for name, parse_times in (("timestamps.txt", parse_date_times), ("times.txt", read_times)):
        times_path = directory.parent / name
        if times_path.is_file():
            times_ns = parse_times(list(read_rows(times_path)))
            if len(times_ns) <= int(paths[-1].stem):
                raise InputError(f"{times_path}: has {len(times_ns)} rows, and so none for {paths[-1].name}")
            return [int(times_ns[int(path.stem)]) for path in paths]
    return None


def _has_continuous_point_times(paths: Sequence[Path], read_scan: _ScanReader) -> bool:
    """Whether the second non-empty scan's point times start more than half a sweep after those of the first."""
    non_empty_clouds = (cloud for cloud in map(read_scan, paths[:PROBE_SCAN_COUNT]) if len(cloud.points))
    clouds = list(islice(non_empty_clouds, 2))
    return len(clouds) == 2 and clouds[1].start_ns - clouds[0].start_ns > clouds[0].duration_ns / 2 > 0


def _spool_scans(
    spool: Spool, paths: Sequence[Path], file_times_ns: Sequence[int] | None, read_scan: _ScanReader
) -> dict[int, int]:
    """Spool each scan that has a time, and map its index in `paths` to that time."""
    period_s = DEFAULT_SCAN_PERIOD_S
    if file_times_ns and len(file_times_ns) > 1:
        period_s = float(np.median(np.diff(np.sort(file_times_ns)))) / SECOND_NS
    scan_times_ns = {}
    empty_count = 0
    for index, path in enumerate(paths):
        cloud = read_scan(path, period_s)
        empty_count += not len(cloud.points)
        if file_times_ns or cloud.elapsed_s is not None:
            time_ns = file_times_ns[index] if file_times_ns else cloud.midpoint_ns
            scan_times_ns[index] = time_ns
            spool.add_scan(time_ns, cloud.to_scan(time_ns).to_rows())
    if empty_count == len(paths):
        raise InputError(f"{spool.source}: none of its {empty_count} scans holds a finite point")
    if empty_count:
        spool.notes.append(f"{empty_count} of {len(paths)} scans are empty.")
    if len(scan_times_ns) < len(paths):
        spool.notes.append(f"Dropped {len(paths) - len(scan_times_ns)} scans whose points give no time.")
    return scan_times_ns


def _spool_imu(spool: Spool, path: Path) -> None:
    first_ns = int(spool.get_scan_times().min())
    last_ns = int(spool.get_scan_times().max())
    overlaps_scans = False
    for time_ns, angular_velocity, acceleration in read_imu_table(path):
        spool.add_imu(time_ns, angular_velocity, acceleration)
        overlaps_scans |= first_ns - SECOND_NS <= time_ns <= last_ns + SECOND_NS
    if not overlaps_scans:
        raise InputError(
            f"{path}: has no sample during the scans, from {first_ns / SECOND_NS:.3f} to {last_ns / SECOND_NS:.3f} s; "
            "put both on one clock, or omit --imu"
        )


def _match_image_times(
    image_source: ImageSource, scan_paths: Sequence[Path], scan_times_ns: dict[int, int], spool: Spool
) -> dict[int, int]:
    """Map each image's index to the time in its name, else to that of the scan with the same index, else name."""
    clock = image_source.clock
    if clock.times_ns is not None:
        image_times_ns = clock.times_ns.tolist()
        starts_after_scans = min(image_times_ns) > max(scan_times_ns.values()) + SECOND_NS
        if starts_after_scans or max(image_times_ns) < min(scan_times_ns.values()):
            raise InputError(f"{clock.source}: the times in its names are not on the scans' clock")
        return dict(enumerate(image_times_ns))
    if clock.frame_count == len(scan_paths):
        return scan_times_ns
    named_times_ns = ((scan_paths[index].name, time_ns) for index, time_ns in scan_times_ns.items())
    matches = match_names(spool.source, named_times_ns, image_source.list_frame_names())
    matched_times_ns = {index: time_ns for index, time_ns in enumerate(matches) if time_ns is not None}
    spool.notes.append(f"Paired {len(matched_times_ns)} of {len(matches)} images with the scans of the same names.")
    return matched_times_ns


def _assign_pose_times(table: PoseTable, scan_times_ns: dict[int, int], file_count: int) -> PoseTable:
    """Give a `table` without times, which must have one row for each scan file, the times of the scans."""
    if table.times_ns is not None:
        return table
    if len(table) != file_count:
        raise InputError(f"{table.path}: has {len(table)} poses for {file_count} scans, and no times to match them by")
    indices = sorted(scan_times_ns, key=scan_times_ns.__getitem__)
    return replace(table, poses=table.poses[indices], times_ns=np.array([scan_times_ns[index] for index in indices]))


def _convert_to_body_poses(
    rig: Rig, camera: Camera | None, table: PoseTable, options: ScanOptions
) -> tuple[Rig, PoseTable]:
    """Convert `table` to poses of the rig's body frame. With base poses, a relative mounting becomes unknown."""
    pose_frame = options.pose_frame or table.frame
    if pose_frame == "base":
        if rig.mounting == "relative":
            rig = replace(rig, mounting="unknown")
        return rig, table
    body_from_sensor = camera.base_from_camera if camera and pose_frame == "camera" else rig.base_from_lidar
    assert body_from_sensor is not None
    return rig, replace(table, poses=table.poses @ invert_pose(body_from_sensor))
