"""A program written for any release still runs. `released_interface.py` records each release's interface."""

import json

import pytest

from tests.support.released_interface import (
    STORED,
    describe_commands,
    describe_configs,
    describe_parameters,
    resolve_path,
)


@pytest.fixture(params=sorted(STORED.glob("*-interface.json")), ids=lambda path: path.name)
def released(request):
    return json.loads(request.param.read_text())


def list_required(arguments):
    return {name for name, argument in arguments.items() if argument["required"]}


def test_commands_accept_released_arguments(released):
    commands = describe_commands()
    assert len(released["commands"]) > 30
    for command, expected in released["commands"].items():
        actual = commands[command]
        assert expected.keys() <= actual.keys(), command
        assert list_required(actual) <= list_required(expected), command
        for name, argument in expected.items():
            assert actual[name]["takes_value"] == argument["takes_value"], f"{command} {name}"


def test_released_names_accept_released_parameters(released):
    assert len(released["names"]) > 200
    for path, expected in released["names"].items():
        actual = describe_parameters(resolve_path(path))
        if expected is None:
            continue
        expected_positional, actual_positional = (
            [name for name, kind, _ in parameters if kind != "KEYWORD_ONLY"] for parameters in (expected, actual)
        )
        expected_required, actual_required = (
            {name for name, _, required in parameters if required} for parameters in (expected, actual)
        )
        assert actual_positional[: len(expected_positional)] == expected_positional, path
        assert {name for name, *_ in expected} <= {name for name, *_ in actual}, path
        assert actual_required <= expected_required, path


def test_configs_keep_released_fields(released):
    configs = describe_configs()
    for name, expected in released["configs"].items():
        assert set(expected) <= set(configs[name]), name
