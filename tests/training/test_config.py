"""The limits of config values, and config files."""

import json
import subprocess
import sys
from dataclasses import asdict, replace

import pytest

from hyperframes_jax import InputError
from hyperframes_jax.core.serialization import apply_overrides, read_dataclass
from hyperframes_jax.models.config import ModelConfig
from hyperframes_jax.training.config import TrainConfig, load_config

INTEGER_FIELDS = [name for name, value in vars(ModelConfig()).items() if type(value) is int]


@pytest.mark.parametrize(
    "setting",
    [
        *(f"model.{name}=1e9" for name in INTEGER_FIELDS),
        *(f"model.{name}=-1" for name in INTEGER_FIELDS),
        "model.horizon.length_s=1e6",
        "model.horizon.step_s=1e-9",
        "model.horizon.step_s=0",
        "model.horizon.step_s=5",
        "model.grid.cell_m=1e-9",
        "model.grid.shape=4096,4096",
        "model.image_dilations=1e9",
        "model.smallest_mover_m=1e9",
        "batch_size=1e9",
        "preview_frames=1e9",
        "held_out_examples=1e9",
        "steps=1e30",
    ],
)
def test_apply_overrides_rejects_sizes_beyond_the_limits(setting):
    name, value = setting.split("=")
    with pytest.raises(InputError, match=name.rpartition(".")[2]):
        apply_overrides(TrainConfig(), {name: value})


def test_model_config_limits_products_of_sizes():
    with pytest.raises(InputError, match="parameters"):
        ModelConfig(layers=64, query_width=4096, mlp_width=16384)
    assert ModelConfig(layers=24, query_width=1024, mlp_width=4096, codes=16384).layers == 24


@pytest.mark.parametrize("change", [{"codes": 1e9}, {"horizon": {"length_s": 1e6}}])
def test_read_dataclass_limits_a_stored_model_config(tmp_path, change):
    (tmp_path / "config.json").write_text(json.dumps({"format_version": 1, **asdict(ModelConfig()), **change}))
    with pytest.raises(InputError, match="must be"):
        read_dataclass(tmp_path / "config.json", ModelConfig, 1)


def test_load_config_executes_a_file_and_reports_its_errors(tmp_path):
    path = tmp_path / "config.py"
    header = "from hyperframes_jax.training.config import TrainConfig\n"
    path.write_text(header + "config = TrainConfig(steps=7)")
    assert load_config(path) == replace(load_config("lite"), steps=7)
    for line, message in (("config = TrainConfig(stpes=7)", "line 2.*stpes"), ("x = 1", "must define `config`")):
        path.write_text(header + line)
        with pytest.raises(InputError, match=message):
            load_config(path)


def test_config_module_imports_no_jax():
    program = "import sys, hyperframes_jax.training.config; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
