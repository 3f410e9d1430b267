import jax
import numpy as np
import pytest

from hyperframes_jax.models import compilation, ops
from hyperframes_jax.models.compilation import PLAIN_JAX_VARIABLE, jit_with_trace_cache


@pytest.fixture
def cache_directory(tmp_path):
    previous_directory = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    yield tmp_path
    jax.config.update("jax_compilation_cache_dir", previous_directory)


def test_trace_cache_reuses_only_intact_traces_with_the_same_key_and_shapes(cache_directory):
    traced_gains = []

    def run_and_count_traces(gain, values, power=2):
        def scale_power(arrays, power):
            traced_gains.append(gain)
            return {"y": gain * arrays["x"] ** power}

        actual = jit_with_trace_cache(scale_power, gain, static_argnums=(1,))({"x": values}, power)["y"]
        np.testing.assert_allclose(actual, gain * values**power)
        return len(traced_gains)

    values = np.arange(3, dtype=np.float32)
    assert run_and_count_traces(2, values) == 1
    assert run_and_count_traces(2, values + 1) == 1
    assert run_and_count_traces(3, values) == 2
    assert run_and_count_traces(2, values[:2]) == 3
    assert run_and_count_traces(2, values, power=3) == 4
    assert run_and_count_traces(3, values) == 4
    for path in cache_directory.glob("traced-*"):
        path.write_bytes(path.read_bytes()[:-9])
    assert run_and_count_traces(2, values) == 5
    assert run_and_count_traces(2, values) == 5


def test_plain_jax_bypasses_the_trace_cache(cache_directory, monkeypatch):
    monkeypatch.setenv(PLAIN_JAX_VARIABLE, "1")
    assert jit_with_trace_cache(lambda value: 2 * value)(np.float32(3)) == 6
    assert not list(cache_directory.glob("traced-*"))


def test_untested_jaxlib_selects_plain_jax_with_one_notice(monkeypatch, capsys):
    monkeypatch.delenv(PLAIN_JAX_VARIABLE, raising=False)
    monkeypatch.setattr(compilation, "_IS_JAXLIB_TESTED", False)
    compilation._log_untested_jaxlib.cache_clear()
    arrays = np.ones((1, 2, 2, 1), np.float32), np.ones((3, 3, 1, 1), np.float32), np.ones(1, np.float32)
    for dilation in (1, 2):
        program = str(jax.make_jaxpr(ops.apply_convolution, static_argnums=3)(*arrays, dilation))
        assert "ffi_call" not in program and "custom_vjp" not in program
    assert capsys.readouterr().err.count("outside the tested range") == 1
