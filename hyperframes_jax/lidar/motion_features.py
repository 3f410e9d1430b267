"""Hand-crafted BEV features and velocities of a scan: the input of the LiDAR forecaster's network.

Non-ground points that do not match the previous scans are clustered. Each cluster's velocity is found by a
coarse-to-fine search over proximity fields of those scans, as in correlative scan matching (Olson, 2009). The features
are causal: in training and in inference they depend only on the current scan and previous ones.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Float, Int, UInt8

from hyperframes_jax.geometry.grid import Grid
from hyperframes_jax.geometry.poses import invert_pose, transform_points
from hyperframes_jax.geometry.rasters import dilate_mask
from hyperframes_jax.kernels.intrinsics import compiled, inlined
from hyperframes_jax.lidar.preprocessing import (
    MAX_NON_GROUND_HEIGHT_M,
    SWEEP_RANGE_M,
    Returns,
    SegmentedSweep,
    compute_static_votes,
    downsample_returns,
    mark_occupied_cells,
)

FEATURE_COUNT = 16
IN_VIEW, FREE, HIT, TERRAIN, MOVING, MATCH_GAIN = range(6)
"""The first channels of `LidarObservation.cells`. `_compute_motion_features` gives those from `MOVING` to the last."""
MAX_HEIGHT = FEATURE_COUNT - 1
"""The last channel: half the height of the cell's highest non-ground point."""

# Proximity fields.
FIELD_CELL_M = 0.1
FIELD_SIDE_CELLS = round(2 * (SWEEP_RANGE_M + 1) / FIELD_CELL_M)
PROXIMITY_RADIUS_M = 0.5
BAND_COUNT = 4
BAND_HEIGHT_M = MAX_NON_GROUND_HEIGHT_M / BAND_COUNT
BAND_TOLERANCE_M = 0.2
_SPLAT_RADIUS = 4
_SPLAT_SIZE = 2 * _SPLAT_RADIUS + 1
_SPLAT_DISTANCES_M = np.hypot(*(np.indices((_SPLAT_SIZE, _SPLAT_SIZE)) - _SPLAT_RADIUS)) * FIELD_CELL_M
_SPLAT_KERNEL = (255 * np.maximum(1 - _SPLAT_DISTANCES_M / PROXIMITY_RADIUS_M, 0)).astype(np.uint8)

ProximityField = UInt8[np.ndarray, "x y bands"]
"""255 at a non-ground point, falling to 0 at `PROXIMITY_RADIUS_M` from the nearest one in the same height band."""

# Velocity search.
MAX_SPEED_MPS = 25
FINE_STEPS_PER_MPS = 5
MAX_MATCHED_POINTS = 32
"""Larger clusters are subsampled for the search."""
SPEED_COST_PER_MPS = 0.006
"""A prior for low speeds. Along a flat side, every speed above the true one matches equally well."""

# Features.
REFERENCE_AGES_S = np.array([0.2, 0.4, 0.6])
"""Points are matched with the previous scans nearest to these ages."""
MAX_AGE_S = 0.75
MIN_STATIC_PROXIMITY = 0.55
"""A point with a lower proximity to a scan has no static match in it."""
MIN_CLUSTER_POINTS = 4
SATURATING_EVIDENCE = 0.25
"""The free-space fraction, and the gain in proximity, at which each gives full evidence of motion."""
MATCH_GAIN_WEIGHT = 0.02
VELOCITY_SIGMA_M = 1.2
GROUND_VOXEL_CELLS = 3


class LidarObservation(NamedTuple):
    """The network's input for one scan. The field names are keys of the cached training files."""

    points: Float[np.ndarray, "points 3"]
    """x, y and the height above the ground, downsampled and shuffled."""
    cells: Float[np.ndarray, "x y features"]
    velocity_mps: Float[np.ndarray, "x y 2"]
    """The weighted mean velocity of the nearby clusters."""
    mover_mass: Float[np.ndarray, "x y"]
    """The total weight behind `velocity_mps`."""


class _BufferedSweep(NamedTuple):
    """A sweep with the proximity field of its non-ground points."""

    sweep: SegmentedSweep
    field: ProximityField


class MotionFeatureExtractor:
    """Computes a `LidarObservation` in `grid` for each sweep of a stream, and buffers the recent sweeps."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self._buffer: list[_BufferedSweep] = []

    def extract_features(self, sweep: SegmentedSweep) -> LidarObservation:
        """Return the observation of `sweep`. Sweeps must be passed in time order."""
        grid = self.grid
        current = _BufferedSweep(sweep, _build_proximity_field(sweep.non_ground_points))
        references = self._select_references(sweep.time_s)
        self._buffer.append(current)

        non_ground = _crop_to_grid(sweep.non_ground_points, grid)
        cells = _compute_static_features(sweep, non_ground, grid)
        velocities_mps = np.zeros((*grid.shape, 2), np.float32)
        if references:
            cell_indices, features, point_velocities = _compute_motion_features(current, references, non_ground, grid)
            inverse_counts = 1 / np.bincount(cell_indices)[cell_indices, None].astype(np.float32)
            np.add.at(cells.reshape(-1, FEATURE_COUNT)[:, MOVING:MAX_HEIGHT], cell_indices, features * inverse_counts)
            velocities_mps.reshape(-1, 2)[cell_indices] = point_velocities
        smoothed_mps, mover_mass = _smooth_velocities(velocities_mps, cells, grid)
        return LidarObservation(_sample_points(sweep, non_ground, grid), cells, smoothed_mps, mover_mass)

    def _select_references(self, time_s: float) -> list[_BufferedSweep]:
        """Evict sweeps older than `MAX_AGE_S`, and return the one nearest to each of `REFERENCE_AGES_S`, if any."""
        self._buffer = [entry for entry in self._buffer if time_s - entry.sweep.time_s <= MAX_AGE_S]
        if not self._buffer:
            return []
        ages_s = [time_s - entry.sweep.time_s for entry in self._buffer]
        return [self._buffer[index] for index in np.abs(np.subtract.outer(ages_s, REFERENCE_AGES_S)).argmin(0)]


def _crop_to_grid(returns: Returns, grid: Grid) -> Returns:
    _, is_inside = grid.cells_of(returns[:, :2])
    return returns[is_inside]


def _compute_static_features(sweep: SegmentedSweep, non_ground: Returns, grid: Grid) -> Float[np.ndarray, "x y 16"]:
    """Return the cell features that depend only on `sweep`, with zeros in the motion channels."""
    votes = compute_static_votes(sweep, np.ones(len(sweep.non_ground_points), bool), grid)
    free_weights, hit_weights, weighted_heights, _ = np.moveaxis(votes, -1, 0)
    cells = np.zeros((*grid.shape, FEATURE_COUNT), np.float32)
    cells[..., IN_VIEW] = 1
    cells[..., FREE] = free_weights > 0
    cells[..., HIT] = hit_weights > 0
    cells[..., TERRAIN] = weighted_heights / np.maximum(free_weights, 1e-9)
    point_cells, _ = grid.cells_of(non_ground[:, :2])
    np.maximum.at(cells[..., MAX_HEIGHT], tuple(point_cells.T), non_ground[:, 3] / 2)
    return cells


def _smooth_velocities(velocities_mps: np.ndarray, cells: np.ndarray, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Spread the clusters' velocities to nearby cells by normalised convolution, and return them with their weights."""
    weights = (cells[..., MOVING] + MATCH_GAIN_WEIGHT * cells[..., MATCH_GAIN])[..., None]
    weighted = np.dstack([velocities_mps * weights, weights])
    # Adding the unblurred values makes a cluster's own cells keep its velocity when another passes nearby.
    sums = cv2.GaussianBlur(weighted, (0, 0), VELOCITY_SIGMA_M / grid.cell_m) + weighted
    return sums[..., :2] / (sums[..., 2:] + 1e-4), sums[..., 2]


def _sample_points(sweep: SegmentedSweep, non_ground: Returns, grid: Grid) -> Float[np.ndarray, "points 3"]:
    """Return `LidarObservation.points`. They are shuffled, so that any prefix is a uniform sample."""
    ground = downsample_returns(_crop_to_grid(sweep.ground_points, grid), GROUND_VOXEL_CELLS * grid.cell_m)
    points = np.concatenate([downsample_returns(non_ground, grid.cell_m), ground])
    return points[np.random.default_rng(0).permutation(len(points))][:, [0, 1, 3]]


def _compute_motion_features(
    current: _BufferedSweep, references: Sequence[_BufferedSweep], points: Returns, grid: Grid
) -> tuple[Int[np.ndarray, " points"], Float[np.ndarray, "points 11"], Float[np.ndarray, "points 2"]]:
    """Return the flat cell index, the motion features and the velocity of each of `points` in a changed cluster."""
    # Match the points with each reference scan, assuming that they are static.
    reference_from_current = np.array(
        [invert_pose(entry.sweep.world_from_base) @ current.sweep.world_from_base for entry in references], np.float32
    )
    ages_s = np.array([current.sweep.time_s - entry.sweep.time_s for entry in references], np.float32)
    aligned = np.stack([np.c_[transform_points(pose, points[:, :3]), points[:, 3]] for pose in reference_from_current])
    proximities = np.stack(
        [_sample_proximities(entry.field, _to_field_coordinates(aligned[i])) for i, entry in enumerate(references)]
    )

    # Cluster the points without a static match, and search for each cluster's velocity.
    cell_indices = grid.cells_of(points[:, :2])[0] @ (grid.shape[1], 1)
    members, clusters, point_counts = _cluster_changed_points(points, cell_indices, proximities.mean(0), grid)
    points = points[members]
    aligned = aligned[:, members]
    proximities = proximities[:, members]
    velocities, match_scores = _estimate_velocities(
        tuple(entry.field for entry in references),
        _to_field_coordinates(aligned),
        -ages_s[:, None, None] * reference_from_current[:, :2, :2],
        np.r_[0, point_counts.cumsum()],
    )

    # Unlike a surface that merely comes into view, a mover occupies former free space or leaves free space behind.
    was_free = np.stack([_is_free_space(entry.sweep, aligned[i]) for i, entry in enumerate(references)])
    arrivals = (was_free & (proximities < MIN_STATIC_PROXIMITY)).mean(0)
    origins = points - ages_s[:, None, None] * np.pad(velocities[clusters], ((0, 0), (0, 2)))
    departures = np.mean([_is_vacated(current, origin_points) for origin_points in origins], 0)

    static_scores, arrival_fractions, departure_fractions = (
        np.bincount(clusters, values) / point_counts for values in (proximities.mean(0), arrivals, departures)
    )
    match_gains = np.maximum(match_scores - static_scores, 0)
    cluster_features = np.c_[
        _score_motion(np.maximum(arrival_fractions, departure_fractions), match_gains, match_scores),
        match_gains,
        match_scores,
        arrival_fractions,
        departure_fractions,
        np.log1p(np.hypot(*velocities.T)) / 2,
        np.log(point_counts) / 4,
        np.full(len(match_scores), ages_s.max()),
    ]
    features = np.c_[cluster_features[clusters], arrivals, departures, 1 - proximities.mean(0)]
    return cell_indices[members], features.astype(np.float32), velocities[clusters]


def _cluster_changed_points(
    points: Returns, cell_indices: np.ndarray, proximities: np.ndarray, grid: Grid
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cluster `points` by the connected components of the cells in which `proximities` are low.

    Return the indices of the clustered points, sorted by cluster, the cluster of each, and each cluster's point count.
    """
    is_changed = dilate_mask(mark_occupied_cells(grid, points[proximities < MIN_STATIC_PROXIMITY]), 1)
    _, cell_labels = cv2.connectedComponents(is_changed.astype(np.uint8), connectivity=4)
    labels = cell_labels.ravel()[cell_indices]
    members = np.flatnonzero((labels > 0) & (np.bincount(labels)[labels] >= MIN_CLUSTER_POINTS))
    members = members[np.argsort(labels[members], kind="stable")]
    _, clusters, point_counts = np.unique(labels[members], return_inverse=True, return_counts=True)
    return members, clusters, point_counts


def _score_motion(free_space_fractions: np.ndarray, match_gains: np.ndarray, match_scores: np.ndarray) -> np.ndarray:
    """Return the `MOVING` feature of each cluster: the product of three terms of evidence, each from 0 to 1."""
    free_space_evidence = np.minimum(free_space_fractions / SATURATING_EVIDENCE, 1)
    gain_evidence = np.minimum(match_gains / SATURATING_EVIDENCE, 1)
    match_evidence = np.clip(3 * match_scores - 1, 0, 1)  # A ramp between the scores 1/3 and 2/3.
    return free_space_evidence * gain_evidence * match_evidence


def _is_free_space(sweep: SegmentedSweep, points: Returns) -> np.ndarray:
    """Whether the rays of `sweep` passed through each of `points`, which are in its base frame."""
    return sweep.range_image.is_free_space(points[:, :3] - sweep.lidar_position)


def _is_vacated(current: _BufferedSweep, points: Returns) -> np.ndarray:
    """Whether `current` shows free space at each of `points`, and has no non-ground point nearby."""
    is_unmatched = _sample_proximities(current.field, _to_field_coordinates(points)) < MIN_STATIC_PROXIMITY
    return _is_free_space(current.sweep, points) & is_unmatched


def _to_field_coordinates(returns: np.ndarray) -> np.ndarray:
    """Select x, y and the height above the ground, by which a proximity field is sampled."""
    return np.ascontiguousarray(returns[..., [0, 1, 3]], np.float32)


def _build_proximity_field(non_ground: Returns) -> ProximityField:
    field = np.zeros((FIELD_SIDE_CELLS, FIELD_SIDE_CELLS, BAND_COUNT), np.uint8)
    _splat_points(non_ground, _SPLAT_KERNEL, field)
    return field


def _list_disk_offsets(radius: int) -> Float[np.ndarray, "offsets 2"]:
    """Return the integer offsets within `radius` of the origin, nearest first."""
    offsets = np.mgrid[-radius : radius + 1, -radius : radius + 1].reshape(2, -1).T.astype(np.float32)
    lengths = np.hypot(*offsets.T)
    return offsets[np.argsort(lengths, kind="stable")[: (lengths <= radius).sum()]]


_COARSE_OFFSETS_MPS = _list_disk_offsets(MAX_SPEED_MPS)
_FINE_OFFSETS_MPS = _list_disk_offsets(FINE_STEPS_PER_MPS) / FINE_STEPS_PER_MPS


def _estimate_velocities(
    fields: tuple[ProximityField, ...],
    positions: Float[np.ndarray, "scans points 3"],
    shift_from_velocity: Float[np.ndarray, "scans 2 2"],
    cluster_starts: Int[np.ndarray, " clusters+1"],
) -> tuple[Float[np.ndarray, "clusters 2"], Float[np.ndarray, " clusters"]]:
    """Return the velocity at which each cluster matches `fields` best, and its mean proximity at that velocity.

    Args:
        fields: The proximity field of each reference scan.
        positions: The x, y and height of the points in each reference scan's frame, sorted by cluster.
        shift_from_velocity: For each scan, the matrix from a point's velocity to its displacement at that scan's time.
        cluster_starts: The index of each cluster's first point, followed by the point count.
    """
    results = np.zeros((len(cluster_starts) - 1, 3), np.float32)
    _search_velocities(
        fields, positions, shift_from_velocity, cluster_starts, _COARSE_OFFSETS_MPS, _FINE_OFFSETS_MPS, results
    )
    return results[:, :2], results[:, 2]


@compiled
def _splat_points(points: np.ndarray, kernel: np.ndarray, field: np.ndarray) -> None:
    """Take the maximum of `field` and `kernel` around each point, in the bands within `BAND_TOLERANCE_M` of it."""
    for x, y, _, height_m in points:
        row = int(x / FIELD_CELL_M + FIELD_SIDE_CELLS / 2) - _SPLAT_RADIUS
        column = int(y / FIELD_CELL_M + FIELD_SIDE_CELLS / 2) - _SPLAT_RADIUS
        if 0 <= row <= FIELD_SIDE_CELLS - _SPLAT_SIZE and 0 <= column <= FIELD_SIDE_CELLS - _SPLAT_SIZE:
            for band in range(_get_band(height_m - BAND_TOLERANCE_M), _get_band(height_m + BAND_TOLERANCE_M) + 1):
                for i in range(_SPLAT_SIZE):
                    for j in range(_SPLAT_SIZE):
                        field[row + i, column + j, band] = max(field[row + i, column + j, band], kernel[i, j])


@inlined
def _get_band(height_m: float) -> int:
    return min(max(int(height_m / BAND_HEIGHT_M), 0), BAND_COUNT - 1)


@inlined
def _sample_proximity(field: np.ndarray, x: float, y: float, height_m: float) -> float:
    """Return the proximity at a position, from 0 to 1. It is 0 outside `field`."""
    row = int(x / FIELD_CELL_M + FIELD_SIDE_CELLS / 2)
    column = int(y / FIELD_CELL_M + FIELD_SIDE_CELLS / 2)
    if 0 <= row < FIELD_SIDE_CELLS and 0 <= column < FIELD_SIDE_CELLS:
        return field[row, column, _get_band(height_m)] / 255
    return 0.0


@compiled
def _sample_proximities(field: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return the proximity at each row of `positions`, which has x, y and the height above the ground."""
    proximities = np.empty(len(positions), np.float32)
    for index in range(len(positions)):
        proximities[index] = _sample_proximity(field, positions[index, 0], positions[index, 1], positions[index, 2])
    return proximities


@compiled
def _search_velocities(
    fields: tuple,
    positions: np.ndarray,
    shift_from_velocity: np.ndarray,
    cluster_starts: np.ndarray,
    coarse_offsets: np.ndarray,
    fine_offsets: np.ndarray,
    results: np.ndarray,
) -> None:
    """Write each cluster's best velocity and its mean proximity to `results`.

    A candidate is abandoned once its cost exceeds the best so far, so the offsets are sorted by increasing length.
    """
    for cluster in range(len(results)):
        start = cluster_starts[cluster]
        stop = cluster_starts[cluster + 1]
        stride = -(-(stop - start) // MAX_MATCHED_POINTS)
        best_cost = np.inf
        point_weight = 1 / (len(fields) * len(range(start, stop, stride)))
        for offsets in (coarse_offsets, fine_offsets):
            centre_x, centre_y = results[cluster, 0], results[cluster, 1]
            for candidate in range(len(offsets)):
                vx = centre_x + offsets[candidate, 0]
                vy = centre_y + offsets[candidate, 1]
                cost = speed_cost = SPEED_COST_PER_MPS * np.sqrt(vx * vx + vy * vy)
                for scan in range(len(fields)):
                    field = fields[scan]
                    dx = shift_from_velocity[scan, 0, 0] * vx + shift_from_velocity[scan, 0, 1] * vy
                    dy = shift_from_velocity[scan, 1, 0] * vx + shift_from_velocity[scan, 1, 1] * vy
                    for point in range(start, stop, stride):
                        if cost >= best_cost:
                            break
                        x = positions[scan, point, 0] + dx
                        y = positions[scan, point, 1] + dy
                        cost += point_weight * (1 - _sample_proximity(field, x, y, positions[scan, point, 2]))
                if cost < best_cost:
                    best_cost = cost
                    results[cluster, 0], results[cluster, 1] = vx, vy
                    results[cluster, 2] = 1 - cost + speed_cost
