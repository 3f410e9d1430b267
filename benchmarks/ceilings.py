"""The machine's rate of matrix products: the best that XLA or our kernels reach on large ones."""

from functools import cache, partial

import numpy as np

from benchmarks.harness import Workload, print_table, time_candidates


@cache
def has_accelerator() -> bool:
    return bool(time_candidates({"": _make_backend_query}, 0)[""].output)


def get_burst_length(cpu_burst_length: int) -> int:
    """An accelerator idles between bursts and its calls take under a millisecond, so its median needs more of them."""
    return 50 if has_accelerator() else cpu_burst_length


def _make_backend_query() -> Workload:
    import jax

    return lambda: jax.default_backend() != "cpu"


@cache
def measure_peak_rates() -> dict[str, float]:
    """Operations a second, by the type of the operands."""
    rows, width = (8192, 8192) if has_accelerator() else (6144, 768)
    variants = [
        (dtype_name, kernel) for dtype_name in ("float32", "bfloat16", "int8", "int16") for kernel in (False, True)
    ]
    if has_accelerator():  # the kernels and the integer encoder are for CPUs only
        variants = [("float32", False), ("bfloat16", False)]
    candidates = {
        f"{dtype_name} {kernel}": partial(_make_product_workload, dtype_name, kernel, rows, width)
        for dtype_name, kernel in variants
    }
    peak_rates: dict[str, float] = {}
    for name, result in time_candidates(candidates, rounds=5, burst_length=4).items():
        dtype_name = name.split()[0]
        peak_rates[dtype_name] = max(peak_rates.get(dtype_name, 0), 2 * rows * width**2 / min(result.seconds))
    print_table(
        "Matrix-product ceilings",
        ["Operands", "GFLOP/s"],
        [[dtype_name, rate / 1e9] for dtype_name, rate in peak_rates.items()],
    )
    return peak_rates


def _make_product_workload(dtype_name: str, kernel: bool, rows: int, width: int) -> Workload:
    import jax
    import jax.numpy as jnp

    from hyperframes_jax.models.vit import FrozenDense, has_cpu_kernels

    dtype, rng = getattr(jnp, dtype_name), np.random.default_rng(0)
    left, right = (rng.normal(0, 9, (n, width)).astype(np.float32) for n in (rows, width))
    if kernel and has_cpu_kernels(dtype):
        multiply, operands = jax.jit(partial(FrozenDense(right, right[0], dtype))), [jnp.asarray(left)]
    else:
        multiply = jax.jit(
            partial(jnp.dot, preferred_element_type=jnp.int32 if dtype_name.startswith("int") else jnp.float32)
        )
        operands = [jnp.asarray(side, dtype) for side in (left, right)]
    return lambda: multiply(*operands).block_until_ready().size
