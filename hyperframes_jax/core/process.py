"""Process-wide settings. They take effect only if they are applied before NumPy and JAX are imported."""

import ctypes
import os
import platform
from pathlib import Path

# Parameters of `mallopt`, from glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4
M_ARENA_MAX = -8

TRIM_THRESHOLD_BYTES = 2**30


def set_environment_defaults() -> None:
    """Enable JAX's compilation cache and limit OpenBLAS's threads, unless the environment already configures them."""
    cache_root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache_root / "hyperframes-jax" / "compiled"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.3")
    # NumPy's matrix products here are small, and OpenBLAS's idle threads would spin on the cores that XLA needs.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def configure_allocator() -> None:
    """Have glibc retain freed memory. XLA allocates scratch memory at every call, and would page-fault on it."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, TRIM_THRESHOLD_BYTES)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_ARENA_MAX, 1)
