"""Self-supervised training of the LiDAR forecaster. No label is read.

The network's inputs and the LiDAR teacher's targets are cached in one file per scan. Training examples are square
crops of those, mirrored and rotated by right angles only, so that nothing is resampled.
"""

import hashlib
from collections.abc import Generator, Sequence
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.clips.summary import compute_recording_digest, compute_scan_digest
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.progress import log_info, track_progress
from hyperframes_jax.core.storage import stage_new_directory
from hyperframes_jax.datatypes.targets import Movers, Targets
from hyperframes_jax.geometry.grid import Grid
from hyperframes_jax.geometry.poses import Pose, invert_pose, transform_points
from hyperframes_jax.lidar.motion_features import MOVING, LidarObservation, MotionFeatureExtractor
from hyperframes_jax.lidar.preprocessing import remove_outliers
from hyperframes_jax.models.lidar_network import LidarForecastConfig, LidarInputs, LidarNetwork, pad_points
from hyperframes_jax.models.loading import load_model
from hyperframes_jax.models.pillars.backbone import PastScan
from hyperframes_jax.models.pillars.history import select_past_scans
from hyperframes_jax.teachers.config import TeacherConfig
from hyperframes_jax.teachers.encoded_clip import select_keyframes, split_windows
from hyperframes_jax.teachers.lidar.teacher import MAX_GAP_NS, MAX_WINDOW_SWEEPS, label_lidar_window
from hyperframes_jax.training.config import HeadLossWeights
from hyperframes_jax.training.examples import Supervision, make_supervision
from hyperframes_jax.training.lidar_config import LidarForecastTrainConfig
from hyperframes_jax.training.loader import generate_batches
from hyperframes_jax.training.loop import TrainingSetup, run_training
from hyperframes_jax.training.losses import HEAD_PROGRESS_FORMAT, HeadLossOutput, compute_head_losses, update_codebook
from hyperframes_jax.training.run_directory import DataSources, TrainingRun
from hyperframes_jax.training.step import Task

FORMAT_VERSION = 1
"""Part of each cache's fingerprint. Increment it when the contents of a `LidarObservation` change."""
CACHE_DIRECTORY_NAME = "lessons"
CROPS_PER_SCAN = 2
AXIS_SWAP_PROBABILITY = 0.25
"""The probability that x and y are exchanged, which converts oncoming traffic to crossing traffic."""
APPARENT_MOTION_PROBABILITY = 0.5
"""The probability that a crop which is not centred on a mover is centred on apparent motion, as a hard negative."""
MIN_MOVING_FEATURE = 0.1
MAX_CANDIDATE_POINTS = 64
"""The points are shuffled, so the first ones are a uniform sample of them."""
POINT_DENSITY_FACTOR = 2
"""A crop holds this multiple of its proportion of the points, since streets concentrate them in part of the grid."""

_MASK_KEYS = {"obstacle": "obstacle", "drivable": "drivable", "known": "known", "occupancy_mask": "watched"}
"""The stored npz key of each mask of `Targets`. `Movers.valid` is stored as `seen`."""


class CachedScan(NamedTuple):
    """The inputs and the targets of one scan."""

    observation: LidarObservation
    past_scans: list[tuple[np.ndarray, Pose] | None]
    """The points and the `past_from_base` of each scan that the backbone fuses, or None where there is none."""
    targets: Targets


class _FilteredClip(Clip):
    """A clip as the network receives it: without cameras, and without outliers in its scans."""

    @classmethod
    def from_clip(cls, clip: Clip) -> Clip:
        return replace(cls(*(getattr(clip, field.name) for field in fields(clip))), cameras=())

    def scan(self, index: int) -> np.ndarray | None:
        points = super().scan(index)
        return None if points is None else remove_outliers(points)


def compute_fingerprint(clip: Clip, model: LidarForecastConfig) -> str:
    """Hash everything that the cache of `clip` depends on. The result names the cache's directory."""
    teacher_fingerprint = _make_teacher_config(model).compute_fingerprint()
    digest = hashlib.sha256(repr((FORMAT_VERSION, teacher_fingerprint, model.frames)).encode())
    digest.update((compute_recording_digest(clip) + compute_scan_digest(clip)).encode())
    return digest.hexdigest()[:16]


def _make_teacher_config(model: LidarForecastConfig) -> TeacherConfig:
    return TeacherConfig(model.grid, model.horizon, sensor="lidar")


def cache_scans(clip: Clip, model: LidarForecastConfig, directory: Path) -> list[Path]:
    """Write one file per keyframe of `clip` into `directory`, unless that exists, and return the files."""
    if not directory.is_dir():
        with stage_new_directory(directory) as staging:
            keyframes = clip.scanned[select_keyframes(clip.timestamps_ns[clip.scanned])]
            for frames, output_frames in split_windows(clip.timestamps_ns, keyframes, MAX_WINDOW_SWEEPS, MAX_GAP_NS):
                _cache_window(staging, _FilteredClip.from_clip(clip), frames, output_frames, model)
    return sorted(directory.glob("[0-9]*.npz"))


def _cache_window(
    directory: Path, clip: Clip, frames: np.ndarray, output_frames: range, model: LidarForecastConfig
) -> None:
    """The teacher uses the poses that it has refined. The inputs use the clip's own poses, as inference will."""
    window = label_lidar_window(clip, frames, (), _make_teacher_config(model), (1, 1))
    extractor = MotionFeatureExtractor(model.grid)
    poses = clip.world_from_base[frames]
    window_points = []
    for index, (frame, sweep) in enumerate(zip(frames.tolist(), window.sweeps, strict=True)):
        observation = extractor.extract_features(replace(sweep, world_from_base=poses[index]))
        window_points.append(observation.points)
        if frame in output_frames:
            targets = window.compute_targets(sweep.time_s, sweep.world_from_base)
            past_indices = select_past_scans(sweep.time_s - window.times_s[:index], model.pillars)
            past_points = {slot: window_points[past] for slot, past in enumerate(past_indices) if past >= 0}
            past_from_base = invert_pose(poses[past_indices]) @ poses[index]
            _write_cached_scan(directory / f"{frame:06d}.npz", observation, past_points, past_from_base, targets)


def _write_cached_scan(
    path: Path,
    observation: LidarObservation,
    past_points: dict[int, np.ndarray],
    past_from_base: Pose,
    targets: Targets,
) -> None:
    arrays: dict[str, Any] = {name: array.astype(np.float16) for name, array in observation._asdict().items()}
    arrays |= {f"points{slot}": points.astype(np.float16) for slot, points in past_points.items()}
    arrays |= {key: getattr(targets, name) for name, key in _MASK_KEYS.items()}
    arrays |= {"xy_yaw": targets.movers.xy_yaw, "seen": targets.movers.valid, "size_m": targets.movers.size_m}
    arrays |= {"height_m": targets.height_m.astype(np.float16), "poses": past_from_base}
    np.savez_compressed(path, **arrays)


def read_cached_scan(path: Path, model: LidarForecastConfig) -> CachedScan:
    """Read one file of `cache_scans`."""
    with np.load(path) as file:
        arrays = dict(file)
    observation = LidarObservation(*(arrays[name] for name in LidarObservation._fields))
    past_scans = [
        (arrays[f"points{slot}"], pose) if f"points{slot}" in arrays else None
        for slot, pose in enumerate(arrays["poses"])
    ]
    no_images = np.zeros((0, 1, 1), np.int16)
    targets = Targets(
        model.grid,
        model.horizon,
        height_m=arrays["height_m"],
        movers=Movers(arrays["xy_yaw"], arrays["seen"], arrays["size_m"]),
        depth_m=no_images,
        segments=no_images,
        **{name: arrays[key] for name, key in _MASK_KEYS.items()},
    )
    return CachedScan(observation, past_scans, targets)


class ForecastBatch(NamedTuple):
    """A batch of crops: the present inputs, the past scans in their own base frames, and the targets."""

    inputs: LidarInputs
    points: Float[Any, "batch past points 4"]
    origin_m: Float[Any, "batch past 2"]
    past_from_base: Float[Any, "batch past 4 4"]
    valid: Bool[Any, "batch past"]
    supervision: Supervision


def make_batch(paths: Sequence[Path], config: LidarForecastTrainConfig, step: int) -> ForecastBatch:
    """Sample the batch of `step` from the cached scans at `paths`. It depends only on these arguments."""
    rng = np.random.default_rng([config.seed, step])
    scan_count = -(-config.batch_size // CROPS_PER_SCAN)
    scans = [read_cached_scan(paths[index], config.model) for index in rng.integers(len(paths), size=scan_count)]
    crops = [_sample_crop(scans[index // CROPS_PER_SCAN], config, rng) for index in range(config.batch_size)]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *crops)


class _CropTransform:
    """A square of `side` cells from the cell `corner` of `grid`, with its axes mirrored and exchanged at random."""

    def __init__(self, grid: Grid, corner: Int[np.ndarray, "2"], side: int, rng: np.random.Generator) -> None:
        self._window = np.s_[corner[0] : corner[0] + side, corner[1] : corner[1] + side]
        self._signs = rng.choice([-1, 1], 2)
        self._axes = [1, 0] if rng.random() < AXIS_SWAP_PROBABILITY else [0, 1]
        self.new_from_base = np.eye(4)
        self.new_from_base[:2, :2] = np.diag(self._signs)[self._axes]
        self.half_side_m = side * grid.cell_m / 2
        centre_in_base_m = np.r_[corner * grid.cell_m + grid.origin_m + self.half_side_m, 0]
        self.centre_m = transform_points(self.new_from_base, centre_in_base_m)

    def crop_layers(self, layers: np.ndarray) -> np.ndarray:
        mirrored = layers[self._window][:: self._signs[0], :: self._signs[1]]
        return mirrored.swapaxes(0, self._axes[0]).astype(np.float32)

    def crop_points(self, points: np.ndarray, centre_m: np.ndarray) -> np.ndarray:
        """Transform `points` to the new axes, and return those in the square around `centre_m`."""
        points = transform_points(self.new_from_base, points.astype(np.float32))
        return points[(np.abs(points[:, :2] - centre_m[:2]) < self.half_side_m).all(1)]

    def crop_observation(self, observation: LidarObservation) -> LidarObservation:
        return LidarObservation(
            points=self.crop_points(observation.points, self.centre_m),
            cells=self.crop_layers(observation.cells),
            velocity_mps=self.crop_layers(observation.velocity_mps) @ self.new_from_base[:2, :2].T,
            mover_mass=self.crop_layers(observation.mover_mass),
        )


def _sample_crop(scan: CachedScan, config: LidarForecastTrainConfig, rng: np.random.Generator) -> ForecastBatch:
    """Sample a batch of one crop."""
    model = config.model
    crop = _CropTransform(model.grid, _sample_corner(scan, config, rng), config.crop, rng)
    x, y = (crop.centre_m[:2] - crop.half_side_m).tolist()
    expected_count = POINT_DENSITY_FACTOR * model.points * config.crop**2 / np.prod(model.grid.shape)
    max_points = min(round(expected_count), model.points)

    past_count = len(scan.past_scans)
    points = np.empty((1, past_count, max_points, 4), np.float32)
    origins_m = np.empty((1, past_count, 2), np.float32)
    poses = np.empty((1, past_count, 4, 4), np.float32)
    for slot, past_scan in enumerate(scan.past_scans):
        past_points, past_from_base = past_scan or (np.zeros((0, 3)), np.eye(4))
        past_from_base = crop.new_from_base @ past_from_base @ crop.new_from_base.T
        centre_m = transform_points(past_from_base, crop.centre_m)
        points[0, slot] = pad_points(crop.crop_points(past_points, centre_m), max_points)
        origins_m[0, slot] = centre_m[:2] - crop.half_side_m
        poses[0, slot] = past_from_base

    cropped_model = replace(model, grid=Grid((x, y), model.grid.cell_m, (config.crop, config.crop)))
    supervision = make_supervision(scan.targets, crop.new_from_base, slice(None), cropped_model, rng)
    return ForecastBatch(
        inputs=LidarInputs.from_observation(crop.crop_observation(scan.observation), (x, y), max_points),
        points=points,
        origin_m=origins_m,
        past_from_base=poses,
        valid=np.array([[past_scan is not None for past_scan in scan.past_scans]], bool),
        supervision=Supervision(*(leaf[None] for leaf in supervision)),
    )


def _sample_corner(
    scan: CachedScan, config: LidarForecastTrainConfig, rng: np.random.Generator
) -> Int[np.ndarray, "2"]:
    """Return the lowest cell of a crop that contains one candidate cell, at least a fifth of a side from its edges."""
    cell = rng.choice(_sample_candidate_cells(scan, config, rng))
    corner = cell - rng.integers(config.crop // 5, config.crop * 4 // 5 + 1, 2)
    return corner.clip(0, np.subtract(config.model.grid.shape, config.crop))


def _sample_candidate_cells(
    scan: CachedScan, config: LidarForecastTrainConfig, rng: np.random.Generator
) -> Int[np.ndarray, "cells 2"]:
    """Return the cells of the movers, or of apparent motion, or of arbitrary returns."""
    grid = config.model.grid
    targets = scan.targets
    mover_cells, on_grid = grid.cells_of(targets.movers.xy_yaw[:, targets.horizon.present_index, :2])
    if rng.random() < config.around_movers and on_grid.any():
        return mover_cells[on_grid]
    if rng.random() <= APPARENT_MOTION_PROBABILITY:
        moving_cells = np.argwhere(scan.observation.cells[..., MOVING] > MIN_MOVING_FEATURE)
        if len(moving_cells):
            return moving_cells
    return grid.cells_of(np.r_[scan.observation.points[:MAX_CANDIDATE_POINTS, :2], [[0, 0]]])[0]


def compute_forecaster_losses(
    network: LidarNetwork, batch: ForecastBatch, _key: Array, weights: HeadLossWeights
) -> tuple[Array, HeadLossOutput]:
    """Encode the past scans, run the network, and compute the losses of the forecast heads."""
    shape = batch.inputs.mover_mass.shape[1:]
    past_scans = []
    for slot in range(network.config.frames - 1):
        origin_m = batch.origin_m[:, slot]
        memory = network.backbone.encode_memory(batch.points[:, slot], origin_m, shape)
        past_scans.append(PastScan(memory, origin_m, batch.past_from_base[:, slot], batch.valid[:, slot]))
    bev_features = network(batch.inputs, past_scans)[0]
    return compute_head_losses(network, bev_features, batch.supervision, weights, {})


FORECASTER_TASK = Task(compute_forecaster_losses, update_codebook, progress_format=HEAD_PROGRESS_FORMAT)


def train_forecaster(
    clips: Sequence[Clip],
    out: str | Path,
    config: LidarForecastTrainConfig,
    *,
    init: str | Path | None = None,
    resume: bool = False,
    cache_directory: Path | None = None,
) -> Path:
    """Train the LiDAR forecaster, and return the newest checkpoint.

    Args:
        clips: Clips with scans and poses. A clip that is given twice is sampled twice as often.
        out: The run's directory.
        config: The training config.
        init: A model to take the initial weights from.
        resume: Continue the run in `out`, if there is one.
        cache_directory: Where inputs and targets are cached, which runs may share; by default inside `out`.
    """
    if not clips:
        raise InputError("give at least one clip")
    paths = tuple(str(clip.require(camera=False, scans=True).path) for clip in clips)
    run = TrainingRun.open(Path(out), LidarForecastTrainConfig, init, resume)
    initial_weights = None
    if initial_model := run.initial_model:
        _, initial_weights = load_model(initial_model, LidarForecastConfig, lambda _: config.model)
    fingerprints = tuple(compute_fingerprint(clip, config.model) for clip in clips)
    cache_root = cache_directory or run.directory / CACHE_DIRECTORY_NAME

    def make_setup() -> TrainingSetup:
        scan_paths = []
        with track_progress("Teaching", len(clips)) as update_progress:
            for completed, (clip, fingerprint) in enumerate(zip(clips, fingerprints, strict=True), 1):
                scan_paths += cache_scans(clip, config.model, cache_root / fingerprint)
                update_progress(completed, clip.name)
        return TrainingSetup(config.model, partial(_load_batches, scan_paths, config), initial_weights)

    return run_training(FORECASTER_TASK, run, config, DataSources(paths, (fingerprints,)), make_setup)


def _load_batches(paths: Sequence[Path], config: LidarForecastTrainConfig, start_step: int) -> Generator[ForecastBatch]:
    log_info(f"{len(paths)} scans")
    yield from generate_batches(partial(make_batch, paths, config), start_step, config.steps)
