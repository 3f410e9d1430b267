"""A training step against the matrix-product ceiling, and what the loader adds to it."""

import itertools
import math
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.ceilings import has_accelerator, measure_peak_rates
from benchmarks.commands import time_command
from benchmarks.harness import Workload, print_table, time_candidates


def run_benchmark(clip: Path, presets: tuple[str, ...] = ("lite", "base")) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as dataset:
        time_command("prepare", clip, "--out", dataset)
        for preset in presets:
            batch_size = 32 if has_accelerator() else 4 if preset == "lite" else 2
            # One process does both, so that they share a compilation and a device's memory.
            result = time_candidates(
                {"": partial(_make_step_workload, dataset, preset, batch_size)}, rounds=2 * 3, burst_length=BURST_LENGTH
            )[""]
            bursts = [
                sum(result.seconds[start + 2 : start + BURST_LENGTH]) / (BURST_LENGTH - 2)
                for start in range(0, 6 * BURST_LENGTH, BURST_LENGTH)
            ]
            step_s, step_with_loader_s = sorted(bursts[0::2])[1], sorted(bursts[1::2])[1]
            rate = result.output["operations"] / step_s
            fractions = [f"{rate / measure_peak_rates()[dtype_name]:.0%}" for dtype_name in ("bfloat16", "float32")]
            memory = max(result.output["device_bytes"], 0 if has_accelerator() else result.peak_bytes) / 1e9
            rows.append(
                [
                    f"`{preset}`, batch {batch_size}",
                    step_s * 1e3,
                    rate / 1e9,
                    *fractions,
                    f"{1 - step_s / step_with_loader_s:.0%}",
                    memory,
                ]
            )
    columns = ["", "ms", "Useful GFLOP/s", "Of the bf16 ceiling", "Of the fp32 ceiling", "Loader's fraction", "Peak GB"]
    print_table("Training step", columns, rows)


BURST_LENGTH = 8
"""Steps on one batch on the device alternate with as many on fresh batches. The first two of each are not counted."""


def _make_step_workload(dataset: str, preset: str, batch_size: int) -> Workload:
    import jax
    from jax.interpreters.partial_eval import dce_jaxpr
    from jax.sharding import NamedSharding, PartitionSpec

    from hyperframes_jax.models.loading import CameraNetworkConfig
    from hyperframes_jax.training.config import PRESETS
    from hyperframes_jax.training.dataset import open_dataset
    from hyperframes_jax.training.loader import make_batches, prefetch_batches
    from hyperframes_jax.training.pretraining import PRETRAINING
    from hyperframes_jax.training.step import create_train_state, make_mesh, make_train_step

    config, clips = replace(PRESETS[preset], batch_size=batch_size), open_dataset(dataset)
    settings, loader = (
        CameraNetworkConfig(config.model, clips[0].manifest.encoder),
        prefetch_batches(make_batches([clips], config)),
    )
    step, state, batch = (
        make_train_step(config, settings, make_mesh(batch_size), PRETRAINING),
        create_train_state(config, settings),
        next(loader),
    )
    state = jax.tree.map(jax.numpy.copy, state)  # the step takes over each buffer, so none may be shared
    batch = jax.device_put(batch, NamedSharding(make_mesh(batch_size), PartitionSpec("batch")))
    traced = step.trace(state, batch)
    operations = _count_layer_operations(dce_jaxpr(traced.jaxpr.jaxpr, [True] * len(traced.jaxpr.out_avals))[0])
    compiled_step, calls = traced.lower().compile(), itertools.count(-2)

    def run_workload() -> dict[str, float]:
        nonlocal state
        state, _ = jax.block_until_ready(
            compiled_step(state, next(loader) if next(calls) // BURST_LENGTH % 2 else batch)
        )
        return {
            "operations": operations,
            "device_bytes": (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0),
        }

    return run_workload


def _count_layer_operations(jaxpr: Any) -> int:
    """Operations of the linear maps and convolutions, forwards and backwards. Other products are all float32."""
    from jax.extend.core import jaxprs_in_params

    total = 0
    for equation in jaxpr.eqns:
        total += sum(map(_count_layer_operations, jaxprs_in_params(equation.params)))
        if equation.primitive.name in ("dot_general", "conv_general_dilated"):
            (left, right), dimension_numbers = (
                (value.aval for value in equation.invars),
                equation.params["dimension_numbers"],
            )
            if equation.primitive.name == "dot_general":
                if "bfloat16" not in (left.dtype.name, right.dtype.name):
                    continue
                depth = math.prod(left.shape[axis] for axis in dimension_numbers[0][0])
            else:
                depth = right.size // right.shape[dimension_numbers.rhs_spec[0]]
            total += 2 * equation.outvars[0].aval.size * depth
    return total
