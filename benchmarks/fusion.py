"""One step of temporal fusion beside plain NumPy, on a clip's scans.

python -m benchmarks.fusion CLIP
"""

from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import tyro

from benchmarks.harness import Workload, print_table, time_candidates
from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.geometry.poses import Pose, invert_pose, transform_points
from hyperframes_jax.lidar.config import FUSION_PRESETS
from hyperframes_jax.lidar.fusion import TemporalFusion

POINT_COUNT = 120_000
SCAN_COUNT = 20
CONFIG = FUSION_PRESETS["default"]


def stream_scans(path: Path) -> Iterator[tuple[np.ndarray, int, Pose]]:
    """Cycle the first scans forwards and backwards, each resampled to `POINT_COUNT` points."""
    clip = Clip.open(path).require(camera=False, scans=True)
    scans = [
        (points, clip.world_from_base[i]) for i in clip.scanned[:SCAN_COUNT] if (points := clip.scan(i)) is not None
    ]
    scans = [(points[np.arange(POINT_COUNT) * len(points) // POINT_COUNT], pose) for points, pose in scans]
    scans += scans[-2:0:-1]
    return ((scans[n % len(scans)][0], n * 100_000_000, scans[n % len(scans)][1]) for n in count())


def accumulate_points(volume: np.ndarray, points: np.ndarray, weight: float) -> None:
    cells = np.floor((points - np.array(CONFIG.origin_m, "f4")) / np.float32(CONFIG.voxel_m)).astype(np.int32)
    cells = cells[((cells >= 0) & (cells < CONFIG.shape)).all(1)]
    np.add.at(volume, tuple(cells.T), np.float32(weight))


def make_numpy_scan_workload(path: Path) -> Workload:
    """A lower bound for the task: it aligns nothing, and a scan never leaves."""
    scans, volume = stream_scans(path), np.zeros(CONFIG.shape, np.float32)

    def run_workload() -> int:
        np.multiply(volume, CONFIG.decay, out=volume)
        accumulate_points(volume, next(scans)[0][:, :3], 1)
        return 0

    return run_workload


def make_numpy_window_workload(path: Path) -> Workload:
    scans, window, volume = stream_scans(path), deque(maxlen=CONFIG.scans), np.zeros(CONFIG.shape, np.float32)

    def run_workload() -> int:
        window.appendleft(next(scans))
        volume.fill(0)
        for age, (points, _, pose) in enumerate(window):
            accumulate_points(
                volume,
                transform_points((invert_pose(window[0][2]) @ pose).astype("f4"), points[:, :3]),
                CONFIG.decay**age,
            )
        return 0

    return run_workload


def make_fusion_workload(path: Path, preset: str, *outputs: str) -> Workload:
    scans, fusion = stream_scans(path), TemporalFusion(FUSION_PRESETS[preset])

    def run_workload() -> int:
        fusion.add_points(*next(scans))
        for output in outputs:
            getattr(fusion, output)()
        return 0

    return run_workload


def run_benchmark(clip: Path) -> None:
    candidates = {
        "NumPy `add.at`, the new scan into a decayed volume": partial(make_numpy_scan_workload, clip),
        "NumPy `add.at`, the aligned window": partial(make_numpy_window_workload, clip),
        "Occupancy": partial(make_fusion_workload, clip, "default"),
        "Occupancy and distance field": partial(make_fusion_workload, clip, "default", "distance_field"),
        "All four outputs": partial(make_fusion_workload, clip, "default", "distance_field", "voxels", "bev"),
        "Highway: occupancy": partial(make_fusion_workload, clip, "highway"),
        "Highway: occupancy and distance field": partial(make_fusion_workload, clip, "highway", "distance_field"),
    }
    results = time_candidates(candidates, rounds=6, burst_length=10)
    peer_ms = next(iter(results.values())).median_ms
    rows = [[name, result.median_ms, peer_ms / result.median_ms] for name, result in results.items()]
    print_table(f"Fusing a scan of {POINT_COUNT:,} points into {CONFIG.shape} voxels", ["", "ms", "Speed"], rows)


if __name__ == "__main__":
    run_benchmark(tyro.cli(tyro.conf.Positional[Path]))
