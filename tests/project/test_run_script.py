"""`scripts/run.py` hands over to uv."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT


@pytest.mark.parametrize(
    ("command", "expected_program", "runs_in_root"),
    [("demo", "hyperframes demo", False), ("test", "--extra=reference python -m pytest", True)],
)
def test_run_script_passes_arguments_and_status_through(tmp_path, command, expected_program, runs_in_root):
    fake_uv = tmp_path / "uv"
    fake_uv.write_text('#!/bin/sh\n[ "$1" = --version ] && echo uv 0.14.1 && exit\npwd -P\nprintf "%s\\n" "$@"\nexit 7')
    fake_uv.chmod(0o755)
    result = subprocess.run(
        [sys.executable, ROOT / "scripts" / "run.py", command, "-m", "not slow"],
        cwd=tmp_path,
        env=os.environ | {"PATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    directory, *arguments = result.stdout.splitlines()
    assert result.returncode == 7
    assert Path(directory) == (ROOT if runs_in_root else tmp_path.resolve())
    assert arguments[:3] == ["run", f"--project={ROOT}", "--frozen"] and arguments[-2:] == ["-m", "not slow"]
    assert expected_program in " ".join(arguments)
