"""`InputError`, and the checks that raise it for a value out of range or a missing optional library."""

import logging
import shlex
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any


class InputError(ValueError):
    """A file or setting is missing or wrong. The message names it and the cause; the CLI exits with status 2."""


def require_within(values: Mapping[str, Any], limits: Mapping[str, tuple[float, float]]) -> None:
    """Raise `InputError` if an entry of `values` is NaN or outside its inclusive `limits`. None passes."""
    for name, (low, high) in limits.items():
        value = values[name]
        if value is not None and not low <= value <= high:
            raise InputError(f"{name} must be from {low:g} to {high:g}, not {value:g}")


_EXTRA_BY_JAX_WARNING = {"An NVIDIA GPU may be present": "cuda", "A Google TPU may be present": "tpu"}


def format_install_command(extra: str) -> str:
    """Return the pip command for `extra`. It names this interpreter, since another's pip would search PyPI."""
    return shlex.join([sys.executable, "-m", "pip", "install", f"hyperframes-jax[{extra}]"])


def require_extra(module: str, extra: str) -> None:
    """Raise `InputError` with the command that installs `extra`, unless `module` is installed."""
    if find_spec(module) is None:
        raise InputError(f"this needs {module}, which is not installed; run: {format_install_command(extra)}")


def append_install_command(record: logging.LogRecord) -> bool:
    """A logging filter that adds the install command to JAX's warning about hardware without a plugin."""
    for warning, extra in _EXTRA_BY_JAX_WARNING.items():
        if str(record.msg).startswith(warning):
            record.msg = f"{record.msg} To use it, run: {format_install_command(extra)}"
    return True
