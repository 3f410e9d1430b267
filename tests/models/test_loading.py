import json
import shutil

import jax
import numpy as np
import pytest

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.models.lidar_network import LidarForecastConfig
from hyperframes_jax.models.loading import (
    CameraNetworkConfig,
    FrustumNetworkConfig,
    PillarModel,
    SavedModel,
    load_model,
    read_model_type,
)
from hyperframes_jax.models.pillars.config import PillarConfig
from hyperframes_jax.models.weights import write_model
from hyperframes_jax.runtime.lifter import Lifter
from tests.support import ROOT

CHECKPOINTS_DIRECTORY = ROOT / "checkpoints"
SHIPPED_MODELS = [
    ("street", CameraNetworkConfig, "camera"),
    ("lidar-street", LidarForecastConfig, "lidar_forecaster"),
    ("pillars-kitti", PillarConfig, "pillars"),
    ("frustums-kitti", FrustumNetworkConfig, "frustums"),
]
ERROR_PATTERNS = {
    "street": "is a camera model.*hyperframes predict",
    "lidar-street": "is a LiDAR forecaster.*hyperframes predict",
    "pillars-kitti": "is a pillars model.*hyperframes lidar detect",
    "frustums-kitti": "is a frustums model.*hyperframes lidar lift",
}
LOADERS = {
    "street": SavedModel.load,
    "lidar-street": lambda path: load_model(path, LidarForecastConfig),
    "pillars-kitti": PillarModel.load,
    "frustums-kitti": Lifter.load,
}
MISMATCHED_PAIRS = [(expected, actual) for expected in LOADERS for actual in ERROR_PATTERNS if expected != actual]


@pytest.mark.parametrize(("expected", "actual"), MISMATCHED_PAIRS)
def test_loader_names_actual_model_type_and_its_command(expected, actual):
    with pytest.raises(InputError, match=ERROR_PATTERNS[actual]):
        LOADERS[expected](CHECKPOINTS_DIRECTORY / actual)


@pytest.mark.parametrize(("name", "config_type", "model_type"), SHIPPED_MODELS)
def test_load_model_migrates_a_config_without_model_type(tmp_path, name, config_type, model_type):
    legacy_directory = shutil.copytree(CHECKPOINTS_DIRECTORY / name, tmp_path / "legacy")
    legacy_values = json.loads((legacy_directory / "config.json").read_text())
    legacy_values.pop("model_type", None)
    (legacy_directory / "config.json").write_text(json.dumps(legacy_values))
    assert read_model_type(legacy_directory) == model_type
    config, weights = load_model(legacy_directory, config_type)

    write_model(tmp_path / "new", config, weights)
    assert json.loads((tmp_path / "new" / "config.json").read_text())["model_type"] == model_type
    reloaded_config, reloaded_weights = load_model(tmp_path / "new", config_type)
    assert reloaded_config == config
    jax.tree.map(np.testing.assert_array_equal, reloaded_weights, weights)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('{"model_type": "frustums", "pillar_m": 0.25}', "frustums"),
        ('{"model_type": "dinov2", "pillar_m": 0.25}', None),
        ('{"model_type": []}', None),
        ("[1]", None),
        ("{", None),
    ],
)
def test_read_model_type_prefers_the_stored_type_and_tolerates_invalid_files(tmp_path, content, expected):
    (tmp_path / "config.json").write_text(content)
    assert read_model_type(tmp_path) == expected
