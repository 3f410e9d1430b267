"""The panels of a video frame: the map and cost map from above, and the camera's image.

Movers' trails, semantic classes and plans are drawn on the ground of either view.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import cv2
import numpy as np
from jaxtyping import Float, UInt8

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.datatypes.hyperframe import (
    PROBABILITY_THRESHOLD,
    Hyperframe,
    compute_mover_mask,
    find_horizon_index,
)
from hyperframes_jax.geometry.camera import Camera, Image
from hyperframes_jax.geometry.grid import Grid
from hyperframes_jax.geometry.poses import invert_pose, transform_points
from hyperframes_jax.geometry.rasters import Blobs
from hyperframes_jax.planning.costs import CostMap
from hyperframes_jax.planning.robot import Robot
from hyperframes_jax.viz import drawing
from hyperframes_jax.viz.drawing import BLOCKED, DRIVABLE, FREE, GROUND, OBSTACLE, UNKNOWN, Colour, Pixels

if TYPE_CHECKING:
    from hyperframes_jax.planning.planner import Plan


GroundPoints = Float[np.ndarray, "n 2"]
"""x and y in the base frame, in metres."""
GroundProjection = Callable[[GroundPoints], Pixels]
"""Maps ground points to pixels, or to NaN where a point has no pixel."""

MAX_TRAIL_COUNT = 16
MAX_SPEED_LABEL_COUNT = 6
"""Only the nearest movers get a trail and a label. The map still shows the occupancy of the others."""
SPEED_LABEL_WIDTH_PX = 76
PAST_DOT_COUNT = 6
PLAN_MARK_INTERVAL_S = 0.5
CONTOUR_UPSAMPLING = 4
"""Class masks are enlarged by this factor, so that a contour follows the cells' edges and not their centres."""
_CELL_CORNERS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])


@dataclass(frozen=True, eq=False)
class MoverTrail:
    """One mover's outline, and the past and future positions of its centroid."""

    outline_m: GroundPoints
    future_m: GroundPoints
    """The centroid at each horizon."""
    horizon_fractions: Float[np.ndarray, " n"]
    """Each horizon as a fraction of the last."""
    past_m: Float[np.ndarray, "2"]
    speed_mps: float


class Planned(NamedTuple):
    """A plan, with its robot and cost map, for `Painter.paint` to draw."""

    robot: Robot
    costs: CostMap
    plan: "Plan"


def find_trails(hyperframe: Hyperframe) -> list[MoverTrail]:
    """Return a trail for each of the nearest blobs of present occupancy, nearest first."""
    blobs = Blobs(compute_mover_mask(hyperframe), hyperframe.grid)
    displacements_m = np.stack([blobs.compute_mean(layer) for layer in hyperframe.displacement_m], 1)
    past_positions_m = blobs.centroids_m + blobs.compute_mean(hyperframe.past_displacement_m)
    trails = []
    for index in np.argsort(np.linalg.norm(blobs.centroids_m, axis=-1))[:MAX_TRAIL_COUNT]:
        corners = (blobs.get_cells(index)[:, None] + _CELL_CORNERS).reshape(-1, 2).astype(np.int32)
        trail = MoverTrail(
            outline_m=cv2.boxPoints(cv2.minAreaRect(corners)) * hyperframe.cell_m + hyperframe.origin_m,
            future_m=blobs.centroids_m[index] + displacements_m[index],
            horizon_fractions=hyperframe.horizons_s / hyperframe.horizons_s[-1],
            past_m=past_positions_m[index],
            speed_mps=float(np.hypot(*displacements_m[index, find_horizon_index(hyperframe, 1)])),
        )
        trails.append(trail)
    return trails


def draw_trails(image: Image, trails: Sequence[MoverTrail], project: GroundProjection, width: int) -> None:
    """Draw each mover's past as dots, its outline, and its future in the colours of the horizons."""
    for trail in reversed(trails):
        past = project(np.linspace(trail.past_m, trail.future_m[0], PAST_DOT_COUNT + 1)[:-1])
        for pixel in past[np.isfinite(past[:, 0])]:
            drawing.draw_disc(image, pixel, width / 2, drawing.PAST)
        outline = project(trail.outline_m)
        if np.isfinite(outline).all():
            drawing.draw_line(image, outline, drawing.MOVER, 2, closed=True)
        future = project(trail.future_m)
        for end in reversed(range(1, len(future))):
            segment = future[end - 1 : end + 1]
            if np.isfinite(segment).all():
                colour = drawing.get_horizon_colour(trail.horizon_fractions[end])
                radius = width + 1 if end == len(future) - 1 else width - 0.5
                drawing.draw_line(image, segment, colour, width - 1)
                drawing.draw_disc(image, segment[1], radius, colour)


def draw_speeds(image: Image, trails: Sequence[MoverTrail], project: GroundProjection, is_below: bool) -> None:
    """Label the nearest movers, below or beside their outlines. A label too close to a nearer mover's is omitted."""
    min_row_gap_px = 80 if is_below else 22
    label_positions = []
    for trail in trails[:MAX_SPEED_LABEL_COUNT]:
        outline = project(trail.outline_m)
        centre_x, centre_y = outline.mean(0)
        right, bottom = outline.max(0)
        if not (0 <= centre_x < image.shape[1] and 0 <= centre_y < 1.5 * image.shape[0]):
            continue
        x, y = (centre_x - 36, bottom + 16) if is_below else (right + 8, centre_y)
        if all(
            abs(x - other_x) > SPEED_LABEL_WIDTH_PX or abs(y - other_y) > min_row_gap_px
            for other_x, other_y in label_positions
        ):
            drawing.draw_label(image, f"{trail.speed_mps:.1f} m/s", x, y, drawing.MOVER)
            label_positions.append((x, y))


def draw_classes(image: Image, hyperframe: Hyperframe, project: GroundProjection) -> None:
    """Outline each semantic footprint in its class's colour, with a legend in the top left corner."""
    if hyperframe.classes is None or hyperframe.semantics is None:
        return
    masks = hyperframe.semantics >= PROBABILITY_THRESHOLD
    for row, class_id in enumerate(np.flatnonzero(masks.any((0, 1)))):
        colour = drawing.CLASS_COLOURS[class_id % len(drawing.CLASS_COLOURS)]
        mask = masks[..., class_id].repeat(CONTOUR_UPSAMPLING, 0).repeat(CONTOUR_UPSAMPLING, 1)
        contours, _ = cv2.findContours(mask.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        for contour in contours:
            vertices_m = hyperframe.origin_m + (contour[:, 0, ::-1] + 0.5) * hyperframe.cell_m / CONTOUR_UPSAMPLING
            drawing.draw_line(image, project(vertices_m), colour, 2, closed=True)
        class_name = str(hyperframe.classes[class_id])[: drawing.MAX_CLASS_NAME_LENGTH]
        drawing.draw_label(image, class_name, 12, 22 + 24 * row, colour)


def draw_plan(image: Image, planned: Planned, project: GroundProjection) -> None:
    """Draw the robot, and the paths of its front corners joined every `PLAN_MARK_INTERVAL_S`, in red if it brakes."""
    robot, _, plan = planned
    colour = drawing.ALARM if plan.reason else drawing.PLAN
    outlines = np.array([robot.compute_outline(pose) for pose in plan.path])
    front_edges = outlines[:: max(round(PLAN_MARK_INTERVAL_S / plan.times_s[1]), 1), :2]
    for points in (outlines[:, 0], outlines[:, 1], *front_edges):
        pixels = project(points)
        drawing.draw_line(image, pixels[np.isfinite(pixels).all(1)], colour, 2 if len(points) > 2 else 1)
    footprint = project(outlines[0])
    if np.isfinite(footprint).all():
        drawing.fill_polygon(image, footprint, drawing.FOREGROUND)


def draw_command(image: Image, planned: Planned) -> None:
    """Label the top left corner with the commanded speed, or with the reason for braking."""
    plan = planned.plan
    if plan.reason:
        drawing.draw_label(image, f"Brakes: {plan.reason}", 10, 20, drawing.ALARM)
    else:
        drawing.draw_label(image, f"Drives at {plan.command.forward_mps:.1f} m/s", 10, 20, drawing.PLAN)


PlaneCoefficients = Float[np.ndarray, "3"]
"""The ground's slopes along x and y, and its height at the origin."""

RING_SPACING_PX = 100
"""The spacing of the range rings is the round distance that is nearest to this."""
RING_COUNT = 12
GLOW_BLUR_PX = 4
TINT_OPACITY = 0.35
TINT_STRIDE_PX = 4
"""The tint of free ground is computed at this stride, and then enlarged."""
PLANE_FIT_STRIDE_CELLS = 4
MIN_DEPTH_M = 0.1

_RING_COLOUR = (22, 26, 33)
_RING_TEXT_COLOUR = (95, 103, 118)
_ROBOT_ARROW = np.array([[0, -1], [0.75, 0.9], [0, 0.45], [-0.75, 0.9]])
_CONTRAST_LUT = np.rint(255 * np.interp(np.arange(256) / 255, [0, 0.35, 0.65, 1], [0, 0.1, 0.9, 1])).astype(np.uint8)
"""Steepens probabilities around one half, which sharpens the edges of enlarged layers."""
_COLOUR_FROM_MAP_LAYERS = np.c_[np.subtract([GROUND, DRIVABLE, OBSTACLE], [UNKNOWN, GROUND, GROUND]).T / 255, UNKNOWN]
"""The affine map from the bytes of the known, drivable and obstacle layers to RGB."""


def to_bytes(probability: Float[np.ndarray, "*n"]) -> UInt8[np.ndarray, "*n"]:
    """Scale `probability` to the range 0 to 255. NaN becomes 0."""
    rows = probability.reshape(-1, probability.shape[-1]).astype(np.float32, copy=False)
    return cv2.addWeighted(rows, 255, rows, 0, 0, dtype=cv2.CV_8U).reshape(probability.shape)


class TopView:
    """Fits a grid into an image of `width` and `height`, with forward up and left to the left."""

    def __init__(self, grid: Grid, width: int, height: int) -> None:
        self.size = (width, height)
        pixels_per_cell = min(height / grid.shape[0], width / grid.shape[1])
        self.pixels_per_m = pixels_per_cell / grid.cell_m
        self._centre_m = grid.origin_m + np.multiply(grid.shape, grid.cell_m / 2)
        self._grid_size_px = tuple(max(round(cell_count * pixels_per_cell), 1) for cell_count in grid.shape[::-1])
        padding = np.subtract(self.size, self._grid_size_px)
        self._borders = ((padding // 2).tolist(), (padding - padding // 2).tolist())

    def project_points(self, xy_m: GroundPoints) -> Pixels:
        """Return the pixels of the ground points `xy_m`."""
        return np.subtract(self.size, 1) / 2 - (xy_m - self._centre_m)[:, ::-1] * self.pixels_per_m

    def resize_layers(self, layers: UInt8[np.ndarray, "x y 3"], border_colour: Colour = (0, 0, 0)) -> Image:
        """Flip and scale `layers` to the image, and pad them with `border_colour`."""
        interpolation = cv2.INTER_LINEAR if self._grid_size_px[0] >= layers.shape[1] else cv2.INTER_AREA
        image = cv2.resize(cv2.flip(layers, -1), self._grid_size_px, interpolation=interpolation)
        (left, top), (right, bottom) = self._borders
        return cv2.copyMakeBorder(image, top, bottom, left, right, cv2.BORDER_CONSTANT, value=border_colour)

    def draw_robot(self, image: Image, size_px: float) -> None:
        """Draw an arrow at the base origin."""
        arrow = self.project_points(np.zeros((1, 2))) + size_px * _ROBOT_ARROW
        drawing.draw_line(image, arrow, drawing.BACKGROUND, 3, closed=True)
        drawing.fill_polygon(image, arrow, drawing.FOREGROUND)


class MapPanel:
    """The static map, the movers' occupancy and the overlays, from above."""

    def __init__(self, grid: Grid, width: int, height: int) -> None:
        self._view = TopView(grid, width, height)
        self._hatching = (drawing.make_hatching(height, width)[..., None] * [0.45, 0, 0]).astype(np.uint8)
        target_spacing_m = RING_SPACING_PX / self._view.pixels_per_m
        round_spacings_m = np.array([1, 2, 5, 10]) * 10 ** np.floor(np.log10(target_spacing_m))
        self._ring_spacing_m = round_spacings_m[np.abs(np.log(round_spacings_m / target_spacing_m)).argmin()]
        self._rings = self._draw_rings()

    def project_points(self, xy_m: GroundPoints) -> Pixels:
        """Return the pixels of the ground points `xy_m`."""
        return self._view.project_points(xy_m)

    def paint(self, hyperframe: Hyperframe, trails: Sequence[MoverTrail], planned: Planned | None = None) -> Image:
        """Return the panel's image of `hyperframe`."""
        view = self._view
        known = to_bytes(hyperframe.known)
        obstacle = cv2.min(to_bytes(hyperframe.obstacle), known)
        drivable = cv2.min(cv2.min(to_bytes(hyperframe.drivable), known), 255 - obstacle)
        layers = cv2.LUT(view.resize_layers(cv2.merge([known, drivable, obstacle])), _CONTRAST_LUT)
        image = cv2.add(cv2.transform(cv2.max(layers, self._hatching), _COLOUR_FROM_MAP_LAYERS), self._rings)

        glow = _render_occupancy(hyperframe, blur_cells=GLOW_BLUR_PX / (view.pixels_per_m * hyperframe.cell_m))
        # Subtract the ground's colour under the glow, so that adding the glow keeps its hue.
        ground_under_glow = cv2.transform(glow, np.outer(DRIVABLE, [1, 0, 1]) / 200)
        image = cv2.add(cv2.subtract(image, view.resize_layers(ground_under_glow)), view.resize_layers(glow))

        draw_classes(image, hyperframe, view.project_points)
        draw_trails(image, trails, view.project_points, width=3)
        if planned:
            draw_plan(image, planned, view.project_points)
            draw_command(image, planned)
        else:
            view.draw_robot(image, 11)
        draw_speeds(image, trails, view.project_points, is_below=False)
        self._draw_scale_bar(image)
        return image

    def _draw_rings(self) -> Image:
        width, height = self._view.size
        image = np.zeros((height, width, 3), np.uint8)
        angles = np.linspace(0, 2 * np.pi, 181)
        for radius_m in self._ring_spacing_m * np.arange(1, RING_COUNT + 1):
            ring = self._view.project_points(radius_m * np.c_[np.cos(angles), np.sin(angles)])
            drawing.draw_line(image, ring, _RING_COLOUR)
            drawing.draw_text(image, f"{radius_m:g} m", ring[0, 0] + 6, ring[0, 1] + 10, _RING_TEXT_COLOUR, 11)
        return image

    def _draw_scale_bar(self, image: Image) -> None:
        y = len(image) - 16
        right = 16 + self._ring_spacing_m * self._view.pixels_per_m
        drawing.draw_line(image, np.array([[20, y - 3], [right + 40, y - 3]]), drawing.BACKGROUND, 22)
        drawing.draw_line(image, np.array([[16, y - 5], [16, y], [right, y], [right, y - 5]]), drawing.FOREGROUND)
        drawing.draw_text(image, f"{self._ring_spacing_m:g} m", right + 8, y - 3, drawing.FOREGROUND, 12)


def _render_occupancy(hyperframe: Hyperframe, blur_cells: float) -> UInt8[np.ndarray, "x y 3"]:
    """Return the occupancy in the colours of its horizons, with earlier ones brighter, and a blurred halo."""
    occupancy = to_bytes(hyperframe.occupancy)
    max_intensity = np.zeros(occupancy.shape[1:], np.uint8)
    colours = np.zeros((*occupancy.shape[1:], 3), np.uint8)
    for layer, horizon_fraction in zip(occupancy, hyperframe.horizons_s / hyperframe.horizons_s[-1], strict=True):
        brightness = 0.6 - 0.25 * horizon_fraction if horizon_fraction else 0.85
        intensity = cv2.LUT(layer, (_CONTRAST_LUT * brightness).astype(np.uint8))
        cells = np.flatnonzero(intensity > max_intensity)
        max_intensity.flat[cells] = intensity.flat[cells]
        colours.reshape(-1, 3)[cells] = (
            intensity.flat[cells][:, None] / 255 * drawing.get_horizon_colour(horizon_fraction)
        )
    halo = cv2.GaussianBlur(colours, (0, 0), blur_cells)
    return cv2.addWeighted(colours, 0.55, halo, 0.65, 0)


class CostPanel:
    """The layer of a cost map at `horizon_s`, from above, with its movers in that horizon's colour."""

    def __init__(self, grid: Grid, width: int, height: int, horizon_s: float) -> None:
        self._view = TopView(grid, width, height)
        self._horizon_s = horizon_s

    def paint(self, hyperframe: Hyperframe, cost: Float[np.ndarray, "t x y"]) -> Image:
        """Return the panel's image of `cost`, which was computed from `hyperframe`."""
        index = find_horizon_index(hyperframe, self._horizon_s)
        free = to_bytes(1 - cost[index])
        occupancy = to_bytes(hyperframe.occupancy[index])
        layers = cv2.merge([free, occupancy, occupancy])  # OpenCV transforms three channels much faster than two.
        mover_colour = drawing.get_horizon_colour(self._horizon_s / hyperframe.horizons_s[-1])
        colour_from_layers = np.c_[np.subtract([DRIVABLE, mover_colour, BLOCKED], BLOCKED).T / 255, BLOCKED]
        image = self._view.resize_layers(cv2.transform(cv2.LUT(layers, _CONTRAST_LUT), colour_from_layers), BLOCKED)
        self._view.draw_robot(image, 5)
        drawing.draw_label(image, f"Cost +{self._horizon_s:g} s" if self._horizon_s else "Cost now", 6, 17, size=11)
        return image


class CameraPanel:
    """The undistorted image of `camera`, with free ground tinted and the overlays projected onto the ground."""

    def __init__(self, camera: Camera, width: int, height: int) -> None:
        self._raw_camera = camera
        self._camera = camera.to_pinhole().resize(width, height)
        self._camera_from_base = invert_pose(camera.base_from_camera)
        coarse_camera = self._camera.resize(max(width // TINT_STRIDE_PX, 1), max(height // TINT_STRIDE_PX, 1))
        self._base_rays = (coarse_camera.compute_rays() @ camera.base_from_camera[:3, :3].T).astype(np.float32)
        self._tint = np.full((height, width, 3), FREE, np.uint8)

    def paint(
        self, raw_image: Image, hyperframe: Hyperframe, trails: Sequence[MoverTrail], planned: Planned | None = None
    ) -> Image:
        """Return the panel's image of `raw_image` and `hyperframe`."""
        raw_camera = self._raw_camera
        if raw_image.shape != (raw_camera.height, raw_camera.width, 3):
            raise InputError(
                f"camera {raw_camera.name} takes {raw_camera.width}x{raw_camera.height} RGB images, "
                f"not {raw_image.shape}"
            )
        size = (self._camera.width, self._camera.height)
        interpolation = cv2.INTER_AREA if raw_camera.width > 1.5 * size[0] else cv2.INTER_LINEAR
        image = cv2.resize(raw_camera.undistort(raw_image), size, interpolation=interpolation)
        plane = _fit_ground_plane(hyperframe)
        alpha = cv2.resize(cv2.merge([self._compute_free_ground_mask(hyperframe, plane)] * 3), size)
        tinted_image = cv2.addWeighted(image, 1 - TINT_OPACITY, self._tint, TINT_OPACITY, 0)
        image = cv2.add(drawing.multiply_alpha(image, 255 - alpha), drawing.multiply_alpha(tinted_image, alpha))
        project = partial(self._project_points, plane)
        if planned:
            draw_plan(image, planned, project)
        draw_trails(image, trails, project, width=4)
        draw_speeds(image, trails, project, is_below=True)
        return image

    def _project_points(self, plane: PlaneCoefficients, xy_m: GroundPoints) -> Pixels:
        points = transform_points(self._camera_from_base, np.c_[xy_m, xy_m @ plane[:2] + plane[2]])
        return self._camera.project(np.where(points[:, 2:] > MIN_DEPTH_M, points, np.nan))

    def _compute_free_ground_mask(self, hyperframe: Hyperframe, plane: PlaneCoefficients) -> np.ndarray:
        """Return the drivable probability of each coarse pixel as a byte, up each column to the first occupied cell."""
        position = self._camera.base_from_camera[:3, 3]
        descent = self._base_rays @ np.array([*plane[:2], -1], np.float32)
        depth_m = float(position[2] - position[:2] @ plane[:2] - plane[2]) / np.maximum(descent, 1e-6)
        offset_m = (position[:2] - hyperframe.origin_m).tolist()
        i, j = ((depth_m * self._base_rays[..., axis] + offset_m[axis]) / hyperframe.cell_m - 0.5 for axis in (0, 1))
        known = to_bytes(hyperframe.known)
        drivable = cv2.min(known, to_bytes(hyperframe.drivable))
        occupied = cv2.min(known, to_bytes(np.fmax(hyperframe.obstacle, hyperframe.occupancy[0])))
        drivable, occupied = cv2.split(cv2.remap(cv2.merge([drivable, occupied]), j, i, cv2.INTER_LINEAR))
        is_occluded = np.maximum.accumulate(occupied[::-1])[::-1] > 127
        return cv2.blur(np.where(is_occluded, 0, drivable), (3, 3))


def _fit_ground_plane(hyperframe: Hyperframe) -> PlaneCoefficients:
    """Fit a plane to the drivable terrain by ridge regression, which gives z = 0 if there is none."""
    sampled = np.s_[::PLANE_FIT_STRIDE_CELLS, ::PLANE_FIT_STRIDE_CELLS]
    height_m = hyperframe.height_m[sampled]
    cells = np.nonzero(
        (hyperframe.known[sampled] >= 0.5) & (hyperframe.drivable[sampled] >= 0.5) & np.isfinite(height_m)
    )
    xy_m = (np.transpose(cells) * PLANE_FIT_STRIDE_CELLS + 0.5) * hyperframe.cell_m + hyperframe.origin_m
    design_matrix = np.c_[xy_m, np.ones(len(xy_m))]
    return np.linalg.solve(design_matrix.T @ design_matrix + np.eye(3), design_matrix.T @ height_m[cells])
