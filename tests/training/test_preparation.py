"""`prepare`, its augmented views, and the stored dataset."""

import shutil
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import tensorflow_datasets as tfds

from hyperframes_jax import Clip, InputError, TeacherConfig
from hyperframes_jax.cli.main import main
from hyperframes_jax.clips.clip import Frame, Recorded
from hyperframes_jax.core.serialization import apply_overrides
from hyperframes_jax.datatypes.targets import FIRST_MOVER, GROUND, Movers
from hyperframes_jax.geometry.poses import make_planar_pose
from hyperframes_jax.teachers.rasterization import merge_targets
from hyperframes_jax.training.dataset import open_dataset
from hyperframes_jax.training.preparation import ViewAugmentation
from tests.support import synthetic
from tests.support.model_world import AnalyticWorld


def get_modification_times(paths):
    return [path.stat().st_mtime_ns for path in paths]


@pytest.mark.slow
def test_records_round_trip_and_tfds_reads_them(tiny):
    (prepared,) = open_dataset(tiny.dataset)
    source = tfds.builder_from_directory(prepared.path).as_data_source(split="train")
    assert len(source) == len(prepared) == len(tiny.clip)
    for index in (0, 7):  # Without a mover, and with one.
        record = prepared.read_record(index)
        expected = synthetic.make_targets(index, record.targets.depth_m.shape)
        for name in ("obstacle", "drivable", "known", "occupancy_mask", "height_m", "depth_m", "segments"):
            np.testing.assert_array_equal(getattr(record.targets, name), getattr(expected, name))
        np.testing.assert_array_equal(record.targets.movers.xy_yaw, expected.movers.xy_yaw)
        np.testing.assert_array_equal(record.world_from_base, tiny.clip.world_from_base[index])
        np.testing.assert_array_equal(source[index]["world_from_base"], record.world_from_base)
        np.testing.assert_array_equal(source[index]["features"], record.features)
        assert source[index]["timestamp_ns"] == record.timestamp_ns == tiny.clip.timestamps_ns[index]


@pytest.mark.slow
def test_read_record_names_a_damaged_dataset(tiny, tmp_path):
    (shard,) = shutil.copytree(tiny.dataset, tmp_path / "copy").glob("*/*array_record*")
    shard.write_bytes(shard.read_bytes()[:1000])
    with pytest.raises(InputError, match=r"copy.*damaged"):
        open_dataset(tmp_path / "copy")[0].read_record(3)


@pytest.mark.slow
def test_prepare_skips_unchanged_clips_and_replaces_changed_ones(tiny, tmp_path, capsys):
    first_clip = synthetic.write_clip(tmp_path / "a" / "drive", 3, seed=0)
    second_clip = synthetic.write_clip(tmp_path / "b" / "drive", 3, seed=1)
    dataset = tmp_path / "data set"
    directories = tiny.prepare([first_clip, second_clip, first_clip], dataset)
    assert directories[0] == directories[2] != directories[1]
    modification_times = get_modification_times(directories)
    moved_clip = shutil.copytree(second_clip.path, tmp_path / "moved")
    (moved_clip / "scans").mkdir()
    assert "not compared" in capsys.readouterr().err  # A note of the clip check.
    assert tiny.prepare([first_clip, moved_clip, first_clip], dataset) == directories
    assert "not compared" not in capsys.readouterr().err
    assert get_modification_times(directories) == modification_times

    shutil.copy(second_clip.get_image_path(1), first_clip.get_image_path(1))
    (with_new_image,) = tiny.prepare([Clip.open(first_clip.path)], dataset)
    assert set(dataset.iterdir()) == {with_new_image, directories[1]}
    assert with_new_image != directories[0]
    (with_new_teacher,) = tiny.prepare([second_clip], dataset, moving_m_s=0.3)
    assert set(dataset.iterdir()) == {with_new_image, with_new_teacher}
    assert with_new_teacher != directories[1]


@pytest.mark.slow
def test_prepare_leaves_the_dataset_unchanged_on_failure(tiny, tmp_path):
    clip = synthetic.write_clip(tmp_path / "clip", 3)
    directories = tiny.prepare([clip], tmp_path / "data")
    clip.get_image_path(2).write_bytes(b"not an image")
    with pytest.raises(InputError, match=clip.get_image_path(2).name):
        tiny.prepare([clip], tmp_path / "data")
    assert list((tmp_path / "data").iterdir()) == directories


def test_prepare_command_passes_settings_to_the_teacher(tmp_path, monkeypatch):
    clip = Clip.write(tmp_path / "clip", [], [Recorded(Frame([], np.eye(4), 0))])
    prepare = mock.Mock()
    monkeypatch.setattr(Clip, "require", lambda self, **_: self)
    monkeypatch.setattr("hyperframes_jax.training.preparation.prepare", prepare)
    monkeypatch.setattr("hyperframes_jax.models.encoder.Encoder.load", mock.Mock())
    command = ["prepare", str(clip.path), "--out", str(tmp_path / "dataset"), "--set"]
    assert main([*command, "grid.cell_m=0.1", "moving_m_s=0.3"]) == 0
    assert prepare.call_args.args[3] == apply_overrides(TeacherConfig(), {"grid.cell_m": 0.1, "moving_m_s": 0.3})
    assert main([*command, "horizon.length_s=1e6"]) == 2


@pytest.mark.parametrize("seed", range(4))
def test_view_augmentation_crops_image_camera_and_targets_consistently(seed):
    world = AnalyticWorld(patches=(16, 32))
    augmentation = ViewAugmentation(seed)
    camera = augmentation.crop_camera(world.camera)
    raw_camera = world.camera.resize(1000, 500)
    image = np.zeros((500, 1000, 3), np.uint8)
    image[290:310, 490:510] = 200
    brightness = augmentation.augment_image(image, (camera.width, camera.height), 3.0)[..., 1].astype(float)
    centroid = (np.indices(brightness.shape) * brightness).sum((1, 2))[::-1] / brightness.sum()
    np.testing.assert_allclose(centroid, camera.project(raw_camera.unproject(np.array([499.5, 299.5]))), atol=0.3)

    targets = augmentation.crop_targets(world.targets, (world.camera,))
    is_near_ground = (targets.segments[0] == GROUND) & (targets.depth_m[0] < 8)
    points = camera.resize(64, 32).compute_rays()[is_near_ground] * targets.depth_m[0][is_near_ground, None]
    assert np.abs(points @ camera.base_from_camera[2, :3] + 1.6).mean() < 0.06
    assert not (targets.known & ~world.targets.known).any()


@pytest.mark.slow
def test_prepare_adds_each_view_once(tiny, tmp_path):
    directories = tiny.prepare([tiny.clip], tmp_path, views=2)
    modification_times = get_modification_times(directories)
    assert tiny.prepare([tiny.clip], tmp_path) == directories[:1]
    assert tiny.prepare([tiny.clip], tmp_path, views=2) == directories
    assert get_modification_times(directories) == modification_times
    records = [clip.read_record(3) for clip in open_dataset(tmp_path)]
    assert len({record.features.tobytes() for record in records}) == 3
    assert len({record.targets.obstacle.tobytes() for record in records}) == 1
    tiny.prepare([tiny.clip], tmp_path, moving_m_s=0.3)
    assert len(open_dataset(tmp_path)) == 1


@pytest.mark.parametrize(("yaw", "mover_count"), [(0.05, 1), (1.5, 2)])
def test_merge_targets_deduplicates_a_mover_that_two_cameras_observe(yaw, mover_count):
    first = AnalyticWorld().targets
    rotated_xy_yaw = first.movers.xy_yaw @ make_planar_pose(0, 0, yaw)[:3, :3].T
    second = replace(first, movers=Movers(rotated_xy_yaw, first.movers.valid, first.movers.size_m), known=~first.known)
    merged = merge_targets(first, second)
    assert len(merged.movers.valid) == mover_count
    assert merged.known.all()
    assert [segments.max() for segments in merged.segments] == [FIRST_MOVER, FIRST_MOVER + mover_count - 1]
    assert not merged.drivable[merged.movers.rasterise(merged.grid, merged.horizon.present_index) >= 0].any()
