"""Converts each distinct layer of an ONNX model, with its elementwise epilogue, to a graph."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from tvmbench.authoring.case_serializer import format_expression
from tvmbench.authoring.model_import.onnx_operators import (
    ANCHORS,
    ELEMENTWISE,
    VIEWS,
    OnnxNode,
    UnsupportedOperator,
)
from tvmbench.authoring.model_import.onnx_subgraphs import SubgraphExtractor
from tvmbench.reference.operators.table import Array

_DEFAULT_DOMAINS = "", "ai.onnx"


def extract_layers(
    model: onnx.ModelProto, inputs: Sequence[Array]
) -> tuple[list[list[dict[str, Any]]], Counter[str]]:
    """Return the layers' case tables, grouped by equality, and the counts of unsupported operators.

    The shapes and value ranges in the tables are those of a run on `inputs`.
    """
    extractor = SubgraphExtractor(model, inputs)
    opset = max(entry.version for entry in model.opset_import if entry.domain in _DEFAULT_DOMAINS)
    tables_by_key, unsupported = dict[str, list[dict[str, Any]]](), Counter[str]()
    nodes = [node for node in extractor.nodes if node.op_type not in VIEWS]
    for group in _group_nodes(nodes, extractor.values):
        layer = extractor.extract_nodes(group, [name for node in group for name in node.input])
        try:
            table = _LayerConverter(extractor, opset).build_table(group, layer.graph.output)
        except UnsupportedOperator as error:
            unsupported[str(error)] += 1
            continue
        types = [t["type"] for kind in ("inputs", "weights") for t in table[kind].values()]
        tables_by_key.setdefault(repr((table["graph"], types)), []).append(table)
    return list(tables_by_key.values()), unsupported


def _group_nodes(nodes: Sequence[Any], values: Mapping[str, Array]) -> list[list[Any]]:
    """Group `nodes` into layers.

    An elementwise node is appended to the last layer that produces one of its operands, if that
    operand has the node's output shape.
    """
    groups: list[list[Any]] = []
    group_by_output: dict[str, int] = {}
    for node in nodes:
        shape = getattr(values.get(node.output[0]), "shape", None)
        sources = [
            group_by_output[n]
            for n in node.input
            if n in group_by_output and values[n].shape == shape
        ]
        group_index = max(sources) if sources and node.op_type in ELEMENTWISE else len(groups)
        if group_index == len(groups):
            groups.append([])
        groups[group_index].append(node)
        if node.op_type in ELEMENTWISE or node.op_type in ANCHORS:
            group_by_output[node.output[0]] = group_index
    return groups


class _LayerConverter:
    def __init__(self, extractor: SubgraphExtractor, opset: int) -> None:
        self._values, self._opset = extractor.values, opset
        self._data_dependent_names = extractor.data_dependent_names
        self._names: dict[str, str] = {}
        self._tensors: dict[str, dict[str, Any]] = {"inputs": {}, "weights": {}}

    def build_table(self, nodes: Sequence[Any], graph_outputs: Sequence[Any]) -> dict[str, Any]:
        lines: list[str] = []
        for node in nodes:
            convert = ELEMENTWISE.get(node.op_type) or ANCHORS.get(node.op_type)
            if not convert or node.domain not in _DEFAULT_DOMAINS or any(node.output[1:]):
                raise UnsupportedOperator(node.op_type)
            attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
            arrays = [self._values.get(name) for name in node.input]
            result = self._values[node.output[0]]
            text = convert(
                OnnxNode(
                    node.op_type,
                    self._opset,
                    attributes,
                    arrays,
                    result,
                    self._make_operand_formatter(node),
                )
            )
            self._names[node.output[0]] = f"y{len(lines)}"
            lines.append(f"y{len(lines)} = {text}")
        outputs = [self._names[output.name] for output in graph_outputs]
        if len(outputs) == 1:
            outputs = [lines.pop().partition(" = ")[2]]
        name = re.sub(
            r"(?<=[a-z])(?=[A-Z])", "_", "_".join(dict.fromkeys(n.op_type for n in nodes))
        )
        return {
            "name": name.lower(),
            **self._tensors,
            "graph": "\n".join([*lines, ", ".join(outputs)]),
        }

    def _make_operand_formatter(self, node: Any) -> Any:
        def format_operand(index: int, shape: Sequence[int] | None = None, axes: Any = None) -> str:
            """Format input `index`, permuted by `axes` and reshaped to `shape`.

            A constant is declared in its final layout, so that it needs no operator.
            """
            name = node.input[index]
            if name in self._data_dependent_names:
                text = self._names.get(name) or self._declare(name, self._values[name])
                text = f"permute_dims({text}, {axes})" if axes else text
                return f"reshape({text}, {list(shape)})" if shape else text
            array = np.transpose(self._values[name], axes) if axes else self._values[name]
            if array.size == 1 and not shape:
                return f"const({format_expression(array.tolist(), {})}, {array.dtype.name!r})"
            return self._declare(name, array.reshape(shape or array.shape))

        return format_operand

    def _declare(self, name: str, array: Array) -> str:
        """Declare a tensor with random data in the range of `array`, and return its name."""
        group = self._tensors["inputs" if name in self._data_dependent_names else "weights"]
        case_name = f"{'x' if name in self._data_dependent_names else 'w'}{len(group)}"
        group[case_name] = {"type": f"{array.dtype.name}{list(array.shape)}"}
        if array.size and array.dtype.kind != "b":
            group[case_name]["range"] = _estimate_range(array)
        if name in self._data_dependent_names:
            self._names[name] = case_name
        return case_name


def _estimate_range(array: Array) -> list[float]:
    """Return the range of an integer `array`, or the rounded 1% and 99% quantiles of floats."""
    if array.dtype.kind != "f":
        return [int(bound) for bound in np.nan_to_num((array.min(), array.max()))]
    bounds = np.nan_to_num(np.clip(np.quantile(array, [0.01, 0.99]), -1e4, 1e4))
    return [float(f"{bound:.2g}") for bound in bounds]
