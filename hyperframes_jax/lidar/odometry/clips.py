"""Run LiDAR odometry over a whole clip, and write its results."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from hyperframes_jax.core.errors import InputError, require_extra
from hyperframes_jax.core.progress import track_progress
from hyperframes_jax.core.storage import require_new_directory
from hyperframes_jax.datatypes.scan import Scan
from hyperframes_jax.geometry.poses import Pose
from hyperframes_jax.lidar.config import OdometrySettings

if TYPE_CHECKING:
    from hyperframes_jax.lidar.odometry.streaming import LidarOdometry

IMU_LOOKAHEAD_NS = 150_000_000
"""IMU samples are added up to this time after a scan's timestamp, to cover its sweep."""


class ScannedClip(Protocol):
    """The members of `Clip` that odometry uses. `Clip` is in a higher layer, so this package cannot import it."""

    @property
    def path(self) -> Path: ...
    @property
    def base_from_lidar(self) -> Pose: ...
    @property
    def base_from_imu(self) -> Pose | None: ...
    @property
    def world_from_base(self) -> Pose: ...
    @property
    def has_poses(self) -> bool: ...
    @property
    def scanned(self) -> np.ndarray: ...
    @property
    def imu(self) -> np.ndarray | None: ...

    def require(self, *, camera: bool, poses: bool, scans: bool) -> object: ...
    def raw_scan(self, index: int, /) -> Scan | None: ...
    def get_scan_motion(self, index: int, /) -> Pose: ...
    def add_poses(self, times_ns: np.ndarray, world_from_base: Pose, /) -> object: ...


def lidar_odometry(
    clip: ScannedClip,
    out: str | Path,
    settings: OdometrySettings | None = None,
    *,
    prior_map: str | Path | None = None,
    start: Pose | None = None,
    wheels: bool = False,
    imu: bool = True,
    give_poses: bool = True,
) -> dict[str, Any]:
    """Estimate a clip's poses from its scans, write them with a map and a report, and return the report.

    Args:
        clip: A `Clip` with scans.
        out: A new directory for the results.
        settings: Keyframe thresholds, range limits and optional stages.
        prior_map: The output directory of an earlier drive, in whose map this drive is localised.
        start: The approximate pose of the first scan in `prior_map`.
        wheels: Use the clip's own poses to constrain degenerate directions. Otherwise they are not read.
        imu: Use the clip's IMU, if its mounting is known.
        give_poses: Store the estimated poses in the clip, if it has none.
    """
    for module in ("small_gicp", "gtsam"):
        require_extra(module, "lidar")
    from hyperframes_jax.lidar.odometry.streaming import LidarOdometry

    clip.require(camera=False, poses=False, scans=True)
    if wheels and not clip.has_poses:
        raise InputError(f"{clip.path}: has no poses.csv to use as wheel odometry; leave out --wheels")
    require_new_directory(Path(out))
    imu_samples = clip.imu if imu and clip.base_from_imu is not None else None
    with LidarOdometry(clip.base_from_lidar, settings, clip.base_from_imu, prior_map, start) as odometry:
        _register_scans(odometry, clip, imu_samples, wheels)
        result = odometry.drive()
        result.save(out)
    if give_poses and not clip.has_poses:
        clip.add_poses(np.asarray(result.timestamps_ns), result.world_from_base)
    return result.build_report()


def _register_scans(
    odometry: "LidarOdometry", clip: ScannedClip, imu_samples: np.ndarray | None, use_wheels: bool
) -> None:
    """Pass each distinct scan of `clip` to `odometry`, after the `imu_samples` that cover its sweep."""
    imu_index = 0
    previous_ns = None
    with track_progress("Registering", len(clip.scanned)) as report_progress:
        for completed_count, frame_index in enumerate(clip.scanned.tolist(), 1):
            scan = clip.raw_scan(frame_index)
            if scan is not None and scan.timestamp_ns != previous_ns:  # Consecutive frames may refer to one scan.
                while imu_samples is not None and imu_index < len(imu_samples):
                    if imu_samples[imu_index]["timestamp_ns"] > scan.timestamp_ns + IMU_LOOKAHEAD_NS:
                        break
                    odometry.add_imu(*imu_samples[imu_index])
                    imu_index += 1
                wheel_pose = None
                if use_wheels:
                    wheel_pose = clip.world_from_base[frame_index] @ clip.get_scan_motion(frame_index)
                odometry.step(scan.points, scan.timestamp_ns, None if scan.deskewed else scan.offsets_s, wheel_pose)
                previous_ns = scan.timestamp_ns
            report_progress(completed_count, "")
