"""Robot files."""

import pytest

from hyperframes_jax import InputError
from hyperframes_jax.planning.robot import Robot, load_robot

ROBOT_YAML = "drive: differential\nlength_m: 0.8  # with the bumper\nwidth_m: 0.6\nmax_speed_mps: 2\n"


@pytest.mark.parametrize(
    "text",
    [
        ROBOT_YAML,
        "\ufeff---\r\n" + ROBOT_YAML.replace("\n", "\r\n").upper(),
        '{"drive": "differential", "length_m": "0.8", "width_m": 6e-1, "max_speed_mps": 2}',
    ],
)
def test_load_robot_accepts_yaml_variants_and_json(tmp_path, text):
    (tmp_path / "robot.yaml").write_bytes(text.encode())
    assert load_robot(tmp_path / "robot.yaml") == Robot("differential", 0.8, 0.6, 2.0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ROBOT_YAML + "max_sped: 1", "line 5: no setting 'max_sped'; the nearest is max_speed_mps"),
        (ROBOT_YAML + "width_m: 1", "width_m is given twice"),
        (ROBOT_YAML.replace("0.6", "0,6"), "line 3: width_m is '0,6'"),
        (ROBOT_YAML.replace("0.6", "600"), "width_m must be from 0.05 to 10"),
        (ROBOT_YAML.replace("0.6", "[1, 2]"), "not a single value"),
        (ROBOT_YAML.replace("differential", "bicycle"), "wheelbase_m"),
        (ROBOT_YAML.replace("differential", "tank"), "drive must be one of"),
        ("drive: holonomic", "lacks length_m, width_m, max_speed_mps"),
        ("", "holds lines such as"),
        ("drive: [", "robot.yaml"),
    ],
)
def test_from_file_reports_cause_of_invalid_file(tmp_path, text, message):
    (tmp_path / "robot.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        Robot.from_file(tmp_path / "robot.yaml")
