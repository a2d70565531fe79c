"""Infers input shapes and valid value ranges for an ONNX model."""

import contextlib
import keyword
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from tvmbench.case.load import RESERVED_NAMES
from tvmbench.model.captured import ModelInputs
from tvmbench.model.case import Tensor
from tvmbench.model.errors import InvalidCase, format_unknown_name
from tvmbench.model.graph import Symbol, resolve
from tvmbench.reference import networks
from tvmbench.reference.operators.table import Array

DEFAULT_BATCH_SIZE, DEFAULT_SIZE = 1, 128
_VALUE_PRESERVING = {
    "Cast",
    "Identity",
    "Reshape",
    "Squeeze",
    "Unsqueeze",
    "Flatten",
    "Expand",
    "Transpose",
}
_INDEXED = {"Gather", "GatherElements", "GatherND", "Scatter", "ScatterElements", "ScatterND"}
_DIVISIONS = {"Div", "Mod"}
_ARITHMETIC = {
    *("Add", "Sub", "Mul", "Neg", "Abs", "Sign", "Min", "Max", "Clip", "Relu", "MatMul", "CumSum"),
    *("ReduceSum", "ReduceMax", "ReduceMin", "ArgMax", "ArgMin", "TopK", "Less", "Greater"),
    *("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot", *_DIVISIONS),
}
# The range of an integer input whose meaning cannot be inferred, such as a mask or a flag.
_FLAG_RANGE = 0, 1


def _declare_inputs(
    model: Any, shapes: Mapping[str, Sequence[int]]
) -> tuple[list[Tensor], dict[str, int]]:
    """Return the inputs, with names valid in a case, and the default size of each symbol."""
    graph_inputs, tensors, sizes = networks.get_model_inputs(model), [], dict[str, int]()
    for name in shapes.keys() - {graph_input.name for graph_input in graph_inputs}:
        raise InvalidCase(
            format_unknown_name("input", name, (graph_input.name for graph_input in graph_inputs))
        )
    names = [
        graph_input.name
        if re.fullmatch(r"[A-Za-z]\w*_\w+|input", graph_input.name, re.ASCII)
        else f"x{index}"
        for index, graph_input in enumerate(graph_inputs)
    ]
    for name, graph_input in zip(names, graph_inputs, strict=True):
        if not (tensor_type := graph_input.type.tensor_type).elem_type:
            raise InvalidCase(f"the input {graph_input.name} is not a tensor")
        dims: list[Any] = list(shapes.get(graph_input.name, ()))
        for axis, dim in enumerate(() if graph_input.name in shapes else tensor_type.shape.dim):
            if dim.HasField("dim_value") and dim.dim_value >= 0:
                dims.append(dim.dim_value)
                continue
            symbol = re.sub(r"\W+", "_", dim.dim_param, flags=re.ASCII).strip("_")
            if (
                not symbol.isidentifier()
                or keyword.iskeyword(symbol)
                or symbol in {*names, *RESERVED_NAMES}
            ):
                symbol = f"{name}_{axis}"
            sizes.setdefault(symbol, DEFAULT_SIZE if axis else DEFAULT_BATCH_SIZE)
            dims.append(Symbol(symbol))
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type).name
        tensors.append(Tensor(name, dtype, (), tuple(dims)))
    return tensors, sizes


def _find_uses(model: Any, name: str) -> Iterator[tuple[Any, int]]:
    """Yield each node that reads the tensor `name` or a view of it, with the operand index."""
    for node in model.graph.node:
        for position in (index for index, operand in enumerate(node.input) if operand == name):
            if position == 0 and node.op_type in (*_VALUE_PRESERVING, "Slice", "Tile"):
                yield from _find_uses(model, node.output[0])
            elif node.op_type not in ("Shape", "Size"):
                yield node, position


def _get_index_limit(node: Any, values: Mapping[str, Array]) -> int:
    attributes = {
        attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute
    }
    data, indices = (values[name] for name in node.input[:2])
    if node.op_type.endswith("ND"):
        return int(min(data.shape[attributes.get("batch_dims", 0) :][: indices.shape[-1]]))
    return int(data.shape[attributes.get("axis", 0)])


class _RangeInference:
    """Infers the valid range of each integer input from the operators that read it."""

    def __init__(self, model: Any, tensors: Sequence[Tensor]) -> None:
        self._model, self._tensors = model, tensors
        self._uses = [
            list(_find_uses(model, graph_input.name))
            for graph_input in networks.get_model_inputs(model)
        ]

    def run_model(self, sizes: Mapping[str, int]) -> dict[str, Array]:
        """Run the model with index inputs set to 0 and other inputs to 1. Return all its tensors.

        Raises `InvalidCase` if the model rejects `sizes`.
        """
        arrays = [
            np.full(resolve(tensor.dims, sizes), not _select_indexing_nodes(uses), tensor.dtype)
            for tensor, uses in zip(self._tensors, self._uses, strict=True)
        ]
        return networks.compute_all_tensors(self._model, arrays)

    def infer_range(
        self, position: int, runs: Sequence[Mapping[str, Array]]
    ) -> tuple[int, int] | None:
        dtype, uses = np.dtype(self._tensors[position].dtype), self._uses[position]
        if dtype.kind not in "iu":
            return None
        if indexed := _select_indexing_nodes(uses):
            limit = min(_get_index_limit(node, values) for node in indexed for values in runs)
            return max(-limit, np.iinfo(dtype).min), min(max(limit - 1, 0), np.iinfo(dtype).max)
        if any(node.op_type in _DIVISIONS and index == 1 for node, index in uses):
            return 1, 127
        is_number = all(
            node.op_type in _ARITHMETIC and runs[0][node.input[index]].dtype.kind in "iu"
            for node, index in uses
        )
        return None if is_number or dtype.itemsize == 1 else _FLAG_RANGE


def _select_indexing_nodes(uses: Sequence[tuple[Any, int]]) -> list[Any]:
    return [node for node, position in uses if node.op_type in _INDEXED and position == 1]


def _generate_alternative_sizes(sizes: Mapping[str, int]) -> Iterator[dict[str, int]]:
    """Yield candidates for a second row of sizes. Odd sizes come first, to exercise loop tails."""
    odd = {name: size * 3 // 4 | 1 if size > 4 else size + 1 for name, size in sizes.items()}
    yield odd
    yield {name: size if size == DEFAULT_BATCH_SIZE else odd[name] for name, size in sizes.items()}
    yield {name: 2 * size for name, size in sizes.items()}


def infer_inputs(
    model: Any,
    shapes: Mapping[str, Sequence[int]],
    size_overrides: Mapping[str, int],
    data: Mapping[int, Array] | None = None,
) -> ModelInputs:
    """Return the inputs of `model`, and up to two rows of sizes for its dynamic dimensions.

    `shapes` maps input names to static shapes, and `size_overrides` maps symbols to sizes.
    `data` maps input indices to values. If it is not empty, only one row of sizes is returned.
    """
    tensors, sizes = _declare_inputs(model, shapes)
    for name in size_overrides.keys() - sizes.keys():
        raise InvalidCase(format_unknown_name("open dimension", name, sizes))
    rows, ranges, runs = [sizes | dict(size_overrides)], _RangeInference(model, tensors), []
    for position, array in (data or {}).items():
        pairs = zip(tensors[position].dims, array.shape, strict=False)
        rows[0] |= {dim.name: size for dim, size in pairs if isinstance(dim, Symbol)}
    if len(data or ()) < len(tensors):
        runs.append(ranges.run_model(rows[0]))
    for row in _generate_alternative_sizes(rows[0]) if sizes and not data else ():
        with contextlib.suppress(InvalidCase):
            if row not in rows:
                runs.append(ranges.run_model(row))
                rows.append(row)
                break
    sized = (
        replace(
            t,
            shape=tuple(resolve(t.dims, rows[0])),
            range=ranges.infer_range(index, runs) if runs else None,
        )
        for index, t in enumerate(tensors)
    )
    return ModelInputs(tuple(sized), rows)
