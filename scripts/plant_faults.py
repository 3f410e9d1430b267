"""Inject known faults into clean clips, and print how many `hyperframes check` names, as on the results page.

Usage: python scripts/plant_faults.py CLIP...
"""

import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from hyperframes_jax.clips.checks import CheckReport, check_clip
from hyperframes_jax.clips.checks.findings import FindingType, has_enough_pairs
from hyperframes_jax.clips.checks.odometry import shift_quaternions
from hyperframes_jax.clips.checks.scans import list_scanned_frames
from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.geometry.poses import (
    BASE_FROM_OPTICAL,
    Pose,
    compute_yaw,
    invert_pose,
    make_planar_pose,
    make_pose,
)
from hyperframes_jax.geometry.trajectories import interpolate_poses


@dataclass(frozen=True)
class InjectedFault:
    name: str
    finding_type: FindingType
    clip: Clip
    offset_s: float | None = None
    same_images: bool = True
    fault: bool = True
    """Otherwise a note is what is expected."""

    def check_clip(self, clean: CheckReport) -> CheckReport:
        return check_clip(
            self.clip, self.finding_type.startswith("doubled"), clean.tracks if self.same_images else None
        )

    def is_reported(self, report: CheckReport) -> bool:
        return self.finding_type in [finding.kind for finding in (report.faults if self.fault else report.findings)]


def replace_camera(clip: Clip, **changes: Any) -> Clip:
    return replace(clip, cameras=(replace(clip.cameras[0], **changes), *clip.cameras[1:]))


def inject_calibration_faults(clip: Clip) -> Iterator[InjectedFault]:
    """These show on a standing camera too."""
    mount, intrinsics = clip.cameras[0].base_from_camera, clip.cameras[0].intrinsics
    mounts: list[tuple[str, FindingType, Pose]] = [
        ("Extrinsic inverted", "inverted extrinsic", invert_pose(mount)),
        ("Mounting in body axes", "body axes given as optical", mount @ invert_pose(BASE_FROM_OPTICAL)),
        ("Mounting turned to optical axes twice", "optical axes given as body", mount @ BASE_FROM_OPTICAL),
        ("Mounting in centimetres", "likely wrong unit", make_pose(mount[:3, :3], 100 * mount[:3, 3])),
    ]
    for name, finding_type, faulty in mounts:
        yield InjectedFault(name, finding_type, replace_camera(clip, base_from_camera=faulty))
    for factor in (0.5, 1.5):
        scaled = replace_camera(clip, intrinsics=np.diag([factor, factor, 1]) @ intrinsics)
        yield InjectedFault("Intrinsics for 0.5 or 1.5 times the size", "intrinsics for another resolution", scaled)


def inject_pose_faults(clip: Clip) -> Iterator[InjectedFault]:
    poses, mount, times_ns = clip.world_from_base, clip.cameras[0].base_from_camera, clip.timestamps_ns
    imported = shift_quaternions(invert_pose(poses[0] @ mount) @ poses @ mount, 1) @ invert_pose(mount)
    tables: list[tuple[str, FindingType, Pose]] = [
        ("Body poses read as the camera's", "body axes given as optical", poses @ invert_pose(mount)),
        ("Camera poses read as the body's", "optical axes given as body", poses @ mount),
        ("Quaternion order, either way", "wrong quaternion order", shift_quaternions(poses, 1)),
        ("Quaternion order, either way", "wrong quaternion order", shift_quaternions(poses, -1)),
        (
            "Quaternion order, then imported as camera poses",
            "wrong quaternion order",
            invert_pose(imported[0]) @ imported,
        ),
        ("Poses inverted", "inverted poses", invert_pose(poses)),
    ]
    for name, finding_type, faulty in tables:
        yield InjectedFault(name, finding_type, replace(clip, world_from_base=faulty))
    for factor in (3.281, 100):
        scaled = replace(clip, world_from_base=make_pose(poses[:, :3, :3], factor * poses[:, :3, 3]))
        yield InjectedFault("Positions in feet or centimetres", "likely wrong unit", scaled)
    for offset_s in (0.05, -0.13, 0.3, -1.0):
        shifted_poses = interpolate_poses(times_ns, poses, times_ns - round(offset_s * 1e9))
        yield InjectedFault(
            f"Clock offset of {offset_s:+} s", "clock offset", replace(clip, world_from_base=shifted_poses), offset_s
        )


def inject_scan_faults(clip: Clip) -> Iterator[InjectedFault]:
    rotations: list[tuple[str, FindingType, str, float]] = [
        ("LiDAR yawed by 5°", "doubled wall", "z", 5),
        ("LiDAR pitched by 3°", "doubled ground", "y", 3),
    ]
    for name, finding_type, axis, degrees in rotations:
        rotation = make_pose(Rotation.from_euler(axis, degrees, degrees=True).as_matrix(), np.zeros(3))
        yield InjectedFault(name, finding_type, replace(clip, base_from_lidar=rotation @ clip.base_from_lidar))


def inject_frame_faults(clip: Clip, directory: Path) -> Iterator[InjectedFault]:
    """These need other files, which are links in `directory`."""
    all_frames = np.arange(len(clip))
    without_two, without_every_fourth = (
        np.delete(all_frames, [len(clip) // 4, len(clip) // 2]),
        all_frames[all_frames % 4 != 2],
    )
    cases: list[tuple[str, FindingType, np.ndarray, np.ndarray, bool]] = [
        ("Two frames dropped (a note)", "dropped frames", without_two, without_two, False),
        (
            "Every fourth frame dropped",
            "dropped frames",
            without_every_fourth,
            without_every_fourth,
            bool(np.median(np.diff(clip.timestamps_ns)) > 75e6),
        ),
        ("Every fifth frame repeated", "repeated frames", all_frames, all_frames - (all_frames % 5 == 4), True),
    ]
    for case_index, (name, finding_type, retained_frames, image_frames, fault) in enumerate(cases):
        path = directory / str(case_index)
        for index, camera in enumerate(clip.cameras):
            (images := path / "images" / camera.name).mkdir(parents=True)
            for time, frame in zip(clip.timestamps_ns[retained_frames], image_frames, strict=True):
                source = clip.get_image_path(frame, index).resolve()
                (images / f"{time}{source.suffix}").symlink_to(source)
        changed = replace(
            clip,
            path=path,
            timestamps_ns=clip.timestamps_ns[retained_frames],
            world_from_base=clip.world_from_base[retained_frames],
        )
        yield InjectedFault(name, finding_type, changed, same_images=False, fault=fault)


def degrade_odometry(clip: Clip, seed: int = 0) -> Iterator[tuple[str, Clip]]:
    """The clip with poorer odometry, which is still no fault."""
    poses, rng = clip.world_from_base, np.random.default_rng(seed)
    yield "planar odometry", replace(clip, world_from_base=make_planar_pose(*poses[:, :2, 3].T, compute_yaw(poses)))
    rotations, shifts = rng.normal(0, np.radians(0.1), (len(clip), 3)), rng.normal(0, 0.005, (len(clip), 3))
    jitter = make_pose(Rotation.from_rotvec(rotations).as_matrix(), shifts)
    yield "jittery odometry", replace(clip, world_from_base=poses @ jitter)


def inject_faults(clean: CheckReport, directory: Path) -> Iterator[InjectedFault]:
    """Every fault that would change this clip: a standing one has no clock or direction to get wrong."""
    clip = clean.clip
    yield from inject_calibration_faults(clip)
    if has_enough_pairs(clean.comparisons[0].agreement.motion.has_translation):
        yield from inject_pose_faults(clip)
        yield from inject_frame_faults(clip, directory)
        yield from inject_scan_faults(clip) if len(list_scanned_frames(clip)) else ()
    elif not clean.comparisons[0].agreement.motion.has_translation.any():
        travel = make_pose(np.eye(3), np.outer(np.arange(len(clip)), (0.5, 0, 0)))
        moving = replace(clip, world_from_base=clip.world_from_base @ travel)
        yield InjectedFault("Travelling poses for a standing camera", "too little parallax", moving)


def main(paths: Sequence[str]) -> None:
    rows, errors_ms, alarms = defaultdict(list), [], defaultdict(int)
    for path in paths:
        clean = check_clip(Clip.open(path))
        degraded = [(name, check_clip(clip, False, clean.tracks)) for name, clip in degrade_odometry(clean.clip)]
        for name, report in [("as recorded", clean), *degraded]:
            alarms[name] += bool(report.faults)
            for finding in report.findings:
                print(f"{path}, {name}, {'FAULT' if finding.fault else 'note'}: {finding.kind}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as directory:
            for injected in inject_faults(clean, Path(directory)):
                report = injected.check_clip(clean)
                rows[injected.name].append((is_reported := injected.is_reported(report), bool(report.faults)))
                if not is_reported:
                    print(f"{path}, {injected.name}: got {[f.kind for f in report.findings]}", file=sys.stderr)
                elif injected.offset_s is not None:
                    estimate = next(f.estimate or 0 for f in report.faults if f.kind == injected.finding_type)
                    errors_ms.append(1000 * abs(estimate - injected.offset_s))
    print("| Fault | Planted | Named | Refused |\n|---|---|---|---|")
    for name, results in rows.items():
        print(f"| {name} | {len(results)} | {' | '.join(map(str, np.sum(results, 0)))} |")
    print(f"\nFalse alarms in {len(paths)} clean clips:", ", ".join(f"{n} {name}" for name, n in alarms.items()))
    if errors_ms:
        print(f"Clock-offset error: median {np.median(errors_ms):.0f} ms, worst {max(errors_ms):.0f} ms.")


if __name__ == "__main__":
    main(sys.argv[1:])
