"""User-defined loss terms and heads, and what runs and models record of them. Imports no JAX.

Files store an extension's type, name and settings, and never its code. The user passes the code again on each use.
"""

import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from hyperframes_jax.core.errors import InputError

HEAD_MODULE_PREFIX = "custom_head_"
"""A custom head's weights are stored under its name with this prefix."""

ExtensionType = Literal["head", "loss"]


@dataclass(frozen=True)
class ExtensionRecord:
    """The stored part of an extension. The field names are keys of `run.json` and `config.json`."""

    type: ExtensionType
    name: str
    settings: dict[str, Any] = field(hash=False)

    def __str__(self) -> str:
        return f"{self.type} {self.name!r}" + (f" with {self.settings}" if self.settings else "")

    def to_record(self) -> "ExtensionRecord":
        """Return the record without code, as it is read back from a file."""
        return ExtensionRecord(self.type, self.name, json.loads(json.dumps(self.settings)))


class Extension(ExtensionRecord):
    """A record with the user's code. `function` is not a dataclass field, so it is never serialised."""

    def __init__(self, type: ExtensionType, name: str, function: Callable[..., Any], settings: dict[str, Any]) -> None:
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
            raise InputError(f"a {type}'s name must be a letter and then letters, digits or underscores, not {name!r}")
        if not callable(function):
            raise InputError(f"{type} {name!r}: {function!r} is not a function or a class")
        try:
            json.dumps(settings, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise InputError(f"{type} {name!r}: its settings must be finite JSON values ({error})") from error
        super().__init__(type, name, settings)
        self.function = function

    def __eq__(self, other: object) -> bool:
        """Compare the code too, because compiled programs are cached by their extensions."""
        return isinstance(other, Extension) and self.function is other.function and super().__eq__(other) is True

    __hash__ = ExtensionRecord.__hash__


class CustomLoss(Extension):
    """A loss term to add to pretraining, through `TrainConfig.extensions`.

    Args:
        name: The key under which the unweighted term is logged.
        function: Called under `jax.jit` as `function(outputs, targets, **settings)`, and returns a scalar. `outputs`
            is a `NetworkOutput` and `targets` a `Supervision`. Each of their arrays has a leading axis of frames: the
            newer and then the older frame of each example.
        weight: The factor of the term in the total loss.
        settings: JSON values. The run records them with `name` and `weight`, and resumes only if all are the same.
    """

    def __init__(self, name: str, function: Callable[..., Any], weight: float = 1.0, **settings: Any) -> None:
        if not isinstance(weight, int | float) or not 0 <= weight < math.inf:
            raise InputError(f"loss {name!r}: weight must be finite and not negative, not {weight!r}")
        super().__init__("loss", name, function, {"weight": weight, **settings})
        self.weight = weight

    def compute_term(self, outputs: Any, targets: Any) -> Any:
        """Return the unweighted term."""
        settings = {key: value for key, value in self.settings.items() if key != "weight"}
        term = self.function(outputs, targets, **settings)
        if getattr(term, "shape", None) != ():
            raise InputError(f"loss {self.name!r}: must return a scalar array, not {term!r:.80}")
        return term


class CustomHead(Extension):
    """A head on the BEV features, for `TrainConfig.extensions` and `Forecaster.load`. A `CustomLoss` trains it.

    Args:
        name: The key of its output in `NetworkOutput.heads` and `Hyperframe.heads`.
        module_type: An `nnx.Module` class, constructed as `module_type(query_width, rngs, **settings)`. The module maps
            one frame's BEV features `[i, j, query_width]` to one array. All its variables must be `nnx.Param`.
        settings: JSON values. Runs and models record them with `name`, and accept only a head with the same ones.
    """

    def __init__(self, name: str, module_type: Callable[..., Any], **settings: Any) -> None:
        super().__init__("head", name, module_type, settings)


def select_extensions[T: Extension](extensions: Iterable[ExtensionRecord], extension_type: type[T]) -> tuple[T, ...]:
    """Return the instances of `extension_type`, in order."""
    return tuple(extension for extension in extensions if isinstance(extension, extension_type))


def require_distinct_extensions(extensions: Sequence[ExtensionRecord]) -> None:
    """Raise `InputError` if an item is not an extension, or if two have the same type and name."""
    keys = set()
    for extension in extensions:
        if not isinstance(extension, ExtensionRecord):
            raise InputError(f"extensions must be CustomLoss and CustomHead objects, not {extension!r:.80}")
        if (extension.type, extension.name) in keys:
            raise InputError(f"extensions has more than one {extension.type} named {extension.name!r}")
        keys.add((extension.type, extension.name))


def require_recorded_extensions(
    extensions: Iterable[ExtensionRecord], records: Sequence[ExtensionRecord], location: object
) -> None:
    """Raise `InputError` unless each of `extensions` matches one of `records`, which are stored at `location`."""
    for extension in extensions:
        if extension.to_record() not in records:
            recorded = "; ".join(map(str, records)) or "none"
            raise InputError(f"{location}: was not trained with the {extension}; its extensions are: {recorded}")
