"""The networks' primitive operations, which dispatch to Numba kernels on a CPU and to plain JAX elsewhere.

Linear maps and convolutions have bfloat16 operands and float32 sums; a CPU without AVX2 uses float32 throughout.
Weighted bilinear sampling is the core of deformable attention. `use_plain_jax` selects the reference implementations.
"""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Real

from hyperframes_jax.geometry.projection import sample_bilinear
from hyperframes_jax.kernels import convolution, sampling
from hyperframes_jax.kernels.tiles import get_integer_dtype
from hyperframes_jax.models.compilation import is_plain_jax

OUT_OF_BOUNDS_INDEX = -9.0
"""A row or column at which sampling returns zero. The CPU kernel skips such a sample."""

FeatureMaps = Float[Array, "maps rows columns channels"]
SampleValues = Float[Array, "maps points queries"]
QuerySums = Float[Array, "queries channels"]


def get_float32_precision() -> str | None:
    """Return the `precision` at which a product of float32 operands is not rounded to TF32 or bfloat16.

    A CPU does not round by default, and requesting "highest" there disables XLA's fastest kernels.
    """
    return None if jax.default_backend() == "cpu" else "highest"


def apply_convolution_reference(
    images: Array, kernel: Array, bias: Array, dilation: int, dtype: DTypeLike = jnp.float32
) -> Array:
    """Compute `apply_convolution` in plain JAX, with operands of `dtype`."""
    images = images.astype(dtype)
    kernel = kernel.astype(dtype)
    if len(kernel) == 1:
        return jnp.matmul(images, kernel[0, 0], preferred_element_type=jnp.float32) + bias
    outputs = jax.lax.conv_general_dilated(
        images.reshape(-1, *images.shape[-3:]),
        kernel,
        window_strides=(1, 1),
        padding="SAME",
        rhs_dilation=(dilation, dilation),
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        preferred_element_type=jnp.float32,
    )
    return outputs.reshape(*images.shape[:-1], -1) + bias


def apply_convolution(
    images: Real[Array, "*n h w inputs"], kernel: Float[Array, "k k inputs outputs"], bias: Array, dilation: int
) -> Float[Array, "*n h w outputs"]:
    """Convolve float32 or int8 `images`, with zero padding that keeps their size."""
    if is_plain_jax():
        dtype = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
        return apply_convolution_reference(images, kernel, bias, dilation, dtype)
    return _convolve_with_custom_vjp(images, kernel, bias, dilation)


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def _convolve_with_custom_vjp(images: Array, kernel: Array, bias: Array, dilation: int) -> Array:
    convolve_on_cpu = convolution.convolve_images if get_integer_dtype() else apply_convolution_reference
    return jax.lax.platform_dependent(
        cpu=lambda: convolve_on_cpu(images, kernel, bias, dilation),
        default=lambda: apply_convolution_reference(images, kernel, bias, dilation, jnp.bfloat16),
    )


def _compute_convolution_gradients(
    dilation: int, arguments: tuple[Array, Array, Array], output_gradient: Array
) -> tuple[Array | None, ...]:
    images, kernel, bias = arguments

    def differentiate_reference(dtype: DTypeLike) -> tuple[Array, ...]:
        _, pullback = jax.vjp(
            lambda *weights: apply_convolution_reference(images, *weights, dilation, dtype), kernel, bias
        )
        return pullback(output_gradient)

    run_kernel = partial(convolution.compute_kernel_gradients, images, output_gradient, len(kernel), dilation)
    weight_gradients = jax.lax.platform_dependent(
        cpu=run_kernel if get_integer_dtype() else partial(differentiate_reference, jnp.float32),
        default=partial(differentiate_reference, jnp.bfloat16),
    )
    if images.dtype == jnp.int8:
        return None, *weight_gradients
    transposed_kernel = kernel[::-1, ::-1].swapaxes(2, 3)
    image_gradient = apply_convolution(output_gradient, transposed_kernel, jnp.zeros(images.shape[-1]), dilation)
    return image_gradient, *weight_gradients


_convolve_with_custom_vjp.defvjp(
    lambda *arguments: (_convolve_with_custom_vjp(*arguments), arguments[:3]), _compute_convolution_gradients
)


class Linear(nnx.Linear):
    """A linear layer that runs as a 1x1 `apply_convolution`."""

    def __call__(  # ty: ignore[lost-keyword-for-regular-parameter]
        self, x: Real[Array, "*n inputs"], gain: Float[Array, " inputs"] | float = 1.0
    ) -> Float[Array, "*n outputs"]:
        """`gain` scales the input channels. It is applied to the kernel, which is cheaper."""
        kernel = self.kernel[...] * jnp.reshape(gain, (-1, 1))
        bias = jnp.zeros(self.out_features) if self.bias is None else self.bias[...]
        images = x[None] if x.ndim == 2 else x
        return apply_convolution(images, kernel[None, None], bias, 1).reshape(*x.shape[:-1], -1)


class Conv(nnx.Module):
    """A 3x3 convolution layer."""

    def __init__(self, input_width: int, output_width: int, rngs: nnx.Rngs, dilation: int = 1) -> None:
        self.kernel = nnx.Param(nnx.initializers.lecun_normal()(rngs.params(), (3, 3, input_width, output_width)))
        self.bias = nnx.Param(jnp.zeros(output_width))
        self.dilation = dilation

    def __call__(self, images: Float[Array, "*n h w inputs"]) -> Float[Array, "*n h w outputs"]:
        return apply_convolution(images, self.kernel[...], self.bias[...], self.dilation)


def gather_samples_reference(
    maps: FeatureMaps, rows: SampleValues, columns: SampleValues, weights: SampleValues
) -> QuerySums:
    """Compute `gather_samples` in plain JAX."""
    return (jax.vmap(sample_bilinear)(maps, jnp.stack([rows, columns], -1)) * weights[..., None]).sum((0, 1))


def gather_samples(maps: FeatureMaps, rows: SampleValues, columns: SampleValues, weights: SampleValues) -> QuerySums:
    """Return each query's weighted sum of bilinear samples, over all its points and all maps. Maps are 0 outside."""
    gather = gather_samples_reference if is_plain_jax() else _gather_with_custom_vjp
    return gather(maps, rows, columns, weights)


@jax.custom_vjp
def _gather_with_custom_vjp(maps: Array, rows: Array, columns: Array, weights: Array) -> Array:
    """Compute `gather_samples`. The backward pass samples again, so no sample is kept in memory."""
    return jax.lax.platform_dependent(
        maps, rows, columns, weights, cpu=sampling.sum_bilinear_samples, default=gather_samples_reference
    )


def _compute_sampling_gradients(arguments: tuple[Array, ...], output_gradient: QuerySums) -> tuple[Array, ...]:
    return jax.lax.platform_dependent(
        cpu=lambda: tuple(sampling.compute_sampling_gradients(*arguments, output_gradient)),
        default=lambda: jax.vjp(gather_samples_reference, *arguments)[1](output_gradient),
    )


_gather_with_custom_vjp.defvjp(
    lambda *arguments: (_gather_with_custom_vjp(*arguments), arguments), _compute_sampling_gradients
)


def sample_map(
    feature_map: Float[Array, "i j channels"], rows: Float[Array, "*n"], columns: Float[Array, "*n"]
) -> Float[Array, "*n channels"]:
    """Sample one map bilinearly at fractional indices."""
    flat_rows = rows.reshape(1, 1, -1)
    flat_columns = columns.reshape(1, 1, -1)
    return gather_samples(feature_map[None], flat_rows, flat_columns, jnp.ones_like(flat_rows)).reshape(*rows.shape, -1)
