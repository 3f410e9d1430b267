"""Diagnose one camera: correct each known error, and report the one whose correction makes odometry fit the images.

The corrections of the intrinsics are here. Those of the mounting and the poses are in `odometry`, and the clock's is in
`timing`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float

from hyperframes_jax.clips.checks.findings import (
    MIN_PAIR_COUNT,
    Finding,
    MotionAgreement,
    check_motion_mismatch,
    has_enough_pairs,
    is_significant_gain,
)
from hyperframes_jax.clips.checks.motion import MIN_IMAGE_SIDE_PX, CornerTracks, measure_motion
from hyperframes_jax.clips.checks.odometry import (
    check_mounting,
    check_speed_collapse,
    has_speed_drop,
    is_tilted,
    propose_mountings,
    propose_poses,
)
from hyperframes_jax.clips.checks.timing import (
    ClockFit,
    check_parallax,
    check_repeated_frames,
    check_scale,
    fit_clock_offset,
)
from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.geometry.camera import Camera

MIN_GAIN = 0.6
"""An error is reported only if its correction reduces the mean cost by this much."""
COST_TOLERANCE = 0.15
"""Among corrections whose mean costs are this close, the one that is more likely a priori is reported."""
MAX_CONFIRMING_COST = 1.5

SUSPECT_OFFSET_FRACTION = 0.07
"""A principal point this far from the image's centre suggests another resolution, although a crop also moves it."""
MAX_OFFSET_FRACTION = 0.1
UNIFORM_SCALE_LOG_TOLERANCE = 0.15
MIN_FOCAL_FACTOR = 1.2
MAX_FOCAL_FACTOR = 5.0


@dataclass(frozen=True)
class CameraComparison:
    """The comparison of one camera's images with the clip's odometry, as recorded."""

    camera_index: int
    tracks: CornerTracks
    agreement: MotionAgreement
    clock_fit: ClockFit | None

    @classmethod
    def from_tracks(cls, clip: Clip, camera_index: int, tracks: CornerTracks) -> "CameraComparison":
        """Measure the image motion in `tracks`, and compare it with the poses of `clip`."""
        camera = clip.cameras[camera_index]
        motion = measure_motion(tracks, camera, clip.world_from_base)
        agreement = MotionAgreement(motion, clip.world_from_base[motion.frames], camera.base_from_camera)
        return cls(camera_index, tracks, agreement, fit_clock_offset(clip, agreement))

    @property
    def confirms_poses(self) -> bool:
        """Whether this camera translates and agrees with the odometry, so that the poses are correct."""
        has_translation = has_enough_pairs(self.agreement.motion.has_translation)
        return has_translation and self.agreement.cost.mean() < MAX_CONFIRMING_COST


def diagnose_camera(clip: Clip, comparison: CameraComparison, poses_confirmed: bool) -> list[Finding]:
    """Return one camera's findings up to its first fault, which invalidates all later measurements.

    With `poses_confirmed` by another camera, no correction of the poses is tried.
    """
    camera_name = clip.cameras[comparison.camera_index].name
    findings = []
    for finding in filter(None, _run_checks(clip, comparison, poses_confirmed)):
        findings.append(replace(finding, camera=camera_name))
        if finding.fault:
            break
    return findings


def _run_checks(clip: Clip, comparison: CameraComparison, poses_confirmed: bool) -> Iterator[Finding | None]:
    """Lazily yield the result of each check, in order of precedence."""
    camera = clip.cameras[comparison.camera_index]
    agreement = comparison.agreement
    is_comparable = len(agreement.motion) >= MIN_PAIR_COUNT
    yield check_repeated_frames(clip, comparison.camera_index, agreement)

    collapse = None
    if len(clip) > MIN_PAIR_COUNT:
        collapse = check_speed_collapse(clip, comparison.camera_index, comparison.tracks)
    if clip.pose_source == "video":  # Such poses cannot have another clock, unit or axis convention.
        yield collapse
    if is_comparable:
        explanation = _find_best_explanation(clip, comparison, poses_confirmed)
        if collapse and explanation and explanation.kind == "clock offset" and has_speed_drop(clip):
            yield collapse
        yield explanation

    yield check_mounting(camera, agreement)
    if not (has_enough_pairs(agreement.motion.has_translation) and agreement.is_consistent):
        yield _check_principal_point(camera)
    yield check_scale(agreement)
    if is_comparable:
        yield check_parallax(agreement)
        yield check_motion_mismatch(agreement)
    yield collapse
    if not is_comparable:
        message = (
            "too few corners could be tracked to compare the images with the odometry. That takes "
            f"{MIN_PAIR_COUNT + 1} sharp, textured frames in close succession, {MIN_IMAGE_SIDE_PX} pixels wide or more"
        )
        yield Finding("not compared", message, fault=False)


def _find_best_explanation(clip: Clip, comparison: CameraComparison, poses_confirmed: bool) -> Finding | None:
    """Return the finding of the first correction whose cost is within `COST_TOLERANCE` of the lowest, if any."""
    recorded = comparison.agreement
    clock_fit = comparison.clock_fit
    hypotheses: list[tuple[Finding, MotionAgreement]] = []
    if clock_fit is not None:
        clock_finding = clock_fit.to_finding()
        if clock_finding is not None and clock_fit.corrected_agreement.is_consistent:
            hypotheses.append((clock_finding, clock_fit.corrected_agreement))
    if recorded.cost.mean() > MIN_GAIN or is_tilted(recorded.world_from_base):
        corrections = _propose_corrections(clip, comparison, poses_confirmed)
        hypotheses += [
            (finding, corrected) for finding, corrected in corrections if _is_improvement(corrected, recorded)
        ]
    max_cost = min((corrected.cost.mean() for _, corrected in hypotheses), default=0) + COST_TOLERANCE
    return next((finding for finding, corrected in hypotheses if corrected.cost.mean() <= max_cost), None)


def _propose_corrections(
    clip: Clip, comparison: CameraComparison, poses_confirmed: bool
) -> Iterator[tuple[Finding, MotionAgreement]]:
    """Yield each known error of the intrinsics, the mounting and the poses, with the agreement after correcting it."""
    camera = clip.cameras[comparison.camera_index]
    recorded = comparison.agreement
    for finding, corrected_camera in _propose_intrinsics(camera, recorded):
        motion = measure_motion(comparison.tracks, corrected_camera, clip.world_from_base)
        yield finding, replace(recorded, motion=motion)
    if not has_enough_pairs(recorded.motion.has_translation):
        return
    for finding, base_from_camera in propose_mountings(camera.base_from_camera):
        yield finding, replace(recorded, base_from_camera=base_from_camera)
    if not poses_confirmed:
        for finding, poses in propose_poses(recorded.world_from_base, clip.world_from_base[0], camera.base_from_camera):
            yield finding, replace(recorded, world_from_base=poses)


def _is_improvement(corrected: MotionAgreement, recorded: MotionAgreement) -> bool:
    """Whether `corrected` is consistent, and either fits significantly better or makes a tilted robot upright.

    The second condition is needed on a straight path, where an inverted robot fits the images equally well.
    """
    gains = recorded.cost - corrected.cost
    removes_tilt = is_tilted(recorded.world_from_base) and not is_tilted(corrected.world_from_base)
    is_better = (removes_tilt and gains.mean() > -COST_TOLERANCE) or is_significant_gain(
        gains, MIN_GAIN, recorded.cost.mean()
    )
    return is_better and corrected.is_consistent


def _propose_intrinsics(camera: Camera, agreement: MotionAgreement) -> Iterator[tuple[Finding, Camera]]:
    """Yield `camera` rescaled to centre its principal point, and with the focal length that fits the odometry."""
    offset = _compute_principal_point_offset(camera)
    if np.abs(offset).max() > SUSPECT_OFFSET_FRACTION and (offset > -0.5).all():
        scale_x, scale_y = 0.5 / (offset + 0.5)
        if abs(np.log(scale_x / scale_y)) < UNIFORM_SCALE_LOG_TOLERANCE:
            scale_y = scale_x
        intrinsics = np.diag([scale_x, scale_y, 1]) @ camera.intrinsics
        yield _describe_principal_point(camera), replace(camera, intrinsics=intrinsics)

    # The apparent pitch and yaw are inversely proportional to the assumed focal length.
    image_rotations = agreement.motion.rotation_vectors[:, :2]
    odometry_rotations = agreement.rotation_vectors[:, :2]
    factor = float((image_rotations * odometry_rotations).sum() / ((odometry_rotations**2).sum() + 1e-12))
    if factor > 0 and MIN_FOCAL_FACTOR < max(factor, 1 / factor) < MAX_FOCAL_FACTOR:
        focal_px = camera.intrinsics[0, 0]
        message = (
            f"the images rotate {factor:.2f} times as fast as the odometry, so the focal length is nearer "
            f"{focal_px * factor:.0f} than {focal_px:.0f} pixels. Calibrate at {camera.width}x{camera.height}"
        )
        corrected_camera = replace(camera, intrinsics=camera.intrinsics @ np.diag([factor, factor, 1]))
        yield Finding("intrinsics for another resolution", message, estimate=factor), corrected_camera


def _check_principal_point(camera: Camera) -> Finding | None:
    """Report an off-centre principal point that the image motion cannot confirm as a crop.

    It is a fault if it is outside the image, or offset in the same direction on both axes, as by another resolution.
    """
    offset = _compute_principal_point_offset(camera)
    if np.abs(offset).max() <= MAX_OFFSET_FRACTION:
        return None
    is_rescaled = offset.min() > SUSPECT_OFFSET_FRACTION or offset.max() < -SUSPECT_OFFSET_FRACTION
    is_outside_image = np.abs(offset).max() > 0.5
    return replace(_describe_principal_point(camera), fault=bool(is_rescaled or is_outside_image))


def _compute_principal_point_offset(camera: Camera) -> Float[np.ndarray, "2"]:
    """Return the principal point's offset from the image's centre, as fractions of the width and the height."""
    return (camera.intrinsics[:2, 2] + 0.5) / (camera.width, camera.height) - 0.5


def _describe_principal_point(camera: Camera) -> Finding:
    """Return the finding that names the resolution at which the principal point of `camera` would be centred."""
    cx, cy = camera.intrinsics[:2, 2]
    implied_width = 2 * cx + 1
    implied_height = 2 * cy + 1
    factor = camera.width / max(implied_width, 1)
    return Finding(
        "intrinsics for another resolution",
        f"the principal point ({cx:.0f}, {cy:.0f}) suits images of about {implied_width:.0f}x{implied_height:.0f}, but "
        f"these are {camera.width}x{camera.height}. Calibrate at this size, or scale fx, fy, cx and cy "
        f"(by about {factor:.2f})",
        estimate=float(factor),
    )
