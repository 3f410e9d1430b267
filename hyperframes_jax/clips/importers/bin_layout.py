"""Read headerless .bin scans, with a record layout that the user specifies or that is detected from the values.

At a wrong stride each column cycles through the true columns. Consecutive points then lie in unrelated directions,
and a column's distribution depends on the row index modulo the cycle's length. At the true stride, at most one of these
holds: the first for a shuffled cloud, and the second for interleaved beams.
"""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float, Int

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.datatypes.scan import MAX_SCAN_POINTS, check_point_count

COLUMN_COUNTS = (4, 5, 3, *range(6, 17))
"""The candidate numbers of floats per point, in order of preference. Each precedes its multiples."""
MAX_BIN_BYTES = 2**30
SAMPLE_ROW_COUNT = 3000
MIN_ROW_COUNT = 32
"""The statistical tests need at least this many rows."""
MAX_COORDINATE_M = 1e8
MIN_COORDINATE_M = 1e-20
MAX_IMPLAUSIBLE_FRACTION = 0.05
MIN_FLOAT64_EVIDENCE_FRACTION = 0.01
"""Of the low words of float64 values, at least this fraction is implausible as float32 values."""
MAX_SCANLINE_STEP_RAD = np.radians(2)
MAX_BEAM_STEP_RAD = np.radians(25)
"""The largest angle between consecutive points of a LiDAR that interleaves its upper and lower beams."""
STEP_COSINE_QUANTILE = 0.25
"""Points are in scan order if at most this fraction of their steps exceeds the largest angle."""
MIN_NEGATIVE_FRACTION = 0.1
"""A column is signed if it is negative in more than this fraction of consecutive pairs of points."""
QUANTILE_COUNT = 16
MAX_CDF_DISTANCE = 0.15
CDF_NOISE_FACTOR = 2.0
"""Divided by the square root of a group's size, this bounds the sampling noise in the distance between two CDFs."""
MAX_RING = 255
NUSCENES_MAX_INTENSITY = 255
RING_RECORD_BYTES = 20
"""The size of nuScenes' record: x, y, z, intensity and ring as float32."""
_LAYOUT_HINT = "state its layout, as in `import scans --bin-fields x y z intensity ring:uint16 time:float64`"


def parse_bin_fields(bin_fields: Sequence[str]) -> np.dtype:
    """Parse `NAME[:TYPE]` entries into a packed record type. `TYPE` is NumPy's, and `_` names an unused field."""
    fields = []
    for index, entry in enumerate(" ".join(bin_fields).replace(",", " ").split()):
        name, _, type_name = entry.partition(":")
        try:
            dtype = np.dtype(type_name or "<f4")
        except (TypeError, ValueError, SyntaxError):
            dtype = None
        if dtype is None or dtype.kind not in "fiu":
            raise InputError(f"--bin-fields: {type_name!r} is not a numeric type such as float32, float64 or uint16")
        fields.append((f"unused{index}" if name in ("_", "") else name.lower(), dtype))
    names = [name for name, _ in fields]
    if not {"x", "y", "z"} <= set(names) or len(set(names)) < len(names):
        raise InputError(f"--bin-fields must name x, y and z, and no field twice; got {' '.join(bin_fields)}")
    return np.dtype(fields)


def read_bin_fields(path: Path, layout: np.dtype | None = None) -> dict[str, np.ndarray]:
    """Read the columns of a .bin file. If `layout` is None, it is detected. Raises `ValueError`."""
    layout = detect_layout(path) if layout is None else layout
    byte_count = path.stat().st_size
    if byte_count % layout.itemsize:
        raise ValueError(
            f"{byte_count:,} bytes are not points of {layout.itemsize} bytes; if it is not truncated, {_LAYOUT_HINT}"
        )
    check_point_count(byte_count // layout.itemsize)
    records = np.fromfile(path, layout)
    fields = {name: records[name] for name in layout.names or ()}
    if "nuscenes_intensity" in fields:
        fields["intensity"] = fields.pop("nuscenes_intensity") / NUSCENES_MAX_INTENSITY
    return fields


def read_bin_points(path: Path) -> Float[np.ndarray, "points 4"]:
    """Read x, y, z and intensity from a dataset's scan file, which must exist and not be empty."""
    try:
        if not path.is_file() or not path.stat().st_size:
            raise ValueError(f"it is missing, or does not hold 1 to {MAX_SCAN_POINTS:,} points")
        fields = read_bin_fields(path)
    except ValueError as error:
        raise InputError(f"{path}: unreadable scan: {error}") from error
    intensity = fields.get("intensity", np.zeros(len(fields["x"])))
    return np.stack([fields["x"], fields["y"], fields["z"], intensity], -1, dtype=np.float32)


def read_kitti_scan(path: Path) -> Float[np.ndarray, "points 4"] | None:
    """Read x, y, z and intensity, or return None if `path` does not exist. KITTI's drives may lack some scans."""
    return read_bin_points(path) if path.exists() else None


def detect_layout(path: Path) -> np.dtype:
    """Detect the record type of a non-empty file of floats that start with x, y and z. Raises `ValueError`."""
    byte_count = path.stat().st_size
    if byte_count > MAX_BIN_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_BIN_BYTES // 2**20} MiB for one scan")
    is_nuscenes = path.name.lower().endswith(".pcd.bin")
    if byte_count % 4 == 0:
        words = np.asarray(np.memmap(path, "<f4", "r"))
        has_enough_rows = is_nuscenes or byte_count >= RING_RECORD_BYTES * MIN_ROW_COUNT
        if byte_count % RING_RECORD_BYTES == 0 and has_enough_rows and _has_rings(words.reshape(-1, 5)):
            rows = words.reshape(-1, 5)
        else:
            rows = _select_rows(words, (5, *COLUMN_COUNTS) if is_nuscenes else COLUMN_COUNTS)
        if rows is None and byte_count % 8 == 0 and _is_implausible(words[::2]).mean() > MIN_FLOAT64_EVIDENCE_FRACTION:
            rows = _select_rows(words.view("<f8"), COLUMN_COUNTS)
        if rows is not None:
            return np.dtype([(name, rows.dtype) for name in _name_columns(rows, is_nuscenes)])
    raise ValueError(
        f"its {byte_count:,} bytes are not clearly points of 3 to {max(COLUMN_COUNTS)} floats that start with x, y "
        f"and z; if it is not truncated, {_LAYOUT_HINT}"
    )


def _select_rows(values: np.ndarray, column_counts: Sequence[int]) -> np.ndarray | None:
    """Reshape `values` by the first of `column_counts` that fits; None if none does or the choice is ambiguous."""
    candidates = []
    for column_count in column_counts:
        if len(values) % column_count:
            continue
        rows = values.reshape(-1, column_count)
        if len(rows) < MIN_ROW_COUNT and column_count not in (4, 5):
            continue
        indices = _sample_returns(rows)
        with np.errstate(all="ignore"):
            if _is_implausible(rows[indices, :3]).any(-1).sum() > MAX_IMPLAUSIBLE_FRACTION * len(indices):
                continue
            if all(column_count % other.shape[1] for other in candidates) and _is_in_scan_order(rows, indices):
                return rows
            if not _has_periodic_columns(rows, indices):
                candidates.append(rows)
    if not candidates:
        return None
    rows = candidates[0]
    is_unique = all(other.shape[1] % rows.shape[1] == 0 for other in candidates)
    has_intensity = rows.shape[1] in (4, 5) and not (rows[:, 3] < 0).any()
    return rows if is_unique or has_intensity or len(rows) < MIN_ROW_COUNT else None


def _sample_returns(rows: np.ndarray) -> Int[np.ndarray, " samples"]:
    """Sample the indices of rows whose coordinates are finite and not all zero."""
    indices = np.random.default_rng(0).choice(len(rows), min(len(rows), SAMPLE_ROW_COUNT), replace=False)
    points = rows[indices, :3]
    with np.errstate(invalid="ignore"):
        return indices[np.isfinite(points).all(-1) & (points != 0).any(-1)]


def _is_implausible(values: np.ndarray) -> np.ndarray:
    """Mask the `values` with extreme exponents, which result from reading bytes with the wrong type or byte order."""
    magnitudes = np.abs(values)
    return (magnitudes > MAX_COORDINATE_M) | ((magnitudes > 0) & (magnitudes < MIN_COORDINATE_M))


def _is_in_scan_order(rows: np.ndarray, indices: Int[np.ndarray, " samples"]) -> bool:
    """Whether the points at `indices` lie in nearly the same direction as their predecessors."""
    indices = indices[indices > 0]
    current = rows[indices, :3].astype(float)
    previous = rows[indices - 1, :3].astype(float)
    cosines = (current * previous).sum(-1) / np.linalg.norm(current, axis=-1) / np.linalg.norm(previous, axis=-1)
    is_valid = np.isfinite(cosines)
    if is_valid.sum() < max(MIN_ROW_COUNT, len(indices) / 2):
        return False
    # Intensities, rings and times are never negative, but a row of them may point along a narrow field of view.
    is_negative = (current < 0) & (previous < 0)
    is_signed = (is_negative[is_valid].mean(0) > MIN_NEGATIVE_FRACTION).any()
    max_step_rad = MAX_BEAM_STEP_RAD if is_signed else MAX_SCANLINE_STEP_RAD
    return bool(np.quantile(cosines[is_valid], STEP_COSINE_QUANTILE) > np.cos(max_step_rad))


def _has_periodic_columns(rows: np.ndarray, indices: Int[np.ndarray, " samples"]) -> bool:
    """Whether two or more coordinates have distributions that cycle with `indices`, as at a wrong stride."""
    points = rows[indices, :3]
    if len(points) < MIN_ROW_COUNT:
        return False
    thresholds = np.quantile(points, np.arange(1, QUANTILE_COUNT) / QUANTILE_COUNT, axis=0)
    is_below = (points[:, None] <= thresholds).reshape(len(points), -1).astype(np.float32)
    for period in {count // math.gcd(count, rows.shape[1]) for count in COLUMN_COUNTS} - {1}:
        membership = (indices % period == np.arange(period)[:, None]).astype(np.float32)
        membership = membership[membership.any(-1)]
        group_sizes = membership.sum(-1)
        cdfs = (membership @ is_below / group_sizes[:, None]).reshape(len(membership), -1, 3)
        distances = np.ptp(cdfs, axis=0).max(0)
        if np.median(distances) > MAX_CDF_DISTANCE + CDF_NOISE_FACTOR / np.sqrt(group_sizes.min()):
            return True
    return False


def _name_columns(rows: np.ndarray, is_nuscenes: bool) -> list[str]:
    """Name the columns of `rows`. The fourth is the intensity, unless it is signed and more follow, as for normals."""
    column_count = rows.shape[1]
    names = ["x", "y", "z", *(f"unused{index}" for index in range(3, column_count))]
    if column_count == 5 and (is_nuscenes or (_has_rings(rows) and 1 < rows[:, 3].max() <= NUSCENES_MAX_INTENSITY)):
        names[3:] = ["nuscenes_intensity", "ring"]
    elif column_count == 4 or (column_count > 4 and not (rows[:, 3] < 0).any()):
        names[3] = "intensity"
    return names


def _has_rings(rows: Float[np.ndarray, "points 5"]) -> bool:
    """Whether the last column holds only beam indices, and the first is not integral too."""
    with np.errstate(invalid="ignore"):
        x = rows[:, 0]
        rings = rows[:, 4]
        is_beam_index = (rings == rings.round()) & (rings >= 0) & (rings <= MAX_RING)
        return bool(is_beam_index.all() and (x != x.round()).any())
