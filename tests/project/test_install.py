"""What a user meets on a new machine: missing extras, an idle accelerator, and no network."""

import re
import shlex
import shutil
import subprocess
import sys
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from huggingface_hub import constants
from jax._src import hardware_utils, xla_bridge

from hyperframes_jax.cli.main import main
from hyperframes_jax.clips.labels import write_labels
from hyperframes_jax.core.errors import InputError, require_extra
from hyperframes_jax.geometry.boxes import Box
from hyperframes_jax.models.encoder import DEFAULT_ENCODER, Encoder
from tests.support import ROOT, synthetic

FILES = ("config.json", "preprocessor_config.json", "model.safetensors")


def test_extras_in_messages_and_docs_exist():
    extras_table = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    paths = [*ROOT.glob("hyperframes_jax/**/*.py"), *ROOT.glob("docs/**/*.md"), ROOT / "README.md"]
    text = "".join(path.read_text("utf-8") for path in paths)
    named = re.findall(r'require_extra\(\S+, "(\w+)"\)', text) + re.findall(r"pip install '\.\[([\w,]+)\]'", text)
    assert {"ros", "lidar", "export"} <= set(",".join(named).split(",")) <= set(extras_table)


def test_require_extra_gives_install_command():
    with pytest.raises(InputError, match="needs no_such_library") as raised:
        require_extra("no_such_library", "ros")
    command = shlex.split(str(raised.value).partition("run: ")[2])
    assert command == [sys.executable, "-m", "pip", "install", "hyperframes-jax[ros]"]


@pytest.mark.parametrize("extra", ["cuda", "tpu"])
def test_unusable_accelerator_warning_gives_install_command(extra, monkeypatch, caplog):
    if xla_bridge.default_backend() != "cpu":
        pytest.skip("JAX has an accelerator")
    monkeypatch.setattr(hardware_utils, "has_visible_nvidia_gpu", lambda: extra == "cuda")
    monkeypatch.setattr(hardware_utils, "num_available_tpu_chips_and_device_id", lambda: (4, None))
    xla_bridge._suggest_missing_backends()
    assert caplog.messages[-1].endswith(f"pip install 'hyperframes-jax[{extra}]'")


@pytest.fixture
def offline(tmp_path, monkeypatch):
    """An empty cache and no network. Gives the folder where the encoder should be put."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HYPERFRAMES_MODELS", str(tmp_path / "models"))
    return tmp_path / "models" / DEFAULT_ENCODER


def lists_downloads(message, directory):
    links = [f"https://huggingface.co/{DEFAULT_ENCODER}/resolve/main/{file}" for file in FILES]
    return re.findall(r"^  (.*)$", message, re.MULTILINE) == [*links, str(directory)]


@pytest.mark.parametrize(
    "command",
    [
        "demo --out OUT",
        "teach CLIP --out OUT",
        "depth CLIP --out OUT",
        "prepare CLIP --out OUT",
        "finetune sim CLIP --out OUT",
        "predict CLIP --model sim --out OUT",
        "evaluate CLIP --model sim",
        "plan CLIP --model sim --out OUT",
        "drive --out OUT",
        "export sim --format onnx --out OUT",
        "ros --model sim",
        "lidar lift CLIP --out OUT",
        "curve sim --train CLIP --test OTHER --out KEPT",
        "ablate CONFIG --train CLIP --test OTHER --out KEPT",
    ],
)
def test_offline_command_lists_downloads(command, offline, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    clip = synthetic.write_clip(tmp_path / "clip", 2).path
    write_labels(clip / "labels.csv", [[Box(1, "crate", (7.0, 0.0, 0.6), (1.6, 1.2, 1.2), 0.0)]] * 2)
    (clip / "scans").mkdir()
    np.save(clip / "scans" / f"{synthetic.START_NS}.npy", np.ones((9, 4), np.float32))
    other = shutil.copytree(clip, tmp_path / "other")
    placeholders = {
        "CLIP": str(clip),
        "OTHER": str(other),
        "OUT": str(tmp_path / "out"),
        "KEPT": str(tmp_path / "resumable"),
    }
    placeholders["CONFIG"] = str(ROOT / "configs" / "sim.py")
    assert main([placeholders.get(word, word) for word in command.split()]) == 2
    assert lists_downloads(capsys.readouterr().err, offline)
    assert not (tmp_path / "out").exists()


def test_encoder_loads_from_local_models_directory(offline, tiny_dinov2):
    shutil.copytree(tiny_dinov2, offline)
    encoder = Encoder.load()
    assert encoder.name == DEFAULT_ENCODER and encoder.identity == Encoder.load(tiny_dinov2).identity
    (offline / FILES[2]).write_text("<html>Sign in to this network</html>")
    with pytest.raises(InputError, match=f"{re.escape(str(offline))}: not a DINOv2"):
        Encoder.load()
    (offline / FILES[2]).unlink()
    with pytest.raises(InputError, match=r"download\n  \S+model\.safetensors\ninto"):
        Encoder.load()


@pytest.mark.parametrize("responds", [False, True])
def test_hub_download_tries_once_and_lists_no_links_for_unknown_name(responds, offline, tmp_path):
    requests = []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append(self.path)
            if responds:
                self.send_response(404)
                self.send_header("X-Error-Code", "RepoNotFound")
                self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "hub")}
        variables |= {"HYPERFRAMES_MODELS": str(offline.parents[1]), "HF_HUB_DISABLE_TELEMETRY": "1"}
        program = "from hyperframes_jax.models.weights import fetch_model_files\n"
        program += f"fetch_model_files({DEFAULT_ENCODER!r}, {FILES})"
        result = subprocess.run(
            [sys.executable, "-c", program], env=variables, cwd=ROOT, capture_output=True, text=True
        )
        server.shutdown()
    message = result.stderr.rpartition("InputError: ")[2]
    assert "not available from the Hugging Face Hub" in message
    assert "download" not in message if responds else lists_downloads(message, offline) and len(requests) == 1
