"""Loop rejection, pruning and edge algebra of the pose graph."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hyperframes_jax.geometry.poses import make_planar_pose
from hyperframes_jax.lidar.odometry.pose_graph import PoseGraph, PoseGraphEdge
from hyperframes_jax.lidar.odometry.primitives import exponentiate_twist, make_covariance

LAP_NODE_COUNT = 20


def build_circular_graph(node_count, false_loop_nodes=(), uncertain_node=None):
    """Build a graph of laps around a circle with biased odometry, and return it with its maximum position error.

    From the second lap on, each node closes a loop with the first lap, which is 2 m wrong at `false_loop_nodes`.
    The odometry edge to `uncertain_node` is 3 m wrong, and has a covariance that admits that.
    """
    true_step = make_planar_pose(10, 0, 2 * np.pi / LAP_NODE_COUNT)
    true_poses = [np.linalg.matrix_power(true_step, node) for node in range(node_count)]
    graph = PoseGraph()
    graph.add_node(true_poses[0], is_fixed=True)
    for node in range(1, node_count):
        measured_step = true_step @ make_planar_pose(0.02, 0, 0.002)
        covariance = make_covariance(0.003, 0.03)
        if node == uncertain_node:
            measured_step = measured_step @ make_planar_pose(3, 0, 0)
            covariance = make_covariance(0.003, 3)
        graph.add_node(graph.get_pose(node - 1) @ measured_step)
        graph.add_edge(PoseGraphEdge(node - 1, node, measured_step, covariance, max_drift_m=0.2))
        if node >= LAP_NODE_COUNT:
            offset = make_planar_pose(2 * (node in false_loop_nodes), 0, 0)
            loop_edge = PoseGraphEdge(node % LAP_NODE_COUNT, node, offset, make_covariance(0.001, 0.02), max_drift_m=4)
            graph.add_loop(loop_edge, is_redundant=True)
    graph.finalise_loops()
    errors_m = [np.linalg.norm((graph.get_pose(node) - pose)[:3, 3]) for node, pose in enumerate(true_poses)]
    return graph, max(errors_m)


@pytest.mark.parametrize("false_loop_nodes", [(), (20,), (23,), (22, 27), (29,)])
def test_pose_graph_rejects_false_loops(false_loop_nodes):
    graph, error_m = build_circular_graph(30, false_loop_nodes)
    assert graph.accepted_loop_count == 10 - len(false_loop_nodes)
    assert graph.rejected_loop_count == len(false_loop_nodes)
    assert error_m < 0.25


def test_pose_graph_assigns_correction_to_uncertain_edge():
    _, error_m = build_circular_graph(26, uncertain_node=8)
    assert error_m < 0.5


def test_pose_graph_size_is_constant_after_first_lap():
    graph, error_m = build_circular_graph(100)
    assert (len(graph.poses), len(graph.edges), len(graph.pruned_nodes)) == (20, 20, 80)
    assert error_m < 0.25


@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 2**32 - 1))
def test_edge_inversion_round_trips(seed):
    rng = np.random.default_rng(seed)
    edge = PoseGraphEdge(0, 1, exponentiate_twist(rng.normal(size=6)), np.cov(rng.normal(size=(6, 20))), 1)
    round_trip = edge.invert().invert()
    assert np.allclose(round_trip.a_from_b, edge.a_from_b)
    assert np.allclose(round_trip.covariance, edge.covariance)
    assert np.allclose(edge.compose_with(edge.invert()).a_from_b, np.eye(4))
