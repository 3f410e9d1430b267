"""Tables of timed poses: parse them whatever their columns and units, write poses.csv, and test their coverage."""

import re
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from typing import Literal

import numpy as np
from jaxtyping import Bool, Float
from scipy.spatial.transform import Rotation

from hyperframes_jax.clips.pose_formats import (
    ANGLE_COLUMNS,
    EXPECTED_COLUMNS,
    KITTI_COLUMNS,
    LAST_ROW_COLUMNS,
    MATRIX_COLUMNS,
    QUATERNION_COLUMNS,
    TUM_COLUMNS,
    Z_DOWN_WORDS,
    classify_pose_column,
    has_pose_columns,
    is_px4_column,
    list_matrix_files,
    open_matrix_files,
    open_pose_file,
    rank_time_column,
)
from hyperframes_jax.clips.table_headers import (
    METRES_PER_UNIT,
    NANOSECONDS_PER_UNIT,
    RADIANS_PER_UNIT,
    ColumnHeading,
    TextTable,
)
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.timestamps import SECOND_NS
from hyperframes_jax.geometry.poses import Pose, is_rigid, make_pose
from hyperframes_jax.geometry.text_files import Row, is_number
from hyperframes_jax.geometry.trajectories import POSE_COLUMNS, Times, find_bracketing_rows, format_pose_lines

POSE_TOLERANCE_NS = 20_000_000
"""A frame this close to a row has a pose, even beyond the end of the table."""
GAP_STEP_RATIO = 4
GAP_LIMITS_NS = (250_000_000, 1_500_000_000)
"""A gap is a step longer than `GAP_STEP_RATIO` times the median step, clipped to these limits."""
MIN_FPS = 0.01
MAX_FPS = 1000
MAX_TIME_NS = 2**62
MAX_POSITION_M = 1e9
MAX_PX4_TIME_US = 10**17
QUATERNION_NORM_TOLERANCE = 0.02
MAX_UNITLESS_ANGLE_RAD = 2 * np.pi + 0.01
MIN_FRD_ALIGNMENT = 0.5
"""The mean cosine between a body's z axis and a z-down world's, above which the body is forward-right-down."""

_ENU_FROM_NED = make_pose([[0, 1, 0], [1, 0, 0], [0, 0, -1]], [0, 0, 0])
_FRD_FROM_FLU = np.diag([1.0, -1, -1, 1])
_PROBE_ROW_COUNT = 32
_BLOCK_ROW_COUNT = 1024
_DEFAULT_HEADERS = {8: TUM_COLUMNS, 12: KITTI_COLUMNS, 16: (*KITTI_COLUMNS, *LAST_ROW_COLUMNS)}
_EPOCH_WORDS = ("unix", "utc", "epoch")
_MIN_UNITLESS_TIME_NS = 1e17
"""A larger time without a unit is in nanoseconds."""
_MIN_RECENT_UNIX_TIME_NS = 1e18
"""September 2001."""
_SPREADSHEET_DAY_RANGE = (25_569, 73_051)
"""The years 1970 to 2099."""
_MAX_DAY_STEP = 1e-4
"""In days this is 8.6 s. In seconds it is shorter than the period of any odometry."""
_ISO_DATE_PATTERN = re.compile(r"(\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d)(\.\d+)?(.*)")
_OTHER_DATE_PATTERN = re.compile(r"\d+[-/. ]\w+[-/. ]\d")

StepMask = Bool[np.ndarray, " steps"]
"""One flag for each pair of consecutive rows."""


@dataclass(frozen=True)
class PoseTable:
    """The poses that were read from `path`, in a z-up world."""

    path: Path
    poses: Pose
    times_ns: Times | None
    """None for a table without times, such as KITTI's, which has one row per frame."""
    frame: Literal["base", "body"] | None = None
    """The posed frame, if the format defines it: the base for planar and PX4 tables, the IMU's body for EuRoC."""
    names: tuple[str, ...] | None = None
    """The file name of each pose, if `path` is a directory."""

    def __len__(self) -> int:
        return len(self.poses)


@dataclass(frozen=True)
class PoseColumns:
    """The columns of a table that contain its times and poses."""

    path: Path
    column_count: int
    values: Mapping[str, ColumnHeading]
    """The position and rotation columns, by canonical name."""
    time: ColumnHeading | None
    nanoseconds: ColumnHeading | None
    """The fractional part of a ROS stamp, whose seconds are in `time`."""

    @classmethod
    def from_table(cls, table: TextTable) -> "PoseColumns":
        """Identify the columns in the header of `table`. Quaternions are preferred to matrices, and those to angles."""
        groups = table.group_columns(
            lambda heading: heading.text if heading.text in LAST_ROW_COLUMNS else classify_pose_column(heading)
        )
        if not has_pose_columns(set(groups)):
            raise InputError(f"{table.path}: its poses need {EXPECTED_COLUMNS}; or a 4x4 matrix named pose")
        rotation_names = next(
            (names for names in (QUATERNION_COLUMNS, MATRIX_COLUMNS) if set(names) <= set(groups)), ANGLE_COLUMNS
        )
        names = [name for name in ("x", "y", "z", *rotation_names, *LAST_ROW_COLUMNS) if name in groups]
        values = {name: table.require_single_column(name, groups[name]) for name in names}
        time_headings = sorted(groups.get("time", []), key=rank_time_column)
        is_tum = len(table.header) == len(TUM_COLUMNS) and "z" in values and rotation_names == QUATERNION_COLUMNS
        if not time_headings and is_tum and table.header[0]:
            first_heading = ColumnHeading.parse(0, table.header[0])  # A TUM table's time column may have any name.
            if not classify_pose_column(first_heading):
                time_headings = [first_heading]
        return cls(table.path, len(table.header), values, *_select_time_columns(time_headings))

    @property
    def is_planar(self) -> bool:
        """Whether the only rotation is a yaw."""
        return set(self.values) <= {"x", "y", "z", "yaw"}

    @property
    def is_euroc(self) -> bool:
        """Whether the position columns have EuRoC's names, such as `p_RS_R_x`."""
        return self.values["x"].words[:2] == ("p", "rs")

    @property
    def is_px4(self) -> bool:
        """Whether the quaternion columns have PX4's names."""
        return "qw" in self.values and is_px4_column(self.values["qw"])

    @property
    def is_z_down(self) -> bool:
        """Whether the world's z axis points down."""
        return self.is_px4 or any(Z_DOWN_WORDS.intersection(heading.words) for heading in self.values.values())


def _select_time_columns(headings: Sequence[ColumnHeading]) -> tuple[ColumnHeading | None, ColumnHeading | None]:
    """Return the seconds and nanoseconds of a ROS stamp, or else the first of the ranked `headings` and None."""
    nanoseconds = next((heading for heading in headings if heading.unit.startswith(("nsec", "nanosec"))), None)
    seconds = next((heading for heading in headings if NANOSECONDS_PER_UNIT.get(heading.unit) == SECOND_NS), None)
    if seconds and nanoseconds and seconds.words == nanoseconds.words:
        return seconds, nanoseconds
    return (headings[0] if headings else None), None


def read_pose_table(path: Path, nanoseconds: bool = False) -> PoseTable:
    """Read a text, JSON or npy file, or a directory of matrices. `nanoseconds` requires times, by default in ns."""
    matrix_files = list_matrix_files(path) if path.is_dir() else None
    table = open_matrix_files(path, matrix_files) if matrix_files else open_pose_file(path)
    columns, poses, times_ns = _parse_table(table, nanoseconds)
    if nanoseconds and times_ns is None:
        raise InputError(f"{path}: has no times; its columns are {','.join(POSE_COLUMNS)}")
    is_frd = False
    if columns.is_z_down:
        poses, is_frd = convert_to_z_up(poses)
    posed_frame = None
    if columns.is_planar or is_frd:
        posed_frame = "base"
    elif columns.is_euroc:
        posed_frame = "body"
    names = tuple(file.name for file in matrix_files) if matrix_files else None
    return PoseTable(path, poses, times_ns, posed_frame, names)


def write_poses(path: Path, times_ns: Times, poses: Pose) -> None:
    """Write a table in the format of a clip's poses.csv."""
    with path.open("w", encoding="utf-8") as file:
        file.write(",".join(POSE_COLUMNS) + "\n")
        file.writelines(format_pose_lines(times_ns, poses))


def convert_to_z_up(ned_from_body: Pose) -> tuple[Pose, bool]:
    """Return the poses in an east-north-up world, and whether the body's axes were converted from FRD to FLU."""
    is_frd = bool(ned_from_body[:, 2, 2].mean() > MIN_FRD_ALIGNMENT)
    enu_from_body = _ENU_FROM_NED @ ned_from_body
    return (enu_from_body @ _FRD_FROM_FLU if is_frd else enu_from_body), is_frd


def _parse_table(table: TextTable, nanoseconds: bool) -> tuple[PoseColumns, Pose, Times | None]:
    """Return the columns, poses and any times of `table`. Rows are parsed in blocks, to bound the memory use."""
    first_rows = list(islice(table.rows, _PROBE_ROW_COUNT))
    if not first_rows:
        raise InputError(f"{table.path}: holds no poses")
    width_source = "the header" if table.header else "the first row"
    if not table.header:
        table = replace(table, header=_get_default_header(first_rows[0]))
    columns = PoseColumns.from_table(table)
    for row in first_rows:
        row.require_field_count(columns.column_count, width_source)
    unit_ns = 0
    if columns.is_px4:
        unit_ns = _get_px4_time_unit(columns, first_rows)
    elif columns.time:
        unit_ns = _infer_time_unit(columns.time, first_rows, nanoseconds)
    rows = (row.require_field_count(columns.column_count, width_source) for row in chain(first_rows, table.rows))
    pose_blocks = []
    times_ns = array("q")
    while block := list(islice(rows, _BLOCK_ROW_COUNT)):
        pose_blocks.append(_parse_poses(columns, block))
        for row in block if columns.time else ():
            time_ns = _parse_timestamp(columns, row, unit_ns)
            if times_ns and time_ns <= times_ns[-1]:
                raise row.make_error("its time is not later than the row before")
            times_ns.append(time_ns)
    return columns, np.concatenate(pose_blocks), np.array(times_ns, np.int64) if columns.time else None


def _get_default_header(first_row: Row) -> Sequence[str]:
    """Return the column names of the TUM or KITTI format that has the width of `first_row`."""
    if len(first_row.fields) not in _DEFAULT_HEADERS:
        first_row.require_field_count(
            len(TUM_COLUMNS),
            f"without a header that names the columns {EXPECTED_COLUMNS}, a KITTI pose takes 12 and a TUM pose",
        )
    return _DEFAULT_HEADERS[len(first_row.fields)]


def _parse_poses(columns: PoseColumns, rows: Sequence[Row]) -> Pose:
    positions = _parse_columns(columns, rows, ("x", "y", "z"), METRES_PER_UNIT)
    _require_valid_rows(rows, np.abs(positions).max(-1) < MAX_POSITION_M, "the position is not in metres")
    if "qw" in columns.values:
        quaternions = _parse_columns(columns, rows, QUATERNION_COLUMNS)
        is_unit = np.abs(np.hypot.reduce(quaternions, -1) - 1) < QUATERNION_NORM_TOLERANCE
        _require_valid_rows(rows, is_unit, "qx qy qz qw is not a unit quaternion")
        rotations = Rotation.from_quat(quaternions)
    elif "r11" in columns.values:
        matrices = make_pose(_parse_columns(columns, rows, MATRIX_COLUMNS).reshape(-1, 3, 3), positions)
        if LAST_ROW_COLUMNS[0] in columns.values:
            matrices[:, 3] = _parse_columns(columns, rows, LAST_ROW_COLUMNS)
        _require_valid_rows(rows, is_rigid(matrices), "is not a rigid transform, written row by row")
        rotations = Rotation.from_matrix(matrices[:, :3, :3])
    else:
        angles_rad = _parse_columns(columns, rows, ANGLE_COLUMNS, RADIANS_PER_UNIT)
        for name, values in zip(ANGLE_COLUMNS, angles_rad.T, strict=True):
            if name in columns.values and not columns.values[name].unit:
                cause = f"the {name} is over a full revolution in radians; name its column {name}_deg or {name}_rad"
                _require_valid_rows(rows, np.abs(values) < MAX_UNITLESS_ANGLE_RAD, cause)
        rotations = Rotation.from_euler("xyz", angles_rad)
    return make_pose(rotations.as_matrix(), positions)


def _parse_columns(
    columns: PoseColumns, rows: Sequence[Row], names: Sequence[str], units: Mapping[str, float] | None = None
) -> Float[np.ndarray, "rows names"]:
    """Parse the columns `names`, scaled by their factors in `units`. Absent columns are zero."""
    values = np.zeros((len(rows), len(names)))
    for index, name in enumerate(names):
        if heading := columns.values.get(name):
            scale = heading.get_unit_scale(columns.path, units) if units else 1
            values[:, index] = [row.parse_number(heading.index) * scale for row in rows]
    return values


def _require_valid_rows(rows: Sequence[Row], is_valid: Bool[np.ndarray, " rows"], cause: str) -> None:
    if not is_valid.all():
        raise rows[int(np.argmin(is_valid))].make_error(cause)


def _parse_timestamp(columns: PoseColumns, row: Row, unit_ns: int) -> int:
    assert columns.time
    fraction_ns = row.parse_integer(columns.nanoseconds.index) if columns.nanoseconds else 0
    if not 0 <= fraction_ns < SECOND_NS:
        raise row.make_error("the nanoseconds beside its seconds are not under a second")
    return parse_time_ns(row, columns.time.index, unit_ns) + fraction_ns


def _get_px4_time_unit(columns: PoseColumns, rows: Sequence[Row]) -> int:
    """Raise `InputError` unless the times are PX4's, whose convention defines the order of `q[0]` to `q[3]`."""
    heading = columns.time
    microsecond_ns = NANOSECONDS_PER_UNIT["us"]
    if heading and "timestamp" in heading.words and NANOSECONDS_PER_UNIT.get(heading.unit or "us") == microsecond_ns:
        values = [row.parse_number(heading.index) for row in rows]
        if all(value.is_integer() and value < MAX_PX4_TIME_US for value in values):
            return int(microsecond_ns)
    raise InputError(
        f"{columns.path}: the columns q[0] to q[3] are read only in a PX4 log, whose timestamp column holds integer "
        "microseconds. Otherwise name them qw, qx, qy and qz, in their order"
    )


def _infer_time_unit(heading: ColumnHeading, rows: Sequence[Row], nanoseconds: bool) -> int:
    """Return the unit in ns: the stated one, else one that gives closely spaced recent Unix times, else a second."""
    if heading.unit and heading.unit not in _EPOCH_WORDS:
        return int(heading.get_unit_scale(rows[0].path, NANOSECONDS_PER_UNIT))
    is_rostopic_column = heading.text in ("%time", "field.header.stamp")
    if nanoseconds or is_rostopic_column or heading.text.lower().endswith(("timens", "stampns")):
        return 1
    texts = [row.fields[heading.index] for row in rows]
    values = [float(text) for text in texts if is_number(text)] or [0.0]
    if values[0] > _MIN_UNITLESS_TIME_NS:
        return 1
    step = np.median(np.diff(values)) if len(values) > 1 else np.inf
    if _SPREADSHEET_DAY_RANGE[0] < values[0] < _SPREADSHEET_DAY_RANGE[1] and 0 < step < _MAX_DAY_STEP:
        raise rows[0].make_error(
            f"the time {values[0]} looks like a spreadsheet's count of days; save the times as seconds, or as dates "
            "such as 2024-01-31 12:00:00.5. If they are seconds, name the column time_s"
        )
    for unit_ns in (10**6, 10**3):
        if _MIN_RECENT_UNIX_TIME_NS < values[0] * unit_ns < MAX_TIME_NS and step * unit_ns <= SECOND_NS / 2:
            return unit_ns
    return SECOND_NS


def parse_time_ns(row: Row, column: int, unit_ns: int) -> int:
    """Parse a multiple of `unit_ns`, or an ISO 8601 date, exactly to the nanosecond. A date without a zone is UTC."""
    text = row.fields[column]
    if not is_number(text):
        if date_match := _ISO_DATE_PATTERN.fullmatch(text):
            date_text, fraction_text, zone_text = date_match.groups()
            try:
                date = datetime.fromisoformat(date_text + zone_text)
            except ValueError as error:
                raise row.make_error(f"{text[:40]!r} is not a date: {error}") from error
            time_s = int(date.replace(tzinfo=date.tzinfo or UTC).timestamp()) + Decimal(fraction_text or 0)
            return parse_time_ns(replace(row, fields=[str(time_s)]), 0, SECOND_NS)
        if _OTHER_DATE_PATTERN.match(text):
            raise row.make_error(f"{text[:40]!r} is neither a plain number nor a date such as 2024-01-31 12:00:00.5")
    value = row.parse_number(column)
    if abs(value) * unit_ns > MAX_TIME_NS:
        raise row.make_error(f"the time {text[:40]} is too large for seconds; name its unit in a header, as in time_ns")
    return round(Decimal(text) * unit_ns) if value else 0


def parse_seconds(text: str) -> int:
    """Convert decimal seconds exactly to nanoseconds."""
    if not is_number(text) or abs(float(text)) * SECOND_NS > MAX_TIME_NS:
        raise InputError(f"{text!r} is not a time in seconds")
    return round(Decimal(text) * SECOND_NS)


def read_times(rows: Sequence[Row], unit_ns: int = SECOND_NS) -> Times:
    """Parse the first column of `rows` as increasing times, exactly to the nanosecond."""
    return require_increasing_times(rows, [parse_time_ns(row, 0, unit_ns) for row in rows])


def require_increasing_times(rows: Sequence[Row], times_ns: Sequence[int]) -> Times:
    """Return `times_ns` as an array, or raise `InputError` at the first of `rows` whose time does not increase."""
    times = np.array(times_ns, np.int64)
    _require_valid_rows(rows[1:], np.diff(times) > 0, "its time is not later than the row before")
    return times


def create_regular_times(count: int, fps: float) -> Times:
    """Return `count` timestamps from 0 at the rate `fps`."""
    if not MIN_FPS <= fps <= MAX_FPS:
        raise InputError(f"--fps must be from {MIN_FPS} to {MAX_FPS}, not {fps}")
    return np.round(np.arange(count) * SECOND_NS / fps).astype(np.int64)


def require_pose_coverage(path: Path, table_ns: Times, frames_ns: Times) -> None:
    """Raise `InputError` if one of `frames_ns` is outside the pose times `table_ns`, or inside a gap in them."""
    if outside_count := np.count_nonzero(~is_within_span(table_ns, frames_ns)):
        raise InputError(
            f"{path}: its poses span {format_time_span(table_ns)}, but the frames span {format_time_span(frames_ns)}, "
            f"so {outside_count} of {len(frames_ns)} have no pose. If the clocks differ, pass --start-time; to drop "
            "those frames, --trim"
        )
    if len(table_ns) < 2:
        return
    gap_frames = np.flatnonzero(is_in_gap(table_ns, detect_gaps(table_ns), frames_ns))
    if len(gap_frames):
        gap_ns = table_ns[np.searchsorted(table_ns, frames_ns[gap_frames[0]]) - 1 :][:2]
        raise InputError(
            f"{path}: has a gap from {format_time_span(gap_ns)}, so frame {gap_frames[0]} has no pose. To drop such "
            "frames and split the clip there, pass --trim"
        )


def detect_gaps(times_ns: Times) -> StepMask:
    """Return a mask of the steps between `times_ns` that are too long to interpolate across."""
    steps_ns = np.diff(times_ns)
    if not len(steps_ns):
        return np.zeros(0, bool)
    return steps_ns > np.clip(GAP_STEP_RATIO * np.median(steps_ns), *GAP_LIMITS_NS)


def is_in_gap(table_ns: Times, is_gap: StepMask, frames_ns: Times) -> Bool[np.ndarray, " frames"]:
    """Return a mask of the `frames_ns` in a gap of `table_ns`, more than `POSE_TOLERANCE_NS` from both its ends."""
    step_indices, elapsed_ns, steps_ns = find_bracketing_rows(table_ns, frames_ns)
    return is_gap[step_indices] & (np.minimum(elapsed_ns, steps_ns - elapsed_ns) > POSE_TOLERANCE_NS)


def is_within_span(table_ns: Times, frames_ns: Times) -> Bool[np.ndarray, " frames"]:
    """Return a mask of the `frames_ns` within the span of `table_ns`, extended by `POSE_TOLERANCE_NS`."""
    return (frames_ns >= table_ns[0] - POSE_TOLERANCE_NS) & (frames_ns <= table_ns[-1] + POSE_TOLERANCE_NS)


def format_time_span(times_ns: Times) -> str:
    """Format the first and last of `times_ns` in seconds."""
    return f"{times_ns[0] / SECOND_NS:.3f} to {times_ns[-1] / SECOND_NS:.3f} s"
