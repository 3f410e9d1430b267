"""Read point cloud files (headerless .bin, PCD, PLY, LAS and LAZ), and interpret a cloud's named fields as a scan."""

import io
import re
import struct
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np
from jaxtyping import Float

from hyperframes_jax.clips.importers.bin_layout import read_bin_fields
from hyperframes_jax.clips.pose_tables import MAX_TIME_NS
from hyperframes_jax.clips.table_headers import METRES_PER_UNIT
from hyperframes_jax.core.errors import InputError, require_extra
from hyperframes_jax.core.timestamps import SECOND_NS
from hyperframes_jax.datatypes.scan import Scan, check_point_count

type PointFields = Mapping[str, np.ndarray]

INTENSITY_FIELDS = ("intensity", "i", "reflectivity", "reflectance", "remission", "intensities", "signal")
TIME_FIELDS = (
    *("t", "time", "timestamp", "timestamps", "times", "stamp"),
    *("offsettime", "timeoffset", "offsetns", "gpstime"),
)
TIME_UNITS_NS = (SECOND_NS, 10**6, 10**3, 1)
MAX_SWEEP_NS = SECOND_NS
"""The unit of the point times is the largest in which the sweep lasts no longer than this."""
MIN_TIME_LEVEL_COUNT = 16
"""Floating-point times are ignored if their precision divides the sweep into fewer steps than this."""
MIN_NORMALISED_TIME_SPAN = 0.9
"""Point times between 0 and 1 that span more than this are fractions of the scan period."""
MAX_STAMP_GAP_NS = 250_000_000
"""Point times that are farther than this from their scan's timestamp are on another clock."""
DEFAULT_SCAN_PERIOD_S = 0.1
NO_RETURN_M = 1e30
"""Some drivers write the largest float for a beam without a return."""

MAX_FILE_BYTES = 2**30
MAX_HEADER_BYTES = 2**16
MAX_VALUES_PER_POINT = 4096
MAX_MEDIAN_RANGE_M = 500.0
MAX_MEDIAN_RANGE_WITHOUT_UNIT_M = 200.0
"""If no length unit is specified, a greater median range suggests centimetres or millimetres."""
RANGE_SAMPLE_STRIDE = 64
_MAX_CAUSE_CHARACTERS = 200
_WINDOWS_NAN_PATTERN = re.compile(rb"(?i)-?nan\(\w*\)|-?1\.#(?:qnan|ind)\d*")


@dataclass(frozen=True)
class DecodedCloud:
    """The valid returns of a point cloud, before their times are related to the scan's timestamp."""

    points: Float[np.ndarray, "points 4"]
    start_ns: int = 0
    """The time of the earliest point, on the points' own clock."""
    elapsed_s: Float[np.ndarray, " points"] | None = None
    """Each point's time since `start_ns`. None if the times are absent, constant, or too coarse."""

    @classmethod
    def from_fields(cls, fields: PointFields, period_s: float = DEFAULT_SCAN_PERIOD_S) -> "DecodedCloud":
        """Drop the points that are not finite, or zero, which drivers write for no return. Raises `ValueError`."""
        *coordinate_names, intensity_name, time_name, seconds_name, nanoseconds_name = select_point_fields(fields)
        points = np.zeros((*fields[str(coordinate_names[0])].shape, 4), np.float32)
        with np.errstate(over="ignore"):
            for column, name in enumerate((*coordinate_names, intensity_name)):
                points[..., column] = fields[name] if name else 0
        points = points.reshape(-1, 4)

        times = fields[time_name].ravel() if time_name else None
        if seconds_name and nanoseconds_name:
            seconds = fields[seconds_name].astype(np.int64)
            times = (seconds * SECOND_NS + fields[nanoseconds_name].astype(np.int64)).ravel()

        x, y, z, _ = points.T
        max_coordinates = np.maximum(np.maximum(np.abs(x), np.abs(y)), np.abs(z))
        is_valid = (max_coordinates > 0) & (max_coordinates < NO_RETURN_M)
        if not is_valid.all():
            points = points.compress(is_valid, 0)
            times = None if times is None else times.compress(is_valid)
        points[~np.isfinite(points[:, 3]), 3] = 0
        return cls(points) if times is None else cls(points, *_normalise_point_times(times, period_s))

    @property
    def duration_ns(self) -> int:
        """The duration of the sweep, or 0 without point times."""
        return 0 if self.elapsed_s is None else round(float(self.elapsed_s.max()) * SECOND_NS)

    @property
    def midpoint_ns(self) -> int:
        """The middle of the sweep, on the points' own clock."""
        return self.start_ns + self.duration_ns // 2

    def to_scan(self, timestamp_ns: int) -> Scan:
        """Return the scan at `timestamp_ns`, with point times relative to it.

        The point times are either absolute or already relative, whichever puts the sweep nearer to `timestamp_ns`.
        If neither is within `MAX_STAMP_GAP_NS`, the sweep starts at `timestamp_ns`, which is most drivers' convention.
        """
        if self.elapsed_s is None:
            return Scan(self.points, timestamp_ns)
        candidate_starts_ns = (self.start_ns - timestamp_ns, self.start_ns)
        gap_ns, start_ns = min((max(start, -start - self.duration_ns, 0), start) for start in candidate_starts_ns)
        start_s = start_ns / SECOND_NS if gap_ns <= MAX_STAMP_GAP_NS else 0
        return Scan(self.points, timestamp_ns, self.elapsed_s + np.float32(start_s))


def select_point_fields(names: Iterable[str]) -> list[str | None]:
    """Select from `names` the fields for x, y, z, intensity, time, seconds and nanoseconds; None for absent ones.

    The comparison ignores case, underscores, spaces and CloudCompare's prefix `scalar`.
    """
    names_by_key = {re.sub("^scalar|[_ ]", "", name.lower()): name for name in names}
    if not {"x", "y", "z"} <= set(names_by_key):
        raise ValueError(f"the cloud has no x, y and z, only {', '.join(names_by_key.values()) or 'no fields'}")
    aliases = (("x",), ("y",), ("z",), INTENSITY_FIELDS, TIME_FIELDS, ("timesec",), ("timensec",))
    return [next((names_by_key[key] for key in keys if key in names_by_key), None) for keys in aliases]


def _normalise_point_times(times: np.ndarray, period_s: float) -> tuple[int, Float[np.ndarray, " points"] | None]:
    """Infer the unit of `times`, and return `DecodedCloud.start_ns` and `DecodedCloud.elapsed_s`."""
    is_finite = np.isfinite(times)
    if not is_finite.any():
        return 0, None
    if not is_finite.all():
        times = np.where(is_finite, times, np.median(times[is_finite]))
    start = times.min().item()
    end = times.max().item()
    span = end - start
    if not span or (times.dtype.kind == "f" and np.spacing(np.abs(times).max()) > span / MIN_TIME_LEVEL_COUNT):
        return 0, None
    unit_ns = next((unit for unit in TIME_UNITS_NS if span * unit <= MAX_SWEEP_NS), None)
    if unit_ns is None or abs(start * unit_ns) > MAX_TIME_NS:
        return 0, None
    wide_times = times if times.dtype.itemsize == 8 else times.astype(float)
    elapsed = (wide_times - start).astype(np.float32)
    if start >= 0 and end <= 1 and span > MIN_NORMALISED_TIME_SPAN:
        return 0, elapsed * np.float32(period_s)
    return round(start * unit_ns), elapsed * np.float32(unit_ns / SECOND_NS)


def read_cloud(
    path: Path,
    period_s: float = DEFAULT_SCAN_PERIOD_S,
    bin_layout: np.dtype | None = None,
    length_unit: str | None = None,
) -> DecodedCloud:
    """Read a scan file, which may be empty. By default `bin_layout` is detected, and `length_unit` is metres."""
    byte_count = path.stat().st_size
    if byte_count > MAX_FILE_BYTES:
        raise InputError(f"{path}: is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB for one scan")
    try:
        if not byte_count:
            fields = _make_empty_fields()
        elif path.suffix.lower() == ".bin":
            fields = read_bin_fields(path, bin_layout)
        else:
            fields = _FIELD_READERS[path.suffix.lower()](path)
        cloud = DecodedCloud.from_fields(fields, period_s)
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, RuntimeError, struct.error) as error:
        cause = " ".join(str(error).split())[:_MAX_CAUSE_CHARACTERS]
        raise InputError(f"{path}: unreadable scan: {cause}") from error
    cloud.points[:, :3] *= METRES_PER_UNIT[length_unit or "m"]
    _check_median_range(path, cloud, MAX_MEDIAN_RANGE_M if length_unit else MAX_MEDIAN_RANGE_WITHOUT_UNIT_M)
    return cloud


def _make_empty_fields() -> PointFields:
    return dict.fromkeys("xyz", np.zeros(0))


def _check_median_range(path: Path, cloud: DecodedCloud, max_range_m: float) -> None:
    """Reject a cloud whose distant points suggest a map frame or another length unit."""
    sample = cloud.points[::RANGE_SAMPLE_STRIDE, :3]
    if not len(sample):
        return
    median_range_m = np.median(np.abs(sample).max(-1))
    if median_range_m > max_range_m:
        raise InputError(
            f"{path}: its median range is {median_range_m:,.0f} m. A scan is in the LiDAR's frame, not in a map's "
            "frame. If it is in that frame already, pass --length-unit mm, cm or m"
        )


def _read_pcd_fields(path: Path) -> PointFields:
    require_extra("pypcd4", "lidar")
    from pypcd4 import PointCloud

    data = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
    point_count = _parse_point_count(data, rb"^POINTS\s+(\d+)", "PCD")
    cloud = PointCloud.from_fileobj(io.BufferedReader(io.BytesIO(_normalise_pcd(data))))
    records = np.atleast_1d(cloud.pc_data)
    return _require_point_count({name: records[name] for name in records.dtype.names or ()}, point_count)


def _normalise_pcd(data: bytes) -> bytes:
    """Rewrite a PCD file for pypcd4: with single spaces, and without the zero-length padding fields that PCL writes."""
    header, encoding, body = re.split(rb"(?m)^DATA[ \t]+(\w+).*\n?", data, maxsplit=1)
    entries = {words[0]: words[1:] for words in map(bytes.split, header.splitlines()) if words}
    value_count = sum(abs(int(count)) for count in entries.get(b"COUNT", ()))
    if value_count > MAX_VALUES_PER_POINT:
        raise ValueError(f"its COUNT gives {value_count:,} values a point; the limit is {MAX_VALUES_PER_POINT:,}")
    entries[b"VERSION"] = [b"0.7"]  # Previous versions only lack optional entries.
    entries.setdefault(b"COUNT", [b"1"] * len(entries[b"FIELDS"]))
    has_values = [count != b"0" for count in entries[b"COUNT"]]
    for key in (b"FIELDS", b"SIZE", b"TYPE", b"COUNT"):
        entries[key] = list(compress(entries[key], has_values))

    if encoding == b"binary_compressed" and body:
        _, expanded_bytes = struct.unpack_from("<II", body)
        if expanded_bytes > MAX_FILE_BYTES:
            raise ValueError(
                f"it expands to {expanded_bytes:,} bytes, more than the limit of {MAX_FILE_BYTES // 2**20} MiB"
            )
    if encoding == b"ascii":
        body = _WINDOWS_NAN_PATTERN.sub(b"nan", body)
        body = b"\n".join(b" ".join(line.split()) for line in body.splitlines())
    header_lines = [b" ".join([key, *words]) for key, words in entries.items()]
    return b"\n".join([*header_lines, b"DATA " + encoding, body])


def _read_ply_fields(path: Path) -> PointFields:
    require_extra("trimesh", "lidar")
    from trimesh.exchange.ply import load_ply

    data = path.read_bytes()
    point_count = _parse_point_count(data, rb"^element\s+vertex\s+(\d+)", "PLY")
    if not point_count:
        return _make_empty_fields()
    mesh = load_ply(io.BytesIO(_normalise_ply(data, point_count)), fix_texture=False, skip_materials=True)
    vertices = mesh["metadata"]["_ply_raw"]["vertex"]
    return _require_point_count({name: vertices["data"][name].ravel() for name in vertices["properties"]}, point_count)


def _normalise_ply(data: bytes, point_count: int) -> bytes:
    """Remove the element without properties that PCL writes, and reject text rows that trimesh would misalign."""
    header, separator, body = data.partition(b"end_header")
    header = re.sub(rb"(?m)^element\s+\w+\s+0\s*\n(?=element|\Z)", b"", header)
    if re.search(rb"format\s+ascii", header):
        body = _WINDOWS_NAN_PATTERN.sub(b"nan", body)
        first_element = re.split(rb"(?m)^\s*element\s+", header)[1]
        if first_element.startswith(b"vertex") and not re.search(rb"property\s+list", first_element):
            property_count = len(re.findall(rb"(?m)^\s*property\s", first_element))
            for index, line in enumerate(body.strip().splitlines()[:point_count]):
                value_count = len(line.split())
                if value_count not in (0, property_count):
                    raise ValueError(
                        f"point {index + 1} has {value_count} values, but its header names {property_count}"
                    )
    return header + separator + body


def _read_las_fields(path: Path) -> PointFields:
    require_extra("laspy", "lidar")
    import laspy

    try:
        with laspy.open(path) as file:
            point_count = file.header.point_count
            check_point_count(point_count)
            points = file.read()
    except laspy.LaspyException as error:
        raise ValueError(error) from error
    names = ("x", "y", "z", "intensity", *points.point_format.extra_dimension_names, "gps_time")
    fields = {name: np.asarray(getattr(points, name)) for name in names if hasattr(points, name)}
    return _require_point_count(fields, point_count)


def _parse_point_count(data: bytes, pattern: bytes, format_name: str) -> int:
    """Return the point count in the header of `data`, and check it against the limit before memory is allocated."""
    match = re.search(pattern, data[:MAX_HEADER_BYTES], re.MULTILINE)
    if not match:
        raise ValueError(f"it has no {format_name} header that counts its points")
    point_count = int(match[1])
    check_point_count(point_count)
    return point_count


def _require_point_count(fields: PointFields, expected_count: int) -> PointFields:
    """Return `fields`, or raise `ValueError` if any field's length is not `expected_count`."""
    for values in fields.values():
        if len(values) != expected_count:
            raise ValueError(
                f"it holds {len(values):,} points, but its header says {expected_count:,}; is it truncated?"
            )
    return fields


_FIELD_READERS: dict[str, Callable[[Path], PointFields]] = {
    ".pcd": _read_pcd_fields,
    ".ply": _read_ply_fields,
    ".las": _read_las_fields,
    ".laz": _read_las_fields,
}
SCAN_SUFFIXES = (".bin", *_FIELD_READERS)
