"""Write a driving log as a clip. This is the stage that the nuScenes and Argoverse 2 importers share."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Float

from hyperframes_jax.clips.assembly import Imported, assemble
from hyperframes_jax.clips.manifest import ClipSource, SourceFrames
from hyperframes_jax.clips.pose_tables import PoseTable
from hyperframes_jax.clips.rig import Options, Rig
from hyperframes_jax.clips.spool import spooling
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.geometry.boxes import Box
from hyperframes_jax.geometry.poses import Pose, compute_yaw, invert_pose
from hyperframes_jax.geometry.trajectories import Times, interpolate_poses

LABEL_TOLERANCE_NS = 60_000_000
"""A frame this close to a labelled time gets all of its objects, even those whose track starts or ends there."""
MAX_LABEL_INTERVAL_NS = 1_000_000_000
"""Boxes are not interpolated between labelled times that are farther apart than this."""


@dataclass(frozen=True)
class LogAnnotation:
    """A 3D box in the world frame, at one labelled time."""

    time_ns: int
    track: str
    class_name: str
    world_from_box: Pose
    size_m: tuple[float, float, float]
    occlusion: int


@dataclass(frozen=True)
class DrivingLog:
    """A log's files, calibration, poses and labels. `rig` and `poses` refer to the base frame."""

    source: Path
    rig: Rig
    poses: PoseTable
    image_paths: Sequence[Mapping[int, Path]]
    """For each camera, its files by time in nanoseconds."""
    scan_paths: Mapping[int, Path]
    read_scan: Callable[[Path], Float[np.ndarray, "points columns"]]
    annotations: Sequence[LogAnnotation]
    labelled_times_ns: Sequence[int]
    """The times at which objects were labelled, including those with no object."""
    notes: Sequence[str] = ()


def write_log(log: DrivingLog, out: str | Path, fps: float | None) -> Imported:
    """Write `log` as a clip in the new directory `out`, with at most `fps` frames per second."""
    with spooling(log.source, out, fps) as spool:
        for camera_index, paths in enumerate(log.image_paths):
            for time_ns, path in sorted(paths.items()):
                if not path.is_file():
                    raise InputError(f"{path}: no such image; is the download complete?")
                if spool.is_image_needed(camera_index, time_ns):
                    spool.add_image(camera_index, time_ns, path.read_bytes())
        spool.scans_deskewed = True  # Both datasets correct their scans for the vehicle's motion.
        for time_ns, path in log.scan_paths.items():
            spool.add_scan(time_ns, log.read_scan(path))
        if log.annotations:
            for time_ns, boxes in _interpolate_boxes(log, spool.get_image_times(0)).items():
                spool.add_boxes(time_ns, boxes)
        times_ns = sorted(log.image_paths[0])
        names = tuple(log.image_paths[0][time_ns].name for time_ns in times_ns)
        spool.clip_source = ClipSource((SourceFrames(np.array(times_ns, np.int64), names),))
        spool.notes += log.notes
        return assemble(spool, log.rig, log.poses, Options(smooth=False))


def select_cameras(requested: Sequence[str], available: Sequence[str], front_camera: str, source: Path) -> list[str]:
    """Match `requested` to `available` names, ignoring case. The default is `front_camera`; `all` puts it first."""
    requested = [requested] if isinstance(requested, str) else requested
    if list(requested) == ["all"] and available:
        return sorted(available, key=lambda name: (name != front_camera, name))
    requested = requested or [front_camera]
    names_by_key = {name.lower(): name for name in available}
    for name in requested:
        if name.lower() not in names_by_key:
            listing = ", ".join(sorted(available)) or "none"
            raise InputError(f"{source}: has no images of {name}; --camera takes {listing}")
    return list(dict.fromkeys(names_by_key[name.lower()] for name in requested))


def _interpolate_boxes(log: DrivingLog, frame_times_ns: Times) -> dict[int, list[Box]]:
    """Return the boxes in the base frame at each frame time that the labels cover.

    A track is interpolated in the world frame, between consecutive labelled times that both contain it.
    """
    assert log.poses.times_ns is not None
    base_from_world = invert_pose(interpolate_poses(log.poses.times_ns, log.poses.poses, frame_times_ns))
    labelled_ns = np.unique(log.labelled_times_ns)
    previous_ns = labelled_ns[np.maximum(np.searchsorted(labelled_ns, frame_times_ns, "right") - 1, 0)]
    next_ns = labelled_ns[np.minimum(np.searchsorted(labelled_ns, frame_times_ns), len(labelled_ns) - 1)]
    nearest_ns = np.where(frame_times_ns - previous_ns < next_ns - frame_times_ns, previous_ns, next_ns)
    is_near_label = np.abs(nearest_ns - frame_times_ns) <= LABEL_TOLERANCE_NS
    is_between_labels = (previous_ns < next_ns) & (next_ns - previous_ns <= MAX_LABEL_INTERVAL_NS)

    labelled_frames_ns = frame_times_ns[is_near_label | is_between_labels].tolist()
    boxes: dict[int, list[Box]] = {time_ns: [] for time_ns in labelled_frames_ns}
    for track_index, track in enumerate(_group_tracks(log.annotations)):
        track_times_ns = np.array(list(track))
        is_bracketed = is_between_labels & np.isin(previous_ns, track_times_ns) & np.isin(next_ns, track_times_ns)
        is_present = (is_near_label & np.isin(nearest_ns, track_times_ns)) | is_bracketed
        if not is_present.any():
            continue
        times_ns = frame_times_ns[is_present]
        world_from_box = np.array([annotation.world_from_box for annotation in track.values()])
        base_from_box = base_from_world[is_present] @ interpolate_poses(track_times_ns, world_from_box, times_ns)
        nearest_annotations = [track[time_ns] for time_ns in nearest_ns[is_present].tolist()]
        for time_ns, annotation, pose in zip(times_ns.tolist(), nearest_annotations, base_from_box, strict=True):
            x, y, z = pose[:3, 3].tolist()
            yaw = float(compute_yaw(pose))
            box = Box(track_index, annotation.class_name, (x, y, z), annotation.size_m, yaw, annotation.occlusion)
            boxes[time_ns].append(box)
    return boxes


def _group_tracks(annotations: Sequence[LogAnnotation]) -> list[dict[int, LogAnnotation]]:
    """Return each track's annotations by ascending time, with the tracks in order of first appearance."""
    tracks: defaultdict[str, dict[int, LogAnnotation]] = defaultdict(dict)
    for annotation in sorted(annotations, key=lambda annotation: annotation.time_ns):
        tracks[annotation.track][annotation.time_ns] = annotation
    return list(tracks.values())
