import numpy as np
import pytest

from hyperframes_jax.sim.traffic import has_overlap
from hyperframes_jax.sim.warehouse import make_warehouse


@pytest.mark.parametrize("behaviour", ["drive", "turn", "standing"])
def test_warehouse_rover_has_no_lateral_slip_and_no_collision(behaviour):
    world = make_warehouse(3, 12, (0.8, 2.5), behaviour)
    xy_yaw = world.ego.xy_yaw
    body_steps_m = np.diff(xy_yaw[:, 0] + 1j * xy_yaw[:, 1]) * np.exp(-1j * xy_yaw[1:, 2])
    assert np.abs(body_steps_m.imag).max() < 1e-9
    assert (body_steps_m.real.sum() > 3) == (behaviour != "standing")
    for agent in world.agents:
        assert not has_overlap(xy_yaw, np.array([0.5, 0.4]), agent.trajectory.xy_yaw, agent.body.size_m[:2] / 2)
