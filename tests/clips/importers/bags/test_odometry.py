"""Roll and pitch from an IMU, for planar odometry."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from hyperframes_jax.clips.importers.bags.odometry import IMU_COLUMN_COUNT, apply_imu_tilt, is_planar
from hyperframes_jax.clips.importers.bags.transforms import TimeSeries
from hyperframes_jax.geometry import trajectories
from hyperframes_jax.geometry.poses import invert_pose, make_planar_pose, make_pose

PERIOD_S = 0.01
GYRO_BIAS_RAD_S = 0.002
IMU_ROTATION = Rotation.from_euler("xz", [np.pi / 2, 1])
BODY_FROM_IMU = make_pose(IMU_ROTATION.as_matrix(), np.zeros(3))


def simulate_drive(has_orientation):
    """Return the times, true poses, planar odometry and IMU rows of a 20 s drive over uneven ground."""
    times_s = np.arange(0, 20, PERIOD_S)
    yaw = 0.3 * times_s
    speeds = 2 + np.sin(times_s)
    rotations = Rotation.from_euler("ZYX", np.c_[yaw, 0.1 * np.sin(0.8 * times_s), 0.05 * np.sin(3 * times_s)])
    velocities = rotations.apply([1, 0, 0]) * speeds[:, None]
    true_poses = make_pose(rotations.as_matrix(), np.cumsum(velocities, 0) * PERIOD_S)
    planar_poses = make_planar_pose(*np.cumsum([speeds * np.cos(yaw), speeds * np.sin(yaw)], 1) * PERIOD_S, yaw)

    angular_velocities = (rotations[:-1].inv() * rotations[1:]).as_rotvec() / PERIOD_S + GYRO_BIAS_RAD_S
    angular_velocities = np.r_[angular_velocities, angular_velocities[-1:]]
    accelerations = rotations.apply(np.gradient(velocities, times_s, axis=0) + np.array([0, 0, 9.81]), inverse=True)
    measurements = [IMU_ROTATION.apply(vectors, inverse=True) for vectors in (angular_velocities, accelerations)]
    variances = np.full(len(times_s), 0 if has_orientation else -1)
    imu_rows = np.column_stack([(rotations * IMU_ROTATION).as_quat(), variances, *measurements])
    return np.round(times_s * 1e9).astype(int), true_poses, planar_poses, imu_rows


def write_imu_series(path, times_ns, rows):
    series = TimeSeries(path, IMU_COLUMN_COUNT)
    for time_ns, row in zip(times_ns, rows, strict=True):
        series.append_row(time_ns, *row)
    return series


@pytest.mark.parametrize(("has_orientation", "tolerance_deg"), [(True, 0.01), (False, 0.6)])
def test_apply_imu_tilt_recovers_roll_and_pitch(has_orientation, tolerance_deg, monkeypatch, tmp_path):
    monkeypatch.setattr(trajectories, "BLOCK_ROWS", 133)
    times_ns, true_poses, planar_poses, imu_rows = simulate_drive(has_orientation)
    series = write_imu_series(tmp_path / "imu", times_ns, imu_rows)
    poses = planar_poses[::5].copy()
    apply_imu_tilt(times_ns[::5], poses, series, BODY_FROM_IMU)
    errors = invert_pose(true_poses[::5]) @ poses
    assert np.degrees(Rotation.from_matrix(errors[:, :3, :3]).magnitude()).mean() < tolerance_deg
    assert np.ptp(true_poses[:, 2, 3]) > 0.5
    assert np.abs(errors[:, :3, 3]).max() < 0.2

    with pytest.raises(ValueError, match="not upright"):
        apply_imu_tilt(times_ns[::5], planar_poses[::5], series, np.eye(4))
    short_series = write_imu_series(tmp_path / "short", times_ns[:1500], imu_rows[:1500])
    with pytest.raises(ValueError, match="does not cover"):
        apply_imu_tilt(times_ns[::5], planar_poses[::5], short_series, BODY_FROM_IMU)
    assert is_planar(planar_poses)
