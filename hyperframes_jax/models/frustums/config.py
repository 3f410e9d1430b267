"""The frustum network's architecture and object classes. Imports no JAX."""

from dataclasses import dataclass

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.lidar.frustum_grids import SIDE_CELLS

MIN_WIDTH = 4
MAX_FIELD_VALUE = 4096


@dataclass(frozen=True)
class FrustumConfig:
    """The architecture of the frustum network. A "frame" is one depth layer of the frustum grid, read as an image."""

    cells: int = 384
    """The maximum number of occupied cells that are read. A fuller grid is downsampled evenly."""
    frame_side: int = 8
    """The side to which the convolutions' frames are pooled, from 64."""
    frame_width: int = 32
    """The channel count of those frames."""
    blocks: int = 2
    """The number of convolutional blocks on the frames."""
    cell_width: int = 128
    """The channel count of each cell in the box regressors."""
    box_width: int = 192
    """The channel count of each box in the box regressors."""
    refinements: int = 2
    """The number of refinement iterations after the first box estimate."""
    finder_width: int = 64
    """The channel count of the 2D proposal head."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            minimum = MIN_WIDTH if "width" in name else 1
            if not isinstance(value, int) or not minimum <= value <= MAX_FIELD_VALUE:
                raise InputError(f"{name} must be an integer from {minimum} to {MAX_FIELD_VALUE}, not {value!r}")
        if SIDE_CELLS % (2 * self.frame_side):
            raise InputError(f"frame_side must be 1, 2, 4, 8, 16 or 32, not {self.frame_side}")


@dataclass(frozen=True)
class ObjectClass:
    """A class name and its size prior."""

    name: str
    size_m: tuple[float, ...]
    """The mean length, width and height."""
