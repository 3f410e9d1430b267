"""Lift 2D boxes to 3D boxes with a trained frustum network, for one scan or for a clip.

As in Frustum PointNets (Qi et al., 2018), each 3D box is estimated from the LiDAR returns in the frustum of a 2D box.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import cv2
import jax
import numpy as np
from jaxtyping import Float, Int8
from scipy.ndimage import maximum_filter

from hyperframes_jax.clips.annotation import read_clip_boxes
from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.clips.frame_names import FrameMatchConfig
from hyperframes_jax.clips.labels import write_detections
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.progress import log_info, track_progress
from hyperframes_jax.core.storage import stage_new_directory
from hyperframes_jax.geometry.boxes import Box, Box2D, compute_bev_iou, to_box_array
from hyperframes_jax.geometry.camera import Camera, Image, project_boxes
from hyperframes_jax.lidar.frustum_grids import FrustumGrids, Frustums, build_frustum_grids, compute_projection
from hyperframes_jax.models.compilation import COMPILER_OPTIONS, disable_x64
from hyperframes_jax.models.encoder import Encoder, quantise_features
from hyperframes_jax.models.frustums.network import SAMPLES_PER_PATCH
from hyperframes_jax.models.loading import FrustumNetworkConfig, load_model
from hyperframes_jax.models.weights import Weights, merge_network
from hyperframes_jax.viz.boxes import draw_image, draw_scan
from hyperframes_jax.viz.recording import open_clip_video

BATCH_SIZE = 4
"""The network receives a fixed number of frustums at a time, so that it compiles once."""
MAX_BOX_COUNT = 1000
MIN_PROJECTED_SIZE_PX = 2.0
MIN_DETECTION_SIZE_PX = 1
MIN_DETECTION_SCORE = 0.3
NMS_IOU_THRESHOLD = 0.45
"""For the non-maximum suppression of the 2D head's boxes."""
DUPLICATE_BEV_IOU = 0.1
"""Two of the 2D head's boxes show one object if the IoU of their lifted footprints exceeds this."""

FrameBoxes2D = Sequence[Sequence[Box2D] | None]
"""The 2D boxes of each frame of a clip; None for a frame that is not annotated."""


@dataclass(frozen=True, eq=False)
class FrustumSample:
    """One camera's view of a labelled scan, for training and evaluation."""

    camera: Camera
    scan: Float[np.ndarray, "points 4"]
    """In the base frame."""
    boxes: Sequence[Box]
    image: Image | None = None
    """The image of `camera`."""


def read_frustum_samples(clip: Clip, images: bool = True) -> Iterator[FrustumSample]:
    """Yield a sample for each camera and each labelled scan of `clip`. Without `images`, no image is read."""
    labels = clip.require(poses=False, scans=True, labels=True).labels or []
    for frame_index in clip.scanned[clip.labelled[clip.scanned]].tolist():
        scan = clip.scan(frame_index)
        if scan is None:
            continue
        for camera_index, camera in enumerate(clip.cameras):
            image = camera.undistort_upright(clip.image(frame_index, camera_index)) if images else None
            yield FrustumSample(camera.to_upright(), scan, labels[frame_index], image)


def encode_image(image: Image, camera: Camera, encoder: Encoder) -> Int8[np.ndarray, "rows columns features"]:
    """Rectify a raw `image` of `camera`, and return its quantised features."""
    (input_camera,) = encoder.compute_input_cameras([camera])
    rectified_image = camera.rectify_upright(image, input_camera.width, input_camera.height)
    return np.asarray(quantise_features(encoder(rectified_image[None])))[0]


def project_visible_boxes(boxes: Sequence[Box], camera: Camera) -> list[tuple[Box, Box2D]]:
    """Return the `boxes` in view, each with the 2D bounding box of its corners, clipped to the undistorted image."""
    corners = project_boxes(camera.to_pinhole(), to_box_array(boxes))[0]
    is_visible = (corners[:, 2:] - corners[:, :2]).min(1) >= MIN_PROJECTED_SIZE_PX
    box_pairs = []
    for index in np.flatnonzero(is_visible).tolist():
        box = boxes[index]
        box_pairs.append((box, Box2D(box.track, box.class_name, tuple(corners[index].tolist()), box.occlusion)))
    return box_pairs


@cache
def _compile_box_network(config: FrustumNetworkConfig) -> Callable[[Weights, Frustums], Any]:
    def predict_boxes(weights: Weights, frustums: Frustums) -> Any:
        return merge_network(config, weights).predict_boxes(frustums)

    return jax.jit(predict_boxes, compiler_options=COMPILER_OPTIONS)


@cache
def _compile_2d_head(config: FrustumNetworkConfig) -> Callable[[Weights, Any], Any]:
    def predict_boxes_2d(weights: Weights, features: Any) -> Any:
        return merge_network(config, weights).finder(features)

    return jax.jit(predict_boxes_2d, compiler_options=COMPILER_OPTIONS)


class Lifter:
    """A trained frustum network, which lifts 2D boxes to 3D, and can also detect 2D boxes."""

    def __init__(self, settings: FrustumNetworkConfig, weights: Weights) -> None:
        self.settings = settings
        self._weights = jax.device_put(weights)

    @classmethod
    def load(cls, model: str | Path = "sim") -> "Lifter":
        """Load a run directory, a checkpoint directory, a Hugging Face Hub id, or `sim` for the packaged weights."""
        return cls(*load_model(model, FrustumNetworkConfig))

    def lift(self, scan: Float[np.ndarray, "points 4"], camera: Camera, drawn: Sequence[Box2D]) -> list[Box | None]:
        """Return a 3D box for each 2D box, or None where its frustum has no returns.

        Args:
            scan: x, y and z in the base frame, and intensity from 0 to 1, as `Clip.scan` returns them.
            camera: The 2D boxes are in the pixels of its undistorted image.
            drawn: The 2D boxes. Each keeps its track, occlusion and class name; an empty name is predicted.
        """
        return self.lift_grids(self.grid(scan, camera, drawn), camera, drawn)

    @staticmethod
    def grid(scan: Float[np.ndarray, "points 4"], camera: Camera, drawn: Sequence[Box2D]) -> FrustumGrids:
        """Bin the returns in the frustum of each 2D box into a grid. The arguments are those of `lift`."""
        if np.ndim(scan) != 2 or np.shape(scan)[1] != 4:
            raise InputError(f"a scan is rows of x, y, z and intensity, not an array of shape {np.shape(scan)}")
        if len(drawn) > MAX_BOX_COUNT:
            raise InputError(f"an image has {len(drawn):,} boxes, over the limit of {MAX_BOX_COUNT:,}")
        corners = _stack_corners(drawn)
        if not (np.isfinite(corners).all() and (corners[:, :2] < corners[:, 2:]).all()):
            raise InputError("a 2D box is a finite left, top, right and bottom, with an area")
        return build_frustum_grids(scan, camera.to_upright(), camera.rotate_boxes(corners, camera.quarter_turns))

    @disable_x64
    def lift_grids(self, grids: FrustumGrids, camera: Camera, drawn: Sequence[Box2D]) -> list[Box | None]:
        """Return the result of `lift`, from the `grids` that `grid` returned for `camera` and `drawn`."""
        cells, cell_indices = grids.subsample_cells(self.settings.frustums.cells)
        corners = camera.rotate_boxes(_stack_corners(drawn), camera.quarter_turns)
        upright = camera.to_upright()
        projections = np.tile(compute_projection(upright), (BATCH_SIZE, 1, 1))
        image_sizes = np.full((BATCH_SIZE, 2), (upright.width, upright.height), np.float32)
        camera_offset = np.r_[upright.base_from_camera[:3, 3], 0, 0, 0, 0]

        non_empty_indices = np.flatnonzero(np.diff(grids.starts))
        batch_count = math.ceil(len(non_empty_indices) / BATCH_SIZE)
        boxes: list[Box | None] = [None] * len(drawn)
        for batch in np.resize(non_empty_indices, (batch_count, BATCH_SIZE)).tolist():  # Repeats fill the last batch.
            frustums = Frustums(cells[batch], cell_indices[batch], corners[batch], projections, image_sizes)
            predictions = jax.device_get(_compile_box_network(self.settings)(self._weights, frustums))
            for slot, index in enumerate(batch):
                box_2d = drawn[index]
                x, y, z, length, width, height, yaw = (predictions.box[slot] + camera_offset).tolist()
                name = box_2d.class_name or self.settings.kinds[predictions.classes[slot].argmax()].name
                score = float(predictions.score[slot])
                boxes[index] = Box(box_2d.track, name, (x, y, z), (length, width, height), yaw, box_2d.occlusion, score)
        return boxes

    @disable_x64
    def find(self, image: Image, camera: Camera) -> tuple[list[Box2D], list[float]]:
        """Detect objects in a raw `image` with the 2D head. Return boxes without a track or class, and their scores."""
        features = encode_image(image, camera, self._encoder)[None]
        outputs = _compile_2d_head(self.settings)(self._weights, features)
        logits, normalized_corners = (np.asarray(batch[0], float) for batch in outputs)
        upright = camera.to_upright()
        corners = normalized_corners.clip(0, 1) * np.tile([upright.width, upright.height], 2) - 0.5
        corners = upright.rotate_boxes(corners, -camera.quarter_turns)
        sizes_px = corners[:, 2:] - corners[:, :2]

        row_count = SAMPLES_PER_PATCH * features.shape[1]
        is_peak = maximum_filter(logits.reshape(row_count, -1), size=3).ravel() == logits
        scores = 1 / (1 + np.exp(-logits))
        scores *= is_peak & (sizes_px.min(1) > MIN_DETECTION_SIZE_PX)
        rectangles = np.c_[corners[:, :2], sizes_px].tolist()
        indices = list(cv2.dnn.NMSBoxes(rectangles, scores.tolist(), MIN_DETECTION_SCORE, NMS_IOU_THRESHOLD))
        indices = indices[:MAX_BOX_COUNT]
        return [Box2D(-1, "", tuple(corners[index].tolist())) for index in indices], scores[indices].tolist()

    @cached_property
    def _encoder(self) -> Encoder:
        return self.settings.load_encoder()


def _stack_corners(boxes_2d: Sequence[Box2D]) -> Float[np.ndarray, "boxes 4"]:
    return np.array([box.corners for box in boxes_2d], np.float32).reshape(-1, 4)


def lift_clip(
    clip: Clip | str | Path,
    out: str | Path,
    model: str | Path = "sim",
    boxes: str | Path | None = None,
    *,
    find: bool = False,
    video: bool = True,
    min_score: float | None = None,
) -> list[list[Box] | None]:
    """Lift the 2D boxes of a clip, and return each frame's 3D boxes, or None for a frame that was skipped.

    Args:
        clip: A clip with scans, or its directory.
        out: A new directory for `boxes.csv` and `video.mp4`.
        model: A run directory, a checkpoint directory, a Hugging Face Hub id, or `sim`.
        boxes: A file of 2D boxes. By default the clip's own are used, or the 2D head's if it has none.
        find: Use the 2D head's boxes even if the clip has its own.
        video: Whether to draw the video.
        min_score: The threshold on the lifted score of the 2D head's boxes; by default the model's own.
    """
    clip = (clip if isinstance(clip, Clip) else Clip.open(clip)).require(poses=False, scans=True)
    if find and boxes is not None:
        raise InputError("pass --boxes or --find, not both")
    detections: list[list[Box] | None] = [None] * len(clip)
    empty_fractions: list[float] = []
    with stage_new_directory(out) as output_directory:
        annotations = None if find else _read_annotations(clip, boxes)
        frame_indices = _select_frames(clip, annotations)
        lifter = Lifter.load(model)
        # The config validates `min_score`.
        config = lifter.settings if min_score is None else replace(lifter.settings, min_score=min_score)
        with (
            open_clip_video(clip, output_directory) as video_writer,
            track_progress(f"Lifting in {clip.name}", len(frame_indices)) as update_progress,
        ):
            for completed_count, index in enumerate(frame_indices, 1):
                if annotations:
                    boxes_2d = annotations[index] or []
                    head_scores = None
                else:
                    boxes_2d, head_scores = detect_boxes_2d(lifter, clip, index)
                lifted_boxes, frame_empty_fractions = lift_frame(lifter, clip, index, boxes_2d)
                empty_fractions += frame_empty_fractions
                frame_boxes = suppress_duplicates(lifted_boxes, head_scores, config.min_score)
                detections[index] = frame_boxes
                if video:
                    video_writer.write(_draw_frame(clip, index, boxes_2d, frame_boxes))
                update_progress(completed_count, f"{len(frame_boxes)} boxes")
        if empty_fractions:
            log_info(
                f"{np.mean(empty_fractions):.2%} of the grids' cells were empty, "
                f"and {empty_fractions.count(1)} of {len(empty_fractions)} frustums"
            )
        write_detections(output_directory, detections, str(model))
    return detections


def lift_frame(
    lifter: Lifter, clip: Clip, frame_index: int, boxes_2d: Sequence[Box2D]
) -> tuple[list[Box | None], list[float]]:
    """Lift `boxes_2d` of any camera. Also return each grid's fraction of empty cells, grouped by camera."""
    scan = clip.scan(frame_index)
    assert scan is not None
    boxes: list[Box | None] = [None] * len(boxes_2d)
    empty_fractions = []
    for camera_index in {box.camera for box in boxes_2d}:
        if not 0 <= camera_index < len(clip.cameras):
            raise InputError(f"{clip.path}: a 2D box is in camera {camera_index}, which it lacks")
        camera = clip.cameras[camera_index]
        box_indices = [index for index, box in enumerate(boxes_2d) if box.camera == camera_index]
        camera_boxes = [boxes_2d[index] for index in box_indices]
        grids = lifter.grid(scan, camera, camera_boxes)
        empty_fractions += grids.empty_fractions.tolist()
        for index, box in zip(box_indices, lifter.lift_grids(grids, camera, camera_boxes), strict=True):
            boxes[index] = box
    return boxes, empty_fractions


def detect_boxes_2d(lifter: Lifter, clip: Clip, frame_index: int) -> tuple[list[Box2D], list[float]]:
    """Return the 2D head's boxes in all cameras of a frame, and their scores."""
    boxes_2d: list[Box2D] = []
    scores: list[float] = []
    for camera_index, camera in enumerate(clip.cameras):
        camera_boxes, camera_scores = lifter.find(clip.image(frame_index, camera_index), camera)
        boxes_2d += [replace(box, camera=camera_index) for box in camera_boxes]
        scores += camera_scores
    return boxes_2d, scores


def suppress_duplicates(
    lifted_boxes: Sequence[Box | None], head_scores: Sequence[float] | None, min_score: float
) -> list[Box]:
    """Return the box with the highest score for each object, in the original order.

    Annotated boxes are duplicates if they have the same track, as in two cameras. Boxes with `head_scores` from the 2D
    head are duplicates if they overlap; their scores are multiplied by `head_scores`, and must reach `min_score`.
    """
    boxes = [
        replace(box, score=box.score * (head_scores[index] if head_scores else 1))
        for index, box in enumerate(lifted_boxes)
        if box
    ]
    if head_scores:
        box_array = to_box_array(boxes)
        is_duplicate = compute_bev_iou(box_array, box_array) > DUPLICATE_BEV_IOU
    else:
        track_ids = np.array([box.track for box in boxes])
        is_duplicate = np.equal.outer(track_ids, track_ids) & (track_ids >= 0)
    selected_indices = []
    for index in np.argsort([-box.score for box in boxes]):
        is_confident = not head_scores or boxes[index].score >= min_score
        if is_confident and not is_duplicate[index, selected_indices].any():
            selected_indices.append(index)
    return [boxes[index] for index in sorted(selected_indices)]


def _read_annotations(clip: Clip, path: str | Path | None) -> FrameBoxes2D | None:
    return clip.boxes_2d if path is None else read_clip_boxes(clip, Path(path), FrameMatchConfig())


def _select_frames(clip: Clip, annotations: FrameBoxes2D | None) -> list[int]:
    """Return the indices of the frames that have a scan and, if there are `annotations`, are annotated."""
    if annotations is None:
        log_info("No 2D boxes are provided, so the 2D head detects them")
        return clip.scanned.tolist()
    frame_indices = [index for index in clip.scanned.tolist() if annotations[index] is not None]
    if not frame_indices:
        raise InputError(f"{clip.path}: none of the frames with 2D boxes has a scan")
    skipped_count = sum(map(bool, annotations)) - sum(bool(annotations[index]) for index in frame_indices)
    if skipped_count:
        log_info(f"{skipped_count} frames have 2D boxes but no scan, and are skipped")
    return frame_indices


def _draw_frame(clip: Clip, frame_index: int, boxes_2d: Sequence[Box2D], boxes: Sequence[Box]) -> Image:
    """Draw the first camera's image above a top view of the scan, with the frustums of all cameras."""
    labels = clip.labels[frame_index] if clip.labels else ()
    scan = clip.scan(frame_index)
    assert scan is not None
    first_camera_boxes = [box for box in boxes_2d if box.camera == 0]
    image = draw_image(clip.image(frame_index), clip.cameras[0], boxes, labels, first_camera_boxes)
    frustums = [(clip.cameras[box.camera].to_pinhole(), box) for box in boxes_2d]
    return np.vstack([image, draw_scan(scan, boxes, labels, width=image.shape[1], frustums=frustums)])
