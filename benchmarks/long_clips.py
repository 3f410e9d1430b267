"""Whether time stays linear and memory flat as a clip grows."""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks.commands import time_command
from benchmarks.harness import print_table

LONG_FRAMES = (1000, 10_000)


def run_benchmark(clip: Path, lengths: tuple[int, ...] = LONG_FRAMES, fps: int = 10) -> None:
    """`prepare` and `predict` on the clip driven forwards and back until it has so many frames."""
    from hyperframes_jax.clips.clip import Clip, Frame, Recorded

    source, rows = Clip.open(clip), []
    order, placeholder_images = [*range(len(source)), *range(len(source) - 2, 0, -1)], source.frame(0).images
    for length in lengths:
        with tempfile.TemporaryDirectory() as name:
            directory, indices = Path(name), np.resize(order, length).tolist()
            recording = (
                Recorded(
                    Frame(placeholder_images, source.world_from_base[index], frame_index * 10**9 // fps),
                    image_files=[source.get_image_path(index, camera) for camera in range(len(source.cameras))],
                )
                for frame_index, index in enumerate(indices)
            )
            Clip.write(directory / "clip", source.cameras, recording)
            for task, *options in (["prepare"], ["predict", "--model", "sim"]):
                seconds, memory = time_command(task, directory / "clip", *options, "--out", directory / task)
                rows.append([f"`{task}`", length, seconds, length / seconds, memory])
    print_table("Long clips", ["", "Frames", "Seconds", "Frames a second", "Peak GB"], rows)
