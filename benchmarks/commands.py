"""Whole commands, from the start of the process to its end."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import print_table

FIRST_FORECAST = """
import sys
import hyperframes_jax as hf
clip = hf.Clip.open(sys.argv[1])
frame = clip.frame(0)
hf.cost_map(hf.Forecaster.load("sim", clip.cameras).step(frame.images, frame.world_from_base, frame.timestamp_ns))
"""


def _time_python_program(code: str, *arguments: str | Path) -> tuple[float, float]:
    """Seconds and peak gigabytes."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-c", code, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, f"{arguments} failed"
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9


def time_command(*arguments: str | Path) -> tuple[float, float]:
    return _time_python_program("from hyperframes_jax.cli.main import main; raise SystemExit(main())", *arguments)


def run_benchmark(clip: Path) -> None:
    cached_program = "from hyperframes_jax.cli.process import tune_process; tune_process()" + FIRST_FORECAST
    _time_python_program(cached_program, clip)
    rows = [
        ["`hyperframes --help`", *np.median([time_command("--help") for _ in range(3)], 0).tolist()],
        ["`hyperframes predict --help`", *np.median([time_command("predict", "--help") for _ in range(3)], 0).tolist()],
        [
            "First forecast, warm cache",
            *np.median([_time_python_program(cached_program, clip) for _ in range(3)], 0).tolist(),
        ],
    ]
    print_table("Starting", ["", "Seconds", "Peak GB"], rows)
