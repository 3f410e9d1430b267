"""`TemporalFusion`, `FusionConfig` and `hyperframes lidar fuse`."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hyperframes_jax.cli.main import main
from hyperframes_jax.clips.clip import Clip, Frame, Recorded
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.datatypes.scan import Scan
from hyperframes_jax.geometry.poses import invert_pose, make_planar_pose, make_pose, transform_points
from hyperframes_jax.lidar.config import FUSION_PRESETS, FusionConfig
from hyperframes_jax.lidar.fusion import Outcome, TemporalFusion

CONFIG = FusionConfig(voxel_m=0.25, extent_m=16, heights_m=(-1, 3), max_voxels=4000)
MILLISECOND_NS = 1_000_000
PERIOD_NS = 100 * MILLISECOND_NS
IDENTITY = np.eye(4)


def make_points(*positions):
    """Return `positions` as scan rows with an intensity of 0.5."""
    return np.array([(*position, 0.5) for position in positions], np.float32)


def compute_voxel_index(position):
    return tuple(np.floor((np.asarray(position) - CONFIG.origin_m) / CONFIG.voxel_m).astype(int).T)


def collect_outputs(fusion):
    return [fusion.occupancy, *fusion.distance_field(), fusion.bev(), *vars(fusion.voxels()).values()]


def generate_random_steps(seed, step_count):
    """Return the arguments of `add_points` for random scans along a random walk, far from the world's origin."""
    rng = np.random.default_rng(seed)
    x, y, yaw = (np.cumsum(rng.normal(0, (0.5, 0.5, 0.2), (step_count, 3)), 0) + np.array([5e5, 4e6, 0])).T
    poses = make_planar_pose(x, y, yaw)
    scans = [rng.uniform((-9, -9, -2, 0), (9, 9, 4, 1), (rng.integers(0, 600), 4)).astype(np.float32) for _ in poses]
    return list(zip(scans, range(0, step_count * PERIOD_NS, PERIOD_NS), poses, strict=True))


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.integers(6, 12))
def test_evicted_scans_do_not_affect_outputs(seed, step_count):
    steps = generate_random_steps(seed, step_count)
    streamed_fusion = TemporalFusion(CONFIG)
    for step in steps:
        streamed_fusion.add_points(*step)
        streamed_fusion.distance_field()
    reference_fusion = TemporalFusion(CONFIG)
    for step in steps[-5:]:
        reference_fusion.add_points(*step)
    for actual, expected in zip(collect_outputs(streamed_fusion), collect_outputs(reference_fusion), strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_outputs_match_dense_reference():
    steps = generate_random_steps(1, 7)
    fusion = TemporalFusion(CONFIG)
    for step in steps:
        fusion.add_points(*step)

    expected = np.zeros(CONFIG.shape)
    base_from_world = invert_pose(steps[-1][2])
    for age, (points, _, pose) in enumerate(reversed(steps[-5:])):
        indices = np.unique(compute_voxel_index(transform_points(base_from_world @ pose, points[:, :3])), axis=1)
        is_inside = ((indices.T >= 0) & np.less(indices.T, CONFIG.shape)).all(1)
        expected[*indices[:, is_inside]] += 0.6**age
    assert (np.abs(fusion.occupancy - expected.clip(max=1)) > 1e-5).sum() < 0.01 * (expected > 0).sum()

    voxels = fusion.voxels()
    assert voxels.count == np.count_nonzero(fusion.occupancy)
    assert (voxels.indices[voxels.count :] == -1).all()
    point_indices = np.transpose(compute_voxel_index(voxels.points[: voxels.count, :3]))
    np.testing.assert_array_equal(point_indices, voxels.indices[: voxels.count])
    np.testing.assert_array_equal(fusion.bev()[..., 0], fusion.occupancy.max(-1))


def test_weights_decay_with_age_and_voxel_list_keeps_largest_weights():
    fusion = TemporalFusion(replace(CONFIG, max_voxels=2))
    periods = (0, 1, 2, 4)
    for period in periods:
        points = make_points((period + 0.1, 0.1, 1), (np.nan, 0, 0), (np.inf, 0, 0), (1e30, 0, 0))
        fusion.add_points(points, period * PERIOD_NS, IDENTITY)
    occupancies = [fusion.occupancy[compute_voxel_index((period + 0.1, 0.1, 1))] for period in periods]
    assert occupancies == pytest.approx(0.6 ** np.r_[4, 3, 2, 0])
    assert sorted(fusion.voxels().weights) == pytest.approx([0.36, 1])
    np.testing.assert_allclose(fusion.bev()[compute_voxel_index((4.1, 0.1, 1))[:2]], (1, 1, 1, 0.5), atol=1e-5)


def test_distance_field_crosses_zero_at_wall():
    fusion = TemporalFusion(CONFIG, make_pose(np.eye(3), (0, 0, 1)))
    y, z = np.mgrid[-1:1:0.05, 0:2:0.05].reshape(2, -1)
    for step in range(3):
        wall_points = np.c_[np.full_like(y, 5.1 - 0.3 * step), y, z, np.zeros_like(y)]
        fusion.add_points(wall_points, step * PERIOD_NS, make_planar_pose(0.3 * step, 0, 0))
    _, y_index, z_index = compute_voxel_index((0, 0.1, 1))
    distances_m, weights = (volume[:, y_index, z_index] for volume in fusion.distance_field())
    x = CONFIG.origin_m[0] + (np.arange(len(weights)) + 0.5) * CONFIG.voxel_m
    assert 4 <= (weights > 0).sum() <= 6
    assert (distances_m[weights == 0] == 0.5).all()
    np.testing.assert_allclose(distances_m[weights > 0], (4.5 - x[weights > 0]).clip(-0.5, 0.5), atol=0.02)


def test_add_scan_drops_scans_without_pose_or_out_of_order():
    fusion = TemporalFusion(CONFIG)
    points = make_points((2.1, 0.1, 1))
    assert fusion.add_scan(Scan(points, 0)) is Outcome.NO_POSE
    fusion.add_pose(100 * MILLISECOND_NS, IDENTITY)
    assert fusion.add_scan(Scan(points, 94 * MILLISECOND_NS)) is Outcome.NO_POSE
    assert fusion.add_scan(Scan(points, 105 * MILLISECOND_NS)) is Outcome.FUSED

    fusion.add_pose(300 * MILLISECOND_NS, make_planar_pose(2, 0, 0))
    fusion.add_pose(2000 * MILLISECOND_NS, make_planar_pose(9, 0, 0))
    fusion.add_pose(200 * MILLISECOND_NS, IDENTITY * np.nan)
    assert fusion.add_scan(Scan(points, 200 * MILLISECOND_NS))
    np.testing.assert_allclose(fusion.world_from_base, make_planar_pose(1, 0, 0))

    expected_occupancy = fusion.occupancy.copy()
    outcomes = [fusion.add_scan(Scan(points + 1, time_ms * MILLISECOND_NS)) for time_ms in (200, 150, 306, 1000)]
    assert outcomes == [Outcome.OUT_OF_ORDER] * 2 + [Outcome.NO_POSE] * 2
    assert not any(outcomes)
    np.testing.assert_array_equal(fusion.occupancy, expected_occupancy)


@pytest.mark.parametrize("period_ms", [20, 100, 500])
def test_gap_over_three_periods_rebuilds_window(period_ms):
    fusion = TemporalFusion(CONFIG)
    outcomes = [
        fusion.add_points(make_points((period / 2, 0, 1)), int(period * period_ms * MILLISECOND_NS), IDENTITY)
        for period in (0, 1, 2, 5, 6, 9.1)
    ]
    assert outcomes == [Outcome.FUSED] * 5 + [Outcome.REBUILT]
    assert len(fusion) == np.count_nonzero(fusion.occupancy) == 1
    fusion.reset()
    assert not fusion.occupancy.any()
    assert fusion.add_points(make_points((1, 0, 1)), 0, IDENTITY)


def test_add_scan_deskews_with_buffered_poses():
    fusion = TemporalFusion(CONFIG)
    for time_ms in (0, 100, 200):
        fusion.add_pose(time_ms * MILLISECOND_NS, make_planar_pose(time_ms / 50, 0, 0))
    offsets_s = np.array([-0.05, 0, 0.05])
    points = make_points(*((4.1 - 20 * offset_s, 0.1, 1) for offset_s in offsets_s))
    fusion.add_scan(Scan(points, 100 * MILLISECOND_NS, offsets_s))
    assert np.argwhere(fusion.occupancy).tolist() == [list(compute_voxel_index((4.1, 0.1, 1)))]


def test_steady_state_step_allocates_no_volume():
    fusion = TemporalFusion()
    for step in generate_random_steps(2, 3):
        tracemalloc.start()
        fusion.add_points(*step)
        fusion.distance_field()
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak_bytes < fusion.occupancy.nbytes / 20


def test_fusion_presets_have_documented_values():
    actual = [(config.voxel_m, config.scans, config.decay) for config in FUSION_PRESETS.values()]
    assert actual == [(0.15, 5, 0.6), (0.15, 3, 0.5)]


@pytest.mark.parametrize(
    "fields", [{"voxel_m": 0.01}, {"voxel_m": np.nan}, {"decay": 0}, {"scans": 0}, {"heights_m": (2, 1)}]
)
def test_fusion_config_rejects_invalid_values(fields):
    with pytest.raises(InputError):
        FusionConfig(**fields)


def test_fuse_command_writes_fixed_size_arrays(tmp_path):
    steps = generate_random_steps(3, 5)
    recording = [Recorded(Frame([], pose, timestamp_ns), scan) for scan, timestamp_ns, pose in steps]
    clip = Clip.write(tmp_path / "clip", [], recording)
    output_directory = tmp_path / "out"
    command = ["lidar", "fuse", str(clip.path), "--preset", "highway", "--extent", "12", "--out", str(output_directory)]
    assert main(command) == 0
    assert (output_directory / "video.mp4").exists()
    frames = [np.load(path) for path in sorted(output_directory.glob("frames/*.npz"))]
    assert [int(frame["scans"]) for frame in frames] == [1, 2, 3, 3, 3]
    for frame in frames:
        assert frame["occupancy"].shape == frame["tsdf_m"].shape == (80, 80, 40)
        assert frame["bev"].shape == (80, 80, 4)
        assert frame["voxel_points"].shape == (200_000, 4)
        is_occupied = frame["occupancy"] > 0
        assert is_occupied.sum() == frame["voxel_count"]
        assert np.isfinite(frame["tsdf_m"][is_occupied]).all()
    assert main(command) == 2
