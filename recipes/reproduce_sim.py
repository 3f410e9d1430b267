"""Rebuild both packaged weights from simulated drives, without labels: python recipes/reproduce_sim.py DIRECTORY

A second call resumes after an interruption. The weights end up in DIRECTORY/weights, laid out as in the package.
"""

import shutil
import sys
from pathlib import Path

from hyperframes_jax.cli.process import tune_process

DRIVES = (  # the platform, seeds, seconds and conditions
    ("car", range(30), 6, {}),
    ("car", (40, 41), 4, {"weather": "dusk"}),
    ("car", (42, 43), 4, {"weather": "rain"}),
    ("car", (44, 45), 4, {"weather": "fog"}),
    ("car", range(46, 50), 4, {"behaviour": "standing"}),
    ("car", range(50, 54), 4, {}),
    ("car", range(54, 58), 6, {"traffic": "junction"}),
    ("rover", range(100, 105), 6, {"layout": "street"}),
    ("quadruped", (200, 201), 6, {}),
    ("drone", (300, 301), 6, {}),
)
DEPTH_SEEDS = (*range(14), *range(40, 54), 100, 101, 200, 300)


def main(directory: Path) -> None:
    tune_process()
    from hyperframes_jax.clips.clip import Clip
    from hyperframes_jax.models.encoder import Encoder
    from hyperframes_jax.sim.simulate import simulate
    from hyperframes_jax.teachers.config import TeacherConfig
    from hyperframes_jax.teachers.depth_pretraining import train_depth_model
    from hyperframes_jax.training.preparation import prepare
    from hyperframes_jax.training.pretraining import pretrain

    clips = {}
    for platform, seeds, seconds, conditions in DRIVES:
        for seed in seeds:
            path = directory / "clips" / f"{platform}{seed}"
            if not path.exists():
                simulate(path, platform, seed, seconds, lidar=False, **conditions)
            clips[seed] = Clip.open(path)

    encoder, depth = Encoder.load(), directory / "weights" / "depth.safetensors"
    if not depth.exists():
        train_depth_model([clips[seed] for seed in DEPTH_SEEDS], depth, encoder)
    prepare(list(clips.values()), directory / "dataset", encoder, TeacherConfig(depth_model=str(depth)))
    checkpoint = pretrain(
        directory / "dataset", directory / "run", Path(__file__).parents[1] / "configs" / "sim.py", resume=True
    )
    shutil.copytree(checkpoint / "model", directory / "weights" / "sim", dirs_exist_ok=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
