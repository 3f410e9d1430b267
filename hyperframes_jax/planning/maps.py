"""Export a cost map as a ROS `OccupancyGrid`, a Nav2 map or an npz file. This module needs only NumPy."""

import itertools
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Float, Int8

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.storage import read_npz, stage_new_directory, stage_new_file
from hyperframes_jax.geometry.grid import Grid
from hyperframes_jax.planning.costs import BLOCKED_THRESHOLD, CostMap, Reason
from hyperframes_jax.planning.inputs import check_pose, require_vertical_z

FORMAT_VERSION = 1
LETHAL_COST = 100
"""The value of a blocked cell in an `OccupancyGrid`."""
NAV2_BLOCKED_PIXEL = 0
NAV2_FREE_PIXEL = 254


@dataclass(frozen=True, eq=False)
class OccupancyGrid:
    """The fields of `nav_msgs/OccupancyGrid`. Cell `(x, y)` is `data[y * width + x]`."""

    timestamp_ns: int
    resolution: float
    width: int
    height: int
    position: tuple[float, float, float]
    """The position of the outer corner of cell `(0, 0)`."""
    orientation: tuple[float, float, float, float]
    """A quaternion: x, y, z, w."""
    data: Int8[np.ndarray, " cells"]
    """100 in blocked cells, because ROS planners treat lower values as free. Elsewhere the cost, from 0 to 49."""


def occupancy_grid(costs: CostMap, time_s: float = 0.0, frame: str = "world") -> OccupancyGrid:
    """Return the costs at `time_s` after the map's timestamp, in the `world` or `base` frame.

    In the `base` frame the cells are the map's own. In the `world` frame they are resampled along its x and y axes,
    because Nav2 ignores a grid's orientation. A map whose pose is not finite stays in the base frame. A world whose
    z axis is not vertical is refused.
    """
    if frame not in ("world", "base"):
        raise InputError(f"frame must be world or base, not {frame!r}")
    layer = costs.at(time_s)
    position = (*costs.grid.origin_m, 0.0)
    if frame == "world" and np.isfinite(costs.world_from_base).all():
        require_vertical_z(costs.world_from_base, "a map in the world frame", 'pass frame="base"')
        layer, origin_m = _resample_to_world_axes(layer, costs)
        position = (*origin_m, float(costs.world_from_base[2, 3]))
    return OccupancyGrid(
        timestamp_ns=costs.timestamp_ns,
        resolution=costs.grid.cell_m,
        width=layer.shape[0],
        height=layer.shape[1],
        position=position,
        orientation=(0.0, 0.0, 0.0, 1.0),
        data=np.where(layer < BLOCKED_THRESHOLD, layer * 100, LETHAL_COST).astype(np.int8).T.ravel(),
    )


def _resample_to_world_axes(
    layer: Float[np.ndarray, "x y"], costs: CostMap
) -> tuple[Float[np.ndarray, "world_x world_y"], tuple[float, float]]:
    """Return `layer` on a grid that is aligned with the world's x and y axes, and that grid's origin in metres.

    Each new cell takes the maximum of four or nine samples, so that no blocked cell is lost.
    """
    grid = costs.grid
    world_from_grid = costs.world_from_base[:2, :2]
    corners = world_from_grid @ (np.array([[0, 1, 0, 1], [0, 0, 1, 1]]) * np.array(grid.shape)[:, None])
    min_corner = corners.min(1)
    width, height = (math.ceil(extent - 1e-6) for extent in np.ptp(corners, axis=1))
    # A tilt foreshortens cells. Samples must be at most 1 / sqrt(2) of the shortened side apart to hit each cell.
    sample_count = math.ceil(math.sqrt(2) / abs(costs.world_from_base[2, 2]))
    sample_offsets = (np.arange(sample_count) + 0.5) / sample_count

    padded_layer = np.pad(layer, 1, constant_values=1)
    resampled = np.zeros((width, height), np.float32)
    (i_per_x, i_per_y), (j_per_x, j_per_y) = np.linalg.inv(world_from_grid).tolist()
    for offset_x, offset_y in itertools.product(sample_offsets, repeat=2):
        x = np.arange(width, dtype=np.float32) + float(min_corner[0] + offset_x)
        y = np.arange(height, dtype=np.float32) + float(min_corner[1] + offset_y)
        i = np.add.outer(i_per_x * x + 1, i_per_y * y).clip(0, grid.shape[0] + 1).astype(np.int32)
        j = np.add.outer(j_per_x * x + 1, j_per_y * y).clip(0, grid.shape[1] + 1).astype(np.int32)
        np.maximum(resampled, padded_layer.take(i * padded_layer.shape[1] + j), out=resampled)
    origin_m = world_from_grid @ grid.origin_m + costs.world_from_base[:2, 3] + min_corner * grid.cell_m
    return resampled, (float(origin_m[0]), float(origin_m[1]))


def write_nav2_map(costs: CostMap, out: str | Path, time_s: float = 0.0, frame: str = "world") -> Path:
    """Write `map.yaml` and `map.pgm` (black where blocked) into the new directory `out`. Returns the YAML's path."""
    grid = occupancy_grid(costs, time_s, frame)
    pixels = np.where(grid.data == LETHAL_COST, NAV2_BLOCKED_PIXEL, NAV2_FREE_PIXEL).astype(np.uint8)
    pixels = pixels.reshape(grid.height, grid.width)[::-1]
    with stage_new_directory(out) as directory:
        (directory / "map.pgm").write_bytes(f"P5\n{grid.width} {grid.height}\n255\n".encode() + pixels.tobytes())
        (directory / "map.yaml").write_text(
            f"image: map.pgm\nmode: trinary\nresolution: {grid.resolution:.9f}\n"
            f"origin: [{grid.position[0]:.6f}, {grid.position[1]:.6f}, 0.0]\n"
            "negate: 0\noccupied_thresh: 0.65\nfree_thresh: 0.196\n"
        )
    return Path(out) / "map.yaml"


def save_costs(costs: CostMap, path: str | Path) -> None:
    """Write every layer of `costs` to a new npz file."""
    with stage_new_file(path) as staging_path, staging_path.open("wb") as file:
        np.savez_compressed(
            file,
            format_version=FORMAT_VERSION,
            cost=costs.cost,
            times_s=costs.times_s,
            world_from_base=costs.world_from_base,
            timestamp_ns=costs.timestamp_ns,
            radius_m=costs.radius_m,
            starting=costs.starting,
            origin_m=costs.grid.origin_m,
            cell_m=costs.grid.cell_m,
            fault=str(costs.fault or ""),
        )


def load_costs(path: str | Path) -> CostMap:
    """Read a cost map that `save_costs` wrote."""
    try:
        arrays = read_npz(path)
        version = int(arrays["format_version"])
        if version <= FORMAT_VERSION:
            return _to_cost_map(arrays)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: not a readable cost map file ({error})") from error
    raise InputError(f"{path}: has format version {version}; upgrade hyperframes-jax to read it")


def _to_cost_map(arrays: dict[str, np.ndarray]) -> CostMap:
    cost = arrays["cost"]
    origin_x, origin_y = arrays["origin_m"].tolist()
    fault = str(arrays["fault"])
    if cost.ndim != 3 or arrays["times_s"].shape != cost.shape[:1]:
        raise ValueError(f"cost has shape {cost.shape}, and times_s has shape {arrays['times_s'].shape}")
    return CostMap(
        cost=cost,
        grid=Grid((origin_x, origin_y), float(arrays["cell_m"]), cost.shape[1:]),
        times_s=arrays["times_s"],
        world_from_base=check_pose(arrays["world_from_base"], "world_from_base"),
        timestamp_ns=int(arrays["timestamp_ns"]),
        radius_m=float(arrays["radius_m"]),
        fault=Reason(fault) if fault else None,
        starting=bool(arrays["starting"]),
    )
