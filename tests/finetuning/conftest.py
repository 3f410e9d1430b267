import numpy as np
import pytest

from hyperframes_jax.finetuning.samples import FrameSample
from tests.support.labelled_clip import copy_with_labels, make_true_targets

SAMPLE_SHAPE = (48, 96)


@pytest.fixture(scope="package")
def labelled_clip(tiny, tmp_path_factory):
    return copy_with_labels(tiny.clip, tmp_path_factory.mktemp("labelled") / "yard")


@pytest.fixture(scope="package")
def frame_samples(labelled_clip):
    """Samples with exact targets, whose features are a one-hot encoding of the segment."""
    cameras = (labelled_clip.cameras[0].to_pinhole().resize(*SAMPLE_SHAPE[::-1]),)
    samples = []
    for frame in range(len(labelled_clip)):
        targets = make_true_targets(labelled_clip, frame, SAMPLE_SHAPE)
        features = (20 * np.eye(4)[targets.segments[:, ::2, ::2]]).astype(np.int8)
        samples.append(FrameSample(labelled_clip, frame, cameras, features, targets, False, np.eye(4), None))
    return samples
