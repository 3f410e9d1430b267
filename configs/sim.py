"""The packaged `sim` weights. `recipes/reproduce_sim.py` makes their data and trains with this."""

from dataclasses import replace

from hyperframes_jax.training.config import PRESETS

config = replace(PRESETS["lite"], steps=3000, learning_rate=3e-3, checkpoint_every=1000)
