"""The colour palette, and anti-aliased shapes and text that are drawn in place on RGB images."""

from functools import cache, lru_cache
from pathlib import Path

import cv2
import matplotlib
import numpy as np
import PIL.Image
from jaxtyping import Float, UInt8
from PIL import ImageDraw, ImageFont

from hyperframes_jax.geometry.camera import Image
from hyperframes_jax.geometry.grid import Grid

Colour = tuple[int, int, int]
Pixels = Float[np.ndarray, "n 2"]

BACKGROUND = (9, 12, 19)
FOREGROUND = (234, 240, 248)
MUTED = (140, 153, 174)
WHITE = (255, 255, 255)
UNKNOWN = (15, 19, 29)
BLOCKED = (27, 33, 48)
GROUND = (43, 53, 72)
DRIVABLE = (16, 96, 104)
OBSTACLE = (190, 203, 224)
FREE = (0, 190, 176)
MOVER = (255, 224, 102)
PLAN = (120, 255, 140)
ALARM = (255, 84, 84)
PAST = (160, 172, 196)
CLASS_COLOURS = ((110, 231, 183), (255, 255, 255), (125, 211, 252), (240, 171, 252), (253, 164, 175), (190, 242, 100))
"""The colours of semantic classes, which repeat if there are more classes."""
_HORIZON_COLOURS = np.array([MOVER, (255, 146, 64), (255, 72, 138), (168, 96, 255)])

MAX_CLASS_NAME_LENGTH = 40
FUSED_BEV_SIZE_PX = 800
FUSED_BEV_HEIGHT_RANGE_M = (-0.5, 3.0)
_SUBPIXEL_BITS = 4
_MAX_COORDINATE_PX = 1e4


@lru_cache(256)
def get_horizon_colour(horizon_fraction: float) -> Colour:
    """Return the colour of a forecast time, from `horizon_fraction` 0 (now) to 1 (the last horizon)."""
    stops = np.linspace(0, 1, len(_HORIZON_COLOURS))
    red, green, blue = (round(np.interp(horizon_fraction, stops, channel)) for channel in _HORIZON_COLOURS.T)
    return red, green, blue


def make_hatching(height: int, width: int) -> UInt8[np.ndarray, "height width"]:
    """Return the diagonal stripes that mark unknown ground."""
    period = np.array([255, 130, 0, 0, 0, 0, 0, 0, 0, 130], np.uint8)
    return period[np.add.outer(np.arange(height), np.arange(width)) % len(period)]


def multiply_alpha(image: Image, alpha: UInt8[np.ndarray, "height width 3"]) -> Image:
    """Return `image` times `alpha` / 255."""
    return cv2.multiply(image, alpha, scale=1 / 255)


def _to_fixed_point(pixels: Float[np.ndarray, "*n"]) -> np.ndarray:
    return (pixels.clip(-_MAX_COORDINATE_PX, _MAX_COORDINATE_PX) * 2**_SUBPIXEL_BITS).round().astype(np.int32)


def draw_line(image: Image, pixels: Pixels, colour: Colour, width: int = 1, closed: bool = False) -> None:
    """Draw the polyline through `pixels`, and back to its start if `closed`."""
    cv2.polylines(image, [_to_fixed_point(pixels)], closed, colour, width, cv2.LINE_AA, _SUBPIXEL_BITS)


def fill_polygon(image: Image, pixels: Pixels, colour: Colour) -> None:
    """Fill the polygon whose vertices are `pixels`."""
    cv2.fillPoly(image, [_to_fixed_point(pixels)], colour, cv2.LINE_AA, _SUBPIXEL_BITS)


def draw_disc(image: Image, centre: Float[np.ndarray, "2"], radius: float, colour: Colour) -> None:
    """Draw a filled circle. `centre` and `radius` are in pixels."""
    fixed_radius = round(radius * 2**_SUBPIXEL_BITS)
    cv2.circle(image, _to_fixed_point(centre).tolist(), fixed_radius, colour, cv2.FILLED, cv2.LINE_AA, _SUBPIXEL_BITS)


@cache
def _load_font(size: int, bold: bool) -> ImageFont.FreeTypeFont:
    file_name = "DejaVuSans-Bold.ttf" if bold else "DejaVuSans.ttf"
    return ImageFont.truetype(Path(matplotlib.get_data_path()) / "fonts" / "ttf" / file_name, size)


@lru_cache(1024)
def _rasterise_text(text: str, size: int, bold: bool) -> Float[np.ndarray, "height width"]:
    """Return the alpha mask of `text` on one line."""
    font = _load_font(size, bold)
    text = " ".join(text.split())
    mask = PIL.Image.new("L", (int(font.getlength(text)) + 2, sum(font.getmetrics())))
    ImageDraw.Draw(mask).text((0, 0), text, 255, font)
    return np.asarray(mask, np.float32) / 255


def measure_text_width(text: str, size: int = 13, bold: bool = False) -> int:
    """Return the width of `text` in pixels."""
    return _rasterise_text(text, size, bold).shape[1]


def draw_text(
    image: Image, text: str, x: float, y: float, colour: Colour = MUTED, size: int = 13, bold: bool = False
) -> int:
    """Draw `text` from column `x`, vertically centred on row `y`, and return the column where it ends."""
    mask = _rasterise_text(text, size, bold)
    left, top = round(x), round(y - len(mask) / 2)
    right, bottom = left + mask.shape[1], top + len(mask)
    region = image[max(top, 0) : max(bottom, 0), max(left, 0) : max(right, 0)]
    alpha = mask[max(-top, 0) :, max(-left, 0) :][: region.shape[0], : region.shape[1], None]
    region[:] = region + alpha * (np.array(colour, np.float32) - region)
    return right


def draw_label(image: Image, text: str, x: float, y: float, colour: Colour = FOREGROUND, size: int = 12) -> None:
    """Draw bold `text` on a dark, rounded background that starts at column `x`, shifted to stay inside `image`."""
    width = measure_text_width(text, size, bold=True)
    radius = size - 2
    x = max(min(x + radius, image.shape[1] - width - radius), radius + 2)
    y = max(min(y, image.shape[0] - radius - 2), radius + 2)
    draw_line(image, np.array([[x + 2, y], [x + width - 4, y]]), BACKGROUND, 2 * radius)
    draw_text(image, text, x, y, colour, size, bold=True)


def draw_fused_bev(bev: Float[np.ndarray, "x y 4"], grid: Grid, title: str) -> Image:
    """Draw fused scans from above, with forward up. Colour is height, and brightness is occupancy."""
    occupancy, _, height_m, _ = np.moveaxis(bev[::-1, ::-1], -1, 0)
    colour_indices = np.interp(height_m, FUSED_BEV_HEIGHT_RANGE_M, (20, 255)).astype(np.uint8)
    colours = cv2.applyColorMap(colour_indices, cv2.COLORMAP_TURBO)[..., ::-1] * occupancy[..., None]
    image = cv2.resize(colours.astype(np.uint8), (FUSED_BEV_SIZE_PX, FUSED_BEV_SIZE_PX), interpolation=cv2.INTER_AREA)
    draw_disc(image, np.full(2, FUSED_BEV_SIZE_PX / 2), 5, WHITE)
    draw_label(image, f"{title}, {grid.shape[0] * grid.cell_m:.0f} m across", 8, 24, WHITE)
    return image
