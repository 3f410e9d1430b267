"""Call Numba kernels from inside `jax.jit` through XLA's foreign function interface (FFI).

One handler serves all kernels. It runs them on XLA's thread pool, without entering Python. A kernel receives the
address of XLA's call frame, from which `get_shape`, `get_flat_array` and `get_options` read its arguments.
"""

import ctypes
import zlib
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import jax
import llvmlite.binding
import numba
import numpy as np
from jaxtyping import Array
from numba.core import types

from hyperframes_jax.kernels.intrinsics import (
    FASTMATH_FLAGS,
    call_address,
    define_symbol_lookup,
    fetch_and_add,
    get_address,
    inlined,
    to_pointer,
)

FFI_TARGET = "hyperframes_kernel"
CHUNK_COUNT = 32
"""Every call is split into this many chunks, so that results do not depend on the thread count."""

Kernel = Callable[[int, int], None]
"""Processes one chunk, given the address of the call frame and the chunk index."""

# Offsets, in 64-bit words, within the structs of jaxlib's `xla/ffi/api/c_api.h`, whose layout is fixed within a major
# version of the API.
_WORD_BYTES = 8
_CALL_EXTENSION = 1
_CALL_API = 2
_CALL_CONTEXT = 3
_CALL_ARGUMENT_COUNT = 7
_CALL_ARGUMENTS = 9
_CALL_RESULTS = 14
_CALL_ATTRIBUTES = 20
_BUFFER_DATA = 3
_BUFFER_RANK = 4
_BUFFER_DIMENSIONS = 5
_ARRAY_SIZE = 1
_ARRAY_DATA = 2
_EXTENSION_TYPE = 1
_EXTENSION_METADATA = 3
_API_SCHEDULE = 17
_API_THREAD_COUNT = 18

_METADATA_EXTENSION_TYPE = 1
_API_VERSION = 0 | 3 << 32
"""Version 0.3: the major version in the lower half of the word, and the minor version in the upper half."""
_API_VERSION_BYTES = 24
_THREAD_COUNT_REQUEST_BYTES = 32
_SCHEDULE_REQUEST_BYTES = 40

# The words of a job: the reference-counted state that the threads of one call share.
_JOB_WORD_COUNT = 5
_JOB_FRAME, _JOB_KERNEL, _JOB_NEXT_CHUNK, _JOB_COMPLETED_COUNT, _JOB_REFERENCE_COUNT = range(_JOB_WORD_COUNT)

_KERNEL_ADDRESSES = np.zeros(1024, np.int64)
"""The address of each kernel. Its slot depends only on its name, so that compiled programs can be cached."""
_WORKER_SLOT = 0
llvmlite.binding.add_symbol("hyperframes_kernels", _KERNEL_ADDRESSES.ctypes.data)

_get_table_address = define_symbol_lookup("hyperframes_kernels")
_malloc = types.ExternalFunction("malloc", types.int64(types.int64))
_free = types.ExternalFunction("free", types.void(types.int64))
_sched_yield = types.ExternalFunction("sched_yield", types.int32())


def call_kernel(
    kernel: Kernel, result_shapes: Any, *arrays: Array, options: Sequence[float] = (), broadcast: bool = False
) -> Any:
    """Run `kernel` on `arrays` once per chunk, in parallel, and return results of `result_shapes`.

    Under `jax.vmap` every array gains a leading axis. For an unmapped array it has length 1, unless `broadcast` is set.
    """
    numbers = np.array([register_kernel(kernel), *options], np.float64)
    vmap_method = "broadcast_all" if broadcast else "expand_dims"
    return jax.ffi.ffi_call(FFI_TARGET, result_shapes, vmap_method=vmap_method)(*arrays, numbers=numbers)


@cache
def register_kernel(kernel: Any) -> int:
    """Compile `kernel`, make it callable in this process, and return its slot in the address table."""
    _register_handler()
    slot = 1 + zlib.crc32(kernel.__name__.encode()) % (len(_KERNEL_ADDRESSES) - 1)
    assert not _KERNEL_ADDRESSES[slot], f"rename {kernel.__name__}: another kernel's name hashes to slot {slot}"
    _KERNEL_ADDRESSES[slot] = _compile_callback(kernel).address
    return slot


@inlined
def get_shape(frame: int, index: int) -> np.ndarray:
    """Return the shape of the call's array at `index`. Results are indexed after the arguments."""
    buffer = _get_buffer(frame, index)
    return _view_words(buffer[_BUFFER_DIMENSIONS])[: buffer[_BUFFER_RANK]]


@inlined
def get_flat_array(frame: int, index: int, dtype: Any) -> np.ndarray:
    """Return a one-dimensional view of the call's array at `index`. Results are indexed after the arguments."""
    size = 1
    for length in get_shape(frame, index):
        size *= length
    return numba.carray(to_pointer(_get_buffer(frame, index)[_BUFFER_DATA]), size, dtype)


@inlined
def get_options(frame: int) -> np.ndarray:
    """Return the `options` of `call_kernel`, as float64."""
    return _get_attribute(frame)[1:]


@inlined
def get_chunk_bounds(chunk: int, item_count: int) -> tuple[int, int]:
    """Return the start and stop indices of the items that `chunk` processes."""
    return item_count * chunk // CHUNK_COUNT, item_count * (chunk + 1) // CHUNK_COUNT


@inlined
def _view_words(address: int) -> np.ndarray:
    """View the memory at `address` as int64 words, without a meaningful upper bound."""
    return numba.carray(to_pointer(address), 2**32, np.int64)


@inlined
def _get_buffer(frame: int, index: int) -> np.ndarray:
    """Return the words of the buffer struct of the argument or result at `index`."""
    call = _view_words(frame)
    argument_count = call[_CALL_ARGUMENT_COUNT]
    return _view_words(
        _view_words(call[_CALL_ARGUMENTS])[index]
        if index < argument_count
        else _view_words(call[_CALL_RESULTS])[index - argument_count]
    )


@inlined
def _get_attribute(frame: int) -> np.ndarray:
    """Return the call's only attribute: the kernel's slot, followed by its options."""
    array = _view_words(_view_words(_view_words(frame)[_CALL_ATTRIBUTES])[0])
    return numba.carray(to_pointer(array[_ARRAY_DATA]), array[_ARRAY_SIZE], np.float64)


@inlined
def _process_chunks(job_address: int) -> None:
    """Claim and process chunks of the job until none is left."""
    job = _view_words(job_address)
    chunk = fetch_and_add(job, _JOB_NEXT_CHUNK, 1)
    while chunk < CHUNK_COUNT:
        call_address(job[_JOB_KERNEL], job[_JOB_FRAME], chunk)
        fetch_and_add(job, _JOB_COMPLETED_COUNT, 1)
        chunk = fetch_and_add(job, _JOB_NEXT_CHUNK, 1)


@inlined
def _release_job(job_address: int) -> None:
    """Decrement the job's reference count, and free it after the last reference."""
    if fetch_and_add(_view_words(job_address), _JOB_REFERENCE_COUNT, -1) == 1:
        _free(job_address)


def _run_worker(job_address: int, _: int) -> None:
    """Process chunks on a pool thread. A worker that starts after the call has returned accesses only the job."""
    _process_chunks(job_address)
    _release_job(job_address)


def _handle_call(frame: int, _: int) -> int:
    """Answer a metadata query, or run a kernel to completion. Return the address of an XLA error, or 0."""
    call = _view_words(frame)
    extension_address = call[_CALL_EXTENSION]
    if extension_address and _view_words(extension_address)[_EXTENSION_TYPE] & 0xFFFFFFFF == _METADATA_EXTENSION_TYPE:
        metadata = _view_words(_view_words(extension_address)[_EXTENSION_METADATA])
        # The version struct (size, extension and version), followed by two unused words.
        metadata[1], metadata[2], metadata[3], metadata[4], metadata[5] = _API_VERSION_BYTES, 0, _API_VERSION, 0, 0
        return 0

    # Both requests start with their size, a null extension and the execution context.
    thread_count = np.ones(1, np.int64)
    request = np.array([_THREAD_COUNT_REQUEST_BYTES, 0, call[_CALL_CONTEXT], get_address(thread_count), 0])
    error = call_address(_view_words(call[_CALL_API])[_API_THREAD_COUNT], get_address(request), 0)
    if error:
        return error
    worker_count = max(min(thread_count[0], CHUNK_COUNT) - 1, 0)

    job_address = _malloc(_WORD_BYTES * _JOB_WORD_COUNT)
    job = _view_words(job_address)
    job[_JOB_FRAME] = frame
    job[_JOB_KERNEL] = _view_words(_get_table_address())[int(_get_attribute(frame)[0])]
    job[_JOB_NEXT_CHUNK] = 0
    job[_JOB_COMPLETED_COUNT] = 0
    job[_JOB_REFERENCE_COUNT] = worker_count + 1

    request[0] = _SCHEDULE_REQUEST_BYTES
    request[3] = _view_words(_get_table_address())[_WORKER_SLOT]
    request[4] = job_address
    for _ in range(worker_count):
        call_address(_view_words(call[_CALL_API])[_API_SCHEDULE], get_address(request), 0)

    _process_chunks(job_address)
    while fetch_and_add(job, _JOB_COMPLETED_COUNT, 0) < CHUNK_COUNT:
        _sched_yield()
    _release_job(job_address)
    return request[1]  # Always 0. Reading it prevents Numba from freeing `request` earlier.


@cache
def _compile_callback(function: Callable[[int, int], Any], return_type: Any = types.void) -> Any:
    """Compile `function` to a C callback with two 64-bit arguments."""
    signature = return_type(types.int64, types.int64)
    return numba.cfunc(signature, cache=True, fastmath=FASTMATH_FLAGS, error_model="numpy")(function)


@cache
def _register_handler() -> None:
    """Register `_handle_call` with XLA as `FFI_TARGET`, once per process."""
    _KERNEL_ADDRESSES[_WORKER_SLOT] = _compile_callback(_run_worker).address
    handler = ctypes.c_void_p(_compile_callback(_handle_call, types.int64).address)
    jax.ffi.register_ffi_target(FFI_TARGET, jax.ffi.pycapsule(handler), platform="cpu")
