"""Labelled scans in memory for training the pillar detector, at ten bytes per point, and an index of them over time.

A stored point is five int16 values: x, y, z and intensity in multiples of `QUANTUM`, and a redundancy level. When a
crop has too many points, those with the highest redundancy are dropped.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.clips.summary import compute_labelled_clip_digest
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.evaluation.truth import FieldOfView, GroundTruthTrack
from hyperframes_jax.geometry.boxes import to_box_array
from hyperframes_jax.geometry.poses import invert_pose
from hyperframes_jax.kernels.intrinsics import compiled, inlined
from hyperframes_jax.models.pillars.backbone import get_intensity_scale
from hyperframes_jax.models.pillars.config import PillarConfig
from hyperframes_jax.models.pillars.history import select_past_scans

QUANTUM = 0.01
"""The resolution of stored coordinates, in metres, and of stored intensities."""
MAX_COORDINATE_M = 32767 * QUANTUM
VOXEL_M = 0.25
MAX_POINTS_PER_VOXEL = 6
ANCHOR_COUNT = 32
ANCHOR_CELL_M = 4.0
"""Each scan has `ANCHOR_COUNT` anchors for background crops, drawn from one return per cell of this size."""
VELOCITY_HALF_WINDOW_S = 0.3
"""A label's velocity is that of its track from this long before to this long after."""
MIN_POINTS_PER_METRE = 0.6
"""The returns that a supervised box needs, per metre of its length: one for a person, and three for a car."""
IGNORED = -1
"""The class of a box that is supervised neither as an object nor as background."""

_LEVELS_PER_RANK = 64
"""The number of redundancy levels among the points that have the same rank within their voxels."""
_HASH_TABLE_SIZE = 1 << 22
_PERMUTATION_PRIME = 2147483647
_BOX_PADDING_M = (0, 0, 0.07, 0.2, 0.2, 0.06, 0)
"""Added to a box's centre, size and yaw, to include noisy returns and exclude the ground."""


@compiled
def quantise_scan(points: np.ndarray, intensity_scale: float, voxel_m: float) -> np.ndarray:
    """Return at most `MAX_POINTS_PER_VOXEL` stored points per voxel. A voxel's first point is the least redundant."""
    voxel_counts = np.zeros(_HASH_TABLE_SIZE, np.uint8)
    stored = np.empty((len(points), 5), np.int16)
    count = 0
    for visit in range(len(points)):
        index = visit * _PERMUTATION_PRIME % len(points)  # Visits each point once, and not beam by beam.
        x, y, z, intensity = points[index, 0], points[index, 1], points[index, 2], points[index, 3]
        if not (abs(x) < MAX_COORDINATE_M and abs(y) < MAX_COORDINATE_M and abs(z) < MAX_COORDINATE_M):
            continue
        i = int((x + MAX_COORDINATE_M) / voxel_m)
        j = int((y + MAX_COORDINATE_M) / voxel_m)
        k = int((z + MAX_COORDINATE_M) / voxel_m)
        voxel = (i * 73856093 + j * 19349663 + k * 83492791) & (len(voxel_counts) - 1)  # A spatial hash.
        if voxel_counts[voxel] < MAX_POINTS_PER_VOXEL:
            for column, value in enumerate((x, y, z)):
                stored[count, column] = np.rint(value / QUANTUM)
            stored[count, 3] = np.rint(intensity / intensity_scale / QUANTUM) if 0 < intensity < np.inf else 0
            stored[count, 4] = voxel_counts[voxel] * _LEVELS_PER_RANK + visit * _LEVELS_PER_RANK // len(points)
            voxel_counts[voxel] += 1
            count += 1
    return stored[:count]


@inlined
def _bisect_x(points: np.ndarray, low: int, high: int, x: float) -> int:
    """Return the first row in `low:high` whose x is at least `x`."""
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if points[middle, 0] < x else (low, middle)
    return low


@compiled
def _find_rows_in_box(points: np.ndarray, span: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Return the rows inside `box` of the scan `points[span[0] : span[1]]`, which is sorted by x."""
    x, y, z = box[0] / QUANTUM, box[1] / QUANTUM, box[2] / QUANTUM
    half_length, half_width, half_height = box[3] / QUANTUM / 2, box[4] / QUANTUM / 2, box[5] / QUANTUM / 2
    cos, sin = np.cos(box[6]), np.sin(box[6])
    half_extent_x = abs(cos) * half_length + abs(sin) * half_width
    start = _bisect_x(points, span[0], span[1], x - half_extent_x)
    stop = _bisect_x(points, span[0], span[1], x + half_extent_x)
    rows = np.empty(stop - start, np.uint64)
    count = np.uint64(0)
    for row in range(np.uint64(start), np.uint64(stop)):
        dx, dy, dz = points[row, 0] - x, points[row, 1] - y, points[row, 2] - z
        longitudinal = abs(cos * dx + sin * dy)
        lateral = abs(cos * dy - sin * dx)
        rows[count] = row  # Overwritten unless the point is inside, which avoids a branch.
        count += np.uint64((longitudinal < half_length) & (lateral < half_width) & (abs(dz) < half_height))
    return rows[:count]


@compiled
def measure_box_points(points: np.ndarray, spans: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return `[3, boxes]`: the number of its scan's points in each box, and their lowest and highest z in metres."""
    result = np.empty((3, len(boxes)))
    for box_index in range(len(boxes)):
        rows = _find_rows_in_box(points, spans[box_index], boxes[box_index])
        min_z_m, max_z_m = np.inf, -np.inf
        for row in rows:
            min_z_m = min(min_z_m, points[row, 2] * QUANTUM)
            max_z_m = max(max_z_m, points[row, 2] * QUANTUM)
        result[0, box_index] = len(rows)
        result[1, box_index] = min_z_m
        result[2, box_index] = max_z_m
    return result


@compiled
def _drop_redundant_rows(points: np.ndarray, rows: np.ndarray, capacity: int) -> np.ndarray:
    """Return the `rows` of as many of the lowest redundancy levels as fit `capacity`, which not all `rows` do."""
    histogram = np.zeros(MAX_POINTS_PER_VOXEL * _LEVELS_PER_RANK, np.int64)
    for row in rows:
        histogram[points[row, 4]] += 1
    level_limit = 0
    while histogram[level_limit] <= capacity:
        capacity -= histogram[level_limit]
        level_limit += 1
    count = 0
    for row in rows:
        rows[count] = row
        count += points[row, 4] < level_limit
    return rows[:count]


@inlined
def _scale_pose_row(row: np.ndarray) -> tuple:
    """Convert a row of a pose to float32 coefficients that apply to stored coordinates."""
    return np.float32(row[0] * QUANTUM), np.float32(row[1] * QUANTUM), np.float32(row[2] * QUANTUM), np.float32(row[3])


@compiled
def copy_box_points(
    points: np.ndarray,
    spans: np.ndarray,
    boxes: np.ndarray,
    poses: np.ndarray,
    gains: np.ndarray,
    slots: np.ndarray,
    output: np.ndarray,
) -> None:
    """Append each box's points to `output[slot]`, transformed by its pose and intensity gain. Pad with NaN."""
    counts = np.zeros(len(output), np.int64)
    for box_index in range(len(boxes)):
        rows = _find_rows_in_box(points, spans[box_index], boxes[box_index])
        destination = output[slots[box_index]]
        count = counts[slots[box_index]]
        if len(rows) > len(destination) - count:
            rows = _drop_redundant_rows(points, rows, len(destination) - count)
        x_row = _scale_pose_row(poses[box_index, 0])
        y_row = _scale_pose_row(poses[box_index, 1])
        z_row = _scale_pose_row(poses[box_index, 2])
        gain = np.float32(gains[box_index] * QUANTUM)
        for offset, row in enumerate(rows):
            x, y, z = np.float32(points[row, 0]), np.float32(points[row, 1]), np.float32(points[row, 2])
            intensity = np.float32(points[row, 3])
            index = np.uint64(count + offset)
            destination[index, 0] = x_row[0] * x + x_row[1] * y + x_row[2] * z + x_row[3]
            destination[index, 1] = y_row[0] * x + y_row[1] * y + y_row[2] * z + y_row[3]
            destination[index, 2] = z_row[0] * x + z_row[1] * y + z_row[2] * z + z_row[3]
            destination[index, 3] = gain * intensity
        counts[slots[box_index]] += len(rows)
    for slot in range(len(output)):
        output[slot].reshape(-1)[4 * counts[slot] :] = np.nan


@dataclass(frozen=True, eq=False)
class ScanDataset:
    """The scans and boxes of one or more clips, independent of any model. Recipes cache the fields by name."""

    names: tuple[str, ...]
    fingerprints: tuple[str, ...]
    views: tuple[FieldOfView | None, ...]
    """The labelled region of each clip: its cameras' field of view, or None for everywhere."""
    scan_counts: Int[np.ndarray, " clips"]

    times_s: Float[np.ndarray, " scans"]
    world_from_base: Float[np.ndarray, "scans 4 4"]
    """NaN in a clip without poses."""
    labelled: Bool[np.ndarray, " scans"]
    spots_m: Float[np.ndarray, "scans anchors 2"]
    """The anchors of background crops: returns that are distributed evenly over the labelled region."""
    point_counts: Int[np.ndarray, " scans"]
    box_counts: Int[np.ndarray, " scans"]

    points: Int[np.ndarray, "points 5"]
    """The stored points. Those of each scan are sorted by x."""
    boxes: Float[np.ndarray, "boxes 9"]
    """Centre, size, yaw and velocity. An unknown velocity is NaN."""
    tracks: Int[np.ndarray, " boxes"]
    classes: np.ndarray
    """The class name of each box, in lower case."""

    @classmethod
    def from_clip(cls, clip: Clip) -> "ScanDataset":
        """Read every frame of `clip` that has a scan."""
        frames = clip.require(camera=False, poses=False, scans=True, labels=True).scanned
        if not clip.labelled[frames].any():
            raise InputError(f"{clip.path}: none of its frames has both a scan and labels")
        view = FieldOfView(clip.cameras) if clip.cameras else None
        labels = clip.labels or []
        times_s = (clip.timestamps_ns - clip.timestamps_ns[0]) / 1e9
        scans = [_read_stored_points(clip, frame) for frame in frames]
        boxes = [box for frame in frames for box in labels[frame]]
        estimates = _estimate_velocities(clip, times_s)
        velocities_mps = [box.velocity_mps or estimates[frame, box.track] for frame in frames for box in labels[frame]]
        return cls(
            names=(str(clip.path),),
            fingerprints=(compute_labelled_clip_digest(clip),),
            views=(view,),
            scan_counts=np.array([len(frames)]),
            times_s=times_s[frames],
            world_from_base=clip.world_from_base[frames],
            labelled=clip.labelled[frames],
            spots_m=np.array([_sample_anchors(scan, view) for scan in scans]),
            point_counts=np.array([len(scan) for scan in scans]),
            box_counts=np.array([len(labels[frame]) for frame in frames]),
            points=np.concatenate(scans),
            boxes=np.c_[to_box_array(boxes), np.reshape(velocities_mps, (-1, 2))],
            tracks=np.unique([box.track for box in boxes], return_inverse=True)[1],
            classes=np.array([box.class_name.lower() for box in boxes], str),
        )

    @classmethod
    def concatenate(cls, datasets: Sequence["ScanDataset"]) -> "ScanDataset":
        """Combine `datasets` into one, in order."""
        if not datasets:
            raise InputError("give at least one clip")
        combined: dict[str, Any] = {}
        for field in fields(cls):
            values = [getattr(dataset, field.name) for dataset in datasets]
            combined[field.name] = sum(values, ()) if isinstance(values[0], tuple) else np.concatenate(values)
        return cls(**combined)


def _read_stored_points(clip: Clip, frame: int) -> Int[np.ndarray, "points 5"]:
    points = clip.scan(frame)
    assert points is not None
    max_intensity = points[:, 3].max(initial=0, where=np.isfinite(points[:, 3]))
    stored = quantise_scan(points, float(get_intensity_scale(max_intensity)), VOXEL_M)
    return stored.take(stored[:, 0].argsort(kind="stable"), 0)


def _sample_anchors(scan: Int[np.ndarray, "points 5"], view: FieldOfView | None) -> Float[np.ndarray, "anchors 2"]:
    cells = (scan[:, :2] * (QUANTUM / ANCHOR_CELL_M) + 128).astype(np.uint8)
    _, first_row_per_cell = np.unique(cells.view(np.uint16), return_index=True)
    candidates_m = scan[first_row_per_cell, :2] * QUANTUM
    if view:
        candidates_m = candidates_m[view.contains(candidates_m)]
    if not len(candidates_m):
        return np.zeros((ANCHOR_COUNT, 2))
    return np.random.default_rng(len(scan)).choice(candidates_m, ANCHOR_COUNT)


def _estimate_velocities(clip: Clip, times_s: np.ndarray) -> dict[tuple[int, int], np.ndarray]:
    """Return each label's velocity over the ground, along its base frame's axes, keyed by frame index and track id."""
    boxes_by_track = defaultdict(dict)
    for frame, boxes in enumerate(clip.labels or []):
        for box in boxes:
            boxes_by_track[box.track][frame] = box
    velocities = {}
    for track_id, boxes_by_frame in boxes_by_track.items():
        frames = list(boxes_by_frame)
        track_times_s = times_s[frames]
        poses = clip.world_from_base[frames]
        track = GroundTruthTrack(track_times_s, poses, list(boxes_by_frame.values()))
        start_s = np.clip(track_times_s - VELOCITY_HALF_WINDOW_S, track_times_s[0], track_times_s[-1])
        end_s = np.clip(track_times_s + VELOCITY_HALF_WINDOW_S, track_times_s[0], track_times_s[-1])
        with np.errstate(invalid="ignore"):
            in_world = (track.interpolate(end_s) - track.interpolate(start_s))[:, :3] / (end_s - start_s)[:, None]
        in_base = np.einsum("nji,nj->ni", poses[:, :3, :2], in_world)
        velocities |= {(frame, track_id): velocity for frame, velocity in zip(frames, in_base, strict=True)}
    return velocities


class ScanIndex:
    """A dataset's scans and boxes linked over the history of one model, with that model's class ids.

    Along an axis of frames, the present comes first. An index of -1 means that there is no such scan or box.
    """

    def __init__(self, dataset: ScanDataset, model: PillarConfig) -> None:
        self.dataset = dataset
        scans = np.arange(len(dataset.times_s))
        self.clip_indices: Int[np.ndarray, " scans"] = np.repeat(np.arange(len(dataset.views)), dataset.scan_counts)
        point_ends = np.cumsum(dataset.point_counts)
        self.point_spans: Int[np.ndarray, "scans 2"] = np.c_[point_ends - dataset.point_counts, point_ends]
        self.box_offsets: Int[np.ndarray, " scans"] = np.cumsum(dataset.box_counts) - dataset.box_counts
        self.history: Int[np.ndarray, "scans frames"] = np.c_[scans, self._find_past_scans(model)]
        poses = np.where(np.isnan(dataset.world_from_base), np.eye(4), dataset.world_from_base)
        past_poses = poses[np.where(self.history < 0, scans[:, None], self.history)]
        self.past_from_base: Float[np.ndarray, "scans frames 4 4"] = invert_pose(past_poses) @ poses[:, None]

        boxes = np.arange(len(dataset.boxes))
        self.scan_indices: Int[np.ndarray, " boxes"] = np.repeat(scans, dataset.box_counts)
        self.range_m: Float[np.ndarray, " boxes"] = np.hypot(*dataset.boxes[:, :2].T)
        self.box_history: Int[np.ndarray, "boxes frames"] = self._find_past_boxes()
        counts = measure_box_points(dataset.points, self.point_spans[self.scan_indices], self.pad_boxes(boxes))[0]
        self.point_counts: Float[np.ndarray, "boxes frames"] = np.r_[counts, 0][self.box_history]
        self.class_ids = np.full(len(boxes), IGNORED)
        for class_id, name in enumerate(model.classes):
            self.class_ids[dataset.classes == name.lower()] = class_id
        self.usable_boxes = np.flatnonzero((self.class_ids != IGNORED) & self.has_enough_points(boxes, np.array(True)))
        if not len(self.usable_boxes):
            label_names = ", ".join(np.unique(dataset.classes)[:20]) or "no boxes"
            raise InputError(
                f"no labelled object of the model's classes ({', '.join(model.classes)}) holds a point; the labels "
                f"have {label_names}. Name yours with --set model.classes=A,B"
            )

    def has_enough_points(self, boxes: Int[np.ndarray, "*n"], valid: Bool[np.ndarray, "..."]) -> Bool[np.ndarray, "*n"]:
        """Tell whether each of `boxes` has enough returns in the `valid` frames to be supervised."""
        return (self.point_counts[boxes] * valid).sum(-1) >= self.dataset.boxes[boxes, 3] * MIN_POINTS_PER_METRE

    def pad_boxes(self, boxes: Int[np.ndarray, " n"]) -> Float[np.ndarray, "n 7"]:
        """Return `boxes` enlarged for the sensor's noise, and raised above the ground."""
        return self.dataset.boxes[boxes, :7] + _BOX_PADDING_M

    def find_nearest_boxes(
        self, scans: Int[np.ndarray, " n"], positions_m: Float[np.ndarray, "n 2"], count: int
    ) -> tuple[Int[np.ndarray, "n count"], Bool[np.ndarray, "n count"]]:
        """Return the `count` boxes of each scan that are nearest to its position, in order, and which are valid."""
        columns = np.arange(self.dataset.box_counts[scans].max(initial=count))
        valid = columns < self.dataset.box_counts[scans, None]
        boxes = np.where(valid, self.box_offsets[scans, None] + columns, 0)
        distances_m = np.linalg.norm(self.dataset.boxes[boxes, :2] - positions_m[:, None], axis=-1)
        order = np.where(valid, distances_m, np.inf).argsort(1)
        return np.take_along_axis(boxes, order[:, :count], 1), valid[:, :count]

    def _find_past_scans(self, model: PillarConfig) -> Int[np.ndarray, "scans past"]:
        times_s = self.dataset.times_s
        clip_offsets = np.cumsum(self.dataset.scan_counts) - self.dataset.scan_counts
        past_scans = np.full((len(times_s), model.frames - 1), -1)
        for scan in np.flatnonzero(np.isfinite(self.dataset.world_from_base[:, 0, 0])):
            start = clip_offsets[self.clip_indices[scan]]
            start += np.searchsorted(times_s[start:scan], times_s[scan] - model.frames * model.period_s)
            selected = select_past_scans(times_s[scan] - times_s[start:scan], model)
            past_scans[scan] = np.where(selected < 0, -1, start + selected)
        return past_scans

    def _find_past_boxes(self) -> Int[np.ndarray, "boxes frames"]:
        """Return the box of the same track in each frame of a box's history."""
        tracks = self.dataset.tracks
        keys = self.history[self.scan_indices] * (tracks.max(initial=0) + 1) + tracks[:, None]
        order = keys[:, 0].argsort()
        candidates = order[np.searchsorted(keys[order, 0], keys).clip(max=len(order) - 1)]
        return np.where(keys[candidates, 0] == keys, candidates, -1)
