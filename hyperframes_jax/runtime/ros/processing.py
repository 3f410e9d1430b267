"""Compute the node's output messages from one image or scan message and its pose.

The sensors' calibration comes from CameraInfo or a calibration file, from tf, and from the node's options.
"""

import tempfile
from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import astuple, replace
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Float

from hyperframes_jax.clips.images import get_image_size
from hyperframes_jax.clips.importers.bags.messages import (
    ImageDecoder,
    decode_cloud,
    get_info_matrix,
    is_rectified,
    parse_camera_info,
)
from hyperframes_jax.clips.importers.bags.reader import Message, get_frame_id, get_stamp_ns
from hyperframes_jax.clips.importers.bags.sensors import CameraLens, compute_camera_extrinsics, find_body_from_sensor
from hyperframes_jax.clips.importers.bags.transforms import TfTree
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.datatypes.hyperframe import Hyperframe, Status
from hyperframes_jax.geometry.calibration import check_height_and_pitch, read_calibration
from hyperframes_jax.geometry.camera import Camera
from hyperframes_jax.geometry.poses import Pose, invert_pose, make_pose
from hyperframes_jax.lidar.config import FusionConfig
from hyperframes_jax.lidar.deskewing import SweepMotion, deskew_scan
from hyperframes_jax.lidar.fusion import TemporalFusion
from hyperframes_jax.models.encoder import Encoder
from hyperframes_jax.models.loading import SavedModel
from hyperframes_jax.planning.costs import cost_map
from hyperframes_jax.planning.inputs import require_vertical_z
from hyperframes_jax.planning.planner import Planner, PlannerSettings, Twist
from hyperframes_jax.planning.robot import load_robot
from hyperframes_jax.runtime.faults import Fault
from hyperframes_jax.runtime.forecaster import Forecaster
from hyperframes_jax.runtime.ros.messages import (
    PATH_TOPIC,
    STATUS_TOPIC,
    TOKENS_TOPIC,
    OutgoingMessage,
    TopicMessages,
    make_cloud_message,
    make_cost_map_messages,
    make_path_message,
    make_status_message,
    make_tokens_message,
)
from hyperframes_jax.runtime.ros.options import NodeOptions
from hyperframes_jax.runtime.streaming import make_unknown_hyperframe

ROTATED_FRAME_SUFFIXES = ("_frd", "_ned", "_optical", "_optical_frame")
"""The suffixes of frames whose axes are not x forward, y left and z up (REP 103, MAVROS)."""
FUSED_CLOUD_FIELDS = ("x", "y", "z", "intensity", "weight")
_TF_SOURCE = Path("/tf")
"""The bag importer's functions name this in their error messages, where they would name the bag."""


class OdometryState(NamedTuple):
    """The content of the newest Odometry message. The child frame is the one whose pose it gives."""

    timestamp_ns: int = 0
    world_frame: str = "odom"
    child_frame: str = "base_link"
    world_from_child: Pose = np.eye(4)
    twist: Float[np.ndarray, "2 3"] = np.zeros((2, 3))
    """The linear and the angular velocity, in the child frame."""


class TfBuffer:
    """The latest transform of each tf frame."""

    def __init__(self) -> None:
        self._transforms: dict[str, Message] = {}

    def __len__(self) -> int:
        return len(self._transforms)

    def add_message(self, message: Message) -> None:
        """Store the transforms of a TFMessage."""
        self._transforms.update({transform.child_frame_id: transform for transform in message.transforms})

    @contextmanager
    def open_tree(self) -> Generator[TfTree]:
        """Yield a snapshot of the transforms, as a static tree."""
        with tempfile.TemporaryDirectory() as directory:
            tree = TfTree(_TF_SOURCE, Path(directory))
            tree.add_message("/tf_static", SimpleNamespace(transforms=list(self._transforms.values())))
            yield tree

    def find_transform(self, target_frame: str, source_frame: str) -> Pose:
        """Return `target_from_source`, or raise `InputError` if the frames are not connected."""
        with self.open_tree() as tree:
            if source_frame not in tree.find_connected_frames(target_frame):
                raise InputError(f"tf does not link {source_frame} to {target_frame}")
            return tree.compute_median_transform(target_frame, source_frame)


def read_camera_lens(
    camera_info: Message | None, image_size: tuple[int, int], frame_id: str, options: NodeOptions
) -> CameraLens:
    """Read the lens from `options.calibration`, or else from `camera_info`. Raise `ValueError` if neither is usable."""
    if options.calibration:
        calibration = read_calibration(options.calibration, image_size, need_mounting=False)
        if is_rectified(options.image) and calibration.camera.is_distorted:
            raise InputError(f"{options.calibration}: has lens distortion, but {options.image} is rectified already")
        return CameraLens(replace(calibration.camera, base_from_camera=np.eye(4)), frame_id, calibration)
    if camera_info is None:
        raise InputError(f"no CameraInfo received on {options.info_topic}; pass --camera-info or --calibration")
    camera = parse_camera_info(camera_info, image_size, is_rectified(options.image), shares_stereo_frame=False)
    return CameraLens(camera, frame_id)


def mount_camera(lens: CameraLens, tf_buffer: TfBuffer, child_frame: str, options: NodeOptions) -> tuple[Camera, Pose]:
    """Return the camera in the base frame, and `child_from_base` for the odometry's `child_frame`.

    The extrinsics are those that the bag importer would compute, except that the height is never estimated.
    """
    with tf_buffer.open_tree() as tree:
        extrinsics = compute_camera_extrinsics(_TF_SOURCE, tree, [lens], options.base_frame, notes=[])
        body_from_child = find_body_from_sensor(tree, extrinsics, child_frame)
    if body_from_child is None and child_frame.lower().endswith(ROTATED_FRAME_SUFFIXES):
        raise InputError(
            f"the odometry's child frame {child_frame} does not have z up, and tf does not link it to {lens.frame}; "
            "publish that transform on /tf_static"
        )
    rig = extrinsics.rig if options.camera_pitch is None else extrinsics.rig.apply_camera_pitch(options.camera_pitch)
    if options.camera_height is None and rig.mounting != "known":
        raise InputError(
            f"tf gives no height of {lens.frame} above base_footprint; pass --camera-height, or a --base-frame at z = 0"
        )
    camera_above_body_m = rig.cameras[0].base_from_camera[2, 3]
    body_height_m = (options.camera_height or camera_above_body_m) - camera_above_body_m
    base_from_body = make_pose(np.eye(3), (0, 0, body_height_m))
    base_from_child = np.eye(4) if body_from_child is None else base_from_body @ body_from_child
    return rig.to_base_frame(base_from_body).cameras[0], invert_pose(base_from_child)


class FrameProcessor:
    """Forecasts and plans from image messages.

    The forecaster is created once the camera's calibration is known, and again whenever that changes.
    """

    def __init__(self, options: NodeOptions, model: SavedModel, encoder: Encoder) -> None:
        check_height_and_pitch(options.camera_height, options.camera_pitch)
        if options.calibration and not options.calibration.is_file():
            raise InputError(f"{options.calibration}: no such file")
        self._options = options
        self._model = model
        self._encoder = encoder
        self._planner = Planner(load_robot(options.robot), PlannerSettings(max_age_s=options.timeout))
        self._image_decoder = ImageDecoder()
        self._forecaster: Forecaster | None = None
        self._calibration_key: tuple | None = None
        self._child_from_base = np.eye(4)
        self._camera_info: Message | None = None
        self.codebook_m = model.codebook_m
        self.tf_buffer = TfBuffer()
        self.goal = options.goal
        self.time_offset_ns: int | None = None if options.calibration else 0
        """Added to an image's stamp to get its time on the odometry's clock. None until `read_time_offset`."""

    def set_camera_info(self, message: Message) -> None:
        """Store a CameraInfo message, which applies from the next image."""
        self._camera_info = message

    def read_time_offset(self, message: Message) -> None:
        """Read Kalibr's `timeshift_cam_imu` from the calibration file, for an image `message`. Raises `ValueError`."""
        image_size = get_image_size(self._image_decoder.decode_pixels(message))
        calibration = read_camera_lens(self._camera_info, image_size, get_frame_id(message), self._options).calibration
        self.time_offset_ns = round(calibration.time_shift_s * 1e9) if calibration else 0

    def reset(self) -> None:
        """Discard the state of the planner and of the forecaster."""
        self._planner.reset()
        if self._forecaster:
            self._forecaster.reset()

    def forecast_image(self, message: Message, world_from_child: Pose, child_frame: str) -> Hyperframe | None:
        """Return the hyperframe of an image `message`, or None if it is late.

        Raises `ValueError` if the image cannot be decoded, or its calibration is not known yet.
        """
        pixels = self._image_decoder.decode_pixels(message)
        image = pixels if pixels.ndim == 3 else cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
        forecaster = self._update_forecaster(get_image_size(image), get_frame_id(message), child_frame)
        world_from_base = world_from_child @ self._child_from_base
        require_vertical_z(world_from_base, "the cost map", f"publish {self._options.odometry} in a z-up frame")
        hyperframe = forecaster.step([image], world_from_base, get_stamp_ns(message) + (self.time_offset_ns or 0))
        return None if forecaster.fault == Fault.LATE else hyperframe

    def make_plan_messages(self, hyperframe: Hyperframe, odometry: OdometryState, now_ns: int) -> TopicMessages:
        """Plan from the robot's current `odometry`, which is newer than the image, and return all output messages."""
        assert self._forecaster is not None
        options = self._options
        costs = cost_map(
            hyperframe, self._planner.robot, now_ns=now_ns, max_age_s=options.timeout, caution=options.caution
        )
        twist = self._compute_base_twist(odometry)
        world_from_base = odometry.world_from_child @ self._child_from_base
        plan = self._planner.plan(costs, twist, self.goal, world_from_base=world_from_base, now_ns=now_ns)
        status = Status.STALE if costs.fault else hyperframe.status
        return make_cost_map_messages(costs, odometry.world_frame) | {
            TOKENS_TOPIC: make_tokens_message(hyperframe, odometry.child_frame, self._child_from_base),
            PATH_TOPIC: make_path_message(plan.timestamp_ns, odometry.world_frame, plan.times_s, plan.world_poses),
            STATUS_TOPIC: make_status_message(status, self._forecaster.fault, plan.reason),
        }

    def make_blocked_messages(self, odometry: OdometryState, now_ns: int, reason: str) -> TopicMessages:
        """Return lethal cost maps, no tokens and an empty path. Another thread may call this during a forecast."""
        world_from_base = odometry.world_from_child @ self._child_from_base
        hyperframe = make_unknown_hyperframe(self._model.settings.model, [], world_from_base, now_ns)
        return make_cost_map_messages(cost_map(hyperframe), odometry.world_frame) | {
            TOKENS_TOPIC: make_tokens_message(hyperframe, odometry.child_frame, self._child_from_base),
            PATH_TOPIC: make_path_message(now_ns, odometry.world_frame),
            STATUS_TOPIC: make_status_message(Status.STALE, reason),
        }

    def _update_forecaster(self, image_size: tuple[int, int], frame_id: str, child_frame: str) -> Forecaster:
        """Return a forecaster for the current calibration. The camera's tf may arrive after its first images."""
        camera_info = self._camera_info
        info_matrices = camera_info and [get_info_matrix(camera_info, name).tobytes() for name in ("k", "d", "p")]
        calibration_key = image_size, frame_id, child_frame, len(self.tf_buffer), info_matrices
        if self._forecaster is None or calibration_key != self._calibration_key:
            if not frame_id and camera_info:
                frame_id = get_frame_id(camera_info)
            lens = read_camera_lens(camera_info, image_size, frame_id, self._options)
            camera, self._child_from_base = mount_camera(lens, self.tf_buffer, child_frame, self._options)
            self._calibration_key = calibration_key
            if self._forecaster is None or not _is_same_camera(camera, self._forecaster.cameras[0]):
                self._forecaster = Forecaster(self._model, self._encoder, [camera])
        return self._forecaster

    def _compute_base_twist(self, odometry: OdometryState) -> Twist:
        """Transform the twist of `odometry` from its child frame to the base frame."""
        linear_mps, angular_radps = odometry.twist
        base_from_child = invert_pose(self._child_from_base)[:3, :3]
        base_velocity_mps = linear_mps + np.cross(angular_radps, self._child_from_base[:3, 3])
        forward_mps, left_mps, _ = base_from_child @ base_velocity_mps
        return Twist(forward_mps, left_mps, base_from_child[2] @ angular_radps)


def _is_same_camera(first: Camera, second: Camera) -> bool:
    return all(map(np.array_equal, astuple(first), astuple(second)))


class ScanProcessor:
    """Fuses the most recent scan messages. Its base frame is the odometry's child frame, so it needs no camera."""

    def __init__(self, config: FusionConfig, tf_buffer: TfBuffer) -> None:
        self._config = config
        self._tf_buffer = tf_buffer
        self._fusion: TemporalFusion | None = None

    def reset(self) -> None:
        """Discard all scans."""
        self._fusion = None

    def fuse_scan(
        self, message: Message, world_from_child: Pose, motion: SweepMotion | None, child_frame: str
    ) -> OutgoingMessage | None:
        """Return a cloud of the occupied voxels, or None if the scan is out of order. Raises `ValueError`."""
        if self._fusion is None:
            child_from_lidar = self._tf_buffer.find_transform(child_frame, get_frame_id(message))
            self._fusion = TemporalFusion(self._config, child_from_lidar)
        fusion = self._fusion
        scan = decode_cloud(message).to_scan(get_stamp_ns(message))
        points = deskew_scan(scan, motion, fusion.base_from_lidar)
        if not fusion.add_points(points, scan.timestamp_ns, world_from_child):
            return None
        voxels = fusion.voxels()
        columns = np.c_[voxels.points[: voxels.count], voxels.weights[: voxels.count]].T
        return make_cloud_message(scan.timestamp_ns, child_frame, dict(zip(FUSED_CLOUD_FIELDS, columns, strict=True)))
