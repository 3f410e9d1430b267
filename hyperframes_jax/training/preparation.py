"""Preparation of a dataset: encoding clips and generating their targets, with optional augmented views of each."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, get_args

import cv2
import numpy as np
from jaxtyping import Array, Float

from hyperframes_jax.clips.checks import require_teachable
from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.clips.summary import compute_recording_digest, compute_scan_digest
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.progress import log_info, track_progress
from hyperframes_jax.core.storage import parse_location, remove_directory
from hyperframes_jax.datatypes.targets import Targets
from hyperframes_jax.geometry.camera import Camera, Image
from hyperframes_jax.models.encoder import DEFAULT_ENCODER, Encoder, PrecomputedEncoder, quantise_features
from hyperframes_jax.runtime.feature_stream import measure_clip_flow
from hyperframes_jax.teachers.config import TeacherConfig
from hyperframes_jax.teachers.encoded_clip import EncodedClip
from hyperframes_jax.teachers.rasterization import compute_rig_fov_mask
from hyperframes_jax.teachers.teaching import generate_targets
from hyperframes_jax.training.dataset import (
    MANIFEST_FILE,
    OMITTED,
    DatasetManifest,
    PackedRecord,
    PreparedClip,
    StorageMode,
    list_prepared_clips,
    pack_record,
    write_prepared_clip,
)
from hyperframes_jax.training.distributed import defer_sigterm
from hyperframes_jax.training.examples import FrameRecord

INPUTS_VERSION = 2
"""Part of the fingerprint. Increment it when a frame's features or flow change, so that datasets are prepared again."""
MAX_VIEWS = 16

MAX_ZOOM = 1.4
MIN_LIGHTING_PERIOD_S = 20.0
MAX_LIGHTING_PERIOD_S = 60.0
"""Exposure, contrast, saturation and each channel's tint oscillate, each with its own period in this range."""
MEAN_SATURATION = 0.8
SATURATION_AMPLITUDE = 0.5
MEAN_LOG_GAMMA = 0.2
LOG_GAMMA_AMPLITUDE = 0.45
GAMMA_PIVOT_LEVEL = 110
"""The 8-bit level that a change of contrast leaves fixed."""
LOG_EXPOSURE_AMPLITUDE = 0.4
LOG_TINT_AMPLITUDE = 0.08
_RGB_TO_GREY = np.array([[0.3, 0.59, 0.11]] * 3)


def prepare(
    clips: Sequence[Clip | str | Path],
    out: str | Path,
    encoder: Encoder | str | Path = DEFAULT_ENCODER,
    teacher: TeacherConfig | None = None,
    views: int = 0,
    check: bool = True,
    keep: StorageMode = "features",
) -> list[Path]:
    """Add clips to a dataset, and return the directory of each clip and view. Only the labels teacher reads labels.

    A clip that the dataset already holds is skipped. A clip whose images, poses, calibration, encoder or teacher
    config have changed is prepared again, and its previous records are removed once the new ones are complete. Several
    processes may add different clips to one dataset at once. On SIGTERM, the current directory is completed first.

    Args:
        clips: Clips or their directories.
        out: The dataset's directory, or a `gs://` address.
        encoder: The frozen image encoder, such as a `CustomEncoder`, or its name or directory.
        teacher: The teacher's config; by default `TeacherConfig()`.
        views: The number of additional views of each clip, with another crop and other lighting.
        check: Before any work starts, refuse a new clip in which `check_clip` finds a fault.
        keep: What to store. Images take less space than features, and are encoded during training.
    """
    output_directory = parse_location(out)
    teacher = teacher or TeacherConfig()
    opened_clips = [clip if isinstance(clip, Clip) else Clip.open(clip) for clip in clips]
    _check_arguments(opened_clips, output_directory, teacher, views, keep)
    encoder = encoder if isinstance(encoder, Encoder) else Encoder.load(encoder)
    if isinstance(encoder, PrecomputedEncoder) and (views or keep == "images"):
        raise InputError(f"{encoder.name}: has precomputed features, so views must be 0 and keep must be features")
    manifests = [_make_manifest(EncodedClip(clip, encoder), teacher, keep) for clip in opened_clips]

    writer = _DatasetWriter(output_directory, encoder, teacher, manifests)
    for clip, manifest in zip(opened_clips, manifests, strict=True):
        if check and not writer.has_clip(manifest):
            for note in require_teachable(clip):
                log_info(f"{clip.path}: {note}")
    directories = []
    for clip, manifest in zip(opened_clips, manifests, strict=True):
        directories += writer.add_clip(clip, manifest, views)
    return directories


def _check_arguments(
    clips: Sequence[Clip], output_directory: Path, teacher: TeacherConfig, views: int, keep: StorageMode
) -> None:
    for clip in clips:
        teacher.select_sensor(clip.require())
    if not clips:
        raise InputError("give at least one clip to prepare")
    if output_directory.is_file():
        raise InputError(f"{output_directory}: is a file; a dataset is a directory")
    if keep not in get_args(StorageMode):
        raise InputError(f"a dataset keeps features or images, not {keep!r}")
    if not 0 <= views <= MAX_VIEWS:
        raise InputError(f"views must be from 0 to {MAX_VIEWS}, not {views}")


class _DatasetWriter:
    """Adds the clips that `manifests` describe to a dataset, and removes their stale versions."""

    def __init__(
        self, directory: Path, encoder: Encoder, teacher: TeacherConfig, manifests: Sequence[DatasetManifest]
    ) -> None:
        self._directory = directory
        self._encoder = encoder
        self._teacher = teacher
        existing_clips = list_prepared_clips(directory)
        for existing in existing_clips:
            is_replaced = any(_is_same_clip(existing.manifest, manifest) for manifest in manifests)
            if existing.manifest.encoder != encoder.identity and not is_replaced:
                raise InputError(
                    f"{existing.path}: was encoded with {existing.manifest.encoder}, not {encoder.identity}; "
                    "a dataset has one encoder, so choose another output directory"
                )
        current_fingerprints = {
            _get_view_fingerprint(manifest, view) for manifest in manifests for view in range(MAX_VIEWS + 1)
        }
        self._other_clips = [clip for clip in existing_clips if clip.manifest.fingerprint not in current_fingerprints]
        self._paths_by_fingerprint = {clip.manifest.fingerprint: clip.path for clip in existing_clips}

    def has_clip(self, manifest: DatasetManifest) -> bool:
        return manifest.fingerprint in self._paths_by_fingerprint

    def add_clip(self, clip: Clip, manifest: DatasetManifest, view_count: int) -> list[Path]:
        """Write `clip` and its views, unless they exist, and return their directories."""
        stale_clips = [other for other in self._other_clips if _is_same_clip(other.manifest, manifest)]
        if self.has_clip(manifest):
            log_info(f"{clip.path}: already prepared, skipped")
        else:
            if stale_clips:
                log_info(f"{clip.path}: the clip or the settings have changed; replacing {stale_clips[0].path}")
            path = self._directory / f"{clip.name.lstrip('.')}-{manifest.fingerprint[:12]}"
            records = _generate_records(EncodedClip(clip, self._encoder), self._teacher, manifest.keeps)
            self._write_records(path, manifest, records)
        paths = [self._paths_by_fingerprint[manifest.fingerprint]]
        paths += [self._add_view(clip, manifest, view) for view in range(1, view_count + 1)]
        for stale_clip in stale_clips:
            remove_directory(stale_clip.path, MANIFEST_FILE)
            self._other_clips.remove(stale_clip)
        return paths

    def _add_view(self, clip: Clip, manifest: DatasetManifest, view: int) -> Path:
        augmentation = ViewAugmentation(seed=int(manifest.recording[:8], 16) + view)
        cameras = tuple(map(augmentation.crop_camera, manifest.cameras))
        view_manifest = replace(manifest, fingerprint=_get_view_fingerprint(manifest, view), cameras=cameras)
        if not self.has_clip(view_manifest):
            original = PreparedClip(self._paths_by_fingerprint[manifest.fingerprint])
            records = _generate_view_records(EncodedClip(clip, self._encoder), original, augmentation)
            self._write_records(original.path.with_name(f"{original.path.name}-view{view}"), view_manifest, records)
        return self._paths_by_fingerprint[view_manifest.fingerprint]

    def _write_records(self, path: Path, manifest: DatasetManifest, records: Iterable[PackedRecord]) -> None:
        with defer_sigterm():
            write_prepared_clip(path, manifest, records)
        self._paths_by_fingerprint[manifest.fingerprint] = path


def _is_same_clip(first: DatasetManifest, second: DatasetManifest) -> bool:
    return first.source == second.source or first.recording == second.recording


def _get_view_fingerprint(manifest: DatasetManifest, view: int) -> str:
    """View 0 is the clip without augmentation."""
    return f"{manifest.fingerprint}-{view}" if view else manifest.fingerprint


def _make_manifest(encoded: EncodedClip, teacher: TeacherConfig, keep: StorageMode) -> DatasetManifest:
    clip = encoded.clip
    encoder = encoded.encoder.identity
    recording = compute_recording_digest(clip)
    inputs: list[Any] = [INPUTS_VERSION, recording, encoder.fingerprint, encoder.patch_budget]
    inputs.append(teacher.compute_fingerprint())
    if teacher.select_sensor(clip) == "lidar":
        inputs.append(compute_scan_digest(clip))
    if teacher.sensor == "labels":
        inputs += [clip.labels, clip.labelled.tolist()]
    if keep == "images":
        inputs.append(keep)
    quarter_turns = [camera.quarter_turns for camera in clip.cameras]
    if any(quarter_turns):  # Release 0.1.0 encoded the images of rolled cameras without rotating them upright.
        inputs.append(quarter_turns)
    return DatasetManifest(
        source=str(clip.path.resolve()),
        recording=recording,
        fingerprint=hashlib.sha256(repr(tuple(inputs)).encode()).hexdigest(),
        encoder=encoder,
        grid=teacher.grid,
        horizon=teacher.horizon,
        cameras=encoded.cameras,
        timestamps_ns=clip.timestamps_ns[encoded.keyframes],
        keeps=keep,
    )


@dataclass(frozen=True)
class ViewAugmentation:
    """An augmented view of a clip: one crop for all its frames, and slowly varying lighting."""

    seed: int

    def crop_camera(self, rectified: Camera) -> Camera:
        """Return the camera of the crop, at the resolution of `rectified`."""
        (left, top), zoom = self._sample_crop()
        shift = (zoom - 1) / 2 - zoom * np.array([left * rectified.width, top * rectified.height])
        crop_from_image = np.array([[zoom, 0, shift[0]], [0, zoom, shift[1]], [0, 0, 1]])
        return replace(rectified, intrinsics=crop_from_image @ rectified.intrinsics)

    def augment_image(self, undistorted: Image, size: tuple[int, int], time_s: float) -> Image:
        """Crop `undistorted` to `size` (width, height), and apply the lighting at `time_s`."""
        _, zoom = self._sample_crop()
        zoomed_size = np.rint(np.multiply(size, zoom)).astype(int).tolist()
        zoomed = cv2.resize(undistorted, zoomed_size, interpolation=cv2.INTER_AREA)
        return self._apply_lighting(self._crop_image(zoomed, size, cv2.INTER_LINEAR), time_s)

    def crop_targets(self, targets: Targets, cameras: tuple[Camera, ...]) -> Targets:
        """Crop the image targets, and clear `known` where the crop removes the view. `cameras` are uncropped."""
        in_full_view = compute_rig_fov_mask(targets.grid, cameras, np.eye(4))
        in_cropped_view = compute_rig_fov_mask(targets.grid, list(map(self.crop_camera, cameras)), np.eye(4))
        return replace(
            targets,
            known=targets.known & (in_cropped_view | ~in_full_view),
            depth_m=self._crop_target_images(targets.depth_m),
            segments=self._crop_target_images(targets.segments),
        )

    def _sample_crop(self) -> tuple[Float[np.ndarray, "2"], float]:
        """Return the crop's left and top edge, as fractions of the image, and its magnification."""
        horizontal, vertical, zoom_exponent = np.random.default_rng(self.seed).random(3)
        zoom = MAX_ZOOM**zoom_exponent
        vertical = 0.4 + 0.6 * vertical  # Biased downwards, so that the ground near the robot stays in view.
        return (1 - 1 / zoom) * np.array([horizontal, vertical]), float(zoom)

    def _crop_image(self, image: np.ndarray, size: tuple[int, ...], interpolation: int) -> np.ndarray:
        corner, zoom = self._sample_crop()
        image_size = np.array(image.shape[1::-1])
        pixel_step = image_size / zoom / size
        image_from_crop = np.column_stack([np.diag(pixel_step), corner * image_size + (pixel_step - 1) / 2])
        flags = interpolation | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(image, image_from_crop, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)

    def _crop_target_images(self, images: np.ndarray) -> np.ndarray:
        return np.stack([self._crop_image(image, image.shape[::-1], cv2.INTER_NEAREST) for image in images])

    def _apply_lighting(self, image: Image, time_s: float) -> Image:
        rng = np.random.default_rng([self.seed, 1])
        periods_s, phases = rng.uniform((MIN_LIGHTING_PERIOD_S, 0), (MAX_LIGHTING_PERIOD_S, 1), (6, 2)).T
        exposure, contrast, colour, *tint = np.sin(2 * np.pi * (time_s / periods_s + phases))
        saturation = MEAN_SATURATION + SATURATION_AMPLITUDE * colour
        image = cv2.transform(image, _RGB_TO_GREY + saturation * (np.eye(3) - _RGB_TO_GREY))
        gamma = np.exp(MEAN_LOG_GAMMA + LOG_GAMMA_AMPLITUDE * contrast)
        gains = np.exp(LOG_EXPOSURE_AMPLITUDE * exposure + LOG_TINT_AMPLITUDE * np.array(tint))
        levels = (np.arange(256)[:, None] / GAMMA_PIVOT_LEVEL) ** gamma * GAMMA_PIVOT_LEVEL * gains
        return cv2.LUT(image, levels.clip(0, 255).astype(np.uint8)[None])


def _generate_records(encoded: EncodedClip, teacher: TeacherConfig, keep: StorageMode) -> Iterator[PackedRecord]:
    indexed_targets = generate_targets(encoded.clip, encoded, teacher, encoded.keyframes)
    get_features = encoded.get_features if keep == "features" else None
    yield from _pack_frames(encoded, encoded.cameras, encoded.get_images, get_features, indexed_targets, "Preparing")
    # The caches hold hundreds of megabytes, which only the cycle collector would free otherwise.
    encoded.get_images.cache_clear()
    encoded.get_features.cache_clear()


def _generate_view_records(
    encoded: EncodedClip, original: PreparedClip, augmentation: ViewAugmentation
) -> Iterator[PackedRecord]:
    """Generate the records of an augmented view. It reuses the targets of the `original` records."""
    clip = encoded.clip
    cameras = encoded.cameras
    image_size = (cameras[0].width, cameras[0].height)

    @lru_cache(4)
    def get_images(index: int) -> np.ndarray:
        time_s = (clip.timestamps_ns[index] - clip.timestamps_ns[0]) / 1e9
        raw_images = zip(clip.cameras, clip.frame(index).images, strict=True)
        undistorted = (camera.undistort_upright(image) for camera, image in raw_images)
        return np.stack([augmentation.augment_image(image, image_size, time_s) for image in undistorted])

    def compute_features(index: int) -> Array:
        return quantise_features(encoded.encoder(get_images(index)))

    targets = (augmentation.crop_targets(original.read_record(row).targets, cameras) for row in range(len(original)))
    return _pack_frames(
        encoded,
        tuple(map(augmentation.crop_camera, cameras)),
        get_images,
        compute_features if original.manifest.keeps == "features" else None,
        zip(encoded.keyframes.tolist(), targets, strict=True),
        "Augmenting",
    )


def _pack_frames(
    encoded: EncodedClip,
    cameras: Sequence[Camera],
    get_images: Callable[[int], np.ndarray],
    get_features: Callable[[int], Any] | None,
    indexed_targets: Iterable[tuple[int, Targets]],
    progress_title: str,
) -> Iterator[PackedRecord]:
    """Measure each keyframe's flow, and pack its record. Without `get_features`, features and detail are omitted."""
    clip = encoded.clip
    with track_progress(f"{progress_title} {clip.name}", len(encoded.keyframes)) as update_progress:
        for completed, (index, targets) in enumerate(indexed_targets, 1):
            flow = measure_clip_flow(clip, index, cameras, encoded.encoder.patch, get_images)
            record = FrameRecord(int(clip.timestamps_ns[index]), clip.world_from_base[index], OMITTED, *flow, targets)
            record = replace(record, features=get_features(index)) if get_features else replace(record, detail=OMITTED)
            yield pack_record(record, get_images(index))
            update_progress(completed, "")
