"""Helpers for tests that stream frames through a camera forecaster."""

import numpy as np


def step_frames(forecaster, frames):
    """Pass each of `frames` to `forecaster`, and return the hyperframes."""
    return [forecaster.step(frame.images, frame.world_from_base, frame.timestamp_ns) for frame in frames]


def assert_hyperframes_equal(actual, expected):
    for name in ("obstacle", "known", "height_m", "occupancy", "displacement_m", "status"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name))
