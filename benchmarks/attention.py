"""Deformable attention's sampling, beside the `grid_sample` version in transformers. Each takes its own layout."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.ceilings import get_burst_length
from benchmarks.encoder import synchronise_pytorch
from benchmarks.harness import Workload, compute_relative_error, print_table, time_candidates


class AttentionShape(NamedTuple):
    queries: int
    maps: int
    rows: int
    columns: int
    heads: int
    channels: int
    points: int


SHAPES = {
    "`base`": AttentionShape(750, 8, 12, 42, 4, 32, 3),
    "Many queries": AttentionShape(10_000, 8, 16, 32, 8, 32, 4),
    "Large maps": AttentionShape(2500, 2, 60, 100, 6, 20, 8),
}


def run_benchmark(_clip: Path) -> None:
    rows = []
    for label, shape in SHAPES.items():
        for backward in (False, True):
            peers = {"fp32": ("float32", False), "bf16": ("bfloat16", False), "compiled": ("float32", True)}
            candidates = {
                name: partial(_make_pytorch_workload, shape, backward, *options) for name, options in peers.items()
            }
            results = time_candidates(
                candidates | {"ours": partial(_make_jax_workload, shape, backward)},
                rounds=3,
                burst_length=get_burst_length(2),
            )
            jax_result = results.pop("ours")
            error = max(map(compute_relative_error, jax_result.output, results["fp32"].output))
            assert error < 1e-2, f"{label}: we are {error:.1%} off"
            best = min(results.values(), key=lambda result: result.median_ms)
            times = [result.median_ms for result in (jax_result, *results.values())]
            memory = f"{jax_result.peak_bytes / 1e9:.1f}, {best.peak_bytes / 1e9:.1f}"
            rows.append(
                [label + ", with backward" * backward, *times, best.median_ms / jax_result.median_ms, error, memory]
            )
    columns = ["", "Ours, ms", "PyTorch fp32", "bf16", "Compiled", "Best over ours", "Error", "Peak GB: ours, best"]
    print_table("Deformable attention", columns, rows)


def _make_inputs(shape: AttentionShape) -> list[np.ndarray]:
    """In our layout, with locations as fractions of a map. A few lie outside it."""
    rng, samples = np.random.default_rng(0), (shape.heads, shape.maps, shape.points, shape.queries)
    maps = rng.normal(size=(shape.heads, shape.maps, shape.rows, shape.columns, shape.channels))
    arrays = (maps, *rng.uniform(-0.02, 1.02, (2, *samples)), rng.random(samples))
    return [array.astype(np.float32) for array in arrays]


def _make_jax_workload(shape: AttentionShape, backward: bool) -> Workload:
    import jax

    from hyperframes_jax.models.ops import gather_samples

    def sample_values(
        maps: jax.Array, row_fractions: jax.Array, column_fractions: jax.Array, weights: jax.Array
    ) -> jax.Array:
        sums = jax.vmap(gather_samples)(
            maps, row_fractions * shape.rows - 0.5, column_fractions * shape.columns - 0.5, weights
        )
        return sums.swapaxes(0, 1)

    @jax.jit
    def run_workload(*arrays: jax.Array) -> list[jax.Array]:
        sums, compute_vjp = jax.vjp(sample_values, *arrays)
        return [sums, *compute_vjp(sums)] if backward else [sums]

    arrays = jax.device_put(_make_inputs(shape))
    return lambda: jax.block_until_ready(run_workload(*arrays))


def _make_pytorch_workload(shape: AttentionShape, backward: bool, dtype_name: str, compiled: bool) -> Workload:
    import torch
    from transformers.models.deformable_detr.modeling_deformable_detr import MultiScaleDeformableAttention

    device = "cuda" if torch.cuda.is_available() else "cpu"
    maps, row_fractions, column_fractions, weights = (
        torch.tensor(x).to(device, getattr(torch, dtype_name)) for x in _make_inputs(shape)
    )
    arrays = [
        maps.movedim(0, 3),
        torch.stack([column_fractions, row_fractions], -1).movedim(3, 0),
        weights.movedim(3, 0),
    ]
    values, locations, weights = (array[None].contiguous().requires_grad_(backward) for array in arrays)
    module, sizes = MultiScaleDeformableAttention(), [(shape.rows, shape.columns)] * shape.maps
    module = torch.compile(module) if compiled else module

    def run_workload() -> list[torch.Tensor]:
        sums = module(values.flatten(1, 3), None, sizes, None, locations, weights, 64)
        if not backward:
            return synchronise_pytorch([sums])
        map_gradients, location_gradients, weight_gradients = (
            x[0] for x in torch.autograd.grad(sums, (values, locations, weights), sums)
        )
        sample_gradients = (
            x.movedim(0, 3) for x in (location_gradients[..., 1], location_gradients[..., 0], weight_gradients)
        )
        return synchronise_pytorch([sums, map_gradients.movedim(3, 0), *sample_gradients])

    return run_workload
