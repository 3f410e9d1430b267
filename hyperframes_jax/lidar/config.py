"""The configs of temporal fusion and LiDAR odometry. The command line imports them, so this module stays light."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from hyperframes_jax.core.errors import InputError, require_within

FusionOutput = Literal["occupancy", "tsdf", "voxels", "bev"]
FUSION_OUTPUTS: tuple[FusionOutput, ...] = get_args(FusionOutput)

MAX_VOLUME_VOXELS = 100_000_000
MAX_WINDOW_SCANS = 100
MAX_SPARSE_VOXELS = 10_000_000
MAX_TRUNCATION_VOXELS = 10
DEFAULT_TRUNCATION_VOXELS = 2
MAX_COORDINATE_M = 1e5

ODOMETRY_VOXEL_LIMITS_M = (0.05, 10)
"""The valid range of `OdometrySettings.voxel_m`, and of the voxel sizes in a stored map."""
MAX_ODOMETRY_RANGE_M = 1000.0


@dataclass(frozen=True)
class FusionConfig:
    """The window of scans that temporal fusion combines, and its volume around the newest scan's base frame."""

    voxel_m: float = 0.15
    """The side length of a voxel."""
    scans: int = 5
    """The number of scans in the window."""
    decay: float = 0.6
    """The factor by which a scan's weight falls with each scan period."""
    extent_m: float = 60.0
    """The side length of the volume, which is centred on the robot."""
    heights_m: tuple[float, float] = (-1.5, 4.5)
    """The volume's floor and ceiling. Both shift by up to half a voxel, to centre the ground in a layer."""
    truncation_m: float | None = None
    """The extent of the distance field on either side of a surface. The default is two voxels."""
    max_voxels: int = 200_000
    """The length of the list of sparse voxels."""
    period_s: float | None = None
    """The time between consecutive scans. By default it is measured."""

    def __post_init__(self) -> None:
        floor_m, ceiling_m = self.heights_m
        rules = {
            "voxel_m is from 0.001 to extent_m, which is under 100 km": (
                0.001 <= self.voxel_m <= self.extent_m < MAX_COORDINATE_M
            ),
            "heights_m are a floor, and a ceiling a voxel or more above it": (
                -MAX_COORDINATE_M < floor_m <= ceiling_m - self.voxel_m < MAX_COORDINATE_M
            ),
            f"scans is from 1 to {MAX_WINDOW_SCANS}": 1 <= self.scans <= MAX_WINDOW_SCANS,
            "decay is above 0 and at most 1": 0 < self.decay <= 1,
            f"truncation_m is above 0, up to {MAX_TRUNCATION_VOXELS} voxels": (
                0 < self.resolved_truncation_m <= MAX_TRUNCATION_VOXELS * self.voxel_m
            ),
            f"max_voxels is from 1 to {MAX_SPARSE_VOXELS:,}": 1 <= self.max_voxels <= MAX_SPARSE_VOXELS,
            "period_s is from 0.001 to 100": self.period_s is None or 1e-3 <= self.period_s <= 100,
        }
        for rule, is_satisfied in rules.items():
            if not is_satisfied:
                raise InputError(f"{rule}: {self}")
        if math.prod(self.shape) > MAX_VOLUME_VOXELS:
            raise InputError(
                f"a volume of {self.shape} exceeds the limit of {MAX_VOLUME_VOXELS:,} voxels; increase voxel_m"
            )

    @property
    def resolved_truncation_m(self) -> float:
        """`truncation_m`, or its default if it is None."""
        return DEFAULT_TRUNCATION_VOXELS * self.voxel_m if self.truncation_m is None else self.truncation_m

    @property
    def shape(self) -> tuple[int, int, int]:
        """The number of voxels along x, y and z."""
        side_voxels = round(self.extent_m / self.voxel_m)
        return side_voxels, side_voxels, round((self.heights_m[1] - self.heights_m[0]) / self.voxel_m)

    @property
    def origin_m(self) -> tuple[float, float, float]:
        """The outer corner of voxel `[0, 0, 0]`, in the base frame."""
        edge_m = -self.shape[0] * self.voxel_m / 2
        floor_m = (math.floor(self.heights_m[0] / self.voxel_m + 1e-6) + 0.5) * self.voxel_m
        return edge_m, edge_m, floor_m


FUSION_PRESETS = {"default": FusionConfig(), "highway": FusionConfig(scans=3, decay=0.5)}


@dataclass(frozen=True)
class OdometrySettings:
    """The config of `LidarOdometry`."""

    keyframe_m: float = 0.2
    """A scan becomes a keyframe once the sensor has moved this far since the previous keyframe."""
    keyframe_deg: float = 5.0
    """A scan also becomes a keyframe once the sensor has rotated by this angle."""
    voxel_m: float | None = None
    """The submap's finest voxel size. By default it adapts to the scene and the speed."""
    window: int | None = None
    """The number of keyframes in the submap. By default it adapts to the scene and the speed."""
    min_range_m: float = 0.5
    """Nearer returns are cropped. Increase it if many returns are on the robot."""
    max_range_m: float = 100.0
    """Farther returns are cropped."""
    noise_m: float = 0.02
    """The standard deviation of the sensor's ranges."""
    deskew: bool = True
    """Compensate for motion during a sweep, if the points have times."""
    filter_movers: bool = True
    """Remove points from the submap if another keyframe observed free space at their position."""
    intensity: bool = True
    """Use intensity edges to constrain directions that the geometry leaves degenerate."""
    close_loops: bool = True
    """Detect loop closures, and correct the trajectory with them."""

    def __post_init__(self) -> None:
        limits = {
            "keyframe_m": (0.01, 100),
            "keyframe_deg": (0.1, 180),
            "voxel_m": ODOMETRY_VOXEL_LIMITS_M,
            "window": (1, 1000),
            "max_range_m": (1, MAX_ODOMETRY_RANGE_M),
            "min_range_m": (0, self.max_range_m),
            "noise_m": (0.001, 1),
        }
        require_within(vars(self), limits)
