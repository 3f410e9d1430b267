"""The members of returned objects that the examples of release 0.1.0 use. The frozen interface lists only imports."""

import tarfile

import numpy as np
import pytest

import hyperframes_jax as hf
from tests.support import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    with tarfile.open(ROOT / "tests" / "stored" / "0.1.0-models.tar.xz") as archive:
        archive.extractall(directory := tmp_path_factory.mktemp("models"), filter="data")
    return hf.Clip.open(directory / "clip")


def test_fusion_and_frustum_grid_examples(clip):
    fusion = hf.TemporalFusion(hf.FusionConfig(voxel_m=0.5))
    for timestamp_ns, pose in zip(clip.timestamps_ns, clip.world_from_base, strict=True):
        fusion.add_pose(timestamp_ns, pose)
    np.testing.assert_allclose(fusion.poses.at(clip.timestamps_ns[1]), clip.world_from_base[1], atol=1e-9)
    assert fusion.add_scan(clip.raw_scan(1)).name in ("FUSED", "REBUILT")

    box = hf.Box2D(track=0, class_name="forklift", corners=(10, 20, 70, 60))
    cells, occupied = hf.Lifter.grid(clip.scan(0), clip.cameras[0], [box]).dense(0)
    assert cells.shape == (16, 64, 64, 10) and occupied.any()


def test_odometry_example(clip, tmp_path):
    with hf.LidarOdometry(clip.base_from_lidar) as odometry:
        for index in range(2):
            estimate = odometry.step(clip.raw_scan(index).points, clip.timestamps_ns[index], None, wheels=None)
        odometry.drive().save(tmp_path / "live")
    assert estimate.odom_from_base.shape == estimate.world_from_base.shape == (4, 4)
    assert (tmp_path / "live" / "poses.tum").exists()


def test_teacher_and_check_examples(clip):
    from hyperframes_jax.teachers.lidar.teacher import teach

    _, targets = next(teach(clip))
    assert targets.movers.size_m.shape[1:] == (2,)
    report = hf.check_clip(hf.Clip.write(clip.path.with_name("short"), clip.cameras, list_first_records(clip)))
    finding = report.findings[0]
    assert finding.kind and finding.message and not finding.fault
    assert hasattr(finding, "camera") and hasattr(finding, "estimate")


def list_first_records(clip):
    from hyperframes_jax.clips.clip import Recorded

    return [Recorded(clip.frame(index)) for index in range(2)]


def test_spool_example(clip, tmp_path):
    from hyperframes_jax.clips.assembly import assemble
    from hyperframes_jax.clips.pose_tables import read_pose_table
    from hyperframes_jax.clips.rig import Options, Rig
    from hyperframes_jax.clips.spool import spooling

    with spooling("my.log", tmp_path / "yard") as spool:
        for path in sorted(clip.path.glob("images/*/*")):
            spool.add_image(0, int(path.stem), path.read_bytes())
        assert all(hasattr(spool, name) for name in ("add_scan", "add_imu", "add_boxes"))
        poses = read_pose_table(clip.path / "poses.csv")
        imported = assemble(spool, Rig(clip.cameras), poses, Options(pose_frame="base"))
    assert len(imported.clips[0]) == len(clip)


def test_simulator_example():
    from hyperframes_jax.sim.bodies import make_body
    from hyperframes_jax.sim.motion import Trajectory
    from hyperframes_jax.sim.platforms import PLATFORMS
    from hyperframes_jax.sim.render import Renderer
    from hyperframes_jax.sim.sensors import Imager
    from hyperframes_jax.sim.traffic import Agent
    from hyperframes_jax.sim.world import World

    rng = np.random.default_rng(0)
    van = Agent(make_body("van", rng), Trajectory.straight(x=12, y=0, yaw=0, speed=5, seconds=1))
    world = World(agents=(van,), ego=Trajectory.straight(x=0, y=0, yaw=0, speed=5, seconds=1))
    renderer = Renderer(world, PLATFORMS["car"].make_camera(rng))
    image = Imager().expose(renderer.picture(np.eye(4), time_s=0.5).brightness, 0.5, rng)
    truth = renderer.truth(np.eye(4), time_s=0.5)
    assert truth.depth_m.shape == truth.instance.shape == image.shape[:2]
    assert len(np.unique(truth.instance)) > 1
