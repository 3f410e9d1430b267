"""Run a camera or LiDAR forecaster over a recorded clip, and write its forecasts, or the plans made from them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Union

import numpy as np
from jaxtyping import Float

from hyperframes_jax.clips.clip import Clip, Frame
from hyperframes_jax.core.errors import InputError, require_extra
from hyperframes_jax.core.progress import log_info, track_progress
from hyperframes_jax.core.storage import stage_new_directory
from hyperframes_jax.datatypes.hyperframe import FORMAT_VERSION, Hyperframe
from hyperframes_jax.geometry.camera import Image
from hyperframes_jax.geometry.poses import compute_yaw, invert_pose, transform_points
from hyperframes_jax.models.encoder import Encoder
from hyperframes_jax.models.loading import find_model_directory, is_lidar_forecaster, require_model_type
from hyperframes_jax.planning.costs import DEFAULT_CAUTION, CostMap, cost_map
from hyperframes_jax.planning.inputs import check_caution, has_vertical_z, to_float_array
from hyperframes_jax.planning.maps import save_costs, write_nav2_map
from hyperframes_jax.planning.planner import Plan, Planner, PlannerSettings, Twist
from hyperframes_jax.planning.robot import Robot, load_robot
from hyperframes_jax.runtime.forecaster import Forecaster
from hyperframes_jax.viz.panels import Planned
from hyperframes_jax.viz.recording import BLANK_IMAGE, make_clip_painter, open_clip_video, write_forecasts

if TYPE_CHECKING:
    from hyperframes_jax.runtime.lidar_forecaster import LidarForecaster

PLANS_FORMAT_VERSION = 1
MIN_CAR_SENSOR_HEIGHT_M = 1.1
PLANNER_ITERATION_COUNT = 3
MAX_GOAL_COORDINATE_M = 1e6
VELOCITY_WINDOW_NS = 200_000_000
ROUTE_HORIZON_S = 8.0
ROUTE_EXTENSION_M = 200

AnyForecaster = Union[Forecaster, "LidarForecaster"]
FrameRecorder = Callable[[Sequence[Image], Hyperframe], None]


def require_model_inputs(clip: Clip, model: str | Path) -> bool:
    """Raise `InputError` if `clip` lacks the sensor that `model` reads. Return whether that sensor is a LiDAR."""
    model_directory = find_model_directory(model)
    reads_scans = is_lidar_forecaster(model_directory)
    require_model_type(model_directory, "lidar_forecaster" if reads_scans else "camera", model)
    clip.require(camera=not reads_scans, scans=reads_scans)
    return reads_scans


def load_forecaster(
    clip: Clip, model: str | Path, encoder: Encoder | None = None, robot: Robot | None = None
) -> AnyForecaster:
    """Load `model` for the sensors of `clip`. A LiDAR forecaster ignores the returns in the footprint of `robot`."""
    if require_model_inputs(clip, model):
        from hyperframes_jax.runtime.lidar_forecaster import LidarForecaster  # Numba is slow to import.

        return LidarForecaster.load(model, clip.base_from_lidar, robot=robot)
    return Forecaster.load(model, clip.cameras, encoder=encoder)


def forecast_frames(forecaster: AnyForecaster, clip: Clip, odometry: bool = True) -> Iterator[tuple[Frame, Hyperframe]]:
    """Yield each frame of `clip` with its forecast. For a LiDAR forecaster, a frame without a scan is blank."""
    for index, frame in enumerate(clip.frames()):
        if isinstance(forecaster, Forecaster):
            yield frame, forecaster.step(frame.images, frame.world_from_base if odometry else None, frame.timestamp_ns)
        elif odometry:
            scan = clip.scan(index)
            points = np.zeros((0, 3)) if scan is None else scan
            yield frame, forecaster.step(points, frame.world_from_base, frame.timestamp_ns)
        else:
            raise InputError("a LiDAR forecaster needs the clip's poses; `hyperframes lidar odometry` estimates them")


def predict(
    clip: Clip | str | Path,
    model: str | Path,
    out: str | Path,
    odometry: bool = True,
    *,
    mcap: bool = False,
    rerun: bool = False,
) -> None:
    """Forecast every frame of a clip, and write `frames/NNNNNN.npz`, `video.mp4` and `codebook.npz`.

    Args:
        clip: A clip, or its directory.
        model: A run directory, a checkpoint directory, a Hugging Face Hub id, or `sim`.
        out: The output directory, which must not exist.
        odometry: If False, the clip's poses are ignored, and the forecaster estimates them from the images.
        mcap: Also write the ROS 2 bag `forecast/forecast.mcap`.
        rerun: Also write the Rerun recording `forecast.rrd`.
    """
    if mcap:
        require_extra("rosbags", "ros")
    if rerun:
        require_extra("rerun", "rerun")
    clip = clip if isinstance(clip, Clip) else Clip.open(clip)
    forecaster = load_forecaster(clip, model)

    with (
        stage_new_directory(out) as output_directory,
        track_progress(f"Forecasting {clip.name}", len(clip)) as update_progress,
        ExitStack() as exit_stack,
    ):
        recorders: list[FrameRecorder] = []
        if mcap:
            from hyperframes_jax.runtime.ros.messages import record_bag

            bag_directory = output_directory / "forecast"
            recorders.append(exit_stack.enter_context(record_bag(bag_directory, clip, forecaster.codebook_m)))
        if rerun:
            from hyperframes_jax.viz.rerun_recording import record_rerun

            recorders.append(exit_stack.enter_context(record_rerun(output_directory / "forecast.rrd", clip)))

        hyperframes = _record_forecasts(forecast_frames(forecaster, clip, odometry), recorders, update_progress)
        write_forecasts(clip, hyperframes, output_directory, clip.name)
        np.savez_compressed(
            output_directory / "codebook.npz",
            format_version=FORMAT_VERSION,
            trajectories_m=forecaster.codebook_m,
            times_s=forecaster.config.horizon.trajectory_times_s,
        )


def _record_forecasts(
    forecasts: Iterator[tuple[Frame, Hyperframe]],
    recorders: Sequence[FrameRecorder],
    update_progress: Callable[[int, str], None],
) -> Iterator[Hyperframe]:
    """Pass each of `forecasts` to the `recorders`, and yield its hyperframe."""
    start_from_world = None
    for completed_count, (frame, hyperframe) in enumerate(forecasts, 1):
        # Viewers draw in float32 with z up, so their world frame is the first base frame.
        if start_from_world is None:
            start_from_world = invert_pose(hyperframe.world_from_base)
        for record_frame in recorders:
            start_from_base = start_from_world @ hyperframe.world_from_base
            record_frame(frame.images, replace(hyperframe, world_from_base=start_from_base))
        yield hyperframe
        update_progress(completed_count, "")


def plan_clip(
    clip: Clip | str | Path,
    model: str | Path,
    out: str | Path,
    robot: Robot | str | Path | None = None,
    goal: tuple[float, float] | None = None,
    caution: float = DEFAULT_CAUTION,
) -> list[Plan]:
    """Plan at every frame of a clip, and return the plans. The robot moves as recorded, not as planned.

    Args:
        clip: A clip, or its directory.
        model: A run directory, a checkpoint directory, a Hugging Face Hub id, or `sim`.
        out: A new directory for `video.mp4`, `plans.npz`, `costs/NNNNNN.npz` and the last frame's `nav2` map.
        robot: By default the built-in car or rover, depending on the sensor's height.
        goal: x and y in the first frame's base frame. By default the reference line is the recorded route.
        caution: The argument of `cost_map`.
    """
    check_caution(caution)
    clip = clip if isinstance(clip, Clip) else Clip.open(clip)
    require_model_inputs(clip, model)
    is_robot_specified = robot is not None
    if robot is None:
        robot = _select_default_robot(clip)
    world_goal_m = None if goal is None else _to_world_goal(clip, goal)
    robot = load_robot(robot)
    planner = Planner(robot, PlannerSettings(iterations=PLANNER_ITERATION_COUNT))
    plans = []
    with stage_new_directory(out) as output_directory:
        # A default footprint must not filter LiDAR returns, which may be on an obstacle.
        forecaster = load_forecaster(clip, model, robot=robot if is_robot_specified else None)
        painter = make_clip_painter(clip, clip.name)
        (output_directory / "costs").mkdir()
        with (
            open_clip_video(clip, output_directory) as video_writer,
            track_progress(f"Planning {clip.name}", len(clip)) as update_progress,
        ):
            for index, (frame, hyperframe) in enumerate(forecast_frames(forecaster, clip)):
                costs = cost_map(hyperframe, robot, caution=caution)
                reference_line = _sample_route(clip, index) if world_goal_m is None else world_goal_m
                plan = planner.plan(costs, _estimate_twist(clip, index), reference_line)
                plans.append(plan)
                save_costs(costs, output_directory / "costs" / f"{index:06d}.npz")
                image = frame.images[0] if clip.cameras else BLANK_IMAGE
                video_writer.write(painter.paint(image, hyperframe, Planned(robot, costs, plan)))
                update_progress(index + 1, "")
        _write_final_map(costs, output_directory / "nav2")
        _save_plans(plans, output_directory / "plans.npz")
    return plans


def _select_default_robot(clip: Clip) -> str:
    mounting = clip.cameras[0].base_from_camera if clip.cameras else clip.base_from_lidar
    name = "car" if mounting[2, 3] > MIN_CAR_SENSOR_HEIGHT_M else "rover"
    log_info(f"No robot file was given, so this plans for the built-in {name}")
    return name


def _to_world_goal(clip: Clip, goal: tuple[float, float]) -> Float[np.ndarray, "3"]:
    """Validate `goal`, and transform it from the first base frame of `clip` to the world frame."""
    goal_m = to_float_array(goal, "goal", "an x and a y")
    if goal_m.shape != (2,) or not (np.abs(goal_m) < MAX_GOAL_COORDINATE_M).all():
        raise InputError(
            f"the goal must be an x and a y, finite and within {MAX_GOAL_COORDINATE_M / 1000:g} km, not {goal}"
        )
    return transform_points(clip.world_from_base[0], np.r_[goal, 0])


def _write_final_map(costs: CostMap, path: Path) -> None:
    if has_vertical_z(costs.world_from_base):
        write_nav2_map(costs, path, frame="world")
    else:
        log_info("The world's z axis is not vertical, so the Nav2 map is in the last frame's base frame")
        write_nav2_map(costs, path, frame="base")


def _save_plans(plans: Sequence[Plan], path: Path) -> None:
    field_names = ("timestamp_ns", "world_from_base", "path", "twists", "progress_m")
    arrays: dict[str, Any] = {name: np.array([getattr(plan, name) for plan in plans]) for name in field_names}
    arrays["times_s"] = plans[0].times_s
    arrays["reason"] = np.array([str(plan.reason or "") for plan in plans])
    np.savez_compressed(path, format_version=PLANS_FORMAT_VERSION, **arrays)


def _estimate_twist(clip: Clip, index: int) -> Twist:
    """Estimate the velocity at frame `index` from the poses just before it, or just after it for the first frame."""
    if len(clip) == 1:
        return Twist()
    timestamps_ns = clip.timestamps_ns
    end_index = max(index, 1)
    start_index = min(int(np.searchsorted(timestamps_ns, timestamps_ns[end_index] - VELOCITY_WINDOW_NS)), end_index - 1)
    start_from_end = invert_pose(clip.world_from_base[start_index]) @ clip.world_from_base[end_index]
    interval_s = (timestamps_ns[end_index] - timestamps_ns[start_index]) / 1e9
    yaw_rad = float(compute_yaw(start_from_end))
    # On a circular arc, the chord is rotated from the initial velocity by half the yaw.
    velocity_mps = complex(*start_from_end[:2, 3]) * np.exp(-0.5j * yaw_rad) / interval_s
    return Twist(velocity_mps.real, velocity_mps.imag, yaw_rad / interval_s)


def _sample_route(clip: Clip, index: int) -> Float[np.ndarray, "points 3"]:
    """Return the recorded route after frame `index`, with at most one point per metre, extended straight ahead."""
    end_index = np.searchsorted(clip.timestamps_ns, clip.timestamps_ns[index] + round(ROUTE_HORIZON_S * 1e9))
    poses = clip.world_from_base[index:end_index]
    positions_m = poses[:, :3, 3]
    distances_m = np.r_[0, np.linalg.norm(np.diff(positions_m, axis=0), axis=1).cumsum()]
    _, sample_indices = np.unique(distances_m.astype(int), return_index=True)
    end_point_m = transform_points(poses[-1], np.array([ROUTE_EXTENSION_M, 0, 0]))
    return np.vstack([positions_m[sample_indices], end_point_m])
