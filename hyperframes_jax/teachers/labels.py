"""The labels teacher: a clip's 3D boxes give the objects, and another teacher gives the static map and the depth."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.datatypes.targets import FIRST_MOVER, GROUND, STRUCTURE, UNKNOWN, Movers, Targets
from hyperframes_jax.geometry.boxes import Box, compute_rectangle_corners
from hyperframes_jax.geometry.camera import MIN_VISIBLE_DEPTH_M, Camera
from hyperframes_jax.geometry.poses import Pose, invert_pose, make_planar_pose, transform_points
from hyperframes_jax.geometry.rasters import CellMask
from hyperframes_jax.teachers.config import TeacherConfig
from hyperframes_jax.teachers.rasterization import (
    TIME_MARGIN_S,
    ImageTargets,
    MoverTrack,
    Rasteriser,
    StaticTargets,
    compute_rig_fov_mask,
    find_movers_in_mask,
)

DEPTH_TOLERANCE_FACTOR = 1.45
"""A sample lies on a box if the teacher's depth differs from the box's by less than this factor."""
VELOCITY_WINDOW_S = 1.0
MIN_SPEED_MPS = 1e-3
"""Added to every speed, so that the velocity of a parked object still encodes its heading."""


class Silhouette(NamedTuple):
    """The image samples that a 3D box covers."""

    in_box: Bool[np.ndarray, "cameras rows columns"]
    """The ray intersects the box, and nothing occludes it."""
    on_surface: Bool[np.ndarray, "cameras rows columns"]
    """In addition, the sample shows the object, and not the ground or the background."""
    depth_m: Float[np.ndarray, "cameras rows columns"]
    """The depth at which the ray enters the box."""


@dataclass(frozen=True)
class LabelledTrack(MoverTrack):
    """A track from a clip's labels."""

    track_id: int


def apply_labels(
    clip: Clip, frame_targets: Iterable[tuple[int, Targets]], config: TeacherConfig
) -> Iterator[tuple[int, Targets]]:
    """Replace the movers in another teacher's `frame_targets` with the labelled objects of `clip`."""
    times_s = (clip.timestamps_ns - clip.timestamps_ns[0]) / 1e9
    tracks = _build_tracks(clip, times_s)
    cameras: tuple[Camera, ...] = ()
    for frame, targets in frame_targets:
        if not cameras:
            _, row_count, column_count = targets.depth_m.shape
            cameras = tuple(camera.to_upright().resize(column_count, row_count) for camera in clip.cameras)
        rasteriser = _LabelRasteriser(tracks, config, clip, times_s, cameras, frame, targets)
        yield frame, rasteriser.compute_targets(times_s[frame], clip.world_from_base[frame])


def compute_silhouette(box: Box, cameras: tuple[Camera, ...], targets: Targets) -> Silhouette:
    """Compute the samples of `targets` that show `box`. `cameras` have the resolution of `targets.depth_m`."""
    entry_m, exit_m = np.stack([intersect_box(box, camera, _get_cached_rays(camera)) for camera in cameras], 1)
    depth_m = np.where(targets.depth_m > 0, targets.depth_m, np.inf)
    in_box = (entry_m > 0) & (entry_m < exit_m) & (depth_m * DEPTH_TOLERANCE_FACTOR > entry_m)
    on_surface = in_box & (depth_m < DEPTH_TOLERANCE_FACTOR * exit_m) & (targets.segments != GROUND)
    return Silhouette(in_box, on_surface, entry_m)


def intersect_box(box: Box, camera: Camera, rays: Float[np.ndarray, "*n 3"]) -> Float[np.ndarray, "2 *n"]:
    """Return the entry and exit depths of optical `rays` in `box`, by the slab method. For a miss, exit < entry."""
    box_from_camera = invert_pose(make_planar_pose(*box.centre_m[:2], box.yaw)) @ camera.base_from_camera
    origin_m = box_from_camera[:3, 3] - (0, 0, box.centre_m[2])
    inverse_directions = 1 / (box_from_camera[:3, :3] @ rays.reshape(-1, 3).T + 1e-12)
    slab_centres_m = -origin_m[:, None] * inverse_directions
    slab_radii_m = np.divide(box.size_m, 2)[:, None] * np.abs(inverse_directions)
    entry_m = (slab_centres_m - slab_radii_m).max(0)
    exit_m = (slab_centres_m + slab_radii_m).min(0)
    return np.stack([entry_m, exit_m]).reshape(2, *rays.shape[:-1])


def project_box_bounds(box: Box, camera: Camera) -> Float[np.ndarray, "4"]:
    """Return the left, top, right and bottom of the corners of `box` in an undistorted image, without clipping."""
    footprint = compute_rectangle_corners(np.array([*box.centre_m[:2], box.yaw]), box.size_m[:2])
    corners = np.c_[np.tile(footprint, (2, 1)), box.centre_m[2] + np.repeat([-0.5, 0.5], 4) * box.size_m[2]]
    points = transform_points(invert_pose(camera.base_from_camera), corners)
    points[:, 2] = np.maximum(points[:, 2], MIN_VISIBLE_DEPTH_M)
    pixels = camera.project(points)
    return np.r_[pixels.min(0), pixels.max(0)]


@lru_cache(16)
def _get_cached_rays(camera: Camera) -> Float[np.ndarray, "rows columns 3"]:
    return camera.compute_rays()


def _build_tracks(clip: Clip, times_s: np.ndarray) -> list[LabelledTrack]:
    world_boxes: dict[int, dict[int, Box]] = defaultdict(dict)
    for frame, boxes in enumerate(clip.labels or ()):
        for box in boxes:
            world_boxes[box.track][frame] = box.to_frame(clip.world_from_base[frame])
    return [
        _build_track(track_id, times_s[list(boxes_by_frame)], boxes_by_frame.values())
        for track_id, boxes_by_frame in world_boxes.items()
    ]


def _build_track(track_id: int, times_s: np.ndarray, boxes: Iterable[Box]) -> LabelledTrack:
    """Build a track whose velocity points along each box, with the mean speed over `VELOCITY_WINDOW_S`."""
    states = np.array([(*box.centre_m, box.yaw, *box.size_m) for box in boxes])
    centres_m = states[:, :3]
    headings = np.c_[np.cos(states[:, 3]), np.sin(states[:, 3]), 0 * times_s]
    window_ends_s = (times_s + VELOCITY_WINDOW_S * np.array([[-0.5], [0.5]])).clip(times_s[0], times_s[-1])
    start_m, end_m = np.stack([np.interp(window_ends_s, times_s, component) for component in centres_m.T], -1)
    velocities_mps = (end_m - start_m) * (1, 1, 0) / (window_ends_s[1] - window_ends_s[0] + 1e-6)[:, None]
    speeds_mps = np.copysign(np.linalg.norm(velocities_mps, axis=1) + MIN_SPEED_MPS, (velocities_mps * headings).sum(1))
    return LabelledTrack(times_s, centres_m, speeds_mps[:, None] * headings, np.median(states[:, 4:], 0), track_id)


class _LabelRasteriser(Rasteriser[LabelledTrack]):
    """Draws labelled tracks over `sensor_targets`, which are another teacher's targets for the single `frame`."""

    def __init__(
        self,
        tracks: Sequence[LabelledTrack],
        config: TeacherConfig,
        clip: Clip,
        times_s: np.ndarray,
        cameras: tuple[Camera, ...],
        frame: int,
        sensor_targets: Targets,
    ) -> None:
        super().__init__(tracks, config)
        self.clip = clip
        self.times_s = times_s
        self.cameras = cameras
        self.frame = frame
        self.sensor_targets = sensor_targets

    def compute_static_targets(self, time_s: float, world_from_base: Pose) -> StaticTargets:
        targets = self.sensor_targets
        return StaticTargets(targets.obstacle, targets.drivable, targets.height_m, targets.known)

    def compute_ignore_mask(self, time_s: float, world_from_base: Pose) -> CellMask:
        return np.zeros(self.config.grid.shape, bool)

    def compute_view_mask(self, time_s: float, world_from_base: Pose) -> CellMask:
        """Compute the cameras' fields of view; empty if the frame at `time_s` is not labelled."""
        frame = int(np.abs(self.times_s - time_s).argmin())
        base_from_frame = invert_pose(world_from_base) @ self.clip.world_from_base[frame]
        is_labelled = self.clip.labelled[frame] and abs(self.times_s[frame] - time_s) <= TIME_MARGIN_S
        return compute_rig_fov_mask(self.config.grid, self.cameras, base_from_frame, np.inf) & is_labelled

    def compute_mover_visibility(self, movers: Movers) -> Bool[np.ndarray, " movers"]:
        view_mask = self.compute_view_mask(self.times_s[self.frame], self.clip.world_from_base[self.frame])
        return find_movers_in_mask(movers, view_mask, self.config)

    def compute_image_targets(
        self, movers: Sequence[LabelledTrack], time_s: float, world_from_base: Pose
    ) -> ImageTargets:
        """Draw the boxes into the sensor's depth and segments, from the farthest to the nearest."""
        targets = self.sensor_targets
        mover_ids = [track.track_id for track in movers]
        depth_m = targets.depth_m.copy()
        segments = np.where(targets.segments < FIRST_MOVER, targets.segments, UNKNOWN)
        boxes: list[Box] = (self.clip.labels or ())[self.frame] if self.cameras else []
        for box in sorted(boxes, key=lambda box: -np.hypot(*box.centre_m[:2])):
            in_box, on_surface, entry_m = compute_silhouette(box, self.cameras, targets)
            segments[in_box & (targets.segments != GROUND)] = UNKNOWN
            segments[on_surface] = FIRST_MOVER + mover_ids.index(box.track) if box.track in mover_ids else STRUCTURE
            depth_m[on_surface] = entry_m[on_surface]
        return depth_m, segments
