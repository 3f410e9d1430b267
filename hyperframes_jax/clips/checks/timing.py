"""Checks of time and scale: the camera's clock offset, dropped and repeated frames, units, and parallax."""

import filecmp
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy.ndimage import median_filter

from hyperframes_jax.clips.checks.findings import (
    MAX_YAW_ERROR_RAD,
    MIN_PAIR_COUNT,
    ROTATION_NOISE_RAD,
    STATIONARY_STEP_M,
    Finding,
    MotionAgreement,
    PerPair,
    has_enough_pairs,
    is_significant_gain,
)
from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.core.timestamps import SECOND_NS
from hyperframes_jax.geometry.poses import invert_pose
from hyperframes_jax.geometry.trajectories import interpolate_poses

PerOffset = Float[np.ndarray, " offsets"]

# Clock offset.
MAX_OFFSET_S = 3.0
COARSE_STEP_S = 0.025
FINE_WINDOW_STEPS = 41
NOTE_OFFSET_S = 0.02
FAULT_OFFSET_S = 0.04
MIN_CLOCK_PAIRS = 8
MIN_CLOCK_GAIN = 0.18
MAX_TYPICAL_COST_RATIO = 0.45
MIN_TYPICAL_COST_MARGIN = 1.2
"""The best offset's cost must be below the mean over all offsets by this margin, or by the ratio above."""
MAX_PLANAR_TILT = 1e-5
STATIONARY_FLOW_PX = 0.1
SPEED_TOLERANCE_FRACTION = 0.1
"""The ground's flow can be biased by this fraction for seconds, so smaller differences in speed have no cost."""
MAX_SPEED_ERROR = 10
"""In multiples of that tolerance."""

# Dropped and repeated frames.
LONG_STEP_FACTOR = 1.7
NOMINAL_INTERVAL_PERCENTILE = 40
MIN_FAULTY_FRAMES = 3
MAX_GAP_FRACTION = 0.2
MAX_HARMLESS_GAP_S = 0.15
JUMP_FILTER_FRAMES = 7
MIN_JUMP_M = 0.05
MAX_MEAN_DELAY_S = 0.005
"""The mean delay that repeated frames may cause: one repeat in twenty frames, at 10 frames per second."""
MAX_COMPARED_FILES = 1000
MAX_READ_BYTES = 200_000_000
MIN_VISIBLE_STEP = 0.005
"""A step of this many camera heights, or radians, changes any image."""
MIN_STEP_UNIT_M = 0.1
FROZEN_FLOW_PX = 0.05

# Units.
UNITS_PER_METRE = {"millimetres": 1000, "centimetres": 100, "inches": 39.37, "decimetres": 10, "feet": 3.281}
UNIT_LOG_TOLERANCE = 0.25
NOTE_SCALE_FACTOR = 1.35
FAULT_SCALE_FACTOR = 1.8
UNSTEADY_FAULT_SCALE_FACTOR = 5.0
MAX_STEADY_QUARTILE_RATIO = 1.25
MIN_SCALE_PAIRS = 4
MAX_CAMERA_HEIGHT_M = 30.0
MAX_SPEED_MPS = 100.0
INTERVAL_LIMITS_S = (0.001, 5.0)

# Parallax.
LONG_STEP_HEIGHTS = 0.2
"""Over a step of this many camera heights, the nearby ground moves by several pixels."""
MIN_DEPTH_PARALLAX_PX = 1
MAX_FLAT_FRACTION = 0.8
MIN_TRANSLATING_FRACTION = 0.1


@dataclass(frozen=True)
class ClockFit:
    """The offset between the camera's clock and the odometry's at which their motions agree best."""

    offsets_s: PerOffset
    gains: PerOffset
    """The reduction of the mean cost at each of `offsets_s`, relative to no offset."""
    offset_s: float
    """An image with the timestamp `t` was taken at the pose with the timestamp `t + offset_s`."""
    is_significant: bool
    corrected_agreement: MotionAgreement

    def to_finding(self) -> Finding | None:
        """Return the finding for `offset_s`, or None if it is insignificant or under `NOTE_OFFSET_S`."""
        if not self.is_significant or abs(self.offset_s) < NOTE_OFFSET_S:
            return None
        duration = f"{abs(self.offset_s):.3f} s"
        direction = "late" if self.offset_s > 0 else "early"
        correction = f"Subtract {duration} from" if self.offset_s > 0 else f"Add {duration} to"
        return Finding(
            "clock offset",
            f"the poses are stamped {duration} {direction} against the images. {correction} the poses' times, and "
            f"import again (for a bag, with --clock-offset {self.offset_s:.3f})",
            fault=abs(self.offset_s) >= FAULT_OFFSET_S,
            estimate=self.offset_s,
        )


def fit_clock_offset(clip: Clip, agreement: MotionAgreement) -> ClockFit | None:
    """Search from coarse to fine for the offset at which rotation and speed match. Return None with too few pairs.

    Interpolated poses are smoother than the recorded ones, and so fit better. To cancel that bias, the fine search
    averages costs over full frame intervals, and the best offset is compared with a near-zero one of the same phase.
    """
    if len(agreement.motion) < MIN_CLOCK_PAIRS:
        return None
    times_ns = clip.timestamps_ns
    is_planar = bool(np.ptp(clip.world_from_base[:, 2, :2], 0).max() < MAX_PLANAR_TILT)

    def evaluate_offsets(offsets_s: PerOffset) -> tuple[MotionAgreement, PerPair]:
        """Return the agreement at `offsets_s`, and each pair's cost, which is NaN outside the clip's poses."""
        offsets_ns = np.round(offsets_s * SECOND_NS).astype(np.int64)
        query_ns = times_ns[agreement.motion.frames] + offsets_ns[..., None, None]
        poses = interpolate_poses(times_ns, clip.world_from_base, query_ns.ravel()).reshape(*query_ns.shape, 4, 4)
        shifted = MotionAgreement(agreement.motion, poses, agreement.base_from_camera)
        is_covered = ((query_ns >= times_ns[0]) & (query_ns <= times_ns[-1])).all(-1)
        return shifted, np.where(is_covered, _compute_timing_cost(shifted, is_planar), np.nan)

    # The coarse search covers up to a third of the clip's duration.
    step_count = int(min(MAX_OFFSET_S, np.ptp(times_ns) / (3 * SECOND_NS)) / COARSE_STEP_S)
    coarse_offsets_s = np.arange(-step_count, step_count + 1) * COARSE_STEP_S
    _, coarse_costs = evaluate_offsets(coarse_offsets_s)
    gains = np.nansum(_compute_timing_cost(agreement, is_planar) - coarse_costs, -1) / len(agreement.motion)

    interval_s = np.median(np.diff(times_ns)) / SECOND_NS
    window_s = np.ceil(2 * COARSE_STEP_S / interval_s) * interval_s
    fine_offsets_s = coarse_offsets_s[gains.argmax()] + np.linspace(-window_s, window_s, 2 * FINE_WINDOW_STEPS + 1)
    _, fine_costs = evaluate_offsets(fine_offsets_s)
    box_filter = np.ones(FINE_WINDOW_STEPS)
    smoothed_costs = np.convolve(fine_costs[:, np.isfinite(fine_costs).all(0)].sum(1), box_filter, "valid")
    best_offset_s = np.convolve(fine_offsets_s, box_filter / FINE_WINDOW_STEPS, "valid")[smoothed_costs.argmin()]

    corrected_agreement, best_costs = evaluate_offsets(best_offset_s)
    _, baseline_costs = evaluate_offsets(-np.fmod(best_offset_s, interval_s))
    is_valid = np.isfinite(best_costs + baseline_costs)
    is_significant = is_valid.sum() >= MIN_CLOCK_PAIRS and _is_distinct_minimum(
        best_costs[is_valid], baseline_costs[is_valid], np.nanmean(coarse_costs[:, is_valid])
    )
    return ClockFit(coarse_offsets_s, gains, float(best_offset_s), bool(is_significant), corrected_agreement)


def _is_distinct_minimum(best_costs: PerPair, baseline_costs: PerPair, typical_cost: float) -> bool:
    """Whether `best_costs` are well below both `baseline_costs` and `typical_cost`, which jitter alone cannot cause."""
    best_cost = best_costs.mean()
    gains = baseline_costs - best_costs
    is_sharp = best_cost < max(MAX_TYPICAL_COST_RATIO * typical_cost, typical_cost - MIN_TYPICAL_COST_MARGIN)
    has_large_gain = gains.mean() > max(MIN_CLOCK_GAIN, best_cost)
    return is_sharp and (is_significant_gain(gains, MIN_CLOCK_GAIN, best_cost) or has_large_gain)


def _compute_timing_cost(agreement: MotionAgreement, is_planar: bool) -> PerPair:
    """Return each pair's cost of rotation (only yaw if `is_planar`) and of speed, up to a common scale factor."""
    cost = agreement.rotation_cost
    if is_planar:
        cost = np.log1p((np.subtract(*agreement.yaws) / ROTATION_NOISE_RAD) ** 2)
    image_steps = np.where(agreement.motion.flow_px < STATIONARY_FLOW_PX, 0, agreement.motion.step_in_heights)
    is_measured = image_steps > 0
    if is_measured.sum() < MIN_PAIR_COUNT:
        return cost
    scale = np.median(agreement.length_m[..., is_measured] / image_steps[is_measured], -1, keepdims=True)
    tolerance = SPEED_TOLERANCE_FRACTION * np.median(image_steps[is_measured])
    errors = np.abs(agreement.length_m / np.maximum(scale, 1e-9) - image_steps) / tolerance
    return cost + np.log1p((np.nan_to_num(errors) - 1).clip(0, MAX_SPEED_ERROR) ** 2)


def check_dropped_frames(clip: Clip) -> Finding | None:
    """Find gaps in the timestamps, or jumps in the path where frames were dropped before they got uniform times."""
    if len(clip) < 4:
        return None
    intervals_s = np.diff(clip.timestamps_ns) / SECOND_NS
    nominal_s = np.percentile(intervals_s, NOMINAL_INTERVAL_PERCENTILE, method="lower")
    gaps_s = intervals_s[intervals_s > LONG_STEP_FACTOR * nominal_s]
    if len(gaps_s):
        missing_count = int(np.round(gaps_s / nominal_s - 1).sum())
        has_many_gaps = len(gaps_s) >= max(MIN_FAULTY_FRAMES, MAX_GAP_FRACTION * len(intervals_s))
        return Finding(
            "dropped frames",
            f"about {missing_count} missing, in {len(gaps_s)} of {len(intervals_s)} steps; the longest gap is "
            f"{intervals_s.max():.2f} s, after frame {intervals_s.argmax()}. Record at a rate or size that the "
            "recorder keeps up with",
            fault=bool(has_many_gaps and np.median(gaps_s) > MAX_HARMLESS_GAP_S),
            estimate=missing_count,
        )

    speeds_mps = _compute_speeds(clip)
    local_speeds_mps = median_filter(speeds_mps, JUMP_FILTER_FRAMES, mode="mirror")
    excess_m = (speeds_mps - local_speeds_mps) * intervals_s
    jump_frames = np.flatnonzero((speeds_mps > LONG_STEP_FACTOR * local_speeds_mps) & (excess_m > MIN_JUMP_M))
    if len(jump_frames):
        return Finding(
            "dropped frames",
            f"the path jumps in {len(jump_frames)} of {len(intervals_s)} steps while the times run evenly, first after "
            f"frame {jump_frames[0]}. Import with the frames' real times rather than --fps; if the odometry jumped, "
            "split the clip",
            fault=False,
            estimate=len(jump_frames),
        )
    return None


def _compute_speeds(clip: Clip) -> Float[np.ndarray, " steps"]:
    """Return the base's speed in m/s between each pair of consecutive frames."""
    lengths_m = np.linalg.norm(np.diff(clip.world_from_base[:, :3, 3], axis=0), axis=1)
    return lengths_m / (np.diff(clip.timestamps_ns) / SECOND_NS)


def check_repeated_frames(clip: Clip, camera_index: int, agreement: MotionAgreement) -> Finding | None:
    """Find images that do not change while the robot moves: identical files, or tracked pairs without flow."""
    height_m = max(abs(agreement.base_from_camera[2, 3]), MIN_STEP_UNIT_M)
    steps = invert_pose(clip.world_from_base[:-1]) @ clip.world_from_base[1:]
    step_sizes = (np.abs(steps[:, :3] - np.eye(4)[:3]) / (1, 1, 1, height_m)).max((1, 2))
    moving_frames = np.flatnonzero(step_sizes > MIN_VISIBLE_STEP)
    sampled_frames = np.sort(np.random.default_rng(0).permutation(moving_frames)[:MAX_COMPARED_FILES])
    repeated_frames, compared_count = _find_identical_files(clip, camera_index, sampled_frames.tolist())

    motion = agreement.motion
    if not repeated_frames and motion.has_translation.any():
        # Only steps that are about as long as those with visible motion count, which excludes a slow or stopping robot.
        min_length_m = max(np.median(agreement.length_m[motion.has_translation]) / 2, MIN_VISIBLE_STEP * height_m)
        is_long = agreement.length_m > min_length_m
        repeated_frames = motion.frames[is_long & (motion.flow_px < FROZEN_FLOW_PX), 1].tolist()
        compared_count = int(is_long.sum())
    if not repeated_frames:
        return None

    tolerated_count = compared_count * MAX_MEAN_DELAY_S * SECOND_NS / np.median(np.diff(clip.timestamps_ns))
    return Finding(
        "repeated frames",
        f"{len(repeated_frames)} of {compared_count} frames compared repeat the one before while the robot moves, "
        f"first frame {repeated_frames[0]}. Remove them, or export the video at the camera's own rate",
        fault=bool(len(repeated_frames) >= max(MIN_FAULTY_FRAMES, tolerated_count)),
        estimate=len(repeated_frames),
    )


def _find_identical_files(clip: Clip, camera_index: int, frames: list[int]) -> tuple[list[int], int]:
    """Compare the image file of each of `frames` with the next frame's, until `MAX_READ_BYTES` have been read.

    Return the frames that equal their predecessor, and the number of comparisons. Only files of equal size are read.
    """
    repeated_frames = []
    read_bytes = 0
    for compared_count, frame in enumerate(frames, 1):
        path = clip.get_image_path(frame, camera_index)
        if filecmp.cmp(path, clip.get_image_path(frame + 1, camera_index), shallow=False):
            repeated_frames.append(frame + 1)
            read_bytes += 2 * path.stat().st_size
            if read_bytes > MAX_READ_BYTES:
                return repeated_frames, compared_count
    return repeated_frames, len(frames)


def check_plausible_ranges(clip: Clip) -> Finding | None:
    """Report a median frame interval outside `INTERVAL_LIMITS_S`, or a median speed above `MAX_SPEED_MPS`."""
    if len(clip) < 2:
        return None
    interval_s = np.median(np.diff(clip.timestamps_ns) / SECOND_NS)
    if not INTERVAL_LIMITS_S[0] <= interval_s <= INTERVAL_LIMITS_S[1]:
        return Finding(
            "likely wrong unit",
            f"frames are {interval_s:.3g} s apart. Check the unit of the times, or --fps; a clip's are nanoseconds",
        )
    speed_mps = np.median(_compute_speeds(clip))
    if speed_mps > MAX_SPEED_MPS:
        return Finding("likely wrong unit", f"the robot travels at {speed_mps:.0f} m/s. Give positions in metres")
    return None


def check_scale(agreement: MotionAgreement) -> Finding | None:
    """Check that the odometry and the camera's height have one unit, using the steps that the ground's flow gives."""
    height_m = agreement.base_from_camera[2, 3]
    if height_m > MAX_CAMERA_HEIGHT_M:
        return Finding(
            "likely wrong unit", f"the camera is {height_m:.0f} m above the ground. Give its position in metres"
        )
    step_in_heights = agreement.motion.step_in_heights
    # In a pair with another yaw, the fit may have followed a mover.
    has_same_yaw = np.abs(np.subtract(*agreement.yaws)) < MAX_YAW_ERROR_RAD / 2
    is_measured = np.isfinite(step_in_heights) & (agreement.length_m > STATIONARY_STEP_M) & has_same_yaw
    if is_measured.sum() < MIN_SCALE_PAIRS:
        return None
    ratios = agreement.length_m[is_measured] / (step_in_heights[is_measured] * height_m)
    lower_quartile, factor, upper_quartile = np.percentile(ratios, (25, 50, 75))
    is_steady = upper_quartile < MAX_STEADY_QUARTILE_RATIO * lower_quartile
    if max(lower_quartile, 1 / upper_quartile) < NOTE_SCALE_FACTOR or not (is_steady or has_enough_pairs(is_measured)):
        return None
    # A raised surface that fills the view, such as a table, also gives a small factor, but an unsteady one.
    is_too_short = factor < 1 / (FAULT_SCALE_FACTOR if is_steady else UNSTEADY_FAULT_SCALE_FACTOR)
    return Finding(
        "likely wrong unit",
        f"the odometry travels {factor:.3g} times as far as the ground does in the images, for a camera "
        f"{height_m:.3g} m high. Give both in metres{_format_unit_hint(factor)}. If they are, check its height, pitch "
        "and focal length",
        fault=bool(factor > FAULT_SCALE_FACTOR or is_too_short),
        estimate=float(factor),
    )


def _format_unit_hint(factor: float) -> str:
    """Return a remark that names the unit which explains the scale `factor`, or an empty string if none does."""
    quantity = "the positions" if factor > 1 else "the height"
    for unit, units_per_metre in UNITS_PER_METRE.items():
        if abs(np.log(max(factor, 1 / factor) / units_per_metre)) < UNIT_LOG_TOLERANCE:
            return f" ({quantity} may be in {unit})"
    return ""


def check_parallax(agreement: MotionAgreement) -> Finding | None:
    """Report long steps without parallax as a fault, and a camera that hardly translates as a note."""
    motion = agreement.motion
    is_flat = motion.parallax_px[:, 1] < MIN_DEPTH_PARALLAX_PX
    is_long = agreement.length_m > LONG_STEP_HEIGHTS * agreement.base_from_camera[2, 3]
    if has_enough_pairs(is_long & is_flat) and is_flat[is_long].mean() > MAX_FLAT_FRACTION:
        return Finding(
            "too little parallax",
            f"the odometry travels {np.median(agreement.length_m[is_long]):.2g} m between frames that show no depth. "
            "Check that the poses belong to these images and are in metres, and aim the camera at the near ground",
        )
    if len(motion) >= MIN_PAIR_COUNT and motion.has_translation.mean() < MIN_TRANSLATING_FRACTION:
        return Finding(
            "too little parallax",
            "the camera hardly translates, so nothing can be triangulated and depth comes from the saved depth head "
            "alone. That is supported; for a new type of scene, also record a clip in which the camera translates",
            fault=False,
        )
    return None
