"""The frustum network: its grids, augmentation, lifting with the packaged weights, export and training."""

import json
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

from hyperframes_jax.cli.main import main
from hyperframes_jax.clips.box_files import read_box_file
from hyperframes_jax.clips.clip import Clip, Frame, Recorded
from hyperframes_jax.clips.labels import DetectionProvenance, read_detections, write_boxes_2d
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.evaluation.lifting import score_lifting
from hyperframes_jax.finetuning.objects import find_objects, lift_objects
from hyperframes_jax.geometry.boxes import Box2D, compute_iou_3d, to_box_array
from hyperframes_jax.geometry.camera import Camera
from hyperframes_jax.geometry.grid import Grid
from hyperframes_jax.geometry.poses import make_planar_pose, make_pose, transform_points
from hyperframes_jax.lidar.frustum_grids import build_frustum_grids, compute_projection, enlarge_boxes
from hyperframes_jax.models.frustums.config import FrustumConfig
from hyperframes_jax.models.frustums.geometry import FrustumPlanes, bin_cells, is_on_object
from hyperframes_jax.runtime.export.lidar import export_frustums, make_frustum_inputs
from hyperframes_jax.runtime.lifter import Lifter, lift_clip, project_visible_boxes
from hyperframes_jax.training.lidar_config import FrustumAugmentationConfig, FrustumTraining
from hyperframes_jax.training.tasks.frustum_augmentation import augment_frustum
from hyperframes_jax.training.tasks.frustum_dataset import FrustumDataset, cache_grids, simulate_samples
from hyperframes_jax.training.tasks.frustums import train_frustums
from tests.support.synthetic import read_metrics

SKY_BOX = Box2D(900, "Kite", (300.0, 0.0, 320.0, 6.0))
"""A 2D box whose frustum holds no returns."""


@pytest.fixture(scope="module")
def samples():
    """Three samples of a world that the packaged weights were not trained on."""
    return [replace(sample, camera=sample.camera.to_pinhole()) for sample in simulate_samples(502, 3, images=False)]


@pytest.fixture(scope="module")
def lifter():
    return Lifter.load()


def project_labels(sample):
    return [box_2d for _, box_2d in project_visible_boxes(sample.boxes, sample.camera)]


def write_clip(path, samples, has_boxes_2d=False):
    """Write one frame per sample, and a last frame without a scan."""
    camera = samples[0].camera
    image = np.random.default_rng(0).integers(0, 255, (camera.height, camera.width, 3), np.uint8)
    scans_and_labels = [(sample.scan, sample.boxes) for sample in samples] + [(None, [])]
    recording = (
        Recorded(Frame([image], np.eye(4), (index + 1) * 10**8), scan, labels)
        for index, (scan, labels) in enumerate(scans_and_labels)
    )
    Clip.write(path, [camera], recording, image_format="ppm")
    if has_boxes_2d:
        boxes_2d = [[*project_labels(samples[0]), SKY_BOX], None, None, [replace(SKY_BOX, track=901)]]
        write_boxes_2d(path / "boxes2d.csv", boxes_2d)
    return Clip.open(path)


def test_build_frustum_grids_stores_the_moments_of_a_cells_returns():
    camera = Camera.from_fov(90, (129, 129), 1.0)
    positions = np.array([[20, -0.02, -0.05], [20.5, -0.03, -0.06], [21, -0.04, -0.04]])
    intensities = [0.1, 0.2, 0.6]
    excluded_points = [[-20, 0, 1, 0], [130, 0, 1, 0], [np.nan] * 4]
    scan = np.r_[np.c_[np.add(positions, (0, 0, 1)), intensities], excluded_points]
    grids = build_frustum_grids(scan, camera, np.array([[32, 32, 96, 96], [0, 0, 5, 5]]), enlargement=0)
    grid, mask = grids.dense(0)
    assert grid.shape == (16, 64, 64, 10)
    assert np.argwhere(mask).tolist() == [[8, 32, 32]]
    ranges = np.linalg.norm(positions, axis=1)
    moments = [3, *positions.mean(0), ranges.var(), 0.3, np.var(intensities)]
    offsets = np.c_[16 * np.log1p(ranges / 5) / np.log(25) - 8, -64.5 * positions[:, :0:-1] / positions[:, :1]] - 0.5
    np.testing.assert_allclose(grid[8, 32, 32], [*moments, *offsets.mean(0)], atol=1e-4)
    assert grids.empty_fractions.tolist() == [1 - 1 / 65536, 1]


def test_bin_cells_in_jax_matches_build_frustum_grids(samples):
    camera = samples[0].camera
    scan = samples[0].scan
    corners = np.array([box.corners for box in project_labels(samples[0])[:5]], np.float32)
    cells, indices = build_frustum_grids(scan, camera, corners).subsample_cells(64)
    point_cells = np.zeros((len(scan), 7), np.float32)
    point_cells[:, 0] = 1
    point_cells[:, 1:4] = scan[:, :3] - camera.base_from_camera[:3, 3]
    point_cells[:, 5] = scan[:, 3]
    bin_windows = jax.jit(jax.vmap(lambda window: bin_cells(point_cells, compute_projection(camera), window, 64)))
    jax_cells, jax_indices = bin_windows(enlarge_boxes(corners))
    is_same_grid = (indices == jax_indices).all(1)  # Rounding may move a return across a cell's boundary.
    assert is_same_grid.sum() >= 4
    assert (indices[is_same_grid] >= 0).all(1).any()
    np.testing.assert_allclose(cells[is_same_grid], jax_cells[is_same_grid], atol=2e-3)


@pytest.mark.slow
def test_augment_frustum_keeps_the_returns_in_the_box_and_the_box_in_the_frustum(samples, tmp_path):
    dataset = FrustumDataset([cache_grids(tmp_path / "grids", samples, 128)])
    objects = dataset.read_frustums(dataset.usable_objects[:24], 128)
    config = FrustumAugmentationConfig(jitter=0, noise_m=0, dropout=0)
    augment_frustums = jax.vmap(partial(augment_frustum, config=config, max_cells=128))

    @jax.jit
    def measure_augmentation(objects, key):
        frustums, boxes = augment_frustums(objects, np.zeros((24, 4)), np.ones(24, bool), jax.random.split(key, 24))
        original_count = is_on_object(objects.box, objects.cells[..., 1:4]).sum()
        augmented_count = is_on_object(boxes, frustums.cells[..., 1:4]).sum()
        planes = FrustumPlanes.from_frustums(frustums)
        return boxes, augmented_count / original_count, planes.compute_box_gaps(boxes) * (1 - planes.truncated)

    boxes, count_ratio, gaps = jax.device_get(measure_augmentation(objects, jax.random.key(0)))
    assert 0.9 < count_ratio < 1.1
    assert np.abs(gaps).max() < 0.01
    mirrored_count = (boxes[:, 1] * objects.box[:, 1] < 0).sum()
    assert 0 < mirrored_count < 24
    assert not np.allclose(boxes[:, 3:6], objects.box[:, 3:6])


def test_packaged_lifter_lifts_cars(samples, lifter):
    scores = score_lifting(lifter, samples)
    cars = scores[scores["name"] == "car"]
    assert len(cars) > 10
    assert cars["iou_3d"].mean() > 0.65
    assert cars["right_class"].mean() > 0.85


def test_lift_is_equivariant_to_the_base_frames_height_and_heading(samples, lifter):
    sample = samples[0]
    boxes_2d = project_labels(sample)
    new_from_base = make_pose(np.eye(3), (3, -2, 1.7)) @ make_planar_pose(0, 0, 2.2)
    scan = np.c_[transform_points(new_from_base, sample.scan[:, :3]), sample.scan[:, 3]]
    camera = replace(sample.camera, base_from_camera=new_from_base @ sample.camera.base_from_camera)
    expected = to_box_array(box.to_frame(new_from_base) for box in lifter.lift(sample.scan, sample.camera, boxes_2d))
    actual = to_box_array(lifter.lift(scan, camera, boxes_2d))
    assert np.quantile(compute_iou_3d(expected, actual).diagonal(), 0.2) > 0.995


def test_lift_returns_none_for_an_empty_frustum_and_rejects_invalid_input(samples, lifter):
    scan = samples[0].scan
    camera = samples[0].camera
    box = project_labels(samples[0])[0]
    assert lifter.lift(scan, camera, [SKY_BOX, box]) == [None, *lifter.lift(scan, camera, [box])]
    assert lifter.lift(np.zeros((0, 4)), camera, [box]) == [None]
    assert lifter.lift(scan, camera, []) == []
    for points, boxes in ((scan[:, :3], [box]), (scan, [replace(box, corners=(5, 5, 1, 9))]), (scan, [box] * 1001)):
        with pytest.raises(InputError):
            lifter.lift(points, camera, boxes)


def format_box_files(boxes_2d):
    """Return the text of a file in each supported format, by file name, with `boxes_2d` in frame 1."""
    rows = [f"Thing 0 0 0 {' '.join(map(str, box.corners))} -1 -1 -1 -1000 -1000 -1000 -10" for box in boxes_2d]
    edges = [np.add(box.corners, 0.5).tolist() for box in boxes_2d]
    coco = {
        "images": [{"id": 1, "file_name": "200000000.png"}],
        "categories": [{"id": 1, "name": "Thing"}],
        "annotations": [
            {"image_id": 1, "category_id": 1, "bbox": [left, top, right - left, bottom - top]}
            for left, top, right, bottom in edges
        ],
    }
    elements = "".join('<box label="Thing" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'.format(*box) for box in edges)
    return {
        "000001.txt": "\n".join(rows),
        "tracking.txt": "\n".join(f"1 {track} {row}" for track, row in enumerate(rows)),
        "coco.json": json.dumps(coco),
        "cvat.xml": f'<annotations><image name="frame_000001.png">{elements}</image></annotations>',
    }


def test_lift_clip_gives_the_same_boxes_for_kitti_coco_and_cvat_files(samples, tmp_path):
    clip = write_clip(tmp_path / "clip", samples)
    results = []
    for name, text in format_box_files(project_labels(samples[1])[:3]).items():
        (tmp_path / name).write_text(text)
        detections = lift_clip(clip, tmp_path / f"{name}.out", boxes=tmp_path / name, video=False)
        assert not detections[0]
        assert [box.class_name for box in detections[1]] == ["Thing"] * 3
        results.append(to_box_array(detections[1]))
    np.testing.assert_allclose(results, [results[0]] * 4, atol=1e-3)
    (tmp_path / "000001.txt").write_text("Thing 0 0 0 1 2 3")
    with pytest.raises(InputError, match=r"000001\.txt"):
        read_box_file(tmp_path / "000001.txt", ["0", "1"], clip.cameras[0])


def test_lift_command_writes_model_labelled_boxes_and_a_video(samples, tmp_path, capsys):
    clip = write_clip(tmp_path / "clip", samples, has_boxes_2d=True)
    output_directory = tmp_path / "out"
    main(["lidar", "lift", str(clip.path), "--out", str(output_directory)])
    detections = read_detections(output_directory, len(clip))
    assert [box.track for box in detections[0]] == [box.track for box in project_labels(samples[0])]
    assert detections[1:] == [None] * 3
    assert DetectionProvenance.read(output_directory / "boxes.csv").labels == "model-labelled"
    assert (output_directory / "video.mp4").exists()
    assert "cells were empty, and 1 of" in capsys.readouterr().err
    with pytest.raises(InputError, match="no such file"):
        lift_clip(clip, tmp_path / "other", boxes=tmp_path / "absent.json")
    assert not (tmp_path / "other").exists()


def test_lift_objects_lifts_objects_with_returns_and_preserves_class_names(samples, tmp_path):
    clip = write_clip(tmp_path / "clip", samples, has_boxes_2d=True)
    objects = [replace(obj, class_name="Custom") for obj in find_objects([clip], Grid((0, 0), 1, (1, 1)), "2d")]
    *lifted, without_returns, without_scan = lift_objects(objects)
    assert [without_returns, without_scan] == objects[-2:]
    assert without_returns.box_2d
    assert not without_returns.labelled_by
    assert all(obj.labelled_by == "sim" and not obj.box_2d and obj.boxes[0].class_name == "Custom" for obj in lifted)
    true_boxes = {box.track: box for box in samples[0].boxes}
    actual = to_box_array(obj.boxes[0] for obj in lifted)
    expected = to_box_array(true_boxes[obj.track] for obj in lifted)
    assert compute_iou_3d(actual, expected).diagonal().mean() > 0.5


@pytest.mark.slow
def test_export_frustums_matches_jax_in_float32_and_int8(samples, lifter, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    scan = samples[0].scan
    camera = samples[0].camera
    boxes_2d = project_labels(samples[0])[:5]
    expected = to_box_array(lifter.lift(scan, camera, boxes_2d))
    sizes = {"max_points": 40_000, "batch": 8}
    for calibration_clip, min_iou in ((None, 0.99), (write_clip(tmp_path / "clip", samples), 0.93)):
        path = tmp_path / f"{min_iou}.onnx"
        export_frustums("sim", path, int8=calibration_clip, **sizes)
        inputs = make_frustum_inputs(scan, camera, [*boxes_2d, SKY_BOX], **sizes)
        boxes, valid = onnxruntime.InferenceSession(path).run(["boxes", "found"], inputs)
        assert valid.tolist() == [True] * 5 + [False] * 3
        assert not boxes[5:].any()
        assert np.median(compute_iou_3d(expected, boxes[:5]).diagonal()) > min_iou


@pytest.mark.slow
def test_train_frustums_learns_resumes_and_lifts_from_its_own_2d_head(samples, tiny_dinov2, tmp_path):
    clip = write_clip(tmp_path / "clip", samples)
    run = tmp_path / "run"
    model = FrustumConfig(32, 2, 8, 1, 16, 16, 1, 8)
    schedule = {"steps": 40, "head_steps": 10, "checkpoint_every": 20, "log_every": 10, "learning_rate": 1e-2}
    config = FrustumTraining(model=model, encoder=str(tiny_dinov2), patch_budget=32, batch_size=1, **schedule)
    checkpoint = train_frustums([clip], run, config)
    first_row, *_, last_row = read_metrics(run)
    assert all(last_row[name] < first_row[name] for name in ("loss", "cells", "peaks"))

    expected_weights = (checkpoint / "model" / "model.safetensors").read_bytes()
    checkpoint.rename(tmp_path / "removed")
    assert (train_frustums([clip], run, resume=True) / "model" / "model.safetensors").read_bytes() == expected_weights
    assert [boxes is None for boxes in lift_clip(clip, tmp_path / "out", run, video=False)] == [False] * 3 + [True]

    labels_path = clip.path / "labels.csv"
    labels_path.write_text("".join(labels_path.read_text().splitlines(keepends=True)[:-2]))
    with pytest.raises(InputError, match="other datasets"):
        train_frustums([clip.path], run, resume=True)

    dataset = FrustumDataset([cache_grids(run / "grids" / "clip", [], 0)])
    assert not next(dataset.generate_batches(config, 9)).uses_head_box.any()
    assert next(dataset.generate_batches(config, 10)).uses_head_box.any()
