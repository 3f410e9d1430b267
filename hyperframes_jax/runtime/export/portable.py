"""Rewrite a JAX function so that it runs without this package: no custom CPU kernels, and no bfloat16."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

CALL_PRIMITIVES = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
"""The primitives that only call a function, each with the name of the parameter that holds its jaxpr."""


def make_portable(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` with calls inlined, bfloat16 promoted to float32, and the plain JAX version of each kernel.

    The plain JAX version is the default branch of `jax.lax.platform_dependent`.
    """

    def call_portable(*arguments: Any) -> Any:
        program, output_shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        outputs = _evaluate_portable(program, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(output_shapes), outputs)

    return call_portable


def interpret_jaxpr(
    program: ClosedJaxpr, arguments: list[Any], apply_equation: Callable[[JaxprEqn, list[Any]], list[Any]]
) -> list[Any]:
    """Evaluate each equation of `program` with `apply_equation`, which receives literals as NumPy arrays."""
    jaxpr = program.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *arguments], strict=True))

    def read_atom(atom: Any) -> Any:
        if isinstance(atom, Literal):
            return np.asarray(atom.val, _promote_bfloat16(atom.aval.dtype))
        return values[atom]

    for equation in jaxpr.eqns:
        outputs = apply_equation(equation, [read_atom(atom) for atom in equation.invars])
        values.update(zip(equation.outvars, outputs, strict=True))
    return [read_atom(atom) for atom in jaxpr.outvars]


def _evaluate_portable(program: ClosedJaxpr, *arguments: Any) -> list[Any]:
    return interpret_jaxpr(program, list(arguments), _apply_portable_equation)


def _apply_portable_equation(equation: JaxprEqn, inputs: list[Any]) -> list[Any]:
    name = equation.primitive.name
    parameters = equation.params
    if name in CALL_PRIMITIVES:
        return _evaluate_portable(parameters[CALL_PRIMITIVES[name]], *inputs)
    if name == "platform_index":
        return [np.int32(0)]
    if name == "cond" and (platforms := parameters.get("branches_platforms")):
        default_branch = parameters["branches"][platforms.index(None)]
        return _evaluate_portable(default_branch, *inputs[1:])
    if name == "ffi_call":
        raise NotImplementedError(f"the kernel {parameters['target_name']} has no reference implementation to export")
    outputs = equation.primitive.bind(*inputs, **{key: _rewrite_parameter(value) for key, value in parameters.items()})
    return outputs if equation.primitive.multiple_results else [outputs]


def _rewrite_parameter(parameter: Any) -> Any:
    if isinstance(parameter, ClosedJaxpr):  # The body or the condition of a loop.
        return jax.make_jaxpr(partial(_evaluate_portable, parameter))(*parameter.in_avals)
    return _promote_bfloat16(parameter) if isinstance(parameter, np.dtype) else parameter


def _promote_bfloat16(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32) if dtype == jnp.bfloat16 else dtype
