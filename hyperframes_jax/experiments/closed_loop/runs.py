"""Many closed-loop episodes in a resumable directory, with their videos and a summary with 95% confidence intervals."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from scipy.stats import binomtest

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.progress import track_progress
from hyperframes_jax.core.serialization import read_dataclass, write_dataclass
from hyperframes_jax.core.storage import stage_new_directory, stage_new_file
from hyperframes_jax.experiments.closed_loop.episode import (
    POLICIES,
    ClosedLoopConfig,
    Driver,
    EpisodeOutcome,
    PlannerInput,
    SimulatedPerception,
    WorldTruth,
    run_episode,
    to_base_frame,
)
from hyperframes_jax.geometry.boxes import compute_rectangle_corners
from hyperframes_jax.geometry.camera import Image
from hyperframes_jax.geometry.grid import Grid
from hyperframes_jax.geometry.poses import compute_yaw
from hyperframes_jax.models.encoder import Encoder
from hyperframes_jax.models.loading import SavedModel
from hyperframes_jax.sim.scenarios import Scenario, make_scenario
from hyperframes_jax.viz import drawing
from hyperframes_jax.viz.panels import CameraPanel, MapPanel, Planned, find_trails
from hyperframes_jax.viz.video import VideoWriter

FORMAT_VERSION = 1
TRIAL_FILE = "trial.json"
MAX_EPISODES = 10_000
FIRST_SEED = 6000
"""The planner's settings were tuned on lower seeds."""
BOOTSTRAP_RESAMPLES = 2000

COLUMN_WIDTH_PX = 440
COLUMN_GAP_PX = 8
HEADER_HEIGHT_PX = 44


@dataclass(frozen=True)
class TrialRecord:
    """The contents of `trial.json`: what all the episodes in a directory have in common."""

    weights_sha256: str
    loop: ClosedLoopConfig
    scenario: str | None


@dataclass(frozen=True)
class Episode:
    """The contents of `episodes/SEED.json`. The field names are its keys."""

    seed: int
    kind: str
    """The scenario type."""
    outcomes: tuple[EpisodeOutcome, ...]


def drive(
    model: str | Path,
    out: str | Path,
    episodes: int = 100,
    seed: int = FIRST_SEED,
    *,
    loop: ClosedLoopConfig | None = None,
    scenario: str | None = None,
    videos: int = 0,
    resume: bool = False,
) -> dict[str, Any]:
    """Drive simulated episodes by the forecast, the frozen present and the true future, and return the summary.

    Writes `episodes/SEED.json`, `summary.json` and `summary.md`.

    Args:
        model: The camera model.
        out: The output directory.
        episodes: The number of episodes.
        seed: The first episode's seed. The others follow consecutively.
        loop: The frame rate, the planning delay and the timeout.
        scenario: One scenario type for all episodes; by default it depends on the seed.
        videos: The number of episodes, from the first, that get an MP4 beside their JSON file.
        resume: Continue in an `out` that holds episodes of the same model and settings.
    """
    if not 1 <= episodes <= MAX_EPISODES:
        raise InputError(f"episodes must be from 1 to {MAX_EPISODES}, not {episodes}")
    make_scenario(seed, scenario)  # Validates both before anything is written.
    output_directory = Path(out)
    saved_model = SavedModel.load(model)
    loop = loop or ClosedLoopConfig()
    encoder = saved_model.load_encoder()
    _open_trial(output_directory, TrialRecord(_hash_weights(saved_model), loop, scenario), resume)

    paths = {number: output_directory / "episodes" / f"{number}.json" for number in range(seed, seed + episodes)}
    pending_seeds = [episode_seed for episode_seed, path in paths.items() if not path.exists()]
    finished_count = episodes - len(pending_seeds)
    with track_progress("Driving", episodes, finished_count) as update_progress:
        for completed, episode_seed in enumerate(pending_seeds, finished_count + 1):
            video_path = paths[episode_seed].with_suffix(".mp4") if episode_seed < seed + videos else None
            episode = drive_episode(make_scenario(episode_seed, scenario), saved_model, encoder, loop, video_path)
            with stage_new_file(paths[episode_seed]) as staging:
                write_dataclass(staging, episode, FORMAT_VERSION)
            update_progress(completed, episode.kind)

    summary = summarise_episodes([read_dataclass(path, Episode, FORMAT_VERSION) for path in paths.values()])
    (output_directory / "summary.json").write_text(json.dumps({"format_version": FORMAT_VERSION} | summary, indent=1))
    (output_directory / "summary.md").write_text(format_tables(summary) + "\n", "utf-8")
    return summary


def drive_episode(
    scenario: Scenario, model: SavedModel, encoder: Encoder, loop: ClosedLoopConfig, video_path: Path | None = None
) -> Episode:
    """Drive `scenario` with all three policies. With a `video_path`, record them side by side."""
    perception = SimulatedPerception(scenario, model, encoder)
    config = model.settings.model
    if video_path is None:
        outcomes = run_episode(scenario, perception, config, loop)
    else:
        with VideoWriter(video_path, loop.fps) as video:
            writer = EpisodeVideoWriter(scenario, perception, config.grid, video)
            outcomes = run_episode(scenario, perception, config, loop, on_frame=writer.write_frame)
    return Episode(scenario.seed, scenario.scenario_type, tuple(outcomes))


def _hash_weights(model: SavedModel) -> str:
    return hashlib.sha256(b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(model.weights))).hexdigest()


def _open_trial(directory: Path, trial: TrialRecord, resume: bool) -> None:
    """Create `directory` for `trial`, or check that it may be resumed."""
    if not (directory / TRIAL_FILE).exists():
        with stage_new_directory(directory) as staging:
            write_dataclass(staging / TRIAL_FILE, trial, FORMAT_VERSION)
            (staging / "episodes").mkdir()
        return
    if not resume:
        raise InputError(f"{directory}: already holds episodes; add --resume to continue, or choose another directory")
    stored_trial = read_dataclass(directory / TRIAL_FILE, TrialRecord, FORMAT_VERSION)
    if stored_trial != trial:
        raise InputError(f"{directory}: was driven with another model or other settings: {stored_trial}")


class EpisodeVideoWriter:
    """Draws an episode with one column per policy. Outlines on the maps mark the true movers, kerbs and pits."""

    def __init__(self, scenario: Scenario, perception: SimulatedPerception, grid: Grid, video: VideoWriter) -> None:
        self._perception = perception
        self._truth = WorldTruth(scenario.world)
        self._video = video
        camera = perception.camera
        self._camera_panel = CameraPanel(camera, COLUMN_WIDTH_PX, COLUMN_WIDTH_PX * camera.height // camera.width)
        self._map_panel = MapPanel(grid, COLUMN_WIDTH_PX, COLUMN_WIDTH_PX * grid.shape[0] // grid.shape[1])
        self._panels_by_policy: dict[str, Image] = {}

    def write_frame(self, time_s: float, drivers: Sequence[Driver], inputs: dict[str, PlannerInput]) -> None:
        """A `FrameCallback`. A driver that has finished retains its last panels."""
        columns = []
        for driver in drivers:
            if driver.outcome is None and driver.plan is not None:
                planner_input = inputs[driver.policy]
                planned = Planned(driver.robot, planner_input.costs, driver.plan)
                self._panels_by_policy[driver.policy] = self._draw_panels(time_s, driver, planner_input, planned)
            column = np.vstack([_draw_header(driver), self._panels_by_policy[driver.policy]])
            gap = np.full((len(column), COLUMN_GAP_PX, 3), drawing.BACKGROUND, np.uint8)
            columns += [column, gap]
        self._video.write(np.hstack(columns[:-1]))

    def _draw_panels(self, time_s: float, driver: Driver, planner_input: PlannerInput, planned: Planned) -> Image:
        image, hyperframe, _ = planner_input
        if image is None:
            image = self._perception.render_image(driver.trajectory, time_s)
        trails = find_trails(hyperframe)
        top_view = self._map_panel.paint(hyperframe, trails, planned)
        pose = hyperframe.world_from_base
        for footprint in to_base_frame(self._truth.list_hazards(time_s), np.r_[pose[:2, 3], compute_yaw(pose)]):
            outline = self._map_panel.project_points(compute_rectangle_corners(footprint[:3], footprint[3:]))
            drawing.draw_line(top_view, outline, drawing.FOREGROUND, closed=True)
        return np.vstack([self._camera_panel.paint(image, hyperframe, trails, planned), top_view])


def _draw_header(driver: Driver) -> Image:
    header = np.full((HEADER_HEIGHT_PX, COLUMN_WIDTH_PX, 3), drawing.BACKGROUND, np.uint8)
    centre_y = HEADER_HEIGHT_PX / 2
    end_x = drawing.draw_text(header, POLICIES[driver.policy], 10, centre_y, drawing.FOREGROUND, 17, bold=True)
    if outcome := driver.outcome:
        colour = drawing.PLAN if outcome.end == "arrived" else drawing.ALARM
        drawing.draw_text(header, f"{outcome.end} after {outcome.seconds:.1f} s", end_x + 14, centre_y + 1, colour, 16)
    return header


def summarise_episodes(episodes: Sequence[Episode]) -> dict[str, Any]:
    """Return `summary.json`. An estimate is `[value, low, high]`: a Wilson interval for a rate, else a bootstrap's."""
    by_policy = {
        policy: [outcome for episode in episodes for outcome in episode.outcomes if outcome.policy == policy]
        for policy in POLICIES
    }
    summary: dict[str, Any] = {"episodes": len(episodes), "policies": {}, "kinds": {}}
    for policy, outcomes in by_policy.items():
        summary["policies"][policy] = {
            "collisions": _estimate_rate(_indicate_end(outcomes, "collided")),
            "arrivals": _estimate_rate(_indicate_end(outcomes, "arrived")),
            "seconds": _estimate_mean([outcome.seconds for outcome in outcomes if outcome.end == "arrived"]),
            "jerk_mps3": _estimate_mean([outcome.jerk_mps3 for outcome in outcomes]),
        }
    summary["forecast_minus_frozen"] = {
        name: _estimate_mean(_indicate_end(by_policy["forecast"], end) - _indicate_end(by_policy["frozen"], end))
        for name, end in (("collisions", "collided"), ("arrivals", "arrived"))
    }
    for scenario_type in sorted({episode.kind for episode in episodes}):
        is_of_type = np.array([episode.kind == scenario_type for episode in episodes])
        summary["kinds"][scenario_type] = {"episodes": int(is_of_type.sum())} | {
            policy: {end: int(_indicate_end(outcomes, end)[is_of_type].sum()) for end in ("collided", "arrived")}
            for policy, outcomes in by_policy.items()
        }
    return summary


def _indicate_end(outcomes: Sequence[EpisodeOutcome], end: str) -> np.ndarray:
    """Return 1 for each outcome with this `end`, and 0 for the others."""
    return np.array([outcome.end == end for outcome in outcomes], int)


def _estimate_rate(indicators: np.ndarray) -> list[float]:
    interval = binomtest(indicators.sum(), len(indicators)).proportion_ci(method="wilson")
    return [float(indicators.mean()), *map(float, interval)]


def _estimate_mean(values: Sequence[float] | np.ndarray) -> list[float] | None:
    if not len(values):
        return None
    resampled_means = np.random.default_rng(0).choice(values, (BOOTSTRAP_RESAMPLES, len(values))).mean(1)
    return [float(np.mean(values)), *np.percentile(resampled_means, (2.5, 97.5)).tolist()]


def format_tables(summary: dict[str, Any]) -> str:
    """Format a summary as two Markdown tables: by policy, and by scenario type."""
    separator = "|---" * 5 + "|"
    title = f"{summary['episodes']} episodes"
    lines = [_format_row(title, "Collisions", "Arrivals", "Time to arrive, s", "Jerk, m/s³"), separator]
    for policy, estimates in summary["policies"].items():
        cells = map(_format_estimate, estimates.values(), (".0%", ".0%", ".2f", ".1f"))
        lines.append(_format_row(POLICIES[policy], *cells))
    differences = (_format_estimate(estimate, "+.0%") for estimate in summary["forecast_minus_frozen"].values())
    lines.append(_format_row("Forecast minus frozen, paired", *differences, "", ""))

    lines += ["", _format_row("Collisions, arrivals", "Episodes", *POLICIES.values()), separator]
    for scenario_type, counts in summary["kinds"].items():
        cells = (f"{counts[policy]['collided']}, {counts[policy]['arrived']}" for policy in POLICIES)
        lines.append(_format_row(scenario_type, counts["episodes"], *cells))
    return "\n".join(lines)


def _format_row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def _format_estimate(estimate: list[float] | None, format_spec: str) -> str:
    if estimate is None:
        return "n/a"
    value, low, high = (format(number, format_spec) for number in estimate)
    return f"{value} ({low} to {high})"
