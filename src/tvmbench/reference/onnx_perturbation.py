"""Runs an ONNX model one node at a time, to perturb each result and to check it layer by layer."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from tvmbench.model.errors import InvalidCase
from tvmbench.model.tensor_files import is_float
from tvmbench.reference import networks
from tvmbench.reference.evaluate import Apply, Reference, apply_rounding, make_output_reference
from tvmbench.reference.model_tolerance import Layers, PerturbableModel, is_noisy
from tvmbench.reference.operators.table import Array, Operator, Rounding
from tvmbench.reference.perturbation import Jitter

# Operators whose results are not perturbed: they only move, select, negate or cast values.
_EXACT = """
    Abs Cast CastLike Clip Compress Concat DepthToSpace Dropout Expand Flatten Gather
    GatherElements GatherND GlobalMaxPool Identity Max MaxPool Min Neg Pad ReduceMax ReduceMin Relu
    Reshape ScatterElements ScatterND Slice SpaceToDepth Split Squeeze Tile TopK Transpose Trilu
    Unsqueeze Where
""".split()  # noqa: SIM905
# Operators whose rounding error is relative to each element. The error of other operators is
# relative to the mean magnitude of the result.
_ELEMENTWISE = """
    Add DequantizeLinear Div Exp LeakyRelu Log Mul Pow PRelu Reciprocal Sigmoid Softmax Sqrt Sub
""".split()  # noqa: SIM905
# Operators that internally round a float product or quotient to an integer.
_QUANTISERS = "DynamicQuantizeLinear", "QuantizeLinear", "QLinearConv", "QLinearMatMul"
_STEP_FUNCTIONS = """
    ArgMax ArgMin Ceil Equal Floor Greater GreaterOrEqual Hardmax Less LessOrEqual Mod NonZero Round
    Sign TopK
""".split()  # noqa: SIM905
_ASSUMED_TERM_COUNT = 64


def _perturb_tensor(tensor: Array, jitter: Jitter, is_elementwise: bool = True) -> Array:
    if not is_float(tensor.dtype):
        return tensor
    if not is_elementwise:
        return apply_rounding(tensor, jitter, _ASSUMED_TERM_COUNT)
    operator = Operator(lambda: tensor.astype(np.float64), Rounding.RELATIVE, lambda _: 1)
    return np.asarray(jitter(operator, {}, tensor.dtype.name))


class OnnxModel(PerturbableModel):
    """Loads `file` lazily. Raises `InvalidCase` if a node can't be run in isolation."""

    def __init__(self, file: str, inputs: Sequence[Array]) -> None:
        self._file, self._inputs = file, inputs
        self._sessions: dict[int, networks.Session] = {}

    @functools.cached_property
    def _model(self) -> Any:
        return networks.load_model(self._file)

    @functools.cached_property
    def _nodes(self) -> list[Any]:
        return networks.find_data_dependent_nodes(self._model)[0]

    @functools.cached_property
    def _exact(self) -> dict[str, Array]:
        values = networks.compute_all_tensors(self._model, self._inputs)
        if not all(isinstance(value, np.ndarray | np.generic) for value in values.values()):
            raise InvalidCase("the model has a sequence or an optional value", "model")
        return {name: np.asarray(value) for name, value in values.items()}

    @functools.cached_property
    def _output_names(self) -> list[str]:
        return [output.name for output in self._model.graph.output]

    def _make_value_info(self, name: str, shape: Sequence[int] | None = None) -> Any:
        dtype = onnx.helper.np_dtype_to_tensor_dtype(self._exact[name].dtype)
        return onnx.helper.make_tensor_value_info(name, dtype, shape)

    def _run_node(self, index: int, feeds: dict[str, Array]) -> dict[str, Array]:
        if index not in self._sessions:
            node, model = self._nodes[index], self._model
            inputs = list(map(self._make_value_info, feeds))
            outputs = list(map(self._make_value_info, filter(None, node.output)))
            self._sessions[index] = networks.Session(
                onnx.helper.make_model(
                    onnx.helper.make_graph([node], "node", inputs, outputs),
                    ir_version=model.ir_version,
                    opset_imports=model.opset_import,
                    functions=model.functions,
                )
            )
        return {name: np.asarray(x) for name, x in self._sessions[index].run(feeds).items()}

    def _run_nodes(
        self, jitter: Jitter | None, substitute: Callable[[str, Array], Array]
    ) -> dict[str, Array]:
        """Run each node, and return all tensors. `substitute` maps a result to the stored value."""
        values = dict(self._exact)
        for index, node in enumerate(self._nodes):
            # The operands include tensors that are local to a subgraph, which have no value here.
            feeds = {name: values[name] for name in networks.iter_operands(node) if name in values}
            if jitter and node.op_type in _QUANTISERS:
                feeds = {name: _perturb_tensor(x, jitter) for name, x in feeds.items()}
            for name, result in self._run_node(index, feeds).items():
                if jitter and node.op_type not in _EXACT and is_float(result.dtype):
                    perturbed = _perturb_tensor(result, jitter, node.op_type in _ELEMENTWISE)
                    # An integer-valued float is most likely exact, as in a mask or an index.
                    result = np.where(result == np.rint(result), result, perturbed)
                values[name] = substitute(name, result)
        return values

    def compute_perturbed_outputs(self, jitter: Jitter) -> list[Array]:
        values = self._run_nodes(jitter, lambda _, result: result)
        return [values[name] for name in self._output_names]

    def _is_discontinuous(self, node: Any) -> bool:
        if node.op_type in _QUANTISERS:
            return True
        if node.op_type not in (*_STEP_FUNCTIONS, "Cast", "CastLike"):
            return False
        source, result = self._exact[node.input[0]].dtype, self._exact[node.output[0]].dtype
        is_narrowing = not is_float(result) or result.itemsize < source.itemsize
        return is_float(source) and (node.op_type in _STEP_FUNCTIONS or is_narrowing)

    def has_discontinuities(self) -> bool:
        return any(map(self._is_discontinuous, self._nodes))

    def _find_layer_boundaries(self) -> list[str]:
        """Return the tensors adjacent to a discontinuous node or with excessive rounding error."""
        nodes = filter(self._is_discontinuous, self._nodes)
        required = {name for node in nodes for name in (*node.input, *node.output)}
        boundaries = []

        def split_if_needed(name: str, result: Array) -> Array:
            if name in required or is_noisy(self._exact[name], result):
                boundaries.append(name)
                return self._exact[name]
            return result

        self._run_nodes(Jitter(seed=0, sign=1), split_if_needed)
        return boundaries

    def split_into_layers(self, file: str) -> Layers:
        boundaries = [
            name for name in self._find_layer_boundaries() if name not in self._output_names
        ]
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        model.graph.output.extend(
            self._make_value_info(x, self._exact[x].shape) for x in boundaries
        )
        onnx.save(model, file)
        names = [*self._output_names, *boundaries]
        return Layers(file, names, functools.partial(self._make_layer_reference, names))

    def _make_layer_reference(self, names: Sequence[str], outputs: Sequence[Array]) -> Reference:
        if len(outputs) != len(names):
            raise InvalidCase(f"expected {len(names)} tensors, found {len(outputs)}", "model")
        actual = dict(zip(names, outputs, strict=True))
        unperturbed = self._compute_layers(actual, None)

        def compute_outputs(apply: Apply | None) -> list[Array]:
            jitter = apply if isinstance(apply, Jitter) and apply.sign else None
            expected = self._compute_layers(actual, jitter) if jitter else unperturbed
            return make_output_reference(expected)(apply)

        return compute_outputs

    def _compute_layers(self, actual: Mapping[str, Array], jitter: Jitter | None) -> list[Array]:
        """Compute each tensor named in `actual` from the preceding tensors in `actual`."""
        expected = {name: self._exact[name] for name in actual}

        def use_actual(name: str, result: Array) -> Array:
            if name not in actual:
                return result
            expected[name] = result
            is_same_type = (actual[name].shape, actual[name].dtype) == (result.shape, result.dtype)
            return actual[name] if is_same_type else result

        self._run_nodes(jitter, use_actual)
        return list(expected.values())
