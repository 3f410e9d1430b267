"""Labels that are added after an import are assigned to the frames and pixels that they were drawn on."""

import json
from dataclasses import replace

import cv2
import numpy as np
import pytest

from hyperframes_jax import (
    Camera,
    Clip,
    FootageOptions,
    InputError,
    ScanOptions,
    add_labels,
    import_images,
    import_scans,
)
from hyperframes_jax.cli.main import main
from hyperframes_jax.clips.manifest import format_manifest
from hyperframes_jax.clips.pose_tables import write_poses
from hyperframes_jax.geometry.boxes import Box2D
from hyperframes_jax.geometry.poses import make_planar_pose
from tests.support.label_files import COCO_BBOX_CORNERS, get_class_names, write_named_coco_boxes

CAMERA = Camera.from_fov(90, (64, 48), 1.0)
DISTORTED_CAMERA = replace(CAMERA, distortion=(-0.3, 0.1, 0.0, 0.0))
IMAGE_NAMES = [f"{index:010}.png" for index in range(6)]


def import_black_images(directory, names=IMAGE_NAMES, camera=CAMERA, output_name="clip", **option_values):
    (directory / "images").mkdir(exist_ok=True)
    for name in names:
        cv2.imwrite(str(directory / "images" / name), np.zeros((48, 64, 3), np.uint8))
    (directory / "clip.json").write_text(format_manifest([camera], None))
    options = FootageOptions(directory / "clip.json", fps=10, stationary="poses" not in option_values, **option_values)
    return import_images(directory / "images", directory / output_name, options)


@pytest.mark.parametrize("names", [IMAGE_NAMES, [f"Yard {index + 1}.png" for index in range(6)]])
def test_import_labels_matches_source_image_names(tmp_path, names):
    (clip_path,) = import_black_images(tmp_path, names).paths
    boxes_path = write_named_coco_boxes(tmp_path / "a.json", names)
    assert main(["import", "labels", str(clip_path), "--boxes", str(boxes_path)]) == 0
    assert get_class_names(Clip.open(clip_path).boxes_2d) == names


def test_add_labels_matches_source_frames_after_a_split(tmp_path, capsys):
    names = [f"{index:06}.png" for index in range(30)]
    poses = np.array([make_planar_pose(0.1 * index + 50 * (index >= 15), 0, 0) for index in range(30)])
    poses_path = tmp_path / "poses.csv"
    write_poses(poses_path, np.arange(30) * 10**8, poses)
    first_clip, second_clip = import_black_images(tmp_path, names, poses=poses_path, pose_frame="base").clips
    coco_path = write_named_coco_boxes(tmp_path / "a.json", names)
    assert get_class_names(add_labels(first_clip, boxes=coco_path).boxes_2d) == names[:15]
    assert "Skipped 15 labelled" in "".join(capsys.readouterr())
    tracking_path = tmp_path / "tracking.txt"
    tracking_path.write_text("".join(f"{frame} 0 c{frame} 0 0 0 1 1 9 9 1 1 1 0 0 5 0\n" for frame in (2, 17)))
    assert get_class_names(add_labels(second_clip, boxes=tracking_path).boxes_2d) == [None, None, "c17", *[None] * 12]


def test_add_labels_matches_scan_names_after_downsampling(tmp_path):
    (tmp_path / "velodyne").mkdir()
    (tmp_path / "label").mkdir()
    (tmp_path / "times.txt").write_text("".join(f"{index / 10}\n" for index in range(6)))
    geometry = {key: dict.fromkeys("xyz", 1) for key in ("position", "scale", "rotation")}
    for index in range(6):
        points = np.random.default_rng(index).uniform((-9, -9, -1.5, 0), (9, 9, -1.5, 1), (500, 4))
        points.astype(np.float32).tofile(tmp_path / "velodyne" / f"{index:06}.bin")
        (tmp_path / "label" / f"{index:06}.json").write_text(json.dumps([{"obj_type": f"c{index}", "psr": geometry}]))
    (clip,) = import_scans(tmp_path / "velodyne", tmp_path / "clip", ScanOptions(fps=5, lidar_height=1.5)).clips
    assert get_class_names(add_labels(clip, tmp_path / "label").labels) == ["c0", "c2", "c4"]
    (clip.path / "labels.csv").unlink()
    (clip.path / "source.json").unlink()
    with pytest.raises(InputError, match="Import the recording again"):
        add_labels(clip, tmp_path / "label")


def test_unmatched_labels_are_rejected_unless_skipped(tmp_path):
    path = write_named_coco_boxes(tmp_path / "a.json", [IMAGE_NAMES[1], "other.png"])
    with pytest.raises(InputError, match=r"other\.png.*--skip-unmatched"):
        import_black_images(tmp_path, boxes=path)
    (clip,) = import_black_images(tmp_path).clips
    with pytest.raises(InputError, match=r"other\.png.*--skip-unmatched"):
        add_labels(clip, boxes=path)
    (tmp_path / "a.xml").write_text(
        '<annotations><track label="a"><box frame="9" xtl="1" ytl="1" xbr="5" ybr="5"/></track></annotations>'
    )
    with pytest.raises(InputError, match="such as 9, are outside 0 to 5"):
        add_labels(clip, boxes=tmp_path / "a.xml")
    labelled_clip = add_labels(clip, boxes=path, skip_unmatched=True)
    assert get_class_names(labelled_clip.boxes_2d) == [None, IMAGE_NAMES[1], *[None] * 4]


def test_add_labels_undistorts_only_boxes_drawn_on_source_images(tmp_path):
    source_boxes_path = write_named_coco_boxes(tmp_path / "source.json", IMAGE_NAMES)
    imported = import_black_images(tmp_path, camera=DISTORTED_CAMERA, output_name="expected", boxes=source_boxes_path)
    expected = imported.clips[0].boxes_2d
    (clip,) = import_black_images(tmp_path, camera=DISTORTED_CAMERA).clips
    assert add_labels(clip, boxes=source_boxes_path).boxes_2d == expected
    assert not np.allclose(expected[0][0].corners, COCO_BBOX_CORNERS, atol=0.5)
    (clip.path / "boxes2d.csv").unlink()
    clip_names = [clip.get_image_path(index).name for index in range(6)]
    clip_boxes_path = write_named_coco_boxes(tmp_path / "clip_boxes.json", clip_names)
    assert add_labels(clip, boxes=clip_boxes_path).boxes_2d[3][0].corners == COCO_BBOX_CORNERS
    (clip.path / "boxes2d.csv").unlink()
    (clip.path / "source.json").unlink()
    with pytest.raises(InputError, match="Import the recording again"):
        add_labels(clip, boxes=source_boxes_path)


def test_add_labels_rejects_names_that_match_both_raw_and_undistorted_images(tmp_path):
    names = [f"{10**18 + index * 10**8}.png" for index in range(3)]
    (clip,) = import_black_images(tmp_path, names, DISTORTED_CAMERA).clips
    path = write_named_coco_boxes(tmp_path / "a.json", names)
    with pytest.raises(InputError, match="--drawn-on"):
        add_labels(clip, boxes=path)
    assert add_labels(clip, boxes=path, drawn_on="clip").boxes_2d[0][0].corners == COCO_BBOX_CORNERS
    (clip.path / "boxes2d.csv").unlink()
    assert add_labels(clip, boxes=path, drawn_on="source").boxes_2d[0][0].corners != COCO_BBOX_CORNERS


def test_add_labels_numbers_a_clip_without_source_only_if_its_start_is_known(tmp_path):
    path = write_named_coco_boxes(tmp_path / "a.json", IMAGE_NAMES)
    (zero_start_clip,) = import_black_images(tmp_path).clips
    (offset_clip,) = import_black_images(tmp_path, output_name="offset", start_time=5).clips
    for clip in (zero_start_clip, offset_clip):
        (clip.path / "source.json").unlink()
    assert get_class_names(add_labels(zero_start_clip, boxes=path).boxes_2d) == IMAGE_NAMES
    with pytest.raises(InputError, match="--first-frame"):
        add_labels(offset_clip, boxes=path)
    assert get_class_names(add_labels(offset_clip, boxes=path, first_frame=0).boxes_2d) == IMAGE_NAMES


def test_import_labels_reads_2d_boxes_from_csv(tmp_path):
    (clip,) = import_black_images(tmp_path).clips
    path = tmp_path / "boxes.csv"
    path.write_text("frame,class,left,top,right,bottom\n2,pallet,1,2,30,40\n")
    assert main(["import", "labels", str(clip.path), "--boxes", str(path)]) == 0
    expected = [[], [], [Box2D(0, "pallet", (1, 2, 30, 40))], [], [], []]
    assert Clip.open(clip.path).boxes_2d == expected
    assert import_black_images(tmp_path, output_name="direct", boxes=path).clips[0].boxes_2d == expected
