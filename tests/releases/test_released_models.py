"""Each release's stored models still compute the outputs that `released_models.py` recorded."""

import tarfile

import numpy as np
import pytest

import hyperframes_jax as hf
from tests.support.released_models import RUNNERS, STORED

pytestmark = pytest.mark.slow

# CPUs differ in their bfloat16 and integer kernels, which moves a few cells across the mover threshold.
MIN_MATCHING_FRACTION = 0.97


@pytest.fixture(scope="module", params=sorted(STORED.glob("*-models.tar.xz")), ids=lambda path: path.name)
def release_directory(request, tmp_path_factory):
    with tarfile.open(request.param) as archive, pytest.MonkeyPatch.context() as patch:
        archive.extractall(directory := tmp_path_factory.mktemp("models"), filter="data")
        patch.setenv("HYPERFRAMES_MODELS", str(directory / "models"))
        yield directory


def compute_outputs(release_directory, name):
    actual = RUNNERS[name](hf.Clip.open(release_directory / "clip"), release_directory / name)
    with np.load(release_directory / name / "expected.npz") as expected:
        return actual, dict(expected)


@pytest.mark.parametrize("name", ["camera", "fine-tuned", "lidar-forecaster"])
def test_stored_forecaster_computes_recorded_hyperframe(release_directory, name):
    actual, expected = compute_outputs(release_directory, name)
    assert ("semantics" in expected) == (name == "fine-tuned")
    for key, array in expected.items():
        significant = (abs(array) > 0.02) | (abs(actual[key]) > 0.02)
        matching = np.isclose(actual[key], array, rtol=0.02, atol=0.01)
        assert significant.sum() > 20, key
        assert matching[significant].mean() >= MIN_MATCHING_FRACTION, key


def test_stored_pillar_model_computes_recorded_boxes(release_directory):
    actual, expected = compute_outputs(release_directory, "pillars")
    nearest = np.linalg.norm(expected["boxes"][:, None, :3] - actual["boxes"][:, :3], axis=-1).argmin(1)
    assert nearest.max() < 2 * len(nearest)
    assert actual["classes"][nearest].tolist() == expected["classes"].tolist()
    np.testing.assert_allclose(actual["boxes"][nearest], expected["boxes"], rtol=0.02, atol=0.05)
    np.testing.assert_allclose(actual["boxes"][nearest, 7], expected["boxes"][:, 7], rtol=0.02)


def test_stored_frustum_model_computes_recorded_boxes(release_directory):
    actual, expected = compute_outputs(release_directory, "frustums")
    assert actual["classes"].tolist() == expected["classes"].tolist()
    np.testing.assert_allclose(actual["boxes"], expected["boxes"], atol=0.03)
    # The 2D head uses the CPU's default encoder precision, which can reorder and suppress low-scoring boxes.
    distances_px = abs(expected["boxes_2d"][:3, None, :4] - actual["boxes_2d"][:, :4]).max(-1)
    assert distances_px.min(1).max() < 3
    np.testing.assert_allclose(actual["boxes_2d"][distances_px.argmin(1), 4], expected["boxes_2d"][:3, 4], atol=0.03)
