"""Check the scans by overlaying pairs of them with odometry. A wrong mounting, clock or scale doubles each surface."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int
from scipy.spatial import KDTree

from hyperframes_jax.clips.checks.findings import Finding
from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.core.timestamps import SECOND_NS
from hyperframes_jax.geometry.poses import invert_pose, transform_points

Positions = Float[np.ndarray, "points 3"]

STACK_COUNT = 5
TARGET_INTERVAL_S = 4.0
TARGET_BASELINE_M = 5.0
"""A scan is paired with the first later scan that reaches this distance, or `TARGET_INTERVAL_S`."""
MAX_RANGE_M = 25.0
VOXEL_M = 0.25

PATCH_COUNT = 4000
PATCH_POINT_COUNT = 12
MAX_THICKNESS_RATIO = 0.05
MIN_WIDTH_RATIO = 0.1
"""These bound the ratios of a planar patch's eigenvalues: smallest to middle, and middle to largest."""
MIN_AXIS_COSINE = 0.75
MAX_MATCH_DISTANCE_M = 2.0
MIN_MATCH_COUNT = 40

MAX_GAP_M = 0.07
MAX_DRIFT_FRACTIONS = np.array([0.065, 0.035, 0.01])
"""The fraction of the baseline that correct odometry may add to each of `ScanStack.gaps_m`."""


@dataclass(frozen=True)
class ScanStack:
    """Two downsampled scans in the base frame of the first."""

    frames: tuple[int, int]
    points: tuple[Positions, Positions]
    gaps_m: Float[np.ndarray, "3"]
    """The offset between the scans' surfaces whose normals are along x, y and z. NaN where there are too few."""
    baseline_m: float


def list_scanned_frames(clip: Clip) -> Int[np.ndarray, " scans"]:
    """Return the indices of the frames for whose timestamp there is a scan file."""
    file_stems = {path.stem for path in clip.path.glob("scans/*.npy")}
    return np.flatnonzero([str(timestamp_ns) in file_stems for timestamp_ns in clip.timestamps_ns.tolist()])


def stack_scans(clip: Clip) -> list[ScanStack]:
    """Return up to `STACK_COUNT` stacks that are spread over `clip`, without those that have a short baseline."""
    frames = list_scanned_frames(clip)
    if len(frames) < 2:
        return []
    positions = clip.world_from_base[frames, :3, 3]
    times_ns = clip.timestamps_ns[frames]
    stacks = []
    for start in np.unique(np.linspace(0, len(frames) - 1, STACK_COUNT + 1)[:-1].astype(int)):
        is_distant = np.linalg.norm(positions[start:] - positions[start], axis=1) >= TARGET_BASELINE_M
        is_eligible = is_distant | (times_ns[start:] - times_ns[start] >= TARGET_INTERVAL_S * SECOND_NS)
        end = start + is_eligible.argmax() if is_eligible.any() else len(frames) - 1
        if times_ns[end] - times_ns[start] <= 2 * TARGET_INTERVAL_S * SECOND_NS:
            stacks.append(_build_stack(clip, int(frames[start]), int(frames[end])))
    max_baseline_m = max((stack.baseline_m for stack in stacks), default=0)
    return [stack for stack in stacks if stack.baseline_m >= max_baseline_m / 2]


def check_stacks(stacks: list[ScanStack], has_other_faults: bool) -> list[Finding]:
    """Report doubled walls and ground. The gaps are medians over `stacks`, so that one large mover has no effect."""
    if not stacks:
        return []
    if not any(len(points) for stack in stacks for points in stack.points):
        message = (
            f"the scans have no point within {MAX_RANGE_M:g} m of the robot. Give them, and base_from_lidar, in metres"
        )
        return [Finding("likely wrong unit", message)]
    gaps_m = np.ma.median(np.ma.masked_invalid([stack.gaps_m for stack in stacks]), 0).filled(0)
    baseline_m = float(np.median([stack.baseline_m for stack in stacks]))
    tolerances_m = MAX_GAP_M + MAX_DRIFT_FRACTIONS * baseline_m
    *wall_gaps_m, ground_gap_m = np.where(gaps_m > tolerances_m, gaps_m, 0).tolist()
    wall_gap_m = max(wall_gaps_m)

    observation = f"scans taken {baseline_m:.1f} m apart and stacked by odometry put"
    instruction = "If that remains after the other faults are fixed, check" if has_other_faults else "Check"
    findings = []
    if wall_gap_m:
        message = (
            f"{observation} walls {wall_gap_m:.2f} m apart. {instruction} the yaw and direction of base_from_lidar, "
            "the scans' unit and times, and the odometry's scale"
        )
        findings.append(Finding("doubled wall", message, estimate=wall_gap_m))
    if ground_gap_m:
        message = (
            f"{observation} the ground {ground_gap_m:.2f} m apart. {instruction} the pitch and roll of "
            "base_from_lidar, and the odometry's height and tilt"
        )
        findings.append(Finding("doubled ground", message, estimate=ground_gap_m))
    return findings


def _build_stack(clip: Clip, first_frame: int, second_frame: int) -> ScanStack:
    first_from_second = invert_pose(clip.world_from_base[first_frame]) @ clip.world_from_base[second_frame]
    first_points = _read_downsampled_scan(clip, first_frame)
    second_points = transform_points(first_from_second, _read_downsampled_scan(clip, second_frame))
    return ScanStack(
        frames=(first_frame, second_frame),
        points=(first_points, second_points),
        gaps_m=_measure_gaps(first_points, second_points),
        baseline_m=float(np.linalg.norm(first_from_second[:3, 3])),
    )


def _read_downsampled_scan(clip: Clip, frame: int) -> Positions:
    """Return one point per voxel of the scan at `frame`, within `MAX_RANGE_M` along each axis."""
    scan = clip.scan(frame)
    if scan is None:
        return np.empty((0, 3))
    points = scan[np.abs(scan[:, :3]).max(1, initial=0) < MAX_RANGE_M, :3]
    side_voxels = round(2 * MAX_RANGE_M / VOXEL_M) + 1
    voxel_indices = ((points + MAX_RANGE_M) / VOXEL_M).astype(int)
    flat_indices = np.ravel_multi_index(tuple(voxel_indices.T), (side_voxels,) * 3)
    _, first_indices = np.unique(flat_indices, return_index=True)
    return points[first_indices].astype(float)


def _measure_gaps(target_points: Positions, source_points: Positions) -> Float[np.ndarray, "3"]:
    """For each axis, return the median point-to-plane distance between the nearest patches that face along it."""
    gaps_m = np.full(3, np.nan)
    if min(len(target_points), len(source_points)) < PATCH_POINT_COUNT:
        return gaps_m
    target_centres, target_normals = _fit_planar_patches(target_points)
    source_centres, source_normals = _fit_planar_patches(source_points)
    for axis in range(3):
        is_aligned = np.abs(target_normals[:, axis]) > MIN_AXIS_COSINE
        centres = target_centres[is_aligned]
        normals = target_normals[is_aligned]
        queries = source_centres[np.abs(source_normals[:, axis]) > MIN_AXIS_COSINE]
        distances_m, nearest_indices = KDTree(centres).query(queries, distance_upper_bound=MAX_MATCH_DISTANCE_M)
        is_matched = np.isfinite(distances_m)
        if is_matched.sum() >= MIN_MATCH_COUNT:
            matches = nearest_indices[is_matched]
            gaps_m[axis] = np.median(np.abs(((queries[is_matched] - centres[matches]) * normals[matches]).sum(1)))
    return gaps_m


def _fit_planar_patches(points: Positions) -> tuple[Positions, Positions]:
    """Return the centres and normals of a sample of neighbourhoods that are planar, and not a single beam's line."""
    sample = np.random.default_rng(0).permutation(points)[:PATCH_COUNT]
    _, neighbour_indices = KDTree(points).query(sample, PATCH_POINT_COUNT)
    neighbourhoods = points[neighbour_indices]
    centres = neighbourhoods.mean(1)
    offsets = neighbourhoods - centres[:, None]
    eigenvalues, eigenvectors = np.linalg.eigh(offsets.swapaxes(1, 2) @ offsets)
    smallest, middle, largest = eigenvalues.T
    is_planar = (smallest < MAX_THICKNESS_RATIO * middle) & (middle > MIN_WIDTH_RATIO * largest)
    return centres[is_planar], eigenvectors[is_planar, :, 0]
