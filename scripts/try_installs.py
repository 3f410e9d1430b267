"""Install the package as users do, into new environments outside the checkout, and run a small demo in each.

usage: python3 scripts/try_installs.py [PYTHON...]

Each Python (by default 3.12 to 3.14) gets a wheel built from the checkout, and then the git URL of its last commit.
Versions are resolved afresh, not read from the lock. Needs `uv` and `git` on the PATH.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SMALL_DEMO = ("--seconds", "2", "--steps", "1", "--drive-seconds", "0.5", "--objects", "0")


def install_and_run_demo(python: str, source: str, directory: Path) -> bool:
    programs = directory / "environment" / "bin"
    commands = (
        ["uv", "venv", "--quiet", "--python", python, programs.parent],
        ["uv", "pip", "install", "--quiet", "--python", programs.parent, source],
        [programs / "hyperframes", "demo", *SMALL_DEMO],
    )
    directory.mkdir()
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    succeeded = all(subprocess.call(command, cwd=directory, env=variables) == 0 for command in commands)
    return succeeded and "<video" in (directory / "hyperframes-demo" / "report.html").read_text("utf-8")


def main(pythons: list[str]) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(["uv", "build", "--quiet", "--out-dir", scratch, ROOT], check=True)  # by way of the sdist
        sources = {"wheel": str(next(Path(scratch).glob("*.whl"))), "git URL": f"git+{ROOT.as_uri()}"}
        trials = [(python, source_type) for python in pythons for source_type in sources]
        passed = [
            install_and_run_demo(python, sources[source_type], Path(scratch, str(n)))
            for n, (python, source_type) in enumerate(trials)
        ]
    for (python, source_type), succeeded in zip(trials, passed, strict=True):
        print(f"Python {python}, {source_type}: {'ran the demo' if succeeded else 'FAILED'}")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["3.12", "3.13", "3.14"]))
