"""Score 3D detections against clips' labels: average precision, mean IoU, and recall by class and range.

Average precision follows KITTI's object benchmark (Geiger et al., 2012), at 40 recall points (Simonelli et al., 2019).
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool

from hyperframes_jax.clips.clip import Clip, require_distinct_names
from hyperframes_jax.clips.labels import is_detections_path, read_detections
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.evaluation.sightings import Detections, Region, Sightings, get_neighbour_classes

RECALL_POINT_COUNT = 40
RANGE_BAND_EDGES_M = (0, 25, 50, 100, 150, 200, np.inf)
DEFAULT_FALSE_ALARMS = 1.0
"""The false positives per scan at which recall is reported."""


class Difficulty(NamedTuple):
    """The limits on a label at one of KITTI's difficulty levels."""

    min_height_px: float
    max_occlusion: int
    max_truncation: float


DIFFICULTIES = {"easy": Difficulty(40, 0, 0.15), "moderate": Difficulty(25, 1, 0.3), "hard": Difficulty(25, 2, 0.5)}


class Recall(NamedTuple):
    """Recall at a budget of false positives. The field names are keys of `lidar evaluate --json`."""

    objects: int
    """The number of labels that count."""
    recall: float | None
    false_alarms: float
    """The false positives per scan."""
    above_score: float | None
    """Only detections with a higher score count; None if all do."""


def evaluate_detections(
    clips: Sequence[Clip],
    detections: Sequence[Detections],
    within: Region | None = None,
    false_alarms: float = DEFAULT_FALSE_ALARMS,
) -> dict[str, Any]:
    """Compute recall, mean IoU and average precision of each labelled class, pooled over `clips`.

    Args:
        clips: Clips with 3D labels.
        detections: For each clip, the boxes of each frame; None for a frame that is not scored.
        within: Returns whether each base-frame x and y is scored. By default, all are.
        false_alarms: The false positives per scan at which recall is reported.
    """
    if not false_alarms >= 0:
        raise InputError(f"false_alarms (per scan) must be 0 or more, not {false_alarms}")
    sightings = Sightings.gather(clips, detections, within)
    matches = Matches(sightings)
    names = sorted(set(sightings.true["name"][sightings.true["covered"]]))
    if not names:
        raise InputError("nothing to score: no labelled object lies within the scanned region and the range limit")
    class_metrics = {name: _compute_class_metrics(matches, name, false_alarms) for name in names}
    return {"scans": sightings.scans, "classes": class_metrics}


def saved_detections(clips: Sequence[Clip], folder: str | Path) -> list[Detections]:
    """Read each clip's detections from `folder/<clip name>/boxes.csv`, or from `folder/boxes.csv` for a single clip."""
    require_distinct_names(clips)
    if len(clips) == 1 and not is_detections_path(Path(folder, clips[0].name)):
        return [read_detections(folder, len(clips[0]))]
    return [read_detections(Path(folder, clip.name, "boxes.csv"), len(clip)) for clip in clips]


class Matches:
    """Matches each detection of `seen`, in order of score, to the nearest unmatched label of its class.

    Matching is by centre distance, because a small, distant object has almost no IoU. `any_class` ignores the classes.
    """

    def __init__(self, seen: Sightings, any_class: bool = False) -> None:
        self.sightings = seen
        labels, detections = seen.true, seen.found
        self._is_required = labels["covered"] & labels["visible"]
        pairs = seen.pairs[seen.pairs["near"]]
        name_pairs = zip(labels["name"][pairs["label"]], detections["name"][pairs["detection"]], strict=True)
        relations = [(label == detected, label in get_neighbour_classes(detected)) for label, detected in name_pairs]
        is_same_class, is_neighbour_class = np.array(relations, bool).reshape(-1, 2).T
        is_positive = (is_same_class | any_class) & self._is_required[pairs["label"]]

        scores = detections["score"][pairs["detection"]]
        order = np.lexsort((pairs["distance_m"], ~is_positive, pairs["detection"], -scores))
        order = order[(is_same_class | is_neighbour_class | any_class)[order]]
        order = order[_match_greedily(pairs[order])]
        self._true_positives = pairs[order[is_positive[order]]]
        self._is_false_positive = detections["covered"].copy()
        self._is_false_positive[pairs["detection"][order]] = False

    def recall(
        self,
        classes: Collection[str],
        range_m: tuple[float, float] = (0, np.inf),
        false_alarms: float = DEFAULT_FALSE_ALARMS,
    ) -> Recall:
        """Compute the recall of `classes` within `range_m`, at the lowest threshold with `false_alarms` per scan."""
        labels, detections = self.sightings.true, self.sightings.found
        scan_count = self.sightings.scans
        is_required = self._is_required & _select_boxes(labels, classes, range_m)
        is_false_positive = self._is_false_positive & _select_boxes(detections, classes, range_m)
        false_scores = np.sort(detections["score"][is_false_positive])[::-1]
        max_false_count = false_alarms * scan_count
        above_score = float(false_scores[int(max_false_count)]) if max_false_count < len(false_scores) else None
        threshold = -np.inf if above_score is None else above_score

        pairs = self._true_positives
        is_recalled = is_required[pairs["label"]] & (detections["score"][pairs["detection"]] > threshold)
        label_count = int(is_required.sum())
        return Recall(
            objects=label_count,
            recall=int(is_recalled.sum()) / label_count if label_count else None,
            false_alarms=int((false_scores > threshold).sum()) / scan_count,
            above_score=above_score,
        )

    def mean_iou(self, classes: Collection[str], range_m: tuple[float, float] = (0, np.inf)) -> dict[str, float | None]:
        """Compute the mean "bev" and "3d" IoU over the visible labels of `classes` within `range_m`; 0 for a miss."""
        is_required = self._is_required & _select_boxes(self.sightings.true, classes, range_m)
        pairs = self._true_positives[is_required[self._true_positives["label"]]]
        label_count = is_required.sum()
        return {
            overlap: float(pairs[overlap].sum() / label_count) if label_count else None for overlap in ("bev", "3d")
        }

    def classify_detections(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the class name and score of each true or false positive, and whether it is a true one."""
        detections = self.sightings.found
        is_true = np.zeros(len(detections), bool)
        is_true[self._true_positives["detection"]] = True
        is_scored = is_true | self._is_false_positive
        return detections["name"][is_scored], detections["score"][is_scored], is_true[is_scored]


def _select_boxes(table: np.ndarray, classes: Collection[str], range_m: tuple[float, float]) -> np.ndarray:
    """Return the mask of the rows of `table` that have one of `classes` and lie within `range_m`."""
    has_class = np.isin(table["name"], [name.casefold() for name in classes])
    return has_class & (table["range_m"] >= range_m[0]) & (table["range_m"] < range_m[1])


def _match_greedily(pairs: np.ndarray) -> Bool[np.ndarray, " pairs"]:
    """Select, in order, each pair whose label and detection are both still unmatched."""
    is_selected = np.zeros(len(pairs), bool)
    matched_labels = set()
    matched_detections = set()
    for index, (label, detection) in enumerate(zip(pairs["label"].tolist(), pairs["detection"].tolist(), strict=True)):
        if label not in matched_labels and detection not in matched_detections:
            is_selected[index] = True
            matched_labels.add(label)
            matched_detections.add(detection)
    return is_selected


def get_iou_thresholds(name: str) -> tuple[float, float]:
    """Return KITTI's IoU threshold for the class `name`, and the looser one that is commonly reported too."""
    return (0.7, 0.5) if name in ("car", "van", "truck", "bus", "tram") else (0.5, 0.25)


def select_required_labels(sightings: Sightings, name: str, level: str) -> Bool[np.ndarray, " labels"]:
    """Select the labels of class `name` that must be detected at `level`: one of `DIFFICULTIES`, or "visible"."""
    labels = sightings.true
    is_required = (labels["name"] == name) & labels["covered"]
    if level == "visible":
        return is_required & labels["visible"]
    difficulty = DIFFICULTIES[level]
    is_required &= labels["height_px"] > difficulty.min_height_px
    is_required &= labels["occlusion"] <= difficulty.max_occlusion
    return is_required & (labels["truncation"] <= difficulty.max_truncation)


def compute_average_precision(
    sightings: Sightings, name: str, level: str, overlap: str, min_iou: float
) -> float | None:
    """Compute the average precision, from 0 to 1, by the "bev" or "3d" `overlap`. None if no label is required."""
    is_required = select_required_labels(sightings, name, level)
    if not is_required.any():
        return None
    detections = sightings.found
    scores = detections["score"]
    min_height_px = 0 if level == "visible" else DIFFICULTIES[level].min_height_px
    is_ignored = ~detections["covered"] | (detections["height_px"] < min_height_px)
    is_scored = (detections["name"] == name) & ~is_ignored
    is_matchable = np.isin(sightings.true["name"], (name, *get_neighbour_classes(name)))
    pairs = sightings.pairs[sightings.pairs[overlap] > min_iou]
    pairs = pairs[is_matchable[pairs["label"]] & (is_scored | is_ignored)[pairs["detection"]]]

    def match_pairs(candidates: np.ndarray) -> tuple[np.ndarray, int]:
        """Return the scores of the true positives, and the number of scored detections that match any label."""
        matches = candidates[_match_greedily(candidates)]
        matches = matches[is_scored[matches["detection"]]]
        return scores[matches["detection"][is_required[matches["label"]]]], len(matches)

    # The thresholds come from matching each label to its highest score; the counts, from matching it by IoU.
    true_scores, _ = match_pairs(pairs[np.lexsort((-scores[pairs["detection"]], pairs["label"]))])
    pairs = pairs[np.lexsort((-pairs[overlap] * is_scored[pairs["detection"]], pairs["label"]))]
    precisions = np.zeros(RECALL_POINT_COUNT + 1)
    for index, threshold in enumerate(_select_recall_thresholds(true_scores, is_required.sum())):
        true_positives, matched_count = match_pairs(pairs[scores[pairs["detection"]] >= threshold])
        false_count = (scores[is_scored] >= threshold).sum() - matched_count
        precisions[index] = len(true_positives) / max(len(true_positives) + false_count, 1)
    return float(np.maximum.accumulate(precisions[::-1])[:-1].mean())


def _select_recall_thresholds(true_scores: np.ndarray, label_count: int) -> Iterator[float]:
    """Yield the score nearest to each recall point, using each at most once, and finally the lowest score."""
    recall = 0.0
    for rank, score in enumerate(np.sort(true_scores)[::-1].tolist(), 1):
        if rank == len(true_scores) or (rank + 1) / label_count - recall >= recall - rank / label_count:
            recall += 1 / RECALL_POINT_COUNT
            yield score


def _compute_class_metrics(matches: Matches, name: str, false_alarms: float) -> dict[str, Any]:
    sightings = matches.sightings
    bands_m = {f"{start}-{stop}".replace("-inf", "+"): (start, stop) for start, stop in pairwise(RANGE_BAND_EDGES_M)}
    band_recalls = {band: matches.recall([name], range_m, false_alarms) for band, range_m in bands_m.items()}
    levels = (*DIFFICULTIES, "visible") if sightings.in_images else ("visible",)
    return matches.recall([name], false_alarms=false_alarms)._asdict() | {
        "mean_iou": matches.mean_iou([name]),
        "by_range": {band: recall._asdict() for band, recall in band_recalls.items() if recall.objects},
        "ap": {level: _compute_level_metrics(sightings, name, level) for level in levels},
    }


def _compute_level_metrics(sightings: Sightings, name: str, level: str) -> dict[str, Any]:
    return {"objects": int(select_required_labels(sightings, name, level).sum())} | {
        f"{overlap}@{min_iou}": compute_average_precision(sightings, name, level, overlap, min_iou)
        for min_iou in get_iou_thresholds(name)
        for overlap in ("bev", "3d")
    }
