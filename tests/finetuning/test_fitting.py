import json
from unittest import mock

import jax
import numpy as np
import pytest

from hyperframes_jax.cli.main import main
from hyperframes_jax.datatypes.hyperframe import Hyperframe
from hyperframes_jax.evaluation.scoring import score_clip
from hyperframes_jax.finetuning import samples
from hyperframes_jax.models.loading import CameraNetworkConfig, SavedModel
from hyperframes_jax.models.weights import build_abstract_network
from hyperframes_jax.runtime.forecaster import Forecaster
from tests.support import synthetic
from tests.support.labelled_clip import make_true_targets


def write_random_model(config, output_directory):
    rng = np.random.default_rng(0)
    _, abstract_weights = build_abstract_network(config)
    weights = jax.tree.map(lambda leaf: rng.normal(0, 0.05, leaf.shape).astype(leaf.dtype), abstract_weights)
    SavedModel(config, weights).save(output_directory)


def generate_true_targets(encoded, config, frames):
    return ((frame, make_true_targets(encoded.clip, frame, encoded.sample_shape)) for frame in frames.tolist())


@pytest.mark.slow
def test_finetune_learns_classes_and_changes_only_the_last_decoder_layer(labelled_clip, tiny, tmp_path, capsys):
    model_directory = tmp_path / "pretrained"
    run_directory = tmp_path / "run"
    write_random_model(CameraNetworkConfig(tiny.config.model, tiny.encoder.identity), model_directory)

    command = ["finetune", str(model_directory), str(labelled_clip.path), "--steps", "40", "--out", str(run_directory)]
    with mock.patch.object(samples, "teach", generate_true_targets):
        assert main(command) == 0
    assert main(command) == 2
    assert "already exists" in capsys.readouterr().err
    budget = json.loads((run_directory / "objects.json").read_text())
    assert (len(budget["trained_on"]), len(budget["held_out"])) == (2, 1)
    metrics_log = [json.loads(line) for line in (run_directory / "metrics.jsonl").read_text().splitlines()]
    assert metrics_log[-1]["loss"] < metrics_log[0]["loss"]
    assert "held_out_loss" in metrics_log[-1]
    assert max(metrics["learning_rate"] for metrics in metrics_log) <= 1e-4

    pretrained = SavedModel.load(model_directory)
    finetuned = SavedModel.load(run_directory)
    equalities = jax.tree.map(np.array_equal, pretrained.weights, finetuned.remove_classes().weights)
    changed_keys = [
        jax.tree_util.keystr(path) for path, is_equal in jax.tree.leaves_with_path(equalities) if not is_equal
    ]
    assert changed_keys
    assert all("['decoder']['layers'][0]" in key for key in changed_keys)
    without_classes = SavedModel.load(run_directory, pretrained.settings.model)
    assert without_classes.weights["params"].keys() == pretrained.weights["params"].keys()

    forecaster = Forecaster.load(run_directory, labelled_clip.cameras)
    hyperframes = [
        forecaster.step(frame.images, frame.world_from_base, frame.timestamp_ns) for frame in labelled_clip.frames()
    ]
    hyperframes[-1].save(tmp_path / "last.npz")
    last = Hyperframe.load(tmp_path / "last.npz")
    assert last.classes.tolist() == ["bidón", "crate"]
    assert last.semantics.shape == (*synthetic.GRID.shape, 2)
    assert score_clip(labelled_clip, hyperframes).metrics()["semantic_miou"] is not None
    black_images = [0 * labelled_clip.image(0)]
    assert not forecaster.step(black_images, last.world_from_base, last.timestamp_ns + 10**8).semantics.any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--objects", "0"], "1 or more"),
        (["--boxes", "2d"], "boxes2d.csv"),
        (["--complete", "--objects", "2"], "left out"),
    ],
)
def test_finetune_rejects_invalid_options_without_creating_a_directory(
    labelled_clip, tmp_path, capsys, options, message
):
    assert main(["finetune", "sim", str(labelled_clip.path), "--out", str(tmp_path / "run"), *options]) == 2
    assert message in capsys.readouterr().err
    assert not any(tmp_path.iterdir())
