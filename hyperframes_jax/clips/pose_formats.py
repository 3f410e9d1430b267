"""Open pose files of any format as text tables, and identify their columns.

The formats are delimited text, JSON, NumPy arrays, and directories of one matrix per frame. Columns are recognised by
the names that ROS, EuRoC, PX4, pandas and hand-written files use.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import dropwhile
from pathlib import Path
from typing import Any

import numpy as np

from hyperframes_jax.clips.images import list_images
from hyperframes_jax.clips.table_headers import NANOSECONDS_PER_UNIT, ColumnHeading, TextTable, read_table
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.geometry.text_files import (
    MAX_TABLE_BYTES,
    Row,
    get_entry_value,
    parse_text_value,
    read_json,
    read_text,
    split_rows,
    wrap_parse_errors,
)

QUATERNION_COLUMNS = ("qx", "qy", "qz", "qw")
ANGLE_COLUMNS = ("roll", "pitch", "yaw")
MATRIX_COLUMNS = tuple(f"r{row}{column}" for row in "123" for column in "123")
LAST_ROW_COLUMNS = ("r41", "r42", "r43", "r44")
TUM_COLUMNS = ("time", "x", "y", "z", *QUATERNION_COLUMNS)
KITTI_COLUMNS = (*MATRIX_COLUMNS[:3], "x", *MATRIX_COLUMNS[3:6], "y", *MATRIX_COLUMNS[6:], "z")
EXPECTED_COLUMNS = "time, x, y, z, qx, qy, qz, qw; or time, x, y, yaw (anticlockwise from x)"
Z_DOWN_WORDS = {"ned", "frd", "down"}
"""A position column with one of these words is in a z-down world."""
MAX_MATRIX_FILE_BYTES = 2**20
MAX_JSON_COLUMN_COUNT = 256
MAX_JSON_PREFIX_CHARACTERS = 200

_TIME_WORDS = {"t", "ts", "time", "times", "stamp", "stamps", "timestamp", "timestamps", "datetime"}
_POSITION_WORDS = {"p", "t", "pos", "position", "positions", "trans", "translation", "location"}
_ROTATION_WORDS = {"q", "quat", "quaternion", "orientation", "ori", "rot", "rotation"}
_MESSAGE_WORDS = {"field", "pose", "poses", "transform", "odom", "gt"}
_QUALIFIER_WORDS = {*_MESSAGE_WORDS, "robot", "base", "cam", "camera", "utm", "map", "world"}
"""Words that name a message field or a coordinate frame, and do not affect a column's classification."""
_NON_POSE_WORDS = {"twist", "vel", "velocity", "rate", "std", "sigma", "cov", "covariance", "var", "err", "error"}
_FRAME_NUMBER_HEADINGS = (["frame"], ["index"], ["id"], ["seq"], ["frame", "id"], ["frame", "index"])
_SYNONYMS = {"easting": "x", "northing": "y", "theta": "yaw"}
_PX4_COLUMNS: dict[tuple[str, ...], str] = {("q", f"[{index}]"): f"q{axis}" for index, axis in enumerate("wxyz")}
_PX4_COLUMNS |= {("position", f"[{index}]"): axis for index, axis in enumerate("xyz")}
_MATRIX_KEYS = ("pose", "poses", "matrix", "transform", "t", "world_from_base", "world_from_camera")
_ARRAY_ROW_SHAPES = [(4, 4), (3, 4), (8,), (12,), (16,)]


def classify_pose_column(heading: ColumnHeading) -> str | None:
    """Return the canonical name of a column, such as `time`, `frame`, `x`, `qw` or `yaw`; None if it is not used."""
    if heading.words in _PX4_COLUMNS:
        return _PX4_COLUMNS[heading.words]
    words = [part for word in heading.words for part in _split_axis_suffix(_SYNONYMS.get(word, word))]
    if _NON_POSE_WORDS.intersection(words):
        return None
    if words in _FRAME_NUMBER_HEADINGS:
        return "frame"
    axes = [word for word in words if word in ("x", "y", "z", "w")]
    if len(axes) == 1:
        other_words = set(words) - {*axes, *_QUALIFIER_WORDS, *Z_DOWN_WORDS, "enu", "up"}
        if other_words & _ROTATION_WORDS:
            return f"q{axes[0]}"
        is_position = axes != ["w"] and (not other_words or other_words & _POSITION_WORDS)
        return axes[0] if is_position else None
    angle_words = set(words) - _QUALIFIER_WORDS - _ROTATION_WORDS - {"angle", "euler", "ned", "enu"}
    if len(angle_words) == 1 and angle_words <= {*ANGLE_COLUMNS, *MATRIX_COLUMNS}:
        return angle_words.pop()
    has_time_word = any(word in _TIME_WORDS or "time" in word or "stamp" in word for word in words)
    has_only_time_unit = not words and heading.unit in NANOSECONDS_PER_UNIT
    return "time" if has_time_word or has_only_time_unit else None


def _split_axis_suffix(word: str) -> tuple[str, ...]:
    """Split a position or rotation word from its axis, as `qx` into `q` and `x`."""
    match = re.fullmatch(r"(.+)([xyzw])", word)
    return match.groups() if match and match[1] in _POSITION_WORDS | _ROTATION_WORDS else (word,)


def is_px4_column(heading: ColumnHeading) -> bool:
    """Whether `heading` is one of PX4's `q[0]` to `q[3]` or `position[0]` to `position[2]`."""
    return heading.words in _PX4_COLUMNS


def has_pose_columns(names: set[str]) -> bool:
    """Whether the canonical column `names` include a position and a rotation."""
    has_rotation = any(names.issuperset(group) for group in (QUATERNION_COLUMNS, MATRIX_COLUMNS, ["yaw"]))
    return {"x", "y"} <= names and has_rotation


def rank_time_column(heading: ColumnHeading) -> tuple[bool, bool]:
    """Return a sort key: a message's header stamp precedes its recording time, and plain names precede others."""
    return "header" not in heading.words, not _TIME_WORDS.issuperset(heading.words)


def open_pose_file(path: Path) -> TextTable:
    """Open an npy, JSON or text file of poses as a table."""
    if path.suffix.lower() == ".npy":
        return _open_array(path)
    if path.suffix.lower() == ".json":
        with wrap_parse_errors(path):
            return _convert_json_to_table(path, read_json(path))
    return read_table(path, classify_pose_column, has_pose_columns, EXPECTED_COLUMNS)


def list_matrix_files(directory: Path) -> list[Path]:
    """List the text files with `pose` in their names, or else all text files, in natural order."""
    if not any(path.suffix.lower() == ".txt" for path in directory.iterdir()):
        raise InputError(f"{directory}: holds no poses; a directory takes one .txt file per frame, each a 4x4 matrix")
    paths = list_images(directory, (".txt",))
    return [path for path in paths if "pose" in path.name.lower()] or paths


def open_matrix_files(directory: Path, paths: Iterable[Path]) -> TextTable:
    """Open `paths`, which each contain one 4x4 matrix, as a table with one row per file."""
    return TextTable(directory, (), map(_read_matrix_row, paths))


def _read_matrix_row(path: Path) -> Row:
    rows = dropwhile(lambda row: not row.is_data(), split_rows(path, read_text(path, MAX_MATRIX_FILE_BYTES)))
    fields = [field for row in rows for field in row.fields]
    return Row(path, 1, fields, "matrix").require_field_count(16, "a 4x4 pose")


def _open_array(path: Path) -> TextTable:
    try:
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise ValueError(f"larger than the limit of {MAX_TABLE_BYTES // 2**20} MiB")
        array = np.lib.format.open_memmap(path, "r")
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{path}: unreadable array: {getattr(error, 'strerror', None) or error}") from error
    header = array.dtype.names or ()
    row_shapes = [()] if header else _ARRAY_ROW_SHAPES
    if not array.ndim or array.shape[1:] not in row_shapes or not (header or array.dtype.kind in "iuf"):
        raise InputError(
            f"{path}: is {array.dtype} {array.shape}, not numbers of shape (N, 4, 4), (N, 3, 4), (N, 8), (N, 12) or "
            "(N, 16), nor a structured array with named columns"
        )
    records = (record.tolist() if header else record.ravel().tolist() for record in np.asarray(array))
    rows = (Row(path, index, list(map(str, record)), "pose") for index, record in enumerate(records))
    return TextTable(path, header, rows)


def _convert_json_to_table(path: Path, document: Any) -> TextTable:
    records = _list_json_records(document)
    has_keys = bool(records) and isinstance(records[0], dict)
    first_fields = dict(_flatten_json_fields(records[0], "")) if has_keys else {}
    header = [
        name for name in first_fields if classify_pose_column(ColumnHeading.parse(0, name)) or name in LAST_ROW_COLUMNS
    ]
    if has_keys and not 0 < len(header) <= MAX_JSON_COLUMN_COUNT:
        raise ValueError(f"its poses need {EXPECTED_COLUMNS}; or a 4x4 matrix named pose")

    def iterate_rows() -> Iterator[Row]:
        for index, record in enumerate(records):
            with wrap_parse_errors(f"{path}, pose {index}"):
                if has_keys:
                    fields = dict(_flatten_json_fields(record, ""))
                    values = [fields.get(name, "") for name in header]
                else:
                    values = _flatten_json_array(record)
            yield Row(path, index, values, "pose")

    return TextTable(path, header, iterate_rows())


def _list_json_records(document: Any) -> Sequence[Any]:
    """Return one record per pose, from a list, a list under a key, or a mapping of columns."""
    if isinstance(document, list):
        return document
    nested_records = get_entry_value(document, "poses", "frames", "trajectory", "data")
    columns = {}
    if isinstance(document, dict):
        columns = {key: value for key, value in document.items() if isinstance(value, list)}
    has_time_column = any(classify_pose_column(ColumnHeading.parse(0, key)) == "time" for key in columns)
    if isinstance(nested_records, list) and not has_time_column:
        return nested_records
    if not columns or len(set(map(len, columns.values()))) > 1:
        raise ValueError('is not a list of poses, a list under "poses", or columns of one length')
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _flatten_json_fields(value: Any, name: str) -> Iterator[tuple[str, str]]:
    """Yield a column name and the text of each scalar in `value`, whose dotted key is `name`."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flatten_json_fields(item, f"{name[-MAX_JSON_PREFIX_CHARACTERS:]}.{key}".lstrip("."))
    elif isinstance(value, list):
        yield from _name_array_elements(value, name)
    else:
        yield name, parse_text_value(value, name)


def _name_array_elements(values: list[Any], name: str) -> Iterable[tuple[str, str]]:
    """Assign column names to the elements of a transform, quaternion, position or rotation matrix. Ignore others."""
    if name.rpartition(".")[2].lower() in _MATRIX_KEYS:
        elements = _flatten_json_array(values)
        if len(elements) in (12, 16):
            return zip((*KITTI_COLUMNS, *LAST_ROW_COLUMNS), elements, strict=False)
    words = ColumnHeading.parse(0, name).words
    if len(values) == 4 and words and words[-1] in ("xyzw", "wxyz"):
        return zip((f"q{axis}" for axis in words[-1]), _flatten_json_array(values), strict=True)
    x_column = classify_pose_column(ColumnHeading.parse(0, f"x.{name}"))
    if x_column == "x" and len(values) in (2, 3):
        return zip((f"{axis}.{name}" for axis in "xyz"), _flatten_json_array(values), strict=False)
    if x_column == "qx":
        elements = _flatten_json_array(values)
        if len(elements) == len(MATRIX_COLUMNS):
            return zip(MATRIX_COLUMNS, elements, strict=True)
        if len(values) == 4:
            raise ValueError(
                f"{name!r} does not state whether w comes first or last; name it {name}_xyzw or {name}_wxyz"
            )
    return ()


def _flatten_json_array(value: Any) -> list[str]:
    """Return the text of each element of a scalar, a list, or a list of lists."""
    elements = []
    for row in value if isinstance(value, list) else [value]:
        elements += row if isinstance(row, list) else [row]
    return [parse_text_value(element, "an entry of a pose") for element in elements]
