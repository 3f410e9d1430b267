"""Overlaps and frame changes of 3D boxes."""

import numpy as np
import pytest
from scipy.optimize import linprog
from scipy.spatial import ConvexHull, HalfspaceIntersection

from hyperframes_jax.geometry.boxes import Box, compute_bev_iou, compute_iou_3d, to_box_array
from hyperframes_jax.geometry.poses import make_planar_pose


def make_random_boxes(rng, box_count):
    return rng.uniform((-2, -2, -1, 0.3, 0.3, 0.3, -7), (2, 2, 1, 6, 3, 3, 7), (box_count, 7))


def compute_reference_iou(a, b, dimensions):
    """Compute the IoU with Qhull, from the intersection of the boxes' half-spaces."""
    planes = []
    for box in (a, b):
        cos, sin = np.cos(box[6]), np.sin(box[6])
        axes = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])[:dimensions, :dimensions]
        for axis, size in zip(axes, box[3:], strict=False):
            planes += [[*sign * axis, -sign * axis @ box[:dimensions] - size / 2] for sign in (1, -1)]
    planes = np.array(planes)
    constraints = np.c_[planes[:, :-1], np.ones(len(planes))]
    *chebyshev_centre, radius = linprog([0] * dimensions + [-1], constraints, -planes[:, -1], bounds=(None, None)).x
    intersection = 0
    if radius > 1e-7:
        intersection = ConvexHull(HalfspaceIntersection(planes, np.array(chebyshev_centre)).intersections).volume
    return intersection / (a[3 : 3 + dimensions].prod() + b[3 : 3 + dimensions].prod() - intersection)


@pytest.mark.parametrize(("compute_iou", "dimensions"), [(compute_bev_iou, 2), (compute_iou_3d, 3)])
def test_compute_iou_matches_qhull(compute_iou, dimensions):
    rng = np.random.default_rng(0)
    a = make_random_boxes(rng, 9)
    b = make_random_boxes(rng, 11)
    expected = np.array([[compute_reference_iou(a_box, b_box, dimensions) for b_box in b] for a_box in a])
    assert (expected == 0).sum() > 5 and (expected > 0.05).sum() > 5
    np.testing.assert_allclose(compute_iou(a, b), expected, atol=1e-9)
    assert compute_iou(a[:0], b).shape == (0, 11)
    assert compute_iou(a, b[:0]).shape == (9, 0)


@pytest.mark.parametrize("compute_iou", [compute_bev_iou, compute_iou_3d])
def test_compute_iou_is_exact_for_identical_nested_and_touching_boxes(compute_iou):
    boxes = make_random_boxes(np.random.default_rng(1), 200) + np.array([250, -90, 0, 0, 0, 0, 0])
    boxes[:8, 6] = np.arange(8) * np.pi / 2
    length_vectors = np.c_[np.cos(boxes[:, 6]), np.sin(boxes[:, 6]), np.zeros((200, 5))] * boxes[:, 3:4]
    rotated_boxes = boxes[:, [0, 1, 2, 4, 3, 5, 6]] + (0, 0, 0, 0, 0, 0, np.pi / 2)
    half_boxes = boxes * (1, 1, 1, 0.5, 1, 1, 1)
    empty_boxes = boxes * (1, 1, 1, 0, 0, 0, 1)
    cases = [
        (boxes, 1),
        (rotated_boxes, 1),
        (half_boxes, 0.5),
        (half_boxes + 0.25 * length_vectors, 0.5),
        (boxes + 0.5 * length_vectors, 1 / 3),
        (boxes + length_vectors, 0),
        (empty_boxes, 0),
    ]
    for other_boxes, expected in cases:
        np.testing.assert_allclose(np.diag(compute_iou(boxes, other_boxes)), expected, atol=1e-9)


def test_box_to_frame_keeps_score_and_rotates_velocity():
    box = Box(1, "car", (1, 0, 1), (4, 2, 2), 0, 2, 0.4, (3, 0)).to_frame(make_planar_pose(5, 0, np.pi / 2))
    assert (box.score, box.occlusion, box.velocity_mps) == (0.4, 2, pytest.approx((0, 3)))
    np.testing.assert_allclose(to_box_array([box]), [[5, 1, 1, 4, 2, 2, np.pi / 2]], atol=1e-12)
