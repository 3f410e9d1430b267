"""The traffic of random worlds, and the robot's motion and odometry."""

from collections import Counter

import numpy as np
import pytest

from hyperframes_jax.evaluation.truth import MOTION_TYPES, GroundTruthTracks
from hyperframes_jax.geometry.boxes import compute_footprint_distance
from hyperframes_jax.geometry.poses import make_planar_pose
from hyperframes_jax.sim.motion import STATE_SPEED, Trajectory
from hyperframes_jax.sim.sensors import DriftingOdometry
from hyperframes_jax.sim.world import make_world


@pytest.fixture(scope="module")
def worlds():
    return [make_world(seed) for seed in range(6)]


def detect_behaviours(agent, states, ego_states):
    """Return which behaviours the `states` of `agent` show, relative to the robot's `ego_states`."""
    dx, dy = (states[:, :2] - ego_states[:, :2]).T
    offset = (dx + 1j * dy) * np.exp(-1j * ego_states[:, 2])
    speed_mps = states[:, STATE_SPEED]
    is_ahead = (offset.real > 0) & (np.abs(offset) < 30)
    is_moving_ahead = is_ahead & (speed_mps > 1)
    heading_cosine = np.cos(states[:, 2] - ego_states[:, 2])
    is_leading = is_moving_ahead & (heading_cosine > 0.8) & (abs(speed_mps - ego_states[:, STATE_SPEED]) < 1)
    return {
        f"leading {agent.body.class_name}": is_leading.sum() > 8,
        "oncoming": agent.role == "oncoming" and (is_moving_ahead & (heading_cosine < -0.9)).any(),
        "crossing": agent.role == "crossing" and (is_moving_ahead & (np.abs(heading_cosine) < 0.4)).any(),
        "turning": agent.role == "turning" and np.nanmax(states[:, 2]) - np.nanmin(states[:, 2]) > 1,
        "overtaking": agent.role == "overtaker" and offset.real[0] < 0 < offset.real[-1],
        "stopping": is_moving_ahead.any() and (is_ahead & (speed_mps == 0)).any(),
        "parked": is_ahead.any() and not speed_mps.any(),
    }


def test_traffic_shows_every_behaviour(worlds):
    times_s = np.arange(0, 10, 0.5)
    observed = set()
    for world in worlds:
        ego_states = np.array([world.ego.at(time_s) for time_s in times_s])
        agent_states = np.array([world.compute_agent_states(time_s) for time_s in times_s]).swapaxes(0, 1)
        for agent, states in zip(world.agents, agent_states, strict=True):
            observed |= {
                name for name, is_present in detect_behaviours(agent, states, ego_states).items() if is_present
            }
    expected = {"oncoming", "crossing", "turning", "overtaking", "stopping", "parked", "leading car", "leading cyclist"}
    assert expected <= observed


def test_agents_do_not_overlap_robot(worlds):
    for world in worlds:
        for time_s in np.arange(0, 10, 0.25):
            ego_position = world.ego.at(time_s)[:2]
            for agent, state in zip(world.agents, world.compute_agent_states(time_s), strict=True):
                # The distance is NaN while the agent is absent.
                assert not compute_footprint_distance(ego_position, state[:3], agent.body.size_m[:2]) < 0.9


def test_junction_traffic_has_every_motion_type():
    times_s = np.arange(0, 4, 0.5)
    type_counts = Counter()
    for seed in range(3):
        world = make_world(seed, 4, traffic="junction")
        poses = make_planar_pose(*np.array([world.ego.at(time_s)[:3] for time_s in times_s]).T)
        visible_fraction = np.ones(len(world.agents))
        labels = [world.boxes(time_s, pose, visible_fraction) for time_s, pose in zip(times_s, poses, strict=True)]
        tracks = GroundTruthTracks(labels, times_s, poses)
        for index in range(2, len(times_s)):
            for labelled_object in tracks.compute_objects(index):
                x, y, _ = labelled_object.xy_yaw
                if labelled_object.is_moving and abs(y) < x < 30:
                    type_counts.update(tracks.classify_mover(index, labelled_object.box))
    assert min(type_counts[motion_type] for motion_type in MOTION_TYPES) >= 4


@pytest.mark.parametrize("seed", [0, 1])
def test_ego_trajectory_follows_requested_behaviour(seed):
    def sample_ego_states(behaviour):
        ego = make_world(seed, behaviour=behaviour, layout="open").ego
        return np.array([ego.at(time_s) for time_s in np.arange(0, 10, 0.1)])

    assert sample_ego_states("drive")[:, STATE_SPEED].min() > 2
    assert np.ptp(sample_ego_states("turn")[:, 2]) > 0.8
    assert np.ptp(sample_ego_states("standing"), axis=0).max() < 1e-9
    speeds_mps = sample_ego_states("stop-and-go")[:, STATE_SPEED]
    assert speeds_mps.min() < 0.01
    assert speeds_mps.max() > 2


def test_odometry_drifts_with_distance_and_not_at_rest():
    def measure_errors(speed_mps, seed):
        odometry = DriftingOdometry(Trajectory.straight(0, 0, 0, speed_mps, 20), np.random.default_rng(seed))
        poses = {time_s: make_planar_pose(speed_mps * time_s, 0, 0) for time_s in (1, 20)}
        return [np.linalg.norm(odometry.measure_pose(pose, time_s) - pose) for time_s, pose in poses.items()]

    initial_error, final_error = np.mean([measure_errors(10, seed) for seed in range(8)], 0)
    assert initial_error < 0.3
    assert 1 < final_error < 15
    assert max(measure_errors(0, 0)) < 1e-12
