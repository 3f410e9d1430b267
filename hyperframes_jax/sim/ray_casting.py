"""The tile-based ray caster that the camera and the LiDAR share.

NumPy lists the solids that may intersect each tile of rays. One JAX kernel, whose shape depends on neither the world
nor the sensor, then intersects batches of tiles with a few solids each.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array, Float, Int

from hyperframes_jax.geometry.boxes import compute_footprint_distance
from hyperframes_jax.geometry.poses import Pose
from hyperframes_jax.sim.solids import ReliefPatch, Solids

TILE_SIZE = 16
MAX_SOLID_COUNT = 8192
"""If more solids are in view, those with the smallest angular size are dropped."""
GROUND, SKY = -1, -2
"""The values of `RayHits.index` where a ray hits no solid."""
NEAR_M = 0.05
FAR_M = 5000.0

# The first columns of the fields in `RayHits.geometry`. The first two map the sensor's frame to the solid's own.
INVERSE_AXES_COLUMN = 0
RAY_ORIGIN_COLUMN = 9
CENTRE_DEPTH_COLUMN = 12
TAPER_COLUMN = 13
ROUNDING_COLUMN = 15
GEOMETRY_COLUMN_COUNT = 20

_JOBS_PER_BATCH = 256
_SOLIDS_PER_JOB = 4
# A hit is encoded as one int32 key: the bits of its float32 depth, with the lowest replaced by the solid's slot in the
# tile's candidate list. Positive floats are ordered like their bits, so one minimum finds the depth and the solid.
_SLOT_COUNT = 1024
_MISS_KEY = np.float32(FAR_M).view(np.int32) & -_SLOT_COUNT

jit_kernel = partial(jax.jit, compiler_options={"xla_cpu_prefer_vector_width": 512})


@dataclass(frozen=True, eq=False)
class RayHits:
    """The nearest hit of each ray of a `RayGrid`, by tile."""

    depth: Float[np.ndarray, "tiles rays"]
    """The depth along the sensor's z axis, to one part in 16,000. `FAR_M` for the sky."""
    index: Int[np.ndarray, "tiles rays"]
    """An index into `solids`, or `GROUND` or `SKY`."""
    solids: Solids
    """The solids in view."""
    geometry: Float[np.ndarray, "solids 20"]
    silhouette_counts: Float[np.ndarray, " owners"]
    """The number of rays that would hit each agent if nothing occluded it."""

    @property
    def owner(self) -> Int[np.ndarray, "tiles rays"]:
        """The index of the agent that each ray hit, or -1."""
        return np.r_[self.solids["owner"], -1, -1].astype(np.int32)[self.index]

    def compute_visible_fraction(self, agent_count: int) -> Float[np.ndarray, " owners"]:
        """Return the unoccluded fraction of each agent's silhouette, or NaN if it has none."""
        visible_counts, silhouette_counts = self.count_owner_rays(agent_count)
        return visible_counts / np.where(silhouette_counts > 0, silhouette_counts, np.nan)

    def count_owner_rays(self, agent_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the number of rays that hit each agent, and the number that would without occlusion."""
        visible_counts = np.bincount(self.owner.ravel() + 1, minlength=agent_count + 1)[1:]
        return visible_counts, np.pad(self.silhouette_counts, (0, agent_count - len(self.silhouette_counts)))


class RayGrid:
    """A sensor's rays, as slopes x/z and y/z in optical axes, in rows and columns that are roughly straight."""

    def __init__(self, slopes: Float[np.ndarray, "height width 2"], min_angle_rad: float = 0.002) -> None:
        """Solids whose radius subtends less than `min_angle_rad` are dropped."""
        self._min_angle_rad = min_angle_rad
        self.height, self.width, _ = slopes.shape
        slopes = np.pad(slopes, ((0, -self.height % TILE_SIZE), (0, -self.width % TILE_SIZE), (0, 0)), "edge")
        tiles = rearrange(slopes.astype(np.float32), "(r h) (c w) xy -> xy r c (h w)", h=TILE_SIZE, w=TILE_SIZE)
        self._tile_row_count = tiles.shape[1]
        self.slopes = np.ascontiguousarray(tiles.reshape(2, -1, TILE_SIZE * TILE_SIZE))
        # The minimum and maximum x slope of each column of tiles, and y slope of each row.
        self._slope_bounds = [(values.min((axis, 2)), values.max((axis, 2))) for axis, values in enumerate(tiles)]

    def to_image(self, values: np.ndarray) -> np.ndarray:
        """Rearrange `values` from `[tile, ray]` to `[row, column]`."""
        image = rearrange(values, "(r c) (h w) -> (r h) (c w)", r=self._tile_row_count, h=TILE_SIZE)
        return image[: self.height, : self.width]

    def cast(self, solids: Solids, world_from_sensor: Pose, holes: Sequence[ReliefPatch] = ()) -> RayHits:
        """Intersect every ray with `solids` and the ground. In `holes`, rays pass through the ground."""
        rotation = world_from_sensor[:3, :3]
        position = world_from_sensor[:3, 3]
        solids = self._cull_solids(solids, rotation, position)
        centres = (solids["centre"] - position) @ rotation
        axes = rotation.T @ solids["axes"]
        geometry = _pack_geometry(solids, centres, axes)
        depth = self._intersect_ground(rotation, position, holes)
        index = np.where(depth < FAR_M, np.int32(GROUND), np.int32(SKY))
        pair_tiles, pair_solids = self._find_candidate_pairs(centres, axes)
        if not len(pair_tiles):
            return RayHits(depth, index, solids, geometry, np.zeros(0))

        # Reduce first over each run of pairs with one tile and one owner, which gives the silhouettes.
        tile_starts = np.flatnonzero(np.diff(pair_tiles, prepend=-1))
        pair_slots = np.minimum(_compute_run_offsets(tile_starts, len(pair_tiles)), _SLOT_COUNT - 1)
        pair_owners = solids["owner"][pair_solids]
        run_starts = np.flatnonzero(np.diff(pair_tiles, prepend=-1) | np.diff(pair_owners, prepend=-2))
        run_keys = _intersect_runs(self.slopes, geometry, pair_tiles, pair_solids, pair_slots, run_starts)
        is_agent = pair_owners[run_starts] >= 0
        silhouette_counts = np.bincount(pair_owners[run_starts][is_agent], (run_keys[is_agent] < _MISS_KEY).sum(1))

        keys = _reduce_minimum(run_keys, np.searchsorted(run_starts, tile_starts))
        tiles = pair_tiles[tile_starts]
        solid_depth = ((keys & -_SLOT_COUNT) | _SLOT_COUNT // 2).view(np.float32)
        solid_index = pair_solids.take(tile_starts[:, None] + (keys & (_SLOT_COUNT - 1)), mode="clip")
        is_hit = (keys < _MISS_KEY) & (solid_depth < depth[tiles])
        depth[tiles] = np.where(is_hit, solid_depth, depth[tiles])
        index[tiles] = np.where(is_hit, solid_index, index[tiles])
        return RayHits(depth, index, solids, geometry, silhouette_counts)

    def _intersect_ground(
        self, rotation: np.ndarray, position: np.ndarray, holes: Sequence[ReliefPatch]
    ) -> Float[np.ndarray, "tiles rays"]:
        """Return the depth of the plane z = 0, or `FAR_M` where a ray misses it or enters one of `holes`."""
        up = rotation[2].astype(np.float32)
        descent = -(up[0] * self.slopes[0] + up[1] * self.slopes[1] + up[2])
        height_m = position[2] if position[2] >= 0 else np.inf  # A mirrored camera below the ground ignores it.
        depth = np.minimum(np.float32(height_m) / np.maximum(descent, 1e-9), np.float32(FAR_M))
        for hole in holes:
            directions = [np.tensordot(rotation[axis, :2], self.slopes, 1) + rotation[axis, 2] for axis in (0, 1)]
            points = np.stack([position[axis] + depth * directions[axis] for axis in (0, 1)], -1)
            depth[compute_footprint_distance(points, hole.xy_yaw, hole.size_m) == 0] = FAR_M
        return depth

    def _cull_solids(self, solids: Solids, rotation: np.ndarray, position: np.ndarray) -> Solids:
        """Return the solids whose bounding spheres are in view and large enough, grouped by owner, scenery last."""
        x, _, z = ((solids["centre"] - position) @ rotation).T
        radius_m = np.sqrt(np.einsum("nij,nij->n", solids["axes"], solids["axes"]))
        max_slope = np.abs(self._slope_bounds[0]).max()
        angle_rad = radius_m / (np.hypot(x, z) + 1e-6)
        is_in_view = np.abs(x) - max_slope * z < radius_m * 1.5 * np.hypot(1, max_slope)
        indices = np.flatnonzero(is_in_view & (angle_rad > self._min_angle_rad))
        indices = indices[np.argsort(-angle_rad[indices])[:MAX_SOLID_COUNT]]
        return solids.take(indices[np.argsort(-solids["owner"][indices], kind="stable")])

    def _find_candidate_pairs(self, centres: np.ndarray, axes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the tile and solid indices, sorted by tile, of the pairs whose frustum and bounding box overlap."""
        overlaps = []
        for axis, (min_slopes, max_slopes) in enumerate(self._slope_bounds):
            is_inside = True
            for sign, slope in ((1, min_slopes[:, None]), (-1, max_slopes[:, None])):
                extent = sum(np.abs(axes[:, axis, k] - slope * axes[:, 2, k]) for k in range(3))
                is_inside = is_inside & (sign * (centres[:, axis] - slope * centres[:, 2]) + extent >= 0)
            overlaps.append(is_inside)
        overlaps_column, overlaps_row = overlaps
        tiles, solids = np.divmod(np.flatnonzero(overlaps_row[:, None] & overlaps_column), max(len(centres), 1))
        return tiles, solids.astype(np.int32)


def _pack_geometry(solids: Solids, centres: np.ndarray, axes: np.ndarray) -> Float[np.ndarray, "solids 20"]:
    """Return `RayHits.geometry`, given the `centres` and `axes` of `solids` in the sensor's frame."""
    inverse_axes = np.linalg.inv(axes)
    ray_origins = -(inverse_axes @ centres[..., None])[..., 0]
    shape = [solids[name] for name in ("taper", "rounding", "hole_radius", "porosity")]
    return np.column_stack([inverse_axes.reshape(-1, 9), ray_origins, centres[:, 2], *shape]).astype(np.float32)


def _compute_run_offsets(run_starts: np.ndarray, count: int) -> np.ndarray:
    """Return the offset of each of `count` items from the start of its run."""
    return np.arange(count) - np.repeat(run_starts, np.diff(run_starts, append=count))


def _reduce_minimum(rows: np.ndarray, run_starts: np.ndarray) -> np.ndarray:
    """Return `np.minimum.reduceat(rows, run_starts)`, several times faster for short runs of long rows."""
    run_lengths = np.diff(run_starts, append=len(rows))
    result = rows[run_starts]
    for offset in range(1, run_lengths.max()):
        runs = np.flatnonzero(run_lengths > offset)
        result[runs] = np.minimum(result[runs], rows[run_starts[runs] + offset])
    return result


def _intersect_runs(
    slopes: np.ndarray,
    geometry: np.ndarray,
    pair_tiles: np.ndarray,
    pair_solids: np.ndarray,
    pair_slots: np.ndarray,
    run_starts: np.ndarray,
) -> Int[np.ndarray, "runs rays"]:
    """Return the key of each ray's nearest hit within each run of pairs.

    Runs are split into jobs of `_SOLIDS_PER_JOB` pairs. A shorter job repeats its last pair.
    """
    job_starts = np.flatnonzero(_compute_run_offsets(run_starts, len(pair_tiles)) % _SOLIDS_PER_JOB == 0)
    job_ends = np.r_[job_starts[1:], len(pair_tiles)]
    job_pairs = np.minimum(job_starts[:, None] + np.arange(_SOLIDS_PER_JOB), job_ends[:, None] - 1)
    job_pairs = np.pad(job_pairs, ((0, -len(job_starts) % _JOBS_PER_BATCH), (0, 0)))
    keys = [
        _intersect_jobs(
            slopes.take(pair_tiles[pairs[:, 0]], 1), geometry[pair_solids[pairs]], pair_slots[pairs].astype(np.int32)
        )
        for pairs in job_pairs.reshape(-1, _JOBS_PER_BATCH, _SOLIDS_PER_JOB)
    ]
    return _reduce_minimum(np.concatenate(keys)[: len(job_starts)], np.searchsorted(job_starts, run_starts))


@jit_kernel
def _intersect_jobs(
    slopes: Float[Array, "2 jobs rays"], geometry: Float[Array, "jobs solids 20"], slots: Int[Array, "jobs solids"]
) -> Int[Array, "jobs rays"]:
    """Return the key of each ray's nearest hit among its job's solids."""
    keys = jnp.full(slopes.shape[1:], _MISS_KEY)
    for solid in range(_SOLIDS_PER_JOB):
        depth = _intersect_solid(
            slopes[0], slopes[1], [geometry[:, solid, column, None] for column in range(GEOMETRY_COLUMN_COUNT)]
        )
        keys = jnp.minimum(keys, (depth.view(jnp.int32) & -_SLOT_COUNT) | slots[:, solid, None])
    return keys


def _intersect_solid(slope_x: Array, slope_y: Array, geometry: list[Array]) -> Array:
    """Return the depth at which rays enter a solid, or `FAR_M` where they miss it."""
    centre_depth, taper_x, taper_y, *rounding, hole_radius, porosity = geometry[CENTRE_DEPTH_COLUMN:]
    direction = [geometry[3 * i] * slope_x + geometry[3 * i + 1] * slope_y + geometry[3 * i + 2] for i in range(3)]
    # Rays start at the depth of the solid's centre: from the sensor, float32 would miss thin, distant solids.
    origin = [geometry[RAY_ORIGIN_COLUMN + i] + centre_depth * direction[i] for i in range(3)]

    def evaluate_quadric(first: list[Array], second: list[Array]) -> Array:
        return jnp.asarray(sum(weight * p * q for weight, p, q in zip(rounding, first, second, strict=True)))

    a = evaluate_quadric(direction, direction)
    b = evaluate_quadric(direction, origin)
    c = evaluate_quadric(origin, origin)
    # A convex solid is entered at the last of the surfaces that face the ray, if that point is inside all of them.
    entry = (-b - jnp.sqrt(jnp.maximum(b * b - a * (c - 1), 0)) - 1e-12) / (a + 1e-20)
    half_tapers = (taper_x / 2, taper_y / 2, 0.0)
    for axis, taper in enumerate(half_tapers):
        for sign in (1, -1) if axis < 2 else (-jnp.sign(direction[2]),):
            normal_rate = sign * direction[axis] + taper * direction[2]
            plane_entry = (1 - taper - sign * origin[axis] - taper * origin[2]) / normal_rate
            entry = jnp.maximum(entry, jnp.where(normal_rate < 0, plane_entry, -FAR_M))

    point = [origin[i] + entry * direction[i] for i in range(3)]
    x, y, z = point
    is_inside = rounding[0] * x * x + rounding[1] * y * y + rounding[2] * z * z < 1.004
    for coordinate, taper in zip(point, half_tapers, strict=True):
        is_inside &= jnp.abs(coordinate) + taper * (z + 1) < 1.001
    opacity = _compute_opacity_pattern(x, y, z)
    is_opaque = (x * x + z * z >= hole_radius * hole_radius) & (opacity >= porosity)
    is_hit = is_inside & (entry + centre_depth > NEAR_M) & is_opaque
    return jnp.where(is_hit, jnp.minimum(entry + centre_depth, FAR_M), FAR_M)


def _compute_opacity_pattern(x: Array, y: Array, z: Array) -> Array:
    """Return an irregular pattern from 0 to 1. A surface is transparent where this is below its porosity."""
    first_wave = _evaluate_triangle_wave(2.3 * x + 1.1 * z + _evaluate_triangle_wave(3.7 * y))
    second_wave = _evaluate_triangle_wave(2.9 * y - 1.3 * x + _evaluate_triangle_wave(4.3 * z))
    return first_wave + second_wave


def _evaluate_triangle_wave(x: Array) -> Array:
    return jnp.abs(x - jnp.floor(x) - 0.5)
