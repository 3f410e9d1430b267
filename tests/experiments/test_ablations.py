from dataclasses import replace

import jax
import pytest
from flax import nnx

from hyperframes_jax.models.network import CameraNetwork
from hyperframes_jax.training.config import LossWeights, load_config
from hyperframes_jax.training.losses import compute_losses
from tests.support import ROOT
from tests.support.model_world import TINY_CONFIG, AnalyticWorld, stack_examples


@pytest.mark.slow
def test_ablation_configs_differ_and_the_ablated_network_traces():
    configs = [load_config(path) for path in ROOT.glob("configs/ablations/*.py")]
    assert len(set(configs)) == len(configs) - 1  # The SigLIP ablation has the baseline's config.
    config = replace(TINY_CONFIG, tokens=False, deformable=False, odometry=False, frames=1)
    batch = stack_examples([AnalyticWorld().make_example(config=config)])
    loss = jax.eval_shape(
        lambda: compute_losses(CameraNetwork(config, 12, nnx.Rngs(0)), batch, jax.random.key(0), LossWeights())[0]
    )
    assert loss.shape == ()
