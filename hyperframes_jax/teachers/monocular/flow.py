"""Dense optical flow of one camera's video, and the refinement of its odometry on tracked corners.

The flow is Dense Inverse Search (Kroeger et al., 2016). Refinement changes each step's rotation and direction, and
keeps its length, which one camera cannot observe.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Float, Int, Int8
from numpy import float32
from scipy.spatial.transform import Rotation

from hyperframes_jax.geometry.camera import Camera, Image
from hyperframes_jax.geometry.multiview import GreyImage, Pixels
from hyperframes_jax.geometry.poses import Pose, invert_pose, make_pose
from hyperframes_jax.kernels.intrinsics import compiled, inlined
from hyperframes_jax.teachers.encoded_clip import map_in_threads

Field = Float[np.ndarray, "rows columns"]
Flow = Float[np.ndarray, "rows columns 2"]

OUT_OF_IMAGE_ERROR_PX = 1e3
"""The forward-backward error assigned to a pixel that has left the image."""
HIGH_PASS_WINDOW_PX = 11

MAX_FLOW_DISAGREEMENT_PX = 0.7
MIN_CORNER_TRACKS = 30
MIN_BASELINE_M = 0.01
"""A shorter step has no usable epipolar geometry, and is fitted as a pure rotation."""
TRACK_NOISE_PX = 0.15
ROTATION_PRIOR_RAD = 0.001
DIRECTION_PRIOR_RAD = 0.01
"""The standard deviations of the error in one odometry step's rotation, and in its direction."""
CAUCHY_SCALES = (6.0, 1.5)
"""In standard deviations. The wide scale converges from afar; the narrow one rejects corners on movers."""
REWEIGHTING_ITERATION_COUNT = 8
FINITE_DIFFERENCE_STEP = 0.01


class FlowChain(NamedTuple):
    """Consecutive steps away from one frame, as arrays for the Numba kernels."""

    outward_flows: Float[np.ndarray, "pairs rows columns 2"]
    return_flows: Float[np.ndarray, "pairs rows columns 2"]
    pair_indices: Int[np.ndarray, " steps"]
    """The index of each step's flows."""
    frames: Int[np.ndarray, " steps"]
    """The frame at which each step ends."""
    projections: Float[np.ndarray, "steps 3 4"]
    """From a static pixel's `(x, y, 1, inverse depth)` to its homogeneous pixel in each of `frames`."""


@dataclass(frozen=True)
class FlowSequence:
    """A window of one camera's video, with its optical flow and refined poses."""

    camera: Camera
    """At half the encoder's resolution, which is that of the flow and of all per-pixel fields."""
    times_s: Float[np.ndarray, " frames"]
    world_from_camera: Float[np.ndarray, "frames 4 4"]
    """The world frame is the base frame of the first image."""
    high_pass_images: Int8[np.ndarray, "frames 2*rows 2*columns"]
    """Grey levels minus their local mean, which is nearly independent of exposure; at the encoder's resolution."""
    forward_flows: Float[np.ndarray, "frames-1 rows columns 2"]
    """From frame `i` to `i + 1`."""
    backward_flows: Float[np.ndarray, "frames-1 rows columns 2"]
    """From frame `i + 1` to `i`."""

    def __len__(self) -> int:
        return len(self.times_s)

    @property
    def camera_height_m(self) -> float:
        """The camera's height above the base frame's ground plane."""
        return self.camera.base_from_camera[2, 3]

    @cached_property
    def rays(self) -> Float[np.ndarray, "rows columns 3"]:
        """The optical ray through each pixel, with z = 1."""
        return self.camera.compute_rays().astype(np.float32)

    @cached_property
    def pixels(self) -> Flow:
        """The x and y of each pixel."""
        return self.camera.project(self.rays).astype(np.float32)

    @cached_property
    def world_from_base(self) -> Float[np.ndarray, "frames 4 4"]:
        """The refined poses of the base frame."""
        return self.world_from_camera @ invert_pose(self.camera.base_from_camera)

    def find_nearest_frame(self, time_s: float) -> int:
        """Return the index of the frame nearest to `time_s`."""
        return int(np.abs(self.times_s - time_s).argmin())

    def build_chain(self, frame: int, direction: int, max_steps: int) -> FlowChain:
        """Build the chain from `frame` through up to `max_steps` later frames, or earlier ones if `direction` is -1."""
        frames = np.arange(frame + direction, frame + direction * (max_steps + 1), direction)
        frames = frames[(frames >= 0) & (frames < len(self))]
        other_from_frame = invert_pose(self.world_from_camera[frames]) @ self.world_from_camera[frame]
        projections = self.camera.intrinsics @ other_from_frame[:, :3]
        projections[..., :3] = projections[..., :3] @ np.linalg.inv(self.camera.intrinsics)
        outward_flows, return_flows = (self.forward_flows, self.backward_flows)[::direction]
        return FlowChain(outward_flows, return_flows, frames - (direction > 0), frames, projections.astype(np.float32))


def compute_flow_sequence(
    camera: Camera, images: Sequence[Image], world_from_base: Pose, times_s: np.ndarray
) -> FlowSequence:
    """Compute the flow between consecutive rectified `images`, and refine the odometry `world_from_base` on it."""
    grey_images = [cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in images]
    world_from_camera = world_from_base @ camera.base_from_camera
    half_camera = camera.resize(camera.width // 2, camera.height // 2)
    half_size = (half_camera.width, half_camera.height)
    pair_count = len(images) - 1
    forward_flows, backward_flows = np.empty((2, pair_count, half_camera.height, half_camera.width, 2), np.float32)

    def process_pair(index: int) -> Pose:
        """Store the flows between images `index` and `index + 1`, and return the refined `second_from_first`."""
        first, second = grey_images[index : index + 2]
        forward_flow = _compute_dense_flow(first, second)
        backward_flow = _compute_dense_flow(second, first)
        forward_flows[index] = cv2.resize(forward_flow, half_size, interpolation=cv2.INTER_AREA) / 2
        backward_flows[index] = cv2.resize(backward_flow, half_size, interpolation=cv2.INTER_AREA) / 2
        second_from_first = invert_pose(world_from_camera[index + 1]) @ world_from_camera[index]
        return refine_odometry_step(camera, first, second, forward_flow, second_from_first)

    steps = map_in_threads(process_pair, range(pair_count))
    refined_poses = np.stack(list(accumulate(map(invert_pose, steps), np.matmul, initial=camera.base_from_camera)))
    high_pass_images = np.stack(
        [cv2.subtract(image, cv2.blur(image, (HIGH_PASS_WINDOW_PX,) * 2), dtype=cv2.CV_8S) for image in grey_images]
    )
    return FlowSequence(half_camera, times_s, refined_poses, high_pass_images, forward_flows, backward_flows)


def _compute_dense_flow(first: GreyImage, second: GreyImage) -> Flow:
    matcher = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    matcher.setFinestScale(0)
    matcher.setPatchStride(4)
    matcher.setGradientDescentIterations(8)
    matcher.setVariationalRefinementIterations(1)
    return matcher.calc(first, second, None)  # ty: ignore[no-matching-overload]  # None: no initial flow


def _track_corners_from_flow(first: GreyImage, second: GreyImage, flow: Flow) -> tuple[Pixels, Pixels]:
    """Track corners with Lucas-Kanade, initialised from the dense `flow`, and keep those that agree with it."""
    corners = cv2.goodFeaturesToTrack(first, maxCorners=400, qualityLevel=0.005, minDistance=8)
    if corners is None:
        return np.empty((0, 2)), np.empty((0, 2))
    corners = corners.reshape(-1, 2)
    predicted = corners + flow[corners[:, 1].astype(int), corners[:, 0].astype(int)]
    tracked, status, _ = cv2.calcOpticalFlowPyrLK(
        first, second, corners, predicted.copy(), winSize=(11, 11), maxLevel=0, flags=cv2.OPTFLOW_USE_INITIAL_FLOW
    )
    is_valid = (status.ravel() > 0) & (np.linalg.norm(tracked - predicted, axis=-1) < MAX_FLOW_DISAGREEMENT_PX)
    return corners[is_valid], tracked[is_valid]


def refine_odometry_step(
    camera: Camera, first: GreyImage, second: GreyImage, flow: Flow, second_from_first: Pose
) -> Pose:
    """Minimise the robust epipolar error of tracked corners, with the odometry `second_from_first` as the prior."""
    first_rays, second_rays = map(camera.unproject, _track_corners_from_flow(first, second, flow))
    if len(first_rays) < MIN_CORNER_TRACKS or np.allclose(second_from_first, np.eye(4), atol=1e-9):
        return second_from_first
    baseline_m = np.linalg.norm(second_from_first[:3, 3])

    def apply_correction(correction: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rotation and translation after `correction`: two rotation vectors, in units of their priors."""
        rotation_vectors = [correction[:3] * ROTATION_PRIOR_RAD, correction[3:] * DIRECTION_PRIOR_RAD]
        rotation_change, direction_change = Rotation.from_rotvec(rotation_vectors).as_matrix()
        return rotation_change @ second_from_first[:3, :3], direction_change @ second_from_first[:3, 3]

    def compute_residuals(correction: np.ndarray) -> np.ndarray:
        rotation, translation = apply_correction(correction)
        rotated_rays = first_rays @ rotation.T
        if baseline_m < MIN_BASELINE_M:
            errors = (rotated_rays[:, :2] / rotated_rays[:, 2:] - second_rays[:, :2]).ravel()
        else:
            lines = rotated_rays @ np.cross(translation, np.eye(3))
            errors = (lines * second_rays).sum(1) / (np.hypot(lines[:, 0], lines[:, 1]) + 0.01 * baseline_m)
        return np.concatenate([errors * camera.intrinsics[0, 0] / TRACK_NOISE_PX, correction])

    correction = np.zeros(6)
    for scale in CAUCHY_SCALES:  # the correction is small, so one linearisation per scale suffices
        residuals = compute_residuals(correction)
        differences = [compute_residuals(correction + FINITE_DIFFERENCE_STEP * axis) - residuals for axis in np.eye(6)]
        jacobian = np.stack(differences) / FINITE_DIFFERENCE_STEP
        update = np.zeros(6)
        for _ in range(REWEIGHTING_ITERATION_COUNT):
            weighted_jacobian = jacobian / (1 + ((residuals + update @ jacobian) / scale) ** 2)
            update = -np.linalg.solve(weighted_jacobian @ jacobian.T, weighted_jacobian @ residuals)
        correction += update
    return make_pose(*apply_correction(correction))


def sample_field(field: np.ndarray, pixels: Flow) -> np.ndarray:
    """Interpolate `field` bilinearly at `pixels`. The result is 0 more than one pixel outside the image."""
    values = cv2.remap(field, pixels[..., 0], pixels[..., 1], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    height, width = field.shape[:2]
    values[cv2.inRange(pixels, np.array([-1.0, -1.0]), np.array([width, height], float)) == 0] = 0
    return values


@inlined
def _interpolate_flow(flows: np.ndarray, pair_index: int, x: float32, y: float32) -> tuple[float32, float32]:
    """Interpolate `flows[pair_index]` bilinearly, clamping to the border. Unsigned indices need no wraparound check."""
    x = min(max(x, float32(0)), float32(flows.shape[2] - 1.001))
    y = min(max(y, float32(0)), float32(flows.shape[1] - 1.001))
    pair = np.uint32(pair_index)
    top, left = np.uint32(y), np.uint32(x)
    bottom, right = np.uint32(top + 1), np.uint32(left + 1)
    y_fraction, x_fraction = y - float32(top), x - float32(left)
    bottom_right_weight = y_fraction * x_fraction
    top_left_weight = float32(1) - y_fraction - x_fraction + bottom_right_weight
    top_right_weight = x_fraction - bottom_right_weight
    bottom_left_weight = y_fraction - bottom_right_weight
    return (
        top_left_weight * flows[pair, top, left, 0]
        + top_right_weight * flows[pair, top, right, 0]
        + bottom_left_weight * flows[pair, bottom, left, 0]
        + bottom_right_weight * flows[pair, bottom, right, 0],
        top_left_weight * flows[pair, top, left, 1]
        + top_right_weight * flows[pair, top, right, 1]
        + bottom_left_weight * flows[pair, bottom, left, 1]
        + bottom_right_weight * flows[pair, bottom, right, 1],
    )


@compiled
def advance_tracks(chain: FlowChain, step: int, tracks: Float[np.ndarray, "3 rows columns"]) -> None:
    """Update each pixel's x, y and maximum forward-backward error in `tracks` by one step. Step 0 initialises them."""
    _, height, width = tracks.shape
    pair_index = chain.pair_indices[step]
    outward_flows, return_flows = chain.outward_flows, chain.return_flows
    for row in range(height):
        for column in range(width):
            if step:
                x, y, max_error = tracks[0, row, column], tracks[1, row, column], tracks[2, row, column]
            else:
                x, y, max_error = float32(column), float32(row), float32(0)
            flow_x, flow_y = _interpolate_flow(outward_flows, pair_index, x, y)
            next_x, next_y = x + flow_x, y + flow_y
            return_x, return_y = _interpolate_flow(return_flows, pair_index, next_x, next_y)
            if (next_x >= -1) & (next_x <= width) & (next_y >= -1) & (next_y <= height):
                error = np.sqrt((flow_x + return_x) ** 2 + (flow_y + return_y) ** 2)
            else:
                error = float32(OUT_OF_IMAGE_ERROR_PX)
            tracks[0, row, column] = next_x
            tracks[1, row, column] = next_y
            tracks[2, row, column] = max(max_error, error)


@inlined
def project_at_infinity(projection: np.ndarray, row: int, column: int) -> tuple[float, float, float]:
    """Apply one of `FlowChain.projections` to a pixel at inverse depth 0. The result is homogeneous."""
    x, y = float32(column), float32(row)
    return (
        projection[0, 0] * x + projection[0, 1] * y + projection[0, 2],
        projection[1, 0] * x + projection[1, 1] * y + projection[1, 2],
        projection[2, 0] * x + projection[2, 1] * y + projection[2, 2],
    )
