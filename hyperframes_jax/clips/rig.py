"""A robot's sensors as a recording describes them, the options of every importer, and the location of the base frame.

The height and tilt of the base frame come from the user's options, else from the rig, else from a ground estimate.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from hyperframes_jax.clips.ground_plane import GroundEstimate, sample_indices
from hyperframes_jax.clips.spool import Spool
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.geometry.calibration import check_height_and_pitch
from hyperframes_jax.geometry.camera import Camera
from hyperframes_jax.geometry.multiview import Vector
from hyperframes_jax.geometry.poses import (
    Pose,
    compute_yaw,
    invert_pose,
    make_camera_mounting,
    make_planar_pose,
    make_pose,
    transform_points,
)
from hyperframes_jax.lidar.ground import estimate_ground_plane, estimate_roll_and_pitch

MAX_LIDAR_HEIGHT_M = 1000
LEVEL_TOLERANCE_RAD = np.radians(0.5)
"""A smaller estimated tilt is treated as zero."""
HEIGHT_TOLERANCE = 0.1
"""The rig's own height is used if the estimate differs from it by at most this fraction."""
MIN_HEADING_NORM = 0.2
"""A unit vector with a shorter horizontal component has no usable heading."""
DOWNWARD_AXIS_COSINE = 0.9
"""Above this cosine between the optical axis and the vertical, the top of the image defines the heading."""

Mounting = Literal["known", "upright", "relative", "unknown"]
type RotationMatrix = Float[np.ndarray, "3 3"]


@dataclass(frozen=True)
class Rig:
    """Sensors in one body frame, in which each `base_from_...` is expressed. `mounting` describes that frame.

    - `known`: it is the base frame: x forward, z up, and z = 0 on the ground.
    - `upright`: x is forward and z up, but its height above the ground is unknown, as with ROS's `base_link`.
    - `relative`: it is any frame that is fixed to the robot, such as an IMU's or the first camera's.
    - `unknown`: as `relative`, and the transform to the body whose poses are recorded is unknown too. That body is
      assumed to be upright, below the first camera, and to have the same heading.
    """

    cameras: tuple[Camera, ...]
    """The cameras of the raw images, with distortion. The first camera's timestamps become the clip's."""
    mounting: Mounting = "known"
    base_from_lidar: Pose | None = None
    base_from_imu: Pose | None = None

    @property
    def is_upright(self) -> bool:
        """Whether the body frame has the orientation of the base frame."""
        return self.mounting in ("known", "upright")

    def apply_camera_pitch(self, pitch: float) -> "Rig":
        """Rotate all cameras together on an upright body, so that the first has `pitch` radians and no roll."""
        old_mounting = self.cameras[0].base_from_camera
        yaw = np.arctan2(old_mounting[0, 0], -old_mounting[1, 0])
        new_mounting = make_planar_pose(*old_mounting[:2, 3], yaw) @ make_camera_mounting(old_mounting[2, 3], pitch)
        return replace(self, cameras=self.to_base_frame(new_mounting @ invert_pose(old_mounting)).cameras)

    def to_base_frame(self, base_from_body: Pose) -> "Rig":
        """Return the same sensors, expressed in the base frame."""
        cameras = tuple(
            replace(camera, base_from_camera=base_from_body @ camera.base_from_camera) for camera in self.cameras
        )
        base_from_lidar = None if self.base_from_lidar is None else base_from_body @ self.base_from_lidar
        base_from_imu = None if self.base_from_imu is None else base_from_body @ self.base_from_imu
        return Rig(cameras, "known", base_from_lidar, base_from_imu)


@dataclass(frozen=True)
class Options:
    """The options that all importers share."""

    pose_frame: Literal["camera", "base"] = "base"
    """The frame whose poses the table contains: the first camera's, in optical axes, or the rig's body frame."""
    stationary: bool = False
    """Without poses, assume that the robot did not move. Otherwise visual odometry estimates its motion."""
    camera_height: float | None = None
    """The first camera's height above the ground in metres. It overrides both the rig and any estimate."""
    camera_pitch: float | None = None
    """The first camera's pitch in radians, positive downwards. It overrides both the rig and any estimate."""
    smooth: bool = True
    """Smooth poses that jitter, where they then fit the images better."""
    split: bool = True
    """Start another clip where the pose jumps. A gap in the poses always starts one."""
    lidar_height: float | None = None
    """The LiDAR's height in metres, for an import of scans. It overrides both the rig and any estimate."""

    def __post_init__(self) -> None:
        check_height_and_pitch(self.camera_height, self.camera_pitch)
        if self.lidar_height is not None and not 0 <= self.lidar_height < MAX_LIDAR_HEIGHT_M:
            raise InputError(f"--lidar-height is in metres above the ground, not {self.lidar_height}")


def locate_base_from_camera(
    rig: Rig,
    options: Options,
    estimate_ground: Callable[[], GroundEstimate | None],
    source: Path,
    notes: list[str],
    has_metric_scale: bool = True,
) -> Pose:
    """Return `base_from_body`, from the height and tilt of the first camera. Estimates are reported in `notes`.

    `estimate_ground` is called only if `options` and `rig` leave a value undetermined. It provides the height only
    if `has_metric_scale`.
    """
    body_from_camera = rig.cameras[0].base_from_camera
    rig_height_m = float(body_from_camera[2, 3])
    height_m = options.camera_height
    if height_m is None and rig.mounting == "known":
        height_m = rig_height_m
    elif height_m is None:
        ground = estimate_ground() if has_metric_scale else None
        height_m = _select_camera_height(ground, rig_height_m if rig.mounting == "upright" else 0, notes)
    if height_m is None:
        raise InputError(f"{source}: does not show how high the camera is above the ground; pass --camera-height")
    if rig.is_upright:
        return make_pose(np.eye(3), [0, 0, height_m - rig_height_m])
    if options.camera_pitch is None:
        base_from_camera = _compute_camera_mounting(height_m, estimate_ground(), notes)
    else:
        base_from_camera = make_camera_mounting(height_m, options.camera_pitch)
    return base_from_camera @ invert_pose(body_from_camera)


def _select_camera_height(ground: GroundEstimate | None, rig_height_m: float, notes: list[str]) -> float | None:
    """Choose between the estimated height and `rig_height_m`, which is 0 if the rig has none."""
    if ground and ground.height_m:
        notes.append(f"Estimated the camera's height from the ground: {ground.height_m:.2f} m (--camera-height).")
        if abs(ground.height_m - rig_height_m) > HEIGHT_TOLERANCE * rig_height_m:
            return ground.height_m
    elif rig_height_m > 0:
        notes.append("The images do not show the camera's height. Check it, or pass --camera-height.")
    else:
        return None
    notes.append(f"Kept the recording's own camera height of {rig_height_m:.2f} m.")
    return rig_height_m


def _compute_camera_mounting(height_m: float, ground: GroundEstimate | None, notes: list[str]) -> Pose:
    """Return `base_from_camera` of a camera above the origin that faces along x, with the tilt of `ground`."""
    if ground is None:
        notes.append("The images do not show the camera's tilt, so it is taken to be level (--camera-pitch).")
        return make_camera_mounting(height_m)
    down = ground.down
    pitch = np.arctan2(down[2], down[1])
    roll_deg = np.degrees(np.arcsin(down[0])) + 0  # Adding 0 converts -0.0 to 0.0.
    notes.append(
        f"Estimated the camera's tilt: {abs(np.degrees(pitch)):.1f} degrees {'down' if pitch >= 0 else 'up'} "
        f"(--camera-pitch {pitch:.3f}), and {roll_deg:.1f} degrees of roll."
    )
    if down[1] > np.cos(LEVEL_TOLERANCE_RAD):
        return make_camera_mounting(height_m)
    is_facing_down = down[2] > DOWNWARD_AXIS_COSINE
    forward = np.cross([1, 0, 0], down) if is_facing_down else np.array([0, 0, 1]) - down[2] * down
    forward /= np.linalg.norm(forward)
    return make_pose([forward, np.cross(forward, down), -down], [0, 0, height_m])


def locate_base_from_lidar(spool: Spool, rig: Rig, height_m: float | None, tilt: tuple[float, float] | None) -> Pose:
    """Return `base_from_body`, from the LiDAR's `height_m` and `tilt` (roll and pitch in radians).

    If one of them is None and `rig` does not determine it, it is estimated from the ground in the scans of `spool`.
    """
    body_from_lidar = np.eye(4) if rig.base_from_lidar is None else rig.base_from_lidar
    if rig.is_upright and tilt is not None:
        raise InputError(f"{spool.source}: tf or the calibration mounts the LiDAR; omit --lidar-roll and --lidar-pitch")
    if height_m is None and rig.mounting == "known":
        return np.eye(4)
    rotation = np.eye(3) if tilt is None else _compute_level_rotation(rig, body_from_lidar, *tilt)
    estimate_tilt = not rig.is_upright and tilt is None
    if height_m is None or estimate_tilt:
        rotation, height_m = _estimate_lidar_mounting(spool, rig, body_from_lidar, rotation, height_m, estimate_tilt)
    if height_m is None:
        spool.notes.append("The scans show no ground, so the base is not lowered to it; pass --lidar-height.")
        return make_pose(rotation, np.zeros(3))
    return make_pose(rotation, [0, 0, height_m - (rotation @ body_from_lidar[:3, 3])[2]])


def _estimate_lidar_mounting(
    spool: Spool, rig: Rig, body_from_lidar: Pose, rotation: RotationMatrix, height_m: float | None, estimate_tilt: bool
) -> tuple[RotationMatrix, float | None]:
    """Return the body's levelling `rotation`, updated if `estimate_tilt`, and `height_m`, estimated if it is None."""
    scans = [np.load(spool.get_scan_path(index))[:, :3] for index in sample_indices(len(spool.get_scan_times()))]
    ground = _fit_ground_plane(scans, rotation @ body_from_lidar[:3, :3])
    if estimate_tilt:
        ground_in_lidar = ground and (ground[0] @ body_from_lidar[:3, :3], ground[1])
        if tilt := estimate_roll_and_pitch(scans, ground_in_lidar, height_m, spool.source):
            spool.notes.append(f"The LiDAR is not upright: --lidar-roll {tilt[0]:.3f} --lidar-pitch {tilt[1]:.3f}.")
            rotation = _compute_level_rotation(rig, body_from_lidar, *tilt)
            ground = _fit_ground_plane(scans, rotation @ body_from_lidar[:3, :3])
    if not ground:
        if estimate_tilt:
            spool.notes.append("With no ground in view, the LiDAR is taken to be level (--lidar-roll, --lidar-pitch).")
        return rotation, height_m
    normal, ground_distance_m = ground
    residual_tilt_rad = float(np.arccos(normal[2].clip(max=1)))
    if estimate_tilt and residual_tilt_rad > LEVEL_TOLERANCE_RAD:
        rotation = Rotation.align_vectors([0, 0, 1], normal)[0].as_matrix() @ rotation
    spool.notes.append(
        f"The scans show the ground {ground_distance_m:.2f} m below the LiDAR (--lidar-height), tilted by "
        f"{np.degrees(residual_tilt_rad):.1f} degrees."
    )
    return rotation, ground_distance_m if height_m is None else height_m


def _fit_ground_plane(
    scans: Sequence[Float[np.ndarray, "points 3"]], level_from_lidar: RotationMatrix
) -> tuple[Vector, float] | None:
    """Return the ground's upward normal in the level frame and its distance in metres, or None if there is none."""
    pose = make_pose(level_from_lidar, np.zeros(3))
    return estimate_ground_plane(transform_points(pose, points) for points in scans)


def _compute_level_rotation(rig: Rig, body_from_lidar: Pose, roll: float, pitch: float) -> RotationMatrix:
    """Rotate the body frame to give the LiDAR `roll` and `pitch`. The first camera, or the LiDAR, keeps its heading."""
    level_from_lidar = Rotation.from_euler("ZYX", [float(compute_yaw(body_from_lidar)), pitch, roll]).as_matrix()
    rotation = level_from_lidar @ body_from_lidar[:3, :3].T
    if rig.cameras:
        optical_axis = rig.cameras[0].base_from_camera[:3, 2]
        old_heading = complex(*optical_axis[:2])
        new_heading = complex(*(rotation @ optical_axis)[:2])
        if abs(new_heading) > MIN_HEADING_NORM:
            old_yaw = np.angle(old_heading) if abs(old_heading) > MIN_HEADING_NORM else 0
            rotation = Rotation.from_rotvec([0, 0, old_yaw - np.angle(new_heading)]).as_matrix() @ rotation
    return rotation
