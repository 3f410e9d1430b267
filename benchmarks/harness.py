"""Time several candidates in turn. Each has a process of its own, so that its threads and its memory are its own."""

import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from hyperframes_jax.cli.process import tune_process

Workload = Callable[[], Any]
"""Runs the task once, waits for the device, and returns what the candidates are compared by."""
WorkloadFactory = Callable[[], Workload]
"""Sets up a workload. It must pickle: a module's function, or a `partial` of one."""

IDLE_DELAY_S = 0.05
"""Lets the previous candidate's idle threads stop spinning."""
PROFILED_CALL_COUNT = 8


@dataclass
class TimingResult:
    output: Any
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    gpu_ms: float = float("nan")
    """Mean time per call during which the GPU executes a kernel or a copy. NaN unless profiled on a GPU."""

    @property
    def median_ms(self) -> float:
        return 1e3 * float(np.median(self.seconds))


def time_candidates(
    candidates: Mapping[str, WorkloadFactory], rounds: int, burst_length: int = 1, profiled: Collection[str] = ()
) -> dict[str, TimingResult]:
    """In each round, time every candidate `burst_length` times in a row. Set-up and warm-up are not timed.

    After the last round, the JAX candidates named in `profiled` run under the profiler, which gives their `gpu_ms`.
    """
    context, pipes = multiprocessing.get_context("spawn"), {}
    for name, make_workload in candidates.items():
        pipes[name], child_pipe = context.Pipe()
        context.Process(
            target=_serve_timing_requests, args=(make_workload, child_pipe, name in profiled), daemon=True
        ).start()
        child_pipe.close()
    results = {name: TimingResult(pipe.recv()) for name, pipe in pipes.items()}
    for _ in range(rounds):
        for name, pipe in pipes.items():
            time.sleep(IDLE_DELAY_S)
            pipe.send(burst_length)
            seconds, results[name].peak_bytes = pipe.recv()
            results[name].seconds += seconds
    for name, pipe in pipes.items():
        pipe.send(0)
        if name in profiled:
            results[name].gpu_ms = pipe.recv()
    return results


def _serve_timing_requests(make_workload: WorkloadFactory, pipe: Connection, is_profiled: bool) -> None:
    tune_process()  # the allocator's settings help the peers as much as us
    run_workload = make_workload()
    run_workload()
    pipe.send(_copy_to_host(run_workload()))
    while burst_length := pipe.recv():
        seconds = []
        for _ in range(burst_length):
            start = time.perf_counter()
            run_workload()
            seconds.append(time.perf_counter() - start)
        pipe.send((seconds, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))
    if is_profiled:
        pipe.send(_measure_gpu_ms(run_workload))


def _measure_gpu_ms(run_workload: Workload) -> float:
    """Return the length of the union of all GPU streams' events, per call of `run_workload`."""
    import jax

    if jax.default_backend() != "gpu":
        return float("nan")
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory, profiler_options=options):
            for _ in range(PROFILED_CALL_COUNT):
                run_workload()
        profile = jax.profiler.ProfileData.from_file(str(next(Path(directory).rglob("*.xplane.pb"))))
    lines = [line for plane in profile.planes if plane.name == "/device:GPU:0" for line in plane.lines]
    events = [event for line in lines if line.name.startswith("Stream") for event in line.events]
    busy_ns = previous_end_ns = 0.0
    for start_ns, end_ns in sorted((event.start_ns, event.end_ns) for event in events):
        busy_ns += max(end_ns - max(start_ns, previous_end_ns), 0)
        previous_end_ns = max(previous_end_ns, end_ns)
    return busy_ns / 1e6 / PROFILED_CALL_COUNT


def _copy_to_host(output: Any) -> Any:
    if isinstance(output, tuple | list):
        return [_copy_to_host(item) for item in output]
    if isinstance(output, dict):
        return output
    return np.asarray(output.detach().float().cpu() if hasattr(output, "cpu") else output)


def compute_relative_error(output: np.ndarray, reference: np.ndarray) -> float:
    return float(np.linalg.norm(output.ravel() - reference.ravel()) / np.linalg.norm(reference))


def _format_cell(value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:.3g}" if value < 100 else f"{value:.0f}"


def print_table(title: str, columns: list[str], rows: list[list[Any]]) -> None:
    """Print a Markdown table."""
    cells = [[_format_cell(value) for value in row] for row in rows]
    print(f"\n## {title}\n")
    for row in (columns, ["---"] * len(columns), *cells):
        print(f"| {' | '.join(row)} |", flush=True)
