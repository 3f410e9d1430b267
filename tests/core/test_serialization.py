from dataclasses import replace

import pytest
import tyro

from hyperframes_jax.cli.arguments import SetOption, parse_overrides
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.serialization import apply_overrides
from hyperframes_jax.finetuning.config import FinetuneConfig
from hyperframes_jax.training.config import TrainConfig


def apply_command_line(config, *arguments):
    def run_command(settings: SetOption = ()):
        return apply_overrides(config, parse_overrides(settings))

    return tyro.cli(run_command, args=arguments)


def test_apply_overrides_parses_nested_fields_as_their_types():
    lite = TrainConfig()
    words = "--set steps=1e4 learning-rate=1e-3 augment=False --set weights=3,1 losses.depth=2 model.heads=3"
    config = apply_command_line(lite, *words.split(), "model.value_width=18", "model.grid.shape=(40, 32)")
    model = replace(lite.model, heads=3, value_width=18, grid=replace(lite.model.grid, shape=(40, 32)))
    plain = {"steps": 10_000, "learning_rate": 1e-3, "augment": False, "weights": (3.0, 1.0)}
    assert repr(config) == repr(replace(lite, model=model, losses=replace(lite.losses, depth=2.0), **plain))
    assert apply_command_line(lite) == lite
    assert apply_command_line(FinetuneConfig(5), "--set", "objects=none", "boxes=2d") == FinetuneConfig(boxes="2d")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("lerning_rate=1", "did you mean learning_rate"),
        ("model.code=2", r"did you mean model\.codes"),
        ("codes=2", r"did you mean model\.codes"),
        ("steps=1.5", "steps must be an integer"),
        ("learning_rate=nan", "finite"),
        ("learning_rate=0,001", "finite"),
        ("augment=maybe", "true or false"),
        ("model.grid.shape=40", "2 values"),
        ("model=base", "group of settings"),
        ("model.codes=3", "must be even"),
        ("steps", "NAME=VALUE"),
    ],
)
def test_apply_overrides_names_invalid_setting(setting, message):
    with pytest.raises(InputError, match=message):
        apply_command_line(TrainConfig(), "--set", setting)
