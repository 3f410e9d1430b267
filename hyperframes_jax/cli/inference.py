"""The commands that use a trained model: `predict`, `evaluate`, `plan`, `export` and `ros`."""

import signal
from collections import Counter
from collections.abc import Iterable, Iterator
from json import dumps
from pathlib import Path
from statistics import median
from typing import Annotated, Any, Literal

import tyro

from hyperframes_jax.cli.arguments import parse_overrides
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.runtime.ros import run_node
from hyperframes_jax.runtime.ros.options import NodeOptions


def run_predict(
    clip: Path, /, model: str, out: Path, odometry: bool = True, mcap: bool = False, rerun: bool = False
) -> None:
    """Forecast every frame of a clip, as a robot would live, and write hyperframes, a video and the codebook.

    Args:
        clip: A clip directory.
        model: A run directory, a checkpoint directory, a Hugging Face Hub id, or `sim`.
        out: A new directory.
        odometry: Use the clip's poses. Without them the forecaster estimates its own from the images, as it goes.
        mcap: Also write a ROS 2 bag for RViz or Foxglove, as forecast/forecast.mcap.
        rerun: Also write a Rerun recording, as forecast.rrd.
    """
    from hyperframes_jax.clips.clip import Clip

    opened_clip = Clip.open(clip)
    from hyperframes_jax.runtime.prediction import predict

    predict(opened_clip, model, out, odometry, mcap=mcap, rerun=rerun)
    print(f"The forecasts are in {out}")


def run_evaluate(
    clips: tyro.conf.Positional[list[Path]],
    model: str | None = None,
    predictions: Path | None = None,
    json: bool = False,
    scale: float = 1.0,
    blank_images: bool = True,
) -> None:
    """Score a model, or saved hyperframes, against the clips' labels and LiDAR, beside the baselines.

    Args:
        clips: Clip directories with labels, scans or both.
        model: A run directory, a checkpoint directory, a Hugging Face Hub id, or `sim`.
        predictions: Instead of a model, the directory that `predict` or `teach` wrote.
        json: Print JSON instead of tables.
        scale: Multiplies every speed and distance in the metrics, for small robots.
        blank_images: Whether to run the model a second time, for the blank-image baseline.
    """
    from rich.console import Console

    from hyperframes_jax.clips.clip import Clip
    from hyperframes_jax.core.progress import track_progress
    from hyperframes_jax.evaluation.runs import evaluate_model, evaluate_predictions
    from hyperframes_jax.viz.tables import make_score_tables

    def show_progress(items: Iterable, count: int, description: str) -> Iterator:
        with track_progress(description, count) as update_progress:
            for done, item in enumerate(items, 1):
                yield item
                update_progress(done, "")

    if model is not None and predictions is None:
        scores = evaluate_model([Clip.open(path) for path in clips], model, scale, show_progress, blank_images)
    elif predictions is not None and model is None:
        scores = evaluate_predictions([Clip.open(path) for path in clips], predictions, scale, show_progress)
    else:
        raise InputError("give either --model or --predictions")
    if json:
        print(dumps(scores, indent=2, allow_nan=False))
    else:
        console = Console()
        console.width = console.width if console.is_terminal else 100
        console.print(*make_score_tables(scores))


def run_plan(
    clip: Path,
    /,
    model: str,
    out: Path,
    robot: str | None = None,
    goal: tuple[float, float] | None = None,
    caution: float = 4.0,
) -> None:
    """Plan a path at every frame of a clip, and write a video of the plans, their cost maps and a Nav2 map.

    Args:
        clip: A clip directory.
        model: A run directory, a checkpoint directory, a Hugging Face Hub id, or `sim`.
        out: A new directory.
        robot: A robot's YAML file, or car, rover or quadruped. By default the sensor's height chooses car or rover.
        goal: Metres ahead of and to the left of where the clip starts. By default it follows the recorded route.
        caution: Multiplies the odds of an obstacle or a mover. A probability of 1 / (1 + caution) blocks a cell.
    """
    from hyperframes_jax.runtime.prediction import plan_clip

    plans = plan_clip(clip, model, out, robot, goal, caution)
    for reason, count in Counter(plan.reason for plan in plans).most_common():
        progress_m = median(plan.progress_m for plan in plans if plan.reason == reason)
        outcome = f"brake: {reason}" if reason else "drive"
        print(f"{count} of {len(plans)} plans {outcome} (median progress towards the goal: {progress_m:.2f} m)")
    print(f"The plans are in {out}")


NetworkType = Literal["camera", "pillars", "frustums"]


def run_export(
    model: str,
    /,
    format: Literal["stablehlo", "onnx"],
    out: Path,
    clip: Path | None = None,
    calibration: Path | None = None,
    camera_height: float | None = None,
    camera_pitch: float | None = None,
    image_size: tuple[int, int] | None = None,
    max_fps: float = 60,
    platform: Literal["cpu", "cuda", "tpu"] = "cpu",
    network: NetworkType | None = None,
    int8: tyro.conf.FlagCreatePairsOff[bool] = False,
    batch: int | None = None,
    max_points: int | None = None,
    extent: tuple[float, float, float, float] | None = None,
) -> None:
    """Write the complete step, from raw image and pose to hyperframe, as one file that runs without this package.

    With neither a clip nor a calibration, the file takes a pinhole camera's intrinsics and mounting as inputs.

    Args:
        model: A run directory, a checkpoint directory, a Hugging Face Hub id, or `sim`.
        format: `stablehlo` is what `jax.export` serialises.
        out: A new file.
        clip: Build in this clip's cameras, with their lenses and mountings.
        calibration: Build in the camera of this calibration file.
        camera_height: Its height above the ground, in metres, where the file states none.
        camera_pitch: How far it looks down from level, in radians.
        image_size: Width and height of the raw images. By default the camera's, or else 1242 375.
        max_fps: The state buffers one second of frames at this rate.
        platform: The platform that StableHLO is lowered for.
        network: Which of the packaged weights `sim` means; by default the camera's. Other models store their type.
        int8: Quantise a LiDAR network, on the scans of --clip.
        batch: How many streams of scans, or how many 2D boxes, a LiDAR network's file takes at once.
        max_points: How many points of a scan it takes.
        extent: The pillar network's lowest and highest x, then y, in metres. By default 0 72 -40 40.
    """
    from hyperframes_jax.clips.clip import Clip
    from hyperframes_jax.geometry.camera import Camera

    network_type = _get_network_type(model, network)
    lidar_options = parse_overrides((), batch=batch, max_points=max_points, extent_m=extent)
    if network_type != "camera":
        camera_options = (calibration, camera_height, camera_pitch, image_size)
        if format != "onnx" or any(option is not None for option in camera_options):
            raise InputError(f"{model}: is a LiDAR network, which exports as onnx, and takes no camera options")
        if int8 != (clip is not None):
            raise InputError("for a LiDAR network, --int8 and --clip go together: the clip's scans set the ranges")
        _export_lidar(network_type, model, out, int8=Clip.open(clip) if clip else None, **lidar_options)
        return
    if int8 or lidar_options:
        raise InputError("--int8, --batch, --max-points and --extent are for the LiDAR networks; see --network")
    if clip and calibration:
        raise InputError("pass --clip or --calibration, not both")
    if not calibration and (camera_height, camera_pitch) != (None, None):
        raise InputError("--camera-height and --camera-pitch go with --calibration")
    cameras = Clip.open(clip).require(poses=False).cameras if clip else None
    if calibration:
        cameras = Camera.from_file(calibration, image_size, camera_height, camera_pitch)
    from hyperframes_jax.runtime.export.files import export_model

    export_model(model, format, out, cameras, image_size=image_size, max_fps=max_fps, platform=platform)
    print(f"The step is in {out}")


def _get_network_type(model: str, requested: NetworkType | None) -> NetworkType:
    if model == "sim":
        return requested or "camera"
    from hyperframes_jax.models.loading import find_model_directory, read_model_type

    model_type = read_model_type(find_model_directory(model))
    network_type: NetworkType = model_type if model_type in ("pillars", "frustums") else "camera"
    if requested not in (None, network_type):
        raise InputError(f"{model}: is a {network_type} model, not a {requested} one")
    return network_type


def _export_lidar(network_type: NetworkType, model: str, out: Path, **options: Any) -> None:
    from hyperframes_jax.runtime.export.lidar import export_frustums, export_pillars

    if network_type == "frustums" and "extent_m" in options:
        raise InputError("--extent is for the pillar network")
    export_network = export_frustums if network_type == "frustums" else export_pillars
    export_network(model, out, **options)
    print(f"The {network_type} network is in {out}")


def run_ros(options: Annotated[NodeOptions, tyro.conf.arg(name="")], ros: Literal[1, 2] | None = None) -> None:
    """Run a node that turns images and odometry into a cost map, its future layers, motion tokens and a path.

    Args:
        ros: ROS's version. By default $ROS_VERSION, or else 1.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the last map is a blocked one
    run_node(options, ros)
