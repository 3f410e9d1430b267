"""The ground truth of the metrics: the field of view, labelled objects' tracks, and each frame's cells.

Labels and LiDAR are rasterised onto the cells where a hyperframe is scored. Throughout, `scale` multiplies every speed
and distance in the definitions, for small robots.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from jaxtyping import Bool, Float, Int

from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.geometry.boxes import Box, find_footprint_cells
from hyperframes_jax.geometry.camera import Camera
from hyperframes_jax.geometry.grid import Grid
from hyperframes_jax.geometry.poses import Pose, compute_yaw, invert_pose, transform_points
from hyperframes_jax.geometry.rasters import CellMask, Mask
from hyperframes_jax.lidar.ground import compute_height_above_ground

MIN_VIEW_RANGE_M = 2.0

MIN_MOVER_SPEED_MPS = 1.0
MAX_STATIC_SPEED_MPS = 0.5
"""Objects between the two speeds are ignored."""
MAX_PARKED_DISPLACEMENT_M = 2.0
"""An odometry error can make a parked car appear to move this far and back."""
CLOCK_TOLERANCE_S = 0.02
"""Frames that are nominally a second apart may be this much closer by their timestamps."""
MIN_IGNORED_OCCLUSION = 2
"""KITTI's occlusion level for an object that is more than half occluded."""

MOTION_TYPES = ("leading", "oncoming", "crossing", "turning", "braking", "walker")
MIN_TURNING_RATE_RADPS = np.radians(10)
MIN_BRAKING_MPS2 = 1.0
MIN_MOTION_SPAN_S = 0.45
"""With a shorter track before or after a frame, turning and braking are indistinguishable from label noise."""

_WALKER_CLASS_PATTERN = re.compile("pedestrian|person|walker|human", re.IGNORECASE)


class FieldOfView:
    """The cameras' horizontal fields of view beyond `MIN_VIEW_RANGE_M`. With no cameras, all directions.

    Each is a sector of the ground plane. Unlike `compute_visibility_mask`, it does not depend on whether the ground
    itself projects into the image, so it holds for a camera that is pitched or on its side.
    """

    def __init__(self, cameras: Sequence[Camera], scale: float = 1.0) -> None:
        self._min_range_m = MIN_VIEW_RANGE_M * scale
        self._sectors = [
            (camera.base_from_camera[:2, 3], *_compute_sector_edges(camera.to_pinhole())) for camera in cameras
        ]

    def contains(self, xy_m: Float[np.ndarray, "*n 2"]) -> Bool[np.ndarray, "*n"]:
        """Return whether each base-frame position is in view."""
        if not self._sectors:
            return np.linalg.norm(xy_m, axis=-1) > self._min_range_m
        in_view = np.zeros(xy_m.shape[:-1], bool)
        for apex, right, left in self._sectors:
            x, y = xy_m[..., 0] - apex[0], xy_m[..., 1] - apex[1]
            in_sector = (right[0] * y >= right[1] * x) & (left[0] * y <= left[1] * x)
            in_view |= in_sector & (x * x + y * y > self._min_range_m**2)
        return in_view


def _compute_sector_edges(camera: Camera) -> tuple[Float[np.ndarray, "2"], Float[np.ndarray, "2"]]:
    """Compute the rightmost and leftmost horizontal directions through the image's four borders."""
    cx, cy = camera.intrinsics[:2, 2]
    pixels = np.array([[cx, cy], [-0.5, cy], [camera.width - 0.5, cy], [cx, -0.5], [cx, camera.height - 0.5]])
    rays = camera.unproject(pixels) @ camera.base_from_camera[:2, :3].T
    forward = rays @ rays[0]
    lateral = rays @ [-rays[0, 1], rays[0, 0]]
    bearings = np.where(forward > 0, np.arctan2(lateral, forward), 0)
    return rays[bearings.argmin()], rays[bearings.argmax()]


def classify_motion(
    class_name: str, times_s: Float[np.ndarray, "3"], xy_yaw: Float[np.ndarray, "3 3"], scale: float = 1.0
) -> tuple[str, ...]:
    """Return a mover's `MOTION_TYPES`, from its poses up to a second before, at and up to a second after a frame."""
    if _WALKER_CLASS_PATTERN.search(class_name):
        return ("walker",)
    forward_m, left_m, yaw_change = xy_yaw[2] - xy_yaw[0]
    longitudinal_type = "leading" if forward_m > 0 else "oncoming"
    motion_types = ["crossing" if abs(left_m) > abs(forward_m) else longitudinal_type]
    spans_s = np.diff(times_s)
    if spans_s.min() >= MIN_MOTION_SPAN_S:
        previous_speed_mps, next_speed_mps = np.hypot(*np.diff(xy_yaw[:, :2], axis=0).T) / spans_s / scale
        yaw_change = (yaw_change + np.pi / 2) % np.pi - np.pi / 2  # a label that flips by 180 degrees is no rotation
        if abs(yaw_change) >= MIN_TURNING_RATE_RADPS * spans_s.sum():
            motion_types.append("turning")
        if previous_speed_mps - next_speed_mps >= MIN_BRAKING_MPS2 * spans_s.mean():
            motion_types.append("braking")
    return tuple(motion_types)


@dataclass(frozen=True, eq=False)
class GroundTruthObject:
    """One labelled object at one time, in the base frame of the frame being scored."""

    box: Box
    xy_yaw: Float[np.ndarray, "3"]
    size_m: Float[np.ndarray, "2"]
    is_moving: bool
    is_static: bool
    """An object that is neither moving nor static is ignored."""
    travel_m: Float[np.ndarray, "2"] | None
    """Its displacement over the next second; None if its labels end sooner."""

    @property
    def range_m(self) -> float:
        """The horizontal distance of its centre from the base."""
        return np.hypot(*self.xy_yaw[:2])


class GroundTruthTrack:
    """One object's path in the world frame, from its `boxes` in the base frames `poses`."""

    def __init__(self, times_s: Float[np.ndarray, " n"], poses: Pose, boxes: Sequence[Box]) -> None:
        self.times_s = times_s
        centres_m = [transform_points(pose, np.array(box.centre_m)) for pose, box in zip(poses, boxes, strict=True)]
        yaws = np.unwrap(compute_yaw(poses) + [box.yaw for box in boxes])
        self._xyz_yaw = np.vstack([np.transpose(centres_m), yaws])

    def is_parked(self, scale: float) -> bool:
        """Return whether it stays near its first position, and is static on average over the whole track."""
        displacements_m = np.linalg.norm(self._xyz_yaw[:2].T - self._xyz_yaw[:2, 0], axis=-1) / scale
        is_static = displacements_m[-1] < MAX_STATIC_SPEED_MPS * np.ptp(self.times_s)
        return bool(displacements_m.max() < MAX_PARKED_DISPLACEMENT_M and is_static)

    def interpolate(self, times_s: Float[np.ndarray, " n"]) -> Float[np.ndarray, "n 4"]:
        """Interpolate x, y, z and yaw linearly. They are constant past the track's ends."""
        return np.transpose([np.interp(times_s, self.times_s, values) for values in self._xyz_yaw])


class GroundTruthTracks:
    """The tracks of all labelled objects of a clip. `labels`, `times_s` and `poses` have one item a frame."""

    def __init__(
        self, labels: Sequence[Sequence[Box]], times_s: Float[np.ndarray, " frames"], poses: Pose, scale: float = 1.0
    ) -> None:
        self._labels = labels
        self._times_s = times_s
        self._poses = poses
        self._scale = scale
        boxes_by_track: dict[int, dict[int, Box]] = defaultdict(dict)
        for frame, boxes in enumerate(labels):
            for box in boxes:
                boxes_by_track[box.track][frame] = box
        self._tracks = {
            track_id: GroundTruthTrack(times_s[list(boxes)], poses[list(boxes)], list(boxes.values()))
            for track_id, boxes in boxes_by_track.items()
        }
        self._parked_ids = {track_id for track_id, track in self._tracks.items() if track.is_parked(scale)}

    def find_future_frame(self, index: int, horizon_s: float) -> int | None:
        """Find the frame nearest to `horizon_s` after frame `index`; None if the clip ends sooner."""
        times_s = self._times_s
        time_s = times_s[index] + horizon_s
        if time_s > times_s[-1] + CLOCK_TOLERANCE_S:
            return None
        frame = min(int(np.searchsorted(times_s, time_s)), len(times_s) - 1)
        is_previous_nearer = frame and time_s - times_s[frame - 1] < times_s[frame] - time_s
        return frame - 1 if is_previous_nearer else frame

    def compute_objects(
        self, index: int, horizon_s: float = 0.0, include_parked: bool = True
    ) -> list[GroundTruthObject]:
        """Compute the objects `horizon_s` after frame `index`, in the base frame of `index`."""
        frame = self.find_future_frame(index, horizon_s)
        if frame is None:
            return []
        boxes = [box for box in self._labels[frame] if include_parked or box.track not in self._parked_ids]
        if not boxes:
            return []
        return self._interpolate_objects(boxes, self._times_s[index] + horizon_s, invert_pose(self._poses[index]))

    def sample_trajectory(
        self, index: int, box: Box, offsets_s: Float[np.ndarray, " n"]
    ) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, "n 3"]]:
        """Return `offsets_s` clipped to the track of `box`, and its x, y and yaw then; relative to frame `index`."""
        track = self._tracks[box.track]
        base_from_world = invert_pose(self._poses[index])
        times_s = np.clip(self._times_s[index] + offsets_s, *track.times_s[[0, -1]])
        states = track.interpolate(times_s)
        xy_m = transform_points(base_from_world, states[:, :3])[:, :2]
        return times_s - self._times_s[index], np.c_[xy_m, states[:, 3] + compute_yaw(base_from_world)]

    def classify_mover(self, index: int, box: Box) -> tuple[str, ...]:
        """Return the `MOTION_TYPES` of the mover `box` at frame `index`."""
        return classify_motion(box.class_name, *self.sample_trajectory(index, box, np.array([-1.0, 0, 1])), self._scale)

    def _interpolate_objects(
        self, boxes: Sequence[Box], time_s: float, base_from_world: Pose
    ) -> list[GroundTruthObject]:
        """Interpolate the tracks of `boxes` at `time_s`. Their speed is the mean over the surrounding second."""
        tracks = [self._tracks[box.track] for box in boxes]
        starts_s, ends_s = np.array([(track.times_s[0], track.times_s[-1]) for track in tracks]).T
        times_s = np.clip(time_s + np.array([0, -0.5, 0.5, 1]), starts_s[:, None], ends_s[:, None])
        states = np.array([track.interpolate(track_s) for track, track_s in zip(tracks, times_s, strict=True)])
        positions_m = transform_points(base_from_world, states[..., :3])[..., :2]
        present_m, window_start_m, window_end_m, future_m = positions_m.swapaxes(0, 1)
        spans_s = times_s[:, 2] - times_s[:, 1]
        speeds_mps = np.hypot(*(window_end_m - window_start_m).T) / np.where(spans_s, spans_s, np.nan) / self._scale
        speeds_mps[[box.track in self._parked_ids for box in boxes]] = 0
        xy_yaws = np.c_[present_m, states[:, 0, 3] + compute_yaw(base_from_world)]
        return [
            GroundTruthObject(
                box,
                xy_yaw,
                size_m=np.array(box.size_m[:2]),
                is_moving=speed_mps > MIN_MOVER_SPEED_MPS,
                is_static=speed_mps < MAX_STATIC_SPEED_MPS,
                travel_m=travel_m if time_s + 1 <= end_s + CLOCK_TOLERANCE_S else None,
            )
            for box, xy_yaw, speed_mps, travel_m, end_s in zip(
                boxes, xy_yaws, speeds_mps.tolist(), future_m - present_m, ends_s, strict=True
            )
        ]


HORIZONS_S = (0, 1, 2)
MAX_RANGE_M = 40.0
"""The largest range of any metric: that of moving IoU and of the class IoUs."""
DETECTION_RANGE_M = 30.0
"""The range of the mover and obstacle metrics."""
PLANNING_RANGE_M = 15.0
"""The range of the false-free rate."""
OBSTACLE_HEIGHTS_M = (0.5, 2.0)
MAX_GROUND_HEIGHT_M = 0.2
MOVER_CLEARANCE_M = 1.0
GROUND_FIT_MARGIN_M = 4.0
"""The ground is fitted this far beyond the scored cells."""
MAX_SCALE = 10
MAX_CACHED_FRAMES = 320


@dataclass(frozen=True, eq=False)
class ScoringGrid:
    """A hyperframe's grid, extended or cropped to the field of view, so that a small grid hides no ground truth."""

    grid: Grid
    centres_m: Float[np.ndarray, "x y 2"]
    range_m: Float[np.ndarray, "x y"]
    in_view: CellMask
    """In the field of view, and within `MAX_RANGE_M`."""
    first_cell: tuple[int, int]
    """The index of cell `[0, 0]` in the hyperframe's grid."""

    @classmethod
    def from_view(cls, view: FieldOfView, grid: Grid, scale: float = 1.0) -> "ScoringGrid":
        """Build the smallest grid that is aligned with `grid` and covers `view`."""

        def build_grid(first_cell: np.ndarray, last_cell: np.ndarray) -> ScoringGrid:
            x, y = (grid.origin_m + first_cell * grid.cell_m).tolist()
            row_count, column_count = (last_cell - first_cell + 1).tolist()
            aligned_grid = Grid((x, y), grid.cell_m, (row_count, column_count))
            centres_m = aligned_grid.centres()
            range_m = np.linalg.norm(centres_m, axis=-1)
            in_view = view.contains(centres_m) & (range_m <= MAX_RANGE_M * scale)
            return cls(aligned_grid, centres_m, range_m, in_view, (int(first_cell[0]), int(first_cell[1])))

        first_cell, last_cell = ((np.array([[-1], [1]]) * MAX_RANGE_M * scale - grid.origin_m) // grid.cell_m).astype(
            int
        )
        full_grid = build_grid(first_cell, last_cell)
        visible_cells = np.argwhere(full_grid.in_view) + first_cell
        return build_grid(visible_cells.min(0), visible_cells.max(0)) if len(visible_cells) else full_grid

    def align_mask(self, mask: Mask) -> CellMask:
        """Copy `mask` from the hyperframe's grid to this one. The result is false outside the hyperframe's grid."""
        aligned_mask = np.zeros(self.grid.shape, bool)
        row, column = self.first_cell
        row_count, column_count = self.grid.shape
        source = np.s_[max(row, 0) : max(row + row_count, 0), max(column, 0) : max(column + column_count, 0)]
        target = np.s_[max(-row, 0) : max(mask.shape[0] - row, 0), max(-column, 0) : max(mask.shape[1] - column, 0)]
        aligned_mask[target] = mask[source]
        return aligned_mask


@dataclass(frozen=True, eq=False)
class CellTruth:
    """The cells that a metric scores, and the positive ones among them."""

    scored: CellMask
    positive: CellMask


@dataclass(frozen=True, eq=False)
class FrameTruth:
    """The ground truth of one frame. A field is None, or empty, if the frame lacks the labels or the scan for it."""

    scoring_grid: ScoringGrid
    objects: list[GroundTruthObject] | None
    motion_types: dict[int, tuple[str, ...]]
    """Of each mover, by track."""
    class_masks: dict[str, CellMask]
    """The footprints in view of each class in the frame, by its name in lower case."""
    unoccluded: CellMask
    """The cells in view within `DETECTION_RANGE_M`, without the footprints of mostly occluded objects."""
    occupancy: dict[int, CellTruth]
    """The movers' footprints, by horizon."""
    obstacles: CellTruth | None
    occupied: CellTruth | None
    """The cells within `PLANNING_RANGE_M` that are certainly occupied (positive) or certainly free ground."""


class ClipTruth:
    """The ground truth of one clip. `get_frame` caches `MAX_CACHED_FRAMES`, so rescoring a short clip is fast."""

    def __init__(self, clip: Clip, scale: float = 1.0) -> None:
        if not 0 < scale <= MAX_SCALE:
            raise InputError(f"the scale must be above 0 and at most {MAX_SCALE}, not {scale}")
        self.clip = clip
        self.scale = scale
        self.view = FieldOfView(clip.cameras, scale)
        self.times_s = (clip.timestamps_ns - clip.timestamps_ns[0]) / 1e9
        self._tracks = None
        if clip.labels is not None:
            self._tracks = GroundTruthTracks(clip.labels, self.times_s, clip.world_from_base, scale)
        self._get_scoring_grid = lru_cache(4)(lambda grid: ScoringGrid.from_view(self.view, grid, scale))
        self.get_frame = lru_cache(MAX_CACHED_FRAMES)(self._compute_frame)

    def _compute_frame(self, index: int, grid: Grid) -> FrameTruth:
        scoring_grid = self._get_scoring_grid(grid)
        objects = None
        motion_types = {}
        if self._tracks and self.clip.labelled[index]:
            objects = self._tracks.compute_objects(index)
            mover_boxes = [instance.box for instance in objects if instance.is_moving]
            motion_types = {box.track: self._tracks.classify_mover(index, box) for box in mover_boxes}
        class_masks, unoccluded = self._rasterise_classes(objects or [], scoring_grid)
        occupancy = {
            horizon_s: cells
            for horizon_s in HORIZONS_S
            if (cells := self._rasterise_movers(index, horizon_s, scoring_grid))
        }
        obstacles, occupied = self._rasterise_scan(index, objects or [], scoring_grid)
        return FrameTruth(scoring_grid, objects, motion_types, class_masks, unoccluded, occupancy, obstacles, occupied)

    def _rasterise_classes(
        self, objects: list[GroundTruthObject], scoring_grid: ScoringGrid
    ) -> tuple[dict[str, CellMask], CellMask]:
        """Return `FrameTruth.class_masks` and `FrameTruth.unoccluded`."""
        grid = scoring_grid.grid
        class_masks = defaultdict(lambda: np.zeros(grid.shape, bool))
        occluded = np.zeros(grid.shape, bool)
        for instance in objects:
            if instance.range_m < MAX_RANGE_M * self.scale + instance.size_m.sum():
                cells = find_footprint_cells(grid, instance.xy_yaw, instance.size_m)
                class_masks[instance.box.class_name.casefold()][cells] = scoring_grid.in_view[cells]
                occluded[cells] |= instance.box.occlusion >= MIN_IGNORED_OCCLUSION
        in_range = scoring_grid.range_m <= DETECTION_RANGE_M * self.scale
        return dict(class_masks), scoring_grid.in_view & in_range & ~occluded

    def _rasterise_movers(self, index: int, horizon_s: float, scoring_grid: ScoringGrid) -> CellTruth | None:
        """Rasterise the movers `horizon_s` after frame `index`, on the cells that are in view at both times."""
        if not self._tracks:
            return None
        future_frame = self._tracks.find_future_frame(index, horizon_s)
        if future_frame is None or not self.clip.labelled[future_frame]:
            return None
        objects = self._tracks.compute_objects(index, horizon_s, include_parked=False)
        movers = [instance for instance in objects if instance.is_moving]
        ignored_objects = [instance for instance in objects if not instance.is_moving and not instance.is_static]
        mover_cells = _rasterise_footprints(scoring_grid.grid, movers)
        scored = scoring_grid.in_view & (mover_cells | ~_rasterise_footprints(scoring_grid.grid, ignored_objects))
        if future_frame != index:
            future_from_base = invert_pose(self.clip.world_from_base[future_frame]) @ self.clip.world_from_base[index]
            future_centres_m = future_from_base[:2, :2] @ scoring_grid.centres_m.reshape(-1, 2).T
            scored &= self.view.contains((future_centres_m + future_from_base[:2, 3:]).T).reshape(scored.shape)
        return CellTruth(scored, mover_cells & scored)

    def _rasterise_scan(
        self, index: int, objects: list[GroundTruthObject], scoring_grid: ScoringGrid
    ) -> tuple[CellTruth | None, CellTruth | None]:
        """Return `FrameTruth.obstacles` and `FrameTruth.occupied`."""
        scan = self.clip.scan(index)
        if scan is None:
            return None, None
        grid, scale = scoring_grid.grid, self.scale
        points, flat_cells = _select_points_on_grid(grid, scan, (DETECTION_RANGE_M + GROUND_FIT_MARGIN_M) * scale)
        heights_m = compute_height_above_ground(points / scale)

        def mark_cells(min_height_m: float, max_height_m: float) -> CellMask:
            mask = np.zeros(grid.shape, bool)
            mask.ravel()[flat_cells[(heights_m >= min_height_m) & (heights_m <= max_height_m)]] = True
            return mask

        obstacle = mark_cells(*OBSTACLE_HEIGHTS_M)
        non_static_objects = [instance for instance in objects if not instance.is_static]
        near_mover = _rasterise_footprints(grid, non_static_objects, MOVER_CLEARANCE_M * scale)
        in_detection_range = scoring_grid.in_view & (scoring_grid.range_m <= DETECTION_RANGE_M * scale)
        scored = in_detection_range & mark_cells(-np.inf, np.inf) & ~near_mover

        in_planning_range = scoring_grid.in_view & (scoring_grid.range_m <= PLANNING_RANGE_M * scale)
        movers = [instance for instance in objects if instance.is_moving]
        occupied = in_planning_range & (obstacle | _rasterise_footprints(grid, movers))
        near_objects = [
            instance
            for instance in objects
            if instance.range_m < PLANNING_RANGE_M * scale + instance.size_m.sum() + grid.cell_m
        ]
        cluttered = mark_cells(MAX_GROUND_HEIGHT_M, OBSTACLE_HEIGHTS_M[1]) | _rasterise_footprints(grid, near_objects)
        free = in_planning_range & ~cluttered & mark_cells(-MAX_GROUND_HEIGHT_M, MAX_GROUND_HEIGHT_M)
        return CellTruth(scored, obstacle & scored), CellTruth(occupied | free, occupied)


def _select_points_on_grid(
    grid: Grid, scan: Float[np.ndarray, "points 4"], range_m: float
) -> tuple[Float[np.ndarray, "n 3"], Int[np.ndarray, " n"]]:
    """Return the points on `grid` within `range_m`, and their flat cell indices."""
    xyz = np.ascontiguousarray(scan[:, :3].T)  # contiguous columns are several times faster than `Grid.cells_of`
    rows, columns = (np.floor((xyz[axis].astype(float) - grid.origin_m[axis]) / grid.cell_m) for axis in (0, 1))
    is_inside = (rows >= 0) & (rows < grid.shape[0]) & (columns >= 0) & (columns < grid.shape[1])
    indices = np.flatnonzero(is_inside & np.isfinite(xyz[2]))
    indices = indices[np.hypot(xyz[0, indices], xyz[1, indices]) <= range_m]
    return xyz.take(indices, 1).T, (rows[indices] * grid.shape[1] + columns[indices]).astype(np.intp)


def _rasterise_footprints(grid: Grid, objects: Iterable[GroundTruthObject], margin_m: float = 0.0) -> CellMask:
    mask = np.zeros(grid.shape, bool)
    for instance in objects:
        mask[find_footprint_cells(grid, instance.xy_yaw, instance.size_m, margin_m)] = True
    return mask
