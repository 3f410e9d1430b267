"""Imports of small nuScenes and Argoverse 2 logs, in which a car turns and a cyclist goes straight."""

import json
from collections import defaultdict

import cv2
import numpy as np
import pyarrow as pa
import pytest
from pyarrow import feather
from scipy.spatial.transform import Rotation

from hyperframes_jax.cli.main import main
from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.clips.importers.argoverse import import_av2
from hyperframes_jax.clips.importers.nuscenes import import_nuscenes
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.geometry.poses import (
    compute_yaw,
    invert_pose,
    make_camera_mounting,
    make_planar_pose,
    make_pose,
    transform_points,
)


def make_vertical_offset(height_m):
    return make_pose(np.eye(3), [0, 0, height_m])


START_NS = 1_532_402_927_000_000_000
FRAME_TIMES_NS = START_NS - 20_000_000 + np.arange(13) * 83_333_000
SCAN_TIMES_NS = START_NS + np.arange(21) * 50_000_000
BASE_FROM_CAMERAS = [
    make_planar_pose(1.7, 0, 0) @ make_camera_mounting(1.5),
    make_planar_pose(0, 0, np.pi) @ make_camera_mounting(1.6),
]
NUSCENES_BASE_FROM_LIDAR = make_planar_pose(0.9, 0, -np.pi / 2) @ make_vertical_offset(1.84)
AV2_BASE_FROM_LIDAR = make_planar_pose(1.3, 0.02, 0.1) @ make_vertical_offset(1.9)
AV2_BASE_FROM_EGO = make_vertical_offset(0.33)
LANDMARK = np.array([[420.0, 1190, 1]])
"""The world position of the only point in each scan."""
JPEG = cv2.imencode(".jpg", np.zeros((18, 32, 3), np.uint8))[1].tobytes()


def compute_car_pose(time_ns):
    yaw = 0.2 * (time_ns - START_NS) / 1e9
    return make_planar_pose(400 + 40 * np.sin(yaw), 1200 - 40 * np.cos(yaw), yaw)


def compute_cyclist_pose(time_ns):
    distance_m = 5 * (time_ns - START_NS) / 1e9
    return make_planar_pose(410, 1170, 1) @ make_planar_pose(distance_m, 0, 0) @ make_vertical_offset(0.8)


def to_wxyz(pose):
    return Rotation.from_matrix(pose[:3, :3]).as_quat(scalar_first=True).tolist()


def to_nuscenes_pose(pose):
    return {"translation": pose[:3, 3].tolist(), "rotation": to_wxyz(pose)}


def to_av2_pose(pose):
    return dict(zip(("qw", "qx", "qy", "qz", "tx_m", "ty_m", "tz_m"), [*to_wxyz(pose), *pose[:3, 3]], strict=True))


def write_file(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def write_feather_table(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    feather.write_feather(pa.Table.from_pylist(rows), path)


def write_nuscenes_channel(root, tables, channel, base_from_sensor):
    """Write the files of one sensor under `root`, and append its records to `tables`."""
    is_camera = channel != "LIDAR_TOP"
    tables["sensor"].append({"token": channel, "channel": channel, "modality": "camera" if is_camera else "lidar"})
    intrinsics = [[25, 0, 16], [0, 25, 9], [0, 0, 1]] if is_camera else []
    calibration = {"token": channel, "sensor_token": channel, "camera_intrinsic": intrinsics}
    tables["calibrated_sensor"].append(calibration | to_nuscenes_pose(base_from_sensor))
    for index, time_ns in enumerate((FRAME_TIMES_NS if is_camera else SCAN_TIMES_NS).tolist()):
        is_keyframe = index % (6 if is_camera else 10) == 0
        file_name = f"{'samples' if is_keyframe else 'sweeps'}/{channel}/{index}.{'jpg' if is_camera else 'pcd.bin'}"
        points = np.c_[transform_points(invert_pose(compute_car_pose(time_ns) @ base_from_sensor), LANDMARK), 51, 3]
        write_file(root / file_name, JPEG if is_camera else points.astype("<f4").tobytes())
        common_fields = {"token": f"{channel}{index}", "timestamp": time_ns // 1000}
        tables["ego_pose"].append(common_fields | to_nuscenes_pose(compute_car_pose(time_ns)))
        sample_data = {
            "sample_token": "k0",
            "ego_pose_token": common_fields["token"],
            "calibrated_sensor_token": channel,
            "filename": file_name,
            "is_key_frame": is_keyframe,
            "width": 32 if is_camera else 0,
            "height": 18 if is_camera else 0,
        }
        tables["sample_data"].append(common_fields | sample_data)


@pytest.fixture
def nuscenes_directory(tmp_path):
    root = tmp_path / "nu scenes"
    tables = defaultdict(list)
    tables["scene"] = [{"token": "s", "name": "scene-0061"}, {"token": "other", "name": "scene-0103"}]
    for index, time_ns in enumerate(SCAN_TIMES_NS[::10].tolist()):
        tables["sample"].append({"token": f"k{index}", "scene_token": "s", "timestamp": time_ns // 1000})
    tables["category"] = [{"token": "c", "name": "vehicle.bicycle"}]
    tables["instance"] = [{"token": name, "category_token": "c"} for name in ("rider", "late")]
    for index, instance in ((0, "rider"), (1, "rider"), (2, "rider"), (2, "late")):
        annotation = {
            "token": f"{instance}{index}",
            "sample_token": f"k{index}",
            "instance_token": instance,
            "size": [0.6, 1.8, 1.6],
            "visibility_token": "4" if instance == "rider" else "1",
        }
        pose = compute_cyclist_pose(SCAN_TIMES_NS[10 * index])
        tables["sample_annotation"].append(annotation | to_nuscenes_pose(pose))
    write_nuscenes_channel(root, tables, "CAM_FRONT", BASE_FROM_CAMERAS[0])
    write_nuscenes_channel(root, tables, "CAM_BACK", BASE_FROM_CAMERAS[1])
    write_nuscenes_channel(root, tables, "LIDAR_TOP", NUSCENES_BASE_FROM_LIDAR)
    for name, records in tables.items():
        write_file(root / "v1.0-mini" / f"{name}.json", json.dumps(records[::-1]).encode())
    return root


@pytest.fixture
def av2_directory(tmp_path):
    root = tmp_path / "val" / "log"
    camera_names = ("ring_front_center", "ring_rear_left")
    intrinsics = {
        "fx_px": 25.0,
        "fy_px": 25.0,
        "cx_px": 16.0,
        "cy_px": 9.0,
        "k1": -0.2,
        "width_px": 32,
        "height_px": 18,
    }
    intrinsics_rows = [{"sensor_name": name} | intrinsics for name in camera_names[::-1]]
    write_feather_table(root / "calibration/intrinsics.feather", intrinsics_rows)
    sensors = zip((*camera_names, "up_lidar"), (*BASE_FROM_CAMERAS, AV2_BASE_FROM_LIDAR), strict=True)
    sensor_rows = [{"sensor_name": name} | to_av2_pose(invert_pose(AV2_BASE_FROM_EGO) @ pose) for name, pose in sensors]
    write_feather_table(root / "calibration/egovehicle_SE3_sensor.feather", sensor_rows)
    pose_rows = [
        {"timestamp_ns": time_ns} | to_av2_pose(compute_car_pose(time_ns) @ AV2_BASE_FROM_EGO)
        for time_ns in range(START_NS - 50_000_000, START_NS + 1_100_000_000, 10_000_000)
    ]
    write_feather_table(root / "city_SE3_egovehicle.feather", pose_rows)

    track_fields = {"track_uuid": "a", "category": "BICYCLE", "length_m": 1.8, "width_m": 0.6, "height_m": 1.6}
    annotations = []
    for time_ns in SCAN_TIMES_NS.tolist():
        ego_from_city = invert_pose(compute_car_pose(time_ns) @ AV2_BASE_FROM_EGO)
        pose_fields = to_av2_pose(ego_from_city @ compute_cyclist_pose(time_ns))
        annotations.append({"timestamp_ns": time_ns, "num_interior_pts": 9} | track_fields | pose_fields)
        point = dict(zip("xyz", transform_points(ego_from_city, LANDMARK)[0], strict=True))
        write_feather_table(root / f"sensors/lidar/{time_ns}.feather", [point | {"intensity": 51}])
    write_feather_table(root / "annotations.feather", annotations)
    for name in camera_names:
        for time_ns in FRAME_TIMES_NS:
            write_file(root / "sensors" / "cameras" / name / f"{time_ns}.jpg", JPEG)
    return root


@pytest.mark.parametrize(("dataset", "flags"), [("nuscenes", ["--scene", "61"]), ("av2", [])])
def test_import_command_matches_true_cameras_scans_and_labels(request, tmp_path, dataset, flags):
    source = request.getfixturevalue(f"{dataset}_directory")
    assert main(["import", dataset, str(source), "--camera", "all", *flags, "--out", str(tmp_path / "clip")]) == 0
    clip = Clip.open(tmp_path / "clip")
    np.testing.assert_array_equal(clip.timestamps_ns, FRAME_TIMES_NS)
    np.testing.assert_allclose(clip.world_from_base, compute_car_pose(FRAME_TIMES_NS), atol=1e-3, rtol=0)
    np.testing.assert_allclose([camera.base_from_camera for camera in clip.cameras], BASE_FROM_CAMERAS, atol=1e-9)
    assert not clip.cameras[0].is_distorted
    assert clip.labelled.all()
    for index, pose in enumerate(clip.world_from_base):
        np.testing.assert_allclose(transform_points(pose, clip.scan(index)[:, :3]), LANDMARK, atol=2e-3, rtol=0)
        assert clip.scan(index)[0, 3] == pytest.approx(0.2)
        box = clip.labels[index][0]
        expected = invert_pose(pose) @ compute_cyclist_pose(FRAME_TIMES_NS[index])
        np.testing.assert_allclose([*box.centre_m, box.yaw], [*expected[:3, 3], compute_yaw(expected)], atol=2e-3)
        assert (box.track, box.size_m, box.occlusion) == (0, (1.8, 0.6, 1.6), 0)
    if dataset == "nuscenes":
        assert [len(boxes) for boxes in clip.labels] == [1] * 12 + [2]
        assert (clip.labels[-1][1].class_name, clip.labels[-1][1].occlusion) == ("vehicle.bicycle", 2)


def test_import_av2_stores_scans_in_the_frame_of_up_lidar(av2_directory, tmp_path):
    (clip,) = import_av2(av2_directory, tmp_path / "clip").clips
    np.testing.assert_allclose(clip.base_from_lidar, AV2_BASE_FROM_LIDAR, atol=1e-6)
    scan = clip.raw_scan(0)
    expected = transform_points(invert_pose(compute_car_pose(scan.timestamp_ns) @ AV2_BASE_FROM_LIDAR), LANDMARK)
    np.testing.assert_allclose(scan.points[:, :3], expected, atol=2e-3)


def test_import_nuscenes_handles_partial_downloads(nuscenes_directory, tmp_path):
    def import_scene(scene="scene-0061", **options):
        return import_nuscenes(nuscenes_directory, tmp_path / "clip", scene, **options)

    with pytest.raises(InputError, match="pass --scene; it holds scene-0061, scene-0103"):
        import_scene(None)
    with pytest.raises(InputError, match="--camera takes CAM_BACK, CAM_FRONT"):
        import_scene(cameras=["CAM_UP"])
    (nuscenes_directory / "sweeps" / "CAM_FRONT" / "3.jpg").unlink()
    with pytest.raises(InputError, match=r"3\.jpg: no such image"):
        import_scene()
    (nuscenes_directory / "sweeps").rename(nuscenes_directory / "removed")
    np.testing.assert_array_equal(import_scene().clips[0].timestamps_ns, FRAME_TIMES_NS[::6])

    pose_table_path = nuscenes_directory / "v1.0-mini" / "ego_pose.json"
    write_file(pose_table_path, b'[{"token": "CAM')
    with pytest.raises(InputError, match=r"ego_pose\.json"):
        import_scene()
    pose_table_path.unlink()
    with pytest.raises(InputError, match=r"lacks the tables ego_pose\.json"):
        import_scene()


def test_import_av2_downsamples_a_log_and_rejects_a_corrupt_one(av2_directory, tmp_path):
    assert len(import_av2(av2_directory.parent, tmp_path / "downsampled", fps=6).clips[0]) == 7
    scan_path = next(av2_directory.glob("sensors/lidar/*"))
    scan_path.write_bytes(scan_path.read_bytes()[:100])
    with pytest.raises(InputError, match=f"{scan_path.name}: unreadable table"):
        import_av2(av2_directory, tmp_path / "clip")
    (av2_directory / "sensors" / "cameras").rename(av2_directory / "removed")
    with pytest.raises(InputError, match="has no images"):
        import_av2(av2_directory, tmp_path / "clip")
    assert not (tmp_path / "clip").exists()
