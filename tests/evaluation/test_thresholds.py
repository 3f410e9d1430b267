"""Calibration, storage and use of the detectors' score thresholds, and the LiDAR classes' input limits."""

from dataclasses import replace

import numpy as np
import pytest

import hyperframes_jax as hf
from hyperframes_jax.clips.clip import Frame, Recorded
from hyperframes_jax.core.serialization import read_dataclass
from hyperframes_jax.evaluation.thresholds import compute_min_scores, find_threshold, select_calibration_frames
from hyperframes_jax.geometry.boxes import Box
from hyperframes_jax.models.loading import PillarModel
from tests.support import ROOT

POINTS = np.random.default_rng(0).uniform(-5, 5, (500, 4)).astype(np.float32)


def make_box(class_name, x_m, score=1.0):
    return Box(round(x_m), class_name, (x_m, 0, 1), (1, 1, 2), 0, 0, score)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    labels = [make_box("car", 10), make_box("cone", 20)]
    records = (Recorded(Frame([], np.eye(4), index * 10**8), POINTS, labels) for index in range(40))
    return hf.Clip.write(tmp_path_factory.mktemp("thresholds") / "clip", [], records, np.eye(4))


def test_find_threshold_returns_lowest_score_that_reaches_target_precision():
    scores = np.r_[np.full(9, 0.8), 0.9, 0.555, 0.4]
    is_true = np.arange(12) < 9
    assert find_threshold(scores, is_true, 0.3, precision=0.9) == 0.56
    assert find_threshold(scores, np.ones(12, bool), 0.3) == 0.3
    assert find_threshold(scores, np.zeros(12, bool), 0.3) == 0.91


def test_compute_min_scores_separates_classes(clip):
    boxes = [make_box("Car", 10, 0.9), make_box("Car", 30, 0.505), make_box("cone", 20, 0.4), make_box("van", 40, 0.7)]
    min_scores = compute_min_scores([clip], [[boxes] * len(clip)], ("Car", "cone", "van", "bus"), 0.3)
    assert min_scores == {"Car": 0.51, "cone": 0.3, "van": 0.76, "bus": 0.61}


def test_select_calibration_frames_samples_all_clips(clip):
    assert select_calibration_frames([clip])[0].tolist() == list(range(40))
    assert [len(frames) for frames in select_calibration_frames([clip] * 4)] == [16] * 4


def test_shipped_pillar_models_store_threshold_for_every_class():
    for model in ("sim", ROOT / "checkpoints" / "pillars-kitti"):
        assert min(PillarModel.load(model).truncate_frames(2).config.class_min_scores) > 0.6


def test_pillar_config_without_thresholds_uses_released_default(tmp_path):
    (tmp_path / "config.json").write_text('{"format_version": 1, "classes": ["car", "cone"]}')
    config = read_dataclass(tmp_path / "config.json", hf.PillarConfig, 1)
    assert config.class_min_scores == (0.3, 0.3)
    with pytest.raises(hf.InputError, match="min_scores"):
        replace(config, min_scores={"car": 70})


def test_pillar_extent_is_limited_by_area():
    assert hf.PillarConfig().grid((0, 1024, -128, 128)).shape == (4096, 1024)
    with pytest.raises(hf.InputError, match="512 by 512 m"):
        hf.PillarConfig().grid((-512, 512, -512, 512))


@pytest.mark.slow
def test_streaming_classes_reject_microsecond_timestamps():
    pytest.importorskip("small_gicp")
    fusion = hf.TemporalFusion(hf.FusionConfig(voxel_m=1, extent_m=10))
    detector = hf.PillarDetector.load("sim")
    with hf.LidarOdometry() as odometry:
        for add_scan in (
            lambda timestamp: fusion.add_points(POINTS, timestamp, np.eye(4)),
            lambda timestamp: detector.skip(POINTS, None, timestamp),
            lambda timestamp: odometry.step(POINTS[:0], timestamp),
        ):
            add_scan(1_800_000_000_000_000)
            with pytest.raises(hf.InputError, match="microseconds"):
                add_scan(1_800_000_000_100_000)
