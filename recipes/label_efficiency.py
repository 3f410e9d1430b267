"""The label-efficiency curve on the indoor rover, new to `sim`: python recipes/label_efficiency.py DIRECTORY

A second call resumes after an interruption.
"""

import sys
from pathlib import Path

from hyperframes_jax.cli.process import tune_process

DRIVES = {"train": (range(4000, 4010), 4), "test": (range(4100, 4110), 2.5)}  # seeds and seconds


def main(directory: Path) -> None:
    tune_process()
    from hyperframes_jax.clips.clip import Clip
    from hyperframes_jax.experiments.curve import run_label_curve
    from hyperframes_jax.finetuning.config import FinetuneConfig
    from hyperframes_jax.sim.simulate import simulate
    from hyperframes_jax.training.preparation import prepare
    from hyperframes_jax.training.pretraining import pretrain

    def load_or_simulate_clip(split: str, seed: int, seconds: float) -> Clip:
        path = directory / split / f"rover{seed}"
        return Clip.open(path) if path.exists() else simulate(path, "rover", seed, seconds, lidar=False)

    train, test = (
        [load_or_simulate_clip(split, seed, seconds) for seed in seeds] for split, (seeds, seconds) in DRIVES.items()
    )
    prepare(train, directory / "dataset", check=False)
    pretrain(directory / "dataset", directory / "adapted", init="sim", resume=True, steps=500, learning_rate=1e-3)
    print(
        run_label_curve(
            directory / "adapted",
            train,
            test,
            directory / "curve",
            supervised_steps=600,
            config=FinetuneConfig(frames=400),
        )
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
