"""`base` on 100 hours of video, for 8 to 32 accelerators. It has never run at this size."""

from dataclasses import replace

from hyperframes_jax.training.config import PRESETS

config = replace(
    PRESETS["base"],
    batch_size=256,
    steps=60_000,  # about four passes over 3.6 million frames
    learning_rate=1e-3,
    warmup_steps=2000,
    held_out_examples=2048,
)
