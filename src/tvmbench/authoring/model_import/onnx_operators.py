"""Converts ONNX operators to graph syntax."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmbench.model.case import DTYPES
from tvmbench.reference.operators.table import Array

VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Dropout")
"""Operators that compute nothing, and therefore get no layer case."""


class UnsupportedOperator(Exception):
    """Raised for an operator, or a combination of attributes, that a graph cannot express."""


@dataclass(frozen=True)
class OnnxNode:
    """One ONNX node, with the helpers that convert it to graph text."""

    op: str
    opset: int
    attributes: Mapping[str, Any]
    inputs: Sequence[Any]
    """The inputs' values in one run. An omitted optional input is None."""
    result: Array
    format_operand: Callable[..., str]
    """Formats the input at an index in graph syntax."""

    def get_attribute(self, name: str, default: Any = None, position: int = 99) -> Any:
        """Return the value of input `position` if it is present, or else the attribute `name`."""
        if self.has_input(position):
            return self.inputs[position].tolist()
        value = self.attributes.get(name, default)
        return value.decode() if isinstance(value, bytes) else value

    def has_input(self, position: int) -> bool:
        return position < len(self.inputs) and self.inputs[position] is not None

    def format_operands(self) -> str:
        return ", ".join(map(self.format_operand, range(len(self.inputs))))

    def require(self, condition: object, form: str) -> None:
        if not condition:
            raise UnsupportedOperator(f"{self.op} {form}")

    def format_constant(self, value: float) -> str:
        return f"const({value!r}, {self.result.dtype.name!r})"


def _make_call_converter(name: str) -> Callable[[OnnxNode], str]:
    return lambda node: f"{name}({node.format_operands()})"


def _make_binary_converter(name: str) -> Callable[[OnnxNode], str]:
    def convert(node: OnnxNode) -> str:
        node.require(len(node.inputs) == 2, "with an operand count other than 2")
        node.require(node.inputs[0].dtype == node.inputs[1].dtype, "with mixed dtypes")
        return _make_call_converter(name)(node)

    return convert


def _convert_clip(node: OnnxNode) -> str:
    low, high = node.get_attribute("min", -np.inf, 1), node.get_attribute("max", np.inf, 2)
    return f"clip({node.format_operand(0)}, {low}, {high})"


def _convert_cast(node: OnnxNode) -> str:
    node.require(node.result.dtype.name in DTYPES, f"to {node.result.dtype}")
    return f"astype({node.format_operand(0)}, {node.result.dtype.name!r})"


def _convert_hard_sigmoid(node: OnnxNode) -> str:
    slope = node.format_constant(
        node.get_attribute("alpha", 1 / 6 if node.op == "HardSwish" else 0.2)
    )
    offset = node.format_constant(node.get_attribute("beta", 0.5))
    gate = f"clip(add(multiply({node.format_operand(0)}, {slope}), {offset}), 0, 1)"
    return f"multiply({node.format_operand(0)}, {gate})" if node.op == "HardSwish" else gate


def _format_window_attributes(node: OnnxNode, window: Sequence[int]) -> str:
    rank = len(window)
    node.require(1 <= rank <= 3, "in more than three dimensions")
    strides, dilations = (
        node.get_attribute("strides", [1] * rank),
        node.get_attribute("dilations", [1] * rank),
    )
    pads, auto_pad = node.get_attribute("pads", [0] * 2 * rank), node.get_attribute("auto_pad", "")
    if auto_pad.startswith("SAME"):
        node.require(node.op != "ConvTranspose", "with auto_pad")
        last_index = (
            np.subtract(node.result.shape[2:], 1) * strides + np.subtract(window, 1) * dilations
        )
        total = np.maximum(last_index + 1 - node.inputs[0].shape[2:], 0)
        before = (total + (auto_pad == "SAME_LOWER")) // 2
        pads = [*before.tolist(), *(total - before).tolist()]
    dilation = f", dilation={dilations}" if max(dilations) > 1 else ""
    return f"strides={strides}, padding={pads}{dilation}"


def _convert_conv(node: OnnxNode) -> str:
    window = node.inputs[1].shape[2:]
    node.require(not node.get_attribute("output_shape"), "with output_shape")
    options = f"{_format_window_attributes(node, window)}, groups={node.get_attribute('group', 1)}"
    name = f"nn.conv{len(window)}d"
    if node.op == "ConvTranspose":
        name, options = (
            f"{name}_transpose",
            f"{options}, output_padding={node.get_attribute('output_padding', 0)}",
        )
    text = f"{name}({node.format_operand(0)}, {node.format_operand(1)}, {options})"
    channels = [node.result.shape[1], *[1] * len(window)]
    return f"add({text}, {node.format_operand(2, channels)})" if node.has_input(2) else text


def _convert_pool(node: OnnxNode) -> str:
    window, kind = node.get_attribute("kernel_shape"), "max" if node.op == "MaxPool" else "avg"
    options = _format_window_attributes(node, window)
    for flag in ("ceil_mode", "count_include_pad"):
        options += f", {flag}={bool(node.get_attribute(flag))}"
    return f"nn.{kind}_pool{len(window)}d({node.format_operand(0)}, {window}, {options})"


def _convert_gemm(node: OnnxNode) -> str:
    node.require(
        node.get_attribute("alpha", 1) == node.get_attribute("beta", 1) == 1, "with alpha or beta"
    )
    a, b = (
        node.format_operand(n, axes=node.get_attribute(f"trans{'AB'[n]}") and [1, 0])
        for n in range(2)
    )
    return (
        f"add(matmul({a}, {b}), {node.format_operand(2)})"
        if node.has_input(2)
        else f"matmul({a}, {b})"
    )


def _make_reduction_converter(name: str) -> Callable[[OnnxNode], str]:
    def convert(node: OnnxNode) -> str:
        axes = (
            list(range(2, node.result.ndim))
            if "Global" in node.op
            else node.get_attribute("axes", None, 1)
        )
        node.require(axes or not node.get_attribute("noop_with_empty_axes"), "over no axis")
        keepdims = bool(node.get_attribute("keepdims", 1))
        return f"{name}({node.format_operand(0)}, {axes or None}, {keepdims})"

    return convert


def _convert_normalization(node: OnnxNode) -> str:
    node.require(
        node.has_input(2) and not node.get_attribute("training_mode"),
        "without a bias, or in training",
    )
    operands, rank = node.format_operands(), node.result.ndim
    epsilon = f"epsilon={node.get_attribute('epsilon', 1e-5):.3g}"
    first = node.get_attribute("axis", -1) % rank
    name, axes, rest = {
        "Batch": ("batch", "1", ", training=False)[0]"),
        "Instance": ("instance", f"1, {list(range(2, rank))}", ")"),
        "Layer": ("layer", str(list(range(first, rank))), ")"),
    }[node.op.removesuffix("Normalization")]
    return f"nn.{name}_norm({operands}, {axes}, {epsilon}{rest}"


def _convert_softmax(node: OnnxNode) -> str:
    axis = node.get_attribute("axis", -1 if node.opset >= 13 else 1) % node.result.ndim
    node.require(node.opset >= 13 or axis == node.result.ndim - 1, "over several axes")
    name = "log_softmax" if node.op == "LogSoftmax" else "softmax"
    return f"nn.{name}({node.format_operand(0)}, {axis})"


def _convert_slice(node: OnnxNode) -> str:
    begin, end = (
        np.clip(node.get_attribute(name, [], n), -(2**31), 2**31 - 1).tolist()
        for n, name in enumerate(("starts", "ends"), 1)
    )
    axes = node.get_attribute("axes", list(range(len(begin))), 3)
    steps = node.get_attribute("steps", None, 4)
    return f"strided_slice({node.format_operand(0)}, {axes}, {begin}, {end}, {steps})"


def _convert_concat(node: OnnxNode) -> str:
    return f"concat([{node.format_operands()}], {node.get_attribute('axis')})"


def _convert_gather(node: OnnxNode) -> str:
    node.require(node.inputs[1].min(initial=0) >= 0, "with negative indices")
    return (
        f"take({node.format_operand(0)}, {node.format_operand(1)}, {node.get_attribute('axis', 0)})"
    )


def _convert_resize(node: OnnxNode) -> str:
    node.require(
        node.result.ndim == 4 and node.result.shape[:2] == node.inputs[0].shape[:2],
        "on axes other than the height and width of NCHW",
    )
    node.require(node.opset >= 11, "before opset 11")
    method = node.get_attribute("mode", "nearest").replace("nearest", "nearest_neighbor")
    options = {
        "coordinate_transformation_mode": node.get_attribute(
            "coordinate_transformation_mode", "half_pixel"
        ),
        "rounding_method": node.get_attribute("nearest_mode", "round_prefer_floor"),
    }
    if method == "cubic":
        options["cubic_alpha"] = node.get_attribute("cubic_coeff_a", -0.75)
        options["cubic_exclude"] = node.get_attribute("exclude_outside", 0)
    keywords = ", ".join(
        f"{name}={value!r}" for name, value in {"method": method, **options}.items()
    )
    return f"image.resize2d({node.format_operand(0)}, {list(node.result.shape[2:])}, {keywords})"


ELEMENTWISE: dict[str, Callable[[OnnxNode], str]] = {
    **{
        op: _make_call_converter(op.lower())
        for op in (
            "Abs",
            "Exp",
            "Log",
            "Sqrt",
            "Sigmoid",
            "Tanh",
            "Erf",
            "Sin",
            "Cos",
            "Floor",
            "Ceil",
            "Where",
        )
    },
    **{
        op: _make_binary_converter(name)
        for op, name in {
            "Add": "add",
            "Sum": "add",
            "Sub": "subtract",
            "Mul": "multiply",
            "Div": "divide",
            "Pow": "power",
            "Max": "maximum",
            "Min": "minimum",
            "Equal": "equal",
            "Less": "less",
            "Greater": "greater",
            "And": "logical_and",
        }.items()
    },
    "Neg": _make_call_converter("negative"),
    "Not": _make_call_converter("logical_not"),
    "Relu": _make_call_converter("nn.relu"),
    "Softplus": _make_call_converter("nn.softplus"),
    "Gelu": lambda node: _make_call_converter(
        "nn.gelu_tanh" if node.get_attribute("approximate") == "tanh" else "nn.gelu"
    )(node),
    "LeakyRelu": lambda node: (
        f"nn.leakyrelu({node.format_operand(0)}, {node.get_attribute('alpha', 0.01):.3g})"
    ),
    "HardSigmoid": _convert_hard_sigmoid,
    "HardSwish": _convert_hard_sigmoid,
    "Clip": _convert_clip,
    "Cast": _convert_cast,
}
ANCHORS: dict[str, Callable[[OnnxNode], str]] = {
    **dict.fromkeys(("Conv", "ConvTranspose"), _convert_conv),
    **dict.fromkeys(("MaxPool", "AveragePool"), _convert_pool),
    **dict.fromkeys(
        ("BatchNormalization", "InstanceNormalization", "LayerNormalization"),
        _convert_normalization,
    ),
    **{
        f"Reduce{name.title()}": _make_reduction_converter(name)
        for name in ("mean", "sum", "max", "min")
    },
    "GlobalAveragePool": _make_reduction_converter("mean"),
    "GlobalMaxPool": _make_reduction_converter("max"),
    "Gemm": _convert_gemm,
    "MatMul": _make_call_converter("matmul"),
    "Softmax": _convert_softmax,
    "LogSoftmax": _convert_softmax,
    "Transpose": lambda node: (
        f"permute_dims({node.format_operand(0)}, {node.get_attribute('perm')})"
    ),
    "Expand": lambda node: f"broadcast_to({node.format_operand(0)}, {list(node.result.shape)})",
    "Concat": _convert_concat,
    "Gather": _convert_gather,
    "Slice": _convert_slice,
    "Resize": _convert_resize,
}
