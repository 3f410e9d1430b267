"""Quantise the layers of an ONNX model to 8-bit integers, with ONNX Runtime. Other operations stay in float32."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import onnxruntime
from onnx import GraphProto, NodeProto, helper, numpy_helper
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.runtime.export.onnx_graph import find_required_nodes, list_input_names

OPSET_VERSION = 21
"""The first version with a 16-bit `QuantizeLinear`."""
IR_VERSION = 10
MIN_WEIGHT_COUNT = 64
"""A product with a smaller constant is not a layer: the constant is geometry, such as a pose or a camera matrix."""
_LAYER_OP_TYPES = ("Conv", "MatMul")

ModelInputs = Mapping[str, np.ndarray]


def quantise(
    model: onnx.ModelProto, calibration: Iterable[ModelInputs], first_layers: int = 2, last_layers: int = 0
) -> onnx.ModelProto:
    """Return a copy of `model` whose layers, the convolutions and products with constant weights, use 8-bit integers.

    The outputs of the final convolutions have 16 bits.

    Args:
        model: A float32 model.
        calibration: Example inputs, from which the range of each activation is measured.
        first_layers: The number of layers at the start that have 16-bit inputs, weights and outputs, so that
            coordinates keep a precision of a centimetre.
        last_layers: The number of such layers at the end.
    """
    model, layers = _fold_layer_weights(model)
    options = {
        "TensorQuantOverrides": _select_16_bit_tensors(model.graph, layers, first_layers, last_layers),
        "WeightSymmetric": True,
        "OpTypesToExcludeOutputQuantization": ["MatMul"],
    }
    with TemporaryDirectory() as directory:
        float_path = Path(directory, "float.onnx")
        integer_path = Path(directory, "integer.onnx")
        onnx.save(model, float_path)
        # The weights are unsigned, because products of signed and unsigned bytes saturate on x86 CPUs without VNNI.
        quantize_static(
            float_path,
            integer_path,
            _CalibrationReader(calibration),
            op_types_to_quantize=list(_LAYER_OP_TYPES),
            nodes_to_quantize=[layer.name for layer in layers],
            per_channel=True,
            activation_type=QuantType.QUInt8,
            weight_type=QuantType.QUInt8,
            calibration_providers=["CPUExecutionProvider"],
            extra_options=options,
        )
        quantised_model = onnx.load(integer_path)
    quantised_model.producer_name = model.producer_name
    return quantised_model


class _CalibrationReader(CalibrationDataReader):
    def __init__(self, calibration: Iterable[ModelInputs]) -> None:
        self._remaining_inputs = iter(calibration)
        self._next_inputs: ModelInputs | None = next(self._remaining_inputs, None)
        if self._next_inputs is None:
            raise InputError("quantising needs at least one input in calibration")

    def get_next(self) -> dict:
        inputs = self._next_inputs or {}
        self._next_inputs = next(self._remaining_inputs, None)
        return {name: np.asarray(array) for name, array in inputs.items()}


def _select_16_bit_tensors(
    graph: GraphProto, layers: Sequence[NodeProto], first_layer_count: int, last_layer_count: int
) -> dict[str, list[dict]]:
    """Return ONNX Runtime's `TensorQuantOverrides` for the first and last layers, and for the final outputs."""
    weight_names = list(dict.fromkeys(layer.input[1] for layer in layers))
    precise_weights = weight_names[:first_layer_count] + weight_names[len(weight_names) - last_layer_count :]
    precise_layers = [layer for layer in layers if layer.input[1] in precise_weights]
    precise_activations = [name for layer in precise_layers for name in (layer.input[0], layer.output[0])]
    hidden_nodes = find_required_nodes(graph.node, {layer.input[0] for layer in layers})
    hidden_activations = {node.output[0] for node in hidden_nodes}
    precise_activations += [layer.output[0] for layer in layers if layer.output[0] not in hidden_activations]
    overrides: dict[str, list[dict]] = {name: [{"quant_type": QuantType.QUInt16}] for name in precise_activations}
    return overrides | {name: [{"quant_type": QuantType.QInt16, "symmetric": True}] for name in precise_weights}


def _fold_layer_weights(original: onnx.ModelProto) -> tuple[onnx.ModelProto, list[NodeProto]]:
    """Return a copy whose layers are named and read their weights directly from initializers, and those layers."""
    model = onnx.ModelProto()
    model.CopyFrom(original)
    model.opset_import[0].version = OPSET_VERSION
    model.ir_version = IR_VERSION
    graph = model.graph

    products = _find_products_with_constants(graph)
    product_weights = _evaluate_constants(model, [node.input[1] for node in products])
    initializers = {}
    for index, (node, weights) in enumerate(zip(products, product_weights, strict=True)):
        is_unbatched = weights.ndim == 2 or node.op_type == "Conv"
        if is_unbatched and weights.dtype == np.float32 and weights.size >= MIN_WEIGHT_COUNT:
            key = (weights.shape, weights.tobytes())
            if key not in initializers:
                initializers[key] = numpy_helper.from_array(weights, f"weights{len(initializers)}")
            node.name = f"layer{index}"
            node.input[1] = initializers[key].name

    nodes = find_required_nodes(graph.node, {output.name for output in graph.output})
    input_names = {name for node in nodes for name in list_input_names(node)}
    tensors = [tensor for tensor in (*graph.initializer, *initializers.values()) if tensor.name in input_names]
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, tensors))
    return model, [node for node in graph.node if node.name.startswith("layer")]


def _find_products_with_constants(graph: GraphProto) -> list[NodeProto]:
    """Return the convolutions and matrix products of which only the second operand is constant."""
    constant_names = {"", *(tensor.name for tensor in graph.initializer)}
    for node in graph.node:
        if constant_names.issuperset(list_input_names(node)):
            constant_names.update(node.output)
    products = [node for node in graph.node if node.op_type in _LAYER_OP_TYPES]
    return [node for node in products if node.input[1] in constant_names and node.input[0] not in constant_names]


def _evaluate_constants(model: onnx.ModelProto, names: list[str]) -> list[np.ndarray]:
    """Return the values of the tensors `names`, which must depend on no input of `model`."""
    nodes = find_required_nodes(model.graph.node, set(names))
    input_names = {*names, *(name for node in nodes for name in list_input_names(node))}
    tensors = [tensor for tensor in model.graph.initializer if tensor.name in input_names]
    output_names = [f"constant{index}" for index in range(len(names))]
    nodes += [helper.make_node("Identity", [name], [output]) for name, output in zip(names, output_names, strict=True)]
    outputs = [onnx.ValueInfoProto(name=name) for name in output_names]
    graph = helper.make_graph(nodes, "constants", [], outputs, tensors)
    constant_model = helper.make_model(graph, opset_imports=model.opset_import, ir_version=IR_VERSION)
    session = onnxruntime.InferenceSession(constant_model.SerializeToString())
    return [np.asarray(value) for value in session.run(output_names, {})]
