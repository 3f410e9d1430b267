"""Score a clip's hyperframes, and the baselines derived from them, against its labels and LiDAR."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import cv2
import numpy as np
from jaxtyping import Bool, Float
from scipy.optimize import linear_sum_assignment

from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.datatypes.hyperframe import (
    PROBABILITY_THRESHOLD,
    Hyperframe,
    compute_mover_mask,
    find_horizon_index,
)
from hyperframes_jax.evaluation.metrics import (
    CountKey,
    Counts,
    GhostCounter,
    JitterCounter,
    MetricAccumulator,
    MoverErrors,
    get_range_band,
    read_conditions,
)
from hyperframes_jax.evaluation.truth import (
    DETECTION_RANGE_M,
    MIN_IGNORED_OCCLUSION,
    CellTruth,
    ClipTruth,
    FieldOfView,
    FrameTruth,
    GroundTruthObject,
)
from hyperframes_jax.geometry.boxes import compute_footprint_distance
from hyperframes_jax.geometry.poses import invert_pose
from hyperframes_jax.geometry.rasters import Blobs, CellMask
from hyperframes_jax.planning.costs import cost_map

WARMUP_S = 1.0
"""The start of a clip is not scored, because the model needs it as history."""
TIMESTAMP_TOLERANCE_NS = 1000
OBSTACLE_TOLERANCE_M = 0.6
MATCH_DISTANCE_M = 2.0
MATCH_AREA_FACTOR = 5.0
MATCH_AREA_TOLERANCE_M2 = 4.0
"""A blob matches an object if its area is at most `MATCH_AREA_FACTOR` times the footprint's, plus this."""
INFEASIBLE_MATCH_COST = 1e6
EGO_VELOCITY_WINDOW_NS = 500_000_000
MOTION_BASELINES = ("frozen_present", "own_velocity")
"""The baselines that keep the model's static map and present movers, and replace only their motion."""

_get_clip_truth = lru_cache(2)(ClipTruth)


def score_clip(clip: Clip, hyperframes: Iterable[Hyperframe], scale: float = 1.0) -> MetricAccumulator:
    """Score `hyperframes`, one for each frame of `clip`, in order.

    `scale` multiplies every speed and distance in the metrics, for small robots.
    """
    truth = _get_clip_truth(clip, scale)
    scorer = _ClipScorer(truth)
    for index, hyperframe in _iterate_scored_frames(truth, hyperframes):
        scorer.score_frame(index, hyperframe, _score_present(truth, index, hyperframe))
    return scorer.accumulator


def score_with_baselines(
    clip: Clip, hyperframes: Iterable[Hyperframe], scale: float = 1.0
) -> dict[str, MetricAccumulator]:
    """Return the result of `score_clip` under "model", and one more entry for each baseline of `make_baselines`."""
    truth = _get_clip_truth(clip, scale)
    scorers = defaultdict(lambda: _ClipScorer(truth), model=_ClipScorer(truth))
    for index, hyperframe in _iterate_scored_frames(truth, hyperframes):
        model_present = _score_present(truth, index, hyperframe)
        scorers["model"].score_frame(index, hyperframe, model_present)
        for name, baseline in make_baselines(hyperframe, clip, index).items():
            present = model_present if name in MOTION_BASELINES else _score_present(truth, index, baseline)
            scorers[name].score_frame(index, baseline, present)
    return {name: scorer.accumulator for name, scorer in scorers.items()}


def _iterate_scored_frames(truth: ClipTruth, hyperframes: Iterable[Hyperframe]) -> Iterator[tuple[int, Hyperframe]]:
    """Yield the index and hyperframe of each frame after `WARMUP_S`. Raises `InputError` unless they fit the clip."""
    clip = truth.clip
    hyperframe_count = 0
    for index, hyperframe in enumerate(hyperframes):
        if index == len(clip):
            raise InputError(f"{clip.path}: has {len(clip)} frames, but there are more hyperframes")
        if abs(int(hyperframe.timestamp_ns) - int(clip.timestamps_ns[index])) > TIMESTAMP_TOLERANCE_NS:
            raise InputError(
                f"{clip.path}: frame {index} is at {clip.timestamps_ns[index]} ns, but hyperframe {index:06d} is at "
                f"{hyperframe.timestamp_ns} ns; it was made from another clip"
            )
        hyperframe_count += 1
        if truth.times_s[index] >= WARMUP_S:
            yield index, hyperframe
    if hyperframe_count < len(clip):
        raise InputError(f"{clip.path}: has {len(clip)} frames, but there are only {hyperframe_count} hyperframes")


def make_baselines(hyperframe: Hyperframe, clip: Clip, index: int) -> dict[str, Hyperframe]:
    """Derive the baselines from the model's `hyperframe` of frame `index`. The blank-image one needs its own run."""
    return {
        "frozen_present": apply_constant_velocity(hyperframe, np.zeros(2)),
        "own_velocity": apply_constant_velocity(hyperframe, compute_ego_velocity(clip, index)),
        "all_obstacle": replace(
            hyperframe,
            obstacle=np.ones_like(hyperframe.obstacle),
            drivable=np.zeros_like(hyperframe.drivable),
            occupancy=np.zeros_like(hyperframe.occupancy),
            semantics=None if hyperframe.semantics is None else np.zeros_like(hyperframe.semantics),
        ),
    }


def compute_ego_velocity(clip: Clip, index: int) -> Float[np.ndarray, "2"]:
    """Compute the robot's mean velocity over the `EGO_VELOCITY_WINDOW_NS` before frame `index`, in its base frame."""
    if index == 0:
        return np.zeros(2)
    times_ns = clip.timestamps_ns
    previous_index = min(int(np.searchsorted(times_ns, times_ns[index] - EGO_VELOCITY_WINDOW_NS)), index - 1)
    base_from_previous = invert_pose(clip.world_from_base[index]) @ clip.world_from_base[previous_index]
    return -base_from_previous[:2, 3] / ((times_ns[index] - times_ns[previous_index]) / 1e9)


def apply_constant_velocity(hyperframe: Hyperframe, velocity_mps: Float[np.ndarray, "2"]) -> Hyperframe:
    """Return `hyperframe` with a forecast in which every present mover has `velocity_mps` over the ground."""
    present = hyperframe.occupancy[find_horizon_index(hyperframe, 0)]
    travel_m = hyperframe.horizons_s[:, None] * velocity_mps
    occupancy = np.zeros_like(hyperframe.occupancy)
    for layer, shift_cells in zip(occupancy, np.rint(travel_m / hyperframe.cell_m).astype(int), strict=True):
        layer[_make_shift_slices(shift_cells)] = present[_make_shift_slices(-shift_cells)]
    displacement_m = np.broadcast_to(travel_m[:, None, None], (*occupancy.shape, 2))
    return replace(hyperframe, occupancy=occupancy, displacement_m=displacement_m)


def _make_shift_slices(shifts: np.ndarray) -> tuple[slice, ...]:
    """Make the slices of an array that receive values when its content is shifted by `shifts`."""
    return tuple(slice(shift, None) if shift >= 0 else slice(shift) for shift in shifts)


@dataclass(frozen=True)
class MoverMatching:
    """The assignment of the blobs of present occupancy to the true movers of one frame."""

    blobs: Blobs
    movers: list[tuple[GroundTruthObject, int | None]]
    """Each scored mover, with the index of its blob or None."""
    false_centroids_m: Float[np.ndarray, "n 2"]
    """Of the blobs that are false positives."""


def match_movers(
    blobs: Blobs, objects: Sequence[GroundTruthObject], view: FieldOfView, scale: float = 1.0
) -> MoverMatching:
    """Match as many movers as possible to `blobs`, one to one, and among such matchings take the closest.

    An unmatched blob is a false positive unless it fits an ignored object, and no static object is nearer.
    """

    def is_in_scored_region(xy_m: Float[np.ndarray, "n 2"]) -> Bool[np.ndarray, " n"]:
        return view.contains(xy_m) & (np.linalg.norm(xy_m, axis=-1) <= DETECTION_RANGE_M * scale)

    centres_m = np.reshape([instance.xy_yaw[:2] for instance in objects], (-1, 2))
    is_visible_mover = [instance.is_moving and instance.box.occlusion < MIN_IGNORED_OCCLUSION for instance in objects]
    is_scored = is_in_scored_region(centres_m) & np.array(is_visible_mover, bool)
    is_static = np.array([instance.is_static for instance in objects], bool)

    centre_distances_m = np.linalg.norm(centres_m[:, None] - blobs.centroids_m, axis=-1)
    footprint_distances_m = np.full(centre_distances_m.shape, np.inf)  # computed only for objects near some blob
    search_radii_m = np.array([instance.size_m.sum() for instance in objects]) + MATCH_DISTANCE_M * scale
    for row in np.flatnonzero((centre_distances_m <= search_radii_m[:, None]).any(1)).tolist():
        instance = objects[row]
        footprint_distances_m[row] = compute_footprint_distance(blobs.centroids_m, instance.xy_yaw, instance.size_m)
    footprint_areas_m2 = np.array([instance.size_m.prod() for instance in objects])
    max_areas_m2 = MATCH_AREA_FACTOR * footprint_areas_m2 + MATCH_AREA_TOLERANCE_M2 * scale**2
    is_feasible = (footprint_distances_m <= MATCH_DISTANCE_M * scale) & (blobs.areas_m2 <= max_areas_m2[:, None])

    mover_indices = np.flatnonzero(is_scored)
    costs = np.where(is_feasible[mover_indices], centre_distances_m[mover_indices], INFEASIBLE_MATCH_COST)
    blob_by_mover = {
        int(mover_indices[row]): int(blob_index)
        for row, blob_index in zip(*linear_sum_assignment(costs), strict=True)
        if is_feasible[mover_indices[row], blob_index]
    }

    feasible_distances_m = np.where(is_feasible, footprint_distances_m, np.inf)
    ignored_distances_m = feasible_distances_m[~is_scored & ~is_static].min(0, initial=np.inf)
    static_distances_m = footprint_distances_m[is_static].min(0, initial=np.inf)
    is_ignored = np.isfinite(ignored_distances_m) & (ignored_distances_m <= static_distances_m)
    is_false = is_in_scored_region(blobs.centroids_m) & ~is_ignored
    is_false[list(blob_by_mover.values())] = False
    movers = [(objects[index], blob_by_mover.get(index)) for index in mover_indices.tolist()]
    return MoverMatching(blobs, movers, blobs.centroids_m[is_false])


@dataclass(frozen=True)
class _PresentScore:
    """The part of a frame's score that does not depend on the forecast of motion."""

    matching: MoverMatching | None
    areas_m2: Counts


def _score_present(truth: ClipTruth, index: int, hyperframe: Hyperframe) -> _PresentScore:
    frame = truth.get_frame(index, hyperframe.grid)
    matching = None
    masks = {}
    if frame.objects is not None:
        blobs = Blobs(compute_mover_mask(hyperframe), hyperframe.grid)
        matching = match_movers(blobs, frame.objects, truth.view, truth.scale)
        if hyperframe.classes is not None and hyperframe.semantics is not None:
            masks |= _compare_classes(hyperframe.classes.tolist(), hyperframe.semantics >= PROBABILITY_THRESHOLD, frame)
    if frame.obstacles:
        predicted = frame.scoring_grid.align_mask(hyperframe.obstacle >= PROBABILITY_THRESHOLD)
        masks |= _compare_obstacles(predicted, frame.obstacles, OBSTACLE_TOLERANCE_M * truth.scale / hyperframe.cell_m)
    if frame.occupied:
        enterable = frame.scoring_grid.align_mask(cost_map(hyperframe).enterable[find_horizon_index(hyperframe, 0)])
        occupied = frame.occupied.positive
        free = frame.occupied.scored & ~occupied
        masks |= {"occupied": occupied, "false_free": occupied & enterable, "free": free, "blocked": free & ~enterable}
    return _PresentScore(matching, _compute_areas(masks, hyperframe.cell_m))


def _compare_classes(
    class_names: list[str], predicted: Bool[np.ndarray, "x y classes"], frame: FrameTruth
) -> dict[str, CellMask]:
    """Return the true cells, the overlap and the union of each class, in all cells in view and in the unoccluded."""
    scoring_grid = frame.scoring_grid
    predicted_masks = {
        name.casefold(): scoring_grid.align_mask(predicted[..., index]) for index, name in enumerate(class_names)
    }
    masks = {}
    for name in predicted_masks.keys() | frame.class_masks.keys():
        predicted_mask = predicted_masks.get(name, False)
        true_mask = frame.class_masks.get(name, False)
        parts = {"true": true_mask, "overlap": predicted_mask & true_mask, "union": predicted_mask | true_mask}
        for region, region_mask in (("all", scoring_grid.in_view), ("unoccluded", frame.unoccluded)):
            masks |= {f"{region} {part} {name}": mask & region_mask for part, mask in parts.items()}
    return masks


def _compare_obstacles(predicted: CellMask, truth: CellTruth, tolerance_cells: float) -> dict[str, CellMask]:
    """Return the predicted and the true obstacles, and those of each that lie within `tolerance_cells` of the other."""
    radius_cells = tolerance_cells * (1 + 1e-6)  # 0.6 / 0.2 is just below 3 in floating point
    offsets = np.arange(-int(radius_cells), int(radius_cells) + 1)
    disc = (np.hypot(offsets[:, None], offsets) <= radius_cells).astype(np.uint8)
    predicted = predicted & truth.scored
    near_true, near_predicted = (cv2.dilate(mask.astype(np.uint8), disc) > 0 for mask in (truth.positive, predicted))
    return {
        "predicted_obstacle": predicted,
        "correct_obstacle": predicted & near_true,
        "true_obstacle": truth.positive,
        "detected_obstacle": truth.positive & near_predicted,
    }


def _compute_areas(masks: dict[str, CellMask], cell_m: float) -> Counts:
    return {name: int(np.count_nonzero(mask)) * cell_m**2 for name, mask in masks.items()}


class _ClipScorer:
    """Accumulates the counts of one model's or baseline's hyperframes of one clip, in order."""

    def __init__(self, truth: ClipTruth) -> None:
        self._truth = truth
        self._clip_key = CountKey(truth.clip.name)
        self._jitter_counter = JitterCounter()
        self._ghost_counter = GhostCounter(truth.scale)
        self._previous_index: int | None = None
        self.accumulator = MetricAccumulator(conditions={truth.clip.name: read_conditions(truth.clip, truth.scale)})

    def score_frame(self, index: int, hyperframe: Hyperframe, present: _PresentScore) -> None:
        frame = self._truth.get_frame(index, hyperframe.grid)
        masks = {}
        for horizon_s, occupancy in frame.occupancy.items():
            predicted = frame.scoring_grid.align_mask(compute_mover_mask(hyperframe, horizon_s)) & occupancy.scored
            masks[f"overlap_{horizon_s}s"] = predicted & occupancy.positive
            masks[f"union_{horizon_s}s"] = predicted | occupancy.positive
        areas_m2 = _compute_areas(masks, hyperframe.cell_m)
        self.accumulator.add_counts(self._clip_key, {"frames": 1, **present.areas_m2, **areas_m2})
        if present.matching:
            self._score_movers(index, hyperframe, frame.motion_types, present.matching)
            self._score_false_positives(index, present.matching.false_centroids_m)

    def _score_movers(
        self, index: int, hyperframe: Hyperframe, motion_types: dict[int, tuple[str, ...]], matching: MoverMatching
    ) -> None:
        errors_m = _compute_mover_errors(hyperframe, matching)
        jitter_counts = self._jitter_counter.count_frame(self._truth.clip.world_from_base[index], errors_m)
        for mover, blob_index in matching.movers:
            track = mover.box.track
            counts = {"movers": 1, "matched": blob_index is not None, "range_m": mover.range_m, **jitter_counts[track]}
            if mover.travel_m is not None and blob_index is None:
                counts["missed_travel_m"] = np.hypot(*mover.travel_m)
            elif mover.travel_m is not None:
                counts["travel_m"] = np.hypot(*mover.travel_m)
                counts["error_m"] = np.hypot(*errors_m[track]["motion"])
            self.accumulator.add_counts(CountKey(self._clip_key.clip, track, mover.box.class_name), counts)
            for group in (*motion_types[track], get_range_band(mover.range_m, self._truth.scale)):
                self.accumulator.add_group_counts(group, counts)

    def _score_false_positives(self, index: int, centroids_m: Float[np.ndarray, "n 2"]) -> None:
        truth = self._truth
        time_s = truth.times_s[index]
        ghost_count = self._ghost_counter.count_frame(time_s, truth.clip.world_from_base[index], centroids_m)
        previous_index = index - 1 if self._previous_index is None else self._previous_index
        minutes = min(time_s - truth.times_s[previous_index], 1) / 60  # a gap in the labels counts as 1 s at most
        self._previous_index = index
        counts = {"false_movers": len(centroids_m), "ghosts": ghost_count, "minutes": minutes}
        self.accumulator.add_counts(self._clip_key, counts)
        for range_m in np.hypot(*centroids_m.T):
            self.accumulator.add_group_counts(get_range_band(range_m, truth.scale), {"false_movers": 1})


def _compute_mover_errors(hyperframe: Hyperframe, matching: MoverMatching) -> MoverErrors:
    """Compute each matched mover's error in position, and in displacement over one second."""
    predicted_travels_m = matching.blobs.compute_mean(hyperframe.displacement_m[find_horizon_index(hyperframe, 1)])
    errors_m: MoverErrors = {mover.box.track: {} for mover, _ in matching.movers}
    for mover, blob_index in matching.movers:
        if blob_index is None:
            continue
        errors_m[mover.box.track]["position"] = matching.blobs.centroids_m[blob_index] - mover.xy_yaw[:2]
        if mover.travel_m is not None:
            errors_m[mover.box.track]["motion"] = predicted_travels_m[blob_index] - mover.travel_m
    return errors_m
