"""Cost maps as occupancy grids, Nav2 maps and npz files."""

from dataclasses import replace

import numpy as np
import PIL.Image
import pytest
import yaml

from hyperframes_jax import Grid, InputError, cost_map
from hyperframes_jax.datatypes.hyperframe import Status
from hyperframes_jax.geometry.poses import make_planar_pose, transform_points
from hyperframes_jax.planning.maps import load_costs, occupancy_grid, save_costs, write_nav2_map
from hyperframes_jax.planning.robot import ROBOTS
from tests.support.scenes import make_forecast

GRID = Grid((-2.0, -3.0), 0.2, (50, 30))
EMPTY_FORECAST = make_forecast(0, (), GRID, wall_y=99)
POST_POSITION = np.array([5.1, 1.5, 0])
FREE_POSITIONS = np.array([[5.1, -1.5, 0], [1.5, 1.5, 0], [0, 0, 0]])


@pytest.mark.parametrize("frame", ["world", "base"])
@pytest.mark.parametrize("yaw", [0, 0.7, np.pi / 2, -2.5])
def test_exported_maps_follow_ros_coordinate_conventions(tmp_path, frame, yaw):
    pose = make_planar_pose(5e5, -4e6, yaw)
    post_mask = np.hypot(*np.moveaxis(GRID.centres() - POST_POSITION[:2], -1, 0)) < 0.1
    costs = cost_map(replace(EMPTY_FORECAST, obstacle=post_mask * 1.0, world_from_base=pose))
    frame_from_base = pose if frame == "world" else np.eye(4)
    points = transform_points(frame_from_base, np.vstack([POST_POSITION, FREE_POSITIONS]))[:, :2]

    grid = occupancy_grid(costs, frame=frame)
    x, y = ((points - grid.position[:2]) / grid.resolution).astype(int).T
    assert grid.data[y * grid.width + x].tolist() == [100, 0, 0, 0]
    assert grid.data.shape == (grid.width * grid.height,)
    assert grid.orientation == (0, 0, 0, 1)

    path = write_nav2_map(costs, tmp_path / "map", frame=frame)
    metadata = yaml.safe_load(path.read_text())
    occupancy = 1 - np.asarray(PIL.Image.open(path.parent / metadata["image"])) / 255
    x, y = ((points - metadata["origin"][:2]) / metadata["resolution"]).astype(int).T
    point_occupancy = occupancy[len(occupancy) - 1 - y, x]  # The origin is the image's lower left corner.
    assert point_occupancy[0] > metadata["occupied_thresh"]
    assert (point_occupancy[1:] < metadata["free_thresh"]).all()
    assert metadata["negate"] == metadata["origin"][2] == 0


def test_save_costs_round_trips_and_does_not_overwrite(tmp_path):
    for status in (Status.READY, Status.STALE):
        costs = cost_map(replace(make_forecast(0, grid=GRID), status=status), ROBOTS["rover"])
        path = tmp_path / f"{status}.npz"
        save_costs(costs, path)
        for name, value in vars(load_costs(path)).items():
            np.testing.assert_equal(value, getattr(costs, name))
    with pytest.raises(InputError, match="already exists"):
        save_costs(costs, path)
    path.write_bytes(path.read_bytes()[:99])
    with pytest.raises(InputError, match="not a readable"):
        load_costs(path)


def test_load_costs_refuses_inconsistent_shapes(tmp_path):
    save_costs(replace(cost_map(EMPTY_FORECAST), times_s=np.arange(20.0)), tmp_path / "costs.npz")
    with pytest.raises(InputError, match="times_s has shape"):
        load_costs(tmp_path / "costs.npz")
