"""Run a case in ONNX Runtime, with graph optimisations, constant weights and bound buffers."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper, shape_inference

from tvmbench.model.case import Case
from tvmbench.model.failures import Unsupported
from tvmbench.reference.operators.table import Array
from tvmbench.worker.peers.graphs import (
    PeerConfig,
    evaluate_graph,
    expand_padding,
    expand_to_pair,
    get_permutation,
    has_integer_convolution,
    is_single_integer_convolution,
    to_unsigned,
)

VERSION = str(onnxruntime.__version__)
_DIRECT_OPERATORS = {
    **{name: name.title() for name in ("abs", "exp", "log", "sqrt", "sigmoid", "tanh", "erf")},
    **{name: name[:3].title() for name in ("add", "subtract", "multiply", "divide", "negative")},
    **{"maximum": "Max", "minimum": "Min", "where": "Where", "nn.batch_flatten": "Flatten"},
    **{"nn.relu": "Relu", "nn.gelu": "Gelu"},
}
_PAD_MODES = {"replicate": "edge", "circular": "wrap"}


def _make_window_attributes(strides: Any, padding: Any, dilation: Any) -> dict[str, Any]:
    return {
        "strides": expand_to_pair(strides),
        "pads": expand_padding(padding),
        "dilations": expand_to_pair(dilation),
    }


class _GraphBuilder:
    """Builds a case's ONNX graph, in which a tensor is represented by its name."""

    def __init__(self, case: Case, data: Mapping[str, Array], unsigned_weights: bool) -> None:
        self._unsigned_weights = unsigned_weights
        self._nodes: list[Any] = []
        self._constants: dict[str, Array] = {}
        self._names = (f"t.{number}" for number in itertools.count())
        preconverted = case.inputs if is_single_integer_convolution(case) else ()
        self._shifted_inputs = {tensor.name for tensor in preconverted if tensor.dtype == "int8"}
        self.feeds = {
            t.name: to_unsigned(data[t.name]) if t in preconverted else data[t.name]
            for t in case.inputs
        }
        self._inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.feeds.items()
        ]
        tensors = {tensor.name: tensor.name for tensor in case.inputs}
        tensors |= {tensor.name: self._add_constant(data[tensor.name]) for tensor in case.weights}
        self.output_names = evaluate_graph(case, tensors, self._add_constant, self._get_operators())

    def build_model(self, outputs: Sequence[str]) -> Any:
        constants = [numpy_helper.from_array(a, name) for name, a in self._constants.items()]
        results = map(helper.make_empty_tensor_value_info, outputs)
        graph = helper.make_graph(self._nodes, "case", self._inputs, results, constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)

    def _infer_type(self, x: str) -> Any:
        (output,) = shape_inference.infer_shapes(
            self.build_model([self._add_node("Identity", x)])
        ).graph.output
        self._nodes.pop()
        return output.type.tensor_type

    def _infer_shape(self, x: str) -> list[int]:
        return [dim.dim_value for dim in self._infer_type(x).shape.dim]

    def _add_constant(self, array: Any, dtype: str | None = None) -> str:
        self._constants[name := next(self._names)] = np.asarray(array, dtype)
        return name

    def _add_int64_constant(self, values: Any) -> str:
        return self._add_constant(np.ravel(values), "int64")

    def _add_optional_axes(self, axis: Any) -> list[str]:
        return [] if axis is None else [self._add_int64_constant(axis or 0)]

    def _add_node(self, op: str, *inputs: str, **attributes: Any) -> str:
        self._nodes.append(helper.make_node(op, inputs, [name := next(self._names)], **attributes))
        return name

    def _convert_layout(self, x: str, layout: str, target_layout: str) -> str:
        return (
            x
            if layout == target_layout
            else self._add_node("Transpose", x, perm=get_permutation(layout, target_layout))
        )

    def _add_nchw_node(
        self, op: str, layouts: Sequence[Any], x: str, *rest: str, **options: Any
    ) -> str:
        layout, out_layout = layouts
        y = self._add_node(op, self._convert_layout(x, layout, "NCHW"), *rest, **options)
        return self._convert_layout(y, "NCHW", out_layout or layout)

    def _convert_to_unsigned(self, x: str) -> tuple[str, str]:
        """Convert a tensor to uint8, and return it with its zero point."""
        if self._infer_type(x).elem_type != TensorProto.INT8:
            return x, self._add_constant(128 * (x in self._shifted_inputs), "uint8")
        sign_bit = self._add_constant(128, "uint8")
        unsigned = self._add_node("Cast", x, to=TensorProto.UINT8)
        return self._add_node("BitwiseXor", unsigned, sign_bit), sign_bit

    def _add_conv2d(
        self, x: str, w: str, strides: Any, padding: Any, dilation: Any, *rest: Any
    ) -> str:
        groups, layout, kernel_layout, out_layout, out_dtype = rest
        op, operands = "Conv", [self._convert_layout(w, kernel_layout, "OIHW")]
        if out_dtype == "int32":  # ONNX Runtime's fast integer kernels take unsigned data
            op, (x, x_zero) = "ConvInteger", self._convert_to_unsigned(x)
            operands.append(x_zero)
            if self._unsigned_weights:
                operands[0], w_zero = self._convert_to_unsigned(operands[0])
                operands.append(w_zero)
        window_attributes = _make_window_attributes(strides, padding, dilation)
        return self._add_nchw_node(
            op, (layout, out_layout), x, *operands, group=groups, **window_attributes
        )

    def _add_pool(self, op: str, x: str, size: Any, strides: Any, padding: Any, *rest: Any) -> str:
        dilation, ceil, count_pad, *layouts = rest
        image = [self._infer_shape(x)[layouts[0].index(axis)] for axis in "HW"]
        if expand_to_pair(size) == image and not any(expand_padding(padding)):
            return self._add_nchw_node(f"Global{op}", layouts, x)
        options = _make_window_attributes(strides, padding, dilation)
        options |= {"count_include_pad": count_pad} if op == "AveragePool" else {}
        return self._add_nchw_node(
            op, layouts, x, kernel_shape=expand_to_pair(size), ceil_mode=ceil, **options
        )

    def _add_adaptive_pool(self, x: str, size: Any, *layouts: Any) -> str:
        window, remainder = np.divmod(
            [self._infer_shape(x)[layouts[0].index(a)] for a in "HW"], expand_to_pair(size)
        )
        if remainder.any():
            raise Unsupported("ONNX Runtime has no adaptive pooling with uneven bins")
        return self._add_pool("AveragePool", x, window, window, 0, 1, False, False, *layouts)

    def _add_input_gradient(self, grad: str, w: str, size: Any, strides: Any, padding: Any) -> str:
        *window, channels, _ = self._infer_shape(w)
        w = self._add_node("Reshape", w, self._add_int64_constant([*window, 1, -1]))
        remainder = (
            np.add(expand_to_pair(size), np.multiply(expand_to_pair(padding), 2)) - window
        ) % expand_to_pair(strides)
        window_attributes = {
            "strides": expand_to_pair(strides),
            "pads": expand_padding(padding),
            "output_padding": remainder.tolist(),
        }
        w = self._convert_layout(w, "HWIO", "OIHW")
        return self._add_nchw_node(
            "ConvTranspose", ("NHWC", None), grad, w, group=channels, **window_attributes
        )

    def _add_clip(self, x: str, *bounds: float) -> str:
        limits = (
            self._add_node("CastLike", self._add_constant(bound, "float32"), x) for bound in bounds
        )
        return self._add_node("Clip", x, *limits)

    def _add_reduction(self, op: str, x: str, axis: Any, keep: bool) -> str:
        return self._add_node(op, x, *self._add_optional_axes(axis), keepdims=keep)

    def _add_pad(self, x: str, widths: list[int], mode: str, value: float) -> str:
        pads, fill = (
            self._add_int64_constant(widths[::2] + widths[1::2]),
            self._add_constant(value, "float32"),
        )
        return self._add_node("Pad", x, pads, fill, mode=_PAD_MODES.get(mode, mode))

    def _add_layer_norm(
        self, x: str, gain: str, bias: str, axes: Any, epsilon: float, *_: Any
    ) -> str:
        # This assumes that `axes` are the trailing axes. Otherwise the value check fails.
        first_axis = -np.size(axes)
        return self._add_node("LayerNormalization", x, gain, bias, axis=first_axis, epsilon=epsilon)

    def _get_operators(self) -> dict[str, Callable[..., str]]:
        node, ints = self._add_node, self._add_int64_constant
        return {
            **{name: functools.partial(node, op) for name, op in _DIRECT_OPERATORS.items()},
            "clip": self._add_clip,
            "nn.relu6": lambda x: self._add_clip(x, 0, 6),
            "nn.silu": lambda x: node("Mul", x, node("Sigmoid", x)),
            "nn.softmax": lambda x, axis: node("Softmax", x, axis=axis),
            "nn.log_softmax": lambda x, axis: node("LogSoftmax", x, axis=axis),
            "nn.layer_norm": self._add_layer_norm,
            "sum": functools.partial(self._add_reduction, "ReduceSum"),
            "mean": functools.partial(self._add_reduction, "ReduceMean"),
            "matmul": lambda a, b, dtype: node(
                "MatMulInteger" if dtype == "int32" else "MatMul", a, b
            ),
            "nn.conv2d": self._add_conv2d,
            "nn.max_pool2d": functools.partial(self._add_pool, "MaxPool"),
            "nn.avg_pool2d": functools.partial(self._add_pool, "AveragePool"),
            "nn.adaptive_avg_pool2d": self._add_adaptive_pool,
            "nn.depthwise_conv2d_backward_input": self._add_input_gradient,
            "nn.pad": self._add_pad,
            "reshape": lambda x, shape: node("Reshape", x, ints(shape)),
            "flatten": lambda x: node("Reshape", x, ints(-1)),
            "squeeze": lambda x, axis: node("Squeeze", x, *self._add_optional_axes(axis)),
            "expand_dims": lambda x, axis: node("Unsqueeze", x, ints(axis)),
            "permute_dims": lambda x, axes: node("Transpose", x, perm=axes),
            "concat": lambda tensors, axis: node("Concat", *tensors, axis=axis),
        }


def _copy_aligned(array: Array) -> Array:
    """Return a copy that is aligned to a cache line, as TVM's tensors and PyTorch's are."""
    storage = np.empty(array.nbytes + 64, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, storage, -storage.ctypes.data % 64)
    copy[...] = array
    return copy


def _make_config(config_name: str, session: Any, inputs: Mapping[str, Array]) -> PeerConfig:
    outputs = [_copy_aligned(array) for array in session.run(None, inputs)]
    binding = session.io_binding()
    for name, array in inputs.items():
        binding.bind_cpu_input(name, array)
    for output, array in zip(session.get_outputs(), outputs, strict=True):
        binding.bind_ortvalue_output(output.name, onnxruntime.OrtValue.ortvalue_from_numpy(array))
    # Bypass the public `run_with_iobinding`, which only adds Python overhead.
    call = functools.partial(session._sess.run_with_iobinding, binding._iobinding, None)

    def get_outputs() -> list[Array]:
        session.run_with_iobinding(binding)
        return outputs

    return PeerConfig(config_name, call, get_outputs)


def iter_configs(case: Case, data: Mapping[str, Array], threads: int) -> Iterator[PeerConfig]:
    yield from _iter_optimisation_levels(case, data, threads, unsigned_weights=False)
    if has_integer_convolution(case):
        for config in _iter_optimisation_levels(case, data, threads, unsigned_weights=True):
            yield replace(config, name=f"{config.name}, unsigned weights")


def _iter_optimisation_levels(
    case: Case, data: Mapping[str, Array], threads: int, unsigned_weights: bool
) -> Iterator[PeerConfig]:
    if not (model := case.model):
        graph = _GraphBuilder(case, data, unsigned_weights)
        model, data = graph.build_model(graph.output_names).SerializeToString(), graph.feeds
    elif not model.lower().endswith(".onnx"):
        raise Unsupported(f"ONNX Runtime cannot load the PyTorch model {Path(model).name}")
    arrays = [_copy_aligned(data[tensor.name]) for tensor in case.inputs]
    levels = onnxruntime.GraphOptimizationLevel
    # For a single layer, converting to the blocked layout can cost more than it saves.
    for config_name, level in (
        ("all optimisations", levels.ORT_ENABLE_ALL),
        ("all but layout optimisations", levels.ORT_ENABLE_EXTENDED),
    ):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        options.graph_optimization_level = level
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        names = (model_input.name for model_input in session.get_inputs())
        yield _make_config(config_name, session, dict(zip(names, arrays, strict=True)))
