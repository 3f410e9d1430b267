"""Compute the colour of each ray's hit, with mipmapped textures, shadows, reflections and haze.

A vector is a list of three arrays, which XLA vectorises well on a CPU. A texel is four bytes packed in one uint32, so
one gather fetches it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8, UInt32

from hyperframes_jax.sim.ray_casting import (
    GROUND,
    MAX_SOLID_COUNT,
    RAY_ORIGIN_COLUMN,
    ROUNDING_COLUMN,
    SKY,
    TAPER_COLUMN,
    RayHits,
    jit_kernel,
)
from hyperframes_jax.sim.solids import FACE_COUNT, MATERIALS, NOISE_SIZE, TEXTURE_SIZE

Vector = Sequence[Array]

GROUND_SIZE = 4096
GROUND_TEXEL_M = 0.08
SHADOW_SIZE = 1024
SHADOW_TEXEL_M = 0.08
MAX_BRIGHTNESS = 1.5
"""The brightness that a shaded byte of 255 encodes."""

# The first columns of the fields of the solid table, which begins with `RayHits.geometry`.
HALF_SIZE_COLUMN = 20
NOISE_OFFSET_COLUMN = 23
REPEAT_COLUMN = 24
MATERIAL_COLUMN = 27
COLOUR_COLUMN = 28
GLOSS_COLUMN = 31
GRAIN_COLUMN = 32
TABLE_COLUMN_COUNT = 33

_NOISE_PERIOD_M = 9.0
_RAY_CHUNK_SIZE = 32768
_MIPMAP_LEVEL_COUNT = 8
_EVEN_BYTES = np.uint32(0x00FF00FF)
_SUNLIGHT_RGB = (1.08, 1.0, 0.86)
_SKYLIGHT_RGB = (0.94, 1.0, 1.08)
_HORIZON_RGB = (0.86, 0.93, 1.02)
_ZENITH_RGB = (0.42, 0.62, 0.98)


class SceneTextures(NamedTuple):
    """The packed textures of one frame. All but `agent_shadows` are mipmapped."""

    materials: UInt32[Array, " texels"]
    noise: UInt32[Array, " texels"]
    ground: UInt32[Array, " texels"]
    agent_shadows: UInt32[Array, " texels"]


class ShadingUniforms(NamedTuple):
    """The camera, the origins of the ground textures and the fields of `Light`, in the world frame."""

    rotation: Float[np.ndarray, "3 3"]
    position: Float[np.ndarray, "3"]
    ground_corner: Float[np.ndarray, "2"]
    shadow_corner: Float[np.ndarray, "2"]
    pixel_angle: float
    sun_direction: Float[np.ndarray, "3"]
    sun: float
    ambient: float
    cloud: float
    visibility_m: float
    sun_tint: tuple[float, float, float] = (1.0, 1.0, 1.0)


class SurfacePoint(NamedTuple):
    """The normal and texture coordinates at the points where rays hit solids."""

    normal: Vector
    texture_index: Array
    uv: Vector
    """The coordinates in the material's texture."""
    uv_m: Vector
    """The coordinates in the noise texture, in metres."""
    texture_footprint: Array
    """The width of a pixel on the surface, as a fraction of the material's texture."""
    footprint_m: Array


class _TextureSamples(NamedTuple):
    noise: Vector
    """Grain, leaves, clouds and blotches, each from -0.5 to 0.5."""
    ground: Array
    agent_shadows: Array
    agent_shadow_weight: Array
    """1 on the ground, fading to 0 at the edge of the shadow texture."""
    material: Array


def shade_hits(
    slopes: Array, hits: RayHits, textures: SceneTextures, uniforms: ShadingUniforms
) -> UInt32[np.ndarray, "tiles rays"]:
    """Return the packed RGB colour of every ray."""
    return np.asarray(_shade_in_chunks(slopes, hits.depth, hits.index, make_solid_table(hits), textures, uniforms))


def make_solid_table(hits: RayHits) -> Float[np.ndarray, "33 solids"]:
    """Return the kernels' parameters for each solid in view, padded to a fixed shape to avoid recompilation."""
    solids = hits.solids
    half_size_m = np.linalg.norm(solids["axes"], axis=1)
    # A hash of the size and colour gives each solid its own, constant part of the noise texture.
    noise_offset_m = (half_size_m @ (917.0, 613.0, 431.0) + solids["colour"] @ (70, 50, 30)) % _NOISE_PERIOD_M
    appearance = [solids[name] for name in ("repeat", "material", "colour", "gloss", "grain")]
    table = np.zeros((TABLE_COLUMN_COUNT, MAX_SOLID_COUNT), np.float32)
    table[:, : len(solids)] = np.column_stack([hits.geometry, half_size_m, noise_offset_m, *appearance]).T
    return table


@jit_kernel
def _shade_in_chunks(
    slopes: Array, depth: Array, index: Array, table: Array, textures: SceneTextures, uniforms: ShadingUniforms
) -> Array:
    """Shade `_RAY_CHUNK_SIZE` rays at a time, so that the intermediate arrays stay in the processor's cache."""
    chunks = [
        jnp.pad(values.ravel(), (0, -values.size % _RAY_CHUNK_SIZE), "edge").reshape(-1, _RAY_CHUNK_SIZE)
        for values in (*slopes, depth, index)
    ]
    columns = list(table)
    colours = jax.lax.map(lambda chunk: _shade_rays(chunk[:2], chunk[2], chunk[3], columns, textures, uniforms), chunks)
    return colours.ravel()[: depth.size].reshape(depth.shape)


def _shade_rays(
    slopes: Vector,
    depth: Float[Array, " rays"],
    index: Int[Array, " rays"],
    table: Vector,
    textures: SceneTextures,
    uniforms: ShadingUniforms,
) -> UInt32[Array, " rays"]:
    is_ground = index == GROUND
    is_sky = index == SKY
    solid = materialise_arrays([gather_values(column, jnp.maximum(index, 0)) for column in table])
    ray = [slopes[0], slopes[1], jnp.ones_like(depth)]
    direction = [_compute_dot(uniforms.rotation[i], ray) for i in range(3)]
    point = [uniforms.position[i] + depth * direction[i] for i in range(3)]
    surface = compute_surface_points(ray, depth, solid, uniforms.rotation, uniforms.pixel_angle)
    normal = [jnp.where(index < 0, up, value) for up, value in zip((0.0, 0.0, 1.0), surface.normal, strict=True)]
    normal = materialise_arrays(normal)
    samples = _sample_textures(depth, index, direction, point, normal, surface, textures, uniforms)
    grain, leaves, clouds, blotches = samples.noise

    # Modulate the albedo with noise.
    is_foliage = solid[MATERIAL_COLUMN] == MATERIALS.index("leaves")
    grass = _compute_ramp(_unpack_channel(samples.ground, 1) - _unpack_channel(samples.ground, 2), 0.05, 0.15)
    solid_noise = jnp.where(is_foliage, 1.5 * leaves + 0.5 * grain, grain + 0.5 * blotches) * solid[GRAIN_COLUMN]
    ground_noise = (0.36 + 0.6 * grass) * grain + 0.14 * blotches + 0.1 * clouds
    detail = 1 + jnp.where(is_ground, ground_noise, solid_noise)

    # Diffuse light. The scenery's shadow fades out from 2 m to 5 m above the ground.
    shadow = _unpack_channel(samples.ground, 3) * (1 + jnp.where(is_ground, 1.3 * blotches, 0))
    shadow = _compute_ramp(shadow, 0.35, 0.62) * _compute_ramp(point[2], 5, 2)
    sun_visibility = (1 - shadow) * (1 - samples.agent_shadow_weight * _unpack_channel(samples.agent_shadows, 0))
    direct = sun_visibility * jnp.maximum(_compute_dot(normal, uniforms.sun_direction), 0)
    ground_sky_visibility = 1 - 0.8 * samples.agent_shadow_weight * _unpack_channel(samples.agent_shadows, 1)
    sky_visibility = jnp.where(is_ground, ground_sky_visibility, 0.7 + 0.3 * _compute_ramp(point[2], 0, 0.8))
    ambient = uniforms.ambient * (0.85 + 0.15 * normal[2])

    # Specular light: a Fresnel-weighted reflection of the sky, and a Phong highlight.
    view_direction = _normalise_vector(direction)
    cosine = _compute_dot(normal, view_direction)
    reflection = [v - 2 * cosine * n for v, n in zip(view_direction, normal, strict=True)]
    gloss = jnp.where(index < 0, 0, solid[GLOSS_COLUMN])
    fresnel = gloss * (0.07 + 0.45 * (1 - jnp.abs(cosine)) ** 3)
    environment = 0.2 + 0.8 * _compute_ramp(reflection[2] + 0.3 * blotches, 0.05, 0.3)
    highlight = (
        gloss * uniforms.sun * (1 - shadow) * jnp.maximum(_compute_dot(reflection, uniforms.sun_direction), 0) ** 32
    )
    haze = depth / (depth + uniforms.visibility_m)

    packed = jnp.zeros(depth.shape, jnp.int32)
    sky_colour = _compute_sky_colour(view_direction[2], clouds + 0.5, uniforms)
    for i, (sunlight, skylight) in enumerate(zip(_SUNLIGHT_RGB, _SKYLIGHT_RGB, strict=True)):
        ground_albedo = _unpack_channel(samples.ground, i)
        solid_albedo = (
            _unpack_channel(samples.material, i) + _unpack_channel(samples.material, 3) * solid[COLOUR_COLUMN + i]
        )
        albedo = jnp.where(is_ground, ground_albedo, solid_albedo)
        illumination = ambient * skylight + uniforms.sun * uniforms.sun_tint[i] * sunlight * direct
        diffuse = albedo * detail * sky_visibility * illumination
        colour = _mix_values(diffuse, environment * skylight, fresnel) + 0.6 * highlight
        colour = jnp.where(is_sky, sky_colour[i], _mix_values(colour, 0.85 * skylight, haze))
        packed |= (jnp.clip(colour / MAX_BRIGHTNESS, 0, 1) * 255 + 0.5).astype(jnp.int32) << 8 * i
    return packed.astype(jnp.uint32)


def _sample_textures(
    depth: Array,
    index: Array,
    direction: Vector,
    point: Vector,
    normal: Vector,
    surface: SurfacePoint,
    textures: SceneTextures,
    uniforms: ShadingUniforms,
) -> _TextureSamples:
    is_ground = index == GROUND
    is_sky = index == SKY

    def select_by_hit(ground_value: Array | float, sky_value: Array | float, solid_value: Array) -> Array:
        return jnp.where(is_ground, ground_value, jnp.where(is_sky, sky_value, solid_value))

    foreshortening = jax.lax.rsqrt(jnp.maximum(jnp.abs(direction[2]), 0.01))
    ground_footprint_m = depth * uniforms.pixel_angle * foreshortening
    cloud_scale = 1.2 / (jnp.abs(direction[2]) + 0.2)
    u, v = (select_by_hit(point[i], direction[i] * cloud_scale, surface.uv_m[i]) / _NOISE_PERIOD_M for i in range(2))
    footprint = select_by_hit(ground_footprint_m * jnp.sqrt(foreshortening), 0, surface.footprint_m) / _NOISE_PERIOD_M
    noise = _sample_trilinear(textures.noise, NOISE_SIZE, 0, u, v, footprint)
    noise_channels = [_unpack_channel(noise, i) - 0.5 for i in range(4)]

    # A solid takes the scenery's shadow from the ground 0.5 m in front of it.
    ground_size_m = GROUND_SIZE * GROUND_TEXEL_M
    u, v = ((point[i] + 0.5 * normal[i] - uniforms.ground_corner[i]) / ground_size_m for i in range(2))
    u, v = jnp.clip(u, 0.001, 0.999), jnp.clip(v, 0.001, 0.999)
    footprint = select_by_hit(ground_footprint_m * 0.7, 0, 0.5 + 0 * u) / ground_size_m
    ground = _sample_trilinear(textures.ground, GROUND_SIZE, 0, u, v, footprint)

    u, v = (jnp.clip((point[i] - uniforms.shadow_corner[i]) / (SHADOW_SIZE * SHADOW_TEXEL_M), 0, 1) for i in range(2))
    agent_shadows = _sample_bilinear(textures.agent_shadows, 0, SHADOW_SIZE, u, v)
    agent_shadow_weight = is_ground * _compute_ramp(jnp.maximum(jnp.abs(u - 0.5), jnp.abs(v - 0.5)), 0.49, 0.44)

    texture_index = jnp.where(index < 0, 0, surface.texture_index)
    u, v = surface.uv
    material = _sample_trilinear(textures.materials, TEXTURE_SIZE, texture_index, u, v, surface.texture_footprint)
    return _TextureSamples(noise_channels, ground, agent_shadows, agent_shadow_weight, material)


def compute_surface_points(
    ray: Vector, depth: Array, solid: Vector, rotation: np.ndarray, pixel_angle: float
) -> SurfacePoint:
    """Return the surface at `depth` along `ray`. `solid` holds the columns of the solid table for each ray.

    `rotation` maps the normals from the sensor's frame to the result's.
    """
    inverse_axes = [solid[3 * i : 3 * i + 3] for i in range(3)]
    rounding = solid[ROUNDING_COLUMN : ROUNDING_COLUMN + 3]
    half_size_m = solid[HALF_SIZE_COLUMN : HALF_SIZE_COLUMN + 3]
    repeat = solid[REPEAT_COLUMN : REPEAT_COLUMN + 3]
    point = [solid[RAY_ORIGIN_COLUMN + i] + depth * _compute_dot(inverse_axes[i], ray) for i in range(3)]
    point = materialise_arrays(point)

    # Find the nearest face of the tapered box.
    half_tapers = [solid[TAPER_COLUMN] / 2, solid[TAPER_COLUMN + 1] / 2]
    widths = [1 - taper * (point[2] + 1) for taper in half_tapers] + [1.0]
    face_distances_m = [(jnp.abs(p) - width) * size for p, width, size in zip(point, widths, half_size_m, strict=True)]
    is_x_face = (face_distances_m[0] > face_distances_m[1]) & (face_distances_m[0] > face_distances_m[2])
    is_y_face = ~is_x_face & (face_distances_m[1] > face_distances_m[2])
    is_z_face = ~is_x_face & ~is_y_face

    # Blend the face's normal with the quadric's.
    face_masks = (is_x_face, is_y_face, is_z_face)
    face_normal = [jnp.where(is_face, jnp.sign(p), 0) for is_face, p in zip(face_masks, point, strict=True)]
    face_normal[2] += jnp.where(is_x_face, half_tapers[0], 0) + jnp.where(is_y_face, half_tapers[1], 0)
    quadric_normal = [weight * p for weight, p in zip(rounding, point, strict=True)]
    roundness = _compute_ramp(_compute_dot(quadric_normal, point), 0.45, 1)
    local_normal = [
        _mix_values(f, q, 0.15 + 0.85 * roundness) for f, q in zip(face_normal, quadric_normal, strict=True)
    ]
    local_normal = materialise_arrays(local_normal)
    normal = _normalise_vector([_compute_dot([inverse_axes[i][j] for i in range(3)], local_normal) for j in range(3)])

    # An ellipsoid is textured as a cube map.
    is_ellipsoid = rounding[0] + rounding[1] + rounding[2] > 2.5
    x, y, z = (jnp.abs(p) for p in point)
    is_x_face = jnp.where(is_ellipsoid, (x > y) & (x > z), is_x_face)
    is_z_face = jnp.where(is_ellipsoid, (z >= x) & (z >= y), is_z_face)

    def select_face_axes(values: Vector) -> Vector:
        return [jnp.where(is_x_face, values[1], values[0]), jnp.where(is_z_face, values[1], values[2])]

    untapered_point = [p / jnp.maximum(width, 0.02) for p, width in zip(point, widths, strict=True)]
    incidence = jnp.abs(_compute_dot(normal, ray))
    footprint_m = depth * pixel_angle * jax.lax.rsqrt(jnp.maximum(incidence, 0.04))
    repeats_per_m = select_face_axes([count / (2 * size) for count, size in zip(repeat, half_size_m, strict=True)])
    face = jnp.where(is_x_face, jnp.where(point[0] > 0, 0, 1), jnp.where(is_z_face, 3, 2))  # Front, back, side, top.
    noise_offset_m = solid[NOISE_OFFSET_COLUMN]
    return SurfacePoint(
        normal=[_compute_dot(rotation[i], normal) for i in range(3)],
        texture_index=solid[MATERIAL_COLUMN].astype(jnp.int32) * FACE_COUNT + face,
        uv=select_face_axes([(p + 1) / 2 * count for p, count in zip(untapered_point, repeat, strict=True)]),
        uv_m=select_face_axes([p * size + noise_offset_m for p, size in zip(point, half_size_m, strict=True)]),
        texture_footprint=footprint_m * jnp.sqrt(repeats_per_m[0] * repeats_per_m[1]),
        footprint_m=footprint_m,
    )


def _compute_sky_colour(elevation_sine: Array, cloud_noise: Array, uniforms: ShadingUniforms) -> Vector:
    zenith_weight = _compute_ramp(elevation_sine, 0, 0.45)
    cloud_cover = _compute_ramp(cloud_noise + 0.55 * uniforms.cloud, 0.7, 0.95)
    cloud_brightness = 1.35 - 0.55 * cloud_noise
    return [
        _mix_values(_mix_values(horizon, zenith, zenith_weight), cloud_brightness, cloud_cover)
        for horizon, zenith in zip(_HORIZON_RGB, _ZENITH_RGB, strict=True)
    ]


def pack_mipmaps(textures: UInt8[np.ndarray, "textures size size 4"]) -> UInt32[Array, " texels"]:
    """Return `textures` followed by their halved levels. Their size must be a power of two, and at least 128."""
    levels = [textures.reshape(-1, textures.shape[2], 4)]
    for _ in range(_MIPMAP_LEVEL_COUNT - 1):
        levels.append(cv2.resize(levels[-1], None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA))
    return jnp.asarray(np.concatenate([level.view(np.uint32).ravel() for level in levels]))


def _sample_trilinear(
    texels: Array, size: int, texture_index: Array | int, u: Array, v: Array, footprint: Array
) -> Array:
    """Sample packed mipmaps at the level of `footprint`, a fraction of the texture's width."""
    texture_count = len(texels) // sum((size >> level) ** 2 for level in range(_MIPMAP_LEVEL_COUNT))
    # A float's exponent and mantissa approximate its logarithm: they are the level, and the weight of the next one.
    footprint_bits = jnp.clip(footprint * size, 1, 2 ** (_MIPMAP_LEVEL_COUNT - 1) - 0.01).view(jnp.int32)
    u, v, footprint_bits = materialise_arrays((u, v, footprint_bits))
    levels = (footprint_bits >> 23) - 127 + jnp.arange(2).reshape(2, *[1] * footprint_bits.ndim)
    level_size = size >> levels
    # The finer levels hold 4 level_size**2 + 16 level_size**2 + ... + size**2 texels per texture: every other bit.
    finer_texel_count = (4 * (size * size - level_size * level_size)) & 0x55555555
    start = texture_count * finer_texel_count + texture_index * level_size * level_size
    fine, coarse = _sample_bilinear(texels, start, level_size, u, v)
    return materialise_arrays(_blend_texels(fine, coarse, (footprint_bits & (2**23 - 1)) * 2.0**-23))


def _sample_bilinear(texels: Array, start: Array | int, size: Array | int, u: Array, v: Array) -> Array:
    """Sample the texture that begins at the index `start`. It spans 0 to 1 in `u` and `v`, and repeats."""
    x, y = u * size - 0.5, v * size - 0.5
    column, row = jnp.floor(x).astype(jnp.int32), jnp.floor(y).astype(jnp.int32)
    corner = jnp.arange(4).reshape(4, *[1] * x.ndim)
    index = start + ((row + (corner >> 1)) & (size - 1)) * size + ((column + (corner & 1)) & (size - 1))
    corners = gather_values(texels, materialise_arrays(index))
    x_fraction, y_fraction = x - jnp.floor(x), y - jnp.floor(y)
    lower = _blend_texels(corners[0], corners[1], x_fraction)
    upper = _blend_texels(corners[2], corners[3], x_fraction)
    return materialise_arrays(_blend_texels(lower, upper, y_fraction))


def _blend_texels(a: Array, b: Array, fraction: Array) -> Array:
    """Interpolate the four bytes of packed texels from `a` to `b`, two bytes at a time."""
    weight = (fraction * 256).astype(jnp.int32).astype(jnp.uint32)
    even, odd = (
        ((a >> shift) & _EVEN_BYTES) * (256 - weight) + ((b >> shift) & _EVEN_BYTES) * weight + 0x00800080
        for shift in (0, 8)
    )
    return ((even >> 8) & _EVEN_BYTES) | (odd & ~_EVEN_BYTES)


def _unpack_channel(texels: Array, channel: int) -> Array:
    """Return one byte of packed `texels`, from 0 to 1."""
    return ((texels >> 8 * channel) & 255).astype(jnp.int32).astype(jnp.float32) * (1 / 255)


def materialise_arrays(values: Any) -> Any:
    """Force XLA to compute `values` once, instead of fusing their arithmetic, unvectorised, into every later gather.

    A conditional ends fusion, which an optimisation barrier alone does not do on a CPU.
    """
    opaque_true = jax.lax.optimization_barrier(jnp.array(True))
    return jax.lax.cond(opaque_true, lambda: values, lambda: jax.tree.map(jnp.zeros_like, values))


def gather_values(table: Array, index: Array) -> Array:
    """Return `table[index]` without bounds checks."""
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _compute_dot(a: Vector | np.ndarray, b: Vector | np.ndarray) -> Array:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


def _normalise_vector(vector: Vector) -> Vector:
    scale = jax.lax.rsqrt(_compute_dot(vector, vector) + 1e-12)
    return [component * scale for component in vector]


def _mix_values(a: Array | float, b: Array | float, fraction: Array | float) -> Array:
    return jnp.asarray(a + (b - a) * fraction)


def _compute_ramp(x: Array, zero_at: float, one_at: float) -> Array:
    """Map `x` linearly from [`zero_at`, `one_at`] to [0, 1], and clip it."""
    return jnp.clip((x - zero_at) * (1 / (one_at - zero_at)), 0, 1)
