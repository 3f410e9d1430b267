"""The frustum network, from a frustum grid to a class and a 3D box, after Frustum PointNets (Qi et al., 2018).

It also holds the 2D proposal head, which finds objects of any class in the frozen encoder's features.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int8

from hyperframes_jax.lidar.frustum_grids import EMPTY, Frustums
from hyperframes_jax.models.frustums.config import FrustumConfig, ObjectClass
from hyperframes_jax.models.frustums.geometry import Boxes, FrustumPlanes, rotate_by_yaw, to_box_frame
from hyperframes_jax.models.frustums.selection import (
    EMBEDDING_WIDTH,
    MAX_FEATURE_MAGNITUDE,
    TYPICAL_LOG_RANGE,
    CellSelection,
    CellSelector,
    Float32Linear,
)
from hyperframes_jax.models.layers import SMALL_INIT, ConvBlock, depth_to_space, normalise_rms
from hyperframes_jax.models.observation import FEATURE_SCALE
from hyperframes_jax.models.ops import Linear

SAMPLES_PER_PATCH = 2
"""The number of the proposal head's samples along a patch's side."""
PROPOSAL_LOGIT_BIAS = -4
CELL_FEATURE_COUNT = 16 + EMBEDDING_WIDTH
BOX_FEATURE_COUNT = 36
INITIAL_BOX_SIDE_M = 2
REFINEMENT_GAINS = (0.3,) * 8 + (1,) * 2
"""They scale a refinement's residuals, so that it takes smaller geometric steps than the first stage."""

BoxResiduals = Float[Array, "boxes 10"]
"""The centre's offset (3), the log sizes' (3), the yaw's (2), the direction logit and the quality logit."""


class BoxEstimate(NamedTuple):
    """The result of one stage of box regression."""

    box: Boxes
    """Its yaw is defined only up to a rotation by pi."""
    yaw_residual: Float[Array, "boxes 2"]
    """The cosine and sine of twice the yaw's change."""
    previous_yaw: Float[Array, " boxes"]
    direction_logit: Float[Array, " boxes"]
    """The logit that the object faces along that yaw."""
    quality: Float[Array, " boxes"]
    """The logit of the predicted IoU with the true box."""
    classes: Float[Array, "boxes classes"]
    """Logits."""


class LiftedBoxes(NamedTuple):
    """The network's final prediction for each frustum."""

    box: Boxes
    """Relative to the camera's position, along the base frame's axes."""
    classes: Float[Array, "boxes classes"]
    """Probabilities."""
    score: Float[Array, " boxes"]
    valid: Bool[Array, " boxes"]
    """False for an empty frustum."""


class FrustumNetwork(nnx.Module):
    """Selects the object's cells, fits a box of its class's size to them, and refines that box in its own frame.

    `finder` is the 2D proposal head, which callers run separately.
    """

    def __init__(
        self, config: FrustumConfig, object_classes: tuple[ObjectClass, ...], feature_dim: int, rngs: nnx.Rngs
    ) -> None:
        self.object_classes = object_classes
        self.cells = config.cells
        self.refinements = config.refinements
        self.finder = ProposalHead(feature_dim, config.finder_width, rngs)
        self.selector = CellSelector(config.frame_width, config.frame_side, config.blocks, rngs)
        self.proposer = _BoxRegressor(config.cell_width, config.box_width, rngs)
        self.refiner = _BoxRegressor(config.cell_width, config.box_width, rngs)
        self.classifier = Float32Linear(config.box_width, len(object_classes), kernel_init=SMALL_INIT, rngs=rngs)

    def __call__(self, frustums: Frustums) -> tuple[CellSelection, BoxEstimate]:
        """Return the cell selection, and the estimates of all stages, stacked along a first axis."""
        planes = FrustumPlanes.from_frustums(frustums)
        selection = self.selector(frustums, planes)
        cube = jnp.column_stack([selection.centre, jnp.full_like(selection.centre, INITIAL_BOX_SIDE_M), planes.azimuth])
        first_hidden, residuals = self.proposer(frustums, planes, selection, jax.lax.stop_gradient(cube), 0)
        class_logits = self.classifier(first_hidden)
        log_sizes_m = np.log([object_class.size_m for object_class in self.object_classes], dtype=np.float32)
        prior_size_m = jnp.exp((nnx.softmax(class_logits)[..., None] * log_sizes_m).sum(1))
        proposal = _apply_residuals(jnp.column_stack([cube[:, :3], prior_size_m, cube[:, 6]]), residuals, class_logits)

        def refine_box(box: Boxes, _: None) -> tuple[Boxes, BoxEstimate]:
            hidden, residuals = self.refiner(frustums, planes, selection, box, first_hidden)
            estimate = _apply_residuals(box, residuals * jnp.array(REFINEMENT_GAINS), self.classifier(hidden))
            return jax.lax.stop_gradient(estimate.box), estimate

        _, refined = jax.lax.scan(refine_box, jax.lax.stop_gradient(proposal.box), length=self.refinements)
        return selection, jax.tree.map(lambda first, rest: jnp.concatenate([first[None], rest]), proposal, refined)

    def predict_boxes(self, frustums: Frustums) -> LiftedBoxes:
        """Return the last stage's boxes, with the yaw's direction resolved."""
        _, estimates = self(frustums)
        final = jax.tree.map(lambda leaf: leaf[-1], estimates)
        valid = (frustums.index != EMPTY).any(1)
        direction = jnp.where(final.direction_logit < 0, -1.0, 1.0)
        yaw = jnp.arctan2(direction * jnp.sin(final.box[:, 6]), direction * jnp.cos(final.box[:, 6]))
        box = jnp.column_stack([final.box[:, :6], yaw])
        return LiftedBoxes(box, nnx.softmax(final.classes), nnx.sigmoid(final.quality) * valid, valid)


def _apply_residuals(box: Boxes, residuals: BoxResiduals, class_logits: Array) -> BoxEstimate:
    box = jax.lax.stop_gradient(box)
    yaw_residual = residuals[:, 6:8] + jnp.array([1, 0])
    centre_m = box[:, :3] + rotate_by_yaw(residuals[:, :3], box[:, 6])
    size_m = box[:, 3:6] * jnp.exp(residuals[:, 3:6].clip(-6, 6) / 2)
    yaw = box[:, 6] + jax.lax.stop_gradient(jnp.arctan2(yaw_residual[:, 1], yaw_residual[:, 0])) / 2
    new_box = jnp.column_stack([centre_m, size_m, yaw])
    return BoxEstimate(new_box, yaw_residual, box[:, 6], residuals[:, 8], residuals[:, 9], class_logits)


class _BoxRegressor(nnx.Module):
    """A PointNet on the cells' positions in a box's frame, which predicts the residuals of that box.

    `cells` is the MLP on each cell, and `walls` embeds the box's position relative to the frustum's planes.
    """

    def __init__(self, cell_width: int, box_width: int, rngs: nnx.Rngs) -> None:
        widths = (CELL_FEATURE_COUNT, cell_width // 2, cell_width, cell_width)
        self.cells = nnx.List([Float32Linear(*widths[index : index + 2], rngs=rngs) for index in range(3)])
        self.pooled = Float32Linear(2 * cell_width, box_width, rngs=rngs)
        self.walls = Float32Linear(BOX_FEATURE_COUNT, box_width, rngs=rngs)
        self.first = Float32Linear(box_width, box_width, rngs=rngs)
        self.second = Float32Linear(box_width, box_width, rngs=rngs)
        self.out = Float32Linear(box_width, 10, kernel_init=SMALL_INIT, rngs=rngs)

    def __call__(
        self,
        frustums: Frustums,
        planes: FrustumPlanes,
        selection: CellSelection,
        box: Boxes,
        previous_hidden: Array | float,
    ) -> tuple[Float[Array, "boxes width"], BoxResiduals]:
        """Return the box's hidden features, to which `previous_hidden` is added, and its residuals."""
        local_m = to_box_frame(box, frustums.cells[..., 1:4])
        half_size_m = box[:, None, 3:6] / 2
        outside_m = jnp.abs(local_m) - half_size_m
        memberships = selection.memberships[..., None]
        proximity = nnx.sigmoid(4 - 2 * outside_m.max(-1, keepdims=True)) * (frustums.index != EMPTY)[..., None]
        cell_features = [
            local_m / 2,
            local_m / half_size_m,
            jnp.tanh(4 * outside_m),
            jnp.tanh(outside_m),
            jnp.tanh(3 * local_m),
            2 * memberships - 1,
            selection.embeddings,
        ]
        cell_hidden = jnp.concatenate(cell_features, -1).clip(-MAX_FEATURE_MAGNITUDE, MAX_FEATURE_MAGNITUDE)
        for layer in self.cells:
            cell_hidden = nnx.relu(layer(cell_hidden))

        object_channels, context_channels = jnp.split(cell_hidden, [3 * cell_hidden.shape[-1] // 4], -1)
        pooled = [
            (object_channels * memberships).max(1),
            (context_channels * proximity).max(1),
            (cell_hidden * memberships).sum(1) / (memberships.sum(1) + 0.1),
        ]
        hidden = self.pooled(jnp.concatenate(pooled, -1))
        hidden = hidden + self.walls(_compute_box_features(planes, box, memberships)) + previous_hidden
        hidden = normalise_rms(hidden + self.second(nnx.relu(self.first(nnx.relu(hidden)))))
        return hidden, self.out(hidden)


def _compute_box_features(planes: FrustumPlanes, box: Boxes, memberships: Array) -> Float[Array, "boxes 36"]:
    """Return features of about unit size that describe the box's position and orientation in its frustum."""
    range_m = jnp.sqrt((box[:, :3] ** 2).sum(1, keepdims=True) + 1e-2)
    gaps_m = planes.compute_box_gaps(box)
    normals = rotate_by_yaw(planes.normals, -box[:, 6:])
    untruncated = 1 - planes.truncated
    view_direction = rotate_by_yaw(box[:, :3], -box[:, 6]) / range_m
    features = [
        gaps_m * untruncated,
        2 * jnp.tanh(4 * gaps_m) * untruncated,
        jnp.tanh(gaps_m) * planes.truncated,
        planes.truncated,
        normals[:, 0, :2],
        normals[:, 2, :2],
        4 * normals[:, 1, :2],
        4 * normals[:, 3, :2],
        view_direction * jnp.array([1, 1, 4]),
        2 * jnp.tanh(8 * view_direction[:, :2]),
        jnp.abs(view_direction[:, :2]),
        2 * jnp.log(box[:, 3:6] / 2),
        jnp.log(range_m) - TYPICAL_LOG_RANGE,
        jnp.log1p(memberships.sum(1)) / 2 - 1.5,
    ]
    return jnp.concatenate(features, -1).clip(-MAX_FEATURE_MAGNITUDE, MAX_FEATURE_MAGNITUDE)


class ProposalHead(nnx.Module):
    """An anchor-free, class-agnostic 2D detector on the frozen encoder's features."""

    def __init__(self, feature_dim: int, width: int, rngs: nnx.Rngs) -> None:
        self.project = Linear(feature_dim, width, rngs=rngs)
        self.blocks = nnx.List([ConvBlock(width, rngs, dilation) for dilation in (1, 2)])
        self.out = Linear(width, 5 * SAMPLES_PER_PATCH**2, kernel_init=SMALL_INIT, rngs=rngs)

    def __call__(
        self, features: Int8[Array, "images h w features"], dropout_scale: Array | float = 1.0
    ) -> tuple[Float[Array, "images samples"], Float[Array, "images samples 4"]]:
        """Return each sample's logit of being an object's centre, and that object's corners, from 0 to 1."""
        hidden = self.project(features, dropout_scale / FEATURE_SCALE)
        for block in self.blocks:
            hidden = block(hidden)
        outputs = depth_to_space(self.out(normalise_rms(hidden)), SAMPLES_PER_PATCH).reshape(len(hidden), -1, 5)
        positions, spacing = compute_sample_positions(features.shape[1:3])
        edge_distances = jnp.exp(outputs[..., 1:].clip(-4, 5) + 1) - 1
        logits = outputs[..., 0] + PROPOSAL_LOGIT_BIAS
        top_left = positions - edge_distances[..., :2] * spacing
        bottom_right = positions + edge_distances[..., 2:] * spacing
        return logits, jnp.concatenate([top_left, bottom_right], -1)


def compute_sample_positions(
    patch_shape: tuple[int, ...],
) -> tuple[Float[np.ndarray, "samples 2"], Float[np.ndarray, "2"]]:
    """Return the x and y of the proposal head's samples, and their spacing, as fractions of the image's size."""
    shape = SAMPLES_PER_PATCH * patch_shape[0], SAMPLES_PER_PATCH * patch_shape[1]
    spacing = 1 / np.array(shape[::-1], np.float32)
    return (np.indices(shape, np.float32)[::-1].reshape(2, -1).T + 0.5) * spacing, spacing
