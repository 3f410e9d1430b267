"""Decoding of Image, CompressedImage, CameraInfo and PointCloud2 messages."""

import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from hyperframes_jax.clips.importers.bags.messages import ImageDecoder, decode_cloud, is_rectified, parse_camera_info
from hyperframes_jax.geometry.poses import invert_pose, make_pose
from hyperframes_jax.runtime.ros.messages import build_message
from tests.support.bag_writing import (
    ROS1_TYPESTORE,
    ROS2_TYPESTORE,
    make_camera_info,
    make_compressed_image,
    make_image,
    make_point_cloud,
)

RGB = np.random.default_rng(0).integers(0, 256, (6, 10, 3), np.uint8)
GREY = RGB[..., 0]
INTRINSICS = np.array([[100.0, 0, 63.5], [0, 110, 47.5], [0, 0, 1]])
SENSOR_SIZE = (128, 96)


def to_message(message_spec, typestore=ROS2_TYPESTORE):
    return build_message(typestore, *message_spec)


def decode_image(message_spec):
    return ImageDecoder().decode_pixels(to_message(message_spec))


@pytest.mark.parametrize("padding", [0, 3])
@pytest.mark.parametrize(
    ("encoding", "pixels", "expected"),
    [
        ("rgb8", RGB, RGB),
        ("bgr8", RGB[..., ::-1], RGB),
        ("8UC3", RGB[..., ::-1], RGB),
        ("rgba8", np.dstack([RGB, GREY]), RGB),
        ("bgra8", np.dstack([RGB[..., ::-1], GREY]), RGB),
        ("mono8", GREY, GREY),
        ("mono16", GREY.astype("<u2") << 8, GREY),
        ("mono16", (GREY.astype("u2") << 8).astype(">u2"), GREY),
        ("mono16", GREY.astype("<u2") << 4, GREY),
        ("bgr16", (RGB[..., ::-1].astype("u2") << 8).astype(">u2"), RGB),
    ],
)
def test_decoder_converts_raw_encodings(encoding, pixels, expected, padding):
    np.testing.assert_array_equal(decode_image(make_image(0, "c", pixels, encoding, padding)), expected)


def test_decoder_keeps_the_bit_depth_of_previous_images():
    decoder = ImageDecoder()
    bright, dark = (to_message(make_image(0, "c", np.full((2, 2), value, "u2"), "mono16")) for value in (60000, 512))
    decoder.decode_pixels(bright)
    assert (decoder.decode_pixels(dark) == 2).all()


@pytest.mark.parametrize("pattern", ["rggb", "bggr", "gbrg", "grbg"])
def test_decoder_reads_bayer_pattern_from_the_top_left(pattern):
    channel_values = {"r": 200, "g": 120, "b": 30}
    mosaic = np.tile(np.array([channel_values[channel] for channel in pattern], np.uint8).reshape(2, 2), (4, 4))
    png = cv2.imencode(".png", mosaic)[1].tobytes()
    for message_spec in (
        make_image(0, "c", mosaic, f"bayer_{pattern}8", padding=2),
        make_image(0, "c", (mosaic.astype("u2") << 8).astype(">u2"), f"bayer_{pattern}16"),
        make_compressed_image(0, "c", png, f"bayer_{pattern}8; png compressed "),
    ):
        assert (ImageDecoder().to_storable_image(to_message(message_spec)) == [200, 120, 30]).all()


@pytest.mark.parametrize(("encoding", "red_pair"), [("yuv422", [90, 81, 240, 81]), ("yuv422_yuy2", [81, 90, 81, 240])])
def test_decoder_converts_packed_yuv(encoding, red_pair):
    pixels = np.tile(np.array(red_pair, np.uint8), (4, 3)).reshape(4, 6, 2)
    assert np.abs(decode_image(make_image(0, "c", pixels, encoding, 4)) - np.array([255, 0, 0])).max() <= 2


@pytest.mark.parametrize(
    ("image_format", "is_mosaic"),
    [
        ("bayer_rggb8; jpeg compressed mono8", False),
        ("bayer_rggb16; jpeg compressed mono8", False),
        ("yuv422; jpeg compressed mono8", False),
        ("bayer_rggb8; jpeg compressed ", True),
        ("bayer_rggb8; jpeg compressed bayer_rggb8", True),
        ("bayer_rggb8; tiff compressed ", True),
    ],
)
def test_decoder_demosaics_only_a_stored_mosaic(image_format, is_mosaic):
    data = cv2.imencode(".png", GREY)[1].tobytes()
    expected = cv2.cvtColor(GREY, cv2.COLOR_BayerRGGB2RGB) if is_mosaic else GREY
    np.testing.assert_array_equal(decode_image(make_compressed_image(0, "c", data, image_format)), expected)


@pytest.mark.parametrize(
    ("image_format", "stored_pixels"),
    [("rgb8; tiff compressed ", RGB), ("bgr8; tiff compressed ", RGB[..., ::-1]), ("tiff", RGB[..., ::-1])],
)
def test_decoder_reads_tiff_in_the_original_channel_order(image_format, stored_pixels):
    data = cv2.imencode(".tiff", stored_pixels)[1].tobytes()
    message = to_message(make_compressed_image(0, "c", data, image_format))
    np.testing.assert_array_equal(ImageDecoder().to_storable_image(message), RGB)


@pytest.mark.parametrize(("column_padding", "row_padding"), [(0, 0), (6, 0), (6, 10)])
@pytest.mark.parametrize("encoding", ["nv12", "nv21", "nv24"])
def test_decoder_converts_semi_planar_yuv(encoding, column_padding, row_padding):
    expected = RGB[::2, ::2].repeat(2, 0).repeat(2, 1)
    luma, chroma = np.split(cv2.cvtColor(expected, cv2.COLOR_RGB2YUV_I420).ravel(), [60])
    chroma = np.dstack(chroma.reshape(2, 3, 5)[:: -1 if encoding == "nv21" else 1])
    chroma = np.pad(chroma, ((0, row_padding // 2), (0, column_padding // 2), (0, 0)))
    if encoding == "nv24":
        chroma = chroma.repeat(2, 0).repeat(2, 1)
    luma = np.pad(luma.reshape(6, 10), ((0, row_padding), (0, column_padding)))
    message_type, values = make_image(0, "c", GREY, encoding, column_padding)
    values["data"] = np.r_[luma.ravel(), chroma.ravel()]
    np.testing.assert_allclose(decode_image((message_type, values)), expected.astype(int), atol=3)
    with pytest.raises(ValueError, match="too few"):
        decode_image((message_type, values | {"data": values["data"][:80]}))


@pytest.mark.parametrize(
    ("overrides", "cause"), [({"encoding": "nv12"}, "nv12"), ({"height": 7}, "too few"), ({"width": 9000}, "8192")]
)
def test_decoder_rejects_invalid_images(overrides, cause):
    message_type, values = make_image(0, "c", RGB)
    with pytest.raises(ValueError, match=cause):
        decode_image((message_type, values | overrides))


@pytest.mark.parametrize("byte_order", "<>")
def test_decode_cloud_reads_any_field_layout(byte_order):
    formats = [byte_order + code for code in ("u2", "f8", "f4", "i4")]
    layout = {"names": ["intensity", "x", "y", "z"], "formats": formats, "offsets": [0, 3, 12, 20], "itemsize": 27}
    points = np.zeros((2, 3), layout)
    expected = np.arange(24.0).reshape(2, 3, 4)
    expected[1, 1, 0] = np.nan
    for column, name in enumerate(("x", "y", "z", "intensity")):
        points[name] = expected[..., column]
    cloud = decode_cloud(to_message(make_point_cloud(0, "l", points, padding=5)))
    np.testing.assert_array_equal(cloud.points, np.delete(expected.reshape(-1, 4), 4, 0))
    message_type, values = make_point_cloud(0, "l", points)
    with pytest.raises(ValueError, match="too few"):
        decode_cloud(to_message((message_type, values | {"height": 3})))


def parse_camera(
    typestore, size=SENSOR_SIZE, rectified=False, shares_stereo_frame=False, intrinsics=INTRINSICS, **overrides
):
    info = to_message(make_camera_info(0, "c", SENSOR_SIZE, intrinsics, **overrides), typestore)
    return parse_camera_info(info, size, rectified, shares_stereo_frame)


def test_parse_camera_info_recovers_a_raw_stereo_pair():
    right_from_left = make_pose(Rotation.from_rotvec([0.02, -0.05, 0.01]).as_matrix(), [-0.12, 0.004, 0.01])
    left_r, right_r, left_p, right_p, *_ = cv2.stereoRectify(
        INTRINSICS, np.zeros(5), INTRINSICS, np.zeros(5), SENSOR_SIZE, right_from_left[:3, :3], right_from_left[:3, 3:]
    )
    left = parse_camera(ROS2_TYPESTORE, r=left_r.round(6), p=left_p)
    right = parse_camera(ROS2_TYPESTORE, shares_stereo_frame=True, r=right_r.round(6), p=right_p)
    np.testing.assert_allclose(invert_pose(right.base_from_camera) @ left.base_from_camera, right_from_left, atol=1e-5)
    np.testing.assert_allclose(left.base_from_camera[:3, :3], left_r, atol=1e-5)
    rectified = parse_camera(ROS2_TYPESTORE, rectified=True, r=left_r.round(6), p=left_p)
    np.testing.assert_array_equal(rectified.base_from_camera, np.eye(4))
    np.testing.assert_array_equal(parse_camera(ROS2_TYPESTORE, r=np.zeros(9)).base_from_camera, np.eye(4))


@pytest.mark.parametrize("typestore", [ROS1_TYPESTORE, ROS2_TYPESTORE])
def test_parse_camera_info_reads_distortion_projection_and_binning(typestore):
    stereo_fields = {"d": [-0.2, 0.05, 0, 0, 0], "p": [[90, 0, 60, -9], [0, 90, 50, 0], [0, 0, 1, 0]]}
    assert parse_camera(typestore, **stereo_fields).distortion == (-0.2, 0.05, 0, 0, 0)
    right = parse_camera(typestore, rectified=True, shares_stereo_frame=True, **stereo_fields)
    assert not right.is_distorted
    assert right.intrinsics[0, 0] == 90
    np.testing.assert_allclose(right.base_from_camera[:3, 3], [0.1, 0, 0])
    assert parse_camera(typestore, distortion_model="equidistant", d=np.zeros(4)).is_distorted

    roi = {"x_offset": 32, "y_offset": 24, "width": 64, "height": 48}
    binned = parse_camera(typestore, (32, 24), binning_x=2, binning_y=2, roi=roi)
    np.testing.assert_allclose(binned.intrinsics, [[50, 0, 15.5], [0, 55, 11.5], [0, 0, 1]])
    with pytest.raises(ValueError, match="never calibrated"):
        parse_camera(typestore, intrinsics=np.zeros((3, 3)))
    with pytest.raises(ValueError, match="calibrates 128x96 images, but these are 64x48"):
        parse_camera(typestore, (64, 48))


def test_is_rectified_matches_whole_words():
    assert all(map(is_rectified, ["/left/image_rect_color/compressed", "/zed/rgb/color/rect/image"]))
    assert not any(map(is_rectified, ["/camera/image_raw", "/direct/image_corrected"]))
