"""The camera teacher's rasteriser: static votes from dense depth and ground, and per-image targets."""

from collections.abc import Sequence

import cv2
import numpy as np
from jaxtyping import Float

from hyperframes_jax.datatypes.targets import FIRST_MOVER, GROUND, STRUCTURE, UNKNOWN
from hyperframes_jax.geometry.camera import Camera
from hyperframes_jax.geometry.grid import Grid
from hyperframes_jax.geometry.poses import Pose, invert_pose, transform_points
from hyperframes_jax.geometry.rasters import CellMask, Votes, dilate_mask, sum_values_by_cell
from hyperframes_jax.lidar.preprocessing import MAX_OBSTACLE_HEIGHT_M, MIN_OBSTACLE_CAMERA_FRACTION
from hyperframes_jax.teachers.config import TeacherConfig
from hyperframes_jax.teachers.encoded_clip import map_in_threads
from hyperframes_jax.teachers.monocular.flow import Field, sample_field
from hyperframes_jax.teachers.monocular.scene import TrackedScene
from hyperframes_jax.teachers.monocular.tracking import MAX_REFERENCE_HEIGHT_M, CameraTrack
from hyperframes_jax.teachers.monocular.triangulation import Plane, compute_height_above_plane, unproject_to_base
from hyperframes_jax.teachers.rasterization import (
    TIME_MARGIN_S,
    ImageTargets,
    Rasteriser,
    StaticTargets,
    compute_fov_mask,
    count_votes,
)

MOVER_MARGIN_PX = 2
MAX_LOG_DEPTH_GRADIENT = 0.15
"""Depth is blurred across an object's outline, and those pixels would scatter points over the free ground behind it."""
FULL_VOTE_AREA_M2 = 0.06
"""This much upright surface in a cell of `REFERENCE_CELL_M` is a full obstacle vote."""
REFERENCE_CELL_M = 0.2
PREDICTED_DEPTH_WEIGHT = 0.5
"""Relative to triangulated depth."""
OBSTACLE_BLUR_CELLS = 0.6
TERRAIN_COARSENING = 4
TERRAIN_BLUR_CELLS = 1.2
TERRAIN_PRIOR_POINTS = 0.3
HALF_WEIGHT_RANGE_CAMERA_HEIGHTS = 6
"""The range at which a frame's votes have half their weight."""

IGNORE_RADIUS_CAMERA_HEIGHTS = 0.7
MIN_GROUND_PROBABILITY = 0.65
MAX_STRUCTURE_GROUND_PROBABILITY = 0.35
MIN_MOVER_DEPTH_M = 0.5


class CameraRasteriser(Rasteriser[CameraTrack]):
    """Computes targets from one camera's `scene`. `sample_shape` is the rows and columns of the per-image targets."""

    def __init__(self, scene: TrackedScene, config: TeacherConfig, sample_shape: tuple[int, ...]) -> None:
        super().__init__(scene.tracks, config)
        self.scene = scene
        self.sequence = scene.reconstruction.sequence
        self.sample_shape = sample_shape
        self.votes = map_in_threads(lambda frame: _compute_votes(scene, frame, config.grid), range(len(self.sequence)))

    def compute_static_targets(self, time_s: float, world_from_base: Pose) -> StaticTargets:
        sequence = self.sequence
        return count_votes(
            sequence.times_s, sequence.world_from_base, self.config.grid, self.votes, time_s, world_from_base
        )

    def compute_ignore_mask(self, time_s: float, world_from_base: Pose) -> CellMask:
        scene, sequence, grid = self.scene, self.sequence, self.config.grid
        frame = sequence.find_nearest_frame(time_s)
        is_untracked = scene.compute_possible_mover_mask(frame) & ~dilate_mask(
            scene.mover_masks[frame], MOVER_MARGIN_PX
        )
        camera_points = sequence.rays[is_untracked] / scene.predictions[frame].inverse_depth[is_untracked, None]
        base_from_camera = invert_pose(world_from_base) @ sequence.world_from_camera[frame]
        cells, is_inside = grid.cells_of(transform_points(base_from_camera, camera_points)[:, :2])
        mask = np.zeros(grid.shape, bool)
        mask[*cells[is_inside].T] = True
        return dilate_mask(mask, round(IGNORE_RADIUS_CAMERA_HEIGHTS * sequence.camera_height_m / grid.cell_m))

    def compute_view_mask(self, time_s: float, world_from_base: Pose) -> CellMask:
        sequence, grid = self.sequence, self.config.grid
        frame = sequence.find_nearest_frame(time_s)
        if abs(sequence.times_s[frame] - time_s) > TIME_MARGIN_S:
            return np.zeros(grid.shape, bool)
        return compute_fov_mask(grid, sequence.camera, invert_pose(world_from_base) @ sequence.world_from_camera[frame])

    def compute_image_targets(
        self, movers: Sequence[CameraTrack], time_s: float, world_from_base: Pose
    ) -> ImageTargets:
        """Compute depth and segments, which are unknown unless `time_s` is a keyframe's."""
        frame = self.sequence.find_nearest_frame(time_s)
        if self.sequence.times_s[frame] != time_s:
            return np.zeros((1, *self.sample_shape), np.float32), np.full((1, *self.sample_shape), UNKNOWN, np.int16)
        depth_m = 1 / self.scene.compute_inverse_depth(frame)
        ground = self.scene.predictions[frame].ground
        class_masks = [ground > MIN_GROUND_PROBABILITY, ground < MAX_STRUCTURE_GROUND_PROBABILITY]
        segments = np.select(class_masks, [GROUND, STRUCTURE], UNKNOWN).astype(np.int16)
        segments[self.scene.compute_possible_mover_mask(frame)] = UNKNOWN
        camera_from_world = invert_pose(self.sequence.world_from_camera[frame])
        for index, track in enumerate(movers):
            for detection in track.detections:
                if detection.frame != frame:
                    continue
                centres_m, _ = track.interpolate(np.array([time_s]))
                near_side_m = transform_points(camera_from_world, centres_m)[0, 2] - track.size_m[:2].mean() / 2
                depth_m[detection.rows, detection.columns] = max(near_side_m, MIN_MOVER_DEPTH_M)
                segments[detection.rows, detection.columns] = FIRST_MOVER + index
        size = self.sample_shape[::-1]
        depth_m, segments = (
            cv2.resize(field, size, interpolation=cv2.INTER_NEAREST_EXACT)[None] for field in (depth_m, segments)
        )
        return depth_m.astype(np.float32, copy=False), segments


def _compute_votes(scene: TrackedScene, frame: int, grid: Grid) -> Votes:
    """Compute one frame's votes on the static map, in its own base frame."""
    sequence = scene.reconstruction.sequence
    plane = scene.reconstruction.planes[frame]
    ground = scene.predictions[frame].ground
    camera_x_m, camera_y_m, camera_height_m = sequence.camera.base_from_camera[:3, 3].tolist()
    is_static = ~dilate_mask(scene.mover_masks[frame], MOVER_MARGIN_PX)
    free_votes = _project_to_plane(np.clip(2 * ground - 1, 0, 1) * is_static, sequence.camera, plane, grid)

    inverse_depth = scene.compute_inverse_depth(frame)
    is_triangulated = inverse_depth == scene.reconstruction.triangulated[frame]
    points_m = unproject_to_base(sequence, inverse_depth)
    heights_m = compute_height_above_plane(plane, points_m)

    min_height_m = MIN_OBSTACLE_CAMERA_FRACTION * min(camera_height_m, MAX_REFERENCE_HEIGHT_M)
    log_depth_gradient = cv2.morphologyEx(np.log(inverse_depth), cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    is_obstacle = (heights_m > min_height_m) & (heights_m < MAX_OBSTACLE_HEIGHT_M)
    is_obstacle &= (log_depth_gradient < MAX_LOG_DEPTH_GRADIENT) & is_static
    # A point triangulated well above the plane is an obstacle even if the head predicts ground.
    is_measured_high = is_triangulated & (heights_m > 0.4 * camera_height_m + 0.03 * np.abs(points_m[..., 1]))
    is_obstacle &= (ground < 0.5) | is_measured_high
    pixels_per_m = inverse_depth * sequence.camera.intrinsics[0, 0]
    pixel_areas_m2 = np.where(is_triangulated, 1, PREDICTED_DEPTH_WEIGHT) / pixels_per_m**2
    areas_m2 = sum_values_by_cell(grid, points_m[is_obstacle], pixel_areas_m2[is_obstacle], OBSTACLE_BLUR_CELLS)
    obstacle_votes = np.minimum(areas_m2 / (FULL_VOTE_AREA_M2 * grid.cell_m / REFERENCE_CELL_M), 1)

    is_ground = is_triangulated & (ground > 0.5)
    terrain_m = grid.evaluate_linear(*plane) + _average_heights(grid, points_m[is_ground], heights_m[is_ground])

    range_m = np.hypot(grid.evaluate_linear(1, 0, -camera_x_m), grid.evaluate_linear(0, 1, -camera_y_m))
    weights = 1 / (1 + (range_m / (HALF_WEIGHT_RANGE_CAMERA_HEIGHTS * camera_height_m)) ** 3)
    visibility = np.maximum(free_votes, 2 * obstacle_votes)
    return np.dstack([free_votes * weights, obstacle_votes * weights, terrain_m * free_votes * weights, visibility])


def _project_to_plane(field: Field, camera: Camera, plane: Plane, grid: Grid) -> Float[np.ndarray, "x y"]:
    """Sample the image `field` at each cell's point on `plane` (inverse perspective mapping); 0 out of view."""
    base_from_plane = [[1, 0, 0], [0, 1, 0], plane, [0, 0, 1]]
    image_from_plane = camera.intrinsics @ invert_pose(camera.base_from_camera)[:3] @ base_from_plane
    scaled_column, scaled_row, depth_m = (grid.evaluate_linear(*coefficients) for coefficients in image_from_plane)
    pixels = np.dstack([scaled_column, scaled_row]) / np.maximum(depth_m, 1e-3)[..., None]
    return sample_field(field, pixels) * (depth_m > 0)


def _average_heights(grid: Grid, points_m: np.ndarray, heights_m: np.ndarray) -> Float[np.ndarray, "x y"]:
    """Average `heights_m` around each cell, on a coarser grid. The result tends to 0 where there are no points."""
    coarse_grid = grid.coarsen(TERRAIN_COARSENING)
    height_sums = sum_values_by_cell(coarse_grid, points_m, heights_m, TERRAIN_BLUR_CELLS)
    point_counts = sum_values_by_cell(coarse_grid, points_m, 1.0, TERRAIN_BLUR_CELLS)
    return cv2.resize(height_sums / (point_counts + TERRAIN_PRIOR_POINTS), grid.shape[::-1])
