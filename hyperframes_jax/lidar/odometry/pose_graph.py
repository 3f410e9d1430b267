"""A pose graph that rejects false loop closures, and whose size grows with the mapped area instead of with time.

It is optimised by graduated non-convexity (Yang et al., 2020), in GTSAM.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import gtsam
import numpy as np
from jaxtyping import Float
from scipy.sparse import coo_array
from scipy.sparse.csgraph import dijkstra

from hyperframes_jax.geometry.poses import Pose, invert_pose
from hyperframes_jax.lidar.odometry.primitives import (
    TwistCovariance,
    compute_relative_twist,
    exponentiate_twist,
    transform_covariance,
)

MAX_PROVISIONAL_LOOPS = 4
"""A loop closure can be rejected until this many later ones have been added."""
MAX_CHI_SQUARE = 22.5
"""The 99.9th percentile of a correct edge's squared Mahalanobis error, which has six degrees of freedom."""
MIN_INLIER_WEIGHT = 0.5
FIXED_PRIOR_SIGMA = 1e-5
FREE_PRIOR_SIGMA = 1e4
"""A weak prior on every free node anchors a trajectory that has no edge to the fixed nodes yet."""
FIXED_NODE_DRIFT_M = 1e-6


@dataclass(frozen=True, eq=False)
class PoseGraphEdge:
    """A measurement of the relative pose of the nodes `a` and `b`."""

    a: int
    b: int
    a_from_b: Pose
    covariance: TwistCovariance
    """In the frame of `b`."""
    max_drift_m: float
    """The worst-case position error. Its sum along a path bounds the search for loop closures."""

    def invert(self) -> "PoseGraphEdge":
        """Return the same measurement from `b` to `a`."""
        covariance = transform_covariance(self.a_from_b, self.covariance)
        return PoseGraphEdge(self.b, self.a, invert_pose(self.a_from_b), covariance, self.max_drift_m)

    def compose_with(self, next_edge: "PoseGraphEdge") -> "PoseGraphEdge":
        """Return the edge from `a` to `next_edge.b`, where `next_edge` starts at `b`."""
        covariance = transform_covariance(invert_pose(next_edge.a_from_b), self.covariance) + next_edge.covariance
        max_drift_m = self.max_drift_m + next_edge.max_drift_m
        return PoseGraphEdge(self.a, next_edge.b, self.a_from_b @ next_edge.a_from_b, covariance, max_drift_m)

    def fuse_with(self, other: "PoseGraphEdge") -> "PoseGraphEdge":
        """Return the covariance-weighted mean of this edge and `other`, which joins the same nodes."""
        gain = self.covariance @ np.linalg.inv(self.covariance + other.covariance)
        a_from_b = self.a_from_b @ exponentiate_twist(gain @ compute_relative_twist(self.a_from_b, other.a_from_b))
        covariance = self.covariance - gain @ self.covariance
        max_drift_m = min(self.max_drift_m, other.max_drift_m)
        return PoseGraphEdge(self.a, self.b, a_from_b, (covariance + covariance.T) / 2, max_drift_m)

    def to_factor(self) -> gtsam.BetweenFactorPose3:
        """Convert the edge to a GTSAM factor."""
        noise_model = gtsam.noiseModel.Gaussian.Covariance(self.covariance)
        return gtsam.BetweenFactorPose3(self.a, self.b, gtsam.Pose3(self.a_from_b), noise_model)


class _ProvisionalLoop(NamedTuple):
    """A loop closure that may still be rejected."""

    edge: PoseGraphEdge
    is_redundant: bool
    """Whether node `edge.b` is pruned if the loop closure is accepted."""


class PoseGraph:
    """Nodes, numbered from 0, and the edges between them.

    A node that duplicates an older one is pruned: its pose becomes a fixed offset from the older node, which takes over
    its edges.
    """

    def __init__(self) -> None:
        self.poses: dict[int, Pose] = {}
        """`world_from_node` of each node that is not pruned."""
        self.fixed_nodes: set[int] = set()
        self.edges: dict[tuple[int, int], PoseGraphEdge] = {}
        self.pruned_nodes: dict[int, PoseGraphEdge] = {}
        """For each pruned node, the edge to it from the node that replaced it."""
        self.accepted_loop_count = 0
        self.rejected_loop_count = 0
        self._provisional_loops: list[_ProvisionalLoop] = []
        self._outlier_edges: set[PoseGraphEdge] = set()

    def __len__(self) -> int:
        return len(self.poses) + len(self.pruned_nodes)

    def add_node(self, world_from_node: Pose, is_fixed: bool = False) -> int:
        """Add a node and return its number. The optimiser does not move a node that `is_fixed`."""
        node = len(self)
        self.poses[node] = world_from_node
        if is_fixed:
            self.fixed_nodes.add(node)
        return node

    def get_pose(self, node: int) -> Pose:
        """Return `world_from_node`, also for a pruned `node`."""
        parent_edge = self.pruned_nodes.get(node)
        if parent_edge is None:
            return self.poses[node]
        return self.get_pose(parent_edge.a) @ parent_edge.a_from_b

    def add_edge(self, edge: PoseGraphEdge) -> None:
        """Add an `edge` that is known to be an inlier, and fuse it with any other between the same nodes."""
        edge = self._resolve_pruned_nodes(edge)
        if edge.a == edge.b or {edge.a, edge.b} <= self.fixed_nodes:
            return
        if edge.a > edge.b:
            edge = edge.invert()
        existing = self.edges.get((edge.a, edge.b))
        self.edges[edge.a, edge.b] = edge if existing is None else existing.fuse_with(edge)

    def add_loop(self, edge: PoseGraphEdge, is_redundant: bool) -> None:
        """Add a provisional loop closure. If it is accepted and `is_redundant`, node `edge.b` is pruned."""
        self._provisional_loops.append(_ProvisionalLoop(edge, is_redundant))
        if any(self._compute_chi_square(loop.edge) > MAX_CHI_SQUARE for loop in self._provisional_loops):
            self.optimise_poses()
        if len(self._provisional_loops) > MAX_PROVISIONAL_LOOPS:
            self._finalise_oldest_loop()

    def finalise_loops(self) -> None:
        """Optimise the poses, and accept or reject every provisional loop closure."""
        if self._provisional_loops:
            self.optimise_poses()
        while self._provisional_loops:
            self._finalise_oldest_loop()

    def compute_drift_bounds(self, node: int) -> Float[np.ndarray, " nodes"]:
        """Return each node's worst-case position error in metres, relative to `node`. It is infinite without a path."""
        edges = [*self.edges.values(), *self._resolve_provisional_edges()]
        world_node = len(self)  # A virtual node that connects all fixed nodes.
        links = [(edge.a, edge.b, edge.max_drift_m) for edge in edges]
        links += [(world_node, fixed_node, FIXED_NODE_DRIFT_M) for fixed_node in self.fixed_nodes]
        starts, ends, drifts_m = zip(*links, strict=True)
        indices = np.array(starts, np.int32), np.array(ends, np.int32)
        adjacency = coo_array((drifts_m, indices), (world_node + 1, world_node + 1))
        return dijkstra(adjacency, directed=False, indices=node)[:-1]

    def optimise_poses(self) -> None:
        """Optimise the free nodes, and record which provisional loop closures are outliers."""
        loop_edges = self._resolve_provisional_edges()
        edges = [*loop_edges, *self.edges.values()]
        factor_graph = gtsam.NonlinearFactorGraph()
        for edge in edges:
            factor_graph.add(edge.to_factor())
        initial_values = gtsam.Values()
        nodes = sorted({node for edge in edges for node in (edge.a, edge.b)})
        for node in nodes:
            pose = gtsam.Pose3(self.poses[node])
            initial_values.insert(node, pose)
            sigma = FIXED_PRIOR_SIGMA if node in self.fixed_nodes else FREE_PRIOR_SIGMA
            factor_graph.add(gtsam.PriorFactorPose3(node, pose, gtsam.noiseModel.Isotropic.Sigma(6, sigma)))

        parameters = gtsam.GncLMParams()
        parameters.setKnownInliers(list(range(len(loop_edges), factor_graph.size())))
        optimiser = gtsam.GncLMOptimizer(factor_graph, initial_values, parameters)
        optimiser.setInlierCostThresholds(MAX_CHI_SQUARE / 2)
        solution = optimiser.optimize()

        self.poses |= {node: solution.atPose3(node).matrix() for node in nodes if node not in self.fixed_nodes}
        weighted_loops = zip(self._provisional_loops, optimiser.getWeights(), strict=False)
        self._outlier_edges = {loop.edge for loop, weight in weighted_loops if weight < MIN_INLIER_WEIGHT}

    def _compute_chi_square(self, edge: PoseGraphEdge) -> float:
        """Return the squared Mahalanobis error of `edge` at the current poses."""
        error = compute_relative_twist(self.get_pose(edge.a) @ edge.a_from_b, self.get_pose(edge.b))
        return float(error @ np.linalg.solve(edge.covariance, error))

    def _finalise_oldest_loop(self) -> None:
        """Reject the oldest provisional loop closure if it is an outlier. Otherwise add its edge or prune its node."""
        loop_edge, is_redundant = self._provisional_loops.pop(0)
        if loop_edge in self._outlier_edges:
            self.rejected_loop_count += 1
            return
        self.accepted_loop_count += 1
        position_sigma_m = math.sqrt(np.trace(loop_edge.covariance[3:, 3:]))
        edge = self._resolve_pruned_nodes(replace(loop_edge, max_drift_m=position_sigma_m))
        if is_redundant and loop_edge.b not in self.pruned_nodes:
            self._prune_node(edge)
        else:
            self.add_edge(edge)

    def _prune_node(self, parent_edge: PoseGraphEdge) -> None:
        """Replace node `parent_edge.b` with its offset from `parent_edge.a`, and transfer its edges."""
        node = parent_edge.b
        self.pruned_nodes[node] = parent_edge
        del self.poses[node]
        for endpoints in [endpoints for endpoints in self.edges if node in endpoints]:
            self.add_edge(self.edges.pop(endpoints))

    def _resolve_provisional_edges(self) -> list[PoseGraphEdge]:
        return [self._resolve_pruned_nodes(loop.edge) for loop in self._provisional_loops]

    def _resolve_pruned_nodes(self, edge: PoseGraphEdge) -> PoseGraphEdge:
        """Return the equivalent of `edge` between nodes that are not pruned."""
        while edge.a in self.pruned_nodes:
            edge = self.pruned_nodes[edge.a].compose_with(edge)
        while edge.b in self.pruned_nodes:
            edge = edge.compose_with(self.pruned_nodes[edge.b].invert())
        return edge
