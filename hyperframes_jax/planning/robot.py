"""A robot's size, drive and limits, and the YAML file that describes them."""

import math
from dataclasses import MISSING, dataclass, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from hyperframes_jax.core.errors import InputError, require_within
from hyperframes_jax.geometry.boxes import compute_rectangle_corners

DRIVES = ("bicycle", "differential", "holonomic")
MAX_FILE_BYTES = 2**20
MAX_DISC_COUNT = 16
DISCS_PER_WIDTH = 1.5
"""The footprint is covered by this many discs per `width_m` of its length."""
MIN_WHEELBASE_M = 0.01
_FIELD_RANGES = {
    "length_m": (0.05, 30),
    "width_m": (0.05, 10),
    "max_speed_mps": (0.01, 60),
    "centre_m": (-15, 15),
    "margin_m": (0, 10),
    "blind_m": (0, 30),
    "max_reverse_mps": (0, 60),
    "max_sideways_mps": (0, 60),
    "max_acceleration_mps2": (0.01, 50),
    "max_braking_mps2": (0.01, 50),
    "max_lateral_mps2": (0.01, 50),
    "max_turn_radps": (0.01, 10),
    "max_turn_radps2": (0.01, 100),
    "wheelbase_m": (0, 30),
    "max_steering_rad": (0.01, 1.5),
    "max_steering_radps": (0.01, 20),
    "max_slope_rad": (0.01, 1.5),
    "max_step_m": (0, 5),
}


@dataclass(frozen=True)
class Robot:
    """A rectangular robot that rotates about the base origin: for a bicycle drive, the middle of the rear axle."""

    drive: str
    """`bicycle`, `differential` or `holonomic`."""
    length_m: float
    width_m: float
    max_speed_mps: float
    centre_m: float = 0.0
    """The offset of the rectangle's centre ahead of the base origin."""
    margin_m: float = 0.2
    """The clearance on all sides."""
    blind_m: float = 3.0
    """The length of unobserved ground ahead of its front that the robot may cross when it starts."""
    max_reverse_mps: float = 0.0
    max_sideways_mps: float = 0.5
    """Used only by a holonomic drive."""
    max_acceleration_mps2: float = 1.0
    max_braking_mps2: float = 1.0
    max_lateral_mps2: float = 2.0
    """The limit of forward speed times yaw rate."""
    max_turn_radps: float = 1.0
    """The limit of the yaw rate."""
    max_turn_radps2: float = 2.0
    """The limit of the yaw acceleration. A bicycle drive uses `max_steering_radps` instead."""
    wheelbase_m: float = 0.0
    """Required by a bicycle drive."""
    max_steering_rad: float = 0.55
    max_steering_radps: float = 0.6
    max_slope_rad: float = 0.3
    max_step_m: float = 0.08

    def __post_init__(self) -> None:
        if self.drive not in DRIVES:
            raise InputError(f"drive must be one of {', '.join(DRIVES)}, not {self.drive[:40]!r}")
        require_within(vars(self), _FIELD_RANGES)
        if self.drive == "bicycle" and self.wheelbase_m < MIN_WHEELBASE_M:
            raise InputError("a bicycle drive needs its wheelbase_m")

    @classmethod
    def from_file(cls, path: str | Path) -> "Robot":
        """Read a YAML file whose keys are this class's fields."""
        values = _read_robot_fields(path)
        try:
            return cls(**values)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error

    @property
    def discs_m(self) -> Float[np.ndarray, " discs"]:
        """The x coordinates of the centres of the discs that together cover the rectangle."""
        disc_count = min(math.ceil(DISCS_PER_WIDTH * self.length_m / self.width_m - 1e-9), MAX_DISC_COUNT)
        return self.centre_m + ((np.arange(disc_count) + 0.5) / disc_count - 0.5) * self.length_m

    @property
    def radius_m(self) -> float:
        """The radius of each disc of `discs_m`."""
        return math.hypot(self.width_m, self.length_m / len(self.discs_m)) / 2

    def compute_outline(self, xy_yaw: Float[np.ndarray, "3"]) -> Float[np.ndarray, "4 2"]:
        """Return the rectangle's corners, front ones first, with the base at the pose `xy_yaw`."""
        return compute_rectangle_corners(xy_yaw, (self.length_m, self.width_m), self.centre_m)


def _read_robot_fields(path: str | Path) -> dict[str, Any]:
    """Parse a robot file. Unknown, repeated and missing keys are errors."""
    import yaml

    from hyperframes_jax.geometry.text_files import parse_number_value, parse_text_value, read_text, wrap_parse_errors

    text = read_text(Path(path), MAX_FILE_BYTES)
    field_names = ["drive", *_FIELD_RANGES]
    values: dict[str, Any] = {}
    with wrap_parse_errors(path):
        document = yaml.compose(text, yaml.BaseLoader)  # A loaded mapping would hide a repeated key.
        if not isinstance(document, yaml.MappingNode):
            raise ValueError("a robot file holds lines such as `length_m: 0.8`")
        for key_node, value_node in document.value:
            name = parse_text_value(key_node.value, "a key").lower()
            location = f"line {key_node.start_mark.line + 1}"
            if name not in field_names:
                closest_name = get_close_matches(name[:40], field_names, n=1, cutoff=0)[0]
                raise ValueError(f"{location}: no setting {name[:40]!r}; the nearest is {closest_name}")
            if name in values:
                raise ValueError(f"{location}: {name} is given twice")
            if name == "drive":
                values[name] = parse_text_value(value_node.value, f"{location}: {name}").lower()
            else:
                values[name] = parse_number_value(value_node.value, f"{location}: {name}")
        missing_names = [field.name for field in fields(Robot) if field.default is MISSING and field.name not in values]
        if missing_names:
            raise ValueError(f"lacks {', '.join(missing_names)}")
    return values


ROBOTS = {
    "car": Robot(
        drive="bicycle",
        length_m=4.2,
        width_m=1.8,
        max_speed_mps=14.0,
        centre_m=1.2,
        blind_m=7.0,
        max_reverse_mps=3.0,
        max_acceleration_mps2=2.5,
        max_braking_mps2=5.0,
        max_lateral_mps2=3.5,
        wheelbase_m=2.6,
        max_step_m=0.1,
    ),
    "rover": Robot(
        drive="differential",
        length_m=0.8,
        width_m=0.6,
        max_speed_mps=2.0,
        margin_m=0.1,
        blind_m=4.0,
        max_reverse_mps=0.8,
        max_acceleration_mps2=1.5,
        max_braking_mps2=2.0,
        max_turn_radps=1.5,
        max_turn_radps2=3.0,
    ),
    "quadruped": Robot(
        drive="holonomic",
        length_m=0.8,
        width_m=0.45,
        max_speed_mps=1.6,
        margin_m=0.1,
        blind_m=4.0,
        max_reverse_mps=0.6,
        max_sideways_mps=0.6,
        max_acceleration_mps2=1.5,
        max_braking_mps2=2.0,
        max_turn_radps=1.2,
        max_slope_rad=0.5,
        max_step_m=0.2,
    ),
}
"""The simulator's robots."""


def load_robot(source: Robot | str | Path) -> Robot:
    """Return the robot of `source`: a `Robot`, a robot file, or a key of `ROBOTS`. A file takes precedence."""
    if isinstance(source, Robot):
        return source
    if not isinstance(source, str | Path):
        raise InputError(f"robot must be a Robot, a robot file or one of {', '.join(ROBOTS)}, not {source!r:.80}")
    if str(source) in ROBOTS and not Path(source).is_file():
        return ROBOTS[str(source)]
    if not Path(source).exists():
        raise InputError(f"{source}: no such file; robot must be a robot file or one of {', '.join(ROBOTS)}")
    return Robot.from_file(source)
