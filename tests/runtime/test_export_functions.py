"""The translation of JAX functions to ONNX, and the quantisation of ONNX models."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from flax import nnx

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.models.ops import Conv, Linear
from hyperframes_jax.runtime.export.functions import function_to_onnx
from hyperframes_jax.runtime.export.onnx_rules import translate_jaxpr
from hyperframes_jax.runtime.export.portable import make_portable
from hyperframes_jax.runtime.export.quantising import quantise


def run_onnx_model(model, inputs):
    onnx.checker.check_model(model)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, inputs), strict=True))


def test_function_to_onnx_matches_jax_on_point_preprocessing_primitives():
    def compute_outputs(inputs):
        points, image = inputs["points"], inputs["image"]
        rows, columns = inputs["cells"].T
        grid = jnp.zeros((6, 5, 4))
        depthwise_kernel = points[:36].reshape(3, 3, 4, 4)[:, :, :1]
        return {
            "sum": grid.at[rows, columns].add(points),
            "max": (grid - 9).at[rows, columns].max(points, mode="drop"),
            "clipped": grid.at[rows, columns].min(points, mode="clip"),
            "any": jnp.zeros(6, bool).at[rows].max(points[:, 0] > 1),
            "segments": jax.ops.segment_max(points, rows, 9),
            "counts": jnp.cumsum(jnp.bincount(columns, length=5)),
            "filled": image[0].at[rows, columns].get(mode="fill", fill_value=-1),
            "order": jnp.argsort(rows),
            "boolean_order": jnp.argsort(rows > 2),
            "sorted": jnp.sort(points, 0),
            "top": jax.lax.top_k(rows, 9)[1],
            "peaks": jax.lax.reduce_window(image, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 1, 1), "SAME"),
            "means": nnx.avg_pool(image, (2, 2), (2, 2)),
            "angles": jnp.arctan2(jnp.sin(points), jnp.cos(points))[::-1],
            "rounded": jnp.tile(jax.lax.clamp(-1.0, jnp.ceil(points), 1.0), (2, 1)),
            "flat": (rows - 3) // 2 + (columns - 3) % 4,
            "grouped": jax.lax.conv_general_dilated(
                image, depthwise_kernel, (2, 2), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), 4
            ),
            "resized": jax.image.resize(image, (1, 12, 10, 4), "nearest"),
        }

    rng = np.random.default_rng(0)
    inputs = {
        "points": rng.standard_normal((60, 4), np.float32),
        "cells": rng.integers(-8, 8, (60, 2), np.int32),
        "image": rng.standard_normal((1, 6, 5, 4), np.float32),
    }
    actual = run_onnx_model(function_to_onnx(compute_outputs, inputs, "points"), inputs)
    for name, expected in jax.jit(compute_outputs)(inputs).items():
        np.testing.assert_allclose(actual[name], expected, atol=1e-5, err_msg=name)


def test_translate_jaxpr_matches_jax_on_edge_cases():
    def update_rows(index, array):
        return jax.lax.dynamic_update_slice(array, array[:2] + index, (index, 0, 0))

    def compute_outputs(x, indices):
        return [
            jax.lax.fori_loop(0, indices[0], update_rows, x),
            jax.lax.fori_loop(0, -indices[0], lambda _, array: array + 1, x),
            jax.lax.scan(lambda total, row: (total + row, total), x[0], x, reverse=True)[1],
            jax.lax.dynamic_slice(x, (indices[1], indices[2], 0), (2, 3, 2)),
            x.at[indices % 3, :, indices % 2].add(x[: len(indices), :, 0]),
            jnp.take_along_axis(x, x.argmin(1, keepdims=True), 1),
            jnp.arctan2(x.round(), x[:, :1].round() + 0.0),
            jnp.stack(jnp.divmod(-indices, 4)),
            jax.lax.top_k(x.round().ravel() + 9, 7)[1],
            jnp.einsum("abc,adc->cbd", x, x),
        ]

    x = np.random.default_rng(0).normal(0, 2, (5, 4, 3)).astype(np.float32)
    x[np.abs(x) < 0.5] = 0
    inputs = {"x": x, "indices": np.array([3, 9, 1, 3], np.int32)}
    program = jax.make_jaxpr(make_portable(compute_outputs))(*inputs.values())
    output_names = [f"output_{index}" for index in range(len(program.out_avals))]
    model = translate_jaxpr(program, list(inputs), output_names, "edge_cases")
    outputs = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    for actual, expected in zip(outputs, jax.jit(compute_outputs)(*inputs.values()), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.slow
def test_quantise_keeps_geometry_in_float_and_first_layers_at_16_bits():
    rngs = nnx.Rngs(0)
    layers = (
        Linear(3, 32, rngs=rngs),
        Conv(32, 64, rngs),
        Conv(64, 64, rngs),
        Linear(64, 64, rngs=rngs),
        Conv(64, 2, rngs),
    )
    rotation = np.array([[0.6, 0.8, 0], [-0.8, 0.6, 0], [0, 0, 1]], np.float32)

    def run_network(inputs):
        transformed_points = inputs["points"] @ rotation + 200
        features = transformed_points - 200
        for layer in layers:
            features = layer(nnx.relu(features))
        return {"transformed_points": transformed_points, "result": features}

    point_arrays = np.random.default_rng(0).standard_normal((9, 12, 12, 3), np.float32)
    *calibration, test_inputs = ({"points": points} for points in point_arrays)
    model = function_to_onnx(run_network, test_inputs, "network")
    quantised_model = quantise(model, calibration, first_layers=1)
    expected = run_onnx_model(model, test_inputs)
    actual = run_onnx_model(quantised_model, test_inputs)
    np.testing.assert_array_equal(actual["transformed_points"], expected["transformed_points"])
    assert 0 < np.std(actual["result"] - expected["result"]) < 0.04 * np.std(expected["result"])

    initializers = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in quantised_model.graph.initializer}
    assert [initializers[f"weights{index}_quantized"].itemsize for index in range(5)] == [2, 1, 1, 1, 1]
    assert quantised_model.ByteSize() < 0.35 * model.ByteSize()
    assert quantised_model.model_version == 1
    with pytest.raises(InputError, match="at least one input"):
        quantise(model, [])
