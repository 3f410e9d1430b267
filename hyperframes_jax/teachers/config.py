"""The configuration of the teachers."""

import hashlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.core.errors import InputError, require_within
from hyperframes_jax.geometry.grid import Grid, Horizon, check_forecast_size

METHOD_VERSION = 2
"""Increment this whenever a teacher's targets change, so that datasets prepared earlier are recognised as stale."""
LIDAR_METHOD_VERSION = 1
"""The same, for changes to the LiDAR teacher only."""

PACKAGED_DEPTH_MODEL = Path(__file__).parents[1] / "weights" / "depth.safetensors"


@dataclass(frozen=True)
class TeacherConfig:
    """Which teacher produces the targets, and on which grid and horizon."""

    # `compute_fingerprint` hashes the repr: renaming this class, `Grid`, `Horizon` or a field invalidates datasets.

    grid: Grid = field(default_factory=Grid)
    """The BEV grid of the targets."""
    horizon: Horizon = field(default_factory=Horizon)
    """The times of the targets."""
    depth_model: str | None = None
    """The path of the depth head to start from; by default, the packaged one."""
    adapt_steps_per_frame: float = 0.6
    """The number of optimiser steps per keyframe that adapt the depth head to each clip."""
    moving_m_s: float = 0.75
    """An object slower than this, in m/s, is an obstacle and not a mover."""
    sensor: Literal["camera", "lidar", "labels"] = field(default="camera", repr=False)
    """The teacher. The LiDAR teacher has no depth head."""

    def __post_init__(self) -> None:
        check_forecast_size(self.grid, self.horizon)
        require_within(vars(self), {"adapt_steps_per_frame": (0, 1000), "moving_m_s": (0, 1000)})
        if self.sensor not in ("camera", "lidar", "labels"):
            raise InputError(f"the teacher is camera, lidar or labels, not {self.sensor!r}")
        if self.sensor == "lidar" and self.depth_model is not None:
            raise InputError("the LiDAR teacher measures depth, so it takes no --depth-model")

    def select_sensor(self, clip: Clip) -> str:
        """Return "camera" or "lidar". Raises `InputError` if `clip` lacks the data that the teacher needs.

        The labels teacher takes its static map from the LiDAR if the clip has scans, and from the camera otherwise.
        """
        if self.sensor == "labels":
            clip.require(camera=False, labels=True)
        uses_lidar = self.sensor == "lidar" or (self.sensor == "labels" and len(clip.scanned) > 0)
        clip.require(camera=not uses_lidar, scans=uses_lidar)
        return "lidar" if uses_lidar else "camera"

    @property
    def depth_model_path(self) -> Path:
        """The path of `depth_model`, or of the packaged depth head."""
        return Path(self.depth_model or PACKAGED_DEPTH_MODEL)

    def compute_fingerprint(self) -> str:
        """Hash everything but the clip that determines the targets: method version, settings and depth head."""
        settings = repr((METHOD_VERSION, replace(self, depth_model=None))).encode()
        if self.sensor == "lidar":
            teacher_identity = b"lidar %d" % LIDAR_METHOD_VERSION
        else:
            teacher_identity = self.depth_model_path.read_bytes()
        return hashlib.sha256(settings + teacher_identity).hexdigest()
