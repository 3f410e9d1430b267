"""Compose one video frame: the camera's image beside the map, the cost map at three horizons, and a legend."""

from typing import NamedTuple

import numpy as np

from hyperframes_jax.datatypes.hyperframe import Hyperframe, Status
from hyperframes_jax.geometry.camera import Camera, Image
from hyperframes_jax.geometry.grid import Grid
from hyperframes_jax.planning.costs import cost_map
from hyperframes_jax.viz import drawing
from hyperframes_jax.viz.panels import CameraPanel, CostPanel, MapPanel, Planned, find_trails

FRAME_HEIGHT_PX = 720
MIN_FRAME_WIDTH_PX = 1120
MARGIN_PX = 24
GAP_PX = 12
PANELS_TOP_PX = 64
PANELS_HEIGHT_PX = 600
MAP_WIDTH_PX = 500
COST_COLUMN_WIDTH_PX = 160
HEADER_ROW_PX = 33
LEGEND_ROW_PX = 692
CLOCK_WIDTH_PX = 220
CORNER_RADIUS_PX = 10
MIN_WIDE_ASPECT_RATIO = 1.7
MAX_TITLE_LENGTH = 200
COST_HORIZONS_S = (0, 1, 2)
STATUS_LABELS = {Status.WARMING_UP: "warming up", Status.STALE: "stale"}


class _FrameRegion(NamedTuple):
    """A rectangle of the frame, in pixels."""

    left: int
    top: int
    width: int
    height: int

    def crop_image(self, image: Image) -> Image:
        """Return a writable view of this region of `image`."""
        return image[self.top : self.top + self.height, self.left : self.left + self.width]


class _FrameLayout(NamedTuple):
    width: int
    camera: _FrameRegion
    costs: list[_FrameRegion]
    map: _FrameRegion


class Painter:
    """Draws video frames for a stream of forecasts from `camera`. The frame's size depends only on the camera."""

    def __init__(self, camera: Camera, title: str = "") -> None:
        self._title = title
        self._layout = _compute_layout(camera.width / camera.height)
        self._camera_panel = CameraPanel(camera, self._layout.camera.width, self._layout.camera.height)
        self._background_key: tuple[Grid, float] | None = None
        self._start_ns: int | None = None
        distances_px = np.maximum(CORNER_RADIUS_PX - np.arange(CORNER_RADIUS_PX) - 0.5, 0)
        radii_px = np.hypot(distances_px[:, None], distances_px)
        self._corner_alpha = np.clip(radii_px - CORNER_RADIUS_PX + 0.5, 0, 1)[..., None]

    def paint(self, raw_image: Image, hyperframe: Hyperframe, planned: Planned | None = None) -> Image:
        """Return the RGB frame that shows `raw_image` and `hyperframe`, and the plan and cost map of `planned`."""
        background_key = (hyperframe.grid, float(hyperframe.horizons_s[-1]))
        if self._background_key != background_key:
            self._background_key = background_key
            self._prepare_background(*background_key)
        frame = self._background.copy()
        trails = find_trails(hyperframe)
        costs = planned.costs if planned else cost_map(hyperframe)
        self._paste_panel(frame, self._layout.camera, self._camera_panel.paint(raw_image, hyperframe, trails, planned))
        self._paste_panel(frame, self._layout.map, self._map_panel.paint(hyperframe, trails, planned))
        for region, panel in zip(self._layout.costs, self._cost_panels, strict=True):
            self._paste_panel(frame, region, panel.paint(hyperframe, costs.cost))
        self._draw_clock(frame, hyperframe)
        return frame

    def _prepare_background(self, grid: Grid, horizon_s: float) -> None:
        """Create the panels, and draw the header and legend, which depend only on `grid` and the last horizon."""
        layout = self._layout
        self._map_panel = MapPanel(grid, layout.map.width, layout.map.height)
        self._cost_panels = [
            CostPanel(grid, region.width, region.height, cost_horizon_s)
            for region, cost_horizon_s in zip(layout.costs, COST_HORIZONS_S, strict=True)
        ]
        self._background = np.full((FRAME_HEIGHT_PX, layout.width, 3), drawing.BACKGROUND, np.uint8)
        _draw_header(self._background[:, : layout.width - MARGIN_PX - CLOCK_WIDTH_PX], self._title)
        _draw_map_legend(self._background)
        _draw_time_legend(self._background, horizon_s)

    def _paste_panel(self, frame: Image, region: _FrameRegion, panel: Image) -> None:
        """Round the corners of `panel` in place, and copy it to `region` of `frame`."""
        for flipped_panel in (panel, panel[::-1], panel[:, ::-1], panel[::-1, ::-1]):
            corner = flipped_panel[:CORNER_RADIUS_PX, :CORNER_RADIUS_PX]
            corner[:] = corner + self._corner_alpha * np.subtract(drawing.BACKGROUND, corner)
        region.crop_image(frame)[:] = panel

    def _draw_clock(self, frame: Image, hyperframe: Hyperframe) -> None:
        """Draw the time since the first frame, and the status unless it is ready."""
        if self._start_ns is None:
            self._start_ns = hyperframe.timestamp_ns
        elapsed_text = f"{(hyperframe.timestamp_ns - self._start_ns) / 1e9:.1f} s"
        x = self._layout.width - MARGIN_PX - drawing.measure_text_width(elapsed_text, 17)
        drawing.draw_text(frame, elapsed_text, x, HEADER_ROW_PX + 1, drawing.FOREGROUND, 17)
        status_text = STATUS_LABELS.get(hyperframe.status)
        if status_text:
            x -= 16 + drawing.measure_text_width(status_text)
            drawing.draw_text(frame, status_text, x, HEADER_ROW_PX + 2, drawing.get_horizon_colour(0.3))


def _compute_layout(aspect_ratio: float) -> _FrameLayout:
    """Put the cost maps in a row under a wide image, or in a column beside a narrow one, and the map on the right."""
    if aspect_ratio >= MIN_WIDE_ASPECT_RATIO:
        width = min(int(400 * aspect_ratio) // 3 * 3, 960)
        height = max(round(width / aspect_ratio), 2 * CORNER_RADIUS_PX)
        cost_width = (width - 2 * GAP_PX) // 3
        cost_height = PANELS_HEIGHT_PX - height - GAP_PX
        costs = [
            _FrameRegion(index * (cost_width + GAP_PX), height + GAP_PX, cost_width, cost_height) for index in range(3)
        ]
        map_left = width + GAP_PX
    else:
        width = max(round(PANELS_HEIGHT_PX * aspect_ratio), 2 * CORNER_RADIUS_PX)
        height = PANELS_HEIGHT_PX
        cost_height = (PANELS_HEIGHT_PX - 2 * GAP_PX) // 3
        costs = [
            _FrameRegion(width + GAP_PX, index * (cost_height + GAP_PX), COST_COLUMN_WIDTH_PX, cost_height)
            for index in range(3)
        ]
        map_left = width + COST_COLUMN_WIDTH_PX + 2 * GAP_PX
    panels_width = map_left + MAP_WIDTH_PX
    frame_width = max(panels_width + panels_width % 2 + 2 * MARGIN_PX, MIN_FRAME_WIDTH_PX)

    def centre_region(region: _FrameRegion) -> _FrameRegion:
        return region._replace(left=region.left + (frame_width - panels_width) // 2, top=region.top + PANELS_TOP_PX)

    return _FrameLayout(
        width=frame_width,
        camera=centre_region(_FrameRegion(0, 0, width, height)),
        costs=[centre_region(region) for region in costs],
        map=centre_region(_FrameRegion(map_left, 0, MAP_WIDTH_PX, PANELS_HEIGHT_PX)),
    )


def _draw_header(image: Image, title: str) -> None:
    """Draw the logo, the project's name and `title`."""
    for index in (2, 1, 0):
        centre = np.array([MARGIN_PX + 8 + 9 * index, HEADER_ROW_PX])
        drawing.draw_disc(image, centre, 8 - index, drawing.get_horizon_colour(index / 2))
    x = drawing.draw_text(image, "hyperframes", MARGIN_PX + 42, HEADER_ROW_PX, drawing.FOREGROUND, 20, bold=True)
    drawing.draw_text(image, title[:MAX_TITLE_LENGTH], x + 16, HEADER_ROW_PX + 1, size=17)


def _draw_map_legend(frame: Image) -> None:
    colours = {
        "Drivable": drawing.DRIVABLE,
        "Other ground": drawing.GROUND,
        "Obstacle": drawing.OBSTACLE,
        "Unknown": drawing.UNKNOWN,
        "Mover": drawing.MOVER,
    }
    x = MARGIN_PX
    for name, colour in colours.items():
        swatch = _FrameRegion(x, LEGEND_ROW_PX - 8, 22, 16).crop_image(frame)
        swatch[:] = colour
        if colour == drawing.UNKNOWN:
            swatch[drawing.make_hatching(16, 22) > 0] = drawing.GROUND
        x = drawing.draw_text(frame, name, x + 30, LEGEND_ROW_PX, size=14) + 22


def _draw_time_legend(frame: Image, horizon_s: float) -> None:
    """Draw, from right to left, the last horizon, the colour bar of the forecast, and the dots of the past."""
    y = LEGEND_ROW_PX
    horizon_text = f"+{horizon_s:g} s forecast"
    text_left = frame.shape[1] - MARGIN_PX - drawing.measure_text_width(horizon_text, 14)
    drawing.draw_text(frame, horizon_text, text_left, y, size=14)
    bar_width = 120
    bar_left = text_left - bar_width - 10
    for column in range(bar_width):
        colour = drawing.get_horizon_colour(column / (bar_width - 1))
        drawing.draw_disc(frame, np.array([bar_left + column, y]), 3.5, colour)
    drawing.draw_text(frame, "now", bar_left - 40, y, size=14)
    for x in range(bar_left - 100, bar_left - 50, 10):
        drawing.draw_disc(frame, np.array([x, y]), 1.5, drawing.PAST)
    drawing.draw_text(frame, "1 s ago", bar_left - 162, y, size=14)
