"""`checkpoints/street`: from `--init sim`, on a real and a simulated dataset with equal weights."""

from dataclasses import replace

from hyperframes_jax.training.config import PRESETS

config = replace(PRESETS["lite"], steps=800, learning_rate=1e-3, checkpoint_every=400)
