"""The pillar network's architecture config. Imports no JAX."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, get_args

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.geometry.grid import MAX_GRID_SIDE, Grid

if TYPE_CHECKING:
    from flax import nnx

    from hyperframes_jax.models.pillars.network import PillarNetwork

FusionMode = Literal["concatenation", "sum", "attention", "window"]
Extent = tuple[float, float, float, float]
"""The minimum and maximum x, then the minimum and maximum y."""

KITTI_EXTENT_M = (0.0, 72.0, -40.0, 40.0)
FAR_EXTENT_M = (0.0, 256.0, -40.0, 40.0)
MIN_SCORE = 0.3
"""The score threshold of a class for which a model stores none."""
MAX_FEATURE_VALUES = 2048**2 * 32 * 8
"""Bounds an extent's memory: pillars x `widths[0]` x (`frames` + 3). The default model may cover 512 by 512 m."""

STRIDE = 2
"""The side, in pillars, of a cell, on which features are fused and centres are detected."""
GRID_SIDE_MULTIPLE = 8
"""The sides of a grid, in pillars, are multiples of this."""
GROUP_NORM_SIZE = 16
"""The number of channels in each group of `GroupNorm`."""
VOXEL_LEVEL_COUNT = 8
"""The number of voxels in a cell. Each stores one return for the refinement head."""
MAX_FRAMES = 16


def get_voxel_shape(shape: tuple[int, int]) -> tuple[int, int, int]:
    """Return the shape of one scan's packed voxels, on a grid of `shape` pillars."""
    return shape[0] // STRIDE, shape[1] // STRIDE, VOXEL_LEVEL_COUNT


@dataclass(frozen=True)
class PillarConfig:
    """The architecture and the classes of a pillar detector."""

    classes: tuple[str, ...] = ("car", "van", "truck", "bus", "tram", "pedestrian", "cyclist", "cone")
    """Matched to labels case-insensitively. Labels of other classes are neither objects nor background."""
    pillar_m: float = 0.25
    """The side of a fine pillar. A coarse pillar is four times as wide."""
    widths: tuple[int, int, int] = (32, 64, 96)
    """The channel counts at strides of 2, 4 and 8 pillars."""
    blocks: tuple[int, int] = (2, 2)
    """The numbers of residual blocks at strides of 4 and 8 pillars. The upsampling path has one at each scale."""
    frames: int = 5
    """The number of fused scans, the present one included."""
    period_s: float = 0.1
    """The interval between those scans."""
    fusion: FusionMode = "concatenation"
    """How past features are combined with the present ones. `window` concatenates the past points instead."""
    window_points: int = 8192
    """The number of points that `window` fusion keeps of each past scan. It keeps the farthest."""
    min_scores: dict[str, float] = field(default_factory=dict, compare=False, repr=False)
    """Each class's default score threshold, which training calibrates. It is no part of the architecture."""
    model_type: Literal["pillars"] = field(default="pillars", kw_only=True, repr=False)
    """Identifies the network in `config.json`."""

    def __post_init__(self) -> None:
        for name in ("classes", "widths", "blocks"):
            object.__setattr__(self, name, tuple(getattr(self, name)))
        widths = self.widths
        blocks = self.blocks
        distinct_class_count = len({name.lower() for name in self.classes})
        for is_valid, requirement in (
            (all(self.classes) and 0 < distinct_class_count == len(self.classes), "classes are distinct names"),
            (0.01 <= self.pillar_m <= 2, "pillar_m is from 0.01 to 2"),
            (len(widths) == 3 and 0 < min(widths) <= max(widths) <= 1024, "widths are three numbers up to 1024"),
            (not any(width % GROUP_NORM_SIZE for width in widths), f"widths are multiples of {GROUP_NORM_SIZE}"),
            (len(blocks) == 2 and 0 <= min(blocks) <= max(blocks) <= 16, "blocks are two numbers from 0 to 16"),
            (1 <= self.frames <= MAX_FRAMES, f"frames is from 1 to {MAX_FRAMES}"),
            (0.01 <= self.period_s <= 10, "period_s is from 0.01 to 10"),
            (self.fusion in get_args(FusionMode), f"fusion is one of {', '.join(get_args(FusionMode))}"),
            (1 <= self.window_points <= 1_000_000, "window_points is from 1 to 1,000,000"),
            (all(0 < score <= 1 for score in self.min_scores.values()), "min_scores are above 0 and at most 1"),
        ):
            if not is_valid:
                raise InputError(f"{requirement}: {self}")

    @property
    def cell_m(self) -> float:
        """The side of a cell of the output features."""
        return STRIDE * self.pillar_m

    @property
    def class_min_scores(self) -> tuple[float, ...]:
        """The default score thresholds, in the order of `classes`."""
        return tuple(self.min_scores.get(name, MIN_SCORE) for name in self.classes)

    @property
    def max_pillar_count(self) -> int:
        """The size of the largest grid that fits the memory limit."""
        return MAX_FEATURE_VALUES // (self.widths[0] * (self.frames + 3))

    def get_memory_shape(self, shape: tuple[int, int]) -> tuple[int, ...]:
        """Return the shape of what is cached of each scan, on a grid of `shape` pillars."""
        if self.fusion == "window":
            return self.window_points, 4
        return shape[0] // STRIDE, shape[1] // STRIDE, self.widths[0]

    def grid(self, extent_m: Extent) -> Grid:
        """Return the grid of pillars that covers `extent_m`: the minimum and maximum x, then y."""
        min_x, max_x, min_y, max_y = extent_m
        sides = [(max_x - min_x) / self.pillar_m, (max_y - min_y) / self.pillar_m]
        if not all(0 < side <= MAX_GRID_SIDE for side in sides):
            raise InputError(
                f"an extent is the lowest and highest x, then y, up to {MAX_GRID_SIDE * self.pillar_m:g} m apart, "
                f"not {' '.join(map(str, extent_m))}"
            )
        row_count, column_count = (
            GRID_SIDE_MULTIPLE * max(math.ceil(side / GRID_SIDE_MULTIPLE - 1e-6), 1) for side in sides
        )
        if row_count * column_count > self.max_pillar_count:
            max_side_m = math.isqrt(self.max_pillar_count) // GRID_SIDE_MULTIPLE * GRID_SIDE_MULTIPLE * self.pillar_m
            raise InputError(
                f"an extent of {max_x - min_x:g} by {max_y - min_y:g} m is over this model's memory limit, the area of "
                f"{max_side_m:g} by {max_side_m:g} m; use a smaller extent"
            )
        return Grid((min_x, min_y), self.pillar_m, (row_count, column_count))

    def build_network(self, rngs: "nnx.Rngs") -> "PillarNetwork":
        """Construct the network with random weights."""
        from hyperframes_jax.models.pillars.network import PillarNetwork

        return PillarNetwork(self, rngs)
