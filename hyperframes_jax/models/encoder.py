"""The frozen image encoder, at any image shape: DINOv2 (Oquab et al., 2023) or SigLIP (Zhai et al., 2023).

`CustomEncoder` and `PrecomputedEncoder` give the same interface to a user's own features.
"""

import hashlib
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int8, UInt8
from safetensors import SafetensorError, safe_open

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.geometry.camera import Camera
from hyperframes_jax.kernels.tiles import get_integer_dtype
from hyperframes_jax.models.compilation import disable_x64, is_plain_jax
from hyperframes_jax.models.config import require_integers
from hyperframes_jax.models.observation import FEATURE_SCALE
from hyperframes_jax.models.vit import VisionTransformer, build_transformer, has_cpu_kernels, interpolate_positions
from hyperframes_jax.models.weights import CONFIG_FILE, WEIGHTS_FILE, fetch_model_files

DEFAULT_ENCODER = "facebook/dinov2-small"
DEFAULT_PATCH_BUDGET = 512
MAX_PATCH_BUDGET = 8192
PREPROCESSOR_FILE = "preprocessor_config.json"
CUSTOM_NAME_PREFIX = "custom:"
"""Marks the recorded name of a `CustomEncoder`, which is never looked up on the disk or the Hub."""


def get_fastest_dtype() -> DTypeLike:
    """Return the narrowest operand type that the device multiplies natively."""
    if jax.default_backend() != "cpu":
        return jnp.bfloat16
    if is_plain_jax():
        return jnp.float32
    return get_integer_dtype() or jnp.float32


@jax.jit
def quantise_features(features: Float[np.ndarray | Array, "*n"]) -> Int8[Array, "*n"]:
    """Convert the encoder's output to the int8 features that networks read and datasets store."""
    return jnp.round(features * FEATURE_SCALE).clip(-127, 127).astype(jnp.int8)


@dataclass(frozen=True)
class EncoderIdentity:
    """What datasets and models record of their encoder. Equal identities give the same features."""

    name: str = field(compare=False)
    patch_budget: int
    feature_dim: int
    fingerprint: str
    """A hash of the weights, or of the name, version and sizes of a `CustomEncoder`."""

    def __str__(self) -> str:
        return f"{self.name} (weights {self.fingerprint[:8]}, {self.patch_budget} patches)"


class Encoder:
    """A frozen vision transformer that turns RGB images into a grid of patch features. Create it with `load`."""

    def __init__(
        self,
        identity: EncoderIdentity,
        transformer: VisionTransformer,
        position_table: Float[np.ndarray, "side side hidden"],
        mean_and_std: Float[np.ndarray, "2 3"],
    ) -> None:
        self.identity = identity
        self.name = identity.name
        self.patch: int = transformer.patch
        self.feature_dim = identity.feature_dim
        graph, state = nnx.split(transformer)
        self._weights, structure = jax.tree.flatten(state)
        self._get_positions = cache(lambda *shape: jnp.asarray(interpolate_positions(position_table, *shape)))
        mean, std = mean_and_std * 255

        @jax.jit
        def encode_images(weights: list[Array], images: Array, positions: Array) -> Array:
            return nnx.merge(graph, jax.tree.unflatten(structure, weights))((images - mean) / std, positions)

        self._encode_images = partial(encode_images, self._weights)

    @classmethod
    @disable_x64
    def load(
        cls,
        name: str | Path = DEFAULT_ENCODER,
        patch_budget: int = DEFAULT_PATCH_BUDGET,
        dtype: DTypeLike | None = None,
    ) -> "Encoder":
        """Load a DINOv2 or SigLIP checkpoint.

        Args:
            name: A Hugging Face Hub id, or a directory.
            patch_budget: The maximum number of patches of an image, which `input_size` applies.
            dtype: The operand type of the matrix products; by default the device's fastest.
        """
        if str(name).startswith(CUSTOM_NAME_PREFIX):
            raise InputError(
                f"{name}: is a custom encoder, which no file stores; "
                "pass the same object as `encoder` to `hf.prepare`, `hf.pretrain` or `hf.Forecaster.load`"
            )
        _check_patch_budget(patch_budget)
        dtype = jnp.dtype(dtype or get_fastest_dtype())
        if jnp.issubdtype(dtype, jnp.integer) and not has_cpu_kernels(dtype):
            raise InputError(f"this device has no {dtype} encoder; its fastest is {jnp.dtype(get_fastest_dtype())}")
        directory = fetch_model_files(name, (CONFIG_FILE, PREPROCESSOR_FILE, WEIGHTS_FILE))
        try:
            transformer, position_table, mean_and_std, fingerprint = _read_checkpoint(directory, dtype)
        except (KeyError, ValueError, TypeError, SafetensorError) as error:
            raise InputError(f"{directory}: not a DINOv2 or SigLIP checkpoint that can be read ({error!r})") from error
        recorded_name = str(directory.resolve()) if Path(name).expanduser().is_dir() else str(name)
        identity = EncoderIdentity(recorded_name, patch_budget, 2 * position_table.shape[-1], fingerprint)
        return cls(identity, transformer, position_table, mean_and_std)

    def shard_weights(self, sharding: jax.sharding.Sharding) -> None:
        """Move the weights to the devices of `sharding`, to encode a batch that is split among them."""
        self._weights[:] = jax.device_put(self._weights, sharding)

    def input_size(self, width: int, height: int) -> tuple[int, int]:
        """Return the width and height to resize an image to.

        They are multiples of the patch size, within the patch budget, and nearly keep the aspect ratio.
        """
        aspect_ratio = max(width, height) / min(width, height)
        short_side_patches = max(1, round(math.sqrt(self.identity.patch_budget / aspect_ratio)))
        long_side_patches = self.identity.patch_budget // short_side_patches
        if width >= height:
            return long_side_patches * self.patch, short_side_patches * self.patch
        return short_side_patches * self.patch, long_side_patches * self.patch

    def compute_input_cameras(self, cameras: Sequence[Camera]) -> tuple[Camera, ...]:
        """Return the raw `cameras` as they are encoded: undistorted, upright, and at the first one's `input_size`."""
        upright_cameras = [camera.to_upright() for camera in cameras]
        size = self.input_size(upright_cameras[0].width, upright_cameras[0].height)
        return tuple(camera.resize(*size) for camera in upright_cameras)

    @disable_x64
    def __call__(
        self, images: UInt8[np.ndarray | Array, "batch height width 3"]
    ) -> Float[Array, "batch rows columns features"]:
        """Return the middle and last layers, concatenated, each with unit variance. Compiles once for each shape."""
        shape = images.shape
        is_rgb_batch = images.dtype == np.uint8 and len(shape) == 4 and shape[3] == 3
        if not is_rgb_batch or any(side % self.patch for side in shape[1:3]):
            raise InputError(
                f"the encoder takes uint8 images [batch, height, width, 3] whose sides are multiples of {self.patch}, "
                f"not {images.dtype} {list(shape)}"
            )
        return self._encode_images(images, self._get_positions(shape[1] // self.patch, shape[2] // self.patch))

    def encode_frame(self, images: UInt8[np.ndarray, "cameras height width 3"], timestamp_ns: int) -> Array:
        """Return the features of the rectified `images` of one frame. Only `PrecomputedEncoder` uses the timestamp."""
        return self(images)


class CustomEncoder(Encoder):
    """Your own frozen image encoder, for the `encoder` of `prepare`, `pretrain` and `Forecaster.load`.

    Datasets and models record a hash of every argument but `function`, and refuse an encoder with another hash.

    Args:
        name: Any text that identifies the encoder.
        function: Maps rectified RGB images, a uint8 NumPy array `[batch, height, width, 3]`, to features
            `[batch, height / patch, width / patch, feature_dim]`. These should have about unit variance, because they
            are rounded to multiples of 1/16 and clipped to about -8 to 8.
        patch: The side of a patch, in pixels.
        feature_dim: The channel count of the features.
        version: Text that you change whenever the features change, such as a hash of the weights.
        patch_budget: The maximum number of patches of an image, which `input_size` applies.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., ArrayLike],
        *,
        patch: int,
        feature_dim: int,
        version: str,
        patch_budget: int = DEFAULT_PATCH_BUDGET,
    ) -> None:
        _check_patch_budget(patch_budget)
        self.name = CUSTOM_NAME_PREFIX + name
        self.patch = patch
        self.feature_dim = feature_dim
        require_integers(self, {"patch": (2, 256), "feature_dim": (1, 2**16)})
        description = json.dumps([name, str(version), int(patch), int(feature_dim)])
        fingerprint = hashlib.sha256(description.encode()).hexdigest()
        self.identity = EncoderIdentity(self.name, patch_budget, feature_dim, fingerprint)
        self._function = function

    def shard_weights(self, sharding: jax.sharding.Sharding) -> None:
        """Do nothing, because `function` owns its weights."""

    def __call__(self, images: UInt8[np.ndarray | Array, "batch height width 3"]) -> Array:
        """Return the features that `function` computes."""
        return self._validate_features(self._function(np.asarray(images)), images.shape)

    def _validate_features(self, features: ArrayLike, image_shape: tuple[int, ...]) -> Array:
        features = np.asarray(features, np.float32)
        image_count, height, width, _ = image_shape
        expected_shape = (image_count, height // self.patch, width // self.patch, self.feature_dim)
        if features.shape != expected_shape:
            raise InputError(f"{self.name}: its features must have the shape {expected_shape}, not {features.shape}")
        if not np.isfinite(features).all():
            raise InputError(f"{self.name}: its features are not finite")
        return jnp.asarray(features)


class PrecomputedEncoder(CustomEncoder):
    """A `CustomEncoder` whose `function` maps a frame's `timestamp_ns` to features that you have already computed.

    The features have the shape `[cameras, rows, columns, feature_dim]`, and describe the images of the cameras from
    `compute_input_cameras`. `prepare` cannot use them with `views`, or with `keep="images"`.
    """

    def __call__(self, images: UInt8[np.ndarray | Array, "batch height width 3"]) -> Array:
        """Raise `InputError`, because features are found by timestamp."""
        raise InputError(f"{self.name}: has precomputed features, and cannot encode other images")

    def encode_frame(self, images: UInt8[np.ndarray, "cameras height width 3"], timestamp_ns: int) -> Array:
        """Return the features of the frame at `timestamp_ns`."""
        return self._validate_features(self._function(timestamp_ns), images.shape)


def _check_patch_budget(patch_budget: int) -> None:
    if not 4 <= patch_budget <= MAX_PATCH_BUDGET:
        raise InputError(f"the patch budget must be from 4 to {MAX_PATCH_BUDGET}, not {patch_budget}")


def _read_checkpoint(directory: Path, dtype: DTypeLike) -> tuple[VisionTransformer, np.ndarray, np.ndarray, str]:
    """Return the transformer, its position table, the pixel mean and standard deviation, and the fingerprint.

    The fingerprint hashes the tensors in the order in which `build_transformer` reads them.
    """
    config = json.loads((directory / CONFIG_FILE).read_bytes())
    preprocessor = json.loads((directory / PREPROCESSOR_FILE).read_bytes())
    mean_and_std = np.array([preprocessor["image_mean"], preprocessor["image_std"]], np.float32)
    digest = hashlib.sha256(mean_and_std.tobytes())
    with safe_open(directory / WEIGHTS_FILE, "numpy") as file:
        stored_keys = {key.removeprefix("vision_model."): key for key in file.offset_keys()}

        def read_tensor(key: str) -> np.ndarray:
            tensor = np.asarray(file.get_tensor(stored_keys[key]), np.float32)
            digest.update(tensor.data)
            return tensor

        transformer, position_table = build_transformer(config, read_tensor, dtype)
    return transformer, position_table, mean_and_std, digest.hexdigest()
