"""Install the locked dependencies into .venv with uv, then run the demo or the tests.

usage: python3 scripts/run.py demo [ARGUMENTS OF hyperframes demo]
       python3 scripts/run.py test [ARGUMENTS OF pytest]
       python3 scripts/run.py install

Any Python 3 can run this script. uv supplies the version in .python-version, or the one in $UV_PYTHON.
"""

# Old interpreters must be able to parse this file, so it avoids recent syntax.

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
UV_ENVIRONMENT = ROOT / ".uv"
UV_PROGRAMS = UV_ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")
MIN_UV_VERSION = (0, 10)  # as `required-version` in pyproject.toml
PYTEST_WORKERS = ["--numprocesses=2", "--dist=loadfile", "--no-loadscope-reorder"]
UV_ARGUMENTS = {
    "install": ["sync", "--inexact"],
    "demo": ["run", "hyperframes", "demo"],
    "test": ["run", "--extra=reference", "python", "-m", "pytest", *PYTEST_WORKERS],
}


def is_supported_uv(program: str) -> bool:
    output = subprocess.run([program, "--version"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL).stdout
    return tuple(map(int, re.findall(rb"\d+", output)[:2])) >= MIN_UV_VERSION


def find_or_install_uv() -> str:
    """Return the path of a recent uv. If there is none on the PATH, install one into `UV_ENVIRONMENT`."""
    for program in (shutil.which("uv"), shutil.which("uv", path=str(UV_PROGRAMS))):
        if program and is_supported_uv(program):
            return program
    print(f"Installing uv into {UV_ENVIRONMENT}.", flush=True)
    create = [sys.executable, "-m", "venv", "--clear", str(UV_ENVIRONMENT)]
    install = [str(UV_PROGRAMS / "python"), "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "uv"]
    if subprocess.call(create) or subprocess.call(install):
        sys.exit("Could not install uv. On Debian and Ubuntu, install python3-venv; or put your own uv on the PATH.")
    return str(UV_PROGRAMS / "uv")


def main(argv: "list[str]") -> int:
    command, *arguments = argv or ["--help"]
    if command not in UV_ARGUMENTS:
        print(__doc__)
        return 0 if command in ("-h", "--help") else 2
    subcommand, *options = UV_ARGUMENTS[command]
    uv = find_or_install_uv()
    if command != "demo":  # the demo's paths are relative to the caller's directory
        os.chdir(ROOT)
    os.environ.pop("VIRTUAL_ENV", None)  # uv would warn that it uses .venv instead
    # Replacing this process passes signals and the exit status through.
    os.execv(uv, [uv, subcommand, f"--project={ROOT}", "--frozen", "--extra=dev", *options, *arguments])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
