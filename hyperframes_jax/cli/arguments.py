"""Argument parsing that all commands share, and the `--set NAME=VALUE ...` option."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from types import NoneType
from typing import Annotated, Any, get_args

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from hyperframes_jax.core.errors import InputError

_REGISTRY = ConstructorRegistry()


@_REGISTRY.primitive_rule
def _build_optional_spec(type_info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec | None:
    """Show `T | None` as `T` in the help, and its None default as `unset`. The value `None` is still accepted."""
    if NoneType not in get_args(type_info.type) or tyro.conf.DisallowNone in type_info.markers:
        return None
    markers = {*type_info.markers, tyro.conf.DisallowNone}
    spec = ConstructorRegistry.get_primitive_spec(replace(type_info, markers=markers))
    if not isinstance(spec, PrimitiveConstructorSpec):
        return None
    return replace(
        spec,
        instance_from_str=lambda values: None if values == ["None"] else spec.instance_from_str(values),
        str_from_instance=lambda value: ["unset"] if value is None else spec.str_from_instance(value),
    )


def show_default(value: object) -> Any:
    """Return an annotation that shows `value` as the default of an option whose None defers to a config."""
    return tyro.conf.arg(help_behavior_hint=f"(default: {value})")


def parse_arguments(target: Any, argv: Sequence[str], command: str) -> Any:
    """Parse `argv` for `hyperframes COMMAND`, and return the result of calling `target` with the values."""
    return tyro.cli(target, args=argv, prog=f"hyperframes {command}", config=(), registry=_REGISTRY)


SetOption = Annotated[
    Sequence[list[str]],
    tyro.conf.UseAppendAction,
    tyro.conf.arg(name="set", metavar="NAME=VALUE [NAME=VALUE ...]", help_behavior_hint=""),
]


def parse_overrides(settings: SetOption, **options: Any) -> dict[str, Any]:
    """Merge `--set` with the `options` that are not None, into the `changes` that `apply_overrides` takes."""
    overrides = {name: value for name, value in options.items() if value is not None}
    for setting in chain.from_iterable(settings):
        name, separator, value = setting.partition("=")
        if not separator:
            raise InputError(f"--set takes NAME=VALUE, with no space around the =, not {setting[:80]!r}")
        overrides[name.strip().replace("-", "_")] = value
    return overrides
