"""Detect and classify the faults of a stream of frames.

Every function takes NumPy or JAX arrays, so the streaming forecasters and the exported step share one implementation.
"""

import math
from collections.abc import Mapping
from enum import IntEnum
from functools import cache
from itertools import pairwise
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped, UInt8

MAX_GAP_NS = 500_000_000
"""A longer interval since the last valid frame is a gap."""

IMAGE_SAMPLE_STRIDE_PX = 4
MIN_CONTRAST = 3.0
"""An image whose grey levels have a smaller standard deviation is blank. The network would predict free ground."""
MIN_CHANGED_FRACTION = 0.02
"""A frame is a repetition if a smaller fraction of its samples changed. A live sensor's noise changes far more."""
MAX_STATIONARY_DISTANCE_M = 0.05
MAX_STATIONARY_ROTATION_RAD = 0.01
"""A frame may repeat while the robot is within these tolerances of the pose at which it first arrived."""

JUMP_TOLERANCE_CELLS = 2
JUMP_TOLERANCE_RAD = 0.1
"""A pose may always differ from the extrapolated one by these tolerances."""
TIMING_JITTER_FRACTION = 0.5
"""The fraction of the extrapolated motion that is added to the tolerances, for jitter in the timestamps."""
MAX_SPEED_MPS = 70.0
MAX_ACCELERATION_MPS2 = 20.0
MAX_ANGULAR_SPEED_RADPS = 8.0
MAX_ANGULAR_ACCELERATION_RADPS2 = 30.0

# Thresholds of `detect_covered_lens`. Amplitudes are in grey levels, from 0 to 255.
OVERLAY_MARGIN_FRACTION = 0.15
"""The fraction of the image height that is ignored at the top and at the bottom, where cameras draw timestamps."""
COARSE_BLOCK_COUNT = 512
"""The number of coarsest blocks in an image; one is 14 pixels wide at the default patch budget."""
MIN_COARSE_BLOCK_PX = 4
BLOCK_SCALES = (0.22, 0.5, 1.0)
"""Block widths relative to the coarsest."""
MIN_DETAIL_FRACTION = 0.12
"""The fraction of the blocks at each scale that must have detail. A line of text or a few hot pixels cover fewer."""
MIN_DETAIL_TO_NOISE = (1.1, 1.4)
"""At the two coarser scales, relative to the mean response at the next finer one. White noise gives at most 1."""
DETAIL_LIMITS = (0.6, 10.0)
"""A weaker response is quantisation or JPEG blocking, and a stronger one is never sensor noise."""
MIN_RESPONSE = 1e-3
"""A weaker response is floating-point error."""
MIN_CONTRAST_TO_NOISE = 2.0
"""Relative to the mean response at the coarsest scale. Noise, even if denoised, gives 1.3 to 1.9; a scene over 3."""
CONTRAST_LIMITS = (1.5, 8.0)
"""As `DETAIL_LIMITS`, for the large-scale contrast."""

Flag = Bool[Any, ""]
PoseMatrix = Float[Any, "4 4"]
Images = UInt8[Any, "cameras height width 3"]
GreyImages = Float[Any, "cameras rows columns"]


class Fault(IntEnum):
    """The reason why a frame could not be used as it is, or `NONE`.

    If several apply, the lowest value is reported, except that `TIME_UNIT` and `SIDEWAYS` precede `BLANK`.
    """

    NONE = 0
    LATE = 1
    NOT_FINITE = 2
    BLANK = 3
    FROZEN = 4
    GAP = 5
    JUMP = 6
    TIME_UNIT = 7
    """Reported only by an exported step; a forecaster raises `InputError`."""
    SIDEWAYS = 8
    """Reported only by an exported step that takes its mounting as an input, because its image shape is fixed."""
    ODOMETRY = 9
    """Reported only if the poses are estimated from the images."""

    def __str__(self) -> str:
        return _FAULT_DESCRIPTIONS[self]


_FAULT_DESCRIPTIONS = {
    Fault.NONE: "no fault",
    Fault.LATE: "the frame is no newer than the last",
    Fault.NOT_FINITE: "the pose or the forecast is not finite",
    Fault.BLANK: "the image is blank, or the lens is covered",
    Fault.FROZEN: "the image stays the same while the robot moves",
    Fault.GAP: "over half a second passed since the last good frame",
    Fault.JUMP: "the odometry jumped",
    Fault.TIME_UNIT: "the timestamps advance too little to be nanoseconds",
    Fault.SIDEWAYS: "the camera is rolled by 90 degrees; export the step with its calibration",
    Fault.ODOMETRY: "the motion estimated from the images is unreliable",
}
FAULT_PRIORITY = (
    Fault.LATE,
    Fault.NOT_FINITE,
    Fault.TIME_UNIT,
    Fault.SIDEWAYS,
    Fault.BLANK,
    Fault.FROZEN,
    Fault.GAP,
    Fault.JUMP,
)


def classify_fault(conditions: Mapping[Fault, Flag], array_module: ModuleType = np) -> Int[Any, ""]:
    """Return the code of the first fault in `FAULT_PRIORITY` whose condition is true, or that of `Fault.NONE`.

    A fault that is absent from `conditions` does not apply. Pass `jax.numpy` as `array_module` for traced conditions.
    """
    code = array_module.int32(Fault.NONE)
    for fault in reversed(FAULT_PRIORITY):
        if fault in conditions:
            code = array_module.where(conditions[fault], fault.value, code)
    return code


def are_maps_finite(maps: Mapping[str, Any]) -> Flag:
    """Return whether the `maps` of a hyperframe, by field name, contain neither NaN nor infinity."""
    names = ("obstacle", "drivable", "known", "height_m", "occupancy", "displacement_m")
    return abs(sum(maps[name].sum() for name in names)) < float("inf")


class FreezeState(NamedTuple):
    """The state of frozen-frame detection. All zeros is a valid initial state.

    The field names are part of an exported step's `state_picture_*` names.
    """

    samples: Shaped[Any, "sensors *samples"]
    """A subset of the last frame's pixels or points."""
    first_pose: PoseMatrix
    """The pose at the last frame in which the samples of every sensor changed."""
    frozen: Flag
    """Stays true until the samples change, so that a robot that stops for a frozen frame does not then trust it."""


def update_freeze_state(state: FreezeState, samples: Shaped[Any, "sensors *samples"], pose: PoseMatrix) -> FreezeState:
    """Return the state after `samples` arrive at `pose`. A frame is frozen if it repeats while the robot moves."""
    changed_fractions = (samples != state.samples).mean(tuple(range(1, samples.ndim)))
    is_repeated = changed_fractions.min() < MIN_CHANGED_FRACTION
    has_translated = _compute_norm((pose - state.first_pose)[:3, 3]) > MAX_STATIONARY_DISTANCE_M
    has_rotated = _approximate_angle(state.first_pose, pose) > MAX_STATIONARY_ROTATION_RAD
    first_pose = samples.__array_namespace__().where(is_repeated, state.first_pose, pose)
    return FreezeState(samples, first_pose, is_repeated & (state.frozen | has_translated | has_rotated))


def is_pose_jump(
    reference_pose: PoseMatrix,
    previous_pose: PoseMatrix,
    pose: PoseMatrix,
    reference_interval_s: Any,
    elapsed_s: Any,
    cell_m: float,
) -> Flag:
    """Return whether no robot could reach `pose` within `elapsed_s` of being at `previous_pose`.

    The robot's velocity is that from `reference_pose` to `previous_pose`, over `reference_interval_s`. If it is not
    known yet, the two poses are equal and the interval is 0.
    """
    is_velocity_unknown = reference_interval_s == 0
    extrapolation_factor = elapsed_s / (reference_interval_s + is_velocity_unknown)
    acceleration_factor_s2 = elapsed_s * (reference_interval_s + elapsed_s) / 2

    expected_translation_m = (previous_pose - reference_pose)[:3, 3] * extrapolation_factor
    translation_error_m = _compute_norm((pose - previous_pose)[:3, 3] - expected_translation_m)
    tolerance_m = (
        JUMP_TOLERANCE_CELLS * cell_m
        + TIMING_JITTER_FRACTION * _compute_norm(expected_translation_m)
        + MAX_ACCELERATION_MPS2 * acceleration_factor_s2
        + is_velocity_unknown * MAX_SPEED_MPS * elapsed_s
    )
    max_rotation_rad = (
        JUMP_TOLERANCE_RAD
        + (1 + TIMING_JITTER_FRACTION) * _approximate_angle(reference_pose, previous_pose) * extrapolation_factor
        + MAX_ANGULAR_ACCELERATION_RADPS2 * acceleration_factor_s2
        + is_velocity_unknown * MAX_ANGULAR_SPEED_RADPS * elapsed_s
    )
    return (translation_error_m > tolerance_m) | (_approximate_angle(previous_pose, pose) > max_rotation_rad)


def _compute_norm(values: Float[Any, "*n"]) -> Float[Any, ""]:
    return (values * values).sum() ** 0.5


def _approximate_angle(first_pose: PoseMatrix, second_pose: PoseMatrix) -> Float[Any, ""]:
    """Return the chordal distance between the rotations of two poses, which approximates their angle in radians."""
    return _compute_norm((first_pose - second_pose)[:3, :3]) / 2**0.5


def subsample_images(images: Images) -> UInt8[Any, "cameras rows columns 3"]:
    """Return the pixels that the tests for frozen and uniform images read."""
    return images[:, ::IMAGE_SAMPLE_STRIDE_PX, ::IMAGE_SAMPLE_STRIDE_PX]


def detect_blank_image(images: Images) -> Flag:
    """Return whether any of the upright, rectified `images` is uniform or shows a covered lens."""
    is_uniform = subsample_images(images).astype("float32").std((1, 2)).max(-1).min() < MIN_CONTRAST
    return is_uniform | detect_covered_lens(images)


def detect_covered_lens(images: Images) -> Flag:
    """Return whether any of the upright, rectified `images` shows no scene.

    A covered lens gives sensor noise on a smooth background, so its standard deviation can be arbitrarily large. A
    scene differs in two ways: its detail does not average out as noise does, and no quadratic surface explains its
    large-scale contrast.
    """
    height, width = images.shape[1:3]
    margin = int(OVERLAY_MARGIN_FRACTION * height)
    pixels = images[:, margin : height - margin].astype("float32")
    grey = (pixels[..., 0] + pixels[..., 1] + pixels[..., 2]) / 3
    coarse_size = max(math.sqrt(height * width / COARSE_BLOCK_COUNT), MIN_COARSE_BLOCK_PX)
    coarse_size = min(coarse_size, min(grey.shape[1:]) // 3)  # A second difference needs three blocks.
    pyramid = [_average_blocks(grey, max(round(scale * coarse_size), 1)) for scale in BLOCK_SCALES]
    responses = [_compute_detail(blocks) for blocks in pyramid]

    min_contrast = (MIN_CONTRAST_TO_NOISE * responses[-1].mean((1, 2))).clip(*CONTRAST_LIMITS)
    is_covered = _compute_residual_contrast(pyramid[-1]) < min_contrast
    for (finer, coarser), min_ratio in zip(pairwise(responses), MIN_DETAIL_TO_NOISE, strict=True):
        min_detail = (min_ratio * _estimate_noise(finer)).clip(*DETAIL_LIMITS)
        is_covered |= (coarser > min_detail).astype("float32").mean((1, 2)) < MIN_DETAIL_FRACTION
    return is_covered.any()


def _average_blocks(grey: GreyImages, block_size: int) -> GreyImages:
    row_end, column_end = (length - length % block_size for length in grey.shape[1:])
    row_sums: Any = sum(grey[:, offset:row_end:block_size] for offset in range(block_size))
    block_sums: Any = sum(row_sums[:, :, offset:column_end:block_size] for offset in range(block_size))
    return block_sums / block_size**2


def _compute_detail(blocks: GreyImages) -> GreyImages:
    """Return the magnitude of the second difference along both axes, with unit gain for white noise.

    It is zero for row and column patterns, and close to zero for vignetting.
    """
    vertical = blocks[:, 2:] - 2 * blocks[:, 1:-1] + blocks[:, :-2]
    return abs(vertical[:, :, 2:] - 2 * vertical[:, :, 1:-1] + vertical[:, :, :-2]) / 6


def _estimate_noise(responses: GreyImages) -> Float[Any, "cameras 1 1"]:
    """Return the mean of the nonzero `responses`. Saturated blocks have no response, and would lower the estimate."""
    block_count = (responses > MIN_RESPONSE).astype("float32").sum((1, 2), keepdims=True)
    return responses.sum((1, 2), keepdims=True) / (block_count + 1)


def _compute_residual_contrast(blocks: GreyImages) -> Float[Any, " cameras"]:
    """Return the root mean square of `blocks` after subtracting the best-fitting quadratic surface."""
    basis = _compute_quadratic_basis(*blocks.shape[1:])
    values = blocks.reshape(len(blocks), -1)
    residuals = values - (values @ basis) @ basis.T
    return (residuals * residuals).mean(1) ** 0.5


@cache
def _compute_quadratic_basis(row_count: int, column_count: int) -> Float[np.ndarray, "blocks 6"]:
    y, x = np.indices((row_count, column_count)).reshape(2, -1)
    return np.linalg.qr(np.column_stack([np.ones_like(x), x, y, x * x, x * y, y * y]))[0].astype(np.float32)
