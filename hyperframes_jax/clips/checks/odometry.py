"""Checks of the odometry and the camera's mounting.

`propose_mountings` and `propose_poses` list the known errors of convention with their corrections.
`check_speed_collapse` detects segments in which the odometry almost stops while the images keep moving.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from jaxtyping import Float
from scipy.ndimage import median_filter
from scipy.spatial.transform import Rotation

from hyperframes_jax.clips.checks.findings import Finding, MotionAgreement, has_enough_pairs
from hyperframes_jax.clips.checks.motion import CornerTracks, FramePair, track_pairs, unproject_pair
from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.clips.speed_monitor import (
    COLLAPSE_RATIO,
    SPEED_TOLERANCE_MPS,
    compute_implied_depth,
    compute_max_speed_change,
    compute_min_depth,
)
from hyperframes_jax.core.timestamps import SECOND_NS
from hyperframes_jax.geometry.camera import Camera
from hyperframes_jax.geometry.multiview import MIN_PARALLAX_PX, NOISE_PX, measure_expansion
from hyperframes_jax.geometry.poses import BASE_FROM_OPTICAL, Pose, invert_pose, make_planar_pose, make_pose

# Conventions.
QUATERNION_ORDER_BY_SHIFT = {-1: "w, x, y, z but was read as x, y, z, w", 1: "x, y, z, w but was read as w, x, y, z"}
"""The description of each wrong order, by the argument of `shift_quaternions` that corrects it."""
COSINE_45_DEG = np.sqrt(0.5)
MIN_CAMERA_HEIGHT_M = 0.01
MAX_TILT_SINE = 0.5
"""An upright camera is rolled by less than 30 degrees, and looks less than 30 degrees up."""
MAX_INVERSION_SINE = 0.2
"""The downward axis of an upright camera's image rises by less than this."""
MAX_ELEVATION_RAD = 1.2
HEADING_COUNT = 36

# Speed collapse.
SPEED_WINDOW_S = 0.5
"""Odometry that updates more slowly than the camera still changes within this time."""
SPEED_FILTER_FRAMES = 5
MAX_DROP_S = 0.5
MAX_DROP_COUNT = 4
"""The number of abrupt drops in speed that are inspected in addition to the sampled pairs."""
INSPECTION_DELAYS_S = np.array([0.3, 0.4, 0.5, 0.6])
MIN_COLLAPSE_PAIRS = 2
MIN_DEPTH_RATIO = 4.0
"""The depth that collapsed odometry implies is smaller than that of the faster pairs by this factor."""

type PoseTransform = Callable[[Pose], Pose]
PerFrame = Float[np.ndarray, " frames"]
Positions = Float[np.ndarray, "frames 3"]


def shift_quaternions(poses: Pose, shift: int) -> Pose:
    """Return `poses` with the components of their x, y, z, w quaternions rolled by `shift`."""
    quaternions = np.roll(Rotation.from_matrix(poses[..., :3, :3].reshape(-1, 3, 3)).as_quat(), shift, -1)
    rotations = Rotation.from_quat(quaternions).as_matrix().reshape(*poses.shape[:-2], 3, 3)
    return make_pose(rotations, poses[..., :3, 3])


def is_tilted(world_from_base: Pose) -> bool:
    """Whether the base's z axis is more than 45 degrees from the world's, in most of the poses."""
    return bool(np.median(world_from_base[..., 2, 2]) < COSINE_45_DEG)


def propose_mountings(base_from_camera: Pose) -> list[tuple[Finding, Pose]]:
    """Return each known error whose correction gives an upright camera above the ground, the highest camera first."""
    body_axes = Finding(
        "body axes given as optical",
        "base_from_camera has the camera's body axes (x ahead, z up), as a ROS camera_link does. Give the transform of "
        "its optical frame (x right, y down, z ahead)",
    )
    inverted = Finding(
        "inverted extrinsic",
        "base_from_camera holds camera_from_base. Invert it, so that its last column is the camera's position on the "
        "robot",
    )
    converted_twice = Finding(
        "optical axes given as body",
        "base_from_camera was rotated from body to optical axes, but was optical already. Remove that rotation",
    )
    corrections = [
        (body_axes, base_from_camera @ BASE_FROM_OPTICAL),
        (inverted, invert_pose(base_from_camera)),
        (converted_twice, base_from_camera @ invert_pose(BASE_FROM_OPTICAL)),
    ]
    for shift, order in QUATERNION_ORDER_BY_SHIFT.items():
        finding = Finding("wrong quaternion order", f"the quaternion behind base_from_camera is {order}. Reorder it")
        corrections.append((finding, shift_quaternions(base_from_camera, shift)))
    plausible = [
        (finding, pose) for finding, pose in corrections if pose[2, 3] > MIN_CAMERA_HEIGHT_M and _is_upright(pose)
    ]
    return sorted(plausible, key=lambda correction: -correction[1][2, 3])


def check_mounting(camera: Camera, agreement: MotionAgreement) -> Finding | None:
    """Check the mounting without the odometry, which also works for a stationary camera and for camera poses."""
    base_from_camera = camera.base_from_camera
    corrections = propose_mountings(base_from_camera)
    problem = _describe_mounting_problem(camera)
    if problem is not None:
        advice = (
            "Correct base_from_camera: the base has z up, with z = 0 on the ground, and the camera looks along its z"
        )
        return corrections[0][0] if corrections else Finding("implausible mounting", f"the camera {problem}. {advice}")
    moves_along_base_x = np.abs(agreement.motion.directions @ base_from_camera[0, :3]) > COSINE_45_DEG
    if _is_upright(base_from_camera) or has_enough_pairs(moves_along_base_x):
        return None
    # Report the first correction that makes the camera face forwards.
    return next((finding for finding, pose in corrections if pose[0, 2] > COSINE_45_DEG), None)


def _is_upright(base_from_camera: Pose) -> bool:
    right_z, down_z, forward_z = base_from_camera[2, :3]
    return abs(right_z) < MAX_TILT_SINE and down_z < MAX_INVERSION_SINE and forward_z < MAX_TILT_SINE


def _describe_mounting_problem(camera: Camera) -> str | None:
    """Return why `camera` cannot see the ground from above, or None if it can."""
    height_m = camera.base_from_camera[2, 3]
    if height_m <= MIN_CAMERA_HEIGHT_M:
        return f"is not above the ground (z = {height_m:.2f} m)"
    half_diagonal_rad = np.arctan(np.hypot(camera.width, camera.height) / 2 / camera.intrinsics[0, 0])
    elevation_rad = np.arcsin(camera.base_from_camera[2, 2].clip(-1, 1))
    if elevation_rad > min(half_diagonal_rad, MAX_ELEVATION_RAD):
        return f"looks {np.degrees(elevation_rad):.0f}° up and sees no ground"
    return None


def propose_poses(world_from_base: Pose, first_pose: Pose, base_from_camera: Pose) -> Iterator[tuple[Finding, Pose]]:
    """Yield each known error of a pose table with the corrected `world_from_base`, the most likely error first.

    `first_pose` is the clip's first pose. If it is the identity, the importer may have moved the table's origin.
    """
    camera_poses = Finding(
        "optical axes given as body",
        "the poses are a camera's (z ahead), but were read as the robot's (x ahead). Import them with "
        "--pose-frame camera",
    )
    body_poses = Finding(
        "body axes given as optical",
        "the poses are the robot's (x ahead), but were read as the camera's (z ahead). Import them with "
        "--pose-frame base",
    )
    for base_from_optical in (base_from_camera, BASE_FROM_OPTICAL):
        yield camera_poses, world_from_base @ invert_pose(base_from_optical)
        yield body_poses, world_from_base @ base_from_optical

    may_have_moved_origin = np.allclose(first_pose, np.eye(4), atol=1e-6)
    for has_moved_origin in (False, True) if may_have_moved_origin else (False,):
        for finding, apply_error, undo_error in _list_table_errors():
            for base_from_posed in (np.eye(4), base_from_camera):
                table_poses = world_from_base @ base_from_posed
                origins = _list_possible_origins(apply_error, base_from_posed) if has_moved_origin else [np.eye(4)]
                for origin in origins:
                    yield finding, undo_error(origin @ table_poses) @ invert_pose(base_from_posed)


def _list_table_errors() -> Iterator[tuple[Finding, PoseTransform, PoseTransform]]:
    """Yield each way to misread a pose table: its finding, its effect on the poses, and the inverse of that effect."""
    for shift, order in QUATERNION_ORDER_BY_SHIFT.items():
        message = f"each pose's quaternion is {order}. Name the columns qw, qx, qy and qz in the table's header"
        finding = Finding("wrong quaternion order", message)
        yield finding, partial(shift_quaternions, shift=-shift), partial(shift_quaternions, shift=shift)
    message = (
        "the poses take the world to the robot or camera, as COLMAP's do. Invert each, so that it holds a position"
    )
    yield Finding("inverted poses", message), invert_pose, invert_pose


def _list_possible_origins(apply_error: PoseTransform, base_from_posed: Pose) -> Pose:
    """Return candidates for the misread table's first base pose, which the importer discards if it is tilted.

    They assume that the true table started at the identity, or level with one of `HEADING_COUNT` headings.
    """
    headings = make_planar_pose(0, 0, np.arange(HEADING_COUNT) * 2 * np.pi / HEADING_COUNT)
    level_poses = headings @ make_pose(base_from_posed[:3, :3], [0, 0, 0])
    return apply_error(np.concatenate([np.eye(4)[None], level_poses])) @ invert_pose(base_from_posed)


def check_speed_collapse(clip: Clip, camera_index: int, tracks: CornerTracks) -> Finding | None:
    """Find an impossible drop in the odometry's speed, or frame pairs with far too much parallax for that speed."""
    base_from_camera = clip.cameras[camera_index].base_from_camera
    times_s = _get_relative_times(clip)
    positions = (clip.world_from_base @ base_from_camera)[:, :3, 3]
    drop_frames = _find_speed_drops(times_s, positions)
    drop_pairs = track_pairs(clip, camera_index, _select_frames_after(drop_frames, times_s))
    drop_tracks = CornerTracks(drop_pairs, tracks.downscale_factor)
    for frame in drop_frames:
        if clip.pose_source == "video" or _is_drop_contradicted(frame, drop_tracks, times_s, positions):
            return _describe_collapse("falls faster than a vehicle can brake", frame, times_s)

    all_tracks = CornerTracks(tracks.pairs + drop_pairs, tracks.downscale_factor)
    measurements = list(_measure_implied_depths(clip, camera_index, all_tracks, times_s, positions))
    if len(measurements) < MIN_COLLAPSE_PAIRS:
        return None
    frames, speeds_mps, depths_m = np.array(measurements).T
    is_collapsed = depths_m < compute_min_depth(base_from_camera[2, 3])
    for index, speed_mps in enumerate(speeds_mps):
        is_faster = speeds_mps > COLLAPSE_RATIO * speed_mps
        if is_faster.sum() >= MIN_COLLAPSE_PAIRS:
            is_collapsed[index] |= MIN_DEPTH_RATIO * depths_m[index] < np.median(depths_m[is_faster])
    if is_collapsed.sum() < MIN_COLLAPSE_PAIRS:
        return None
    symptom = f"is {np.median(speeds_mps[is_collapsed]):.2g} m/s while the images show much faster travel"
    return _describe_collapse(symptom, int(frames[is_collapsed].min()), times_s)


def has_speed_drop(clip: Clip) -> bool:
    """Whether the speed falls faster than braking allows, which no clock offset explains."""
    return bool(_find_speed_drops(_get_relative_times(clip), clip.world_from_base[:, :3, 3]))


def _get_relative_times(clip: Clip) -> PerFrame:
    """Return each frame's time in seconds since the first frame."""
    return (clip.timestamps_ns - clip.timestamps_ns[0]) / SECOND_NS


def _describe_collapse(symptom: str, frame: int, times_s: PerFrame) -> Finding:
    return Finding(
        "collapsed speed",
        f"the odometry's speed {symptom}, first at frame {frame} ({times_s[frame]:.1f} s). Odometry from video fails "
        "like this on wet or textureless ground. Import the recording with other odometry, or without those frames",
    )


def _find_speed_drops(times_s: PerFrame, positions: Positions) -> list[int]:
    """Return the first frame of up to `MAX_DROP_COUNT` drops in speed that are faster than braking allows."""
    raw_speeds_mps = np.linalg.norm(np.diff(positions, axis=0), axis=1) / np.diff(times_s)
    speeds_mps = median_filter(raw_speeds_mps, SPEED_FILTER_FRAMES, mode="nearest")
    interval_s = float(np.median(np.diff(times_s)))
    max_lag = min(max(round(MAX_DROP_S / interval_s), 1), len(speeds_mps) - 1)
    is_drop = np.zeros(len(speeds_mps), bool)
    for lag in range(1, max_lag + 1):
        before_mps = speeds_mps[:-lag]
        after_mps = speeds_mps[lag:]
        is_abrupt = before_mps - after_mps > compute_max_speed_change(lag * interval_s)
        has_no_gap = times_s[lag + 1 :] - times_s[: -lag - 1] < (lag + 2) * interval_s
        is_drop[lag:] |= is_abrupt & has_no_gap & (before_mps > COLLAPSE_RATIO * after_mps)
    return (np.flatnonzero(is_drop[1:] & ~is_drop[:-1]) + 1)[:MAX_DROP_COUNT].tolist()


def _is_drop_contradicted(frame: int, tracks: CornerTracks, times_s: PerFrame, positions: Positions) -> bool:
    """Whether the drop in speed at `frame` persists while the images keep moving, which rules out a collision."""
    drop_s = times_s[frame]
    before_mps = _compute_mean_speed(times_s, positions, drop_s - 2 * MAX_DROP_S, drop_s)
    after_mps = _compute_mean_speed(times_s, positions, drop_s, drop_s + 2 * MAX_DROP_S)
    flows_px = [
        pair.median_flow_px / tracks.downscale_factor
        for pair in tracks.pairs
        if 0 < times_s[pair.first_frame] - drop_s < 2 * MAX_DROP_S
    ]
    is_persistent = before_mps > COLLAPSE_RATIO * after_mps + SPEED_TOLERANCE_MPS
    return bool(is_persistent and len(flows_px) >= MIN_COLLAPSE_PAIRS and min(flows_px) > MIN_PARALLAX_PX)


def _compute_mean_speed(times_s: PerFrame, positions: Positions, start_s: float, stop_s: float) -> float:
    """Compute the speed along the chord between the frames at `start_s` and `stop_s`, clamped to the clip."""
    first, last = np.searchsorted(times_s, [start_s, stop_s]).clip(max=len(times_s) - 1)
    return float(np.linalg.norm(positions[last] - positions[first]) / max(times_s[last] - times_s[first], 1e-9))


def _select_frames_after(drop_frames: list[int], times_s: PerFrame) -> list[int]:
    """Return the frames at `INSPECTION_DELAYS_S` after each of `drop_frames`."""
    frames = np.unique(np.searchsorted(times_s, times_s[drop_frames][:, None] + INSPECTION_DELAYS_S - 1e-3))
    return frames[frames < len(times_s)].tolist()


def _measure_implied_depths(
    clip: Clip, camera_index: int, tracks: CornerTracks, times_s: PerFrame, positions: Positions
) -> Iterator[tuple[int, float, float]]:
    """Yield the first frame, the odometry's speed and the depth that it implies, for each pair that shows travel."""
    camera = clip.cameras[camera_index]
    noise_rad = NOISE_PX * tracks.downscale_factor / camera.to_pinhole().intrinsics[0, 0]
    # Only the dominant direction of travel counts, because a vehicle that pulls away causes the opposite parallax.
    optical_axes = clip.world_from_base[:-1, :3, :3] @ camera.base_from_camera[:3, 2]
    direction_sign = -1 if (np.diff(positions, axis=0) * optical_axes).sum() < 0 else 1
    unique_pairs: dict[tuple[int, int], FramePair] = {
        (pair.first_frame, pair.second_frame): pair for pair in tracks.pairs
    }
    for pair in unique_pairs.values():
        expansion = direction_sign * measure_expansion(*unproject_pair(pair, camera), noise_rad)
        if expansion <= 0:
            continue
        start_s, stop_s = times_s[[pair.first_frame, pair.second_frame]]
        speed_mps = max(
            _compute_mean_speed(times_s, positions, start_s - margin_s, stop_s + margin_s)
            for margin_s in (0, SPEED_WINDOW_S / 2)
        )
        length_m = speed_mps * (stop_s - start_s)
        yield pair.first_frame, speed_mps, compute_implied_depth(length_m, expansion, camera.base_from_camera[2, 3])
