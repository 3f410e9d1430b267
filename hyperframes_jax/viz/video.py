"""Stream RGB frames into an H.264 MP4 that browsers play, or into a looping GIF."""

from fractions import Fraction
from pathlib import Path
from types import TracebackType
from typing import Self, cast

import av
import numpy as np
import PIL.Image
from av.video.reformatter import ColorRange, Colorspace

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.geometry.camera import Image

BT709 = 1
"""FFmpeg's code for the BT.709 primaries, transfer curve and matrix."""
MIN_FPS = 0.001
MAX_FPS = 1000
MAX_GIF_FPS = 50
"""Browsers slow down a GIF whose frames last less than 20 ms."""
H264_OPTIONS = {"crf": "21", "preset": "veryfast"}


class VideoWriter:
    """A context manager that creates the video `path` atomically, if the block succeeds and writes a frame."""

    def __init__(self, path: str | Path, fps: float) -> None:
        self._path = Path(path)
        self._format = self._path.suffix.lower().removeprefix(".")
        if self._format not in ("mp4", "gif"):
            raise InputError(f"{path}: a video's name must end in .mp4 or .gif")
        if not MIN_FPS <= fps <= MAX_FPS:
            raise InputError(f"{path}: cannot play at {fps} frames a second")
        self._temporary_path = self._path.absolute().with_name(f".{self._path.name}.partial")
        self._frame_rate = Fraction(min(fps, MAX_GIF_FPS) if self._format == "gif" else fps).limit_denominator(1001)
        self._frame_shape: tuple[int, ...] | None = None
        self._frame_count = 0

    def __enter__(self) -> Self:
        options = {"movflags": "+faststart"} if self._format == "mp4" else {}
        self._container = av.open(str(self._temporary_path), "w", self._format, container_options=options)
        return self

    def write(self, rgb: Image) -> None:
        """Append the frame `rgb`, which must have the shape of the first frame."""
        if self._frame_shape not in (None, rgb.shape):
            raise InputError(f"{self._path}: a frame of shape {rgb.shape} follows frames of shape {self._frame_shape}")
        frame = _to_gif_frame(rgb) if self._format == "gif" else _to_h264_frame(rgb)
        if self._frame_shape is None:
            self._stream = self._add_stream(frame)
            self._frame_shape = rgb.shape
        frame.pts = self._frame_count
        frame.time_base = 1 / self._frame_rate
        self._container.mux(self._stream.encode(frame))
        self._frame_count += 1

    def __exit__(self, error_type: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        is_complete = error is None and self._frame_count > 0
        try:
            with self._container:
                if is_complete:
                    self._container.mux(self._stream.encode())
            if is_complete:
                self._temporary_path.replace(self._path)
        finally:
            self._temporary_path.unlink(missing_ok=True)

    def _add_stream(self, frame: av.VideoFrame) -> av.VideoStream:
        if self._format == "gif":
            stream = self._container.add_stream("gif", self._frame_rate)
        else:
            stream = self._container.add_stream("h264", self._frame_rate, dict(H264_OPTIONS))
            codec = stream.codec_context
            codec.colorspace = codec.color_primaries = codec.color_trc = BT709
            codec.color_range = ColorRange.MPEG
        stream.codec_context.width = frame.width
        stream.codec_context.height = frame.height
        stream.codec_context.pix_fmt = frame.format.name
        return stream


def _to_h264_frame(rgb: Image) -> av.VideoFrame:
    """Convert `rgb` to YUV 4:2:0, padded to the even width and height that this needs."""
    padded_rgb = np.pad(rgb, [(0, rgb.shape[0] % 2), (0, rgb.shape[1] % 2), (0, 0)], "edge")
    frame = av.VideoFrame.from_ndarray(padded_rgb, "rgb24")
    return frame.reformat(format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG)


def _to_gif_frame(rgb: Image) -> av.VideoFrame:
    """Quantise `rgb` with a palette of its own, so that no frames need buffering for a second pass."""
    indexed_image = PIL.Image.fromarray(rgb).quantize(method=PIL.Image.Quantize.FASTOCTREE)
    argb_palette = np.full((256, 4), 255, np.uint8)
    colours = np.reshape(indexed_image.getpalette() or [], (-1, 3))
    argb_palette[: len(colours), 1:] = colours
    pixels_and_palette = cast(np.ndarray, (np.asarray(indexed_image), argb_palette))  # PyAV's stubs omit this form.
    return av.VideoFrame.from_ndarray(pixels_and_palette, "pal8")
