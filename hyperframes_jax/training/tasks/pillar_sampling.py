"""The pillar detector's training batches: augmented crops around objects, mainly distant ones, with their past frames.

Objects are pasted from other scans, as in the ground-truth sampling of SECOND (Yan et al., 2018), here with their
returns in every frame of the history.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.spatial.transform import Rotation

from hyperframes_jax.geometry.poses import Pose, compute_yaw, invert_pose, make_planar_pose, make_pose
from hyperframes_jax.models.pillars.config import STRIDE
from hyperframes_jax.training.lidar_config import PillarTraining
from hyperframes_jax.training.tasks.pillar_dataset import (
    ANCHOR_COUNT,
    IGNORED,
    ScanDataset,
    ScanIndex,
    copy_box_points,
    measure_box_points,
)

DOUBLING_SPEED_MPS = 3.0
"""An object at this speed is sampled twice as often as a stationary one. The factor is at most 3."""
CLASS_BALANCE_EXPONENT = 0.25
"""An object's sampling weight is divided by its class's size to this power."""
MAX_CROP_OFFSET = 0.35
MAX_PASTE_OFFSET = 0.4
MAX_OVERLAY_OFFSET = 0.45
"""The largest offset of the sampled object, a pasted object and an overlay from a crop's centre, in crop sides."""

SHORT_HISTORY_PROBABILITY = 0.15
DROPPED_FRAME_PROBABILITY = 0.03
NO_INTENSITY_PROBABILITY = 0.1
INTENSITY_GAIN_RANGE = (0.6, 1.4)
TILT_STD_RAD = 0.01
HEIGHT_STD_M = 0.08
"""The standard deviation of the ground's height offset at range 0."""
X_SIGN_PROBABILITIES = (0.85, 0.15)
"""The probabilities that x retains and changes its sign. For y they are equal."""
SCALE_RANGE = (0.95, 1.05)

DONOR_RANGE_FACTORS = (0.9, 1.1)
"""A donor object is sought at the destination's range times a factor in this interval."""
PASTE_RANGE_TOLERANCE = 0.2
"""The largest relative difference between the original and the new range of a pasted object."""
PASTE_CLEARANCE_M = 1.0
GROUND_TOLERANCE_M = 0.3
"""Returns up to this far above the lowest are ground."""
OVERLAY_SIDE_M = 4.0
OVERLAY_RANGE_TOLERANCE = 0.3
MIN_OVERLAY_RANGE = 0.8
"""Overlays are added only beyond this fraction of `CropSamplingConfig.far_m`."""

PADDING_BOX = (1e5, 1e5, 0, 1, 1, 1, 0, 0, 0)
_NEIGHBOUR_COUNT = 8
_CLASS_KEY_STRIDE_M = 1e4
"""Larger than any range, so that `class_id * this + range_m` sorts by class and then by range."""
_GROUND_COLUMN_HEIGHT_M = 6
_CROP_HEIGHT_M = 60
_CROP_MARGIN_M = 0.2


class PillarBatch(NamedTuple):
    """A batch of crops. The present frame comes first, and each frame is in its own base frame."""

    points: Float[np.ndarray, "batch frames points 4"]
    origin_m: Float[np.ndarray, "batch frames 2"]
    past_from_base: Float[np.ndarray, "batch frames 4 4"]
    valid: Bool[np.ndarray, "batch frames"]
    boxes: Float[np.ndarray, "batch boxes 9"]
    """Some lie outside the crop. An unknown velocity is NaN."""
    classes: Int[np.ndarray, "batch boxes"]
    labelled: Bool[np.ndarray, "batch x y"]
    """The cells in which the absence of a label means background."""


class _CopyRegions(NamedTuple):
    """Boxes whose points are copied from scans into frames of the batch."""

    scans: Int[np.ndarray, " n"]
    boxes: Float[np.ndarray, "n 7"]
    frame_from_scan: Float[np.ndarray, "n 4 4"]
    slots: Int[np.ndarray, " n"]
    """The destination of each, as `crop * frames + age`."""


class _PastedObjects(NamedTuple):
    """The attempts to paste objects into a batch's crops."""

    regions: _CopyRegions
    donors: Int[np.ndarray, "batch attempts"]
    accepted: Bool[np.ndarray, "batch attempts"]
    boxes: Float[np.ndarray, "batch attempts 9"]
    """The donors' boxes in their new scenes."""


class DonorSampler:
    """Selects objects to paste. Each is rotated about the sensor at a similar range, so its returns stay realistic."""

    def __init__(self, index: ScanIndex) -> None:
        self._index = index
        keys = index.class_ids[index.usable_boxes] * _CLASS_KEY_STRIDE_M + index.range_m[index.usable_boxes]
        self._sorted_keys = np.sort(keys)
        self._sorted_boxes = index.usable_boxes[keys.argsort()]

    def sample_donors(
        self,
        scans: Int[np.ndarray, " n"],
        positions_m: Float[np.ndarray, "n 2"],
        valid: Bool[np.ndarray, "n frames"],
        rng: np.random.Generator,
    ) -> tuple[Int[np.ndarray, " n"], Bool[np.ndarray, " n"], Float[np.ndarray, "n frames 4 4"]]:
        """Return a donor box for each position, whether it is accepted, and `scene_from_donor` for each frame.

        A donor is accepted on free ground, at a similar range, if it is labelled in all the `valid` frames.
        """
        index = self._index
        range_m = np.hypot(*positions_m.T)
        class_ids = index.class_ids[rng.choice(self._sorted_boxes, len(scans))]
        keys = class_ids * _CLASS_KEY_STRIDE_M + range_m * rng.uniform(*DONOR_RANGE_FACTORS, len(scans))
        donors = self._sorted_boxes[np.searchsorted(self._sorted_keys, keys).clip(max=len(self._sorted_keys) - 1)]
        boxes = index.dataset.boxes[donors]

        scene_from_donor = _compute_relocation(boxes[:, :2], positions_m)
        yaws = boxes[:, 6] + compute_yaw(scene_from_donor)
        ground_m, is_free = self._measure_ground(scans, positions_m, boxes[:, 3:5], yaws)
        scene_from_donor[:, 2, 3] = ground_m - (boxes[:, 2] - boxes[:, 5] / 2)

        has_similar_range = np.abs(index.range_m[donors] - range_m) < PASTE_RANGE_TOLERANCE * range_m
        has_full_history = ((index.box_history[donors] >= 0) | ~valid).all(1)
        donor_from_past = invert_pose(index.past_from_base[index.scan_indices[donors]])
        transforms = index.past_from_base[scans] @ scene_from_donor[:, None] @ donor_from_past
        return donors, is_free & has_similar_range & has_full_history, transforms

    def _measure_ground(
        self, scans: np.ndarray, positions_m: np.ndarray, sizes_m: np.ndarray, yaws: np.ndarray
    ) -> tuple[Float[np.ndarray, " n"], Bool[np.ndarray, " n"]]:
        """Return the ground's height under each footprint, and whether the footprint is free.

        Distant ground has no returns, so the bottom of the nearest label is the fallback height.
        """
        index = self._index
        nearest, valid = index.find_nearest_boxes(scans, positions_m, _NEIGHBOUR_COUNT)
        neighbours = index.dataset.boxes[nearest]
        fallback_m = np.where(valid[:, 0], neighbours[:, 0, 2] - neighbours[:, 0, 5] / 2, 0)
        heights_m = np.full(len(scans), _GROUND_COLUMN_HEIGHT_M)
        columns = np.c_[positions_m, fallback_m, sizes_m + 2 * PASTE_CLEARANCE_M, heights_m, yaws]
        _, min_z_m, max_z_m = measure_box_points(index.dataset.points, index.point_spans[scans], columns)
        ground_m = np.where(min_z_m < fallback_m + GROUND_TOLERANCE_M, min_z_m, fallback_m)

        distances_m = np.linalg.norm(neighbours[..., :2] - positions_m[:, None], axis=-1)
        summed_radii_m = (np.hypot(neighbours[..., 3], neighbours[..., 4]) + np.hypot(*sizes_m.T)[:, None]) / 2
        has_overlap = (valid & (distances_m < summed_radii_m)).any(1)
        return ground_m, (max_z_m < ground_m + GROUND_TOLERANCE_M) & ~has_overlap


class CropSampler:
    """Samples training batches. A step's batch depends only on the dataset, the config and the step number."""

    def __init__(self, dataset: ScanDataset, config: PillarTraining) -> None:
        self._config = config
        self._index = ScanIndex(dataset, config.model)
        self._donor_sampler = DonorSampler(self._index)
        self._side_m = config.sampling.pillars * config.model.pillar_m
        self._labelled_scans = np.flatnonzero(dataset.labelled)
        self._cumulative_weights = np.cumsum(_compute_object_weights(self._index, config.sampling.far_m))

    def sample_batch(self, step: int) -> PillarBatch:
        """Sample the batch of `step`."""
        config = self._config
        index = self._index
        rng = np.random.default_rng([config.seed, step])
        scans, centres_m = self._sample_centres(rng)
        valid = (index.history[scans] >= 0) & self._sample_frame_mask(rng)
        augmented_from_base = self._sample_augmentation(centres_m, rng)[:, None]
        base_from_augmented = np.linalg.inv(augmented_from_base)
        augmented_past_from_base = augmented_from_base @ index.past_from_base[scans]
        frame_centres_m = _apply_affine(augmented_past_from_base, np.c_[centres_m, np.zeros(len(scans))][:, None])
        corners_m = frame_centres_m[..., :2] - self._side_m / 2
        origin_m = np.round(corners_m / config.model.cell_m) * config.model.cell_m

        scene_boxes, is_scene_box = index.find_nearest_boxes(scans, centres_m, config.sampling.boxes)
        pasted = self._sample_pastes(scans, centres_m, valid, rng)
        box_indices = np.c_[scene_boxes, pasted.donors]
        is_box = np.c_[is_scene_box, pasted.accepted]
        is_supervised = is_box & index.has_enough_points(box_indices, valid[:, None])
        boxes = np.concatenate([index.dataset.boxes[scene_boxes], pasted.boxes], 1)
        boxes = _transform_boxes(augmented_from_base, boxes)

        regions = [
            pasted.regions,
            self._make_scene_regions(scans, valid, origin_m, base_from_augmented),
            self._sample_overlays(scans, centres_m, valid, rng),
        ]
        points = self._copy_points(regions, augmented_from_base[:, 0], rng)
        past_from_base = self._sample_pose_errors(rng) @ augmented_past_from_base @ base_from_augmented
        return PillarBatch(
            points=points,
            origin_m=origin_m.astype(np.float32),
            past_from_base=past_from_base.astype(np.float32),
            valid=valid,
            boxes=np.where(is_box[..., None], boxes, PADDING_BOX).astype(np.float32),
            classes=np.where(is_supervised, index.class_ids[box_indices], IGNORED).astype(np.int32),
            labelled=self._compute_labelled_mask(scans, origin_m[:, 0], base_from_augmented[:, 0]),
        )

    def _sample_centres(
        self, rng: np.random.Generator
    ) -> tuple[Int[np.ndarray, " batch"], Float[np.ndarray, "batch 2"]]:
        """Return each crop's scan index and centre."""
        index = self._index
        count = self._config.batch_size
        cumulative = self._cumulative_weights
        objects = index.usable_boxes[np.searchsorted(cumulative, rng.random(count) * cumulative[-1])]
        is_background = rng.random(count) < self._config.sampling.background
        scans = np.where(is_background, rng.choice(self._labelled_scans, count), index.scan_indices[objects])
        anchors_m = index.dataset.spots_m[scans, rng.integers(ANCHOR_COUNT, size=count)]
        offsets_m = rng.uniform(-MAX_CROP_OFFSET, MAX_CROP_OFFSET, (count, 2)) * self._side_m
        return scans, np.where(is_background[:, None], anchors_m, index.dataset.boxes[objects, :2]) + offsets_m

    def _sample_frame_mask(self, rng: np.random.Generator) -> Bool[np.ndarray, "batch frames"]:
        """Truncate some histories, and drop single past frames."""
        count = self._config.batch_size
        ages = np.arange(self._config.model.frames)
        is_truncated = rng.random(count) < SHORT_HISTORY_PROBABILITY
        max_ages = np.where(is_truncated, rng.integers(len(ages), size=count), len(ages))
        is_received = rng.random((count, len(ages))) > DROPPED_FRAME_PROBABILITY
        return (ages <= max_ages[:, None]) & (is_received | (ages == 0))

    def _sample_augmentation(self, centres_m: np.ndarray, rng: np.random.Generator) -> Float[np.ndarray, "batch 4 4"]:
        """Tilt and offset the ground under each crop, then mirror, scale and rotate the scene about the robot."""
        count = len(centres_m)
        sampling = self._config.sampling
        tilt = Rotation.from_rotvec(rng.normal(0, (TILT_STD_RAD, TILT_STD_RAD, 0), (count, 3))).as_matrix()
        heights_m = rng.normal(0, HEIGHT_STD_M + sampling.lift * np.hypot(*centres_m.T))
        ground_transform = make_pose(tilt, np.c_[centres_m, heights_m]) @ make_planar_pose(*-centres_m.T, 0)
        signs = np.c_[rng.choice([1, -1], count, p=X_SIGN_PROBABILITIES), rng.choice([1, -1], count), np.ones(count)]
        scales = signs * rng.uniform(*SCALE_RANGE, (count, 1))
        scaling = make_pose(np.eye(3) * scales[:, None], np.zeros(3))
        yaws = rng.uniform(-sampling.turn, sampling.turn, count)
        return make_planar_pose(0, 0, yaws) @ scaling @ ground_transform

    def _sample_pose_errors(self, rng: np.random.Generator) -> Float[np.ndarray, "batch frames 4 4"]:
        """Sample odometry drift: a random walk in x, y and yaw that starts at the present frame."""
        sampling = self._config.sampling
        count = self._config.batch_size
        frame_count = self._config.model.frames
        max_deviations = [sampling.pose_noise_m, sampling.pose_noise_m, sampling.pose_noise]
        deviations = np.multiply.outer(max_deviations, rng.random(count) ** 2)
        increments = rng.normal(size=(3, count, frame_count)) * deviations[..., None] * (np.arange(frame_count) > 0)
        return make_planar_pose(*increments.cumsum(-1))

    def _make_scene_regions(
        self, scans: np.ndarray, valid: np.ndarray, origin_m: np.ndarray, base_from_augmented: np.ndarray
    ) -> _CopyRegions:
        """Return the crop itself in each `valid` frame."""
        crop_boxes = np.concatenate([origin_m + self._side_m / 2, np.zeros((*valid.shape, 7))], -1)
        crop_boxes[..., 3:5] = self._side_m + _CROP_MARGIN_M
        crop_boxes[..., 5] = _CROP_HEIGHT_M
        slots = np.flatnonzero(valid)
        return _CopyRegions(
            scans=self._index.history[scans][valid],
            boxes=_transform_boxes(base_from_augmented, crop_boxes)[valid, :7],
            frame_from_scan=np.tile(np.eye(4), (len(slots), 1, 1)),
            slots=slots,
        )

    def _sample_pastes(
        self, scans: np.ndarray, centres_m: np.ndarray, valid: np.ndarray, rng: np.random.Generator
    ) -> _PastedObjects:
        """Attempt to paste objects into each crop. One that overlaps a previous attempt is rejected."""
        index = self._index
        count, frame_count = valid.shape
        shape = (count, self._config.sampling.pastes)
        positions_m = centres_m[:, None] + rng.uniform(-MAX_PASTE_OFFSET, MAX_PASTE_OFFSET, (*shape, 2)) * self._side_m
        crops = np.repeat(np.arange(count), shape[1])
        donors, accepted, scene_from_donor = self._donor_sampler.sample_donors(
            scans[crops], positions_m.reshape(-1, 2), valid[crops], rng
        )
        boxes = _transform_boxes(scene_from_donor[:, 0], index.dataset.boxes[donors]).reshape(*shape, 9)

        radii_m = np.hypot(boxes[..., 3], boxes[..., 4]) / 2
        distances_m = np.linalg.norm(positions_m[:, :, None] - positions_m[:, None], axis=-1)
        overlaps = distances_m < radii_m[..., None] + radii_m[:, None]
        accepted = accepted & ~np.tril(overlaps, -1).any(-1).ravel()

        attempts, ages = np.nonzero(accepted[:, None] & valid[crops])
        source_boxes = index.box_history[donors[attempts], ages]
        regions = _CopyRegions(
            scans=index.scan_indices[source_boxes],
            boxes=index.pad_boxes(source_boxes),
            frame_from_scan=scene_from_donor[attempts, ages],
            slots=crops[attempts] * frame_count + ages,
        )
        return _PastedObjects(regions, donors.reshape(shape), accepted.reshape(shape), boxes)

    def _sample_overlays(
        self, scans: np.ndarray, centres_m: np.ndarray, valid: np.ndarray, rng: np.random.Generator
    ) -> _CopyRegions:
        """Sample background patches for distant crops, from the same scan and at a similar range."""
        index = self._index
        sampling = self._config.sampling
        crops = np.repeat(np.arange(len(scans)), sampling.overlays)
        sources_m = index.dataset.spots_m[scans[crops], rng.integers(ANCHOR_COUNT, size=len(crops))]
        offsets_m = rng.uniform(-MAX_OVERLAY_OFFSET, MAX_OVERLAY_OFFSET, (len(crops), 2)) * self._side_m
        destinations_m = centres_m[crops] + offsets_m

        nearest, has_label = index.find_nearest_boxes(scans[crops], sources_m, 1)
        labels = index.dataset.boxes[nearest[:, 0]]
        label_distances_m = np.hypot(*(labels[:, :2] - sources_m).T)
        is_background = ~has_label[:, 0] | (label_distances_m > labels[:, 3] / 2 + OVERLAY_SIDE_M)
        range_m = np.hypot(*destinations_m.T)
        has_similar_range = np.abs(np.hypot(*sources_m.T) / range_m - 1) < OVERLAY_RANGE_TOLERANCE
        accepted = is_background & (range_m > MIN_OVERLAY_RANGE * sampling.far_m) & has_similar_range

        patches, ages = np.nonzero(accepted[:, None] & valid[crops])
        patch_scans = scans[crops[patches]]
        past_from_base = index.past_from_base[patch_scans, ages]
        box_template = [0, OVERLAY_SIDE_M, OVERLAY_SIDE_M, _CROP_HEIGHT_M, 0, 0, 0]
        boxes = np.c_[sources_m[patches], np.tile(box_template, (len(patches), 1))]
        relocations = _compute_relocation(sources_m, destinations_m)[patches]
        return _CopyRegions(
            scans=index.history[patch_scans, ages],
            boxes=_transform_boxes(past_from_base, boxes)[:, :7],
            frame_from_scan=past_from_base @ relocations @ invert_pose(past_from_base),
            slots=crops[patches] * valid.shape[1] + ages,
        )

    def _copy_points(
        self, regions: list[_CopyRegions], augmented_from_base: np.ndarray, rng: np.random.Generator
    ) -> Float[np.ndarray, "batch frames points 4"]:
        """Fill the batch's frames from `regions`, in order of priority, with a random intensity gain per crop."""
        count = len(augmented_from_base)
        frame_count = self._config.model.frames
        scans, boxes, frame_from_scan, slots = map(np.concatenate, zip(*regions, strict=True))
        gains = rng.uniform(*INTENSITY_GAIN_RANGE, count) * (rng.random(count) > NO_INTENSITY_PROBABILITY)
        crops = slots // frame_count
        poses = augmented_from_base[crops] @ frame_from_scan
        points = np.empty((count * frame_count, self._config.sampling.points, 4), np.float32)
        spans = self._index.point_spans[scans]
        copy_box_points(self._index.dataset.points, spans, boxes, poses, gains[crops], slots, points)
        return points.reshape(count, frame_count, -1, 4)

    def _compute_labelled_mask(
        self, scans: np.ndarray, origin_m: np.ndarray, base_from_augmented: np.ndarray
    ) -> Bool[np.ndarray, "batch x y"]:
        side = self._config.sampling.pillars // STRIDE
        cell_centres_m = (np.moveaxis(np.indices((side, side)), 0, -1) + 0.5) * self._config.model.cell_m
        labelled = np.ones((len(scans), side, side), bool)
        for crop, clip_index in enumerate(self._index.clip_indices[scans]):
            if view := self._index.dataset.views[clip_index]:
                transform = base_from_augmented[crop]
                in_base_m = (cell_centres_m + origin_m[crop]) @ transform[:2, :2].T + transform[:2, 3]
                labelled[crop] = view.contains(in_base_m)
        return labelled


def _compute_object_weights(index: ScanIndex, far_m: float) -> Float[np.ndarray, " usable"]:
    """Weight the usable boxes by range and speed, normalise them within each scan, and favour rare classes."""
    boxes = index.usable_boxes
    class_ids = index.class_ids[boxes]
    scans = index.scan_indices[boxes]
    speeds_mps = np.hypot(*index.dataset.boxes[boxes, 7:].T)
    weights = 1 + (index.range_m[boxes] / far_m) ** 2
    weights *= 1 + np.nan_to_num(speeds_mps / DOUBLING_SPEED_MPS).clip(max=2)
    return weights / np.bincount(scans, weights)[scans] / np.bincount(class_ids)[class_ids] ** CLASS_BALANCE_EXPONENT


def _compute_relocation(sources_m: Float[np.ndarray, "n 2"], destinations_m: Float[np.ndarray, "n 2"]) -> Pose:
    """Return the poses that move each source to its destination, with the same side facing the robot."""
    yaws = np.arctan2(*destinations_m.T[::-1]) - np.arctan2(*sources_m.T[::-1])
    return make_planar_pose(*destinations_m.T, yaws) @ make_planar_pose(*-sources_m.T, 0)


def _apply_affine(
    transforms: Float[np.ndarray, "*n 4 4"], points: Float[np.ndarray, "*n 3"]
) -> Float[np.ndarray, "*n 3"]:
    return (transforms[..., :3, :3] * points[..., None, :]).sum(-1) + transforms[..., :3, 3]


def _transform_boxes(
    transforms: Float[np.ndarray, "*n 4 4"], boxes: Float[np.ndarray, "*n 9"]
) -> Float[np.ndarray, "*n 9"]:
    """Apply `transforms`, which may scale and mirror, to the boxes and their velocities."""
    planar = transforms[..., :2, :2]
    yaws = compute_yaw(transforms) + np.sign(np.linalg.det(planar)) * boxes[..., 6]
    sizes_m = boxes[..., 3:6] * np.linalg.norm(transforms[..., :3, 0], axis=-1, keepdims=True)
    velocities_mps = (planar * boxes[..., None, 7:]).sum(-1)
    return np.concatenate([_apply_affine(transforms, boxes[..., :3]), sizes_m, yaws[..., None], velocities_mps], -1)
