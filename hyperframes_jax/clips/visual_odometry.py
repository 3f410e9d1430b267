"""Monocular visual odometry for a ground vehicle, and the ground plane of a recording that has odometry.

Tracked corners give each step's rotation and direction. The ground's texture gives its length in camera heights, and
the Viterbi algorithm selects a smooth sequence of lengths.
"""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float
from scipy.ndimage import median_filter
from scipy.spatial.transform import Rotation

from hyperframes_jax.clips.ground_plane import (
    MAX_SAMPLE_COUNT,
    MIN_GROUND_SCORE,
    STEP_LENGTHS_HEIGHTS,
    CameraStep,
    GreyFrameSequence,
    GroundEstimate,
    GroundPatch,
    OpticalPoints,
    estimate_ground_from_orientation,
    estimate_ground_under_vehicle,
    estimate_lowest_plane,
    estimate_travel_direction,
    refine_peak_lengths,
    sample_indices,
    sample_moving_steps,
    sample_steps,
    triangulate_corners,
)
from hyperframes_jax.clips.images import read_depth
from hyperframes_jax.clips.pose_filtering import split_at_breaks
from hyperframes_jax.clips.segments import MIN_SEGMENT_NS, PoseSegment, assign_time_ranges
from hyperframes_jax.clips.speed_monitor import MAX_DEFICIT_S, MIN_CONFIDENCE, SpeedMonitor
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.progress import track_progress
from hyperframes_jax.core.timestamps import SECOND_NS
from hyperframes_jax.geometry.camera import Camera
from hyperframes_jax.geometry.multiview import Vector
from hyperframes_jax.geometry.poses import Pose, invert_pose, make_pose
from hyperframes_jax.geometry.trajectories import interpolate_poses

TARGET_FLOW_PX = 6.0
MAX_STEP_S = 0.3
"""Frames are skipped, for at most this long, until the image has moved by `TARGET_FLOW_PX`."""
INTERVAL_SCALE_RANGE = (0.5, 2)
"""The limits on the ratio between the durations of consecutive steps."""
SPEED_CHANGE_COST = 0.004
"""The cost of acceleration, in units of correlation per m/s^2."""
COLLAPSE_ONSET_S = 0.4
"""The speed has been falling for up to this long when a collapse is detected."""
MIN_HORIZONTAL_NORM = 0.8
"""A step's direction is an outlier if its projection onto the ground is shorter."""
DIRECTION_FILTER_STEP_COUNT = 5
SPEED_FILTER_STEP_COUNT = 3
PEAK_SEARCH_RADIUS = 2
"""The correlation peak is searched within this many candidate lengths of the Viterbi path."""
MAX_UNTRACKED_FRACTION = 0.25
MIN_MEASURED_FRACTION = 0.5
"""The ground's texture must determine the length of this fraction of a segment's steps."""
MIN_SAMPLED_SPEED_MPS = 0.03
DEPTH_SAMPLE_COUNT = 600
"""The approximate number of points that are sampled from a depth image."""
UNRELIABLE_CAUSES = "as on wet, blurred or textureless ground"

type StepValues = Float[np.ndarray, " steps"]


class VideoOdometry:
    """Estimates the ground plane and the poses of a recording without odometry. Error messages name `source`."""

    def __init__(self, sequence: GreyFrameSequence, source: Path) -> None:
        self._sequence = sequence
        self._source = source

    @cached_property
    def ground(self) -> GroundEstimate | None:
        """The ground's normal, without a height; None if the camera has no dominant direction of travel."""
        forward = estimate_travel_direction(self._steps)
        if forward is None:
            return None
        return estimate_ground_under_vehicle(self._sequence, sample_moving_steps(self._steps), forward, None)

    def estimate_segments(self, base_from_camera: Pose, notes: list[str]) -> list[PoseSegment]:
        """Estimate the camera's poses, and split the recording at the steps whose speed is unreliable."""
        if self.ground is None and len(sample_moving_steps(self._steps)) == MAX_SAMPLE_COUNT:
            raise self._create_error("the camera does not look along a steady line of travel, as one on a vehicle does")
        down = self.ground.down if self.ground else -base_from_camera[2, :3]
        height_m = float(base_from_camera[2, 3])
        poses, confidences, ground_scores = estimate_camera_poses(self._sequence, self._steps, down, height_m)
        times_ns = self._sequence.times_ns
        is_reliable = confidences >= MIN_CONFIDENCE
        is_measured = ground_scores > MIN_GROUND_SCORE
        segments = []
        for step_range in split_at_breaks(np.diff(is_reliable)):
            steps = self._steps[step_range]
            frame_indices = np.arange(steps[0].first_frame, steps[-1].second_frame + 1)
            is_long = is_reliable.all() or np.ptp(times_ns[frame_indices]) >= MIN_SEGMENT_NS
            if is_reliable[step_range.start] and is_long and is_measured[step_range].mean() >= MIN_MEASURED_FRACTION:
                first_from_camera = invert_pose(poses[frame_indices[0]]) @ poses[frame_indices]
                world_from_camera = base_from_camera @ first_from_camera
                segments.append(PoseSegment(frame_indices, times_ns[frame_indices], world_from_camera))
        if not segments and is_measured.mean() < MIN_MEASURED_FRACTION:
            raise self._create_error("the ground is hidden, or has no texture")
        if not segments:
            raise self._create_error(f"the speed is never reliable for a full second, {UNRELIABLE_CAUSES}")
        notes.append("There is no odometry, so the poses come from the images. They scale with the camera's height.")
        if not is_reliable.all():
            notes.append(self._describe_unreliable_steps(is_reliable, segments))
        return assign_time_ranges(segments, times_ns)

    @cached_property
    def _steps(self) -> list[CameraStep]:
        steps, untracked_count = track_camera(self._sequence)
        if not steps or untracked_count > MAX_UNTRACKED_FRACTION * len(steps):
            raise self._create_error("too few corners can be tracked")
        return steps

    def _describe_unreliable_steps(self, is_reliable: Bool[np.ndarray, " steps"], segments: list[PoseSegment]) -> str:
        times_ns = self._sequence.times_ns
        onset_s = (times_ns[self._steps[np.argmin(is_reliable)].first_frame] - times_ns[0]) / SECOND_NS
        dropped_count = len(times_ns) - sum(len(segment.frame_indices) for segment in segments)
        return (
            f"The estimated speed is unreliable in {np.sum(~is_reliable)} of {len(is_reliable)} steps, the first "
            f"{onset_s:.1f} s into the recording, {UNRELIABLE_CAUSES}. Dropped {dropped_count} of {len(times_ns)} "
            f"frames and kept {len(segments)} clip(s). To keep all frames, pass the odometry with --poses FILE."
        )

    def _create_error(self, cause: str) -> InputError:
        return InputError(
            f"{self._source}: has no poses, and its images give none: {cause}. Pass the odometry with --poses FILE, "
            "or --stationary if the camera did not move"
        )


def track_camera(sequence: GreyFrameSequence) -> tuple[list[CameraStep], int]:
    """Return consecutive steps from the first frame to the last, and the number of them in which tracking failed.

    A failed step repeats the direction of the previous step, with half its rotation.
    """
    steps = []
    untracked_count = 0
    first_frame = 0
    last_frame = len(sequence.times_ns) - 1
    interval_s = 0.0
    step = CameraStep(0, 0, np.zeros(3), np.zeros(3), np.empty((0, 3)), TARGET_FLOW_PX, 0)
    with track_progress("Tracking the camera", last_frame) as update_progress:
        while first_frame < last_frame:
            second_frame = sequence.find_later_frame(first_frame, interval_s)
            tracked_step = sequence.estimate_step(first_frame, second_frame)
            if tracked_step is None and second_frame > first_frame + 1:
                second_frame = first_frame + 1
                tracked_step = sequence.estimate_step(first_frame, second_frame)
            untracked_count += tracked_step is None
            step = tracked_step or _extrapolate_step(step, first_frame, second_frame)
            steps.append(replace(step, points=np.empty((0, 3))))
            duration_s = (sequence.times_ns[second_frame] - sequence.times_ns[first_frame]) / SECOND_NS
            interval_scale = np.clip(TARGET_FLOW_PX / (step.flow_px + 1e-3), *INTERVAL_SCALE_RANGE)
            interval_s = min(duration_s * interval_scale, MAX_STEP_S)
            first_frame = second_frame
            update_progress(first_frame, "")
    return steps, untracked_count


def _extrapolate_step(previous_step: CameraStep, first_frame: int, second_frame: int) -> CameraStep:
    return replace(
        previous_step,
        first_frame=first_frame,
        second_frame=second_frame,
        rotation_vector=previous_step.rotation_vector / 2,
        flow_px=np.inf,
        expansion=0.0,
        moving_fraction=1.0,
    )


def estimate_camera_poses(
    sequence: GreyFrameSequence, steps: list[CameraStep], down: Vector, height_m: float
) -> tuple[Pose, StepValues, StepValues]:
    """Return each frame's pose relative to the first, and each step's confidence and ground correlation."""
    patch = GroundPatch(sequence, down, sample_moving_steps(steps))
    directions = _filter_directions(steps, down)
    scores = np.zeros((len(steps), len(STEP_LENGTHS_HEIGHTS)), np.float32)
    with track_progress("Measuring its speed", len(steps)) as update_progress:
        for index, (step, direction) in enumerate(zip(steps, directions, strict=True)):
            scores[index] = patch.compute_scores(step, direction, [down])[0]
            update_progress(index + 1, "")
    times_ns = sequence.times_ns[[0, *(step.second_frame for step in steps)]]
    intervals_s = np.diff(times_ns) / SECOND_NS
    lengths_m, ground_scores = _estimate_step_lengths(scores, intervals_s, height_m)
    lengths_m[[step.flow_px == 0 for step in steps]] = 0
    poses = [np.eye(4)]
    for step, translation_m in zip(steps, directions * lengths_m[:, None], strict=True):
        poses.append(poses[-1] @ make_pose(Rotation.from_rotvec(step.rotation_vector).as_matrix(), translation_m))
    speeds_mps = lengths_m * np.where(directions[:, 2] < 0, -1, 1) / intervals_s
    # A recording that starts with a collapsed speed shows the collapse only in reverse order.
    forward = _compute_confidences(steps, intervals_s, speeds_mps, ground_scores, height_m)
    backward = _compute_confidences(steps[::-1], intervals_s[::-1], speeds_mps[::-1], ground_scores[::-1], height_m)
    confidences = np.minimum(forward, backward[::-1])
    return interpolate_poses(times_ns, np.array(poses), sequence.times_ns), confidences, ground_scores


def _filter_directions(steps: list[CameraStep], down: Vector) -> Float[np.ndarray, "steps 3"]:
    """Project the directions onto the ground and remove outliers. All point forward; reversing negates the length."""
    directions = np.array([step.direction for step in steps])
    directions -= np.outer(directions @ down, down)
    is_valid = np.linalg.norm(directions, axis=-1) > MIN_HORIZONTAL_NORM
    if is_valid.any():
        _, eigenvectors = np.linalg.eigh(directions[is_valid].T @ directions[is_valid])
        principal_axis = eigenvectors[:, -1]
    else:
        principal_axis = np.cross([1, 0, 0], down)
    principal_axis *= 1 if (directions @ principal_axis).sum() >= 0 else -1
    signs = np.where(directions @ principal_axis < 0, -1, 1)
    directions = np.where(is_valid[:, None], directions * signs[:, None], principal_axis)
    directions = median_filter(directions, (DIRECTION_FILTER_STEP_COUNT, 1), mode="mirror")
    return directions / np.linalg.norm(directions, axis=-1, keepdims=True)


def _estimate_step_lengths(
    scores: Float[np.ndarray, "steps lengths"], intervals_s: StepValues, height_m: float
) -> tuple[StepValues, StepValues]:
    """Return the steps' lengths in metres, and their scores. Speeds are interpolated where the score is too low."""
    path = _find_viterbi_path(scores, intervals_s, height_m)
    offsets = np.arange(-PEAK_SEARCH_RADIUS, PEAK_SEARCH_RADIUS + 1)
    neighbours = np.clip(path[:, None] + offsets, 0, len(STEP_LENGTHS_HEIGHTS) - 1)
    best_neighbours = np.take_along_axis(scores, neighbours, axis=1).argmax(axis=1)
    lengths_heights, peak_scores = refine_peak_lengths(scores, neighbours[np.arange(len(scores)), best_neighbours])
    speeds_mps = height_m * lengths_heights / intervals_s
    is_measured = peak_scores > MIN_GROUND_SCORE
    if is_measured.any():
        times_s = intervals_s.cumsum()
        speeds_mps = np.interp(times_s, times_s[is_measured], speeds_mps[is_measured])
    return median_filter(speeds_mps, SPEED_FILTER_STEP_COUNT, mode="nearest") * intervals_s, peak_scores


def _find_viterbi_path(
    scores: Float[np.ndarray, "steps lengths"], intervals_s: StepValues, height_m: float
) -> np.ndarray:
    """Return the indices into `STEP_LENGTHS_HEIGHTS` that maximise the total score minus the cost of acceleration."""
    totals = scores[0].astype(float)
    predecessors = np.zeros(scores.shape, np.uint8)
    for index in range(1, len(scores)):
        speeds = STEP_LENGTHS_HEIGHTS[:, None] / intervals_s[index]
        previous_speeds = STEP_LENGTHS_HEIGHTS / intervals_s[index - 1]
        speed_changes_mps = height_m * np.abs(speeds - previous_speeds)
        candidates = totals - SPEED_CHANGE_COST * speed_changes_mps / intervals_s[index - 1 : index + 1].mean()
        predecessors[index] = candidates.argmax(-1)
        totals = scores[index] + candidates.max(-1)
    path = np.full(len(scores), totals.argmax())
    for index in range(len(scores) - 1, 0, -1):
        path[index - 1] = predecessors[index, path[index]]
    return path


def _compute_confidences(
    steps: list[CameraStep], intervals_s: StepValues, speeds_mps: StepValues, ground_scores: StepValues, height_m: float
) -> StepValues:
    """Run `SpeedMonitor`, and also reject the steps that precede each failure."""
    monitor = SpeedMonitor(height_m, accepts_standstill=False)
    times_s = intervals_s.cumsum()
    confidences = np.zeros(len(steps))
    deficit_start = 0
    for index, step in enumerate(steps):
        confidences[index] = monitor.update(step, intervals_s[index], speeds_mps[index], ground_scores[index])
        if monitor.has_collapsed:
            confidences[np.searchsorted(times_s, times_s[index] - COLLAPSE_ONSET_S) : index] = 0
        if monitor.deficit_s == 0:
            deficit_start = index + 1
        elif monitor.deficit_s > MAX_DEFICIT_S:
            confidences[deficit_start:index] = 0
    return confidences


def estimate_ground_from_odometry(
    sequence: GreyFrameSequence, world_from_camera: Pose, has_orientation: bool, depth_paths: dict[int, Path]
) -> GroundEstimate | None:
    """Estimate the ground from depth images, else from its texture, else from the orientations, else from corners.

    Args:
        sequence: The camera's frames.
        world_from_camera: One pose for each frame.
        has_orientation: Whether the rotations of `world_from_camera` are valid. Otherwise only positions are used.
        depth_paths: Depth images by timestamp, for any subset of the frames.
    """
    if has_orientation and (ground := _estimate_ground_from_depth(sequence, world_from_camera, depth_paths)):
        return ground
    positions = world_from_camera[:, :3, 3]
    speeds_mps = np.linalg.norm(np.diff(positions, axis=0), axis=-1) / np.diff(sequence.times_ns) * SECOND_NS
    moving_frames = np.flatnonzero(speeds_mps > MIN_SAMPLED_SPEED_MPS)
    steps = sample_steps(sequence, moving_frames[sample_indices(len(moving_frames))].tolist())
    lengths_m = np.array([np.linalg.norm(positions[step.second_frame] - positions[step.first_frame]) for step in steps])
    forward = estimate_travel_direction(steps)
    if forward is not None:
        return estimate_ground_under_vehicle(sequence, steps, forward, lengths_m)
    if not has_orientation:
        return None
    if ground := estimate_ground_from_orientation(world_from_camera):
        return ground
    clouds = list(map(triangulate_corners, steps, lengths_m))
    ground = estimate_lowest_plane(clouds, world_from_camera[[step.first_frame for step in steps]])
    # The height is discarded, because corners are too sparse and noisy to distinguish a floor from a table.
    return ground and GroundEstimate(ground.down)


def _estimate_ground_from_depth(
    sequence: GreyFrameSequence, world_from_camera: Pose, depth_paths: dict[int, Path]
) -> GroundEstimate | None:
    times_ns = sequence.times_ns.tolist()
    depth_frames = [index for index, time_ns in enumerate(times_ns) if time_ns in depth_paths]
    if not depth_frames:
        return None
    sampled_frames = [depth_frames[index] for index in sample_indices(len(depth_frames))]
    clouds = [_read_depth_cloud(depth_paths[times_ns[index]], sequence.camera) for index in sampled_frames]
    return estimate_lowest_plane(clouds, world_from_camera[sampled_frames])


def _read_depth_cloud(path: Path, camera: Camera) -> OpticalPoints:
    """Unproject a regular grid of about `DEPTH_SAMPLE_COUNT` pixels of a depth image."""
    depth_m = read_depth(path)
    stride = max(round(np.sqrt(depth_m.size / DEPTH_SAMPLE_COUNT)), 1)
    rays = camera.resize(depth_m.shape[1], depth_m.shape[0]).compute_rays()
    points = (rays * depth_m[..., None])[stride // 2 :: stride, stride // 2 :: stride].reshape(-1, 3)
    return points[points[:, 2] > 0]
