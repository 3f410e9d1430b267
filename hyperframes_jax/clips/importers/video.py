"""Decode video files with their frame times, applying the display rotation and the pixel aspect ratio."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import av
import cv2
import numpy as np
from av.container import InputContainer

from hyperframes_jax.clips.clip import check_frame_count
from hyperframes_jax.clips.images import check_image_size, get_image_size
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.timestamps import SECOND_NS
from hyperframes_jax.geometry.calibration_entries import MAX_IMAGE_SIDE
from hyperframes_jax.geometry.camera import Image
from hyperframes_jax.geometry.trajectories import Times

MAX_OFF_AXIS_RATIO = 0.02
"""A display matrix may be about one degree from a multiple of 90 degrees."""
DURATION_TOLERANCE_S = 1
"""A Matroska file is truncated if its packets end more than this long before its declared duration."""


@dataclass(frozen=True)
class DisplayTransform:
    """The mapping from a stream's decoded frames to the images that a player shows. Sizes are after the rotation."""

    transpose: bool
    row_step: int
    column_step: int
    stored_size: tuple[int, int]
    display_size: tuple[int, int]
    """The size with square pixels."""

    @classmethod
    def from_frame(cls, frame: av.VideoFrame, pixel_aspect_ratio: float, path: Path) -> "DisplayTransform":
        """Read the display matrix of `frame`, which belongs to the video `path`."""
        side_data = frame.side_data.get("DISPLAYMATRIX")
        # FFmpeg's matrix multiplies row vectors (x, y, 1) of the decoded frame.
        matrix = np.eye(2) if side_data is None else np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)[:2, :2]
        magnitudes = np.abs(matrix.astype(float))
        if (magnitudes.min(0) > MAX_OFF_AXIS_RATIO * magnitudes.max(0)).any():
            raise InputError(f"{path}: its display rotation is not a multiple of 90 degrees; re-encode it upright")
        transpose = bool(magnitudes[0, 1] > magnitudes[0, 0])
        column_step, row_step = np.where(matrix.sum(0) < 0, -1, 1).tolist()
        stored_size = frame.width, frame.height
        display_size = round(frame.width * pixel_aspect_ratio), frame.height
        check_image_size(display_size, path)
        if transpose:
            return cls(True, row_step, column_step, stored_size[::-1], display_size[::-1])
        return cls(False, row_step, column_step, stored_size, display_size)

    def transform_frame(self, frame: av.VideoFrame, size: tuple[int, int]) -> Image:
        """Orient `frame`, and resample it to `size` unless the stream has changed its resolution."""
        image = frame.to_ndarray(format="rgb24")
        if self.transpose:
            image = image.swapaxes(0, 1)
        image = np.ascontiguousarray(image[:: self.row_step, :: self.column_step])
        if get_image_size(image) == self.stored_size and self.stored_size != size:
            return cv2.resize(image, size, interpolation=cv2.INTER_LINEAR)
        return image


def read_display_transform(path: Path) -> DisplayTransform:
    """Read the display transform of the first frame of the video `path`."""
    frame, pixel_aspect_ratio = next(_decode_frames(path))
    return DisplayTransform.from_frame(frame, pixel_aspect_ratio, path)


def read_video_images(path: Path, size: tuple[int, int] | None = None) -> Iterator[Image]:
    """Yield the oriented frames at `size`, which defaults to the display size."""
    frames = _decode_frames(path)
    first_frame, pixel_aspect_ratio = next(frames)
    transform = DisplayTransform.from_frame(first_frame, pixel_aspect_ratio, path)
    for frame in chain([first_frame], (frame for frame, _ in frames)):
        yield transform.transform_frame(frame, size or transform.display_size)


def read_video_times(path: Path) -> tuple[int, Times | None]:
    """Return the frame count and the times since the first frame, which are None unless all exist and increase."""
    timestamps_ns = [
        None if frame.pts is None or frame.time_base is None else round(frame.pts * frame.time_base * SECOND_NS)
        for frame, _ in _decode_frames(path)
    ]
    frame_count = len(timestamps_ns)
    if None in timestamps_ns:
        return frame_count, None
    times_ns = np.array(timestamps_ns, np.int64)
    if not (np.diff(times_ns) > 0).all():
        return frame_count, None
    return frame_count, times_ns - times_ns[0]


def _decode_frames(path: Path) -> Iterator[tuple[av.VideoFrame, float]]:
    """Yield each frame with the stream's pixel aspect ratio, which is a pixel's width divided by its height."""
    if not path.is_file():
        raise InputError(f"{path}: {'is a directory; use `import images`' if path.is_dir() else 'no such file'}")
    frame_count = 0
    packet_count = 0
    end_time_s = 0.0
    try:
        with av.open(str(path.resolve()), "r") as container:
            stream = _select_video_stream(container, path)
            pixel_aspect_ratio = float(stream.sample_aspect_ratio or 1)
            for packet in container.demux():
                if packet.pts is not None and packet.time_base is not None:
                    end_time_s = max(end_time_s, float((packet.pts + (packet.duration or 0)) * packet.time_base))
                if packet.stream_index != stream.index:
                    continue
                packet_count += packet.size > 0
                for frame in stream.decode(packet):
                    if packet.is_corrupt or frame.is_corrupt:
                        raise InputError(f"{path}: unreadable video: corrupt at frame {frame_count}")
                    frame_count += 1
                    check_frame_count(frame_count, path)
                    yield frame, pixel_aspect_ratio
            if _is_truncated(container, stream, packet_count, end_time_s):
                raise InputError(f"{path}: unreadable video: truncated after {frame_count} frames")
    except av.FFmpegError as error:
        raise InputError(f"{path}: unreadable video at frame {frame_count}: {error.strerror}") from error
    if not frame_count:
        raise InputError(f"{path}: holds no frames")


def _select_video_stream(container: InputContainer, path: Path) -> av.VideoStream:
    """Return the first video stream, after checking its declared length and resolution against the limits."""
    if not container.streams.video:
        raise InputError(f"{path}: holds no video")
    stream = container.streams.video[0]
    check_frame_count(stream.frames, path)
    if max(stream.codec_context.width, stream.codec_context.height) > MAX_IMAGE_SIDE:
        raise InputError(f"{path}: larger than the limit of {MAX_IMAGE_SIDE} pixels a side")
    return stream


def _is_truncated(container: InputContainer, stream: av.VideoStream, packet_count: int, end_time_s: float) -> bool:
    """Compare the demuxed packets with MP4's index or Matroska's duration. FFmpeg itself reports no truncation."""
    format_name = container.format.name
    if "mp4" in format_name:
        return packet_count < len(stream.index_entries)
    declared_duration_s = (container.duration or 0) / av.time_base
    return "matroska" in format_name and end_time_s < declared_duration_s - DURATION_TOLERANCE_S
