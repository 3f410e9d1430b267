"""Describe the public interface: command flags, documented names and their parameters, and config fields.

    python -m tests.support.released_interface

writes `tests/stored/VERSION-interface.json`. The file of a released version never changes.
"""

import argparse
import ast
import inspect
import json
import re
import warnings
from dataclasses import fields, is_dataclass
from enum import Enum
from importlib import import_module
from importlib.metadata import version
from unittest import mock

import tyro

import hyperframes_jax as hf
from hyperframes_jax.cli import lidar, main
from tests.support import ROOT

STORED = ROOT / "tests" / "stored"
PATHS_IN_PROSE = (
    "clips.box_files:read_box_file",
    "clips.label_files:read_label_file",
    "clips.pose_tables:read_pose_table",
    "geometry.calibration:read_calibration",
    "teachers.depth_pretraining:train_depth_model",
    "teachers.lidar.teacher:teach",
    "cli.process:tune_process",
    "lidar.odometry.clips:lidar_odometry",
    "runtime.export.files:export_model",
    "runtime.prediction:predict",
    "runtime.ros:NodeOptions",
    "runtime.ros:run_node",
)
PATHS_IN_CONFIG_FILES = ("finetuning.config:FinetuneConfig", "geometry.grid:Grid", "training.config:load_config")


class ParserCaptured(Exception):
    """Stops a command before it parses its arguments. `args[0]` is its parser."""


def capture_parser(command):
    def raise_parser(target, *, config=(), **_):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            raise ParserCaptured(tyro.extras.get_parser(target, config=config))

    with mock.patch.object(tyro, "cli", raise_parser), mock.patch.object(main, "tune_process"):
        try:
            main.main(command.split())
        except ParserCaptured as captured:
            return captured.args[0]
    raise AssertionError(f"`hyperframes {command}` built no parser")


def describe_parser(command, parser):
    """Yield the arguments of `command` and of its subcommands. Positional arguments are keyed by their index."""
    arguments = {}
    positional = (action for action in parser._actions if not action.option_strings)
    names = {id(action): [str(index)] for index, action in enumerate(positional)}
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for name, subparser in action.choices.items():
                yield from describe_parser(f"{command} {name}", subparser)
        elif action.help != argparse.SUPPRESS and "--help" not in action.option_strings:
            for name in action.option_strings or names[id(action)]:
                arguments[name] = {"takes_value": action.nargs != 0, "required": bool(action.required)}
    yield command, arguments


def describe_commands():
    commands = [name for name in main.COMMANDS if name != "lidar"] + [f"lidar {name}" for name in lidar.COMMANDS]
    return dict(entry for command in commands for entry in describe_parser(command, capture_parser(command)))


def resolve_path(path):
    """Return the object at `module:name` or `module:name.member`. An empty module is the top-level package."""
    module, _, names = path.partition(":")
    value = import_module(f"hyperframes_jax.{module}".rstrip("."))
    for name in names.split("."):
        value = getattr(value, name)
    return value


def describe_parameters(value):
    """Return `[name, kind, required]` for each parameter, or None if `value` has no signature to keep."""
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Enum | Exception)):
        return None
    return [
        [parameter.name, parameter.kind.name, parameter.default is parameter.empty]
        for parameter in inspect.signature(value).parameters.values()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]


def read_documented_code():
    """Return the code blocks and code spans of the README and the docs, and the notebooks' source."""
    pages = "\n".join(path.read_text("utf-8") for path in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")))
    cells = [cell for path in ROOT.glob("colabs/*.ipynb") for cell in json.loads(path.read_bytes())["cells"]]
    notebook_code = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    return "\n".join([*re.findall(r"```.*?```|`[^`]+`", pages, re.DOTALL), *notebook_code])


def describe_names():
    code = read_documented_code()
    paths = [f":{name}" for name in hf.__all__] + [*PATHS_IN_PROSE, *PATHS_IN_CONFIG_FILES]
    for line in re.findall(r"^from hyperframes_jax\..*", code, re.MULTILINE):
        (statement,) = ast.parse(line).body
        paths += [f"{statement.module.removeprefix('hyperframes_jax.')}:{alias.name}" for alias in statement.names]
    documented_members = set(re.findall(r"[.`](\w+)", code))
    for path in list(paths):
        if inspect.isclass(value := resolve_path(path)):
            members = (name for name in vars(value) if not name.startswith("_"))
            paths += [f"{path}.{name}" for name in members if name in documented_members or issubclass(value, Enum)]
    return {path: describe_parameters(resolve_path(path)) for path in sorted(set(paths))}


def list_fields(config, prefix=""):
    """Yield the dotted names that `--set` takes."""
    for field in fields(config):
        yield prefix + field.name
        if is_dataclass(value := getattr(config, field.name)):
            yield from list_fields(value, f"{prefix}{field.name}.")


def describe_configs():
    from hyperframes_jax.training.lidar_config import LidarForecastTrainConfig

    configs = {"forecaster": LidarForecastTrainConfig, "pillars": hf.PillarTraining, "frustums": hf.FrustumTraining}
    configs |= {"pretrain": hf.TrainConfig, "teacher": hf.TeacherConfig}
    return {name: sorted(list_fields(config())) for name, config in configs.items()}


def write_interface():
    sections = {"commands": describe_commands(), "names": describe_names(), "configs": describe_configs()}
    blocks = [
        f'"{section}": {{\n' + ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        for section, entries in sections.items()
    ]
    path = STORED / f"{version('hyperframes-jax')}-interface.json"
    path.write_text("{\n" + "\n},\n".join(blocks) + "\n}\n}\n")
    print(f"Wrote {path}")


if __name__ == "__main__":
    write_interface()
