"""Read IMU tables: a time, an angular velocity and an acceleration per row, by header or in EuRoC's column order."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path

import numpy as np

from hyperframes_jax.clips.pose_tables import parse_time_ns
from hyperframes_jax.clips.table_headers import NANOSECONDS_PER_UNIT, ColumnHeading, read_table
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.timestamps import SECOND_NS
from hyperframes_jax.geometry.text_files import Row, is_number

IMU_COLUMNS = ("time", "wx", "wy", "wz", "ax", "ay", "az")
GRAVITY_M_S2 = 9.80665
GRAVITY_TOLERANCE_M_S2 = 1.0
MAX_SAMPLE_PERIOD_NS = 100_000_000
"""If the header has no time unit, the unit is the largest that gives a sample period below this."""
PROBE_ROW_COUNT = 200
"""The number of leading rows from which the time unit and the column order are inferred."""

_TIME_PATTERN = r"t|.*(?:time|stamp).*"
_AXIS_PATTERNS = {
    "w": r"(?:w|g|wrss|.*(?:gyr|gyro|gyroscope|angularvelocity|angvel|angularrate|turnrate|omega))([xyz])",
    "a": r"(?:a|arss|.*(?:acc|accel|acceleration|accelerometer))([xyz])",
}
_ANGULAR_VELOCITY_UNITS = {"": 1.0, "rad.*": 1.0, "deg.*|°.*|dps": math.pi / 180}
_ACCELERATION_UNITS = {"": 1.0, r"m[/ ]?s.*": 1.0, "g": GRAVITY_M_S2}


def read_imu_table(path: Path) -> Iterator[tuple[int, Sequence[float], Sequence[float]]]:
    """Yield each sample's time in nanoseconds, angular velocity in rad/s and acceleration in m/s^2."""
    expected_columns = "time, gyro_x to z and acc_x to z"
    table = read_table(path, _classify_column, lambda names: names >= set(IMU_COLUMNS), expected_columns)
    if table.header:
        columns = table.group_columns(_classify_column)
        time_heading = columns["time"][0]
        axis_headings = [table.require_single_column(name, columns[name]) for name in IMU_COLUMNS[1:]]
    else:
        time_heading, *axis_headings = (ColumnHeading.parse(index, name) for index, name in enumerate(IMU_COLUMNS))
    scales = [_get_unit_scale(path, heading, _ANGULAR_VELOCITY_UNITS) for heading in axis_headings[:3]]
    scales += [_get_unit_scale(path, heading, _ACCELERATION_UNITS) for heading in axis_headings[3:]]
    rows = (row.require_field_count(len(table.header or IMU_COLUMNS), "an IMU sample") for row in table.rows)

    def parse_values(row: Row) -> list[float]:
        return [row.parse_number(heading.index) * scale for heading, scale in zip(axis_headings, scales, strict=True)]

    first_rows = list(islice(rows, PROBE_ROW_COUNT))
    if first_rows and not table.header:
        _check_column_order(path, np.array([parse_values(row) for row in first_rows]))
    if time_heading.unit:
        unit_ns = int(time_heading.get_unit_scale(path, NANOSECONDS_PER_UNIT))
    else:
        unit_ns = _infer_time_unit(first_rows, time_heading.index)
    for row in chain(first_rows, rows):
        values = parse_values(row)
        yield parse_time_ns(row, time_heading.index, unit_ns), values[:3], values[3:]


def _classify_column(heading: ColumnHeading) -> str | None:
    """Return the entry of `IMU_COLUMNS` that `heading` denotes, if any."""
    name = "".join(heading.words)
    for prefix, pattern in _AXIS_PATTERNS.items():
        if match := re.fullmatch(pattern, name):
            return prefix + match[1]
    return "time" if re.fullmatch(_TIME_PATTERN, name) else None


def _get_unit_scale(path: Path, heading: ColumnHeading, scales_by_pattern: Mapping[str, float]) -> float:
    for pattern, scale in scales_by_pattern.items():
        if re.fullmatch(pattern, heading.unit):
            return scale
    raise InputError(f"{path}: the column {heading.text[:60]!r} has a unit that is not rad/s, deg/s, m/s^2 or g")


def _infer_time_unit(rows: Sequence[Row], column: int) -> int:
    """Return the unit of the times in `column`, in nanoseconds."""
    times = [float(row.fields[column]) for row in rows if is_number(row.fields[column])]
    period = np.ptp(times) / (len(times) - 1) if len(times) > 1 else 0
    return next((unit_ns for unit_ns in (SECOND_NS, 10**6, 10**3) if 0 < period * unit_ns < MAX_SAMPLE_PERIOD_NS), 1)


def _check_column_order(path: Path, values: np.ndarray) -> None:
    """Reject a table without a header whose `values` have the acceleration before the angular velocity."""
    norms = np.median(np.linalg.norm(values.reshape(-1, 2, 3), axis=-1), axis=0)
    is_first_gravity, is_second_gravity = np.abs(norms - GRAVITY_M_S2) < GRAVITY_TOLERANCE_M_S2
    if is_first_gravity and not is_second_gravity:
        raise InputError(
            f"{path}: columns 2 to 4 hold gravity, but EuRoC's order has the angular velocity there; add a header "
            "such as time,acc_x,acc_y,acc_z,gyro_x,gyro_y,gyro_z"
        )
