"""Rebuild the packaged frustum weights from simulated worlds: python recipes/reproduce_frustums.py DIRECTORY

A second call resumes after an interruption. The weights end up in DIRECTORY/weights/frustums.
"""

import multiprocessing
import os
import shutil
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import tyro

from hyperframes_jax.cli.process import tune_process

FIRST_SEED = 10_000
"""Scores come from lower seeds."""
SMALL = {"cells": 160, "frame_side": 4, "blocks": 1, "cell_width": 64, "box_width": 128, "finder_width": 48}
SIZES = {  # worlds to scan, how many of them also to render, views of each of those, and steps
    "gpu": (110, 30, 25, 12_000),
    "cpu": (36, 14, 10, 5000),
    "quick": (4, 1, 4, 400),
}
SCANS = 40


def main(
    directory: tyro.conf.Positional[Path],
    size: Literal["gpu", "cpu", "quick"] = "gpu",
    steps: int | None = None,
    workers: int = 2,
) -> None:
    """Simulate, grid and train.

    Args:
        directory: For the grids, the run and the weights.
        size: `cpu` trains a smaller network on fewer worlds, and `quick` is a trial of that.
        steps: Instead of the size's own.
        workers: Processes that simulate.
    """
    tune_process()
    from hyperframes_jax.core.progress import track_progress
    from hyperframes_jax.models.encoder import Encoder
    from hyperframes_jax.models.frustums.config import FrustumConfig
    from hyperframes_jax.training.lidar_config import FrustumTraining
    from hyperframes_jax.training.tasks.frustum_dataset import FrustumCache, cache_grids, get_cached_cell_count
    from hyperframes_jax.training.tasks.frustums import train_frustums

    world_count, rendered_count, image_count, default_steps = SIZES[size]
    config = FrustumTraining(steps=steps or default_steps, head_steps=default_steps // 5, log_every=100)
    if size != "gpu":
        config = replace(config, model=FrustumConfig(**SMALL), batch_size=1, frustums=32, learning_rate=3e-3)
    max_cells, paths = (
        get_cached_cell_count(config.model),
        [directory / "grids" / f"world{FIRST_SEED + k}" for k in range(world_count)],
    )
    jobs = [
        (path, FIRST_SEED + k, image_count * (k < rendered_count), max_cells)
        for k, path in enumerate(paths)
        if not path.exists()
    ]
    with (
        ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _initialise_cpu_worker) as pool,
        track_progress("Simulating", len(jobs)) as update,
    ):
        results, encoder = pool.map(_simulate_world, jobs), Encoder.load()
        for done, (job, samples) in enumerate(zip(jobs, results, strict=True), 1):
            cache_grids(job[0], samples, max_cells, encoder)
            update(done, "")
    checkpoint = train_frustums([FrustumCache(path) for path in paths], directory / "run", config, resume=True)
    shutil.copytree(checkpoint / "model", directory / "weights" / "frustums", dirs_exist_ok=True)


def _initialise_cpu_worker() -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"
    tune_process()


def _simulate_world(job: tuple[Path, int, int, int]) -> list[Any]:
    """Views with images go back to the process that has the encoder. The others are gridded here."""
    from hyperframes_jax.training.tasks.frustum_dataset import cache_grids, simulate_samples

    path, seed, image_count, max_cells = job
    samples = simulate_samples(seed, image_count or SCANS, image_count > 0)
    if image_count:
        return list(samples)
    cache_grids(path, samples, max_cells)
    return []


if __name__ == "__main__":
    tyro.cli(main)
