"""Consistency checks of a clip's calibration, odometry and clocks against its own images and scans."""

from collections.abc import Sequence
from dataclasses import dataclass

from hyperframes_jax.clips.checks.diagnosis import CameraComparison, diagnose_camera
from hyperframes_jax.clips.checks.findings import Finding
from hyperframes_jax.clips.checks.motion import CornerTracks, track_clip
from hyperframes_jax.clips.checks.odometry import is_tilted
from hyperframes_jax.clips.checks.scans import ScanStack, check_stacks, stack_scans
from hyperframes_jax.clips.checks.timing import check_dropped_frames, check_plausible_ranges
from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.core.errors import InputError

__all__ = ["CheckReport", "Finding", "check_clip", "require_teachable"]


@dataclass(frozen=True)
class CheckReport:
    """The findings of `check_clip`, and the measurements from which they were derived."""

    clip: Clip
    findings: list[Finding]
    comparisons: list[CameraComparison]
    """One per camera."""
    stacks: list[ScanStack]

    @property
    def faults(self) -> list[Finding]:
        """The findings that make the clip unusable for training."""
        return [finding for finding in self.findings if finding.fault]

    @property
    def notes(self) -> list[Finding]:
        """The findings that are only informative."""
        return [finding for finding in self.findings if not finding.fault]

    @property
    def tracks(self) -> list[CornerTracks]:
        """Each camera's tracks, which `check_clip` can reuse."""
        return [comparison.tracks for comparison in self.comparisons]

    def require_no_faults(self) -> None:
        """Raise an `InputError` that lists the faults, if there are any."""
        if self.faults:
            raise InputError(f"{self.clip.path}: " + "\n  ".join(map(str, self.faults)))


def check_clip(clip: Clip, scans: bool = True, tracks: Sequence[CornerTracks] | None = None) -> CheckReport:
    """Compare each camera's images, and the scans, with the clip's odometry. Labels are never read.

    Args:
        clip: The clip to check.
        scans: Whether to read and check the scans.
        tracks: The `tracks` of a previous report on the same images, to test other poses or calibrations quickly.
    """
    tracks = tracks or [track_clip(clip, camera_index) for camera_index in range(len(clip.cameras))]
    comparisons = [
        CameraComparison.from_tracks(clip, camera_index, camera_tracks)
        for camera_index, camera_tracks in enumerate(tracks)
    ]
    findings = [finding for finding in (check_plausible_ranges(clip), check_dropped_frames(clip)) if finding]
    for comparison in comparisons:
        poses_confirmed = any(other.confirms_poses for other in comparisons if other is not comparison)
        findings += diagnose_camera(clip, comparison, poses_confirmed)

    has_faults = any(finding.fault for finding in findings)
    stacks = stack_scans(clip) if scans else []
    findings += check_stacks(stacks, has_other_faults=has_faults)
    if not has_faults and is_tilted(clip.world_from_base):
        message = "the robot is not upright in its world. Give poses in a world whose z points up"
        findings.append(Finding("tilted world", message, fault=False))
    return CheckReport(clip, findings, comparisons, stacks)


def require_teachable(clip: Clip) -> list[Finding]:
    """Raise `InputError` if `clip` has a fault, or else return its notes. Scans and labels are not read."""
    report = check_clip(clip, scans=False)
    report.require_no_faults()
    return report.notes
