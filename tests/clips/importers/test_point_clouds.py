"""Point cloud file formats, .bin layout detection, and the interpretation of point times."""

from functools import partial

import laspy
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pypcd4 import Encoding

from hyperframes_jax.clips.importers.bin_layout import read_kitti_scan
from hyperframes_jax.clips.importers.point_clouds import DecodedCloud, read_cloud
from hyperframes_jax.core.errors import InputError
from tests.support.scan_writing import (
    ELAPSED_S,
    FIELD_NAMES,
    LIDAR_POINTS,
    RAY_COUNT,
    ROOM_BOUNDS,
    START_NS,
    cast_rays,
    write_bin_scan,
    write_pcd,
)


def write_ply(path, encoding):
    properties = "".join(f"property float {name}\n" for name in ("x", "y", "z", "scalar_Intensity", "time"))
    rows = np.c_[LIDAR_POINTS, ELAPSED_S].astype(">f4" if "big" in encoding else "<f4")
    text = "".join(" ".join(map(str, row)) + "\n" for row in rows).encode()
    header = f"ply\nformat {encoding} 1.0\nelement vertex {len(rows)}\n{properties}end_header\n".encode()
    path.write_bytes(header + (text if encoding == "ascii" else rows.tobytes()))


def write_las(path):
    las = laspy.create(point_format=6)
    las.header.scales = [1e-5] * 3
    las.x, las.y, las.z = LIDAR_POINTS[:, :3].T
    las.intensity = LIDAR_POINTS[:, 3].astype("u2")
    las.gps_time = 3e8 + ELAPSED_S
    las.write(path)


def write_padded_pcd(path):
    """Write a custom point type as PCL does, with padding fields of which one has zero length."""
    layout = {"names": FIELD_NAMES, "formats": ["<f4"] * 4 + ["<f8"], "offsets": [0, 4, 8, 16, 20], "itemsize": 32}
    records = np.zeros(len(LIDAR_POINTS), layout)
    for name, values in zip(FIELD_NAMES, [*LIDAR_POINTS.T, ELAPSED_S], strict=True):
        records[name] = values
    header = "VERSION 0.7\nFIELDS x y z _ intensity _ time _\nSIZE 4 4 4 1 4 1 8 1\nTYPE F F F U F U F U\n"
    header += f"COUNT 1 1 1 4 1 0 1 4\nWIDTH {len(records)}\nHEIGHT 1\nPOINTS {len(records)}\nDATA binary\n"
    path.write_bytes(header.encode() + records.tobytes() + bytes(100))


def make_cloud(times, points=LIDAR_POINTS):
    return DecodedCloud.from_fields(dict(zip(FIELD_NAMES, [*points.T, times], strict=True)))


@pytest.mark.parametrize(
    ("name", "write_file"),
    [
        *(("a.pcd", partial(write_pcd, encoding=encoding)) for encoding in list(Encoding)[:3]),
        ("a.PCD", write_padded_pcd),
        ("a.ply", partial(write_ply, encoding="ascii")),
        ("a.ply", partial(write_ply, encoding="binary_little_endian")),
        ("a.ply", partial(write_ply, encoding="binary_big_endian")),
        ("a.las", write_las),
        ("a.laz", write_las),
    ],
)
def test_read_cloud_reads_every_format_and_rejects_truncation(tmp_path, name, write_file):
    path = tmp_path / name
    write_file(path)
    cloud = read_cloud(path)
    np.testing.assert_allclose(cloud.points, LIDAR_POINTS, atol=1e-4)
    np.testing.assert_allclose(cloud.elapsed_s, ELAPSED_S, atol=1e-6)
    data = path.read_bytes()
    for byte_count in (3, 60, len(data) // 2):
        path.write_bytes(data[:byte_count])
        with pytest.raises(InputError, match=f"{name}: unreadable scan"):
            read_cloud(path)


def test_read_cloud_distinguishes_kitti_and_nuscenes_bins_of_ambiguous_size(tmp_path):
    LIDAR_POINTS.tofile(tmp_path / "kitti.bin")
    np.c_[LIDAR_POINTS, np.arange(len(LIDAR_POINTS)) % 32].astype("<f4").tofile(tmp_path / "nuscenes.bin")
    np.testing.assert_array_equal(read_cloud(tmp_path / "kitti.bin").points, LIDAR_POINTS)
    np.testing.assert_allclose(read_cloud(tmp_path / "nuscenes.bin").points, LIDAR_POINTS / (1, 1, 1, 255), rtol=1e-6)


def test_read_cloud_rejects_points_in_a_map_frame(tmp_path):
    with pytest.raises(InputError, match="not in a map's frame"):
        read_cloud(write_bin_scan(tmp_path, LIDAR_POINTS + 4e5))


@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize("dtype", ["<f4", "<f8"])
@pytest.mark.parametrize("column_count", [3, 4, 5, 6, 8])
def test_read_cloud_detects_bin_layout(tmp_path, column_count, dtype, is_shuffled):
    rng = np.random.default_rng(0)
    extra_columns = [rng.random(RAY_COUNT), np.linspace(0, 0.1, RAY_COUNT), np.arange(RAY_COUNT) % 16]
    rows = np.column_stack([cast_rays(ROOM_BOUNDS), *extra_columns, np.zeros((RAY_COUNT, 2))])[:, :column_count]
    if is_shuffled:
        rows = rng.permutation(rows)
    path = write_bin_scan(tmp_path, rows, dtype)
    expected = np.c_[rows, np.zeros(RAY_COUNT)][:, :4].astype(np.float32)
    np.testing.assert_array_equal(read_cloud(path).points, expected)
    np.testing.assert_array_equal(read_kitti_scan(path), expected)


def test_read_cloud_rejects_truncated_or_big_endian_bin(tmp_path):
    rows = np.c_[cast_rays(ROOM_BOUNDS), np.ones(RAY_COUNT)]
    for values, dtype in ((rows.ravel()[:-3], "<f4"), (rows.ravel()[:-5], "<f4"), (rows, ">f4")):
        with pytest.raises(InputError, match="--bin-fields"):
            read_cloud(write_bin_scan(tmp_path, values, dtype))


def test_read_cloud_reads_pcl_ply_and_rejects_ragged_text(tmp_path):
    points = cast_rays(ROOM_BOUNDS)[:2].astype("<f4")
    path = tmp_path / "scan.ply"
    vertex = "element vertex 2\nproperty float x\nproperty float y\nproperty float z\n"
    header = f"ply\nformat binary_little_endian 1.0\n{vertex}element face 0\nelement camera 1\nproperty float view_px\n"
    path.write_bytes(f"{header}end_header\n".encode() + points.tobytes() + bytes(4))
    np.testing.assert_array_equal(read_cloud(path).points[:, :3], points)
    path.write_text(f"ply\nformat ascii 1.0\n{vertex}end_header\n1 2 3\n-nan(ind) 0 0\n")
    assert read_cloud(path).points.tolist() == [[1, 2, 3, 0]]
    path.write_text(f"ply\nformat ascii 1.0\n{vertex}end_header\n1 2 3\n4 5 6 7\n")
    with pytest.raises(InputError, match="point 2 has 4 values"):
        read_cloud(path)


def test_read_cloud_limits_pcd_counts_and_drops_the_largest_float(tmp_path):
    header = "VERSION .5\nFIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nCOUNT 1 1 {}\nWIDTH 2\nHEIGHT 1\nPOINTS 2\nDATA ascii\n"
    path = tmp_path / "scan.pcd"
    path.write_text(header.format(1) + "3.4e38 3.4e38 0\n1 2 3\n")
    assert read_cloud(path).points.tolist() == [[1, 2, 3, 0]]
    path.write_text(header.format(5000))
    with pytest.raises(InputError, match="COUNT"):
        read_cloud(path)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    units_per_second=st.sampled_from([1, 1e3, 1e6, 1e9]),
    start_s=st.sampled_from([0, -0.05, -0.1]),
    timestamp_ns=st.sampled_from([0, 700_000_000, START_NS]),
    is_absolute=st.booleans(),
    is_integer=st.booleans(),
)
def test_point_times_are_independent_of_unit_and_origin(
    units_per_second, start_s, timestamp_ns, is_absolute, is_integer
):
    times = (ELAPSED_S + start_s + is_absolute * timestamp_ns / 1e9) * units_per_second
    if is_integer and units_per_second > 1e3:
        times = times.round().astype(np.int64)
    np.testing.assert_allclose(make_cloud(times).to_scan(timestamp_ns).offsets_s, ELAPSED_S + start_s, atol=2e-6)


@pytest.mark.parametrize(
    "times",
    [0 * ELAPSED_S, ELAPSED_S * np.nan, (ELAPSED_S + 1_700_000_063.95).astype("f4"), ELAPSED_S * 1e15],
    ids=["constant", "nan", "coarse", "too long"],
)
def test_unusable_point_times_are_dropped(times):
    assert make_cloud(times).to_scan(START_NS).offsets_s is None


@pytest.mark.parametrize(
    "times",
    [ELAPSED_S * 10, ELAPSED_S + 5000, (ELAPSED_S * 1e9).astype("u4")],
    ids=["fractions of a sweep", "another clock", "Ouster"],
)
def test_unusual_point_times_start_at_the_timestamp(times):
    np.testing.assert_allclose(make_cloud(times).to_scan(START_NS).offsets_s, ELAPSED_S, atol=1e-6)


def test_point_times_may_be_split_into_seconds_and_nanoseconds():
    seconds, nanoseconds = np.divmod(START_NS - 50_000_000 + (ELAPSED_S * 1e9).astype(int), 10**9)
    x, y, z, _ = LIDAR_POINTS.T
    cloud = DecodedCloud.from_fields({"x": x, "y": y, "z": z, "time_sec": seconds, "time_nsec": nanoseconds})
    np.testing.assert_allclose(cloud.to_scan(START_NS).offsets_s, ELAPSED_S - 0.05, atol=1e-6)


def test_invalid_returns_are_dropped_with_their_times():
    points = LIDAR_POINTS.copy()
    times = ELAPSED_S + START_NS / 1e9
    points[1, 0] = np.nan
    points[2, 2] = -np.inf
    points[3] = 0
    times[3] = 0
    points[4, 3] = np.nan
    scan = make_cloud(times, points).to_scan(START_NS)
    assert np.isfinite(scan.points).all()
    np.testing.assert_allclose(scan.offsets_s, np.delete(ELAPSED_S, [1, 2, 3]), atol=1e-6)
