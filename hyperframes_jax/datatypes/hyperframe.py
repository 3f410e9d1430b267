"""The map and forecast of one instant, and its npz file."""

from dataclasses import dataclass, fields
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.storage import read_npz, stage_file
from hyperframes_jax.geometry.grid import Grid

FORMAT_VERSION = 1
PROBABILITY_THRESHOLD = 0.5
"""Metrics and plots treat a probability of at least this as true."""
HORIZON_TOLERANCE_S = 1e-3
HEAD_KEY_PREFIX = "head_"
"""In a file, the output of a custom head has its name with this prefix."""


class Status(IntEnum):
    """Whether a forecast has too little history (`WARMING_UP`), is valid (`READY`), or has faulty input (`STALE`)."""

    WARMING_UP = 0
    READY = 1
    STALE = 2


@dataclass(frozen=True, eq=False)
class Hyperframe:
    """A static map and an occupancy forecast, in the base frame at `timestamp_ns`. Maps are indexed `[x, y]`."""

    origin_m: Float[np.ndarray, "2"]
    cell_m: float
    timestamp_ns: int
    world_from_base: Float[np.ndarray, "4 4"]
    base_from_camera: Float[np.ndarray, "cameras 4 4"]
    horizons_s: Float[np.ndarray, " t"]
    obstacle: Float[np.ndarray, "x y"]
    """The probability that a static object occupies the cell."""
    drivable: Float[np.ndarray, "x y"]
    """The probability that the cell is free ground."""
    known: Float[np.ndarray, "x y"]
    """The probability that the cell has been observed."""
    height_m: Float[np.ndarray, "x y"]
    """The height of the terrain."""
    occupancy: Float[np.ndarray, "t x y"]
    """The probability that a mover covers the cell at each horizon."""
    displacement_m: Float[np.ndarray, "t x y 2"]
    """The future position of the cell's present occupant at each horizon, relative to the cell."""
    past_displacement_m: Float[np.ndarray, "x y 2"]
    """Its position one second ago, relative to the cell."""
    status: Status
    token: Int[np.ndarray, "x y"] | None = None
    """The index of the most likely trajectory in the codebook; -1 where nothing moves. None from a teacher."""
    top_tokens: Int[np.ndarray, "x y k"] | None = None
    """The `k` most likely tokens."""
    top_probabilities: Float[np.ndarray, "x y k"] | None = None
    """The probabilities of `top_tokens`."""
    classes: Shaped[np.ndarray, " classes"] | None = None
    """The class names of a fine-tuned model, as NumPy strings."""
    semantics: Float[np.ndarray, "x y classes"] | None = None
    """The probability that an object of each class, moving or static, covers the cell now."""
    heads: dict[str, np.ndarray] | None = None
    """The output of each `CustomHead` that `Forecaster.load` received, by name."""
    bev_features: Float[np.ndarray, "i j width"] | None = None
    """The features that the heads read, on `bev_grid`, if `Forecaster.load` received `bev_features=True`."""

    @property
    def grid(self) -> Grid:
        """The grid of the maps."""
        x, y = self.origin_m.tolist()
        row_count, column_count = self.obstacle.shape
        return Grid((x, y), self.cell_m, (row_count, column_count))

    @property
    def bev_grid(self) -> Grid | None:
        """The grid of `bev_features`, if there are any. It has the extent of `grid`, and larger cells."""
        return None if self.bev_features is None else self.grid.coarsen(len(self.obstacle) // len(self.bev_features))

    def save(self, path: str | Path) -> None:
        """Write `path` atomically, replacing an existing file. `.npz` is appended if it is missing."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        head_outputs = values.pop("heads") or {}
        values |= {HEAD_KEY_PREFIX + name: output for name, output in head_outputs.items()}
        arrays = {name: value for name, value in values.items() if value is not None}
        with stage_file(str(path).removesuffix(".npz") + ".npz") as staging_path, staging_path.open("wb") as file:
            np.savez_compressed(file, format_version=FORMAT_VERSION, **arrays)

    @classmethod
    def load(cls, path: str | Path) -> "Hyperframe":
        """Read a file that `save` wrote."""
        try:
            arrays: dict[str, Any] = {
                name: array if array.ndim else array.item() for name, array in read_npz(path).items()
            }
            version = arrays.pop("format_version")
            if version <= FORMAT_VERSION:
                head_keys = [key for key in arrays if key.startswith(HEAD_KEY_PREFIX)]
                heads = {key.removeprefix(HEAD_KEY_PREFIX): np.asarray(arrays.pop(key)) for key in head_keys}
                return cls(status=Status(arrays.pop("status")), heads=heads or None, **arrays)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path}: not a readable hyperframe file ({error})") from error
        raise InputError(f"{path}: has format version {version}; upgrade hyperframes-jax to read it")


def get_frame_path(directory: str | Path, index: int) -> Path:
    """Return the path at which `predict` and `teach` write the hyperframe of frame `index`."""
    return Path(directory) / "frames" / f"{index:06d}.npz"


def find_horizon_index(hyperframe: Hyperframe, horizon_s: float) -> int:
    """Find `horizon_s` in `hyperframe.horizons_s`. Raises `InputError` if it is absent."""
    indices = np.flatnonzero(np.abs(hyperframe.horizons_s - horizon_s) < HORIZON_TOLERANCE_S)
    if not len(indices):
        raise InputError(f"the hyperframe at {hyperframe.timestamp_ns} ns has no horizon at {horizon_s} s")
    return int(indices[0])


def compute_mover_mask(hyperframe: Hyperframe, horizon_s: float = 0) -> Bool[np.ndarray, "x y"]:
    """Return the cells whose occupancy at `horizon_s` is at least `PROBABILITY_THRESHOLD`."""
    return hyperframe.occupancy[find_horizon_index(hyperframe, horizon_s)] >= PROBABILITY_THRESHOLD
