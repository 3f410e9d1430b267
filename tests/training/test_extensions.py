"""The extension points, through the code blocks of docs/guides/extending.md on the tiny fixtures."""

import json
import re
import shutil
from contextlib import chdir
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import pytest
from flax import nnx

import hyperframes_jax as hf
from hyperframes_jax.cli.main import main
from hyperframes_jax.models.compilation import PLAIN_JAX_VARIABLE
from hyperframes_jax.models.loading import SavedModel
from hyperframes_jax.training import loop
from hyperframes_jax.training.config import RESERVED_METRIC_NAMES
from tests.support import ROOT
from tests.support.synthetic import read_metrics

pytestmark = pytest.mark.slow

GUIDE = (ROOT / "docs" / "guides" / "extending.md").read_text("utf-8")
_, LOSS_BLOCK, HEAD_BLOCK, FORECAST_BLOCK, ENCODER_BLOCK, PRECOMPUTED_BLOCK, PLAIN_JAX_BLOCK = re.findall(
    r"^```python\n(.*?)^```", GUIDE, re.DOTALL | re.MULTILINE
)


@pytest.fixture(scope="module")
def guide(tiny, tmp_path_factory):
    """The variables of the guide after all its blocks but the last, and its `directory` and `run`."""
    directory = tmp_path_factory.mktemp("guide")
    config = replace(tiny.config, preview_frames=0)
    variables = {"hf": hf, "clip": tiny.clip, "dataset": tiny.dataset, "config": config, "patch_budget": 32}
    with chdir(directory), mock.patch.object(hf, "prepare", tiny.prepare):
        for block in (LOSS_BLOCK, HEAD_BLOCK, FORECAST_BLOCK, ENCODER_BLOCK, PRECOMPUTED_BLOCK):
            exec(block, variables)
    return SimpleNamespace(**variables, directory=directory, run=directory / "runs" / "clutter")


@pytest.fixture
def interrupted_run(guide, tmp_path):
    """A copy of the guide's run without its last checkpoint."""
    run = shutil.copytree(guide.run, tmp_path / "run")
    shutil.rmtree(run / "checkpoints" / "000012")
    return run


def step_forecaster(forecaster, frame):
    return forecaster.step(frame.images, frame.world_from_base, frame.timestamp_ns)


def test_custom_losses_are_logged_weighted_and_train_the_head(guide):
    rows = read_metrics(guide.run)
    assert rows[0].keys() - RESERVED_METRIC_NAMES == {"roughness", "clutter_error"}
    weights = vars(guide.config.losses) | {"roughness": 0.5, "clutter_error": 1}
    expected_loss = sum(weight * rows[0][name] for name, weight in weights.items() if name in rows[0])
    assert rows[0]["loss"] == pytest.approx(expected_loss, rel=1e-5)
    assert rows[-1]["clutter_error"] < rows[0]["clutter_error"] / 2


def test_files_record_only_names_and_settings(guide):
    head = {"type": "head", "name": "clutter", "settings": {"hidden_width": 32}}
    assert json.loads((guide.run / "run.json").read_text())["config"]["extensions"] == [
        {"type": "loss", "name": "roughness", "settings": {"weight": 0.5, "power": 2}},
        head,
        {"type": "loss", "name": "clutter_error", "settings": {"weight": 1}},
    ]
    assert json.loads((guide.run / "checkpoints/000012/model/config.json").read_text())["heads"] == [head]


def test_resume_reproduces_the_losses(guide, interrupted_run, capsys):
    hf.pretrain(guide.dataset, interrupted_run, resume=True, extensions=guide.extensions)
    assert "from step 8" in capsys.readouterr().err
    assert read_metrics(interrupted_run) == read_metrics(guide.run)


def test_cli_resumes_only_with_the_config_file(guide, tmp_path, capsys):
    command = ["pretrain", str(guide.dataset), "--out", str(guide.run), "--resume"]
    assert main(command) == 2
    assert "head 'clutter'" in capsys.readouterr().err
    header = "import hyperframes_jax as hf\nfrom hyperframes_jax.training.config import *\n"
    header += "from hyperframes_jax.geometry.grid import *\n"
    definitions = LOSS_BLOCK + HEAD_BLOCK.partition("hf.pretrain")[0]
    config_text = repr(guide.config).replace("extensions=()", "extensions=extensions")
    (tmp_path / "config.py").write_text(f"{header}{definitions}config = {config_text}\n")
    assert main([*command, "--config", str(tmp_path / "config.py")]) == 0
    assert "already trained to step 12" in capsys.readouterr().err


def test_resume_refuses_missing_different_and_additional_extensions(guide, interrupted_run):
    roughness, head, clutter_error = guide.extensions
    reweighted = hf.CustomLoss("roughness", guide.compute_roughness, weight=0.1, power=2)
    resized = hf.CustomHead("clutter", lambda width, rngs, **_: guide.ClutterHead(width, rngs, 8), hidden_width=32)
    for extensions, message in (
        ([head, clutter_error], "needs the code of the loss 'roughness'"),
        ([reweighted, head, clutter_error], "not trained with the loss 'roughness' with {'weight': 0.1"),
        ([*guide.extensions, hf.CustomLoss("other", abs)], "not trained with the loss 'other'"),
        ([roughness, resized, clutter_error], r"clutter.hidden.bias is \(32,\), and should be \(8,\)"),
    ):
        with pytest.raises(hf.InputError, match=message):
            hf.pretrain(guide.dataset, interrupted_run, resume=True, extensions=extensions)


def test_init_keeps_a_stored_head_and_initialises_a_new_one(guide, tmp_path):
    SavedModel.load(guide.run).save(tmp_path / "plain")
    assert not SavedModel.load(tmp_path / "plain").omitted_heads
    for init, has_head in ((guide.run, True), (tmp_path / "plain", False)):
        run = tmp_path / f"from-{init.name}"
        with mock.patch.object(loop, "run_loop", wraps=loop.run_loop) as run_loop:
            hf.pretrain(guide.dataset, run, guide.config, init=init, extensions=guide.extensions)
        assert ("custom_head_clutter" in run_loop.call_args.args[-1].initial_weights["params"]) == has_head
        assert "custom_head_clutter" in SavedModel.load(run, heads=[guide.head]).weights["params"]


def test_hyperframe_holds_head_outputs_and_bev_features(guide, tmp_path):
    assert guide.hyperframe.bev_grid == guide.config.model.query_grid
    assert guide.features.shape == (*guide.centres_m.shape[:2], guide.config.model.query_width)
    expected = guide.forecaster.build_network().run_custom_heads(guide.features)["clutter"]
    np.testing.assert_allclose(guide.clutter, expected, atol=1e-3)
    guide.hyperframe.save(tmp_path / "frame.npz")
    loaded = hf.Hyperframe.load(tmp_path / "frame.npz")
    np.testing.assert_array_equal(loaded.heads["clutter"], guide.clutter)
    np.testing.assert_array_equal(loaded.bev_features, guide.features)


def test_skipped_frame_has_zero_head_outputs_and_bev_features(guide):
    forecaster = hf.Forecaster.load(guide.run, guide.clip.cameras, heads=[guide.head], bev_features=True)
    hyperframe = forecaster.step([0 * guide.frame.images[0]], np.eye(4), guide.frame.timestamp_ns)
    np.testing.assert_array_equal(hyperframe.heads["clutter"], 0 * guide.clutter, strict=True)
    np.testing.assert_array_equal(hyperframe.bev_features, 0 * guide.features, strict=True)
    with pytest.raises(hf.InputError, match="call step"):
        forecaster.get_observation()


def test_predict_leaves_the_head_out(guide, tmp_path):
    hf.predict(guide.clip, guide.run, tmp_path / "forecast")
    hyperframe = hf.Hyperframe.load(max((tmp_path / "forecast" / "frames").iterdir()))
    assert hyperframe.heads is hyperframe.bev_features is hyperframe.bev_grid is None
    np.testing.assert_allclose(hyperframe.obstacle, guide.hyperframe.obstacle, atol=0.01)


def test_forecaster_refuses_a_head_with_other_settings(guide):
    head = hf.CustomHead("clutter", guide.ClutterHead, hidden_width=8)
    with pytest.raises(hf.InputError, match=r"not trained with the head 'clutter' with \{'hidden_width': 8"):
        hf.Forecaster.load(guide.run, guide.clip.cameras, heads=[head])


def test_precomputed_features_equal_the_custom_encoder(guide):
    records = [
        next((guide.directory / "datasets" / name).glob("*/*array_record*")).read_bytes()
        for name in ("projection", "precomputed")
    ]
    assert records[0] == records[1]
    forecaster = hf.Forecaster.load(guide.directory / "runs/projection", guide.clip.cameras, encoder=guide.precomputed)
    actual = step_forecaster(forecaster, guide.frame)
    np.testing.assert_array_equal(actual.obstacle, step_forecaster(guide.projection_forecaster, guide.frame).obstacle)


def test_custom_encoder_identity_is_checked(guide, tiny, tmp_path):
    run = guide.directory / "runs" / "projection"
    other = hf.CustomEncoder("projection", guide.encode_images, **guide.identity | {"version": "2"})
    with pytest.raises(hf.InputError, match="custom:projection: is a custom encoder"):
        hf.Forecaster.load(run, guide.clip.cameras)
    with pytest.raises(hf.InputError, match="trained on custom:projection"):
        hf.Forecaster.load(run, guide.clip.cameras, encoder=other)
    with pytest.raises(hf.InputError, match="prepared for custom:projection"):
        hf.pretrain(guide.directory / "datasets" / "projection", tmp_path / "run", guide.config, encoder=other)
    with pytest.raises(hf.InputError, match="views must be 0"):
        tiny.prepare([guide.clip], tmp_path / "dataset", guide.precomputed, views=1)
    with pytest.raises(hf.InputError, match=r"must have the shape \(1, 1, 1, 32\)"):
        hf.CustomEncoder("identity", np.asarray, **guide.identity)(np.zeros((1, 14, 14, 3), np.uint8))


def test_invalid_extensions_are_refused(guide):
    with pytest.raises(hf.InputError, match="built-in metric"):
        hf.TrainConfig(extensions=[hf.CustomLoss("height", abs)])
    with pytest.raises(hf.InputError, match="more than one head"):
        hf.TrainConfig(extensions=[guide.head, guide.head])
    with pytest.raises(hf.InputError, match="JSON values"):
        hf.CustomHead("clutter", guide.ClutterHead, activation=nnx.relu)
    with pytest.raises(hf.InputError, match="must return a scalar"):
        hf.CustomLoss("vector", np.add).compute_term(np.ones(2), np.ones(2))


def test_plain_jax_supports_jvp(guide, monkeypatch):
    monkeypatch.setenv(PLAIN_JAX_VARIABLE, "0")  # Restores the variable afterwards.
    variables = dict(vars(guide))
    try:
        exec(PLAIN_JAX_BLOCK, variables)
        program = str(jax.make_jaxpr(variables["predict_obstacles"])(variables["flow"]))
    finally:
        hf.use_plain_jax(False)
    assert "ffi_call" not in program and "custom_vjp" not in program
    assert np.isfinite(variables["derivative"]).all() and np.any(variables["derivative"])
    assert variables["logits"].shape == guide.hyperframe.obstacle.shape
