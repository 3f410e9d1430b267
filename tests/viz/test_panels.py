"""The panels of a video frame, and the painter that composes them."""

from dataclasses import replace

import numpy as np
import pytest

from hyperframes_jax import Grid
from hyperframes_jax.viz import drawing
from hyperframes_jax.viz.painter import Painter
from hyperframes_jax.viz.panels import CameraPanel, MapPanel, find_trails
from tests.support.scenes import CAMERA, Car, make_forecast

FINE_GRID = Grid((-1, -3), 0.05, (90, 120))
WIDE_GRID = Grid((0, -40), 0.4, (30, 200))


def make_grey_image(camera):
    return np.full((camera.height, camera.width, 3), 90, np.uint8)


def find_colour_centroid(image, colour):
    """Return the mean column and row of the pixels that are close to `colour`."""
    return np.argwhere(np.abs(image - np.array(colour)).max(-1) < 20).mean(0)[::-1]


def test_map_panel_draws_forward_up_and_left_to_the_left():
    hyperframe = make_forecast(0, [Car((20, 10), (4, 0))])
    image = MapPanel(hyperframe.grid, 400, 480).paint(hyperframe, find_trails(hyperframe))
    assert find_colour_centroid(image, drawing.get_horizon_colour(1)) == pytest.approx([100, 120], abs=2)
    assert image[380, :180].sum(-1).argmax() == pytest.approx(138.5, abs=1)


def test_camera_panel_projects_trail_and_tints_free_ground():
    hyperframe = make_forecast(0, [Car((6, 2), (2, 0))])
    image = CameraPanel(CAMERA, 960, 480).paint(make_grey_image(CAMERA), hyperframe, find_trails(hyperframe))
    assert find_colour_centroid(image, drawing.get_horizon_colour(1)) == pytest.approx([480 - 96, 240 + 72], abs=3)
    assert (image[:230] == 90).all()
    assert image[400, 800, 1] > image[400, 800, 0]


@pytest.mark.parametrize("known", [0, 1])
def test_map_panel_draws_only_known_ground_as_drivable(known):
    hyperframe = make_forecast(0, [])
    image = MapPanel(hyperframe.grid, 400, 480).paint(replace(hyperframe, known=hyperframe.known * known), [])
    assert (image == drawing.DRIVABLE).all(-1).mean().round() == known


@pytest.mark.parametrize(
    ("image_size", "grid"),
    [
        ((1242, 375), FINE_GRID),
        ((321, 241), WIDE_GRID),
        ((160, 90), WIDE_GRID),
        ((90, 160), FINE_GRID),
        ((2000, 30), FINE_GRID),
    ],
)
def test_painter_accepts_any_camera_and_grid_and_invalid_values(image_size, grid):
    camera = replace(CAMERA.resize(*image_size), distortion=(-0.1, 0.01, 0, 0))
    hyperframe = make_forecast(0, grid=grid)
    rng = np.random.default_rng(0)

    def sample_noise_with_nan(layer_name, scale):
        values = rng.normal(0, scale, getattr(hyperframe, layer_name).shape)
        return np.where(values > 2 * scale, np.nan, values)

    scales = {"occupancy": 0.4, "known": 1, "obstacle": 1, "height_m": 9, "displacement_m": 1e4}
    noisy_hyperframe = replace(
        hyperframe, **{name: sample_noise_with_nan(name, scale) for name, scale in scales.items()}
    )
    painter = Painter(camera, "庭 $x$\n" * 99)
    clean_frame = painter.paint(make_grey_image(camera), hyperframe)
    noisy_frame = painter.paint(make_grey_image(camera), noisy_hyperframe)
    assert clean_frame.shape == noisy_frame.shape
    assert (clean_frame != noisy_frame).any()
