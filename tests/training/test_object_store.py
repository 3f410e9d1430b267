"""Datasets and runs at `gs://` addresses, against an emulator on loopback."""

import pickle
import socket
from unittest import mock

import fsspec
import pytest
from gcp_storage_emulator.server import create_server
from gcsfs.core import GCSFileSystem
from gcsfs.retry import HttpError

from hyperframes_jax.core import storage
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.storage import parse_location
from hyperframes_jax.models.checkpoints import CHECKPOINT_MANIFEST_FILE, list_checkpoints
from hyperframes_jax.models.loading import SavedModel
from hyperframes_jax.training.dataset import open_dataset
from hyperframes_jax.training.pretraining import pretrain
from tests.support.synthetic import read_metrics, write_clip


@pytest.fixture(scope="module", autouse=True)
def emulator():
    """gcsfs and ArrayRecord both get its address and no credentials, so neither contacts Google's hosts."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket")
    address = f"http://127.0.0.1:{port}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CLOUD_STORAGE_EMULATOR_ENDPOINT", address)
        patch.setitem(fsspec.config.conf, "gcs", {"token": "anon", "endpoint_url": address})
        # The default implementation queries Google for a bucket's type.
        fsspec.register_implementation("gcs", GCSFileSystem, clobber=True)
        server.start()
        yield
        server.stop()


def make_failing_copy(failing_suffix):
    """Make a `copy_files` that loses its connection before the file whose address ends with `failing_suffix`."""
    original_copy_files = storage.copy_files

    def copy_files(source, target, names):
        for name in names:
            if str(target / name).endswith(failing_suffix):
                raise ConnectionError("connection lost")
            original_copy_files(source, target, [name])

    return copy_files


@pytest.mark.slow
def test_prepare_and_pretrain_recover_from_failed_uploads(tiny, tiny_run, monkeypatch, capsys):
    dataset = "gs://bucket/data set"
    with monkeypatch.context() as patch, pytest.raises(ConnectionError):
        patch.setattr(storage, "copy_files", make_failing_copy("manifest.json"))
        tiny.prepare([tiny.clip], dataset)
    with pytest.raises(InputError, match="no prepared clips"):
        open_dataset(dataset)
    tiny.prepare([tiny.clip], dataset)

    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"connection lost.*000008 is the last"):
        patch.setattr(storage, "copy_files", make_failing_copy(f"000012/{CHECKPOINT_MANIFEST_FILE}"))
        pretrain(dataset, "gs://bucket/run", tiny.config)
    run = parse_location("gs://bucket/run")
    (list_checkpoints(run)[-1] / "model/config.json").write_text("{}")
    assert str(pretrain(dataset, "gs://bucket/run", resume=True)) == "gs://bucket/run/checkpoints/000012"
    assert "from step 4" in capsys.readouterr().err
    assert read_metrics(run) == read_metrics(tiny_run)
    assert [path.name for path in list_checkpoints(run)] == ["000008", "000012"]
    assert (run / "previews/000012.gif").exists()
    assert list(run.glob("tensorboard/events*"))
    assert (SavedModel.load("gs://bucket/run").codebook_m == SavedModel.load(tiny_run).codebook_m).all()


@pytest.mark.slow
def test_prepare_replaces_a_changed_clip_and_preserves_other_objects(tiny, tmp_path):
    dataset = "gs://bucket/mixed"
    clip = write_clip(tmp_path / "clip", 2)
    unrelated_file = parse_location(f"{dataset}/notes/a.txt")
    unrelated_file.write_text("unrelated")
    (old_directory,) = tiny.prepare([clip], dataset, moving_m_s=0.3)
    (new_directory,) = tiny.prepare([clip], dataset, moving_m_s=0.4)
    assert [prepared.path for prepared in open_dataset(dataset)] == [new_directory]
    assert not old_directory.exists()
    unpickled_clip = pickle.loads(pickle.dumps(open_dataset(dataset)[0]))  # As a loader worker receives it.
    assert unpickled_clip.read_record(1).timestamp_ns == clip.timestamps_ns[1]
    with pytest.raises(InputError, match="already exists"):
        pretrain(tiny.dataset, dataset, tiny.config)
    assert unrelated_file.read_text() == "unrelated"
    for address, open_address in (("gs://bucket/none", SavedModel.load), ("gs://none/data", open_dataset)):
        with pytest.raises(InputError, match=address):
            open_address(address)


def test_open_dataset_reports_missing_credentials():
    error = HttpError({"code": 401, "message": "Anonymous caller"})
    with mock.patch.object(GCSFileSystem, "_call", side_effect=error), pytest.raises(InputError, match="sign in"):
        open_dataset("gs://bucket/private")
