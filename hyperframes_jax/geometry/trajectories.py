"""Tables of timed poses: interpolation, CSV formatting, and splitting into blocks that bound temporary memory."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from jaxtyping import Int
from scipy.spatial.transform import Rotation

from hyperframes_jax.geometry.poses import Pose, make_pose

Times = Int[np.ndarray, " frames"]
"""Timestamps in nanoseconds."""

POSE_COLUMNS = ("timestamp_ns", "x", "y", "z", "qx", "qy", "qz", "qw")
BLOCK_ROWS = 4096


def format_pose_lines(times_ns: Times, poses: Pose) -> Iterator[str]:
    """Yield the lines of poses.csv, in the order of `POSE_COLUMNS` and at full float64 precision."""
    for rows in split_row_blocks(len(poses)):
        values = np.c_[poses[rows, :3, 3], Rotation.from_matrix(poses[rows, :3, :3]).as_quat()]
        for time_ns, row in zip(times_ns[rows].tolist(), values.tolist(), strict=True):
            yield f"{time_ns},{','.join(map(repr, row))}\n"


def interpolate_poses(table_ns: Times, poses: Pose, frames_ns: Times) -> Pose:
    """Interpolate `poses` to `frames_ns` at constant linear and angular velocity, and extrapolate past the ends."""
    if len(table_ns) == 1:
        return np.repeat(poses, len(frames_ns), 0)
    previous_rows, elapsed_ns, intervals_ns = find_bracketing_rows(table_ns, frames_ns)
    fractions = (elapsed_ns / intervals_ns)[:, None]
    start, end = poses[previous_rows], poses[previous_rows + 1]
    start_rotation = Rotation.from_matrix(start[:, :3, :3])
    rotation_vectors = Rotation.from_matrix(start_rotation.inv().as_matrix() @ end[:, :3, :3]).as_rotvec()
    rotation = start_rotation.as_matrix() @ Rotation.from_rotvec(fractions * rotation_vectors).as_matrix()
    return make_pose(rotation, start[:, :3, 3] + fractions * (end - start)[:, :3, 3])


def find_bracketing_rows(table_ns: Times, frames_ns: Times) -> tuple[Int[np.ndarray, " frames"], Times, Times]:
    """Return the row before each frame, the time since that row, and the interval from that row to the next."""
    previous_rows = np.clip(np.searchsorted(table_ns, frames_ns, "right") - 1, 0, len(table_ns) - 2)
    previous_ns = table_ns[previous_rows]
    return previous_rows, frames_ns - previous_ns, table_ns[previous_rows + 1] - previous_ns


def split_row_blocks(row_count: int) -> Iterator[slice]:
    """Split `row_count` rows into slices of about equal length, of at most `BLOCK_ROWS` each."""
    block_count = -(-row_count // BLOCK_ROWS)
    if not block_count:
        return
    boundaries = (row_count * index // block_count for index in range(block_count + 1))
    for start, stop in pairwise(boundaries):
        yield slice(start, stop)


def pad_slice(rows: slice, margin: int) -> tuple[slice, slice]:
    """Return `rows` extended by `margin` on both sides, and the slice of the original rows within that extension."""
    start = max(rows.start - margin, 0)
    return slice(start, rows.stop + margin), slice(rows.start - start, rows.stop - start)
