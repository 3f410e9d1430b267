"""2D boxes from COCO, CVAT and Roboflow are assigned to the correct frames and undistorted pixels."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from hyperframes_jax import Camera, InputError
from hyperframes_jax.clips.box_files import read_box_file
from hyperframes_jax.clips.frame_names import FrameMatchConfig
from hyperframes_jax.geometry.boxes import Box2D
from tests.support.label_files import (
    COCO_BBOX,
    COCO_BBOX_CORNERS,
    SUSTECH_OBJECT,
    XML_WITH_ENTITIES,
    get_class_names,
    make_coco_document,
    write_label_file,
    write_named_coco_boxes,
)

FRAME_NAMES = ["000000.png", "000001.png", "000002.png"]
VIDEO_FRAME_NAMES = [str(index) for index in range(6)]
CAMERA = Camera.from_fov(90, (320, 240), 1.0)
SMALL_CAMERA = Camera.from_fov(90, (64, 48), 1.0)
CVAT_CORNERS = 'xtl="10" ytl="20" xbr="50" ybr="40"'
EXPECTED_CORNERS = (9.5, 19.5, 49.5, 39.5)


def test_read_box_file_gives_the_same_boxes_for_coco_and_cvat(tmp_path):
    cvat_images = f"""<annotations><image name="a/000001.png" width="320" height="240">
        <box label="car" occluded="1" {CVAT_CORNERS}><attribute name="track_id">4</attribute></box></image>
        <image name="000002.png"/></annotations>"""
    cvat_video = f"""<annotations><meta><task><size>2</size><start_frame>1</start_frame></task></meta>
        <track id="4" label="car"><box frame="1" occluded="1" rotation="90" xtl="20" ytl="10" xbr="40" ybr="50"/>
        <box frame="2" outside="1" {CVAT_CORNERS}/></track></annotations>"""
    coco_document = make_coco_document(attributes={"track_id": 4, "occluded": True})
    for name, content in [("a.json", coco_document), ("a.xml", cvat_images), ("b.xml", cvat_video)]:
        path = write_label_file(tmp_path, name, content)
        for frame_names in (FRAME_NAMES, ["0", "1", "2"]):
            first_boxes, (box,), last_boxes = read_box_file(path, frame_names, CAMERA, FrameMatchConfig(0))
            assert first_boxes is None
            assert last_boxes == []
            assert replace(box, corners=EXPECTED_CORNERS) == Box2D(4, "car", EXPECTED_CORNERS, 1)
            np.testing.assert_allclose(box.corners, EXPECTED_CORNERS)


@pytest.mark.parametrize(
    ("model", "distortion"), [("radtan", (-0.3, 0.1, 0.002, 0)), ("equidistant", (0.02, -0.01, 0, 0))]
)
@pytest.mark.parametrize("bbox", [(200, 40, 60, 50), (0, 0, 90, 70), (0, 0, 320, 240), (2, 2, 4, 4)])
def test_undistorted_box_encloses_the_undistorted_pixels_of_the_raw_box(tmp_path, model, distortion, bbox):
    camera = replace(CAMERA, distortion=distortion, distortion_model=model)
    image = np.zeros((240, 320, 3), np.uint8)
    image[bbox[1] : bbox[1] + bbox[3], bbox[0] : bbox[0] + bbox[2]] = 255
    left, top, width, height = cv2.boundingRect((camera.undistort(image)[..., 0] > 127).astype(np.uint8))
    boxes = read_box_file(write_label_file(tmp_path, "a.json", make_coco_document(bbox)), FRAME_NAMES, camera)[1]
    assert len(boxes) == (width > 0)
    for box in boxes:
        np.testing.assert_allclose(np.add(box.corners, 0.5), [left, top, left + width, top + height], atol=1)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", make_coco_document(width=640), "drawn on 640x240 images, but these are 320x240"),
        ("a.json", make_coco_document(name="right/2.png"), "both frame 2"),
        ("a.json", make_coco_document((1, 1, -5, 5)), "negative size"),
        ("a.json", make_coco_document((1, 1, 5)), "annotation 0: bbox"),
        ("a.json", make_coco_document(image_id=9), "not listed"),
        ("a.json", [SUSTECH_OBJECT], "not a COCO file"),
        ("a.xml", XML_WITH_ENTITIES, "entities"),
        ("a.xml", "<annotations><track>", "not valid XML"),
        ("a.xml", '<annotations><image name="1"><polygon occluded="0"/></image></annotations>', "only shapes"),
        ("a.zip", "", "unpack"),
    ],
)
def test_read_box_file_names_an_invalid_file_and_the_cause(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        read_box_file(write_label_file(tmp_path, name, content), FRAME_NAMES, CAMERA)


@pytest.mark.parametrize(
    ("numbers", "first_frame", "expected_first"), [((0, 3), None, 0), ((3, 6), None, 1), ((2, 3), 0, 0), ((2, 3), 1, 1)]
)
def test_read_box_file_counts_video_frames_from_zero_or_one(tmp_path, numbers, first_frame, expected_first):
    path = write_named_coco_boxes(tmp_path / "a.json", [f"out{number:04}.png" for number in numbers])
    frame_boxes = read_box_file(path, VIDEO_FRAME_NAMES, SMALL_CAMERA, FrameMatchConfig(first_frame))
    expected = [f"out{number:04}.png" if number in numbers else None for number in np.arange(6) + expected_first]
    assert get_class_names(frame_boxes) == expected


@pytest.mark.parametrize("names", [["2.png", "3.png"], ["0.png", "6.png"], ["drive_mp4-0_jpg.rf.0a1b.jpg"]])
def test_read_box_file_rejects_ambiguous_video_frame_names(tmp_path, names):
    with pytest.raises(InputError, match="--first-frame"):
        read_box_file(write_named_coco_boxes(tmp_path / "a.json", names), VIDEO_FRAME_NAMES, SMALL_CAMERA)


@pytest.mark.parametrize(
    ("size", "resize_mode", "bbox"),
    [
        ((64, 48), None, COCO_BBOX),
        ((128, 96), None, (8, 12, 24, 20)),
        ((128, 48), "Stretch", (8, 6, 24, 10)),
        ((128, 128), "Fit (black edges)", (8, 28, 24, 20)),
        ((64, 40), "Fill (with center crop)", (4, 2, 12, 10)),
    ],
)
def test_read_box_file_restores_the_frames_and_pixels_of_a_roboflow_export(tmp_path, size, resize_mode, bbox):
    path = write_named_coco_boxes(tmp_path / "a.json", ["yard-1-5_png.rf.0a1B2c.jpg"], size, bbox)
    frame_names = ["yard 1.4.png", "yard 1.5.png"]
    if resize_mode:
        with pytest.raises(InputError, match=r"README\.roboflow\.txt"):
            read_box_file(path, frame_names, SMALL_CAMERA)
        (tmp_path / "README.roboflow.txt").write_text(f"* Resize to {size[0]}x{size[1]} ({resize_mode})\n")
    first_boxes, (box,) = read_box_file(path, frame_names, SMALL_CAMERA)
    assert first_boxes is None
    np.testing.assert_allclose(box.corners, COCO_BBOX_CORNERS)
    (tmp_path / "README.roboflow.txt").write_text("* 50% probability of horizontal flip\n")
    with pytest.raises(InputError, match="horizontal flip"):
        read_box_file(path, frame_names, SMALL_CAMERA)
