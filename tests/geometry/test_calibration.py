"""Reading a camera, its mounting and its extrinsics from each calibration format."""

import json

import cv2
import numpy as np
import pytest

from hyperframes_jax import Camera, InputError
from hyperframes_jax.clips.manifest import format_manifest
from hyperframes_jax.geometry.calibration import read_calibration
from hyperframes_jax.geometry.poses import invert_pose, make_planar_pose

INTRINSICS = np.array([[500.0, 0, 320], [0, 510, 240], [0, 0, 1]])
DISTORTION = (-0.2, 0.05, 1e-3, 0.0, 0.0)
MATRIX_TEXT = "500 0 320\n0 510 240\n0 0 1\n"
ROS = """image_width: 640
image_height: 480
camera_name: head/left
camera_matrix: {rows: 3, cols: 3, data: [500, 0, 320, 0, 510, 240, 0, 0, 1]}
distortion_model: plumb_bob
distortion_coefficients: {rows: 1, cols: 5, data: [-0.2, 0.05, 1e-3, 0, 0]}
"""
ROS_TOPIC_ECHO = """header:
  frame_id: camera
height: 480
width: 640
distortion_model: "plumb_bob"
D: [-0.2, 0.05, 0.001, 0.0, 0.0]
K: [500.0, 0.0, 320.0, 0.0, 510.0, 240.0, 0.0, 0.0, 1.0]
roi:
  width: 0
---
"""
KITTI = """calib_time: 09-Jan-2012 13:57:47
S_02: 700 520
K_02: 600 0 350 0 600 260 0 0 1
D_02: -0.2 0.05 0.001 0 0
S_rect_02: 640 480
R_rect_02: 1 0 0 0 1 0 0 0 1
P_rect_02: 500 0 320 30 0 510 240 0 0 0 1 0
P_rect_03: 500 0 320 -240 0 510 240 0 0 0 1 0
"""
KALIBR = """cam0:
  camera_model: pinhole
  intrinsics: [500, 510, 320, 240]
  distortion_model: radtan
  distortion_coeffs: [-0.2, 0.05, 0.001, 0]
  resolution: &size [640, 480]
"""
NESTED_ALIASES = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


def read_camera(tmp_path, text, name="calibration.txt", **options):
    (tmp_path / name).write_text(text)
    return Camera.from_file(tmp_path / name, **options)


@pytest.mark.parametrize(
    ("text", "distortion"),
    [
        (ROS, DISTORTION),
        (ROS_TOPIC_ECHO, DISTORTION),
        ("%YAML:1.0\n" + ROS, DISTORTION),
        (MATRIX_TEXT, ()),
        (repr(INTRINSICS.tolist()), ()),
        (KITTI, ()),
        (KALIBR, DISTORTION[:4]),
        (KITTI.lower(), ()),
        ("Front camera\r\n500,0;0;320,0\r\n0;510,0;240\r\n0;0;1", ()),
        ("fx: 500\nfy: 510\ncx: 320\ncy: 240\nk1: -0.2\nk2: 0.05\np1: 0.001", (*DISTORTION, 0, 0, 0)),
    ],
)
def test_from_file_reads_same_camera_from_each_format(tmp_path, text, distortion):
    camera = read_camera(tmp_path, text, size=(640, 480), height_m=0.4)
    np.testing.assert_array_equal(camera.intrinsics, INTRINSICS)
    assert (camera.width, camera.height, camera.distortion) == (640, 480, distortion)
    np.testing.assert_allclose(camera.base_from_camera[:3, 2:], [[1, 0], [0, 0], [0, 0.4]], atol=1e-12)


def test_from_file_reads_opencv_file_storage(tmp_path):
    storage = cv2.FileStorage(str(tmp_path / "camera.yml"), cv2.FILE_STORAGE_WRITE)
    storage.write("cameraMatrix", INTRINSICS)
    storage.write("distCoeffs", np.array([DISTORTION]))
    storage.release()
    camera = Camera.from_file(tmp_path / "camera.yml", (640, 480), 1.0)
    assert (camera.intrinsics.tolist(), camera.distortion) == (INTRINSICS.tolist(), DISTORTION)


def test_positive_pitch_points_down_and_clip_json_preserves_mounting(tmp_path):
    camera = read_camera(tmp_path, ROS, height_m=0.4, pitch=0.3)
    np.testing.assert_allclose(camera.base_from_camera[:3, 2], [np.cos(0.3), 0, -np.sin(0.3)])
    manifest_camera = read_camera(tmp_path, format_manifest([camera], None), "clip.json")
    np.testing.assert_array_equal(manifest_camera.base_from_camera, camera.base_from_camera)


def test_kitti_selects_model_by_size_and_has_base_below_left_camera(tmp_path):
    raw_camera = read_camera(tmp_path, KITTI, size=(700, 520))
    right_camera = read_camera(tmp_path, KITTI, size=(640, 480), camera=3)
    assert (raw_camera.intrinsics[0, 0], raw_camera.distortion) == (600, DISTORTION)
    np.testing.assert_allclose(raw_camera.base_from_camera[:3, 3], [0, 0, 1.65], atol=1e-12)
    np.testing.assert_allclose(right_camera.base_from_camera[:3, 3], [0, -0.54, 1.65], atol=1e-12)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (ROS, {"height_m": None}, "--camera-height"),
        (ROS, {"size": (320, 240)}, "calibrates 640x480 images, but these are 320x240"),
        (KITTI, {"size": (320, 240)}, "calibrates 640x480"),
        (MATRIX_TEXT, {"size": (1280, 960)}, "another resolution"),
        (MATRIX_TEXT, {"size": None}, "no image width"),
        ("500 0 0\n0 510 0\n320 240 1\n", {}, "not of the form"),
        ("500 510 320 240", {}, "has 4 numbers"),
        (ROS.replace("plumb_bob", "fov"), {}, "fov lens model"),
        (ROS.replace("1e-3, 0, 0", "0"), {}, "3 distortion coefficients"),
        (KITTI.replace("-240 ", ""), {"camera": 3}, "line 8: has 11 values"),
        ("camera_matrix: [1, 2", {}, "line 1"),
        (KALIBR.replace("pinhole", "omni"), {}, "omni lens model"),
        (KALIBR, {"camera": 1}, "has no camera 1"),
        (KALIBR + KALIBR.replace("cam0", "cam1").replace("&size", ""), {"camera": 1}, "its pose is unknown"),
        (ROS.replace("plumb_bob", "equidistant").replace("0, 0]}\n", "0, 1]}\n"), {}, "a fisheye takes 4"),
        ("K: [500, 0, 320, 0, 510, 240, 0, 0, 1]\nD: [0.1, -0.2, 0.3, -0.1]", {}, "may be a fisheye's"),
        ("K: [500, 0, 320, 0, 510, 240, 0, 0, 1]\nD: [0.003, 0.001, -0.002, 0.0002]", {}, "may be a fisheye's"),
        ("{fx: 500, fy: 510, cx: 320, cy: 240, k1: 0.1, k2: 0, k3: 0, k4: 0}", {}, "may be a fisheye's"),
        (ROS.replace("-0.2", "-1e9"), {}, "is not invertible"),
        ("fov: 1.2", {}, "in degrees"),
        (NESTED_ALIASES + "K: *a60", {}, "not a short list"),
        (NESTED_ALIASES + ROS.replace("plumb_bob", "*a60"), {}, "not a single value"),
        ("", {}, "no camera matrix"),
    ],
)
def test_from_file_rejects_invalid_calibration(tmp_path, text, options, message):
    with pytest.raises(InputError, match=f"calibration.txt.*{message}"):
        read_camera(tmp_path, text, **{"size": (640, 480), "height_m": 1.0, **options})


@pytest.mark.parametrize("key", ["T_cn_cnm1", "T_cam_imu", "T_imu_cam"])
def test_kalibr_camchain_gives_pose_of_second_camera(tmp_path, key):
    body_from_first = make_planar_pose(1, 2, 0.5)
    first_from_second = make_planar_pose(0.1, 0, 0.02)
    body_from_second = body_from_first @ first_from_second
    matrices = {
        "T_cn_cnm1": invert_pose(first_from_second),
        "T_cam_imu": invert_pose(body_from_second),
        "T_imu_cam": body_from_second,
    }
    path = tmp_path / "camchain.yaml"
    path.write_text(
        f"{KALIBR}  T_cam_imu: {invert_pose(body_from_first).tolist()}\n  timeshift_cam_imu: -8e-03\n"
        f"cam1: {{intrinsics: [400, 400, 320, 240], resolution: *size, {key}: {matrices[key].tolist()}}}"
    )
    first, second = (read_calibration(path, height_m=0.5, pitch=0.1, camera=index) for index in (0, 1))
    assert (first.time_shift_s, second.camera.name) == (-0.008, "cam1")
    np.testing.assert_allclose(first.body_from_camera, body_from_first, atol=1e-12)
    np.testing.assert_allclose(
        second.camera.base_from_camera, first.camera.base_from_camera @ first_from_second, atol=1e-12
    )


def test_read_calibration_reads_euroc_body_and_sustechpoints_lidar(tmp_path):
    pose = make_planar_pose(1, 2, 0.5)
    path = tmp_path / "sensor.yaml"
    path.write_text(f"{ROS}T_BS: {{rows: 4, cols: 4, data: {pose.ravel().tolist()}}}")
    calibration = read_calibration(path, need_mounting=False)
    assert (calibration.has_mounting, calibration.body_from_camera.tolist()) == (False, pose.tolist())
    path.write_text(json.dumps({"extrinsic": pose.ravel().tolist(), "intrinsic": INTRINSICS.ravel().tolist()}))
    calibration = read_calibration(path, (640, 480), 1.0)
    np.testing.assert_allclose(
        invert_pose(calibration.camera.base_from_camera) @ calibration.base_from_lidar, pose, atol=1e-12
    )


def test_field_of_view_spans_image_width(tmp_path):
    for camera in (
        Camera.from_fov(90, (640, 480), 1.0),
        read_camera(tmp_path, "fov: 90", size=(640, 480), height_m=1.0),
    ):
        np.testing.assert_allclose(
            camera.project(np.array([[-1.0, 0, 1], [1, 0.75, 1]])), [[-0.5, 239.5], [639.5, 479.5]]
        )
