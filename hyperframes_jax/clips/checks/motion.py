"""Measure a camera's rotation and direction of travel from corners tracked in a bounded sample of frame pairs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np
from jaxtyping import Bool, Float, Int

from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.core.timestamps import SECOND_NS
from hyperframes_jax.geometry.camera import Camera
from hyperframes_jax.geometry.multiview import (
    MIN_PARALLAX_PX,
    MIN_TRACKS,
    NOISE_PX,
    GreyImage,
    PerTrack,
    Pixels,
    Rays,
    StepFit,
    fit_rotation,
    fit_step,
    refine_step,
    track_corners,
)
from hyperframes_jax.geometry.poses import Pose, invert_pose

# Tracking.
TRIPLET_COUNT = 14
"""The number of frame triplets that are spread over the clip. Each gives two pairs."""
PAIR_INTERVAL_S = 0.1
LONG_PAIR_INTERVAL_S = 0.5
"""A pair with this interval is added where the flow's spread is under `MIN_FLOW_SPREAD_PX`."""
MIN_FLOW_SPREAD_PX = 2.0
MIN_STRIDES_PER_CLIP = 8
WORKING_PIXEL_COUNT = 130_000
"""Images are downscaled to about this many pixels. All thresholds in pixels refer to that resolution."""
MIN_IMAGE_SIDE_PX = 160
"""An image whose longer side is shorter has too few corners."""
CACHED_IMAGE_COUNT = 4

# Motion estimation.
SAME_DIRECTION_COSINE, SIMILAR_DIRECTION_COSINE = np.cos(np.radians([6, 17]))
MIN_PARALLAX_FRACTION = 0.2
"""A fit that starts from odometry is accepted if this fraction of the tracks has significant parallax."""
MAX_RAY_SLOPE = 10.0
"""Rays are clipped to this x/z and y/z, because the edge of a fisheye image has no pinhole rays."""
MIN_GROUND_SLOPE = 0.1
MAX_LATERAL_HEIGHTS = 3
"""Ground tracks are within this many camera heights of the optical axis, measured sideways."""
GROUND_LOG_TOLERANCE = 0.08
MIN_GROUND_TRACKS = 5


@dataclass(frozen=True)
class FramePair:
    """The positions of the same corners in two frames, in raw pixels."""

    first_frame: int
    second_frame: int
    first_pixels: Pixels
    second_pixels: Pixels

    @property
    def median_flow_px(self) -> float:
        """The median length of the tracks, in raw pixels."""
        return np.median(np.linalg.norm(self.second_pixels - self.first_pixels, axis=1))


@dataclass(frozen=True)
class CornerTracks:
    """The tracked frame pairs of one camera. They depend on neither the poses nor the calibration."""

    pairs: list[FramePair]
    downscale_factor: float
    """The number of raw pixels per pixel of the tracked images."""


def track_clip(clip: Clip, camera_index: int) -> CornerTracks:
    """Track corners in `TRIPLET_COUNT` frame triplets of `clip`, and return the pairs that have enough tracks."""
    camera = clip.cameras[camera_index]
    if len(clip) < 2 or max(camera.width, camera.height) < MIN_IMAGE_SIDE_PX:
        return CornerTracks([], 1.0)
    track_pair, downscale_factor = _create_tracker(clip, camera_index)
    stride = _compute_stride(clip, PAIR_INTERVAL_S)
    long_stride = _compute_stride(clip, LONG_PAIR_INTERVAL_S)
    pairs = []
    for index, first_frame in enumerate(_select_first_frames(len(clip), stride)):
        pair = track_pair(first_frame, first_frame + stride)
        pairs.append(pair)
        allows_long_pair = index % 2 == 1 and stride < long_stride < len(clip) - first_frame
        if allows_long_pair and _measure_flow_spread(pair) < MIN_FLOW_SPREAD_PX * downscale_factor:
            pairs.append(track_pair(first_frame, first_frame + long_stride))
    return CornerTracks([pair for pair in pairs if len(pair.first_pixels) >= MIN_TRACKS], downscale_factor)


def track_pairs(clip: Clip, camera_index: int, first_frames: list[int]) -> list[FramePair]:
    """Track corners for `PAIR_INTERVAL_S` from each of `first_frames`, and return the pairs with enough tracks."""
    track_pair, _ = _create_tracker(clip, camera_index)
    stride = _compute_stride(clip, PAIR_INTERVAL_S)
    pairs = [track_pair(frame, frame + stride) for frame in first_frames if frame + stride < len(clip)]
    return [pair for pair in pairs if len(pair.first_pixels) >= MIN_TRACKS]


def _create_tracker(clip: Clip, camera_index: int) -> tuple[Callable[[int, int], FramePair], float]:
    """Create a function that tracks corners between two frames, and return it with its downscale factor."""
    camera = clip.cameras[camera_index]
    downscale_factor = float(max(round(np.sqrt(camera.width * camera.height / WORKING_PIXEL_COUNT)), 1))
    working_size = max(round(camera.width / downscale_factor), 1), max(round(camera.height / downscale_factor), 1)
    axis_scales = np.array([camera.width, camera.height]) / working_size

    @lru_cache(CACHED_IMAGE_COUNT)
    def read_grey_image(frame: int) -> GreyImage:
        grey_image = cv2.cvtColor(clip.image(frame, camera_index), cv2.COLOR_RGB2GRAY)
        return cv2.resize(grey_image, working_size, interpolation=cv2.INTER_AREA)

    def track_pair(first_frame: int, second_frame: int) -> FramePair:
        tracks = track_corners(read_grey_image(first_frame), read_grey_image(second_frame))
        first_pixels, second_pixels = ((pixels + 0.5) * axis_scales - 0.5 for pixels in tracks)
        return FramePair(first_frame, second_frame, first_pixels, second_pixels)

    return track_pair, downscale_factor


def _compute_stride(clip: Clip, duration_s: float) -> int:
    """Return the number of frames in `duration_s`: at least 1, and at most an eighth of `clip`."""
    interval_s = np.median(np.diff(clip.timestamps_ns)) / SECOND_NS
    return int(np.clip(round(duration_s / interval_s), 1, max(len(clip) // MIN_STRIDES_PER_CLIP, 1)))


def _select_first_frames(frame_count: int, stride: int) -> list[int]:
    """Return the sorted first frames of the pairs of evenly spaced triplets, whose frames are `stride` apart."""
    starts = np.linspace(0, max(frame_count - 1 - 2 * stride, 0), TRIPLET_COUNT).round().astype(int).tolist()
    return sorted({frame for start in starts for frame in (start, start + stride) if frame + stride < frame_count})


def _measure_flow_spread(pair: FramePair) -> float:
    """Return the median deviation of the flow from its median, which translation causes and rotation hardly does."""
    flow = pair.second_pixels - pair.first_pixels
    return float(np.median(np.linalg.norm(flow - np.median(flow, 0), axis=1))) if len(flow) else np.inf


@dataclass(frozen=True)
class ImageMotion:
    """The camera's motion in each frame pair, in the optical axes of the pair's first frame."""

    frames: Int[np.ndarray, "pairs 2"]
    rotation_vectors: Float[np.ndarray, "pairs 3"]
    directions: Float[np.ndarray, "pairs 3"]
    """Unit vectors of the translation, or zero where there is too little parallax."""
    flow_px: Float[np.ndarray, " pairs"]
    parallax_px: Float[np.ndarray, "pairs 2"]
    """The median and the upper quartile of the flow that no rotation explains."""
    step_in_heights: Float[np.ndarray, " pairs"]
    """The translation's length in camera heights, from the ground's flow. NaN where the ground has too few tracks."""

    def __len__(self) -> int:
        return len(self.frames)

    @property
    def has_translation(self) -> Bool[np.ndarray, " pairs"]:
        """Whether each pair has a measured direction."""
        return np.linalg.norm(self.directions, axis=1) > 0


def measure_motion(tracks: CornerTracks, camera: Camera, world_from_base: Pose) -> ImageMotion:
    """Fit each pair's rotation and direction to `tracks`. `world_from_base` serves only to initialise the fits."""
    pair_count = len(tracks.pairs)
    pixel_rad = tracks.downscale_factor / camera.to_pinhole().intrinsics[0, 0]
    noise_rad = NOISE_PX * pixel_rad
    rotation_vectors = np.zeros((pair_count, 3))
    directions = np.zeros((pair_count, 3))
    flow_px = np.zeros(pair_count)
    parallax_px = np.zeros((pair_count, 2))
    step_in_heights = np.full(pair_count, np.nan)
    for index, pair in enumerate(tracks.pairs):
        first_rays, second_rays = unproject_pair(pair, camera)
        rotation, residuals_rad = fit_rotation(first_rays, second_rays, noise_rad)
        flow_px[index] = pair.median_flow_px / tracks.downscale_factor
        parallax_px[index] = np.percentile(residuals_rad, (50, 75)) / pixel_rad
        if parallax_px[index, 0] > MIN_PARALLAX_PX:
            first_pose, second_pose = world_from_base[[pair.first_frame, pair.second_frame]] @ camera.base_from_camera
            step = _fit_step_with_prior(first_rays, second_rays, noise_rad, invert_pose(first_pose) @ second_pose)
            if step is not None:
                rotation, directions[index], inverse_depths = step
                step_in_heights[index] = _estimate_step_from_ground(camera, first_rays, inverse_depths)
        rotation_vectors[index] = cv2.Rodrigues(rotation)[0].ravel()
    frames = np.array([(pair.first_frame, pair.second_frame) for pair in tracks.pairs], int).reshape(-1, 2)
    return ImageMotion(frames, rotation_vectors, directions, flow_px, parallax_px, step_in_heights)


def unproject_pair(pair: FramePair, camera: Camera) -> tuple[Rays, Rays]:
    """Return the rays of the tracks of `pair` in its first and its second frame."""
    pixels = camera.undistort_pixels(np.array([pair.first_pixels, pair.second_pixels]))
    first_rays, second_rays = np.nan_to_num(camera.to_pinhole().unproject(pixels)).clip(-MAX_RAY_SLOPE, MAX_RAY_SLOPE)
    return first_rays, second_rays


def _fit_step_with_prior(first_rays: Rays, second_rays: Rays, noise_rad: float, odometry_step: Pose) -> StepFit | None:
    """Fit the camera's step, and prefer a well-supported fit near `odometry_step` if the unconstrained one differs.

    The unconstrained fit may follow a large mover, such as a bus alongside, instead of the static scene.
    """
    prior_direction = odometry_step[:3, 3] / (np.linalg.norm(odometry_step[:3, 3]) + 1e-12)
    free_fit = fit_step(first_rays, second_rays, noise_rad)
    if not prior_direction.any() or (free_fit and free_fit[1] @ prior_direction > SAME_DIRECTION_COSINE):
        return free_fit
    prior_fit = refine_step(first_rays, second_rays, noise_rad, odometry_step[:3, :3], prior_direction)
    rotation, direction, inverse_depths = prior_fit
    parallax_rad = inverse_depths * np.linalg.norm(np.cross(direction, second_rays @ rotation.T), axis=1)
    is_supported = (parallax_rad > 2 * noise_rad).mean() > MIN_PARALLAX_FRACTION
    return prior_fit if direction @ prior_direction > SIMILAR_DIRECTION_COSINE and is_supported else free_fit


def _estimate_step_from_ground(camera: Camera, rays: Rays, inverse_depths: PerTrack) -> float:
    """Return the step in camera heights on which most tracks below the horizon agree, or NaN without a consensus.

    `inverse_depths` are in units of one over the step's length. Tracks on obstacles give scattered values.
    """
    downward_slopes = -rays @ camera.base_from_camera[2, :3]
    is_central = np.abs(rays[:, 0]) < MAX_LATERAL_HEIGHTS * downward_slopes
    is_candidate = (downward_slopes > MIN_GROUND_SLOPE) & is_central & (inverse_depths > 0)
    log_steps = np.log(inverse_depths[is_candidate] / downward_slopes[is_candidate])
    is_consistent = np.abs(log_steps[:, None] - log_steps) < GROUND_LOG_TOLERANCE
    vote_counts = is_consistent.sum(1)
    if vote_counts.max(initial=0) < max(MIN_GROUND_TRACKS, len(log_steps) / 5):
        return np.nan
    return float(np.exp(np.median(log_steps[is_consistent[vote_counts.argmax()]])))
