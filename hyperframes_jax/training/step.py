"""The training state, and the jitted step that advances it by one batch.

The optimiser is AdamW (Loshchilov and Hutter, 2019) with gradient clipping, a linear warm-up and a cosine decay.
Inference uses an exponential moving average (EMA) of the parameters.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.models.compilation import COMPILER_OPTIONS
from hyperframes_jax.models.weights import NetworkConfig, Weights, merge_network, split_network
from hyperframes_jax.training.config import TrainerConfig

ADAM_BETA2 = 0.99
INITIAL_RATE_DIVISOR = 100
FINAL_RATE_DIVISOR = 50
"""The first and the last learning rate are the peak rate divided by these two."""
EMA_WARMUP_STEPS = 10
"""The EMA decay is at most `step / (step + EMA_WARMUP_STEPS)`, so that the initial parameters decay quickly."""

type Metrics = dict[str, Array]
type LearningRateScales = tuple[tuple[str, float], ...]


class LossMetrics(NamedTuple):
    """The auxiliary output of `Task.compute_loss`, for a task without a `post_update`."""

    metrics: Metrics


class Task(NamedTuple):
    """The objective of a training run. It is hashable, because compiled steps are cached by it."""

    compute_loss: Callable[[Any, Any, Array, Any], tuple[Array, Any]]
    """Maps the network, a batch, a random key and `config.losses` to the loss and an output with `metrics` to log."""
    post_update: Callable[[Any, Any, Array], None] | None = None
    """Updates the network's statistics in place after the optimiser, from that auxiliary output and a random key."""
    learning_rate_scales: LearningRateScales = ()
    """Pairs of a parameter name prefix and a learning rate factor. If there are any, other parameters are frozen."""
    progress_format: str = "loss {loss:.3f}"
    """The text beside the progress bar, which is formatted with the metrics."""


class TrainState(NamedTuple):
    """Everything that is needed to continue a run."""

    step: Int[Array, ""]
    weights: Weights
    ema_params: Any
    """The exponential moving average of `weights["params"]`."""
    opt_state: optax.OptState

    @property
    def inference_weights(self) -> Weights:
        """The averaged parameters with the current statistics."""
        return self.weights | {"params": self.ema_params}


def create_train_state(
    config: TrainerConfig,
    network_config: NetworkConfig,
    weights: Weights | None = None,
    learning_rate_scales: LearningRateScales = (),
) -> TrainState:
    """Create the state at step 0. Top-level modules that are absent from `weights` are initialised randomly."""
    rngs = nnx.Rngs(jax.random.key(config.seed, impl="rbg"))  # Compiles faster than the default generator.
    _, random_weights = split_network(network_config.build_network(rngs))
    weights = {name: modules | (weights or {}).get(name, {}) for name, modules in random_weights.items()}
    params = weights["params"]
    opt_state = _make_optimiser(config, learning_rate_scales).init(params)
    return TrainState(jnp.zeros((), jnp.int32), weights, params, opt_state)


def train_step(
    task: Task, config: TrainerConfig, network_config: NetworkConfig, state: TrainState, batch: Any
) -> tuple[TrainState, Metrics]:
    """Advance `state` by one batch. All randomness is derived from `config.seed` and the step number."""
    step_key = jax.random.fold_in(jax.random.key(config.seed), state.step)
    loss_key, post_update_key = jax.random.split(step_key)
    params = state.weights["params"]

    def compute_loss(params: Any, microbatch: Any) -> tuple[Array, Any]:
        network = merge_network(network_config, state.weights | {"params": params})
        return task.compute_loss(network, microbatch, loss_key, config.losses)

    gradients, metrics, outputs = _compute_gradients(compute_loss, params, batch, config.accumulate)

    optimiser = _make_optimiser(config, task.learning_rate_scales)
    updates, opt_state = optimiser.update(gradients, state.opt_state, params)
    weights = state.weights | {"params": optax.apply_updates(params, updates)}
    weights = _apply_post_update(task, network_config, weights, outputs, post_update_key)

    ema_decay = jnp.minimum(config.average_decay, state.step / (state.step + EMA_WARMUP_STEPS))
    ema_params = optax.incremental_update(weights["params"], state.ema_params, 1 - ema_decay)

    metrics["gradient_norm"] = optax.tree.norm(gradients)
    metrics["learning_rate"] = jnp.asarray(_make_learning_rate_schedule(config)(state.step))
    return TrainState(state.step + 1, weights, ema_params, opt_state), metrics


@lru_cache(4)
def make_train_step(config: TrainerConfig, network_config: NetworkConfig, mesh: Mesh, task: Task) -> jax.stages.Wrapped:
    """Jit `train_step` for `mesh`. The state is replicated and donated, and the batch is sharded."""
    replicated = NamedSharding(mesh, PartitionSpec())
    return jax.jit(
        partial(train_step, task, config, network_config),
        in_shardings=(replicated, NamedSharding(mesh, PartitionSpec("batch"))),
        out_shardings=replicated,
        donate_argnums=0,
        compiler_options=COMPILER_OPTIONS,
    )


def make_mesh(batch_size: int) -> Mesh:
    """Make a mesh of the largest number of devices that divides `batch_size`. A cluster must use all its devices."""
    if jax.process_count() > 1 and batch_size % jax.device_count():
        raise InputError(f"batch_size / accumulate ({batch_size}) must divide by the {jax.device_count()} devices")
    devices = sorted(jax.devices(), key=lambda device: device.process_index)
    device_count = max(count for count in range(1, jax.device_count() + 1) if batch_size % count == 0)
    return Mesh(np.array(devices[:device_count]), ("batch",), axis_types=(AxisType.Auto,))


def _compute_gradients(
    compute_loss: Callable[[Any, Any], tuple[Array, Any]], params: Any, batch: Any, microbatch_count: int
) -> tuple[Any, Metrics, list[Any]]:
    """Return the mean gradients and metrics over the microbatches, and the auxiliary output of each microbatch."""
    differentiate_loss = jax.value_and_grad(compute_loss, has_aux=True)
    if microbatch_count == 1:
        (loss, output), gradients = differentiate_loss(params, batch)
        return gradients, output.metrics | {"loss": loss}, [output]

    def accumulate_gradients(total: Any, microbatch: Any) -> tuple[Any, Any]:
        loss_and_output, gradients = differentiate_loss(params, microbatch)
        return optax.tree.add_scale(total, 1 / microbatch_count, gradients), loss_and_output

    # The microbatches are interleaved, so that every example stays on its device.
    microbatches = jax.tree.map(lambda x: x.reshape(-1, microbatch_count, *x.shape[1:]).swapaxes(0, 1), batch)
    gradients, (losses, outputs) = jax.lax.scan(accumulate_gradients, optax.tree.zeros_like(params), microbatches)
    metrics = jax.tree.map(lambda values: values.mean(0), outputs.metrics | {"loss": losses})
    return gradients, metrics, [jax.tree.map(itemgetter(index), outputs) for index in range(microbatch_count)]


def _apply_post_update(
    task: Task, network_config: NetworkConfig, weights: Weights, outputs: list[Any], key: Array
) -> Weights:
    """Call `task.post_update`, if there is one, with the auxiliary output of each microbatch."""
    if task.post_update is None:
        return weights
    network = merge_network(network_config, weights)
    for index, output in enumerate(outputs):
        task.post_update(network, output, jax.random.fold_in(key, index) if index else key)
    return split_network(network)[1]


def _make_learning_rate_schedule(config: TrainerConfig) -> optax.Schedule:
    return optax.warmup_cosine_decay_schedule(
        init_value=config.learning_rate / INITIAL_RATE_DIVISOR,
        peak_value=config.learning_rate,
        warmup_steps=min(config.warmup_steps, config.steps // 10),
        decay_steps=config.steps,
        end_value=config.learning_rate / FINAL_RATE_DIVISOR,
    )


def _make_optimiser(config: TrainerConfig, learning_rate_scales: LearningRateScales) -> optax.GradientTransformation:
    """Make AdamW with gradient clipping. Each prefix of `learning_rate_scales` is clipped separately."""

    def make_decay_mask(params: Any) -> Any:
        return jax.tree.map(lambda param: param.ndim > 1, params)

    def find_partition(path: Any, _param: Array) -> str:
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        return next((prefix for prefix, _ in learning_rate_scales if name.startswith(prefix)), "frozen")

    schedule = _make_learning_rate_schedule(config)
    adamw = optax.adamw(schedule, b2=ADAM_BETA2, weight_decay=config.weight_decay, mask=make_decay_mask)
    optimiser = optax.chain(optax.clip_by_global_norm(config.clip_norm), adamw)
    if not learning_rate_scales:
        return optimiser
    partitions = {prefix: optax.chain(optimiser, optax.scale(scale)) for prefix, scale in learning_rate_scales}
    return optax.partition(
        partitions | {"frozen": optax.set_to_zero()}, partial(jax.tree.map_with_path, find_partition)
    )
