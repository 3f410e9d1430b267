import zipfile

import numpy as np
import pytest

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.storage import read_npz, stage_file
from hyperframes_jax.datatypes.hyperframe import Hyperframe
from hyperframes_jax.models.config import ModelConfig
from hyperframes_jax.runtime.streaming import make_unknown_hyperframe


@pytest.mark.parametrize("shape", [(10**6, 10**6), (10**30,), (-1, -(10**12)), (0, 10**30), (100,)])
def test_hyperframe_load_refuses_header_without_data(tmp_path, shape):
    with zipfile.ZipFile(tmp_path / "frame.npz", "w") as archive, archive.open("known.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
    with pytest.raises(InputError, match="not a readable hyperframe"):
        Hyperframe.load(tmp_path / "frame.npz")


def test_read_npz_limits_total_size_and_refuses_pickles(tmp_path):
    np.savez_compressed(tmp_path / "arrays.npz", first=np.arange(100.0), second=np.zeros(100))
    np.testing.assert_array_equal(read_npz(tmp_path / "arrays.npz", 1600)["first"], np.arange(100.0))
    with pytest.raises(ValueError, match="1,600 bytes"):
        read_npz(tmp_path / "arrays.npz", 1599)
    np.savez(tmp_path / "objects.npz", objects=np.array([{}]))
    with pytest.raises(ValueError, match="allow_pickle"):
        read_npz(tmp_path / "objects.npz")


def test_interrupted_hyperframe_save_keeps_existing_file(tmp_path, monkeypatch):
    for timestamp_ns in (1, 2):
        make_unknown_hyperframe(ModelConfig(), (), np.eye(4), timestamp_ns).save(tmp_path / "frame")

    def raise_interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(np.lib.format, "write_array", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        make_unknown_hyperframe(ModelConfig(), (), np.eye(4), 3).save(tmp_path / "frame.npz")
    assert Hyperframe.load(tmp_path / "frame.npz").timestamp_ns == 2
    assert [path.name for path in tmp_path.iterdir()] == ["frame.npz"]


def test_stage_file_keeps_symlink_and_mode(tmp_path):
    (tmp_path / "target").write_text("old")
    (tmp_path / "target").chmod(0o600)
    (tmp_path / "link").symlink_to("target")
    with stage_file(tmp_path / "link") as temporary_path:
        temporary_path.write_text("new")
    assert (tmp_path / "target").read_text() == "new"
    assert (tmp_path / "target").stat().st_mode & 0o777 == 0o600
