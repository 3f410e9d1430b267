"""A calibrated camera on a robot: its lens model, projection, undistortion, upright rotation and visibility tests.

The lens models are radial-tangential (Brown, 1966) and equidistant fisheye (Kannala and Brandt, 2006), with OpenCV's
order of coefficients. The *slopes* of a ray are x/z and y/z in optical axes.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from pathlib import Path
from typing import Any, Literal

import cv2
import numpy as np
from jaxtyping import Bool, Float, UInt8

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.geometry.boxes import Box2D, BoxArray
from hyperframes_jax.geometry.poses import Pose, invert_pose, transform_points

DistortionModel = Literal["radtan", "equidistant"]
Points = Float[np.ndarray, "n 2"]

MAX_SLOPE = np.tan(np.radians(60))
"""An undistorted image spans at most 120 degrees per axis: in a wider pinhole view, the periphery takes most pixels."""
MIN_MAGNIFICATION = 0.1
"""A lens model is valid up to the angle at which its derivative falls below this. Beyond it, it is not monotonic."""
MIN_RELATIVE_FOCAL_LENGTH = 0.04
"""As a fraction of the image side. A field of view of 170 degrees has 0.044."""
MIN_CALIBRATED_FOCAL_LENGTH = 0.15
"""As a fraction of the image side: a pinhole of 147 degrees, or a fisheye of 380, along the narrower axis."""
MAX_PIXEL_ASPECT_RATIO = 4.0
MAX_CENTRE_OFFSET = 0.15
"""How far, as a fraction of the image side, the principal point of an uncropped image may lie from the centre."""
MAX_DIAGONAL_CENTRE_OFFSET = 0.1
"""A crop usually moves the principal point along one axis. Another resolution moves it this far along both."""
MIN_CHECKED_SIDE_PX = 32
"""In a smaller image, a principal point in pixels may be as small as a normalised one."""
TANGENTIAL_ITERATION_COUNT = 6

_PROFILE_ANGLES = np.linspace(0, np.radians(85), 4096)


def check_intrinsics(
    intrinsics: np.ndarray, size: tuple[int, int], min_focal_length: float = MIN_RELATIVE_FOCAL_LENGTH
) -> None:
    """Raise `ValueError` unless `intrinsics` is a camera matrix in pixels. `min_focal_length` is relative to `size`."""
    matrix = np.asarray(intrinsics, float)
    if matrix.shape != (3, 3) or not np.isfinite(matrix).all():
        raise ValueError("the camera matrix must be 3x3 finite numbers")
    (fx, _, cx), (shear, fy, cy), last_row = matrix
    if min(fx, fy) <= 0 or np.abs([shear, *(last_row - (0, 0, 1))]).max() > 1e-5:
        is_transposed = last_row[:2].all() and not (cx or cy)
        hint = "; it is transposed, so write it row by row" if is_transposed else ""
        raise ValueError(f"the camera matrix is not of the form [[fx, 0, cx], [0, fy, cy], [0, 0, 1]]{hint}")
    width, height = size
    if fx < min_focal_length * width and fy < min_focal_length * height:
        raise ValueError(
            f"the focal length (fx={fx:g}, fy={fy:g}) is too short to be in pixels of a {width}x{height} image. "
            "Multiply millimetres by the image width over the sensor width, or a normalised value by the image side"
        )
    if max(abs(cx), abs(cy)) <= 1 and min(size) >= MIN_CHECKED_SIDE_PX:
        raise ValueError(
            f"the principal point (cx={cx:g}, cy={cy:g}) is not in pixels from the top left corner; the centre of a "
            f"{width}x{height} image is ({width / 2:g}, {height / 2:g})"
        )


def check_calibrated_intrinsics(intrinsics: np.ndarray, size: tuple[int, int], cropped: bool = False) -> None:
    """Raise `ValueError` unless a real lens could have `intrinsics`. A `cropped` image has any principal point."""
    check_intrinsics(intrinsics, size, MIN_CALIBRATED_FOCAL_LENGTH)
    (fx, _, cx), (_, fy, cy), _ = intrinsics
    if max(fx / fy, fy / fx) > MAX_PIXEL_ASPECT_RATIO:
        raise ValueError(f"the focal lengths fx={fx:g} and fy={fy:g} cannot both be in pixels")
    min_offset, max_offset = np.sort(np.abs(np.divide((cx, cy), size) - 0.5))
    is_outside_image = max_offset >= 0.5
    is_scaled = max_offset > MAX_CENTRE_OFFSET and min_offset > MAX_DIAGONAL_CENTRE_OFFSET
    if not cropped and (is_outside_image or is_scaled):
        raise ValueError(
            f"seems to be for another resolution: its principal point ({cx:g}, {cy:g}) is far from the centre of "
            f"{size[0]}x{size[1]} images. If they are cropped, state the size and `cropped: true` in a YAML calibration"
        )


def project_to_raw_pixels(
    slopes: Points, intrinsics: np.ndarray, distortion: tuple[float, ...], model: DistortionModel
) -> Points:
    """Return the pixels of the distorted image that the rays with `slopes` pass through."""
    if model == "equidistant":
        return cv2.fisheye.distortPoints(slopes[:, None], intrinsics, np.array(distortion or (0.0,) * 4))[:, 0]
    rays = np.column_stack([slopes, np.ones(len(slopes))])
    return cv2.projectPoints(rays, np.zeros(3), np.zeros(3), intrinsics, np.array(distortion))[0].reshape(-1, 2)


def unproject_raw_pixels(
    pixels: Points, intrinsics: np.ndarray, distortion: tuple[float, ...], model: DistortionModel
) -> Points:
    """Return the slopes of the rays through `pixels` of the distorted image.

    Outside the model's valid range, the result is the last valid ray in the pixel's direction. OpenCV's iterative
    inverses diverge near the border of a strongly distorted image, so this inverts a table of the radial terms.
    """
    angles, radii = _compute_radial_profile(distortion, model)

    def invert_radial_terms(distorted: Points) -> tuple[Points, Points]:
        """Return the slopes by the radial terms alone, and `distorted` clamped to the valid range."""
        radius = np.maximum(np.linalg.norm(distorted, axis=-1, keepdims=True), 1e-12)
        radial_slopes = distorted / radius * np.tan(np.interp(radius, radii, angles))
        return radial_slopes, distorted * np.minimum(radii[-1] / radius, 1)

    normalized = (pixels - intrinsics[:2, 2]) / np.diag(intrinsics)[:2]
    slopes, radial_part = invert_radial_terms(normalized)
    if model == "radtan" and any((*distortion[2:4], *distortion[8:])):
        for _ in range(TANGENTIAL_ITERATION_COUNT):
            tangential_part = project_to_raw_pixels(slopes, np.eye(3), distortion, model) - radial_part
            slopes, radial_part = invert_radial_terms(normalized - tangential_part)
    return slopes


def sample_rectangle_outline(corners: Float[np.ndarray, "4"], sample_count: int) -> Float[np.ndarray, "4 samples 2"]:
    """Sample `sample_count` points along each of the left, top, right and bottom sides of a rectangle."""
    left, top, right, bottom = corners
    starts = [(left, top), (left, top), (right, top), (left, bottom)]
    ends = [(left, bottom), (right, top), (right, bottom), (right, bottom)]
    return np.linspace(starts, ends, sample_count, axis=1)


def fit_widest_pinhole(
    intrinsics: np.ndarray, distortion: tuple[float, ...], model: DistortionModel, size: tuple[int, int]
) -> Float[np.ndarray, "3 3"]:
    """Return the intrinsics of the widest pinhole view of `size` inside the raw image. Raises `ValueError`."""
    last_pixel = np.subtract(size, 1)
    border = sample_rectangle_outline(np.r_[0, 0, last_pixel], 129)
    border_slopes = unproject_raw_pixels(border.reshape(-1, 2), intrinsics, distortion, model)
    left, top, right, bottom = border_slopes.reshape(border.shape)
    min_slopes = np.maximum([left[:, 0].max(), top[:, 1].max()], -MAX_SLOPE)
    max_slopes = np.minimum([right[:, 0].min(), bottom[:, 1].min()], MAX_SLOPE)
    valid_angles, _ = _compute_radial_profile(distortion, model)
    max_valid_slope = np.tan(valid_angles[-1])
    if not max_valid_slope or (max_slopes <= min_slopes).any():
        raise ValueError("its distortion is not invertible; check the coefficients' order and their model")
    scale = min(max_valid_slope / np.linalg.norm(np.maximum(-min_slopes, max_slopes)), 1)
    min_slopes, max_slopes = np.array([min_slopes, max_slopes]) * scale
    fx, fy = last_pixel / (max_slopes - min_slopes)
    return np.array([[fx, 0, -fx * min_slopes[0]], [0, fy, -fy * min_slopes[1]], [0, 0, 1]])


def _compute_radial_profile(distortion: tuple[float, ...], model: DistortionModel) -> tuple[np.ndarray, np.ndarray]:
    """Return angles from the optical axis and their distorted radii in focal lengths, over the monotonic range."""
    with np.errstate(all="ignore"):
        if model == "equidistant":
            radii = _PROFILE_ANGLES * np.polyval([*distortion[::-1], 1], _PROFILE_ANGLES**2)
        else:
            k1, k2, _, _, k3, k4, k5, k6 = (*distortion, *[0] * 8)[:8]
            slopes = np.tan(_PROFILE_ANGLES)
            radii = slopes * np.polyval([k3, k2, k1, 1], slopes**2) / np.polyval([k6, k5, k4, 1], slopes**2)
        is_valid = np.logical_and.accumulate(np.diff(radii, prepend=-1) > MIN_MAGNIFICATION * _PROFILE_ANGLES[1])
    return _PROFILE_ANGLES[is_valid], radii[is_valid]


Image = UInt8[np.ndarray, "height width 3"]
"""RGB."""

MIN_VISIBLE_DEPTH_M = 0.1
"""The near plane: no point closer to a camera than this is in view."""
MIN_UP_PROJECTION = 0.25
"""The length of the up vector in the image plane. Below it the camera is within 15 degrees of vertical."""
MAX_ROUND_TRIP_ERROR_PX = 0.1
"""A raw pixel that moves further when it is undistorted and distorted again is outside the lens model's valid range."""

_QUARTER_TURN = np.array([[0.0, 1, 0, 0], [-1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
"""The optical axes after `np.rot90` of the image, from those before."""
_UNIT_CUBE_CORNERS = np.array([[x, y, z] for z in (-1, 1) for x, y in ((1, 1), (1, -1), (-1, -1), (-1, 1))]) / 2
_CUBE_EDGES = np.array([edge for i in range(4) for edge in ((i, (i + 1) % 4), (i + 4, (i + 1) % 4 + 4), (i, i + 4))])


@dataclass(frozen=True, eq=False)
class Camera:
    """A camera's image size, intrinsics, lens distortion and mounting.

    Its frame has optical axes: x right, y down, z forward. Pixel centres have integer coordinates, as in OpenCV.
    """

    name: str
    width: int
    height: int
    intrinsics: Float[np.ndarray, "3 3"]
    base_from_camera: Pose
    distortion: tuple[float, ...] = ()
    """In OpenCV's order: k1, k2, p1, p2 and optionally k3 to k6; for a fisheye, k1 to k4."""
    distortion_model: DistortionModel = "radtan"
    """Radial-tangential (`radtan`), or fisheye (`equidistant`)."""

    def __post_init__(self) -> None:
        try:
            check_intrinsics(self.intrinsics, (self.width, self.height))
        except ValueError as error:
            raise InputError(f"the camera {self.name!r}: {error}") from error

    @staticmethod
    def from_file(
        path: str | Path,
        size: tuple[int, int] | None = None,
        height_m: float | None = None,
        pitch: float | None = None,
        camera: int | None = None,
    ) -> "Camera":
        """Read a ROS, Kalibr, EuRoC, OpenCV, ORB-SLAM, VINS, RealSense or KITTI calibration, a matrix or a clip.json.

        Args:
            path: The calibration file.
            size: The width and height of the images. It is checked against the file, selects KITTI's raw or rectified
                model, and is required if the file states none.
            height_m: The camera's height above the ground. Required except for KITTI (1.65) and clip.json.
            pitch: The camera's downward tilt from level, in radians.
            camera: The index of the camera in the file; by default KITTI's left colour camera, or the first. If the
                file has the cameras' relative poses, `height_m` and `pitch` describe that default camera.
        """
        from hyperframes_jax.geometry.calibration import read_calibration  # that module imports this one

        return read_calibration(Path(path), size and (size[0], size[1]), height_m, pitch, camera).camera

    @staticmethod
    def from_fov(degrees: float, size: tuple[int, int], height_m: float, pitch: float = 0.0) -> "Camera":
        """Build a pinhole camera with square pixels and a horizontal field of view of `degrees`."""
        from hyperframes_jax.geometry.calibration import make_fov_calibration

        return make_fov_calibration(degrees, size, height_m, pitch).camera

    @property
    def is_distorted(self) -> bool:
        """Whether the lens differs from a pinhole. A fisheye does, even if its coefficients are zero."""
        return self.distortion_model != "radtan" or any(self.distortion)

    def project(self, points_camera: Float[np.ndarray, "*n 3"]) -> Float[np.ndarray, "*n 2"]:
        """Project points in front of the camera to pixels, without lens distortion."""
        return (points_camera @ self.intrinsics[:2].T) / points_camera[..., 2:]

    def unproject(self, pixels: Float[np.ndarray, "*n 2"]) -> Float[np.ndarray, "*n 3"]:
        """Return the rays through undistorted `pixels`, with z = 1."""
        inverse_intrinsics = np.linalg.inv(self.intrinsics)
        return pixels @ inverse_intrinsics[:, :2].T + inverse_intrinsics[:, 2]

    def compute_rays(self) -> Float[np.ndarray, "height width 3"]:
        """Compute the ray through every undistorted pixel."""
        return self.unproject(np.stack(np.meshgrid(np.arange(self.width), np.arange(self.height)), -1))

    def resize(self, width: int, height: int) -> "Camera":
        """Return a camera with the same view at another resolution."""
        intrinsics = self.compute_resize_matrix(width, height) @ self.intrinsics
        return replace(self, width=width, height=height, intrinsics=intrinsics)

    def compute_resize_matrix(self, width: int, height: int) -> Float[np.ndarray, "3 3"]:
        """Compute the map from this camera's pixel coordinates to those of `resize(width, height)`."""
        x_scale, y_scale = width / self.width, height / self.height
        return np.array([[x_scale, 0, (x_scale - 1) / 2], [0, y_scale, (y_scale - 1) / 2], [0, 0, 1]])

    def to_pinhole(self) -> "Camera":
        """Return the widest pinhole camera of the same resolution whose view lies inside this camera's."""
        return self._pinhole if self.is_distorted else self

    def undistort(self, image: Image) -> Image:
        """Convert a raw image to the image of `to_pinhole()`."""
        if not self.is_distorted:
            return image
        return cv2.remap(image, *self._undistortion_maps, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)

    def undistort_pixels(self, pixels: Float[np.ndarray, "*n 2"]) -> Float[np.ndarray, "*n 2"]:
        """Map `pixels` of a raw image into the image of `to_pinhole()`."""
        if not self.is_distorted or not pixels.size:
            return pixels
        slopes = unproject_raw_pixels(pixels.reshape(-1, 2), self.intrinsics, self.distortion, self.distortion_model)
        intrinsics = self.to_pinhole().intrinsics
        return (slopes @ intrinsics[:2, :2].T + intrinsics[:2, 2]).reshape(pixels.shape)

    def undistort_boxes(self, corners: Float[np.ndarray, "boxes 4"]) -> Float[np.ndarray, "boxes 4"]:
        """Map boxes of a raw image to their bounding boxes in the image of `to_pinhole()`; empty if outside it."""
        image_bounds = np.array([0, 0, self.width, self.height]) - 0.5
        corners = np.clip(corners, image_bounds[[0, 1, 0, 1]], image_bounds[[2, 3, 2, 3]])
        if not self.is_distorted:
            return corners
        pinhole = self.to_pinhole()
        lens = (self.intrinsics, self.distortion, self.distortion_model)
        border = sample_rectangle_outline(image_bounds, 513).reshape(-1, 2)
        raw_border = project_to_raw_pixels(pinhole.unproject(border)[:, :2], *lens)
        undistorted_corners = np.zeros(corners.shape)
        for index, box in enumerate(corners):
            raw_outline = sample_rectangle_outline(box, 33).reshape(-1, 2)
            slopes = unproject_raw_pixels(raw_outline, *lens)
            is_valid = np.abs(project_to_raw_pixels(slopes, *lens) - raw_outline).max(-1) < MAX_ROUND_TRIP_ERROR_PX
            outline = pinhole.project(np.column_stack([slopes, np.ones(len(slopes))]))
            visible_outline = np.vstack(
                [outline[is_valid & _is_in_box(outline, image_bounds)], border[_is_in_box(raw_border, box)]]
            )
            if len(visible_outline):
                undistorted_corners[index] = *visible_outline.min(0), *visible_outline.max(0)
        return undistorted_corners

    def rectify(self, image: Image, width: int, height: int) -> Image:
        """Convert a raw image to the image of `to_pinhole().resize(width, height)`."""
        interpolation = cv2.INTER_AREA if width < self.width else cv2.INTER_LINEAR
        return cv2.resize(self.undistort(image), (width, height), interpolation=interpolation)

    @property
    def quarter_turns(self) -> int:
        """The `k` for which `np.rot90(image, k)` is closest to upright; 0 if the camera looks straight down or up."""
        up_x, up_y = self.base_from_camera[2, :2]
        if not np.hypot(up_x, up_y) >= MIN_UP_PROJECTION:
            return 0
        return round(np.arctan2(up_x, -up_y) / (np.pi / 2)) % 4

    def to_upright(self) -> "Camera":
        """Return `to_pinhole()`, rolled by `quarter_turns`. The networks were trained on upright images only."""
        return self.to_pinhole().rotate(self.quarter_turns)

    def rotate(self, quarter_turns: int) -> "Camera":
        """Return the camera of `np.rot90(image, quarter_turns)`. This camera must be a pinhole."""
        camera = self
        for _ in range(quarter_turns % 4):
            rotated_from_pixels = np.array([[0, 1, 0], [-1, 0, camera.width - 1], [0, 0, 1]])
            camera = replace(
                camera,
                width=camera.height,
                height=camera.width,
                intrinsics=rotated_from_pixels @ camera.intrinsics @ _QUARTER_TURN[:3, :3].T,
                base_from_camera=camera.base_from_camera @ _QUARTER_TURN.T,
            )
        return camera

    def rotate_boxes(self, corners: Float[np.ndarray, "*n 4"], quarter_turns: int) -> Float[np.ndarray, "*n 4"]:
        """Map the left, top, right and bottom of boxes into the image of `rotate(quarter_turns)`."""
        for rotation_index in range(quarter_turns % 4):
            last_column = (self.height if rotation_index % 2 else self.width) - 1
            left, top, right, bottom = np.moveaxis(corners, -1, 0)
            corners = np.stack([top, last_column - right, bottom, last_column - left], -1)
        return corners

    def undistort_upright(self, image: Image) -> Image:
        """Convert a raw image to the image of `to_upright()`."""
        undistorted = self.undistort(image)
        if not self.quarter_turns:
            return undistorted
        rotations = cv2.ROTATE_90_COUNTERCLOCKWISE, cv2.ROTATE_180, cv2.ROTATE_90_CLOCKWISE
        return cv2.rotate(undistorted, rotations[self.quarter_turns - 1])

    def rectify_upright(self, image: Image, width: int, height: int) -> Image:
        """Convert a raw image to the image of `to_upright().resize(width, height)`, which is an encoder's input."""
        return self.to_upright().rectify(self.undistort_upright(image), width, height)

    @cached_property
    def _pinhole(self) -> "Camera":
        size = (self.width, self.height)
        intrinsics = fit_widest_pinhole(self.intrinsics, self.distortion, self.distortion_model, size)
        return replace(self, intrinsics=intrinsics, distortion=(), distortion_model="radtan")

    @cached_property
    def _undistortion_maps(self) -> tuple[np.ndarray, np.ndarray]:
        opencv_module = cv2 if self.distortion_model == "radtan" else cv2.fisheye
        coefficients = np.array(self.distortion or (0.0,) * 4)
        size = (self.width, self.height)
        return opencv_module.initUndistortRectifyMap(
            self.intrinsics, coefficients, np.eye(3), self.to_pinhole().intrinsics, size, cv2.CV_16SC2
        )


def _is_in_box(pixels: Float[np.ndarray, "n 2"], corners: Float[np.ndarray, "4"]) -> Bool[np.ndarray, " n"]:
    return np.all((pixels >= corners[:2]) & (pixels <= corners[2:]), axis=1)


def compute_visibility_mask(
    scaled_pixels: Sequence[Any], depth: Any, image_size: Sequence[Any], include_border: bool = False
) -> Any:
    """Return whether points project into an image. Takes NumPy or JAX arrays, and does not divide by `depth`.

    Args:
        scaled_pixels: The pixel coordinates times `depth`, one array per axis. Pass x alone to test only the
            horizontal field of view.
        depth: The optical depth of each point.
        image_size: The extent of the image along the same axes, in the unit of the pixel coordinates.
        include_border: Whether a point exactly on the image's border is visible.
    """
    is_ordered = operator.le if include_border else operator.lt
    axis_masks = (
        is_ordered(0, coordinate) & is_ordered(coordinate, size * depth)
        for coordinate, size in zip(scaled_pixels, image_size, strict=True)
    )
    return reduce(operator.and_, axis_masks)


def compute_box_corners(boxes: BoxArray) -> Float[np.ndarray, "boxes 8 3"]:
    """Compute the lower four corners and then the upper four, each clockwise from the front left."""
    x, y, z = np.moveaxis(_UNIT_CUBE_CORNERS * boxes[:, None, 3:6], -1, 0)
    cos, sin = np.cos(boxes[:, 6:]), np.sin(boxes[:, 6:])
    return boxes[:, None, :3] + np.stack([cos * x - sin * y, sin * x + cos * y, z], -1)


def project_box_edges(
    camera: Camera, boxes: BoxArray
) -> tuple[Float[np.ndarray, "boxes 12 2 2"], Bool[np.ndarray, "boxes 12"]]:
    """Return the undistorted end pixels of each edge, clipped at the near plane, and whether any of it is in front."""
    endpoints = transform_points(invert_pose(camera.base_from_camera), compute_box_corners(boxes))[:, _CUBE_EDGES]
    edge_vectors = endpoints[:, :, ::-1] - endpoints
    clipped_depth_m = np.maximum(MIN_VISIBLE_DEPTH_M - endpoints[..., 2:], 0)
    endpoints += edge_vectors * clipped_depth_m / np.maximum(edge_vectors[..., 2:], 1e-9)
    endpoints[..., 2] = np.maximum(endpoints[..., 2], MIN_VISIBLE_DEPTH_M)
    return camera.project(endpoints), (clipped_depth_m == 0).any((2, 3))


def project_boxes(camera: Camera, boxes: BoxArray) -> tuple[Float[np.ndarray, "boxes 4"], Float[np.ndarray, " boxes"]]:
    """Return each box's left, top, right and bottom, clipped to the image, and its truncation.

    As in KITTI, the truncation is the fraction of the 2D box that lies outside the image: 1 for a box out of view.
    """
    pixels, is_in_front = project_box_edges(camera, boxes)
    is_valid = is_in_front[..., None, None]
    top_left = pixels.min((1, 2), initial=1e9, where=is_valid)
    bottom_right = pixels.max((1, 2), initial=-1e9, where=is_valid)
    bounds = np.stack([top_left, bottom_right], 1)
    clipped_bounds = bounds.clip(-0.5, (camera.width - 0.5, camera.height - 0.5))
    clipped_area, area = (np.maximum(box[:, 1] - box[:, 0], 0).prod(1) for box in (clipped_bounds, bounds))
    return clipped_bounds.reshape(-1, 4), 1 - clipped_area / np.maximum(area, 1e-9)


def rotate_box_upright(box: Box2D, camera: Camera) -> Box2D:
    """Map `box` from the image of `camera.to_pinhole()` into that of `camera.to_upright()`."""
    corners = camera.rotate_boxes(np.array(box.corners), camera.quarter_turns)
    return replace(box, corners=tuple(corners.tolist()))
