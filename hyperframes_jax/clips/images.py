"""List image files in natural order, decode them strictly, and write them."""

import io
import os
import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np
from jaxtyping import Float, UInt, UInt8
from PIL import ExifTags, ImageOps
from PIL import Image as Pillow

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.geometry.calibration_entries import MAX_IMAGE_SIDE
from hyperframes_jax.geometry.camera import Camera, Image

COMPRESSED_SUFFIXES = (".png", ".jpg", ".jpeg")
STORED_SUFFIXES = (*COMPRESSED_SUFFIXES, ".ppm")
"""The image formats that a clip may contain."""
IMPORTED_SUFFIXES = (*STORED_SUFFIXES, ".bmp", ".pgm", ".tif", ".tiff", ".webp")
"""The image formats that the importers accept."""
JPEG_QUALITY = 95
INVALID_DEPTH_MM = 2**16 - 1

_PILLOW_FORMATS = ("PNG", "JPEG", "BMP", "PPM", "TIFF", "WEBP")
_TRANSPOSING_EXIF_ORIENTATIONS = (5, 6, 7, 8)


def list_images(directory: Path, suffixes: tuple[str, ...] = IMPORTED_SUFFIXES) -> list[Path]:
    """List the images of `directory` in natural order (2 before 10), without hidden files."""
    paths = sorted((directory / name for _, name in list_image_names(directory, suffixes)), key=_to_natural_sort_key)
    for previous_path, path in pairwise(paths):
        if previous_path.stem == path.stem:
            raise create_duplicate_frame_error(directory, previous_path.name, path.name)
    return paths


def _to_natural_sort_key(path: Path) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", path.stem.lower()))]


def list_image_names(directory: Path, suffixes: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Yield the stem and name of each image in `directory`, unsorted. Raise `InputError` if there is none."""
    if not directory.is_dir():
        raise InputError(f"{directory}: no such directory")
    is_empty = True
    with os.scandir(directory) as entries:
        for entry in entries:
            if entry.name.lower().endswith(suffixes) and not entry.name.startswith("."):
                is_empty = False
                yield entry.name.rpartition(".")[0], entry.name
    if is_empty:
        raise InputError(f"{directory}: holds no images ({', '.join(suffixes)})")


def create_duplicate_frame_error(directory: Path, *names: str) -> InputError:
    """Create the error for files in `directory` whose `names` identify the same frame."""
    return InputError(f"{directory}: {' and '.join(sorted(names))} are the same frame; keep one")


def to_8_bits(values: UInt[np.ndarray, "*shape"], max_value: int) -> UInt8[np.ndarray, "*shape"]:
    """Convert 16-bit `values` to 8 bits. `max_value` shows whether the sensor uses only the low 10 or 12 bits."""
    bit_depth = next((bits for bits in (10, 12) if max_value < 2**bits), 16)
    return (values >> (bit_depth - 8)).astype(np.uint8)


def read_image(path: Path, camera: Camera | None = None) -> Image:
    """Decode a complete file to 8-bit RGB, and apply its EXIF orientation. It must have the size of `camera`."""
    with _open_image(path, path, _PILLOW_FORMATS) as pillow_image:
        ImageOps.exif_transpose(pillow_image, in_place=True)
        if pillow_image.mode.startswith("I"):
            values = np.asarray(pillow_image)
            image = np.repeat(to_8_bits(values, values.max())[..., None], 3, -1)
        elif pillow_image.mode == "F":
            raise ValueError("its pixels are floating-point numbers; save it with 8 or 16 bits")
        else:
            image = np.array(pillow_image if pillow_image.mode == "RGB" else pillow_image.convert("RGB"))
    if camera:
        check_image(image, camera, path)
    return image


def inspect_encoded_image(data: bytes | memoryview, source: Path | str) -> tuple[tuple[int, int], str]:
    """Return the upright size and the suffix of PNG or JPEG `data`, and verify it without a full-size decode."""
    with _open_image(io.BytesIO(data), source, ("PNG", "JPEG")) as pillow_image:
        width, height = pillow_image.size
        orientation = pillow_image.getexif().get(ExifTags.Base.Orientation) if "exif" in pillow_image.info else None
        size = (height, width) if orientation in _TRANSPOSING_EXIF_ORIENTATIONS else (width, height)
        if pillow_image.format == "PNG":
            pillow_image.verify()
            return size, ".png"
        pillow_image.draft("L", (1, 1))
        pillow_image.load()
        return size, ".jpg"


def is_compressed_image(data: bytes) -> bool:
    """Whether `data` starts with the signature of PNG or JPEG."""
    return data.startswith((b"\x89PNG", b"\xff\xd8"))


def read_depth(path: Path) -> Float[np.ndarray, "height width"]:
    """Read depths in metres from a 16-bit PNG of millimetres. Pixels without a measurement are zero."""
    with _open_image(path, path, ("PNG",)) as pillow_image:
        if not pillow_image.mode.startswith("I"):
            raise ValueError("a depth image has one 16-bit channel")
        depth_mm = np.asarray(pillow_image)
    return np.where(depth_mm == INVALID_DEPTH_MM, 0, depth_mm / 1000)


def check_image_size(size: tuple[int, int], source: Path | str) -> None:
    """Raise `InputError` unless the width and height in `size` are from 1 to `MAX_IMAGE_SIDE`."""
    if not 0 < min(size) <= max(size) <= MAX_IMAGE_SIDE:
        raise InputError(f"{source}: is {size[0]}x{size[1]}, outside the limit of 1 to {MAX_IMAGE_SIDE} pixels a side")


def get_image_size(image: Image) -> tuple[int, int]:
    """Return the width and height of `image`."""
    return image.shape[1], image.shape[0]


def check_image(image: Image, camera: Camera, source: Path | str) -> None:
    """Raise `InputError` unless `image` is 8-bit RGB and has the size of `camera`."""
    if image.ndim != 3 or image.shape[2] != 3 or image.dtype != np.uint8:
        raise InputError(f"{source}: is {image.dtype} {image.shape}, not 8-bit RGB")
    width, height = get_image_size(image)
    if (width, height) != (camera.width, camera.height):
        raise InputError(f"{source}: is {width}x{height}, but the calibration is for {camera.width}x{camera.height}")


def write_image(path: Path, image: UInt8[np.ndarray, "height width *rgb"]) -> None:
    """Write RGB or grey pixels in the format that the suffix of `path` names."""
    is_grey = image.ndim == 2
    if path.suffix == ".ppm":
        magic_number = "P5" if is_grey else "P6"
        with path.open("wb") as file:
            file.write(f"{magic_number} {image.shape[1]} {image.shape[0]} 255\n".encode())
            file.write(np.ascontiguousarray(image).data)
        return
    encoder_options = [] if path.suffix == ".png" else [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY]
    pixels = image if is_grey else cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
    path.write_bytes(cv2.imencode(path.suffix, pixels, encoder_options)[1].data)


@contextmanager
def _open_image(file: Path | io.BytesIO, source: Path | str, formats: tuple[str, ...]) -> Generator[Pillow.Image]:
    """Open `file` with Pillow. Decoding errors inside the context become an `InputError` that names `source`."""
    try:
        with Pillow.open(file, formats=formats) as pillow_image:
            if max(pillow_image.size) > MAX_IMAGE_SIDE:
                raise ValueError(f"larger than the limit of {MAX_IMAGE_SIDE} pixels a side")
            yield pillow_image
    except Pillow.UnidentifiedImageError as error:
        raise InputError(f"{source}: unreadable image: empty, or in no known format") from error
    except (OSError, SyntaxError, ValueError, Pillow.DecompressionBombError) as error:
        raise InputError(f"{source}: unreadable image: {getattr(error, 'strerror', None) or error}") from error
