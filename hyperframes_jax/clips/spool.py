"""Temporary storage for an import. Measurements are written to disk in any order, and only timestamps use memory."""

import struct
from array import array
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO

import numpy as np
from jaxtyping import Float, UInt8

from hyperframes_jax.clips.clip import IMU_SAMPLE_DTYPE, ImageFormat, check_frame_count
from hyperframes_jax.clips.images import STORED_SUFFIXES, check_image_size, inspect_encoded_image, write_image
from hyperframes_jax.clips.manifest import ClipSource
from hyperframes_jax.clips.pose_tables import create_regular_times
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.storage import require_new_directory
from hyperframes_jax.core.timestamps import SECOND_NS
from hyperframes_jax.datatypes.scan import check_scan
from hyperframes_jax.geometry.boxes import Box, Box2D
from hyperframes_jax.geometry.trajectories import Times

IMU_BLOCK_SAMPLE_COUNT = 16_384
BITSET_WORD_BITS = 1024
SLOT_LEAD_DIVISOR = 8
"""A time slot starts early by the period divided by this, so that a slightly early frame stays in its own slot."""


class Spool:
    """The measurements of one import. `spooling` creates it, an importer fills it, and `assemble` writes the clips."""

    def __init__(
        self, source: Path, output_directory: Path, directory: Path, imu_file: BinaryIO, fps: float | None
    ) -> None:
        self.source = source
        self.output_directory = output_directory
        self.directory = directory
        """The temporary directory of the spooled files."""
        self.notes: list[str] = []
        """Messages for the user, shown after the import."""
        self.image_sizes: dict[int, tuple[int, int]] = {}
        """The image width and height, by camera index."""
        self.boxes: dict[int, Sequence[Box]] = {}
        """3D boxes, by timestamp."""
        self.boxes_in_base = False
        """Whether `boxes` are in the clip's base frame. Otherwise they are in the rig's body frame."""
        self.boxes_2d: dict[int, Sequence[Box2D]] = {}
        """2D boxes, by the timestamp of the first camera's image."""
        self.clip_source: ClipSource | None = None
        """The names of the recording's frames, which each clip stores."""
        self.unstored_box_count = 0
        """The number of boxes that were read from label files and are in no clip yet."""
        self.depth_paths: dict[int, Path] = {}
        """Depth images of the first camera, by timestamp. They are only used to estimate the ground plane."""
        self.scans_deskewed = False
        """Whether the points are already corrected for the LiDAR's motion."""
        self._imu_file = imu_file
        self._image_times_ns: defaultdict[int, array[int]] = defaultdict(lambda: array("q"))
        self._suffix_indices: defaultdict[int, bytearray] = defaultdict(bytearray)
        self._scan_times_ns = array("q")
        self._period_ns = int(create_regular_times(2, fps)[1]) if fps is not None else 0
        self._occupied_slots: defaultdict[int, int] = defaultdict(int)
        """A sparse bitset of the time slots, each `_period_ns` long, that have an image of the first camera."""

    def is_image_needed(self, camera: int, time_ns: int) -> bool:
        """Whether `add_image` would store this image at the requested frame rate. If not, it need not be decoded."""
        if camera > 0 or not self._occupied_slots:
            return True
        word_index, bit_index = self._locate_slot_bit(time_ns)
        return not (self._occupied_slots[word_index] >> bit_index) & 1

    def add_image(
        self,
        camera: int,
        time_ns: int,
        image: UInt8[np.ndarray, "height width *rgb"] | bytes | memoryview,
        image_format: ImageFormat = "ppm",
    ) -> None:
        """Add RGB or grey pixels, stored as `image_format`, or the bytes of a PNG or JPEG file, stored unchanged.

        `ppm` is uncompressed, and therefore the fastest. Of two images with the same `time_ns`, the first is used.
        """
        if not self.is_image_needed(camera, time_ns):
            return
        location = f"{self.source}, the image at {time_ns / SECOND_NS:.3f} s"
        times_ns = self._image_times_ns[camera]
        check_frame_count(len(times_ns) + 1, self.source)
        if isinstance(image, np.ndarray):
            size = (image.shape[1], image.shape[0])
            suffix = f".{image_format}"
            check_image_size(size, location)
        else:
            size, suffix = inspect_encoded_image(image, location)
        expected_size = self.image_sizes.setdefault(camera, size)
        if size != expected_size:
            raise InputError(
                f"{location}: is {size[0]}x{size[1]}, but those before it are {expected_size[0]}x{expected_size[1]}"
            )
        path = self.directory / f"{camera}_{len(times_ns)}{suffix}"
        if isinstance(image, np.ndarray):
            write_image(path, image)
        else:
            path.write_bytes(image)
        times_ns.append(time_ns)
        self._suffix_indices[camera].append(STORED_SUFFIXES.index(suffix))
        if camera == 0 and self._period_ns:
            word_index, bit_index = self._locate_slot_bit(time_ns)
            self._occupied_slots[word_index] |= 1 << bit_index

    def add_scan(self, time_ns: int, points: Float[np.ndarray, "points columns"]) -> None:
        """Add `points` in the layout of `Scan.to_rows`. The scan is assigned to the nearest frame."""
        check_scan(points, f"{self.source}, the scan at {time_ns / SECOND_NS:.3f} s")
        check_frame_count(len(self._scan_times_ns) + 1, self.source)
        np.save(self.get_scan_path(len(self._scan_times_ns)), np.asarray(points, np.float32))
        self._scan_times_ns.append(time_ns)

    def add_imu(self, time_ns: int, turn_rate: Sequence[float], acceleration: Sequence[float]) -> None:
        """Add a sample in the IMU's frame: angular velocity `turn_rate` in rad/s, and specific force in m/s^2."""
        self._imu_file.write(struct.pack("<q6d", time_ns, *turn_rate, *acceleration))

    def add_boxes(self, time_ns: int, boxes: Sequence[Box]) -> None:
        """Add all objects at `time_ns`, in the rig's body frame. The odometry transforms them to the nearest frame."""
        self.boxes[time_ns] = boxes

    def count_boxes(self, frames: Sequence[Sequence[Box | Box2D] | None]) -> None:
        """Register the boxes of a label file, so that a note can report how many are in dropped frames."""
        self.unstored_box_count += sum(len(boxes or ()) for boxes in frames)

    def get_image_times(self, camera: int) -> Times:
        """Return the timestamps of a camera's images in order of arrival, as `get_image_path` indexes them."""
        return np.array(self._image_times_ns[camera], np.int64)

    def get_image_path(self, camera: int, index: int) -> Path:
        """Return the spooled file of a camera's image `index`."""
        suffix = STORED_SUFFIXES[self._suffix_indices[camera][index]]
        return self.directory / f"{camera}_{index}{suffix}"

    def get_scan_times(self) -> Times:
        """Return the timestamps of the scans in order of arrival, as `get_scan_path` indexes them."""
        return np.array(self._scan_times_ns, np.int64)

    def get_scan_path(self, index: int) -> Path:
        """Return the spooled file of scan `index`."""
        return self.directory / f"scan_{index}.npy"

    def downsample_times(self, times_ns: Times) -> Times:
        """Reduce the increasing `times_ns` to the requested frame rate, by selecting the first in each time slot."""
        if not self._period_ns:
            return times_ns
        _, first_indices = np.unique(self._compute_slot_index(times_ns - times_ns[0]), return_index=True)
        return times_ns[first_indices]

    def save_imu(self, path: Path, first_ns: int, last_ns: int) -> None:
        """Write the samples from `first_ns` to `last_ns` to an npy file in order of time, if there are any."""
        self._imu_file.flush()
        sample_count = sum(map(len, self._read_imu_blocks(first_ns, last_ns)))
        if not sample_count:
            return
        with path.open("wb") as file:
            header = {"descr": IMU_SAMPLE_DTYPE.descr, "fortran_order": False, "shape": (sample_count,)}
            np.lib.format.write_array_header_1_0(file, header)
            file.writelines(block.tobytes() for block in self._read_imu_blocks(first_ns, last_ns))

    def _read_imu_blocks(self, first_ns: int, last_ns: int) -> Iterator[np.ndarray]:
        """Yield sorted blocks of samples. A sample that is older than the end of the previous block is dropped."""
        with (self.directory / "imu").open("rb") as file:
            while data := file.read(IMU_BLOCK_SAMPLE_COUNT * IMU_SAMPLE_DTYPE.itemsize):
                block: Any = np.frombuffer(data, IMU_SAMPLE_DTYPE)
                times_ns, order = np.unique(block["timestamp_ns"], return_index=True)
                is_in_range = (times_ns >= first_ns) & (times_ns <= last_ns)
                if is_in_range.any():
                    first_ns = times_ns[is_in_range][-1] + 1
                    yield block[order[is_in_range]]

    def _locate_slot_bit(self, time_ns: int) -> tuple[int, int]:
        """Return the word index and bit index of `time_ns` in `_occupied_slots`."""
        elapsed_ns = int(time_ns) - self._image_times_ns[0][0]
        return divmod(self._compute_slot_index(elapsed_ns), BITSET_WORD_BITS)

    def _compute_slot_index(self, elapsed_ns: Any) -> Any:
        return (elapsed_ns + self._period_ns // SLOT_LEAD_DIVISOR) // self._period_ns


@contextmanager
def spooling(source: str | Path, out: str | Path, fps: float | None = None) -> Generator[Spool]:
    """Create a temporary `Spool` beside the clip directory `out`, which must be new. `fps` limits the frame rate."""
    output_directory = Path(out).resolve()
    require_new_directory(output_directory)
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with (
        TemporaryDirectory(".partial", f".{output_directory.name}.", output_directory.parent) as directory,
        Path(directory, "imu").open("wb") as imu_file,
    ):
        yield Spool(Path(source), output_directory, Path(directory), imu_file, fps)
