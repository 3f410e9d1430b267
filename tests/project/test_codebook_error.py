import runpy

import numpy as np

from tests.support import ROOT

SCRIPT = runpy.run_path(str(ROOT / "scripts" / "codebook_error.py"))
TIMES_S = np.arange(-2, 5) / 2


def test_read_mover_paths_removes_ego_motion_and_skips_parked_cars(tmp_path):
    """The camera drives at 5 m/s, behind a car at 8 m/s and towards a parked one."""
    poses = [f"1 0 0 0 0 1 0 0 0 0 1 {frame / 2}" for frame in range(33)]
    labels = [
        f"{frame} {track} Car 0 0 0 0 0 9 9 1.5 1.7 4 {x} 1.6 {30 + frame * gain} -1.57"
        for frame in range(33)
        for track, (x, gain) in enumerate([(0, 0.3), (4, -0.5)])
    ]
    (tmp_path / "poses.txt").write_text("\n".join(poses))
    (tmp_path / "labels.txt").write_text("\n".join(labels))
    (paths,) = SCRIPT["read_mover_paths"](tmp_path / "labels.txt", tmp_path / "poses.txt", TIMES_S)
    np.testing.assert_allclose(paths, [TIMES_S[:, None] * (8, 0)] * 3, atol=1e-6)
    np.testing.assert_allclose(
        SCRIPT["fit_constant_velocity"](paths, TIMES_S, np.minimum(TIMES_S, 0)), paths, atol=1e-6
    )
