"""The streaming pillar detector and its ONNX export, with the packaged weights on simulated clips."""

import jax
import numpy as np
import onnxruntime
import pytest

from hyperframes_jax.cli.main import main
from hyperframes_jax.geometry.boxes import compute_bev_iou, compute_centre_distances, to_box_array
from hyperframes_jax.geometry.poses import invert_pose
from hyperframes_jax.models.loading import PillarModel
from hyperframes_jax.runtime.export.lidar import PILLAR_STATE_NAMES
from hyperframes_jax.runtime.pillar_detector import PillarDetector, detect_frames, is_in_extent, pad_points
from hyperframes_jax.sim.simulate import simulate

EXTENT_M = (0, 40, -12, 12)
POINT_CAPACITY = 32768


def collect_detections(detector, clip):
    return [boxes for _, _, boxes in detect_frames(detector, clip)]


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    path = tmp_path_factory.mktemp("street") / "clip"
    return simulate(path, seed=7, seconds=0.6, layout="town", sensor="kitti64", camera=False, sector_deg=90)


@pytest.fixture(scope="module")
def detector():
    return PillarDetector.load("sim", EXTENT_M, room=POINT_CAPACITY)


@pytest.fixture(scope="module")
def detections(clip, detector):
    return collect_detections(detector, clip)


@pytest.mark.slow
def test_packaged_weights_detect_and_track_cars_in_unseen_street(clip, detections):
    cars = to_box_array(box for box in clip.labels[-1] if box.class_name == "car" and box.occlusion == 0)
    ious = compute_bev_iou(cars[is_in_extent(cars, EXTENT_M)], to_box_array(detections[-1]))
    assert len(ious) >= 2
    assert np.median(ious.max(1)) > 0.6
    assert {detections[-1][index].track for index in ious.argmax(1)} <= {box.track for box in detections[-2]}
    assert all(box.velocity_mps is None for box in detections[0])
    assert all(box.velocity_mps for box in detections[-1])


@pytest.mark.slow
def test_detector_uses_model_thresholds_unless_min_score_is_set(clip, detector, detections):
    min_scores = detector.config.min_scores
    with jax.enable_x64():
        unfiltered = collect_detections(PillarDetector.load("sim", EXTENT_M, 0.05, POINT_CAPACITY), clip)[-1]
    expected = [box for box in unfiltered if box.score >= min_scores[box.class_name]]
    assert 0 < len(expected) < len(unfiltered)
    np.testing.assert_array_equal(to_box_array(detections[-1]), to_box_array(expected))


@pytest.mark.slow
def test_step_ignores_history_after_missing_pose_gap_or_clock_restart(clip, detector, detections):
    first_pose = clip.world_from_base[0]
    for pose, timestamp_ns in ((None, 6 * 10**8), (first_pose, 10**10), (first_pose, 0)):
        boxes = detector.step(clip.scan(0), pose, timestamp_ns)
        np.testing.assert_array_equal(to_box_array(boxes), to_box_array(detections[0]))
    assert detector.step(np.zeros((0, 4)), np.eye(4), 10**11) == []


@pytest.mark.slow
def test_skip_builds_same_history_as_step(clip, detector, detections):
    detector.reset()
    frames = zip(map(clip.scan, clip.scanned), clip.world_from_base, clip.timestamps_ns, strict=True)
    *previous_frames, last_frame = frames
    for frame in previous_frames:
        detector.skip(*frame)
    np.testing.assert_allclose(to_box_array(detector.step(*last_frame)), to_box_array(detections[-1]), atol=1e-3)


@pytest.mark.slow
def test_model_truncated_to_two_frames_matches_full_model_on_second_scan(clip, detections):
    truncated_detector = PillarDetector(PillarModel.load().truncate_frames(2), EXTENT_M, room=POINT_CAPACITY)
    boxes = collect_detections(truncated_detector, clip)[1]
    np.testing.assert_allclose(to_box_array(boxes), to_box_array(detections[1]), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("int8", [False, True])
def test_onnx_export_matches_detector_on_raw_points(clip, detections, tmp_path, int8):
    options = ["--extent", *map(str, EXTENT_M), "--max-points", str(POINT_CAPACITY), "--batch", "2"]
    options += ["--network", "pillars"]
    if int8:
        options += ["--int8", "--clip", str(clip.path)]
    assert main(["export", "sim", "--format", "onnx", "--out", str(tmp_path / "step.onnx"), *options]) == 0

    session = onnxruntime.InferenceSession(tmp_path / "step.onnx")
    output_names = [tensor.name for tensor in session.get_outputs()]
    inputs = {tensor.name: np.zeros(tensor.shape, np.float32) for tensor in session.get_inputs()}
    empty_scan = pad_points(np.zeros((0, 4)), POINT_CAPACITY)
    for index, pose in enumerate(clip.world_from_base):
        inputs["points"] = np.r_[empty_scan, pad_points(clip.scan(index), POINT_CAPACITY)]
        inputs["previous_from_base"][:] = invert_pose(clip.world_from_base[index - 1]) @ pose
        outputs = dict(zip(output_names, session.run(None, inputs), strict=True))
        inputs |= {name: outputs[f"next_{name}"] for name in PILLAR_STATE_NAMES}
    assert outputs["scores"][0].max() < 0.05
    min_scores = np.array(session.get_modelmeta().custom_metadata_map["min_scores"].split(), np.float32)
    np.testing.assert_array_equal(outputs["detected"], outputs["scores"] >= min_scores[outputs["classes"]])

    expected = [box for box in detections[-1] if box.score > 0.5]
    distances_m = compute_centre_distances(to_box_array(expected), outputs["boxes"][1]) + (outputs["scores"][1] < 0.3)
    assert expected
    assert distances_m.min(1).max() < 0.2
    matches = distances_m.argmin(1)
    np.testing.assert_allclose(outputs["scores"][1, matches], [box.score for box in expected], atol=0.08)
    np.testing.assert_allclose(outputs["velocities"][1, matches], [box.velocity_mps for box in expected], atol=0.5)


@pytest.mark.slow
def test_refinement_head_ranks_distant_people_and_cones_above_clutter(tmp_path):
    clip = simulate(tmp_path / "far", seed=7, seconds=0.5, layout="far", camera=False, sector_deg=40)
    boxes = collect_detections(PillarDetector.load("sim", (60, 160, -16, 16), 0.05, 8192), clip)[-1]
    class_names = ("pedestrian", "cone")
    expected = [box for box in clip.labels[-1] if box.class_name in class_names]
    actual = [box for box in boxes if box.class_name in class_names]
    is_true_positive = compute_centre_distances(to_box_array(actual), to_box_array(expected)).min(1) < 1
    assert is_true_positive[:4].all()
    assert not is_true_positive.all()
