"""The camera teacher and its stages, on simulated streets."""

import shutil
from dataclasses import astuple, replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from hyperframes_jax.cli.main import main
from hyperframes_jax.clips.clip import Clip, Frame, Recorded
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.datatypes.hyperframe import Hyperframe, get_frame_path
from hyperframes_jax.evaluation.scoring import score_clip
from hyperframes_jax.geometry.camera import Camera
from hyperframes_jax.geometry.poses import BASE_FROM_OPTICAL, invert_pose, make_planar_pose, make_pose
from hyperframes_jax.models.encoder import Encoder
from hyperframes_jax.planning.costs import cost_map
from hyperframes_jax.runtime.forecaster import Forecaster
from hyperframes_jax.runtime.live_odometry import LiveOdometry
from hyperframes_jax.sim.bodies import make_body
from hyperframes_jax.sim.motion import STEP_S, Trajectory
from hyperframes_jax.sim.render import Renderer
from hyperframes_jax.sim.sensors import Imager, PlainLidar
from hyperframes_jax.sim.traffic import Agent
from hyperframes_jax.sim.world import make_world
from hyperframes_jax.teachers.camera import split_camera_windows, teach
from hyperframes_jax.teachers.config import TeacherConfig
from hyperframes_jax.teachers.encoded_clip import EncodedClip
from hyperframes_jax.teachers.monocular.depth import load_head
from hyperframes_jax.teachers.monocular.detection import MoverDetection
from hyperframes_jax.teachers.monocular.flow import FlowSequence, compute_flow_sequence
from hyperframes_jax.teachers.monocular.scene import Reconstruction, fit_ground_slope
from hyperframes_jax.teachers.monocular.triangulation import triangulate_frame
from hyperframes_jax.teachers.teaching import to_hyperframe

pytestmark = pytest.mark.usefixtures("encode_once")

CAMERA = Camera(
    "front",
    448,
    168,
    np.array([[300, 0, 223.5], [0, 300, 83.5], [0, 0, 1]]),
    make_pose(np.eye(3), (0, 0, 1.6)) @ BASE_FROM_OPTICAL,
)
CLIP_DURATION_S = 2.6


def make_arc_trajectory(speed_mps, yaw_rate):
    yaws = yaw_rate * np.arange(0, 6, STEP_S)
    radius_m = speed_mps / yaw_rate
    return Trajectory(np.column_stack([radius_m * np.sin(yaws), radius_m * (1 - np.cos(yaws)), yaws]))


STRAIGHT_EGO = Trajectory.straight(0, 0, 0, 5, 6)
TURNING_EGO = make_arc_trajectory(4, 0.2)
LEADING_VAN = Trajectory.straight(13, 0, 0, 5, 6)
SCENARIOS = {
    "leading van at the ego speed, 5 fps": (STRAIGHT_EGO, LEADING_VAN, 5),
    "leading van at the ego speed, 30 fps": (STRAIGHT_EGO, LEADING_VAN, 30),
    "stationary camera": (Trajectory.standing(0, 0), Trajectory.straight(13, -3, np.pi / 2, 3, 6), 10),
    "turning camera": (TURNING_EGO, Trajectory.straight(12, 1.5, 0.35, 5, 6), 10),
}


def get_ego_pose(world, time_s):
    return make_planar_pose(*world.ego.at(time_s)[:3])


def make_street(ego_trajectory=STRAIGHT_EGO, van_trajectory=LEADING_VAN):
    """Make an open road with one moving van and one parked car. The trajectories are relative to the initial pose."""
    rng = np.random.default_rng(0)
    world = make_world(4, 3, (5, 6), "standing", "open")

    def to_world_frame(trajectory):
        poses = get_ego_pose(world, 0) @ make_planar_pose(*trajectory.xy_yaw.T)
        return Trajectory(np.column_stack([poses[:, :2, 3], trajectory.xy_yaw[:, 2] + world.ego.at(0)[2]]))

    van = Agent(make_body("van", rng), to_world_frame(van_trajectory))
    parked_car = Agent(make_body("car", rng), to_world_frame(Trajectory.standing(22, -3.5)))
    return replace(world, agents=(van, parked_car), ego=to_world_frame(ego_trajectory))


def render_image(renderer, time_s, rng, exposure_time_s=0):
    rendered = renderer.picture(get_ego_pose(renderer.world, time_s), time_s)
    return Imager().expose(rendered.brightness, exposure_time_s, rng)


def record_clip(path, world, fps):
    rng = np.random.default_rng(0)
    renderer = Renderer(world, CAMERA)
    lidar = PlainLidar(make_pose(np.eye(3), (0, 0, 1.7)), 32)

    def record_frame(time_s):
        pose = get_ego_pose(world, time_s)
        rendered = renderer.picture(pose, time_s)
        frame = Frame([Imager().expose(rendered.brightness, time_s, rng)], pose, round(time_s * 1e9))
        scan = lidar.capture_scan(world, pose, time_s, rng) if fps <= 10 else None
        return Recorded(frame, scan, world.boxes(time_s, pose, rendered.visible_fraction))

    return Clip.write(path, [CAMERA], map(record_frame, np.arange(0, CLIP_DURATION_S, 1 / fps)), lidar.base_from_lidar)


def compute_targets(clip, encoder, config=None, frames=None):
    return [targets for _, targets in teach(EncodedClip(clip, encoder), config, frames)]


def compute_mean_step_rotation(poses):
    return Rotation.from_matrix((invert_pose(poses[:-1]) @ poses[1:])[:, :3, :3]).magnitude().mean()


@pytest.fixture(scope="module")
def encoder():
    return Encoder.load(patch_budget=384)


@pytest.fixture(scope="module")
def short_clip(tmp_path_factory):
    return record_clip(tmp_path_factory.mktemp("teacher") / "clip", make_street(), 5)


@pytest.mark.slow
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_teach_detects_mover_and_its_motion(scenario, encoder, tmp_path):
    ego_trajectory, van_trajectory, fps = SCENARIOS[scenario]
    clip = record_clip(tmp_path / "clip", make_street(ego_trajectory, van_trajectory), fps)
    hyperframes = [to_hyperframe(clip, frame, targets) for frame, targets in teach(EncodedClip(clip, encoder))]
    metrics = score_clip(clip, hyperframes).metrics()
    assert metrics["mover_f1"] > 0.8
    assert metrics["motion_error"] < 0.3


@pytest.mark.slow
def test_teach_does_not_depend_on_labels_or_scans(short_clip, encoder, tmp_path):
    unlabelled_path = shutil.copytree(short_clip.path, tmp_path / "unlabelled")
    shutil.rmtree(unlabelled_path / "scans")
    (unlabelled_path / "labels.csv").unlink()
    expected = list(map(astuple, compute_targets(short_clip, encoder)))
    actual = list(map(astuple, compute_targets(Clip.open(unlabelled_path), encoder)))
    assert len(expected) == len(short_clip)
    for expected_leaf, actual_leaf in zip(jax.tree.leaves(expected), jax.tree.leaves(actual), strict=True):
        np.testing.assert_array_equal(actual_leaf, expected_leaf)


def test_teach_marks_parked_car_as_obstacle_and_unobserved_cells_as_unknown(short_clip, encoder):
    (targets,) = compute_targets(short_clip, encoder, frames=[5])  # after 1 s and 5 m
    x, y = np.moveaxis(targets.grid.centres(), -1, 0)
    assert targets.obstacle[(np.abs(x - 17) < 3) & (np.abs(y + 3.5) < 1.2)].sum() > 10
    assert targets.drivable[(np.abs(x - 6) < 2) & (np.abs(y) < 1)].mean() > 0.9
    assert not (targets.drivable | targets.obstacle | targets.known)[x < -4].any()


def test_flow_sequence_reduces_rotation_noise_and_triangulates_metric_depth():
    rng = np.random.default_rng(0)
    world = make_street()
    renderer = Renderer(world, CAMERA)
    times_s = np.arange(7) / 10
    poses = np.array([get_ego_pose(world, time_s) for time_s in times_s])
    images = [render_image(renderer, time_s, rng) for time_s in times_s]
    noisy_poses = poses @ make_pose(Rotation.from_rotvec(rng.normal(0, 0.002, (7, 3))).as_matrix(), (0, 0, 0))
    sequence = compute_flow_sequence(CAMERA, images, noisy_poses, times_s)
    assert compute_mean_step_rotation(sequence.world_from_base) < compute_mean_step_rotation(noisy_poses) / 4

    inverse_depth = triangulate_frame(sequence, 3)
    truth = Renderer(world, sequence.camera).truth(poses[3], times_s[3])
    is_scored = (inverse_depth > 0) & (truth.depth_m < 25) & (truth.instance != 0)
    assert is_scored.sum() > 1000
    assert np.median(np.abs(inverse_depth[is_scored] * truth.depth_m[is_scored] - 1)) < 0.06


@pytest.mark.parametrize("seed", range(20))
def test_split_camera_windows_partitions_frames_within_limits(seed, short_clip, encoder):
    rng = np.random.default_rng(seed)
    gaps_s = np.where(rng.random(rng.integers(1, 4000)) < 0.001, 2, 1 / rng.uniform(5, 60))
    encoded = EncodedClip(replace(short_clip, timestamps_ns=(gaps_s.cumsum() * 1e9).astype(np.int64)), encoder)
    windows = list(split_camera_windows(encoded))
    assert [frame for _, frame_range in windows for frame in frame_range] == list(range(len(gaps_s)))
    for keyframes, _ in windows:
        assert len(keyframes) <= encoded.max_keyframes
        assert (np.diff(encoded.clip.timestamps_ns[keyframes]) <= 5e8).all()


@pytest.mark.parametrize("frame_count", [1, 3])
def test_teach_gives_finite_targets_and_no_movers_for_black_images(frame_count, encoder, tmp_path):
    image = np.zeros((CAMERA.height, CAMERA.width, 3), np.uint8)
    frames = (Frame([image], make_planar_pose(index / 2, 0, 0), index * 10**8) for index in range(frame_count))
    frame_targets = compute_targets(Clip.write(tmp_path / "clip", [CAMERA], map(Recorded, frames)), encoder)
    assert len(frame_targets) == frame_count
    for targets in frame_targets:
        assert np.isfinite(targets.height_m).all() and np.isfinite(targets.depth_m).all()
        assert not len(targets.movers.valid)


@pytest.mark.slow
def test_teach_command_writes_video_and_hyperframes_without_tokens(short_clip, tmp_path):
    assert main(["teach", str(short_clip.path), "--out", str(tmp_path / "out")]) == 0
    last_hyperframe = Hyperframe.load(get_frame_path(tmp_path / "out", len(short_clip) - 1))
    assert (last_hyperframe.timestamp_ns, last_hyperframe.token) == (short_clip.timestamps_ns[-1], None)
    assert last_hyperframe.occupancy[0].any()
    assert (tmp_path / "out" / "video.mp4").stat().st_size > 10_000


@pytest.mark.slow
def test_depth_command_trains_head_that_teach_uses(short_clip, tiny_dinov2, encoder, tmp_path):
    path = tmp_path / "depth.safetensors"
    command = ["depth", str(short_clip.path), "--encoder", str(tiny_dinov2), "--steps", "10", "--out", str(path)]
    assert main(command) == 0
    assert load_head(path)[1] == str(tiny_dinov2)
    config = TeacherConfig(depth_model=str(path))
    assert config.compute_fingerprint() != TeacherConfig().compute_fingerprint()
    (custom_targets,) = compute_targets(short_clip, encoder, config, [5])
    (default_targets,) = compute_targets(short_clip, encoder, TeacherConfig(), [5])
    assert custom_targets.depth_m.shape == default_targets.depth_m.shape
    assert not np.allclose(custom_targets.depth_m, default_targets.depth_m)


@pytest.mark.slow
def test_rear_camera_extends_targets_and_forecast(encoder, tmp_path):
    rng = np.random.default_rng(0)
    world = make_street()
    rear_camera = replace(CAMERA, name="rear", base_from_camera=make_planar_pose(0, 0, np.pi) @ CAMERA.base_from_camera)
    renderers = [Renderer(world, camera) for camera in (CAMERA, rear_camera)]

    def record_frame(time_s):
        images = [render_image(renderer, time_s, rng, exposure_time_s=time_s) for renderer in renderers]
        return Recorded(Frame(images, get_ego_pose(world, time_s), round(time_s * 1e9)))

    clip = Clip.write(tmp_path / "clip", [CAMERA, rear_camera], map(record_frame, np.arange(6) / 10))
    (targets,) = compute_targets(clip, encoder, frames=[3])
    forecaster = Forecaster.load("sim", clip.cameras)
    *_, forecast = (forecaster.step(frame.images, frame.world_from_base, frame.timestamp_ns) for frame in clip.frames())
    assert (targets.depth_m > 0).all()
    for grid, is_free in ((targets.grid, targets.drivable), (forecast.grid, cost_map(forecast).enterable[0])):
        x, y = np.abs(np.moveaxis(grid.centres(), -1, 0))
        assert is_free[(np.abs(x - 7.2) < 0.6) & (y < 1)].mean() > 0.8


def test_live_odometry_estimates_path_from_images():
    rng = np.random.default_rng(0)
    world = make_street(TURNING_EGO)
    renderer = Renderer(world, CAMERA)
    odometry = LiveOdometry(CAMERA)
    for index in range(12):
        actual = odometry.estimate_pose(render_image(renderer, index / 10, rng), index * 10**8)
    expected = invert_pose(get_ego_pose(world, 0)) @ get_ego_pose(world, 1.1)
    assert np.linalg.norm(actual[:3, 3] - expected[:3, 3]) < 0.1 * np.linalg.norm(expected[:3, 3])
    np.testing.assert_allclose(actual[:3, :3], expected[:3, :3], atol=0.02)


@pytest.mark.parametrize("slope", [0.0, 0.05, -0.04])
def test_fit_ground_slope_recovers_slope_from_approaching_pedestrian(slope):
    def make_detection(frame):
        depth_m = 16 - frame / 16
        foot_row, head_row = (round(83.5 + 300 * (1.6 - slope * depth_m - z) / depth_m) for z in (0, 1.75))
        rows = np.array([head_row + 1, foot_row])
        return MoverDetection(frame, rows, np.array([200, 204]), depth_m, 0.1, 1, 0, 1, True)

    sequence = FlowSequence(CAMERA, np.arange(130) / 10, np.tile(CAMERA.base_from_camera, (130, 1, 1)), *[None] * 3)
    level_reconstruction = Reconstruction(sequence, [], [np.zeros(3)], [])
    track = SimpleNamespace(detections=[make_detection(frame) for frame in range(130)])
    scene = SimpleNamespace(reconstruction=level_reconstruction, tracks=[track])
    reconstruction = fit_ground_slope(scene) or level_reconstruction
    assert reconstruction.planes[0][0] == pytest.approx(slope, abs=0.006)


def test_load_head_error_names_corrupt_file(tmp_path):
    (tmp_path / "depth").write_text("not weights")
    with pytest.raises(InputError, match="depth: not a readable depth model"):
        load_head(tmp_path / "depth")
