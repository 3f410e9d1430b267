"""Predict depth, segments and velocity in the present images, at 2 by 2 samples a patch."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.lax import stop_gradient
from jaxtyping import Array, Float, Int8

from hyperframes_jax.geometry.camera import MIN_VISIBLE_DEPTH_M
from hyperframes_jax.models.config import ModelConfig
from hyperframes_jax.models.geometric_features import (
    GEOMETRIC_FEATURE_COUNT,
    MAX_DEPTH_M,
    MOTION_FEATURE_COUNT,
    FlowGeometry,
    compute_contact_log_depth,
    compute_geometric_features,
    compute_motion_features,
    to_log_depth,
)
from hyperframes_jax.models.layers import SMALL_INIT, ConvBlock, depth_to_space, normalise_rms, space_to_depth
from hyperframes_jax.models.observation import DETAIL_PIXELS, DETAIL_SCALE
from hyperframes_jax.models.ops import Conv, Linear

TYPICAL_SAMPLE_M = 0.25
"""The prior size of the surface that one sample covers, which gives a depth from the sample spacing."""
SEGMENT_LOGIT_BIASES = (0.0, 0.0, -2.0)
"""Of ground, structure and mover."""
LOG_DEPTH_CORRECTION_GAIN = 0.2
TRIANGULATION_GATE_BIAS = -2


class ImagePredictions(NamedTuple):
    """The image branch's output for each sample."""

    log_depth: Float[Array, "cameras rows columns"]
    segment_logits: Float[Array, "cameras rows columns 3"]
    """Ground, structure, mover."""
    velocity_mps: Float[Array, "cameras rows columns 2"]
    """Over the ground, in the base frame. It is meaningful only on movers."""
    context: Float[Array, "cameras rows columns context"]
    initial_log_depth: Float[Array, "cameras rows columns"]
    """The first stage's estimate, which has an auxiliary loss, as `initial_segment_logits` has."""
    initial_segment_logits: Float[Array, "cameras rows columns 3"]


class PixelRefiner(nnx.Module):
    """Refines each sample's features with its own pixels, because a distant pedestrian is narrower than a patch."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.from_pixels = Linear(DETAIL_PIXELS**2, width, rngs=rngs)
        self.join = Linear(2 * width, width, rngs=rngs)
        self.mix = Conv(width, width, rngs)
        self.out = Linear(width, width, kernel_init=SMALL_INIT, rngs=rngs)

    def __call__(self, hidden: Float[Array, "cameras h w width"], detail: Int8[Array, "cameras 7*h 7*w"]) -> Array:
        edges = nnx.relu(self.from_pixels(space_to_depth(detail[..., None], DETAIL_PIXELS), 2 / DETAIL_SCALE))
        joined = nnx.relu(self.join(jnp.concatenate([normalise_rms(hidden), edges], -1)))
        return hidden + self.out(nnx.relu(self.mix(joined)))


class ImageBranch(nnx.Module):
    """Estimates depth and segments, fits velocities to the flow that this depth leaves unexplained, and refines all.

    `from_cues` and `cue_skip` embed the geometric features, and `from_hints` the motion features. `first_guess` and
    `second_guess` are the output layers of the two stages.
    """

    def __init__(self, config: ModelConfig, feature_dim: int, rngs: nnx.Rngs) -> None:
        patch_width = config.image_width
        sample_width = config.image_width // 3
        self.from_features = Linear(feature_dim, patch_width, rngs=rngs)
        self.from_cues = Linear(4 * GEOMETRIC_FEATURE_COUNT, patch_width, rngs=rngs)
        self.blocks = nnx.List([ConvBlock(patch_width, rngs, dilation) for dilation in config.image_dilations])
        self.upsample = Linear(patch_width, 4 * sample_width, rngs=rngs)
        self.cue_skip = Linear(GEOMETRIC_FEATURE_COUNT, sample_width, rngs=rngs)
        self.fine_scale = PixelRefiner(sample_width, rngs) if config.fine_scale else None
        self.first_guess = Linear(sample_width, 8, kernel_init=SMALL_INIT, rngs=rngs)
        self.from_hints = Linear(MOTION_FEATURE_COUNT, sample_width, rngs=rngs)
        self.refine = ConvBlock(sample_width, rngs)
        self.second_guess = Linear(sample_width, 11 + config.context_width, kernel_init=SMALL_INIT, rngs=rngs)

    def __call__(
        self, features: Int8[Array, "cameras h w feature"], feature_gain: Array, detail: Array, cameras: FlowGeometry
    ) -> ImagePredictions:
        """`feature_gain` multiplies each channel of `features`."""
        hidden = self._embed_samples(features, feature_gain, detail, cameras)
        initial_logits, probabilities, initial_log_depth = self._predict_initial_estimate(hidden, cameras)
        motion_features, candidates_mps = jax.vmap(compute_motion_features)(
            cameras, stop_gradient(initial_log_depth), probabilities[..., 2]
        )
        hidden = self.refine(hidden + self.from_hints(motion_features))

        outputs = self.second_guess(nnx.relu(hidden))
        logit_offsets, (gate, correction), velocity_logits, offset_mps, context = _split_channels(outputs, 3, 2, 4, 2)
        gate = nnx.sigmoid(gate + TRIANGULATION_GATE_BIAS)
        triangulation_offset = gate * (to_log_depth(cameras.triangulated_inverse_depth) - initial_log_depth)
        velocities_mps = [0 * candidates_mps[..., 0, :], *jnp.moveaxis(candidates_mps, -2, 0)]
        log_depth = _clip_log_depth(initial_log_depth + triangulation_offset + LOG_DEPTH_CORRECTION_GAIN * correction)
        segment_logits = initial_logits + jnp.stack(logit_offsets, -1)
        velocity_mps = _blend_candidates([logit[..., None] for logit in velocity_logits], velocities_mps)
        return ImagePredictions(
            log_depth=log_depth,
            segment_logits=segment_logits,
            velocity_mps=velocity_mps + jnp.stack(offset_mps, -1),
            context=jnp.stack(context, -1),
            initial_log_depth=initial_log_depth,
            initial_segment_logits=initial_logits,
        )

    def _embed_samples(self, features: Array, feature_gain: Array, detail: Array, cameras: FlowGeometry) -> Array:
        """Combine the encoder's and the geometric features on the patches, then upsample to the samples."""
        geometric = jax.vmap(compute_geometric_features)(cameras)
        hidden = self.from_features(features, feature_gain) + self.from_cues(space_to_depth(geometric, 2))
        for block in self.blocks:
            hidden = block(hidden)
        hidden = depth_to_space(self.upsample(normalise_rms(hidden)), 2) + self.cue_skip(geometric)
        return self.fine_scale(hidden, detail) if self.fine_scale else hidden

    def _predict_initial_estimate(self, hidden: Array, cameras: FlowGeometry) -> tuple[Array, Array, Array]:
        """Return the segment logits, their probabilities without gradients, and the log depth.

        The depth blends three candidates: the ground plane, the ground contact point and the apparent size.
        """
        logits, depth_logits, (log_size, correction) = _split_channels(self.first_guess(nnx.relu(hidden)), 3, 3)
        logits = jnp.stack(logits, -1) + jnp.array(SEGMENT_LOGIT_BIASES)
        probabilities = stop_gradient(nnx.softmax(logits))
        size_log_depth = jnp.log(TYPICAL_SAMPLE_M / cameras.spacing[:, 1, None, None]) + log_size
        contact_log_depth = jax.vmap(compute_contact_log_depth)(cameras, probabilities[..., 0])
        candidates = [to_log_depth(cameras.ground_inverse_depth), contact_log_depth, size_log_depth]
        log_depth = _blend_candidates(depth_logits, candidates) + LOG_DEPTH_CORRECTION_GAIN * correction
        return logits, probabilities, _clip_log_depth(log_depth)


def _split_channels(outputs: Float[Array, "*n channels"], *group_sizes: int) -> list[list[Float[Array, "*n"]]]:
    """Return the channels in groups of `group_sizes`, followed by a group of the remaining ones."""
    channels = list(jnp.unstack(outputs, axis=-1))
    groups = [[channels.pop(0) for _ in range(size)] for size in group_sizes]
    return [*groups, channels]


def _blend_candidates(logits: list[Array], candidates: list[Array]) -> Array:
    return (nnx.softmax(jnp.stack(logits), axis=0) * jnp.stack(candidates)).sum(0)


def _clip_log_depth(log_depth: Array) -> Array:
    """Clip to the valid depth range, with a straight-through gradient."""
    clipped = jnp.clip(log_depth, jnp.log(MIN_VISIBLE_DEPTH_M), jnp.log(MAX_DEPTH_M))
    return log_depth + stop_gradient(clipped - log_depth)
