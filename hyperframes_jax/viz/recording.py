"""Write the output directory of `predict` and `teach`, and display results in a notebook."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.clips.images import read_image
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.datatypes.hyperframe import Hyperframe, get_frame_path
from hyperframes_jax.geometry.camera import Camera, Image
from hyperframes_jax.viz.painter import Painter
from hyperframes_jax.viz.report import render_image_figure, render_score_table, render_video_figure
from hyperframes_jax.viz.video import VideoWriter

VIDEO_NAME = "video.mp4"
BLANK_IMAGE = np.full((240, 640, 3), 40, np.uint8)
"""The placeholder image for a clip that has only scans."""
MAX_EMBEDDED_BYTES = 200_000_000


def open_clip_video(clip: Clip, output_directory: str | Path) -> VideoWriter:
    """Return a writer of `VIDEO_NAME` in `output_directory`, at the median frame rate of `clip`."""
    fps = 1e9 / float(np.median(np.diff(clip.timestamps_ns))) if len(clip) > 1 else 1
    return VideoWriter(Path(output_directory) / VIDEO_NAME, fps)


def make_clip_painter(clip: Clip, title: str) -> Painter:
    """Return a painter for the first camera of `clip`, or for `BLANK_IMAGE` if it has none."""
    camera = clip.cameras[0] if clip.cameras else Camera.from_fov(90, BLANK_IMAGE.shape[1::-1], 2.0)
    return Painter(camera, title)


def write_forecasts(clip: Clip, hyperframes: Iterable[Hyperframe], output_directory: str | Path, title: str) -> None:
    """Write one hyperframe per frame of `clip` to `frames/NNNNNN.npz` and `video.mp4` in `output_directory`."""
    painter = make_clip_painter(clip, title)
    get_frame_path(output_directory, 0).parent.mkdir(exist_ok=True)
    with open_clip_video(clip, output_directory) as video:
        for index, hyperframe in zip(range(len(clip)), hyperframes, strict=True):
            hyperframe.save(get_frame_path(output_directory, index))
            video.write(painter.paint(clip.image(index) if clip.cameras else BLANK_IMAGE, hyperframe))


@dataclass(frozen=True)
class NotebookOutput:
    """HTML that a notebook displays when it is the value of a cell."""

    html: str = field(repr=False)

    def _repr_html_(self) -> str:
        return self.html


def show(result: Image | Mapping[str, Mapping[str, Any]] | str | Path) -> NotebookOutput:
    """Display `result` in a notebook, when called on a cell's last line.

    `result` is an RGB image, a dictionary of scores, an MP4, PNG, JPEG or HTML file, or a directory with `video.mp4`.
    """
    if isinstance(result, np.ndarray):
        if result.dtype != np.uint8 or result.shape[2:] != (3,) or not result.size:
            raise InputError(f"an image to show is uint8 [height, width, 3], not {result.dtype} {list(result.shape)}")
        return NotebookOutput(render_image_figure(result, ""))
    if isinstance(result, str | Path):
        return _show_file(Path(result, VIDEO_NAME) if Path(result).is_dir() else Path(result))
    return NotebookOutput("".join(render_score_table(result)))


def _show_file(path: Path) -> NotebookOutput:
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    if path.stat().st_size > MAX_EMBEDDED_BYTES:
        raise InputError(f"{path}: is over {MAX_EMBEDDED_BYTES // 10**6} MB, too large to embed; open the file itself")
    if path.suffix.lower() == ".mp4":
        return NotebookOutput(render_video_figure(path, ""))
    if path.suffix.lower() in (".html", ".htm"):
        html = escape(path.read_text("utf-8"))
        return NotebookOutput(
            f'<iframe sandbox style="width: 100%; height: 720px; border: 0" srcdoc="{html}"></iframe>'
        )
    return show(read_image(path))
