"""The depth head: a small network on frozen encoder features, its training on sparse pseudo-labels, and its file.

For each pixel it predicts depth, whether the pixel is ground, and whether it has the appearance of a movable object.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import cv2
import jax
import jax.numpy as jnp
import numpy as np
import optax
from einops import rearrange
from flax import nnx
from jaxtyping import Array, Float, Int8
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file
from scipy.special import expit

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.storage import stage_file
from hyperframes_jax.models.compilation import COMPILER_OPTIONS
from hyperframes_jax.models.observation import FEATURE_SCALE
from hyperframes_jax.models.ops import Conv, Linear
from hyperframes_jax.teachers.monocular.flow import Field, FlowSequence
from hyperframes_jax.teachers.monocular.triangulation import Plane, compute_plane_inverse_depth

FORMAT_VERSION = 1
UPSAMPLING_FACTOR = 4
"""Outputs per encoder patch, along each axis."""
HIDDEN_WIDTH = 64
REFERENCE_FOCAL_PATCHES = 25
"""The focal length, in patches, whose log is 0 in `DepthHeadInput.rays`."""
LOG_DEPTH_BIAS = 3
"""The log of the depth in metres that an untrained head predicts at the reference focal length."""
ABOVE_HORIZON_GROUND_PENALTY = 4
MOVABLE_LOGIT_OFFSET = 2

TRAINING_BATCH_SIZE = 4
INFERENCE_BATCH_SIZE = 16
DROPOUT_RATE = 0.2
WARMUP_STEPS = 10
OPTIMISER = optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam(0.9, 0.99), optax.add_decayed_weights(0.05))
FULL_WEIGHT_DEPTH_M = 20
"""Beyond this depth, a pixel's weight in the depth loss falls in proportion to its inverse depth."""
GROUND_DEPTH_WEIGHT = 0.3
CLASSIFICATION_LOSS_WEIGHT = 2


class DepthHeadInput(NamedTuple):
    """Encoder features, and the camera's geometry at the output resolution."""

    features: Int8[Array | np.ndarray, "*batch rows columns features"]
    rays: Float[Array | np.ndarray, "*batch fine_rows fine_columns 3"]
    """The inverse depth of the ground plane along each ray, the sine of its elevation, and the log focal length."""


class DepthHeadOutput(NamedTuple):
    """The head's raw outputs."""

    log_depth: Float[Array, "*batch fine_rows fine_columns"]
    ground_logits: Float[Array, "*batch fine_rows fine_columns"]
    movable_logits: Float[Array, "*batch fine_rows fine_columns"]
    """These depend on appearance only, so they are high on a parked car too."""


class DepthExample(NamedTuple):
    """One frame and its sparse pseudo-labels, which are 0 where unknown."""

    inputs: DepthHeadInput
    inverse_depth: Float[Array | np.ndarray, "*batch fine_rows fine_columns"]
    ground: Float[Array | np.ndarray, "*batch fine_rows fine_columns"]
    """A signed weight: the sign is the label, and the magnitude its weight in the loss."""
    movable: Float[Array | np.ndarray, "*batch fine_rows fine_columns"]
    """A signed weight, like `ground`."""


@dataclass(frozen=True)
class DepthPrediction:
    """The head's prediction for one frame, at the resolution of the flow. `ground` and `movable` are probabilities."""

    inverse_depth: Field
    ground: Field
    movable: Field


class DepthHead(nnx.Module):
    """A convolutional branch for depth and ground, and a separate one, without geometric input, for movability.

    The attribute names are the keys of the safetensors file: `geometry` and `looks` are the two branches' last layers.
    """

    def __init__(self, feature_dim: int, rngs: nnx.Rngs) -> None:
        self.project = Linear(feature_dim, HIDDEN_WIDTH + HIDDEN_WIDTH // 2, rngs=rngs)
        self.embed_rays = Linear(3, HIDDEN_WIDTH, rngs=rngs)
        self.blocks = nnx.List([Conv(HIDDEN_WIDTH, HIDDEN_WIDTH, rngs, dilation) for dilation in (1, 2, 1)])
        self.geometry = Linear(HIDDEN_WIDTH, 2 * UPSAMPLING_FACTOR**2, kernel_init=nnx.initializers.zeros, rngs=rngs)
        self.looks = Conv(HIDDEN_WIDTH // 2, UPSAMPLING_FACTOR**2, rngs)

    def __call__(self, inputs: DepthHeadInput, dropout_scale: Array | float = 1.0) -> DepthHeadOutput:
        """Run the head on a batch. `dropout_scale` multiplies each of the encoder's channels."""
        projected = self.project(jnp.asarray(inputs.features), dropout_scale / FEATURE_SCALE)
        hidden, appearance = jnp.split(projected, [HIDDEN_WIDTH], -1)
        plane_inverse_depth, elevation, log_focal = jnp.moveaxis(inputs.rays, -1, 0)
        log_plane_depth_ratio = jnp.log(jnp.maximum(plane_inverse_depth, 0.01)) + log_focal + LOG_DEPTH_BIAS
        ray_features = jnp.stack([log_plane_depth_ratio, 4 * elevation, 2 * log_focal], -1)  # each of order 1
        patch_centres = slice(UPSAMPLING_FACTOR // 2, None, UPSAMPLING_FACTOR)
        hidden += self.embed_rays(ray_features[:, patch_centres, patch_centres])
        for block in self.blocks:
            hidden += 0.5 * block(nnx.relu(hidden))
        depth_residual, ground_logits = _upsample_channels(self.geometry(hidden))
        # An object's apparent size determines its depth only relative to the focal length.
        log_depth = LOG_DEPTH_BIAS + log_focal + 0.5 * depth_residual
        ground_logits -= ABOVE_HORIZON_GROUND_PENALTY * (plane_inverse_depth <= 0)
        movable_logits = _upsample_channels(self.looks(nnx.relu(appearance)))[0] - MOVABLE_LOGIT_OFFSET
        return DepthHeadOutput(log_depth, ground_logits, movable_logits)


def _upsample_channels(features: Array) -> Array:
    """Rearrange depth to space by `UPSAMPLING_FACTOR`, and move the remaining channels to the first axis."""
    return rearrange(features, "b r c (k i j) -> k b (r i) (c j)", i=UPSAMPLING_FACTOR, j=UPSAMPLING_FACTOR)


def save_head(head: DepthHead, encoder_name: str, path: Path) -> None:
    """Write the weights of `head` in float16, with the name of the encoder whose features it reads."""
    arrays = {
        ".".join(map(str, name)): jax.device_get(value[...]).astype("float16")
        for name, value in nnx.to_flat_state(nnx.state(head))
    }
    metadata = {"about": json.dumps({"format_version": FORMAT_VERSION, "encoder": encoder_name})}
    with stage_file(path) as staging_path:
        save_file(arrays, staging_path, metadata)


def load_head(path: Path) -> tuple[DepthHead, str]:
    """Read a file of `save_head`. Returns the head and the name of its encoder."""
    try:
        with safe_open(path, "numpy") as file:
            metadata = json.loads(file.metadata()["about"])
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        head = nnx.eval_shape(lambda: DepthHead(len(arrays["project.kernel"]), nnx.Rngs(0)))
        graph, state = nnx.split(head)
        for name, value in nnx.to_flat_state(state):
            value.set_value(jnp.asarray(arrays[".".join(map(str, name))].astype("float32")))
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path}: not a readable depth model ({error})") from error
    if metadata["format_version"] > FORMAT_VERSION:
        raise InputError(f"{path}: has format version {metadata['format_version']}; upgrade hyperframes-jax to read it")
    return nnx.merge(graph, state), metadata["encoder"]


def make_head_input(sequence: FlowSequence, features: Array | np.ndarray, plane: Plane) -> DepthHeadInput:
    """Build the head's input for one frame, from its `features` and its ground `plane`."""
    camera = sequence.camera
    base_rays = sequence.rays @ camera.base_from_camera[:3, :3].T.astype(np.float32)
    elevation = base_rays[..., 2] / np.linalg.norm(base_rays, axis=-1)
    focal_patches = camera.intrinsics[1, 1] * len(features) / camera.height
    log_focal = np.full_like(elevation, np.log(focal_patches / REFERENCE_FOCAL_PATCHES))
    fields = [compute_plane_inverse_depth(sequence, plane), elevation, log_focal]
    return DepthHeadInput(features, np.stack([resize_to_head_output(field, features) for field in fields], -1))


def resize_to_head_output(field: Field, features: Array | np.ndarray) -> Field:
    """Resize `field`, by nearest neighbour, to the resolution of the head's output for `features`."""
    size = (features.shape[1] * UPSAMPLING_FACTOR, features.shape[0] * UPSAMPLING_FACTOR)
    return cv2.resize(field.astype(np.float32), size, interpolation=cv2.INTER_NEAREST_EXACT)


def compute_head_loss(head: DepthHead, batch: DepthExample, dropout_scale: Array) -> Array:
    """Compute a robust loss on log depth, plus the cross-entropies of `ground` and `movable`."""
    output = head(batch.inputs, dropout_scale)
    has_depth = batch.inverse_depth > 0
    log_errors = output.log_depth + jnp.log(jnp.where(has_depth, batch.inverse_depth, 1))
    weights = has_depth * jnp.clip(FULL_WEIGHT_DEPTH_M * batch.inverse_depth, 0, 1)
    weights *= jnp.where(batch.ground > 0, GROUND_DEPTH_WEIGHT, 1)
    # The log of a Charbonnier penalty. The 100 added to the weights reduces the loss of a batch with few labels.
    depth_loss = (weights * jnp.log1p(jnp.sqrt(log_errors**2 + 0.02**2) / 0.2)).sum() / (weights.sum() + 100)
    return (
        depth_loss
        + CLASSIFICATION_LOSS_WEIGHT * _compute_cross_entropy(output.ground_logits, batch.ground)
        + CLASSIFICATION_LOSS_WEIGHT * _compute_cross_entropy(output.movable_logits, batch.movable)
    )


def _compute_cross_entropy(logits: Array, signed_weights: Array | np.ndarray) -> Array:
    return (jnp.abs(signed_weights) * nnx.softplus(-jnp.sign(signed_weights) * logits)).mean()


@cache
def _build_update_function(graph: nnx.GraphDef) -> Callable[..., tuple[dict, optax.OptState]]:
    @partial(jax.jit, compiler_options=COMPILER_OPTIONS)
    def update_params(
        params: dict, opt_state: optax.OptState, batch: DepthExample, dropout_scale: Array, learning_rate: float
    ) -> tuple[dict, optax.OptState]:
        gradients = jax.grad(lambda params: compute_head_loss(nnx.merge(graph, params), batch, dropout_scale))(params)
        updates, opt_state = OPTIMISER.update(gradients, opt_state, params)
        return jax.tree.map(lambda param, update: param - learning_rate * update, params, updates), opt_state

    return update_params


def fit_head(head: DepthHead, examples: Sequence[DepthExample], step_count: int, learning_rate: float) -> DepthHead:
    """Return a copy of `head` after `step_count` steps of AdamW on `examples`, with warm-up and linear decay."""
    graph, state = nnx.split(head)
    params = nnx.to_pure_dict(state)
    opt_state = OPTIMISER.init(params)
    update_params = _build_update_function(graph)
    rng = np.random.default_rng(0)
    shapes = np.array([example.ground.shape for example in examples])
    for step in range(step_count):
        same_shape_indices = np.flatnonzero((shapes == rng.choice(shapes)).all(1))
        indices = rng.choice(same_shape_indices, TRAINING_BATCH_SIZE)
        augmented_examples = [_augment_example(examples[index], rng) for index in indices]
        batch = jax.tree.map(lambda *leaves: np.stack(leaves), *augmented_examples)
        schedule = min((step + 1) / WARMUP_STEPS, 1) * (1 - step / step_count)
        channel_mask = rng.random(batch.inputs.features.shape[-1], np.float32) > DROPOUT_RATE
        dropout_scale = channel_mask / np.float32(1 - DROPOUT_RATE)
        params, opt_state = update_params(params, opt_state, batch, dropout_scale, learning_rate * schedule)
    return nnx.merge(graph, params)


def _augment_example(example: DepthExample, rng: np.random.Generator) -> DepthExample:
    """Flip `example` horizontally with probability 0.5."""
    return jax.tree.map(lambda leaf: leaf[:, ::-1], example) if rng.random() < 0.5 else example


@partial(jax.jit, static_argnums=0)
def _apply_head(graph: nnx.GraphDef, state: nnx.State, inputs: DepthHeadInput) -> Array:
    log_depth, ground_logits, movable_logits = nnx.merge(graph, state)(inputs)
    return jnp.stack([jnp.exp(-log_depth), ground_logits, movable_logits], 1)


def predict_frames(head: DepthHead, sequence: FlowSequence, inputs: Sequence[DepthHeadInput]) -> list[DepthPrediction]:
    """Run `head` on each frame's `inputs`. The last batch is padded, so that only one shape is compiled."""
    graph, state = nnx.split(head)
    size = (sequence.camera.width, sequence.camera.height)
    predictions = []
    for start in range(0, len(inputs), INFERENCE_BATCH_SIZE):
        batch = [inputs[min(start + offset, len(inputs) - 1)] for offset in range(INFERENCE_BATCH_SIZE)]
        outputs = np.asarray(_apply_head(graph, state, DepthHeadInput(*map(np.stack, zip(*batch, strict=True)))))
        for output in outputs[: len(inputs) - start]:
            inverse_depth, ground_logits, movable_logits = (cv2.resize(channel, size) for channel in output)
            predictions.append(DepthPrediction(inverse_depth, expit(ground_logits), expit(movable_logits)))
    return predictions
