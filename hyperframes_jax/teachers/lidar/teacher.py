"""The LiDAR teacher. It reads a clip's scans and poses, including future frames, and never its labels.

Its targets are limited to the cameras' view, since a camera model observes no more.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import cv2
import numpy as np
from jaxtyping import Bool, Float, Int

from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.core.errors import require_extra
from hyperframes_jax.datatypes.targets import FIRST_MOVER, GROUND, STRUCTURE, UNKNOWN, Movers, Targets
from hyperframes_jax.geometry.boxes import compute_footprint_distance
from hyperframes_jax.geometry.camera import MIN_VISIBLE_DEPTH_M, Camera
from hyperframes_jax.geometry.grid import PAST_S
from hyperframes_jax.geometry.poses import Pose, invert_pose, make_pose, transform_points
from hyperframes_jax.geometry.rasters import CellMask, Votes, dilate_mask
from hyperframes_jax.lidar.config import OdometrySettings
from hyperframes_jax.lidar.preprocessing import (
    MIN_NON_GROUND_HEIGHT_M,
    SWEEP_RANGE_M,
    Returns,
    SegmentedSweep,
    compute_static_votes,
    count_free_space_observations,
    is_obstacle_height,
    mark_occupied_cells,
    segment_sweep,
)
from hyperframes_jax.teachers.config import TeacherConfig
from hyperframes_jax.teachers.encoded_clip import (
    FrameIndices,
    assign_frames_to_windows,
    compute_targets_in_batches,
    map_in_threads,
    select_keyframes,
    split_windows,
)
from hyperframes_jax.teachers.lidar.tracking import (
    ClusterTracklet,
    find_clusters,
    fit_track,
    link_clusters,
    remove_nested_tracks,
)
from hyperframes_jax.teachers.rasterization import (
    IGNORED_MOVER_MARGIN_M,
    TIME_MARGIN_S,
    ImageTargets,
    MoverTrack,
    Rasteriser,
    StaticTargets,
    compute_rig_fov_mask,
    count_votes,
    find_movers_in_mask,
    sample_tracks,
)

MAX_WINDOW_SWEEPS = 300
MAX_GAP_NS = 1_500_000_000
"""A window ends at a longer gap between scans."""
MAX_CORRECTION_M = 0.15
MAX_CORRECTION_FRACTION = 0.3
"""Registration has failed if it changes a step by more than `MAX_CORRECTION_M` plus this fraction of its length."""
UNCERTAIN_TRANSIENT_FRACTION = 0.8
"""A cluster with a larger `transient_fraction` is not labelled as an obstacle, even if it belongs to no track."""


def teach(
    clip: Clip,
    config: TeacherConfig | None = None,
    frames: Sequence[int] | np.ndarray | None = None,
    samples: tuple[int, ...] = (1, 1),
) -> Iterator[tuple[int, Targets]]:
    """Yield the index and targets of each of `frames` (by default, all). Per-image targets have the shape `samples`."""
    config = config or TeacherConfig()
    clip.require(camera=False, scans=True)
    cameras = [camera.to_pinhole() for camera in clip.cameras]
    scanned_keyframes = clip.scanned[select_keyframes(clip.timestamps_ns[clip.scanned])]
    windows = split_windows(clip.timestamps_ns, scanned_keyframes, MAX_WINDOW_SWEEPS, MAX_GAP_NS)
    for keyframes, window_frames in assign_frames_to_windows(windows, frames, len(clip)):
        rasteriser = label_lidar_window(clip, keyframes, cameras, config, samples)
        yield from compute_targets_in_batches(partial(_rasterise_frame, rasteriser, clip, keyframes), window_frames)
        del rasteriser  # free this window's memory before the next is built


class LidarRasteriser(Rasteriser[MoverTrack]):
    """Computes targets from `sweeps` and their `point_states`. With no `cameras`, the targets cover the whole grid."""

    def __init__(
        self,
        sweeps: Sequence[SegmentedSweep],
        point_states: Sequence[Int[np.ndarray, " non_ground"]],
        tracks: Sequence[MoverTrack],
        cameras: Sequence[Camera],
        config: TeacherConfig,
        sample_shape: tuple[int, ...],
    ) -> None:
        super().__init__(tracks, config)
        self.sweeps = sweeps
        self.point_states = point_states
        self.cameras = cameras
        self.sample_shape = sample_shape
        self.times_s = np.array([sweep.time_s for sweep in sweeps])
        self.poses = np.array([sweep.world_from_base for sweep in sweeps])
        self.votes = map_in_threads(self._compute_votes, sweeps, point_states)

    def compute_static_targets(self, time_s: float, world_from_base: Pose) -> StaticTargets:
        """Count the votes. The present sweep overrides them in cells that it hits, and on ground clear of its hits."""
        grid = self.config.grid
        voted = count_votes(self.times_s, self.poses, grid, self.votes, time_s, world_from_base)
        index, base_from_sweep = self._find_nearest_sweep(time_s, world_from_base)
        sweep = self.sweeps[index]
        is_present = abs(self.times_s[index] - time_s) <= TIME_MARGIN_S

        def mark_cells(returns: Returns) -> CellMask:
            return mark_occupied_cells(grid, transform_points(base_from_sweep, returns[:, :3]))

        is_obstacle = (self.point_states[index] == STATIC) & is_obstacle_height(sweep.non_ground_points, sweep)
        hit_cells = mark_cells(sweep.non_ground_points[is_obstacle]) & is_present
        excluded_cells = mark_cells(sweep.excluded_points)
        cluttered_cells = dilate_mask(mark_cells(sweep.non_ground_points) | excluded_cells, 1)
        clear_ground_cells = mark_cells(sweep.ground_points) & is_present & ~cluttered_cells
        obstacle = hit_cells | (voted.obstacle & ~clear_ground_cells)
        drivable = voted.drivable & ~obstacle & ~excluded_cells
        known = (voted.known & (obstacle | drivable)) | hit_cells

        view_masks = {
            offset_s: self._compute_fov_mask(self._find_nearest_sweep(time_s + offset_s, world_from_base)[1])
            for offset_s in VIEW_OFFSETS_S
        }
        in_any_view = np.any(list(view_masks.values()), 0)
        in_recent_view = view_masks[-PAST_S] | view_masks[0]
        return StaticTargets(obstacle & in_any_view, drivable & in_any_view, voted.height_m, known & in_recent_view)

    def compute_view_mask(self, time_s: float, world_from_base: Pose) -> CellMask:
        index, base_from_sweep = self._find_nearest_sweep(time_s, world_from_base)
        return self._compute_fov_mask(base_from_sweep) & (abs(self.times_s[index] - time_s) <= TIME_MARGIN_S)

    def compute_mover_visibility(self, movers: Movers) -> Bool[np.ndarray, " movers"]:
        return find_movers_in_mask(movers, self._compute_fov_mask(np.eye(4)), self.config)

    def compute_ignore_mask(self, time_s: float, world_from_base: Pose) -> CellMask:
        grid = self.config.grid
        index, base_from_sweep = self._find_nearest_sweep(time_s, world_from_base)
        uncertain_points = self.sweeps[index].non_ground_points[self.point_states[index] == UNCERTAIN, :3]
        uncertain_cells = mark_occupied_cells(grid, transform_points(base_from_sweep, uncertain_points))
        return dilate_mask(uncertain_cells, round(IGNORE_RADIUS_M / grid.cell_m))

    def compute_image_targets(self, movers: Sequence[MoverTrack], time_s: float, world_from_base: Pose) -> ImageTargets:
        """Project the nearest sweep into each camera, if it is within `MAX_IMAGE_TIME_OFFSET_S`."""
        shape = (len(self.cameras), *self.sample_shape)
        depths_m = np.zeros(shape, np.float32)
        segments = np.full(shape, UNKNOWN, np.int16)
        index, base_from_sweep = self._find_nearest_sweep(time_s, world_from_base)
        returns = self.sweeps[index].camera_points
        if abs(self.times_s[index] - time_s) > MAX_IMAGE_TIME_OFFSET_S or not len(returns):
            return depths_m, segments
        is_non_ground = returns[:, 3] > MIN_NON_GROUND_HEIGHT_M
        for camera, camera_depths_m, camera_segments in zip(self.cameras, depths_m, segments, strict=True):
            points = transform_points(invert_pose(camera.base_from_camera) @ base_from_sweep, returns[:, :3])
            point_indices = _assign_points_to_samples(camera, points, is_non_ground, self.sample_shape)
            has_point = point_indices >= 0
            camera_depths_m[has_point] = points[point_indices[has_point], 2]
            camera_segments[has_point] = self._classify_returns(index, returns[point_indices[has_point]], movers)
            # Above the top beam there is no ground, and no mover unless one extends up to that beam.
            top_segments = camera_segments[has_point.argmax(0), np.arange(self.sample_shape[1])]
            camera_segments[~np.maximum.accumulate(has_point, 0) & (top_segments == STRUCTURE)] = STRUCTURE
        return depths_m, segments

    def _compute_votes(self, sweep: SegmentedSweep, point_states: Int[np.ndarray, " non_ground"]) -> Votes:
        """Compute a sweep's votes. A cell with an excluded return gets none: it may be the robot or an obstacle."""
        votes = compute_static_votes(sweep, point_states == STATIC, self.config.grid)
        votes[mark_occupied_cells(self.config.grid, sweep.excluded_points)] = 0
        return votes

    def _classify_returns(
        self, sweep_index: int, returns: Returns, movers: Sequence[MoverTrack]
    ) -> Int[np.ndarray, " n"]:
        """Return the value of `Targets.segments` for each of `returns`."""
        sweep = self.sweeps[sweep_index]
        grid = self.config.grid
        heights_m = returns[:, 3]
        class_masks = [np.abs(heights_m) < MAX_GROUND_HEIGHT_M, heights_m > MIN_NON_GROUND_HEIGHT_M]
        segments = np.select(class_masks, [GROUND, STRUCTURE], UNKNOWN)

        non_static_points = sweep.non_ground_points[self.point_states[sweep_index] != STATIC]
        non_static_cells = dilate_mask(mark_occupied_cells(grid, non_static_points), 1)
        cells, is_inside = grid.cells_of(returns[:, :2])
        segments[(segments == STRUCTURE) & non_static_cells[*cells.T] & is_inside] = UNKNOWN

        footprints = sample_tracks(movers, np.array([sweep.time_s]), invert_pose(sweep.world_from_base))
        for index, (xy_yaw, size_m) in enumerate(zip(footprints.xy_yaw[:, 0], footprints.size_m, strict=True)):
            is_on_mover = compute_footprint_distance(returns[:, :2], xy_yaw, size_m) < MOVER_MARGIN_M
            is_on_mover &= (heights_m > MAX_GROUND_HEIGHT_M) & (
                heights_m < movers[index].size_m[2] + MOVER_TOP_MARGIN_M
            )
            segments[is_on_mover] = FIRST_MOVER + index
        return segments

    def _find_nearest_sweep(self, time_s: float, world_from_base: Pose) -> tuple[int, Pose]:
        """Return the index of the sweep nearest to `time_s`, and its `base_from_sweep`."""
        index = int(np.abs(self.times_s - time_s).argmin())
        return index, invert_pose(world_from_base) @ self.poses[index]

    def _compute_fov_mask(self, base_from_sweep: Pose) -> CellMask:
        return compute_rig_fov_mask(self.config.grid, self.cameras, base_from_sweep, SWEEP_RANGE_M)


def label_lidar_window(
    clip: Clip, frames: FrameIndices, cameras: Sequence[Camera], config: TeacherConfig, sample_shape: tuple[int, ...]
) -> LidarRasteriser:
    """Run the method on one window of scans."""
    sweeps = list(register_sweeps(clip, frames))  # refined poses, and ground and non-ground points
    sweep_indices = range(len(sweeps))
    free_counts = map_in_threads(partial(count_free_space_observations, sweeps), sweep_indices)  # transient points
    clusters = map_in_threads(find_clusters, sweep_indices, sweeps, free_counts)  # the objects that they form
    tracklets = link_clusters(clusters, np.array([sweep.time_s for sweep in sweeps]))
    tracks = [fit_track(sweeps, tracklet, config.moving_m_s) for tracklet in tracklets]  # None if it does not travel
    point_states = _classify_points(sweeps, tracklets, tracks)
    mover_tracks = remove_nested_tracks([track for track in tracks if track])
    return LidarRasteriser(sweeps, point_states, mover_tracks, cameras, config, sample_shape)


def register_sweeps(clip: Clip, frames: FrameIndices) -> Iterator[SegmentedSweep]:
    """Yield the sweep of each of `frames`, with a pose relative to the first that scan registration has refined.

    The clip's poses are the prior. Unrefined, a drift of 0.5 m/s would make parked cars appear to move.
    """
    for module in ("small_gicp", "gtsam"):
        require_extra(module, "lidar")
    from hyperframes_jax.lidar.odometry.streaming import LidarOdometry

    lidar_position = clip.base_from_lidar[:3, 3]
    world_from_base = np.eye(4)
    previous_poses = None
    with LidarOdometry(make_pose(np.eye(3), lidar_position), OdometrySettings(close_loops=False)) as odometry:
        for frame in frames.tolist():
            scan = clip.scan(frame)
            assert scan is not None
            recorded_pose = clip.world_from_base[frame]
            centred_scan = scan - np.r_[lidar_position, 0].astype(np.float32)
            estimate = odometry.step(centred_scan, int(clip.timestamps_ns[frame]), None, recorded_pose)
            poses = np.array([recorded_pose, estimate.odom_from_base])
            recorded_step, registered_step = invert_pose(poses if previous_poses is None else previous_poses) @ poses
            world_from_base = world_from_base @ _select_step(recorded_step, registered_step)
            previous_poses = poses
            yield make_sweep(clip, frame, scan, world_from_base)


def _select_step(recorded_step: Pose, registered_step: Pose) -> Pose:
    """Return `registered_step`, unless it differs implausibly from `recorded_step`."""
    translations = [registered_step[:3, 3] - recorded_step[:3, 3], recorded_step[:3, 3]]
    correction_m, length_m = np.linalg.norm(translations, axis=1)
    return registered_step if correction_m < MAX_CORRECTION_M + MAX_CORRECTION_FRACTION * length_m else recorded_step


def make_sweep(clip: Clip, frame: int, scan: Float[np.ndarray, "n 4"], world_from_base: Pose) -> SegmentedSweep:
    """Segment the `scan` of `frame` into ground and non-ground points."""
    lidar_position = (clip.get_scan_motion(frame) @ clip.base_from_lidar)[:3, 3].astype(np.float32)
    time_s = (clip.timestamps_ns[frame] - clip.timestamps_ns[0]) / 1e9
    return segment_sweep(scan, lidar_position, time_s, world_from_base, clip.cameras)


def _classify_points(
    sweeps: Sequence[SegmentedSweep], tracklets: Sequence[ClusterTracklet], tracks: Sequence[MoverTrack | None]
) -> list[Int[np.ndarray, " non_ground"]]:
    """Classify each sweep's non-ground points as `STATIC`, `UNCERTAIN` or `MOVING`."""
    states = [np.full(len(sweep.non_ground_points), STATIC, np.int8) for sweep in sweeps]
    for tracklet, track in zip(tracklets, tracks, strict=True):
        for cluster in tracklet:
            if track:
                states[cluster.sweep_index][cluster.point_indices] = MOVING
            elif cluster.transient_fraction > UNCERTAIN_TRANSIENT_FRACTION:
                states[cluster.sweep_index][cluster.point_indices] = UNCERTAIN
    return states


def _rasterise_frame(rasteriser: LidarRasteriser, clip: Clip, keyframes: FrameIndices, frame: int) -> Targets:
    """Compute the targets of `frame`, whose pose is the nearest keyframe's refined pose plus odometry."""
    nearest_index = np.abs(keyframes - frame).argmin()
    refined_from_recorded = rasteriser.poses[nearest_index] @ invert_pose(
        clip.world_from_base[keyframes[nearest_index]]
    )
    time_s = (clip.timestamps_ns[frame] - clip.timestamps_ns[0]) / 1e9
    return rasteriser.compute_targets(time_s, refined_from_recorded @ clip.world_from_base[frame])


STATIC, UNCERTAIN, MOVING = range(3)
"""The states of a non-ground point. An uncertain one appears to move, but belongs to no track."""

VIEW_OFFSETS_S = (-3.0, -PAST_S, 0.0, 2.0)
"""The static map covers the cameras' fields of view at these times."""
IGNORE_RADIUS_M = 0.6
MAX_IMAGE_TIME_OFFSET_S = 0.06
MAX_GROUND_HEIGHT_M = 0.15
MOVER_MARGIN_M = 0.4
MOVER_TOP_MARGIN_M = 1
OCCLUSION_DEPTH_RATIO = 1.3
"""The LiDAR sees behind edges that the camera cannot, so a return this much deeper than an obstacle is dropped."""

OBSTACLE_DILATION_M = 0.4
"""A camera cannot locate a surface to one cell, so with thin targets no cell's probability would reach 0.5."""
MIN_MOVER_SAMPLES = 3


def _assign_points_to_samples(
    camera: Camera,
    points_camera: Float[np.ndarray, "n 3"],
    is_non_ground: Bool[np.ndarray, " n"],
    shape: tuple[int, ...],
) -> Int[np.ndarray, "rows columns"]:
    """Return the index of the unoccluded point nearest to the centre of each of `shape` image samples, or -1."""
    indices = np.flatnonzero(points_camera[:, 2] > MIN_VISIBLE_DEPTH_M)
    positions = (camera.project(points_camera[indices]) + 0.5) / (camera.width, camera.height) * shape[::-1]
    is_inside = ((positions >= 0) & (positions < shape[::-1])).all(1)
    indices, positions = indices[is_inside], positions[is_inside]

    # A depth buffer of the non-ground points, at twice the resolution. Each also occludes the entry below it.
    depths_m = points_camera[indices, 2]
    columns, rows = (2 * positions).astype(int).T
    depth_buffer_m = np.full((2 * shape[0], 2 * shape[1]), np.inf, np.float32)
    np.minimum.at(
        depth_buffer_m, (rows, columns), np.where(is_non_ground[indices], depths_m, np.inf).astype(np.float32)
    )
    depth_buffer_m = cv2.erode(depth_buffer_m, np.ones((2, 1), np.uint8), anchor=(0, 1))
    unoccluded = np.flatnonzero(depths_m / OCCLUSION_DEPTH_RATIO < depth_buffer_m[rows, columns])

    order = unoccluded[np.argsort(np.abs(positions[unoccluded] % 1 - 0.5).sum(1))]
    flat_samples, first_occurrences = np.unique(rows[order] // 2 * shape[1] + columns[order] // 2, return_index=True)
    point_indices = np.full(shape, -1)
    point_indices.ravel()[flat_samples] = indices[order[first_occurrences]]
    return point_indices


def adapt_targets_to_camera(targets: Targets) -> Targets:
    """Dilate the obstacles, and make each mover unknown that covers fewer than `MIN_MOVER_SAMPLES` image samples."""
    grid, movers = targets.grid, targets.movers
    present_index = targets.horizon.present_index
    sample_counts = np.bincount(targets.segments.ravel(), minlength=FIRST_MOVER + len(movers.size_m))[FIRST_MOVER:]
    is_visible = (sample_counts >= MIN_MOVER_SAMPLES) | (not targets.depth_m.any())
    segment_lookup = np.r_[np.arange(FIRST_MOVER), np.where(is_visible, FIRST_MOVER + is_visible.cumsum() - 1, UNKNOWN)]
    occluded_movers = movers.select(~is_visible)
    steps = range(present_index, movers.valid.shape[1])
    ignored_cells = np.array([occluded_movers.rasterise(grid, step, IGNORED_MOVER_MARGIN_M) >= 0 for step in steps])
    obstacle = dilate_mask(targets.obstacle, round(OBSTACLE_DILATION_M / grid.cell_m))
    obstacle &= movers.rasterise(grid, present_index) < 0
    return replace(
        targets,
        obstacle=obstacle,
        drivable=targets.drivable & ~obstacle,
        movers=movers.select(is_visible),
        occupancy_mask=targets.occupancy_mask & ~ignored_cells,
        segments=segment_lookup.astype(np.int16)[targets.segments],
    )
