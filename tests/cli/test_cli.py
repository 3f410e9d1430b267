import subprocess
import sys

import pytest

from hyperframes_jax.cli.main import COMMANDS, main


@pytest.mark.parametrize("command", COMMANDS)
def test_help_loads_no_jax(command):
    program = (
        "import sys\nfrom hyperframes_jax.cli.main import main\n"
        f"try: main([{command!r}, '--help'])\nfinally: assert 'jax' not in sys.modules"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert "usage" in result.stdout


@pytest.mark.parametrize("command", [["teach"], ["depth"], ["prepare"], ["predict", "--model", "sim"], ["pretrain"]])
def test_main_names_missing_input_and_writes_nothing(command, tmp_path, capsys):
    assert main([*command, str(tmp_path / "absent"), "--out", str(tmp_path / "out")]) == 2
    assert "absent" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_main_lists_commands_for_unknown_name(capsys):
    assert main(["forecast"]) == 2
    assert "predict" in capsys.readouterr().err
