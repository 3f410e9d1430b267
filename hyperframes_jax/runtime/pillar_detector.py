"""Detect and track 3D boxes in a stream of scans, with a trained PointPillars network (Lang et al., 2019)."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.clips.labels import write_detections
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.progress import log_info, track_progress
from hyperframes_jax.core.storage import stage_new_directory
from hyperframes_jax.core.timestamps import TimestampChecker
from hyperframes_jax.datatypes.scan import MAX_SCAN_POINTS
from hyperframes_jax.geometry.boxes import Box
from hyperframes_jax.geometry.camera import Image
from hyperframes_jax.geometry.grid import Grid
from hyperframes_jax.geometry.poses import Pose, is_rigid, transform_points
from hyperframes_jax.models.compilation import jit_with_trace_cache
from hyperframes_jax.models.loading import PillarModel
from hyperframes_jax.models.pillars.backbone import PastScan, Points
from hyperframes_jax.models.pillars.config import FAR_EXTENT_M, KITTI_EXTENT_M, Extent, PillarConfig
from hyperframes_jax.models.pillars.history import ScanHistory
from hyperframes_jax.models.pillars.network import PillarDetections, Voxels, pack_voxels
from hyperframes_jax.models.weights import Weights, merge_network
from hyperframes_jax.viz.boxes import draw_image, draw_scan
from hyperframes_jax.viz.recording import open_clip_video

MAX_BOX_COUNT = 256
BOX_COLUMN_COUNT = 7
"""A detection's first columns are its centre, size and yaw. The remaining two are its velocity."""
POINT_CAPACITY_STEP = 8192
POINT_CAPACITY_GROWTH = 1.1
"""The point buffer grows to this multiple of a scan that does not fit, rounded up to `POINT_CAPACITY_STEP`."""
MAX_MATCH_DISTANCE_M = 2.5
TRACK_TIMEOUT_S = 0.55
LONG_RANGE_M = 125.0
MIN_LONG_RANGE_RETURNS = 3
"""A sensor with this many returns beyond `LONG_RANGE_M` gets the long extent by default."""


class BoxTracker:
    """Assigns track ids by Hungarian matching of boxes to tracks that are extrapolated at constant velocity."""

    def __init__(self) -> None:
        self._unused_ids = count()
        self._timestamp_ns = 0
        self._track_ids = np.zeros(0, int)
        self._unmatched_s = np.zeros(0)
        self._positions_m = np.zeros((0, 3))
        self._velocities_mps = np.zeros((0, 3))

    def assign_tracks(
        self,
        centres_m: Float[np.ndarray, "boxes 3"],
        velocities_mps: Float[np.ndarray, "boxes 2"],
        world_from_base: Pose,
        timestamp_ns: int,
    ) -> list[int]:
        """Return a track id for each box. `centres_m` and `velocities_mps` are in the base frame."""
        elapsed_s = (timestamp_ns - self._timestamp_ns) / 1e9
        self._timestamp_ns = timestamp_ns
        positions_m = transform_points(world_from_base, centres_m)
        predicted_m = self._positions_m + self._velocities_mps * elapsed_s
        unmatched_s = self._unmatched_s + elapsed_s
        is_active = (unmatched_s < TRACK_TIMEOUT_S) & (elapsed_s > 0)

        distances_m = cdist(positions_m, predicted_m).clip(max=MAX_MATCH_DISTANCE_M)
        distances_m[:, ~is_active] = MAX_MATCH_DISTANCE_M
        matches = {
            box_index: track_index
            for box_index, track_index in zip(*linear_sum_assignment(distances_m), strict=True)
            if distances_m[box_index, track_index] < MAX_MATCH_DISTANCE_M
        }
        track_ids = [
            int(self._track_ids[matches[index]]) if index in matches else next(self._unused_ids)
            for index in range(len(positions_m))
        ]

        is_coasting = is_active.copy()
        is_coasting[list(matches.values())] = False
        self._track_ids = np.r_[np.array(track_ids, int), self._track_ids[is_coasting]]
        self._unmatched_s = np.r_[np.zeros(len(track_ids)), unmatched_s[is_coasting]]
        self._positions_m = np.r_[positions_m, predicted_m[is_coasting]]
        self._velocities_mps = np.r_[velocities_mps @ world_from_base[:3, :2].T, self._velocities_mps[is_coasting]]
        return track_ids


def detect_batch(
    config: PillarConfig, grid: Grid, weights: Weights, points: Points, past_scans: Sequence[PastScan]
) -> tuple[PillarDetections, Array, Voxels]:
    """Return the detections of a batch of scans, and the memory features and voxels that later scans read."""
    network = merge_network(config, weights)
    origin_m = jnp.array([grid.origin_m] * len(points), np.float32)
    features, memory = network(points, origin_m, grid.shape, past_scans)
    voxels = pack_voxels(points, origin_m, grid.shape, config.pillar_m)
    return network.detect_boxes(features, voxels, origin_m, past_scans, MAX_BOX_COUNT), memory, voxels


def _encode_scan(config: PillarConfig, grid: Grid, weights: Weights, points: Points) -> tuple[Array, Voxels]:
    """Return the memory features and voxels of one scan, without its detections."""
    origin_m = jnp.array([grid.origin_m], np.float32)
    memory = merge_network(config, weights).encode_memory(points, origin_m, grid.shape)
    return memory, pack_voxels(points, origin_m, grid.shape, config.pillar_m)


@lru_cache(8)
def _compile_function(function: Callable[..., Any], config: PillarConfig, grid: Grid) -> Callable[..., Any]:
    """Compile `detect_batch` or `_encode_scan`. It returns a flat list, since named tuples cannot be serialised."""

    def compute_leaves(*arguments: Any) -> list[Array]:
        return jax.tree.leaves(function(config, grid, *arguments))

    return jit_with_trace_cache(compute_leaves, (function is detect_batch, config, grid))


class PillarDetector:
    """A streaming 3D object detector. Each scan is encoded once, and its features are cached for later scans.

    Args:
        model: A trained pillar network.
        extent_m: The region to search, in the base frame: the minimum and maximum x, and the minimum and maximum y.
        min_score: Replaces the model's own score threshold of every class.
        room: The initial capacity of the point buffer. A scan with more points in the extent enlarges the buffer,
            which causes a compilation.
    """

    def __init__(
        self, model: PillarModel, extent_m: Extent = KITTI_EXTENT_M, min_score: float | None = None, room: int = 0
    ) -> None:
        if min_score is not None and not 0 < min_score <= 1:
            raise InputError(f"min_score must be above 0 and at most 1, not {min_score}")
        self.config = model.config
        self.extent_m = extent_m
        self.min_score = min_score
        self.grid = model.config.grid(extent_m)
        self._weights = jax.device_put(model.weights, jax.local_devices()[0])
        self._point_capacity = room
        self.reset()

    @classmethod
    def load(cls, model: str | Path = "sim", *args: Any, **kwargs: Any) -> "PillarDetector":
        """Load a run, checkpoint or model directory, a Hub id, or `sim`. Other arguments go to the constructor."""
        return cls(PillarModel.load(model), *args, **kwargs)

    def reset(self) -> None:
        """Discard all scans and tracks, as is needed when the odometry restarts."""
        self._history = ScanHistory(self.config, self.grid.origin_m, self.grid.shape, has_voxels=True)
        self._tracker = BoxTracker()
        self._timestamp_checker = TimestampChecker()

    def step(self, points: Float[np.ndarray, "points 4"], world_from_base: Pose | None, timestamp_ns: int) -> list[Box]:
        """Return the boxes in a scan, by descending score. `points` are x, y, z and intensity in the base frame.

        A scan without a rigid pose is processed alone, and is not added to the history.
        """
        pose = _to_rigid_pose(world_from_base)
        timestamp_ns = self._timestamp_checker.check(timestamp_ns)
        past_scans, period_count = self._history.get_past_scans(timestamp_ns, pose)
        detect_compiled = _compile_function(detect_batch, self.config, self.grid)
        *detections, memory, voxels = detect_compiled(self._weights, self._crop_and_pad(points), past_scans)

        rows, scores, class_ids = self._select_detections(*(batch[0] for batch in jax.device_get(detections)))
        box_rows = rows[:, :BOX_COLUMN_COUNT]
        velocities_mps = rows[:, BOX_COLUMN_COUNT:] / (period_count or np.inf)
        track_ids = [-1] * len(rows)
        if pose is not None:
            self._history.add_scan(timestamp_ns, pose, memory, voxels)
            track_ids = self._tracker.assign_tracks(box_rows[:, :3], velocities_mps, pose, timestamp_ns)

        boxes = []
        for index, (x, y, z, length, width, height, yaw) in enumerate(box_rows.tolist()):
            class_name = self.config.classes[class_ids[index]]
            velocity_mps = tuple(velocities_mps[index].tolist()) if period_count else None
            size_m = (length, width, height)
            boxes.append(
                Box(track_ids[index], class_name, (x, y, z), size_m, yaw, 0, float(scores[index]), velocity_mps)
            )
        return boxes

    def skip(self, points: Float[np.ndarray, "points 4"], world_from_base: Pose | None, timestamp_ns: int) -> None:
        """Add a scan to the history without detecting boxes in it, which is much faster than `step`."""
        timestamp_ns = self._timestamp_checker.check(timestamp_ns)
        pose = _to_rigid_pose(world_from_base)
        if pose is not None and self.config.frames > 1:
            encode_compiled = _compile_function(_encode_scan, self.config, self.grid)
            memory, voxels = encode_compiled(self._weights, self._crop_and_pad(points))
            self._history.add_scan(timestamp_ns, pose, memory, voxels)

    def _select_detections(
        self, rows: np.ndarray, scores: np.ndarray, class_ids: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the detections that reach their score threshold and lie in the extent, by descending score."""
        min_scores = np.take(self.config.class_min_scores, class_ids) if self.min_score is None else self.min_score
        indices = np.flatnonzero((scores >= min_scores) & is_in_extent(rows, self.extent_m))
        indices = indices[np.argsort(-scores[indices], kind="stable")]
        return rows[indices].astype(float), scores[indices], class_ids[indices]

    def _crop_and_pad(self, points: np.ndarray) -> np.ndarray:
        """Return the `points` in the extent, as a batch of one scan with the buffer's capacity."""
        points = np.asarray(points, np.float32)
        if points.shape[1:] != (4,) or len(points) > MAX_SCAN_POINTS:
            raise InputError(f"a scan is up to {MAX_SCAN_POINTS:,} rows of x, y, z and intensity, not {points.shape}")
        points = points.compress(is_in_extent(points, self.extent_m), 0)
        required_capacity = max(len(points), self.config.window_points)
        if required_capacity > self._point_capacity:
            step_count = int(required_capacity * POINT_CAPACITY_GROWTH / POINT_CAPACITY_STEP + 1)
            self._point_capacity = POINT_CAPACITY_STEP * step_count
        return pad_points(points, self._point_capacity)


def _to_rigid_pose(world_from_base: Pose | None) -> Pose | None:
    """Return a float64 copy of `world_from_base`, or None if it is missing or not rigid."""
    if world_from_base is None:
        return None
    if np.shape(world_from_base) != (4, 4):
        raise InputError(f"world_from_base is a 4x4 matrix, not {np.shape(world_from_base)}")
    pose = np.array(world_from_base, float)
    return pose if is_rigid(pose) else None


def is_in_extent(rows: Float[np.ndarray, "n columns"], extent_m: Extent) -> Bool[np.ndarray, " n"]:
    """Return which of `rows`, whose first columns are x and y, lie in `extent_m`."""
    min_x, max_x, min_y, max_y = extent_m
    return (rows[:, 0] >= min_x) & (rows[:, 0] < max_x) & (rows[:, 1] >= min_y) & (rows[:, 1] < max_y)


def pad_points(points: Float[np.ndarray, "points 4"], capacity: int) -> Float[np.ndarray, "1 capacity 4"]:
    """Return `points` as a batch of one scan, padded with NaN to `capacity` rows."""
    batch = np.full((1, capacity, 4), np.nan, np.float32)
    batch[0, : len(points)] = points
    return batch


def detect_clip(
    clip: Clip | str | Path,
    out: str | Path,
    model: str | Path = "sim",
    *,
    extent_m: Extent | None = None,
    min_score: float | None = None,
    frames: int | None = None,
    video: bool = True,
) -> list[list[Box] | None]:
    """Detect objects in the scans of a clip, and return each frame's boxes, or None for a frame without a scan.

    Args:
        clip: A clip with scans, or its directory.
        out: A new directory for `boxes.csv` and `video.mp4`.
        model: A run, checkpoint or model directory, a Hugging Face Hub id, or `sim`.
        extent_m: By default 40 m to each side and 72 m ahead, or 256 m if the first scan has long-range returns.
        min_score: Replaces the model's own score threshold of every class.
        frames: The number of scans that the network reads; by default that of its training.
        video: Whether to draw the video.
    """
    clip = (clip if isinstance(clip, Clip) else Clip.open(clip)).require(camera=False, poses=False, scans=True)
    detections: list[list[Box] | None] = [None] * len(clip)
    with stage_new_directory(out) as output_directory:
        pillar_model = PillarModel.load(model)
        if frames is not None:
            pillar_model = pillar_model.truncate_frames(frames)
        detector = PillarDetector(pillar_model, extent_m or _select_default_extent(clip), min_score)
        log_info("Detecting from x = {:g} to {:g} m and y = {:g} to {:g} m".format(*detector.extent_m))
        if not clip.has_poses and pillar_model.config.frames > 1:
            log_info(f"{clip.path}: has no poses, so each scan is processed alone, and boxes have no velocity")
        with (
            open_clip_video(clip, output_directory) as video_writer,
            track_progress(f"Detecting in {clip.name}", len(clip.scanned)) as update_progress,
        ):
            for completed_count, (index, points, boxes) in enumerate(detect_frames(detector, clip), 1):
                detections[index] = boxes
                if video:
                    video_writer.write(_draw_frame(clip, index, points, boxes, detector.extent_m))
                update_progress(completed_count, f"{len(boxes)} boxes")
        write_detections(output_directory, detections, str(model))
    return detections


def detect_frames(
    detector: PillarDetector, clip: Clip
) -> Iterator[tuple[int, Float[np.ndarray, "points 4"], list[Box]]]:
    """Reset `detector`, and yield the index, points and boxes of each frame of `clip` that has a scan."""
    detector.reset()
    for index in clip.scanned.tolist():
        points = clip.scan(index)
        assert points is not None
        yield index, points, detector.step(points, clip.world_from_base[index], clip.timestamps_ns[index])


def _select_default_extent(clip: Clip) -> Extent:
    """Select the extent from the range of the first scan that has returns."""
    for index in clip.scanned:
        points = clip.scan(index)
        if points is not None and len(points):
            long_range_count = (np.linalg.norm(points[:, :2], axis=1) > LONG_RANGE_M).sum()
            return FAR_EXTENT_M if long_range_count >= MIN_LONG_RANGE_RETURNS else KITTI_EXTENT_M
    return KITTI_EXTENT_M


def _draw_frame(clip: Clip, frame_index: int, points: np.ndarray, boxes: list[Box], extent_m: Extent) -> Image:
    """Draw a top view of the scan, below the first camera's image if there is one."""
    labels = clip.labels[frame_index] if clip.labels else ()
    if not clip.cameras:
        return draw_scan(points, boxes, labels, extent_m[:2], extent_m[2:])
    image = draw_image(clip.image(frame_index), clip.cameras[0], boxes, labels)
    return np.vstack([image, draw_scan(points, boxes, labels, extent_m[:2], extent_m[2:], image.shape[1])])
