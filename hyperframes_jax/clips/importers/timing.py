"""Assign timestamps to the frames of a recording, and align them with a pose table and with other cameras."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import numpy as np

from hyperframes_jax.clips.pose_tables import (
    MAX_TIME_NS,
    POSE_TOLERANCE_NS,
    PoseTable,
    is_within_span,
    require_pose_coverage,
)
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.timestamps import SECOND_NS
from hyperframes_jax.geometry.poses import Pose
from hyperframes_jax.geometry.trajectories import Times

MAX_DURATION_MISMATCH = 0.1
"""The largest relative difference in duration at which frames take the times of a table with one row per frame."""
MAX_MEAN_FRAME_PERIOD_MS = 10**5
"""13-digit numbers with a larger mean step are not interpreted as Unix milliseconds."""
MIN_MEAN_FRAME_PERIOD_NS = 10**6
"""Numbers with a smaller mean step are interpreted as a counter, and not as nanoseconds."""


@dataclass(frozen=True)
class FrameClock:
    """The frame count of a recording, and the frame times that the recording itself provides."""

    source: Path
    frame_count: int
    times_ns: Times | None
    is_absolute: bool = False
    """Whether `times_ns` is on the pose table's clock. Otherwise it counts from the first frame."""

    def require_times(self) -> Times:
        """Return `times_ns`, or raise `InputError` if the recording has none."""
        if self.times_ns is None:
            raise InputError(f"{self.source}: its frames carry no times; pass --fps")
        return self.times_ns


@dataclass(frozen=True)
class FrameTimeline:
    """The consecutive frames that are imported, and the pose table's rows on the same clock."""

    first_index: int
    times_ns: Times
    poses: Pose
    pose_times_ns: Times

    def to_frame_times(self) -> dict[int, int]:
        """Map each imported frame's index in the recording to its time in nanoseconds."""
        return dict(enumerate(self.times_ns.tolist(), self.first_index))


def parse_file_name_times(paths: Sequence[Path]) -> list[int] | None:
    """Return the time in nanoseconds in each file's name, or None if the names are not distinct timestamps.

    A name may be in decimal seconds, nanoseconds, or Unix microseconds or milliseconds.
    """
    matches = [re.fullmatch(r"\D*?(\d{1,20}(?:\.\d{1,12})?)\D*", path.stem) for path in paths]
    if not all(matches):
        return None
    numbers = [match[1] for match in matches if match]
    values = [Decimal(number) for number in numbers]
    unit_ns = SECOND_NS if any("." in number for number in numbers) else _infer_integer_time_unit(values)
    if unit_ns is None:
        return None
    times_ns = [round(value * unit_ns) for value in values]
    return times_ns if len(set(times_ns)) == len(times_ns) and max(times_ns) < MAX_TIME_NS else None


def _infer_integer_time_unit(values: Sequence[Decimal]) -> int | None:
    """Return the unit of `values` in nanoseconds, or None for a counter. Unix time has 16 digits in microseconds."""
    first = min(values)
    span = max(values) - first
    if 10**15 <= first < 10**16:
        return 10**3
    if 10**12 <= first < 10**13 and span < MAX_MEAN_FRAME_PERIOD_MS * len(values):
        return 10**6
    if span >= MIN_MEAN_FRAME_PERIOD_NS * max(len(values) - 1, 1):
        return 1
    return None


def align_frames_to_poses(clock: FrameClock, table: PoseTable, trim: bool) -> FrameTimeline:
    """Put the frames of `clock` and the rows of `table` on one clock. With `trim`, drop frames that have no pose."""
    has_row_per_frame = len(table) == clock.frame_count
    if table.times_ns is None:
        if not has_row_per_frame and not trim:
            raise InputError(
                f"{table.path}: has {len(table)} poses for the {clock.frame_count} frames of {clock.source}, but a "
                "table with no times takes one a frame. If both start together, pass --trim"
            )
        times_ns = clock.require_times()[: len(table)]
        return FrameTimeline(0, times_ns, table.poses[: clock.frame_count], times_ns)
    if not clock.is_absolute and has_row_per_frame and has_similar_duration(clock.times_ns, table.times_ns):
        return FrameTimeline(0, table.times_ns, table.poses, table.times_ns)
    if clock.times_ns is None:
        raise InputError(
            f"{table.path}: has {len(table)} poses for the {clock.frame_count} frames of {clock.source}, which carry "
            "no times. Give one pose a frame, or pass --fps"
        )

    times_ns = clock.times_ns
    if not clock.is_absolute:
        times_ns = times_ns + _infer_start_time_ns(times_ns, table.times_ns)
    if trim:
        has_pose = is_within_span(table.times_ns, times_ns)
        if has_pose.any():
            return FrameTimeline(int(np.argmax(has_pose)), times_ns[has_pose], table.poses, table.times_ns)
    require_pose_coverage(table.path, table.times_ns, times_ns)
    return FrameTimeline(0, times_ns, table.poses, table.times_ns)


def align_secondary_camera(clock: FrameClock, primary_clock: FrameClock, timeline: FrameTimeline) -> dict[int, int]:
    """Map each frame index of `clock` to a time on the `timeline` of the first camera, which has `primary_clock`."""
    is_shared_clock = clock.is_absolute and primary_clock.is_absolute
    if not is_shared_clock and clock.frame_count == primary_clock.frame_count:
        return timeline.to_frame_times()
    if clock.times_ns is None or primary_clock.times_ns is None:
        raise InputError(
            f"{clock.source}: has {clock.frame_count} frames and {primary_clock.source} has "
            f"{primary_clock.frame_count}, and there are no timestamps to match them by"
        )
    primary_start_ns = primary_clock.times_ns[0]
    elapsed_ns = clock.times_ns - (primary_start_ns if is_shared_clock else clock.times_ns[0])
    primary_elapsed_ns = (primary_clock.times_ns - primary_start_ns)[timeline.first_index :][: len(timeline.times_ns)]
    # `np.interp` computes in float64, which cannot hold a Unix time in nanoseconds, so the first offset is separate.
    offsets_ns = timeline.times_ns - primary_elapsed_ns
    drift_ns = np.interp(elapsed_ns, primary_elapsed_ns, offsets_ns - offsets_ns[0]).astype(np.int64)
    return dict(enumerate((elapsed_ns + offsets_ns[0] + drift_ns).tolist()))


def has_similar_duration(times_ns: Times | None, reference_times_ns: Times) -> bool:
    """Whether the durations agree to within `MAX_DURATION_MISMATCH`. True if `times_ns` is None."""
    if times_ns is None:
        return True
    reference_duration_ns = np.ptp(reference_times_ns)
    return abs(np.ptp(times_ns) - reference_duration_ns) <= MAX_DURATION_MISMATCH * reference_duration_ns


def _infer_start_time_ns(frame_times_ns: Times, pose_times_ns: Times) -> int:
    """Return the first frame's time on the poses' clock: their start if they are disjoint and equally long, else 0."""
    frame_period_ns = np.ptp(frame_times_ns) / max(len(frame_times_ns) - 1, 1)
    has_equal_duration = abs(np.ptp(frame_times_ns) - np.ptp(pose_times_ns)) <= frame_period_ns + POSE_TOLERANCE_NS
    if has_equal_duration and not is_within_span(pose_times_ns, frame_times_ns).any():
        return int(pose_times_ns[0])
    return 0
