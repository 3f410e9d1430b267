"""Gridding and lifting 32 boxes in a scan of 120,000 points.

python -m benchmarks.frustums CLIP
"""

import tempfile
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import tyro

from benchmarks.fusion import POINT_COUNT
from benchmarks.harness import Workload, print_table, time_candidates
from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.geometry.boxes import Box2D
from hyperframes_jax.geometry.camera import Camera
from hyperframes_jax.lidar.frustum_grids import (
    LAYER_COUNT,
    LAYERS_PER_LOG_RANGE,
    RANGE_OFFSET_M,
    SIDE_CELLS,
    build_frustum_grids,
    compute_projection,
    enlarge_boxes,
)
from hyperframes_jax.runtime.lifter import project_visible_boxes, read_frustum_samples

BOX_COUNT = 32


def load_scene(path: Path) -> tuple[np.ndarray, Camera, list[Box2D]]:
    """Return the scan with the most labels, resampled to `POINT_COUNT` points, and `BOX_COUNT` of its boxes."""
    sample = max(
        islice(read_frustum_samples(Clip.open(path), False), 20),
        key=lambda candidate: len(project_visible_boxes(candidate.boxes, candidate.camera)),
    )
    boxes_2d = list(islice(cycle(box for _, box in project_visible_boxes(sample.boxes, sample.camera)), BOX_COUNT))
    return sample.scan[np.arange(POINT_COUNT) * len(sample.scan) // POINT_COUNT], sample.camera, boxes_2d


def make_histogram_workload(path: Path) -> Workload:
    """A lower bound for the task: it only counts."""
    scan, camera, boxes_2d = load_scene(path)

    def run_workload() -> int:
        offsets_m = scan[:, :3] - camera.base_from_camera[:3, 3].astype(np.float32)
        in_front = (projected := offsets_m @ compute_projection(camera).T)[:, 2] > 0
        layers = np.log1p(np.linalg.norm(offsets_m[in_front], axis=1) / RANGE_OFFSET_M) * LAYERS_PER_LOG_RANGE
        samples = np.c_[layers, projected[in_front, 1::-1] / projected[in_front, 2:]]
        for left, top, right, bottom in enlarge_boxes(np.array([box.corners for box in boxes_2d])):
            box_samples = samples[(samples[:, 2] >= left) & (samples[:, 2] < right)]
            np.histogramdd(
                box_samples, (LAYER_COUNT, SIDE_CELLS, SIDE_CELLS), [(0, LAYER_COUNT), (top, bottom), (left, right)]
            )
        return 0

    return run_workload


def make_gridding_workload(path: Path) -> Workload:
    scan, camera, boxes_2d = load_scene(path)
    return lambda: len(build_frustum_grids(scan, camera, np.array([box.corners for box in boxes_2d])).cells)


def make_lifting_workload(path: Path) -> Workload:
    from hyperframes_jax.runtime.lifter import Lifter

    lifter, arguments = Lifter.load(), load_scene(path)
    return lambda: len(lifter.lift(*arguments))


def make_onnx_workload(path: Path, int8: bool) -> Workload:
    import onnxruntime

    from hyperframes_jax.runtime.export.lidar import export_frustums, make_frustum_inputs

    with tempfile.TemporaryDirectory() as directory:
        export_frustums("sim", file := Path(directory, "lift.onnx"), int8=Clip.open(path) if int8 else None)
        session = onnxruntime.InferenceSession(file)
    inputs = make_frustum_inputs(*load_scene(path))
    return lambda: len(session.run(None, inputs))


def run_benchmark(clip: Path) -> None:
    candidates = {
        "NumPy `histogramdd`, counts alone": partial(make_histogram_workload, clip),
        "Gridding": partial(make_gridding_workload, clip),
        "Gridding and the network": partial(make_lifting_workload, clip),
        "The same in ONNX Runtime": partial(make_onnx_workload, clip, False),
        "The same in int8": partial(make_onnx_workload, clip, True),
    }
    rows = [[name, result.median_ms] for name, result in time_candidates(candidates, rounds=4, burst_length=5).items()]
    print_table(f"{BOX_COUNT} frustums in a scan of {POINT_COUNT:,} points", ["", "ms"], rows)


if __name__ == "__main__":
    run_benchmark(tyro.cli(tyro.conf.Positional[Path]))
