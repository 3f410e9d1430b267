"""Convert dataclasses to and from text: versioned JSON files, and overrides of fields by their dotted names."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, fields, is_dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import numpy as np

from hyperframes_jax.core.errors import InputError

MAX_QUOTED_CHARACTERS = 80
"""Error messages quote at most this much of a user's text."""

_TYPE_DESCRIPTIONS = {int: "an integer", float: "a finite number", bool: "true or false", NoneType: "none"}


def to_json(value: Any, **extra: Any) -> str:
    """Serialise a dataclass of numbers, text, tuples, arrays and other such dataclasses, after the `extra` keys."""
    return json.dumps(extra | asdict(value), indent=1, default=lambda array: array.tolist()) + "\n"


def write_dataclass(path: Path, value: Any, version: int) -> None:
    """Write `value` as JSON, with `version` under the key `format_version`."""
    path.write_text(to_json(value, format_version=version))


def read_dataclass[T](path: Path, dataclass_type: type[T], version: int, **field_types: type) -> T:
    """Read a file of `write_dataclass`, which must have format `version`. `field_types` resolves generic fields."""
    try:
        values = json.loads(path.read_bytes())
        stored_version = values.pop("format_version")
        if stored_version == version:
            return _from_json_value(dataclass_type, values, **field_types)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path}: not a readable {dataclass_type.__name__} file ({error!r})") from error
    raise InputError(
        f"{path}: has format version {stored_version!r}, but this release of hyperframes-jax reads {version}"
    )


def _from_json_value(value_type: Any, value: Any, /, **field_types: type) -> Any:
    """Convert objects to dataclasses, and lists to tuples or arrays, as `value_type` requires."""
    if is_dataclass(value_type) and isinstance(value_type, type):
        hints = get_type_hints(value_type) | field_types
        return value_type(**{name: _from_json_value(hints[name], item) for name, item in value.items()})
    if not isinstance(value, list):
        return value
    if get_origin(value_type) is tuple:
        return tuple(_from_json_value(get_args(value_type)[0], item) for item in value)
    return np.array(value)


def apply_overrides[T](config: T, changes: Mapping[str, Any]) -> T:
    """Return a copy of `config` with `changes` such as `{"model.codes": "256"}`. Text is parsed as the field's type."""
    field_types = dict(_list_field_types(config))
    for name in changes:
        if name not in field_types:
            quoted_name = name[:MAX_QUOTED_CHARACTERS]
            suggestion = _find_closest_name(quoted_name, list(field_types))
            raise InputError(f"there is no setting {quoted_name!r}; did you mean {suggestion}?")
    values = {name: _convert_value(name, field_types[name], value) for name, value in changes.items()}
    return _replace_nested(config, values)


def _list_field_types(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted name and the type of every field, at any depth."""
    hints = get_type_hints(type(config))
    for field in fields(config):
        value = getattr(config, field.name)
        if is_dataclass(value):
            yield prefix + field.name, type(value)
            yield from _list_field_types(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, hints[field.name]


def _find_closest_name(name: str, dotted_names: list[str]) -> str:
    """Compare `name` with each dotted name, and with its last component."""
    spellings = {dotted.rpartition(".")[2]: dotted for dotted in reversed(dotted_names)}
    spellings |= {dotted: dotted for dotted in dotted_names}
    return spellings[get_close_matches(name, spellings, n=1, cutoff=0)[0]]


def _replace_nested(config: Any, values: Mapping[str, Any]) -> Any:
    """Construct each nested dataclass once, so that its validation sees all of its changes together."""
    direct = {name: value for name, value in values.items() if "." not in name}
    for parent in {name.partition(".")[0] for name in values.keys() - direct.keys()}:
        nested = {name.partition(".")[2]: value for name, value in values.items() if name.startswith(f"{parent}.")}
        direct[parent] = _replace_nested(direct.get(parent, getattr(config, parent)), nested)
    return replace(config, **direct)


def _convert_value(name: str, field_type: Any, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if is_dataclass(field_type):
        example = f"{name}.{fields(field_type)[0].name}"
        raise InputError(f"{name} is a group of settings; set one of them, such as {example}")
    try:
        return _parse_text(field_type, value.strip())
    except (ValueError, KeyError) as error:
        raise InputError(
            f"{name} must be {_describe_type(field_type)}, not {value[:MAX_QUOTED_CHARACTERS]!r}"
        ) from error


def _parse_text(field_type: Any, text: str) -> Any:
    """Raise `ValueError` or `KeyError` if `text` is no value of `field_type`."""
    origin = get_origin(field_type)
    arguments = get_args(field_type)
    if origin in (Union, UnionType):
        for member_type in sorted(arguments, key=lambda argument: argument is not NoneType):
            with suppress(ValueError, KeyError):
                return _parse_text(member_type, text)
        raise ValueError(text)
    if origin is tuple:
        return _parse_tuple(arguments, text)
    if origin is Literal:
        return {str(choice): choice for choice in arguments}[text]
    if field_type is bool:
        return {"true": True, "false": False}[text.lower()]
    if field_type is NoneType:
        return {"none": None}[text.lower()]
    if field_type in (int, float):
        number = float(text)
        if not math.isfinite(number) or field_type(number) != number:
            raise ValueError(text)
        return int(text) if field_type is int and text.isdecimal() else field_type(number)
    if field_type is Any:
        raise ValueError(text)
    return field_type(text)


def _parse_tuple(item_types: tuple[Any, ...], text: str) -> tuple[Any, ...]:
    """Parse comma-separated items, with or without brackets and quotes."""
    content = text.removeprefix("(").removeprefix("[").removesuffix("]").removesuffix(")").strip().removesuffix(",")
    items = [item.strip().strip("'\"") for item in content.split(",")] if content else []
    if item_types[-1] is ...:
        item_types = item_types[:1] * len(items)
    return tuple(_parse_text(item_type, item) for item_type, item in zip(item_types, items, strict=True))


def _describe_type(field_type: Any) -> str:
    origin = get_origin(field_type)
    arguments = get_args(field_type)
    if origin is tuple:
        count = "any number of" if arguments[-1] is ... else len(arguments)
        return f"{count} values with commas, each {_describe_type(arguments[0])}"
    if origin is Literal:
        return " or ".join(map(str, arguments))
    if origin:
        return " or ".join(map(_describe_type, arguments))
    return _TYPE_DESCRIPTIONS.get(field_type, "set in a config file")
