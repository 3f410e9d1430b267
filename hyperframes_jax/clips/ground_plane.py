"""Estimate the ground plane relative to a moving camera, from a bounded sample of steps between frames.

A vehicle moves parallel to the ground, so its direction of travel gives the pitch. Roll and height come from direct
photometric alignment: the ground's texture is warped by the homography of each candidate plane and correlated with
the next frame. This needs no corners, which are rare on asphalt and floors, and too distorted by perspective to track.
For a camera without a dominant direction of travel, the ground is the lowest horizontal plane in its point clouds.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np
from jaxtyping import Float, Int
from scipy.ndimage import gaussian_filter1d
from scipy.signal import find_peaks
from scipy.spatial.transform import Rotation

from hyperframes_jax.core.timestamps import SECOND_NS
from hyperframes_jax.geometry.camera import Camera, Image
from hyperframes_jax.geometry.multiview import (
    MIN_PARALLAX_PX,
    MIN_TRACKS,
    NOISE_PX,
    GreyImage,
    Vector,
    fit_rotation,
    fit_step,
    measure_expansion,
    track_corners,
)
from hyperframes_jax.geometry.poses import Pose, transform_points
from hyperframes_jax.geometry.trajectories import Times

# Steps between frames.
MAX_WORKING_PIXEL_COUNT = 140_000
MIN_IMAGE_SIDE_PX = 64
NEAR_CORNER_PERCENTILE = 85
"""The percentile of flow and parallax that represents the near corners."""
STATIC_FLOW_PX = 0.1
TOLERANT_SECOND_NS = 1.05e9
"""A second with a margin of 5% for timestamp jitter."""
MAX_SAMPLE_COUNT = 24
MIN_STEP_COUNT = 4
MAX_SAMPLED_STEP_S = 0.5
TARGET_PARALLAX_PX = 5.0

# The ground patch. The unit HEIGHTS is the camera's height above the ground.
PATCH_RANGE_HEIGHTS = 7.0
"""Farther ground is less flat, and more often occluded."""
PATCH_HALF_WIDTH_HEIGHTS = 1.6
MIN_PATCH_RANGE_RATIO = 1.8
"""The patch extends to at least this multiple of the range of the nearest visible ground."""
MAX_NEAREST_RANGE_HEIGHTS = 20
MIN_RAY_DEPRESSION = 0.02
"""Rays with a smaller downward component are too close to the horizon."""
MAX_PATCH_PIXEL_COUNT = 2500
STEP_LENGTHS_HEIGHTS = 0.5 * np.sinh(np.arange(-50, 91) / 32)
"""The candidate step lengths: from 1.1 backwards to 4 forwards."""
MIN_GROUND_SCORE = 0.12
"""The ground is not observed in a step whose best length has a lower correlation."""
STATIC_TEXTURE_CORRELATION = 0.85
"""Texture that correlates this well without warping is the robot's shadow, or a line along its path."""
MIN_CHANGED_FRACTION = 0.4
"""Static texture is excluded only if at least this fraction of the patch changed."""
MIN_BACKGROUND_STEP_COUNT = 8
MIN_TYPICAL_DEPTH_HEIGHTS = 1.0
"""A length that implies a smaller depth of the near corners may be the match of a fixed overlay."""
MIN_OVERLAY_LENGTH_HEIGHTS = 0.1
"""Over a shorter step the ground moves too little to be separated from an overlay."""
CORRELATION_WINDOW_PX = (15, 15)
CONTRAST_WINDOW_PX = (11, 11)
BANDPASS_SIGMAS_PX = (0.8, 2.5)
NOISE_VARIANCE = 0.25
"""In squared grey levels."""

# The ground under a vehicle.
MAX_DIRECTION_DEVIATION_RAD = np.radians(10)
"""The median angle between a vehicle's steps and its direction of travel is below this."""
MAX_LATERAL_COMPONENT = 0.7
CANDIDATE_ROLLS_RAD = np.radians([0, -5, 5, -10, 10])
"""Smaller rolls cannot be distinguished from a road's camber."""
ROLL_PENALTY = 0.1
"""A non-zero roll must improve the mean score by this fraction."""
MIN_SAMPLED_LENGTH_HEIGHTS = 0.01
MAX_HEIGHT_DEVIATION = 0.15
"""The limit on the median absolute deviation of the steps' height estimates, as a fraction of their median."""

# The lowest horizontal plane.
MAX_ROLL_RAD = np.radians(20)
PITCH_RANGE_RAD = np.radians([-20, 70])
TILT_RESOLUTION_RAD = 0.025
MIN_POINT_COUNT = 500
HEIGHT_BIN_COUNT = 200
RELATIVE_BIN_WIDTH = 0.015
"""The width of a height bin, as a fraction of the median depth."""
MIN_RELATIVE_PROMINENCE = 0.08
MIN_MEAN_DOWN_NORM = 0.9
"""The mean of the down vectors is shorter than this if the camera's tilt varies too much."""
MIN_RELATIVE_INVERSE_DEPTH = 0.02
"""A corner that is more than 50 step lengths away is not triangulated."""

type OpticalPoints = Float[np.ndarray, "points 3"]
"""Points in a camera's optical axes, in metres."""


@dataclass(frozen=True)
class CameraStep:
    """The camera's motion between two frames, up to scale, in the optical axes of the first."""

    first_frame: int
    second_frame: int
    rotation_vector: Vector
    direction: Vector
    """The unit translation; zero if there is too little parallax."""
    points: Float[np.ndarray, "points 3"]
    """The corners as x/z, y/z, and the step's length divided by z, which is zero where it is unknown."""
    flow_px: float
    """The displacement of the near corners, or zero if most corners are static."""
    parallax_px: float
    """The part of `flow_px` that no rotation explains."""
    expansion: float = 0.0
    """The step's length divided by the depth of the near corners, from `measure_expansion`."""
    moving_fraction: float = 1.0
    """The fraction of the corners that moved by more than `MIN_PARALLAX_PX`."""


@dataclass(frozen=True)
class GroundEstimate:
    """The ground plane relative to a camera."""

    down: Vector
    """The plane's downward unit normal, in optical axes."""
    height_m: float | None = None
    """The camera's height; None if the ground's texture or the odometry does not determine it."""


class GreyFrameSequence:
    """A camera's frames as small undistorted grey images. `read_frame` returns the raw RGB image at an index."""

    def __init__(self, raw_camera: Camera, times_ns: Times, read_frame: Callable[[int], Image]) -> None:
        scale = min(np.sqrt(MAX_WORKING_PIXEL_COUNT / (raw_camera.width * raw_camera.height)), 1)
        width = max(round(raw_camera.width * scale), 1)
        height = max(round(raw_camera.height * scale), 1)
        self.camera = raw_camera.to_pinhole().resize(width, height)
        self.times_ns = times_ns
        self.get_grey_image: Callable[[int], GreyImage] = lru_cache(4)(
            lambda index: raw_camera.rectify(cv2.cvtColor(read_frame(index), cv2.COLOR_RGB2GRAY), width, height)
        )

    @property
    def is_trackable(self) -> bool:
        """Whether the images are large enough to track corners."""
        return min(self.camera.width, self.camera.height) >= MIN_IMAGE_SIDE_PX

    def find_later_frame(self, index: int, interval_s: float) -> int:
        """Return the frame about `interval_s` after frame `index`: at least the next one, and at most the last."""
        limit_ns = self.times_ns[index] + round(interval_s * TOLERANT_SECOND_NS)
        later_index = int(np.searchsorted(self.times_ns, limit_ns, "right")) - 1
        return min(max(later_index, index + 1), len(self.times_ns) - 1)

    def estimate_step(self, first_frame: int, second_frame: int) -> CameraStep | None:
        """Estimate the motion between two frames from tracked corners; None if too few are tracked."""
        if not self.is_trackable:
            return None
        first_pixels, second_pixels = track_corners(self.get_grey_image(first_frame), self.get_grey_image(second_frame))
        if len(first_pixels) < MIN_TRACKS:
            return None
        flows_px = np.linalg.norm(second_pixels - first_pixels, axis=-1)
        focal_px = self.camera.intrinsics[0, 0]
        noise_rad = NOISE_PX / focal_px
        first_rays = self.camera.unproject(first_pixels)
        second_rays = self.camera.unproject(second_pixels)
        expansion = measure_expansion(first_rays, second_rays, noise_rad)
        moving_fraction = float(np.mean(flows_px > MIN_PARALLAX_PX))
        rotation_vector = np.zeros(3)
        direction = np.zeros(3)
        points = np.empty((0, 3))
        flow_px = parallax_px = 0.0
        is_static = np.median(flows_px) < STATIC_FLOW_PX
        if not is_static:
            rotation, residuals_rad = fit_rotation(first_rays, second_rays, noise_rad)
            parallaxes_px = residuals_rad * focal_px
            inverse_depths = np.zeros(len(first_rays))
            has_parallax = np.median(parallaxes_px) > MIN_PARALLAX_PX
            if has_parallax and (motion := fit_step(first_rays, second_rays, noise_rad)):
                rotation, direction, inverse_depths = motion
            rotation_vector = cv2.Rodrigues(rotation)[0].ravel()
            flow_px, parallax_px = np.percentile([flows_px, parallaxes_px], NEAR_CORNER_PERCENTILE, axis=1)
            points = np.c_[first_rays[:, :2], inverse_depths]
        return CameraStep(
            first_frame,
            second_frame,
            rotation_vector,
            direction,
            points,
            flow_px,
            parallax_px,
            expansion,
            moving_fraction,
        )


class GroundPatch:
    """The pixels that show the ground near the robot, unless it is occluded. `down` is its normal in optical axes."""

    def __init__(self, sequence: GreyFrameSequence, down: Vector, moving_steps: Sequence[CameraStep]) -> None:
        self._camera = sequence.camera
        self._rays = _sample_ground_rays(sequence.camera, down)
        # Texture common to all moving frames, such as a bonnet or a reflection, would match best at length 0.
        background = 0
        if len(moving_steps) >= MIN_BACKGROUND_STEP_COUNT:
            textures = (_extract_texture(sequence.get_grey_image(step.first_frame)) for step in moving_steps)
            background = sum(textures) / len(moving_steps)
        self._get_texture = lru_cache(2)(lambda index: _extract_texture(sequence.get_grey_image(index)) - background)

    def compute_scores(
        self, step: CameraStep, direction: Vector, normals: Sequence[Vector]
    ) -> Float[np.ndarray, "normals lengths"]:
        """Correlate the frames of `step` for each ground normal, and each of `STEP_LENGTHS_HEIGHTS` along `direction`.

        A bonnet, a reflection or drops on the lens match best at length 0. If the corners contradict that, and the
        ground matches at another length once the static texture is removed, those scores are returned.
        """
        scores = self._correlate_textures(step, direction, normals, remove_overlay=False)
        if abs(STEP_LENGTHS_HEIGHTS[scores.max(0).argmax()]) >= MIN_TYPICAL_DEPTH_HEIGHTS * abs(step.expansion):
            return scores
        residual_scores = self._correlate_textures(step, direction, normals, remove_overlay=True)
        length = STEP_LENGTHS_HEIGHTS[residual_scores.max(0).argmax()] * np.sign(step.expansion * direction[2])
        is_separate_peak = residual_scores.max() > MIN_GROUND_SCORE and length > MIN_OVERLAY_LENGTH_HEIGHTS
        return residual_scores if is_separate_peak else scores

    def _correlate_textures(
        self, step: CameraStep, direction: Vector, normals: Sequence[Vector], remove_overlay: bool
    ) -> Float[np.ndarray, "normals lengths"]:
        scores = np.zeros((len(normals), len(STEP_LENGTHS_HEIGHTS)), np.float32)
        if not len(self._rays):
            return scores
        source = self._get_texture(step.first_frame)
        target = self._get_texture(step.second_frame)
        if remove_overlay:
            target = target - source * _compute_local_mean(source * target) / (_compute_local_mean(source**2) + 1e-3)
        columns, rows = self._camera.project(self._rays).round().astype(int).T
        local_product = _compute_local_mean(source * target)
        local_energy = _compute_local_mean(source**2 + target**2)
        has_changed = (2 * local_product < STATIC_TEXTURE_CORRELATION * local_energy)[rows, columns]
        is_selected = has_changed | (has_changed.mean() < MIN_CHANGED_FRACTION)
        rays = self._rays[is_selected]
        target_values = target[rows[is_selected], columns[is_selected]]
        target_energy = target_values @ target_values

        intrinsics = self._camera.intrinsics
        rotated_pixels = (intrinsics @ cv2.Rodrigues(step.rotation_vector)[0] @ rays.T).astype(np.float32)
        epipole = (intrinsics @ direction).astype(np.float32)
        for index, normal in enumerate(normals):
            inverse_depths = np.outer(STEP_LENGTHS_HEIGHTS.astype(np.float32), rays @ normal.astype(np.float32))
            x, y, z = (rotated_pixels[axis] + epipole[axis] * inverse_depths for axis in range(3))
            z = np.maximum(z, 1e-3)
            warped_values = cv2.remap(source, x / z, y / z, cv2.INTER_LINEAR)
            # The lower bound penalises lengths that warp most of the patch out of the image.
            warped_energy = np.maximum(np.einsum("lp,lp->l", warped_values, warped_values), 0.5 * target_energy)
            scores[index] = warped_values @ target_values / np.sqrt(warped_energy * target_energy + 1e-6)
        return scores


def _sample_ground_rays(camera: Camera, down: Vector) -> Float[np.ndarray, "rays 3"]:
    """Select a reproducible random sample of the pixel rays that intersect the ground patch."""
    rays = camera.compute_rays()[2:-2, 2:-2].reshape(-1, 3)
    rays = rays[rays @ down > MIN_RAY_DEPRESSION]
    ground_points = rays / (rays @ down)[:, None] - down
    ranges = np.linalg.norm(ground_points, axis=-1)
    max_range = max(PATCH_RANGE_HEIGHTS, MIN_PATCH_RANGE_RATIO * ranges.min(initial=MAX_NEAREST_RANGE_HEIGHTS))
    rays = rays[(ranges < max_range) & (np.abs(ground_points[:, 0]) < PATCH_HALF_WIDTH_HEIGHTS)]
    indices = np.random.default_rng(0).permutation(len(rays))[:MAX_PATCH_PIXEL_COUNT]
    return rays[np.sort(indices)].astype(np.float32)


def _extract_texture(grey_image: GreyImage) -> Float[np.ndarray, "height width"]:
    """Apply a difference of Gaussians and normalise the local contrast, so that faint texture has equal weight."""
    image = grey_image.astype(np.float32)
    fine_sigma_px, coarse_sigma_px = BANDPASS_SIGMAS_PX
    detail = cv2.GaussianBlur(image, (0, 0), fine_sigma_px) - cv2.GaussianBlur(image, (0, 0), coarse_sigma_px)
    return detail / np.sqrt(cv2.blur(detail**2, CONTRAST_WINDOW_PX).clip(0) + NOISE_VARIANCE)


def _compute_local_mean(image: Float[np.ndarray, "height width"]) -> Float[np.ndarray, "height width"]:
    return cv2.blur(image, CORRELATION_WINDOW_PX)


def refine_peak_lengths(
    scores: Float[np.ndarray, "steps lengths"], peak_indices: Int[np.ndarray, " steps"]
) -> tuple[Float[np.ndarray, " steps"], Float[np.ndarray, " steps"]]:
    """Return each step's length in camera heights, by parabolic interpolation around its peak, and the peak's score."""
    peak_indices = peak_indices.clip(1, len(STEP_LENGTHS_HEIGHTS) - 2)
    left, peak, right = np.take_along_axis(scores, peak_indices[:, None] + np.arange(-1, 2), 1).T
    offsets = np.clip((right - left) / np.maximum(2 * (2 * peak - left - right), 1e-6), -0.5, 0.5)
    return np.interp(peak_indices + offsets, np.arange(len(STEP_LENGTHS_HEIGHTS)), STEP_LENGTHS_HEIGHTS), peak


def sample_indices(count: int) -> list[int]:
    """Return up to `MAX_SAMPLE_COUNT` evenly spaced indices below `count`."""
    return np.linspace(0, count - 1, min(count, MAX_SAMPLE_COUNT)).round().astype(int).tolist()


def sample_steps(sequence: GreyFrameSequence, first_frames: Sequence[int]) -> list[CameraStep]:
    """Estimate a step from each of `first_frames`, extended until it has enough parallax. Omit those with none."""
    steps = []
    interval_s = 0.0
    last_frame = len(sequence.times_ns) - 1
    for first_frame in first_frames:
        if first_frame >= last_frame:
            continue
        while True:
            second_frame = sequence.find_later_frame(first_frame, interval_s)
            step = sequence.estimate_step(first_frame, second_frame)
            interval_s = (sequence.times_ns[second_frame] - sequence.times_ns[first_frame]) / SECOND_NS
            is_at_limit = 1.5 * interval_s > MAX_SAMPLED_STEP_S or second_frame == last_frame
            if step is None or step.parallax_px > TARGET_PARALLAX_PX or is_at_limit:
                break
            interval_s *= 2
        if step is None or step.parallax_px > 2 * TARGET_PARALLAX_PX:
            interval_s /= 2
        if step and step.direction.any():
            steps.append(step)
    return steps


def sample_moving_steps(steps: Sequence[CameraStep]) -> list[CameraStep]:
    """Return an evenly spaced sample of the `steps` that have a translation."""
    moving_steps = [step for step in steps if step.direction.any()]
    return [moving_steps[index] for index in sample_indices(len(moving_steps))]


def estimate_travel_direction(steps: Sequence[CameraStep]) -> Vector | None:
    """Return the dominant axis of translation, pointing forward; None if there is none, or if it is lateral."""
    directions = np.array([step.direction for step in steps if step.direction.any()])
    if len(directions) < MIN_STEP_COUNT:
        return None
    forward_directions = directions * np.where(directions[:, 2:] < 0, -1, 1)
    median_direction = np.median(forward_directions, 0)
    median_direction /= np.linalg.norm(median_direction)
    is_consistent = np.median(forward_directions @ median_direction) > np.cos(MAX_DIRECTION_DEVIATION_RAD)
    return median_direction if is_consistent and abs(median_direction[0]) < MAX_LATERAL_COMPONENT else None


def estimate_ground_under_vehicle(
    sequence: GreyFrameSequence,
    steps: Sequence[CameraStep],
    forward: Vector,
    lengths_m: Float[np.ndarray, " steps"] | None,
) -> GroundEstimate:
    """Estimate the plane parallel to `forward`. The height requires `lengths_m`, the steps' lengths by odometry."""
    zero_roll_normal = np.cross(forward, [1, 0, 0])
    zero_roll_normal /= np.linalg.norm(zero_roll_normal)
    patch = GroundPatch(sequence, zero_roll_normal, steps)
    normals = Rotation.from_rotvec(CANDIDATE_ROLLS_RAD[:, None] * forward).apply(zero_roll_normal)
    scores = np.zeros((len(CANDIDATE_ROLLS_RAD), len(steps), len(STEP_LENGTHS_HEIGHTS)))
    for index, step in enumerate(steps):
        alignment = step.direction @ forward
        scores[:, index] = patch.compute_scores(step, step.direction * np.sign(alignment), list(normals))
        scores[:, index, STEP_LENGTHS_HEIGHTS * alignment < MIN_SAMPLED_LENGTH_HEIGHTS] = 0
    roll_scores = scores.max(-1).mean(-1)
    roll_index = int(np.argmax(roll_scores - ROLL_PENALTY * roll_scores[0] * (CANDIDATE_ROLLS_RAD != 0)))
    lengths_heights, peak_scores = refine_peak_lengths(scores[roll_index], scores[roll_index].argmax(-1))
    is_observed = peak_scores > MIN_GROUND_SCORE
    if lengths_m is None or is_observed.sum() < max(MIN_STEP_COUNT, len(steps) / 3):
        return GroundEstimate(normals[roll_index])
    heights_m = lengths_m[is_observed] / np.abs(lengths_heights[is_observed]).clip(1e-3)
    height_m = float(np.median(heights_m))
    is_consistent = np.median(np.abs(heights_m - height_m)) < MAX_HEIGHT_DEVIATION * height_m
    return GroundEstimate(normals[roll_index], height_m if is_consistent else None)


def estimate_lowest_plane(clouds: Sequence[OpticalPoints], world_from_camera: Pose) -> GroundEstimate | None:
    """Estimate the camera's mean tilt against the horizontal planes in `clouds`, and its height above the lowest.

    `world_from_camera` has one pose for each cloud. The selected tilt has the most concentrated histogram of heights.
    """
    if len(clouds) < MIN_STEP_COUNT or sum(map(len, clouds)) < MIN_POINT_COUNT:
        return None
    world_clouds = [transform_points(pose, cloud) for pose, cloud in zip(world_from_camera, clouds, strict=True)]
    points = np.concatenate(world_clouds)
    points -= world_from_camera[:, :3, 3].mean(0)
    bin_width_m = RELATIVE_BIN_WIDTH * np.median(np.concatenate(clouds)[:, 2])

    def compute_histogram(down: Vector) -> Float[np.ndarray, " bins"]:
        """Histogram the distances below the camera, without the two bins that collect out-of-range points."""
        bin_indices = (points @ down / bin_width_m).clip(0, HEIGHT_BIN_COUNT).astype(int)
        return gaussian_filter1d(np.bincount(bin_indices, minlength=HEIGHT_BIN_COUNT + 1)[1:-1] / len(points), 1.0)

    pitch_range = slice(*PITCH_RANGE_RAD, TILT_RESOLUTION_RAD)
    roll_range = slice(-MAX_ROLL_RAD, MAX_ROLL_RAD, TILT_RESOLUTION_RAD)
    pitch, roll = np.mgrid[pitch_range, roll_range].reshape(2, -1)
    camera_normals = np.c_[np.sin(roll), np.cos(roll) * np.cos(pitch), np.cos(roll) * np.sin(pitch)]
    world_normals = Rotation.from_matrix(world_from_camera[:, :3, :3]).mean().apply(camera_normals)
    best_index = int(np.argmax([(compute_histogram(normal) ** 2).sum() for normal in world_normals]))
    histogram = compute_histogram(world_normals[best_index])
    peak_indices, _ = find_peaks(histogram, prominence=MIN_RELATIVE_PROMINENCE * histogram.max())
    if not len(peak_indices):
        return None
    bin_centre = peak_indices[-1] + 1.5  # The histogram starts at bin 1.
    return GroundEstimate(camera_normals[best_index], float(bin_centre * bin_width_m))


def estimate_ground_from_orientation(world_from_camera: Pose) -> GroundEstimate | None:
    """Return the camera's mean tilt in a world whose z axis points up; None if the camera is not upright in it."""
    down = -world_from_camera[:, 2, :3].mean(0)
    norm = np.linalg.norm(down)
    pitch = np.arctan2(down[2], down[1])
    if norm < MIN_MEAN_DOWN_NORM or abs(down[0]) > np.sin(MAX_ROLL_RAD):
        return None
    return GroundEstimate(down / norm) if PITCH_RANGE_RAD[0] < pitch < PITCH_RANGE_RAD[1] else None


def triangulate_corners(step: CameraStep, length_m: float) -> OpticalPoints:
    """Return the corners of `step` in its first frame, scaled so that the step is `length_m` long."""
    x, y, inverse_depths = step.points[step.points[:, 2] > MIN_RELATIVE_INVERSE_DEPTH].T
    return np.c_[x, y, np.ones(len(x))] * length_m / inverse_depths[:, None]
