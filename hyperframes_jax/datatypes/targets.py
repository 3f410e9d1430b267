"""The training targets that a teacher produces for one frame."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int

from hyperframes_jax.geometry.boxes import find_footprint_cells
from hyperframes_jax.geometry.grid import Grid, Horizon

UNKNOWN, GROUND, STRUCTURE, FIRST_MOVER = range(4)
"""The values of `Targets.segments`. Mover `m` has the value `FIRST_MOVER + m`."""


@dataclass(frozen=True)
class Movers:
    """The footprints of moving objects in the base frame, at each of `Horizon.trajectory_times_s`."""

    xy_yaw: Float[np.ndarray, "movers steps 3"]
    """Finite at every step: where `valid` is false, the track is extrapolated."""
    valid: Bool[np.ndarray, "movers steps"]
    """Whether the mover was observed at each step."""
    size_m: Float[np.ndarray, "movers 2"]
    """Length and width."""

    def select(self, mask: Bool[np.ndarray, " movers"]) -> "Movers":
        """Return the movers for which `mask` is true."""
        return Movers(self.xy_yaw[mask], self.valid[mask], self.size_m[mask])

    def rasterise(self, grid: Grid, step: int, margin_m: float = 0.0) -> Int[np.ndarray, "x y"]:
        """Return the index of the mover within `margin_m` of each cell's centre at `step`, or -1."""
        mover_indices = np.full(grid.shape, -1, np.int16)
        for index, (xy_yaw, size_m) in enumerate(zip(self.xy_yaw[:, step], self.size_m, strict=True)):
            mover_indices[find_footprint_cells(grid, xy_yaw, size_m, margin_m)] = index
        return mover_indices


@dataclass(frozen=True)
class Targets:
    """The supervision for one frame, in its base frame. Unknown cells and samples contribute no loss."""

    grid: Grid
    horizon: Horizon
    obstacle: Bool[np.ndarray, "x y"]
    drivable: Bool[np.ndarray, "x y"]
    """A cell that is neither obstacle nor drivable is unknown."""
    height_m: Float[np.ndarray, "x y"]
    """The height of the terrain; valid where `drivable`."""
    known: Bool[np.ndarray, "x y"]
    """The cells that were observed during the past second."""
    movers: Movers
    occupancy_mask: Bool[np.ndarray, "t x y"]
    """Where a mover would have been detected, at each of `horizon.times_s`. Elsewhere occupancy is unknown."""
    depth_m: Float[np.ndarray, "cameras rows columns"]
    """The optical depth at 2x2 samples per encoder patch; 0 where unknown."""
    segments: Int[np.ndarray, "cameras rows columns"]
    """The class of each of those samples: `UNKNOWN`, `GROUND`, `STRUCTURE` or a mover."""
