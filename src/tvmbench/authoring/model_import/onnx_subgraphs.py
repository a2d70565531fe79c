"""Extracts subgraphs from an ONNX model, for per-layer cases and for `tvmbench reduce`."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx

from tvmbench.model.captured import ModelInputs
from tvmbench.model.case import Tensor
from tvmbench.model.errors import InvalidCase
from tvmbench.model.graph import Symbol
from tvmbench.reference.networks import (
    compute_all_tensors,
    find_data_dependent_nodes,
    iter_operands,
)
from tvmbench.reference.operators.table import Array


def _list_operands(nodes: Iterable[Any]) -> list[str]:
    return [name for node in nodes for name in iter_operands(node)]


def _find_dynamic_axes(model: onnx.ModelProto) -> set[tuple[str, int]]:
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    return {
        (value_info.name, axis)
        for value_info in (*graph.input, *graph.value_info, *graph.output)
        for axis, dim in enumerate(value_info.type.tensor_type.shape.dim)
        if not dim.HasField("dim_value")
    }


class SubgraphExtractor:
    """Runs `model` on `inputs` to get the type and the value of each tensor.

    If `is_dynamic` is true, a dimension that is dynamic in `model` is symbolic in a subgraph.
    """

    def __init__(
        self, model: onnx.ModelProto, inputs: Sequence[Array], is_dynamic: bool = False
    ) -> None:
        self.values = compute_all_tensors(model, inputs)
        self.nodes, self.data_dependent_names = find_data_dependent_nodes(model)
        self._use_counts = Counter(_list_operands(self.nodes))
        self._use_counts.update(output.name for output in model.graph.output)
        self._dynamic_axes = _find_dynamic_axes(model) if is_dynamic else set()
        self._input_counts = {tuple(node.output): len(node.input) for node in model.graph.node}
        self._extractor = onnx.utils.Extractor(self._prepare_model(model))

    def _prepare_model(self, model: onnx.ModelProto) -> onnx.ModelProto:
        """Return a copy of `model` in which every tensor is typed and every operand is explicit."""
        prepared = onnx.ModelProto()
        prepared.CopyFrom(model)
        for field in ("input", "output", "value_info", "quantization_annotation"):
            prepared.graph.ClearField(field)
        prepared.graph.value_info.extend(map(self._make_value_info, self.values))
        # `Extractor` does not follow the tensors that the body of an If or a Loop captures.
        for node in prepared.graph.node:
            node.input.extend([name for name in iter_operands(node) if name not in node.input])
        return prepared

    def _get_dims(self, name: str) -> tuple[int | Symbol, ...]:
        """Return the dimensions of a tensor. Dynamic dimensions of equal size share a symbol."""
        return tuple(
            Symbol(f"n{size}") if (name, axis) in self._dynamic_axes else size
            for axis, size in enumerate(self.values[name].shape)
        )

    def _is_tensor(self, name: str) -> bool:
        return isinstance(self.values[name], np.ndarray | np.generic)

    def _make_value_info(self, name: str) -> onnx.ValueInfoProto:
        if not self._is_tensor(name):  # a sequence or an optional value
            return onnx.helper.make_empty_tensor_value_info(name)
        dtype = onnx.helper.np_dtype_to_tensor_dtype(self.values[name].dtype)
        dims = [getattr(dim, "name", dim) for dim in self._get_dims(name)]
        return onnx.helper.make_tensor_value_info(name, dtype, dims)

    def extract_nodes(self, nodes: Sequence[Any], boundary: Iterable[str]) -> onnx.ModelProto:
        """Return a model with `nodes`, and with their producers up to the tensors in `boundary`.

        Its outputs are the results that are used outside `nodes`, and those of unused nodes.
        """
        internal_use_counts = Counter(_list_operands(nodes))
        outputs: list[str] = []
        for node in nodes:
            results = list(filter(None, node.output))
            is_used = any(self._use_counts[name] for name in results)
            exported = (x for x in results if self._use_counts[x] > internal_use_counts[x])
            outputs += exported if is_used else results
        cut = (self.values.keys() & boundary) - {name for node in nodes for name in node.output}
        subgraph = self._extractor.extract_model(list(cut), outputs)
        graph = subgraph.graph
        used_inputs = [name for name in dict.fromkeys(_list_operands(graph.node)) if name in cut]
        del graph.input[:], graph.value_info[:]
        graph.input.extend(map(self._make_value_info, used_inputs))
        for node in graph.node:
            del node.input[self._input_counts[tuple(node.output)] :]
        return subgraph

    def list_operator_names(self) -> list[str]:
        return [node.op_type for node in self.nodes]

    def extract_subgraph(self, start: int, stop: int, file: str) -> tuple[ModelInputs, list[Array]]:
        """Save `self.nodes[start:stop]` as a model in `file`. Return its inputs and their values.

        Raises `InvalidCase` if an input or an output is not a tensor.
        """
        subgraph = self.extract_nodes(self.nodes[start:stop], self.data_dependent_names)
        for value_info in (*subgraph.graph.input, *subgraph.graph.output):
            if not self._is_tensor(value_info.name):
                raise InvalidCase(f"the subgraph's boundary {value_info.name} is not a tensor")
        onnx.save(subgraph, file)
        names = [value_info.name for value_info in subgraph.graph.input]
        arrays = [self.values[name] for name in names]
        tensors = tuple(
            Tensor(f"x{index}", array.dtype.name, array.shape, self._get_dims(name))
            for index, (name, array) in enumerate(zip(names, arrays, strict=True))
        )
        sizes = {
            dim.name: size
            for tensor in tensors
            for dim, size in zip(tensor.dims, tensor.shape, strict=True)
            if isinstance(dim, Symbol)
        }
        return ModelInputs(tensors, [sizes]), arrays
