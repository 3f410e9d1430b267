from dataclasses import replace

import jax
import numpy as np
import pytest
from flax import nnx

from hyperframes_jax.finetuning.objects import find_objects
from hyperframes_jax.finetuning.targets import (
    UNKNOWN,
    FinetuningExample,
    SemanticTargets,
    compute_class_losses,
    make_semantic_targets,
)
from hyperframes_jax.models.network import CameraNetwork
from hyperframes_jax.models.observation import Observation
from tests.support import synthetic
from tests.support.model_world import TINY_CONFIG, AnalyticWorld, get_first, make_rngs, stack_examples

CRATE = 0
BACKGROUND = 1


@pytest.mark.slow
def test_unlabelled_object_is_unknown_unless_the_labels_are_complete(labelled_clip, frame_samples):
    first, second, _ = find_objects([labelled_clip], synthetic.GRID)
    first_only = make_semantic_targets(frame_samples[5], [first], ["crate"], 1.2, None)
    both = make_semantic_targets(frame_samples[5], [first, second], ["crate"], 1.2, None)
    second_samples = (both.sample_classes == CRATE) & (first_only.sample_classes != CRATE)
    second_cells = (both.cell_classes == CRATE) & (first_only.cell_classes != CRATE)
    assert second_samples.any()
    assert second_cells.any()
    assert (first_only.sample_classes[second_samples] == UNKNOWN).all()
    assert not first_only.lift_mask[second_samples].any()
    assert (first_only.cell_classes[second_cells] == UNKNOWN).all()
    assert (first_only.cell_classes == BACKGROUND).any()

    complete = make_semantic_targets(frame_samples[5], [first], ["crate"], 1.2, ignored_objects=[])
    assert (complete.cell_classes[second_cells] == BACKGROUND).all()


@pytest.mark.slow
def test_compute_class_losses_traces_gradients_from_an_observation():
    config = replace(TINY_CONFIG, classes=("crate",))
    example = AnalyticWorld().make_example()
    flow, detail, geometry = get_first((example.flow, example.detail, example.geometry))
    observation = Observation(example.features[0], flow, detail, list(example.features[:-1]), geometry)
    zeros = np.zeros(flow.shape[:-1], np.float32)
    targets = SemanticTargets(zeros.astype(np.int8), zeros, zeros, zeros == 0, np.zeros(config.grid.shape, np.int8))
    batch = stack_examples([FinetuningExample(observation, None, targets)])
    compute_gradients = nnx.grad(compute_class_losses, has_aux=True)
    gradients, output = jax.eval_shape(
        lambda: compute_gradients(CameraNetwork(config, 12, make_rngs()), batch, jax.random.key(0), None)
    )
    assert output.metrics.keys() == {"names", "range", "footprints", "overlap"}
    assert {"image_branch", "decoder", "class_head"} <= set(gradients)
