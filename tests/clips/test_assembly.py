"""Spooled measurements are matched by time, split at breaks in the odometry, and written atomically."""

import json
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest

from hyperframes_jax import Camera, Clip, FootageOptions, InputError, import_images
from hyperframes_jax.cli.main import main
from hyperframes_jax.clips.assembly import assemble
from hyperframes_jax.clips.manifest import format_manifest
from hyperframes_jax.clips.pose_filtering import detect_jumps, remove_jitter
from hyperframes_jax.clips.pose_tables import PoseTable, write_poses
from hyperframes_jax.clips.rig import Options, Rig
from hyperframes_jax.clips.spool import spooling
from hyperframes_jax.geometry.boxes import Box
from hyperframes_jax.geometry.poses import make_camera_mounting, make_planar_pose, make_pose, transform_points

CAMERA = Camera.from_fov(70, (32, 24), 1.0)
REAR_CAMERA = replace(CAMERA, name="rear", base_from_camera=make_planar_pose(-1, 0, np.pi) @ CAMERA.base_from_camera)
MILLISECOND_NS = 10**6
FRAME_TIMES_NS = np.arange(40) * 100 * MILLISECOND_NS
POSE_TIMES_NS = np.arange(-5, 210) * 20 * MILLISECOND_NS


def compute_true_poses(times_ns):
    """Return poses on a circle of 10 m radius, at 2 m/s."""
    yaw = np.asarray(times_ns) / 5e9
    return make_planar_pose(10 * np.sin(yaw), 10 - 10 * np.cos(yaw), yaw)


def make_uniform_image(grey_level):
    return np.full((24, 32, 3), grey_level, np.uint8)


def import_recording(
    output_directory, pose_times_ns=POSE_TIMES_NS, poses=None, add_measurements=None, rig=None, fps=None, **options
):
    """Import images whose grey level is their frame index. `add_measurements` receives the spool."""
    table = PoseTable(Path("odometry"), compute_true_poses(pose_times_ns) if poses is None else poses, pose_times_ns)
    with spooling("log", output_directory, fps) as spool:
        for index, time_ns in enumerate(FRAME_TIMES_NS.tolist()):
            spool.add_image(0, time_ns, make_uniform_image(index))
        if add_measurements:
            add_measurements(spool)
        return assemble(spool, rig or Rig((CAMERA,)), table, Options(**options))


def read_grey_levels(clip, camera_index=0):
    return [int(clip.image(index, camera_index)[0, 0, 0]) for index in range(len(clip))]


def write_image_directory(directory, times_ns, first_grey_level=0):
    directory.mkdir(parents=True)
    for grey_level, time_ns in enumerate(times_ns, first_grey_level):
        cv2.imwrite(str(directory / f"{time_ns}.png"), make_uniform_image(grey_level))
    return directory


def test_assemble_splits_at_a_jump_and_does_not_interpolate_across_it(tmp_path):
    offset = make_planar_pose(3, 1, 0.5)
    true_poses = compute_true_poses(POSE_TIMES_NS)
    poses = np.where((POSE_TIMES_NS > 1950 * MILLISECOND_NS)[:, None, None], offset @ true_poses, true_poses)
    first_clip, second_clip = import_recording(tmp_path / "clip", poses=poses).clips
    assert (first_clip.name, second_clip.name) == ("clip", "clip-2")
    assert read_grey_levels(first_clip) == list(range(20))
    assert read_grey_levels(second_clip) == list(range(20, 40))
    np.testing.assert_allclose(second_clip.world_from_base, offset @ compute_true_poses(FRAME_TIMES_NS[20:]), atol=1e-9)
    assert len(import_recording(tmp_path / "unsplit", poses=poses, split=False).clips) == 1


def test_assemble_drops_frames_in_a_gap_and_writes_no_clip_if_one_output_exists(tmp_path):
    pose_times_ns = POSE_TIMES_NS[(POSE_TIMES_NS < 1500 * MILLISECOND_NS) | (POSE_TIMES_NS > 2250 * MILLISECOND_NS)]
    imported = import_recording(tmp_path / "a", pose_times_ns)
    assert [read_grey_levels(clip) for clip in imported.clips] == [list(range(16)), list(range(23, 40))]
    assert "Dropped 7 of 40" in " ".join(imported.notes)
    (tmp_path / "a-2").rename(tmp_path / "b-2")
    with pytest.raises(InputError, match="b-2: already exists"):
        import_recording(tmp_path / "b", pose_times_ns)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b-2"]


def test_interrupted_or_rejected_import_leaves_no_files(tmp_path):
    def raise_interrupt(spool):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        import_recording(tmp_path / "clip", add_measurements=raise_interrupt)
    with pytest.raises(InputError, match="NaN"):
        import_recording(tmp_path / "clip", poses=compute_true_poses(POSE_TIMES_NS) * np.nan)
    with pytest.raises(InputError, match="one clock"):
        import_recording(tmp_path / "clip", POSE_TIMES_NS + 10**12)
    image = np.random.default_rng(0).integers(0, 255, (24, 32), np.uint8)
    for suffix in (".jpg", ".png"):
        truncated_data = cv2.imencode(suffix, image)[1].tobytes()[:-200]
        with pytest.raises(InputError, match=r"image at 5\.000 s: unreadable"):
            import_recording(
                tmp_path / "clip",
                add_measurements=lambda spool, data=truncated_data: spool.add_image(0, 5000 * MILLISECOND_NS, data),
            )
    assert not list(tmp_path.iterdir())


def test_assemble_preserves_world_positions_of_delayed_scans_and_boxes_under_a_raised_body(tmp_path):
    world_point = np.array([6.0, 2, -0.25])
    body_from_lidar = make_pose(np.eye(3), [0.2, 0, 1])
    delayed_ns = 1030 * MILLISECOND_NS

    def add_measurements(spool):
        body_point = transform_points(np.linalg.inv(compute_true_poses(delayed_ns)), world_point)
        spool.add_scan(delayed_ns, np.r_[body_point - body_from_lidar[:3, 3], 9][None])
        spool.add_boxes(delayed_ns, [Box(1, "post", tuple(body_point), (1, 1, 1), -delayed_ns / 5e9)])
        for time_ms in (20, 10, 10, 9000):
            spool.add_imu(time_ms * MILLISECOND_NS, (0, 0, time_ms), (0, 0, 9.8))

    rig = Rig((CAMERA,), "upright", body_from_lidar)
    (clip,) = import_recording(tmp_path / "clip", add_measurements=add_measurements, rig=rig, camera_height=1.25).clips
    (box,) = clip.labels[10]
    for base_point in (clip.scan(10)[0, :3], np.array(box.centre_m)):
        np.testing.assert_allclose(transform_points(clip.world_from_base[10], base_point), world_point, atol=1e-4)
        assert base_point[2] == pytest.approx(0, abs=1e-6)
    assert box.yaw == pytest.approx(-0.2)
    assert clip.scan(11) is None
    assert clip.labelled.sum() == 1
    assert clip.imu["turn_rate"][:, 2].tolist() == [10, 20]


def test_camera_pitch_overrides_the_rig_and_preserves_the_body_poses(tmp_path):
    (clip,) = import_recording(tmp_path / "clip", rig=Rig((REAR_CAMERA,)), camera_pitch=0.3).clips
    expected = make_planar_pose(-1, 0, np.pi) @ make_camera_mounting(1, 0.3)
    np.testing.assert_allclose(clip.cameras[0].base_from_camera, expected, atol=1e-12)
    np.testing.assert_allclose(clip.world_from_base, compute_true_poses(FRAME_TIMES_NS), atol=1e-9)


def test_spool_stores_compressed_images_unchanged_and_downsamples_to_fps(tmp_path):
    jpeg_data = cv2.imencode(".jpg", make_uniform_image(99))[1].tobytes()
    (clip,) = import_recording(
        tmp_path / "clip", add_measurements=lambda spool: spool.add_image(0, 4000 * MILLISECOND_NS, jpeg_data), fps=2
    ).clips
    assert read_grey_levels(clip) == [*range(0, 40, 5), 99]
    assert clip.get_image_path(8).read_bytes() == jpeg_data


@pytest.mark.parametrize("seed", range(3))
def test_jitter_is_smoothed_without_bias_on_a_curve_and_is_no_jump(seed):
    rng = np.random.default_rng(seed)
    true_poses = make_planar_pose(5e6, 4e6, 3) @ compute_true_poses(POSE_TIMES_NS)
    noisy_poses = true_poses @ make_planar_pose(*rng.normal(0, [[0.1], [0.1], [0.01]], (3, len(POSE_TIMES_NS))))
    smoothed_poses, position_rms_m, _ = remove_jitter(POSE_TIMES_NS, noisy_poses)
    assert position_rms_m == pytest.approx(0.14, rel=0.2)
    for component in (np.s_[:, :3, 3], np.s_[:, :3, :3]):
        smoothed_error = np.abs(smoothed_poses - true_poses)[component].mean()
        assert smoothed_error < np.abs(noisy_poses - true_poses)[component].mean() / 3
    assert not detect_jumps(POSE_TIMES_NS, noisy_poses).any()


@pytest.mark.parametrize("gait_hz", [0, 1, 2.5, 4.2])
def test_noiseless_odometry_is_unchanged_with_a_fast_gait_and_a_sudden_stop(gait_hz):
    phase = 2 * np.pi * gait_hz * FRAME_TIMES_NS / 1e9
    stop_time_ns = 3000 * MILLISECOND_NS if gait_hz < 4 else FRAME_TIMES_NS[-1]
    poses = compute_true_poses(np.minimum(FRAME_TIMES_NS, stop_time_ns))
    poses = poses @ make_planar_pose(0, 0.01 * np.sin(phase), 0.03 * np.cos(phase))
    assert (remove_jitter(FRAME_TIMES_NS, poses)[0] == poses).all()
    assert not detect_jumps(FRAME_TIMES_NS, poses).any()


def test_detect_jumps_accepts_a_position_that_updates_slower_than_it_is_published():
    update_indices = POSE_TIMES_NS // (200 * MILLISECOND_NS)
    assert not detect_jumps(POSE_TIMES_NS, compute_true_poses(update_indices * 1000 * MILLISECOND_NS)).any()


def test_import_matches_several_cameras_by_time(tmp_path, capsys):
    (tmp_path / "rig.json").write_text(format_manifest([CAMERA, REAR_CAMERA], None))
    write_poses(tmp_path / "poses.csv", POSE_TIMES_NS, compute_true_poses(POSE_TIMES_NS))
    sources = [
        write_image_directory(tmp_path / "a", FRAME_TIMES_NS[:6]),
        write_image_directory(tmp_path / "b", FRAME_TIMES_NS[2:8] + 10 * MILLISECOND_NS, 52),
    ]
    flags = ["--poses", tmp_path / "poses.csv", "--pose-frame", "base", "--out", tmp_path / "clip"]
    assert main(list(map(str, ["import", "images", "--calibration", tmp_path / "rig.json", *sources, *flags]))) == 0
    clip = Clip.open(tmp_path / "clip")
    assert read_grey_levels(clip) == [2, 3, 4, 5]
    assert read_grey_levels(clip, 1) == [52, 53, 54, 55]
    np.testing.assert_allclose(clip.cameras[1].base_from_camera, REAR_CAMERA.base_from_camera)
    assert "Dropped 2 of 6" in capsys.readouterr().out
    intrinsics_path = tmp_path / "K.txt"
    np.savetxt(intrinsics_path, CAMERA.intrinsics)
    options = FootageOptions([intrinsics_path, intrinsics_path], stationary=True, camera_height=1)
    with pytest.raises(InputError, match="relative poses of the cameras"):
        import_images(sources, tmp_path / "other", options)


def test_import_reads_calibration_body_poses_and_imu_of_a_euroc_directory(tmp_path):
    body_from_camera = make_pose([[0, -1, 0], [1, 0, 0], [0, 0, 1]], [0.1, 0, 0])
    directory = tmp_path / "flight/mav0"
    start_ns = 14 * 10**17
    write_image_directory(directory / "cam0/data", start_ns + FRAME_TIMES_NS[:5])
    (directory / "cam0/sensor.yaml").write_text(
        f"T_BS: {{data: {body_from_camera.ravel().tolist()}}}\nresolution: [32, 24]\nintrinsics: [30, 30, 16, 12]\n"
    )
    for name in ("imu0", "state_groundtruth_estimate0"):
        (directory / name).mkdir()
    (directory / "imu0/data.csv").write_text(f"#timestamp [ns],w_x,w_y,w_z,a_x,a_y,a_z\n{start_ns + 1},1,2,3,4,5,6\n")
    base_from_camera = make_camera_mounting(0.9, 0.3)
    world_from_body = compute_true_poses(POSE_TIMES_NS) @ base_from_camera @ np.linalg.inv(body_from_camera)
    write_poses(directory / "state_groundtruth_estimate0/data.csv", start_ns + POSE_TIMES_NS, world_from_body)
    (clip,) = import_images(tmp_path / "flight", tmp_path / "clip", FootageOptions(camera_height=0.9)).clips
    np.testing.assert_allclose(clip.world_from_base, compute_true_poses(FRAME_TIMES_NS[:5]), atol=1e-9)
    np.testing.assert_allclose(clip.base_from_imu @ body_from_camera, base_from_camera, atol=1e-9)
    assert clip.imu["timestamp_ns"].tolist() == [start_ns + 1]


def test_labels_and_2d_boxes_are_added_during_or_after_import_and_never_replaced(tmp_path):
    image_directory = write_image_directory(tmp_path / "a", FRAME_TIMES_NS[:3])
    labels_path = tmp_path / "l.csv"
    labels_path.write_text("frame,track,class,x,y,z,length,width,height,yaw\n1,7,cart,4,1,0.5,2,1,1,0.2\n")
    document = {
        "images": [{"id": 1, "file_name": f"{FRAME_TIMES_NS[1]}.png"}],
        "categories": [{"id": 1, "name": "cart"}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [2, 3, 10, 5]}],
    }
    boxes_path = tmp_path / "coco.json"
    boxes_path.write_text(json.dumps(document))
    options = FootageOptions(fov=70, stationary=True, camera_height=2, camera_pitch=0.3)
    import_images(image_directory, tmp_path / "during import", replace(options, labels=labels_path, boxes=boxes_path))
    import_images(image_directory, tmp_path / "later", options)
    command = ["import", "labels", str(tmp_path / "later"), "--labels", str(labels_path), "--boxes", str(boxes_path)]
    assert main(command) == 0
    assert main(command) == 2
    for clip in map(Clip.open, (tmp_path / "during import", tmp_path / "later")):
        assert clip.labels == [[], [Box(7, "cart", (4, 1, 0.5), (2, 1, 1), 0.2)], []]
        assert [boxes and boxes[0].corners for boxes in clip.boxes_2d] == [None, (1.5, 2.5, 11.5, 7.5), None]


def test_assemble_preserves_the_fisheye_distortion_model(tmp_path):
    camera = replace(CAMERA, distortion=(0.1, 0, 0, 0), distortion_model="equidistant")
    (clip,) = import_recording(tmp_path / "clip", rig=Rig((camera,))).clips
    assert clip.cameras[0].distortion_model == "equidistant"
