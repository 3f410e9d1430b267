"""One sweep of a LiDAR, and the array in which a clip stores it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Float

from hyperframes_jax.core.errors import InputError

MAX_SCAN_POINTS = 10_000_000


@dataclass(frozen=True)
class Scan:
    """The points of one LiDAR sweep, with their times."""

    points: Float[np.ndarray, "points 4"]
    """x, y, z in the LiDAR's frame, and intensity."""
    timestamp_ns: int
    offsets_s: Float[np.ndarray, " points"] | None = None
    """Each point's time minus `timestamp_ns`; None if the recording has no per-point times."""
    deskewed: bool = False
    """Whether the points are already in the frame that the LiDAR had at `timestamp_ns`."""

    @classmethod
    def from_rows(cls, rows: Float[np.ndarray, "points columns"], timestamp_ns: int, deskewed: bool = False) -> "Scan":
        """Copy the `rows` whose position and time are finite. An optional fifth column holds `offsets_s`."""
        rows = np.array(rows, np.float32)
        is_finite = np.isfinite(rows)
        if not is_finite.all():
            rows = rows[is_finite[:, :3].all(-1) & is_finite[:, 4:].all(-1)]
        offsets_s = rows[:, 4].copy() if rows.shape[1] > 4 and len(rows) else None
        return cls(np.ascontiguousarray(rows[:, :4]), timestamp_ns, offsets_s, deskewed)

    def to_rows(self) -> Float[np.ndarray, "points columns"]:
        """Return `points`, with `offsets_s` as a fifth column if the scan has it."""
        return self.points if self.offsets_s is None else np.column_stack([self.points, self.offsets_s])


def check_scan(rows: np.ndarray, source: str | Path) -> None:
    """Raise an `InputError` that names `source` unless `rows` has the dtype and shape of a stored scan."""
    if rows.ndim != 2 or rows.shape[1] not in (4, 5) or rows.dtype.kind != "f" or len(rows) > MAX_SCAN_POINTS:
        raise InputError(
            f"{source}: a scan is up to {MAX_SCAN_POINTS:,} rows of 4 floats, or of 5 with each point's time, not "
            f"{rows.dtype} {rows.shape}"
        )


def check_point_count(point_count: int) -> None:
    """Raise `ValueError` if `point_count` exceeds `MAX_SCAN_POINTS`."""
    if point_count > MAX_SCAN_POINTS:
        raise ValueError(f"the cloud has {point_count:,} points, more than the limit of {MAX_SCAN_POINTS:,}")
