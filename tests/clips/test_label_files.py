"""Every format of 3D labels gives the same boxes in the base frame."""

import numpy as np
import pytest

from hyperframes_jax import InputError
from hyperframes_jax.clips.label_files import read_label_file
from hyperframes_jax.geometry.poses import make_camera_mounting, make_planar_pose
from tests.support.label_files import (
    SUSTECH_OBJECT,
    SUSTECH_POSITION_AND_SCALE,
    XML_WITH_ENTITIES,
    make_coco_document,
    write_label_file,
)

FRAME_NAMES = ["000000.png", "000001.png", "000002.png"]
EXTRINSICS = {"base_from_rectified": make_camera_mounting(1.5), "base_from_lidar": make_planar_pose(1, 0, np.pi / 2)}
KITTI_OBJECT = f"Car 0 1 0 0 0 9 9 1.5 1.8 4 -2 1.5 10 {-np.pi / 2 - 0.3}\n"


@pytest.mark.parametrize(
    ("name", "content", "expected_track", "expected_other_frames"),
    [
        ("label_2/000001.txt", KITTI_OBJECT + "DontCare -1 -1 -10 0 0 9 9 -1 -1 -1 -1000 -1000 -1000 -10", 0, None),
        ("label/1.json", [SUSTECH_OBJECT], 7, None),
        ("0001.txt", "Labels of drive 1\n1 7 " + KITTI_OBJECT, 7, []),
        ("a.csv", "frame,track,class,x,y,z,length,width,height,yaw\n1,7,Car,10,2,0.75,4,1.8,1.5,0.3", 7, []),
        (
            "a.csv",
            "My boxes\n\nLabel;Frame;X;Y;Z;L [cm];W;H;yaw_deg\n# a car\nCar;1;10;2;0,75;400;1,8;1,5;17,18873",
            0,
            [],
        ),
    ],
)
def test_read_label_file_gives_the_same_box_in_each_format(
    tmp_path, name, content, expected_track, expected_other_frames
):
    path = write_label_file(tmp_path, name, content)
    first_boxes, (box,), last_boxes = read_label_file(path.parent if "/" in name else path, FRAME_NAMES, **EXTRINSICS)
    assert first_boxes == last_boxes == expected_other_frames
    assert (box.track, box.class_name) == (expected_track, "Car")
    np.testing.assert_allclose([*box.centre_m, *box.size_m, box.yaw], [10, 2, 0.75, 4, 1.8, 1.5, 0.3], atol=1e-6)


def test_read_label_file_assigns_consistent_track_ids_across_files(tmp_path):
    for name in ("0.json", "1.json"):
        path = write_label_file(tmp_path, name, [SUSTECH_OBJECT | {"obj_id": track} for track in ("van", "", 3)])
    first_boxes, second_boxes, _ = read_label_file(path.parent, FRAME_NAMES, **EXTRINSICS)
    assert [box.track for box in first_boxes] == [4, 5, 3]
    assert [box.track for box in second_boxes] == [4, 6, 3]


def test_read_label_file_matches_tracking_labels_to_a_shortened_drive(tmp_path):
    path = write_label_file(tmp_path, "a.txt", "41 7 " + KITTI_OBJECT)
    frame_boxes = read_label_file(path, ["000040.png", "000041.png"], **EXTRINSICS)
    assert list(map(len, frame_boxes)) == [0, 1]


@pytest.mark.parametrize(
    ("name", "content", "extrinsics", "cause"),
    [
        ("1.json", [SUSTECH_OBJECT], {}, "LiDAR's frame"),
        ("1.txt", KITTI_OBJECT, {}, "need a KITTI calibration"),
        ("9.json", [SUSTECH_OBJECT], EXTRINSICS, "labels none of the frames"),
        ("1.json", [SUSTECH_OBJECT, SUSTECH_OBJECT], EXTRINSICS, "appears twice"),
        ("1.json", [SUSTECH_OBJECT | {"psr": SUSTECH_POSITION_AND_SCALE}], EXTRINSICS, "psr.rotation.x is missing"),
        ("1.json", make_coco_document(), EXTRINSICS, "no list of SUSTechPOINTS objects"),
        ("1.txt", KITTI_OBJECT.replace("1.8", "nan"), EXTRINSICS, "line 1: 'nan'"),
        ("a.xml", XML_WITH_ENTITIES, EXTRINSICS, "entities"),
        ("a.csv", "frame,class,x,y,z,l,w,h,yaw\n0,car,1,1,1,1,1,1,90", {}, "yaw_deg"),
        ("a.csv", "frame,class,x,y\n0,car,1,1", {}, "must name the columns"),
    ],
)
def test_read_label_file_names_an_invalid_file_and_the_cause(tmp_path, name, content, extrinsics, cause):
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        read_label_file(write_label_file(tmp_path, name, content), FRAME_NAMES, **extrinsics)
