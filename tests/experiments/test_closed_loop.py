"""Closed-loop episodes, their summary, and the `drive` and `plan` commands."""

import copy
import json
from dataclasses import replace

import av
import numpy as np
import pytest

from hyperframes_jax import Grid
from hyperframes_jax.cli.main import main
from hyperframes_jax.experiments.closed_loop import runs
from hyperframes_jax.experiments.closed_loop.episode import (
    POLICIES,
    ClosedLoopConfig,
    EpisodeOutcome,
    WorldTruth,
    run_episode,
)
from hyperframes_jax.experiments.closed_loop.runs import Episode, format_tables, summarise_episodes
from hyperframes_jax.models.config import ModelConfig
from hyperframes_jax.planning.maps import load_costs
from hyperframes_jax.planning.robot import ROBOTS
from hyperframes_jax.sim.motion import Trajectory
from hyperframes_jax.sim.ray_casting import RayGrid
from hyperframes_jax.sim.scenarios import SCRIPTS, make_scenario
from hyperframes_jax.sim.solids import ReliefPatch
from hyperframes_jax.sim.world import World

MODEL_CONFIG = ModelConfig(grid=Grid((-8.0, -10.0), 0.4, (88, 48)))
FAST_LOOP = ClosedLoopConfig(fps=2.5, iterations=2)
EXPECTED_HAZARDS = {"kerb": {"edge"}, "drop-off": {"edge"}, "stop-then-turn": set(), "reversing": set()}
"""What a robot without a planner collides with. In the other scenarios it is a mover."""


class OraclePerception:
    """A stub of `SimulatedPerception` that returns the true future. Its forks share the list `calls`."""

    def __init__(self, scenario):
        self.truth = WorldTruth(scenario.world)
        self.calls = []

    def fork_state(self):
        return copy.copy(self)

    def forecast_frame(self, trajectory, time_s):
        robot_time_s = (len(trajectory) - 1) * 0.05
        self.calls.append((time_s, robot_time_s))
        xy_yaw = Trajectory(trajectory).at(time_s)[:3]
        return None, self.truth.make_hyperframe(xy_yaw, time_s, MODEL_CONFIG.grid, np.arange(9) / 4)


def make_episode(seed, ends):
    outcomes = (EpisodeOutcome(policy, end, "", seed, 0, 1, 0) for policy, end in zip(POLICIES, ends, strict=True))
    return Episode(seed, "crossing", tuple(outcomes))


@pytest.mark.parametrize("scenario_type", SCRIPTS)
def test_scripted_trajectory_collides_and_the_true_future_policy_arrives(scenario_type):
    scenario = make_scenario(1000, scenario_type)
    truth = WorldTruth(scenario.world)
    robot = ROBOTS[scenario.platform]
    hazards = {
        truth.find_collision(robot, scenario.world.ego.at(time_s)[:3], time_s) for time_s in np.arange(0, 6, 0.1)
    }
    assert hazards - {None} == EXPECTED_HAZARDS.get(scenario_type, {"mover"})
    assert run_episode(scenario, None, MODEL_CONFIG, FAST_LOOP, ["truth"])[0].end == "arrived"


def test_run_episode_delays_plans_and_only_the_frozen_policy_collides():
    scenario = make_scenario(1003)
    perception = OraclePerception(scenario)
    forecast, frozen, truth = run_episode(scenario, perception, MODEL_CONFIG, FAST_LOOP)
    assert replace(forecast, policy="truth") == truth
    assert truth.end == "arrived"
    assert (frozen.end, frozen.hit) == ("collided", "mover")
    assert all(robot_time_s == pytest.approx(image_time_s + 0.15) for image_time_s, robot_time_s in perception.calls)
    # The policies share one call per frame until their trajectories diverge.
    assert [image_time_s for image_time_s, _ in perception.calls[:4]] == pytest.approx([0, 0.4, 0.8, 1.2])


@pytest.mark.parametrize("height_m", [0.15, -0.8])
def test_rays_intersect_the_top_of_a_kerb_and_the_floor_of_a_pit(height_m):
    world = World(relief=(ReliefPatch(np.array([0, 0, 0.5]), np.array([2.0, 2.0]), height_m),))
    rays = RayGrid(np.array([[[0.0, 0.0], [1.0, 0.0]]]))
    world_from_camera = np.diag([1.0, -1, -1, 1])  # Pointing down.
    world_from_camera[2, 3] = 3
    depth = rays.to_image(rays.cast(world.standing, world_from_camera, world.holes).depth)
    np.testing.assert_allclose(depth[0], [3 - height_m, 3], atol=0.01)


def test_summarise_episodes_gives_wilson_and_paired_intervals():
    episodes = [
        make_episode(
            seed, ("collided" if seed < 10 else "arrived", "collided" if seed < 30 else "timed out", "arrived")
        )
        for seed in range(100)
    ]
    summary = summarise_episodes(episodes)
    assert summary["policies"]["forecast"]["collisions"] == pytest.approx([0.1, 0.0552, 0.1744], abs=1e-4)
    assert summary["forecast_minus_frozen"]["collisions"] == pytest.approx([-0.2, -0.28, -0.12], abs=0.011)
    assert "| Our present, frozen | 30% (22% to 40%) | 0% (0% to 4%) | n/a |" in format_tables(summary)


@pytest.mark.slow
def test_drive_command_resumes_by_episode_and_rejects_other_settings(tiny_run, tmp_path, monkeypatch, capsys):
    driven_seeds = []

    def drive_episode(scenario, *_):
        driven_seeds.append(scenario.seed)
        return make_episode(scenario.seed, ["arrived"] * 3)

    monkeypatch.setattr(runs, "drive_episode", drive_episode)
    command = ["drive", "--model", str(tiny_run), "--out", str(tmp_path / "out"), "--episodes"]
    assert main([*command, "1"]) == 0
    assert main([*command, "2", "--resume"]) == 0
    assert driven_seeds == [6000, 6001]
    assert json.loads((tmp_path / "out" / "summary.json").read_text())["episodes"] == 2
    invalid_calls = [(["3"], "--resume"), (["3", "--resume", "--fps", "10"], "other settings"), (["0"], "from 1")]
    for arguments, message in invalid_calls:
        assert main(command + arguments) == 2
        assert message in capsys.readouterr().err


@pytest.mark.slow
def test_plan_command_plans_and_draws_every_frame(tiny, tiny_run, tmp_path, capsys):
    robot_path = tmp_path / "robot.yaml"
    robot_path.write_text("drive: holonomic\nlength_m: 1\nwidth_m: 1\nmax_speed_mps: 3")
    output_directory = tmp_path / "out"
    command = ["plan", str(tiny.clip.path), "--model", str(tiny_run), "--robot", str(robot_path)]
    command += ["--out", str(output_directory)]
    assert main([*command, "--goal", "nan", "0"]) == 2
    assert not output_directory.exists()
    assert main([*command, "--caution", "nan"]) == 2
    assert "caution must be" in capsys.readouterr().err

    assert main([*command, "--goal", "9", "-1", "--caution", "2"]) == 0
    assert "median progress towards the goal" in capsys.readouterr().out
    with np.load(output_directory / "plans.npz") as plans, av.open(output_directory / "video.mp4") as video:
        assert plans["path"].shape == (len(tiny.clip), 57, 3)
        assert np.isfinite(plans["twists"]).all()
        assert plans["progress_m"].shape == (len(tiny.clip),)
        assert video.streams.video[0].frames == len(tiny.clip)
    assert load_costs(output_directory / "costs" / "000000.npz").radius_m > 0.5
    assert (output_directory / "nav2" / "map.pgm").exists()
    assert main(command) == 2
    assert "already exists" in capsys.readouterr().err
