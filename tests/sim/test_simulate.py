"""Simulated clips, from Python and from the command line."""

import cv2
import numpy as np
import pytest

from hyperframes_jax.cli.main import main
from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.sim.simulate import simulate, true_poses
from hyperframes_jax.sim.weather import Conditions

CLIP_OPTIONS = {"seed": 2, "seconds": 0.6, "image_size": (320, 96), "behaviour": "drive"}


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return simulate(tmp_path_factory.mktemp("sim") / "clip", fps=5, **CLIP_OPTIONS)


def test_simulate_gives_same_frames_at_any_frame_rate(clip, tmp_path):
    high_rate_clip = simulate(tmp_path / "high_rate", fps=15, **CLIP_OPTIONS)
    assert (len(clip), len(high_rate_clip)) == (3, 9)
    for index in range(3):
        np.testing.assert_array_equal(clip.image(index), high_rate_clip.image(3 * index))
        np.testing.assert_array_equal(clip.scan(index), high_rate_clip.scan(3 * index))
        np.testing.assert_array_equal(clip.world_from_base[index], high_rate_clip.world_from_base[3 * index])
        assert clip.labels[index] == high_rate_clip.labels[3 * index]


def test_true_poses_differ_slightly_from_odometry(clip):
    max_error = np.abs(true_poses(clip) - clip.world_from_base).max()
    assert 1e-5 < max_error < 0.3


@pytest.mark.parametrize("platform", ["rover", "quadruped", "drone"])
def test_simulate_command_renders_each_platform(platform, tmp_path):
    options = f"--platform {platform} --seconds 0.1 --no-lidar --image-size 320 96".split()
    assert main(["simulate", *options, "--out", str(tmp_path / "clip")]) == 0
    (image_path,) = (tmp_path / "clip" / "images" / "front").iterdir()
    assert cv2.imread(str(image_path)).std() > 10
    assert not (tmp_path / "clip" / "scans").exists()


def test_weather_changes_only_images(clip, tmp_path):
    options = "--seed 2 --seconds 0.6 --fps 1 --image-size 320 96 --behaviour drive --weather rain"
    assert main(["simulate", *options.split(), "--out", str(tmp_path / "rain")]) == 0
    rain_clip = Clip.open(tmp_path / "rain")
    assert Conditions.read(clip.path).weather == "day"
    assert Conditions.read(rain_clip.path).weather == "rain"
    assert rain_clip.labels[0] == clip.labels[0]
    np.testing.assert_array_equal(rain_clip.scan(0), clip.scan(0))
    assert np.abs(rain_clip.image(0).astype(int) - clip.image(0)).mean() > 10


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("platform", "boat"),
        ("seed", -1),
        ("seconds", 1e6),
        ("fps", float("nan")),
        ("behaviour", "fly"),
        ("weather", "snow"),
        ("traffic", "jam"),
    ],
)
def test_simulate_names_invalid_option_and_writes_nothing(name, value, tmp_path):
    with pytest.raises(InputError, match=name):
        simulate(tmp_path / "clip", **{name: value})
    assert not list(tmp_path.iterdir())
