"""A short check of an installation, which CI also runs on the oldest supported Python."""

import json
import pkgutil
import subprocess
import sys
import tarfile
from importlib import import_module

import pytest

import hyperframes_jax
from tests.support import ROOT

pytestmark = pytest.mark.slow

TRAINING_AND_CLOUD_MODULES = {
    *("array_record", "gcsfs", "google.cloud", "grain", "orbax.checkpoint", "tensorboardX", "tensorflow_datasets"),
    *("hyperframes_jax.teachers", "hyperframes_jax.training"),
}
INFERENCE_PROGRAM = """
import json, sys
import hyperframes_jax as hf

plans = hf.plan_clip("clip", "camera", "plan", "car")
hf.LidarForecaster.load("lidar-forecaster", hf.Clip.open("clip").base_from_lidar)
hf.PillarDetector.load("pillars"), hf.Lifter.load("frustums"), hf.predict, hf.export_model, hf.run_node
print(json.dumps({"plan_count": len(plans), "modules": list(sys.modules)}))
"""


def test_every_module_imports():
    """Before Python 3.14, an import evaluates all annotations."""
    names = [module.name for module in pkgutil.walk_packages(hyperframes_jax.__path__, "hyperframes_jax.")]
    assert len(names) > 100
    assert [import_module(name).__name__ for name in names] == names


def test_inference_imports_no_training_or_cloud_library(tmp_path, monkeypatch):
    with tarfile.open(ROOT / "tests" / "stored" / "0.1.0-models.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.setenv("HYPERFRAMES_MODELS", "models")
    output = subprocess.check_output([sys.executable, "-c", INFERENCE_PROGRAM], cwd=tmp_path, text=True)
    result = json.loads(output.splitlines()[-1])
    assert result["plan_count"] == 7 and (tmp_path / "plan" / "video.mp4").stat().st_size > 0
    assert not TRAINING_AND_CLOUD_MODULES.intersection(result["modules"])
