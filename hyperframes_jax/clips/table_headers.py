"""Read text tables with an optional header: locate the header, and parse the words and unit of each heading."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.geometry.text_files import COMMENT_PATTERN, DelimitedText, Row, is_number, read_text

MAX_PREAMBLE_LINE_COUNT = 10_000
MAX_HEADER_CHARACTERS = 20_000
MAX_QUOTED_HEADING_CHARACTERS = 60


def _expand_unit_names(scales: Mapping[str, float]) -> dict[str, float]:
    """Split the space-separated keys of `scales`, and add the plural of each name with more than two letters."""
    singulars = {name: scale for names, scale in scales.items() for name in names.split()}
    plurals = {f"{name}s": scale for name, scale in singulars.items() if len(name) > 2}
    return plurals | singulars


METRES_PER_UNIT = _expand_unit_names(
    {"m metre meter": 1, "cm centimetre centimeter": 0.01, "mm millimetre millimeter": 0.001}
)
METRES_PER_UNIT |= {"km": 1000, "ft": 0.3048, "feet": 0.3048, "inch": 0.0254, "inches": 0.0254}
RADIANS_PER_UNIT = _expand_unit_names({"rad radian": 1, "deg degree °": math.pi / 180})
NANOSECONDS_PER_UNIT = _expand_unit_names({"s sec second": 10**9, "ms msec milli millisecond": 10**6})
NANOSECONDS_PER_UNIT |= _expand_unit_names(
    {"us μs usec micro microsecond": 10**3, "ns nsec nano nanosec nanosecond": 1}
)

_UNIT_NAMES = {*METRES_PER_UNIT, *RADIANS_PER_UNIT, *NANOSECONDS_PER_UNIT}
_TRAILING_COMMENT_PATTERN = re.compile(r'"[^"]*"|(?<=\d)#|(?<=\d\s)#|(?<=[\s,;])#(?=\s)')
"""Matches a `#` that may start a comment. It also matches quoted text, so that a `#` inside quotes is skipped."""
_SUBSCRIPT_PATTERN = re.compile(r"(?i)(?:(?<=\bq)|(?<=position))\[\d\]")
_BRACKETS_PATTERN = re.compile(r"\[[^][]*\]|\([^()]*\)")

type _NumberedLine = tuple[int, str]


@dataclass(frozen=True)
class ColumnHeading:
    """`Position.X [mm]` has the words `position` and `x`, and the unit `mm`. `q[0]` has the words `q` and `[0]`."""

    index: int
    text: str
    words: tuple[str, ...]
    unit: str

    @classmethod
    def parse(cls, index: int, text: str) -> "ColumnHeading":
        """Split the heading `text` of column `index` into lower-case words and a unit, which may be empty."""
        normalised = unicodedata.normalize("NFKC", text)
        subscripts = _SUBSCRIPT_PATTERN.findall(normalised)
        normalised = _SUBSCRIPT_PATTERN.sub(" ", normalised)
        split_camel_case = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", _BRACKETS_PATTERN.sub(" ", normalised))
        words = re.findall(r"[^\W_]+|°", split_camel_case.casefold())
        brackets = _BRACKETS_PATTERN.search(normalised)
        unit = brackets[0][1:-1].strip().casefold() if brackets else ""
        if not unit and words and words[-1] in _UNIT_NAMES:
            unit = words.pop()
        return cls(index, text, (*words, *subscripts), unit)

    def get_unit_scale(self, path: Path, units: Mapping[str, float]) -> float:
        """Return the factor in `units` for this column's unit, or 1 if it has none."""
        if self.unit and self.unit not in units:
            symbols = ", ".join(name for name in units if len(name) <= 3)
            quoted_text = self.text[:MAX_QUOTED_HEADING_CHARACTERS]
            raise InputError(f"{path}: the column {quoted_text!r} has a unit that is not one of {symbols}")
        return units.get(self.unit, 1)


type ColumnClassifier = Callable[[ColumnHeading], str | None]
"""Returns the canonical name of a column, or None if the column is not used."""


@dataclass(frozen=True)
class TextTable:
    """A header, and a single-pass iterator over the data rows."""

    path: Path
    header: Sequence[str]
    """Empty if the file has none."""
    rows: Iterator[Row]

    def group_columns(self, classify_column: ColumnClassifier) -> dict[str, list[ColumnHeading]]:
        """Group the headings by canonical name."""
        return _group_headings(self.header, classify_column)

    def require_single_column(self, name: str, headings: Sequence[ColumnHeading]) -> ColumnHeading:
        """Return the only one of `headings`, the candidates for the column `name`, or raise `InputError`."""
        if len(headings) > 1:
            first, second = (heading.text[:MAX_QUOTED_HEADING_CHARACTERS] for heading in headings[:2])
            raise InputError(f"{self.path}: the columns {first!r} and {second!r} could both be {name}; rename one")
        return headings[0]


@dataclass
class _Preamble:
    """The result of scanning the lines above the data."""

    header_candidates: list[Sequence[str]] = field(default_factory=list)
    """The tokenisations of the header line that name all required columns."""
    title: Row | None = None
    """The last line that is not a comment, a header or data."""
    consumed_data: list[_NumberedLine] = field(default_factory=list)
    """The first data line, if the scan consumed it."""


def read_table(
    path: Path, classify_column: ColumnClassifier, is_complete: Callable[[set[str]], bool], expected_columns: str
) -> TextTable:
    """Read a table whose header is a line above the data, possibly a comment. A row of units may follow the header.

    Args:
        path: The text file.
        classify_column: Gives each heading its canonical name.
        is_complete: Whether a set of canonical names includes all required columns. Other lines are titles.
        expected_columns: A description of the required columns, for the error message.
    """
    text = DelimitedText(path, unicodedata.normalize("NFC", read_text(path)))
    lines = text.iterate_lines()
    preamble = _scan_preamble(text, lines, classify_column, is_complete)
    candidates = preamble.header_candidates
    remaining_lines = chain(preamble.consumed_data, lines)
    data_lines = ((number, line) for number, line in remaining_lines if not COMMENT_PATTERN.match(line))
    first_line = next(data_lines, None)
    if first_line is None:
        return TextTable(path, _trim_empty_fields(candidates[0]) if candidates else (), iter(()))
    if candidates:
        return _read_named_rows(text, first_line, data_lines, candidates, classify_column)
    if preamble.title and _is_incomplete_header(preamble.title, text.split_cells(*first_line), classify_column):
        raise preamble.title.make_error(
            f"the header must name the columns {expected_columns}; start any other line with #"
        )
    return TextTable(path, (), (text.split_words(*line) for line in chain([first_line], data_lines)))


def _scan_preamble(
    text: DelimitedText,
    lines: Iterator[_NumberedLine],
    classify_column: ColumnClassifier,
    is_complete: Callable[[set[str]], bool],
) -> _Preamble:
    """Consume `lines` up to the first data line, or the first header that is not a comment."""
    preamble = _Preamble()
    for number, line in islice(lines, MAX_PREAMBLE_LINE_COUNT):
        row = None if COMMENT_PATTERN.match(line) else text.split_words(number, line)
        if row and (row.is_data() or (preamble.header_candidates and any(map(is_number, row.fields)))):
            preamble.consumed_data = [(number, line)]
            break
        tokenisations = _tokenise_header(text, number, line)
        candidates = [names for names in tokenisations if is_complete(set(_group_headings(names, classify_column)))]
        if candidates:
            preamble.header_candidates = candidates
            if row:
                break
        elif row:
            preamble.title = text.split_cells(number, line)
    return preamble


def _read_named_rows(
    text: DelimitedText,
    first_line: _NumberedLine,
    other_lines: Iterator[_NumberedLine],
    header_candidates: Sequence[Sequence[str]],
    classify_column: ColumnClassifier,
) -> TextTable:
    """Create the table below a header. If `first_line` is a row of units, they are appended to the headings."""
    first_fields = _split_data_line(text, *first_line, 0).fields
    units = [cell.strip("[]()-").casefold() for cell in first_fields]
    has_unit_row = (_UNIT_NAMES.intersection(units) or not any(units)) and not any(map(is_number, first_fields))
    leading_lines = list(islice(other_lines, 1)) if has_unit_row else [first_line]
    if has_unit_row and leading_lines:
        first_fields = _split_data_line(text, *leading_lines[0], 0).fields
    names = _select_header(header_candidates, first_fields, classify_column)
    header = names
    if has_unit_row:
        units += [""] * len(names)
        header = [f"{name} [{unit}]" if unit else name for name, unit in zip(names, units, strict=False)]
    return TextTable(text.path, header, _iterate_data_rows(text, chain(leading_lines, other_lines), names))


def _group_headings(names: Sequence[str], classify_column: ColumnClassifier) -> dict[str, list[ColumnHeading]]:
    groups: dict[str, list[ColumnHeading]] = {}
    for index, name in enumerate(names):
        heading = ColumnHeading.parse(index, name)
        if canonical_name := classify_column(heading):
            groups.setdefault(canonical_name, []).append(heading)
    return groups


def _select_header(
    candidates: Sequence[Sequence[str]], first_fields: Sequence[str], classify_column: ColumnClassifier
) -> Sequence[str]:
    """Return the one of `candidates` that is as wide as the first data row, whose last cells may be empty."""
    headers = list(map(_trim_empty_fields, candidates))
    used_headers = [[name for name in names if classify_column(ColumnHeading.parse(0, name))] for names in headers]
    filled_width = len(_trim_empty_fields(first_fields))
    for group, width in ((headers, filled_width), (headers, len(first_fields)), (used_headers, filled_width)):
        if header := next((names for names in group if len(names) == width), None):
            return header
    return headers[0]


def _is_incomplete_header(title: Row, first_row: Row, classify_column: ColumnClassifier) -> bool:
    """Whether `title` was intended as a header: it names several known columns, or is as wide as `first_row`."""
    known_column_count = len(_group_headings(title.fields, classify_column))
    has_same_width = len(_trim_empty_fields(title.fields)) == len(_trim_empty_fields(first_row.fields))
    return known_column_count > 2 or has_same_width


def _tokenise_header(text: DelimitedText, number: int, line: str) -> list[Sequence[str]]:
    """Return the possible splits of `line` into column names: as cells, and as the words of a sentence."""
    if len(line) > MAX_HEADER_CHARACTERS:
        return []
    uncommented = re.sub(r'^(\s*"?)(?:#|//)+', r"\1", line)
    with_joined_units = _BRACKETS_PATTERN.sub(lambda match: re.sub(r"[\s,;]", "", match[0]), uncommented)
    with_joined_units = re.sub(r"(?<=[^\s,;]) +(?=[\[(])", "", with_joined_units)
    sentences = [*with_joined_units.split(":"), re.sub(r"[][()]", " ", uncommented)]
    cells = text.split_cells(number, with_joined_units).fields
    return [cells, *(re.findall(r'[^\s,;"]+', sentence) for sentence in sentences)]


def _split_data_line(text: DelimitedText, number: int, line: str, column_count: int) -> Row:
    """Split `line` into cells. A `#` starts a comment after `column_count` cells, and is text before that."""
    matches = _TRAILING_COMMENT_PATTERN.finditer(line) if "#" in line else ()
    if comment := next((match for match in matches if match[0] == "#"), None):
        row = text.split_cells(number, line[: comment.start()])
        if len(row.fields) >= column_count:
            return row
    row = text.split_cells(number, line)
    if len(row.fields) != column_count and "\t" in line:
        whitespace_row = text.split_words(number, line)  # The columns may be aligned with both tabs and spaces.
        if len(whitespace_row.fields) == column_count:
            return whitespace_row
    return row


def _iterate_data_rows(text: DelimitedText, lines: Iterable[_NumberedLine], header: Sequence[str]) -> Iterator[Row]:
    """Yield rows that are no wider than `header`. A repeated header, as in concatenated files, is skipped."""
    for number, line in lines:
        row = _split_data_line(text, number, line, len(header))
        if any(row.fields[len(header) :]):
            row.require_field_count(len(header), "the header")
        fields = row.fields[: len(header)]
        if fields != header:
            yield Row(row.path, number, fields, original_fields=row.original_fields)


def _trim_empty_fields(fields: Sequence[str]) -> Sequence[str]:
    return fields[: max((index + 1 for index, text in enumerate(fields) if text), default=0)]
