"""Video imports: frame times, display matrices, pixel aspect ratios and truncation."""

import json
from dataclasses import replace
from fractions import Fraction

import av
import numpy as np
import pytest

from hyperframes_jax import Camera, FootageOptions, InputError, import_video
from hyperframes_jax.clips.importers.video import read_video_images
from hyperframes_jax.clips.manifest import format_manifest
from hyperframes_jax.geometry.poses import make_planar_pose

EPOCH_S = 1_700_000_000


@pytest.fixture
def calibration_path(tmp_path):
    path = tmp_path / "K.txt"
    path.write_text("60 0 32\n0 60 24\n0 0 1\n")
    return path


def make_asymmetric_image():
    """Return a 64x48 image that differs from all of its rotations and reflections."""
    image = np.zeros((48, 64, 3), np.uint8)
    image[:16, :32] = 255
    return image


def write_video(path, rotation_deg=0, hflip=False, pixel_aspect_ratio=1):
    """Write three frames of `make_asymmetric_image`, with the display metadata of the other parameters."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=10)
        stream.codec_context.width, stream.codec_context.height = 64, 48
        stream.codec_context.sample_aspect_ratio = Fraction(pixel_aspect_ratio)
        stream.set_display_rotation(rotation_deg, hflip=hflip)
        for _ in range(3):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(make_asymmetric_image(), format="rgb24")))
        container.mux(stream.encode())
    return path


def write_timed_video(path, times_ms, rotation_deg=0):
    """Write frames at `times_ms` whose top left corner is white after the display rotation."""
    upright_image = np.zeros((48, 64, 3), np.uint8)
    upright_image[:16, :16] = 255
    stored_image = np.ascontiguousarray(np.rot90(upright_image, -rotation_deg // 90))
    with av.open(str(path), "w", options={"movflags": "faststart"} if path.suffix == ".mp4" else {}) as container:
        stream = container.add_stream("mpeg4", rate=1000)
        stream.codec_context.height, stream.codec_context.width = stored_image.shape[:2]
        stream.set_display_rotation(rotation_deg)
        for time_ms in times_ms:
            frame = av.VideoFrame.from_ndarray(stored_image, format="rgb24")
            frame.pts = time_ms
            frame.time_base = Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize("hflip", [False, True])
@pytest.mark.parametrize("rotation_deg", [0, 90, 180, 270])
def test_read_video_images_applies_display_matrix(tmp_path, rotation_deg, hflip):
    expected = np.rot90(make_asymmetric_image(), rotation_deg // 90)[:, :: -1 if hflip else 1]
    images = list(read_video_images(write_video(tmp_path / "a.mp4", rotation_deg, hflip)))
    np.testing.assert_array_equal(np.array(images) > 127, [expected > 127] * 3)


def test_read_video_images_rejects_oblique_rotation(tmp_path):
    with pytest.raises(InputError, match="not a multiple of 90 degrees"):
        next(read_video_images(write_video(tmp_path / "a.mp4", 30)))


@pytest.mark.parametrize(("rotation_deg", "shape"), [(0, (48, 96, 3)), (90, (96, 48, 3))])
def test_anamorphic_video_with_fov_has_square_pixels(tmp_path, rotation_deg, shape):
    path = write_video(tmp_path / "a.mp4", rotation_deg, pixel_aspect_ratio="3/2")
    clip = import_video(path, tmp_path / "clip", FootageOptions(fov=90, stationary=True, camera_height=1.0)).clips[0]
    assert clip.image(0).shape == shape
    np.testing.assert_allclose(np.diag(clip.cameras[0].intrinsics)[:2], shape[1] / 2)


@pytest.mark.parametrize("has_resolution", [False, True])
@pytest.mark.parametrize("width", [64, 72])
def test_anamorphic_video_accepts_calibration_of_stored_or_display_size(tmp_path, width, has_resolution):
    calibration = {"fx": width, "fy": 72, "cx": width / 2, "cy": 24}
    if has_resolution:
        calibration["resolution"] = [width, 48]
    (tmp_path / "camera.json").write_text(json.dumps(calibration))
    path = write_video(tmp_path / "a.mp4", pixel_aspect_ratio="9/8")
    options = FootageOptions(tmp_path / "camera.json", stationary=True, camera_height=1.0)
    clip = import_video(path, tmp_path / "clip", options).clips[0]
    assert clip.image(0).shape == (48, width, 3)
    assert clip.cameras[0].intrinsics[0, 0] == width


def test_import_video_aligns_the_starts_of_videos_with_different_rates(tmp_path):
    front = Camera.from_fov(60, (64, 48), 1.0)
    left = replace(front, name="left", base_from_camera=make_planar_pose(0, 0, 1) @ front.base_from_camera)
    (tmp_path / "rig.json").write_text(format_manifest([front, left], None))
    paths = [write_timed_video(tmp_path / f"相机 {period_ms}.mp4", range(0, 400, period_ms)) for period_ms in (100, 40)]
    options = FootageOptions(tmp_path / "rig.json", stationary=True, start_time=EPOCH_S)
    clip = import_video(paths, tmp_path / "clip", options).clips[0]
    assert (clip.timestamps_ns - EPOCH_S * 10**9).tolist() == [0, 10**8, 2 * 10**8, 3 * 10**8]
    assert (len(clip.frame(3).images), clip.pose_source) == (2, "stationary")


@pytest.mark.parametrize("rotation_deg", [0, 90, 180, -90])
def test_import_video_keeps_uneven_times_and_applies_rotation(tmp_path, calibration_path, rotation_deg):
    rows = (
        f"{time_s} {2 * time_s} 0 0 0 0 {np.sin(time_s / 2)} {np.cos(time_s / 2)}" for time_s in np.arange(100) / 100
    )
    (tmp_path / "poses.txt").write_text("\n".join(["# time x y z qx qy qz qw", *rows]))
    path = write_timed_video(tmp_path / "a b.mp4", [0, 33, 100, 250, 283], rotation_deg)
    options = FootageOptions(calibration_path, tmp_path / "poses.txt", pose_frame="base", camera_height=0.5)
    clip = import_video(path, tmp_path / "clip", options).clips[0]
    times_s = np.array([0, 0.033, 0.1, 0.25, 0.283])
    np.testing.assert_allclose(clip.world_from_base, make_planar_pose(2 * times_s, 0, times_s), rtol=0, atol=1e-6)
    assert clip.image(4)[:14, :14].min() > 200 > clip.image(4)[20:].max()


@pytest.mark.parametrize(("suffix", "removed_bytes"), [("mp4", 1), ("mp4", 40), ("mp4", 10**6), ("mkv", 600)])
def test_import_video_rejects_a_truncated_file(tmp_path, calibration_path, suffix, removed_bytes):
    path = write_timed_video(tmp_path / f"truncated.{suffix}", range(0, 9000, 300))
    options = FootageOptions(calibration_path, stationary=True, pose_frame="base", camera_height=0.5)
    assert len(import_video(path, tmp_path / "complete", options).clips[0]) == 30
    path.write_bytes(path.read_bytes()[:-removed_bytes])
    with pytest.raises(InputError, match=f"truncated.{suffix}: unreadable video"):
        import_video(path, tmp_path / "clip", options)
