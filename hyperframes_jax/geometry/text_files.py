"""Parse untrusted text files: delimited tables, JSON, YAML and XML.

Every error names its file, and the line if there is one. Sizes are bounded, so a small file cannot expand in memory.
"""

import csv
import json
import math
import re
import unicodedata
from collections.abc import Generator, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import yaml

from hyperframes_jax.core.errors import InputError

MAX_TABLE_BYTES = 256 * 2**20
MAX_LINE_CHARACTERS = 2**20
MAX_ERROR_CHARACTERS = 400
MAX_COMPARED_VALUES = 256
"""YAML aliases can make a value exponentially large, so no more of its elements are visited."""
MAX_ARRAY_ROWS = 16
MAX_ARRAY_VALUES = 256
COMMENT_PATTERN = re.compile(r'\s*"?(?:#|%|//|```)')
"""Matches the start of a comment line."""

# One logical line: a quoted cell may contain line breaks.
_LINE_PATTERN = re.compile(r'(#[^\n]*|(?:(?<![^,;\t\n])(?:"[^"]*")+(?![^,;\t\n])|[^\n"]+|")*)\n?')
_WORD_PATTERN = re.compile(r'[^\s;"\[\]]+')
_NUMERIC_PATTERN = re.compile(r"(?i)[-+]?(?:[\d.,]+(?:e[-+]?\d+)?|nan|inf)")
_DECIMAL_COMMA_PATTERN = re.compile(r"[-+]?\d+,\d+(?:[eE][-+]?\d+)?")
# After more digits a point cannot separate thousands. Spreadsheets keep it in long timestamps, which are text.
_DECIMAL_POINT_PATTERN = re.compile(r"[-+]?\d{0,3}\.\d+(?:[eE][-+]?\d+)?")
# A number whose comma cannot be a thousands separator.
_UNAMBIGUOUS_COMMA_PATTERN = re.compile(
    r"(?<![\d,.])(?:(?:0|\d{4,}),\d+|\d+,(?:\d\d?|\d{4,}|\d+[eE][-+]?\d+))(?![\d,.])"
)


def read_text(path: Path, max_bytes: int = MAX_TABLE_BYTES) -> str:
    """Read a UTF-8 file of at most `max_bytes`. Raises `InputError`."""
    try:
        with path.open("rb") as file:
            # The size of a pipe is unknown until it is read.
            if path.stat().st_size > max_bytes or len(content := file.read(max_bytes + 1)) > max_bytes:
                raise InputError(f"{path}: larger than the limit of {max_bytes // 2**20} MiB")
        return content.decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from error


def is_number(text: str) -> bool:
    """Return whether `text` parses as a finite float."""
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False


@dataclass(frozen=True, slots=True)
class Row:
    """The fields of one row of a table, with its location for error messages."""

    path: Path
    line: int
    fields: Sequence[str]
    line_label: str = "line"
    """The word that precedes `line` in error messages."""
    original_fields: Sequence[str] | None = None
    """The fields as written, if `fields` has their decimal commas converted to points."""

    def get_text(self, column: int) -> str:
        """Return one field as it was written, or an empty string if the row is shorter."""
        fields = self.original_fields or self.fields
        return fields[column] if column < len(fields) else ""

    def make_error(self, cause: str) -> InputError:
        """Build an error that names this row's file and line."""
        return InputError(f"{self.path}, {self.line_label} {self.line}: {cause}")

    def require_field_count(self, count: int, description: str) -> "Row":
        """Return this row, or raise `InputError` unless it has the `count` fields that `description` takes."""
        if len(self.fields) != count:
            raise self.make_error(
                f"has {len(self.fields)} values, but {description} takes {count} (decimals take a point)"
            )
        return self

    def parse_numbers(self, start: int = 0, stop: int | None = None) -> list[float]:
        """Parse `fields[start:stop]` as finite floats."""
        return [self.parse_number(column) for column in range(len(self.fields))[start:stop]]

    def parse_number(self, column: int) -> float:
        """Parse one field as a finite float."""
        field = self.fields[column]
        if is_number(field):
            return float(field)
        if not field:
            raise self.make_error("a value is missing")
        hint = "; use one kind of decimal mark, and no mark between thousands" if "," in field else ""
        raise self.make_error(f"{field[:40]!r} is not a finite number{hint}")

    def parse_integer(self, column: int) -> int:
        """Parse one field as an integer, which may be written as a float."""
        value = self.parse_number(column)
        if value % 1:
            raise self.make_error(f"{self.fields[column]!r} is not an integer")
        return int(value)

    def is_data(self) -> bool:
        """Return whether most non-empty fields are numeric, unlike those of a title or a header."""
        fields = [field for field in self.fields if field]
        numeric_count = sum(bool(_NUMERIC_PATTERN.fullmatch(field)) for field in fields)
        return 2 * numeric_count > len(fields)

    def is_keyed(self) -> bool:
        """Return whether the row has a key and a number, as in `width: 640`."""
        has_key = ":" in self.fields[0] or any(field.endswith(":") for field in self.fields)
        return has_key and any(is_number(field.strip("{}")) for field in self.fields)


@dataclass(frozen=True)
class DelimitedText:
    """A table whose delimiter is detected line by line. Unambiguous decimal commas are converted to points."""

    path: Path
    content: str

    def iterate_lines(self) -> Iterator[tuple[int, str]]:
        """Yield the line number and the text of each line that is not blank."""
        line_number = 1
        for match in _LINE_PATTERN.finditer(self.content.replace("\r\n", "\n").replace("\r", "\n")):
            line = match[1]
            if len(line) > MAX_LINE_CHARACTERS:
                raise InputError(f"{self.path}, line {line_number}: longer than {MAX_LINE_CHARACTERS:,} characters")
            if line.strip(' \t,;"\N{NO-BREAK SPACE}'):
                yield line_number, line.replace("\N{MINUS SIGN}", "-")
            line_number += 1 + line.count("\n")

    def split_cells(self, line_number: int, line: str) -> Row:
        """Split `line` as CSV: a cell may be empty, or contain spaces and quoted delimiters."""
        delimiter = _detect_delimiter(line)
        if delimiter == " ":
            line = " ".join(line.split())
        try:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        except csv.Error as error:
            raise InputError(f"{self.path}, line {line_number}: {error}") from error
        return self._make_row(line_number, [cell.strip() for cell in cells])

    def split_words(self, line_number: int, line: str) -> Row:
        """Split `line` at spaces, commas, semicolons, quotes and brackets, and drop a trailing `#` comment."""
        line = line.partition("#")[0]
        if "," not in line:
            return Row(self.path, line_number, _WORD_PATTERN.findall(line))
        if '"' not in line and _detect_delimiter(line) == ",":
            line = line.replace(",", " ")
        fields = []
        for word in _WORD_PATTERN.findall(line):
            fields += [word] if _DECIMAL_COMMA_PATTERN.fullmatch(word) else filter(None, word.split(","))
        return self._make_row(line_number, fields)

    def _make_row(self, line_number: int, fields: list[str]) -> Row:
        has_comma = "," in "".join(fields)
        if has_comma and self._has_decimal_commas and not any(map(_DECIMAL_POINT_PATTERN.fullmatch, fields)):
            converted = [text.replace(",", ".") if _DECIMAL_COMMA_PATTERN.fullmatch(text) else text for text in fields]
            return Row(self.path, line_number, converted, original_fields=fields)
        return Row(self.path, line_number, fields)

    @cached_property
    def _has_decimal_commas(self) -> bool:
        return bool(_UNAMBIGUOUS_COMMA_PATTERN.search(self.content))


def _detect_delimiter(line: str) -> str:
    """Detect the delimiter. A line of n cells may have n decimal commas, so a comma has the lowest priority."""
    unquoted = re.sub(r'"[^"]*"', "_", line) if '"' in line else line
    comma_count = unquoted.count(",")
    for delimiter in ";\t":
        if delimiter in unquoted and comma_count <= unquoted.count(delimiter) + 1 and ",\t" not in unquoted:
            return delimiter
    words = unquoted.split()
    is_space_delimited = len(words) > 1 and all(_DECIMAL_COMMA_PATTERN.fullmatch(word) for word in words if "," in word)
    return " " if is_space_delimited else ","


def split_rows(path: Path, text: str) -> Iterator[Row]:
    """Split each line of `text` into words, and skip comments and empty rows. `path` is for error messages."""
    table = DelimitedText(path, text)
    rows = (
        table.split_words(number, line) for number, line in table.iterate_lines() if not COMMENT_PATTERN.match(line)
    )
    return (row for row in rows if row.fields)


def read_rows(path: Path) -> Iterator[Row]:
    """Read a file and split it with `split_rows`."""
    return split_rows(path, read_text(path))


@contextmanager
def wrap_parse_errors(path: Path | str) -> Generator[None]:
    """Convert the exceptions of parsing a document into an `InputError` whose message starts with `path`."""
    try:
        yield
    except InputError:
        raise
    except (ValueError, TypeError, OverflowError, RecursionError, yaml.YAMLError) as error:
        raise InputError(f"{path}: {' '.join(str(error).split())[:MAX_ERROR_CHARACTERS]}") from error


def read_json(path: Path) -> Any:
    """Read a JSON file. Numbers are returned as strings, so that they lose no precision."""
    with wrap_parse_errors(f"{path}: not valid JSON"):
        return json.loads(
            read_text(path), parse_int=str, parse_float=str, parse_constant=str, object_pairs_hook=merge_pairs
        )


def read_xml(path: Path) -> ElementTree.Element:
    """Read an XML file. Entity and attribute declarations are rejected, because they can expand exponentially."""
    text = read_text(path)
    if re.search("<!ENTITY|<!ATTLIST", text):
        raise InputError(f"{path}: declares XML entities or default attributes, which no supported format uses")
    try:
        return ElementTree.fromstring(text.lstrip())
    except ElementTree.ParseError as error:
        raise InputError(f"{path}: not valid XML: {error}") from error


def convert_opencv_xml(element: ElementTree.Element) -> Any:
    """Convert an element of an OpenCV `FileStorage` XML file to the value that its YAML form has."""
    if len(element):
        return merge_pairs([(child.tag, convert_opencv_xml(child)) for child in element])
    words = (element.text or "").replace('"', "").split()
    return words if len(words) > 1 and all(map(is_number, words)) else " ".join(words)


class _UniqueKeyLoader(yaml.BaseLoader):
    """A YAML loader that rejects a key that is repeated with different values."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        return merge_pairs(self.construct_pairs(node, deep=True))


def parse_yaml(text: str) -> Any:
    """Parse the first YAML document. Every scalar is a string, and tags are ignored.

    OpenCV's dialect is accepted: a `%YAML:1.0` line, tabs after values, and no space after a key's colon.
    Aliases reference one object, so read the result with this module's functions, whose traversal is bounded.
    """
    lines = ("" if line.startswith(("%YAML", "```")) else line.rstrip() for line in text.splitlines())
    text = re.sub(r"(?<=\S)[ \t\N{NO-BREAK SPACE}]+", " ", "\n".join(lines))
    text = re.sub(r"(?m)^( *[A-Za-z][\w.]*:)(?=[-+\d\[])", r"\1 ", text)
    return next(yaml.load_all(text, _UniqueKeyLoader), None)


def merge_pairs(pairs: Sequence[tuple[Any, Any]]) -> dict[Any, Any]:
    """Build a mapping. Raises `ValueError` if a key is repeated with different values."""
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        for key, value in pairs:
            if not are_values_equal(mapping[key], value):
                raise ValueError(f"the key {key[:60]!r} is repeated with different values; delete one")
    return mapping


def are_values_equal(first: Any, second: Any) -> bool:
    """Compare numbers by value, ignoring the nesting of lists. Values past `MAX_COMPARED_VALUES` count as different."""

    def normalize_value(value: Any) -> list[Any]:
        leaves = list(islice(iterate_values(value), MAX_COMPARED_VALUES + 1))
        if len(leaves) > MAX_COMPARED_VALUES:
            return [id(value)]
        return [float(leaf) if is_number(str(leaf)) else leaf for leaf in leaves if leaf is not None]

    return first is second or normalize_value(first) == normalize_value(second)


def iterate_values(value: Any) -> Iterator[Any]:
    """Yield the scalars of `value`, and None for each container. Of an OpenCV matrix, only `data` is visited."""
    if not isinstance(value, list | dict):
        yield value
        return
    yield None
    if isinstance(value, dict):
        value = [value["data"]] if "data" in value else (item for pair in value.items() for item in pair)
    for item in value:
        yield from iterate_values(item)


def get_entry_value(entry: Any, *keys: str) -> Any:
    """Return the value of the first of the lower-case `keys` that `entry` has in any letter case, or None."""
    if not isinstance(entry, dict):
        return None
    lower_case_entry = {str(key).strip().lower(): value for key, value in entry.items()}
    return next((lower_case_entry[key] for key in keys if key in lower_case_entry), None)


def parse_text_value(value: Any, name: str) -> str:
    """Return a scalar as text, or "" for None. Raises a `ValueError` that mentions `name`."""
    if isinstance(value, list | dict):
        raise ValueError(f"{name} is not a single value")
    return "" if value is None else unicodedata.normalize("NFC", str(value).strip())


def parse_list_value(value: Any, name: str) -> list[Any]:
    """Return `value` if it is a list. Raises a `ValueError` that mentions `name`."""
    if not isinstance(value, list):
        raise ValueError(f"has no list of {name}")
    return value


def parse_number_value(value: Any, name: str) -> float:
    """Return a scalar as a finite float. Raises a `ValueError` that mentions `name`."""
    text = parse_text_value(value, name)
    if not text:
        raise ValueError(f"{name} is missing")
    if not is_number(text):
        raise ValueError(f"{name} is {text[:40]!r}, not a finite number")
    return float(text)


def parse_array_value(value: Any, name: str) -> np.ndarray:
    """Flatten a list, a list of rows, or OpenCV's and ROS's `{rows, cols, data}`. Raises `ValueError`."""
    rows = get_entry_value(value, "data") if isinstance(value, dict) else value
    if isinstance(rows, list) and len(rows) <= MAX_ARRAY_ROWS:
        items = [item for row in rows for item in (row if isinstance(row, list) else [row])]
        is_numeric = (isinstance(item, str | int | float) and is_number(str(item)) for item in items)
        if len(items) <= MAX_ARRAY_VALUES and all(is_numeric):
            return np.array(items, float)
    raise ValueError(f"{name} is not a short list of finite numbers")
