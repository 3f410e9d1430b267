"""The LiDAR forecasting network: the pillar backbone and scan-matching features under the forecasting heads."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.geometry.grid import Grid
from hyperframes_jax.lidar.motion_features import FEATURE_COUNT, FREE, HIT, IN_VIEW, MOVING, TERRAIN, LidarObservation
from hyperframes_jax.models.config import HeadConfig
from hyperframes_jax.models.forecasting import BevFeatures, ForecastHeads, MoverMemory, MoverState
from hyperframes_jax.models.geometric_features import apply_symlog
from hyperframes_jax.models.heads import HEIGHT_UNIT_M, MapLogits
from hyperframes_jax.models.layers import ConvBlock, normalise_rms, space_to_depth
from hyperframes_jax.models.lifting import LiftedFeatures
from hyperframes_jax.models.ops import Linear
from hyperframes_jax.models.pillars.backbone import PastScan, PillarBackbone
from hyperframes_jax.models.pillars.config import GRID_SIDE_MULTIPLE, STRIDE, PillarConfig

SCAN_PERIOD_S = 0.2
BLOCK_DILATIONS = (1, 2, 4, 1)
VELOCITY_MASS_GAIN = 4
"""The velocity features fade to zero where the mover mass times this is under 1."""
CELL_EMBEDDING_GAIN = 3
_INITIAL_MAP_WEIGHTS = {
    IN_VIEW: (0, -0.5, -0.5, 0, 0),
    FREE: (0, 1.5, 1.5, 0, 0),
    HIT: (1.5, -0.5, 1.5, 0, 0),
    TERRAIN: (0, 0, 0, 1 / HEIGHT_UNIT_M, 0),
    MOVING: (-1.5, 0, 0, 0, 2),
}
"""The initial weights from a channel of the cell features to the fields of `MapLogits`."""


@dataclass(frozen=True)
class LidarForecastConfig(HeadConfig):
    """The architecture of the LiDAR forecaster. A fine pillar is one cell of the grid."""

    grid: Grid = field(default_factory=lambda: Grid((-30.4, -32.0), 0.4, (176, 160)))
    cells_per_query: int = STRIDE
    query_width: int = 32
    cell_width: int = 16
    codes: int = 1024
    mover_cells: int = 1536
    coarse_widths: tuple[int, int] = (48, 64)
    """The backbone's channel counts at strides of 4 and 8 cells."""
    frames: int = 3
    """The number of scans, 0.2 s apart, whose pillar features are fused."""
    points: int = 8192
    """The maximum number of points of a downsampled scan that the pillars read."""
    model_type: Literal["lidar_forecaster"] = field(default="lidar_forecaster", kw_only=True, repr=False)
    """Identifies the network in `config.json`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "coarse_widths", self.pillars.widths[1:])
        has_valid_sides = not any(side % GRID_SIDE_MULTIPLE for side in self.grid.shape)
        for is_valid, requirement in (
            (self.cells_per_query == STRIDE, f"cells_per_query is {STRIDE}"),
            (has_valid_sides, f"the grid's sides are multiples of {GRID_SIDE_MULTIPLE}"),
            (1 <= self.points <= 1_000_000, "points is from 1 to 1,000,000"),
            (not self.classes, "there are no classes"),
        ):
            if not is_valid:
                raise InputError(f"in a LiDAR forecaster, {requirement}")

    @property
    def pillars(self) -> PillarConfig:
        """The config of the backbone."""
        widths = (self.query_width, *self.coarse_widths)
        return PillarConfig(pillar_m=self.grid.cell_m, widths=widths, frames=self.frames, period_s=SCAN_PERIOD_S)

    def build_network(self, rngs: nnx.Rngs) -> "LidarNetwork":
        """Construct the network with random weights."""
        return LidarNetwork(self, rngs)


class LidarInputs(NamedTuple):
    """A batch of `LidarObservation`s, on grids of one shape."""

    points: Float[Any, "batch points 4"]
    origin_m: Float[Any, "batch 2"]
    cells: Float[Any, "batch x y channels"]
    velocity_mps: Float[Any, "batch x y 2"]
    mover_mass: Float[Any, "batch x y"]

    @classmethod
    def from_observation(
        cls, observation: LidarObservation, origin_m: tuple[float, float], max_points: int
    ) -> "LidarInputs":
        """Make a batch of one, whose points are padded or truncated to `max_points`."""
        arrays = (pad_points(observation.points, max_points), origin_m, *observation[1:])
        return cls(*(np.asarray(array, np.float32)[None] for array in arrays))


def pad_points(points: Float[np.ndarray, "n 3"], max_points: int) -> Float[np.ndarray, "max_points 4"]:
    """Pad with NaN, or truncate, to `max_points` rows. The intensity is NaN too, as it differs between sensors."""
    padded = np.full((max_points, 4), np.nan, np.float32)
    padded[: len(points), :3] = points[:max_points]
    return padded


class LidarNetwork(ForecastHeads):
    """Combines pillar features, which describe shapes, with scan-matching features, which describe motion."""

    config: LidarForecastConfig

    def __init__(self, config: LidarForecastConfig, rngs: nnx.Rngs) -> None:
        initial_map_kernel = np.zeros((FEATURE_COUNT, len(MapLogits._fields)), np.float32)
        initial_map_kernel[list(_INITIAL_MAP_WEIGHTS)] = list(_INITIAL_MAP_WEIGHTS.values())
        super().__init__(config, initial_map_kernel, IN_VIEW, rngs)
        self.backbone = PillarBackbone(config.pillars, rngs)
        self.embed = Linear((FEATURE_COUNT + 2) * config.cells_per_query**2, config.query_width, rngs=rngs)
        self.blocks = nnx.Sequential(*(ConvBlock(config.query_width, rngs, dilation) for dilation in BLOCK_DILATIONS))

    def __call__(self, inputs: LidarInputs, past: Sequence[PastScan]) -> tuple[BevFeatures, Array]:
        """Return a batch of BEV features, and the pillar features that later scans need as their `past`."""
        points, origin_m, cells, velocity_mps, mover_mass = map(jnp.asarray, inputs)
        pillar_features, scan_memory = self.backbone(points, origin_m, (cells.shape[1], cells.shape[2]), past)
        motion = apply_symlog(velocity_mps, scale=1.0) * jnp.minimum(VELOCITY_MASS_GAIN * mover_mass, 1)[..., None]
        cell_embedding = self.embed(space_to_depth(jnp.concatenate([cells, motion], -1), self.config.cells_per_query))
        queries = normalise_rms(self.blocks(pillar_features + CELL_EMBEDDING_GAIN * cell_embedding))
        lifted = LiftedFeatures(cells, velocity_mps, mover_mass, pillar_features)
        return BevFeatures(lifted, queries, jax.vmap(self.map_head)(queries, lifted)), scan_memory

    def compute_forecast(
        self, inputs: LidarInputs, past: Sequence[PastScan], memory: MoverMemory
    ) -> tuple[dict[str, Array], MoverState, Array]:
        """Return the results of `decode_forecast` for a batch of one, and then the scan's pillar features."""
        batch_features, scan_memory = self(inputs, past)
        features = jax.tree.map(lambda leaf: leaf[0], batch_features)
        arrays, mover_state = self.decode_forecast(features, memory, jnp.ones(self.config.grid.shape, bool))
        return arrays, mover_state, scan_memory
