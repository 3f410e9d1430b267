"""Breakdowns by motion type, range and condition, and the temporal metrics: jitter, flicker and ghosts."""

from dataclasses import replace

import numpy as np
import pytest
from pytest import approx

from hyperframes_jax import Clip, Grid, InputError
from hyperframes_jax.evaluation.metrics import read_conditions
from hyperframes_jax.evaluation.scoring import score_clip
from hyperframes_jax.evaluation.truth import classify_motion
from hyperframes_jax.sim.weather import Conditions
from tests.support.scenes import LEADER, TIMES_S, Car, generate_forecasts, make_forecast, write_street

GRID = Grid((0, -12), 0.4, (90, 60))


@pytest.fixture(scope="module")
def street(tmp_path_factory):
    return write_street(tmp_path_factory.mktemp("clips") / "street")


def compute_metrics(clip, get_cars):
    """Score forecasts that contain the cars `get_cars(frame_index)`."""
    hyperframes = (make_forecast(time_s, get_cars(index), GRID) for index, time_s in enumerate(TIMES_S))
    return score_clip(clip, hyperframes).metrics()


@pytest.mark.parametrize(
    ("class_name", "xy_yaw", "expected"),
    [
        ("car", [(5, 0, 0), (10, 0, 0), (16, 1, 0.3)], ("leading",)),
        ("Cyclist", [(15, 3, 3), (10, 3, 3), (5.5, 3, 3 - np.pi)], ("oncoming",)),
        ("van", [(9, -5, 1.6), (9, 0, 1.6), (9, 3, 1.6)], ("crossing", "braking")),
        ("car", [(5, 0, 0), (10, 1, 0.3), (14, 4, 0.6)], ("leading", "turning")),
        ("human.pedestrian.adult", [(9, -2, 0), (9, 0, 1), (9, 0.5, 2)], ("walker",)),
    ],
)
def test_classify_motion_uses_class_and_trajectory(class_name, xy_yaw, expected):
    assert classify_motion(class_name, np.array([-1.0, 0, 1]), np.array(xy_yaw, float)) == expected


def test_classify_motion_does_not_report_braking_at_end_of_track():
    xy_yaw = np.array([(5.0, 0, 0), (10, 0, 0), (10, 0, 0)])
    assert classify_motion("car", np.array([-1.0, 0, 0]), xy_yaw) == ("leading",)


def test_metrics_are_grouped_by_motion_type_and_range(tmp_path):
    oncoming_car = Car((28, 4), (-2, 0))
    crossing_car = Car((30, -9), (0, 1.5))
    false_car = Car((6, -3), (2, 0))
    clip = write_street(tmp_path / "clip", [LEADER, oncoming_car, crossing_car])
    metrics = compute_metrics(clip, lambda _: [LEADER, oncoming_car, false_car])
    recalls = {motion_type: group["mover_recall"] for motion_type, group in metrics["by_kind"].items()}
    assert recalls == {"leading": 1, "oncoming": 1, "crossing": 0, "turning": None, "braking": None, "walker": None}
    assert metrics["by_kind"]["crossing"]["motion_error_with_misses"] == 1
    assert [band["movers"] for band in metrics["by_range"].values()] == [0, 21, 18]
    assert [band["false_movers"] for band in metrics["by_range"].values()] == [13, 0, 0]


def test_jitter_measures_alternating_error_but_not_constant_error(street):
    constant = compute_metrics(street, lambda _: [replace(LEADER, start=(10.03, 0.83))])
    alternating = compute_metrics(street, lambda index: [replace(LEADER, start=(10.03, 0.03 + 0.8 * (index % 2)))])
    assert constant["position_jitter_m"] < 0.2  # cells are 0.4 m
    assert alternating["position_jitter_m"] == approx(0.8, abs=0.03)
    assert (alternating["motion_jitter_m"], alternating["flicker"]) == (approx(0, abs=1e-4), 0)
    alternating_speed_forecasts = (
        replace(hyperframe, displacement_m=hyperframe.displacement_m * (1 + index % 2 / 4))
        for index, hyperframe in enumerate(generate_forecasts(grid=GRID))
    )
    assert score_clip(street, alternating_speed_forecasts).metrics()["motion_jitter_m"] == approx(1, abs=1e-4)


def test_flicker_counts_one_missed_frame_twice(street):
    assert compute_metrics(street, lambda index: [LEADER] * (index != 8))["flicker"] == approx(2 / 12)


@pytest.mark.parametrize(
    ("velocity", "frames", "ghost_count"),
    [((0, 0), range(17), 1), ((2, 0), range(17), 1), ((0, 0), (5, 7), 1), ((0, 0), (5, 8, 12), 3), ((0, 0), (), 0)],
)
def test_ghosts_count_persistent_false_positive_once(street, velocity, frames, ghost_count):
    metrics = compute_metrics(street, lambda index: [LEADER] + [Car((22, -6), velocity)] * (index in frames))
    assert (metrics["ghosts"], metrics["ghosts_per_minute"]) == (ghost_count, approx(ghost_count * 60 / 3.25))


def test_metrics_are_grouped_by_weather_and_stationary_robot(street, tmp_path):
    rain_clip = write_street(tmp_path / "rain")
    Conditions("rain").write(rain_clip.path)
    pooled = score_clip(street, generate_forecasts(grid=GRID)) + score_clip(rain_clip, generate_forecasts([], GRID))
    assert {name: group["mover_f1"] for name, group in pooled.metrics()["by_condition"].items()} == {"rain": 0}
    stationary_clip = replace(rain_clip, world_from_base=rain_clip.world_from_base[[0] * len(rain_clip)])
    assert read_conditions(stationary_clip) == {"rain", "standing"}


@pytest.mark.parametrize("text", ["rain", '{"format_version": 1, "weather": 3}', '{"format_version": 2}'])
def test_invalid_conditions_error_names_file(tmp_path, text):
    (tmp_path / "conditions.json").write_text(text)
    with pytest.raises(InputError, match=r"conditions\.json"):
        Conditions.read(tmp_path)


def test_unlabelled_frame_has_no_false_positives(tmp_path):
    labels_path = write_street(tmp_path / "clip").path / "labels.csv"
    rows = labels_path.read_text().splitlines()
    labels_path.write_text("\n".join("8,,unlabelled" if row.startswith("8,") else row for row in rows))
    metrics = compute_metrics(Clip.open(labels_path.parent), lambda _: [LEADER])
    assert (metrics["movers"], metrics["false_movers"], metrics["moving_iou_0s"]) == (12, 0, 1)
