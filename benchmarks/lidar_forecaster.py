"""`LidarForecaster.step` plus `cost_map`, from whole scans."""

import itertools
from functools import partial
from pathlib import Path

from benchmarks.harness import Workload, print_table, time_candidates

MODEL = Path(__file__).parents[1] / "checkpoints" / "lidar-street"
SCAN_COUNT = 40


def run_benchmark(clip: Path) -> None:
    results = time_candidates({"`lidar-street`": partial(_make_stream_workload, clip)}, rounds=10, burst_length=5)
    rows = [[name, result.median_ms, result.peak_bytes / 1e9] for name, result in results.items()]
    print_table("LiDAR forecaster", ["", "ms a scan", "Peak GB"], rows)


def _make_stream_workload(path: Path) -> Workload:
    """Stream the clip forwards and backwards, indefinitely."""
    import hyperframes_jax as hf

    clip = hf.Clip.open(path)
    forecaster = hf.LidarForecaster.load(MODEL, clip.base_from_lidar)
    scans = [(scan, clip.world_from_base[n]) for n in clip.scanned[:SCAN_COUNT] if (scan := clip.scan(n)) is not None]
    scans_in_cycle = enumerate(itertools.cycle(scans + scans[-2:0:-1]))

    def run_workload() -> int:
        index, (scan, pose) = next(scans_in_cycle)
        return hf.cost_map(forecaster.step(scan, pose, index * 100_000_000)).cost.size

    for _ in range(12):
        run_workload()
    return run_workload
