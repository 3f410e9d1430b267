import hashlib
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

SLOWEST_FILES = ("test_demo", "test_pretraining", "test_fitting", "test_camera")


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that parallel workers end together."""
    items.sort(key=lambda item: (*SLOWEST_FILES, item.path.stem).index(item.path.stem))


@pytest.fixture(scope="session")
def tiny_dinov2(tmp_path_factory):
    from tests.support.synthetic import write_dinov2

    return write_dinov2(tmp_path_factory.mktemp("tiny_dinov2"))


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(pytestconfig):
    """Workers and later runs share compiled programs in pytest's cache, and leave the user's cache alone."""
    directory = str(pytestconfig.cache.mkdir("compiled"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_COMPILATION_CACHE_DIR", directory)
        if jax := sys.modules.get("jax"):
            jax.config.update("jax_compilation_cache_dir", directory)
        yield


@pytest.fixture(scope="module")
def encode_once():
    """The real encoder is slow, and a module's tests encode the same images repeatedly."""
    from hyperframes_jax.models.encoder import Encoder

    encode, features_by_image = Encoder.__call__, {}

    def encode_cached(encoder, images):
        key = encoder.identity, images.shape, hashlib.sha256(np.ascontiguousarray(images)).digest()
        if key not in features_by_image:
            features_by_image[key] = encode(encoder, images)
        return features_by_image[key]

    with mock.patch.object(Encoder, "__call__", encode_cached):
        yield


@pytest.fixture(scope="session")
def tiny(tiny_dinov2, tmp_path_factory):
    """A synthetic `clip`, its `dataset` and `encoder`, a small `config`, and the `prepare` that wrote the dataset."""
    from hyperframes_jax.models.encoder import Encoder
    from hyperframes_jax.teachers import teaching
    from hyperframes_jax.teachers.config import TeacherConfig
    from hyperframes_jax.training import preparation
    from hyperframes_jax.training.config import TrainConfig
    from tests.support import synthetic

    directory, encoder = tmp_path_factory.mktemp("tiny"), Encoder.load(tiny_dinov2, 32)
    (directory / "depth").write_bytes(b"only ever hashed")

    def prepare_dataset(clips, out, encoder=encoder, views=0, keep="features", **settings):
        teacher = TeacherConfig(synthetic.GRID, depth_model=str(directory / "depth"), **settings)
        with mock.patch.object(teaching, "teach", synthetic.generate_targets):
            return preparation.prepare(clips, out, encoder, teacher, views, keep=keep)

    clip = synthetic.write_clip(directory / "clip")
    prepare_dataset([clip], directory / "dataset")
    sizes = {"image_width": 16, "image_dilations": (1,), "query_width": 16, "layers": 1, "codes": 16, "mover_cells": 32}
    model = replace(TrainConfig().model, grid=synthetic.GRID, frames=4, **sizes)
    schedule = {"steps": 12, "checkpoint_every": 4, "keep_checkpoints": 2, "log_every": 1, "preview_frames": 2}
    config = TrainConfig(model, batch_size=2, learning_rate=1e-2, **schedule)
    return SimpleNamespace(
        clip=clip, dataset=directory / "dataset", encoder=encoder, config=config, prepare=prepare_dataset
    )


@pytest.fixture(scope="session")
def tiny_run(tiny, tmp_path_factory):
    """A finished run of `tiny`."""
    from hyperframes_jax.training.pretraining import pretrain

    run = tmp_path_factory.mktemp("run")
    pretrain([tiny.dataset], run, tiny.config)
    return run
