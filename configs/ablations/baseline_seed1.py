"""The baseline again, to measure the variation between seeds."""

from dataclasses import replace

from hyperframes_jax.training.config import PRESETS

config = replace(PRESETS["lite"], seed=1)
