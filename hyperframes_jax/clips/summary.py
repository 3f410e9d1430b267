"""Summaries of a clip's content: one line for the user, and digests by which caches and resumed runs detect changes."""

import hashlib

import numpy as np

from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.clips.manifest import OBJECT_FRAME_SPACING_NS
from hyperframes_jax.core.serialization import to_json
from hyperframes_jax.core.timestamps import SECOND_NS

MIN_CHECKED_DISTANCE_M = 1.0
"""The direction of travel is not checked on a shorter trajectory."""
MIN_FORWARD_FRACTION = 0.5
"""If a smaller fraction of the distance is along the base's x axis, the pose frame is probably wrong."""


def summarise_clip(clip: Clip) -> str:
    """Describe `clip` in one line that exposes a wrong unit, frame rate or pose frame. A hint may follow."""
    image_sizes = " and ".join(f"{camera.width}x{camera.height}" for camera in clip.cameras) or "LiDAR alone"
    world_steps_m = np.diff(clip.world_from_base[:, :3, 3], axis=0)
    base_steps_m = np.einsum("nji,nj->ni", clip.world_from_base[:-1, :3, :3], world_steps_m)
    distance_m = np.linalg.norm(base_steps_m, axis=-1).sum()
    forward_distance_m = np.abs(base_steps_m[:, 0]).sum()
    summary = (
        f"{clip.path}: {len(clip)} frames of {image_sizes}, {_describe_motion(clip, distance_m)}, "
        f"{len(clip.scanned)} scans, {_describe_labels(clip)}"
    )
    if distance_m > MIN_CHECKED_DISTANCE_M and forward_distance_m < MIN_FORWARD_FRACTION * distance_m:
        return f"{summary}\nIt moves mostly sideways or vertically. If the robot did not, check --pose-frame."
    has_independent_frames = len(clip) == 1 or np.diff(clip.timestamps_ns).min() >= OBJECT_FRAME_SPACING_NS
    if clip.has_poses or has_independent_frames:
        return summary
    return f"{summary}\nFind its poses with: hyperframes lidar odometry {clip.path} --out DIR"


def _describe_motion(clip: Clip, distance_m: float) -> str:
    duration_s = (clip.timestamps_ns[-1] - clip.timestamps_ns[0]) / SECOND_NS
    if not clip.has_poses:
        return f"{duration_s:.1f} s with no poses"
    description = f"{distance_m:.1f} m in {duration_s:.1f} s"
    measurements = {"video": "images", "lidar": "scans"}.get(clip.pose_source)
    return f"{description} (estimated from the {measurements})" if measurements else description


def _describe_labels(clip: Clip) -> str:
    description = "no labels"
    if clip.labels is not None:
        track_count = len({box.track for boxes in clip.labels for box in boxes})
        label_type = "labelled" if clip.labelled_by is None else "model-labelled"
        description = f"{track_count} {label_type} tracks"
    if clip.boxes_2d is not None:
        description += f", {sum(len(boxes or ()) for boxes in clip.boxes_2d)} 2D boxes"
    return description


def compute_recording_digest(clip: Clip) -> str:
    """Hash the timestamps, poses, cameras and images of `clip` with SHA-256."""
    digest = hashlib.sha256(clip.timestamps_ns.tobytes() + clip.world_from_base.tobytes())
    for camera_index, camera in enumerate(clip.cameras):
        digest.update(to_json(camera).encode())
        for frame_index in range(len(clip)):
            digest.update(clip.get_image_path(frame_index, camera_index).read_bytes())
    return digest.hexdigest()


def compute_scan_digest(clip: Clip) -> str:
    """Hash the raw scans of `clip`, and all inputs of deskewing except the poses."""
    digest = hashlib.sha256(b"%d" % clip.scans_deskewed)
    for array in (clip.base_from_lidar, clip.base_from_imu, clip.imu):
        digest.update(b"none" if array is None else array.tobytes())
    for frame_index in clip.scanned.tolist():
        if scan := clip.raw_scan(frame_index):
            digest.update(b"%d %d" % (frame_index, scan.timestamp_ns) + scan.points.tobytes())
            digest.update(clip.get_scan_motion(frame_index).tobytes())
            if scan.offsets_s is not None:
                digest.update(scan.offsets_s.tobytes())
    return digest.hexdigest()


def compute_labelled_clip_digest(clip: Clip) -> str:
    """Hash the recording, the scans and the 3D boxes of `clip`."""
    components = compute_recording_digest(clip), compute_scan_digest(clip), clip.labels, clip.labelled.tolist()
    return hashlib.sha256(repr(components).encode()).hexdigest()
