"""The sensors of a bag: which topics to import, each camera's intrinsics, and the extrinsics on the robot.

Extrinsics are computed relative to the first camera, whose mounting then defines the body frame.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from hyperframes_jax.clips.images import get_image_size
from hyperframes_jax.clips.importers.bags.messages import (
    ImageDecoder,
    get_info_matrix,
    is_depth_image,
    is_rectified,
    parse_camera_info,
)
from hyperframes_jax.clips.importers.bags.reader import (
    CAMERA_INFO_TYPES,
    IMAGE_TYPES,
    IMU_TYPES,
    ODOMETRY_TYPES,
    POINT_CLOUD_TYPES,
    POSE_TYPES,
    TF_TYPES,
    Bag,
    Message,
    get_frame_id,
)
from hyperframes_jax.clips.importers.bags.transforms import TfTree, strip_namespace
from hyperframes_jax.clips.importers.options import BagOptions
from hyperframes_jax.clips.rig import Mounting, Rig
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.geometry.calibration import Calibration, make_fov_calibration, read_calibration
from hyperframes_jax.geometry.camera import Camera
from hyperframes_jax.geometry.poses import BASE_FROM_OPTICAL, Pose, invert_pose, make_camera_mounting

NO_TOPIC = "none"
"""The value of a topic option that disables the sensor."""
TF_PROBE_MESSAGE_COUNT = 2000
"""The number of tf messages that are searched for a frame before the main pass over the bag."""
GROUND_FRAMES = ("base_footprint",)
BODY_FRAMES = ("base_link", "base", "chassis", "trunk", "vehicle", "ego_vehicle")
MIN_CAMERA_HEIGHT_M = 0.01
MIN_VERTICAL_COMPONENT = 0.3
"""A frame has link axes if the vertical component of its z axis exceeds this, and that of its y axis does not."""
MAX_CAMERA_NAME_LENGTH = 60

_GENERIC_TOPIC_WORDS = ("image", "raw", "rect", "color", "mono", "compressed")
_CALIBRATION_HINT = "pass --calibration FILE, or --fov DEGREES"


@dataclass(frozen=True)
class BagTopics:
    """The topics that an import reads."""

    images: Sequence[str]
    """Empty for a LiDAR-only clip."""
    camera_infos: Sequence[str | None]
    """One entry for each image topic."""
    tf: Sequence[str]
    odometry: str | None
    """None if the poses come from tf or from a file, or if there are none."""
    imu: str | None
    lidar: str | None


def select_topics(bag: Bag, options: BagOptions) -> BagTopics:
    """Select for each sensor the topic that `options` names, or else the only candidate."""
    images = _select_image_topics(bag, options.image_topic)
    lidar = _select_optional_topic(bag, options.lidar_topic, POINT_CLOUD_TYPES, "--lidar-topic")
    primary_topic = images[0] if images else lidar
    if primary_topic is None:
        listing = _format_topics(bag, sorted(bag.message_types))
        raise InputError(f"{bag.path}: has no camera images or scans. It holds:{listing}")
    if not images and (options.labels or options.boxes):
        raise InputError("--labels and --boxes refer to a camera's images; use `hyperframes import labels` afterwards")
    if len(set(images)) < len(images):
        raise InputError("--image-topic names a topic twice")
    camera_infos = _select_info_topics(bag, images, options)
    tf_topics = _select_tf_topics(bag, primary_topic)
    imu = _select_optional_topic(bag, options.imu_topic, IMU_TYPES, "--imu-topic")
    return BagTopics(images, camera_infos, tf_topics, _select_pose_topic(bag, options, tf_topics), imu, lidar)


def _select_image_topics(bag: Bag, names: Sequence[str]) -> list[str]:
    if names:
        return [_resolve_topic(bag, name, IMAGE_TYPES, "--image-topic") for name in names if name != NO_TOPIC]
    candidates = [topic for topic in bag.list_topics(IMAGE_TYPES) if not is_depth_image(bag.read_first_message(topic))]
    topic = _select_single_topic(bag, candidates, "--image-topic, followed by one or more of them")
    return [topic] if topic else []


def _select_info_topics(bag: Bag, image_topics: Sequence[str], options: BagOptions) -> Sequence[str | None]:
    if options.info_topic:
        if len(options.info_topic) != len(image_topics):
            raise InputError(f"--info-topic takes one topic for each of the {len(image_topics)} image topics")
        return [_resolve_topic(bag, name, CAMERA_INFO_TYPES, "--info-topic") for name in options.info_topic]
    if options.calibration or options.fov is not None:
        return [None] * len(image_topics)
    return [_find_info_topic(bag, topic) for topic in image_topics]


def _find_info_topic(bag: Bag, image_topic: str) -> str | None:
    """Find the CameraInfo in the namespace of `image_topic`, else in its frame, else that of the only camera."""
    info_topics = bag.list_topics(CAMERA_INFO_TYPES)
    image_name = image_topic.removesuffix("/compressed")
    for namespace in (image_name, image_name.rpartition("/")[0]):
        if candidates := [topic for topic in info_topics if topic.rpartition("/")[0] == namespace]:
            return _select_single_topic(bag, candidates, "--info-topic")
    frame = get_frame_id(bag.read_first_message(image_topic))
    candidates = [topic for topic in info_topics if get_frame_id(bag.read_first_message(topic)) == frame]
    if not candidates and len(bag.list_topics(IMAGE_TYPES)) == 1:
        candidates = info_topics
    return _select_single_topic(bag, candidates, "--info-topic")


def _select_tf_topics(bag: Bag, primary_topic: str) -> list[str]:
    """Select the tf topics whose namespace contains `primary_topic`, or else all of them."""
    tf_topics = [topic for topic in bag.list_topics(TF_TYPES) if strip_namespace(topic) in ("tf", "tf_static")]
    return [topic for topic in tf_topics if primary_topic.startswith(topic.rpartition("tf")[0])] or tf_topics


def _select_pose_topic(bag: Bag, options: BagOptions, tf_topics: Sequence[str]) -> str | None:
    """Prefer Odometry, which is continuous, then tf (None), then a localiser's poses, which may jump."""
    if options.poses or options.stationary or options.pose_topic == NO_TOPIC:
        return None
    if options.pose_topic:
        topic = _resolve_topic(bag, options.pose_topic, ODOMETRY_TYPES + POSE_TYPES + TF_TYPES, "--pose-topic")
        return None if bag.message_types[topic] in TF_TYPES else topic
    if odometry_topics := bag.list_topics(ODOMETRY_TYPES):
        return _select_single_topic(bag, odometry_topics, "--pose-topic")
    command_pattern = "goal|initialpose|setpoint|target"
    pose_topics = [topic for topic in bag.list_topics(POSE_TYPES) if not re.search(command_pattern, topic)]
    if pose_topics and _has_odom_frame(bag, tf_topics):
        return None
    return _select_single_topic(bag, pose_topics, "--pose-topic")


def _has_odom_frame(bag: Bag, tf_topics: Sequence[str]) -> bool:
    messages = islice(bag.read_messages(tf_topics), TF_PROBE_MESSAGE_COUNT)
    return any("odom" in get_frame_id(transform) for _, message in messages for transform in message.transforms)


def _select_optional_topic(bag: Bag, name: str | None, message_types: Sequence[str], flag: str) -> str | None:
    if name is None:
        return _select_single_topic(bag, bag.list_topics(message_types), f"{flag}, or `{flag} {NO_TOPIC}`")
    return None if name == NO_TOPIC else _resolve_topic(bag, name, message_types, flag)


def _select_single_topic(bag: Bag, candidates: Sequence[str], flag: str) -> str | None:
    if len(candidates) > 1:
        raise InputError(f"{bag.path}: several topics fit; choose with {flag}:{_format_topics(bag, candidates)}")
    return candidates[0] if candidates else None


def _resolve_topic(bag: Bag, name: str, message_types: Sequence[str], flag: str) -> str:
    """Return the topic that equals `name` apart from leading and trailing slashes."""
    candidates = bag.list_topics(message_types)
    for topic in candidates:
        if topic.strip("/") == name.strip("/"):
            return topic
    listing = _format_topics(bag, candidates) or " none"
    raise InputError(f"{bag.path}: has no topic {name} that {flag} takes. It has:{listing}")


def _format_topics(bag: Bag, topics: Sequence[str]) -> str:
    return "".join(
        f"\n  {topic} ({strip_namespace(bag.message_types[topic])}, {bag.message_counts[topic]:,})" for topic in topics
    )


@dataclass(frozen=True)
class CameraLens:
    """A camera whose mounting on the robot is not yet known."""

    camera: Camera
    """Its `base_from_camera` is its pose in `frame`, assuming that `frame` has optical axes."""
    frame: str
    calibration: Calibration | None = None
    """The calibration file, if the intrinsics come from one."""


def read_lenses(bag: Bag, topics: BagTopics, options: BagOptions) -> list[CameraLens]:
    """Read each image topic's intrinsics from its CameraInfo, from a calibration file, or from `options.fov`."""
    camera_count = len(topics.images)
    if len(options.calibration) not in (0, 1, camera_count) or len(options.camera) not in (0, camera_count):
        raise InputError(f"--calibration and --camera take one value for each of the {camera_count} image topics")
    names = _make_camera_names(topics.images)
    return [_read_lens(bag, topics, index, name, options) for index, name in enumerate(names)]


def _read_lens(bag: Bag, topics: BagTopics, index: int, name: str, options: BagOptions) -> CameraLens:
    image_topic = topics.images[index]
    first_image = bag.read_first_message(image_topic)
    try:
        size = get_image_size(ImageDecoder().decode_pixels(first_image))
    except ValueError as error:
        raise InputError(f"{bag.path}, {image_topic}: {error}") from error
    frame = get_frame_id(first_image)
    rectified = is_rectified(image_topic) if options.rectified is None else options.rectified

    if (info_topic := topics.camera_infos[index]) is not None:
        info = bag.read_first_message(info_topic)
        frame = frame or get_frame_id(info)
        try:
            camera = parse_camera_info(info, size, rectified, _is_in_stereo_frame(bag, info, image_topic, frame))
        except ValueError as error:
            raise InputError(f"{bag.path}, {info_topic}: {error}; {_CALIBRATION_HINT}") from error
        return CameraLens(replace(camera, name=name), frame)

    if options.fov is not None:
        calibration = None
        camera = make_fov_calibration(options.fov, size).camera
    elif options.calibration:
        calibration = _read_calibration_file(topics.images, index, size, rectified, options)
        camera = calibration.camera
    else:
        raise InputError(f"{bag.path}: has no CameraInfo for {image_topic}; {_CALIBRATION_HINT}")
    return CameraLens(replace(camera, name=name, base_from_camera=np.eye(4)), frame, calibration)


def _read_calibration_file(
    image_topics: Sequence[str], index: int, size: tuple[int, int], rectified: bool, options: BagOptions
) -> Calibration:
    """Read the calibration of `image_topics[index]`, from its own file or from the one that all cameras share."""
    is_shared = len(options.calibration) < len(image_topics)
    path = Path(options.calibration[0 if is_shared else index])
    default_camera_index = index if is_shared else None
    camera_index = options.camera[index] if options.camera else default_camera_index
    calibration = read_calibration(path, size, camera=camera_index, need_mounting=False)
    if rectified and calibration.camera.is_distorted:
        raise InputError(
            f"{path}: has lens distortion, but the images of {image_topics[index]} are rectified already. Pass their "
            "own calibration, or --rectified False if this one was made from them"
        )
    return calibration


def _is_in_stereo_frame(bag: Bag, info: Message, image_topic: str, frame: str) -> bool:
    """Whether `info` describes the second camera of a stereo pair, and `frame` belongs to the first."""
    has_baseline = get_info_matrix(info, "p")[[3, 7]].any()
    if not has_baseline:
        return False
    info_frames = [get_frame_id(bag.read_first_message(topic)) for topic in bag.list_topics(CAMERA_INFO_TYPES)]
    return info_frames.count(frame) > 1 or ("left" in frame and "right" in image_topic)


def _make_camera_names(image_topics: Sequence[str]) -> list[str]:
    """Derive a unique name from each topic. For example, /front/image_raw/compressed gives `front`."""
    names = []
    for topic in image_topics:
        words = [word for word in re.findall(r"[A-Za-z0-9]+", topic) if word not in _GENERIC_TOPIC_WORDS]
        names.append("_".join(words)[-MAX_CAMERA_NAME_LENGTH:].strip("_") or "camera")
    if len({name.casefold() for name in names}) == len(names):
        return names
    return [f"{name}_{index}" for index, name in enumerate(names)]


@dataclass(frozen=True)
class SensorExtrinsics:
    """A rig, and the relation of its body frame to the tf tree."""

    rig: Rig
    frame: str
    """The first camera's tf frame, or the LiDAR's if there is no camera."""
    frame_from_body: Pose


def compute_camera_extrinsics(
    source: Path, tree: TfTree, lenses: Sequence[CameraLens], base_frame: str | None, notes: list[str]
) -> SensorExtrinsics:
    """Compute each camera's pose in the body frame, from the calibration files or from tf, and append to `notes`."""
    first = lenses[0]
    connected_frames = tree.find_connected_frames(first.frame)
    ground_frame, body_frame = _find_ground_and_body_frames(source, tree, first.frame, base_frame)
    frame_from_first = _compute_frame_from_camera(tree, first, body_frame, notes)

    mounting: Mounting
    if first.calibration and (first.calibration.has_mounting or body_frame is None):
        body_from_first = first.calibration.camera.base_from_camera
        mounting = "known" if first.calibration.has_mounting else "unknown"
    elif body_frame is None:
        body_from_first = make_camera_mounting(1.0)
        mounting = "unknown"
    else:
        body_from_first = tree.compute_median_transform(body_frame, first.frame) @ frame_from_first
        height_m = body_from_first[2, 3]
        mounting = "known" if ground_frame and height_m > MIN_CAMERA_HEIGHT_M else "upright"
        notes.append(f"Mounting from tf: {first.frame} is {height_m:.2f} m above {body_frame}.")
        if tree.has_relative_motion(body_frame, first.frame):
            notes.append(f"The camera moves relative to {body_frame}. The clip's base frame follows the camera.")
    frame_from_body = frame_from_first @ invert_pose(body_from_first)

    cameras = [replace(first.camera, base_from_camera=body_from_first)]
    for lens in lenses[1:]:
        is_distinct = lens.frame != first.frame or not np.allclose(lens.camera.base_from_camera, frame_from_first)
        file_poses = [member.calibration.camera.base_from_camera for member in (first, lens) if member.calibration]
        if file_poses and not np.allclose(file_poses[0], file_poses[1]):
            body_from_camera = body_from_first @ invert_pose(file_poses[0]) @ file_poses[1]
        elif lens.frame in connected_frames and is_distinct and not tree.has_relative_motion(first.frame, lens.frame):
            body_from_frame = invert_pose(frame_from_body) @ tree.compute_median_transform(first.frame, lens.frame)
            body_from_camera = body_from_frame @ _compute_frame_from_camera(tree, lens, body_frame, notes)
        else:
            raise InputError(
                f"{source}: no fixed tf transform links {lens.camera.name} ({lens.frame}) to {first.camera.name} "
                f"({first.frame}); import them one by one, or pass a --calibration that holds both"
            )
        cameras.append(replace(lens.camera, base_from_camera=body_from_camera))
    return SensorExtrinsics(Rig(tuple(cameras), mounting), first.frame, frame_from_body)


def compute_lidar_extrinsics(source: Path, tree: TfTree, lidar_frame: str, base_frame: str | None) -> SensorExtrinsics:
    """Compute the body frame of a clip that has no camera, relative to `lidar_frame`."""
    ground_frame, body_frame = _find_ground_and_body_frames(source, tree, lidar_frame, base_frame)
    if body_frame is None:
        return SensorExtrinsics(Rig((), "unknown"), lidar_frame, np.eye(4))
    lidar_from_body = invert_pose(tree.compute_median_transform(body_frame, lidar_frame))
    return SensorExtrinsics(Rig((), "known" if ground_frame else "upright"), lidar_frame, lidar_from_body)


def find_body_from_sensor(tree: TfTree, extrinsics: SensorExtrinsics, sensor_frame: str) -> Pose | None:
    """Return the pose of `sensor_frame` in the body frame, or None unless tf fixes it to `extrinsics.frame`."""
    if not has_fixed_transform(tree, extrinsics.frame, sensor_frame):
        return None
    return invert_pose(extrinsics.frame_from_body) @ tree.compute_median_transform(extrinsics.frame, sensor_frame)


def has_fixed_transform(tree: TfTree, target: str, source: str) -> bool:
    """Whether the frames `target` and `source` are connected by fixed edges only."""
    return source in tree.find_connected_frames(target) and not tree.has_relative_motion(target, source)


def _find_ground_and_body_frames(
    source: Path, tree: TfTree, sensor_frame: str, base_frame: str | None
) -> tuple[str | None, str | None]:
    """Return the robot's frame on the ground and its body frame, each None if tf has none for `sensor_frame`."""
    if base_frame is not None:
        base_frame = base_frame.lstrip("/")
        connected_frames = tree.find_connected_frames(sensor_frame)
        if base_frame not in connected_frames:
            listing = ", ".join(sorted(connected_frames))
            raise InputError(f"{source}: tf does not link {base_frame} to {sensor_frame}, only {listing}")
    ground_frame = base_frame or tree.find_frame(GROUND_FRAMES, sensor_frame)
    body_frame = ground_frame or tree.find_frame(BODY_FRAMES, sensor_frame)
    if body_frame == sensor_frame:  # The driver stamps its data with the robot's frame, so the mounting is unknown.
        return None, None
    return ground_frame, body_frame


def _compute_frame_from_camera(tree: TfTree, lens: CameraLens, body_frame: str | None, notes: list[str]) -> Pose:
    """Return the camera's pose in `lens.frame`. That frame should be optical, but many drivers name a z-up link."""
    if body_frame is not None and "optical" not in lens.frame:
        _, y_vertical, z_vertical = tree.compute_median_transform(body_frame, lens.frame)[2, :3]
        if abs(y_vertical) < MIN_VERTICAL_COMPONENT < z_vertical:
            notes.append(f"The z axis of {lens.frame} points up, so the camera is taken to look along its x axis.")
            return BASE_FROM_OPTICAL @ lens.camera.base_from_camera
    return lens.camera.base_from_camera
