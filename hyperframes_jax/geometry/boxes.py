"""Upright 3D boxes, their footprints on the BEV grid and their overlaps; and 2D boxes in images."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from hyperframes_jax.geometry.grid import Grid
from hyperframes_jax.geometry.poses import Pose, transform_points

BoxArray = Float[np.ndarray, "boxes 7"]
"""x, y and z of the centre, length, width, height and yaw."""

_UNIT_SQUARE_CORNERS = np.array([1 + 1j, -1 + 1j, -1 - 1j, 1 - 1j]) / 2
"""As complex numbers x + iy, counterclockwise."""


@dataclass(frozen=True)
class Box:
    """One object at one time, in the base frame. Its length lies along `yaw`."""

    track: int
    class_name: str
    centre_m: tuple[float, float, float]
    size_m: tuple[float, float, float]
    """Length, width and height."""
    yaw: float
    occlusion: int = 0
    """KITTI's levels: 0 visible, 1 partly occluded, 2 more than half occluded, 3 unknown."""
    score: float = 1.0
    """The detector's confidence."""
    velocity_mps: tuple[float, float] | None = None
    """Relative to the ground, along the frame's x and y."""

    def to_frame(self, a_from_b: Pose) -> "Box":
        """Convert this box from frame b to frame a. It stays upright."""
        if np.allclose(a_from_b, np.eye(4), rtol=0, atol=1e-7):
            return self
        heading = np.cos(self.yaw), np.sin(self.yaw), 0
        box_a = make_base_frame_box(self.track, self.class_name, a_from_b, self.centre_m, heading, self.size_m)
        velocity_mps = self.velocity_mps and tuple((a_from_b[:2, :2] @ self.velocity_mps).tolist())
        return replace(self, centre_m=box_a.centre_m, yaw=box_a.yaw, velocity_mps=velocity_mps)


@dataclass(frozen=True)
class Box2D:
    """The bounding box of one object in one image."""

    track: int
    class_name: str
    corners: tuple[float, float, float, float]
    """Left, top, right and bottom. Pixel centres have integer coordinates, so an image begins at -0.5."""
    occlusion: int = 0
    """KITTI's levels: 0 visible, 1 partly occluded, 2 more than half occluded, 3 unknown."""
    camera: int = 0
    """The index of the camera."""


def make_base_frame_box(
    track: int,
    class_name: str,
    base_from_sensor: Pose,
    centre: ArrayLike,
    heading: ArrayLike,
    size_m: tuple[float, float, float],
    occlusion: int = 0,
) -> Box:
    """Build a box in the base frame from its `centre` and `heading` vector in a sensor's frame."""
    x, y, z = transform_points(base_from_sensor, np.asarray(centre)).tolist()
    heading_x, heading_y, _ = base_from_sensor[:3, :3] @ np.asarray(heading)
    return Box(track, class_name, (x, y, z), size_m, float(np.arctan2(heading_y, heading_x)), occlusion)


def to_box_array(boxes: Iterable[Box]) -> BoxArray:
    """Stack the centre, size and yaw of `boxes`."""
    return np.array([(*box.centre_m, *box.size_m, box.yaw) for box in boxes], float).reshape(-1, 7)


def compute_rectangle_corners(
    xy_yaw: Float[np.ndarray, "3"], size_m: ArrayLike, offset_m: float = 0.0
) -> Float[np.ndarray, "4 2"]:
    """Compute the corners, clockwise from the front left, of a rectangle centred `offset_m` ahead of `xy_yaw`."""
    cos, sin = np.cos(xy_yaw[2]), np.sin(xy_yaw[2])
    corners = np.array([[1, 1], [1, -1], [-1, -1], [-1, 1]]) / 2 * size_m + (offset_m, 0)
    return corners @ np.array([[cos, sin], [-sin, cos]]) + xy_yaw[:2]


def compute_footprint_distance(
    points_m: Float[np.ndarray, "*n 2"], xy_yaw: Float[np.ndarray, "3"], size_m: Float[np.ndarray, "2"]
) -> Float[np.ndarray, "*n"]:
    """Compute the distance from each point to a rotated rectangle; 0 inside it."""
    cos, sin = np.cos(xy_yaw[2]), np.sin(xy_yaw[2])
    local_points_m = (points_m - xy_yaw[:2]) @ np.array([[cos, -sin], [sin, cos]])
    return np.linalg.norm(np.maximum(np.abs(local_points_m) - size_m / 2, 0), axis=-1)


def find_footprint_cells(
    grid: Grid, xy_yaw: Float[np.ndarray, "3"], size_m: Float[np.ndarray, "2"], margin_m: float = 0.0
) -> tuple[Int[np.ndarray, " n"], Int[np.ndarray, " n"]]:
    """Find the cells whose centres lie within `margin_m` of a rectangle, whose sides count as at least one cell."""
    size_m = np.maximum(size_m, grid.cell_m)
    radius_m = np.hypot(*size_m) / 2 + margin_m
    (first_cell, last_cell), _ = grid.cells_of(xy_yaw[:2] + np.array([[-radius_m], [radius_m]]))
    cells = np.indices(last_cell - first_cell + 1).reshape(2, -1).T + first_cell
    is_covered = compute_footprint_distance((cells + 0.5) * grid.cell_m + grid.origin_m, xy_yaw, size_m) <= margin_m
    return cells[is_covered, 0], cells[is_covered, 1]


def compute_bev_iou(a: BoxArray, b: BoxArray) -> Float[np.ndarray, "a b"]:
    """Compute the intersection over union of the footprints of every pair of boxes."""
    return _divide_by_union(_compute_intersection_areas(a, b), a[:, 3:5].prod(1), b[:, 3:5].prod(1))


def compute_iou_3d(a: BoxArray, b: BoxArray) -> Float[np.ndarray, "a b"]:
    """Compute the intersection over union of the volumes of every pair of boxes."""
    top_m = np.minimum.outer(a[:, 2] + a[:, 5] / 2, b[:, 2] + b[:, 5] / 2)
    bottom_m = np.maximum.outer(a[:, 2] - a[:, 5] / 2, b[:, 2] - b[:, 5] / 2)
    intersections = _compute_intersection_areas(a, b) * np.maximum(top_m - bottom_m, 0)
    return _divide_by_union(intersections, a[:, 3:6].prod(1), b[:, 3:6].prod(1))


def compute_centre_distances(a: BoxArray, b: BoxArray) -> Float[np.ndarray, "a b"]:
    """Compute the horizontal distance between the centres of every pair of boxes."""
    return np.hypot(np.subtract.outer(a[:, 0], b[:, 0]), np.subtract.outer(a[:, 1], b[:, 1]))


def _divide_by_union(intersections: np.ndarray, a_sizes: np.ndarray, b_sizes: np.ndarray) -> np.ndarray:
    unions = np.add.outer(a_sizes, b_sizes) - intersections
    return np.minimum(intersections / np.maximum(unions, 1e-30), 1)


def _compute_intersection_areas(a: BoxArray, b: BoxArray) -> Float[np.ndarray, "a b"]:
    """Compute the overlap of footprints, for the pairs whose circumscribed circles intersect."""
    areas = np.zeros((len(a), len(b)))
    diagonal_sums = np.add.outer(np.hypot(a[:, 3], a[:, 4]), np.hypot(b[:, 3], b[:, 4]))
    is_near = compute_centre_distances(a, b) < diagonal_sums / 2
    a_indices, b_indices = np.nonzero(is_near)
    areas[is_near] = _compute_paired_areas(a[a_indices, :, None].astype(float), b[b_indices, :, None].astype(float))
    return np.maximum(areas, 0)


def _compute_paired_areas(
    a: Float[np.ndarray, "pairs 7 1"], b: Float[np.ndarray, "pairs 7 1"]
) -> Float[np.ndarray, " pairs"]:
    """Clamp the outline of each `b` to the rectangle of its `a`, and apply the shoelace formula.

    The clamped outline has vertices only at corners and where an edge crosses the line of one of `a`'s sides. No vertex
    is classified as inside or outside, so edges that touch or coincide need no special case.
    """
    # The corners of `b` in the frame of `a`, as complex numbers.
    corners = _UNIT_SQUARE_CORNERS.real * b[:, 3] + 1j * _UNIT_SQUARE_CORNERS.imag * b[:, 4]
    corners = corners * np.exp(1j * (b[:, 6] - a[:, 6]))
    corners += (b[:, 0] - a[:, 0] + 1j * (b[:, 1] - a[:, 1])) * np.exp(-1j * a[:, 6])
    starts = corners[..., None]
    edges = (np.roll(corners, -1, 1) - corners)[..., None]

    half_length, half_width = a[:, 3, None] / 2, a[:, 4, None] / 2
    with np.errstate(all="ignore"):
        x_crossings = (half_length * (-1, 1) - starts.real) / edges.real
        y_crossings = (half_width * (-1, 1) - starts.imag) / edges.imag
    edge_fractions = np.concatenate([np.zeros(starts.shape), x_crossings, y_crossings], -1)
    edge_fractions = np.sort(np.nan_to_num(edge_fractions).clip(0, 1))
    outline = (starts + edge_fractions * edges).reshape(-1, 1, 20)  # 4 edges of 5 vertices
    x = outline.real.clip(-half_length, half_length)
    y = outline.imag.clip(-half_width, half_width)
    return ((np.roll(y, -1, -1) - y) * (np.roll(x, -1, -1) + x)).sum((1, 2)) / 2
