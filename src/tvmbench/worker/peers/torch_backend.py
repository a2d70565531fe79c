"""Run a case in PyTorch, eagerly or compiled with prepacked weights, in each memory format."""

import ctypes
import functools
import itertools
import platform
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch._inductor.compile_fx  # imported before forking, because it is slow
import torch.fx
from torch._dynamo.exc import TorchDynamoException
from torch.nn import functional

from tvmbench.model.case import Case
from tvmbench.model.failures import Unsupported
from tvmbench.reference.operators.table import Array
from tvmbench.worker import exported
from tvmbench.worker.peers.graphs import (
    PeerConfig,
    evaluate_graph,
    expand_padding,
    expand_to_pair,
    get_permutation,
    has_integer_convolution,
    is_single_integer_convolution,
)

VERSION = str(torch.__version__)
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def _convert_layout(x: Any, layout: str, target_layout: str) -> Any:
    return x if layout == target_layout else x.permute(get_permutation(layout, target_layout))


def _apply_asymmetric_padding(x: Any, padding: Any, fill: float = 0) -> tuple[Any, list[int]]:
    """Return `x` and the symmetric padding to pass to a PyTorch operator.

    PyTorch's operators only take symmetric padding, so asymmetric `padding` is applied to `x` here.
    """
    top, left, bottom, right = expand_padding(padding)
    if (top, left) == (bottom, right):
        return x, [top, left]
    return functional.pad(x, [left, right, top, bottom], value=fill), [0, 0]


def _apply_quantised_conv2d(
    x: Any, w: Any, window_attributes: tuple[Any, ...], zero_point: int
) -> Any:
    """Apply oneDNN's convolution to uint8 `x` with `zero_point`. Sums are exact up to 2**24."""
    if not isinstance(w, torch.Tensor):
        raise Unsupported("PyTorch's integer convolution requires constant weights")
    scales, zero_points = torch.ones(len(w)), torch.zeros(len(w), dtype=torch.int64)
    packed = torch.ops.onednn.qconv_prepack(w, scales, 1.0, zero_point, *window_attributes, None)
    x = x.contiguous(memory_format=torch.channels_last)
    operands = x, 1.0, zero_point, packed, scales, zero_points, None  # scale 1, no bias
    # Scale 1, zero point 0, and no fused activation.
    output_options: Any = 1.0, 0, torch.float32, "none", [], ""
    convolve = torch.ops.onednn.qconv2d_pointwise.default
    return convolve(*operands, *window_attributes, *output_options)


@dataclass(frozen=True)
class _IntegerConv2d:
    """An integer convolution, computed by oneDNN's quantised kernel or in float32."""

    uses_float32: bool
    zero_point: int
    """The value to which `cast` maps 0."""
    is_single_operator: bool
    """If true, the input is already cast, and the output stays in float32."""

    def cast(self, x: Any) -> Any:
        if self.uses_float32:
            return x.float()
        return x.view(torch.uint8) ^ self.zero_point if self.zero_point else x

    def __call__(self, x: Any, w: Any, window_attributes: tuple[Any, ...]) -> Any:
        x = x if self.is_single_operator else self.cast(x)
        if self.uses_float32:
            y = torch.conv2d(x, w.float(), None, *window_attributes)
        else:
            y = _apply_quantised_conv2d(x, w, window_attributes, self.zero_point)
        if self.is_single_operator:
            return y
        rounded = y.round() if self.uses_float32 else y
        return rounded.to(torch.int32, memory_format=torch.contiguous_format)


def _apply_conv2d(
    x: Any,
    w: Any,
    strides: Any,
    padding: Any,
    dilation: Any,
    *rest: Any,
    integer_conv2d: _IntegerConv2d,
) -> Any:
    groups, layout, kernel_layout, out_layout, out_dtype = rest
    fill = integer_conv2d.zero_point if integer_conv2d.is_single_operator else 0
    x, padding = _apply_asymmetric_padding(_convert_layout(x, layout, "NCHW"), padding, fill)
    w = _convert_layout(w, kernel_layout, "OIHW")
    if isinstance(w, torch.Tensor):  # a constant, so convert its memory format ahead of time
        is_channels_last = layout.endswith("C")
        w = w.contiguous(
            memory_format=torch.channels_last if is_channels_last else torch.contiguous_format
        )
    window_attributes = expand_to_pair(strides), padding, expand_to_pair(dilation), groups
    y = (
        integer_conv2d(x, w, window_attributes)
        if out_dtype == "int32"
        else torch.conv2d(x, w, None, *window_attributes)
    )
    if (
        out_dtype == "float32"
    ):  # for float16 inputs, cuDNN accumulates in float32 but returns float16
        y = y.float()
    return _convert_layout(y, "NCHW", out_layout or layout)


def _apply_pool(average: bool, x: Any, size: Any, strides: Any, padding: Any, *rest: Any) -> Any:
    dilation, ceil, count_pad, layout, out_layout = rest
    if average and not count_pad and expand_padding(padding)[:2] != expand_padding(padding)[2:]:
        raise Unsupported("PyTorch's avg_pool2d requires symmetric padding")
    x, padding = _apply_asymmetric_padding(
        _convert_layout(x, layout, "NCHW"), padding, 0 if average else -torch.inf
    )
    size, strides, dilation = map(expand_to_pair, (size, strides, dilation))
    if average:
        y = functional.avg_pool2d(x, size, strides, padding, ceil, count_pad)
    else:
        y = torch.max_pool2d(x, size, strides, padding, dilation, ceil)
    return _convert_layout(y, "NCHW", out_layout or layout)


def _apply_adaptive_pool(x: Any, size: Any, layout: str, out_layout: str | None) -> Any:
    y = functional.adaptive_avg_pool2d(_convert_layout(x, layout, "NCHW"), expand_to_pair(size))
    return _convert_layout(y, "NCHW", out_layout or layout)


def _compute_depthwise_gradient(
    operand_index: int, grad: Any, x: Any, w: Any, strides: Any, padding: Any
) -> Any:
    """Compute the gradient of `x` (NCHW, `operand_index` 0) or of `w` (OIHW, `operand_index` 1).

    Only the shape of that operand is used.
    """
    output_mask = [operand_index == 0, operand_index == 1, False]
    window_attributes = (
        expand_to_pair(strides),
        expand_to_pair(padding),
        [1, 1],
        False,
        [0, 0],
        x.shape[1],
        output_mask,
    )
    backward = torch.ops.aten.convolution_backward.default
    return backward(grad.permute(0, 3, 1, 2), x, w, None, *window_attributes)[operand_index]


def _compute_input_gradient(grad: Any, w: Any, size: Any, strides: Any, padding: Any) -> Any:
    x = grad.new_empty([grad.shape[0], *expand_to_pair(size), w.shape[2]]).permute(0, 3, 1, 2)
    w = w.flatten(2).permute(2, 0, 1).unsqueeze(1).contiguous()
    return _compute_depthwise_gradient(0, grad, x, w, strides, padding).permute(0, 2, 3, 1)


def _compute_weight_gradient(x: Any, grad: Any, size: Any, strides: Any, padding: Any) -> Any:
    w = grad.new_empty([grad.shape[3], 1, *expand_to_pair(size)])
    gradient = _compute_depthwise_gradient(1, grad, x.permute(0, 3, 1, 2), w, strides, padding)
    return gradient.permute(2, 3, 0, 1).reshape([*expand_to_pair(size), x.shape[3], -1])


def _pad(x: Any, widths: list[int], mode: str, value: float) -> Any:
    pairs = [widths[axis : axis + 2] for axis in range(0, len(widths), 2)]
    padded = pairs if mode == "constant" else pairs[2:]
    torch_widths = [n for axis_widths in reversed(padded) for n in axis_widths]
    return functional.pad(x, torch_widths, mode, value if mode == "constant" else None)


_OPERATORS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(torch, name)
        for name in (
            *("abs", "negative", "exp", "log", "sqrt", "rsqrt", "sigmoid", "tanh", "erf", "clip"),
            *("add", "subtract", "multiply", "divide", "maximum", "minimum", "where", "flatten"),
            *("sum", "mean", "concat", "broadcast_to"),
        )
    },
    **{
        f"nn.{name}": getattr(functional, name)
        for name in ("relu", "relu6", "silu", "gelu", "softmax", "log_softmax")
    },
    "matmul": lambda a, b, _: torch.matmul(a, b),
    "nn.layer_norm": lambda x, gain, bias, _, epsilon, *__: functional.layer_norm(
        x, gain.shape, gain, bias, epsilon
    ),
    "nn.max_pool2d": functools.partial(_apply_pool, False),
    "nn.avg_pool2d": functools.partial(_apply_pool, True),
    "nn.adaptive_avg_pool2d": _apply_adaptive_pool,
    "nn.depthwise_conv2d_backward_input": _compute_input_gradient,
    "nn.depthwise_conv2d_backward_weight": _compute_weight_gradient,
    "nn.pad": _pad,
    "nn.batch_flatten": lambda x: x.flatten(1),
    "reshape": lambda x, shape: x.reshape([n or x.shape[a] for a, n in enumerate(shape)]),
    "squeeze": lambda x, axis: x.squeeze() if axis is None else x.squeeze(axis),
    "expand_dims": torch.unsqueeze,
    "permute_dims": lambda x, axes: x.permute(axes) if axes else x.T,
}


def _build_fx_module(
    case: Case, weights: Mapping[str, Any], channels_last: bool, device: str, integer_conv2d: Any
) -> Any:
    """Build the case as a torch.fx module, whose results are contiguous in the case's layout."""
    tracer = torch.fx.Tracer()
    tracer.trace(lambda: None)  # creates `tracer.root`, which stores the constants
    graph = tracer.graph = torch.fx.Graph()
    inputs = [torch.fx.Proxy(graph.placeholder(f"x{n}"), tracer) for n in range(len(case.inputs))]
    if channels_last:
        inputs = [x.contiguous(memory_format=torch.channels_last) for x in inputs]
    inputs_by_name = {tensor.name: x for tensor, x in zip(case.inputs, inputs, strict=True)}
    operators = _OPERATORS | {
        "nn.conv2d": functools.partial(_apply_conv2d, integer_conv2d=integer_conv2d)
    }
    outputs = evaluate_graph(
        case, {**inputs_by_name, **weights}, lambda x: torch.from_numpy(x).to(device), operators
    )
    graph.output(tracer.create_arg(tuple(output.contiguous() for output in outputs)))
    return torch.fx.GraphModule(tracer.root, graph).eval()


class _FlattenedProgram(torch.nn.Module):  # type: ignore[misc]
    """An exported program that takes its tensors as positional arguments and returns a list."""

    def __init__(self, program: Any) -> None:
        super().__init__()
        self.inner, self._program = program.module(check_guards=False), program

    def forward(self, *tensors: Any) -> Any:
        positional, keywords = exported.build_call_arguments(self._program, tensors)
        return torch.utils._pytree.tree_leaves(self.inner(*positional, **keywords))


def _load_exported_module(file: str, arrays: Sequence[Array], device: str) -> tuple[Any, list[Any]]:
    if not file.lower().endswith(".pt2"):
        raise Unsupported(f"PyTorch cannot load the ONNX model {Path(file).name}")
    tensors = [exported.to_torch_tensor(array).to(device) for array in arrays]
    flattened = _FlattenedProgram(torch.export.load(file)).to(device)
    return torch.export.export(flattened, tuple(tensors)).module(check_guards=False), tensors


def iter_modules(
    case: Case, data: Mapping[str, Array], device: str
) -> Iterator[tuple[str, Any, list[Any]]]:
    """Yield a name suffix, a module and its inputs for each memory format and integer kernel."""
    torch.set_grad_enabled(False)
    warnings.simplefilter("ignore")
    if case.model:
        arrays = [data[tensor.name] for tensor in case.inputs]
        yield "", *_load_exported_module(case.model, arrays, device)
        return
    tensors = {name: torch.from_numpy(array).to(device, copy=True) for name, array in data.items()}
    inputs = [tensors.pop(tensor.name) for tensor in case.inputs]
    has_image_inputs = all(x.ndim == 4 for x in inputs) and any(
        call.op.endswith("2d") for call in case.graph.steps.values()
    )
    memory_formats = {"": False, ", channels last": True} if has_image_inputs else {"": False}
    is_single_operator = is_single_integer_convolution(case)
    is_unsigned = any(tensor.dtype == "uint8" for tensor in case.inputs)
    integer_convolutions = {
        "": _IntegerConv2d(False, 0 if is_unsigned else 128, is_single_operator)
    }
    if device == "cpu" and has_integer_convolution(case):
        integer_convolutions[", in float32"] = _IntegerConv2d(True, 0, is_single_operator)
    for (layout, channels_last), (name, integer_conv2d) in itertools.product(
        memory_formats.items(), integer_convolutions.items()
    ):
        module = _build_fx_module(case, tensors, channels_last, device, integer_conv2d)
        yield (
            layout + name,
            module,
            list(map(integer_conv2d.cast, inputs)) if is_single_operator else inputs,
        )


def iter_configs(case: Case, data: Mapping[str, Array], threads: int) -> Iterator[PeerConfig]:
    torch.set_num_threads(threads)
    # Most PyTorch operators allocate their output. Make malloc reuse the previous call's memory.
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, -1)

    def make_config(name: str, function: Callable[..., Any], inputs: list[Any]) -> PeerConfig:
        call = functools.partial(function, *inputs)
        if is_single_integer_convolution(case):
            return PeerConfig(
                name, call, lambda: [y.round().to(torch.int32).numpy() for y in call()]
            )
        return PeerConfig(name, call, lambda: [output.numpy() for output in call()])

    for suffix, module, inputs in iter_modules(case, data, "cpu"):
        yield make_config(f"eager{suffix}", module.forward, inputs)
        yield make_config(f"torch.compile{suffix}", _compile_lazily(module), inputs)


def _compile_lazily(module: Any) -> Callable[..., Any]:
    """Return a function that compiles `module` on its first call, with prepacked weights."""
    options = {"freezing": True, "compile_threads": 1, "size_asserts": False}
    compiled = torch.compile(module, fullgraph=True, dynamic=False, options=options)

    def call_compiled(*inputs: Any) -> Any:
        try:
            return compiled(*inputs)
        except TorchDynamoException as error:  # an operator or the C++ compiler is missing
            raise Unsupported(str(error)) from None

    return call_compiled
