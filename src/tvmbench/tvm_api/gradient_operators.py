"""Builds the gradients of an NHWC depthwise convolution from TOPI, since Relax lacks them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tvmbench.tvm_api import compat
from tvmbench.tvm_api.lookup import find_required

# Function attributes that mark a gradient kernel. Their value is its strides and padding.
INPUT_GRADIENT_ATTRIBUTE = "tvmbench.input_gradient"
WEIGHT_GRADIENT_ATTRIBUTE = "tvmbench.weight_gradient"
Sizes = int | Sequence[int]


def _to_pair(sizes: Sizes) -> list[int]:
    return [int(size) for size in np.resize(sizes, 2)]


def _make_input_gradient(
    builder: Any,
    grad: Any,
    weight: Any,
    input_size: Sizes,
    strides: Sizes = 1,
    padding: Sizes = 0,
) -> Any:
    channels = compat.get_type(weight).shape[2]

    def compute(grad: Any, weight: Any) -> Any:
        input_shape = [grad.shape[0], *_to_pair(input_size), channels]
        backward = find_required("topi.nn.depthwise_conv2d_backward_input_nhwc")
        return backward(weight, grad, grad.shape, input_shape, _to_pair(strides), _to_pair(padding))

    attributes = {INPUT_GRADIENT_ATTRIBUTE: _to_pair(strides) + _to_pair(padding)}
    return compat.call_te(
        builder, compute, grad, weight, name="depthwise_input_gradient", attrs=attributes
    )


def _make_weight_gradient(
    builder: Any,
    data: Any,
    grad: Any,
    kernel_size: Sizes,
    strides: Sizes = 1,
    padding: Sizes = 0,
) -> Any:
    def compute(data: Any, grad: Any) -> Any:
        weight_shape = [*_to_pair(kernel_size), data.shape[3], grad.shape[3] // data.shape[3]]
        backward = find_required("topi.nn.depthwise_conv2d_backward_weight_nhwc")
        return backward(data, grad, grad.shape, weight_shape, _to_pair(strides), _to_pair(padding))

    attributes = {WEIGHT_GRADIENT_ATTRIBUTE: _to_pair(strides) + _to_pair(padding)}
    return compat.call_te(
        builder, compute, data, grad, name="depthwise_weight_gradient", attrs=attributes
    )


OPERATORS: dict[str, Callable[..., Any]] = {
    "nn.depthwise_conv2d_backward_input": _make_input_gradient,
    "nn.depthwise_conv2d_backward_weight": _make_weight_gradient,
}
