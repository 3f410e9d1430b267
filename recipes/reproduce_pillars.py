"""Train the packaged pillar weights, and compare the ways to use earlier scans: python recipes/reproduce_pillars.py DIR

One model learns with concatenation. The others continue from it for equal steps. All are scored on unseen worlds.
A second call resumes after an interruption. Separate processes may work on the variants side by side.
"""

import json
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from hyperframes_jax.cli.process import tune_process

if __name__ == "__main__":
    tune_process()

import jax
import numpy as np
import tyro

from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.core.storage import stage_new_file
from hyperframes_jax.evaluation.detection import Matches, evaluate_detections
from hyperframes_jax.evaluation.sightings import Sightings
from hyperframes_jax.experiments.runner import run_jobs
from hyperframes_jax.geometry.boxes import Box
from hyperframes_jax.geometry.poses import invert_pose, make_planar_pose
from hyperframes_jax.models.loading import PillarModel
from hyperframes_jax.models.pillars.config import KITTI_EXTENT_M, Extent, PillarConfig
from hyperframes_jax.runtime.export.lidar import PILLAR_STATE_NAMES, export_pillars
from hyperframes_jax.runtime.pillar_detector import PillarDetector, detect_frames, is_in_extent, pad_points
from hyperframes_jax.sim.simulate import simulate
from hyperframes_jax.training.lidar_config import CropSamplingConfig, PillarTraining
from hyperframes_jax.training.tasks.pillar_dataset import ScanDataset, ScanIndex
from hyperframes_jax.training.tasks.pillars import train_pillars

FAR = {"layout": "far", "sensor": "long128", "sector_deg": 50}
STREET = {"layout": "street", "sensor": "kitti64", "sector_deg": 100}
OTHERS = (
    *[STREET] * 5,
    STREET | {"sector_deg": 360},
    STREET | {"sensor": "long128", "sector_deg": 60},
    STREET | {"platform": "rover"},
)
TRAINING_SEED, TEST_SEED, SECONDS = 100_000, 900_000, 1.4
FRAMES = 5
VARIANTS = {"one_scan": PillarConfig(frames=1)} | {
    fusion: PillarConfig(frames=FRAMES, fusion=fusion) for fusion in ("concatenation", "window", "sum", "attention")
}
PACKAGED = "concatenation"
POSE_NOISES = {"plain": 0.0, "noisy": 0.1}
"""The standard deviation of each pose's noise, in metres along x and y and in degrees of yaw. It adds to the drift."""
GROUPS = {
    "small": ("pedestrian", "cone"),
    "pedestrian": ("pedestrian",),
    "cone": ("cone",),
    "cyclist": ("cyclist",),
    "vehicles": ("car", "van", "truck"),
}
RANGES_M = ((0, 250), (0, 50), (50, 100), (100, 250), (100, 150), (150, 200), (200, 250))
MIN_SCORE, ONNX_POINTS = 0.03, 40_960


@dataclass(frozen=True)
class RecipeSize:
    far_worlds: int
    street_worlds: int
    test_worlds: int
    base_steps: int
    steps: int
    real_steps: int
    batch_size: int
    sampling: CropSamplingConfig
    extent_m: Extent = (0, 250, -40, 40)


SIZES = {
    "gpu": RecipeSize(280, 100, 200, 10_000, 1500, 800, 48, CropSamplingConfig()),
    "cpu": RecipeSize(
        80, 40, 50, 17_000, 700, 700, 8, CropSamplingConfig(48, 1280, 8, pastes=6, overlays=24), (0, 250, -24, 24)
    ),
    "quick": RecipeSize(1, 1, 1, 2, 2, 2, 2, CropSamplingConfig(pillars=16, points=128), (96, 128, -8, 8)),
}


def simulate_clip(path: Path, seed: int, world: dict[str, Any], seconds: float) -> Clip:
    with jax.default_device(jax.devices("cpu")[0]):
        return simulate(path, seed=seed, seconds=seconds, camera=False, **world)


def simulate_dataset(seed: int, world: dict[str, Any]) -> ScanDataset:
    with tempfile.TemporaryDirectory() as directory:
        return replace(
            ScanDataset.from_clip(simulate_clip(Path(directory, "clip"), seed, world, SECONDS)), names=(f"seed {seed}",)
        )


def make_data(directory: Path, size: RecipeSize, workers: int) -> None:
    worlds = {"far": [FAR] * size.far_worlds, "street": [OTHERS[n % len(OTHERS)] for n in range(size.street_worlds)]}
    for first, (name, world_options) in enumerate(worlds.items(), 1):
        if not (path := directory / f"{name}.npz").exists():
            dataset = ScanDataset.concatenate(
                run_jobs(simulate_dataset, enumerate(world_options, first * TRAINING_SEED), workers)
            )
            with stage_new_file(path) as staging, staging.open("wb") as file:
                np.savez(
                    file,
                    **{field.name: getattr(dataset, field.name) for field in fields(dataset) if field.name != "views"},
                )


def load_dataset(path: Path) -> ScanDataset:
    arrays: dict[str, Any] = dict(np.load(path))
    lists = {name: tuple(arrays[name].tolist()) for name in ("names", "fingerprints")}
    return ScanDataset(**arrays | lists, views=(None,) * len(arrays["names"]))


def load_test_clips(directory: Path, size: RecipeSize, name: str, workers: int = 1) -> list[Clip]:
    world, first = (FAR, TEST_SEED) if name == "far" else (STREET, TEST_SEED + 1000)
    count = size.test_worlds if name == "far" else (size.test_worlds + 1) // 2
    jobs = [(directory / "test" / f"{name}{n}", first + n, world, FRAMES / 10) for n in range(count)]
    run_jobs(simulate_clip, [job for job in jobs if not job[0].exists()], workers)
    return [Clip.open(path) for path, *_ in jobs]


def make_train_config(size: RecipeSize, model: PillarConfig, steps: int, learning_rate: float) -> PillarTraining:
    logs = {"checkpoint_every": 1000, "keep_checkpoints": 1, "log_every": 100}
    rates = {"learning_rate": learning_rate, "warmup_steps": 200}
    return PillarTraining(model=model, sampling=size.sampling, batch_size=size.batch_size, steps=steps, **rates, **logs)


def train_simulated(directory: Path, size: RecipeSize, name: str, real: tuple[Path, ...]) -> None:
    """The `real` clips only calibrate the score thresholds, since real scans give the most false boxes."""
    clips = [Clip.open(path) for path in real]
    dataset = ScanDataset.concatenate([load_dataset(directory / f"{layout}.npz") for layout in ("far", "street")])
    if name == PACKAGED:
        config, init = make_train_config(size, VARIANTS[PACKAGED], size.base_steps, 3e-3), None
    else:
        config, init = (
            replace(make_train_config(size, VARIANTS[name], size.steps, 1e-3), seed=1),
            directory / "runs" / PACKAGED,
        )
    checkpoint = train_pillars(
        dataset, directory / "runs" / name, config, init=init, resume=True, calibration_clips=clips
    )
    shutil.copytree(checkpoint / "model", directory / "weights" / name, dirs_exist_ok=True)


def train_real(directory: Path, size: RecipeSize, clips: tuple[Path, ...]) -> None:
    """A few real scans are repeated until they are twice as many as the simulated ones, whose objects are pasted in."""
    opened_clips = [Clip.open(clip) for clip in clips]
    real, street = (
        ScanDataset.concatenate([ScanDataset.from_clip(clip) for clip in opened_clips]),
        load_dataset(directory / "street.npz"),
    )
    dataset = ScanDataset.concatenate([street, *[real] * max(2 * len(street.times_s) // len(real.times_s), 1)])
    config = make_train_config(size, VARIANTS[PACKAGED], size.real_steps, 1e-3)
    config = replace(config, sampling=replace(size.sampling, pastes=2, background=0.5), seed=2)
    checkpoint = train_pillars(
        dataset,
        directory / "runs" / "kitti",
        config,
        init=directory / "weights" / PACKAGED,
        resume=True,
        calibration_clips=opened_clips,
    )
    shutil.copytree(checkpoint / "model", directory / "weights" / "kitti", dirs_exist_ok=True)


def detect_in_last_scans(clips: list[Clip], detector: PillarDetector, noise: float = 0) -> list[list]:
    """Only each world's last scan is scored: it has a full history, and no object counts twice."""
    detections: list[list] = []
    for index, clip in enumerate(clips):
        x, y, degrees = np.random.default_rng(index).normal(0, noise, (3, len(clip)))
        poses = clip.world_from_base @ make_planar_pose(x, y, np.radians(degrees))
        scans: list[Any] = list(zip(map(clip.scan, range(len(clip))), poses, clip.timestamps_ns, strict=True))
        detector.reset()
        for scan in scans[-detector.config.frames : -1]:
            detector.skip(*scan)
        detections.append([None] * (len(clip) - 1) + [detector.step(*scans[-1])])
    return detections


def compute_recalls(clips: list[Clip], detections: list[list], extent_m: Extent) -> dict[str, Any]:
    sightings, table = Sightings.gather(clips, detections, partial(is_in_extent, extent_m=extent_m)), {}
    for naming, matches in (("named", Matches(sightings)), ("any_class", Matches(sightings, any_class=True))):
        for group, classes in GROUPS.items():
            for low, high in RANGES_M:
                by_alarms = {alarms: matches.recall(classes, (low, high), alarms) for alarms in (0.25, 1.0, 4.0)}
                table[f"{naming} {group} {low}-{high}"] = {"objects": by_alarms[1.0].objects} | {
                    f"at {alarms}": result.recall for alarms, result in by_alarms.items()
                }
    return table | {"velocity": compute_velocity_errors(clips, detections)}


def detect_in_clip(clip: Clip, detector: PillarDetector) -> list:
    detections = {frame: boxes for frame, _, boxes in detect_frames(detector, clip)}
    return [detections.get(frame) for frame in range(len(clip))]


def detect_with_onnx(clips: list[Clip], model: Path, int8: bool) -> list[list]:
    """In every scan. The ranges for int8 come from a training world."""
    import onnxruntime

    with tempfile.TemporaryDirectory() as directory:
        sample = simulate_clip(Path(directory, "clip"), 2 * TRAINING_SEED, STREET, SECONDS) if int8 else None
        export_pillars(model, file := Path(directory, "step.onnx"), max_points=ONNX_POINTS, int8=sample)
        session, names = onnxruntime.InferenceSession(file), PillarModel.load(model).config.classes

    def detect_scans(clip: Clip) -> Iterator[list[Box]]:
        feed = {spec.name: np.zeros(spec.shape, np.float32) for spec in session.get_inputs()}
        for frame, points in enumerate(map(clip.scan, range(len(clip)))):
            feed["points"] = pad_points(points[is_in_extent(points, KITTI_EXTENT_M)], ONNX_POINTS)
            feed["previous_from_base"][0] = invert_pose(clip.world_from_base[frame - 1]) @ clip.world_from_base[frame]
            boxes, scores, classes, *state = session.run(
                ["boxes", "scores", "classes", *(f"next_{x}" for x in PILLAR_STATE_NAMES)], feed
            )
            feed.update(zip(PILLAR_STATE_NAMES, state, strict=True))
            rows = zip(boxes[0].tolist(), scores[0].tolist(), classes[0], strict=True)
            yield [
                Box(-1, names[class_id], tuple(x[:3]), tuple(x[3:6]), x[6], 0, s)
                for x, s, class_id in rows
                if s >= MIN_SCORE
            ]

    return [list(detect_scans(clip)) for clip in clips]


def compute_precisions(clips: list[Clip], detections: list[list]) -> dict[str, Any]:
    scores = evaluate_detections(clips, detections, partial(is_in_extent, extent_m=KITTI_EXTENT_M))
    return scores | {"velocity": compute_velocity_errors(clips, detections)}


def compute_velocity_errors(clips: list[Clip], detections: list[list]) -> dict[str, float]:
    """Return the error of confident boxes within 1 m of an object faster than 1 m/s, and those objects' speed."""
    rows = [(np.nan, np.nan)]
    for clip, by_frame in zip(clips, detections, strict=True):
        dataset = ScanDataset.from_clip(clip)
        for true, boxes in zip(np.split(dataset.boxes, np.cumsum(dataset.box_counts)[:-1]), by_frame, strict=True):
            for box in (box for box in boxes or () if box.score > 0.3 and box.velocity_mps and len(true)):
                nearest = true[np.linalg.norm(true[:, :2] - box.centre_m[:2], axis=1).argmin()]
                if np.hypot(*nearest[:2] - box.centre_m[:2]) < 1 < (speed := np.hypot(*nearest[7:])):
                    rows.append((np.hypot(*nearest[7:] - box.velocity_mps), speed))
    error, speed = np.mean(rows[1:] or rows, 0).tolist()
    return {"boxes": len(rows) - 1, "mean_error_mps": error, "mean_speed_mps": speed}


def compute_recall_limits(clips: list[Clip], extent_m: Extent) -> dict[str, Any]:
    """The fraction of the scored objects that gave any return in the last 1 to 5 scans."""
    scan_index = ScanIndex(
        dataset := ScanDataset.concatenate([ScanDataset.from_clip(clip) for clip in clips]), VARIANTS[PACKAGED]
    )
    visible = np.array([box.occlusion < 2 for clip in clips for boxes in clip.labels or () for box in boxes])
    scored = visible & is_in_extent(dataset.boxes, extent_m) & (scan_index.history[scan_index.scan_indices, -1] >= 0)
    has_returns, table = scan_index.point_counts.cumsum(1) > 0, {}
    for group, classes in GROUPS.items():
        for low, high in RANGES_M:
            selected = (
                scored & np.isin(dataset.classes, classes) & (scan_index.range_m >= low) & (scan_index.range_m < high)
            )
            table[f"{group} {low}-{high}"] = has_returns[selected].mean(0).tolist() if selected.any() else None
    return table


def score_stage(directory: Path, size: RecipeSize, name: str, validation: tuple[Path, ...]) -> dict[str, Any]:
    """`name` is `ceilings`, or a model's with a trial: street, real, onnx, int8, a pose noise or a count of frames."""
    if name == "ceilings":
        return compute_recall_limits(load_test_clips(directory, size, "far"), size.extent_m)
    variant, trial = name.split("-")
    model = PillarModel.load(directory / "weights" / variant)
    if trial in ("onnx", "int8"):
        clips = load_test_clips(directory, size, "street")
        return compute_precisions(clips, detect_with_onnx(clips, directory / "weights" / variant, trial == "int8"))
    if trial in ("street", "real"):
        detector = PillarDetector(model, KITTI_EXTENT_M, MIN_SCORE, 73728)
        if trial == "street":
            return compute_precisions(
                clips := load_test_clips(directory, size, "street"), detect_in_last_scans(clips, detector)
            )
        return {
            clip.name: compute_precisions([clip], [detect_in_clip(clip, detector)])
            for clip in map(Clip.open, validation)
        }
    clips, model = (
        load_test_clips(directory, size, "far"),
        model.truncate_frames(int(trial)) if trial.isdecimal() else model,
    )
    detector = PillarDetector(model, size.extent_m, MIN_SCORE, 32768)
    return compute_recalls(clips, detect_in_last_scans(clips, detector, POSE_NOISES.get(trial, 0)), size.extent_m)


def list_stages(real: bool, validation: bool) -> list[str]:
    stages = ["data", "test", PACKAGED, f"{PACKAGED}-street", "ceilings"]
    for name, model in VARIANTS.items():
        stages += [name, *(f"{name}-{noise}" for noise in list(POSE_NOISES)[: None if model.frames > 1 else 1])]
    stages += [f"{PACKAGED}-{trial}" for trial in (2, 3, "onnx", "int8")]
    return stages + ["kitti"] * real + [f"{PACKAGED}-real"] * validation + ["kitti-real"] * (real and validation)


def main(
    directory: Path,
    /,
    size: Literal["gpu", "cpu", "quick"] = "gpu",
    stages: tuple[str, ...] = (),
    steps: int | None = None,
    workers: int = 2,
    real: tuple[Path, ...] = (),
    validation: tuple[Path, ...] = (),
) -> None:
    """Weights end up in DIRECTORY/weights, where `concatenation` is the packaged model, and scores in DIRECTORY/scores.

    Args:
        directory: For the data, runs and results.
        size: How much to simulate and train.
        stages: Only these: data, test, a variant, kitti, ceilings, or a score such as window-noisy.
        steps: Of each other variant, instead of the size's.
        workers: Processes that simulate.
        real: Labelled real clips, on which `kitti` continues from the packaged model, and thresholds are calibrated.
        validation: Other real clips, to score those two on.
    """
    selected = replace(SIZES[size], steps=steps or SIZES[size].steps)
    for stage in dict.fromkeys(stages or list_stages(bool(real), bool(validation))):
        print(f"Stage {stage}", flush=True)
        if stage == "data":
            make_data(directory, selected, workers)
        elif stage == "test":
            for name in ("far", "street"):
                load_test_clips(directory, selected, name, workers)
        elif stage in VARIANTS:
            train_simulated(directory, selected, stage, real)
        elif stage == "kitti":
            train_real(directory, selected, real)
        elif not (path := directory / "scores" / f"{stage}.json").exists():
            with stage_new_file(path) as staging:
                staging.write_text(json.dumps(score_stage(directory, selected, stage, validation), indent=1))


if __name__ == "__main__":
    tyro.cli(main)
