"""One step of the pillar detector on scans of 120,000 points, for each way to use earlier scans, and in ONNX Runtime.

python -m benchmarks.pillars CLIP
"""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tyro

from benchmarks.ceilings import get_burst_length, has_accelerator
from benchmarks.fusion import stream_scans
from benchmarks.harness import Workload, print_table, time_candidates
from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.models.pillars.config import FAR_EXTENT_M, KITTI_EXTENT_M, Extent


def make_detector_workload(path: Path, extent_m: Extent = KITTI_EXTENT_M, **changes: Any) -> Workload:
    """The packaged weights, with zeros where they do not fit: time does not depend on their values."""
    import jax

    from hyperframes_jax.models.loading import PillarModel
    from hyperframes_jax.models.weights import build_abstract_network
    from hyperframes_jax.runtime.pillar_detector import PillarDetector

    packaged = PillarModel.load()
    config = replace(packaged.config, **changes)
    zero_weights = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), build_abstract_network(config)[1])
    weights = zero_weights | {
        "params": zero_weights["params"] | packaged.select_compatible_weights(config)[0]["params"]
    }
    detector, scans = PillarDetector(PillarModel(config, weights), extent_m), stream_scans(path)

    def run_workload() -> int:
        points, timestamp_ns, pose = next(scans)
        return len(detector.step(points, pose, timestamp_ns))

    return run_workload


def make_onnx_workload(path: Path, int8: bool) -> Workload:
    import onnxruntime

    from hyperframes_jax.runtime.export.lidar import PILLAR_STATE_NAMES, export_pillars
    from hyperframes_jax.runtime.pillar_detector import is_in_extent, pad_points

    with tempfile.TemporaryDirectory() as directory:
        export_pillars(
            "sim", file := Path(directory, "step.onnx"), max_points=65536, int8=Clip.open(path) if int8 else None
        )
        session, scans = onnxruntime.InferenceSession(file), stream_scans(path)
    feed = {spec.name: np.zeros(spec.shape, np.float32) for spec in session.get_inputs()}
    feed["previous_from_base"] = np.eye(4, dtype=np.float32)[None]

    def run_workload() -> int:
        points = next(scans)[0]
        feed["points"] = pad_points(points[is_in_extent(points, KITTI_EXTENT_M)][:65536], 65536)
        scores, *state = session.run(["scores", *(f"next_{name}" for name in PILLAR_STATE_NAMES)], feed)
        feed.update(zip(PILLAR_STATE_NAMES, state, strict=True))
        return len(scores)

    return run_workload


def run_benchmark(clip: Path) -> None:
    candidates = {
        "One scan": partial(make_detector_workload, clip, frames=1),
        "Window of 5 scans": partial(make_detector_workload, clip, frames=5, fusion="window"),
        **{
            f"Concatenation of {frames} frames": partial(make_detector_workload, clip, frames=frames)
            for frames in (2, 3, 5)
        },
        "Sum of 5 frames": partial(make_detector_workload, clip, frames=5, fusion="sum"),
        "Attention over 5 frames": partial(make_detector_workload, clip, frames=5, fusion="attention"),
        "Two convolutions fewer": partial(make_detector_workload, clip, blocks=(0, 2)),
        "Packaged, to 256 m": partial(make_detector_workload, clip, FAR_EXTENT_M),
    }
    profiled = list(candidates)
    if not has_accelerator():
        candidates["Packaged, ONNX Runtime"] = partial(make_onnx_workload, clip, False)
        candidates["Packaged, ONNX Runtime, int8"] = partial(make_onnx_workload, clip, True)
    results = time_candidates(candidates, rounds=4, burst_length=get_burst_length(6), profiled=profiled)
    rows = [
        [name, result.median_ms, result.median_ms / results["One scan"].median_ms, result.gpu_ms]
        for name, result in results.items()
    ]
    print_table("Detecting in a scan, over 72 by 80 m", ["", "ms", "Beside one scan", "GPU busy, ms"], rows)


if __name__ == "__main__":
    run_benchmark(tyro.cli(tyro.conf.Positional[Path]))
