import pytest

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.models.config import ModelConfig


def test_model_config_rejects_zero_context_width():
    with pytest.raises(InputError, match="context_width must be an integer from 1"):
        ModelConfig(context_width=0)
