"""Time each hot path beside its peers, on whichever device JAX and PyTorch find, and print Markdown tables."""

import os
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Literal, get_args

import tyro

from benchmarks import commands

Part = Literal[
    "encoder", "attention", "streaming", "training", "commands", "planner", "fusion", "exported",
    "pillars", "frustums", "lidar_forecaster",
    "long_clips", "soak", "lidar_odometry",
]  # fmt: skip
"""Modules here, each with a `run_benchmark(clip)`. The last three take from ten minutes to an hour."""


def main(parts: tuple[Part, ...] = get_args(Part)[:-3], clip: Path | None = None) -> None:
    """Run on a quiet machine, with the `bench`, `dev` and `reference` extras installed.

    Args:
        parts: What to time. By default all but the last three, which are slow.
        clip: The video and scans to work on. By default a simulated drive, at the size of KITTI's images.
    """
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the candidates share the device
    with tempfile.TemporaryDirectory() as directory:
        if clip is None:
            clip = Path(directory, "drive")
            commands.time_command(
                "simulate", "--seed", "3000", "--seconds", "4", "--image-size", "1242", "375", "--out", clip
            )
        for part in parts:
            import_module(f"benchmarks.{part}").run_benchmark(clip)


if __name__ == "__main__":
    tyro.cli(main)
