"""Translate a jaxpr with static shapes to ONNX, with a rule for each primitive that this package's exports use.

The jax2onnx library does the same, but requires an older Orbax than training does.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import accumulate
from typing import Any

import numpy as np
import onnx
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.lax import GatherScatterMode
from onnx import helper

from hyperframes_jax.runtime.export.onnx_graph import (
    OnnxGraphBuilder,
    OnnxValue,
    Shape,
    add_gather,
    add_scatter,
    make_window_indices,
)
from hyperframes_jax.runtime.export.portable import interpret_jaxpr

OPSET_VERSION = 18
IR_VERSION = 8

_SAME_NAME_PRIMITIVES = (
    *("abs", "add", "and", "ceil", "cos", "div", "erf", "exp", "floor", "log", "max", "min"),
    *("mul", "neg", "not", "or", "pow", "round", "sign", "sin", "sqrt", "sub", "tanh"),
)
_ELEMENTWISE_OPS = {name: name.title() for name in _SAME_NAME_PRIMITIVES} | {
    "logistic": "Sigmoid",
    "eq": "Equal",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "lt": "Less",
}
_REDUCTION_OPS = {"sum": "ReduceSum", "max": "ReduceMax", "min": "ReduceMin", "or": "ReduceMax", "and": "ReduceMin"}
_ARG_REDUCTION_OPS = {"argmax": "ArgMax", "argmin": "ArgMin"}
_SCATTER_REDUCTIONS = {"scatter": "none", "scatter-add": "add", "scatter-max": "max", "scatter-min": "min"}
_MIN_DIVISOR = 1e-30
_REVERSED_SLICE_END = -(2**62)
"""ONNX clamps this to the position before the first element."""

TranslationRule = Callable[..., OnnxValue | list[OnnxValue]]
"""Takes the inputs, and as keywords the primitive's parameters, `output_avals`, and their first, `output_aval`."""


def translate_jaxpr(
    program: ClosedJaxpr, input_names: Sequence[str], output_names: Sequence[str], graph_name: str
) -> onnx.ModelProto:
    """Translate `program`, which must be the trace of a function returned by `make_portable`."""
    input_avals: list[Any] = program.in_avals
    inputs = [OnnxValue(name, aval.shape, aval.dtype) for name, aval in zip(input_names, input_avals, strict=True)]
    translator = JaxprTranslator()

    def add_nodes() -> dict[str, OnnxValue]:
        return dict(zip(output_names, translator.add_program(program, inputs), strict=True))

    graph = translator.build_graph(graph_name, inputs, add_nodes)
    graph.initializer.extend(translator.get_constants(graph))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET_VERSION)], ir_version=IR_VERSION)


class JaxprTranslator(OnnxGraphBuilder):
    """Adds the nodes of a jaxpr. A method named `translate_<primitive>` is the `TranslationRule` of that primitive."""

    def add_program(self, program: ClosedJaxpr, inputs: list[OnnxValue]) -> list[OnnxValue]:
        """Add the nodes that apply `program` to `inputs`, and return its outputs."""
        return [self.to_value(x) for x in interpret_jaxpr(program, inputs, self._add_equation)]

    def _add_equation(self, equation: JaxprEqn, inputs: list[Any]) -> list[OnnxValue]:
        avals: list[Any] = [variable.aval for variable in equation.outvars]
        rule = self._find_rule(equation.primitive.name)
        outputs = rule(*map(self.to_value, inputs), output_aval=avals[0], output_avals=avals, **equation.params)
        if isinstance(outputs, OnnxValue):
            outputs = [outputs]
        for output, expected in zip(outputs, avals, strict=True):
            assert (output.shape, output.dtype) == (expected.shape, expected.dtype), equation
        return outputs

    def _find_rule(self, primitive_name: str) -> TranslationRule:
        if op_type := _ELEMENTWISE_OPS.get(primitive_name):
            return partial(self._translate_elementwise, op_type)
        if reduction := _SCATTER_REDUCTIONS.get(primitive_name.replace("_", "-")):
            return partial(self._translate_scatter, reduction)
        if primitive_name.startswith("reduce_window_"):
            return partial(self._translate_pooling, primitive_name.removeprefix("reduce_window_"))
        if op_type := _REDUCTION_OPS.get(primitive_name.removeprefix("reduce_")):
            return partial(self._translate_reduction, op_type)
        if op_type := _ARG_REDUCTION_OPS.get(primitive_name):
            return partial(self._translate_arg_reduction, op_type)
        if rule := getattr(self, f"translate_{primitive_name}", None):
            return rule
        raise NotImplementedError(f"no ONNX rule for JAX's {primitive_name}")

    def _cast_if_bool(self, x: OnnxValue, dtype: type) -> OnnxValue:
        """Cast a boolean `x` to `dtype`, for an operator that ONNX Runtime does not implement for booleans."""
        return self.add_cast(x, dtype) if x.dtype == bool else x

    # Elementwise operations

    def _translate_elementwise(self, op_type: str, *inputs: OnnxValue, output_aval: Any, **_: Any) -> OnnxValue:
        return self.add_op(op_type, *inputs, dtype=output_aval.dtype)

    def translate_ne(self, left: OnnxValue, right: OnnxValue, **_: Any) -> OnnxValue:
        left, right = (self.add_cast(x, np.int32) if x.dtype == np.uint8 else x for x in (left, right))
        return self.add_op("Not", self.add_op("Equal", left, right, dtype=bool))

    def translate_is_finite(self, x: OnnxValue, **_: Any) -> OnnxValue:
        return self.add_op("Less", self.add_op("Abs", x), x.dtype.type(np.inf), dtype=bool)

    def translate_rem(self, dividend: OnnxValue, divisor: OnnxValue, **_: Any) -> OnnxValue:
        return self.add_op("Mod", dividend, divisor, fmod=1)

    def translate_square(self, x: OnnxValue, **_: Any) -> OnnxValue:
        return self.add_op("Mul", x, x)

    def translate_integer_pow(self, x: OnnxValue, y: int, **_: Any) -> OnnxValue:
        return self.translate_square(x) if y == 2 else self.add_op("Pow", x, x.dtype.type(y))

    def translate_rsqrt(self, x: OnnxValue, **_: Any) -> OnnxValue:
        return self.add_op("Reciprocal", self.add_op("Sqrt", x))

    def translate_log1p(self, x: OnnxValue, **_: Any) -> OnnxValue:
        return self.add_op("Log", self.add_op("Add", x, x.dtype.type(1)))

    def translate_atan2(self, y: OnnxValue, x: OnnxValue, **_: Any) -> OnnxValue:
        scalar_type = x.dtype.type
        is_x_negative = self.add_op("Less", x, scalar_type(0), dtype=bool)
        is_y_negative = self.add_op("Less", y, scalar_type(0), dtype=bool)
        divisor = self.add_op("Max", self.add_op("Abs", x), scalar_type(_MIN_DIVISOR))
        angle = self.add_op("Atan", self.add_op("Div", y, divisor))
        signed_pi = self.add_op("Where", is_y_negative, scalar_type(-np.pi), scalar_type(np.pi), dtype=x.dtype)
        return self.translate_select_n(is_x_negative, angle, self.add_op("Sub", signed_pi, angle))

    def translate_select_n(self, condition: OnnxValue, on_false: OnnxValue, on_true: OnnxValue, **_: Any) -> OnnxValue:
        dtype = np.uint8 if on_true.dtype == bool else on_true.dtype  # ONNX Runtime has no Where for booleans.
        cases = self.add_cast(on_true, dtype), self.add_cast(on_false, dtype)
        return self.add_cast(self.add_op("Where", condition, *cases, dtype=dtype), on_true.dtype)

    def translate_convert_element_type(self, x: OnnxValue, output_aval: Any, **_: Any) -> OnnxValue:
        return self.add_cast(x, output_aval.dtype)

    def translate_stop_gradient(self, x: OnnxValue, **_: Any) -> OnnxValue:
        return x

    translate_copy = translate_stop_gradient

    def translate_clamp(self, minimum: OnnxValue, x: OnnxValue, maximum: OnnxValue, **_: Any) -> OnnxValue:
        return self.add_op("Min", self.add_op("Max", x, minimum), maximum)

    # Reductions, sorting and products

    def translate_cumsum(self, x: OnnxValue, axis: int, reverse: bool, **_: Any) -> OnnxValue:
        return self.add_op("CumSum", x, np.int64(axis), reverse=int(reverse))

    def _translate_reduction(
        self, op_type: str, x: OnnxValue, axes: Sequence[int], output_aval: Any, **_: Any
    ) -> OnnxValue:
        x = self._cast_if_bool(x, np.int32)
        output = self.add_op(op_type, x, axes, shape=output_aval.shape, keepdims=0, noop_with_empty_axes=1)
        return self.add_cast(output, output_aval.dtype)

    def _translate_pooling(
        self,
        reduction: str,
        x: OnnxValue,
        window_dimensions: Shape,
        window_strides: Shape,
        padding: Any,
        **parameters: Any,
    ) -> OnnxValue:
        """Reduce one axis at a time, by combining shifted slices."""
        assert set(parameters["base_dilation"]) == set(parameters["window_dilation"]) == {1}
        limits = (-np.inf, np.inf) if x.dtype.kind == "f" else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        op_type, identity = {"max": ("Max", limits[0]), "min": ("Min", limits[1]), "sum": ("Add", 0)}[reduction]
        x = self._add_padding(x, self.to_value(x.dtype.type(identity)), *zip(*padding, strict=True))
        for axis, (size, stride) in enumerate(zip(window_dimensions, window_strides, strict=True)):
            start_count = x.shape[axis] - size + 1
            shifted = [self.slice_axis(x, shift, start_count + shift, axis, stride) for shift in range(size)]
            x = reduce(partial(self.add_op, op_type), shifted)
        return x

    def _translate_arg_reduction(
        self, op_type: str, x: OnnxValue, axes: Sequence[int], output_aval: Any, **_: Any
    ) -> OnnxValue:
        indices = self.add_op(op_type, x, shape=output_aval.shape, dtype=np.int64, axis=axes[0], keepdims=0)
        return self.add_cast(indices, output_aval.dtype)

    def translate_top_k(self, x: OnnxValue, k: int, axis: int, output_aval: Any, **_: Any) -> list[OnnxValue]:
        outputs = [self.create_value(output_aval.shape, dtype) for dtype in (x.dtype, np.int64)]
        values, indices = self.add_node("TopK", [x, [k]], outputs, axis=axis)
        return [values, self.add_cast(indices, np.int32)]

    def translate_sort(
        self, keys: OnnxValue, *operands: OnnxValue, dimension: int, num_keys: int, **_: Any
    ) -> list[OnnxValue]:
        """Sort with ONNX's `TopK`, which is stable."""
        assert num_keys == 1
        numeric_keys = self._cast_if_bool(keys, np.int32)
        outputs = [self.create_value(keys.shape, dtype) for dtype in (numeric_keys.dtype, np.int64)]
        order = self.add_node("TopK", [numeric_keys, [keys.shape[dimension]]], outputs, axis=dimension, largest=0)[1]
        return [self.add_op("GatherElements", x, order, axis=dimension) for x in (keys, *operands)]

    def translate_dot_general(
        self, left: OnnxValue, right: OnnxValue, dimension_numbers: Any, output_aval: Any, **_: Any
    ) -> OnnxValue:
        contracted_axes, batch_axes = dimension_numbers
        left = self._to_matrices(left, contracted_axes[0], batch_axes[0], is_left=True)
        right = self._to_matrices(right, contracted_axes[1], batch_axes[1], is_left=False)
        product = self.add_op("MatMul", left, right, shape=(*left.shape[:-1], right.shape[-1]))
        return self.add_reshape(product, output_aval.shape)

    def _to_matrices(
        self, x: OnnxValue, contracted_axes: Sequence[int], batch_axes: Sequence[int], is_left: bool
    ) -> OnnxValue:
        """Rearrange an operand of `dot_general` to a matrix, or to a batch of them if it has `batch_axes`."""
        free_axes = [axis for axis in range(len(x.shape)) if axis not in (*contracted_axes, *batch_axes)]
        axis_groups = [free_axes, contracted_axes] if is_left else [contracted_axes, free_axes]
        if batch_axes:
            axis_groups.insert(0, batch_axes)
        transposed = self.add_transpose(x, [axis for group in axis_groups for axis in group])
        return self.add_reshape(transposed, [math.prod(x.shape[axis] for axis in group) for group in axis_groups])

    def translate_conv_general_dilated(
        self, images: OnnxValue, kernel: OnnxValue, output_aval: Any, **parameters: Any
    ) -> OnnxValue:
        assert set(parameters["lhs_dilation"]) == {1}, "no ONNX rule for a transposed convolution"
        image_axes, kernel_axes, output_axes = parameters["dimension_numbers"]
        output = self.add_op(
            "Conv",
            self.add_transpose(images, image_axes),
            self.add_transpose(kernel, kernel_axes),
            shape=[output_aval.shape[axis] for axis in output_axes],
            strides=parameters["window_strides"],
            dilations=parameters["rhs_dilation"],
            pads=[int(width) for widths in zip(*parameters["padding"], strict=True) for width in widths],
            group=parameters["feature_group_count"],
        )
        return self.add_transpose(output, np.argsort(output_axes).tolist())

    # Shapes

    def translate_reshape(self, x: OnnxValue, output_aval: Any, **_: Any) -> OnnxValue:
        return self.add_reshape(x, output_aval.shape)

    translate_squeeze = translate_reshape

    def translate_broadcast_in_dim(
        self, x: OnnxValue, broadcast_dimensions: Sequence[int], output_aval: Any, **_: Any
    ) -> OnnxValue:
        sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
        x = self.add_reshape(x, [sizes.get(axis, 1) for axis in range(output_aval.ndim)])
        if x.shape == output_aval.shape:
            return x
        return self.add_op("Expand", x, output_aval.shape, shape=output_aval.shape)

    def translate_iota(self, dimension: int, output_aval: Any, **_: Any) -> OnnxValue:
        indices = self.to_value(np.arange(output_aval.shape[dimension], dtype=output_aval.dtype))
        return self.translate_broadcast_in_dim(indices, [dimension], output_aval)

    def translate_transpose(self, x: OnnxValue, permutation: Sequence[int], **_: Any) -> OnnxValue:
        return self.add_transpose(x, permutation)

    def translate_slice(
        self, x: OnnxValue, start_indices: Any, limit_indices: Any, strides: Any, **_: Any
    ) -> OnnxValue:
        return self.add_slice(x, start_indices, limit_indices, strides)

    def translate_rev(self, x: OnnxValue, dimensions: Sequence[int], **_: Any) -> OnnxValue:
        starts = steps = [-1] * len(dimensions)
        ends = [_REVERSED_SLICE_END] * len(dimensions)
        return self.add_op("Slice", x, starts, ends, list(dimensions), steps, shape=x.shape)

    def translate_tile(self, x: OnnxValue, reps: Sequence[int], output_aval: Any, **_: Any) -> OnnxValue:
        return self.add_op("Tile", x, list(reps), shape=output_aval.shape)

    def translate_concatenate(self, *values: OnnxValue, dimension: int, **_: Any) -> OnnxValue:
        return self.concatenate_values(values, dimension)

    def translate_stack(self, *values: OnnxValue, axis: int, **_: Any) -> OnnxValue:
        return self.stack_values(values, axis)

    def translate_unstack(self, x: OnnxValue, axis: int, **_: Any) -> list[OnnxValue]:
        return [self.select_index(x, index, axis) for index in range(x.shape[axis])]

    def translate_split(self, x: OnnxValue, sizes: Sequence[int], axis: int, **_: Any) -> list[OnnxValue]:
        return [self.slice_axis(x, end - size, end, axis) for size, end in zip(sizes, accumulate(sizes), strict=True)]

    def translate_pad(self, x: OnnxValue, fill_value: OnnxValue, padding_config: Any, **_: Any) -> OnnxValue:
        before, after, _interior = zip(*padding_config, strict=True)
        return self._add_padding(x, fill_value, before, after)

    def _add_padding(self, x: OnnxValue, fill_value: OnnxValue, before: Shape, after: Shape) -> OnnxValue:
        shape = np.sum([before, x.shape, after], 0).tolist()
        numeric = self._cast_if_bool(x, np.uint8)
        padded = self.add_op("Pad", numeric, before + after, self.add_cast(fill_value, numeric.dtype), shape=shape)
        return self.add_cast(padded, x.dtype)

    # Indexing

    def translate_gather(
        self,
        x: OnnxValue,
        indices: OnnxValue,
        dimension_numbers: Any,
        slice_sizes: Any,
        output_aval: Any,
        **parameters: Any,
    ) -> OnnxValue:
        fill_value = parameters["fill_value"] if parameters["mode"] == GatherScatterMode.FILL_OR_DROP else None
        return add_gather(self, x, indices, dimension_numbers, slice_sizes, output_aval.shape, fill_value)

    def _translate_scatter(
        self, reduction: str, x: OnnxValue, indices: OnnxValue, updates: OnnxValue, output_aval: Any, **parameters: Any
    ) -> OnnxValue:
        x = self._cast_if_bool(x, np.uint8)
        updates = self._cast_if_bool(updates, np.uint8)
        drop_out_of_bounds = parameters["mode"] == GatherScatterMode.FILL_OR_DROP
        output = add_scatter(self, x, indices, updates, parameters["dimension_numbers"], reduction, drop_out_of_bounds)
        return self.add_cast(output, output_aval.dtype)

    def translate_dynamic_slice(self, x: OnnxValue, *starts: OnnxValue, output_aval: Any, **_: Any) -> OnnxValue:
        indices, dimension_numbers = make_window_indices(self, x, starts, output_aval.shape)
        return add_gather(self, x, indices, dimension_numbers, output_aval.shape, output_aval.shape)

    def translate_dynamic_update_slice(
        self, x: OnnxValue, update: OnnxValue, *starts: OnnxValue, **_: Any
    ) -> OnnxValue:
        indices, dimension_numbers = make_window_indices(self, x, starts, update.shape)
        return add_scatter(self, x, indices, update, dimension_numbers, "none")

    # Loops

    def translate_scan(
        self, *inputs: OnnxValue, jaxpr: Any, length: int, reverse: bool, output_avals: Any, **_: Any
    ) -> list[OnnxValue]:
        """Unroll the scan; those of the exported steps are short."""
        # The parameters that count constants and carries differ between JAX versions. Unlike a scanned value, a
        # constant or a carry has the same shape inside and outside the body.
        carry_count = _count_equal_shapes(output_avals, jaxpr.out_avals)
        constant_count = _count_equal_shapes(inputs, jaxpr.in_avals) - carry_count
        constants = inputs[:constant_count]
        carry = inputs[constant_count : constant_count + carry_count]
        scanned_inputs = inputs[constant_count + carry_count :]
        step_outputs = {}
        for index in reversed(range(length)) if reverse else range(length):
            step_inputs = [self.select_index(x, index, 0) for x in scanned_inputs]
            outputs = self.add_program(jaxpr, [*constants, *carry, *step_inputs])
            carry = outputs[:carry_count]
            step_outputs[index] = outputs[carry_count:]
        scanned_outputs = zip(*(step_outputs[index] for index in range(length)), strict=True)
        return [*carry, *(self.stack_values(values, 0) for values in scanned_outputs)]

    def translate_while(
        self,
        *inputs: OnnxValue,
        cond_jaxpr: ClosedJaxpr,
        body_jaxpr: ClosedJaxpr,
        cond_nconsts: int,
        body_nconsts: int,
        **_: Any,
    ) -> list[OnnxValue]:
        condition_constants = inputs[:cond_nconsts]
        body_constants = inputs[cond_nconsts : cond_nconsts + body_nconsts]
        initial_carry = inputs[cond_nconsts + body_nconsts :]
        carry = [self.create_value(x.shape, x.dtype) for x in initial_carry]
        outputs = [self.create_value(x.shape, x.dtype) for x in initial_carry]

        def add_condition(values: Sequence[OnnxValue]) -> OnnxValue:
            return self.add_program(cond_jaxpr, [*condition_constants, *values])[0]

        def add_body() -> list[OnnxValue]:
            next_carry = self.add_program(body_jaxpr, [*body_constants, *carry])
            return [add_condition(next_carry), *next_carry]

        iteration_index = self.create_value((), np.int64)
        condition = self.create_value((), bool)
        body = self.build_graph("loop", [iteration_index, condition, *carry], add_body)
        return self.add_node("Loop", [None, add_condition(initial_carry), *initial_carry], outputs, body=body)


def _count_equal_shapes(outer_values: Sequence[Any], inner_values: Sequence[Any]) -> int:
    return sum(outer.shape == inner.shape for outer, inner in zip(outer_values, inner_values, strict=True))
