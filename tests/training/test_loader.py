"""Dataset checks, batch sampling, shards, worker processes, and encoding during training."""

from contextlib import closing
from dataclasses import replace

import jax
import numpy as np
import pytest
import tensorflow_datasets as tfds

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.geometry.grid import Grid, Horizon
from hyperframes_jax.models.encoder import Encoder
from hyperframes_jax.training.dataset import PreparedClip, open_dataset
from hyperframes_jax.training.loader import BatchEncoder, check_datasets, make_batches, prefetch_batches
from hyperframes_jax.training.step import make_mesh
from tests.support import synthetic

pytestmark = pytest.mark.slow


def assert_trees_equal(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def test_check_datasets_rejects_incompatible_datasets(tiny, tiny_dinov2, tmp_path):
    clip = synthetic.write_clip(tmp_path / "clip", 2)
    other_encoder = Encoder.load(tiny_dinov2, 8)
    with pytest.raises(InputError, match="one encoder"):
        tiny.prepare([clip], tiny.dataset, other_encoder)
    tiny.prepare([clip], tmp_path / "other", other_encoder)
    dataset = open_dataset(tiny.dataset)
    config = tiny.config
    with pytest.raises(InputError, match="one encoder"):
        check_datasets([dataset, open_dataset(tmp_path / "other")], config)
    with pytest.raises(InputError, match="2 weights for 1 datasets"):
        check_datasets([dataset], replace(config, weights=(1, 2)))
    for name, value in (("horizon", Horizon(3.0)), ("grid", Grid())):
        with pytest.raises(InputError, match=f"its {name}"):
            check_datasets([dataset], replace(config, model=replace(config.model, **{name: value})))


def test_make_batches_follows_the_weights_and_depends_only_on_the_step(tiny, tmp_path):
    tiny.prepare([synthetic.write_clip(tmp_path / "square", 3, size=(64, 64))], tmp_path / "data")
    datasets = [open_dataset(tiny.dataset), open_dataset(tmp_path / "data")]
    config = replace(tiny.config, weights=(3, 1))
    batches = list(make_batches(datasets, config)[:12])
    square_shape = datasets[1][0].shapes["features"][1:3]
    assert sum(batch.features.shape[3:5] == square_shape for batch in batches) == 3
    assert_trees_equal(list(make_batches(datasets, config)[9:12]), batches[9:])
    reseeded_batch = make_batches(datasets, replace(config, seed=1))[0]
    assert not np.array_equal(reseeded_batch.older_from_newer, batches[0].older_from_newer)


def test_make_batches_supports_a_batch_size_of_one(tiny):
    batches = make_batches([open_dataset(tiny.dataset)], replace(tiny.config, batch_size=1))
    assert len(batches[0:3][2].features) == 1


def test_make_batches_reads_only_the_shard_of_its_process(tiny, monkeypatch):
    datasets = [open_dataset(tiny.dataset)]
    config = replace(tiny.config, batch_size=6)
    global_batch = make_batches(datasets, config)[5]
    read_record = PreparedClip.read_record
    read_indices = []

    def record_read(clip, index):
        read_indices.append(index)
        return read_record(clip, index)

    monkeypatch.setattr(PreparedClip, "read_record", record_read)
    for process_index in range(3):
        read_indices.clear()
        expected = jax.tree.map(lambda leaf, index=process_index: np.split(leaf, 3)[index], global_batch)
        assert_trees_equal(make_batches(datasets, config, process_index, 3)[5], expected)
        assert len(read_indices) <= 2 * 2  # Two examples, of two frames each.


def test_prefetch_batches_yields_the_same_batches_from_worker_processes(tiny):
    batches = make_batches([open_dataset(tiny.dataset)], tiny.config)[3:8]
    with closing(prefetch_batches(batches, workers=2)) as prefetched:
        assert_trees_equal(list(prefetched), list(batches))


def test_batch_encoder_matches_stored_features_and_encodes_each_frame_once(tiny, tmp_path, monkeypatch):
    tiny.prepare([tiny.clip], tmp_path, keep="images")
    config = replace(tiny.config, batch_size=8)
    expected = make_batches([open_dataset(tiny.dataset)], config)[0]
    image_batch = make_batches([open_dataset(tmp_path)], config)[0]
    encode_images = Encoder.__call__
    encoded_images = []

    def record_encoding(encoder, images):
        encoded_images.extend(np.asarray(images))
        return encode_images(encoder, images)

    monkeypatch.setattr("hyperframes_jax.training.loader.MAX_IMAGES_PER_CALL", 4)
    monkeypatch.setattr(Encoder, "__call__", record_encoding)
    actual = BatchEncoder(tiny.encoder.identity, make_mesh(1))(image_batch)
    assert_trees_equal(actual._replace(features=None, detail=None), expected._replace(features=None, detail=None))
    for computed, stored in ((actual.features, expected.features), (actual.detail, expected.detail)):
        assert np.abs(np.asarray(computed, int) - stored).mean() < 0.04 * stored.std()  # The JPEG's error.
    image_bytes = [image.tobytes() for image in encoded_images if image.any()]  # The last chunk is padded with zeros.
    assert len(set(image_bytes)) == len(image_bytes) <= len(tiny.clip) < expected.features[:, :, 0, 0, 0, 0].size

    source = tfds.builder_from_directory(open_dataset(tmp_path)[0].path).as_data_source(split="train")
    assert source[3]["timestamp_ns"] == tiny.clip.timestamps_ns[3]
    with pytest.raises(InputError, match="prepared for"):
        BatchEncoder(replace(tiny.encoder.identity, fingerprint="other"), make_mesh(1))
