"""The textured primitive of which every simulated object is made.

In its own coordinates a solid is the cube from -1 to 1, narrowed towards the top by `taper` and intersected with the
quadric `rounding . p**2 <= 1`. That covers boxes, roofs, cabins, cylinders, ellipsoids and rounded bodywork.

Its faces have procedural RGBA textures, generated for each world. A texel's albedo is RGB plus A times the solid's own
colour, so one texture serves cars of every colour.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from jaxtyping import Float, Shaped, UInt8
from numpy.typing import ArrayLike

TEXTURE_SIZE = 128
NOISE_SIZE = 512
FACADE_COUNT = 8
FACE_COUNT = 4
"""Each material has a texture for the front, the back, the sides and the top, in that order."""
MATERIALS = (
    *("plain", "leaves", "car", "cabin", "van", "van_top", "bus", "cargo", "wheel", "head", "torso", "sign"),
    *("roof", "bricks", "slats", "shop"),
    *(f"facade{index}" for index in range(FACADE_COUNT)),
)

# Reflectivities to a LiDAR, where 1 is a white diffuse surface.
GLASS_REFLECTIVITY = 0.002
LEAF_REFLECTIVITY = 0.12
RETROREFLECTOR_REFLECTIVITY = 3

type Rgba = tuple[float, float, float, float]
type Rectangle = tuple[float, float, float, float, Rgba]
"""Left, bottom, right and top, from 0 to 1, and a colour."""
type Disc = tuple[float, float, float, Rgba]
"""The centre and radius, from 0 to 1, and a colour."""

_BLACK = (10, 10, 12, 0)
_TRIM = (32, 32, 35, 10)
_WHITE = (230, 230, 225, 0)
_RED = (170, 18, 16, 0)
_AMBER = (225, 130, 30, 0)
_CHROME = (205, 212, 220, 0)
_GLASS_SHADES = [(20 + 4 * band, 26 + 5 * band, 30 + 6 * band, 0) for band in range(8)]


def paint_materials(rng: np.random.Generator) -> UInt8[np.ndarray, "textures size size 4"]:
    """Return `FACE_COUNT` textures for each of `MATERIALS`."""
    hair_colour = (*(np.array([70, 50, 35]) * rng.uniform(0.3, 1.5)), 0)
    lettering = [(u, 0.4, u + 0.04, rng.uniform(0.5, 0.65), (*rng.uniform(0, 130, 3), 0)) for u in np.r_[0.1:0.6:0.06]]
    shop_sign_colour = (*rng.uniform(20, 190, 3), 0)
    plain = _rasterise_shapes([])
    faces = {
        "car": _paint_bodywork(rng),
        "cabin": _paint_cabin(),
        "van": _paint_bodywork(rng),
        "van_top": _paint_van_top(lettering),
        "bus": _paint_bus(),
        "cargo": _paint_cargo(lettering),
        "wheel": _paint_wheel(),
        "head": _paint_head(hair_colour),
        "torso": _paint_torso(),
        "sign": [_rasterise_shapes([(0.25, 0.42, 0.75, 0.58, _TRIM)], [(0.5, 0.5, 0.3, _WHITE)])] * FACE_COUNT,
        "roof": [_rasterise_shapes(_make_brickwork(rng, 8, 8, 0.5))] * FACE_COUNT,
        "bricks": [_rasterise_shapes(_make_brickwork(rng, 10, 4, 0.6))] * FACE_COUNT,
        "slats": [_rasterise_shapes([(u, 0, u + 0.035, 1, _make_tint(0.3)) for u in np.arange(8) / 8])] * FACE_COUNT,
        "shop": [*[_paint_shop_front(shop_sign_colour)] * 3, plain],
    }
    for index in range(FACADE_COUNT):
        faces[f"facade{index}"] = [*[_paint_facade(rng)] * 3, _rasterise_shapes([(0, 0, 1, 1, _TRIM)])]
    return np.stack([texture for name in MATERIALS for texture in faces.get(name, [plain] * FACE_COUNT)])


def compute_reflectivity(textures: UInt8[np.ndarray, "textures size size 4"]) -> Float[np.ndarray, "texels 2"]:
    """Return each texel's LiDAR reflectivity: a constant term, and a factor on the brightness of its solid's colour.

    Glass returns almost nothing. Number plates, tail lamps and signs are retroreflectors.
    """
    texels = textures.reshape(len(MATERIALS), -1, 4)
    packed_texels = texels.view(np.uint32)[..., 0]

    def has_colour(*colours: Rgba) -> np.ndarray:
        return np.isin(packed_texels, np.array(colours, np.uint8).view(np.uint32), kind="sort")

    constant = texels[..., :3] @ np.full(3, 1 / (3 * 255), np.float32)
    tint_factor = texels[..., 3] / np.float32(255)
    constant[has_colour(*_GLASS_SHADES)] = GLASS_REFLECTIVITY
    constant[np.isin(MATERIALS, ("car", "van"))[:, None] & has_colour(_WHITE, _RED)] = RETROREFLECTOR_REFLECTIVITY
    constant[MATERIALS.index("sign")] = RETROREFLECTOR_REFLECTIVITY
    constant[MATERIALS.index("leaves")] = LEAF_REFLECTIVITY
    return np.stack([constant, tint_factor], -1).reshape(-1, 2)


def paint_noise(rng: np.random.Generator) -> UInt8[np.ndarray, "1 size size 4"]:
    """Return tileable filtered noise with mean 128. Its channels are grain (1/f), leaves, clouds and blotches."""
    frequency = np.hypot(np.fft.fftfreq(NOISE_SIZE)[:, None], np.fft.rfftfreq(NOISE_SIZE)) * NOISE_SIZE
    frequency[0, 0] = np.inf
    spectra = np.stack(
        [1 / frequency, 1 / np.hypot(frequency, 22) ** 1.3, frequency**-1.7, 1 / np.hypot(frequency, 6) ** 1.5]
    )
    noise = np.fft.irfft2(np.fft.rfft2(rng.normal(size=(4, NOISE_SIZE, NOISE_SIZE))) * spectra)
    noise = (noise - noise.mean((1, 2), keepdims=True)) / noise.std((1, 2), keepdims=True)
    return np.ascontiguousarray(np.clip(128 + 42 * noise, 0, 255).astype(np.uint8).transpose(1, 2, 0)[None])


def _rasterise_shapes(rectangles: Sequence[Rectangle], discs: Sequence[Disc] = ()) -> np.ndarray:
    """Draw `rectangles` and then `discs`, in order, on a texture of the solid's own colour."""
    texture = np.full((TEXTURE_SIZE, TEXTURE_SIZE, 4), _make_tint(1), np.uint8)
    for *bounds, colour in rectangles:
        left, bottom, right, top = (round(max(value, 0) * TEXTURE_SIZE) for value in bounds)
        texture[bottom:top, left:right] = colour
    for *circle, colour in discs:
        u, v, radius = (round(value * TEXTURE_SIZE) for value in circle)
        cv2.circle(texture, (u, v), radius, colour, -1, cv2.LINE_AA)
    return texture


def _make_tint(brightness: float) -> Rgba:
    """Return the texel that shows the solid's own colour, times `brightness`."""
    return (0, 0, 0, 255 * brightness)


def _mirror_rectangles(*rectangles: Rectangle) -> list[Rectangle]:
    """Return `rectangles` and their reflections about the texture's vertical axis."""
    reflections = [(1 - right, bottom, 1 - left, top, colour) for left, bottom, right, top, colour in rectangles]
    return [*rectangles, *reflections]


def _make_window(left: float, bottom: float, right: float, top: float) -> list[Rectangle]:
    """Return a pane in a dark seal, which is lighter towards the top, where it reflects the sky."""
    seal = (left - 0.012, bottom - 0.02, right + 0.012, top + 0.02, _BLACK)
    bands = [(left, bottom + (top - bottom) * band / 8, right, top, shade) for band, shade in enumerate(_GLASS_SHADES)]
    return [seal, *bands]


def _make_number_plate(bottom: float, top: float) -> list[Rectangle]:
    margin = (top - bottom) / 4
    letters = [(u, bottom + margin, u + 0.018, top - margin, _TRIM) for u in (0.39, 0.42, 0.47, 0.5, 0.55, 0.58)]
    return [(0.34, bottom - 0.02, 0.66, top + 0.02, _TRIM), (0.36, bottom, 0.64, top, _WHITE), *letters]


def _make_brickwork(
    rng: np.random.Generator, row_count: int, column_count: int, mortar_brightness: float
) -> list[Rectangle]:
    """Return staggered bricks or tiles."""
    rectangles = [(0.0, 0.0, 1.0, 1.0, _make_tint(mortar_brightness))]
    for row, column in np.ndindex(row_count, column_count + 1):
        u = (column - row % 2 / 2) / column_count
        v = row / row_count
        rectangles.append((u, v, u + 0.9 / column_count, v + 0.8 / row_count, _make_tint(rng.uniform(0.78, 1))))
    return rectangles


def _paint_bodywork(rng: np.random.Generator) -> list[np.ndarray]:
    """Return the faces of a car or van below its windows."""
    lamp_width = rng.uniform(0.16, 0.3)
    plate_bottom = rng.uniform(0.25, 0.55)
    bumper_colour = _TRIM if rng.random() < 0.4 else _make_tint(0.8)
    bumper = [(0, 0, 1, 0.4, bumper_colour), (0, 0.39, 1, 0.42, _make_tint(0.4)), (0, 0, 1, 0.14, _BLACK)]
    grille = [(0.3, 0.52, 0.7, 0.74, _BLACK), (0.3, 0.62, 0.7, 0.65, _CHROME), (0.2, 0.1, 0.8, 0.28, _BLACK)]
    headlamps = _mirror_rectangles(
        (0.03, 0.55, lamp_width + 0.01, 0.82, _TRIM), (0.05, 0.59, lamp_width, 0.79, _CHROME)
    )
    tail_lamps = _mirror_rectangles((0.02, 0.6, lamp_width, 0.86, _RED), (0.04, 0.66, lamp_width * 0.6, 0.72, _AMBER))
    badge = [(0.48, 0.78, 0.52, 0.86, _CHROME)]
    sill = [(0, 0, 1, 0.45, _make_tint(0.82)), (0, 0.4, 1, 0.45, bumper_colour), (0, 0, 1, 0.1, _BLACK)]
    doors = [(u, 0.12, u + 0.008, 1, _make_tint(0.35)) for u in (0.24, 0.46, 0.71)]
    handles = [(u, 0.76, u + 0.04, 0.81, _TRIM) for u in (0.27, 0.49)]
    side_lamps = [(0, 0.62, 0.06, 0.85, _RED), (0.94, 0.6, 1, 0.78, _CHROME)]
    return [
        _rasterise_shapes(bumper + grille + headlamps + _make_number_plate(0.26, 0.41)),
        _rasterise_shapes(bumper + tail_lamps + _make_number_plate(plate_bottom, plate_bottom + 0.16) + badge),
        _rasterise_shapes(sill + doors + handles + side_lamps),
        _rasterise_shapes(_mirror_rectangles((0, 0.12, 1, 0.13, _make_tint(0.6)))),
    ]


def _paint_windscreen() -> np.ndarray:
    seats = _mirror_rectangles((0.22, 0.1, 0.36, 0.5, _BLACK))
    return _rasterise_shapes(_make_window(0.07, 0.1, 0.93, 0.9) + seats)


def _paint_cabin() -> list[np.ndarray]:
    windscreen = _paint_windscreen()
    side_windows = [
        *_make_window(0.06, 0.08, 0.24, 0.84),
        *_make_window(0.28, 0.08, 0.54, 0.86),
        *_make_window(0.58, 0.08, 0.94, 0.86),
    ]
    return [windscreen, windscreen, _rasterise_shapes(side_windows), _rasterise_shapes([])]


def _paint_van_top(lettering: Sequence[Rectangle]) -> list[np.ndarray]:
    back = [*_mirror_rectangles(*_make_window(0.1, 0.2, 0.47, 0.75)), (0.495, 0, 0.505, 1, _TRIM)]
    side = [*_make_window(0.74, 0.08, 0.96, 0.78), *lettering, (0.68, 0, 0.688, 1, _make_tint(0.4))]
    return [_paint_windscreen(), _rasterise_shapes(back), _rasterise_shapes(side), _rasterise_shapes([])]


def _paint_bus() -> list[np.ndarray]:
    stripes = [(0, 0, 1, 0.07, _BLACK), (0, 0.84, 1, 1, _WHITE)]
    faces = []
    for lamp_colour in (_CHROME, _RED):
        lamps = _mirror_rectangles((0.06, 0.16, 0.2, 0.24, lamp_colour))
        faces.append(stripes + _make_window(0.06, 0.42, 0.94, 0.88) + lamps + _make_number_plate(0.1, 0.15))
    side = stripes + _make_window(0.06, 0.42, 0.94, 0.8)
    return [_rasterise_shapes(face) for face in (*faces, side, [])]


def _paint_cargo(lettering: Sequence[Rectangle]) -> list[np.ndarray]:
    doors = [(0.49, 0, 0.51, 1, _TRIM), (0, 0, 1, 0.08, _TRIM), *_make_number_plate(0.01, 0.06)]
    bars_and_lamps = _mirror_rectangles((0.25, 0, 0.262, 1, _make_tint(0.5)), (0.03, 0.01, 0.18, 0.07, _RED))
    side = [*lettering, (0, 0, 1, 0.07, _make_tint(0.5))]
    return [_rasterise_shapes(face) for face in ([], doors + bars_and_lamps, side, [])]


def _paint_wheel() -> list[np.ndarray]:
    tyre = [(0, 0, 1, 1, (20, 20, 21, 0))]
    hub = (0.5, 0.5, 0.32, _make_tint(1))
    holes = [(0.5 + 0.2 * np.cos(angle), 0.5 + 0.2 * np.sin(angle), 0.06, _BLACK) for angle in np.arange(6) * np.pi / 3]
    tread = _rasterise_shapes(tyre)
    return [tread, tread, _rasterise_shapes(tyre, [hub, *holes]), tread]


def _paint_head(hair_colour: Rgba) -> list[np.ndarray]:
    mouth = (0.38, 0.24, 0.62, 0.29, _make_tint(0.6))
    eyes = _mirror_rectangles((0.24, 0.52, 0.42, 0.6, _TRIM))
    return [
        _rasterise_shapes([(0, 0.74, 1, 1, hair_colour), mouth, *eyes]),
        _rasterise_shapes([(0, 0.25, 1, 1, hair_colour)]),
        _rasterise_shapes([(0, 0.7, 1, 1, hair_colour), (0, 0.3, 0.45, 1, hair_colour)]),
        _rasterise_shapes([(0, 0, 1, 1, hair_colour)]),
    ]


def _paint_torso() -> list[np.ndarray]:
    belt = (0, 0, 1, 0.07, _make_tint(0.5))
    zip_fastener = (0.44, 0.1, 0.56, 1, (90, 90, 90, 90))
    return [_rasterise_shapes(face) for face in ([belt, zip_fastener], [belt], [belt], [])]


def _paint_shop_front(sign_colour: Rgba) -> np.ndarray:
    sign = (0, 0.8, 1, 0.95, sign_colour)
    door = [(0.68, 0, 0.94, 0.74, _TRIM), *_make_window(0.72, 0.3, 0.9, 0.7)]
    return _rasterise_shapes([sign, *_make_window(0.06, 0.18, 0.6, 0.74), *door])


def _paint_facade(rng: np.random.Generator) -> np.ndarray:
    """Return the texture of one bay of one storey: a wall with a window."""
    left, bottom, top = rng.uniform(0.1, 0.34), rng.uniform(0.2, 0.38), rng.uniform(0.72, 0.85)
    frame_colour = _WHITE if rng.random() < 0.7 else _TRIM
    rectangles: list[Rectangle]
    if rng.random() < 0.35:
        rectangles = _make_brickwork(rng, 24, 10, 0.8)
    else:
        rectangles = [(0, 0, 1, 0.04, _make_tint(rng.uniform(0.6, 1)))]
    if rng.random() < 0.35:
        shutter_colour = (*(rng.uniform(30, 110) * rng.uniform(0.7, 1.2, 3)), 0)
        rectangles += _mirror_rectangles((left - 0.16, bottom, left, top, shutter_colour))
    frame = (left - 0.035, bottom - 0.04, 1.035 - left, top + 0.04, frame_colour)
    rectangles += [frame, *_make_window(left, bottom, 1 - left, top)]
    if rng.random() < 0.5:
        blind = (left, top - rng.uniform(0.1, 0.3), 1 - left, top, (150, 148, 140, 0))
        rectangles.append(blind)
    mullion = (0.488, bottom, 0.512, top, frame_colour)
    sill = (left - 0.05, bottom - 0.07, 1.05 - left, bottom - 0.04, _make_tint(0.45))
    return _rasterise_shapes([*rectangles, mullion, sill])


SOLID = np.dtype(
    [
        ("centre", "f8", 3),
        ("axes", "f8", (3, 3)),  # The columns are the half-axes, in metres.
        ("taper", "f4", 2),  # The fractions by which the length and the width shrink at the top.
        ("rounding", "f4", 3),
        ("hole_radius", "f4"),  # Of a hole along y, as a fraction of the solid's radius: for a bicycle's wheel.
        ("porosity", "f4"),  # From 0 to 1, how much of the surface lets rays through: for foliage.
        ("colour", "f4", 3),
        ("material", "i4"),  # An index into `MATERIALS`.
        ("repeat", "f4", 3),  # How often the material's texture is tiled along each axis.
        ("gloss", "f4"),
        ("grain", "f4"),  # The contrast of the fractal noise.
        ("is_lamp", "?"),  # Marks the head of a street lamp, which emits light at dusk.
        ("owner", "i4"),  # The index of the agent that the solid belongs to; -1 for scenery.
        ("hip", "f4", 3),  # A limb rotates about `knee` by up to `bend`, then about `hip` by up to `swing` radians.
        ("swing", "f4"),
        ("knee", "f4", 3),
        ("bend", "f4"),
        ("phase", "f4"),  # The limb's offset in the gait cycle, in radians.
    ],
    align=True,
)
Solids = Shaped[np.ndarray, " solids"]
"""An array of `SOLID` records."""

# Values of `rounding`.
ELLIPSOID = (1, 1, 1)
CYLINDER_Z = (1, 1, 0)
CYLINDER_Y = (1, 0, 1)
ROUNDED_BOX = (0.6, 0.6, 0.4)

SIDES = (-1, 1)
"""The signs of y on the right and on the left."""

_DEFAULT_FIELDS = {"repeat": 1, "grain": 0.35, "owner": -1}
_CUBE_CORNERS = np.array([[x, y, z] for z in (-1, 1) for x, y in ((-1, -1), (1, -1), (1, 1), (-1, 1))], float)
_XY_PLANE = (0, 1)
_XZ_PLANE = (0, 2)
_CONCRETE_COLOUR = (0.62, 0.61, 0.58)
_EARTH_COLOUR = (0.33, 0.27, 0.2)
_PIT_WALL_M = 0.2


def make_solid(centre: ArrayLike, size: ArrayLike, colour: ArrayLike, material: str = "plain", **fields: Any) -> Solids:
    """Return one axis-aligned solid whose length, width and height are `size`. `fields` are those of `SOLID`."""
    record: Solids = np.zeros(1, SOLID)
    required = {"centre": centre, "axes": np.diag(size) / 2, "colour": colour, "material": MATERIALS.index(material)}
    for name, value in (required | _DEFAULT_FIELDS | fields).items():
        record[name] = value
    return record


def make_rod(start: ArrayLike, end: ArrayLike, thickness: float, colour: ArrayLike, **fields: Any) -> Solids:
    """Return a cylinder from `start` to `end`, which must not be parallel to y."""
    half_axis = np.subtract(end, start) / 2
    forward = np.array([half_axis[2], 0, -half_axis[0]]) / np.hypot(half_axis[0], half_axis[2])
    axes = np.stack([forward * thickness / 2, [0, thickness / 2, 0], half_axis], 1)
    fields.setdefault("rounding", CYLINDER_Z)
    return make_solid(np.add(start, half_axis), (1, 1, 1), colour, axes=axes, **fields)


def concatenate_solids(parts: list[Solids]) -> Solids:
    """Return a new array of all `parts`. They are copied as raw bytes, or NumPy would compare each part's fields."""
    raw_dtype = np.dtype((np.void, SOLID.itemsize))
    return np.concatenate([np.zeros(0, raw_dtype), *(part.view(raw_dtype) for part in parts)]).view(SOLID)


def transform_solids(solids: Solids, xy_yaw: ArrayLike) -> Solids:
    """Rotate `solids` about z and translate them, by one pose `xy_yaw` or by one per solid."""
    x, y, yaw = np.asarray(xy_yaw, float).T
    return _rotate_solids(solids, _XY_PLANE, yaw, np.zeros(3), np.stack([x, y, 0 * x], -1))


def animate_limbs(
    solids: Solids, gait_phase: Float[np.ndarray, " solids"], amplitude: Float[np.ndarray, " solids"]
) -> Solids:
    """Pose limbs at `gait_phase` radians of the gait cycle. `amplitude` is 0 at rest and 1 in full stride."""
    phase = gait_phase + solids["phase"]
    knee_angle = -amplitude * solids["bend"] * (1 + np.cos(phase)) / 2
    hip_angle = amplitude * solids["swing"] * np.sin(phase)
    bent_solids = _rotate_solids(solids, _XZ_PLANE, knee_angle, solids["knee"], solids["knee"])
    return _rotate_solids(bent_solids, _XZ_PLANE, hip_angle, solids["hip"], solids["hip"])


def compute_solid_corners(solids: Solids) -> Float[np.ndarray, "solids 8 3"]:
    """Return the corners of each solid's tapered box, the lower four first."""
    local_corners = np.tile(_CUBE_CORNERS, (len(solids), 1, 1))
    local_corners[:, 4:, :2] *= 1 - solids["taper"][:, None]
    return solids["centre"][:, None] + local_corners @ solids["axes"].swapaxes(1, 2)


def _rotate_solids(
    solids: Solids, plane: tuple[int, int], angle: np.ndarray, pivot: np.ndarray, new_pivot: np.ndarray
) -> Solids:
    """Rotate `solids` by `angle` in the `plane` of two axes about `pivot`, and move that point to `new_pivot`."""
    i, j = plane
    rotation = np.tile(np.eye(3), (len(solids), 1, 1))
    rotation[:, i, i] = rotation[:, j, j] = np.cos(angle)
    rotation[:, j, i] = np.sin(angle)
    rotation[:, i, j] = -np.sin(angle)
    result = concatenate_solids([solids])
    result["centre"] = (rotation @ (solids["centre"] - pivot)[..., None])[..., 0] + new_pivot
    result["axes"] = rotation @ solids["axes"]
    return result


@dataclass(frozen=True, eq=False)
class ReliefPatch:
    """A rectangle of ground that is not level: a kerbed island, or a pit if `height_m` is negative."""

    xy_yaw: Float[np.ndarray, "3"]
    size_m: Float[np.ndarray, "2"]
    height_m: float

    @property
    def solids(self) -> Solids:
        """The island's slab, or the pit's floor and four walls."""
        height_m = self.height_m
        if height_m > 0:
            slab = make_solid((0, 0, height_m / 2), (*self.size_m, height_m), _CONCRETE_COLOUR, grain=0.5)
            return transform_solids(slab, self.xy_yaw)
        outer_size_m = self.size_m + 2 * _PIT_WALL_M
        floor = make_solid((0, 0, height_m - _PIT_WALL_M / 2), (*outer_size_m, _PIT_WALL_M), _EARTH_COLOUR, grain=0.9)
        walls = []
        for normal in np.array([(1, 0), (-1, 0), (0, 1), (0, -1)]):
            centre = normal * (outer_size_m - _PIT_WALL_M) / 2
            size = np.where(normal, _PIT_WALL_M, outer_size_m)
            walls.append(make_solid((*centre, height_m / 2 - 0.002), (*size, -height_m), _EARTH_COLOUR, grain=0.9))
        return transform_solids(concatenate_solids([floor, *walls]), self.xy_yaw)
