"""DINOv2-S on one 224x448 image, beside transformers on PyTorch and ONNX Runtime."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.ceilings import get_burst_length, has_accelerator, measure_peak_rates
from benchmarks.harness import Workload, compute_relative_error, print_table, time_candidates

ENCODER_NAME, IMAGE_SHAPE = "facebook/dinov2-small", (224, 448)
TOKENS, WIDTH = 16 * 32 + 1, 384
OPERATIONS = 2 * TOKENS * WIDTH * (588 + 12 * (12 * WIDTH + 2 * TOKENS))


def run_benchmark(clip: Path) -> None:
    from hyperframes_jax.clips.clip import Clip

    opened_clip = Clip.open(clip)
    image = opened_clip.cameras[0].rectify(opened_clip.image(0), *IMAGE_SHAPE[::-1])[None]
    candidates = {
        "Ours, default": partial(_make_jax_workload, image, None),
        "Ours, bf16": partial(_make_jax_workload, image, "bfloat16"),
        "Ours, fp32": partial(_make_jax_workload, image, "float32"),
        "PyTorch fp32": partial(make_pytorch_workload, image, "float32"),
        "PyTorch fp32, compiled": partial(make_pytorch_workload, image, "float32", compiled=True),
        "PyTorch bf16": partial(make_pytorch_workload, image, "bfloat16"),
        "PyTorch bf16, compiled": partial(make_pytorch_workload, image, "bfloat16", compiled=True),
    }
    if not has_accelerator():
        candidates["PyTorch dynamic int8"] = partial(make_pytorch_workload, image, "qint8")
        candidates |= {
            f"ONNX Runtime {dtype_name}": partial(_make_onnx_workload, image, dtype_name)
            for dtype_name in ("fp32", "dynamic int8")
        }
    results, peak_rate = (
        time_candidates(candidates, rounds=6, burst_length=get_burst_length(3)),
        max(measure_peak_rates().values()),
    )
    default_result, reference, rows = results["Ours, default"], results["PyTorch fp32"].output, []
    for name, result in results.items():
        error = compute_relative_error(_normalise_last_layer(result.output), _normalise_last_layer(reference))
        assert error < 0.1 or not name.startswith("Ours"), f"{name} is {error:.0%} off"
        fraction = OPERATIONS / result.median_ms * 1e3 / peak_rate
        rows.append(
            [
                name,
                result.median_ms,
                result.median_ms / default_result.median_ms,
                f"{fraction:.0%}",
                f"{error:.1%}",
                result.peak_bytes / 1e9,
            ]
        )
    print_table("Encoder", ["", "ms", "Times ours", "Of the highest ceiling", "Feature error", "Peak GB"], rows)


def _normalise_last_layer(output: np.ndarray) -> np.ndarray:
    tokens = output.reshape(-1, output.shape[-1])[1 - TOKENS :, -WIDTH:]
    return (tokens - tokens.mean(-1, keepdims=True)) / tokens.std(-1, keepdims=True)


def _make_jax_workload(image: np.ndarray, dtype_name: str | None) -> Workload:
    import jax.numpy as jnp

    from hyperframes_jax.models.encoder import Encoder

    encoder, on_device = Encoder.load(ENCODER_NAME, dtype=dtype_name and getattr(jnp, dtype_name)), jnp.asarray(image)
    return lambda: encoder(on_device).block_until_ready()


def _load_pytorch_model(image: np.ndarray) -> tuple[Any, Any]:
    """With no final norm, and with its positions resized once and for all, as ours has."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModel.from_pretrained(ENCODER_NAME).eval().requires_grad_(False)
    pixels = torch.tensor((image / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).permute(0, 3, 1, 2).float()
    positions = model.embeddings.interpolate_pos_encoding(torch.zeros(1, TOKENS, WIDTH), *IMAGE_SHAPE)
    model.embeddings.position_embeddings = torch.nn.Parameter(positions, requires_grad=False)
    model.embeddings.interpolate_pos_encoding = lambda *_: model.embeddings.position_embeddings
    model.layernorm = torch.nn.Identity()
    return model, pixels.contiguous()


def make_pytorch_workload(image: np.ndarray, dtype_name: str, compiled: bool = False) -> Workload:
    import torch

    (model, pixels), device = _load_pytorch_model(image), "cuda" if torch.cuda.is_available() else "cpu"
    if dtype_name == "qint8":
        model = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}, torch.qint8)
    else:
        model, pixels = (operand.to(device, getattr(torch, dtype_name)) for operand in (model, pixels))
    model = torch.compile(model, options={"freezing": True}) if compiled else model
    return torch.no_grad()(lambda: synchronise_pytorch(model(pixels).last_hidden_state))


def synchronise_pytorch(result: Any) -> Any:
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return result


def _make_onnx_workload(image: np.ndarray, dtype_name: str) -> Workload:
    import onnxruntime
    import torch
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    model, pixels = _load_pytorch_model(image)
    with tempfile.TemporaryDirectory() as directory:
        path = str(Path(directory, "encoder.onnx"))
        torch.onnx.export(model, (pixels,), path, dynamo=False, opset_version=17)
        optimize_model(path, "vit", num_heads=6, hidden_size=WIDTH, opt_level=0).save_model_to_file(path)
        if dtype_name != "fp32":
            options = {"DefaultTensorType": 1}
            quantize_dynamic(path, path, ["MatMul", "Attention"], per_channel=True, extra_options=options)
        session = onnxruntime.InferenceSession(path)
    output_names, inputs = [session.get_outputs()[0].name], {session.get_inputs()[0].name: pixels.numpy()}
    return lambda: session.run(output_names, inputs)[0]
