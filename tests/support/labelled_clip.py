"""3D box labels for a synthetic clip, and their exact teacher targets: two static crates and one moving drum."""

import shutil
from dataclasses import replace

import numpy as np

from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.clips.labels import write_labels
from hyperframes_jax.datatypes.targets import FIRST_MOVER, GROUND, STRUCTURE, Movers
from hyperframes_jax.geometry.boxes import Box, find_footprint_cells
from hyperframes_jax.geometry.poses import invert_pose
from hyperframes_jax.teachers.labels import intersect_box
from tests.support import synthetic

STATIC_BOXES = (
    Box(1, "crate", (7.0, 1.8, 0.6), (1.6, 1.2, 1.2), 0.0),
    Box(2, "Crate", (8.0, -2.2, 0.6), (1.6, 1.2, 1.2), 0.0),
)
MOVER_BOX = Box(3, "bidón", (9.0, 0.0, 0.6), (1.0, 1.0, 1.2), 0.0)
MOVER_SPEED_MPS = 1.5
CAMERA_HEIGHT_M = 1.2
MAX_DEPTH_M = 40


def compute_boxes(clip, frame):
    """Return the boxes in the base frame of `frame`. The last one moves forward."""
    mover_box = replace(MOVER_BOX, centre_m=(9 + MOVER_SPEED_MPS * frame / 10, 0.0, 0.6))
    base_from_first = invert_pose(clip.world_from_base[frame]) @ clip.world_from_base[0]
    return [box.to_frame(base_from_first) for box in (*STATIC_BOXES, mover_box)]


def copy_with_labels(clip, output_directory):
    shutil.copytree(clip.path, output_directory)
    write_labels(output_directory / "labels.csv", [compute_boxes(clip, frame) for frame in range(len(clip))])
    return Clip.open(output_directory)


def make_true_targets(clip, frame, sample_shape):
    camera = clip.cameras[0].to_pinhole().resize(*sample_shape[::-1])
    rays = camera.compute_rays()
    depth_m = np.minimum(CAMERA_HEIGHT_M / np.maximum(rays[..., 1], 1e-3), MAX_DEPTH_M)
    segments = np.where(depth_m < MAX_DEPTH_M, GROUND, STRUCTURE)
    drivable = np.ones(synthetic.GRID.shape, bool)
    boxes = compute_boxes(clip, frame)
    for box in boxes:
        entry_depth_m, exit_depth_m = intersect_box(box, camera, rays)
        is_hit = (entry_depth_m < exit_depth_m) & (entry_depth_m < depth_m)
        depth_m[is_hit] = entry_depth_m[is_hit]
        segments[is_hit] = FIRST_MOVER if box.track == MOVER_BOX.track else STRUCTURE
        xy_yaw = np.array([*box.centre_m[:2], box.yaw])
        drivable[find_footprint_cells(synthetic.GRID, xy_yaw, np.array(box.size_m[:2]))] = False
    targets = synthetic.make_targets(0, (1, *sample_shape))
    trajectory_m = boxes[-1].centre_m + targets.horizon.trajectory_times_s[:, None] * (MOVER_SPEED_MPS, 0, 0)
    return replace(
        targets,
        drivable=drivable,
        obstacle=~drivable,
        height_m=0.0 * drivable,
        movers=Movers(trajectory_m[None] * (1, 1, 0), np.ones((1, len(trajectory_m)), bool), np.ones((1, 2))),
        depth_m=depth_m[None].astype(np.float32),
        segments=segments[None],
    )
