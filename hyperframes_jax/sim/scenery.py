"""Random static objects beside the roads: buildings, vegetation, fences, street furniture and clutter.

Lengths are in metres, and colours are RGB from 0 to 1.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from hyperframes_jax.sim.roads import Polyline, Road, Streets
from hyperframes_jax.sim.solids import (
    CYLINDER_Z,
    ELLIPSOID,
    FACADE_COUNT,
    ROUNDED_BOX,
    SIDES,
    Solids,
    compute_solid_corners,
    concatenate_solids,
    make_rod,
    make_solid,
    transform_solids,
)

type Range = tuple[float, float]
type ObjectBuilder = Callable[[np.random.Generator], list[Solids]]

STOREY_HEIGHT_M = 2.9
CLUTTER_SHAPE_COUNT = 60
MAX_CLUTTER_OFFSET_M = 28.0
"""Clutter lies up to this far beyond the kerb."""

_WALL_COLOURS = [(0.9, 0.88, 0.82), (0.85, 0.76, 0.58), (0.62, 0.36, 0.28), (0.62, 0.62, 0.62), (0.82, 0.66, 0.58)]
_ROOF_COLOURS = [(0.52, 0.26, 0.19), (0.25, 0.24, 0.25), (0.38, 0.27, 0.22)]
_SIGN_COLOURS = [(0.8, 0.1, 0.1), (0.1, 0.25, 0.7), (0.9, 0.75, 0.15)]
_STEEL_COLOUR = (0.5, 0.51, 0.52)


class _ObjectRow(NamedTuple):
    """The specification of a row of similar objects along a line."""

    build_object: ObjectBuilder
    gap_range_m: Range
    setback_range_m: Range | None = None
    """The distance from the line to an object's near side. If None, objects are centred on the line."""


class _SceneryObject(NamedTuple):
    solids: Solids
    outline: Float[np.ndarray, "16 2"]
    """Points around the footprint of the first solid."""


def make_scenery(rng: np.random.Generator, streets: Streets) -> Solids:
    """Return the static objects on both sides of every road of `streets`."""
    objects = []
    for road in streets.roads:
        for side in SIDES:
            objects += _make_roadside(rng, streets, road, side)
    return concatenate_solids(objects)


def make_far_scenery(rng: np.random.Generator, streets: Streets) -> Solids:
    """Return the `far` layout's scenery: clutter that is densest at the kerb, and distant trees and houses."""
    main_road = streets.roads[0]
    length_m = main_road.centre.length_m
    clutter_shapes = [concatenate_solids(_make_clutter(rng)) for _ in range(CLUTTER_SHAPE_COUNT)]
    rows = [
        _ObjectRow(_make_tree, (5, 70), (2, 30)),
        _ObjectRow(partial(_make_building, is_town=False), (60, 300), (16, 45)),
        _ObjectRow(_make_grove, (10, 90), (35, 80)),
    ]
    objects = []
    for side in SIDES:
        clutter_count = rng.poisson(length_m * rng.uniform(0.08, 0.25))
        offsets_m = side * (0.4 + MAX_CLUTTER_OFFSET_M * rng.random(clutter_count) ** 2)
        kerb = main_road.make_parallel(side, main_road.kerb_m)
        poses = kerb.interpolate_pose(rng.uniform(0, length_m, clutter_count), offsets_m)
        poses[:, 2] += rng.normal(0, 0.4, clutter_count)
        for pose in poses[streets.is_off_road(poses[:, :2], "kerb")]:
            objects.append(transform_solids(clutter_shapes[rng.integers(len(clutter_shapes))], pose))
        border = main_road.make_parallel(side, main_road.border_m)
        for row in rows:
            row_objects = _make_object_row(rng, border, side, row)
            objects += [solids for solids, outline in row_objects if streets.is_off_road(outline).all()]
    return concatenate_solids(objects)


def _make_roadside(rng: np.random.Generator, streets: Streets, road: Road, side: int) -> list[Solids]:
    """Return the objects on one `side` of `road`: on its verge, and beyond its border. None obstructs another road."""
    gap_scale = rng.uniform(1, 2) * (1 if road is streets.roads[0] else 2)
    is_town = streets.layout == "town"
    layout = streets.layout if rng.random() < 0.8 else "suburb"

    verge = road.make_parallel(side, road.kerb_m + road.verge_m / 2)
    verge_objects = _make_object_row(rng, verge, side, _ObjectRow(_make_street_furniture, (4, 16 * gap_scale)))
    if rng.random() < (0.35 if is_town else 0.55):
        verge_objects += _make_object_row(rng, verge, side, _ObjectRow(_make_tree, (7, 12 * gap_scale)))
    border = road.make_parallel(side, road.border_m)
    border_objects = []
    for row in _list_border_rows(layout, is_town, gap_scale):
        border_objects += _make_object_row(rng, border, side, row)

    result = []
    for objects, boundary in ((verge_objects, "kerb"), (border_objects, "border")):
        outlines = np.array([outline for _, outline in objects]).reshape(-1, 16, 2)
        is_off_road = streets.is_off_road(outlines, boundary).all(1)
        result += [objects[index].solids for index in np.flatnonzero(is_off_road)]
    return result


def _list_border_rows(layout: str, is_town: bool, gap_scale: float) -> list[_ObjectRow]:
    """Return the rows beyond a road's border in `layout`. With `is_town`, buildings are larger."""
    build_house = partial(_make_building, is_town=is_town)
    groves = _ObjectRow(_make_grove, (0, 16 * gap_scale), (22, 70))
    if layout == "town":
        return [_ObjectRow(build_house, (0, 2.5), (0.3, 1.2)), groves]
    if layout == "suburb":
        return [
            _ObjectRow(build_house, (2, 12), (3, 9)),
            _ObjectRow(_make_fence, (0, 5 * gap_scale), (0.1, 0.3)),
            _ObjectRow(_make_bush, (1, 12 * gap_scale), (0.5, 5)),
            _ObjectRow(_make_tree, (3, 16 * gap_scale), (1, 16)),
            groves,
        ]
    return [
        _ObjectRow(build_house, (30, 130), (8, 35)),
        _ObjectRow(_make_fence, (0, 40 * gap_scale), (0.1, 0.3)),
        _ObjectRow(_make_bush, (0, 12 * gap_scale), (0.5, 5)),
        _ObjectRow(_make_tree, (1, 9 * gap_scale), (1, 16)),
        groves,
    ]


def _make_object_row(rng: np.random.Generator, line: Polyline, side: int, row: _ObjectRow) -> list[_SceneryObject]:
    """Fill `line` with the objects of `row`, set back towards `side`."""
    objects = []
    distance_m = rng.uniform(*row.gap_range_m)
    while distance_m < line.length_m:
        solids = concatenate_solids(row.build_object(rng))
        half_length, half_depth = np.abs(np.diag(solids["axes"][0])[:2])
        offset_m = 0 if row.setback_range_m is None else half_depth + rng.uniform(*row.setback_range_m)
        solids = transform_solids(solids, line.interpolate_pose(distance_m + half_length, side * offset_m))
        corners = compute_solid_corners(solids[:1])[0, :4, :2]
        outline = np.linspace(corners, np.roll(corners, 1, 0), 4, endpoint=False).reshape(-1, 2)
        objects.append(_SceneryObject(solids, outline))
        distance_m += 2 * half_length + rng.uniform(*row.gap_range_m)
    return objects


def _make_building(rng: np.random.Generator, is_town: bool) -> list[Solids]:
    length, depth = rng.uniform((8, 8), (22 if is_town else 14, 12))
    storey_count = rng.integers(2, 6) if is_town else rng.integers(1, 4)
    colour = rng.choice(_WALL_COLOURS) * rng.uniform(0.8, 1.05)
    height = storey_count * STOREY_HEIGHT_M + 0.5
    bay_counts = np.round(np.array([length, depth]) / rng.uniform(2.2, 3.6))
    facade = f"facade{rng.integers(FACADE_COUNT)}"
    size = (length, depth, height)
    parts = [make_solid((0, 0, height / 2), size, colour, facade, repeat=(*bay_counts, storey_count), grain=0.22)]

    if is_town and rng.random() < 0.5:
        shop_size = (length + 0.2, depth + 0.2, 3.2)
        parts.append(make_solid((0, 0, 1.6), shop_size, colour * 0.85, "shop", repeat=(*np.ceil(bay_counts / 2), 1)))
    else:
        plinth = make_solid((0, 0, 0.3), (length + 0.1, depth + 0.1, 0.6), colour * 0.6)
        door_centre = (rng.uniform(-0.35, 0.35) * length, 0, 1.1)
        parts += [plinth, make_solid(door_centre, (1.2, depth + 0.2, 2.2), rng.choice(_ROOF_COLOURS) * 0.8, "slats")]

    if rng.random() < 0.75:  # A gabled or hipped roof.
        roof_height = rng.uniform(2, 4)
        taper = (rng.choice([0, 0.4]), 0.98)
    else:
        roof_height = 0.4
        taper = (0, 0)
    roof_centre = (0, 0, height + roof_height / 2)
    roof_size = (length + 0.7, depth + 0.8, roof_height)
    return [
        *parts,
        make_solid(roof_centre, roof_size, rng.choice(_ROOF_COLOURS), "roof", taper=taper, repeat=(5, 4, 2)),
    ]


def _sample_foliage_colour(rng: np.random.Generator) -> np.ndarray:
    return rng.uniform((0.2, 0.33, 0.11), (0.36, 0.43, 0.2)) * rng.uniform(0.7, 1.15)


def _make_foliage(rng: np.random.Generator, centre: np.ndarray, size: np.ndarray, clump_count: int) -> list[Solids]:
    """Return an opaque ellipsoid surrounded by `clump_count` porous ones."""
    core = make_solid(centre, size * 0.66, _sample_foliage_colour(rng), "leaves", rounding=ELLIPSOID, grain=1.3)
    solids = concatenate_solids([core] * (clump_count + 1))
    directions = rng.normal(size=(clump_count, 3))
    solids["centre"][1:] += directions / np.linalg.norm(directions, axis=1, keepdims=True) * size * 0.31
    solids["axes"][1:] *= rng.uniform(0.5, 1, (clump_count, 1, 3))
    solids["colour"] *= np.r_[0.7, rng.uniform(0.8, 1.25, clump_count)][:, None]
    solids["porosity"][1:] = 0.5
    return [solids]


def _make_tree(rng: np.random.Generator) -> list[Solids]:
    crown_size = rng.uniform(3, 6.5) * np.array([1, 1, rng.uniform(0.9, 1.6)])
    trunk_height = rng.uniform(2.6, 3.8)
    crown_centre = np.array([0, 0, trunk_height + crown_size[2] / 2])
    bark_colour = np.array([0.3, 0.25, 0.2]) * rng.uniform(0.6, 1.4)
    trunk = make_rod((0, 0, 0), crown_centre, rng.uniform(0.2, 0.5), bark_colour, grain=0.9)
    return [trunk, *_make_foliage(rng, crown_centre, crown_size, 8)]


def _make_bush(rng: np.random.Generator) -> list[Solids]:
    size = rng.uniform(1.2, 3.2) * rng.uniform(0.8, 1.2, 3)
    return _make_foliage(rng, size * (0, 0, 0.33), size, 4)


def _make_grove(rng: np.random.Generator) -> list[Solids]:
    """Return a group of distant trees, which hides the horizon."""
    size = rng.uniform((12, 9, 9), (24, 14, 17))
    return _make_foliage(rng, size * (0, 0, 0.35), size, 4)


def _make_fence(rng: np.random.Generator) -> list[Solids]:
    """Return a segment of a hedge, a brick wall, a board fence or a railing."""
    length = rng.uniform(4, 9)
    height = rng.uniform(0.7, 1.9)
    selector = rng.random()
    centre = (0, 0, height / 2)
    repeat = (round(length), 1, 1)
    if selector < 0.4:
        core_colour = _sample_foliage_colour(rng)
        outer_colour = _sample_foliage_colour(rng)
        return [
            make_solid(centre, (length, 0.9, height), core_colour, "leaves", rounding=(0.2, 0.5, 0.4), grain=1.3),
            make_solid(centre, (length + 0.2, 1.15, height + 0.3), outer_colour, "leaves", porosity=0.7, grain=1.3),
        ]
    if selector < 0.6:
        colour = rng.choice(_WALL_COLOURS) * 0.8
        return [make_solid(centre, (length, 0.3, height), colour, "bricks", repeat=repeat, grain=0.5)]
    colour = rng.choice([*_ROOF_COLOURS, _STEEL_COLOUR, _WALL_COLOURS[0]])
    if selector < 0.8:
        return [make_solid(centre, (length, 0.08, height), colour, "slats", repeat=repeat, grain=0.5)]
    posts = [make_solid((x, 0, 0.55), (0.07, 0.07, 1.1), colour) for x in np.linspace(-0.5, 0.5, 6) * length]
    rails = [make_solid((0, 0, z), (length, 0.05, 0.07), colour) for z in (0.55, 1.05)]
    return posts + rails


def _make_street_furniture(rng: np.random.Generator) -> list[Solids]:
    """Return a street lamp, a sign, a bollard or a bin."""
    selector = rng.random()
    colour = np.multiply(_STEEL_COLOUR, rng.uniform(0.4, 1.4))
    if selector < 0.35:
        height = rng.uniform(5, 8)
        lamp_head = make_solid((0, 0, height), (0.25, 1.1, 0.14), colour, rounding=ROUNDED_BOX, is_lamp=True)
        return [make_rod((0, 0, 0), (0, 0, height), 0.15, colour), lamp_head]
    if selector < 0.7:
        rounding = (0, 1, 1) if selector < 0.55 else 0
        sign = make_solid(
            (0, 0, 2.6), (0.1, 0.65, 0.65), rng.choice(_SIGN_COLOURS), "sign", rounding=rounding, grain=0.1
        )
        return [make_rod((0, 0, 0), (0, 0, 2.6), 0.07, colour), sign]
    if selector < 0.88:
        white_band = make_rod((0, 0, 0.72), (0, 0, 0.88), 0.13, _WALL_COLOURS[0])
        return [make_rod((0, 0, 0), (0, 0, 1), 0.12, colour), white_band]
    rounding = CYLINDER_Z if selector < 0.94 else 0
    return [make_solid((0, 0, 0.5), (0.55, 0.55, 1), colour * rng.uniform(0.6, 1, 3), rounding=rounding)]


def _make_clutter(rng: np.random.Generator) -> list[Solids]:
    """Return an unlabelled object of about the size of a cone, a person or a car: a hard negative for a detector."""
    selector = rng.random()
    colour = np.full(3, rng.uniform(0.15, 0.9))
    if selector < 0.22:  # A post, half of the time with a reflector.
        height, width = rng.uniform((0.6, 0.08), (1.9, 0.22))
        parts = [make_rod((0, 0, 0), (0, 0, height), width, colour)]
        if rng.random() < 0.5:
            parts.append(make_solid((0, 0, height * 0.85), (width + 0.01, width * 0.6, 0.15), colour, "sign"))
        return parts
    if selector < 0.34:  # A low sign.
        height, sign_width, sign_height = rng.uniform((1.1, 0.3, 0.3), (2.1, 0.7, 0.8))
        sign = make_solid((0, 0, height - sign_height / 2), (0.08, sign_width, sign_height), colour, "sign")
        return [make_rod((0, 0, 0), (0, 0, height), 0.07, colour), sign]
    if selector < 0.46:  # A rock.
        size = rng.uniform((0.3, 0.3, 0.25), (0.9, 0.9, 1.3))
        return [make_solid(size * (0, 0, 0.5), size, colour * 0.7, rounding=ROUNDED_BOX)]
    if selector < 0.54:
        return _make_street_furniture(rng)
    if selector < 0.6:  # A hedge of the size of a car.
        size = rng.uniform((2.5, 1.3, 1.1), (5, 2.2, 2.2))
        colour = _sample_foliage_colour(rng)
        return [make_solid(size * (0, 0, 0.5), size, colour, "leaves", rounding=ROUNDED_BOX, porosity=0.3, grain=1.3)]
    if selector < 0.78:  # A tuft of grass.
        size = rng.uniform((0.3, 0.3, 0.3), (1, 1, 0.9))
    elif selector < 0.9:  # A shrub.
        size = rng.uniform((0.5, 0.5, 1.3), (1, 1, 2.3))
    else:  # A bush.
        size = rng.uniform((1, 1, 0.8), (3, 2.5, 2))
    return _make_foliage(rng, size * (0, 0, 0.4), size, 3)
