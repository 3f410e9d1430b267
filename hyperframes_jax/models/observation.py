"""The camera network's input for one instant, and the choice of the past frames in it. Imports no JAX.

Frames are selected by time, so any frame rate works. Named tuples are JAX pytrees.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Int8

from hyperframes_jax.geometry.camera import Camera
from hyperframes_jax.geometry.grid import PAST_S
from hyperframes_jax.geometry.poses import Pose, invert_pose

FEATURE_SCALE = 16
"""A feature is the encoder's value times this, rounded to int8."""
DETAIL_PIXELS = 7
"""The side, in pixels, of the block of local contrast that each flow sample has as its detail."""
DETAIL_SCALE = 32
"""The detail is the local contrast times this, rounded to int8."""
FLOW_INTERVAL_S = 0.1
"""The preferred age of the frame that optical flow points into."""
MAX_FRAME_AGE_S = 1.1 * PAST_S

EncoderFeatures = Int8[np.ndarray, "cameras rows columns feature"]
Timestamps = Int[np.ndarray, " n"] | Sequence[int]
"""Increasing nanoseconds. The last is the present."""
Ages = Float[Any, " n"]
"""Seconds before the present, newest first, in NumPy or JAX. Infinite where there is no frame."""


class ObservationGeometry(NamedTuple):
    """Calibration and odometry, relative to the present base frame. Frames are ordered newest first."""

    intrinsics: Float[Any, "cameras 3 3"]
    image_size: Float[Any, "cameras 2"]
    """The width and height of the input of the encoder and of the flow."""
    base_from_camera: Float[Any, "cameras 4 4"]
    past_from_base: Float[Any, "frames 4 4"]
    ages_s: Float[Any, " frames"]
    valid: Bool[Any, " frames"]
    flow_dt_s: Float[Any, ""]
    """The age of the image that the flow points into; 0 on a cold start."""
    flow_previous_from_base: Float[Any, "4 4"]


class Observation(NamedTuple):
    """All inputs of `CameraNetwork` for one instant."""

    features: Int8[Any, "cameras rows columns feature"]
    """The frozen encoder's features of the present frame."""
    flow: Float[Any, "cameras 2*rows 2*columns 4"]
    """The x and y offset in pixels from the present image to the previous one, the texture, and the mismatch."""
    detail: Int8[Any, "cameras 14*rows 14*columns"]
    values: Float[Any, "frames cameras rows columns value"]
    """`CameraNetwork.project_values` of each frame, the present first. Slots that are not valid must be finite."""
    geometry: ObservationGeometry


def make_geometry(
    cameras: Sequence[Camera],
    world_from_base: Float[np.ndarray, "frames 4 4"],
    timestamps_ns: Int[np.ndarray, " frames"],
    valid: Bool[np.ndarray, " frames"],
    flow_dt_s: float,
    flow_previous_from_base: Pose,
) -> ObservationGeometry:
    """Build the geometry of the frames from `select_history_frames`.

    `cameras` must be rectified, and at the encoder's resolution.
    """
    return ObservationGeometry(
        intrinsics=np.array([camera.intrinsics for camera in cameras], np.float32),
        image_size=np.array([(camera.width, camera.height) for camera in cameras], np.float32),
        base_from_camera=np.array([camera.base_from_camera for camera in cameras], np.float32),
        past_from_base=(invert_pose(world_from_base) @ world_from_base[0]).astype(np.float32),
        ages_s=((timestamps_ns[0] - timestamps_ns) / 1e9).astype(np.float32),
        valid=np.asarray(valid, bool),
        flow_dt_s=np.asarray(flow_dt_s, np.float32),
        flow_previous_from_base=np.asarray(flow_previous_from_base, np.float32),
    )


def select_history_frames(
    timestamps_ns: Timestamps, frame_count: int
) -> tuple[Int[np.ndarray, " frames"], Bool[np.ndarray, " frames"]]:
    """Return the indices of distinct frames spread over the last second, newest first, and their validity.

    If there are fewer than `frame_count`, the remaining slots repeat the oldest frame and are not valid.
    """
    slots, valid = select_history_slots(_compute_recent_ages(timestamps_ns), frame_count)
    return len(timestamps_ns) - 1 - slots, valid


def select_flow_frame(timestamps_ns: Timestamps) -> int:
    """Return the index of the past frame whose age is nearest to `FLOW_INTERVAL_S`, or the present's if none exists."""
    return len(timestamps_ns) - 1 - int(select_flow_slot(_compute_recent_ages(timestamps_ns)))


def select_history_slots(ages_s: Ages, frame_count: int) -> tuple[Int[Any, " frames"], Bool[Any, " frames"]]:
    """Compute `select_history_frames` as indices into `ages_s`. All shapes are static, so JAX can trace it."""
    slots = np.arange(frame_count)
    nearest = abs(ages_s - np.linspace(0, PAST_S, frame_count)[:, None]).argmin(1)
    distinct_rank = (nearest != nearest[np.maximum(slots - 1, 0)]).cumsum()
    first_of_rank = (distinct_rank < slots[:, None]).sum(1).clip(max=frame_count - 1)
    return nearest[first_of_rank], slots <= distinct_rank[-1]


def select_flow_slot(ages_s: Ages) -> Int[Any, ""]:
    """Compute `select_flow_frame` as an index into `ages_s`."""
    return (abs(ages_s - FLOW_INTERVAL_S) + MAX_FRAME_AGE_S * (ages_s == 0)).argmin()


def _compute_recent_ages(timestamps_ns: Timestamps) -> np.ndarray:
    """Return the ages in seconds of the frames within `MAX_FRAME_AGE_S`, newest first."""
    times_ns = np.asarray(timestamps_ns, np.int64)
    oldest_index = np.searchsorted(times_ns, times_ns[-1] - round(MAX_FRAME_AGE_S * 1e9))
    return (times_ns[-1] - times_ns[oldest_index:][::-1]) / 1e9
