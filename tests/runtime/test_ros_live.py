"""The node against Debian's ROS 1 master, on loopback. $ROS_MASTER_URI is never used: it may be a real robot's."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import pytest

from tests.support import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("rosmaster"), reason="ROS 1 is not installed; .ci/run says how")
HYPERFRAMES_COMMAND = [sys.executable, "-c", "from hyperframes_jax.cli.main import main; raise SystemExit(main())"]
MOCK_ROBOT_COMMAND = ["/usr/bin/python3", ROOT / "tests" / "support" / "ros1_robot.py"]


@contextmanager
def start_process(command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for_port(port, attempt_count=600, interval_s=0.1):
    for _ in range(attempt_count):
        with socket.socket() as client:
            if client.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(interval_s)


@pytest.fixture
def ros_environment(tmp_path):
    """The environment variables for the master that .ci/run started, or else for one that this fixture starts."""
    port = int(os.environ.get("HYPERFRAMES_TEST_ROS_PORT") or find_free_port())
    variables = {name: value for name, value in os.environ.items() if not name.startswith("ROS_")}
    variables |= {"ROS_MASTER_URI": f"http://127.0.0.1:{port}", "ROS_IP": "127.0.0.1", "ROS_HOME": str(tmp_path)}
    needs_master = "HYPERFRAMES_TEST_ROS_PORT" not in variables
    with start_process(["rosmaster", "--core", "-p", str(port)] if needs_master else ["true"], env=variables):
        wait_for_port(port)
        yield variables


@pytest.mark.slow
def test_node_responds_to_robot_and_blocks_map_when_frames_stop(ros_environment, tiny, tiny_run):
    command = [*HYPERFRAMES_COMMAND, "ros", "--model", str(tiny_run), "--cloud", "/points", "--timeout", "1"]
    command += ["--caution", "0.2"]  # The untrained model gives every cell a risk of about 0.5.
    with start_process(command, env=ros_environment) as node:
        robot = subprocess.run(MOCK_ROBOT_COMMAND, env=ros_environment, stdout=subprocess.PIPE, check=True)
        node.terminate()
        assert node.wait() == 130
    report = json.loads(robot.stdout)
    grid = tiny.config.model.grid
    driven_m = report["driven_m"]

    assert report["initial_status"].startswith("blocked")
    assert report["timeout_status"] == "blocked: no new image on /camera/image_raw"
    for name in ("cost_map", "future/ms_2000", "blocked"):
        assert (report[name]["frame"], tuple(report[name]["size"])) == ("odom", grid.shape)
        assert report[name]["east_m"] == pytest.approx(driven_m + grid.origin_m[0])
    assert min(report["cost_map"]["data"]) < 100
    assert set(report["blocked"]["data"]) == {100}
    assert len(report["path_east_m"]) == 57
    assert report["path_east_m"][0] == pytest.approx(driven_m, abs=0.11)
    assert "token" in report["token_fields"]
    assert report["codebook"] == [tiny.config.model.codes, 13, 2]
    (voxel,) = report["voxels"]
    np.testing.assert_allclose(voxel[:3], (20 - driven_m, 1, 0.5), atol=1e-3)
    assert voxel[4] > 1
