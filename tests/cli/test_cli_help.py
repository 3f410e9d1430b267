"""The help text of every command."""

import re
from pathlib import Path

import pytest

from hyperframes_jax.cli import lidar, main
from hyperframes_jax.cli.arguments import parse_arguments
from hyperframes_jax.finetuning.config import FinetuneConfig
from hyperframes_jax.training.config import PRESETS

IMPORTERS = ("rosbag", "images", "video", "kitti", "nuscenes", "av2", "scans", "labels")
COMMANDS = [
    *main.COMMANDS.keys() - {"lidar"},
    *(f"lidar {name}" for name in lidar.COMMANDS),
    *(f"import {name}" for name in IMPORTERS),
]


@pytest.fixture
def read_help(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")
    monkeypatch.setattr(main, "tune_process", lambda: None)

    def run_command(command):
        with pytest.raises(SystemExit) as exit_info:
            main.main([*command.split(), "--help"])
        assert exit_info.value.code == 0
        return " ".join(re.sub(r"\x1b\[[\d;]*m|[│|] ", " ", capsys.readouterr().out).split())

    return run_command


@pytest.mark.parametrize("command", sorted(COMMANDS))
def test_help_shows_no_none_and_pairs_negative_flags(read_help, command):
    text = read_help(command)
    assert not re.search(r"\{None|None\}|default: None", text)
    for name in re.findall(r"--no-([\w-]+)", text):
        assert f"--{name}, --no-{name}" in text


def test_help_shows_config_defaults(read_help):
    text = read_help("finetune")
    for name in ("frames", "steps", "learning_rate", "seed"):
        assert re.search(rf"--{name.replace('_', '-')} [A-Z]+ [^(]*\(default: {getattr(FinetuneConfig, name)}\)", text)
    defaults = re.findall(r"(\d+) for lite", read_help("pretrain"))
    assert defaults == [str(PRESETS["lite"].steps), str(PRESETS["lite"].checkpoint_every)]


def test_parse_arguments_accepts_values_and_none_for_optional_arguments():
    def echo_arguments(path: Path | None = None, size: tuple[int, int] | None = (1, 2)):
        return path, size

    assert parse_arguments(echo_arguments, ["--path", "a", "--size", "3", "4"], "test") == (Path("a"), (3, 4))
    assert parse_arguments(echo_arguments, ["--path", "None", "--size", "None"], "test") == (None, None)
