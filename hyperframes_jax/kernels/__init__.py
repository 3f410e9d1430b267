"""Numba kernels for CPU loops that XLA compiles poorly, callable from inside `jax.jit`."""
