"""The configs of the training loop and of camera pretraining, their presets, and config files. Imports no JAX.

Field names are the keys of `run.json` and the names that `--set` takes.
"""

import math
import runpy
import traceback
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, fields
from pathlib import Path
from typing import Any

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.models.config import PRESETS as MODEL_PRESETS
from hyperframes_jax.models.config import ModelConfig
from hyperframes_jax.models.extensions import ExtensionRecord, require_distinct_extensions

MAX_LOADER_WORKERS = 256
MAX_STEPS = 2**31 - 1
INTEGER_FIELD_LIMITS = {
    "batch_size": 2**16,
    "preview_frames": 1000,
    "held_out_examples": 1_000_000,
    "frustums": 4096,
    "patch_budget": 2**16,
    "seed": 2**63 - 1,
}
"""The upper limits of integer fields of `TrainerConfig` and its subclasses. Other fields are limited to `MAX_STEPS`."""
ADAPTATION_LEARNING_RATE = 2e-4
"""The default with `--init`: a tenth of the learning rate from scratch."""


@dataclass(frozen=True)
class HeadLossWeights:
    """The weight of each loss term of the forecast heads, under its logged name, and the class balance within terms."""

    obstacle: float = 2.0
    drivable: float = 0.5
    known: float = 0.3
    height: float = 0.5
    present: float = 1.0
    future: float = 0.2
    token: float = 0.05
    alignment: float = 0.3
    past: float = 0.2

    obstacle_emphasis: float = 2.5
    """The weight of an obstacle cell relative to a free cell."""
    mover_emphasis: float = 2.0
    """The relative weight of a mover's cells and image samples. Higher values raise recall and false positives."""
    focal_gamma: int = 2
    """The exponent of the focal loss on occupancy."""


@dataclass(frozen=True)
class LossWeights(HeadLossWeights):
    """The weights of the heads' loss terms, and of the terms that only the camera model has."""

    depth: float = 3.0
    segments: float = 1.5
    velocity: float = 0.5
    consistency: float = 0.3


RESERVED_METRIC_NAMES = frozenset(
    {weight.name for weight in fields(LossWeights)}
    | {"step", "loss", "gradient_norm", "learning_rate", "obstacle_iou", "mover_iou"}
    | {"codebook_error_m", "trajectory_error_m", "codebook_usage", "codebook_perplexity"}
)
"""The keys that pretraining logs by itself, which a `CustomLoss` cannot take."""


@dataclass(frozen=True, kw_only=True)
class TrainerConfig:
    """The settings of the training loop, which every network's training config inherits."""

    losses: Any = None
    """Passed to the task's loss function."""
    batch_size: int = 4
    """Examples per step, over all devices."""
    accumulate: int = 1
    """The number of microbatches per step, whose gradients are averaged. More microbatches need less memory."""
    steps: int = 3000
    learning_rate: float = 2e-3
    """The peak learning rate."""
    warmup_steps: int = 100
    """The length of the learning rate's warm-up, which is limited to a tenth of `steps`."""
    weight_decay: float = 0.05
    clip_norm: float = 1.0
    """The largest global norm of the gradients."""
    average_decay: float = 0.995
    """The decay of the exponential moving average of the parameters, which inference uses."""
    seed: int = 0
    checkpoint_every: int = 500
    keep_checkpoints: int = 3
    log_every: int = 10

    def __post_init__(self) -> None:
        self._require_integers(
            1, "batch_size", "accumulate", "steps", "checkpoint_every", "keep_checkpoints", "log_every"
        )
        self._require_integers(0, "warmup_steps", "seed")
        if self.batch_size % self.accumulate:
            raise InputError(f"batch_size ({self.batch_size}) must divide by accumulate ({self.accumulate})")
        for name in ("learning_rate", "weight_decay", "clip_norm"):
            if not 0 <= getattr(self, name) < math.inf:
                raise InputError(f"{name} must be finite and not negative, not {getattr(self, name)}")
        if not 0 <= self.average_decay < 1:
            raise InputError(f"average_decay must be at least 0 and under 1, not {self.average_decay}")

    def _require_integers(self, minimum: int, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if not isinstance(value, int) or value < minimum:
                raise InputError(f"{name} must be an integer, {minimum} or more, not {value!r}")
            maximum = INTEGER_FIELD_LIMITS.get(name, MAX_STEPS)
            if value > maximum:
                raise InputError(f"{name} must be at most {maximum:,}, not {value!r:.40}")

    @property
    def microbatch_size(self) -> int:
        """The number of examples that all devices together process at once."""
        return self.batch_size // self.accumulate


@dataclass(frozen=True)
class TrainConfig(TrainerConfig):
    """The settings for pretraining the camera model on pairs of frames. The defaults are the `lite` preset."""

    model: ModelConfig = MODEL_PRESETS["lite"]
    _: KW_ONLY
    losses: LossWeights = field(default_factory=LossWeights)
    weights: tuple[float, ...] = ()
    """The sampling weight of each dataset; equal by default."""
    augment: bool = True
    """Whether to mirror examples, perturb their base frame and shorten their history at random."""
    preview_frames: int = 24
    """The length of each checkpoint's GIF; 0 for none."""
    held_out_examples: int = 256
    """The number of examples that are scored at each checkpoint, if there are held-out datasets."""
    loader_workers: int = 0
    """The number of loader processes per training process. With 0, threads load batches, on about one core."""
    extensions: tuple[ExtensionRecord, ...] = ()
    """`CustomLoss` and `CustomHead` objects. A run records their names and settings, and needs them again to resume."""

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "weights", tuple(self.weights))
        object.__setattr__(self, "extensions", tuple(self.extensions))
        require_distinct_extensions(self.extensions)
        for extension in self.extensions:
            if extension.type == "loss" and extension.name in RESERVED_METRIC_NAMES:
                raise InputError(f"loss {extension.name!r}: a built-in metric has this name; choose another")
        self._require_integers(0, "preview_frames", "loader_workers")
        self._require_integers(1, "held_out_examples")
        if self.loader_workers > MAX_LOADER_WORKERS:
            raise InputError(f"loader_workers must be at most {MAX_LOADER_WORKERS}, not {self.loader_workers}")
        if self.weights and not (all(0 <= weight < math.inf for weight in self.weights) and any(self.weights)):
            raise InputError(f"weights must be finite, not negative and not all zero, not {self.weights}")


PRESETS = {
    "lite": TrainConfig(),
    "base": TrainConfig(
        model=MODEL_PRESETS["base"],
        batch_size=32,
        steps=50_000,
        learning_rate=5e-4,
        warmup_steps=1000,
        average_decay=0.999,
        checkpoint_every=2000,
        log_every=50,
    ),
}


def load_config(source: str | Path, presets: Mapping[str, Any] = PRESETS) -> Any:
    """Return the preset named `source`, or the `config` that the Python file `source` defines.

    The file is executed, so it must be trusted. Its `config` must have the type of one of the `presets`.
    """
    if source in presets:
        return presets[str(source)]
    if not Path(source).is_file():
        raise InputError(f"{source}: no such config file, and not a preset ({', '.join(presets)})")
    try:
        config = runpy.run_path(str(source)).get("config")
    except Exception as error:  # The user's code may raise any exception.
        frames = traceback.extract_tb(error.__traceback__)
        line_numbers = [frame.lineno for frame in frames if frame.filename == str(source)]
        location = f"{source}, line {line_numbers[-1]}" if line_numbers else source
        raise InputError(f"{location}: {type(error).__name__}: {error}") from error
    config_types = tuple(dict.fromkeys(map(type, presets.values())))
    if not isinstance(config, config_types):
        type_names = " or a ".join(config_type.__name__ for config_type in config_types)
        raise InputError(f"{source}: must define `config`, a {type_names}")
    return config
