"""The exported step under ONNX Runtime and as StableHLO, beside `Forecaster.step`: how alike, and how quick."""

import itertools
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import standalone
from benchmarks.commands import time_command
from benchmarks.harness import Workload, print_table, time_candidates
from benchmarks.streaming import STREET

FRAME_COUNT = 30
FORMATS = {"onnx": "ONNX Runtime", "stablehlo": "StableHLO under JAX"}
COMPARED = ("obstacle", "drivable", "known", "occupancy", "height_m", "displacement_m")


def run_benchmark(clip: Path) -> None:
    with tempfile.TemporaryDirectory() as directory:
        frames = save_frames(clip, Path(directory, "frames.npz"))
        steps = {title: Path(directory, f"step.{export_format}") for export_format, title in FORMATS.items()}
        for export_format, title in FORMATS.items():
            time_command("export", STREET, "--format", export_format, "--clip", clip, "--out", steps[title])
        compare_outputs(clip, frames, steps)
        time_steps(clip, frames, steps)


def save_frames(clip: Path, out: Path) -> Path:
    import hyperframes_jax as hf

    frames = list(itertools.islice(hf.Clip.open(clip).frames(), FRAME_COUNT))
    images, poses, times = zip(*((f.images, f.world_from_base, f.timestamp_ns) for f in frames), strict=True)
    np.savez(out, images=images, pose=poses, time_ns=times)
    return out


def compare_outputs(clip: Path, frames: Path, steps: dict[str, Path]) -> None:
    """Each file runs in a process that never imports the package."""
    step, rows = _load_forecaster_step(clip, "float32"), []
    expected = [step(frame) for frame in _read_frames(frames)]
    for title, path in steps.items():
        subprocess.run([sys.executable, "-I", standalone.__file__, path, frames, f"{path}.npz"], check=True)
        with np.load(f"{path}.npz") as outputs:
            for name in COMPARED:
                actual, expected_array = outputs[name], np.stack([hyperframe[name] for hyperframe in expected])
                significant = (np.abs(actual) > 0.1) | (np.abs(expected_array) > 0.1)
                errors, flipped = (
                    np.abs(actual - expected_array)[significant],
                    ((actual > 0.5) != (expected_array > 0.5))[significant],
                )
                statistics = errors.mean(), np.percentile(errors, 99), 100 * flipped.mean()
                rows.append([title, name, int(significant.sum()), *map(float, statistics)])
    columns = ["", "Array", "Values over 0.1", "Mean error", "99th percentile", "% across 0.5"]
    print_table("Against `Forecaster.step`", columns, rows)


def time_steps(clip: Path, frames: Path, steps: dict[str, Path]) -> None:
    candidates = {
        title: partial(_make_stream_workload, partial(standalone.load_step, path), frames)
        for title, path in steps.items()
    }
    candidates["`Forecaster.step`"] = partial(_make_stream_workload, partial(_load_forecaster_step, clip, None), frames)
    results = time_candidates(candidates, rounds=5, burst_length=5)
    rows = [[title, result.median_ms, result.peak_bytes / 1e9] for title, result in results.items()]
    print_table("Exported steps", ["", "ms", "Peak GB"], rows)


def _read_frames(path: Path) -> list[dict[str, Any]]:
    frames = dict(np.load(path))
    return [{name: frames[name][index, ...] for name in frames} for index in range(len(frames["time_ns"]))]


def _load_forecaster_step(clip: Path, dtype: str | None) -> Callable[[dict[str, Any]], dict[str, Any]]:
    import hyperframes_jax as hf
    from hyperframes_jax.models.encoder import Encoder

    forecaster = hf.Forecaster.load(STREET, hf.Clip.open(clip).cameras, encoder=Encoder.load(dtype=dtype))
    return lambda frame: vars(forecaster.step(frame["images"], frame["pose"], int(frame["time_ns"])))


def _make_stream_workload(
    load_step: Callable[[], Callable[[dict[str, Any]], dict[str, Any]]], frames: Path
) -> Workload:
    step, frames_in_cycle = load_step(), enumerate(itertools.cycle(_read_frames(frames)))

    def run_workload() -> int:
        index, frame = next(frames_in_cycle)
        return int(step(frame | {"time_ns": np.array(index * 100_000_000)})["status"])

    return run_workload
