import cv2
import jax
import numpy as np
import pytest

from hyperframes_jax.models.flow import estimate_flow
from tests.support.model_world import AnalyticWorld

WORLD = AnalyticWorld()
CAMERA = WORLD.camera

run_estimate_flow = jax.jit(estimate_flow, static_argnums=5)


def estimate_grey_flow(image, previous_image):
    images = [np.dstack([np.clip(grey, 0, 255).astype(np.uint8)] * 3) for grey in (image, previous_image)]
    flow, _ = run_estimate_flow(*images, CAMERA.intrinsics, CAMERA.base_from_camera, WORLD.previous_from_base, (16, 32))
    return np.asarray(flow)


@pytest.mark.slow
@pytest.mark.parametrize("shift_pixels", [(0, 0), (6.4, -2.3)])
def test_estimate_flow_recovers_a_shift_that_contradicts_odometry_under_an_exposure_change(shift_pixels):
    noise = np.random.default_rng(0).normal(size=(CAMERA.height, CAMERA.width))
    image = 120 + sum(35 * sigma * cv2.GaussianBlur(noise, None, sigma) for sigma in (1.5, 4, 10))
    affine = np.column_stack([np.eye(2), shift_pixels])
    previous_image = 0.7 * cv2.warpAffine(image, affine, image.shape[::-1], borderMode=cv2.BORDER_REFLECT)
    errors = np.linalg.norm(estimate_grey_flow(image, previous_image)[2:-2, 2:-2, :2] - shift_pixels, axis=-1)
    assert np.median(errors) < 0.2
    assert np.mean(errors > 1) < 0.1


def test_estimate_flow_reports_no_texture_for_black_images():
    flow = estimate_grey_flow(*np.zeros((2, CAMERA.height, CAMERA.width)))
    assert np.isfinite(flow).all()
    assert flow[..., 2].max() < 0.01
