"""The precision that products request on an accelerator, checked by lowering without one."""

from unittest import mock

import jax
import numpy as np
import pytest

from hyperframes_jax.models.ops import apply_convolution
from hyperframes_jax.models.vit import FrozenDense, TransformerBlock


def get_lowered_lines(function, platform, operation, *arguments):
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()
    return [line for line in text.splitlines() if f"stablehlo.{operation}" in line]


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_convolve_has_bfloat16_operands_and_a_float32_result(platform):
    arrays = np.ones((1, 4, 5, 2), "f4"), np.ones((3, 3, 2, 6), "f4"), np.ones(6, "f4")
    with mock.patch("hyperframes_jax.models.ops.get_integer_dtype", return_value=None):  # avoids compiling CPU kernels
        (line,) = get_lowered_lines(
            lambda *arguments: apply_convolution(*arguments, 1), platform, "convolution", *arrays
        )
    assert "(tensor<1x4x5x2xbf16>, tensor<3x3x2x6xbf16>) -> tensor<1x4x5x6xf32>" in line


@pytest.mark.parametrize(
    ("backend", "dtype", "is_highest"),
    [("gpu", "float32", True), ("gpu", "bfloat16", False), ("cpu", "float32", False)],
)
def test_encoder_block_requests_highest_precision_only_for_float32_on_an_accelerator(backend, dtype, is_highest):
    with mock.patch("jax.default_backend", return_value=backend):
        layers = [FrozenDense(np.ones((4, width), "f4"), np.ones(width, "f4"), dtype) for width in (12, 4, 4, 4)]
        block = TransformerBlock(*layers, heads=2)
        lines = get_lowered_lines(lambda tokens: block(tokens), "cuda", "dot_general", np.ones((1, 3, 4), "f4"))
    assert ["HIGHEST" in line for line in lines] == [is_highest] * 6
