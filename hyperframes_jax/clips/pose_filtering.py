"""Detect and correct faults in recorded odometry: jumps, white noise, and a wrong axis convention.

A pose table alone cannot distinguish noise from camera vibration, or a localiser's reset from a fast rotation, so each
correction is tested against the images before an import applies it. Noise is removed with a penalised B-spline
(P-splines; Eilers and Marx, 1996). Odometry without white noise is returned unchanged.
"""

from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.lib.stride_tricks import sliding_window_view
from scipy import sparse
from scipy.interpolate import BSpline
from scipy.linalg import cho_solve_banded, cholesky_banded
from scipy.ndimage import median_filter, rank_filter
from scipy.optimize import minimize_scalar
from scipy.spatial.transform import Rotation

from hyperframes_jax.clips.ground_plane import GreyFrameSequence
from hyperframes_jax.clips.pose_tables import StepMask
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.progress import track_progress
from hyperframes_jax.core.timestamps import SECOND_NS
from hyperframes_jax.geometry.multiview import (
    MIN_TRACKS,
    NOISE_PX,
    TripletRays,
    compute_reprojection_cost,
    fit_rotation,
    match_features,
    refine_rotations,
    track_corners,
)
from hyperframes_jax.geometry.poses import Pose, invert_pose, make_pose
from hyperframes_jax.geometry.trajectories import Times, interpolate_poses, pad_slice, split_row_blocks

# Jumps.
MIN_JUMP_M = 0.25
MIN_JUMP_RAD = 0.2
MAX_ACCELERATION = 5.0
"""In m/s^2 or rad/s^2. It only affects tables with a low rate."""
MIN_JUMP_ROW_COUNT = 4
VELOCITY_WINDOW_ROW_COUNT = 7
LATENCY_TOLERANCE_STEPS = 1.1
"""A delayed or repeated row has an error of up to one step."""
NOISE_WINDOW_ROW_COUNT = 101
NOISE_RANK = 4
"""A residual that occurs this many times in the noise window is noise."""
RANK_NOISE_FACTOR = 3
MEDIAN_NOISE_FACTOR = 6
ANGLE_TOLERANCE = 0.25
"""The relative difference within which the images confirm the angle of a rotation."""

# White noise.
MIN_SMOOTHING_ROW_COUNT = 20
OVERLAP_ROW_COUNT = 256
MIN_JITTER_M = 0.004
MIN_JITTER_RAD = 0.003
DIFFERENCE_WINDOW_ROW_COUNT = 5
MAX_AUTOCORRELATION_LAG = 10
MAX_WHITE_NOISE_CORRELATION = -0.65
"""The lag-1 autocorrelation of fourth differences is -0.8 for white noise, and much weaker for real oscillation."""
MAX_LONG_LAG_CORRELATION = 0.25
"""The limit on their RMS autocorrelation from lag 4, which is near 0 for white noise but not for a fast gait."""
MAX_GAIT_M = 0.015
"""A larger periodic component from row to row is the beat between two clocks."""
LOG_STIFFNESS_RANGE = (-4, 18)
LOG_STIFFNESS_TOLERANCE = 0.3

# The comparison of smoothed poses with the images.
SAMPLE_INTERVAL_S = 0.3
MIN_SAMPLE_COUNT = 16
BASELINE_S = 0.1
"""The time from the middle frame of a triplet to the other two."""
MIN_GAIN = 0.01
"""Smoothing must lower the reprojection cost of the average triplet by this much."""
MAX_GAIN = 0.5
SWITCH_COST = 0.6
"""The summed gain that justifies a change between the original and the smoothed poses."""
STATIC_DEPTH_M = 5.0
"""The depth that is assumed when most corners do not move. An infinite one would fit any translation."""

# The direction of rotation.
PAIR_INTERVAL_S = 0.2
MAX_CANDIDATE_COUNT = 2000
MAX_PAIR_COUNT = 12
ANGLE_RANGE_RAD = np.radians([0.5, 15])
"""Smaller rotations are below the tracking noise, and corners cannot be tracked through larger ones."""
MAX_RELATIVE_ERROR = 0.5
"""A pair is reversed if its observed rotation vector is this close to the negated one of the poses."""
MIN_REVERSED_COUNT = 4
MIN_REVERSED_FRACTION = 0.75

type TimeSeries = Float[np.ndarray, "rows columns"]
type NormalisedTimes = Float[np.ndarray, " rows"]
"""The time since the first row, divided by the mean interval between rows."""


def detect_jumps(times_ns: Times, poses: Pose, is_real_rotation: Callable[[int], bool] | None = None) -> StepMask:
    """Detect the steps that the surrounding motion does not explain, as when a localiser resets or closes a loop.

    An abrupt rotation is no jump if `is_real_rotation` confirms it, given the step's index.
    """
    is_jump = np.zeros(len(poses) - 1, bool)
    if len(poses) < MIN_JUMP_ROW_COUNT:
        return is_jump
    for block in split_row_blocks(len(is_jump)):
        padded_rows, inner_rows = pad_slice(block, NOISE_WINDOW_ROW_COUNT)
        intervals_s = np.diff(times_ns[padded_rows])[:, None] / SECOND_NS
        translations = np.diff(poses[padded_rows, :3, 3], axis=0)
        rotations = poses[padded_rows, :3, :3]
        rotation_vectors = Rotation.from_matrix(rotations[:-1].mT @ rotations[1:]).as_rotvec()
        is_jump[block] = _detect_outlier_steps(translations, intervals_s, MIN_JUMP_M)[inner_rows]
        is_abrupt_rotation = _detect_outlier_steps(rotation_vectors, intervals_s, MIN_JUMP_RAD)[inner_rows]
        for index in block.start + np.flatnonzero(is_abrupt_rotation & ~is_jump[block]):
            is_jump[index] = is_real_rotation is None or not is_real_rotation(int(index))
    return is_jump


def _detect_outlier_steps(
    steps: Float[np.ndarray, "steps 3"], intervals_s: Float[np.ndarray, "steps 1"], min_residual: float
) -> StepMask:
    """Detect `steps` that differ from the local median velocity by more than latency, noise or acceleration explain."""
    expected_steps = median_filter(steps / intervals_s, (VELOCITY_WINDOW_ROW_COUNT, 1), mode="mirror") * intervals_s
    residuals = np.linalg.norm(steps - expected_steps, axis=-1)
    latency_limit = LATENCY_TOLERANCE_STEPS * np.linalg.norm(expected_steps, axis=-1)
    recurring_residuals = rank_filter(residuals, -NOISE_RANK, NOISE_WINDOW_ROW_COUNT, mode="constant")
    noise_limit = np.maximum(RANK_NOISE_FACTOR * recurring_residuals, MEDIAN_NOISE_FACTOR * np.median(residuals))
    acceleration_limit = min_residual + MAX_ACCELERATION * intervals_s[:, 0] ** 2
    return residuals > np.maximum(np.maximum(latency_limit, noise_limit), acceleration_limit)


def is_rotation_visible(
    sequence: GreyFrameSequence, pose_times_ns: Times, poses: Pose, posed_from_camera: Pose, row_index: int
) -> bool:
    """Whether the frames around the step after `row_index` rotate as `poses` do.

    Only the angle and the sense are compared, so `posed_from_camera` may lack the camera's pitch.
    """
    start_ns, end_ns = pose_times_ns[row_index : row_index + 2]
    tolerance_ns = (end_ns - start_ns) // 10
    first_frame = int(np.searchsorted(sequence.times_ns, start_ns + tolerance_ns, "right")) - 1
    second_frame = int(np.searchsorted(sequence.times_ns, end_ns - tolerance_ns))
    if first_frame < 0 or second_frame == len(sequence.times_ns) or not sequence.is_trackable:
        return False
    matches = match_features(sequence.get_grey_image(first_frame), sequence.get_grey_image(second_frame))
    if matches is None:
        return False
    first_rays, second_rays = map(sequence.camera.unproject, matches)
    noise_rad = NOISE_PX / sequence.camera.intrinsics[0, 0]
    observed = Rotation.from_matrix(fit_rotation(first_rays, second_rays, noise_rad)[0])
    frame_times_ns = sequence.times_ns[[first_frame, second_frame]]
    world_from_camera = interpolate_poses(pose_times_ns, poses, frame_times_ns) @ posed_from_camera
    expected = Rotation.from_matrix(world_from_camera[0, :3, :3].T @ world_from_camera[1, :3, :3])
    has_same_angle = abs(observed.magnitude() - expected.magnitude()) < ANGLE_TOLERANCE * expected.magnitude()
    return bool(has_same_angle and observed.as_rotvec() @ expected.as_rotvec() > 0)


def split_at_breaks(is_break: StepMask) -> list[slice]:
    """Return the ranges of rows between the steps for which `is_break` is true."""
    boundaries = [0, *(np.flatnonzero(is_break) + 1).tolist(), len(is_break) + 1]
    return [slice(start, stop) for start, stop in pairwise(boundaries)]


def remove_jitter(times_ns: Times, poses: Pose) -> tuple[Pose, float, float]:
    """Smooth continuous `poses` that contain white noise. Also return the RMS change in metres and in radians."""
    if len(poses) < MIN_SMOOTHING_ROW_COUNT:
        return poses, 0.0, 0.0
    result = poses
    squared_changes = np.zeros(2)
    for rows in split_row_blocks(len(poses)):
        padded_rows, inner_rows = pad_slice(rows, OVERLAP_ROW_COUNT)
        smoothed_poses, *rms_changes = _smooth_block(times_ns[padded_rows], poses[padded_rows])
        if any(rms_changes):
            if result is poses:
                result = poses.copy()
            result[rows] = smoothed_poses[inner_rows]
            squared_changes += np.square(rms_changes) * (rows.stop - rows.start)
    position_rms_m, rotation_rms_rad = np.sqrt(squared_changes / len(poses)).tolist()
    return result, position_rms_m, rotation_rms_rad


def _smooth_block(times_ns: Times, poses: Pose) -> tuple[Pose, float, float]:
    times = (times_ns - times_ns[0]) / np.diff(times_ns).mean()
    result = poses.copy()
    position_rms_m = rotation_rms_rad = 0.0
    positions = poses[:, :3, 3] - poses[0, :3, 3]
    if _measure_white_noise(times, positions, MAX_GAIT_M) > MIN_JITTER_M:
        corrections = _fit_smoothing_spline(times, positions) - positions
        result[:, :3, 3] += corrections
        position_rms_m = _compute_rms_norm(corrections)
    quaternions = Rotation.from_matrix(poses[:, :3, :3]).as_quat()
    sign_changes = np.where((quaternions[1:] * quaternions[:-1]).sum(-1) < 0, -1, 1)
    quaternions[1:] *= np.cumprod(sign_changes)[:, None]
    # A small rotation angle is twice the distance between the quaternions.
    if 2 * _measure_white_noise(times, quaternions, np.inf) > MIN_JITTER_RAD:
        smoothed_quaternions = _fit_smoothing_spline(times, quaternions)
        result[:, :3, :3] = Rotation.from_quat(smoothed_quaternions).as_matrix()
        rotation_rms_rad = 2 * _compute_rms_norm(smoothed_quaternions - quaternions)
    return result, position_rms_m, rotation_rms_rad


def _compute_rms_norm(vectors: TimeSeries) -> float:
    return float(np.sqrt((vectors**2).sum(-1).mean()))


def _measure_white_noise(times: NormalisedTimes, values: TimeSeries, max_gait_amplitude: float) -> float:
    """Return the median norm of the fourth divided differences of `values` if they are white noise, and else zero."""
    windows = sliding_window_view(times, DIFFERENCE_WINDOW_ROW_COUNT)
    weights = np.column_stack(
        [
            1 / (windows[:, [index]] - np.delete(windows, index, 1)).prod(-1)
            for index in range(DIFFERENCE_WINDOW_ROW_COUNT)
        ]
    )
    weights /= np.linalg.norm(weights, axis=-1, keepdims=True)
    differences = np.einsum("rw,rcw->rc", weights, sliding_window_view(values, DIFFERENCE_WINDOW_ROW_COUNT, axis=0))
    lags = range(1, MAX_AUTOCORRELATION_LAG + 1)
    autocovariances = np.array([(differences[lag:] * differences[:-lag]).sum() for lag in lags])
    autocorrelations = autocovariances / ((differences**2).sum() + 1e-30)
    amplitude = float(np.median(np.linalg.norm(differences, axis=-1)))
    is_periodic = np.sqrt((autocorrelations[3:] ** 2).mean()) > MAX_LONG_LAG_CORRELATION
    is_gait = is_periodic and amplitude < max_gait_amplitude
    return amplitude if autocorrelations[0] < MAX_WHITE_NOISE_CORRELATION and not is_gait else 0.0


def _fit_smoothing_spline(times: NormalisedTimes, values: TimeSeries) -> TimeSeries:
    """Fit a cubic spline with a penalty on jerk, whose weight (the stiffness) maximises the marginal likelihood."""
    basis = BSpline.design_matrix(times, np.arange(-3.0, len(times) + 4), 3)
    coefficient_count = basis.shape[1]
    jerk_count = coefficient_count - 3
    jerk = sparse.diags_array([-1.0, 3, -3, 1], offsets=range(4), shape=(jerk_count, coefficient_count))
    data_term = _compute_banded_gram_matrix(basis)
    penalty_term = _compute_banded_gram_matrix(jerk)
    right_hand_side = basis.T @ values

    def solve_spline(log_stiffness: float) -> tuple[float, TimeSeries]:
        """Return -2 times the log likelihood, up to a constant, and the smoothed values."""
        stiffness = np.exp(log_stiffness)
        factor = cholesky_banded(data_term + stiffness * penalty_term)
        coefficients = cho_solve_banded((factor, False), right_hand_side)
        smoothed_values = basis @ coefficients
        misfit = ((smoothed_values - values) ** 2).sum() + stiffness * ((jerk @ coefficients) ** 2).sum()
        log_determinant = 2 * np.log(factor[-1]).sum()
        return (len(times) - 3) * np.log(misfit) + log_determinant - jerk_count * log_stiffness, smoothed_values

    optimum = minimize_scalar(
        lambda log_stiffness: solve_spline(log_stiffness)[0],
        bounds=LOG_STIFFNESS_RANGE,
        method="bounded",
        options={"xatol": LOG_STIFFNESS_TOLERANCE},
    )
    return solve_spline(optimum.x)[1]


def _compute_banded_gram_matrix(matrix: sparse.csr_array | sparse.dia_array) -> Float[np.ndarray, "4 columns"]:
    """Return `matrix.T @ matrix`, which has three superdiagonals, in the upper form of `cholesky_banded`."""
    gram_matrix = matrix.T @ matrix
    return np.array([np.pad(gram_matrix.diagonal(offset), (offset, 0)) for offset in (3, 2, 1, 0)])


def select_smoothed_poses(
    sequence: GreyFrameSequence, pose_times_ns: Times, original: Pose, smoothed: Pose, posed_from_camera: Pose
) -> Pose:
    """Take rotations and positions from `smoothed` where they fit the images better, and otherwise from `original`.

    Both are at `pose_times_ns`. Rotations are decided first. Positions are then compared under rotations that are
    fitted to the tracks, because a remaining error in rotation would mask their effect.
    """
    triplets = _sample_triplets(sequence)
    if not len(triplets):
        return original
    triplet_times_ns = sequence.times_ns[triplets]
    candidates = [
        interpolate_poses(pose_times_ns, poses, triplet_times_ns.ravel()).reshape(-1, 3, 4, 4)
        for poses in (original, smoothed)
    ]
    gains = np.zeros((len(triplets), 2))
    with track_progress("Comparing the poses with the images", len(triplets)) as update_progress:
        for index, frame_indices in enumerate(triplets.tolist()):
            rays = _track_triplet(sequence, *frame_indices)
            if rays is not None:
                poses = [candidate[index] for candidate in candidates]
                gains[index] = _compute_gains(rays, poses, posed_from_camera, sequence.camera.intrinsics[0, 0])
            update_progress(index + 1, "")
    middle_times_ns = triplet_times_ns[:, 1]
    nearest_triplets = np.searchsorted(middle_times_ns[:-1] + np.diff(middle_times_ns) // 2, pose_times_ns)
    selected = original.copy()
    for component_gains, columns in zip(gains.T, (slice(0, 3), slice(3, 4)), strict=True):
        is_smoothed = _select_smoothed_samples(component_gains)[nearest_triplets]
        selected[is_smoothed, :3, columns] = smoothed[is_smoothed, :3, columns]
    return selected


def _sample_triplets(sequence: GreyFrameSequence) -> Int[np.ndarray, "triplets 3"]:
    """Choose evenly spaced rows of three frame indices."""
    frame_count = len(sequence.times_ns)
    if frame_count < 3 or not sequence.is_trackable:
        return np.empty((0, 3), int)
    interval_s = np.median(np.diff(sequence.times_ns)) / SECOND_NS
    stride = int(np.clip(round(BASELINE_S / interval_s), 1, max(frame_count // 8, 1)))
    sample_count = max(round(frame_count * interval_s / SAMPLE_INTERVAL_S), MIN_SAMPLE_COUNT)
    middle_frames = np.unique(np.linspace(stride, frame_count - 1 - stride, sample_count).round().astype(int))
    return middle_frames[:, None] + np.array([-stride, 0, stride])


def _track_triplet(
    sequence: GreyFrameSequence, first_frame: int, middle_frame: int, last_frame: int
) -> TripletRays | None:
    """Track the corners of `middle_frame` into both other frames; None if too few are tracked into both."""
    middle_image = sequence.get_grey_image(middle_frame)
    backward_corners, first_pixels = track_corners(middle_image, sequence.get_grey_image(first_frame))
    forward_corners, last_pixels = track_corners(middle_image, sequence.get_grey_image(last_frame))
    backward_indices, forward_indices = np.nonzero((backward_corners[:, None] == forward_corners).all(-1))
    if len(backward_indices) < MIN_TRACKS:
        return None
    pixels = [first_pixels[backward_indices], backward_corners[backward_indices], last_pixels[forward_indices]]
    return sequence.camera.unproject(np.array(pixels, float))


def _compute_gains(
    rays: TripletRays, poses: list[Pose], posed_from_camera: Pose, focal_px: float
) -> tuple[float, float]:
    """Compute how much smoothing the rotations, and the positions, lowers the cost. `poses` is original, smoothed."""
    noise_rad = NOISE_PX / focal_px
    is_static = np.median(np.linalg.norm(rays[::2] - rays[1], axis=-1)) < noise_rad / 2
    min_inverse_depth = 1 / STATIC_DEPTH_M if is_static else 0.0
    costs = np.zeros((2, 2))
    motions = np.zeros((2, 2, 2, 4, 4))
    for rotation_index, position_index in np.ndindex(2, 2):
        world_from_posed = make_pose(poses[rotation_index][:, :3, :3], poses[position_index][:, :3, 3])
        world_from_camera = world_from_posed @ posed_from_camera
        motion = invert_pose(world_from_camera[::2]) @ world_from_camera[1]
        motions[rotation_index, position_index] = motion
        costs[rotation_index, position_index] = compute_reprojection_cost(rays, motion, noise_rad, min_inverse_depth)
    rotation_costs = costs.min(axis=1)
    position_costs = []
    for motion in motions[rotation_costs.argmin()]:
        refined_motion = refine_rotations(rays, motion, noise_rad, min_inverse_depth)
        position_costs.append(compute_reprojection_cost(rays, refined_motion, noise_rad, min_inverse_depth))
    return rotation_costs[0] - rotation_costs[1], position_costs[0] - position_costs[1]


def _select_smoothed_samples(gains: Float[np.ndarray, " samples"]) -> Bool[np.ndarray, " samples"]:
    """Select the samples to smooth with the Viterbi algorithm: maximise their gains, minus `SWITCH_COST` per change."""
    transition_costs = SWITCH_COST * (1 - np.eye(2))
    totals = np.array([0, -SWITCH_COST / 2])
    predecessors = np.zeros((len(gains), 2), int)
    for index, gain in enumerate(gains.clip(-MAX_GAIN, MAX_GAIN) - MIN_GAIN):
        candidates = totals - transition_costs
        predecessors[index] = candidates.argmax(axis=1)
        totals = candidates.max(axis=1) + np.array([0, gain])
    states = np.full(len(gains), totals.argmax())
    for index in range(len(gains) - 1, 0, -1):
        states[index - 1] = predecessors[index, states[index]]
    return states == 1


def check_rotation_direction(sequence: GreyFrameSequence, world_from_camera: Pose, source: Path) -> None:
    """Raise `InputError` if the images rotate opposite to `world_from_camera`, which has one pose for each frame.

    This detects poses of a forward-right-down body in a z-down world, which appear upright but have a negated yaw.
    """
    last_frame = len(world_from_camera) - 1
    if last_frame < MIN_REVERSED_COUNT:
        return
    first_frames = np.arange(0, last_frame, last_frame // MAX_CANDIDATE_COUNT + 1)
    second_frames = np.array([sequence.find_later_frame(frame, PAIR_INTERVAL_S) for frame in first_frames.tolist()])
    rotations = world_from_camera[first_frames, :3, :3].mT @ world_from_camera[second_frames, :3, :3]
    expected_vectors = Rotation.from_matrix(rotations).as_rotvec()
    angles_rad = np.linalg.norm(expected_vectors, axis=-1)
    candidates = np.flatnonzero((angles_rad > ANGLE_RANGE_RAD[0]) & (angles_rad < ANGLE_RANGE_RAD[1]))
    is_reversed = []
    for index in candidates[:: len(candidates) // MAX_PAIR_COUNT + 1].tolist():
        if step := sequence.estimate_step(int(first_frames[index]), int(second_frames[index])):
            reversed_error_rad = np.linalg.norm(step.rotation_vector + expected_vectors[index])
            is_reversed.append(reversed_error_rad < MAX_RELATIVE_ERROR * angles_rad[index])
    if sum(is_reversed) >= max(MIN_REVERSED_COUNT, MIN_REVERSED_FRACTION * len(is_reversed)):
        raise InputError(
            f"{source}: its poses rotate opposite to the images in {sum(is_reversed)} of {len(is_reversed)} frame "
            "pairs. They must be world_from_base with x forward, y left and z up, or world_from_camera with x right, "
            "y down and z forward. For NED poses, name the position columns x_ned, y_ned and z_ned; convert OpenGL, "
            "left-handed or inverted poses. Otherwise the images are mirrored or upside down"
        )
