"""The pure functions that detect and classify faults."""

import cv2
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hyperframes_jax.geometry.poses import make_planar_pose
from hyperframes_jax.runtime.faults import Fault, classify_fault, detect_covered_lens, is_pose_jump
from hyperframes_jax.sim.simulate import simulate

HEIGHT = 266
WIDTH = 364
Y, X = np.mgrid[-1 : 1 : HEIGHT * 1j, -1 : 1 : WIDTH * 1j][..., None]
VIGNETTE = 1 - 0.35 * (X * X + Y * Y)
BRIGHT_SPOT = np.exp(-4 * ((X - 0.3) ** 2 + Y**2))


def add_noise(image, sigma, blur_px=0.0):
    noise = np.random.default_rng(0).normal(size=(HEIGHT, WIDTH, 3))
    noise = cv2.GaussianBlur(noise, (0, 0), blur_px) if blur_px else noise
    return np.clip(image + sigma * noise / noise.std(), 0, 255).astype(np.uint8)


def compress_jpeg(image):
    return cv2.imdecode(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 30])[1], cv2.IMREAD_COLOR)


def draw_timestamp(image, row):
    return cv2.putText(image, "2027-01-07 18:55:48", (10, row), cv2.FONT_HERSHEY_SIMPLEX, 0.7, (255, 255, 255), 2)


COVERED_IMAGE_FACTORIES = {
    "high_gain": lambda rng: add_noise(30, 40),
    "translucent": lambda rng: add_noise(200 * VIGNETTE, 1.5),
    "coloured_jpeg": lambda rng: compress_jpeg(add_noise(VIGNETTE * (200, 100, 60), 10)),
    "finger": lambda rng: add_noise(15 + BRIGHT_SPOT * (230, 60, 40), 6),
    "light_leak": lambda rng: add_noise(20 + 600 * BRIGHT_SPOT, 6),
    "overexposed": lambda rng: add_noise(330 * VIGNETTE, 2),
    "hot_pixels": lambda rng: add_noise(8 + 255 * (rng.random((HEIGHT, WIDTH, 1)) < 0.002), 1),
    "denoised": lambda rng: add_noise(80 * VIGNETTE, 12, blur_px=3),
    "fixed_pattern": lambda rng: add_noise(40 + rng.normal(0, 10, (WIDTH, 1)) + rng.normal(0, 6, (HEIGHT, 1, 1)), 5),
    "timestamp_top": lambda rng: draw_timestamp(add_noise(15, 3), 30),
    "timestamp_bottom": lambda rng: draw_timestamp(add_noise(15, 3), HEIGHT - 12),
}


@pytest.fixture(scope="module")
def scene_image(tmp_path_factory):
    path = tmp_path_factory.mktemp("scene") / "clip"
    return simulate(path, seed=3, seconds=0.2, lidar=False, image_size=(WIDTH, HEIGHT)).image(0)


@pytest.mark.parametrize("array_module", [np, jnp])
@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ({}, Fault.NONE),
        ({Fault.LATE: False, Fault.JUMP: False}, Fault.NONE),
        ({Fault.JUMP: True, Fault.GAP: True, Fault.FROZEN: False}, Fault.GAP),
        ({Fault.BLANK: True, Fault.FROZEN: True}, Fault.BLANK),
        ({Fault.BLANK: True, Fault.SIDEWAYS: True, Fault.TIME_UNIT: True}, Fault.TIME_UNIT),
        ({Fault.TIME_UNIT: True, Fault.NOT_FINITE: True, Fault.LATE: True}, Fault.LATE),
    ],
)
def test_classify_fault_returns_highest_priority_fault(conditions, expected, array_module):
    assert int(classify_fault(conditions, array_module)) == expected


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    speed_mps=st.floats(-40, 40),
    acceleration_mps2=st.floats(-9, 9),
    steering_fraction=st.floats(-1, 1),
    reference_interval_s=st.floats(0.016, 0.5),
    elapsed_s=st.floats(0.016, 0.5),
    is_velocity_known=st.booleans(),
)
def test_is_pose_jump_accepts_aggressive_driving(
    speed_mps, acceleration_mps2, steering_fraction, reference_interval_s, elapsed_s, is_velocity_known
):
    yaw_rate = steering_fraction * min(3, 9 / (abs(speed_mps) + 9))

    def integrate_pose(time_s):
        times_s = np.linspace(0, time_s, 50)
        position_m = np.trapezoid((speed_mps + acceleration_mps2 * times_s) * np.exp(1j * yaw_rate * times_s), times_s)
        return make_planar_pose(5e5 + position_m.real, 4e6 + position_m.imag, yaw_rate * time_s)

    reference_interval_s *= is_velocity_known
    poses = [integrate_pose(time_s) for time_s in (-reference_interval_s, 0, elapsed_s)]
    assert not is_pose_jump(*poses, reference_interval_s, elapsed_s, 0.1)


@pytest.mark.parametrize("cover_type", COVERED_IMAGE_FACTORIES)
def test_detect_covered_lens_detects_cover(cover_type):
    image = COVERED_IMAGE_FACTORIES[cover_type](np.random.default_rng(0))
    assert detect_covered_lens(image[None])


@pytest.mark.slow
@pytest.mark.parametrize(("gain", "offset", "sigma"), [(1, 0, 0), (1, 0, 25), (0.12, 0, 4), (0.2, 150, 1.5)])
def test_detect_covered_lens_accepts_noisy_dark_and_foggy_scene(scene_image, gain, offset, sigma):
    image = draw_timestamp(add_noise(gain * scene_image + float(offset), sigma), 30)
    assert not detect_covered_lens(image[None])


@pytest.mark.slow
def test_detect_covered_lens_detects_one_camera_of_several_under_jit(scene_image):
    detect_compiled = jax.jit(detect_covered_lens)
    assert detect_compiled(np.stack([scene_image, add_noise(30, 15)]))
    assert not detect_compiled(np.stack([scene_image, scene_image]))
