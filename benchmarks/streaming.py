"""`Forecaster.step` plus `cost_map` from raw images, beside what PyTorch needs for the encoder alone."""

import itertools
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.encoder import IMAGE_SHAPE, make_pytorch_workload
from benchmarks.harness import Workload, print_table, time_candidates

STREET = Path(__file__).parents[1] / "checkpoints" / "street"
FRAME_COUNT = 60


def run_benchmark(clip: Path) -> None:
    candidates = {
        "`street` (`lite`)": partial(_make_stream_workload, clip, str(STREET)),
        "`base`, untrained": partial(_make_stream_workload, clip, None),
        "PyTorch fp32 DINOv2-S alone": partial(make_pytorch_workload, np.zeros((1, *IMAGE_SHAPE, 3)), "float32"),
    }
    results = time_candidates(candidates, rounds=20, burst_length=5, profiled=list(candidates)[:2])
    unit_ms, rows = results["PyTorch fp32 DINOv2-S alone"].median_ms, []
    for name, result in results.items():
        tail_ratio = 1e3 * float(np.percentile(result.seconds, 99)) / result.median_ms
        rows.append(
            [name, result.median_ms, result.median_ms / unit_ms, tail_ratio, result.peak_bytes / 1e9, result.gpu_ms]
        )
    columns = ["", "ms", "Of PyTorch's encoder", "99th percentile over median", "Peak GB", "GPU busy, ms"]
    print_table("Streaming", columns, rows)


def _make_stream_workload(path: Path, model: str | None) -> Workload:
    """Stream the clip forwards and backwards, indefinitely."""
    import hyperframes_jax as hf
    from hyperframes_jax.models.encoder import Encoder
    from hyperframes_jax.models.loading import CameraNetworkConfig, SavedModel
    from hyperframes_jax.training.config import PRESETS
    from hyperframes_jax.training.step import create_train_state

    clip, encoder, base = hf.Clip.open(path), Encoder.load(), PRESETS["base"]
    if model:
        saved = SavedModel.load(model)
    else:
        settings = CameraNetworkConfig(base.model, encoder.identity)
        saved = SavedModel(settings, create_train_state(base, settings).weights)
    forecaster, frames = hf.Forecaster(saved, encoder, clip.cameras), list(itertools.islice(clip.frames(), FRAME_COUNT))
    frames_in_cycle = enumerate(itertools.cycle(frames + frames[-2:0:-1]))

    def run_workload() -> int:
        index, frame = next(frames_in_cycle)
        return hf.cost_map(forecaster.step(frame.images, frame.world_from_base, index * 100_000_000)).cost.size

    for _ in range(12):
        run_workload()
    return run_workload
