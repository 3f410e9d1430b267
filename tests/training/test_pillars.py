"""The pillar detector: its network, its training crops, and training from the command line."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist

from hyperframes_jax.cli.main import main
from hyperframes_jax.clips.clip import Clip, Frame, Recorded
from hyperframes_jax.clips.labels import read_detections
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.evaluation.truth import FieldOfView
from hyperframes_jax.geometry.boxes import Box, compute_footprint_distance
from hyperframes_jax.geometry.camera import Camera
from hyperframes_jax.geometry.grid import Grid
from hyperframes_jax.geometry.poses import invert_pose, make_planar_pose, transform_points
from hyperframes_jax.models.loading import PillarModel
from hyperframes_jax.models.pillars.backbone import PastScan, warp_past_features
from hyperframes_jax.models.pillars.config import PillarConfig
from hyperframes_jax.models.pillars.history import ScanHistory, select_past_scans
from hyperframes_jax.models.pillars.network import decode_boxes, encode_boxes, gather_nearby_returns, pack_voxels
from hyperframes_jax.models.weights import build_abstract_network, merge_network
from hyperframes_jax.runtime.pillar_detector import BoxTracker, detect_batch, pad_points
from hyperframes_jax.training.lidar_config import CropSamplingConfig, PillarTraining
from hyperframes_jax.training.tasks.pillar_dataset import IGNORED, ScanDataset
from hyperframes_jax.training.tasks.pillar_sampling import CropSampler

SMALL_CONFIG = PillarConfig(classes=("car", "cone"), widths=(16, 16, 16), frames=3, window_points=64)
CAR_SIZE_M = (4.2, 1.8, 1.5)
CONE_SIZE_M = (0.4, 0.4, 0.7)
GROUND_SLOPE = 0.01


def write_clip(path, frame_count=6):
    """Write a robot that turns on a slope, with a moving car near it, a distant parked car, and a cone."""
    rng = np.random.default_rng(0)

    def make_frame(index):
        pose = make_planar_pose(0.7 * index, 0, 0.02 * index)
        time_s = index / 10
        objects = [("Car", 20 + 6 * time_s, 2, CAR_SIZE_M), ("Car", 150, -5, CAR_SIZE_M), ("cone", 30, -6, CONE_SIZE_M)]
        boxes = [
            Box(track, name, (x, y, GROUND_SLOPE * x + size_m[2] / 2), size_m, 0)
            for track, (name, x, y, size_m) in enumerate(objects)
        ]
        ground_xy = np.moveaxis(np.mgrid[5:170:0.9, -20:15:0.9], 0, -1).reshape(-1, 2)
        points = [np.c_[ground_xy, GROUND_SLOPE * ground_xy[:, 0]]]
        points += [box.centre_m + rng.uniform((-0.45, -0.45, 0.1), 0.45, (40, 3)) * box.size_m for box in boxes]
        scan = transform_points(invert_pose(pose), np.concatenate(points))
        intensities = np.where(np.arange(len(scan)) < len(ground_xy), 20, 200)
        labels = [box.to_frame(invert_pose(pose)) for box in boxes]
        return Recorded(Frame([], pose, index * 10**8), np.c_[scan, intensities], labels)

    return Clip.write(path, [], map(make_frame, range(frame_count)))


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("pillars") / "clip")


@pytest.fixture(scope="module")
def dataset(clip):
    return ScanDataset.from_clip(clip)


def sample_crops(dataset, **changes):
    sampling = CropSamplingConfig(**{"pose_noise_m": 0, "pose_noise": 0, "background": 0, "overlays": 0} | changes)
    return CropSampler(dataset, PillarTraining(model=SMALL_CONFIG, sampling=sampling, batch_size=200)).sample_batch(0)


def count_points(points):
    return np.isfinite(points[..., 0]).sum(-1)


def make_random_model(config):
    rng = np.random.default_rng(0)

    def sample_weights(abstract):
        deviation = np.prod(abstract.shape[:-1]) ** -0.5 if abstract.ndim > 1 else 0.3
        return rng.normal(0, deviation, abstract.shape).astype("f4")

    return PillarModel(config, jax.tree.map(sample_weights, build_abstract_network(config)[1]))


@pytest.mark.parametrize("pose", [(0, 0, 0), (1, -0.5, 0), (0, 0, np.pi / 2), (0.37, -0.21, 0.3)])
def test_warp_past_features_has_no_half_cell_shift(pose):
    """Features that hold their own cells' positions must be warped to the positions that the pose gives."""
    past_grid = Grid((-3, -2.5), 0.5, (12, 10))
    grid = Grid((-2, -3), 0.5, (12, 10))
    past_from_base = make_planar_pose(*pose)
    arrays = (past_grid.centres(), past_grid.origin_m, past_from_base)
    past_scan = PastScan(*(np.array([array, array], np.float32) for array in arrays), np.array([True, False]))
    origins_m = np.array([grid.origin_m] * 2, np.float32)
    warped, valid = jax.jit(warp_past_features, static_argnums=2)(past_scan, origins_m, 0.5)
    expected = transform_points(past_from_base, np.dstack([grid.centres(), np.zeros(grid.shape)]))[..., :2]
    is_interior = (np.abs(expected) <= (2.75, 2.25)).all(-1)
    assert is_interior.sum() > 50
    assert valid[0][is_interior].all()
    np.testing.assert_allclose(np.asarray(warped)[0][is_interior], expected[is_interior], atol=1e-5)
    assert not valid[1].any()
    assert not warped[1].any()


def test_pool_pillars_ignores_padding_order_and_intensity_scale_and_embeds_empty_pillars():
    model = make_random_model(SMALL_CONFIG)
    rng = np.random.default_rng(1)
    points = rng.uniform((0, 0, 0, 0), (1, 4, 2, 1), (30, 4))
    invalid = [(np.nan,) * 4, (np.inf, 1, 1, 1), (3, 1, np.nan, 1), (-0.01, 1, 1, 1), (3, 4, 1, 1), (1e30, 1, 1, 1)]
    shuffled = rng.permutation(np.r_[points * (1, 1, 1, 255), invalid])
    scans = np.array([pad_points(points, 36)[0], shuffled, np.full((36, 4), np.nan)], np.float32)

    @jax.jit
    def pool_pillars(scans):
        return merge_network(SMALL_CONFIG, model.weights).encoder.pool_pillars(scans, np.zeros((3, 2), "f4"), (24, 16))

    images = jax.device_get(pool_pillars(scans))
    for image, empty, side_m in zip(images, model.weights["params"]["encoder"]["empty"], (0.25, 1), strict=True):
        np.testing.assert_allclose(image[0], image[1], atol=0.02)
        assert (image[2] == empty).all()
        occupied = np.argwhere((image[0] != empty).any(-1))
        np.testing.assert_array_equal(occupied, np.unique(points[:, :2] // side_m, axis=0))


@pytest.mark.slow
@pytest.mark.parametrize("fusion", ["sum", "attention", "window"])
def test_fusion_uses_only_valid_frames_and_isolates_an_empty_scan(fusion):
    config = replace(SMALL_CONFIG, fusion=fusion)
    model = make_random_model(config)
    rng = np.random.default_rng(2)
    grid = config.grid((0, 5.1, -1, 2))
    scan = rng.uniform((0, -1, 0, 0), (5, 2, 2, 1), (1, 80, 4)).astype("f4")
    points = np.concatenate([scan, scan * np.nan, scan, scan])
    memory = rng.uniform(0, 2, (4, *config.get_memory_shape(grid.shape))).astype("f4")
    absent = ScanHistory(config, grid.origin_m, grid.shape, has_voxels=True).get_past_scans(0, None)[0][0]
    past_scan = absent._replace(memory=memory, voxels=absent.voxels.repeat(4, 0), valid=np.array([0, 0, 0, 1], bool))
    detect_boxes = jax.jit(lambda *arrays: detect_batch(config, grid, *arrays))
    detections, *_ = jax.device_get(detect_boxes(model.weights, points, [past_scan] * 2))
    assert all(np.isfinite(values).all() for values in detections)
    np.testing.assert_array_equal(detections.scores[0], detections.scores[2])
    assert not np.allclose(detections.scores[0], detections.scores[3], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_gather_nearby_returns_recovers_a_past_scan_within_two_centimetres(seed):
    rng = np.random.default_rng(seed)
    origin_m = np.array([[140, -8]], "f4")
    past_from_base = make_planar_pose(*rng.uniform((-2, -1, -0.01), (2, 1, 0.01)))
    past_from_base[2, 3] = 0.2
    position_m = rng.uniform((147, -2, 0), (149, 2, 0))
    past_position_m = transform_points(past_from_base, position_m)
    expected = np.c_[rng.uniform(-0.5, 0.5, (6, 2)), 0.3 * np.arange(6), rng.random(6)]
    past_from_ray = make_planar_pose(*past_position_m[:2], np.arctan2(*past_position_m[1::-1]))
    past_from_ray[2, 3] = past_position_m[2]
    points = np.c_[transform_points(past_from_ray, expected[:, :3]), expected[:, 3]]
    distractors = [(*past_position_m[:2] + 2, 1, 1), (*past_position_m[:2], 9, 1), (np.nan,) * 4]
    voxels = pack_voxels(np.array([[*points, *distractors]], "f4"), origin_m, (64, 64), 0.25)
    for is_valid in (True, False):
        scan = PastScan(voxels, origin_m, past_from_base[None].astype("f4"), np.array([is_valid]), voxels)
        returns, mask = jax.device_get(gather_nearby_returns(scan, position_m[None, None, :2].astype("f4"), 0.5))
        actual = sorted(returns[mask], key=lambda row: row[2])
        np.testing.assert_allclose(actual, expected if is_valid else [], atol=0.02)


def test_decode_boxes_inverts_encode_boxes():
    rng = np.random.default_rng(3)
    boxes = rng.uniform((-9, -9, -1, 0.2, 0.2, 0.2, -3.14, -20, -20), (9, 9, 1, 9, 3, 3, 3.14, 20, 20), (1, 99, 9))
    centres = rng.normal(size=(1, 99, 2))
    np.testing.assert_allclose(jax.jit(lambda: decode_boxes(encode_boxes(boxes, centres), centres))(), boxes, atol=1e-4)


def test_select_past_scans_selects_by_age():
    assert select_past_scans(np.arange(6, 0, -1) * 0.05, SMALL_CONFIG).tolist() == [4, 2]
    assert select_past_scans(np.array([0.41, 0.19]), SMALL_CONFIG).tolist() == [-1, 1]
    assert select_past_scans(np.array([10, 0, -0.1]), SMALL_CONFIG).tolist() == [-1, -1]


def test_box_tracker_follows_velocity_and_tolerates_a_missed_frame():
    tracker = BoxTracker()
    velocities_mps = np.array([[30.0, 0], [0, 0]])
    assert tracker.assign_tracks(np.array([[10.0, 0, 0], [13, 0.5, 0]]), velocities_mps, np.eye(4), 0) == [0, 1]
    assert tracker.assign_tracks(np.zeros((0, 3)), np.zeros((0, 2)), np.eye(4), 10**8) == []
    pose = make_planar_pose(5, 0, 0)
    assert tracker.assign_tracks(np.array([[11.0, 0, 0], [8, 0.5, 0]]), velocities_mps, pose, 2 * 10**8) == [0, 1]
    assert tracker.assign_tracks(np.array([[13.0, 0.5, 0]]), velocities_mps[1:], np.eye(4), 10**10) == [2]


def test_sample_batch_puts_original_and_pasted_objects_on_the_ground_with_their_velocity(dataset):
    batch = sample_crops(dataset, pastes=2)
    checked_counts = {"original": 0, "pasted": 0}
    for crop, box_index in np.argwhere(batch.classes != IGNORED):
        box = batch.boxes[crop, box_index]
        points = batch.points[crop]
        is_near_edge = np.abs(box[:2] - batch.origin_m[crop, 0] - 12).max() > 8
        if is_near_edge or not np.nanmax(points[0, :, 3]):
            continue
        checked_counts["pasted" if box_index >= CropSamplingConfig.boxes else "original"] += 1
        is_ground = points[..., 3] < 0.2
        ground = points[0, is_ground[0]]
        ground_height_m = ground[np.linalg.norm(ground[:, :2] - box[:2], axis=1).argmin(), 2]
        assert abs(box[2] - box[5] / 2 - ground_height_m) < 0.1
        for age in np.flatnonzero(batch.valid[crop]):
            in_base = transform_points(invert_pose(batch.past_from_base[crop, age]), points[age, ~is_ground[age], :3])
            past_xy_yaw = np.r_[box[:2] - box[7:] * age / 10, box[6]]
            assert (compute_footprint_distance(in_base[:, :2], past_xy_yaw, box[3:5]) < 0.05).sum() >= 15
    assert min(checked_counts.values()) > 20
    assert np.isnan(batch.points[~batch.valid]).all()


def test_sample_batch_oversamples_distant_objects(dataset):
    uniform_fraction, weighted_fraction = (
        (np.abs(sample_crops(dataset, far_m=far_m, pastes=0).origin_m[:, 0, 0]) > 90).mean() for far_m in (1e6, 100)
    )
    assert weighted_fraction > 1.5 * uniform_fraction > 0


def test_overlays_add_only_distant_stationary_background(dataset):
    plain = sample_crops(dataset, overlays=0, pastes=0)
    overlaid = sample_crops(dataset, overlays=12, pastes=0)
    added_counts = count_points(overlaid.points) - count_points(plain.points)
    assert (added_counts[:, 0] > 0).sum() > 20
    assert not added_counts[np.abs(plain.origin_m[:, 0, 0]) < 40].any()
    for crop in np.flatnonzero((added_counts[:, 0] > 0) & overlaid.valid[:, 2]):
        present, past = (points[np.isfinite(points[:, 0])] for points in overlaid.points[crop, [0, 2]])
        added_points = present[-added_counts[crop, 0] :]
        assert (added_points[:, 3] < 0.2).all()
        in_past_frame = transform_points(overlaid.past_from_base[crop, 2], added_points[:, :3])
        assert np.median(cdist(in_past_frame, past[:, :3]).min(1)) < 0.03


def test_sample_batch_fills_the_capacity_of_a_full_crop(dataset):
    unlimited_counts = count_points(sample_crops(dataset, points=2000, pastes=0).points[:, 0])
    limited_counts = count_points(sample_crops(dataset, points=700, pastes=0).points[:, 0])
    assert (unlimited_counts > 700).any()
    assert (limited_counts >= 0.95 * np.minimum(unlimited_counts, 700)).all()


def test_sample_batch_marks_cells_outside_the_field_of_view_as_unlabelled(dataset):
    view = FieldOfView([Camera.from_fov(40, (64, 48), 1.5)])
    batch = sample_crops(replace(dataset, views=(view,)), turn=0, pastes=0)
    x, y = np.abs(np.moveaxis(Grid((0, 0), 0.5, (48, 48)).centres() + batch.origin_m[:, 0, None, None], -1, 0))
    bearing_deg = np.degrees(np.arctan2(y, x))
    assert batch.labelled[(bearing_deg < 19) & (x > 3)].all()
    assert (bearing_deg > 21).any()
    assert not batch.labelled[bearing_deg > 21].any()


@pytest.mark.slow
def test_train_command_resumes_and_learns_to_detect_the_objects(clip, tmp_path, capsys):
    run = tmp_path / "run"
    settings = ["model.classes=car,cone", "model.widths=16,16,16", "model.frames=2", "sampling.pillars=32"]
    settings += ["sampling.points=128", "learning_rate=0.01", "batch_size=4"]
    command = ["lidar", "train", str(clip.path), "--config", "pillars", "--out", str(run)]
    command += ["--steps", "250", "--checkpoint-every", "240", "--set", *settings]
    assert main(command) == 0
    assert main(command) == 2
    assert "--resume" in capsys.readouterr().err
    checkpoint = run / "checkpoints" / "000250"
    expected_weights = (checkpoint / "model/model.safetensors").read_bytes()
    checkpoint.rename(tmp_path / "removed")
    assert main([*command, "--resume"]) == 0
    assert (checkpoint / "model/model.safetensors").read_bytes() == expected_weights

    options = ["--model", str(run), "--extent", "10", "33", "-10", "5", "--min-score", "0.2"]
    assert main(["lidar", "detect", str(clip.path), "--out", str(tmp_path / "out"), *options]) == 0
    detections = read_detections(tmp_path / "out", len(clip))[-1][:2]
    true_centres_m = {box.class_name.lower(): box.centre_m for box in clip.labels[-1][::2]}
    assert {box.class_name for box in detections} == {"car", "cone"}
    assert all(np.linalg.norm(np.subtract(box.centre_m, true_centres_m[box.class_name])) < 1.5 for box in detections)
    assert (tmp_path / "out" / "video.mp4").stat().st_size

    model = PillarModel.load(str(run))
    assert model.config.min_scores.keys() == {"car", "cone"}
    weights, incompatible = model.select_compatible_weights(replace(SMALL_CONFIG, classes=("cone", "car"), frames=3))
    assert incompatible == ["classifier", "fusion", "judge"]
    assert "pyramid" in weights["params"]


def test_train_command_lists_the_label_classes_if_none_matches(clip, tmp_path, capsys):
    command = ["lidar", "train", str(clip.path), "--config", "pillars", "--out", str(tmp_path / "run")]
    assert main([*command, "--set", "model.classes=pallet"]) == 2
    assert "car, cone" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("extent", [(0, 0, -1, 1), (5, 1, -1, 1), (0, 1e9, -1, 1), (0, np.nan, -1, 1)])
def test_pillar_grid_rejects_an_invalid_extent(extent):
    with pytest.raises(InputError, match="extent"):
        SMALL_CONFIG.grid(extent)
