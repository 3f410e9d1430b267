"""Import a bag: select its topics, stream it once into a spool, then compute the extrinsics and the poses."""

from array import array
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from hyperframes_jax.clips.assembly import Imported, assemble, assemble_scans
from hyperframes_jax.clips.box_files import read_box_file
from hyperframes_jax.clips.frame_names import FrameMatchConfig
from hyperframes_jax.clips.importers.bags.messages import ImageDecoder, decode_cloud
from hyperframes_jax.clips.importers.bags.odometry import (
    IMU_ACCELERATION_COLUMNS,
    IMU_ANGULAR_VELOCITY_COLUMNS,
    IMU_COLUMN_COUNT,
    RIG_BASE_FRAME,
    RIG_CAMERA_FRAME,
    BagOdometry,
    apply_imu_tilt,
    is_planar,
    read_tf_odometry,
    read_topic_odometry,
    resolve_pose_frame,
    to_body_odometry,
)
from hyperframes_jax.clips.importers.bags.reader import Bag, Message, get_frame_id, get_stamp_ns, open_bag
from hyperframes_jax.clips.importers.bags.sensors import (
    BODY_FRAMES,
    GROUND_FRAMES,
    NO_TOPIC,
    TF_PROBE_MESSAGE_COUNT,
    SensorExtrinsics,
    compute_camera_extrinsics,
    compute_lidar_extrinsics,
    find_body_from_sensor,
    has_fixed_transform,
    read_lenses,
    select_topics,
)
from hyperframes_jax.clips.importers.bags.transforms import POSE_COLUMN_COUNT, TfTree, TimeSeries, has_zero_quaternion
from hyperframes_jax.clips.importers.options import BagOptions
from hyperframes_jax.clips.label_files import is_in_lidar_frame, read_label_file
from hyperframes_jax.clips.manifest import ClipSource, SourceFrames
from hyperframes_jax.clips.pose_tables import PoseTable, read_pose_table
from hyperframes_jax.clips.rig import Options, Rig
from hyperframes_jax.clips.segments import match_nearest_times
from hyperframes_jax.clips.spool import Spool, spooling
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.timestamps import SECOND_NS
from hyperframes_jax.geometry.poses import Pose, invert_pose
from hyperframes_jax.geometry.text_files import wrap_parse_errors
from hyperframes_jax.geometry.trajectories import Times


def import_bag(source: Path, out: Path, options: BagOptions) -> Imported:
    """Implement `import_rosbag`, which first checks that the `ros` extra is installed."""
    assembly_options = Options(
        pose_frame="base",
        stationary=options.stationary,
        camera_height=options.camera_height,
        camera_pitch=options.camera_pitch,
        smooth=options.smooth,
        split=options.split,
        lidar_height=options.lidar_height,
    )
    with spooling(source, out, options.fps) as spool:
        spool.scans_deskewed = options.deskewed
        rig, poses = _spool_bag(source, spool, options)
        if rig.cameras:
            return assemble(spool, rig, poses, assembly_options)
        return assemble_scans(spool, rig, poses, assembly_options, options.lidar_roll, options.lidar_pitch)


def _spool_bag(source: Path, spool: Spool, options: BagOptions) -> tuple[Rig, PoseTable | None]:
    """Write the bag's sensor data and labels to `spool`, and return the rig and the poses of its body frame."""
    with open_bag(source) as bag:
        importer = _BagImporter(bag, spool, options)
        image_times_ns = importer.stream_messages()
        rig, poses = importer.compute_rig_and_poses()
    _spool_labels(spool, rig, options, np.unique(image_times_ns))
    return rig, poses


def _spool_labels(spool: Spool, rig: Rig, options: BagOptions, image_times_ns: Times) -> None:
    """Add the 3D labels and 2D boxes. Their frame numbers index `image_times_ns`, which includes dropped images."""
    if len(image_times_ns):
        spool.clip_source = ClipSource((SourceFrames(image_times_ns),), first_frame=0)
    if options.labels is None and options.boxes is None:
        return
    match_config = FrameMatchConfig(first_frame=0)
    frame_names = [str(index) for index in range(len(image_times_ns))]
    spooled_indices = np.flatnonzero(np.isin(image_times_ns, spool.get_image_times(0)))

    if options.labels is not None:
        path = Path(options.labels)
        labels = read_label_file(path, frame_names, base_from_lidar=rig.base_from_lidar, options=match_config)
        spool.count_boxes(labels)
        spool.boxes_in_base = not is_in_lidar_frame(path)
        label_times_ns = image_times_ns[spooled_indices]
        if not spool.boxes_in_base:  # Boxes in the LiDAR's frame take the time of the frame's scan.
            scan_indices = match_nearest_times(spool.get_scan_times(), image_times_ns)[spooled_indices]
            has_scan = scan_indices >= 0
            label_times_ns[has_scan] = spool.get_scan_times()[scan_indices[has_scan]]
        for index, time_ns in zip(spooled_indices, label_times_ns.tolist(), strict=True):
            if (boxes := labels[index]) is not None:
                spool.add_boxes(time_ns, boxes)

    if options.boxes is not None:
        boxes_2d = read_box_file(Path(options.boxes), frame_names, rig.cameras[0], match_config)
        spool.count_boxes(boxes_2d)
        for index in spooled_indices:
            if (frame_boxes := boxes_2d[index]) is not None:
                spool.boxes_2d[int(image_times_ns[index])] = frame_boxes


class _BagImporter:
    """The state of one import. The constructor performs all validation that does not need a full pass over the bag."""

    def __init__(self, bag: Bag, spool: Spool, options: BagOptions) -> None:
        self.bag = bag
        self.spool = spool
        self.options = options
        self.notes = spool.notes
        self.topics = select_topics(bag, options)
        if self.topics.images and (options.lidar_roll is not None or options.lidar_pitch is not None):
            raise InputError(
                f"--lidar-roll and --lidar-pitch are for a clip of LiDAR alone; add --image-topic {NO_TOPIC}"
            )
        self.lenses = read_lenses(bag, self.topics, options) if self.topics.images else []
        self.calibration = self.lenses[0].calibration if self.lenses else None
        self.pose_table = read_pose_table(Path(options.poses)) if options.poses else None
        self.tree = TfTree(bag.path, spool.directory)
        self.pose_series = TimeSeries(spool.directory / "pose_rows", POSE_COLUMN_COUNT)
        self.imu_series = TimeSeries(spool.directory / "imu_rows", IMU_COLUMN_COUNT)
        self._drop_unconnected_lidar()

    def stream_messages(self) -> Times:
        """Read the selected topics once. Return the times of the first camera's images, including dropped ones."""
        topics = self.topics
        topic_names = list(filter(None, (*topics.images, topics.odometry, topics.imu, topics.lidar, *topics.tf)))
        self.notes.insert(0, f"Read {', '.join(topic_names)}.")
        decoders = {topic: (index, ImageDecoder()) for index, topic in enumerate(topics.images)}
        time_shift_s = self.calibration.time_shift_s if self.calibration else 0
        image_offset_ns = round((self.options.clock_offset + time_shift_s) * SECOND_NS)
        image_times_ns = array("q")
        dropped_pose_count = 0

        for topic, message in self.bag.read_messages(topic_names, numeric_topics=(topics.odometry, topics.imu)):
            if topic == topics.odometry:
                time_ns, row = message
                if has_zero_quaternion(row):
                    dropped_pose_count += 1
                else:
                    self.pose_series.append_row(time_ns, *row)
            elif topic == topics.imu:
                time_ns, row = message
                self.imu_series.append_row(time_ns, *row)
                self.spool.add_imu(time_ns, row[IMU_ANGULAR_VELOCITY_COLUMNS], row[IMU_ACCELERATION_COLUMNS])
            elif topic in topics.tf:
                self.tree.add_message(topic, message)
            elif topic == topics.lidar:
                self._spool_scan(topic, message)
            else:
                camera_index, decoder = decoders[topic]
                time_ns = get_stamp_ns(message) + image_offset_ns
                if camera_index == 0:
                    image_times_ns.append(time_ns)
                if self.spool.is_image_needed(camera_index, time_ns):
                    with wrap_parse_errors(self._describe_message(topic, time_ns)):
                        image = decoder.to_storable_image(message)
                        self.spool.add_image(camera_index, time_ns, image, self.options.image_format)

        self._report_dropped_poses(dropped_pose_count)
        if topics.images:
            self._check_image_times(image_offset_ns)
        return np.frombuffer(image_times_ns, np.int64)

    def compute_rig_and_poses(self) -> tuple[Rig, PoseTable | None]:
        """Return the rig and the poses of its body frame, if any. Call this after `stream_messages`."""
        base_frame = self.options.base_frame
        if self.lenses:
            extrinsics = compute_camera_extrinsics(self.bag.path, self.tree, self.lenses, base_frame, self.notes)
        else:
            lidar_frame = self._read_topic_frame(str(self.topics.lidar))
            extrinsics = compute_lidar_extrinsics(self.bag.path, self.tree, lidar_frame, base_frame)
        rig = replace(
            extrinsics.rig,
            base_from_lidar=self._find_body_from_lidar(extrinsics),
            base_from_imu=self._find_body_from_imu(extrinsics),
        )

        odometry = self._read_odometry(extrinsics)
        if odometry is None:
            return rig, None
        if self.topics.imu and is_planar(odometry.poses):
            self._tilt_odometry(odometry, self._read_topic_frame(self.topics.imu))
        odometry = replace(odometry, frame=resolve_pose_frame(self.tree, extrinsics, odometry.frame))
        if rig.mounting == "unknown" and odometry.frame != RIG_BASE_FRAME:
            rig = replace(rig, mounting="relative")
        odometry = to_body_odometry(odometry, self.tree, extrinsics)
        return rig, PoseTable(odometry.source, odometry.poses, odometry.times_ns)

    def _read_topic_frame(self, topic: str) -> str:
        return get_frame_id(self.bag.read_first_message(topic))

    def _describe_message(self, topic: str, time_ns: int) -> str:
        return f"{self.bag.path}, {topic} at {time_ns / SECOND_NS:.3f} s"

    def _drop_unconnected_lidar(self) -> None:
        """Deselect a LiDAR that has no transform to the camera, or raise `InputError` if the user named it."""
        if not self.lenses or not self.topics.lidar:
            return
        lidar_frame = self._read_topic_frame(self.topics.lidar)
        if self._has_lidar_extrinsics(lidar_frame):
            return
        cause = f"tf does not link {lidar_frame}, the frame of {self.topics.lidar}, to the camera"
        if self.options.lidar_topic:
            raise InputError(f"{self.bag.path}: {cause}")
        self.notes.append(f"The clip has no scans: {cause}.")
        self.topics = replace(self.topics, lidar=None)

    def _has_lidar_extrinsics(self, lidar_frame: str) -> bool:
        """Whether the calibration or the first tf messages connect `lidar_frame` to the camera.

        This adds those messages to the tree. `stream_messages` adds them again, which has no effect.
        """
        if self.calibration and self.calibration.base_from_lidar is not None:
            return True
        camera_frame = self.lenses[0].frame
        for topic in sorted(self.topics.tf, reverse=True):  # tf_static comes first.
            for _, message in islice(self.bag.read_messages([topic]), TF_PROBE_MESSAGE_COUNT):
                self.tree.add_message(topic, message)
                if lidar_frame in self.tree.find_connected_frames(camera_frame):
                    return True
        return lidar_frame == camera_frame

    def _spool_scan(self, topic: str, message: Message) -> None:
        time_ns = get_stamp_ns(message)
        with wrap_parse_errors(self._describe_message(topic, time_ns)):
            self.spool.add_scan(time_ns, decode_cloud(message).to_scan(time_ns).to_rows())

    def _report_dropped_poses(self, dropped_pose_count: int) -> None:
        if dropped_pose_count and not len(self.pose_series.read_times()):
            raise InputError(
                f"{self.bag.path}: every pose on {self.topics.odometry} has a zero quaternion, and so no orientation; "
                "pass another --pose-topic, or --poses"
            )
        if dropped_count := dropped_pose_count + self.tree.dropped_count:
            self.notes.append(f"Dropped {dropped_count} poses and transforms whose quaternion is zero.")

    def _check_image_times(self, image_offset_ns: int) -> None:
        """Reject images without timestamps, and add a note if no scan is near any image in time."""
        image_topic = self.topics.images[0]
        image_times_ns = self.spool.get_image_times(0)
        if self.bag.message_counts[image_topic] > 1 and not (image_times_ns - image_offset_ns).any():
            raise InputError(f"{self.bag.path}: the header times of {image_topic} are all zero; fix its driver")
        if self.topics.lidar:
            scan_indices = match_nearest_times(self.spool.get_scan_times(), np.unique(image_times_ns))
            if (scan_indices < 0).all():
                self.notes.append(f"The clip has no scans: the times of {self.topics.lidar} are on another clock.")

    def _read_odometry(self, extrinsics: SensorExtrinsics) -> BagOdometry | None:
        """Read the poses from the pose file, else from the pose topic, else from tf."""
        options = self.options
        frame_times_ns = self.spool.get_image_times(0) if self.lenses else self.spool.get_scan_times()
        rig_frames = {"base": RIG_BASE_FRAME, "camera": RIG_CAMERA_FRAME}
        pose_frame = rig_frames.get(options.pose_frame or "", options.pose_frame)
        if pose_frame not in (None, *rig_frames.values(), *self.tree.find_connected_frames(extrinsics.frame)):
            raise InputError(f"--pose-frame is base, camera or a tf frame linked to it, not {options.pose_frame!r}")

        if self.pose_table is not None:
            return self._convert_pose_table(self.pose_table, pose_frame, frame_times_ns)
        if topic := self.topics.odometry:
            source = Path(f"{self.bag.path}, {topic.strip('/')}")
            child_frame = getattr(self.bag.read_first_message(topic), "child_frame_id", "").lstrip("/")
            pose_frame = pose_frame or child_frame or RIG_BASE_FRAME
            return read_topic_odometry(source, self.pose_series, pose_frame, frame_times_ns)
        if options.stationary or options.pose_topic == NO_TOPIC:
            return None
        odometry = read_tf_odometry(Path(f"{self.bag.path}, tf"), self.tree, extrinsics.frame, frame_times_ns)
        if odometry is None and options.pose_topic:
            raise InputError(f"{self.bag.path}: no transform on {options.pose_topic} moves the robot")
        return odometry

    def _convert_pose_table(self, table: PoseTable, pose_frame: str | None, frame_times_ns: Times) -> BagOdometry:
        """Convert the user's pose `table`. If it has no times, it must have one row for each frame."""
        times_ns = table.times_ns
        if times_ns is None:
            times_ns = np.unique(frame_times_ns)
            if len(times_ns) != len(table):
                raise InputError(f"{table.path}: has no times, and {len(table)} poses for {len(times_ns)} frames")
        if pose_frame is None and table.frame == "body":
            if self.calibration is None or self.calibration.body_from_camera is None:
                raise InputError(f"{table.path}: its poses are an IMU's; pass its --calibration, or --pose-frame")
            return BagOdometry(table.path, times_ns, table.poses @ self.calibration.body_from_camera, RIG_CAMERA_FRAME)
        default_frame = RIG_BASE_FRAME if table.frame == "base" else RIG_CAMERA_FRAME
        return BagOdometry(table.path, times_ns, table.poses, pose_frame or default_frame)

    def _tilt_odometry(self, odometry: BagOdometry, imu_frame: str) -> None:
        """Add the IMU's roll and pitch to planar `odometry` in place if possible, and add a note either way."""
        robot_frame: str | None = odometry.frame
        if robot_frame == RIG_BASE_FRAME:
            robot_frame = self.tree.find_frame(BODY_FRAMES + GROUND_FRAMES, imu_frame)
        try:
            if robot_frame is None or not has_fixed_transform(self.tree, robot_frame, imu_frame):
                raise ValueError(f"tf does not fix {imu_frame} to the robot")
            robot_from_imu = self.tree.compute_median_transform(robot_frame, imu_frame)
            apply_imu_tilt(odometry.times_ns, odometry.poses, self.imu_series, robot_from_imu)
        except ValueError as error:
            self.notes.append(f"The odometry is planar, and {self.topics.imu} gave it no roll and pitch: {error}.")
        else:
            self.notes.append(f"The odometry is planar, so roll and pitch come from {self.topics.imu}.")

    def _find_body_from_imu(self, extrinsics: SensorExtrinsics) -> Pose | None:
        """Return the IMU's pose from tf, else from the calibration, else None."""
        if not self.topics.imu:
            return None
        body_from_imu = find_body_from_sensor(self.tree, extrinsics, self._read_topic_frame(self.topics.imu))
        if body_from_imu is None and self.calibration and self.calibration.body_from_camera is not None:
            return extrinsics.rig.cameras[0].base_from_camera @ invert_pose(self.calibration.body_from_camera)
        return body_from_imu

    def _find_body_from_lidar(self, extrinsics: SensorExtrinsics) -> Pose | None:
        """Return the LiDAR's pose from tf, else from the calibration. None if no LiDAR is selected."""
        if not self.topics.lidar:
            return None
        lidar_frame = self._read_topic_frame(self.topics.lidar)
        body_from_lidar = find_body_from_sensor(self.tree, extrinsics, lidar_frame)
        if body_from_lidar is not None:
            return body_from_lidar
        calibration = self.calibration
        if calibration and calibration.base_from_lidar is not None:
            camera_from_lidar = invert_pose(calibration.camera.base_from_camera) @ calibration.base_from_lidar
            return extrinsics.rig.cameras[0].base_from_camera @ camera_from_lidar
        raise InputError(
            f"{self.bag.path}: {lidar_frame}, the frame of {self.topics.lidar}, moves relative to the camera; pass "
            f"--lidar-topic {NO_TOPIC}"
        )
