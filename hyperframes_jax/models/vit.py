"""A frozen vision transformer (Dosovitskiy et al., 2021), built from a Hugging Face checkpoint of DINOv2 or SigLIP.

The weights never train, so each layer norm's affine transform and DINOv2's layer scales are folded into the adjacent
linear layers. What remains is the same for both families. The checkpoint's config is read as JSON, because importing
transformers takes seconds and imports PyTorch if it is installed.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from hyperframes_jax.kernels import transformer
from hyperframes_jax.kernels.tiles import get_integer_dtype
from hyperframes_jax.models.compilation import is_plain_jax
from hyperframes_jax.models.ops import get_float32_precision

OUTPUT_NORM_EPSILON = 1e-6

TensorReader = Callable[[str], np.ndarray]
"""Returns a checkpoint's tensor by name, as float32."""


def has_cpu_kernels(dtype: DTypeLike) -> bool:
    """Return whether products with operands of `dtype` run in `kernels.transformer` on this device, not in XLA."""
    if jax.default_backend() != "cpu" or get_integer_dtype() is None or is_plain_jax():
        return False
    return dtype in (get_integer_dtype(), jnp.bfloat16)


def _apply_layer_norm(tokens: Array, epsilon: float) -> Array:
    centred = tokens - tokens.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + epsilon)


def _compute_einsum(subscripts: str, left: Array, right: Array, dtype: DTypeLike) -> Array:
    """Multiply operands of `dtype`, and accumulate in float32."""
    precision = get_float32_precision() if jnp.dtype(dtype) == jnp.float32 else None
    operands = left.astype(dtype), right.astype(dtype)
    return jnp.einsum(subscripts, *operands, precision=precision, preferred_element_type=jnp.float32)


class FrozenDense(nnx.Module):
    """A linear layer, after a layer norm if `epsilon` is given, and before a GELU if `gelu` is "exact" or "tanh"."""

    def __init__(
        self,
        kernel: Float[np.ndarray, "i o"],
        bias: Float[np.ndarray, " o"],
        dtype: DTypeLike,
        epsilon: float | None = None,
        gelu: str | None = None,
    ) -> None:
        self.dtype = dtype
        self.epsilon = epsilon
        self.gelu = gelu
        self.uses_cpu_kernels = has_cpu_kernels(dtype)
        if self.uses_cpu_kernels:
            kernel, column_parameters = transformer.pack_weights(kernel, dtype)
            bias = np.vstack([column_parameters, bias])
        else:
            kernel = kernel.astype(dtype)
        self.kernel = nnx.Param(jax.device_put(kernel))
        self.bias = nnx.Param(jax.device_put(bias))

    def __call__(
        self, tokens: Float[Array, "*n i"], residual: Float[Array, "*n o"] | None = None
    ) -> Float[Array, "*n o"]:
        if self.uses_cpu_kernels:
            return transformer.apply_dense(
                tokens, self.kernel[...], self.dtype, self.bias[...], residual, self.epsilon, self.gelu
            )
        inputs = _apply_layer_norm(tokens, self.epsilon) if self.epsilon else tokens
        outputs = _compute_einsum("ni,io->no", inputs.reshape(-1, tokens.shape[-1]), self.kernel[...], self.dtype)
        outputs = (outputs + self.bias[...]).reshape(*tokens.shape[:-1], -1)
        if self.gelu == "tanh":
            outputs = jax.nn.gelu(outputs)
        elif self.gelu:  # The exact form of `jax.nn.gelu` calls erfc, which is slower on a CPU.
            outputs = outputs * (0.5 + 0.5 * jax.lax.erf(outputs * 0.5**0.5))
        return outputs if residual is None else residual + outputs


class TransformerBlock(nnx.Module):
    """Pre-norm self-attention (`qkv`, `out`) and an MLP (`up`, `down`), each with a residual connection."""

    def __init__(self, qkv: FrozenDense, out: FrozenDense, up: FrozenDense, down: FrozenDense, heads: int) -> None:
        self.qkv = qkv
        self.out = out
        self.up = up
        self.down = down
        self.head_count = heads

    def __call__(self, tokens: Float[Array, "batch tokens width"]) -> Float[Array, "batch tokens width"]:
        tokens = self.out(self._apply_attention(self.qkv(tokens)), residual=tokens)
        return self.down(self.up(tokens), residual=tokens)

    def _apply_attention(self, qkv: Array) -> Array:
        dtype = self.qkv.dtype
        if self.qkv.uses_cpu_kernels:
            return transformer.apply_attention(qkv, self.head_count)
        query, key, value = rearrange(qkv, "b n (three h d) -> three (b h) n d", three=3, h=self.head_count)
        logits = _compute_einsum("hqd,hkd->hqk", query * query.shape[-1] ** -0.5, key, dtype)
        weights = jnp.exp(logits - logits.max(-1, keepdims=True))
        attended = _compute_einsum("hqk,hkd->hqd", weights, value, dtype) / weights.sum(-1, keepdims=True)
        return rearrange(attended, "(b h) n d -> b n (h d)", h=self.head_count)


class VisionTransformer(nnx.Module):
    """A patch embedding and transformer blocks. `patch` is the side of a patch, in pixels."""

    def __init__(
        self,
        embed: FrozenDense,
        class_tokens: Float[np.ndarray, "extra width"],
        blocks: Sequence[TransformerBlock],
        patch: int,
    ) -> None:
        self.embed = embed
        self.blocks = nnx.List(blocks)
        self.patch = patch
        self.class_tokens = nnx.Param(jnp.asarray(class_tokens))

    def __call__(
        self, pixels: Float[Array, "batch height width 3"], positions: Float[Array, "rows columns hidden"]
    ) -> Float[Array, "batch rows columns 2*hidden"]:
        """Return the patch tokens after the middle and the last block, each normalised to unit variance."""
        patches = rearrange(pixels, "b (r y) (c x) rgb -> b (r c) (y x rgb)", y=self.patch, x=self.patch)
        tokens = self.embed(patches) + positions.reshape(-1, positions.shape[-1])
        class_tokens = jnp.broadcast_to(self.class_tokens[...], (len(tokens), *self.class_tokens.shape))
        hidden_states = [jnp.concatenate([tokens, class_tokens], 1)]
        for block in self.blocks:
            hidden_states.append(block(hidden_states[-1]))
        outputs = [
            _apply_layer_norm(hidden_states[index][:, : patches.shape[1]], OUTPUT_NORM_EPSILON)
            for index in (len(self.blocks) // 2, -1)
        ]
        return rearrange(jnp.concatenate(outputs, -1), "b (r c) d -> b r c d", r=len(positions))


def interpolate_positions(
    table: Float[np.ndarray, "side side hidden"], row_count: int, column_count: int
) -> Float[np.ndarray, "rows columns hidden"]:
    """Resize `table` as PyTorch's bicubic mode does. OpenCV has the same kernel (a = -0.75); `jax.image` does not."""
    side = len(table)
    vertical = cv2.resize(np.eye(side), (side, row_count), interpolation=cv2.INTER_CUBIC)
    horizontal = cv2.resize(np.eye(side), (side, column_count), interpolation=cv2.INTER_CUBIC)
    return np.einsum("ri,cj,ijd->rcd", vertical, horizontal, table, optimize=True).astype(np.float32)


@dataclass(frozen=True)
class CheckpointLayout:
    """The tensor names of one family of checkpoints, and its activation if a config names none."""

    patch_embedding: str
    position_embedding: str
    class_token: str | None
    layer_prefix: str
    qkv: tuple[str, str, str]
    attention_output: str
    layer_norms: tuple[str, str]
    layer_scales: tuple[str | None, str | None]
    default_activation: str


DINOV2_LAYOUT = CheckpointLayout(
    patch_embedding="embeddings.patch_embeddings.projection",
    position_embedding="embeddings.position_embeddings",
    class_token="embeddings.cls_token",
    layer_prefix="encoder.layer.{}.",
    qkv=("attention.attention.query", "attention.attention.key", "attention.attention.value"),
    attention_output="attention.output.dense",
    layer_norms=("norm1", "norm2"),
    layer_scales=("layer_scale1.lambda1", "layer_scale2.lambda1"),
    default_activation="gelu",
)
SIGLIP_LAYOUT = CheckpointLayout(
    patch_embedding="embeddings.patch_embedding",
    position_embedding="embeddings.position_embedding.weight",
    class_token=None,
    layer_prefix="encoder.layers.{}.",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_output="self_attn.out_proj",
    layer_norms=("layer_norm1", "layer_norm2"),
    layer_scales=(None, None),
    default_activation="gelu_pytorch_tanh",
)
CHECKPOINT_LAYOUTS = {"dinov2": DINOV2_LAYOUT, "siglip": SIGLIP_LAYOUT, "siglip_vision_model": SIGLIP_LAYOUT}
"""By `model_type`. SigLIP 2's fixed-resolution checkpoints have SigLIP's architecture and type."""
_CONFIG_DEFAULTS: dict[str, Any] = {"num_hidden_layers": 12, "num_attention_heads": 12, "layer_norm_eps": 1e-6}


def build_transformer(
    config: Mapping[str, Any], read_tensor: TensorReader, dtype: DTypeLike
) -> tuple[VisionTransformer, Float[np.ndarray, "side side hidden"]]:
    """Return the network and its table of position embeddings, or raise `ValueError` for an unsupported `config`.

    The order of the `read_tensor` calls determines the encoder's fingerprint, which models and datasets store.
    """
    layout = CHECKPOINT_LAYOUTS.get(config["model_type"])
    if layout is None:
        raise ValueError(f"its model type is {config['model_type']!r}")
    config = {**_CONFIG_DEFAULTS, "hidden_act": layout.default_activation, **config.get("vision_config", config)}
    if config.get("use_swiglu_ffn") or config["hidden_act"] not in ("gelu", "gelu_pytorch_tanh"):
        raise ValueError("its feed-forward layers do not use GELU")

    patch_kernel = read_tensor(f"{layout.patch_embedding}.weight")
    hidden_width, _, patch_size, _ = patch_kernel.shape
    positions = read_tensor(layout.position_embedding).reshape(-1, hidden_width)
    class_tokens = np.zeros((0, hidden_width), np.float32)
    if layout.class_token:
        class_tokens = read_tensor(layout.class_token)[0] + positions[:1]
        positions = positions[1:]
    # Every later layer inherits the rounding error of the embedding and the first block, so those avoid int8.
    first_dtype = jnp.bfloat16 if dtype == jnp.int8 else dtype
    blocks = [
        _build_block(layout, config, read_tensor, index, dtype if index else first_dtype)
        for index in range(int(config["num_hidden_layers"]))
    ]
    patch_bias = read_tensor(f"{layout.patch_embedding}.bias")
    embed = FrozenDense(rearrange(patch_kernel, "d rgb y x -> (y x rgb) d"), patch_bias, first_dtype)
    side = math.isqrt(len(positions))
    return VisionTransformer(embed, class_tokens, blocks, patch_size), positions.reshape(side, side, hidden_width)


def _build_block(
    layout: CheckpointLayout, config: Mapping[str, Any], read_tensor: TensorReader, index: int, dtype: DTypeLike
) -> TransformerBlock:
    prefix = layout.layer_prefix.format(index)

    def build_dense(
        *names: str, norm: str | None = None, scale: str | None = None, gelu: str | None = None
    ) -> FrozenDense:
        """Concatenate the named linear layers, and fold in the `norm` before them or the `scale` after them."""
        kernel = np.concatenate([read_tensor(f"{prefix}{name}.weight") for name in names])
        bias = np.concatenate([read_tensor(f"{prefix}{name}.bias") for name in names])
        if norm:
            norm_gain = read_tensor(f"{prefix}{norm}.weight")
            bias = bias + kernel @ read_tensor(f"{prefix}{norm}.bias")
            kernel = kernel * norm_gain
        if scale:
            layer_scale = read_tensor(prefix + scale)
            kernel = kernel * layer_scale[:, None]
            bias = bias * layer_scale
        return FrozenDense(kernel.T, bias, dtype, config["layer_norm_eps"] if norm else None, gelu)

    return TransformerBlock(
        qkv=build_dense(*layout.qkv, norm=layout.layer_norms[0]),
        out=build_dense(layout.attention_output, scale=layout.layer_scales[0]),
        up=build_dense(
            "mlp.fc1", norm=layout.layer_norms[1], gelu="exact" if config["hidden_act"] == "gelu" else "tanh"
        ),
        down=build_dense("mlp.fc2", scale=layout.layer_scales[1]),
        heads=config["num_attention_heads"],
    )
