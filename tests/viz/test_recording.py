"""Output files: videos, forecast directories and HTML reports."""

import base64

import av
import numpy as np
import pytest

from hyperframes_jax import Grid, Hyperframe, InputError
from hyperframes_jax.viz.recording import write_forecasts
from hyperframes_jax.viz.report import write_report
from hyperframes_jax.viz.video import VideoWriter
from tests.support.scenes import generate_forecasts, write_street

COLOURS = [(200, 40, 40), (40, 200, 40), (40, 40, 200)]


@pytest.mark.parametrize("file_name", ["a b:庭.mp4", "a.GIF"])
def test_video_writer_preserves_frames_colours_and_rate(tmp_path, file_name):
    with VideoWriter(tmp_path / file_name, 10) as video:
        for colour in COLOURS:
            video.write(np.full((45, 63, 3), colour, np.uint8))
    with av.open(tmp_path / file_name) as container:
        frames = list(container.decode(video=0))
    assert [frame.time for frame in frames] == pytest.approx([0, 0.1, 0.2])
    decoded_colours = np.array([frame.to_ndarray(format="rgb24")[20, 30] for frame in frames])
    assert decoded_colours == pytest.approx(np.array(COLOURS), abs=5)
    assert file_name.endswith("GIF") or frames[0].format.name == "yuv420p"


def test_video_writer_keeps_existing_file_after_error(tmp_path):
    (tmp_path / "a.mp4").write_text("old")
    with pytest.raises(InputError, match="shape"), VideoWriter(tmp_path / "a.mp4", 10) as video:
        video.write(np.zeros((32, 32, 3), np.uint8))
        video.write(np.zeros((16, 32, 3), np.uint8))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_write_forecasts_saves_every_frame_and_a_video(tmp_path):
    clip = write_street(tmp_path / "clip")
    write_forecasts(clip, generate_forecasts(grid=Grid((0, -8), 0.4, (60, 40))), tmp_path, "street")
    timestamps_ns = [Hyperframe.load(path).timestamp_ns for path in sorted((tmp_path / "frames").iterdir())]
    assert timestamps_ns == clip.timestamps_ns.tolist()
    with av.open(tmp_path / "video.mp4") as container:
        stream = container.streams.video[0]
        assert (stream.frames, stream.average_rate) == (len(clip), 4)


def test_write_report_embeds_video_and_escapes_text(tmp_path):
    (tmp_path / "a.mp4").write_bytes(b"a video")
    text = "<i>庭 & co</i>"
    scores = {text: {"mover_f1": 0.625001, "obstacle_f1": None}, "frozen_present": {"mover_f1": 0.1}}
    write_report(tmp_path / "report.html", text, [text], {text: tmp_path / "a.mp4"}, scores)
    html = (tmp_path / "report.html").read_text("utf-8")
    assert "<i>" not in html
    assert html.count("&lt;i&gt;庭 &amp; co&lt;/i&gt;") == 5
    assert base64.b64encode(b"a video").decode() in html
    assert '<td class="best">0.63</td>\n<td>n/a</td>' in html
