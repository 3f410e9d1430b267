"""The head that fine-tuning adds: it classifies image samples, lifts them onto the grid, and predicts footprints."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.lax import stop_gradient
from jaxtyping import Array, Float, Int8

from hyperframes_jax.models.config import ModelConfig
from hyperframes_jax.models.geometric_features import (
    TYPICAL_LOG_DEPTH,
    FlowGeometry,
    apply_symlog,
    compute_contact_log_depth,
    to_log_depth,
)
from hyperframes_jax.models.image_branch import ImagePredictions
from hyperframes_jax.models.layers import (
    SMALL_INIT,
    ConvBlock,
    apply_gaussian_blur,
    depth_to_space,
    normalise_rms,
    space_to_depth,
)
from hyperframes_jax.models.lifting import PolarGrid
from hyperframes_jax.models.observation import FEATURE_SCALE
from hyperframes_jax.models.ops import Linear, sample_map

IMAGE_WIDTH = 16
MAP_WIDTH = 32
"""The channel counts of the convolutions on the image samples and on the grid."""
SAMPLE_FEATURE_COUNT = 8
RANGE_KERNEL_COUNT = 3
"""A surface is spread along the line of sight sharply, softly, and through a body of its class's size."""

MIN_SIMILARITY = 0.3
"""The labels hold no negative examples, so a sample gets a class only if it is about this similar to a prototype."""
SIMILARITY_TEMPERATURE = 0.04
SIMILARITY_LOGIT_GAIN = 8
BACKGROUND_LOGIT_BIAS = 3
GROUND_LOGIT_GAIN = 2
"""The background logit rises by this times the probability that the sample is ground."""
RESIDUAL_LOGIT_GAIN = 2
LOG_DEPTH_CORRECTION_GAIN = 0.15
SIZE_GATE_BIAS = -1.5

VERTICAL_POOLING_SIGMA_SAMPLES = 5.0
HORIZONTAL_POOLING_SIGMA_SAMPLES = 1.3
POOLING_TOLERANCE_LOG_DEPTH = 0.15
POOLING_ITERATION_COUNT = 2

RELATIVE_RANGE_ERROR = 0.02
NEIGHBOURHOOD_SIGMA_BINS = 1.5
BODY_LOGIT_GAIN = 6
MAX_BODY_MASS = 0.8
BODY_LOGIT_BIAS = -3
FOOTPRINT_LOGIT_GAIN = 3
HALF_SUPPORT_SQUARED_MASS = 0.01
CLASS_MASS_EXPONENT = 6
"""A cell's class probabilities are proportional to each class's nearby mass to this power."""

ClassProbabilities = Float[Array, "cameras rows columns classes"]
LogDepths = Float[Array, "cameras rows columns"]


class ClassPrototypes(nnx.Variable):
    """A variable that is computed from the labelled objects in closed form, not by the optimiser."""


class SampleClassification(NamedTuple):
    """The class head's output for each image sample."""

    logits: Float[Array, "cameras rows columns classes+1"]
    """The last one is the background's."""
    familiarity: Float[Array, "cameras rows columns"]
    """A gate from 0 to 1, which is open where the sample is similar to some class's prototype."""
    log_depth: LogDepths

    @property
    def probabilities(self) -> ClassProbabilities:
        """The gated probability of each class, without the background."""
        return nnx.softmax(self.logits)[..., :-1] * self.familiarity[..., None]


class ClassHead(nnx.Module):
    """A linear discriminant on the encoder's features, with learned corrections in the image and on the grid."""

    def __init__(self, config: ModelConfig, feature_dim: int, rngs: nnx.Rngs) -> None:
        class_count = len(config.classes)
        self.config = config
        self.block_side = 2 - config.cells_per_query % 2
        self.directions = ClassPrototypes(jnp.zeros((feature_dim, class_count)))
        self.offsets = ClassPrototypes(jnp.zeros(class_count))
        self.sizes_m = ClassPrototypes(jnp.ones((class_count, 3)))
        self.from_features = Linear(feature_dim, IMAGE_WIDTH, kernel_init=SMALL_INIT, rngs=rngs)
        self.from_hints = Linear(SAMPLE_FEATURE_COUNT + class_count, IMAGE_WIDTH, rngs=rngs)
        self.image_blocks = nnx.List([ConvBlock(IMAGE_WIDTH, rngs, dilation) for dilation in (1, 3)])
        self.image_out = Linear(IMAGE_WIDTH, class_count + 3, kernel_init=SMALL_INIT, rngs=rngs)
        self.log_heights = nnx.Param(jnp.zeros(class_count))
        cell_feature_count = RANGE_KERNEL_COUNT * (class_count + 1) + 3
        self.from_cells = Linear(cell_feature_count * self.block_side**2, MAP_WIDTH, rngs=rngs)
        self.from_queries = Linear(config.query_width, MAP_WIDTH, kernel_init=SMALL_INIT, rngs=rngs)
        self.map_blocks = nnx.List([ConvBlock(MAP_WIDTH, rngs, dilation) for dilation in (1, 2)])
        self.map_out = Linear(MAP_WIDTH, self.block_side**2, kernel_init=SMALL_INIT, rngs=rngs)

    def classify_samples(
        self,
        features: Int8[Array, "cameras h w feature"],
        image: ImagePredictions,
        cameras: FlowGeometry,
        dropout_scale: Array | float = 1.0,
    ) -> SampleClassification:
        """Predict each sample's class, and refine its depth with that class's height."""
        # The similarity is 1 for a class's mean example, and 0 for the mean of all samples.
        similarity = _upsample_patches(features.astype(jnp.float32) @ self.directions[...] + self.offsets[...])
        sample_features = jnp.concatenate([jax.vmap(_compute_sample_features)(image, cameras), 2 * similarity], -1)
        hidden = _upsample_patches(self.from_features(features, dropout_scale / FEATURE_SCALE))
        hidden += self.from_hints(sample_features)
        for block in self.image_blocks:
            hidden = block(hidden)
        outputs = self.image_out(normalise_rms(hidden))

        class_logits = SIMILARITY_LOGIT_GAIN * similarity
        background_logit = BACKGROUND_LOGIT_BIAS + GROUND_LOGIT_GAIN * nnx.softmax(image.segment_logits)[..., :1]
        prior_logits = jnp.concatenate([class_logits, background_logit], -1)
        familiarity = nnx.sigmoid((similarity.max(-1) - MIN_SIMILARITY) / SIMILARITY_TEMPERATURE)
        classification = SampleClassification(
            logits=prior_logits + RESIDUAL_LOGIT_GAIN * outputs[..., :-2],
            familiarity=familiarity,
            log_depth=image.log_depth + LOG_DEPTH_CORRECTION_GAIN * outputs[..., -1],
        )
        size_gate = nnx.sigmoid(outputs[..., -2] + SIZE_GATE_BIAS)
        return classification._replace(log_depth=self._refine_log_depth(classification, size_gate, cameras))

    def _refine_log_depth(
        self, classification: SampleClassification, size_gate: Array, cameras: FlowGeometry
    ) -> LogDepths:
        """Move the depth by `size_gate` towards the one that the class's apparent height implies, then pool it."""
        probabilities = stop_gradient(classification.probabilities) + 1e-4
        column_sums = jnp.pad(probabilities.sum(1, keepdims=True), ((0, 0), (0, 0), (1, 1), (0, 0)))
        neighbour_sums = jnp.maximum(column_sums[:, :, :-2], column_sums[:, :, 2:])
        height_rows = jnp.maximum(neighbour_sums, column_sums[:, :, 1:-1]) + 0.5
        log_heights_m = self.log_heights[...] + jnp.log(self.sizes_m[:, 2])
        size_log_depth = log_heights_m - jnp.log(height_rows * cameras.spacing[:, 1, None, None, None])
        total_probability = probabilities.sum(-1)
        size_log_depth = (probabilities * size_log_depth).sum(-1) / total_probability
        correction = (size_log_depth - classification.log_depth).clip(-1, 1)
        return pool_log_depth(classification.log_depth + size_gate * correction, probabilities)

    def predict_footprints(
        self,
        probabilities: ClassProbabilities,
        log_depth: LogDepths,
        cameras: FlowGeometry,
        queries: Float[Array, "i j width"],
    ) -> Float[Array, "x y classes"]:
        """Return the probability that an object of each class covers each cell.

        All classes share one footprint map, so that each learns its shape from all the objects.
        """
        lift_camera = partial(_lift_classes, sizes_m=self.sizes_m[...], config=self.config)
        lifted = jax.vmap(lift_camera)(*stop_gradient((probabilities, log_depth)), cameras).sum(0)
        class_surfaces, nearby_mass = jnp.split(lifted, [RANGE_KERNEL_COUNT * probabilities.shape[-1]], -1)
        total_surfaces = class_surfaces.reshape(*nearby_mass.shape[:2], RANGE_KERNEL_COUNT, -1).sum(-1)
        viewpoint = self._compute_viewpoint(cameras.position_m[0, :2])
        cell_features = [apply_symlog(class_surfaces, scale=0.1), apply_symlog(total_surfaces, scale=0.1), viewpoint]

        blocks_per_query = self.config.cells_per_query // self.block_side
        hidden = self.from_cells(space_to_depth(jnp.concatenate(cell_features, -1), self.block_side))
        hidden += self.from_queries(queries).repeat(blocks_per_query, 0).repeat(blocks_per_query, 1)
        for block in self.map_blocks:
            hidden = block(hidden)

        body_logits = BODY_LOGIT_GAIN * jnp.minimum(total_surfaces[..., 2:], MAX_BODY_MASS) + BODY_LOGIT_BIAS
        correction = depth_to_space(self.map_out(normalise_rms(hidden)), self.block_side)
        footprint = nnx.sigmoid(body_logits + FOOTPRINT_LOGIT_GAIN * correction)
        support = nearby_mass.sum(-1, keepdims=True) ** 2
        footprint = footprint * support / (support + HALF_SUPPORT_SQUARED_MASS)
        return footprint * nnx.softmax(CLASS_MASS_EXPONENT * jnp.log(nearby_mass + 1e-6))

    def _compute_viewpoint(self, camera_position_m: Float[Array, "2"]) -> Float[Array, "x y 3"]:
        """Return the direction and centred log range from the camera to each cell."""
        x_m, y_m = jnp.unstack(jnp.asarray(self.config.grid.centres(), jnp.float32) - camera_position_m, axis=-1)
        range_m = jnp.sqrt(x_m**2 + y_m**2 + 1)
        return jnp.stack([x_m / range_m, y_m / range_m, jnp.log(range_m) - TYPICAL_LOG_DEPTH], -1)


def _upsample_patches(images: Float[Array, "cameras h w c"]) -> Float[Array, "cameras 2*h 2*w c"]:
    """Interpolate bilinearly from patches to samples."""
    rows, columns = (jnp.clip(jnp.arange(2 * size) / 2 - 0.25, 0, size - 1) for size in images.shape[1:3])
    return jax.vmap(lambda image: sample_map(image, *jnp.meshgrid(rows, columns, indexing="ij")))(images)


def _compute_sample_features(image: ImagePredictions, camera: FlowGeometry) -> Float[Array, "rows columns features"]:
    """Return the image branch's segments, depth and height, and how three geometric depths differ from its own."""
    ground, _, mover = jnp.unstack(nnx.softmax(image.segment_logits), axis=-1)
    geometric_log_depths = (
        compute_contact_log_depth(camera, ground),
        to_log_depth(camera.triangulated_inverse_depth),
        to_log_depth(camera.ground_inverse_depth),
    )
    height_m = camera.position_m[2] + camera.rays[..., 2] * jnp.exp(image.log_depth)
    depth_differences = [jnp.tanh(3 * (log_depth - image.log_depth)) for log_depth in geometric_log_depths]
    channels = [
        2 * ground,
        2 * mover,
        image.log_depth - TYPICAL_LOG_DEPTH,
        apply_symlog(height_m, scale=1.0),
        camera.confidence,
        *depth_differences,
    ]
    return jnp.stack(channels, -1)


def pool_log_depth(log_depth: LogDepths, probabilities: ClassProbabilities) -> LogDepths:
    """Replace each sample's depth by a robust local mean over its class, weighted towards the object's interior.

    At an object's boundary, the predicted depth is mixed with that of the background.
    """
    probabilities = jnp.moveaxis(probabilities, -1, 0)
    blur = partial(
        apply_gaussian_blur, sigma=HORIZONTAL_POOLING_SIGMA_SAMPLES, vertical_sigma=VERTICAL_POOLING_SIGMA_SAMPLES
    )
    interior_weights = (probabilities * apply_gaussian_blur(probabilities, 1.0)) ** 2 + 1e-8
    weights = interior_weights
    for _ in range(POOLING_ITERATION_COUNT):
        mean = blur(weights * log_depth) / blur(weights)
        weights = stop_gradient(interior_weights / (1 + ((log_depth - mean) / POOLING_TOLERANCE_LOG_DEPTH) ** 2) ** 2)
    return (probabilities**4 * mean).sum(0) / (probabilities**4).sum(0)


def _lift_classes(
    probabilities: Array, log_depth: Array, camera: FlowGeometry, sizes_m: Array, config: ModelConfig
) -> Float[Array, "x y 4*classes"]:
    """Return each class's upright surface at the cells: under each range kernel, and then over a neighbourhood."""
    polar = PolarGrid(camera, log_depth, config)
    masses = jnp.moveaxis(polar.splat_samples(probabilities), -1, 0)
    sharp = masses @ polar.kernels["sharp"].T
    soft = masses @ polar.kernels["soft"].T
    body = jnp.einsum("kar,ktr->kat", masses, _make_body_kernels(polar.log_range, sizes_m))
    nearby = apply_gaussian_blur(soft + body, NEIGHBOURHOOD_SIGMA_BINS)
    channels = jnp.moveaxis(jnp.concatenate([sharp, soft, body, nearby]), 0, -1)
    return sample_map(channels, *polar.project_cells(config.grid))


def _make_body_kernels(log_range: np.ndarray, sizes_m: Float[Array, "classes 3"]) -> Float[Array, "classes to from"]:
    """Return the fraction of an object that occupies range `to`, per metre of its front surface at range `from`."""
    range_m = np.exp(log_range, dtype=np.float32)
    length_m, width_m, height_m = sizes_m.T[..., None, None]
    behind_m = range_m[:, None] - range_m
    uncertainty_m = RELATIVE_RANGE_ERROR * range_m
    behind_front = nnx.sigmoid(behind_m / uncertainty_m + 1)
    before_back = nnx.sigmoid((jnp.sqrt(length_m * width_m) - behind_m) / uncertainty_m + 1)
    return behind_front * before_back / height_m
