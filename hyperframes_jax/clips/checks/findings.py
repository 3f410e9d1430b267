"""`Finding`, the result of a check, and `MotionAgreement`, the comparison of odometry and images behind most checks."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from jaxtyping import Bool, Float
from scipy.spatial.transform import Rotation

from hyperframes_jax.clips.checks.motion import ImageMotion
from hyperframes_jax.geometry.poses import Pose, invert_pose

FindingType = Literal[
    "inverted extrinsic",
    "inverted poses",
    "body axes given as optical",
    "optical axes given as body",
    "wrong quaternion order",
    "implausible mounting",
    "tilted world",
    "intrinsics for another resolution",
    "motion mismatch",
    "collapsed speed",
    "clock offset",
    "likely wrong unit",
    "dropped frames",
    "repeated frames",
    "too little parallax",
    "doubled wall",
    "doubled ground",
    "not compared",
]
PerPair = Float[np.ndarray, "*batch pairs"]

MIN_PAIR_COUNT = 3
MIN_PAIR_FRACTION = 0.3
"""One large mover can distort a smaller fraction of the pairs."""
MIN_RELATIVE_GAIN = 0.2

ROTATION_NOISE_RAD = 0.0015
DIRECTION_NOISE_RAD = np.radians(3)
POSITION_NOISE_M = 0.01
STATIONARY_STEP_M = 1e-6
MAX_DIRECTION_ERROR_RAD = np.radians(20)
DIRECTION_NOTE_RAD = np.radians(5)
MAX_YAW_ERROR_RAD = 0.02
MIN_DEGREES_YAW_RATIO = 15
"""Odometry that rotates this many times faster than the images probably has its angles in degrees."""


@dataclass(frozen=True)
class Finding:
    """One problem that a check detected in a clip."""

    kind: FindingType
    message: str
    """What was measured, and what to change."""
    fault: bool = True
    """Whether the clip is rejected. Otherwise the finding is a note."""
    camera: str | None = None
    """The name of the camera, if the finding concerns one."""
    estimate: float | None = None
    """A clock offset in seconds, a gap between scans in metres, a scale factor, or a frame count."""

    def __str__(self) -> str:
        camera_label = f" (camera {self.camera})" if self.camera else ""
        return f"{self.kind}{camera_label}: {self.message}"


@dataclass(frozen=True)
class MotionAgreement:
    """Compares the image `motion` with one interpretation of the odometry, or with a batch of them."""

    motion: ImageMotion
    world_from_base: Float[np.ndarray, "*batch pairs 2 4 4"]
    base_from_camera: Pose

    @cached_property
    def odometry_steps(self) -> Pose:
        """The camera's `first_from_second` in each pair, by odometry."""
        world_from_camera = self.world_from_base @ self.base_from_camera
        return invert_pose(world_from_camera[..., 0, :, :]) @ world_from_camera[..., 1, :, :]

    @cached_property
    def rotation_vectors(self) -> Float[np.ndarray, "*batch pairs 3"]:
        """The rotation of `odometry_steps`."""
        rotations = self.odometry_steps[..., :3, :3]
        return Rotation.from_matrix(rotations.reshape(-1, 3, 3)).as_rotvec().reshape(rotations.shape[:-1])

    @cached_property
    def length_m(self) -> PerPair:
        """The length of the translation of `odometry_steps`."""
        return np.linalg.norm(self.odometry_steps[..., :3, 3], axis=-1)

    @cached_property
    def direction_error_rad(self) -> PerPair:
        """The angle between the two translations: 0 if the images show none, and pi/2 if only the images show one."""
        projections_m = (self.odometry_steps[..., :3, 3] * self.motion.directions).sum(-1)
        cosines = projections_m / np.maximum(self.length_m, STATIONARY_STEP_M)
        return np.arccos(cosines.clip(-1, 1)) * self.motion.has_translation

    @cached_property
    def rotation_cost(self) -> PerPair:
        """The Cauchy loss of the difference between the two rotations."""
        squared_errors = ((self.rotation_vectors - self.motion.rotation_vectors) ** 2).sum(-1)
        return np.log1p(squared_errors / ROTATION_NOISE_RAD**2)

    @cached_property
    def cost(self) -> PerPair:
        """The Cauchy loss of rotation and direction. It is below about 1 where both agree within their noise."""
        return self.rotation_cost + np.log1p((self.direction_error_rad / DIRECTION_NOISE_RAD) ** 2)

    @property
    def yaws(self) -> tuple[PerPair, PerPair]:
        """The rotation about the base's z axis, by the images and by odometry."""
        vertical_axis = self.base_from_camera[2, :3]
        return self.motion.rotation_vectors @ vertical_axis, self.rotation_vectors @ vertical_axis

    @property
    def has_direction_mismatch(self) -> bool:
        """Whether the direction is wrong in most pairs that show a translation."""
        uncertainty_rad = POSITION_NOISE_M / np.maximum(self.length_m, STATIONARY_STEP_M)
        tolerance_rad = MAX_DIRECTION_ERROR_RAD + np.minimum(uncertainty_rad, MAX_DIRECTION_ERROR_RAD)
        is_wrong = self.direction_error_rad > tolerance_rad
        return has_enough_pairs(is_wrong) and is_wrong.sum() > self.motion.has_translation.sum() / 2

    @property
    def has_yaw_mismatch(self) -> bool:
        """Whether the yaw is wrong in enough pairs. Roll and pitch are ignored, because wheel odometry has neither."""
        image_yaws, odometry_yaws = self.yaws
        tolerance_rad = np.maximum(MAX_YAW_ERROR_RAD, np.maximum(np.abs(image_yaws), np.abs(odometry_yaws)) / 2)
        return has_enough_pairs(np.abs(image_yaws - odometry_yaws) > tolerance_rad)

    @property
    def is_consistent(self) -> bool:
        """Whether neither the direction nor the yaw is mismatched."""
        return not (self.has_direction_mismatch or self.has_yaw_mismatch)


def has_enough_pairs(mask: Bool[np.ndarray, " pairs"]) -> bool:
    """Whether `mask` selects at least `MIN_PAIR_COUNT` pairs, and at least `MIN_PAIR_FRACTION` of all pairs."""
    return bool(mask.sum() >= max(MIN_PAIR_COUNT, MIN_PAIR_FRACTION * len(mask)))


def is_significant_gain(gains: PerPair, min_gain: float, cost: float) -> bool:
    """Whether the mean of `gains` exceeds `min_gain`, and `MIN_RELATIVE_GAIN * cost` by two standard errors."""
    if len(gains) < MIN_PAIR_COUNT:
        return False
    confidence_margin = 2 * gains.std(ddof=1) / np.sqrt(len(gains))
    return bool(gains.mean() > max(min_gain, MIN_RELATIVE_GAIN * cost + confidence_margin))


def check_motion_mismatch(agreement: MotionAgreement) -> Finding | None:
    """Describe a disagreement between the odometry and the images that no known error explains."""
    has_translation = agreement.motion.has_translation
    if agreement.has_direction_mismatch and np.median(agreement.length_m[has_translation]) < STATIONARY_STEP_M:
        return Finding(
            "motion mismatch",
            "the images show motion while the odometry is constant. Import the clip with its poses, not as stationary",
        )

    image_yaws, odometry_yaws = np.abs(agreement.yaws)
    if agreement.has_yaw_mismatch and np.median(odometry_yaws) > MIN_DEGREES_YAW_RATIO * np.median(image_yaws):
        return Finding(
            "likely wrong unit",
            "the odometry rotates much faster than the images. If its angles are degrees, convert them to radians",
        )

    error_rad = np.median(agreement.direction_error_rad[has_translation]) if has_enough_pairs(has_translation) else 0.0
    direction_symptom = f"travels {np.degrees(error_rad):.0f}° away from"
    if not agreement.is_consistent:
        symptom = direction_symptom if agreement.has_direction_mismatch else "rotates differently from"
        return Finding(
            "motion mismatch",
            f"the odometry {symptom} the images. Check that the poses belong to these images, that their axes are "
            "right-handed, and which way base_from_camera points the camera",
        )
    if error_rad > DIRECTION_NOTE_RAD:
        return Finding(
            "motion mismatch",
            f"the odometry {direction_symptom} the images. Correct the camera's pitch and yaw until the drawn horizon "
            "fits, or smooth the odometry if it jitters",
            fault=False,
        )
    return None
