"""Temporal fusion: the last few scans as one voxel volume, in the base frame of the newest scan.

The outputs are an occupancy volume, a truncated signed distance field (Curless and Levoy, 1996), a sparse voxel list
and a BEV map.
"""

from collections import deque
from dataclasses import dataclass
from enum import Enum
from statistics import median_low

import numpy as np
from jaxtyping import Float, Int

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.timestamps import SECOND_NS, TimestampChecker, check_timestamp
from hyperframes_jax.datatypes.scan import MAX_SCAN_POINTS, Scan
from hyperframes_jax.geometry.grid import Grid
from hyperframes_jax.geometry.poses import Pose, invert_pose, is_rigid, make_pose, transform_points
from hyperframes_jax.lidar import fusion_kernels
from hyperframes_jax.lidar.config import FusionConfig
from hyperframes_jax.lidar.deskewing import PoseBuffer, apply_gyro_rotation, deskew_scan

MAX_GAP_PERIODS = 3
"""The window restarts after a gap of more than this many scan periods."""
MAX_PERIOD_NS = SECOND_NS
PERIOD_TIMESTAMP_COUNT = 10
"""The scan period is measured over this many recent timestamps."""
OBSTACLE_HEIGHTS_M = (0.3, 2.0)
MIN_SCAN_WEIGHT = 1e-12

Volume = Float[np.ndarray, "x y z"]


class Outcome(Enum):
    """The result of adding a scan. It is truthy if the outputs now include that scan."""

    FUSED = "fused"
    REBUILT = "began a new window after a gap"
    NO_POSE = "dropped without a pose"
    OUT_OF_ORDER = "dropped as out of order"

    def __bool__(self) -> bool:
        return self in (Outcome.FUSED, Outcome.REBUILT)


@dataclass(frozen=True)
class Voxels:
    """The occupied voxels. Rows from `count` on are padding: -1 in `indices`, and zero elsewhere."""

    count: int
    indices: Int[np.ndarray, "max_voxels 3"]
    points: Float[np.ndarray, "max_voxels 4"]
    """The weighted mean of each voxel's returns: x, y and z in the base frame, and intensity."""
    weights: Float[np.ndarray, " max_voxels"]


@dataclass(frozen=True)
class _WindowScan:
    """A scan of the window, downsampled to one point per voxel."""

    timestamp_ns: int
    world_from_base: Pose
    centroids: Float[np.ndarray, "voxels 4"]
    """x, y and z in the volume's coordinates at `timestamp_ns`, and intensity."""


class TemporalFusion:
    """Fuses a stream of scans and poses into a volume around the robot. It is not thread-safe.

    Each scan is downsampled once. A step clears the voxels that the previous step wrote, and writes those of the
    current window. `occupancy` and `distance_field` return read-only views of buffers that the next scan overwrites.
    """

    def __init__(
        self, config: FusionConfig | None = None, base_from_lidar: Pose | None = None, base_from_imu: Pose | None = None
    ) -> None:
        self.config = config = config or FusionConfig()
        self.base_from_lidar = np.eye(4) if base_from_lidar is None else np.array(base_from_lidar, float)
        self.base_from_imu = base_from_imu
        self._shape = config.shape
        self._volume_from_base = make_pose(np.eye(3) / config.voxel_m, np.divide(config.origin_m, -config.voxel_m))
        self._base_from_volume = np.linalg.inv(self._volume_from_base)
        self._lidar_in_volume = transform_points(self._volume_from_base, self.base_from_lidar[:3, 3])

        self._occupancy = np.zeros(int(np.prod(config.shape)), np.float32)
        self._distance_field: np.ndarray | None = None
        self._distance_field_voxels = np.zeros(0, np.int32)
        self._table = np.empty((0, fusion_kernels.COLUMN_COUNT), np.float32)
        self._table_voxels = np.empty(0, np.int32)
        self._row_count = 0
        self.reset()

    def reset(self) -> None:
        """Discard all scans and poses. Call this when the clock or the odometry restarts."""
        self.poses = PoseBuffer()
        self._timestamp_checker = TimestampChecker()
        self._window: deque[_WindowScan] = deque(maxlen=self.config.scans)
        self._recent_timestamps_ns: deque[int] = deque(maxlen=PERIOD_TIMESTAMP_COUNT)
        self._clear_occupancy()

    def add_pose(self, timestamp_ns: int, world_from_base: Pose) -> None:
        """Buffer a pose, from which `add_scan` interpolates. Poses may arrive at any rate and in any order."""
        self.poses.add_pose(check_timestamp(timestamp_ns), world_from_base)

    def add_scan(self, scan: Scan, imu: np.ndarray | None = None) -> Outcome:
        """Deskew a raw `scan` with the buffered poses and `imu`, which has the format of `Clip.imu`, and fuse it."""
        timestamp_ns = check_timestamp(scan.timestamp_ns)
        _check_points(scan.points)
        motion = None
        if scan.offsets_s is not None:
            motion = apply_gyro_rotation(self.poses.get_motion(timestamp_ns), imu, self.base_from_imu, timestamp_ns)
        points = deskew_scan(scan, motion, self.base_from_lidar)
        return self.add_points(points, timestamp_ns, self.poses.at(timestamp_ns))

    def add_points(
        self, points: Float[np.ndarray, "points 4"], timestamp_ns: int, world_from_base: Pose | None
    ) -> Outcome:
        """Fuse `points` that are already deskewed and in the base frame, at the pose `world_from_base`."""
        _check_points(points)
        timestamp_ns = self._timestamp_checker.check(timestamp_ns)
        if self._window and timestamp_ns <= self.timestamp_ns:
            return Outcome.OUT_OF_ORDER
        if not self._recent_timestamps_ns or timestamp_ns > self._recent_timestamps_ns[-1]:
            self._recent_timestamps_ns.append(int(timestamp_ns))
        pose = None if world_from_base is None else np.array(world_from_base, float)
        if pose is None or not is_rigid(pose):
            return Outcome.NO_POSE

        self._clear_occupancy()
        # Until it is rewritten, the zeroed occupancy buffer serves as the lookup table from voxels to rows.
        row_lookup = self._occupancy.view(np.int32)
        centroids = fusion_kernels.downsample_scan(
            np.ascontiguousarray(points, np.float32), self._volume_from_base.astype(np.float32), self._shape, row_lookup
        )
        self._window.append(_WindowScan(int(timestamp_ns), pose, centroids))
        period_ns = self._estimate_period_ns()
        has_gap = self._evict_scans_before_gap(period_ns)
        self._accumulate_window(row_lookup, period_ns)
        fusion_kernels.write_occupancy(*self._get_occupied_rows(), self._occupancy)
        return Outcome.REBUILT if has_gap else Outcome.FUSED

    def __len__(self) -> int:
        """Return the number of scans in the window."""
        return len(self._window)

    @property
    def timestamp_ns(self) -> int:
        """The timestamp of the newest scan, in whose base frame the outputs are."""
        return self._window[-1].timestamp_ns

    @property
    def world_from_base(self) -> Pose:
        """The pose of the newest scan."""
        return self._window[-1].world_from_base

    @property
    def grid(self) -> Grid:
        """The grid of `bev`."""
        return Grid(self.config.origin_m[:2], self.config.voxel_m, self._shape[:2])

    @property
    def occupancy(self) -> Volume:
        """The summed weights of the scans that hit each voxel, capped at 1. The newest scan has weight 1."""
        return self._to_volume(self._occupancy)

    def distance_field(self) -> tuple[Volume, Volume]:
        """Return the signed distance to the surface along the rays, in metres, and the weight of each distance.

        Distances are negative behind the surface. A weight of 0 means that the voxel has no measurement.
        """
        config = self.config
        # A voxel's distance and weight are stored as one int64, so that a single write resets both.
        empty_value = np.array([config.resolved_truncation_m, 0], np.float32).view(np.int64)[0]
        if self._distance_field is None:
            self._distance_field = np.full(len(self._occupancy), empty_value)
        fusion_kernels.fill_voxels(self._distance_field, self._distance_field_voxels, empty_value)

        field = self._distance_field.view(np.float32).reshape(-1, 2)
        table, _ = self._get_occupied_rows()
        self._distance_field_voxels = fusion_kernels.write_distances(
            table,
            np.float32(self._lidar_in_volume[2]),
            np.float32(config.resolved_truncation_m / config.voxel_m),
            np.float32(config.voxel_m),
            self._shape,
            field,
        )
        return self._to_volume(field[:, 0]), self._to_volume(field[:, 1])

    def voxels(self) -> Voxels:
        """Return the occupied voxels. If there are more than `config.max_voxels`, the largest weights are selected."""
        table, table_voxels = self._get_occupied_rows()
        capacity = self.config.max_voxels
        if len(table) > capacity:
            selected_rows = np.sort(np.argpartition(-table[:, fusion_kernels.WEIGHT], capacity)[:capacity])
            table = table[selected_rows]
            table_voxels = table_voxels[selected_rows]
        indices = np.full((capacity, 3), -1, np.int32)
        points = np.zeros((capacity, 4), np.float32)
        origin_m = np.array(self.config.origin_m)
        fusion_kernels.list_voxels(table, table_voxels, self._shape, origin_m, self.config.voxel_m, indices, points)
        weights = np.zeros(capacity, np.float32)
        weights[: len(table)] = table[:, fusion_kernels.WEIGHT]
        return Voxels(len(table), indices, points, weights)

    def bev(self) -> Float[np.ndarray, "x y 4"]:
        """Return four channels for each column of the volume.

        They are the maximum occupancy, the maximum from 0.3 to 2 m high, and the top voxel's height and intensity.
        """
        bev = np.zeros((*self._shape[:2], fusion_kernels.BEV_CHANNEL_COUNT), np.float32)
        fusion_kernels.write_bev(
            *self._get_occupied_rows(),
            self.config.origin_m[2],
            float(self.config.voxel_m),
            OBSTACLE_HEIGHTS_M,
            bev.reshape(-1, fusion_kernels.BEV_CHANNEL_COUNT),
        )
        return bev

    def _get_occupied_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the table's rows that are in use, and the flat voxel index of each."""
        return self._table[: self._row_count], self._table_voxels[: self._row_count]

    def _clear_occupancy(self) -> None:
        """Zero the voxels that the previous step wrote, and empty the table."""
        fusion_kernels.fill_voxels(self._occupancy, self._table_voxels[: self._row_count], np.float32(0))
        self._row_count = 0

    def _estimate_period_ns(self) -> int:
        """Return `config.period_s`, or else the median interval of the recent scans, up to `MAX_PERIOD_NS`."""
        if self.config.period_s is not None:
            return round(self.config.period_s * SECOND_NS)
        intervals_ns = np.diff(self._recent_timestamps_ns).tolist()
        return min(median_low(intervals_ns), MAX_PERIOD_NS) if intervals_ns else MAX_PERIOD_NS

    def _evict_scans_before_gap(self, period_ns: int) -> bool:
        """Remove the scans that precede a gap of more than `MAX_GAP_PERIODS`, and return whether there was one."""
        intervals_ns = np.diff([scan.timestamp_ns for scan in self._window])
        gap_indices = np.flatnonzero(intervals_ns > MAX_GAP_PERIODS * period_ns)
        if not len(gap_indices):
            return False
        for _ in range(gap_indices[-1] + 1):
            self._window.popleft()
        return True

    def _accumulate_window(self, row_lookup: np.ndarray, period_ns: int) -> None:
        """Transform each scan of the window to the newest scan's volume, and add it to the table with its weight."""
        max_row_count = sum(len(scan.centroids) for scan in self._window)
        if max_row_count > len(self._table):
            self._table = np.empty((2 * max_row_count, fusion_kernels.COLUMN_COUNT), np.float32)
            self._table_voxels = np.empty(2 * max_row_count, np.int32)
        volume_from_world = self._volume_from_base @ invert_pose(self.world_from_base)
        for scan_number, scan in enumerate(reversed(self._window), 1):
            volume_from_scan = volume_from_world @ scan.world_from_base @ self._base_from_volume
            age_periods = round((self.timestamp_ns - scan.timestamp_ns) / period_ns)
            self._row_count = fusion_kernels.accumulate_scan(
                scan.centroids,
                volume_from_scan.astype(np.float32),
                transform_points(volume_from_scan, self._lidar_in_volume).astype(np.float32),
                np.float32(max(self.config.decay**age_periods, MIN_SCAN_WEIGHT)),
                np.float32(scan_number),
                self._shape,
                row_lookup,
                self._table,
                self._table_voxels,
                self._row_count,
            )

    def _to_volume(self, flat_volume: np.ndarray) -> Volume:
        """Return a read-only `[x, y, z]` view of `flat_volume`, which is stored as `[z, x, y]`."""
        volume = flat_volume.reshape(self._shape[2], *self._shape[:2]).transpose(1, 2, 0)
        volume.flags.writeable = False
        return volume


def _check_points(points: np.ndarray) -> None:
    """Raise `InputError` unless `points` has four columns and at most `MAX_SCAN_POINTS` rows."""
    if np.shape(points)[1:] != (4,) or len(points) > MAX_SCAN_POINTS:
        raise InputError(f"a scan is up to {MAX_SCAN_POINTS:,} rows of x, y, z and intensity, not {np.shape(points)}")
