"""Random vehicles, cyclists, pedestrians and cones, built from solids at the origin and facing along x.

Lengths are in metres, and colours are RGB from 0 to 1.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from jaxtyping import Float

from hyperframes_jax.sim.solids import (
    CYLINDER_Y,
    CYLINDER_Z,
    ELLIPSOID,
    ROUNDED_BOX,
    SIDES,
    Solids,
    compute_solid_corners,
    concatenate_solids,
    make_rod,
    make_solid,
)

# The minimum and maximum length, width and height.
_CAR_SIZE_RANGE_M = ((3.6, 1.62, 1.38), (4.8, 1.86, 1.55))
_VAN_SIZE_RANGE_M = ((4.4, 1.8, 1.85), (5.8, 2.05, 2.55))
_TRUCK_SIZE_RANGE_M = ((6, 2.2, 2.9), (9, 2.5, 3.7))

_BUS_LENGTH_RANGE_M = (10, 12.5)
_TRAM_LENGTH_RANGE_M = (14, 17)
_PEDESTRIAN_HEIGHT_RANGE_M = (1.55, 1.92)
_CONE_HEIGHT_RANGE_M = (0.5, 1.0)
_STRIDES_M = {"cyclist": 4.5, "pedestrian": 1.45}

_DARK_COLOUR = (0.05, 0.05, 0.055)
_GREY_LEVELS = [0.09, 0.14, 0.25, 0.45, 0.62, 0.75, 0.92]
_HUE_PROBABILITIES = {
    (0.7, 0.1, 0.1): 0.25,
    (0.12, 0.2, 0.5): 0.3,
    (0.2, 0.38, 0.68): 0.15,
    (0.15, 0.3, 0.22): 0.1,
    (0.7, 0.62, 0.48): 0.14,
    (0.85, 0.7, 0.2): 0.06,
}


@dataclass(frozen=True, eq=False)
class Body:
    """The shape and class of an agent, in its own frame."""

    class_name: str
    solids: Solids
    stride_m: float = 1.0
    """The distance covered in one cycle of the limbs."""

    @cached_property
    def size_m(self) -> Float[np.ndarray, "3"]:
        """The length, width and height of the bounding box at rest, whose base is centred on the origin."""
        return np.abs(compute_solid_corners(self.solids)).max((0, 1)) * (2, 2, 1)


def make_body(class_name: str, rng: np.random.Generator) -> Body:
    """Return a random body of `class_name`: car, van, truck, bus, tram, cyclist, pedestrian or cone."""
    return Body(class_name, concatenate_solids(_BUILDERS[class_name](rng)), _STRIDES_M.get(class_name, 1.0))


def _sample_colour(rng: np.random.Generator, grey_probability: float) -> np.ndarray:
    if rng.random() < grey_probability:
        return rng.choice(_GREY_LEVELS) * rng.uniform((0.96, 0.98, 1), (1, 1, 1.08))
    hue = rng.choice(list(_HUE_PROBABILITIES), p=list(_HUE_PROBABILITIES.values()))
    return hue * rng.uniform(0.6, 1.15) + rng.uniform(0, 0.07, 3)


def _make_chassis(rng: np.random.Generator, length: float, width: float, wheel_radius: float) -> list[Solids]:
    """Return the underbody, two wheel arches and four wheels."""
    hub_colour = np.full(3, rng.uniform(0.35, 0.85))
    parts = [make_solid((0, 0, wheel_radius * 0.8), (length * 0.86, width * 0.85, wheel_radius * 0.7), _DARK_COLOUR)]
    arch_size = (wheel_radius * 2.35, width + 0.01, wheel_radius * 1.9)
    wheel_size = (2 * wheel_radius, 0.24, 2 * wheel_radius)
    for axle_x in (-0.3 * length, 0.31 * length):
        parts.append(make_solid((axle_x, 0, wheel_radius * 1.3), arch_size, _DARK_COLOUR, rounding=CYLINDER_Y))
        for side in SIDES:
            centre = (axle_x, side * (width / 2 - 0.1), wheel_radius)
            parts.append(make_solid(centre, wheel_size, hub_colour, "wheel", rounding=CYLINDER_Y, grain=0.1))
    return parts


def _make_shell(
    colour: np.ndarray,
    material: str,
    bottom_x: tuple[float, float],
    top_x: tuple[float, float],
    heights: tuple[float, float],
    widths: tuple[float, float],
) -> Solids:
    """Return a glossy, tapered part of a vehicle's bodywork.

    `bottom_x` and `top_x` are the rear and front of its lower and upper face. `heights` and `widths` are those of the
    lower and upper face.
    """
    length = bottom_x[1] - bottom_x[0]
    height = heights[1] - heights[0]
    shear = (sum(top_x) - sum(bottom_x)) / 2
    return make_solid(
        (sum(top_x + bottom_x) / 4, 0, sum(heights) / 2),
        (1, 1, 1),
        colour,
        material,
        axes=np.array([[length, 0, shear], [0, widths[0], 0], [0, 0, height]]) / 2,
        taper=(1 - (top_x[1] - top_x[0]) / length, 1 - widths[1] / widths[0]),
        rounding=(0.62, 0.36, 0.26) if material in ("car", "van") else (0.3, 0.3, 0.45),
        gloss=1,
        grain=0.16,
    )


def _make_wing_mirrors(x: float, width: float, z: float, colour: np.ndarray) -> list[Solids]:
    return [
        make_solid((x, side * (width / 2 - 0.03), z), (0.1, 0.2, 0.12), colour * 0.6, rounding=ROUNDED_BOX)
        for side in SIDES
    ]


def _make_car(rng: np.random.Generator) -> list[Solids]:
    length, width, height = rng.uniform(*_CAR_SIZE_RANGE_M)
    if rng.random() < 0.2:  # An SUV.
        height += 0.22
    colour = _sample_colour(rng, 0.68)
    front = length / 2
    beltline = height * rng.uniform(0.6, 0.65)
    is_saloon = rng.random() < 0.35
    boot_length = 0.55 if is_saloon else 0.12
    rear_window_length = 0.65 if is_saloon else rng.uniform(0.25, 0.55)
    cabin_rear = boot_length - front
    cabin_front = front * rng.uniform(0.48, 0.6)
    roof_x = (cabin_rear + rear_window_length, cabin_front - 0.8)
    cabin_widths = (width * 0.93, width * 0.72)
    return [
        _make_shell(
            colour, "car", (-front, front), (0.06 - front, front - 0.14), (0.2, beltline), (width, width * 0.97)
        ),
        _make_shell(colour, "cabin", (cabin_rear, cabin_front), roof_x, (beltline - 0.04, height), cabin_widths),
        *_make_wing_mirrors(cabin_front - 0.4, width, beltline + 0.06, colour),
        *_make_chassis(rng, length, width, rng.uniform(0.29, 0.34)),
    ]


def _make_van(rng: np.random.Generator) -> list[Solids]:
    length, width, height = rng.uniform(*_VAN_SIZE_RANGE_M)
    colour = np.full(3, 0.92) if rng.random() < 0.4 else _sample_colour(rng, 0.6)
    top_material = rng.choice(["van_top", "cabin"], p=[0.7, 0.3])
    front = length / 2
    top_widths = (width * 0.97, width * 0.84)
    roof_x = (0.16 - front, front - 1.4)
    return [
        _make_shell(colour, "van", (-front, front), (-front, front - 0.15), (0.25, 1.15), (width, width)),
        _make_shell(colour, top_material, (0.04 - front, front - 0.65), roof_x, (1.03, height), top_widths),
        *_make_wing_mirrors(front - 1.1, width + 0.1, 1.3, colour * 0.2),
        *_make_chassis(rng, length, width, 0.35),
    ]


def _make_truck(rng: np.random.Generator) -> list[Solids]:
    length, width, height = rng.uniform(*_TRUCK_SIZE_RANGE_M)
    cab_colour = _sample_colour(rng, 0.5)
    cargo_colour = _sample_colour(rng, 0.6) * 0.5 + 0.45
    front = length / 2
    cab_rear = front - 1.8
    return [
        _make_shell(cab_colour, "bus", (cab_rear, front), (cab_rear, front - 0.25), (0.45, 2.6), (width, width * 0.92)),
        make_solid((-0.95, 0, height / 2 + 0.4), (length - 1.9, width, height - 0.8), cargo_colour, "cargo", grain=0.2),
        *_make_chassis(rng, length, width, 0.45),
    ]


def _make_coach(rng: np.random.Generator, length_range_m: tuple[float, float]) -> list[Solids]:
    """Return a bus or a tram, with a side window every 1.6 m."""
    length = rng.uniform(*length_range_m)
    colour = _sample_colour(rng, 0.25) * 0.8 + 0.18
    height = rng.uniform(2.9, 3.4)
    front = length / 2
    shell = _make_shell(colour, "bus", (-front, front), (0.1 - front, front - 0.2), (0.3, height), (2.5, 2.35))
    shell["repeat"] = (round(length / 1.6), 1, 1)
    return [shell, *_make_chassis(rng, length, 2.5, 0.47)]


def _make_person(rng: np.random.Generator, hip: np.ndarray, neck: np.ndarray, is_cycling: bool) -> list[Solids]:
    """Return a person whose torso runs from `hip` to `neck`."""
    skin_colour = np.array([0.85, 0.65, 0.54]) * rng.uniform(0.45, 1.05)
    shirt_colour = _sample_colour(rng, 0.5)
    trouser_colour = _sample_colour(rng, 0.6) * rng.uniform(0.35, 0.8)
    girth = rng.uniform(0.9, 1.2)
    forearm_colour = skin_colour if rng.random() < 0.35 else shirt_colour
    shin_colour = skin_colour if rng.random() < 0.15 else trouser_colour

    torso = make_rod(hip - (0, 0, 0.08), neck, 0.25 * girth, shirt_colour, material="torso", rounding=(0.85, 0.8, 0.45))
    torso["axes"][0, 1, 1] = 0.2 * girth
    head = np.add(neck, (0.03, 0, 0.13))
    parts = [
        torso,
        make_solid(head, (0.21, 0.17, 0.25), skin_colour, "head", rounding=ELLIPSOID, grain=0.1),
        make_rod(neck - (0, 0, 0.05), head, 0.1, skin_colour),
    ]
    if rng.random() < 0.3:
        backpack_centre = (hip + 2 * neck) / 3 - (0.17, 0, 0.03)
        parts.append(make_solid(backpack_centre, (0.2, 0.3, 0.42), _sample_colour(rng, 0.6), rounding=ROUNDED_BOX))
    if is_cycling and rng.random() < 0.5:
        helmet_centre = np.add(head, (0, 0, 0.08))
        parts.append(
            make_solid(helmet_centre, (0.27, 0.21, 0.15), _sample_colour(rng, 0.6), rounding=ELLIPSOID, gloss=1)
        )
    for side in SIDES:
        parts += _make_leg(hip, side, girth, (trouser_colour, shin_colour), is_cycling)
        parts += _make_arm(neck, side, girth, (shirt_colour, forearm_colour, skin_colour), is_cycling)
    return parts


def _make_leg(
    hip: np.ndarray, side: int, girth: float, colours: tuple[np.ndarray, np.ndarray], is_cycling: bool
) -> list[Solids]:
    """Return a thigh, a shin and a shoe. `colours` are those of the first two."""
    thigh_colour, shin_colour = colours
    hip_joint = np.add(hip, (0, side * 0.1, 0))
    if is_cycling:
        knee = np.add(hip_joint, (0.28, side * 0.05, -0.3))
        ankle = np.add(knee, (-0.08, 0, -0.4))
    else:
        knee = np.add(hip_joint, (0.01, 0, -hip[2] / 2))
        ankle = hip_joint * (1, 1, 0.06)
    swing = 0.35 if is_cycling else 0.42
    joints: dict[str, Any] = {"hip": hip_joint, "knee": knee, "swing": swing, "phase": side * np.pi / 2}
    shoe_centre = np.add(ankle, (0.05, 0, -0.01))
    return [
        make_rod(
            np.add(hip_joint, (0, 0, 0.05)), knee - (0, 0, 0.03), 0.185 * girth, thigh_colour, taper=0.25, **joints
        ),
        make_rod(knee, ankle, 0.125 * girth, shin_colour, bend=0.6, **joints),
        make_solid(shoe_centre, (0.26, 0.1, 0.09), _DARK_COLOUR, rounding=ROUNDED_BOX, bend=0.6, **joints),
    ]


def _make_arm(
    neck: np.ndarray, side: int, girth: float, colours: tuple[np.ndarray, np.ndarray, np.ndarray], is_cycling: bool
) -> list[Solids]:
    """Return an upper arm, a forearm and a hand, in `colours`. A cyclist's hand is on the handlebar."""
    upper_arm_colour, forearm_colour, hand_colour = colours
    shoulder = np.add(neck, (0, side * 0.195 * girth, -0.08))
    hand = np.array([0.42, side * 0.26, 1.02]) if is_cycling else np.add(shoulder, (0.08, side * 0.03, -0.58))
    elbow = (shoulder + hand) / 2 + (-0.04, side * 0.03, 0)
    joints: dict[str, Any] = {"hip": shoulder, "swing": 0 if is_cycling else -0.4, "phase": side * np.pi / 2}
    return [
        make_rod(shoulder, elbow, 0.11 * girth, upper_arm_colour, **joints),
        make_rod(elbow, hand, 0.085, forearm_colour, **joints),
        make_solid(hand, (0.09, 0.07, 0.12), hand_colour, rounding=ELLIPSOID, **joints),
    ]


def _make_pedestrian(rng: np.random.Generator) -> list[Solids]:
    height = rng.uniform(*_PEDESTRIAN_HEIGHT_RANGE_M)
    hip = np.array([0, 0, height * 0.52])
    neck = np.array([0.02, 0, height - 0.255])
    return _make_person(rng, hip, neck, is_cycling=False)


def _make_cyclist(rng: np.random.Generator) -> list[Solids]:
    frame_colour = _sample_colour(rng, 0.6)
    forward_lean = rng.uniform(0.1, 0.4)
    rear_hub = (-0.54, 0, 0.34)
    front_hub = (0.54, 0, 0.34)
    crank = (-0.08, 0, 0.3)
    saddle = (-0.24, 0, 0.9)
    stem = (0.38, 0, 0.9)
    fork = (front_hub, (0.36, 0, 1.02))
    tubes = [(rear_hub, crank), (rear_hub, saddle), (crank, saddle), (crank, stem), (saddle, stem), fork]
    parts = [
        make_solid(hub, (0.68, 0.055, 0.68), _DARK_COLOUR, rounding=CYLINDER_Y, hole_radius=0.84)
        for hub in (rear_hub, front_hub)
    ]
    parts += [make_rod(start, end, 0.045, frame_colour, gloss=1) for start, end in tubes]
    parts.append(make_solid((0.4, 0, 1.02), (0.035, 0.58, 0.035), _DARK_COLOUR))  # The handlebar.
    if rng.random() < 0.4:  # Luggage.
        parts.append(make_solid((-0.6, 0, 0.72), (0.36, 0.34, 0.24), _sample_colour(rng, 0.7), rounding=ROUNDED_BOX))
    hip = np.array([-0.24, 0, 0.98])
    neck = np.array([forward_lean - 0.24, 0, 1.58 - forward_lean * 0.3])
    return parts + _make_person(rng, hip, neck, is_cycling=True)


def _make_cone(rng: np.random.Generator) -> list[Solids]:
    """Return a traffic cone: a base, the cone and a white band."""
    height = rng.uniform(*_CONE_HEIGHT_RANGE_M)
    colour = np.array([0.95, 0.35, 0.08]) * rng.uniform(0.6, 1)
    width = 0.15 + 0.25 * height
    return [
        make_solid((0, 0, 0.02), (width * 1.25, width * 1.25, 0.04), _DARK_COLOUR),
        make_solid((0, 0, height / 2), (width, width, height), colour, taper=0.85, rounding=CYLINDER_Z),
        make_solid((0, 0, height * 0.6), (width * 0.6, width * 0.6, height * 0.2), (0.9, 0.9, 0.9), taper=0.28),
    ]


_BUILDERS: dict[str, Callable[[np.random.Generator], list[Solids]]] = {
    "car": _make_car,
    "van": _make_van,
    "truck": _make_truck,
    "bus": partial(_make_coach, length_range_m=_BUS_LENGTH_RANGE_M),
    "tram": partial(_make_coach, length_range_m=_TRAM_LENGTH_RANGE_M),
    "cyclist": _make_cyclist,
    "pedestrian": _make_pedestrian,
    "cone": _make_cone,
}
