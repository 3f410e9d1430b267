"""The bird's-eye-view (BEV) grid and the times that a forecast covers."""

import math
from dataclasses import dataclass
from numbers import Integral

import numpy as np
from jaxtyping import Bool, Float, Int

from hyperframes_jax.core.errors import InputError

MAX_GRID_SIDE = 4096
MAX_HORIZON_S = 60.0
MAX_HORIZON_STEPS = 256
STEP_RANGE_S = (0.01, 1.0)
FORECAST_CELL_RANGE_M = (0.01, 10.0)
MAX_FORECAST_ORIGIN_M = 10_000.0
MAX_FORECAST_VALUES = 2**26
"""The limit on cells times trajectory steps. The default grid and horizon have 624,000."""
PAST_S = 1.0
"""The duration of a mover's past trajectory, and of the model's history."""


@dataclass(frozen=True)
class Grid:
    """Square cells in the base frame, indexed `[x, y]`. `origin_m` is the outer corner of cell `[0, 0]`."""

    origin_m: tuple[float, float] = (-8.0, -20.0)
    cell_m: float = 0.2
    shape: tuple[int, int] = (240, 200)

    def __post_init__(self) -> None:
        if len(self.shape) != 2 or not all(isinstance(side, Integral) for side in self.shape):
            raise InputError(f"a grid's shape must be two integers, not {self.shape}")
        if not 0 < self.cell_m < np.inf or min(self.shape) < 1 or max(self.shape) > MAX_GRID_SIDE:
            raise InputError(
                f"a grid has 1 to {MAX_GRID_SIDE} cells a side, of a size above 0, not {self.shape} of {self.cell_m} m"
            )

    def centres(self) -> Float[np.ndarray, "x y 2"]:
        """Return the x and y of every cell's centre, in metres."""
        return (np.moveaxis(np.indices(self.shape), 0, -1) + 0.5) * self.cell_m + self.origin_m

    def cells_of(self, xy_m: Float[np.ndarray, "*n 2"]) -> tuple[Int[np.ndarray, "*n 2"], Bool[np.ndarray, "*n"]]:
        """Return the cell index of each point, clipped to the grid, and whether the point is inside the grid."""
        cells = np.floor((xy_m - self.origin_m) / self.cell_m).astype(np.int64)
        clipped_cells = np.clip(cells, 0, np.subtract(self.shape, 1))
        return clipped_cells, (cells == clipped_cells).all(-1)

    def evaluate_linear(self, x_slope: float, y_slope: float, constant: float) -> Float[np.ndarray, "x y"]:
        """Evaluate `x_slope * x + y_slope * y + constant` at every cell's centre, in float32."""
        x, y = ((np.arange(self.shape[axis]) + 0.5) * self.cell_m + self.origin_m[axis] for axis in (0, 1))
        return np.add.outer((x_slope * x + constant).astype(np.float32), (y_slope * y).astype(np.float32))

    def coarsen(self, factor: int) -> "Grid":
        """Return the grid with the same origin and cells that are `factor` times as wide."""
        return Grid(self.origin_m, self.cell_m * factor, (self.shape[0] // factor, self.shape[1] // factor))


@dataclass(frozen=True)
class Horizon:
    """The forecast's times: from the present to `length_s`, in steps of `step_s`."""

    length_s: float = 2.0
    step_s: float = 0.25

    def __post_init__(self) -> None:
        min_step_s, max_step_s = STEP_RANGE_S
        if not min_step_s <= self.step_s <= max_step_s:
            raise InputError(f"horizon.step_s must be from {min_step_s:g} to {max_step_s:g}, not {self.step_s}")
        if not 0 <= self.length_s <= min(MAX_HORIZON_S, MAX_HORIZON_STEPS * self.step_s):
            raise InputError(
                f"horizon.length_s must be from 0 to {MAX_HORIZON_S:g}, and at most {MAX_HORIZON_STEPS} steps of "
                f"step_s ({self.step_s}), not {self.length_s}"
            )

    @property
    def present_index(self) -> int:
        """The index of the present in `trajectory_times_s`."""
        return round(PAST_S / self.step_s)

    @property
    def trajectory_times_s(self) -> Float[np.ndarray, " steps"]:
        """The times of the past `PAST_S`, the present and the future."""
        future_step_count = round(self.length_s / self.step_s)
        return np.arange(-self.present_index, future_step_count + 1) / self.present_index * PAST_S

    @property
    def times_s(self) -> Float[np.ndarray, " t"]:
        """The times of the present and the future."""
        return self.trajectory_times_s[self.present_index :]


def check_forecast_size(grid: Grid, horizon: Horizon) -> None:
    """Raise `InputError` unless a model or a teacher can allocate a forecast of `grid` over `horizon`."""
    min_cell_m, max_cell_m = FORECAST_CELL_RANGE_M
    if not min_cell_m <= grid.cell_m <= max_cell_m:
        raise InputError(f"grid.cell_m must be from {min_cell_m:g} to {max_cell_m:g}, not {grid.cell_m}")
    if len(grid.origin_m) != 2 or not all(abs(value) <= MAX_FORECAST_ORIGIN_M for value in grid.origin_m):
        raise InputError(f"grid.origin_m must be x and y within {MAX_FORECAST_ORIGIN_M:g} m, not {grid.origin_m}")
    step_count = len(horizon.trajectory_times_s)
    if math.prod(grid.shape) * step_count > MAX_FORECAST_VALUES:
        raise InputError(
            f"grid.shape {grid.shape} times the horizon's {step_count} steps is over the limit of "
            f"{MAX_FORECAST_VALUES:,} values; use larger cells or a shorter horizon"
        )
