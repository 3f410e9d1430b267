"""Building blocks that the networks share: normalisation, resampling, blurs, an MLP and a residual convolution."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from flax import nnx
from jaxtyping import Array, Float

from hyperframes_jax.models.ops import Conv, Linear, get_float32_precision

SMALL_INIT = nnx.initializers.variance_scaling(0.02, "fan_in", "normal")
"""The initialiser of a layer whose output should start near zero, yet pass gradients from the first step."""
RMS_EPSILON = 1e-4
BLUR_RADIUS_SIGMAS = 5


def normalise_rms(features: Float[Array, "*n width"]) -> Float[Array, "*n width"]:
    """Scale the last axis to a unit root mean square, with no learned gain."""
    return features * jax.lax.rsqrt(jnp.mean(features * features, -1, keepdims=True) + RMS_EPSILON)


def space_to_depth(images: Float[Array, "*n h w c"], factor: int) -> Float[Array, "*n rows columns channels"]:
    """Move each block of `factor` by `factor` samples into the channels of one sample."""
    return rearrange(images, "... (h i) (w j) c -> ... h w (i j c)", i=factor, j=factor)


def depth_to_space(images: Float[Array, "*n rows columns channels"], factor: int) -> Float[Array, "*n h w c"]:
    """Invert `space_to_depth`."""
    return rearrange(images, "... h w (i j c) -> ... (h i) (w j) c", i=factor, j=factor)


def apply_gaussian_blur(
    images: Float[Array, "*n h w"], sigma: float, vertical_sigma: float | None = None
) -> Float[Array, "*n h w"]:
    """Blur the last two axes by `sigma` samples, or the first of them by `vertical_sigma` if it is given."""
    height, width = images.shape[-2:]
    vertical = _make_gaussian_matrix(height, vertical_sigma or sigma)
    return apply_separable_filter(images, vertical, _make_gaussian_matrix(width, sigma))


def _make_gaussian_matrix(size: int, sigma: float) -> Float[np.ndarray, "size size"]:
    offsets = np.subtract.outer(np.arange(size), np.arange(size)) / sigma
    weights = np.exp(-0.5 * offsets**2) * (np.abs(offsets) < BLUR_RADIUS_SIGMAS)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def apply_separable_filter(
    images: Float[Array, "*n h w"], vertical: Float[np.ndarray, "rows h"], horizontal: Float[np.ndarray, "columns w"]
) -> Float[Array, "*n rows columns"]:
    """Return `vertical @ images @ horizontal.T`, computed in full precision and in the cheaper order."""
    multiply = partial(jnp.matmul, precision=get_float32_precision())
    if len(vertical) < vertical.shape[1]:
        return multiply(multiply(vertical, images), horizontal.T.copy())
    return multiply(vertical, multiply(images, horizontal.T.copy()))


class Mlp(nnx.Module):
    """Two linear layers around a ReLU. The output starts near zero."""

    def __init__(self, input_width: int, hidden_width: int, output_width: int, rngs: nnx.Rngs) -> None:
        self.first = Linear(input_width, hidden_width, rngs=rngs)
        self.last = Linear(hidden_width, output_width, kernel_init=SMALL_INIT, rngs=rngs)

    def __call__(self, inputs: Float[Array, "*n inputs"]) -> Float[Array, "*n outputs"]:
        return self.last(nnx.relu(self.first(inputs)))


class ConvBlock(nnx.Module):
    """A pre-norm residual block of a 3x3 convolution, a ReLU and a linear layer."""

    def __init__(self, width: int, rngs: nnx.Rngs, dilation: int = 1) -> None:
        self.conv = Conv(width, width, rngs, dilation)
        self.out = Linear(width, width, rngs=rngs)

    def __call__(self, inputs: Float[Array, "*n h w width"]) -> Float[Array, "*n h w width"]:
        return inputs + self.out(nnx.relu(self.conv(normalise_rms(inputs))))
