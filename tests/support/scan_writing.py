"""Generate small LiDAR scans with known geometry, and write them as files."""

import numpy as np
from pypcd4 import Encoding, PointCloud
from scipy.spatial.transform import Rotation

START_NS = 1_700_000_000_000_000_000
FIELD_NAMES = ("x", "y", "z", "intensity", "time")

_RNG = np.random.default_rng(0)
WORLD_POINTS = np.r_[_RNG.uniform((-9, -9, 0), (9, 9, 0), (300, 3)), _RNG.uniform((12, -9, 0), (12, 9, 3), (100, 3))]
"""300 points on the ground, and 100 on a wall."""
ELAPSED_S = np.linspace(0, 0.1, len(WORLD_POINTS))
LIDAR_POINTS = np.c_[WORLD_POINTS - (0, 0, 1.5), np.arange(len(WORLD_POINTS)) % 200].astype("<f4")
"""`WORLD_POINTS` with intensities, in the frame of a LiDAR that is 1.5 m above the origin."""

HEIGHT_M = 1.0
FIELD_BOUNDS = ((-999, -999, -HEIGHT_M), (999, 999, 999))
YARD_BOUNDS = ((-999, -999, -HEIGHT_M), (4, 999, 999))
ROOM_BOUNDS = ((-3, -2, -HEIGHT_M), (5, 2.5, 1.8))
RAY_COUNT = 2400
"""Divisible by 3, 4, 5 and 6, so that a file's size does not determine its layout."""


def make_rotation(roll_deg, pitch_deg):
    return Rotation.from_euler("ZYX", [0, pitch_deg, roll_deg], degrees=True).as_matrix()


def cast_rays(bounds, roll_deg=0, pitch_deg=0):
    """Return the points, in its own frame, of a LiDAR with 16 interleaved beams inside the box `bounds`."""
    elevations = np.radians(np.linspace(-40, 40, 16)).reshape(4, 4).T.ravel()
    elevation, azimuth = np.meshgrid(elevations, np.linspace(0.01, 6.28, RAY_COUNT // 16))
    rays = np.dstack([np.cos(elevation) * np.cos(azimuth), np.cos(elevation) * np.sin(azimuth), np.sin(elevation)])
    rays = rays.reshape(-1, 3)
    directions = rays @ make_rotation(roll_deg, pitch_deg).T
    ranges_m = (np.where(directions > 0, bounds[1], bounds[0]) / directions).min(-1)
    ranges_m += np.random.default_rng(0).normal(0, 0.01, RAY_COUNT)
    return (rays * ranges_m[:, None])[ranges_m < 50]


def write_bin_scan(directory, rows, dtype="<f4"):
    directory.mkdir(exist_ok=True)
    path = directory / "000000.bin"
    np.asarray(rows, dtype).tofile(path)
    return path


def write_pcd(path, points=LIDAR_POINTS, times=ELAPSED_S, encoding=Encoding.BINARY_COMPRESSED):
    PointCloud.from_points([*points.T, times], FIELD_NAMES, ["f4"] * 4 + ["f8"]).save(path, encoding)
