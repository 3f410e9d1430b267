"""Read and write the project's CSV tables of boxes, which have one box per row.

- A clip's labels.csv has 3D boxes, each in the base frame of its frame.
- A clip's boxes2d.csv has 2D boxes, in the pixels of the undistorted images.
- A detections directory has a model's 3D boxes in boxes.csv, and their provenance in boxes.json.
"""

import csv
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from hyperframes_jax.clips.table_headers import METRES_PER_UNIT, RADIANS_PER_UNIT, ColumnHeading, TextTable, read_table
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.serialization import read_dataclass, write_dataclass
from hyperframes_jax.geometry.boxes import Box, Box2D
from hyperframes_jax.geometry.text_files import Row

FORMAT_VERSION = 1
BOXES_2D_FILE_NAME = "boxes2d.csv"
DETECTIONS_FILE_NAME = "boxes.csv"
LABEL_COLUMNS = ("frame", "track", "class", "x", "y", "z", "length", "width", "height", "yaw", "occlusion")
ESTIMATE_COLUMNS = ("score", "vx", "vy")
"""The additional columns of boxes that a model detected."""
DETECTIONS_COLUMNS = (*LABEL_COLUMNS[:-1], *ESTIMATE_COLUMNS)
BOXES_2D_COLUMNS = ("frame", "track", "class", "left", "top", "right", "bottom", "occlusion", "camera")
UNLABELLED_CLASS = "unlabelled"
"""The class of a row that has no track, and marks its frame as not labelled."""
MAX_UNITLESS_YAW_RAD = 4 * math.pi
MAX_TRACK_ID_CHARACTERS = 19

_FORMULA_START_PATTERN = re.compile(r"^(?='*[\t\r\n])|(?:^|(?<=;))(?='*\s*[-=+@])")
"""The positions at which a spreadsheet may start a formula. In many locales it also splits cells at semicolons."""
_FORMULA_ESCAPE_PATTERN = re.compile(r"^'(?='*[\t\r\n])|(?:^|(?<=;))'(?='*\s*[-=+@])")
_OPTIONAL_COLUMNS = {"track", "occlusion", "camera", *ESTIMATE_COLUMNS}
_GEOMETRY_UNITS = dict.fromkeys(LABEL_COLUMNS[3:9], METRES_PER_UNIT) | {"yaw": RADIANS_PER_UNIT}
_MPS_PER_UNIT = {"m/s": 1, "km/h": 1 / 3.6}
_SYNONYMS = {
    **dict.fromkeys(("frameid", "frameindex"), "frame"),
    **dict.fromkeys(("trackid", "objectid"), "track"),
    **dict.fromkeys(("classname", "label", "type", "category"), "class"),
    **{f"{prefix}{axis}": axis for axis in "xyz" for prefix in ("c", "center", "centre")},
    **{"l": "length", "w": "width", "h": "height"},
}


def read_labels(path: Path, frame_count: int) -> list[list[Box] | None]:
    """Read the 3D boxes of each frame; None for a frame that is marked as not labelled."""
    frame_rows, headings = _read_frame_rows(path, (*LABEL_COLUMNS, *ESTIMATE_COLUMNS), frame_count)
    geometry_scales = [headings[name].get_unit_scale(path, units) for name, units in _GEOMETRY_UNITS.items()]
    velocity_scales = [headings[name].get_unit_scale(path, _MPS_PER_UNIT) for name in ("vx", "vy") if name in headings]
    track_ids = _iterate_track_ids(frame_rows)

    def parse_boxes(rows: Sequence[Row]) -> Iterator[Box]:
        frame_track_ids = set()
        for row in rows:
            x, y, z, length, width, height, yaw = _parse_scaled_numbers(row, 3, 10, geometry_scales)
            if min(length, width, height) <= 0:
                raise row.make_error("length, width and height must be positive")
            if abs(yaw) > MAX_UNITLESS_YAW_RAD and not headings["yaw"].unit:
                raise row.make_error("the yaw is over two revolutions in radians; name its column yaw_deg or yaw_rad")
            track_id = next(track_ids)
            if track_id in frame_track_ids:
                raise row.make_error(f"track {row.fields[1][:40]} appears twice in frame {row.fields[0]}")
            frame_track_ids.add(track_id)
            occlusion = row.parse_integer(10) if row.fields[10] else 0
            score = row.parse_numbers(11, 12)[0] if row.fields[11] else 1.0
            velocity_mps = None
            if row.fields[12] and row.fields[13]:
                vx, vy = _parse_scaled_numbers(row, 12, 14, velocity_scales)
                velocity_mps = vx, vy
            yield Box(track_id, row.fields[2], (x, y, z), (length, width, height), yaw, occlusion, score, velocity_mps)

    return [None if rows is None else list(parse_boxes(rows)) for rows in frame_rows]


def _parse_scaled_numbers(row: Row, start: int, stop: int, scales: Sequence[float]) -> list[float]:
    return [value * scale for value, scale in zip(row.parse_numbers(start, stop), scales, strict=True)]


def read_boxes_2d(path: Path, frame_count: int) -> list[list[Box2D] | None]:
    """Read the 2D boxes of each frame; None for a frame that is marked as not labelled."""
    frame_rows, _ = _read_frame_rows(path, BOXES_2D_COLUMNS, frame_count)
    track_ids = _iterate_track_ids(frame_rows)
    return [None if rows is None else [_parse_box_2d(row, next(track_ids)) for row in rows] for rows in frame_rows]


def _parse_box_2d(row: Row, track_id: int) -> Box2D:
    left, top, right, bottom = row.parse_numbers(3, 7)
    if left >= right or top >= bottom:
        raise row.make_error("left must be less than right, and top less than bottom")
    occlusion = row.parse_integer(7) if row.fields[7] else 0
    camera_index = row.parse_integer(8) if row.fields[8] else 0
    return Box2D(track_id, row.fields[2], (left, top, right, bottom), occlusion, camera_index)


def _open_box_table(path: Path, columns: Sequence[str]) -> tuple[TextTable, dict[str, ColumnHeading]]:
    """Open the table, and identify the heading of each of `columns` that it has. An exact name precedes a synonym."""

    def classify_column(heading: ColumnHeading) -> str | None:
        name = "".join(heading.words)
        if name not in columns:
            name = _SYNONYMS.get(name, "")
        return name if name in columns else None

    required_columns = set(columns) - _OPTIONAL_COLUMNS
    table = read_table(path, classify_column, required_columns.issubset, ",".join(columns))
    if not table.header:
        raise InputError(f"{path}: a header must name the columns {','.join(columns)}")
    headings = {}
    for name, candidates in table.group_columns(classify_column).items():
        exact_matches = [heading for heading in candidates if heading.words == (name,)]
        headings[name] = table.require_single_column(name, exact_matches or candidates)
    return table, headings


def _read_frame_rows(
    path: Path, columns: Sequence[str], frame_count: int
) -> tuple[list[list[Row] | None], Mapping[str, ColumnHeading]]:
    """Read each frame's rows, with their fields in the order of `columns`, which begin with frame, track and class."""
    table, headings = _open_box_table(path, columns)
    column_indices = [headings[name].index if name in headings else len(table.header) for name in columns]
    frame_rows: list[list[Row]] = [[] for _ in range(frame_count)]
    unlabelled_frames = set()
    for table_row in table.rows:
        fields = [table_row.fields[index] if index < len(table_row.fields) else "" for index in column_indices]
        fields[2] = _FORMULA_ESCAPE_PATTERN.sub("", table_row.get_text(column_indices[2]))
        track_name, class_name = fields[1:3]
        row = Row(path, table_row.line, fields)
        frame = row.parse_integer(0)
        if not 0 <= frame < frame_count:
            raise row.make_error(f"frame {frame} is outside the clip's {frame_count} frames, which count from 0")
        if not class_name:
            raise row.make_error("the class is empty")
        if class_name.lower() == UNLABELLED_CLASS and not track_name:
            unlabelled_frames.add(frame)
        else:
            frame_rows[frame].append(row)
    frames = [None if frame in unlabelled_frames and not rows else rows for frame, rows in enumerate(frame_rows)]
    return frames, headings


def _iterate_track_ids(frame_rows: Sequence[Sequence[Row] | None]) -> Iterator[int]:
    return iter(assign_track_ids([row.fields[1] for rows in frame_rows for row in rows or []]))


def assign_track_ids(names: Sequence[str]) -> list[int]:
    """Convert track `names` to ids. Integers keep their value; other names, and each empty one, get higher ids."""
    integer_texts = {name: name.removesuffix(".0") for name in names}
    track_ids = {
        name: int(text)
        for name, text in integer_texts.items()
        if text.removeprefix("-").isdecimal() and len(text) <= MAX_TRACK_ID_CHARACTERS
    }
    unused_ids = count(max(track_ids.values(), default=-1) + 1)
    track_ids |= {name: next(unused_ids) for name in integer_texts if name and name not in track_ids}
    return [track_ids[name] if name else next(unused_ids) for name in names]


def escape_formula(text: str) -> str:
    """Insert an apostrophe where a spreadsheet would evaluate `text`. The readers remove it again."""
    return _FORMULA_START_PATTERN.sub("'", text)


def write_labels(path: Path, boxes: Sequence[Sequence[Box] | None]) -> None:
    """Write the 3D `boxes` of each frame; None marks a frame as not labelled. If all are None, write no file."""
    _write_box_table(path, LABEL_COLUMNS, _format_box_fields, boxes)


def write_boxes_2d(path: Path, boxes: Sequence[Sequence[Box2D] | None]) -> None:
    """Write the 2D `boxes` of each frame; None marks a frame as not labelled. If all are None, write no file."""
    _write_box_table(path, BOXES_2D_COLUMNS, _format_box_2d_fields, boxes)


def _format_box_fields(box: Box) -> list[object]:
    return [*map(float, (*box.centre_m, *box.size_m, box.yaw)), box.occlusion]


def _format_box_2d_fields(box: Box2D) -> list[object]:
    return [*map(float, box.corners), box.occlusion, box.camera]


def _write_box_table[T: (Box, Box2D)](
    path: Path,
    columns: Sequence[str],
    format_fields: Callable[[T], Iterable[object]],
    frame_boxes: Sequence[Sequence[T] | None],
) -> None:
    """Write one row per box. `format_fields` returns the fields that follow frame, track and class."""
    if all(boxes is None for boxes in frame_boxes):
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(columns)
        for frame, boxes in enumerate(frame_boxes):
            if boxes is None:
                writer.writerow(_pad_row([frame, "", UNLABELLED_CLASS], len(columns)))
            else:
                writer.writerows(
                    [frame, box.track, escape_formula(box.class_name), *format_fields(box)] for box in boxes
                )


def _pad_row(fields: Sequence[object], column_count: int) -> list[object]:
    return [*fields, *[""] * (column_count - len(fields))]


@dataclass(frozen=True)
class DetectionProvenance:
    """The JSON file that marks the table of the same stem as model-labelled. The field names are its keys."""

    model: str
    skipped_frames: tuple[int, ...] = ()
    """The frames that the model did not process."""
    labels: str = "model-labelled"

    def write(self, table_path: Path) -> None:
        """Write the provenance beside `table_path`."""
        write_dataclass(table_path.with_suffix(".json"), self, FORMAT_VERSION)

    @classmethod
    def read(cls, table_path: Path) -> "DetectionProvenance | None":
        """Read the provenance beside `table_path`; None if there is no such file, or it is an unrelated JSON file."""
        path = table_path.with_suffix(".json")
        is_provenance = path.is_file() and f'"{cls.labels}"'.encode() in path.read_bytes()
        return read_dataclass(path, cls, FORMAT_VERSION) if is_provenance else None


def write_detections(directory: Path, boxes: Sequence[Sequence[Box] | None], model: str) -> None:
    """Write the `boxes` of each frame, with None for a skipped frame. A box with a negative track gets a unique id."""
    track_ids = (box.track for frame_boxes in boxes for box in frame_boxes or () if box.track >= 0)
    unused_ids = count(max(track_ids, default=-1) + 1)
    table_path = directory / DETECTIONS_FILE_NAME
    with table_path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(DETECTIONS_COLUMNS)
        for frame, frame_boxes in enumerate(boxes):
            for box in frame_boxes or ():
                track_id = next(unused_ids) if box.track < 0 else box.track
                numbers = (*box.centre_m, *box.size_m, box.yaw, box.score, *(box.velocity_mps or ()))
                fields = [frame, track_id, escape_formula(box.class_name), *(f"{number:.7g}" for number in numbers)]
                writer.writerow(_pad_row(fields, len(DETECTIONS_COLUMNS)))
    skipped_frames = tuple(frame for frame, frame_boxes in enumerate(boxes) if frame_boxes is None)
    DetectionProvenance(model, skipped_frames).write(table_path)


def is_detections_path(path: Path) -> bool:
    """Whether `path` is a detections directory, or its table."""
    return (path / DETECTIONS_FILE_NAME).is_file() or (path.name == DETECTIONS_FILE_NAME and path.is_file())


def get_detections_table(path: Path) -> Path:
    """Return the table in the detections directory `path`, or `path` itself if it is not a directory."""
    return path / DETECTIONS_FILE_NAME if path.is_dir() else path


def read_detections(path: str | Path, frame_count: int) -> list[list[Box] | None]:
    """Read the boxes of each frame from a detections directory or its table; None for a skipped frame."""
    table_path = get_detections_table(Path(path))
    if not table_path.is_file():
        raise InputError(f"{table_path}: no such file; `hyperframes lidar detect` and `lift` write it")
    provenance = DetectionProvenance.read(table_path)
    skipped_frames = set(provenance.skipped_frames if provenance else ())
    frame_boxes = read_labels(table_path, frame_count)
    return [None if frame in skipped_frames and not boxes else boxes for frame, boxes in enumerate(frame_boxes)]
