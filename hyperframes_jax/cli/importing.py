"""`hyperframes import`. Each subcommand is a dataclass of its options, with a method that imports the recording."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import tyro

from hyperframes_jax.cli.arguments import parse_arguments
from hyperframes_jax.clips.importers.options import BagOptions, ScanOptions

if TYPE_CHECKING:
    from hyperframes_jax.clips.assembly import Imported


@dataclass(frozen=True)
class KittiCommand:
    """Import a KITTI drive in the raw, tracking or odometry layout, or the object set, with its scans and labels."""

    drive: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="DRIVE")]
    """The directory of a raw drive, of the tracking, object or odometry set, or of one odometry sequence."""
    out: Path
    """The clip directory to create."""
    labels: Path | None = None
    """3D labels: KITTI's, SUSTechPOINTS' or a CSV. By default the drive's own, if it has any."""
    sequence: int | None = None
    """Which sequence, where the directory holds several."""
    frames: Path | None = None
    """For the object set, a file of frame numbers such as ImageSets/train.txt. By default all frames."""

    def import_clips(self) -> "Imported":
        from hyperframes_jax.clips.importers.kitti import import_kitti

        return import_kitti(**vars(self))


@dataclass(frozen=True)
class _ImageSourceCommand:
    source: Annotated[tyro.conf.Positional[tuple[Path, ...]], tyro.conf.arg(metavar="SOURCE")]
    """The directory of images, or the video file. Give one for each camera; the first one's times are the clip's."""
    out: Path
    """The clip directory to create. If the poses break, further clips get its name with -2, -3 and so on."""
    calibration: Annotated[tyro.conf.UseAppendAction[tuple[Path, ...]], tyro.conf.arg(metavar="FILE")] = ()
    """ROS camera_info, Kalibr, EuRoC, OpenCV, KITTI, a 3x3 matrix or a clip.json. One for all cameras, or one each."""
    fov: float | None = None
    """The horizontal field of view in degrees, for a camera that was never calibrated."""
    poses: Path | None = None
    """Odometry: TUM, KITTI, EuRoC, JSON, npy, a CSV with named columns, or a directory of 4x4 matrices. Without any,
    the poses are estimated from the images and the camera's height."""
    stationary: bool = False
    """The camera does not move, so there are no poses."""
    pose_frame: Literal["camera", "base", "body"] | None = None
    """Whose poses these are: the camera's in optical axes (z ahead, y down), the base's (x ahead, z up), or the
    calibration's IMU's. By default the camera's, unless the file specifies it."""
    fps: float | None = None
    """Frames a second. It replaces the times in file names or in the video, and drops no frame."""
    start_time: str | None = None
    """The first frame's time on the pose table's clock, in seconds."""
    trim: bool = False
    """Keep only the frames that have poses, and split the clip at gaps in them."""
    camera_height: float | None = None
    """Of the first camera, in metres above the ground. By default the calibration's, or else estimated."""
    camera_pitch: float | None = None
    """How far the first camera looks down from level, in radians. By default the calibration's, or else estimated."""
    camera: Annotated[tyro.conf.UseAppendAction[tuple[int, ...]], tyro.conf.arg(metavar="N")] = ()
    """Which of the calibration's cameras; repeat it for each source. By default in order (KITTI's from 2)."""
    labels: Path | None = None
    """3D labels: KITTI's, SUSTechPOINTS' or a CSV."""
    boxes: Path | None = None
    """2D boxes on the first camera's images: KITTI, COCO, CVAT or a CSV."""
    smooth: bool = True
    """Whether to smooth the poses if they jitter."""
    split: bool = True
    """Whether to start another clip where the pose jumps."""
    first_frame: int | None = None
    """The number that the label files give to the first frame: 1 for ffmpeg's images. By default it is inferred."""
    skip_unmatched: bool = False
    """Skip labels that match no frame. By default they are an error."""

    def import_clips(self) -> "Imported":
        from hyperframes_jax.clips.importers.images import import_images, import_video
        from hyperframes_jax.clips.importers.options import FootageOptions

        settings = dict(vars(self))
        sources = settings.pop("source")
        out = settings.pop("out")
        import_sources = import_images if isinstance(self, ImagesCommand) else import_video
        return import_sources(sources, out, FootageOptions(**settings))


@dataclass(frozen=True)
class ImagesCommand(_ImageSourceCommand):
    """Import directories of images, in natural order, and undistort them."""


@dataclass(frozen=True)
class VideoCommand(_ImageSourceCommand):
    """Import videos, and undistort them."""


@dataclass(frozen=True)
class LabelsCommand:
    """Add labels to a clip. They may be made on the recording that it was imported from, or on its own files."""

    clip: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="CLIP")]
    labels: Path | None = None
    """3D labels: a CSV, KITTI tracklets, SUSTechPOINTS', or the directory that `lidar detect` or `lift` wrote."""
    boxes: Path | None = None
    """2D boxes on the first camera's images: KITTI, COCO, CVAT or a CSV."""
    min_score: float | None = None
    """Leave out the 3D boxes that score less."""
    first_frame: int | None = None
    """The number that the label files give to the first frame: 1 for ffmpeg's images. By default it is inferred."""
    skip_unmatched: bool = False
    """Skip labels that match no frame. By default they are an error."""
    drawn_on: Literal["source", "clip"] | None = None
    """Whether the labels were made on the source recording or on the clip's own files. By default their names decide;
    a CSV numbers the clip's frames, and other formats the source's."""

    def import_clips(self) -> "Imported":
        from hyperframes_jax.clips.annotation import add_labels
        from hyperframes_jax.clips.assembly import Imported
        from hyperframes_jax.clips.clip import Clip

        settings = dict(vars(self))
        return Imported((add_labels(Clip.open(settings.pop("clip")), **settings).path,))


Source = Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="SOURCE")]


@dataclass(frozen=True)
class RosbagCommand(BagOptions):
    """Import a ROS 1 or ROS 2 bag, with its odometry, tf, scans and IMU. It needs no ROS."""

    source: Source
    """A .bag, .db3 or .mcap file, or a bag's directory."""
    out: Path
    """The clip directory to create."""

    def import_clips(self) -> "Imported":
        from hyperframes_jax.clips.importers.bags import import_rosbag

        return import_rosbag(self.source, self.out, self)


@dataclass(frozen=True)
class ScansCommand(ScanOptions):
    """Import LiDAR scans: .bin, PCD, PLY, LAS or LAZ. Poses and a camera are optional."""

    source: Source
    """A directory with one file a scan, or a KITTI drive's directory."""
    out: Path
    """The clip directory to create."""

    def import_clips(self) -> "Imported":
        from hyperframes_jax.clips.importers.scans import import_scans

        return import_scans(self.source, self.out, self)


@dataclass(frozen=True)
class _DrivingLogCommand:
    source: Source
    """nuScenes' directory or one of its v1.0 directories; or the directory of an Argoverse 2 log."""
    out: Path
    """The clip directory to create."""
    camera: tuple[str, ...] = ()
    """Camera names, or `all`. By default the front one. The first one's times are the clip's."""
    fps: float | None = None
    """Keep at most this many frames a second."""


@dataclass(frozen=True)
class NuscenesCommand(_DrivingLogCommand):
    """Import one scene of nuScenes, with its sweeps and labels."""

    scene: str | None = None
    """Such as scene-0061, where the tables hold several."""

    def import_clips(self) -> "Imported":
        from hyperframes_jax.clips.importers.nuscenes import import_nuscenes

        return import_nuscenes(self.source, self.out, self.scene, self.camera, self.fps)


@dataclass(frozen=True)
class Av2Command(_DrivingLogCommand):
    """Import one log of the Argoverse 2 sensor data set, with its sweeps and labels."""

    def import_clips(self) -> "Imported":
        from hyperframes_jax.clips.importers.argoverse import import_av2

        return import_av2(self.source, self.out, self.camera, self.fps)


Subcommand = (
    Annotated[RosbagCommand, tyro.conf.subcommand("rosbag")]
    | Annotated[ImagesCommand, tyro.conf.subcommand("images")]
    | Annotated[VideoCommand, tyro.conf.subcommand("video")]
    | Annotated[KittiCommand, tyro.conf.subcommand("kitti")]
    | Annotated[NuscenesCommand, tyro.conf.subcommand("nuscenes")]
    | Annotated[Av2Command, tyro.conf.subcommand("av2")]
    | Annotated[ScansCommand, tyro.conf.subcommand("scans")]
    | Annotated[LabelsCommand, tyro.conf.subcommand("labels")]
)


def run_import(argv: Sequence[str]) -> None:
    """Run the subcommand that `argv` begins with, and print its notes and a summary of each clip."""
    imported = parse_arguments(Subcommand, argv, "import").import_clips()

    from hyperframes_jax.clips.summary import summarise_clip

    print(*imported.notes, *map(summarise_clip, imported.clips), sep="\n")
