"""A clip's rectified images and encoder features, and its division into windows of keyframes that fit in memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache
from itertools import pairwise

import cv2
import numpy as np
from jaxtyping import Int, Int8, UInt8

from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.datatypes.targets import Targets
from hyperframes_jax.geometry.trajectories import Times
from hyperframes_jax.models.encoder import Encoder, quantise_features

FrameIndices = Int[np.ndarray, " frames"]

MAX_CACHED_IMAGES = 700
MIN_CACHED_KEYFRAMES = 220
"""With many cameras, this lower bound takes precedence over `MAX_CACHED_IMAGES`."""
MIN_KEYFRAME_GAP_NS = 90_000_000
OVERLAP_KEYFRAMES = 40
TARGET_BATCH_FRAMES = 16


class EncodedClip:
    """The rectified images and features of `clip`, computed on first use and cached for `max_keyframes` frames."""

    def __init__(self, clip: Clip, encoder: Encoder) -> None:
        self.clip = clip
        self.encoder = encoder
        self.max_keyframes = max(MAX_CACHED_IMAGES // len(clip.cameras), MIN_CACHED_KEYFRAMES)
        self.cameras = encoder.compute_input_cameras(clip.cameras)
        self.get_images = lru_cache(self.max_keyframes)(self._rectify_images)
        self.get_features = lru_cache(self.max_keyframes)(self._encode_images)

    @cached_property
    def keyframes(self) -> FrameIndices:
        """The indices of the frames that the teacher processes."""
        return select_keyframes(self.clip.timestamps_ns)

    @property
    def sample_shape(self) -> tuple[int, ...]:
        """The rows and columns of the per-image targets: two samples per patch along each axis."""
        return tuple(2 * side // self.encoder.patch for side in (self.cameras[0].height, self.cameras[0].width))

    def _rectify_images(self, index: int) -> UInt8[np.ndarray, "cameras height width 3"]:
        width, height = self.cameras[0].width, self.cameras[0].height
        pairs = zip(self.clip.cameras, self.clip.frame(index).images, strict=True)
        return np.stack([camera.rectify_upright(image, width, height) for camera, image in pairs])

    def _encode_images(self, index: int) -> Int8[np.ndarray, "cameras rows columns features"]:
        features = self.encoder.encode_frame(self.get_images(index), int(self.clip.timestamps_ns[index]))
        return np.asarray(quantise_features(features))


def select_keyframes(times_ns: Times) -> FrameIndices:
    """Select frames at about 10 Hz. A higher rate adds cost but no parallax."""
    keyframes = [0]
    median_gap_ns = np.median(np.diff(times_ns)) if len(times_ns) > 1 else 0
    for index in range(1, len(times_ns)):
        if times_ns[index] - times_ns[keyframes[-1]] >= MIN_KEYFRAME_GAP_NS - median_gap_ns / 3:
            keyframes.append(index)
    return np.array(keyframes)


def split_windows(
    times_ns: Times, keyframes: FrameIndices, max_keyframes: int, max_gap_ns: int
) -> Iterator[tuple[FrameIndices, range]]:
    """Split `keyframes` into overlapping windows of at most `max_keyframes`, with no gap over `max_gap_ns`.

    Yields each window's keyframes, and the range of frames whose targets it provides. The ranges partition the clip.
    """
    gap_indices = np.flatnonzero(np.diff(times_ns[keyframes]) > max_gap_ns) + 1
    first_frames = [0, *keyframes[1:].tolist(), len(times_ns)]
    for run_start, run_stop in pairwise([0, *gap_indices.tolist(), len(keyframes)]):
        run_length = run_stop - run_start
        window_count = max(1, -(-(run_length - 2 * OVERLAP_KEYFRAMES) // (max_keyframes - 4 * OVERLAP_KEYFRAMES)))
        for start, stop in pairwise(np.linspace(run_start, run_stop, window_count + 1).astype(int)):
            window = slice(max(start - OVERLAP_KEYFRAMES, run_start), min(stop + OVERLAP_KEYFRAMES, run_stop))
            yield keyframes[window], range(first_frames[start], first_frames[stop])


def assign_frames_to_windows(
    windows: Iterable[tuple[FrameIndices, range]], frames: Sequence[int] | np.ndarray | None, frame_count: int
) -> Iterator[tuple[FrameIndices, FrameIndices]]:
    """Yield each window's keyframes and its part of `frames` (None: all `frame_count`). Skips windows without any."""
    requested_frames = np.arange(frame_count) if frames is None else np.unique(frames)
    for keyframes, frame_range in windows:
        window_frames = requested_frames[
            (requested_frames >= frame_range.start) & (requested_frames < frame_range.stop)
        ]
        if len(window_frames):
            yield keyframes, window_frames


def compute_targets_in_batches(
    compute_targets: Callable[[int], Targets], frames: FrameIndices
) -> Iterator[tuple[int, Targets]]:
    """Yield each of `frames` with its targets. At most `TARGET_BATCH_FRAMES` are computed at a time, in threads."""
    for batch in np.array_split(frames, -(-len(frames) // TARGET_BATCH_FRAMES)):
        yield from zip(batch.tolist(), map_in_threads(compute_targets, batch.tolist()), strict=True)


def map_in_threads[Result](function: Callable[..., Result], *iterables: Iterable) -> list[Result]:
    """Run `map` with one thread per core. NumPy, OpenCV and the Numba kernels release the GIL."""
    with ThreadPoolExecutor(cv2.getNumberOfCPUs()) as pool:
        return list(pool.map(function, *iterables))
