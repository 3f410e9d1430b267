"""The labelled and the detected boxes of many scans, as tables with the attributes that detection metrics need."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.evaluation.truth import MIN_IGNORED_OCCLUSION, FieldOfView
from hyperframes_jax.geometry.boxes import Box, compute_bev_iou, compute_centre_distances, compute_iou_3d, to_box_array
from hyperframes_jax.geometry.camera import Camera, project_boxes

Detections = Sequence[Sequence[Box] | None]
"""The boxes of each frame of a clip; None for a frame that is not to be scored."""
Region = Callable[[Float[np.ndarray, "n 2"]], Bool[np.ndarray, " n"]]
"""Returns whether each base-frame position is scored."""

MAX_BOXES_PER_SCAN = 5000
MIN_MATCH_RADIUS_M = 1.0
"""A detection is near a label if their centres are within half the label's length, or within this."""

_BOX_DTYPE = np.dtype(
    [
        ("name", object),
        ("score", float),
        ("range_m", float),
        ("covered", bool),  # inside the scored region and the cameras' field of view
        ("visible", bool),
        ("occlusion", int),
        ("truncation", float),
        ("height_px", float),
    ]
)
_PAIR_DTYPE = np.dtype(
    [("label", int), ("detection", int), ("bev", float), ("3d", float), ("distance_m", float), ("near", bool)]
)
_NEIGHBOUR_CLASSES = {"car": ("van",), "pedestrian": ("person_sitting", "person (sitting)", "person")}


def get_neighbour_classes(name: str) -> tuple[str, ...]:
    """Return the classes on which a detection of class `name` is neither a true nor a false positive, as in KITTI."""
    return _NEIGHBOUR_CLASSES.get(name, ())


@dataclass(frozen=True, eq=False)
class Sightings:
    """The labels and detections of all scored scans, as structured arrays."""

    true: np.ndarray
    """The labelled boxes."""
    found: np.ndarray
    """The detected boxes."""
    pairs: np.ndarray
    """Each label and detection of one scan that overlap or are near, in the order of the labels."""
    scans: int
    """The number of scored scans."""
    in_images: bool
    """Whether every clip has a camera, which KITTI's difficulty levels need."""

    @classmethod
    def gather(
        cls, clips: Sequence[Clip], detections: Sequence[Detections], within: Region | None = None
    ) -> "Sightings":
        """Collect the frames with labels and `detections`. A clip with cameras is scored in their view only."""
        label_tables, detection_tables, pair_tables = [], [], []
        label_count = detection_count = 0
        for clip, clip_detections in zip(clips, detections, strict=True):
            clip.require(camera=False, poses=False, labels=True)
            for label_table, detection_table, pair_table in _tabulate_scans(clip, clip_detections, within):
                pair_table["label"] += label_count
                pair_table["detection"] += detection_count
                label_count += len(label_table)
                detection_count += len(detection_table)
                label_tables.append(label_table)
                detection_tables.append(detection_table)
                pair_tables.append(pair_table)
        if not label_tables:
            raise InputError("no frame is both labelled and among those that the model processed")
        return cls(
            true=np.concatenate(label_tables),
            found=np.concatenate(detection_tables),
            pairs=np.concatenate(pair_tables),
            scans=len(label_tables),
            in_images=all(clip.cameras for clip in clips),
        )


def _tabulate_scans(clip: Clip, detections: Detections, region: Region | None) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield the label, detection and pair tables of each scored frame."""
    view = FieldOfView(clip.cameras, scale=0)  # no minimum range
    for frame, (labels, boxes) in enumerate(zip(clip.labels or (), detections, strict=True)):
        if boxes is None or not clip.labelled[frame]:
            continue
        if max(len(labels), len(boxes)) > MAX_BOXES_PER_SCAN:
            raise InputError(f"{clip.path}, frame {frame}: has more than the limit of {MAX_BOXES_PER_SCAN:,} boxes")
        label_table = _tabulate_boxes(labels, clip.cameras, view, region)
        boxes_2d = clip.boxes_2d[frame] if clip.boxes_2d else None
        labelled_heights_px = {(box.track, box.class_name): box.corners[3] - box.corners[1] for box in boxes_2d or ()}
        label_table["height_px"] = [
            labelled_heights_px.get((box.track, box.class_name), projected_height_px)
            for box, projected_height_px in zip(labels, label_table["height_px"], strict=True)
        ]
        yield label_table, _tabulate_boxes(boxes, clip.cameras, view, region), _tabulate_pairs(labels, boxes)


def _tabulate_boxes(
    boxes: Sequence[Box], cameras: Sequence[Camera], view: FieldOfView, region: Region | None
) -> np.ndarray:
    box_array = to_box_array(boxes)
    table: Any = np.zeros(len(boxes), _BOX_DTYPE)
    table["name"] = [box.class_name.casefold() for box in boxes]
    table["score"] = [box.score for box in boxes]
    table["range_m"] = np.hypot(*box_array.T[:2])
    table["occlusion"] = [box.occlusion for box in boxes]
    table["covered"] = region(box_array[:, :2]) if region else True
    table["visible"] = table["occlusion"] < MIN_IGNORED_OCCLUSION
    if cameras:
        projections = [project_boxes(camera, box_array) for camera in cameras]
        corners, truncations = map(np.array, zip(*projections, strict=True))
        table["truncation"] = truncations.min(0)
        table["height_px"] = (corners[..., 3] - corners[..., 1])[truncations.argmin(0), np.arange(len(boxes))]
        table["covered"] &= view.contains(box_array[:, :2])
        table["visible"] = (table["occlusion"] != MIN_IGNORED_OCCLUSION) & (table["truncation"] < 1)
    return table


def _tabulate_pairs(labels: Sequence[Box], detections: Sequence[Box]) -> np.ndarray:
    label_array, detection_array = to_box_array(labels), to_box_array(detections)
    pairs: Any = np.zeros((len(labels), len(detections)), _PAIR_DTYPE)
    pairs["label"], pairs["detection"] = np.indices(pairs.shape)
    pairs["bev"] = compute_bev_iou(label_array, detection_array)
    pairs["3d"] = compute_iou_3d(label_array, detection_array)
    pairs["distance_m"] = compute_centre_distances(label_array, detection_array)
    pairs["near"] = pairs["distance_m"] <= np.maximum(label_array[:, 3:4] / 2, MIN_MATCH_RADIUS_M)
    return pairs[pairs["near"] | (pairs["bev"] > 0)]
