"""Decode ROS sensor messages: Image, CompressedImage, CameraInfo and PointCloud2. Invalid ones raise `ValueError`."""

import re
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import UInt8
from scipy.spatial.transform import Rotation

from hyperframes_jax.clips.images import to_8_bits
from hyperframes_jax.clips.importers.bags.reader import Message
from hyperframes_jax.clips.importers.point_clouds import DecodedCloud, select_point_fields
from hyperframes_jax.datatypes.scan import check_point_count
from hyperframes_jax.geometry.calibration_entries import (
    FISHEYE_MODELS,
    MAX_IMAGE_SIDE,
    RADIAL_TANGENTIAL_MODELS,
    check_camera,
)
from hyperframes_jax.geometry.camera import Camera, DistortionModel, check_calibrated_intrinsics
from hyperframes_jax.geometry.poses import make_pose

Pixels = UInt8[np.ndarray, "height width *rgb"]
"""An RGB or greyscale image."""

ROTATION_TOLERANCE = 0.02
"""The largest allowed entry of `R @ R.T - I` for a CameraInfo's rectification matrix R."""


class _PixelFormat(NamedTuple):
    bytes_per_channel: int
    channel_count: int
    conversion: int | None
    """OpenCV's code for the conversion to RGB, or None for RGB and greyscale."""


_CHANNEL_LAYOUTS = {
    "rgb": (3, None),
    "bgr": (3, cv2.COLOR_BGR2RGB),
    "rgba": (4, cv2.COLOR_RGBA2RGB),
    "bgra": (4, cv2.COLOR_BGRA2RGB),
    "mono": (1, None),
    "bayer_rggb": (1, cv2.COLOR_BayerRGGB2RGB),
    "bayer_bggr": (1, cv2.COLOR_BayerBGGR2RGB),
    "bayer_gbrg": (1, cv2.COLOR_BayerGBRG2RGB),
    "bayer_grbg": (1, cv2.COLOR_BayerGRBG2RGB),
}
"""The channel count and the conversion to RGB of the encodings that exist with both 8 and 16 bits."""
_INTERLEAVED_FORMATS = {
    **{f"{name}8": _PixelFormat(1, *layout) for name, layout in _CHANNEL_LAYOUTS.items()},
    **{f"{name}16": _PixelFormat(2, *layout) for name, layout in _CHANNEL_LAYOUTS.items()},
    **dict.fromkeys(("yuv422", "uyvy"), _PixelFormat(1, 2, cv2.COLOR_YUV2RGB_UYVY)),
    **dict.fromkeys(("yuv422_yuy2", "yuyv", "yuy2"), _PixelFormat(1, 2, cv2.COLOR_YUV2RGB_YUY2)),
    "yvyu": _PixelFormat(1, 2, cv2.COLOR_YUV2RGB_YVYU),
    "8uc1": _PixelFormat(1, *_CHANNEL_LAYOUTS["mono"]),
    "8uc3": _PixelFormat(1, *_CHANNEL_LAYOUTS["bgr"]),
    "8uc4": _PixelFormat(1, *_CHANNEL_LAYOUTS["bgra"]),
}
_SEMI_PLANAR_FORMATS = {"nv12": (2, cv2.COLOR_YUV2RGB_NV12), "nv21": (2, cv2.COLOR_YUV2RGB_NV21), "nv24": (1, None)}
"""The chroma subsampling factor, and the conversion to RGB."""
_PLANE_ALIGNMENT_ROWS = 16

_POINT_FIELD_TYPES = dict(enumerate(("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8", "i8", "u8"), 1))
"""NumPy's type code for each `PointField.datatype`."""


def is_depth_image(message: Message) -> bool:
    """Whether the encoding of an Image, or the format of a CompressedImage, is one for depth."""
    encoding = getattr(message, "encoding", None) or message.format
    return bool(re.search("16uc1|32fc1|depth", encoding.lower()))


class ImageDecoder:
    """Decodes the images of one topic. It scales 16-bit images by the largest value so far."""

    def __init__(self) -> None:
        self._max_value = 0

    def to_storable_image(self, message: Message) -> Pixels | memoryview:
        """Return the message's bytes if they are a standard 8-bit JPEG or PNG file, and otherwise its pixels."""
        if _is_raw_image(message) or re.search("bayer|16|compressed rgb|tif|webp", message.format.lower()):
            return self.decode_pixels(message)
        return message.data.data

    def decode_pixels(self, message: Message) -> Pixels:
        """Decode an Image or a CompressedImage to 8-bit RGB or greyscale."""
        values, conversion = _decode_raw_image(message) if _is_raw_image(message) else _decode_compressed_image(message)
        if values.itemsize == 2:
            self._max_value = max(self._max_value, int(values.max()))
            values = to_8_bits(values, self._max_value)
        try:
            return values if conversion is None else cv2.cvtColor(values, conversion)
        except cv2.error as error:
            raise ValueError(f"an image of shape {values.shape} cannot have this encoding") from error


def _is_raw_image(message: Message) -> bool:
    return hasattr(message, "encoding")


def _decode_raw_image(message: Message) -> tuple[np.ndarray, int | None]:
    """Return the pixel values of an Image, and OpenCV's code for their conversion to RGB."""
    encoding = message.encoding.lower()
    width, height = message.width, message.height
    if encoding not in _INTERLEAVED_FORMATS and encoding not in _SEMI_PLANAR_FORMATS:
        raise ValueError(
            f"the encoding {message.encoding!r} is not rgb, bgr, rgba, bgra, mono, bayer, yuv422, nv12, nv21 or nv24"
        )
    if not 0 < min(width, height) <= max(width, height) <= MAX_IMAGE_SIDE:
        raise ValueError(f"the image size {width}x{height} is outside 1 to {MAX_IMAGE_SIDE} a side")
    if encoding in _SEMI_PLANAR_FORMATS:
        return _decode_semi_planar(message, *_SEMI_PLANAR_FORMATS[encoding]), None

    bytes_per_channel, channel_count, conversion = _INTERLEAVED_FORMATS[encoding]
    bytes_per_pixel = channel_count * bytes_per_channel
    if message.step < width * bytes_per_pixel or len(message.data) < height * message.step:
        raise ValueError(
            f"{len(message.data)} bytes in rows of {message.step} are too few for {width}x{height} {message.encoding}"
        )
    dtype = f"{_get_byte_order(message)}u{bytes_per_channel}"
    strides = (message.step, bytes_per_pixel, bytes_per_channel)
    values = np.ndarray((height, width, channel_count), dtype, message.data, strides=strides)
    if channel_count == 1:
        values = values[..., 0]
    return values, conversion


def _get_byte_order(message: Message) -> str:
    return ">" if message.is_bigendian else "<"


def _decode_semi_planar(message: Message, subsampling: int, conversion: int | None) -> Pixels:
    """Decode a luma plane that is followed by a plane of interleaved chroma pairs, in V4L2's layout."""
    width, height = message.width, message.height
    step = message.step
    byte_count = len(message.data)
    if width % subsampling or height % subsampling:
        raise ValueError(f"{message.encoding} needs an even width and height, not {width}x{height}")
    bytes_per_pixel = 1 + 2 / subsampling**2
    if step == width * bytes_per_pixel and byte_count == step * height:
        step = width  # The driver set `step` to the buffer's size divided by `height`.
    if step < width or byte_count < step * height * bytes_per_pixel:
        raise ValueError(f"{byte_count} bytes in rows of {step} are too few for {width}x{height} {message.encoding}")

    # Hardware buffers pad each plane to an aligned number of rows.
    buffer_row_count = byte_count / (step * bytes_per_pixel)
    luma_row_count = int(buffer_row_count) if buffer_row_count % _PLANE_ALIGNMENT_ROWS == 0 else height
    luma = np.ndarray((height, width), np.uint8, message.data, strides=(step, 1))
    chroma_shape = (height // subsampling, width // subsampling, 2)
    chroma = np.ndarray(chroma_shape, np.uint8, message.data, luma_row_count * step, (2 * step // subsampling, 2, 1))
    if conversion is not None:
        return cv2.cvtColorTwoPlane(np.ascontiguousarray(luma), np.ascontiguousarray(chroma), conversion)

    # OpenCV has no video-range conversion for 4:4:4, so each pixel becomes a YUY2 pair.
    pairs = np.dstack([luma, chroma[..., 0], luma, chroma[..., 1]]).reshape(height, 2 * width, 2)
    return np.ascontiguousarray(cv2.cvtColor(pairs, cv2.COLOR_YUV2RGB_YUY2)[:, ::2])


def _decode_compressed_image(message: Message) -> tuple[np.ndarray, int | None]:
    """Return the pixel values of a CompressedImage, and OpenCV's code for their conversion to RGB."""
    stored_encoding = _parse_stored_encoding(message.format)
    values = cv2.imdecode(message.data, cv2.IMREAD_UNCHANGED) if len(message.data) else None
    if values is None or values.dtype.kind != "u":
        raise ValueError(f"unreadable {message.format!r} image: it is truncated, or is not JPEG or PNG")
    if values.ndim == 2:
        is_mosaic = stored_encoding.startswith("bayer") and stored_encoding in _INTERLEAVED_FORMATS
        return values, _INTERLEAVED_FORMATS[stored_encoding].conversion if is_mosaic else None
    channel_order = "rgb" if stored_encoding.startswith("rgb") else "bgr"
    if values.shape[2] == 4:
        channel_order += "a"
    _, conversion = _CHANNEL_LAYOUTS[channel_order]
    return values, conversion


def _parse_stored_encoding(image_format: str) -> str:
    """Return the encoding of the compressed pixels, from image_transport's "ORIGINAL; CODEC compressed STORED".

    STORED is empty if the pixels were not converted: for TIFF, and for Bayer mosaics in PNG or in ROS 1's JPEG. ROS 2
    converts a mosaic to `mono8` for JPEG.
    """
    original_encoding, _, description = (part.strip() for part in image_format.lower().partition(";"))
    codec, _, stored_encoding = (part.strip() for part in description.partition("compressed"))
    if not stored_encoding and (original_encoding.startswith("bayer") or codec == "tiff"):
        return original_encoding
    return stored_encoding


def is_rectified(topic: str) -> bool:
    """Whether `topic` has rectified images by ROS's naming convention: image_rect, image_rect_color or rect/image."""
    return bool(re.search(r"(?<![a-z])rect(ified)?(?![a-z])", topic.lower()))


def get_info_matrix(info: Message, name: str) -> np.ndarray:
    """Return the flat array `k`, `d`, `r` or `p` of a CameraInfo. ROS 1 names these fields in upper case."""
    return np.array(getattr(info, name if hasattr(info, name) else name.upper()), float)


def parse_camera_info(info: Message, size: tuple[int, int], rectified: bool, shares_stereo_frame: bool) -> Camera:
    """Return the camera of images of `size`, with its pose in the optical frame of their header.

    Rectified images follow P, which projects points in the header's frame. Raw images follow K and D, and R rotates
    their axes into that frame. With `shares_stereo_frame`, the camera is the second of a stereo pair and uses the first
    one's frame, so the last column of P gives its position. Otherwise tf gives its position.
    """
    intrinsics = get_info_matrix(info, "k").reshape(3, 3)
    distortion = get_info_matrix(info, "d")
    projection = get_info_matrix(info, "p").reshape(3, 4)
    has_projection = bool(projection[0, 0])
    if not intrinsics[0, 0] and not (rectified and has_projection):
        raise ValueError("its K is zero, so the camera was never calibrated")
    if not all(np.isfinite(values).all() for values in (intrinsics, distortion, projection)):
        raise ValueError("its K, D or P is not finite")

    rotation = np.eye(3) if rectified else _parse_rectification(get_info_matrix(info, "r"))
    frame_from_camera = make_pose(rotation, np.zeros(3))
    if shares_stereo_frame and has_projection and projection[:, 3].any():
        frame_from_camera[:3, 3] = -np.linalg.solve(projection[:, :3], projection[:, 3])

    if rectified and has_projection:
        intrinsics = projection[:, :3]
    coefficients, model = ((), "radtan") if rectified else _parse_distortion(distortion, info.distortion_model.lower())
    intrinsics = _apply_roi_and_binning(intrinsics, info, size)
    camera = Camera("camera", *size, intrinsics, frame_from_camera, coefficients, model)
    check_camera(camera)
    check_calibrated_intrinsics(camera.intrinsics, size, cropped=bool(rectified or info.roi.width or info.roi.height))
    return camera


def _parse_distortion(distortion: np.ndarray, ros_model: str) -> tuple[tuple[float, ...], DistortionModel]:
    """Convert a CameraInfo's D and distortion model to `Camera.distortion` and `Camera.distortion_model`."""
    if ros_model in FISHEYE_MODELS:
        return tuple(np.r_[distortion, np.zeros(4)][:4].tolist()), "equidistant"
    if not distortion.any():
        return (), "radtan"
    if ros_model not in ("", *RADIAL_TANGENTIAL_MODELS):
        raise ValueError(f"the {ros_model} lens model is not supported")
    return tuple(distortion.tolist()), "radtan"


def _parse_rectification(values: np.ndarray) -> np.ndarray:
    """Return R as an exact rotation. Monocular drivers leave R unset, so a singular one means the identity."""
    matrix = values.reshape(3, 3)
    if np.isfinite(matrix).all() and np.linalg.matrix_rank(matrix) < 3:
        return np.eye(3)
    if not np.allclose(matrix @ matrix.T, np.eye(3), atol=ROTATION_TOLERANCE) or np.linalg.det(matrix) < 0:
        raise ValueError("its R is not a rotation")
    return Rotation.from_matrix(matrix).as_matrix()


def _apply_roi_and_binning(intrinsics: np.ndarray, info: Message, size: tuple[int, int]) -> np.ndarray:
    """Convert the full sensor's `intrinsics` to those of the binned region of interest, which must have `size`."""
    roi = info.roi
    binning = np.maximum([info.binning_x, info.binning_y], 1)
    roi_size = np.array([roi.width or info.width, roi.height or info.height])
    if roi_size.any() and np.abs(roi_size / binning - size).max() >= 1:
        width, height = roi_size // binning
        raise ValueError(f"it calibrates {width}x{height} images, but these are {size[0]}x{size[1]}")
    binned_from_sensor = np.diag([*1 / binning, 1])
    binned_from_sensor[:2, 2] = (0.5 - np.array([roi.x_offset, roi.y_offset])) / binning - 0.5
    return binned_from_sensor @ intrinsics


def decode_cloud(message: Message) -> DecodedCloud:
    """Decode a PointCloud2 with any field types, offsets, padding and byte order."""
    fields = {field.name: field for field in message.fields}
    point_count = message.height * message.width
    if not point_count:
        return DecodedCloud(np.zeros((0, 4), np.float32))
    field_names = select_point_fields(fields)
    check_point_count(point_count)
    row_bytes = message.width * message.point_step
    row_step = max(message.row_step, row_bytes)  # Some drivers leave `row_step` at zero.
    if len(message.data) < (message.height - 1) * row_step + row_bytes:
        raise ValueError(
            f"{len(message.data)} bytes are too few for {point_count} points of {message.point_step} bytes"
        )

    shape = (message.height, message.width)
    strides = (row_step, message.point_step)
    columns = {}
    for name in filter(None, field_names):
        field = fields[name]
        type_code = _POINT_FIELD_TYPES.get(field.datatype)
        if type_code is None or field.offset + np.dtype(type_code).itemsize > message.point_step:
            raise ValueError(f"the field {name} has an unknown type, or lies outside the point")
        columns[name] = np.ndarray(shape, _get_byte_order(message) + type_code, message.data, field.offset, strides)
    return DecodedCloud.from_fields(columns)
