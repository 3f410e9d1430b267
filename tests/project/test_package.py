import tomllib
import zipfile
from itertools import chain

from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

import hyperframes_jax
from tests.support import ROOT


def test_lock_satisfies_project_requirements():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    packages = tomllib.loads((ROOT / "uv.lock").read_text())["package"]
    locked = {package["name"]: package["version"] for package in packages}
    requirements = [*project["dependencies"], *chain.from_iterable(project["optional-dependencies"].values())]
    for requirement in map(Requirement, requirements):
        assert locked[canonicalize_name(requirement.name)] in requirement.specifier
    assert (ROOT / ".python-version").read_text().strip() in SpecifierSet(project["requires-python"])


def test_every_public_name_loads():
    assert {"import_rosbag", "import_video", "check_clip"} <= set(dir(hyperframes_jax))
    assert [getattr(hyperframes_jax, name).__name__ for name in hyperframes_jax.__all__] == hyperframes_jax.__all__


def test_wheel_contains_exactly_package_files(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        wheel_files = {name for name in archive.namelist() if ".dist-info/" not in name}
    paths = (
        path for path in (ROOT / "hyperframes_jax").rglob("*") if path.is_file() and "__pycache__" not in path.parts
    )
    assert wheel_files == {path.relative_to(ROOT).as_posix() for path in paths}
    data = ("weights/sim/model.safetensors", "weights/sim/config.json", "weights/depth.safetensors", "viz/report.css")
    assert {f"hyperframes_jax/{name}" for name in data} <= wheel_files
