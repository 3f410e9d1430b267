"""The pillar detector: a centre-based head as in CenterPoint (Yin et al., 2021), and a second stage for small boxes.

A distant cone and a shrub differ by centimetres in a few returns, which pooled and warped features lose. So each scan
also stores one return for each small voxel, packed into the 24 bits that a float32 holds exactly, and the refinement
head classifies each small box from the returns around it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from hyperframes_jax.models.layers import SMALL_INIT
from hyperframes_jax.models.ops import Linear
from hyperframes_jax.models.pillars.backbone import (
    Features,
    Origins,
    PastScan,
    PillarBackbone,
    Points,
    locate_points,
    scatter_max,
)
from hyperframes_jax.models.pillars.config import STRIDE, VOXEL_LEVEL_COUNT, PillarConfig, get_voxel_shape

Boxes = Float[Array, "batch boxes 9"]
"""x, y and z of the centre, length, width, height, yaw, and the velocity over the ground along x and y."""
BoxCodes = Float[Array, "batch boxes 12"]
"""x and y from a cell's centre, z, three log sizes, the cosine and sine of twice the yaw and of the yaw, velocity."""
Cells = Int[Array, "batch boxes 2"]
Positions = Float[Array, "batch boxes 2"]
Voxels = Float[Array, "batch x y levels"]
"""One packed return for each voxel, or a negative value where there is none."""

SPEED_UNIT_MPS = 4.0
MAX_LOG_SIZE = 4
CENTRE_LOGIT_BIAS = -5
DUPLICATE_MARGIN_M = 0.1
MAX_REFINED_LENGTH_CELLS = 4.6
"""A shorter box about fits the refinement window, so the refinement head classifies it."""
_NEIGHBOUR_OFFSETS = np.indices((3, 3), np.int32).reshape(2, -1).T

VOXEL_HEIGHT_M = 0.3
"""The levels repeat every `VOXEL_LEVEL_COUNT` of these, so they do not depend on the ground's height."""
MIN_PACKED_HEIGHT_M = -1.8
PACKED_HEIGHT_SPAN_M = 5.12
MAX_GROUND_HEIGHT_M = 0.2
WINDOW_SIDE_CELLS = 4
RETURNS_PER_SCAN = 16
"""The number of returns that the refinement head reads from each scan's window."""
_QUANTISATION_STEPS = (32, 32, 64, 256)
"""Of x and y within the cell, intensity and height, from the lowest bits up."""
_FIELD_MULTIPLIERS = np.cumprod([1, *_QUANTISATION_STEPS[:-1]]).tolist()
_WINDOW_OFFSETS = np.indices((WINDOW_SIDE_CELLS, WINDOW_SIDE_CELLS), np.int32).reshape(2, -1).T
_VOXEL_PRIORITIES = np.random.default_rng(0).permutation(
    np.linspace(1, 1.9, WINDOW_SIDE_CELLS**2 * VOXEL_LEVEL_COUNT, dtype=np.float32)
)
"""A fixed random order in which a window's voxels are subsampled."""
_RETURN_FEATURE_COUNT = 9


class PillarDetections(NamedTuple):
    """A fixed number of boxes for each scan. Unused rows have a score of 0."""

    boxes: Boxes
    scores: Float[Array, "batch boxes"]
    classes: Int[Array, "batch boxes"]


class PillarNetwork(PillarBackbone):
    """Scores every cell as an object's centre, and predicts class, box and velocity only at the requested cells.

    `heat` is the centre heatmap's layer, `reader` the MLP on a cell's neighbourhood, `close_up` the refinement head,
    and `judge` the classifier on its output.
    """

    def __init__(self, config: PillarConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        width = config.widths[0]
        hidden_width = 4 * width
        centre_bias_init = nnx.initializers.constant(CENTRE_LOGIT_BIAS)
        self.heat = Linear(width, 1, kernel_init=SMALL_INIT, bias_init=centre_bias_init, rngs=rngs)
        self.reader = _build_relu_mlp(len(_NEIGHBOUR_OFFSETS) * width, hidden_width, hidden_width, rngs)
        self.regressor = Linear(hidden_width, 12, kernel_init=SMALL_INIT, rngs=rngs)
        self.classifier = Linear(hidden_width, len(config.classes), kernel_init=SMALL_INIT, rngs=rngs)
        self.close_up = RefinementHead(width, config.cell_m, rngs)
        self.judge = Linear(hidden_width, len(config.classes) + 1, kernel_init=SMALL_INIT, rngs=rngs)

    def detect_boxes(
        self, features: Features, voxels: Voxels, origin_m: Origins, past: Sequence[PastScan], max_boxes: int
    ) -> PillarDetections:
        """Run both stages. A small box's score is the geometric mean of the two stages' scores."""
        boxes, scores = self.propose_boxes(features, origin_m, max_boxes)
        logits, is_small = self.classify_proposals(boxes, voxels, origin_m, past)
        scores = jnp.where(is_small[..., None], jnp.sqrt(scores * nnx.softmax(logits)[..., :-1]), scores)
        return PillarDetections(boxes, scores.max(-1), scores.argmax(-1))

    def propose_boxes(
        self, features: Features, origin_m: Origins, max_boxes: int
    ) -> tuple[Boxes, Float[Array, "batch boxes classes"]]:
        """Return boxes at the heatmap's highest peaks, and each peak's score times its class probabilities."""
        heatmap = nnx.sigmoid(self.predict_centre_logits(features))
        batch_size, row_count, column_count = heatmap.shape
        padded = jnp.pad(heatmap, ((0, 0), (1, 1), (1, 1)))
        neighbours = [
            padded[:, row : row + row_count, column : column + column_count] for row, column in _NEIGHBOUR_OFFSETS
        ]
        peaks = jnp.where(heatmap < jnp.stack(neighbours).max(0), 0, heatmap).reshape(batch_size, -1)
        peak_scores, flat_indices = jax.lax.top_k(peaks, min(max_boxes, row_count * column_count))
        cells = jnp.stack([jax.lax.div(flat_indices, column_count), jax.lax.rem(flat_indices, column_count)], -1)
        class_logits, codes = self.predict_at_cells(features, cells)
        boxes = decode_boxes(codes, self.compute_cell_centres(cells, origin_m))
        return boxes, jnp.where(_find_duplicates(boxes), 0, peak_scores)[..., None] * nnx.softmax(class_logits)

    def classify_proposals(
        self, boxes: Boxes, voxels: Voxels, origin_m: Origins, past: Sequence[PastScan]
    ) -> tuple[Float[Array, "batch boxes classes+1"], Bool[Array, "batch boxes"]]:
        """Return the second stage's logits, with the background's last, and which boxes are small enough for it."""
        present = PastScan(voxels, origin_m, np.eye(4, dtype=np.float32)[None], np.ones(1, bool), voxels)
        logits = self.judge(self.close_up([present, *past], boxes[..., :2]))
        return logits, boxes[..., 3] < MAX_REFINED_LENGTH_CELLS * self.config.cell_m

    def predict_centre_logits(self, features: Features) -> Float[Array, "batch x y"]:
        """Return the logit that each cell holds an object's centre."""
        return self.heat(features)[..., 0]

    def predict_at_cells(
        self, features: Features, cells: Cells
    ) -> tuple[Float[Array, "batch boxes classes"], BoxCodes]:
        """Return class logits and box codes, from the 3 by 3 neighbourhood of each of `cells`."""
        padded = jnp.pad(features, ((0, 0), (1, 1), (1, 1), (0, 0)))
        neighbourhoods = _gather_cells(padded, cells[:, :, None] + _NEIGHBOUR_OFFSETS)
        hidden = self.reader(neighbourhoods.reshape(*cells.shape[:2], -1))
        return self.classifier(hidden), self.regressor(hidden)

    def compute_box_cells(self, boxes: Boxes, origin_m: Origins) -> Cells:
        """Return the cell that holds each box's centre."""
        return jnp.floor((boxes[..., :2] - origin_m[:, None]) / self.config.cell_m).astype(jnp.int32)

    def compute_cell_centres(self, cells: Cells, origin_m: Origins) -> Positions:
        """Return the x and y of each cell's centre, in metres."""
        return (cells + 0.5) * self.config.cell_m + origin_m[:, None]


def _build_relu_mlp(input_width: int, hidden_width: int, output_width: int, rngs: nnx.Rngs) -> nnx.Sequential:
    return nnx.Sequential(
        Linear(input_width, hidden_width, rngs=rngs), nnx.relu, Linear(hidden_width, output_width, rngs=rngs), nnx.relu
    )


def _gather_cells(images: Array, cells: Int[Array, "batch *n 2"]) -> Array:
    """Index each image of the batch with its own cells, which are clipped to it."""
    return jax.vmap(lambda image, index: image.at[index[..., 0], index[..., 1]].get(mode="clip"))(images, cells)


def encode_boxes(boxes: Boxes, centres_m: Positions) -> BoxCodes:
    """Convert boxes to regression targets, relative to the cell centres `centres_m`."""
    yaw = boxes[..., 6:7]
    orientation = [jnp.cos(2 * yaw), jnp.sin(2 * yaw), jnp.cos(yaw), jnp.sin(yaw)]
    position = [boxes[..., :2] - centres_m, boxes[..., 2:3]]
    return jnp.concatenate([*position, jnp.log(boxes[..., 3:6]), *orientation, boxes[..., 7:] / SPEED_UNIT_MPS], -1)


def decode_boxes(codes: BoxCodes, centres_m: Positions) -> Boxes:
    """Invert `encode_boxes`.

    A box's axis is observable even when its front is not. So twice the yaw gives the axis, and the yaw's own cosine
    and sine only choose the direction.
    """
    axis_angle = jnp.arctan2(codes[..., 7:8], codes[..., 6:7]) / 2
    is_reversed = jnp.cos(axis_angle) * codes[..., 8:9] + jnp.sin(axis_angle) * codes[..., 9:10] < 0
    reversed_angle = jnp.where(axis_angle > 0, axis_angle - np.pi, axis_angle + np.pi)
    yaw = jnp.where(is_reversed, reversed_angle, axis_angle)
    position = [codes[..., :2] + centres_m, codes[..., 2:3]]
    size_m = jnp.exp(jnp.clip(codes[..., 3:6], -MAX_LOG_SIZE, MAX_LOG_SIZE))
    return jnp.concatenate([*position, size_m, yaw, codes[..., 10:] * SPEED_UNIT_MPS], -1)


def is_inside_footprint(boxes: Boxes, x: Array, y: Array, margin_m: float) -> Bool[Array, "batch boxes points"]:
    """Return whether each footprint, enlarged by `margin_m`, holds each point. `x` and `y` are `[batch, 1, points]`."""
    cos, sin = jnp.cos(boxes[..., 6:7]), jnp.sin(boxes[..., 6:7])
    x_offset_m = x - boxes[..., :1]
    y_offset_m = y - boxes[..., 1:2]
    longitudinal_m = jnp.abs(cos * x_offset_m + sin * y_offset_m)
    lateral_m = jnp.abs(cos * y_offset_m - sin * x_offset_m)
    return (longitudinal_m < boxes[..., 3:4] / 2 + margin_m) & (lateral_m < boxes[..., 4:5] / 2 + margin_m)


def _find_duplicates(boxes: Boxes) -> Bool[Array, "batch boxes"]:
    """Return which boxes have their centre inside a box with a lower index, and so a higher score."""
    rank = jnp.arange(boxes.shape[1])
    is_inside = is_inside_footprint(boxes, boxes[:, None, :, 0], boxes[:, None, :, 1], DUPLICATE_MARGIN_M)
    return (is_inside & (rank[:, None] < rank)).any(1)


def pack_voxels(points: Points, origin_m: Origins, shape: tuple[int, int], pillar_m: float) -> Voxels:
    """Quantise the highest return of each voxel into one float32. `shape` counts pillars."""
    valid, (_, _, z, intensity), row, column = locate_points(points, origin_m, shape, pillar_m)
    row = row / STRIDE
    column = column / STRIDE
    height_fraction = (z - MIN_PACKED_HEIGHT_M) / PACKED_HEIGHT_SPAN_M
    fractions = (row - jnp.floor(row), column - jnp.floor(column), intensity, height_fraction)
    packed = sum(
        jnp.clip(jnp.floor(fraction * step_count), 0, step_count - 1) * multiplier
        for fraction, step_count, multiplier in zip(fractions, _QUANTISATION_STEPS, _FIELD_MULTIPLIERS, strict=True)
    )
    level = z / VOXEL_HEIGHT_M - VOXEL_LEVEL_COUNT * jnp.floor(z / (VOXEL_LEVEL_COUNT * VOXEL_HEIGHT_M))
    level = jnp.clip(level, 0, VOXEL_LEVEL_COUNT - 1)
    row, column, level = (jnp.floor(index).astype(jnp.int32) for index in (row, column, level))
    valid = valid & (height_fraction >= 0) & (height_fraction < 1)
    voxel_shape = get_voxel_shape(shape)
    flat_shape = (voxel_shape[0], voxel_shape[1] * VOXEL_LEVEL_COUNT)
    highest = scatter_max(jnp.expand_dims(packed, -1), row, column * VOXEL_LEVEL_COUNT + level, valid, flat_shape)
    return highest.reshape(-1, *voxel_shape)


def _unpack_voxels(packed: Array) -> list[Array]:
    """Return x and y within the cell, intensity and height, each as a fraction of its span."""
    return [
        (jnp.floor(packed / multiplier) - step_count * jnp.floor(packed / (multiplier * step_count)) + 0.5) / step_count
        for step_count, multiplier in zip(_QUANTISATION_STEPS, _FIELD_MULTIPLIERS, strict=True)
    ]


def _subsample_voxels(packed: Float[Array, "windows voxels"]) -> tuple[Array, Array]:
    """Return `RETURNS_PER_SCAN` voxels of each window, and their indices. Returns above the ground come first."""
    ground_fraction = (MAX_GROUND_HEIGHT_M - MIN_PACKED_HEIGHT_M) / PACKED_HEIGHT_SPAN_M
    is_above_ground = packed > ground_fraction * _QUANTISATION_STEPS[-1] * _FIELD_MULTIPLIERS[-1]
    _, indices = jax.lax.top_k(jnp.where(packed >= 0, _VOXEL_PRIORITIES + is_above_ground, 0), RETURNS_PER_SCAN)
    return jax.vmap(lambda window, index: window.at[index].get(mode="clip"))(packed, indices), indices


def gather_nearby_returns(
    scan: PastScan, positions_m: Positions, cell_m: float
) -> tuple[Float[Array, "batch boxes returns 4"], Bool[Array, "batch boxes returns"]]:
    """Return the returns of `scan` in a window around each position, and their validity.

    Their channels are the offsets in metres along and across the line of sight, the height, and the intensity.
    """
    assert scan.voxels is not None
    pose = scan.past_from_base[:, None]
    grid_shape = np.array(scan.voxels.shape[1:3], np.int32)
    past_m = pose[..., :3, 0] * positions_m[..., :1] + pose[..., :3, 1] * positions_m[..., 1:] + pose[..., :3, 3]
    centre = (past_m[..., :2] - scan.origin_m[:, None]) / cell_m
    corner = jnp.floor(jnp.clip(centre, -WINDOW_SIDE_CELLS, grid_shape + WINDOW_SIDE_CELLS) + 0.5)
    corner -= WINDOW_SIDE_CELLS // 2
    cells = corner.astype(jnp.int32)[:, :, None] + _WINDOW_OFFSETS
    is_inside = ((cells >= 0) & (cells < grid_shape)).all(-1) & scan.valid[:, None, None]
    packed = _gather_cells(scan.voxels, cells)
    packed = jnp.where(is_inside[..., None], packed, -1).reshape(-1, len(_VOXEL_PRIORITIES))

    packed, voxel_indices = _subsample_voxels(packed)
    packed = packed.reshape(*centre.shape[:2], RETURNS_PER_SCAN)
    window_cell = jnp.floor(voxel_indices.reshape(packed.shape) / VOXEL_LEVEL_COUNT)
    x, y, intensity, height_fraction = _unpack_voxels(packed)
    x_m = cell_m * (x + jnp.floor(window_cell / WINDOW_SIDE_CELLS) + (corner - centre)[..., :1])
    y_m = cell_m * (
        y + window_cell - WINDOW_SIDE_CELLS * jnp.floor(window_cell / WINDOW_SIDE_CELLS) + (corner - centre)[..., 1:]
    )
    direction = past_m[..., :2] * jax.lax.rsqrt((past_m[..., :2] ** 2).sum(-1, keepdims=True) + 1e-6)
    radial_m = x_m * direction[..., :1] + y_m * direction[..., 1:]
    tangential_m = y_m * direction[..., :1] - x_m * direction[..., 1:]
    height_m = MIN_PACKED_HEIGHT_M + PACKED_HEIGHT_SPAN_M * height_fraction - past_m[..., 2:]
    return jnp.stack([radial_m, tangential_m, height_m, intensity], -1), packed >= 0


class RefinementHead(nnx.Module):
    """A PointNet on the returns around a box in all scans: `each` embeds a return, and `whole` their max and mean."""

    def __init__(self, width: int, cell_m: float, rngs: nnx.Rngs) -> None:
        self.cell_m = cell_m
        self.each = _build_relu_mlp(_RETURN_FEATURE_COUNT, width, 2 * width, rngs)
        self.whole = _build_relu_mlp(4 * width + 1, 4 * width, 4 * width, rngs)

    def __call__(self, scans: Sequence[PastScan], positions_m: Positions) -> Float[Array, "batch boxes hidden"]:
        """`scans` begins with the present scan."""
        scan_returns, scan_masks = zip(
            *(gather_nearby_returns(scan, positions_m, self.cell_m) for scan in scans), strict=True
        )
        returns = jnp.concatenate(scan_returns, 2)
        mask = jnp.concatenate(scan_masks, 2)[..., None].astype(jnp.float32)
        return_count = mask.sum(2)
        centred_m = returns[..., :3] - ((returns[..., :3] * mask).sum(2) / (return_count + 1e-6))[:, :, None]
        ages = np.arange(len(scans), dtype=np.float32).repeat(RETURNS_PER_SCAN)[:, None]
        log_range = jnp.log((positions_m**2).sum(-1)[..., None, None] / 100**2 + 0.01)
        # The gains and offsets bring each feature to about unit size.
        return_features = [
            returns * np.array([2, 2, 1.5, 4], np.float32) - np.array([0, 0, 1, 1], np.float32),
            centred_m * np.array([4, 4, 2], np.float32),
            *(jnp.broadcast_to(feature, mask.shape) for feature in (ages / 1.5 - 1.3, log_range / 2)),
        ]
        hidden = self.each(jnp.concatenate(return_features, -1) * mask) * mask
        pooled = [hidden.max(2), hidden.sum(2) / (return_count + 1e-6), jnp.log(return_count + 1)]
        return self.whole(jnp.concatenate(pooled, -1))
