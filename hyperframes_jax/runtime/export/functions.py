"""Convert a JAX function from named arrays to named arrays into an ONNX model."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import onnx

from hyperframes_jax.runtime.export.onnx_rules import translate_jaxpr
from hyperframes_jax.runtime.export.portable import make_portable


def function_to_onnx(
    function: Callable[[dict[str, Any]], Mapping[str, Any]], inputs: Mapping[str, Any], name: str, version: int = 1
) -> onnx.ModelProto:
    """Convert `function` to an ONNX model with static shapes. The arrays that it closes over become constants.

    Args:
        function: Maps a dictionary of input arrays to a dictionary of output arrays.
        inputs: Arrays or `jax.ShapeDtypeStruct`s, which give the names, shapes and dtypes of the inputs.
        name: The name of the graph.
        version: Stored as the model version, and in the metadata as `format_version`.
    """
    program, outputs = jax.make_jaxpr(make_portable(function), return_shape=True)(dict(inputs))
    if shared_names := set(inputs) & set(outputs):
        raise ValueError(f"an input and an output cannot have the same name: {sorted(shared_names)}")
    model = translate_jaxpr(program, sorted(inputs), sorted(outputs), name)
    model.producer_name = "hyperframes-jax"
    model.model_version = version
    model.metadata_props.add(key="format_version", value=str(version))
    return model
