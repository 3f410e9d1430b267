"""Export the pillar detector and the frustum network as ONNX files that compute boxes from raw points."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.core.errors import InputError, require_extra
from hyperframes_jax.core.storage import stage_new_file
from hyperframes_jax.geometry.boxes import Box2D
from hyperframes_jax.geometry.camera import MIN_VISIBLE_DEPTH_M, Camera
from hyperframes_jax.geometry.grid import Grid
from hyperframes_jax.geometry.poses import invert_pose
from hyperframes_jax.geometry.projection import apply_matrix
from hyperframes_jax.lidar.frustum_grids import Frustums, enlarge_boxes
from hyperframes_jax.models.frustums.geometry import assign_downsampled_slots, bin_cells
from hyperframes_jax.models.loading import FrustumNetworkConfig, PillarModel, load_model
from hyperframes_jax.models.pillars.backbone import PastScan
from hyperframes_jax.models.pillars.config import KITTI_EXTENT_M, Extent, get_voxel_shape
from hyperframes_jax.models.weights import Weights, merge_network
from hyperframes_jax.runtime.lifter import project_visible_boxes
from hyperframes_jax.runtime.pillar_detector import BOX_COLUMN_COUNT, detect_batch, is_in_extent, pad_points

FORMAT_VERSION = 1
DEFAULT_MAX_POINTS = 131_072
MAX_POINTS_LIMIT = 1_000_000

PILLAR_STATE_NAMES = ("memories", "voxels", "poses", "present")
"""The inputs that hold the past scans, newest first. A pose maps the newest scan's base frame to that of its scan."""
MAX_PILLAR_BATCH = 16
PILLAR_CALIBRATION_SEGMENTS = 3
PILLAR_CALIBRATION_SEGMENT_SCANS = 8
PILLAR_FIRST_16_BIT_LAYERS = 5
"""The layers of the pillar encoder."""
PILLAR_LAST_16_BIT_LAYERS = 10
"""The layers of the detection head and of the refinement head."""

DEFAULT_FRUSTUM_BATCH = 32
MAX_FRUSTUM_BATCH = 128
FRUSTUM_CALIBRATION_SCANS = 16
FRUSTUM_FIRST_16_BIT_LAYERS = 1
MAX_FRUSTUM_RETURNS = 8192
"""A frustum with more returns is downsampled uniformly."""
_INVALID_PIXEL = -1e9
"""The pixel coordinate of a point behind the camera, which lies outside every 2D box."""

NamedArrays = dict[str, Any]


def export_pillars(
    model: str | Path,
    out: str | Path,
    *,
    extent_m: Extent = KITTI_EXTENT_M,
    max_points: int = DEFAULT_MAX_POINTS,
    batch: int = 1,
    int8: Clip | None = None,
) -> None:
    """Export the pillar detector's step as an ONNX file, which takes and returns its state.

    Args:
        model: A run, checkpoint or model directory, a Hugging Face Hub id, or `sim`.
        out: The output file, which must not exist.
        extent_m: The region to search: the minimum and maximum x, and the minimum and maximum y.
        max_points: The number of rows that each scan is padded to.
        batch: The number of independent streams.
        int8: If set, the layers are quantised, and calibrated on this clip's scans.
    """
    require_extra("onnx", "export")
    from hyperframes_jax.runtime.export.functions import function_to_onnx
    from hyperframes_jax.runtime.export.quantising import quantise

    pillar_model = PillarModel.load(model)
    config = pillar_model.config
    _check_input_sizes(max_points, config.window_points if config.fusion == "window" else 1, batch, MAX_PILLAR_BATCH)
    grid = config.grid(extent_m)
    inputs = _make_initial_pillar_inputs(pillar_model, grid, batch, max_points)
    with stage_new_file(out) as staging_path:
        step = partial(_compute_pillar_step, pillar_model, grid)
        onnx_model = function_to_onnx(step, inputs, "pillar_step", FORMAT_VERSION)
        onnx_model.metadata_props.add(key="classes", value="\n".join(config.classes))
        onnx_model.metadata_props.add(key="period_s", value=str(config.period_s))
        onnx_model.metadata_props.add(key="min_scores", value="\n".join(map(str, config.class_min_scores)))
        if int8:
            calibration = _generate_pillar_calibration(onnx_model.SerializeToString(), inputs, int8, extent_m)
            onnx_model = quantise(onnx_model, calibration, PILLAR_FIRST_16_BIT_LAYERS, PILLAR_LAST_16_BIT_LAYERS)
        staging_path.write_bytes(onnx_model.SerializeToString())


def _check_input_sizes(max_points: int, min_point_count: int, batch_size: int, max_batch_size: int) -> None:
    if not min_point_count <= max_points <= MAX_POINTS_LIMIT or not 1 <= batch_size <= max_batch_size:
        raise InputError(
            f"max_points is from {min_point_count} to {MAX_POINTS_LIMIT:,}, and batch from 1 to {max_batch_size}, "
            f"not {max_points} and {batch_size}"
        )


def _make_initial_pillar_inputs(model: PillarModel, grid: Grid, batch_size: int, max_points: int) -> NamedArrays:
    shapes: dict[str, tuple[int, ...]] = {"points": (batch_size, max_points, 4)}
    if model.config.frames > 1:
        history_shape = (batch_size, model.config.frames - 1)
        shapes["previous_from_base"] = (batch_size, 4, 4)
        shapes["poses"] = (*history_shape, 4, 4)
        shapes["present"] = history_shape
        shapes["memories"] = (*history_shape, *model.config.get_memory_shape(grid.shape))
        shapes["voxels"] = (*history_shape, *get_voxel_shape(grid.shape))
    return {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}


def _compute_pillar_step(model: PillarModel, grid: Grid, inputs: NamedArrays) -> dict[str, Array]:
    """Return the detections in `inputs["points"]`, and the next state if the model reads several scans."""
    points = inputs["points"]
    has_history = model.config.frames > 1
    state: NamedArrays = {}
    past_scans = []
    if has_history:
        past_from_base = inputs["poses"] @ inputs["previous_from_base"][:, None]
        state = inputs | {"poses": past_from_base, "present": inputs["present"] > 0}
        origin_m = np.array([grid.origin_m], np.float32)
        slots = zip(*(jnp.unstack(state[name], axis=1) for name in PILLAR_STATE_NAMES), strict=True)
        past_scans = [
            PastScan(memory, origin_m, pose, is_present, voxels) for memory, voxels, pose, is_present in slots
        ]

    detections, memory, voxels = detect_batch(model.config, grid, model.weights, points, past_scans)
    has_past_scan = inputs["present"].max(1)[:, None, None] if has_history else 0
    min_scores = jnp.array(model.config.class_min_scores, np.float32)
    outputs = {
        "boxes": detections.boxes[..., :BOX_COLUMN_COUNT],
        "velocities": detections.boxes[..., BOX_COLUMN_COUNT:] * has_past_scan,
        "scores": detections.scores,
        "classes": detections.classes,
        "detected": detections.scores >= min_scores.at[detections.classes].get(mode="clip"),
    }
    if has_history:
        identity_poses = np.tile(np.eye(4, dtype=np.float32), (len(points), 1, 1))
        newest_slot = memory, voxels, identity_poses, np.ones(len(points), np.float32)
        for name, newest in zip(PILLAR_STATE_NAMES, newest_slot, strict=True):
            outputs[f"next_{name}"] = jnp.concatenate([newest[:, None], state[name][:, :-1].astype(np.float32)], 1)
    return outputs


def _generate_pillar_calibration(
    serialized_model: bytes, initial_inputs: NamedArrays, clip: Clip, extent_m: Extent
) -> Iterator[NamedArrays]:
    """Yield the inputs of the float model as it runs over a few segments of `clip`."""
    import onnxruntime

    session = onnxruntime.InferenceSession(serialized_model)
    output_names = [output.name for output in session.get_outputs()]
    frame_indices = clip.require(camera=False, poses=False, scans=True).scanned
    batch_size, max_points, _ = initial_inputs["points"].shape
    has_history = "poses" in initial_inputs
    for segment in np.array_split(frame_indices, min(PILLAR_CALIBRATION_SEGMENTS, len(frame_indices))):
        inputs = dict(initial_inputs)
        previous_index = segment[0]
        for index in segment[:PILLAR_CALIBRATION_SEGMENT_SCANS]:
            points = clip.scan(index)
            assert points is not None
            points = points[is_in_extent(points, extent_m)][:max_points]
            inputs["points"] = np.repeat(pad_points(points, max_points), batch_size, 0)
            if has_history:
                previous_from_base = invert_pose(clip.world_from_base[previous_index]) @ clip.world_from_base[index]
                previous_from_base = np.nan_to_num(previous_from_base).astype(np.float32)
                inputs["previous_from_base"] = np.tile(previous_from_base, (batch_size, 1, 1))
            yield dict(inputs)
            if has_history and clip.has_poses:
                outputs = dict(zip(output_names, session.run(output_names, inputs), strict=True))
                inputs |= {name: outputs[f"next_{name}"] for name in PILLAR_STATE_NAMES}
                previous_index = index


def export_frustums(
    model: str | Path,
    out: str | Path,
    *,
    max_points: int = DEFAULT_MAX_POINTS,
    batch: int = DEFAULT_FRUSTUM_BATCH,
    int8: Clip | None = None,
) -> None:
    """Export the frustum network, with the binning of its points, as an ONNX file that lifts one image's 2D boxes.

    Args:
        model: A run, checkpoint or model directory, a Hugging Face Hub id, or `sim`.
        out: The output file, which must not exist.
        max_points: The number of rows that the scan is padded to.
        batch: The number of rows that the 2D boxes are padded to.
        int8: If set, the layers are quantised, and calibrated on this clip's scans and boxes.
    """
    require_extra("onnx", "export")
    from hyperframes_jax.runtime.export.functions import function_to_onnx
    from hyperframes_jax.runtime.export.quantising import quantise

    _check_input_sizes(max_points, 1, batch, MAX_FRUSTUM_BATCH)
    with stage_new_file(out) as staging_path:
        config, weights = load_model(model, FrustumNetworkConfig)
        samples = _read_frustum_calibration(int8) if int8 else []
        calibration = [make_frustum_inputs(scan, camera, boxes, max_points, batch) for scan, camera, boxes in samples]
        placeholder_camera = Camera.from_fov(90, (16, 16), 1)
        inputs = make_frustum_inputs(np.zeros((0, 4)), placeholder_camera, [], max_points, batch)
        step = partial(_compute_frustum_step, config, weights)
        onnx_model = function_to_onnx(step, inputs, "frustum_step", FORMAT_VERSION)
        class_names = [object_class.name for object_class in config.kinds]
        onnx_model.metadata_props.add(key="classes", value="\n".join(class_names))
        if int8:
            onnx_model = quantise(onnx_model, calibration, FRUSTUM_FIRST_16_BIT_LAYERS)
        staging_path.write_bytes(onnx_model.SerializeToString())


def make_frustum_inputs(
    scan: Float[np.ndarray, "points 4"],
    camera: Camera,
    boxes_2d: Sequence[Box2D],
    max_points: int = DEFAULT_MAX_POINTS,
    batch: int = DEFAULT_FRUSTUM_BATCH,
) -> NamedArrays:
    """Return the inputs of an exported frustum network. Points and boxes are truncated, or padded with zeros."""
    points = np.zeros((max_points, 4), np.float32)
    points[: len(scan)] = scan[:max_points]
    corners = np.zeros((batch, 4), np.float32)
    box_count = min(len(boxes_2d), batch)
    corners[:box_count] = np.reshape([box.corners for box in boxes_2d[:batch]], (-1, 4))
    corners[:box_count] = camera.rotate_boxes(corners[:box_count], camera.quarter_turns)
    upright = camera.to_upright()
    return {
        "points": points,
        "boxes_2d": corners,
        "intrinsics": np.array(upright.intrinsics, np.float32),
        "base_from_camera": np.array(upright.base_from_camera, np.float32),
        "image_size": np.array((upright.width, upright.height), np.float32),
    }


def _compute_frustum_step(config: FrustumNetworkConfig, weights: Weights, inputs: dict[str, Array]) -> dict[str, Array]:
    """Lift `inputs["boxes_2d"]`, as `Lifter.lift` does."""
    camera_position = inputs["base_from_camera"][:3, 3]
    projection = apply_matrix(inputs["base_from_camera"], inputs["intrinsics"])
    point_cells = _to_point_cells(inputs["points"], camera_position)
    corners = inputs["boxes_2d"]
    is_valid = (corners[:, 2:] > corners[:, :2]).all(1)
    corners = jnp.where(is_valid[:, None], corners, jnp.array([0.0, 0, 1, 1]))

    def bin_frustum(window: Float[Array, "4"], is_valid_box: Array) -> tuple[Array, Array]:
        frustum_cells = _crop_frustum(point_cells, projection, window, is_valid_box)
        return bin_cells(frustum_cells, projection, window, config.frustums.cells)

    cells, cell_indices = jax.vmap(bin_frustum)(enlarge_boxes(corners), is_valid)
    projections = jnp.broadcast_to(projection, (len(corners), *projection.shape))
    image_sizes = jnp.broadcast_to(inputs["image_size"], (len(corners), 2))
    frustums = Frustums(cells, cell_indices, corners, projections, image_sizes)
    predictions = merge_network(config, weights).predict_boxes(frustums)
    boxes = jnp.where(predictions.valid[:, None], predictions.box + jnp.append(camera_position, jnp.zeros(4)), 0)
    return {"boxes": boxes, "classes": predictions.classes, "scores": predictions.score, "found": predictions.valid}


def _to_point_cells(points: Float[Array, "points 4"], camera_position: Array) -> Float[Array, "points 7"]:
    """Convert each point to a cell of one return, relative to the camera. An invalid point gives a count of 0."""
    is_valid = jnp.isfinite(points[:, :3]).all(1) & (points[:, :3] != 0).any(1)
    offsets_m = jnp.where(is_valid[:, None], points[:, :3] - camera_position, 0)
    intensity = jnp.where(points[:, 3] > 0, jnp.minimum(points[:, 3], 1), 0)
    zeros = jnp.zeros(len(points))
    return jnp.column_stack([is_valid.astype(jnp.float32), offsets_m, zeros, intensity, zeros])


def _crop_frustum(
    point_cells: Float[Array, "points 7"], projection: Array, window: Array, is_valid_box: Array
) -> Float[Array, "capacity 7"]:
    """Return the `point_cells` that project into `window`, padded with zeros, so that binning sorts few rows."""
    point_count = len(point_cells)
    capacity = min(MAX_FRUSTUM_RETURNS, point_count)
    projected = apply_matrix(projection, point_cells[:, 1:4])
    depth_m = projected[:, 2:]
    pixels = projected[:, :2] / jnp.maximum(depth_m, MIN_VISIBLE_DEPTH_M)
    pixels = jnp.where(depth_m > MIN_VISIBLE_DEPTH_M, pixels, _INVALID_PIXEL)
    u, v = pixels[:, 0], pixels[:, 1]
    is_inside = (u >= window[0]) & (u < window[2]) & (v >= window[1]) & (v < window[3]) & is_valid_box

    slots = assign_downsampled_slots(jnp.cumsum(is_inside), is_inside, capacity)
    point_indices = jnp.full(capacity + 1, point_count, jnp.int32).at[slots].set(jnp.arange(point_count), mode="clip")
    return jnp.pad(point_cells, ((0, 1), (0, 0))).take(point_indices[:capacity], 0, mode="clip")


def _read_frustum_calibration(clip: Clip) -> Iterator[tuple[np.ndarray, Camera, list[Box2D]]]:
    """Yield evenly spaced scans of `clip`, with the first camera and its 2D boxes, or else the projected 3D boxes."""
    camera = clip.require(poses=False, scans=True).cameras[0]
    boxes_by_frame = {}
    for index in clip.scanned.tolist():
        boxes_2d = [box for box in clip.boxes_2d[index] or () if box.camera == 0] if clip.boxes_2d else []
        if not boxes_2d:
            labels = clip.labels[index] if clip.labels else ()
            boxes_2d = [box_2d for _, box_2d in project_visible_boxes(labels, camera)]
        if boxes_2d:
            boxes_by_frame[index] = boxes_2d
    if not boxes_by_frame:
        raise InputError(f"{clip.path}: has no scan with 2D or 3D boxes in view, which int8 needs to set its ranges")
    stride = math.ceil(len(boxes_by_frame) / FRUSTUM_CALIBRATION_SCANS)
    for index in list(boxes_by_frame)[::stride]:
        if (scan := clip.scan(index)) is not None:
            yield scan, camera, boxes_by_frame[index]
