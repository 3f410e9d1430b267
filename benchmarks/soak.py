"""100,000 steps of a forecaster, tiny and untrained to be quick, to see that its memory stays flat.

usage: python -m benchmarks.soak CLIP
"""

import itertools
import resource
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

import hyperframes_jax as hf
from benchmarks.harness import print_table
from hyperframes_jax.geometry.poses import make_planar_pose
from hyperframes_jax.models.encoder import Encoder, EncoderIdentity
from hyperframes_jax.models.loading import CameraNetworkConfig, SavedModel
from hyperframes_jax.models.vit import FrozenDense, VisionTransformer
from hyperframes_jax.training.config import TrainConfig
from hyperframes_jax.training.step import create_train_state

STEPS, REPORTS, FPS = 100_000, 10, 60
WIDTH, PATCH, SIZE = 16, 14, (84, 28)


def run_benchmark(clip: Path) -> None:
    """The first half is one unbroken drive. In the second, a fault comes every 100 frames."""

    opened_clip, rows, faults = hf.Clip.open(clip), [], Counter()
    images = [
        opened_clip.cameras[0].rectify(frame.images[0], *SIZE) for frame in itertools.islice(opened_clip.frames(), 30)
    ]
    forecaster = _make_tiny_forecaster(opened_clip.cameras[0].to_pinhole().resize(*SIZE))
    for step in range(STEPS):
        image, time_ns = images[step % len(images)], 1_700_000_000 * 10**9 + step * 10**9 // FPS
        pose = make_planar_pose(5e5 + 5 * step / FPS, 4e6, 0.3 * np.sin(step / 500))
        if step >= STEPS // 2 and step % 100 == 0:
            image, pose, time_ns = (
                (0 * image, pose, time_ns),
                (images[(step - 1) % len(images)], pose, time_ns),
                (image, pose * np.nan, time_ns),
                (image, pose @ make_planar_pose(50, 0, 0), time_ns),
                (image, pose, time_ns - 10**9),
            )[step // 100 % 5]
        hf.cost_map(forecaster.step([image], pose, time_ns))
        faults[forecaster.fault.name] += 1
        if (step + 1) % (STEPS // REPORTS) == 0 or step + 1 == 1000:
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            rows.append([step + 1, f"{pages * resource.getpagesize() / 1e6:.1f}", step + 1 - faults["NONE"]])
    print_table("Memory over a long stream", ["Steps", "Resident MB", "Faults so far"], rows)


def _make_tiny_forecaster(camera: hf.Camera) -> hf.Forecaster:

    weights = np.random.default_rng(0).normal(0, 0.1, (3 * PATCH**2, WIDTH)).astype(np.float32)
    transformer = VisionTransformer(FrozenDense(weights, weights[0], np.float32), weights[:1], [], PATCH)
    identity = EncoderIdentity("random", SIZE[0] * SIZE[1] // PATCH**2, 2 * WIDTH, "")
    encoder = Encoder(identity, transformer, weights[:4].reshape(2, 2, WIDTH), np.full((2, 3), 0.5, np.float32))
    sizes = {"image_width": 16, "image_dilations": (1,), "query_width": 16, "layers": 1, "codes": 16, "mover_cells": 32}
    config = TrainConfig(replace(TrainConfig().model, grid=hf.Grid((-2.0, -4.0), 0.5, (24, 16)), **sizes))
    settings = CameraNetworkConfig(config.model, identity)
    model = SavedModel(settings, create_train_state(config, settings).weights)
    return hf.Forecaster(model, encoder, [camera])


if __name__ == "__main__":
    run_benchmark(Path(sys.argv[1]))
