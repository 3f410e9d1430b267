"""The architecture configs of the forecasting networks, and their presets. Imports no JAX."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral

from hyperframes_jax.core.errors import InputError, require_within
from hyperframes_jax.geometry.grid import Grid, Horizon, check_forecast_size

MAX_WIDTH = 4096
MAX_CODES = 2**16
MAX_PARAMETERS = 2**30
MAX_ARRAY_VALUES = 2**30
"""Of one intermediate array of one example: 4 GiB in float32."""

_HEAD_INTEGER_RANGES = {
    "cells_per_query": (1, 64),
    "query_width": (1, MAX_WIDTH),
    "cell_width": (1, MAX_WIDTH),
    "codes": (2, MAX_CODES),
    "top_codes": (1, 256),
    "mover_cells": (1, 2**20),
}
_CAMERA_INTEGER_RANGES = {
    "frames": (1, 64),
    "layers": (1, 64),
    "heads": (1, 64),
    "mlp_width": (1, 4 * MAX_WIDTH),
    "image_width": (1, MAX_WIDTH),
    "value_width": (1, MAX_WIDTH),
    "context_width": (1, 1024),
}


def require_integers(config: object, ranges: Mapping[str, tuple[int, int]]) -> None:
    """Raise `InputError` unless each named field of `config` is an integer within its inclusive range."""
    for name, (minimum, maximum) in ranges.items():
        value = getattr(config, name)
        if not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
            raise InputError(f"{name} must be an integer from {minimum} to {maximum:,}, not {value!r:.40}")


def _require_array_sizes(sizes: Mapping[str, int]) -> None:
    """Raise `InputError` if an array exceeds `MAX_ARRAY_VALUES`. Each key names the factors of its size."""
    for factors, size in sizes.items():
        if size > MAX_ARRAY_VALUES:
            raise InputError(f"{factors} is {size:,} values, over the limit of {MAX_ARRAY_VALUES:,}; lower one of them")


@dataclass(frozen=True)
class HeadConfig:
    """The config of the heads that turn BEV features into a forecast, for any sensor."""

    grid: Grid = field(default_factory=Grid)
    horizon: Horizon = field(default_factory=Horizon)
    cells_per_query: int = 8
    """The side of a BEV query, in cells."""
    query_width: int = 192
    """The channel count of a BEV query."""
    cell_width: int = 32
    """The channel count of the map head at full resolution."""

    tokens: bool = True
    """Whether trajectories are decoded from the codebook. If not, they are regressed, and tokens only label them."""
    codes: int = 4096
    """The size of the codebook."""
    top_codes: int = 4
    """The number of most likely codes that are reported, and averaged into the displacement."""
    top_speed_mps: float = 25.0
    """The speed of the fastest trajectory in the initial codebook."""
    mover_cells: int = 4096
    """The maximum number of cells that get a trajectory in one forecast."""
    smallest_mover_m: float = 1.2
    """Training enlarges a footprint to at least this length and width, because a teacher's position is no better."""

    classes: tuple[str, ...] = ()
    """The class names that fine-tuning added."""

    def __post_init__(self) -> None:
        check_forecast_size(self.grid, self.horizon)
        require_integers(self, _HEAD_INTEGER_RANGES)
        require_within(vars(self), {"top_speed_mps": (0, 1000), "smallest_mover_m": (0, 100)})
        cell_count = math.prod(self.grid.shape)
        upsampling_weight_count = self.query_width * self.cell_width * self.cells_per_query**2
        _require_array_sizes(
            {
                "mover_cells x codes": min(self.mover_cells, cell_count) * self.codes,
                "grid.shape x cell_width": cell_count * self.cell_width,
                "grid.shape x top_codes": cell_count * self.top_codes,
                "query_width x cell_width x cells_per_query squared": upsampling_weight_count,
            }
        )
        if any(side % self.cells_per_query for side in self.grid.shape):
            raise InputError(f"grid.shape {self.grid.shape} must divide by cells_per_query ({self.cells_per_query})")
        if self.codes % 2 or not 1 <= self.top_codes <= self.codes:
            raise InputError(f"codes ({self.codes}) must be even, and at least top_codes ({self.top_codes})")

    @property
    def query_grid(self) -> Grid:
        """The grid that has one cell for each BEV query."""
        return self.grid.coarsen(self.cells_per_query)


@dataclass(frozen=True)
class ModelConfig(HeadConfig):
    """The architecture of the camera model. The defaults are the `base` preset."""

    frames: int = 8
    """The number of frames of the last second that the queries read."""
    odometry: bool = True
    """Whether the network reads odometry. If not, it assumes that the robot is stationary."""

    image_width: int = 192
    """The channel count of the image branch."""
    image_dilations: tuple[int, ...] = (1, 2, 4, 1, 2, 1)
    """The dilation of each residual block of the image branch."""
    fine_scale: bool = True
    """Whether the image branch also reads the pixels, which resolve objects smaller than a patch."""
    context_width: int = 12
    """The number of learned channels that are lifted from each image sample onto the grid."""
    feature_dropout: float = 0.15
    """The fraction of encoder channels that are dropped in training."""
    obstacle_heights_m: tuple[float, float] = (0.4, 2.0)
    """Structure between these heights is lifted as an obstacle."""

    mlp_width: int = 1024
    """The hidden width of each decoder layer's MLP."""
    layers: int = 6
    """The number of decoder layers."""
    deformable: bool = True
    """Whether attention is deformable. If not, each query reads the mean of the values at its reference points."""
    heads: int = 4
    """The number of attention heads."""
    value_width: int = 128
    """The channel count of each frame's attention values, over all heads."""
    reference_heights_m: tuple[float, ...] = (0.0, 0.7, 1.5)
    """Each head samples each frame once at each of these heights above a query."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integers(self, _CAMERA_INTEGER_RANGES)
        require_within(vars(self), {"feature_dropout": (0, 0.99)})
        if self.value_width % self.heads:
            raise InputError(f"value_width ({self.value_width}) must divide by heads ({self.heads})")
        if len(self.image_dilations) > 64 or not all(dilation in range(1, 257) for dilation in self.image_dilations):
            raise InputError("image_dilations must be at most 64 integers, each from 1 to 256")
        if not 1 <= len(self.reference_heights_m) <= 64 or not all(map(math.isfinite, self.reference_heights_m)):
            raise InputError("reference_heights_m must be 1 to 64 finite numbers")
        self._check_memory_limits()

    def _check_memory_limits(self) -> None:
        query_count = math.prod(self.query_grid.shape)
        sample_count = query_count * self.frames * len(self.reference_heights_m)
        _require_array_sizes(
            {
                "the query count x mlp_width": query_count * self.mlp_width,
                "the query count x frames x reference_heights_m x value_width": sample_count * self.value_width,
            }
        )
        decoder_parameter_count = self.layers * self.query_width * 2 * (self.mlp_width + self.value_width)
        image_parameter_count = len(self.image_dilations) * 3 * 3 * self.image_width**2
        parameter_count = decoder_parameter_count + image_parameter_count
        if parameter_count > MAX_PARAMETERS:
            raise InputError(
                f"layers, query_width, mlp_width, image_width and image_dilations give about "
                f"{parameter_count:,} parameters, over the limit of {MAX_PARAMETERS:,}"
            )


PRESETS = {
    "base": ModelConfig(),
    "lite": ModelConfig(
        grid=Grid(cell_m=0.4, shape=(120, 100)),
        image_width=96,
        image_dilations=(1, 2, 4, 1),
        context_width=4,
        cells_per_query=4,
        query_width=64,
        mlp_width=128,
        layers=2,
        heads=1,
        value_width=16,
        reference_heights_m=(0.6,),
        cell_width=16,
        codes=1024,
        mover_cells=1024,
    ),
}
