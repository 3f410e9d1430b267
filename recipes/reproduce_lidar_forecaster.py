"""Train and score `checkpoints/lidar-street`. Run it again to resume.

python recipes/reproduce_lidar_forecaster.py DIRECTORY --real raw0009 odo04 --unseen raw0005 raw0001
"""

import json
from pathlib import Path

import tyro

from hyperframes_jax.cli.process import tune_process
from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.evaluation.runs import evaluate_model
from hyperframes_jax.sim.simulate import simulate
from hyperframes_jax.training.lidar_config import LidarForecastTrainConfig
from hyperframes_jax.training.tasks.lidar_forecaster import train_forecaster

TRAINING_SEEDS, TEST_SEEDS = range(7000, 7032), range(7900, 7904)
PLATFORMS = ("car", "car", "car", "rover", "car", "car", "car", "quadruped")
REAL_REPEATS, STEPS = 2, 1200


def load_or_simulate_clip(directory: Path, seed: int, platform: str, fps: float) -> Clip:
    if (path := directory / "clips" / f"{platform}{seed}").is_dir():
        return Clip.open(path)
    sensor, traffic = "kitti64" if seed % 5 else "long128", "usual" if seed % 2 else "junction"
    return simulate(path, platform, seed, 5, fps, layout="street", traffic=traffic, sensor=sensor, camera=False)


def main(directory: Path, /, real: tuple[Path, ...] = (), unseen: tuple[Path, ...] = (), quick: bool = False) -> None:
    """Simulate, teach, train and score.

    Args:
        directory: Holds the clips, the run and the scores.
        real: Real clips to train on beside the simulated ones. Their labels are not read.
        unseen: Real clips to score on.
        quick: One world and a few steps, to try the recipe.
    """
    tune_process()
    subset = slice(1 if quick else None)
    clips = [
        load_or_simulate_clip(directory, seed, PLATFORMS[seed % len(PLATFORMS)], 5) for seed in TRAINING_SEEDS[subset]
    ]
    clips += [Clip.open(path) for path in real] * REAL_REPEATS
    config = LidarForecastTrainConfig(steps=20 if quick else STEPS)
    train_forecaster(clips, directory / "run", config, resume=True, cache_directory=directory / "lessons")
    tests = {
        "simulated": [load_or_simulate_clip(directory, seed, "car", 10) for seed in TEST_SEEDS[subset]],
        "real": [*map(Clip.open, unseen)],
    }
    for name, group in tests.items():
        if group and not (path := directory / f"{name}.json").exists():
            path.write_text(json.dumps(evaluate_model(group, directory / "run"), indent=1))


if __name__ == "__main__":
    tyro.cli(main)
