"""Cameras that are mounted sideways or upside down, in the forecaster, the exported step and training."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from hyperframes_jax.clips.clip import Clip, Recorded
from hyperframes_jax.geometry.camera import Camera, project_boxes
from hyperframes_jax.geometry.poses import invert_pose, transform_points
from hyperframes_jax.runtime.export.step import RigCalibration, _rotate_upright, rectify_image
from hyperframes_jax.runtime.forecaster import Forecaster
from hyperframes_jax.teachers.encoded_clip import EncodedClip
from tests.support import synthetic
from tests.support.streaming import step_frames

CAMERA = replace(synthetic.make_camera(), distortion=())
FRAMES = list(synthetic.make_frames(3, CAMERA))


def rotate_frames(quarter_turns):
    return [replace(frame, images=[np.rot90(frame.images[0], quarter_turns)]) for frame in FRAMES]


@pytest.mark.parametrize("quarter_turns", range(4))
def test_rotated_camera_projects_onto_rotated_image(quarter_turns):
    rolled = CAMERA.rotate(quarter_turns)
    point = transform_points(CAMERA.base_from_camera, 5 * CAMERA.unproject(np.array([70.0, 11.0])))
    column, row = np.rint(rolled.project(transform_points(invert_pose(rolled.base_from_camera), point))).astype(int)
    pixel_indices = np.arange(48 * 96).reshape(48, 96)
    assert np.rot90(pixel_indices, quarter_turns)[row, column] == pixel_indices[11, 70]
    assert rolled.quarter_turns == -quarter_turns % 4
    np.testing.assert_allclose(rolled.to_upright().intrinsics, CAMERA.intrinsics)
    np.testing.assert_allclose(rolled.to_upright().base_from_camera, CAMERA.base_from_camera)
    boxes = np.array([[9.0, 1, 0.8, 2, 1, 1.5, 0.3]])
    rotated_corners = CAMERA.rotate_boxes(project_boxes(CAMERA, boxes)[0], quarter_turns)
    np.testing.assert_allclose(rotated_corners, project_boxes(rolled, boxes)[0])


def test_vertical_camera_is_not_rotated():
    assert Camera.from_fov(80, (96, 48), 3.0, 1.5).rotate(2).quarter_turns == 0


@pytest.mark.parametrize("quarter_turns", [1, 2, 3])
def test_distorted_camera_is_rectified_upright_in_export(quarter_turns):
    camera = replace(CAMERA.rotate(quarter_turns), distortion=(-0.1, 0.01, 0.002, 0.0))
    image = rotate_frames(quarter_turns)[0].images[0]
    actual = jax.jit(lambda image: rectify_image(camera, image, 112, 56))(image)
    assert np.abs(np.asarray(actual, int) - camera.rectify_upright(image, 112, 56)).max() <= 1


@pytest.mark.parametrize("quarter_turns", range(4))
def test_export_with_mounting_input_rotates_inverted_camera_and_flags_sideways(quarter_turns):
    camera = CAMERA.rotate(quarter_turns)
    images = np.array(rotate_frames(quarter_turns)[0].images)
    input_rig = RigCalibration(camera.intrinsics[None], camera.base_from_camera[None])
    rig, upright_images, is_sideways = _rotate_upright(input_rig, images)
    assert is_sideways == quarter_turns % 2
    if not is_sideways:
        np.testing.assert_array_equal(upright_images, FRAMES[0].images)
        np.testing.assert_allclose(rig.intrinsics[0], CAMERA.intrinsics)
        np.testing.assert_allclose(rig.base_from_camera[0], CAMERA.base_from_camera)


@pytest.mark.slow
@pytest.mark.parametrize("quarter_turns", [1, 2])
def test_rolled_camera_gives_upright_forecast_and_training_images(tiny, tiny_run, tmp_path, quarter_turns):
    camera = CAMERA.rotate(quarter_turns)
    frames = rotate_frames(quarter_turns)
    expected = step_frames(Forecaster.load(tiny_run, CAMERA, encoder=tiny.encoder), FRAMES)[-1]
    actual = step_frames(Forecaster.load(tiny_run, camera, encoder=tiny.encoder), frames)[-1]
    for name in ("obstacle", "drivable", "known", "occupancy"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name))
    np.testing.assert_array_equal(actual.base_from_camera[0], camera.base_from_camera)

    encoded = EncodedClip(Clip.write(tmp_path / "clip", [camera], map(Recorded, frames)), tiny.encoder)
    upright_image = np.rot90(encoded.clip.image(0), -quarter_turns)
    np.testing.assert_array_equal(encoded.get_images(0)[0], CAMERA.rectify(upright_image, 112, 56))
    np.testing.assert_allclose(encoded.cameras[0].base_from_camera, CAMERA.base_from_camera, atol=1e-9)
