"""The last stage of an import: match spooled measurements by time, add poses and a base frame, and write clips.

An importer uses it as follows:

    with spooling(source, out) as spool:
        for message in recording:
            spool.add_image(...)  # or add_scan, add_imu, add_boxes
        imported = assemble(spool, Rig(cameras), poses, Options())
"""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np
from jaxtyping import Int

from hyperframes_jax.clips.clip import SCAN_MOTION_FILE, Clip
from hyperframes_jax.clips.frame_names import describe_skipped_boxes
from hyperframes_jax.clips.ground_plane import GreyFrameSequence, GroundEstimate
from hyperframes_jax.clips.images import read_image
from hyperframes_jax.clips.manifest import PoseSource, format_manifest, parse_manifest
from hyperframes_jax.clips.pose_filtering import check_rotation_direction
from hyperframes_jax.clips.pose_tables import PoseTable
from hyperframes_jax.clips.rig import Options, Rig, locate_base_from_camera, locate_base_from_lidar
from hyperframes_jax.clips.segments import (
    FrameIndices,
    PoseSegment,
    apply_smoothing,
    match_nearest_times,
    split_into_segments,
    store_segment,
)
from hyperframes_jax.clips.spool import Spool
from hyperframes_jax.clips.visual_odometry import VideoOdometry, estimate_ground_from_odometry
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.storage import stage_new_directory
from hyperframes_jax.geometry.poses import Pose, invert_pose, make_pose
from hyperframes_jax.geometry.trajectories import Times


@dataclass(frozen=True)
class Imported:
    """The result of an importer: the clips that it wrote, and notes for the user."""

    paths: tuple[Path, ...]
    """The clip directories in order of time: the requested one, then that name with -2, -3 and so on after a split."""
    notes: tuple[str, ...] = ()
    """Messages about what was estimated, smoothed, dropped or split."""

    @cached_property
    def clips(self) -> tuple[Clip, ...]:
        """The opened clips at `paths`."""
        return tuple(map(Clip.open, self.paths))


@dataclass(frozen=True)
class _SpooledFrames:
    """The frames of a recording. `image_indices` are those of `Spool.get_image_path`."""

    times_ns: Times
    image_indices: Int[np.ndarray, "frames cameras"]

    def select_frames(self, indices: FrameIndices) -> "_SpooledFrames":
        return _SpooledFrames(self.times_ns[indices], self.image_indices[indices])


@dataclass(frozen=True)
class _RigTrajectory:
    """The poses of a rig, and the transforms that relate them and the rig to the base frame."""

    segments: list[PoseSegment]
    base_from_body: Pose
    posed_from_base: Pose
    """The posed frame is the frame whose poses `segments` contain."""
    pose_source: PoseSource


def assemble(spool: Spool, rig: Rig, poses: PoseTable | None, options: Options) -> Imported:
    """Write the measurements in `spool` as one clip for each segment of continuous poses.

    `poses` has increasing times on the images' clock, and frames outside it are dropped. If it is None, visual
    odometry estimates the poses, unless `options.stationary`.
    """
    _check_rig(spool, rig)
    if options.camera_pitch is not None and rig.is_upright:
        rig = rig.apply_camera_pitch(options.camera_pitch)
    frames = _match_camera_frames(spool, len(rig.cameras))
    if poses is not None:
        trajectory = _build_recorded_trajectory(spool, rig, frames, poses, options)
    elif options.stationary:
        base_from_body = locate_base_from_camera(rig, options, lambda: None, spool.source, spool.notes)
        trajectory = _build_stationary_trajectory(frames, base_from_body, "stationary")
    else:
        trajectory = _estimate_visual_trajectory(spool, rig, frames, options)
    return _write_clips(spool, rig, frames, trajectory)


def assemble_scans(
    spool: Spool,
    rig: Rig,
    poses: PoseTable | None,
    options: Options,
    lidar_roll: float | None = None,
    lidar_pitch: float | None = None,
) -> Imported:
    """Write clips as `assemble` does, but locate the base frame from the LiDAR. Cameras and poses are optional.

    `poses` are those of the rig's body frame. `lidar_roll` and `lidar_pitch` are in radians.
    """
    _check_rig(spool, rig)
    frames = _match_camera_frames(spool, len(rig.cameras)) if rig.cameras else _select_scan_frames(spool)
    tilt = None if lidar_roll is None and lidar_pitch is None else (lidar_roll or 0.0, lidar_pitch or 0.0)
    base_from_body = locate_base_from_lidar(spool, rig, options.lidar_height, tilt)
    if poses is None:
        pose_source = "stationary" if options.stationary else "none"
        return _write_clips(spool, rig, frames, _build_stationary_trajectory(frames, base_from_body, pose_source))
    sequence = _create_grey_sequence(spool, rig, frames) if rig.cameras else None
    body_from_camera = rig.cameras[0].base_from_camera if rig.cameras else None
    segments = split_into_segments(poses, frames.times_ns, options, spool.notes, sequence, body_from_camera)
    posed_from_base = np.eye(4) if rig.mounting == "unknown" else invert_pose(base_from_body)
    return _write_clips(spool, rig, frames, _RigTrajectory(segments, base_from_body, posed_from_base, "recorded"))


def _check_rig(spool: Spool, rig: Rig) -> None:
    """Raise `InputError` unless `rig` is valid in a manifest, and each camera has images of its size in `spool`."""
    parse_manifest(format_manifest(rig.cameras, rig.base_from_lidar), Path(spool.source))
    for index, camera in enumerate(rig.cameras):
        size = spool.image_sizes.get(index)
        if size is None:
            raise InputError(f"{spool.source}: holds no images of {camera.name}")
        if size != (camera.width, camera.height):
            raise InputError(
                f"{spool.source}: the images of {camera.name} are {size[0]}x{size[1]}, but its calibration is for "
                f"{camera.width}x{camera.height}"
            )


def _match_camera_frames(spool: Spool, camera_count: int) -> _SpooledFrames:
    """Return a frame for each timestamp of the first camera at which every camera has an image."""
    times_ns, first_camera_indices = np.unique(spool.get_image_times(0), return_index=True)
    if duplicate_count := len(spool.get_image_times(0)) - len(times_ns):
        spool.notes.append(f"Dropped {duplicate_count} images that repeat the time of another.")
    other_indices = [match_nearest_times(spool.get_image_times(camera), times_ns) for camera in range(1, camera_count)]
    image_indices = np.column_stack([first_camera_indices, *other_indices])
    is_complete = (image_indices >= 0).all(-1)
    if not is_complete.any():
        raise InputError(f"{spool.source}: its cameras never take their images together; are they on one clock?")
    if not is_complete.all():
        spool.notes.append(f"Dropped {np.sum(~is_complete)} of {len(times_ns)} frames that not every camera has.")
    return _SpooledFrames(times_ns[is_complete], image_indices[is_complete])


def _select_scan_frames(spool: Spool) -> _SpooledFrames:
    """Return a frame without images for each distinct scan timestamp, at no more than the requested frame rate."""
    scan_times_ns = spool.get_scan_times()
    times_ns = np.unique(scan_times_ns)
    if len(times_ns) == 1 and len(scan_times_ns) > 1:
        raise InputError(f"{spool.source}: all its scans have the same time; fix the LiDAR's driver")
    if duplicate_count := len(scan_times_ns) - len(times_ns):
        spool.notes.append(f"Dropped {duplicate_count} scans that repeat the time of another.")
    times_ns = spool.downsample_times(times_ns)
    return _SpooledFrames(times_ns, np.empty((len(times_ns), 0), int))


def _create_grey_sequence(spool: Spool, rig: Rig, frames: _SpooledFrames) -> GreyFrameSequence:
    """Create the sequence of the first camera's images of `frames`."""
    return GreyFrameSequence(
        rig.cameras[0],
        frames.times_ns,
        lambda index: read_image(spool.get_image_path(0, frames.image_indices[index, 0])),
    )


def _build_recorded_trajectory(
    spool: Spool, rig: Rig, frames: _SpooledFrames, poses: PoseTable, options: Options
) -> _RigTrajectory:
    """Split `poses` into segments. The longest is checked against the images, and locates the ground."""
    body_from_camera = rig.cameras[0].base_from_camera
    posed_from_camera = np.eye(4) if options.pose_frame == "camera" else body_from_camera
    sequence = _create_grey_sequence(spool, rig, frames)
    segments = split_into_segments(poses, frames.times_ns, options, spool.notes, sequence, posed_from_camera)

    longest_segment = max(segments, key=lambda segment: len(segment.frame_indices))
    segment_sequence = _create_grey_sequence(spool, rig, frames.select_frames(longest_segment.frame_indices))
    world_from_camera = longest_segment.interpolate_poses(segment_sequence.times_ns) @ posed_from_camera
    check_rotation_direction(segment_sequence, world_from_camera, poses.path)

    estimate_ground = cache(lambda: _estimate_ground(segment_sequence, longest_segment, rig, options, spool))
    base_from_body = locate_base_from_camera(rig, options, estimate_ground, spool.source, spool.notes)
    if options.pose_frame == "base" and rig.mounting == "unknown":
        posed_from_base = np.eye(4)
    else:
        body_from_posed = body_from_camera if options.pose_frame == "camera" else np.eye(4)
        posed_from_base = invert_pose(base_from_body @ body_from_posed)
    return _RigTrajectory(segments, base_from_body, posed_from_base, "recorded")


def _estimate_ground(
    sequence: GreyFrameSequence, segment: PoseSegment, rig: Rig, options: Options, spool: Spool
) -> GroundEstimate | None:
    if segment.smoothed_poses is not None:
        # Position noise would disperse the step lengths. If the jitter is real vibration, smoothing hardly alters them.
        segment = replace(segment, poses=make_pose(segment.poses[:, :3, :3], segment.smoothed_poses[:, :3, 3]))
    poses = segment.interpolate_poses(sequence.times_ns)
    if options.pose_frame != "camera":
        poses = poses @ rig.cameras[0].base_from_camera
    has_orientation = options.pose_frame == "camera" or rig.mounting != "unknown"
    return estimate_ground_from_odometry(sequence, poses, has_orientation, spool.depth_paths)


def _build_stationary_trajectory(
    frames: _SpooledFrames, base_from_body: Pose, pose_source: PoseSource
) -> _RigTrajectory:
    segment = PoseSegment(np.arange(len(frames.times_ns)), frames.times_ns[:1], np.eye(4)[None])
    return _RigTrajectory([segment], base_from_body, np.eye(4), pose_source)


def _estimate_visual_trajectory(spool: Spool, rig: Rig, frames: _SpooledFrames, options: Options) -> _RigTrajectory:
    odometry = VideoOdometry(_create_grey_sequence(spool, rig, frames), spool.source)
    base_from_body = locate_base_from_camera(
        rig, options, lambda: odometry.ground, spool.source, spool.notes, has_metric_scale=False
    )
    base_from_camera = base_from_body @ rig.cameras[0].base_from_camera
    segments = odometry.estimate_segments(base_from_camera, spool.notes)
    return _RigTrajectory(segments, base_from_body, invert_pose(base_from_camera), "video")


def _write_clips(spool: Spool, rig: Rig, frames: _SpooledFrames, trajectory: _RigTrajectory) -> Imported:
    """Write one clip for each segment. No clip directory appears before all of them are complete."""
    rig = rig.to_base_frame(trajectory.base_from_body)
    segments = [
        _smooth_segment(segment, spool, rig, frames, trajectory.posed_from_base) for segment in trajectory.segments
    ]
    manifest = format_manifest(
        rig.cameras, rig.base_from_lidar, rig.base_from_imu, trajectory.pose_source, spool.scans_deskewed
    )
    base_from_boxes = np.eye(4) if spool.boxes_in_base else trajectory.base_from_body
    first_path = spool.output_directory
    paths = [first_path]
    paths += [first_path.with_name(f"{first_path.name}-{number}") for number in range(2, len(segments) + 1)]
    with ExitStack() as stack:
        directories = [stack.enter_context(stage_new_directory(path)) for path in paths]
        for directory, segment in zip(directories, segments, strict=True):
            (directory / "clip.json").write_text(manifest, encoding="utf-8")
            clip_frames = frames.select_frames(segment.frame_indices)
            base_segment = segment.to_base_frame(trajectory.posed_from_base, clip_frames.times_ns)
            store_segment(
                directory, spool, rig, base_segment, clip_frames.times_ns, clip_frames.image_indices, base_from_boxes
            )
            if trajectory.pose_source == "none":
                (directory / "poses.csv").unlink()
                (directory / SCAN_MOTION_FILE).unlink(missing_ok=True)
    if spool.unstored_box_count > 0:
        spool.notes.append(describe_skipped_boxes(spool.unstored_box_count))
    return Imported(tuple(paths), tuple(spool.notes))


def _smooth_segment(
    segment: PoseSegment, spool: Spool, rig: Rig, frames: _SpooledFrames, posed_from_base: Pose
) -> PoseSegment:
    if not rig.cameras:
        return apply_smoothing(segment, None, posed_from_base, spool.notes)
    sequence = _create_grey_sequence(spool, rig, frames.select_frames(segment.frame_indices))
    return apply_smoothing(segment, sequence, posed_from_base @ rig.cameras[0].base_from_camera, spool.notes)
