"""The process settings that every command applies. A user's own program can apply them too."""

from hyperframes_jax.core.process import configure_allocator, set_environment_defaults


def tune_process() -> None:
    """Cache compiled programs between runs, limit OpenBLAS to one thread, and have glibc reuse freed memory.

    Call it before NumPy or JAX is imported. Environment variables that are already set keep their values.
    """
    set_environment_defaults()
    configure_allocator()
