"""Add labels to a clip after its import.

A label file may refer to the frames of the source recording or to the clip's own files. Both namings are tried.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import numpy as np

from hyperframes_jax.clips.box_files import read_box_file
from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.clips.frame_names import FrameMatchConfig, FrameMismatchError, describe_skipped_boxes
from hyperframes_jax.clips.label_files import detect_label_format, is_in_lidar_frame, read_label_file
from hyperframes_jax.clips.labels import (
    BOXES_2D_FILE_NAME,
    DetectionProvenance,
    get_detections_table,
    is_detections_path,
    read_boxes_2d,
    read_detections,
    write_boxes_2d,
    write_labels,
)
from hyperframes_jax.clips.manifest import OBJECT_FRAME_SPACING_NS, ClipSource, SourceFrames
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.progress import log_info
from hyperframes_jax.core.storage import require_new_directory
from hyperframes_jax.geometry.boxes import Box, Box2D
from hyperframes_jax.geometry.camera import Camera

DrawnOn = Literal["source", "clip"]
MAX_STEP_RATIO = 1.5
"""A step this many times the shortest one shows that a frame was dropped."""
MAX_SCAN_PERIOD_NS = 150_000_000
"""A LiDAR scans at 10 Hz or more, so a longer step shows that `--fps` dropped scans."""


@dataclass(frozen=True)
class _FrameNaming:
    """One way in which a label file may identify the frames of a clip."""

    names: Sequence[str]
    indices: Sequence[int | None]
    """For each frame of the clip, its index in `names`."""
    cameras: Sequence[Camera]
    """The first is the camera of the images that have these names."""
    options: FrameMatchConfig


@dataclass(frozen=True)
class _MatchedBoxes[T]:
    """The boxes of each frame of a clip under one `_FrameNaming`, and the notes on those that were skipped."""

    frame_boxes: list[list[T] | None]
    notes: list[str]

    @property
    def unlabelled_count(self) -> int:
        return self.frame_boxes.count(None)


def add_labels(
    clip: Clip,
    labels: str | Path | None = None,
    boxes: str | Path | None = None,
    min_score: float | None = None,
    first_frame: int | None = None,
    drawn_on: DrawnOn | None = None,
    skip_unmatched: bool = False,
) -> Clip:
    """Add 3D `labels` and 2D `boxes` of the first camera, and return the reopened clip. Existing ones are not replaced.

    Args:
        clip: The clip to change.
        labels: A file or directory of 3D boxes.
        boxes: A file or directory of 2D boxes.
        min_score: 3D boxes with a lower score are omitted.
        first_frame: The number that the files give to the first frame, if they identify frames by number.
        drawn_on: Whether the labels were made on the source recording or on the clip's own files. By default their
            names decide; a CSV numbers the clip's frames, and other formats the source's.
        skip_unmatched: Skip labels that match no frame. By default they are an error.
    """
    if labels is None and boxes is None:
        raise InputError("pass --labels, --boxes or both")
    if drawn_on not in (None, "source", "clip"):
        raise InputError(f"--drawn-on is source or clip, not {drawn_on!r}")
    if min_score is not None and not math.isfinite(min_score):
        raise InputError(f"--min-score must be a finite number, not {min_score}")
    for input_path, file_name in ((labels, "labels.csv"), (boxes, BOXES_2D_FILE_NAME)):
        if input_path is not None and (clip.path / file_name).exists():
            raise InputError(f"{clip.path / file_name}: already exists; delete it to replace it")
    clip.require(camera=boxes is not None, poses=False)
    options = FrameMatchConfig(first_frame, skip_unmatched)
    boxes_3d = None if labels is None else _read_clip_labels(clip, Path(labels), options, drawn_on)
    boxes_2d = None if boxes is None else read_clip_boxes(clip, Path(boxes), options, drawn_on)
    with TemporaryDirectory(".partial", ".", clip.path) as directory_name:
        staging_directory = Path(directory_name)
        if labels is not None and boxes_3d is not None:
            write_labels(staging_directory / "labels.csv", _filter_by_score(boxes_3d, min_score))
            _stage_provenance(clip, Path(labels), staging_directory)
        if boxes_2d is not None:
            write_boxes_2d(staging_directory / BOXES_2D_FILE_NAME, boxes_2d)
        for path in staging_directory.iterdir():
            path.rename(clip.path / path.name)
    return Clip.open(clip.path)


def _filter_by_score(frame_boxes: list[list[Box] | None], min_score: float | None) -> list[list[Box] | None]:
    if min_score is None:
        return frame_boxes
    return [None if boxes is None else [box for box in boxes if box.score >= min_score] for boxes in frame_boxes]


def _stage_provenance(clip: Clip, labels_path: Path, staging_directory: Path) -> None:
    """Remove the provenance of deleted labels from `clip`, and stage that of `labels_path` if a model produced it."""
    if DetectionProvenance.read(clip.path / "labels.csv"):
        (clip.path / "labels.json").unlink()
    if not is_detections_path(labels_path):
        return
    if provenance := DetectionProvenance.read(get_detections_table(labels_path)):
        require_new_directory(clip.path / "labels.json")
        DetectionProvenance(provenance.model).write(staging_directory / "labels.csv")


def read_clip_boxes(
    clip: Clip, path: Path, options: FrameMatchConfig, drawn_on: DrawnOn | None = None
) -> list[list[Box2D] | None]:
    """Read the 2D boxes of each frame of `clip` in undistorted pixels; None for a frame that is not labelled."""
    if not path.exists():
        raise InputError(f"{path}: no such file of 2D boxes")
    if path.suffix.lower() == ".csv" and drawn_on != "source":
        if options.first_frame is None:
            return read_boxes_2d(path, len(clip))
        clip = replace(clip, cameras=tuple(camera.to_pinhole() for camera in clip.cameras))
        drawn_on = "clip"

    def read_boxes(naming: _FrameNaming) -> list[list[Box2D] | None]:
        return read_box_file(path, naming.names, naming.cameras[0], naming.options)

    source = ClipSource.read(clip.path) or _infer_source(clip, options, needs_raw_camera=True)
    if source:
        source = replace(source, sequences=tuple(frames for frames in source.sequences if not frames.are_scans))
    return _match_frames(clip, path, source, read_boxes, options, drawn_on)


def _read_clip_labels(
    clip: Clip, path: Path, options: FrameMatchConfig, drawn_on: DrawnOn | None
) -> list[list[Box] | None]:
    """Read the 3D boxes of each frame of `clip` in its base frame; None for a frame that is not labelled."""
    if not path.exists():
        raise InputError(f"{path}: no such file of 3D labels")
    if is_detections_path(path) and drawn_on != "source" and options.first_frame is None:
        return read_detections(path, len(clip))
    if path.is_file() and detect_label_format(path, is_per_frame=False) == "csv":
        drawn_on = drawn_on or "clip"
    base_from_lidar = clip.base_from_lidar if (clip.path / "scans").is_dir() else None
    source = ClipSource.read(clip.path) or _infer_source(clip, options)
    is_on_scans = is_in_lidar_frame(path)
    if source:
        sequences = sorted(source.sequences, key=lambda frames: frames.are_scans != is_on_scans)
        source = replace(source, sequences=tuple(sequences))
    base_from_rectified = source.base_from_rectified if source else None

    def read_boxes(naming: _FrameNaming) -> list[list[Box] | None]:
        return read_label_file(path, naming.names, base_from_rectified, base_from_lidar, naming.options)

    frame_boxes = _match_frames(clip, path, source, read_boxes, options, drawn_on)
    if not is_on_scans:
        return frame_boxes
    return [
        None if boxes is None else [box.to_frame(clip.get_scan_motion(index)) for box in boxes]
        for index, boxes in enumerate(frame_boxes)
    ]


def _match_frames[T](
    clip: Clip,
    path: Path,
    source: ClipSource | None,
    read_boxes: Callable[[_FrameNaming], list[list[T] | None]],
    options: FrameMatchConfig,
    drawn_on: DrawnOn | None,
) -> list[list[T] | None]:
    """Read `path` by the source's names and by the clip's own. If both label equally many frames, they must agree."""
    source_namings = _list_source_namings(clip, source, options) if source and drawn_on != "clip" else ()
    clip_namings = _list_clip_namings(clip, options, by_number=drawn_on == "clip") if drawn_on != "source" else ()
    matches = []
    errors = []
    for namings in (source_namings, clip_namings):
        for naming in namings:
            try:
                matches.append(_select_frames(path, read_boxes(naming), naming))
                break
            except FrameMismatchError as error:
                errors.append(error)
    if not matches and drawn_on != "clip" and not (source and source.sequences):
        raise InputError(
            f"{path}: does not name the files of {clip.path}, which has no record of its source's frames. Import the "
            "recording again, which keeps one. If the import dropped no frame and undistorted no image, you can pass "
            "`hyperframes import labels` --first-frame N, the number that these labels give to the clip's first frame"
        )
    if not matches:
        raise errors[0]
    matches.sort(key=lambda match: match.unlabelled_count)
    best_match = matches[0]
    other_match = matches[-1]
    is_tie = best_match.unlabelled_count == other_match.unlabelled_count
    if is_tie and best_match.frame_boxes != other_match.frame_boxes:
        raise InputError(
            f"{path}: its names fit both the source recording and the files of {clip.path}, whose pixels or order "
            "differ; pass --drawn-on source or --drawn-on clip to `hyperframes import labels`"
        )
    for note in best_match.notes:
        log_info(note)
    return best_match.frame_boxes


def _select_frames[T](path: Path, named_boxes: Sequence[list[T] | None], naming: _FrameNaming) -> _MatchedBoxes[T]:
    """Select the clip's frames from `named_boxes`, which has one entry for each of `naming.names`."""
    frame_boxes = [None if index is None else named_boxes[index] for index in naming.indices]
    if all(boxes is None for boxes in frame_boxes):
        raise FrameMismatchError(f"{path}: labels none of the clip's frames, only ones that its import left out")
    notes = list(naming.options.notes)
    if skipped_count := _count_boxes(named_boxes) - _count_boxes(frame_boxes):
        notes.append(describe_skipped_boxes(skipped_count))
    return _MatchedBoxes(frame_boxes, notes)


def _count_boxes(frame_boxes: Sequence[Sequence[object] | None]) -> int:
    return sum(len(boxes or ()) for boxes in frame_boxes)


def _list_source_namings(clip: Clip, source: ClipSource, options: FrameMatchConfig) -> Iterator[_FrameNaming]:
    """Yield the naming by each of the source's sequences of images or scans."""
    first_frame = source.first_frame if options.first_frame is None else options.first_frame
    cameras = [camera for camera in source.raw_cameras if camera.is_distorted] or clip.cameras
    for frames in source.sequences:
        timestamps_ns = clip.timestamps_ns
        if frames.are_scans:
            has_scan = np.isin(np.arange(len(clip)), clip.scanned)
            timestamps_ns = np.where(has_scan, clip.scan_times_ns, np.iinfo(np.int64).max)
        sequence_options = replace(options, first_frame=first_frame, skip_unmatched_numbers=source.is_excerpt, notes=[])
        yield _FrameNaming(frames.get_names(), frames.find_indices(timestamps_ns.tolist()), cameras, sequence_options)


def _list_clip_namings(clip: Clip, options: FrameMatchConfig, by_number: bool) -> Iterator[_FrameNaming]:
    """Yield the naming by the clip's file names, which are timestamps, and if `by_number` that by frame index."""
    indices = range(len(clip))
    if not by_number or options.first_frame is None:
        names = [str(time_ns) for time_ns in clip.timestamps_ns.tolist()]
        yield _FrameNaming(names, indices, clip.cameras, replace(options, exact_names=True, notes=[]))
    if by_number:
        yield _FrameNaming([str(index) for index in indices], indices, clip.cameras, replace(options, notes=[]))


def _infer_source(clip: Clip, options: FrameMatchConfig, needs_raw_camera: bool = False) -> ClipSource | None:
    """Infer the source of a clip without a source.json, from `options.first_frame` or from the clip's timestamps.

    An import gives time 0 only to the first frame of its source. Unequal focal lengths indicate that it undistorted
    the images, so that the raw camera is unknown.
    """
    times_ns = clip.timestamps_ns
    if options.first_frame is not None:
        return ClipSource((SourceFrames(times_ns),))
    if needs_raw_camera and not clip.cameras[0].is_distorted and np.ptp(np.diag(clip.cameras[0].intrinsics)[:2]):
        return None
    is_kitti_object_set = not clip.has_poses and not (times_ns % OBJECT_FRAME_SPACING_NS).any()
    if is_kitti_object_set:
        names = tuple(f"{number:06}.png" for number in (times_ns // OBJECT_FRAME_SPACING_NS).tolist())
        return ClipSource((SourceFrames(times_ns, names),), is_excerpt=True)
    steps_ns = np.diff(times_ns)
    max_step_ns = MAX_SCAN_PERIOD_NS if len(clip.scanned) else np.inf
    has_no_gap = not len(steps_ns) or steps_ns.max() < min(MAX_STEP_RATIO * steps_ns.min(), max_step_ns)
    return ClipSource((SourceFrames(times_ns),)) if times_ns[0] == 0 and has_no_gap else None
