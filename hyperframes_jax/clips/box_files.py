"""Read 2D boxes in the formats of KITTI, COCO and CVAT, and transform them into the pixels of undistorted images."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from hyperframes_jax.clips.frame_names import (
    FrameMatchConfig,
    compute_resize_scale,
    get_stem,
    match_names,
    match_numbers,
    parse_original_stem,
    read_roboflow_readme,
)
from hyperframes_jax.clips.label_files import (
    detect_label_format,
    drop_leading_frames,
    infer_first_kitti_number,
    list_label_files,
    read_object_boxes_2d,
    read_tracking_boxes_2d,
)
from hyperframes_jax.clips.labels import assign_track_ids, read_boxes_2d
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.geometry.boxes import Box2D
from hyperframes_jax.geometry.camera import Camera
from hyperframes_jax.geometry.text_files import (
    get_entry_value,
    parse_array_value,
    parse_list_value,
    parse_number_value,
    parse_text_value,
    read_json,
    read_xml,
    wrap_parse_errors,
)

PIXEL_CENTRE_OFFSET = 0.5
"""COCO and CVAT measure from the image's corner, and `Box2D` from the centre of its first pixel."""


@dataclass(frozen=True)
class _BoxAnnotation:
    """A box in a raw image, with `corners` measured from the image's corner."""

    track_name: str
    class_name: str
    corners: Sequence[float]
    occlusion: int

    def __post_init__(self) -> None:
        left, top, right, bottom = self.corners
        if right < left or bottom < top or not self.class_name:
            raise ValueError("a box has a negative size, or no class")


@dataclass(frozen=True)
class _AnnotatedImage:
    size: tuple[Any, Any]
    """The unparsed width and height; None if the file does not state them."""
    boxes: list[_BoxAnnotation]
    name: str = ""


type _FrameAnnotations = list[_AnnotatedImage | None]


def read_box_file(
    path: Path, frame_names: Sequence[str], camera: Camera, options: FrameMatchConfig | None = None
) -> list[list[Box2D] | None]:
    """Read the boxes of each frame, in the image of `camera.to_pinhole()`; None for a frame that is not labelled.

    Args:
        path: A COCO `.json`, a CVAT `.xml`, a `.csv`, a KITTI `.txt`, or a directory of those for the object set.
        frame_names: The images' file names in order; for a video, the frames' numbers.
        camera: The camera whose raw images the boxes were drawn on.
        options: How the file's names and numbers are matched to `frame_names`.
    """
    readers = {".json": _read_coco, ".xml": _read_cvat, ".txt": _read_kitti, ".csv": _read_csv}
    read_annotations = _read_kitti if path.is_dir() else readers.get(path.suffix.lower())
    if not read_annotations:
        raise InputError(
            f"{path}: 2D boxes come in a COCO .json, a CVAT .xml, a KITTI .txt or a .csv; unpack a .zip first"
        )
    with wrap_parse_errors(path):
        images = read_annotations(path, frame_names, options or FrameMatchConfig())
        is_roboflow_export = any(_is_from_roboflow(image) for image in images if image)
        readme = read_roboflow_readme(path) if is_roboflow_export else ""
        images = [_restore_size(image, camera, readme) if image else None for image in images]
    return _undistort_annotations(images, camera)


def _undistort_annotations(images: _FrameAnnotations, camera: Camera) -> list[list[Box2D] | None]:
    """Undistort the boxes of all `images` in one batch, and drop those outside the undistorted image."""
    annotations = [box for image in images if image for box in image.boxes]
    raw_corners = np.reshape([box.corners for box in annotations], (-1, 4)) - PIXEL_CENTRE_OFFSET
    undistorted_corners = iter(camera.undistort_boxes(raw_corners).tolist())
    track_ids = iter(assign_track_ids([box.track_name for box in annotations]))

    def convert_visible_boxes(image: _AnnotatedImage) -> Iterator[Box2D]:
        for box in image.boxes:
            track_id = next(track_ids)
            left, top, right, bottom = next(undistorted_corners)
            if left < right and top < bottom:
                yield Box2D(track_id, box.class_name, (left, top, right, bottom), int(box.occlusion))

    return [list(convert_visible_boxes(image)) if image else None for image in images]


def _is_from_roboflow(image: _AnnotatedImage) -> bool:
    return parse_original_stem(get_stem(image.name)) is not None


def _restore_size(image: _AnnotatedImage, camera: Camera, readme: str) -> _AnnotatedImage:
    """Return the boxes in the pixels of `camera`. Only Roboflow's exports may have another image size."""
    if not all(image.size):
        return image
    width, height = (parse_number_value(side, "an image's size") for side in image.size)
    camera_size = camera.width, camera.height
    if (width, height) == camera_size:
        return image
    if not _is_from_roboflow(image) or min(width, height) < 1:
        raise ValueError(f"was drawn on {width:g}x{height:g} images, but these are {camera.width}x{camera.height}")
    scale = np.tile(compute_resize_scale(readme, (width, height), camera_size), 2)
    offset = (np.tile(camera_size, 2) - scale * np.tile((width, height), 2)) / 2
    boxes = [replace(box, corners=(scale * np.array(box.corners) + offset).tolist()) for box in image.boxes]
    return _AnnotatedImage(camera_size, boxes)


def _to_annotated_image(boxes: Sequence[Box2D], has_tracks: bool) -> _AnnotatedImage:
    """Convert `boxes`, whose pixel centres are at integer coordinates. Their ids are used only if `has_tracks`."""
    annotations = []
    for box in boxes:
        track_name = str(box.track) if has_tracks and box.track >= 0 else ""
        corners = np.add(box.corners, PIXEL_CENTRE_OFFSET).tolist()
        annotations.append(_BoxAnnotation(track_name, box.class_name, corners, box.occlusion))
    return _AnnotatedImage((None, None), annotations)


def _read_csv(path: Path, frame_names: Sequence[str], options: FrameMatchConfig) -> _FrameAnnotations:
    first_frame = options.first_frame or 0
    frame_boxes = drop_leading_frames(path, read_boxes_2d(path, len(frame_names) + first_frame), first_frame)
    if any(box.camera for boxes in frame_boxes for box in boxes or ()):
        raise ValueError("has boxes in a camera other than 0; add it with `hyperframes import labels` after the import")
    return [None if boxes is None else _to_annotated_image(boxes, has_tracks=True) for boxes in frame_boxes]


def _read_kitti(path: Path, frame_names: Sequence[str], options: FrameMatchConfig) -> _FrameAnnotations:
    files = list_label_files(path) if path.is_dir() else [path]
    if detect_label_format(files[0], path.is_dir()) == "tracking":
        first_number = infer_first_kitti_number(frame_names)
        frame_boxes = match_numbers(path, read_tracking_boxes_2d(path), frame_names, first_number, options)
        return [_to_annotated_image(boxes or [], has_tracks=True) for boxes in frame_boxes]
    frame_files = match_names(path, ((file.name, file) for file in files), frame_names, options)
    return [_to_annotated_image(read_object_boxes_2d(file), has_tracks=False) if file else None for file in frame_files]


def _read_coco(path: Path, frame_names: Sequence[str], options: FrameMatchConfig) -> _FrameAnnotations:
    document = read_json(path)
    image_entries, categories, annotations = (
        parse_list_value(get_entry_value(document, key), f"{key}, so it is not a COCO file")
        for key in ("images", "categories", "annotations")
    )
    class_names = {_get_text(category, "id"): _get_text(category, "name") for category in categories}
    images = {}
    for entry in image_entries:
        image_id = _get_text(entry, "id")
        size = get_entry_value(entry, "width"), get_entry_value(entry, "height")
        images[image_id] = _AnnotatedImage(size, [], _get_text(entry, "file_name"))
    if len(images) < len(image_entries):
        raise ValueError("two images have the same id")
    for index, annotation in enumerate(annotations):
        with wrap_parse_errors(f"{path}, annotation {index}"):
            image_id = _get_text(annotation, "image_id")
            if image_id not in images or _get_text(annotation, "category_id") not in class_names:
                raise ValueError("its image_id or category_id is not listed")
            if not _parse_flag(_get_text(annotation, "iscrowd")):
                images[image_id].boxes.append(_parse_coco_box(annotation, class_names))
    return match_names(path, ((image.name, image) for image in images.values()), frame_names, options)


def _parse_coco_box(annotation: Any, class_names: Mapping[str, str]) -> _BoxAnnotation:
    bbox = parse_array_value(get_entry_value(annotation, "bbox"), "bbox")
    if bbox.size != 4:
        raise ValueError("bbox is not x, y, width and height")
    cvat_attributes = get_entry_value(annotation, "attributes")
    class_name = class_names[_get_text(annotation, "category_id")]
    track_name = _get_text(annotation, "track_id") or _get_text(cvat_attributes, "track_id")
    corners = _compute_axis_aligned_box([*bbox[:2], *(bbox[:2] + bbox[2:])], _get_text(cvat_attributes, "rotation"))
    return _BoxAnnotation(track_name, class_name, corners, _parse_flag(_get_text(cvat_attributes, "occluded")))


def _read_cvat(path: Path, frame_names: Sequence[str], options: FrameMatchConfig) -> _FrameAnnotations:
    root = read_xml(path)
    if root.tag != "annotations":
        raise ValueError("has no <annotations>, so it is not a CVAT file")
    shape = root.find("*/*[@occluded]")
    if shape is not None and root.find("*/box") is None:
        raise ValueError(f"holds no boxes, only shapes such as <{shape.tag[:40]}>; export polygons as COCO")
    if root.find("image") is None:
        return _parse_cvat_tracks(path, root, frame_names, options)
    named_images = []
    for element in root.iterfind("image"):
        name = element.get("name", "")
        with wrap_parse_errors(f"{path}, image {name[:80]}"):
            boxes = [
                _parse_cvat_box(box, box.findtext("attribute[@name='track_id']", ""), box.get("label", ""))
                for box in element.iterfind("box")
            ]
        named_images.append((name, _AnnotatedImage((element.get("width"), element.get("height")), boxes, name)))
    is_video_task = root.findtext("meta//mode") == "interpolation"
    if options.first_frame is None and is_video_task:
        options = replace(options, first_frame=0)
    return match_names(path, named_images, frame_names, options)


def _parse_cvat_tracks(
    path: Path, root: Element, frame_names: Sequence[str], options: FrameMatchConfig
) -> _FrameAnnotations:
    """Parse "CVAT for video", whose tracks list every frame by its number. A task may cover only some frames."""
    if len(root.findall("meta/project/tasks/task")) > 1:
        raise ValueError("holds the videos of an entire project; export one task")
    size = root.findtext("meta//original_size/width"), root.findtext("meta//original_size/height")
    task_frames = _parse_cvat_frame_range(root, len(frame_names))
    numbered_images: dict[int, _AnnotatedImage] = {}
    for index, track in enumerate(root.iterfind("track")):
        track_name = track.get("id", f"track {index}")
        for box in track.iterfind("box"):
            frame = parse_number_value(box.get("frame"), "a box's frame")
            if frame % 1 or frame < 0:
                raise ValueError(f"a box's frame is {frame:g}, not a non-negative integer")
            if not _parse_flag(box.get("outside", "")):
                image = numbered_images.setdefault(int(frame), _AnnotatedImage(size, []))
                image.boxes.append(_parse_cvat_box(box, track_name, track.get("label", "")))
    images = match_numbers(path, numbered_images, frame_names, 0, options)
    for index, image in enumerate(images):
        if image is None and index + (options.first_frame or 0) in task_frames:
            images[index] = _AnnotatedImage(size, [])
    if not any(images):
        raise ValueError(f"labels none of the {len(frame_names)} frames: it starts at frame {task_frames.start}")
    return images


def _parse_cvat_frame_range(root: Element, default_frame_count: int) -> range:
    """Return the numbers of the video frames that the task covers."""
    start = int(parse_number_value(root.findtext("meta//start_frame") or 0, "start_frame"))
    step_match = re.search(r"step\s*=\s*([1-9]\d{0,8})", root.findtext("meta//frame_filter") or "")
    step = int(step_match[1]) if step_match else 1
    frame_count = int(parse_number_value(root.findtext("meta//size") or default_frame_count, "size"))
    return range(start, start + frame_count * step, step)


def _parse_cvat_box(element: Element, track_name: str, label: str) -> _BoxAnnotation:
    corners = [parse_number_value(element.get(key), f"a box's {key}") for key in ("xtl", "ytl", "xbr", "ybr")]
    corners = _compute_axis_aligned_box(corners, element.get("rotation"))
    return _BoxAnnotation(track_name, label.strip(), corners, _parse_flag(element.get("occluded", "")))


def _compute_axis_aligned_box(corners: Sequence[float], rotation_deg: str | None) -> Sequence[float]:
    """Return the corners of the axis-aligned box that encloses a box rotated about its centre."""
    angle_rad = np.radians(parse_number_value(rotation_deg or 0, "a box's rotation"))
    if not angle_rad:
        return corners
    top_left, bottom_right = np.reshape(corners, (2, 2))
    size = bottom_right - top_left
    centre = (top_left + bottom_right) / 2
    half_extent = (abs(np.cos(angle_rad)) * size + abs(np.sin(angle_rad)) * size[::-1]) / 2
    return [*(centre - half_extent), *(centre + half_extent)]


def _get_text(entry: Any, key: str) -> str:
    return parse_text_value(get_entry_value(entry, key), key)


def _parse_flag(text: str) -> bool:
    return text.lower() in ("1", "true")
