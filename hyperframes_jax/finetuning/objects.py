"""The user's labelled objects: find them in clips, select and split them within a budget, and lift their 2D boxes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

import numpy as np

from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.progress import log_info
from hyperframes_jax.evaluation.truth import FieldOfView
from hyperframes_jax.geometry.boxes import Box, Box2D
from hyperframes_jax.geometry.grid import Grid
from hyperframes_jax.runtime.lifter import Lifter, lift_frame

MAX_CLASSES = 32
OBJECTS_PER_VALIDATION_OBJECT = 5
MOSTLY_OCCLUDED = 2
"""The `occlusion` level of a box that is more than half hidden."""
MAX_LIFTED_FRAMES = 100
"""Of one object. The frames nearest to its anchor frame are lifted."""
_LABEL_FILE_NAMES = {"3d": "labels.csv", "2d": "boxes2d.csv", None: "labels.csv or boxes2d.csv"}


@dataclass(frozen=True, eq=False)
class LabelledObject:
    """One track of one clip."""

    clip: Clip
    track: int
    class_name: str
    boxes: Mapping[int, Box]
    """By frame index. Empty while the object has only a 2D box."""
    anchor_frame: int
    """A frame in which the object is clearly visible."""
    box_2d: Box2D | None = None
    """Its 2D box in that frame."""
    labelled_by: str | None = None
    """The model that predicted its 3D boxes, if one did."""


def find_objects(clips: Sequence[Clip], grid: Grid, box_type: str | None = None) -> list[LabelledObject]:
    """Return the labelled objects that are visible in a camera, from boxes of `box_type`: "3d", "2d" or either.

    Class names that differ only in case are merged under the first spelling.
    """
    objects = []
    for clip in clips:
        is_3d = box_type == "3d" or (box_type is None and clip.labels is not None)
        if (clip.labels if is_3d else clip.boxes_2d) is None:
            raise InputError(
                f"{clip.path}: has no {_LABEL_FILE_NAMES[box_type]}; add labels with `hyperframes import labels`"
            )
        objects += _find_3d_objects(clip, grid) if is_3d else _find_2d_objects(clip)
    spellings = {labelled.class_name.casefold(): labelled.class_name for labelled in reversed(objects)}
    if len(spellings) > MAX_CLASSES:
        raise InputError(
            f"the labels have {len(spellings)} class names, over the limit of {MAX_CLASSES}; "
            "a class names a type of object, and the track identifies each object"
        )
    return [replace(labelled, class_name=spellings[labelled.class_name.casefold()]) for labelled in objects]


def _find_3d_objects(clip: Clip, grid: Grid) -> Iterator[LabelledObject]:
    """Yield each track that is ever visible on `grid`. Its anchor is the median frame in which it is."""
    boxes_by_track = defaultdict(dict)
    for frame, boxes in enumerate(clip.labels or ()):
        for box in boxes:
            boxes_by_track[box.track][frame] = box
    field_of_view = FieldOfView(clip.cameras, scale=0)
    for track, boxes in boxes_by_track.items():
        positions_m = np.array([box.centre_m[:2] for box in boxes.values()])
        is_unoccluded = [box.occlusion != MOSTLY_OCCLUDED for box in boxes.values()]
        _, is_on_grid = grid.cells_of(positions_m)
        visible_frames = np.array(list(boxes))[field_of_view.contains(positions_m) & is_on_grid & is_unoccluded]
        if len(visible_frames):
            anchor_frame = int(visible_frames[len(visible_frames) // 2])
            class_name = boxes[anchor_frame].class_name
            yield LabelledObject(clip, track, class_name, boxes, anchor_frame, labelled_by=clip.labelled_by)


def _find_2d_objects(clip: Clip) -> Iterator[LabelledObject]:
    """Yield each track with its best 2D box: the least occluded, then untruncated, then largest."""
    candidates_by_track = defaultdict(list)
    for frame, boxes in enumerate(clip.boxes_2d or ()):
        for box in boxes or ():
            if not 0 <= box.camera < len(clip.cameras):
                raise InputError(f"{clip.path}: a 2D box of frame {frame} is in camera {box.camera}, which it lacks")
            camera = clip.cameras[box.camera]
            corners = np.reshape(box.corners, (2, 2))
            clipped_corners = corners.clip(1, (camera.width - 2, camera.height - 2))
            area = np.diff(clipped_corners, axis=0).prod()
            if area:
                quality = (-box.occlusion, (clipped_corners == corners).all(), area)
                candidates_by_track[box.track].append((quality, frame, box))
    for track, candidates in candidates_by_track.items():
        _, frame, box = max(candidates, key=lambda candidate: candidate[0])
        yield LabelledObject(clip, track, box.class_name, {}, frame, box)


def select_objects(objects: Sequence[LabelledObject], count: int | None, seed: int) -> list[LabelledObject]:
    """Draw `count` objects at random, round-robin over the classes, so that a small budget still covers them all."""
    objects_by_class = defaultdict(list)
    for index in np.random.default_rng(seed).permutation(len(objects)):
        objects_by_class[objects[index].class_name].append(objects[index])
    rounds = zip_longest(*objects_by_class.values())
    return [labelled for round_objects in rounds for labelled in round_objects if labelled][:count]


def split_objects(objects: Sequence[LabelledObject]) -> tuple[list[LabelledObject], list[LabelledObject]]:
    """Return the training objects, and about a fifth for validation. Each class's first object is for training."""
    first_of_class = {labelled.class_name: labelled for labelled in reversed(objects)}
    candidates = [labelled for labelled in objects if labelled is not first_of_class[labelled.class_name]]
    validation_count = max(round(len(objects) / OBJECTS_PER_VALIDATION_OBJECT), 1)
    validation_objects = candidates[:validation_count]
    return [labelled for labelled in objects if labelled not in validation_objects], validation_objects


def lift_objects(objects: Sequence[LabelledObject], model: str = "sim") -> list[LabelledObject]:
    """Replace 2D boxes by the 3D boxes of the frustum `model`, wherever a scan has returns behind them.

    An object with no such returns keeps its 2D box, and is located later with the camera teacher.
    """
    liftable_objects = [labelled for labelled in objects if labelled.box_2d and len(labelled.clip.scanned)]
    requests_by_frame = defaultdict(list)
    for labelled in liftable_objects:
        for frame, box_2d in _select_scanned_boxes(labelled):
            requests_by_frame[labelled.clip, frame].append((labelled, replace(box_2d, class_name=labelled.class_name)))
    if not requests_by_frame:
        return list(objects)

    lifter = Lifter.load(model)
    boxes_by_object = defaultdict(dict)
    for (clip, frame), requests in requests_by_frame.items():
        lifted_boxes = lift_frame(lifter, clip, frame, [box_2d for _, box_2d in requests])[0]
        for (labelled, _), box in zip(requests, lifted_boxes, strict=True):
            if box:
                boxes_by_object[labelled][frame] = box
    lifted_count = len(boxes_by_object)
    log_info(f"Lifted the 2D boxes of {lifted_count} objects with the scans, so their 3D boxes are model-labelled")
    if unlifted_count := len(liftable_objects) - lifted_count:
        log_info(f"{unlifted_count} have no returns behind their 2D boxes, so the camera teacher locates them")
    return [
        _attach_boxes(labelled, boxes_by_object[labelled], model) if labelled in boxes_by_object else labelled
        for labelled in objects
    ]


def _select_scanned_boxes(labelled: LabelledObject) -> list[tuple[int, Box2D]]:
    """Return the object's 2D boxes in frames that have a scan, nearest to its anchor frame first."""
    boxes_by_frame = {
        frame: box
        for frame, boxes in enumerate(labelled.clip.boxes_2d or ())
        for box in boxes or ()
        if box.track == labelled.track
    }
    if labelled.box_2d:
        boxes_by_frame[labelled.anchor_frame] = labelled.box_2d
    scanned_frames = boxes_by_frame.keys() & labelled.clip.scanned.tolist()
    nearest_frames = sorted(scanned_frames, key=lambda frame: (abs(frame - labelled.anchor_frame), frame))
    return [(frame, boxes_by_frame[frame]) for frame in nearest_frames[:MAX_LIFTED_FRAMES]]


def _attach_boxes(labelled: LabelledObject, boxes: Mapping[int, Box], model: str) -> LabelledObject:
    """Return the object with the 3D `boxes` that `model` predicted, in place of its 2D box."""
    anchor_frame = min(boxes, key=lambda frame: abs(frame - labelled.anchor_frame))
    return replace(
        labelled, boxes=dict(sorted(boxes.items())), anchor_frame=anchor_frame, box_2d=None, labelled_by=model
    )
