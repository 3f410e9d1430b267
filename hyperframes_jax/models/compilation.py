"""Compiler options for the networks, the switch to plain JAX, and an on-disk cache of traced programs.

JAX looks a program up in its compilation cache only after it has traced it again. The trace cache skips that tracing,
which takes over 2 s of a camera forecaster's start-up on a CPU.
"""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path
from typing import Any

import flax
import jax
import jaxlib.version

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.progress import log_info
from hyperframes_jax.core.storage import stage_new_file
from hyperframes_jax.kernels import convolution, ffi, sampling
from hyperframes_jax.kernels.tiles import get_integer_dtype

PLAIN_JAX_VARIABLE = "HYPERFRAMES_PLAIN_JAX"
MIN_TESTED_JAXLIB = (0, 11, 2)
MAX_TESTED_JAXLIB = (0, 12, 2)
"""The kernels depend on the layout of XLA's FFI structs, and `COMPILER_OPTIONS` on an experimental option of XLA.
Neither is used with a jaxlib outside this inclusive range."""

_IS_JAXLIB_TESTED = MIN_TESTED_JAXLIB <= jaxlib.version.__version_info__[:3] <= MAX_TESTED_JAXLIB
_LIBRARY_FUSIONS = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"

COMPILER_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": _LIBRARY_FUSIONS} if _IS_JAXLIB_TESTED else {}
"""For the outermost `jax.jit`. XLA's CPU kernel library gets matrix products and convolutions, but not reductions, at
which it is slow on the networks' short axes. Other backends ignore this."""

_SHA256_BYTE_COUNT = 32


def use_plain_jax(enabled: bool = True) -> None:
    """Bypass the custom kernels and gradients, so that `jax.jvp`, `jax.disable_jit` and a debugger work on the model.

    This sets `HYPERFRAMES_PLAIN_JAX`, which can also be set to 1 before a command, and clears JAX's in-memory caches.
    A CPU then computes in float32, so results differ by rounding. An `Encoder` that is already loaded does not change.
    """
    os.environ[PLAIN_JAX_VARIABLE] = "1" if enabled else "0"
    jax.clear_caches()


def is_plain_jax() -> bool:
    """Return whether the custom kernels and gradients are bypassed, by request or because jaxlib is untested."""
    if os.environ.get(PLAIN_JAX_VARIABLE, "").lower() not in ("", "0", "false"):
        return True
    if not _IS_JAXLIB_TESTED:
        _log_untested_jaxlib()
    return not _IS_JAXLIB_TESTED


@cache
def _log_untested_jaxlib() -> None:
    """Log the notice, once per process."""
    tested_range = " to ".join(".".join(map(str, version)) for version in (MIN_TESTED_JAXLIB, MAX_TESTED_JAXLIB))
    log_info(
        f"jaxlib {jaxlib.version.__version__} is outside the tested range {tested_range}, so plain JAX replaces the "
        f"custom kernels, which is slower on a CPU. Set {PLAIN_JAX_VARIABLE}=1 to hide this notice"
    )


def disable_x64[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Run `function` with 32-bit JAX defaults, which the networks and kernels require, even under `jax_enable_x64`."""

    @wraps(function)
    def run_without_x64(*args: P.args, **kwargs: P.kwargs) -> R:
        with jax.enable_x64(False):
            return function(*args, **kwargs)

    return run_without_x64


def jit_with_trace_cache(
    function: Callable[..., Any], cache_key: Any = (), static_argnums: tuple[int, ...] = ()
) -> Callable[..., Any]:
    """Apply `jax.jit` to a forward pass of this package, and store its trace in JAX's compilation cache directory.

    `repr(cache_key)` must identify everything that `function` closes over. Nothing is stored or read on an
    accelerator, with plain JAX, or if there is no compilation cache.
    """

    @wraps(function)
    def run_cached_trace(*arguments: Any) -> Any:
        cache_directory = jax.config.values["jax_compilation_cache_dir"]
        if not cache_directory or jax.default_backend() != "cpu" or is_plain_jax():
            return function(*arguments)
        static_arguments = [arguments[index] for index in static_argnums]
        dynamic_arguments = [argument for index, argument in enumerate(arguments) if index not in static_argnums]
        leaves, structure = jax.tree.flatten(dynamic_arguments)

        def call_with_leaves(*traced_leaves: Any) -> Any:
            traced = iter(jax.tree.unflatten(structure, traced_leaves))
            merged = [argument if index in static_argnums else next(traced) for index, argument in enumerate(arguments)]
            return function(*merged)

        shapes = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves]
        name = run_cached_trace.__qualname__
        key = repr((_compute_environment_key(), name, cache_key, static_arguments, structure, shapes))
        trace_path = Path(cache_directory, f"traced-{_compute_digest(key.encode()).hex()}")
        return _load_or_export_trace(call_with_leaves, shapes, trace_path).call(*leaves)

    return disable_x64(jax.jit(run_cached_trace, static_argnums=static_argnums, compiler_options=COMPILER_OPTIONS))


def _load_or_export_trace(
    function: Callable[..., Any], shapes: list[jax.ShapeDtypeStruct], path: Path
) -> jax.export.Exported:
    """Read the trace at `path`, or create it if it is missing or corrupt. The file is a digest, then the program."""
    content = path.read_bytes() if path.is_file() else b""
    program = content[_SHA256_BYTE_COUNT:]
    if content[:_SHA256_BYTE_COUNT] == _compute_digest(program):
        _register_forward_kernels()
    else:
        disabled_checks = [jax.export.DisabledSafetyCheck.custom_call(ffi.FFI_TARGET)]
        program = bytes(jax.export.export(jax.jit(function), disabled_checks=disabled_checks)(*shapes).serialize())
        with suppress(OSError, InputError):  # The cache is read-only, or another process wrote the file first.
            path.unlink(missing_ok=True)
            with stage_new_file(path) as staging_path:
                staging_path.write_bytes(_compute_digest(program) + program)
    return jax.export.deserialize(bytearray(program))


def _register_forward_kernels() -> None:
    """Register the CPU kernels that a stored trace calls, as tracing would have done."""
    convolution_kernels = convolution.FORWARD_KERNELS if get_integer_dtype() else ()
    for kernel in (*sampling.FORWARD_KERNELS, *convolution_kernels):
        ffi.register_kernel(kernel)


@cache
def _compute_environment_key() -> tuple[Any, ...]:
    """Return what else determines a trace: the package's source, the library versions, the CPU and the precision."""
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    precision = jax.config.values["jax_default_matmul_precision"]
    return _compute_digest(source), jax.__version__, flax.__version__, get_integer_dtype(), precision


def _compute_digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()
