"""The definitions of the forecast metrics and the baselines, on a street with exact ground truth."""

from dataclasses import replace

import numpy as np
import pytest
from pytest import approx

from hyperframes_jax import Grid, InputError
from hyperframes_jax.evaluation.scoring import score_clip, score_with_baselines
from hyperframes_jax.evaluation.truth import FieldOfView
from hyperframes_jax.geometry.poses import make_planar_pose
from hyperframes_jax.lidar.ground import compute_height_above_ground
from tests.support.scenes import CAMERA, LEADER, WALL_Y, Car, generate_forecasts, make_street_scan, write_street

SCORED_FRAME_COUNT = 13


@pytest.fixture(scope="module")
def street(tmp_path_factory):
    return write_street(tmp_path_factory.mktemp("clips") / "street", scan=make_street_scan(slope=0.05))


def compute_metrics(clip, hyperframes, **kwargs):
    return score_clip(clip, hyperframes, **kwargs).metrics()


@pytest.mark.parametrize("grid", [Grid(), Grid((-2, -8), 0.4, (110, 40)), Grid((0, -30), 0.4, (150, 150))])
def test_score_clip_is_perfect_for_ground_truth_on_any_grid(street, grid):
    metrics = compute_metrics(street, generate_forecasts(grid=grid))
    assert [
        metrics[name] for name in ("mover_f1", "obstacle_f1", "moving_iou_0s", "moving_iou_1s", "moving_iou_2s")
    ] == [1] * 5
    assert metrics["motion_error"] == approx(0, abs=1e-5)
    assert metrics["false_free_rate"] == 0
    assert metrics["frames"] == metrics["movers"] == metrics["tracks"][0]["frames"] == SCORED_FRAME_COUNT
    assert metrics["semantic_miou"] is None


def test_score_with_baselines_scores_each_baseline(street):
    metrics = {
        name: accumulator.metrics() for name, accumulator in score_with_baselines(street, generate_forecasts()).items()
    }
    assert (metrics["frozen_present"]["motion_error"], metrics["frozen_present"]["moving_iou_1s"]) == (approx(1), 0)
    assert metrics["own_velocity"]["motion_error"] == approx(0.5, abs=1e-4)
    assert metrics["own_velocity"]["moving_iou_1s"] == approx(1 / 3)
    assert metrics["all_obstacle"]["obstacle_recall"] == metrics["all_obstacle"]["blocked_share"] == 1
    assert metrics["all_obstacle"]["obstacle_f1"] < 0.1
    assert (metrics["all_obstacle"]["mover_f1"], metrics["all_obstacle"]["motion_error"]) == (0, None)
    assert metrics["model"]["blocked_share"] < 0.05  # only the cost map's margin is blocked


@pytest.mark.parametrize(("shift_m", "expected_f1"), [(3.8, 1), (4.2, 0)])
def test_match_requires_centroid_within_two_metres_of_footprint(street, shift_m, expected_f1):
    assert (
        compute_metrics(street, generate_forecasts([replace(LEADER, start=(10.03 + shift_m, 0.03))]))["mover_f1"]
        == expected_f1
    )


@pytest.mark.parametrize(("half_size", "expected_f1"), [((3.6, 3), 1), ((3.8, 3), 0)])
def test_match_limits_blob_area(street, half_size, expected_f1):
    assert compute_metrics(street, generate_forecasts(half_size=half_size))["mover_f1"] == expected_f1


def test_second_blob_on_one_mover_is_false_positive(street):
    metrics = compute_metrics(street, generate_forecasts([LEADER, replace(LEADER, start=(10, 2.5))]))
    assert (metrics["mover_precision"], metrics["mover_recall"], metrics["mover_f1"]) == (0.5, 1, approx(2 / 3))


def test_blobs_are_8_connected(street):
    checkerboard = np.indices(Grid().shape).sum(0) % 2
    assert (
        compute_metrics(
            street,
            (replace(hyperframe, occupancy=hyperframe.occupancy * checkerboard) for hyperframe in generate_forecasts()),
        )["mover_f1"]
        == 1
    )


def test_matching_maximises_pair_count(tmp_path):
    clip = write_street(tmp_path / "pair", [LEADER, Car((10, 4), (4, 0))])
    between_both = Car((10, 1.3), (4, 0))
    beside_leader = Car((10, -2.5), (4, 0))
    assert compute_metrics(clip, generate_forecasts([between_both, beside_leader]))["mover_f1"] == 1


@pytest.mark.parametrize(
    ("other_car", "predicted_start", "false_count"),
    [
        (Car((22, -6), (0.75, 0)), (22, -6), 0),
        (Car((22, -6), (2, 0), occlusion=2), (22, -6), 0),
        (Car((30.5, -6), (2, 0)), (28, -6), 0),
        (Car((12, -12.5), (2, 0)), (12, -11), 0),
        (Car((22, -6), (0, 0)), (22, -6), SCORED_FRAME_COUNT),
        (Car((22, -6), (0.4, 0), occlusion=2), (22, -6), SCORED_FRAME_COUNT),
    ],
    ids=["slow", "occluded", "far", "out of view", "parked", "parked and occluded"],
)
def test_blob_is_ignored_on_ignored_object_and_false_on_parked_object(
    tmp_path, other_car, predicted_start, false_count
):
    metrics = compute_metrics(
        write_street(tmp_path / "clip", [LEADER, other_car]),
        generate_forecasts([LEADER, replace(other_car, start=predicted_start)]),
    )
    assert (metrics["movers"], metrics["matched"], metrics["false_movers"]) == (
        SCORED_FRAME_COUNT,
        SCORED_FRAME_COUNT,
        false_count,
    )


def test_motion_error_with_misses_counts_miss_as_no_motion(tmp_path):
    clip = write_street(tmp_path / "clip", [LEADER, Car((20, -6), (2, 0))])
    metrics = compute_metrics(
        clip,
        (replace(hyperframe, displacement_m=hyperframe.displacement_m * 0.75) for hyperframe in generate_forecasts()),
    )
    assert (metrics["motion_error"], metrics["motion_error_with_misses"]) == approx((1 / 4, 3 / 6), abs=1e-4)
    assert [track["recall"] for track in metrics["tracks"]] == [1, 0]


def test_ground_truth_outside_small_grid_counts_as_missed(street):
    metrics = compute_metrics(street, generate_forecasts(grid=Grid((0, -4), 0.2, (20, 40))))
    assert metrics["mover_f1"] == metrics["moving_iou_0s"] == metrics["obstacle_f1"] == metrics["false_free_rate"] == 0
    assert metrics["blocked_share"] > 0.9


def test_scored_region_does_not_depend_on_known(street):
    metrics = compute_metrics(
        street, (replace(hyperframe, known=0 * hyperframe.known) for hyperframe in generate_forecasts([], wall_y=99))
    )
    assert (metrics["mover_f1"], metrics["obstacle_f1"], metrics["false_free_rate"], metrics["blocked_share"]) == (
        0,
        0,
        0,
        1,
    )


def test_false_free_rate_is_one_for_empty_map(street):
    assert compute_metrics(street, generate_forecasts([], wall_y=99))["false_free_rate"] == 1


@pytest.mark.parametrize(
    ("shift_m", "expected_f1"), [(-0.6, 1), (-0.8, 0), (0.2, 0)], ids=["near", "far", "no return there"]
)
def test_obstacle_f1_applies_distance_tolerance(street, shift_m, expected_f1):
    assert compute_metrics(street, generate_forecasts(wall_y=WALL_Y + shift_m))["obstacle_f1"] == approx(
        expected_f1, abs=0.02
    )


def test_obstacle_f1_ignores_cells_on_movers(street):
    metrics = compute_metrics(
        street,
        (
            replace(hyperframe, obstacle=np.maximum(hyperframe.obstacle, hyperframe.occupancy[0]))
            for hyperframe in generate_forecasts()
        ),
    )
    assert metrics["obstacle_f1"] == 1


def test_metric_without_ground_truth_is_none(tmp_path):
    metrics = compute_metrics(write_street(tmp_path / "bare", cars=[]), generate_forecasts())
    assert all(
        metrics[name] is None
        for name in ("mover_f1", "motion_error", "moving_iou_0s", "obstacle_f1", "false_free_rate")
    )


def test_adding_accumulators_pools_counts_and_keeps_per_clip_metrics(street, tmp_path):
    crowded_clip = write_street(tmp_path / "crowd", [Car((20, y), (2, 0)) for y in (-5, 0, 5)])
    metrics = (score_clip(street, generate_forecasts()) + score_clip(crowded_clip, generate_forecasts([]))).metrics()
    assert metrics["mover_recall"] == 0.25
    assert {name: clip["mover_f1"] for name, clip in metrics["clips"].items()} == {"street": 1, "crowd": 0}


def test_scale_lowers_mover_speed_threshold(tmp_path):
    slow_cars = [Car((12, 0), (0.75, 0))]
    clip = write_street(tmp_path / "slow", slow_cars)
    assert [compute_metrics(clip, generate_forecasts(slow_cars), scale=scale)["mover_f1"] for scale in (1, 0.5)] == [
        None,
        1,
    ]


@pytest.mark.parametrize(
    ("corrupt_hyperframes", "message"),
    [
        (lambda frames: frames[:-1], "only 16"),
        (lambda frames: frames + frames[-1:], "more hyperframes"),
        (lambda frames: frames[1:], "another clip"),
    ],
)
def test_score_clip_rejects_hyperframes_that_do_not_match_clip(street, corrupt_hyperframes, message):
    with pytest.raises(InputError, match=message):
        score_clip(street, corrupt_hyperframes(list(generate_forecasts(grid=Grid(shape=(8, 8))))))


def test_field_of_view_depends_on_camera_mounting():
    left_camera = replace(CAMERA, base_from_camera=make_planar_pose(1, 0, np.pi / 2) @ CAMERA.base_from_camera)
    points = np.array([[1, 1.9], [1, 2.1], [10.9, 10], [11.1, 10], [-8.9, 10], [1, -10]])
    assert FieldOfView([left_camera]).contains(points).tolist() == [False, True, True, False, True, False]


@pytest.mark.parametrize("seed", range(3))
def test_height_above_ground_is_robust_to_hills_cars_and_reflections(seed):
    rng = np.random.default_rng(seed)
    xy = rng.uniform([0, -20], [32, 20], (30_000, 2))
    ground = xy @ rng.uniform(-0.08, 0.08, 2) + 0.4 * np.sin(xy[:, 0] / 6 + seed)
    heights = np.zeros(len(xy))
    for centre in rng.uniform([4, -16], [28, 16], (6, 2)):
        heights[(np.abs(xy - centre) < [2.2, 1]).all(-1)] = 1.2
    heights[:20] = -2
    error = compute_height_above_ground(np.c_[xy, ground + heights]) - heights
    assert np.quantile(np.abs(error), 0.99) < 0.15


def test_odometry_jump_does_not_make_parked_car_a_mover(tmp_path):
    clip = write_street(tmp_path / "glitch", [LEADER, Car((22, -6), (0, 0))])
    poses = clip.world_from_base.copy()
    poses[7:9, 0, 3] += 1.3
    metrics = compute_metrics(replace(clip, world_from_base=poses), generate_forecasts())
    assert [track["track"] for track in metrics["tracks"]] == [0]
