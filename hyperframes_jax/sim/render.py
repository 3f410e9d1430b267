"""Render a world's image, depth and instance mask for a camera, at any pose and time.

The ground is drawn from top-down textures of the roads, their markings, and the shadows of scenery and agents.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import cv2
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8

from hyperframes_jax.geometry.camera import Camera
from hyperframes_jax.geometry.poses import Pose
from hyperframes_jax.sim.atmosphere import (
    FloatImage,
    ShadedView,
    add_lens_drops,
    add_rain_streaks,
    apply_atmosphere,
    apply_wet_ground,
    list_active_lamps,
)
from hyperframes_jax.sim.ray_casting import GROUND, SKY, RayGrid, RayHits
from hyperframes_jax.sim.roads import Polyline, Road, Streets
from hyperframes_jax.sim.shading import (
    GROUND_SIZE,
    GROUND_TEXEL_M,
    MAX_BRIGHTNESS,
    SHADOW_SIZE,
    SHADOW_TEXEL_M,
    SceneTextures,
    ShadingUniforms,
    pack_mipmaps,
    shade_hits,
)
from hyperframes_jax.sim.solids import Solids, compute_solid_corners, concatenate_solids, paint_materials, paint_noise
from hyperframes_jax.sim.weather import Light, Weather
from hyperframes_jax.sim.world import World

MAX_SHADOW_LENGTH_M = 40
"""Scenery this far outside a window still casts shadows into it."""
FOLIAGE_SHADOW_STRENGTH = 150
"""Out of 255."""
LANE_LINE_WIDTH_M = 0.07
_SUBPIXEL_BITS = 4

type Marking = tuple[np.ndarray, np.ndarray]
"""A polygon on the ground, and its RGB colour."""


@dataclass(frozen=True)
class GroundWindow:
    """A square of ground that a texture covers. Textures are indexed `[y, x]`."""

    corner_m: tuple[float, float]
    texel_m: float
    size: int

    @classmethod
    def from_centre(cls, centre: np.ndarray, texel_m: float, size: int, snap_texels: int) -> "GroundWindow":
        """Return a window whose `centre` is rounded to `snap_texels`, so that its content does not shimmer."""
        x, y = (np.round(centre[:2] / texel_m / snap_texels) * snap_texels - size // 2) * texel_m
        return cls((x, y), texel_m, size)

    def to_texels(self, points: np.ndarray) -> np.ndarray:
        """Convert world `points` to OpenCV's fixed-point texel coordinates."""
        return np.round(((points[..., :2] - self.corner_m) / self.texel_m - 0.5) * 2**_SUBPIXEL_BITS).astype(np.int32)

    def select_solids(self, solids: Solids, margin_m: float) -> Solids:
        """Return the `solids` whose centres are in the window, or within `margin_m` of it."""
        half_size_m = self.size * self.texel_m / 2
        offsets_m = np.abs(solids["centre"][:, :2] - self.corner_m - half_size_m)
        return solids.compress((offsets_m < half_size_m + margin_m).all(1))

    def fill_polygon(self, texture: np.ndarray, polygon: np.ndarray, colour: np.ndarray) -> None:
        """Draw `polygon`, in world coordinates, on `texture`."""
        cv2.fillPoly(texture, [self.to_texels(polygon)], colour.tolist(), cv2.LINE_AA, _SUBPIXEL_BITS)

    def fill_convex_hulls(self, texture: np.ndarray, point_sets: np.ndarray, value: int) -> None:
        """Draw the convex hull of each of `point_sets`, in world coordinates, on a one-channel `texture`."""
        for points in self.to_texels(point_sets):
            cv2.fillConvexPoly(texture, cv2.convexHull(points), (value,), cv2.LINE_8, _SUBPIXEL_BITS)


def paint_ground(world: World, window: GroundWindow) -> UInt8[np.ndarray, "size size 4"]:
    """Return the ground's RGB colour and, in the fourth channel, the scenery's shadow."""
    rng = np.random.default_rng([world.texture_seed, 1])
    streets = world.streets
    grass_colour = rng.uniform((72, 95, 42), (115, 120, 66))
    asphalt_colour = rng.uniform(80, 140) * rng.uniform(0.98, 1.02, 3)
    paving_colour = rng.uniform(115, 165) * rng.uniform((1, 0.97, 0.9), (1.08, 1, 1))
    terrain_colour = paving_colour * 0.9 if streets is None or streets.layout == "town" else grass_colour
    texture = np.empty((window.size, window.size, 4), np.uint8)
    texture.view(np.uint32)[:] = np.r_[terrain_colour, 0].astype(np.uint8).view(np.uint32)

    if streets is not None:
        # Each band is drawn for all roads before the next narrower one, so that roads merge at junctions.
        bands = (
            (paving_colour, lambda road: road.border_m),  # The pavement.
            (terrain_colour, lambda road: road.kerb_m + road.verge_m),  # The verge.
            (paving_colour * 1.2, lambda road: road.kerb_m + 0.22),  # The kerb.
            (asphalt_colour * 0.55, lambda road: road.kerb_m + 0.04),  # The gutter.
            (asphalt_colour * rng.uniform(0.85, 1.1), lambda road: road.kerb_m - 0.1),  # The parking strip.
            (asphalt_colour, lambda road: road.lane_count * road.lane_width_m),  # The lanes.
        )
        for colour, get_half_width in bands:
            for road in streets.roads:
                left_edge = road.make_parallel(1, get_half_width(road))
                right_edge = road.make_parallel(-1, get_half_width(road))
                window.fill_polygon(texture, np.r_[left_edge.points, right_edge.points[::-1]], colour)
        for road in streets.roads:
            for polygon, colour in _make_road_markings(rng, streets, road, asphalt_colour):
                window.fill_polygon(texture, polygon, colour)
    texture[..., 3] = _paint_scenery_shadows(world, window)
    return texture


def _make_road_markings(
    rng: np.random.Generator, streets: Streets, road: Road, asphalt_colour: np.ndarray
) -> list[Marking]:
    """Return the repair patches, lane lines and zebra crossings of `road`."""
    paint_colour = np.full(3, rng.uniform(180, 235))
    length_m = road.centre.length_m
    markings = []
    for start_m in rng.uniform(0, length_m, int(length_m / 12)):
        patch = _make_strip(road.centre, start_m, rng.uniform(0.6, 7), rng.uniform(-2, 2), rng.uniform(0.4, 1.6))
        markings.append((patch, asphalt_colour * rng.uniform(0.8, 1.12)))

    dash_m = rng.uniform(1.5, 4)
    has_edge_lines = rng.random() < 0.5
    if rng.random() < 0.8:
        markings += [(dash, paint_colour) for dash in _make_lane_lines(streets, road, dash_m, has_edge_lines)]

    if road is streets.roads[0]:
        half_width_m = road.kerb_m.min() - 0.6
        for junction_m in streets.junctions_m:
            if rng.random() < 0.5:
                start_m = junction_m + rng.choice([-16, 12])
                for left_m in np.arange(-half_width_m, half_width_m, 1):
                    markings.append((_make_strip(road.centre, start_m, 3.5, left_m, 0.42), paint_colour))
    return markings


def _make_lane_lines(streets: Streets, road: Road, dash_m: float, has_edge_lines: bool) -> list[np.ndarray]:
    """Return the polygons of dashed lines between lanes, and of solid edge lines. They stop at junctions."""
    dashes = []
    for lane in range(-road.lane_count, road.lane_count + 1):
        is_edge = abs(lane) == road.lane_count
        if is_edge and not has_edge_lines:
            continue
        line = road.make_parallel(1, lane * road.lane_width_m)
        starts_m = np.arange(0, line.length_m, dash_m * (1 if is_edge else 2.5))
        starts_m = starts_m[streets.is_off_road(line.interpolate_pose(starts_m)[:, :2], "kerb", ignored_road=road)]
        dashes += [_make_strip(line, start_m, dash_m, 0, LANE_LINE_WIDTH_M) for start_m in starts_m]
    return dashes


def _make_strip(line: Polyline, start_m: float, length_m: float, left_m: float, width_m: float) -> np.ndarray:
    """Return the polygon of a strip that follows `line` from `start_m`, centred `left_m` beside it."""
    distances_m = np.linspace(start_m, start_m + length_m, 2 + int(length_m))
    right_edge = line.interpolate_pose(distances_m, left_m - width_m / 2)
    left_edge = line.interpolate_pose(distances_m[::-1], left_m + width_m / 2)
    return np.r_[right_edge, left_edge]


def _paint_scenery_shadows(world: World, window: GroundWindow) -> UInt8[np.ndarray, "size size"]:
    shadow = np.zeros((window.size, window.size), np.uint8)
    scenery = window.select_solids(world.scenery, MAX_SHADOW_LENGTH_M)
    is_porous = scenery["porosity"] > 0
    window.fill_convex_hulls(
        shadow, _project_shadows(scenery.compress(is_porous), world.light), FOLIAGE_SHADOW_STRENGTH
    )
    window.fill_convex_hulls(shadow, _project_shadows(scenery.compress(~is_porous), world.light), 255)
    return shadow


def paint_agent_shadows(world: World, solids: Solids, window: GroundWindow) -> UInt8[np.ndarray, "size size 4"]:
    """Return the sun shadow of the agents' `solids` and, in the second channel, their ambient occlusion."""
    solids = window.select_solids(solids, 0)
    short_m, middle_m, long_m = np.sort(np.linalg.norm(solids["axes"], axis=1), 1).T
    casts_shadow = (short_m > 0.055) & (long_m > 0.1) & ((solids["rounding"][:, 1] > 0) | (short_m > 0.4))
    sun_shadow, ambient_occlusion = np.zeros((2, window.size, window.size), np.uint8)
    window.fill_convex_hulls(sun_shadow, _project_shadows(solids.compress(casts_shadow), world.light), 255)

    base_corners = compute_solid_corners(solids)[:, :4]
    is_near_ground = base_corners[..., 2].min(1) < 0.5
    is_small = (middle_m <= 0.7) & (long_m < 0.36) & (short_m < 0.06)  # Shoes and bicycle wheels.
    window.fill_convex_hulls(ambient_occlusion, base_corners[is_near_ground & is_small], 130)
    window.fill_convex_hulls(ambient_occlusion, base_corners[is_near_ground & (middle_m > 0.7)], 255)
    sun_shadow = cv2.blur(sun_shadow, (2, 2))
    ambient_occlusion = cv2.blur(ambient_occlusion, (5, 5))
    return cv2.merge([sun_shadow, ambient_occlusion, sun_shadow, ambient_occlusion])


def _project_shadows(solids: Solids, light: Light) -> Float[np.ndarray, "solids 14 2"]:
    """Project each solid's rounded corners and face centres onto the ground along the sun's rays."""
    corner_scale = 1 / np.sqrt(np.maximum(solids["rounding"].sum(1), 1))[:, None, None]
    centres = solids["centre"][:, None]
    axes = solids["axes"].swapaxes(1, 2)
    face_offsets = np.concatenate([axes, -axes], 1) * np.where(solids["taper"].any(1), 0, 1)[:, None, None]
    points = centres + np.concatenate([(compute_solid_corners(solids) - centres) * corner_scale, face_offsets], 1)
    sun = light.sun_direction
    return points[..., :2] - np.maximum(points[..., 2:], 0) * sun[:2] / sun[2]


SUPERSAMPLING = 1.5
GROUND_SNAP_TEXELS = 1536
"""The ground texture is painted again only when the camera has moved by about this many texels."""
SHADOW_CENTRE_AHEAD_M = 32
"""The texture of the agents' shadows is centred this far ahead of the camera."""

_ShadedBytes = UInt8[np.ndarray, "height width 4"]


@dataclass(frozen=True, eq=False)
class RenderedImage:
    """The result of `Renderer.picture`."""

    brightness: Float[np.ndarray, "height width 3"]
    """RGB before the effects of the lens and sensor. 1 is white, and highlights exceed it."""
    visible_fraction: Float[np.ndarray, " agents"]
    """The unoccluded fraction of each agent's silhouette; NaN for agents outside the image."""


@dataclass(frozen=True, eq=False)
class PixelTruth:
    """The result of `Renderer.truth`, at the centre of each raw pixel."""

    depth_m: Float[np.ndarray, "height width"]
    """The depth along the optical axis; infinite for the sky."""
    instance: Int[np.ndarray, "height width"]
    """The agent's track, or -1."""


class Renderer:
    """Renders one `world` through one `camera`."""

    def __init__(self, world: World, camera: Camera) -> None:
        self.world = world
        self.camera = camera
        self._supersampled_camera = camera.resize(
            round(camera.width * SUPERSAMPLING), round(camera.height * SUPERSAMPLING)
        )
        self._supersampled_rays = _make_ray_grid(self._supersampled_camera)
        self._slopes = jnp.asarray(self._supersampled_rays.slopes)
        rng = np.random.default_rng([world.texture_seed, 2])
        self._material_texels = pack_mipmaps(paint_materials(rng))
        noise = paint_noise(rng)
        self._noise_texels = pack_mipmaps(noise)
        self._puddle_noise = noise[0, ..., 2] * np.float32(1 / 255)
        self._cached_ground: tuple[GroundWindow, Array] | None = None

    def picture(self, world_from_base: Pose, time_s: float) -> RenderedImage:
        """Render the anti-aliased image at `time_s`, with the robot at `world_from_base`."""
        world = self.world
        world_from_camera = world_from_base @ self.camera.base_from_camera
        position = world_from_camera[:3, 3]
        agent_solids = world.compute_agent_solids(time_s)
        ground_window = GroundWindow.from_centre(position, GROUND_TEXEL_M, GROUND_SIZE, GROUND_SNAP_TEXELS)
        shadow_centre = position + SHADOW_CENTRE_AHEAD_M * world_from_camera[:3, 2]
        shadow_window = GroundWindow.from_centre(shadow_centre, SHADOW_TEXEL_M, SHADOW_SIZE, snap_texels=1)
        textures = SceneTextures(
            materials=self._material_texels,
            noise=self._noise_texels,
            ground=self._get_ground_texels(ground_window),
            agent_shadows=jnp.asarray(paint_agent_shadows(world, agent_solids, shadow_window).view(np.uint32).ravel()),
        )
        solids = concatenate_solids([agent_solids, world.standing])
        render_view = partial(self._render_view, solids, textures, ground_window, shadow_window)

        hits, image = render_view(world_from_camera)
        if world.weather == Weather():
            brightness = _to_brightness(self._downsample_image(image))
        else:
            brightness = self._apply_weather(
                self._make_shaded_view(world_from_camera, hits, image), render_view, time_s
            )
        return RenderedImage(brightness, hits.compute_visible_fraction(len(world.agents)))

    def truth(self, world_from_base: Pose, time_s: float) -> PixelTruth:
        """Return the exact depth and instance of each pixel at `time_s`, with the robot at `world_from_base`."""
        rays = self._pixel_rays
        world_from_camera = world_from_base @ self.camera.base_from_camera
        hits = rays.cast(self.world.compute_all_solids(time_s), world_from_camera, self.world.holes)
        return PixelTruth(rays.to_image(np.where(hits.index == SKY, np.inf, hits.depth)), rays.to_image(hits.owner))

    @cached_property
    def _pixel_rays(self) -> RayGrid:
        return _make_ray_grid(self.camera)

    def _get_ground_texels(self, window: GroundWindow) -> Array:
        if self._cached_ground is None or self._cached_ground[0] != window:
            self._cached_ground = window, pack_mipmaps(paint_ground(self.world, window)[None])
        return self._cached_ground[1]

    def _render_view(
        self,
        solids: Solids,
        textures: SceneTextures,
        ground_window: GroundWindow,
        shadow_window: GroundWindow,
        world_from_camera: Pose,
    ) -> tuple[RayHits, _ShadedBytes]:
        """Cast and shade the supersampled rays, without weather."""
        hits = self._supersampled_rays.cast(solids, world_from_camera, self.world.holes)
        light = self.world.light
        uniforms = ShadingUniforms(
            rotation=world_from_camera[:3, :3],
            position=world_from_camera[:3, 3],
            ground_corner=np.array(ground_window.corner_m),
            shadow_corner=np.array(shadow_window.corner_m),
            pixel_angle=1 / float(self._supersampled_camera.intrinsics[0, 0]),
            sun_direction=light.sun_direction,
            sun=light.sun,
            ambient=light.ambient,
            cloud=light.cloud,
            visibility_m=light.visibility_m,
            sun_tint=light.sun_tint,
        )
        packed_image = self._supersampled_rays.to_image(shade_hits(self._slopes, hits, textures, uniforms))
        return hits, np.ascontiguousarray(packed_image)[..., None].view(np.uint8)

    def _downsample_image(self, image: np.ndarray) -> np.ndarray:
        return cv2.resize(image, (self.camera.width, self.camera.height), interpolation=cv2.INTER_AREA)

    def _make_shaded_view(self, world_from_camera: Pose, hits: RayHits, image: _ShadedBytes) -> ShadedView:
        rays = self._supersampled_rays
        slope_x, slope_y = map(rays.to_image, rays.slopes)
        index = rays.to_image(hits.index)
        rotation = world_from_camera[:3, :3].astype(np.float32)
        return ShadedView(
            camera=self._supersampled_camera,
            world_from_camera=world_from_camera,
            colour=_to_brightness(image),
            depth_m=rays.to_image(hits.depth),
            rays=np.tensordot(rotation, [slope_x, slope_y, np.ones_like(slope_x)], 1),
            is_ground=index == GROUND,
            is_sky=index == SKY,
        )

    def _apply_weather(
        self, view: ShadedView, render_view: Callable[[Pose], tuple[RayHits, _ShadedBytes]], time_s: float
    ) -> FloatImage:
        """Return the downsampled `view` in the world's weather. Rain renders a second, mirrored view."""
        world = self.world
        lamps = list_active_lamps(world, time_s)
        rain = world.weather.rain
        if not rain:
            return self._downsample_image(apply_atmosphere(view, view.colour, world, lamps))
        world_from_mirrored_camera = np.diag([1, 1, -1, 1]) @ view.world_from_camera
        mirrored_view = self._make_shaded_view(world_from_mirrored_camera, *render_view(world_from_mirrored_camera))
        reflection = apply_atmosphere(mirrored_view, mirrored_view.colour, world, lamps)
        image = apply_wet_ground(view, reflection, self._puddle_noise, rain)
        image = add_rain_streaks(apply_atmosphere(view, image, world, lamps), rain, world.texture_seed, time_s)
        return add_lens_drops(self._downsample_image(image), rain, world.texture_seed, time_s)


def _make_ray_grid(camera: Camera) -> RayGrid:
    """Return the rays through the centres of the raw, distorted pixels of `camera`."""
    pixels = np.stack(np.meshgrid(np.arange(camera.width), np.arange(camera.height)), -1).astype(float)
    slopes = cv2.undistortPoints(pixels.reshape(-1, 1, 2), camera.intrinsics, np.array(camera.distortion or (0.0,) * 4))
    return RayGrid(slopes.reshape(pixels.shape))


def _to_brightness(image: _ShadedBytes) -> FloatImage:
    return cv2.cvtColor(image, cv2.COLOR_RGBA2RGB) * np.float32(MAX_BRIGHTNESS / 255)
