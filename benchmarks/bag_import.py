"""Measure the bag importer on a generated bag: CPU time against merely reading and decoding it, and peak memory.

usage: python benchmarks/bag_import.py NAME ENCODING SECONDS WIDTH [--lidar]

NAME is x.bag, mcap or sqlite; ENCODING is jpeg, rgb8, bgr8, mono8 or bayer_rggb8. The bag has a 4:3 camera and
optionally a LiDAR of 60,000 points at 10 Hz, odometry at 50 Hz and an IMU at 100 Hz.
"""

import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from rosbags.highlevel import AnyReader

from hyperframes_jax.clips.importers.bags.importing import import_bag
from hyperframes_jax.clips.importers.bags.messages import ImageDecoder, decode_cloud
from hyperframes_jax.clips.importers.options import BagOptions
from hyperframes_jax.clips.summary import summarise_clip
from hyperframes_jax.geometry.poses import make_camera_mounting
from tests.support import bag_writing

START_NS = 1_700_000_000 * 10**9


def generate_messages(
    store: Any, encoding: str, seconds: int, width: int, lidar: bool
) -> Iterator[tuple[str, int, Any]]:
    rng, size = np.random.default_rng(0), (width, width * 3 // 4)
    pixels = cv2.resize(rng.integers(0, 256, (size[1] // 8, width // 8, 3), np.uint8), size)
    if encoding == "jpeg":
        image = bag_writing.make_compressed_image(
            0, "optical", cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, 80])[1].tobytes()
        )
    else:
        image = bag_writing.make_image(
            0, "optical", pixels if encoding in ("rgb8", "bgr8") else pixels[..., 0], encoding
        )
    intrinsics = [[width, 0, width / 2], [0, width, size[1] / 2], [0, 0, 1]]
    streams = [
        ("/imu", 1, bag_writing.make_imu(0, "base_footprint")),
        ("/odom", 2, bag_writing.make_odometry(0, np.eye(4), "base_footprint")),
        ("/camera/camera_info", 10, bag_writing.make_camera_info(0, "optical", size, intrinsics, d=[-0.1, 0, 0, 0, 0])),
        ("/camera/image", 10, image),
        *[("/points", 10, bag_writing.make_point_cloud(0, "optical", rng.normal(size=(60_000, 4))))] * lidar,
    ]
    built_streams = [
        (topic, period_ticks, message_spec[0], bag_writing.build_message(store, *message_spec))
        for topic, period_ticks, message_spec in streams
    ]
    yield "/tf_static", START_NS, bag_writing.make_tf(0, ("base_footprint", "optical", make_camera_mounting(1)))
    for tick in range(100 * seconds):
        built_streams[1][3].pose.pose.position.x = tick / 100
        for topic, period_ticks, message_type, message in built_streams:
            if tick % period_ticks == 0:
                time_ns = START_NS + tick * 10**7
                message.header.stamp.sec, message.header.stamp.nanosec = divmod(time_ns, 10**9)
                yield topic, time_ns, (message_type, message)


def read_and_decode(source: Path) -> None:
    with AnyReader([source]) as reader:
        for connection, _, data in reader.messages():
            message = reader.deserialize(data, connection.msgtype)
            if connection.topic == "/camera/image":
                ImageDecoder().decode_pixels(message)
            elif connection.topic == "/points":
                decode_cloud(message)


def import_and_summarise(source: Path) -> None:
    """All that the command does."""
    summarise_clip(import_bag(source, source.parent / "clip", BagOptions()).clips[0])


def measure_job(job: Callable[[Path], None], source: Path, repeats: int) -> tuple[float, int]:
    """The least CPU seconds, and the process's peak in MB (Linux)."""
    seconds = []
    for _ in range(repeats):
        started = time.process_time()
        job(source)
        seconds.append(time.process_time() - started)
        shutil.rmtree(source.parent / "clip", ignore_errors=True)
    return min(seconds), int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) // 1024


def main(name: str, encoding: str, seconds: str, width: str, *flags: str) -> None:
    with tempfile.TemporaryDirectory() as directory:
        store = bag_writing.ROS1_TYPESTORE if name.endswith(".bag") else bag_writing.ROS2_TYPESTORE
        source = bag_writing.write_bag(
            Path(directory, name), generate_messages(store, encoding, int(seconds), int(width), bool(flags))
        )
        results = []
        for job in (read_and_decode, import_and_summarise):
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                results.append(pool.submit(measure_job, job, source, 3 if int(seconds) <= 60 else 1).result())
    (read_s, read_mb), (import_s, import_mb) = results
    print(f"read {read_s:.2f} s, {read_mb} MB; import {import_s:.2f} s, {import_mb} MB; ratio {import_s / read_s:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
