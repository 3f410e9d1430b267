"""`base` with two examples in memory at a time. For several devices, keep `batch_size / accumulate` a multiple."""

from dataclasses import replace

from hyperframes_jax.training.config import PRESETS

config = replace(PRESETS["base"], accumulate=16)
