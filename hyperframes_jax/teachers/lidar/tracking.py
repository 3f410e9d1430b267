"""Cluster each sweep's transient points, link the clusters over time, and fit a box and a smooth path to each mover.

A point is *transient* if another sweep observed its position as free space.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse
from scipy.optimize import linear_sum_assignment
from scipy.sparse.linalg import spsolve

from hyperframes_jax.geometry.poses import transform_points
from hyperframes_jax.lidar.preprocessing import SWEEP_GRID, SegmentedSweep
from hyperframes_jax.teachers.rasterization import MoverTrack, build_acceleration_matrix

Positions = Float[np.ndarray, "n 2"]

# Clustering.
OBJECT_GAP_CELLS = 3
CLUSTER_GAP_CELLS = 4
MIN_TRANSIENT_POINTS = 3
MIN_TRANSIENT_FRACTION = 0.35
"""An object moves entirely if this fraction of it is transient. Otherwise only a part may, as beside a wall."""
MAX_BOTTOM_HEIGHT_M = 1.3
MIN_TOP_HEIGHT_M = 0.6
"""A mover extends below the first height and above the second, unlike a branch or grass."""

# Linking.
MAX_SPEED_MPS = 30.0
MAX_GAP_S = 0.75
FULL_GAP_STEPS = 5
"""A tracklet with fewer steps survives a proportionally shorter gap."""
MIN_CONFIRMED_CLUSTERS = 3
VELOCITY_WINDOW_CLUSTERS = 6
POINT_COUNT_COST_WEIGHT = 0.15

# Fitting.
MIN_CLUSTER_COUNT = 5
MIN_TRAVEL_M = 0.8
MIN_TRAVEL_TO_SCATTER_RATIO = 8
MAX_SCATTER_M = 0.5
ACCELERATION_PRIOR_MPS2 = 3.0
BOX_CENTRE_NOISE_M = 0.12
CENTROID_NOISE_M = 4 * BOX_CENTRE_NOISE_M
PATH_ITERATION_COUNT = 5
YAW_OFFSETS_RAD = np.radians(np.arange(-30, 31, 2))
MIN_YAW_FIT_RADIUS_M = 1.2
MIN_YAW_FIT_POINTS = 30
MAX_YAW_FIT_POINTS = 200
MIN_EDGE_DISTANCE_M = 0.07
MIN_BOX_SIDE_M = 0.5
VEHICLE_LENGTH_THRESHOLD_M = 3
VEHICLE_WIDTH_THRESHOLD_M = 1.35
MIN_VEHICLE_LENGTH_M = 3.9
MIN_VEHICLE_WIDTH_M = 1.7
"""An object over either threshold is a vehicle, and has at least this size even if only one of its sides is visible."""
NESTING_MARGIN_FRACTIONS = (0.45, 0.3, 0)
"""How far a nested track's centre may lie outside the other's box, as fractions of its own size."""
MAX_NESTED_FRAME_FRACTION = 0.6


@dataclass(frozen=True)
class TransientCluster:
    """The points of one possible mover in one sweep."""

    sweep_index: int
    point_indices: Int[np.ndarray, " n"]
    """Into the sweep's `non_ground_points`."""
    points: Float[np.ndarray, "n 3"]
    """In the world frame."""
    transient_fraction: float

    @cached_property
    def centroid_m(self) -> Float[np.ndarray, "2"]:
        """The mean x and y of its points."""
        return self.points[:, :2].mean(0)

    @cached_property
    def radius_m(self) -> float:
        """The largest horizontal distance of a point from `centroid_m`."""
        return float(np.linalg.norm(self.points[:, :2] - self.centroid_m, axis=1).max())


ClusterTracklet = Sequence[TransientCluster]
"""The clusters of one object, in order of time."""


def find_clusters(
    sweep_index: int, sweep: SegmentedSweep, free_counts: Int[np.ndarray, " n"]
) -> list[TransientCluster]:
    """Find the possible movers of `sweep`. `free_counts` is how often each non-ground point was observed as free."""
    cells, _ = SWEEP_GRID.cells_of(sweep.non_ground_points[:, :2])
    is_transient = free_counts > 0
    object_labels = _label_components(cells, np.ones(len(cells), bool), OBJECT_GAP_CELLS)
    is_moving_object = np.bincount(object_labels, is_transient) >= MIN_TRANSIENT_FRACTION * np.bincount(object_labels)
    cluster_labels = _label_components(cells, is_moving_object[object_labels] | (free_counts > 1), CLUSTER_GAP_CELLS)
    transient_counts = np.bincount(cluster_labels, is_transient)
    clusters = []
    for label in np.flatnonzero(transient_counts[1:] >= MIN_TRANSIENT_POINTS) + 1:
        point_indices = np.flatnonzero(cluster_labels == label)
        returns = sweep.non_ground_points[point_indices]
        transient_fraction = transient_counts[label] / len(point_indices)
        if transient_fraction >= MIN_TRANSIENT_FRACTION and _has_mover_height(returns[:, 3]):
            world_points = transform_points(sweep.world_from_base, returns[:, :3])
            clusters.append(TransientCluster(sweep_index, point_indices, world_points, transient_fraction))
    return clusters


def _has_mover_height(heights_m: Float[np.ndarray, " n"]) -> bool:
    return heights_m.min() < MAX_BOTTOM_HEIGHT_M and heights_m.max() > MIN_TOP_HEIGHT_M


def _label_components(
    cells: Int[np.ndarray, "n 2"], is_seed: Bool[np.ndarray, " n"], max_gap_cells: int
) -> Int[np.ndarray, " n"]:
    """Label the components of seed points up to `max_gap_cells` apart. Other points get their cell's label, or 0."""
    image = np.zeros(SWEEP_GRID.shape, np.uint8)
    image[*cells[is_seed].T] = 1
    dilated_image = cv2.dilate(image, np.ones((max_gap_cells, max_gap_cells), np.uint8))
    _, labels = cv2.connectedComponents(dilated_image, connectivity=4)
    return labels[*cells.T]


def link_clusters(
    clusters_by_sweep: Sequence[Sequence[TransientCluster]], times_s: np.ndarray
) -> list[ClusterTracklet]:
    """Link clusters by Hungarian matching, confirmed tracklets first. An unmatched cluster starts a tracklet."""
    tracklets: list[ClusterTracklet] = []
    active_tracklets: list[list[TransientCluster]] = []
    for sweep_index, (time_s, clusters) in enumerate(zip(times_s, clusters_by_sweep, strict=True)):
        previous_time_s = times_s[max(sweep_index - 1, 0)]
        active_tracklets = [tracklet for tracklet in active_tracklets if _is_active(tracklet, previous_time_s, times_s)]
        confirmed = [tracklet for tracklet in active_tracklets if len(tracklet) >= MIN_CONFIRMED_CLUSTERS]
        tentative = [tracklet for tracklet in active_tracklets if len(tracklet) < MIN_CONFIRMED_CLUSTERS]
        unmatched_clusters = _extend_tracklets(confirmed, clusters, time_s, times_s)
        unmatched_clusters = _extend_tracklets(tentative, unmatched_clusters, time_s, times_s)
        new_tracklets = [[cluster] for cluster in unmatched_clusters]
        tracklets += new_tracklets
        active_tracklets += new_tracklets
    return tracklets


def _is_active(tracklet: ClusterTracklet, time_s: float, times_s: np.ndarray) -> bool:
    max_gap_s = MAX_GAP_S * min((len(tracklet) - 1) / FULL_GAP_STEPS, 1)
    return time_s - times_s[tracklet[-1].sweep_index] <= max_gap_s


def _extend_tracklets(
    tracklets: Sequence[list[TransientCluster]],
    clusters: Sequence[TransientCluster],
    time_s: float,
    times_s: np.ndarray,
) -> Sequence[TransientCluster]:
    """Append the matching `clusters` to `tracklets` in place, and return the unmatched ones."""
    if not tracklets or not clusters:
        return clusters
    costs = np.array([_compute_link_costs(tracklet, clusters, time_s, times_s) for tracklet in tracklets])
    matched_columns = set()
    for row, column in zip(*linear_sum_assignment(costs.clip(max=1)), strict=True):
        if costs[row, column] < 1:
            tracklets[row].append(clusters[column])
            matched_columns.add(column)
    return [cluster for column, cluster in enumerate(clusters) if column not in matched_columns]


def _compute_link_costs(
    tracklet: ClusterTracklet, clusters: Sequence[TransientCluster], time_s: float, times_s: np.ndarray
) -> np.ndarray:
    """Compute each cluster's distance from the constant-velocity prediction, in gate radii. A match is below 1."""
    recent_clusters = tracklet[-VELOCITY_WINDOW_CLUSTERS:]
    offsets_s = times_s[[cluster.sweep_index for cluster in recent_clusters]] - time_s
    centroids_m = np.array([cluster.centroid_m for cluster in recent_clusters])
    centred_offsets_s = offsets_s - offsets_s.mean()
    if len(tracklet) > 1:
        velocity_mps = centred_offsets_s @ centroids_m / (centred_offsets_s @ centred_offsets_s)
        speed_error_mps = 2 + 0.15 * np.linalg.norm(velocity_mps)
    else:
        velocity_mps = np.zeros(2)
        speed_error_mps = MAX_SPEED_MPS
    predicted_m = centroids_m.mean(0) - offsets_s.mean() * velocity_mps

    radius_m = float(np.median([cluster.radius_m for cluster in recent_clusters]))
    point_count = np.median([len(cluster.point_indices) for cluster in recent_clusters])
    radii_m, point_counts = np.array([(cluster.radius_m, len(cluster.point_indices)) for cluster in clusters]).T
    # The centroid shifts as more or less of a mover becomes visible, so the gate grows with the change of radius.
    gates_m = 0.6 + 0.4 * radius_m + 0.7 * np.abs(radii_m - radius_m).clip(max=2)
    gates_m += -offsets_s[-1] * speed_error_mps
    distances_m = np.linalg.norm([cluster.centroid_m - predicted_m for cluster in clusters], axis=1)
    return distances_m / gates_m + POINT_COUNT_COST_WEIGHT * np.abs(np.log(point_counts / point_count))


def fit_track(sweeps: Sequence[SegmentedSweep], tracklet: ClusterTracklet, moving_m_s: float) -> MoverTrack | None:
    """Fit a track to `tracklet`. None if it is too short, too noisy, or never faster than `moving_m_s`.

    The centroids give an initial path and its headings. A box aligned with the visible sides then gives the final one.
    """
    if len(tracklet) < MIN_CLUSTER_COUNT:
        return None
    span = sweeps[tracklet[0].sweep_index : tracklet[-1].sweep_index + 1]
    times_s = np.array([sweep.time_s for sweep in span])
    observed_indices = np.array([cluster.sweep_index - tracklet[0].sweep_index for cluster in tracklet])
    lidar_positions_m = np.array(
        [transform_points(span[index].world_from_base, span[index].lidar_position)[:2] for index in observed_indices]
    )
    centroids_m = np.array([cluster.centroid_m for cluster in tracklet])
    initial_path_m = _smooth_path(times_s, observed_indices, centroids_m, CENTROID_NOISE_M)
    yaws = np.array(list(map(_refine_yaw, tracklet, _compute_path_yaws(initial_path_m, tracklet)[observed_indices])))
    centres_m, size_m = _fit_boxes(tracklet, lidar_positions_m, np.c_[np.cos(yaws), np.sin(yaws)])
    path_m = _smooth_path(times_s, observed_indices, centres_m, BOX_CENTRE_NOISE_M)
    velocities_mps = np.gradient(path_m, times_s, axis=0)

    scatter_m = np.median(np.linalg.norm(centres_m - path_m[observed_indices], axis=1))
    travel_m = np.linalg.norm(path_m - path_m[0], axis=1).max()
    if travel_m < max(MIN_TRAVEL_M, MIN_TRAVEL_TO_SCATTER_RATIO * scatter_m) or scatter_m > MAX_SCATTER_M:
        return None
    if np.linalg.norm(velocities_mps, axis=1).max() < moving_m_s:
        return None
    bottom_m = np.interp(times_s, times_s[observed_indices], [cluster.points[:, 2].min() for cluster in tracklet])
    height_m = np.median([np.ptp(cluster.points[:, 2]) for cluster in tracklet])
    vertical_mps = np.zeros(len(times_s))
    return MoverTrack(times_s, np.c_[path_m, bottom_m], np.c_[velocities_mps, vertical_mps], np.r_[size_m, height_m])


def _smooth_path(times_s: np.ndarray, observed_indices: np.ndarray, measured_m: Positions, noise_m: float) -> Positions:
    """Fit positions at `times_s` to those measured at `observed_indices`, robustly and with a smoothness prior."""
    accelerations = build_acceleration_matrix(times_s)
    smoothness = accelerations.T @ accelerations * (noise_m / ACCELERATION_PRIOR_MPS2) ** 2
    origin_m = measured_m[0]
    offsets_m = np.zeros((len(times_s), 2))
    offsets_m[observed_indices] = measured_m - origin_m
    weights = np.zeros(len(times_s))
    weights[observed_indices] = 1
    for _ in range(PATH_ITERATION_COUNT):
        path_m = spsolve((smoothness + sparse.diags_array(weights)).tocsc(), weights[:, None] * offsets_m)
        squared_errors = ((path_m - offsets_m)[observed_indices] ** 2).sum(1)
        weights[observed_indices] = 1 / (1 + squared_errors / (2 * noise_m) ** 2)
    return path_m + origin_m


def _compute_path_yaws(path_m: Positions, tracklet: ClusterTracklet) -> Float[np.ndarray, " sweeps"]:
    """Compute the yaw of the path's chord over about the mover's length, which is stable even at low speed."""
    arc_lengths_m = np.r_[0, np.cumsum(np.linalg.norm(np.diff(path_m, axis=0), axis=1))]
    half_chord_m = 1 + np.median([cluster.radius_m for cluster in tracklet])
    chord_x_m, chord_y_m = (
        np.interp(arc_lengths_m + half_chord_m, arc_lengths_m, component)
        - np.interp(arc_lengths_m - half_chord_m, arc_lengths_m, component)
        for component in path_m.T
    )
    return np.arctan2(chord_y_m, chord_x_m)


def _refine_yaw(cluster: TransientCluster, yaw: float) -> float:
    """Search around `yaw` for the box with edges closest to the points (L-shape fit; Zhang et al., 2017)."""
    if cluster.radius_m < MIN_YAW_FIT_RADIUS_M or len(cluster.points) < MIN_YAW_FIT_POINTS:
        return yaw
    points = cluster.points[:: len(cluster.points) // MAX_YAW_FIT_POINTS + 1, :2] - cluster.centroid_m
    yaws = yaw + YAW_OFFSETS_RAD
    rotated_points = (points[:, 0] + 1j * points[:, 1]) * np.exp(-1j * yaws[:, None])
    local_m = np.stack([rotated_points.real, rotated_points.imag])
    edge_distances_m = np.minimum(local_m - local_m.min(-1, keepdims=True), local_m.max(-1, keepdims=True) - local_m)
    closeness = (1 / edge_distances_m.min(0).clip(MIN_EDGE_DISTANCE_M)).mean(1)
    return float(yaws[(closeness * np.cos(YAW_OFFSETS_RAD)).argmax()])


def _fit_boxes(
    tracklet: ClusterTracklet, lidar_positions_m: Positions, headings: Positions
) -> tuple[Positions, Float[np.ndarray, "2"]]:
    """Fit one length and width to all clusters. Returns each cluster's box centre, and that size."""
    rotations = np.stack([headings, headings[:, ::-1] * (-1, 1)], 1)
    local_points_m = [
        (cluster.points[:, :2] - lidar_position_m) @ rotation.T
        for cluster, lidar_position_m, rotation in zip(tracklet, lidar_positions_m, rotations, strict=True)
    ]
    minima_m, maxima_m = np.array([(points.min(0), points.max(0)) for points in local_points_m]).swapaxes(0, 1)
    extents_m = maxima_m - minima_m
    length_m, width_m = np.percentile(extents_m, 85, axis=0).clip(MIN_BOX_SIDE_M)
    if width_m > VEHICLE_WIDTH_THRESHOLD_M or length_m > VEHICLE_LENGTH_THRESHOLD_M:
        length_m = max(length_m, MIN_VEHICLE_LENGTH_M)
        width_m = max(width_m, MIN_VEHICLE_WIDTH_M)
    size_m = np.array([length_m, width_m])
    # Anchor the box at the side that faces the LiDAR. If neither side of an axis does, both are visible: centre it.
    midpoints_m = (minima_m + maxima_m) / 2
    growth_directions = (midpoints_m / (size_m / 2)).clip(-1, 1)
    local_centres_m = midpoints_m + growth_directions * (size_m - extents_m) / 2
    return lidar_positions_m + np.einsum("nij,ni->nj", rotations, local_centres_m), size_m


def remove_nested_tracks(tracks: Sequence[MoverTrack]) -> list[MoverTrack]:
    """Remove each track that mostly lies inside a longer or taller one, such as returns through a car's windows."""
    outer_tracks: list[MoverTrack] = []
    for track in sorted(tracks, key=lambda track: -len(track.times_s) * track.size_m[2]):
        is_nested = np.zeros(len(track.times_s), bool)
        for outer_track in outer_tracks:
            is_nested |= _is_inside_track(track, outer_track)
        if is_nested.mean() < MAX_NESTED_FRAME_FRACTION:
            outer_tracks.append(track)
    return outer_tracks


def _is_inside_track(track: MoverTrack, outer_track: MoverTrack) -> Bool[np.ndarray, " frames"]:
    """Return whether the centre of `track` lies in the box of `outer_track`, plus a margin, at each of its frames."""
    centres_m, velocities_mps = outer_track.interpolate(track.times_s)
    offsets_m, headings = (xyz[:, 0] + 1j * xyz[:, 1] for xyz in (track.centres_m - centres_m, velocities_mps))
    offsets_m *= np.exp(-1j * np.angle(headings))
    max_offsets_m = outer_track.size_m / 2 + track.size_m * NESTING_MARGIN_FRACTIONS
    is_concurrent = (track.times_s >= outer_track.times_s[0]) & (track.times_s <= outer_track.times_s[-1])
    return is_concurrent & (np.abs(offsets_m.real) < max_offsets_m[0]) & (np.abs(offsets_m.imag) < max_offsets_m[1])
