"""Average precision, recall and mean IoU of 3D detections."""

import json
from dataclasses import replace

import numpy as np
import pytest

from hyperframes_jax.cli.main import main
from hyperframes_jax.clips.clip import Clip, Frame, Recorded
from hyperframes_jax.clips.labels import write_detections
from hyperframes_jax.evaluation.detection import Matches, evaluate_detections
from hyperframes_jax.evaluation.sightings import Sightings
from hyperframes_jax.geometry.boxes import Box
from hyperframes_jax.geometry.camera import Camera
from hyperframes_jax.viz.boxes import LABEL_COLOUR, draw_image, draw_scan, get_class_colour

CAMERA = Camera.from_fov(90, (1200, 360), height_m=1.5)
BLACK_IMAGE = np.zeros((360, 1200, 3), np.uint8)


def make_box(x_m, y_m=0.0, class_name="Car", **fields):
    size_m = (4, 2, 1.5) if class_name in ("Car", "Van") else (0.5, 0.5, 1)
    return Box(-1, class_name, (x_m, y_m, size_m[2] / 2), size_m, 0.0, **fields)


def make_cone(x_m, y_m=0.0, **fields):
    return make_box(x_m, y_m, "cone", **fields)


def write_labelled_clip(path, boxes_by_frame, cameras=()):
    recording = []
    for timestamp_ns, boxes in enumerate(boxes_by_frame):
        frame = Frame([BLACK_IMAGE] * len(cameras), np.eye(4), timestamp_ns)
        labels = [replace(box, track=index) for index, box in enumerate(boxes)]
        recording.append(Recorded(frame, np.ones((1, 4)), labels))
    return Clip.write(path, cameras, recording)


def test_average_precision_is_area_under_envelope_at_40_points(tmp_path):
    rng = np.random.default_rng(0)
    cars = [make_box(10.0 * row, 5.0 * column) for row in range(20) for column in range(10)]
    true_positives = [replace(car, score=rng.uniform(0.3, 1)) for car in cars[:150]]
    false_positives = [make_box(10.0 * row, -20, score=rng.uniform(0, 0.8)) for row in range(90)]
    detections = true_positives + false_positives
    true_counts = np.array([box in true_positives for box in sorted(detections, key=lambda box: -box.score)]).cumsum()
    precisions = true_counts / np.arange(1, len(true_counts) + 1)
    # The benchmark takes the envelope over its own recall points only.
    sampled_precisions = [precisions[true_counts >= 5 * point][:1].sum() for point in range(1, 41)]
    expected = np.mean([max(sampled_precisions[point:]) for point in range(40)])
    clip = write_labelled_clip(tmp_path / "clip", [cars])
    ap = evaluate_detections([clip], [[detections]])["classes"]["car"]["ap"]
    assert list(ap) == ["visible"]
    assert ap["visible"]["3d@0.7"] == pytest.approx(expected)


def test_average_precision_applies_kitti_ignore_rules(tmp_path):
    easy_car = make_box(12)
    occluded_car = make_box(15, 6, occlusion=2)
    van = make_box(20, -6, "Van")
    truncated_car = make_box(7, 6)
    distant_car = make_box(30, 12)
    labels = [easy_car, occluded_car, van, truncated_car, distant_car]
    clip = write_labelled_clip(tmp_path / "clip", [labels] * 41, [CAMERA])
    elevated_car = replace(easy_car, centre_m=(12, 0, 1.1))
    ignored_boxes = [occluded_car, replace(van, class_name="Car"), make_box(70, -20), make_box(-20)]
    detections = [[replace(elevated_car, score=frame / 50), *ignored_boxes] for frame in range(41)]
    ap = evaluate_detections([clip], [detections])["classes"]["car"]["ap"]
    assert [ap[level]["objects"] / 41 for level in ap] == [1, 2, 4, 3]
    assert ap["easy"] == {"objects": 41, "bev@0.7": 1, "3d@0.7": 0, "bev@0.5": 1, "3d@0.5": 1}
    with_duplicates = [[*boxes, replace(elevated_car, score=0.5)] for boxes in detections]
    assert evaluate_detections([clip], [with_duplicates])["classes"]["car"]["ap"]["easy"]["bev@0.7"] < 0.99


def test_recall_is_measured_at_false_alarm_budget(tmp_path, capsys):
    labels = [make_cone(20), make_cone(120), make_cone(130), make_cone(140), make_cone(145, occlusion=2)]
    clip = write_labelled_clip(tmp_path / "clip", [labels] * 3)
    boxes = [
        make_cone(20, score=0.1),
        make_cone(120, 0.8, score=0.9),
        make_cone(120, score=0.8),
        make_cone(130, score=0.7),
        make_cone(140, 1.2, score=0.6),
        make_box(140, 0, "pedestrian", score=0.95),
        make_cone(145),
    ]
    detections = [boxes, None, boxes]
    sightings = Sightings.gather([clip], [detections])
    matches = Matches(sightings)
    assert matches.recall(["cone"], (100, 200), 0) == (6, 1 / 3, 0, 0.8)
    assert matches.recall(["cone"], (100, 200), 1) == (6, 2 / 3, 1, 0.6)
    assert matches.recall(["cone"], (0, 100), 0) == (2, 1, 0, None)
    assert Matches(sightings, any_class=True).recall(["cone", "pedestrian"], (100, 200), 1).recall == 1
    assert matches.mean_iou(["cone"]) == pytest.approx({"bev": 0.5, "3d": 0.5})

    write_detections(tmp_path, detections, "model")
    command = ["lidar", "evaluate", str(clip.path), "--predictions", str(tmp_path)]
    assert main([*command, "--max-range", "135", "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores["scans"] == 2 and scores["classes"]["cone"]["recall"] == 1
    assert main(command) == 0 and "100-150" in capsys.readouterr().out
    assert main([*command[:-1], str(clip.path)]) == 2
    assert main([*command, "--max-range", "0.1"]) == 2
    assert "nothing to score" in capsys.readouterr().err


def test_draw_scan_and_draw_image_draw_boxes_at_their_positions():
    car = make_box(12, 5, velocity_mps=(3, 0))
    top_view = draw_scan(np.array([[30, -5, 3, 0]]), [car], [make_box(20)], (0, 40), (-10, 10), 400).astype(int)
    assert top_view.shape == (200, 400, 3) and top_view[149:151, 299:301].max() == 255
    assert (
        top_view[39:41, 110, 1].max() > 120 and top_view[39:41, 90, 1].max() < 60 and top_view[89:91, 190, 1].max() > 60
    )
    image = draw_image(BLACK_IMAGE, CAMERA, [make_box(12), make_box(-12)], [make_box(12, 6)]).astype(int)
    assert not BLACK_IMAGE.any() and not image[:, 700:].any()
    assert image[269:271, 600].max(0).argmax() == np.argmax(get_class_colour("car"))
    assert image[269:271, 240].max(0).argmax() == np.argmax(LABEL_COLOUR)
