"""The config of a fine-tuning run. Imports no JAX."""

from dataclasses import dataclass
from typing import Literal

from hyperframes_jax.core.errors import InputError

MAX_FRAMES = 10_000
MAX_STEPS = 1_000_000


@dataclass(frozen=True)
class FinetuneConfig:
    """The label budget and the schedule of a fine-tuning run."""

    objects: int | None = None
    """The number of labelled objects to use, the held-out ones included; by default all. An object is one track."""
    boxes: Literal["3d", "2d"] | None = None
    """Which labels to read; by default a clip's 3D boxes, or its 2D boxes if it has none."""
    lifter: str = "sim"
    """The frustum model that lifts 2D boxes where there are scans. If empty, the camera teacher locates them all."""
    complete: bool = False
    """Whether every object of these classes is labelled, so that everything else is background."""
    frames: int = 300
    """The approximate number of frames around the objects that are encoded and labelled. It sets time and memory."""
    steps: int = 300
    """The maximum number of steps. Training stops early once the loss on the held-out objects stops falling."""
    learning_rate: float = 1e-4
    """The learning rate of the pretrained weights. The new class head has a higher one."""
    seed: int = 0
    """The seed of the choice of objects and of the batches."""

    def __post_init__(self) -> None:
        if self.objects is not None and self.objects < 1:
            raise InputError(f"objects must be 1 or more, not {self.objects}: with none there is no class to learn")
        if self.boxes not in (None, "3d", "2d"):
            raise InputError(f"boxes is 3d or 2d, not {self.boxes!r}")
        if self.complete and self.objects is not None:
            raise InputError("--complete says that no object is left out, so it cannot go with --objects")
        if not 10 <= self.frames <= MAX_FRAMES:
            raise InputError(f"frames must be from 10 to {MAX_FRAMES:,}, not {self.frames}")
        if self.steps > MAX_STEPS:
            raise InputError(f"steps must be at most {MAX_STEPS:,}, not {self.steps}")
        if self.steps < 1 or self.seed < 0 or not 0 < self.learning_rate < 1:
            raise InputError("steps must be 1 or more, the seed 0 or more, and the learning rate between 0 and 1")
