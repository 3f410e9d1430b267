"""Adapt a model to a small, slow robot, on a smaller and finer grid: pretrain --init MODEL --config this file."""

from dataclasses import replace

from hyperframes_jax.geometry.grid import Grid
from hyperframes_jax.training.config import PRESETS

lite = PRESETS["lite"]
model = replace(lite.model, grid=Grid((-2.4, -10.0), 0.2, (120, 100)), smallest_mover_m=0.6)
config = replace(lite, model=model, steps=1500, learning_rate=1.5e-3)
