"""A ray-traced textured corridor with exact geometry, for tests of visual odometry and ground estimation."""

import cv2
import numpy as np

from hyperframes_jax import Camera

CAMERA_HEIGHT_M = 0.8
CAMERA_PITCH_RAD = 0.12
CAMERA = Camera.from_fov(80, (256, 160), CAMERA_HEIGHT_M, CAMERA_PITCH_RAD)
MIN_CORNER_M = (-5, -2.5, 0)
MAX_CORNER_M = (12, 2.5, 3)
TEXELS_PER_METRE = 30

_NOISE = np.random.default_rng(0).normal(size=(512, 512)).astype(np.float32)
TEXTURE = 128 + 110 * cv2.GaussianBlur(_NOISE, (0, 0), 1.5) + 300 * cv2.GaussianBlur(_NOISE, (0, 0), 5)


def render_corridor(world_from_camera, table_height_m=None):
    """Return the grey image and the depth of the corridor, whose left half is optionally covered by a table."""
    origin = world_from_camera[:3, 3]
    rays = CAMERA.compute_rays() @ world_from_camera[:3, :3].T
    plane_depths_m = (np.where(rays > 0, MAX_CORNER_M, MIN_CORNER_M) - origin) / rays
    depth_m = plane_depths_m.min(-1)
    normal_axis = plane_depths_m.argmin(-1)
    if table_height_m:
        table_depth_m = (table_height_m - origin[2]) / rays[..., 2]
        is_left = origin[1] + table_depth_m * rays[..., 1] > 0
        depth_m = np.where((table_depth_m > 0) & (table_depth_m < depth_m) & is_left, table_depth_m, depth_m)
    x, y, z = np.moveaxis(TEXELS_PER_METRE * (origin + depth_m[..., None] * rays), -1, 0).astype(np.float32)
    columns = np.where(normal_axis == 0, y, x)
    rows = np.where(normal_axis == 2, y, z)
    image = cv2.remap(TEXTURE, columns, rows, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)
    return image.clip(0, 255).astype(np.uint8), depth_m
