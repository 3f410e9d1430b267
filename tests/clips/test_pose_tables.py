"""Pose files give the same poses in every format, and an invalid or ambiguous one raises `InputError`."""

import json
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from hyperframes_jax import InputError
from hyperframes_jax.clips.pose_tables import read_pose_table
from hyperframes_jax.geometry.poses import make_planar_pose, make_pose
from hyperframes_jax.geometry.text_files import MAX_LINE_CHARACTERS, MAX_TABLE_BYTES

COLUMN_NAMES = ["time", "x", "y", "z", "qx", "qy", "qz", "qw"]
TIMES_NS = [1_700_000_000_000_000_001 + index * 100_000_001 for index in range(3)]
TIME_TEXTS = [f"{time_ns // 10**9}.{time_ns % 10**9:09}" for time_ns in TIMES_NS]
POSITIONS = np.array([[500000.123456789, 5412345.987654321, -1.234]]) + np.arange(3)[:, None]
QUATERNIONS = Rotation.random(3, rng=0).as_quat()
POSES = make_pose(Rotation.from_quat(QUATERNIONS).as_matrix(), POSITIONS)
ROWS = [
    [time_text, *map(repr, [*position, *quaternion])]
    for time_text, position, quaternion in zip(TIME_TEXTS, POSITIONS.tolist(), QUATERNIONS.tolist(), strict=True)
]
DETERMINISTIC_SETTINGS = settings(max_examples=150, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def pose_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("poses") / "我的 数据"
    directory.mkdir()
    return directory


def read_pose_text(directory, text, name="位姿 1.csv"):
    (directory / name).write_bytes(text.encode())
    return read_pose_table(directory / name)


def assert_expected_poses(table, expected_times_ns=TIMES_NS):
    assert (None if table.times_ns is None else table.times_ns.tolist()) == expected_times_ns
    np.testing.assert_array_equal(table.poses[:, :3, 3], POSITIONS)
    np.testing.assert_allclose(table.poses, POSES, rtol=0, atol=1e-12)


@DETERMINISTIC_SETTINGS
@given(
    column_order=st.none() | st.permutations(range(8)),
    delimiter=st.sampled_from([",", ", ", ";", " ; ", "\t", " ", "   "]),
    decimal_mark=st.sampled_from(".,"),
    convert_case=st.sampled_from([str.lower, str.upper, str.title]),
    byte_order_mark=st.sampled_from(["", "\ufeff"]),
    title=st.sampled_from(
        ["", "Run 3 of the yard robot, recorded on Monday by us\n", "# made 2024-01-01\n", "轨迹;;\n"]
    ),
    header_prefix=st.sampled_from(["", "# "]),
    row_separator=st.sampled_from(["\n", "\n\n", "\n# a pause, of 2.5 s\n", " # good, 1;2\n", "\n,,,\n"]),
    line_ending=st.sampled_from(["\n", "\r\n", "\r"]),
    is_quoted=st.booleans(),
)
def test_read_pose_table_gives_the_same_poses_in_every_text_dialect(
    pose_directory,
    column_order,
    delimiter,
    decimal_mark,
    convert_case,
    byte_order_mark,
    title,
    header_prefix,
    row_separator,
    line_ending,
    is_quoted,
):
    cell_template = '"{}"' if is_quoted or decimal_mark in delimiter else "{}"
    indices = column_order or range(8)
    lines = [
        delimiter.join(cell_template.format(row[index].replace(".", decimal_mark)) for index in indices) for row in ROWS
    ]
    header = ""
    if column_order:
        header = header_prefix + delimiter.join(convert_case(COLUMN_NAMES[index]) for index in indices) + "\n"
    text = byte_order_mark + (title + header + row_separator.join(lines)).replace("\n", line_ending)
    assert_expected_poses(read_pose_text(pose_directory, text))


@DETERMINISTIC_SETTINGS
@given(st.data())
def test_corrupted_file_gives_finite_poses_or_an_input_error(pose_directory, data):
    csv_text = "\n".join(map(",".join, [COLUMN_NAMES, *ROWS]))
    json_text = json.dumps([dict(zip(COLUMN_NAMES, row, strict=True)) for row in ROWS])
    text, name = data.draw(st.sampled_from([(csv_text, "a.csv"), (json_text, "a.json")]))
    offset = data.draw(st.integers(0, len(text)))
    deleted_count = data.draw(st.integers(0, 30))
    inserted_text = data.draw(st.text('0e-.,;"#[]{}\n\t\0n²', max_size=4))
    with suppress(InputError):
        table = read_pose_text(pose_directory, text[:offset] + inserted_text + text[offset + deleted_count :], name)
        assert np.isfinite(table.poses).all()


@pytest.mark.parametrize(
    ("header", "row_template"),
    [
        ("time,x,y,yaw", "{s},1,2,{rad}"),
        (",Timestamp,X_mm,Y_mm,theta_deg,vel_x,note", '0,{s},1000,2000,30,9,"a, b\nc"'),
        ("t [ns] x [cm] y (cm) yaw [°]", "{ns} 100 200 30"),
        ("time;x;y;yaw\nns;m;m;deg", "{ns};1;2;30"),
        ("easting,northing,yaw,datetime", "1,2,{rad},2023-11-14 23:13:20.000000001+01:00"),
        ("sec,nanosec,posX,posY,roll,pitch,yaw", "1700000000,1,1,2,0,0,{rad}"),
        (
            "%time,field.header.seq,field.header.stamp,field.header.frame_id,field.pose.pose.position.x,"
            "field.pose.pose.position.y,field.pose.pose.orientation.x,field.pose.pose.orientation.y,"
            "field.pose.pose.orientation.z,field.pose.pose.orientation.w,field.twist.twist.linear.x",
            "5,0,{ns},,1,2,0,0,{sin},{cos},9",
        ),
        ("Time,header.stamp.secs,header.stamp.nsecs,pose.x,pose.y,pose.theta", "5.5,1700000000,1,1,2,{rad}"),
        ("#time(ns),px,py,pz,qw,qx,qy,qz,vx,bwx", "{ns},1,2,0,{cos},0,0,{sin},9,9"),
    ],
)
def test_read_pose_table_takes_columns_and_units_from_the_header(pose_directory, header, row_template):
    yaw = np.pi / 6
    row = row_template.format(s=TIME_TEXTS[0], ns=TIMES_NS[0], rad=yaw, sin=np.sin(yaw / 2), cos=np.cos(yaw / 2))
    table = read_pose_text(pose_directory, f"{header}\n{row}")
    assert table.times_ns.tolist() == TIMES_NS[:1]
    np.testing.assert_allclose(table.poses[0], make_planar_pose(1, 2, yaw), atol=1e-12)


def test_read_pose_table_uses_ros_euler_angles_and_infers_the_posed_frame(pose_directory):
    table = read_pose_text(pose_directory, "x,y,z,roll_deg,pitch_deg,yaw_deg\n0,0,0,90,0,90")
    np.testing.assert_allclose(table.poses[0, :3, :3], [[0, 0, 1], [1, 0, 0], [0, 1, 0]], atol=1e-12)
    assert table.times_ns is None
    assert table.frame is None
    assert read_pose_text(pose_directory, "x y yaw\n0 0 0").frame == "base"
    euroc_text = "t,p_RS_R_x,p_RS_R_y,p_RS_R_z,q_RS_w,q_RS_x,q_RS_y,q_RS_z\n0,0,0,0,1,0,0,0"
    assert read_pose_text(pose_directory, euroc_text).frame == "body"


@pytest.mark.parametrize("unit_ns", [1, 10**3, 10**6])
def test_read_pose_table_infers_the_unit_of_unix_times(pose_directory, unit_ns):
    times_ns = [time_ns // 10**6 * 10**6 for time_ns in TIMES_NS]
    lines = [" ".join([str(time_ns // unit_ns), *row[1:]]) for time_ns, row in zip(times_ns, ROWS, strict=True)]
    assert_expected_poses(read_pose_text(pose_directory, "\n".join(lines)), times_ns)


def test_read_pose_table_reads_common_json_layouts(pose_directory):
    records = list(zip(TIMES_NS, POSITIONS.tolist(), QUATERNIONS.tolist(), strict=True))
    ros_messages = [
        {"stamp": time_ns, "pose": {"position": position, "orientation": dict(zip("xyzw", quaternion, strict=True))}}
        for time_ns, position, quaternion in records
    ]
    scalar_first_records = [
        {"time_ns": time_ns, "translation": position, "q_wxyz": [quaternion[3], *quaternion[:3]]}
        for time_ns, position, quaternion in records
    ]
    matrix_records = [
        {"timestamp": time_ns, "pose": matrix} for time_ns, matrix in zip(TIMES_NS, POSES.tolist(), strict=True)
    ]
    for document in (
        ros_messages,
        {"name": "yard", "poses": scalar_first_records},
        {"frames": matrix_records},
        {"timestamps": TIMES_NS, "poses": POSES.tolist()},
        [[time_ns, *position, *quaternion] for time_ns, position, quaternion in records],
    ):
        assert_expected_poses(read_pose_text(pose_directory, json.dumps(document), "poses.JSON"))
    assert_expected_poses(read_pose_text(pose_directory, json.dumps(POSES.tolist()), "poses.json"), None)
    decimal_rows = ",".join(f"[{','.join(row)}]" for row in ROWS)
    assert_expected_poses(read_pose_text(pose_directory, f"[{decimal_rows}]", "poses.json"))


def test_read_pose_table_reads_numpy_arrays(tmp_path):
    path = tmp_path / "poses.npy"
    for array in (POSES, POSES[:, :3], POSES.reshape(3, 16)):
        np.save(path, array)
        assert_expected_poses(read_pose_table(path), None)
    np.save(path, np.rec.fromarrays([TIMES_NS, *POSITIONS.T, *QUATERNIONS.T], names=COLUMN_NAMES))
    assert_expected_poses(read_pose_table(path))
    for array in (np.zeros((3, 3)), np.array([{}]), np.float64(1)):
        np.save(path, array)
        with pytest.raises(InputError, match=r"poses\.npy"):
            read_pose_table(path)


def test_read_pose_table_reads_a_directory_of_matrices(tmp_path):
    np.save(tmp_path / "poses.npy", np.float64(1))
    np.savetxt(tmp_path / "intrinsics.txt", np.eye(3))
    for number, pose in zip((2, 10, 11), POSES, strict=True):
        np.savetxt(tmp_path / f"frame-{number}.pose.txt", pose, delimiter="\t ")
    table = read_pose_table(tmp_path)
    assert_expected_poses(table, None)
    assert table.names[0] == "frame-2.pose.txt"
    np.savetxt(tmp_path / "frame-10.pose.txt", np.full((4, 4), -np.inf))
    with pytest.raises(InputError, match=r"frame-10.*'-inf' is not a finite number"):
        read_pose_table(tmp_path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("nan nan nan nan nan nan nan nan\n1 0 0 0 0 0 0 1", "line 1: 'nan' is not a finite number"),
        ("time,x,y,yaw\n0,0,0,0\n1,,0,0", "line 3: a value is missing"),
        ("time,x,y,yaw\n0,0,0,0\n1,0,0", "line 3: has 3 values"),
        ("time,x,y,yaw\n0,0,0,45", "yaw_deg or yaw_rad"),
        ("time,x,y,heading\n0,0,0,1", "anticlockwise"),
        ("time,x,y,yaw [grad]\n0,0,0,1", "has a unit that is not one of"),
        ("time,x,odom_x,y,yaw\n0,0,1,0,0", "could both be x"),
        ("time;x;y;yaw\n0;1,234;0;0", "no mark between thousands"),
        ("time;x;y;yaw\n0,5;1.234;0;0", "one kind of decimal mark"),
        ("time,x,y,yaw\n04/03/2024 10:00:01,0,0,0", "nor a date such as"),
        ("time,x,y,yaw\n1200000000000,0,0,0\n1200100000000,0,0,0", "name its unit"),
        ("0 1 2 0.5", "without a header"),
        ("1 0 0 0 0 1 0 0 0 0 1 0 5 5 5 1", "row by row"),
        ('[{"t": 0, "position": [0, 0, 0], "rotation": [1, 0, 0, 0]}]', "whether w comes first or last"),
        ('[{"t": 0, "x": NaN, "y": 0, "yaw": 0}]', "pose 0: 'NaN' is not a finite number"),
        ('[{"transform_matrix": [1]}]', "its poses need"),
        ("[]", "holds no poses"),
        pytest.param("[" * 10**5, "not valid JSON", id="deep"),
        pytest.param("1 " * MAX_LINE_CHARACTERS, "longer than", id="long"),
    ],
)
def test_read_pose_table_names_an_invalid_or_ambiguous_file_and_the_cause(pose_directory, text, cause):
    with pytest.raises(InputError, match=f"bad.*{cause}"):
        read_pose_text(pose_directory, text, "bad.json" if text[0] == "[" else "bad.csv")


@pytest.mark.parametrize("name", ["huge.txt", "huge.json", "huge.npy"])
def test_read_pose_table_rejects_a_file_above_the_size_limit(tmp_path, name):
    with (tmp_path / name).open("wb") as file:
        file.truncate(MAX_TABLE_BYTES + 1)
    with pytest.raises(InputError, match="limit of 256 MiB"):
        read_pose_table(tmp_path / name)


def test_read_pose_table_rejects_spreadsheet_day_counts(tmp_path):
    def read_regular_times(time_heading, interval):
        rows = "".join(f"{45322.5 + index * interval},{index},0,0\n" for index in range(5))
        return read_pose_text(tmp_path, f"{time_heading},x,y,yaw\n{rows}", "a.csv").times_ns

    with pytest.raises(InputError, match="spreadsheet's count of days"):
        read_regular_times("time", 0.1 / 86400)
    assert np.ptp(read_regular_times("time", 0.25)) == 10**9
    assert len(read_regular_times("time_s", 1e-5)) == 5
