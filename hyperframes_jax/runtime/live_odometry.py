"""Causal monocular visual odometry, for a robot that supplies no poses."""

import numpy as np
from scipy.spatial.transform import Rotation

from hyperframes_jax.clips.ground_plane import (
    STEP_LENGTHS_HEIGHTS,
    CameraStep,
    GreyFrameSequence,
    GroundPatch,
    refine_peak_lengths,
)
from hyperframes_jax.clips.speed_monitor import MAX_DEFICIT_S, MIN_CONFIDENCE, SpeedMonitor
from hyperframes_jax.clips.visual_odometry import MAX_STEP_S, SPEED_CHANGE_COST
from hyperframes_jax.geometry.camera import Camera, Image
from hyperframes_jax.geometry.poses import Pose, invert_pose, make_pose

MIN_HORIZONTAL_NORM = 0.8
"""A unit direction of travel with a shorter horizontal component is replaced by the robot's forward axis."""
MAX_SPEED_CHANGE_COST = 0.25


class LiveOdometry:
    """Estimates each step's rotation and direction from tracked corners, and its length from the ground's texture.

    `camera` is rectified. Read `is_reliable` after each `estimate_pose`. While it is False the pose is wrong by an
    unknown distance: report a fault, return a stale hyperframe and discard the history that was registered with
    previous poses. Keep calling `estimate_pose` on the same object, because it detects the recovery; a new one would
    mistake a collapsed speed estimate for a stationary robot.
    """

    def __init__(self, camera: Camera) -> None:
        self._camera = camera
        self._previous_frame: tuple[Image, int] | None = None
        self._world_from_camera = camera.base_from_camera
        self._speeds_mps = np.zeros(1)
        """The candidate speeds of the last step."""
        self._path_scores = np.zeros(1)
        """For each candidate, the Viterbi score of the best sequence of speeds that ends in it."""
        # There is no speed to extrapolate yet, so the first steps must match the ground.
        self._speed_monitor = SpeedMonitor(float(camera.base_from_camera[2, 3]), deficit_s=MAX_DEFICIT_S)
        self.confidence = 1.0
        """The confidence in the last step, from 0 to 1."""

    @property
    def is_reliable(self) -> bool:
        """Whether the last pose can be used."""
        return self.confidence >= MIN_CONFIDENCE

    def estimate_pose(self, image: Image, timestamp_ns: int) -> Pose:
        """Return `world_from_base` at `image`. The world frame is the base frame of the first image."""
        previous_frame = self._previous_frame
        self._previous_frame = image, timestamp_ns
        if previous_frame is not None:
            previous_image, previous_ns = previous_frame
            images = [previous_image, image]
            frames = GreyFrameSequence(self._camera, np.array([previous_ns, timestamp_ns]), images.__getitem__)
            interval_s = (timestamp_ns - previous_ns) / 1e9
            step = frames.estimate_step(0, 1)
            previous_from_camera, ground_score = self._estimate_motion(frames, step, interval_s)
            translation_m = previous_from_camera[:3, 3]
            speed_mps = float(np.copysign(np.linalg.norm(translation_m), translation_m[2])) / interval_s
            self.confidence = self._speed_monitor.update(step, interval_s, speed_mps, ground_score)
            self._world_from_camera = self._world_from_camera @ previous_from_camera
        return self._world_from_camera @ invert_pose(self._camera.base_from_camera)

    def _estimate_motion(
        self, frames: GreyFrameSequence, step: CameraStep | None, interval_s: float
    ) -> tuple[Pose, float]:
        """Return the camera's motion, and the correlation of the ground's texture under that motion."""
        forward, _, up = self._camera.base_from_camera[:3, :3]
        if step is None:  # Tracking failed, so assume a constant speed.
            speed_mps = self._speeds_mps[self._path_scores.argmax()]
            return make_pose(np.eye(3), forward * speed_mps * min(interval_s, MAX_STEP_S)), 0.0
        if step.flow_px == 0:
            self._speeds_mps = np.zeros(1)
            self._path_scores = np.zeros(1)
            return np.eye(4), 1.0

        direction = _project_direction(step.direction, forward, up)
        height_m = self._camera.base_from_camera[2, 3]
        scores = GroundPatch(frames, -up, []).compute_scores(step, direction, [-up])
        best_index = self._select_speed(height_m * STEP_LENGTHS_HEIGHTS / interval_s, scores[0], interval_s)
        best_score = scores[0, best_index]
        if best_score == scores[0, max(best_index - 1, 0) : best_index + 2].max():
            length_heights = refine_peak_lengths(scores, np.array([best_index]))[0][0]
        else:
            length_heights = STEP_LENGTHS_HEIGHTS[best_index]
        rotation = Rotation.from_rotvec(step.rotation_vector).as_matrix()
        return make_pose(rotation, direction * height_m * length_heights), best_score

    def _select_speed(self, speeds_mps: np.ndarray, ground_scores: np.ndarray, interval_s: float) -> int:
        """Run one forward step of the Viterbi algorithm, and return the index of the best of `speeds_mps`."""
        speed_changes_mps = np.abs(speeds_mps[:, None] - self._speeds_mps)
        transition_costs = np.minimum(SPEED_CHANGE_COST * speed_changes_mps / interval_s, MAX_SPEED_CHANGE_COST)
        path_scores = ground_scores + (self._path_scores - transition_costs).max(1)
        self._speeds_mps = speeds_mps
        self._path_scores = path_scores - path_scores.max()
        return int(path_scores.argmax())


def _project_direction(direction: np.ndarray, forward: np.ndarray, up: np.ndarray) -> np.ndarray:
    """Return `direction` as a unit vector perpendicular to `up`, with the sign that agrees with `forward`."""
    horizontal = direction - up * (direction @ up)
    norm = np.linalg.norm(horizontal)
    horizontal = horizontal / norm if norm > MIN_HORIZONTAL_NORM else forward
    return horizontal if horizontal @ forward >= 0 else -horizontal
