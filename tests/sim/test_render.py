"""Rendered depth, occlusion, texture and weather."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from hyperframes_jax.geometry.boxes import compute_footprint_distance
from hyperframes_jax.geometry.poses import invert_pose, make_planar_pose, make_pose, transform_points
from hyperframes_jax.sim.bodies import Body, make_body
from hyperframes_jax.sim.motion import Trajectory
from hyperframes_jax.sim.platforms import PLATFORMS
from hyperframes_jax.sim.render import Renderer
from hyperframes_jax.sim.sensors import Imager, PlainLidar
from hyperframes_jax.sim.solids import ELLIPSOID, make_solid
from hyperframes_jax.sim.traffic import Agent
from hyperframes_jax.sim.weather import Weather
from hyperframes_jax.sim.world import World, make_world

IMAGE_SIZE = (320, 96)
CAMERA = replace(PLATFORMS["car"].make_camera(np.random.default_rng(0), IMAGE_SIZE), distortion=())
CAMERA_FROM_BASE = invert_pose(CAMERA.base_from_camera)
IDENTITY = np.eye(4)


def make_cuboid_agent(x, y, size=(2, 2, 2), colour=(0.5, 0.5, 0.5)):
    return Agent(Body("car", make_solid((0, 0, size[2] / 2), size, colour)), Trajectory.standing(x, y))


def unproject_truth(truth):
    """Return the base-frame point and the instance of each pixel that is not sky."""
    is_finite = np.isfinite(truth.depth_m)
    points = CAMERA.compute_rays()[is_finite] * truth.depth_m[is_finite][:, None]
    return transform_points(CAMERA.base_from_camera, points), truth.instance[is_finite]


def render_grey_image(renderer, pose, time_s):
    image = Imager().expose(renderer.picture(pose, time_s).brightness, 0, np.random.default_rng(0))
    return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)


def render_in_weather(weather, *agents):
    """Return the brightness of an empty plain, the brightness with `agents` on it, and their instance mask."""
    background = Renderer(World(weather=weather), CAMERA).picture(IDENTITY, 0).brightness
    renderer = Renderer(World(agents, weather=weather), CAMERA)
    return background, renderer.picture(IDENTITY, 0).brightness, renderer.truth(IDENTITY, 0).instance


def test_depth_is_exact_on_ground_cuboid_and_sphere():
    sphere = make_solid((9, -3, 1.5), (2, 2, 2), (1, 1, 1), rounding=ELLIPSOID)
    points, instance = unproject_truth(Renderer(World((make_cuboid_agent(11, 2),), sphere), CAMERA).truth(IDENTITY, 0))
    cuboid_points = points[instance == 0]
    static_points = points[instance < 0]
    sphere_points = static_points[static_points[:, 2] > 0.01]
    assert min(len(cuboid_points), len(sphere_points)) > 500
    np.testing.assert_allclose(np.abs(cuboid_points - (11, 2, 1)).max(1), 1, atol=0.003)
    np.testing.assert_allclose(np.linalg.norm(sphere_points - (9, -3, 1.5), axis=1), 1, atol=0.004)
    assert static_points[:, 2].min() > -0.01


@pytest.mark.slow
def test_occlusion_level_follows_visible_fraction():
    occluder = make_cuboid_agent(10, 0, (1, 4, 4))
    world = World((occluder, make_cuboid_agent(20, 0), make_cuboid_agent(20, 4.9), make_cuboid_agent(-10, 0)))
    visible_fraction = Renderer(world, CAMERA).picture(IDENTITY, 0).visible_fraction
    assert [box.occlusion for box in world.boxes(0, IDENTITY, visible_fraction)] == [0, 2, 1, 3]


def test_depth_matches_boxes_and_lidar_returns():
    world = make_world(2)
    time_s = 2.0
    pose = make_planar_pose(*world.ego.at(time_s)[:3])
    truth = Renderer(world, CAMERA).truth(pose, time_s)
    points, instance = unproject_truth(truth)
    boxes = [box for box in world.boxes(time_s, pose, np.ones(len(world.agents))) if box.track in instance]
    assert len(boxes) >= 3
    for box in boxes:
        box_points = points[instance == box.track]
        box_pose = np.array([*box.centre_m[:2], box.yaw])
        distances_m = compute_footprint_distance(box_points[:, :2], box_pose, np.array(box.size_m[:2]))
        assert distances_m.max() < (0.55 if box.class_name == "pedestrian" else 0.05)  # Limbs swing out of the box.
        assert box_points[:, 2].max() < box.size_m[2] + 0.02

    lidar = PlainLidar(make_pose(np.eye(3), CAMERA.base_from_camera[:3, 3]))
    scan = lidar.capture_scan(world, pose, time_s, np.random.default_rng(0))
    returns = transform_points(CAMERA_FROM_BASE @ lidar.base_from_lidar, scan[:, :3])
    returns = returns[returns[:, 2] > 1]
    pixels = CAMERA.project(returns).round().astype(int)
    is_inside = ((pixels >= 0) & (pixels < IMAGE_SIZE)).all(1)
    relative_error = np.abs(truth.depth_m[pixels[is_inside, 1], pixels[is_inside, 0]] / returns[is_inside, 2] - 1)
    assert is_inside.sum() > 3000
    assert np.quantile(relative_error, 0.8) < 0.03


def test_optical_flow_matches_motion_of_ground_and_mover():
    van = Agent(make_body("van", np.random.default_rng(1)), Trajectory.straight(9, 0, np.pi / 2, 2, 1))
    renderer = Renderer(World((van,)), CAMERA)
    next_pose = make_planar_pose(0.3, 0, 0)
    estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    estimator.setFinestScale(0)
    flow = estimator.calc(render_grey_image(renderer, IDENTITY, 0), render_grey_image(renderer, next_pose, 0.1), None)

    truth = renderer.truth(IDENTITY, 0)
    rays = CAMERA.compute_rays()
    points = transform_points(CAMERA.base_from_camera, rays * np.minimum(truth.depth_m, 1e3)[..., None])
    points[truth.instance == 0] += (0, 0.2, 0)
    next_pixels = CAMERA.project(transform_points(invert_pose(next_pose @ CAMERA.base_from_camera), points))
    error_px = np.linalg.norm(flow - (next_pixels - CAMERA.project(rays)), axis=-1)
    assert np.median(error_px[truth.instance == 0]) < 0.4
    assert np.median(error_px[(truth.instance < 0) & (truth.depth_m < 12)]) < 0.4


def test_fog_reduces_contrast_exponentially_with_range():
    agents = make_cuboid_agent(11, 3), make_cuboid_agent(41, -3, (2, 4, 4))
    background, image, instance = render_in_weather(Weather(fog_m=60), *agents)
    near_contrast, far_contrast = (np.median(background[0, 0, 1] - image[instance == track][:, 1]) for track in (0, 1))
    assert far_contrast / near_contrast == pytest.approx(np.exp(-3 * 30 / 60), rel=0.2)


def test_wet_road_reflects_objects():
    red_agent = make_cuboid_agent(13, 0, colour=(1, 0, 0))
    column, row = CAMERA.project(transform_points(CAMERA_FROM_BASE, np.array([12, 0, -0.8]))).astype(int)

    def measure_redness(rain):
        background, image, _ = render_in_weather(Weather(rain=rain), red_agent)
        return (image - background)[row, column] @ (1, -1, 0)

    assert abs(measure_redness(0)) < 0.01
    assert measure_redness(1) > 0.04


def test_lamps_glow_at_dusk_unless_occluded():
    car = Agent(make_body("car", np.random.default_rng(0)), Trajectory.standing(20, 0, np.pi))
    unlit_occluder = replace(make_cuboid_agent(12, 0, (1, 5, 5)), role="parked")
    dusk = World().in_weather("dusk").weather
    for agents, has_glow in (((car,), True), ((car, unlit_occluder), False)):
        _, image, instance = render_in_weather(dusk, *agents)
        assert (image[instance >= 0].max() > 1) == has_glow
        assert np.median(image[-20:]) < 0.35
