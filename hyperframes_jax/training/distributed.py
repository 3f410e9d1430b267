"""Coordination of the processes of one run: the cluster, the leader, global batches, and a common stop on SIGTERM.

Every process reads its own shard of each batch. Only the leader, process 0, writes files.
"""

import itertools
import signal
import threading
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from hyperframes_jax.core.errors import InputError

SHUTDOWN_TIMEOUT_S = 60
"""How long a failed process waits for the others before it exits, which terminates them too."""

_sync_point_counter = itertools.count(1)
"""JAX stops at the successor of the last number that it received, which a resumed run's step numbers would skip."""


def join_cluster(coordinator: str | None = None, process: tuple[int, int] | None = None) -> None:
    """Initialise `jax.distributed`. Call this before any other use of JAX.

    `process` is this process's index and the process count. On Slurm and TPU VMs, JAX detects both arguments.
    """
    process_index, process_count = process or (None, None)
    try:
        jax.distributed.initialize(
            coordinator,
            process_count,
            process_index,
            cluster_detection_method="deactivate" if process else None,
            shutdown_timeout_seconds=SHUTDOWN_TIMEOUT_S,
        )
    except (ValueError, IndexError) as error:
        raise InputError(
            f"cannot join a cluster ({error}); outside Slurm and TPU VMs, give --coordinator HOST:PORT and "
            "--process INDEX COUNT"
        ) from error


def run_on_leader(function: Callable[..., Any], *arguments: Any) -> None:
    """Wait for all processes, and then call `function` in process 0 only. If it fails, every process raises."""
    if jax.process_count() == 1:
        function(*arguments)
        return
    multihost_utils.sync_global_devices("run_on_leader")
    has_succeeded = False
    try:
        if jax.process_index() == 0:
            function(*arguments)
        has_succeeded = True
    finally:
        has_succeeded = multihost_utils.broadcast_one_to_all(np.array(has_succeeded))
    if not has_succeeded:
        raise InputError("process 0 has failed; its output gives the cause")


def make_global_batch(local_batch: Any, mesh: Mesh) -> Any:
    """Assemble a batch over all devices from `local_batch`, which is in NumPy or sharded over the local devices."""
    if jax.process_count() == 1:
        return local_batch
    sharding = NamedSharding(mesh, PartitionSpec("batch"))

    def make_global_array(local_array: Any) -> jax.Array:
        if not isinstance(local_array, jax.Array):
            return jax.make_array_from_process_local_data(sharding, local_array)
        global_shape = (len(local_array) * jax.process_count(), *local_array.shape[1:])
        shards = [shard.data for shard in local_array.addressable_shards]
        return jax.make_array_from_single_device_arrays(global_shape, sharding, shards)

    return jax.tree.map(make_global_array, local_batch)


@contextmanager
def defer_sigterm() -> Generator[Callable[[], bool]]:
    """Defer SIGTERM to the end of the block, and exit there with status 143.

    Yields a predicate, to be called once after each step, that tells whether to stop. In a cluster JAX handles the
    signal, and the predicate becomes true at the same step in every process.
    """
    stop_event = threading.Event()

    def is_stop_requested() -> bool:
        if multihost_utils.reached_preemption_sync_point(next(_sync_point_counter)):
            stop_event.set()
        return stop_event.is_set()

    with ExitStack() as stack:
        if not jax.distributed.is_initialized() and threading.current_thread() is threading.main_thread():
            previous_handler = signal.signal(signal.SIGTERM, lambda *_: stop_event.set())
            stack.callback(signal.signal, signal.SIGTERM, previous_handler or signal.SIG_DFL)
        yield is_stop_requested
    if stop_event.is_set():
        raise SystemExit(128 + signal.SIGTERM)
