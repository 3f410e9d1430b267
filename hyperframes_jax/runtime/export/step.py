"""`Forecaster.step` as one pure JAX function of fixed-size arrays, which takes and returns its state.

Poses are float64 and timestamps int64, so it must be traced with JAX's 64-bit types enabled. The network receives only
relative poses and times, in float32.

The released input and output names `state_*` and `next_state_*` are the paths of the fields of `StepState`, so those
fields must not be renamed.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt8

from hyperframes_jax.core.timestamps import IntervalCounts
from hyperframes_jax.datatypes.hyperframe import Status
from hyperframes_jax.geometry.camera import MIN_UP_PROJECTION, Camera
from hyperframes_jax.geometry.grid import PAST_S
from hyperframes_jax.geometry.projection import sample_bilinear
from hyperframes_jax.models.encoder import Encoder, quantise_features
from hyperframes_jax.models.forecasting import MoverMemory, MoverState
from hyperframes_jax.models.loading import CameraNetworkConfig, SavedModel
from hyperframes_jax.models.observation import (
    FLOW_INTERVAL_S,
    MAX_FRAME_AGE_S,
    Observation,
    ObservationGeometry,
    select_flow_slot,
    select_history_slots,
)
from hyperframes_jax.models.weights import merge_network
from hyperframes_jax.runtime.faults import (
    MAX_GAP_NS,
    Fault,
    FreezeState,
    are_maps_finite,
    classify_fault,
    detect_blank_image,
    is_pose_jump,
    subsample_images,
    update_freeze_state,
)
from hyperframes_jax.runtime.feature_stream import compute_flow_shape, estimate_rig_flow
from hyperframes_jax.runtime.rolling_map import (
    RollingMapState,
    compute_traced_relative_pose,
    make_rolling_map_state,
    update_rolling_map,
)
from hyperframes_jax.runtime.streaming import MOVER_STATE_CHANNELS, make_unknown_maps

FORMAT_VERSION = 1
EXTRA_SLOT_COUNT = 2
"""A buffer holds this many frames more than its duration at the maximum frame rate."""

NamedArrays = dict[str, Any]


class RigCalibration(NamedTuple):
    """The calibration of the rectified cameras, at the encoder's resolution."""

    intrinsics: Float[Any, "cameras 3 3"]
    base_from_camera: Float[Any, "cameras 4 4"]


class StepHistory(NamedTuple):
    """The frames since the last reset, newest first, and the state that was computed from them."""

    count: Int[Array, ""]
    """The number of slots in use."""
    times_ns: Int[Array, " slots"]
    poses: Float[Array, "slots 4 4"]
    values: Float[Array, "slots cameras rows columns value"]
    images: UInt8[Array, "flow_slots cameras height width 3"]
    started_ns: Int[Array, ""]
    movers: MoverState
    square: RollingMapState

    def compute_ages_s(self) -> Float[Array, " slots"]:
        """Return the age of each slot relative to the newest; infinite if the slot is unused or too old."""
        ages_ns = self.times_ns[0] - self.times_ns
        is_used = np.arange(len(ages_ns)) < jnp.maximum(self.count, 1)
        return jnp.where(is_used & (ages_ns <= round(MAX_FRAME_AGE_S * 1e9)), ages_ns / 1e9, jnp.inf)

    def find_flow_slot(self) -> Int[Array, ""]:
        """Return the slot that the newest frame's optical flow points into."""
        return select_flow_slot(self.compute_ages_s()[: len(self.images)])

    def add_frame(self, timestamp_ns: Array, pose: Array, values: Array, images: Array) -> "StepHistory":
        """Return the history with a new frame in slot 0, and without the oldest slot."""
        return self._replace(
            count=jnp.minimum(self.count + 1, len(self.times_ns)),
            times_ns=_push_front(self.times_ns, timestamp_ns),
            poses=_push_front(self.poses, pose),
            values=_push_front(self.values, values),
            images=_push_front(self.images, images),
            started_ns=jnp.where(self.count > 0, self.started_ns, timestamp_ns),
        )

    def clear_frames(self, condition: Array) -> "StepHistory":
        """Return an empty history if `condition` is true, and otherwise this one."""
        # Slots beyond `count` are never read, and a rolling map with a zero anchor resets itself.
        return self._replace(
            count=jnp.where(condition, 0, self.count),
            movers=jnp.where(condition, 0, self.movers),
            square=self.square._replace(world_from_anchor=jnp.where(condition, 0, self.square.world_from_anchor)),
        )


class LatestFrameState(NamedTuple):
    """The last frame that was not late, even if it had another fault."""

    exists: Bool[Array, ""]
    time_ns: Int[Array, ""]
    pose: Float[Array, "4 4"]


class StepState(NamedTuple):
    """The state of an exported step. It is all zeros initially."""

    history: StepHistory
    latest: LatestFrameState
    picture: FreezeState
    intervals: IntervalCounts


class ForecasterStep:
    """A function from the arrays of `compute_input_shapes` to those of a hyperframe and the next state.

    Unless `is_calibrated`, only the image size of `cameras` is used, and their intrinsics and mountings are inputs.
    """

    def __init__(
        self,
        model: SavedModel,
        encoder: Encoder,
        cameras: Sequence[Camera],
        is_calibrated: bool,
        max_fps: float,
        blend_s: float,
    ) -> None:
        self.model = model
        self.config = model.settings.model
        self.codebook_m = model.codebook_m
        self.encoder = encoder
        self.cameras = cameras
        self.is_calibrated = is_calibrated
        self.max_fps = max_fps
        self.blend_s = blend_s
        self.input_cameras = encoder.compute_input_cameras(cameras)
        self.input_size = self.input_cameras[0].width, self.input_cameras[0].height

    def compute_input_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        """Return the shape and dtype of each input, by name."""
        camera_count = len(self.cameras)
        shapes = {
            "images": jax.ShapeDtypeStruct((camera_count, self.cameras[0].height, self.cameras[0].width, 3), "uint8"),
            "pose": jax.ShapeDtypeStruct((4, 4), "float64"),
            "time_ns": jax.ShapeDtypeStruct((), "int64"),
        }
        if not self.is_calibrated:
            shapes["intrinsics"] = jax.ShapeDtypeStruct((camera_count, 3, 3), "float64")
            shapes["mounting"] = jax.ShapeDtypeStruct((camera_count, 4, 4), "float64")
        return shapes | _flatten_state(jax.eval_shape(self._make_initial_state), "state_")

    def __call__(self, inputs: NamedArrays) -> NamedArrays:
        """Respond to faults as `StreamingForecaster` does, but always run the network, and select the results."""
        state = self._read_state(inputs)
        timestamp_ns = inputs["time_ns"]
        rig, images, is_sideways = self._rectify_inputs(inputs)
        next_state, fault = self._detect_fault(state, images, inputs["pose"], timestamp_ns, is_sideways)

        is_discontinuous = (fault == Fault.GAP) | (fault == Fault.JUMP)
        history = state.history.clear_frames(is_discontinuous)
        history, maps = self._compute_forecast(history, images, next_state.latest.pose, timestamp_ns, rig)
        is_valid = (fault == Fault.NONE) | is_discontinuous
        fault = jnp.where(is_valid & ~are_maps_finite(maps), Fault.NOT_FINITE.value, fault)
        is_valid &= fault != Fault.NOT_FINITE

        next_history = _select_tree(is_valid, history, state.history.clear_frames(fault == Fault.NOT_FINITE))
        unknown_values = {name: array.flat[0] for name, array in make_unknown_maps(self.config).items()}
        status = jnp.where(timestamp_ns - history.started_ns >= round(PAST_S * 1e9), Status.READY, Status.WARMING_UP)
        return {
            **self._make_metadata(inputs, next_state.latest),
            "status": jnp.where(is_valid, status, Status.STALE).astype(jnp.int32),
            "fault": fault.astype(jnp.int32),
            **_select_tree(is_valid, maps, unknown_values),
            **_flatten_state(next_state._replace(history=next_history), "next_state_"),
        }

    def _read_state(self, inputs: NamedArrays) -> StepState:
        template = self._make_initial_state()
        leaves = [inputs[name] for name in _flatten_state(template, "state_")]
        return jax.tree.unflatten(jax.tree.structure(template), leaves)

    def _rectify_inputs(self, inputs: NamedArrays) -> tuple[RigCalibration, Array, Bool[Array, ""]]:
        """Return the rectified cameras and images, and the condition of `Fault.SIDEWAYS`."""
        raw_frames = zip(self.cameras, inputs["images"], strict=True)
        images = jnp.stack([rectify_image(camera, image, *self.input_size) for camera, image in raw_frames])
        if self.is_calibrated:
            intrinsics = np.array([camera.intrinsics for camera in self.input_cameras])
            base_from_camera = np.array([camera.base_from_camera for camera in self.input_cameras])
            return RigCalibration(intrinsics, base_from_camera), images, jnp.bool(False)
        resize_matrix = self.cameras[0].compute_resize_matrix(*self.input_size)
        intrinsics = (resize_matrix[:, :, None] * inputs["intrinsics"][:, None]).sum(2)
        return _rotate_upright(RigCalibration(intrinsics, inputs["mounting"]), images)

    def _detect_fault(
        self, state: StepState, images: Array, input_pose: Array, timestamp_ns: Array, is_sideways: Array
    ) -> tuple[StepState, Int[Array, ""]]:
        """Return `state` with all but its history updated, and the fault code."""
        latest, history = state.latest, state.history
        is_late = latest.exists & (timestamp_ns <= latest.time_ns)
        is_pose_valid = jnp.isfinite(input_pose).all() & ~is_late
        pose = jnp.where(is_pose_valid, input_pose, jnp.where(latest.exists, latest.pose, np.eye(4)))
        freeze_state = update_freeze_state(state.picture, subsample_images(images), pose)
        next_state = state._replace(
            latest=LatestFrameState(jnp.bool(True), jnp.where(is_late, latest.time_ns, timestamp_ns), pose),
            picture=_select_tree(is_pose_valid, freeze_state, state.picture),
            intervals=state.intervals.add_interval(jnp.where(latest.exists, timestamp_ns - latest.time_ns, 0)),
        )

        elapsed_ns = timestamp_ns - history.times_ns[0]
        reference_slot = history.find_flow_slot()
        is_jump = is_pose_jump(
            history.poses[reference_slot],
            history.poses[0],
            pose,
            reference_interval_s=history.compute_ages_s()[reference_slot],
            elapsed_s=elapsed_ns / 1e9,
            cell_m=self.config.grid.cell_m,
        )
        conditions = {
            Fault.LATE: is_late,
            Fault.NOT_FINITE: ~is_pose_valid,
            Fault.TIME_UNIT: next_state.intervals.excess_count > 0,
            Fault.SIDEWAYS: is_sideways,
            Fault.BLANK: detect_blank_image(images),
            Fault.FROZEN: freeze_state.frozen,
            Fault.GAP: (history.count > 0) & (elapsed_ns > MAX_GAP_NS),
            Fault.JUMP: (history.count > 0) & is_jump,
        }
        return next_state, classify_fault(conditions, jnp)

    def _compute_forecast(
        self, previous: StepHistory, images: Array, pose: Array, timestamp_ns: Array, rig: RigCalibration
    ) -> tuple[StepHistory, NamedArrays]:
        """Add a frame to the history `previous`, run the network, and fuse its maps with the rolling map."""
        with jax.enable_x64(False):
            features = quantise_features(self.encoder(images))
            frame_values = self._build_network().project_values(features)
        history = previous.add_frame(timestamp_ns, pose, frame_values, images)

        ages_s = history.compute_ages_s()
        flow_slot = history.find_flow_slot()
        previous_slot = jnp.minimum(previous.count, 1)
        slots, valid = select_history_slots(ages_s, self.config.frames)
        past_from_base = compute_traced_relative_pose(history.poses, pose)
        geometry = ObservationGeometry(
            intrinsics=rig.intrinsics,
            image_size=np.tile(np.array(self.input_size, float), (len(images), 1)),
            base_from_camera=rig.base_from_camera,
            past_from_base=past_from_base[slots],
            ages_s=ages_s[slots],
            valid=valid,
            flow_dt_s=ages_s[flow_slot],
            flow_previous_from_base=past_from_base[flow_slot],
        )
        geometry = _to_float32(geometry)
        memory = _to_float32(MoverMemory(previous.movers, past_from_base[previous_slot], ages_s[previous_slot]))
        previous_images = history.images[flow_slot]
        values = history.values[slots]

        with jax.enable_x64(False):
            flow, detail = estimate_rig_flow(
                images,
                previous_images,
                geometry.intrinsics,
                geometry.base_from_camera,
                geometry.flow_previous_from_base,
                compute_flow_shape(self.input_cameras[0], self.encoder.patch),
            )
            observation = Observation(features, flow, detail, values, geometry)
            maps, mover_state = self._build_network().compute_forecast(observation, memory)

        decay = jnp.exp(-memory.age_s / self.blend_s) if self.blend_s else jnp.float32(0)
        map_state, maps = update_rolling_map(previous.square, maps, pose, decay, geometry, self.config.grid)
        # A frame without flow cannot detect movers, and its state would suppress those of the next frame.
        return history._replace(movers=mover_state * (flow_slot > 0), square=map_state), maps

    def _build_network(self) -> Any:
        weights = jax.tree.map(jnp.asarray, self.model.weights)
        return merge_network(CameraNetworkConfig(self.config, self.encoder.identity), weights)

    def _make_metadata(self, inputs: NamedArrays, latest: LatestFrameState) -> NamedArrays:
        """Return the outputs that describe the hyperframe's grid, time, poses, tokens and classes."""
        metadata = {
            "format_version": np.int32(FORMAT_VERSION),
            "origin_m": np.array(self.config.grid.origin_m, float),
            "cell_m": np.float64(self.config.grid.cell_m),
            "horizons_s": self.config.horizon.times_s,
            "timestamp_ns": latest.time_ns,
            "world_from_base": latest.pose,
            "base_from_camera": inputs.get("mounting", np.array([camera.base_from_camera for camera in self.cameras])),
            "codebook_m": self.codebook_m,
        }
        if self.config.classes:  # Neither format has strings, so each name is a row of UTF-8, padded with zeros.
            class_names = np.array([name.encode() for name in self.config.classes])
            metadata["classes"] = class_names[:, None].view(np.uint8)
        return metadata

    def _make_initial_state(self) -> StepState:
        slot_count = math.ceil(PAST_S * self.max_fps) + EXTRA_SLOT_COUNT
        flow_slot_count = math.ceil(FLOW_INTERVAL_S * self.max_fps) + EXTRA_SLOT_COUNT
        width, height = self.input_size
        feature_shape = (len(self.cameras), height // self.encoder.patch, width // self.encoder.patch)
        images = jnp.zeros((flow_slot_count, len(self.cameras), height, width, 3), jnp.uint8)
        timestamp_ns = jnp.zeros((), jnp.int64)
        pose = jnp.zeros((4, 4), jnp.float64)
        history = StepHistory(
            count=jnp.zeros((), jnp.int32),
            times_ns=jnp.zeros(slot_count, jnp.int64),
            poses=jnp.zeros((slot_count, 4, 4), jnp.float64),
            values=jnp.zeros((slot_count, *feature_shape, self.config.value_width), jnp.float32),
            images=images,
            started_ns=timestamp_ns,
            movers=jnp.zeros((*self.config.grid.shape, MOVER_STATE_CHANNELS), jnp.float32),
            square=make_rolling_map_state(self.config.grid),
        )
        return StepState(
            history=history,
            latest=LatestFrameState(jnp.bool(False), timestamp_ns, pose),
            picture=FreezeState(subsample_images(images[0]), pose, jnp.bool(False)),
            intervals=IntervalCounts(jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32)),
        )


def rectify_image(
    camera: Camera, image: UInt8[Array, "raw_height raw_width 3"], width: int, height: int
) -> UInt8[Array, "height width 3"]:
    """Compute `Camera.rectify_upright` in JAX. The weights are measured from OpenCV, so only the rounding differs."""
    if camera.is_distorted:
        columns, rows = np.indices((camera.width, camera.height), np.float32).transpose(0, 2, 1)
        source_positions = np.stack([camera.undistort(rows), camera.undistort(columns)], -1)
        image = jnp.floor(sample_bilinear(image.astype(jnp.float32), jnp.asarray(source_positions)) + 0.5)
    image = jnp.rot90(image, camera.quarter_turns)
    upright = camera.to_upright()
    interpolation = cv2.INTER_AREA if width < upright.width else cv2.INTER_LINEAR
    image = _resize_rows(image, height, interpolation, enlarges_other_axis=width > upright.width).transpose(1, 0, 2)
    image = _resize_rows(image, width, interpolation, enlarges_other_axis=height > upright.height).transpose(1, 0, 2)
    return jnp.round(image).astype(jnp.uint8)


def _resize_rows(
    image: Array, row_count: int, interpolation: int, enlarges_other_axis: bool
) -> Float[Array, "rows columns 3"]:
    """Resize the first axis with OpenCV's impulse responses. Its area filter differs if either axis is enlarged."""
    impulses = np.eye(len(image), dtype=np.float32)[:, None]
    response_size = (row_count, 2 if enlarges_other_axis else 1)
    weights = np.array([cv2.resize(impulse, response_size, interpolation=interpolation)[0] for impulse in impulses])
    tap_count = np.count_nonzero(weights, axis=0).max()
    source_rows = np.argsort(weights == 0, axis=0, stable=True)[:tap_count]
    taps = zip(source_rows.astype(np.int32), np.take_along_axis(weights, source_rows, 0), strict=True)
    return jnp.asarray(sum(image[rows] * tap_weights[:, None, None] for rows, tap_weights in taps))


def _rotate_upright(rig: RigCalibration, images: Array) -> tuple[RigCalibration, Array, Bool[Array, ""]]:
    """Rotate one upside-down camera by 180 degrees. Also return whether it needs a rotation by 90 degrees instead."""
    up_x, up_y = rig.base_from_camera[0, 2, 0], rig.base_from_camera[0, 2, 1]
    has_roll = up_x * up_x + up_y * up_y >= MIN_UP_PROJECTION**2
    height, width = images.shape[1:3]
    intrinsics = rig.intrinsics * np.array([1, 1, -1]) + np.array([[0, 0, width - 1], [0, 0, height - 1], [0, 0, 2]])
    rotated = RigCalibration(intrinsics, rig.base_from_camera * np.array([-1, -1, 1, 1])), jnp.flip(images, (1, 2))
    rig, images = _select_tree(has_roll & (up_y >= abs(up_x)), rotated, (rig, images))
    return rig, images, has_roll & (abs(up_x) > abs(up_y))


def _select_tree(condition: Array, on_true: Any, on_false: Any) -> Any:
    return jax.tree.map(lambda true_leaf, false_leaf: jnp.where(condition, true_leaf, false_leaf), on_true, on_false)


def _push_front(slots: Array, newest: Array) -> Array:
    return jnp.concatenate([newest[None], slots[:-1]])


def _to_float32(tree: Any) -> Any:
    """Convert the leaves of `tree` to JAX arrays, and the float64 ones to float32."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.float32 if leaf.dtype == jnp.float64 else leaf.dtype), tree)


def _flatten_state(state: StepState, prefix: str) -> NamedArrays:
    """Return the leaves of `state`, each named by `prefix` and its field path."""
    leaves = jax.tree.leaves_with_path(state)
    return {prefix + jax.tree_util.keystr(path, simple=True, separator="_"): leaf for path, leaf in leaves}
