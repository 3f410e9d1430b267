"""Calibration files from other tools: every key is read or rejected, and wrong units are rejected."""

import json
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from hyperframes_jax import Camera, InputError
from hyperframes_jax.clips.importers.bags.messages import parse_camera_info
from hyperframes_jax.geometry.calibration import read_calibration
from hyperframes_jax.geometry.poses import invert_pose, make_camera_mounting, make_planar_pose
from hyperframes_jax.geometry.text_files import read_json

SIZE = {"width": 640, "height": 480}
MATRIX = [[500.0, 0, 320], [0, 510, 240], [0, 0, 1]]
PINHOLE = SIZE | {"camera_matrix": MATRIX}
SCALARS = SIZE | {"fx": 500, "fy": 510, "cx": 320, "cy": 240}
REALSENSE = SIZE | {"fx": 500, "fy": 510, "ppx": 320, "ppy": 240}
RADTAN = [-0.2, 0.05, 0.001, 0.002, 0.01]
FISHEYE = [0.01, 0.02, -0.003, 0.0004]
BODY_FROM_CAMERA = make_planar_pose(0.1, 0.2, 0.5)


@pytest.fixture
def load_calibration(tmp_path):
    def write_and_read_calibration(content, name="camera.yaml", **options):
        if isinstance(content, dict):
            content = json.dumps(content)
            name = "camera.json"
        (tmp_path / name).write_text(content)
        return read_calibration(tmp_path / name, **{"size": (640, 480), "height_m": 0.5} | options)

    return write_and_read_calibration


def format_opencv_matrix(name, matrix):
    return f"{name}: !!opencv-matrix\n   rows: {len(matrix)}\n   dt: d\n   data:{np.ravel(matrix).tolist()}\t\n"


def format_keys(prefix, **values):
    return "".join(f"{prefix}{key}: {value}\n" for key, value in values.items())


@pytest.mark.parametrize(
    "document",
    [
        *(PINHOLE | {key: RADTAN} for key in ("dist_coefficients", "distortion_params", "coeffs", "DistCoef", "kc")),
        PINHOLE | {"D": RADTAN, "dist": [RADTAN], "K": np.ravel(MATRIX).tolist(), "k1": -0.2},
        PINHOLE | {"distortion": {"model": "plumb_bob", "coefficients": RADTAN}},
        PINHOLE | {"distortion": dict(zip(("k1", "k2", "p1", "p2", "k3"), RADTAN, strict=True))},
        PINHOLE | {"D": RADTAN, "model": "C920", "rvecs": [[1, 2, 3]], "rms": 0.3, "min_dist": 30, "rotation": 0},
        PINHOLE | {"D": RADTAN, "extrinsic_parameters": {"rows": 1, "cols": 6, "data": [1] * 6}, "fisheye_model": 0},
        REALSENSE | {"model": "distortion.brown_conrady", "coeffs": RADTAN},
        {"intrinsics": REALSENSE | {"model": 4, "coeffs": RADTAN}},
    ],
)
def test_distortion_is_read_under_any_key(load_calibration, document):
    camera = load_calibration(document).camera
    assert camera.intrinsics.tolist() == MATRIX
    assert (camera.distortion_model, list(camera.distortion[:5])) == ("radtan", RADTAN)


@pytest.mark.parametrize("model", [{"model": "Kannala Brandt4"}, {"lens_type": "fisheye"}, {"is_fisheye": True}])
def test_fisheye_model_is_read_under_any_key(load_calibration, model):
    camera = load_calibration(REALSENSE | model | {"coeffs": [*FISHEYE, 0]}).camera
    assert (camera.distortion_model, list(camera.distortion)) == ("equidistant", FISHEYE)


def test_inverse_brown_conrady_without_coefficients_is_a_pinhole(load_calibration):
    assert not load_calibration(REALSENSE | {"model": "Inverse Brown Conrady", "coeffs": [0] * 5}).camera.is_distorted


@pytest.mark.parametrize(
    ("extra_keys", "message"),
    [
        ({"radial_distortion": [-0.3, 0.1]}, "'radial_distortion' looks like lens distortion"),
        ({"optics": {"k1": -0.3}}, "'k1' looks like lens distortion"),
        ({"optics": {"model": "fisheye"}}, "'model' looks like lens distortion"),
        ({"cameras": [PINHOLE], "distortion": RADTAN}, "'distortion' looks like lens distortion"),
        ({"xi": 1.2}, "'xi'"),
        ({"model": "double_sphere"}, "double_sphere lens model"),
        ({"model": "inverse_brown_conrady", "coeffs": RADTAN}, "model is inverse_brown_conrady"),
        ({"distortion_model": "radtan", "fisheye": True}, "different lens models"),
        ({"distortion_model": "fisheye", "k1": 0.1, "p1": 0.01}, "p1 is 0.01"),
        ({"D": RADTAN, "coeffs": [0] * 5}, "'D' and 'coeffs'"),
        ({"D": RADTAN, "k1": 0.3}, "k1 is 0.3"),
        ({"K": np.eye(3).tolist()}, "'camera_matrix' and 'K'"),
        ({"fx": 600}, "fx is 600"),
        ({"translation": [0, 0, 1]}, "'translation' looks like an extrinsic"),
        ({"pitch_deg": 15}, "'pitch_deg' looks like an extrinsic"),
        ({"rig": BODY_FROM_CAMERA.tolist()}, "'rig' looks like an extrinsic"),
        ({"base_from_camera": make_camera_mounting(400).tolist()}, "base_from_camera is 400 long"),
    ],
)
def test_unread_or_contradictory_key_is_rejected(load_calibration, extra_keys, message):
    with pytest.raises(InputError, match=f"camera.json.*{message}"):
        load_calibration(PINHOLE | extra_keys)


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("a.json", '{{"K": [500, 0, 320, 0, 510, 240, 0, 0, 1], "K": [{}, 0, 320, 0, 510, 240, 0, 0, 1]}}'),
        ("a.yaml", "fx: 500\nfy: 510\ncx: 320\ncy: 240\nfx: {}"),
        ("a.xml", "<opencv_storage><fx>500</fx><fy>510</fy><cx>320</cx><cy>240</cy><fx>{}</fx></opencv_storage>"),
        ("a.txt", "P2: 500 0 320 0 0 510 240 0 0 0 1 0\nP2: {} 0 320 0 0 510 240 0 0 0 1 0"),
    ],
)
def test_repeated_key_is_rejected_only_if_values_differ(load_calibration, name, template):
    assert load_calibration(template.format("500.0"), name).camera.intrinsics.tolist() == MATRIX
    with pytest.raises(InputError, match=f"{name}.*is repeated with different values"):
        load_calibration(template.format("600"), name)


@pytest.mark.parametrize("separator", [":", ":\t", ":\N{NO-BREAK SPACE}"])
def test_yaml_with_irregular_whitespace_is_read(load_calibration, separator):
    text = "\r".join(["```yaml", *(f"{key}{separator}{value}\t" for key, value in SCALARS.items()), "```"])
    assert load_calibration(text).camera.intrinsics.tolist() == MATRIX


def test_read_json_rejects_repeated_key(tmp_path):
    (tmp_path / "poses.json").write_text('[{"x": 1, "x": 2}]')
    with pytest.raises(InputError, match="'x' is repeated"):
        read_json(tmp_path / "poses.json")


def test_opencv_xml_is_read(tmp_path):
    storage = cv2.FileStorage(str(tmp_path / "camera.xml"), cv2.FILE_STORAGE_WRITE)
    storage.write("image_width", 640)
    storage.write("image_height", 480)
    storage.write("camera_matrix", np.array(MATRIX))
    storage.write("distortion_coefficients", np.array(RADTAN)[:, None])
    storage.release()
    camera = Camera.from_file(tmp_path / "camera.xml", height_m=1.0)
    assert (camera.width, camera.intrinsics.tolist(), list(camera.distortion)) == (640, MATRIX, RADTAN)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"fx": 3.6, "fy": 3.6}, "focal length"),
        ({"fx": 50, "fy": 50}, "focal length"),
        ({"fx": 0.78, "fy": 1.04, "cx": 0.5, "cy": 0.5}, "focal length"),
        ({"fy": 3.6}, "cannot both be in pixels"),
        ({"cx": 0.5, "cy": 0.5}, "principal point"),
        ({"cx": 2.4, "cy": 1.8}, "principal point"),
        ({"cx": 700}, "principal point"),
        ({"cx": 160, "cy": 120}, "another resolution"),
        ({"cx": 240, "cy": 320}, "another resolution"),
    ],
)
def test_intrinsics_in_wrong_unit_are_rejected(load_calibration, changes, message):
    with pytest.raises(InputError, match=f"camera.json.*{message}"):
        load_calibration(SCALARS | changes)


@pytest.mark.parametrize(
    "changes",
    [{"fx": 100, "fy": 100, "model": "fisheye"}, {"fx": 3e4, "fy": 3e4}, {"cy": 60}, {"cx": -50, "cropped": True}],
)
def test_fisheye_telephoto_and_cropped_cameras_load(load_calibration, changes):
    document = SCALARS | changes
    assert load_calibration(document).camera.intrinsics[0].tolist() == [document["fx"], 0, document["cx"]]


@pytest.mark.parametrize(
    ("intrinsics", "message"),
    [
        ([[3.6, 0, 320], [0, 3.6, 240], [0, 0, 1]], "focal length"),
        ([[500, 0, 0.5], [0, 500, 0.5], [0, 0, 1]], "principal point"),
        (np.transpose(MATRIX), "transposed"),
        (np.full((3, 3), np.nan), "finite"),
    ],
)
def test_camera_constructor_rejects_intrinsics_not_in_pixels(intrinsics, message):
    with pytest.raises(InputError, match=message):
        Camera("front", 640, 480, np.array(intrinsics), make_camera_mounting(1.0))


@pytest.mark.parametrize(("focal", "cx", "message"), [(35, 320, "focal length"), (500, 960, "another resolution")])
def test_camera_info_with_implausible_intrinsics_is_rejected(focal, cx, message):
    roi = SimpleNamespace(x_offset=0, y_offset=0, width=0, height=0)
    matrices = {"k": [focal, 0, cx, 0, focal, 240, 0, 0, 1], "d": [], "r": np.zeros(9), "p": np.zeros(12)}
    info = SimpleNamespace(**SIZE, **matrices, distortion_model="", roi=roi, binning_x=0, binning_y=0)
    with pytest.raises(ValueError, match=message):
        parse_camera_info(info, (640, 480), rectified=False, shares_stereo_frame=False)


def test_height_in_centimetres_is_rejected_and_widest_field_of_view_loads():
    assert Camera.from_fov(170, (480, 640), 12.0).base_from_camera[2, 3] == 12
    with pytest.raises(InputError, match="metres, at most 30, not 165"):
        Camera.from_fov(90, (640, 480), 165)


def test_read_calibration_reads_orb_slam_2_settings(load_calibration):
    coefficients = dict(zip(("k1", "k2", "p1", "p2", "k3"), RADTAN, strict=True))
    text = "%YAML:1.0\n" + format_keys("Camera.", **SCALARS, **coefficients, bf=40) + "Viewer.PointSize:2\n"
    calibration = load_calibration(text + format_opencv_matrix("Tbc", BODY_FROM_CAMERA))
    assert (calibration.camera.intrinsics.tolist(), list(calibration.camera.distortion[:5])) == (MATRIX, RADTAN)
    np.testing.assert_allclose(calibration.body_from_camera, BODY_FROM_CAMERA)
    with pytest.raises(InputError, match=r"LEFT\.D"):
        load_calibration(text + format_opencv_matrix("LEFT.D", RADTAN))


def test_read_calibration_reads_orb_slam_3_stereo_fisheye_settings(load_calibration):
    lens = {"fy": 210, "cx": 320, "cy": 240} | {f"k{index + 1}": value for index, value in enumerate(FISHEYE)}
    first_from_second = make_planar_pose(0.1, 0, 0.02)
    text = format_keys("Camera.", type='"KannalaBrandt8"', **SIZE)
    text += format_keys("Camera1.", fx=200, **lens) + format_keys("Camera2.", fx=205, **lens)
    text += format_opencv_matrix("Stereo.T_c1_c2", first_from_second)
    text += format_opencv_matrix("IMU.T_b_c1", BODY_FROM_CAMERA)
    first, second = (load_calibration(text, camera=index) for index in (0, 1))
    assert (second.camera.intrinsics[0, 0], list(second.camera.distortion)) == (205, FISHEYE)
    assert first.camera.distortion_model == second.camera.distortion_model == "equidistant"
    np.testing.assert_allclose(first.body_from_camera, BODY_FROM_CAMERA)
    relative_pose = invert_pose(first.camera.base_from_camera) @ second.camera.base_from_camera
    np.testing.assert_allclose(relative_pose, first_from_second, atol=1e-12)


def test_read_calibration_reads_vins_settings(load_calibration):
    fisheye = "model_type: KANNALA_BRANDT\nprojection_parameters:\n"
    coefficients = {f"k{index + 2}": value for index, value in enumerate(FISHEYE)}
    fisheye += format_keys("   ", mu=500, mv=510, u0=320, v0=240, **coefficients)
    camera = load_calibration(fisheye, "left.yaml").camera
    assert (camera.intrinsics.tolist(), list(camera.distortion)) == (MATRIX, FISHEYE)
    fusion = load_calibration(
        'cam0_calib: "left.yaml"\ntd: 0.01\n' + format_opencv_matrix("body_T_cam0", BODY_FROM_CAMERA)
    )
    assert fusion.camera.distortion_model == "equidistant"

    text = (
        "model_type: PINHOLE\nfisheye: 1\ntd: 0.01\ndistortion_parameters: {k1: -0.2, k2: 0.05, p1: 0.001, p2: 0.002}\n"
    )
    text += "projection_parameters: {fx: 500, fy: 510, cx: 320, cy: 240}\n"
    text += format_opencv_matrix("extrinsicRotation", BODY_FROM_CAMERA[:3, :3])
    text += format_opencv_matrix("extrinsicTranslation", BODY_FROM_CAMERA[:3, 3])
    mono = load_calibration(text)
    assert (mono.camera.distortion_model, list(mono.camera.distortion[:4])) == ("radtan", RADTAN[:4])
    for calibration in (mono, fusion):
        assert calibration.time_shift_s == 0.01
        np.testing.assert_allclose(calibration.body_from_camera, BODY_FROM_CAMERA)
    assert load_calibration(text + "estimate_extrinsic: 2").body_from_camera is None
    with pytest.raises(InputError, match="mei lens model"):
        load_calibration(text.replace("PINHOLE", "MEI"))
