"""Conversion of stored frames to fixed-shape training examples, with geometric augmentation, in NumPy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import cv2
import numpy as np
from jaxtyping import Bool, Float, Int, Int8

from hyperframes_jax.datatypes.targets import FIRST_MOVER, Movers, Targets
from hyperframes_jax.geometry.camera import Camera
from hyperframes_jax.geometry.grid import Grid, Horizon
from hyperframes_jax.geometry.poses import Pose, invert_pose, make_planar_pose, make_pose
from hyperframes_jax.geometry.rasters import compute_index_transform, warp_affine
from hyperframes_jax.models.config import HeadConfig, ModelConfig
from hyperframes_jax.models.observation import (
    EncoderFeatures,
    ObservationGeometry,
    make_geometry,
    select_flow_frame,
    select_history_frames,
)

MOVER_SAMPLE_COUNT = 48
"""The number of mover cells per frame at which the trajectory losses are computed."""
MIN_OBSTACLE_COVERAGE = 0.2
"""A resampled cell is an obstacle above this interpolated value. It is low to preserve thin obstacles."""

MIRROR_PROBABILITY = 0.5
MAX_YAW_RAD = 0.15
MAX_SHIFT_QUERIES = 0.75
"""The largest translation of the base frame, in units of the query spacing."""
TILT_PROBABILITY = 0.25
"""The probability that the base frame is also tilted, so that the ground slopes in it."""
TILT_STD_RAD = 0.02
"""The standard deviation of the pitch. That of the roll is half as large."""
SHORT_HISTORY_PROBABILITY = 0.1
COLD_START_PROBABILITY = 0.01
"""The probability of a frame without history or flow, like the first frame of a stream."""

MIRROR_BASE = np.diag([1.0, -1, 1, 1])
_MIRROR_OPTICAL = np.diag([-1.0, 1, 1, 1])


@dataclass(frozen=True)
class FrameRecord:
    """The inputs and targets of one prepared frame."""

    timestamp_ns: int
    world_from_base: Pose
    features: EncoderFeatures
    flow: Float[np.ndarray, "cameras 2*rows 2*columns 4"]
    detail: Int8[np.ndarray, "cameras 14*rows 14*columns"]
    flow_dt_s: float
    flow_earlier_from_base: Pose
    """The base frame at the flow's previous image, from the present one. The name is that of the stored field."""
    targets: Targets


class Supervision(NamedTuple):
    """The `Targets` of one frame on the model's grid, in fixed shapes, as a `CustomLoss` receives them."""

    obstacle: Bool[Any, "x y"]
    drivable: Bool[Any, "x y"]
    height_m: Float[Any, "x y"]
    known: Bool[Any, "x y"]
    occupancy: Bool[Any, "t x y"]
    occupancy_mask: Bool[Any, "t x y"]
    """The cells where `occupancy` is valid."""
    mover_cells: Int[Any, "samples 2"]
    mover_weights: Float[Any, " samples"]
    """Sums to 1 over each mover's samples; 0 for padding."""
    trajectories_m: Float[Any, "samples steps 2"]
    """The displacement of each sample's mover from its present position."""
    trajectory_mask: Bool[Any, "samples steps"]
    depth_m: Float[Any, "cameras rows columns"]
    segments: Int[Any, "cameras rows columns"]
    """Every mover has the label `FIRST_MOVER`."""
    velocity_mps: Float[Any, "cameras rows columns 2"]
    mover_pixel_weights: Float[Any, "cameras rows columns"]
    """Sums to 1 over each mover's image samples."""


class Example(NamedTuple):
    """Two neighbouring frames, the newer first. Every leaf but the first and the last has a leading axis of 2."""

    features: Int8[Any, "frames+1 cameras rows columns feature"]
    """The newer frame's history is `features[:-1]`, and the older frame's is `features[1:]`."""
    flow: Float[Any, "2 cameras 2*rows 2*columns 4"]
    detail: Int8[Any, "2 cameras 14*rows 14*columns"]
    geometry: ObservationGeometry
    supervision: Supervision
    older_from_newer: Float[Any, "4 4"]


def make_example(
    timestamps_ns: Int[np.ndarray, " n"],
    read_record: Callable[[int], FrameRecord],
    index: int,
    cameras: Sequence[Camera],
    config: ModelConfig,
    rng: np.random.Generator,
    augment: bool = True,
    read_history: Callable[[int], tuple[Pose, EncoderFeatures]] | None = None,
) -> Example:
    """Make the example that ends at frame `index` of a clip. Each frame is read once.

    `cameras` are rectified, at the encoder's resolution. `read_history` is an optional, cheaper reader of only the
    pose and the features of a frame.
    """
    timestamps_ns = np.asarray(timestamps_ns)
    indices, valid = _select_pair_history(timestamps_ns[: index + 1], config.frames)
    records, poses, features = _read_frames(indices, read_record, read_history)
    mirror = augment and rng.random() < MIRROR_PROBABILITY
    columns = slice(None, None, -1 if mirror else 1)
    reflection = MIRROR_BASE if mirror else np.eye(4)

    flows, details, geometries, supervisions, world_from_new = [], [], [], [], []
    for slot, record in enumerate(records):
        history_length = config.frames
        if augment:
            record, history_length = _truncate_history(record, config.frames, rng)
        window = slice(slot, slot + config.frames)
        geometry = make_geometry(
            cameras,
            poses[window],
            timestamps_ns[indices[window]],
            valid[slot] & (np.arange(config.frames) < history_length),
            record.flow_dt_s,
            record.flow_earlier_from_base,
        )
        jitter = sample_base_jitter(config, rng) if augment else np.eye(4)
        new_from_base = jitter @ reflection
        flows.append(mirror_flow(record.flow) if mirror else record.flow)
        details.append(record.detail[:, :, columns])
        geometries.append(reframe_geometry(geometry, new_from_base, mirror))
        supervisions.append(make_supervision(record.targets, new_from_base, columns, config, rng))
        world_from_new.append(poses[slot] @ invert_pose(new_from_base))

    return Example(
        features=np.stack([frame_features[:, :, columns] for frame_features in features]),
        flow=np.stack(flows),
        detail=np.stack(details),
        geometry=ObservationGeometry(*map(np.stack, zip(*geometries, strict=True))),
        supervision=Supervision(*map(np.stack, zip(*supervisions, strict=True))),
        older_from_newer=(invert_pose(world_from_new[1]) @ world_from_new[0]).astype(np.float32),
    )


def _select_pair_history(
    timestamps_ns: Int[np.ndarray, " n"], frame_count: int
) -> tuple[list[int], Bool[np.ndarray, "2 frames"]]:
    """Return the newer frame's history indices plus one older index, and the valid slots of each frame of the pair."""
    indices, newer_valid = select_history_frames(timestamps_ns, frame_count)
    older_index = indices[1] if frame_count > 1 else select_flow_frame(timestamps_ns)
    older_indices, _ = select_history_frames(timestamps_ns[: older_index + 1], frame_count)
    pair_indices = np.append(indices, min(older_indices[-1], indices[-1]))
    older_valid = np.append(True, np.diff(pair_indices[1:]) < 0)
    return pair_indices.tolist(), np.stack([newer_valid, older_valid])


def _read_frames(
    indices: list[int],
    read_record: Callable[[int], FrameRecord],
    read_history: Callable[[int], tuple[Pose, EncoderFeatures]] | None,
) -> tuple[list[FrameRecord], Float[np.ndarray, "frames 4 4"], list[EncoderFeatures]]:
    """Return the records of the first two `indices`, and the poses and the features of all."""
    records = {index: read_record(index) for index in dict.fromkeys(indices[:2])}
    history = {index: (record.world_from_base, record.features) for index, record in records.items()}
    for index in sorted(set(indices) - set(records)):
        if read_history:
            history[index] = read_history(index)
        else:
            record = read_record(index)
            history[index] = (record.world_from_base, record.features)
    poses = np.stack([history[index][0] for index in indices])
    return [records[index] for index in indices[:2]], poses, [history[index][1] for index in indices]


def _truncate_history(record: FrameRecord, frame_count: int, rng: np.random.Generator) -> tuple[FrameRecord, int]:
    """Draw a history length. At a cold start it is 1, and the record's flow is marked as absent."""
    history_length = frame_count
    if rng.random() < SHORT_HISTORY_PROBABILITY:
        history_length = int(rng.integers(1, frame_count + 1))
    if rng.random() < COLD_START_PROBABILITY:
        return replace(record, flow_dt_s=0.0, flow_earlier_from_base=np.eye(4)), 1
    return record, history_length


def mirror_flow(flow: Float[np.ndarray, "cameras rows columns 4"]) -> Float[np.ndarray, "cameras rows columns 4"]:
    """Return the flow of the horizontally mirrored images."""
    return flow[:, :, ::-1] * np.array([-1, 1, 1, 1], np.float32)


def sample_base_jitter(config: ModelConfig, rng: np.random.Generator) -> Pose:
    """Draw a small `new_from_base`: a planar shift and yaw, and sometimes a tilt."""
    x, y = rng.uniform(-1, 1, 2) * MAX_SHIFT_QUERIES * config.query_grid.cell_m
    tilt = rng.normal(0, TILT_STD_RAD, 3) * [0.5, 1, 0] * (rng.random() < TILT_PROBABILITY)
    yaw = rng.uniform(-MAX_YAW_RAD, MAX_YAW_RAD)
    return make_planar_pose(x, y, yaw) @ make_pose(cv2.Rodrigues(tilt)[0], np.zeros(3))


def reframe_geometry(geometry: ObservationGeometry, new_from_base: Pose, mirror: bool) -> ObservationGeometry:
    """Express `geometry` in a new base frame. If the images are mirrored, `new_from_base` must be a reflection."""
    intrinsics = geometry.intrinsics.copy()
    base_from_camera = new_from_base @ geometry.base_from_camera
    if mirror:
        intrinsics[:, 0, 2] = geometry.image_size[:, 0] - 1 - intrinsics[:, 0, 2]
        intrinsics[:, 0, 1] *= -1
        base_from_camera = base_from_camera @ _MIRROR_OPTICAL
    base_from_new = invert_pose(new_from_base)
    return geometry._replace(
        intrinsics=intrinsics,
        base_from_camera=base_from_camera.astype(np.float32),
        past_from_base=(new_from_base @ geometry.past_from_base @ base_from_new).astype(np.float32),
        flow_previous_from_base=(new_from_base @ geometry.flow_previous_from_base @ base_from_new).astype(np.float32),
    )


def make_supervision(
    targets: Targets, new_from_base: Pose, columns: slice, config: HeadConfig, rng: np.random.Generator
) -> Supervision:
    """Resample `targets` onto the grid and horizon of `config` in a new base frame. `columns` may mirror the images."""
    grid = config.grid
    horizon = config.horizon
    present_index = horizon.present_index
    base_from_new = invert_pose(new_from_base)
    affine = compute_index_transform(targets.grid, grid, base_from_new)
    resample_nearest = _make_nearest_resampler(affine, targets.grid.shape, grid.shape)

    movers = _reframe_movers(targets, new_from_base, horizon)
    size_m = np.maximum(movers.size_m, max(config.smallest_mover_m, grid.cell_m))
    mover_indices = _rasterise_movers(movers.xy_yaw[:, present_index:], size_m, grid)
    occupancy = mover_indices >= 0

    time_gaps_s = np.abs(horizon.times_s[:, None] - targets.horizon.times_s)
    occupancy_mask = resample_nearest(targets.occupancy_mask)[time_gaps_s.argmin(1)]
    occupancy_mask &= (horizon.times_s <= targets.horizon.length_s + 1e-6)[:, None, None]
    occupied = np.unravel_index(np.flatnonzero(occupancy), occupancy.shape)
    occupancy_mask[occupied] |= movers.valid[mover_indices[occupied], present_index + occupied[0]]

    obstacle = warp_affine(targets.obstacle, affine, grid.shape) > MIN_OBSTACLE_COVERAGE
    height_m = resample_nearest(targets.height_m.astype(np.float32, copy=False))
    segments = targets.segments[:, :, columns]
    velocity_mps, mover_pixel_weights = _compute_pixel_motion(segments, movers, horizon)
    return Supervision(
        obstacle=obstacle,
        drivable=resample_nearest(targets.drivable) & ~obstacle,
        height_m=height_m - grid.evaluate_linear(*base_from_new[2, [0, 1, 3]]),
        known=resample_nearest(targets.known),
        occupancy=occupancy,
        occupancy_mask=occupancy_mask,
        **_sample_mover_cells(movers, mover_indices[0], present_index, rng),
        depth_m=targets.depth_m[:, :, columns].astype(np.float32),
        segments=np.minimum(segments, FIRST_MOVER).astype(np.int8),
        velocity_mps=velocity_mps,
        mover_pixel_weights=mover_pixel_weights,
    )


def _make_nearest_resampler(
    affine: Float[np.ndarray, "2 3"], source_shape: tuple[int, int], output_shape: tuple[int, int]
) -> Callable[[np.ndarray], np.ndarray]:
    """Make a function that resamples an array's last two axes. `affine` maps output indices to source indices."""
    rows, columns = (
        np.rint(np.add.outer(row_step * np.arange(output_shape[0]) + offset, column_step * np.arange(output_shape[1])))
        for row_step, column_step, offset in affine
    )
    inside = (rows >= 0) & (rows < source_shape[0]) & (columns >= 0) & (columns < source_shape[1])
    flat_indices = ((rows * source_shape[1] + columns) * inside).astype(np.intp)

    def resample_layers(layers: np.ndarray) -> np.ndarray:
        return layers.reshape(*layers.shape[:-2], -1).take(flat_indices, -1) * inside

    return resample_layers


def _reframe_movers(targets: Targets, new_from_base: Pose, horizon: Horizon) -> Movers:
    """Transform the movers, and interpolate them at the times of `horizon`. Times after the teacher's are invalid."""
    movers = targets.movers
    source_times_s = targets.horizon.trajectory_times_s
    times_s = horizon.trajectory_times_s
    interpolation = np.stack([np.interp(times_s, source_times_s, basis) for basis in np.eye(len(source_times_s))], 1)
    rotation = new_from_base[:2, :2]
    yaw = movers.xy_yaw[..., 2]
    heading = interpolation @ np.stack([np.cos(yaw), np.sin(yaw)], -1) @ rotation.T
    xy = interpolation @ movers.xy_yaw[..., :2] @ rotation.T + new_from_base[:2, 3]
    has_valid_neighbours = movers.valid @ interpolation.T > 0.999
    valid = has_valid_neighbours & (times_s <= source_times_s[-1] + 1e-6)
    return Movers(np.dstack([xy, np.arctan2(heading[..., 1], heading[..., 0])]), valid, movers.size_m)


def _rasterise_movers(
    xy_yaw: Float[np.ndarray, "movers t 3"], size_m: Float[np.ndarray, "movers 2"], grid: Grid
) -> Int[np.ndarray, "t x y"]:
    """Return each cell's mover index, or -1. Several times faster than `Movers.rasterise` for each step."""
    mover_indices = np.full((xy_yaw.shape[1], *grid.shape), -1, np.int16)
    for mover_index, (trajectory, (length, width)) in enumerate(zip(xy_yaw, size_m / grid.cell_m, strict=True)):
        radius = int(np.hypot(length, width) / 2) + 1
        offsets = np.arange(-radius, radius + 1)
        x, y = ((trajectory[:, :2] - grid.origin_m) / grid.cell_m - 0.5).T[..., None, None]
        rows = np.rint(x) + offsets[:, None]
        columns = np.rint(y) + offsets
        in_mover_frame = (rows - x + 1j * (columns - y)) * np.exp(-1j * trajectory[:, 2, None, None])
        in_footprint = (np.abs(in_mover_frame.real) <= length / 2) & (np.abs(in_mover_frame.imag) <= width / 2)
        on_grid = (rows >= 0) & (rows < grid.shape[0]) & (columns >= 0) & (columns < grid.shape[1])
        step, i, j = np.nonzero(on_grid & in_footprint)
        mover_indices[step, rows[step, i, 0].astype(int), columns[step, 0, j].astype(int)] = mover_index
    return mover_indices


def _compute_pixel_motion(
    segments: Int[np.ndarray, "*image"], movers: Movers, horizon: Horizon
) -> tuple[Float[np.ndarray, "*image 2"], Float[np.ndarray, "*image"]]:
    """Return each pixel's mover velocity, and the inverse of that mover's pixel count. Both are 0 off the movers."""
    present_index = horizon.present_index
    xy = movers.xy_yaw[..., :2]
    velocities_mps = (xy[:, present_index + 1] - xy[:, present_index - 1]) / (2 * horizon.step_s)
    mover_indices = np.maximum(segments.astype(np.int64) - FIRST_MOVER, -1)  # -1 selects the zeros appended below.
    pixel_counts = np.bincount(mover_indices[mover_indices >= 0], minlength=len(velocities_mps))
    velocity_table = np.vstack([velocities_mps, [0, 0]]).astype(np.float32)
    weight_table = np.append(1 / np.maximum(pixel_counts, 1), 0).astype(np.float32)
    return velocity_table[mover_indices], weight_table[mover_indices]


def _sample_mover_cells(
    movers: Movers, mover_map: Int[np.ndarray, "x y"], present_index: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Sample cells round-robin over the movers, so that small movers are represented beside large ones."""
    cells = rng.permutation(np.argwhere(mover_map >= 0))
    cell_movers = mover_map[cells[:, 0], cells[:, 1]]
    order = np.argsort(cell_movers, kind="stable")
    rank_in_mover = np.arange(len(cells)) - np.searchsorted(cell_movers[order], cell_movers[order])
    selected = order[np.argsort(rank_in_mover, kind="stable")[:MOVER_SAMPLE_COUNT]]
    mover_indices = cell_movers[selected]
    xy = movers.xy_yaw[mover_indices, :, :2]
    samples = {
        "mover_cells": cells[selected].astype(np.int32),
        "mover_weights": (1 / np.bincount(mover_indices)[mover_indices]).astype(np.float32),
        "trajectories_m": (xy - xy[:, present_index, None]).astype(np.float32),
        "trajectory_mask": movers.valid[mover_indices],
    }
    padding_count = MOVER_SAMPLE_COUNT - len(selected)
    return {
        name: np.concatenate([values, np.zeros((padding_count, *values.shape[1:]), values.dtype)])
        for name, values in samples.items()
    }
