"""Split a recording into segments of continuous odometry, and move a segment's measurements into a clip directory."""

from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Int

from hyperframes_jax.clips.clip import SCAN_MOTION_FILE, SCAN_TIMES_FILE
from hyperframes_jax.clips.ground_plane import GreyFrameSequence
from hyperframes_jax.clips.labels import BOXES_2D_FILE_NAME, write_boxes_2d, write_labels
from hyperframes_jax.clips.pose_filtering import (
    detect_jumps,
    is_rotation_visible,
    remove_jitter,
    select_smoothed_poses,
    split_at_breaks,
)
from hyperframes_jax.clips.pose_tables import (
    POSE_TOLERANCE_NS,
    PoseTable,
    StepMask,
    detect_gaps,
    format_time_span,
    write_poses,
)
from hyperframes_jax.clips.rig import Options, Rig
from hyperframes_jax.clips.spool import Spool
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.timestamps import SECOND_NS
from hyperframes_jax.geometry.poses import Pose, invert_pose, is_rigid
from hyperframes_jax.geometry.trajectories import Times, interpolate_poses, split_row_blocks

MIN_SEGMENT_NS = SECOND_NS
"""A shorter segment is dropped, unless there is no longer one, because a forecast needs a second of history."""
MAX_SKEW_NS = 100_000_000
"""The largest time difference between a frame and a measurement of another sensor that is assigned to it."""
MAX_WORLD_TILT_RAD = np.radians(30)
"""The world's z axis points up if the base's z axis is within this angle of it on average."""
MAX_TILT_SAMPLE_COUNT = 1000

type FrameIndices = Int[np.ndarray, " frames"]


@dataclass(frozen=True)
class PoseSegment:
    """A range of a recording in which the odometry has no gap or jump. It becomes one clip."""

    frame_indices: FrameIndices
    """Indices into the frames of the recording."""
    pose_times_ns: Times
    """The odometry's own timestamps, one for each of `poses`."""
    poses: Pose
    time_range_ns: tuple[float, float] = (-np.inf, np.inf)
    """The range of timestamps of the scans and boxes that belong to this segment."""
    clip_world_from_world: Pose = field(default_factory=lambda: np.eye(4))
    posed_from_base: Pose = field(default_factory=lambda: np.eye(4))
    smoothed_poses: Pose | None = None
    """A candidate for `poses`, if they appear noisy. `apply_smoothing` tests it against the images."""

    def to_base_frame(self, posed_from_base: Pose, frame_times_ns: Times) -> "PoseSegment":
        """Return a segment of the base's poses. A world frame that is not z-up is replaced by the first base frame."""
        segment = replace(self, posed_from_base=posed_from_base)
        stride = len(frame_times_ns) // MAX_TILT_SAMPLE_COUNT + 1
        poses = segment.interpolate_poses(frame_times_ns[::stride])
        is_upright = poses[:, 2, 2].mean() > np.cos(MAX_WORLD_TILT_RAD)
        return segment if is_upright else replace(segment, clip_world_from_world=invert_pose(poses[0]))

    def contains_times(self, times_ns: Times) -> Bool[np.ndarray, " frames"]:
        """Return a mask of the `times_ns` within `time_range_ns`."""
        start_ns, end_ns = self.time_range_ns
        return (times_ns > start_ns) & (times_ns <= end_ns)

    def interpolate_poses(self, times_ns: Times) -> Pose:
        """Return the pose at each of `times_ns`, with `clip_world_from_world` and `posed_from_base` applied."""
        poses = np.empty((len(times_ns), 4, 4))
        for rows in split_row_blocks(len(poses)):
            world_from_posed = interpolate_poses(self.pose_times_ns, self.poses, times_ns[rows])
            poses[rows] = self.clip_world_from_world @ world_from_posed @ self.posed_from_base
        return poses


def split_into_segments(
    table: PoseTable,
    frame_times_ns: Times,
    options: Options,
    notes: list[str],
    sequence: GreyFrameSequence | None = None,
    posed_from_camera: Pose | None = None,
) -> list[PoseSegment]:
    """Split the frames at the gaps and jumps of `table`, and report the splits and dropped frames in `notes`.

    With the `sequence` of all frames and its `posed_from_camera`, an abrupt rotation that the images show is no jump.
    """
    pose_times_ns = _validate_pose_table(table)
    is_gap = _detect_gaps_with_frames(pose_times_ns, frame_times_ns)
    is_real_rotation = None
    if sequence is not None and posed_from_camera is not None:
        is_real_rotation = partial(is_rotation_visible, sequence, pose_times_ns, table.poses, posed_from_camera)
    is_jump = detect_jumps(pose_times_ns, table.poses, is_real_rotation) & ~is_gap
    row_ranges = split_at_breaks(is_gap | (is_jump & options.split))
    frame_groups = _group_frames(frame_times_ns, pose_times_ns, row_ranges)
    if not frame_groups:
        raise InputError(
            f"{table.path}: its poses span {format_time_span(pose_times_ns)} and the frames "
            f"{format_time_span(frame_times_ns)}, so no frame has a pose; are they on one clock?"
        )
    min_duration_ns = min(MIN_SEGMENT_NS, max(np.ptp(frame_times_ns[indices]) for _, indices in frame_groups))
    segments = [
        _create_segment(indices, pose_times_ns[rows], table.poses[rows], options.smooth)
        for rows, indices in frame_groups
        if np.ptp(frame_times_ns[indices]) >= min_duration_ns
    ]
    notes += _describe_breaks(is_gap, is_jump, pose_times_ns, frame_times_ns)
    if dropped_count := len(frame_times_ns) - sum(len(segment.frame_indices) for segment in segments):
        notes.append(
            f"Dropped {dropped_count} of {len(frame_times_ns)} frames: they have no pose, or are in a segment "
            "under 1 s."
        )
    if len(segments) > 1:
        notes.append(f"Split the recording into {len(segments)} clips.")
    return assign_time_ranges(segments, frame_times_ns)


def _validate_pose_table(table: PoseTable) -> Times:
    """Return the times of `table`. Raise `InputError` unless they increase and all poses are rigid."""
    if table.times_ns is None or not len(table) or (np.diff(table.times_ns) <= 0).any():
        raise InputError(f"{table.path}: needs poses whose times increase")
    is_valid = np.concatenate([is_rigid(table.poses[rows]) for rows in split_row_blocks(len(table))])
    if not is_valid.all():
        time_s = table.times_ns[np.argmin(is_valid)] / SECOND_NS
        raise InputError(f"{table.path}: the pose at {time_s:.3f} s is NaN or not a rigid transform")
    return table.times_ns


def _detect_gaps_with_frames(pose_times_ns: Times, frame_times_ns: Times) -> StepMask:
    """Detect the gaps that contain a frame. Frames that each have their own pose need no interpolation at any rate."""
    start_indices = np.searchsorted(frame_times_ns, pose_times_ns[:-1] + POSE_TOLERANCE_NS, "right")
    stop_indices = np.searchsorted(frame_times_ns, pose_times_ns[1:] - POSE_TOLERANCE_NS)
    return detect_gaps(pose_times_ns) & (stop_indices > start_indices)


def _group_frames(
    frame_times_ns: Times, pose_times_ns: Times, row_ranges: list[slice]
) -> list[tuple[slice, FrameIndices]]:
    """Return each of `row_ranges` that has frames, with their indices. Containment takes priority over tolerance."""
    range_indices = np.full(len(frame_times_ns), -1)
    for margin_ns in (POSE_TOLERANCE_NS, 0):
        for range_index, rows in enumerate(row_ranges):
            first_ns, last_ns = pose_times_ns[rows][[0, -1]]
            start, stop = np.searchsorted(frame_times_ns, [first_ns - margin_ns, last_ns + margin_ns + 1])
            range_indices[start:stop] = range_index
    used_indices = np.unique(range_indices[range_indices >= 0]).tolist()
    return [(row_ranges[index], np.flatnonzero(range_indices == index)) for index in used_indices]


def _create_segment(frame_indices: FrameIndices, pose_times_ns: Times, poses: Pose, smooth: bool) -> PoseSegment:
    if smooth:
        smoothed_poses, position_rms_m, rotation_rms_rad = remove_jitter(pose_times_ns, poses)
        if position_rms_m or rotation_rms_rad:
            return PoseSegment(frame_indices, pose_times_ns, poses, smoothed_poses=smoothed_poses)
    return PoseSegment(frame_indices, pose_times_ns, poses)


def _describe_breaks(is_gap: StepMask, is_jump: StepMask, pose_times_ns: Times, frame_times_ns: Times) -> list[str]:
    """Return a note on the gaps, and one on the jumps, between the first and the last frame."""
    is_inside = (pose_times_ns[1:] > frame_times_ns[0]) & (pose_times_ns[:-1] < frame_times_ns[-1])
    notes = []
    for is_break, description in ((is_gap & is_inside, "have a gap"), (is_jump & is_inside, "jump")):
        if is_break.any():
            first_s = (pose_times_ns[np.argmax(is_break)] - frame_times_ns[0]) / SECOND_NS
            notes.append(
                f"The poses {description} in {is_break.sum()} step(s), the first {first_s:.1f} s into the recording."
            )
    return notes


def assign_time_ranges(segments: list[PoseSegment], frame_times_ns: Times) -> list[PoseSegment]:
    """Set each segment's `time_range_ns`, which ends halfway to its neighbours."""
    boundaries_ns = [
        int(frame_times_ns[previous.frame_indices[-1]] + frame_times_ns[following.frame_indices[0]]) // 2
        for previous, following in pairwise(segments)
    ]
    ranges_ns = pairwise([-np.inf, *boundaries_ns, np.inf])
    return [replace(segment, time_range_ns=range_ns) for segment, range_ns in zip(segments, ranges_ns, strict=True)]


def apply_smoothing(
    segment: PoseSegment, sequence: GreyFrameSequence | None, posed_from_camera: Pose, notes: list[str]
) -> PoseSegment:
    """Use `segment.smoothed_poses` where they fit `sequence`, the segment's images, better. Without images, do not."""
    if segment.smoothed_poses is None:
        return segment
    poses = segment.poses
    if sequence is not None:
        poses = select_smoothed_poses(
            sequence, segment.pose_times_ns, segment.poses, segment.smoothed_poses, posed_from_camera
        )
    changes = (poses - segment.poses)[(poses != segment.poses).any(axis=(1, 2))]
    if len(changes):
        position_rms_m = np.sqrt((changes[:, :3, 3] ** 2).sum(axis=1).mean())
        rotation_rms_rad = np.sqrt((changes[:, :3, :3] ** 2).sum(axis=(1, 2)).mean() / 2)
        notes.append(
            f"Smoothed jitter of {100 * position_rms_m:.1f} cm and {np.degrees(rotation_rms_rad):.2f} degrees out of "
            f"{len(changes)} of {len(poses)} poses, which then fit the images better."
        )
    else:
        notes.append("The poses vary quickly from row to row. They are unchanged: no images show that this is noise.")
    return replace(segment, poses=poses, smoothed_poses=None)


def match_nearest_times(times_ns: Times, frame_times_ns: Times) -> FrameIndices:
    """Return each frame's index into `times_ns`, of its mutual nearest neighbour within `MAX_SKEW_NS`, or -1."""
    if not len(times_ns):
        return np.full(len(frame_times_ns), -1)
    order = np.argsort(times_ns, kind="stable")
    indices = order[_find_nearest_indices(times_ns[order], frame_times_ns)]
    is_mutual = _find_nearest_indices(frame_times_ns, times_ns[indices]) == np.arange(len(frame_times_ns))
    is_close = np.abs(times_ns[indices] - frame_times_ns) <= MAX_SKEW_NS
    return np.where(is_mutual & is_close, indices, -1)


def _find_nearest_indices(sorted_times_ns: Times, query_times_ns: Times) -> FrameIndices:
    midpoints_ns = sorted_times_ns[:-1] + np.diff(sorted_times_ns) // 2
    return np.searchsorted(midpoints_ns, query_times_ns)


def store_segment(
    directory: Path,
    spool: Spool,
    rig: Rig,
    segment: PoseSegment,
    times_ns: Times,
    image_indices: Int[np.ndarray, "frames cameras"],
    base_from_boxes: Pose,
) -> None:
    """Move the measurements of `segment` from `spool` into `directory`. Images and scans are renamed, not copied.

    `segment` has the base's poses, and `times_ns` and `image_indices` are those of its frames.
    """
    write_poses(directory / "poses.csv", times_ns, segment.interpolate_poses(times_ns))
    for camera_index, camera in enumerate(rig.cameras):
        image_directory = directory / "images" / camera.name
        image_directory.mkdir(parents=True)
        for time_ns, image_index in zip(times_ns, image_indices[:, camera_index], strict=True):
            path = spool.get_image_path(camera_index, image_index)
            path.rename(image_directory / f"{time_ns}{path.suffix}")
    _store_scans(directory, spool, segment, times_ns)
    _store_boxes(directory, spool, segment, times_ns, base_from_boxes)
    if spool.clip_source:
        spool.clip_source.write(directory)
    spool.save_imu(directory / "imu.npy", int(times_ns[0]) - MAX_SKEW_NS, int(times_ns[-1]) + MAX_SKEW_NS)


def _store_scans(directory: Path, spool: Spool, segment: PoseSegment, times_ns: Times) -> None:
    frame_indices, scan_indices, motions = _assign_measurements(spool.get_scan_times(), segment, times_ns)
    if not len(frame_indices):
        return
    frame_times_ns = times_ns[frame_indices]
    scan_times_ns = spool.get_scan_times()[scan_indices]
    (directory / "scans").mkdir()
    for time_ns, scan_index in zip(frame_times_ns, scan_indices, strict=True):
        spool.get_scan_path(scan_index).rename(directory / "scans" / f"{time_ns}.npy")
    if (scan_times_ns != frame_times_ns).any():
        write_poses(directory / SCAN_MOTION_FILE, frame_times_ns, motions)
        rows = np.c_[frame_times_ns, scan_times_ns]
        np.savetxt(directory / SCAN_TIMES_FILE, rows, "%d", ",", header="timestamp_ns,scan_ns", comments="")


def _store_boxes(directory: Path, spool: Spool, segment: PoseSegment, times_ns: Times, base_from_boxes: Pose) -> None:
    label_times_ns = np.array(list(spool.boxes), np.int64)
    labels = list(spool.boxes.values())
    frame_indices, label_indices, motions = _assign_measurements(label_times_ns, segment, times_ns)
    boxes_by_frame = {
        frame_index: [box.to_frame(motion @ base_from_boxes) for box in labels[label_index]]
        for frame_index, label_index, motion in zip(frame_indices, label_indices, motions, strict=True)
    }
    write_labels(directory / "labels.csv", [boxes_by_frame.get(index) for index in range(len(times_ns))])
    boxes_2d = [spool.boxes_2d.get(time_ns) for time_ns in map(int, times_ns)]
    write_boxes_2d(directory / BOXES_2D_FILE_NAME, boxes_2d)
    spool.unstored_box_count -= sum(len(boxes or ()) for boxes in (*boxes_by_frame.values(), *boxes_2d))


def _assign_measurements(
    measurement_times_ns: Times, segment: PoseSegment, frame_times_ns: Times
) -> tuple[FrameIndices, FrameIndices, Pose]:
    """Return the indices of the frames that get a measurement, those of their measurements, and the ego-motions.

    An ego-motion is the transform to the frame's base frame from the base frame at the measurement's time.
    """
    matches = match_nearest_times(measurement_times_ns, frame_times_ns)
    frame_indices = np.flatnonzero(matches >= 0)
    frame_indices = frame_indices[segment.contains_times(measurement_times_ns[matches[frame_indices]])]
    measurement_indices = matches[frame_indices]
    motions = np.empty((len(frame_indices), 4, 4))
    for rows in split_row_blocks(len(frame_indices)):
        frame_poses = segment.interpolate_poses(frame_times_ns[frame_indices[rows]])
        measurement_poses = segment.interpolate_poses(measurement_times_ns[measurement_indices[rows]])
        motions[rows] = invert_pose(frame_poses) @ measurement_poses
    return frame_indices, measurement_indices, motions
