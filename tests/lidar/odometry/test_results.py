import subprocess
import sys

import pytest


def test_streaming_odometry_does_not_import_matplotlib():
    pytest.importorskip("gtsam")
    pytest.importorskip("small_gicp")
    program = "import sys, hyperframes_jax.lidar.odometry.streaming; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
