"""The last step of every teacher: rasterise movers' tracks and a static map into the targets of any time in a window.

Tracks are smooth paths in the world frame. The static map is a vote among the frames around the target time, in which
near observations outweigh distant ones.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

from hyperframes_jax.datatypes.targets import FIRST_MOVER, Movers, Targets
from hyperframes_jax.geometry.camera import Camera, compute_visibility_mask
from hyperframes_jax.geometry.grid import PAST_S, Grid
from hyperframes_jax.geometry.poses import Pose, invert_pose, transform_points
from hyperframes_jax.geometry.rasters import CellMask, Votes, compute_index_transform
from hyperframes_jax.kernels.intrinsics import compiled
from hyperframes_jax.teachers.config import TeacherConfig

TIME_MARGIN_S = 0.25
"""An observation, such as the first or last of a track, counts as valid for this long before and after its time."""
REFERENCE_STEP_S = 0.1
"""The frame interval at which the smoothness prior's acceleration is specified."""


@dataclass(frozen=True)
class MoverTrack:
    """A mover's footprint in the world frame, at every frame from its first detection to its last."""

    times_s: Float[np.ndarray, " frames"]
    centres_m: Float[np.ndarray, "frames 3"]
    velocities_mps: Float[np.ndarray, "frames 3"]
    size_m: Float[np.ndarray, "3"]
    """Length, width and height."""

    def interpolate(
        self, times_s: Float[np.ndarray, " n"]
    ) -> tuple[Float[np.ndarray, "n 3"], Float[np.ndarray, "n 3"]]:
        """Return the centres and velocities at `times_s`. Past the track's ends, the velocity is constant."""
        centres_m, velocities_mps = (
            np.column_stack([np.interp(times_s, self.times_s, component) for component in values.T])
            for values in (self.centres_m, self.velocities_mps)
        )
        extrapolated_s = times_s - np.clip(times_s, self.times_s[0], self.times_s[-1])
        return centres_m + extrapolated_s[:, None] * velocities_mps, velocities_mps


def sample_tracks(tracks: Sequence[MoverTrack], times_s: Float[np.ndarray, " steps"], base_from_world: Pose) -> Movers:
    """Sample `tracks` at `times_s`, in one base frame. A mover's yaw is the direction of its velocity."""
    xy_yaw = np.zeros((len(tracks), len(times_s), 3), np.float32)
    valid = np.zeros((len(tracks), len(times_s)), bool)
    for index, track in enumerate(tracks):
        centres_m, velocities_mps = track.interpolate(times_s)
        headings = velocities_mps @ base_from_world[:3, :3].T
        xy_yaw[index, :, :2] = transform_points(base_from_world, centres_m)[:, :2]
        xy_yaw[index, :, 2] = np.arctan2(headings[:, 1], headings[:, 0])
        valid[index] = (times_s >= track.times_s[0] - TIME_MARGIN_S) & (times_s <= track.times_s[-1] + TIME_MARGIN_S)
    return Movers(xy_yaw, valid, np.array([track.size_m[:2] for track in tracks], np.float32).reshape(-1, 2))


def build_acceleration_matrix(times_s: Float[np.ndarray, " frames"]) -> sparse.csr_array:
    """Build the sparse matrix from positions at `times_s` to accelerations, for a white-noise acceleration prior.

    Each row is weighted so that the prior does not depend on the frame rate, and has weight 1 at `REFERENCE_STEP_S`.
    """
    identity = sparse.eye_array(len(times_s), format="csr")
    velocities = sparse.diags_array(1 / np.diff(times_s)) @ (identity[1:] - identity[:-1])
    weights = 1 / np.sqrt(REFERENCE_STEP_S / 2 * (times_s[2:] - times_s[:-2]))
    return sparse.diags_array(weights) @ (velocities[1:] - velocities[:-1])


ImageTargets = tuple[Float[np.ndarray, "cameras rows columns"], Int[np.ndarray, "cameras rows columns"]]
"""`Targets.depth_m` and `Targets.segments`."""

DETECTION_RANGE_CAMERA_HEIGHTS = 25
"""The range within which the camera teacher detects movers."""
IGNORED_MOVER_MARGIN_M = 1.0
"""Occupancy is unknown within this distance of a mover that the model cannot be expected to forecast."""
MERGE_RANGE_FRACTION = 0.12
"""Two cameras' movers are the same if they are closer than the mover's length plus this fraction of its range."""

VOTING_OFFSETS_S = np.concatenate([[-3, -2.4, -1.8, -1.4], np.arange(-1, 2.01, 0.2), np.arange(2.3, 5, 0.3)])
"""The frames nearest to these times, relative to the target's, vote on its static map."""
TIME_TOLERANCE_S = 1e-2
MIN_OBSTACLE_TO_FREE_RATIO = 0.12
MIN_OBSTACLE_VOTES = 0.03
MIN_OBSTACLE_VISIBILITY = 1.0
MIN_FREE_VOTES = 0.02
MIN_FREE_VISIBILITY = 0.8
MIN_KNOWN_VISIBILITY = 0.4
"""Of a single past frame. The other thresholds apply to sums over the voting frames."""


@dataclass(frozen=True)
class StaticTargets:
    """The static map of `Targets`, before movers are drawn into it."""

    obstacle: CellMask
    drivable: CellMask
    height_m: Float[np.ndarray, "x y"]
    known: CellMask


class Rasteriser[Track: MoverTrack](ABC):
    """Draws `tracks` into targets. Subclasses supply their sensor's observations, in the frame `world_from_base`."""

    def __init__(self, tracks: Sequence[Track], config: TeacherConfig) -> None:
        self.tracks = tracks
        self.config = config

    def compute_targets(self, time_s: float, world_from_base: Pose) -> Targets:
        """Compute the targets at `time_s`. A track slower than `config.moving_m_s` at that time is an obstacle."""
        grid, horizon = self.config.grid, self.config.horizon
        static = self.compute_static_targets(time_s, world_from_base)
        times_s = time_s + horizon.trajectory_times_s
        tracks = [
            track
            for track in self.tracks
            if track.times_s[0] < times_s[-1] + TIME_MARGIN_S and track.times_s[-1] > time_s - TIME_MARGIN_S
        ]
        objects = sample_tracks(tracks, times_s, invert_pose(world_from_base))
        speeds_mps = np.array([np.linalg.norm(track.interpolate(np.array([time_s]))[1]) for track in tracks])
        is_present = objects.valid[:, horizon.present_index]
        is_slow = is_present & (speeds_mps < self.config.moving_m_s)
        is_mover = is_present & ~is_slow & self.compute_mover_visibility(objects)

        movers = objects.select(is_mover)
        mover_cells = movers.rasterise(grid, horizon.present_index) >= 0
        slow_cells = objects.select(is_slow).rasterise(grid, horizon.present_index) >= 0
        occupancy_mask = self._compute_occupancy_mask(time_s, world_from_base, objects, is_mover)
        occupancy_mask[0] |= mover_cells
        mover_tracks = [tracks[index] for index in np.flatnonzero(is_mover)]
        depth_m, segments = self.compute_image_targets(mover_tracks, time_s, world_from_base)
        return Targets(
            grid,
            horizon,
            obstacle=(static.obstacle | slow_cells) & ~mover_cells,
            drivable=static.drivable & ~mover_cells & ~slow_cells,
            height_m=static.height_m,
            known=static.known | mover_cells | slow_cells,
            movers=movers,
            occupancy_mask=occupancy_mask,
            depth_m=depth_m,
            segments=segments,
        )

    def _compute_occupancy_mask(
        self, time_s: float, world_from_base: Pose, objects: Movers, is_mover: Bool[np.ndarray, " movers"]
    ) -> Bool[np.ndarray, "t x y"]:
        """Compute the cells in view at each horizon, without those around uncertain objects."""
        grid, horizon = self.config.grid, self.config.horizon
        mask = np.stack([self.compute_view_mask(view_s, world_from_base) for view_s in time_s + horizon.times_s])
        mask[0] &= ~self.compute_ignore_mask(time_s, world_from_base)
        for horizon_index in range(1, len(mask)):
            step = horizon.present_index + horizon_index
            # The past second cannot predict a mover that has yet to appear, and a lost mover is only extrapolated.
            uncertain_objects = objects.select(is_mover != objects.valid[:, step])
            mask[horizon_index] &= uncertain_objects.rasterise(grid, step, IGNORED_MOVER_MARGIN_M) < 0
        return mask

    def compute_mover_visibility(self, movers: Movers) -> Bool[np.ndarray, " movers"]:
        """Return whether each mover is in a camera's field of view at the present time. By default, all are."""
        return np.ones(len(movers.size_m), bool)

    @abstractmethod
    def compute_static_targets(self, time_s: float, world_from_base: Pose) -> StaticTargets:
        """Compute the static map at `time_s`."""

    @abstractmethod
    def compute_ignore_mask(self, time_s: float, world_from_base: Pose) -> CellMask:
        """Compute the cells around possible movers that belong to no track."""

    @abstractmethod
    def compute_view_mask(self, time_s: float, world_from_base: Pose) -> CellMask:
        """Compute the cells in a camera's field of view at `time_s`, which may differ from the base frame's time."""

    @abstractmethod
    def compute_image_targets(self, movers: Sequence[Track], time_s: float, world_from_base: Pose) -> ImageTargets:
        """Compute depth and segments. `movers[index]` has the segment `FIRST_MOVER + index`."""


def compute_fov_mask(grid: Grid, camera: Camera, base_from_camera: Pose, range_m: float | None = None) -> CellMask:
    """Compute the cells in a camera's horizontal field of view up to depth `range_m` (None: detection range)."""
    range_m = range_m or DETECTION_RANGE_CAMERA_HEIGHTS * camera.base_from_camera[2, 3]
    projection = camera.intrinsics @ invert_pose(base_from_camera)[:3]
    scaled_column, depth_m = (grid.evaluate_linear(row[0], row[1], row[3]) for row in projection[::2])
    return compute_visibility_mask([scaled_column], depth_m, [camera.width]) & (depth_m < range_m)


def compute_rig_fov_mask(
    grid: Grid, cameras: Sequence[Camera], base_from_rig: Pose, range_m: float | None = None
) -> CellMask:
    """Compute the union of the fields of view of `cameras`, on a robot at `base_from_rig`. With none, all cells."""
    masks = [compute_fov_mask(grid, camera, base_from_rig @ camera.base_from_camera, range_m) for camera in cameras]
    return np.any(masks, 0) if masks else np.ones(grid.shape, bool)


def find_movers_in_mask(movers: Movers, mask: CellMask, config: TeacherConfig) -> Bool[np.ndarray, " movers"]:
    """Return whether each mover covers a cell of `mask` at the present time."""
    mover_indices = movers.rasterise(config.grid, config.horizon.present_index)
    return np.isin(np.arange(len(movers.size_m)), mover_indices[mask])


def count_votes(
    times_s: np.ndarray, poses: Pose, grid: Grid, votes: Sequence[Votes], time_s: float, world_from_base: Pose
) -> StaticTargets:
    """Compute the static map at `time_s` from the `votes` of frames, which have the times `times_s` and `poses`."""
    voting_frames = np.unique(np.abs(times_s[:, None] - time_s - VOTING_OFFSETS_S).argmin(0))
    totals = np.zeros((*grid.shape, 4), np.float32)
    past_visibility = np.zeros(grid.shape, np.float32)
    for frame in voting_frames:
        voter_from_base = invert_pose(poses[frame]) @ world_from_base
        index_transform = compute_index_transform(grid, grid, voter_from_base)
        height_offsets_m = grid.evaluate_linear(*voter_from_base[2, [0, 1, 3]])
        is_past = -PAST_S - TIME_TOLERANCE_S <= times_s[frame] - time_s <= TIME_TOLERANCE_S
        _accumulate_votes(votes[frame], index_transform, height_offsets_m, is_past, totals, past_visibility)
    free_votes, obstacle_votes, weighted_height_m, visibility = np.moveaxis(totals, -1, 0)
    obstacle = (obstacle_votes > MIN_OBSTACLE_TO_FREE_RATIO * free_votes) & (obstacle_votes > MIN_OBSTACLE_VOTES)
    obstacle &= visibility > MIN_OBSTACLE_VISIBILITY
    drivable = ~obstacle & (free_votes > MIN_FREE_VOTES) & (visibility > MIN_FREE_VISIBILITY)
    height_m = weighted_height_m / (free_votes + 1e-4) * drivable
    known = (past_visibility > MIN_KNOWN_VISIBILITY) & (obstacle | drivable)
    return StaticTargets(obstacle, drivable, height_m, known)


@compiled
def _accumulate_votes(
    votes: Votes,
    index_transform: np.ndarray,
    height_offsets_m: np.ndarray,
    is_past: bool,
    totals: Votes,
    past_visibility: np.ndarray,
) -> None:
    """Add one frame's `votes` to `totals`. Nearest-cell sampling suffices: the rounding errors average out."""
    x_per_row, x_per_column, x_offset = index_transform[0]
    y_per_row, y_per_column, y_offset = index_transform[1]
    row_count, column_count = past_visibility.shape
    for row in range(row_count):
        for column in range(column_count):
            x = x_per_row * row + x_per_column * column + x_offset + 0.5
            y = y_per_row * row + y_per_column * column + y_offset + 0.5
            if 0 <= x < row_count and 0 <= y < column_count and votes[np.uint32(x), np.uint32(y), 3] > 0:
                source_row, source_column = np.uint32(x), np.uint32(y)
                for channel in range(4):
                    totals[row, column, channel] += votes[source_row, source_column, channel]
                totals[row, column, 2] -= votes[source_row, source_column, 0] * height_offsets_m[row, column]
                if is_past:
                    visibility = votes[source_row, source_column, 3]
                    past_visibility[row, column] = max(past_visibility[row, column], visibility)


def merge_targets(first: Targets, second: Targets) -> Targets:
    """Merge the targets of two sets of cameras, concatenating their image targets. `first` takes precedence."""
    present_index = first.horizon.present_index
    movers, merged_indices = _merge_movers(first.movers, second.movers, present_index)
    segment_lookup = np.concatenate([np.arange(FIRST_MOVER), FIRST_MOVER + merged_indices]).astype(np.int16)
    mover_cells = movers.rasterise(first.grid, present_index) >= 0
    obstacle = (first.obstacle | second.obstacle) & ~mover_cells
    return replace(
        first,
        obstacle=obstacle,
        drivable=(first.drivable | second.drivable) & ~obstacle & ~mover_cells,
        height_m=np.where(first.drivable, first.height_m, second.height_m),
        known=first.known | second.known,
        movers=movers,
        occupancy_mask=first.occupancy_mask | second.occupancy_mask,
        depth_m=np.concatenate([first.depth_m, second.depth_m]),
        segments=np.concatenate([first.segments, segment_lookup[second.segments]]),
    )


def _merge_movers(first: Movers, second: Movers, step: int) -> tuple[Movers, Int[np.ndarray, " second"]]:
    """Append the movers of `second` that match none of `first` at `step`. Also return their merged indices."""
    first_xy_m, second_xy_m = first.xy_yaw[:, step, :2], second.xy_yaw[:, step, :2]
    max_distances_m = second.size_m[:, 0] + MERGE_RANGE_FRACTION * np.linalg.norm(second_xy_m, axis=-1)
    distances_m = np.linalg.norm(second_xy_m[:, None] - first_xy_m, axis=-1)
    nearest_indices = np.column_stack([distances_m, max_distances_m]).argmin(1)  # the last column means no match
    is_new = nearest_indices == len(first_xy_m)
    new_movers = second.select(is_new)
    movers = Movers(
        np.concatenate([first.xy_yaw, new_movers.xy_yaw]),
        np.concatenate([first.valid, new_movers.valid]),
        np.concatenate([first.size_m, new_movers.size_m]),
    )
    return movers, np.where(is_new, len(first_xy_m) + is_new.cumsum() - 1, nearest_indices)
