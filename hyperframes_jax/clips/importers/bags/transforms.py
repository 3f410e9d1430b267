"""The tf tree of a bag, and the disk-backed time series that store its transforms while the bag is read."""

import struct
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.spatial.transform import Rotation

from hyperframes_jax.clips.importers.bags.reader import Message, get_frame_id, get_stamp_ns
from hyperframes_jax.clips.pose_tables import StepMask, detect_gaps, is_in_gap, is_within_span
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.timestamps import SECOND_NS
from hyperframes_jax.geometry.poses import Pose, invert_pose, make_pose
from hyperframes_jax.geometry.trajectories import Times, interpolate_poses, split_row_blocks

type TfEdge = tuple[str, str]
"""The names of a parent frame and its child."""

POSE_COLUMN_COUNT = 7
"""A pose row is x, y and z, followed by a quaternion's x, y, z and w."""
QUATERNION_NORM_TOLERANCE = 0.02
FIXED_TOLERANCE_M = 0.002
FIXED_TOLERANCE_RAD = 0.002
"""A transform is fixed if all of its samples are within these tolerances of the first."""
MAX_MEDIAN_SAMPLE_COUNT = 1000

_BUFFER_BYTES = 2**16


class _SeriesChunk(NamedTuple):
    """Consecutive rows in the file of a `TimeSeries`."""

    offset_bytes: int
    row_count: int
    min_time_ns: int
    max_time_ns: int


class TimeSeries:
    """Timestamped rows of `column_count` floats, appended in any order and stored in the file `path`."""

    def __init__(self, path: Path, column_count: int) -> None:
        self._path = path
        self._column_count = column_count
        self._buffer = bytearray()
        self._pack_row = struct.Struct(f"<q{column_count}d").pack
        self._row_dtype = np.dtype([("time", "<i8"), ("values", "<f8", column_count)])
        self._chunks: list[_SeriesChunk] = []

    def append_row(self, time_ns: int, *values: float) -> None:
        """Buffer a row, and write the buffer to the file when it is full."""
        self._buffer += self._pack_row(time_ns, *values)
        if len(self._buffer) > _BUFFER_BYTES:
            self._flush_buffer()

    def read_times(self) -> Times:
        """Return the sorted, unique times of all rows."""
        self._flush_buffer()
        chunk_times = (self._read_chunk(chunk)["time"].copy() for chunk in self._chunks)
        times_ns = np.concatenate([np.zeros(0, np.int64), *chunk_times])
        times_ns.sort()
        is_unique = np.r_[True, times_ns[1:] != times_ns[:-1]]
        return times_ns if is_unique.all() else times_ns[is_unique]

    def read_rows(self, times_ns: Times) -> Float[np.ndarray, "rows columns"]:
        """Return the rows at `times_ns`, a sorted subset of `read_times()`. Of rows with equal times, use the last."""
        values = np.empty((len(times_ns), self._column_count))
        if not len(times_ns):
            return values
        for chunk in self._chunks:
            if chunk.min_time_ns <= times_ns[-1] and chunk.max_time_ns >= times_ns[0]:
                rows = self._read_chunk(chunk)
                indices = np.searchsorted(times_ns[:-1], rows["time"])
                is_requested = times_ns[indices] == rows["time"]
                values[indices[is_requested]] = rows["values"][is_requested]
        return values

    def _read_chunk(self, chunk: _SeriesChunk) -> np.ndarray:
        return np.fromfile(self._path, self._row_dtype, chunk.row_count, offset=chunk.offset_bytes)

    def _flush_buffer(self) -> None:
        if not self._buffer:
            return
        times_ns = np.frombuffer(self._buffer, "<i8")[:: 1 + self._column_count]
        with self._path.open("ab") as file:
            self._chunks.append(_SeriesChunk(file.tell(), len(times_ns), int(times_ns.min()), int(times_ns.max())))
            file.write(self._buffer)
        self._buffer = bytearray()


def has_zero_quaternion(row: Sequence[float]) -> bool:
    """Whether the pose `row` has a zero quaternion, which estimators publish until they have initialised."""
    return not any(row[3:])


def parse_pose_rows(times_ns: Times, rows: Float[np.ndarray, "rows 7"], source: str) -> Pose:
    """Convert pose `rows` to matrices. `times_ns` and `source` identify an invalid row in the error message."""
    has_unit_quaternion = np.abs(np.linalg.norm(rows[:, 3:], axis=-1) - 1) < QUATERNION_NORM_TOLERANCE
    is_valid = np.isfinite(rows).all(-1) & has_unit_quaternion
    if not is_valid.all():
        time_s = times_ns[np.argmin(is_valid)] / SECOND_NS
        raise InputError(f"{source}: the pose at {time_s:.3f} s is NaN, or its quaternion is not of unit length")
    return make_pose(Rotation.from_quat(rows[:, 3:]).as_matrix(), rows[:, :3])


def _is_constant_pose(reference: Float[np.ndarray, "7"], rows: Float[np.ndarray, "rows 7"]) -> bool:
    """Whether all pose `rows` equal `reference` within tolerance. The quaternions q and -q are the same rotation."""
    quaternion_distances = np.minimum(*(np.abs(rows[:, 3:] + sign * reference[3:]).max(-1) for sign in (-1, 1)))
    max_translation_m = np.abs(rows[:, :3] - reference[:3]).max()
    return bool(max_translation_m < FIXED_TOLERANCE_M and 2 * quaternion_distances.max() < FIXED_TOLERANCE_RAD)


@dataclass(frozen=True)
class _EdgeHistory:
    """All `parent_from_child` transforms of one tf edge."""

    description: str
    series: TimeSeries
    times_ns: Times
    gaps: StepMask
    is_fixed: bool

    @classmethod
    def from_series(cls, description: str, series: TimeSeries) -> "_EdgeHistory":
        times_ns = series.read_times()
        first_row = series.read_rows(times_ns[:1])[0]
        blocks = split_row_blocks(len(times_ns))
        is_fixed = all(_is_constant_pose(first_row, series.read_rows(times_ns[block])) for block in blocks)
        return cls(description, series, times_ns, detect_gaps(times_ns), is_fixed)

    def read_poses(self, times_ns: Times) -> Pose:
        """Return the transforms at `times_ns`, a sorted subset of `self.times_ns`."""
        return parse_pose_rows(times_ns, self.series.read_rows(times_ns), self.description)

    def find_median_pose(self) -> Pose:
        """Return the sampled transform that is nearest to the per-column median."""
        times_ns = self.times_ns[:: len(self.times_ns) // MAX_MEDIAN_SAMPLE_COUNT + 1]
        rows = self.series.read_rows(times_ns)
        nearest_index = np.argmin(np.abs(rows - np.median(rows, 0)).sum(-1))
        return self.read_poses(times_ns[[nearest_index]])[0]

    def interpolate_transforms(self, times_ns: Times) -> tuple[Pose, Bool[np.ndarray, " times"]]:
        """Return the transforms at `times_ns` and their validity mask. A fixed edge returns one transform for all."""
        if self.is_fixed:
            return self.read_poses(self.times_ns[:1]), np.ones(len(times_ns), bool)
        next_indices = np.searchsorted(self.times_ns, times_ns).clip(1, len(self.times_ns) - 1)
        adjacent_times_ns = self.times_ns[np.union1d(next_indices - 1, next_indices)]
        is_valid = is_within_span(self.times_ns, times_ns) & ~is_in_gap(self.times_ns, self.gaps, times_ns)
        return interpolate_poses(adjacent_times_ns, self.read_poses(adjacent_times_ns), times_ns), is_valid


class TfTree:
    """The tf frames of the recording `source`, and the transforms between them, which are stored in `directory`.

    An edge is fixed if its transform never changes, whether it is published on tf_static or repeatedly on tf.
    """

    def __init__(self, source: Path, directory: Path) -> None:
        self._source = source
        self._directory = directory
        self._series: dict[TfEdge, TimeSeries] = {}
        self._histories: dict[TfEdge, _EdgeHistory] = {}
        self._static_edges: set[TfEdge] = set()
        self._neighbours: defaultdict[str, list[str]] = defaultdict(list)
        self.dropped_count = 0
        """The number of transforms that were dropped for a zero quaternion."""

    def add_message(self, topic: str, message: Message) -> None:
        """Store the transforms of a TFMessage. They are static if `topic` ends in `_static`."""
        self._histories.clear()
        is_static = topic.endswith("_static")
        for stamped_transform in message.transforms:
            translation = stamped_transform.transform.translation
            rotation = stamped_transform.transform.rotation
            row = translation.x, translation.y, translation.z, rotation.x, rotation.y, rotation.z, rotation.w
            if not is_static and has_zero_quaternion(row):
                self.dropped_count += 1
                continue
            parent = get_frame_id(stamped_transform)
            child = stamped_transform.child_frame_id.lstrip("/")
            edge = (parent, child)
            if edge not in self._series:
                self._series[edge] = TimeSeries(self._directory / f"tf_{len(self._series)}", POSE_COLUMN_COUNT)
                self._neighbours[parent].append(child)
                self._neighbours[child].append(parent)
            if is_static:
                self._static_edges.add(edge)
            self._series[edge].append_row(0 if is_static else get_stamp_ns(stamped_transform), *row)

    def find_connected_frames(self, frame: str) -> dict[str, str]:
        """Map each frame that is connected to `frame`, in breadth-first order, to the next one on the path to it."""
        next_frames = {frame: frame}
        queue = [frame]
        for current in queue:
            for neighbour in self._neighbours.get(current, ()):
                if neighbour not in next_frames:
                    next_frames[neighbour] = current
                    queue.append(neighbour)
        return next_frames

    def find_frame(self, names: Sequence[str], connected_to: str) -> str | None:
        """Return the first of `names`, in any namespace, that is connected to the frame `connected_to`."""
        connected_frames = self.find_connected_frames(connected_to)
        for name in names:
            for frame in connected_frames:
                if strip_namespace(frame) == name:
                    return frame
        return None

    def find_root(self, frame: str) -> str:
        """Return the nearest frame without a parent that is connected to `frame`, or `frame` if there is none."""
        children = {child for _, child in self._series}
        return next((other for other in self.find_connected_frames(frame) if other not in children), frame)

    def has_relative_motion(self, target: str, source: str) -> bool:
        """Whether any edge between the frames `target` and `source` is not fixed."""
        return any(not self._get_history(edge).is_fixed for edge, _ in self._find_path(target, source))

    def compute_median_transform(self, target: str, source: str) -> Pose:
        """Return `target_from_source` with each edge at its median transform."""
        target_from_source = np.eye(4)
        for edge, is_forward in self._find_path(target, source):
            pose = self._get_history(edge).find_median_pose()
            target_from_source = target_from_source @ (pose if is_forward else invert_pose(pose))
        return target_from_source

    def get_sample_times(self, target: str, source: str) -> Times:
        """Return the times of the non-static edge with the most samples between two frames, preferring moving edges."""
        edges = [edge for edge, _ in self._find_path(target, source) if edge not in self._static_edges]
        if not edges:
            return np.zeros(0, np.int64)
        histories = map(self._get_history, edges)
        return max(histories, key=lambda history: (not history.is_fixed, len(history.times_ns))).times_ns

    def interpolate_transforms(
        self, target: str, source: str, times_ns: Times
    ) -> tuple[Pose, Bool[np.ndarray, " times"]]:
        """Return `target_from_source` at `times_ns`, and a mask that is false in a moving edge's gaps or outside it."""
        target_from_source = np.tile(np.eye(4), (len(times_ns), 1, 1))
        is_valid = np.ones(len(times_ns), bool)
        for edge, is_forward in self._find_path(target, source):
            poses, is_edge_valid = self._get_history(edge).interpolate_transforms(times_ns)
            is_valid &= is_edge_valid
            target_from_source = target_from_source @ (poses if is_forward else invert_pose(poses))
        return target_from_source, is_valid

    def _find_path(self, start: str, end: str) -> list[tuple[TfEdge, bool]]:
        """Return the edges from `start` to `end`, and for each whether it is traversed from parent to child."""
        next_frames = self.find_connected_frames(end)
        path = []
        frame = start
        while frame != end:
            next_frame = next_frames[frame]
            is_forward = (frame, next_frame) in self._series
            edge = (frame, next_frame) if is_forward else (next_frame, frame)
            path.append((edge, is_forward))
            frame = next_frame
        return path

    def _get_history(self, edge: TfEdge) -> _EdgeHistory:
        if edge not in self._histories:
            parent, child = edge
            description = f"{self._source}, tf from {parent} to {child}"
            self._histories[edge] = _EdgeHistory.from_series(description, self._series[edge])
        return self._histories[edge]


def strip_namespace(name: str) -> str:
    """Return the last component of a frame, topic or message type `name`."""
    return name.rpartition("/")[2]
