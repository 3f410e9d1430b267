"""Draw 3D boxes on a top view of a scan, and on a camera's image."""

import zlib
from collections.abc import Callable, Sequence

import cv2
import numpy as np
from jaxtyping import Float

from hyperframes_jax.geometry.boxes import Box, Box2D, to_box_array
from hyperframes_jax.geometry.camera import Camera, Image, compute_box_corners, project_box_edges, project_boxes
from hyperframes_jax.viz import drawing
from hyperframes_jax.viz.drawing import Colour, Pixels

LABEL_COLOUR = drawing.MUTED
"""The colour of ground-truth boxes."""
MIN_BOX_SIZE_PX = 7
MIN_LABEL_SIZE_PX = 11
"""Smaller boxes are enlarged. A ground-truth box is larger, so that a matching detection does not hide it."""

_COLOURS_BY_CLASS = {
    "car": drawing.PLAN,
    "pedestrian": (255, 72, 138),
    "cyclist": drawing.MOVER,
    "cone": (255, 146, 64),
    "van": drawing.FREE,
    "truck": (168, 96, 255),
}
_POINT_HEIGHTS_M = (0.1, 0.4, 2.5)
_POINT_COLOURS = np.array([(48, 62, 88), (150, 200, 255), (255, 255, 255)])
"""The colour of a scan point at each of `_POINT_HEIGHTS_M`."""

type PointProjection = Callable[[np.ndarray], Pixels]


def get_class_colour(class_name: str) -> Colour:
    """Return a fixed colour for `class_name`, ignoring case."""
    key = class_name.casefold()
    if key in _COLOURS_BY_CLASS:
        return _COLOURS_BY_CLASS[key]
    return drawing.CLASS_COLOURS[zlib.crc32(key.encode()) % len(drawing.CLASS_COLOURS)]


def draw_scan(
    points: Float[np.ndarray, "points columns"],
    boxes: Sequence[Box],
    truth: Sequence[Box] = (),
    x_m: tuple[float, float] = (-10, 80),
    y_m: tuple[float, float] = (-25, 25),
    width: int = 1242,
    frustums: Sequence[tuple[Camera, Box2D]] = (),
) -> Image:
    """Return a top view of `points` within the ranges `x_m` and `y_m`, with forward to the right.

    `boxes` show their heading and their displacement in one second. `truth` is grey.
    """
    pixels_per_m = width / (x_m[1] - x_m[0])
    height = 2 * max(round((y_m[1] - y_m[0]) * pixels_per_m / 2), 1)
    image = np.full((height, width, 3), drawing.BACKGROUND, np.uint8)

    def project_points(positions: np.ndarray) -> Pixels:
        return (positions[..., :2] - (x_m[0], y_m[1])) * (pixels_per_m, -pixels_per_m) - 0.5

    origin = project_points(np.zeros(2))
    max_range_m = np.abs(x_m).max()
    ring_spacing_m = 50 if x_m[1] - x_m[0] > 150 else 20
    for range_m in range(ring_spacing_m, int(max_range_m) + 1, ring_spacing_m):
        radius_px = range_m * pixels_per_m
        cv2.circle(image, origin.round().astype(int).tolist(), round(radius_px), drawing.BLOCKED, 1, cv2.LINE_AA)
        drawing.draw_text(image, f"{range_m} m", origin[0] + radius_px - 44, height - 12)
    for camera, box_2d in frustums:
        drawing.draw_line(image, project_points(_compute_frustum_edges(camera, box_2d, max_range_m)), drawing.DRIVABLE)
    _draw_points(image, points, project_points)
    drawing.draw_disc(image, origin, 4, drawing.FOREGROUND)
    for box, colour in _assign_colours(boxes, truth):
        _draw_footprint(image, box, colour, project_points, pixels_per_m)

    legend = {box.class_name[: drawing.MAX_CLASS_NAME_LENGTH]: get_class_colour(box.class_name) for box in boxes}
    if truth:
        legend["labels"] = LABEL_COLOUR
    for row, name in enumerate(sorted(legend)):
        drawing.draw_label(image, name, 4, 14 + 22 * row, legend[name])
    return image


def _compute_frustum_edges(camera: Camera, box_2d: Box2D, depth_m: float) -> Float[np.ndarray, "3 3"]:
    """Return the end of the left edge, the apex and the end of the right edge, in the base frame."""
    left, top, right, bottom = box_2d.corners
    rays = camera.unproject(np.array([[left, (top + bottom) / 2], [right, (top + bottom) / 2]]))
    apex = camera.base_from_camera[:3, 3]
    left_end, right_end = apex + depth_m * rays @ camera.base_from_camera[:3, :3].T
    return np.array([left_end, apex, right_end])


def _draw_points(image: Image, points: Float[np.ndarray, "points columns"], project: PointProjection) -> None:
    """Colour `points` by height, with the highest on top."""
    points = points[np.argsort(points[:, 2])]
    pixels = project(points).round()
    is_inside = ((pixels >= 0) & (pixels < image.shape[1::-1])).all(1)
    columns, rows = pixels[is_inside].astype(int).T
    heights_m = points[is_inside, 2]
    image[rows, columns] = np.stack([np.interp(heights_m, _POINT_HEIGHTS_M, values) for values in _POINT_COLOURS.T], 1)


def _draw_footprint(image: Image, box: Box, colour: Colour, project: PointProjection, pixels_per_m: float) -> None:
    min_size_px = MIN_LABEL_SIZE_PX if colour == LABEL_COLOUR else MIN_BOX_SIZE_PX
    enlarged_box = to_box_array([box])
    enlarged_box[:, 3:5] = np.maximum(enlarged_box[:, 3:5], min_size_px / pixels_per_m)
    outline = project(compute_box_corners(enlarged_box)[0, :4])
    centre = project(enlarged_box[0])
    drawing.draw_line(image, outline, colour, closed=True)
    if box.size_m[0] * pixels_per_m > 2 * MIN_BOX_SIZE_PX:
        drawing.draw_line(image, np.array([centre, outline[:2].mean(0)]), colour)
    if box.velocity_mps:
        drawing.draw_line(image, np.array([centre, project(enlarged_box[0, :2] + box.velocity_mps)]), colour)


def draw_image(
    image: Image, camera: Camera, boxes: Sequence[Box], truth: Sequence[Box] = (), boxes_2d: Sequence[Box2D] = ()
) -> Image:
    """Return the raw `image` undistorted, with `boxes` and their scores, grey `truth` and white `boxes_2d`."""
    image = camera.undistort(image).copy()
    camera = camera.to_pinhole()
    for box_2d in boxes_2d:
        corners = np.take(box_2d.corners, [[0, 1], [2, 1], [2, 3], [0, 3]])
        drawing.draw_line(image, corners, drawing.FOREGROUND, closed=True)
    for box, colour in _assign_colours(boxes, truth):
        box_array = to_box_array([box])
        (bounds,), (truncation,) = project_boxes(camera, box_array)
        if truncation < 1:
            edges, is_in_front = project_box_edges(camera, box_array)
            for edge in edges[is_in_front]:
                drawing.draw_line(image, edge, colour)
            if colour != LABEL_COLOUR:
                drawing.draw_text(image, f"{box.score:.2f}", bounds[0], bounds[1] - 8, colour, 11, bold=True)
    return image


def _assign_colours(boxes: Sequence[Box], truth: Sequence[Box]) -> list[tuple[Box, Colour]]:
    """Return the boxes and their colours in drawing order, with `truth` first."""
    return [*((box, LABEL_COLOUR) for box in truth), *((box, get_class_colour(box.class_name)) for box in boxes)]
