"""Build an ONNX graph whose values have static shapes and dtypes, and express XLA's gather and scatter in it.

A gather or a scatter becomes a lookup of complete rows in a 2D table. An index that is out of bounds is clipped,
unless the mode is to drop its update or to fill its result.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

Shape = tuple[int, ...]


@dataclass(frozen=True)
class OnnxValue:
    """A named tensor of a graph."""

    name: str
    shape: Shape
    dtype: np.dtype
    reshaped_from: "OnnxValue | None" = None

    def to_value_info(self) -> ValueInfoProto:
        """Return the declaration of this value as an input or an output of a graph."""
        return helper.make_tensor_value_info(self.name, helper.np_dtype_to_tensor_dtype(self.dtype), self.shape)


class OnnxGraphBuilder:
    """Collects nodes and constants. An input of a node is an `OnnxValue`, or a constant: an array or integer list."""

    def __init__(self) -> None:
        self._nodes: list[NodeProto] = []
        self._constants: dict[tuple[str, Shape, bytes], TensorProto] = {}
        self._unused_names = (f"v{index}" for index in itertools.count())

    def create_value(self, shape: Sequence[int], dtype: DTypeLike) -> OnnxValue:
        """Return a value with an unused name."""
        return OnnxValue(next(self._unused_names), tuple(map(int, shape)), np.dtype(dtype))

    def to_value(self, x: Any) -> OnnxValue:
        """Return `x` if it is a value, and otherwise a constant. Equal constants are stored once."""
        if isinstance(x, OnnxValue):
            return x
        array = np.asarray(x, np.int64 if isinstance(x, list | tuple) else None)
        key = (array.dtype.str, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = numpy_helper.from_array(array, next(self._unused_names))
        return OnnxValue(self._constants[key].name, array.shape, array.dtype)

    def add_node(
        self, op_type: str, inputs: Sequence[Any], outputs: list[OnnxValue], **attributes: Any
    ) -> list[OnnxValue]:
        """Append a node, and return `outputs`. An input of None is an omitted optional input."""
        input_names = ["" if x is None else self.to_value(x).name for x in inputs]
        self._nodes.append(helper.make_node(op_type, input_names, [value.name for value in outputs], **attributes))
        return outputs

    def add_op(
        self,
        op_type: str,
        *inputs: Any,
        shape: Sequence[int] | None = None,
        dtype: DTypeLike | None = None,
        **attributes: Any,
    ) -> OnnxValue:
        """Append a node with one output, by default of the broadcast shape of `inputs` and the dtype of the first."""
        values = [self.to_value(x) for x in inputs]
        if shape is None:
            shape = np.broadcast_shapes(*(value.shape for value in values))
        output = self.create_value(shape, dtype or values[0].dtype)
        self.add_node(op_type, values, [output], **attributes)
        return output

    def add_cast(self, x: OnnxValue, dtype: DTypeLike) -> OnnxValue:
        """Convert `x` to `dtype`."""
        if x.dtype == dtype:
            return x
        return self.add_op("Cast", x, dtype=dtype, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def add_reshape(self, x: OnnxValue, shape: Sequence[int]) -> OnnxValue:
        """Reshape `x`. Consecutive reshapes become one node."""
        source = x.reshaped_from or x
        if source.shape == tuple(shape):
            return source
        return replace(self.add_op("Reshape", source, list(shape), shape=shape), reshaped_from=source)

    def add_transpose(self, x: OnnxValue, permutation: Sequence[int]) -> OnnxValue:
        """Permute the axes of `x`, with a reshape if only axes of length 1 move."""
        shape = [x.shape[axis] for axis in permutation]
        nontrivial_axes = [axis for axis in permutation if x.shape[axis] > 1]
        if nontrivial_axes == sorted(nontrivial_axes):
            return self.add_reshape(x, shape)
        return self.add_op("Transpose", x, shape=shape, perm=list(map(int, permutation)))

    def add_slice(
        self, x: OnnxValue, starts: Sequence[int], ends: Sequence[int], steps: Sequence[int] | None = None
    ) -> OnnxValue:
        """Slice every axis of `x`."""
        steps = steps or [1] * len(starts)
        shape = tuple(len(range(*bounds)) for bounds in zip(starts, ends, steps, strict=True))
        if shape == x.shape:
            return x
        return self.add_op("Slice", x, list(starts), list(ends), list(range(len(shape))), list(steps), shape=shape)

    def slice_axis(self, x: OnnxValue, start: int, end: int, axis: int, step: int = 1) -> OnnxValue:
        """Slice `axis` of `x`."""
        starts = [0] * len(x.shape)
        ends = list(x.shape)
        steps = [1] * len(x.shape)
        starts[axis] = start
        ends[axis] = end
        steps[axis] = step
        return self.add_slice(x, starts, ends, steps)

    def select_index(self, x: OnnxValue, index: int, axis: int) -> OnnxValue:
        """Select `index` along `axis`, and remove that axis."""
        shape = x.shape[:axis] + x.shape[axis + 1 :]
        return self.add_reshape(self.slice_axis(x, index, index + 1, axis), shape)

    def concatenate_values(self, values: Sequence[OnnxValue], axis: int) -> OnnxValue:
        """Concatenate `values` along `axis`, omitting the empty ones."""
        shape = list(values[0].shape)
        shape[axis] = sum(value.shape[axis] for value in values)
        non_empty = [value for value in values if value.shape[axis]]
        return self.add_op("Concat", *non_empty, shape=shape, axis=axis) if len(non_empty) > 1 else non_empty[0]

    def stack_values(self, values: Sequence[OnnxValue], axis: int) -> OnnxValue:
        """Stack `values` along the new axis `axis`."""
        expanded = [self.add_reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in values]
        return self.concatenate_values(expanded, axis)

    def build_graph(
        self, name: str, inputs: list[OnnxValue], add_nodes: Callable[[], dict[str, OnnxValue] | list[OnnxValue]]
    ) -> GraphProto:
        """Return a graph of the nodes that `add_nodes` adds and that its results depend on.

        Calls may be nested: the body of a loop is a graph that reads values of the enclosing graph.
        """
        outer_nodes = self._nodes
        self._nodes = []
        results = add_nodes()
        if not isinstance(results, dict):
            results = {next(self._unused_names): value for value in results}
        outputs = [self.add_node("Identity", [value], [replace(value, name=key)])[0] for key, value in results.items()]
        nodes = find_required_nodes(self._nodes, set(results))
        self._nodes = outer_nodes
        input_infos = [value.to_value_info() for value in inputs]
        return helper.make_graph(nodes, name, input_infos, [value.to_value_info() for value in outputs])

    def get_constants(self, graph: GraphProto) -> list[TensorProto]:
        """Return the constants that `graph` reads."""
        input_names = {name for node in graph.node for name in list_input_names(node)}
        return [tensor for tensor in self._constants.values() if tensor.name in input_names]


def find_required_nodes(nodes: Sequence[NodeProto], output_names: set[str]) -> list[NodeProto]:
    """Return the `nodes` on which the tensors `output_names` depend, in their original order."""
    required_names = set(output_names)
    required_nodes = []
    for node in reversed(nodes):
        if required_names.intersection(node.output):
            required_nodes.append(node)
            required_names.update(list_input_names(node))
    return required_nodes[::-1]


def list_input_names(node: NodeProto) -> list[str]:
    """Return the names of the tensors that `node` and its subgraphs read."""
    names = list(node.input)
    for attribute in node.attribute:
        for inner_node in attribute.g.node:
            names += list_input_names(inner_node)
    return names


class _RowTableLayout:
    """The layout of an array as a 2D table: the indexed and batched axes select a row, and the rest lie along it."""

    def __init__(
        self, shape: Shape, window_shape: Sequence[int], indexed_axes: Sequence[int], batched_axes: Sequence[int]
    ) -> None:
        self.shape = shape
        self.window_shape = window_shape
        self.indexed_axes = indexed_axes
        self.batched_axes = batched_axes
        self.row_axes = sorted([*batched_axes, *indexed_axes])
        self.axis_order = self.row_axes + [axis for axis in range(len(shape)) if axis not in self.row_axes]
        self.row_count = math.prod(shape[axis] for axis in self.row_axes)
        self.row_length = math.prod(shape) // self.row_count

    def _compute_row_stride(self, axis: int) -> int:
        return math.prod(self.shape[row_axis] for row_axis in self.row_axes if row_axis > axis)

    def to_table(self, builder: OnnxGraphBuilder, array: OnnxValue) -> OnnxValue:
        """Rearrange `array` to `[row_count, row_length]`."""
        return builder.add_reshape(builder.add_transpose(array, self.axis_order), (self.row_count, self.row_length))

    def compute_row_indices(
        self, builder: OnnxGraphBuilder, indices: OnnxValue, index_batch_axes: Sequence[int]
    ) -> OnnxValue:
        """Return the rows of the window that starts at each of `indices`, with shape `[*batch, window rows]`."""
        rank = len(indices.shape)
        indices = builder.add_cast(indices, np.int32)
        offsets = np.zeros(1, np.int32)
        for axis in self.row_axes:
            offsets = np.add.outer(offsets, np.arange(self.window_shape[axis]) * self._compute_row_stride(axis)).ravel()
        for axis, index_axis in zip(self.batched_axes, index_batch_axes, strict=True):
            batch_offsets = np.arange(self.shape[axis]) * self._compute_row_stride(axis)
            offsets = offsets + batch_offsets.reshape(-1, *[1] * (rank - 1 - index_axis))

        terms: list[Any] = []
        for component, axis in enumerate(self.indexed_axes):
            start = builder.slice_axis(indices, component, component + 1, rank - 1)
            start = builder.add_op("Clip", start, np.int32(0), np.int32(self.shape[axis] - self.window_shape[axis]))
            stride = self._compute_row_stride(axis)
            terms.append(start if stride == 1 else builder.add_op("Mul", start, np.int32(stride)))
        if offsets.any():
            terms.append(offsets.astype(np.int32))
        row_indices = terms[0]
        for term in terms[1:]:
            row_indices = builder.add_op("Add", row_indices, term)
        return row_indices

    def compute_in_bounds_mask(self, builder: OnnxGraphBuilder, indices: OnnxValue) -> OnnxValue:
        """Return whether the window that starts at each of `indices` is inside the array, with shape `[*batch, 1]`."""
        indices = builder.add_cast(indices, np.int32)
        max_starts = np.array([self.shape[axis] - self.window_shape[axis] for axis in self.indexed_axes], np.int32)
        margins = builder.add_op("Min", indices, builder.add_op("Sub", max_starts, indices))
        min_margin = builder.add_op("ReduceMin", margins, [-1], shape=(*indices.shape[:-1], 1))
        return builder.add_op("GreaterOrEqual", min_margin, np.int32(0), dtype=bool)

    def order_window_axes(self, rank: int, window_axes: Sequence[int], collapsed_axes: Sequence[int]) -> list[int]:
        """Return the axes of a gather's result or of a scatter's updates in the table's order, batch axes first."""
        retained_axes = [axis for axis in range(len(self.shape)) if axis not in (*collapsed_axes, *self.batched_axes)]
        batch_axes = [axis for axis in range(rank) if axis not in window_axes]
        return batch_axes + [
            window_axes[retained_axes.index(axis)] for axis in self.axis_order if axis in retained_axes
        ]


def add_gather(
    builder: OnnxGraphBuilder,
    array: OnnxValue,
    indices: OnnxValue,
    dimension_numbers: Any,
    window_shape: Sequence[int],
    output_shape: Shape,
    fill_value: Any = None,
) -> OnnxValue:
    """Add XLA's gather. A window that is out of bounds gives `fill_value`, or is clipped if that is None."""
    window_axes, collapsed_axes, indexed_axes, batched_axes, index_batch_axes = dimension_numbers
    row_axes = (*indexed_axes, *batched_axes)
    ends = [size if axis in row_axes else window_shape[axis] for axis, size in enumerate(array.shape)]
    array = builder.add_slice(array, [0] * len(ends), ends)
    layout = _RowTableLayout(array.shape, window_shape, indexed_axes, batched_axes)
    row_indices = layout.compute_row_indices(builder, indices, index_batch_axes)
    table = layout.to_table(builder, array)
    if fill_value is not None:
        in_bounds = layout.compute_in_bounds_mask(builder, indices)
        table, row_indices = _append_fill_row(builder, table, row_indices, in_bounds, fill_value)
    rows = builder.add_op("Gather", table, row_indices, shape=(*row_indices.shape, layout.row_length))
    axis_order = layout.order_window_axes(len(output_shape), window_axes, collapsed_axes)
    output = builder.add_reshape(rows, [output_shape[axis] for axis in axis_order])
    return builder.add_transpose(output, np.argsort(axis_order).tolist())


def add_scatter(
    builder: OnnxGraphBuilder,
    array: OnnxValue,
    indices: OnnxValue,
    updates: OnnxValue,
    dimension_numbers: Any,
    reduction: str,
    drop_out_of_bounds: bool = False,
) -> OnnxValue:
    """Add XLA's scatter, as `ScatterElements`. ONNX Runtime's `ScatterND` has a data race if indices repeat."""
    window_axes, collapsed_axes, indexed_axes, batched_axes, index_batch_axes = dimension_numbers
    window_sizes = iter(updates.shape[axis] for axis in window_axes)
    unit_axes = (*collapsed_axes, *batched_axes)
    window_shape = [1 if axis in unit_axes else next(window_sizes) for axis in range(len(array.shape))]
    layout = _RowTableLayout(array.shape, window_shape, indexed_axes, batched_axes)
    row_indices = layout.compute_row_indices(builder, indices, index_batch_axes)
    table = layout.to_table(builder, array)
    if drop_out_of_bounds:
        in_bounds = layout.compute_in_bounds_mask(builder, indices)
        table, row_indices = _append_fill_row(builder, table, row_indices, in_bounds, 0)

    updates_shape = (math.prod(row_indices.shape), layout.row_length)
    row_indices = builder.add_reshape(row_indices, (updates_shape[0], 1))
    row_indices = builder.add_op("Expand", row_indices, updates_shape, shape=updates_shape)
    updates = builder.add_transpose(updates, layout.order_window_axes(len(updates.shape), window_axes, collapsed_axes))
    updates = builder.add_reshape(updates, updates_shape)
    table = builder.add_op("ScatterElements", table, row_indices, updates, shape=table.shape, reduction=reduction)

    table = builder.slice_axis(table, 0, layout.row_count, 0)
    output = builder.add_reshape(table, [array.shape[axis] for axis in layout.axis_order])
    return builder.add_transpose(output, np.argsort(layout.axis_order).tolist())


def _append_fill_row(
    builder: OnnxGraphBuilder, table: OnnxValue, row_indices: OnnxValue, in_bounds: OnnxValue, fill_value: Any
) -> tuple[OnnxValue, OnnxValue]:
    """Return `table` with an extra row of `fill_value`, and `row_indices` that select it where not `in_bounds`."""
    fill_row = builder.to_value(np.full((1, table.shape[1]), fill_value, table.dtype))
    extended_table = builder.concatenate_values([table, fill_row], 0)
    return extended_table, builder.add_op("Where", in_bounds, row_indices, np.int32(table.shape[0]), dtype=np.int32)


def make_window_indices(
    builder: OnnxGraphBuilder, array: OnnxValue, starts: Sequence[OnnxValue], window_shape: Sequence[int]
) -> tuple[OnnxValue, tuple]:
    """Return the indices and dimension numbers with which a gather or a scatter addresses one dynamic slice."""
    indexed_axes = [axis for axis, size in enumerate(array.shape) if window_shape[axis] < size] or [0]
    indices = builder.stack_values([starts[axis] for axis in indexed_axes], 0)
    return indices, (range(len(window_shape)), (), indexed_axes, (), ())
