"""Undistortion, projection of boxes, and visibility."""

import cv2
import jax.numpy as jnp
import numpy as np
import pytest

from hyperframes_jax.geometry.camera import Camera, compute_visibility_mask, project_boxes


@pytest.mark.parametrize(("focal_px", "k1"), [(170, 0.0), (170, -0.03), (400, 0.05)])
def test_undistorted_fisheye_point_matches_pinhole_projection(tmp_path, focal_px, k1):
    path = tmp_path / "calibration.txt"
    path.write_text(f"fx: {focal_px}\nfy: {focal_px}\ncx: 330\ncy: 235\nk1: {k1}\ndistortion_model: equidistant")
    camera = Camera.from_file(path, size=(640, 480), height_m=1.0)
    pinhole = camera.to_pinhole()
    angle = 0.6
    ray = np.array([0.8, -0.6, 1 / np.tan(angle)])
    raw_pixel = (330, 235) + focal_px * angle * (1 + k1 * angle**2) * ray[:2]

    gaussian = 255 * np.exp(-((np.dstack(np.meshgrid(range(640), range(480))) - raw_pixel) ** 2).sum(-1) / 8)
    moments = cv2.moments(camera.rectify(np.dstack([gaussian.astype(np.uint8)] * 3), 320, 240)[..., 0])
    centroid = np.divide([moments["m10"], moments["m01"]], moments["m00"])
    np.testing.assert_allclose(centroid, pinhole.resize(320, 240).project(ray), atol=0.2)
    np.testing.assert_allclose(camera.undistort_pixels(raw_pixel), pinhole.project(ray), atol=1e-3)

    assert not pinhole.is_distorted
    assert np.abs(pinhole.compute_rays()[..., :2]).max() < np.tan(np.radians(60.01))
    black_border_image = np.pad(np.full((478, 638, 3), 255, np.uint8), [(1, 1), (1, 1), (0, 0)])
    assert camera.undistort(black_border_image)[4:-4, 4:-4].min() == 255


@pytest.mark.parametrize(
    ("focal_px", "distortion"),
    [
        (500, (-0.2, 0.05, 1e-3, 0.0, 0.0)),
        (300, (-0.35, 0, 0, 0, 0)),
        (330, (-0.37, 0.2, 0.003, -0.002, -0.07)),
        (250, (-0.3, 0.09, 0.001, 0.001, -0.01)),
        (300, (0.4, 0.3, 0, 0, 0)),
        (240, (2.5, 0.6, 1e-3, 0, 0.01, 2.9, 1.4, 0.1)),
    ],
)
def test_to_pinhole_stays_inside_raw_image_and_is_invertible(focal_px, distortion):
    intrinsics = np.array([[focal_px, 0, 330.0], [0, focal_px, 235], [0, 0, 1]])
    camera = Camera("camera", 640, 480, intrinsics, np.eye(4), distortion)
    x, y = cv2.initUndistortRectifyMap(
        intrinsics, np.array(distortion), None, camera.to_pinhole().intrinsics, (640, 480), cv2.CV_32FC1
    )
    assert min(x.min(), y.min(), 639 - x.max(), 479 - y.max()) > -0.1
    assert np.ptp(x) > 350 and np.ptp(y) > 250
    x_per_row, x_per_column = np.gradient(x)
    y_per_row, y_per_column = np.gradient(y)
    assert (x_per_column * y_per_row - x_per_row * y_per_column).min() > 0
    rows, columns = np.mgrid[40:480:100, 40:640:80]
    raw_pixels = np.stack([x[rows, columns], y[rows, columns]], -1).astype(float)
    np.testing.assert_allclose(camera.undistort_pixels(raw_pixels), np.stack([columns, rows], -1), atol=0.02)


def test_project_boxes_clips_at_image_border_and_near_plane():
    camera = Camera.from_fov(90, (1200, 360), height_m=1.5)
    boxes = np.array([(x_m, y_m, 0.75, 4, 2, 1.5, 0) for x_m, y_m in ((12, 0), (-12, 0), (0, 1.5))])
    corners, truncations = project_boxes(camera, boxes)
    np.testing.assert_allclose(corners[0], [539.5, 179.5, 659.5, 269.5], atol=1e-6)
    assert truncations[0] == 0 and truncations[1] == 1 and 0.9 < truncations[2] < 1
    assert corners[2, 2] == pytest.approx(599.5 - 600 * 0.5 / 2)


@pytest.mark.parametrize("array_module", [np, jnp])
def test_compute_visibility_mask_tests_each_axis_and_depth_sign(array_module):
    # Inside, on the border, right of the image, below it, and behind the camera.
    x = array_module.array([10.0, 0, 50, 10, 10])
    y = array_module.array([10.0, 10, 10, 40, 10])
    depth = array_module.array([2.0, 2, 2, 2, -2])
    scaled_pixels = (x * depth, y * depth)
    assert compute_visibility_mask(scaled_pixels, depth, (40, 30)).tolist() == [1, 0, 0, 0, 0]
    assert compute_visibility_mask(scaled_pixels, depth, (40, 30), include_border=True).tolist() == [1, 1, 0, 0, 0]
    assert compute_visibility_mask(scaled_pixels[:1], depth, (40,)).tolist() == [1, 0, 0, 1, 0]
