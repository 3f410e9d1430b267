"""A linear network on the real training loop. It compiles quickly, so a test can afford many runs."""

from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple

import numpy as np
from flax import nnx

from hyperframes_jax.training.config import TrainerConfig
from hyperframes_jax.training.loop import TrainingSetup, run_loop
from hyperframes_jax.training.step import Task

CONFIG = TrainerConfig(batch_size=8, steps=12, learning_rate=0.1, checkpoint_every=2, keep_checkpoints=2, log_every=1)


class ToyNetwork(nnx.Module):
    def __init__(self, width, rngs):
        self.layer = nnx.Linear(4, width, rngs=rngs)
        self.input_sum = nnx.BatchStat(np.float32(0))


@dataclass(frozen=True)
class ToyNetworkConfig:
    width: int = 256

    def build_network(self, rngs):
        return ToyNetwork(self.width, rngs)


class ToyLossOutput(NamedTuple):
    metrics: dict
    input_sum: float


def compute_loss(network, batch, key, weights):
    loss = ((network.layer(batch) - batch[:, :1]) ** 2).mean()
    return loss, ToyLossOutput({"input": batch.mean()}, batch.sum())


def accumulate_inputs(network, output, key):
    network.input_sum[...] += output.input_sum


TASK = Task(compute_loss, accumulate_inputs)


def run_toy(run_directory, before_step=None, validate=None, early_stopping_checks=None, task=TASK, **changes):
    """Train with `changes` to `CONFIG`, and return the steps of the new checkpoints."""

    def load_batches(start_step):
        for step in count(start_step + 1):
            if before_step:
                before_step(step)
            yield np.random.default_rng(step).normal(size=(CONFIG.batch_size, 4)).astype(np.float32)

    checkpoints = []
    setup = TrainingSetup(
        ToyNetworkConfig(),
        load_batches,
        validate=validate,
        early_stopping_checks=early_stopping_checks,
        on_checkpoint=checkpoints.append,
    )
    run_directory.mkdir(exist_ok=True)
    run_loop(task, run_directory, replace(CONFIG, **changes), setup)
    return [int(path.name) for path in checkpoints]
