"""What each version stored still opens, with the same values. `stored_examples.py` makes the archives."""

import json
import re
import shutil
import tarfile

import numpy as np
import pytest
from safetensors.numpy import load_file

import hyperframes_jax as hf
from tests.support.stored_examples import BOX, FRAMES, READERS, STEPS, STORED, summarise_leaves
from tests.support.synthetic import START_NS, read_metrics

ARCHIVES = sorted(STORED.glob("*[0-9].tar.xz"))
RENAMED_FIELDS = {"watched": "occupancy_mask", "movers/seen": "movers/valid"}
"""Attributes of `Targets` that `values.json` of 0.1.0 lists under other names. The stored records are unchanged."""
RESUMED_LOSS = 12.9797
"""The loss that release 0.1.0 computes for the step after its stored checkpoint."""


@pytest.fixture(scope="module", params=ARCHIVES, ids=lambda path: path.name)
def stored(request, tmp_path_factory):
    with tarfile.open(request.param) as archive:
        archive.extractall(directory := tmp_path_factory.mktemp("stored"), filter="data")
    return directory


def test_archives_are_small():
    assert 0 < max(archive.stat().st_size for archive in ARCHIVES) < 600_000


def test_stored_examples_read_recorded_values(stored):
    """A field may be added, but no value may be lost or change."""
    for name, expected in json.loads((stored / "values.json").read_text()).items():
        actual = dict(summarise_leaves(READERS[name](stored / name)))
        assert expected
        for key, value in expected.items():
            current_key = re.sub(r"/(watched|movers/seen) ", lambda match: f"/{RENAMED_FIELDS[match[1]]} ", key)
            expected_value = value if isinstance(value, str) else pytest.approx(value, 1e-9, 1e-6)
            assert actual.get(current_key) == expected_value, name + key


def test_stored_examples_contain_written_values(stored):
    clip, times = hf.Clip.open(stored / "clip"), [START_NS + 10**8 * frame for frame in range(FRAMES)]
    assert clip.timestamps_ns.tolist() == times and clip.labels == [[BOX]] * FRAMES
    assert clip.world_from_base[-1, :3, 3] == pytest.approx([500_000.4, 4_000_000.123, 0], abs=1e-6)
    for name in ("forecast", "plan/costs"):
        assert [item.timestamp_ns for item in READERS[name](stored / name)] == times


def test_stored_run_resumes_on_stored_dataset(stored, capsys):
    assert hf.pretrain(stored / "dataset", stored / "run", resume=True).name == f"{STEPS:06d}"
    assert f"already trained to step {STEPS}" in capsys.readouterr().err


@pytest.mark.slow
def test_stored_run_resumes_and_takes_a_step(stored, tmp_path):
    run = shutil.copytree(stored / "run", tmp_path / "run")
    checkpoint = hf.pretrain(stored / "dataset", run, resume=True, steps=STEPS + 1)
    assert checkpoint.name == f"{STEPS + 1:06d}"
    assert read_metrics(run)[-1]["step"] == STEPS + 1
    assert read_metrics(run)[-1]["loss"] == pytest.approx(RESUMED_LOSS, rel=0.01)
    before, after = (load_file(path / "model" / "model.safetensors") for path in (stored, checkpoint))
    assert any(not np.array_equal(before.get(key), weight) for key, weight in after.items())
