"""`hyperframes lidar` and its subcommands."""

import math
from collections.abc import Sequence
from dataclasses import replace
from json import dumps
from pathlib import Path
from typing import Literal

import tyro

from hyperframes_jax.cli.arguments import SetOption, parse_arguments, parse_overrides
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.lidar.config import FUSION_OUTPUTS, FUSION_PRESETS, FusionConfig, FusionOutput, OdometrySettings

DEFAULT_ODOMETRY_SETTINGS = OdometrySettings()


def run_fuse(
    clip: Path,
    /,
    out: Path,
    preset: Literal["default", "highway"] = "default",
    scans: int | None = None,
    decay: float | None = None,
    voxel: float = FusionConfig.voxel_m,
    extent: float = FusionConfig.extent_m,
    heights: tuple[float, float] = FusionConfig.heights_m,
    truncation: float | None = None,
    max_voxels: int = FusionConfig.max_voxels,
    outputs: tuple[FusionOutput, ...] = FUSION_OUTPUTS,
) -> None:
    """Fuse a sliding window of a clip's scans, in the base frame of the newest.

    Args:
        clip: A clip with scans and poses.
        out: A new directory, for one npz file a scan and a video.
        preset: By default 5 scans and a decay of 0.6; for a highway, 3 and 0.5.
        scans: How many scans the window holds, instead of the preset's.
        decay: What a scan's weight is multiplied by with each period, instead of the preset's.
        voxel: The side of a voxel, in metres.
        extent: The side of the square that is covered, in metres.
        heights: The volume's floor and ceiling, in metres above the ground.
        truncation: The range of the distance field on either side of a surface, in metres. By default two voxels.
        max_voxels: The length of the list of sparse voxels.
        outputs: Which arrays to store.
    """
    overrides = parse_overrides((), scans=scans, decay=decay, truncation_m=truncation)
    sizes = {"voxel_m": voxel, "extent_m": extent, "heights_m": heights, "max_voxels": max_voxels}
    config = replace(FUSION_PRESETS[preset], **sizes, **overrides)

    from hyperframes_jax.clips.clip import Clip
    from hyperframes_jax.runtime.clip_fusion import fuse_clip

    outcomes = fuse_clip(Clip.open(clip), out, config, outputs)
    summary = ", ".join(f"{count} {outcome.value}" for outcome, count in outcomes.items())
    print(f"Of {outcomes.total()} scans, {summary}. See {out}")


def run_odometry(
    clip: Path,
    /,
    out: Path,
    map: Path | None = None,
    start: tuple[float, float, float] | None = None,
    wheels: bool = False,
    imu: bool = True,
    give_poses: bool = True,
    settings: tyro.conf.OmitArgPrefixes[OdometrySettings] = DEFAULT_ODOMETRY_SETTINGS,
) -> None:
    """Estimate a clip's poses from its scans, and write them with a map and a report.

    Args:
        clip: A clip directory with scans.
        out: A new directory for poses.tum, poses.kitti, the map and the report.
        map: The output directory of a previous drive. The poses are then in its frame, and its map is extended.
        start: Roughly where the drive begins: x and y in metres, and yaw in radians. By default a map is searched.
        wheels: Use the clip's own poses as wheel odometry, for the directions that the scans do not constrain.
        imu: Use the clip's IMU, if it has one.
        give_poses: If the clip has no poses, store these in it. Poses that it has are never replaced.
    """
    from hyperframes_jax.clips.clip import Clip
    from hyperframes_jax.geometry.poses import make_planar_pose
    from hyperframes_jax.lidar.odometry.clips import lidar_odometry

    opened_clip = Clip.open(clip)
    pose = start and make_planar_pose(*start)
    report = lidar_odometry(
        opened_clip, out, settings, prior_map=map, start=pose, wheels=wheels, imu=imu, give_poses=give_poses
    )
    print(f"{out}: {report['scans']} scans over {report['distance_m']:.1f} m, {report['loops']} loop closures")
    for name, key in (("Residual", "residual_m"), ("Wall thickness", "wall_thickness_m")):
        if report[key]:
            print(f"{name}: median {100 * report[key]['median']:.1f} cm, maximum {100 * report[key]['most']:.1f} cm")
    if unconstrained_count := report["held_by"].get("momentum"):
        print(
            f"Note: {unconstrained_count} scans left a direction unconstrained; an IMU or --wheels would constrain it"
        )
    if give_poses and not opened_clip.has_poses:
        print(f"{clip} now has these poses")


def run_detect(
    clip: Path,
    /,
    out: Path,
    model: str = "sim",
    extent: tuple[float, float, float, float] | None = None,
    min_score: float | None = None,
    frames: int | None = None,
    video: bool = True,
) -> None:
    """Detect the objects in a clip's scans, with their class, box, velocity and track.

    Args:
        clip: A clip with scans. With poses, each scan is fused with those before it.
        out: A new directory, for boxes.csv and a video.
        model: A run directory, a checkpoint directory, a Hugging Face Hub id, or `sim`.
        extent: The lowest and highest x, then y, in metres. By default 0 72 -40 40, and 0 256 -40 40 for a sensor
            with a long range. Time grows with its area.
        min_score: Boxes that score less are left out. By default, the model's own threshold for each class.
            For average precision, or precision and recall curves, use 0.05.
        frames: Fuse only this many scans, instead of the model's number.
        video: Draw each scan with its boxes.
    """
    from hyperframes_jax.runtime.pillar_detector import detect_clip

    detections = detect_clip(clip, out, model, extent_m=extent, min_score=min_score, frames=frames, video=video)
    scans = [boxes for boxes in detections if boxes is not None]
    print(f"{sum(map(len, scans))} boxes in {len(scans)} scans. See {out}")


def run_lift(
    clip: Path,
    /,
    out: Path,
    model: str = "sim",
    boxes: Path | None = None,
    find: tyro.conf.FlagCreatePairsOff[bool] = False,
    video: bool = True,
    min_score: float | None = None,
) -> None:
    """Lift 2D boxes into model-labelled 3D boxes, with the returns in their frustums.

    Args:
        clip: A clip with a camera and scans.
        out: A new directory, for boxes.csv and a video.
        model: A run directory, a checkpoint directory, a Hugging Face Hub id, or `sim`.
        boxes: 2D boxes in KITTI's, COCO's or CVAT's format. By default the clip's own, or else the 2D head's.
        find: Use the 2D head even if the clip has 2D boxes.
        video: Draw each frame's frustums and boxes.
        min_score: The 2D head's boxes that score less are left out. By default, the model's own threshold.
    """
    from hyperframes_jax.runtime.lifter import lift_clip

    lifted = lift_clip(clip, out, model, boxes, find=find, video=video, min_score=min_score)
    frames = [frame_boxes for frame_boxes in lifted if frame_boxes is not None]
    print(f"{sum(map(len, frames))} model-labelled boxes in {len(frames)} frames. See {out}")


def run_train(
    clips: list[Path],
    /,
    config: str,
    out: Path,
    init: str | None = None,
    steps: int | None = None,
    checkpoint_every: int | None = None,
    resume: tyro.conf.FlagCreatePairsOff[bool] = False,
    settings: SetOption = (),
) -> None:
    """Train the pillar or the frustum network on labelled scans, or the LiDAR forecaster without labels.

    Args:
        clips: Clips with scans and 3D boxes; for the forecaster, with scans and poses.
        config: `pillars`, `frustums`, `forecaster`, or a Python file that defines `config`.
        out: The run's directory.
        init: A model to start from: a run, a checkpoint, a Hugging Face Hub id, or `sim`.
        steps: Train up to this step, instead of the config's.
        checkpoint_every: Steps between checkpoints, instead of the config's.
        resume: Continue the run from its newest checkpoint, or start it if it is new.
        settings: Replace any fields of the config, as in `--set batch_size=16`.
    """
    from hyperframes_jax.training.tasks import train_lidar

    overrides = parse_overrides(settings, steps=steps, checkpoint_every=checkpoint_every)
    train_lidar(clips, out, config, init=init, resume=resume, changes=overrides)
    print(f"The model is in {out}")


def run_evaluate(
    clips: list[Path], /, predictions: Path, max_range: float = math.inf, false_alarms: float = 1.0, json: bool = False
) -> None:
    """Score 3D boxes against the clips' labels: KITTI's average precision, mean IoU, and recall by class and range.

    Args:
        clips: Clip directories with labels.
        predictions: The directory that `detect` or `lift` wrote. For several clips, one with a subdirectory a clip.
        max_range: Score nothing farther than this, in metres.
        false_alarms: How many false boxes a scan are allowed, of each class and in each band of range.
        json: Print JSON instead of tables.
    """
    from rich.console import Console

    from hyperframes_jax.clips.clip import Clip
    from hyperframes_jax.evaluation.detection import evaluate_detections, saved_detections
    from hyperframes_jax.viz.tables import make_detection_tables

    opened_clips = [Clip.open(path) for path in clips]
    detections = saved_detections(opened_clips, predictions)
    scores = evaluate_detections(opened_clips, detections, lambda xy: (xy**2).sum(1) ** 0.5 <= max_range, false_alarms)
    if json:
        print(dumps(scores, indent=2, allow_nan=False))
    else:
        Console().print(*make_detection_tables(scores))


COMMANDS = {
    "fuse": (run_fuse, "Fuse a sliding window of scans into occupancy, a distance field, voxels and a BEV image."),
    "odometry": (run_odometry, "Estimate a clip's poses from its scans, and build a map."),
    "detect": (run_detect, "Detect objects in scans, out to 250 m, with their velocities."),
    "lift": (run_lift, "Lift 2D boxes into 3D labels, with the returns in their frustums."),
    "train": (run_train, "Train the pillar or the frustum network on labelled scans, or a forecaster on any scans."),
    "evaluate": (run_evaluate, "Score a model's boxes against a clip's labels."),
}
USAGE = "usage: hyperframes lidar COMMAND [--help] ...\n\n" + "\n".join(
    f"  {name:10}{summary}" for name, (_, summary) in COMMANDS.items()
)


def run_lidar(argv: Sequence[str]) -> None:
    """Run the subcommand that `argv` begins with."""
    name, *arguments = argv or ["--help"]
    if name in ("-h", "--help"):
        print(USAGE)
    elif name in COMMANDS:
        function, _ = COMMANDS[name]
        parse_arguments(function, arguments, f"lidar {name}")
    else:
        raise InputError(f"no command {name!r}\n\n{USAGE}")
