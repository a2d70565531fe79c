"""Runs an ONNX model with ONNX Runtime, as the reference for its outputs."""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tvmbench.model.errors import InvalidCase, UsageError
from tvmbench.reference.operators.table import Array

try:
    import onnx
    import onnxruntime
except ImportError as error:
    raise UsageError(f"an ONNX model needs {error.name}: install the extra 'onnx'") from None

# Matches ONNX Runtime's errors for a valid model that it does not support.
_UNSUPPORTED_PATTERN = re.compile(
    r"NOT_IMPLEMENTED|Unsupported model IR|under development|[Nn]umpy.type"
)


def load_model(file: str) -> Any:
    try:
        model = onnx.load(file)
    except Exception as error:
        raise InvalidCase(f"can't read it as an ONNX model: {error}", "model") from None
    if not model.graph.node:
        raise InvalidCase("the file is not an ONNX model, or has no operators", "model")
    return model


def get_model_inputs(model: Any) -> list[Any]:
    weights = {weight.name for weight in model.graph.initializer}
    return [value_info for value_info in model.graph.input if value_info.name not in weights]


def iter_operands(node: Any) -> Iterator[str]:
    """Yield the names of the tensors that `node` reads, including those in its subgraphs."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from iter_operands(inner)


def find_data_dependent_nodes(model: Any) -> tuple[list[Any], set[str]]:
    """Return the nodes and tensor names that depend on the inputs' values, not only on shapes."""
    varying, nodes = {value_info.name for value_info in get_model_inputs(model)}, []
    for node in model.graph.node:
        if node.op_type not in ("Shape", "Size") and varying & {*iter_operands(node)}:
            varying |= set(node.output)
            nodes.append(node)
    return nodes, varying


class Session:
    """Runs `model` without graph optimisations."""

    def __init__(self, model: Any) -> None:
        self._model = model

    @functools.cached_property
    def _session(self) -> Any:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        options.enable_cpu_mem_arena = False
        return onnxruntime.InferenceSession(self._model.SerializeToString(), options)

    def run(self, feeds: dict[str, Array]) -> dict[str, Array]:
        """Return the model's outputs by name."""
        try:
            results = self._session.run(None, feeds)
        except Exception as error:
            if not (
                _UNSUPPORTED_PATTERN.search(str(error))
                and (results := _run_reference_evaluator(self._model, feeds))
            ):
                message = f"ONNX Runtime can't run it on these inputs: {error}"
                raise InvalidCase(message, "model") from None
        outputs = zip(self._model.graph.output, results, strict=True)
        return {output.name: result for output, result in outputs}


def _run_model(model: Any, inputs: Sequence[Array]) -> dict[str, Array]:
    names = [value_info.name for value_info in get_model_inputs(model)]
    if len(inputs) != len(names):
        raise InvalidCase(f"the model's inputs are {', '.join(names)}", "inputs")
    feeds = dict(zip(names, map(np.array, inputs), strict=True))
    return feeds | Session(model).run(feeds)


def _run_reference_evaluator(model: Any, feeds: dict[str, Array]) -> list[Array] | None:
    """Run ONNX's reference evaluator, which is slow but supports every dtype and opset."""
    from onnx.reference import ReferenceEvaluator

    try:
        return list(ReferenceEvaluator(model).run(None, feeds))
    except Exception:
        return None


def compute_all_tensors(model: Any, inputs: Sequence[Array]) -> dict[str, Array]:
    """Run a model, and return all its tensors by name, including weights and intermediates."""
    exposed_model = onnx.ModelProto()
    exposed_model.CopyFrom(model)
    del exposed_model.graph.output[:]
    names = filter(None, (name for node in model.graph.node for name in node.output))
    exposed_model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    weights = {w.name: onnx.numpy_helper.to_array(w) for w in model.graph.initializer}
    return weights | _run_model(exposed_model, inputs)


def compute_outputs(file: str, inputs: Sequence[Array]) -> list[Array]:
    model = load_model(file)
    values = _run_model(model, inputs)
    return [values[value_info.name] for value_info in model.graph.output]
