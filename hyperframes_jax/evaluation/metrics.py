"""Counts that accumulate over frames and clips, and the forecast metrics and breakdowns computed from them.

The keys of `MetricAccumulator.metrics` are the output of `evaluate --json`.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.evaluation.truth import HORIZONS_S, MOTION_TYPES
from hyperframes_jax.geometry.poses import Pose, compute_yaw
from hyperframes_jax.sim.weather import Conditions

Counts = Mapping[str, float]
MoverErrors = dict[int, dict[str, Float[np.ndarray, "2"]]]
"""By track, the "position" and "motion" errors of each mover in metres. A missed mover has neither."""

RANGE_BANDS = ("0-10", "10-20", "20-30")
RANGE_BAND_WIDTH_M = 10.0
MAX_STATIONARY_TRAVEL_M = 0.5
MAX_STATIONARY_YAW_RAD = np.radians(5)
GHOST_RADIUS_M = 2.0
GHOST_HISTORY_S = 0.5
"""A false positive is a new ghost unless another was within `GHOST_RADIUS_M` during this time or the last frame."""


def get_range_band(range_m: float, scale: float = 1.0) -> str:
    """Return the item of `RANGE_BANDS` that contains `range_m`."""
    return RANGE_BANDS[min(int(range_m / scale / RANGE_BAND_WIDTH_M), len(RANGE_BANDS) - 1)]


def read_conditions(clip: Clip, scale: float = 1.0) -> set[str]:
    """Return the weather that `clip` states, if any, and "standing" if the robot is stationary throughout."""
    stated_conditions = Conditions.read(clip.path)
    conditions: set[str] = {stated_conditions.weather} if stated_conditions else set()
    poses = clip.world_from_base
    max_travel_m = np.linalg.norm(poses[:, :2, 3] - poses[0, :2, 3], axis=-1).max()
    yaw_range = np.ptp(np.unwrap(compute_yaw(poses)))
    if max_travel_m < MAX_STATIONARY_TRAVEL_M * scale and yaw_range < MAX_STATIONARY_YAW_RAD:
        conditions.add("standing")
    return conditions


class JitterCounter:
    """Compares each mover's errors with those of the previous scored frame, in the world's axes."""

    def __init__(self) -> None:
        self._previous_errors_m: MoverErrors = {}

    def count_frame(self, world_from_base: Pose, errors_m: MoverErrors) -> dict[int, dict[str, float]]:
        """Return each mover's counts for jitter (change of error) and flicker (change between match and miss)."""
        rotation = world_from_base[:2, :2]
        world_errors_m = {
            track: {name: rotation @ error_m for name, error_m in track_errors_m.items()}
            for track, track_errors_m in errors_m.items()
        }
        counts: dict[int, dict[str, float]] = {track: {} for track in world_errors_m}
        for track in world_errors_m.keys() & self._previous_errors_m.keys():
            current, previous = world_errors_m[track], self._previous_errors_m[track]
            counts[track] = {"pairs": 1, "flickers": bool(current) != bool(previous)}
            for name in current.keys() & previous.keys():
                counts[track] |= {f"{name}_pairs": 1, f"{name}_jitter_m": np.hypot(*(current[name] - previous[name]))}
        self._previous_errors_m = world_errors_m
        return counts


class GhostCounter:
    """Counts each persistent false positive once, whether it is fixed in the world frame or in the base frame."""

    def __init__(self, scale: float = 1.0) -> None:
        self._radius_m = GHOST_RADIUS_M * scale
        self._history: list[tuple[float, Float[np.ndarray, "2 n 2"]]] = []

    def count_frame(self, time_s: float, world_from_base: Pose, centroids_m: Float[np.ndarray, "n 2"]) -> int:
        """Return how many of this frame's false positives, at the base-frame `centroids_m`, are new."""
        positions_m = np.stack([centroids_m, centroids_m @ world_from_base[:2, :2].T + world_from_base[:2, 3]])
        recent_entries = [entry for entry in self._history[:-1] if time_s - entry[0] <= GHOST_HISTORY_S + 1e-6]
        recent_entries += self._history[-1:]
        previous_positions_m = np.concatenate([positions_m[:, :0], *(entry[1] for entry in recent_entries)], 1)
        self._history = [*recent_entries, (time_s, positions_m)]
        distances_m = np.linalg.norm(positions_m[:, :, None] - previous_positions_m[:, None], axis=-1)
        return int((distances_m > self._radius_m).all((0, 2)).sum())


class CountKey(NamedTuple):
    """The owner of some counts: a clip, or one mover in it."""

    clip: str
    track: int | None = None
    class_name: str = ""


@dataclass
class MetricAccumulator:
    """The counts from which the metrics follow. `a + b` pools two accumulators; `MetricAccumulator()` is empty."""

    counts: dict[CountKey, defaultdict[str, float]] = field(default_factory=dict)
    groups: dict[str, defaultdict[str, float]] = field(default_factory=dict)
    """The movers' counts again, by motion type and by range band."""
    conditions: dict[str, set[str]] = field(default_factory=dict)
    """By clip name."""

    def add_counts(self, key: CountKey, counts: Counts) -> None:
        """Add `counts` to those of a clip or a mover."""
        _accumulate_counts(self.counts, key, counts)

    def add_group_counts(self, group: str, counts: Counts) -> None:
        """Add `counts` to those of a motion type or a range band."""
        _accumulate_counts(self.groups, group, counts)

    def __add__(self, other: "MetricAccumulator") -> "MetricAccumulator":
        pooled = MetricAccumulator(conditions=self.conditions | other.conditions)
        for key, counts in (*self.counts.items(), *other.counts.items()):
            pooled.add_counts(key, counts)
        for group, counts in (*self.groups.items(), *other.groups.items()):
            pooled.add_group_counts(group, counts)
        return pooled

    def metrics(self) -> dict[str, Any]:
        """Compute the pooled metrics, and those by clip, mover, motion type, range and condition.

        A metric is None if there is no ground truth for it.
        """
        total_counts: defaultdict[str, float] = defaultdict(float)
        clip_counts = {}
        condition_counts = {}
        for key, counts in self.counts.items():
            for name, count in counts.items():
                total_counts[name] += count
            _accumulate_counts(clip_counts, key.clip, counts)
            for condition in self.conditions.get(key.clip, ()):
                _accumulate_counts(condition_counts, condition, counts)
        group_counts = {group: self.groups.get(group, defaultdict(float)) for group in (*MOTION_TYPES, *RANGE_BANDS)}
        return {
            **_compute_all_metrics(total_counts),
            "clips": {clip: _compute_all_metrics(counts) for clip, counts in clip_counts.items()},
            "tracks": [
                _compute_track_metrics(key, counts) for key, counts in self.counts.items() if key.track is not None
            ],
            "by_kind": {
                motion_type: _compute_recall_metrics(group_counts[motion_type]) for motion_type in MOTION_TYPES
            },
            "by_range": {
                band: _compute_precision_metrics(group_counts[band]) | _compute_recall_metrics(group_counts[band])
                for band in RANGE_BANDS
            },
            "by_condition": {name: _compute_all_metrics(condition_counts[name]) for name in sorted(condition_counts)},
        }


def _accumulate_counts(table: dict[Any, defaultdict[str, float]], key: Hashable, counts: Counts) -> None:
    totals = table.setdefault(key, defaultdict(float))
    for name, count in counts.items():
        totals[name] += float(count)


def _compute_ratio(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if denominator else None


def _compute_motion_errors(counts: Counts) -> dict[str, float | None]:
    error_m, travel_m, missed_travel_m = counts["error_m"], counts["travel_m"], counts["missed_travel_m"]
    return {
        "motion_error": _compute_ratio(error_m, travel_m),
        "motion_error_with_misses": _compute_ratio(error_m + missed_travel_m, travel_m + missed_travel_m),
    }


def _compute_recall_metrics(counts: Counts) -> dict[str, float | None]:
    """Compute the metrics that are defined for any subset of the true movers."""
    return {
        "mover_recall": _compute_ratio(counts["matched"], counts["movers"]),
        **_compute_motion_errors(counts),
        "position_jitter_m": _compute_ratio(counts["position_jitter_m"], counts["position_pairs"]),
        "motion_jitter_m": _compute_ratio(counts["motion_jitter_m"], counts["motion_pairs"]),
        "flicker": _compute_ratio(counts["flickers"], counts["pairs"]),
        "movers": int(counts["movers"]),
        "matched": int(counts["matched"]),
    }


def _compute_precision_metrics(counts: Counts) -> dict[str, float | None]:
    """Compute the metrics that also need the false positives."""
    matched_count, false_count = counts["matched"], counts["false_movers"]
    return {
        "mover_f1": _compute_ratio(2 * matched_count, counts["movers"] + matched_count + false_count),
        "mover_precision": _compute_ratio(matched_count, matched_count + false_count),
        "false_movers": int(false_count),
    }


def _compute_class_ious(counts: Counts, region: str) -> dict[str, float]:
    """Compute the IoU of each class that has ground truth in `region`."""
    prefix = f"{region} true "
    names = sorted(key.removeprefix(prefix) for key in counts if key.startswith(prefix) and counts[key])
    return {name: counts[f"{region} overlap {name}"] / counts[f"{region} union {name}"] for name in names}


def _compute_obstacle_metrics(counts: Counts) -> dict[str, float | None]:
    precision = _compute_ratio(counts["correct_obstacle"], counts["predicted_obstacle"])
    recall = _compute_ratio(counts["detected_obstacle"], counts["true_obstacle"])
    if precision and recall:
        f1 = 2 * precision * recall / (precision + recall)
    else:
        f1 = None if precision is None and recall is None else 0.0
    return {"obstacle_f1": f1, "obstacle_precision": precision, "obstacle_recall": recall}


def _compute_all_metrics(counts: Counts) -> dict[str, Any]:
    class_ious = _compute_class_ious(counts, "all")
    unoccluded_class_ious = _compute_class_ious(counts, "unoccluded")
    return {
        **_compute_precision_metrics(counts),
        **_compute_recall_metrics(counts),
        "ghosts_per_minute": _compute_ratio(counts["ghosts"], counts["minutes"]),
        **{
            f"moving_iou_{horizon_s}s": _compute_ratio(counts[f"overlap_{horizon_s}s"], counts[f"union_{horizon_s}s"])
            for horizon_s in HORIZONS_S
        },
        **_compute_obstacle_metrics(counts),
        "false_free_rate": _compute_ratio(counts["false_free"], counts["occupied"]),
        "blocked_share": _compute_ratio(counts["blocked"], counts["free"]),
        "semantic_miou": _compute_ratio(sum(class_ious.values()), len(class_ious)),
        "semantic_miou_clear": _compute_ratio(sum(unoccluded_class_ious.values()), len(unoccluded_class_ious)),
        "class_iou": class_ious,
        "frames": int(counts["frames"]),
        "ghosts": int(counts["ghosts"]),
    }


def _compute_track_metrics(key: CountKey, counts: Counts) -> dict[str, Any]:
    return {
        "clip": key.clip,
        "track": key.track,
        "class": key.class_name,
        "frames": int(counts["movers"]),
        "range_m": counts["range_m"] / counts["movers"],
        "recall": counts["matched"] / counts["movers"],
        **_compute_motion_errors(counts),
    }
