"""The frustum network's training data: on-disk caches of labelled frustum grids and image features, and their batches.

A grid is cached for a wider 2D box than the network takes, so that a perturbed box can be binned again from its cells.
Samples come from clips, or directly from the simulator, which unlike a clip needs no image for every scan.
"""

import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Int8

from hyperframes_jax.core.serialization import read_dataclass, write_dataclass
from hyperframes_jax.core.storage import stage_new_directory
from hyperframes_jax.geometry.boxes import Box, compute_footprint_distance, to_box_array
from hyperframes_jax.geometry.poses import make_planar_pose, make_pose, transform_points
from hyperframes_jax.lidar.frustum_grids import MOMENT_COUNT, build_frustum_grids, compute_projection
from hyperframes_jax.models.encoder import Encoder
from hyperframes_jax.models.frustums.config import FrustumConfig, ObjectClass
from hyperframes_jax.runtime.lifter import FrustumSample, encode_image, project_visible_boxes
from hyperframes_jax.sim.lidars import LIDARS, LidarModel, RealisticLidar
from hyperframes_jax.sim.platforms import PLATFORMS
from hyperframes_jax.sim.render import Renderer
from hyperframes_jax.sim.sensors import Imager
from hyperframes_jax.sim.world import add_stationary_groups, make_world
from hyperframes_jax.training.lidar_config import FrustumTraining

FORMAT_VERSION = 1
CACHE_ENLARGEMENT = 0.3
"""The enlargement of the 2D boxes for which grids are cached."""
RETURN_TOLERANCE_M = 0.1
"""A cell counts as a return on an object within this distance of its footprint, and from this height above its base."""
OBJECT_DTYPE: Any = np.dtype(
    [
        ("box", "<f4", 7),  # Relative to the camera's position.
        ("corners", "<f4", 4),
        ("projection", "<f4", (3, 3)),
        ("image_size", "<f4", 2),
        ("kind", "<i4"),  # The class id.
        ("picture", "<i4"),  # The image index, or -1 without an image.
        ("start", "<i8"),  # The index of the first cell in `cells.bin`.
        ("cells", "<i4"),  # The cell count, which is 0 if no return lies on the object.
    ]
)
"""A row of `objects.npy`."""
IMAGE_DTYPE = np.dtype([("start", "<i8"), ("shape", "<i4", 3)])
"""A row of `pictures.npy`, which locates an image's features in `features.bin`."""

MAX_BOXES_PER_IMAGE = 48
CLASS_BALANCE_EXPONENT = 0.3
"""An object's sampling weight is its class's size to the power of minus this."""


@dataclass(frozen=True)
class FrustumCacheManifest:
    """The contents of `grids.json`. The field names are its keys."""

    names: tuple[str, ...]
    """The class names, in lower case."""
    empty_share: float
    """The fraction of all the grids' cells that are empty."""


class FrustumCache:
    """A directory that `cache_grids` wrote. Cells and features are memory-mapped."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = read_dataclass(path / "grids.json", FrustumCacheManifest, FORMAT_VERSION)
        self.objects = np.load(path / "objects.npy")
        self.images = np.load(path / "pictures.npy")

    def read_cells(self, start: int, count: int) -> Float[np.ndarray, "cells 7"]:
        """Read `count` cells from cell index `start`."""
        values = _map_file(self.path / "cells.bin", "<f4")
        return values[start * MOMENT_COUNT : (start + count) * MOMENT_COUNT].reshape(-1, MOMENT_COUNT)

    def read_features(self, image_index: int) -> Int8[np.ndarray, "rows columns features"]:
        """Read the encoder's features of one image."""
        start, shape = self.images[image_index]
        return _map_file(self.path / "features.bin", "i1")[start : start + shape.prod()].reshape(shape)


def _map_file(path: Path, dtype: str) -> np.ndarray:
    return _map_file_version(path, dtype, path.stat().st_mtime_ns)


@lru_cache(256)
def _map_file_version(path: Path, dtype: str, _modified_ns: int) -> np.ndarray:
    """The modification time is part of the cache key, so that a rewritten file is mapped again."""
    return np.asarray(np.memmap(path, dtype, "r"))


def get_cached_cell_count(model: FrustumConfig) -> int:
    """Return the cells to cache per grid, so that about `model.cells` remain inside the network's narrower box."""
    return model.cells * 3 // 2


def cache_grids(
    path: Path, samples: Iterable[FrustumSample], max_cells: int, encoder: Encoder | None = None
) -> FrustumCache:
    """Write the cache `path` unless it exists, with `max_cells` per grid. Without an `encoder`, images are omitted."""
    if path.exists():
        return FrustumCache(path)
    class_ids: dict[str, int] = {}
    all_objects = [np.zeros(0, OBJECT_DTYPE)]
    images = []
    all_empty_fractions = []
    with (
        stage_new_directory(path) as staging,
        (staging / "cells.bin").open("wb") as cells_file,
        (staging / "features.bin").open("wb") as features_file,
    ):
        for sample in samples:
            objects, empty_fractions = _write_sample_grids(sample, max_cells, class_ids, cells_file)
            objects["picture"] = -1
            if encoder and sample.image is not None:
                objects["picture"] = len(images)
                features = encode_image(sample.image, sample.camera, encoder)
                images.append((features_file.tell(), features.shape))
                features_file.write(features.tobytes())
            all_objects.append(objects)
            all_empty_fractions += empty_fractions
        np.save(staging / "objects.npy", np.concatenate(all_objects))
        np.save(staging / "pictures.npy", np.array(images, IMAGE_DTYPE))
        manifest = FrustumCacheManifest(tuple(class_ids), float(np.mean(all_empty_fractions or 1)))
        write_dataclass(staging / "grids.json", manifest, FORMAT_VERSION)
    return FrustumCache(path)


def _write_sample_grids(
    sample: FrustumSample, max_cells: int, class_ids: dict[str, int], cells_file: BinaryIO
) -> tuple[np.ndarray, list[float]]:
    """Write the grid of each object that has returns, and add new class names to `class_ids`.

    Returns the objects that the LiDAR or the camera observes, and the empty fractions of the written grids.
    """
    camera = sample.camera
    projected = project_visible_boxes(sample.boxes, camera)
    objects: np.ndarray = np.zeros(len(projected), OBJECT_DTYPE)
    objects["box"] = to_box_array(box for box, _ in projected) - np.r_[camera.base_from_camera[:3, 3], 0, 0, 0, 0]
    objects["corners"] = np.reshape([box_2d.corners for _, box_2d in projected], (-1, 4))
    objects["projection"] = compute_projection(camera)
    objects["image_size"] = (camera.width, camera.height)
    grids = build_frustum_grids(sample.scan, camera, objects["corners"], CACHE_ENLARGEMENT)

    is_observed = np.zeros(len(projected), bool)
    for index, (padded_cells, box) in enumerate(zip(grids.subsample_cells(max_cells)[0], objects["box"], strict=True)):
        cells = padded_cells[padded_cells[:, 0] > 0, :MOMENT_COUNT]
        if _has_return_on_box(cells, box):
            objects["start"][index] = cells_file.tell() // (4 * MOMENT_COUNT)
            objects["cells"][index] = len(cells)
            cells_file.write(cells.astype("<f4").tobytes())
        label, _ = projected[index]
        if objects["cells"][index] or label.occlusion in (0, 1):
            objects["kind"][index] = class_ids.setdefault(label.class_name.casefold(), len(class_ids))
            is_observed[index] = True
    return objects[is_observed], grids.empty_fractions[objects["cells"] > 0].tolist()


def _has_return_on_box(cells: Float[np.ndarray, "cells 7"], box: Float[np.ndarray, "7"]) -> bool:
    in_footprint = compute_footprint_distance(cells[:, 1:3], box[[0, 1, 6]], box[3:5]) < RETURN_TOLERANCE_M
    in_height_range = np.abs(cells[:, 3] - box[2] - RETURN_TOLERANCE_M) < box[5] / 2
    return bool((in_footprint & in_height_range).any())


class LabelledFrustums(NamedTuple):
    """Cached objects, with their cells padded to a fixed count."""

    cells: Float[Any, "*objects cells 7"]
    box: Float[Any, "*objects 7"]
    corners: Float[Any, "*objects 4"]
    projection: Float[Any, "*objects 3 3"]
    image_size: Float[Any, "*objects 2"]
    class_id: Int[Any, "*objects"]


class FrustumBatch(NamedTuple):
    """Each example is one image for the 2D head, and several objects for the 3D network."""

    objects: LabelledFrustums
    """The leading axes are `[examples, frustums]`."""
    uses_head_box: Bool[Any, "examples frustums"]
    """Which objects are in the example's image, and take their 2D box from the 2D head."""
    features: Int8[Any, "examples rows columns features"]
    image_boxes: Float[Any, "examples boxes 4"]
    """The corners of all the objects in the image, normalised to [0, 1] and padded with zeros."""


class FrustumDataset:
    """The objects of several caches. Its classes are `known_classes`, followed by new ones sorted by name."""

    def __init__(self, caches: Sequence[FrustumCache], known_classes: Sequence[ObjectClass] = ()) -> None:
        self.caches = caches
        self.objects = np.concatenate([np.zeros(0, OBJECT_DTYPE), *(cache.objects for cache in caches)])
        self.cache_indices = np.repeat(np.arange(len(caches)), [len(cache.objects) for cache in caches])
        self.usable_objects = np.flatnonzero(self.objects["cells"])
        self.images = [(index, image) for index, cache in enumerate(caches) for image in range(len(cache.images))]
        """The cache index and the image index of every image."""

        names = [object_class.name for object_class in known_classes]
        names += sorted({name for cache in caches for name in cache.manifest.names} - set(names))
        self.objects["kind"] = [
            names.index(cache.manifest.names[class_id]) for cache in caches for class_id in cache.objects["kind"]
        ]
        new_class_ids = range(len(known_classes), len(names))
        new_classes = [ObjectClass(names[class_id], self._compute_mean_size(class_id)) for class_id in new_class_ids]
        self.classes = (*known_classes, *new_classes)

    def _compute_mean_size(self, class_id: int) -> tuple[float, float, float]:
        sizes_m = self.objects["box"][self.objects["kind"] == class_id, 3:6]
        return tuple(sizes_m.mean(0, float).round(2).tolist())

    def generate_batches(self, config: FrustumTraining, start_step: int) -> Generator[FrustumBatch]:
        """Yield batches from `start_step` on. Each has one image shape, and depends only on `config` and its step."""
        class_ids = self.objects["kind"][self.usable_objects]
        cumulative_weights = np.cumsum(np.bincount(class_ids)[class_ids] ** -CLASS_BALANCE_EXPONENT)
        feature_shapes = [self.caches[cache].images["shape"][image] for cache, image in self.images]
        shape_ids = np.unique(feature_shapes, axis=0, return_inverse=True)[1].ravel()
        objects_by_image = self._group_objects_by_image()
        batch_shape = (config.batch_size, config.frustums)
        for step in itertools.count(start_step):
            rng = np.random.default_rng([config.seed, step])
            thresholds = rng.random(batch_shape) * cumulative_weights[-1]
            selected = self.usable_objects[cumulative_weights.searchsorted(thresholds)]
            same_shape_images = np.flatnonzero(shape_ids == rng.choice(shape_ids))
            images = [self.images[index] for index in rng.choice(same_shape_images, config.batch_size)]

            max_head_boxes = config.frustums // 4 if step >= config.head_steps else 0
            uses_head_box = np.zeros(batch_shape, bool)
            image_boxes = np.zeros((config.batch_size, MAX_BOXES_PER_IMAGE, 4), np.float32)
            for example, image in enumerate(images):
                visible = rng.permutation(np.array(objects_by_image[image], int))[:MAX_BOXES_PER_IMAGE]
                objects = self.objects[visible]
                image_boxes[example, : len(visible)] = (objects["corners"] + 0.5) / np.tile(objects["image_size"], 2)
                head_objects = visible[objects["cells"] > 0][:max_head_boxes]
                selected[example, : len(head_objects)] = head_objects
                uses_head_box[example, : len(head_objects)] = True

            features = np.stack([self.caches[cache].read_features(image) for cache, image in images])
            frustums = self.read_frustums(selected, get_cached_cell_count(config.model))
            yield FrustumBatch(frustums, uses_head_box, features, image_boxes)

    def _group_objects_by_image(self) -> dict[tuple[int, int], list[int]]:
        groups: dict[tuple[int, int], list[int]] = {image: [] for image in self.images}
        for index, image in enumerate(zip(self.cache_indices.tolist(), self.objects["picture"].tolist(), strict=True)):
            if image in groups:
                groups[image].append(index)
        return groups

    def read_frustums(self, indices: Int[np.ndarray, "*objects"], max_cells: int) -> LabelledFrustums:
        """Read the objects at `indices`, with their cells padded or evenly subsampled to `max_cells`."""
        objects = self.objects[indices]
        cells = np.zeros((indices.size, max_cells, MOMENT_COUNT), np.float32)
        locations = [
            column.ravel().tolist() for column in (self.cache_indices[indices], objects["start"], objects["cells"])
        ]
        for object_cells, cache, start, count in zip(cells, *locations, strict=True):
            rows = np.arange(min(count, max_cells)) * max(count, max_cells) // max_cells
            object_cells[:count] = self.caches[cache].read_cells(start, count)[rows]
        labels = (np.ascontiguousarray(objects[key]) for key in ("box", "corners", "projection", "image_size", "kind"))
        return LabelledFrustums(cells.reshape(*indices.shape, max_cells, MOMENT_COUNT), *labels)


WORLD_DURATION_S = 16.0
SPEED_RANGE_MPS = (7, 13)
STATIONARY_GROUP_COUNT = 24
CAR_PROBABILITY = 0.8
IMAGE_SIZE = (672, 204)
FOV_RANGE_DEG = (65, 88)
PITCH_RANGE_DEG = (-2, 4)
RIG_YAW_STD_RAD = 0.25
KITTI_LIDAR_PROBABILITY = 0.85
ALL_BEAMS_PROBABILITY = 0.85
"""Otherwise the LiDAR has only every second beam."""
LIDAR_OFFSET_RANGE_M = ((-0.6, -0.15, 0), (0.1, 0.15, 0.35))
"""The lowest and the highest offset of the LiDAR from the camera."""
LIDAR_FOV_DEG = 90
MIN_SCAN_VISIBILITY = 0.1
MIN_IMAGE_VISIBILITY = 0.3
"""The visible fraction that an object needs to be labelled in a scan, and in an image."""
LABEL_MARGIN_RANGES_M = {
    "vehicle": ((-0.1, -0.22, -0.05), (0.2, 0.08, 0.1)),
    "cyclist": ((-0.05, -0.05, -0.05), (0.15, 0.15, 0.1)),
    "pedestrian": ((0, 0, -0.03), (0.5, 0.2, 0.1)),
    "cone": ((0, 0, 0), (0.1, 0.1, 0.05)),
}
"""The range of a label's size minus the body's. Annotators include a person's stride, and may exclude mirrors."""


def simulate_samples(seed: int, count: int, images: bool) -> Iterator[FrustumSample]:
    """Yield `count` labelled samples of one simulated world, from a random rig with a random yaw per sample."""
    rng = np.random.default_rng([seed, 6])
    behaviour = str(rng.choice(["drive", "drive", "turn"]))
    world = make_world(seed, WORLD_DURATION_S, SPEED_RANGE_MPS, behaviour)
    world = add_stationary_groups(world, STATIONARY_GROUP_COUNT, rng)
    platform = PLATFORMS["car" if rng.random() < CAR_PROBABILITY else str(rng.choice(["rover", "drone"]))]
    camera = replace(platform, field_of_view_deg=FOV_RANGE_DEG, pitch_deg=PITCH_RANGE_DEG).make_camera(rng, IMAGE_SIZE)
    lidar_model = _sample_lidar_model(rng)
    base_from_lidar = make_pose(np.eye(3), camera.base_from_camera[:3, 3] + rng.uniform(*LIDAR_OFFSET_RANGE_M))
    lidar = RealisticLidar(lidar_model, world, base_from_lidar, rng, LIDAR_FOV_DEG)
    imager = Imager.random(rng)
    renderer = Renderer(world, camera) if images else None

    for time_s in (np.arange(count) + rng.random(count)) * WORLD_DURATION_S / count:
        pose = platform.compute_pose(world.ego, time_s) @ make_planar_pose(0, 0, rng.normal(0, RIG_YAW_STD_RAD))
        scan, visibility = lidar.capture_scan(pose, time_s, rng)
        scan[:, :3] = transform_points(base_from_lidar.astype(np.float32), scan[:, :3])
        image = None
        if renderer:
            rendering = renderer.picture(pose, time_s)
            image = imager.expose(rendering.brightness, time_s, rng)
            visibility = rendering.visible_fraction
        boxes = world.boxes(time_s, pose, visibility)
        if renderer:
            boxes = [box for box in boxes if visibility[box.track] > MIN_IMAGE_VISIBILITY]
        else:
            boxes = [box for box in boxes if _is_label_sampled(box, visibility[box.track], rng)]
        yield FrustumSample(camera, scan, [_add_label_margin(box, rng) for box in boxes], image)


def _sample_lidar_model(rng: np.random.Generator) -> LidarModel:
    model = LIDARS["kitti64" if rng.random() < KITTI_LIDAR_PROBABILITY else "long128"]
    beam_stride = 1 if rng.random() < ALL_BEAMS_PROBABILITY else 2
    return replace(model, elevations_deg=model.elevations_deg[::beam_stride] + rng.uniform(0, 1))


def _is_label_sampled(box: Box, visible_fraction: float, rng: np.random.Generator) -> bool:
    """Subsample distant and occluded objects, which would otherwise be most of the examples."""
    if not visible_fraction > MIN_SCAN_VISIBILITY:  # NaN outside the scanned sector
        return False
    max_certain_range_m = (visible_fraction + 0.4) * 35  # Nearer objects are always sampled.
    return rng.random() < max_certain_range_m / np.hypot(*box.centre_m[:2])


def _add_label_margin(box: Box, rng: np.random.Generator) -> Box:
    margin_range_m = LABEL_MARGIN_RANGES_M.get(box.class_name, LABEL_MARGIN_RANGES_M["vehicle"])
    return replace(box, size_m=tuple((box.size_m + rng.uniform(*margin_range_m)).tolist()))
