"""The odometry's back end: loop closure within a drive, and localisation in the map of an earlier drive.

The map is a pose graph with one point cloud per node, in that node's base frame. The clouds are stored on disk.
"""

import math
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.spatial import KDTree

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.serialization import read_dataclass, write_dataclass
from hyperframes_jax.geometry.poses import Pose, compute_yaw, invert_pose, is_rigid, make_planar_pose, transform_points
from hyperframes_jax.lidar.config import ODOMETRY_VOXEL_LIMITS_M, OdometrySettings
from hyperframes_jax.lidar.odometry.planes import PlaneMap
from hyperframes_jax.lidar.odometry.pose_graph import PoseGraph, PoseGraphEdge
from hyperframes_jax.lidar.odometry.primitives import TwistCovariance, make_covariance, to_timed_points
from hyperframes_jax.lidar.odometry.registration import (
    MAX_SHIFT_VOXELS,
    CorrelationPeak,
    VoxelCloud,
    compute_overlap,
    refine_with_gicp,
    register_scan,
    search_pose,
)

FORMAT_VERSION = 1
INDEX_FILE = "map.json"
MAX_CLOUD_POINTS = 5_000_000

MAX_DRIFT_FRACTION = 0.02
"""The assumed worst-case error of odometry, as a fraction of the distance travelled."""
START_TOLERANCE_M = 15.0
"""The assumed worst-case error of a start pose that the user supplies."""
MIN_ODOMETRY_COVARIANCE = make_covariance(1e-4, 1e-3)
MIN_LOOP_COVARIANCE = make_covariance(0.001, 0.02)

RECENT_NODE_COUNT = 4
"""The newest nodes are not loop candidates, because their keyframes overlap with those of the new node."""
LOOP_CANDIDATE_COUNT = 3
LOCALISATION_CANDIDATE_COUNT = 48
LOOP_YAW_TOLERANCE_DEG = 4
LOCALISATION_YAW_TOLERANCE_DEG = 45
"""The yaw search covers the applicable tolerance, plus one degree per metre of possible drift."""
MIN_VERTICAL_POINTS = 100
MIN_CORRELATION = 0.3
MAX_RUNNER_UP_RATIO = 0.85
DISTINCT_POSE_VOXELS = 8
"""Matches with different nodes contradict each other if their positions are farther apart than this."""
MIN_OVERLAP = 0.6
REDUNDANT_SPACING_FRACTION = 0.7
"""A node is redundant if it is within this fraction of the node spacing of the node that it matches."""


@dataclass(frozen=True)
class LidarMap:
    """The content of `map.json`. The field names are its keys, in which a "place" is a node."""

    world_from_places: np.ndarray
    voxels_m: np.ndarray


@dataclass(frozen=True)
class _StoredCloud:
    """The path of a node's cloud, and the properties that are needed without reading it."""

    path: Path
    voxel_m: float
    descriptor: np.ndarray


class SubmapStore:
    """The cloud of each node, as a file in `scratch_directory` or in a loaded map."""

    def __init__(self, scratch_directory: Path) -> None:
        self._scratch_directory = scratch_directory
        self.entries: dict[int, _StoredCloud] = {}

    def load_map(self, path: Path) -> Pose:
        """Index the map in `path` or `path / "map"` as the nodes from 0 on, and return their poses."""
        directory = path if (path / INDEX_FILE).exists() else path / "map"
        if not (directory / INDEX_FILE).is_file():
            raise InputError(f"{path}: holds no map; give the output directory of `hyperframes lidar odometry`")
        poses, voxels_m = _read_map_index(directory / INDEX_FILE)
        for node, voxel_m in enumerate(voxels_m.tolist()):
            cloud_path = _get_cloud_path(directory, node)
            self.entries[node] = _StoredCloud(cloud_path, voxel_m, _read_cloud_file(cloud_path, voxel_m).descriptor)
        return poses

    def add_cloud(self, node: int, cloud: VoxelCloud) -> None:
        """Write the `cloud` of `node` to the scratch directory."""
        path = _get_cloud_path(self._scratch_directory, node)
        np.save(path, cloud.points[:, :4])
        self.entries[node] = _StoredCloud(path, cloud.voxel_m, cloud.descriptor)

    def remove_cloud(self, node: int) -> None:
        """Delete the file of `node`, which must come from `add_cloud` and never from a loaded map."""
        self.entries.pop(node).path.unlink()

    def read_cloud(self, node: int) -> VoxelCloud:
        """Read the cloud of `node` from disk."""
        entry = self.entries[node]
        return _read_cloud_file(entry.path, entry.voxel_m)

    def write_map(self, directory: Path, poses: Mapping[int, Pose]) -> None:
        """Write the nodes in `poses`, renumbered from 0, to the new `directory` in the format of `load_map`."""
        directory.mkdir()
        for index, node in enumerate(poses):
            shutil.copyfile(self.entries[node].path, _get_cloud_path(directory, index))
        voxels_m = np.array([self.entries[node].voxel_m for node in poses])
        write_dataclass(directory / INDEX_FILE, LidarMap(np.array(list(poses.values())), voxels_m), FORMAT_VERSION)

    def iterate_tiles(self, poses: Mapping[int, Pose]) -> Iterator[Float[np.ndarray, "points 4"]]:
        """Yield x, y, z in the world and intensity for each node in `poses`.

        A cloud is cropped to the points that are nearer to its node than to any other, so tiles do not overlap.
        """
        node_tree = KDTree([pose[:3, 3] for pose in poses.values()])
        for index, (node, world_from_node) in enumerate(poses.items()):
            points = self.read_cloud(node).points
            world_points = np.c_[transform_points(world_from_node, points[:, :3]), points[:, 3]]
            _, nearest_indices = node_tree.query(world_points[:, :3])
            yield world_points[nearest_indices == index]


def _get_cloud_path(directory: Path, node: int) -> Path:
    return directory / f"{node:06}.npy"


def _read_map_index(path: Path) -> tuple[Pose, np.ndarray]:
    """Return the validated poses and voxel sizes in the `map.json` at `path`."""
    stored_map = read_dataclass(path, LidarMap, FORMAT_VERSION)
    poses = np.asarray(stored_map.world_from_places)
    voxels_m = np.asarray(stored_map.voxels_m)
    is_numeric = poses.dtype.kind in "fi" and voxels_m.dtype.kind in "fi"
    if not is_numeric or voxels_m.ndim != 1 or poses.shape != (len(voxels_m), 4, 4) or not is_rigid(poses).all():
        raise InputError(f"{path}: needs one rigid 4x4 pose and one voxel size for each node")
    min_voxel_m, max_voxel_m = ODOMETRY_VOXEL_LIMITS_M
    if not np.array_equal(voxels_m, voxels_m.clip(min_voxel_m, max_voxel_m)):
        raise InputError(f"{path}: its voxel sizes must be from {min_voxel_m} to {max_voxel_m} m")
    return poses.astype(float), voxels_m


def _read_cloud_file(path: Path, voxel_m: float) -> VoxelCloud:
    """Read and validate one node's cloud. It is memory-mapped, so its shape is checked before it is loaded."""
    try:
        points = np.lib.format.open_memmap(path, "r")
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: unreadable part of a map: {error}") from error
    has_valid_format = points.dtype == np.float32 and points.shape[1:] == (4,) and len(points) <= MAX_CLOUD_POINTS
    if not has_valid_format or not np.isfinite(points).all():
        raise InputError(f"{path}: a part of a map is up to {MAX_CLOUD_POINTS:,} rows of 4 finite float32 numbers")
    return VoxelCloud(to_timed_points(points), voxel_m)


@dataclass(frozen=True)
class MapNode:
    """The front end's data for a new node of the pose graph."""

    cloud: VoxelCloud
    odom_from_base: Pose
    covariance: TwistCovariance
    """Of the step from the previous node."""
    spacing_m: float
    """The nominal distance between nodes."""


class _LoopCandidate(NamedTuple):
    """An older node that a new node may overlap."""

    node: int
    max_drift_m: float


class GlobalMapper:
    """Builds the pose graph and the map, and estimates `world_from_odom` from loop closures.

    With a `prior_map`, its nodes are fixed and define the world, and `start` is the approximate first pose in it.
    """

    def __init__(
        self, settings: OdometrySettings, scratch_directory: Path, prior_map: Path | None, start: Pose | None
    ) -> None:
        self.graph = PoseGraph()
        self.store = SubmapStore(scratch_directory)
        if prior_map is not None:
            for world_from_node in self.store.load_map(prior_map):
                self.graph.add_node(world_from_node, is_fixed=True)
        self.is_localised = prior_map is None
        """False until a node of this drive has been matched with `prior_map`."""
        self.world_from_odom = np.eye(4) if start is None else start
        self._settings = settings
        self._first_drive_node = len(self.graph)
        self._start_tolerance_m = math.inf if start is None else START_TOLERANCE_M
        self._odom_from_nodes: list[Pose] = []

    def add_node(self, map_node: MapNode) -> None:
        """Append `map_node`, close a loop if it matches an older node, and update `world_from_odom`."""
        node = self.graph.add_node(self.world_from_odom @ map_node.odom_from_base, is_fixed=len(self.graph) == 0)
        if self._odom_from_nodes:
            self.graph.add_edge(self._make_odometry_edge(node, map_node))
        self._odom_from_nodes.append(map_node.odom_from_base)
        self.store.add_cloud(node, map_node.cloud)

        loop_edge = self._detect_loop(node, map_node)
        if loop_edge is not None:
            if not self.is_localised:
                self._localise_drive(loop_edge)
            distance_m = np.linalg.norm(loop_edge.a_from_b[:3, 3])
            self.graph.add_loop(loop_edge, bool(distance_m < REDUNDANT_SPACING_FRACTION * map_node.spacing_m))
        self._synchronise_with_graph()

    def finalise_corrections(self) -> Pose:
        """Finalise the provisional loop closures, and return `world_from_odom` at each node of this drive."""
        self.graph.finalise_loops()
        self._synchronise_with_graph()
        world_from_nodes = [self.graph.get_pose(node) for node in range(self._first_drive_node, len(self.graph))]
        return np.array(world_from_nodes) @ invert_pose(np.array(self._odom_from_nodes))

    def _make_odometry_edge(self, node: int, map_node: MapNode) -> PoseGraphEdge:
        """Return the edge from the previous node to `node`."""
        previous_from_node = invert_pose(self._odom_from_nodes[-1]) @ map_node.odom_from_base
        covariance = map_node.covariance + MIN_ODOMETRY_COVARIANCE
        position_sigma_m = math.sqrt(np.trace(covariance[3:, 3:]))
        max_drift_m = MAX_DRIFT_FRACTION * np.linalg.norm(previous_from_node[:3, 3]) + 3 * position_sigma_m
        return PoseGraphEdge(node - 1, node, previous_from_node, covariance, float(max_drift_m))

    def _synchronise_with_graph(self) -> None:
        """Delete the clouds of pruned nodes, and set `world_from_odom` from the newest node's pose."""
        for node in self.store.entries.keys() - self.graph.poses.keys():
            self.store.remove_cloud(node)
        self.world_from_odom = self.graph.get_pose(len(self.graph) - 1) @ invert_pose(self._odom_from_nodes[-1])

    def _localise_drive(self, edge: PoseGraphEdge) -> None:
        """Transform all nodes of this drive rigidly, so that they satisfy the first `edge` to the prior map."""
        graph = self.graph
        correction = graph.get_pose(edge.a) @ edge.a_from_b @ invert_pose(graph.get_pose(edge.b))
        graph.poses |= {node: correction @ pose for node, pose in graph.poses.items() if node >= self._first_drive_node}
        self.is_localised = True

    def _detect_loop(self, node: int, map_node: MapNode) -> PoseGraphEdge | None:
        """Return the edge to `node` from an older node that it matches, or None if there is no unambiguous match."""
        cloud = map_node.cloud
        if len(cloud.vertical_points) < MIN_VERTICAL_POINTS:
            return None
        candidates = self._select_candidates(node, map_node)
        if not candidates:
            return None
        peaks = [self._correlate_candidate(candidate, node, cloud) for candidate in candidates]
        best_index = max(range(len(peaks)), key=lambda index: peaks[index].correlation)
        best_peak = peaks[best_index]

        implied_positions = np.array(
            [
                (self.graph.get_pose(candidate.node) @ peak.target_from_source)[:3, 3]
                for candidate, peak in zip(candidates, peaks, strict=True)
            ]
        )
        distances_m = np.linalg.norm(implied_positions - implied_positions[best_index], axis=1)
        distinct_indices = np.flatnonzero(distances_m > DISTINCT_POSE_VOXELS * cloud.voxel_m)
        runner_up = max([best_peak.runner_up_correlation, *(peaks[index].correlation for index in distinct_indices)])
        if best_peak.correlation < MIN_CORRELATION or runner_up > MAX_RUNNER_UP_RATIO * best_peak.correlation:
            return None
        return self._verify_loop(candidates[best_index], node, cloud, best_peak.target_from_source)

    def _select_candidates(self, node: int, map_node: MapNode) -> list[_LoopCandidate]:
        """Return the older nodes that `node` may overlap, given the possible drift between them.

        If the drift is within the range of one search, this is the nearest node. Otherwise it is those with the most
        similar descriptors.
        """
        node_limit = self._first_drive_node
        if self._settings.close_loops and self.is_localised:
            node_limit = max(node_limit, node - RECENT_NODE_COUNT)
        old_nodes = [old_node for old_node in self.graph.poses if old_node < node_limit]
        if not old_nodes:
            return []

        drift_bounds_m = self.graph.compute_drift_bounds(node)
        positions = np.array([self.graph.poses[old_node][:3, 3] for old_node in old_nodes])
        offsets_m = positions - self.graph.get_pose(node)[:3, 3]
        if self.is_localised:
            drifts_m = drift_bounds_m[old_nodes]
            distances_m = np.linalg.norm(offsets_m, axis=1)
        else:
            drifts_m = np.full(len(old_nodes), self._start_tolerance_m + drift_bounds_m[self._first_drive_node])
            distances_m = np.linalg.norm(offsets_m[:, :2], axis=1)
        indices = np.flatnonzero(distances_m < map_node.spacing_m + drifts_m)
        if not len(indices):
            return []

        nearest_index = indices[distances_m[indices].argmin()]
        if drifts_m[nearest_index] <= MAX_SHIFT_VOXELS * map_node.cloud.voxel_m:
            selected_indices = [nearest_index]
        else:
            descriptors = np.array([self.store.entries[old_nodes[index]].descriptor for index in indices])
            similarities = descriptors @ map_node.cloud.descriptor
            candidate_count = LOOP_CANDIDATE_COUNT if self.is_localised else LOCALISATION_CANDIDATE_COUNT
            selected_indices = indices[np.argsort(-similarities, kind="stable")[:candidate_count]]
        return [_LoopCandidate(old_nodes[index], float(drifts_m[index])) for index in selected_indices]

    def _correlate_candidate(self, candidate: _LoopCandidate, node: int, cloud: VoxelCloud) -> CorrelationPeak:
        """Search for the pose of `cloud` in the frame of `candidate`, around the pose that the graph gives."""
        initial_pose = invert_pose(self.graph.get_pose(candidate.node)) @ self.graph.get_pose(node)
        yaw_tolerance_deg = LOOP_YAW_TOLERANCE_DEG
        if not self.is_localised:
            # The height and tilt in the map are still unknown, so assume those of the candidate.
            initial_pose = make_planar_pose(*initial_pose[:2, 3], compute_yaw(initial_pose))
            yaw_tolerance_deg = LOCALISATION_YAW_TOLERANCE_DEG
        if candidate.max_drift_m > MAX_SHIFT_VOXELS * cloud.voxel_m:
            initial_pose[:3, 3] = 0
        max_yaw_rad = math.radians(candidate.max_drift_m + yaw_tolerance_deg)
        target = self.store.read_cloud(candidate.node)
        return search_pose(target, cloud, initial_pose, candidate.max_drift_m, max_yaw_rad)

    def _verify_loop(
        self, candidate: _LoopCandidate, node: int, cloud: VoxelCloud, initial_pose: Pose
    ) -> PoseGraphEdge | None:
        """Register `cloud` to `candidate`, and return their edge if they overlap and no direction is degenerate."""
        target = self.store.read_cloud(candidate.node)
        planes = PlaneMap(2 * target.voxel_m, self._settings.noise_m)
        planes.add_points(target.points, np.eye(4))
        planes.fit_planes()
        registration = register_scan(planes, cloud.points, refine_with_gicp(target, cloud, initial_pose))
        if registration.is_degenerate or compute_overlap(target, cloud, registration.map_from_scan) < MIN_OVERLAP:
            return None
        covariance = registration.covariance + MIN_LOOP_COVARIANCE
        max_drift_m = min(candidate.max_drift_m, START_TOLERANCE_M)
        return PoseGraphEdge(candidate.node, node, registration.map_from_scan, covariance, max_drift_m)
