"""Weather as post-processing of a shaded image: dusk, lamps, fog, a wet road, rain streaks and drops on the lens."""

from dataclasses import dataclass

import cv2
import numpy as np
from jaxtyping import Bool, Float

from hyperframes_jax.geometry.camera import Camera
from hyperframes_jax.geometry.poses import Pose, invert_pose, make_planar_pose, transform_points
from hyperframes_jax.sim.solids import SIDES
from hyperframes_jax.sim.traffic import Agent
from hyperframes_jax.sim.weather import Light
from hyperframes_jax.sim.world import World

FloatImage = Float[np.ndarray, "height width 3"]

LAMP = np.dtype([("position", "f8", 3), ("direction", "f8", 3), ("colour", "f4", 3), ("intensity", "f4")])
"""`direction` is zero for a street lamp. `intensity` scales the light that a lamp casts on surfaces."""

_HEADLAMP_COLOUR = (3.0, 2.8, 2.3)
_TAIL_LAMP_COLOUR = (2.0, 0.12, 0.08)
_STREET_LAMP_COLOUR = (3.0, 2.1, 1.0)
_HEADLAMP_INTENSITY = 9
_BICYCLE_LAMP_INTENSITY = 1.5
_STREET_LAMP_INTENSITY = 35
_VEHICLE_LAMP_HEIGHT_M = 0.72
_PARKED_VEHICLES_PER_LIT = 6
_LAMP_RADIUS_M = 0.11
_MAX_GLOW_DEPTH_M = 90.0
_MAX_ILLUMINATING_LAMPS = 24

_TWILIGHT_TINT = np.array([1.0, 0.9, 0.95], np.float32)
_DUSK_ZENITH_TINT = np.array([0.3, 0.31, 0.42], np.float32)
_DUSK_HORIZON_TINT = np.array([0.72, 0.5, 0.42], np.float32)
_SUNSET_TINT = np.array([0.75, 0.32, 0.02], np.float32)
_FOG_TINT = np.array([0.97, 1.0, 1.03], np.float32)
_FOG_OPTICAL_DEPTH = 3
"""At `Weather.fog_m`, where exp(-3) leaves 5% of the contrast."""

_PUDDLE_PERIOD_M = 23.0
_MAX_STREAK_COUNT = 450
_MAX_DROP_COUNT = 16
_ROUGH_BLUR_RAD = (0.003, 0.014)
_PUDDLE_BLUR_RAD = (0.0015, 0.003)
"""The horizontal and vertical blur of reflections, on rough ground and in puddles."""
_SUBPIXEL_BITS = 4


@dataclass(frozen=True, eq=False)
class ShadedView:
    """A camera's image in clear air, with the geometry of each pixel."""

    camera: Camera
    world_from_camera: Pose
    colour: FloatImage
    depth_m: Float[np.ndarray, "height width"]
    rays: Float[np.ndarray, "3 height width"]
    """In the world's axes. A ray times its depth is its hit, relative to the camera."""
    is_ground: Bool[np.ndarray, "height width"]
    is_sky: Bool[np.ndarray, "height width"]


def apply_atmosphere(view: ShadedView, image: FloatImage, world: World, lamps: np.ndarray) -> FloatImage:
    """Apply dusk, fog and the glow of `lamps` to `image`, which has the geometry of `view`."""
    weather = world.weather
    ray_lengths = np.linalg.norm(view.rays, axis=0)
    if weather.daylight < 1:
        lamp_light = _compute_lamp_light(lamps, view.rays * view.depth_m, view.world_from_camera[:3, 3])
        illumination = _TWILIGHT_TINT * np.float32(weather.daylight) + lamp_light
        sky_directions = (view.rays[:, view.is_sky] / ray_lengths[view.is_sky]).T
        illumination[view.is_sky] = _compute_sunset_tint(sky_directions, world.light)
        image = image * illumination
    if np.isfinite(weather.fog_m):
        fog_colour = _FOG_TINT * np.float32(0.95 * world.light.ambient)
        transmittance = np.exp(np.float32(-_FOG_OPTICAL_DEPTH / weather.fog_m) * view.depth_m * ray_lengths)
        image = fog_colour + (image - fog_colour) * transmittance[..., None]
    return image + np.float32(weather.lamp_brightness) * _render_lamp_glow(lamps, view, weather.fog_m)


def _compute_sunset_tint(directions: Float[np.ndarray, "n 3"], light: Light) -> Float[np.ndarray, "n 3"]:
    """Return the factor on the daytime sky in unit `directions`: dark overhead, warm at the horizon and the sun."""
    horizon_weight = np.exp(-5 * np.abs(directions[:, 2:]))
    sun_distance = 1 - directions @ light.sun_direction[:, None].astype(np.float32)
    gradient = _DUSK_ZENITH_TINT + (_DUSK_HORIZON_TINT - _DUSK_ZENITH_TINT) * horizon_weight
    sunset_glow = _SUNSET_TINT * np.exp(-4 * sun_distance) * horizon_weight**0.5
    sun_disc = 2 * np.exp(-900 * sun_distance)
    return gradient + sunset_glow + sun_disc


def list_active_lamps(world: World, time_s: float) -> np.ndarray:
    """Return `LAMP` records. Waiting vehicles and some parked ones are lit too, so lamps do not identify movers."""
    lamps: list[tuple] = []
    for track, (agent, state) in enumerate(zip(world.agents, world.compute_agent_states(time_s), strict=True)):
        is_switched_off = agent.role == "parked" and track % _PARKED_VEHICLES_PER_LIT != 0
        if agent.body.class_name != "pedestrian" and not is_switched_off and not np.isnan(state[0]):
            lamps += _list_vehicle_lamps(agent, make_planar_pose(*state[:3]))
    if world.weather.daylight < 1:
        for head_centre in world.scenery["centre"][world.scenery["is_lamp"]]:
            lamps.append((head_centre - (0, 0, 0.15), (0, 0, 0), _STREET_LAMP_COLOUR, _STREET_LAMP_INTENSITY))
    return np.array(lamps, LAMP)


def _list_vehicle_lamps(agent: Agent, world_from_agent: Pose) -> list[tuple]:
    """Return a headlamp and a tail lamp on each side, or one dimmer pair for a cyclist."""
    length, width, _ = agent.body.size_m
    is_cyclist = agent.body.class_name == "cyclist"
    headlamp_intensity = _BICYCLE_LAMP_INTENSITY if is_cyclist else _HEADLAMP_INTENSITY
    brightness = 0.4 if is_cyclist else 1
    lamps = []
    for side in (0,) if is_cyclist else SIDES:
        for end, colour, intensity in ((1, _HEADLAMP_COLOUR, headlamp_intensity), (-1, _TAIL_LAMP_COLOUR, 0)):
            offset = np.array([end * length / 2, side * (width / 2 - 0.3), _VEHICLE_LAMP_HEIGHT_M])
            position = transform_points(world_from_agent, offset)
            lamps.append((position, end * world_from_agent[:3, 0], np.multiply(colour, brightness), intensity))
    return lamps


def _compute_lamp_light(
    lamps: np.ndarray, points: Float[np.ndarray, "3 height width"], camera_position: Float[np.ndarray, "3"]
) -> FloatImage:
    """Return the light of the nearest `lamps` on `points`, which are relative to `camera_position`.

    It is computed at half resolution, without shadows.
    """
    lamps = lamps[lamps["intensity"] > 0]
    lamps = lamps[np.argsort(np.linalg.norm(lamps["position"] - camera_position, axis=1))[:_MAX_ILLUMINATING_LAMPS]]
    coarse_points = np.ascontiguousarray(points[:, ::2, ::2])
    strengths = np.zeros((len(lamps), *coarse_points.shape[1:]), np.float32)
    for index, lamp in enumerate(lamps):
        x, y, z = coarse_points - (lamp["position"] - camera_position).astype(np.float32)[:, None, None]
        squared_distance = x * x + y * y + z * z + 1
        if lamp["direction"].any():
            direction_x, direction_y, _ = lamp["direction"].tolist()
            squared_axial_distance = np.maximum(x * direction_x + y * direction_y, 0) ** 2
        else:  # A street lamp points down.
            squared_axial_distance = np.minimum(z, 0) ** 2
        beam_profile = (squared_axial_distance / squared_distance) ** 2
        strengths[index] = lamp["intensity"] * beam_profile / (squared_distance + 16)
    light = np.tensordot(strengths, lamps["colour"] / lamps["colour"].max(1, keepdims=True), (0, 0))
    return cv2.resize(light, points.shape[:0:-1])


def _render_lamp_glow(lamps: np.ndarray, view: ShadedView, fog_m: float) -> FloatImage:
    """Return an image of the unoccluded `lamps` that face the camera, with their halos."""
    camera = view.camera
    image = np.zeros((*view.depth_m.shape, 3), np.float32)
    points = transform_points(invert_pose(view.world_from_camera), lamps["position"])
    max_slopes = 1.2 * np.array([camera.width, camera.height]) / 2 / np.diag(camera.intrinsics)[:2]
    is_in_range = (points[:, 2] > 0.5) & (points[:, 2] < _MAX_GLOW_DEPTH_M)
    is_in_view = is_in_range & (np.abs(points[:, :2]) < max_slopes * points[:, 2:]).all(1)
    if not is_in_view.any():
        return image
    distortion = np.array(camera.distortion or (0.0,) * 4)
    pixels = cv2.projectPoints(points[is_in_view], np.zeros(3), np.zeros(3), camera.intrinsics, distortion)[0][:, 0]
    for lamp, point, pixel in zip(lamps[is_in_view], points[is_in_view], pixels, strict=True):
        range_m = np.linalg.norm(point)
        to_camera = view.world_from_camera[:3, 3] - lamp["position"]
        cosine = lamp["direction"] @ to_camera / range_m if lamp["direction"].any() else 1
        radius_px = _LAMP_RADIUS_M * camera.intrinsics[0, 0] / point[2]
        bounds = [pixel - 8 * radius_px - 2, pixel + 8 * radius_px + 3]
        (left, top), (right, bottom) = np.clip(bounds, 0, view.depth_m.shape[::-1]).astype(int)
        window = np.s_[top:bottom, left:right]
        rows, columns = np.ogrid[window]
        squared_radius = radius_px**2 + 0.5
        squared_distance = ((columns - pixel[0]) ** 2 + (rows - pixel[1]) ** 2) / squared_radius
        core = np.exp(-squared_distance)
        if cosine > 0 and core.sum() > 0:
            visible_core = core * (view.depth_m[window] > point[2] - 0.5)
            # The halo falls to 0 before the window's edge, and scales with the visible fraction of the core.
            halo_profile = 0.2 * np.maximum(1 / (1 + squared_distance / 3) - 1 / 22, 0)
            halo = halo_profile * visible_core.sum() / (np.pi * squared_radius)
            image[window] += (visible_core + halo)[..., None] * lamp["colour"] * cosine * np.exp(-1.5 * range_m / fog_m)
    return image


def apply_wet_ground(
    view: ShadedView, reflection: FloatImage, puddle_noise: Float[np.ndarray, "size size"], rain: float
) -> FloatImage:
    """Darken the ground, and blend `reflection` into its paved parts: sharp in puddles, and blurred elsewhere."""
    origin_m = (view.world_from_camera[:2, 3] % _PUDDLE_PERIOD_M).astype(np.float32)[:, None, None]
    texels_per_m = np.float32(len(puddle_noise) / _PUDDLE_PERIOD_M)
    u, v = (view.rays[:2] * np.minimum(view.depth_m, 200) + origin_m) * texels_per_m
    noise = cv2.remap(puddle_noise, u, v, cv2.INTER_LINEAR, borderMode=cv2.BORDER_WRAP)
    puddle = np.clip((noise - 0.68 + 0.12 * rain) * 14, 0, 1) * np.clip(2 - view.depth_m / 25, 0, 1)
    # Paving is grey, and grass has less blue than green.
    paving = view.is_ground * np.clip(8 * view.colour[..., 2] / (view.colour[..., 1] + 1e-3) - 5.6, 0, 1)
    grazing = 1 - np.abs(view.rays[2]) / np.linalg.norm(view.rays, axis=0)
    fresnel = 0.04 + 0.96 * grazing**5  # Schlick's approximation.
    reflectance = (paving * fresnel * (0.55 * rain + 0.35 * puddle))[..., None]

    focal_px = view.camera.intrinsics[0, 0]
    rough_reflection, puddle_reflection = (
        cv2.GaussianBlur(reflection, (0, 0), focal_px * blur_x, sigmaY=focal_px * blur_y)
        for blur_x, blur_y in (_ROUGH_BLUR_RAD, _PUDDLE_BLUR_RAD)
    )
    blurred_reflection = rough_reflection + (puddle_reflection - rough_reflection) * puddle[..., None]
    darkened = view.colour * (1 - np.float32(0.4 * rain) * view.is_ground[..., None])
    return darkened + reflectance * (blurred_reflection - darkened)


def add_rain_streaks(image: FloatImage, rain: float, seed: int, time_s: float) -> FloatImage:
    """Draw falling rain. The streaks differ for each `time_s`, and their slant depends on `seed`."""
    size = np.array(image.shape[1::-1])
    rng = np.random.default_rng([seed, 6, round(abs(time_s) * 1e6)])
    wind_slope = np.random.default_rng([seed, 7]).uniform(-0.3, 0.3)
    alpha = np.zeros(image.shape[:2], np.uint8)
    for x, y, proximity, slope_noise in rng.random((round(_MAX_STREAK_COUNT * rain), 4)):
        streak = np.array([wind_slope + 0.1 * (slope_noise - 0.5), 1]) * size.max() * (0.008 + 0.035 * proximity**2)
        centre = (x, y) * size
        start = (2**_SUBPIXEL_BITS * (centre - streak / 2)).astype(int).tolist()
        end = (2**_SUBPIXEL_BITS * (centre + streak / 2)).astype(int).tolist()
        cv2.line(alpha, start, end, (25 + 65 * proximity,), 1, cv2.LINE_AA, _SUBPIXEL_BITS)
    return image + (0.8 - image) * (alpha * np.float32(1 / 255))[..., None]


def add_lens_drops(image: FloatImage, rain: float, seed: int, time_s: float) -> FloatImage:
    """Draw drops that appear, slide down and fade. Each shows a blurred, minified and inverted part of `image`."""
    size = np.array(image.shape[1::-1])
    result = image.copy()
    blurred = cv2.GaussianBlur(image, (0, 0), size.max() / 200)
    lifetimes_and_phases = np.random.default_rng([seed, 8]).uniform((1.5, 0), (5, 1), (_MAX_DROP_COUNT, 2))
    for drop_index, (lifetime_s, phase) in enumerate(lifetimes_and_phases.tolist()):
        generation, age_fraction = divmod(abs(time_s) / lifetime_s + phase, 1)
        x, y, relative_size, min_rain = np.random.default_rng([seed, 9, drop_index, int(generation)]).random(4)
        centre = np.array([x, y + 0.08 * relative_size * age_fraction]) * size
        radius_px = size.max() * (0.008 + 0.02 * relative_size**2)
        bounds = [centre - 1.3 * radius_px, centre + 1.3 * radius_px + 1]
        (left, top), (right, bottom) = np.clip(bounds, 0, size).astype(int)
        if min_rain > rain or right <= left or bottom <= top:
            continue
        window = np.s_[top:bottom, left:right]
        dy, dx = np.mgrid[window] - centre[::-1, None, None]
        u, v = (centre[0] - 2.5 * dx).astype(np.float32), (centre[1] - 2.5 * dy).astype(np.float32)
        refracted = cv2.remap(blurred, u, v, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)
        alpha = np.clip(3 * (1 - np.hypot(dx, dy / 1.25) / radius_px), 0, 1) * min(4 * (1 - age_fraction), 0.9)
        result[window] += alpha[..., None] * (refracted + 0.05 - result[window])
    return result
